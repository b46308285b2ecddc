//! A client's connections, and its view of the cluster. Each call is one attempt.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::rc::Rc;

use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, MetadataRequest, TopicName};
use kafka_protocol::protocol::{Request, StrBytes};
use uuid::Uuid;

use super::connection::Connection;
use crate::io::clock::Duration;
use crate::protocol::ErrorCode;
use crate::simulation::checks::{Rule, broken};
use crate::simulation::history::{Exchange, Partition, Topic};
use crate::simulation::io::{now, thread};
use crate::simulation::plan::{NodeId, pick};
use crate::simulation::world::World;

/// The timeout in a request. It is shorter than the client's own.
pub const TIMEOUT_MS: i32 = 1200;

/// They take more than two minutes.
const MOST_FAILURES: u32 = 400;

pub fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

pub fn topic_name(name: &str) -> TopicName {
    TopicName(text(name))
}

pub fn outcome(error_code: i16) -> Result<(), ErrorCode> {
    ErrorCode::try_from_code(error_code).map_or(Ok(()), Err)
}

/// One partition in a reply to Metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub topic: String,
    pub topic_id: Uuid,
    pub index: i32,
    pub leader: Option<NodeId>,
    pub leader_epoch: i32,
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
}

impl Placement {
    /// Whether it has as many replicas as the cluster gives by default.
    pub fn has_default_replicas(&self) -> bool {
        ![Topic::Sole.name(), Topic::Scratch.name()].contains(&&*self.topic)
    }

