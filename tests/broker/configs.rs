//! DescribeConfigs, AlterConfigs and IncrementalAlterConfigs.

use std::fs;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult as Entry;
use kafka_protocol::messages::incremental_alter_configs_request::AlterableConfig;
use kafka_protocol::messages::*;

use crate::support::*;

type Resource<'a> = (i8, &'a str);

const T: Resource = (2, "t");
const BROKER: Resource = (4, "1");
const CLUSTER: Resource = (4, "");

#[track_caller]
pub fn alter(client: &mut Client, resource: Resource, changes: &[&str]) {
    let response = client.call(&alter_request([edits(resource, changes)]), 1).responses.remove(0);
    assert_eq!(response.error_code, 0, "{response:?}");
}

fn asked((kind, name): Resource, keys: &[&str]) -> DescribeConfigsResource {
    DescribeConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_configuration_keys((!keys.is_empty()).then(|| keys.iter().map(|key| text(key)).collect()))
}

#[track_caller]
pub fn describe(client: &mut Client, resource: Resource, keys: &[&str]) -> Vec<Entry> {
    let request = DescribeConfigsRequest::default().with_resources(vec![asked(resource, keys)]);
    let result = client.call(&request.with_include_synonyms(true), 4).results.remove(0);
    assert_eq!(result.error_code, 0, "{result:?}");
    result.configs
}

/// As `value/source`.
#[track_caller]
pub fn value(client: &mut Client, resource: Resource, key: &str) -> String {
    let [entry] = &describe(client, resource, &[key])[..] else { panic!("{key} is not described once") };
    format!("{}/{}", entry.value.as_deref().unwrap_or("null"), entry.config_source)
}

fn takes(client: &mut Client, topic: &Topic, partition: i32, bytes: usize) -> bool {
    let code = client.try_produce(topic, partition, &Batch::of([noise(1, bytes)]).encode()).error_code;
    assert!([0, code::MESSAGE_TOO_LARGE].contains(&code), "error {code}");
    code == 0
}

#[test]
fn every_version_alters_and_describes() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    client.create("t", 1, &[]);
    for version in 0..=1 {
        let response = client.call(&alter_request([edits(T, &[&format!("segment.ms=1{version}")])]), version);
        assert_eq!(response.responses[0].error_code, 0);
        assert_eq!(value(&mut client, T, "segment.ms"), format!("1{version}/1"));
    }
    for version in 0..=2 {
        let config = alter_configs_request::AlterableConfig::default().with_name(text("retention.ms"));
        let resource = alter_configs_request::AlterConfigsResource::default()
            .with_resource_type(T.0)
            .with_resource_name(text(T.1))
            .with_configs(vec![config.with_value(Some(text(&format!("2{version}"))))]);
        let response = client.call(&AlterConfigsRequest::default().with_resources(vec![resource]), version);
        assert_eq!(response.responses[0].error_code, 0);
        assert_eq!(value(&mut client, T, "retention.ms"), format!("2{version}/1"));
        assert_eq!(value(&mut client, T, "segment.ms"), "604800000/5", "what is not named is reset");
    }
    for version in 1..=4 {
        let resources = vec![asked(T, &["retention.ms", "other"]), asked(BROKER, &["log.dir"])];
        let request = DescribeConfigsRequest::default().with_resources(resources);
        let results = client.call(&request.with_include_documentation(version == 3), version).results;
        let ([own], [fixed]) = (&results[0].configs[..], &results[1].configs[..]) else {
            panic!("{results:?}")
        };
        assert_eq!((own.value.as_deref(), own.read_only, fixed.read_only), (Some("22"), false, true));
        assert!(own.synonyms.is_empty());
        assert_eq!((own.config_type, fixed.config_type), if version >= 3 { (5, 7) } else { (0, 0) });
        assert_eq!(own.documentation.as_ref().is_some_and(|text| text.contains("deleted")), version == 3);
    }
}

