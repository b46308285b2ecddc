//! The assignors: they share out the subscribed partitions as the members' targets.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use super::{Assignment, Consumers};
use crate::broker::coordinator::group::step::Step;
use crate::cluster::metadata::Topic;

/// Members with different subscriptions settle within a few passes. This bounds the rare rest.
const MAX_PASSES: usize = 16;

/// Topics that have the same subscribers, by the subscribers' positions.
type Classes<'a> = BTreeMap<Vec<usize>, Vec<&'a Topic>>;

impl Consumers {
    /// The one that most members ask for, or else the first that is configured.
    pub fn assignor<'a>(&self, configured: &'a [String]) -> &'a str {
        let votes = |name: &&String| {
            self.members.values().filter(|m| m.profile.assignor.as_ref() == Some(name)).count()
        };
        configured.iter().rev().max_by_key(votes).map_or("uniform", String::as_str)
    }

    pub(super) fn make_targets(&mut self, step: &mut Step) {
        let assignor = self.assignor(&step.env.settings.assignors);
        // A static member keeps its position, and so its range, under a new member id.
        let mut members: Vec<_> = self.members.iter_mut().collect();
        members.sort_by(|a, b| {
            a.1.profile
                .instance_id
                .as_ref()
                .unwrap_or(a.0)
                .cmp(b.1.profile.instance_id.as_ref().unwrap_or(b.0))
        });
        let classes = classes(
            self.topics.subscriptions(members.iter().map(|(_, member)| &member.profile), step.env.image),
        );
        let targets = match assignor {
            "range" => range(&classes, members.len()),
            _ => uniform(&classes, &members.iter().map(|(_, member)| &member.target).collect::<Vec<_>>()),
        };
        for ((id, member), target) in members.into_iter().zip(targets) {
            if member.target != target {
                step.store_target(id, Some(&target));
                member.target = target;
            }
        }
        self.assigned_at = Some(step.env.now.steady_ms);
        self.target_epoch = self.epoch;
        step.store_target_epoch(Some(self.epoch));
        step.note(format_args!(
            "epoch {} has {} members, assigned by {assignor}",
            self.epoch,
            self.members.len()
        ));
    }
}

/// Each subscription is its members and its topics.
fn classes<'a>(subscriptions: impl Iterator<Item = (Vec<usize>, Vec<&'a Topic>)>) -> Classes<'a> {
    let (mut members, mut by_topic) = (Vec::new(), BTreeMap::<Uuid, (&Topic, Vec<usize>)>::new());
    for (subscribers, topics) in subscriptions {
        topics
            .into_iter()
            .for_each(|topic| by_topic.entry(topic.id).or_insert((topic, Vec::new())).1.push(members.len()));
        members.push(subscribers);
    }
    let mut by_subscriptions = Classes::new();
    by_topic
        .into_values()
        .for_each(|(topic, subscriptions)| by_subscriptions.entry(subscriptions).or_default().push(topic));
    let members_of = |subscriptions: Vec<usize>| {
        let mut all: Vec<_> = subscriptions.into_iter().flat_map(|index| &members[index]).copied().collect();
        all.sort_unstable();
        all
    };
    by_subscriptions.into_iter().map(|(subscriptions, topics)| (members_of(subscriptions), topics)).collect()
}

/// Each topic in runs of neighbouring partitions, so that equal topics are shared out alike.
fn range(classes: &Classes, members: usize) -> Vec<Assignment> {
    let mut targets = vec![Assignment::new(); members];
    for (subscribers, topics) in classes {
        for topic in topics {
            let (count, mut indexes) = (topic.partitions.len(), 0..);
            for (rank, member) in subscribers.iter().enumerate().take(count) {
                let share = count / subscribers.len() + usize::from(rank < count % subscribers.len());
                targets[*member].extend(indexes.by_ref().take(share).map(|index| (topic.id, index)));
            }
        }
    }
    targets
}

/// As even as the subscriptions allow, and with as few moves as that takes.
fn uniform(classes: &Classes, previous: &[&Assignment]) -> Vec<Assignment> {
    let owners: BTreeMap<_, _> = previous
        .iter()
        .enumerate()
        .flat_map(|(member, target)| target.iter().map(move |partition| (partition, member)))
        .collect();
    let mut loads = vec![0; previous.len()];
    let mut pools: Vec<Pool> = Vec::new();
    for (subscribers, topics) in classes {
        let mut pool = Pool {
            shares: subscribers.iter().map(|member| (*member, Vec::new())).collect(),
            free: Vec::new(),
        };
        for partition in
            topics.iter().flat_map(|topic| (0..topic.partitions.len() as i32).map(|index| (topic.id, index)))
        {
            match owners.get(&partition).and_then(|owner| Some((owner, pool.shares.get_mut(owner)?))) {
                Some((owner, share)) => {
                    share.push(partition);
                    loads[*owner] += 1;
                }
                None => pool.free.push(partition),
            }
        }
        pool.free.reverse();
        pools.push(pool);
    }
    // Partitions with few subscribers go first, so that the others can even things out.
    pools.sort_by_key(|pool| pool.shares.len());
    pools.iter_mut().for_each(|pool| pool.deal(&mut loads));
    for _ in 0..MAX_PASSES {
        if pools.iter_mut().map(|pool| pool.even_out(&mut loads)).sum::<usize>() == 0 {
            break;
        }
    }
    let mut targets = vec![Assignment::new(); previous.len()];
    pools.into_iter().flat_map(|pool| pool.shares).for_each(|(member, share)| targets[member].extend(share));
    targets
}

