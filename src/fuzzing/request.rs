//! Requests: the header, the guard and the decoders. Those of groups go on to a coordinator, which parses
//! what clients embed in them. Each part is a frame, and its tag is how long the client waits before it.

use std::sync::LazyLock;

use bytes::Bytes;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable};
use uuid::Uuid;

use super::{NOW_MS, SETTINGS, part, parts};
use crate::broker::coordinator::group::{Caller, Coordinator, Request};
use crate::broker::coordinator::state_machine::{
    Effects, Environment, StateMachine, StoredRecord, Time, Waiter,
};
use crate::cluster::metadata::{Image, PartitionState, Record, Topic};
use crate::metrics::ShardMetrics;
use crate::protocol::apis::Api;
use crate::protocol::frame::RequestHeader;
use crate::protocol::guard::samples::{decoder_leaves, guard, samples};
use crate::protocol::produce::ProduceRequest;

static IMAGE: LazyLock<Image> = LazyLock::new(|| {
    let (id, partitions) = (Uuid::from_u128(1), vec![PartitionState::new(vec![1], vec![1]); 3]);
    let topic = Topic { grows_to: None, id, name: "abc".into(), overrides: Default::default(), partitions };
    Image::from_records(vec![Record::TopicCreated(topic)])
});

/// Returns the records that the groups stored.
pub fn serve(input: &[u8]) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
    let (mut groups, mut effects, mut steady_ms) = (Coordinator::new(0), Effects::default(), 0);
    let mut headers = Vec::new();
    for (pause, frame) in parts(input) {
        let Ok((header, body)) = RequestHeader::parse(frame) else { continue };
        if !header.is_served() || !decodes(&header, body) {
            continue;
        }
        let Some(request) = of_a_group(&header, body) else { continue };
        steady_ms += 500 * i64::from(pause);
        let now = Time { steady_ms, wall_ms: NOW_MS + steady_ms };
        let env = Environment {
            settings: &SETTINGS.groups,
            image: &IMAGE,
            image_version: 1,
            now,
            room: 1 << 20,
            identity: None,
        };
        while groups.advance(env, &mut effects) {}
        let client_id = Bytes::copy_from_slice(RequestHeader::client_id(frame));
        let caller = Caller { version: header.version, client_id, ..Caller::internal() };
        groups.handle((request, caller), Waiter(headers.len() as u64), env, &mut effects);
        headers.push(Some(header));
    }
    groups.resign(&mut effects);
    let metrics = ShardMetrics::default();
    for (Waiter(number), reply) in effects.replies {
        // A reply that its version cannot express closes the connection.
        let _ = reply.encode(headers[number as usize].take().expect("a request has one reply"), &metrics);
    }
    assert!(headers.iter().all(Option::is_none), "a request has no reply");
    let mut reloaded = Coordinator::new(0);
    for (key, value) in &effects.records {
        let stored = StoredRecord { key, value: value.as_deref(), timestamp: NOW_MS, transaction: None };
        reloaded.replay(stored).expect("what a group stores can be loaded");
    }
    effects.records
}

fn decodes(header: &RequestHeader, body: &[u8]) -> bool {
    let RequestHeader { api, version, .. } = *header;
    if api.key == ApiKey::Produce {
        let Ok(request) = ProduceRequest::decode(header, body) else { return false };
        assert!(request.partitions.iter().all(|partition| body.get(partition.records.clone()).is_some()));
        request.write_reply(header, &Default::default(), 0, &mut Vec::new());
        return true;
    }
    if api.shape.is_none() || guard(api, version, body).is_err() {
        return false;
    }
    let Some(left) = decoder_leaves(api.key, version, body) else { return false };
    let used = body.len() - left;
    assert!(guard(api, version, &body[..used]).is_ok(), "the guard reads further than the decoder");
    assert!(
        used == 0 || guard(api, version, &body[..used - 1]).is_err(),
        "the decoder reads unguarded bytes"
    );
    true
}

fn of_a_group(header: &RequestHeader, body: &[u8]) -> Option<Request> {
    fn decode<T: Decodable>(header: &RequestHeader, body: &[u8]) -> Option<T> {
        T::decode(&mut Bytes::copy_from_slice(body), header.version).ok()
    }
    match header.api.key {
        ApiKey::JoinGroup => decode(header, body).map(Request::Join),
        ApiKey::SyncGroup => decode(header, body).map(Request::Sync),
        ApiKey::Heartbeat => decode(header, body).map(Request::Heartbeat),
        ApiKey::LeaveGroup => decode(header, body).map(Request::Leave),
        ApiKey::ConsumerGroupHeartbeat => decode(header, body).map(Request::ConsumerHeartbeat),
        ApiKey::OffsetCommit => decode(header, body).map(Request::CommitOffsets),
        ApiKey::OffsetDelete => decode(header, body).map(Request::DeleteOffsets),
        _ => None,
    }
}

