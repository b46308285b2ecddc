//! A replica with an old log brings nothing back, and takes nothing away from the others.

use std::fs;

use kafka_protocol::messages::OffsetForLeaderEpochRequest;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};

use crate::compaction::{EAGER, churn};
use crate::replication::{SHORT_POLLS, await_same_bytes, delete_before, patient, write};
use crate::support::*;

const ALL: [i32; 3] = [2, 3, 4];
const CLEANER: [&str; 3] =
    ["log.cleaner.backoff.ms=10", "transaction.state.log.num.partitions=1", SHORT_POLLS];
const COMPACTED: [&str; 4] = ["cleanup.policy=compact", "segment.bytes=1024", "delete.retention.ms=1", EAGER];

/// Moves the partition to `replicas`, and its lead to the first of them.
#[track_caller]
pub fn make_leader(cluster: &Cluster, topic: &Topic, replicas: &[i32]) {
    assert_eq!(cluster.any_client().reassign(topic, 0, Some(replicas)), 0);
    cluster.await_partition(topic, 0, "all replicas are in sync", |it| {
        it.replicas == replicas && it.isr.len() == replicas.len()
    });
    wait_until("the first replica leads", || {
        cluster.any_client().elect(topic, 0, false) == code::ELECTION_NOT_NEEDED
    });
    await_leading(cluster, topic, replicas[0]);
}

/// Until it has committed all that it took over with.
#[track_caller]
pub fn await_leading(cluster: &Cluster, topic: &Topic, id: i32) {
    wait_until("the leader serves", || cluster.client(id).list_offset(topic, 0, LATEST).error_code == 0);
}

fn has_key(records: &[Decoded], key: &str) -> bool {
    records.iter().any(|record| record.key.as_deref() == Some(key.as_bytes()))
}

/// Broker 4 has a key and an open transaction. Between its going and its coming they are deleted and aborted, and
/// compacted away.
fn check_nothing_comes_back(
    go_away: impl FnOnce(&mut Cluster, &Topic),
    come_back: impl FnOnce(&mut Cluster, &Topic),
) {
    let mut cluster = patient(&ALL, &CLEANER);
    let topic = cluster.create("t", &[&ALL], &COMPACTED);
    let mut client = cluster.client(2);
    client.produce(&topic, 0, &keyed(&[("deleted", Some(b"old")), ("kept", Some(b"value"))]));
    let mut transactor = Transactor::start(cluster.node(2), "tx", false);
    transactor.send(&topic, 0, keyed(&[("aborted", Some(b"never"))]));
    go_away(&mut cluster, &topic);

    client.produce(&topic, 0, &keyed(&[("deleted", None)]));
    transactor.end(false);
    wait_until("the tombstone and the marker are gone", || {
        churn(&mut client, &topic, 2, 2);
        let bytes = crate::replication::stored(&cluster, 2, &topic, 0).unwrap_or_default();
        let has_marker = split_batches(&bytes)
            .iter()
            .any(|batch| batch.attributes() & CONTROL != 0 && batch.bytes.len() > HEADER_BYTES);
        !(bytes.is_empty() || has_marker || has_key(&decode_records(&bytes), "deleted"))
    });
    come_back(&mut cluster, &topic);

    make_leader(&cluster, &topic, &[4, 2, 3]);
    let mut client = cluster.client(4);
    let records = client.consume(&topic);
    assert_eq!(["kept", "deleted", "aborted"].map(|key| has_key(&records, key)), [true, false, false]);
    assert_eq!(client.stable_offset(&topic, 0), client.offset(&topic, 0, LATEST), "a transaction hangs");
}

fn move_away_from_4(cluster: &mut Cluster, topic: &Topic) {
    cluster.kill(4);
    cluster.await_isr(topic, 0, &[2, 3]);
    assert_eq!(cluster.client(2).reassign(topic, 0, Some(&[2, 3])), 0);
    cluster.await_partition(topic, 0, "it has moved", |it| it.replicas == [2, 3]);
}

#[test]
fn a_replica_that_was_moved_away_and_back_while_it_was_down_starts_over() {
    check_nothing_comes_back(move_away_from_4, |cluster, topic| {
        assert_eq!(cluster.client(2).reassign(topic, 0, Some(&ALL)), 0);
        cluster.start_nodes(&[4]);
    });
}

