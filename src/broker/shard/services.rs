//! What a shard lends its partitions: the ring, the worker threads, timers and the time.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::cleaner::Line;
use super::compaction::Schedule;
use super::held::Notes;
use super::journal::Journals;
use super::open_segments::OpenSegments;
use super::recovery_points::Turns;
use super::repair::Scrub;
use super::replication::{Links, Throttles};
use super::syncs::Rounds;
use super::upkeep::JobDone;
use super::{Command, Mailboxes, Message, Outbox, Report, millis};
use crate::broker::catalog::Catalog;
use crate::broker::ids::{PartitionKey, ShardId};
use crate::broker::peer::{self, Dialled};
use crate::broker::reply::{MailSender, Replies, Reply};
use crate::config::Settings;
use crate::io::clock::Instant;
use crate::io::{Backend, FileRing, WorkerPool, machine, wall_clock_ms};
use crate::metrics::{Metrics, ShardMetrics};
use crate::security::{Guard, Security};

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
    /// The rounds of syncs, which have to end within a second.
    pub(super) syncer: WorkerPool,
    pub(super) scrub: WorkerPool,
    /// Repairs, and the checks of segments that are under suspicion.
    pub(super) repair: WorkerPool,
    /// Large batches, lookups by time and large replies.
    pub compute: WorkerPool,
    /// Passes of compaction, of which each shard has one at a time.
    pub cleaner: WorkerPool,
    pub(super) cleaner_line: Arc<Line>,
    /// Looks up the names of other brokers, one at a time for each link or line of a shard.
    pub resolver: WorkerPool,
    pub(super) throttles: Arc<Throttles>,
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
            cleaner_line: Arc::default(),
            resolver: WorkerPool::eager("resolver", 2)?,
            throttles: Arc::default(),
        })
    }
}

/// What all the shards of a process have in common.
#[derive(Clone)]
pub struct Shared {
    pub backend: Backend,
    pub settings: Arc<Settings>,
    pub mailboxes: Mailboxes,
    pub workers: Workers,
    pub metrics: Arc<Metrics>,
    pub security: Arc<Security>,
    pub reports: crate::io::channel::Sender<Report>,
}

pub(super) enum Timer {
    Retention,
    Compaction,
    ProducerExpiry,
    Flush(PartitionKey),
    SyncRound,
    Notes,
    Scrub,
    Check(PartitionKey),
    Repair(PartitionKey),
    Journal(usize),
    RecoveryPoints,
    Replication(PartitionKey),
    /// The delay of deleted segments, or of obsolete files of aborts, is over.
    Remove(Vec<PathBuf>),
}

/// Who waits for an operation of the ring.
pub(super) enum Issuer {
    Replica(PartitionKey),
    Journal(usize),
}

pub(super) type TimerId = (Instant, u64);

pub struct Services {
    pub id: ShardId,
    pub settings: Arc<Settings>,
    pub metrics: Arc<ShardMetrics>,
    pub mailboxes: Mailboxes,
    pub workers: Workers,
    outbox: Outbox,
    pub replies: Replies,
    /// For a worker that answers in place of the shard.
    pub worker_replies: MailSender<Reply>,
    pub ring: FileRing<Issuer>,
    pub journals: Journals,
    pub turns: Turns,
    pub rounds: Rounds,
    pub notes: Notes,
    pub scrub: Scrub,
    pub open_segments: OpenSegments,
    pub now: Now,
    pub urgent_jobs: usize,
    pub compactions: Schedule,
    /// The last one that the shard was told to follow.
    pub catalog: Arc<Catalog>,
    pub links: Links,
    /// That of the listener through which brokers reach each other.
    pub guard: Arc<Guard>,
    reports: crate::io::channel::Sender<Report>,
    /// Where the steady clock of replication starts.
    origin: Instant,
    timers: BTreeMap<TimerId, Timer>,
    timers_made: u64,
}

