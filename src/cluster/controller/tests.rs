use proptest::prelude::*;
use uuid::Uuid;

use super::*;
use crate::cluster::metadata::{
    IsrProposal, LogPoint, LogReport, NO_LEADER, PartitionId, PartitionState, Registration,
};
use crate::config::MinIsr;
use crate::protocol::{ErrorCode, seeded_cases};

const PARTITION: PartitionId = (Uuid::from_u128(1), 0);

struct Cluster {
    controller: Controller,
    image: Image,
}

#[derive(Clone, Copy, PartialEq)]
enum Return {
    Whole,
    AfterPowerCut,
    Wiped,
}

impl Cluster {
    /// Broker `n` is in the rack `racks[n]`, unless that is empty.
    fn with_racks(racks: &[&str]) -> Self {
        let controller = Controller::new(Arc::new(crate::config::load(None, &[]).unwrap().0));
        let mut cluster = Self { controller, image: Image::default() };
        for (id, rack) in (0..).zip(racks) {
            let mut request = RegistrationRequest::default();
            request.profile.rack = Some(rack.to_string()).filter(|rack| !rack.is_empty());
            cluster.register(id, request);
        }
        cluster
    }

    /// Four brokers, and a partition on the first three.
    fn new(settings: &[(&str, &str)]) -> Self {
        let mut cluster = Self::with_racks(&[""; 4]);
        let overrides =
            settings.iter().map(|(name, value)| (name.to_string(), Some(value.to_string()))).collect();
        let (named, assignments) = (NewTopic::named("t".into(), PARTITION.0), vec![(0, vec![0, 1, 2])]);
        let topic = NewTopic { assignments, overrides, ..named };
        cluster.change(Change::CreateTopics(vec![topic])).unwrap();
        cluster
    }

    fn apply(&mut self, records: Vec<Record>) {
        records.iter().for_each(|record| self.image.assert_applies(record));
        records.into_iter().for_each(|record| self.image.apply(record));
    }

    /// As if another controller had committed it.
    fn set_state(&mut self, state: PartitionState) {
        self.image.apply(Record::PartitionChanged { partition: PARTITION, state });
    }

    fn change(&mut self, change: Change) -> Result<(), ErrorCode> {
        let (records, mut verdicts) = self.controller.decide(&self.image, change);
        self.apply(records);
        verdicts.remove(0).map(drop).map_err(|error| error.code)
    }

    fn create(&mut self, id: u128, partitions: i32, replication_factor: i16) -> Vec<PartitionState> {
        let named = NewTopic::named(format!("t{id}"), Uuid::from_u128(id));
        let topic = NewTopic { partitions, replication_factor, ..named };
        self.change(Change::CreateTopics(vec![topic])).unwrap();
        self.image.topic_by_id(Uuid::from_u128(id)).unwrap().partitions.clone()
    }

    fn state(&self) -> &PartitionState {
        self.image.partition(PARTITION).unwrap()
    }

    fn update(&mut self, id: i32, change: impl FnOnce(&mut Registration)) {
        let mut broker = self.image.broker(id).unwrap().clone();
        change(&mut broker);
        self.apply(self.controller.update_brokers(&self.image, vec![broker]));
    }

    fn fence(&mut self, ids: &[i32]) {
        ids.iter().for_each(|id| self.update(*id, |broker| broker.fenced = true));
    }

    fn restart(&mut self, id: i32, how: Return) {
        let intact_incarnations = (how == Return::Whole).then(Uuid::nil).into_iter().collect();
        let lost = (how == Return::Wiped).then_some(PARTITION).into_iter().collect();
        self.register(id, RegistrationRequest { intact_incarnations, lost, ..Default::default() });
    }

    fn register(&mut self, id: i32, request: RegistrationRequest) {
        self.apply(self.controller.register(&self.image, id, request));
    }

