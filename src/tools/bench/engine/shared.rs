//! What the workers and their supervisor share. A healthy worker only uses atomics here.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, Thread};
use std::time::Instant;

use jiff::Timestamp;

use super::backlog::BacklogProgress;
use super::check::{Ledger, Stream};
use super::encoder::Encoder;
use super::{Assignment, Job, Plan};
use crate::protocol::marker::Producer;
use crate::tools::bench::load::{Kind, Values};
use crate::tools::bench::{Context, Result};

/// Flat out, producers like Java's wait while the groups are this far behind on average.
const MAX_LAG_BYTES: u64 = 64 << 20;

/// Who leads each partition, and where its log starts. Partitions are numbered through all the topics.
#[derive(Clone, Default, PartialEq)]
pub struct Routing {
    /// Addresses are only ever added, so an index names the same broker for the whole run.
    pub brokers: Vec<String>,
    pub leaders: Vec<Option<usize>>,
    /// As last asked for, which is only when a consumer or the disk cap needs them.
    pub log_starts: Vec<i64>,
    /// Of each group or transactional producer, as an index into `brokers`.
    pub coordinators: Vec<usize>,
    /// For each broker that the metadata has ever had, whether it has it still.
    pub is_listed: BTreeMap<String, bool>,
}

impl Routing {
    pub fn index_of(&mut self, address: String) -> usize {
        self.brokers.iter().position(|known| *known == address).unwrap_or_else(|| {
            self.brokers.push(address);
            self.brokers.len() - 1
        })
    }

    /// A fenced broker may be frozen, and never answer.
    pub fn is_fenced(&self, broker: usize) -> bool {
        self.is_listed.get(&self.brokers[broker]) == Some(&false)
    }

    pub fn led_by(&self, broker: usize) -> Vec<u32> {
        (0..self.leaders.len() as u32).filter(|&index| self.leaders[index as usize] == Some(broker)).collect()
    }
}

/// Nanoseconds since the load began.
#[derive(Clone, Copy)]
pub struct Clock {
    began: Instant,
    pub began_at: Timestamp,
    unix_millis: i64,
}

impl Clock {
    pub fn start() -> Self {
        let began_at = Timestamp::now();
        Self { began: Instant::now(), began_at, unix_millis: began_at.as_millisecond() }
    }

    pub fn now(&self) -> u64 {
        self.began.elapsed().as_nanos() as u64
    }

    pub fn unix_millis(&self, time: u64) -> i64 {
        self.unix_millis + (time / 1_000_000) as i64
    }
}

/// A group's place in one partition.
#[derive(Default)]
struct Offsets {
    position: AtomicI64,
    /// The last that the broker acknowledged.
    committed: AtomicI64,
}

pub struct Shared<'a> {
    pub plan: &'a Plan<'a>,
    /// Differs between runs, for the stamps.
    pub run: u32,
    pub values: Arc<Values>,
    /// Of each idempotent producer.
    pub identities: Vec<Producer>,
    routing: Mutex<Routing>,
    /// Counts the times that the workers were to look at `routing` and at their links.
    pub routing_version: AtomicU64,
    /// A worker met an error that fresh routing may fix.
    pub stale: AtomicBool,
    pub needs_log_starts: AtomicBool,
    pub needs_coordinators: AtomicBool,
    last_trouble: Mutex<Option<String>>,
    supervisor: Thread,
    /// The end of the measured window. The disk cap and a backlog's drain bring it forward.
    pub end: AtomicU64,
    pub aborted: AtomicBool,
    /// The end of the latest pause that a quota has imposed, or 0.
    pub throttled_until: AtomicU64,
    pub sent_records: AtomicU64,
    pub sent_bytes: AtomicU64,
    acknowledged: AtomicU64,
    /// Records read or passed over, by the consumers that never pause and by those that do.
    read: [AtomicU64; 2],
    pub commits: AtomicU64,
    /// Connections that closed, and batches that were refused for the moment.
    pub interruptions: AtomicU64,
    /// Producers stop when `sent_bytes` would pass this. It rises as retention frees the disk.
    pub allowed_bytes: AtomicU64,
    request_bytes: u64,
    /// Threads whose producers have not yet written their part of the ledger.
    pub producing: AtomicUsize,
    ledger: Mutex<Ledger>,
    /// By group, then by partition of its topic.
    offsets: Vec<Offsets>,
    pub backlog: Option<BacklogProgress>,
    /// Where each partition ends, once nothing more will be written.
    pub ends: OnceLock<Vec<i64>>,
}

