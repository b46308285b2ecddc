//! Damage is found and named, blocks only its own offsets, and is repaired from another replica.

use std::fs;
use std::path::{Path, PathBuf};

use crate::compaction::{EAGER, churn};
use crate::replication::{SHORT_POLLS, delete_before, patient, stored, write};
use crate::stale_replicas::{await_leading, make_leader};
use crate::support::*;

const ALL: [i32; 3] = [2, 3, 4];
const NO_SCRUB: &str = "spool.scrub.bytes.per.second=0";
/// Six batches of [`BATCH`] bytes fill a segment.
const SEGMENTS: &str = "segment.bytes=1024";
const BATCH: usize = 170;
const EPOCH_AT: usize = 12;

fn filled(settings: &[&str]) -> (Cluster, Topic, Vec<Vec<u8>>) {
    let cluster = patient(&ALL, &[&[SHORT_POLLS], settings].concat());
    let topic = cluster.create("t", &[&ALL], &[SEGMENTS]);
    // A second epoch, so that one flipped bit makes an epoch that there has been.
    make_leader(&cluster, &topic, &[3, 2, 4]);
    make_leader(&cluster, &topic, &ALL);
    let sent = cluster.client(2).fill(&topic, 0, 21, 100);
    assert_eq!(stored(&cluster, 2, &topic, 0).unwrap().len(), 21 * BATCH);
    (cluster, topic, sent)
}

fn segment(setup: &Setup, topic: &Topic, index: usize) -> PathBuf {
    files(&setup.folder(topic, 0), "log").remove(index)
}

#[track_caller]
fn await_repair(cluster: &Cluster, topic: &Topic, whole: &[u8]) {
    wait_until("every replica is whole", || {
        ALL.iter().all(|id| stored(cluster, *id, topic, 0).as_deref() == Some(whole))
    });
    wait_until("none is damaged", || {
        ALL.iter().all(|id| cluster.node(*id).metric("spool_damaged_replicas") == 0)
    });
    cluster.await_isr(topic, 0, &ALL);
}

#[test]
fn a_leader_whose_damage_a_wiped_follower_meets_gives_way_and_is_repaired() {
    let damages: [fn(&Path); 6] = [
        |path| rot(path, 2 * BATCH + 100, 0),
        |path| rot(path, 2 * BATCH + LENGTH_AT + 3, 2),
        |path| rot(path, 2 * BATCH + LENGTH_AT + 1, 0),
        |path| rot(path, 5 * BATCH + EPOCH_AT + 3, 1),
        |path| rot(path, 5 * BATCH + 7, 6),
        |path| fs::remove_file(path).unwrap(),
    ];
    let (mut cluster, topic, sent) = filled(&[NO_SCRUB]);
    let whole = stored(&cluster, 2, &topic, 0).unwrap();
    for damage in damages {
        // The leader must not have the file open, or it would not miss it.
        cluster.stop(2);
        cluster.start_nodes(&[2]);
        make_leader(&cluster, &topic, &ALL);
        let path = segment(cluster.setup(2), &topic, 1);
        damage(&path);
        cluster.kill(4);
        cluster.wipe(4);
        cluster.start_nodes(&[4]);
        cluster.node(2).expect_log(&["ERROR", path.to_str().unwrap(), "cannot be read"]);
        await_repair(&cluster, &topic, &whole);
    }
    make_leader(&cluster, &topic, &ALL);
    assert!(cluster.client(2).read_values(&topic, 0) == sent);
}

#[test]
fn a_damaged_leader_keeps_its_copy_and_leads_only_while_no_other_can() {
    let (mut cluster, topic, sent) = filled(&["min.insync.replicas=1"]);
    let (whole, path) = (stored(&cluster, 2, &topic, 0).unwrap(), segment(cluster.setup(2), &topic, 1));
    [4, 3, 2].into_iter().for_each(|id| cluster.stop(id));
    flip_byte(&path, 2 * BATCH + 100);
    let damaged = fs::read(&path).unwrap();
    cluster.start_nodes(&[2]);
    await_leading(&cluster, &topic, 2);
    cluster.node(2).expect_log(&["t-0 cannot be repaired yet", "offset 8"]);
    assert!(fs::read(&path).unwrap() == damaged);
    cluster.start_nodes(&[3, 4]);
    await_repair(&cluster, &topic, &whole);
    let leader = cluster.await_isr(&topic, 0, &ALL);
    assert!(cluster.client(leader).read_values(&topic, 0) == sent);
}

