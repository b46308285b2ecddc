//! One partition on its shard. It hands each event to the part that it concerns, and passes on what comes of that.
//!
//! An event changes state and answers those it can. [`Replica::advance`] then starts I/O, once in a turn.

use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::appends::{Appends, Fetched};
use super::broker::Broker;
use super::checkpoints::Checkpoints;
use super::cleaner::{CleanerReport, PassHandle};
use super::clock::TimerId;
use super::compaction::{self, Compaction};
use super::context::Context;
use super::damage::Damage;
use super::delayed_produce::DelayedProduce;
use super::deletions::{self, Deletions};
use super::effect::Effect;
use super::following::{FetchReply, FollowerContext, Following};
use super::jobs::{JobDone, ReplicaTimer, Timer};
use super::reads::{ConsumerReads, FollowerFetches, Loaded, Loader};
use super::repair::{Failure, RepairReport};
use super::request::{Acks, DeleteRequest, FollowerRequest, PartitionRequest};
use super::role::{self, Fitness, Role};
use super::rules::{Covered, Producers, Replication, Step};
use super::state::{Assignment, State};
use super::stored::{Derived, StoredPartition};
use super::syncs::{Syncs, Urgency};
use super::watermark::Watermarks;
use crate::broker::catalog::LocalTopic;
use crate::broker::ids::PartitionKey;
use crate::broker::reply::ReplyTo;
use crate::cluster::membership::Report;
use crate::cluster::metadata::PartitionId;
use crate::config::TopicSettings;
use crate::io::{DataFile, FileOp};
use crate::protocol::batch::BatchHeader;
use crate::protocol::replica_fetch::{PartitionFetch, PartitionReply};
use crate::protocol::{ApiError, ErrorCode};
use crate::storage::{
    Checked, Checkpointed, Condition, Log, LogError, Opened, Rolled, Swapped, SyncJob, Synced, SyncedRange,
    Truncated,
};

/// How soon a sync that could not start is tried again.
const SYNC_RETRY_MS: i64 = 1000;

pub struct Replica {
    state: State,
    appends: Appends,
    syncs: Syncs,
    delayed_produce: DelayedProduce,
    consumers: ConsumerReads,
    followers: FollowerFetches,
    loader: Loader,
    role: Role,
    following: Following,
    watermarks: Watermarks,
    checkpoints: Checkpoints,
    deletions: Deletions,
    compaction: Compaction,
    damage: Damage,
    /// One timer serves all the deadlines of a partition with several replicas.
    timer: Option<TimerId>,
}

impl Replica {
    pub(super) fn new(stored: StoredPartition) -> Self {
        let (stored_watermark, noted) = (stored.stored_watermark.max(0), stored.held);
        let state = State::new(stored);
        Self {
            appends: Appends::default(),
            syncs: Syncs::new(&state.log),
            delayed_produce: DelayedProduce::default(),
            consumers: ConsumerReads::default(),
            followers: FollowerFetches::default(),
            loader: Loader::default(),
            role: Role::default(),
            following: Following::default(),
            watermarks: Watermarks::new(state.high_watermark(), stored_watermark, noted),
            checkpoints: Checkpoints::default(),
            deletions: Deletions::default(),
            compaction: Compaction::default(),
            damage: Damage::new(state.log.damaged_offsets()),
            timer: None,
            state,
        }
    }

    pub fn key(&self) -> PartitionKey {
        self.state.key
    }

    /// Known from the first catalog on.
    pub fn id(&self) -> Option<PartitionId> {
        self.state.assignment.id
    }

    pub fn log(&self) -> &Log {
        &self.state.log
    }

    pub fn producers(&self) -> &Producers {
        &self.state.producers
    }

    pub fn replication(&self) -> &Replication {
        &self.state.replication
    }

    #[inline]
    pub(super) fn handle(&mut self, request: PartitionRequest, cx: &mut Context) {
        let Self { state, consumers, loader, .. } = self;
        match request {
            _ if state.is_leaving => {
                request.refuse(state.key, ErrorCode::UnknownTopicOrPartition, &mut cx.replies)
            }
            PartitionRequest::Append(to, batch, acks) => {
                match state.replication.check_append(acks != Acks::Written) {
                    Ok(()) => self.appends.push(to, batch, acks),
                    Err(code) => self.refuse_append(to, &batch.header, code.into(), cx),
                }
            }
            PartitionRequest::FollowerFetch(to, request) => self.handle_follower_fetch(to, request, cx),
            PartitionRequest::Read(to, request) => {
                consumers.read(to, request, &mut cx.for_reads(state, loader))
            }
            PartitionRequest::Unwatch(to) => consumers.unwatch(to),
            PartitionRequest::FindOffset(request) => {
                consumers.find_offset(request, &mut cx.for_reads(state, loader))
            }
            PartitionRequest::Producers(oneshot) => {
                cx.replies.complete(oneshot, Ok(state.producers.outlines()))
            }
            PartitionRequest::Size(oneshot) => cx.replies.complete(oneshot, Some(state.log.size())),
            PartitionRequest::DeleteRecords(request) => self.delete_records(request, cx),
        }
    }

