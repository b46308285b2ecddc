//! Load files, in spool's keys and in OpenMessaging Benchmark's.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Workspace, assert_says, number, start_broker};

const WORKLOAD: &str = "\
# Two subscriptions.
name: 2 topics / 3 partitions

topics: 2
partitionsPerTopic: 3
keyDistributor: \"KEY_ROUND_ROBIN\"
messageSize: 100
payloadFile: \"payload/100b.data\"
useRandomizedPayloads: false
randomBytesRatio: 0.0
subscriptionsPerTopic: 2
consumerPerSubscription: 1
producersPerTopic: 3
producerRate: 200 # records a second
consumerBacklogSizeGB: 0
testDurationMinutes: 5
";

/// With the folders of OpenMessaging's tree.
fn workspace(contents: impl AsRef<[u8]>) -> Workspace {
    let workspace = Workspace::new();
    ["tree/workloads", "tree/payload"].iter().for_each(|it| fs::create_dir_all(workspace.path(it)).unwrap());
    fs::write(workspace.path("tree/payload/100b.data"), [0xff; 100]).unwrap();
    fs::write(workspace.path("tree/workloads/w.yaml"), contents).unwrap();
    workspace
}

fn run(contents: impl AsRef<[u8]>, flags: &str) -> Value {
    workspace(contents).bench(&format!("tree/workloads/w.yaml --spin 0 {flags}"), 0).0
}

#[test]
fn an_openmessaging_workload_runs_as_it_is_and_however_it_was_saved() {
    let result = run(WORKLOAD, "");
    assert_eq!(result["name"], "2 topics / 3 partitions");
    let load = [
        "partitions",
        "record_bytes",
        "keys",
        "rate",
        "clients/topics",
        "clients/producers",
        "clients/groups",
    ];
    assert_eq!(
        load.map(|field| number(&result, &format!("/load/{field}"))),
        [3.0, 100.0, 1e4, 200.0, 2.0, 3.0, 2.0]
    );
    assert_eq!(number(&result, "/check/read"), 400.0);

    let windows = format!("\u{feff}---\r\n{}", WORKLOAD.replace('\n', " \r\n"));
    assert_eq!(
        run(Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes)), "")["load"],
        result["load"]
    );
}

#[test]
fn its_random_payloads_and_backlog_are_honoured() {
    let workload = WORKLOAD.replace("false", "true").replace("0.0", "0.75").replace("GB: 0", "GB: 1");
    let result = run(&workload, "--backlog 10kB");
    assert_eq!(
        (&result["load"]["kind"], &result["load"]["compressible_percent"]),
        (&json!("backlog"), &json!(25))
    );
    assert_eq!(result["load"]["payload_data"], Value::Null);
    // Each subscription has its part.
    let text = workspace(&workload).run("bench tree/workloads/w.yaml --max-disk 1GiB").expect(1);
    assert_says(&text, "needs 1.50 GiB of disk");
    assert_says(&text, "w.yaml:15: consumerBacklogSizeGB: 1 sets --backlog");
    // Without that flag it may take half of the broker's free space.
    let (huge, broker) = (workspace(workload.replace("GB: 1", "GB: 100000000")), start_broker());
    for flags in [String::new(), format!("-b {}", broker.address())] {
        let text = huge.run(&format!("bench tree/workloads/w.yaml {flags}")).expect(1);
        assert!(text.contains("w.yaml:15: ") && !text.contains("--max-disk is 4 GiB"), "{text}");
    }
}

#[test]
fn a_files_keys_are_flags_and_the_command_line_wins() {
    let file = "load: produce\nconnections: 2\nrate: 50\nrecord-size: 1 KiB\ntopic-config:\n  - flush.messages=1\n  - segment.ms=99999\n";
    let result = run(file, "end-to-end --rate 100 --topic-config segment.ms=88888");
    assert_eq!((&result["name"], &result["load"]["connections"]), (&json!("w"), &json!(2)));
    assert_eq!(result["load"]["topic_config"], json!({"flush.messages": "1", "segment.ms": "88888"}));
    assert_eq!(number(&result, "/check/read"), 100.0);
    let as_map = run("rate: 50\ntopic-config:\n  flush.messages: 1\n  segment.ms: 88888\nreaders: 2\n", "");
    assert_eq!(
        (&as_map["load"]["topic_config"], &as_map["load"]["readers"]),
        (&result["load"]["topic_config"], &json!(2))
    );
}

#[test]
fn a_key_that_cannot_be_honoured_is_an_error_with_its_line() {
    for (contents, expected) in [
        (
            format!("{WORKLOAD}producerIncrementRate: 5\n"),
            "w.yaml:17: spool bench cannot honour producerIncrementRate",
        ),
        (
            WORKLOAD.replace("producerRate", "producerrate"),
            "w.yaml:14: spool bench cannot honour producerrate; did you mean producerRate?",
        ),
        (WORKLOAD.replace("KEY_ROUND_ROBIN", "ZIPF"), "w.yaml:6: keyDistributor must be"),
        (
            WORKLOAD.replace("PerTopic: 3\nkey", "PerTopic: 0\nkey"),
            "w.yaml:5: partitionsPerTopic cannot be 0",
        ),
        (WORKLOAD.replace("Rate: 200", "Rate: 1,000"), "w.yaml:14: producerRate must be a whole number"),
        (WORKLOAD.replace("100b", "none"), "w.yaml:8: payloadFile: payload/none.data is not"),
        (WORKLOAD.replace("Size: 100", "Size: 200"), "w.yaml:7: messageSize: 200 sets --record-size"),
        (WORKLOAD.replace("Size: 100", "Size: 8"), "w.yaml:7: messageSize: 8 sets --record-size"),
        (format!("{WORKLOAD}topics: 3\n"), "w.yaml:17: topics has another value on line 4"),
        (format!("{WORKLOAD}messageSizeDistribution:\n  a: 1\n"), "w.yaml:17: "),
        (format!("{WORKLOAD}---\ntopics: 1\n"), "w.yaml:18: "),
        ("topics: 1\n\tproducers: 2\n".into(), "found a tab"),
        ("rate=5\n".into(), "w.yaml:1: a load file has one `key: value`"),
        ("linger: 1\n".into(), "w.yaml:1: linger cannot be 1: write a time with its unit"),
        (
            format!("{WORKLOAD}producers: 2\n"),
            "w.yaml:17: producers says otherwise than producersPerTopic on line 13",
        ),
        ("# nothing\n".into(), "it sets nothing"),
        ("\ncompression: zip\n".into(), "w.yaml:2: compression cannot be zip: write one of none, gzip"),
        ("producers: 2\nconnections: 2\n".into(), "w.yaml:2: connections: 2 sets --connections"),
        ("key-skew: 1\n".into(), "--key-skew has no effect without --keys"),
    ] {
        assert_says(
            &workspace(contents)
                .run("bench tree/workloads/w.yaml --warmup 0 --duration 1s --rate 9")
                .expect(1),
            expected,
        );
    }
}
