//! Loads with clients like Java's, backlogs and commits, seen through librdkafka and the broker where that is possible.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::Value;

use crate::support::{Broker, Workspace, assert_says, bench_partitions, number, start_broker, wait_until};

const PATIENCE: Duration = Duration::from_secs(60);

fn config(broker: &Broker) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", broker.address().to_string());
    config
}

/// The partition, key and value of `count` records, as librdkafka reads them.
fn read(broker: &Broker, topic: &str, partitions: i32, count: f64) -> Vec<(i32, Vec<u8>, Vec<u8>)> {
    let consumer: BaseConsumer =
        config(broker).set("group.id", "test").set("check.crcs", "true").create().unwrap();
    let mut all = TopicPartitionList::new();
    (0..partitions).for_each(|at| all.add_partition_offset(topic, at, Offset::Beginning).unwrap());
    consumer.assign(&all).unwrap();
    let records = (0..count as usize).map(|_| consumer.poll(PATIENCE).unwrap().unwrap());
    records
        .map(|it| (it.partition(), it.key().unwrap_or_default().into(), it.payload().unwrap().into()))
        .collect()
}

fn kept_topic(result: &Value) -> &str {
    result["broker"]["kept_topics"][0].as_str().unwrap()
}

#[test]
fn every_group_on_every_topic_gets_every_record_and_commits_it() {
    let (broker, workspace) = (start_broker(), Workspace::new());
    let shape =
        "--topics 2 --partitions 5 --producers 3 --groups 2 --consumers 3 --threads 2 --record-size 100";
    let flags = format!("{shape} --rate 600 --spin 0 --commit-interval 200ms -b {}", broker.address());
    let (result, text) = workspace.bench(&flags, 0);
    assert_eq!(number(&result, "/check/read"), 2.0 * 600.0, "{text}");
    assert_eq!(number(&result, "/latency/end_to_end/count"), 2.0 * 600.0);
    assert!(number(&result, "/offset_commits") >= 12.0);
    assert_says(&text, "3 idempotent producers on each");
    // It leaves no group and no topic.
    let groups = workspace.run(&format!("groups list --json -b {}", broker.address())).expect(0);
    assert_eq!(groups.trim(), "[]");
    wait_until("the topics are gone", || bench_partitions(&broker.setup.data()).is_empty());
}

#[test]
fn a_group_has_a_member_for_each_consumer_and_ends_without_lag() {
    let (broker, workspace) = (start_broker(), Workspace::new());
    let flags = format!("--partitions 3 --consumers 4 --rate 300 --spin 0 --keep -b {}", broker.address());
    let (result, _) = workspace.bench(&flags, 0);
    let describe = format!("groups describe {}-group-0 --json -b {}", kept_topic(&result), broker.address());
    let described: Value = serde_json::from_str(&workspace.run(&describe).expect(0)).unwrap();
    let sum = |list: &str, of: fn(&Value) -> f64| {
        described[0][list].as_array().unwrap().iter().map(of).sum::<f64>()
    };
    assert_eq!(sum("members", |_| 1.0), 4.0, "{described}");
    assert_eq!(sum("offsets", |partition| number(partition, "/offset")), 300.0, "{described}");
}

#[test]
fn librdkafka_reads_each_codec_and_finds_each_key_where_it_would_put_it() {
    let (broker, mut placed) = (start_broker(), BTreeMap::new());
    let mut last = String::new();
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        let load =
            "produce --producers 1 --partitions 3 --keys 20 --key-skew 1 --linger 50ms --record-size 200";
        let flags =
            format!("{load} --rate 400 --spin 0 --compression {codec} --keep -b {}", broker.address());
        let (result, _) = Workspace::new().bench(&flags, 0);
        last = kept_topic(&result).to_owned();
        for (partition, key, value) in read(&broker, &last, 3, 400.0) {
            assert_eq!((value.len(), *placed.entry(key).or_insert(partition)), (200, partition));
        }
    }
    let producer: BaseProducer = config(&broker).set("partitioner", "murmur2").create().unwrap();
    placed.keys().for_each(|key| producer.send(BaseRecord::to(&last).key(key).payload("theirs")).unwrap());
    producer.flush(PATIENCE).unwrap();
    let theirs =
        read(&broker, &last, 3, 400.0 + placed.len() as f64).into_iter().filter(|it| it.2 == b"theirs");
    assert_eq!(BTreeMap::from_iter(theirs.map(|(partition, key, _)| (key, partition))), placed);
}

