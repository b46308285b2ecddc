//! Whatever spool acknowledges or writes, Java's own decoders read.

use std::net::SocketAddr;
use std::process::Command;

use crate::probe::Probe;
use crate::support::*;

/// What `ReadBatches.java` says of each batch.
fn read_in_java(batches: &[&[u8]]) -> Vec<String> {
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let sized = batches.iter().map(|batch| [&(batch.len() as u32).to_be_bytes(), *batch].concat());
    std::fs::write(&file, sized.collect::<Vec<_>>().concat()).unwrap();
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/kafka.sh"))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/differential/ReadBatches.java"))
        .arg(file.path())
        .env("KAFKA_OPTS", "-XX:TieredStopAtLevel=1")
        .output()
        .unwrap();
    let lines: Vec<_> = String::from_utf8_lossy(&output.stdout).lines().map(str::to_owned).collect();
    assert_eq!(lines.len(), batches.len(), "{}", String::from_utf8_lossy(&output.stderr));
    lines
}

/// Kafka takes some of what spool refuses, and calls a codec's error unknown. Otherwise they agree.
pub fn compare_errors(kafka: SocketAddr, spool: SocketAddr) {
    let mut brokers = [kafka, spool].map(Probe::new).map(|mut probe| (probe.create("framed", 1, &[]), probe));
    for frame in frames() {
        let [theirs, ours] = brokers
            .each_mut()
            .map(|(topic, probe)| probe.client.try_produce(topic, 0, &frame.batch).error_code);
        let is_stricter = frame.verdict != Verdict::Taken && [0, -1].contains(&theirs);
        assert!(ours == theirs || is_stricter, "{}: spool {ours}, Kafka {theirs}", frame.name);
    }
}

#[test]
#[ignore = "needs Java and Maven"]
fn each_frames_verdict_is_javas() {
    let frames = frames();
    let said = read_in_java(&Vec::from_iter(frames.iter().map(|frame| &frame.batch[..])));
    let wrong: Vec<_> = (frames.iter().zip(said))
        .filter(|(frame, said)| said.starts_with("unreadable") != (frame.verdict == Verdict::Unreadable))
        .map(|(frame, said)| format!("{} is {:?}, and Java says {said}", frame.name, frame.verdict))
        .collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
#[ignore = "needs Java and Maven"]
fn java_reads_each_damaged_frame_that_is_acknowledged() {
    let broker = Broker::start(&["spool.sync=background"]);
    let (mut client, mut random) = (broker.client(), Random(14));
    let topic = client.create("t", 1, &[]);
    for frame in frames().iter().filter(|frame| (HEADER_BYTES + 1..2000).contains(&frame.batch.len())) {
        let damaged = (0..100).map(|_| {
            let mut body = frame.batch[HEADER_BYTES..].to_vec();
            // The framing is at the two ends.
            let near = random.below(body.len().min(24));
            let at = [near, body.len() - 1 - near, random.below(body.len())][random.below(3)];
            match random.below(4) {
                0 => body[at] = random.number() as u8,
                1 => _ = body.remove(at),
                2 => body.insert(at, 0),
                _ => body[at] ^= 1 << random.below(8),
            }
            let batch = [&frame.batch[..HEADER_BYTES], &body].concat();
            (0, patched(batch, LENGTH_AT, &((HEADER_BYTES - 12 + body.len()) as u32).to_be_bytes()))
        });
        client.call(&produce_request(&topic, &damaged.collect::<Vec<_>>()), PRODUCE);
    }
    let log = client.read_bytes(&topic, 0);
    let batches: Vec<_> = split_batches(&log).iter().map(|batch| batch.bytes).collect();
    assert!(batches.len() > 500, "only {} were taken", batches.len());
    for (batch, said) in batches.iter().zip(read_in_java(&batches)) {
        assert!(said.starts_with("1 "), "{said}: {batch:02x?}");
    }
    println!("Java has read {} damaged frames", batches.len());
}

#[test]
#[ignore = "needs Java and Maven"]
fn java_reads_what_recompression_and_compaction_write() {
    let broker = Broker::start(&["log.cleaner.backoff.ms=10", "message.max.bytes=10000000"]);
    let (mut client, mut random, mut log) = (broker.client(), Random(14), Vec::new());
    let prose: Vec<_> =
        (0..60_000).flat_map(|_| ["offset ", "a ", "log "][random.below(3)].bytes()).collect();
    for name in ["gzip", "snappy", "lz4", "zstd"] {
        let topic = client.create(name, 1, &[&format!("compression.type={name}")]);
        // Around the sizes of blocks, and beyond zstd's window.
        let values = (65_510..65_540).chain([0, 20, 32_760]).map(|length| prose[..length].to_vec());
        for (key, value) in values.chain([noise(1, 200_000), prose.repeat(12)]).enumerate() {
            let key = key.to_string();
            client.produce(&topic, 0, &keyed(&[(&key, Some(&value)), ("same", None)]));
        }
        let before = client.read_bytes(&topic, 0);
        let compact = edits((2, name), &["cleanup.policy=compact", "max.compaction.lag.ms=1"]);
        assert_eq!(client.call(&alter_request([compact]), 1).responses[0].error_code, 0);
        wait_until("the log is compacted", || client.read_bytes(&topic, 0)[COUNT_AT + 3] == 1);
        log.extend([before, client.read_bytes(&topic, 0)].concat());
    }
    let batches: Vec<_> = split_batches(&log).iter().map(|batch| batch.bytes).collect();
    for (batch, said) in batches.iter().zip(read_in_java(&batches)) {
        let records = decode_records(batch);
        let values: Vec<_> = records.iter().flat_map(|record| record.value.clone()).collect();
        assert_eq!(said, format!("{} {}", records.len(), crc32c::crc32c(&values.concat())));
    }
}
