//! The coordinator of transactions on one broker: outcomes, fencing, requests out of turn, and offsets.

use kafka_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use kafka_protocol::messages::*;

use crate::support::code::*;
use crate::support::*;

pub const FEW_PARTITIONS: [&str; 2] =
    ["transaction.state.log.num.partitions=2", "offsets.topic.num.partitions=2"];
const NOTHING: [&str; 0] = [];

/// With a topic of two partitions.
pub fn start(settings: &[&str]) -> (Broker, Client, Topic) {
    let broker = Broker::start(&[&FEW_PARTITIONS, settings].concat());
    let mut client = broker.client();
    let topic = client.create("t", 2, &[]);
    (broker, client, topic)
}

fn in_both_protocols(test: impl Fn(&Broker, &mut Client, &Topic, Transactor)) {
    let (broker, mut client, _) = start(&[]);
    for (name, bumps) in [("old", false), ("new", true)] {
        let topic = client.create(name, 2, &[]);
        test(&broker, &mut client, &topic, Transactor::start(&broker, name, bumps));
    }
}

#[test]
fn a_transaction_is_read_whole_or_not_at_all_and_holds_back_what_follows() {
    in_both_protocols(|_, client, topic, mut producer| {
        for (value, commits) in [("a", true), ("b", false), ("c", true)] {
            let (before, epoch) = (client.read_committed(topic, 0), producer.epoch);
            (0..2).for_each(|index| producer.write(topic, index, value));
            let plain = client.produce(topic, 0, &Batch::of(["plain"]));
            let open = client.fetch(topic, 0, plain - 1);
            assert_eq!((open.last_stable_offset, open.high_watermark), (plain - 1, plain + 1));
            assert_eq!(values(records(&open)).len(), 2);
            assert_eq!(client.read_committed(topic, 0), before);
            assert!(records(&client.fetch_committed(topic, 0, plain - 1)).is_empty());
            producer.end(commits);
            assert_eq!(producer.epoch, epoch + i16::from(producer.bumps));
        }
        assert_eq!(client.read_committed(topic, 0), ["a", "plain", "plain", "c", "plain"]);
        assert_eq!(client.read_committed(topic, 1), ["a", "c"]);
        assert_eq!(client.offset(topic, 1, LATEST), 6);
    });
}

#[test]
fn a_marker_wakes_a_waiting_fetch() {
    in_both_protocols(|broker, client, topic, mut producer| {
        producer.write(topic, 0, "a");
        let mut reader = broker.client();
        reader.send(
            &fetch_request(topic, &[(0, 0)]).with_isolation_level(1).with_max_wait_ms(FOR_EVER_MS),
            FETCH,
        );
        client.produce(topic, 0, &Batch::of(["plain"]));
        reader.expect_silence();
        producer.end(true);
        assert_eq!(split_batches(records(&partitions(reader.receive::<FetchRequest>(FETCH))[0])).len(), 3);
    });
}

#[test]
fn a_successor_aborts_the_open_transaction_and_the_zombie_changes_nothing() {
    in_both_protocols(|broker, client, topic, mut zombie| {
        zombie.write(topic, 0, "lost");
        let mut successor = Transactor::new(broker, &zombie.name, zombie.bumps);
        assert_eq!(
            successor.coordinator().call(&successor.init_request(), 4).error_code,
            CONCURRENT_TRANSACTIONS
        );
        assert_eq!(successor.init(), 0);
        assert!(successor.id == zombie.id && successor.epoch > zombie.epoch);
        successor.write(topic, 0, "kept");

        for index in 0..2 {
            let late = zombie.produce_request(topic, index, Batch::of(["late"]));
            assert_eq!(zombie.produce(&late), INVALID_PRODUCER_EPOCH);
        }
        assert_eq!(zombie.send_offsets(&zombie.offset_request("g", topic, 1), 3), INVALID_PRODUCER_EPOCH);
        for (version, fenced) in [(1, INVALID_PRODUCER_EPOCH), (2, PRODUCER_FENCED)] {
            assert_eq!(zombie.add_at(version, topic, &[1]), [fenced]);
            assert_eq!((zombie.add_offsets(version, "g"), zombie.end_at(version, true)), (fenced, fenced));
            assert_eq!(zombie.coordinator().call(&zombie.init_request(), version + 2).error_code, fenced);
        }
        assert_eq!(zombie.try_end(false), PRODUCER_FENCED);
        successor.end(true);
        assert_eq!(client.read_committed(topic, 0), ["kept"]);
        assert_eq!(client.offset(topic, 1, LATEST), 0);
    });
}

