//! Produce: what is stored, what is refused, and in which order.

use kafka_protocol::messages::{FetchRequest, ListOffsetsRequest, MetadataRequest, ProduceRequest};

use crate::support::*;

#[test]
fn every_codec_is_stored_as_it_was_sent() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let mut batch = Batch::of([vec![], vec![], "long ".repeat(30_000).into_bytes()]);
    batch.records[0].key = Some(b"tombstone".to_vec());
    batch.records[0].value = None;
    batch.records[1].key = Some(vec![]);
    batch.records[1].headers =
        vec![("twice", Some("1")), ("twice", Some("2")), ("null", None), ("", Some(""))];
    batch.records[2].timestamp -= 5;
    for (round, codec) in [Codec::None].into_iter().chain(Codec::COMPRESSING).enumerate() {
        let sent = batch.clone().compressed(codec).encode();
        let result = client.try_produce(&topic, 0, &sent);
        assert_eq!((result.error_code, result.base_offset), (0, 3 * round as i64), "{codec:?}");
        let data = client.fetch(&topic, 0, result.base_offset);
        let [stored] = &split_batches(records(&data))[..] else { panic!("{codec:?}: not one batch") };
        assert_eq!(stored.base_offset(), result.base_offset);
        assert_eq!(stored.bytes[12..MAGIC_AT], [0; 4], "the leader epoch is stamped");
        assert!(stored.bytes[MAGIC_AT..] == sent[MAGIC_AT..], "{codec:?} was changed");
    }
    assert!(log_bytes(&broker.setup.folder(&topic, 0)) == client.read_bytes(&topic, 0));
}

#[test]
fn acks_0_gets_no_reply_and_keeps_its_place_in_the_order() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    for (value, acks) in [("a", 0), ("b", 1), ("c", 0), ("d", -1), ("e", 0)] {
        let request = produce_request(&topic, &[(0, Batch::of([value]).encode())]).with_acks(acks);
        if acks == 0 {
            client.tell(&request, PRODUCE);
        } else {
            assert_eq!(client.call(&request, PRODUCE).responses[0].partition_responses[0].error_code, 0);
        }
    }
    assert_eq!(client.read_values(&topic, 0), [b"a", b"b", b"c", b"d", b"e"]);
}

#[test]
fn acks_0_is_stored_though_the_client_hangs_up_at_once() {
    let broker = Broker::start(&[]);
    let mut reader = broker.client();
    let topic = reader.create("t", 1, &[]);
    let mut writer = broker.client();
    for _ in 0..50 {
        writer.tell(&produce_request(&topic, &[(0, Batch::of(["x"]).encode())]).with_acks(0), PRODUCE);
    }
    drop(writer);
    wait_until("all are stored", || reader.offset(&topic, 0, LATEST) == 50);
}

#[test]
fn an_error_under_acks_0_closes_the_connection() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    client.tell(&produce_request(&Topic::missing(), &[(0, Batch::of(["x"]).encode())]).with_acks(0), PRODUCE);
    client.expect_closed("acks=0 to a missing topic");
}

#[test]
fn other_acks_are_refused() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    for acks in [2, -2] {
        let response =
            client.call(&produce_request(&topic, &[(0, Batch::of(["x"]).encode())]).with_acks(acks), PRODUCE);
        assert_eq!(response.responses[0].partition_responses[0].error_code, code::INVALID_REQUIRED_ACKS);
    }
    assert_eq!(client.offset(&topic, 0, LATEST), 0);
}

#[test]
fn a_bad_batch_gets_kafkas_error_and_is_not_stored() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let batch = Batch::of(["one", "two"]);
    let good = batch.encode();
    let mut flipped = good.clone();
    flipped[HEADER_BYTES + 7] ^= 1;
    let counted = |count: i32, last_delta: i32| {
        patched(
            patched(good.clone(), COUNT_AT, &count.to_be_bytes()),
            LAST_DELTA_AT,
            &last_delta.to_be_bytes(),
        )
    };
    let cases = [
        ("a bad checksum", flipped, code::CORRUPT_MESSAGE),
        ("no batch", vec![], code::INVALID_RECORD),
        ("two batches", good.repeat(2), code::INVALID_RECORD),
        ("half a batch", good[..good.len() - 5].to_vec(), code::INVALID_RECORD),
        ("magic 1", patched(good.clone(), MAGIC_AT, &[1]), code::INVALID_RECORD),
        ("no records", Batch::of([""; 0]).encode(), code::INVALID_RECORD),
        ("a count that disagrees with the offsets", counted(2, 5), code::INVALID_RECORD),
        ("fewer records than counted", counted(3, 2), code::INVALID_RECORD),
        ("more records than counted", counted(1, 0), code::INVALID_RECORD),
        ("a huge count", counted(i32::MAX, i32::MAX - 1), code::INVALID_RECORD),
        ("a control batch", Batch { flags: CONTROL, ..batch.clone() }.encode(), code::INVALID_RECORD),
        ("a producer without a sequence", batch.clone().by(5, 0, -1).encode(), code::INVALID_RECORD),
        ("a time far ahead", batch.clone().at(&[now_ms() + 2 * HOUR_MS]).encode(), code::INVALID_TIMESTAMP),
    ];
    let mut wrong = Vec::new();
    for (what, bytes, expected) in cases {
        let result = client.try_produce(&topic, 0, &bytes);
        if (result.error_code, result.base_offset) != (expected, -1) {
            wrong.push(format!(
                "{what}: error {} at offset {}, not {expected}",
                result.error_code, result.base_offset
            ));
        }
    }
    assert_eq!(wrong, [""; 0]);
    assert_eq!(client.produce(&topic, 0, &batch), 0);
}

