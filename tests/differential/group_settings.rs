//! The settings of single groups, and changes that have no effect in spool.

use kafka_protocol::messages::ListConfigResourcesRequest;

use crate::admin::{BROKER, TOPIC, await_value, described, incremental, whole};
use crate::probe::Probe;
use crate::support::*;

const GROUP: i8 = 32;
const SESSION: &str = "consumer.session.timeout.ms";
const HEARTBEAT: &str = "consumer.heartbeat.interval.ms";

pub fn run(probe: &mut Probe) {
    let topic = probe.create("for-tuned", 1, &[]);
    refuse(probe);
    change(probe, &topic);
    change_without_effect(probe, &topic);
}

fn refuse(probe: &mut Probe) {
    probe.ask_all("group without a name", &described(GROUP, "", &[]));
    for (case, name, key, value) in [
        ("group without a name", "", SESSION, "50000"),
        ("unknown group setting", "tuned", "no.such", "1"),
        ("bad group value", "tuned", SESSION, "soon"),
        ("session under its bound", "tuned", SESSION, "44999"),
        ("session over its bound", "tuned", SESSION, "60001"),
        ("heartbeat under its bound", "tuned", HEARTBEAT, "4999"),
        ("heartbeat over its bound", "tuned", HEARTBEAT, "15001"),
        ("assignment over its bound", "tuned", "consumer.assignment.interval.ms", "15001"),
        ("bad offset reset", "tuned", "share.auto.offset.reset", "by_duration:1H"),
        ("bad isolation level", "tuned", "share.isolation.level", "READ_COMMITTED"),
    ] {
        probe.ask_all(case, &incremental(GROUP, name, &[(0, key, Some(value))]));
        probe.ask_all(case, &whole(GROUP, name, key, value));
    }
    probe.ask_all("append to a group's number", &incremental(GROUP, "tuned", &[(2, SESSION, Some("1"))]));
    let default = [(0, "group.consumer.assignment.interval.ms", Some("15001"))];
    probe.ask_all("default over its bound", &incremental(BROKER, "", &default));
}

fn change(probe: &mut Probe, topic: &Topic) {
    let everything = described(GROUP, "tuned", &[]).with_include_synonyms(true);
    let listing = ListConfigResourcesRequest::default().with_resource_types(vec![GROUP]);
    probe.ask_all("group", &everything);
    let changes = [(0, SESSION, Some("45000")), (0, HEARTBEAT, Some("15000")), (1, "no.such", None)];
    probe.ask_all("group", &incremental(GROUP, "tuned", &changes));
    await_value(probe, GROUP, "tuned", HEARTBEAT, "15000");
    probe.ask_all("altered group", &everything);
    probe.ask("groups", &listing, 1);
    // Kafka's coordinator hears of a change a moment after its description does.
    let join = consumer_join("tuned", "member", topic);
    probe.await_reply(&join, |reply| reply.heartbeat_interval_ms == 15_000);

    probe.ask_all("group", &whole(GROUP, "tuned", HEARTBEAT, "5001"));
    await_value(probe, GROUP, "tuned", HEARTBEAT, "5001");
    probe.ask_all("replaced group", &everything);
    probe.ask_all("group's last setting", &incremental(GROUP, "tuned", &[(1, HEARTBEAT, None)]));
    await_value(probe, GROUP, "tuned", HEARTBEAT, "5000");
    probe.ask("no groups", &listing, 1);
    probe.client.call(&consumer_heartbeat("tuned", "member", -1), 1);

    let bounds = ["session.timeout", "heartbeat.interval", "assignment.interval"]
        .map(|name| ["min", "max"].map(|end| format!("group.consumer.{end}.{name}.ms")));
    let bounds = Vec::from_iter(bounds.iter().flatten().map(String::as_str));
    probe.ask_all("bounds of groups", &described(BROKER, "1", &bounds).with_include_synonyms(true));
}

fn change_without_effect(probe: &mut Probe, topic: &Topic) {
    for (kind, name, key, value) in [
        (TOPIC, topic.name.as_str(), "preallocate", "true"),
        (TOPIC, &topic.name, "internal.segment.bytes", "5000000"),
        (BROKER, "1", "num.io.threads", "9"),
        (GROUP, "idle", "share.auto.offset.reset", "by_duration:PT1H"),
        (GROUP, "idle", "streams.num.warmup.replicas", "1"),
    ] {
        probe.ask_all(key, &incremental(kind, name, &[(0, key, Some(value))]));
        await_value(probe, kind, name, key, value);
        // spool has no default for a broker's setting that it ignores.
        probe.ask_all(key, &described(kind, name, &[key]).with_include_synonyms(kind != BROKER));
    }
}