    /// As the leader would, with each newcomer under its present epoch.
    fn proposal(&self, isr: &[i32]) -> (i32, IsrProposal) {
        let joining = isr.iter().filter_map(|id| Some((*id, self.image.broker(*id)?.epoch))).collect();
        let &PartitionState { leader, partition_epoch, .. } = self.state();
        (leader, IsrProposal { partition: PARTITION, partition_epoch, isr: isr.to_vec(), joining })
    }

    fn submit(&mut self, proposal: (i32, IsrProposal)) {
        self.apply(self.controller.alter_isrs(&self.image, [proposal].into_iter()));
    }

    fn reassign(&mut self, replicas: Option<&[i32]>) -> Result<(), ErrorCode> {
        let moves = vec![Move { topic: "t".into(), index: 0, replicas: replicas.map(<[i32]>::to_vec) }];
        self.change(Change::Reassign { moves, may_change_factor: true })
    }
}

const MIN_TWO: [(&str, &str); 1] = [("min.insync.replicas", "2")];

#[test]
fn what_a_replica_fetched_before_it_was_reopened_does_not_get_it_into_the_isr() {
    let mut cluster = Cluster::new(&MIN_TWO);
    cluster.apply(vec![Record::LevelRaised { level: crate::config::Level::VERIFIED_LOGS }]);
    cluster.submit(cluster.proposal(&[0, 1]));
    let (delayed, leader_epoch) = (cluster.proposal(&[0, 1, 2]), cluster.state().leader_epoch);
    cluster.update(2, |broker| broker.offline = [PARTITION].into());
    cluster.update(2, |broker| broker.offline.clear());
    cluster.submit(delayed);
    assert_eq!((&cluster.state().isr, cluster.state().leader_epoch), (&vec![0, 1], leader_epoch + 1));
}

#[test]
fn only_those_that_left_an_isr_under_its_minimum_stay_eligible() {
    let mut cluster = Cluster::new(&MIN_TWO);
    cluster.fence(&[0, 1, 2]);
    assert_eq!((cluster.state().leader, &cluster.state().eligible), (NO_LEADER, &vec![1, 2]));
    cluster.restart(0, Return::Whole);
    assert_eq!(cluster.state().leader, NO_LEADER);
    cluster.restart(1, Return::Whole);
    assert_eq!((cluster.state().leader, &cluster.state().eligible), (1, &vec![2]));
    cluster.submit(cluster.proposal(&[1, 0]));
    assert_eq!(cluster.state().eligible, [0; 0]);
}

#[test]
fn after_a_power_cut_of_all_the_last_leader_is_waited_for_unless_it_is_wiped() {
    for (how, leader) in [(Return::AfterPowerCut, 2), (Return::Wiped, 1)] {
        let mut cluster = Cluster::new(&MIN_TWO);
        cluster.fence(&[0, 1, 2]);
        [0, 1].into_iter().for_each(|id| cluster.restart(id, Return::AfterPowerCut));
        assert_eq!(cluster.state().leader, NO_LEADER);
        cluster.restart(2, how);
        assert_eq!((cluster.state().leader, &cluster.state().isr), (leader, &vec![leader]));
    }
}

#[test]
fn allowing_unclean_elections_elects_at_once() {
    let mut cluster = Cluster::new(&[]);
    cluster.fence(&[2, 1, 0]);
    cluster.restart(2, Return::Whole);
    assert_eq!(cluster.state().leader, NO_LEADER);
    let edits = vec![("unclean.leader.election.enable".into(), crate::config::Edit::Set("true".into()))];
    let alteration = Alteration { resource: Resource::Topic("t".into()), replaces_all: false, edits };
    cluster.change(Change::AlterSettings(vec![alteration])).unwrap();
    assert_eq!((cluster.state().leader, &cluster.state().eligible), (2, &vec![]));
}

#[test]
fn a_follower_that_started_again_since_it_caught_up_does_not_join() {
    let mut cluster = Cluster::new(&[]);
    cluster.submit(cluster.proposal(&[0, 1]));
    let (proposal, before) = (cluster.proposal(&[0, 1, 2]), cluster.state().clone());
    cluster.restart(2, Return::Wiped);
    cluster.submit(proposal.clone());
    let refused = PartitionState { partition_epoch: before.partition_epoch + 1, ..before };
    assert_eq!(*cluster.state(), refused);
    cluster.submit(proposal);
    assert_eq!(*cluster.state(), refused);
}

