//! The blocking work of a log. Each `*_job` method returns a closure for another thread, and the
//! method after it takes the closure's result.
//!
//! The caller runs at most one of the roll, index and trim jobs at a time, and writes nothing during
//! a roll or a trim. It runs at most one checkpoint job at a time, and no open job for a segment
//! that a checkpoint job is replacing.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::checkpoint::{Checkpoint, STILL_GROWING, StoredSegment};
use super::disk::Disk;
use super::error::{Context, LogError, optional};
use super::files::{self, OpenFiles};
use super::index::{Extent, Index, PAGE_LEN};
use super::partition_log::Log;
use super::segment::Segment;
use super::segment_check::check_whole;
use super::swap::{self, Swapped};
use super::sync_order::{SyncCall, SyncOrder, sync_file_system_for};
use crate::config::TopicSettings;
use crate::io::DataFile;
use crate::io::fs::{self, File};

/// Index entries are written when this many bytes of them wait.
const INDEX_WRITE_BYTES: usize = 2 * PAGE_LEN;

pub struct Opened {
    base_offset: i64,
    /// The segment comes back too if its indexes had to be verified.
    outcome: Result<(OpenFiles, Option<Segment>), LogError>,
}

pub struct IndexesWritten([Extent; 2]);

pub struct Rolled {
    indexes: IndexesWritten,
    modified: i64,
    next: Segment,
}

pub struct Synced {
    settled: i64,
}

struct Unsynced {
    /// Each one's base offset, and its descriptor if it has one. The newest comes first.
    segments: Vec<(i64, Option<Arc<DataFile>>)>,
    order: Arc<SyncOrder>,
}

impl Unsynced {
    fn sync(&self, dir: &Path, sync: SyncCall) -> Result<(), LogError> {
        self.segments.iter().rev().try_for_each(|(base_offset, open)| {
            self.order.run(&files::path(dir, *base_offset, files::LOG), open.as_deref(), sync)
        })
    }
}

pub struct SyncJob {
    dir: Arc<Path>,
    unsynced: Unsynced,
    settled: i64,
    names_too: bool,
}

impl SyncJob {
    pub fn run(self) -> Result<Synced, LogError> {
        self.run_with(&File::sync_all)
    }

    fn run_with(self, sync: SyncCall) -> Result<Synced, LogError> {
        self.unsynced.sync(&self.dir, sync)?;
        if self.names_too {
            sync(&File::open(&self.dir).doing("open", &self.dir)?).doing("sync", &self.dir)?;
        }
        Ok(Synced { settled: self.settled })
    }

    /// Runs jobs of logs that are all on `disk`.
    pub fn run_all(jobs: Vec<Self>, disk: &Disk) -> Vec<Result<Synced, LogError>> {
        if let Some(check) = sync_file_system_for(jobs.len(), disk) {
            return jobs.into_iter().map(|job| job.run_with(&check)).collect();
        }
        // The syncs then share the file system's commits, and are still told of a failure.
        for log in jobs.iter().flat_map(|job| &job.unsynced.segments).filter_map(|(_, open)| open.as_ref()) {
            let _ = fs::start_write_out(log.file());
        }
        jobs.into_iter().map(Self::run).collect()
    }
}

pub struct CheckpointJob {
    dir: Arc<Path>,
    disk: Arc<Disk>,
    unsynced: Unsynced,
    checkpoint: Checkpoint,
    dropped: Vec<i64>,
    /// The segments that the checkpoint's swap replaces.
    sources: Vec<i64>,
}

pub struct Checkpointed {
    /// The renamed files of dropped segments, for [`remove_deleted`] after the topic's delay.
    pub deleted: Vec<PathBuf>,
    outcome: Result<Synced, LogError>,
    /// Dropped segments whose files are still in place.
    dropped: Vec<i64>,
    /// Whether the dropped segments' files were renamed.
    retired: Result<(), LogError>,
    start_offset: i64,
    recovery_point: i64,
    /// If the job had a swap: whether its files got their names, once the checkpoint was stored.
    swap: Option<Result<(), LogError>>,
}

impl Checkpointed {
    /// What became of the job's swap, if it had one. After `InDoubt` no other checkpoint may be stored.
    pub fn swapped(&self) -> Option<Swapped> {
        self.swap.as_ref().map(|renamed| match (&self.outcome, renamed) {
            (Ok(_), Ok(())) => Swapped::Yes,
            (Err(error), _) if error.is_transient() => Swapped::No,
            _ => Swapped::InDoubt,
        })
    }
}

