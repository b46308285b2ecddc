//! Stopping, crashing, and starting on files that are torn or damaged.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use kafka_protocol::messages::ProduceRequest;

use crate::support::*;

const SCANNED: &str = "spool_recovery_scanned_bytes";

/// Two partitions, each with 40 batches of equal size, and what partition 0 holds.
fn filled(settings: &[&str]) -> (Broker, Topic, Vec<Vec<u8>>) {
    let broker = Broker::start(&[&["log.index.interval.bytes=1000"], settings].concat());
    let mut client = broker.client();
    let topic = client.create("t", 2, &[]);
    client.fill(&topic, 1, 40, 500);
    let sent = client.fill(&topic, 0, 40, 500);
    (broker, topic, sent)
}

fn batch_bytes() -> usize {
    Batch::of([[0; 500]]).encode().len()
}

#[test]
fn after_sigterm_nothing_is_scanned_and_after_a_crash_only_what_is_new() {
    let (broker, topic, mut sent) = filled(&["log.segment.bytes=5000"]);
    let broker = broker.stop().start();
    assert_eq!(broker.metric(SCANNED), 0);
    assert!(broker.setup.folder(&topic, 0).join("spool.checkpoint").exists());

    sent.extend(broker.client().fill(&topic, 0, 1, 500));
    let broker = broker.kill().start();
    assert!((1..=10_000).contains(&broker.metric(SCANNED)), "scanned {}", broker.metric(SCANNED));
    assert_eq!(broker.client().read_values(&topic, 0), sent);
    assert_eq!(broker.stop().start().metric(SCANNED), 0);
}

