//! Drives one production log and a journal through random steps, by the rules that a shard follows.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use uuid::Uuid;

use super::history::{History, Record, Records};
use crate::config::{self, Level, TopicSettings};
use crate::io::fs::{self, File, FileExt};
use crate::io::{DataFile, FileOp, thread};
use crate::protocol::batch::{self, BatchHeader, HEADER_LEN};
use crate::protocol::compression::Codec;
use crate::protocol::marker::Marker;
use crate::protocol::records::{BatchBuilder, records};
use crate::protocol::wire::{Malformed, Reader};
use crate::simulation::io::disk::Calls;
use crate::simulation::io::machine::this_machine;
use crate::simulation::io::random::{self, below, chance};
use crate::simulation::io::thread::{JoinHandle, spawn_local};
use crate::simulation::io::{Machine, Options, note, run};
use crate::storage::journal::{self, Covered, Entry};
use crate::storage::{
    Checkpointed, DataDirs, Log, LogError, Obstacle, PartitionFolder, Pass, Reach, Replay, Step, Swapped,
    SyncJob, Warmed, recover, remove_deleted,
};

const FOLDER: PartitionFolder = PartitionFolder { topic: "topic", topic_id: Uuid::max(), index: 0 };
const KEYS: u64 = 12;

/// A segment has a few pages, and a few batches.
static SETTINGS: LazyLock<TopicSettings> = LazyLock::new(|| TopicSettings {
    segment_bytes: 10_000,
    index_interval_bytes: 1000,
    compact: true,
    delete: false,
    min_dirty_millionths: 0,
    ..config::load(None, &[]).unwrap().0.topic(&Default::default())
});

/// Stands for the producer state: where the last batch ends, and its epoch.
#[derive(Default)]
struct LastBatch {
    end: i64,
    epoch: i64,
}

impl Replay for LastBatch {
    fn restore(&mut self, snapshot: &[u8]) -> Result<(), Malformed> {
        let mut reader = Reader::new(snapshot, false);
        *self = Self { end: reader.i64()?, epoch: reader.i64()? };
        Ok(())
    }

    fn replay(&mut self, batch: &BatchHeader, _: Option<Marker>) {
        assert!(batch.base_offset >= self.end, "offset {} is replayed twice", batch.base_offset);
        *self = Self { end: batch.next_offset(), epoch: batch.leader_epoch.into() };
    }

    fn snapshot(&self) -> Vec<u8> {
        [self.end.to_be_bytes(), self.epoch.to_be_bytes()].concat()
    }
}

/// A journal file that has entries.
struct JournalFile {
    file: Arc<DataFile>,
    token: u64,
    position: u64,
    covered: Vec<Covered>,
}

pub struct Partition<'a> {
    history: &'a RefCell<History>,
    dirs: DataDirs,
    log: Log,
    /// The last is written to.
    journal: Vec<JournalFile>,
    empty_journal_files: Vec<Arc<DataFile>>,
    checkpoint: Option<JoinHandle<Checkpointed>>,
}

impl<'a> Partition<'a> {
    /// Also checks what it finds.
    pub fn open(history: &'a RefCell<History>) -> Result<Self, LogError> {
        let (dirs, mut offline) = (DataDirs::open(&["/data".into()], 1)?, BTreeSet::new());
        dirs.primary().raise_level(Level::LATEST)?;
        assert!(journal::replay(dirs.all(), &mut offline)?.is_empty(), "the journal does not follow on");
        if !offline.is_empty() {
            return Err(LogError::Refused("the partition is offline".into()));
        }
        if dirs.locate(FOLDER)?.is_none() {
            assert!(!history.borrow().has_folder(), "the folder is gone");
            dirs.create_folders(&[FOLDER], vec![0])?;
        }
        let (past, mut state) = (history.borrow().past(), LastBatch::default());
        let mut log = recover(&dirs.primary().folder(FOLDER), &SETTINGS, past, &mut state)?.log;
        log.disk = dirs.primary().disk.clone();
        // On a full disk, retention removes segments before it stores the checkpoint. Here it does so again.
        if let Some(last) = log.damaged_offsets().pop() {
            log.delete_before(last.end);
        }
        let (start, end) = (log.start_offset(), log.end_offset());
        note(format!("finds {start}..{end} after {:?}", past.stop));
        assert!(!log.has_holes(), "the log has damage");
        let (journal, empty_journal_files) = Default::default();
        let mut partition = Self { history, dirs, log, journal, empty_journal_files, checkpoint: None };
        let found = partition.read()?;
        history.borrow_mut().reopened(start, end, &found);
        assert!(
            start == end || partition.log.is_state_partial() || state.snapshot() == partition.state_at(end),
            "the state is not that at {end}"
        );
        Ok(partition)
    }

