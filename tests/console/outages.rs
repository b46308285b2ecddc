//! `spool produce` and `spool consume` when a topic, a partition or the broker goes away.

use std::collections::BTreeSet;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::{Broker, PATIENCE, assert_says, numbers, unique, wait_until};

/// Less than the 20 s that one reply may take, and far more than a command should need.
const PROMPTLY: Duration = Duration::from_secs(18);

#[track_caller]
fn next(lines: &Receiver<String>) -> String {
    lines.recv_timeout(PATIENCE).unwrap()
}

#[test]
fn a_topic_that_is_made_again_ends_its_readers_and_gets_no_commit() {
    let (broker, group) = (Broker::own(""), unique("group"));
    let topic = broker.topic(1, "");
    broker.produce(&topic, numbers(0..3));
    let readers = [String::new(), format!("--group {group}")].map(|group| {
        let mut reader = broker.spawn(&format!("consume {topic} --from-beginning {group}"));
        let lines = reader.lines();
        assert_eq!([(); 3].map(|()| next(&lines)), ["0", "1", "2"]);
        reader.signal(Signal::STOP);
        (reader, lines)
    });
    broker.run(&format!("topics delete {topic}")).text();
    broker.produce(&topic, numbers(10..20));
    for (reader, lines) in readers {
        reader.signal(Signal::CONT);
        reader.finish(b"").fails(1, &format!("topic {topic} was deleted while it was being read"));
        assert_eq!(lines.iter().count(), 0);
    }
    assert_eq!(broker.read(&format!("{topic} --group {group}")).text(), numbers(10..20));
}

#[test]
fn a_refusal_names_exactly_the_lines_that_are_not_in_the_topic() {
    let broker = Broker::any();
    let topic = broker.topic(3, "--config max.message.bytes=1000");
    let input = format!("1\n{}\n{}", "0".repeat(2000), numbers(3..10));
    let failed = broker.spawn(&format!("produce {topic}")).finish(input.as_bytes());
    failed.fails(1, "6 of the 9 lines read were acknowledged; not acknowledged: lines 2, 5, 8");
    let stored = broker.read(&topic).text();
    assert_eq!(BTreeSet::from_iter(stored.lines()), BTreeSet::from(["1", "3", "4", "6", "7", "9"]));
}

#[test]
fn offline_partitions_hold_back_no_others() {
    let dirs = [(); 2].map(|()| TempDir::new().unwrap());
    let [kept, lost] = dirs.each_ref().map(|dir| dir.path().display());
    let mut broker = Broker::own(&format!("log.dirs={kept},{lost}"));
    let topic = broker.topic(4, "");
    broker.produce(&topic, numbers(0..8));
    // The two groups have a partition of the offsets topic each, and so a directory each.
    let groups = ["a", "b"];
    for group in groups {
        broker.run(&format!("groups reset-offsets {group} --topic {topic} --to-earliest --execute")).text();
    }
    broker.stop();
    let broker = Broker::own(&format!("log.dirs={kept}"));
    let described = broker.run(&format!("topics describe {topic} --unavailable-partitions --json")).json();
    assert_eq!(described[0]["partitions"].as_array().unwrap().len(), 2);

    broker.produce(&topic, numbers(8..14));
    let readers = ["", "--group a", "--group b"]
        .map(|group| broker.spawn(&format!("consume {topic} --from-beginning --timeout-ms 3000 {group}")));
    let [alone, a, b] = readers.map(|reader| reader.finish(b""));
    let (member, shut_out) = if a.bytes.is_empty() { (b, a) } else { (a, b) };
    for read in [alone, member] {
        read.fails(1, "LeaderNotAvailable: no broker serves the partition");
        assert_eq!(String::from_utf8_lossy(&read.bytes).lines().count(), 4 + 6);
        assert_eq!(
            read.errors.matches("warning: still trying, but partitions").count(),
            1,
            "{}",
            read.errors
        );
    }
    shut_out.fails(1, "CoordinatorNotAvailable: no broker serves the group's partition");
}

#[test]
fn a_frozen_broker_holds_up_neither_a_stop_nor_a_timeout() {
    let (broker, group) = (Broker::own(""), unique("group"));
    let topic = broker.topic(1, "");
    let mut producer = broker.spawn(&format!("produce {topic} --command-property delivery.timeout.ms=4000"));
    let mut member = broker.spawn(&format!("consume {topic} --group {group} --from-beginning"));
    let lines = member.lines();
    producer.type_in("kept\n");
    next(&lines);
    broker.freeze();
    let start = Instant::now();
    member.signal(Signal::INT);
    producer.finish(b"lost\n").fails(1, "no reply came in time");
    let stopped = member.finish(b"");
    assert!(start.elapsed() < PROMPTLY);
    assert_says(&stopped.errors, "a second Ctrl-C");
    assert_says(&stopped.errors, "gave up leaving the group");
}

#[test]
fn a_producer_tells_of_an_outage_and_of_the_lines_that_an_interruption_loses() {
    let mut broker = Broker::own("");
    let topic = broker.topic(1, "");
    let mut producer = broker.spawn(&format!("produce {topic}"));
    let remarks = producer.error_lines();
    producer.type_in("kept\n");
    wait_until("it is written", || broker.read(&topic).text() == "kept\n");
    broker.stop();
    producer.type_in("two\nthree\nfour\n");
    assert_says(&next(&remarks), "warning: retrying for up to 120s: ");
    producer.signal(Signal::INT);
    producer.wait();
    let rest = remarks.iter().collect::<Vec<_>>().join("\n");
    assert!(!rest.contains("retrying"), "{rest}");
    assert_says(&rest, "error: interrupted: ");
    assert_says(
        &rest,
        "1 of the 4 lines read were acknowledged; not acknowledged: lines 2-4; any input after line 4",
    );
    assert_eq!(producer.finish(b"").code, Some(1));
}
