//! What is open and what is aborted stays right through restarts, retention and compaction.

use std::net::SocketAddr;
use std::path::Path;

use crate::support::*;
use crate::transactions::{FEW_PARTITIONS, start};

fn long(value: &str) -> String {
    format!("{value:300}")
}

#[test]
fn interleaved_transactions_read_alike_from_any_offset_after_any_restart() {
    let (mut broker, _, topic) = start(&["log.segment.bytes=1024"]);
    let mut producers =
        [("a", true), ("b", false), ("c", true)].map(|(name, bumps)| Transactor::start(&broker, name, bumps));
    let (mut random, mut open, mut committed) = (Random(6), [vec![], vec![], vec![]], Vec::new());
    for round in 0..6 {
        let mut client = broker.client();
        for _ in 0..25 {
            let (at, offset, commits) =
                (random.below(3), client.offset(&topic, 0, LATEST), random.below(2) == 0);
            if open[at].is_empty() || random.below(3) > 0 {
                producers[at].write(&topic, 0, &long(&offset.to_string()));
                open[at].push(offset);
            } else {
                producers[at].end(commits);
                committed.extend(open[at].drain(..).filter(|_| commits));
            }
        }
        broker = if round % 3 == 1 { broker.stop() } else { broker.kill() }.start();
        producers.iter_mut().for_each(|producer| producer.entry = broker.address());
        let mut client = broker.client();
        let stable = open.iter().flatten().copied().fold(client.offset(&topic, 0, LATEST), i64::min);
        assert_eq!(client.stable_offset(&topic, 0), stable);
        committed.sort_unstable();
        for from in 0..stable {
            let expected = committed.iter().filter(|offset| (from..stable).contains(offset));
            let expected: Vec<_> = expected.map(|offset| long(&offset.to_string())).collect();
            assert_eq!(client.read_committed_from(&topic, 0, from), expected, "from {from}");
        }
    }
}

