//! What can be asked of one group, and the replies. A request that names several groups is split
//! before it gets here.

use kafka_protocol::messages::consumer_group_describe_response::DescribedGroup as DescribedConsumers;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::offset_fetch_response::OffsetFetchResponseGroup;
use kafka_protocol::messages::*;

use crate::broker::reply::{Encoded, encode_reply};
use crate::metrics::ShardMetrics;
use crate::protocol::frame::RequestHeader;
use crate::protocol::marker::{Marker, Producer};
use crate::protocol::{ApiError, ErrorCode};
use crate::security::Operation;

pub enum Request {
    Join(JoinGroupRequest),
    Sync(SyncGroupRequest),
    Heartbeat(HeartbeatRequest),
    Leave(LeaveGroupRequest),
    ConsumerHeartbeat(ConsumerGroupHeartbeatRequest),
    CommitOffsets(OffsetCommitRequest),
    /// A TxnOffsetCommit, whose transaction has been verified. It is answered as an OffsetCommit.
    CommitInTransaction(OffsetCommitRequest, Producer),
    /// Ends a transaction in all the groups of the coordinator.
    Marker(Marker),
    /// With whether offsets that a transaction may yet change are an error.
    FetchOffsets(OffsetFetchRequestGroup, bool),
    DeleteOffsets(OffsetDeleteRequest),
    Describe(GroupId),
    DescribeConsumers(GroupId),
    Delete(GroupId),
    /// All the groups of the coordinator.
    List,
}

#[derive(Debug)]
pub enum Reply {
    Join(JoinGroupResponse),
    Sync(SyncGroupResponse),
    Heartbeat(HeartbeatResponse),
    Leave(LeaveGroupResponse),
    ConsumerHeartbeat(ConsumerGroupHeartbeatResponse),
    CommitOffsets(OffsetCommitResponse),
    Marker(Result<(), ErrorCode>),
    FetchOffsets(OffsetFetchResponseGroup),
    DeleteOffsets(OffsetDeleteResponse),
    Describe(DescribedGroup),
    DescribeConsumers(DescribedConsumers),
    Delete(DeletableGroupResult),
    List(ListGroupsResponse),
}

impl Request {
    pub fn group_id(&self) -> &str {
        match self {
            Self::Join(request) => &request.group_id,
            Self::Sync(request) => &request.group_id,
            Self::Heartbeat(request) => &request.group_id,
            Self::Leave(request) => &request.group_id,
            Self::ConsumerHeartbeat(request) => &request.group_id,
            Self::CommitOffsets(request) | Self::CommitInTransaction(request, _) => &request.group_id,
            Self::FetchOffsets(request, _) => &request.group_id,
            Self::DeleteOffsets(request) => &request.group_id,
            Self::Describe(id) | Self::DescribeConsumers(id) | Self::Delete(id) => id,
            Self::List | Self::Marker(_) => "",
        }
    }

    /// What an ACL must allow on the group.
    pub fn operation(&self) -> Operation {
        match self {
            Self::Join(_)
            | Self::Sync(_)
            | Self::Heartbeat(_)
            | Self::Leave(_)
            | Self::ConsumerHeartbeat(_) => Operation::Read,
            Self::CommitOffsets(_) | Self::CommitInTransaction(..) | Self::Marker(_) => Operation::Read,
            Self::FetchOffsets(..) | Self::Describe(_) | Self::DescribeConsumers(_) | Self::List => {
                Operation::Describe
            }
            Self::DeleteOffsets(_) | Self::Delete(_) => Operation::Delete,
        }
    }

    /// Whether its reply may wait for other members.
    pub fn may_wait(&self) -> bool {
        matches!(self, Self::Join(_) | Self::Sync(_))
    }

    pub fn refuse(&self, error: impl Into<ApiError>) -> Reply {
        let id = || GroupId(super::text(self.group_id()));
        let blank = match self {
            Self::Join(request) => {
                Reply::Join(JoinGroupResponse::default().with_member_id(request.member_id.clone()))
            }
            Self::Sync(_) => Reply::Sync(Default::default()),
            Self::Heartbeat(_) => Reply::Heartbeat(Default::default()),
            Self::Leave(_) => Reply::Leave(Default::default()),
            Self::ConsumerHeartbeat(_) => Reply::ConsumerHeartbeat(Default::default()),
            Self::CommitOffsets(request) | Self::CommitInTransaction(request, _) => {
                Reply::CommitOffsets(commit_reply(request, |_, _| 0))
            }
            Self::Marker(_) => Reply::Marker(Ok(())),
            Self::FetchOffsets(..) => {
                Reply::FetchOffsets(OffsetFetchResponseGroup::default().with_group_id(id()))
            }
            Self::DeleteOffsets(_) => Reply::DeleteOffsets(Default::default()),
            Self::Describe(_) => Reply::Describe(DescribedGroup::default().with_group_id(id())),
            Self::DescribeConsumers(_) => {
                Reply::DescribeConsumers(DescribedConsumers::default().with_group_id(id()))
            }
            Self::Delete(_) => Reply::Delete(DeletableGroupResult::default().with_group_id(id())),
            Self::List => Reply::List(Default::default()),
        };
        blank.refused(error)
    }
}

