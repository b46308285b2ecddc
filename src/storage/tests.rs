//! A log against a model of it, through appends, rolls, crashes and damage.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::config::TopicSettings;
use crate::io::FileRange;
use crate::protocol::batch::{BatchHeader, HEADER_LEN};
use crate::protocol::compression::Codec;
use crate::protocol::marker::Marker;
use crate::protocol::records::BatchBuilder;
use crate::protocol::wire::{Malformed, Reader};

/// A batch's header, and all its bytes.
type Batch = (BatchHeader, Vec<u8>);

#[derive(Default)]
pub struct Seen {
    /// How many there are, so that a batch replayed twice or not at all shows.
    records: i64,
    /// The offset and the epoch of each replayed batch that has records.
    pub batches: Vec<(i64, i32)>,
}

impl Replay for Seen {
    fn restore(&mut self, snapshot: &[u8]) -> Result<(), Malformed> {
        Reader::new(snapshot, false).i64().map(|count| self.records = count)
    }

    fn replay(&mut self, batch: &BatchHeader, _: Option<Marker>) {
        self.records += i64::from(batch.record_count);
        self.batches.extend((batch.record_count > 0).then_some((batch.base_offset, batch.leader_epoch)));
    }

    fn snapshot(&self) -> Vec<u8> {
        state_at(self.records)
    }
}

/// The snapshot of a log that has a record at each offset before `end`.
fn state_at(end: i64) -> Vec<u8> {
    end.to_be_bytes().to_vec()
}

pub fn default_settings() -> TopicSettings {
    crate::config::load(None, &[]).unwrap().0.topic(&Default::default())
}

pub fn finish_batch(mut builder: BatchBuilder, codec: Codec, base_offset: i64, leader_epoch: i32) -> Batch {
    let mut bytes = Vec::new();
    let header = BatchHeader { base_offset, leader_epoch, ..builder.finish(codec, &mut bytes).unwrap() };
    bytes[..HEADER_LEN].copy_from_slice(&header.encode());
    (header, bytes)
}

/// With a record for each of the timestamps.
pub fn batch_of(base_offset: i64, leader_epoch: i32, timestamps: &[i64], value: &[u8]) -> Batch {
    let mut builder = BatchBuilder::default();
    timestamps.iter().for_each(|time| builder.push(*time, None, Some(value)));
    finish_batch(builder, Codec::None, base_offset, leader_epoch)
}

pub fn roll(log: &mut Log, settings: &TopicSettings) {
    let rolled = log.roll_job(settings)().unwrap();
    log.rolled(rolled, state_at(log.end_offset()));
}

/// Writes the batch, and leaves it to the caller to record it.
pub fn write(log: &mut Log, settings: &TopicSettings, (header, bytes): &Batch) {
    if log.must_roll_before(header, 0, settings, 0) {
        roll(log, settings);
    }
    if log.append_target().is_none() {
        open(log, settings, log.active_base_offset()).unwrap();
    }
    let (file, position) = log.append_target().unwrap();
    file.file().write_all_at(bytes, position).unwrap();
}

/// What a consumer gets that may read up to the end of the log.
pub fn fetch(
    log: &mut Log,
    settings: &TopicSettings,
    offset: i64,
    most: usize,
) -> Result<FileRange, LogError> {
    let read = |log: &Log| log.locate(offset, Reach::Before(log.end_offset()), most, &Warmed::default());
    Ok(despite_obstacles(log, settings, read)?.unwrap().range)
}

pub fn bytes_of(range: &FileRange) -> Vec<u8> {
    let mut bytes = vec![0; range.len];
    range.file.file().read_exact_at(&mut bytes, range.position).unwrap();
    bytes
}

pub fn first_at_time(log: &mut Log, settings: &TopicSettings, time: i64) -> Option<usize> {
    let lookup = despite_obstacles(log, settings, |log| log.time_lookup(time)).unwrap()?;
    lookup.run().unwrap().map(|found| found.offset as usize)
}

fn open(log: &mut Log, settings: &TopicSettings, base_offset: i64) -> Result<(), LogError> {
    log.opened(log.open_job(base_offset, settings)()).map(drop)
}

pub fn despite_obstacles<T>(
    log: &mut Log,
    settings: &TopicSettings,
    read: impl Fn(&Log) -> Result<T, Obstacle>,
) -> Result<T, LogError> {
    loop {
        match read(log) {
            Ok(found) => return Ok(found),
            Err(Obstacle::Closed(base_offset)) => open(log, settings, base_offset)?,
            Err(Obstacle::Cold(range)) => {
                drop(range.file.file().read_at(&mut vec![0; range.len], range.position))
            }
            Err(Obstacle::Failed(error)) => return Err(error),
        }
    }
}

