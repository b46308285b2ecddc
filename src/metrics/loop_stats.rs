//! What a shard's loop spends its time on, and whether it is stuck.
//!
//! All figures come from one reading of the clock at the start of each turn, and one more before a sleep.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use super::{Counter, Exposition, Metrics, RequestKind, ShardMetrics, seconds};

/// A turn that takes this long has held up every request on its core.
const STALL_NS: u64 = 50_000_000;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

#[inline]
fn clock_ns(now: impl Into<Instant>) -> u64 {
    nanos(now.into().saturating_duration_since(*ORIGIN))
}

#[inline]
fn nanos(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(1_000_000_000).saturating_add(duration.subsec_nanos().into())
}

#[derive(Default)]
pub struct LoopStats {
    pub busy_ns: Counter,
    pub polling_ns: Counter,
    pub stalls: Counter,
    pub stalled_ns: Counter,
    /// When the next turn became due: the start of this one, or the end of its sleep.
    due_ns: AtomicU64,
}

impl LoopStats {
    /// For how long the shard's next turn has been due. Any thread may call it, and it never wakes the shard.
    pub fn overdue(&self, now: impl Into<Instant>, has_mail: impl FnOnce() -> bool) -> Duration {
        let (due, now) = (self.due_ns.load(Relaxed), clock_ns(now));
        if due > now && has_mail() {
            // A message in its mailbox ends a sleep. If the shard has woken meanwhile, the time that it stored stays.
            let _ = self.due_ns.compare_exchange(due, now, Relaxed, Relaxed);
        }
        Duration::from_nanos(now.saturating_sub(due))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    Busy,
    Polling,
    Asleep,
}

/// A request in flight.
#[derive(Clone, Copy)]
pub struct Timing {
    pub kind: RequestKind,
    started_ns: u64,
}

/// How a shard's loop writes its [`LoopStats`].
pub struct Stopwatch {
    metrics: Arc<ShardMetrics>,
    activity: Activity,
    since_ns: u64,
}

impl Stopwatch {
    pub fn new(metrics: Arc<ShardMetrics>, now: impl Into<Instant>) -> Self {
        let mut stopwatch = Self { metrics, activity: Activity::Asleep, since_ns: 0 };
        stopwatch.begin_turn(now);
        stopwatch
    }

    #[inline]
    pub fn begin_turn(&mut self, now: impl Into<Instant>) {
        self.switch(Activity::Busy, now);
        self.metrics.loop_stats.due_ns.store(self.since_ns, Relaxed);
    }

    /// This turn has found nothing to do.
    #[inline]
    pub fn only_polled(&mut self) {
        self.activity = Activity::Polling;
    }

    pub fn fall_asleep(&mut self, now: impl Into<Instant>, limit: Duration) {
        self.switch(Activity::Asleep, now);
        self.metrics.loop_stats.due_ns.store(self.since_ns.saturating_add(nanos(limit)), Relaxed);
    }

    #[inline]
    fn switch(&mut self, to: Activity, now: impl Into<Instant>) {
        let (loop_stats, now) = (&self.metrics.loop_stats, clock_ns(now));
        let spent = now.saturating_sub(std::mem::replace(&mut self.since_ns, now));
        match std::mem::replace(&mut self.activity, to) {
            Activity::Busy => loop_stats.busy_ns.add(spent as usize),
            Activity::Polling => loop_stats.polling_ns.add(spent as usize),
            Activity::Asleep => return,
        }
        if spent >= STALL_NS {
            loop_stats.stalls.add(1);
            loop_stats.stalled_ns.add(spent as usize);
        }
    }

    /// `frame` is the request without its size prefix.
    #[inline]
    pub fn start_request(&self, frame: &[u8]) -> Timing {
        Timing { kind: RequestKind::of_frame(frame), started_ns: self.since_ns }
    }

    #[inline]
    pub fn end_request(&self, timing: Timing) {
        self.metrics.by_api.answered(timing.kind, self.since_ns.saturating_sub(timing.started_ns));
    }
}

impl Metrics {
    pub(super) fn render_load(&self, out: &mut Exposition) {
        let mut family = |name, help, read: fn(&LoopStats) -> f64| {
            out.by_label(name, help, "shard", self.shards.iter().map(|it| read(&it.loop_stats)).enumerate())
        };
        family("spool_shard_busy_seconds_total", "Time in turns with work.", |p| seconds(p.busy_ns.get()));
        family("spool_shard_polling_seconds_total", "Time awake without work.", |p| {
            seconds(p.polling_ns.get())
        });
        family("spool_shard_stalls_total", "Turns of 50 ms or more.", |p| p.stalls.get() as f64);
        family("spool_shard_stalled_seconds_total", "Time in those turns.", |p| seconds(p.stalled_ns.get()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(ms: u64) -> Instant {
        *ORIGIN + Duration::from_millis(ms)
    }

    #[test]
    fn time_is_busy_or_polling_and_a_sleep_is_no_stall() {
        let metrics = Arc::<ShardMetrics>::default();
        let mut stopwatch = Stopwatch::new(metrics.clone(), at(0));
        stopwatch.begin_turn(at(3));
        stopwatch.only_polled();
        stopwatch.begin_turn(at(5));
        stopwatch.fall_asleep(at(65), Duration::MAX);
        stopwatch.begin_turn(at(9000));
        let LoopStats { busy_ns, polling_ns, stalls, stalled_ns, .. } = &metrics.loop_stats;
        assert_eq!([busy_ns, polling_ns, stalled_ns].map(|ns| ns.get() / 1_000_000), [63, 2, 60]);
        assert_eq!(stalls.get(), 1);
    }

    #[test]
    fn a_turn_is_due_while_awake_after_a_timer_and_from_the_first_sight_of_mail() {
        let metrics = Arc::<ShardMetrics>::default();
        let overdue = |ms, has_mail| metrics.loop_stats.overdue(at(ms), || has_mail).as_millis();
        let mut stopwatch = Stopwatch::new(metrics.clone(), at(10));
        assert_eq!(overdue(30, false), 20);
        stopwatch.fall_asleep(at(30), Duration::from_secs(5));
        assert_eq!([overdue(5000, false), overdue(5100, false)], [0, 70]);
        stopwatch.fall_asleep(at(6000), Duration::from_secs(3600));
        assert_eq!([overdue(90_000, false), overdue(91_000, true), overdue(92_000, true)], [0, 0, 1000]);
        stopwatch.begin_turn(at(92_000));
        assert_eq!(overdue(92_000, true), 0);
    }
}
