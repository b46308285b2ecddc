//! The nodes of the cluster: DescribeQuorum, AddRaftVoter, RemoveRaftVoter and UnregisterBroker.

use kafka_protocol::messages::describe_quorum_response::{
    Listener, Node, PartitionData, ReplicaState, TopicData,
};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::{Task, text};
use crate::cluster::controller::Change;
use crate::cluster::membership::{MemberState, QuorumState, Reply, Request};
use crate::cluster::metadata::VoterState;
use crate::io::wall_clock_ms;
use crate::protocol::{ApiError, ErrorCode};
use crate::security::Operation;

/// Kafka's name for the metadata log. Entry `n` of spool's stands for offset `n - 1` of its partition 0.
const METADATA_TOPIC: &str = "__cluster_metadata";

/// The quorum as the active controller sees it, with the members in order of id.
pub async fn state(task: &Task) -> Result<QuorumState, ApiError> {
    let Reply::Quorum(mut state) = task.context.control(Request::DescribeQuorum).await? else {
        return Err(ErrorCode::UnknownServerError.into());
    };
    state.members.sort_by_key(|state| state.member.node_id);
    Ok(state)
}

pub async fn describe_quorum(task: &Task, request: DescribeQuorumRequest) -> DescribeQuorumResponse {
    let reply = DescribeQuorumResponse::default().with_error_message(None);
    if let Err(code) = task.rights().check_cluster(Operation::Describe) {
        return reply.with_error_code(code.code());
    }
    let topic = |name, partitions| TopicData::default().with_topic_name(name).with_partitions(partitions);
    let partition = || PartitionData::default().with_error_message(None);
    let is_of_the_log = matches!(&request.topics[..], [only] if only.topic_name.as_str() == METADATA_TOPIC
        && only.partitions.iter().map(|asked| asked.partition_index).eq([0]));
    if !is_of_the_log {
        let unknown = |index| {
            partition().with_partition_index(index).with_error_code(ErrorCode::UnknownTopicOrPartition.code())
        };
        let topics = request.topics.into_iter().map(|asked| {
            let partitions = asked.partitions.iter().map(|asked| unknown(asked.partition_index));
            topic(asked.topic_name, partitions.collect())
        });
        return reply.with_topics(topics.collect());
    }
    let state = match state(task).await {
        Ok(state) => state,
        failure => return reply_for!(DescribeQuorumResponse, &failure),
    };
    let (now, is_detailed) = (wall_clock_ms(), task.version() >= 2);
    let replica = |state: &MemberState| {
        let time = |ago: Option<i64>| ago.map_or(-1, |ago| now.saturating_sub(ago));
        ReplicaState::default()
            .with_replica_id(state.member.node_id.into())
            .with_replica_directory_id(if is_detailed { state.member.directory_id } else { Uuid::nil() })
            .with_log_end_offset(if state.last_entry == 0 { -1 } else { state.last_entry as i64 })
            .with_last_fetch_timestamp(time(state.heard_ms_ago))
            .with_last_caught_up_timestamp(time(state.caught_up_ms_ago))
    };
    let members = &state.members;
    let (voters, observers): (Vec<_>, Vec<_>) =
        members.iter().partition(|state| state.member.voter_state == VoterState::Voter);
    let described = partition()
        .with_leader_id(state.leader.into())
        .with_leader_epoch(state.term.try_into().unwrap_or(i32::MAX))
        .with_high_watermark(state.commit as i64)
        .with_current_voters(voters.into_iter().map(replica).collect())
        .with_observers(observers.into_iter().map(replica).collect());
    let nodes = members.iter().filter(|_| is_detailed).filter_map(|MemberState { member, .. }| {
        let address = member.address.as_ref()?;
        let listener = Listener::default()
            .with_name(text(&address.listener))
            .with_host(text(&address.host))
            .with_port(address.port);
        Some(Node::default().with_node_id(member.node_id.into()).with_listeners(vec![listener]))
    });
    reply
        .with_topics(vec![topic(TopicName(METADATA_TOPIC.into()), vec![described])])
        .with_nodes(nodes.collect())
}

/// The node itself tells the quorum where it listens, so the request's listeners are not needed. The reply
/// always follows the commit, which also suits a request that does not insist on that.
pub async fn add_voter(task: &Task, request: AddRaftVoterRequest) -> AddRaftVoterResponse {
    let outcome =
        set_vote(task, request.cluster_id, request.voter_id, request.voter_directory_id, true).await;
    reply_for!(AddRaftVoterResponse, &outcome)
}

pub async fn remove_voter(task: &Task, request: RemoveRaftVoterRequest) -> RemoveRaftVoterResponse {
    let outcome =
        set_vote(task, request.cluster_id, request.voter_id, request.voter_directory_id, false).await;
    reply_for!(RemoveRaftVoterResponse, &outcome)
}

async fn set_vote(
    task: &Task,
    cluster_id: Option<StrBytes>,
    node_id: i32,
    directory_id: Uuid,
    votes: bool,
) -> Result<Reply, ApiError> {
    task.rights().check_cluster(Operation::Alter)?;
    let own = task.context.catalog().image.cluster_id_text();
    if cluster_id.is_some_and(|named| named.as_str() != own) {
        return Err(ApiError::new(ErrorCode::InconsistentClusterId, format!("this is cluster {own}")));
    }
    task.context.control(Request::SetVote { node_id, directory_id, votes }).await
}

pub async fn unregister_broker(task: &Task, request: UnregisterBrokerRequest) -> UnregisterBrokerResponse {
    let verdict = match task.rights().check_cluster(Operation::Alter) {
        Ok(()) => task.context.change(Change::Unregister(request.broker_id.0), false).await.remove(0),
        Err(code) => Err(code.into()),
    };
    reply_for!(UnregisterBrokerResponse, &verdict)
}
