//! A partition's folder: recovery, reads, compaction and `spool log verify`, over segments, indexes, the
//! checkpoint and the other small files. A part's tag names the file that it is appended to.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use super::{NOW_MS, RAW, SETTINGS, batch::sealed, part, parts};
use crate::broker::ids::PartitionKey;
use crate::broker::replica::StoredPartition;
use crate::config::TopicSettings;
use crate::protocol::batch::{self, BatchHeader};
use crate::protocol::compression::Codec;
use crate::protocol::marker::{Marker, Producer};
use crate::protocol::records::BatchBuilder;
use crate::storage::{Log, Obstacle, Pass, Reach, Step, Warmed, inspect};

const FILES: [&str; 10] = [
    "00000000000000000000.log",
    "00000000000000000006.log",
    "00000000000000000000.index",
    "00000000000000000006.index",
    "00000000000000000000.timeindex",
    "00000000000000000006.timeindex",
    "spool.checkpoint",
    "spool.compacted",
    "spool.watermark",
    "spool.aborted.1-2",
];

static TOPIC: LazyLock<TopicSettings> = LazyLock::new(|| TopicSettings {
    index_interval_bytes: 100,
    compact: true,
    min_dirty_millionths: 0,
    ..SETTINGS.topic(&Default::default())
});

/// Syncs cost nothing on a tmpfs.
fn unpack(input: &[u8]) -> tempfile::TempDir {
    let mut files = BTreeMap::<_, Vec<u8>>::new();
    for (tag, bytes) in parts(input) {
        let name = FILES[usize::from(tag & !RAW) % FILES.len()];
        files.entry(name).or_default().extend(match name {
            _ if tag & RAW != 0 || name.ends_with("index") => bytes.to_vec(),
            _ if name.ends_with("log") => sealed(bytes),
            _ => [bytes, &crc32c::crc32c(bytes).to_be_bytes()].concat(),
        });
    }
    let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    for (name, bytes) in files {
        let mut file = File::create(dir.path().join(name)).unwrap();
        file.write_all(&bytes).unwrap();
        // A checkpoint with this time is trusted, whatever has become of the segment.
        file.set_modified(UNIX_EPOCH + Duration::from_millis(NOW_MS as u64)).unwrap();
    }
    dir
}

fn open(dir: &Path) -> Option<(StoredPartition, u64)> {
    StoredPartition::open(dir, PartitionKey(1), *TOPIC, Default::default()).ok()
}

pub fn run(input: &[u8]) {
    let dir = unpack(input);
    for folder in inspect::folders(dir.path()).unwrap_or_default() {
        let _ = folder.walk(&mut |_| ControlFlow::Continue(()));
    }
    let Some((mut partition, _)) = open(dir.path()) else { return };
    let log = partition.log_mut();
    read(log);
    compact(log);
    read(log);
    log.apply_retention(&TOPIC, log.end_offset(), NOW_MS);
    partition.close().expect("what has opened can close");
}

fn despite_obstacles<T>(log: &mut Log, read: impl Fn(&Log, &Warmed) -> Result<T, Obstacle>) -> Option<T> {
    let mut warmed = Warmed::default();
    for _ in 0..100 {
        match read(log, &warmed) {
            Ok(found) => return Some(found),
            Err(Obstacle::Closed(base_offset)) => {
                let opened = log.open_job(base_offset, &TOPIC)();
                log.opened(opened).ok()?;
            }
            Err(Obstacle::Cold(range)) => {
                let mut bytes = vec![0; range.len];
                range.file.file().read_exact_at(&mut bytes, range.position).ok()?;
                warmed.add(range, bytes);
            }
            Err(Obstacle::Failed(_)) => return None,
        }
    }
    panic!("a read gets no further");
}

