//! Gives segments back what a power cut took and a journal has. It runs at start, before any log is opened.
//!
//! An entry is put back only where it continues the good part of its segment: at that position, and with no
//! earlier offset or leader epoch. So it never replaces a batch, whatever has become of the segment since.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Weak;

use bytes::Bytes;
use uuid::Uuid;

use super::{
    BLOCK, Covered, Entry, FORMAT, HALVES, MAX_FILE_BYTES, PREFIX, SECTOR, encode_frame, new_token, sync_all,
};
use crate::io::fs::{self, File, FileExt};
use crate::protocol::batch;
use crate::protocol::wire::{Malformed, Reader};
use crate::storage::checkpoint::Checkpoint;
use crate::storage::directory::DataDir;
use crate::storage::disk::Condition;
use crate::storage::error::{Context, LogError, optional};
use crate::storage::scan::scan_on;
use crate::storage::segment::{MAX_INDEX_INTERVAL, Segment};
use crate::storage::{files, stored};

type PartitionId = (Uuid, i32);
/// A segment's entries, by position.
type Writes = BTreeMap<u64, Bytes>;

struct Replay<'a> {
    dirs: &'a [DataDir],
    /// The folders that claim to be each partition, once they are needed.
    folders: Option<BTreeMap<PartitionId, Vec<PathBuf>>>,
    offline: &'a mut BTreeSet<PartitionId>,
    short: BTreeSet<PartitionId>,
}

/// Replays and removes every journal in `dirs`, whichever shard wrote it. A partition whose segment cannot be
/// restored joins `offline`, and the entries of all those are kept for a later start. Returns the partitions
/// that end before their entries begin, and so have lost records.
pub fn replay(
    dirs: &[DataDir],
    offline: &mut BTreeSet<PartitionId>,
) -> Result<BTreeSet<PartitionId>, LogError> {
    let mut replay = Replay { dirs, folders: None, offline, short: BTreeSet::new() };
    for dir in dirs {
        let is_journal = |name: &String| {
            name.starts_with(PREFIX) && name.ends_with(HALVES) && fs::is_file(dir.path().join(name))
        };
        let names: Vec<_> = files::list(dir.path())?.into_iter().filter(is_journal).collect();
        // A partition's entries are in the two files of one shard.
        for pair in names.chunk_by(|a, b| a.strip_suffix(HALVES) == b.strip_suffix(HALVES)) {
            let paths: Vec<_> = pair.iter().map(|name| dir.path().join(name)).collect();
            let Err(error) = replay.pair(&paths, dir) else { continue };
            // Nothing is written to a directory that is offline, so its journals stay good.
            dir.disk.note(&error);
            match error {
                LogError::Newer { .. } => return Err(error),
                _ if dir.disk.condition() == Condition::Offline => {}
                _ => {
                    return Err(LogError::Refused(format!(
                        "{error}; remove the cause and restart, or, to give up the records that only a journal \
                         has, delete {}",
                        pair.join(" and ")
                    )));
                }
            }
        }
    }
    Ok(replay.short)
}

impl Replay<'_> {
    fn pair(&mut self, paths: &[PathBuf], dir: &DataDir) -> Result<(), LogError> {
        let halves = paths.iter().map(|path| read_entries(path)).collect::<Result<Vec<_>, _>>()?;
        let mut by_segment = BTreeMap::<_, Writes>::new();
        for Entry { partition, segment, position, buffers } in halves.iter().flatten() {
            by_segment.entry((*partition, *segment)).or_default().insert(*position, buffers[0].clone());
        }
        if self.folders.is_none() && !by_segment.is_empty() {
            let folders = self.folders.insert(BTreeMap::new());
            for dir in self.dirs {
                for (folder, partition) in dir.claimed_folders()? {
                    folders.entry(partition).or_default().push(folder);
                }
            }
        }
        let mut restored = Vec::new();
        for ((partition, segment), writes) in by_segment {
            for folder in self.folders.iter().filter_map(|folders| folders.get(&partition)).flatten() {
                match dir.disk.with_room(|| restore(folder, segment, &writes)) {
                    Ok(is_whole) => {
                        let path = files::path(folder, segment, files::LOG);
                        restored.push(Covered(Weak::new(), path, Default::default()));
                        if !is_whole {
                            self.short.insert(partition);
                        }
                    }
                    Err(error) => {
                        tracing::error!(
                            "{} is offline: {error}. Remove the cause and restart",
                            folder.display()
                        );
                        self.offline.insert(partition);
                    }
                }
            }
        }
        sync_all(&restored, &dir.disk)?;
        let token = new_token();
        for (entries, half) in halves.iter().zip(HALVES) {
            let kept = entries.iter().filter(|entry| self.offline.contains(&entry.partition));
            if kept.clone().next().is_some() {
                let (path, frame) =
                    (dir.path().join(format!("{PREFIX}{token}{half}")), encode_frame(token, kept));
                dir.disk.with_room(|| stored::replace(&path, &frame))?;
            }
        }
        paths.iter().try_for_each(|path| files::remove_file(path))?;
        files::sync(dir.path())
    }
}

