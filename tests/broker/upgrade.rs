//! Data directories that release 0.1.0 wrote, and the feature level. `tests/fixtures/make.py` says what is in them,
//! and `scripts/upgrade-check.sh` upgrades a running cluster.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use bytes::Buf;
use serde_json::{Value, json};

use crate::support::*;

const RECORDS: i64 = 40;
const LOG_START: i64 = 17;
const KEYS: i64 = 5;
const JOURNALLED: usize = 5;

const HELD: &str = "spool.feature.level=1";
const RISEN: &str = "the cluster's feature level is now 2";
/// The kinds of file and of frame that release 0.1.0 has in a data directory.
const FIRST_KINDS: [&str; 10] =
    ["SPAB", "SPCK", "SPCO", "SPDR", "SPFR", "SPHW", "SPID", "SPJL", "SPLN", "SPPT"];
const JOURNAL_BLOCK: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Stopped,
    /// With a transaction open, and records that only the journal has.
    Killed,
}

#[derive(Clone, Copy)]
enum Times {
    /// As in an upgrade in place, so that the checkpoints spare the scan.
    Kept,
    /// As in a plain copy.
    Lost,
}

fn unpacked(ending: Ending, times: Times) -> Setup {
    let setup = Setup::new(&[
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users=User:ANONYMOUS",
    ]);
    let name = if ending == Ending::Stopped { "0.1.0-stopped.tar.gz" } else { "0.1.0-killed.tar.gz" };
    let mut tar = Command::new("tar");
    tar.arg("-xzf").arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name));
    tar.args(["--no-same-owner", "--warning=no-timestamp"]).current_dir(setup.home());
    if let Times::Lost = times {
        tar.arg("--touch");
    }
    assert!(tar.status().unwrap().success(), "cannot unpack {name}");
    setup
}

/// Once all its partitions are served.
#[track_caller]
fn topic(client: &mut Client, name: &str) -> Topic {
    let found = client.call(&metadata_request(&[name], false), METADATA).topics.remove(0);
    let topic = Topic { name: name.to_owned(), id: found.topic_id };
    assert!(!found.partitions.is_empty(), "{name} is gone: {found:?}");
    for index in 0..found.partitions.len() as i32 {
        wait_until(&format!("{name}-{index} is served"), || {
            client.list_offset(&topic, index, LATEST).error_code == 0
        });
    }
    topic
}

fn utf8(bytes: &[u8]) -> String {
    String::from_utf8(bytes.to_vec()).unwrap()
}

