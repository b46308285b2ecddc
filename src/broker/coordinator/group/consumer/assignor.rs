//! The assignors: they share out the subscribed partitions as the members' targets.
//!
//! Those of a large group run in slices, on a copy of what they need. The first heartbeat after that stores the result.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::{repeat, repeat_n};
use std::sync::{Arc, OnceLock};

use uuid::Uuid;

use super::{Assignment, Consumers};
use crate::broker::coordinator::group::step::Step;
use crate::cluster::metadata::Topic;
use crate::protocol::steps::{pause, pause_at_times, run_to_end};

/// Members with different subscriptions settle within a few passes. This bounds the rare rest.
const MAX_PASSES: usize = 16;

/// A group with more partitions than this is assigned in slices. Tests have few partitions.
const INLINE_PARTITIONS: usize = if cfg!(test) { 10 } else { 2000 };

/// The ids and partition counts of topics that have the same subscribers, by the subscribers' positions.
type Classes = BTreeMap<Vec<usize>, Vec<(Uuid, usize)>>;

/// A run of the assignor whose result is not stored yet.
pub(super) struct Run {
    epoch: i32,
    /// By each member's position, its target if that has changed. The job holds the other reference.
    targets: Arc<OnceLock<Vec<Option<Assignment>>>>,
}

impl Consumers {
    /// The one that most members ask for, or else the first that is configured.
    pub fn assignor<'a>(&self, configured: &'a [String]) -> &'a str {
        let votes = |name: &&String| {
            self.members.values().filter(|m| m.profile.assignor.as_ref() == Some(name)).count()
        };
        configured.iter().rev().max_by_key(votes).map_or("uniform", String::as_str)
    }

    pub(super) fn start_assignor(&mut self, step: &mut Step) {
        let is_range = self.assignor(&step.env.settings.assignors) == "range";
        // A static member keeps its position, and so its range, under a new member id.
        let mut members: Vec<_> = self.members.iter_mut().collect();
        members.sort_by_cached_key(|(id, member)| member.profile.instance_id.as_ref().unwrap_or(id).clone());
        let classes = classes(
            self.topics.subscriptions(members.iter().map(|(_, member)| &member.profile), step.env.image),
        );
        let mut previous = Vec::new();
        for (position, (_, member)) in members.into_iter().enumerate() {
            member.position = Some(position);
            previous.push(Vec::from_iter(member.target.iter().copied()));
        }
        let partitions: usize = classes.values().flatten().map(|(_, count)| count).sum();
        let targets = Arc::<OnceLock<_>>::default();
        self.run = Some(Run { epoch: self.epoch, targets: targets.clone() });
        self.assigned_at = Some(step.env.now.steady_ms);
        let job = async move {
            // The group may have gone while the job waited.
            if Arc::strong_count(&targets) > 1 {
                _ = targets.set(changed_targets(is_range, &classes, &previous).await);
            }
        };
        // A sole member would wait a heartbeat interval for the result, and no member may be given epoch 0.
        if partitions > INLINE_PARTITIONS && self.members.len() > 1 && self.target_epoch > 0 {
            step.effects.jobs.push(Box::pin(job));
        } else {
            run_to_end(job);
            self.store_targets(step);
        }
    }

    /// Does nothing unless a run has ended. A member that joined during the run gets its target from the next.
    pub(super) fn store_targets(&mut self, step: &mut Step) {
        let Some(Run { epoch, targets }) = &mut self.run else { return };
        let Some(mut targets) = Arc::get_mut(targets).and_then(OnceLock::take) else { return };
        (self.target_epoch, self.run) = (*epoch, None);
        for (id, member) in &mut self.members {
            if let Some(target) = member.position.take().and_then(|position| targets[position].take()) {
                step.store_target(id, Some(&target));
                member.target = target;
            }
        }
        step.store_target_epoch(Some(self.target_epoch));
        let (epoch, assignor) = (self.target_epoch, self.assignor(&step.env.settings.assignors));
        step.note(format_args!("epoch {epoch} has {} members, assigned by {assignor}", targets.len()));
    }
}

/// `previous` has each member's target, in order.
async fn changed_targets(
    is_range: bool,
    classes: &Classes,
    previous: &[Vec<(Uuid, i32)>],
) -> Vec<Option<Assignment>> {
    let targets =
        if is_range { range(classes, previous.len()).await } else { uniform(classes, previous).await };
    let mut changed = Vec::new();
    for (target, before) in targets.into_iter().zip(previous) {
        changed.push(target.iter().ne(before).then_some(target));
        pause().await;
    }
    changed
}

