//! Compaction keeps the last record of each key exactly as it was, and consumers get past what it removed.

use std::collections::BTreeMap;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use crate::configs::alter;
use crate::support::*;

/// A cleaner that is always looking, and small segments.
pub fn setup(settings: &[&str]) -> Setup {
    let base = ["log.cleaner.backoff.ms=10", "log.cleanup.policy=compact", "log.segment.bytes=2000"];
    Setup::new(&[&base, settings].concat())
}

/// With it every record is compacted soon, also those of the active segment.
pub const EAGER: &str = "max.compaction.lag.ms=1";

/// The last record of each key, in order of offset.
pub fn latest(records: &[Decoded]) -> Vec<Decoded> {
    let by_key: BTreeMap<_, _> = records.iter().map(|record| (&record.key, record)).collect();
    let mut latest: Vec<_> = by_key.into_values().cloned().collect();
    latest.sort_by_key(|record| record.offset);
    latest
}

/// Produces `batch`, and returns its records as a consumer should see them.
pub fn send(client: &mut Client, topic: &Topic, batch: &Batch) -> Vec<Decoded> {
    let base = client.produce(topic, 0, batch);
    decode_records(&batch.encode()).into_iter().map(|r| Decoded { offset: base + r.offset, ..r }).collect()
}

/// `count` batches of one record, with `keys` keys in turn.
pub fn churn(client: &mut Client, topic: &Topic, count: usize, keys: usize) -> Vec<Decoded> {
    let batch = |n: usize| keyed(&[(&format!("key {}", n % keys), Some(&noise(n as u64, 300)))]);
    (0..count).flat_map(|n| send(client, topic, &batch(n))).collect()
}

pub fn await_records(client: &mut Client, topic: &Topic, expected: &[Decoded]) {
    wait_until("the log is compacted", || client.consume(topic).len() <= expected.len());
    assert_eq!(client.consume(topic), expected);
}

/// Returns once the cleaner has had its chance at every topic of a broker with one shard.
fn await_cleaner(client: &mut Client, name: &str) {
    let topic = client.create(name, 1, &[EAGER]);
    for _ in 0..2 {
        let sent = churn(client, &topic, 2, 1);
        await_records(client, &topic, &latest(&sent));
    }
}

#[test]
fn survivors_stay_as_they_were_in_every_codec_with_a_small_key_map() {
    let setup = setup(&["log.cleaner.dedupe.buffer.size=1024", "log.index.interval.bytes=100"]);
    let broker = setup.clone().set("log.cleaner.enable=false").start();
    let mut client = broker.client();
    let (topic, id) = (client.create("t", 1, &[EAGER]), client.new_producer_id());
    let (mut random, mut sent, start) = (Random(4), Vec::new(), now_ms() - HOUR_MS);
    let mut batch = keyed(&[]);
    for (round, codec) in (0..60).zip([Codec::None].into_iter().chain(Codec::COMPRESSING).cycle()) {
        let record = |n| Record {
            timestamp: start + random.below(1000) as i64,
            key: Some(format!("key {}", random.below(90)).into()),
            value: (n != 3).then(|| noise(random.number(), 20)),
            headers: vec![("twice", Some("1")), ("null", None), ("twice", Some("2"))],
        };
        batch =
            Batch { records: (0..5).map(record).collect(), ..batch }.compressed(codec).by(id, 0, round * 5);
        sent.extend(send(&mut client, &topic, &batch));
    }
    assert_eq!(client.consume(&topic), sent);
    broker.stop();

    let (mut broker, folder, expected) = (setup.start(), setup.folder(&topic, 0), latest(&sent));
    await_records(&mut broker.client(), &topic, &expected);
    assert!(broker.metric("spool_cleaner_passes_total") > 1);
    for end in [Broker::kill, Broker::stop] {
        broker = end(broker).start();
        let mut client = broker.client();
        assert_eq!(client.consume(&topic), expected);
        assert_eq!([EARLIEST, LATEST].map(|time| client.offset(&topic, 0, time)), [0, 300]);
        assert_eq!(client.produce(&topic, 0, &batch), 295, "a retry is still known");
        for time in (start..start + 1000).step_by(97) {
            let first = expected.iter().find(|record| record.timestamp >= time);
            assert_eq!(client.offset(&topic, 0, time), first.map_or(-1, |record| record.offset));
        }
    }
    broker.stop();
    assert!(files(&folder, "log").iter().map(|segment| check_indexes(segment).0).sum::<usize>() > 0);
}

#[test]
fn segments_merge_and_a_removed_offset_leads_to_the_next_record() {
    let broker = setup(&[]).start();
    let mut client = broker.client();
    let topic = client.create("t", 1, &[EAGER]);
    let expected = latest(&churn(&mut client, &topic, 50, 2));
    await_records(&mut client, &topic, &expected);
    wait_until("the segments have merged", || files(&broker.setup.folder(&topic, 0), "log").len() <= 4);
    for offset in 0..49 {
        assert_eq!(decode_records(records(&client.fetch(&topic, 0, offset)))[0], expected[0]);
    }
    wait_until("the work is counted", || broker.metric("spool_cleaner_removed_records_total") == 48);
}

