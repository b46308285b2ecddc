//! `spool bench compare` and `spool bench sweep`, and the conclusions that reports draw.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Broker, Workspace, assert_says, number, start_broker};

const SHORT: &str = "--warmup 0 --duration 500ms";

fn names(result: &Value, list: &str) -> Vec<String> {
    result[list].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn settings_take_turns_and_name_their_columns() {
    let workspace = Workspace::new();
    let flags = format!("--vary spool.sync=acks-all,background --repeats 2 --rate 100 --spin 0 {SHORT}");
    let text = workspace.run(&format!("bench compare {flags} -o both.json")).expect(0);
    let result = workspace.json("both.json");
    assert_eq!(names(&result, "columns"), ["spool.sync=acks-all", "spool.sync=background"]);
    let started =
        |(column, run)| number(&result, &format!("/columns/{column}/runs/{run}/started_unix_seconds"));
    assert!([(0, 0), (1, 0), (1, 1), (0, 1)].map(started).is_sorted());
    assert!(text.starts_with("Against spool.sync=acks-all, spool.sync=background "), "{text}");
    assert_says(&text, "With spool.sync=acks-all, a record is acknowledged once synced to disk");
    assert_says(&text, "warning: the durability differs");
    assert_says(&workspace.read("both.html"), "Latency over time");
    assert!(workspace.run("compare both.json").expect(0).starts_with(text.lines().next().unwrap()));
}

#[test]
fn each_running_broker_has_its_own_flags_and_loads_can_vary() {
    let (brokers, workspace) = ([start_broker(), start_broker()], Workspace::new());
    let [first, second] = brokers.each_ref().map(Broker::address);
    let targets =
        format!("-b old={first} -b {second} --broker-pid {} -b own", brokers[1].pid().as_raw_nonzero());
    let flags = format!("produce {targets} --vary acks=1,all --repeats 1 --rate 100 --spin 0 {SHORT}");
    let text = workspace.run(&format!("bench compare {flags} -o all.json")).expect(0);
    let result = workspace.json("all.json");
    let expected = ["old", &second.to_string(), "spool"]
        .map(|name| ["1", "all"].map(|acks| format!("{name} acks={acks}")));
    assert_eq!(names(&result, "columns"), expected.concat());
    let has_cpu = [0, 2, 4].map(|at| result["columns"][at]["runs"][0]["broker"]["cpu_seconds"].is_number());
    assert_eq!(has_cpu, [false, true, true]);
    assert!(!text.contains("the loads of"), "{text}");
}

#[test]
fn a_sweep_reports_its_answer_and_plots_it() {
    let workspace = Workspace::new();
    // No rate holds the first bound. The second search is cut short after a few runs.
    for (bound, opening) in
        [("1us", "spool held a p99 of 1.00 µs at no rate"), ("1m --time-limit 4s", "spool h")]
    {
        let text = workspace
            .run(&format!(
                "bench sweep --p99 {bound} --override spool.sync=background --spin 0 {SHORT} -o s.json"
            ))
            .expect(0);
        let result = workspace.json("s.json");
        assert!(text.starts_with(opening), "{text}");
        let runs = result["sweeps"][0]["runs"].as_array().unwrap();
        assert_eq!(runs[0]["load"]["rate"], Value::Null);
        if let Some(rate) = result["sweeps"][0]["highest_rate"].as_u64() {
            assert!(runs.iter().any(|run| run["load"]["rate"] == rate && run["rate_held"] == true));
        }
        assert_says(&workspace.read("s.svg"), "bound: ");
        assert!(workspace.run("compare s.json").expect(0).starts_with(text.lines().next().unwrap()));
    }
}

/// A run of the first release, which has 1,000 records in requests of one.
fn released() -> Value {
    serde_json::from_str(include_str!("released-run.json")).unwrap()
}

/// The report on columns of runs, each of which is [`released`] with its p50 and p99 and one more change.
fn report(columns: &[(&str, &[[f64; 2]])], change: impl Fn(&mut Value)) -> String {
    let column = |(name, runs): &(&str, &[[f64; 2]])| {
        let runs = runs.iter().map(|[p50, p99]| {
            let mut run = released();
            (run["name"], run["latency"]["end_to_end"]["p50_us"]) = (json!(name), json!(p50));
            run["latency"]["end_to_end"]["p99_us"] = json!(p99);
            change(&mut run);
            run
        });
        json!({"name": name, "runs": Vec::from_iter(runs)})
    };
    let (workspace, columns) = (Workspace::new(), Vec::from_iter(columns.iter().map(column)));
    fs::write(workspace.path("c.json"), json!({"format_version": 1, "columns": columns}).to_string())
        .unwrap();
    workspace.run("compare c.json").expect(0)
}

#[test]
fn a_conclusion_tells_what_exceeds_the_spread_from_what_does_not() {
    let copy: &[[f64; 2]] = &[[1e5, 2e5], [1.1e5, 3e5], [0.9e5, 9e5]];
    let text = report(&[("copy", copy), ("fast", &[[100.0, 4e5], [110.0, 6e5], [90.0, 8e5]])], |_| ());
    assert_says(
        &text,
        "Against copy, fast has 0.0010x the p50 (100 µs against 100 ms). That exceeds the spread",
    );
    assert_says(&text, "the difference in the p99 (2.00x) and ");
    assert_says(&text, "≈2.00x");
    assert!(!text.contains("0.00x") && !text.contains("trusted"), "{text}");

    let text = report(&[("copy", &[[100.0, 1e3]]), ("sendfile", &[[309.0, 1e3]])], |_| ());
    assert_says(&text, "sendfile had 3.09x the p50");
    assert_says(&text, "With 1 run in a column, any difference may be noise");
}

#[test]
fn no_conclusion_is_drawn_across_kinds_of_load() {
    let to_produce = |run: &mut Value| {
        run["load"]["kind"] = if run["name"] == "b" { "produce" } else { "end-to-end" }.into()
    };
    let text = report(&[("a", &[[1.0, 2.0]]), ("b", &[[3.0, 4.0]])], to_produce);
    assert!(text.starts_with("b is another kind of load than a"), "{text}");
}

#[test]
fn a_noisy_host_makes_a_run_untrusted() {
    for (noise, expected) in [
        (json!({"steal": 0.07}), "This run cannot be trusted: the hypervisor took 7%"),
        (
            json!({"steal": 0, "other_load": 0.4, "busiest_process": "cc"}),
            "other processes, chiefly cc, took 40%",
        ),
        (json!({"steal": 0, "load_kept_from_cpu": 0.3}), "waited for a CPU for 30%"),
    ] {
        assert_says(&report(&[("one", &[[1.0, 2.0]])], |run| run["noise"] = noise.clone()), expected);
    }
}

#[test]
fn a_percentile_needs_ten_replies_beyond_it() {
    let row = |batch_records: u32| {
        let text =
            report(&[("one", &[[111.0, 999.0]])], |run| run["load"]["batch_records"] = batch_records.into());
        let line = text.lines().find(|line| line.trim().starts_with("end to end")).unwrap().to_owned();
        (line.matches(" -").count(), text.contains("999 µs"))
    };
    assert_eq!([1, 2, 100].map(row), [(2, true), (3, false), (5, false)]);
}

#[test]
fn results_of_the_first_release_open() {
    let workspace = Workspace::new();
    fs::write(workspace.path("old.json"), released().to_string()).unwrap();
    fs::write(workspace.path("paths.json"), include_str!("released-paths.json")).unwrap();
    workspace.bench("--rate 100 --spin 0", 0);
    let text = workspace.run("compare old.json run.json paths.json --html all.html --svg one.svg").expect(0);
    assert_says(&text, "a record is acknowledged from memory, before any sync");
    assert_says(&text, "warning: the durability differs");
    assert!(!text.contains("group.initial"), "{text}");
    assert_says(&text, "Zero copy (sendfile), against the broker's CPU with copy, ");
    assert_says(&workspace.read("all.html"), "CPU s/GB: fetch 1 MiB");
}

#[test]
fn no_number_in_a_result_panics_its_report_or_reaches_a_plot_as_nan() {
    fn set_numbers(value: &mut Value, number: &Value) {
        match value {
            Value::Number(_) => value.clone_from(number),
            Value::Array(all) => all.iter_mut().for_each(|value| set_numbers(value, number)),
            Value::Object(all) => all.values_mut().for_each(|value| set_numbers(value, number)),
            _ => {}
        }
    }
    let workspace = Workspace::new();
    let (mut run, _) = workspace.bench("backlog --rate 200 --spin 0 --backlog 20KiB", 0);
    for number in [0, 1, 100] {
        set_numbers(&mut run, &json!(number));
        run["format_version"] = 1.into();
        let sweep = json!({"name": "s", "p99_bound_us": number, "highest_rate": number, "is_complete": true, "runs": [run, run]});
        let paths = json!([{"title": "t", "paths": [{"path": "copy", "runs": [run]}, {"path": "sendfile", "runs": [run]}]}]);
        for (name, contents) in [
            ("run.json", run.clone()),
            ("sweep.json", json!({"format_version": 1, "sweeps": [sweep, sweep]})),
            ("paths.json", json!({"format_version": 1, "warnings": [], "scenarios": paths})),
        ] {
            fs::write(workspace.path(name), contents.to_string()).unwrap();
        }
        for files in ["run.json", "run.json run.json sweep.json paths.json"] {
            workspace.run(&format!("compare {files} --html page.html")).expect(0);
            assert!(!workspace.read("page.html").contains("NaN"), "{number} in {files}");
        }
    }
}
