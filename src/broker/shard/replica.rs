//! One partition on its core: its log, its producers, and the I/O that it has in flight.
//!
//! `append/`, `reads.rs`, `isolation.rs`, `upkeep.rs`, `recovery_points.rs`, `compaction.rs`, `deletion.rs`,
//! `disk.rs`, `held.rs`, `syncs/`, `repair/` and `replication/` hold the things that it does.

use std::io;

use super::PartitionRequest;
use super::append::{Appends, failed_earlier};
use super::compaction::Compaction;
use super::deletion::Deletion;
use super::held::Noted;
use super::isolation::Isolation;
use super::reads::Reads;
use super::repair::Damage;
use super::replication::{Duties, Feeds, Following};
use super::services::Services;
use super::stored::{self, Derived, StoredPartition};
use super::syncs::Syncs;
use super::upkeep::Upkeep;
use crate::broker::ids::PartitionKey;
use crate::broker::replica::{Producers, Replication};
use crate::cluster::metadata::PartitionId;
use crate::config::TopicSettings;
use crate::io::FileOp;
use crate::io::channel::Sender;
use crate::protocol::{ApiError, ErrorCode};
use crate::storage::{AbortIndex, Condition, Log, LogError, SyncedRange};

pub struct Replica {
    pub key: PartitionKey,
    pub settings: TopicSettings,
    pub log: Log,
    pub producers: Producers,
    pub aborted: AbortIndex,
    pub isolation: Isolation,
    pub replication: Replication,
    pub duties: Duties,
    pub feeds: Feeds,
    pub following: Following,
    pub appends: Appends,
    pub syncs: Syncs,
    pub noted: Noted,
    pub damage: Damage,
    pub reads: Reads,
    pub upkeep: Upkeep,
    pub compaction: Compaction,
    /// Each holds memory on the core of its connection, which bounds their number.
    pub deletions: Vec<Deletion>,
    /// It is on the shard's list for the end of this turn.
    pub touched: bool,
    /// A write or a sync has failed in a way that only a restart can sort out. Reads go on.
    pub failed: bool,
    pub failure_is_reported: bool,
    pub leaving: Option<Sender<StoredPartition>>,
}

impl Replica {
    pub fn new(
        StoredPartition {
            key,
            settings,
            log,
            mut derived,
            stored_watermark,
            failed,
            held,
            in_doubt_from,
            ..
        }: StoredPartition,
    ) -> Self {
        let replication =
            Replication::new(derived.epochs, log.end_offset(), stored_watermark.max(log.start_offset()));
        // Aborts before the watermark go to files at once, and then only a replay can take them back.
        derived.producers.committed_to(replication.high_watermark());
        Self {
            key,
            settings,
            appends: Appends::new(),
            syncs: Syncs::new(&log),
            noted: Noted::new(held),
            damage: Damage::new(log.damaged_offsets()),
            log,
            producers: derived.producers,
            aborted: derived.aborted,
            isolation: Isolation::new(in_doubt_from),
            duties: Duties::new(replication.high_watermark(), stored_watermark.max(0)),
            replication,
            feeds: Feeds::default(),
            following: Following::default(),
            reads: Reads::default(),
            upkeep: Upkeep::default(),
            compaction: Compaction::default(),
            deletions: Vec::new(),
            touched: false,
            failed,
            failure_is_reported: false,
            leaving: None,
        }
    }

