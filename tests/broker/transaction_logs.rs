//! What is open and what is aborted stays right through restarts, retention, compaction and changes of leader.

use std::net::SocketAddr;
use std::path::Path;

use kafka_protocol::messages::*;

use crate::support::*;
use crate::transactions::{FEW_PARTITIONS, start};

fn long(value: &str) -> String {
    format!("{value:300}")
}

#[test]
fn interleaved_transactions_read_alike_from_any_offset_after_any_restart() {
    let (mut broker, _, topic) = start(&["log.segment.bytes=1024"]);
    let mut producers =
        [("a", true), ("b", false), ("c", true)].map(|(name, bumps)| Transactor::start(&broker, name, bumps));
    let (mut random, mut open, mut committed) = (Random(6), [vec![], vec![], vec![]], Vec::new());
    for round in 0..6 {
        let mut client = broker.client();
        for _ in 0..25 {
            let (at, offset, commits) =
                (random.below(3), client.offset(&topic, 0, LATEST), random.below(2) == 0);
            if open[at].is_empty() || random.below(3) > 0 {
                producers[at].write(&topic, 0, &long(&offset.to_string()));
                open[at].push(offset);
            } else {
                producers[at].end(commits);
                committed.extend(open[at].drain(..).filter(|_| commits));
            }
        }
        broker = if round % 3 == 1 { broker.stop() } else { broker.kill() }.start();
        producers.iter_mut().for_each(|producer| producer.entry = broker.address());
        let mut client = broker.client();
        let stable = open.iter().flatten().copied().fold(client.offset(&topic, 0, LATEST), i64::min);
        assert_eq!(client.stable_offset(&topic, 0), stable);
        committed.sort_unstable();
        for from in 0..stable {
            let expected = committed.iter().filter(|offset| (from..stable).contains(offset));
            let expected: Vec<_> = expected.map(|offset| long(&offset.to_string())).collect();
            assert_eq!(client.read_committed_from(&topic, 0, from), expected, "from {from}");
        }
    }
}

