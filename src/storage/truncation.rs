//! Takes batches off the end of a follower's log.
//!
//! | Step of a truncation | After a crash there, the next start finds |
//! |---|---|
//! | 1. If the recovery point lies beyond the new end, a checkpoint there is stored | the whole log, and scans its end |
//! | 2. Later segments are removed, the newest first | a longer part of the same log |
//! | 3. The segment and its indexes are shortened | the log as it should be |
//!
//! A follower that finds too much is told again where to truncate. The usual truncation lies in the active segment,
//! after the recovery point. It reads only what it removes and syncs nothing, since producers wait for it.
//!
//! To start over, the checkpoint is removed, and then the segments, the newest first.
//!
//! Both get all the room and the descriptors that they need before they remove anything, so that after an
//! error that [`LogError::is_transient`] the log is as it was. After any other its files no longer match it.

use std::path::Path;

use super::checkpoint::{Checkpoint, StoredSegment};
use super::error::{Context, LogError};
use super::files::{self, OpenFiles};
use super::index::{self, Extent, Index, OFFSET_ENTRY_LEN, OffsetEntry, TIME_ENTRY_LEN};
use super::partition_log::Log;
use super::scan::{read_header, scan_on};
use super::segment::{Hole, Segment, Summary};
use super::segment_check::check_whole;
use crate::config::TopicSettings;
use crate::io::DataFile;
use crate::io::fs::{self, File};
use crate::protocol::batch::NO_TIMESTAMP;

/// What a truncation has left.
pub struct Truncated {
    /// The new active segment.
    segment: Segment,
    /// The caller's state at its end, if that is the new recovery point.
    state: Option<Vec<u8>>,
    starts_over: bool,
}

impl Truncated {
    /// The caller's snapshot at the new end, unless the truncation was shallow.
    pub fn state(&self) -> Option<&[u8]> {
        self.state.as_deref()
    }

    pub fn starts_over(&self) -> bool {
        self.starts_over
    }
}

impl Log {
    /// Whether a truncation at `offset` concerns nothing that a checkpoint or a pass of compaction does.
    pub fn is_shallow_truncation(&self, offset: i64) -> bool {
        offset >= self.mark.summary.end_offset && !self.active_has_holes()
    }

    /// Removes every batch, and every hole, that ends after `offset`, which must be in the log. `state_at` makes the
    /// caller's snapshot for the offset at which the log then ends.
    ///
    /// Meanwhile nothing may be read or written, and no other job may run, except that a shallow one runs
    /// beside syncs, checkpoints and compaction.
    pub fn truncate_job<F: FnOnce(i64) -> Result<Vec<u8>, LogError> + Send>(
        &mut self,
        offset: i64,
        is_shallow: bool,
        settings: &TopicSettings,
        state_at: F,
    ) -> impl FnOnce() -> Result<Truncated, LogError> + Send + use<F> {
        let index = self.segments.partition_point(|segment| segment.base_offset() <= offset).max(1) - 1;
        let earlier: Option<Vec<_>> =
            (!is_shallow).then(|| self.segments.range(..index).map(StoredSegment::from).collect());
        let later: Vec<_> = self.segments.range(index + 1..).map(Segment::base_offset).collect();
        assert!(!is_shallow || later.is_empty(), "a shallow truncation stays in the active segment");
        let (start_offset, clean_offset, settled) = (self.start_offset(), self.clean_offset, self.settled);
        let (disk, is_state_partial) = (self.disk.clone(), self.is_state_partial || self.has_holes());
        let order = self.sync_order.clone();
        let (dir, settings, old) = (self.dir.clone(), *settings, &mut self.segments[index]);
        let (summary, indexes) = (old.summary, [old.offsets.clone(), old.times.clone()]);
        let holes = old.holes.clone();
        // Sends from it must stop, since other bytes will take the place of those that they were to send.
        if let Some(files) = old.files.take() {
            files.log.withdraw();
        }
        move || {
            let (base_offset, interval) = (summary.base_offset, settings.index_interval_bytes);
            let mut segment = if !holes.is_empty() {
                shorten_damaged(&dir, summary, holes, offset, interval)?
            } else if let Some(segment) = shorten(&dir, summary, indexes, offset, interval)? {
                segment
            } else {
                rescan(&dir, base_offset, offset, interval)?
            };
            let (path, end) = (files::path(&dir, base_offset, files::LOG), segment.summary.end_offset);
            let state = earlier.is_some().then(|| state_at(end)).transpose()?;
            let indexes = [(&segment.offsets, files::OFFSET_INDEX), (&segment.times, files::TIME_INDEX)];
            let mut shortened = vec![(files::open_for_writing(&path)?, path, segment.summary.size)];
            for (index, kind) in indexes {
                let path = files::path(&dir, base_offset, kind);
                shortened.push((files::open_or_create(&path)?, path, index.stored.len));
            }
            segment.files =
                Some(OpenFiles::open(&dir, base_offset, settings.segment_bytes.max(summary.size), false)?);
            if let (Some(mut segments), Some(state)) = (earlier, &state) {
                segments.push((&segment).into());
                for stored in
                    segments.iter().filter(|stored| stored.summary.base_offset >= settled.min(base_offset))
                {
                    order.run(
                        &files::path(&dir, stored.summary.base_offset, files::LOG),
                        None,
                        &File::sync_all,
                    )?;
                }
                let sync = files::open_to_sync(&dir)?;
                sync()?;
                let (start_offset, clean_offset) = (start_offset.min(end), clean_offset.min(end));
                let state = if is_state_partial { &[][..] } else { state };
                let checkpoint =
                    Checkpoint { segments, start_offset, clean_offset, swap: None, state: state.into() };
                disk.with_room(|| checkpoint.write(&dir, disk.level()))?;
                sync()?;
                let removed =
                    later.iter().rev().try_for_each(|base_offset| files::remove(&dir, *base_offset));
                removed.map_err(LogError::for_good)?;
                sync()?;
            }
            for (file, path, len) in shortened {
                file.set_len(len).doing("truncate", &path).map_err(LogError::for_good)?;
            }
            Ok(Truncated { segment, state, starts_over: false })
        }
    }

