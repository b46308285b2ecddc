//! One partition on its core: its log, its producers, and the I/O that it has in flight.
//!
//! `append.rs`, `reads.rs`, `upkeep.rs`, `compaction.rs` and `deletion.rs` hold the things that it does.

use std::io;

use crossbeam::channel::Sender;

use super::append::Appends;
use super::compaction::Compaction;
use super::deletion::Deletions;
use super::reads::Reads;
use super::services::Services;
use super::upkeep::Upkeep;
use super::{PartitionKey, PartitionRequest};
use crate::config::TopicSettings;
use crate::log::{self, Log, LogError, Replay};
use crate::partition::Producers;
use crate::protocol::batch::BatchHeader;
use crate::protocol::wire::Malformed;
use crate::protocol::{ApiError, ErrorCode};
use crate::runtime::{FileOp, wall_clock_ms};

/// A partition that no core has: before it is adopted, and after it is released.
pub struct StoredPartition {
    pub key: PartitionKey,
    settings: TopicSettings,
    leader_epoch: i32,
    log: Log,
    producers: Producers,
    failed: bool,
}

struct ProducerReplay {
    producers: Producers,
    now: i64,
}

impl Replay for ProducerReplay {
    fn restore(&mut self, snapshot: &[u8]) -> Result<(), Malformed> {
        Producers::from_snapshot(snapshot).map(|producers| self.producers = producers)
    }

    fn replay(&mut self, batch: &BatchHeader) {
        self.producers.record(batch, self.now);
    }

    fn snapshot(&self) -> Vec<u8> {
        self.producers.snapshot()
    }
}

impl StoredPartition {
    /// Recovers the partition in `dir`, and says how many bytes that read. It blocks.
    pub fn open(
        dir: &std::path::Path,
        key: PartitionKey,
        settings: TopicSettings,
        leader_epoch: i32,
    ) -> Result<(Self, u64), LogError> {
        let mut replay = ProducerReplay { producers: Producers::default(), now: wall_clock_ms() };
        let (log, scanned) = log::recover(dir, &settings, &mut replay)?;
        Ok((Self { key, settings, leader_epoch, log, producers: replay.producers, failed: false }, scanned))
    }

    /// Syncs the partition and stores its recovery point. It blocks. A partition that has failed is
    /// left for the next start to scan.
    pub fn close(self) -> Result<(), LogError> {
        if self.failed { Ok(()) } else { self.log.close(self.producers.snapshot()) }
    }
}

pub(super) struct Replica {
    pub key: PartitionKey,
    pub settings: TopicSettings,
    pub leader_epoch: i32,
    pub log: Log,
    pub producers: Producers,
    pub appends: Appends,
    pub reads: Reads,
    pub upkeep: Upkeep,
    pub compaction: Compaction,
    pub deletions: Deletions,
    /// It is on the shard's list for the end of this turn.
    pub touched: bool,
    /// A write or a sync has failed in a way that only a restart can sort out. Reads go on.
    pub failed: bool,
    leaving: Option<Sender<StoredPartition>>,
}

impl Replica {
    pub fn new(
        StoredPartition { key, settings, leader_epoch, log, producers, failed }: StoredPartition,
    ) -> Self {
        Self {
            key,
            settings,
            leader_epoch,
            appends: Appends::new(&log),
            log,
            producers,
            reads: Reads::default(),
            upkeep: Upkeep::default(),
            compaction: Compaction::default(),
            deletions: Deletions::new(),
            touched: false,
            failed,
            leaving: None,
        }
    }

    pub fn handle(&mut self, request: PartitionRequest, services: &mut Services) {
        match request {
            PartitionRequest::Append(asker, batch) => self.queue_append(asker, batch),
            PartitionRequest::Read(asker, request) => self.read(asker, request, services),
            PartitionRequest::Unwatch(asker) => self.reads.forget(asker),
            PartitionRequest::FindOffset(request) => self.find_offset(request, services),
            PartitionRequest::Size(ticket) => services.postman.redeem(ticket, Some(self.log.size())),
            PartitionRequest::DeleteRecords(request) => self.delete_records(request, services),
        }
    }

    pub fn file_op_done(&mut self, op: FileOp, outcome: io::Result<usize>, services: &mut Services) {
        match op {
            FileOp::Read(range, bytes) => self.warmed(range, outcome.map(|_| bytes), services),
            op => self.append_op_done(op, outcome, services),
        }
    }

    /// Starts whatever can start now.
    pub fn advance(&mut self, services: &mut Services) {
        self.advance_appends(services);
        self.advance_compaction(services);
        if !self.deletions.is_empty() {
            self.answer_deletions(services);
        }
        if !self.is_leaving() && !self.failed {
            self.advance_upkeep(services);
        }
    }

    /// Stops taking writes until the next start.
    pub fn fail(&mut self, error: &LogError) {
        if !std::mem::replace(&mut self.failed, true) {
            tracing::error!("{error}; {} takes no more writes until a restart", self.log.dir().display());
        }
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving.is_some()
    }

    pub fn begin_leaving(&mut self, to: Sender<StoredPartition>, services: &mut Services) {
        self.leaving = Some(to);
        self.refuse_queued_appends(&ErrorCode::UnknownTopicOrPartition.into(), services);
        self.refuse_waiting_reads(ErrorCode::UnknownTopicOrPartition, services);
    }

    /// Only with no job left can the folder be closed, or give way to another of the same name.
    pub fn is_ready_to_leave(&self) -> bool {
        self.is_leaving()
            && self.appends.is_idle()
            && self.reads.is_idle()
            && self.upkeep.is_idle()
            && self.compaction.is_idle()
    }

    pub fn leave(self) {
        let Self { key, settings, leader_epoch, log, producers, failed, leaving, .. } = self;
        if let Some(to) = leaving {
            // The channel is unbounded, and its receiver waits for every partition that it asked for.
            let _ = to.send(StoredPartition { key, settings, leader_epoch, log, producers, failed });
        }
    }
}

/// What a producer is told of a failure. The broker's log has the path.
pub(super) fn storage_error(error: &LogError) -> ApiError {
    let cause = error.io_kind().map_or("see its log".into(), |kind| kind.to_string());
    ApiError::new(ErrorCode::KafkaStorageError, format!("the broker cannot write this partition: {cause}"))
}
