//! Writing, reading, finding and deleting records.

use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::*;

use crate::probe::Probe;
use crate::support::*;

pub fn run(probe: &mut Probe) {
    let settings = ["max.message.bytes=2000", "retention.ms=-1"];
    let (written, compacted) =
        (probe.create("written", 1, &settings), probe.create("compacted", 1, &["cleanup.policy=compact"]));
    versions::<ProduceRequest>().for_each(|version| produce(probe, &written, &compacted, version));

    let topic = probe.create("read", 2, &settings);
    for times in [[1000, 3000], [2000, 5000], [4000, 4500]] {
        probe.client.produce(&topic, 0, &Batch::of(["a", "b"]).at(&times));
    }
    fetch(probe, &topic);
    let packed = probe.create("packed", 1, &["compression.type=zstd", "retention.ms=-1"]);
    probe.client.produce(&packed, 0, &Batch::of(["a"]).at(&[1000]).compressed(Codec::Zstd));
    probe.ask_all("zstd topic", &fetch_request(&packed, &[(0, 0)]));
    list_offsets(probe, &topic);
    epochs(probe, &topic);
    delete_records(probe, &topic, &compacted);
}

fn produce(probe: &mut Probe, topic: &Topic, compacted: &Topic, version: i16) {
    let (batch, producer) = (|| Batch::of(["a", "b"]).at(&[1000, 1001]), 5000 + i64::from(version));
    let mut corrupt = batch().encode();
    *corrupt.last_mut().unwrap() ^= 1;
    let cases = [
        ("valid", batch().encode()),
        ("zstd", batch().compressed(Codec::Zstd).encode()),
        ("bad CRC", corrupt),
        ("too large", Batch::of([noise(1, 3000)]).encode()),
        ("two batches", batch().encode().repeat(2)),
        ("no batch", Vec::new()),
        ("wrong count", patched(batch().encode(), 57, &3_i32.to_be_bytes())),
        ("control batch", patched(batch().encode(), 21, &0x20_i16.to_be_bytes())),
        ("future time", batch().at(&[1000, 9_000_000_000_000]).encode()),
        ("idempotent", batch().by(producer, 1, 0).encode()),
        ("duplicate", batch().by(producer, 1, 0).encode()),
        ("sequence gap", batch().by(producer, 1, 7).encode()),
        ("old epoch", batch().by(producer, 0, 2).encode()),
    ];
    for (case, bytes) in cases {
        probe.ask(case, &produce_request(topic, &[(0, bytes)]), version);
    }
    let request = |topic, partition| produce_request(topic, &[(partition, batch().encode())]);
    probe.ask("bad acks", &request(topic, 0).with_acks(2), version);
    probe.ask("unknown partition", &request(topic, 5), version);
    probe.ask("no key", &request(compacted, 0), version);
    for codec in [Codec::None, Codec::Lz4] {
        let mut some = keyed(&[("k", None); 4]).compressed(codec);
        [1, 3].into_iter().for_each(|index| some.records[index].key = None);
        let late = some.clone().at(&[1000, 1000, 9_000_000_000_000]);
        for (case, batch) in [("some keys", some), ("keys and times", late)] {
            probe.ask(
                &format!("{case}, {codec:?}"),
                &produce_request(compacted, &[(0, batch.encode())]),
                version,
            );
        }
    }
    // Only Kafka takes it, so it goes where no other answer depends on that.
    let (apart, midway) =
        (probe.create(&format!("midway-{version}"), 1, &[]), batch().by(producer + 100, 0, 9));
    probe.ask("unknown producer", &produce_request(&apart, &[(0, midway.encode())]), version);
    let missing = Topic::missing();
    probe.ask("unknown topic", &request(&missing, 0), version);
    let id =
        probe.client.call(&metadata_request(&["__consumer_offsets"], false), METADATA).topics[0].topic_id;
    let internal = Topic { name: "__consumer_offsets".into(), id };
    probe.ask("internal topic", &request(&internal, 0), version);
}

fn fetch(probe: &mut Probe, topic: &Topic) {
    let at = |offset| fetch_request(topic, &[(0, offset)]);
    for (case, offset) in [
        ("from the start", 0),
        ("inside a batch", 3),
        ("at the end", 6),
        ("past the end", 7),
        ("negative", -1),
    ] {
        probe.ask_all(case, &at(offset));
    }
    probe.ask_all("tiny limit", &at(0).with_max_bytes(1));
    probe.ask_all("read committed", &at(0).with_isolation_level(1));
    probe.ask_all("unknown partition", &fetch_request(topic, &[(1, 0), (9, 0)]));
    probe.ask_all("unknown topic", &fetch_request(&Topic::missing(), &[(0, 0)]));
    probe.ask_from(7, "unknown session", &at(0).with_session_id(77).with_session_epoch(1));
    let mut newer = at(0);
    newer.topics[0].partitions[0].current_leader_epoch = 5;
    probe.ask_from(9, "newer epoch", &newer);
}

fn list_offsets(probe: &mut Probe, topic: &Topic) {
    let times = [
        ("earliest", -2),
        ("latest", -1),
        ("largest time", -3),
        ("local start", -4),
        ("tiered end", -5),
        ("next upload", -6),
        ("bad time", -9),
        ("by time", 2500),
        ("too late", 9000),
    ];
    for (case, time) in times {
        probe.ask_all(case, &list_offsets_request(topic, 0, time));
        probe.ask_all(&format!("{case}, empty log"), &list_offsets_request(topic, 1, time));
    }
    probe.ask_all("unknown partition", &list_offsets_request(topic, 9, LATEST));
    let mut twice = list_offsets_request(topic, 0, LATEST);
    twice.topics[0].partitions.extend_from_within(..);
    probe.ask_all("named twice", &twice);
}

fn epochs(probe: &mut Probe, topic: &Topic) {
    for (case, index, current, asked) in [
        ("current", 0, 0, 0),
        ("empty log", 1, -1, 0),
        ("future", 0, -1, 3),
        ("undefined", 0, -1, -1),
        ("newer epoch", 0, 4, 0),
        ("unknown partition", 9, -1, 0),
    ] {
        let partition = OffsetForLeaderPartition::default()
            .with_partition(index)
            .with_current_leader_epoch(current)
            .with_leader_epoch(asked);
        let topic =
            OffsetForLeaderTopic::default().with_topic(topic.wire_name()).with_partitions(vec![partition]);
        probe.ask_all(
            case,
            &OffsetForLeaderEpochRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic]),
        );
    }
}

fn delete_records(probe: &mut Probe, topic: &Topic, compacted: &Topic) {
    probe.ask_all("past the end", &delete_records_request(topic, 0, 7));
    probe.ask_all("negative", &delete_records_request(topic, 0, -2));
    probe.ask_all("unknown partition", &delete_records_request(topic, 9, 0));
    probe.ask_all("compacted", &delete_records_request(compacted, 0, 0));
    probe.ask_all("inside a batch", &delete_records_request(topic, 0, 3));
    probe.ask_all("backwards", &delete_records_request(topic, 0, 1));
    probe.ask_all("deleted records", &fetch_request(topic, &[(0, 2)]));
    probe.ask_all("first kept record", &fetch_request(topic, &[(0, 3)]));
    probe.ask_all("earliest after deletion", &list_offsets_request(topic, 0, EARLIEST));
    probe.ask_all("time of a deleted record", &list_offsets_request(topic, 0, 1000));
    probe.ask_all("everything", &delete_records_request(topic, 0, -1));
}
