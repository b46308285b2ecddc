//! Fetch without a session: offsets, byte limits and the long poll.

use std::time::Instant;

use kafka_protocol::messages::{FetchRequest, MetadataRequest};

use crate::support::*;

fn limited(topic: &Topic, offsets: &[(i32, i64)], each: i32, total: i32) -> FetchRequest {
    let mut request = fetch_request(topic, offsets).with_max_bytes(total);
    request.topics[0].partitions.iter_mut().for_each(|partition| partition.partition_max_bytes = each);
    request
}

#[test]
fn every_offset_leads_to_the_batch_that_holds_it() {
    let broker = Broker::start(&["log.segment.bytes=4000", "log.index.interval.bytes=500"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let mut random = Random(1);
    let mut bases = Vec::new();
    for _ in 0..80 {
        let batch = Batch::of(vec![noise(0, random.below(100)); 1 + random.below(4)]);
        let base = client.produce(&topic, 0, &batch);
        bases.extend(batch.records.iter().map(|_| base));
    }
    let check = |client: &mut Client| {
        for (offset, &base) in bases.iter().enumerate() {
            let data = client.fetch(&topic, 0, offset as i64);
            assert_eq!(split_batches(records(&data))[0].base_offset(), base, "offset {offset}");
        }
    };
    check(&mut client);
    check(&mut broker.stop().start().client());
}

#[test]
fn the_log_end_is_an_empty_success_and_beyond_it_an_error() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    client.fill(&topic, 0, 3, 10);
    for (topic, partition, offset, expected) in [
        (&topic, 0, 3, 0),
        (&topic, 0, 4, code::OFFSET_OUT_OF_RANGE),
        (&topic, 0, -1, code::OFFSET_OUT_OF_RANGE),
        (&topic, 0, i64::MAX, code::OFFSET_OUT_OF_RANGE),
        (&topic, 1, 0, code::UNKNOWN_TOPIC_OR_PARTITION),
        (&topic, -1, 0, code::UNKNOWN_TOPIC_OR_PARTITION),
        (&Topic::missing(), 0, 0, code::UNKNOWN_TOPIC_OR_PARTITION),
    ] {
        for version in [4, FETCH] {
            let data =
                partitions(client.call(&fetch_request(topic, &[(partition, offset)]), version)).remove(0);
            assert_eq!((data.error_code, records(&data).len()), (expected, 0), "{partition} at {offset}");
        }
    }
    let by_id = partitions(client.call(&fetch_request(&Topic::missing(), &[(0, 0)]), 13));
    assert_eq!((by_id[0].error_code, records(&by_id[0]).len()), (code::UNKNOWN_TOPIC_ID, 0));
}

#[test]
fn an_oversized_batch_is_returned_whole_for_the_first_partition_with_data_only() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 4, &[]);
    let sent = [1, 2, 3].map(|partition| client.fill(&topic, partition, 2, 5000));
    for (each, total) in [(100, 1 << 20), (1 << 20, 100), (0, 0)] {
        let request = limited(&topic, &[(0, 0), (2, 0), (1, 0), (3, 0)], each, total);
        let fetched = partitions(client.call(&request, FETCH));
        let got: Vec<_> = fetched.iter().map(|data| values(records(data))).collect();
        assert!(got == [&[], &[], &sent[1][..1], &[]], "limits {each} and {total}");
        assert_eq!(fetched.iter().map(|data| data.high_watermark).collect::<Vec<_>>(), [0, 2, 2, 2]);
    }
}

#[test]
fn a_reply_keeps_within_each_byte_limit() {
    let broker = Broker::start(&["fetch.max.bytes=30000"]);
    let mut client = broker.client();
    let topic = client.create("t", 4, &[]);
    for partition in 0..4 {
        client.fill(&topic, partition, 20, 1000);
    }
    let batch_bytes = Batch::of([[0; 1000]]).encode().len();
    for (each, total) in [(5000, 1 << 20), (5000, 12_000), (i32::MAX, i32::MAX)] {
        let fetched =
            partitions(client.call(&limited(&topic, &[(0, 0), (1, 0), (2, 0), (3, 0)], each, total), FETCH));
        let sizes: Vec<_> = fetched.iter().map(|data| records(data).len()).collect();
        let allowed = (total as usize).min(30_000).min(4 * each as usize);
        assert!(sizes.iter().all(|&size| size <= each as usize), "{sizes:?}");
        assert!(
            (allowed - 4 * batch_bytes..=allowed).contains(&sizes.iter().sum()),
            "{sizes:?} of {allowed}"
        );
    }
}

#[test]
fn a_long_poll_ends_when_any_of_its_partitions_gets_a_record() {
    let broker = Broker::start(&["spool.cores=4"]);
    let (mut producer, mut consumer) = (broker.client(), broker.client());
    let topic = producer.create("t", 4, &[]);
    let mut offsets = [(0, 0), (1, 0), (2, 0), (3, 0)];
    for partition in 0..4 {
        consumer.send(&fetch_request(&topic, &offsets).with_max_wait_ms(FOR_EVER_MS), FETCH);
        consumer.expect_silence();
        let sent = producer.fill(&topic, partition as i32, 1, 10);
        assert_eq!(values(records(&partitions(consumer.receive::<FetchRequest>(FETCH))[partition])), sent);
        offsets[partition].1 += 1;
    }
}

