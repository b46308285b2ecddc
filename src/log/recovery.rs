//! Opens a partition's log at start.
//!
//! | A segment that is | is |
//! |---|---|
//! | before the checkpoint's first | removed: retention had decided on it |
//! | a draft of compaction, or replaced by one | put in or removed, as `swap.rs` says |
//! | in the checkpoint, with its size, time and index lengths | trusted, and not read |
//! | the last in the checkpoint, and was still growing | scanned from the recovery point on |
//! | otherwise changed, or after the recovery point | scanned, and its indexes are rebuilt |
//! | bad after the recovery point | cut there, since a power cut leaves holes anywhere in that part |
//! | bad, short or missing before the recovery point | reported, and nothing is cut |

use std::collections::VecDeque;
use std::path::Path;

use super::checkpoint::{Checkpoint, STILL_GROWING, StoredSegment};
use super::error::{LogError, optional};
use super::files;
use super::partition_log::{Log, WORTH_A_CHECKPOINT};
use super::scan::{Scan, scan_on};
use super::segment::Segment;
use super::swap;
use crate::config::TopicSettings;
use crate::protocol::batch::BatchHeader;
use crate::protocol::marker::Marker;
use crate::protocol::wire::Malformed;

/// State that follows from a log's batches, and is stored at its recovery point.
pub trait Replay {
    fn restore(&mut self, snapshot: &[u8]) -> Result<(), Malformed>;
    /// Takes in a batch from after the snapshot.
    fn replay(&mut self, batch: &BatchHeader, marker: Option<Marker>);
    fn snapshot(&self) -> Vec<u8>;
}

/// Returns the log, and how many bytes of segments had to be read.
pub fn recover(
    dir: &Path,
    settings: &TopicSettings,
    state: &mut impl Replay,
) -> Result<(Log, u64), LogError> {
    let (checkpoint, point_is_known) = match Checkpoint::read(dir) {
        Ok(checkpoint) => (checkpoint.unwrap_or_default(), true),
        Err(error @ LogError::Damaged { .. }) => {
            tracing::warn!("{error}; reading the whole log instead");
            (Checkpoint::default(), false)
        }
        Err(error) => return Err(error),
    };
    if !checkpoint.state.is_empty() {
        state
            .restore(&checkpoint.state)
            .map_err(|error| LogError::damaged(&Checkpoint::path(dir), 0, error))?;
    }
    swap::recover(dir, &checkpoint)?;
    let bases = list_segments(dir, &checkpoint)?;
    let mut recovery =
        Recovery { dir, settings, checkpoint: &checkpoint, segments: VecDeque::new(), scanned: 0 };
    for &base_offset in &bases {
        let is_last = bases.last() == Some(&base_offset);
        // With the recovery point lost, only the last segment may have a torn tail.
        recovery.open(base_offset, is_last, point_is_known || is_last, state)?;
    }
    let Recovery { mut segments, scanned, .. } = recovery;
    if segments.is_empty() {
        segments.push_back(Segment::empty(0, files::create(dir, 0)?));
    }
    let settled = checkpoint.segments.last().map_or(-1, |last| last.summary.base_offset);
    let unchanged = segments.iter().map(StoredSegment::from).eq(checkpoint.segments.iter().copied());
    let never_written =
        point_is_known && checkpoint.segments.is_empty() && segments[0].summary.end_offset == 0;
    let mut log = Log::new(dir, segments, state.snapshot().into(), settled, !(unchanged || never_written));
    // A second crash may be near.
    if log.checkpoint_due && log.active_size() >= WORTH_A_CHECKPOINT {
        log.mark_end(state.snapshot());
    }
    // Only damage puts the start beyond the end, and new records must not be taken for deleted ones.
    log.deleted_before = checkpoint.start_offset.min(log.end_offset());
    log.checkpoint_due |= log.deleted_before != checkpoint.start_offset;
    (log.stored_start_offset, log.clean_offset) = (log.deleted_before, checkpoint.clean_offset);
    Ok((log, scanned))
}

/// The base offsets of the log's segments. Removes what an interrupted deletion left.
fn list_segments(dir: &Path, checkpoint: &Checkpoint) -> Result<Vec<i64>, LogError> {
    let start = checkpoint.segments.first().map_or(0, |first| first.summary.base_offset);
    let mut bases = Vec::new();
    for name in files::list(dir)? {
        match files::parse_name(&name) {
            Some((base_offset, files::LOG)) if base_offset >= start => bases.push(base_offset),
            Some((base_offset, kind))
                if (base_offset < start && files::ALL.contains(&kind)) || kind.ends_with(files::DELETED) =>
            {
                files::remove_file(&dir.join(name))?;
            }
            _ => {}
        }
    }
    let stored = checkpoint.segments.iter().map(|stored| stored.summary);
    for summary in stored.filter(|summary| bases.binary_search(&summary.base_offset).is_err()) {
        let path = files::path(dir, summary.base_offset, files::LOG);
        // Operators, and retention on a full disk, remove the oldest segments behind the checkpoint's back.
        if bases.first().is_none_or(|first| *first < summary.base_offset) {
            return Err(LogError::damaged(&path, 0, "the file is missing"));
        }
        tracing::warn!(
            "{} is gone, so the log now starts after offset {}",
            path.display(),
            summary.end_offset - 1
        );
    }
    Ok(bases)
}

