//! Fencing, elections, moves of replicas, and what a broker's return means for them.

use std::collections::BTreeSet;
use std::fs;

use kafka_protocol::messages::*;

use crate::support::*;

const NO_TIMEOUT: &str = "broker.session.timeout.ms=600000";

/// A controller 1 and the brokers 2 to 4, all running.
fn apart(settings: &[&str]) -> Cluster {
    let mut cluster = Cluster::apart(&[2, 3, 4], settings);
    cluster.start_nodes(&[1, 2, 3, 4]);
    cluster
}

#[track_caller]
fn assert_has(cluster: &Cluster, topic: &Topic, leader: i32, sent: &[Vec<u8>]) {
    let mut client = cluster.client(leader);
    wait_until("the leader has its watermark", || {
        client.list_offset(topic, 0, LATEST).offset == sent.len() as i64
    });
    assert_eq!(client.read_values(topic, 0), sent);
}

#[test]
fn admin_requests_work_on_every_broker_and_replicas_spread_over_racks() {
    let mut cluster = Cluster::new(&["default.replication.factor=2"]);
    for (id, rack) in [(1, "a"), (2, "a"), (3, "b"), (4, "b")] {
        let roles = if id == 1 { "broker,controller" } else { "broker" };
        cluster.add(id, roles, &[&cluster.voters(&[1]), &format!("broker.rack={rack}")]);
    }
    cluster.start_nodes(&[1, 2, 3, 4]);
    let mut producer_ids = BTreeSet::new();
    for id in 1..=4 {
        let (mut client, name) = (cluster.client(id), format!("t{id}"));
        let topic = client.create(&name, 8, &[]);
        let placements: Vec<_> = (0..8).map(|index| client.placement(&topic, index).unwrap()).collect();
        for broker in 1..=4 {
            assert_eq!(placements.iter().filter(|placement| placement.leader == broker).count(), 2);
            assert_eq!(placements.iter().filter(|placement| placement.replicas.contains(&broker)).count(), 4);
        }
        assert!(
            placements.iter().all(|placement| (placement.replicas[0] <= 2) != (placement.replicas[1] <= 2))
        );
        assert_eq!(client.delete(&topic), 0);
        assert!(!client.topic_names().contains(&name));
        producer_ids.extend([client.new_producer_id(), client.new_producer_id()]);
    }
    cluster.kill(2);
    cluster.start_nodes(&[2]);
    producer_ids.insert(cluster.client(2).new_producer_id());
    assert_eq!(producer_ids.len(), 9);
}

#[test]
fn a_killed_leader_is_replaced_without_a_timeout_also_when_it_was_the_controller() {
    let mut cluster = Cluster::start(&[NO_TIMEOUT]);
    for is_controller in [true, false] {
        let controller = cluster.active_controller();
        let victim = if is_controller { controller } else { controller % 3 + 1 };
        let others: Vec<_> = (1..=3).filter(|id| *id != victim).collect();
        let topic = cluster.create(&format!("t{is_controller}"), &[&[victim, others[0], others[1]]], &[]);
        let sent = cluster.client(victim).fill(&topic, 0, 5, 100);
        cluster.kill(victim);
        assert_has(&cluster, &topic, cluster.await_isr(&topic, 0, &others), &sent);
        assert_eq!(cluster.any_client().call(&metadata_request(&[], false), METADATA).brokers.len(), 2);
        cluster.start_nodes(&[victim]);
        cluster.await_isr(&topic, 0, &[1, 2, 3]);
    }
}

#[test]
fn a_frozen_broker_is_fenced_after_its_session_and_leads_again_once_it_is_back() {
    let quick = [
        "broker.heartbeat.interval.ms=100",
        "broker.session.timeout.ms=3000",
        "leader.imbalance.check.interval.seconds=1",
    ];
    let mut cluster = apart(&quick);
    let topic = cluster.create("t", &[&[2, 3, 4]], &[]);
    cluster.freeze(2);
    cluster.await_isr(&topic, 0, &[3, 4]);
    cluster.node(1).expect_log(&["fencing broker 2", "silent"]);
    cluster.thaw(2);
    cluster.await_partition(&topic, 0, "the preferred replica leads", |placement| placement.leader == 2);
}

