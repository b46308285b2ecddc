//! The settings of single groups.

use std::time::Duration;

use kafka_protocol::messages::*;
use rdkafka::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer};

use crate::configs::{alter, describe, value};
use crate::support::*;

const GROUP: i8 = 32;
const G: (i8, &str) = (GROUP, "g");
const CLUSTER: (i8, &str) = (4, "");
const SESSION: &str = "consumer.session.timeout.ms";
const HEARTBEAT: &str = "consumer.heartbeat.interval.ms";

/// Times that no test waits out, and bounds that let a group have short ones.
const SLOW: [&str; 4] = [
    "group.consumer.session.timeout.ms=1200000",
    "group.consumer.heartbeat.interval.ms=600000",
    "group.consumer.min.session.timeout.ms=1",
    "group.consumer.min.heartbeat.interval.ms=1",
];

fn with_settings(client: &mut Client) -> Vec<String> {
    let listed = client.call(&ListConfigResourcesRequest::default().with_resource_types(vec![GROUP]), 1);
    listed.config_resources.iter().map(|resource| resource.resource_name.to_string()).collect()
}

#[test]
fn a_group_is_described_with_its_own_values_over_the_brokers() {
    let broker = Broker::start(&["group.consumer.session.timeout.ms=55000"]);
    let mut client = broker.client();
    assert_eq!(value(&mut client, G, HEARTBEAT), "5000/5");
    alter(&mut client, G, &["consumer.session.timeout.ms=50000", "consumer.heartbeat.interval.ms=6000"]);
    let synonyms = describe(&mut client, G, &[SESSION]).remove(0).synonyms;
    let synonyms: Vec<_> =
        synonyms.iter().map(|s| format!("{}={}/{}", s.name, s.value.as_deref().unwrap(), s.source)).collect();
    let of_broker = |value| format!("group.{SESSION}={value}");
    assert_eq!(synonyms, [format!("{SESSION}=50000/8"), of_broker("55000/4"), of_broker("45000/5")]);
    assert_eq!(value(&mut client, (GROUP, "other"), SESSION), "55000/4");
    assert_eq!(with_settings(&mut client), ["g"]);
    broker.expect_log(&["group \"g\"", SESSION, "50000"]);

    let config = alter_configs_request::AlterableConfig::default().with_name(text(HEARTBEAT));
    let resource = alter_configs_request::AlterConfigsResource::default()
        .with_resource_type(G.0)
        .with_resource_name(text(G.1))
        .with_configs(vec![config.with_value(Some(text("7000")))]);
    let replaced = client.call(&AlterConfigsRequest::default().with_resources(vec![resource]), 2);
    assert_eq!(replaced.responses[0].error_code, 0);
    assert_eq!([SESSION, HEARTBEAT].map(|key| value(&mut client, G, key)), ["55000/4", "7000/8"]);
    alter(&mut client, G, &[HEARTBEAT]);
    assert_eq!(with_settings(&mut client), [""; 0]);
}

