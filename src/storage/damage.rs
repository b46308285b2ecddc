//! A log's holes: finding them while it serves, and the drafts that fill them.
//!
//! A segment with holes takes no more appends, and is not compacted. Its file stays as it is until a draft
//! with all of its offsets is synced, which `swap.rs` then puts in.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::checkpoint::StoredSegment;
use super::compaction::draft::{Draft, DraftFiles};
use super::compaction::reader::SegmentReader;
use super::disk::Disk;
use super::error::{Context, LogError};
use super::files;
use super::gaps::Compacted;
use super::partition_log::Log;
use super::recovery::Replay;
use super::segment::{Hole, MAX_INDEX_INTERVAL, Segment, Summary};
use super::segment_check::check_whole;
use super::swap::Replacement;
use crate::config::TopicSettings;
use crate::io::fs::{self, File, FileExt};
use crate::protocol::batch::{BatchHeader, HEADER_LEN};

/// What a check of one segment has found.
pub struct Checked {
    summary: Summary,
    edits: u64,
    holes: Result<Vec<Hole>, LogError>,
}

const FIND_FOLDER: &str = "find the folder";

impl Checked {
    /// The error, if the log's whole folder is gone.
    pub fn missing_folder(&self) -> Option<&LogError> {
        let error = self.holes.as_ref().err()?;
        (matches!(error, LogError::Io { action: FIND_FOLDER, .. }) && error.is_not_found()).then_some(error)
    }

    pub fn bytes(&self) -> u64 {
        self.summary.size
    }

    /// Where the check of the next segment starts.
    pub fn end_offset(&self) -> i64 {
        self.summary.end_offset
    }
}

/// The closed segments of a log, as a repair needs them.
pub struct RepairPlan {
    dir: Arc<Path>,
    settings: TopicSettings,
    disk: Arc<Disk>,
    pub segments: Vec<SegmentToRepair>,
    pub start_offset: i64,
    pub end_offset: i64,
    pub compacted: Compacted,
}

pub struct SegmentToRepair {
    stored: StoredSegment,
    pub holes: Vec<Hole>,
}

impl SegmentToRepair {
    pub fn offsets(&self) -> Range<i64> {
        self.stored.summary.base_offset..self.stored.summary.end_offset
    }
}

/// A segment that is being put together from batches of its own file and of other replicas.
pub struct RepairDraft<'a> {
    plan: &'a RepairPlan,
    original: Summary,
    draft: Draft,
    epoch: i32,
}

impl Hole {
    pub(super) fn error(&self, dir: &Path, base_offset: i64) -> LogError {
        let Range { start, end } = self.offsets;
        let reason = format!("{}; the offsets {start} to {} cannot be read", self.reason, end - 1);
        LogError::damaged(&files::path(dir, base_offset, files::LOG), self.bytes.start, reason)
    }
}

impl Log {
    #[inline]
    pub fn has_holes(&self) -> bool {
        self.has_holes
    }

    /// Call it when segments have gone or been replaced.
    pub(super) fn recount_holes(&mut self) {
        self.has_holes = self.has_holes && self.segments.iter().any(|segment| !segment.holes.is_empty());
    }

    pub fn active_has_holes(&self) -> bool {
        !self.active().holes.is_empty()
    }

    /// In order.
    pub fn damaged_offsets(&self) -> Vec<Range<i64>> {
        let segments = self.segments.iter().filter(|_| self.has_holes);
        segments.flat_map(|segment| &segment.holes).map(|hole| hole.offsets.clone()).collect()
    }

    /// Whether the caller's state lacks batches that were in holes, or is of other batches than a repair has brought.
    pub fn is_state_partial(&self) -> bool {
        self.is_state_partial
    }

