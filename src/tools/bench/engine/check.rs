//! Compares what a reader got with what the broker acknowledged.
//!
//! Each producer numbers its records in each partition from zero. A reader notes only the departures
//! from that order, so a healthy run costs one comparison for each record and no memory.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::tools::bench::result::Check;

/// What one producer sent to one partition.
#[derive(Clone, Default)]
pub struct Stream {
    pub sent: u64,
    /// Sequence numbers whose requests failed. They may be missing or late. The ranges are disjoint.
    pub failed: Vec<Range<u64>>,
}

impl Stream {
    fn acknowledged_in(&self, range: Range<u64>) -> u64 {
        let overlap =
            |other: &Range<u64>| other.end.min(range.end).saturating_sub(other.start.max(range.start));
        overlap(&(0..self.sent)) - self.failed.iter().map(overlap).sum::<u64>()
    }
}

/// What all the producers sent.
#[derive(Clone, Default)]
pub struct Ledger {
    /// By partition, then by producer.
    pub streams: Vec<Vec<Stream>>,
    /// The offset after each partition's highest acknowledged record.
    pub acknowledged_ends: Vec<i64>,
    /// The logs may be longer than what was sent, by markers that were written twice.
    pub has_spare_markers: bool,
}

impl Ledger {
    pub fn new(producers: u32, partitions: u32) -> Self {
        let streams = vec![vec![Stream::default(); producers as usize]; partitions as usize];
        Self { streams, acknowledged_ends: vec![0; partitions as usize], has_spare_markers: false }
    }

    fn sent(&self, partition: usize) -> u64 {
        self.streams[partition].iter().map(|stream| stream.sent).sum()
    }

    fn acknowledged(&self, partition: usize) -> u64 {
        self.streams[partition].iter().map(|stream| stream.acknowledged_in(0..stream.sent)).sum()
    }

    pub fn unacknowledged(&self) -> u64 {
        (0..self.streams.len()).map(|partition| self.sent(partition) - self.acknowledged(partition)).sum()
    }

    /// Whether logs that end at these offsets can hold all that was acknowledged.
    pub fn is_covered_by(&self, ends: &[i64]) -> bool {
        let needed =
            |partition: usize| self.acknowledged_ends[partition].max(self.acknowledged(partition) as i64);
        ends.iter().enumerate().all(|(partition, end)| *end >= needed(partition))
    }

    /// What the end offsets alone prove, for a load that reads nothing back. The topic began empty.
    pub fn check_ends(&self, ends: &[i64]) -> Check {
        let mut check = Check::default();
        for (partition, &end) in ends.iter().enumerate() {
            check.lost += self.acknowledged(partition).saturating_sub(end as u64);
            if !self.has_spare_markers {
                check.duplicated += (end as u64).saturating_sub(self.sent(partition));
            }
        }
        check
    }
}

/// One reader's pass over one partition.
pub struct Pass {
    /// By producer, the sequence number after the highest seen.
    next: Vec<u64>,
    /// Skipped numbers, from `(producer, first)` to the end of the run of them.
    gaps: BTreeMap<(usize, u64), u64>,
    /// Numbers that came after a higher one.
    late: Vec<(usize, u64)>,
    pub counts: Check,
}

impl Pass {
    pub fn new(producers: u32) -> Self {
        let next = vec![0; producers as usize];
        Self { next, gaps: BTreeMap::new(), late: Vec::new(), counts: Check::default() }
    }

    #[inline]
    pub fn observe(&mut self, producer: usize, sequence: u64) {
        self.counts.read += 1;
        match self.next.get_mut(producer) {
            Some(next) if sequence == *next => *next += 1,
            Some(next) if sequence > *next => {
                self.gaps.insert((producer, *next), sequence);
                *next = sequence + 1;
            }
            Some(_) => self.observe_earlier(producer, sequence),
            None => self.counts.corrupt += 1,
        }
    }

    fn observe_earlier(&mut self, producer: usize, sequence: u64) {
        let gap = self.gaps.range((producer, 0)..=(producer, sequence)).next_back();
        let Some((&(_, first), &end)) = gap.filter(|(_, end)| sequence < **end) else {
            self.counts.duplicated += 1;
            return;
        };
        self.gaps.remove(&(producer, first));
        let remains = [first..sequence, sequence + 1..end].into_iter().filter(|range| !range.is_empty());
        self.gaps.extend(remains.map(|range| ((producer, range.start), range.end)));
        self.late.push((producer, sequence));
    }

    /// Ends the pass and starts another. What lies beyond the last record read is lost only if the
    /// pass was `complete`.
    pub fn settle(&mut self, streams: &[Stream], complete: bool) -> Check {
        let mut check = std::mem::take(&mut self.counts);
        let mut missing = 0;
        for ((producer, first), end) in std::mem::take(&mut self.gaps) {
            missing += streams[producer].acknowledged_in(first..end);
        }
        for (producer, sequence) in self.late.drain(..) {
            check.out_of_order += streams[producer].acknowledged_in(sequence..sequence + 1);
        }
        for (next, stream) in self.next.iter_mut().zip(streams) {
            missing += if complete { stream.acknowledged_in(*next..stream.sent) } else { 0 };
            check.corrupt += u64::from(*next > stream.sent);
            *next = 0;
        }
        // A record that retention deleted, or that was unreadable, is missing without being lost.
        check.lost = missing.saturating_sub(check.expired + check.corrupt);
        check
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lost, duplicated and out-of-order records when ten were sent and these were read.
    fn verdict(read: &[u64], failed: Range<u64>, expired: u64, complete: bool) -> [u64; 3] {
        let mut pass = Pass::new(1);
        pass.counts.expired = expired;
        read.iter().for_each(|&sequence| pass.observe(0, sequence));
        let check = pass.settle(&[Stream { sent: 10, failed: vec![failed] }], complete);
        [check.lost, check.duplicated, check.out_of_order]
    }

    #[test]
    fn each_fault_is_counted_as_itself() {
        assert_eq!(verdict(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9], 0..0, 0, true), [0, 0, 0]);
        assert_eq!(verdict(&[0, 1, 4, 5, 6, 7, 8], 0..0, 0, true), [3, 0, 0]);
        assert_eq!(verdict(&[0, 1, 2, 1, 2, 3, 4, 5, 6, 7, 8, 9], 0..0, 0, true), [0, 2, 0]);
        assert_eq!(verdict(&[0, 4, 2, 2, 1, 5, 6, 7, 8, 9], 0..0, 0, true), [1, 1, 2]);
    }

    #[test]
    fn an_unfinished_pass_answers_only_for_its_gaps() {
        assert_eq!(verdict(&[0, 1, 3], 0..0, 0, false), [1, 0, 0]);
    }

    #[test]
    fn nothing_is_expected_of_a_failed_request() {
        assert_eq!(verdict(&[0, 1, 5, 3, 6, 7, 8, 9], 2..5, 0, true), [0, 0, 0]);
        assert_eq!(verdict(&[0, 1, 6, 7, 8, 9], 2..5, 0, true), [1, 0, 0]);
    }

    #[test]
    fn retention_excuses_only_as_many_records_as_it_took() {
        assert_eq!(verdict(&[4, 5, 6, 7, 8, 9], 0..0, 4, true), [0, 0, 0]);
        assert_eq!(verdict(&[4, 5, 6, 8, 9], 0..0, 4, true), [1, 0, 0]);
    }
}
