//! A shard's time, which stands still during a turn of its loop, and timers.

use std::collections::BTreeMap;

use crate::io::clock::{Duration, Instant};
use crate::io::wall_clock_ms;

/// A setting in milliseconds as a duration that can be added to any instant.
pub fn millis(ms: i64) -> Duration {
    const CENTURY_MS: i64 = 100 * 365 * 86_400_000;
    Duration::from_millis(ms.clamp(0, CENTURY_MS) as u64)
}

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

pub struct Clock {
    now: Now,
    origin: Instant,
    steady_ms: i64,
}

impl Clock {
    pub fn starting(now: Now) -> Self {
        Self { now, origin: now.instant, steady_ms: 0 }
    }

    pub fn set(&mut self, now: Now) {
        let elapsed = now.instant.saturating_duration_since(self.origin);
        self.steady_ms = elapsed.as_secs() as i64 * 1000 + i64::from(elapsed.subsec_millis());
        self.now = now;
    }

    pub fn instant(&self) -> Instant {
        self.now.instant
    }

    pub fn wall_ms(&self) -> i64 {
        self.now.wall_ms
    }

    /// Milliseconds since the shard started. They never go back.
    pub fn steady_ms(&self) -> i64 {
        self.steady_ms
    }

    pub fn instant_of(&self, steady_ms: i64) -> Instant {
        self.origin + millis(steady_ms)
    }
}

pub type TimerId = (Instant, u64);

/// A timer never fires in the turn in which it was set.
pub struct Timers<T> {
    all: BTreeMap<TimerId, T>,
    made: u64,
    now: Instant,
}

impl<T> Timers<T> {
    pub fn new(now: Instant) -> Self {
        Self { all: BTreeMap::new(), made: 0, now }
    }

    pub fn after(&mut self, ms: i64, timer: T) {
        self.at(self.now + millis(ms), timer);
    }

    fn at(&mut self, at: Instant, timer: T) -> TimerId {
        self.made += 1;
        self.all.insert((at, self.made), timer);
        (at, self.made)
    }

    /// Sets the timer that `slot` holds, unless that is due no later. The owner empties `slot` when it fires.
    #[inline]
    pub fn set_by(&mut self, at: Instant, timer: T, slot: &mut Option<TimerId>) {
        if slot.is_none_or(|(set_for, _)| at < set_for)
            && let Some(stale) = slot.replace(self.at(at, timer))
        {
            self.all.remove(&stale);
        }
    }

    pub fn cancel_all(&mut self, is_stale: impl Fn(&T) -> bool) {
        self.all.retain(|_, timer| !is_stale(timer));
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.all.first_key_value().map(|((at, _), _)| *at)
    }

    /// Call it at the start of each turn, before any timer is set.
    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    pub fn next_due(&mut self) -> Option<T> {
        self.all.first_entry().filter(|first| first.key().0 < self.now).map(|first| first.remove())
    }
}