#[test]
fn sigterm_hands_over_partitions_and_the_quorum_before_the_process_ends() {
    let mut cluster = Cluster::start(&[NO_TIMEOUT]);
    let leaving = cluster.active_controller();
    let topic = cluster.create("t", &[&[leaving, leaving % 3 + 1]], &[]);
    let log = cluster.node(leaving).log_file();
    cluster.stop(leaving);
    let log = std::io::read_to_string(log).unwrap();
    let after = log.split_once("stopping on SIGTERM").unwrap().1;
    assert!(
        after.contains(&format!("broker {leaving} is fenced")) && after.contains("is the active controller"),
        "{after}"
    );
    cluster.await_isr(&topic, 0, &[leaving % 3 + 1]);
}

#[test]
fn a_replica_that_may_have_lost_its_tail_waits_for_an_eligible_one() {
    let mut cluster = apart(&[NO_TIMEOUT]);
    cluster.add(5, "broker", &[&cluster.voters(&[1])]);
    cluster.start_nodes(&[5]);
    let topic = cluster.create("t", &[&[2, 3, 4]], &["min.insync.replicas=2"]);
    cluster.kill(4);
    cluster.await_isr(&topic, 0, &[2, 3]);
    let sent = cluster.client(2).fill(&topic, 0, 5, 100);
    cluster.kill(3);
    cluster.await_isr(&topic, 0, &[2]);
    cluster.kill(2);
    cluster.await_isr(&topic, 0, &[]);

    // As after a power cut: nothing vouches for the log, and it has lost its records.
    fs::remove_file(cluster.setup(2).data().join("spool.lineage")).unwrap();
    fs::write(&files(&cluster.setup(2).folder(&topic, 0), "log")[0], "").unwrap();
    cluster.start_nodes(&[2, 4]);
    assert_eq!(cluster.client(2).placement(&topic, 0).unwrap().leader, -1);
    cluster.start_nodes(&[3]);
    assert_eq!(cluster.await_isr(&topic, 0, &[2, 3, 4]), 3);
    assert_has(&cluster, &topic, 3, &sent);
}

#[test]
fn a_replica_that_was_not_in_sync_leads_only_when_it_is_told_to() {
    let mut cluster = apart(&[NO_TIMEOUT]);
    let strict = cluster.create("strict", &[&[2, 3]], &[]);
    let lenient = cluster.create("lenient", &[&[2, 3]], &["unclean.leader.election.enable=true"]);
    cluster.client(2).fill(&strict, 0, 1, 10);
    cluster.kill(3);
    cluster.await_isr(&strict, 0, &[2]);
    cluster.client(2).fill(&strict, 0, 1, 10);
    // The last in-sync replica comes back without its folder.
    cluster.kill(2);
    fs::remove_dir_all(cluster.setup(2).folder(&strict, 0)).unwrap();
    cluster.start_nodes(&[3]);
    assert_eq!(cluster.await_isr(&lenient, 0, &[3]), 3);
    cluster.start_nodes(&[2]);
    let mut client = cluster.client(2);
    assert_eq!(client.placement(&strict, 0).unwrap().leader, -1);
    assert_eq!(client.elect(&strict, 0, false), code::PREFERRED_LEADER_NOT_AVAILABLE);
    assert_eq!(client.elect(&strict, 0, true), 0);
    assert_eq!(cluster.await_isr(&strict, 0, &[2, 3]), 3);
    cluster.node(1).expect_log(&["strict-0 goes on from the log of broker 3", "given up"]);
    assert_eq!(
        [client.elect(&strict, 0, true), client.elect(&strict, 0, false)],
        [code::ELECTION_NOT_NEEDED, 0]
    );
    assert_eq!(client.placement(&strict, 0).unwrap().leader, 2);
}

#[test]
fn a_partition_moves_with_its_records_and_leaves_no_folder() {
    let mut cluster = apart(&[NO_TIMEOUT]);
    let topic = cluster.create("t", &[&[2, 3]], &[]);
    let sent = cluster.client(2).fill(&topic, 0, 5, 100);
    cluster.stop(4);
    let mut client = cluster.client(2);
    let moving = |client: &mut Client| {
        let topics = client.call(&ListPartitionReassignmentsRequest::default().with_topics(None), 0).topics;
        let moves = topics.into_iter().flat_map(|topic| topic.partitions);
        moves.map(|one| [one.adding_replicas, one.removing_replicas].map(|ids| ids[0].0)).collect::<Vec<_>>()
    };
    assert_eq!(client.reassign(&topic, 0, Some(&[9])), code::INVALID_REPLICA_ASSIGNMENT);
    assert_eq!(client.reassign(&topic, 0, None), code::NO_REASSIGNMENT_IN_PROGRESS);
    assert_eq!((client.reassign(&topic, 0, Some(&[4, 3])), moving(&mut client)), (0, vec![[4, 2]]));
    assert_eq!((client.reassign(&topic, 0, None), moving(&mut client)), (0, vec![]));

    // One of the old replicas is away while it moves.
    assert_eq!(client.reassign(&topic, 0, Some(&[4])), 0);
    cluster.stop(3);
    cluster.start_nodes(&[4]);
    cluster.await_partition(&topic, 0, "it has moved", |placement| placement.replicas == [4]);
    assert_has(&cluster, &topic, 4, &sent);
    cluster.start_nodes(&[3]);
    wait_until("the old folders are gone", || {
        (2..=3).all(|id| !cluster.setup(id).folder(&topic, 0).exists())
    });
}

