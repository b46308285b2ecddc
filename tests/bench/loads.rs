//! The loads against a healthy broker, their limits, and what they leave behind.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{
    Finished, Workspace, assert_says, bench_partitions, entries, number, start_broker, wait_until,
};

#[test]
fn every_reader_gets_every_record_whatever_the_codec() {
    for (codec, acks) in [("none", "0"), ("gzip", "1"), ("snappy", "all"), ("lz4", "-1"), ("zstd", "1")] {
        let shape = "--threads 2 --readers 2 --partitions 3 --request-batches 2 --batch-records 5 --keys 7";
        let (result, text) = Workspace::new()
            .bench(&format!("{shape} --rate 200 --spin 0 --compression {codec} --acks {acks}"), 0);
        assert_eq!(number(&result, "/check/read"), 400.0, "{text}");
        assert_eq!(number(&result, "/latency/end_to_end/count"), 400.0);
        assert_eq!(result["latency"].get("ack").is_some(), acks != "0");
        let compressed = number(&result, "/produced/batch_bytes") < number(&result, "/produced/bytes");
        assert_eq!(compressed, codec != "none");
    }
}

#[test]
fn a_flat_out_run_reports_the_broker_and_the_path() {
    let (result, text) = Workspace::new().bench("produce --override spool.append.path=pwrite", 0);
    assert_eq!(result["name"], "spool.append.path=pwrite");
    assert!(
        number(&result, "/broker/counters/append_bytes/pwrite") >= number(&result, "/produced/batch_bytes")
    );
    assert!(number(&result, "/broker/cpu_seconds_per_gb") > 0.0);
    assert!(number(&result, "/broker/peak_memory_bytes") > 1e6);
    assert!(number(&result, "/generator/cpu_seconds") > 0.0);
    assert_says(&text, "pwrite 100%");
}

#[test]
fn transactions_are_counted_with_their_markers() {
    let workspace = Workspace::new();
    let shape = "--threads 2 --partitions 3 --request-batches 2 --batch-records 5 --compression lz4";
    let few = "--override transaction.state.log.num.partitions=2";
    let (result, text) = workspace.bench(&format!("transactions {shape} {few}"), 0);
    assert_eq!(number(&result, "/produced/records"), 10.0 * number(&result, "/produced/requests"));
    assert!(number(&result, "/latency/commit/p50_us") > number(&result, "/latency/ack/p50_us"));
    assert_says(&text, "commits/s");
    assert_says(&workspace.run("bench transactions --acks 1").expect(1), "drop --rate, --acks");
}

#[test]
fn batches_over_a_megabyte_are_allowed_for() {
    let (result, _) = Workspace::new().bench("--record-size 3MiB --rate 2 --spin 0", 0);
    assert_eq!(number(&result, "/check/read"), 2.0);
}

#[test]
fn a_cached_backlog_is_read_over_and_over() {
    // The backlog is too small to reach every partition.
    let (result, _) = Workspace::new().bench("consume --backlog 8KiB --partitions 16 --readers 2", 0);
    assert!(number(&result, "/check/read") > 16.0);
    assert!(number(&result, "/latency/fetch/count") > 0.0);
}

#[test]
fn a_cold_backlog_is_read_once_from_the_disk() {
    let workspace = Workspace::new();
    let load = "consume --cold --backlog 8MiB --batch-records 64 --readers 3 --duration 1m";
    workspace.run(&format!("bench {load} --override spool.fetch.path=sendfile -o run.json")).expect(0);
    let result = workspace.json("run.json");
    assert_eq!(number(&result, "/consumed/records"), 3.0 * 8192.0);
    assert!(number(&result, "/broker/disk_read_bytes") >= f64::from(7 << 20));
}

#[test]
fn records_that_retention_took_are_not_lost() {
    // The reader takes one batch for every twenty that are written, so retention overtakes it.
    let load = "--batch-records 16 --fetch-size 1 --topic-config retention.bytes=1 --topic-config segment.bytes=1048576";
    let (result, text) = Workspace::new().bench(load, 0);
    assert!(number(&result, "/check/expired") > 0.0, "{text}");
    assert_says(&text, "retention deleted");
}

#[test]
fn the_disk_cap_ends_a_run_that_retention_does_not_bound() {
    let workspace = Workspace::new();
    let load = "produce --max-disk 2MiB --topic-config retention.bytes=-1 --warmup 0 --duration 1h";
    assert_says(&workspace.run(&format!("bench {load} -o run.json")).expect(0), "reached --max-disk");
    assert!(number(&workspace.json("run.json"), "/broker/counters/append_bytes/uring") <= f64::from(2 << 20));
}

#[test]
fn a_rate_beyond_reach_is_reported() {
    let (result, text) = Workspace::new().bench("produce --rate 1000000000", 0);
    assert_eq!(result["rate_held"], false);
    assert_says(&text, "never sent");
}

fn has_records(data: &Path) -> bool {
    let mut files = bench_partitions(data).into_iter().flat_map(|partition| entries(&partition));
    files.any(|file| {
        file.extension() == Some("log".as_ref()) && fs::metadata(file).is_ok_and(|file| file.len() > 0)
    })
}

