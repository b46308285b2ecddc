//! `spool cluster`: moving replicas and leaders.

use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::nodes::{Nodes, each};
use crate::support::{PATIENCE, assert_says, numbers};

/// A topic that names no number gains replicas as the cluster grows.
const ONE_COPY: &str = "--replication-factor 1";

fn throttles(nodes: &Nodes) -> String {
    let settings =
        ["topics", "brokers"].map(|kind| nodes.run(&format!("configs describe --entity-type {kind}")).text());
    Vec::from_iter(settings.concat().lines().filter(|line| line.contains("throttled"))).join("\n")
}

fn counts(nodes: &Nodes, field: &str) -> Value {
    each(&nodes.status()["brokers"], field)
}

#[test]
fn a_node_with_data_grows_to_three_replicas_and_is_then_drained_and_forgotten() {
    let mut nodes = Nodes::found(1, "");
    let topic = nodes.topic(6, ONE_COPY);
    nodes.produce(&topic, numbers(0..600));
    nodes.start(&[2, 3]);

    let text = nodes.run("cluster rebalance --dry-run").text();
    assert_says(&text, "changes 4 partitions and copies 4 replicas");
    assert_eq!(counts(&nodes, "replicas"), json!([6, 0, 0]));
    let grown = nodes.run("cluster rebalance --replication-factor 3 --json").json();
    assert_eq!(grown["moves"].as_array().unwrap().len(), 6);
    assert_eq!([counts(&nodes, "replicas"), counts(&nodes, "leaders")], [json!([6, 6, 6]), json!([2, 2, 2])]);
    assert_eq!(throttles(&nodes), "");
    assert_eq!(
        nodes.run("cluster rebalance --json").json(),
        json!({"moves": [], "elected": [], "changed": false})
    );

    nodes.run("cluster drain 1").fails(1, "give --reduce-replicas");
    assert_says(&nodes.run("cluster drain 1 --reduce-replicas").text(), "copies 0 replicas");
    assert_eq!(counts(&nodes, "leaders"), json!([0, 3, 3]));
    nodes.run("cluster unregister 1").fails(1, "stop it first");
    nodes.run("cluster replace-voter 1 2").text();
    nodes.kill(1);
    assert_eq!(nodes.run("cluster unregister 1").text(), "Unregistered broker 1.\n");
    let stored = nodes.read(&topic).text();
    assert_eq!(BTreeSet::from_iter(stored.lines()), numbers(0..600).lines().collect());
}

#[test]
fn a_further_replica_goes_to_a_further_rack_and_only_for_the_named_topic() {
    let mut nodes = Nodes::found(1, "broker.rack=east");
    let (named, _other) = (nodes.topic(4, ONE_COPY), nodes.topic(2, ONE_COPY));
    nodes.start(&[2]);
    nodes.start_with(&[3], &["broker.rack=west"]);
    nodes.run(&format!("cluster rebalance --topic {named} --replication-factor 2 --throttle none")).text();
    assert_eq!(counts(&nodes, "rack"), json!(["east", "east", "west"]));
    assert_eq!(counts(&nodes, "replicas"), json!([2 + 2, 2, 4]));
}

