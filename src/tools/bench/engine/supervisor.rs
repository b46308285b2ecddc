//! Watches a load from the calling thread, and does all that blocks so that the workers need not:
//! it finds new leaders, enforces the disk cap and the timeout, samples CPU time and draws progress.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;

use super::shared::{Clock, Routing, Shared};
use super::transactors::transactional_id;
use super::{Job, Plan};
use crate::client::{self, Client, LogEnd};
use crate::tools::bench::host::Process;
use crate::tools::bench::options::Acks;
use crate::tools::bench::{Result, check_interrupt, fail, retry, units};

const TICK_NANOS: u64 = 100_000_000;
/// How long the end offsets may stand still, short of what was acknowledged, before that is loss.
/// Without acks=all, replication or the broker's own queue can hold them back for a moment.
const SETTLE_TIME: Duration = Duration::from_secs(3);

/// How often to refresh the leaders without an error, since a frozen or cut-off leader causes none.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// The CPU time used so far.
#[derive(Clone, Copy)]
pub struct Sample {
    pub at: u64,
    pub generator: Option<f64>,
    pub broker: Option<f64>,
}

pub struct Supervisor<'a> {
    shared: &'a Shared<'a>,
    client: &'a mut Client,
    clock: Clock,
    /// The count of records when it last changed, and the time then.
    last_progress: (u64, u64),
    refreshed: Instant,
    pub first_sample: Option<Sample>,
    pub last_sample: Option<Sample>,
    pub hit_disk_cap: bool,
}

/// Brings `routing` up to date. After an error, its leaders may be new and its log start offsets old.
pub fn refresh(routing: &mut Routing, client: &mut Client, plan: &Plan) -> Result<(), client::Error> {
    let mut leaders = client.leaders(plan.topic)?;
    leaders.resize(plan.load.partitions as usize, None);
    routing.leaders = leaders.into_iter().map(|address| Some(routing.index_of(address?))).collect();
    routing.live = client.live_addresses().cloned().collect();
    if matches!(plan.job, Job::Transactions) {
        let find =
            |number| Ok(routing.index_of(client.transaction_coordinator(&transactional_id(plan, number))?));
        routing.coordinators = (0..plan.producers()).map(find).collect::<Result<_, client::Error>>()?;
    }
    routing.earliest = client.briefly(|client| client.offsets(plan.topic, LogEnd::Earliest))?;
    Ok(())
}

impl<'a> Supervisor<'a> {
    pub fn new(shared: &'a Shared<'a>, client: &'a mut Client, clock: Clock) -> Self {
        let mut supervisor = Self {
            shared,
            client,
            clock,
            last_progress: (0, 0),
            refreshed: Instant::now(),
            first_sample: None,
            last_sample: None,
            hit_disk_cap: false,
        };
        supervisor.take_samples(false);
        supervisor
    }

    /// Returns when the workers have finished or one has failed. They unpark this thread as they end.
    pub fn watch(&mut self, finished: impl Fn() -> bool, bar: &ProgressBar) -> Result<()> {
        let shared = self.shared;
        loop {
            let finished = finished();
            self.take_samples(finished);
            if finished || shared.aborted.load(Relaxed) {
                return Ok(());
            }
            check_interrupt()?;
            shared.plan.target.check_alive()?;
            self.check_progress()?;
            let disk_is_filling = shared.sent_bytes.load(Relaxed) + shared.plan.disk_bytes / 2
                > shared.allowed_bytes.load(Relaxed);
            let is_due = shared.plan.load.replicas > 1 && self.refreshed.elapsed() >= WATCH_INTERVAL;
            if shared.stale.swap(false, Relaxed) || is_due || disk_is_filling || !shared.disk_has_room() {
                self.refresh()?;
            }
            if matches!(shared.plan.job, Job::EndToEnd) && shared.producing.load(Acquire) == 0 {
                self.find_ends()?;
            }
            let now = self.clock.now();
            self.draw(bar, now);
            let boundaries = [shared.plan.window().start, shared.end.load(Relaxed)];
            let sleep = boundaries.iter().filter_map(|at| at.checked_sub(now)).fold(TICK_NANOS, u64::min);
            thread::park_timeout(Duration::from_nanos(sleep));
        }
    }

