//! Opens a partition's log at start.
//!
//! | A segment that is | is |
//! |---|---|
//! | before the checkpoint's first | removed: retention had decided on it |
//! | a draft of compaction or of a repair, or replaced by one | put in or removed, as `swap.rs` says |
//! | in the checkpoint, with its size, time and index lengths | trusted, and not read |
//! | the last in the checkpoint, and was still growing | scanned from the recovery point on |
//! | otherwise changed, or after the recovery point | scanned, and its indexes are rebuilt |
//! | bad where it may not have been synced before a power cut | truncated there, since that leaves holes anywhere |
//! | bad at the end of the log, after the recovery point | truncated there, unless it is a whole batch that no other replica has |
//! | bad, short or missing anywhere else | given a hole, and nothing is truncated |
//! | the oldest, missing, and without another replica | left out: the log starts after it |

use std::collections::{BTreeSet, VecDeque};
use std::path::Path;

use super::checkpoint::{Checkpoint, STILL_GROWING, StoredSegment};
use super::error::{LogError, optional};
use super::gaps::Compacted;
use super::partition_log::{Log, WORTH_A_CHECKPOINT};
use super::scan::Scan;
use super::segment::Segment;
use super::segment_check::{Expected, check_segment};
use super::shutdown_record::{Stop, SyncedRange};
use super::watermark::Watermark;
use super::{files, swap};
use crate::config::TopicSettings;
use crate::protocol::batch::BatchHeader;
use crate::protocol::marker::Marker;
use crate::protocol::wire::Malformed;

/// State that follows from a log's batches, and is stored at its recovery point.
pub trait Replay {
    fn restore(&mut self, snapshot: &[u8]) -> Result<(), Malformed>;
    /// Tells where the log begins, before any batch. Compaction may have left no batch there.
    fn begin(&mut self, _first_offset: i64) {}
    /// Takes in a batch from after the snapshot.
    fn replay(&mut self, batch: &BatchHeader, marker: Option<Marker>);
    /// Never empty.
    fn snapshot(&self) -> Vec<u8>;
    /// Each leader epoch so far with its first offset, if it knows them.
    fn epochs(&self) -> &[(i32, i64)] {
        &[]
    }
}

/// What is known of a log from outside its folder.
#[derive(Clone, Copy, Default)]
pub struct LogHistory {
    pub stop: Stop,
    pub held: Option<SyncedRange>,
    /// The partition has other replicas.
    pub is_replicated: bool,
    pub leader_epoch: Option<i32>,
}

pub struct Recovered {
    pub log: Log,
    pub watermark: Option<Watermark>,
    /// How many bytes of segments had to be read.
    pub scanned: u64,
    /// Its last segment is short or missing, and may have had more than anything tells.
    pub has_lost_its_end: bool,
    pub had_torn_tail: bool,
}

