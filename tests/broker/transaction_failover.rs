//! Transactions stay right when leaders and coordinators change, and when replicas return.

use kafka_protocol::messages::*;

use crate::support::*;
use crate::transaction_logs::{abort_thousands, files_of_aborts};
use crate::transactions::FEW_PARTITIONS;

fn coordinator_of(cluster: &Cluster, producer: &Transactor) -> i32 {
    let address = producer.coordinator().stream.peer_addr().unwrap();
    cluster.brokers().into_iter().find(|id| cluster.node(*id).address() == address).unwrap()
}

#[test]
fn a_transaction_goes_on_whichever_broker_is_killed_in_the_middle() {
    let mut cluster = Cluster::start(&FEW_PARTITIONS);
    let topic = cluster.create("t", &[&[1, 2, 3]], &["min.insync.replicas=2"]);
    let (mut expected, all) = (Vec::new(), [1, 2, 3]);
    for victim in all {
        let leader = cluster.await_isr(&topic, 0, &all);
        let mut producers = [("commits", victim != 2), ("aborts", victim == 2)]
            .map(|(name, bumps)| Transactor::start(cluster.node(leader), name, bumps));
        for producer in &mut producers {
            producer.write(&topic, 0, &producer.name.clone());
            producer.commit_offset(&producer.name, &topic, victim.into());
        }
        cluster.kill(victim);
        let rest: Vec<_> = all.into_iter().filter(|id| *id != victim).collect();
        let leader = cluster.await_isr(&topic, 0, &rest);
        assert_eq!(cluster.client(leader).read_committed(&topic, 0), expected);
        for producer in &mut producers {
            producer.entry = cluster.node(leader).address();
            producer.write(&topic, 0, &producer.name.clone());
            producer.end(producer.name == "commits");
        }
        expected.extend(["commits"; 2]);
        assert_eq!(cluster.client(leader).read_committed(&topic, 0), expected);
        let offsets = producers.map(|producer| stable_commit(producer.entry, &producer.name, &topic, true));
        assert_eq!(offsets, [(0, victim.into()), (0, -1)]);
        cluster.start_nodes(&[victim]);
        for name in ["__transaction_state", "__consumer_offsets"] {
            let id =
                cluster.any_client().call(&metadata_request(&[name], false), METADATA).topics[0].topic_id;
            (0..2).for_each(|index| _ = cluster.await_isr(&Topic { name: name.into(), id }, index, &all));
        }
    }
}

/// A controller 1 and the brokers 2 to 4, none of which a timeout takes out of an ISR.
fn patient_cluster(settings: &[&str]) -> Cluster {
    let patience = [
        "broker.session.timeout.ms=600000",
        "replica.lag.time.max.ms=600000",
        "transaction.state.log.min.isr=1",
    ];
    Cluster::apart(&[2, 3, 4], &[&FEW_PARTITIONS[..], &patience, settings].concat())
}

#[test]
fn a_new_coordinator_finishes_what_the_old_one_has_decided() {
    let mut cluster = patient_cluster(&[]);
    cluster.start_nodes(&[1, 2, 3]);
    let mut producer = Transactor::start(cluster.node(2), "p", true);
    cluster.start_nodes(&[4]);
    let topic = cluster.create("t", &[&[4]], &[]);
    producer.entry = cluster.node(4).address();
    producer.write(&topic, 0, "a");
    let old = coordinator_of(&cluster, &producer);
    producer.entry = cluster.node(5 - old).address();
    cluster.kill(4);
    assert_eq!(producer.try_end(true), 0);
    assert_eq!(producer.describe().transaction_state.as_str(), "PrepareCommit");
    cluster.kill(old);
    cluster.start_nodes(&[4]);
    cluster.await_partition(&topic, 0, "it has its leader again", |placement| placement.leader == 4);
    wait_until("the marker is there", || cluster.client(4).read_committed(&topic, 0) == ["a"]);
}

/// The coordinator is on broker 2. The topic is on 3 and 4, and allows unclean elections.
fn apart_from_the_coordinator(bumps: bool) -> (Cluster, Transactor, Topic) {
    let mut cluster = patient_cluster(&["transaction.state.log.replication.factor=1"]);
    cluster.start_nodes(&[1, 2]);
    let mut producer = Transactor::start(cluster.node(2), "p", bumps);
    cluster.start_nodes(&[3, 4]);
    let topic = cluster.create("t", &[&[3, 4]], &["unclean.leader.election.enable=true"]);
    producer.entry = cluster.node(3).address();
    (cluster, producer, topic)
}

