//! Incremental fetch sessions.

use kafka_protocol::messages::fetch_request::ForgottenTopic;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use crate::support::*;

fn in_session(topic: &Topic, offsets: &[(i32, i64)], id: i32, epoch: i32) -> FetchRequest {
    fetch_request(topic, offsets).with_session_id(id).with_session_epoch(epoch)
}

/// Each partition in the reply, with its number of records.
fn counts(response: FetchResponse) -> Vec<(i32, usize)> {
    partitions(response).iter().map(|data| (data.partition_index, values(records(data)).len())).collect()
}

#[track_caller]
fn open(client: &mut Client, topic: &Topic, offsets: &[(i32, i64)], version: i16) -> i32 {
    let response = client.call(&in_session(topic, offsets, 0, 0), version);
    let id = response.session_id;
    assert_ne!(id, 0, "the session was declined");
    assert_eq!(counts(response).len(), offsets.len());
    id
}

#[test]
fn a_session_reports_only_what_changed() {
    let broker = Broker::start(&[]);
    let (mut producer, mut consumer) = (broker.client(), broker.client());
    for version in [7, 12, 13, 18] {
        let topic = producer.create(&format!("v{version}"), 4, &[]);
        let id = open(&mut consumer, &topic, &[(0, 0), (1, 0), (2, 0)], version);
        let mut epoch = 0;
        let mut next = |offsets: &[(i32, i64)], forget: &[i32]| {
            epoch += 1;
            let mut request = in_session(&topic, offsets, id, epoch);
            if !forget.is_empty() {
                let forgotten =
                    ForgottenTopic::default().with_topic(topic.wire_name()).with_topic_id(topic.id);
                request.forgotten_topics_data.push(forgotten.with_partitions(forget.to_vec()));
            }
            let response = consumer.call(&request, version);
            assert_eq!(response.session_id, id);
            counts(response)
        };
        assert_eq!(next(&[], &[]), []);
        producer.fill(&topic, 1, 2, 10);
        assert_eq!(next(&[], &[]), [(1, 2)]);
        assert_eq!(next(&[], &[]), [(1, 2)], "the offset moves only when the client says so");
        assert_eq!(next(&[(1, 2)], &[]), []);
        assert_eq!(next(&[(3, 0)], &[]), [(3, 0)], "a partition is reported when it joins");
        producer.fill(&topic, 2, 1, 10);
        producer.fill(&topic, 3, 1, 10);
        assert_eq!(next(&[], &[2]), [(3, 1)]);
    }
}

#[test]
fn an_incremental_long_poll_watches_the_whole_session() {
    let broker = Broker::start(&[]);
    let (mut producer, mut consumer) = (broker.client(), broker.client());
    let topic = producer.create("t", 2, &[]);
    let id = open(&mut consumer, &topic, &[(0, 0), (1, 0)], FETCH);
    consumer.send(&in_session(&topic, &[], id, 1).with_max_wait_ms(FOR_EVER_MS), FETCH);
    consumer.expect_silence();
    producer.fill(&topic, 1, 1, 10);
    assert_eq!(counts(consumer.receive::<FetchRequest>(FETCH)), [(1, 1)]);
}

#[test]
fn partitions_take_turns_when_the_reply_has_room_for_one() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 3, &[]);
    let id = open(&mut client, &topic, &[(0, 0), (1, 0), (2, 0)], FETCH);
    for partition in 0..3 {
        client.fill(&topic, partition, 1, 1000);
    }
    let mut served = Vec::new();
    for epoch in 1..=3 {
        let reply = counts(client.call(&in_session(&topic, &[], id, epoch).with_max_bytes(100), FETCH));
        served.extend(reply.into_iter().filter(|&(_, count)| count > 0).map(|(partition, _)| partition));
    }
    served.sort();
    assert_eq!(served, [0, 1, 2]);
}

#[test]
fn a_wrong_id_or_epoch_is_refused_and_a_closed_session_is_gone() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let id = open(&mut client, &topic, &[(0, 0)], FETCH);
    for (id, epoch, expected) in [
        (id ^ 0x5555, 1, code::FETCH_SESSION_NOT_FOUND),
        (id, 2, code::INVALID_FETCH_SESSION_EPOCH),
        (id, 1, 0),
        (id, 1, code::INVALID_FETCH_SESSION_EPOCH),
        (id, -1, 0),
        (id, 2, code::FETCH_SESSION_NOT_FOUND),
    ] {
        let response = client.call(&in_session(&topic, &[], id, epoch), FETCH);
        assert_eq!((response.error_code, response.responses.len()), (expected, 0), "epoch {epoch}");
    }
}

#[test]
fn a_session_reports_that_its_topic_was_deleted() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let id = open(&mut client, &topic, &[(0, 0)], 13);
    assert_eq!(client.delete(&topic), 0);
    let successor = client.create("t", 1, &[]);
    client.fill(&successor, 0, 1, 10);
    let data = partitions(client.call(&in_session(&topic, &[], id, 1), 13)).remove(0);
    assert!(data.error_code != 0 && records(&data).is_empty(), "{data:?}");
}

#[test]
fn without_a_free_slot_the_session_is_declined_and_the_fetch_served() {
    let broker = Broker::start(&["max.incremental.fetch.session.cache.slots=0"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    client.fill(&topic, 0, 1, 10);
    let response = client.call(&in_session(&topic, &[(0, 0)], 0, 0), FETCH);
    assert_eq!((response.session_id, counts(response)), (0, vec![(0, 1)]));
}