/// The entries of the file's present generation, each with one buffer.
fn read_entries(path: &Path) -> Result<Vec<Entry>, LogError> {
    let (file, mut bytes) = (File::open(path).doing("open", path)?, Vec::new());
    (&file).take(SECTOR as u64).read_to_end(&mut bytes).doing("read", path)?;
    if bytes.iter().all(|byte| *byte == 0) {
        return Ok(Vec::new());
    }
    (&file).take(MAX_FILE_BYTES).read_to_end(&mut bytes).doing("read", path)?;
    // The kind, the version and the token. They are valid even if the rest of the first frame is bad.
    let mark = |position: usize| bytes.get(position + 4..position + 18);
    let (mut entries, mut position, mut good_end) = (Vec::new(), 0, 0);
    let mut spans = Vec::new();
    while let Some(own) = mark(position) {
        let len = u32::from_be_bytes(*bytes[position..].first_chunk().expect("it has a mark")) as usize;
        let frame = bytes[position + 4..].get(..len).filter(|_| Some(own) == mark(0));
        match frame.map(|frame| FORMAT.decode(frame, path)) {
            Some(Ok(_)) => {
                // Only the last frame can be torn, since the next waits for its sync.
                if position > good_end {
                    let error = LogError::damaged(path, good_end as u64, "a frame's checksum does not match");
                    tracing::error!("{error}; if the power was cut, records that it held may be lost");
                }
                spans.push(position + 18..position + len);
                position += (4 + len).next_multiple_of(BLOCK);
                good_end = position;
            }
            Some(Err(error @ LogError::Newer { .. })) => return Err(error),
            _ => position += BLOCK,
        }
    }
    let bytes = Bytes::from(bytes);
    for span in spans {
        let mut reader = Reader::new(bytes.get(span.clone()).unwrap_or_default(), false);
        while !reader.rest().is_empty() {
            let entry = read_entry(&mut reader, &bytes);
            entries.push(entry.map_err(|why| LogError::damaged(path, span.start as u64, why))?);
        }
    }
    Ok(entries)
}

fn read_entry(reader: &mut Reader, whole: &Bytes) -> Result<Entry, Malformed> {
    let (partition, segment, position) = ((reader.uuid()?, reader.i32()?), reader.i64()?, reader.u64()?);
    if position > i32::MAX as u64 {
        return Err(Malformed("an entry lies beyond the end of any segment"));
    }
    let len = reader.u32()? as usize;
    Ok(Entry { partition, segment, position, buffers: [whole.slice_ref(reader.take(len)?)].into() })
}

/// Returns whether the segment now has all of the writes.
fn restore(folder: &Path, segment: i64, writes: &Writes) -> Result<bool, LogError> {
    let path = files::path(folder, segment, files::LOG);
    let Some(file) = optional(files::open_for_writing(&path))? else { return Ok(true) };
    let write = |bytes: &[u8], position| file.write_all_at(bytes, position).doing("write", &path);
    let has = |bytes: &[u8], position| {
        let mut stored = vec![0; bytes.len()];
        file.read_exact_at(&mut stored, position).is_ok() && stored == bytes
    };
    // What lies before the recovery point is synced, and is for recovery to judge.
    let checkpoint = Checkpoint::read(folder).ok().flatten().unwrap_or_default();
    let mut start = Segment::empty(segment, 0);
    start.summary = checkpoint.segment(segment).map_or(start.summary, |stored| stored.summary);
    let mut is_whole = true;
    for (position, bytes) in writes.range(start.summary.size..) {
        if !has(bytes, *position) {
            is_whole = false;
        // A page whose write-out has failed stays in the cache as clean, and a sync alone would pass it over.
        } else if let Err(error) = write(bytes, *position)
            && !error.is_full_disk()
        {
            return Err(error);
        }
    }
    if is_whole {
        return Ok(true);
    }
    let mut epoch = i32::MIN;
    let good = scan_on(folder, start, i64::MAX, MAX_INDEX_INTERVAL, |batch, _| epoch = batch.leader_epoch)?
        .segment
        .summary;
    let (mut size, mut end_offset, mut has_gap) = (good.size, good.end_offset, false);
    for (mut position, bytes) in writes.iter().map(|(position, bytes)| (*position, bytes)) {
        for (header, bytes) in batch::batches(bytes).map_while(Result::ok) {
            let is_missing = header.base_offset >= end_offset && header.leader_epoch >= epoch;
            if is_missing && position == size {
                write(bytes, position)?;
                (size, end_offset, epoch) =
                    (size + bytes.len() as u64, header.next_offset(), header.leader_epoch);
            } else {
                has_gap |= is_missing && !has(bytes, position);
            }
            position += bytes.len() as u64;
        }
    }
    if size > good.size {
        tracing::info!("put {} bytes of {} back from its journal", size - good.size, path.display());
    }
    if has_gap {
        let error = LogError::damaged(&path, size, "what its journal has does not follow on");
        tracing::error!("{error}; this replica has lost records after offset {end_offset}");
    }
    Ok(!has_gap)
}
