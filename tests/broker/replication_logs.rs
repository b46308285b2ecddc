//! What a follower does to its log: it copies, cuts, starts over, deletes and compacts.

use kafka_protocol::messages::*;

use crate::configs::alter;
use crate::replication::*;
use crate::support::*;

#[test]
fn followers_end_with_the_same_bytes_on_every_path() {
    for paths in [
        ["auto", "uring"],
        ["sendfile", "pwrite"],
        ["splice", "uring"],
        ["mmap", "pwrite"],
        ["copy", "uring"],
    ] {
        let (fetch, append) =
            (format!("spool.fetch.path={}", paths[0]), format!("spool.append.path={}", paths[1]));
        let cluster = patient(&[2, 3], &[&fetch, &append, "replica.fetch.max.bytes=50000"]);
        let topic = cluster.create("t", &[&[2, 3]], &["segment.bytes=1000000"]);
        let (mut client, mut random) = (cluster.client(2), Random(1));
        for seed in 0..60 {
            let size = [10, 3000, 40_000, 400_000][random.below(4)];
            write(&mut client, &topic, &Batch::of([noise(seed, size)]));
        }
        client.produce(&topic, 0, &Batch::of(["last"]).compressed(Codec::Zstd));
        let bytes = stored(&cluster, 2, &topic, 0).unwrap();
        assert!(stored(&cluster, 3, &topic, 0).unwrap() == bytes, "{paths:?}");
        assert_eq!(cluster.node(3).metric("spool_replication_received_bytes_total"), bytes.len() as u64);
    }
}

#[test]
fn more_partitions_than_one_request_or_reply_holds_are_all_replicated() {
    let mut cluster = patient(&[2], &["replica.fetch.response.max.bytes=20000"]);
    cluster.add(3, "broker", &[&cluster.voters(&[1]), "spool.cores=1"]);
    cluster.start_nodes(&[3]);
    let topic = cluster.create("t", &[&[2, 3][..]; 1100], &[]);
    let batches: Vec<_> =
        (0..1100).map(|index| (index, Batch::of([noise(index as u64, 100)]).encode())).collect();
    let mut client = cluster.client(2);
    wait_until("the leader has every partition", || client.fetch(&topic, 1099, 0).error_code == 0);
    let reply = client.call(&produce_request(&topic, &batches), PRODUCE);
    assert!(reply.responses[0].partition_responses.iter().all(|partition| partition.error_code == 0));
    assert!((0..1100).all(|index| stored(&cluster, 3, &topic, index) == stored(&cluster, 2, &topic, index)));
}

#[test]
fn a_followers_connection_moves_to_the_core_with_the_traffic_and_replicates_on() {
    let mut cluster = patient(&[2], &[]);
    cluster.add(3, "broker", &[&cluster.voters(&[1]), "spool.cores=1"]);
    cluster.start_nodes(&[3]);
    let topic = cluster.create("t", &[&[2, 3][..]; 2], &[]);
    let mut client = cluster.client(2);
    wait_until("the leader has both partitions", || {
        (0..2).all(|index| client.fetch(&topic, index, 0).error_code == 0)
    });
    (0..2).for_each(|index| _ = client.fill(&topic, index, 1, 10));

    // One of the two partitions is not on the connection's core.
    let moves = || cluster.node(2).metric("spool_connections_moved_total");
    let (before, mut index) = (moves(), 0);
    wait_until("the connection has moved", || {
        let until = std::time::Instant::now() + std::time::Duration::from_millis(2500);
        while std::time::Instant::now() < until {
            // Too few for this connection to move itself.
            cluster.client(2).fill(&topic, index, 90, 10);
            if moves() > before {
                return true;
            }
        }
        index = 1 - index;
        false
    });
    for index in 0..2 {
        client.fill(&topic, index, 1, 10);
        assert!(stored(&cluster, 3, &topic, index).unwrap() == stored(&cluster, 2, &topic, index).unwrap());
    }
}

