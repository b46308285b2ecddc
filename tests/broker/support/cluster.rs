//! Several nodes on a loopback address of their own, so that they can have fixed ports.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};

use kafka_protocol::messages::create_topics_request::CreatableReplicaAssignment;
use kafka_protocol::messages::metadata_response::MetadataResponsePartition;
use kafka_protocol::messages::*;
use rustix::process::{Signal, kill_process};

use super::*;

/// Node `n` listens for clients on this port plus `n`, and for other nodes a hundred higher.
const BASE_PORT: i32 = 19_100;

/// With the default timeouts no node is taken for dead on a busy machine, and `kill -9` is noticed at once.
pub struct Cluster {
    host: String,
    settings: Vec<String>,
    setups: BTreeMap<i32, Setup>,
    running: BTreeMap<i32, Broker>,
    frozen: Vec<i32>,
}

impl Cluster {
    /// Nodes 1 to 3, each a broker and a voter, with three replicas by default and `settings` on top.
    #[track_caller]
    pub fn start(settings: &[&str]) -> Self {
        let mut cluster = Self::new(&[&["default.replication.factor=3"], settings].concat());
        (1..=3).for_each(|id| cluster.add(id, "broker,controller", &[&cluster.voters(&[1, 2, 3])]));
        cluster.start_nodes(&[1, 2, 3]);
        cluster
    }

    /// A separate controller 1, so that failures of these brokers leave the quorum alone. No node is started.
    pub fn apart(brokers: &[i32], settings: &[&str]) -> Self {
        let mut cluster = Self::new(settings);
        let voters = cluster.voters(&[1]);
        cluster.add(1, "controller", &[&voters]);
        brokers.iter().for_each(|id| cluster.add(*id, "broker", &[&voters]));
        cluster
    }

    /// Without nodes. Each that is added gets `settings`.
    pub fn new(settings: &[&str]) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let (process, number) = (std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        let host = format!("127.{}.{}.{}", 1 + process / 256 % 250, process % 256, 1 + number % 250);
        let base =
            ["spool.spin.us=0", "offsets.topic.num.partitions=3", "group.initial.rebalance.delay.ms=0"];
        let settings = base.iter().chain(settings).map(ToString::to_string).collect();
        Self { host, settings, setups: BTreeMap::new(), running: BTreeMap::new(), frozen: Vec::new() }
    }

    pub fn controller_address(&self, id: i32) -> String {
        format!("{}:{}", self.host, BASE_PORT + 100 + id)
    }

    pub fn voters(&self, ids: &[i32]) -> String {
        let voters: Vec<_> = ids.iter().map(|id| format!("{id}@{}", self.controller_address(*id))).collect();
        format!("controller.quorum.voters={}", voters.join(","))
    }

    pub fn bootstrap_servers(&self, ids: &[i32]) -> String {
        let servers: Vec<_> = ids.iter().map(|id| self.controller_address(*id)).collect();
        format!("controller.quorum.bootstrap.servers={}", servers.join(","))
    }

    /// Gives a node its settings, and an empty directory unless it has one.
    pub fn add(&mut self, id: i32, roles: &str, settings: &[&str]) {
        let listeners = roles.split(',').map(|role| match role {
            "broker" => format!("PLAINTEXT://{}:{}", self.host, BASE_PORT + id),
            _ => format!("CONTROLLER://{}", self.controller_address(id)),
        });
        let own = [
            format!("node.id={id}"),
            format!("process.roles={roles}"),
            format!("listeners={}", listeners.collect::<Vec<_>>().join(",")),
            "controller.listener.names=CONTROLLER".to_owned(),
        ];
        let all = self.settings.iter().chain(&own).map(String::as_str).chain(settings.iter().copied());
        let setup = all.fold(self.setups.remove(&id).unwrap_or_else(|| Setup::new(&[])), Setup::set);
        self.setups.insert(id, setup);
    }

