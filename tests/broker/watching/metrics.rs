//! What `/metrics` says.

use super::*;

#[test]
fn requests_are_timed_and_their_errors_counted() {
    let (broker, mut client, topic) = start_for_groups(&[]);
    client.fill(&topic, 0, 7, 100);
    client.try_produce(&topic, 9, &Batch::of(["x"]).encode());
    client.call(&fetch_request(&topic, &[(0, 7)]).with_max_wait_ms(300), FETCH);
    client.call(&fetch_request(&topic, &[(0, 99), (1, 99)]), FETCH);
    client.call(&metadata_request(&["missing"], false), METADATA);
    client.try_create("t", 1, &[]);
    client.call(&heartbeat_request("g", "nobody", 1), 4);

    let scrape = Scrape::of(&broker);
    let of = |part: &str, api: &str| format!("spool_request_duration_seconds_{part}{{api=\"{api}\"");
    assert_eq!(["Produce", "Fetch", "Heartbeat"].map(|api| scrape.sum(&of("count", api))), [8.0, 2.0, 1.0]);
    let up_to = |api, bound| scrape.sum(&format!("{},le=\"{bound}\"}}", of("bucket", api)));
    assert_eq!([up_to("Produce", "67.108864"), up_to("Produce", "+Inf")], [8.0, 8.0]);
    assert!(up_to("Fetch", "0.262144") <= 1.0 && scrape.sum(&of("sum", "Fetch")) >= 0.3, "one waited 300 ms");
    assert!(scrape.sum(&of("sum", "Produce")) > 0.0 && scrape.values(&of("count", "EndTxn")).is_empty());
    for (api, error, count) in [
        ("Produce", "UNKNOWN_TOPIC_OR_PARTITION", 1.0),
        ("Fetch", "OFFSET_OUT_OF_RANGE", 2.0),
        ("Metadata", "UNKNOWN_TOPIC_OR_PARTITION", 1.0),
        ("CreateTopics", "TOPIC_ALREADY_EXISTS", 1.0),
        ("Heartbeat", "UNKNOWN_MEMBER_ID", 1.0),
    ] {
        assert_eq!(
            scrape.sum(&format!("spool_request_errors_total{{api=\"{api}\",error=\"{error}\"}}")),
            count
        );
    }
    assert_eq!(scrape.sum("spool_request_errors_total"), 6.0);
    assert_eq!(scrape.sum("spool_append_records_total"), 7.0);
    assert_eq!(scrape.values("spool_memory_budget_bytes"), [f64::from(64 << 20); 2]);
    assert!(scrape.values("spool_shard_busy_seconds_total").iter().all(|seconds| *seconds > 0.0));
    assert!((1.0..scrape.sum("spool_disk_size_bytes")).contains(&scrape.sum("spool_disk_free_bytes")));
    assert!((10.0..scrape.sum("process_max_fds")).contains(&scrape.sum("process_open_fds")));
}

#[test]
fn every_replica_and_offset_is_there_once_however_many_slices_it_takes() {
    let (broker, mut client, small) = start_for_groups(&["offsets.topic.num.partitions=3"]);
    let large = client.create("large", 700, &[]);
    client.fill(&large, 699, 5, 10);
    client.fill(&small, 2, 9, 10);
    let all: Vec<_> = (0..700).map(|index| (index, i64::from(index == 699), "")).collect();
    for group in ["a", "b", "c", "d"] {
        commit(&mut client, &commit_request(group, &large, &all));
        commit(&mut client, &commit_request(group, &small, &[(2, 3, ""), (3, 50, ""), (0, -1, "")]));
    }
    for group in 0..200 {
        commit(&mut client, &commit_request(&format!("g{group}"), &small, &[(2, 8, "")]));
    }

    let scrape = Scrape::of(&broker);
    assert_eq!(scrape.values("spool_replica_log_end_offset").len(), 700 + 4 + 3);
    let of_last = |name| scrape.sum(&format!("spool_{name}{{topic=\"large\",partition=\"699\"}}"));
    let names = ["replica_log_start_offset", "replica_log_end_offset", "replica_high_watermark"];
    assert_eq!(names.map(of_last), [0.0, 5.0, 5.0]);
    assert_eq!(of_last("replica_size_bytes") as usize, log_bytes(&broker.setup.folder(&large, 699)).len());
    assert_eq!(scrape.values("spool_group_members"), [0.0; 204]);
    assert_eq!(scrape.values("spool_group_committed_offset").len(), 4 * 702 + 200);
    assert_eq!(scrape.sum("spool_group_lag{group=\"c\",topic=\"large\""), 4.0);
    assert_eq!(scrape.values("spool_group_lag{group=\"c\",topic=\"t\""), [6.0, 0.0]);
    assert_eq!(scrape.values("spool_group_lag{group=\"g"), [1.0; 200]);

    assert_eq!(client.delete(&large), 0);
    assert!(!Scrape::of(&broker).0.keys().any(|series| series.contains("\"large\"")));
}