#[test]
fn each_layer_hides_those_under_it_and_all_outlast_a_crash() {
    let broker = Broker::start(&["message.max.bytes=1000"]);
    let mut client = broker.client();
    let topic = client.create("t", 2, &[]);
    alter(&mut client, CLUSTER, &["message.max.bytes=2000"]);
    alter(&mut client, BROKER, &["message.max.bytes=3000"]);
    alter(&mut client, T, &["max.message.bytes=4000"]);
    let later = client.create("later", 1, &[]);
    assert!(takes(&mut client, &later, 0, 2900) && !takes(&mut client, &later, 0, 3000));

    let broker = broker.kill().start();
    let mut client = broker.client();
    let synonyms = describe(&mut client, T, &["max.message.bytes"]).remove(0).synonyms;
    let synonyms: Vec<_> = synonyms.iter().map(|s| (s.value.as_deref().unwrap(), s.source)).collect();
    assert_eq!(synonyms, [("4000", 1), ("3000", 2), ("2000", 3), ("1000", 4), ("1048588", 5)]);
    assert_eq!(describe(&mut client, CLUSTER, &[]).len(), 1);
    assert_eq!(value(&mut client, CLUSTER, "message.max.bytes"), "2000/3");
    assert_eq!(value(&mut client, BROKER, "message.max.bytes"), "3000/2");
    let removals = [(T, "max.message.bytes"), (BROKER, "message.max.bytes"), (CLUSTER, "message.max.bytes")];
    for (step, limit) in [4000, 3000, 2000, 1000].into_iter().enumerate() {
        assert_eq!(value(&mut client, T, "max.message.bytes"), format!("{limit}/{}", step + 1));
        assert!(takes(&mut client, &topic, 1, limit - 100) && !takes(&mut client, &topic, 1, limit));
        removals.get(step).inspect(|(resource, key)| alter(&mut client, *resource, &[key]));
    }
}

#[test]
fn coarser_units_are_described_as_in_kafka() {
    let broker = Broker::start(&["log.retention.hours=100", "node.id=1"]);
    let mut client = broker.client();
    for (key, expected) in
        [("log.retention.ms", "null/5"), ("log.retention.hours", "100/4"), ("log.roll.hours", "168/5")]
    {
        assert_eq!(value(&mut client, BROKER, key), expected, "{key}");
    }
    alter(&mut client, CLUSTER, &["log.retention.ms=5"]);
    let synonyms = describe(&mut client, BROKER, &["log.retention.ms"]).remove(0).synonyms;
    let synonyms: Vec<_> = synonyms.iter().map(|s| (s.name.as_str(), s.value.as_deref().unwrap())).collect();
    assert_eq!(
        synonyms,
        [("log.retention.ms", "5"), ("log.retention.hours", "100"), ("log.retention.hours", "168")]
    );
}

#[test]
fn open_partitions_roll_sync_and_expire_by_their_new_settings() {
    let broker = Broker::start(&["log.retention.check.interval.ms=20"]);
    let mut client = broker.client();
    let topic = client.create("t", 2, &["flush.ms=3600000", "spool.sync=background"]);
    client.fill(&topic, 0, 1, 800);
    assert_eq!(broker.metric("spool_syncs_total"), 0);
    alter(&mut client, T, &["flush.ms=10"]);
    wait_until("what was unsynced is synced", || broker.metric("spool_syncs_total") > 0);

    alter(&mut client, T, &["segment.bytes=1024"]);
    for partition in 0..2 {
        client.fill(&topic, partition, 3 + partition as usize, 800);
        assert_eq!(files(&broker.setup.folder(&topic, partition), "log").len(), 4);
    }
    alter(&mut client, CLUSTER, &["log.retention.bytes=1"]);
    wait_until("retention has run", || (0..2).all(|index| client.offset(&topic, index, EARLIEST) == 3));
}

#[test]
fn max_connections_changes_at_once() {
    let broker = Broker::start(&[]);
    let mut admin = broker.client();
    alter(&mut admin, BROKER, &["max.connections=1"]);
    broker.client().expect_closed("the broker has its one connection");
    alter(&mut admin, BROKER, &["max.connections"]);
    broker.client().ping();
}

