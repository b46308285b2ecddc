//! A replica's log and what follows from it, which all its parts may read.
//!
//! No part gets a `&mut State`. One that changes a piece of it is handed that piece by the replica. A change that
//! has to keep several pieces in step is a method here.

use super::aborts::Aborts;
use super::jobs::{Job, JobDone};
use super::rules::{Producers, Replication};
use super::stored::{self, Derived, Recovering, StoredPartition};
use super::truncation::Truncation;
use crate::broker::ids::PartitionKey;
use crate::cluster::controller::is_internal_topic;
use crate::cluster::metadata::{PartitionId, Topic};
use crate::config::{TopicSettings, throttled_sides};
use crate::metrics::ShardMetrics;
use crate::storage::{Checked, Condition, Log, LogError, SyncedRange, Truncated};

/// What the catalog says of a replica.
#[derive(Default)]
pub struct Assignment {
    /// Known from the first catalog on.
    pub id: Option<PartitionId>,
    /// The partition has other replicas. Without any, a write commits itself.
    pub is_replicated: bool,
    /// It holds the records of a coordinator.
    pub is_internal: bool,
    pub is_throttled_as_leader: bool,
    pub is_throttled_as_follower: bool,
}

impl Assignment {
    /// `is_replicated` is set with the role.
    pub fn new(topic: &Topic, index: i32, node_id: i32) -> Self {
        let [is_throttled_as_leader, is_throttled_as_follower] =
            throttled_sides(&topic.overrides, index, node_id);
        let (id, is_internal) = (Some((topic.id, index)), is_internal_topic(&topic.name));
        Self { id, is_replicated: false, is_internal, is_throttled_as_leader, is_throttled_as_follower }
    }
}

pub struct State {
    pub key: PartitionKey,
    pub assignment: Assignment,
    pub settings: TopicSettings,
    pub log: Log,
    pub replication: Replication,
    pub producers: Producers,
    pub aborts: Aborts,
    pub truncation: Truncation,
    /// A write or a sync has failed in a way that only a restart can sort out. Reads go on.
    pub has_failed: bool,
    /// It is handed back once its I/O has ended, and starts no more.
    pub is_leaving: bool,
}

impl State {
    pub fn new(stored: StoredPartition) -> Self {
        let StoredPartition { key, settings, log, derived, stored_watermark, .. } = stored;
        let Derived { mut producers, aborted, epochs, .. } = derived;
        let replication =
            Replication::new(epochs, log.end_offset(), stored_watermark.max(log.start_offset()));
        // Aborts before the watermark go to files at once, and then only a replay can take them back.
        producers.committed_to(replication.high_watermark());
        Self {
            key,
            assignment: Assignment::default(),
            settings,
            log,
            replication,
            producers,
            aborts: Aborts::new(aborted, stored.in_doubt_from),
            truncation: Truncation::default(),
            has_failed: stored.failed,
            is_leaving: false,
        }
    }

    /// `stored_watermark` is what the watermark's file has.
    pub fn into_stored(self, stored_watermark: i64) -> StoredPartition {
        StoredPartition {
            derived: self.derived(),
            stored_watermark,
            high_watermark: self.assignment.is_replicated.then(|| self.high_watermark()),
            // Closing syncs it all.
            held: Some(SyncedRange { start_offset: self.log.start_offset(), ..self.synced_range(i64::MAX) }),
            key: self.key,
            settings: self.settings,
            log: self.log,
            failed: self.has_failed,
            id: self.assignment.id,
            shortfall: None,
            in_doubt_from: None,
        }
    }

    #[inline]
    pub fn is_offline(&self) -> bool {
        self.log.disk.condition() == Condition::Offline
    }

    #[inline]
    pub fn high_watermark(&self) -> i64 {
        self.replication.high_watermark()
    }

    #[inline]
    pub fn last_stable_offset(&self) -> i64 {
        let high_watermark = self.high_watermark();
        let stable = self.producers.stable_offset(high_watermark).min(self.aborts.known_before());
        stable.max(self.log.start_offset()).min(high_watermark)
    }

    /// Whether it has holes, or a state that has yet to be read again after their repair.
    #[inline]
    pub fn is_damaged(&self) -> bool {
        self.log.has_holes() || self.log.is_state_partial()
    }

    #[inline]
    pub fn needs_replay(&self) -> bool {
        self.log.is_state_partial() && !self.log.has_holes()
    }

    #[inline]
    pub fn is_truncating_deeply(&self) -> bool {
        self.truncation.is_deep(&self.log, &self.producers)
    }

