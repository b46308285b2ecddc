use uuid::Uuid;

use super::epochs::NO_EPOCH;
use super::*;
use crate::broker::reply::EpochEnd;
use crate::cluster::metadata::{
    Image, IsrProposal, PartitionId, PartitionState, Record, Registration, Topic,
};
use crate::protocol::provenance::Provenance;
use crate::protocol::replica_fetch::FOR_REPAIR;

const ID: PartitionId = (Uuid::from_u128(1), 0);
const LAG: i64 = 30_000;

/// Brokers 1 to 3, each with ten times its id as its epoch, and one partition on them all.
fn image(leader: i32, [leader_epoch, partition_epoch]: [i32; 2], isr: &[i32]) -> Image {
    let state = PartitionState {
        leader,
        leader_epoch,
        partition_epoch,
        ..PartitionState::new(vec![1, 2, 3], isr.into())
    };
    let topic = Topic {
        grows_to: None,
        id: ID.0,
        name: "t".into(),
        overrides: Default::default(),
        partitions: vec![state],
    };
    let brokers = (1..=3).map(|id| broker(id, (10 * id).into(), false));
    Image::from_records(brokers.chain([Record::TopicCreated(topic)]).collect())
}

fn broker(id: i32, epoch: i64, fenced: bool) -> Record {
    let (profile, offline) = Default::default();
    Record::BrokerChanged(Registration { damage: Default::default(), id, epoch, profile, fenced, offline })
}

fn standing(node_id: i32, image: &Image) -> Standing<'_> {
    Standing {
        node_id,
        partition: ID,
        image,
        is_registered: true,
        min_insync_replicas: crate::config::MinIsr::Set(2),
        lag_time_max_ms: LAG,
    }
}

fn span(leader_epoch: i32, base_offset: i64, next_offset: i64) -> Span {
    Span { leader_epoch, base_offset, next_offset }
}

/// A replica whose log has each epoch up to the offset beside it.
fn replica(node_id: i32, log: &[(i32, i64)], image: &Image) -> Replication {
    let mut replica = Replication::new(LeaderEpochs::default(), 0, 0);
    log.iter().for_each(|&(epoch, end)| replica.appended(span(epoch, replica.log_end(), end), 0));
    assert!(replica.follow(standing(node_id, image), 0));
    replica
}

fn append(leader: &mut Replication, next_offset: i64, now: i64) {
    leader.appended(span(leader.leader_epoch(), leader.log_end(), next_offset), now);
}

fn request(follower: i32, position: FetchPosition) -> FollowerFetch {
    FollowerFetch { follower, broker_epoch: (10 * follower).into(), position, log_start: 0 }
}

fn fetch(leader: &mut Replication, follower: i32, offset: i64, now: i64) {
    let last_epoch = leader.epochs().at(offset - 1).unwrap_or(NO_EPOCH);
    let position = FetchPosition { leader_epoch: leader.leader_epoch(), offset, last_epoch };
    assert_eq!(leader.handle_follower_fetch(&request(follower, position), 0, now), Ok(FetchVerdict::Serve));
}

fn isr(proposal: Option<IsrProposal>) -> Option<Vec<i32>> {
    proposal.map(|proposal| proposal.isr)
}

#[test]
fn a_batch_is_acknowledged_once_the_whole_isr_has_it() {
    let mut leader = replica(1, &[], &image(1, [0, 0], &[1, 2, 3]));
    append(&mut leader, 5, 0);
    fetch(&mut leader, 2, 5, 1);
    fetch(&mut leader, 3, 3, 1);
    assert_eq!((leader.high_watermark(), leader.acknowledgement(5)), (3, None));
    fetch(&mut leader, 3, 5, 2);
    fetch(&mut leader, 2, 3, 3);
    assert_eq!((leader.high_watermark(), leader.acknowledgement(5)), (5, Some(Ok(()))));
    assert!(leader.follow(standing(1, &image(2, [1, 1], &[1, 2, 3])), 4));
    assert_eq!(leader.acknowledgement(5), Some(Err(ErrorCode::NotLeaderOrFollower)));
    assert_eq!(leader.check_append(false), Err(ErrorCode::NotLeaderOrFollower));
}

