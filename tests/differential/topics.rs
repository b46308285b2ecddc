//! What a client asks first, and making and deleting topics.

use kafka_protocol::messages::create_topics_request::CreatableReplicaAssignment;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;

use crate::probe::Probe;
use crate::support::*;

pub fn run(probe: &mut Probe) {
    let topic = probe.create("first", 2, &[]);
    metadata(probe, &topic);
    cluster(probe);
    versions::<CreateTopicsRequest>().for_each(|version| create(probe, version));
    versions::<DeleteTopicsRequest>().for_each(|version| delete(probe, version));
}

fn metadata(probe: &mut Probe, topic: &Topic) {
    probe.ask_all("known", &metadata_request(&["first"], true));
    probe.ask_all("empty list", &metadata_request(&[], true));
    probe.ask_all("bad name", &metadata_request(&["a b"], true));
    probe.ask_from(1, "all", &MetadataRequest::default().with_topics(None));
    probe.ask_from(4, "unknown", &metadata_request(&["missing"], false));
    probe.ask_from(4, "named twice", &metadata_request(&["first", "first"], false));
    probe.ask_from(
        8,
        "operations",
        &metadata_request(&["first"], false).with_include_topic_authorized_operations(true),
    );
    for (case, id) in [("by id", topic.id), ("unknown id", Topic::missing().id)] {
        let wanted = MetadataRequestTopic::default().with_name(None).with_topic_id(id);
        probe.ask_from(12, case, &MetadataRequest::default().with_topics(Some(vec![wanted])));
    }
}

fn cluster(probe: &mut Probe) {
    let named = |name| {
        ApiVersionsRequest::default()
            .with_client_software_name(text(name))
            .with_client_software_version(text("1"))
    };
    probe.ask_all("valid", &named("test"));
    probe.ask_from(3, "bad name", &named("a b"));
    let own = probe.client.call(&metadata_request(&[], false), METADATA).cluster_id;
    for (case, cluster, node) in [
        ("expected", own.clone(), 1),
        ("other node", own.clone(), 2),
        ("other cluster", Some(text("other")), 1),
        ("no node", own, -1),
        ("no cluster", None, 1),
    ] {
        probe.ask_from(5, case, &named("test").with_cluster_id(cluster).with_node_id(node));
    }

    let idempotent = InitProducerIdRequest::default().with_transactional_id(None);
    probe.await_reply(&idempotent, |reply| reply.error_code == 0);
    probe.ask_all("idempotent", &idempotent);
    probe.ask_all(
        "empty id",
        &InitProducerIdRequest::default().with_transactional_id(Some(TransactionalId(text("")))),
    );
    probe.ask_from(3, "epoch without id", &idempotent.with_producer_epoch(1));

    probe.await_reply(&find_coordinator_request("g", 6), |reply| reply.coordinators[0].error_code == 0);
    // These two hash onto the two partitions of the offsets topic, which Kafka has to load.
    for group in ["a", "b"] {
        probe.await_reply(&offset_fetch_request(group, None, 9), |reply| reply.groups[0].error_code == 0);
    }
    for version in versions::<FindCoordinatorRequest>() {
        probe.ask("group", &find_coordinator_request("g", version), version);
        probe.ask("empty key", &find_coordinator_request("", version), version);
    }
    probe.ask_from(1, "internal", &metadata_request(&["__consumer_offsets"], true));
}

fn create(probe: &mut Probe, version: i16) {
    let name = &format!("made-{version}");
    let assigned = |broker| {
        let assignment = CreatableReplicaAssignment::default().with_broker_ids(vec![BrokerId(broker)]);
        new_topic(name, -1, &[]).with_assignments(vec![assignment])
    };
    let cases = [
        ("no partitions", vec![new_topic(name, 0, &[])]),
        ("millions of partitions", vec![new_topic(name, 5_000_000, &[])]),
        ("no replicas", vec![new_topic(name, 1, &[]).with_replication_factor(0)]),
        ("too many replicas", vec![new_topic(name, 1, &[]).with_replication_factor(2)]),
        ("bad name", vec![new_topic("a/b", 1, &[])]),
        ("long name", vec![new_topic(&"n".repeat(250), 1, &[])]),
        ("named twice", vec![new_topic(name, 1, &[]), new_topic(name, 1, &[])]),
        ("unknown setting", vec![new_topic(name, 1, &["no.such=1"])]),
        ("bad value", vec![new_topic(name, 1, &["retention.ms=soon"])]),
        ("unknown broker", vec![assigned(9)]),
        ("assignment and count", vec![assigned(1).with_num_partitions(1)]),
        ("metadata topic", vec![new_topic("__cluster_metadata", 1, &[])]),
        ("exists", vec![new_topic("first", 1, &[])]),
    ];
    for (case, topics) in cases {
        probe.ask(case, &create_request(topics), version);
    }
    probe.ask("validate only", &create_request([assigned(1)]).with_validate_only(true), version);
    probe.ask("valid", &create_request([new_topic(name, 2, &["retention.ms=5000"])]), version);
}

fn delete(probe: &mut Probe, version: i16) {
    let topic = probe.create(&format!("doomed-{version}"), 1, &[]);
    probe.ask("unknown", &delete_request(&Topic::missing(), version), version);
    if version < 6 {
        probe.ask(
            "named twice",
            &delete_request(&topic, version).with_topic_names(vec![topic.wire_name(); 2]),
            version,
        );
    }
    probe.ask("valid", &delete_request(&topic, version), version);
}
