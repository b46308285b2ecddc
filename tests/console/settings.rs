//! The settings of groups, dry runs, and settings that have no effect.

use serde_json::json;

use crate::support::*;

const SHARE: &str = "spool lacks share groups";

#[test]
fn the_settings_of_a_group_are_changed_and_restored() {
    let (broker, group) = (Broker::any(), unique("tuned"));
    let own = || broker.run(&format!("configs describe --group {group} --json")).json()[0]["configs"].take();
    let changed =
        broker.run(&format!("configs alter --group {group} --add-config consumer.session.timeout.ms=50000"));
    assert_eq!(changed.text(), format!("Completed updating config for group {group}.\n"));
    assert_eq!(changed.errors, "");
    let expected = json!([{"name": "consumer.session.timeout.ms", "value": "50000", "source": "group"}]);
    wait_until("the change shows", || own() == expected);
    let each = rows(&broker.run("configs describe --entity-type groups").text());
    assert!(each.contains(&format!("{group} consumer.session.timeout.ms group 50000")), "{each:?}");
    let entity = format!("--entity-type groups --entity-name {group}");
    broker
        .run(&format!("configs alter {entity} --add-config consumer.session.timeout.ms=5"))
        .fails(1, "45000");
    broker.run(&format!("configs alter {entity} --delete-config consumer.session.timeout.ms")).text();
    wait_until("it is gone", || own() == json!([]));
    broker.run("configs describe --entity-type groups --entity-default").fails(2, "--broker-defaults");
}

#[test]
fn each_command_that_sets_a_setting_without_effect_says_so_also_in_a_dry_run() {
    let broker = Broker::own("");
    let state = || {
        ["topics", "brokers", "groups"]
            .map(|kind| broker.run(&format!("configs describe --entity-type {kind} --json")).json())
    };
    for (command, name, value) in [
        ("topics create t --config segment.ms=9 --config", "preallocate", "true"),
        ("topics alter t --partitions 2 --config", "compression.lz4.level", "3"),
        ("configs alter --topic t --add-config", "local.retention.ms", "9"),
        ("configs alter --broker 1 --add-config", "num.io.threads", "9"),
        ("configs alter --broker-defaults --add-config", "background.threads", "9"),
        ("configs alter --group g --add-config", "share.delivery.count.limit", "9"),
    ] {
        let before = state();
        let trial = broker.run(&format!("{command} {name}={value} --dry-run"));
        assert!(trial.text().starts_with("Would "), "{}", trial.text());
        assert_eq!(
            broker.run(&format!("{command} {name}={value} --dry-run --json")).json()["changed"],
            false
        );
        assert_eq!(state(), before);

        let made = broker.run(&format!("{command} {name}={value} --json"));
        let (entry, reason) = (made.json(), made.json()["no_effect"][0]["reason"].take());
        assert_eq!(entry["changed"], true);
        assert_eq!(entry["no_effect"], json!([{"name": name, "reason": reason}]));
        let warning = format!("warning: {name} has no effect: {}\n", reason.as_str().unwrap());
        assert_eq!([&trial.errors, &made.errors], [&warning; 2]);
        assert_ne!(state(), before);
    }

    let table = rows(&broker.run("configs describe --group g").text());
    assert_eq!(table, [format!("g share.delivery.count.limit group 9 (no effect: {SHARE})")]);
    assert_eq!(broker.run("configs describe --group g --json").json()[0]["configs"][0]["no_effect"], SHARE);
    let topic = broker.run("topics describe t --json");
    assert_eq!(topic.json()[0]["no_effect"].as_array().unwrap().len(), 3);
    assert_says(&topic.errors, "warning: topic t: preallocate has no effect");
    broker.run("configs alter --topic t --add-config preallocate=often --dry-run").fails(1, "true or false");
    broker.run("configs alter --user u --add-config producer_byte_rate=9 --dry-run").fails(2, "--dry-run");
}
