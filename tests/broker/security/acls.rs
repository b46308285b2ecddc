//! What each API asks of the ACLs.

use std::collections::BTreeSet;
use std::fmt::Debug;

use kafka_protocol::protocol::Request;

use super::*;

/// A request, and the rights without any one of which it is refused.
struct Case {
    key: i16,
    needs: Vec<Right>,
    ask: Box<Ask>,
}

/// Returns whether it was refused, and the reply.
type Ask = dyn Fn(&mut Client) -> (bool, String);

fn judged<R: Request + 'static>(
    needs: &[Right],
    request: R,
    version: i16,
    is_refusal: impl Fn(&str) -> bool + 'static,
) -> Case
where
    R::Response: Debug,
{
    let ask = move |client: &mut Client| {
        let reply = format!("{:?}", client.call(&request, version));
        (is_refusal(&reply), reply)
    };
    Case { key: R::KEY, needs: needs.into(), ask: Box::new(ask) }
}

fn at<R: Request<Response: Debug> + 'static>(version: i16, needs: &[Right], request: R) -> Case {
    judged(needs, request, version, |reply| {
        // Who makes a topic need not be allowed to see its settings.
        let reply = reply.replace("topic_config_error_code", "").replace(',', " ");
        [29, 30, 31, 53].iter().any(|code| reply.contains(&format!("error_code: {code} ")))
    })
}

fn case<R: Request<Response: Debug> + 'static>(needs: &[Right], request: R) -> Case {
    at(R::VERSIONS.max, needs, request)
}

/// It succeeds, but leaves out what the client may not see.
fn listing<R: Request<Response: Debug> + 'static>(needs: Right, request: R) -> Case {
    judged(&[needs], request, R::VERSIONS.max, move |reply| !reply.contains(&format!("{:?}", needs.2)))
}

const fn on_topic(operation: i8) -> Right {
    (operation, TOPIC, "t")
}

const fn on_group(operation: i8) -> Right {
    (operation, GROUP, "g")
}

fn of_records(topic: &Topic) -> Vec<Case> {
    let (produce, fetch) =
        (produce_request(topic, &[(0, Batch::of(["x"]).encode())]), fetch_request(topic, &[(0, 0)]));
    let epochs = offset_for_leader_epoch_request::OffsetForLeaderTopic::default()
        .with_topic(topic.wire_name())
        .with_partitions(vec![Default::default()]);
    let cut = delete_records_request::DeleteRecordsTopic::default()
        .with_name(topic.wire_name())
        .with_partitions(vec![delete_records_request::DeleteRecordsPartition::default().with_offset(1)]);
    let producers = describe_producers_request::TopicRequest::default()
        .with_name(topic.wire_name())
        .with_partition_indexes(vec![0]);
    vec![
        at(12, &[on_topic(WRITE)], produce.clone()),
        case(&[on_topic(WRITE)], produce),
        at(12, &[on_topic(READ)], fetch.clone()),
        case(&[on_topic(READ)], fetch.clone()),
        at(12, &[on_cluster(CLUSTER_ACTION)], fetch.with_replica_id(BrokerId(2))),
        case(&[on_topic(DESCRIBE)], list_offsets_request(topic, 0, LATEST)),
        case(&[on_topic(DESCRIBE)], OffsetForLeaderEpochRequest::default().with_topics(vec![epochs])),
        case(&[on_topic(DELETE)], DeleteRecordsRequest::default().with_topics(vec![cut])),
        case(&[on_topic(READ)], DescribeProducersRequest::default().with_topics(vec![producers])),
        case(&[on_cluster(IDEMPOTENT_WRITE)], InitProducerIdRequest::default().with_transactional_id(None)),
        case(&[on_topic(WRITE)], InitProducerIdRequest::default().with_transactional_id(None)),
    ]
}

