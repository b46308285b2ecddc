//! ApiVersions, and one round trip at every version of every API.

use std::ops::RangeInclusive;

use bytes::Buf;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Request};

use crate::support::*;

fn api_versions_request() -> ApiVersionsRequest {
    ApiVersionsRequest::default()
        .with_client_software_name(text("test"))
        .with_client_software_version(text("1"))
}

#[test]
fn api_versions_advertises_all_that_the_codec_knows_and_nothing_else() {
    fn entry<R: Request>() -> (i16, RangeInclusive<i16>) {
        (R::KEY, versions::<R>())
    }
    let mut expected = [
        // Older librdkafka stops compressing unless it sees Produce v0.
        (ProduceRequest::KEY, 0..=*versions::<ProduceRequest>().end()),
        entry::<FetchRequest>(),
        entry::<ListOffsetsRequest>(),
        entry::<MetadataRequest>(),
        entry::<FindCoordinatorRequest>(),
        entry::<ApiVersionsRequest>(),
        entry::<CreateTopicsRequest>(),
        entry::<DeleteTopicsRequest>(),
        entry::<InitProducerIdRequest>(),
        entry::<DescribeAclsRequest>(),
        entry::<CreateAclsRequest>(),
        entry::<DeleteAclsRequest>(),
        entry::<SaslHandshakeRequest>(),
        entry::<SaslAuthenticateRequest>(),
        entry::<DescribeUserScramCredentialsRequest>(),
        entry::<AlterUserScramCredentialsRequest>(),
        entry::<DescribeClientQuotasRequest>(),
        entry::<AlterClientQuotasRequest>(),
        entry::<DescribeConfigsRequest>(),
        entry::<AlterConfigsRequest>(),
        entry::<IncrementalAlterConfigsRequest>(),
        entry::<ListConfigResourcesRequest>(),
        entry::<DescribeLogDirsRequest>(),
        entry::<DescribeClusterRequest>(),
        entry::<CreatePartitionsRequest>(),
        entry::<DescribeTopicPartitionsRequest>(),
        entry::<ListPartitionReassignmentsRequest>(),
        entry::<ElectLeadersRequest>(),
        entry::<AlterPartitionReassignmentsRequest>(),
        entry::<DescribeQuorumRequest>(),
        entry::<UpdateFeaturesRequest>(),
        entry::<UnregisterBrokerRequest>(),
        entry::<AddRaftVoterRequest>(),
        entry::<RemoveRaftVoterRequest>(),
        entry::<AddPartitionsToTxnRequest>(),
        entry::<AddOffsetsToTxnRequest>(),
        entry::<EndTxnRequest>(),
        entry::<WriteTxnMarkersRequest>(),
        entry::<TxnOffsetCommitRequest>(),
        entry::<DescribeTransactionsRequest>(),
        entry::<ListTransactionsRequest>(),
        entry::<DescribeProducersRequest>(),
        entry::<DeleteRecordsRequest>(),
        entry::<OffsetForLeaderEpochRequest>(),
        entry::<OffsetCommitRequest>(),
        entry::<OffsetFetchRequest>(),
        entry::<JoinGroupRequest>(),
        entry::<HeartbeatRequest>(),
        entry::<LeaveGroupRequest>(),
        entry::<SyncGroupRequest>(),
        entry::<DescribeGroupsRequest>(),
        entry::<ListGroupsRequest>(),
        entry::<DeleteGroupsRequest>(),
        entry::<OffsetDeleteRequest>(),
        entry::<ConsumerGroupHeartbeatRequest>(),
        entry::<ConsumerGroupDescribeRequest>(),
    ];
    expected.sort_by_key(|(key, _)| *key);
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    for version in versions::<ApiVersionsRequest>() {
        let mut response = client.call(&api_versions_request(), version);
        assert_eq!(response.error_code, 0);
        response.api_keys.sort_by_key(|api| api.api_key);
        let advertised: Vec<_> =
            response.api_keys.iter().map(|api| (api.api_key, api.min_version..=api.max_version)).collect();
        assert_eq!(advertised, expected, "v{version}");
        let features: Vec<_> =
            response.finalized_features.iter().map(|feature| feature.name.as_str()).collect();
        assert_eq!(features.contains(&"transaction.version"), version >= 3);
        assert_eq!(features.contains(&"group.version"), version >= 3);
    }
}