#[test]
fn a_replica_that_cannot_be_written_gives_up_the_lead() {
    let mut cluster = Cluster::new(&[]);
    cluster.update(0, |broker| _ = broker.offline.insert(PARTITION));
    let state = cluster.state();
    assert_eq!((state.leader, state.leader_epoch, &state.isr), (1, 1, &vec![1, 2]));
}

#[test]
fn a_move_ends_only_when_it_costs_no_copy() {
    let mut cluster = Cluster::new(&[]);
    cluster.submit(cluster.proposal(&[0, 1]));
    cluster.reassign(Some(&[3, 2])).unwrap();
    cluster.submit(cluster.proposal(&[0, 1, 3]));
    assert_eq!(cluster.state().replicas, [3, 2, 0, 1]);
    cluster.submit(cluster.proposal(&[0, 1, 3, 2]));
    let state = cluster.state();
    assert_eq!((state.leader, &state.replicas, state.is_moving()), (3, &vec![3, 2], false));
}

#[test]
fn a_move_is_not_cancelled_while_only_its_new_replicas_have_everything() {
    let mut cluster = Cluster::new(&[("min.insync.replicas", "1")]);
    cluster.fence(&[1, 2]);
    cluster.reassign(Some(&[3, 1])).unwrap();
    cluster.set_state(PartitionState { leader: 3, isr: vec![3], ..cluster.state().clone() });
    assert_eq!(cluster.reassign(None), Err(ErrorCode::InvalidReplicaAssignment));
}

#[test]
fn a_failed_brokers_partitions_fall_to_all_the_others() {
    let partitions = Cluster::with_racks(&[""; 3]).create(1, 12, 3);
    for (leader, next) in [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)] {
        assert_eq!(partitions.iter().filter(|state| state.replicas[..2] == [leader, next]).count(), 2);
    }
}

fn spread(counts: impl Iterator<Item = usize> + Clone) -> usize {
    counts.clone().max().unwrap() - counts.min().unwrap()
}