struct Model {
    dir: tempfile::TempDir,
    settings: TopicSettings,
    batches: Vec<Batch>,
    timestamps: Vec<i64>,
    past: LogHistory,
}

impl Model {
    fn new(segment_bytes: u64, index_interval_bytes: u64) -> (Self, Log) {
        let settings = TopicSettings { segment_bytes, index_interval_bytes, ..default_settings() };
        let (dir, past) = (tempfile::tempdir().unwrap(), LogHistory::default());
        let model = Self { dir, settings, batches: Vec::new(), timestamps: Vec::new(), past };
        let log = model.recover().log;
        (model, log)
    }

    fn recover(&self) -> Recovered {
        let mut seen = Seen::default();
        let recovered = recover(self.dir.path(), &self.settings, self.past, &mut seen).unwrap();
        assert!(seen.records == recovered.log.end_offset() || recovered.log.is_state_partial());
        recovered
    }

    /// Every offset outside `hole` is read with the right bytes and none of the hole's, and none inside it is.
    fn check_around(&self, log: &mut Log, hole: &std::ops::Range<i64>) {
        for (header, bytes) in &self.batches {
            let fetched = fetch(log, &self.settings, header.base_offset, 1 << 20);
            assert_eq!(fetched.is_err(), hole.contains(&header.base_offset));
            let Ok(stored) = &fetched.map(|range| bytes_of(&range)) else { continue };
            assert!(stored.starts_with(bytes));
            let all: Vec<_> = crate::protocol::batch::batches(stored).map(|batch| batch.unwrap().0).collect();
            assert!(all.iter().all(|batch| !hole.contains(&batch.base_offset)));
            assert_eq!(all.iter().map(|batch| batch.size).sum::<usize>(), stored.len());
        }
    }

    fn append(&mut self, log: &mut Log, timestamps: &[i64], value_len: usize) {
        let batch = batch_of(log.end_offset(), -1, timestamps, &vec![7; value_len]);
        write(log, &self.settings, &batch);
        if value_len.is_multiple_of(2) {
            log.note_recent_write(&batch.0);
        }
        log.record_append(&batch.0, &self.settings);
        if log.has_index_entries_to_write() {
            log.indexes_written(log.index_job()().unwrap());
        }
        self.batches.push(batch);
        self.timestamps.extend(timestamps);
    }

    /// Also checks that the segment's summary is what a scan makes of it.
    fn truncate(&mut self, log: &mut Log, offset: i64) {
        let is_shallow = log.is_shallow_truncation(offset);
        let truncated = log.truncate_job(offset, is_shallow, &self.settings, |end| Ok(state_at(end)))();
        log.truncated(truncated.unwrap());
        self.batches.retain(|(header, _)| header.next_offset() <= offset);
        self.timestamps.truncate(self.batches.last().map_or(0, |(last, _)| last.next_offset() as usize));
        let summary = log.active().summary;
        let start = segment::Segment::empty(summary.base_offset, 0);
        let scanned = scan::scan_on(self.dir.path(), start, i64::MAX, 0, |_, _| {}).unwrap().segment.summary;
        assert_eq!(summary, segment::Summary { modified: summary.modified, ..scanned });
    }

    fn mark_end(&self, log: &mut Log, with_indexes: bool) {
        log.mark_end(state_at(log.end_offset()));
        if with_indexes && log.has_index_entries_to_write() {
            log.indexes_written(log.index_job()().unwrap());
        }
        let job = log.checkpoint_job().unwrap();
        log.checkpointed(job.run()).unwrap();
    }

    fn close(&self, log: Log) {
        let state = state_at(log.end_offset());
        log.close(state).unwrap();
    }

    fn check(&self, log: &mut Log) {
        assert_eq!(log.end_offset(), self.timestamps.len() as i64);
        for (header, bytes) in &self.batches {
            for offset in [header.base_offset, header.last_offset()] {
                let range = fetch(log, &self.settings, offset, 1).unwrap();
                assert_eq!(&bytes_of(&range), bytes, "offset {offset}");
            }
        }
        for target in (0..1100).step_by(37) {
            let found = first_at_time(log, &self.settings, target);
            assert_eq!(found, self.timestamps.iter().position(|time| *time >= target), "time {target}");
        }
    }

    fn files(&self, extension: &str) -> Vec<PathBuf> {
        let names = files::list(self.dir.path()).unwrap().into_iter();
        names.filter(|name| name.ends_with(extension)).map(|name| self.dir.path().join(name)).collect()
    }

