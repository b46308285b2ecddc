//! What a shard lends its partitions: the ring, the worker threads, timers and the time.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use super::cleaner::Line;
use super::compaction::Schedule;
use super::upkeep::JobDone;
use super::{Command, Mailboxes, Message, PartitionKey, Postman, ShardId, millis};
use crate::config::Settings;
use crate::metrics::{Metrics, ShardMetrics};
use crate::runtime::{FileRing, WorkerPool, host, wall_clock_ms};

/// The most segments that a shard keeps open, however high the descriptor limit is.
const MAX_OPEN_SEGMENTS: usize = 16_384;

/// The time at the start of a turn of the loop.
#[derive(Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    pub wall_ms: i64,
}

impl Now {
    pub fn read() -> Self {
        Self { instant: Instant::now(), wall_ms: wall_clock_ms() }
    }
}

/// Threads for what would block a reactor, kept apart so that slow work never holds up quick work.
#[derive(Clone)]
pub struct Workers {
    /// File calls that a client waits for: opening, rolling, the first sync of a segment.
    pub urgent: WorkerPool,
    /// Checkpoints, timed syncs and deletion.
    pub background: WorkerPool,
    /// Large batches, lookups by time and large replies.
    pub compute: WorkerPool,
    /// Passes of compaction, of which each shard has one at a time.
    pub cleaner: WorkerPool,
    pub(super) cleaner_line: Arc<Line>,
}

impl Workers {
    pub fn start(shards: usize) -> io::Result<Self> {
        Ok(Self {
            urgent: WorkerPool::eager("files", (shards + 1).clamp(3, 16))?,
            background: WorkerPool::patient("background", shards.clamp(2, 8))?,
            compute: WorkerPool::patient("compute", shards.clamp(2, 4))?,
            cleaner: WorkerPool::patient("cleaner", shards)?,
            cleaner_line: Arc::default(),
        })
    }
}

/// What all the shards of a process have in common.
#[derive(Clone)]
pub struct Shared {
    pub settings: Arc<Settings>,
    pub mailboxes: Mailboxes,
    pub workers: Workers,
    pub metrics: Arc<Metrics>,
    pub reports: crossbeam::channel::Sender<super::Report>,
}

pub(super) enum Timer {
    Retention,
    Compaction,
    ProducerExpiry,
    Flush(PartitionKey),
    /// The delay of deleted segments is over.
    Remove(Vec<PathBuf>),
}

pub(super) struct Services {
    pub id: ShardId,
    pub settings: Arc<Settings>,
    pub metrics: Arc<ShardMetrics>,
    pub mailboxes: Mailboxes,
    pub workers: Workers,
    pub postman: Postman,
    pub ring: FileRing<PartitionKey>,
    pub now: Now,
    pub urgent_jobs: usize,
    pub compactions: Schedule,
    timers: BTreeMap<(Instant, u64), Timer>,
    timers_made: u64,
    /// By base offset, in the order of opening. Some may have been dropped since.
    open_segments: VecDeque<(PartitionKey, i64)>,
    max_open_segments: usize,
}

impl Services {
    pub fn new(id: ShardId, shared: &Shared) -> io::Result<Self> {
        // Segments may have half of the descriptors, and each takes two.
        let share = host::descriptor_limit() / 4 / shared.mailboxes.shards().len();
        Ok(Self {
            id,
            settings: shared.settings.clone(),
            metrics: shared.metrics.shards[id.index()].clone(),
            mailboxes: shared.mailboxes.clone(),
            workers: shared.workers.clone(),
            postman: Postman::new(id, shared.mailboxes.clone()),
            ring: FileRing::new()?,
            now: Now::read(),
            urgent_jobs: 0,
            compactions: Schedule::default(),
            timers: BTreeMap::new(),
            timers_made: 0,
            open_segments: VecDeque::new(),
            max_open_segments: share.clamp(4, MAX_OPEN_SEGMENTS),
        })
    }

    pub fn run_urgent(&mut self, key: PartitionKey, job: impl FnOnce() -> JobDone + Send + 'static) {
        self.urgent_jobs += 1;
        self.run_on(&self.workers.urgent, key, job);
    }

    pub fn run_in_background(&self, key: PartitionKey, job: impl FnOnce() -> JobDone + Send + 'static) {
        self.run_on(&self.workers.background, key, job);
    }

    fn run_on(&self, pool: &WorkerPool, key: PartitionKey, job: impl FnOnce() -> JobDone + Send + 'static) {
        let (id, mailboxes) = (self.id, self.mailboxes.clone());
        pool.run(move || mailboxes.post((id, Message::Command(Command::JobDone(key, Box::new(job()))))));
    }

    /// Sets a timer, which fires in a later turn.
    pub fn after(&mut self, ms: i64, timer: Timer) {
        self.timers_made += 1;
        self.timers.insert((self.now.instant + millis(ms), self.timers_made), timer);
    }

    pub fn cancel_timers(&mut self, is_stale: impl Fn(&Timer) -> bool) {
        self.timers.retain(|_, timer| !is_stale(timer));
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first_key_value().map(|((at, _), _)| *at)
    }

    pub fn next_due_timer(&mut self) -> Option<Timer> {
        self.timers.first_entry().filter(|first| first.key().0 < self.now.instant).map(|first| first.remove())
    }

    pub fn segment_opened(&mut self, key: PartitionKey, base_offset: i64) {
        self.open_segments.push_back((key, base_offset));
    }

    /// The segment that has been open longest, while too many are.
    pub fn segment_to_close(&mut self) -> Option<(PartitionKey, i64)> {
        if self.open_segments.len() > self.max_open_segments { self.open_segments.pop_front() } else { None }
    }
}