proptest! {
    #![proptest_config(seeded_cases(200))]

    #[test]
    fn leaders_and_replicas_are_even_and_racks_differ(racks in 1..5usize, size in 1..4usize, partitions in 1..40i32, factor in 1..4usize) {
        let names: Vec<_> = (0..racks * size).map(|id| if racks == 1 { "" } else { ["a", "b", "c", "d"][id % racks] }).collect();
        let (mut cluster, factor) = (Cluster::with_racks(&names), factor.min(names.len()));
        let mut all = Vec::new();
        for id in 1..4 {
            let states = cluster.create(id, partitions, factor as i16);
            let brokers = 0..names.len() as i32;
            prop_assert!(spread(brokers.clone().map(|id| states.iter().filter(|state| state.leader == id).count())) <= 1);
            prop_assert!(spread(brokers.map(|id| states.iter().filter(|state| state.replicas.contains(&id)).count())) <= 2);
            for state in states.iter().filter(|_| racks > 1) {
                let used: std::collections::BTreeSet<_> = state.replicas.iter().map(|id| names[*id as usize]).collect();
                prop_assert_eq!(used.len(), factor.min(racks));
            }
            all.extend(states);
        }
        prop_assert!(spread((0..names.len() as i32).map(|id| all.iter().filter(|state| state.leader == id).count())) <= 2);
    }

    #[test]
    fn no_stored_state_reaches_an_assertion(
        sets in prop::array::uniform6(prop::sample::subsequence(vec![0, 1, 2, 3, 4], 0..4)),
        (leader, verifies) in (-1..5i32, any::<bool>()),
        steps in prop::collection::vec((0..8u8, 0..4i32), 1..20),
    ) {
        let mut cluster = if verifies { without_isr(&[]) } else { Cluster::new(&[]) };
        let [replicas, isr, eligible, doubtful, adding, removing] = sets;
        let [adding, removing] = [adding, removing].map(|ids| ids.into_iter().filter(|id| replicas.contains(id)).collect());
        let state = PartitionState { leader, eligible, doubtful, adding, removing, ..PartitionState::new(replicas, isr) };
        prop_assume!(Record::PartitionChanged { partition: PARTITION, state: state.clone() }.is_valid());
        cluster.set_state(state);
        for (kind, id) in steps {
            match kind {
                0 => cluster.fence(&[id]),
                1 => cluster.update(id, |broker| broker.offline = [PARTITION].into()),
                2 => cluster.restart(id, [Return::Whole, Return::AfterPowerCut, Return::Wiped][id as usize % 3]),
                3 => drop(cluster.reassign(Some(&[id, 3][..]).filter(|_| id > 0))),
                4 => drop(cluster.change(Change::ElectLeaders { unclean: id > 0, partitions: vec![("t".into(), 0)] })),
                5 => cluster.submit(cluster.proposal(&[id])),
                6 => cluster.report(id, &[(0, 8)], 5),
                _ => drop(cluster.verify(60_000)),
            }
        }
    }

    #[test]
    fn any_history_leaves_a_sound_state(minimum in 1..4u8, steps in prop::collection::vec((0..8u8, 0..4i32, 1..16u8), 1..40)) {
        let mut cluster = Cluster::new(&[("min.insync.replicas", &minimum.to_string())]);
        for (kind, id, mask) in steps {
            let (before, some): (_, Vec<_>) = (cluster.state().clone(), (0..4).filter(|bit| mask >> bit & 1 == 1).collect());
            match kind {
                0 => cluster.fence(&[id]),
                1 => cluster.restart(id, Return::Whole),
                2 => cluster.restart(id, Return::AfterPowerCut),
                3 => cluster.restart(id, Return::Wiped),
                4 => drop(cluster.reassign(Some(&some[..]).filter(|_| id > 0))),
                _ if before.leader != NO_LEADER => cluster.submit(cluster.proposal(&some)),
                _ => {}
            }
            let state = cluster.state();
            let mut named = [&state.isr[..], &state.eligible, &state.doubtful].concat();
            named.sort_unstable();
            prop_assert!(named.windows(2).all(|pair| pair[0] != pair[1]) && named.iter().all(|id| state.replicas.contains(id)));
            prop_assert!(state.isr.iter().all(|id| !cluster.image.broker(*id).unwrap().fenced));
            prop_assert_eq!(state.isr.contains(&state.leader), !state.isr.is_empty());
            prop_assert!(state.leader == before.leader || state.leader_epoch > before.leader_epoch);
            prop_assert!(*state == before || state.partition_epoch > before.partition_epoch);
            let candidates = [before.isr, before.eligible, before.doubtful, if kind > 4 { some } else { vec![] }].concat();
            prop_assert!(state.leader == NO_LEADER || state.replicas.len() == 1 || candidates.contains(&state.leader));
        }
    }
}

/// The same cluster at the level where logs are compared, with the ISR of all three gone at once.
fn without_isr(settings: &[(&str, &str)]) -> Cluster {
    let mut cluster = Cluster::new(settings);
    cluster.apply(vec![Record::LevelRaised { level: crate::config::Level::VERIFIED_LOGS }]);
    let fenced = (0..3).map(|id| Registration { fenced: true, ..cluster.image.broker(id).unwrap().clone() });
    cluster.apply(cluster.controller.update_brokers(&cluster.image, fenced.collect()));
    cluster
}

impl Cluster {
    /// A log with these epochs and their ends, which knows the offsets before `committed` to be so.
    fn report(&mut self, id: i32, ends: &[(i32, i64)], committed: i64) {
        self.report_from(id, 0, ends, committed);
    }