pub fn recover(
    dir: &Path,
    settings: &TopicSettings,
    past: LogHistory,
    state: &mut impl Replay,
) -> Result<Recovered, LogError> {
    let (checkpoint, is_damaged) = match Checkpoint::read_either_copy(dir) {
        Ok(Some((checkpoint, Some(error)))) => {
            tracing::warn!("{error}; using its other copy");
            (Some(checkpoint), true)
        }
        Ok(found) => (found.map(|(checkpoint, _)| checkpoint), false),
        Err(error @ LogError::Damaged { .. }) => {
            tracing::warn!("{error}; reading the whole log instead");
            (None, true)
        }
        Err(error) => return Err(error),
    };
    // With the recovery point lost, only the last segment may have a torn tail.
    let point_is_lost = checkpoint.is_none() && is_damaged;
    let held_start = past.held.map_or(0, |held| held.start_offset);
    let checkpoint = checkpoint.unwrap_or(Checkpoint { start_offset: held_start, ..Checkpoint::default() });
    if !checkpoint.state.is_empty() {
        state
            .restore(&checkpoint.state)
            .map_err(|error| LogError::damaged(&Checkpoint::path(dir), 0, error))?;
    }
    swap::recover(dir, &checkpoint)?;
    let (bases, compacted) = (list_segments(dir, &checkpoint, past)?, Compacted::read(dir)?);
    let recovery_point = checkpoint.segments.last().map_or(0, |last| last.summary.end_offset);
    let mut recovery = Recovery {
        dir,
        settings,
        checkpoint: &checkpoint,
        past,
        epochs: state.epochs().to_vec(),
        watermark: Watermark::read(dir)?,
        gaps_before: compacted.gaps_before,
        replay_from: if checkpoint.state.is_empty() { 0 } else { recovery_point },
        durable_before: match past.stop {
            Stop::Closed | Stop::Killed => i64::MAX,
            Stop::Unknown => (past.held.map_or(0, |held| held.end_offset).max(recovery_point))
                .max(bases.last().copied().filter(|_| point_is_lost).unwrap_or(0)),
        },
        segments: VecDeque::new(),
        scanned: 0,
        has_lost_its_end: bases.is_empty(),
        had_torn_tail: false,
    };
    // Only retention and DeleteRecords may move the start of a log that others copy.
    let is_start_known = past.held.is_some() || !is_damaged;
    if past.is_replicated && is_start_known && checkpoint.segments.is_empty() {
        recovery.segments.extend(
            bases.first().filter(|first| **first > held_start).map(|first| missing(held_start, *first)),
        );
    }
    state.begin(bases.first().copied().unwrap_or(0));
    for (index, &base_offset) in bases.iter().enumerate() {
        recovery.open(base_offset, bases.get(index + 1).copied(), state)?;
    }
    let Recovery { mut segments, scanned, has_lost_its_end, had_torn_tail, replay_from, watermark, .. } =
        recovery;
    if segments.back().is_none_or(|last| !last.holes.is_empty()) {
        let end_offset = segments.back().map_or(0, |last| last.summary.end_offset);
        segments.push_back(Segment::empty(end_offset, files::create(dir, end_offset)?));
    }
    let holes = || segments.iter().flat_map(|segment| segment.holes.iter().map(move |hole| (segment, hole)));
    holes().for_each(|(segment, hole)| tracing::error!("{}", hole.error(dir, segment.base_offset())));
    let is_state_partial = holes().any(|(_, hole)| hole.offsets.end > replay_from);
    let settled = checkpoint.segments.last().map_or(-1, |last| last.summary.base_offset);
    let unchanged = segments.iter().map(StoredSegment::from).eq(checkpoint.segments.iter().copied())
        && checkpoint.state.is_empty() == is_state_partial;
    let never_written = checkpoint.segments.is_empty() && segments[0].summary.end_offset == 0;
    let checkpoint_due = is_damaged || !(unchanged || never_written);
    let mut log = Log::new(dir, segments, state.snapshot().into(), settled, checkpoint_due);
    // Otherwise a second crash would have all of it scanned again.
    if log.checkpoint_due && log.active_size() >= WORTH_A_CHECKPOINT {
        log.mark_end(state.snapshot());
    }
    // Only damage puts the start beyond the end, and new records must not be taken for deleted ones.
    log.deleted_before = checkpoint.start_offset.min(log.end_offset());
    log.checkpoint_due |= log.deleted_before != checkpoint.start_offset;
    (log.stored_start_offset, log.clean_offset) = (log.deleted_before, checkpoint.clean_offset);
    (log.is_state_partial, log.recovery_point) = (is_state_partial, recovery_point.min(log.end_offset()));
    log.gaps_allowed(compacted);
    if compacted.gaps_before == i64::MAX {
        log.end_compacted_here();
    }
    Ok(Recovered { log, watermark, scanned, has_lost_its_end, had_torn_tail })
}

/// A segment of which nothing is known but its offsets.
fn missing(base_offset: i64, end_offset: i64) -> Segment {
    let mut segment = Segment::empty(base_offset, files::now());
    segment.record_hole(end_offset, 0, "the file is missing".to_owned());
    segment
}