#[test]
fn a_deposed_leader_truncates_what_only_it_has_and_forgets_those_batches() {
    for (segment_bytes, stops_cleanly) in [(1 << 20, false), (1500, false), (1 << 20, true)] {
        let mut cluster = patient(&[2, 3], &["log.index.interval.bytes=300"]);
        let topic = cluster.create("t", &[&[2, 3]], &[&format!("segment.bytes={segment_bytes}")]);
        let mut client = cluster.client(2);
        let (mut sent, id) = (client.fill(&topic, 0, 20, 100), client.new_producer_id());
        let batches = [0, 1, 2].map(|sequence| Batch::of(["mine"]).by(id, 0, sequence));
        client.produce(&topic, 0, &batches[0]);
        cluster.kill(3);
        cluster.await_isr(&topic, 0, &[2]);
        client.produce(&topic, 0, &batches[1]);
        client.fill(&topic, 0, 20, 100);
        if stops_cleanly {
            cluster.stop(2)
        } else {
            cluster.kill(2)
        }

        cluster.start_nodes(&[3]);
        wait_until("the follower is made the leader", || cluster.client(3).elect(&topic, 0, true) == 0);
        cluster.await_isr(&topic, 0, &[3]);
        sent.push(b"mine".into());
        sent.extend(cluster.client(3).fill(&topic, 0, 30, 70));
        cluster.start_nodes(&[2]);
        cluster.await_isr(&topic, 0, &[2, 3]);
        assert_eq!(stored(&cluster, 2, &topic, 0), stored(&cluster, 3, &topic, 0));
        cluster.node(2).expect_log(&["truncating", "from offset 42 to 21"]);

        cluster.kill(3);
        cluster.await_isr(&topic, 0, &[2]);
        let mut client = cluster.client(2);
        assert_eq!(client.read_values(&topic, 0), sent);
        assert_eq!(
            client.try_produce(&topic, 0, &batches[2].encode()).error_code,
            code::OUT_OF_ORDER_SEQUENCE
        );
        assert_eq!([0, 1].map(|index| client.produce(&topic, 0, &batches[index])), [20, 51]);
        cluster.stop(2);
        files(&cluster.setup(2).folder(&topic, 0), "log")
            .iter()
            .for_each(|segment| _ = check_indexes(segment));
    }
}

#[test]
fn a_restarted_follower_keeps_what_lies_above_its_watermark() {
    let mut cluster = patient(&[2, 3], &[]);
    let topic = cluster.create("t", &[&[2, 3]], &["flush.messages=1"]);
    cluster.client(2).fill(&topic, 0, 5, 10);
    assert!(cluster.node(3).metric("spool_syncs_total") >= 5);
    cluster.kill(3);
    cluster.await_isr(&topic, 0, &[2]);
    cluster.start_nodes(&[3]);
    cluster.await_isr(&topic, 0, &[2, 3]);
    let counters = ["spool_truncations_total", "spool_replication_received_bytes_total"];
    assert_eq!(counters.map(|name| cluster.node(3).metric(name)), [0, 0]);
    // What the killed process wrote is synced before it counts, by itself or for a checkpoint.
    assert!(
        cluster.node(3).metric("spool_syncs_total") == 1
            || cluster.setup(3).folder(&topic, 0).join("spool.checkpoint").exists()
    );
}

#[test]
fn delete_records_waits_for_followers_and_one_that_was_away_starts_over_inside_a_batch() {
    let mut cluster = patient(&[2, 3], &[]);
    let topic = cluster.create("t", &[&[2, 3]], &["segment.bytes=1024"]);
    let mut client = cluster.client(2);
    client.fill(&topic, 0, 3, 10);
    cluster.freeze(3);
    assert_eq!(delete_before(&mut client, &topic, 1, 50).0, code::REQUEST_TIMED_OUT);
    cluster.thaw(3);
    assert_eq!(delete_before(&mut client, &topic, 2, FOR_EVER_MS), (0, 2));
    assert_eq!(cluster.client(3).fetch(&topic, 0, 1).error_code, code::OFFSET_OUT_OF_RANGE);

    cluster.kill(3);
    cluster.await_isr(&topic, 0, &[2]);
    (0..10).for_each(|seed| _ = client.produce(&topic, 0, &Batch::of(vec![noise(seed, 100); 4])));
    assert_eq!(delete_before(&mut client, &topic, 33, FOR_EVER_MS), (0, 33));
    cluster.start_nodes(&[3]);
    cluster.await_isr(&topic, 0, &[2, 3]);
    cluster.node(3).expect_log(&["starts over", "offset 31"]);
    let expected = client.consume(&topic);
    assert_eq!(delete_before(&mut client, &topic, 33, FOR_EVER_MS), (0, 33));
    cluster.kill(2);
    cluster.await_isr(&topic, 0, &[3]);
    assert_eq!((expected.len(), cluster.client(3).consume(&topic)), (10, expected));
}

#[test]
fn retention_runs_on_followers_and_stops_at_the_watermark() {
    let mut cluster = patient(&[2, 3], &[SHORT_POLLS, "log.retention.check.interval.ms=10"]);
    let topic = cluster.create("t", &[&[2, 3]], &["segment.bytes=1024", "retention.bytes=1"]);
    let mut client = cluster.client(2);
    client.fill(&topic, 0, 3, 600);
    cluster.freeze(3);
    (0..5).for_each(|seed| write(&mut client, &topic, &Batch::of([noise(seed, 600)])));
    wait_until("the committed segments are gone", || client.offset(&topic, 0, EARLIEST) >= 3);
    client.expect_silence();
    assert_eq!(client.offset(&topic, 0, EARLIEST), 3);
    cluster.thaw(3);
    let is_last = |id| stored(&cluster, id, &topic, 0).is_some_and(|bytes| values(&bytes) == [noise(4, 600)]);
    wait_until("both replicas have only the last segment", || is_last(2) && is_last(3));
    assert_eq!(cluster.node(3).metric("spool_truncations_total"), 0);
}