    fn report_from(&mut self, id: i32, log_start: i64, ends: &[(i32, i64)], committed: i64) {
        let starts = [0].into_iter().chain(ends.iter().map(|(_, end)| *end));
        let point = |offset| {
            ends.iter().find(|(_, end)| *end >= offset).map(|&(epoch, _)| LogPoint { epoch, offset })
        };
        let log = LogReport {
            partition: PARTITION,
            leader_epoch: self.state().leader_epoch,
            end: point(ends.last().unwrap().1).unwrap(),
            committed: point(committed).filter(|_| committed > 0),
            epochs: ends.iter().map(|(epoch, _)| *epoch).zip(starts).collect(),
            cleaned_before: log_start,
            log_start,
        };
        self.controller.handle_log_report(&self.image, (id, Uuid::nil()), log, 0);
    }

    /// The leader after so long.
    fn verify(&mut self, now: i64) -> i32 {
        let records = self.controller.verify_logs(&self.image, now, |_| false);
        self.apply(records);
        self.state().leader
    }
}

#[test]
fn the_best_log_is_that_of_the_latest_epoch_among_those_with_all_that_is_committed() {
    for (committed, best) in [(5, 1), (9, 2)] {
        let mut cluster = without_isr(&[]);
        (0..3).for_each(|id| cluster.restart(id, Return::Whole));
        cluster.report(0, &[(0, 8)], 5);
        cluster.report(1, &[(0, 6), (1, 7)], 5);
        assert_eq!(cluster.verify(0), NO_LEADER, "a third replica is worth a moment");
        cluster.report(2, &[(0, 10)], committed);
        assert_eq!(cluster.verify(0), best);
        assert!(cluster.state().losses.is_empty());
    }
}

#[test]
fn of_logs_that_end_alike_one_that_has_missed_a_deletion_is_not_elected() {
    let mut cluster = without_isr(&[]);
    (0..3).for_each(|id| cluster.restart(id, Return::Whole));
    for (id, log_start) in [(0, 0), (1, 5), (2, 5)] {
        cluster.report_from(id, log_start, &[(0, 8)], 8);
    }
    assert_eq!(cluster.verify(0), 1);
}

#[test]
fn a_longer_log_in_doubt_is_elected_unless_it_has_what_the_eligible_ones_have_deleted() {
    for (log_start, leader) in [(5, 0), (2, 1)] {
        let mut cluster = without_isr(&[]);
        (0..3).for_each(|id| cluster.restart(id, Return::Whole));
        cluster.set_state(PartitionState {
            eligible: vec![1, 2],
            doubtful: vec![0],
            ..cluster.state().clone()
        });
        cluster.report_from(0, log_start, &[(0, 9)], 8);
        [1, 2].into_iter().for_each(|id| cluster.report_from(id, 5, &[(0, 8)], 8));
        assert_eq!(cluster.verify(0), leader);
    }
}

#[test]
fn doubtful_replicas_wait_for_each_other_and_one_that_is_eligible_does_not() {
    for (how, leader) in [(Return::Whole, 0), (Return::AfterPowerCut, NO_LEADER), (Return::Wiped, NO_LEADER)]
    {
        let mut cluster = without_isr(&[]);
        cluster.restart(0, how);
        cluster.report(0, &[(0, 8)], 5);
        assert_eq!(cluster.verify(60_000), leader);
    }
}

#[test]
fn a_disk_that_has_lost_synced_metadata_does_not_pass_for_one_that_had_a_power_cut() {
    for (is_rolled_back, leader) in [(false, 0), (true, NO_LEADER)] {
        let mut cluster = without_isr(&[]);
        let synced_incarnations = vec![Uuid::nil()];
        cluster
            .register(0, RegistrationRequest { synced_incarnations, is_rolled_back, ..Default::default() });
        cluster.report(0, &[(0, 4)], 4);
        assert_eq!(cluster.verify(60_000), leader);
    }
}