impl Services {
    pub fn new(id: ShardId, shared: &Shared) -> io::Result<Self> {
        Ok(Self {
            id,
            settings: shared.settings.clone(),
            metrics: shared.metrics.shards[id.index()].clone(),
            mailboxes: shared.mailboxes.clone(),
            workers: shared.workers.clone(),
            outbox: Outbox::new(id, shared.mailboxes.clone()),
            replies: Replies::default(),
            worker_replies: shared.mailboxes.sender(Message::Reply),
            ring: FileRing::new(&shared.backend)?,
            journals: Journals::default(),
            turns: Turns::default(),
            rounds: Rounds::default(),
            notes: Notes::default(),
            scrub: Scrub::default(),
            open_segments: OpenSegments::new(machine::descriptor_limit(), shared.mailboxes.shards().len()),
            now: Now::read(),
            urgent_jobs: 0,
            compactions: Schedule::default(),
            catalog: Arc::new(Catalog::new(shared.settings.clone())),
            links: Links::default(),
            guard: shared.security.listeners[shared.settings.inter_broker_listener].clone(),
            reports: shared.reports.clone(),
            origin: Instant::now(),
            timers: BTreeMap::new(),
            timers_made: 0,
        })
    }

    /// The replies so far go into it first, so that all messages leave in the order in which they were made.
    #[inline]
    pub fn outbox(&mut self) -> &mut Outbox {
        self.outbox.send_replies(&mut self.replies);
        &mut self.outbox
    }

    pub fn resolve(
        &self,
        name: String,
        is_retry: bool,
        then: impl FnOnce(io::Result<Dialled>) -> Command + Send + 'static,
    ) {
        let (shard, mailboxes) = (self.id, self.mailboxes.clone());
        let answer = move |dialled| mailboxes.post((shard, Message::Command(then(dialled))));
        peer::resolve(&self.workers.resolver, self.guard.clone(), name, is_retry, answer);
    }

    pub fn run_urgent(&mut self, key: PartitionKey, job: impl FnOnce() -> JobDone + Send + 'static) {
        self.urgent_jobs += 1;
        self.run_on(&self.workers.urgent, key, job);
    }

    pub fn run_in_background(&self, key: PartitionKey, job: impl FnOnce() -> JobDone + Send + 'static) {
        self.run_on(&self.workers.background, key, job);
    }

    pub fn run_on(
        &self,
        pool: &WorkerPool,
        key: PartitionKey,
        job: impl FnOnce() -> JobDone + Send + 'static,
    ) {
        self.run_for_shard(pool, move || Command::JobDone(key, Box::new(job())));
    }

    /// The job's result comes back to this shard.
    pub fn run_for_shard(&self, pool: &WorkerPool, job: impl FnOnce() -> Command + Send + 'static) {
        let (id, mailboxes) = (self.id, self.mailboxes.clone());
        pool.run(move || mailboxes.post((id, Message::Command(job()))));
    }

    /// Sets a timer, which fires in a later turn.
    pub fn after(&mut self, ms: i64, timer: Timer) {
        self.set_timer(self.now.instant + millis(ms), timer);
    }

    /// The same for a time of [`Self::steady_ms`].
    pub fn at(&mut self, steady_ms: i64, timer: Timer) -> TimerId {
        self.set_timer(self.instant_of(steady_ms), timer)
    }

    fn set_timer(&mut self, at: Instant, timer: Timer) -> TimerId {
        self.timers_made += 1;
        self.timers.insert((at, self.timers_made), timer);
        (at, self.timers_made)
    }

    pub fn cancel(&mut self, timer: TimerId) {
        self.timers.remove(&timer);
    }

    #[inline]
    pub fn steady_ms(&self) -> i64 {
        let elapsed = self.now.instant.saturating_duration_since(self.origin);
        elapsed.as_secs() as i64 * 1000 + i64::from(elapsed.subsec_millis())
    }

    pub fn instant_of(&self, steady_ms: i64) -> Instant {
        self.origin + millis(steady_ms)
    }

    pub fn report(&self, report: Report) {
        // A partition has at most one of each kind waiting, and nobody listens once the node stops.
        let _ = self.reports.send(report);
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
}
