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

mod progress;
mod rounds;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::Acks;
use super::journal::{MAX_JOURNALLED_BYTES, Offer};
use super::replica::{Replica, storage_error};
use super::services::{Issuer, Services, Timer};
use super::upkeep::JobDone;
use crate::broker::reply::{Answer, ReplyTo};
use crate::io::{DataFile, FileOp};
use crate::protocol::ApiError;
use crate::protocol::produce::Appended;
use crate::storage::{Log, LogError, Synced, journal};
pub use progress::Covered;
use progress::Progress;
pub use rounds::RoundEnded;
pub(super) use rounds::Rounds;

/// How soon a sync that could not start is tried again.
const RETRY_MS: i64 = 1000;

pub(super) struct Syncs {
    progress: Progress<Offer>,
    /// Records since the last write that had to be synced, for `flush.messages`.
    unsynced_records: i64,
    /// Each holds memory on the core of its connection, which bounds their number.
    waiting: VecDeque<Reply>,
    /// The last write, for the consumers that wait for it to be committed.
    last_write: Option<(Range<i64>, Bytes)>,
    is_in_round: bool,
    flush_timer_is_set: bool,
    is_resting: bool,
}

/// The answer to a batch that is in the log.
pub(super) struct Reply {
    pub reply_to: ReplyTo,
    pub appended: Appended,
    pub next_offset: i64,
    pub acks: Acks,
}

/// A write that has completed.
pub(super) struct Written {
    pub offsets: Range<i64>,
    pub records: i64,
    pub has_acks_all: bool,
    pub file: Arc<DataFile>,
    pub position: u64,
    pub buffers: SmallVec<[Bytes; 1]>,
}

impl Syncs {
    /// What a killed process wrote after the recovery point may be unsynced.
    pub fn new(log: &Log) -> Self {
        Self {
            progress: Progress::new(log.recovery_point().max(log.first_offset())),
            unsynced_records: 0,
            waiting: VecDeque::new(),
            last_write: None,
            is_in_round: false,
            flush_timer_is_set: false,
            is_resting: false,
        }
    }

    pub fn synced(&self) -> i64 {
        self.progress.synced()
    }

    pub fn is_behind(&self) -> bool {
        self.progress.is_behind()
    }

    pub fn is_idle(&self) -> bool {
        self.progress.is_idle()
    }

    pub fn covering(&self, end_offset: i64) -> Covered {
        self.progress.covering(end_offset)
    }

    pub fn shortened(&mut self) {
        self.progress.shortened();
    }

    pub fn cut(&mut self, log: &Log) {
        self.progress.cut(log.end_offset(), log.first_offset() == log.end_offset());
        self.last_write = None;
    }
}

impl Replica {
    /// Whether nothing may be committed that is not synced.
    fn syncs_all(&self) -> bool {
        let is_relied_on = self.duties.is_replicated || self.duties.is_internal;
        self.settings.flushes_every_write() || (self.settings.syncs && is_relied_on)
    }

    fn limit_watermark(&mut self, services: &Services) {
        let progress = &self.syncs.progress;
        self.replication
            .limit_to_synced(progress.is_behind().then(|| progress.synced()), services.steady_ms());
    }

    /// Call it before the replica takes a role, and when its settings have changed.
    pub(super) fn sync_what_is_owed(&mut self, services: &mut Services) {
        let end_offset = self.log.end_offset();
        if self.syncs_all() {
            self.syncs.progress.want(end_offset);
        } else if self.syncs.synced() < end_offset {
            self.sync_later(services);
        }
        self.limit_watermark(services);
    }

    /// Call it once the log has the write, and before it is committed. Returns whether every answer has to wait.
    pub(super) fn sync_write(&mut self, written: Written, services: &mut Services) -> bool {
        let Written { offsets, records, has_acks_all, file, position, buffers } = written;
        self.syncs.unsynced_records += records;
        let is_flushed = self.syncs.unsynced_records >= self.settings.flush_messages
            || self.settings.flushes_every_write();
        let is_awaited = (has_acks_all && self.settings.syncs) || self.syncs_all();
        if !(is_flushed || is_awaited) || self.is_catching_up_to(offsets.end) {
            self.sync_later(services);
            return false;
        }
        self.syncs.unsynced_records = 0;
        self.syncs.progress.want(offsets.end);
        self.limit_watermark(services);
        let len = buffers.iter().map(Bytes::len).sum();
        let may_journal = (1..=MAX_JOURNALLED_BYTES).contains(&len) && self.log.only_active_is_unsynced();
        if let Some(partition) = self.duties.id.filter(|_| may_journal) {
            if let ([only], false) = (&buffers[..], self.duties.is_replicated) {
                self.syncs.last_write = Some((offsets.clone(), only.clone()));
            }
            let entry =
                journal::Entry { partition, segment: self.log.active_base_offset(), position, buffers };
            let offer = Offer { key: self.key, offsets: offsets.clone(), file, entry };
            if let Some(offer) = self.syncs.progress.offer(offsets, len, offer) {
                services.journals.offer(&self.log.disk, offer);
            }
        }
        is_flushed
    }

    fn is_catching_up_to(&self, end_offset: i64) -> bool {
        self.duties.is_replicated && self.replication.lacks_committed_at(end_offset)
    }