#[test]
fn the_recovery_point_follows_rolled_segments() {
    let broker = Broker::start(&["log.segment.bytes=5000"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let checkpoint = broker.setup.folder(&topic, 0).join("spool.checkpoint");
    client.fill(&topic, 0, 8, 500);
    let before = fs::read(&checkpoint).ok();
    client.fill(&topic, 0, 1, 500);
    wait_until("the checkpoint moves", || fs::read(&checkpoint).ok() != before);
    assert_eq!(broker.kill().start().metric(SCANNED), batch_bytes() as u64);
}

#[test]
fn the_recovery_point_follows_a_busy_partition_inside_its_segment_with_its_producers() {
    let broker = Broker::start(&["spool.cores=1"]);
    let mut client = broker.client();
    let (topic, id) = (client.create("t", 3, &[]), client.new_producer_id());
    let batch = Batch::of([noise(1, 600_000)]);
    let batches = [0, 1].map(|sequence| batch.clone().by(id, 0, sequence));
    for index in 0..3 {
        assert_eq!(batches.each_ref().map(|batch| client.produce(&topic, index, batch)), [0, 1]);
    }
    for folder in (0..3).map(|index| broker.setup.folder(&topic, index)) {
        let has_bytes = |path: &Path| fs::metadata(path).is_ok_and(|file| file.len() > 0);
        wait_until("it has a checkpoint", || has_bytes(&folder.join("spool.checkpoint")));
        wait_until("it has its indexes", || has_bytes(&files(&folder, "timeindex")[0]));
    }
    client.fill(&topic, 1, 1, 500);
    let broker = broker.kill().start();
    assert_eq!(broker.metric(SCANNED), batch_bytes() as u64);
    let mut client = broker.client();
    assert_eq!(client.produce(&topic, 1, &batches[1]), 1);
    assert_eq!(client.read_values(&topic, 1).len(), 3);
    let setup = broker.stop();
    check_indexes(&files(&setup.folder(&topic, 1), "log")[0]);
    assert_eq!(setup.start().metric(SCANNED), 0);
}

/// Keeps eight requests in flight until the broker goes away. Offsets are the values.
fn produce_until_cut_off(mut client: Client, topic: &Topic, partition: i32, acknowledged: &AtomicUsize) {
    let start = client.offset(topic, partition, LATEST) as u64;
    for offset in start.. {
        let request = produce_request(topic, &[(partition, Batch::of([noise(offset, 700)]).encode())]);
        let frame = client.frame(&request.with_acks(1), PRODUCE);
        if client.stream.write_all(&frame).is_err() {
            return;
        }
        if offset >= start + 7 {
            let Ok(reply) = client.read_frame() else { return };
            let response = client.decode::<ProduceRequest>(reply, PRODUCE);
            let result = &response.responses[0].partition_responses[0];
            if result.error_code != 0 {
                return;
            }
            assert_eq!(result.base_offset as u64, offset - 7);
            acknowledged.store(result.base_offset as usize + 1, Ordering::Relaxed);
        }
    }
}

#[test]
fn every_acknowledged_record_survives_a_stop_or_a_crash_under_load() {
    let mut broker = Broker::start(&["log.segment.bytes=30000"]);
    let topic = &broker.client().create("t", 3, &[]);
    for (end, path) in [Broker::kill, Broker::kill, Broker::stop, Broker::kill]
        .into_iter()
        .zip(["pwrite", "uring", "uring", "uring"])
    {
        let target = (0..3).map(|partition| broker.client().offset(topic, partition, LATEST)).max().unwrap()
            as usize
            + 100;
        let acknowledged = [const { AtomicUsize::new(0) }; 3];
        let setup = std::thread::scope(|scope| {
            for (partition, count) in (0..).zip(&acknowledged) {
                let client = broker.client();
                scope.spawn(move || produce_until_cut_off(client, topic, partition, count));
            }
            wait_until("the load runs", || {
                acknowledged.iter().all(|count| count.load(Ordering::Relaxed) >= target)
            });
            end(broker)
        });
        broker = setup.set(&format!("spool.append.path={path}")).start();
        for (partition, count) in (0..).zip(acknowledged) {
            let stored = broker.client().read_values(topic, partition);
            assert!(stored.len() >= count.into_inner(), "partition {partition} lost acknowledged records");
            assert!((0..).zip(&stored).all(|(offset, value)| *value == noise(offset, 700)));
        }
    }
}

#[test]
fn a_torn_tail_is_cut_and_logged() {
    type Tear = fn(&Path, usize);
    let cases: [(&str, usize, Tear); 7] = [
        ("half a header", 39, |path, size| truncate(path, 39 * size + 20)),
        ("half a batch", 39, |path, size| truncate(path, 40 * size - 1)),
        ("zeros", 40, |path, size| truncate(path, 50 * size)),
        ("noise", 40, |path, size| write_at(path, 40 * size, &noise(1, 3000))),
        ("a batch again", 40, |path, size| write_at(path, 40 * size, &fs::read(path).unwrap()[..size])),
        ("a flipped byte", 39, |path, size| flip_byte(path, 40 * size - 9)),
        ("a hole", 20, |path, size| write_at(path, 20 * size + 100, &[0; 4096])),
    ];
    for (what, kept, tear) in cases {
        let (broker, topic, mut sent) = filled(&["spool.sync=background"]);
        let setup = broker.kill();
        pretend_power_cut(&setup.data());
        let segment = files(&setup.folder(&topic, 0), "log").remove(0);
        tear(&segment, batch_bytes());

        let broker = setup.start();
        let position = kept * batch_bytes();
        broker.expect_log(&["truncated", "t-0", file_name(&segment), &position.to_string()]);
        assert_eq!(fs::metadata(&segment).unwrap().len(), position as u64, "{what}");
        sent.truncate(kept);
        sent.extend(broker.client().fill(&topic, 0, 5, 300));
        let broker = broker.stop().start();
        assert!(broker.client().read_values(&topic, 0) == sent, "{what}");
        assert_eq!(broker.client().offset(&topic, 1, LATEST), 40);
        check_indexes(&segment);
    }
}

#[test]
fn a_missing_or_damaged_index_is_rebuilt() {
    type Harm = fn(&Path);
    let cases: [(&str, Harm); 5] = [
        ("missing", |path| fs::remove_file(path).unwrap()),
        ("empty", |path| truncate(path, 0)),
        ("cut short", |path| truncate(path, 13)),
        ("noise", |path| write_at(path, 0, &noise(1, fs::read(path).unwrap().len()))),
        ("one wrong byte", |path| flip_byte(path, 7)),
    ];
    let (broker, topic, sent) = filled(&["log.segment.bytes=6000"]);
    let log = broker.client().read_bytes(&topic, 0);
    let times: Vec<_> = split_batches(&log).iter().map(Stored::max_timestamp).collect();
    let setup = broker.stop();
    let segments = files(&setup.folder(&topic, 0), "log");
    for (what, harm) in cases {
        for (segment, kind) in [(&segments[1], "index"), (&segments[2], "timeindex"), (&segments[3], "index")]
        {
            harm(&segment.with_extension(kind));
        }
        let broker = setup.start();
        let mut client = broker.client();
        for (offset, value) in sent.iter().enumerate().rev() {
            let first = times.iter().position(|&time| time >= times[offset]).unwrap();
            assert_eq!(client.offset(&topic, 0, times[offset]), first as i64, "{what}");
            assert!(
                values(records(&client.fetch(&topic, 0, offset as i64)))[0] == *value,
                "{what}: offset {offset}"
            );
        }
        broker.expect_log(&["rebuilt", "t-0"]);
        broker.stop();
        for segment in &segments {
            let (offsets, times) = check_indexes(segment);
            assert!(offsets > 0 && times > 0, "{what}: {} has an empty index", file_name(segment));
        }
    }
}

#[track_caller]
fn assert_serves_all_but(broker: &Broker, topic: &Topic, sent: &[Vec<u8>], lost: std::ops::Range<usize>) {
    let mut client = broker.client();
    for (offset, value) in sent.iter().enumerate() {
        let data = client.fetch(topic, 0, offset as i64);
        if lost.contains(&offset) {
            assert_eq!(data.error_code, code::STORAGE_ERROR);
        } else {
            assert!(values(records(&data))[0] == *value, "offset {offset}");
        }
    }
    assert_eq!(client.offset(topic, 0, LATEST), sent.len() as i64);
}

#[test]
fn damage_before_the_recovery_point_is_reported_and_nothing_is_dropped() {
    for which in [1, 3] {
        let (broker, topic, sent) = filled(&["log.segment.bytes=6000"]);
        let setup = broker.stop();
        let folder = setup.folder(&topic, 0);
        let segment = files(&folder, "log").remove(which);
        let position = 3 * batch_bytes();
        flip_byte(&segment, position + 200);
        let before = log_bytes(&folder);

        for end in [Broker::stop, Broker::kill, Broker::stop] {
            let broker = setup.start();
            broker.expect_log(&["damaged", "t-0", file_name(&segment), &format!("position {position}")]);
            assert_serves_all_but(&broker, &topic, &sent, 10 * which + 3..10 * which + 4);
            end(broker);
            assert!(log_bytes(&folder) == before, "the damaged partition's segments were changed");
        }

        flip_byte(&segment, position + 200);
        assert_eq!(setup.start().client().read_values(&topic, 0), sent, "a repaired file serves again");
    }
}

#[test]
fn records_missing_before_the_recovery_point_are_damage_too() {
    type Loss = fn(&Path);
    let shorten: Loss = |path| truncate(path, 5 * batch_bytes());
    let remove: Loss = |path| fs::remove_file(path).unwrap();
    for (which, lose, lost) in
        [(1, shorten, 15..20), (3, shorten, 35..40), (1, remove, 10..20), (3, remove, 30..40)]
    {
        let (broker, topic, sent) = filled(&["log.segment.bytes=6000"]);
        let setup = broker.stop();
        lose(&files(&setup.folder(&topic, 0), "log")[which]);
        let broker = setup.start();
        assert_serves_all_but(&broker, &topic, &sent, lost);
        broker.expect_log(&["damaged", "t-0"]);
    }
}

#[test]
fn a_lost_or_damaged_checkpoint_costs_a_scan_and_no_records() {
    let (mut broker, topic, sent) = filled(&["log.segment.bytes=6000"]);
    let harms: [fn(&Path); 3] = [
        |path| fs::remove_file(path).unwrap(),
        |path| truncate(path, 3),
        |path| write_at(path, 0, &noise(1, fs::read(path).unwrap().len())),
    ];
    for harm in harms {
        let setup = broker.stop();
        harm(&setup.folder(&topic, 0).join("spool.checkpoint"));
        broker = setup.start();
        assert_eq!(broker.metric(SCANNED), 40 * batch_bytes() as u64);
        assert_eq!(broker.client().read_values(&topic, 0), sent);
    }
}

#[test]
fn recovery_uses_as_many_threads_as_it_is_given() {
    let mut broker = Broker::start(&[]);
    let topic = broker.client().create("t", 8, &[]);
    for (round, threads) in [1, 3].into_iter().enumerate() {
        for partition in 0..8 {
            broker.client().fill(&topic, partition, 1, 100);
        }
        broker = broker.kill().set(&format!("num.recovery.threads.per.data.dir={threads}")).start();
        assert_eq!(broker.metric("spool_recovery_threads"), threads);
        assert!((0..8).all(|partition| broker.client().read_values(&topic, partition).len() == round + 1));
    }
}
