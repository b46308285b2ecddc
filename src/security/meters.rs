//! Byte-rate quotas, counted across cores without a lock.
//!
//! A meter is one number: the time at which all that was charged to it will have been paid for. A client
//! whose meter is more than a burst ahead of the clock pauses for the excess, which is Kafka's throttle time.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crate::metadata::{Direction, Party, QuotaEntity, Quotas};

const SLOTS: usize = 1 << 14;
/// A meter is in one of this many slots. If others that are in use have them all, it shares the first.
const PROBES: usize = 8;
const MICROS: u64 = 1_000_000;

pub struct Meters {
    /// Each the hash of whose it is, and its time in microseconds.
    slots: Box<[[AtomicU64; 2]]>,
    hasher: RandomState,
    origin: Instant,
    burst: u64,
}

/// The quota that applies to a client, in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    bytes_per_second: u64,
    meter: u64,
}

impl Meters {
    pub fn new(burst_seconds: u64) -> Self {
        let slots = std::iter::repeat_with(Default::default).take(SLOTS).collect();
        Self {
            slots,
            hasher: RandomState::new(),
            origin: Instant::now(),
            burst: burst_seconds.saturating_mul(MICROS),
        }
    }

    /// The most specific quota wins, and a user counts for more than a client id.
    pub fn allowance(
        &self,
        quotas: &Quotas,
        user: &str,
        client_id: &str,
        direction: Direction,
    ) -> Option<Allowance> {
        let choices = |name: &str| [Party::Named(name.into()), Party::Default, Party::Unnamed];
        let entities = choices(user).into_iter().flat_map(|user| {
            choices(client_id).map(|client_id| QuotaEntity { user: user.clone(), client_id })
        });
        let (entity, rate) = entities.into_iter().find_map(|entity| {
            let rate = *quotas.get(&entity)?.get(&direction)?;
            Some((entity, rate))
        })?;
        let named = |party: &Party, name| (*party != Party::Unnamed).then_some(name);
        // With the rate in it, a new quota does not inherit the debts of the old one.
        let meter = self.hasher.hash_one((
            named(&entity.user, user),
            named(&entity.client_id, client_id),
            direction,
            rate,
        ));
        Some(Allowance { bytes_per_second: rate.max(1), meter })
    }

    /// What may be moved in one go without a pause.
    pub fn burst_bytes(&self, allowance: Allowance) -> usize {
        allowance.bytes_per_second.saturating_mul((self.burst / MICROS).max(1)) as usize
    }

    /// Returns the milliseconds for which the client is to pause.
    pub fn charge(&self, allowance: Allowance, bytes: usize, now: Instant) -> i32 {
        let now = now.saturating_duration_since(self.origin).as_micros() as u64;
        let cost = (bytes as u64).saturating_mul(MICROS).div_ceil(allowance.bytes_per_second);
        let advance = |paid_until: u64| paid_until.max(now).saturating_add(cost);
        let before =
            self.find(allowance.meter, now).fetch_update(Relaxed, Relaxed, |time| Some(advance(time)));
        let ahead = advance(before.unwrap_or_else(|time| time)) - now;
        i32::try_from(ahead.saturating_sub(self.burst) / 1000).unwrap_or(i32::MAX)
    }

    /// A meter that is paid up holds nothing, so another may take its slot.
    fn find(&self, meter: u64, now: u64) -> &AtomicU64 {
        let slots = || (0..PROBES).map(|probe| &self.slots[(meter as usize).wrapping_add(probe) % SLOTS]);
        let claims = |[owner, time]: &&[AtomicU64; 2]| {
            time.load(Relaxed) <= now && (owner.store(meter, Relaxed), true).1
        };
        let own = slots().find(|[owner, _]| owner.load(Relaxed) == meter).or_else(|| slots().find(claims));
        &own.unwrap_or(&self.slots[meter as usize % SLOTS])[1]
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::metadata::Quota;

    fn party(name: &str) -> Party {
        match name {
            "" => Party::Unnamed,
            "?" => Party::Default,
            name => Party::Named(name.into()),
        }
    }

    fn quotas(entities: &[(&str, &str)]) -> Quotas {
        let quota = |(rate, (user, client_id)): (u64, &(&str, &str))| {
            let entity = QuotaEntity { user: party(user), client_id: party(client_id) };
            (entity.into(), Quota::from([(Direction::Produce, 1000 * rate)]).into())
        };
        (1..).zip(entities).map(quota).collect()
    }

    #[test]
    fn quotas_apply_in_kafkas_order() {
        let order =
            [("u", "c"), ("u", "?"), ("u", ""), ("?", "c"), ("?", "?"), ("?", ""), ("", "c"), ("", "?")];
        let meters = Meters::new(10);
        for first in 0..order.len() {
            let quotas = quotas(&order[first..]);
            assert_eq!(
                meters.allowance(&quotas, "u", "c", Direction::Produce).unwrap().bytes_per_second,
                1000
            );
            assert_eq!(meters.allowance(&quotas, "u", "c", Direction::Fetch), None);
        }
    }

    #[test]
    fn a_client_pauses_for_what_is_beyond_its_burst() {
        let (meters, quotas) = (Meters::new(10), quotas(&[("?", "")]));
        let charge = |user, client_id, bytes, at| {
            let allowance = meters.allowance(&quotas, user, client_id, Direction::Produce).unwrap();
            meters.charge(allowance, bytes, meters.origin + Duration::from_secs(at))
        };
        assert_eq!(charge("a", "one", 10_000, 0), 0);
        assert_eq!(charge("a", "two", 2500, 0), 2500);
        assert_eq!(charge("b", "two", 2500, 0), 0);
        assert_eq!(charge("a", "one", 0, 2), 500);
        assert_eq!(charge("a", "one", 11_000, 1000), 1000);
    }
}