#[test]
fn a_marker_that_was_never_committed_is_taken_back() {
    let (mut cluster, mut producer, topic) = apart_from_the_coordinator(false);
    producer.write(&topic, 0, "a");

    // The cluster does not notice that the follower is gone.
    cluster.freeze(1);
    cluster.kill(4);
    let (mut client, folder) = (cluster.client(3), cluster.setup(3).folder(&topic, 0));
    let place = write_txn_markers_request::WritableTxnMarkerTopic::default()
        .with_name(topic.wire_name())
        .with_partition_indexes(vec![0]);
    let abort = write_txn_markers_request::WritableTxnMarker::default()
        .with_producer_id(producer.id.into())
        .with_producer_epoch(producer.epoch)
        .with_topics(vec![place]);
    client.send(&WriteTxnMarkersRequest::default().with_markers(vec![abort]), 1);
    wait_until("the leader has the marker", || split_batches(&log_bytes(&folder)).len() == 2);
    assert_eq!(cluster.client(3).stable_offset(&topic, 0), 0);
    cluster.kill(3);
    cluster.thaw(1);
    cluster.start_nodes(&[4]);
    cluster.await_isr(&topic, 0, &[4]);
    cluster.start_nodes(&[3]);
    cluster.await_isr(&topic, 0, &[3, 4]);
    cluster.kill(4);
    cluster.await_isr(&topic, 0, &[3]);
    assert_eq!(cluster.client(3).stable_offset(&topic, 0), 0);
    producer.end(true);
    assert_eq!(cluster.client(3).read_committed(&topic, 0), ["a"]);
}

#[test]
fn aborts_that_an_unclean_election_has_lost_hide_no_later_records() {
    let (mut cluster, mut producer, topic) = apart_from_the_coordinator(true);
    producer.write(&topic, 0, "before");
    producer.end(true);
    cluster.kill(4);
    cluster.await_isr(&topic, 0, &[3]);
    producer.write(&topic, 0, "lost");
    producer.end(false);
    abort_thousands(producer.entry, &topic, 42);
    let (folder, end) = (cluster.setup(3).folder(&topic, 0), cluster.client(3).offset(&topic, 0, LATEST));
    wait_until("the watermark is stored", || {
        let stored = std::fs::read(folder.join("spool.watermark")).unwrap_or_default();
        stored.windows(8).any(|bytes| bytes == end.to_be_bytes())
    });
    wait_until("the index has a file", || files_of_aborts(&folder) > 0);

    cluster.kill(3);
    cluster.start_nodes(&[4]);
    cluster.await_isr(&topic, 0, &[4]);
    producer.entry = cluster.node(4).address();
    for _ in 0..3 {
        producer.write(&topic, 0, "after");
        producer.end(true);
    }
    cluster.start_nodes(&[3]);
    cluster.await_isr(&topic, 0, &[3, 4]);
    cluster.kill(4);
    cluster.await_isr(&topic, 0, &[3]);
    assert_eq!(cluster.client(3).read_committed(&topic, 0), ["before", "after", "after", "after"]);
    cluster.kill(3);
    cluster.start_nodes(&[3]);
    assert_eq!(files_of_aborts(&folder), 0);
}

/// Another broker may have led in an epoch that this one never saw, and its markers would fence the old one.
#[test]
fn a_coordinator_that_stays_goes_on_in_the_new_epoch_of_its_partition() {
    let mut cluster = patient_cluster(&["transaction.state.log.num.partitions=1"]);
    cluster.start_nodes(&[1, 2, 3]);
    let mut producer = Transactor::start(cluster.node(2), "p", true);
    let (coordinator, name) = (coordinator_of(&cluster, &producer), "__transaction_state");
    let id = cluster.client(coordinator).call(&metadata_request(&[name], false), METADATA).topics[0].topic_id;
    let state = Topic { name: name.into(), id };
    cluster.start_nodes(&[4]);
    let topic = cluster.create("t", &[&[4]], &[]);
    producer.entry = cluster.node(4).address();
    producer.write(&topic, 0, "a");
    cluster.kill(4);
    producer.entry = cluster.node(coordinator).address();
    assert_eq!(producer.try_end(true), 0);

    assert_eq!(cluster.any_client().reassign(&state, 0, Some(&[coordinator])), 0);
    let moved = cluster.await_partition(&state, 0, "it has one replica", |now| now.replicas == [coordinator]);
    cluster.start_nodes(&[4]);
    producer.await_state("CompleteCommit");
    let asked = describe_producers_request::TopicRequest::default()
        .with_name(topic.wire_name())
        .with_partition_indexes(vec![0]);
    let reply = cluster.client(4).call(&DescribeProducersRequest::default().with_topics(vec![asked]), 0);
    let marked_by = reply.topics[0].partitions[0].active_producers[0].coordinator_epoch;
    assert_eq!((marked_by, moved.leader_epoch), (1, 1));
    // The partition takes no word that is older than that marker.
    producer.entry = cluster.node(4).address();
    producer.write(&topic, 0, "b");
    producer.end(true);
    assert_eq!(cluster.client(4).read_committed(&topic, 0), ["a", "b"]);
}

