//! Watches a load from the calling thread, and does all that blocks so that the workers need not:
//! it finds new leaders, enforces the disk cap and the timeout, samples CPU time and draws progress.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;

use super::shared::{Clock, Routing, Shared};
use super::{Job, lookups};
use crate::client::{self, Client, LogEnd};
use crate::tools::bench::host::{Process, Segments};
use crate::tools::bench::load::Acks;
use crate::tools::bench::{Result, check_interrupt, fail, retry, units};

const TICK: Duration = Duration::from_millis(100);
/// The least time between two refreshes of the routing, and so before a failed batch is sent again.
const BACKOFF: Duration = Duration::from_millis(20);
/// How long the end offsets may stand still, short of what was acknowledged, before that is loss.
/// Without acks=all, replication or the broker's own queue can hold them back for a moment.
const SETTLE_TIME: Duration = Duration::from_secs(3);
/// A frozen or cut-off leader causes no error, so a cluster is asked for its leaders all the time: at every tick
/// with up to this many partitions, less often with more, and at least every ten ticks.
const PARTITIONS_A_TICK: u32 = 100;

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
    bar: &'a ProgressBar,
    /// The count of records when it last changed, and the time then.
    last_progress: (u64, u64),
    refreshed: Instant,
    pub first_sample: Option<Sample>,
    pub last_sample: Option<Sample>,
    pub hit_disk_cap: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(shared: &'a Shared<'a>, client: &'a mut Client, bar: &'a ProgressBar) -> Self {
        let (first_sample, last_sample, refreshed) = (None, None, Instant::now());
        Self {
            shared,
            client,
            bar,
            last_progress: (0, 0),
            refreshed,
            first_sample,
            last_sample,
            hit_disk_cap: false,
        }
    }

    /// Returns when the workers have joined their groups, or one has failed.
    pub fn watch_preparation(&mut self, finished: &dyn Fn() -> bool, clock: &Clock) -> Result<()> {
        while !finished() && self.look_after_routing(clock)? {
            self.bar.set_message("joining the groups");
            if Duration::from_nanos(clock.now()) > self.shared.plan.timeout {
                let cause = self.shared.last_trouble().take().map(|cause| format!(" ({cause})"));
                let timeout = self.shared.plan.timeout;
                fail!(
                    "the groups were not ready after {timeout:?}{}; raise --timeout",
                    cause.unwrap_or_default()
                );
            }
            thread::park_timeout(BACKOFF);
        }
        Ok(())
    }

    /// Returns when the workers have finished or one has failed. They unpark this thread as they end.
    pub fn watch(&mut self, finished: &dyn Fn() -> bool, clock: &Clock) -> Result<()> {
        let shared = self.shared;
        loop {
            let finished = finished();
            self.take_samples(finished, clock);
            if finished || !self.look_after_routing(clock)? {
                return Ok(());
            }
            self.check_progress(clock.now())?;
            self.steer_backlog(clock)?;
            if matches!(shared.plan.job, Job::EndToEnd) && shared.producing.load(Acquire) == 0 {
                self.find_ends(clock)?;
            }
            let now = clock.now();
            self.draw(now);
            let tick = if shared.stale.load(Relaxed) { BACKOFF } else { TICK };
            let boundaries = [shared.plan.window().start, shared.end.load(Relaxed)];
            let until = boundaries.iter().filter_map(|at| at.checked_sub(now)).map(Duration::from_nanos);
            thread::park_timeout(until.fold(tick, Duration::min));
        }
    }

    pub fn take_samples(&mut self, finished: bool, clock: &Clock) {
        let (at, plan) = (clock.now(), self.shared.plan);
        let sample = || Sample {
            at,
            generator: Process::current().cpu_seconds(),
            broker: plan.target.total(Process::cpu_seconds),
        };
        if at >= plan.window().start {
            self.first_sample.get_or_insert_with(sample);
        }
        if finished || at >= self.shared.end.load(Relaxed) {
            self.last_sample.get_or_insert_with(sample);
        }
    }

    fn check_progress(&mut self, now: u64) -> Result<()> {
        let (plan, records) = (self.shared.plan, self.shared.progress());
        if records != self.last_progress.0 {
            self.last_progress = (records, now);
        } else if now - self.last_progress.1 > plan.timeout.as_nanos() as u64 / 2 {
            self.shared.forget_lag();
        }
        let linger = plan.load.clients.as_ref().map_or(0.0, |clients| clients.linger_seconds);
        let between_requests =
            plan.load.rate.map_or(0.0, |rate| plan.load.request_records() as f64 / f64::from(rate)) + linger;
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

    /// Refreshes the routing if there is a reason to. Returns whether the load goes on.
    fn look_after_routing(&mut self, clock: &Clock) -> Result<bool> {
        let (shared, plan) = (self.shared, self.shared.plan);
        check_interrupt()?;
        plan.target.check_alive()?;
        let is_full = !shared.disk_has_room();
        let is_filling = is_full
            || shared.sent_bytes.load(Relaxed) + plan.disk_bytes / 2 > shared.allowed_bytes.load(Relaxed);
        let interval = TICK * (plan.load.all_partitions() / PARTITIONS_A_TICK).clamp(1, 10);
        let is_due = plan.load.replicas > 1 && self.refreshed.elapsed() >= interval;
        if (is_due || is_filling || shared.stale.load(Relaxed)) && self.refreshed.elapsed() >= BACKOFF {
            if is_filling {
                shared.needs_log_starts.store(true, Relaxed);
            }
            // Producers that stopped for the disk wait for a new version too.
            self.refresh(shared.stale.swap(false, Acquire) || is_filling, clock)?;
        }
        Ok(!shared.aborted.load(Relaxed))
    }

    fn refresh(&mut self, workers_wait: bool, clock: &Clock) -> Result<()> {
        let (shared, plan, client) = (self.shared, self.shared.plan, &mut *self.client);
        let mut routing = shared.routing().clone();
        let leaders = lookups::refresh_leaders(&mut routing, client, plan);
        let coordinators = if_needed(&shared.needs_coordinators, || {
            client.briefly(|client| lookups::refresh_coordinators(&mut routing, client, plan))
        });
        let log_starts = if_needed(&shared.needs_log_starts, || {
            let offsets = client.briefly(|client| lookups::offsets(client, plan, LogEnd::Earliest));
            offsets.map(|offsets| routing.log_starts = offsets)
        });
        self.refreshed = Instant::now();
        if let Ok(true) = log_starts {
            self.enforce_disk_cap(&routing, clock.now())?;
        }
        if workers_wait || *shared.routing() != routing {
            *shared.routing() = routing;
            shared.routing_version.fetch_add(1, Release);
        }
        match leaders.and(coordinators).and(log_starts) {
            Err(error) if error.is_transient() => shared.report_trouble(error),
            outcome => _ = outcome?,
        }
        Ok(())
    }

    fn enforce_disk_cap(&mut self, routing: &Routing, now: u64) -> Result<()> {
        let shared = self.shared;
        let record_bytes =
            shared.sent_bytes.load(Relaxed) as f64 / shared.sent_records.load(Relaxed).max(1) as f64;
        let deleted_bytes = (routing.log_starts.iter().sum::<i64>() as f64 * record_bytes) as u64;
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

    fn steer_backlog(&mut self, clock: &Clock) -> Result<()> {
        let (shared, plan) = (self.shared, self.shared.plan);
        let Some(progress) = &shared.backlog else { return Ok(()) };
        let is_cut_short = self.hit_disk_cap && progress.phases().resumed == u64::MAX;
        if is_cut_short {
            fail!("the topic reached --max-disk before the backlog was built; {}", super::DISK_REMEDY);
        }
        if progress.is_full(shared.backlog_lag(), clock.now()) {
            if plan.load.cold {
                self.bar.set_message("dropping the backlog from the page cache");
                Segments::find(&plan.target.log_dirs, &plan.topics.names, plan.load.partitions)?.evict()?;
            }
            progress.resume(shared.backlog_lag(), clock.now());
            shared.routing_version.fetch_add(1, Release);
        }
        if progress.is_over(clock.now(), plan.timeout.as_nanos() as u64) {
            shared.end.fetch_min(clock.now(), Relaxed);
        }
        Ok(())
    }

    /// Publishes where each partition ends. The producers must have finished.
    pub fn find_ends(&mut self, clock: &Clock) -> Result<Vec<i64>> {
        let (shared, plan) = (self.shared, self.shared.plan);
        if let Some(ends) = shared.ends.get() {
            return Ok(ends.clone());
        }
        let (mut ends, mut changed) = (Vec::new(), Instant::now());
        loop {
            let latest =
                retry(plan.target, plan.timeout, || lookups::offsets(self.client, plan, LogEnd::Latest))?;
            if latest != ends {
                (ends, changed) = (latest, Instant::now());
            }
            if shared.ledger().is_covered_by(&ends) || changed.elapsed() > SETTLE_TIME {
                self.last_progress.1 = clock.now();
                return Ok(shared.ends.get_or_init(|| ends).clone());
            }
            thread::sleep(BACKOFF);
        }
    }

    pub fn lost_commits(&mut self) -> Result<u64> {
        lookups::lost_commits(self.client, self.shared)
    }

    fn draw(&self, now: u64) {
        let (shared, plan) = (self.shared, self.shared.plan);
        let records =
            if plan.producers() > 0 { shared.sent_records.load(Relaxed) } else { shared.progress() };
        let planned = now as f64 / 1e9 / (plan.load.warmup_seconds + plan.load.duration_seconds);
        let backlog = shared.backlog.as_ref().and_then(|progress| progress.stage(shared.backlog_lag(), now));
        let (stage, done) = match plan.job {
            Job::Fill => ("writing the backlog", records as f64 / plan.load.backlog_records() as f64),
            _ if now < plan.window().start => ("warming up", planned),
            _ if now < shared.end.load(Relaxed) => backlog.unwrap_or(("measuring", planned)),
            _ => ("checking", 1.0),
        };
        self.bar.update(|state| state.set_pos((done * state.len().unwrap_or(0) as f64) as u64));
        self.bar.set_message(format!("{stage}, {} records", units::count(records)));
    }
}

/// Runs `ask` if `flag` is set, and leaves it set if that fails. Returns whether it ran.
fn if_needed(
    flag: &AtomicBool,
    ask: impl FnOnce() -> Result<(), client::Error>,
) -> Result<bool, client::Error> {
    if !flag.swap(false, Relaxed) {
        return Ok(false);
    }
    ask().inspect_err(|_| flag.store(true, Relaxed)).map(|()| true)
}