fn of_topics(topic: &Topic) -> Vec<Case> {
    let described = describe_topic_partitions_request::TopicRequest::default().with_name(topic.wire_name());
    let growth = create_partitions_request::CreatePartitionsTopic::default()
        .with_name(topic.wire_name())
        .with_count(2)
        .with_assignments(None);
    let by_id = metadata_request::MetadataRequestTopic::default().with_name(None).with_topic_id(topic.id);
    vec![
        case(&[on_topic(DESCRIBE)], metadata_request(&["t"], false)),
        case(&[on_topic(DESCRIBE)], MetadataRequest::default().with_topics(Some(vec![by_id]))),
        case(&[(DESCRIBE, TOPIC, "auto"), on_cluster(CREATE)], metadata_request(&["auto"], true)),
        listing(on_topic(DESCRIBE), MetadataRequest::default().with_topics(None)),
        case(&[on_topic(DESCRIBE)], DescribeTopicPartitionsRequest::default().with_topics(vec![described])),
        listing(on_topic(DESCRIBE), DescribeTopicPartitionsRequest::default()),
        case(&[(CREATE, TOPIC, "new")], create_request([new_topic("new", 1, &[])])),
        case(&[on_cluster(CREATE)], create_request([new_topic("newer", 1, &[])])),
        case(&[on_topic(ALTER)], CreatePartitionsRequest::default().with_topics(vec![growth])),
        at(5, &[(DELETE, TOPIC, "new")], delete_request(&Topic { name: "new".into(), ..topic.clone() }, 5)),
    ]
}

fn of_settings() -> Vec<Case> {
    let mut cases = vec![case(&[on_cluster(DESCRIBE_CONFIGS)], ListConfigResourcesRequest::default())];
    for (kind, name, (_, resource, right_name)) in
        [(2, "t", on_topic(0)), (4, "1", on_cluster(0)), (32, "g", on_group(0))]
    {
        let (read, write) =
            ([(DESCRIBE_CONFIGS, resource, right_name)], [(ALTER_CONFIGS, resource, right_name)]);
        let described = describe_configs_request::DescribeConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name));
        let replaced = alter_configs_request::AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name));
        let edited = incremental_alter_configs_request::AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name));
        cases.push(case(&read, DescribeConfigsRequest::default().with_resources(vec![described])));
        cases.push(case(&write, AlterConfigsRequest::default().with_resources(vec![replaced])));
        cases.push(case(&write, IncrementalAlterConfigsRequest::default().with_resources(vec![edited])));
    }
    cases
}

fn of_cluster(topic: &Topic) -> Vec<Case> {
    let (read, write) = (&[on_cluster(DESCRIBE)], &[on_cluster(ALTER)]);
    let moved = alter_partition_reassignments_request::ReassignableTopic::default()
        .with_name(topic.wire_name())
        .with_partitions(vec![Default::default()]);
    let user = alter_user_scram_credentials_request::ScramCredentialDeletion::default()
        .with_name(text("nobody"))
        .with_mechanism(1);
    let any = DescribeAclsRequest::default().with_resource_type_filter(1).with_pattern_type_filter(1);
    let with_operations = DescribeClusterRequest::default().with_include_cluster_authorized_operations(true);
    vec![
        judged(read, with_operations, 2, |reply| reply.contains("cluster_authorized_operations: 0,")),
        case(read, DescribeLogDirsRequest::default().with_topics(None)),
        case(read, ListPartitionReassignmentsRequest::default()),
        case(write, AlterPartitionReassignmentsRequest::default().with_topics(vec![moved])),
        case(write, ElectLeadersRequest::default().with_topic_partitions(None)),
        case(read, describe_quorum_request()),
        case(write, update_features_request(&[("group.version", 1)], UPGRADE)),
        case(write, UnregisterBrokerRequest::default().with_broker_id(BrokerId(99))),
        case(write, AddRaftVoterRequest::default().with_voter_id(99)),
        case(write, RemoveRaftVoterRequest::default().with_voter_id(99)),
        case(read, any.with_operation(1).with_permission_type(1)),
        case(write, CreateAclsRequest::default().with_creations(vec![allowance("bob", on_topic(READ))])),
        case(write, DeleteAclsRequest::default().with_filters(vec![every_acl()])),
        case(read, DescribeUserScramCredentialsRequest::default()),
        case(write, AlterUserScramCredentialsRequest::default().with_deletions(vec![user])),
        case(&[on_cluster(DESCRIBE_CONFIGS)], DescribeClientQuotasRequest::default()),
        case(
            &[on_cluster(ALTER_CONFIGS)],
            quotas::quota(&[("user", Some("bob"))], "producer_byte_rate", 9.0),
        ),
    ]
}