#[test]
fn no_wake_up_is_lost_when_a_fetch_and_a_produce_race() {
    let broker = Broker::start(&[]);
    let mut producer = broker.client();
    let mut consumers = [broker.client(), broker.client(), broker.client()];
    let topic = producer.create("t", 1, &[]);
    for offset in 0..200 {
        for consumer in &mut consumers {
            consumer.send(&fetch_request(&topic, &[(0, offset)]).with_max_wait_ms(FOR_EVER_MS), FETCH);
        }
        producer.produce(&topic, 0, &Batch::of([offset.to_be_bytes()]));
        for consumer in &mut consumers {
            assert_eq!(
                values(records(&partitions(consumer.receive::<FetchRequest>(FETCH))[0])),
                [offset.to_be_bytes()]
            );
        }
    }
}

#[test]
fn a_long_poll_waits_for_min_bytes_over_all_its_partitions() {
    let broker = Broker::start(&[]);
    let (mut producer, mut consumer) = (broker.client(), broker.client());
    let topic = producer.create("t", 2, &[]);
    producer.fill(&topic, 0, 1, 1000);
    consumer.send(
        &fetch_request(&topic, &[(0, 0), (1, 0)]).with_min_bytes(3000).with_max_wait_ms(FOR_EVER_MS),
        FETCH,
    );
    producer.fill(&topic, 1, 1, 1000);
    consumer.expect_silence();
    producer.fill(&topic, 0, 1, 1000);
    let fetched = partitions(consumer.receive::<FetchRequest>(FETCH));
    assert_eq!([0, 1].map(|index| values(records(&fetched[index])).len()), [2, 1]);
}

#[test]
fn a_consumer_on_a_rolled_segment_does_not_wait_for_min_bytes() {
    let broker = Broker::start(&["log.segment.bytes=1024"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let sent = client.fill(&topic, 0, 10, 600);
    let request = fetch_request(&topic, &[(0, 0)]).with_min_bytes(3000).with_max_wait_ms(FOR_EVER_MS);
    assert_eq!(values(records(&partitions(client.call(&request, FETCH))[0]))[0], sent[0]);
}

#[test]
fn a_long_poll_gives_what_there_is_at_max_wait_and_holds_back_later_requests() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let sent = client.fill(&topic, 0, 1, 10);
    let start = Instant::now();
    client.send(&fetch_request(&topic, &[(0, 0)]).with_min_bytes(10_000).with_max_wait_ms(300), FETCH);
    client.send(&metadata_request(&[], false), METADATA);
    assert_eq!(values(records(&partitions(client.receive::<FetchRequest>(FETCH))[0])), sent);
    assert!(start.elapsed().as_millis() >= 280, "answered after {:?}", start.elapsed());
    client.receive::<MetadataRequest>(METADATA);
}

#[test]
fn a_long_poll_does_not_wait_on_an_error_or_for_nothing() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 2, &[]);
    let mut errors = |offsets: &[(i32, i64)], min_bytes| -> Vec<_> {
        let request = fetch_request(&topic, offsets).with_min_bytes(min_bytes).with_max_wait_ms(FOR_EVER_MS);
        partitions(client.call(&request, FETCH)).iter().map(|data| data.error_code).collect()
    };
    assert_eq!(errors(&[(0, 0), (1, 9)], 1), [0, code::OFFSET_OUT_OF_RANGE]);
    assert_eq!(errors(&[(2, 0)], 1), [code::UNKNOWN_TOPIC_OR_PARTITION]);
    assert_eq!(errors(&[(0, 0)], 0), [0]);
    assert_eq!(errors(&[], 1), [0; 0]);
}

#[test]
fn a_consumer_that_hangs_up_during_a_long_poll_is_let_go() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    client.send(&fetch_request(&topic, &[(0, 0)]).with_max_wait_ms(FOR_EVER_MS), FETCH);
    client.expect_silence();
    drop(client);
    wait_until("the connection is gone", || broker.metric("spool_connections") == 0);
    assert_eq!(broker.client().produce(&topic, 0, &Batch::of(["x"])), 0);
}

#[test]
fn read_committed_sees_everything_when_there_are_no_transactions() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let sent = client.fill(&topic, 0, 3, 10);
    let data =
        partitions(client.call(&fetch_request(&topic, &[(0, 0)]).with_isolation_level(1), FETCH)).remove(0);
    assert_eq!((values(records(&data)), data.last_stable_offset), (sent, 3));
    assert_eq!(data.aborted_transactions.unwrap_or_default(), []);
    let latest = client.call(&list_offsets_request(&topic, 0, LATEST).with_isolation_level(1), LIST_OFFSETS);
    assert_eq!(latest.topics[0].partitions[0].offset, 3);
}

#[test]
fn a_leader_epoch_from_the_future_is_refused() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let current =
        client.call(&metadata_request(&["t"], false), METADATA).topics[0].partitions[0].leader_epoch;
    for (epoch, expected) in [(current, 0), (current + 1, code::UNKNOWN_LEADER_EPOCH)] {
        let mut fetch = fetch_request(&topic, &[(0, 0)]);
        fetch.topics[0].partitions[0].current_leader_epoch = epoch;
        assert_eq!(partitions(client.call(&fetch, FETCH))[0].error_code, expected);
        let mut list = list_offsets_request(&topic, 0, LATEST);
        list.topics[0].partitions[0].current_leader_epoch = epoch;
        assert_eq!(client.call(&list, LIST_OFFSETS).topics[0].partitions[0].error_code, expected);
    }
}
