//! Drives one load against its topics, and returns what it measured and what the check found.
//!
//! It speaks only the Kafka protocol, in the same versions to every broker. Partitions are numbered through all the
//! topics, and so are producers, consumers and groups.

mod accumulator;
mod acks;
mod backlog;
mod batching;
mod check;
mod consumers;
mod encoder;
mod fixed;
mod keys;
mod links;
mod lookups;
mod members;
mod precompressed;
mod reading;
mod schedule;
mod shared;
mod socket;
mod stamp;
mod supervisor;
mod tally;
mod transactors;
mod worker;

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::Duration;

use indicatif::ProgressBar;

use self::backlog::BacklogProgress;
use self::check::Ledger;
use self::shared::{Clock, Shared};
pub use self::stamp::{MAX_PRODUCERS, STAMP_BYTES};
use self::supervisor::{Sample, Supervisor};
use self::tally::Window;
pub use self::tally::{Direction, Samples, Tally, Timings};
use self::worker::Worker;
use super::broker::Target;
use super::load::{Kind, Load};
use super::noise::Watch;
use super::result::{Check, Measure, Noise};
use super::topics::Topics;
use super::{Result, units};
use crate::client::Client;

pub const DISK_REMEDY: &str = "raise --max-disk, or have retention free it sooner with the broker's \
    log.retention.check.interval.ms and log.segment.delete.delay.ms";

/// What a finished load left in its topic.
pub struct Written {
    ledger: Ledger,
    ends: Vec<i64>,
}

#[derive(Clone, Copy)]
pub enum Job<'a> {
    /// Writes the load's backlog, and measures nothing.
    Fill,
    Replay(&'a Written),
    Produce,
    /// Also for a backlog load.
    EndToEnd,
    Transactions,
    Commits,
}

pub struct Plan<'a> {
    pub job: Job<'a>,
    pub load: &'a Load,
    pub target: &'a Target,
    pub topics: &'a Topics,
    /// The most that one replica of all the topics may hold.
    pub disk_bytes: u64,
    /// How many nanoseconds to poll around each scheduled send.
    pub spin: u64,
    pub timeout: Duration,
}

/// What one consumer reads and commits.
struct Assignment {
    topic: u32,
    /// For a reader, its own number.
    group: u32,
    partitions: Range<u32>,
}

impl Plan<'_> {
    fn window(&self) -> Window {
        const NEVER: u64 = u64::MAX / 2;
        let is_read_once = self.load.cold && self.load.kind == Kind::Consume;
        let start = if is_read_once { 0 } else { units::nanos(self.load.warmup_seconds) };
        match self.job {
            Job::Fill => Window { start: NEVER, end: NEVER },
            _ if self.load.kind == Kind::Backlog => Window { start, end: NEVER },
            _ => Window { start, end: start + units::nanos(self.load.duration_seconds) },
        }
    }

    fn new_tally(&self) -> Tally {
        let measures: &[Measure] = match self.job {
            Job::Fill => &[],
            Job::Replay(_) => &[Measure::Fetch],
            Job::Produce => &[Measure::Ack],
            Job::Transactions => &[Measure::Ack, Measure::Commit],
            Job::EndToEnd => &[Measure::Ack, Measure::EndToEnd],
            Job::Commits => &[Measure::Commit],
        };
        let backlog =
            if self.load.kind == Kind::Backlog { 2 * BacklogProgress::expected_pause(self.load) } else { 0 };
        Tally::new(self.window(), units::nanos(self.load.duration_seconds) + backlog, measures)
    }

    fn timeout_ms(&self) -> i32 {
        i32::try_from(self.timeout.as_millis()).unwrap_or(i32::MAX)
    }

    fn producers(&self) -> u32 {
        if matches!(self.job, Job::Replay(_) | Job::Commits) { 0 } else { self.load.producers() }
    }

    fn consumers(&self) -> u32 {
        match self.job {
            Job::Fill => 0,
            Job::Commits => self.load.groups(),
            _ => self.load.consumers(),
        }
    }

    fn threads(&self) -> usize {
        self.load.threads.min(self.producers() + self.consumers()) as usize
    }

    fn topic_of(&self, partition: u32) -> &str {
        &self.topics.names[(partition / self.load.partitions) as usize]
    }

    /// As Kafka's range assignor has it.
    fn assignment_of(&self, consumer: u32) -> Assignment {
        let (members, partitions) = (self.load.consumers_per_subscription(), self.load.partitions);
        let (group, rank) = (consumer / members, consumer % members);
        let topic = group.checked_div(self.load.subscriptions()).unwrap_or(0);
        let start_of =
            |rank: u32| topic * partitions + partitions / members * rank + rank.min(partitions % members);
        Assignment { topic, group, partitions: start_of(rank)..start_of(rank + 1) }
    }
}

pub struct Outcome {
    /// Of all threads. Its window ends where the measurement did.
    pub tally: Tally,
    pub check: Check,
    pub written: Written,
    pub measured_from: jiff::Timestamp,
    pub generator_cpu_seconds: Option<f64>,
    pub broker_cpu_seconds: Option<f64>,
    pub noise: Option<Noise>,
    pub offset_commits: u64,
    pub interruptions: u64,
    /// The records that each paused group had to read when it resumed.
    pub backlog_records: u64,
    pub hit_disk_cap: bool,
    pub was_throttled: bool,
}

