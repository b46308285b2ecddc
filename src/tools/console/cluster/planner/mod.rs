//! Plans where replicas go. It does no I/O, and the same input gives the same plan.
//!
//! The aims, in order of rank: no partition spans fewer racks than it does now, or than there are; the brokers'
//! counts of replicas are as even as that allows; the fewest replicas are copied. Then the preferred leaders
//! are evened out with the fewest changes, which copies nothing.

mod spread;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use spread::{Item, spread};

pub struct Layout<'a> {
    /// The brokers that may hold replicas. Where it makes no difference, the earlier gets one.
    pub brokers: &'a [i32],
    /// All brokers that are not listed count as one rack.
    pub racks: &'a BTreeMap<i32, String>,
    /// Whether replicas that could stay are moved too, to even out the brokers.
    pub evens_out: bool,
}

#[derive(Clone, Debug)]
pub struct Requirement {
    /// The first is the preferred leader.
    pub replicas: Vec<i32>,
    /// How many replicas it is to have: at least one, and no more than there are brokers.
    pub count: usize,
}

impl Layout<'_> {
    /// The replicas of each partition. Where it makes no difference, the earlier partition moves.
    pub fn plan(&self, requirements: &[Requirement]) -> Vec<Vec<i32>> {
        let rack = |broker: &i32| self.racks.get(broker);
        let first_of_rack = |broker| self.brokers.iter().position(|other| rack(other) == rack(broker));
        let racks: Vec<usize> = self.brokers.iter().filter_map(first_of_rack).collect();
        let everywhere: Vec<usize> = (0..self.brokers.len()).collect();
        let available = self.spanned(self.brokers);
        let replicas = requirements.iter().map(|requirement| {
            let added = requirement.count.saturating_sub(requirement.replicas.len());
            let span = (self.spanned(&requirement.replicas) + added).min(available).min(requirement.count);
            Item {
                had: self.places(&requirement.replicas),
                allowed: &everywhere,
                count: requirement.count,
                span,
            }
        });
        let placed = spread(&racks, &replicas.collect::<Vec<_>>(), self.evens_out);

        let leaders = requirements.iter().zip(&placed).map(|(requirement, allowed)| {
            let had = self.places(requirement.replicas.iter().take(1));
            Item { had, allowed, count: 1, span: 1 }
        });
        let leaders = spread(&racks, &leaders.collect::<Vec<_>>(), self.evens_out);

        let in_order = |((requirement, places), leader): ((&Requirement, &Vec<usize>), Vec<usize>)| {
            let mut replicas: Vec<i32> = places.iter().map(|&place| self.brokers[place]).collect();
            let old_rank = |broker: &i32| requirement.replicas.iter().position(|old| old == broker);
            replicas.sort_by_key(|id| (*id != self.brokers[leader[0]], old_rank(id).unwrap_or(usize::MAX)));
            replicas
        };
        requirements.iter().zip(&placed).zip(leaders).map(in_order).collect()
    }

    fn spanned(&self, replicas: &[i32]) -> usize {
        replicas.iter().map(|broker| self.racks.get(broker)).collect::<BTreeSet<_>>().len()
    }

    fn places<'i>(&self, ids: impl IntoIterator<Item = &'i i32>) -> Vec<usize> {
        ids.into_iter().filter_map(|id| self.brokers.iter().position(|broker| broker == id)).collect()
    }
}