#[test]
fn a_throttled_move_outlives_its_command_and_is_cancelled_or_finished() {
    let mut nodes = Nodes::found(1, "replica.fetch.max.bytes=1000");
    let topic = nodes.topic(2, &format!("{ONE_COPY} --config max.message.bytes=2000"));
    nodes.produce(&topic, format!("{:01000}\n", 0).repeat(1_000));
    nodes.start(&[2]);
    let begin = || {
        let mut command = nodes.spawn("cluster rebalance --throttle 1KiB");
        let remarks = command.error_lines();
        assert_says(&remarks.recv_timeout(PATIENCE).unwrap(), "moving: 1 partition and ");
        (command, remarks)
    };
    let last_words = |remarks: std::sync::mpsc::Receiver<String>| remarks.iter().last().unwrap();

    let (command, remarks) = begin();
    assert_says(&throttles(&nodes), "follower.replication.throttled.rate");
    let status = nodes.status();
    assert_eq!(
        [each(&status["moves"], "adding"), status["under_replicated"].clone()],
        [json!([[2]]), json!([])]
    );
    assert_eq!(
        nodes.run("cluster cancel").text(),
        "Cancelled the moves of 1 partition. Removed the throttle.\n"
    );
    assert_eq!(command.finish(b"").code, Some(1));
    assert_says(&last_words(remarks), "was cancelled");
    assert_eq!((counts(&nodes, "replicas"), &*throttles(&nodes)), (json!([2, 0]), ""));

    let (command, remarks) = begin();
    command.signal(Signal::INT);
    assert_eq!(command.finish(b"").code, Some(1));
    assert_says(&last_words(remarks), "interrupted; moves that have begun go on");
    assert_says(
        &nodes.run("cluster rebalance --throttle 1GiB").text(),
        "The moves in progress, of 1 partition,",
    );
    assert_eq!((counts(&nodes, "replicas"), &*throttles(&nodes)), (json!([1, 1]), ""));
    assert_eq!(nodes.read(&topic).text().lines().count(), 1_000);
}

#[test]
fn a_dead_broker_is_drained_and_a_returning_one_is_elected() {
    let mut nodes = Nodes::found(1, "");
    nodes.start(&[2, 3]);
    let topic = nodes.topic(3, "--replication-factor 2 --config min.insync.replicas=2");
    nodes.produce(&topic, numbers(0..30));
    nodes.kill(3);
    let status = nodes.status();
    assert_eq!(each(&status["brokers"], "fenced"), json!([false, false, true]));
    assert_eq!(status["under_min_isr"].as_array().unwrap().len(), 2);
    assert_eq!((&status["under_replicated"], &status["offline"]), (&status["under_min_isr"], &json!([])));
    for (flag, count) in [("under-replicated", 2), ("under-min-isr", 2), ("at-min-isr", 1)] {
        let described = nodes.run(&format!("topics describe --{flag}-partitions --json")).json();
        assert_eq!(described[0]["partitions"].as_array().unwrap().len(), count);
    }
    nodes.run("cluster rebalance").fails(1, "broker 3 is down");
    nodes.run("cluster elect").fails(1, "PreferredLeaderNotAvailable");

    nodes.start(&[3]);
    nodes.await_sync();
    assert_eq!(nodes.run("cluster elect").text(), "Elected the leaders of 1 partition.\n");
    assert_eq!(counts(&nodes, "leaders"), json!([1, 1, 1]));

    nodes.kill(3);
    assert_says(&nodes.run("cluster drain 3").text(), "copies 2 replicas");
    assert_eq!(
        (counts(&nodes, "replicas"), &nodes.status()["under_replicated"]),
        (json!([3, 3, 0]), &json!([]))
    );
    assert_eq!(nodes.read(&topic).text().lines().count(), 30);
}

#[test]
fn an_unclean_election_brings_back_a_partition_without_its_last_records() {
    let mut nodes = Nodes::found(1, "");
    nodes.start(&[2, 3]);
    let topic = nodes.topic(1, "--replication-factor 3");
    nodes.run("cluster drain 1 --reduce-replicas").text();
    nodes.produce(&topic, "kept\n");
    nodes.kill(2);
    nodes.produce(&topic, "lost\n");
    nodes.kill(3);
    nodes.start(&[2]);
    assert_eq!(each(&nodes.status()["offline"], "topic"), json!([topic]));
    nodes.run("cluster drain 3").fails(1, "has no leader to copy from");
    let elected = nodes.run(&format!("cluster elect --unclean --topic {topic}:0 --json")).json();
    assert_eq!(elected, json!({"elected": [{"topic": topic, "partition": 0}], "failed": []}));
    assert_eq!(nodes.read(&topic).text(), "kept\n");
}
