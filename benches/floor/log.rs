//! Batches end to end in files, with every batch's place in memory.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use bytes::Buf;

/// A larger batch is written from where it arrived, and the others once in each turn.
const STAGE_UP_TO: usize = 8 << 10;

pub struct Topic {
    pub partitions: Vec<Partition>,
    pub is_durable: bool,
    segment_bytes: u64,
    retention_bytes: u64,
}

struct Batch {
    base_offset: i64,
    file: Rc<File>,
    position: u64,
    len: usize,
}

#[derive(Default)]
pub struct Partition {
    batches: VecDeque<Batch>,
    /// The end of the last batch, and not yet in its file.
    staged: Vec<u8>,
    bytes: u64,
    pub end: i64,
}

impl Topic {
    pub fn new(partitions: usize, is_durable: bool, segment_bytes: u64, retention_bytes: u64) -> Self {
        let partitions = (0..partitions).map(|_| Partition::default()).collect();
        Self { partitions, is_durable, segment_bytes, retention_bytes }
    }

    /// Returns the batch's offset.
    pub fn append(&mut self, index: usize, batch: &[u8]) -> io::Result<i64> {
        let partition = &mut self.partitions[index];
        let next = partition.batches.back().map(|last| (last.file.clone(), last.position + last.len as u64));
        let next = next.filter(|(_, position)| *position < self.segment_bytes);
        if next.is_none() || batch.len() > STAGE_UP_TO {
            partition.write_staged()?;
        }
        let (file, position) =
            next.map_or_else(|| tempfile::tempfile_in(".").map(|new| (new.into(), 0)), Ok)?;
        let base_offset = partition.end;
        let parts = [&base_offset.to_be_bytes()[..], &batch[8..]];
        if batch.len() <= STAGE_UP_TO {
            parts.into_iter().for_each(|part| partition.staged.extend_from_slice(part));
        } else if rustix::io::pwritev(&*file, &parts.map(IoSlice::new), position)? < batch.len() {
            return Err(io::ErrorKind::WriteZero.into());
        }
        partition.end += i64::from((&batch[57..]).get_i32());
        partition.bytes += batch.len() as u64;
        partition.batches.push_back(Batch { base_offset, file, position, len: batch.len() });
        // A file goes with its last batch.
        while partition.bytes > self.retention_bytes {
            partition.bytes -= partition.batches.pop_front().map_or(0, |oldest| oldest.len as u64);
        }
        Ok(base_offset)
    }

    pub fn write_staged(&mut self) -> io::Result<()> {
        self.partitions.iter_mut().try_for_each(Partition::write_staged)
    }
}

impl Partition {
    fn write_staged(&mut self) -> io::Result<()> {
        if let Some(last) = self.batches.back().filter(|_| !self.staged.is_empty()) {
            last.file
                .write_all_at(&self.staged, last.position + last.len as u64 - self.staged.len() as u64)?;
            self.staged.clear();
        }
        Ok(())
    }

    pub fn start(&self) -> i64 {
        self.batches.front().map_or(self.end, |first| first.base_offset)
    }

    /// The file, position and length of the batches from `offset` on: at least one, and all in one file.
    pub fn find(&self, offset: i64, max_bytes: usize) -> Option<(&File, u64, usize)> {
        let index = self.batches.partition_point(|batch| batch.base_offset < offset);
        let first = self.batches.get(index)?;
        let end_of = |batch: &Batch| (batch.position - first.position) as usize + batch.len;
        let fits = |batch: &&Batch| Rc::ptr_eq(&batch.file, &first.file) && end_of(batch) <= max_bytes;
        Some((
            &first.file,
            first.position,
            end_of(self.batches.range(index..).take_while(fits).last().unwrap_or(first)),
        ))
    }
}