/// The base offsets of the segments that the log has, or should have. Removes what an interrupted deletion left.
fn list_segments(dir: &Path, checkpoint: &Checkpoint, past: LogHistory) -> Result<Vec<i64>, LogError> {
    let start = checkpoint.segments.first().map_or(0, |first| first.summary.base_offset);
    let mut bases = BTreeSet::new();
    for name in files::list(dir)? {
        match files::parse_name(&name) {
            Some((base_offset, files::LOG)) if base_offset >= start => drop(bases.insert(base_offset)),
            Some((base_offset, kind))
                if (base_offset < start && files::ALL.contains(&kind)) || kind.ends_with(files::DELETED) =>
            {
                files::remove_file(&dir.join(name))?;
            }
            _ => {}
        }
    }
    // Operators, and retention on a full disk, remove the oldest segments before a checkpoint says so.
    let first = bases.first().copied().unwrap_or(0);
    for summary in checkpoint.segments.iter().map(|stored| stored.summary) {
        if summary.base_offset < first && !past.is_replicated {
            let path = files::path(dir, summary.base_offset, files::LOG);
            tracing::warn!(
                "{} is gone, so the log now starts after offset {}",
                path.display(),
                summary.end_offset - 1
            );
        } else {
            bases.insert(summary.base_offset);
        }
    }
    Ok(bases.into_iter().collect())
}

struct Recovery<'a> {
    dir: &'a Path,
    settings: &'a TopicSettings,
    checkpoint: &'a Checkpoint,
    past: LogHistory,
    /// As of the recovery point.
    epochs: Vec<(i32, i64)>,
    watermark: Option<Watermark>,
    gaps_before: i64,
    /// The first offset that the stored state lacks.
    replay_from: i64,
    /// A fault before this offset cannot come of a power cut.
    durable_before: i64,
    segments: VecDeque<Segment>,
    scanned: u64,
    has_lost_its_end: bool,
    had_torn_tail: bool,
}