    /// Reads the first segment with records from `offset` on, as far as it is written. `epochs` has each leader
    /// epoch with its first offset. `pace` is told the size of each batch.
    pub fn check_job<P: FnMut(usize) + Send>(
        &self,
        offset: i64,
        epochs: &[(i32, i64)],
        mut pace: P,
    ) -> Option<impl FnOnce() -> Checked + Send + use<P>> {
        let first = self.segments.partition_point(|segment| segment.summary.end_offset <= offset);
        let summary = self.segments.get(first)?.summary;
        if summary.end_offset <= summary.base_offset {
            return None;
        }
        let epochs = if self.is_state_partial { Vec::new() } else { epochs.to_vec() };
        let (dir, edits) = (self.dir.clone(), self.edits);
        Some(move || {
            let check =
                |_| check_whole(&dir, summary, &epochs, MAX_INDEX_INTERVAL, |batch, _| pace(batch.size));
            let segment = fs::metadata(&dir).doing(FIND_FOLDER, &dir).and_then(check);
            Checked { summary, edits, holes: segment.map(|segment| segment.holes) }
        })
    }

    /// Takes in the result while no truncation is running. Returns an error for each hole that is new.
    pub fn checked(&mut self, Checked { summary, edits, holes }: Checked) -> Vec<LogError> {
        let (dir, base_offset) = (self.dir.clone(), summary.base_offset);
        let is_current = edits == self.edits && !self.is_swapping(base_offset);
        let Some(segment) = self.segment_mut(base_offset).filter(|_| is_current) else { return Vec::new() };
        let mut holes = match holes {
            Ok(holes) => holes,
            // Of the errors of a read, only `EIO` is damage.
            Err(ref error @ LogError::Io { ref source, .. }) if source.raw_os_error() == Some(libc::EIO) => {
                vec![Hole {
                    offsets: base_offset..summary.end_offset,
                    bytes: 0..summary.size,
                    reason: error.to_string(),
                }]
            }
            Err(error) => return vec![error],
        };
        // A hole that was found with more knowledge stays.
        let is_new = |hole: &Hole| segment.holes.iter().all(|old| old.offsets != hole.offsets);
        let news: Vec<_> =
            holes.iter().filter(|hole| is_new(hole)).map(|hole| hole.error(&dir, base_offset)).collect();
        if !news.is_empty() {
            let overlaps =
                |a: &Hole, b: &Hole| a.offsets.start < b.offsets.end && b.offsets.start < a.offsets.end;
            segment.holes.retain(|old| !holes.iter().any(|hole| overlaps(old, hole)));
            segment.holes.append(&mut holes);
            segment.holes.sort_by_key(|hole| hole.offsets.start);
            self.has_holes = true;
        }
        news
    }

    /// The base offset of the segment whose file the error names.
    pub fn segment_named_by(&self, error: &LogError) -> Option<i64> {
        let (LogError::Damaged { path, .. } | LogError::Io { path, .. }) = error else { return None };
        files::parse_path(path).filter(|_| !error.is_shortage()).map(|(base_offset, _)| base_offset)
    }

    pub fn repair_plan(&self, settings: &TopicSettings) -> RepairPlan {
        let closed = self.segments.range(..self.segments.len() - 1);
        let describe = |segment: &Segment| SegmentToRepair {
            stored: StoredSegment { summary: segment.summary, extents: segment.extents() },
            holes: segment.holes.clone(),
        };
        RepairPlan {
            dir: self.dir.clone(),
            settings: *settings,
            disk: self.disk.clone(),
            segments: closed.map(describe).collect(),
            start_offset: self.start_offset(),
            end_offset: self.end_offset(),
            compacted: self.compacted(),
        }
    }

    /// Call it before the swap of a segment whose records differ from those that it had.
    pub fn forget_state(&mut self) {
        (self.is_state_partial, self.clean_offset, self.clean_goal) = (true, 0, 0);
    }

    /// `state` is the caller's snapshot after a replay of the whole log.
    pub fn state_is_whole(&mut self, state: Vec<u8>) {
        self.is_state_partial = false;
        self.mark_end(state);
    }