    pub(super) fn file_op_done(&mut self, op: FileOp, outcome: io::Result<usize>, cx: &mut Context) {
        let failure =
            |action, file: &DataFile, source| LogError::Io { action, path: file.path().into(), source };
        match op {
            FileOp::Write { file, buffers, .. } => match outcome {
                Ok(_) if !self.state.has_failed => self.written(file, buffers, cx),
                // A sync has failed meanwhile, so what precedes this write is in doubt.
                Ok(_) => self.refuse_write(file, &failed_earlier(), cx),
                Err(source) => self.write_failed(&failure("write", &file, source), file, cx),
            },
            FileOp::SyncData(file) => {
                let outcome = self.state.log.sync_order().end(outcome.map(drop));
                self.file_sync_ended(outcome.map_err(|source| failure("sync", &file, source)), cx)
            }
            FileOp::Read(range, bytes) => {
                let outcome = outcome.map_err(|source| failure("read", &range.file, source));
                self.load_ended(outcome.map(|_| Loaded::Bytes(range, bytes)), cx)
            }
            FileOp::Preallocate(_) => self.appends.preallocation_ended(),
            FileOp::Splice(..) => unreachable!("only connections splice"),
        }
    }

    pub(super) fn job_done(&mut self, job: JobDone, cx: &mut Context) {
        let State { key, settings, log, aborts, .. } = &mut self.state;
        match job {
            JobDone::OpenedForAppend(opened) => {
                let outcome = self.opened(opened, cx);
                self.prepared(outcome, cx);
            }
            JobDone::OpenedForRead(opened) => {
                let outcome = self.opened(opened, cx);
                self.load_ended(outcome.map(|()| Loaded::Segment), cx);
            }
            JobDone::Rolled(outcome) => self.rolled(outcome, cx),
            JobDone::Trimmed(outcome) => {
                outcome.unwrap_or_else(|error| self.state.fail(&error));
                self.syncs.trimmed();
                self.appends.prepared();
            }
            JobDone::GapsAllowed(outcome) => {
                let outcome = outcome.map(|compacted| log.gaps_allowed(compacted));
                self.prepared(outcome, cx);
            }
            JobDone::SyncedForAppend(outcome) => {
                let outcome = outcome.map(|synced| log.synced(synced));
                self.file_sync_ended(outcome, cx);
            }
            JobDone::SyncedOnTime(covered, outcome) => {
                self.syncs.flush_ended();
                self.synced_in_background(covered, outcome, cx);
            }
            JobDone::IndexesWritten(outcome) => {
                self.checkpoints.indexes_written();
                match outcome {
                    Ok(written) => log.indexes_written(written),
                    Err(error) => self.pause_checkpoints(&error),
                }
            }
            JobDone::Checkpointed(done) => self.checkpointed(done, cx),
            JobDone::Cleaner(report) => self.cleaner_reported(report, cx),
            JobDone::Truncated(outcome) => self.truncation_ended(*outcome, cx),
            JobDone::Checked(checked) => {
                self.damage.check_ended(*key, &mut cx.timers);
                self.checked(checked, &cx.broker);
            }
            JobDone::Repair(report) => self.repair_reported(report, cx),
            JobDone::Replayed(outcome) => self.replayed(outcome, cx),
            JobDone::AbortsRead(window) => self.load_ended(window.map(Loaded::Aborts), cx),
            JobDone::AbortsPaged(page) => match aborts.paged(page) {
                // A checkpoint may have made it obsolete while it was written.
                Ok(()) => aborts.remove_obsolete(log, settings, &mut cx.timers),
                Err(error) => self.pause_checkpoints(&error),
            },
            JobDone::WatermarkStored(outcome) => {
                if let Err(error) = self.watermarks.store_ended(outcome) {
                    self.note_failure(&error, "trying again later");
                }
            }
        }
    }

    pub(super) fn timer_fired(&mut self, timer: ReplicaTimer) {
        match timer {
            ReplicaTimer::Flush => self.syncs.flush_timer_fired(&self.state.log),
            ReplicaTimer::Check => self.damage.check_timer_fired(),
            ReplicaTimer::Repair => self.damage.repair_timer_fired(),
            ReplicaTimer::Replication => self.timer = None,
        }
    }