impl Recovery<'_> {
    fn open(&mut self, base_offset: i64, next: Option<i64>, state: &mut impl Replay) -> Result<(), LogError> {
        let path = files::path(self.dir, base_offset, files::LOG);
        let (found, stored) = (optional(files::stat(&path))?, self.checkpoint.segment(base_offset));
        let (size, modified) = found.unwrap_or_default();
        let log_end = self.segments.back().map_or(base_offset, |previous| previous.summary.end_offset);
        if base_offset != log_end {
            if stored.is_some() || (size > 0 && base_offset < self.durable_before) {
                let why = format!("the segment before it ends at offset {log_end}");
                return Err(LogError::damaged(&path, 0, why));
            }
            tracing::warn!("removed {}, of {size} bytes: the log ends at offset {log_end}", path.display());
            // It must not come back behind the records that are written in its place.
            return files::remove(self.dir, base_offset).and_then(|()| files::sync(self.dir));
        }
        // No power cut takes a file that a checkpoint names, so the segments after it are no torn tail.
        if let (None, Some(_), Some(next)) = (found, stored, next) {
            self.durable_before = self.durable_before.max(next);
        }
        if let Some(segment) = self.unchanged(stored, found, next.is_none())? {
            return self.push(segment, next, None);
        }
        if self.past.stop == Stop::Unknown {
            files::evict_clean_pages(&path);
        }
        let start =
            self.trusted_start(stored, size)?.unwrap_or_else(|| Segment::empty(base_offset, modified));
        let unknown = size - start.summary.size;
        let expected = Expected {
            stored: stored.map(|stored| stored.summary),
            reads_on: true,
            durable_before: self.durable_before,
            epochs: &self.epochs,
            last_epoch: self.past.leader_epoch.unwrap_or(i32::MAX),
            // A power cut may have left an older one, from before a truncation.
            watermark: self.watermark.filter(|_| self.past.stop != Stop::Unknown),
            // Another replica would have the batch, and also tell where it ends.
            keeps_last_batch: !self.past.is_replicated && self.past.stop != Stop::Unknown,
            gaps_before: self.gaps_before,
            index_interval: self.settings.index_interval_bytes,
        };
        let replay = |batch: &BatchHeader, marker| {
            if batch.base_offset >= self.replay_from {
                state.replay(batch, marker);
            }
        };
        let Scan { mut segment, fault } = check_segment(self.dir, start, expected, replay)?;
        self.scanned += unknown;
        let is_short = found.is_none() || stored.is_some_and(|stored| size < stored.summary.size);
        self.has_lost_its_end |= is_short && next.is_none() && self.past.stop != Stop::Closed;
        if found.is_none() && segment.holes.is_empty() {
            segment.summary.modified = files::create(self.dir, base_offset)?;
        }
        if unknown > 0 {
            tracing::info!("checked {} and rebuilt its indexes", path.display());
        }
        segment.write_rebuilt_indexes(self.dir)?;
        self.push(segment, next, fault.map(|reason| (size, reason)))
    }

    /// Takes in a segment, with the size of its file and what is wrong there if it has a bad end. The next file
    /// begins at the offset `next`.
    fn push(
        &mut self,
        mut segment: Segment,
        next: Option<i64>,
        bad_end: Option<(u64, String)>,
    ) -> Result<(), LogError> {
        let (path, summary) = (files::path(self.dir, segment.base_offset(), files::LOG), segment.summary);
        let is_reachable =
            |next: &i64| *next > summary.end_offset && *next - summary.end_offset <= i32::MAX.into();
        let gap_to = next.filter(|next| is_reachable(next) && summary.end_offset < self.durable_before);
        match (bad_end, gap_to) {
            (Some((size, reason)), Some(next)) => segment.record_hole(next, size, reason),
            (Some((size, reason)), None) => {
                let good = summary.size;
                tracing::warn!(
                    "truncated a torn tail of {} bytes from {} at position {good}: {reason}",
                    size - good,
                    path.display()
                );
                segment.summary.modified = files::trim(&path, good)?;
                self.had_torn_tail = true;
            }
            (None, Some(next)) if summary.end_offset == summary.base_offset => {
                segment.record_hole(next, 0, "the file is empty".to_owned())
            }
            (None, Some(next)) => {
                self.segments.push_back(std::mem::replace(&mut segment, missing(summary.end_offset, next)))
            }
            (None, None) => {}
        }
        self.segments.push_back(segment);
        Ok(())
    }

    /// The segment as the checkpoint has it, if its files still agree with that.
    fn unchanged(
        &self,
        stored: Option<&StoredSegment>,
        found: Option<(u64, i64)>,
        is_last: bool,
    ) -> Result<Option<Segment>, LogError> {
        let is_same = |stored: &&StoredSegment| found == Some((stored.summary.size, stored.summary.modified));
        let Some(stored) = stored.filter(is_same).filter(|_| !self.checkpoint.state.is_empty()) else {
            return Ok(None);
        };
        let mut segment = Segment::unverified(stored.summary, stored.extents);
        // The segment that may be appended to needs its indexes now. Others wait for a reader.
        let may_be_active = is_last || self.checkpoint.segments.last() == Some(stored);
        let is_whole =
            if may_be_active { segment.verify_indexes(self.dir)? } else { self.has_index_lengths(stored)? };
        Ok(is_whole.then_some(segment))
    }

    /// A segment that was still growing, up to the recovery point, if its indexes are right that far. What
    /// they have beyond it is truncated.
    fn trusted_start(&self, stored: Option<&StoredSegment>, size: u64) -> Result<Option<Segment>, LogError> {
        let is_growing =
            |stored: &&StoredSegment| stored.summary.modified == STILL_GROWING && stored.summary.size <= size;
        let Some(stored) = stored.filter(is_growing).filter(|_| !self.checkpoint.state.is_empty()) else {
            return Ok(None);
        };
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
