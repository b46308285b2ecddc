//! The brokers of a cluster, and its metadata quorum.

use std::collections::BTreeMap;

use kafka_protocol::messages::add_raft_voter_request::Listener;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::describe_quorum_response::ReplicaState;
use kafka_protocol::messages::{
    AddRaftVoterRequest, BrokerId, DescribeClusterRequest, DescribeQuorumRequest, RemoveRaftVoterRequest,
    UnregisterBrokerRequest,
};
use serde::Serialize;
use uuid::Uuid;

use super::{Client, Error, Need, Needing, check_reply, host_port, topic_name, unanswered};
use crate::cluster::metadata::id_text;
use crate::security::Operation;

/// A node that has not been heard from for this long is taken to be down. That is over two heartbeats.
const SILENCE_MS: i64 = 5_000;

pub struct Cluster {
    pub id: String,
    /// By id, fenced or not.
    pub brokers: BTreeMap<i32, Broker>,
}

pub struct Broker {
    pub address: String,
    pub rack: Option<String>,
    pub is_fenced: bool,
}

#[derive(Serialize)]
pub struct Quorum {
    pub leader: i32,
    pub epoch: i32,
    pub high_watermark: i64,
    /// Both in the order of their ids.
    pub voters: Vec<QuorumMember>,
    pub observers: Vec<QuorumMember>,
}

#[derive(Clone, Serialize)]
pub struct QuorumMember {
    pub id: i32,
    /// As Kafka's tools print it.
    pub directory_id: String,
    #[serde(skip)]
    directory: Uuid,
    /// The address of the first of its controller listeners.
    pub endpoint: Option<String>,
    #[serde(skip)]
    listeners: Vec<Listener>,
    /// The committed records that it lacks, and how long it has been silent. `None` if the active controller
    /// has never heard from it.
    pub lag: Option<i64>,
    pub silent_ms: Option<i64>,
}

impl QuorumMember {
    pub fn is_up(&self) -> bool {
        self.silent_ms.is_some_and(|silence| silence < SILENCE_MS)
    }
}

impl Client {
    /// What the broker that answers knows, with or without a quorum.
    pub fn cluster(&mut self) -> Result<Cluster, Error> {
        let controller = self.controller()?;
        let reply = self.with_broker(&controller, |broker| {
            let has_fenced = broker.version::<DescribeClusterRequest>()? >= 2;
            broker.call(&DescribeClusterRequest::default().with_include_fenced_brokers(has_fenced))
        })?;
        check_reply!(reply, || "describe the cluster".to_owned())?;
        let brokers = reply.brokers.iter().map(|broker| {
            let rack = broker.rack.as_ref().map(|rack| rack.to_string());
            let address = host_port(&broker.host, broker.port);
            (broker.broker_id.0, Broker { address, rack, is_fenced: broker.is_fenced })
        });
        Ok(Cluster { id: reply.cluster_id.to_string(), brokers: brokers.collect() })
    }

    pub fn quorum(&mut self) -> Result<Quorum, Error> {
        let action = || "describe the metadata quorum".to_owned();
        let topic = TopicData::default()
            .with_topic_name(topic_name("__cluster_metadata"))
            .with_partitions(vec![PartitionData::default()]);
        let reply = self.call_controller(&DescribeQuorumRequest::default().with_topics(vec![topic]))?;
        check_reply!(reply, action).needing(&[Need::Cluster(Operation::Describe)])?;
        let log = reply.topics.iter().flat_map(|topic| &topic.partitions).next();
        let log = log.ok_or_else(|| unanswered(action()))?;
        check_reply!(log, action)?;
        // The leader gives the present as the time of its own last fetch, so no two clocks are compared.
        let now = log.current_voters.iter().map(|voter| voter.last_fetch_timestamp).max().unwrap_or(0);
        let listeners =
            |id| reply.nodes.iter().filter(move |node| node.node_id == id).flat_map(|node| &node.listeners);
        let member = |state: &ReplicaState| QuorumMember {
            id: state.replica_id.0,
            directory: state.replica_directory_id,
            directory_id: id_text(state.replica_directory_id),
            endpoint: listeners(state.replica_id).next().map(|first| host_port(&first.host, first.port)),
            listeners: listeners(state.replica_id)
                .map(|one| {
                    Listener::default()
                        .with_name(one.name.clone())
                        .with_host(one.host.clone())
                        .with_port(one.port)
                })
                .collect(),
            lag: (state.log_end_offset >= 0)
                .then(|| log.high_watermark.saturating_sub(state.log_end_offset).max(0)),
            silent_ms: (state.last_fetch_timestamp >= 0)
                .then(|| now.saturating_sub(state.last_fetch_timestamp).max(0)),
        };
        let members = |states: &[ReplicaState]| {
            let mut members: Vec<QuorumMember> = states.iter().map(member).collect();
            members.sort_by_key(|member| member.id);
            members
        };
        Ok(Quorum {
            leader: log.leader_id.0,
            epoch: log.leader_epoch,
            high_watermark: log.high_watermark,
            voters: members(&log.current_voters),
            observers: members(&log.observers),
        })
    }

    pub fn add_voter(&mut self, member: &QuorumMember) -> Result<(), Error> {
        let request = AddRaftVoterRequest::default()
            .with_cluster_id(None)
            .with_timeout_ms(self.timeout_ms() / 2)
            .with_voter_id(member.id)
            .with_voter_directory_id(member.directory)
            .with_listeners(member.listeners.clone());
        let reply = self.call_controller(&request)?;
        check_reply!(reply, || format!("add voter {}", member.id)).needing(&[Need::Cluster(Operation::Alter)])
    }

    pub fn remove_voter(&mut self, member: &QuorumMember) -> Result<(), Error> {
        let request = RemoveRaftVoterRequest::default()
            .with_cluster_id(None)
            .with_voter_id(member.id)
            .with_voter_directory_id(member.directory);
        let reply = self.call_controller(&request)?;
        check_reply!(reply, || format!("remove voter {}", member.id))
            .needing(&[Need::Cluster(Operation::Alter)])
    }

    pub fn unregister_broker(&mut self, id: i32) -> Result<(), Error> {
        let reply = self.call_controller(&UnregisterBrokerRequest::default().with_broker_id(BrokerId(id)))?;
        check_reply!(reply, || format!("unregister broker {id}")).needing(&[Need::Cluster(Operation::Alter)])
    }
}