#[test]
fn a_client_that_expects_another_cluster_or_node_is_told_to_start_over() {
    const REBOOTSTRAP_REQUIRED: i16 = 129;
    let broker = Setup::new(&["node.id=7"]).variable("CLUSTER_ID=my-cluster").start();
    let mut client = broker.client();
    let own = client.call(&metadata_request(&[], false), METADATA).cluster_id;
    for (cluster, node, expected) in [
        (own.clone(), 7, 0),
        (own.clone(), 8, REBOOTSTRAP_REQUIRED),
        (Some(text("other")), 7, REBOOTSTRAP_REQUIRED),
        (own, -1, code::INVALID_REQUEST),
        (None, 7, code::INVALID_REQUEST),
    ] {
        let request = api_versions_request().with_cluster_id(cluster).with_node_id(node);
        assert_eq!(client.call(&request, 5).error_code, expected, "{request:?}");
    }
}

#[test]
fn offsets_by_topic_id_never_reach_a_namesake() {
    let (broker, mut client, old) = start_for_groups(&[]);
    let commit = |client: &mut Client, topic: &Topic, offset| {
        let reply = client.call(&commit_request("g", topic, &[(0, offset, "")]), 10).topics.remove(0);
        assert_eq!(reply.topic_id, topic.id);
        reply.partitions[0].error_code
    };
    let fetch = |client: &mut Client, wanted| {
        let topic = client.call(&offset_fetch_request("g", wanted, 10), 10).groups.remove(0).topics.remove(0);
        (topic.topic_id, topic.partitions[0].error_code, topic.partitions[0].committed_offset)
    };
    assert_eq!(persist(|| commit(&mut client, &old, 5)), 0);
    assert_eq!(committed(&mut client, "g"), [(0, 5, String::new())]);
    assert_eq!(fetch(&mut client, None), (old.id, 0, 5));

    assert_eq!(client.delete(&old), 0);
    let new = client.create("t", 1, &[]);
    assert_eq!(commit(&mut client, &old, 6), code::UNKNOWN_TOPIC_ID);
    let mut producer = Transactor::start(&broker, "p", true);
    assert_eq!(producer.send_offsets(&producer.offset_request("g", &old, 7), 6), code::UNKNOWN_TOPIC_ID);
    assert_eq!(fetch(&mut client, Some((&old, &[0]))), (old.id, code::UNKNOWN_TOPIC_ID, -1));
    assert_eq!(fetch(&mut client, Some((&new, &[0]))), (new.id, 0, -1));

    assert_eq!(producer.send_offsets(&producer.offset_request("g", &new, 8), 6), 0);
    producer.end(true);
    assert_eq!(fetch(&mut client, Some((&new, &[0]))), (new.id, 0, 8));
}

#[test]
fn api_versions_from_the_future_is_answered_in_the_v0_format() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    client.offer(&framed(&[&header::<ApiVersionsRequest>(99, 7), &b"a body of unknown shape"[..]].concat()));
    let mut frame = client.read_frame().unwrap();
    assert_eq!(frame.get_i32(), 7);
    let response = ApiVersionsResponse::decode(&mut frame, 0).unwrap();
    assert_eq!((response.error_code, frame.len()), (code::UNSUPPORTED_VERSION, 0));
    let own = response.api_keys.iter().find(|api| api.api_key == ApiVersionsRequest::KEY).unwrap();
    assert_eq!(own.min_version..=own.max_version, versions::<ApiVersionsRequest>());
    assert_eq!(client.call(&api_versions_request(), own.max_version).error_code, 0);
}