#[test]
fn the_scrub_finds_what_nobody_reads_and_the_lead_moves() {
    let (cluster, topic, _) = filled(&[]);
    let whole = stored(&cluster, 2, &topic, 0).unwrap();
    rot(&segment(cluster.setup(2), &topic, 3), BATCH + 100, 4);
    fs::remove_file(segment(cluster.setup(4), &topic, 0)).unwrap();
    await_repair(&cluster, &topic, &whole);
    cluster.await_partition(&topic, 0, "the lead has moved", |it| it.leader != 2);
    assert_eq!(cluster.node(3).metric("spool_repaired_segments_total"), 0);
}

#[test]
fn a_followers_missing_first_segment_is_copied_back_and_moves_no_start() {
    let (mut cluster, topic, sent) = filled(&[NO_SCRUB]);
    let whole = stored(&cluster, 2, &topic, 0).unwrap();
    cluster.stop(3);
    fs::remove_file(segment(cluster.setup(3), &topic, 0)).unwrap();
    cluster.start_nodes(&[3]);
    cluster.stop(2);
    cluster.start_nodes(&[2]);
    await_repair(&cluster, &topic, &whole);
    make_leader(&cluster, &topic, &[3, 2, 4]);
    assert!(cluster.client(3).read_values(&topic, 0) == sent);
}

#[test]
fn replicas_that_are_damaged_in_different_batches_of_one_segment_repair_each_other() {
    // After a kill the last segment lies beyond the recovery point.
    for (index, is_killed) in [(1, false), (3, false), (3, true)] {
        let (mut cluster, topic, mut sent) = filled(&[NO_SCRUB]);
        sent.extend(cluster.client(2).fill(&topic, 0, 2, 100));
        let whole = stored(&cluster, 2, &topic, 0).unwrap();
        for (id, batch) in ALL.into_iter().zip([0, 1, 3]) {
            if is_killed {
                cluster.kill(id)
            } else {
                cluster.stop(id)
            }
            flip_byte(&segment(cluster.setup(id), &topic, index), batch * BATCH + 100);
            remove_journals(&cluster.setup(id).data());
        }
        cluster.start_nodes(&ALL);
        await_repair(&cluster, &topic, &whole);
        make_leader(&cluster, &topic, &ALL);
        assert!(cluster.client(2).read_values(&topic, 0) == sent);
    }
}

#[test]
fn a_repaired_marker_still_aborts_its_transaction() {
    let mut cluster = patient(&ALL, &[SHORT_POLLS, "transaction.state.log.num.partitions=1"]);
    let topic = cluster.create("t", &[&ALL], &[]);
    let mut transactor = Transactor::start(cluster.node(2), "tx", false);
    for (value, commits) in [("aborted", false), ("committed", true)] {
        transactor.write(&topic, 0, value);
        transactor.end(commits);
    }
    wait_until("both have ended", || cluster.client(2).stable_offset(&topic, 0) == 4);
    cluster.kill(3);
    let (whole, path) = (stored(&cluster, 2, &topic, 0).unwrap(), segment(cluster.setup(3), &topic, 0));
    flip_byte(&path, split_batches(&whole)[1].position + HEADER_BYTES + 5);
    remove_journals(&cluster.setup(3).data());
    cluster.start_nodes(&[3]);
    await_repair(&cluster, &topic, &whole);
    assert_eq!(cluster.node(3).metric("spool_repaired_segments_total"), 1);
    make_leader(&cluster, &topic, &[3, 2, 4]);
    assert_eq!(cluster.client(3).read_committed(&topic, 0), ["committed"]);
}

