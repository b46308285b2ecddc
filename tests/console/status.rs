//! What `spool cluster status` and `spool configs` tell of levels, copies and the defaults of replication.

use serde_json::{Value, json};

use crate::nodes::{Nodes, each};
use crate::processes::{CREATE_TOPICS, create_request, new_topic};
use crate::support::{Broker, assert_says, wait_until};

#[test]
fn a_single_node_names_its_level_its_version_and_its_topics_with_one_copy() {
    let broker = Broker::own("");
    let topic = broker.topic(2, "");
    let status = broker.run("cluster status --json").json();
    assert_eq!(status["feature_level"], 2);
    assert_eq!(each(&status["nodes"], "version"), json!([env!("CARGO_PKG_VERSION")]));
    assert_eq!([&status["level_held_by"], &status["damaged"], &status["offline"]], [&json!([]); 3]);
    assert_eq!(status["single_copy_topics"], json!([topic]));
    let shown = broker.run("cluster status");
    for expected in
        ["Feature level: 2", env!("CARGO_PKG_VERSION"), &format!("Topics with one copy: {topic}\n")]
    {
        assert_says(&shown.text(), expected);
    }
    assert_eq!(shown.errors, "");
}

#[test]
fn whoever_holds_the_level_back_is_named_with_the_reason() {
    let mut nodes = Nodes::found(1, "spool.feature.level=1");
    let holders = |nodes: &Nodes| {
        let holders = nodes.status()["level_held_by"].take();
        json!([each(&holders, "node"), each(&holders, "reason")])
    };
    nodes.start_with(&[2], &["spool.feature.level=2"]);
    assert_eq!(nodes.status()["feature_level"], 1);
    assert_eq!(holders(&nodes), json!([[1], ["setting"]]));
    nodes.run("cluster accept-loss").fails(1, "a cluster at feature level 1 records no losses");

    nodes.kill(2);
    wait_until("node 2 is missed", || holders(&nodes) == json!([[1, 2], ["setting", "not_running"]]));
    let text = nodes.run("cluster status").text();
    assert_says(&text, "Node 1 holds the feature level back: it has spool.feature.level=1");
    assert_says(&text, "Node 2 holds the feature level back: it is not running");
}

fn setting(nodes: &Nodes, entity: &str, name: &str) -> Value {
    let described = nodes.run(&format!("configs describe {entity} --all --json")).json();
    let found = described[0]["configs"].as_array().unwrap().iter().find(|one| one["name"] == name).unwrap();
    json!([found["value"], found["source"]])
}

#[test]
fn the_defaults_of_replication_are_described_as_they_are_in_force() {
    const MIN_ISR: &str = "min.insync.replicas";
    let mut nodes = Nodes::found(1, "");
    assert_eq!(setting(&nodes, "--broker 1", "default.replication.factor"), json!(["1", "default"]));
    assert_eq!(setting(&nodes, "--broker 1", MIN_ISR), json!(["1", "default"]));
    nodes.start(&[2, 3]);
    assert_eq!(setting(&nodes, "--broker 1", "default.replication.factor"), json!(["3", "default"]));
    assert_eq!(setting(&nodes, "--broker 1", MIN_ISR), json!(["2", "default"]));

    nodes.run("topics create three").text();
    nodes.run(&format!("topics create lax --config {MIN_ISR}=1")).text();
    nodes.cluster.create("pair", &[&[1, 2]], &[]);
    let mixed = nodes.cluster.create("mixed", &[&[1, 2], &[1, 2]], &[]);
    assert_eq!(nodes.cluster.client(1).reassign(&mixed, 1, Some(&[1, 2, 3])), 0);
    nodes.cluster.await_isr(&mixed, 1, &[1, 2, 3]);
    assert_eq!(setting(&nodes, "--topic three", MIN_ISR), json!(["2", "default"]));
    assert_eq!(setting(&nodes, "--topic lax", MIN_ISR), json!(["1", "topic"]));
    assert_eq!(setting(&nodes, "--topic pair", MIN_ISR), json!(["1", "default"]));
    let request = create_request([new_topic("new", 1, &[]).with_replication_factor(-1)]);
    let created =
        nodes.cluster.client(1).call(&request.with_validate_only(true), CREATE_TOPICS).topics.remove(0);
    let min_isr = created.configs.unwrap().into_iter().find(|one| one.name.as_str() == MIN_ISR).unwrap();
    assert_eq!((created.replication_factor, min_isr.value.as_deref()), (3, Some("2")));

    nodes.await_sync();
    [2, 3].into_iter().for_each(|id| nodes.kill(id));
    let status = nodes.status();
    assert_eq!(each(&status["under_min_isr"], "topic"), json!(["mixed", "three"]));
    assert_eq!(each(&status["under_min_isr"], "partition"), json!([1, 0]));
    assert_eq!(status["single_copy_topics"], json!([]));
}
