//! Valid requests of consumer groups, which a test then changes, and a broker to send them to.

use bytes::Bytes;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Encodable;

use super::{Broker, Client, Topic, persist, text};

pub fn group_id(group: &str) -> GroupId {
    GroupId(text(group))
}

pub fn find_coordinator_request(key: &str, version: i16) -> FindCoordinatorRequest {
    let request = FindCoordinatorRequest::default();
    if version < 4 { request.with_key(text(key)) } else { request.with_coordinator_keys(vec![text(key)]) }
}

/// A consumer's protocol, in version 0 of its format.
pub fn protocol(name: &str, topic: &Topic) -> JoinGroupRequestProtocol {
    let mut metadata = vec![0, 0];
    ConsumerProtocolSubscription::default()
        .with_topics(vec![text(&topic.name)])
        .encode(&mut metadata, 0)
        .unwrap();
    JoinGroupRequestProtocol::default().with_name(text(name)).with_metadata(metadata.into())
}

pub fn assignment(topic: &Topic, partitions: &[i32]) -> Bytes {
    let assigned = consumer_protocol_assignment::TopicPartition::default()
        .with_topic(topic.wire_name())
        .with_partitions(partitions.into());
    let mut bytes = vec![0, 0];
    ConsumerProtocolAssignment::default()
        .with_assigned_partitions(vec![assigned])
        .encode(&mut bytes, 0)
        .unwrap();
    bytes.into()
}

/// A JoinGroup with timeouts that are longer than any test.
pub fn join_request(group: &str, member: &str, topic: &Topic) -> JoinGroupRequest {
    JoinGroupRequest::default()
        .with_group_id(group_id(group))
        .with_member_id(text(member))
        .with_session_timeout_ms(600_000)
        .with_rebalance_timeout_ms(600_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![protocol("range", topic)])
}

pub fn sync_request(
    group: &str,
    member: &str,
    generation: i32,
    assignments: &[(&str, Bytes)],
) -> SyncGroupRequest {
    let assignments = assignments.iter().map(|(member, bytes)| {
        SyncGroupRequestAssignment::default().with_member_id(text(member)).with_assignment(bytes.clone())
    });
    let request = SyncGroupRequest::default().with_group_id(group_id(group)).with_member_id(text(member));
    let request = request.with_protocol_type(Some(text("consumer"))).with_protocol_name(Some(text("range")));
    request.with_generation_id(generation).with_assignments(assignments.collect())
}

pub fn heartbeat_request(group: &str, member: &str, generation: i32) -> HeartbeatRequest {
    HeartbeatRequest::default()
        .with_group_id(group_id(group))
        .with_member_id(text(member))
        .with_generation_id(generation)
}

pub fn leave_request(group: &str, member: &str, version: i16) -> LeaveGroupRequest {
    let request = LeaveGroupRequest::default().with_group_id(group_id(group));
    let identity = leave_group_request::MemberIdentity::default().with_member_id(text(member));
    if version < 3 { request.with_member_id(text(member)) } else { request.with_members(vec![identity]) }
}

/// A commit by a client that is no member. Each of `offsets` is a partition, its offset and its metadata.
pub fn commit_request(group: &str, topic: &Topic, offsets: &[(i32, i64, &str)]) -> OffsetCommitRequest {
    let partitions = offsets.iter().map(|(index, offset, metadata)| {
        let partition = OffsetCommitRequestPartition::default().with_partition_index(*index);
        partition.with_committed_offset(*offset).with_committed_metadata(Some(text(metadata)))
    });
    let topic = OffsetCommitRequestTopic::default()
        .with_name(topic.wire_name())
        .with_topic_id(topic.id)
        .with_partitions(partitions.collect());
    OffsetCommitRequest::default().with_group_id(group_id(group)).with_topics(vec![topic])
}

/// `None` asks for every offset of the group.
pub fn offset_fetch_request(
    group: &str,
    wanted: Option<(&Topic, &[i32])>,
    version: i16,
) -> OffsetFetchRequest {
    if version < 8 {
        let topics = wanted.map(|(topic, indexes)| {
            vec![
                OffsetFetchRequestTopic::default()
                    .with_name(topic.wire_name())
                    .with_partition_indexes(indexes.into()),
            ]
        });
        return OffsetFetchRequest::default().with_group_id(group_id(group)).with_topics(topics);
    }
    let topics = wanted.map(|(topic, indexes)| {
        vec![
            OffsetFetchRequestTopics::default()
                .with_topic_id(topic.id)
                .with_name(topic.wire_name())
                .with_partition_indexes(indexes.into()),
        ]
    });
    let group = OffsetFetchRequestGroup::default().with_group_id(group_id(group)).with_topics(topics);
    OffsetFetchRequest::default().with_groups(vec![group])
}