#[test]
fn producers_expire_and_logs_are_recovered_by_changed_settings() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let (topic, id) = (client.create("t", 4, &[]), client.new_producer_id());
    let batch = Batch::of(["once"]).by(id, 0, 0);
    assert_eq!([(); 2].map(|()| client.produce(&topic, 0, &batch)), [0, 0]);
    alter(&mut client, CLUSTER, &["producer.id.expiration.ms=1", "num.recovery.threads.per.data.dir=3"]);
    wait_until("the retry passes for a new batch", || client.produce(&topic, 0, &batch) > 0);
    assert_eq!(broker.stop().start().metric("spool_recovery_threads"), 3);
}

#[test]
fn lists_gain_and_lose_items() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    for (edit, expected, keyless) in [
        ("cleanup.policy+=compact", "delete,compact/1", code::INVALID_RECORD),
        ("cleanup.policy+=compact, delete", "delete,compact/1", code::INVALID_RECORD),
        ("cleanup.policy=delete, compact,delete", "delete,compact/1", code::INVALID_RECORD),
        ("cleanup.policy-=compact,other", "delete/1", 0),
        ("cleanup.policy-=delete", "/1", 0),
    ] {
        alter(&mut client, T, &[edit]);
        assert_eq!(value(&mut client, T, "cleanup.policy"), expected);
        assert_eq!(client.try_produce(&topic, 0, &Batch::of(["no key"]).encode()).error_code, keyless);
    }
}

#[test]
fn what_is_refused_only_validated_or_the_same_writes_nothing() {
    use code::{INVALID_CONFIG, INVALID_REQUEST};
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let replicas = |operator, node| {
        let items: Vec<_> = (0..3000).map(|partition| format!("{partition}:{node}")).collect();
        format!("leader.replication.throttled.replicas{operator}{}", items.join(","))
    };
    client.create("t", 1, &["segment.ms=7", &replicas("=", 1)]);
    let metadata = || fs::read(broker.setup.data().join("spool.metadata/raft.frames")).unwrap();
    let (before, too_long) = (metadata(), replicas("+=", 2));
    let bent = |bend: fn(&mut AlterableConfig)| {
        let mut resource = edits(T, &["segment.ms=1"]);
        bend(&mut resource.configs[0]);
        resource
    };
    for (resource, expected, hint) in [
        (edits(T, &["segment.ms=1", "retention.m=1"]), INVALID_CONFIG, "retention.ms?"),
        (edits(T, &["retention.ms=soon"]), INVALID_CONFIG, "integer"),
        (edits(T, &["retention.ms+=1"]), INVALID_CONFIG, "no list"),
        (edits(T, &["cleanup.policy+=shred"]), INVALID_CONFIG, "compact"),
        (edits(T, &["min.compaction.lag.ms=9", "max.compaction.lag.ms=8"]), INVALID_CONFIG, "lag"),
        (edits(T, &[&too_long]), INVALID_CONFIG, "32767"),
        (edits(T, &["segment.ms=1", "segment.ms"]), INVALID_REQUEST, "twice"),
        (bent(|config| config.value = None), INVALID_REQUEST, "null"),
        (bent(|config| config.config_operation = 9), INVALID_REQUEST, "operation"),
        (edits((2, "missing"), &["segment.ms=1"]), code::UNKNOWN_TOPIC_OR_PARTITION, "no such"),
        (edits((2, "a b"), &["segment.ms=1"]), code::INVALID_TOPIC, "name"),
        (edits((2, ""), &["segment.ms=1"]), INVALID_REQUEST, "name"),
        (edits((4, "2"), &["log.roll.ms=1"]), INVALID_REQUEST, "broker 2 is not registered"),
        (
            edits(BROKER, &["log.roll.ms=1", "num.partitions=2"]),
            INVALID_REQUEST,
            "dynamically: [num.partitions]",
        ),
        (edits(BROKER, &["log.retention.hours=1"]), INVALID_REQUEST, "log.retention.ms instead"),
        (edits(CLUSTER, &["log.retention.ms=0"]), INVALID_REQUEST, "for ever"),
        (edits(CLUSTER, &["num.io.threads=many"]), INVALID_REQUEST, "integer"),
        (edits(CLUSTER, &["retention.ms=1"]), INVALID_REQUEST, "log.retention.ms?"),
        (edits(BROKER, &["listener.name.a.ssl.key.password=hunter2"]), INVALID_REQUEST, "ssl.key.password"),
        (edits(BROKER, &["sasl.jaas.config=hunter2"]), INVALID_REQUEST, "sasl.jaas.config"),
        (edits(BROKER, &["my.plugin.token=hunter2"]), INVALID_REQUEST, "no broker setting"),
    ] {
        let response = client.call(&alter_request([resource]), 1).responses.remove(0);
        let message = response.error_message.unwrap();
        assert_eq!(response.error_code, expected, "{message:?}");
        assert!(message.contains(hint) && !message.contains("hunter2"), "{message:?}");
    }
    let twice = alter_request([edits(BROKER, &["log.roll.ms=1"]), edits((4, "01"), &["log.roll.ms=2"])]);
    assert!(client.call(&twice, 1).responses.iter().all(|response| response.error_code == INVALID_REQUEST));
    let trial = alter_request([edits(T, &["segment.ms=x"]), edits(CLUSTER, &["log.roll.ms=1"])]);
    let responses = client.call(&trial.with_validate_only(true), 1).responses;
    assert_eq!((responses[0].error_code, responses[1].error_code), (INVALID_CONFIG, 0));
    alter(&mut client, T, &["segment.ms=7", "never.was.set"]);
    assert!(metadata() == before && !broker.stderr().contains("hunter2"));
    assert_eq!(value(&mut client, T, "segment.ms"), "7/1");
}