    /// Shows `state` every batch before an offset. Damage that was not known is an error.
    pub fn replay_job<R: Replay>(&self) -> impl Fn(i64, &mut R) -> Result<(), LogError> + Send + use<R> {
        let segments: Vec<_> =
            self.segments.iter().map(|segment| (segment.summary, segment.holes.len())).collect();
        let dir = self.dir.clone();
        move |end, state| {
            state.begin(segments[0].0.base_offset);
            for (summary, known_holes) in
                segments.iter().copied().take_while(|(summary, _)| summary.base_offset < end)
            {
                let replay = |batch: &BatchHeader, marker| {
                    if batch.next_offset() <= end {
                        state.replay(batch, marker)
                    }
                };
                let found = check_whole(&dir, summary, &[], MAX_INDEX_INTERVAL, replay)?.holes;
                if let Some(hole) = found.get(known_holes) {
                    return Err(hole.error(&dir, summary.base_offset));
                }
            }
            Ok(())
        }
    }
}

impl RepairPlan {
    /// What the file has where a hole of just `offsets` starts, if that looks like a header with those offsets.
    pub fn damaged_header(&self, segment: &SegmentToRepair, offsets: &Range<i64>) -> Option<BatchHeader> {
        let hole = segment.holes.iter().find(|hole| hole.offsets == *offsets)?;
        let mut bytes = [0; HEADER_LEN];
        let file = File::open(files::path(&self.dir, segment.offsets().start, files::LOG)).ok()?;
        file.read_exact_at(&mut bytes, hole.bytes.start).ok()?;
        BatchHeader::parse(&bytes)
            .ok()
            .filter(|header| i64::from(header.last_offset_delta) + 1 == offsets.end - offsets.start)
    }

    pub fn begin(&self, segment: &SegmentToRepair) -> Result<RepairDraft<'_>, LogError> {
        let draft = Draft::create(&self.dir, segment.stored, &self.settings)?;
        Ok(RepairDraft { plan: self, original: segment.stored.summary, draft, epoch: 0 })
    }
}

impl RepairDraft<'_> {
    pub fn end_offset(&self) -> i64 {
        self.draft.summary().end_offset
    }

    /// That of the last batch.
    pub fn epoch(&self) -> i32 {
        self.epoch
    }

    /// Appends the batches that the segment's own file has between two holes. Without a second, up to its end.
    pub fn copy_own(&mut self, after: Option<&Hole>, before: Option<&Hole>) -> Result<(), LogError> {
        let start = after.map_or(0, |hole| hole.bytes.end);
        let end = before.map_or(self.original.size, |hole| hole.bytes.start);
        if start >= end {
            return Ok(());
        }
        let mut reader = SegmentReader::open(&self.plan.dir, Summary { size: end, ..self.original }, start)?;
        let mut bytes = Vec::new();
        while let Some(header) = reader.next_at_any_offset(&mut bytes)? {
            if !self.fits(&header) {
                return Err(reader.damaged("the batch has changed since it was checked"));
            }
            self.append(&header, &bytes[HEADER_LEN..])?;
        }
        Ok(())
    }

    /// Whether the batch may come next.
    pub fn fits(&self, batch: &BatchHeader) -> bool {
        (self.end_offset()..self.original.end_offset).contains(&batch.base_offset)
            && (0..self.original.end_offset - batch.base_offset).contains(&batch.last_offset_delta.into())
            && (batch.leader_epoch >= self.epoch || self.draft.summary().size == 0)
    }

    pub fn append(&mut self, header: &BatchHeader, body: &[u8]) -> Result<(), LogError> {
        self.epoch = header.leader_epoch;
        self.draft.append(header, body)
    }

    /// Whether it has the same batches that the segment had.
    pub fn is_identical(&self) -> bool {
        let summary = self.draft.summary();
        (summary.size, summary.offset_sum) == (self.original.size, self.original.offset_sum)
    }

    /// Call it once the draft ends where the segment does. `source` is how far its sources are compacted.
    pub fn finish(self, source: Compacted) -> Result<(Replacement, DraftFiles, Compacted), LogError> {
        let summary = *self.draft.summary();
        assert_eq!(summary.end_offset, self.original.end_offset, "a segment keeps its offsets");
        let gaps_before = if summary.has_gaps { summary.end_offset } else { 0 };
        let compacted = source.within(self.plan.end_offset).or(Compacted { gaps_before, purged_before: 0 });
        compacted.store(&self.plan.dir, &self.plan.disk)?;
        self.draft.finish().map(|(replacement, files)| (replacement, files, compacted))
    }
}
