//! The quorum, elections, reassignments and the registration of brokers, as far as one node can show them.

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;
use kafka_protocol::messages::*;
use uuid::Uuid;

use crate::probe::Probe;
use crate::support::*;

pub fn run(probe: &mut Probe) {
    let topic = probe.create("placed", 1, &[]);
    describe_quorum(probe);
    change_voters(probe);
    elect(probe, &topic);
    reassign(probe, &topic);
    probe.ask_from(2, "fenced too", &DescribeClusterRequest::default().with_include_fenced_brokers(true));
    probe.ask_all("unknown broker", &UnregisterBrokerRequest::default().with_broker_id(BrokerId(9)));
}

fn quorum_of(name: &str, partition: i32) -> DescribeQuorumRequest {
    use describe_quorum_request::{PartitionData, TopicData};
    let partitions = vec![PartitionData::default().with_partition_index(partition)];
    let topic = TopicData::default().with_topic_name(TopicName(text(name))).with_partitions(partitions);
    DescribeQuorumRequest::default().with_topics(vec![topic])
}

fn describe_quorum(probe: &mut Probe) {
    probe.ask_all("valid", &quorum_of("__cluster_metadata", 0));
    probe.ask_all("other topic", &quorum_of("placed", 0));
    probe.ask_all("other partition", &quorum_of("__cluster_metadata", 1));
    probe.ask_all("no topic", &DescribeQuorumRequest::default());
}

fn change_voters(probe: &mut Probe) {
    let described = probe.client.call(&quorum_of("__cluster_metadata", 0), 2);
    let own = described.topics[0].partitions[0].current_voters[0].replica_directory_id;
    let (other, foreign) = (Uuid::from_u128(7 << 64), Some(text("c29tZS1vdGhlci1jbHVzdA")));
    // No broker is to connect to it. If one did, it would find the broker under test.
    let listener = add_raft_voter_request::Listener::default()
        .with_name(text("CONTROLLER"))
        .with_host(text("127.0.0.1"))
        .with_port(probe.address.port());
    let add = |id, directory| {
        AddRaftVoterRequest::default()
            .with_cluster_id(None)
            .with_timeout_ms(1_000)
            .with_voter_id(id)
            .with_voter_directory_id(directory)
            .with_listeners(vec![listener.clone()])
    };
    probe.ask_all("a voter already", &add(1, own));
    probe.ask_all("a voter with another disk", &add(1, other));
    probe.ask_all("other cluster", &add(2, other).with_cluster_id(foreign.clone()));
    probe.ask_all("no directory", &add(2, Uuid::nil()));

    let remove = |id, directory| {
        RemoveRaftVoterRequest::default()
            .with_cluster_id(None)
            .with_voter_id(id)
            .with_voter_directory_id(directory)
    };
    probe.ask_all("no voter", &remove(2, other));
    probe.ask_all("another disk", &remove(1, other));
    probe.ask_all("the last voter", &remove(1, own));
    probe.ask_all("other cluster", &remove(1, own).with_cluster_id(foreign));
}

fn elect(probe: &mut Probe, topic: &Topic) {
    let request = |topic: &Topic, partition| {
        let named = elect_leaders_request::TopicPartitions::default().with_topic(topic.wire_name());
        ElectLeadersRequest::default()
            .with_topic_partitions(Some(vec![named.with_partitions(vec![partition])]))
    };
    probe.ask_all("not needed", &request(topic, 0));
    probe.ask_all("unknown partition", &request(topic, 9));
    probe.ask_all("unknown topic", &request(&Topic::missing(), 0));
    probe.ask_all("all", &ElectLeadersRequest::default().with_topic_partitions(None));
    probe.ask_all("none", &ElectLeadersRequest::default().with_topic_partitions(Some(Vec::new())));
    probe.ask_from(1, "unclean", &request(topic, 0).with_election_type(1));
    probe.ask_from(1, "unknown kind", &request(topic, 0).with_election_type(9));
}

fn reassign(probe: &mut Probe, topic: &Topic) {
    let request = |topic: &Topic, partition, replicas: Option<&[i32]>| {
        let replicas = replicas.map(|ids| ids.iter().copied().map(BrokerId).collect());
        let wanted = ReassignablePartition::default().with_partition_index(partition).with_replicas(replicas);
        let topic = ReassignableTopic::default().with_name(topic.wire_name()).with_partitions(vec![wanted]);
        AlterPartitionReassignmentsRequest::default().with_topics(vec![topic])
    };
    probe.ask_all("unchanged", &request(topic, 0, Some(&[1])));
    probe.ask_all("nothing to cancel", &request(topic, 0, None));
    probe.ask_all("no replicas", &request(topic, 0, Some(&[])));
    probe.ask_all("a broker twice", &request(topic, 0, Some(&[1, 1])));
    probe.ask_all("unknown broker", &request(topic, 0, Some(&[9])));
    probe.ask_all("unknown partition", &request(topic, 9, Some(&[1])));
    probe.ask_all("unknown topic", &request(&Topic::missing(), 0, Some(&[1])));
    probe.ask_all("none", &AlterPartitionReassignmentsRequest::default());
    let fixed = |replicas| request(topic, 0, Some(replicas)).with_allow_replication_factor_change(false);
    probe.ask_from(1, "same factor", &fixed(&[1]));
    probe.ask_from(1, "other factor", &fixed(&[1, 9]));

    let named = |topic: &Topic| {
        ListPartitionReassignmentsTopics::default()
            .with_name(topic.wire_name())
            .with_partition_indexes(vec![0, 9])
    };
    let some = Some(vec![named(topic), named(&Topic::missing())]);
    probe.ask_all("some", &ListPartitionReassignmentsRequest::default().with_topics(some));
}