#[test]
fn a_setting_without_effect_is_kept_and_logged() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    client.create("t", 1, &[]);
    let both = alter_request([
        edits(T, &["preallocate=true"]),
        edits((2, "missing"), &[]),
        edits(BROKER, &["num.io.threads=9"]),
    ]);
    let codes: Vec<_> = client.call(&both, 1).responses.iter().map(|response| response.error_code).collect();
    assert_eq!(codes, [0, code::UNKNOWN_TOPIC_OR_PARTITION, 0]);
    broker.expect_log(&["topic t", "preallocate", "no effect"]);
    broker.expect_log(&["num.io.threads", "no effect"]);
    let broker = broker.stop().start();
    broker.expect_log(&["num.io.threads", "no effect"]);
    assert_eq!(value(&mut broker.client(), BROKER, "num.io.threads"), "9/2");
}

#[test]
fn a_topic_that_is_made_again_has_lost_its_settings() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    alter(&mut client, T, &["segment.ms=5"]);
    client.delete(&topic);
    let request = DescribeConfigsRequest::default().with_resources(vec![asked(T, &[]), asked((2, "/"), &[])]);
    let codes: Vec<_> = client.call(&request, 4).results.iter().map(|result| result.error_code).collect();
    assert_eq!(codes, [code::UNKNOWN_TOPIC_OR_PARTITION, code::INVALID_TOPIC]);
    client.create("t", 1, &[]);
    assert_eq!(value(&mut client, T, "segment.ms"), "604800000/5");
}

#[test]
fn a_resource_named_many_times_cannot_multiply_the_reply_without_end() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let key = "min.cleanable.dirty.ratio";
    client.create("t", 1, &[&format!("{key}=0.{}", "0".repeat(32_000))]);
    client.send(&DescribeConfigsRequest::default().with_resources(vec![asked(T, &[key]); 20_000]), 4);
    let frame = client.read_frame().unwrap();
    assert!(frame.len() < 70 << 20, "{} bytes", frame.len());
    let results = client.decode::<DescribeConfigsRequest>(frame, 4).results;
    assert_eq!((results[0].error_code, results[19_999].error_code), (0, code::POLICY_VIOLATION));
}
