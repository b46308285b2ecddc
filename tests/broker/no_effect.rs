//! Changes to settings that have no effect.

use std::fs;

use kafka_protocol::messages::*;

use crate::configs::{alter, describe, value};
use crate::support::*;

const T: (i8, &str) = (2, "t");
const BROKER: (i8, &str) = (4, "1");
const CLUSTER: (i8, &str) = (4, "");
const TIERED: &str = "remote.storage.enable=true";

/// The reason in the last synonym, if that is the mark.
fn mark(client: &mut Client, resource: (i8, &str), key: &str) -> Option<String> {
    let last = describe(client, resource, &[key]).remove(0).synonyms.pop()?;
    (last.name.as_str() == "spool.no.effect").then(|| last.value.unwrap().to_string())
}

#[test]
fn each_kind_of_resource_stores_such_a_setting_and_says_so_in_the_reply_and_the_description() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    client.create("t", 1, &[]);
    assert_eq!(mark(&mut client, T, "preallocate"), None, "nobody has set it");
    for (resource, change, with_effect) in [
        (T, "preallocate=true", "segment.ms=9"),
        (T, TIERED, "segment.ms=9"),
        (T, "internal.segment.bytes=9", "segment.ms=9"),
        (BROKER, "num.io.threads=9", "log.roll.ms=9"),
        (BROKER, "config.providers=env", "log.roll.ms=9"),
        (BROKER, "cordoned.log.dirs=/data", "log.roll.ms=9"),
        (
            BROKER,
            "listener.name.plaintext.num.network.threads=9",
            "listener.name.plaintext.max.connections=9",
        ),
        (BROKER, "listener.name.absent.max.connections=9", "log.roll.ms=9"),
        (CLUSTER, "log.preallocate=true", "log.roll.ms=9"),
        (CLUSTER, "group.consumer.assignor.offload.enable=false", "group.consumer.assignment.interval.ms=9"),
        ((32, "g"), "share.auto.offset.reset=earliest", "consumer.assignment.interval.ms=9"),
        ((32, "g"), "streams.num.warmup.replicas=1", "consumer.assignment.interval.ms=9"),
    ] {
        let ((key, given), request) =
            (change.split_once('=').unwrap(), alter_request([edits(resource, &[with_effect, change])]));
        // A trial, the change, and the same again.
        let [trial, first, again] = [true, false, false].map(|is_trial| {
            client.call(&request.clone().with_validate_only(is_trial), 1).responses.remove(0)
        });
        assert!(first.error_code == 0 && trial == first && again == first, "{trial:?} {first:?} {again:?}");
        let reason = mark(&mut client, resource, key).expect(key);
        assert_eq!(first.error_message.as_deref(), Some(&*format!("{key} has no effect: {reason}")));
        assert!(value(&mut client, resource, key).starts_with(&format!("{given}/")));
        assert_eq!(mark(&mut client, resource, with_effect.split_once('=').unwrap().0), None);
        let removed = client.call(&alter_request([edits(resource, &[key])]), 1).responses.remove(0);
        assert_eq!((removed.error_code, removed.error_message), (0, None));
    }
}

#[test]
fn a_new_topic_and_a_replacement_name_each_such_setting() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let names = |message: Option<&str>| {
        Vec::from_iter(
            message.unwrap().lines().map(|line| line.split_once(" has no effect: ").unwrap().0.to_owned()),
        )
    };
    let request =
        create_request([new_topic("t", 1, &["preallocate=true", "segment.ms=9", "compression.lz4.level=3"])]);
    for is_trial in [true, false] {
        let created = client.call(&request.clone().with_validate_only(is_trial), 7).topics.remove(0);
        assert_eq!(created.error_code, 0);
        assert_eq!(names(created.error_message.as_deref()), ["compression.lz4.level", "preallocate"]);
    }
    assert_eq!(client.try_create("plain", 1, &["segment.ms=9"]).error_message, None);

    let config = alter_configs_request::AlterableConfig::default().with_name(text("preallocate"));
    let resource = alter_configs_request::AlterConfigsResource::default()
        .with_resource_type(T.0)
        .with_resource_name(text(T.1))
        .with_configs(vec![config.with_value(Some(text("true")))]);
    let request = AlterConfigsRequest::default().with_resources(vec![resource]);
    assert_eq!(names(client.call(&request, 2).responses[0].error_message.as_deref()), ["preallocate"]);
    // Old releases of Sarama would take a message for a failure.
    assert_eq!(client.call(&request, 1).responses[0].error_message, None);
    assert_eq!(
        client.call(&alter_request([edits(T, &["preallocate=true"])]), 0).responses[0].error_message,
        None
    );
}

#[test]
fn a_change_that_another_layer_keeps_from_taking_effect_is_named() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    alter(
        &mut client,
        CLUSTER,
        &["max.connections.per.ip=0", "max.connections.per.ip.overrides=127.0.0.1:9"],
    );
    let emptied = alter_request([edits(BROKER, &["max.connections.per.ip.overrides="])]);
    let message = client.call(&emptied, 1).responses.remove(0).error_message.unwrap();
    assert!(message.starts_with("max.connections.per.ip.overrides has no effect: "), "{message}");
}

#[test]
fn a_change_to_what_guards_access_or_to_a_resource_that_spool_lacks_is_refused() {
    use code::INVALID_REQUEST;
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    client.create("tiered", 1, &[TIERED, "local.retention.ms=1000"]);
    let metadata = || fs::read(broker.setup.data().join("spool.metadata/raft.frames")).unwrap();
    let before = metadata();
    for (resource, change, expected, hint) in [
        (BROKER, "listener.name.plaintext.ssl.client.auth=required", INVALID_REQUEST, "restart"),
        (BROKER, "ssl.protocol=TLSv1.3", INVALID_REQUEST, "ssl.protocol"),
        (CLUSTER, "sasl.enabled.mechanisms=PLAIN", INVALID_REQUEST, "restart"),
        (CLUSTER, "principal.builder.class=Mine", INVALID_REQUEST, "principal.builder.class"),
        ((8, "1"), "kafka.authorizer.logger=DEBUG", INVALID_REQUEST, "spool.log.level"),
        ((16, "all"), "metrics=*", INVALID_REQUEST, "client metrics"),
    ] {
        let response = client.call(&alter_request([edits(resource, &[change])]), 1).responses.remove(0);
        assert_eq!(response.error_code, expected, "{change}: {response:?}");
        assert!(response.error_message.as_ref().unwrap().contains(hint), "{response:?}");
    }
    assert!(metadata() == before);
}

#[test]
fn a_placeholder_in_a_change_stays_text() {
    let broker = Setup::new(&["config.providers=env"]).variable("SPOOL_TEST_SECRET=hunter2").start();
    let mut client = broker.client();
    let key = "errors.deadletterqueue.topic.name.prefix";
    alter(&mut client, BROKER, &["config.providers=env", &format!("{key}=${{env:SPOOL_TEST_SECRET}}")]);
    let broker = broker.stop().start();
    assert_eq!(value(&mut broker.client(), BROKER, key), "${env:SPOOL_TEST_SECRET}/2");
}