    /// Forty batches over several segments.
    fn filled() -> (Self, Log) {
        let (mut model, mut log) = Self::new(1500, 200);
        (0..40).for_each(|n| model.append(&mut log, &[n * 25 + 30, n * 25], 30));
        (model, log)
    }
}

/// Changes a byte, and the file's time with it even where the clock is coarse.
fn flip(path: &Path, at: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[at] ^= 0x10;
    fs::write(path, bytes).unwrap();
    fs::File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
}

#[derive(Clone, Debug)]
enum Step {
    Append(Vec<i64>, usize),
    Truncate(i64),
    Checkpoint,
    MarkEnd { with_indexes: bool },
    Restart,
    Crash { torn: Vec<u8> },
    LoseIndex(usize),
    DamageIndex(usize),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        20 => (vec(0..1000i64, 1..4), 0..200usize).prop_map(|(times, len)| Step::Append(times, len)),
        3 => (1..12i64).prop_map(Step::Truncate),
        2 => Just(Step::Checkpoint),
        3 => any::<bool>().prop_map(|with_indexes| Step::MarkEnd { with_indexes }),
        1 => Just(Step::Restart),
        2 => vec(any::<u8>(), 0..100).prop_map(|torn| Step::Crash { torn }),
        1 => any::<usize>().prop_map(Step::LoseIndex),
        1 => any::<usize>().prop_map(Step::DamageIndex),
    ]
}

proptest! {
    #![proptest_config(crate::protocol::seeded_cases(40))]

    #[test]
    fn every_batch_is_found_by_offset_and_time_after_any_history(steps in vec(step(), 1..80)) {
        let (mut model, mut log) = Model::new(2000, 300);
        for step in steps {
            match step {
                Step::Append(times, len) => model.append(&mut log, &times, len),
                Step::Truncate(records) => {
                    let offset = log.end_offset() - records;
                    model.truncate(&mut log, offset.max(0));
                }
                Step::Checkpoint => {
                    if let Some(job) = log.checkpoint_job() {
                        log.checkpointed(job.run()).unwrap();
                    }
                }
                Step::MarkEnd { with_indexes } => model.mark_end(&mut log, with_indexes),
                Step::Restart => {
                    model.close(log);
                    let recovered = model.recover();
                    prop_assert_eq!(recovered.scanned, 0);
                    log = recovered.log;
                }
                Step::Crash { torn } => {
                    let last = model.files(".log").pop().unwrap();
                    fs::write(&last, [fs::read(&last).unwrap(), torn].concat()).unwrap();
                    log = model.recover().log;
                }
                Step::LoseIndex(which) | Step::DamageIndex(which) => {
                    model.close(log);
                    let indexes = model.files("index");
                    let path = &indexes[which % indexes.len()];
                    match fs::metadata(path).unwrap().len() as usize {
                        len @ 1.. if matches!(step, Step::DamageIndex(_)) => flip(path, which % len),
                        _ => fs::remove_file(path).unwrap(),
                    }
                    log = model.recover().log;
                }
            }
        }
        model.check(&mut log);
    }

    #[test]
    fn a_bad_byte_costs_one_batch_unless_a_power_cut_may_have_left_it(which: usize, at: usize, stop in 0..3usize) {
        let (mut model, log) = Model::filled();
        let stop = [Stop::Closed, Stop::Killed, Stop::Unknown][stop];
        model.past = LogHistory { stop, is_replicated: true, ..LogHistory::default() };
        if stop == Stop::Closed {
            model.close(log);
        }
        let logs = model.files(".log");
        let path = &logs[which % logs.len()];
        let size = model.batches[0].1.len();
        // No checksum covers the leader epoch, in bytes 12 to 15.
        let at = Some(at % fs::metadata(path).unwrap().len() as usize).filter(|at| !(12..16).contains(&(at % size)));
        let at = at.unwrap_or(0);
        flip(path, at);
        let before: Vec<_> = logs.iter().map(|path| fs::read(path).unwrap()).collect();
        let (mut log, bad) = (model.recover().log, before[..which % logs.len()].concat().len() / size + at / size);
        if stop == Stop::Unknown || (stop == Stop::Killed && bad + 1 == model.batches.len()) {
            model.batches.truncate(bad);
            model.timestamps.truncate(2 * bad);
            model.check(&mut log);
        } else {
            let hole = 2 * bad as i64..2 * bad as i64 + 2;
            prop_assert_eq!(log.damaged_offsets(), std::slice::from_ref(&hole));
            prop_assert!(logs.iter().map(|path| fs::read(path).unwrap()).eq(before));
            model.check_around(&mut log, &hole);
            model.close(log);
            prop_assert_eq!(model.recover().log.damaged_offsets(), [hole]);
        }
    }
}