    /// Starts whatever can start now.
    pub(super) fn advance(&mut self, cx: &mut Context) {
        if self.role.awaits_lead() && self.appends.is_idle() {
            self.take_role(cx);
        }
        self.cancel_compaction_if_barred(cx);
        self.damage.suspect(self.loader.take_suspect());
        if self.damage.needs_attention(&self.state) {
            self.advance_damage(cx);
        }
        if self.appends.is_idle() && self.checkpoints.take_turn(&self.state.log) {
            self.state.move_recovery_point();
        }
        self.advance_appends(cx);
        self.syncs.advance(&mut cx.for_syncs(&self.state));
        if self.appends.is_idle() {
            self.role.report_log_if_due(&self.state, &cx.broker);
        }
        self.watermarks.ask_for_note(self.syncs.synced(), &self.state, &cx.broker, &mut cx.effects);
        if self.state.assignment.is_replicated {
            self.advance_replication(cx);
        }
        let now = cx.broker.clock.steady_ms();
        self.deletions.answer(self.checkpoints.is_paused(), now, &self.state, &mut cx.replies);
        if self.state.has_failed {
            self.delayed_produce.refuse_unsynced(&failed_earlier(), &mut cx.replies);
            self.report_failure(cx);
        } else if !self.state.is_stopping() {
            self.advance_background_jobs(cx);
        }
    }

    /// Returns whether `flush.ms` has changed, which makes its flush timer stale.
    pub(super) fn configure(&mut self, settings: TopicSettings, cx: &mut Context) -> bool {
        let old = std::mem::replace(&mut self.state.settings, settings);
        if old != settings {
            self.cancel_compaction(cx);
        }
        // What is unsynced must not wait out the old interval, which may be for ever.
        if old.flush_ms != settings.flush_ms {
            self.syncs.flush_timer_fired(&self.state.log);
        }
        old.flush_ms != settings.flush_ms
    }

    pub(super) fn begin_leaving(&mut self, cx: &mut Context) {
        self.state.is_leaving = true;
        self.take_role(cx);
    }

    /// Only with no job left, and no entry in a journal, can the folder be closed, or give way to another of the
    /// same name. Entries that cannot be retired stay for the next start.
    #[inline]
    pub(super) fn is_ready_to_leave(&self, cx: &mut Context) -> bool {
        let key = self.state.key;
        self.state.is_leaving
            && self.appends.is_idle()
            && self.syncs.is_idle()
            && self.loader.is_idle()
            && self.has_no_background_job()
            && self.watermarks.is_idle()
            && (cx.journals.release(key) || cx.journals.is_stuck_on(key) || self.state.is_offline())
    }

    pub(super) fn into_stored(self) -> StoredPartition {
        self.state.into_stored(self.watermarks.stored())
    }

    // The write path: appends, then syncs, then acknowledgements.

    /// Refuses a batch that its producer will send again, so that no later one overtakes it.
    pub fn refuse_append(&mut self, to: ReplyTo, batch: &BatchHeader, error: ApiError, cx: &mut Context) {
        self.appends.refuse(to, batch, error, &mut cx.for_appends(&mut self.state));
    }

    fn advance_appends(&mut self, cx: &mut Context) {
        while self.appends.is_idle() && !self.state.is_leaving {
            match self.state.log.disk.condition() {
                Condition::Healthy => {}
                Condition::Offline => self.state.has_failed = true,
                Condition::Full | Condition::Exhausted => {
                    if let Some(error) =
                        self.appends.refuse_for_lack_of_room(&mut cx.for_appends(&mut self.state))
                    {
                        self.cannot_write(&error, cx);
                    }
                }
            }
            if self.state.has_failed {
                self.appends.fetched().clear();
                return self.appends.refuse_queued(&failed_earlier(), &mut cx.for_appends(&mut self.state));
            } else if self.state.truncation.is_wanted() {
                return self.start_truncation(cx);
            } else if self.state.needs_replay() {
                return self.start_replay(cx);
            }
            let may_roll = !self.checkpoints.is_writing_indexes();
            match self.appends.start_next(may_roll, &mut cx.for_appends(&mut self.state)) {
                Some((write, outcome)) => self.file_op_done(write, outcome, cx),
                None => return,
            }
        }
    }

    fn written(&mut self, file: Arc<DataFile>, buffers: SmallVec<[Bytes; 1]>, cx: &mut Context) {
        let (written, outcomes) =
            self.appends.take_write().complete(&buffers, &mut cx.for_appends(&mut self.state));
        let (Range { start, end }, now) = (written.offsets.clone(), cx.broker.clock.steady_ms());
        let in_memory = if let [only] = &buffers[..] { Some((start, only.clone())) } else { None };
        let urgency = self.syncs.sync_write(&written, file, buffers, &mut cx.for_syncs(&self.state));
        if urgency != Urgency::Later {
            self.limit_watermark(cx);
        }
        if written.is_fetched {
            self.following.succeeded();
        } else {
            cx.broker.metrics.appended_records.add((end - start) as usize);
        }
        // Readers are answered first, since the acknowledgement is off the record's own path.
        if let Some(span) = written.span {
            self.state.replication.appended(span, now);
            self.announce(in_memory, cx);
            if self.checkpoints.log_grew(&self.state, &mut cx.effects) {
                self.state.move_recovery_point();
            }
        }
        let (synced, is_flushed) = (self.syncs.synced(), urgency == Urgency::Flush);
        self.delayed_produce.add(outcomes, synced, is_flushed, &self.state, now, &mut cx.replies);
    }