    /// Changes how a node starts from now on.
    pub fn set_up(&mut self, id: i32, change: impl FnOnce(Setup) -> Setup) {
        self.setups.insert(id, change(self.setup(id).clone()));
    }

    pub fn setup(&self, id: i32) -> &Setup {
        &self.setups[&id]
    }

    /// Starts them all, and then waits until each is ready.
    #[track_caller]
    pub fn start_nodes(&mut self, ids: &[i32]) {
        ids.iter().for_each(|id| self.launch(*id));
        ids.iter().for_each(|id| self.await_ready(*id));
    }

    pub fn launch(&mut self, id: i32) {
        assert!(self.running.insert(id, self.setups[&id].launch()).is_none(), "node {id} is running");
    }

    #[track_caller]
    pub fn await_ready(&mut self, id: i32) {
        let ready = self.running.remove(&id).unwrap().ready();
        self.running.insert(id, ready.unwrap_or_else(|stderr| panic!("node {id} did not start:\n{stderr}")));
    }

    #[track_caller]
    pub fn node(&self, id: i32) -> &Broker {
        &self.running[&id]
    }

    #[track_caller]
    pub fn client(&self, id: i32) -> Client {
        self.node(id).client()
    }

    /// The nodes that are brokers, running and not frozen.
    pub fn brokers(&self) -> Vec<i32> {
        let is_up = |id: &i32| !self.frozen.contains(id) && self.node(*id).stdout().contains("(PLAINTEXT");
        self.running.keys().copied().filter(is_up).collect()
    }

    #[track_caller]
    pub fn any_client(&self) -> Client {
        self.client(self.brokers()[0])
    }

    #[track_caller]
    pub fn kill(&mut self, id: i32) {
        self.frozen.retain(|frozen| *frozen != id);
        self.running.remove(&id).unwrap().kill();
    }

    #[track_caller]
    pub fn stop(&mut self, id: i32) {
        self.running.remove(&id).unwrap().stop();
    }

    pub fn switch_off(&mut self, id: i32) {
        self.running.remove(&id).unwrap().switch_off();
    }

    /// As [`Broker::await_failure`].
    #[track_caller]
    pub fn await_failure(&mut self, id: i32) -> String {
        self.running.remove(&id).unwrap().await_failure()
    }

    /// Empties the directory of a node that is not running.
    pub fn wipe(&self, id: i32) {
        std::fs::remove_dir_all(self.setup(id).data()).unwrap();
    }

    /// SIGSTOP. It returns once every thread has stopped.
    pub fn freeze(&mut self, id: i32) {
        self.node(id).freeze();
        self.frozen.push(id);
    }

    pub fn thaw(&mut self, id: i32) {
        kill_process(self.node(id).pid(), Signal::CONT).unwrap();
        self.frozen.retain(|frozen| *frozen != id);
    }

    /// A topic with these replicas for each partition, once every broker has it.
    #[track_caller]
    pub fn create(&self, name: &str, replicas: &[&[i32]], settings: &[&str]) -> Topic {
        let assignments = (0..).zip(replicas).map(|(index, ids)| {
            CreatableReplicaAssignment::default()
                .with_partition_index(index)
                .with_broker_ids(ids.iter().copied().map(BrokerId).collect())
        });
        let request = create_request([new_topic(name, -1, settings).with_assignments(assignments.collect())]);
        let result = self.any_client().call(&request, CREATE_TOPICS).topics.remove(0);
        assert_eq!(result.error_code, 0, "creating {name}: {:?}", result.error_message);
        let topic = Topic { name: name.to_owned(), id: result.topic_id };
        self.await_partition(&topic, 0, "the topic is known", |_| true);
        topic
    }

    /// Waits until every broker describes the partition alike, and so that `holds`.
    #[track_caller]
    pub fn await_partition(
        &self,
        topic: &Topic,
        index: i32,
        what: &str,
        holds: impl Fn(&Placement) -> bool,
    ) -> Placement {
        let mut clients: Vec<_> = self.brokers().into_iter().map(|id| self.client(id)).collect();
        let mut agreed = None;
        wait_until(what, || {
            let seen: Vec<_> = clients.iter_mut().map(|client| client.placement(topic, index)).collect();
            agreed =
                seen[0].clone().filter(|first| holds(first) && seen.iter().all(|other| *other == seen[0]));
            agreed.is_some()
        });
        agreed.unwrap()
    }

