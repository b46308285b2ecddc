//! Founding a cluster, joining it and being refused, and changing its voters.

use std::io::Write;
use std::net::TcpStream;

use kafka_protocol::messages::describe_quorum_response::{PartitionData, ReplicaState};
use kafka_protocol::messages::*;
use uuid::Uuid;

use crate::support::*;

fn ids(replicas: &[ReplicaState]) -> Vec<i32> {
    replicas.iter().map(|replica| replica.replica_id.0).collect()
}

#[track_caller]
fn await_members(cluster: &Cluster, voters: &[i32], observers: &[i32]) -> PartitionData {
    cluster.await_quorum(&format!("the voters are {voters:?} and the observers {observers:?}"), |quorum| {
        let mut all = quorum.current_voters.iter().chain(&quorum.observers);
        let is_level = all.all(|replica| replica.log_end_offset == quorum.high_watermark);
        ids(&quorum.current_voters) == voters && ids(&quorum.observers) == observers && is_level
    })
}

fn directory_of(quorum: &PartitionData, id: i32) -> Uuid {
    let mut all = quorum.current_voters.iter().chain(&quorum.observers);
    all.find(|replica| replica.replica_id.0 == id).unwrap().replica_directory_id
}

fn set_vote(cluster: &Cluster, id: i32, directory: Uuid, votes: bool) -> i16 {
    let mut client = cluster.any_client();
    if votes {
        let request = AddRaftVoterRequest::default().with_cluster_id(None).with_voter_id(id);
        client.call(&request.with_voter_directory_id(directory), 0).error_code
    } else {
        let request = RemoveRaftVoterRequest::default().with_cluster_id(None).with_voter_id(id);
        client.call(&request.with_voter_directory_id(directory), 0).error_code
    }
}

fn cluster_id(node: &Broker) -> String {
    node.stdout().lines().next().unwrap().rsplit(' ').next().unwrap().to_owned()
}

#[test]
fn a_majority_of_empty_voters_does_not_found_a_cluster() {
    let mut cluster = Cluster::new(&[]);
    (1..=3).for_each(|id| cluster.add(id, "broker,controller", &[&cluster.voters(&[1, 2, 3])]));
    [1, 2].into_iter().for_each(|id| cluster.launch(id));
    cluster.node(1).expect_log(&["no active controller", "no answer from", &cluster.controller_address(3)]);
    assert_eq!(cluster.node(1).stdout(), "");
    cluster.start_nodes(&[3]);
    [1, 2].into_iter().for_each(|id| cluster.await_ready(id));
    await_members(&cluster, &[1, 2, 3], &[]);
    assert!((2..=3).all(|id| cluster_id(cluster.node(id)) == cluster_id(cluster.node(1))));
}

#[test]
fn controllers_and_brokers_may_be_apart_and_find_each_other_by_bootstrap_servers() {
    let mut cluster = Cluster::new(&[]);
    let servers = cluster.bootstrap_servers(&[1, 2, 3]);
    (1..=3).for_each(|id| cluster.add(id, "controller", &[&servers]));
    cluster.add(4, "broker", &[&servers]);
    // It learns of the others from the one that it knows.
    cluster.add(5, "broker", &[&cluster.bootstrap_servers(&[2])]);
    cluster.start_nodes(&[1, 2, 3, 4, 5]);
    await_members(&cluster, &[1, 2, 3], &[4, 5]);
    let first = cluster.active_controller();
    cluster.kill(first);
    cluster.await_quorum("another controller is active", |quorum| quorum.leader_id.0 != first);
    for id in [4, 5] {
        let (mut client, name) = (cluster.client(id), format!("t{id}"));
        client.create(&name, 2, &[]);
        let reply = client.call(&metadata_request(&[&name], false), METADATA);
        assert_eq!(reply.brokers.iter().map(|broker| broker.node_id.0).collect::<Vec<_>>(), [4, 5]);
        assert_eq!((reply.controller_id.0, reply.topics[0].partitions.len()), (id, 2));
    }
}

#[test]
fn a_wiped_voter_comes_back_as_a_new_member_and_votes_again() {
    let mut cluster = Cluster::start(&["metadata.log.max.record.bytes.between.snapshots=2000"]);
    let before = await_members(&cluster, &[1, 2, 3], &[]);
    (0..20).for_each(|n| drop(cluster.create(&format!("t{n}"), &[&[2]], &[])));
    for id in [1, 3] {
        cluster.kill(id);
        cluster.wipe(id);
        cluster.start_nodes(&[id]);
        assert_eq!(cluster.client(id).topic_names().len(), 20);
        let after = await_members(&cluster, &[1, 2, 3], &[]);
        assert_ne!(directory_of(&after, id), directory_of(&before, id));
    }
    cluster.kill(2);
    cluster.await_quorum("the two new voters have elected", |quorum| quorum.leader_id.0 != 2);
    cluster.any_client().create("later", 1, &[]);
}

