//! A shard's file operations, on whichever [`Backend`] the process has chosen.
//!
//! Operations are queued during a turn of the loop and submitted together at its end. They run in any order, and
//! none makes the shard wait for a disk. An operation owns its buffers and its file until it has completed. Callers
//! bound the queue: a partition, a journal or a connection has one operation of each kind at a time.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use super::pipe::Pipe;
use super::threads::ThreadRing;
use super::uring::KernelRing;
use super::{Backend, DataFile, FileRange};

pub enum FileOp {
    /// Writes all of the buffers, at most 1024, going on after a short write.
    Write {
        file: Arc<DataFile>,
        position: u64,
        buffers: SmallVec<[Bytes; 1]>,
        /// It completes only when the bytes are durable.
        synced: bool,
    },
    SyncData(Arc<DataFile>),
    /// Reserves blocks without changing the file's size.
    Preallocate(FileRange),
    /// Reads up to the range's length into the vector, which grows to hold it.
    Read(FileRange, Vec<u8>),
    /// Moves up to the range's length into an empty pipe.
    Splice(FileRange, Pipe),
}

/// `Token` tells the caller which operation has completed. The descriptor becomes readable when one has.
pub enum FileRing<Token> {
    Uring(KernelRing<Token>),
    Threads(ThreadRing<Token>),
}

macro_rules! dispatch {
    ($self:ident.$method:ident($($argument:ident),*)) => {
        match $self {
            Self::Uring(ring) => ring.$method($($argument),*),
            Self::Threads(ring) => ring.$method($($argument),*),
        }
    };
}

impl<Token> FileRing<Token> {
    /// Makes a ring for the calling thread. Its workers stay on the thread's own CPUs.
    pub fn new(backend: &Backend) -> io::Result<Self> {
        match backend {
            Backend::Uring(rings) => KernelRing::new(rings.take()).map(Self::Uring),
            Backend::Threads => ThreadRing::new().map(Self::Threads),
        }
    }

    pub fn start(&mut self, op: FileOp, token: Token) {
        dispatch!(self.start(op, token))
    }

    /// Whether any operation has yet to complete.
    pub fn is_busy(&self) -> bool {
        dispatch!(self.is_busy())
    }

    /// Whether a completion waits to be taken, or an operation to be submitted.
    pub fn needs_attention(&mut self) -> bool {
        dispatch!(self.needs_attention())
    }

    /// Hands the queued operations over, all at once. Call it in every turn.
    pub fn submit(&mut self) {
        dispatch!(self.submit())
    }

    /// The longest that the caller may sleep before its next turn.
    pub fn longest_sleep(&self) -> Duration {
        if let Self::Threads(ring) = self { ring.longest_sleep() } else { Duration::MAX }
    }

    /// The next finished operation, with the number of bytes that it moved.
    pub fn next_completion(&mut self) -> Option<(Token, FileOp, io::Result<usize>)> {
        dispatch!(self.next_completion())
    }
}

impl<Token> AsFd for FileRing<Token> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        dispatch!(self.as_fd())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::io::fs::FileExt;

    pub fn write(file: &Arc<DataFile>, position: u64, parts: &[&'static [u8]]) -> FileOp {
        FileOp::Write {
            file: file.clone(),
            position,
            buffers: parts.iter().copied().map(Bytes::from).collect(),
            synced: false,
        }
    }

    pub fn scratch_file() -> Arc<DataFile> {
        DataFile::new(tempfile::tempfile().unwrap(), Default::default(), 0)
    }

    #[test]
    fn more_writes_than_the_ring_holds_all_land() {
        for backend in Backend::all() {
            let mut ring = FileRing::new(&backend).unwrap();
            let file = scratch_file();
            (0..2000).for_each(|n| ring.start(write(&file, n * 3, &[b"ab", b"c"]), n));
            let mut done = Vec::new();
            while ring.is_busy() {
                ring.submit();
                std::thread::yield_now();
                while let Some((token, _, outcome)) = ring.next_completion() {
                    assert_eq!(outcome.unwrap(), 3);
                    done.push(token);
                }
            }
            done.sort_unstable();
            assert!(done.into_iter().eq(0..2000));
            let mut stored = vec![0; 6000];
            file.file().read_exact_at(&mut stored, 0).unwrap();
            assert_eq!(stored, b"abc".repeat(2000));
        }
    }
}
