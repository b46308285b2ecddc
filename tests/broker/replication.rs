//! The high watermark, the ISR and leader epochs, as clients see them.

use std::fs;

use kafka_protocol::messages::fetch_request::ReplicaState;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::*;

use crate::support::*;

pub const SHORT_POLLS: &str = "replica.fetch.wait.max.ms=20";
const SHORT_LAG: [&str; 2] = ["replica.lag.time.max.ms=500", SHORT_POLLS];

/// A controller 1 and these brokers. No timeout ends within a test, so a frozen follower stays in the ISR,
/// and a follower that is not woken fails the test.
pub fn patient(brokers: &[i32], settings: &[&str]) -> Cluster {
    let base = [
        "broker.session.timeout.ms=600000",
        "replica.lag.time.max.ms=600000",
        "replica.fetch.wait.max.ms=600000",
        "auto.leader.rebalance.enable=false",
    ];
    let mut cluster = Cluster::apart(brokers, &[&base, settings].concat());
    cluster.start_nodes(&[&[1], brokers].concat());
    cluster
}

/// A replica's segments, end to end, or `None` if one went while they were read.
pub fn stored(cluster: &Cluster, id: i32, topic: &Topic, partition: i32) -> Option<Vec<u8>> {
    let folder = Some(cluster.setup(id).folder(topic, partition)).filter(|folder| folder.exists())?;
    files(&folder, "log")
        .iter()
        .map(|path| fs::read(path).ok())
        .collect::<Option<Vec<_>>>()
        .map(|all| all.concat())
}

#[track_caller]
pub fn await_same_bytes(cluster: &Cluster, topic: &Topic, [one, other]: [i32; 2]) {
    let of = |id| stored(cluster, id, topic, 0);
    wait_until("two replicas have the same bytes", || of(one).is_some_and(|bytes| Some(bytes) == of(other)));
}

/// Appends to partition 0 with `acks=1`.
#[track_caller]
pub fn write(client: &mut Client, topic: &Topic, batch: &Batch) {
    let reply = client.call(&produce_request(topic, &[(0, batch.encode())]).with_acks(1), PRODUCE);
    assert_eq!(first(reply).error_code, 0);
}

fn first(mut reply: ProduceResponse) -> PartitionProduceResponse {
    reply.responses.remove(0).partition_responses.remove(0)
}

fn produce_within(client: &mut Client, topic: &Topic, batch: &Batch, timeout_ms: i32) -> i16 {
    first(client.call(&produce_request(topic, &[(0, batch.encode())]).with_timeout_ms(timeout_ms), PRODUCE))
        .error_code
}

/// The error code and the low watermark.
pub fn delete_before(client: &mut Client, topic: &Topic, offset: i64, timeout_ms: i32) -> (i16, i64) {
    let reply = client.call(&delete_records_request(topic, 0, offset).with_timeout_ms(timeout_ms), 2);
    (reply.topics[0].partitions[0].error_code, reply.topics[0].partitions[0].low_watermark)
}

#[test]
fn producers_and_consumers_wait_for_the_whole_isr() {
    let mut cluster = patient(&[2, 3, 4], &[]);
    let topic = cluster.create("t", &[&[2, 3, 4]], &[]);
    let (mut client, mut consumer) = (cluster.client(2), cluster.client(2));
    client.produce(&topic, 0, &Batch::of(["a"]).at(&[1000]));
    cluster.freeze(4);
    assert_eq!(
        produce_within(&mut client, &topic, &Batch::of(["b"]).at(&[2000]), 50),
        code::REQUEST_TIMED_OUT
    );
    await_same_bytes(&cluster, &topic, [2, 3]);
    assert_eq!(client.read_values(&topic, 0), [b"a"]);
    assert_eq!([LATEST, 1000, 1500].map(|time| client.offset(&topic, 0, time)), [1, 0, -1]);
    let seen = [2, 3]
        .map(|offset| client.fetch(&topic, 0, offset))
        .map(|data| (data.error_code, records(&data).len()));
    assert_eq!(seen, [(0, 0), (code::OFFSET_OUT_OF_RANGE, 0)]);

    consumer.send(&fetch_request(&topic, &[(0, 1)]).with_max_wait_ms(FOR_EVER_MS), FETCH);
    client.send(&produce_request(&topic, &[(0, Batch::of(["c"]).encode())]), PRODUCE);
    consumer.expect_silence();
    client.expect_silence();
    cluster.thaw(4);
    assert_eq!(first(client.receive::<ProduceRequest>(PRODUCE)).base_offset, 2);
    assert_eq!(stored(&cluster, 4, &topic, 0), stored(&cluster, 2, &topic, 0));
    assert_eq!(values(records(&partitions(consumer.receive::<FetchRequest>(FETCH))[0]))[0], b"b");
}

