//! Compaction against a model of the log, with a crash at each of its steps.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;

use super::key_map::KeyMap;
use crate::config::TopicSettings;
use crate::protocol::batch::{self, BatchHeader, HEADER_LEN};
use crate::protocol::compression::{Codec, decompress};
use crate::protocol::records::{BatchBuilder, records};
use crate::storage::tests::{
    Seen, bytes_of, default_settings, despite_obstacles, fetch, finish_batch, first_at_time, roll, write,
};
use crate::storage::{Log, LogError, Pass, Step, Swapped, files, recover};

const DELETE_RETENTION_MS: i64 = 1000;

/// A timestamp, a key and a value.
type Sample = (i64, u8, Option<u8>);
/// A folder's files, by name.
type Image = BTreeMap<String, Vec<u8>>;

fn image(dir: &Path) -> Image {
    let names = files::list(dir).unwrap();
    names.iter().map(|name| (name.clone(), fs::read(dir.join(name)).unwrap())).collect()
}

/// Syncs cost nothing on a tmpfs, and these tests make thousands.
fn folder() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

struct Model {
    dir: tempfile::TempDir,
    settings: TopicSettings,
    /// By offset.
    written: Vec<Sample>,
    now: i64,
    /// When compaction first had the chance to see each record.
    exposed: Vec<i64>,
    map_bytes: usize,
}

impl Model {
    fn new(map_bytes: usize) -> (Self, Log) {
        let settings = TopicSettings {
            segment_bytes: 400,
            index_interval_bytes: 100,
            compact: true,
            delete: false,
            delete_retention_ms: DELETE_RETENTION_MS,
            min_dirty_millionths: 0,
            ..default_settings()
        };
        let model =
            Self { dir: folder(), settings, written: Vec::new(), now: 5000, exposed: Vec::new(), map_bytes };
        let log = model.recover(model.dir.path()).unwrap();
        (model, log)
    }

    /// Sixty records, of which each third has a key of its own.
    fn filled() -> (Self, Log) {
        let (mut model, mut log) = Self::new(10_000);
        (0..60)
            .for_each(|n| model.append(&mut log, &[(n.into(), if n % 3 == 0 { n } else { 1 }, Some(n))], 0));
        model.roll(&mut log);
        (model, log)
    }

    fn recover(&self, dir: &Path) -> Result<Log, LogError> {
        recover(dir, &self.settings, Default::default(), &mut Seen::default()).map(|recovered| recovered.log)
    }

    fn roll(&self, log: &mut Log) {
        if log.active_size() > 0 {
            roll(log, &self.settings);
        }
    }

    fn append(&mut self, log: &mut Log, samples: &[Sample], codec: i16) {
        let mut builder = BatchBuilder::default();
        for (timestamp, key, value) in samples {
            builder.push(*timestamp, Some(&[*key]), value.as_ref().map(std::slice::from_ref));
        }
        let batch = finish_batch(builder, Codec::from_id(codec).unwrap(), log.end_offset(), -1);
        write(log, &self.settings, &batch);
        log.record_append(&batch.0, &self.settings);
        self.written.extend(samples);
    }

    /// Reads the log as a consumer does.
    fn consume(&self, log: &mut Log) -> BTreeMap<usize, Sample> {
        let (mut next, mut found) = (log.start_offset(), BTreeMap::new());
        while next < log.end_offset() {
            let (bytes, mut plain) = (bytes_of(&fetch(log, &self.settings, next, 1000).unwrap()), Vec::new());
            for (header, bytes) in batch::batches(&bytes).map(Result::unwrap) {
                assert!(batch::crc_matches(&header, bytes) && header.next_offset() > next);
                assert!(header.record_count > 0 || header.next_offset() == log.end_offset());
                decompress(header.codec().unwrap(), &bytes[HEADER_LEN..], &mut plain, 10_000).unwrap();
                for record in records(&plain).map(Result::unwrap) {
                    let (offset, time) =
                        (header.base_offset + i64::from(record.offset_delta), record.timestamp_delta);
                    let sample =
                        (header.record_timestamp(time), record.key.unwrap()[0], record.value.map(|v| v[0]));
                    found.extend((offset >= next).then_some((offset as usize, sample)));
                }
                next = header.next_offset();
            }
        }
        found
    }

