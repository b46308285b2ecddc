//! Prometheus's own `promtool` judges a scrape and the alert rules.

use std::process::{Command, Stdio};

use super::*;

#[track_caller]
fn promtool(arguments: &[&str], input: &str) {
    let mut command = Command::new("promtool");
    command.args(arguments).current_dir(env!("CARGO_MANIFEST_DIR"));
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.expect("promtool is needed; Debian has it in the package prometheus");
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

#[test]
#[ignore = "needs promtool"]
fn a_scrape_passes_the_parser_and_the_linter() {
    let (broker, mut client, topic) = start_for_groups(&[]);
    client.fill(&topic, 0, 3, 10);
    client.try_create("t", 1, &[]);
    for group in [HOSTILE, "\\", "a\0\r\x1b", &"é".repeat(9000)] {
        join_and_commit(&mut client, group, HOSTILE, &topic, 1);
    }
    assert_eq!(Scrape::of(&broker).values("spool_group_lag"), [2.0; 4]);
    promtool(&["check", "metrics"], &get(&broker, "/metrics").body);
}

#[test]
#[ignore = "needs promtool"]
fn the_alert_rules_pass_their_tests() {
    promtool(&["check", "rules", "--lint-fatal", "tuning/alerts.yml"], "");
    promtool(&["test", "rules", "tuning/alerts.test.yml"], "");
}
