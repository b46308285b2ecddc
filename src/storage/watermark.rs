//! A replica's stored high watermark.
//!
//! It is written in place and never synced. An old value, or none, only hides committed records until the
//! followers have fetched again.

use std::path::Path;

use super::error::{Context, LogError};
use super::files;
use super::partition_log::Log;
use super::stored::Format;
use crate::config::Level;
use crate::io::fs::FileExt;

const FILE: &str = "spool.watermark";
/// Version 1 has no epoch.
const FORMAT: Format = Format { kind: *b"SPHW", version: 2 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watermark {
    pub offset: i64,
    /// That of the record before it, which no CRC covers in the log.
    pub epoch: Option<i32>,
}

impl Watermark {
    /// It blocks.
    pub(super) fn read(dir: &Path) -> Result<Option<Self>, LogError> {
        let stored = FORMAT.read(&dir.join(FILE), |reader| {
            Ok(Self { offset: reader.i64()?, epoch: reader.i32().ok().filter(|epoch| *epoch >= 0) })
        });
        match stored {
            Err(LogError::Damaged { .. }) => Ok(None),
            outcome => outcome,
        }
    }
}

impl Log {
    pub fn watermark_job(
        &self,
        Watermark { offset, epoch }: Watermark,
    ) -> impl FnOnce() -> Result<i64, LogError> + Send + use<> {
        let (path, has_epoch) = (self.dir.join(FILE), self.disk.level() >= Level::VERIFIED_LOGS);
        move || {
            let bytes = FORMAT.at_version(if has_epoch { 2 } else { 1 }).encode(|writer| {
                writer.i64(offset);
                if has_epoch {
                    writer.i32(epoch.unwrap_or(-1));
                }
            });
            files::open_or_create(&path)?.write_all_at(&bytes, 0).doing("write", &path).map(|()| offset)
        }
    }
}