    /// Checks what must hold at any moment, and returns the records.
    fn check(&self, log: &mut Log) -> BTreeMap<usize, Sample> {
        assert_eq!(log.end_offset(), self.written.len() as i64);
        let found = self.consume(log);
        assert!(found.iter().all(|(offset, sample)| self.written[*offset] == *sample));
        let in_log = self.written.iter().enumerate().skip(log.start_offset() as usize);
        for (key, offset) in in_log.map(|(offset, sample)| (sample.1, offset)).collect::<BTreeMap<_, _>>() {
            let expired =
                self.exposed.get(offset).is_some_and(|since| since + DELETE_RETENTION_MS <= self.now);
            let is_gone =
                self.written[offset].2.is_none() && expired && found.values().all(|other| other.1 != key);
            assert!(found.contains_key(&offset) || is_gone, "offset {offset} is lost");
        }
        for time in [0, 20, 50, 90] {
            let first = first_at_time(log, &self.settings, time);
            assert_eq!(first, found.iter().find(|(_, sample)| sample.0 >= time).map(|(offset, _)| *offset));
        }
        found
    }

    /// A start from these files finds a good log, and leaves no file of no use.
    fn check_crash(&self, image: &Image) {
        let dir = folder();
        image.iter().for_each(|(name, bytes)| fs::write(dir.path().join(name), bytes).unwrap());
        let mut log = self.recover(dir.path()).unwrap();
        self.check(&mut log);
        let names = files::list(dir.path()).unwrap();
        assert_eq!(names.iter().filter_map(|name| files::parse_name(name)).count(), 3 * log.segments.len());
    }

    fn checkpoint(&self, log: &mut Log) -> Option<Swapped> {
        let done = log.checkpoint_job()?.run();
        let swapped = done.swapped();
        log.checkpointed(done).unwrap();
        swapped
    }

    fn plan(&mut self, log: &mut Log) -> Option<Pass> {
        self.exposed.resize(log.active_base_offset() as usize, self.now);
        let plan = log.compaction_plan(&self.settings, log.end_offset(), false, self.now)?;
        Some(Pass::new(plan, self.map_bytes).unwrap())
    }

    /// Runs passes for at most `steps` steps, and shows `swapped` the folder before and after each swap.
    /// Returns whether none is due any more.
    fn compact(&mut self, log: &mut Log, mut steps: usize, swapped: impl Fn(&Self, Image, Image)) -> bool {
        while let Some(mut pass) = self.plan(log) {
            loop {
                let Some(left) = steps.checked_sub(1) else {
                    // As in a crash, which leaves a draft behind.
                    self.check_crash(&image(self.dir.path()));
                    return false;
                };
                steps = left;
                match pass.step().unwrap() {
                    Step::Continue => {}
                    Step::Replace(replacement) => {
                        let before = image(self.dir.path());
                        assert!(log.begin_swap(replacement));
                        assert_eq!(self.checkpoint(log), Some(Swapped::Yes));
                        swapped(self, before, image(self.dir.path()));
                    }
                    Step::Finished(offset) => {
                        log.compacted_to(offset);
                        break;
                    }
                }
            }
        }
        true
    }

    fn compact_fully(&mut self, log: &mut Log) {
        assert!(self.compact(log, 100_000, |_, _, _| {}), "compaction never ends");
    }
}

/// The folder after a power cut that kept the swap's checkpoint, and those of its renames and removals
/// whose bit is set in `kept`.
fn partly_swapped(before: &Image, after: &Image, kept: u64) -> Image {
    let mut image = before.clone();
    image.insert("spool.checkpoint".into(), after["spool.checkpoint"].clone());
    for (bit, name) in before.keys().filter(|name| !after.contains_key(*name)).enumerate() {
        if kept >> (bit % 64) & 1 == 1 {
            let bytes = image.remove(name).unwrap();
            if let Some(drafted) = name.strip_suffix(".cleaned") {
                image.insert(drafted.rsplit_once('.').unwrap().0.into(), bytes);
            }
        }
    }
    image
}

