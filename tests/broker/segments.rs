//! The log on disk: Kafka's layout, rolling, and syncing.

use std::fs;

use crate::support::*;

const SYNCS: &str = "spool_syncs_total";

#[test]
fn segments_roll_by_size_and_have_kafkas_names_and_sparse_indexes() {
    let broker = Broker::start(&["log.segment.bytes=20000"]);
    let mut client = broker.client();
    let topic = client.create("my-topic.1", 2, &[]);
    let start = now_ms();
    for round in 0..100 {
        client.produce(&topic, 1, &Batch::of([noise(0, 300), noise(1, 300)]).at(&[start + round]));
    }
    let served = client.read_bytes(&topic, 1);
    let batch_bytes = served.len() / 100;
    let setup = broker.stop();
    let folder = setup.data().join("my-topic.1-1");
    assert!(log_bytes(&folder) == served);

    let segments = files(&folder, "log");
    assert_eq!(segments.len(), 100_usize.div_ceil(20_000 / batch_bytes));
    for segment in &segments {
        let bytes = fs::read(segment).unwrap();
        assert!(bytes.len() <= 20_000);
        assert_eq!(file_name(segment), format!("{:020}.log", split_batches(&bytes)[0].base_offset()));
        let (offsets, times) = check_indexes(segment);
        assert!(
            (bytes.len() / (4096 + 2 * batch_bytes)..=bytes.len() / 4096).contains(&offsets),
            "{offsets} entries"
        );
        assert!((offsets..=offsets + 1).contains(&times), "{times} time entries for {offsets}");
    }
}

#[test]
fn a_batch_larger_than_a_segment_is_refused() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &["segment.bytes=1048576", "max.message.bytes=2000000"]);
    let batch = Batch::of([noise(0, 1_100_000)]).encode();
    assert_eq!(client.try_produce(&topic, 0, &batch).error_code, code::RECORD_LIST_TOO_LARGE);
}

#[test]
fn segments_roll_by_time() {
    let broker = Broker::start(&["log.roll.ms=200"]);
    let mut client = broker.client();
    let rolling = client.create("rolling", 1, &[]);
    let steady = client.create("steady", 1, &["segment.ms=3600000"]);
    let mut sent = Vec::new();
    wait_until("there are three segments", || {
        client.fill(&steady, 0, 1, 10);
        sent.extend(client.fill(&rolling, 0, 1, 10));
        files(&broker.setup.folder(&rolling, 0), "log").len() >= 3
    });
    assert_eq!(files(&broker.setup.folder(&steady, 0), "log").len(), 1);
    assert_eq!(client.read_values(&rolling, 0), sent);
}

#[test]
fn a_full_index_rolls_its_segment() {
    let broker = Broker::start(&["log.index.size.max.bytes=120", "log.index.interval.bytes=1"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let sent = client.fill(&topic, 0, 50, 10);
    assert_eq!(client.read_values(&topic, 0), sent);
    let setup = broker.stop();
    let segments = files(&setup.folder(&topic, 0), "log");
    assert!(segments.len() >= 3 && segments.iter().all(|segment| check_indexes(segment).0 <= 15));
}

#[test]
fn with_flush_messages_1_each_reply_follows_a_sync() {
    for path in ["uring", "pwrite"] {
        let broker = Broker::start(&[&format!("spool.append.path={path}"), "spool.sync=background"]);
        let mut client = broker.client();
        let lazy = client.create("lazy", 1, &[]);
        let durable = client.create("durable", 1, &["flush.messages=1"]);
        client.fill(&lazy, 0, 5, 10);
        for acknowledged in 0..5 {
            assert_eq!(broker.metric(SYNCS), acknowledged, "{path}");
            client.fill(&durable, 0, 1, 10);
        }
    }
}

#[test]
fn flush_interval_messages_counts_records() {
    let broker = Broker::start(&["log.flush.interval.messages=6", "spool.sync=background"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    for batches in 1..=7 {
        client.produce(&topic, 0, &Batch::of(["a", "b"]));
        assert_eq!(broker.metric(SYNCS), batches / 3, "after {batches} batches");
    }
}

#[test]
fn flush_interval_ms_syncs_a_log_that_has_gone_quiet() {
    let broker = Broker::start(&["log.flush.interval.ms=100"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    for _ in 0..2 {
        let before = broker.metric(SYNCS);
        client.fill(&topic, 0, 2, 10);
        wait_until("the log is synced", || broker.metric(SYNCS) > before);
    }
}