    /// Whether work in the background has to end, and none may begin.
    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.has_failed || self.is_leaving || self.is_truncating_deeply()
    }

    /// An offset in the segment that `error` names. Any other file may be missing with the whole folder.
    pub fn offset_named_by(&self, error: &LogError) -> Option<i64> {
        let last = self.log.end_offset() - 1;
        let named = self.log.segment_named_by(error).filter(|offset| *offset <= last);
        named.or(error.is_not_found().then_some(last))
    }

    /// What the folder holds, given that it is synced up to `synced`.
    pub fn synced_range(&self, synced: i64) -> SyncedRange {
        let committed = self.replication.committed();
        let last = committed.and_then(|committed| self.replication.point_at(committed.offset.min(synced)));
        let start_offset = self.log.stored_start_offset();
        let (last_epoch, end_offset) = last.map_or((-1, start_offset), |last| (last.epoch, last.offset));
        SyncedRange { start_offset, end_offset, last_epoch }
    }

    pub fn derived(&self) -> Derived {
        let (producers, epochs) = (self.producers.clone(), self.replication.epochs().clone());
        Derived {
            producers,
            aborted: self.aborts.index().clone(),
            epochs,
            log_end: Some(self.log.end_offset()),
        }
    }

    /// What a checkpoint at the end of the log stores.
    pub fn snapshot(&self) -> Vec<u8> {
        let log_end = self.log.end_offset();
        assert_eq!(
            self.replication.log_end(),
            log_end,
            "replication has heard of every write and truncation"
        );
        stored::snapshot(&self.producers, self.aborts.index(), self.replication.epochs(), Some(log_end))
    }

    /// Call it only between two writes, when the producer state describes the log.
    pub fn move_recovery_point(&mut self) {
        if !self.is_stopping() {
            self.log.mark_end(self.snapshot());
        }
    }

    /// Returns whether retention has reached the active segment, which has to be rolled before it can go.
    pub fn apply_retention(&mut self, wall_ms: i64) -> bool {
        self.log.apply_retention(&self.settings, self.replication.high_watermark(), wall_ms)
    }

    pub fn truncated(&mut self, truncated: Truncated) {
        let derived =
            truncated.state().map(|state| Derived::from_snapshot(state).expect("the job has just made it"));
        let starts_over = truncated.starts_over();
        self.log.truncated(truncated);
        let end_offset = self.log.end_offset();
        if let Some(derived) = derived {
            self.producers = derived.producers;
            self.aborts.log_changed(Some(derived.aborted), &self.log);
        } else {
            self.producers.truncate(end_offset);
            self.aborts.log_changed(None, &self.log);
        }
        if starts_over {
            self.replication.started_over(end_offset);
        } else {
            self.replication.truncated(end_offset);
        }
    }

    /// Reads the whole log again, for [`Self::replayed`].
    pub fn replay_job(&self) -> impl Job<JobDone> + use<> {
        let (replay, end) = (self.log.replay_job(), self.log.end_offset());
        let mut anew = Recovering::preferring(self.replication.epochs().clone());
        move || JobDone::Replayed(replay(end, &mut anew).map(|()| Box::new(anew.finish())))
    }

    pub fn replayed(&mut self, mut derived: Derived) {
        derived.producers.committed_to(self.high_watermark());
        derived.log_end = Some(self.log.end_offset());
        self.log.state_is_whole(derived.snapshot());
        self.producers = derived.producers;
        self.aborts.log_changed(Some(derived.aborted), &self.log);
        self.replication.replace_epochs(derived.epochs);
    }

    /// Reads the first segment that ends after `offset`, for [`Self::checked`], and tells `pace` of the bytes as it goes.
    pub fn check_job<P: FnMut(usize) + Send>(
        &self,
        offset: i64,
        pace: P,
    ) -> Option<impl FnOnce() -> Checked + Send + use<P>> {
        let may_read = !(self.truncation.is_running() || self.has_failed || self.is_leaving);
        self.log.check_job(offset, self.replication.epochs().starts_from(offset), pace).filter(|_| may_read)
    }

    pub fn checked(&mut self, checked: Checked, metrics: &ShardMetrics) {
        metrics.scrubbed_bytes.add(checked.bytes() as usize);
        if let Some(error) = checked.missing_folder().filter(|_| !self.is_leaving) {
            if !std::mem::replace(&mut self.has_failed, true) {
                tracing::error!(
                    target: "spool::changes",
                    "{error}; it is copied anew once the other replicas can do without this one, or after a restart"
                );
            }
        } else if !(self.truncation.is_running() || self.is_leaving) {
            let found = self.log.checked(checked);
            found.iter().for_each(|error| tracing::error!(target: "spool::changes", "{error}"));
        }
    }

    /// Stops taking writes until the next start. If the disk is to blame, so does its whole directory.
    pub fn fail(&mut self, error: &LogError) {
        self.log.disk.note(error);
        if !std::mem::replace(&mut self.has_failed, true) && !self.is_offline() {
            tracing::error!("{error}; {} takes no more writes until a restart", self.log.dir().display());
        }
    }
}