    /// Empties the log, which then starts and ends at `offset`. No other job may run meanwhile.
    /// `state` is the caller's snapshot of an empty log.
    pub fn start_over_job(
        &self,
        offset: i64,
        settings: &TopicSettings,
        state: Vec<u8>,
    ) -> impl FnOnce() -> Result<Truncated, LogError> + Send + use<> {
        let (dir, disk, capacity) = (self.dir.clone(), self.disk.clone(), settings.segment_bytes);
        move || {
            let (sync, names) = (files::open_to_sync(&dir)?, files::list(&dir)?);
            // A start removes files of such names.
            let draft = |kind| files::path(&dir, offset, &format!("{kind}.new.{}", files::DELETED));
            let create = |kind| {
                let options = File::options().read(true).write(true).create(true).truncate(true).clone();
                let file = disk.with_room(|| options.open(draft(kind)).doing("create", &draft(kind)))?;
                Ok::<_, LogError>(DataFile::new(file, files::path(&dir, offset, kind), capacity))
            };
            let open = OpenFiles { log: create(files::LOG)?, offsets: None };
            create(files::OFFSET_INDEX)?;
            create(files::TIME_INDEX)?;
            let replace = || {
                files::remove_file(&Checkpoint::path(&dir))?;
                sync()?;
                for name in names.iter().rev() {
                    if let Some((base_offset, files::LOG)) = files::parse_name(name) {
                        files::remove(&dir, base_offset)?;
                    }
                }
                sync()?;
                for kind in files::ALL {
                    fs::rename(draft(kind), files::path(&dir, offset, kind)).doing("rename", &draft(kind))?;
                }
                files::stat(open.log.path())
            };
            let mut segment = Segment::empty(offset, replace().map_err(LogError::for_good)?.1);
            segment.files = Some(open);
            Ok(Truncated { segment, state: Some(state), starts_over: true })
        }
    }

    /// Takes in the result of either job.
    pub fn truncated(&mut self, Truncated { segment, state, starts_over }: Truncated) {
        let (base_offset, end) = (segment.base_offset(), segment.summary.end_offset);
        // A replay may have had to pass over holes.
        self.is_state_partial =
            !starts_over && (self.is_state_partial || (state.is_some() && self.has_holes()));
        self.edits += 1;
        if starts_over {
            (self.segments, self.dropped) = Default::default();
            (self.settled, self.stored_start_offset, self.clean_offset) = (-1, 0, 0);
        }
        if let Some(state) = state {
            (self.mark, self.mark_state, self.checkpoint_due) = ((&segment).into(), state.into(), true);
        }
        // The file has changed since, so a start has to scan it unless a close has stored it anew.
        if !starts_over {
            self.mark.summary.modified = 0;
        }
        self.segments.truncate(self.segments.partition_point(|other| other.base_offset() < base_offset));
        self.segments.push_back(segment);
        self.recount_holes();
        self.recent.clear();
        self.settled = self.settled.min(base_offset);
        for offset in [
            &mut self.deleted_before,
            &mut self.stored_start_offset,
            &mut self.clean_offset,
            &mut self.clean_goal,
            &mut self.recovery_point,
        ] {
            *offset = end.min(*offset);
        }
    }
}

