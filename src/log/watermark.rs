//! A replica's stored high watermark.
//!
//! It is written in place and never synced. An old value, or none, only hides committed records until the
//! replicas have met again.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::error::{Context, LogError};
use super::partition_log::Log;
use super::stored::Format;

const FILE: &str = "spool.watermark";
const FORMAT: Format = Format { kind: *b"SPHW", version: 1 };

/// It blocks.
pub fn stored_watermark(dir: &Path) -> Result<Option<i64>, LogError> {
    match FORMAT.read(&dir.join(FILE), |reader| reader.i64()) {
        Err(LogError::Damaged { .. }) => Ok(None),
        outcome => outcome,
    }
}

impl Log {
    pub fn watermark_job(&self, offset: i64) -> impl FnOnce() -> Result<i64, LogError> + Send + use<> {
        let dir = self.dir.clone();
        move || {
            let (path, bytes) = (dir.join(FILE), FORMAT.encode(|writer| writer.i64(offset)));
            let file = File::options().write(true).create(true).truncate(false).open(&path);
            file.and_then(|file| file.write_all_at(&bytes, 0)).doing("write", &path).map(|()| offset)
        }
    }
}