#[test]
fn a_new_follower_copies_a_compacted_log_with_its_gaps_and_producers_and_compacts_on() {
    let mut cluster = patient(&[2, 3], &[SHORT_POLLS, "log.cleaner.backoff.ms=10"]);
    let topic = cluster.create(
        "t",
        &[&[2]],
        &["cleanup.policy=compact", "segment.bytes=2000", "max.compaction.lag.ms=1"],
    );
    let mut client = cluster.client(2);
    let own = keyed(&[("k0", Some(b"mine"))]).by(client.new_producer_id(), 0, 0);
    let overwrite = |client: &mut Client| {
        (0..60).for_each(|n| {
            _ = client.produce(&topic, 0, &keyed(&[(&format!("k{}", n % 3), Some(&noise(n, 80)))]))
        });
    };
    overwrite(&mut client);
    assert_eq!(client.produce(&topic, 0, &own), 60);
    overwrite(&mut client);
    wait_until("the leader has compacted", || client.consume(&topic).len() == 3);
    assert_eq!(client.reassign(&topic, 0, Some(&[2, 3])), 0);
    cluster.await_isr(&topic, 0, &[2, 3]);
    cluster.kill(3);
    cluster.await_isr(&topic, 0, &[2]);
    cluster.start_nodes(&[3]);
    cluster.await_isr(&topic, 0, &[2, 3]);
    assert_eq!(cluster.node(3).metric("spool_replication_received_bytes_total"), 0);

    overwrite(&mut client);
    let has_three = |bytes: Vec<u8>| decode_records(&bytes).len() == 3;
    wait_until("both have compacted", || {
        [2, 3].iter().all(|id| stored(&cluster, *id, &topic, 0).is_some_and(has_three))
    });
    // The files change a moment before what is served.
    wait_until("the leader serves them", || client.consume(&topic).len() == 3);
    let expected = client.consume(&topic);
    cluster.kill(2);
    cluster.await_isr(&topic, 0, &[3]);
    let mut client = cluster.client(3);
    assert_eq!(client.produce(&topic, 0, &own), 60);
    crate::compaction::await_records(&mut client, &topic, &expected);
}

#[test]
fn a_follower_without_room_lags_and_catches_up_by_itself() {
    let cluster = patient(&[2, 3], &[]);
    // Where the ISR can do without it, it leaves.
    let [topic, other] = [("t", "min.insync.replicas=2"), ("other", "min.insync.replicas=1")]
        .map(|(name, setting)| cluster.create(name, &[&[2, 3]], &[setting]));
    let mut client = cluster.client(2);
    client.fill(&topic, 0, 2, 400_000);
    cluster.node(3).limit_files(Some(1_000_000));
    client.send(&produce_request(&topic, &[(0, Batch::of([noise(9, 400_000)]).encode())]), PRODUCE);
    cluster.node(3).expect_log(&["cannot write"]);
    cluster.client(2).fill(&other, 0, 3, 400_000);
    cluster.await_isr(&other, 0, &[2]);
    client.expect_silence();
    cluster.node(3).limit_files(None);
    cluster.await_isr(&other, 0, &[2, 3]);
    assert_eq!(client.receive::<ProduceRequest>(PRODUCE).responses[0].partition_responses[0].base_offset, 2);
    assert!(stored(&cluster, 3, &topic, 0) == stored(&cluster, 2, &topic, 0));
}

#[test]
fn a_throttle_holds_back_only_replicas_outside_the_isr_until_it_is_lifted() {
    for side in ["leader", "follower"] {
        let rate = format!("{side}.replication.throttled.rate");
        let cluster = patient(&[2, 3], &[&format!("{rate}=1"), "replica.fetch.max.bytes=1000"]);
        let throttled = format!("{side}.replication.throttled.replicas=*");
        let (moved, in_sync) = (
            cluster.create("moved", &[&[2]], &[&throttled]),
            cluster.create("kept", &[&[2, 3]], &[&throttled]),
        );
        let mut client = cluster.client(2);
        client.fill(&moved, 0, 10, 1000);
        assert_eq!(client.reassign(&moved, 0, Some(&[2, 3])), 0);
        let copied = || stored(&cluster, 3, &moved, 0).map_or(0, |bytes| values(&bytes).len());
        wait_until("the first batch has come", || copied() > 0);
        client.fill(&in_sync, 0, 30, 1000);
        assert_eq!(copied(), 1, "{side}");

        alter(&mut client, (4, ""), &[&format!("{rate}=100000")]);
        cluster.await_isr(&moved, 0, &[2, 3]);
        await_same_bytes(&cluster, &moved, [2, 3]);
    }
}