impl<'a> Shared<'a> {
    /// The calling thread is the supervisor.
    pub fn new(plan: &'a Plan<'a>, routing: Routing, identities: Vec<Producer>) -> Self {
        let load = plan.load;
        let (ledger, ends) = match plan.job {
            Job::Replay(backlog) => (backlog.ledger.clone(), OnceLock::from(backlog.ends.clone())),
            _ => (Ledger::new(plan.threads(), load.all_partitions()), OnceLock::new()),
        };
        let made_up = || {
            // A value that came twice in a batch would compress too well.
            let in_a_batch =
                load.batch_bound() / load.payload_bytes() * if load.clients.is_some() { 20 } else { 1 };
            let count = load
                .payload_count
                .map_or(in_a_batch.max(1_000.min((1 << 20) / load.record_bytes)), u64::from);
            Arc::new(Values::made_up(count, load.record_bytes as usize, load.compressible_percent))
        };
        Self {
            plan,
            run: crc32c::crc32c(plan.topics.names[0].as_bytes()),
            values: load.values.clone().unwrap_or_else(made_up),
            identities,
            routing: Mutex::new(routing),
            routing_version: AtomicU64::new(0),
            stale: AtomicBool::new(false),
            needs_log_starts: AtomicBool::new(false),
            needs_coordinators: AtomicBool::new(false),
            last_trouble: Mutex::new(None),
            supervisor: thread::current(),
            end: AtomicU64::new(plan.window().end),
            aborted: AtomicBool::new(false),
            throttled_until: AtomicU64::new(0),
            sent_records: AtomicU64::new(0),
            sent_bytes: AtomicU64::new(0),
            acknowledged: AtomicU64::new(0),
            read: Default::default(),
            commits: AtomicU64::new(0),
            interruptions: AtomicU64::new(0),
            allowed_bytes: AtomicU64::new(plan.disk_bytes),
            request_bytes: load.batch_bound() * u64::from(load.fixed.request_batches),
            producing: AtomicUsize::new(plan.threads().min(plan.producers() as usize)),
            ledger: Mutex::new(ledger),
            offsets: (0..load.groups() as usize * load.partitions as usize)
                .map(|_| Offsets::default())
                .collect(),
            backlog: (load.kind == Kind::Backlog).then(|| BacklogProgress::new(load)),
            ends,
        }
    }

    pub fn encoder(&self) -> Result<Encoder<'_>> {
        Encoder::new(self.plan.load, &self.values, self.run).context(|| "cannot make a compressor".into())
    }

    pub fn routing(&self) -> MutexGuard<'_, Routing> {
        self.routing.lock().expect("a panic ends the process")
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().expect("a panic ends the process")
    }

    pub fn last_trouble(&self) -> MutexGuard<'_, Option<String>> {
        self.last_trouble.lock().expect("a panic ends the process")
    }

    /// Asks the supervisor for fresh routing, and keeps the cause in case the run times out.
    pub fn report_trouble(&self, cause: impl ToString) {
        *self.last_trouble() = Some(cause.to_string());
        if !self.stale.swap(true, Release) {
            self.supervisor.unpark();
        }
    }

    /// Records a reply's throttle time, for which the broker does not read from the connection.
    pub fn note_throttle(&self, millis: i32, now: u64) {
        if millis > 0 {
            self.throttled_until.fetch_max(now + millis as u64 * 1_000_000, Relaxed);
        }
    }

    pub fn note_sent(&self, records: u64, bytes: u64) {
        self.sent_records.fetch_add(records, Relaxed);
        self.sent_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn note_acknowledged(&self, records: u64) {
        self.acknowledged.fetch_add(records, Relaxed);
    }

    pub fn note_read(&self, records: u64, pauses: bool) {
        self.read[usize::from(pauses)].fetch_add(records, Relaxed);
    }

    /// The records acknowledged or read so far.
    pub fn progress(&self) -> u64 {
        self.read.iter().chain([&self.acknowledged]).map(|count| count.load(Relaxed)).sum()
    }

    /// The records that the groups which pause have yet to read.
    pub fn backlog_lag(&self) -> u64 {
        let written = self.acknowledged.load(Relaxed) * u64::from(self.plan.load.paused_groups());
        written.saturating_sub(self.read[1].load(Relaxed))
    }

    /// The records that all the groups have yet to read, in a load without a backlog.
    fn lag(&self) -> u64 {
        let written = self.acknowledged.load(Relaxed) * u64::from(self.plan.load.subscriptions());
        written.saturating_sub(self.read[0].load(Relaxed))
    }

    pub fn consumers_are_behind(&self) -> bool {
        // Retention keeps an eighth of the cap.
        let most = MAX_LAG_BYTES.min(self.plan.disk_bytes / 32) * u64::from(self.plan.load.subscriptions());
        self.lag() * self.plan.load.payload_bytes() > most
    }

    /// For when nothing moves: records that the broker has lost would otherwise hold the producers for good.
    pub fn forget_lag(&self) {
        if self.plan.load.rate.is_none() && self.consumers_are_behind() {
            self.note_read(self.lag(), false);
        }
    }

    pub fn disk_has_room(&self) -> bool {
        self.sent_bytes.load(Relaxed) + self.request_bytes <= self.allowed_bytes.load(Relaxed)
    }

    pub fn finish_producing(&self, thread: usize, streams: Vec<Stream>) {
        self.ledger().enter(thread, streams);
        self.producing.fetch_sub(1, Release);
        self.supervisor.unpark();
    }

    /// `None` for a reader, which has no group.
    fn offsets(&self, group: u32, partition: u32) -> Option<&Offsets> {
        let partitions = self.plan.load.partitions as usize;
        self.offsets.get(group as usize * partitions + partition as usize % partitions)
    }

    pub fn note_position(&self, group: u32, partition: u32, position: i64) {
        if let Some(offsets) = self.offsets(group, partition) {
            offsets.position.store(position, Relaxed);
        }
    }

    pub fn position(&self, group: u32, partition: u32) -> i64 {
        self.offsets(group, partition).map_or(0, |offsets| offsets.position.load(Relaxed))
    }

    pub fn note_commit(&self, assignment: &Assignment, committed: &[i64]) {
        let all =
            assignment.partitions.clone().filter_map(|partition| self.offsets(assignment.group, partition));
        all.zip(committed).for_each(|(offsets, offset)| offsets.committed.store(*offset, Relaxed));
        self.commits.fetch_add(1, Relaxed);
    }

    pub fn committed(&self, group: u32, partition: u32) -> i64 {
        self.offsets(group, partition).map_or(0, |offsets| offsets.committed.load(Relaxed))
    }
}