    /// Waits until the ISR is `isr`, which is sorted, and returns the leader.
    #[track_caller]
    pub fn await_isr(&self, topic: &Topic, index: i32, isr: &[i32]) -> i32 {
        self.await_partition(topic, index, &format!("the ISR is {isr:?}"), |placement| placement.isr == isr)
            .leader
    }

    /// The quorum, once it has an active controller and `holds`.
    #[track_caller]
    pub fn await_quorum(
        &self,
        what: &str,
        holds: impl Fn(&describe_quorum_response::PartitionData) -> bool,
    ) -> describe_quorum_response::PartitionData {
        let (mut client, mut found) = (self.any_client(), None);
        wait_until(what, || {
            found = client
                .call(&describe_quorum_request(), 2)
                .topics
                .pop()
                .and_then(|mut topic| topic.partitions.pop());
            found.as_ref().is_some_and(&holds)
        });
        found.unwrap()
    }

    #[track_caller]
    pub fn active_controller(&self) -> i32 {
        self.await_quorum("there is an active controller", |_| true).leader_id.0
    }
}

/// A partition as Metadata describes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub leader: i32,
    pub leader_epoch: i32,
    pub replicas: Vec<i32>,
    /// Sorted.
    pub isr: Vec<i32>,
}

impl From<&MetadataResponsePartition> for Placement {
    fn from(partition: &MetadataResponsePartition) -> Self {
        let ids = |ids: &[BrokerId]| ids.iter().map(|id| id.0).collect::<Vec<_>>();
        let (replicas, mut isr) = (ids(&partition.replica_nodes), ids(&partition.isr_nodes));
        isr.sort_unstable();
        Self { leader: partition.leader_id.0, leader_epoch: partition.leader_epoch, replicas, isr }
    }
}

impl Client {
    #[track_caller]
    pub fn placement(&mut self, topic: &Topic, index: i32) -> Option<Placement> {
        let described = self.call(&metadata_request(&[&topic.name], false), METADATA).topics.remove(0);
        described
            .partitions
            .get(index as usize)
            .filter(|_| described.topic_id == topic.id)
            .map(Placement::from)
    }

    /// Moves a partition, or without `replicas` cancels its move. Returns the error code.
    #[track_caller]
    pub fn reassign(&mut self, topic: &Topic, index: i32, replicas: Option<&[i32]>) -> i16 {
        use alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
        let replicas = replicas.map(|ids| ids.iter().copied().map(BrokerId).collect());
        let partition = ReassignablePartition::default().with_partition_index(index).with_replicas(replicas);
        let topic =
            ReassignableTopic::default().with_name(topic.wire_name()).with_partitions(vec![partition]);
        self.call(&AlterPartitionReassignmentsRequest::default().with_topics(vec![topic]), 1).responses[0]
            .partitions[0]
            .error_code
    }

    /// Returns the error code.
    #[track_caller]
    pub fn elect(&mut self, topic: &Topic, index: i32, unclean: bool) -> i16 {
        let asked = elect_leaders_request::TopicPartitions::default()
            .with_topic(topic.wire_name())
            .with_partitions(vec![index]);
        let request = ElectLeadersRequest::default()
            .with_election_type(unclean.into())
            .with_topic_partitions(Some(vec![asked]));
        self.call(&request, 2).replica_election_results[0].partition_result[0].error_code
    }
}

pub fn describe_quorum_request() -> DescribeQuorumRequest {
    let log =
        describe_quorum_request::TopicData::default().with_topic_name(TopicName(text("__cluster_metadata")));
    DescribeQuorumRequest::default().with_topics(vec![log.with_partitions(vec![Default::default()])])
}