impl Log {
    /// Opens a segment's files. The first time it also verifies the indexes, and rebuilds bad ones.
    ///
    /// The active segment gets its offset index only by a second job, which a read asks for if it needs that.
    pub fn open_job(
        &self,
        base_offset: i64,
        settings: &TopicSettings,
    ) -> impl FnOnce() -> Opened + Send + use<> {
        let segment =
            &self.segments[self.segments.partition_point(|segment| segment.base_offset() < base_offset)];
        let unverified =
            segment.pages.is_none().then(|| Segment::unverified(segment.summary, segment.extents()));
        let is_active = base_offset == self.active_base_offset();
        let capacity = segment.summary.size.max(if is_active { settings.segment_bytes } else { 0 });
        let with_index = !is_active || segment.files.is_some();
        let (dir, interval) = (self.dir.clone(), settings.index_interval_bytes);
        move || {
            let verified = unverified.map(|segment| verify_or_rebuild(&dir, segment, interval)).transpose();
            let outcome = verified
                .and_then(|segment| Ok((OpenFiles::open(&dir, base_offset, capacity, with_index)?, segment)));
            Opened { base_offset, outcome }
        }
    }

    /// Returns the base offset of the segment that is now open, unless retention has dropped it.
    pub fn opened(&mut self, Opened { base_offset, outcome }: Opened) -> Result<Option<i64>, LogError> {
        let Some(segment) = self.segment_mut(base_offset) else { return Ok(None) };
        let (files, verified) = outcome?;
        let extents = segment.extents();
        if let Some(verified) = verified {
            let known = std::mem::replace(segment, verified).holes;
            if !known.is_empty() {
                segment.holes = known;
            }
        }
        // The writer's descriptor stays, since only that is told of its failures.
        segment.files = Some(match segment.files.take() {
            Some(open) => OpenFiles { log: open.log, offsets: open.offsets.or(files.offsets) },
            None => files,
        });
        let (rebuilt_differently, has_holes) = (segment.extents() != extents, !segment.holes.is_empty());
        self.checkpoint_due |= rebuilt_differently;
        self.has_holes |= has_holes;
        Ok(Some(base_offset))
    }

    pub fn has_index_entries_to_write(&self) -> bool {
        let (Segment { offsets, times, .. }, [marked_offsets, marked_times]) =
            (self.active(), self.mark.extents);
        offsets.pending.len() >= INDEX_WRITE_BYTES
            || (self.mark.summary.modified == STILL_GROWING
                && (offsets.stored.len < marked_offsets.len || times.stored.len < marked_times.len))
    }

    /// Writes the active segment's pending index entries.
    pub fn index_job(&self) -> impl FnOnce() -> Result<IndexesWritten, LogError> + Send + use<> {
        let (dir, disk, active) = (self.dir.clone(), self.disk.clone(), self.active());
        let (base_offset, offsets, times) =
            (active.base_offset(), active.offsets.clone(), active.times.clone());
        move || {
            let write = |index: Index, kind| {
                disk.with_room(|| index.write_pending(&files::path(&dir, base_offset, kind)))
            };
            Ok(IndexesWritten([write(offsets, files::OFFSET_INDEX)?, write(times, files::TIME_INDEX)?]))
        }
    }

    pub fn indexes_written(&mut self, IndexesWritten([offsets, times]): IndexesWritten) {
        let active = self.active_mut();
        active.offsets.written(offsets);
        active.times.written(times);
    }

    /// Truncates whatever lies beyond the completed writes, and returns the file's modification time.
    fn trim_job(&self) -> impl FnOnce() -> Result<i64, LogError> + Send + use<> {
        let (path, size) =
            (files::path(&self.dir, self.active_base_offset(), files::LOG), self.active().summary.size);
        // A damaged file stays as it is, if it is there at all.
        let (has_holes, modified) = (self.active_has_holes(), self.active().summary.modified);
        move || if has_holes { Ok(modified) } else { files::trim(&path, size) }
    }