#[test]
fn only_a_stopped_broker_can_be_unregistered_and_it_may_come_back() {
    let mut cluster = apart(&[]);
    let mut client = cluster.client(2);
    let mut unregister =
        |id| client.call(&UnregisterBrokerRequest::default().with_broker_id(BrokerId(id)), 0).error_code;
    let listed = |cluster: &Cluster| {
        let brokers = cluster
            .client(2)
            .call(&DescribeClusterRequest::default().with_include_fenced_brokers(true), 2)
            .brokers;
        brokers.iter().map(|broker| (broker.broker_id.0, broker.is_fenced)).collect::<Vec<_>>()
    };
    assert_eq!([unregister(4), unregister(9)], [code::INVALID_REQUEST, code::BROKER_ID_NOT_REGISTERED]);
    cluster.stop(4);
    wait_until("it is fenced", || listed(&cluster) == [(2, false), (3, false), (4, true)]);
    assert_eq!(unregister(4), 0);
    assert_eq!(listed(&cluster), [(2, false), (3, false)]);
    cluster.start_nodes(&[4]);
    wait_until("it is back", || listed(&cluster).contains(&(4, false)));
}

#[test]
fn two_brokers_with_one_voter_keep_two_replicas() {
    let mut cluster = Cluster::new(&[]);
    cluster.add(1, "broker,controller", &[&cluster.voters(&[1])]);
    cluster.add(2, "broker", &[&cluster.voters(&[1])]);
    cluster.start_nodes(&[1, 2]);
    let topic = cluster.create("t", &[&[2, 1]], &[]);
    let mut sent = cluster.client(2).fill(&topic, 0, 3, 10);
    cluster.kill(2);
    assert_has(&cluster, &topic, cluster.await_isr(&topic, 0, &[1]), &sent);
    sent.extend(cluster.client(1).fill(&topic, 0, 3, 10));
    cluster.start_nodes(&[2]);
    cluster.await_isr(&topic, 0, &[1, 2]);
    cluster.stop(1);
    assert_has(&cluster, &topic, cluster.await_isr(&topic, 0, &[2]), &sent);
    cluster.start_nodes(&[1]);
    cluster.await_isr(&topic, 0, &[1, 2]);
}

#[test]
fn a_leader_without_room_hands_over() {
    let cluster = apart(&[NO_TIMEOUT]);
    let (topic, mut client) = (cluster.create("t", &[&[2, 3]], &[]), cluster.client(2));
    let mut sent = client.fill(&topic, 0, 1, 200_000);
    cluster.node(2).limit_files(Some(100_000));
    wait_until("it no longer leads", || {
        client.try_produce(&topic, 0, &Batch::of(["x"]).encode()).error_code != code::STORAGE_ERROR
    });
    assert_has(
        &cluster,
        &topic,
        cluster.await_partition(&topic, 0, "3 leads", |placement| placement.leader == 3).leader,
        &sent,
    );
    cluster.node(2).limit_files(None);
    sent.extend(cluster.client(3).fill(&topic, 0, 1, 10));
    assert_has(&cluster, &topic, cluster.await_isr(&topic, 0, &[2, 3]), &sent);
}

#[test]
fn a_broker_that_cannot_make_a_folder_leaves_the_lead_to_another_until_it_can() {
    let cluster = apart(&[NO_TIMEOUT]);
    let scratch = cluster.setup(3).data().join("spool.scratch");
    fs::remove_dir(&scratch).unwrap();
    let topic = cluster.create("t", &[&[3, 4]], &[]);
    assert_eq!(cluster.await_isr(&topic, 0, &[4]), 4);
    fs::create_dir(&scratch).unwrap();
    cluster.await_isr(&topic, 0, &[3, 4]);
}
