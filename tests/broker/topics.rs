//! CreateTopics and DeleteTopics.

use kafka_protocol::messages::create_topics_request::CreatableReplicaAssignment;
use kafka_protocol::messages::{BrokerId, FetchRequest};

use crate::support::*;

#[test]
fn each_bad_topic_gets_its_own_error_and_the_good_one_is_made() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    client.create("exists", 1, &[]);
    client.create("dot.ted", 1, &[]);
    let placed = |name, partitions, replicas: &[(i32, i32)]| {
        let assignment = |&(index, node)| {
            CreatableReplicaAssignment::default()
                .with_partition_index(index)
                .with_broker_ids(vec![BrokerId(node)])
        };
        new_topic(name, partitions, &[]).with_assignments(replicas.iter().map(assignment).collect())
    };
    let cases = [
        (new_topic("good", 1, &[]), 0),
        (placed("placed", -1, &[(0, 1), (1, 1)]), 0),
        (new_topic("exists", 1, &[]), code::TOPIC_ALREADY_EXISTS),
        (new_topic("dot_ted", 1, &[]), code::INVALID_TOPIC),
        (new_topic("none", 0, &[]), code::INVALID_PARTITIONS),
        (new_topic("negative", -2, &[]), code::INVALID_PARTITIONS),
        (new_topic("replicated", 1, &[]).with_replication_factor(2), code::INVALID_REPLICATION_FACTOR),
        (new_topic("unreplicated", 1, &[]).with_replication_factor(0), code::INVALID_REPLICATION_FACTOR),
        (placed("elsewhere", -1, &[(0, 2)]), code::INVALID_REPLICA_ASSIGNMENT),
        (placed("gap", -1, &[(0, 1), (2, 1)]), code::INVALID_REPLICA_ASSIGNMENT),
        (placed("placed-and-counted", 1, &[(0, 1)]), code::INVALID_REQUEST),
        (new_topic("unknown-setting", 1, &["retention.m=1"]), code::INVALID_CONFIG),
        (new_topic("bad-value", 1, &["retention.ms=soon"]), code::INVALID_CONFIG),
        (new_topic("twice", 1, &[]), code::INVALID_REQUEST),
        (new_topic("twice", 2, &[]), code::INVALID_REQUEST),
    ];
    let results = client.call(&create_request(cases.clone().map(|(topic, _)| topic)), CREATE_TOPICS).topics;
    for (topic, expected) in cases {
        let result = results.iter().find(|result| result.name == topic.name).unwrap();
        assert_eq!(result.error_code, expected, "{result:?}");
        assert!(expected == 0 || result.error_message.as_ref().is_some_and(|message| !message.is_empty()));
    }
    assert_eq!(client.topic_names(), ["dot.ted", "exists", "good", "placed"]);
}

#[test]
fn validate_only_creates_nothing() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    for (partitions, expected) in [(1, 0), (0, code::INVALID_PARTITIONS)] {
        let request = create_request([new_topic("t", partitions, &[])]).with_validate_only(true);
        assert_eq!(client.call(&request, CREATE_TOPICS).topics[0].error_code, expected);
    }
    assert_eq!(client.topic_names(), [""; 0]);
    assert!(!broker.setup.data().join("t-0").exists());
}

#[test]
fn a_new_topic_is_described_with_defaults_and_sources() {
    let broker = Broker::start(&["num.partitions=4", "log.retention.hours=2"]);
    let result = broker.client().try_create("t", -1, &["segment.ms=1000", "compression.lz4.level=5"]);
    assert_eq!((result.error_code, result.num_partitions, result.replication_factor), (0, 4, 1));
    let configs = result.configs.unwrap();
    for (name, value, source) in
        [("segment.ms", "1000", 1), ("retention.ms", "7200000", 4), ("cleanup.policy", "delete", 5)]
    {
        let config = configs.iter().find(|config| config.name.as_str() == name).unwrap();
        assert_eq!((config.value.as_deref(), config.config_source), (Some(value), source), "{name}");
    }
    broker.expect_log(&["compression.lz4.level", "no effect"]);
}

