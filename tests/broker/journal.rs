//! The journal of writes that have to be synced. Shortening a segment after `kill -9` stands in for a power
//! cut here; `real_disks` has real ones.

use std::fs;
use std::path::PathBuf;

use crate::replication::{patient, stored};
use crate::support::*;

const JOURNALLED: &str = "spool_journal_writes_total";
const SYNCS: &str = "spool_syncs_total";

fn journals(setup: &Setup) -> Vec<PathBuf> {
    let entries = fs::read_dir(setup.data()).unwrap().map(|entry| entry.unwrap().path());
    entries.filter(|path| file_name(path).starts_with("spool.journal.")).collect()
}

fn has_entries(setup: &Setup) -> bool {
    journals(setup).iter().any(|path| fs::read(path).unwrap().iter().take(4096).any(|byte| *byte != 0))
}

fn segment(setup: &Setup, topic: &Topic, index: i32) -> PathBuf {
    files(&setup.folder(topic, index), "log").pop().unwrap()
}

fn size(path: &PathBuf) -> usize {
    fs::metadata(path).unwrap().len() as usize
}

fn produce_to_all(client: &mut Client, topic: &Topic, count: i32, value: &[u8]) {
    let batches: Vec<_> = (0..count).map(|index| (index, Batch::of([value]).encode())).collect();
    let reply = client.call(&produce_request(topic, &batches), PRODUCE);
    assert!(reply.responses[0].partition_responses.iter().all(|partition| partition.error_code == 0));
}

#[test]
fn many_partitions_share_a_sync_and_get_their_records_back_with_any_number_of_cores() {
    let broker = Broker::start(&["spool.cores=2", "spool.append.path=pwrite"]);
    let mut client = broker.client();
    let topic = client.create("t", 16, &[]);
    // A segment's first write syncs its name too, by itself.
    produce_to_all(&mut client, &topic, 16, b"first");
    assert_eq!([SYNCS, JOURNALLED].map(|name| broker.metric(name)), [16, 0]);
    let synced = size(&segment(&broker.setup, &topic, 0));
    let values: Vec<_> = (0..5).map(|seed| noise(seed, 3000)).collect();
    values.iter().for_each(|value| produce_to_all(&mut client, &topic, 16, value));
    assert_eq!([SYNCS, JOURNALLED].map(|name| broker.metric(name)), [16 + 2 * 5, 16 * 5]);

    let setup = broker.kill();
    for index in 0..16 {
        let path = segment(&setup, &topic, index);
        match index % 2 {
            0 => truncate(&path, synced + 900 * index as usize),
            _ => write_at(&path, synced + 500 * index as usize, &[0; 4096]),
        }
    }
    let broker = setup.set("spool.cores=3").start();
    for index in 0..16 {
        assert!(broker.client().read_values(&topic, index)[1..] == values, "partition {index}");
    }
    assert!(journals(&broker.setup).is_empty());
}

#[test]
fn a_write_after_unsynced_ones_or_a_large_one_syncs_its_segment() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let (topic, lazy) = (
        client.create("t", 1, &[]),
        client.create("lazy", 1, &["flush.messages=2", "spool.sync=background"]),
    );
    client.fill(&lazy, 0, 6, 10);
    client.fill(&topic, 0, 3, 300_000);
    assert_eq!([SYNCS, JOURNALLED].map(|name| broker.metric(name)), [6, 0]);
    assert!(journals(&broker.setup).is_empty());
    client.fill(&topic, 0, 1, 10);
    assert_eq!(broker.metric(JOURNALLED), 1);
}

#[test]
fn a_journal_keeps_to_its_size_and_to_the_newest_records() {
    let broker = Broker::start(&["spool.cores=1"]);
    let mut client = broker.client();
    let topic = client.create("t", 8, &[]);
    let value = noise(1, 250_000);
    // Until both files have been filled, and the first is in its second lap.
    let mut rounds = 0;
    wait_until("the journal has gone round", || {
        produce_to_all(&mut client, &topic, 8, &value);
        rounds += 1;
        broker.metric(JOURNALLED) > 280
    });
    let mut synced = 0;
    wait_until("a last write is in the journal", || {
        let before = broker.metric(JOURNALLED);
        synced = size(&segment(&broker.setup, &topic, 0));
        rounds += client.fill(&topic, 0, 1, 10).len();
        broker.metric(JOURNALLED) > before
    });
    let setup = broker.kill();
    assert_eq!(journals(&setup).len(), 2);
    assert!(journals(&setup).iter().all(|path| size(path) <= 32 << 20));
    truncate(&segment(&setup, &topic, 0), synced);
    assert_eq!(setup.start().client().offset(&topic, 0, -1), rounds as i64);
}