    fn state_at(&self, end: i64) -> Vec<u8> {
        let epoch = self.history.borrow().epoch_before(end);
        epoch.map_or(LastBatch::default(), |epoch| LastBatch { end, epoch: epoch.into() }).snapshot()
    }

    fn open_segment(&mut self, base_offset: i64) -> Result<(), LogError> {
        let opened = self.log.open_job(base_offset, &SETTINGS)();
        self.log.opened(opened).map(drop)
    }

    /// As a consumer does.
    fn read(&mut self) -> Result<Records, LogError> {
        let (mut next, end, mut found) = (self.log.start_offset(), self.log.end_offset(), Records::new());
        while next < end {
            let (range, is_located) =
                match self.log.locate(next, Reach::Before(end), 1 << 20, &Warmed::default()) {
                    Ok(located) => (located.expect("the log has a batch").range, true),
                    Err(Obstacle::Cold(range)) => (range, false),
                    Err(Obstacle::Failed(error)) => return Err(error),
                    Err(Obstacle::Closed(base_offset)) => {
                        self.open_segment(base_offset)?;
                        continue;
                    }
                };
            let mut bytes = vec![0; range.len];
            range.file.file().read_at(&mut bytes, range.position).unwrap();
            if !is_located {
                continue;
            }
            for (header, bytes) in batch::batches(&bytes).map(Result::unwrap) {
                assert!(batch::crc_matches(&header, bytes) && header.next_offset() > next);
                for record in records(&bytes[HEADER_LEN..]).map(Result::unwrap) {
                    let value = u64::from_be_bytes(*record.value.unwrap().first_chunk().unwrap());
                    let stored = Record {
                        base_offset: header.base_offset,
                        epoch: header.leader_epoch,
                        key: record.key.unwrap()[0],
                        value,
                    };
                    found.insert(header.base_offset + i64::from(record.offset_delta), stored);
                }
                next = header.next_offset();
            }
        }
        Ok(found)
    }

    pub fn work(mut self, steps: usize) -> Result<(), LogError> {
        for _ in 0..steps {
            match below(40) {
                0..8 => self.append().map(drop)?,
                8..20 => self.append_durably()?,
                20..22 => self.sync()?,
                22..24 => self.retire_oldest_journal_file()?,
                24..28 => self.begin_checkpoint()?,
                28..30 => self.end_checkpoint()?,
                30..34 => self.truncate()?,
                34..37 => self.compact()?,
                37..39 => self.delete_records(),
                _ => self.start_over()?,
            }
            if chance(0.15) {
                let end = self.log.end_offset() - below(10) as i64;
                self.history.borrow_mut().commit(end.max(self.log.start_offset()));
            }
        }
        if steps > 0 { self.close() } else { Ok(()) }
    }

