//! DeleteRecords moves the start of a log for good.

use crate::support::*;

/// The error code and the low watermark.
pub fn delete_at(
    client: &mut Client,
    version: i16,
    topic: &Topic,
    partition: i32,
    offset: i64,
) -> (i16, i64) {
    let reply = client.call(&delete_records_request(topic, partition, offset), version);
    (reply.topics[0].partitions[0].error_code, reply.topics[0].partitions[0].low_watermark)
}

#[test]
fn the_start_moves_into_a_batch_and_every_request_honours_it_after_a_kill() {
    let settings =
        ["log.segment.bytes=1500", "log.index.interval.bytes=200", "log.segment.delete.delay.ms=0"];
    let mut broker = Broker::start(&settings);
    let topic = broker.client().create("t", 1, &[]);
    let (start, mut random, mut times) = (now_ms() - HOUR_MS, Random(5), Vec::new());
    // Times fall, so the largest is always among the first to be deleted.
    for round in 0..20 {
        let stamps: Vec<_> = (0..4).map(|_| start - round * 10 + random.below(60) as i64).collect();
        broker.client().produce(&topic, 0, &Batch::of(vec![noise(0, 40); 4]).at(&stamps));
        times.extend(stamps);
    }
    for (first, version) in [2, 19, 23, 24, 45, 78].into_iter().zip((0..=2).cycle()) {
        assert_eq!(delete_at(&mut broker.client(), version, &topic, 0, first), (0, first));
        broker = broker.kill().start();
        let mut client = broker.client();
        assert_eq!(client.offset(&topic, 0, EARLIEST), first);
        assert_eq!(client.fetch(&topic, 0, first - 1).error_code, code::OFFSET_OUT_OF_RANGE);
        assert_eq!(client.fetch(&topic, 0, first).log_start_offset, first);
        assert_eq!(client.consume(&topic).len() as i64, 80 - first);
        let first_from = |time| (first..80).find(|offset| times[*offset as usize] >= time).unwrap_or(-1);
        for time in (start - 200..start + 70).step_by(7) {
            assert_eq!(client.offset(&topic, 0, time), first_from(time), "time {time} from {first}");
        }
        let largest = *times[first as usize..].iter().max().unwrap();
        assert_eq!(client.offset(&topic, 0, MAX_TIMESTAMP), first_from(largest), "from {first}");
        let segments = files(&broker.setup.folder(&topic, 0), "log");
        assert!(segments.get(1).is_none_or(|second| base_offset(second) > first));
    }
    assert_eq!(broker.client().try_produce(&topic, 0, &Batch::of(["new"]).encode()).log_start_offset, 78);
}

#[test]
fn deleting_everything_empties_the_log_and_frees_the_active_segment() {
    let broker = Broker::start(&["log.retention.check.interval.ms=10"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &["cleanup.policy="]);
    assert_eq!(delete_at(&mut client, 2, &topic, 0, -1), (0, 0));
    client.fill(&topic, 0, 5, 10);
    assert_eq!(delete_at(&mut client, 2, &topic, 0, -1), (0, 5));
    assert_eq!(
        [EARLIEST, LATEST, MAX_TIMESTAMP, 0].map(|time| client.offset(&topic, 0, time)),
        [5, 5, -1, -1]
    );
    let segments = || files(&broker.setup.folder(&topic, 0), "log");
    wait_until("the segment is gone", || segments().iter().map(|path| base_offset(path)).eq([5]));
    let sent = client.fill(&topic, 0, 1, 10);
    assert_eq!(broker.kill().start().client().read_values(&topic, 0), sent);
}

#[test]
fn a_refused_deletion_changes_nothing() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let (topic, compacted) = (client.create("t", 1, &[]), client.create("c", 1, &["cleanup.policy=compact"]));
    let internal = client.create("__consumer_offsets", 1, &[]);
    client.fill(&topic, 0, 4, 10);
    assert_eq!(delete_at(&mut client, 2, &topic, 0, 2), (0, 2));
    for (topic, partition, offset, expected) in [
        (&topic, 0, 1, (0, 2)),
        (&topic, 0, 5, (code::OFFSET_OUT_OF_RANGE, -1)),
        (&topic, 0, -2, (code::OFFSET_OUT_OF_RANGE, -1)),
        (&topic, 1, 0, (code::UNKNOWN_TOPIC_OR_PARTITION, -1)),
        (&Topic::missing(), 0, 0, (code::UNKNOWN_TOPIC_OR_PARTITION, -1)),
        (&compacted, 0, 99, (code::POLICY_VIOLATION, -1)),
        (&internal, 0, 0, (code::INVALID_TOPIC, -1)),
    ] {
        assert_eq!(
            delete_at(&mut client, 2, topic, partition, offset),
            expected,
            "{} at {offset}",
            topic.name
        );
    }
    assert_eq!(client.offset(&topic, 0, EARLIEST), 2);
}

#[test]
fn a_deletion_that_cannot_be_stored_is_not_acknowledged() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    client.fill(&topic, 0, 4, 10);
    let obstacle = broker.setup.folder(&topic, 0).join("spool.checkpoint.draft");
    std::os::unix::fs::symlink("/dev/full", &obstacle).unwrap();
    for _ in 0..2 {
        assert_eq!(delete_at(&mut client, 2, &topic, 0, 3), (code::STORAGE_ERROR, -1));
    }
    std::fs::remove_file(&obstacle).unwrap();
    assert_eq!(delete_at(&mut client, 2, &topic, 0, 3), (0, 3));
    assert_eq!(broker.kill().start().client().offset(&topic, 0, EARLIEST), 3);
}