#[test]
fn a_bad_change_to_a_group_is_refused_whole() {
    use code::{INVALID_CONFIG, INVALID_REQUEST};
    let broker = Broker::start(&["group.consumer.min.session.timeout.ms=6000"]);
    let mut client = broker.client();
    let (long_name, long_value) = ("n".repeat(513), format!("streams.assignor.name={}", "x".repeat(1025)));
    for (resource, change, expected, hint) in [
        (
            G,
            "consumer.session.timeout.ms=5999",
            INVALID_CONFIG,
            "6000 (group.consumer.min.session.timeout.ms)",
        ),
        (
            G,
            "consumer.session.timeout.ms=60001",
            INVALID_CONFIG,
            "60000 (group.consumer.max.session.timeout.ms)",
        ),
        (G, "consumer.session.timeout.ms=7000", INVALID_CONFIG, "above consumer.heartbeat.interval.ms"),
        (G, "consumer.assignment.interval.ms=15001", INVALID_CONFIG, "from 0"),
        (G, "consumer.session.timeout.ms=soon", INVALID_CONFIG, "integer"),
        (G, "consumer.session.timeout.ms+=1", INVALID_CONFIG, "no list"),
        (G, "session.timeout.ms=50000", INVALID_CONFIG, "mean consumer.session.timeout.ms?"),
        (G, "group.consumer.session.timeout.ms=50000", INVALID_CONFIG, "mean consumer.session.timeout.ms?"),
        (G, "share.isolation.level=strict", INVALID_CONFIG, "read_committed"),
        (G, &long_value, INVALID_CONFIG, "1024 bytes"),
        ((GROUP, ""), "consumer.session.timeout.ms=50000", INVALID_REQUEST, "name a group"),
        ((GROUP, &long_name), "consumer.session.timeout.ms=50000", INVALID_REQUEST, "512 bytes"),
    ] {
        let request = alter_request([edits(resource, &["consumer.heartbeat.interval.ms=7000", change])]);
        let response = client.call(&request, 1).responses.remove(0);
        assert_eq!(response.error_code, expected, "{change}: {response:?}");
        assert!(response.error_message.as_ref().unwrap().contains(hint), "{response:?}");
    }
    let default = alter_request([edits(CLUSTER, &["group.consumer.assignment.interval.ms=15001"])]);
    assert_eq!(client.call(&default, 1).responses[0].error_code, INVALID_REQUEST);
    let trial = alter_request([edits(G, &["consumer.heartbeat.interval.ms=7000"])]).with_validate_only(true);
    assert_eq!(client.call(&trial, 1).responses[0].error_code, 0);
    assert_eq!(with_settings(&mut client), [""; 0]);
}

#[test]
fn a_running_group_takes_its_heartbeat_interval_and_session_timeout_and_others_do_not() {
    let (_broker, mut client, topic) = start_for_groups(&SLOW);
    let [own, other] = ["g", "other"].map(|group| client.call(&consumer_join(group, "m", &topic), 1));
    assert_eq!(own.heartbeat_interval_ms, 600_000);
    alter(&mut client, G, &["consumer.session.timeout.ms=50", "consumer.heartbeat.interval.ms=10"]);
    let intervals = [("g", own), ("other", other)].map(|(group, joined)| {
        client.call(&consumer_heartbeat(group, "m", joined.member_epoch), 1).heartbeat_interval_ms
    });
    assert_eq!(intervals, [10, 600_000]);
    wait_until("its session ends", || listed(&mut client) == ["g consumer Empty", "other consumer Stable"]);

    let deleted = client.call(&DeleteGroupsRequest::default().with_groups_names(vec![group_id("g")]), 2);
    assert_eq!(deleted.results[0].error_code, 0);
    assert_eq!(value(&mut client, G, SESSION), "50/8", "settings outlast their group");
}

#[test]
fn a_shorter_assignment_interval_ends_a_wait_whether_the_group_or_the_cluster_sets_it() {
    let (_broker, mut client, topic) = start_for_groups(&["group.consumer.assignment.interval.ms=600000"]);
    for (group, resource, change) in [
        ("g", G, "consumer.assignment.interval.ms=0"),
        ("other", CLUSTER, "group.consumer.assignment.interval.ms=0"),
    ] {
        let epoch = client.call(&consumer_join(group, "first", &topic), 1).member_epoch;
        assert_eq!(client.call(&consumer_join(group, "second", &topic), 1).member_epoch, epoch);
        alter(&mut client, resource, &[change]);
        assert!(client.call(&consumer_heartbeat(group, "second", epoch), 1).member_epoch > epoch, "{group}");
    }
}

#[test]
fn a_stored_value_outlasts_a_crash_and_yields_to_new_bounds() {
    let (broker, mut client, topic) = start_for_groups(&SLOW);
    alter(&mut client, G, &["consumer.heartbeat.interval.ms=70"]);
    let interval =
        |broker: &Broker| broker.client().call(&consumer_join("g", "m", &topic), 1).heartbeat_interval_ms;
    let broker = broker.kill().start();
    assert_eq!(interval(&broker), 70);
    let broker = broker.kill().set("group.consumer.min.heartbeat.interval.ms=900").start();
    assert_eq!(interval(&broker), 900);
    broker.expect_log(&["group \"g\"", "is 70", "nearer bound"]);
}

