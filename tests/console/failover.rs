//! The other commands on a cluster, while its brokers come and go.

use std::collections::BTreeSet;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::nodes::Nodes;
use crate::support::{PATIENCE, numbers, wait_until};

const REPLICATED: &str = "default.replication.factor=3 min.insync.replicas=2";

#[test]
fn a_producer_and_a_group_lose_nothing_as_each_broker_is_killed() {
    let mut nodes = Nodes::found(3, REPLICATED);
    let topic = nodes.topic(3, "");
    let mut producer = nodes.spawn(&format!("produce {topic}"));
    let mut member = nodes.spawn(&format!("consume {topic} --group a --from-beginning"));
    let (lines, mut seen, mut sent) = (member.lines(), BTreeSet::new(), 0);
    let mut pass_records = |between: &mut dyn FnMut()| {
        producer.type_in(&numbers(sent..sent + 300));
        between();
        producer.type_in(&numbers(sent + 300..sent + 600));
        sent += 600;
        while seen.len() < sent {
            assert!(seen.insert(lines.recv_timeout(PATIENCE).unwrap()), "a record came twice");
        }
    };
    pass_records(&mut || {});
    // These have a partition of the offsets topic each.
    for group in ["b", "c"] {
        nodes.run(&format!("groups reset-offsets {group} --topic {topic} --to-earliest --execute")).text();
    }
    let coordinators = ["a", "b", "c"].map(|group| nodes.group(group)["coordinator"].to_string());
    assert_eq!(BTreeSet::from(coordinators).len(), 3);
    for id in 1..=3 {
        pass_records(&mut || nodes.cluster.kill(id));
        nodes.await_brokers();
        assert_eq!(nodes.run("groups list").text(), "a\nb\nc\n");
        nodes.run(&format!("configs alter --broker {} --add-config log.roll.ms=900000", id % 3 + 1)).text();
        nodes.start(&[id]);
        nodes.await_sync();
    }
    producer.finish(b"").text();
    member.signal(Signal::TERM);
    member.finish(b"").text();
    assert_eq!(nodes.offsets("a", "offset"), [Some(800); 3]);
}

#[test]
fn a_frozen_first_bootstrap_server_holds_up_neither_a_command_nor_a_load() {
    let (mut nodes, results) =
        (Nodes::found(3, &format!("{REPLICATED} broker.session.timeout.ms=5000")), TempDir::new().unwrap());
    let result = results.path().join("run.json");
    let load = nodes.spawn(&format!(
        "bench end-to-end --partitions 3 --replicas 3 --acks all --rate 100 --spin 0 --warmup 0 --duration 8s -o {}",
        result.display()
    ));
    wait_until("the load has begun", || {
        let topics = nodes.run("topics describe --json").json();
        topics[0]["partitions"][0]["end_offset"].as_i64() > Some(0)
    });
    nodes.cluster.freeze(1);
    nodes.await_brokers();
    load.finish(b"").text();
    let result: serde_json::Value = serde_json::from_slice(&std::fs::read(result).unwrap()).unwrap();
    assert_eq!(result["check"]["lost"], 0);
    assert!(result["check"]["unacknowledged"].as_u64() > Some(0), "{result}");
}
