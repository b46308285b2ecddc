//! Idempotent producers: retries write nothing, gaps are refused, and a restart forgets neither.

use kafka_protocol::messages::ProduceRequest;

use crate::support::*;

/// A producer's `index`th batch of two records.
fn nth(id: i64, index: i32) -> Batch {
    Batch::of([noise(index as u64, 200), vec![]]).by(id, 0, 2 * index)
}

/// With `count` batches from the producer at the start of the log, and `end` records in it.
#[track_caller]
fn assert_remembered(client: &mut Client, topic: &Topic, id: i64, count: i32, end: i64) {
    for index in (count - 5).max(0)..count {
        assert_eq!(client.produce(topic, 0, &nth(id, index)), 2 * i64::from(index), "retry of batch {index}");
    }
    assert_eq!(
        client.try_produce(topic, 0, &nth(id, count + 1).encode()).error_code,
        code::OUT_OF_ORDER_SEQUENCE
    );
    assert_eq!(client.offset(topic, 0, LATEST), end);
}

#[test]
fn the_last_five_batches_can_be_retried() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 2, &[]);
    let id = client.new_producer_id();
    for index in 0..7 {
        client.produce(&topic, 0, &nth(id, index));
    }
    assert_remembered(&mut broker.client(), &topic, id, 7, 14);
    assert_eq!(client.try_produce(&topic, 0, &nth(id, 1).encode()).error_code, code::OUT_OF_ORDER_SEQUENCE);
    let overlapping = Batch::of(["a", "b", "c"]).by(id, 0, 12).encode();
    assert_eq!(client.try_produce(&topic, 0, &overlapping).error_code, code::OUT_OF_ORDER_SEQUENCE);

    // Sequences belong to one producer on one partition.
    let other = client.new_producer_id();
    assert_eq!(client.produce(&topic, 0, &nth(other, 0)), 14);
    assert_eq!(client.produce(&topic, 1, &nth(id, 0)), 0);
    assert_eq!(client.produce(&topic, 0, &nth(id, 7)), 16);
}

#[test]
fn a_retry_that_arrives_with_its_original_is_written_once() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let id = client.new_producer_id();
    let order = [0, 0, 1, 0, 1, 2, 2];
    let frames =
        order.map(|index| client.frame(&produce_request(&topic, &[(0, nth(id, index).encode())]), PRODUCE));
    client.offer(&frames.concat());
    for index in order {
        let response = client.receive::<ProduceRequest>(PRODUCE);
        let result = &response.responses[0].partition_responses[0];
        assert_eq!((result.error_code, result.base_offset), (0, 2 * i64::from(index)));
    }
    assert_eq!(client.read_values(&topic, 0).len(), 6);
}

#[test]
fn a_new_epoch_starts_at_zero_and_fences_the_old_one() {
    let mut broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let id = client.new_producer_id();
    let error = |broker: &Broker, epoch, sequence| {
        broker.client().try_produce(&topic, 0, &Batch::of(["x"]).by(id, epoch, sequence).encode()).error_code
    };
    assert_eq!(error(&broker, 0, 0), 0);
    assert_eq!(error(&broker, 1, 1), code::OUT_OF_ORDER_SEQUENCE);
    assert_eq!(error(&broker, 1, 0), 0);
    assert_eq!(error(&broker, 0, 1), code::INVALID_PRODUCER_EPOCH);
    for end in [Broker::kill, Broker::stop] {
        broker = end(broker).start();
        assert_eq!(error(&broker, 0, 1), code::INVALID_PRODUCER_EPOCH);
    }
}

#[test]
fn producer_state_and_ids_survive_every_mix_of_restarts() {
    let mut broker = Broker::start(&["log.segment.bytes=1024"]);
    let topic = broker.client().create("t", 1, &[]);
    let mut ids = vec![broker.client().new_producer_id()];
    let mut count = 0;
    for end in [Broker::kill, Broker::stop, Broker::kill, Broker::kill, Broker::stop, Broker::stop] {
        let mut client = broker.client();
        for _ in 0..4 {
            assert_eq!(client.produce(&topic, 0, &nth(ids[0], count)), 2 * i64::from(count));
            count += 1;
        }
        broker = end(broker).start();
        assert_remembered(&mut broker.client(), &topic, ids[0], count, 2 * i64::from(count));
        let fresh = broker.client().new_producer_id();
        assert!(!ids.contains(&fresh), "producer id {fresh} was given out twice");
        ids.push(fresh);
    }
}

#[test]
fn a_producer_is_remembered_after_retention_took_its_batches() {
    let mut broker = Broker::start(&[
        "log.segment.bytes=1024",
        "log.retention.bytes=2048",
        "log.retention.check.interval.ms=20",
    ]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let id = client.new_producer_id();
    for index in 0..2 {
        client.produce(&topic, 0, &nth(id, index));
    }
    client.fill(&topic, 0, 20, 600);
    wait_until("the producer's batches are gone", || client.offset(&topic, 0, EARLIEST) > 4);
    assert_remembered(&mut client, &topic, id, 2, 24);
    for end in [Broker::kill, Broker::stop] {
        broker = end(broker).start();
        assert_remembered(&mut broker.client(), &topic, id, 2, 24);
    }
    assert_eq!(broker.client().produce(&topic, 0, &nth(id, 2)), 24);
}

#[test]
fn a_batch_lost_in_a_torn_tail_is_written_again_when_retried() {
    // Otherwise the journal has the batch too.
    let broker = Broker::start(&["spool.sync=background"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let id = client.new_producer_id();
    for index in 0..3 {
        client.produce(&topic, 0, &nth(id, index));
    }
    let setup = broker.kill();
    let folder = setup.folder(&topic, 0);
    truncate(&files(&folder, "log")[0], log_bytes(&folder).len() - 10);

    let broker = setup.start();
    let mut client = broker.client();
    assert_remembered(&mut client, &topic, id, 2, 4);
    assert_eq!(client.produce(&topic, 0, &nth(id, 2)), 4);
    assert_eq!(client.read_values(&topic, 0).len(), 6);
}
