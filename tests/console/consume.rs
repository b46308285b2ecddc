//! `spool consume`, alone and in a group.

use std::collections::BTreeSet;
use std::io::Read;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message};
use rustix::process::Signal;
use serde_json::json;

use crate::support::{Broker, PATIENCE, assert_says, numbers, run, unique, wait_until};

const QUICK: &str = "--command-property heartbeat.interval.ms=100";

#[test]
fn it_starts_and_stops_where_it_is_told() {
    let broker = Broker::any();
    let topic = broker.topic(2, "--config retention.ms=-1");
    let timed = (0..10).map(|n| format!("{}\n", json!({"timestamp": n * 1000, "value": n.to_string()})));
    broker.produce(&format!("{topic} --partition 1 --json"), timed.collect::<String>());
    for (flags, expected) in [
        ("--from-beginning --max-messages 3", 0..3),
        ("--partition 1 --offset 4 --max-messages 2", 4..6),
        ("--partition 0 --offset earliest --exit-at-end", 0..0),
        ("--from-datetime 1970-01-01T00:00:06.500 --exit-at-end", 7..10),
        ("--from-datetime 2099-01-01T00:00:00Z --exit-at-end", 0..0),
        ("--timeout-ms 100", 0..0),
    ] {
        assert_eq!(
            broker.run(&format!("consume --topic {topic} {flags}")).text(),
            numbers(expected),
            "{flags}"
        );
    }
    let stamped = broker
        .run(&format!("consume {topic} -p 1 --offset 9 --max-messages 1 --property print.timestamp=true"));
    assert_eq!(stamped.text(), "CreateTime:9000\t9\n");
    broker.run(&format!("consume {topic} -p 1 --offset 11")).fails(1, "no offset 11; it runs from 0 to 10");
    broker.run("consume no-such-topic").fails(1, "topic no-such-topic does not exist");
}

#[test]
fn read_committed_leaves_out_aborted_and_open_transactions() {
    let broker = Broker::any();
    let (topic, mut config) = (broker.topic(1, ""), ClientConfig::new());
    config.set("bootstrap.servers", &broker.address).set("transactional.id", unique("id"));
    let producer: BaseProducer = config.set("transaction.timeout.ms", "600000").create().unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    for value in ["aborted", "committed", "open"] {
        producer.begin_transaction().unwrap();
        producer.send(BaseRecord::<(), _>::to(&topic).payload(value)).unwrap();
        producer.flush(PATIENCE).unwrap();
        match value {
            "aborted" => producer.abort_transaction(PATIENCE).unwrap(),
            "committed" => producer.commit_transaction(PATIENCE).unwrap(),
            _ => {}
        }
    }
    assert_eq!(broker.read(&topic).text(), "aborted\ncommitted\nopen\n");
    assert_eq!(broker.read(&format!("{topic} --isolation-level read_committed")).text(), "committed\n");
}

#[test]
fn a_group_resumes_after_the_last_record_printed() {
    let (broker, group) = (Broker::any(), unique("group"));
    let topic = broker.topic(1, "");
    broker.produce(&topic, numbers(0..10));
    let words = format!("consume {topic} --group {group} --from-beginning");
    assert_eq!(broker.run(&format!("{words} --max-messages 4")).text(), numbers(0..4));
    assert_eq!(broker.offsets(&group, "lag"), [Some(6)]);

    // The reader goes away while the log is quiet.
    let mut piped = broker.spawn(&words);
    let mut output = [0; 12];
    piped.0.stdout.take().unwrap().read_exact(&mut output).unwrap();
    assert_eq!(output, numbers(4..10).as_bytes());
    let ended = piped.finish(b"");
    assert_eq!((ended.code, &*ended.errors), (Some(0), ""));
    assert_eq!(broker.offsets(&group, "offset"), [Some(10)]);
    assert_eq!(broker.group(&group)["state"], "Empty");
}