/// Kafka's answer to these depends on which of its exceptions escapes, so any error will do.
#[test]
fn a_valid_checksum_does_not_excuse_what_it_covers() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let batch = Batch::of(["one", "two"]);
    let plain = batch.plain_records();
    let mut endless = Vec::new();
    put_varint(&mut endless, i32::MAX.into());
    let mut cases = vec![
        ("an unknown codec".to_owned(), Batch { flags: 7, ..batch.clone() }.encode()),
        ("a transaction".to_owned(), Batch { flags: TRANSACTIONAL, ..batch.clone().by(5, 0, 0) }.encode()),
    ];
    for codec in [Codec::None].into_iter().chain(Codec::COMPRESSING) {
        let wrap = |payload: &[u8]| batch.clone().compressed(codec).wrap(payload);
        let whole = codec.compress(&plain);
        cases.extend([
            (format!("{codec:?}: noise"), wrap(&noise(1, 100))),
            (format!("{codec:?}: half a stream"), wrap(&whole[..whole.len() / 2])),
            (format!("{codec:?}: a record cut short"), wrap(&codec.compress(&plain[..plain.len() - 2]))),
            (format!("{codec:?}: a record without end"), wrap(&codec.compress(&endless))),
        ]);
    }
    for (what, bytes) in cases {
        assert_ne!(client.try_produce(&topic, 0, &bytes).error_code, 0, "{what}");
    }
    assert_eq!(client.produce(&topic, 0, &batch), 0);
}

#[test]
fn partitions_of_one_request_succeed_and_fail_apart() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 3, &[]);
    let good = Batch::of(["x"]).encode();
    let mut bad = good.clone();
    bad[CRC_AT] ^= 1;
    let request = produce_request(&topic, &[(0, &good), (1, &bad), (2, &good), (3, &good), (-1, &good)]);
    let results = client.call(&request, PRODUCE).responses.remove(0).partition_responses;
    let mut errors: Vec<_> = results.iter().map(|result| (result.index, result.error_code)).collect();
    errors.sort();
    let unknown = code::UNKNOWN_TOPIC_OR_PARTITION;
    assert_eq!(errors, [(-1, unknown), (0, 0), (1, code::CORRUPT_MESSAGE), (2, 0), (3, unknown)]);
    assert_eq!([0, 1, 2].map(|partition| client.offset(&topic, partition, LATEST)), [1, 0, 1]);
}

#[test]
fn a_missing_topic_is_not_created() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let request = produce_request(&Topic::missing(), &[(0, Batch::of(["x"]).encode())]);
    for (version, expected) in [(12, code::UNKNOWN_TOPIC_OR_PARTITION), (13, code::UNKNOWN_TOPIC_ID)] {
        assert_eq!(client.call(&request, version).responses[0].partition_responses[0].error_code, expected);
    }
    assert_eq!(client.topic_names(), [""; 0]);
}

#[test]
fn zstd_needs_produce_v7() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let request = produce_request(&topic, &[(0, Batch::of(["x"]).compressed(Codec::Zstd).encode())]);
    for (version, expected) in [(6, code::UNSUPPORTED_COMPRESSION_TYPE), (7, 0)] {
        assert_eq!(client.call(&request, version).responses[0].partition_responses[0].error_code, expected);
    }
}

#[test]
fn a_compacted_topic_needs_keys() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &["cleanup.policy=compact"]);
    for codec in [Codec::None, Codec::Lz4] {
        let mut batch = Batch::of(["a", "b"]).compressed(codec);
        batch.records[0].key = Some(b"k".to_vec());
        assert_eq!(client.try_produce(&topic, 0, &batch.encode()).error_code, code::INVALID_RECORD);
        batch.records[1].key = Some(vec![]);
        assert_eq!(client.try_produce(&topic, 0, &batch.encode()).error_code, 0);
    }
}