#[derive(Clone, Debug)]
enum Action {
    Append(Vec<Sample>, i16),
    /// For so many steps, with these parts of each swap surviving a power cut.
    Compact(usize, u64),
    Wait(i64),
    DeleteBefore(usize),
    Crash,
}

fn action() -> impl Strategy<Value = Action> {
    let sample = (0..100i64, 0..12u8, proptest::option::weighted(0.75, any::<u8>()));
    prop_oneof![
        24 => (vec(sample, 1..7), 0..5i16).prop_map(|(samples, codec)| Action::Append(samples, codec)),
        6 => (0..120usize, any::<u64>()).prop_map(|(steps, kept)| Action::Compact(steps, kept)),
        3 => (0..1500i64).prop_map(Action::Wait),
        1 => any::<usize>().prop_map(Action::DeleteBefore),
        2 => Just(Action::Crash),
    ]
}

proptest! {
    #![proptest_config(crate::protocol::seeded_cases(25))]

    #[test]
    fn any_history_ends_with_the_last_value_of_each_key(actions in vec(action(), 10..60), slots in 4..30usize) {
        let (mut model, mut log) = Model::new(24 * slots);
        for action in actions {
            match action {
                Action::Append(samples, codec) => model.append(&mut log, &samples, codec),
                Action::Compact(steps, kept) => {
                    let cut = |model: &Model, before, after| model.check_crash(&partly_swapped(&before, &after, kept));
                    model.compact(&mut log, steps, cut);
                    model.check(&mut log);
                }
                Action::Wait(ms) => model.now += ms,
                Action::DeleteBefore(offset) => {
                    log.delete_before((offset % (model.written.len() / 2 + 1)) as i64);
                    model.checkpoint(&mut log);
                }
                Action::Crash => {
                    let start = log.start_offset();
                    log = model.recover(model.dir.path()).unwrap();
                    prop_assert_eq!(log.start_offset(), start);
                }
            }
        }
        let start = log.start_offset();
        model.roll(&mut log);
        model.compact_fully(&mut log);
        model.now += DELETE_RETENTION_MS;
        model.compact_fully(&mut log);
        let latest: BTreeMap<_, _> = model.written.iter().enumerate().map(|(offset, sample)| (sample.1, offset)).collect();
        let live = latest.into_values().filter(|offset| *offset as i64 >= start && model.written[*offset].2.is_some());
        let expected: BTreeMap<_, _> = live.map(|offset| (offset, model.written[offset])).collect();
        prop_assert_eq!((model.check(&mut log), log.start_offset()), (expected, start));
    }
}

#[test]
fn a_crash_at_each_step_of_a_swap_leaves_the_old_segments_or_the_new() {
    let (mut model, mut log) = Model::filled();
    let segments = log.segments.len();
    model.settings.segment_bytes = 900;
    model.compact(&mut log, 100_000, |model, before, after| {
        model.check_crash(&before);
        let operations = before.keys().filter(|name| !after.contains_key(*name)).count();
        // Each alone, each alone missing, and each beginning of them.
        for kept in (0..=operations).flat_map(|n| [1 << n, !(1 << n), (1 << n) - 1]) {
            model.check_crash(&partly_swapped(&before, &after, kept));
        }
    });
    assert_eq!(model.check(&mut log).len(), 21);
    assert!(log.segments.len() < segments);
}

