//! The offset before which compaction may have left gaps between batches.
//!
//! It has a file of its own, so that a log whose checkpoint is lost or deleted does not have its gaps
//! taken for damage and cut.

use std::path::Path;
use std::sync::Mutex;

use super::error::LogError;
use super::partition_log::Log;
use super::stored::{self, Format};
use crate::protocol::batch::BatchHeader;

pub(super) const FILE: &str = "spool.compacted";
pub(super) const FORMAT: Format = Format { kind: *b"SPCO", version: 1 };

/// With the file damaged a gap may be anywhere, since to doubt one could cost records.
pub fn allowed_before(dir: &Path) -> Result<i64, LogError> {
    match FORMAT.read(&dir.join(FILE), |reader| reader.i64()) {
        Err(LogError::Damaged { .. }) => Ok(i64::MAX),
        outcome => outcome.map(|offset| offset.unwrap_or(0)),
    }
}

pub fn allow_before(dir: &Path, offset: i64) -> Result<(), LogError> {
    // A follower may allow gaps while a pass does. No reactor takes this lock.
    static WRITING: Mutex<()> = Mutex::new(());
    let _alone = WRITING.lock().expect("a panic ends the process");
    // A damaged file stays, since what it said may have been more than `offset`.
    if allowed_before(dir)? >= offset {
        return Ok(());
    }
    stored::replace(&dir.join(FILE), &FORMAT.encode(|writer| writer.i64(offset)))
}

impl Log {
    /// Whether `batch`, which a follower copies to a log that ends at `end`, needs [`Log::gaps_job`] first.
    pub fn must_allow_gap(&self, batch: &BatchHeader, end: i64) -> bool {
        batch.base_offset > end && batch.base_offset >= self.gaps_before
    }

    pub fn gaps_job(&self, offset: i64) -> impl FnOnce() -> Result<i64, LogError> + Send + use<> {
        let dir = self.dir.clone();
        move || allow_before(&dir, offset).map(|()| offset)
    }

    pub fn gaps_allowed(&mut self, offset: i64) {
        self.gaps_before = self.gaps_before.max(offset);
    }
}