#[test]
fn an_older_copy_of_a_compacted_folder_is_replaced() {
    let backup = std::cell::OnceCell::new();
    let copy = |cluster: &mut Cluster, topic: &Topic| {
        cluster.stop(4);
        backup.get_or_init(|| Backup::of(&cluster.setup(4).folder(topic, 0)));
        cluster.start_nodes(&[4]);
        cluster.await_isr(topic, 0, &ALL);
    };
    check_nothing_comes_back(copy, |cluster, _| {
        cluster.stop(4);
        backup.get().unwrap().restore();
        cluster.start_nodes(&[4]);
    });
}

#[test]
fn an_unregistered_broker_that_returns_on_its_old_disk_brings_no_deleted_group_back() {
    use kafka_protocol::messages::{DeleteGroupsRequest, UnregisterBrokerRequest};
    let mut cluster = patient(&ALL, &[&CLEANER[..], &["offsets.topic.num.partitions=1"]].concat());
    let (topic, entry) = (cluster.create("t", &[&[2, 3]], &[]), cluster.node(2).address());
    let commit_as = |group, offset| {
        assert_eq!(
            persist(|| commit(
                &mut coordinator(entry, 0, group),
                &commit_request(group, &topic, &[(0, offset, "")])
            )[0]),
            0
        );
    };
    commit_as("deleted", 1);
    let described =
        cluster.client(2).call(&metadata_request(&["__consumer_offsets"], false), METADATA).topics.remove(0);
    let offsets = Topic { name: "__consumer_offsets".into(), id: described.topic_id };
    crate::configs::alter(&mut cluster.client(2), (2, &offsets.name), &COMPACTED[1..]);
    make_leader(&cluster, &offsets, &ALL);
    move_away_from_4(&mut cluster, &offsets);
    assert_eq!(
        cluster.client(2).call(&UnregisterBrokerRequest::default().with_broker_id(4.into()), 0).error_code,
        0
    );

    let delete = DeleteGroupsRequest::default().with_groups_names(vec![group_id("deleted")]);
    assert_eq!(persist(|| coordinator(entry, 0, "deleted").call(&delete, 2).results[0].error_code), 0);
    wait_until("the tombstone is gone", || {
        commit_as("kept", 5);
        let bytes = crate::replication::stored(&cluster, 2, &offsets, 0);
        bytes.is_some_and(|bytes| !bytes.windows(7).any(|part| part == b"deleted"))
    });
    cluster.start_nodes(&[4]);
    make_leader(&cluster, &offsets, &[4, 2, 3]);
    wait_until("the groups are loaded", || {
        cluster.client(4).call(&kafka_protocol::messages::ListGroupsRequest::default(), 4).error_code == 0
    });
    assert_eq!(listed(&mut cluster.client(4)), ["kept classic Empty"]);
    assert_eq!(committed(&mut cluster.client(4), "kept")[0].1, 5);
}

#[test]
fn a_copy_of_a_compacted_log_has_the_epoch_ends_of_its_source() {
    let mut cluster = patient(&ALL, &CLEANER);
    let topic = cluster.create("t", &[&[2, 3]], &["cleanup.policy=compact", EAGER]);
    let mut epochs = Vec::new();
    for replicas in [[2, 3], [3, 2], [2, 3]] {
        make_leader(&cluster, &topic, &replicas);
        let mut client = cluster.client(replicas[0]);
        epochs.push(client.placement(&topic, 0).unwrap().leader_epoch);
        churn(&mut client, &topic, 10, 1);
    }
    wait_until("the log is compacted", || cluster.client(2).consume(&topic).len() == 1);
    let ends = |cluster: &Cluster, id| {
        let end = |epoch: &i32| {
            let asked =
                OffsetForLeaderPartition::default().with_current_leader_epoch(-1).with_leader_epoch(*epoch);
            let asked =
                OffsetForLeaderTopic::default().with_topic(topic.wire_name()).with_partitions(vec![asked]);
            let reply =
                cluster.client(id).call(&OffsetForLeaderEpochRequest::default().with_topics(vec![asked]), 4);
            (reply.topics[0].partitions[0].leader_epoch, reply.topics[0].partitions[0].end_offset)
        };
        epochs.iter().map(end).collect::<Vec<_>>()
    };
    let expected: Vec<_> = epochs.iter().copied().zip([10, 20, 30]).collect();
    assert_eq!(ends(&cluster, 2), expected);
    make_leader(&cluster, &topic, &[2, 3, 4]);
    cluster.kill(4);
    cluster.start_nodes(&[4]);
    make_leader(&cluster, &topic, &[4, 2, 3]);
    assert_eq!(ends(&cluster, 4), expected);
}