#[test]
fn under_the_minimum_isr_acks_all_is_refused_and_the_watermark_stands_still_through_a_restart() {
    let mut cluster = patient(&[2, 3], &[]);
    let topic = cluster.create("t", &[&[2, 3]], &["min.insync.replicas=2"]);
    let mut client = cluster.client(2);
    let mut sent = client.fill(&topic, 0, 3, 10);
    cluster.freeze(3);
    client.send(&produce_request(&topic, &[(0, Batch::of(["after"]).encode())]), PRODUCE);
    wait_until("the leader has the batch", || values(&stored(&cluster, 2, &topic, 0).unwrap()).len() == 4);
    cluster.kill(3);
    assert_eq!(
        first(client.receive::<ProduceRequest>(PRODUCE)).error_code,
        code::NOT_ENOUGH_REPLICAS_AFTER_APPEND
    );
    assert_eq!(
        client.try_produce(&topic, 0, &Batch::of(["before"]).encode()).error_code,
        code::NOT_ENOUGH_REPLICAS
    );
    write(&mut client, &topic, &Batch::of(["one"]));
    assert_eq!(client.read_values(&topic, 0), sent);
    let gauges = ["spool_under_min_isr_partitions", "spool_under_replicated_partitions"];
    assert_eq!(gauges.map(|name| cluster.node(2).metric(name)), [1, 1]);

    let file = cluster.setup(2).folder(&topic, 0).join("spool.watermark");
    wait_until("the watermark is stored", || fs::read(&file).is_ok_and(|bytes| bytes.get(13) == Some(&3)));
    cluster.kill(2);
    cluster.start_nodes(&[2]);
    cluster.await_isr(&topic, 0, &[2]);
    assert_eq!(cluster.client(2).read_values(&topic, 0), sent);
    cluster.start_nodes(&[3]);
    cluster.await_isr(&topic, 0, &[2, 3]);
    sent.extend([b"after".to_vec(), b"one".to_vec()]);
    assert_eq!(cluster.client(2).read_values(&topic, 0), sent);
    assert_eq!(gauges.map(|name| cluster.node(2).metric(name)), [0, 0]);
}

#[test]
fn a_lagging_follower_leaves_the_isr_and_the_watermark_waits_while_its_return_is_pending() {
    let mut cluster = patient(&[2, 3], &SHORT_LAG);
    let topic = cluster.create("t", &[&[2, 3]], &[]);
    let mut client = cluster.client(2);
    cluster.freeze(3);
    client.produce(&topic, 0, &Batch::of(["a", "b"]));
    cluster.await_isr(&topic, 0, &[2]);
    // On a slow machine it may have lagged once before.
    assert!(cluster.node(2).metric("spool_isr_shrinks_total") >= 1);

    cluster.freeze(1);
    cluster.thaw(3);
    // The follower says that it has deleted the record in a fetch from the end of the log.
    assert_eq!(delete_before(&mut client, &topic, 1, FOR_EVER_MS), (0, 1));
    cluster.freeze(3);
    assert_eq!(produce_within(&mut client, &topic, &Batch::of(["c"]), 1000), code::REQUEST_TIMED_OUT);
    assert_eq!((client.offset(&topic, 0, LATEST), client.placement(&topic, 0).unwrap().isr), (2, vec![2]));
    [1, 3].into_iter().for_each(|id| cluster.thaw(id));
    cluster.await_isr(&topic, 0, &[2, 3]);
    assert!(cluster.node(2).metric("spool_isr_expands_total") >= 1);
}

#[test]
fn a_new_leader_knows_each_producer_and_holds_back_what_is_not_committed() {
    let mut cluster = patient(&[2, 3, 4], &[]);
    let topic = cluster.create("t", &[&[2, 3, 4]], &[]);
    let mut client = cluster.client(2);
    let id = client.new_producer_id();
    let batches = [0, 1, 2].map(|sequence| Batch::of(["x"]).by(id, 0, sequence));
    client.produce(&topic, 0, &batches[0]);
    cluster.freeze(4);
    assert_eq!(produce_within(&mut client, &topic, &batches[1], 10), code::REQUEST_TIMED_OUT);
    await_same_bytes(&cluster, &topic, [2, 3]);
    cluster.kill(2);
    assert_eq!(cluster.await_isr(&topic, 0, &[3, 4]), 3);

    let mut client = cluster.client(3);
    wait_until("the new leader serves", || {
        client.list_offset(&topic, 0, LATEST).error_code != code::NOT_LEADER_OR_FOLLOWER
    });
    assert_eq!(client.list_offset(&topic, 0, LATEST).error_code, code::OFFSET_NOT_AVAILABLE);
    assert_eq!(produce_within(&mut client, &topic, &batches[1], 50), code::REQUEST_TIMED_OUT);
    cluster.thaw(4);
    assert_eq!([1, 0, 2].map(|index| client.produce(&topic, 0, &batches[index])), [1, 0, 2]);
    assert_eq!(client.offset(&topic, 0, LATEST), 3);
}

