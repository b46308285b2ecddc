//! What waits to be sent on one connection: bytes in memory and ranges of files, in order.

use std::collections::VecDeque;

use bytes::Bytes;

use super::FileRange;
use super::pipe::Pipe;

pub(super) enum Chunk {
    Memory(Bytes),
    File(FileRange),
    /// TLS records, which only ever stand first.
    Encrypted(Bytes),
    /// A pipe that holds this many bytes.
    Piped(Pipe, usize),
}

#[derive(Default)]
pub struct Outbound {
    chunks: VecDeque<Chunk>,
    /// The bytes after the last chunk. Small replies gather here and leave in one write.
    pub(super) tail: Vec<u8>,
    /// The bytes in memory that `chunks` holds.
    chunk_memory: usize,
    /// The ring is reading the start of the first chunk.
    pub(super) loading: bool,
    /// So many bytes of the first chunk have just been read into the page cache.
    pub(super) warmed: usize,
}

impl Outbound {
    /// The buffer to append reply bytes to.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.tail
    }

    pub fn push_bytes(&mut self, bytes: Vec<u8>) {
        if self.tail.is_empty() { self.tail = bytes } else { self.tail.extend(bytes) }
    }

    /// Queues a range, which must not be empty.
    pub fn push_file(&mut self, range: FileRange) {
        self.seal_tail();
        self.chunks.push_back(Chunk::File(range));
    }

    pub fn is_empty(&self) -> bool {
        self.tail.is_empty() && self.chunks.is_empty()
    }

    /// Whether anything but the tail waits: a file range, or bytes that the socket refused.
    pub fn has_backlog(&self) -> bool {
        !self.chunks.is_empty()
    }

    /// The memory that the queue holds.
    pub fn memory(&self) -> usize {
        self.tail.len() + self.chunk_memory + self.chunks.len() * size_of::<Chunk>()
    }

    pub(super) fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            self.chunk_memory += self.tail.len();
            self.chunks.push_back(Chunk::Memory(std::mem::take(&mut self.tail).into()));
        }
    }

    pub(super) fn pop(&mut self) -> Option<Chunk> {
        let chunk = self.chunks.pop_front()?;
        if let Chunk::Memory(bytes) | Chunk::Encrypted(bytes) = &chunk {
            self.chunk_memory -= bytes.len();
        }
        Some(chunk)
    }

    /// Puts what is left of a chunk back at the front.
    pub(super) fn put_back(&mut self, chunk: Chunk) {
        match &chunk {
            Chunk::Memory(bytes) | Chunk::Encrypted(bytes) if bytes.is_empty() => return,
            Chunk::File(range) if range.len == 0 => return,
            Chunk::Memory(bytes) | Chunk::Encrypted(bytes) => self.chunk_memory += bytes.len(),
            _ => {}
        }
        self.chunks.push_front(chunk);
    }

    /// Puts a range back at the front, less its first `done` bytes.
    pub(super) fn put_back_after(&mut self, range: FileRange, done: usize) {
        self.put_back(Chunk::File(FileRange {
            position: range.position + done as u64,
            len: range.len - done,
            ..range
        }));
    }
}
