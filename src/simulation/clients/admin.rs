//! An operator's requests: reassignments, elections, the quorum, and what `spool cluster status` asks.

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::describe_quorum_response::{self, ReplicaState};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{
    AddRaftVoterRequest, AlterPartitionReassignmentsRequest, BrokerId, DescribeClusterRequest,
    DescribeQuorumRequest, ElectLeadersRequest, RemoveRaftVoterRequest, UnregisterBrokerRequest,
};
use uuid::Uuid;

use super::client::{Client, Placement, TIMEOUT_MS, outcome, topic_name};
use crate::protocol::ErrorCode;
use crate::protocol::extension::{self, ClusterReport};
use crate::simulation::history::Partition;
use crate::simulation::plan::NodeId;

impl Client {
    /// Gives each partition the replicas in its placement.
    pub fn reassign(&mut self, targets: &[Placement]) -> Result<(), ErrorCode> {
        let topics = targets.chunk_by(|a, b| a.topic == b.topic).map(|of_topic| {
            let partitions = of_topic.iter().map(|target| {
                ReassignablePartition::default()
                    .with_partition_index(target.index)
                    .with_replicas(Some(target.replicas.iter().copied().map(BrokerId).collect()))
            });
            ReassignableTopic::default()
                .with_name(topic_name(&of_topic[0].topic))
                .with_partitions(partitions.collect())
        });
        let request = AlterPartitionReassignmentsRequest::default()
            .with_timeout_ms(TIMEOUT_MS)
            .with_topics(topics.collect());
        let reply = self.call_any(&request, 0)?;
        outcome(reply.error_code)?;
        reply.responses.iter().flat_map(|topic| &topic.partitions).try_for_each(|it| outcome(it.error_code))
    }

    /// For all partitions.
    pub fn elect_preferred_leaders(&mut self) -> Result<(), ErrorCode> {
        let request = ElectLeadersRequest::default().with_timeout_ms(TIMEOUT_MS).with_topic_partitions(None);
        outcome(self.call_any(&request, 2)?.error_code)
    }

    /// As `spool cluster accept-loss`, which keeps the best log unless told which.
    pub fn accept_loss(&mut self, partition: Partition, keep: Option<NodeId>) -> Result<(), ErrorCode> {
        let named = TopicPartitions::default()
            .with_topic(topic_name(partition.topic.name()))
            .with_partitions(vec![partition.index]);
        let terms = [&keep.unwrap_or(-1).to_be_bytes()[..], &[0]].concat();
        let request = ElectLeadersRequest::default()
            .with_timeout_ms(TIMEOUT_MS)
            .with_topic_partitions(Some(vec![named]))
            .with_election_type(extension::ACCEPT_LOSS)
            .with_unknown_tagged_field(extension::TAG, terms.into());
        let reply = self.call_any(&request, 2)?;
        outcome(reply.error_code)?;
        outcome(reply.replica_election_results[0].partition_result[0].error_code)
    }

    pub fn unregister(&mut self, broker: NodeId) -> Result<(), ErrorCode> {
        outcome(
            self.call_any(&UnregisterBrokerRequest::default().with_broker_id(broker.into()), 0)?.error_code,
        )
    }

    /// The history gets the leader of its term.
    pub fn quorum(&mut self) -> Result<describe_quorum_response::PartitionData, ErrorCode> {
        let topic = TopicData::default()
            .with_topic_name(topic_name("__cluster_metadata"))
            .with_partitions(vec![PartitionData::default()]);
        let mut reply = self.call_any(&DescribeQuorumRequest::default().with_topics(vec![topic]), 2)?;
        outcome(reply.error_code)?;
        let quorum = reply.topics.remove(0).partitions.remove(0);
        let term = (Uuid::nil(), 0, quorum.leader_epoch);
        self.world.history().leaders.entry(term).or_default().insert(quorum.leader_id.0);
        Ok(quorum)
    }

    pub fn add_voter(&mut self, member: &ReplicaState) -> Result<(), ErrorCode> {
        let request = AddRaftVoterRequest::default()
            .with_cluster_id(None)
            .with_timeout_ms(TIMEOUT_MS)
            .with_voter_id(member.replica_id.0)
            .with_voter_directory_id(member.replica_directory_id);
        outcome(self.call_any(&request, 0)?.error_code)
    }

    pub fn remove_voter(&mut self, member: &ReplicaState) -> Result<(), ErrorCode> {
        let request = RemoveRaftVoterRequest::default()
            .with_cluster_id(None)
            .with_voter_id(member.replica_id.0)
            .with_voter_directory_id(member.replica_directory_id);
        outcome(self.call_any(&request, 0)?.error_code)
    }

    pub fn cluster_report(&mut self) -> Result<ClusterReport, ErrorCode> {
        let request = DescribeClusterRequest::default().with_unknown_tagged_fields(extension::question());
        let reply = self.call_any(&request, 1)?;
        let answer =
            extension::read_answer(&reply.unknown_tagged_fields).expect("a broker has the extension");
        answer.expect("the report is JSON").map_err(|error| error.code)
    }
}