#[test]
fn the_partition_limit_holds_across_topics() {
    let broker = Broker::start(&["spool.max.partitions=10"]);
    let mut client = broker.client();
    assert_ne!(client.try_create("huge", i32::MAX, &[]).error_code, 0);
    let first = client.create("first", 8, &[]);
    let refused = client.try_create("second", 3, &[]);
    assert!(refused.error_message.unwrap().contains("spool.max.partitions"));
    assert_eq!(client.delete(&first), 0);
    client.create("second", 3, &[]);
}

#[test]
fn the_longest_name_can_be_used_and_deleted() {
    let broker = Broker::start(&["log.segment.delete.delay.ms=0"]);
    let mut client = broker.client();
    let topic = client.create(&"x".repeat(249), 11, &[]);
    let sent = client.fill(&topic, 10, 1, 10);
    assert_eq!(client.read_values(&topic, 10), sent);
    assert_eq!(client.delete(&topic), 0);
    wait_until("the folder is gone", || !broker.setup.folder(&topic, 10).exists());
}

#[test]
fn a_topic_that_is_deleted_and_made_again_starts_empty() {
    let mut broker = Broker::start(&[]);
    let mut client = broker.client();
    let mut topic = client.create("t", 2, &[]);
    for round in 0..5 {
        client.fill(&topic, 1, 3, 100);
        assert_eq!(client.delete(&topic), 0);
        assert_eq!(client.fetch(&topic, 1, 0).error_code, code::UNKNOWN_TOPIC_OR_PARTITION);
        let old = std::mem::replace(&mut topic, client.create("t", 2, &[]));
        assert_ne!(old.id, topic.id);
        assert_eq!(client.produce(&topic, 1, &Batch::of([format!("round {round}")])), 0);
        let by_old_id = partitions(client.call(&fetch_request(&old, &[(1, 0)]), 13));
        assert_eq!(by_old_id[0].error_code, code::UNKNOWN_TOPIC_ID);
    }
    for end in [Broker::kill, Broker::stop] {
        broker = end(broker).start();
        assert_eq!(broker.client().read_values(&topic, 1), [b"round 4"]);
    }
}

#[test]
fn a_deleted_topic_frees_its_disk_even_if_the_broker_is_killed() {
    let marker = noise(1, 64);
    for killed in [false, true] {
        let mut broker = Broker::start(&["log.segment.delete.delay.ms=0"]);
        let mut client = broker.client();
        let topic = client.create("t", 2, &[]);
        client.produce(&topic, 0, &Batch::of([&marker]));
        assert_eq!(client.delete(&topic), 0);
        if killed {
            broker = broker.kill().start();
        }
        assert_eq!(broker.client().topic_names(), [""; 0]);
        wait_until("no file holds the record", || {
            let holds = |content: &Vec<u8>| content.windows(marker.len()).any(|window| window == marker);
            !snapshot(&broker.setup.data()).values().flatten().any(holds)
        });
    }
}

#[test]
fn deleting_a_topic_ends_the_fetches_that_wait_on_it() {
    let broker = Broker::start(&[]);
    let (mut admin, mut consumer) = (broker.client(), broker.client());
    let topic = admin.create("t", 1, &[]);
    consumer.send(&fetch_request(&topic, &[(0, 0)]).with_max_wait_ms(FOR_EVER_MS), FETCH);
    consumer.expect_silence();
    assert_eq!(admin.delete(&topic), 0);
    assert_ne!(partitions(consumer.receive::<FetchRequest>(FETCH))[0].error_code, 0);
}

#[test]
fn deleting_what_is_not_there_is_an_error() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    assert_eq!(client.delete(&Topic::missing()), code::UNKNOWN_TOPIC_OR_PARTITION);
    let by_id = client.call(&delete_request(&Topic::missing(), 6), 6);
    assert_eq!(by_id.responses[0].error_code, code::UNKNOWN_TOPIC_ID);
}

#[test]
fn deletion_can_be_turned_off() {
    let broker = Broker::start(&["delete.topic.enable=false"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    assert_eq!(client.delete(&topic), code::TOPIC_DELETION_DISABLED);
    assert_eq!(client.topic_names(), ["t"]);
}
