//! An import stops before it makes anything, where clients would gain access or retention would lose records.

use std::fs;

use rustix::process::Signal;

use crate::command::*;
use crate::kafka::Kafka;
use crate::support::*;
use crate::workload::create;

/// Kafka compacts by default, and so deletes nothing for its age or its size.
const SETTINGS: &[&str] = &[
    "log.cleanup.policy=compact",
    AUTHORIZER,
    "super.users=User:ANONYMOUS",
    "log.cleaner.backoff.ms=20",
    "log.cleaner.min.cleanable.ratio=0",
    "log.index.size.max.bytes=4096",
];
const SMALL: &str = "internal.segment.bytes=2048";
const TOPICS: [&str; 6] = ["ancient", "cleaned", "expiring", "fresh", "large", "overdue"];

fn fill(kafka: &Kafka) {
    let client = &mut Client::connect(kafka.address);
    let one = || keyed(&[("key", Some(&noise(1, 1500)))]);
    let uncompacted = "min.compaction.lag.ms=9000000000000";
    for (name, settings, is_ancient) in [
        ("ancient", &[uncompacted][..], true),
        ("cleaned", &[SMALL], false),
        ("expiring", &["cleanup.policy=delete", "retention.ms=1000", "retention.bytes=1"], true),
        ("fresh", &[], false),
        ("large", &[SMALL, uncompacted, "retention.bytes=100"], false),
        ("overdue", &[uncompacted, "retention.ms=1000"], true),
    ] {
        let topic = create(client, name, 1, settings);
        for _ in 0..3 {
            client.produce(&topic, 0, &if is_ancient { one().at(&[1_000_000_000_000]) } else { one() });
        }
    }
    let denial = kafka_protocol::messages::create_acls_request::AclCreation::default()
        .with_resource_type(2)
        .with_resource_name(text("fresh"))
        .with_resource_pattern_type(3)
        .with_principal(text("User:eve"))
        .with_operation(2)
        .with_permission_type(2);
    let denials = ["10.0.0.0/8", "db1"].map(|host| denial.clone().with_host(text(host)));
    client.call(&kafka_protocol::messages::CreateAclsRequest::default().with_creations(denials.into()), 3);
    wait_until("a topic is compacted", || {
        fs::read_to_string(kafka.dir("data/cleaner-offset-checkpoint"))
            .is_ok_and(|text| text.contains("cleaned 0"))
    });
}

#[test]
#[ignore = "needs Java and Maven"]
fn an_import_stops_where_access_would_widen_or_records_would_expire() {
    let mut kafka = Kafka::start(&[SETTINGS, &["log.initial.task.delay.ms=3600000"]].concat());
    fill(&kafka);
    kafka.stop(Signal::KILL);
    let data = kafka.dir("data");
    let run = |flags: &str| import_into(&Setup::new(&[]), &[&data], flags);
    let only = |topic: &str, flags: &str| {
        let others = Vec::from_iter(TOPICS.into_iter().filter(|other| *other != topic)).join(",");
        run(&format!("--accept-wider-access --exclude {others} {flags}"))
    };
    let file = |name: &str, text: &str| {
        fs::write(kafka.dir(name), text).unwrap();
        format!("--config {} --to spool-data", kafka.dir(name).display())
    };

    run("").gets_refused(&[
        "\"User:eve\" at \"db1\"",
        "authorizer.class.name",
        "--accept-wider-access",
        "--accept-expiry",
    ]);
    run("--accept-expiry --override spool.feature.level=1")
        .gets_refused(&["10.0.0.0/8", "spool.feature.level"]);
    let accepted = run("--accept-wider-access --accept-expiry").succeeds();
    assert_eq!(accepted.report["acls"], 1);
    ["db1", "retention would delete records of ancient"]
        .iter()
        .for_each(|words| assert_says(&accepted.remarks, words));

    only("ancient", "").gets_refused(&[
        "records of ancient",
        "--config",
        "log.retention.ms and log.cleanup.policy",
    ]);
    only("ancient", &file("spool.properties", "node.id=1"))
        .gets_refused(&["records of ancient", "log.retention.ms"]);
    only("cleaned", &file("spool.properties", "log.retention.hours=168"))
        .gets_refused(&["Kafka has compacted them"]);
    for topic in ["large", "overdue"] {
        only(topic, "").gets_refused(&[&format!("records of {topic}"), "log.cleanup.policy"]);
    }
    assert_says(&only("fresh", "").succeeds().remarks, "in time it deletes records of fresh");

    // What Kafka's own settings expire is no reason to stop.
    only("expiring", "").succeeds();
    only("ancient", &file("spool.properties", "log.retention.hours=168")).succeeds();
    only("ancient", &file("kafka.properties", &format!("log.dirs={}", data.display()))).succeeds();
    let whole =
        run(&format!("--accept-wider-access {}", file("copy.properties", &SETTINGS.join("\n")))).succeeds();
    assert!(!whole.remarks.contains("retention"), "{}", whole.remarks);
}

