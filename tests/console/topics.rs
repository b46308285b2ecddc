//! `spool topics` and `spool configs`.

use serde_json::{Value, json};

use crate::support::{Broker, assert_says, numbers, rows, unique, wait_until};

#[test]
fn a_topic_is_made_listed_and_deleted() {
    let (broker, topic) = (Broker::any(), unique("orders"));
    let create = format!("topics --create --topic {topic} --partitions 3 --replication-factor 1");
    assert_eq!(broker.run(&create).text(), format!("Created topic {topic}.\n"));
    broker.run(&create).fails(1, "TopicAlreadyExists");
    let again = broker.run(&format!("{create} --if-not-exists --json"));
    assert_eq!(again.json(), json!({"topic": topic, "changed": false}));
    assert!(broker.run("topics --list").text().lines().any(|line| line == topic));
    let listed = broker.run(&format!("topics list {topic} --json"));
    assert_eq!(listed.json(), json!([{"topic": topic, "internal": false}]));

    assert_says(&broker.run(&format!("topics delete {topic}")).text(), "Deleted");
    wait_until("the topic is gone", || !broker.run("topics list").text().contains(&topic));
    broker.run(&format!("topics delete {topic}")).fails(1, &format!("topic {topic} does not exist"));
    assert_eq!(broker.run(&format!("topics delete {topic} --if-exists")).text(), "");
    broker.run(&format!("topics create {topic} --config no.such=1")).fails(1, "no.such");
    broker
        .run(&format!("topics create {topic} --replication-factor 99"))
        .fails(1, "InvalidReplicationFactor");
    broker.run("topics create a/b").fails(1, "InvalidTopic");
    broker.run("topics --delete --topic a,c").fails(1, "no topic can be named a,c");
}

fn own_settings(broker: &Broker, entity: &str) -> Value {
    broker.run(&format!("configs --describe {entity} --json")).json()[0]["configs"].take()
}

#[test]
fn a_topic_is_described_and_altered() {
    let broker = Broker::any();
    let topic = broker.topic(2, "--config retention.ms=86400000 --replication-factor 1");
    broker.produce(&format!("{topic} --partition 1"), numbers(0..5));
    let describe = || broker.run(&format!("topics describe {topic} --json")).json()[0].take();
    let described = describe();
    let id = &described["partitions"][1]["leader"];
    let expected = json!({"partition": 1, "leader": id, "replicas": [id], "isr": [id], "start_offset": 0, "end_offset": 5});
    assert_eq!(described["partitions"][1], expected);
    assert_eq!(described["configs"], json!({"retention.ms": "86400000"}));
    let text = broker.run(&format!("topics --describe --topic {topic}")).text();
    assert_says(&text, "PartitionCount: 2  ReplicationFactor: 1  Configs: retention.ms=86400000");
    assert_eq!(rows(&text)[2], format!("1 {id} {id} {id} 0 5"));
    let filtered = |topic: &str, flag| broker.run(&format!("topics describe {topic} {flag}")).text();
    assert_eq!(filtered(&topic, "--topics-with-overrides"), text);
    assert_eq!(filtered(&broker.topic(1, ""), "--topics-with-overrides"), "");
    assert_eq!(filtered(&topic, "--under-replicated-partitions --unavailable-partitions"), "");

    // Neither half of a change is made if the other is refused.
    broker
        .run(&format!("topics alter {topic} --partitions 1 --config retention.ms=5"))
        .fails(1, "InvalidPartitions");
    broker
        .run(&format!("topics alter {topic} --partitions 9 --config retention.ms=x"))
        .fails(1, "retention.ms");
    broker.run(&format!("topics --alter --topic {topic} --partitions 4")).text();
    wait_until("it has grown", || describe()["partitions"].as_array().unwrap().len() == 4);
    assert_eq!(describe()["configs"], described["configs"]);
}

#[test]
fn the_settings_of_a_topic_are_changed_and_restored() {
    let broker = Broker::any();
    let topic = broker.topic(1, "--config segment.ms=7200000");
    let entity = format!("--entity-type topics --entity-name {topic}");
    let changes = "--add-config cleanup.policy=[compact,delete],retention.ms=1000 --delete-config segment.ms";
    broker.run(&format!("configs --alter {entity} {changes}")).text();
    let expected = json!([
        {"name": "cleanup.policy", "value": "compact,delete", "source": "topic"},
        {"name": "retention.ms", "value": "1000", "source": "topic"},
    ]);
    wait_until("the change shows", || own_settings(&broker, &entity) == expected);
    let all = rows(&broker.run(&format!("configs describe --topic {topic} --all")).text());
    assert!(all.contains(&format!("{topic} segment.ms default 604800000")), "{all:?}");
    broker.run(&format!("configs alter {entity} --add-config retention.ms=soon")).fails(1, "retention.ms");
    broker.run("configs describe --topic no-such-topic").fails(1, "does not exist");
}

#[test]
fn the_settings_of_brokers_are_changed_and_restored() {
    let broker = Broker::any();
    let id = broker.run("configs describe --entity-type brokers --json").json()[0]["entity_name"].take();
    for (entity, source) in [
        (format!("--broker {}", id.as_str().unwrap()), "broker"),
        ("--entity-type brokers --entity-default".to_owned(), "cluster"),
    ] {
        let setting = json!({"name": "log.index.interval.bytes", "value": "4097", "source": source});
        let is_set = || own_settings(&broker, &entity).as_array().unwrap().contains(&setting);
        broker.run(&format!("configs alter {entity} --add-config log.index.interval.bytes=4097")).text();
        wait_until("it is set", is_set);
        broker.run(&format!("configs alter {entity} --delete-config log.index.interval.bytes")).text();
        wait_until("it is gone", || !is_set());
    }
    broker.run("configs describe --broker 987").fails(1, "id 987 does not exist");
}