fn read(log: &mut Log) {
    let (start, end) = (log.start_offset(), log.end_offset());
    for offset in (start..end).take(8).chain((start..end).rev().take(2)) {
        for (reach, max_bytes) in
            [(Reach::Before(offset + 1), 1), (Reach::Before(end), 1 << 16), (Reach::Everything, 200)]
        {
            let located = despite_obstacles(log, |log, warmed| log.locate(offset, reach, max_bytes, warmed));
            if let Some(range) = located.flatten().map(|located| located.range) {
                let size = range.file.file().metadata().unwrap().len();
                assert!(range.position + range.len as u64 <= size, "a range lies outside its file");
            }
        }
    }
    let by_time = despite_obstacles(log, |log, _| log.time_lookup(NOW_MS + 4));
    let largest = despite_obstacles(log, |log, _| log.max_timestamp_lookup());
    [by_time, largest].into_iter().flatten().flatten().for_each(|lookup| drop(lookup.run()));
}

fn compact(log: &mut Log) -> Option<()> {
    let mut pass = Pass::new(log.compaction_plan(&TOPIC, log.end_offset(), false, 2 * NOW_MS)?, 4096).ok()?;
    loop {
        match pass.step().ok()? {
            Step::Continue => {}
            Step::Replace(replacement) => {
                log.begin_swap(replacement);
                let done = log.checkpoint_job()?.run();
                log.checkpointed(done).ok()?;
            }
            Step::Finished(_) => return Some(()),
        }
    }
}

/// Two segments, each with a batch of a transaction, another of an idempotent producer, one of neither, and
/// a marker.
fn segments(codec: Codec) -> Vec<u8> {
    let mut input = Vec::new();
    for (tag, base_offset) in [(0, 0), (1, 6)] {
        let mut add = |header: BatchHeader, at, body: &[u8]| {
            let header = BatchHeader { base_offset: base_offset + at, leader_epoch: tag.into(), ..header };
            input.extend(part(tag, &[&header.encode(), body].concat()));
        };
        let producer = Producer { id: 7, epoch: 0 };
        for (at, count, producer_id) in [(0, 2, 7), (2, 2, 8), (4, 1, -1)] {
            let (mut builder, mut bytes) = (BatchBuilder::default(), Vec::new());
            for n in 0..count {
                builder.push(NOW_MS + base_offset + at + n, Some(b"key"), (at < 4).then_some(b"value"));
            }
            let built = builder.finish(codec, &mut bytes).unwrap();
            let mut header = BatchHeader { producer_id, producer_epoch: 0, base_sequence: 0, ..built };
            if producer_id == producer.id {
                header.set_transaction(producer, false);
            }
            add(header, at, &bytes[batch::HEADER_LEN..]);
        }
        let marker = Marker { producer, commits: tag == 0, coordinator_epoch: 0 }.batch(NOW_MS);
        add(marker.header, 5, marker.body());
    }
    input
}

/// The folder as a crash leaves it, and as a clean stop does.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for crashed in (0..5).filter_map(Codec::from_id).map(segments) {
        let (dir, mut stopped) = (unpack(&crashed), crashed.clone());
        open(dir.path()).unwrap().0.close().unwrap();
        for (tag, name) in (0..).zip(FILES).skip(2).take(5) {
            let bytes = fs::read(dir.path().join(name)).unwrap();
            stopped.extend(part(tag, &bytes[..bytes.len() - if name.ends_with("index") { 0 } else { 4 }]));
        }
        stopped.extend(
            [part(7, b"SPCO\0\x01\0\0\0\0\0\0\0\x06"), part(8, b"SPHW\0\x01\0\0\0\0\0\0\0\x06")].concat(),
        );
        let again = unpack(&stopped);
        let (mut partition, scanned) = open(again.path()).unwrap();
        assert_eq!((partition.log_mut().end_offset(), scanned), (12, 0));
        compact(partition.log_mut()).expect("the first segment is compacted");
        seeds.extend([crashed, stopped]);
    }
    seeds
}