    fn append(&mut self) -> Result<Entry, LogError> {
        let (base_offset, epoch) = (self.log.end_offset(), self.history.borrow().epoch());
        let (mut builder, mut bytes, mut added) = (BatchBuilder::default(), Vec::new(), Records::new());
        // Batches of one size let those from before a truncation line up with those after it.
        let (count, words) = if chance(0.6) { (2, 100) } else { (1 + below(3), 1 + below(200)) };
        for offset in base_offset..base_offset + count as i64 {
            let record = Record { base_offset, epoch, key: below(KEYS) as u8, value: random::u64() };
            builder.push(
                offset,
                Some(&[record.key]),
                Some(&record.value.to_be_bytes().repeat(words as usize)),
            );
            added.insert(offset, record);
        }
        let header = BatchHeader {
            base_offset,
            leader_epoch: epoch,
            ..builder.finish(Codec::None, &mut bytes).unwrap()
        };
        bytes[..HEADER_LEN].copy_from_slice(&header.encode());
        if self.log.must_roll_before(&header, 0, &SETTINGS, 0) {
            note(format!("rolls at {base_offset}"));
            let rolled = self.log.roll_job(&SETTINGS)()?;
            self.log.rolled(rolled, self.state_at(base_offset));
        }
        let segment = self.log.active_base_offset();
        if self.log.append_target().is_none() {
            self.open_segment(segment)?;
        }
        let (file, position) = self.log.append_target().unwrap();
        note(format!(
            "appends {base_offset}..{} at position {position} in epoch {epoch}",
            header.next_offset()
        ));
        self.history.borrow_mut().begin_append(added);
        write(file, position, bytes.clone(), false)?;
        self.log.record_append(&header, &SETTINGS);
        self.history.borrow_mut().appended(header.next_offset());
        Ok(Entry {
            partition: (FOLDER.topic_id, FOLDER.index),
            segment,
            position,
            buffers: [bytes.into()].into(),
        })
    }

    /// By the journal, if all before it is durable.
    fn append_durably(&mut self) -> Result<(), LogError> {
        let follows_on = self.history.borrow().is_durable_up_to(self.log.end_offset());
        let entry = self.append()?;
        if !(follows_on && self.log.only_active_is_unsynced()) {
            return self.sync();
        }
        if self.journal.is_empty() && self.empty_journal_files.is_empty() {
            self.empty_journal_files = journal::create(self.dirs.primary().path(), 0)?.into();
        }
        if let Some(file) = self.empty_journal_files.pop_if(|_| self.journal.is_empty() || chance(0.2)) {
            self.journal.push(JournalFile {
                file,
                token: journal::new_token(),
                position: 0,
                covered: Vec::new(),
            });
        }
        let JournalFile { file, token, position, covered } = self.journal.last_mut().unwrap();
        note(format!("copies that to {} at position {position}", file.path().display()));
        covered.push(Covered::new(self.log.append_target().unwrap().0, self.log.sync_order().clone()));
        let frame = journal::encode_frame(*token, [&entry].into_iter());
        *position += write(file, *position, frame, true)? as u64;
        self.history.borrow_mut().synced();
        Ok(())
    }

    fn sync(&mut self) -> Result<(), LogError> {
        note("syncs");
        // With so many, the whole file system is synced.
        let jobs = (0..if chance(0.2) { 65 } else { 1 }).map(|_| self.log.sync_job()).collect();
        let outcomes: Result<Vec<_>, _> = SyncJob::run_all(jobs, &self.log.disk).into_iter().collect();
        let synced = outcomes?.remove(0);
        self.log.synced(synced);
        self.history.borrow_mut().synced();
        Ok(())
    }

    fn retire_oldest_journal_file(&mut self) -> Result<(), LogError> {
        if !self.journal.is_empty() {
            let JournalFile { file, mut covered, .. } = self.journal.remove(0);
            // With so many, the whole file system is synced.
            if let Some(last) = covered.last().filter(|_| chance(0.2)).cloned() {
                covered.extend(vec![last; 64]);
            }
            note(format!("retires {}", file.path().display()));
            journal::retire(&file, &covered, &self.log.disk)?;
            self.empty_journal_files.push(file);
        }
        Ok(())
    }

    fn retire_journal(&mut self) -> Result<(), LogError> {
        (0..self.journal.len()).try_for_each(|_| self.retire_oldest_journal_file())
    }