/// Stores an offset that was committed `days` ago. No request can do that any more.
fn commit_long_ago(client: &mut Client, group: &str, topic: &str, days: i64) {
    let string = |text: &str| [&(text.len() as i16).to_be_bytes(), text.as_bytes()].concat();
    let key = [&[0, 1][..], &string(group), &string(topic), &[0; 4]].concat();
    let (offset, time) = (7i64.to_be_bytes(), (now_ms() - days * 86_400_000).to_be_bytes());
    let mut batch = keyed(&[("", Some(&[&[0, 2][..], &offset, &string(""), &time].concat()))]);
    batch.records[0].key = Some(key);
    let offsets = Topic { name: "__consumer_offsets".into(), id: Default::default() };
    let mut request = encode(&produce_request(&offsets, &[(0, batch.encode())]), 8, 1);
    // Kafka lets only this client id write to an internal topic.
    request.splice(8..14, string("__admin_client"));
    let mut writer = Client::connect(client.stream.peer_addr().unwrap());
    let before = client.offset(&offsets, 0, LATEST);
    writer.offer(&framed(&request));
    writer.read_frame().unwrap();
    assert_eq!(client.offset(&offsets, 0, LATEST), before + 1);
}

#[test]
#[ignore = "needs Java and Maven"]
fn an_import_stops_where_committed_offsets_would_expire() {
    const KEPT: &str = "offsets.retention.minutes=525600";
    let mut kafka = Kafka::start(&[KEPT, "offsets.topic.num.partitions=1"]);
    let client = &mut Client::connect(kafka.address);
    let topic = create(client, "t", 1, &[]);
    client.fill(&topic, 0, 7, 10);
    wait_until("an offset is committed", || {
        client.call(&find_coordinator_request("busy", 3), 3).error_code == 0
            && commit(client, &commit_request("busy", &topic, &[(0, 1, "")])) == [0]
    });
    for (group, topic, days) in
        [("monthly", "t", 20), ("orphan", "deleted", 20), ("resumed", "t", 20), ("resumed", "t", 1)]
    {
        commit_long_ago(client, group, topic, days);
    }
    kafka.stop(Signal::KILL);
    let data = kafka.dir("data");
    let run = |flags: &str| import_into(&Setup::new(&[KEPT]), &[&data], flags);

    let problem = "would delete offsets of the groups \"monthly\": ";
    run("").gets_refused(&[problem, "offsets.retention.minutes", "--accept-expiry"]);
    assert_says(&run("--accept-expiry").succeeds().remarks, problem);
    run("--exclude t").succeeds();
    run("--override offsets.retention.minutes=10080").succeeds();
    let broker = run(&format!("--override {KEPT}")).succeeds().target.start();
    assert_eq!(committed(&mut broker.client(), "monthly"), [(0, 7, String::new())]);
}