fn of_transactions(topic: &Topic, producer: &Transactor) -> Vec<Case> {
    let (read, write) = ((DESCRIBE, TRANSACTION, "p"), (WRITE, TRANSACTION, "p"));
    let partitions = add_partitions_to_txn_request::AddPartitionsToTxnTopic::default()
        .with_name(topic.wire_name())
        .with_partitions(vec![0]);
    let add = AddPartitionsToTxnRequest::default()
        .with_v3_and_below_transactional_id(producer.wire_name())
        .with_v3_and_below_topics(vec![partitions]);
    let add_offsets = AddOffsetsToTxnRequest::default()
        .with_transactional_id(producer.wire_name())
        .with_group_id(group_id("g"));
    let marked = write_txn_markers_request::WritableTxnMarkerTopic::default()
        .with_name(topic.wire_name())
        .with_partition_indexes(vec![0]);
    let marker = write_txn_markers_request::WritableTxnMarker::default().with_topics(vec![marked]);
    let offsets = producer.offset_request("g", topic, 1);
    vec![
        case(&[read], find_coordinator_request("p", 6).with_key_type(1)),
        at(3, &[write, on_topic(WRITE)], add),
        case(&[on_cluster(CLUSTER_ACTION)], AddPartitionsToTxnRequest::default()),
        at(12, &[write, on_topic(WRITE)], producer.clone().produce_request(topic, 0, Batch::of(["x"]))),
        case(&[write, on_group(READ)], add_offsets),
        case(&[write, on_group(READ), on_topic(READ)], offsets.clone()),
        at(3, &[write, on_group(READ), on_topic(READ)], offsets),
        case(&[write], producer.end_request(false)),
        case(&[write], producer.init_request()),
        case(&[on_cluster(CLUSTER_ACTION)], WriteTxnMarkersRequest::default().with_markers(vec![marker])),
        case(
            &[read],
            DescribeTransactionsRequest::default().with_transactional_ids(vec![producer.wire_name()]),
        ),
        listing(read, ListTransactionsRequest::default()),
    ]
}

fn of_groups(topic: &Topic) -> Vec<Case> {
    let (describe, read, groups) = (on_group(DESCRIBE), on_group(READ), || vec![group_id("g")]);
    let wanted = Some((topic, &[0][..]));
    vec![
        at(3, &[describe], find_coordinator_request("g", 3)),
        case(&[describe], find_coordinator_request("g", 6)),
        case(&[read, on_topic(READ)], commit_request("g", topic, &[(0, 1, "")])),
        at(7, &[describe, on_topic(DESCRIBE)], offset_fetch_request("g", wanted, 7)),
        at(9, &[describe, on_topic(DESCRIBE)], offset_fetch_request("g", wanted, 9)),
        at(10, &[describe, on_topic(DESCRIBE)], offset_fetch_request("g", wanted, 10)),
        at(9, &[read, on_topic(READ)], commit_request("g", topic, &[(0, 1, "")])),
        judged(&[describe, on_topic(DESCRIBE)], offset_fetch_request("g", None, 9), 9, |reply| {
            !reply.contains("\"t\"")
        }),
        listing(describe, ListGroupsRequest::default()),
        case(&[describe], DescribeGroupsRequest::default().with_groups(groups())),
        case(&[describe], ConsumerGroupDescribeRequest::default().with_group_ids(groups())),
        case(&[read], join_request("g", "stranger", topic)),
        case(&[read], sync_request("g", "stranger", 1, &[])),
        case(&[read], heartbeat_request("g", "stranger", 1)),
        case(&[read], leave_request("g", "stranger", 5)),
        case(&[(READ, GROUP, "modern"), on_topic(DESCRIBE)], consumer_join("modern", "member", topic)),
        case(&[on_group(DELETE), on_topic(READ)], offset_delete_request("g", topic, &[0])),
        case(&[on_group(DELETE)], DeleteGroupsRequest::default().with_groups_names(groups())),
    ]
}

