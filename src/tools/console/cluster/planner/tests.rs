//! Plans for small clusters are compared with the best of all possible plans.

use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::subsequence;

use super::{Layout, Requirement};

#[derive(Debug)]
struct Case {
    brokers: Vec<i32>,
    racks: BTreeMap<i32, String>,
    requirements: Vec<Requirement>,
    evens_out: bool,
}

impl Case {
    fn layout(&self) -> Layout<'_> {
        Layout { brokers: &self.brokers, racks: &self.racks, evens_out: self.evens_out }
    }

    fn keeps_its_racks(&self, requirement: &Requirement, replicas: &[i32]) -> bool {
        let (layout, added) = (self.layout(), requirement.count.saturating_sub(requirement.replicas.len()));
        let due = (layout.spanned(&requirement.replicas) + added)
            .min(layout.spanned(&self.brokers))
            .min(requirement.count);
        layout.spanned(replicas) >= due
    }

    /// Less is better. The sum of the squares of the loads is least when they are most even.
    fn rank(&self, loads: &[usize], cost: usize) -> (usize, usize) {
        let unevenness = loads.iter().map(|load| load * load).sum();
        if self.evens_out { (unevenness, cost) } else { (cost, unevenness) }
    }

    /// The best rank among all ways to take one of each partition's `choices`.
    fn best(&self, had: &[&[i32]], choices: &[Vec<Vec<i32>>]) -> (usize, usize) {
        let mut costs = BTreeMap::from([(vec![0; self.brokers.len()], 0)]);
        for (had, choices) in had.iter().zip(choices) {
            for (loads, cost) in std::mem::take(&mut costs) {
                for choice in choices {
                    let grown =
                        loads.iter().zip(&self.brokers).map(|(n, id)| n + usize::from(choice.contains(id)));
                    let least = costs.entry(grown.collect()).or_insert(usize::MAX);
                    *least = (*least).min(cost + choice.iter().filter(|id| !had.contains(id)).count());
                }
            }
        }
        costs.iter().map(|(loads, cost)| self.rank(loads, *cost)).min().unwrap()
    }
}

/// The replicas start on any of brokers 0 to `most`, and some of those are to hold them.
fn case(most: i32, partitions: usize) -> impl Strategy<Value = Case> {
    let some = move |up_to: usize| subsequence(Vec::from_iter(0..=most), 1..=up_to).prop_shuffle();
    let racks = vec(proptest::option::weighted(0.9, 0..3u8), most as usize + 1);
    let requirements = vec((some(3), proptest::option::weighted(0.2, 1..5usize)), 1..=partitions);
    (some(most as usize + 1), racks, requirements, any::<bool>()).prop_map(
        |(brokers, racks, requirements, evens_out)| {
            let requirement = |(replicas, count): (Vec<i32>, Option<usize>)| Requirement {
                count: count.unwrap_or(replicas.len()).min(brokers.len()),
                replicas,
            };
            Case {
                racks: (0..)
                    .zip(racks)
                    .filter_map(|(id, rack): (i32, Option<u8>)| Some((id, rack?.to_string())))
                    .collect(),
                requirements: requirements.into_iter().map(requirement).collect(),
                brokers,
                evens_out,
            }
        },
    )
}

fn subsets(of: &[i32], size: usize) -> impl Iterator<Item = Vec<i32>> {
    let subset = |mask: u32| (0..of.len()).filter(|at| mask >> at & 1 == 1).map(|at| of[at]).collect();
    (0..1u32 << of.len()).filter(move |mask| mask.count_ones() as usize == size).map(subset)
}

fn only<'a>(choices: impl Iterator<Item = &'a [i32]>) -> Vec<Vec<Vec<i32>>> {
    choices.map(|choice| vec![choice.to_vec()]).collect()
}

proptest! {
    #![proptest_config(crate::protocol::seeded_cases(400))]

    #[test]
    fn no_plan_is_more_even_or_as_even_with_fewer_moves(case in case(4, 7)) {
        let plan = case.layout().plan(&case.requirements);
        let had: Vec<&[i32]> = case.requirements.iter().map(|requirement| &requirement.replicas[..]).collect();
        let legal = |requirement: &Requirement| subsets(&case.brokers, requirement.count).filter(|set| case.keeps_its_racks(requirement, set)).collect();
        let choices: Vec<_> = case.requirements.iter().map(legal).collect();
        assert_eq!(case.best(&had, &only(plan.iter().map(|set| &set[..]))), case.best(&had, &choices));

        let had: Vec<&[i32]> = had.iter().map(|replicas| &replicas[..1]).collect();
        let choices: Vec<_> = plan.iter().map(|replicas| subsets(replicas, 1).collect()).collect();
        assert_eq!(case.best(&had, &only(plan.iter().map(|set| &set[..1]))), case.best(&had, &choices));
    }

    #[test]
    fn a_plan_is_legal_and_leaves_nothing_to_do(case in case(8, 40)) {
        let plan = case.layout().plan(&case.requirements);
        for (requirement, replicas) in case.requirements.iter().zip(&plan) {
            assert_eq!(replicas.len(), requirement.count);
            assert_eq!(case.brokers.iter().filter(|id| replicas.contains(id)).count(), requirement.count);
            assert!(case.keeps_its_racks(requirement, replicas));
        }
        let again: Vec<_> = plan.iter().map(|set| Requirement { replicas: set.clone(), count: set.len() }).collect();
        assert_eq!(case.layout().plan(&again), plan);
    }
}

#[test]
fn a_fourth_broker_takes_a_quarter_of_the_replicas_and_of_the_leaders() {
    let requirement =
        |index: i32| Requirement { replicas: (0..3).map(|next| (index + next) % 3).collect(), count: 3 };
    let requirements: Vec<Requirement> = (0..12_000).map(requirement).collect();
    let plan =
        Layout { brokers: &[0, 1, 2, 3], racks: &BTreeMap::new(), evens_out: true }.plan(&requirements);
    for broker in 0..4 {
        assert_eq!(plan.iter().filter(|replicas| replicas.contains(&broker)).count(), 9_000);
        assert_eq!(plan.iter().filter(|replicas| replicas[0] == broker).count(), 3_000);
    }
}