    fn write_failed(&mut self, error: &LogError, file: Arc<DataFile>, cx: &mut Context) {
        if error.is_transient() {
            self.note_failure(error, "writes are refused while that lasts");
        } else {
            self.state.fail(error);
        }
        self.refuse_write(file, &storage_error(error), cx);
    }

    fn refuse_write(&mut self, file: Arc<DataFile>, error: &ApiError, cx: &mut Context) {
        self.appends.refuse_write(file, error, &mut cx.for_appends(&mut self.state));
        self.cannot_write(error, cx);
    }

    /// The disk has refused a write. If that lasts, the replica leaves the ISR.
    fn cannot_write(&mut self, error: &ApiError, cx: &mut Context) {
        let as_follower = role::isr_without_follower(&self.state, &cx.broker);
        self.role.write_failed(as_follower, &mut self.state.replication, &cx.broker);
        self.fetch_again_later(error.message.as_deref().unwrap_or_default(), cx);
    }

    /// The active segment is ready for writes again, or else the waiting ones fail.
    fn prepared(&mut self, outcome: Result<(), LogError>, cx: &mut Context) {
        self.appends.prepared();
        if let Err(error) = outcome {
            self.note_failure(&error, "writes are refused while that lasts");
            let error = storage_error(&error);
            self.appends.refuse_queued(&error, &mut cx.for_appends(&mut self.state));
            self.cannot_write(&error, cx);
        }
    }

    fn opened(&mut self, opened: Opened, cx: &mut Context) -> Result<(), LogError> {
        if let Some(base_offset) = self.state.log.opened(opened)? {
            self.emit(Effect::SegmentOpened(base_offset), cx);
        }
        Ok(())
    }

    fn rolled(&mut self, outcome: Result<Rolled, LogError>, cx: &mut Context) {
        let was_requested = self.appends.take_roll_request();
        let log = &self.state.log;
        let damaged = log.active_has_holes().then(|| log.active_base_offset());
        let outcome = outcome.map(|rolled| {
            // More may have been written to a damaged segment since it was checked.
            self.damage.suspect(damaged);
            self.state.log.rolled(rolled, self.state.snapshot());
            if was_requested {
                self.state.apply_retention(cx.broker.clock.wall_ms());
            }
            self.checkpoints.resume();
            self.emit(Effect::SegmentOpened(self.state.log.active_base_offset()), cx);
        });
        if outcome.is_err() && damaged.is_some() {
            self.damage.back_off(self.state.key, &mut cx.timers);
        }
        self.prepared(outcome, cx);
    }

    /// Call it before the replica takes a role, and when its settings have changed.
    pub(super) fn sync_backlog(&mut self, cx: &mut Context) {
        self.syncs.sync_backlog(&mut cx.for_syncs(&self.state));
        self.limit_watermark(cx);
    }

    fn limit_watermark(&mut self, cx: &Context) {
        self.state.replication.limit_to_synced(self.syncs.commit_limit(), cx.broker.clock.steady_ms());
    }

    pub(super) fn journalled(&mut self, offsets: Range<i64>, is_durable: bool, cx: &mut Context) {
        self.syncs.journalled(offsets, is_durable);
        self.answer_synced(cx);
    }

    fn file_sync_ended(&mut self, outcome: Result<(), LogError>, cx: &mut Context) {
        self.syncs.file_sync_ended(outcome.is_ok(), &self.state.log, &mut cx.journals);
        match outcome {
            Ok(()) => {
                cx.broker.metrics.syncs.add(1);
                self.answer_synced(cx);
            }
            Err(error) => {
                self.delayed_produce.refuse_unsynced(&storage_error(&error), &mut cx.replies);
                self.sync_failed(&error, cx);
            }
        }
    }

    /// The shard's round of syncs begins. Returns its job for this log, if that has anything to sync.
    pub fn join_sync_round(&mut self) -> Option<(Covered, SyncJob)> {
        self.syncs.join_round(&self.state)
    }

    pub fn synced_in_background(
        &mut self,
        covered: Covered,
        outcome: Result<Synced, LogError>,
        cx: &mut Context,
    ) {
        match outcome {
            Ok(synced) if self.syncs.synced_in_background(covered) => {
                self.state.log.synced(synced);
                cx.broker.metrics.syncs.add(1);
                self.answer_synced(cx);
            }
            Ok(_) => {}
            Err(error) => self.sync_failed(&error, cx),
        }
    }

    fn sync_failed(&mut self, error: &LogError, cx: &mut Context) {
        if error.is_transient() {
            self.note_failure(error, "trying to sync again");
            cx.timers.after(SYNC_RETRY_MS, Timer::Replica(self.state.key, ReplicaTimer::Flush));
        } else {
            self.state.fail(error);
        }
    }

    fn answer_synced(&mut self, cx: &mut Context) {
        // Another sync has failed, so what this one reports proves nothing.
        if self.state.has_failed || self.state.is_offline() {
            return;
        }
        self.limit_watermark(cx);
        let written = self.syncs.take_last_write(&self.state.log);
        self.announce(written, cx);
        let now = cx.broker.clock.steady_ms();
        self.delayed_produce.synced(self.syncs.synced(), &self.state.replication, now, &mut cx.replies);
    }