    /// Finishes the active segment, which must not be empty, and makes the next.
    pub fn roll_job(
        &mut self,
        settings: &TopicSettings,
    ) -> impl FnOnce() -> Result<Rolled, LogError> + Send + use<> {
        assert!(self.active().summary.size > 0, "an empty segment has no successor");
        self.active_mut().index_max_timestamp();
        let (write_indexes, trim, disk) = (self.index_job(), self.trim_job(), self.disk.clone());
        let (dir, base_offset, capacity) = (self.dir.clone(), self.end_offset(), settings.segment_bytes);
        // Those who have read this segment will read the next.
        let with_index = self.active().files.as_ref().is_some_and(|files| files.offsets.is_some());
        move || {
            let (indexes, modified) = (write_indexes()?, trim()?);
            let made = disk.with_room(|| files::create(&dir, base_offset)).and_then(|created| {
                let mut next = Segment::empty(base_offset, created);
                next.files = Some(OpenFiles::open(&dir, base_offset, capacity, with_index)?);
                Ok(Rolled { indexes, modified, next })
            });
            made.inspect_err(|_| drop(files::remove(&dir, base_offset)))
        }
    }

    /// `state` is the caller's snapshot at the end of the log.
    pub fn rolled(&mut self, rolled: Rolled, state: Vec<u8>) {
        assert_eq!(rolled.next.base_offset(), self.end_offset(), "nothing is written during a roll");
        self.indexes_written(rolled.indexes);
        self.active_mut().summary.modified = rolled.modified;
        (self.mark, self.mark_state) = ((&rolled.next).into(), state.into());
        self.segments.push_back(rolled.next);
        self.recent.clear();
        self.checkpoint_due = true;
    }

    fn unsynced(&self) -> Unsynced {
        let unsynced = self.segments.iter().rev().take_while(|segment| segment.base_offset() >= self.settled);
        let segments = unsynced.map(|s| (s.base_offset(), s.files.as_ref().map(|files| files.log.clone())));
        Unsynced { segments: segments.collect(), order: self.sync_order.clone() }
    }

    /// Makes everything that has been written durable.
    pub fn sync_job(&self) -> SyncJob {
        let (dir, unsynced, settled) = (self.dir.clone(), self.unsynced(), self.active_base_offset());
        SyncJob { dir, unsynced, settled, names_too: !self.only_active_is_unsynced() }
    }

    pub fn synced(&mut self, synced: Synced) {
        self.settled = self.settled.max(synced.settled);
    }

    /// Moves the recovery point and the start up, deletes dropped segments and makes a swap, if any is due.
    pub fn checkpoint_job(&mut self) -> Option<CheckpointJob> {
        if !std::mem::take(&mut self.checkpoint_due) {
            return None;
        }
        let sealed = self.segments.range(..self.segments.len() - 1).filter_map(|segment| match &self.swap {
            Some(swap) if swap.segment.base_offset() == segment.base_offset() => Some(&swap.segment),
            _ => Some(segment).filter(|segment| !self.is_swapping(segment.base_offset())),
        });
        let checkpoint = Checkpoint {
            segments: sealed.map(StoredSegment::from).chain([self.mark]).collect(),
            start_offset: self.start_offset(),
            clean_offset: self.clean_offset,
            swap: self.swap.as_ref().map(|swap| swap.token),
            state: if self.is_state_partial { Arc::default() } else { self.mark_state.clone() },
        };
        let follows = |pair: &[StoredSegment]| pair[0].summary.end_offset == pair[1].summary.base_offset;
        assert!(checkpoint.segments.windows(2).all(follows), "each segment begins where the last one ends");
        // A power cut must not leave the log ending before its start.
        let mark = self.mark.summary;
        let needs_active = mark.size > 0 || checkpoint.start_offset > mark.base_offset;
        let mut unsynced = self.unsynced();
        unsynced.segments.retain(|(base_offset, _)| needs_active || *base_offset != mark.base_offset);
        Some(CheckpointJob {
            dir: self.dir.clone(),
            disk: self.disk.clone(),
            unsynced,
            checkpoint,
            dropped: std::mem::take(&mut self.dropped),
            sources: self.swap.as_ref().map(|swap| swap.sources.clone()).unwrap_or_default(),
        })
    }