/// By the brokers' bounds: the controller has none.
#[test]
fn a_broker_that_learns_of_a_setting_from_a_snapshot_takes_over_the_group_with_it() {
    let mut cluster = Cluster::apart(
        &[2, 3],
        &["metadata.log.max.record.bytes.between.snapshots=2000", "offsets.topic.replication.factor=2"],
    );
    for id in [2, 3] {
        cluster.set_up(id, |setup| SLOW.into_iter().fold(setup, Setup::set));
    }
    cluster.start_nodes(&[1, 2]);
    let mut client = cluster.client(2);
    alter(&mut client, G, &["consumer.heartbeat.interval.ms=70"]);
    for _ in 0..20 {
        let topic = client.create("passing", 10, &[]);
        assert_eq!(client.delete(&topic), 0);
    }
    cluster.kill(1);
    cluster.start_nodes(&[1, 3]);
    let topic = cluster.create("t", &[&[2, 3]], &[]);
    let offsets = cluster.create("__consumer_offsets", &[&[2, 3]], &[]);
    cluster.await_isr(&offsets, 0, &[2, 3]);
    let mut joined = ConsumerGroupHeartbeatResponse::default();
    wait_until("the member has joined", || {
        joined = client.call(&consumer_join("g", "m", &topic), 1);
        joined.error_code == 0
    });
    cluster.stop(2);
    let mut client = cluster.client(3);
    wait_until("the new coordinator gives the group's interval", || {
        client.call(&consumer_heartbeat("g", "m", joined.member_epoch), 1).heartbeat_interval_ms == 70
    });
}

#[test]
fn below_the_second_level_what_older_nodes_cannot_read_is_refused_and_holds_up_nothing_else() {
    let broker = Broker::start(&["spool.feature.level=1"]);
    let request = alter_request([
        edits(G, &["consumer.heartbeat.interval.ms=7000"]),
        edits(CLUSTER, &["group.consumer.assignor.offload.enable=false"]),
        edits((4, "1"), &["log.roll.ms=1000"]),
    ]);
    let responses = broker.client().call(&request, 1).responses;
    let codes: Vec<_> = responses.iter().map(|response| response.error_code).collect();
    assert_eq!(codes, [code::UNSUPPORTED_VERSION, code::UNSUPPORTED_VERSION, 0]);
    assert!(responses[0].error_message.as_ref().unwrap().contains("needs feature level 2"));
    assert_eq!(value(&mut broker.client(), G, HEARTBEAT), "5000/5");
}

/// With the broker's interval it would hear of the partitions in ten minutes.
#[test]
fn librdkafka_sends_heartbeats_at_its_groups_interval() {
    let (broker, mut client, topic) = start_for_groups(&SLOW);
    alter(&mut client, G, &["consumer.heartbeat.interval.ms=50"]);
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", broker.address().to_string());
    let consumer: BaseConsumer =
        config.set("group.id", "g").set("group.protocol", "consumer").create().unwrap();
    consumer.subscribe(&[&topic.name]).unwrap();
    let await_partitions = |count| {
        wait_until("the consumer has its partitions", || {
            assert!(consumer.poll(Duration::from_millis(10)).is_none());
            consumer.assignment().unwrap().count() == count
        })
    };
    await_partitions(4);
    let beats = || {
        broker.series("spool_request_duration_seconds_count", "ConsumerGroupHeartbeat").iter().sum::<u64>()
    };
    let before = beats();
    wait_until("it has sent ten more heartbeats", || beats() >= before + 10);
    assert_eq!(client.call(&consumer_join("g", "second", &topic), 1).error_code, 0);
    await_partitions(2);
}