#[test]
fn requests_to_the_wrong_broker_or_epoch_are_told_where_the_leader_is() {
    let mut cluster = patient(&[2, 3, 4], &[]);
    let topic = cluster.create("t", &[&[2, 3]], &[]);
    cluster.client(2).fill(&topic, 0, 2, 10);
    cluster.stop(2);
    cluster.start_nodes(&[2]);
    let Placement { leader, leader_epoch, .. } =
        cluster.await_partition(&topic, 0, "both are in sync", |now| now.isr == [2, 3]);
    let (mut client, port) = (cluster.client(3), i32::from(cluster.node(3).address().port()));
    assert_eq!((leader, client.produce(&topic, 0, &Batch::of(["new"]))), (3, 2));

    for other in [2, 4] {
        let reply =
            cluster.client(other).call(&produce_request(&topic, &[(0, Batch::of(["x"]).encode())]), PRODUCE);
        assert_eq!((reply.node_endpoints[0].node_id.0, reply.node_endpoints[0].port), (3, port));
        let PartitionProduceResponse { error_code, current_leader: hint, .. } = first(reply);
        assert_eq!(
            (error_code, hint.leader_id.0, hint.leader_epoch),
            (code::NOT_LEADER_OR_FOLLOWER, 3, leader_epoch)
        );
        assert_eq!(
            cluster.client(other).list_offset(&topic, 0, LATEST).error_code,
            code::NOT_LEADER_OR_FOLLOWER
        );
    }
    let under = |epoch| {
        let mut request = fetch_request(&topic, &[(0, 0)]);
        request.topics[0].partitions[0].current_leader_epoch = epoch;
        request
    };
    let reply = client.call(&under(leader_epoch - 1), 16);
    assert_eq!(reply.node_endpoints[0].port, port);
    let data = partitions(reply).remove(0);
    assert_eq!(
        (data.error_code, data.current_leader.leader_epoch),
        (code::FENCED_LEADER_EPOCH, leader_epoch)
    );
    // These have no room for the leader's address, and a client may not know the broker.
    for version in 12..16 {
        for (node, epoch, code) in [
            (3, leader_epoch - 1, code::FENCED_LEADER_EPOCH),
            (4, leader_epoch, code::NOT_LEADER_OR_FOLLOWER),
        ] {
            let data = partitions(cluster.client(node).call(&under(epoch), version)).remove(0);
            assert_eq!((data.error_code, data.current_leader.leader_id.0), (code, -1), "v{version}");
        }
    }
    assert_eq!(
        partitions(client.call(&under(leader_epoch + 1), 16))[0].error_code,
        code::UNKNOWN_LEADER_EPOCH
    );
    for (id, epoch, code) in [
        (2, -1, code::FENCED_LEADER_EPOCH),
        (2, 0, code::STALE_BROKER_EPOCH),
        (2, 1, code::UNKNOWN_LEADER_EPOCH),
        (4, 0, code::NOT_LEADER_OR_FOLLOWER),
    ] {
        let request = under(leader_epoch + epoch)
            .with_replica_state(ReplicaState::default().with_replica_id(id.into()).with_replica_epoch(0));
        assert_eq!(partitions(client.call(&request, 15))[0].error_code, code);
    }

    let asked = [0, leader_epoch].map(|epoch| OffsetForLeaderPartition::default().with_leader_epoch(epoch));
    let asked = OffsetForLeaderTopic::default().with_topic(topic.wire_name()).with_partitions(asked.into());
    let reply = client.call(&OffsetForLeaderEpochRequest::default().with_topics(vec![asked]), 4);
    let ends: Vec<_> =
        reply.topics[0].partitions.iter().map(|end| (end.leader_epoch, end.end_offset)).collect();
    assert_eq!(ends, [(0, 2), (leader_epoch, 3)]);
}