#[test]
fn a_flipped_offset_between_gaps_never_moves_a_batch() {
    let (dir, offsets) = (tempfile::tempdir().unwrap(), [0, 2, 4, 9, 11, 20]);
    let batches = offsets.map(|offset| batch_of(offset, 0, &[0, 0], b"value"));
    let mut good = segment::Segment::empty(0, 0);
    batches.iter().for_each(|(header, _)| good.record(header, 1000));
    let size = batches[0].1.len();
    for (which, bit) in (0..offsets.len()).flat_map(|which| (0..8).map(move |bit| (which, bit))) {
        let mut bytes: Vec<u8> = batches.iter().flat_map(|(_, bytes)| bytes.to_vec()).collect();
        bytes[which * size + 7] ^= 1 << bit;
        fs::write(files::path(dir.path(), 0, files::LOG), bytes).unwrap();
        let holes = segment_check::check_whole(dir.path(), good.summary, &[], 1000, |_, _| {}).unwrap().holes;
        let [hole] = &holes[..] else { panic!("bit {bit} of batch {which} makes {holes:?}") };
        assert!(
            hole.bytes.contains(&((which * size) as u64)) && hole.offsets.contains(&offsets[which]),
            "bit {bit} of batch {which} is outside {hole:?}"
        );
    }
}

#[test]
fn an_index_of_many_pages_is_searched_on_disk_and_in_memory() {
    let (mut model, mut log) = Model::new(1 << 30, 0);
    (0..2500).for_each(|n| model.append(&mut log, &[n / 3], 1));
    model.check(&mut log);
    let range = fetch(&mut log, &model.settings, 5, 100_000).unwrap();
    let size = model.batches[0].1.len();
    assert_eq!(range.len, 100_000 / size * size, "a large range ends with a whole batch");
    model.close(log);
    model.check(&mut model.recover().log);
}

#[test]
fn a_missing_segment_is_a_hole_unless_it_is_the_oldest_of_a_sole_replica() {
    let (mut model, log) = Model::filled();
    let offsets =
        [0, 2].map(|index| log.segments[index].base_offset()..log.segments[index].summary.end_offset);
    model.close(log);
    let logs = model.files(".log");
    [0, 2].into_iter().for_each(|index| fs::remove_file(&logs[index]).unwrap());
    let log = model.recover().log;
    assert_eq!((log.start_offset(), &log.damaged_offsets()[..]), (offsets[0].end, &offsets[1..]));
    model.past.is_replicated = true;
    let log = model.recover().log;
    assert_eq!((log.start_offset(), &log.damaged_offsets()[..]), (0, &offsets[..]));

    // Without its checkpoint, the shutdown record still tells where the log starts.
    fs::remove_file(&model.files(".checkpoint")[0]).unwrap();
    model.past.stop = Stop::Closed;
    model.past.held = Some(SyncedRange { start_offset: 0, end_offset: 80, last_epoch: 0 });
    let log = model.recover().log;
    assert_eq!(
        (log.start_offset(), &log.damaged_offsets()[..], log.is_state_partial()),
        (0, &offsets[..], true)
    );
}

#[test]
fn a_replicated_log_that_has_yet_to_store_a_checkpoint_starts_at_0() {
    let (mut model, mut log) = Model::new(1500, 200);
    (0..40).for_each(|n| model.append(&mut log, &[n], 30));
    model.files(".checkpoint").iter().for_each(|path| fs::remove_file(path).unwrap());
    fs::remove_file(&model.files(".log")[0]).unwrap();
    model.past = LogHistory { stop: Stop::Killed, is_replicated: true, ..LogHistory::default() };
    let (first, log) = (0..log.segments[1].base_offset(), model.recover().log);
    assert_eq!((log.start_offset(), log.damaged_offsets()), (0, vec![first]));
}

#[test]
fn the_loss_of_the_segment_with_the_recovery_point_costs_no_later_one() {
    let (mut model, mut log) = Model::new(1500, 200);
    model.mark_end(&mut log, true);
    (0..40).for_each(|n| model.append(&mut log, &[n], 30));
    fs::remove_file(&model.files(".log")[0]).unwrap();
    model.past.is_replicated = true;
    assert_eq!(model.recover().log.end_offset(), 40);
}