/// The partitions of one class, any of which can go to any of its subscribers.
struct Pool {
    shares: BTreeMap<usize, Vec<(Uuid, i32)>>,
    free: Vec<(Uuid, i32)>,
}

impl Pool {
    fn by_load(&self, loads: &[usize]) -> BTreeSet<(usize, usize)> {
        self.shares.keys().map(|member| (loads[*member], *member)).collect()
    }

    fn give(&mut self, partition: (Uuid, i32), by_load: &mut BTreeSet<(usize, usize)>, loads: &mut [usize]) {
        let (load, member) = by_load.pop_first().expect("a class has a subscriber");
        self.shares.entry(member).or_default().push(partition);
        loads[member] = load + 1;
        by_load.insert((load + 1, member));
    }

    fn deal(&mut self, loads: &mut [usize]) {
        let mut by_load = self.by_load(loads);
        while let Some(partition) = self.free.pop() {
            self.give(partition, &mut by_load, loads);
        }
    }

    /// Moves partitions from the busiest members to the idlest. Returns how many it moved.
    fn even_out(&mut self, loads: &mut [usize]) -> usize {
        let (mut by_load, mut moves) = (self.by_load(loads), 0);
        while let Some((most, busiest)) = by_load.pop_last()
            && by_load.first().is_some_and(|(least, _)| least + 2 <= most)
        {
            // One that is busy with other classes has nothing to give here, and drops out.
            if let Some(partition) = self.shares.get_mut(&busiest).and_then(Vec::pop) {
                self.give(partition, &mut by_load, loads);
                loads[busiest] = most - 1;
                by_load.insert((most - 1, busiest));
                moves += 1;
            }
        }
        moves
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::broker::coordinator::group::rebalance_tests::topic;

    fn classes<'a>(each_member: impl Iterator<Item = Vec<&'a Topic>>) -> Classes<'a> {
        super::classes(each_member.enumerate().map(|(member, topics)| (vec![member], topics)))
    }

    #[test]
    fn range_gives_equal_topics_the_same_runs() {
        let topics = [topic(1, 5), topic(2, 5)];
        let targets = range(&classes([(); 2].map(|()| topics.iter().collect()).into_iter()), 2);
        let runs: Vec<Vec<_>> =
            targets.iter().map(|t| super::super::by_topic(t).map(|(_, run)| run).collect()).collect();
        assert_eq!(runs, [[vec![0, 1, 2], vec![0, 1, 2]], [vec![3, 4], vec![3, 4]]]);
    }

    proptest! {
        #![proptest_config(crate::protocol::seeded_cases(300))]

        #[test]
        fn uniform_is_complete_even_and_at_rest(sizes in vec(1..20usize, 4), masks in vec(0..16usize, 1..9)) {
            let topics: Vec<_> = (1..).zip(sizes).map(|(id, size)| topic(id, size)).collect();
            let subscribed = |mask: &usize| (0..4).filter(|bit| mask >> bit & 1 == 1).map(|bit| &topics[bit]).collect::<Vec<_>>();
            let (classes, nothing) = (classes(masks.iter().map(subscribed)), Assignment::new());
            let targets = uniform(&classes, &vec![&nothing; masks.len()]);
            let total: usize = classes.values().flatten().map(|topic| topic.partitions.len()).sum();
            prop_assert_eq!(targets.iter().flatten().count(), total);
            prop_assert_eq!(targets.iter().flatten().collect::<BTreeSet<_>>().len(), total);
            for (target, mask) in targets.iter().zip(&masks) {
                for (id, _) in target {
                    let reads = |mask: &usize| subscribed(mask).iter().any(|topic| topic.id == *id);
                    prop_assert!(reads(mask));
                    prop_assert!(targets.iter().zip(&masks).all(|(other, mask)| !reads(mask) || other.len() + 1 >= target.len()));
                }
            }
            prop_assert_eq!(uniform(&classes, &targets.iter().collect::<Vec<_>>()), targets);
        }

        #[test]
        fn a_newcomer_takes_its_share_and_nothing_else_moves(size in 1..60usize, members in 1..9usize) {
            let (topic, nothing) = (topic(1, size), Assignment::new());
            let before = uniform(&classes((0..members).map(|_| vec![&topic])), &vec![&nothing; members]);
            let previous: Vec<_> = before.iter().chain([&nothing]).collect();
            let after = uniform(&classes((0..=members).map(|_| vec![&topic])), &previous);
            prop_assert_eq!(after[members].len(), size / (members + 1));
            prop_assert!(before.iter().zip(&after).all(|(before, after)| after.is_subset(before)));
        }
    }
}