pub fn drive(plan: &Plan, client: &mut Client, bar: &ProgressBar) -> Result<Outcome> {
    bar.set_message("connecting");
    let shared =
        Shared::new(plan, lookups::first_routing(client, plan)?, lookups::producer_ids(client, plan)?);
    let workers = (0..plan.threads()).map(|index| Worker::connect(&shared, index));
    let mut workers = workers.collect::<Result<Vec<_>>>()?;
    let mut supervisor = Supervisor::new(&shared, client, bar);
    let clock = Clock::start();
    run_workers(
        &mut workers,
        &shared,
        |worker| worker.prepare(&clock),
        |finished| supervisor.watch_preparation(finished, &clock),
    )?;

    let (watch, clock) = (Watch::start(plan.target), Clock::start());
    supervisor.take_samples(false, &clock);
    run_workers(
        &mut workers,
        &shared,
        |worker| worker.run(&clock),
        |finished| supervisor.watch(finished, &clock),
    )?;
    let noise =
        watch.and_then(|watch| watch.finish(workers.iter().filter_map(|worker| worker.kept_from_cpu)));

    // The connections are still open, since a broker may drop what it has not read from a closed one.
    let ends = supervisor.find_ends(&clock)?;
    let ledger = shared.ledger().clone();
    let mut check = Check::default();
    workers.iter_mut().for_each(|worker| check.add(worker.settle()));
    match plan.job {
        Job::EndToEnd => {}
        // No pass may have come to the end.
        Job::Replay(_) => check.lost = check.lost.max(ledger.check_ends(&ends).lost),
        _ => check = ledger.check_ends(&ends),
    }
    (check.unacknowledged, check.lost_commits) = (ledger.unacknowledged(), supervisor.lost_commits()?);

    let tally = merge_tallies(workers, &shared);
    // The supervisor may wake a little off each edge of the window.
    let cpu_seconds = |of: fn(&Sample) -> Option<f64>| {
        let (first, last) = supervisor.first_sample.zip(supervisor.last_sample)?;
        let sampled = last.at.checked_sub(first.at).filter(|nanos| *nanos > 0)?;
        Some((of(&last)? - of(&first)?) * (tally.window.end - tally.window.start) as f64 / sampled as f64)
    };
    let lag = shared.backlog.as_ref().map_or(0, BacklogProgress::lag_at_resume);
    Ok(Outcome {
        check,
        written: Written { ledger, ends },
        measured_from: clock.began_at + Duration::from_nanos(tally.window.start),
        generator_cpu_seconds: cpu_seconds(|sample| sample.generator),
        broker_cpu_seconds: cpu_seconds(|sample| sample.broker),
        noise,
        interruptions: shared.interruptions.load(Relaxed),
        offset_commits: shared.commits.load(Relaxed),
        backlog_records: lag / u64::from(plan.load.paused_groups().max(1)),
        hit_disk_cap: supervisor.hit_disk_cap,
        was_throttled: shared.throttled_until.load(Relaxed) > 0,
        tally,
    })
}

fn merge_tallies(workers: Vec<Worker>, shared: &Shared) -> Tally {
    let mut window = Window { end: shared.end.load(Relaxed), ..shared.plan.window() };
    let finished_at = workers.iter().map(|worker| worker.finished_at).max().unwrap_or(0);
    let mut tallies = workers.into_iter().map(|worker| worker.tally);
    let mut tally = tallies.next().expect("a load has a thread");
    tallies.for_each(|other| tally.merge(&other));
    if shared.plan.load.cold && shared.plan.load.kind == Kind::Consume {
        // A cold read may end before the duration does. The time after it is not measured.
        tally.waited = tally.waited.saturating_sub(window.overlap(finished_at, u64::MAX));
        window.end = window.end.min(finished_at).max(window.start);
    }
    (tally.window, tally.phases) = (window, shared.backlog.as_ref().map(BacklogProgress::phases));
    tally
}

/// Runs `work` for each worker on a thread of its own, and `watch` on this one, with a test of whether all are done.
fn run_workers<'a>(
    workers: &mut [Worker<'a>],
    shared: &Shared,
    work: impl Fn(&mut Worker<'a>) -> Result<()> + Sync,
    watch: impl FnOnce(&dyn Fn() -> bool) -> Result<()>,
) -> Result<()> {
    let (running, supervising, work) = (&AtomicUsize::new(workers.len()), &thread::current(), &work);
    let abort = |_: &_| shared.aborted.store(true, Relaxed);
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for worker in workers {
            threads.push(scope.spawn(move || {
                let outcome = work(worker).inspect_err(abort);
                running.fetch_sub(1, Release);
                supervising.unpark();
                outcome
            }));
        }
        let watched = watch(&|| running.load(Acquire) == 0).inspect_err(abort);
        threads.into_iter().try_for_each(|thread| thread.join().expect("a worker panicked")).and(watched)
    })
}
