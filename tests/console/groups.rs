//! `spool groups`.

use std::time::Duration;

use rdkafka::consumer::{CommitMode, Consumer};
use serde_json::json;

use crate::consume::librdkafka;
use crate::support::{Broker, assert_says, numbers, rows, unique, wait_until};

#[test]
fn groups_of_both_protocols_are_described_with_their_lag() {
    let broker = Broker::any();
    for protocol in ["classic", "consumer"] {
        let (topic, group) = (broker.topic(1, ""), unique("group"));
        broker.produce(&topic, numbers(0..5));
        let settings =
            [("group.protocol", protocol), ("client.id", "red\x1b[31m"), ("enable.auto.commit", "false")];
        let member = librdkafka(&broker, &group, &topic, &settings);
        wait_until("it has committed", || {
            let message = member.poll(Duration::ZERO).map(Result::unwrap);
            message.map(|message| member.commit_message(&message, CommitMode::Sync).unwrap()).is_some()
        });

        let described = broker.group(&group);
        let owner = &described["members"][0];
        assert_eq!((&described["protocol"], &described["state"]), (&json!(protocol), &json!("Stable")));
        assert_eq!(
            (&owner["client_id"], &owner["assignment"]),
            (&json!("red\x1b[31m"), &json!({&topic: [0]}))
        );
        let expected = json!([
            {"topic": topic, "partition": 0, "offset": 1, "end_offset": 5, "lag": 4, "member_id": owner["member_id"]}
        ]);
        assert_eq!(described["offsets"], expected);
        let table =
            |view| rows(&broker.run(&format!("groups --describe --group {group} {view}")).text()).concat();
        assert!(table("").starts_with(&format!("{group} {topic} 0 1 5 4 ")) && !table("").contains('\x1b'));
        assert_says(&table("--members"), &format!("red\\u{{1b}}[31m {topic}:0"));
        assert_says(&table("--state"), &format!("{group} {protocol} Stable"));
        assert!(
            rows(&broker.run("groups --list --state").text()).contains(&format!("{group} {protocol} Stable"))
        );

        broker
            .run(&format!("groups reset-offsets {group} --all-topics --to-latest"))
            .fails(1, "stop them first");
        broker.run(&format!("groups delete {group}")).fails(1, "stop them first");
        broker.run(&format!("groups delete-offsets {group} --topic {topic}")).fails(1, "stop it first");
    }
}

#[test]
fn offsets_are_reset_only_on_execute() {
    let (broker, group) = (Broker::any(), unique("group"));
    let topic = broker.topic(2, "--config retention.ms=-1");
    let timed = (0..20).map(|n| format!("{}\n", json!({"timestamp": n / 2 * 1000, "value": ""})));
    broker.produce(&format!("{topic} --json"), timed.collect::<String>());
    let reset = |flags: &str| broker.run(&format!("groups --reset-offsets --group {group} {flags}"));
    reset(&format!("--topic {topic} --shift-by 1")).fails(1, "no offset");
    reset(&format!("--topic {topic}:2 --to-latest")).fails(1, "partition 2");

    let dry = reset(&format!("--topic {topic} --to-latest"));
    assert_eq!(rows(&dry.text()), [0, 1].map(|partition| format!("{group} {topic} {partition} - 10")));
    assert_says(&dry.errors, "add --execute");
    assert_eq!(broker.offsets(&group, "offset"), []);
    for (flags, expected) in [
        (format!("--topic {topic} --to-offset 4"), [4, 4]),
        (format!("--topic {topic}:1 --shift-by -3"), [4, 1]),
        ("--all-topics --shift-by 7".to_owned(), [10, 8]),
        ("--all-topics --to-datetime 1970-01-01T01:00:02.500+01:00".to_owned(), [3, 3]),
        ("--all-topics --to-current".to_owned(), [3, 3]),
        ("--all-topics --by-duration P1DT2H".to_owned(), [10, 10]),
        ("--all-topics --to-earliest".to_owned(), [0, 0]),
        ("--all-topics --to-datetime 2099-01-01T00:00:00.000".to_owned(), [10, 10]),
    ] {
        reset(&format!("{flags} --execute")).text();
        assert_eq!(broker.offsets(&group, "offset"), expected.map(Some), "{flags}");
    }
    let moved = json!([{"topic": topic, "partition": 0, "old_offset": 10, "new_offset": 0}]);
    let planned = reset(&format!("--topic {topic}:0 --to-earliest --json"));
    assert_eq!(planned.json(), json!([{"group": group, "changed": false, "offsets": moved}]));
}

#[test]
fn offsets_and_groups_are_deleted() {
    let (broker, group) = (Broker::any(), unique("group"));
    let topic = broker.topic(2, "");
    broker.read(&format!("{topic} --group {group}")).text();
    assert!(broker.run("groups list").text().lines().any(|line| line == group));
    broker.run(&format!("groups --delete-offsets --group {group} --topic {topic}:0")).text();
    assert_eq!(broker.offsets(&group, "partition"), [Some(1)]);
    let again = broker.run(&format!("groups delete-offsets {group} --topic {topic}:0"));
    assert_eq!(again.text(), format!("No offsets to delete in group {group}.\n"));
    let is_listed = |states| broker.run(&format!("groups list --state {states}")).text().contains(&group);
    assert!(is_listed("stable,empty") && !is_listed("Stable"));
    assert_says(&broker.run(&format!("groups describe --state {group}")).text(), "Empty");

    // A group that is missing does not save the next one.
    let deleted = broker.run(&format!("groups --delete --group absent --group {group}"));
    deleted.fails(1, "cannot delete group absent: GroupIdNotFound");
    assert_eq!(deleted.bytes, format!("Deleted group {group}.\n").as_bytes());
    broker.run(&format!("groups describe {group}")).fails(1, "does not exist");
}