#[test]
fn a_clean_stop_and_a_deletion_leave_no_entries() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let (gone, kept) = (client.create("gone", 1, &[]), client.create("kept", 1, &[]));
    client.fill(&gone, 0, 3, 10);
    assert!(has_entries(&broker.setup));
    assert_eq!(client.delete(&gone), 0);
    assert!(!has_entries(&broker.setup));
    let sent = client.fill(&kept, 0, 3, 10);
    assert!(has_entries(&broker.setup));
    let setup = broker.stop();
    assert!(!has_entries(&setup));
    let broker = setup.start();
    assert_eq!(broker.client().read_values(&kept, 0), sent);
    assert_eq!(broker.metric("spool_recovery_scanned_bytes"), 0);
}

#[test]
fn without_its_files_each_partition_syncs_by_itself() {
    let broker = Broker::start(&["spool.cores=1"]);
    let obstacle = broker.setup.data().join("spool.journal.0b");
    fs::create_dir(&obstacle).unwrap();
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    client.fill(&topic, 0, 4, 10);
    assert_eq!([SYNCS, JOURNALLED].map(|name| broker.metric(name)), [4, 0]);
    broker.expect_log(&["spool.journal.0b", "synced one by one"]);
    fs::remove_dir(obstacle).unwrap();
    wait_until("the journal is in use", || {
        client.fill(&topic, 0, 1, 10);
        broker.metric(JOURNALLED) > 0
    });
}

#[test]
fn what_a_replica_has_cut_does_not_come_back() {
    let mut cluster = patient(&[2, 3], &["spool.cores=1"]);
    let topic = cluster.create("t", &[&[2, 3]], &[]);
    let mut client = cluster.client(2);
    client.fill(&topic, 0, 3, 100);
    cluster.freeze(3);
    for _ in 0..3 {
        let request = produce_request(&topic, &[(0, Batch::of(["only mine"]).encode())]).with_acks(1);
        assert_eq!(client.call(&request, PRODUCE).responses[0].partition_responses[0].error_code, 0);
    }
    // With `acks=1` the answer does not wait for the journal.
    wait_until("the journal has all but the first write", || cluster.node(2).metric(JOURNALLED) == 5);
    assert_eq!(client.reassign(&topic, 0, Some(&[3, 2])), 0);
    assert_eq!(client.elect(&topic, 0, false), 0);
    cluster.thaw(3);
    wait_until("the old leader has cut its log", || cluster.node(2).metric("spool_truncations_total") == 1);
    let kept = stored(&cluster, 3, &topic, 0);
    cluster.kill(2);
    cluster.kill(3);
    cluster.start_nodes(&[2]);
    assert!(stored(&cluster, 2, &topic, 0) == kept);
    assert!(!cluster.node(2).stderr().contains("back from its journal"));
}

#[test]
fn a_partition_that_cannot_be_restored_is_offline_and_keeps_its_entries() {
    let broker = Broker::start(&["spool.cores=1"]);
    let mut client = broker.client();
    let topic = client.create("t", 3, &[]);
    produce_to_all(&mut client, &topic, 3, b"first");
    let synced = size(&segment(&broker.setup, &topic, 0));
    produce_to_all(&mut client, &topic, 3, b"second");
    let setup = broker.kill();
    (0..3).for_each(|index| truncate(&segment(&setup, &topic, index), synced));
    let hidden = [segment(&setup, &topic, 0), setup.folder(&topic, 1).join("spool.partition")];
    for path in &hidden {
        fs::rename(path, path.with_extension("hidden")).and_then(|()| fs::create_dir(path)).unwrap();
    }
    let broker = setup.start();
    let mut client = broker.client();
    assert_eq!(
        [0, 1, 2].map(|index| client.fetch(&topic, index, 0).error_code),
        [code::STORAGE_ERROR, code::STORAGE_ERROR, 0]
    );
    client.fill(&topic, 2, 3, 10);
    let setup = broker.stop();
    for path in &hidden {
        fs::remove_dir(path).and_then(|()| fs::rename(path.with_extension("hidden"), path)).unwrap();
    }
    let broker = setup.start();
    for index in 0..3 {
        assert_eq!(broker.client().read_values(&topic, index)[..2], [&b"first"[..], b"second"]);
    }
    assert!(journals(&broker.setup).is_empty());
}