/// Each subscription is its members and its topics.
fn classes<'a>(subscriptions: impl Iterator<Item = (Vec<usize>, Vec<&'a Topic>)>) -> Classes {
    let (mut members, mut by_topic) = (Vec::new(), BTreeMap::<Uuid, (&Topic, Vec<usize>)>::new());
    for (subscribers, topics) in subscriptions {
        topics
            .into_iter()
            .for_each(|topic| by_topic.entry(topic.id).or_insert((topic, Vec::new())).1.push(members.len()));
        members.push(subscribers);
    }
    let mut by_subscriptions = Classes::new();
    by_topic.into_values().for_each(|(topic, subscriptions)| {
        by_subscriptions.entry(subscriptions).or_default().push((topic.id, topic.partitions.len()))
    });
    let members_of = |subscriptions: Vec<usize>| {
        let mut all: Vec<_> = subscriptions.into_iter().flat_map(|index| &members[index]).copied().collect();
        all.sort_unstable();
        all
    };
    by_subscriptions.into_iter().map(|(subscriptions, topics)| (members_of(subscriptions), topics)).collect()
}

/// Each topic in runs of neighbouring partitions, so that equal topics are shared out alike.
async fn range(classes: &Classes, members: usize) -> Vec<Assignment> {
    let mut targets = vec![Assignment::new(); members];
    for (subscribers, topics) in classes {
        for &(topic, count) in topics {
            let share = |rank| count / subscribers.len() + usize::from(rank < count % subscribers.len());
            let owners =
                subscribers.iter().enumerate().flat_map(|(rank, member)| repeat_n(*member, share(rank)));
            for (index, owner) in owners.take(count).enumerate() {
                targets[owner].insert((topic, index as i32));
                pause_at_times(index).await;
            }
            pause().await;
        }
    }
    targets
}

/// As even as the subscriptions allow, and with as few moves as that takes.
async fn uniform(classes: &Classes, previous: &[Vec<(Uuid, i32)>]) -> Vec<Assignment> {
    let mut owners = BTreeMap::new();
    for (member, target) in previous.iter().enumerate() {
        for partition in target {
            owners.insert(partition, member);
            pause_at_times(owners.len()).await;
        }
    }
    let mut loads = vec![0; previous.len()];
    let mut pools: Vec<Pool> = Vec::new();
    for (subscribers, topics) in classes {
        let shares = subscribers.iter().map(|member| (*member, Vec::new())).collect();
        let mut pool = Pool { shares, free: Vec::new() };
        let partitions =
            topics.iter().flat_map(|&(id, count)| (0..count as i32).map(move |index| (id, index)));
        for (round, partition) in partitions.enumerate() {
            match owners.get(&partition).and_then(|owner| Some((owner, pool.shares.get_mut(owner)?))) {
                Some((owner, share)) => {
                    share.push(partition);
                    loads[*owner] += 1;
                }
                None => pool.free.push(partition),
            }
            pause_at_times(round).await;
        }
        pool.free.reverse();
        pools.push(pool);
        pause().await;
    }
    // Partitions with few subscribers go first, so that the others can even things out.
    pools.sort_by_key(|pool| pool.shares.len());
    for pool in &mut pools {
        pool.deal(&mut loads).await;
    }
    for _ in 0..MAX_PASSES {
        let mut moves = 0;
        for pool in &mut pools {
            moves += pool.even_out(&mut loads).await;
        }
        if moves == 0 {
            break;
        }
    }
    let mut targets = vec![Assignment::new(); previous.len()];
    let shares = pools.into_iter().flat_map(|pool| pool.shares);
    for (round, (member, partition)) in
        shares.flat_map(|(member, share)| repeat(member).zip(share)).enumerate()
    {
        targets[member].insert(partition);
        pause_at_times(round).await;
    }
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

    async fn deal(&mut self, loads: &mut [usize]) {
        pause().await;
        let mut by_load = self.by_load(loads);
        while let Some(partition) = self.free.pop() {
            self.give(partition, &mut by_load, loads);
            pause_at_times(self.free.len()).await;
        }
    }

    /// Moves partitions from the busiest members to the idlest. Returns how many it moved.
    async fn even_out(&mut self, loads: &mut [usize]) -> usize {
        pause().await;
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
                pause_at_times(moves).await;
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

    fn classes<'a>(each_member: impl Iterator<Item = Vec<&'a Topic>>) -> Classes {
        super::classes(each_member.enumerate().map(|(member, topics)| (vec![member], topics)))
    }

    fn uniform(classes: &Classes, previous: &[&Assignment]) -> Vec<Assignment> {
        let previous = Vec::from_iter(previous.iter().map(|target| target.iter().copied().collect()));
        run_to_end(super::uniform(classes, &previous))
    }

    #[test]
    fn range_gives_equal_topics_the_same_runs() {
        let topics = [topic(1, 5), topic(2, 5)];
        let targets = run_to_end(range(&classes([(); 2].map(|()| topics.iter().collect()).into_iter()), 2));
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
            let total: usize = classes.values().flatten().map(|(_, count)| count).sum();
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
