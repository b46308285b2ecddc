//! A group never skips the records that reuse the offsets of lost ones.

use kafka_protocol::messages::*;

use crate::support::*;

const SETTINGS: [&str; 4] = [
    "offsets.topic.num.partitions=1",
    "transaction.state.log.num.partitions=1",
    "group.initial.rebalance.delay.ms=0",
    "spool.cores=1",
];

/// The offset and the leader epoch that a fetch gives for partition 0.
fn position(broker: &Broker, group: &str, topic: &Topic) -> (i64, i32) {
    let (request, mut found) = (offset_fetch_request(group, Some((topic, &[0])), 9), (-1, -1));
    let code = persist(|| {
        let reply = coordinator(broker.address(), 0, group).call(&request, 9).groups.remove(0);
        if let Some(one) = reply.topics.first().map(|topic| &topic.partitions[0]) {
            found = (one.committed_offset, one.committed_leader_epoch);
        }
        reply.error_code
    });
    assert_eq!(code, 0);
    found
}

fn at(group: &str, topic: &Topic, offset: i64, leader_epoch: i32) -> OffsetCommitRequest {
    let mut request = commit_request(group, topic, &[(0, offset, "")]);
    request.topics[0].partitions[0].committed_leader_epoch = leader_epoch;
    request
}

#[track_caller]
fn store(broker: &Broker, request: &OffsetCommitRequest, version: i16) {
    let mut client = coordinator(broker.address(), 0, &request.group_id);
    assert_eq!(persist(|| client.call(request, version).topics[0].partitions[0].error_code), 0);
}

/// A topic of ten records, none of them synced.
fn start() -> (Broker, Topic) {
    let broker = Broker::start(&SETTINGS);
    let topic = broker.client().create("t", 1, &["spool.sync=background"]);
    broker.client().fill(&topic, 0, 10, 100);
    (broker, topic)
}

/// A power cut leaves four records, and ten new ones follow them. Returns their leader epoch too.
fn lose_and_refill(broker: Broker, topic: &Topic) -> (Broker, i32) {
    let setup = broker.kill();
    let folder = setup.folder(topic, 0);
    truncate(&files(&folder, "log")[0], split_batches(&log_bytes(&folder))[4].position);
    pretend_power_cut(&setup.data());
    let broker = setup.start();
    let mut client = broker.client();
    wait_until("it has a leader", || client.list_offset(topic, 0, LATEST).offset == 4);
    client.fill(topic, 0, 10, 100);
    let epoch = client.list_offset(topic, 0, LATEST).leader_epoch;
    (broker, epoch)
}

#[test]
fn commits_from_before_a_power_cut_go_back_to_what_it_left() {
    let (broker, topic) = start();
    store(&broker, &at("plain", &topic, 10, -1), 9);
    store(&broker, &at("with-epoch", &topic, 10, 0), 9);
    store(&broker, &at("expiring", &topic, 10, -1).with_retention_time_ms(HOUR_MS), 2);
    store(&broker, &at("behind", &topic, 3, 0), 9);
    let mut transactor = Transactor::start(&broker, "tx", true);
    transactor.commit_offset("transactional", &topic, 10);

    let (broker, _) = lose_and_refill(broker, &topic);
    transactor.entry = broker.address();
    transactor.end(true);
    wait_until("the transaction has ended", || position(&broker, "transactional", &topic).0 >= 0);
    wait_until("the lag counts the new records", || {
        broker.series("spool_group_lag", "group=\"plain\"") == [10]
    });
    for group in ["plain", "with-epoch", "expiring", "transactional", "plain"] {
        assert_eq!(position(&broker, group, &topic), (4, -1), "{group}");
    }
    assert_eq!(position(&broker, "behind", &topic), (3, 0));
    broker.expect_log(&["\"plain\"", "goes back from offset 10 to 4 in t-0"]);
    assert_eq!(broker.stderr().matches("\"plain\": goes back").count(), 1);
}

#[test]
fn a_commit_after_the_loss_stands_unless_its_position_is_from_before() {
    let (broker, topic) = start();
    store(&broker, &at("member", &topic, 10, -1), 9);
    let (mut broker, epoch) = lose_and_refill(broker, &topic);
    store(&broker, &at("stale", &topic, 10, 0), 9);
    store(&broker, &at("reset", &topic, 10, -1), 9);
    store(&broker, &at("expiring", &topic, 10, -1).with_retention_time_ms(HOUR_MS), 2);
    store(&broker, &at("current", &topic, 12, epoch), 9);
    let mut transactor = Transactor::start(&broker, "tx", true);
    transactor.commit_offset("transactional", &topic, 10);
    transactor.end(true);

    // A member that names no epoch, and has not been told of the loss, repeats its last commit.
    let mut client = coordinator(broker.address(), 0, "member");
    let joined = client.call(&join_request("member", "", &topic), 3);
    assert_eq!(client.call(&sync_request("member", &joined.member_id, 1, &[]), 3).error_code, 0);
    let repeated =
        at("member", &topic, 10, -1).with_member_id(joined.member_id).with_generation_id_or_member_epoch(1);
    store(&broker, &repeated, 9);
    assert_eq!(position(&broker, "member", &topic), (4, -1));
    store(&broker, &repeated, 9);

    wait_until("the transaction has ended", || position(&broker, "transactional", &topic).0 >= 0);
    for _ in 0..2 {
        assert_eq!(position(&broker, "stale", &topic), (4, -1));
        assert_eq!(position(&broker, "current", &topic), (12, epoch));
        for group in ["reset", "expiring", "transactional", "member"] {
            assert_eq!(position(&broker, group, &topic), (10, -1), "{group}");
        }
        broker = broker.stop().start();
    }
}
