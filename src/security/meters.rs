//! Rates of bytes, of request time and of connections, counted across cores without a lock.
//!
//! A meter is one number: the time at which its rate will have allowed all that was charged to it. A client
//! whose meter is more than a burst ahead of the clock pauses for the excess, which is Kafka's throttle time.

use crate::io::clock::{Duration, Instant};
use crate::io::random::KeyedState;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{AppliedQuota, QuotaKind, Quotas};
use crate::config::QuotaWindows;

const SLOTS: usize = 1 << 14;
/// A meter is in one of this many slots. If others that are in use have them all, it shares the first.
const PROBES: usize = 8;

pub struct Meters {
    /// Each the hash of whose it is, and its time in nanoseconds.
    slots: Box<[[AtomicU64; 2]]>,
    hasher: KeyedState,
    origin: Instant,
    windows: QuotaWindows,
}

/// A rate, and the meter that is held to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allowance {
    per_second: f64,
    meter: u64,
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Meters {
    pub fn new(windows: QuotaWindows) -> Self {
        let slots = std::iter::repeat_with(Default::default).take(SLOTS).collect();
        Self { slots, hasher: KeyedState::default(), origin: Instant::now(), windows }
    }

    /// With the rate in its meter's name, a new quota does not inherit what was charged under the old one.
    pub fn allowance(&self, owner: impl Hash, per_second: f64) -> Allowance {
        Allowance { per_second, meter: self.hasher.hash_one((owner, per_second.to_bits())) }
    }

    pub fn of_client(
        &self,
        quotas: &Quotas,
        user: &str,
        client_id: &str,
        kind: QuotaKind,
    ) -> Option<Allowance> {
        let AppliedQuota { rate, shared_by } = AppliedQuota::find(quotas, user, client_id, kind)?;
        Some(self.allowance((shared_by, kind), rate.0))
    }

    /// What may be moved in one go without a pause.
    pub fn burst_bytes(&self, allowance: Allowance) -> usize {
        (allowance.per_second * self.windows.burst().as_secs_f64().max(1.0)) as usize
    }

    /// Returns for how long the client is to pause.
    pub fn charge_bytes(&self, allowance: Allowance, bytes: usize, now: Instant) -> Duration {
        self.charge(allowance, bytes as f64, Duration::MAX, now)
    }

    /// The same for a rate in per cent.
    pub fn charge_time(&self, allowance: Allowance, time: Duration, now: Instant) -> Duration {
        self.charge_briefly(allowance, time.as_secs_f64() * 100.0, now)
    }

    /// The same for what Kafka pauses for one window at most, and forgets once all windows have passed.
    pub fn charge_briefly(&self, allowance: Allowance, amount: f64, now: Instant) -> Duration {
        self.charge(allowance, amount, self.windows.all(), now).min(self.windows.length)
    }

    fn charge(&self, allowance: Allowance, amount: f64, longest_debt: Duration, now: Instant) -> Duration {
        let (now, burst) = (nanos(now.saturating_duration_since(self.origin)), nanos(self.windows.burst()));
        let cost = (amount / allowance.per_second * 1e9) as u64;
        let latest = now.saturating_add(burst).saturating_add(nanos(longest_debt));
        let advance = |paid_until: u64| paid_until.max(now).saturating_add(cost).min(latest.max(paid_until));
        let before =
            self.find(allowance.meter, now).fetch_update(Relaxed, Relaxed, |time| Some(advance(time)));
        let ahead = advance(before.unwrap_or_else(|time| time)) - now;
        Duration::from_nanos(ahead.saturating_sub(burst))
    }

    /// Charges one unit, unless that would exceed the burst: then it says when to try again, within a window.
    /// Callers must not race on one meter.
    pub fn try_charge(&self, allowance: Allowance, now: Instant) -> Result<(), Duration> {
        let now = nanos(now.saturating_duration_since(self.origin));
        let time = self.find(allowance.meter, now);
        let paid_until = time.load(Relaxed).max(now).saturating_add((1e9 / allowance.per_second) as u64);
        let burst = self.windows.burst().max(self.windows.length);
        match Duration::from_nanos(paid_until - now).saturating_sub(burst) {
            Duration::ZERO => {
                time.store(paid_until, Relaxed);
                Ok(())
            }
            excess => Err(excess.min(self.windows.length)),
        }
    }

    /// A meter whose time has passed has no state, so another may take its slot.
    fn find(&self, meter: u64, now: u64) -> &AtomicU64 {
        let slots = || (0..PROBES).map(|probe| &self.slots[(meter as usize).wrapping_add(probe) % SLOTS]);
        let claim = || {
            let idle = slots().find(|[_, time]| time.load(Relaxed) <= now);
            idle.inspect(|[owner, _]| owner.store(meter, Relaxed))
        };
        let own = slots().find(|[owner, _]| owner.load(Relaxed) == meter).or_else(claim);
        &own.unwrap_or(&self.slots[meter as usize % SLOTS])[1]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meters(count: u32) -> Meters {
        Meters::new(QuotaWindows { count, length: Duration::from_secs(1) })
    }

    fn at(meters: &Meters, ms: u64) -> Instant {
        meters.origin + Duration::from_millis(ms)
    }

    #[test]
    fn a_client_pauses_for_what_is_beyond_its_burst() {
        let meters = meters(11);
        let charge = |user, bytes, ms| {
            meters.charge_bytes(meters.allowance(user, 1000.0), bytes, at(&meters, ms)).as_millis()
        };
        assert_eq!(charge("a", 10_000, 0), 0);
        assert_eq!(charge("a", 2500, 0), 2500);
        assert_eq!(charge("b", 2500, 0), 0);
        assert_eq!(charge("a", 0, 2000), 500);
        assert_eq!(charge("a", 11_000, 1_000_000), 1000);
    }

    #[test]
    fn request_time_costs_one_window_at_most_and_is_forgotten_after_all() {
        let meters = meters(11);
        let charge = |spent_ms, ms| {
            let spent = Duration::from_millis(spent_ms);
            meters.charge_time(meters.allowance("a", 25.0), spent, at(&meters, ms)).as_millis()
        };
        assert_eq!([charge(2500, 0), charge(125, 0), charge(0, 250)], [0, 500, 250]);
        assert_eq!([charge(1_000_000, 1000), charge(0, 11_500), charge(0, 12_000)], [1000, 500, 0]);
    }

    #[test]
    fn what_is_refused_is_not_charged() {
        for (windows, burst) in [(11, 20), (1, 2)] {
            let meters = meters(windows);
            let ask = |ms| meters.try_charge(meters.allowance("a", 2.0), at(&meters, ms));
            assert_eq!((0..100).filter(|_| ask(0).is_ok()).count(), burst);
            assert_eq!([ask(100), ask(500)], [Err(Duration::from_millis(400)), Ok(())]);
        }
    }
}