#[test]
fn a_replica_that_was_away_still_gets_the_markers_and_tombstones_for_its_records() {
    let mut cluster =
        patient_cluster(&["transaction.state.log.replication.factor=1", "log.cleaner.backoff.ms=10"]);
    cluster.start_nodes(&[1, 2]);
    let mut producer = Transactor::start(cluster.node(2), "p", true);
    cluster.start_nodes(&[3, 4]);
    let settings = ["cleanup.policy=compact", "delete.retention.ms=0", crate::compaction::EAGER];
    let (topic, mut client) = (cluster.create("t", &[&[3, 4]], &settings), cluster.client(3));
    let record = |name: &str| keyed(&[(name, Some(name.as_bytes()))]);
    producer.entry = cluster.node(3).address();
    client.produce(&topic, 0, &record("deleted"));
    producer.send(&topic, 0, record("aborted"));
    cluster.kill(4);
    cluster.await_isr(&topic, 0, &[3]);
    producer.end(false);
    client.produce(&topic, 0, &keyed(&[("deleted", None)]));
    producer.send(&topic, 0, record("committed"));
    producer.end(true);
    // A marker is due to go in the second pass that sees it.
    let fillers = |client: &mut Client| {
        client.consume(&topic).iter().filter(|one| one.key.as_deref() == Some(b"filler")).count()
    };
    client.produce(&topic, 0, &record("filler"));
    for _ in 0..4 {
        client.produce(&topic, 0, &record("filler"));
        wait_until("a pass has been through", || fillers(&mut client) == 1);
    }

    cluster.start_nodes(&[4]);
    cluster.await_isr(&topic, 0, &[3, 4]);
    cluster.stop(3);
    cluster.await_isr(&topic, 0, &[4]);
    let mut client = cluster.client(4);
    assert!(!client.read_committed(&topic, 0).contains(&"aborted".into()));
    wait_until("the deleted record is gone", || {
        client.consume(&topic).iter().all(|one| one.value.as_deref() != Some(b"deleted"))
    });
    cluster.start_nodes(&[3]);
    wait_until("the marker and the tombstone are gone", || client.consume(&topic).len() == 3);
    assert_eq!(client.read_committed(&topic, 0), ["committed", "filler"]);
}

#[test]
fn a_coordinator_whose_watermark_lies_in_a_compacted_gap_waits_for_its_whole_log() {
    let mut cluster = patient_cluster(&[
        "offsets.topic.num.partitions=1",
        "offsets.topic.segment.bytes=1024",
        "log.cleaner.backoff.ms=10",
    ]);
    cluster.start_nodes(&[1, 2, 3, 4]);
    let (topic, entry) = (cluster.create("t", &[&[2]], &[]), cluster.node(2).address());
    let commit = |offset| {
        let request = commit_request("g", &topic, &[(0, offset, "")]);
        assert_eq!(
            persist(|| coordinator(entry, 0, "g").call(&request, 9).topics[0].partitions[0].error_code),
            0
        );
    };
    commit(0);
    let file = |id| cluster.setup(id).data().join("__consumer_offsets-0/spool.watermark");
    let (files, mut old) = ([2, 3, 4].map(file), Vec::new());
    wait_until("a watermark is stored", || {
        old = std::fs::read(&files[0]).unwrap_or_default();
        !old.is_empty()
    });
    (1..=50).for_each(commit);
    let is_compacted = |id| cluster.node(id).metric("spool_cleaner_removed_records_total") > 20;
    wait_until("every replica is compacted", || (2..=4).all(is_compacted));

    (1..=4).for_each(|id| cluster.kill(id));
    files.iter().for_each(|file| std::fs::write(file, &old).unwrap());
    cluster.start_nodes(&[1, 2, 3, 4]);
    assert_eq!(stable_commit(entry, "g", &topic, true), (0, 50));
}