#[test]
fn a_groups_name_stays_inside_its_label() {
    let (broker, mut client, topic) = start_for_groups(&[]);
    let long = "x".repeat(30_000);
    for group in [HOSTILE, "a\0\r\x1b", &format!("{long}1"), &format!("{long}2")] {
        join_and_commit(&mut client, group, HOSTILE, &topic, 0);
    }
    let scrape = Scrape::of(&broker);
    let escaped = HOSTILE.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    assert_eq!(scrape.sum(&format!("spool_group_members{{group=\"{escaped}\"}}")), 1.0);
    assert_eq!(scrape.values("spool_group_members"), [1.0; 4]);
    for series in scrape.0.keys() {
        assert!(!series.starts_with("forged") && !series.contains(char::is_control), "{series:?}");
        assert!(series.len() < 600, "{series}");
    }
}

#[test]
fn offsets_beyond_the_limit_are_left_out_and_the_scrape_says_so() {
    let (broker, mut client, _) = start_for_groups(&[]);
    let topic = client.create(&"t".repeat(249), 100, &[]);
    let all: Vec<_> = (0..100).map(|index| (index, 0, "")).collect();
    for group in 0..320 {
        commit(&mut client, &commit_request(&format!("{group:0255}"), &topic, &all));
    }
    let scrape = Scrape::of(&broker);
    assert_eq!(scrape.sum("spool_scrape_incomplete{reason=\"too_many_offsets\"}"), 1.0);
    assert!((29_000..30_000).contains(&scrape.values("spool_group_committed_offset").len()));
    assert_eq!(scrape.values("spool_replica_high_watermark").len(), 108);
}

#[test]
fn a_cluster_shows_its_controller_and_what_a_lost_broker_costs() {
    let mut cluster = Cluster::start(&[]);
    let shared = cluster.create("shared", &[&[1, 2, 3]], &[]);
    cluster.create("lone", &[&[3], &[3]], &[]);
    cluster.client(1).fill(&shared, 0, 3, 10);
    let on =
        |cluster: &Cluster, id, prefix: &str| Scrape::of(cluster.node(id)).values(prefix).iter().sum::<f64>();
    wait_until("all name the one active controller", || {
        let active = cluster.active_controller();
        (1..=3).all(|id| {
            on(&cluster, id, "spool_active_controller") == f64::from(id == active)
                && on(&cluster, id, "spool_controller_id") == f64::from(active)
        })
    });
    wait_until("a follower has the watermark", || on(&cluster, 2, "spool_replica_high_watermark") == 3.0);
    assert!(on(&cluster, 1, "spool_request_duration_seconds_count{api=\"FollowerFetch\"") > 0.0);
    assert_eq!(on(&cluster, 1, "spool_request_duration_seconds_count{api=\"Fetch\""), 0.0);
    assert_eq!([1, 2].map(|id| on(&cluster, id, "spool_partition_in_sync_replicas")), [3.0, 0.0]);
    assert_eq!([1, 2].map(|id| on(&cluster, id, "spool_append_records_total")), [3.0, 0.0]);

    cluster.kill(3);
    cluster.await_isr(&shared, 0, &[1, 2]);
    let scrape = Scrape::of(cluster.node(1));
    assert_eq!(scrape.values("spool_broker_fenced"), [0.0, 0.0, 1.0]);
    let names = ["offline_partitions", "under_replicated", "isr_shrinks", "partition_in_sync"];
    assert_eq!(names.map(|name| scrape.sum(&format!("spool_{name}"))), [2.0, 1.0, 1.0, 2.0]);
}

#[test]
fn the_manual_has_every_metric_and_the_alerts_name_no_other() {
    let page = get(&start_for_groups(&[]).0, "/metrics").body;
    let served: Vec<_> =
        page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    let names_in = |text: &'static str| {
        let words = text.split(|letter: char| !(letter.is_ascii_alphanumeric() || "_:".contains(letter)));
        words.filter(|word| word.starts_with("spool_") || word.starts_with("process_")).collect::<Vec<_>>()
    };
    let (manual, rules) =
        (include_str!("../../../docs/metrics.md"), include_str!("../../../tuning/alerts.yml"));
    for name in &served {
        assert!(names_in(manual).contains(name), "docs/metrics.md lacks {name}");
    }
    for name in names_in(manual) {
        let family = ["_bucket", "_count"].iter().find_map(|part| name.strip_suffix(part)).unwrap_or(name);
        assert!(served.contains(&family), "{name} is not served");
    }
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(include_str!("../../../docs/operations.md").contains(&format!("`{alert}`")), "{alert}");
        assert!(include_str!("../../../tuning/alerts.test.yml").contains(&format!("\"{alert}\"")), "{alert}");
    }
}
