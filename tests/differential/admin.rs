//! Partitions, settings, and descriptions of the cluster.

use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::*;

use crate::probe::Probe;
use crate::support::*;

pub const TOPIC: i8 = 2;
pub const BROKER: i8 = 4;

pub fn run(probe: &mut Probe) {
    let topic = probe.create("administered", 1, &["retention.ms=5000"]);
    create_partitions(probe, &topic);
    describe_settings(probe, &topic);
    alter_settings(probe, &topic);
    describe(probe, &topic);
}

fn create_partitions(probe: &mut Probe, topic: &Topic) {
    let grow = |topic: &Topic, count| {
        CreatePartitionsTopic::default().with_name(topic.wire_name()).with_count(count).with_assignments(None)
    };
    let on =
        |broker| Some(vec![CreatePartitionsAssignment::default().with_broker_ids(vec![BrokerId(broker)])]);
    let request = |topics| CreatePartitionsRequest::default().with_timeout_ms(30_000).with_topics(topics);
    probe.ask_all("unknown topic", &request(vec![grow(&Topic::missing(), 2)]));
    probe.ask_all("same count", &request(vec![grow(topic, 1)]));
    probe.ask_all("fewer", &request(vec![grow(topic, 0)]));
    probe.ask_all("named twice", &request(vec![grow(topic, 2), grow(topic, 2)]));
    probe.ask_all("unknown broker", &request(vec![grow(topic, 2).with_assignments(on(9))]));
    probe.ask_all("too few assignments", &request(vec![grow(topic, 3).with_assignments(on(1))]));
    probe.ask_all("validate only", &request(vec![grow(topic, 2)]).with_validate_only(true));
    for version in versions::<CreatePartitionsRequest>() {
        probe.ask(
            "valid",
            &request(vec![grow(topic, 2 + i32::from(version)).with_assignments(on(1))]),
            version,
        );
    }
    probe.await_partitions(topic, 5);
}

/// No `keys` means all.
pub fn described(kind: i8, name: &str, keys: &[&str]) -> DescribeConfigsRequest {
    let keys = (!keys.is_empty()).then(|| keys.iter().map(|key| text(key)).collect());
    let resource = DescribeConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    DescribeConfigsRequest::default().with_resources(vec![resource.with_configuration_keys(keys)])
}

fn describe_settings(probe: &mut Probe, topic: &Topic) {
    probe.ask_all("topic", &described(TOPIC, &topic.name, &[]));
    probe.ask_all(
        "synonyms",
        &described(TOPIC, &topic.name, &["retention.ms", "segment.bytes", "no.such"])
            .with_include_synonyms(true),
    );
    probe.ask_all(
        "offsets topic",
        &described(TOPIC, "__consumer_offsets", &["cleanup.policy", "segment.bytes", "compression.type"]),
    );
    probe.ask_all("unknown topic", &described(TOPIC, "missing", &[]));
    probe.ask_all("bad name", &described(TOPIC, "a b", &[]));
    let keys = [
        "num.partitions",
        "group.max.size",
        "message.max.bytes",
        "log.retention.hours",
        "auto.create.topics.enable",
    ];
    probe.ask_all("broker", &described(BROKER, "1", &keys).with_include_synonyms(true));
    probe.ask_all("other broker", &described(BROKER, "9", &[]));
    probe.ask_all("broker is no number", &described(BROKER, "one", &[]));
    probe.ask_all("unknown kind", &described(99, "x", &[]));
}

/// Each change is an operation's number, a name and a value.
pub fn incremental(
    kind: i8,
    name: &str,
    changes: &[(i8, &str, Option<&str>)],
) -> IncrementalAlterConfigsRequest {
    use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let change = |(operation, name, value): &(i8, &str, Option<&str>)| {
        AlterableConfig::default()
            .with_config_operation(*operation)
            .with_name(text(name))
            .with_value(value.map(text))
    };
    let resource = AlterConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    IncrementalAlterConfigsRequest::default()
        .with_resources(vec![resource.with_configs(changes.iter().map(change).collect())])
}

pub fn whole(kind: i8, name: &str, key: &str, value: &str) -> AlterConfigsRequest {
    use alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let resource = AlterConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    let setting = AlterableConfig::default().with_name(text(key)).with_value(Some(text(value)));
    AlterConfigsRequest::default().with_resources(vec![resource.with_configs(vec![setting])])
}

pub fn await_value(probe: &mut Probe, kind: i8, name: &str, key: &str, value: &str) {
    let has_it = |reply: DescribeConfigsResponse| {
        reply.results[0].configs.iter().any(|config| config.value.as_deref() == Some(value))
    };
    probe.await_reply(&described(kind, name, &[key]), has_it);
}