#[test]
fn a_repair_from_a_replica_that_has_compacted_further_brings_no_deleted_key_back() {
    let mut cluster = Cluster::apart(&[2, 3], &[SHORT_POLLS, NO_SCRUB, "log.cleaner.backoff.ms=10"]);
    cluster.set_up(3, |setup| setup.set("log.cleaner.threads=0"));
    cluster.start_nodes(&[1, 2, 3]);
    let topic = cluster.create(
        "t",
        &[&[2, 3]],
        &["cleanup.policy=compact", SEGMENTS, "delete.retention.ms=1", EAGER],
    );
    let mut client = cluster.client(2);
    client.produce(&topic, 0, &keyed(&[("deleted", Some(b"old"))]));
    churn(&mut client, &topic, 6, 6);
    client.produce(&topic, 0, &keyed(&[("deleted", None)]));
    let has_it = |bytes: &[u8]| bytes.windows(7).any(|part| part == b"deleted");
    wait_until("the leader has removed the tombstone", || {
        churn(&mut client, &topic, 2, 2);
        stored(&cluster, 2, &topic, 0).is_some_and(|bytes| !has_it(&bytes))
    });
    cluster.stop(3);
    let segments = files(&cluster.setup(3).folder(&topic, 0), "log");
    fs::remove_file(segments.iter().rfind(|path| has_it(&fs::read(path).unwrap())).unwrap()).unwrap();
    cluster.start_nodes(&[3]);
    cluster.node(3).expect_log(&["t-0 has no damage any more"]);
    make_leader(&cluster, &topic, &[3, 2]);
    let keys: std::collections::BTreeSet<_> =
        cluster.client(3).consume(&topic).into_iter().map(|record| record.key.unwrap()).collect();
    assert_eq!(keys, (0..6).map(|n| format!("key {n}").into_bytes()).collect());
}

#[test]
fn a_move_keeps_the_sound_copies_until_the_damaged_one_is_repaired() {
    let (mut cluster, topic, sent) = filled(&[NO_SCRUB, "min.insync.replicas=1"]);
    [4, 3, 2].into_iter().for_each(|id| cluster.stop(id));
    flip_byte(&segment(cluster.setup(2), &topic, 0), 100);
    cluster.start_nodes(&[2]);
    await_leading(&cluster, &topic, 2);
    assert_eq!(cluster.client(2).reassign(&topic, 0, Some(&[2])), 0);
    assert_eq!(cluster.client(2).placement(&topic, 0).unwrap().replicas, ALL);
    cluster.start_nodes(&[3]);
    cluster.await_partition(&topic, 0, "the move has ended", |it| it.replicas == [2] && it.leader == 2);
    assert!(cluster.client(2).read_values(&topic, 0) == sent);
}

#[test]
fn damage_in_a_sole_copy_blocks_only_its_offsets() {
    for is_killed in [false, true] {
        let broker = Broker::start(&["spool.sync=background"]);
        let mut client = broker.client();
        let topic = client.create("t", 1, &[]);
        let sent = client.fill(&topic, 0, 6, 100);
        let setup = if is_killed { broker.kill() } else { broker.stop() };
        flip_byte(&segment(&setup, &topic, 0), 2 * BATCH + LENGTH_AT + 3);
        // The damage is found again by each start.
        for new_offset in [6, 7] {
            let broker = setup.start();
            broker.expect_log(&["ERROR", "the offsets 2 to 2 cannot be read"]);
            let mut client = broker.client();
            assert!(values(records(&client.fetch(&topic, 0, 0))) == sent[..2]);
            assert_eq!(client.fetch(&topic, 0, 2).error_code, code::STORAGE_ERROR);
            assert!(values(records(&client.fetch(&topic, 0, 3))) == sent[3..]);
            assert_eq!(client.produce(&topic, 0, &Batch::of(["new"])), new_offset);
            assert_eq!(broker.metric("spool_damaged_replicas"), 1);
            broker.stop();
        }
    }
}

#[test]
fn a_truncation_keeps_the_good_records_after_a_hole() {
    let mut cluster = patient(&[2, 3], &[SHORT_POLLS, NO_SCRUB]);
    let topic = cluster.create("t", &[&[2, 3]], &[]);
    cluster.client(2).fill(&topic, 0, 6, 100);
    // Only the first of these can be in a reply to the follower.
    cluster.freeze(3);
    (0..3).for_each(|seed| write(&mut cluster.client(2), &topic, &Batch::of([noise(seed, 100)])));
    cluster.kill(2);
    cluster.thaw(3);
    cluster.await_isr(&topic, 0, &[3]);
    await_leading(&cluster, &topic, 3);
    let mut sent = cluster.client(3).read_values(&topic, 0);
    sent.extend(cluster.client(3).fill(&topic, 0, 5, 100));
    cluster.stop(3);
    for (id, batch) in [(2, 1), (3, 4)] {
        remove_journals(&cluster.setup(id).data());
        flip_byte(&segment(cluster.setup(id), &topic, 0), batch * BATCH + 100);
    }
    cluster.start_nodes(&[3, 2]);
    wait_until("both are repaired", || {
        [2, 3].iter().all(|id| cluster.node(*id).stderr().contains("has no damage any more"))
    });
    make_leader(&cluster, &topic, &[2, 3]);
    assert!(cluster.client(2).read_values(&topic, 0) == sent);
}

