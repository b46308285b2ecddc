//! Compares what a consumer got with what the broker acknowledged.
//!
//! Each thread of the load numbers the records that its producers send to a partition, from zero. So the check keeps
//! nothing for a pair of a producer and a partition. Different producers may overtake each other, and a consumer
//! notes the gaps that this opens until they close. Only a producer that overtakes itself is out of order.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::tools::bench::result::Check;

/// How many producers a pass remembers as having overtaken a missing record. Beyond that it forgets the earlier
/// half, and may miss that one of those was out of order.
const MAX_AHEAD: usize = 64;

/// What one thread sent to one partition.
#[derive(Clone, Default)]
pub struct Stream {
    pub sent: u64,
    /// Sequence numbers whose requests failed. They may be missing or late. The ranges are disjoint.
    pub failed: Vec<Range<u64>>,
    /// The offset after its highest acknowledged record.
    pub acknowledged_end: i64,
}

impl Stream {
    /// Numbers the next `records`, and returns the first number.
    pub fn take(&mut self, records: u32) -> u64 {
        self.sent += u64::from(records);
        self.sent - u64::from(records)
    }

    /// With `acks=0` a broker refuses a request by closing the connection, so any that was sent may have failed.
    pub fn mark_all_unacknowledged(&mut self) {
        self.failed = std::iter::once(0..self.sent).collect();
    }

    fn acknowledged_in(&self, range: Range<u64>) -> u64 {
        let overlap =
            |other: &Range<u64>| other.end.min(range.end).saturating_sub(other.start.max(range.start));
        overlap(&(0..self.sent)).saturating_sub(self.failed.iter().map(overlap).sum())
    }
}

/// What all the producers sent.
#[derive(Clone, Default)]
pub struct Ledger {
    /// By partition, then by thread.
    pub streams: Vec<SmallVec<[Stream; 1]>>,
    /// The logs may be longer than what was sent, by markers that were written twice.
    pub has_spare_markers: bool,
}

impl Ledger {
    pub fn new(threads: usize, partitions: u32) -> Self {
        let streams = vec![smallvec![Stream::default(); threads]; partitions as usize];
        Self { streams, has_spare_markers: false }
    }