#[test]
fn under_the_minimum_isr_the_watermark_stands_still() {
    let mut leader = replica(1, &[], &image(1, [0, 0], &[1, 2]));
    append(&mut leader, 5, 0);
    assert!(!leader.follow(standing(1, &image(1, [0, 1], &[1])), 1));
    assert_eq!(leader.acknowledgement(5), Some(Err(ErrorCode::NotEnoughReplicasAfterAppend)));
    assert_eq!(
        (leader.check_append(true), leader.check_append(false)),
        (Err(ErrorCode::NotEnoughReplicas), Ok(()))
    );
    fetch(&mut leader, 2, 5, 2);
    assert_eq!((isr(leader.poll(2)), leader.high_watermark()), (Some(vec![1, 2]), 0));
    leader.follow(standing(1, &image(1, [0, 2], &[1, 2])), 3);
    assert_eq!(leader.high_watermark(), 5);
}

#[test]
fn a_follower_leaves_when_it_has_not_caught_up_for_too_long_and_counts_until_the_controller_agrees() {
    let mut leader = replica(1, &[], &image(1, [0, 0], &[1, 2, 3]));
    [2, 3].into_iter().for_each(|follower| fetch(&mut leader, follower, 0, 0));
    assert_eq!((leader.poll(10 * LAG), leader.next_poll(10 * LAG)), (None, None));
    // 2 is always one fetch behind, and 3 stands still.
    for step in 0..=3 {
        let now = 10 * LAG + step * LAG / 3;
        append(&mut leader, step + 1, now);
        fetch(&mut leader, 2, step, now);
        fetch(&mut leader, 3, 0, now);
        assert_eq!((leader.poll(now), leader.next_poll(now)), (None, Some(11 * LAG + 1)));
    }
    assert_eq!(isr(leader.poll(11 * LAG + 1)), Some(vec![1, 2]));
    assert_eq!((leader.poll(11 * LAG + 2), leader.high_watermark()), (None, 0));
    leader.follow(standing(1, &image(1, [0, 1], &[1, 2])), 11 * LAG + 3);
    assert_eq!((leader.poll(11 * LAG + 3), leader.high_watermark()), (None, 3));
}

#[test]
fn the_watermark_waits_for_a_pending_join_even_across_a_lost_registration() {
    let before = image(1, [0, 0], &[1, 2]);
    let mut leader = replica(1, &[], &before);
    fetch(&mut leader, 3, 0, 0);
    assert_eq!(leader.poll(0).unwrap().joining, [(3, 30)]);
    leader.follow(Standing { is_registered: false, ..standing(1, &before) }, 0);
    leader.follow(standing(1, &before), 0);
    append(&mut leader, 5, 0);
    fetch(&mut leader, 2, 5, 5000);
    assert_eq!((leader.poll(5000), leader.high_watermark()), (None, 0));
    leader.follow(standing(1, &image(1, [0, 1], &[1, 2])), 5000);
    assert_eq!(leader.high_watermark(), 5);
}

#[test]
fn a_follower_joins_at_the_start_of_the_epoch_under_its_current_broker_epoch() {
    let mut now = image(1, [1, 1], &[1, 2]);
    let mut leader = replica(1, &[(0, 10)], &now);
    fetch(&mut leader, 3, 9, 0);
    assert_eq!((leader.poll(0), leader.latest_offset()), (None, Err(ErrorCode::OffsetNotAvailable)));
    now.apply(broker(3, 30, true));
    leader.follow(standing(1, &now), 0);
    [2, 3].into_iter().for_each(|follower| fetch(&mut leader, follower, 10, 0));
    assert_eq!((leader.poll(0), leader.latest_offset()), (None, Ok(10)));

    now.apply(broker(3, 31, false));
    leader.follow(standing(1, &now), 0);
    let old = request(3, FetchPosition { leader_epoch: 1, offset: 10, last_epoch: 0 });
    assert_eq!(
        (leader.handle_follower_fetch(&old, 0, 0), leader.poll(0)),
        (Err(ErrorCode::StaleBrokerEpoch), None)
    );
    leader.handle_follower_fetch(&FollowerFetch { broker_epoch: 31, ..old }, 0, 0).unwrap();
    assert_eq!(leader.poll(0).unwrap().joining, [(3, 31)]);

    leader.follow(standing(1, &image(1, [1, 2], &[1, 2])), 0);
    assert_eq!((leader.poll(0), leader.next_poll(0)), (None, Some(100)));
}