#[test]
fn a_flipped_epoch_in_the_last_batch_disputes_nothing() {
    let mut cluster = patient(&ALL, &[SHORT_POLLS, NO_SCRUB]);
    let topic = cluster.create("t", &[&ALL], &[]);
    cluster.client(2).fill(&topic, 0, 5, 100);
    let (whole, folder) = (stored(&cluster, 2, &topic, 0).unwrap(), cluster.setup(2).folder(&topic, 0));
    wait_until("the watermark is stored", || {
        fs::read(folder.join("spool.watermark")).is_ok_and(|bytes| bytes.get(13) == Some(&5))
    });
    cluster.kill(2);
    let leader = cluster.await_partition(&topic, 0, "another leads", |it| it.isr == [3, 4]);
    remove_journals(&cluster.setup(2).data());
    rot(&segment(cluster.setup(2), &topic, 0), 4 * BATCH + EPOCH_AT + 3, 0);
    cluster.start_nodes(&[2]);
    await_repair(&cluster, &topic, &whole);
    assert_eq!(cluster.client(3).placement(&topic, 0).unwrap().leader_epoch, leader.leader_epoch);
}

#[test]
fn a_sole_copy_does_not_take_its_damaged_last_batch_for_a_torn_write() {
    for position in [EPOCH_AT, 100] {
        let broker = Broker::start(&["spool.sync=background"]);
        let topic = broker.client().create("t", 1, &[]);
        broker.client().fill(&topic, 0, 3, 100);
        let setup = broker.kill();
        rot(&segment(&setup, &topic, 0), 2 * BATCH + position, 5);
        let broker = setup.start();
        broker.expect_log(&["the offsets 2 to 2 cannot be read"]);
        let later = broker.client().fill(&topic, 0, 2, 100);
        let broker = broker.stop().start();
        assert!(values(records(&broker.client().fetch(&topic, 0, 3))) == later);
    }
}

#[test]
fn a_marker_that_is_given_up_commits_no_aborted_record() {
    // After a kill the state lacks the marker too.
    for is_killed in [false, true] {
        let broker = Broker::start(&["transaction.state.log.num.partitions=1"]);
        let topic = broker.client().create("t", 1, &["spool.sync=background"]);
        let mut transactor = Transactor::start(&broker, "tx", false);
        for (value, commits) in [("aborted", false), ("committed", true)] {
            transactor.write(&topic, 0, value);
            transactor.end(commits);
        }
        transactor.await_state("CompleteCommit");
        let setup = if is_killed { broker.kill() } else { broker.stop() };
        let path = segment(&setup, &topic, 0);
        flip_byte(&path, split_batches(&fs::read(&path).unwrap())[1].position + HEADER_BYTES + 5);
        let broker = setup.start();
        assert_eq!(broker.client().stable_offset(&topic, 0), if is_killed { 0 } else { 4 });
        accept_loss(&broker);
        broker.expect_log(&["t-0 has no damage any more"]);
        assert_eq!(broker.client().read_committed(&topic, 0), ["committed"]);
        let setup = broker.stop();
        fs::remove_file(setup.folder(&topic, 0).join("spool.checkpoint")).unwrap();
        assert_eq!(setup.start().client().read_committed(&topic, 0), ["committed"]);
    }
}

