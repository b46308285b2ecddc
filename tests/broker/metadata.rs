//! Metadata: which topics a request means, and when it creates them.

use kafka_protocol::messages::MetadataRequest;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;

use crate::support::*;

#[test]
fn an_empty_list_means_all_topics_only_in_v0() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    client.create("a", 1, &[]);
    client.create("b", 1, &[]);
    assert_eq!(client.call(&metadata_request(&[], true), 0).topics.len(), 2);
    for version in 1..=METADATA {
        assert_eq!(client.call(&metadata_request(&[], true), version).topics.len(), 0);
        assert_eq!(client.call(&MetadataRequest::default().with_topics(None), version).topics.len(), 2);
    }
}

#[test]
fn auto_creation_needs_both_the_setting_and_the_flag() {
    for (setting, flag) in [(true, false), (false, true)] {
        let broker = Broker::start(&[&format!("auto.create.topics.enable={setting}")]);
        let mut client = broker.client();
        let response = client.call(&metadata_request(&["t"], flag), METADATA);
        assert_eq!(response.topics[0].error_code, code::UNKNOWN_TOPIC_OR_PARTITION);
        // Fails if the request above made the topic, even in the background.
        client.create("t", 1, &[]);
    }
}

#[test]
fn an_auto_created_topic_has_num_partitions() {
    let broker = Broker::start(&["num.partitions=5"]);
    let mut client = broker.client();
    for (name, version) in [("before-the-flag", 1), ("with-the-flag", METADATA)] {
        wait_until("the topic has its partitions", || {
            let topic = client.call(&metadata_request(&[name], true), version).topics.remove(0);
            topic.error_code == 0 && topic.partitions.len() == 5
        });
        let topic = Topic { name: name.to_owned(), ..Topic::missing() };
        assert_eq!(client.produce(&topic, 4, &Batch::of(["first"])), 0);
    }
}

#[test]
fn clients_that_race_to_auto_create_a_topic_see_one_topic() {
    let broker = Broker::start(&[]);
    let mut clients: Vec<_> = (0..8).map(|_| broker.client()).collect();
    let request = metadata_request(&["raced"], true);
    clients.iter_mut().for_each(|client| client.send(&request, METADATA));
    let mut ids = Vec::new();
    for client in &mut clients {
        let mut topic = client.receive::<MetadataRequest>(METADATA).topics.remove(0);
        assert_ne!(topic.error_code, code::TOPIC_ALREADY_EXISTS);
        wait_until("the topic exists", || {
            topic = client.call(&request, METADATA).topics.remove(0);
            topic.error_code == 0
        });
        ids.push(topic.topic_id);
    }
    assert_eq!(ids, [ids[0]; 8]);
}

#[test]
fn a_bad_name_is_refused_and_touches_no_file() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    for name in ["", ".", "..", "../outside", "a/b", "a b", "größe", "nul\0", &"x".repeat(250)] {
        let response = client.call(&metadata_request(&[name], true), 9);
        assert_eq!(response.topics[0].error_code, code::INVALID_TOPIC, "{name:?}");
        assert_eq!(client.try_create(name, 1, &[]).error_code, code::INVALID_TOPIC, "{name:?}");
    }
    assert_eq!(client.topic_names(), [""; 0]);
    assert!(!broker.setup.home().join("outside-0").exists());
}

#[test]
fn a_topic_is_found_by_its_id() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let mut find = |id| {
        let wanted = MetadataRequestTopic::default().with_name(None).with_topic_id(id);
        client.call(&MetadataRequest::default().with_topics(Some(vec![wanted])), METADATA).topics.remove(0)
    };
    assert_eq!(find(topic.id).name, Some(topic.wire_name()));
    let unknown = find(Topic::missing().id);
    assert_eq!((unknown.error_code, unknown.topic_id), (code::UNKNOWN_TOPIC_ID, Topic::missing().id));
}

#[test]
fn the_cluster_id_and_topic_ids_survive_any_restart() {
    let identity = |broker: &Broker| {
        let response = broker.client().call(&metadata_request(&["t"], false), METADATA);
        (response.cluster_id, response.topics[0].topic_id, response.topics[0].partitions.len())
    };
    let mut broker = Broker::start(&[]);
    let topic = broker.client().create("t", 3, &[]);
    let before = identity(&broker);
    assert_eq!(before.1, topic.id);
    for end in [Broker::kill, Broker::stop] {
        broker = end(broker).start();
        assert_eq!(identity(&broker), before);
    }
    assert_ne!(identity(&Broker::start(&[])).0, before.0);
}
