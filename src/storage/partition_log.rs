//! A partition's segments, in memory: where appends go, and what retention drops.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use super::checkpoint::{STILL_GROWING, StoredSegment};
use super::disk::Disk;
use super::files;
use super::gaps::Compacted;
use super::segment::Segment;
use super::swap::Replacement;
use super::sync_order::SyncOrder;
use crate::config::TopicSettings;
use crate::io::DataFile;
use crate::protocol::batch::BatchHeader;

/// How many of the last writes a log can find without reading.
const RECENT_WRITES: usize = 64;

/// Fewer bytes than this cost less to scan after a crash than to put behind a recovery point.
pub const WORTH_A_CHECKPOINT: u64 = 1 << 20;

/// The first batch of a write to the active segment.
#[derive(Clone, Copy)]
pub(super) struct RecentWrite {
    pub base_offset: i64,
    pub position: u32,
    pub size: u32,
}

pub struct Log {
    pub(super) dir: Arc<Path>,
    pub disk: Arc<Disk>,
    /// Never empty. The last is the active segment.
    pub(super) segments: VecDeque<Segment>,
    /// The next recovery point: the active segment as it was when `mark_state` was taken.
    pub(super) mark: StoredSegment,
    pub(super) mark_state: Arc<[u8]>,
    /// Segments before this base offset are synced, and so is the name of the one at it.
    pub(super) settled: i64,
    pub(super) sync_order: Arc<SyncOrder>,
    /// The stored checkpoint is out of date.
    pub(super) checkpoint_due: bool,
    /// Base offsets of dropped segments. Their files go once a checkpoint without them is stored.
    pub(super) dropped: Vec<i64>,
    /// Records before this offset are deleted, though their segment may still be there.
    pub(super) deleted_before: i64,
    pub(super) stored_start_offset: i64,
    /// Before this offset, compaction has left no key twice.
    pub(super) clean_offset: i64,
    /// Where the last pass of compaction was meant to end.
    pub(super) clean_goal: i64,
    /// From [`Log::begin_swap`] until its checkpoint job has ended.
    pub(super) swap: Option<Box<Replacement>>,
    /// In order. Followers fetch from these, and the high watermark stops at them.
    pub(super) recent: VecDeque<RecentWrite>,
    pub(super) compacted: Compacted,
    /// What its file is known to say of that.
    pub(super) stored_compacted: Compacted,
    pub(super) has_holes: bool,
    pub(super) is_state_partial: bool,
    /// How many truncations and swaps there have been, each of which outdates what was read of the files before.
    pub(super) edits: u64,
    /// The records before this offset are synced, as far as checkpoints tell.
    pub(super) recovery_point: i64,
}

impl Log {
    pub(super) fn new(
        dir: &Path,
        segments: VecDeque<Segment>,
        state: Arc<[u8]>,
        settled: i64,
        checkpoint_due: bool,
    ) -> Self {
        let mark = segments.back().expect("a log has a segment").into();
        let has_holes = segments.iter().any(|segment| !segment.holes.is_empty());
        Self {
            dir: dir.into(),
            disk: Arc::default(),
            segments,
            mark,
            mark_state: state,
            settled,
            sync_order: Arc::default(),
            checkpoint_due,
            dropped: Vec::new(),
            deleted_before: 0,
            stored_start_offset: 0,
            clean_offset: 0,
            clean_goal: 0,
            swap: None,
            recent: VecDeque::new(),
            compacted: Compacted::default(),
            stored_compacted: Compacted::default(),
            has_holes,
            is_state_partial: false,
            edits: 0,
            recovery_point: 0,
        }
    }

    pub(super) fn active(&self) -> &Segment {
        self.segments.back().expect("a log has a segment")
    }

    pub(super) fn active_mut(&mut self) -> &mut Segment {
        self.segments.back_mut().expect("a log has a segment")
    }

    fn index_of(&self, base_offset: i64) -> Option<usize> {
        self.segments.binary_search_by_key(&base_offset, Segment::base_offset).ok()
    }