#[test]
fn a_marker_that_is_given_up_is_replaced_for_its_own_producer_alone() {
    for (is_killed, commits) in [(false, false), (false, true), (true, false)] {
        let broker = Broker::start(&["transaction.state.log.num.partitions=1"]);
        let topic = broker.client().create("t", 1, &["spool.sync=background"]);
        let [mut long, mut short] = ["long", "short"].map(|id| Transactor::start(&broker, id, false));
        long.write(&topic, 0, "long 1");
        for (value, commits) in [("first", commits), ("second", !commits)] {
            short.write(&topic, 0, value);
            short.end(commits);
        }
        short.await_state(if commits { "CompleteAbort" } else { "CompleteCommit" });
        long.write(&topic, 0, "long 2");
        long.end(true);
        long.await_state("CompleteCommit");
        let setup = if is_killed { broker.kill() } else { broker.stop() };
        let path = segment(&setup, &topic, 0);
        flip_byte(&path, split_batches(&fs::read(&path).unwrap())[2].position + HEADER_BYTES + 5);
        remove_journals(&setup.data());
        let broker = setup.start();
        accept_loss(&broker);
        broker.expect_log(&["t-0 has no damage any more"]);
        let expected = ["long 1", if commits { "first" } else { "second" }, "long 2"];
        assert_eq!(broker.client().read_committed(&topic, 0), expected);
    }
}

#[test]
fn two_markers_that_are_given_up_in_one_segment_keep_their_outcomes() {
    let broker = Broker::start(&["transaction.state.log.num.partitions=1"]);
    let topic = broker.client().create("t", 1, &[]);
    let mut transactor = Transactor::start(&broker, "tx", false);
    for (value, commits) in [("first", true), ("aborted", false), ("last", true)] {
        transactor.write(&topic, 0, value);
        transactor.end(commits);
    }
    transactor.await_state("CompleteCommit");
    let setup = broker.stop();
    let path = segment(&setup, &topic, 0);
    let bytes = fs::read(&path).unwrap();
    let batches = split_batches(&bytes);
    [1, 3].into_iter().for_each(|marker| flip_byte(&path, batches[marker].position + HEADER_BYTES + 5));
    let broker = setup.start();
    accept_loss(&broker);
    broker.expect_log(&["t-0 has no damage any more"]);
    assert_eq!(broker.client().read_committed(&topic, 0), ["first", "last"]);
}

#[test]
fn a_batch_of_records_that_is_given_up_ends_no_transaction() {
    let broker = Broker::start(&["transaction.state.log.num.partitions=1"]);
    let topic = broker.client().create("t", 1, &["spool.sync=background"]);
    let mut transactor = Transactor::start(&broker, "tx", false);
    transactor.write(&topic, 0, "before");
    broker.client().produce(&topic, 0, &Batch::of(["lost"]));
    transactor.write(&topic, 0, "after");
    transactor.end(true);
    transactor.await_state("CompleteCommit");
    let setup = broker.kill();
    let path = segment(&setup, &topic, 0);
    flip_byte(&path, split_batches(&fs::read(&path).unwrap())[1].position + HEADER_BYTES + 5);
    remove_journals(&setup.data());
    let broker = setup.start();
    accept_loss(&broker);
    broker.expect_log(&["t-0 has no damage any more"]);
    assert_eq!(broker.client().read_committed(&topic, 0), ["before", "after"]);
}

#[test]
fn a_marker_that_could_be_of_either_transaction_is_not_given_up() {
    let broker = Broker::start(&["transaction.state.log.num.partitions=1"]);
    let topic = broker.client().create("t", 1, &["spool.sync=background"]);
    let [mut first, mut second] = ["first", "second"].map(|id| Transactor::start(&broker, id, false));
    first.write(&topic, 0, "aborted");
    second.write(&topic, 0, "second");
    first.end(false);
    first.await_state("CompleteAbort");
    first.write(&topic, 0, "first");
    for transactor in [&mut first, &mut second] {
        transactor.end(true);
        transactor.await_state("CompleteCommit");
    }
    let setup = broker.kill();
    let path = segment(&setup, &topic, 0);
    let bytes = fs::read(&path).unwrap();
    let marker = &split_batches(&bytes)[2];
    // Not even its header tells whose it was.
    write_at(&path, marker.position + EPOCH_AT + 4, &vec![0xff; marker.bytes.len() - EPOCH_AT - 4]);
    remove_journals(&setup.data());
    let broker = setup.start();
    accept_loss(&broker);
    broker.expect_log(&[
        "t-0 cannot be repaired yet",
        "which of the open transactions ended at the offsets 2 to 2",
    ]);
    assert_eq!(broker.client().stable_offset(&topic, 0), 0);
    assert_eq!(delete_before(&mut broker.client(), &topic, 3, FOR_EVER_MS), (0, 3));
    broker.expect_log(&["t-0 has no damage any more"]);
    wait_until("the rest is readable", || broker.client().stable_offset(&topic, 0) == 6);
}

