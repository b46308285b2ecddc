//! Batches that Java could not read are refused, and a refusal names each record that is to blame.

use std::sync::Mutex;

use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::types::RDKafkaErrorCode;
use rdkafka::{ClientConfig, ClientContext};

use crate::compaction;
use crate::support::*;

/// The replies to `batches`, in partitions 1 and up. Behind a batch that expands far, workers check them.
fn send(
    client: &mut Client,
    topic: &Topic,
    batches: &[&[u8]],
    on_workers: bool,
) -> Vec<PartitionProduceResponse> {
    let large = on_workers.then(|| keyed(&[("k", Some(&vec![0; 5 << 20]))]).compressed(Codec::Zstd).encode());
    let first = large.iter().map(|batch| (0, &batch[..]));
    let all: Vec<_> = first.chain((1..).zip(batches.iter().copied())).collect();
    let mut replies =
        client.call(&produce_request(topic, &all), PRODUCE).responses.remove(0).partition_responses;
    replies.split_off(on_workers.into())
}

fn listed(reply: &PartitionProduceResponse) -> (i16, Vec<i32>) {
    (reply.error_code, reply.record_errors.iter().map(|record| record.batch_index).collect())
}

#[test]
fn each_frame_gets_its_verdict_on_the_reactor_and_off_it_also_where_it_is_compressed_anew() {
    let (broker, frames) = (Broker::start(&["spool.sync=background"]), frames());
    let mut client = broker.client();
    for stored_as in ["producer", "gzip"] {
        let topic = client.create(stored_as, 2, &[&format!("compression.type={stored_as}")]);
        // After it the shard has the room to decode zstd in one call.
        client.produce(&topic, 0, &Batch::of([vec![0; 2 << 20]]).compressed(Codec::Zstd));
        let mut taken = 0;
        for (frame, on_workers) in frames.iter().flat_map(|frame| [(frame, false), (frame, true)]) {
            // Compressing the large batch each time would take long.
            if on_workers && stored_as == "gzip" && !frame.name.contains("linked") {
                continue;
            }
            let reply = send(&mut client, &topic, &[&frame.batch], on_workers).remove(0);
            let expected = if frame.verdict == Verdict::Taken { 0 } else { code::INVALID_RECORD };
            assert_eq!(listed(&reply), (expected, vec![]), "{}: {:?}", frame.name, reply.error_message);
            if frame.name.contains("linked") {
                assert!(reply.error_message.unwrap().contains("independent blocks"));
            }
            taken += i64::from(expected == 0);
        }
        assert_eq!(client.offset(&topic, 1, LATEST), taken);
    }
}

#[test]
fn such_batches_of_an_older_release_open_and_are_copied_and_compacted() {
    let mut cluster = Cluster::start(&["log.cleaner.backoff.ms=10"]);
    let topic = cluster.create("t", &[&[1]], &["min.insync.replicas=1"]);
    let (lz4, zstd) =
        (keyed(&[("a", Some(b"1")), ("b", Some(b"2"))]), keyed(&[("a", Some(b"3")), ("c", Some(b"4"))]));
    let (lz4, zstd) = (lz4.compressed(Codec::Lz4), zstd.compressed(Codec::Zstd));
    let old = [
        lz4.wrap(&lz4_linked(&lz4.plain_records())),
        zstd.wrap(&zstd_with_a_huge_window(&zstd.plain_records())),
    ];
    // Each takes the place of a batch of its size that differs only in its frame's header.
    let mut small_window = zstd_with_a_huge_window(&zstd.plain_records());
    small_window[5] = 0;
    for batch in [lz4.encode(), zstd.wrap(&small_window)] {
        assert_eq!(cluster.client(1).try_produce(&topic, 0, &batch).error_code, 0);
    }
    cluster.stop(1);
    let segment = files(&cluster.setup(1).folder(&topic, 0), "log").remove(0);
    write_at(&segment, CRC_AT, &old[0][CRC_AT..]);
    write_at(&segment, old[0].len() + CRC_AT, &old[1][CRC_AT..]);
    cluster.start_nodes(&[1]);
    cluster.await_isr(&topic, 0, &[1]);

    assert_eq!(cluster.client(1).reassign(&topic, 0, Some(&[2])), 0);
    cluster.await_isr(&topic, 0, &[2]);
    let mut client = cluster.client(2);
    wait_until("the new leader serves", || client.list_offset(&topic, 0, LATEST).offset == 4);
    assert!(client.read_bytes(&topic, 0).ends_with(&old[1][CRC_AT..]));
    assert_eq!(client.offset(&topic, 0, lz4.records[0].timestamp), 0);

    client.produce(&topic, 0, &keyed(&[("c", Some(b"5"))]));
    let compact = edits((2, "t"), &["cleanup.policy=compact", compaction::EAGER]);
    assert_eq!(client.call(&alter_request([compact]), 1).responses[0].error_code, 0);
    let counts =
        |bytes: &[u8]| Vec::from_iter(split_batches(bytes).iter().map(|batch| batch.bytes[COUNT_AT + 3]));
    wait_until("the log is compacted", || counts(&client.read_bytes(&topic, 0)) == [1, 1, 1]);
    let values = client.consume(&topic).into_iter().map(|record| record.value.unwrap());
    assert_eq!(values.collect::<Vec<_>>(), [b"2", b"3", b"5"]);
    // What compaction has rewritten would pass today.
    assert_eq!(client.read_bytes(&topic, 0)[HEADER_BYTES + 4], 0x60);
}