pub fn offset_delete_request(group: &str, topic: &Topic, indexes: &[i32]) -> OffsetDeleteRequest {
    let partition = |index: &i32| {
        offset_delete_request::OffsetDeleteRequestPartition::default().with_partition_index(*index)
    };
    let topic = offset_delete_request::OffsetDeleteRequestTopic::default().with_name(topic.wire_name());
    OffsetDeleteRequest::default()
        .with_group_id(group_id(group))
        .with_topics(vec![topic.with_partitions(indexes.iter().map(partition).collect())])
}

/// A heartbeat of the consumer protocol that says nothing new.
pub fn consumer_heartbeat(group: &str, member: &str, epoch: i32) -> ConsumerGroupHeartbeatRequest {
    ConsumerGroupHeartbeatRequest::default()
        .with_group_id(group_id(group))
        .with_member_id(text(member))
        .with_member_epoch(epoch)
}

pub fn consumer_join(group: &str, member: &str, topic: &Topic) -> ConsumerGroupHeartbeatRequest {
    consumer_heartbeat(group, member, 0)
        .with_rebalance_timeout_ms(600_000)
        .with_subscribed_topic_names(Some(vec![topic.wire_name()]))
        .with_topic_partitions(Some(Vec::new()))
}

/// A heartbeat that reports what the member owns.
pub fn consumer_ack(
    group: &str,
    member: &str,
    epoch: i32,
    topic: &Topic,
    owned: &[i32],
) -> ConsumerGroupHeartbeatRequest {
    let owned = consumer_group_heartbeat_request::TopicPartitions::default()
        .with_topic_id(topic.id)
        .with_partitions(owned.into());
    consumer_heartbeat(group, member, epoch).with_topic_partitions(Some(vec![owned]))
}

/// The partitions in a reply, of any topic, if it has an assignment.
pub fn assigned(reply: &ConsumerGroupHeartbeatResponse) -> Option<Vec<i32>> {
    let topics = &reply.assignment.as_ref()?.topic_partitions;
    Some(topics.iter().flat_map(|topic| topic.partitions.iter().copied()).collect())
}

/// A broker with its offsets topic, and a topic of four partitions.
pub fn start_for_groups(settings: &[&str]) -> (Broker, Client, Topic) {
    let base = [
        "offsets.topic.num.partitions=4",
        "group.initial.rebalance.delay.ms=0",
        "group.min.session.timeout.ms=1",
        "group.consumer.assignment.interval.ms=0",
    ];
    let broker = Broker::start(&[&base, settings].concat());
    let mut client = broker.client();
    assert_eq!(client.call(&find_coordinator_request("g", 3), 3).error_code, 0);
    let topic = client.create("t", 4, &[]);
    (broker, client, topic)
}

pub fn commit(client: &mut Client, request: &OffsetCommitRequest) -> Vec<i16> {
    client.call(request, 9).topics[0].partitions.iter().map(|partition| partition.error_code).collect()
}

/// Each partition with its offset and metadata.
pub fn committed(client: &mut Client, group: &str) -> Vec<(i32, i64, String)> {
    let group = client.call(&offset_fetch_request(group, None, 9), 9).groups.remove(0);
    assert_eq!(group.error_code, 0);
    let partitions = group.topics.into_iter().flat_map(|topic| topic.partitions);
    partitions.map(|p| (p.partition_index, p.committed_offset, p.metadata.unwrap().to_string())).collect()
}

pub fn listed(client: &mut Client) -> Vec<String> {
    let mut groups = Vec::new();
    let code = persist(|| {
        let reply = client.call(&ListGroupsRequest::default(), 5);
        groups = reply.groups;
        reply.error_code
    });
    assert_eq!(code, 0);
    let mut lines: Vec<_> =
        groups.iter().map(|g| format!("{} {} {}", g.group_id.0, g.group_type, g.group_state)).collect();
    lines.sort();
    lines
}
