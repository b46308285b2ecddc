//! Keeps the descriptors of a shard's segments within its share of the limit.
//!
//! The segment to close is picked at random. Producers go round their partitions, so the one that has been open
//! or unused longest is the next to be needed, and a single partition too many would make every write open a file.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use indexmap::IndexMap;

use crate::broker::ids::PartitionKey;
use crate::broker::replica::Replicas;

/// A lookup by time needs two segments at once.
const LEAST_DESCRIPTORS: usize = 8;
const MOST_DESCRIPTORS: usize = 32_768;
/// How many tries there are to find a segment that has been dropped.
const PICKS: usize = 8;

pub struct OpenSegments {
    /// How many each holds, by its base offset. Some may have been dropped since.
    descriptors: IndexMap<(PartitionKey, i64), usize, FixedState>,
    total: usize,
    share: usize,
    picks: u64,
}

fn descriptors(replicas: &Replicas, key: PartitionKey, base_offset: i64) -> usize {
    replicas.get(key).map_or(0, |replica| replica.log().descriptors(base_offset))
}

impl OpenSegments {
    /// Segments may have half of the process's `limit`, less what every process needs.
    pub fn new(limit: usize, shards: usize) -> Self {
        let share = (limit / 2).saturating_sub(32 + 16 * shards) / shards;
        let share = share.clamp(LEAST_DESCRIPTORS, MOST_DESCRIPTORS);
        Self { descriptors: IndexMap::default(), total: 0, share, picks: 0 }
    }

    /// Call it whenever a segment has been given files.
    pub fn opened(&mut self, key: PartitionKey, base_offset: i64, replicas: &Replicas) {
        self.note((key, base_offset), descriptors(replicas, key, base_offset));
    }

    pub fn close_surplus(&mut self, replicas: &mut Replicas) {
        while let Some((key, base_offset)) =
            self.next_to_close(|key, base_offset| descriptors(replicas, key, base_offset) > 0)
        {
            if let Some(replica) = replicas.get_mut(key) {
                replica.close_segment(base_offset);
            }
        }
    }

    fn note(&mut self, segment: (PartitionKey, i64), descriptors: usize) {
        self.total = self.total + descriptors - self.descriptors.insert(segment, descriptors).unwrap_or(0);
    }

    /// A segment, for as long as too many are listed. It prefers one that is no longer open.
    fn next_to_close(&mut self, is_open: impl Fn(PartitionKey, i64) -> bool) -> Option<(PartitionKey, i64)> {
        if self.total <= self.share {
            return None;
        }
        let mut pick = 0;
        for _ in 0..PICKS {
            self.picks += 1;
            pick = foldhash::quality::FixedState::default().hash_one(self.picks) as usize
                % self.descriptors.len();
            let (&(key, base_offset), _) = self.descriptors.get_index(pick)?;
            if !is_open(key, base_offset) {
                break;
            }
        }
        let (segment, descriptors) = self.descriptors.swap_remove_index(pick)?;
        self.total -= descriptors;
        Some(segment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the writes of the last of 20 rounds have to open their segment, with a share of 1,000.
    fn opened_in_a_round(partitions: u64, descriptors: usize) -> usize {
        let mut open = OpenSegments::new(2096, 1);
        let mut write = |number: &u64| {
            let segment = (PartitionKey(*number), 0);
            let was_closed = !open.descriptors.contains_key(&segment);
            open.note(segment, descriptors);
            while open.next_to_close(|_, _| true).is_some() {}
            assert!(open.total == open.descriptors.values().sum::<usize>() && open.total <= 1000);
            was_closed
        };
        (0..20).fold(0, |_, _| (0..partitions).filter(&mut write).count())
    }

    #[test]
    fn a_few_partitions_too_many_cost_only_a_few_opens() {
        assert_eq!((opened_in_a_round(1000, 1), opened_in_a_round(500, 2)), (0, 0));
        assert!((10..40).contains(&opened_in_a_round(1010, 1)));
        assert!((10..40).contains(&opened_in_a_round(510, 2)));
    }

    #[test]
    fn dropped_segments_give_way_to_open_ones() {
        let (mut open, mut closed) = (OpenSegments::new(2096, 1), 0);
        for number in 0..1500 {
            open.note((PartitionKey(number), 0), 1);
            closed +=
                open.next_to_close(|key, _| key.0 >= 1000).iter().filter(|(key, _)| key.0 >= 1000).count();
        }
        assert!(closed < 5, "{closed}");
    }
}
