//! How far compaction has been in a log, here or on the replica that it was copied from.
//!
//! That has a file of its own, so that a log whose checkpoint is lost or deleted does not have its gaps
//! taken for damage.

use std::path::Path;

use super::disk::Disk;
use super::error::LogError;
use super::partition_log::Log;
use super::stored::{self, Format};
use crate::config::Level;
use crate::protocol::batch::BatchHeader;

pub(super) const FILE: &str = "spool.compacted";
/// Version 1 has no `purged_before`.
pub(super) const FORMAT: Format = Format { kind: *b"SPCO", version: 2 };

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Compacted {
    /// Before this offset there may be gaps between batches.
    pub gaps_before: i64,
    /// Before this one tombstones and markers may be gone, so a replica that ends earlier cannot catch up.
    pub purged_before: i64,
}

impl Compacted {
    /// With the file damaged a gap may be anywhere, since to doubt one could cost records.
    pub(super) fn read(dir: &Path) -> Result<Self, LogError> {
        let stored = FORMAT.read(&dir.join(FILE), |reader| {
            let gaps_before = reader.i64()?;
            let purged_before = if reader.rest().is_empty() { gaps_before } else { reader.i64()? };
            Ok(Self { gaps_before, purged_before })
        });
        match stored {
            Err(LogError::Damaged { .. }) => Ok(Self { gaps_before: i64::MAX, purged_before: i64::MAX }),
            outcome => outcome.map(Option::unwrap_or_default),
        }
    }

    /// Raises what the file says to this, before any segment needs it.
    pub(super) fn store(self, dir: &Path, disk: &Disk) -> Result<(), LogError> {
        let _alone = disk.writing_gaps.lock().expect("a panic ends the process");
        // A damaged file stays, since what it said may have been more.
        let before = Self::read(dir)?;
        let after = before.or(self);
        if after == before {
            return Ok(());
        }
        let has_both = disk.level() >= Level::VERIFIED_LOGS;
        let bytes = FORMAT.at_version(if has_both { 2 } else { 1 }).encode(|writer| {
            writer.i64(after.gaps_before);
            if has_both {
                writer.i64(after.purged_before);
            }
        });
        stored::replace(&dir.join(FILE), &bytes)
    }

    /// The further of the two in each respect.
    pub fn or(self, other: Self) -> Self {
        Self {
            gaps_before: self.gaps_before.max(other.gaps_before),
            purged_before: self.purged_before.max(other.purged_before),
        }
    }

    pub(super) fn within(self, log_end: i64) -> Self {
        Self { gaps_before: self.gaps_before.min(log_end), purged_before: self.purged_before.min(log_end) }
    }
}

impl Log {
    /// It includes what a pass that is running may yet do.
    pub fn compacted(&self) -> Compacted {
        self.compacted.within(self.end_offset())
    }

    /// For a new leader, whose own records follow whatever it has failed to copy.
    pub fn end_compacted_here(&mut self) {
        self.compacted = self.compacted();
    }

    /// Whether `batch`, which a follower copies to a log that ends at `end`, needs [`Log::gaps_job`] first.
    pub fn must_allow_gap(&self, batch: &BatchHeader, end: i64) -> bool {
        batch.base_offset > end && batch.base_offset >= self.stored_compacted.gaps_before
    }

    /// The same for any batch from a leader that is `compacted` so far.
    pub fn must_note_purge(&self, compacted: Compacted) -> bool {
        compacted.purged_before > self.end_offset().max(self.stored_compacted.purged_before)
    }

    pub fn gaps_job(
        &self,
        compacted: Compacted,
    ) -> impl FnOnce() -> Result<Compacted, LogError> + Send + use<> {
        let (dir, disk) = (self.dir.clone(), self.disk.clone());
        move || compacted.store(&dir, &disk).map(|()| compacted)
    }

    pub fn gaps_allowed(&mut self, compacted: Compacted) {
        (self.stored_compacted, self.compacted) =
            (self.stored_compacted.or(compacted), self.compacted.or(compacted));
    }
}
