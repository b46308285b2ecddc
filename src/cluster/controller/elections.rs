//! Changes of ISR that leaders ask for, and changes of leader that no failure forces.

use std::collections::BTreeSet;

use super::partition_change::{PartitionChange, without};
use super::{Controller, Decided};
use crate::cluster::metadata::{Image, IsrProposal, NO_LEADER, PartitionState, Record, damaged_in_each};
use crate::protocol::{ApiError, ErrorCode};

/// The most leaders that move back at once, so that clients do not lose them all together.
const MAX_REBALANCED: usize = 1000;
const HAS_LEADER: &str = "the partition has that leader already";

impl Controller {
    /// Each proposal comes with its sender. One that is current moves the partition's epoch even if it is refused.
    pub fn alter_isrs(
        &self,
        image: &Image,
        proposals: impl Iterator<Item = (i32, IsrProposal)>,
    ) -> Vec<Record> {
        let (mut changes, mut seen) = (self.partition_changes(image), BTreeSet::new());
        for (sender, IsrProposal { partition, partition_epoch, isr, joining }) in proposals {
            // A follower may ask only to be left out.
            let is_current = |state: &PartitionState| {
                state.partition_epoch == partition_epoch
                    && (state.leader == sender
                        || (state.isr.contains(&sender) && isr == without(&state.isr, &[sender])))
            };
            if !(image.partition(partition).is_some_and(is_current) && seen.insert(partition)) {
                continue;
            }
            changes.edit(partition, |change| {
                let may_join = |id: i32| {
                    change.can_serve(id)
                        && image.broker(id).is_some_and(|broker| joining.contains(&(id, broker.epoch)))
                };
                let is_valid = !isr.is_empty()
                    && isr.iter().collect::<BTreeSet<_>>().len() == isr.len()
                    && without(&isr, &change.state().replicas).is_empty()
                    && without(&isr, &change.state().isr).into_iter().all(may_join);
                if is_valid {
                    change.set_isr(isr);
                }
                change.force_record();
            });
        }
        changes.into_records()
    }

    pub(super) fn elect_leaders(
        &self,
        image: &Image,
        unclean: bool,
        partitions: &[(String, i32)],
    ) -> Decided<()> {
        self.partition_changes(image).change_each(named(partitions), |_, change| {
            if unclean { self.elect_any(change, None) } else { elect_preferred(change) }
        })
    }

    /// Elects the best replica that is running, or `keep`, whatever it lacks.
    fn elect_any(&self, change: &mut PartitionChange, keep: Option<i32>) -> Result<(), ApiError> {
        if change.state().leader != NO_LEADER {
            return Err(not_needed(HAS_LEADER));
        }
        change.allows_unclean = true;
        change.normalize();
        if change.state().leader == NO_LEADER {
            self.logs.elect_despite_loss(change, keep);
        }
        let why = match keep {
            _ if change.state().leader != NO_LEADER => return Ok(()),
            Some(broker) => format!("broker {broker} has no running replica of it"),
            None => "none of its replicas is running".to_owned(),
        };
        Err(ApiError::new(ErrorCode::EligibleLeadersNotAvailable, why))
    }

    /// Gives a partition without a leader one, and gives up the records that are damaged in each replica that counts.
    pub(super) fn accept_loss(
        &self,
        image: &Image,
        partitions: &[(String, i32)],
        keep: Option<i32>,
        in_sync_only: bool,
    ) -> Decided<()> {
        self.partition_changes(image).change_each(named(partitions), |_, change| {
            let has_leader = change.state().leader != NO_LEADER;
            if !has_leader {
                self.elect_any(change, keep)?;
            }
            let sources =
                if in_sync_only || !has_leader { &change.state().isr } else { &change.state().replicas };
            let damage_of =
                |id: &i32| image.broker(*id).into_iter().flat_map(|it| it.damage.of(change.id)).collect();
            let damaged = damaged_in_each(sources.iter().map(damage_of));
            if has_leader && damaged.is_empty() {
                return Err(not_needed("it has a leader, and no damage beyond repair"));
            }
            damaged.into_iter().for_each(|offsets| change.losses_mut().give_up(offsets));
            Ok(())
        })
    }

    /// Gives leadership back to preferred replicas. Also returns whether there are more to move.
    pub fn rebalance(&self, image: &Image) -> (Vec<Record>, bool) {
        let is_due = |_: &_, state: &PartitionState| {
            state.replicas.first().is_some_and(|first| state.leader != *first && state.isr.contains(first))
        };
        let elect = |change: &mut PartitionChange| drop(elect_preferred(change));
        let mut records = self.with_consequences(image, Vec::new(), is_due, elect);
        let has_more = records.len() > MAX_REBALANCED;
        records.truncate(MAX_REBALANCED);
        (records, has_more)
    }
}

fn elect_preferred(change: &mut PartitionChange) -> Result<(), ApiError> {
    let why = match change.state().replicas.first().copied() {
        Some(preferred) if preferred == change.state().leader => return Err(not_needed(HAS_LEADER)),
        Some(preferred) if change.is_damaged(preferred) => "the preferred replica awaits its repair",
        Some(preferred) if change.state().isr.contains(&preferred) => {
            change.lead(preferred);
            return Ok(());
        }
        _ => "the preferred replica is not in sync",
    };
    Err(ApiError::new(ErrorCode::PreferredLeaderNotAvailable, why))
}

fn named(partitions: &[(String, i32)]) -> impl Iterator<Item = (&String, i32)> {
    partitions.iter().map(|(topic, index)| (topic, *index))
}

fn not_needed(why: &'static str) -> ApiError {
    ApiError::new(ErrorCode::ElectionNotNeeded, why)
}
