//! Quotas of users and client ids. The rates are so low that no machine is slow enough to keep within them.

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};

use super::*;

/// A negative value removes it.
pub fn quota(entity: &[(&str, Option<&str>)], key: &str, value: f64) -> AlterClientQuotasRequest {
    let part = |(kind, name): &(&str, Option<&str>)| {
        EntityData::default().with_entity_type(text(kind)).with_entity_name(name.map(text))
    };
    let edit = OpData::default().with_key(text(key)).with_value(value).with_remove(value < 0.0);
    let entry = EntryData::default().with_entity(entity.iter().map(part).collect()).with_ops(vec![edit]);
    AlterClientQuotasRequest::default().with_entries(vec![entry])
}

pub fn set(admin: &mut Client, entity: &[(&str, Option<&str>)], key: &str, value: f64) -> i16 {
    admin.call(&quota(entity, key, value), 1).entries[0].error_code
}

#[test]
fn a_producer_over_its_quota_is_answered_at_once_and_then_not_read() {
    let broker = with_users(&[]).start();
    let (mut admin, alice) = (log_in(&broker, "admin"), [("user", Some("alice"))]);
    let topic = admin.create("t", 1, &[]);
    assert_eq!(set(&mut admin, &alice, "producer_byte_rate", 100.0), 0);
    let broker = broker.kill().start();
    let request = produce_request(&topic, &[(0, Batch::of([noise(1, 100_000)]).encode())]);
    let pause = |client: &mut Client| client.call(&request, PRODUCE).throttle_time_ms;

    let mut first = log_in(&broker, "alice");
    assert!((990_000..995_000).contains(&pause(&mut first)));
    first.send(&request, PRODUCE);
    first.expect_silence();
    // On the other shard.
    assert!(pause(&mut log_in(&broker, "alice")) > 1_500_000);
    let mut bob = log_in(&broker, "bob");
    assert_eq!((pause(&mut bob), bob.offset(&topic, 0, LATEST)), (0, 3));
    assert_eq!(broker.metric("spool_throttled_requests_total"), 2);

    assert_eq!(set(&mut bob, &alice, "producer_byte_rate", -1.0), 0);
    assert_eq!(pause(&mut log_in(&broker, "alice")), 0);
}

#[test]
fn a_consumer_over_its_quota_gets_nothing_more_by_connecting_again() {
    let broker = Broker::start(&[]);
    let mut admin = broker.client();
    let topic = admin.create("t", 1, &[]);
    let sent = admin.fill(&topic, 0, 3, 100_000);
    assert_eq!(set(&mut admin, &[("client-id", None)], "consumer_byte_rate", 100.0), 0);
    for expected in [&sent[..1], &[]] {
        let reply = broker.client().call(&fetch_request(&topic, &[(0, 0)]), FETCH);
        assert!(reply.throttle_time_ms > 500_000);
        assert!(values(records(&partitions(reply)[0])) == expected);
    }
    assert_eq!(set(&mut admin, &[("client-id", Some("test"))], "consumer_byte_rate", 1e9), 0);
    assert!(broker.client().read_values(&topic, 0) == sent);
}

#[test]
fn a_quota_that_would_do_nothing_is_refused() {
    let broker = Broker::start(&[]);
    let mut admin = broker.client();
    for (kind, key, value) in [
        ("user", "request_percentage", 0.0),
        ("user", "controller_mutation_rate", f64::INFINITY),
        ("user", "connection_creation_rate", 5.0),
        ("ip", "connection_creation_rate", 0.5),
        ("ip", "producer_byte_rate", 5.0),
        ("user", "producer_byte_rate", 0.0),
        ("user", "producer_byte_rate", f64::NAN),
    ] {
        assert_eq!(set(&mut admin, &[(kind, None)], key, value), code::INVALID_REQUEST, "{key} {value}");
    }
    for entity in [&[("ip", Some("db1"))][..], &[("ip", Some("10.0.0.0/8"))], &[("ip", None), ("user", None)]]
    {
        assert_eq!(
            set(&mut admin, entity, "connection_creation_rate", 5.0),
            code::INVALID_REQUEST,
            "{entity:?}"
        );
    }
    assert_eq!(admin.call(&DescribeClientQuotasRequest::default(), 1).entries, Some(Vec::new()));
}