    /// Tells those who wait that the log or the watermark has moved. `written` is the write that has just
    /// completed, with its first offset, if its bytes are in one buffer.
    #[inline]
    fn announce(&mut self, written: Option<(i64, Bytes)>, cx: &mut Context) {
        let Self { state, loader, .. } = self;
        self.followers.serve(written.as_ref(), &mut cx.for_reads(state, loader));
        let high_watermark = state.high_watermark();
        if self.watermarks.announce(high_watermark) {
            state.producers.committed_to(high_watermark);
            let written = written.filter(|_| high_watermark == state.log.end_offset());
            self.consumers.notify_watchers(written, &mut cx.for_reads(state, loader));
            self.delayed_produce.answer_decided(&state.replication, &mut cx.replies);
        }
    }

    // Reads.

    fn handle_follower_fetch(&mut self, to: ReplyTo, request: FollowerRequest, cx: &mut Context) {
        self.damage.suspect(request.found_damage.then_some(request.fetch.position.offset));
        let (first_offset, now) = (self.state.log.first_offset(), cx.broker.clock.steady_ms());
        let verdict = self.state.replication.handle_follower_fetch(&request.fetch, first_offset, now);
        if self.followers.open(to, request, verdict, &mut cx.for_reads(&self.state, &mut self.loader)) {
            self.announce(None, cx);
        }
    }

    fn load_ended(&mut self, outcome: Result<Loaded, LogError>, cx: &mut Context) {
        if let Err(code) = self.loader.load_ended(outcome, &self.state) {
            self.consumers.refuse_parked(code, &mut cx.replies);
            self.followers.refuse_all(code, &mut cx.for_reads(&self.state, &mut self.loader));
        }
        self.retry_parked_reads(cx);
    }

    fn retry_parked_reads(&mut self, cx: &mut Context) {
        let cx = &mut cx.for_reads(&self.state, &mut self.loader);
        self.consumers.retry_parked(cx);
        self.followers.serve(None, cx);
        if !self.consumers.has_parked() {
            self.loader.forget_warmed();
        }
    }

    /// For the shard's limit on descriptors. Readers and writers open it again.
    pub fn close_segment(&mut self, base_offset: i64) {
        self.state.log.close_segment(base_offset);
    }

    // Replication.

    /// The shard's catalog has changed for the topic, of which this is the partition `index`.
    pub fn assign(&mut self, local: &LocalTopic, index: i32, cx: &mut Context) {
        self.state.assignment = Assignment::new(&local.topic, index, cx.broker.settings.node_id);
        self.take_role(cx);
    }

    fn take_role(&mut self, cx: &mut Context) {
        let Some(id) = self.id() else { return };
        let replicas = cx.broker.catalog.image.partition(id).map(|partition| partition.replicas.len());
        self.state.assignment.is_replicated = replicas.is_some_and(|count| count > 1);
        self.sync_backlog(cx);
        let State { settings, replication, truncation, is_leaving, .. } = &mut self.state;
        let (led, was_under_min_isr) = (replication.is_leader(), replication.is_under_min_isr());
        let is_usable = !(*is_leaving || truncation.has_failed());
        let fitness = Fitness { is_settled: self.appends.is_settled(), is_usable };
        if self.role.take(id, fitness, settings, replication, &cx.broker) {
            let code =
                replicas.map_or(ErrorCode::UnknownTopicOrPartition, |_| ErrorCode::NotLeaderOrFollower);
            self.role_changed(led, code, cx);
        }
        self.delayed_produce.answer_decided(&self.state.replication, &mut cx.replies);
        self.consumers.notify_watchers(None, &mut cx.for_reads(&self.state, &mut self.loader));
        self.announce(None, cx);
        // The watermark may stay where it is for long, and through a restart.
        if self.state.replication.is_under_min_isr() && !was_under_min_isr {
            self.watermarks.store_at_once();
        }
    }

    /// Drops all that came of the last role. `code` is for those who need a leader.
    fn role_changed(&mut self, led: bool, code: ErrorCode, cx: &mut Context) {
        let leads = self.state.replication.is_leader();
        let for_followers = if leads { ErrorCode::FencedLeaderEpoch } else { code };
        self.followers.refuse_all(for_followers, &mut cx.for_reads(&self.state, &mut self.loader));
        *self.appends.fetched() = Fetched::default();
        self.state.truncation.cancel();
        self.following.restart(&self.state, &mut cx.effects);
        if leads && !led {
            self.state.log.end_compacted_here();
        } else if led && !leads {
            self.delayed_produce.refuse_unsynced(&code.into(), &mut cx.replies);
            self.appends.refuse_queued(&code.into(), &mut cx.for_appends(&mut self.state));
            self.consumers.refuse_all(code, &mut cx.replies);
        }
    }

