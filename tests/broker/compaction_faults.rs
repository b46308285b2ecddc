//! Compaction through kills, a full disk and damage, and when it is told to stop.

use std::fs;

use rustix::process::{Resource, Rlimit};

use crate::compaction::{EAGER, await_records, churn, latest, send, setup};
use crate::support::*;

/// A stopped broker's log of `count` records with `keys` keys, which no cleaner has seen.
fn dirty_log(setup: &Setup, settings: &[&str], count: usize, keys: usize) -> (Topic, Vec<Decoded>) {
    let broker = setup.clone().set("log.cleaner.enable=false").start();
    let topic = broker.client().create("t", 1, &[&[EAGER], settings].concat());
    let sent = churn(&mut broker.client(), &topic, count, keys);
    broker.stop();
    (topic, sent)
}

#[test]
fn kills_at_random_moments_lose_no_last_record() {
    let mut broker = setup(&["spool.cores=1", "log.cleaner.dedupe.buffer.size=1024"]).start();
    let topic = broker.client().create("t", 1, &[EAGER]);
    let (mut random, mut sent, mut read_bytes) = (Random(7), Vec::new(), 0);
    for _ in 0..10 {
        let (mut client, folder) = (broker.client(), broker.setup.folder(&topic, 0));
        let mut drafts_to_see = 1 + random.below(4);
        for _ in 0..300 {
            let (key, value) = (format!("key {}", random.below(60)), noise(random.number(), 200));
            sent.extend(send(&mut client, &topic, &keyed(&[(&key, Some(&value))])));
            drafts_to_see -= usize::from(!files(&folder, "cleaned").is_empty());
            if drafts_to_see == 0 {
                break;
            }
        }
        read_bytes += broker.metric("spool_cleaner_read_bytes_total");
        broker = broker.kill().start();
        let found = broker.client().consume(&topic);
        assert!(found.iter().all(|record| sent[record.offset as usize] == *record));
        assert_eq!(latest(&found), latest(&sent));
    }
    await_records(&mut broker.client(), &topic, &latest(&sent));
    assert!(read_bytes + broker.metric("spool_cleaner_read_bytes_total") > 0);
    assert_eq!(broker.metric("spool_cleaner_failures_total"), 0);
}

#[test]
fn a_full_disk_costs_nothing_and_compaction_goes_on_with_room() {
    let setup = setup(&["log.cleaner.backoff.ms=100"]);
    let (topic, sent) = dirty_log(&setup, &["segment.bytes=1000000"], 300, 200);
    let no_room =
        || Ok(rustix::process::setrlimit(Resource::Fsize, Rlimit { current: Some(30_000), maximum: None })?);
    // The roll needs no room, and the draft more than there is.
    let broker = setup.clone().confined(no_room).start();
    broker.expect_log(&["cleaned", "compaction tries again"]);
    assert_eq!(broker.client().consume(&topic), sent);
    broker.limit_files(None);
    await_records(&mut broker.client(), &topic, &latest(&sent));
    broker.stop();
    assert!(files(&setup.folder(&topic, 0), "cleaned").is_empty());
}

#[test]
fn damage_stops_compaction_and_is_reported() {
    let setup = setup(&[]);
    let (topic, _) = dirty_log(&setup, &[], 30, 2);
    let folder = setup.folder(&topic, 0);
    // Rot, which leaves the file's time alone and so passes the start.
    let rotten = files(&folder, "log").remove(2);
    let modified = fs::metadata(&rotten).unwrap().modified().unwrap();
    flip_byte(&rotten, 100);
    fs::File::open(&rotten).unwrap().set_modified(modified).unwrap();
    let before = log_bytes(&folder);
    let broker = setup.start();
    broker.expect_log(&[file_name(&rotten), "position 0", "not compacted until a repair or a restart"]);
    wait_until("the gauge shows it", || broker.metric("spool_cleaner_stopped_partitions") == 1);
    assert_eq!(broker.metric("spool_cleaner_failures_total"), 1);
    assert!(log_bytes(&folder) == before);
}

#[test]
fn a_compacted_log_survives_the_loss_of_its_checkpoint() {
    let setup = setup(&[]);
    let (topic, sent) = dirty_log(&setup, &[], 40, 7);
    let broker = setup.start();
    await_records(&mut broker.client(), &topic, &latest(&sent));
    broker.stop();
    fs::remove_file(setup.folder(&topic, 0).join("spool.checkpoint")).unwrap();
    assert_eq!(setup.start().client().consume(&topic), latest(&sent));
}

#[test]
fn neither_a_stop_nor_a_deletion_waits_for_a_slow_pass() {
    let setup = setup(&["log.cleaner.io.max.bytes.per.second=0.5"]);
    let (topic, sent) = dirty_log(&setup, &[], 20, 2);
    let start = || {
        let broker = setup.start();
        wait_until("a pass has begun", || broker.metric("spool_cleaner_read_bytes_total") > 0);
        broker
    };
    start().stop();
    let broker = start();
    let mut client = broker.client();
    // Its partitions are on both shards, so one of them has a pass that waits for the thread.
    let queued = client.create("queued", 2, &[EAGER]);
    for partition in 0..2 {
        client.produce(&queued, partition, &keyed(&[("a", None)]));
        wait_until("it has rolled", || files(&setup.folder(&queued, partition), "log").len() == 2);
    }
    assert_eq!(client.consume(&topic), sent);
    assert_eq!([client.delete(&queued), client.delete(&topic)], [0, 0]);
    let again = client.create("t", 1, &[]);
    assert_eq!(client.consume(&again), []);
    broker.stop();
}

#[test]
fn a_partition_that_rolls_as_the_broker_starts_leads_when_it_is_ready() {
    check_lead_during_roll("log.cleaner.backoff.ms=1", &[EAGER]);
    check_lead_during_roll("log.retention.check.interval.ms=1", &["cleanup.policy=delete", "retention.ms=1"]);
}

fn check_lead_during_roll(at_once: &str, topic_settings: &[&str]) {
    const PARTITIONS: i32 = 64;
    let setup = setup(&[]);
    let broker = setup.clone().set("log.cleaner.enable=false").start();
    let topic = broker.client().create("t", PARTITIONS, topic_settings);
    let batch = keyed(&[("a", Some(b"value"))]).encode();
    let batches: Vec<_> = (0..PARTITIONS).map(|index| (index, batch.clone())).collect();
    broker.client().call(&produce_request(&topic, &batches), PRODUCE);
    broker.stop();
    let broker = setup.set(at_once).start();
    let mut client = broker.client();
    assert!((0..PARTITIONS).rev().all(|index| client.offset(&topic, index, LATEST) == 1));
}