#[test]
fn an_end_may_be_repeated_but_not_reversed() {
    in_both_protocols(|_, client, topic, mut producer| {
        assert_eq!(producer.try_end(true), INVALID_TXN_STATE);
        for commits in [true, false] {
            producer.write(topic, 0, "a");
            let mut repeater = producer.clone();
            producer.end(commits);
            let refusal = if producer.bumps && !commits { PRODUCER_FENCED } else { INVALID_TXN_STATE };
            assert_eq!((repeater.try_end(!commits), repeater.try_end(commits)), (refusal, 0));
            assert_eq!(repeater.epoch, producer.epoch);
        }
        assert_eq!(client.offset(topic, 0, LATEST), 4);
        producer.id += 1;
        assert_eq!(producer.try_end(true), INVALID_PRODUCER_ID_MAPPING);
    });
}

#[test]
fn neither_a_late_end_nor_a_late_write_touches_the_next_transaction() {
    let (broker, mut client, topic) = start(&[]);
    let mut producer = Transactor::start(&broker, "p", true);
    let (late_write, mut late) = (producer.produce_request(&topic, 1, Batch::of(["late"])), producer.clone());
    producer.end(false);
    producer.write(&topic, 0, "next");
    assert_eq!((late.try_end(false), late.produce(&late_write)), (PRODUCER_FENCED, INVALID_PRODUCER_EPOCH));
    producer.end(true);
    assert_eq!(
        (client.read_committed(&topic, 0), client.offset(&topic, 1, LATEST)),
        (vec!["next".into()], 0)
    );
}

#[test]
fn an_older_producer_writes_only_to_partitions_that_it_has_added() {
    let (broker, mut client, topic) = start(&[]);
    let mut producer = Transactor::start(&broker, "p", false);
    assert_eq!(producer.add_at(3, &topic, &[1, 7]), [OPERATION_NOT_ATTEMPTED, UNKNOWN_TOPIC_OR_PARTITION]);
    producer.write(&topic, 0, "a");
    let stray = producer.produce_request(&topic, 1, Batch::of(["stray"]));
    assert_eq!(producer.produce(&stray), INVALID_TXN_STATE);
    assert_eq!(client.call(&stray, 11).responses[0].partition_responses[0].error_code, TRANSACTION_ABORTABLE);
    assert_eq!(producer.send_offsets(&producer.offset_request("g", &topic, 1), 3), INVALID_TXN_STATE);
    let outside = Batch::of(["outside"]).by(producer.id, producer.epoch, 1).encode();
    assert_eq!(client.try_produce(&topic, 0, &outside).error_code, INVALID_TXN_STATE);
    producer.end(false);
    let late = producer.produce_request(&topic, 0, Batch::of(["late"]));
    assert_eq!(producer.produce(&late), INVALID_TXN_STATE);
    assert_eq!([0, 1].map(|index| client.offset(&topic, index, LATEST)), [2, 0]);
    assert_eq!(client.stable_offset(&topic, 0), 2);
}

#[test]
fn batches_behind_one_that_waits_for_the_coordinator_keep_their_order() {
    in_both_protocols(|_, client, topic, mut producer| {
        assert!(producer.bumps || producer.add_at(3, topic, &[0]) == [0]);
        let (sent, version) = (["a", "b", "c", "d", "e"], producer.produce_version());
        let frames =
            sent.map(|value| client.frame(&producer.produce_request(topic, 0, Batch::of([value])), version));
        client.offer(&frames.concat());
        for offset in 0..5 {
            let result = &client.receive::<ProduceRequest>(version).responses[0].partition_responses[0];
            assert_eq!((result.error_code, result.base_offset), (0, offset));
        }
        producer.end(true);
        assert_eq!(client.read_committed(topic, 0), sent);
    });
}