#[test]
fn a_damaged_checkpoint_costs_a_scan_and_permits_no_truncation_of_a_rolled_segment() {
    let (model, log) = Model::filled();
    let first = log.segments[1].base_offset();
    model.close(log);
    flip(&model.files(".checkpoint")[0], 20);
    model.check(&mut model.recover().log);
    flip(&model.files(".log")[1], 70);
    model.check_around(&mut model.recover().log, &(first..first + 2));
}

#[test]
fn no_single_bad_byte_of_a_checkpoint_brings_deleted_records_back() {
    let (model, mut log) = Model::filled();
    log.disk.raise_level(crate::config::Level::LATEST);
    log.delete_before(3);
    model.close(log);
    let path = &model.files(".checkpoint")[0];
    let good = fs::read(path).unwrap();
    for at in (0..good.len()).step_by(7) {
        flip(path, at);
        let Recovered { log, scanned, .. } = model.recover();
        assert_eq!((log.start_offset(), scanned), (3, 0));
        fs::write(path, &good).unwrap();
    }
}

#[test]
fn retention_keeps_the_replayed_state_of_what_it_drops() {
    let (mut model, mut log) = Model::filled();
    model.settings.retention_bytes = 1000;
    assert!(!log.apply_retention(&model.settings, i64::MAX, 0));
    let start = log.start_offset();
    let done = log.checkpoint_job().unwrap().run();
    assert!(start > 0 && !done.deleted.is_empty());
    assert_eq!(model.recover().log.start_offset(), start);
    assert_eq!(model.files(".deleted"), [] as [PathBuf; 0]);
}

#[test]
fn a_crash_inside_a_truncation_below_the_recovery_point_leaves_a_longer_part_of_the_same_log() {
    let (mut model, log) = Model::filled();
    model.close(log);
    let (batches, timestamps) = (model.batches.clone(), model.timestamps.clone());
    let logs: Vec<_> = model.files(".log").into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect();
    model.truncate(&mut model.recover().log, 30);
    model.check(&mut model.recover().log);
    for kept in model.files(".log").len()..=logs.len() {
        logs[..kept].iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
        let count = logs[..kept].iter().map(|(bytes, _)| bytes.len()).sum::<usize>() / batches[0].1.len();
        (model.batches, model.timestamps) = (batches[..count].into(), timestamps[..2 * count].into());
        model.check(&mut model.recover().log);
    }
}

#[test]
fn a_log_starts_over_at_any_offset() {
    for offset in [0, 30, 500] {
        let (model, mut log) = Model::filled();
        log.truncated(log.start_over_job(offset, &model.settings, state_at(offset))().unwrap());
        model.close(log);
        let Recovered { log, scanned, .. } = model.recover();
        assert_eq!((log.start_offset(), log.end_offset(), scanned), (offset, offset, 0));
        assert_eq!(model.files(".log").len(), 1);
    }
}

#[test]
fn neither_reads_nor_retention_go_past_the_stable_offset() {
    let (mut model, mut log) = Model::filled();
    let size = model.batches[0].1.len();
    for (offset, stable, batches) in [(0, 4, 2), (76, 78, 1), (76, 77, 0), (76, 80, 2)] {
        let read = |log: &Log| log.locate(offset, Reach::Before(stable), 1 << 20, &Warmed::default());
        let located = despite_obstacles(&mut log, &model.settings, read).unwrap();
        assert_eq!(located.map_or(0, |located| located.range.len), batches * size);
    }
    model.settings.retention_bytes = 0;
    let second = log.segments[1].summary;
    assert!(!log.apply_retention(&model.settings, second.end_offset - 1, 0));
    assert_eq!(log.start_offset(), second.base_offset);
}

#[test]
fn after_a_crash_only_what_follows_a_recovery_point_inside_a_segment_is_scanned() {
    for with_indexes in [true, false] {
        let (mut model, mut log) = Model::new(1 << 20, 200);
        (0..20).for_each(|n| model.append(&mut log, &[n * 25], 30));
        model.mark_end(&mut log, with_indexes);
        let marked = log.active_size();
        model.append(&mut log, &[900], 300);
        assert_eq!(log.bytes_to_scan(), log.active_size() - marked);
        assert_eq!(model.recover().scanned, log.active_size() - marked);

        // Indexes that a power cut has taken cost a whole scan, and so does a file that ends too soon.
        fs::write(&model.files(".timeindex")[0], []).unwrap();
        let Recovered { log: mut recovered, scanned, .. } = model.recover();
        assert_eq!(scanned, log.active_size());
        model.check(&mut recovered);
        files::trim(&model.files(".log")[0], marked - 1).unwrap();
        let short = model.recover();
        assert!(short.has_lost_its_end && short.log.damaged_offsets().pop() == Some(19..20));
    }
}