#[test]
fn a_tombstone_stays_until_its_horizon_and_then_consumers_still_reach_the_end() {
    let broker = setup(&[]).start();
    let mut client = broker.client();
    let kept = client.create("kept", 1, &[EAGER, "delete.retention.ms=3600000"]);
    let gone = client.create("gone", 1, &[EAGER, "delete.retention.ms=1"]);
    for topic in [&kept, &gone] {
        let mut sent = send(&mut client, topic, &keyed(&[("stays", Some(b"1"))]));
        sent.extend(churn(&mut client, topic, 12, 1));
        sent.extend(send(&mut client, topic, &keyed(&[("key 0", None)])));
        await_records(&mut client, topic, &latest(&sent)[..if topic.id == kept.id { 2 } else { 1 }]);
    }
    let stamped =
        |client: &mut Client| split_batches(records(&client.fetch(&kept, 0, 13)))[0].attributes() & 0x40 != 0;
    wait_until("the tombstone has a delete horizon", || stamped(&mut client));

    let consumer: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", broker.address().to_string())
        .set("group.id", "unused")
        .set("enable.auto.commit", "false")
        .set("enable.partition.eof", "true")
        .set("check.crcs", "true")
        .set("fetch.wait.max.ms", "20")
        .create()
        .unwrap();
    let mut assignment = TopicPartitionList::new();
    assignment.add_partition_offset("gone", 0, Offset::Beginning).unwrap();
    consumer.assign(&assignment).unwrap();
    let next = || consumer.poll(PATIENCE).expect("an event in time").map(|message| message.offset());
    assert_eq!([next(), next()], [Ok(0), Err(KafkaError::PartitionEOF(0))]);
}

#[test]
fn the_lag_the_ratio_and_the_policy_hold_compaction_back_also_after_a_restart() {
    let broker = setup(&["spool.cores=1"]).start();
    let mut client = broker.client();
    let settings = [
        "min.compaction.lag.ms=3600000",
        "min.cleanable.dirty.ratio=1",
        "cleanup.policy=delete",
        "segment.bytes=100000",
    ];
    let topics: Vec<_> =
        (0..).zip(settings).map(|(n, setting)| client.create(&format!("t{n}"), 1, &[setting])).collect();
    topics.iter().for_each(|topic| drop(churn(&mut client, topic, 20, 1)));
    await_cleaner(&mut client, "first");
    assert!(topics.iter().all(|topic| client.consume(topic).len() == 20));

    let mostly_clean = client.create("mostly-clean", 1, &["min.cleanable.dirty.ratio=0.9"]);
    let setup = broker.stop();
    let broker = setup.clone().set("log.cleaner.threads=0").start();
    churn(&mut broker.client(), &mostly_clean, 40, 38);
    churn(&mut broker.client(), &mostly_clean, 6, 1);
    broker.stop();
    let broker = setup.start();
    await_cleaner(&mut broker.client(), "second");
    let left = broker.client().consume(&mostly_clean).len();
    assert!(left < 46);
    let broker = broker.stop().start();
    let mut client = broker.client();
    churn(&mut client, &mostly_clean, 12, 1);
    await_cleaner(&mut client, "third");
    assert_eq!(client.consume(&mostly_clean).len(), left + 12);
}

#[test]
fn compact_and_delete_does_both() {
    let broker = setup(&["log.retention.check.interval.ms=10"]).start();
    let mut client = broker.client();
    let topic = client.create("t", 1, &["cleanup.policy=compact,delete", "retention.ms=3600000", EAGER]);
    send(&mut client, &topic, &keyed(&[("old", Some(&noise(0, 1800)))]).at(&[now_ms() - 5 * HOUR_MS]));
    let expected = latest(&churn(&mut client, &topic, 20, 3));
    await_records(&mut client, &topic, &expected);
    assert_eq!(client.offset(&topic, 0, EARLIEST), 1);
}

#[test]
fn a_batch_of_megabytes_is_thinned() {
    let broker = setup(&["message.max.bytes=10000000", "log.segment.bytes=10000000"]).start();
    let (mut client, value) = (broker.client(), noise(0, 1 << 20));
    let topic = client.create("t", 1, &[EAGER]);
    let sent =
        send(&mut client, &topic, &keyed(&["a", "b", "a", "c", "b"].map(|key| (key, Some(&value[..])))));
    wait_until("a pass has ended", || broker.metric("spool_cleaner_passes_total") > 0);
    assert!(client.consume(&topic) == sent[2..]);
}

#[test]
fn changed_settings_reach_the_cleaner_at_once() {
    let broker = setup(&["log.cleaner.io.max.bytes.per.second=0.5"]).start();
    let mut client = broker.client();
    let topic = client.create("t", 1, &["cleanup.policy=delete", EAGER]);
    client.produce(&topic, 0, &Batch::of(["without a key"]));
    let expected = latest(&churn(&mut client, &topic, 20, 2));
    alter(&mut client, (2, "t"), &["cleanup.policy=compact"]);
    wait_until("a pass has begun", || broker.metric("spool_cleaner_read_bytes_total") > 0);
    alter(&mut client, (4, ""), &["log.cleaner.io.max.bytes.per.second=1e9"]);
    await_records(&mut client, &topic, &expected);
}

#[test]
fn committed_offsets_load_from_their_compacted_log() {
    let (broker, mut client, topic) = start_for_groups(&[
        "log.cleaner.backoff.ms=10",
        "log.cleaner.max.compaction.lag.ms=1",
        "log.cleaner.delete.retention.ms=1",
    ]);
    for offset in 0..20 {
        commit(
            &mut client,
            &commit_request("g", &topic, &[(0, offset, ""), (offset as i32 / 10 + 1, 7, "")]),
        );
    }
    assert_eq!(client.call(&offset_delete_request("g", &topic, &[2]), 0).error_code, 0);
    // Of 40 commits and a tombstone, two commits stay.
    wait_until("the log is compacted", || broker.metric("spool_cleaner_removed_records_total") >= 39);
    let broker = broker.kill().start();
    assert_eq!(committed(&mut broker.client(), "g"), [(0, 19, String::new()), (1, 7, String::new())]);
}