#[test]
fn produce_before_v3_is_refused() {
    let broker = Broker::start(&[]);
    let topic = broker.client().create("t", 1, &[]);
    let v3 = encode(&produce_request(&topic, &[(0, Batch::of(["old"]).encode())]), 3, 1);
    for version in 0..3 {
        let header = header::<ProduceRequest>(version, 1);
        let without_transactional_id = &v3[header.len() + 2..];
        let mut client = broker.client();
        client.offer(&framed(&[&header, without_transactional_id].concat()));
        match client.read_frame() {
            // After the correlation id, one topic named "t" and one partition's index.
            Ok(frame) => assert_eq!(frame.slice(19..).get_i16(), code::UNSUPPORTED_VERSION),
            Err(error) => assert!(!timed_out(&error)),
        }
    }
    assert_eq!(broker.client().offset(&topic, 0, LATEST), 0);
}

#[test]
fn metadata_at_every_version() {
    let broker = Broker::start(&["node.id=7", "broker.rack=r1"]);
    let mut client = broker.client();
    let topic = client.create("t", 3, &[]);
    for version in versions::<MetadataRequest>() {
        let response = client.call(&metadata_request(&["t"], true), version);
        let [node] = &response.brokers[..] else { panic!("v{version}: {response:?}") };
        assert_eq!((node.node_id.0, node.host.as_str()), (7, "127.0.0.1"));
        assert_eq!(node.port, i32::from(broker.address().port()));
        assert!(version < 1 || (node.rack == Some(text("r1")) && response.controller_id.0 == 7));
        assert!(version < 2 || response.cluster_id.is_some_and(|id| !id.is_empty()));
        let [described] = &response.topics[..] else { panic!("v{version}: {:?}", response.topics) };
        assert_eq!((described.error_code, &described.name), (0, &Some(topic.wire_name())));
        assert!(version < 10 || described.topic_id == topic.id);
        let mut indexes = Vec::new();
        for partition in &described.partitions {
            assert_eq!((partition.error_code, partition.leader_id.0), (0, 7));
            assert_eq!([&partition.replica_nodes, &partition.isr_nodes], [&[BrokerId(7)]; 2]);
            assert!(version < 7 || partition.leader_epoch >= 0);
            indexes.push(partition.partition_index);
        }
        indexes.sort();
        assert_eq!(indexes, [0, 1, 2]);
    }
}

#[test]
fn create_and_delete_topics_at_every_version() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    for (create, delete) in versions::<CreateTopicsRequest>().zip(versions::<DeleteTopicsRequest>()) {
        let result = client
            .call(&create_request([new_topic("t", 2, &["retention.ms=5000"])]), create)
            .topics
            .remove(0);
        assert_eq!((result.error_code, result.name.as_str()), (0, "t"), "v{create}");
        if create >= 5 {
            assert_eq!((result.num_partitions, result.replication_factor), (2, 1));
            assert!(result.configs.unwrap().iter().any(|config| config.value == Some(text("5000"))));
        }
        assert_eq!(result.topic_id.is_nil(), create < 7);
        assert_eq!(client.topic_names(), ["t"]);

        let topic = Topic { name: "t".to_owned(), id: result.topic_id };
        let result = client.call(&delete_request(&topic, delete), delete).responses.remove(0);
        assert_eq!((result.error_code, result.name), (0, Some(topic.wire_name())), "v{delete}");
        assert_eq!(client.topic_names(), [""; 0]);
    }
}