#[test]
fn a_transaction_times_out_and_an_id_at_rest_expires() {
    let (broker, mut client, topic) = start(&["transaction.max.timeout.ms=5000"]);
    let mut producer = Transactor::new(&broker, "p", true);
    assert_eq!(producer.init(), INVALID_TRANSACTION_TIMEOUT);
    producer.timeout_ms = 1;
    assert_eq!(producer.init(), 0);
    let racing = producer.produce_request(&topic, 0, Batch::of(["a"]));
    assert!([0, INVALID_PRODUCER_EPOCH].contains(&producer.produce(&racing)));
    producer.await_state("CompleteAbort");
    assert_eq!(client.read_committed(&topic, 0), NOTHING);
    assert_eq!(client.stable_offset(&topic, 0), client.offset(&topic, 0, LATEST));
    assert_eq!(producer.try_end(true), PRODUCER_FENCED);
    // It has only missed the bump, and may go on.
    producer.timeout_ms = 5000;
    assert_eq!(producer.init(), 0);

    let setup = broker.stop().unset("transaction.max.timeout.ms");
    let broker = setup.start();
    let mut busy = Transactor::start(&broker, "busy", true);
    busy.write(&topic, 1, "b");
    let setup = broker.kill().set("transactional.id.expiration.ms=1");
    let broker = setup.set("transaction.remove.expired.transaction.cleanup.interval.ms=10").start();
    (producer.entry, busy.entry) = (broker.address(), broker.address());
    wait_until("the id has expired", || producer.describe().error_code == TRANSACTIONAL_ID_NOT_FOUND);
    assert_eq!((producer.try_end(false), busy.try_end(true)), (INVALID_PRODUCER_ID_MAPPING, 0));
}

#[test]
fn offsets_count_only_once_their_transaction_commits() {
    for bumps in [false, true] {
        let (mut broker, _, topic) = start(&[]);
        let (mut producer, mut settled) = (Transactor::start(&broker, "p", bumps), -1);
        for (offset, commits) in [(5, true), (6, false), (7, true)] {
            producer.commit_offset("g", &topic, offset);
            for _ in 0..2 {
                assert_eq!(stable_commit(producer.entry, "g", &topic, true), (UNSTABLE_OFFSET_COMMIT, -1));
                assert_eq!(stable_commit(producer.entry, "g", &topic, false), (0, settled));
                broker = broker.kill().start();
                producer.entry = broker.address();
            }
            producer.end(commits);
            settled = if commits { offset } else { settled };
            assert_eq!(stable_commit(producer.entry, "g", &topic, true), (0, settled));
        }
    }
}

#[test]
fn offsets_need_a_group_id_and_a_transactional_id() {
    in_both_protocols(|_, _, topic, producer| {
        let version = if producer.bumps { 5 } else { 3 };
        assert_eq!(producer.send_offsets(&producer.offset_request("", topic, 1), version), 24);
        let nameless = producer.offset_request("g", topic, 1).with_transactional_id(Default::default());
        assert_eq!(producer.send_offsets(&nameless, version), INVALID_REQUEST);
    });
}

#[test]
fn a_member_that_is_no_longer_one_cannot_commit_offsets() {
    let (broker, mut client, topic) = start(&[]);
    let producer = Transactor::start(&broker, "p", true);
    coordinator(broker.address(), 0, "g");
    let mut epoch = 0;
    persist(|| {
        let reply = client.call(&consumer_join("g", "m", &topic), 1);
        epoch = reply.member_epoch;
        reply.error_code
    });
    let commit = |member: &str, epoch| {
        let request = producer.offset_request("g", &topic, 1).with_member_id(text(member));
        producer.send_offsets(&request.with_generation_id_or_member_epoch(epoch), 5)
    };
    assert_eq!([commit("other", epoch), commit("m", epoch + 1), commit("m", epoch)], [25, 22, 0]);
}

