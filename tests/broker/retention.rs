//! Retention by time and by size.

use crate::support::*;

/// Each batch of 600 bytes fills a segment.
fn start(settings: &[&str]) -> Broker {
    Broker::start(&[&["log.segment.bytes=1024", "log.retention.check.interval.ms=20"], settings].concat())
}

fn produce_aged(client: &mut Client, topic: &Topic, ages_in_hours: &[i64]) {
    for age in ages_in_hours {
        client.produce(topic, 0, &Batch::of([noise(0, 600)]).at(&[now_ms() - age * HOUR_MS]));
    }
}

/// Returns once a whole round of retention has run: a new expired record has gone twice over on each shard.
fn await_retention(client: &mut Client) {
    let canary = client.create("canary", 2, &["retention.ms=1", "cleanup.policy=delete"]);
    for end in 1..=2 {
        for partition in 0..2 {
            client.fill(&canary, partition, 1, 10);
            wait_until("the canary expires", || client.offset(&canary, partition, EARLIEST) == end);
        }
    }
}

#[test]
fn expired_segments_go_from_the_start_only() {
    for setting in ["log.retention.hours=2", "log.retention.minutes=120", "log.retention.ms=7200000"] {
        let broker = start(&[setting]);
        let mut client = broker.client();
        let topic = client.create("t", 1, &[]);
        produce_aged(&mut client, &topic, &[4, 3, 1, 5, 0]);
        await_retention(&mut client);
        wait_until("the log starts at 2", || client.offset(&topic, 0, EARLIEST) == 2);
        assert_eq!(client.fetch(&topic, 0, 1).error_code, code::OFFSET_OUT_OF_RANGE);
        assert_eq!(client.fetch(&topic, 0, 2).log_start_offset, 2);
        assert_eq!(client.offset(&topic, 0, 0), 2);
        assert_eq!(client.try_produce(&topic, 0, &Batch::of(["x"]).encode()).log_start_offset, 2);
    }
}

#[test]
fn a_log_that_expires_whole_keeps_its_offsets() {
    let mut broker = start(&["log.retention.hours=1"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    produce_aged(&mut client, &topic, &[2, 2, 2]);
    wait_until("the log is empty", || client.offset(&topic, 0, EARLIEST) == 3);
    for end in [Broker::kill, Broker::stop] {
        broker = end(broker).start();
        wait_until("the log is empty", || broker.client().offset(&topic, 0, EARLIEST) == 3);
        assert_eq!(broker.client().offset(&topic, 0, LATEST), 3);
    }
    assert_eq!(broker.client().produce(&topic, 0, &Batch::of(["next"])), 3);
}

#[test]
fn retention_by_size_keeps_at_least_the_limit() {
    let broker = start(&["log.retention.bytes=2500"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let sent = client.fill(&topic, 0, 10, 600);
    await_retention(&mut client);
    wait_until("four segments are left", || client.offset(&topic, 0, EARLIEST) == 6);
    assert_eq!(client.read_values(&topic, 0), sent[6..]);
    assert_eq!(broker.stop().start().client().read_values(&topic, 0), sent[6..]);
}

#[test]
fn a_topics_own_settings_win_also_after_a_restart() {
    let broker = start(&["log.retention.hours=1", "log.retention.bytes=1000"]);
    let mut client = broker.client();
    let topics = [
        client.create("unlimited", 1, &["retention.ms=-1", "retention.bytes=-1"]),
        client.create("compacted", 1, &["cleanup.policy=compact"]),
    ];
    let broker = broker.kill().start();
    let mut client = broker.client();
    let mut batch = Batch::of([noise(0, 600)]).at(&[now_ms() - 5 * HOUR_MS]);
    for key in 0..4 {
        batch.records[0].key = Some(vec![key]);
        for topic in &topics {
            client.produce(topic, 0, &batch);
        }
    }
    await_retention(&mut client);
    assert_eq!(topics.map(|topic| client.read_values(&topic, 0).len()), [4, 4]);
}

#[test]
fn nothing_expires_before_the_check_interval() {
    let broker = start(&["log.retention.hours=1", "log.retention.check.interval.ms=3600000"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    produce_aged(&mut client, &topic, &[2, 2, 2]);
    client.expect_silence();
    assert_eq!(client.offset(&topic, 0, EARLIEST), 0);
    let broker = broker.stop().set("log.retention.check.interval.ms=20").start();
    wait_until("the log expires", || broker.client().offset(&topic, 0, EARLIEST) == 3);
}

#[test]
fn deleted_files_stay_for_the_delete_delay() {
    let broker = start(&["log.retention.hours=1", "log.segment.delete.delay.ms=3600000"]);
    let mut client = broker.client();
    let topics = [client.create("slow", 1, &[]), client.create("quick", 1, &["file.delete.delay.ms=50"])];
    for topic in &topics {
        produce_aged(&mut client, topic, &[2, 2, 0]);
        wait_until("two segments expire", || client.offset(topic, 0, EARLIEST) == 2);
    }
    let [slow, quick] = topics.map(|topic| broker.setup.folder(&topic, 0));
    wait_until("the quick topic's files are gone", || {
        ["log", "index", "timeindex"]
            .iter()
            .all(|kind| files(&quick, kind).iter().all(|file| base_offset(file) == 2))
            && files(&quick, "deleted").is_empty()
    });
    assert_eq!(files(&slow, "log").len(), 1);
    assert!(slow.join("00000000000000000000.log.deleted").exists());

    let _broker = broker.kill().set("log.segment.delete.delay.ms=0").start();
    wait_until("the next start removes what was left", || files(&slow, "deleted").is_empty());
}