struct Recovery<'a> {
    dir: &'a Path,
    settings: &'a TopicSettings,
    checkpoint: &'a Checkpoint,
    segments: VecDeque<Segment>,
    scanned: u64,
}

impl Recovery<'_> {
    fn recovery_point(&self) -> i64 {
        self.checkpoint.segments.last().map_or(0, |last| last.summary.end_offset)
    }

    fn open(
        &mut self,
        base_offset: i64,
        is_last: bool,
        may_cut: bool,
        state: &mut impl Replay,
    ) -> Result<(), LogError> {
        let path = files::path(self.dir, base_offset, files::LOG);
        let (size, modified) = files::stat(&path)?;
        let stored = self.checkpoint.segment(base_offset);
        let log_end = self.segments.back().map_or(base_offset, |previous| previous.summary.end_offset);
        if base_offset != log_end {
            if size > 0 && (base_offset < self.recovery_point() || !may_cut) || stored.is_some() {
                return Err(LogError::damaged(
                    &path,
                    0,
                    format!("the segment before it ends at offset {log_end}"),
                ));
            }
            tracing::warn!(
                "cut all {size} bytes of {} at position 0: the log ends at offset {log_end}",
                path.display()
            );
            return files::remove(self.dir, base_offset);
        }
        let unchanged =
            stored.filter(|stored| (stored.summary.size, stored.summary.modified) == (size, modified));
        if let Some(stored) = unchanged {
            let mut segment = Segment::unverified(stored.summary, stored.extents);
            // The segment that may be appended to needs its indexes now. Others wait for a reader.
            let may_be_active = is_last || self.checkpoint.segments.last() == Some(stored);
            if if may_be_active { segment.verify_indexes(self.dir)? } else { self.has_index_lengths(stored)? }
            {
                self.segments.push_back(segment);
                return Ok(());
            }
        }

        let recovery_point = self.recovery_point();
        let replay = |batch: &BatchHeader, marker| {
            if batch.base_offset >= recovery_point {
                state.replay(batch, marker);
            }
        };
        let start =
            self.trusted_start(stored, size)?.unwrap_or_else(|| Segment::empty(base_offset, modified));
        let unknown = size - start.summary.size;
        let Scan { mut segment, fault } =
            scan_on(self.dir, start, i64::MAX, self.settings.index_interval_bytes, replay)?;
        self.scanned += unknown;
        let good = segment.summary.size;
        if good < stored.map_or(0, |stored| stored.summary.size) || (fault.is_some() && !may_cut) {
            return Err(LogError::damaged(&path, good, fault.as_deref().unwrap_or("the file ends too soon")));
        }
        if stored.is_some_and(|stored| stored.summary.has_other_offsets_than(&segment.summary)) {
            return Err(LogError::damaged(&path, 0, "the offset of a batch has changed"));
        }
        if let Some(fault) = fault {
            tracing::warn!(
                "cut a torn tail of {} bytes from {} at position {good}: {fault}",
                size - good,
                path.display()
            );
            segment.summary.modified = files::trim(&path, good)?;
        }
        segment.write_rebuilt_indexes(self.dir)?;
        if unknown > 0 {
            tracing::info!("checked {} and rebuilt its indexes", path.display());
        }
        self.segments.push_back(segment);
        Ok(())
    }

    /// A segment that was still growing, up to the recovery point, if its indexes are right that far. What
    /// they have beyond it is cut off.
    fn trusted_start(&self, stored: Option<&StoredSegment>, size: u64) -> Result<Option<Segment>, LogError> {
        let is_growing =
            |stored: &&StoredSegment| stored.summary.modified == STILL_GROWING && stored.summary.size <= size;
        let Some(stored) = stored.filter(is_growing) else { return Ok(None) };
        for (extent, kind) in stored.extents.iter().zip([files::OFFSET_INDEX, files::TIME_INDEX]) {
            let path = files::path(self.dir, stored.summary.base_offset, kind);
            if optional(files::stat(&path))?.is_some_and(|(len, _)| len > extent.len) {
                files::trim(&path, extent.len)?;
            }
        }
        let mut segment = Segment::unverified(stored.summary, stored.extents);
        Ok(segment.verify_indexes(self.dir)?.then_some(segment))
    }

    fn has_index_lengths(&self, stored: &StoredSegment) -> Result<bool, LogError> {
        let path = |kind| files::path(self.dir, stored.summary.base_offset, kind);
        let [offsets, times] = stored.extents;
        Ok(offsets.has_len_of(&path(files::OFFSET_INDEX))? && times.has_len_of(&path(files::TIME_INDEX))?)
    }
}