#[test]
fn log_append_time_replaces_the_producers_time() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &["message.timestamp.type=LogAppendTime"]);
    for codec in [Codec::None, Codec::Gzip] {
        let before = now_ms();
        let result = client.try_produce(
            &topic,
            0,
            &Batch::of(["a", "b"]).at(&[1000, before + 9 * HOUR_MS]).compressed(codec).encode(),
        );
        assert_eq!(result.error_code, 0);
        // A coarse clock may trail this one by a tick.
        assert!((before - 20..=now_ms()).contains(&result.log_append_time_ms), "{result:?}");
        let data = client.fetch(&topic, 0, result.base_offset);
        let stored = &split_batches(records(&data))[0];
        assert_eq!(
            (stored.attributes(), stored.max_timestamp()),
            (LOG_APPEND_TIME | codec.id(), result.log_append_time_ms)
        );
    }
    assert_eq!(client.offset(&topic, 0, 2000), 0);
    assert_eq!(client.offset(&topic, 0, now_ms() + HOUR_MS), -1);
}

#[test]
fn a_topic_can_bound_how_old_a_record_is() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &["message.timestamp.before.max.ms=3600000"]);
    let batch = Batch::of(["new", "old"]).at(&[now_ms(), now_ms() - 2 * HOUR_MS]);
    assert_eq!(client.try_produce(&topic, 0, &batch.encode()).error_code, code::INVALID_TIMESTAMP);
    assert_eq!(client.produce(&topic, 0, &batch.at(&[now_ms() - HOUR_MS / 2])), 0);
}

#[test]
fn a_wrong_max_timestamp_does_not_mislead_the_time_index() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let t = now_ms();
    // Older Sarama sends -1 here.
    let batch =
        patched(Batch::of(["a", "b"]).at(&[t, t + 10]).encode(), MAX_TIMESTAMP_AT, &(-1_i64).to_be_bytes());
    assert_eq!(client.try_produce(&topic, 0, &batch).error_code, 0);
    assert_eq!(client.offset(&topic, 0, t + 5), 1);
    assert_eq!(client.read_values(&topic, 0), [b"a", b"b"]);
}

#[test]
fn requests_in_flight_keep_their_order_on_both_append_paths() {
    const ROUNDS: usize = 400;
    for path in ["uring", "pwrite"] {
        let broker = Broker::start(&[
            &format!("spool.append.path={path}"),
            "spool.cores=4",
            "log.segment.bytes=200000",
        ]);
        let mut client = broker.client();
        let topic = client.create("t", 4, &[]);
        // Large and small requests alternate, so that a later one could overtake.
        let value = |round: usize| noise(round as u64, if round.is_multiple_of(7) { 70_000 } else { 20 });
        let mut stream = Vec::new();
        for round in 0..ROUNDS {
            let request = produce_request(&topic, &[(round as i32 % 4, Batch::of([value(round)]).encode())]);
            stream.extend_from_slice(&client.frame(&request, PRODUCE));
        }
        let mut writer = client.stream.try_clone().unwrap();
        let writing = std::thread::spawn(move || std::io::Write::write_all(&mut writer, &stream).unwrap());
        for round in 0..ROUNDS {
            let response = client.receive::<ProduceRequest>(PRODUCE);
            let result = &response.responses[0].partition_responses[0];
            assert_eq!((result.error_code, result.base_offset), (0, round as i64 / 4), "{path}");
        }
        writing.join().unwrap();

        let mut stored = 0;
        for partition in 0..4 {
            let expected: Vec<_> = (partition as usize..ROUNDS).step_by(4).map(value).collect();
            assert!(client.read_values(&topic, partition) == expected, "{path}: partition {partition}");
            stored += log_bytes(&broker.setup.folder(&topic, partition)).len() as u64;
        }
        assert_eq!(broker.path_metric("spool_append_bytes_total", path), stored);
        assert_eq!(broker.metric("spool_append_bytes_total"), stored);
        let writes = broker.metric("spool_append_writes_total");
        assert!(writes > 0 && (path == "pwrite" || writes < ROUNDS as u64), "{path}: {writes} writes");
    }
}

#[test]
fn other_requests_wait_for_the_produces_before_them_and_hold_back_those_after() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 2, &[]);
    let mut stream = Vec::new();
    for round in 0..20 {
        let batch = Batch::of([format!("{round}")]).encode();
        stream.extend(
            client.frame(&produce_request(&topic, &[(0, &batch), (1, &batch)]).with_acks(1), PRODUCE),
        );
        stream.extend(client.frame(&metadata_request(&[], false), METADATA));
        stream.extend(client.frame(&list_offsets_request(&topic, 0, LATEST), LIST_OFFSETS));
        stream.extend(client.frame(&fetch_request(&topic, &[(1, round)]), FETCH));
    }
    client.offer(&stream);
    for round in 0..20 {
        client.receive::<ProduceRequest>(PRODUCE);
        client.receive::<MetadataRequest>(METADATA);
        assert_eq!(
            client.receive::<ListOffsetsRequest>(LIST_OFFSETS).topics[0].partitions[0].offset,
            round + 1
        );
        let fetched = partitions(client.receive::<FetchRequest>(FETCH));
        assert_eq!(values(records(&fetched[0])), [format!("{round}").into_bytes()]);
    }
}
