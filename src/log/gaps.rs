//! The offset before which compaction may have left gaps between batches.
//!
//! It has a file of its own, so that a log whose checkpoint is lost or deleted does not have its gaps
//! taken for damage and cut.

use std::path::Path;

use super::error::LogError;
use super::stored::{self, Format};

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
    // A damaged file stays, since what it said may have been more than `offset`.
    if allowed_before(dir)? >= offset {
        return Ok(());
    }
    stored::replace(&dir.join(FILE), &FORMAT.encode(|writer| writer.i64(offset)))
}