    pub(super) fn segment_mut(&mut self, base_offset: i64) -> Option<&mut Segment> {
        let index = self.index_of(base_offset)?;
        self.segments.get_mut(index)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn start_offset(&self) -> i64 {
        self.segments[0].base_offset().max(self.deleted_before)
    }

    /// Compaction has been through all before this.
    pub fn clean_offset(&self) -> i64 {
        self.clean_offset
    }

    /// The start of the oldest segment, which may lie before the start of the log.
    pub fn first_offset(&self) -> i64 {
        self.segments[0].base_offset()
    }

    /// The log starts no earlier than this after a crash.
    pub fn stored_start_offset(&self) -> i64 {
        self.stored_start_offset
    }

    pub fn end_offset(&self) -> i64 {
        self.active().summary.end_offset
    }

    pub fn active_base_offset(&self) -> i64 {
        self.active().base_offset()
    }

    /// The bytes of records in all segments.
    pub fn size(&self) -> u64 {
        self.segments.iter().map(|segment| segment.summary.size).sum()
    }

    pub fn segment_count(&self) -> usize {
        self.segments.len()
    }

    pub fn active_size(&self) -> u64 {
        self.active().summary.size
    }

    /// The active segment's file, if it is open, and the position of the next write.
    pub fn append_target(&self) -> Option<(&Arc<DataFile>, u64)> {
        let active = self.active();
        active.files.as_ref().map(|files| (&files.log, active.summary.size))
    }

    /// Whether the log has to roll before `batch`, which would follow `staged` unwritten bytes.
    pub fn must_roll_before(
        &self,
        batch: &BatchHeader,
        staged: usize,
        settings: &TopicSettings,
        now: i64,
    ) -> bool {
        self.active().is_full_for(batch, staged as u64, settings, now)
    }

    /// Takes in a batch whose write has completed.
    pub fn record_append(&mut self, batch: &BatchHeader, settings: &TopicSettings) {
        let end = self.end_offset();
        assert!(
            batch.base_offset >= end && !self.must_allow_gap(batch, end),
            "{} is out of order",
            self.dir.display()
        );
        self.active_mut().record(batch, settings.index_interval_bytes);
    }

    /// Remembers where `batch` lies. Call it just before [`Log::record_append`].
    pub fn note_recent_write(&mut self, batch: &BatchHeader) {
        if self.recent.len() == RECENT_WRITES {
            self.recent.pop_front();
        }
        let (position, size) = (self.active_size() as u32, batch.size as u32);
        if batch.record_count > 0 {
            self.recent.push_back(RecentWrite { base_offset: batch.base_offset, position, size });
        }
    }

    /// How much of the active segment a start would scan after a crash, once it has been written to.
    #[inline]
    pub fn bytes_to_scan(&self) -> u64 {
        let mark = &self.mark.summary;
        self.active_size().saturating_sub(if mark.modified == STILL_GROWING { mark.size } else { 0 })
    }

    /// Makes the end of the log the next recovery point. `state` is the caller's snapshot there.
    pub fn mark_end(&mut self, state: Vec<u8>) {
        self.active_mut().index_max_timestamp();
        (self.mark, self.mark_state, self.checkpoint_due) = (self.active().into(), state.into(), true);
        self.mark.summary.modified = STILL_GROWING;
    }

    /// Whether syncing the active segment's file makes the whole log durable.
    pub fn only_active_is_unsynced(&self) -> bool {
        self.settled == self.active_base_offset()
    }

    /// Every sync of a segment goes through it.
    pub fn sync_order(&self) -> &Arc<SyncOrder> {
        &self.sync_order
    }

    /// The records before this offset are synced, as far as checkpoints tell.
    pub fn recovery_point(&self) -> i64 {
        self.recovery_point
    }

    /// How many descriptors a segment holds.
    pub fn descriptors(&self, base_offset: i64) -> usize {
        let files = self.index_of(base_offset).and_then(|index| self.segments[index].files.as_ref());
        files.map_or(0, |files| 1 + usize::from(files.offsets.is_some()))
    }

    /// Lets go of a segment's descriptors. Ranges that are being sent keep theirs.
    pub fn close_segment(&mut self, base_offset: i64) {
        if let Some(segment) = self.segment_mut(base_offset) {
            segment.files = None;
        }
    }

    /// Whether `path` is a file of a segment that is no longer in the log.
    pub fn has_dropped(&self, path: &Path) -> bool {
        files::parse_path(path).is_some_and(|(base_offset, _)| base_offset < self.segments[0].base_offset())
    }

    /// Moves the start of the log up to `offset`, which must not be beyond its end.
    pub fn delete_before(&mut self, offset: i64) {
        self.deleted_before = self.deleted_before.max(offset);
        self.checkpoint_due |= self.start_offset() > self.stored_start_offset;
        while self.segments[0].summary.end_offset <= self.deleted_before && self.drop_oldest() {}
    }

    /// Drops the oldest segments that retention no longer keeps. Returns whether the active one is
    /// among them, and so has to roll before it can go. Nothing from `stable` on goes.
    pub fn apply_retention(&mut self, settings: &TopicSettings, stable: i64, now: i64) -> bool {
        let mut size = self.size();
        loop {
            let oldest = self.segments[0].summary;
            size -= oldest.size;
            let too_large = u64::try_from(settings.retention_bytes).is_ok_and(|limit| size >= limit);
            let too_old = settings.retention_ms >= 0
                && now.saturating_sub(oldest.newest_time()) > settings.retention_ms;
            let goes = (settings.delete && (too_large || too_old) && oldest.end_offset <= stable)
                || oldest.end_offset <= self.deleted_before;
            if !(goes && self.drop_oldest()) {
                return goes && self.segments.len() == 1 && oldest.size > 0;
            }
        }
    }

    /// Returns false if that segment is the active one, or is being replaced.
    fn drop_oldest(&mut self) -> bool {
        let base_offset = self.segments[0].base_offset();
        if self.segments.len() == 1 || self.is_swapping(base_offset) {
            return false;
        }
        self.dropped.push(base_offset);
        if let Some(files) = self.segments.pop_front().and_then(|segment| segment.files) {
            files.log.mark_obsolete();
        }
        self.recount_holes();
        self.checkpoint_due = true;
        true
    }
}