#[test]
fn only_the_records_that_every_replica_lacks_are_given_up() {
    let (mut cluster, topic, mut sent) = filled(&["min.insync.replicas=1"]);
    ALL.into_iter().for_each(|id| cluster.stop(id));
    // Broker 4 alone has the second batch of the segment, and nobody has the fourth.
    fs::remove_file(segment(cluster.setup(2), &topic, 1)).unwrap();
    for (id, batch) in [(3, 1), (3, 3), (4, 3)] {
        flip_byte(&segment(cluster.setup(id), &topic, 1), batch * BATCH + 100);
    }
    cluster.start_nodes(&ALL);
    cluster.await_isr(&topic, 0, &ALL);
    wait_until("each has told of its damage", || {
        let address = cluster.node(2).address().to_string();
        let asked = spool_command()
            .args(["cluster", "accept-loss", "--dry-run", "--bootstrap-server", &address])
            .output();
        String::from_utf8_lossy(&asked.unwrap().stdout).contains("offsets 9-9 ")
    });
    cluster.stop(4);
    accept_loss(cluster.node(2));
    cluster.node(3).expect_log(&["t-0 cannot be repaired yet"]);
    cluster.start_nodes(&[4]);
    ALL.into_iter().for_each(|id| cluster.node(id).expect_log(&["t-0 has no damage any more"]));
    cluster.await_isr(&topic, 0, &ALL);
    sent.remove(9);
    for order in [[2, 3, 4], [3, 4, 2], [4, 2, 3]] {
        make_leader(&cluster, &topic, &order);
        assert!(cluster.client(order[0]).read_values(&topic, 0) == sent, "{order:?}");
    }
}

#[test]
fn a_replica_whose_folder_is_removed_while_it_runs_is_copied_anew() {
    let (cluster, topic, mut sent) = filled(&[NO_SCRUB]);
    // A follower, then the leader, and the same follower again.
    for id in [3, 2, 3] {
        make_leader(&cluster, &topic, &ALL);
        let folder = cluster.setup(id).folder(&topic, 0);
        let aside = tempfile::tempdir_in(cluster.setup(id).data().parent().unwrap()).unwrap();
        fs::rename(&folder, aside.path().join("gone")).unwrap();
        // It misses the folder when it next makes a file there.
        wait_until("it has a new folder", || {
            let leader = cluster.await_partition(&topic, 0, "it has a leader", |it| it.leader > 0).leader;
            cluster.client(leader).try_produce(&topic, 0, &Batch::of([noise(0, 100)]).encode());
            folder.exists()
        });
        cluster.node(id).expect_log(&["ERROR", "cannot find the folder", "copied anew"]);
        let order = if id == 3 { [3, 2, 4] } else { ALL };
        make_leader(&cluster, &topic, &order);
        sent.extend(cluster.client(id).fill(&topic, 0, 2, 50));
        await_repair(&cluster, &topic, &stored(&cluster, 4, &topic, 0).unwrap());
        let mut read = cluster.client(id).read_values(&topic, 0).into_iter();
        assert!(sent.iter().all(|value| read.any(|other| other == *value)));
    }
}

#[test]
fn a_removed_folder_stays_away_while_its_partition_counts_on_it() {
    let (mut cluster, topic, _) = filled(&[NO_SCRUB]);
    cluster.kill(4);
    cluster.await_isr(&topic, 0, &[2, 3]);
    let folder = cluster.setup(3).folder(&topic, 0);
    fs::remove_dir_all(&folder).unwrap();
    wait_until("it has left the ISR", || {
        let request = produce_request(&topic, &[(0, Batch::of([noise(0, 100)]).encode())]).with_acks(1);
        cluster.client(2).call(&request, PRODUCE);
        cluster.client(2).placement(&topic, 0).unwrap().isr == [2]
    });
    // Broker 3 has then acted on that state too.
    cluster.create("later", &[&[3]], &[]);
    assert!(!folder.exists());
    cluster.start_nodes(&[4]);
    await_repair(&cluster, &topic, &stored(&cluster, 2, &topic, 0).unwrap());
}

#[track_caller]
fn accept_loss(broker: &Broker) {
    let arguments = ["cluster", "accept-loss", "--bootstrap-server", &broker.address().to_string()];
    let output = spool_command().args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
