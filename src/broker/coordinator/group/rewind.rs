//! Where a group goes on in a partition that has lost records since its commit.
//!
//! New records reuse the offsets of lost ones. So a commit is stored with the last loss that its coordinator knew
//! of, and is read as no further than the start of any later loss. A coordinator that learns of a loss late takes
//! a commit for an earlier one, and the group reads some records again.

use super::offsets::Committed;
use crate::cluster::metadata::{Image, Losses};

pub(super) fn losses_of<'a>(image: &'a Image, topic: &str, partition: i32) -> Option<&'a Losses> {
    Some(&image.topic(topic)?.partition(partition)?.losses)
}

impl Committed {
    /// The offset to go on from, if that is not the committed one.
    pub fn rewound(&self, losses: Option<&Losses>) -> Option<i64> {
        let losses = losses?;
        let mut as_of = self.after_loss.unwrap_or(-1);
        // A consumer may hold its position from before a loss, and commit it afterwards.
        if self.leader_epoch >= 0 {
            let kept = losses
                .reset()
                .filter(|reset| reset.end.epoch == self.leader_epoch && self.offset <= reset.end.offset);
            as_of = as_of.min(kept.map_or(self.leader_epoch, |reset| reset.leader_epoch));
        }
        Some(losses.rewind(self.offset, as_of)).filter(|offset| *offset != self.offset)
    }

    /// Whether a member that commits `offset` only repeats this commit, without having been told of a loss.
    pub fn is_repeated_by(&self, offset: i64, losses: Option<&Losses>) -> bool {
        offset == self.offset && !self.was_rewound.get() && self.rewound(losses).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::metadata::{LogPoint, Reset};

    #[test]
    fn a_commit_goes_back_unless_both_it_and_its_position_are_from_after_the_loss() {
        let mut losses = Losses::default();
        losses.record_lost_tail(5, 40);
        losses.record_reset(Reset { leader_epoch: 5, end: LogPoint { epoch: 3, offset: 60 } });
        let rewound = |offset, leader_epoch, after_loss| {
            Committed { offset, leader_epoch, after_loss, ..Committed::default() }.rewound(Some(&losses))
        };
        assert_eq!([-1, 3, 9].map(|epoch| rewound(100, epoch, None)), [Some(40); 3]);
        assert_eq!([-1, 3, 5].map(|epoch| rewound(100, epoch, Some(5))), [None, Some(40), None]);
        assert_eq!(rewound(40, 3, None), None);
        // The log that was kept has the records of epoch 3 up to offset 60, and none of epoch 4.
        assert_eq!([3, 4].map(|epoch| rewound(60, epoch, Some(5))), [None, Some(40)]);
    }
}
