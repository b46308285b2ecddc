//! A broker that misbehaves is caught, and one that only stalls or moves is not blamed for loss.

use std::time::Duration;

use serde_json::Value;

use crate::proxy::{Fault, Proxy};
use crate::support::{Workspace, assert_says, number, start_broker};

fn bench_with(fault: Fault, flags: &str, code: i32) -> (Value, String) {
    let broker = start_broker();
    let proxy = Proxy::start(&broker.address().to_string(), fault);
    let one = if flags.contains("--linger") { "--producers 1 --batch-size 1" } else { "--connections 1" };
    Workspace::new().bench(&format!("{flags} {one} --rate 100 --spin 0 --bootstrap-server {proxy}"), code)
}

/// The lost, duplicated, out-of-order and corrupt records.
fn faults(result: &Value) -> [f64; 4] {
    ["lost", "duplicated", "out_of_order", "corrupt"].map(|name| number(result, &format!("/check/{name}")))
}

#[test]
fn a_lost_record_fails_the_run() {
    for load in ["end-to-end", "produce"] {
        let (result, text) = bench_with(Fault::Lose, load, 1);
        assert_eq!(faults(&result), [1.0, 0.0, 0.0, 0.0]);
        assert_says(&text, "FAILED: 1 lost");
    }
}

#[test]
fn a_duplicate_fails_the_run() {
    for load in ["end-to-end", "produce"] {
        assert_eq!(faults(&bench_with(Fault::Duplicate, load, 1).0), [0.0, 1.0, 0.0, 0.0]);
    }
}

#[test]
fn disorder_fails_the_run() {
    assert_eq!(faults(&bench_with(Fault::Reorder, "end-to-end", 1).0), [0.0, 0.0, 1.0, 0.0]);
}

#[test]
fn a_flipped_bit_fails_the_run() {
    assert_eq!(faults(&bench_with(Fault::Corrupt, "end-to-end", 1).0), [0.0, 0.0, 0.0, 1.0]);
}

#[test]
fn a_record_lost_from_a_backlog_fails_the_run() {
    let broker = start_broker();
    let proxy = Proxy::start(&broker.address().to_string(), Fault::Lose);
    let (result, _) = Workspace::new()
        .bench(&format!("consume --connections 1 --backlog 8KiB --bootstrap-server {proxy}"), 1);
    assert!(number(&result, "/check/lost") >= 1.0);
}

#[test]
fn a_stall_is_charged_to_every_record_that_was_due_during_it() {
    // Timed from the actual send, only one record in a hundred would be slow. The stall sets a floor
    // under these figures that a slow machine can only raise.
    let (result, text) = bench_with(Fault::Stall(Duration::from_millis(1_200)), "produce --in-flight 1", 0);
    assert!(number(&result, "/latency/ack/p50_us") > 500_000.0, "{text}");
    assert_eq!(result["rate_held"], false);
    assert_says(&text, "the rate was not held");
}

#[test]
fn the_load_goes_on_after_a_lost_connection_or_a_new_leader() {
    for fault in [Fault::Disconnect, Fault::MoveLeader] {
        let (result, text) = bench_with(fault, "end-to-end --in-flight 1", 0);
        assert_eq!(number(&result, "/check/unacknowledged"), 1.0);
        assert!(number(&result, "/check/read") > 2.0, "{text}");
        assert_says(&text, "were in requests that failed");
        assert_says(&text, "The load was interrupted");
    }
}

#[test]
fn an_idempotent_producer_sends_again_and_each_record_arrives_once() {
    for fault in [Fault::Disconnect, Fault::LoseReply, Fault::MoveLeader, Fault::Duplicate] {
        let (result, text) = bench_with(fault, "--linger 0", 0);
        assert_eq!(
            [number(&result, "/check/read"), number(&result, "/check/unacknowledged")],
            [100.0, 0.0],
            "{text}"
        );
        assert_eq!(text.contains("The load was interrupted"), fault != Fault::Duplicate, "{text}");
    }
}

#[test]
fn what_a_broker_loses_of_an_idempotent_producer_is_found_and_the_load_goes_on() {
    let (result, _) = bench_with(Fault::Lose, "--linger 0", 1);
    assert_eq!((faults(&result), number(&result, "/check/read")), ([1.0, 0.0, 0.0, 0.0], 99.0));
}

#[test]
fn a_lost_commit_fails_the_run() {
    let broker = start_broker();
    let proxy = Proxy::start(&broker.address().to_string(), Fault::LoseCommits);
    let (result, _) = Workspace::new().bench(&format!("commits --connections 1 -b {proxy}"), 1);
    assert_eq!(number(&result, "/check/lost_commits"), 1.0);
}

#[test]
fn a_broker_that_stops_answering_ends_the_run() {
    let broker = start_broker();
    let proxy = Proxy::start(&broker.address().to_string(), Fault::Hang);
    let text = Workspace::new()
        .run(&format!("bench produce --timeout 3s --duration 1h --bootstrap-server {proxy}"))
        .expect(1);
    assert_says(&text, "no record was acknowledged or read for 3s");
}

#[test]
fn a_run_that_the_generator_limits_is_flagged() {
    // Nothing is answered or stored, so the thread does nothing but draw keys, and what it sends is tiny.
    let broker = start_broker();
    let proxy = Proxy::start(&broker.address().to_string(), Fault::Hang);
    let load =
        "produce --acks 0 --producers 1 --record-size 100 --compressible 100 --keys 9 --compression zstd";
    let (result, text) = Workspace::new().bench(&format!("{load} -b {proxy}"), 1);
    assert_eq!(
        (&result["generator"]["limited_the_run"], &result["trusted"]),
        (&true.into(), &false.into()),
        "{text}"
    );
}
