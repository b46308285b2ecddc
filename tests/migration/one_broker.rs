//! One Kafka is killed in the middle of its work, and spool takes over.

use std::path::Path;

use rustix::process::Signal;

use crate::command::*;
use crate::kafka::Kafka;
use crate::support::*;
use crate::view::View;
use crate::workload::{self, Clients};

#[test]
#[ignore = "needs Java and Maven"]
fn one_broker_is_killed_and_spool_goes_on_where_it_was() {
    let mut kafka = Kafka::start(workload::SETTINGS);
    let (clients, data) = (workload::run(&kafka), kafka.dir("data"));
    let expected = View::of(kafka.address);
    let access = crate::access::describe(&mut Client::connect(kafka.address));
    let count = |isolation: &str| expected.0[&format!("ledger-0 {isolation}")].len();
    assert_eq!((count("read_committed"), count("read_uncommitted")), (8, 15));
    import(&[&data], "").gets_refused(&["Kafka is running"]);
    kafka.stop(Signal::KILL);

    let before = snapshot(&data);
    let imported = import(&[&data], "").succeeds();
    assert!(snapshot(&data) == before, "the source has changed");
    check_report(&imported);
    assert!(spool(["log", "verify"]).arg(imported.target.data()).output().unwrap().status.success());
    crate::mishaps::run(&data, &imported.target, &expected);

    crate::access::check(&imported.target, &access);
    let broker = imported.target.start();
    assert_eq!(broker.metric("spool_recovery_scanned_bytes"), 0);
    View::of(broker.address()).assert_same(&expected);
    go_on(&broker, &clients);
    crate::group_settings::check(&mut broker.client(), &clients.plain, &imported.remarks);
    let later = View::of(broker.address());
    View::of(broker.kill().start().address()).assert_same(&later);

    lose_the_last_marker(&data, &clients, &expected);
    lose_the_coordinator(&data, &clients);
    grow(&data, &clients, &expected);
}

fn check_report(Imported { report, remarks, .. }: &Imported) {
    assert_eq!((&report["topics"], &report["partitions"]), (&8.into(), &13.into()), "{report}");
    assert_eq!(report["broker_settings"]["message.max.bytes"], "777777");
    for words in ["copied: 0 B of", "have a transaction open: hasty, new, old;"] {
        assert_says(remarks, words);
    }
    assert!(!remarks.contains("NOT carried over, of the"), "{remarks}");
    assert!(!remarks.contains("are not in") && !remarks.contains("aborted"), "{remarks}");
}

/// Kafka's clients have not noticed.
fn go_on(broker: &Broker, clients: &Clients) {
    let (address, client) = (broker.address(), &mut broker.client());
    assert!(client.placement(&clients.plain, 0).unwrap().leader_epoch > 0);
    let (last, offset) = &clients.last_batch;
    assert_eq!(client.produce(&clients.plain, 1, last), *offset);
    assert_eq!(client.produce(&clients.plain, 1, &last.clone().by(last.producer.0, 0, 3)), offset + 1);
    assert!(client.new_producer_id() >= 1 << 32);
    assert_eq!(client.call(&clients.classic, 4).error_code, 0);
    let reply = client.call(&clients.modern, 1);
    assert!(
        reply.error_code == 0 && assigned(&reply).is_none_or(|partitions| partitions == [0, 1]),
        "{reply:?}"
    );

    let [mut old, mut new] = clients.unended.clone();
    (old.entry, new.entry) = (address, address);
    old.write(&clients.ledger, 0, "old 5");
    old.end(true);
    new.end(false);
    new.write(&clients.ledger, 0, "new 6");
    new.end(true);
    let values = client.read_committed(&clients.ledger, 0);
    assert_eq!(
        values[8..].iter().map(|value| value.trim()).collect::<Vec<_>>(),
        ["old 4", "between 4", "old 5", "new 6"]
    );
    assert_eq!(
        ["old", "new"].map(|group| stable_commit(address, group, &clients.plain, true)),
        [(0, 14), (0, 13)]
    );
    wait_until("the abandoned transaction times out", || {
        client.read_committed(&clients.abandoned, 0) == ["behind it"]
    });
}

fn cut_last_batch(folder: &Path) {
    let segment = files(folder, "log").pop().unwrap();
    truncate(&segment, split_batches(&std::fs::read(&segment).unwrap()).last().unwrap().position);
}

/// As a power cut does, and as a kill between the decision and its marker does.
fn lose_the_last_marker(data: &Path, clients: &Clients, expected: &View) {
    let (source, committed) = (Replica::of(data), &expected.0["ledger-1 read_committed"]);
    cut_last_batch(&source.at("ledger-1"));
    let with_marker = source.import("").succeeds();
    assert_says(&with_marker.remarks, "lacks the marker of its commit");
    cut_last_batch(&source.at("__transaction_state-0"));
    let without = source.import("").succeeds();
    assert!(!without.remarks.contains("lacks the marker"));
    for imported in [with_marker, without] {
        let broker = imported.target.start();
        let mut producer = clients.decided.clone();
        producer.entry = broker.address();
        // The reply to its commit was lost.
        producer.end(true);
        let values = broker.client().read_committed(&clients.ledger, 1);
        assert_eq!((values.len(), values.last().unwrap().as_str()), (committed.len(), "decided"));
    }
}

fn lose_the_coordinator(data: &Path, clients: &Clients) {
    let imported = import(&[data], "--exclude __transaction_state").succeeds();
    assert_eq!(imported.remarks.matches("is known to no coordinator, and is aborted").count(), 5);
    let broker = imported.target.start();
    assert_eq!(broker.client().read_committed(&clients.ledger, 0)[8..], ["between 4"]);
    assert_eq!(stable_commit(broker.address(), "old", &clients.plain, true), (0, 12));
    assert!(!broker.stop_for_log().contains("cannot prove that it is whole"));
}

/// Followers copy what was imported, and serve it once the first node is gone.
fn grow(data: &Path, clients: &Clients, expected: &View) {
    let mut cluster = Cluster::new(&["log.retention.ms=-1", "log.cleaner.backoff.ms=3600000"]);
    (4..=6).for_each(|id| cluster.add(id, "broker,controller", &[&cluster.voters(&[4, 5, 6])]));
    cluster.set_up(4, |setup| setup.set("log.dirs=one,two"));
    import_into(cluster.setup(4), &[data], &format!("{} --override node.id=4 --to one,two", as_in_kafka()))
        .succeeds();
    let count = |dir| std::fs::read_dir(cluster.setup(4).home().join(dir)).unwrap().count();
    assert!(count("one") > 4 && count("two") > 4);
    cluster.start_nodes(&[4, 5, 6]);
    cluster.await_quorum("all three vote", |quorum| quorum.current_voters.len() == 3);
    console(cluster.node(5).address(), "cluster rebalance --replication-factor 3");
    cluster.stop(4);
    cluster.await_isr(&clients.ledger, 0, &[5, 6]);
    View::of(cluster.node(5).address()).assert_same(expected);
}