#[test]
fn a_consumer_is_sent_to_the_follower_in_its_rack_and_woken_there() {
    let mut cluster =
        patient(&[], &["replica.selector.class=org.apache.kafka.common.replica.RackAwareReplicaSelector"]);
    (2..=3).for_each(|id| cluster.add(id, "broker", &[&cluster.voters(&[1]), &format!("broker.rack=r{id}")]));
    cluster.start_nodes(&[2, 3]);
    let topic = cluster.create("t", &[&[2, 3]], &[]);
    let (mut leader, mut follower) = (cluster.client(2), cluster.client(3));
    leader.produce(&topic, 0, &Batch::of(["a"]));
    let from = |rack, offset| {
        fetch_request(&topic, &[(0, offset)]).with_rack_id(text(rack)).with_max_wait_ms(FOR_EVER_MS)
    };
    let seen = ["r3", "r2", "elsewhere"].map(|rack| partitions(leader.call(&from(rack, 0), FETCH)).remove(0));
    assert_eq!(
        seen.map(|data| (data.preferred_read_replica.0, values(records(&data)).len())),
        [(3, 0), (-1, 1), (-1, 1)]
    );

    follower.send(&from("r3", 1), FETCH);
    leader.produce(&topic, 0, &Batch::of(["b"]));
    assert_eq!(values(records(&partitions(follower.receive::<FetchRequest>(FETCH))[0])), [b"b"]);
    let too_old = fetch_request(&topic, &[(0, 0)]);
    assert_eq!(partitions(follower.call(&too_old, 10))[0].error_code, code::NOT_LEADER_OR_FOLLOWER);
}

#[test]
fn a_coordinator_answers_once_its_followers_have_the_commit_and_moves_with_its_partition() {
    let mut cluster = patient(&[2, 3, 4], &[]);
    let topic = cluster.create("t", &[&[2]], &[]);
    let find = |cluster: &Cluster| {
        cluster.any_client().call(&find_coordinator_request("g", 4), 4).coordinators.remove(0)
    };
    let committed = |client: &mut Client| {
        let group = client.call(&offset_fetch_request("g", Some((&topic, &[0])), 8), 8).groups.remove(0);
        group.topics.first().map(|topic| topic.partitions[0].committed_offset).ok_or(group.error_code)
    };
    wait_until("the group has a coordinator", || find(&cluster).error_code == 0);
    let old = find(&cluster).node_id.0;
    assert_eq!(find(&cluster).port, i32::from(cluster.node(old).address().port()));
    let (mut client, follower) = (cluster.client(old), if old == 4 { 3 } else { 4 });
    wait_until("the coordinator serves", || committed(&mut client) == Ok(-1));
    assert_eq!(committed(&mut cluster.client(follower)), Err(code::NOT_COORDINATOR));

    cluster.freeze(follower);
    client.send(&commit_request("g", &topic, &[(0, 7, "")]), 8);
    client.expect_silence();
    cluster.thaw(follower);
    assert_eq!(client.receive::<OffsetCommitRequest>(8).topics[0].partitions[0].error_code, 0);
    cluster.kill(old);
    wait_until("another broker coordinates", || ![-1, old].contains(&find(&cluster).node_id.0));
    let (mut client, mut answer) = (cluster.client(find(&cluster).node_id.0), Err(0));
    wait_until("it has loaded the group", || {
        answer = committed(&mut client);
        answer.is_ok()
    });
    assert_eq!(answer, Ok(7));
}

#[test]
fn replication_goes_on_while_large_requests_hold_all_the_memory() {
    let cluster =
        patient(&[2, 3], &["spool.cores=1", "spool.memory.bytes=4194304", "spool.stall.timeout.ms=6000000"]);
    let topic = cluster.create("t", &[&[2, 3]], &[]);
    let mut client = cluster.client(2);
    client.fill(&topic, 0, 1, 10);
    // This takes the overdraft, so no other request can grow beyond the small share.
    let mut stalled = cluster.client(2);
    stalled.offer(&[&9_000_000_i32.to_be_bytes()[..], &vec![0; 5_000_000]].concat());
    wait_until("the memory is taken", || cluster.node(2).metric("spool_memory_used_bytes") > 4_194_304);
    client.fill(&topic, 0, 50, 50_000);
    assert!(stored(&cluster, 3, &topic, 0) == stored(&cluster, 2, &topic, 0));
}

#[test]
fn a_leader_that_may_be_deposed_does_not_call_a_sequence_wrong() {
    let mut cluster = patient(&[2, 3], &[]);
    let topic = cluster.create("t", &[&[2, 3]], &[]);
    let mut client = cluster.client(2);
    let id = client.new_producer_id();
    client.produce(&topic, 0, &Batch::of(["a"]).by(id, 0, 0));
    let mut send = |sequence| {
        let request = produce_request(&topic, &[(0, Batch::of(["b"]).by(id, 0, sequence).encode())]);
        client.call(&request.with_acks(1), PRODUCE).responses[0].partition_responses[0].error_code
    };
    assert_eq!(send(9), code::OUT_OF_ORDER_SEQUENCE);
    cluster.freeze(3);
    assert_eq!(send(1), 0);
    wait_until("it has doubts", || send(9) == code::NOT_LEADER_OR_FOLLOWER);
    cluster.thaw(3);
    wait_until("it is sure again", || send(9) == code::OUT_OF_ORDER_SEQUENCE);
}