#[test]
fn an_interrupt_stops_the_broker_and_deletes_only_its_directory() {
    let workspace = Workspace::new();
    let (tmp, kept) = (workspace.path("tmp"), workspace.path("tmp/kept"));
    fs::write(&kept, "").unwrap();
    let bench = workspace.command("bench --rate 100 --duration 1h").spawn().unwrap();
    wait_until("the load runs", || entries(&tmp).iter().any(|site| has_records(&site.join("data"))));
    let site = entries(&tmp).into_iter().find(|path| *path != kept).unwrap();
    let works_in_site =
        |process: &&std::path::PathBuf| fs::read_link(process.join("cwd")).is_ok_and(|cwd| cwd == site);
    let broker = entries(Path::new("/proc")).iter().find(works_in_site).cloned().unwrap();

    kill_process(Pid::from_child(&bench), Signal::INT).unwrap();
    Finished::from(bench.wait_with_output().unwrap()).expect(130);
    assert_eq!(entries(&tmp), [kept]);
    assert!(!broker.exists());
}

#[test]
fn an_interrupt_deletes_the_topic_and_leaves_a_running_broker() {
    let (broker, workspace) = (start_broker(), Workspace::new());
    let mut command =
        workspace.command(&format!("bench --rate 100 --duration 1h --bootstrap-server {}", broker.address()));
    let bench = command.spawn().unwrap();
    wait_until("the load runs", || has_records(&broker.setup.data()));
    kill_process(Pid::from_child(&bench), Signal::TERM).unwrap();
    Finished::from(bench.wait_with_output().unwrap()).expect(130);
    wait_until("the topic is gone", || bench_partitions(&broker.setup.data()).is_empty());
    TcpStream::connect(broker.address()).unwrap();
}

#[test]
fn a_running_broker_is_measured_by_its_process_id() {
    let broker = start_broker();
    let flags = format!(
        "--rate 100 --bootstrap-server {} --broker-pid {}",
        broker.address(),
        broker.pid().as_raw_nonzero()
    );
    let (result, _) = Workspace::new().bench(&flags, 0);
    assert!(number(&result, "/broker/cpu_seconds") > 0.0);
    wait_until("the topic is gone", || bench_partitions(&broker.setup.data()).is_empty());
}

#[test]
fn bad_flags_name_their_cause() {
    // It stays bound, so that no other test can take the port, and closes every connection.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    for (flags, code, cause) in [
        ("--record-size 8", 1, "at least 16"),
        ("--record-size 1parsec", 2, "write a size"),
        ("--record-size 1GiB", 1, "a request would be"),
        ("--duration 0", 1, "at least 1ms"),
        ("--connections 0", 2, "--connections"),
        ("--request-batches 2", 1, "raise --partitions"),
        ("produce --threads 5", 1, "lower --threads"),
        ("produce --cold", 1, "spool bench consume --cold"),
        ("consume --rate 5", 1, "--rate paces producers"),
        ("consume --backlog 5GiB", 1, "--max-disk"),
        ("--replicas 3", 1, "one node"),
        ("--topic-config cleanup.policy=compact", 1, "compaction"),
        ("--topic-config no.such.setting=1", 1, "no.such.setting"),
        ("--topic-config max.message.bytes=100", 1, "MessageTooLarge"),
        ("--override log.dirs=elsewhere", 1, "--dir"),
        ("--override spool.fetch.path=teleport", 1, "teleport"),
        ("--dir missing", 1, "cannot make a directory"),
        ("--load-cpus 1023", 1, "not available"),
        ("--output run.txt", 1, "must end in .json"),
        ("--bootstrap-server 127.0.0.1", 1, "has no port"),
        (&format!("--bootstrap-server {address}"), 1, &address.to_string()),
        (&format!("consume --cold --bootstrap-server {address}"), 1, "--broker-log-dir"),
        (&format!("--bootstrap-server {address} --override a=b"), 2, "cannot be used with"),
        ("event", 2, "write one of produce, consume"),
        ("missing.yaml", 1, "cannot read missing.yaml"),
        ("events logs", 1, "at most one"),
        ("events --connections 2", 1, "use --producers"),
        ("consume --groups 2", 1, "which consume does not have"),
        ("produce --groups 2", 1, "--groups has no effect"),
        ("--pace random", 1, "without a --rate"),
        ("--spin 0", 1, "without a --rate"),
        ("--idempotence true --acks 1", 1, "needs --acks all"),
        ("backlog", 1, "give a --rate"),
        ("commits --keys 4", 1, "--keys has no effect"),
        ("--payload-file /dev/null", 1, "no line with text"),
        ("compare --vary linger.ms=0,5 --rate 9 --warmup 0 --duration 1s", 1, "would change nothing"),
        ("compare --vary colour=a,b", 1, "colour is neither"),
        ("compare --vary acks=1,some", 1, "--acks cannot be some"),
        (&format!("compare -b {address} --vary spool.io=uring,threads"), 1, "a running broker keeps"),
        ("sweep --p99 10", 2, "with its unit"),
        ("sweep --p99 10ms --rate 5", 1, "drop --rate"),
        ("sweep consume --p99 10ms", 1, "a sweep needs"),
        ("paths --override spool.fetch.path=copy", 1, "tries every value"),
    ] {
        assert_says(&Workspace::new().run(&format!("bench {flags}")).expect(code), cause);
    }
}