fn rescan(dir: &Path, base_offset: i64, offset: i64, interval: u64) -> Result<Segment, LogError> {
    let scanned = scan_on(dir, Segment::empty(base_offset, 0), offset, interval, |_, _| {})?;
    let path = files::path(dir, base_offset, files::LOG);
    match scanned.fault {
        Some(fault) => Err(LogError::damaged(&path, scanned.segment.summary.size, fault)),
        None => Ok(scanned.segment),
    }
}

/// The same for a segment with holes. Those before the new end stay, and so do the good batches between them.
fn shorten_damaged(
    dir: &Path,
    summary: Summary,
    mut holes: Vec<Hole>,
    offset: i64,
    interval: u64,
) -> Result<Segment, LogError> {
    let (base_offset, path) = (summary.base_offset, files::path(dir, summary.base_offset, files::LOG));
    let file = File::options().read(true).append(true).create(true).open(&path).doing("create", &path)?;
    let next_hole = holes.iter().find(|hole| hole.offsets.end > offset);
    let offset = next_hole.map_or(offset, |hole| hole.offsets.start.min(offset));
    holes.retain(|hole| hole.offsets.end <= offset);
    let Some(last) = holes.last() else { return rescan(dir, base_offset, offset, interval) };
    let mut kept = Summary { size: last.bytes.end, end_offset: last.offsets.end, ..summary };
    while kept.end_offset < offset {
        let batch = read_header(&file, &path, kept.size, summary.size)?;
        if batch.next_offset() > offset {
            break;
        }
        (kept.size, kept.end_offset) = (kept.size + batch.size as u64, batch.next_offset());
    }
    let mut segment = check_whole(dir, kept, &[], interval, |_, _| {})?;
    (segment.summary, segment.holes) = (Summary { records_end: kept.end_offset, ..kept }, holes);
    Ok(segment)
}

/// The segment up to `offset`, from its indexes and the batches after their last entry before that. `None`
/// where that is not enough.
fn shorten(
    dir: &Path,
    summary: Summary,
    [offsets, times]: [Index; 2],
    offset: i64,
    interval: u64,
) -> Result<Option<Segment>, LogError> {
    let base_offset = summary.base_offset;
    let read = |index: &Index, kind| -> Result<_, LogError> {
        let stored = index.stored.read_verified(&files::path(dir, base_offset, kind))?;
        Ok(stored.map(|stored| [&stored[..], &index.pending].concat()))
    };
    let is_plain = !summary.has_gaps && summary.delete_horizon == i64::MAX;
    let (true, Some(mut offset_bytes), Some(mut time_bytes)) =
        (is_plain, read(&offsets, files::OFFSET_INDEX)?, read(&times, files::TIME_INDEX)?)
    else {
        return Ok(None);
    };
    let stays = |entry: &_| base_offset + i64::from(OffsetEntry::decode(entry).relative_offset) < offset;
    offset_bytes.truncate(OFFSET_ENTRY_LEN * offset_bytes.as_chunks().0.partition_point(stays));
    let Some(last) = offset_bytes.last_chunk().map(OffsetEntry::decode) else { return Ok(None) };
    let stays = |entry: &_| index::decode_time_entry(entry).1 <= last.relative_offset;
    time_bytes.truncate(TIME_ENTRY_LEN * time_bytes.as_chunks().0.partition_point(stays));

    // The time index is brought up to date with each entry of the other, so this is the state after `last`.
    let path = files::path(dir, base_offset, files::LOG);
    let file = File::open(&path).doing("open", &path)?;
    let header_at = |position| read_header(&file, &path, position, summary.size);
    let indexed = header_at(last.position.into())?;
    if indexed.record_count == 0 {
        return Ok(None);
    }
    let resumed = Summary {
        size: u64::from(last.position) + indexed.size as u64,
        end_offset: indexed.next_offset(),
        records_end: indexed.next_offset(),
        max_timestamp: time_bytes
            .last_chunk()
            .map_or(NO_TIMESTAMP, |entry| index::decode_time_entry(entry).0),
        ..summary
    };
    let mut segment = Segment::unverified(resumed, Default::default());
    segment.take_offset_entries(&offset_bytes);
    [segment.offsets, segment.times] =
        [(offsets, offset_bytes), (times, time_bytes)].map(|(old, mut bytes)| {
            let pending = bytes.split_off(bytes.len().min(old.stored.len as usize));
            Index { stored: Extent { len: bytes.len() as u64, crc: crc32c::crc32c(&bytes) }, pending }
        });
    let mut position = resumed.size;
    while position < summary.size {
        let batch = header_at(position)?;
        segment.summary.offset_sum = segment.summary.offset_sum.wrapping_sub(batch.base_offset);
        if batch.next_offset() <= offset && position == segment.summary.size {
            segment.record(&batch, interval);
        }
        position += batch.size as u64;
    }
    Ok(Some(segment))
}
