//! Drives one load against one topic, and returns what it measured and what the check found.
//!
//! It speaks only the Kafka protocol, in the same versions to every broker.

mod check;
mod producers;
mod readers;
mod requests;
mod shared;
mod socket;
mod stamp;
mod supervisor;
mod tally;
mod transactors;
mod worker;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::Duration;

use indicatif::ProgressBar;
use kafka_protocol::messages::{EndTxnRequest, FetchRequest, ProduceRequest};

use self::check::Ledger;
use self::shared::{Clock, Routing, Shared};
pub use self::stamp::{MAX_STREAMS, STAMP_BYTES};
use self::supervisor::{Sample, Supervisor};
use self::tally::Window;
pub use self::tally::{Direction, Tally};
use self::worker::Worker;
use super::broker::Target;
use super::options::Load;
use super::result::{Check, Measure};
use super::{Result, retry, units};
use crate::client::Client;

pub const DISK_REMEDY: &str = "raise --max-disk, or have retention free it sooner with the broker's \
    log.retention.check.interval.ms and log.segment.delete.delay.ms";

/// What a finished load left in its topic.
pub struct Backlog {
    ledger: Ledger,
    ends: Vec<i64>,
}

#[derive(Clone, Copy)]
pub enum Job<'a> {
    /// Writes the load's backlog, and measures nothing.
    Fill,
    Replay(&'a Backlog),
    Produce,
    EndToEnd,
    Transactions,
}

pub struct Plan<'a> {
    pub job: Job<'a>,
    pub load: &'a Load,
    pub target: &'a Target,
    pub topic: &'a str,
    /// The most that one replica of the whole topic may hold.
    pub disk_bytes: u64,
    /// How many nanoseconds to poll around each scheduled send.
    pub spin: u64,
    pub timeout: Duration,
}

impl Plan<'_> {
    fn window(&self) -> Window {
        const NEVER: u64 = u64::MAX / 2;
        let start = if self.load.cold { 0 } else { units::nanos(self.load.warmup_seconds) };
        match self.job {
            Job::Fill => Window { start: NEVER, end: NEVER },
            _ => Window { start, end: start + units::nanos(self.load.duration_seconds) },
        }
    }

    fn timeout_ms(&self) -> i32 {
        i32::try_from(self.timeout.as_millis()).unwrap_or(i32::MAX)
    }

    fn producers(&self) -> u32 {
        if matches!(self.job, Job::Replay(_)) { 0 } else { self.load.connections }
    }

    fn readers(&self) -> u32 {
        if matches!(self.job, Job::Fill | Job::Produce | Job::Transactions) { 0 } else { self.load.readers }
    }

    fn threads(&self) -> usize {
        self.load.threads.min(self.producers() + self.readers()) as usize
    }

    fn measures(&self) -> &'static [Measure] {
        match self.job {
            Job::Fill => &[],
            Job::Replay(_) => &[Measure::Fetch],
            Job::Produce => &[Measure::Ack],
            Job::Transactions => &[Measure::Ack, Measure::Commit],
            Job::EndToEnd => &[Measure::Ack, Measure::EndToEnd],
        }
    }
}

pub struct Outcome {
    /// Of all threads. Its window ends where the measurement did.
    pub tally: Tally,
    pub check: Check,
    pub backlog: Backlog,
    pub measured_from: jiff::Timestamp,
    pub generator_cpu_seconds: Option<f64>,
    pub broker_cpu_seconds: Option<f64>,
    pub hit_disk_cap: bool,
    pub was_throttled: bool,
}

pub fn drive(plan: &Plan, client: &mut Client, bar: &ProgressBar) -> Result<Outcome> {
    let shared = Shared::new(plan, find_leaders(plan, client)?);
    let workers = (0..plan.threads()).map(|index| Worker::connect(&shared, index));
    let mut workers = workers.collect::<Result<Vec<_>>>()?;
    let clock = Clock::start();
    let mut supervisor = Supervisor::new(&shared, client, clock);
    run_workers(&mut workers, &mut supervisor, &shared, clock, bar)?;

    // The connections are still open, since a broker may drop what it has not read from a closed one.
    let ends = supervisor.find_ends()?;
    let ledger = shared.ledger().clone();
    let mut check = if plan.readers() == 0 { ledger.check_ends(&ends) } else { Check::default() };
    check.unacknowledged = ledger.unacknowledged();
    workers.iter_mut().for_each(|worker| check.add(worker.readers.settle()));

    let mut window = Window { end: shared.end.load(Relaxed), ..plan.window() };
    let finished_at = workers.iter().map(|worker| worker.finished_at).max().unwrap_or(0);
    let mut tallies = workers.into_iter().map(|worker| worker.tally);
    let mut tally = tallies.next().expect("a load has a thread");
    tallies.for_each(|other| tally.merge(&other));
    if plan.load.cold {
        // A cold read may end before the duration does. The time after it is not measured.
        tally.waited = tally.waited.saturating_sub(window.overlap(finished_at, u64::MAX));
        window.end = window.end.min(finished_at).max(window.start);
    }
    tally.window = window;

    // The supervisor may wake a little off each edge of the window.
    let cpu_seconds = |of: fn(&Sample) -> Option<f64>| {
        let (first, last) = supervisor.first_sample.zip(supervisor.last_sample)?;
        let sampled = last.at.checked_sub(first.at).filter(|nanos| *nanos > 0)?;
        Some((of(&last)? - of(&first)?) * (window.end - window.start) as f64 / sampled as f64)
    };
    Ok(Outcome {
        tally,
        check,
        backlog: Backlog { ledger, ends },
        measured_from: clock.began_at + Duration::from_nanos(window.start),
        generator_cpu_seconds: cpu_seconds(|sample| sample.generator),
        broker_cpu_seconds: cpu_seconds(|sample| sample.broker),
        hit_disk_cap: supervisor.hit_disk_cap,
        was_throttled: shared.throttled_until.load(Relaxed) > 0,
    })
}

/// Waits until every partition has a leader that answers for it.
fn find_leaders(plan: &Plan, client: &mut Client) -> Result<Routing> {
    let mut routing = Routing::default();
    retry(plan.target, plan.timeout, || {
        routing = Routing::default();
        supervisor::refresh(&mut routing, client, plan)?;
        routing.brokers.iter().try_for_each(|address| {
            client.with_broker(address, |broker| {
                if matches!(plan.job, Job::Transactions) {
                    broker.require::<ProduceRequest>(transactors::PRODUCE_VERSION)?;
                    broker.require::<EndTxnRequest>(transactors::END_VERSION)?;
                }
                broker.require::<ProduceRequest>(requests::PRODUCE_VERSION)?;
                broker.require::<FetchRequest>(readers::FETCH_VERSION)
            })
        })
    })?;
    Ok(routing)
}

fn run_workers(
    workers: &mut [Worker],
    supervisor: &mut Supervisor,
    shared: &Shared,
    clock: Clock,
    bar: &ProgressBar,
) -> Result<()> {
    let (running, supervising) = (&AtomicUsize::new(workers.len()), &thread::current());
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for worker in workers {
            threads.push(scope.spawn(move || {
                let outcome = worker.run(&clock).inspect_err(|_| shared.aborted.store(true, Relaxed));
                running.fetch_sub(1, Release);
                supervising.unpark();
                outcome
            }));
        }
        let watched = supervisor.watch(|| running.load(Acquire) == 0, bar);
        shared.aborted.store(true, Relaxed);
        threads.into_iter().try_for_each(|thread| thread.join().expect("a worker panicked")).and(watched)
    })
}
