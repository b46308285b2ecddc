//! Moves one member a step towards its target, so that no partition ever has two owners.

use super::{Assignment, Consumers, Progress, Stage};
use crate::broker::coordinator::group::step::Step;

impl Consumers {
    /// `owned` is what the member says that it has, if it says. Returns whether its assignment changed.
    pub(super) fn reconcile(&mut self, id: &str, owned: Option<&Assignment>, step: &mut Step) -> bool {
        let member = self.members.get_mut(id).expect("the member has been checked");
        let old = &member.progress;
        let keeps_any = |partitions: &Assignment| {
            !partitions.is_empty() && owned.is_none_or(|owned| !owned.is_disjoint(partitions))
        };
        match old.stage {
            Stage::Stable if old.epoch == self.target_epoch => return false,
            Stage::Revoking if keeps_any(&old.revoking) => return false,
            _ => {}
        }
        old.held().for_each(|partition| _ = self.taken.remove(partition));
        let (kept, revoking): (Assignment, Assignment) =
            old.assigned.iter().partition(|partition| member.target.contains(partition));
        let new = if keeps_any(&revoking) {
            Progress {
                stage: Stage::Revoking,
                assigned: kept,
                revoking,
                epoch: old.epoch,
                previous_epoch: old.previous_epoch,
            }
        } else {
            let assigned: Assignment = member.target.difference(&self.taken).copied().collect();
            Progress {
                epoch: self.target_epoch,
                previous_epoch: if old.epoch == self.target_epoch { old.previous_epoch } else { old.epoch },
                stage: if assigned.len() < member.target.len() { Stage::Waiting } else { Stage::Stable },
                assigned,
                revoking: Assignment::new(),
            }
        };
        self.taken.extend(new.held());
        if new == *old {
            return false;
        }
        step.store_progress(id, Some(&new));
        let since = |partition| {
            let was_held = old.assigned.contains(partition);
            if was_held { member.held_since.get(partition).copied().unwrap_or(old.epoch) } else { new.epoch }
        };
        member.held_since = new.held().map(|partition| (*partition, since(partition))).collect();
        let has_changed = new.assigned != old.assigned;
        (member.progress, member.rebalance_deadline) = (new, None);
        if member.progress.stage == Stage::Revoking {
            member.start_rebalance_timeout(step);
        }
        has_changed
    }

    /// Whether a step would now give the member something.
    pub(super) fn can_advance(&self, id: &str) -> bool {
        let member = &self.members[id];
        match member.progress.stage {
            _ if member.progress.epoch != self.epoch => true,
            Stage::Stable => false,
            Stage::Revoking => true,
            Stage::Waiting => {
                member.target.difference(&member.progress.assigned).all(|wanted| !self.taken.contains(wanted))
            }
        }
    }
}