fn frame(pause: u8, key: ApiKey, version: i16, body: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    let header = kafka_protocol::messages::RequestHeader::default().with_client_id(Some("c".into()));
    let header = header.with_request_api_key(key as i16).with_request_api_version(version);
    header.encode(&mut frame, key.request_header_version(version)).unwrap();
    frame.extend(body);
    assert!(RequestHeader::parse(&frame).is_ok_and(|(header, body)| decodes(&header, body)), "{key:?}");
    part(pause, &frame)
}

fn framed<T: kafka_protocol::protocol::Request>(pause: u8, version: i16, request: &T) -> Vec<u8> {
    let mut body = Vec::new();
    request.encode(&mut body, version).unwrap();
    frame(pause, Api::find(T::KEY).unwrap().key, version, &body)
}

/// A classic member joins, syncs and commits, and then one of the consumer protocol joins it.
pub fn life_of_a_group() -> Vec<u8> {
    let (group, topic) = (GroupId("g".into()), TopicName("abc".into()));
    let subscription = b"\0\x03\0\0\0\x01\0\x03abc\xff\xff\xff\xff\0\0\0\0\0\0\0\0\0\x01r";
    let assignment = b"\0\x03\0\0\0\x01\0\x03abc\0\0\0\x01\0\0\0\0\xff\xff\xff\xff";
    let protocol = join_group_request::JoinGroupRequestProtocol::default()
        .with_name("range".into())
        .with_metadata(Bytes::from_static(subscription));
    let join = JoinGroupRequest::default()
        .with_group_id(group.clone())
        .with_session_timeout_ms(30_000)
        .with_rebalance_timeout_ms(30_000)
        .with_protocol_type("consumer".into())
        .with_protocols(vec![protocol]);
    // The first id that a coordinator gives out.
    let member = "c-9e3779b9-7f4a-7c15-f39c-c0605cedc835";
    let own = sync_group_request::SyncGroupRequestAssignment::default()
        .with_member_id(member.into())
        .with_assignment(Bytes::from_static(assignment));
    let sync = SyncGroupRequest::default()
        .with_group_id(group.clone())
        .with_generation_id(1)
        .with_member_id(member.into())
        .with_assignments(vec![own]);
    let offsets = offset_commit_request::OffsetCommitRequestTopic::default()
        .with_name(topic.clone())
        .with_partitions(vec![Default::default()]);
    let commit = OffsetCommitRequest::default()
        .with_group_id(group.clone())
        .with_generation_id_or_member_epoch(1)
        .with_member_id(member.into())
        .with_topics(vec![offsets]);
    let heartbeat = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(group.clone())
        .with_member_id("m".into())
        .with_rebalance_timeout_ms(30_000)
        .with_subscribed_topic_names(Some(vec![topic]))
        .with_subscribed_topic_regex(Some("a.*".into()))
        .with_topic_partitions(Some(Vec::new()));
    let leave = LeaveGroupRequest::default().with_group_id(group).with_member_id(member.into());
    let rejoin = join.clone().with_member_id(member.into());
    let life = [
        framed(0, 3, &join),
        framed(10, 3, &sync),
        framed(0, 8, &commit),
        framed(0, 1, &heartbeat),
        framed(0, 6, &rejoin),
        framed(1, 2, &leave),
    ];
    let life = life.concat();
    let kinds: std::collections::BTreeSet<_> = serve(&life).iter().map(|(key, _)| key[1]).collect();
    assert_eq!(Vec::from_iter(kinds), [1, 2, 3, 5, 6, 7, 8], "the group stores each kind of record");
    life
}

pub fn seeds() -> Vec<Vec<u8>> {
    let partition = produce_request::PartitionProduceData::default().with_records(Some("records".into()));
    let topic = produce_request::TopicProduceData::default().with_partition_data(vec![partition; 2]);
    let produce = kafka_protocol::messages::ProduceRequest::default().with_topic_data(vec![topic; 2]);
    let versions = Api::find(ApiKey::Produce as i16).unwrap().versions.clone();
    let guarded = samples().into_iter().map(|(api, version, body)| frame(0, api.key, version, &body));
    let produced = versions.map(|version| framed(0, version, &produce));
    [life_of_a_group()].into_iter().chain(produced).chain(guarded).collect()
}
