//! The files of a journal: copies of writes to many partitions, which one sync makes durable together.
//!
//! A file is reused. Each generation of it is a run of frames from position 0, each on a block boundary and with the
//! generation's random token, so that no earlier frame passes for a current one. A generation ends by retirement: the
//! segments that it has entries for are synced, and its first sector is zeroed. Later generations overwrite blocks
//! that the file already has, which spares each sync a commit of the file system's own journal.
//!
//! A frame is its length and a [stored](super::stored) value: the token, and then entries.

mod replay;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use smallvec::SmallVec;
use uuid::Uuid;

pub use replay::replay;

use super::disk::{Condition, Disk};
use super::error::{Context, LogError};
use super::files;
use super::stored::Format;
use super::sync_order::{SyncCall, SyncOrder, sync_file_system_for};
use crate::io::fs::{self, File, FileExt};
use crate::io::{DataFile, random};

const FORMAT: Format = Format { kind: *b"SPJL", version: 1 };
const PREFIX: &str = "spool.journal.";
/// The last letters of a journal's two files.
const HALVES: [char; 2] = ['a', 'b'];
/// Each frame has blocks of its own, so that a write never touches what an earlier one made durable.
const BLOCK: usize = 4096;
/// A power cut cannot tear a write of this size.
const SECTOR: usize = 512;
/// The most that a file holds.
pub const MAX_FILE_BYTES: u64 = 32 << 20;
/// A topic id, an index, a segment, a position and a length.
const ENTRY_HEADER_LEN: usize = 16 + 4 + 8 + 8 + 4;

/// A write to a segment. Its batches name their leader epochs and offsets.
pub struct Entry {
    pub partition: (Uuid, i32),
    /// The segment's base offset.
    pub segment: i64,
    pub position: u64,
    pub buffers: SmallVec<[Bytes; 1]>,
}

impl Entry {
    fn payload_len(&self) -> usize {
        self.buffers.iter().map(Bytes::len).sum()
    }

    /// How much of a frame it takes.
    pub fn size(&self) -> usize {
        ENTRY_HEADER_LEN + self.payload_len()
    }
}

pub fn new_token() -> u64 {
    random::uuid().as_u64_pair().1
}

/// In whole blocks.
pub fn encode_frame<'a>(token: u64, entries: impl Iterator<Item = &'a Entry> + Clone) -> Vec<u8> {
    let mut frame = Vec::with_capacity(entries.clone().map(Entry::size).sum::<usize>() + 2 * BLOCK);
    frame.extend([0; 4]);
    FORMAT.encode_into(&mut frame, |writer| {
        writer.u64(token);
        for entry in entries {
            writer.uuid(entry.partition.0);
            writer.i32(entry.partition.1);
            writer.i64(entry.segment);
            writer.u64(entry.position);
            writer.u32(entry.payload_len() as u32);
            entry.buffers.iter().for_each(|buffer| writer.raw(buffer));
        }
    });
    let len = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&len.to_be_bytes());
    frame.resize(frame.len().next_multiple_of(BLOCK), 0);
    frame
}

/// Makes the two files that a shard's journal writes in turn. It blocks.
pub fn create(dir: &Path, shard: usize) -> Result<[Arc<DataFile>; 2], LogError> {
    let create = |half| {
        let path = dir.join(format!("{PREFIX}{shard}{half}"));
        files::open_or_create(&path).map(|file| DataFile::new(file, path, 0))
    };
    let both = [create(HALVES[0])?, create(HALVES[1])?];
    files::sync(dir).map(|()| both)
}

/// A segment that a journal file has entries for. It does not keep the file open.
#[derive(Clone)]
pub struct Covered(Weak<DataFile>, PathBuf, Arc<SyncOrder>);

impl Covered {
    pub fn new(file: &Arc<DataFile>, order: Arc<SyncOrder>) -> Self {
        Self(Arc::downgrade(file), file.path().into(), order)
    }

    pub fn is(&self, file: &Arc<DataFile>) -> bool {
        std::ptr::eq(self.0.as_ptr(), Arc::as_ptr(file))
    }

    fn start_write_out(&self) {
        let _ = match self.0.upgrade() {
            Some(open) => fs::start_write_out(open.file()),
            None => File::open(&self.1).and_then(|file| fs::start_write_out(&file)),
        };
    }
}

fn sync_all(segments: &[Covered], disk: &Disk) -> Result<(), LogError> {
    let begun: Vec<_> = segments.iter().map(|Covered(.., order)| order.begun()).collect();
    let check = sync_file_system_for(segments.len(), disk);
    let sync: SyncCall = match &check {
        Some(check) => check,
        None => {
            // The syncs then share the file system's commits.
            segments.iter().for_each(Covered::start_write_out);
            &File::sync_data
        }
    };
    for (Covered(open, path, order), begun) in segments.iter().zip(begun) {
        // While both files are full, the logs sync themselves. Waiting for a turn in each would prolong that.
        if !order.is_synced_since(begun) {
            order.run(path, open.upgrade().as_deref(), sync)?;
        }
    }
    Ok(())
}

/// Ends the file's generation. It blocks.
pub fn retire(journal: &DataFile, segments: &[Covered], disk: &Disk) -> Result<(), LogError> {
    sync_all(segments, disk)?;
    disk.check_online()?;
    let (file, path) = (journal.file(), journal.path());
    // On a disk that is short of room, the file gives its blocks up.
    if disk.condition() != Condition::Healthy || file.write_all_at(&[0; SECTOR], 0).is_err() {
        disk.with_room(|| file.set_len(0).doing("truncate", path))?;
    }
    file.sync_data().doing("sync", path)
}
