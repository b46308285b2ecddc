//! CreatePartitions, and the requests that describe topics and the cluster.

use std::fs;

use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::*;

use crate::support::*;

fn growth(name: &str, count: i32) -> CreatePartitionsTopic {
    CreatePartitionsTopic::default().with_name(TopicName(text(name))).with_count(count).with_assignments(None)
}

fn grow(topics: impl Into<Vec<CreatePartitionsTopic>>) -> CreatePartitionsRequest {
    CreatePartitionsRequest::default().with_topics(topics.into())
}

fn partition_count(client: &mut Client, name: &str) -> usize {
    client.call(&metadata_request(&[name], false), METADATA).topics[0].partitions.len()
}

#[test]
fn added_partitions_serve_at_once_with_the_topics_settings_and_outlast_a_crash() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &["max.message.bytes=500"]);
    let mut sent = vec![client.fill(&topic, 0, 2, 10)];
    for version in 0..=3 {
        let index = i32::from(version) + 1;
        assert_eq!(client.call(&grow([growth("t", index + 1)]), version).results[0].error_code, 0);
        sent.push(client.fill(&topic, index, 2, 10));
        let large = Batch::of([noise(1, 500)]).encode();
        assert_eq!(client.try_produce(&topic, index, &large).error_code, code::MESSAGE_TOO_LARGE);
    }
    let broker = broker.kill().start();
    let mut client = broker.client();
    assert_eq!((0..5).map(|index| client.read_values(&topic, index)).collect::<Vec<_>>(), sent);
    assert_eq!(client.delete(&topic), 0);
    assert!(!broker.setup.folder(&topic, 4).exists());
}

#[test]
fn a_bad_growth_is_refused_and_changes_nothing() {
    let broker = Broker::start(&["spool.max.partitions=10"]);
    let mut client = broker.client();
    client.create("t", 2, &[]);
    client.create("__consumer_offsets", 1, &[]);
    let assigned = |count, replicas: &[i32]| {
        let ids = replicas.iter().copied().map(BrokerId).collect();
        growth("t", count)
            .with_assignments(Some(vec![CreatePartitionsAssignment::default().with_broker_ids(ids)]))
    };
    for (topics, expected) in [
        (vec![growth("t", 2)], code::INVALID_PARTITIONS),
        (vec![growth("t", i32::MIN)], code::INVALID_PARTITIONS),
        (vec![growth("t", i32::MAX)], code::POLICY_VIOLATION),
        (vec![growth("t", 10)], code::POLICY_VIOLATION),
        (vec![growth("missing", 3)], code::UNKNOWN_TOPIC_OR_PARTITION),
        (vec![growth("__consumer_offsets", 2)], code::INVALID_REQUEST),
        (vec![growth("t", 3), growth("t", 4)], code::INVALID_REQUEST),
        (vec![assigned(4, &[1])], code::INVALID_REPLICA_ASSIGNMENT),
        (vec![assigned(3, &[2])], code::INVALID_REPLICA_ASSIGNMENT),
        (vec![assigned(3, &[1, 1])], code::INVALID_REPLICA_ASSIGNMENT),
    ] {
        let [result] = &client.call(&grow(topics), 3).results[..] else { panic!("one topic, one result") };
        assert_eq!(result.error_code, expected, "{result:?}");
        assert!(result.error_message.as_ref().is_some_and(|message| !message.is_empty()));
    }
    assert_eq!(client.call(&grow([growth("t", 9)]).with_validate_only(true), 3).results[0].error_code, 0);
    assert_eq!(partition_count(&mut client, "t"), 2);
    assert_eq!(client.call(&grow([assigned(3, &[1])]), 3).results[0].error_code, 0);
    assert_eq!(partition_count(&mut client, "t"), 3);
}

#[test]
fn partitions_whose_folders_cannot_be_made_are_served_later() {
    let broker = Broker::start(&[]);
    let (mut client, scratch) = (broker.client(), broker.setup.data().join("spool.scratch"));
    let topic = client.create("t", 1, &[]);
    fs::remove_dir(&scratch).unwrap();
    assert_eq!(client.call(&grow([growth("t", 3)]), 3).results[0].error_code, code::STORAGE_ERROR);
    client.fill(&topic, 0, 1, 10);
    fs::create_dir(&scratch).unwrap();
    wait_until("the partitions are served", || partition_count(&mut client, "t") == 3);
    client.fill(&topic, 2, 1, 10);
}

fn page(names: &[&str], limit: i32, cursor: Option<(&str, i32)>) -> DescribeTopicPartitionsRequest {
    let cursor = cursor.map(|(name, index)| {
        Cursor::default().with_topic_name(TopicName(text(name))).with_partition_index(index)
    });
    DescribeTopicPartitionsRequest::default()
        .with_topics(
            names.iter().map(|name| TopicRequest::default().with_name(TopicName(text(name)))).collect(),
        )
        .with_response_partition_limit(limit)
        .with_cursor(cursor)
}