#[test]
fn the_log_is_cut_at_a_snapshot_and_a_node_that_was_away_gets_it() {
    let mut cluster = Cluster::start(&["metadata.log.max.record.bytes.between.snapshots=2000"]);
    cluster.stop(3);
    cluster.await_quorum("another controller is active", |quorum| quorum.leader_id.0 != 3);
    let mut client = cluster.client(1);
    for _ in 0..40 {
        let topic = client.create("passing", 10, &[]);
        assert_eq!(client.delete(&topic), 0);
    }
    client.create("kept", 1, &[]);
    let stored = std::fs::metadata(cluster.setup(1).data().join("spool.metadata/raft.frames")).unwrap().len();
    assert!(stored < 20_000, "the log has {stored} bytes");
    cluster.start_nodes(&[3]);
    assert_eq!(cluster.client(3).topic_names(), ["kept"]);
    (1..=3).for_each(|id| cluster.kill(id));
    cluster.start_nodes(&[1, 2, 3]);
    assert!((1..=3).all(|id| cluster.client(id).topic_names() == ["kept"]));
}

#[test]
fn a_node_of_another_cluster_is_refused() {
    let mut cluster = Cluster::start(&[]);
    let stranger = Broker::start(&["node.id=4"]);
    let (ours, theirs) = (cluster_id(cluster.node(1)), cluster_id(&stranger));
    let setup = stranger.stop();
    cluster.add(4, "broker", &[&cluster.voters(&[1, 2, 3])]);
    cluster.set_up(4, |own| own.set(&format!("log.dirs={}", setup.data().display())));
    let message = cluster.setup(4).refusal();
    assert!(
        message.contains(&format!("belongs to cluster {theirs}")) && message.contains(&ours),
        "{message}"
    );
    cluster.node(1).expect_log(&["refused node 4", &theirs]);
    await_members(&cluster, &[1, 2, 3], &[]);
}

#[test]
fn a_node_whose_id_is_in_use_is_refused() {
    let mut cluster = Cluster::start(&[]);
    cluster.add(4, "broker", &[&cluster.voters(&[1, 2, 3])]);
    cluster.start_nodes(&[4]);
    let before = await_members(&cluster, &[1, 2, 3], &[4]);
    cluster.add(5, "broker", &[&cluster.voters(&[1, 2, 3]), "node.id=4"]);
    let message = cluster.setup(5).refusal();
    assert!(message.contains("node 4") && message.contains("id is in use"), "{message}");
    assert_eq!(directory_of(&await_members(&cluster, &[1, 2, 3], &[4]), 4), directory_of(&before, 4));
}

#[test]
fn voters_are_added_and_removed_online() {
    let mut cluster = Cluster::start(&[]);
    cluster.add(4, "controller", &[&cluster.bootstrap_servers(&[1, 2, 3])]);
    cluster.add(5, "broker", &[&cluster.bootstrap_servers(&[1, 2, 3])]);
    cluster.start_nodes(&[4, 5]);
    let quorum = await_members(&cluster, &[1, 2, 3], &[4, 5]);
    let vote = |id, votes| set_vote(&cluster, id, directory_of(&quorum, id), votes);
    assert_eq!(
        [vote(5, true), vote(1, true), vote(4, false)],
        [code::INVALID_REQUEST, code::DUPLICATE_VOTER, code::VOTER_NOT_FOUND]
    );
    assert_eq!(set_vote(&cluster, 4, Uuid::from_u128(7), true), code::INVALID_REQUEST);
    assert_eq!(vote(4, true), 0);
    await_members(&cluster, &[1, 2, 3, 4], &[5]);

    // The active controller hands over before it gives up its vote.
    for voters in (1..=3).rev() {
        let leader = cluster.active_controller();
        assert_eq!(vote(leader, false), 0);
        cluster.await_quorum("it has no vote", |quorum| {
            quorum.current_voters.len() == voters && !ids(&quorum.current_voters).contains(&leader)
        });
    }
    cluster.node(5).expect_log(&["two voters survive no failure"]);
    assert_eq!(vote(cluster.active_controller(), false), code::INVALID_REQUEST);
    cluster.any_client().create("t", 1, &[]);
}