    /// Does what is due for a partition with several replicas, and sets its timer.
    fn advance_replication(&mut self, cx: &mut Context) {
        let now = cx.broker.clock.steady_ms();
        if let Some(proposal) = self.state.replication.poll(now) {
            cx.broker.report(Report::Isr(proposal));
        }
        self.announce(None, cx);
        self.delayed_produce.expire(now, &mut cx.replies);
        self.advance_following(now, cx);
        self.watermarks.store_if_due(now, &self.state, &cx.jobs);
        let wakes = [
            self.state.replication.next_poll(now),
            self.delayed_produce.next_wake(),
            self.watermarks.next_wake(),
            self.followers.next_wake(),
            self.following.next_wake(),
            self.deletions.next_wake(),
        ];
        // A timer that is too early stays, so that a busy partition rarely sets one.
        if let Some(at) = wakes.into_iter().flatten().filter(|at| *at > now).min() {
            let timer = Timer::Replica(self.state.key, ReplicaTimer::Replication);
            cx.timers.set_by(cx.broker.clock.instant_of(at), timer, &mut self.timer);
        }
    }

    fn advance_following(&mut self, now: i64, cx: &mut Context) {
        let State { log, replication, truncation, has_failed, .. } = &mut self.state;
        if *has_failed {
            self.following.halt();
        } else if self.appends.is_idle() && self.appends.fetched().is_empty() && !truncation.is_pending() {
            if replication.wanted_log_start() > log.start_offset() {
                log.delete_before(replication.wanted_log_start());
            }
            let is_synced = self.syncs.commit_limit().is_none();
            if let Some(leader) = self.following.advance(is_synced, now, &self.state, &cx.broker) {
                self.emit(Effect::FetchFrom(leader), cx);
            }
        }
    }

    /// What to name in the request with this number, if it still waits for a fetch from that leader.
    pub fn next_fetch(&mut self, leader: i32, request: u64) -> Option<PartitionFetch> {
        self.following.next_fetch(leader, request, &self.state)
    }

    /// The leader no longer has its fetch.
    pub fn fetch_again(&mut self) {
        self.following.ask_again();
    }

    /// Drops what was fetched.
    fn fetch_again_later(&mut self, why: impl Display, cx: &Context) {
        self.appends.fetched().clear();
        self.following.back_off(why, &self.state.log, &cx.broker);
    }

    /// Takes in its `part` of a leader's reply.
    pub fn handle_fetch_reply(&mut self, part: PartitionReply, reply: &FetchReply, broker: &Broker) {
        let State { assignment, log, replication, has_failed: false, .. } = &mut self.state else { return };
        let cx =
            &mut FollowerContext { assignment, log, replication, fetched: self.appends.fetched(), broker };
        match self.following.handle_reply(part, reply, cx) {
            Some(Step::Dispute(_)) => role::report_log(&self.state, broker),
            Some(step) => self.state.truncation.want(step),
            None => {}
        }
    }

    fn start_truncation(&mut self, cx: &mut Context) {
        let is_deep = self.state.is_truncating_deeply();
        // A replay of the journal must not bring back what is removed.
        let may_start = cx.journals.release(self.state.key)
            && self.syncs.is_idle()
            && self.loader.is_idle()
            && !self.checkpoints.is_writing_indexes()
            && (!is_deep || (self.has_no_background_job() && !self.checkpoints.has_swap()));
        if may_start {
            let derived = is_deep.then(|| self.state.derived());
            let State { key, log, settings, truncation, .. } = &mut self.state;
            self.appends.prepare(*key, &cx.jobs, truncation.begin(derived, log, settings));
            if is_deep {
                self.damage.log_truncated();
            }
        }
    }

    fn truncation_ended(&mut self, outcome: Result<Truncated, LogError>, cx: &mut Context) {
        self.state.truncation.end(outcome.as_ref().err());
        self.appends.take_roll_request();
        match outcome {
            Ok(truncated) => {
                self.state.truncated(truncated);
                self.syncs.truncated(&self.state.log);
                self.loader.forget_aborts();
                self.emit(Effect::SegmentOpened(self.state.log.active_base_offset()), cx);
                cx.broker.metrics.truncations.add(1);
            }
            Err(error) if self.state.truncation.has_failed() => self.state.fail(&error),
            // The leader says again where to truncate.
            Err(error) => {
                self.note_failure(&error, "trying again");
                self.fetch_again_later(error, cx);
            }
        }
        self.appends.prepared();
        self.take_role(cx);
        self.retry_parked_reads(cx);
    }

    /// What the clean-shutdown record is to say of it from now on.
    pub fn take_synced_range(&mut self) -> Option<(PartitionId, SyncedRange)> {
        let range = self.watermarks.take_note(self.syncs.synced(), &self.state);
        Some((self.id()?, range))
    }

    // Checkpoints and retention.

    fn has_no_background_job(&self) -> bool {
        self.checkpoints.is_idle()
            && !self.syncs.is_flushing()
            && self.compaction.is_idle()
            && self.state.aborts.is_idle()
    }