/// 50 producers run `rounds` transactions each, side by side, of one record. One commits in every other round.
/// Returns the offsets and the values of those.
pub fn abort_thousands(entry: SocketAddr, topic: &Topic, rounds: usize) -> Vec<(i64, String)> {
    let run = |at: usize| {
        let (mut producer, mut committed) = (Transactor::at(entry, &at.to_string(), true), Vec::new());
        assert_eq!(producer.init(), 0);
        let (mut leader, mut coordinator) = (Client::connect(entry), producer.coordinator());
        for round in 0..rounds {
            let (value, commits, mut offset) = (format!("{at} {round}"), at == 0 && round % 2 == 0, -1);
            let write = producer.produce_request(topic, 0, Batch::of([&value]));
            let code = persist(|| {
                let result = &leader.call(&write, PRODUCE).responses[0].partition_responses[0];
                offset = result.base_offset;
                result.error_code
            });
            assert_eq!(
                (code, persist(|| coordinator.call(&producer.end_request(commits), 5).error_code)),
                (0, 0)
            );
            producer.go_on_as(producer.id.into(), producer.epoch + 1);
            if commits {
                committed.push((offset, value));
            }
        }
        wait_until("its markers are written", || {
            producer.describe().transaction_state.starts_with("Complete")
        });
        committed
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..50).map(|at| scope.spawn(move || run(at))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn files_of_aborts(folder: &Path) -> usize {
    snapshot(folder).keys().filter(|path| file_name(path).starts_with("spool.aborted.")).count()
}

#[test]
fn thousands_of_aborts_go_to_files_and_leave_with_their_records() {
    let (mut broker, mut client, topic) = start(&[
        "spool.spin.us=0",
        "log.segment.bytes=100000",
        "log.retention.check.interval.ms=20",
        "log.segment.delete.delay.ms=0",
    ]);
    let mut longest = Transactor::start(&broker, "long", true);
    longest.write(&topic, 0, "aborted last");
    let committed = abort_thousands(broker.address(), &topic, 52);
    longest.end(false);
    let folder = broker.setup.folder(&topic, 0);
    let pages = || files_of_aborts(&folder);
    let from = |start| -> Vec<_> {
        committed.iter().filter(|(offset, _)| *offset >= start).map(|(_, value)| value.clone()).collect()
    };
    for end in [Broker::kill, Broker::stop, Broker::kill] {
        assert_eq!(client.read_committed(&topic, 0), from(0));
        assert_eq!(client.read_committed_from(&topic, 0, 1000), from(1000));
        broker = end(broker).start();
        client = broker.client();
    }
    wait_until("the index has a file", || pages() > 0);
    assert_eq!(crate::delete_records::delete_at(&mut client, 2, &topic, 0, 5000).0, 0);
    wait_until("its files are gone", || pages() == 0);
    assert_eq!(client.read_committed(&topic, 0), from(5000));
}

#[test]
fn committed_reads_are_zero_copy() {
    let (broker, _, topic) = start(&["spool.fetch.path=sendfile"]);
    let mut producer = Transactor::start(&broker, "p", true);
    for commits in [false, true] {
        producer.write(&topic, 0, &"x".repeat(300_000));
        producer.end(commits);
    }
    let broker = broker.stop().start();
    assert_eq!(broker.client().read_committed(&topic, 0).len(), 1);
    wait_until("the bytes are counted", || {
        broker.path_metric("spool_fetch_bytes_total", "sendfile") > 600_000
    });
}

#[test]
fn a_transaction_whose_start_retention_has_taken_is_still_open_and_then_aborted() {
    let (broker, mut client, topic) =
        start(&["log.segment.bytes=1024", "log.retention.bytes=2048", "log.retention.check.interval.ms=20"]);
    let mut producer = Transactor::start(&broker, "p", false);
    (0..20).for_each(|_| producer.write(&topic, 0, &long("a")));
    wait_until("its first batches are gone", || client.offset(&topic, 0, EARLIEST) > 0);
    let broker = broker.kill().unset("log.retention.bytes").start();
    (client, producer.entry) = (broker.client(), broker.address());
    assert_eq!(client.stable_offset(&topic, 0), client.offset(&topic, 0, EARLIEST));
    producer.end(false);
    client.produce(&topic, 0, &Batch::of(["plain"]));
    assert_eq!(client.read_committed(&topic, 0), ["plain"]);
}

#[test]
fn compaction_drops_aborted_records_and_stops_at_an_open_transaction() {
    let broker = crate::compaction::setup(&FEW_PARTITIONS).start();
    let mut client = broker.client();
    let topic = client.create("t", 1, &[crate::compaction::EAGER, "delete.retention.ms=0"]);
    let record = |key, value: &str| keyed(&[(key, Some(value.as_bytes()))]);
    let (mut producer, mut open) =
        (Transactor::start(&broker, "p", true), Transactor::start(&broker, "open", false));
    for (value, commits) in [("old", true), ("kept", true), ("aborted", false)] {
        producer.send(&topic, 0, record("k", value));
        producer.end(commits);
    }
    // So large that it begins a segment: the one in which an open transaction starts is not compacted.
    open.send(&topic, 0, record("k", &format!("{:1880}", "undecided")));
    ["1", "2"].into_iter().for_each(|value| _ = client.produce(&topic, 0, &record("later", value)));
    let data = |client: &mut Client| -> Vec<_> {
        let all = client.consume(&topic).into_iter().filter(|record| record.key.as_ref().unwrap()[0] != 0);
        all.map(|record| String::from_utf8(record.value.unwrap()).unwrap().trim_end().to_owned()).collect()
    };
    wait_until("the stable part is compacted", || data(&mut client).len() <= 4);
    assert_eq!(data(&mut client), ["kept", "undecided", "1", "2"]);
    open.end(false);
    wait_until("the rest is compacted", || data(&mut client).len() <= 2);
    assert_eq!(client.read_committed(&topic, 0), ["kept", "2"]);
    let broker = broker.kill().start();
    assert_eq!(broker.client().read_committed(&topic, 0), ["kept", "2"]);
}