#[test]
fn a_client_over_its_request_time_is_told_so_and_pauses_for_one_window() {
    let broker = with_users(&["quota.window.size.seconds=600"]).start();
    let (mut admin, alice) = (log_in(&broker, "admin"), [("user", Some("alice"))]);
    let topic = admin.create("t", 1, &[]);
    assert_eq!(set(&mut admin, &alice, "request_percentage", 1e-12), 0);
    let broker = broker.kill().start();
    let produce = produce_request(&topic, &[(0, Batch::of(["x"]).encode())]);
    let heartbeat = HeartbeatRequest::default().with_group_id(text("g").into());
    let pauses: [&dyn Fn(&mut Client) -> i32; 5] = [
        &|client| client.call(&produce, PRODUCE).throttle_time_ms,
        &|client| client.call(&fetch_request(&topic, &[(0, 0)]), FETCH).throttle_time_ms,
        &|client| client.call(&metadata_request(&["t"], false), METADATA).throttle_time_ms,
        &|client| client.call(&ApiVersionsRequest::default(), 3).throttle_time_ms,
        &|client| client.call(&heartbeat, 4).throttle_time_ms,
    ];
    for pause in pauses {
        assert_eq!(pause(&mut log_in(&broker, "bob")), 0);
        let mut client = log_in(&broker, "alice");
        assert_eq!(pause(&mut client), 600_000);
        client.send(&ApiVersionsRequest::default(), 3);
        client.expect_silence();
    }
    assert_eq!(broker.metric("spool_throttled_requests_total"), 5);

    let mut unheard = log_in(&broker, "alice");
    (0..3).for_each(|_| unheard.tell(&produce.clone().with_acks(0), PRODUCE));
    assert_eq!(unheard.call(&produce, PRODUCE).responses[0].partition_responses[0].base_offset, 5);

    assert_eq!(set(&mut log_in(&broker, "admin"), &alice, "request_percentage", -1.0), 0);
    assert_eq!(pauses[0](&mut log_in(&broker, "alice")), 0);
}

#[test]
fn waiting_costs_no_request_time() {
    let broker = Broker::start(&["quota.window.num=2"]);
    let mut admin = broker.client();
    let topic = admin.create("t", 1, &[]);
    assert_eq!(set(&mut admin, &[("client-id", None)], "request_percentage", 100.0), 0);
    // Together they wait for 20 s, of which one would be allowed.
    let poll = fetch_request(&topic, &[(0, 0)]).with_min_bytes(1).with_max_wait_ms(500);
    let mut clients = Vec::from_iter((0..40).map(|_| broker.client()));
    clients.iter_mut().for_each(|client| client.send(&poll, FETCH));
    assert!(clients.iter_mut().all(|client| client.receive::<FetchRequest>(FETCH).throttle_time_ms == 0));
}

/// Their ids are 2 and 3.
fn two_brokers(settings: &[&str]) -> Cluster {
    let mut cluster = Cluster::apart(&[2, 3], settings);
    cluster.start_nodes(&[1, 2, 3]);
    cluster
}

#[test]
fn replication_is_exempt_from_request_time() {
    let cluster = two_brokers(&["quota.window.size.seconds=600", "min.insync.replicas=2"]);
    let topic = cluster.node(2).client().create("t", 1, &[]);
    cluster.await_isr(&topic, 0, &[2, 3]);
    let leader = cluster.node(cluster.node(2).client().placement(&topic, 0).unwrap().leader);
    assert_eq!(set(&mut leader.client(), &[("user", None)], "request_percentage", 1e-12), 0);
    // Each waits for a fetch of the follower, which is the same user.
    let request = produce_request(&topic, &[(0, Batch::of(["x"]).encode())]).with_acks(-1);
    for offset in 0..5 {
        let reply = leader.client().call(&request, PRODUCE);
        let written = &reply.responses[0].partition_responses[0];
        assert_eq!((written.error_code, written.base_offset, reply.throttle_time_ms), (0, offset, 600_000));
    }
}