#[test]
fn each_bad_record_is_listed_and_a_bad_time_decides_the_error() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 7, &["cleanup.policy=compact", "message.timestamp.before.max.ms=7200000"]);
    let now = now_ms();
    for (codec, on_workers) in [(Codec::None, false), (Codec::Lz4, false), (Codec::Zstd, true)] {
        let good = || keyed(&[("k", None); 4]).compressed(codec);
        let mut keyless = good();
        [1, 3].into_iter().for_each(|index| keyless.records[index].key = None);
        let timeless = good().at(&[now - 3 * HOUR_MS, -1, now + 2 * HOUR_MS, now]);
        let both = keyless.clone().at(&[now, now, now + 2 * HOUR_MS, now + 2 * HOUR_MS]);
        let stamped = Batch { flags: LOG_APPEND_TIME, ..good() };
        let broken = keyless.wrap(&codec.compress(&[keyless.plain_records(), vec![0]].concat()));
        let batches =
            [keyless.encode(), good().encode(), timeless.encode(), both.encode(), stamped.encode(), broken];
        let replies = send(&mut client, &topic, &batches.each_ref().map(|batch| &batch[..]), on_workers);
        let expected = [
            (code::INVALID_RECORD, vec![1, 3]),
            (0, vec![]),
            (code::INVALID_TIMESTAMP, vec![0, 2]),
            (code::INVALID_TIMESTAMP, vec![1, 2, 3]),
            (code::INVALID_TIMESTAMP, vec![0, 1, 2, 3]),
            (code::INVALID_RECORD, vec![]),
        ];
        assert_eq!(replies.iter().map(listed).collect::<Vec<_>>(), expected, "{codec:?}");
        let message =
            |index: usize| replies[3].record_errors[index].batch_index_error_message.clone().unwrap();
        assert!(message(0).contains("no key") && message(1).contains("message.timestamp.after.max.ms"));
    }
    assert_eq!(client.offset(&topic, 1, LATEST), 0);
}

#[test]
fn a_reply_lists_ten_thousand_records_and_then_the_first_of_each_batch() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 3, &["cleanup.policy=compact"]);
    let mut batch = Batch::of([""; 10_500]).compressed(Codec::Gzip);
    batch.records[10_499].key = Some(vec![]);
    batch.records[10_499].timestamp += 2 * HOUR_MS;
    for on_workers in [false, true] {
        let replies = send(&mut client, &topic, &[&batch.encode()[..]; 2], on_workers);
        assert_eq!(listed(&replies[0]), (code::INVALID_TIMESTAMP, (0..10_000).collect()));
        assert_eq!(listed(&replies[1]), (code::INVALID_TIMESTAMP, vec![0]));
        assert!(replies[0].error_message.as_ref().unwrap().contains("10500 bad records"));
    }
}

#[derive(Default)]
struct Reports(Mutex<Vec<Option<RDKafkaErrorCode>>>);

impl ClientContext for Reports {}

impl ProducerContext for Reports {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult, (): ()) {
        self.0.lock().unwrap().push(result.as_ref().err().and_then(|(error, _)| error.rdkafka_error_code()));
    }
}

#[test]
fn librdkafka_tells_an_application_which_records_to_send_again() {
    let broker = Broker::start(&[]);
    let topic = broker.client().create("t", 1, &["cleanup.policy=compact"]);
    let producer: BaseProducer<Reports> = ClientConfig::new()
        .set("bootstrap.servers", broker.address().to_string())
        .set("linger.ms", "200000")
        .set("batch.num.messages", "4")
        .create_with_context(Reports::default())
        .unwrap();
    producer.client().fetch_metadata(Some("t"), PATIENCE).unwrap();
    let send = |keys: [Option<&str>; 4]| {
        for key in keys {
            producer.send(BaseRecord { key, ..BaseRecord::to("t").partition(0).payload("v") }).unwrap();
        }
        wait_until("each record has its report", || {
            producer.poll(std::time::Duration::ZERO);
            producer.context().0.lock().unwrap().len() == keys.len()
        });
        std::mem::take(&mut *producer.context().0.lock().unwrap())
    };
    let (innocent, bad) =
        (Some(RDKafkaErrorCode::InvalidDifferentRecord), Some(RDKafkaErrorCode::InvalidRecord));
    assert_eq!(send([Some("k"), None, Some("k"), None]), [innocent, bad, innocent, bad]);
    assert_eq!(send([Some("k"); 4]), [None; 4]);
    assert_eq!(broker.client().offset(&topic, 0, LATEST), 4);
}