/// 50 producers run `rounds` transactions each, side by side, of one record. One commits in every other round.
/// Returns the offsets and the values of those.
fn abort_thousands(entry: SocketAddr, topic: &Topic, rounds: usize) -> Vec<(i64, String)> {
    let run = |at: usize| {
        let (mut producer, mut committed) = (Transactor::at(entry, &at.to_string(), true), Vec::new());
        assert_eq!(producer.init(), 0);
        let (mut leader, mut coordinator) = (Client::connect(entry), producer.coordinator());
        for round in 0..rounds {
            let (value, commits, mut offset) = (format!("{at} {round}"), at == 0 && round % 2 == 0, -1);
            let write = producer.produce_request(topic, 0, Batch::of([&value]));
            let code = persist(|| {
                let result = &leader.call(&write, PRODUCE).responses[0].partition_responses[0];
                offset = result.base_offset;
                result.error_code
            });
            assert_eq!(
                (code, persist(|| coordinator.call(&producer.end_request(commits), 5).error_code)),
                (0, 0)
            );
            producer.go_on_as(producer.id.into(), producer.epoch + 1);
            committed.extend(commits.then_some((offset, value)));
        }
        wait_until("its markers are written", || {
            producer.describe().transaction_state.starts_with("Complete")
        });
        committed
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..50).map(|at| scope.spawn(move || run(at))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

fn files_of_aborts(folder: &Path) -> usize {
    snapshot(folder).keys().filter(|path| file_name(path).starts_with("spool.aborted.")).count()
}

#[test]
fn thousands_of_aborts_go_to_files_and_leave_with_their_records() {
    let (mut broker, mut client, topic) = start(&[
        "spool.spin.us=0",
        "log.segment.bytes=100000",
        "log.retention.check.interval.ms=20",
        "log.segment.delete.delay.ms=0",
    ]);
    let mut longest = Transactor::start(&broker, "long", true);
    longest.write(&topic, 0, "aborted last");
    let committed = abort_thousands(broker.address(), &topic, 52);
    longest.end(false);
    let folder = broker.setup.folder(&topic, 0);
    let pages = || files_of_aborts(&folder);
    let from = |start| -> Vec<_> {
        committed.iter().filter(|(offset, _)| *offset >= start).map(|(_, value)| value.clone()).collect()
    };
    for end in [Broker::kill, Broker::stop, Broker::kill] {
        assert_eq!(client.read_committed(&topic, 0), from(0));
        assert_eq!(client.read_committed_from(&topic, 0, 1000), from(1000));
        broker = end(broker).start();
        client = broker.client();
    }
    wait_until("the index has a file", || pages() > 0);
    assert_eq!(crate::delete_records::delete_at(&mut client, 2, &topic, 0, 5000).0, 0);
    wait_until("its files are gone", || pages() == 0);
    assert_eq!(client.read_committed(&topic, 0), from(5000));
}

#[test]
fn committed_reads_are_zero_copy() {
    let (broker, _, topic) = start(&["spool.fetch.path=sendfile"]);
    let mut producer = Transactor::start(&broker, "p", true);
    for commits in [false, true] {
        producer.write(&topic, 0, &"x".repeat(300_000));
        producer.end(commits);
    }
    let broker = broker.stop().start();
    assert_eq!(broker.client().read_committed(&topic, 0).len(), 1);
    wait_until("the bytes are counted", || {
        broker.path_metric("spool_fetch_bytes_total", "sendfile") > 600_000
    });
}

#[test]
fn a_transaction_whose_start_retention_has_taken_is_still_open_and_then_aborted() {
    let (broker, mut client, topic) =
        start(&["log.segment.bytes=1024", "log.retention.bytes=2048", "log.retention.check.interval.ms=20"]);
    let mut producer = Transactor::start(&broker, "p", false);
    (0..20).for_each(|_| producer.write(&topic, 0, &long("a")));
    wait_until("its first batches are gone", || client.offset(&topic, 0, EARLIEST) > 0);
    let broker = broker.kill().unset("log.retention.bytes").start();
    (client, producer.entry) = (broker.client(), broker.address());
    assert_eq!(client.stable_offset(&topic, 0), client.offset(&topic, 0, EARLIEST));
    producer.end(false);
    client.produce(&topic, 0, &Batch::of(["plain"]));
    assert_eq!(client.read_committed(&topic, 0), ["plain"]);
}

#[test]
fn compaction_drops_aborted_records_and_stops_at_an_open_transaction() {
    let broker = crate::compaction::setup(&FEW_PARTITIONS).start();
    let mut client = broker.client();
    let topic = client.create("t", 1, &[crate::compaction::EAGER, "delete.retention.ms=0"]);
    let record = |key, value: &str| keyed(&[(key, Some(value.as_bytes()))]);
    let (mut producer, mut open) =
        (Transactor::start(&broker, "p", true), Transactor::start(&broker, "open", false));
    for (value, commits) in [("old", true), ("kept", true), ("aborted", false)] {
        producer.send(&topic, 0, record("k", value));
        producer.end(commits);
    }
    // So large that it begins a segment: the one in which an open transaction starts is not compacted.
    open.send(&topic, 0, record("k", &format!("{:1880}", "undecided")));
    ["1", "2"].into_iter().for_each(|value| _ = client.produce(&topic, 0, &record("later", value)));
    let data = |client: &mut Client| -> Vec<_> {
        let all = client.consume(&topic).into_iter().filter(|record| record.key.as_ref().unwrap()[0] != 0);
        all.map(|record| String::from_utf8(record.value.unwrap()).unwrap().trim_end().to_owned()).collect()
    };
    wait_until("the stable part is compacted", || data(&mut client).len() <= 4);
    assert_eq!(data(&mut client), ["kept", "undecided", "1", "2"]);
    open.end(false);
    wait_until("the rest is compacted", || data(&mut client).len() <= 2);
    assert_eq!(client.read_committed(&topic, 0), ["kept", "2"]);
    let broker = broker.kill().start();
    assert_eq!(broker.client().read_committed(&topic, 0), ["kept", "2"]);
}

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
    let mut cluster = Cluster::new(&[&FEW_PARTITIONS[..], &patience, settings].concat());
    cluster.add(1, "controller", &[&cluster.voters(&[1])]);
    (2..=4).for_each(|id| cluster.add(id, "broker", &[&cluster.voters(&[1])]));
    cluster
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

#[test]
fn a_marker_that_was_never_committed_is_taken_back() {
    let mut cluster = patient_cluster(&["transaction.state.log.replication.factor=1"]);
    cluster.start_nodes(&[1, 2]);
    let mut producer = Transactor::start(cluster.node(2), "p", false);
    cluster.start_nodes(&[3, 4]);
    let topic = cluster.create("t", &[&[3, 4]], &["unclean.leader.election.enable=true"]);
    producer.entry = cluster.node(3).address();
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
    let mut cluster = patient_cluster(&["transaction.state.log.replication.factor=1"]);
    cluster.start_nodes(&[1, 2]);
    let mut producer = Transactor::start(cluster.node(2), "p", true);
    cluster.start_nodes(&[3, 4]);
    let topic = cluster.create("t", &[&[3, 4]], &["unclean.leader.election.enable=true"]);
    producer.entry = cluster.node(3).address();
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