    /// It runs beside the steps that follow.
    fn begin_checkpoint(&mut self) -> Result<(), LogError> {
        self.end_checkpoint()?;
        if chance(0.5) {
            note(format!("marks {} as the recovery point", self.log.end_offset()));
            self.log.mark_end(self.state_at(self.log.end_offset()));
        }
        if self.log.has_index_entries_to_write() && chance(0.8) {
            self.log.indexes_written(self.log.index_job()()?);
        }
        self.checkpoint = self.log.checkpoint_job().map(|job| {
            note("begins a checkpoint");
            spawn_local("checkpoint", || job.run())
        });
        Ok(())
    }

    fn end_checkpoint(&mut self) -> Result<(), LogError> {
        let Some(mut done) = self.checkpoint.take().map(|job| job.join().unwrap()) else { return Ok(()) };
        note("ends the checkpoint");
        let deleted = std::mem::take(&mut done.deleted);
        self.log.checkpointed(done)?;
        self.history.borrow_mut().stored_start(self.log.stored_start_offset());
        remove_deleted(&deleted);
        Ok(())
    }

    fn truncate(&mut self) -> Result<(), LogError> {
        let floor = self.history.borrow().committed_end().max(self.log.start_offset());
        let offset = self.log.end_offset() - 1 - (below(24) >> below(3)) as i64;
        let offset = self.history.borrow().batch_start(offset);
        let Some(offset) = offset.filter(|offset| *offset >= floor) else { return Ok(()) };
        let is_shallow = self.log.is_shallow_truncation(offset);
        self.retire_journal()?;
        if !is_shallow {
            self.end_checkpoint()?;
        }
        note(format!("truncates to {offset}, {}", if is_shallow { "shallow" } else { "deep" }));
        self.history.borrow_mut().begin_truncation(offset);
        let state = self.state_at(offset);
        let truncated = self.log.truncate_job(offset, is_shallow, &SETTINGS, |_| Ok(state))()?;
        self.log.truncated(truncated);
        assert_eq!(self.log.end_offset(), offset);
        Ok(())
    }

    fn compact(&mut self) -> Result<(), LogError> {
        self.end_checkpoint()?;
        let committed = self.history.borrow().committed_end();
        let Some(plan) = self.log.compaction_plan(&SETTINGS, committed, false, 0) else { return Ok(()) };
        note(format!("compacts before {committed}"));
        let mut pass = Pass::new(plan, 10_000)?;
        loop {
            match pass.step()? {
                Step::Continue => {}
                Step::Replace(replacement) => {
                    assert!(self.log.begin_swap(replacement));
                    let done = self.log.checkpoint_job().expect("a swap is due").run();
                    if done.swapped() == Some(Swapped::InDoubt) {
                        pass.leave_draft();
                    }
                    self.log.checkpointed(done)?;
                }
                Step::Finished(offset) => {
                    self.log.compacted_to(offset);
                    return Ok(());
                }
            }
        }
    }

    fn delete_records(&mut self) {
        let before = self.history.borrow().committed_end() - below(20) as i64;
        note(format!("deletes before {before}"));
        self.history.borrow_mut().begin_deletion(before);
        self.log.delete_before(before);
    }

    fn start_over(&mut self) -> Result<(), LogError> {
        self.retire_journal().and(self.end_checkpoint())?;
        let offset = self.log.end_offset() + 1 + below(10) as i64;
        note(format!("starts over at {offset}"));
        self.history.borrow_mut().begin_starting_over(offset);
        let truncated = self.log.start_over_job(offset, &SETTINGS, LastBatch::default().snapshot())()?;
        self.log.truncated(truncated);
        self.history.borrow_mut().appended(offset);
        Ok(())
    }

    fn close(mut self) -> Result<(), LogError> {
        self.retire_journal().and(self.end_checkpoint())?;
        note("closes");
        let state = self.state_at(self.log.end_offset());
        self.log.close(state)?;
        self.history.borrow_mut().closed();
        Ok(())
    }
}

