//! The broker's own log.

use serde_json::Value;

use super::*;

const FORGED: &str = "x\n2030-01-01T00:00:00.000Z ERROR forged\r\x1b[2J\u{85}\u{2028}\"}\\";

/// Has a client's text logged as the name of a group and of a client.
fn log_with_hostile_names(settings: &[&str]) -> String {
    let (broker, mut client, topic) = start_for_groups(settings);
    join_and_commit(&mut client, FORGED, FORGED, &topic, 0);
    broker.expect_log(&["forged"]);
    let (mut file, mut log) = (broker.log_file(), String::new());
    drop(client);
    broker.stop();
    file.read_to_string(&mut log).unwrap();
    assert!(!log.contains(|letter: char| letter == '\u{2028}' || (letter.is_control() && letter != '\n')));
    log
}

#[test]
fn a_clients_text_cannot_forge_a_line() {
    let log = log_with_hostile_names(&[]);
    assert!(
        log.lines().all(|line| line[24..].starts_with(" INFO ") || line[24..].starts_with(" WARN ")),
        "{log}"
    );
}

#[test]
fn as_json_every_line_is_an_object_from_the_first_warning_to_the_last_error() {
    let parse = |line: &str| {
        let object: Value = serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
        object["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
        ["level", "message"].map(|key| object[key].as_str().unwrap().to_owned())
    };
    let log = log_with_hostile_names(&["spool.log.format=json", "spool.log.level=debug", "num.io.threads=8"]);
    let lines: Vec<_> = log.lines().map(parse).collect();
    for (level, words) in
        [("WARN", "num.io.threads"), ("DEBUG", "connection from"), ("INFO", "stopped cleanly")]
    {
        assert!(lines.iter().any(|line| line[0] == level && line[1].contains(words)), "{words} in {log}");
    }

    let running = Broker::start(&[]);
    let refusal = running.setup.clone().set("spool.log.format=json").refusal();
    assert_eq!(refusal.lines().map(parse).next_back().unwrap()[0], "ERROR");
}

#[test]
fn a_level_leaves_out_the_lesser_lines() {
    for (level, expected) in
        [("error", [false; 3]), ("warn", [true, false, false]), ("info", [true, true, false])]
    {
        let broker = Broker::start(&[&format!("spool.log.level={level}"), "num.io.threads=8"]);
        broker.client().create("t", 1, &[]);
        let log = broker.stderr();
        assert_eq!([" WARN ", " INFO ", " DEBUG "].map(|word| log.contains(word)), expected, "{log}");
    }
    assert!(Setup::new(&["spool.log.level=loud"]).refusal().contains("error, warn, info, debug"));
}

#[test]
fn a_flood_of_one_line_is_counted_and_crowds_out_no_other() {
    let broker = Broker::start(&["default.replication.factor=2"]);
    for _ in 0..300 {
        let mut client = broker.client();
        client.offer(&[0xff; 8]);
        client.expect_closed("its length is negative");
    }
    broker.client().call(&metadata_request(&["t"], true), METADATA);
    broker.expect_log(&["WARN", "cannot create the topic t"]);
    let counts = || {
        let (mut written, mut left_out) = (0, 0);
        for line in broker.stderr().lines().filter(|line| line.contains("closing the connection")) {
            match line.split_once("left out ") {
                Some((_, rest)) => left_out += rest.split(' ').next().unwrap().parse::<u32>().unwrap(),
                None => written += 1,
            }
        }
        (written, left_out)
    };
    wait_until("every line is written or counted", || counts().0 + counts().1 == 300);
    assert!(counts().0 >= 20 && counts().1 > 0);
}
