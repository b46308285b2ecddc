//! The records that a partition has given up, or may have, and what follows from that.
//!
//! New records reuse the offsets of lost ones, so a group's position may have to go back. And what a replica
//! knew to be committed no longer counts once it has been given up.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Beyond this many, the oldest two losses become one, and the oldest range is forgotten.
const REMEMBERED: usize = 16;

/// A place in a log: the offset after a record, and that record's leader epoch. The later place is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogPoint {
    pub epoch: i32,
    pub offset: i64,
}

/// From this leader epoch on, the offsets from `offset` on may have other records than before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Loss {
    leader_epoch: i32,
    offset: i64,
}

/// The leader of this epoch went on from `end`, and whatever other replicas had beyond that was given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reset {
    pub leader_epoch: i32,
    pub end: LogPoint,
}

/// The offsets that are damaged in every one of the replicas.
pub fn damaged_in_each(replicas: impl Iterator<Item = Vec<Range<i64>>>) -> Vec<Range<i64>> {
    let common = |left: Vec<Range<i64>>, right: Vec<Range<i64>>| {
        let pairs = left.iter().flat_map(|a| right.iter().map(|b| a.start.max(b.start)..a.end.min(b.end)));
        pairs.filter(|range| !range.is_empty()).collect()
    };
    replicas.reduce(common).unwrap_or_default()
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Losses {
    /// Ascending in both epoch and offset.
    tails: Vec<Loss>,
    reset: Option<Reset>,
    /// Offsets whose damaged records need not be repaired.
    given_up: Vec<Range<i64>>,
}

impl Losses {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The leader epoch that followed the last lost tail.
    pub fn last_epoch(&self) -> Option<i32> {
        self.tails.last().map(|loss| loss.leader_epoch)
    }

    /// The offset at which a reader must resume, if it had reached `offset` in `leader_epoch`.
    pub fn rewind(&self, offset: i64, leader_epoch: i32) -> i64 {
        let first_since = self.tails.iter().find(|loss| loss.leader_epoch > leader_epoch);
        first_since.map_or(offset, |loss| loss.offset.min(offset))
    }

    pub fn reset(&self) -> Option<Reset> {
        self.reset
    }

    pub fn has_given_up(&self, offsets: &Range<i64>) -> bool {
        self.given_up.iter().any(|range| range.start <= offsets.start && offsets.end <= range.end)
    }

    /// The end of the given-up range that has `offset`, if there is one.
    pub fn given_up_end(&self, offset: i64) -> Option<i64> {
        self.given_up.iter().filter(|range| range.contains(&offset)).map(|range| range.end).max()
    }

    /// The offset up to which a log that ends at `end` has only records that were never given up.
    pub fn kept_of(&self, end: LogPoint) -> i64 {
        if end.epoch < 0 { end.offset } else { self.rewind(end.offset, end.epoch) }
    }

    pub fn record_lost_tail(&mut self, leader_epoch: i32, offset: i64) {
        self.tails.retain(|earlier| earlier.offset < offset);
        self.given_up.retain(|range| range.end <= offset);
        self.tails.push(Loss { leader_epoch, offset });
        if self.tails.len() > REMEMBERED {
            self.tails[0].leader_epoch = self.tails.remove(1).leader_epoch;
        }
    }

    /// A log has turned up that has all records up to `committed`, so later losses below that are forgotten.
    pub fn record_found(&mut self, committed: LogPoint) {
        self.tails.retain(|loss| loss.leader_epoch <= committed.epoch || loss.offset >= committed.offset);
    }

    pub fn record_reset(&mut self, reset: Reset) {
        self.reset = Some(reset);
    }

    /// Forgets the ranges that no replica has damage in any more, since later damage there may be worth a repair.
    pub fn keep_given_up(&mut self, damaged: impl Iterator<Item = Range<i64>> + Clone) {
        self.given_up.retain(|range| {
            damaged.clone().any(|offsets| offsets.start < range.end && range.start < offsets.end)
        });
    }

    pub fn give_up(&mut self, offsets: Range<i64>) {
        if !self.has_given_up(&offsets) {
            self.given_up.push(offsets);
            self.given_up.drain(..self.given_up.len().saturating_sub(REMEMBERED));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_goes_back_to_the_lowest_loss_since_it_read() {
        let mut losses = Losses::default();
        [(3, 100), (5, 300), (7, 200)].into_iter().for_each(|(epoch, at)| losses.record_lost_tail(epoch, at));
        let rewound = [2, 3, 5, 7].map(|epoch| losses.rewind(500, epoch));
        assert_eq!(rewound, [100, 200, 200, 500]);
        assert_eq!(losses.rewind(50, 2), 50);
    }

    #[test]
    fn merged_losses_never_let_a_reader_skip() {
        let mut losses = Losses::default();
        (1..=40).for_each(|epoch| losses.record_lost_tail(epoch, i64::from(epoch) * 10));
        assert_eq!(losses.tails.len(), REMEMBERED);
        assert!((0..40).all(|epoch| losses.rewind(1000, epoch) <= i64::from(epoch + 1) * 10));
        assert_eq!(losses.rewind(1000, 39), 400);
    }
}