    /// Takes a thread's streams, by partition.
    pub fn enter(&mut self, thread: usize, streams: Vec<Stream>) {
        self.streams.iter_mut().zip(streams).for_each(|(all, stream)| all[thread] = stream);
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
        ends.iter().enumerate().all(|(partition, &end)| {
            end >= self.acknowledged(partition) as i64
                && self.streams[partition].iter().all(|stream| end >= stream.acknowledged_end)
        })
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

/// One consumer's pass over one partition.
pub struct Pass {
    /// By thread, the sequence number after the highest seen.
    next: SmallVec<[u64; 2]>,
    /// Skipped numbers, from `(thread, first)` to the end of the run of them.
    gaps: BTreeMap<(usize, u64), u64>,
    /// While there are gaps: producers, the latest last, with the highest first number of each.
    ahead: Vec<(u32, u64)>,
    /// Numbers that came after a higher one of the same producer, with their thread.
    late: Vec<(usize, Range<u64>)>,
    pub counts: Check,
}

impl Pass {
    pub fn new(threads: usize) -> Self {
        let (gaps, counts) = Default::default();
        Self { next: smallvec![0; threads], gaps, ahead: Vec::new(), late: Vec::new(), counts }
    }

    /// The number that the next record of `producer`'s thread would have.
    pub fn expected(&self, producer: u32) -> u64 {
        self.next[producer as usize % self.next.len()]
    }

    /// Takes records of `producer` with these numbers.
    #[inline]
    pub fn observe(&mut self, producer: u32, numbers: Range<u64>) {
        let thread = producer as usize % self.next.len();
        self.counts.read += numbers.end - numbers.start;
        if numbers.start == self.next[thread] && self.gaps.is_empty() {
            self.next[thread] = numbers.end;
        } else {
            self.observe_among_gaps(producer, thread, numbers);
        }
    }

    fn observe_among_gaps(&mut self, producer: u32, thread: usize, numbers: Range<u64>) {
        let next = self.next[thread];
        if numbers.end > next {
            self.gaps.insert((thread, next), numbers.end);
            self.next[thread] = numbers.end;
        }
        let position = self.ahead.iter().rposition(|(known, _)| *known == producer);
        let highest = position.map_or(0, |position| self.ahead.remove(position).1);
        let mut new = 0;
        while let Some((&(_, first), &end)) = self.gaps.range((thread, 0)..(thread, numbers.end)).next_back()
            && end > numbers.start
        {
            self.gaps.remove(&(thread, first));
            let remains =
                [first..numbers.start, numbers.end..end].into_iter().filter(|range| !range.is_empty());
            self.gaps.extend(remains.map(|range| ((thread, range.start), range.end)));
            let found = first.max(numbers.start)..end.min(numbers.end);
            new += found.end - found.start;
            if highest > found.start {
                self.late.push((thread, found));
            }
        }
        self.counts.duplicated += numbers.end - numbers.start - new;
        if self.gaps.is_empty() {
            self.ahead.clear();
            return;
        }
        if self.ahead.len() == MAX_AHEAD {
            self.ahead.drain(..MAX_AHEAD / 2);
        }
        self.ahead.push((producer, highest.max(numbers.start)));
    }

    /// Ends the pass and starts another. Only a `complete` pass can tell that a record is lost.
    pub fn settle(&mut self, streams: &[Stream], complete: bool) -> Check {
        let mut check = std::mem::take(&mut self.counts);
        let gaps = std::mem::take(&mut self.gaps).into_iter();
        let mut missing: u64 =
            gaps.map(|((thread, first), end)| streams[thread].acknowledged_in(first..end)).sum();
        for (thread, numbers) in self.late.drain(..) {
            check.out_of_order += streams[thread].acknowledged_in(numbers);
        }
        for (next, stream) in self.next.iter_mut().zip(streams) {
            missing += stream.acknowledged_in(*next..stream.sent);
            check.corrupt += u64::from(*next > stream.sent);
            *next = 0;
        }
        self.ahead.clear();
        // A record that retention deleted, or that was unreadable, is missing without being lost.
        check.lost = if complete { missing.saturating_sub(check.expired + check.corrupt) } else { 0 };
        check
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lost, duplicated and out-of-order records when ten were sent and these batches were read.
    fn verdict_on(batches: &[(u32, Range<u64>)], failed: Range<u64>, expired: u64) -> [u64; 3] {
        let mut pass = Pass::new(1);
        pass.counts.expired = expired;
        batches.iter().for_each(|(producer, numbers)| pass.observe(*producer, numbers.clone()));
        let check = pass.settle(&[Stream { sent: 10, failed: vec![failed], acknowledged_end: 0 }], true);
        [check.lost, check.duplicated, check.out_of_order]
    }

    /// The same for single records of one producer.
    fn verdict(read: &[u64], failed: Range<u64>, expired: u64) -> [u64; 3] {
        verdict_on(&Vec::from_iter(read.iter().map(|&number| (0, number..number + 1))), failed, expired)
    }

    #[test]
    fn each_fault_is_counted_as_itself() {
        assert_eq!(verdict(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9], 0..0, 0), [0, 0, 0]);
        assert_eq!(verdict(&[0, 1, 4, 5, 6, 7, 8], 0..0, 0), [3, 0, 0]);
        assert_eq!(verdict(&[0, 1, 2, 1, 2, 3, 4, 5, 6, 7, 8, 9], 0..0, 0), [0, 2, 0]);
        assert_eq!(verdict(&[0, 4, 2, 2, 1, 5, 6, 7, 8, 9], 0..0, 0), [1, 1, 2]);
    }

    #[test]
    fn a_producer_may_overtake_another_and_not_itself() {
        assert_eq!(verdict_on(&[(1, 2..5), (1, 7..10), (0, 0..2), (0, 5..7)], 0..0, 0), [0, 0, 0]);
        assert_eq!(verdict_on(&[(1, 2..5), (0, 5..7), (1, 7..10), (0, 0..2)], 0..0, 0), [0, 0, 2]);
        assert_eq!(verdict_on(&[(0, 0..4), (0, 2..8)], 0..0, 0), [2, 2, 0]);
    }

    #[test]
    fn an_unfinished_pass_finds_no_loss() {
        let mut pass = Pass::new(1);
        pass.observe(1, 3..4);
        assert_eq!(pass.settle(&[Stream { sent: 10, ..Stream::default() }], false).lost, 0);
    }

    #[test]
    fn nothing_is_expected_of_a_failed_request() {
        assert_eq!(verdict(&[0, 1, 5, 3, 6, 7, 8, 9], 2..5, 0), [0, 0, 0]);
        assert_eq!(verdict(&[0, 1, 6, 7, 8, 9], 2..5, 0), [1, 0, 0]);
    }

    #[test]
    fn retention_excuses_only_as_many_records_as_it_took() {
        assert_eq!(verdict(&[4, 5, 6, 7, 8, 9], 0..0, 4), [0, 0, 0]);
        assert_eq!(verdict(&[4, 5, 6, 8, 9], 0..0, 4), [1, 0, 0]);
    }

    #[test]
    fn a_gap_that_never_closes_does_not_make_a_pass_remember_every_producer() {
        let mut pass = Pass::new(1);
        (1..5_000).for_each(|producer| pass.observe(producer, producer.into()..u64::from(producer) + 1));
        assert!(pass.ahead.len() <= MAX_AHEAD && pass.gaps.len() == 1);
    }
}