#[test]
fn batches_leave_by_linger_or_by_size() {
    let records_a_batch = |flags: &str| {
        let load = "produce --producers 1 --record-size 100 --rate 1000 --spin 0";
        let (result, _) = Workspace::new().bench(&format!("{load} {flags}"), 0);
        // A record takes 109 bytes, or 110 from the 65th on, and a batch 61 more.
        let records = number(&result, "/produced/records");
        records / ((number(&result, "/produced/batch_bytes") - 109.0 * records) / 61.0)
    };
    assert_eq!(records_a_batch("--batch-size 1151 --linger 1s").round(), 10.0);
    // A slow machine can only make a batch wait longer.
    assert!(records_a_batch("--linger 20ms") >= 19.0);
}

#[test]
fn a_broker_that_compresses_anew_passes_the_check() {
    let flags = "--producers 2 --compression lz4 --topic-config compression.type=gzip --rate 500 --spin 0";
    assert_eq!(number(&Workspace::new().bench(flags, 0).0, "/check/read"), 500.0);
}

#[test]
fn flat_out_every_acks_works_and_the_consumers_keep_up() {
    for acks in ["0", "1", "all"] {
        let (result, text) = Workspace::new().bench(
            &format!(
                "events --rate max --groups 2 --partitions 3 --acks {acks} --override spool.sync=background"
            ),
            0,
        );
        assert!(number(&result, "/check/read") > 0.0 && number(&result, "/check/expired") == 0.0, "{text}");
    }
}

#[test]
fn values_come_from_the_lines_of_a_file_however_it_was_saved() {
    let (broker, workspace) = (start_broker(), Workspace::new());
    let lines = ["{\"stamp\":\"......\",\"city\":\"Zürich\"}", "short", "{\"stamp\":\"......\",\"n\":2}"];
    let windows: Vec<u8> =
        format!("\u{feff}{}\r\n\r\n", lines.join("\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    for contents in [lines.join("\n").into_bytes(), windows] {
        fs::write(workspace.path("values.txt"), contents).unwrap();
        let flags =
            format!("produce --payload-file values.txt --rate 9 --spin 0 --keep -b {}", broker.address());
        let (result, _) = workspace.bench(&flags, 0);
        let ends: BTreeSet<_> =
            read(&broker, kept_topic(&result), 1, 9.0).into_iter().map(|it| it.2[16..].to_vec()).collect();
        assert_eq!(ends, lines.map(|line| line.as_bytes().get(16..).unwrap_or_default().to_vec()).into());
    }
}

#[test]
fn a_backlog_is_built_dropped_from_the_cache_and_drained() {
    let flags =
        "backlog --groups 2 --paused-groups 1 --partitions 2 --rate 1000 --spin 0 --backlog 1MiB --cold";
    let (result, text) = Workspace::new().bench(flags, 0);
    assert!(number(&result, "/backlog/bytes") >= f64::from(1 << 20));
    assert!(
        number(&result, "/backlog/paused_seconds") > 0.0 && number(&result, "/backlog/drain_seconds") > 0.0
    );
    assert!(number(&result, "/broker/disk_read_bytes") > 0.0);
    // Only the group that reads on is timed in the pause.
    let in_the_pause = |measure| number(&result, &format!("/backlog/latency/{measure}/paused/count"));
    assert!(in_the_pause("end_to_end") < 1.5 * in_the_pause("ack"));
    assert!(text.starts_with("The consumers drained a backlog of"), "{text}");
}

#[test]
fn offset_commits_are_a_load_of_their_own() {
    let (result, text) = Workspace::new().bench("commits --connections 3 --partitions 2", 0);
    assert_eq!(number(&result, "/produced/records"), 2.0 * number(&result, "/produced/requests"));
    assert!(number(&result, "/latency/commit/count") > 0.0);
    assert_says(&text, "commits/s");
}

#[test]
fn each_named_load_runs() {
    for (name, less) in [
        ("logs", ""),
        ("events", ""),
        ("many-producers", "--producers 100"),
        ("many-partitions", "--partitions 5"),
    ] {
        let (result, _) = Workspace::new().bench(&format!("{name} {less} --rate 500 --spin 0"), 0);
        assert_eq!(result["name"], name);
        assert!(number(&result, "/check/read") > 400.0);
    }
}
