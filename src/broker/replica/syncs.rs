//! Makes a partition's writes durable, beside its further writes and its followers' fetches.
//!
//! | With `spool.sync=acks-all`, a write | is synced | and until then |
//! |---|---|---|
//! | with `acks=all` | at once | is neither answered nor committed |
//! | to a partition with other replicas, or a coordinator's | at once | is not committed, and a follower does not fetch |
//! | that `flush.messages` or `flush.ms=0` names | at once | is neither answered nor committed |
//! | any other | in the shard's next round | |
//!
//! So every replica in the ISR has synced all that is committed, and a power cut leaves none of them in doubt.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::appends::Written;
use super::clock::Timers;
use super::effect::{Effect, Effects};
use super::jobs::{Issuer, JobDone, JobKind, Jobs, ReplicaTimer, Timer};
use super::journal::{Journals, MAX_JOURNALLED_BYTES, Offer};
use super::rules::{Covered, SyncProgress};
use super::state::State;
use crate::io::{DataFile, FileOp, FileRing};
use crate::storage::{Log, SyncJob, journal};

pub struct SyncContext<'a> {
    pub state: &'a State,
    pub jobs: &'a Jobs,
    pub ring: &'a mut FileRing<Issuer>,
    pub timers: &'a mut Timers<Timer>,
    pub journals: &'a mut Journals,
    pub effects: &'a mut Effects,
}

pub struct Syncs {
    progress: SyncProgress<Offer>,
    /// Records since the last write that had to be synced, for `flush.messages`.
    unsynced_records: i64,
    /// The last write, for the consumers that wait for it to be committed.
    last_write: Option<(Range<i64>, Bytes)>,
    is_in_round: bool,
    flush_timer_is_set: bool,
    /// `flush.ms` has passed.
    wants_flush: bool,
    is_flushing: bool,
    /// A sync could not start, and none is tried until the flush timer fires.
    is_backing_off: bool,
}

/// When a write is synced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    Later,
    /// At once, and before it is committed.
    Now,
    /// The same, and even `acks=1` waits for it.
    Flush,
}

/// Whether nothing may be committed that is not synced.
fn syncs_all(State { assignment, settings, .. }: &State) -> bool {
    settings.flushes_every_write() || (settings.syncs && (assignment.is_replicated || assignment.is_internal))
}

impl Syncs {
    /// What a killed process wrote after the recovery point may be unsynced.
    pub fn new(log: &Log) -> Self {
        Self {
            progress: SyncProgress::new(log.recovery_point().max(log.first_offset())),
            unsynced_records: 0,
            last_write: None,
            is_in_round: false,
            flush_timer_is_set: false,
            wants_flush: false,
            is_flushing: false,
            is_backing_off: false,
        }
    }

    #[inline]
    pub fn synced(&self) -> i64 {
        self.progress.synced()
    }

    /// The offset beyond which nothing may be committed, while some of what has to be synced is not yet.
    #[inline]
    pub fn commit_limit(&self) -> Option<i64> {
        self.progress.is_behind().then(|| self.synced())
    }

    /// Whether no sync is in flight that a write waits for.
    pub fn is_idle(&self) -> bool {
        self.progress.is_idle()
    }

    pub fn is_flushing(&self) -> bool {
        self.is_flushing
    }

    /// The remains of a failed write have been removed from the file.
    pub fn trimmed(&mut self) {
        self.progress.shortened();
    }

    pub fn truncated(&mut self, log: &Log) {
        self.progress.truncated(log.end_offset(), log.first_offset() == log.end_offset());
        self.last_write = None;
    }

    /// Call it before the replica takes a role, and when its settings have changed.
    pub fn sync_backlog(&mut self, cx: &mut SyncContext) {
        let end_offset = cx.state.log.end_offset();
        if syncs_all(cx.state) {
            self.progress.want(end_offset);
        } else if self.synced() < end_offset {
            self.sync_later(cx);
        }
    }

    /// Call it once the log has the write, and before it is committed.
    #[inline]
    pub fn sync_write(
        &mut self,
        written: &Written,
        file: Arc<DataFile>,
        buffers: SmallVec<[Bytes; 1]>,
        cx: &mut SyncContext,
    ) -> Urgency {
        let &Written { ref offsets, records, has_acks_all, position, .. } = written;
        let State { key, assignment, settings, log, replication, .. } = cx.state;
        self.unsynced_records += records;
        let is_flushed = self.unsynced_records >= settings.flush_messages || settings.flushes_every_write();
        let is_awaited = (has_acks_all && settings.syncs) || syncs_all(cx.state);
        let is_catching_up = || assignment.is_replicated && replication.lacks_committed_at(offsets.end);
        if !(is_flushed || is_awaited) || is_catching_up() {
            self.sync_later(cx);
            return Urgency::Later;
        }
        self.unsynced_records = 0;
        self.progress.want(offsets.end);
        let len = buffers.iter().map(Bytes::len).sum();
        let may_journal = (1..=MAX_JOURNALLED_BYTES).contains(&len) && log.only_active_is_unsynced();
        if let Some(partition) = assignment.id.filter(|_| may_journal) {
            if let ([only], false) = (&buffers[..], assignment.is_replicated) {
                self.last_write = Some((offsets.clone(), only.clone()));
            }
            let entry = journal::Entry { partition, segment: log.active_base_offset(), position, buffers };
            let sync_order = log.sync_order().clone();
            let offer = Offer { key: *key, offsets: offsets.clone(), file, sync_order, entry };
            if let Some(offer) = self.progress.offer(offsets.clone(), len, offer) {
                cx.journals.offer(&log.disk, offer);
            }
        }
        if is_flushed { Urgency::Flush } else { Urgency::Now }
    }

