//! Which core a connection should be on. A hop to a partition's owner doubles a small request's latency.

use crate::broker::ids::ShardId;
use crate::io::clock::{Duration, Instant};

/// A decision needs at least this much time, and this many requests to partitions.
const LEAST_TIME: Duration = Duration::from_secs(1);
const LEAST_REQUESTS: u64 = 100;
/// With more bytes than this for each request, a hop costs little, and the copying is better spread over cores.
const BULK_BYTES: u64 = 32 << 10;

/// A majority vote among the owners, which takes no memory for each core.
pub struct Affinity {
    candidate: ShardId,
    /// The candidate's requests less those of all other shards, since it became the candidate.
    lead: u64,
    requests: u64,
    bytes: u64,
    since: Instant,
}

impl Affinity {
    pub fn new(now: Instant) -> Self {
        Self { candidate: ShardId(0), lead: 0, requests: 0, bytes: 0, since: now }
    }

    #[inline]
    pub fn note_request(&mut self, owner: ShardId) {
        if self.lead == 0 {
            self.candidate = owner;
        }
        self.lead = if owner == self.candidate { self.lead + 1 } else { self.lead - 1 };
        self.requests += 1;
    }

    pub fn note_transfer(&mut self, bytes: usize) {
        self.bytes += bytes as u64;
    }

    /// The other core that had three quarters of the requests, if it is time to look and there is one.
    #[inline]
    pub fn better_core(&mut self, here: ShardId, now: Instant) -> Option<ShardId> {
        if self.requests < LEAST_REQUESTS || now - self.since < LEAST_TIME {
            return None;
        }
        let Self { candidate, lead, requests, bytes, .. } = std::mem::replace(self, Self::new(now));
        (candidate != here && 2 * lead > requests && bytes <= requests * BULK_BYTES).then_some(candidate)
    }
}

/// Whether a core with `there` of the broker's connections may take another. One busy partition must not
/// draw them all.
pub fn has_room(there: u64, all: u64, cores: usize) -> bool {
    there < 4 + 2 * all / cores as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(owners: &[u16], rounds: usize, bytes: usize, after: Duration) -> Option<u16> {
        let start = Instant::now();
        let mut affinity = Affinity::new(start);
        for owner in owners.repeat(rounds) {
            affinity.note_request(ShardId(owner));
            affinity.note_transfer(bytes);
        }
        affinity.better_core(ShardId(0), start + after).map(|core| core.0)
    }

    #[test]
    fn only_a_lasting_and_clear_majority_of_small_requests_moves_a_connection() {
        assert_eq!(verdict(&[0, 3, 3, 3, 3], 20, 1000, LEAST_TIME), Some(3));
        assert_eq!(verdict(&[1, 2, 3, 3, 3, 3, 3, 3, 3], 20, 1000, LEAST_TIME), Some(3));
        assert_eq!(verdict(&[0, 3, 3], 50, 1000, LEAST_TIME), None);
        assert_eq!(verdict(&[1, 2, 3, 4], 50, 1000, LEAST_TIME), None);
        assert_eq!(verdict(&[0], 100, 1000, LEAST_TIME), None);
        assert_eq!(verdict(&[3], 99, 1000, LEAST_TIME), None);
        assert_eq!(verdict(&[3], 100, 1000, LEAST_TIME / 2), None);
        assert_eq!(verdict(&[3], 100, 1 << 20, LEAST_TIME), None);
    }

    #[test]
    fn a_core_takes_about_twice_its_share() {
        assert!(has_room(3, 4, 64) && has_room(99, 100, 2) && has_room(120, 1000, 16));
        assert!(!has_room(4, 8, 64) && !has_room(130, 1000, 16));
    }
}