#[test]
fn a_follower_that_is_always_one_fetch_behind_gets_to_join() {
    let mut leader = replica(1, &[], &image(1, [0, 0], &[1, 2]));
    let joined = (1..5).any(|step| {
        append(&mut leader, step, step);
        fetch(&mut leader, 2, step, step);
        fetch(&mut leader, 3, step - 1, step);
        leader.poll(step).is_some()
    });
    assert!(joined);
}

#[test]
fn requests_under_another_epoch_are_fenced() {
    let mut leader = replica(1, &[], &image(1, [3, 3], &[1, 2]));
    use ErrorCode::{
        FencedLeaderEpoch as Fenced, NotLeaderOrFollower as NotLeader, UnknownLeaderEpoch as Unknown,
    };
    for (follower, leader_epoch, code) in
        [(2, 2, Fenced), (2, -1, Fenced), (2, 4, Unknown), (7, 3, NotLeader), (1, 3, NotLeader)]
    {
        let fetch = request(follower, FetchPosition { leader_epoch, offset: 0, last_epoch: NO_EPOCH });
        assert_eq!(leader.handle_follower_fetch(&fetch, 0, 0), Err(code));
    }
}

#[test]
fn a_repair_gets_only_what_is_committed_and_commits_nothing() {
    let mut leader = replica(1, &[], &image(1, [0, 0], &[1, 2]));
    append(&mut leader, 9, 0);
    fetch(&mut leader, 2, 5, 0);
    let position = |offset| FetchPosition { leader_epoch: FOR_REPAIR, offset, last_epoch: NO_EPOCH };
    let verdicts = [4, 5, 9].map(|offset| leader.handle_follower_fetch(&request(2, position(offset)), 0, 0));
    let refused = Err(ErrorCode::OffsetNotAvailable);
    assert_eq!((verdicts, leader.high_watermark()), ([Ok(FetchVerdict::Serve), refused, refused], 5));
}

/// Fetches until the follower is served, and returns its steps.
fn reconcile(leader: &[(i32, i64)], follower: &[(i32, i64)], starts: [i64; 2]) -> Vec<Step> {
    let image = image(1, [9, 9], &[1, 2]);
    let (mut leader, mut follower) = (replica(1, leader, &image), replica(2, follower, &image));
    let mut steps = Vec::new();
    loop {
        let asked = follower.fetch_position();
        let reply = match leader.handle_follower_fetch(&request(2, asked), starts[0], 0).unwrap() {
            FetchVerdict::Serve => return steps,
            FetchVerdict::Diverging(shared) => LeaderReply::Diverging(shared),
            FetchVerdict::OutOfRange => LeaderReply::OutOfRange { log_start: starts[0] },
        };
        assert_eq!(leader.high_watermark(), 0);
        steps.push(follower.handle_fetch_reply(asked, reply, None, [], starts[1]));
        match steps[steps.len() - 1] {
            Step::Truncate(offset) => follower.truncated(offset),
            Step::StartOver(offset) => follower.started_over(offset),
            step => panic!("{step:?}"),
        }
    }
}

#[test]
fn a_follower_truncates_its_log_where_the_epochs_diverge() {
    use Step::{StartOver, Truncate};
    assert_eq!(reconcile(&[(0, 10), (1, 20)], &[(0, 10)], [0, 0]), []);
    assert_eq!(reconcile(&[(0, 10), (1, 20)], &[(0, 15)], [0, 0]), [Truncate(10)]);
    assert_eq!(reconcile(&[(0, 10)], &[(0, 5), (1, 8)], [0, 0]), [Truncate(5)]);
    let (odd, even) = ([(0, 5), (1, 10), (3, 20)], [(0, 7), (2, 12), (4, 15)]);
    assert_eq!(reconcile(&odd, &even, [0, 0]), [Truncate(12), Truncate(7), Truncate(5)]);
    assert_eq!(reconcile(&[], &[(0, 5)], [0, 0]), [StartOver(0)]);
    assert_eq!(reconcile(&[(0, 50)], &[(0, 5)], [20, 0]), [StartOver(20)]);
    assert_eq!(reconcile(&[(0, 10)], &[(0, 50)], [0, 30]), [StartOver(10)]);
}