    fn sync_later(&mut self, services: &mut Services) {
        let (syncs, settings) = (&mut self.syncs, &self.settings);
        if settings.syncs && !std::mem::replace(&mut syncs.is_in_round, true) {
            services.sync_in_next_round(self.key);
        }
        if settings.flush_ms != i64::MAX && !std::mem::replace(&mut syncs.flush_timer_is_set, true) {
            services.after(settings.flush_ms, Timer::Flush(self.key));
        }
    }

    /// `flush.ms` has passed since a write, or the pause after a sync that could not start.
    pub(super) fn flush_timer_fired(&mut self, _: &mut Services) {
        (self.syncs.flush_timer_is_set, self.syncs.is_resting) = (false, false);
        self.upkeep.wants_sync |= self.syncs.synced() < self.log.end_offset();
    }

    /// Answers now, or once the batch is synced if `is_flushed` or its `acks` ask for that.
    #[inline]
    pub(super) fn reply_when_synced(&mut self, reply: Reply, is_flushed: bool, services: &mut Services) {
        let needs_sync = is_flushed || (reply.acks != Acks::Written && self.settings.syncs);
        if needs_sync && reply.next_offset > self.syncs.synced() && self.replication.is_leader() {
            self.syncs.waiting.push_back(reply);
        } else {
            self.reply(reply, services);
        }
    }

    #[inline]
    fn reply(&mut self, Reply { reply_to, appended, next_offset, acks }: Reply, services: &mut Services) {
        match acks {
            Acks::Committed { timeout_ms } => {
                self.await_commit(reply_to, appended, next_offset, timeout_ms, services)
            }
            // A leader that was deposed during the write will have to cut it off.
            Acks::Written => {
                let outcome = self.replication.check_append(false).map(|()| appended);
                services.replies.send(reply_to, Answer::Appended(outcome.map_err(Into::into)));
            }
        }
    }

    pub(super) fn refuse_unsynced(&mut self, error: &ApiError, services: &mut Services) {
        for reply in std::mem::take(&mut self.syncs.waiting) {
            services.replies.send(reply.reply_to, Answer::Appended(Err(error.clone())));
        }
    }

    /// Starts a sync of the log's own files, if the journal does not cover what has to be synced.
    #[inline]
    pub(super) fn advance_syncs(&mut self, services: &mut Services) {
        let may_start =
            !(self.failed || self.syncs.is_resting || self.is_leaving() || self.following.is_to_be_cut());
        if !(may_start && self.syncs.progress.begin_file_sync(self.log.end_offset())) {
            return;
        }
        match self.log.append_target().filter(|_| self.log.only_active_is_unsynced()) {
            Some((file, _)) => services.ring.start(FileOp::SyncData(file.clone()), Issuer::Replica(self.key)),
            None => {
                let job = self.log.sync_job();
                services.run_urgent(self.key, move || JobDone::SyncedForAppend(job.run()));
            }
        }
    }

    pub(super) fn file_sync_ended(&mut self, outcome: Result<(), LogError>, services: &mut Services) {
        for offer in self.syncs.progress.file_sync_ended(outcome.is_ok()) {
            services.journals.offer(&self.log.disk, offer);
        }
        match outcome {
            Ok(()) => {
                services.metrics.syncs.add(1);
                self.answer_synced(services);
            }
            Err(error) => {
                self.refuse_unsynced(&storage_error(&error), services);
                self.sync_failed(&error, services);
                self.syncs.is_resting = true;
            }
        }
    }

    fn sync_failed(&mut self, error: &LogError, services: &mut Services) {
        if error.is_transient() {
            self.note_failure(error, "trying to sync again");
            services.after(RETRY_MS, Timer::Flush(self.key));
        } else {
            self.fail(error);
        }
    }

    pub(super) fn journalled(&mut self, offsets: Range<i64>, is_durable: bool, services: &mut Services) {
        self.syncs.progress.journalled(offsets, is_durable);
        self.answer_synced(services);
    }

    pub(super) fn synced_in_background(
        &mut self,
        covered: Covered,
        outcome: Result<Synced, LogError>,
        services: &mut Services,
    ) {
        match outcome {
            Ok(synced) if self.syncs.progress.synced_in_background(covered) => {
                self.log.synced(synced);
                services.metrics.syncs.add(1);
                self.answer_synced(services);
            }
            Ok(_) => {}
            Err(error) => self.sync_failed(&error, services),
        }
    }

    /// A checkpoint has synced the log that far.
    pub(super) fn recovery_point_moved(&mut self, services: &mut Services) {
        self.syncs.progress.synced_in_background(self.syncs.covering(self.log.recovery_point()));
        self.answer_synced(services);
    }

    fn answer_synced(&mut self, services: &mut Services) {
        // Another sync has failed, so what this one reports proves nothing.
        if self.failed || self.log.disk.condition() == crate::storage::Condition::Offline {
            return;
        }
        self.limit_watermark(services);
        let (synced, active) = (self.syncs.synced(), self.log.active_base_offset()..self.log.end_offset());
        let last_write = self.syncs.last_write.take_if(|(offsets, _)| offsets.end <= synced);
        let at_hand =
            last_write.filter(|(offsets, _)| offsets.start >= active.start && offsets.end == active.end);
        self.announce(at_hand.map(|(offsets, bytes)| (offsets.start, bytes)), services);
        while let Some(reply) = self.syncs.waiting.pop_front_if(|reply| reply.next_offset <= synced) {
            self.reply(reply, services);
        }
        if self.syncs.waiting.is_empty() {
            self.syncs.waiting.shrink_to(64);
        }
    }
}