#[test]
fn operators_see_transactions_and_can_abort_one_in_a_partition() {
    let (broker, mut client, topic) = start(&[]);
    let (mut open, mut done) =
        (Transactor::start(&broker, "open", false), Transactor::start(&broker, "done", true));
    done.write(&topic, 0, "a");
    done.end(true);
    open.write(&topic, 0, "b");
    let described = open.describe();
    assert_eq!(
        (described.transaction_state.as_str(), &described.topics[0].partitions[..]),
        ("Ongoing", &[0][..])
    );

    let mut list = |request: ListTransactionsRequest| {
        let mut names: Vec<_> = client
            .call(&request, 2)
            .transaction_states
            .iter()
            .map(|one| one.transactional_id.to_string())
            .collect();
        names.sort();
        names
    };
    let all = ListTransactionsRequest::default;
    assert_eq!(list(all()), ["done", "open"]);
    assert_eq!(list(all().with_state_filters(vec![text("Ongoing"), text("odd")])), ["open"]);
    assert_eq!(list(all().with_producer_id_filters(vec![done.id.into()])), ["done"]);
    assert_eq!(list(all().with_transactional_id_pattern(Some(text("d.*")))), ["done"]);
    assert_eq!(list(all().with_duration_filter(HOUR_MS)), NOTHING);

    let asked = describe_producers_request::TopicRequest::default()
        .with_name(topic.wire_name())
        .with_partition_indexes(vec![0, 9]);
    let found = client
        .call(&DescribeProducersRequest::default().with_topics(vec![asked]), 0)
        .topics
        .remove(0)
        .partitions;
    let starts: Vec<_> = found[0]
        .active_producers
        .iter()
        .map(|one| (one.producer_id.0, one.current_txn_start_offset))
        .collect();
    assert!(
        starts.len() == 2 && starts.contains(&(open.id, 2)) && starts.contains(&(done.id, -1)),
        "{starts:?}"
    );
    assert_eq!(found[1].error_code, UNKNOWN_TOPIC_OR_PARTITION);

    let place =
        WritableTxnMarkerTopic::default().with_name(topic.wire_name()).with_partition_indexes(vec![0]);
    let marker =
        WritableTxnMarker::default().with_producer_id(open.id.into()).with_producer_epoch(open.epoch);
    let reply = client
        .call(&WriteTxnMarkersRequest::default().with_markers(vec![marker.with_topics(vec![place])]), 1);
    assert_eq!(reply.markers[0].topics[0].partitions[0].error_code, 0);
    assert_eq!((client.read_committed(&topic, 0), client.stable_offset(&topic, 0)), (vec!["a".into()], 4));
}

#[test]
fn every_version_serves_a_transaction_which_ends_though_its_topic_is_deleted() {
    let (broker, mut client, topic) = start(&[]);
    let mut producer = Transactor::start(&broker, "p", false);
    for version in 0..=5 {
        assert_eq!(
            (producer.add_at(version.min(3), &topic, &[0]), producer.add_offsets(version.min(4), "g")),
            (vec![0], 0)
        );
        assert_eq!(producer.send_offsets(&producer.offset_request("g", &topic, version.into()), version), 0);
        assert_eq!(producer.end_at(version, true), 0);
        producer.await_state("CompleteCommit");
        assert_eq!(stable_commit(producer.entry, "g", &topic, true), (0, version.into()));
    }
    producer.write(&topic, 0, "a");
    assert_eq!(client.delete(&topic), 0);
    producer.end(true);
}

#[test]
fn ids_beyond_their_memory_are_refused_and_the_others_go_on() {
    let (broker, mut client, topic) = start(&["spool.transaction.memory.bytes=65536", "spool.cores=1"]);
    let mut producer = Transactor::start(&broker, "p", true);
    let refused = (0..100).find(|n| {
        let request = Transactor::new(&broker, &format!("{n:5000}"), true).init_request();
        client.call(&request, 4).error_code == COORDINATOR_NOT_AVAILABLE
    });
    assert!(refused.is_some());
    broker.expect_log(&["spool.transaction.memory.bytes"]);
    producer.write(&topic, 0, "a");
    producer.end(true);
}
