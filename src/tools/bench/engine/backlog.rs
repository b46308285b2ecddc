//! The phases of a backlog load: consumers pause at a set time, resume once the backlog has its size, and drain it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::tally::Phases;
use crate::tools::bench::load::Load;
use crate::tools::bench::units;

/// Consumers have caught up when they lag by what is written in this many seconds.
const CAUGHT_UP_SECONDS: f64 = 0.01;
/// A run gives up on a drain that takes this many times as long as the pause, and `--timeout` more.
const MOST_DRAIN: u64 = 5;

pub struct BacklogProgress {
    paused: u64,
    resumed: AtomicU64,
    drained: AtomicU64,
    /// Lags are in records, summed over the groups that pause.
    full_lag: u64,
    drained_lag: u64,
    lag_at_resume: AtomicU64,
}

impl BacklogProgress {
    pub fn new(load: &Load) -> Self {
        let (groups, records) = (u64::from(load.paused_groups()), load.backlog_records());
        let left_percent = load.clients.as_ref().map_or(0, |clients| 100 - u64::from(clients.drain_percent));
        let caught_up = (f64::from(load.rate.unwrap_or(0)) * CAUGHT_UP_SECONDS) as u64;
        Self {
            paused: units::nanos(load.warmup_seconds + load.duration_seconds),
            resumed: AtomicU64::new(u64::MAX),
            drained: AtomicU64::new(u64::MAX),
            full_lag: records * groups,
            drained_lag: (records * left_percent / 100).max(caught_up.min(records / 10)) * groups,
            lag_at_resume: AtomicU64::new(0),
        }
    }

    /// How long the pause lasts if the rate holds.
    pub fn expected_pause(load: &Load) -> u64 {
        (load.backlog_records() as f64 / f64::from(load.rate.unwrap_or(1)) * 1e9).min(1e17) as u64
    }

    pub fn phases(&self) -> Phases {
        Phases {
            paused: self.paused,
            resumed: self.resumed.load(Relaxed),
            drained: self.drained.load(Relaxed),
        }
    }

    pub fn is_full(&self, lag: u64, now: u64) -> bool {
        now >= self.paused && self.resumed.load(Relaxed) == u64::MAX && lag >= self.full_lag
    }

    pub fn resume(&self, lag: u64, now: u64) {
        self.lag_at_resume.store(lag, Relaxed);
        self.resumed.store(now, Relaxed);
    }

    pub fn lag_at_resume(&self) -> u64 {
        self.lag_at_resume.load(Relaxed)
    }

    pub fn note_lag(&self, lag: u64, now: u64) {
        if lag <= self.drained_lag && now >= self.resumed.load(Relaxed) {
            self.drained.fetch_min(now, Relaxed);
        }
    }

    /// Whether the run should end: a little after the drain, to show the latency settle, or when it gives up.
    pub fn is_over(&self, now: u64, timeout: u64) -> bool {
        const AFTER_DRAIN: u64 = 500_000_000;
        let Phases { paused, resumed, drained } = self.phases();
        let patience = (resumed - paused).saturating_mul(MOST_DRAIN).saturating_add(timeout);
        now >= drained.saturating_add(AFTER_DRAIN).min(resumed.saturating_add(patience))
    }

    pub fn stage(&self, lag: u64, now: u64) -> Option<(&'static str, f64)> {
        let full = lag as f64 / self.full_lag as f64;
        match self.phases() {
            phases if now < phases.paused => None,
            phases if now < phases.resumed => Some(("building the backlog", full)),
            _ => Some(("draining the backlog", 1.0 - full)),
        }
    }
}