    fn advance_background_jobs(&mut self, cx: &mut Context) {
        self.syncs.flush_if_due(&self.state, &cx.jobs);
        if !self.appends.is_preparing() {
            self.checkpoints.write_indexes_if_due(&self.state, &cx.jobs);
        }
        let State { key, log, replication, aborts, .. } = &mut self.state;
        if self.checkpoints.begin_if_due(*key, log, self.loader.opening(), &cx.jobs) {
            aborts.checkpoint_began(log);
        }
        if !(self.checkpoints.is_paused() || log.is_state_partial()) {
            aborts.page(*key, log, replication.high_watermark(), &cx.jobs);
        }
    }

    fn checkpointed(&mut self, mut done: Checkpointed, cx: &mut Context) {
        self.checkpoints.ended(std::mem::take(&mut done.deleted), &self.state, &mut cx.timers);
        let swapped = done.swapped();
        match self.state.log.checkpointed(done) {
            Err(error) if swapped == Some(Swapped::InDoubt) => self.state.fail(&error),
            Err(error) => self.pause_checkpoints(&error),
            Ok(()) => {
                self.syncs.checkpointed(&self.state.log);
                self.answer_synced(cx);
                self.state.aborts.checkpoint_stored(&self.state.log, &self.state.settings, &mut cx.timers);
            }
        }
        if let Some(swapped) = swapped {
            self.checkpoints.swap_ended(swapped);
            self.retry_parked_reads(cx);
        }
    }

    fn pause_checkpoints(&mut self, error: &LogError) {
        self.checkpoints.pause();
        self.note_failure(error, "trying again later");
    }

    fn abandon_swap(&mut self, cx: &mut Context) {
        if self.checkpoints.abandon_swap(&mut self.state.log) {
            self.retry_parked_reads(cx);
        }
    }

    /// It has come to the front of the shard's queue for recovery points.
    pub fn give_recovery_point_turn(&mut self) {
        self.checkpoints.give_turn();
    }

    pub fn check_retention(&mut self, wall_ms: i64) {
        if self.state.is_truncating_deeply() {
            return;
        }
        self.checkpoints.resume();
        if self.state.apply_retention(wall_ms) {
            self.appends.roll_soon();
        }
        self.state.replication.deleted_before(self.state.log.first_offset());
    }

    pub fn expire_producers(&mut self, before_ms: i64) {
        self.state.producers.expire_before(before_ms);
    }

    fn delete_records(&mut self, request: DeleteRequest, cx: &mut Context) {
        let offset = request.before.unwrap_or(self.state.high_watermark());
        if let Err(code) = deletions::check(offset, &self.state) {
            return cx.replies.complete(request.oneshot, Err(code));
        }
        self.state.log.delete_before(offset);
        self.checkpoints.resume();
        let deadline = cx.broker.clock.steady_ms() + i64::from(request.timeout_ms);
        self.deletions.add(self.state.log.start_offset(), deadline, request.oneshot);
    }

    // Compaction.

    fn may_compact(&self) -> bool {
        self.compaction.may_run(&self.state) && !self.damage.is_repairing()
    }

    pub fn is_compaction_stopped(&self) -> bool {
        self.state.settings.compact && self.compaction.is_stopped()
    }

    /// Returns whether `max.compaction.lag.ms` has reached the active segment, which is then rolled.
    pub fn roll_for_compaction(&mut self, wall_ms: i64) -> bool {
        let State { log, settings, .. } = &self.state;
        let is_due = settings.compact && log.must_roll_for_compaction(settings, wall_ms);
        if is_due {
            self.appends.roll_soon();
        }
        is_due
    }

    /// How much of the log is dirty, if a pass is due.
    pub fn dirty_ratio(&self, broker: &Broker) -> Option<u32> {
        (self.may_compact() && self.compaction.is_idle())
            .then(|| compaction::dirty_ratio(&self.state, broker))?
    }

    pub fn start_compaction(&mut self, cx: &Context) -> Option<PassHandle> {
        let state = self.may_compact().then_some(&mut self.state)?;
        let (stable, keeps) = (state.last_stable_offset(), compaction::keeps_tombstones(state, &cx.broker));
        let plan = state.log.compaction_plan(&state.settings, stable, keeps, cx.broker.clock.wall_ms())?;
        Some(self.compaction.start(plan, state, &cx.broker, &cx.jobs))
    }

    pub fn cancel_compaction(&mut self, cx: &mut Context) {
        if self.compaction.cancel() {
            self.emit(Effect::CompactionEnded { has_more: false }, cx);
        }
    }

    #[inline]
    fn cancel_compaction_if_barred(&mut self, cx: &mut Context) {
        if !(self.compaction.is_idle() || self.may_compact()) {
            self.cancel_compaction(cx);
            self.abandon_swap(cx);
        }
    }