#[test]
fn a_sole_replica_whose_metadata_was_rolled_back_leads_and_sends_groups_back_to_its_end() {
    let mut cluster = without_isr(&[]);
    cluster.set_state(PartitionState { replicas: vec![0], eligible: vec![0], ..cluster.state().clone() });
    let request = RegistrationRequest {
        intact_incarnations: vec![Uuid::nil()],
        synced_incarnations: vec![Uuid::nil()],
        is_rolled_back: true,
        ends: vec![(PARTITION, 4)],
        ..Default::default()
    };
    cluster.register(0, request);
    assert_eq!((cluster.state().leader, cluster.state().losses.rewind(9, 0)), (0, 4));
}

#[test]
fn a_log_that_missed_a_loss_is_not_elected_for_its_length() {
    let mut cluster = without_isr(&[("min.insync.replicas", "1")]);
    cluster.restart(0, Return::AfterPowerCut);
    cluster.report(0, &[(0, 4)], 4);
    cluster
        .change(Change::AcceptLoss { partitions: vec![("t".into(), 0)], keep: None, in_sync_only: false })
        .unwrap();
    let losses = &cluster.state().losses;
    assert_eq!((losses.rewind(9, 0), losses.last_epoch()), (4, Some(cluster.state().leader_epoch)));
    cluster.fence(&[0]);
    [0, 1].into_iter().for_each(|id| cluster.restart(id, Return::Whole));
    cluster.report(0, &[(0, 4)], 4);
    cluster.report(1, &[(0, 9)], 0);
    assert_eq!(cluster.verify(60_000), 0);
}

#[test]
fn an_accepted_loss_sends_groups_back_to_what_any_replica_knows_the_kept_log_has_committed() {
    for (known_to_other, rewind_to) in [(0, 0), (3, 3), (7, 0)] {
        let mut cluster = without_isr(&[]);
        (0..2).for_each(|id| cluster.restart(id, Return::AfterPowerCut));
        cluster.report(0, &[(0, 8)], 0);
        cluster.report(1, &[(0, 5), (1, 7)], known_to_other);
        let partitions = vec![("t".into(), 0)];
        cluster.change(Change::AcceptLoss { partitions, keep: Some(0), in_sync_only: false }).unwrap();
        assert_eq!(cluster.state().losses.rewind(20, 0), rewind_to);
    }
}

#[test]
fn groups_go_back_to_what_is_known_committed_if_the_best_log_had_left_the_isr() {
    for (best, rewind_to) in [(0, 9), (2, 5)] {
        let mut cluster = without_isr(&[]);
        (0..3).for_each(|id| cluster.restart(id, Return::Whole));
        cluster.set_state(PartitionState {
            eligible: vec![],
            doubtful: vec![0, 1],
            ..cluster.state().clone()
        });
        (0..3).for_each(|id| cluster.report(id, &[(0, if id == best { 9 } else { 5 })], 5));
        assert_eq!(cluster.verify(0), best);
        assert_eq!(cluster.state().losses.rewind(20, 0), rewind_to);
    }
}

#[test]
fn the_minimum_rises_only_once_the_third_replica_is_in_sync() {
    let mut cluster = Cluster::new(&[]);
    cluster.reassign(Some(&[0, 1])).unwrap();
    cluster.reassign(Some(&[0, 1, 3])).unwrap();
    assert_eq!(cluster.state().min_isr(MinIsr::Unset), 1);
    cluster.submit(cluster.proposal(&[0, 1, 3]));
    assert_eq!(cluster.state().min_isr(MinIsr::Unset), 2);
}

#[test]
fn a_later_epoch_does_not_outrank_what_an_eligible_replica_may_have_committed_since() {
    let mut cluster = without_isr(&[]);
    cluster.set_state(PartitionState { eligible: vec![1, 2], ..cluster.state().clone() });
    (0..3).for_each(|id| cluster.restart(id, Return::Whole));
    cluster.report(0, &[(1, 50), (3, 60)], 50);
    [1, 2].into_iter().for_each(|id| cluster.report(id, &[(1, 100)], 50));
    assert_eq!(cluster.verify(0), 1);
}
