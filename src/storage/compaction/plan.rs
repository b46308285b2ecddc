//! Whether a log is due for compaction, and which part of it. It runs on a reactor.

use std::path::Path;
use std::sync::Arc;

use crate::config::TopicSettings;
use crate::storage::aborted::AbortIndex;
use crate::storage::checkpoint::StoredSegment;
use crate::storage::disk::Disk;
use crate::storage::gaps::Compacted;
use crate::storage::partition_log::Log;

/// All that a pass knows of its log.
pub struct Plan {
    pub(super) dir: Arc<Path>,
    /// From the log's first segment on. Never empty.
    pub(super) sources: Vec<StoredSegment>,
    /// The first offset whose key no pass has mapped.
    pub(super) dirty_from: i64,
    pub(super) settings: TopicSettings,
    pub(super) now: i64,
    pub(super) keeps_tombstones: bool,
    /// How far the pass may get.
    pub(super) compacted: Compacted,
    pub(super) disk: Arc<Disk>,
    /// The base offsets, in order, of batches whose header stays when their records go.
    pub(super) remembered: Vec<i64>,
    pub(super) aborted: AbortIndex,
}

impl Plan {
    /// Producer state comes from the `remembered` batches, so a follower that copies the log later needs their headers.
    pub fn with_producer_state(self, remembered: Vec<i64>, aborted: AbortIndex) -> Self {
        Self { remembered, aborted, ..self }
    }
}

impl Log {
    fn dirty_from(&self) -> i64 {
        self.clean_offset.max(self.start_offset())
    }

    /// How many of the oldest segments may be compacted, given that `stable` is the first offset
    /// that may still be taken back.
    fn cleanable(&self, settings: &TopicSettings, stable: i64, now: i64) -> usize {
        let (lag, dirty_from) = (settings.min_compaction_lag_ms, self.dirty_from());
        let sealed = self.segments.range(..self.segments.len() - 1);
        sealed
            .take_while(|segment| {
                let end = segment.summary.end_offset;
                let too_young =
                    lag > 0 && end > dirty_from && segment.summary.newest_time() > now.saturating_sub(lag);
                end <= stable && !too_young
            })
            .count()
    }

    /// If the log is due: the dirty share of its cleanable bytes in millionths, and how many of the oldest
    /// segments the pass takes. With `keeps_tombstones` no delete horizon counts as passed.
    pub fn compaction_need(
        &self,
        settings: &TopicSettings,
        stable: i64,
        keeps_tombstones: bool,
        now: i64,
    ) -> Option<(u32, usize)> {
        if !settings.compact {
            return None;
        }
        let (cleanable, dirty_from) = (self.cleanable(settings, stable, now), self.dirty_from());
        let (mut all, mut dirty, mut overdue, mut with_expired) = (0, 0, false, None);
        for (count, segment) in (1..).zip(self.segments.range(..cleanable)) {
            let summary = &segment.summary;
            all += u128::from(summary.size);
            if summary.end_offset > dirty_from {
                dirty += u128::from(summary.size);
                overdue |= now.saturating_sub(summary.oldest_time()) > settings.max_compaction_lag_ms;
                // The last pass had no room for all its keys.
                overdue |= summary.end_offset <= self.clean_goal;
            } else if summary.delete_horizon <= now && !keeps_tombstones {
                with_expired = Some(count);
            }
        }
        let ratio = (dirty * 1_000_000).div_ceil(all.max(1)) as u32;
        // A pass for tombstones alone leaves the dirty part out. It would set new horizons there, and so
        // bring on another such pass, whatever the ratio.
        let count = if overdue || ratio > settings.min_dirty_millionths { cleanable } else { with_expired? };
        Some((ratio, count))
    }

    /// The next pass, if the log is due.
    pub fn compaction_plan(
        &mut self,
        settings: &TopicSettings,
        stable: i64,
        keeps_tombstones: bool,
        now: i64,
    ) -> Option<Plan> {
        let (_, count) = self.compaction_need(settings, stable, keeps_tombstones, now)?;
        let sources: Vec<_> = self.segments.range(..count).map(StoredSegment::from).collect();
        self.clean_goal = sources.last()?.summary.end_offset;
        let mut summaries = sources.iter().map(|source| source.summary);
        let last_expired = summaries.rfind(|summary| summary.delete_horizon <= now && !keeps_tombstones);
        let purged_before = last_expired.map_or(0, |summary| summary.end_offset);
        let compacted = Compacted { gaps_before: self.clean_goal, purged_before };
        self.compacted = self.compacted.or(compacted);
        Some(Plan {
            dir: self.dir.clone(),
            compacted,
            disk: self.disk.clone(),
            sources,
            dirty_from: self.dirty_from(),
            settings: *settings,
            now,
            keeps_tombstones,
            remembered: Vec::new(),
            aborted: AbortIndex::default(),
        })
    }

    /// Takes in a finished pass: before `offset`, no key occurs twice. Returns whether the pass fell
    /// short of its goal.
    pub fn compacted_to(&mut self, offset: i64) -> bool {
        self.checkpoint_due |= offset > self.clean_offset;
        self.clean_offset = self.clean_offset.max(offset);
        offset < self.clean_goal
    }

    /// Whether the active segment has to roll for `max.compaction.lag.ms` to hold.
    pub fn must_roll_for_compaction(&self, settings: &TopicSettings, now: i64) -> bool {
        let active = self.active();
        settings.compact
            && active.summary.size > 0
            && now.saturating_sub(active.summary.oldest_time()) > settings.max_compaction_lag_ms
    }
}