    fn cleaner_reported(&mut self, report: CleanerReport, cx: &mut Context) {
        match report {
            CleanerReport::Replace(replacement, answer) => {
                self.checkpoints.begin_swap(self.may_compact(), replacement, answer, &mut self.state.log);
            }
            CleanerReport::Ended(outcome) => {
                let State { log, aborts, .. } = &mut self.state;
                let outcome = self.compaction.pass_ended(outcome, log, aborts.index(), &cx.broker.metrics);
                self.emit(Effect::CompactionEnded { has_more: matches!(outcome, Ok(true)) }, cx);
                if let Err(error) = outcome {
                    self.damage.suspect(self.state.offset_named_by(&error));
                    if error.is_disk_failure() {
                        self.state.fail(&error);
                    }
                }
            }
        }
    }

    // Damage and failure.

    /// Reads the first segment that ends after `offset`, for [`Self::checked`].
    pub fn check_job<P: FnMut(usize) + Send>(
        &self,
        offset: i64,
        pace: P,
    ) -> Option<impl FnOnce() -> Checked + Send + use<P>> {
        self.state.check_job(offset, pace)
    }

    pub fn checked(&mut self, checked: Checked, broker: &Broker) {
        self.state.checked(checked, &broker.metrics);
    }

    #[cold]
    fn advance_damage(&mut self, cx: &mut Context) {
        if self.state.is_stopping() {
            self.abandon_swap(cx);
        }
        self.damage.check_suspect(&self.state, &cx.jobs);
        if self.damage.report(&self.state, &cx.broker) {
            self.compaction.resume();
        }
        if !self.damage.wants_repair(&self.state) {
            return;
        }
        if self.state.log.active_has_holes() {
            self.appends.roll_soon();
        } else if self.compaction.is_idle() && self.state.log.disk.condition() == Condition::Healthy {
            self.damage.start_repair(&self.state, &cx.broker, &cx.jobs);
        }
    }

    fn repair_reported(&mut self, report: RepairReport, cx: &mut Context) {
        match report {
            RepairReport::Replace { replacement, compacted, keeps_state, answer } => {
                let is_allowed = !(self.state.is_stopping() || self.damage.is_outdated());
                if self.checkpoints.begin_swap(is_allowed, replacement, answer, &mut self.state.log) {
                    self.state.log.gaps_allowed(compacted);
                    if !keeps_state {
                        self.state.log.forget_state();
                    }
                }
            }
            RepairReport::Ended { replaced, outcome } => {
                self.damage.repair_ended();
                cx.broker.metrics.repaired_segments.add(replaced);
                let (Err(failure), State { log, replication, .. }) = (outcome, &mut self.state) else {
                    return;
                };
                match failure {
                    Failure::NeedsRoll if log.active_size() > 0 => self.appends.roll_soon(),
                    Failure::Deleted { log_start } => {
                        log.delete_before(log_start.min(replication.high_watermark()))
                    }
                    _ => {}
                }
                self.damage.repair_failed(&failure, &self.state, &mut cx.timers);
            }
        }
    }

    /// Reads the whole log again after a repair, once nothing else needs the state.
    fn start_replay(&mut self, cx: &mut Context) {
        if !self.damage.is_backing_off() && self.state.aborts.is_idle() && self.loader.is_idle() {
            self.appends.prepare(self.state.key, &cx.jobs, self.state.replay_job());
        }
    }

    fn replayed(&mut self, outcome: Result<Box<Derived>, LogError>, cx: &mut Context) {
        self.appends.prepared();
        match outcome {
            Ok(derived) => {
                self.state.replayed(*derived);
                self.loader.forget_aborts();
                self.retry_parked_reads(cx);
            }
            Err(error) => self.damage.repair_failed(&Failure::Log(error), &self.state, &mut cx.timers),
        }
    }

    /// Takes in a failed write that has left nothing in doubt, and logs it with `outlook`.
    fn note_failure(&mut self, error: &LogError, outlook: &str) {
        if error.is_disk_failure() {
            return self.state.fail(error);
        }
        self.damage.suspect(self.state.offset_named_by(error));
        self.state.log.disk.note(error);
        tracing::error!(target: "spool::repeated", "{error}; {outlook}");
    }

    /// Returns whether its data directory is offline.
    pub fn fail_if_offline(&mut self, cx: &mut Context) -> bool {
        let is_offline = self.state.is_offline();
        if is_offline {
            self.state.has_failed = true;
            self.report_failure(cx);
        }
        is_offline
    }

    fn report_failure(&mut self, cx: &mut Context) {
        self.cancel_compaction_if_barred(cx);
        self.role.report_failure(&self.state, &cx.broker);
    }

    fn emit(&self, effect: Effect, cx: &mut Context) {
        cx.effects.push_back((self.state.key, effect));
    }
}

/// What a producer is told of a failure. The broker's log has the path.
fn storage_error(error: &LogError) -> ApiError {
    let cause = error.io_kind().map_or("see its log".into(), |kind| kind.to_string());
    ApiError::new(ErrorCode::KafkaStorageError, format!("the broker cannot write this partition: {cause}"))
}

fn failed_earlier() -> ApiError {
    ApiError::new(
        ErrorCode::KafkaStorageError,
        "a write to this partition's disk has failed; see the broker's log",
    )
}
