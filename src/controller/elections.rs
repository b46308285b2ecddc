//! Changes of ISR that leaders ask for, and changes of leader that no failure forces.

use std::collections::BTreeSet;

use super::draft::{Draft, without};
use super::{Controller, Decided};
use crate::metadata::{Image, IsrProposal, NO_LEADER, PartitionState, Record};
use crate::protocol::{ApiError, ErrorCode};

/// The most leaders that move back at once, so that clients do not lose them all together.
const MAX_REBALANCED: usize = 1000;

impl Controller {
    /// Each proposal comes with its sender. One that is current moves the partition's epoch even if it is refused.
    pub fn alter_isrs(
        &self,
        image: &Image,
        proposals: impl Iterator<Item = (i32, IsrProposal)>,
    ) -> Vec<Record> {
        let (mut drafter, mut seen) = (self.drafter(image), BTreeSet::new());
        for (sender, IsrProposal { partition, partition_epoch, isr, joining }) in proposals {
            // A follower may ask only to be left out.
            let is_current = |state: &PartitionState| {
                state.partition_epoch == partition_epoch
                    && (state.leader == sender
                        || (state.isr.contains(&sender) && isr == without(&state.isr, &[sender])))
            };
            let topic =
                image.topic_by_id(partition.0).filter(|_| image.partition(partition).is_some_and(is_current));
            let Some(topic) = topic.filter(|_| seen.insert(partition)) else { continue };
            let _ = drafter.change(topic, partition.1, |draft| {
                let may_join = |id: i32| {
                    draft.can_serve(id)
                        && image.broker(id).is_some_and(|broker| joining.contains(&(id, broker.epoch)))
                };
                let is_sound = !isr.is_empty()
                    && isr.iter().collect::<BTreeSet<_>>().len() == isr.len()
                    && without(&isr, &draft.state.replicas).is_empty()
                    && without(&isr, &draft.state.isr).into_iter().all(may_join);
                if is_sound {
                    draft.set_isr(isr);
                }
                draft.must_record = true;
                Ok(())
            });
        }
        drafter.records
    }

    pub(super) fn elect_leaders(
        &self,
        image: &Image,
        unclean: bool,
        partitions: &[(String, i32)],
    ) -> Decided<()> {
        let mut drafter = self.drafter(image);
        let elect = if unclean { elect_any } else { elect_preferred };
        let answers =
            partitions.iter().map(|(topic, index)| drafter.change_named(topic, *index, elect)).collect();
        (drafter.records, answers)
    }

    /// Gives leadership back to preferred replicas. Also returns whether there are more to move.
    pub fn rebalance(&self, image: &Image) -> (Vec<Record>, bool) {
        let is_due = |state: &PartitionState| {
            state.replicas.first().is_some_and(|first| state.leader != *first && state.isr.contains(first))
        };
        let mut records = self.with_consequences(
            image,
            Vec::new(),
            |_, state| is_due(state),
            |draft| drop(elect_preferred(draft)),
        );
        let has_more = records.len() > MAX_REBALANCED;
        records.truncate(MAX_REBALANCED);
        (records, has_more)
    }
}

fn elect_preferred(draft: &mut Draft) -> Result<(), ApiError> {
    match draft.state.replicas.first().copied() {
        Some(preferred) if preferred == draft.state.leader => Err(not_needed()),
        Some(preferred) if draft.state.isr.contains(&preferred) => {
            draft.lead(preferred);
            Ok(())
        }
        _ => {
            Err(ApiError::new(ErrorCode::PreferredLeaderNotAvailable, "the preferred replica is not in sync"))
        }
    }
}

fn elect_any(draft: &mut Draft) -> Result<(), ApiError> {
    if draft.state.leader != NO_LEADER {
        return Err(not_needed());
    }
    draft.allows_unclean = true;
    draft.settle();
    if draft.state.leader == NO_LEADER {
        return Err(ApiError::new(ErrorCode::EligibleLeadersNotAvailable, "none of its replicas is running"));
    }
    Ok(())
}

fn not_needed() -> ApiError {
    ApiError::new(ErrorCode::ElectionNotNeeded, "the partition has that leader already")
}
