//! What the workers and their supervisor share. A healthy worker only loads and adds to atomics here.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use jiff::Timestamp;
use kafka_protocol::messages::TopicName;

use super::check::Ledger;
use super::requests::Template;
use super::{Job, Plan};

/// Who leads each partition, and where its log starts.
#[derive(Clone, Default)]
pub struct Routing {
    /// Addresses are only ever added, so an index names the same broker for the whole run.
    pub brokers: Vec<String>,
    pub leaders: Vec<Option<usize>>,
    pub earliest: Vec<i64>,
    /// The transaction coordinator of each producer, as an index into `brokers`.
    pub coordinators: Vec<usize>,
    /// The brokers that the cluster has not fenced. Another may be frozen, and never answer.
    pub live: Vec<String>,
}

impl Routing {
    pub fn index_of(&mut self, address: String) -> usize {
        self.brokers.iter().position(|known| *known == address).unwrap_or_else(|| {
            self.brokers.push(address);
            self.brokers.len() - 1
        })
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

pub struct Shared<'a> {
    pub plan: &'a Plan<'a>,
    pub topic: TopicName,
    pub template: Template,
    routing: Mutex<Routing>,
    /// Counts the changes to `routing`.
    pub generation: AtomicU64,
    /// A worker met an error that fresh routing may fix.
    pub stale: AtomicBool,
    last_trouble: Mutex<Option<String>>,
    /// The end of the measured window. The disk cap can bring it forward.
    pub end: AtomicU64,
    pub aborted: AtomicBool,
    /// Records acknowledged or read so far.
    pub progress: AtomicU64,
    /// The end of the latest pause that a quota has imposed, or 0.
    pub throttled_until: AtomicU64,
    pub sent_records: AtomicU64,
    pub sent_bytes: AtomicU64,
    /// Producers stop when `sent_bytes` would pass this. It rises as retention frees the disk.
    pub allowed_bytes: AtomicU64,
    /// Workers whose producers have not yet written their part of the ledger.
    pub producing: AtomicUsize,
    ledger: Mutex<Ledger>,
    /// Where each partition ends, once nothing more will be written.
    pub ends: OnceLock<Vec<i64>>,
}

impl<'a> Shared<'a> {
    pub fn new(plan: &'a Plan<'a>, routing: Routing) -> Self {
        let load = plan.load;
        let (ledger, ends) = match plan.job {
            Job::Replay(backlog) => (backlog.ledger.clone(), OnceLock::from(backlog.ends.clone())),
            _ => (Ledger::new(load.connections, load.partitions), OnceLock::new()),
        };
        Self {
            plan,
            topic: TopicName(plan.topic.to_owned().into()),
            template: Template::new(load, plan.topic, &plan.target.profile.client_id, plan.timeout_ms()),
            routing: Mutex::new(routing),
            generation: AtomicU64::new(0),
            stale: AtomicBool::new(false),
            last_trouble: Mutex::new(None),
            end: AtomicU64::new(plan.window().end),
            aborted: AtomicBool::new(false),
            progress: AtomicU64::new(0),
            throttled_until: AtomicU64::new(0),
            sent_records: AtomicU64::new(0),
            sent_bytes: AtomicU64::new(0),
            allowed_bytes: AtomicU64::new(plan.disk_bytes),
            producing: AtomicUsize::new(plan.threads()),
            ledger: Mutex::new(ledger),
            ends,
        }
    }

    pub fn routing(&self) -> MutexGuard<'_, Routing> {
        self.routing.lock().expect("a panic ends the process")
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().expect("a panic ends the process")
    }

    /// Asks the supervisor for fresh routing, and keeps the cause in case the run times out.
    pub fn report_trouble(&self, cause: impl ToString) {
        *self.last_trouble() = Some(cause.to_string());
        self.stale.store(true, Relaxed);
    }

    /// Records a reply's throttle time, for which the broker does not read from the connection.
    pub fn note_throttle(&self, millis: i32, now: u64) {
        if millis > 0 {
            self.throttled_until.fetch_max(now + millis as u64 * 1_000_000, Relaxed);
        }
    }

    pub fn last_trouble(&self) -> MutexGuard<'_, Option<String>> {
        self.last_trouble.lock().expect("a panic ends the process")
    }

    pub fn disk_has_room(&self) -> bool {
        let request = self.plan.load.batch_bound() * u64::from(self.plan.load.request_batches);
        self.sent_bytes.load(Relaxed) + request <= self.allowed_bytes.load(Relaxed)
    }
}
