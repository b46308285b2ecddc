//! `spool cluster`: the quorum and its voters.

use serde_json::json;

use crate::nodes::{Nodes, each};
use crate::support::{Broker, assert_says, rows};

const TWO_VOTERS: &str = "warning: two voters survive no failure";

#[test]
fn a_lone_broker_is_a_cluster_of_one() {
    let broker = Broker::own("broker.rack=attic");
    broker.topic(3, "");
    let text = broker.run("cluster status").text();
    assert_says(&text, "Active controller: 1 (epoch ");
    assert!(rows(&text).contains(&format!("1 {} attic live 3 3 0 B", broker.address)), "{text}");
    assert_says(&text, "Partitions: 3  Under-replicated: 0  Under min ISR: 0  Offline: 0  Moving: 0");
    assert_says(&broker.run("cluster rebalance").text(), "Nothing was changed.");
    assert_eq!(broker.run("cluster cancel").text(), "No move is in progress.\n");
    assert_eq!(broker.run("cluster add-voter 1 --json").json(), json!({"voters": [1], "changed": false}));
    for (words, cause) in [
        ("add-voter 2 --timeout 0", "no node 2 observes the quorum"),
        ("remove-voter 1", "the only voter"),
        ("remove-voter 2", "node 2 is no voter; the voters are 1"),
        ("replace-voter 2 3", "node 2 is no voter"),
        ("drain 1", "no live broker would be left"),
        ("drain 2", "there is no broker 2"),
        ("rebalance --replication-factor 2", "2 replicas need 2 live brokers"),
        ("rebalance --topic absent", "topic absent does not exist"),
        ("elect --topic absent", "topic absent does not exist"),
        ("unregister 1", "still has 3 replicas"),
    ] {
        broker.run(&format!("cluster {words}")).fails(1, cause);
    }
}

#[test]
fn one_voter_grows_to_three_and_then_outlives_the_first() {
    let mut nodes = Nodes::found(1, "");
    let waiting = nodes.spawn("cluster add-voter 2");
    nodes.start(&[2, 3]);
    let added = waiting.finish(b"");
    assert_eq!(added.text(), "Added voter 2. Voters: 1,2\n");
    assert_says(&added.errors, TWO_VOTERS);
    let status = nodes.run("cluster status --json");
    assert_says(&status.errors, TWO_VOTERS);
    assert_eq!(
        each(&status.json()["quorum"]["observers"], "endpoint"),
        json!([nodes.cluster.controller_address(3)])
    );

    let added = nodes.run("cluster add-voter 3 --json");
    assert_eq!((added.json(), &*added.errors), (json!({"voters": [1, 2, 3], "changed": true}), ""));
    nodes.kill(1);
    nodes.run("cluster remove-voter 2").fails(1, "no majority of the voters would be running");
    assert_says(&nodes.run("cluster unregister 1").errors, "node 1 is still a voter");
    assert_eq!(nodes.run("cluster remove-voter 1").text(), "Removed voter 1. Voters: 2,3\n");
    assert_eq!(each(&nodes.status()["brokers"], "id"), json!([2, 3]));
}

#[test]
fn the_active_controller_is_replaced_by_another_node() {
    let mut nodes = Nodes::found(3, "");
    nodes.start(&[4]);
    let active = nodes.status()["quorum"]["leader"].as_i64().unwrap() as i32;
    let rest = Vec::from_iter((1..=4).filter(|id| *id != active));
    assert_eq!(nodes.run(&format!("cluster replace-voter {active} 4 --json")).json()["voters"], json!(rest));
    // Of the old voters only one is left, so the new ones are what keeps the quorum.
    nodes.kill(active);
    nodes.kill(rest[0]);
    nodes.topic(1, "");
}

#[test]
fn without_a_quorum_the_status_still_shows_the_brokers_and_the_partitions() {
    let mut nodes = Nodes::found(1, "");
    nodes.start(&[2]);
    let topic = nodes.topic(2, "--replication-factor 1");
    nodes.cluster.kill(1);
    let [text, json] = ["", "--json"].map(|flag| nodes.spawn(&format!("cluster status {flag}")));
    let (text, json) = (text.finish(b""), json.finish(b""));
    text.fails(1, "cannot describe the metadata quorum");
    assert_says(&String::from_utf8_lossy(&text.bytes), "Active controller: unknown");
    let status: serde_json::Value = serde_json::from_slice(&json.bytes).unwrap();
    assert_eq!((&status["quorum"], each(&status["brokers"], "replicas")), (&json!(null), json!([1, 1])));
    assert_says(&nodes.run("topics describe").text(), &topic);
}
