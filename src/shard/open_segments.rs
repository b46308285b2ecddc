//! Keeps the descriptors of a shard's segments within its share of the limit.
//!
//! The segment to close is picked at random. Producers go round their partitions, so the one that has been open
//! or unused longest is the next to be needed, and a single partition too many would make every write open a file.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use indexmap::IndexMap;

use super::PartitionKey;
use super::replica::Replica;
use super::services::Services;

/// A lookup by time needs two segments at once.
const LEAST_DESCRIPTORS: usize = 8;
const MOST_DESCRIPTORS: usize = 32_768;

pub(super) struct OpenSegments {
    /// How many each holds, by its base offset. Some may have been dropped since.
    descriptors: IndexMap<(PartitionKey, i64), usize, FixedState>,
    total: usize,
    share: usize,
    closed: u64,
}

impl OpenSegments {
    /// Segments may have half of the process's `limit`, less what every process needs.
    pub fn new(limit: usize, shards: usize) -> Self {
        let share = (limit / 2).saturating_sub(32 + 16 * shards) / shards;
        let share = share.clamp(LEAST_DESCRIPTORS, MOST_DESCRIPTORS);
        Self { descriptors: IndexMap::default(), total: 0, share, closed: 0 }
    }

    fn note(&mut self, segment: (PartitionKey, i64), descriptors: usize) {
        self.total = self.total + descriptors - self.descriptors.insert(segment, descriptors).unwrap_or(0);
    }

    /// A segment, for as long as too many are open.
    pub fn next_to_close(&mut self) -> Option<(PartitionKey, i64)> {
        if self.total <= self.share {
            return None;
        }
        self.closed += 1;
        let pick = foldhash::quality::FixedState::default().hash_one(self.closed) as usize;
        let (segment, descriptors) = self.descriptors.swap_remove_index(pick % self.descriptors.len())?;
        self.total -= descriptors;
        Some(segment)
    }
}

impl Replica {
    /// Call it whenever a segment has been given files.
    pub(super) fn note_open(&self, base_offset: i64, services: &mut Services) {
        services.open_segments.note((self.key, base_offset), self.log.descriptors(base_offset));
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
            while open.next_to_close().is_some() {}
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
}
