//! ListOffsets: the ends of the log, and the exact record for a time.

use crate::support::*;

#[test]
fn an_empty_log_has_ends_but_no_times() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    assert_eq!(
        [EARLIEST, LATEST, MAX_TIMESTAMP, 0].map(|time| client.offset(&topic, 0, time)),
        [0, 0, -1, -1]
    );
    assert_eq!(client.list_offset(&topic, 1, LATEST).error_code, code::UNKNOWN_TOPIC_OR_PARTITION);
    assert_eq!(client.list_offset(&Topic::missing(), 0, LATEST).error_code, code::UNKNOWN_TOPIC_OR_PARTITION);
}

/// Times drift upwards but jump about, within batches of every codec and across segments.
#[test]
fn a_time_finds_the_first_record_at_or_after_it() {
    let mut broker = Broker::start(&["log.segment.bytes=3000", "log.index.interval.bytes=300"]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    let start = now_ms() - HOUR_MS;
    let mut random = Random(3);
    let mut times = Vec::new();
    for (round, codec) in (0..60).zip([Codec::None].into_iter().chain(Codec::COMPRESSING).cycle()) {
        let stamps: Vec<_> = (0..4).map(|_| start + round * 10 + random.below(80) as i64).collect();
        client.produce(&topic, 0, &Batch::of(vec![noise(0, 40); 4]).at(&stamps).compressed(codec));
        times.extend(stamps);
    }
    let newest = *times.iter().max().unwrap();
    client.produce(&topic, 0, &Batch::of(["a tie", "an old one"]).at(&[newest, start]));
    times.extend([newest, start]);

    let check = |broker: &Broker| {
        let mut client = broker.client();
        let first_from =
            |time| times.iter().position(|&t| t >= time).map_or((-1, -1), |at| (at as i64, times[at]));
        for time in (start - 1..newest).step_by(3).chain([0, newest, newest + 1, i64::MAX]) {
            let found = client.list_offset(&topic, 0, time);
            assert_eq!(
                (found.error_code, (found.offset, found.timestamp)),
                (0, first_from(time)),
                "time {time}"
            );
        }
        let found = client.list_offset(&topic, 0, MAX_TIMESTAMP);
        assert_eq!((found.offset, found.timestamp), first_from(newest));
    };
    check(&broker);
    for end in [Broker::kill, Broker::stop] {
        broker = end(broker).start();
        check(&broker);
    }
}
