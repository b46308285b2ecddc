//! Work that a replica or a journal starts, and whose end comes back as an event: a job on a worker thread, an
//! operation of the ring, or a timer.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::cleaner::{CleanerQueue, CleanerReport};
use super::repair::RepairReport;
use super::rules::Covered;
use super::stored::Derived;
use crate::broker::ids::{PartitionKey, ShardId};
use crate::broker::reply::{MailSender, Oneshot, Reply};
use crate::io::{DataFile, WorkerPool};
use crate::storage::{
    Checked, Checkpointed, Compacted, IndexesWritten, LogError, Opened, Page, Rolled, Synced, Truncated,
    Window,
};

/// Threads for what would block a reactor, kept apart so that slow work never holds up quick work.
#[derive(Clone)]
pub struct Workers {
    /// File calls that a client waits for: opening, rolling, the first sync of a segment.
    urgent: WorkerPool,
    /// Checkpoints, timed syncs and deletion.
    pub background: WorkerPool,
    /// The rounds of syncs, which have to end within a second.
    pub syncer: WorkerPool,
    pub scrub: WorkerPool,
    /// Repairs, and the checks of segments that are under suspicion.
    pub(super) repair: WorkerPool,
    /// Long work that cannot be cut into slices: recompression, lookups by time, and replies encoded in one call.
    pub compute: WorkerPool,
    /// Passes of compaction, of which each shard has one at a time.
    pub(super) cleaner: WorkerPool,
    pub(super) cleaner_queue: Arc<CleanerQueue>,
    /// Looks up the names of other brokers, one at a time for each connection of a shard.
    pub resolver: WorkerPool,
}

impl Workers {
    pub fn start(shards: usize) -> io::Result<Self> {
        Ok(Self {
            urgent: WorkerPool::eager("files", (shards + 1).clamp(3, 16))?,
            background: WorkerPool::patient("background", shards.clamp(2, 8))?,
            syncer: WorkerPool::patient("syncer", shards.clamp(2, 8))?,
            scrub: WorkerPool::patient("scrub", 1)?,
            repair: WorkerPool::patient("repair", 2)?,
            compute: WorkerPool::patient("compute", shards.clamp(2, 4))?,
            cleaner: WorkerPool::patient("cleaner", shards)?,
            cleaner_queue: Arc::new(CleanerQueue::new(shards)),
            resolver: WorkerPool::eager("resolver", 2)?,
        })
    }
}

/// Who waits for an operation of the ring.
pub enum Issuer {
    Replica(PartitionKey),
    Journal(usize),
}

pub enum Timer {
    Replica(PartitionKey, ReplicaTimer),
    /// The journal's pause after a failure is over.
    Journal(usize),
    /// The delay of deleted segments, or of obsolete files of aborts, is over.
    Remove(Vec<PathBuf>),
}

pub enum ReplicaTimer {
    /// `flush.ms` has passed since a write, or the pause after a sync that could not start.
    Flush,
    /// The pause after a check for damage, or after a repair, is over.
    Check,
    Repair,
    Replication,
}

/// What a worker thread posts to the shard.
pub enum Completion {
    Replica(PartitionKey, Box<JobDone>),
    Journal(usize, Box<JournalJob>),
}

pub enum JobDone {
    OpenedForAppend(Opened),
    OpenedForRead(Opened),
    Rolled(Result<Rolled, LogError>),
    /// The remains of a failed write have been removed from the active segment.
    Trimmed(Result<(), LogError>),
    SyncedForAppend(Result<Synced, LogError>),
    IndexesWritten(Result<IndexesWritten, LogError>),
    SyncedOnTime(Covered, Result<Synced, LogError>),
    Checkpointed(Checkpointed),
    Cleaner(CleanerReport),
    Truncated(Box<Result<Truncated, LogError>>),
    GapsAllowed(Result<Compacted, LogError>),
    Checked(Checked),
    Repair(RepairReport),
    Replayed(Result<Box<Derived>, LogError>),
    WatermarkStored(Result<i64, LogError>),
    AbortsRead(Result<Window, LogError>),
    AbortsPaged(Result<Page, LogError>),
}

pub enum JournalJob {
    Created(Result<[Arc<DataFile>; 2], LogError>),
    /// With the index of the file.
    Retired(usize, Result<(), LogError>),
}

/// Which workers run a job, and whether the shard counts it.
pub enum JobKind {
    /// A client may be waiting for it.
    Urgent,
    Background,
    Checkpoint,
    /// A segment is under suspicion.
    Check,
}

pub trait Job<T>: FnOnce() -> T + Send + 'static {}

impl<T, F: FnOnce() -> T + Send + 'static> Job<T> for F {}

/// Starts one shard's jobs. A replica has one of each kind at a time, which bounds the workers' queues.
pub struct Jobs {
    shard: ShardId,
    workers: Workers,
    completions: MailSender<Completion>,
    replies: MailSender<Reply>,
    /// A job of either kind holds a clone until it ends, so the reference counts count them.
    urgent: Arc<()>,
    checkpoints: Arc<()>,
}

impl Jobs {
    pub fn new(
        shard: ShardId,
        workers: Workers,
        completions: MailSender<Completion>,
        replies: MailSender<Reply>,
    ) -> Self {
        Self { shard, workers, completions, replies, urgent: Arc::new(()), checkpoints: Arc::new(()) }
    }

    pub fn shard(&self) -> ShardId {
        self.shard
    }

    pub fn workers(&self) -> &Workers {
        &self.workers
    }

    /// Whether a client may be waiting for a worker.
    pub fn has_urgent(&self) -> bool {
        Arc::strong_count(&self.urgent) > 1
    }

    pub fn has_checkpoint(&self) -> bool {
        Arc::strong_count(&self.checkpoints) > 1
    }

    pub fn run(&self, kind: JobKind, key: PartitionKey, job: impl Job<JobDone>) {
        self.start(kind, move || Completion::Replica(key, Box::new(job())));
    }

    pub fn start(&self, kind: JobKind, job: impl Job<Completion>) {
        let (pool, counted) = match kind {
            JobKind::Urgent => (&self.workers.urgent, Some(self.urgent.clone())),
            JobKind::Background => (&self.workers.background, None),
            JobKind::Checkpoint => (&self.workers.background, Some(self.checkpoints.clone())),
            JobKind::Check => (&self.workers.repair, None),
        };
        let (shard, completions) = (self.shard, self.completions.clone());
        pool.run(move || {
            let completion = job();
            // It no longer counts when the shard hears of its end.
            drop(counted);
            completions.post((shard, completion));
        });
    }

    /// The worker answers in place of the shard.
    pub fn compute<T: Send + 'static>(&self, oneshot: Oneshot<T>, job: impl Job<T>) {
        let replies = self.replies.clone();
        self.workers.compute.run(move || replies.post(oneshot.complete(job())));
    }

    /// For a job that reports more than once.
    pub fn reporter<T: 'static>(
        &self,
        key: PartitionKey,
        wrap: fn(T) -> JobDone,
    ) -> Box<dyn Fn(T) + Send + Sync> {
        let (shard, completions) = (self.shard, self.completions.clone());
        Box::new(move |report| completions.post((shard, Completion::Replica(key, Box::new(wrap(report))))))
    }
}