#[test]
fn a_follower_that_retention_has_emptied_disputes_a_leader_whose_log_ends_before_its_start() {
    let mut epochs = LeaderEpochs::default();
    epochs.record(0, 0);
    let mut follower = Replication::new(epochs, 22, 22);
    follower.follow(standing(2, &image(1, [1, 1], &[1])), 0);
    let leader = Provenance { compacted_before: 0, purged_before: 0, epochs: [(0, 0)].into() };
    let (asked, reply) =
        (follower.fetch_position(), LeaderReply::Diverging(EpochEnd { epoch: 0, end_offset: 4 }));
    assert_eq!(follower.handle_fetch_reply(asked, reply, Some(&leader), [], 22), Step::Dispute(22));
}

#[test]
fn a_follower_in_the_isr_that_lacks_a_removed_tombstone_starts_over() {
    let mut follower = replica(2, &[(0, 4)], &image(1, [1, 1], &[1, 2]));
    let leader = Provenance { compacted_before: 20, purged_before: 10, epochs: [(0, 0)].into() };
    let (asked, reply) =
        (follower.fetch_position(), LeaderReply::Served { high_watermark: 30, log_start: 0 });
    assert_eq!(follower.handle_fetch_reply(asked, reply, Some(&leader), [], 0), Step::StartOver(0));
}

#[test]
fn an_empty_log_beyond_the_leaders_starts_over() {
    let mut follower = replica(2, &[], &image(1, [1, 1], &[1]));
    follower.started_over(100);
    let (asked, reply) = (follower.fetch_position(), LeaderReply::OutOfRange { log_start: 7 });
    assert_eq!(follower.handle_fetch_reply(asked, reply, None, [], 100), Step::StartOver(7));
    let served = LeaderReply::Served { high_watermark: 200, log_start: 100 };
    assert_eq!(
        follower.handle_fetch_reply(asked, served, None, [span(0, 98, 103)], 100),
        Step::StartOver(98)
    );
}

#[test]
fn a_follower_takes_only_batches_that_continue_its_log() {
    let mut follower = replica(2, &[(1, 10)], &image(1, [2, 2], &[1, 2]));
    let (asked, served) =
        (follower.fetch_position(), LeaderReply::Served { high_watermark: 15, log_start: 12 });
    for bad in [span(3, 10, 11), span(0, 10, 11), span(1, 9, 11), span(1, 10, 10), span(1, 1 << 32, 1 << 33)]
    {
        assert!(
            matches!(follower.handle_fetch_reply(asked, served, None, [bad], 0), Step::Refuse(_)),
            "{bad:?}"
        );
    }
    assert_eq!(follower.high_watermark(), 0);
    let batches = [span(1, 10, 11), span(2, 14, 20)];
    assert_eq!(follower.handle_fetch_reply(asked, served, None, batches, 0), Step::Append);
    assert_eq!((follower.high_watermark(), follower.wanted_log_start()), (10, 10));
    batches.into_iter().for_each(|batch| follower.appended(batch, 0));
    assert_eq!((follower.high_watermark(), follower.wanted_log_start()), (15, 12));
    assert_eq!(follower.end_of_epoch(1), Some(EpochEnd { epoch: 1, end_offset: 11 }));
    assert_eq!(follower.handle_fetch_reply(asked, served, None, batches, 0), Step::Stale);
}

#[test]
fn epochs_outlive_storage_and_are_limited_in_number() {
    use crate::protocol::wire::{Reader, Writer};
    let (mut epochs, mut bytes) = (LeaderEpochs::default(), Vec::new());
    (0..10_005).for_each(|epoch| epochs.record(epoch, (epoch + 3).into()));
    epochs.write(&mut Writer::new(&mut bytes, false));
    assert_eq!(LeaderEpochs::read(&mut Reader::new(&bytes, false)).as_ref(), Ok(&epochs));
    assert_eq!([2, 5].map(|epoch| epochs.end_of(epoch, 20_000).end_offset), [3, 9]);
    epochs.forget_before(103);
    assert_eq!([101, 102, 103].map(|offset| epochs.at(offset)), [None, Some(99), Some(100)]);
}