fn alter_settings(probe: &mut Probe, topic: &Topic) {
    let name = topic.name.as_str();
    let refused = [
        ("unknown setting", TOPIC, name, "no.such", "1"),
        ("bad value", TOPIC, name, "retention.ms", "soon"),
        ("value out of range", TOPIC, name, "min.cleanable.dirty.ratio", "2"),
        ("unknown topic", TOPIC, "missing", "retention.ms", "1"),
        ("read-only", BROKER, "1", "log.dirs", "elsewhere"),
        ("bad broker value", BROKER, "", "message.max.bytes", "big"),
        ("other broker", BROKER, "9", "message.max.bytes", "5"),
        ("unknown kind", 99, "x", "a", "b"),
    ];
    for (case, kind, name, key, value) in refused {
        probe.ask_all(case, &incremental(kind, name, &[(0, key, Some(value))]));
        probe.ask_all(case, &whole(kind, name, key, value));
    }
    probe.ask_all("null value", &incremental(TOPIC, name, &[(0, "retention.ms", None)]));
    probe.ask_all(
        "key twice",
        &incremental(TOPIC, name, &[(0, "retention.ms", Some("1")), (1, "retention.ms", None)]),
    );
    probe.ask_all("append to a number", &incremental(TOPIC, name, &[(2, "retention.ms", Some("1"))]));
    probe.ask_all(
        "validate only",
        &incremental(TOPIC, name, &[(0, "segment.ms", Some("77000"))]).with_validate_only(true),
    );

    probe.ask_all(
        "topic",
        &incremental(TOPIC, name, &[(2, "cleanup.policy", Some("compact")), (1, "retention.ms", None)]),
    );
    probe.ask_all("default", &incremental(BROKER, "", &[(0, "log.roll.ms", Some("900000"))]));
    probe.ask_all("broker", &incremental(BROKER, "1", &[(0, "log.roll.ms", Some("800000"))]));
    await_value(probe, TOPIC, name, "segment.ms", "800000");
    let altered =
        described(TOPIC, name, &["cleanup.policy", "retention.ms", "segment.ms"]).with_include_synonyms(true);
    probe.ask_all("altered", &altered);
    probe.ask_all("cluster default", &described(BROKER, "", &[]).with_include_synonyms(true));
    probe.ask_all("topic", &whole(TOPIC, name, "segment.ms", "700000"));
    await_value(probe, TOPIC, name, "segment.ms", "700000");
    probe.ask_all("replaced", &altered);
}

fn describe(probe: &mut Probe, topic: &Topic) {
    probe.ask_all(
        "brokers",
        &DescribeClusterRequest::default().with_include_cluster_authorized_operations(true),
    );
    probe.ask_from(1, "controllers", &DescribeClusterRequest::default().with_endpoint_type(2));

    let wanted = DescribableLogDirTopic::default().with_topic(topic.wire_name()).with_partitions(vec![0, 9]);
    probe.client.produce(topic, 0, &Batch::of(["a"]));
    probe.ask_all("some", &DescribeLogDirsRequest::default().with_topics(Some(vec![wanted])));

    let named = |name: &str| {
        describe_topic_partitions_request::TopicRequest::default().with_name(TopicName(text(name)))
    };
    let request = DescribeTopicPartitionsRequest::default().with_topics(vec![
        named(&topic.name),
        named("first"),
        named("missing"),
        named("a b"),
    ]);
    probe.ask_all("valid", &request);
    let cursor =
        probe.ask("first page", &request.clone().with_response_partition_limit(3), 0).next_cursor.unwrap();
    let cursor = describe_topic_partitions_request::Cursor::default()
        .with_topic_name(cursor.topic_name)
        .with_partition_index(cursor.partition_index);
    probe.ask_all("next page", &request.with_response_partition_limit(3).with_cursor(Some(cursor)));

    let kinds = |kinds: &[i8]| ListConfigResourcesRequest::default().with_resource_types(kinds.into());
    probe.ask("metrics subscriptions", &kinds(&[]), 0);
    probe.ask("topics and brokers", &kinds(&[TOPIC, BROKER]), 1);
    probe.ask("unknown kind", &kinds(&[99]), 1);
    probe.ask_all("none", &ListPartitionReassignmentsRequest::default().with_topics(None));

    let acls = DescribeAclsRequest::default()
        .with_resource_type_filter(1)
        .with_pattern_type_filter(1)
        .with_operation(1)
        .with_permission_type(1);
    probe.ask_all("empty names", &acls);
    let creation = create_acls_request::AclCreation::default()
        .with_resource_type(2)
        .with_resource_name(text("t"))
        .with_operation(3)
        .with_permission_type(3);
    probe.ask_all(
        "one literal topic",
        &CreateAclsRequest::default()
            .with_creations(vec![creation.with_principal(text("User:a")).with_host(text("*"))]),
    );
    let filter = delete_acls_request::DeleteAclsFilter::default()
        .with_resource_type_filter(1)
        .with_operation(1)
        .with_permission_type(1);
    probe.ask_all("empty names", &DeleteAclsRequest::default().with_filters(vec![filter]));
}
