//! The rates of throttled replicas, which all cores share.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::io::clock::Instant;

/// Idleness earns no more than this, which makes up for late timers.
const CREDIT_US: i64 = 100_000;
/// A longer wait is looked at again after this long, since the rate may have changed.
const RECHECK_MS: i64 = 500;

pub struct Throttle {
    origin: Instant,
    /// When the bytes so far are paid for, in microseconds.
    paid_at: AtomicI64,
}

impl Default for Throttle {
    fn default() -> Self {
        Self { origin: Instant::now(), paid_at: AtomicI64::new(0) }
    }
}

#[derive(Default)]
pub struct Throttles {
    pub leader: Throttle,
    pub follower: Throttle,
}

impl Throttle {
    fn micros(&self, now: Instant) -> i64 {
        now.saturating_duration_since(self.origin).as_micros() as i64
    }

    /// How long to wait before moving more, if at all.
    pub fn delay_ms(&self, now: Instant) -> Option<i64> {
        let owed = self.paid_at.load(Relaxed) - self.micros(now);
        (owed > 0).then(|| (owed / 1000 + 1).min(RECHECK_MS))
    }

    pub fn spend(&self, bytes: usize, bytes_per_second: i64, now: Instant) {
        let (cost, earliest) =
            (bytes as i64 * 1_000_000 / bytes_per_second.max(1), self.micros(now) - CREDIT_US);
        let _ = self.paid_at.fetch_update(Relaxed, Relaxed, |at| Some(at.max(earliest).saturating_add(cost)));
    }

    /// Forgets what was owed at another rate.
    pub fn reset(&self) {
        self.paid_at.store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn bytes_are_paid_for_in_time_and_idleness_earns_little() {
        let throttle = Throttle::default();
        let at = |ms| throttle.origin + Duration::from_millis(ms);
        throttle.spend(300, 1000, at(60_000));
        assert_eq!([60_000, 60_200].map(|ms| throttle.delay_ms(at(ms))), [Some(201), None]);
        throttle.spend(1 << 20, 0, at(60_200));
        assert_eq!(throttle.delay_ms(at(90_000)), Some(RECHECK_MS));
        throttle.reset();
        assert_eq!(throttle.delay_ms(at(90_000)), None);
    }
}