    fn take_samples(&mut self, finished: bool) {
        let (at, plan) = (self.clock.now(), self.shared.plan);
        let sample = || Sample {
            at,
            generator: Process::current().cpu_seconds(),
            broker: plan.target.process.and_then(Process::cpu_seconds),
        };
        if at >= plan.window().start {
            self.first_sample.get_or_insert_with(sample);
        }
        if finished || at >= self.shared.end.load(Relaxed) {
            self.last_sample.get_or_insert_with(sample);
        }
    }

    fn check_progress(&mut self) -> Result<()> {
        let (plan, now) = (self.shared.plan, self.clock.now());
        let records = self.shared.progress.load(Relaxed);
        if records != self.last_progress.0 {
            self.last_progress = (records, now);
        }
        let between_requests =
            plan.load.rate.map_or(0.0, |rate| plan.load.request_records() as f64 / f64::from(rate));
        let quiet_since = self.last_progress.1.max(self.shared.throttled_until.load(Relaxed));
        if now.saturating_sub(quiet_since) as f64 / 1e9 > plan.timeout.as_secs_f64() + between_requests {
            let silence = match plan.load.acks {
                Acks::None => "the broker does not read, as under a quota",
                _ => "the broker does not answer",
            };
            let cause = self.shared.last_trouble().take().unwrap_or_else(|| silence.into());
            fail!(
                "no record was acknowledged or read for {:?} ({cause}); check the broker, or raise --timeout",
                plan.timeout
            );
        }
        Ok(())
    }

    fn refresh(&mut self) -> Result<()> {
        let (shared, plan) = (self.shared, self.shared.plan);
        let mut routing = shared.routing().clone();
        let outcome = refresh(&mut routing, self.client, plan);
        self.refreshed = Instant::now();
        let deleted_records: i64 = routing.earliest.iter().sum();
        *shared.routing() = routing;
        shared.generation.fetch_add(1, Release);
        match outcome {
            Ok(()) => self.enforce_disk_cap(deleted_records),
            Err(error) if error.is_transient() => {
                shared.report_trouble(error);
                Ok(())
            }
            Err(error) => Err(error.into()),
        }
    }

    fn enforce_disk_cap(&mut self, deleted_records: i64) -> Result<()> {
        let (shared, now) = (self.shared, self.clock.now());
        let record_bytes =
            shared.sent_bytes.load(Relaxed) as f64 / shared.sent_records.load(Relaxed).max(1) as f64;
        let deleted_bytes = (deleted_records as f64 * record_bytes) as u64;
        shared.allowed_bytes.store(shared.plan.disk_bytes.saturating_add(deleted_bytes), Relaxed);
        if !shared.disk_has_room() && now < shared.end.load(Relaxed) {
            if now <= shared.plan.window().start {
                fail!("the topic reached --max-disk during the warm-up; {}", super::DISK_REMEDY);
            }
            shared.end.store(now, Relaxed);
            self.hit_disk_cap = true;
        }
        Ok(())
    }

    /// Publishes where each partition ends. The producers must have finished.
    pub fn find_ends(&mut self) -> Result<Vec<i64>> {
        let (shared, plan) = (self.shared, self.shared.plan);
        if let Some(ends) = shared.ends.get() {
            return Ok(ends.clone());
        }
        let (mut ends, mut changed) = (Vec::new(), Instant::now());
        loop {
            let mut latest =
                retry(plan.target, plan.timeout, || self.client.offsets(plan.topic, LogEnd::Latest))?;
            latest.resize(plan.load.partitions as usize, 0);
            if latest != ends {
                (ends, changed) = (latest, Instant::now());
            }
            if shared.ledger().is_covered_by(&ends) || changed.elapsed() > SETTLE_TIME {
                self.last_progress.1 = self.clock.now();
                return Ok(shared.ends.get_or_init(|| ends).clone());
            }
            thread::sleep(Duration::from_millis(20));
        }
    }

    fn draw(&self, bar: &ProgressBar, now: u64) {
        let (plan, records) = (self.shared.plan, self.shared.progress.load(Relaxed));
        let window = plan.window();
        let (stage, done) = match plan.job {
            Job::Fill => ("writing the backlog", records as f64 / plan.load.backlog_records() as f64),
            _ if now < window.start => ("warming up", now as f64 / window.end as f64),
            _ if now < window.end => ("measuring", now as f64 / window.end as f64),
            _ => ("checking", 1.0),
        };
        let records = if plan.producers() > 0 { self.shared.sent_records.load(Relaxed) } else { records };
        bar.update(|state| state.set_pos((done * state.len().unwrap_or(0) as f64) as u64));
        bar.set_message(format!("{stage}, {} records", units::count(records)));
    }
}