#[test]
fn a_blocked_member_stays_in_its_group_and_commits_only_what_it_wrote() {
    let (broker, group) = (Broker::any(), unique("group"));
    let topic = broker.topic(1, "");
    broker.produce(&topic, numbers(0..60_000));
    let session = "--command-property session.timeout.ms=1500";
    let mut blocked =
        broker.spawn(&format!("consume {topic} --group {group} --from-beginning {QUICK} {session}"));
    wait_until("it has filled the pipe", || broker.offsets(&group, "offset").first() > Some(&Some(0)));
    let (members, since) = (broker.group(&group)["members"].take(), Instant::now());
    wait_until("a session has passed", || {
        assert_eq!(broker.group(&group)["members"], members);
        since.elapsed() > Duration::from_millis(1700)
    });

    blocked.signal(Signal::INT);
    blocked.wait();
    let first = blocked.finish(b"").text();
    assert_eq!(broker.offsets(&group, "offset"), [Some(first.lines().count() as i64)]);
    assert_eq!(broker.group(&group)["state"], "Empty");
    let rest = broker.read(&format!("{topic} --group {group}")).text();
    assert!(!rest.is_empty() && first + &rest == numbers(0..60_000));
}

pub fn librdkafka(broker: &Broker, group: &str, topic: &str, settings: &[(&str, &str)]) -> BaseConsumer {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", &broker.address)
        .set("group.id", group)
        .set("auto.offset.reset", "earliest");
    config.extend(settings.iter().map(|(key, value)| (key.to_string(), value.to_string())));
    let consumer: BaseConsumer = config.create().unwrap();
    consumer.subscribe(&[topic]).unwrap();
    consumer
}