    fn sync_later(&mut self, cx: &mut SyncContext) {
        let State { key, settings, .. } = cx.state;
        if settings.syncs && !std::mem::replace(&mut self.is_in_round, true) {
            cx.effects.push_back((*key, Effect::SyncInNextRound));
        }
        if settings.flush_ms != i64::MAX && !std::mem::replace(&mut self.flush_timer_is_set, true) {
            cx.timers.after(settings.flush_ms, Timer::Replica(*key, ReplicaTimer::Flush));
        }
    }

    /// The shard's round begins. Returns its job for this log, if that has anything to sync.
    pub fn join_round(&mut self, state: &State) -> Option<(Covered, SyncJob)> {
        assert!(std::mem::take(&mut self.is_in_round), "a replica is in a round once");
        let end_offset = state.log.end_offset();
        let is_needed = !state.has_failed && self.synced() < end_offset;
        is_needed.then(|| (self.progress.covering(end_offset), state.log.sync_job()))
    }

    pub fn flush_timer_fired(&mut self, log: &Log) {
        (self.flush_timer_is_set, self.is_backing_off) = (false, false);
        self.wants_flush |= self.synced() < log.end_offset();
    }

    /// Starts the sync for `flush.ms`, if that is due.
    #[inline]
    pub fn flush_if_due(&mut self, State { key, log, .. }: &State, jobs: &Jobs) {
        if self.wants_flush && !self.is_flushing {
            (self.wants_flush, self.is_flushing) = (false, true);
            let (job, covered) = (log.sync_job(), self.progress.covering(log.end_offset()));
            jobs.run(JobKind::Background, *key, move || JobDone::SyncedOnTime(covered, job.run()));
        }
    }

    pub fn flush_ended(&mut self) {
        assert!(std::mem::take(&mut self.is_flushing), "a flush ends once");
    }

    /// Starts a sync of the log's own files, if the journal does not cover what has to be synced.
    #[inline]
    pub fn advance(&mut self, cx: &mut SyncContext) {
        let State { key, log, has_failed, is_leaving, truncation, .. } = cx.state;
        let may_start = !(*has_failed || self.is_backing_off || *is_leaving || truncation.is_pending());
        if !(may_start && self.progress.begin_file_sync(log.end_offset())) {
            return;
        }
        // Only a worker can wait for another sync of the log.
        match log.append_target().filter(|_| log.only_active_is_unsynced() && log.sync_order().try_begin()) {
            Some((file, _)) => cx.ring.start(FileOp::SyncData(file.clone()), Issuer::Replica(*key)),
            None => {
                let job = log.sync_job();
                cx.jobs.run(JobKind::Urgent, *key, move || JobDone::SyncedForAppend(job.run()));
            }
        }
    }

    pub fn file_sync_ended(&mut self, is_durable: bool, log: &Log, journals: &mut Journals) {
        self.progress
            .file_sync_ended(is_durable)
            .into_iter()
            .for_each(|offer| journals.offer(&log.disk, offer));
        self.is_backing_off |= !is_durable;
    }

    pub fn journalled(&mut self, offsets: Range<i64>, is_durable: bool) {
        self.progress.journalled(offsets, is_durable);
    }

    /// Returns false if the log has been truncated since that sync began.
    pub fn synced_in_background(&mut self, covered: Covered) -> bool {
        self.progress.synced_in_background(covered)
    }

    /// A checkpoint has synced the log up to its recovery point.
    pub fn checkpointed(&mut self, log: &Log) {
        self.progress.synced_in_background(self.progress.covering(log.recovery_point()));
    }

    /// The first offset and the bytes of the log's last write, once that is synced, if they are still in memory.
    #[inline]
    pub fn take_last_write(&mut self, log: &Log) -> Option<(i64, Bytes)> {
        let synced = self.synced();
        let (offsets, bytes) = self.last_write.take_if(|(offsets, _)| offsets.end <= synced)?;
        let is_last = offsets.start >= log.active_base_offset() && offsets.end == log.end_offset();
        is_last.then_some((offsets.start, bytes))
    }
}