#[test]
fn a_folder_restored_on_the_last_leader_costs_no_record() {
    for (min_isr, is_killed) in
        [("min.insync.replicas=1", false), ("min.insync.replicas=2", false), ("min.insync.replicas=1", true)]
    {
        let mut cluster = Cluster::start(&[min_isr, "auto.leader.rebalance.enable=false"]);
        let topic = cluster.create("t", &[&[1, 2, 3]], &[]);
        let mut sent = cluster.client(1).fill(&topic, 0, 3, 100);
        let backup = Backup::of(&cluster.setup(1).folder(&topic, 0));
        sent.extend(cluster.client(1).fill(&topic, 0, 7, 100));
        [3, 2, 1].into_iter().for_each(|id| if is_killed { cluster.kill(id) } else { cluster.stop(id) });
        backup.restore();
        remove_journals(&cluster.setup(1).data());
        cluster.start_nodes(&[1, 2, 3]);
        let leader = cluster.await_isr(&topic, 0, &[1, 2, 3]);
        await_leading(&cluster, &topic, leader);
        assert!(cluster.client(leader).read_values(&topic, 0) == sent, "{min_isr}, {is_killed}");
        await_same_bytes(&cluster, &topic, [1, 2]);
    }
}

/// Broker 2 leads alone with 3 of the 10 records that broker 3 has, and nothing tells it so: its lineage has
/// gone back with its folder, as under a snapshot of its disk.
fn leader_that_was_rolled_back() -> (Cluster, Topic, Vec<Vec<u8>>) {
    let mut cluster = patient(&[2, 3], &[SHORT_POLLS]);
    let topic = cluster.create("t", &[&[2, 3]], &[]);
    let mut sent = cluster.client(2).fill(&topic, 0, 3, 100);
    let paths = [cluster.setup(2).data().join("spool.lineage"), cluster.setup(2).folder(&topic, 0)];
    let backups = paths.map(|path| Backup::of(&path));
    sent.extend(cluster.client(2).fill(&topic, 0, 7, 100));
    wait_until("the follower knows them to be committed", || {
        cluster.client(3).fetch(&topic, 0, 0).high_watermark == 10
    });
    cluster.stop(3);
    cluster.kill(2);
    backups.iter().for_each(Backup::roll_back);
    remove_journals(&cluster.setup(2).data());
    cluster.start_nodes(&[2]);
    await_leading(&cluster, &topic, 2);
    (cluster, topic, sent)
}

#[test]
fn a_follower_does_not_truncate_what_it_knows_to_be_committed() {
    let (mut cluster, topic, sent) = leader_that_was_rolled_back();
    cluster.start_nodes(&[3]);
    cluster.await_partition(&topic, 0, "the follower leads", |it| it.leader == 3 && it.isr == [2, 3]);
    cluster.node(1).expect_log(&[
        "ERROR",
        "t-0",
        "lacks records that broker 3 knows to be committed, up to offset 10",
    ]);
    assert!(cluster.client(3).read_values(&topic, 0) == sent);
    await_same_bytes(&cluster, &topic, [2, 3]);
}

#[test]
fn logs_that_have_diverged_stop_their_partition_until_a_command_chooses() {
    let (mut cluster, topic, mut sent) = leader_that_was_rolled_back();
    sent.truncate(3);
    sent.extend(cluster.client(2).fill(&topic, 0, 2, 50));
    let logs = |cluster: &Cluster| [2, 3].map(|id| log_bytes(&cluster.setup(id).folder(&topic, 0)));
    let before = logs(&cluster);
    cluster.start_nodes(&[3]);
    cluster.node(1).expect_log(&["ERROR", "t-0 is offline", "different committed records"]);
    cluster.await_partition(&topic, 0, "it has no leader", |it| it.leader == -1);
    assert!(logs(&cluster) == before);
    assert_eq!(cluster.client(2).elect(&topic, 0, true), 0);
    assert_eq!(cluster.await_isr(&topic, 0, &[2, 3]), 2);
    assert!(cluster.client(2).read_values(&topic, 0) == sent);
    await_same_bytes(&cluster, &topic, [2, 3]);
}