#[test]
fn it_shares_a_group_with_librdkafka_whoever_leads() {
    let broker = Broker::any();
    for (assignor, spool_leads) in [("range", true), ("roundrobin", true), ("range", false)] {
        let (topic, group) = (broker.topic(4, ""), unique("group"));
        let ours = || broker.spawn(&format!("consume {topic} --group {group} --from-beginning {QUICK}"));
        let mut leader = spool_leads.then(ours);
        wait_until("the leader is in", || !spool_leads || broker.group(&group)["state"] == "Stable");
        let settings = [("partition.assignment.strategy", assignor), ("heartbeat.interval.ms", "100")];
        let theirs = librdkafka(&broker, &group, &topic, &settings);
        let holds = |count| {
            assert!(theirs.poll(Duration::ZERO).is_none());
            theirs.assignment().unwrap().count() == count
        };
        wait_until("librdkafka is in", || holds(if spool_leads { 2 } else { 4 }));
        let mut ours = leader.take().unwrap_or_else(ours);
        wait_until("they share", || holds(2));
        assert_eq!(broker.group(&group)["assignor"], assignor);

        broker.produce(&topic, numbers(0..40));
        let lines = ours.lines();
        let mut seen: BTreeSet<String> = (0..20).map(|_| lines.recv_timeout(PATIENCE).unwrap()).collect();
        wait_until("every record is seen", || {
            let messages = std::iter::from_fn(|| theirs.poll(Duration::ZERO)).map(Result::unwrap);
            messages.for_each(|message| {
                assert!(seen.insert(message.payload_view::<str>().unwrap().unwrap().into()))
            });
            seen.len() == 40
        });
        ours.signal(Signal::TERM);
        ours.finish(b"").text();
        assert_eq!(broker.group(&group)["members"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn new_partitions_are_read_alone_and_in_a_group() {
    let broker = Broker::any();
    let topic = broker.topic(1, "");
    broker.produce(&topic, "old\n");
    let mut consumers = [String::new(), format!("--group {}", unique("group"))]
        .map(|group| broker.spawn(&format!("consume {topic} --from-beginning {group}")));
    let outputs = consumers.each_mut().map(|consumer| consumer.lines());
    let next = || outputs.each_ref().map(|lines| lines.recv_timeout(PATIENCE).unwrap());
    assert_eq!(next(), ["old", "old"]);
    broker.run(&format!("topics alter {topic} --partitions 2")).text();
    wait_until("it is written", || {
        broker.spawn(&format!("produce {topic} -p 1")).finish(b"new").code == Some(0)
    });
    assert_eq!(next(), ["new", "new"]);
}

#[test]
fn a_group_that_retention_overtook_goes_on_from_the_oldest_record() {
    let (broker, group) = (Broker::own("log.retention.check.interval.ms=20"), unique("group"));
    let topic = broker.topic(1, "");
    broker.read(&format!("{topic} --group {group}")).text();
    broker.produce(&format!("{topic} --json"), r#"{"timestamp": 1, "value": "expired"}"#);
    let describe = || broker.run(&format!("topics describe {topic} --json")).json();
    wait_until("it has expired", || describe()[0]["partitions"][0]["start_offset"] == 1);
    broker.produce(&topic, "kept\n");
    let resumed = broker.run(&format!("consume {topic} --group {group} --exit-at-end"));
    assert_eq!(resumed.text(), "kept\n");
    assert_says(&resumed.errors, "has no offset 0; going on from 1");
}

#[test]
fn a_blocked_member_hands_over_in_a_rebalance_without_loss() {
    let (broker, group) = (Broker::any(), unique("group"));
    let topic = broker.topic(2, "");
    // Each record takes several writes, so the pipe fills in the middle of one.
    let records: BTreeSet<String> = (0..60).map(|n| format!("{n:09000}")).collect();
    broker.produce(&topic, records.iter().map(|record| format!("{record}\n")).collect::<String>());
    let words = format!("consume {topic} --group {group} --from-beginning {QUICK}");
    let blocked = broker.spawn(&format!("{words} --exit-at-end"));
    wait_until("it has filled the pipe", || {
        broker.offsets(&group, "offset").iter().any(|offset| *offset > Some(0))
    });
    let mut other = broker.spawn(&words);
    let lines = other.lines();
    let mut seen = vec![lines.recv_timeout(PATIENCE).unwrap()];
    seen.extend(blocked.finish(b"").text().lines().map(str::to_owned));
    wait_until("the group has no lag", || broker.offsets(&group, "lag") == [Some(0); 2]);
    other.signal(Signal::INT);
    seen.extend(lines);
    // Only the record that was half written may come twice.
    assert!(seen.len() <= 61 && BTreeSet::from_iter(seen) == records);
}

#[test]
fn a_compacted_log_is_read_to_its_end() {
    let mut broker = Broker::own("log.cleaner.backoff.ms=20");
    let topic = broker.topic(
        1,
        "--config cleanup.policy=compact --config min.cleanable.dirty.ratio=0 --config segment.ms=3600000",
    );
    let line = |hour: i64, key: &str, value: Option<&str>| {
        format!("{}\n", json!({"timestamp": hour * 3_600_000, "key": key, "value": value}))
    };
    let write =
        |lines: &[String]| broker.produce(&format!("{topic} --json --compression-codec lz4"), lines.concat());
    write(&[line(1, "a", Some("old")), line(1, "b", Some("kept")), line(1, "c", Some("old"))]);
    write(&[line(1, "a", Some("older"))]);
    write(&[line(1, "a", Some("new")), line(1, "c", None)]);
    write(&[line(9, "d", Some("active"))]);
    let read = || broker.read(&format!("{topic} --key-separator = --property print.offset=true")).text();
    wait_until("it is compacted", || !read().contains("old"));
    assert_eq!(read(), "Offset:1=b=kept\nOffset:4=a=new\nOffset:5=c=null\nOffset:6=d=active\n");
    let from_a_gap = broker.run(&format!("consume {topic} --offset 2 --max-messages 2 --json")).json_lines();
    assert_eq!((&from_a_gap[0]["offset"], &from_a_gap[1]["timestamp"]), (&json!(4), &json!(3_600_000)));

    let verified = run(&format!("log verify {}", broker.stop().display()));
    assert_says(&verified.text(), "records: 4  faults: 0");
}
