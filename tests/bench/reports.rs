//! The saved files, `spool compare` and `spool bench paths`.

use std::fs;

use base64::Engine;
use hdrhistogram::Histogram;
use hdrhistogram::serialization::Deserializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};

use crate::support::{Workspace, assert_says, entries, number};

#[test]
fn the_histogram_log_holds_the_samples_of_the_result() {
    let workspace = Workspace::new();
    workspace.run("bench --rate 100 --spin 0 --warmup 0 --duration 2s").expect(0);
    let mut saved = entries(&workspace.path("spool-results"));
    saved.sort();
    let [log, _page, json] = saved.as_slice() else { panic!("saved {saved:?}") };
    let (log, result) = (fs::read(log).unwrap(), workspace.json(json.to_str().unwrap()));

    let mut merged = Histogram::<u64>::new(3).unwrap();
    for entry in IntervalLogIterator::new(&log) {
        if let LogEntry::Interval(interval) = entry.unwrap()
            && interval.tag().unwrap().as_str() == "end_to_end"
        {
            let bytes =
                base64::engine::general_purpose::STANDARD.decode(interval.encoded_histogram()).unwrap();
            merged += Deserializer::new().deserialize::<u64, _>(&mut bytes.as_slice()).unwrap();
        }
    }
    assert_eq!(result["format_version"], 1);
    assert_eq!(merged.len(), 200);
    let p99_us = merged.value_at_quantile(0.99) as f64 / 1e3;
    assert!((p99_us - number(&result, "/latency/end_to_end/p99_us")).abs() < 0.001);
}

#[test]
fn compare_gives_ratios_warnings_and_a_page_that_escapes_names() {
    let workspace = Workspace::new();
    let (mut other, _) = workspace.bench("--rate 100 --spin 0 --name first", 0);
    other["name"] = "<script>&=1".into();
    other["load"]["record_bytes"] = 512.into();
    other["produced"]["records_per_second"] = (number(&other, "/produced/records_per_second") * 2.5).into();
    fs::write(workspace.path("other.json"), other.to_string()).unwrap();

    let text = workspace.run("compare run.json other.json --html page.html --svg plot.svg").expect(0);
    assert_says(&text, "2.50x");
    assert_says(&text, "record_bytes is 512 against 1024");
    let (page, plot) = (workspace.read("page.html"), workspace.read("plot.svg"));
    for title in ["Latency by percentile: end to end", "Latency histogram: acknowledgement", "over time"] {
        assert_says(&page, title);
    }
    for file in [&page, &plot] {
        assert_says(file, "&lt;script&gt;&amp;");
        for forbidden in ["<script", "src=", "href=", "NaN"] {
            assert!(!file.contains(forbidden), "{forbidden}");
        }
    }
    assert_eq!(plot.matches("<polyline").count(), 2);

    let same = workspace.run("compare run.json run.json").expect(0);
    assert!(same.contains("first #2") && !same.contains("the loads of"), "{same}");
    other["name"] = "first".into();
    fs::write(workspace.path("other.json"), other.to_string()).unwrap();
    assert_says(
        &workspace.run("compare run.json other.json").expect(0),
        "Against record_bytes=1024, record_bytes=512",
    );
    assert_says(
        &workspace.run("compare --repeats run.json run.json run.json").expect(0),
        "Over 3 runs of first",
    );
}

#[test]
fn compare_refuses_what_it_cannot_read() {
    let workspace = Workspace::new();
    assert_says(&workspace.run("compare missing.json").expect(1), "cannot read missing.json");
    for (contents, cause) in [
        ("text", "not a result"),
        ("{}", "not a result"),
        (r#"{"format_version": 2}"#, "version 2"),
        (r#"{"format_version": 1, "columns": []}"#, "has no runs"),
    ] {
        fs::write(workspace.path("bad.json"), contents).unwrap();
        assert_says(&workspace.run("compare bad.json").expect(1), cause);
    }
}

#[test]
fn paths_proves_which_path_carried_the_bytes_and_that_cold_data_was_cold() {
    let workspace = Workspace::new();
    let flags = "--sizes 64KiB --readers 2 --repeats 1 --backlog 4MiB --warmup 0 --duration 700ms";
    let text = workspace.run(&format!("bench paths {flags} -o paths.json")).expect(0);
    for path in ["copy", "sendfile", "splice", "mmap", "pwrite", "uring"] {
        assert_says(&text, &format!("{path} 100%"));
    }
    assert!(!text.contains("do not show"), "{text}");
    let result = workspace.json("paths.json");
    let scenarios = result["scenarios"].as_array().unwrap();
    let titles: Vec<_> = scenarios.iter().map(|scenario| scenario["title"].as_str().unwrap()).collect();
    assert_eq!(
        titles,
        ["fetch 64 KiB, 2 readers, cached", "fetch 64 KiB, 2 readers, cold", "append 64 KiB, 8 connections"]
    );
    assert!(text.starts_with("Zero copy (sendfile), against the broker's CPU with copy, "), "{text}");
    for part in ["Latency histogram: fetch", "CPU s/GB: append 64 KiB", "through a pipe"] {
        assert_says(&workspace.read("paths.html"), part);
    }
    assert_says(&workspace.run("compare paths.json").expect(0), "sendfile 100%");
}