#[test]
fn after_a_power_cut_of_all_one_replica_is_enough_and_no_command_is_needed() {
    let mut cluster = patient(&ALL, &[]);
    let topic = cluster.create("t", &[&ALL], &[]);
    let sent = cluster.client(2).fill(&topic, 0, 5, 100);
    cluster.kill(1);
    // A machine without power refuses no connection. One of these never returns, and the other without its disk.
    [2, 3].into_iter().for_each(|id| cluster.freeze(id));
    cluster.kill(4);
    pretend_power_cut(&cluster.setup(4).data());
    cluster.set_up(1, |setup| setup.set("broker.session.timeout.ms=4000"));
    cluster.start_nodes(&[1, 4]);
    cluster.kill(3);
    cluster.wipe(3);
    cluster.start_nodes(&[3]);
    assert_eq!(cluster.await_isr(&topic, 0, &[3, 4]), 4);
    await_leading(&cluster, &topic, 4);
    assert!(cluster.client(4).read_values(&topic, 0) == sent);
}

#[test]
fn without_syncs_the_longest_log_leads_after_a_power_cut_of_all() {
    let mut cluster = patient(&ALL, &["spool.sync=background"]);
    let topic = cluster.create("t", &[&ALL], &[]);
    let sent = cluster.client(2).fill(&topic, 0, 6, 100);
    cluster.kill(1);
    for (id, batches) in ALL.into_iter().zip([2, 4, 3]) {
        cluster.kill(id);
        let segment = &files(&cluster.setup(id).folder(&topic, 0), "log")[0];
        truncate(segment, fs::read(segment).unwrap().len() / 6 * batches);
        pretend_power_cut(&cluster.setup(id).data());
    }
    cluster.start_nodes(&[1, 2, 3, 4]);
    assert_eq!(cluster.await_isr(&topic, 0, &ALL), 3);
    await_leading(&cluster, &topic, 3);
    assert!(cluster.client(3).read_values(&topic, 0) == sent[..4]);
}

#[test]
fn a_sole_replica_that_is_an_older_copy_stays_offline_until_the_right_one_is_back() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let mut sent = client.fill(&topic, 0, 3, 100);
    let older = Backup::of(&broker.setup.folder(&topic, 0));
    sent.extend(client.fill(&topic, 0, 3, 100));
    let setup = broker.stop();
    let right = Backup::of(&setup.folder(&topic, 0));
    older.restore();
    for _ in 0..2 {
        let broker = setup.start();
        broker.expect_log(&["ERROR", "t-0 is offline", "accept-loss"]);
        assert_eq!(
            broker.client().try_produce(&topic, 0, &Batch::of(["new"]).encode()).error_code,
            code::NOT_LEADER_OR_FOLLOWER
        );
        broker.stop();
    }
    right.restore();
    let broker = setup.start();
    wait_until("it has a leader", || broker.client().fetch(&topic, 0, 0).error_code == 0);
    assert!(broker.client().read_values(&topic, 0) == sent);
}

#[test]
fn what_delete_records_removed_stays_gone_without_a_sound_checkpoint() {
    for (is_killed, is_deleted) in [(true, false), (false, false), (false, true)] {
        let broker = Broker::start(&[]);
        let mut client = broker.client();
        let topic = client.create("t", 1, &[]);
        client.fill(&topic, 0, 6, 100);
        write(&mut client, &topic, &Batch::of(["last"]));
        assert_eq!(delete_before(&mut client, &topic, 4, FOR_EVER_MS), (0, 4));
        let setup = if is_killed { broker.kill() } else { broker.stop() };
        let checkpoint = setup.folder(&topic, 0).join("spool.checkpoint");
        if is_deleted {
            fs::remove_file(checkpoint).unwrap()
        } else {
            rot(&checkpoint, 40, 3)
        }
        let broker = setup.start();
        assert_eq!([EARLIEST, LATEST].map(|time| broker.client().offset(&topic, 0, time)), [4, 7]);
    }
}

#[test]
fn records_are_deleted_only_while_no_eligible_replica_could_bring_them_back() {
    let mut cluster = patient(&[2, 3], &["min.insync.replicas=2"]);
    let topic = cluster.create("t", &[&[2, 3]], &[]);
    cluster.client(2).fill(&topic, 0, 6, 100);
    assert_eq!(delete_before(&mut cluster.client(2), &topic, 2, FOR_EVER_MS), (0, 2));
    cluster.kill(3);
    cluster.await_isr(&topic, 0, &[2]);
    assert_eq!(delete_before(&mut cluster.client(2), &topic, 4, FOR_EVER_MS).0, code::NOT_ENOUGH_REPLICAS);
    cluster.kill(2);
    cluster.start_nodes(&[3]);
    cluster.await_isr(&topic, 0, &[3]);
    assert_eq!(cluster.client(3).offset(&topic, 0, EARLIEST), 2);
}
