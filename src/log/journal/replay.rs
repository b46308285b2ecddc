//! Gives segments back what a power cut took and a journal has. It runs at start, before any log is opened.
//!
//! An entry is put back only where it continues the good part of its segment: at that position, and with no
//! earlier offset or leader epoch. So it never replaces a batch, whatever has become of the segment since.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Weak;

use bytes::Bytes;
use uuid::Uuid;

use super::{BLOCK, Covered, Entry, FORMAT, LAP_BYTES, PREFIX, sync_all};
use crate::log::directory::DataDir;
use crate::log::error::{Context, LogError, optional};
use crate::log::files;
use crate::log::scan::scan;
use crate::log::segment::MAX_INDEX_INTERVAL;
use crate::protocol::batch;
use crate::protocol::wire::{Malformed, Reader};

/// The entries of each segment, by partition and base offset, and then by position.
type Writes = BTreeMap<((Uuid, i32), i64), BTreeMap<u64, Bytes>>;

/// Replays and removes every journal in `dirs`, whichever shard wrote it.
pub fn replay(dirs: &[DataDir]) -> Result<(), LogError> {
    let mut folders = None;
    for dir in dirs {
        let is_journal = |name: &String| name.starts_with(PREFIX) && dir.path().join(name).is_file();
        let names: Vec<_> = files::list(dir.path())?.into_iter().filter(is_journal).collect();
        // A partition's entries are in the two files of one shard.
        let shard_of = |name: &str| name.trim_end_matches(['a', 'b']).to_owned();
        for pair in names.chunk_by(|a, b| shard_of(a) == shard_of(b)) {
            let paths: Vec<_> = pair.iter().map(|name| dir.path().join(name)).collect();
            replay_pair(&paths, dir, dirs, &mut folders).map_err(|error| match error {
                LogError::Newer { .. } => error,
                _ => LogError::Refused(format!(
                    "cannot replay {}: {error}; remove the cause and restart, or, to give up the records that \
                     only the journal has, delete its two files",
                    paths[0].display()
                )),
            })?;
        }
    }
    Ok(())
}

/// The folders that claim to be each partition.
type Folders = BTreeMap<(Uuid, i32), Vec<PathBuf>>;

fn list_folders(dirs: &[DataDir]) -> Result<Folders, LogError> {
    let mut folders = Folders::new();
    for dir in dirs {
        for (folder, partition) in dir.claimed_folders()? {
            folders.entry(partition).or_default().push(folder);
        }
    }
    Ok(folders)
}

fn replay_pair(
    paths: &[PathBuf],
    dir: &DataDir,
    dirs: &[DataDir],
    folders: &mut Option<Folders>,
) -> Result<(), LogError> {
    let mut writes = Writes::new();
    for path in paths {
        for Entry { partition, segment, position, mut buffers } in read_lap(path)? {
            writes.entry((partition, segment)).or_default().insert(position, buffers.remove(0));
        }
    }
    if folders.is_none() && !writes.is_empty() {
        *folders = Some(list_folders(dirs)?);
    }
    let mut segments = Vec::new();
    for ((partition, segment), writes) in writes {
        for folder in folders.iter().filter_map(|folders| folders.get(&partition)).flatten() {
            dir.disk.with_room(|| restore(folder, segment, &writes))?;
            segments.push(Covered(Weak::new(), files::path(folder, segment, files::LOG)));
        }
    }
    // After `kill -9` the segments have it all, but only in the page cache.
    sync_all(&segments)?;
    paths.iter().try_for_each(|path| files::remove_file(path))?;
    files::sync(dir.path())
}

/// The entries of the file's present lap, each with one buffer.
fn read_lap(path: &Path) -> Result<Vec<Entry>, LogError> {
    let (file, mut bytes) = (File::open(path).doing("open", path)?, Vec::new());
    (&file).take(BLOCK as u64).read_to_end(&mut bytes).doing("read", path)?;
    if bytes.iter().all(|byte| *byte == 0) {
        return Ok(Vec::new());
    }
    (&file).take(LAP_BYTES).read_to_end(&mut bytes).doing("read", path)?;
    // The kind, the version and the token. They are the lap's even if the rest of its first frame is bad.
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

fn restore(folder: &Path, segment: i64, writes: &BTreeMap<u64, Bytes>) -> Result<(), LogError> {
    let path = files::path(folder, segment, files::LOG);
    let Some(file) = optional(File::open(&path).doing("open", &path))? else { return Ok(()) };
    let mut stored = Vec::new();
    let is_there = |(position, bytes): (&u64, &Bytes)| {
        stored.resize(bytes.len(), 0);
        file.read_exact_at(&mut stored, *position).is_ok() && stored == *bytes
    };
    if writes.iter().all(is_there) {
        return Ok(());
    }
    let mut epoch = i32::MIN;
    let good = scan(folder, segment, MAX_INDEX_INTERVAL, |batch, _| epoch = batch.leader_epoch)?;
    let (mut size, mut end_offset) = (good.segment.summary.size, good.segment.summary.end_offset);
    let (size_before, mut writer) = (size, None);
    for (mut position, bytes) in writes.iter().map(|(position, bytes)| (*position, bytes)) {
        for (header, bytes) in batch::batches(bytes).map_while(Result::ok) {
            if position == size && header.base_offset >= end_offset && header.leader_epoch >= epoch {
                let file = match &writer {
                    Some(file) => file,
                    None => writer.insert(files::open_for_writing(&path)?),
                };
                file.write_all_at(bytes, position).doing("write", &path)?;
                (size, end_offset, epoch) =
                    (size + bytes.len() as u64, header.next_offset(), header.leader_epoch);
            }
            position += bytes.len() as u64;
        }
    }
    if size > size_before {
        tracing::info!("put {} bytes of {} back from its journal", size - size_before, path.display());
    }
    Ok(())
}