#[test]
fn one_node_with_data_grows_to_three() {
    let alone = Broker::start(&["offsets.topic.num.partitions=3"]);
    let (mut client, id) = (alone.client(), cluster_id(&alone));
    let topic = client.create("t", 1, &[]);
    let sent = client.fill(&topic, 0, 5, 100);
    assert_eq!(client.call(&FindCoordinatorRequest::default().with_key(text("g")), 3).error_code, 0);
    let offsets = client.call(&metadata_request(&["__consumer_offsets"], false), METADATA).topics.remove(0);
    let offsets = Topic { name: "__consumer_offsets".into(), id: offsets.topic_id };
    let setup = alone.stop();

    let mut cluster = Cluster::new(&[]);
    (1..=3).for_each(|id| cluster.add(id, "broker,controller", &[&cluster.voters(&[1, 2, 3])]));
    cluster.set_up(1, |own| own.set(&format!("log.dirs={}", setup.data().display())));
    cluster.start_nodes(&[2, 3, 1]);
    await_members(&cluster, &[1, 2, 3], &[]);
    assert_eq!(cluster_id(cluster.node(3)), id);
    (0..3).for_each(|index| _ = cluster.await_isr(&offsets, index, &[1, 2, 3]));
    assert_eq!(cluster.client(2).reassign(&topic, 0, Some(&[1, 2, 3])), 0);
    cluster.await_isr(&topic, 0, &[1, 2, 3]);
    cluster.kill(1);
    let mut client = cluster.client(cluster.await_isr(&topic, 0, &[2, 3]));
    wait_until("the new leader has its watermark", || client.list_offset(&topic, 0, LATEST).offset == 5);
    assert_eq!(client.read_values(&topic, 0), sent);
}

#[test]
fn without_a_quorum_partitions_serve_and_admin_requests_fail() {
    let mut cluster = Cluster::apart(&[2, 3], &[]);
    cluster.start_nodes(&[1, 2, 3]);
    let topic = cluster.create("t", &[&[2, 3]], &["min.insync.replicas=2"]);
    cluster.kill(1);
    let mut client = cluster.client(2);
    let refused = client.try_create("u", 1, &[]);
    assert_eq!(refused.error_code, code::REQUEST_TIMED_OUT);
    assert!(refused.error_message.unwrap().contains("quorum has no leader"));
    let sent = client.fill(&topic, 0, 3, 10);
    assert_eq!(client.read_values(&topic, 0), sent);
    assert_ne!(client.new_producer_id(), cluster.client(3).new_producer_id());
    cluster.start_nodes(&[1]);
    client.create("u", 1, &[]);
}

#[test]
fn the_controller_listener_survives_what_is_not_a_node() {
    let cluster = Cluster::start(&[]);
    let newer = [&b"SPQM\x00\x63"[..], &[1; 100]].concat();
    let mut random = Random(5);
    let mangled =
        (0..200).map(|_| [&b"SPQM\x00\x01"[..], &noise(random.number(), random.below(200))].concat());
    let api_versions = encode(&ApiVersionsRequest::default(), 0, 1);
    for message in [api_versions, newer].into_iter().chain(mangled) {
        let mut stream = TcpStream::connect(cluster.controller_address(1)).unwrap();
        stream.write_all(&framed(&message)).unwrap();
        stream.shutdown(std::net::Shutdown::Write).ok();
        std::io::copy(&mut stream, &mut std::io::sink()).ok();
    }
    cluster.node(1).expect_log(&["Kafka clients need a broker's listener"]);
    cluster.node(1).expect_log(&["another release of spool"]);
    await_members(&cluster, &[1, 2, 3], &[]);
}

#[test]
fn a_voter_that_restarts_as_a_plain_broker_loses_its_vote() {
    let mut cluster = Cluster::start(&[]);
    cluster.stop(3);
    cluster.add(3, "broker", &[&cluster.voters(&[1, 2])]);
    cluster.start_nodes(&[3]);
    await_members(&cluster, &[1, 2], &[3]);
}

#[test]
fn a_sole_name_that_may_stand_for_several_controllers_founds_nothing() {
    let mut cluster = Cluster::new(&[]);
    // The resolver takes a number for an address. To the settings it is a name.
    let address: std::net::SocketAddrV4 = cluster.controller_address(1).parse().unwrap();
    let name = format!("{}:{}", address.ip().to_bits(), address.port());
    cluster.add(1, "controller", &[&format!("controller.quorum.bootstrap.servers={name}")]);
    cluster.launch(1);
    cluster.node(1).expect_log(&[&name, "leads to this node"]);
    cluster.node(1).expect_log(&["no active controller"]);
    assert_eq!(cluster.node(1).stdout(), "");
}