    pub fn id(&self) -> Option<PartitionId> {
        self.duties.id
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    pub fn producers(&self) -> &Producers {
        &self.producers
    }

    pub fn replication(&self) -> &Replication {
        &self.replication
    }

    pub fn high_watermark(&self) -> i64 {
        self.replication.high_watermark()
    }

    pub fn derived(&self) -> Derived {
        let (producers, epochs) = (self.producers.clone(), self.replication.epochs().clone());
        Derived { producers, aborted: self.aborted.clone(), epochs, log_end: Some(self.log.end_offset()) }
    }

    /// What a checkpoint at the end of the log stores.
    pub fn snapshot(&self) -> Vec<u8> {
        stored::snapshot(
            &self.producers,
            &self.aborted,
            self.replication.epochs(),
            Some(self.log.end_offset()),
        )
    }

    pub fn handle(&mut self, request: PartitionRequest, services: &mut Services) {
        match request {
            PartitionRequest::Append(reply_to, batch, acks) => {
                self.queue_append(reply_to, batch, acks, services)
            }
            PartitionRequest::Feed(reply_to, request) => self.feed(reply_to, request, services),
            PartitionRequest::Read(reply_to, request) => self.read(reply_to, request, services),
            PartitionRequest::Unwatch(reply_to) => self.reads.forget(reply_to),
            PartitionRequest::FindOffset(request) => self.find_offset(request, services),
            PartitionRequest::Producers(oneshot) => {
                services.replies.complete(oneshot, Ok(self.producers.outlines()))
            }
            PartitionRequest::Size(oneshot) => services.replies.complete(oneshot, Some(self.log.size())),
            PartitionRequest::DeleteRecords(request) => self.delete_records(request, services),
        }
    }

    pub fn file_op_done(&mut self, op: FileOp, outcome: io::Result<usize>, services: &mut Services) {
        match op {
            FileOp::Read(range, bytes) => self.warmed(range, outcome.map(|_| bytes), services),
            FileOp::SyncData(file) => {
                let failure = |source| LogError::Io { action: "sync", path: file.path().into(), source };
                self.file_sync_ended(outcome.map(drop).map_err(failure), services);
            }
            op => self.append_op_done(op, outcome, services),
        }
    }

    /// Starts whatever can start now.
    pub fn advance(&mut self, services: &mut Services) {
        self.lead_if_due(services);
        self.advance_compaction(services);
        self.advance_damage(services);
        self.move_recovery_point_if_due();
        self.advance_appends(services);
        self.advance_syncs(services);
        self.report_log_if_due(services);
        self.note_what_it_holds(services);
        if self.duties.is_replicated {
            self.advance_replication(services);
        }
        if !self.deletions.is_empty() {
            self.answer_deletions(services);
        }
        if self.failed {
            self.refuse_unsynced(&failed_earlier(), services);
            self.report_failure(services);
        } else if !self.is_leaving() && !self.is_cut_deeply() {
            self.advance_upkeep(services);
        }
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving.is_some()
    }

    pub fn begin_leaving(&mut self, to: Sender<StoredPartition>, services: &mut Services) {
        self.leaving = Some(to);
        self.take_role(services);
    }

    /// Only with no job left, and no entry in a journal, can the folder be closed, or give way to another of the
    /// same name. Entries that cannot be retired stay for the next start.
    pub fn is_ready_to_leave(&self, services: &mut Services) -> bool {
        self.is_leaving()
            && self.appends.is_idle()
            && self.syncs.is_idle()
            && self.reads.is_idle()
            && self.upkeep.is_idle()
            && self.compaction.is_idle()
            && !(self.duties.is_storing || self.isolation.is_paging)
            && (services.journals.release(self.key)
                || services.journals.is_stuck_on(self.key)
                || self.log.disk.condition() == Condition::Offline)
    }

    pub fn leave(self) {
        let (derived, stored_watermark) = (self.derived(), self.duties.stored_watermark);
        let high_watermark = self.duties.is_replicated.then(|| self.high_watermark());
        // Closing syncs it all.
        let held = Some(SyncedRange { start_offset: self.log.start_offset(), ..self.held(i64::MAX) });
        let (id, Self { key, settings, log, failed, leaving, .. }) = (self.duties.id, self);
        if let Some(to) = leaving {
            // The channel is unbounded, and its receiver waits for every partition that it asked for.
            let _ = to.send(StoredPartition {
                key,
                settings,
                log,
                derived,
                stored_watermark,
                high_watermark,
                failed,
                held,
                id,
                shortfall: None,
                in_doubt_from: None,
            });
        }
    }
}

/// What a producer is told of a failure. The broker's log has the path.
pub(super) fn storage_error(error: &LogError) -> ApiError {
    let cause = error.io_kind().map_or("see its log".into(), |kind| kind.to_string());
    ApiError::new(ErrorCode::KafkaStorageError, format!("the broker cannot write this partition: {cause}"))
}