#[test]
fn a_tombstone_that_came_with_a_passed_horizon_outlasts_the_record_that_it_deletes() {
    let (mut model, mut log) = Model::new(10_000);
    model.append(&mut log, &[(1, 7, Some(1))], 0);
    let mut builder = BatchBuilder::default();
    builder.push(2, Some(&[7]), None);
    let (mut header, bytes) = finish_batch(builder, Codec::None, 1, -1);
    header.set_delete_horizon(header.base_timestamp);
    header.crc = header.checksum(&bytes[HEADER_LEN..]);
    let bytes = [&header.encode()[..], &bytes[HEADER_LEN..]].concat();
    write(&mut log, &model.settings, &(header, bytes));
    log.record_append(&header, &model.settings);
    model.written.push((2, 7, None));
    model.roll(&mut log);

    model.compact_fully(&mut log);
    assert_eq!(model.check(&mut log), [(1, (2, 7, None))].into());
    model.now += DELETE_RETENTION_MS;
    model.compact_fully(&mut log);
    assert!(model.check(&mut log).is_empty());
}

#[test]
fn a_swap_whose_checkpoint_has_no_room_changes_nothing() {
    let (mut model, mut log) = Model::filled();
    let mut pass = model.plan(&mut log).unwrap();
    let replacement = loop {
        if let Step::Replace(replacement) = pass.step().unwrap() {
            break replacement;
        }
    };
    assert!(log.begin_swap(replacement));
    let full = model.dir.path().join("spool.checkpoint.draft");
    std::os::unix::fs::symlink("/dev/full", &full).unwrap();
    let done = log.checkpoint_job().unwrap().run();
    assert_eq!(done.swapped(), Some(Swapped::No));
    assert!(log.checkpointed(done).unwrap_err().is_full_disk());
    drop(pass);
    fs::remove_file(full).unwrap();
    assert_eq!(model.check(&mut log).len(), 60);
    assert!(image(model.dir.path()).keys().all(|name| !name.ends_with("cleaned")));
    model.compact_fully(&mut log);
    assert_eq!(model.check(&mut log).len(), 21);
}

#[test]
fn a_range_in_flight_and_a_lookup_keep_the_old_segment() {
    let (mut model, mut log) = Model::filled();
    let range = fetch(&mut log, &model.settings, 0, 1000).unwrap();
    let lookup = despite_obstacles(&mut log, &model.settings, |log| log.time_lookup(4)).unwrap().unwrap();
    let old = fs::read(range.file.path()).unwrap();
    model.compact_fully(&mut log);
    assert!(bytes_of(&range) == old && fs::read(range.file.path()).unwrap() != old);
    assert_eq!(lookup.run().unwrap().unwrap().offset, 4);
}

#[test]
fn a_changed_offset_between_gaps_is_damage() {
    let (mut model, mut log) = Model::filled();
    model.compact_fully(&mut log);
    // The second batch, at offset 3, moves to 2, where nothing is in its way.
    let path = files::path(model.dir.path(), 0, files::LOG);
    let second = BatchHeader::parse(&fs::read(&path).unwrap()).unwrap().size as u64;
    files::open_for_writing(&path).unwrap().write_all_at(&2i64.to_be_bytes(), second).unwrap();
    fs::File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let damaged = model.recover(model.dir.path()).unwrap().damaged_offsets();
    assert_eq!(damaged[0], 0..log.segments[0].summary.end_offset);

    model.append(&mut log, &[(0, 0, Some(0))], 0);
    model.roll(&mut log);
    let mut pass = model.plan(&mut log).unwrap();
    let end = std::iter::repeat_with(|| pass.step()).find(|step| !matches!(step, Ok(Step::Continue)));
    assert!(matches!(end, Some(Err(LogError::Damaged { path: named, .. })) if named == path));
}

#[test]
fn a_full_key_map_refuses_only_new_keys() {
    let mut keys = KeyMap::new(u64::MAX, 24 * 100).unwrap();
    let taken = (0..100u8).take_while(|n| keys.put(&[*n], (*n).into())).count();
    assert_eq!(taken, 75);
    assert!(keys.put(&[0], 200) && keys.supersedes(&[0], 199) && !keys.supersedes(&[0], 200));
    assert!(!keys.supersedes(&[99], 0) && !keys.supersedes(&[], 0));
}