impl Reply {
    /// The frame of a reply that is a whole one, and not a part of the reply for several groups.
    pub fn encode(self, header: RequestHeader, metrics: &ShardMetrics) -> Encoded {
        match self {
            Self::Join(mut reply) => {
                reply.protocol_name.take_if(|name| name.is_empty() && header.version >= 7);
                encode_reply(&reply, header, metrics)
            }
            Self::Sync(reply) => encode_reply(&reply, header, metrics),
            Self::Heartbeat(reply) => encode_reply(&reply, header, metrics),
            Self::Leave(reply) => encode_reply(&reply, header, metrics),
            Self::ConsumerHeartbeat(reply) => encode_reply(&reply, header, metrics),
            Self::CommitOffsets(reply) => encode_reply(&reply, header, metrics),
            Self::DeleteOffsets(reply) => encode_reply(&reply, header, metrics),
            _ => unreachable!("a task puts these together"),
        }
    }

    /// The error that takes this reply's place.
    pub fn refused(self, error: impl Into<ApiError>) -> Self {
        let ApiError { code: error, message } = error.into();
        let (code, message) = (error.code(), message.as_deref().map(super::text));
        match self {
            Self::Join(reply) => {
                Self::Join(JoinGroupResponse::default().with_error_code(code).with_member_id(reply.member_id))
            }
            Self::Sync(_) => Self::Sync(SyncGroupResponse::default().with_error_code(code)),
            Self::Heartbeat(_) => Self::Heartbeat(HeartbeatResponse::default().with_error_code(code)),
            Self::Leave(_) => Self::Leave(LeaveGroupResponse::default().with_error_code(code)),
            Self::ConsumerHeartbeat(_) => Self::ConsumerHeartbeat(
                ConsumerGroupHeartbeatResponse::default().with_error_code(code).with_error_message(message),
            ),
            Self::CommitOffsets(mut reply) => {
                let partitions = reply.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
                partitions.for_each(|partition| partition.error_code = code);
                Self::CommitOffsets(reply)
            }
            Self::Marker(_) => Self::Marker(Err(error)),
            Self::FetchOffsets(reply) => {
                Self::FetchOffsets(reply.with_topics(Vec::new()).with_error_code(code))
            }
            Self::DeleteOffsets(_) => {
                Self::DeleteOffsets(OffsetDeleteResponse::default().with_error_code(code))
            }
            Self::Describe(reply) => {
                Self::Describe(DescribedGroup::default().with_group_id(reply.group_id).with_error_code(code))
            }
            Self::DescribeConsumers(reply) => Self::DescribeConsumers(
                DescribedConsumers::default()
                    .with_group_id(reply.group_id)
                    .with_error_code(code)
                    .with_error_message(message),
            ),
            Self::Delete(reply) => Self::Delete(reply.with_error_code(code).with_error_message(message)),
            Self::List(_) => Self::List(ListGroupsResponse::default().with_error_code(code)),
        }
    }

    pub(super) fn join_error(member_id: &str, code: ErrorCode) -> Self {
        Self::Join(JoinGroupResponse::default().with_member_id(super::text(member_id))).refused(code)
    }

    pub(super) fn sync_error(code: ErrorCode) -> Self {
        Self::Sync(Default::default()).refused(code)
    }
}

/// The reply to a commit, with the error code that `commit` gives each partition.
pub(super) fn commit_reply(
    request: &OffsetCommitRequest,
    mut commit: impl FnMut(&OffsetCommitRequestTopic, &OffsetCommitRequestPartition) -> i16,
) -> OffsetCommitResponse {
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            OffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(commit(topic, partition))
        });
        OffsetCommitResponseTopic::default()
            .with_name(topic.name.clone())
            .with_topic_id(topic.topic_id)
            .with_partitions(partitions.collect())
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}