    pub fn is_of(&self, partition: Partition) -> bool {
        (self.topic_id, self.index) == (partition.topic_id, partition.index)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Coordinator {
    Group = 0,
    Transaction = 1,
}

/// A request that got no reply, or could not be sent, fails with `NETWORK_EXCEPTION`.
pub struct Client {
    pub world: Rc<World>,
    connections: BTreeMap<NodeId, Connection>,
    /// Empty after a failure.
    placements: Vec<Placement>,
    coordinators: BTreeMap<(Coordinator, String), NodeId>,
}

impl Client {
    pub fn new(world: &Rc<World>) -> Self {
        let (connections, placements, coordinators) = Default::default();
        Self { world: world.clone(), connections, placements, coordinators }
    }

    /// Runs `talk` on the connection to `node`, and closes that if it fails.
    pub fn with_connection<T>(
        &mut self,
        node: NodeId,
        talk: impl FnOnce(&mut Connection) -> std::io::Result<T>,
    ) -> Result<T, ErrorCode> {
        let connection = match self.connections.entry(node) {
            Entry::Occupied(entry) => Ok(entry.into_mut()),
            Entry::Vacant(entry) => Connection::open(self.world.host(node)).map(|new| entry.insert(new)),
        };
        connection.and_then(talk).map_err(|_| {
            self.connections.remove(&node);
            ErrorCode::NetworkException
        })
    }

    pub fn exchange<R: Request>(
        &mut self,
        node: NodeId,
        request: &R,
        version: i16,
    ) -> Result<(R::Response, Exchange), ErrorCode> {
        let sent = now();
        let reply = self.with_connection(node, |connection| {
            connection.send(request, version)?;
            connection.receive::<R>(version)
        })?;
        Ok((reply, Exchange { node, sent, received: now() }))
    }

    pub fn call<R: Request>(
        &mut self,
        node: NodeId,
        request: &R,
        version: i16,
    ) -> Result<R::Response, ErrorCode> {
        self.exchange(node, request, version).map(|(reply, _)| reply)
    }

    /// To a broker whose process runs, if there is one.
    pub fn call_any<R: Request>(&mut self, request: &R, version: i16) -> Result<R::Response, ErrorCode> {
        self.call(self.any_broker(), request, version)
    }

    pub fn any_broker(&self) -> NodeId {
        let mut brokers = self.world.brokers();
        if brokers.iter().any(|id| self.world.host(*id).is_running()) {
            brokers.retain(|id| self.world.host(*id).is_running());
        }
        pick(&brokers)
    }

    /// Every partition, as `node` knows it. The history gets each leader.
    pub fn metadata(&mut self, node: NodeId) -> Result<Vec<Placement>, ErrorCode> {
        let reply = self.call(node, &MetadataRequest::default().with_topics(None), 12)?;
        let ids = |brokers: &[BrokerId]| brokers.iter().map(|id| id.0).collect();
        let mut placements = Vec::new();
        for topic in &reply.topics {
            placements.extend(topic.partitions.iter().map(|partition| Placement {
                topic: topic.name.as_ref().map_or_else(String::new, |name| name.to_string()),
                topic_id: topic.topic_id,
                index: partition.partition_index,
                leader: Some(partition.leader_id.0).filter(|id| *id >= 0),
                leader_epoch: partition.leader_epoch,
                replicas: ids(&partition.replica_nodes),
                isr: ids(&partition.isr_nodes),
            }));
        }
        let mut history = self.world.history();
        for Placement { topic_id, index, leader, leader_epoch, .. } in &placements {
            history.leaders.entry((*topic_id, *index, *leader_epoch)).or_default().extend(leader);
        }
        Ok(placements)
    }

    pub fn placement(&mut self, partition: Partition) -> Result<Placement, ErrorCode> {
        if !self.placements.iter().any(|placement| placement.is_of(partition)) {
            self.placements = self.metadata(self.any_broker())?;
        }
        let found = self.placements.iter().find(|placement| placement.is_of(partition));
        found.cloned().ok_or(ErrorCode::UnknownTopicId)
    }

    /// With its epoch.
    pub fn leader(&mut self, partition: Partition) -> Result<(NodeId, i32), ErrorCode> {
        let placement = self.placement(partition)?;
        Ok((placement.leader.ok_or(ErrorCode::LeaderNotAvailable)?, placement.leader_epoch))
    }

    pub fn call_coordinator<R: Request>(
        &mut self,
        (kind, key): (Coordinator, &str),
        request: &R,
        version: i16,
    ) -> Result<R::Response, ErrorCode> {
        let node = self.coordinator(kind, key)?;
        self.call(node, request, version)
    }

    pub fn coordinator(&mut self, kind: Coordinator, key: &str) -> Result<NodeId, ErrorCode> {
        if let Some(node) = self.coordinators.get(&(kind, key.to_owned())) {
            return Ok(*node);
        }
        let request = FindCoordinatorRequest::default().with_key(text(key)).with_key_type(kind as i8);
        let reply = self.call_any(&request, 3)?;
        outcome(reply.error_code)?;
        self.coordinators.insert((kind, key.to_owned()), reply.node_id.0);
        Ok(reply.node_id.0)
    }

    /// Forgets the leaders and the coordinators.
    pub fn forget(&mut self) {
        self.placements.clear();
        self.coordinators.clear();
    }

    /// Repeats `attempt`, with fresh metadata, for as long as it fails with an error that clients retry.
    pub fn persist<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> Result<T, ErrorCode>,
    ) -> Result<T, ErrorCode> {
        let mut failures = 0;
        loop {
            match attempt(self) {
                Err(code) if Self::is_retried(code) => self.back_off(failures, code),
                result => return result,
            }
            failures += 1;
        }
    }

    pub fn is_retried(code: ErrorCode) -> bool {
        code.is_retriable() || code == ErrorCode::ConcurrentTransactions
    }

    /// Pauses for longer the more `failures` there were before this one.
    pub fn back_off(&mut self, failures: u32, code: ErrorCode) {
        if failures == MOST_FAILURES {
            broken(Rule::ServesAgain, format!("a request has failed {failures} times, last with {code:?}"));
        }
        self.forget();
        thread::sleep(Duration::from_millis(10 << failures.min(5)));
    }
}