#[test]
fn produce_and_fetch_at_every_version() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 2, &[]);
    let mut sent = Vec::new();
    for version in versions::<ProduceRequest>() {
        let value = format!("v{version}").into_bytes();
        let request = produce_request(&topic, &[(1, Batch::of([&value]).encode())]);
        let answer = client.call(&request, version).responses.remove(0);
        assert!(if version < 13 { answer.name == topic.wire_name() } else { answer.topic_id == topic.id });
        let result = &answer.partition_responses[0];
        assert_eq!(
            (result.index, result.error_code, result.base_offset),
            (1, 0, sent.len() as i64),
            "v{version}"
        );
        assert_eq!(
            (result.log_append_time_ms, result.log_start_offset),
            (-1, if version < 5 { -1 } else { 0 })
        );
        sent.push(value);
    }
    let end = sent.len() as i64;
    for version in versions::<FetchRequest>() {
        let response = client.call(&fetch_request(&topic, &[(0, 0), (1, 2)]), version);
        let answer = &response.responses[0];
        assert!(if version < 13 { answer.topic == topic.wire_name() } else { answer.topic_id == topic.id });
        assert_eq!(response.session_id, 0);
        let [empty, full] = &partitions(response)[..] else { panic!("v{version}: not two partitions") };
        assert_eq!((empty.error_code, empty.high_watermark, records(empty).len()), (0, 0, 0), "v{version}");
        assert_eq!(
            (full.error_code, full.high_watermark, full.last_stable_offset),
            (0, end, end),
            "v{version}"
        );
        assert_eq!(
            (full.log_start_offset, full.preferred_read_replica.0),
            (if version < 5 { -1 } else { 0 }, -1)
        );
        assert_eq!(values(records(full)), sent[2..], "v{version}");
    }
}

#[test]
fn list_offsets_at_every_version() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let t = now_ms();
    client.produce(&topic, 0, &Batch::of(["a", "b", "c"]).at(&[t, t + 20, t + 10]));
    for version in versions::<ListOffsetsRequest>() {
        // The last three ask about tiered storage, without which the earliest local offset is the earliest.
        let cases = [
            (1, EARLIEST, 0, -1),
            (1, LATEST, 3, -1),
            (1, t + 1, 1, t + 20),
            (7, MAX_TIMESTAMP, 1, t + 20),
            (8, -4, 0, -1),
            (9, -5, -1, -1),
            (11, -6, -1, -1),
        ];
        for (_, time, offset, timestamp) in cases.into_iter().filter(|case| version >= case.0) {
            let response = client.call(&list_offsets_request(&topic, 0, time), version);
            let result = &response.topics[0].partitions[0];
            assert_eq!(
                (result.error_code, result.offset, result.timestamp),
                (0, offset, timestamp),
                "v{version} {time}"
            );
        }
    }
}

#[test]
fn init_producer_id_at_every_version() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let mut ids = Vec::new();
    for version in versions::<InitProducerIdRequest>() {
        let request = InitProducerIdRequest::default().with_transaction_timeout_ms(1000);
        let response = client.call(&request.clone().with_transactional_id(None), version);
        assert_eq!((response.error_code, response.producer_epoch), (0, 0), "v{version}");
        assert!(response.producer_id.0 >= 0 && !ids.contains(&response.producer_id));
        ids.push(response.producer_id);
        let request = request.with_transactional_id(Some(TransactionalId(text("tx"))));
        let mut epoch = -1;
        persist(|| {
            let reply = coordinator(broker.address(), 1, "tx").call(&request, version);
            epoch = reply.producer_epoch;
            reply.error_code
        });
        assert_eq!(epoch, version);
    }
}

#[test]
fn find_coordinator_at_every_version_names_this_node() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    ["a", "b"].into_iter().for_each(|group| _ = coordinator(broker.address(), 0, group));
    let this_node = (0, 1, i32::from(broker.address().port()));
    for version in versions::<FindCoordinatorRequest>() {
        let request = FindCoordinatorRequest::default();
        let answers = if version < 4 {
            let response = client.call(&request.with_key(text("a")), version);
            vec![(response.error_code, response.node_id.0, response.port)]
        } else {
            let found =
                client.call(&request.with_coordinator_keys(vec![text("a"), text("b")]), version).coordinators;
            assert_eq!(found.iter().map(|one| one.key.as_str()).collect::<Vec<_>>(), ["a", "b"]);
            found.iter().map(|one| (one.error_code, one.node_id.0, one.port)).collect()
        };
        assert!(answers.iter().all(|answer| *answer == this_node), "v{version}: {answers:?}");
    }
}