#[track_caller]
fn console(broker: &Broker, command: &str) -> Value {
    let mut spool = spool_command();
    spool.args(command.split(' ')).args(["--json", "--bootstrap-server", &broker.address().to_string()]);
    let output = spool.output().unwrap();
    assert!(output.status.success(), "{command}: {}", utf8(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn check_plain(client: &mut Client) {
    let plain = topic(client, "plain");
    let found: Vec<_> =
        client.consume(&plain).iter().map(|r| (r.offset, utf8(r.value.as_ref().unwrap()))).collect();
    let written: Vec<_> = (LOG_START..RECORDS).map(|offset| (offset, format!("plain-0-{offset}"))).collect();
    assert_eq!(found, written);
    assert_eq!(client.fetch(&plain, 0, LOG_START - 1).error_code, code::OFFSET_OUT_OF_RANGE);
    let written: Vec<_> = (0..RECORDS).map(|offset| format!("plain-1-{offset}")).collect();
    assert_eq!(client.read_committed(&plain, 1), written);

    // The producer is remembered, so a retry of its last batch is not written again.
    let last = client.consume(&plain).pop().unwrap();
    let (id, epoch, sequence) = last.producer;
    assert_eq!(client.produce(&plain, 0, &Batch::of(last.value).by(id, epoch, sequence)), RECORDS - 1);
    assert_eq!(client.offset(&plain, 0, LATEST), RECORDS);
}

#[track_caller]
fn check_compacted(client: &mut Client) {
    let compacted = topic(client, "compacted");
    let records = client.consume(&compacted);
    assert!(records.len() < RECORDS as usize / 2, "the log is not compacted");
    let mut last = BTreeMap::new();
    for record in records {
        let value = record.value.as_deref().map(utf8);
        assert_eq!(value, (record.offset != 1).then(|| format!("compacted-{}", record.offset)));
        last.insert(utf8(&record.key.unwrap()), record.offset);
    }
    let kept = (RECORDS - KEYS..RECORDS).map(|offset| (format!("key-{}", offset % KEYS), offset));
    assert_eq!(last, kept.chain([("deleted".to_owned(), 1)]).collect());
}

#[track_caller]
fn check_metadata(broker: &Broker) {
    let names =
        ["__consumer_offsets", "__transaction_state", "compacted", "journalled", "plain", "transactions"];
    assert_eq!(broker.client().topic_names(), names);
    for (entity, name, value) in [
        ("--topic plain", "retention.ms", "-1"),
        ("--topic compacted", "cleanup.policy", "compact"),
        ("--topic journalled", "flush.messages", "1"),
        ("--broker-defaults", "message.max.bytes", "500000"),
        ("--user alice", "producer_byte_rate", "1000000"),
    ] {
        let described = console(broker, &format!("configs describe {entity}"));
        let configs = described[0]["configs"].as_array().unwrap();
        assert!(configs.iter().any(|c| c["name"] == name && c["value"] == value), "{entity}: {described}");
    }
    let users = console(broker, "users list");
    assert_eq!(
        users,
        json!([{"user": "alice", "credentials": [{"mechanism": "SCRAM-SHA-256", "iterations": 4096}]}])
    );
    let acls = console(broker, "acls list");
    let fields = ["principal", "permission", "operation", "name"];
    let found: Vec<_> = acls.as_array().unwrap().iter().map(|acl| fields.map(|field| &acl[field])).collect();
    assert_eq!(json!(found).to_string().to_lowercase(), r#"[["user:alice","allow","read","plain"]]"#);
}

/// All but the transactions.
#[track_caller]
fn check_whole(broker: &Broker) {
    let mut client = broker.client();
    check_plain(&mut client);
    check_compacted(&mut client);
    check_metadata(broker);
    let (plain, journalled) = (topic(&mut client, "plain"), topic(&mut client, "journalled"));
    let written: Vec<_> = (0..JOURNALLED).map(|number| format!("journalled-{number}")).collect();
    assert_eq!(client.read_committed(&journalled, 0), written);
    assert_eq!(stable_commit(broker.address(), "readers", &plain, true), (0, 20));
    // confluent-kafka sends the end of its C string too.
    assert_eq!(committed(&mut client, "readers"), [(0, 20, "a note\0".to_owned()), (1, 30, String::new())]);
    let log = broker.stderr();
    assert!(!log.contains(" ERROR "), "{log}");
}

/// What is committed in the topic `transactions`, and the offset that the transactions gave their group.
#[track_caller]
fn check_transactions(broker: &Broker, values: &[&str], offset: i64) {
    let mut client = broker.client();
    let (plain, transactions) = (topic(&mut client, "plain"), topic(&mut client, "transactions"));
    assert_eq!(client.read_committed(&transactions, 0), values);
    assert_eq!(stable_commit(broker.address(), "copiers", &plain, false), (0, offset));
}

/// The producer of the transaction that the killed broker left open.
#[track_caller]
fn open_transaction(broker: &Broker) -> Transactor {
    let mut producer = Transactor::new(broker, "copier", false);
    producer.await_state("Ongoing");
    let state = producer.describe();
    producer.go_on_as(state.producer_id, state.producer_epoch);
    check_transactions(broker, &["committed"], 21);
    let plain = topic(&mut broker.client(), "plain");
    assert_eq!(stable_commit(broker.address(), "copiers", &plain, true).0, code::UNSTABLE_OFFSET_COMMIT);
    producer
}

/// The kind and the version of a file of spool's own, or of each of its frames.
fn formats(path: &Path, mut bytes: &[u8]) -> Vec<(String, u16)> {
    let format = |start: &[u8]| (String::from_utf8_lossy(&start[..4]).into_owned(), (&start[4..]).get_u16());
    let mut found = Vec::new();
    match file_name(path) {
        "raft.frames" => {
            while !bytes.is_empty() {
                let size = bytes.get_u32() as usize;
                found.push(format(bytes.split_off(..size).unwrap()));
            }
        }
        name if name.starts_with("spool.journal.") => {
            while bytes.get(..4).is_some_and(|size| size != [0; 4]) {
                found.push(format(&bytes[4..]));
                let size = (4 + (&bytes[..]).get_u32() as usize).next_multiple_of(JOURNAL_BLOCK);
                bytes = bytes.get(size..).unwrap_or_default();
            }
        }
        name if name.starts_with("spool.") && !bytes.is_empty() => found.push(format(bytes)),
        _ => {}
    }
    found
}

/// Of a stopped broker.
#[track_caller]
fn check_first_formats(setup: &Setup, expected: &[&str]) {
    let mut kinds = Vec::new();
    for (path, bytes) in snapshot(&setup.data()) {
        for (kind, version) in formats(&path, &bytes.unwrap_or_default()) {
            let is_known = version == 1 && FIRST_KINDS.contains(&kind.as_str());
            assert!(is_known, "{} has {kind} at version {version}, which 0.1.0 cannot read", path.display());
            kinds.push(kind);
        }
    }
    assert!(expected.iter().all(|kind| kinds.iter().any(|found| found == kind)), "found only {kinds:?}");
}

fn identity_version(setup: &Setup) -> u16 {
    let path = setup.data().join("spool.identity");
    formats(&path, &fs::read(&path).unwrap())[0].1
}

#[track_caller]
fn await_rise(broker: &Broker) {
    broker.expect_log(&[RISEN]);
    wait_until("spool.identity has version 2", || identity_version(&broker.setup) == 2);
}

/// Makes the broker write each kind of file anew.
#[track_caller]
fn work(broker: &Broker) {
    let mut client = broker.client();
    let topic = client.create("new", 1, &["segment.bytes=1024"]);
    client.fill(&topic, 0, 10, 300);
    let deleted = client.call(&delete_records_request(&topic, 0, 4), 2);
    assert_eq!(deleted.topics[0].partitions[0].error_code, 0);
    let mut producer = Transactor::start(broker, "new", true);
    producer.write(&topic, 0, "aborted");
    producer.commit_offset("new", &topic, 5);
    producer.end(false);
    let synced = client.create("synced", 1, &["flush.messages=1"]);
    client.fill(&synced, 0, 3, 10);
    let doomed = client.create("doomed", 1, &[]);
    assert_eq!(client.delete(&doomed), 0);
}

#[test]
fn a_directory_that_was_stopped_cleanly_opens_whole_before_and_after_the_level_rises() {
    for times in [Times::Kept, Times::Lost] {
        let setup = unpacked(Ending::Stopped, times);
        assert_eq!(identity_version(&setup), 1);
        let check = |broker: &Broker| {
            check_whole(broker);
            check_transactions(broker, &["committed", "outside"], 21);
        };
        let broker = setup.start();
        check(&broker);
        await_rise(&broker);
        let broker = broker.kill().start();
        check(&broker);
        check(&broker.stop().start());
    }
}

#[test]
fn a_killed_directory_gets_its_journal_back_and_its_open_transaction_can_commit() {
    for times in [Times::Kept, Times::Lost] {
        let setup = unpacked(Ending::Killed, times);
        assert_eq!(values(&log_bytes(&setup.data().join("journalled-0"))), [b"journalled-0"]);
        let broker = setup.start();
        check_whole(&broker);
        await_rise(&broker);
        open_transaction(&broker).end(true);
        check_transactions(&broker, &["committed", "open", "outside"], 23);
        let broker = broker.kill().start();
        check_whole(&broker);
        check_transactions(&broker, &["committed", "open", "outside"], 23);
    }
}

#[test]
fn a_successor_aborts_the_transaction_that_the_older_release_left_open() {
    let broker = unpacked(Ending::Killed, Times::Kept).start();
    let mut zombie = open_transaction(&broker);
    Transactor::start(&broker, "copier", true);
    assert_eq!(zombie.try_end(true), code::PRODUCER_FENCED);
    check_transactions(&broker, &["committed", "outside"], 21);
    check_transactions(&broker.stop().start(), &["committed", "outside"], 21);
}

#[test]
fn a_held_level_keeps_every_format_at_version_1_until_the_setting_goes() {
    for ending in [Ending::Stopped, Ending::Killed] {
        let broker = unpacked(ending, Times::Kept).set(HELD).start();
        check_whole(&broker);
        work(&broker);
        assert!(!broker.stderr().contains(RISEN));
        let setup = broker.kill();
        check_first_formats(&setup, &["SPCK", "SPCO", "SPFR", "SPID", "SPJL", "SPLN", "SPPT"]);
        let setup = setup.start().stop();
        check_first_formats(&setup, &["SPCK", "SPCO", "SPFR", "SPID", "SPLN", "SPPT"]);

        let broker = setup.unset("spool.feature.level").start();
        await_rise(&broker);
        check_plain(&mut broker.client());
    }
}

#[test]
fn with_a_second_broker_only_the_internal_topics_grow_and_transactions_outlast_it() {
    let mut cluster = Cluster::new(&[]);
    let voters = cluster.voters(&[1]);
    cluster.add(1, "broker,controller", &[&voters]);
    cluster.set_up(1, |_| unpacked(Ending::Stopped, Times::Kept));
    cluster.add(1, "broker,controller", &[&voters]);
    cluster.add(2, "broker", &[&voters]);
    cluster.start_nodes(&[1]);
    await_rise(cluster.node(1));
    cluster.start_nodes(&[2]);
    let mut client = cluster.client(1);
    for name in ["__consumer_offsets", "__transaction_state"] {
        cluster.await_isr(&topic(&mut client, name), 0, &[1, 2]);
    }
    let transactions = topic(&mut client, "transactions");
    assert_eq!(client.placement(&transactions, 0).unwrap().replicas, [1]);

    cluster.stop(2);
    let mut producer = Transactor::start(cluster.node(1), "later", true);
    producer.write(&transactions, 0, "later");
    producer.end(true);
    wait_until("it is committed", || {
        client.read_committed(&transactions, 0) == ["committed", "outside", "later"]
    });
}

#[test]
fn a_new_directory_has_the_latest_level_unless_it_is_held() {
    let broker = Broker::start(&[]);
    wait_until("spool.identity has version 2", || identity_version(&broker.setup) == 2);

    let broker =
        Broker::start(&[HELD, "offsets.topic.num.partitions=1", "transaction.state.log.num.partitions=1"]);
    work(&broker);
    check_first_formats(&broker.stop(), &["SPCK", "SPFR", "SPID", "SPLN", "SPPT"]);
}