fn write(file: &Arc<DataFile>, position: u64, bytes: Vec<u8>, synced: bool) -> Result<usize, LogError> {
    let outcome =
        FileOp::Write { file: file.clone(), position, buffers: [bytes.into()].into(), synced }.perform();
    outcome.map_err(|source| LogError::Io { action: "write", path: file.path().into(), source })
}

/// Runs `test` on a log whose only write is in the journal, and is lost from its segment by the disk's next sync.
fn before_a_failed_sync(test: fn(&mut Partition)) {
    for seed in 0..50 {
        let main = move || {
            let machine = Machine::new("host", 1);
            let drive = machine.drive();
            machine.call(move || {
                let history = RefCell::default();
                let mut partition = Partition::open(&history).unwrap();
                partition.sync().unwrap();
                partition.append_durably().unwrap();
                assert_eq!(partition.journal.len(), 1);
                drive.fail("/data", Calls::Syncs, 1);
                test(&mut partition);
            });
        };
        run(Options::new(seed), main).result.unwrap_or_else(|why| panic!("seed {seed}: {why}"));
    }
}

#[test]
fn no_sync_succeeds_beside_one_that_fails() {
    before_a_failed_sync(|partition| {
        let jobs = [(); 3].map(|()| partition.log.sync_job());
        let workers = jobs.map(|job| spawn_local("worker", || job.run().is_err()));
        assert!(partition.retire_oldest_journal_file().is_err());
        assert!(workers.into_iter().all(|worker| worker.join().unwrap()));
    });
}

#[test]
fn a_worker_waits_for_the_outcome_that_a_reactor_has_yet_to_take() {
    before_a_failed_sync(|Partition { log, .. }| {
        assert!(log.sync_order().try_begin());
        let outcome = FileOp::SyncData(log.append_target().unwrap().0.clone()).perform();
        let job = log.sync_job();
        let worker = spawn_local("worker", || job.run().is_err());
        thread::sleep(Duration::from_secs(2));
        assert!(log.sync_order().end(outcome.map(drop)).is_err());
        assert!(worker.join().unwrap());
    });
}

#[test]
fn a_reactor_syncs_only_after_a_worker_and_is_told_of_its_failure() {
    before_a_failed_sync(|Partition { log, .. }| {
        let (job, drive) = (log.sync_job(), this_machine().unwrap().drive());
        drive.hang("/data");
        let worker = spawn_local("worker", || job.run().is_err());
        thread::sleep(Duration::from_secs(2));
        assert!(!log.sync_order().try_begin());
        drive.unhang("/data");
        assert!(worker.join().unwrap() && log.sync_order().try_begin());
        let outcome = FileOp::SyncData(log.append_target().unwrap().0.clone()).perform();
        assert!(outcome.is_ok() && log.sync_order().end(outcome.map(drop)).is_err());
    });
}

#[test]
fn a_failed_sync_outlasts_the_segments_descriptor() {
    before_a_failed_sync(|partition| {
        assert!(partition.sync().is_err());
        partition.log.close_segment(0);
        assert!(partition.retire_oldest_journal_file().is_err());
        partition.open_segment(0).unwrap();
        assert!(partition.sync().is_err());
    });
}

#[test]
fn a_sync_of_the_file_system_does_not_hide_an_earlier_ones_failure() {
    before_a_failed_sync(|Partition { log, .. }| {
        assert!(fs::syncfs(File::open("/data").unwrap()).is_err());
        let outcomes = SyncJob::run_all((0..100).map(|_| log.sync_job()).collect(), &log.disk);
        assert!(outcomes.iter().all(Result::is_err));
    });
    before_a_failed_sync(|partition| {
        assert!(fs::syncfs(File::open("/data").unwrap()).is_err());
        let covered = &mut partition.journal[0].covered;
        covered.resize(100, covered[0].clone());
        assert!(partition.retire_oldest_journal_file().is_err());
    });
}