#[test]
fn pages_of_any_size_give_every_partition_once_and_in_order() {
    let broker = Broker::start(&["max.request.partition.size.limit=4"]);
    let mut client = broker.client();
    for (name, partitions) in [("c", 1), ("a", 5), ("b", 3)] {
        client.create(name, partitions, &[]);
    }
    for (names, limit) in [(&[][..], 2000), (&[], -1), (&["c", "b", "a", "b"], 3), (&[], 2)] {
        let (mut seen, mut cursor) = (Vec::new(), None::<(String, i32)>);
        loop {
            let from = cursor.as_ref().map(|(name, index)| (name.as_str(), *index));
            let (response, before) = (client.call(&page(names, limit, from), 0), seen.len());
            for topic in response.topics {
                assert!(topic.partitions.iter().all(|p| p.leader_id == 1 && p.isr_nodes == [BrokerId(1)]));
                let name = topic.name.unwrap();
                seen.extend(
                    topic.partitions.iter().map(|p| format!("{}{}", name.as_str(), p.partition_index)),
                );
            }
            let Some(next) = response.next_cursor else { break };
            assert_eq!(seen.len() - before, limit.clamp(1, 4) as usize);
            cursor = Some((next.topic_name.to_string(), next.partition_index));
        }
        assert_eq!(seen.join(" "), "a0 a1 a2 a3 a4 b0 b1 b2 c0");
    }
    for (request, expected) in [
        (page(&["a b", "c", "d"], 9, None), vec![code::INVALID_TOPIC, 0, code::UNKNOWN_TOPIC_OR_PARTITION]),
        (page(&["a"], 9, Some(("a", i32::MAX))), vec![0]),
        (page(&["a"], 9, Some(("a", -1))), vec![code::INVALID_REQUEST]),
        (page(&["a", "b"], 9, Some(("c", 0))), vec![code::INVALID_REQUEST; 2]),
    ] {
        let topics = client.call(&request, 0).topics;
        assert_eq!(topics.iter().map(|topic| topic.error_code).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn the_cluster_is_described_as_metadata_has_it() {
    let broker = Broker::start(&["node.id=7", "broker.rack=left"]);
    let mut client = broker.client();
    let cluster_id = client.call(&metadata_request(&[], false), METADATA).cluster_id.unwrap();
    for version in 0..=2 {
        let request =
            DescribeClusterRequest::default().with_include_cluster_authorized_operations(version == 1);
        let response = client.call(&request, version);
        assert_eq!(
            (response.error_code, &response.cluster_id, response.controller_id.0),
            (0, &cluster_id, 7)
        );
        assert_eq!(response.cluster_authorized_operations > 0, version == 1);
        let [node] = &response.brokers[..] else { panic!("{response:?}") };
        assert_eq!((node.broker_id.0, node.rack.as_deref()), (7, Some("left")));
        assert_eq!(format!("{}:{}", node.host, node.port), broker.address().to_string());
    }
    for (kind, expected) in [(2, 114), (3, 115)] {
        assert_eq!(
            client.call(&DescribeClusterRequest::default().with_endpoint_type(kind), 2).error_code,
            expected
        );
    }
}

#[test]
fn resources_are_listed_by_type_and_reassignments_are_none() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    client.create("t", 1, &[]);
    for (version, kinds, expected) in [(0, vec![], ""), (1, vec![], "4:1 2:t"), (1, vec![2, 2, 32], "2:t")] {
        let response =
            client.call(&ListConfigResourcesRequest::default().with_resource_types(kinds), version);
        let listed =
            response.config_resources.iter().map(|r| format!("{}:{}", r.resource_type, r.resource_name));
        assert_eq!((response.error_code, listed.collect::<Vec<_>>().join(" ").as_str()), (0, expected));
    }
    let unknown = ListConfigResourcesRequest::default().with_resource_types(vec![3]);
    assert_eq!(client.call(&unknown, 1).error_code, code::UNSUPPORTED_VERSION);
    let response = client.call(&ListPartitionReassignmentsRequest::default(), 0);
    assert_eq!((response.error_code, response.topics.len()), (0, 0));
}

#[test]
fn acl_requests_are_told_that_there_is_no_authorizer() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    for version in 1..=3 {
        let create = CreateAclsRequest::default().with_creations(vec![Default::default(); 2]);
        let delete = DeleteAclsRequest::default().with_filters(vec![Default::default()]);
        let mut codes = vec![client.call(&DescribeAclsRequest::default(), version).error_code];
        codes.extend(client.call(&create, version).results.iter().map(|result| result.error_code));
        codes.extend(client.call(&delete, version).filter_results.iter().map(|result| result.error_code));
        assert_eq!(codes, [code::SECURITY_DISABLED; 4]);
    }
}