const THROTTLING_QUOTA_EXCEEDED: i16 = 89;

fn grow_request(topic: &Topic, count: i32) -> CreatePartitionsRequest {
    let growth = create_partitions_request::CreatePartitionsTopic::default().with_name(topic.wire_name());
    CreatePartitionsRequest::default().with_topics(vec![growth.with_count(count).with_assignments(None)])
}

#[test]
fn changes_to_partitions_share_one_bucket_in_the_cluster() {
    let cluster =
        two_brokers(&["controller.quota.window.size.seconds=1000", "controller.quota.window.num=5"]);
    let topic = cluster.node(2).client().create("t", 1, &[]);
    // Five partitions at once, and then one in 1000 s.
    for id in [2, 3] {
        assert_eq!(
            set(&mut cluster.node(id).client(), &[("user", None)], "controller_mutation_rate", 0.001),
            0
        );
    }
    let topics = [("t", 100), ("a", 4), ("b", 3), ("c", 1)].map(|(name, count)| new_topic(name, count, &[]));
    let mut first = cluster.node(2).client();
    let reply = first.call(&create_request(topics), 6);
    let codes = Vec::from_iter(reply.topics.iter().map(|topic| topic.error_code));
    assert_eq!(codes, [code::TOPIC_ALREADY_EXISTS, 0, 0, THROTTLING_QUOTA_EXCEEDED]);
    assert!((1_900_000..=2_000_000).contains(&reply.throttle_time_ms), "{reply:?}");
    first.send(&ApiVersionsRequest::default(), 3);
    first.expect_silence();

    let other = || cluster.node(3).client();
    assert_eq!(other().call(&grow_request(&topic, 2), 3).results[0].error_code, THROTTLING_QUOTA_EXCEEDED);
    assert_eq!(
        other().call(&delete_request(&topic, 5), 5).responses[0].error_code,
        THROTTLING_QUOTA_EXCEEDED
    );
    let on_demand = other().call(&metadata_request(&["d"], true), METADATA);
    assert_eq!(on_demand.topics[0].error_code, code::UNKNOWN_TOPIC_OR_PARTITION);
    assert_eq!(other().topic_names(), ["a", "b", "t"]);

    // Older versions have no such error. Each pause is for all that is owed.
    let created = other().call(&create_request([new_topic("c", 1, &[])]), 5);
    let grown = other().call(&grow_request(&topic, 3), 2);
    let deleted = other().call(&delete_request(&topic, 4), 4);
    assert_eq!(
        [created.topics[0].error_code, grown.results[0].error_code, deleted.responses[0].error_code],
        [0; 3]
    );
    let pauses = [created.throttle_time_ms, grown.throttle_time_ms, deleted.throttle_time_ms];
    assert_eq!(pauses.map(|ms| (ms as u32).div_ceil(1_000_000)), [3, 5, 8]);
}

#[test]
fn what_release_0_1_0_would_misread_needs_the_second_feature_level() {
    let broker = with_acls().set("spool.feature.level=1").start();
    let mut admin = log_in(&broker, "admin");
    for (kind, key) in [
        ("user", "request_percentage"),
        ("user", "controller_mutation_rate"),
        ("ip", "connection_creation_rate"),
    ] {
        assert_eq!(set(&mut admin, &[(kind, None)], key, 5.0), code::UNSUPPORTED_VERSION, "{key}");
    }
    assert_eq!(set(&mut admin, &[("user", None)], "producer_byte_rate", 5.0), 0);
    let subnet = allowance("alice", (READ, TOPIC, "t")).with_host(text("10.0.0.0/8"));
    let refusal = admin.call(&CreateAclsRequest::default().with_creations(vec![subnet]), 3).results.remove(0);
    assert_eq!(refusal.error_code, code::UNSUPPORTED_VERSION);
    assert!(refusal.error_message.unwrap().contains("needs feature level 2"));
}