    pub fn checkpointed(&mut self, done: Checkpointed) -> Result<(), LogError> {
        self.dropped.splice(..0, done.dropped);
        match (&done.swap, &done.outcome) {
            (Some(renamed), Ok(_)) => self.install_swap(renamed.as_ref().err()),
            (Some(_), Err(_)) => self.swap = None,
            (None, _) => {}
        }
        self.checkpoint_due |= done.outcome.is_err() || !self.dropped.is_empty();
        self.synced(done.outcome?);
        (self.stored_start_offset, self.recovery_point) = (done.start_offset, done.recovery_point);
        done.swap.unwrap_or(Ok(())).and(done.retired)
    }

    /// Moves the recovery point to the end, so that the next start reads nothing. It blocks.
    pub fn close(mut self, state: Vec<u8>) -> Result<(), LogError> {
        if self.active().summary != self.mark.summary || self.active_has_holes() {
            let (dir, disk) = (self.dir.clone(), self.disk.clone());
            disk.with_room(|| self.active_mut().write_indexes(&dir))?;
            self.active_mut().summary.modified = self.trim_job()()?;
            (self.mark, self.mark_state, self.checkpoint_due) = (self.active().into(), state.into(), true);
        }
        let Some(job) = self.checkpoint_job() else { return Ok(()) };
        self.checkpointed(job.run())
    }
}

impl CheckpointJob {
    pub fn run(mut self) -> Checkpointed {
        let (outcome, mut deleted) = (self.store(), Vec::new());
        let stored = outcome.is_ok();
        let finish = |token| if stored { swap::finish(&self.dir, token, &self.sources) } else { Ok(()) };
        let swap = self.checkpoint.swap.map(finish);
        let retired = if stored { self.retire_dropped(&mut deleted) } else { Ok(()) };
        let start_offset = self.checkpoint.start_offset;
        let recovery_point = self.checkpoint.segments.last().map_or(0, |last| last.summary.end_offset);
        Checkpointed { deleted, outcome, dropped: self.dropped, retired, start_offset, recovery_point, swap }
    }

    fn retire_dropped(&mut self, deleted: &mut Vec<PathBuf>) -> Result<(), LogError> {
        while let Some(&base_offset) = self.dropped.first() {
            for path in files::ALL.map(|kind| files::path(&self.dir, base_offset, kind)) {
                let renamed = path.with_added_extension(files::DELETED);
                deleted
                    .extend(optional(fs::rename(&path, &renamed).doing("rename", &path))?.map(|()| renamed));
            }
            self.dropped.remove(0);
        }
        Ok(())
    }

    /// An error that [`LogError::is_transient`] leaves the stored checkpoint as it was.
    fn store(&mut self) -> Result<Synced, LogError> {
        self.unsynced.sync(&self.dir, &File::sync_all)?;
        let sync_dir = files::open_to_sync(&self.dir)?;
        sync_dir()?;
        match self.checkpoint.write(&self.dir, self.disk.level()) {
            // Retention has to work on a full disk, where no checkpoint can be stored before the files go.
            Err(error) if error.is_full_disk() => {
                self.dropped.iter().try_for_each(|base_offset| files::remove(&self.dir, *base_offset))?;
                self.dropped.clear();
                self.disk.with_room(|| self.checkpoint.write(&self.dir, self.disk.level()))?;
            }
            outcome => outcome?,
        }
        sync_dir()?;
        Ok(Synced { settled: self.checkpoint.segments.last().map_or(-1, |last| last.summary.base_offset) })
    }
}

fn verify_or_rebuild(dir: &Path, mut segment: Segment, interval: u64) -> Result<Segment, LogError> {
    if segment.verify_indexes(dir)? {
        return Ok(segment);
    }
    let (summary, path) = (segment.summary, files::path(dir, segment.base_offset(), files::LOG));
    let mut rebuilt = check_whole(dir, summary, &[], interval, |_, _| {})?;
    rebuilt.write_rebuilt_indexes(dir)?;
    tracing::warn!("rebuilt the indexes of {}, which failed their checksum", path.display());
    rebuilt.holes.iter().for_each(|hole| tracing::error!("{}", hole.error(dir, summary.base_offset)));
    Ok(rebuilt)
}

/// Removes the files that a checkpoint job renamed. It blocks.
pub fn remove_deleted(paths: &[PathBuf]) {
    for error in paths.iter().filter_map(|path| files::remove_file(path).err()) {
        tracing::warn!(target: "spool::repeated", "{error}; the next start tries again");
    }
}