#[test]
fn every_api_needs_exactly_the_rights_that_it_needs_in_kafka() {
    let broker = with_acls().start();
    let (mut admin, mut alice) = (log_in(&broker, "admin"), log_in(&broker, "alice"));
    let (topic, mut producer) = (admin.create("t", 1, &[]), Transactor::new(&broker, "p", true));
    admin.fill(&topic, 0, 1, 10);
    for (kind, key) in [(0, "g"), (1, "p")] {
        persist(|| admin.call(&find_coordinator_request(key, 3).with_key_type(kind), 3).error_code);
    }
    persist(|| admin.call(&commit_request("g", &topic, &[(0, 0, "")]), 9).topics[0].partitions[0].error_code);
    persist(|| {
        let reply = admin.call(&producer.init_request(), 4);
        producer.go_on_as(reply.producer_id, reply.producer_epoch);
        reply.error_code
    });
    let cases: Vec<_> = [
        of_records(&topic),
        of_topics(&topic),
        of_settings(),
        of_cluster(&topic),
        of_transactions(&topic, &producer),
        of_groups(&topic),
        vec![case(&[on_topic(DELETE)], delete_request(&topic, 6))],
    ]
    .into_iter()
    .flatten()
    .collect();

    let before_login = [ApiVersionsRequest::KEY, SaslHandshakeRequest::KEY, SaslAuthenticateRequest::KEY];
    let served = alice.call(&ApiVersionsRequest::default(), 0).api_keys;
    assert_eq!(
        BTreeSet::from_iter(served.iter().map(|api| api.api_key)),
        cases.iter().map(|case| case.key).chain(before_login).collect(),
        "each API that is served needs a case"
    );

    let mut mistakes = Vec::new();
    let mut expect = |case: &Case, rights: &[Right], is_refused: bool| {
        let (was_refused, reply) = (case.ask)(&mut alice);
        if was_refused != is_refused {
            mistakes.push(format!("with {rights:?}: {reply:.700}"));
        }
    };
    let files = || {
        let all = snapshot(&broker.setup.data()).into_iter();
        let is_written_by_timer = |name: &str| {
            ["spool.checkpoint", "spool.lineage", "spool.journal"].iter().any(|it| name.starts_with(it))
        };
        Vec::from_iter(all.filter(|(path, _)| !is_written_by_timer(file_name(path))))
    };
    let before = files();
    cases.iter().for_each(|case| expect(case, &[], true));
    assert!(files() == before, "a refused request has changed something");
    for case in &cases {
        for missing in (0..case.needs.len()).filter(|_| case.needs.len() > 1) {
            let rest = [&case.needs[..missing], &case.needs[missing + 1..]].concat();
            allow_only(&mut admin, "alice", &rest);
            expect(case, &rest, true);
        }
        allow_only(&mut admin, "alice", &case.needs);
        expect(case, &case.needs, false);
    }
    assert!(mistakes.is_empty(), "{}", mistakes.join("\n"));
}

#[test]
fn a_stranger_cannot_tell_which_topics_exist_and_acls_outlast_a_kill() {
    let broker = with_acls().start();
    let mut admin = log_in(&broker, "admin");
    let (topic, batch) = (admin.create("t", 1, &[]), Batch::of(["x"]).encode());
    allow_only(&mut admin, "alice", &[on_topic(WRITE)]);
    let broker = broker.kill().start();
    assert_eq!(log_in(&broker, "alice").try_produce(&topic, 0, &batch).error_code, 0);
    let mut bob = log_in(&broker, "bob");
    for topic in [topic, Topic::missing()] {
        let described = bob.call(&metadata_request(&[&topic.name], true), METADATA).topics.remove(0);
        assert!(described.topic_id.is_nil() && described.partitions.is_empty());
        let codes = [
            described.error_code,
            bob.try_produce(&topic, 0, &batch).error_code,
            bob.fetch(&topic, 0, 0).error_code,
            bob.list_offset(&topic, 0, LATEST).error_code,
            bob.delete(&topic),
        ];
        assert_eq!(codes, [29; 5]);
    }
    broker.expect_log(&["denied Write", "User:bob"]);
    assert!(broker.metric("spool_authorization_denials_total") >= 10);
}

#[test]
fn a_fetch_session_ends_with_the_right_to_read() {
    let broker = with_acls().start();
    let (mut admin, mut alice) = (log_in(&broker, "admin"), log_in(&broker, "alice"));
    let topic = admin.create("t", 1, &[]);
    allow_only(&mut admin, "alice", &[on_topic(READ)]);
    let session = alice.call(&fetch_request(&topic, &[(0, 0)]).with_session_epoch(0), FETCH).session_id;
    allow_only(&mut admin, "alice", &[]);
    admin.fill(&topic, 0, 1, 10);
    let next = fetch_request(&topic, &[]).with_session_id(session).with_session_epoch(1);
    let data = partitions(alice.call(&next, FETCH)).remove(0);
    assert_eq!((data.error_code, records(&data).len()), (29, 0));
}

#[test]
fn the_log_says_who_has_changed_an_acl() {
    let broker = with_acls().start();
    let mut admin = log_in(&broker, "admin");
    allow_only(&mut admin, "alice", &[(READ, TOPIC, "t")]);
    allow_only(&mut admin, "alice", &[]);
    for verb in ["added", "removed"] {
        broker.expect_log(&[&format!("\"User:admin\" has {verb} an ACL"), "Read", "User:alice"]);
    }
}
