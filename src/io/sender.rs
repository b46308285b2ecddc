//! Moves an [`Outbound`] queue into its socket, by one of the five fetch paths.
//!
//! No path touches a page that is not in the page cache. A cold range goes to the ring first, and
//! the connection waits while the shard serves others.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use bytes::Bytes;
use rustix::io::Errno;

use super::net::{SendFlags, send};
use super::outbound::{Chunk, Outbound};
use super::pipe::{PIPE_CAPACITY, PipePool};
use super::{Backend, FileOp, FileRange, FileRing, fs};
use crate::config::FetchPath;
use crate::metrics::ShardMetrics;

/// The buffer of the copying path: small enough to stay in the core's cache between read and send.
const SCRATCH_BYTES: usize = 256 << 10;
/// `auto` copies ranges up to this size, to send them in one write with their headers.
const SMALL_RANGE: usize = 16 << 10;
/// `auto` splices cached ranges from this size on. `sendfile` moves 64 KiB at a time through a pipe
/// of its own, and pushes each piece out by itself.
const LARGE_RANGE: usize = 256 << 10;
/// The most that one system call sends from a file.
const WINDOW: usize = 1 << 20;
/// After this much, other connections get their turn.
const TURN_BYTES: usize = WINDOW + SMALL_RANGE;
/// A drained connection keeps a reply buffer up to this size.
const KEPT_BUFFER: usize = 4 << 10;

pub trait Cipher {
    /// Appends the records for `plain`, after any that the session itself has to send.
    fn encrypt(&mut self, plain: &[u8], into: &mut Vec<u8>) -> io::Result<()>;
}

/// Why a flush ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flushed {
    Everything,
    /// Flush again when the socket is writable.
    SocketFull,
    /// Flush again after [`Sender::resume`].
    Loading,
    /// Flush again in the next turn.
    TurnOver,
}

/// The ring's answer for a connection that was [`Flushed::Loading`].
pub struct Loaded(FileOp, io::Result<usize>);

/// One for each shard. `Token` names a connection.
pub struct Sender<Token> {
    path: FetchPath,
    ring: FileRing<Token>,
    pipes: PipePool,
    scratch: Box<[u8]>,
    metrics: Arc<ShardMetrics>,
    sent: u64,
}

/// Whether a step may be followed by another.
type Step = io::Result<Option<Flushed>>;

impl<Token: Copy> Sender<Token> {
    pub fn new(backend: &Backend, path: FetchPath, metrics: Arc<ShardMetrics>) -> io::Result<Self> {
        let scratch = vec![0; SCRATCH_BYTES].into();
        Ok(Self { path, ring: FileRing::new(backend)?, pipes: PipePool::new(), scratch, metrics, sent: 0 })
    }

    pub fn ring(&mut self) -> &mut FileRing<Token> {
        &mut self.ring
    }

    /// The bytes sent so far, on all connections.
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// Queues records. `recent` is a copy of them that is still in memory, which only `auto` uses.
    pub fn queue_records(&self, out: &mut Outbound, range: FileRange, recent: Option<Bytes>) {
        match recent {
            Some(bytes) if self.path == FetchPath::Auto => {
                self.metrics.fetched_memory.add(range.len);
                out.tail.extend_from_slice(&bytes[..range.len]);
            }
            _ => out.push_file(range),
        }
    }

    pub fn flush(&mut self, socket: impl AsFd, out: &mut Outbound, token: Token) -> io::Result<Flushed> {
        let socket = socket.as_fd();
        if out.loading {
            return Ok(Flushed::Loading);
        }
        if !out.has_backlog() && out.tail.len() <= SCRATCH_BYTES {
            return self.flush_tail(socket, out);
        }
        out.seal_tail();
        let turn_end = self.sent + TURN_BYTES as u64;
        while let Some(chunk) = out.pop() {
            if let Some(stop) = self.step(socket, chunk, out, token)? {
                return Ok(stop);
            }
            if self.sent >= turn_end && !out.is_empty() {
                return Ok(Flushed::TurnOver);
            }
        }
        Ok(Flushed::Everything)
    }

    /// The same under TLS, where every range is copied, whatever the path.
    pub fn flush_encrypted(
        &mut self,
        socket: impl AsFd,
        cipher: &mut impl Cipher,
        out: &mut Outbound,
        token: Token,
    ) -> io::Result<Flushed> {
        if out.loading {
            return Ok(Flushed::Loading);
        }
        out.seal_tail();
        let turn_end = self.sent + SCRATCH_BYTES as u64;
        while let Some(chunk) = out.pop() {
            if let Chunk::Encrypted(records) = &chunk {
                let sent = self.count(send(&socket, records, flags_before(out)))?;
                out.put_back(Chunk::Encrypted(records.slice(sent..)));
                if sent < records.len() {
                    return Ok(Flushed::SocketFull);
                }
                continue;
            }
            out.put_back(chunk);
            if self.sent >= turn_end {
                return Ok(Flushed::TurnOver);
            }
            let Some(filled) = self.gather(FetchPath::Copy, out, token)? else { return Ok(Flushed::Loading) };
            if filled == 0 {
                return Err(shortened());
            }
            let mut records = Vec::new();
            cipher.encrypt(&self.scratch[..filled], &mut records)?;
            out.put_back(Chunk::Encrypted(records.into()));
        }
        Ok(Flushed::Everything)
    }

    /// The usual case: only small replies wait.
    fn flush_tail(&mut self, socket: BorrowedFd, out: &mut Outbound) -> io::Result<Flushed> {
        let sent = self.count(send(socket, &out.tail, SendFlags::NOSIGNAL))?;
        out.tail.drain(..sent);
        if !out.tail.is_empty() {
            out.seal_tail();
            return Ok(Flushed::SocketFull);
        }
        if out.tail.capacity() > KEPT_BUFFER {
            out.tail = Vec::new();
        }
        Ok(Flushed::Everything)
    }

    /// A full socket counts as nothing sent.
    fn count(&mut self, outcome: Result<usize, Errno>) -> io::Result<usize> {
        let sent = match outcome {
            Ok(0) => return Err(shortened()),
            Err(Errno::AGAIN) => 0,
            outcome => outcome?,
        };
        self.sent += sent as u64;
        Ok(sent)
    }

    fn step(&mut self, socket: BorrowedFd, chunk: Chunk, out: &mut Outbound, token: Token) -> Step {
        match chunk {
            Chunk::Memory(bytes) if bytes.len() > SMALL_RANGE => {
                let sent = self.count(send(socket, &bytes[..bytes.len().min(WINDOW)], flags_before(out)))?;
                out.put_back(Chunk::Memory(bytes.slice(sent..)));
                Ok((sent == 0).then_some(Flushed::SocketFull))
            }
            Chunk::File(range) if range.file.is_withdrawn() => Err(shortened()),
            Chunk::File(range) if !copies(self.path, &range) => self.send_file(socket, range, out, token),
            Chunk::Piped(pipe, len) => {
                let sent = self.count(fs::splice_out(&pipe.reader, socket, len))?;
                self.metrics.fetched_splice.add(sent);
                if sent == len {
                    self.pipes.put_back_empty(pipe);
                } else {
                    out.put_back(Chunk::Piped(pipe, len - sent));
                }
                Ok((sent == 0).then_some(Flushed::SocketFull))
            }
            small => {
                out.put_back(small);
                self.gather_and_send(socket, out, token)
            }
        }
    }

    /// Sends small chunks, and ranges that the path copies, in one write.
    fn gather_and_send(&mut self, socket: BorrowedFd, out: &mut Outbound, token: Token) -> Step {
        let Some(filled) = self.gather(self.path, out, token)? else { return Ok(Some(Flushed::Loading)) };
        let sent = self.count(send(socket, &self.scratch[..filled], flags_before(out)))?;
        out.put_back(Chunk::Memory(Bytes::copy_from_slice(&self.scratch[sent..filled])));
        Ok((sent < filled).then_some(Flushed::SocketFull))
    }

    /// Copies into the scratch buffer, and returns how much. `None` if the ring has to read first.
    fn gather(&mut self, path: FetchPath, out: &mut Outbound, token: Token) -> io::Result<Option<usize>> {
        let mut filled = 0;
        while filled < SCRATCH_BYTES
            && let Some(chunk) = out.pop()
        {
            let room = SCRATCH_BYTES - filled;
            match chunk {
                Chunk::Memory(bytes) => {
                    let len = bytes.len().min(room);
                    self.scratch[filled..filled + len].copy_from_slice(&bytes[..len]);
                    filled += len;
                    out.put_back(Chunk::Memory(bytes.slice(len..)));
                }
                Chunk::File(range) if copies(path, &range) && !range.file.is_withdrawn() => {
                    let into = &mut self.scratch[filled..filled + range.len.min(room)];
                    let read = range.file.read_cached(into, range.position)?;
                    if read.is_none() && filled == 0 {
                        self.metrics.fetched_cold.add(range.len.min(SCRATCH_BYTES));
                        return self.load_by_reading(range, out, token).map(|_| None);
                    }
                    out.put_back_after(range, read.unwrap_or(0));
                    let Some(read) = read else { break };
                    let metrics = &self.metrics;
                    if path == FetchPath::Copy { &metrics.fetched_copy } else { &metrics.fetched_memory }
                        .add(read);
                    filled += read;
                }
                other => {
                    out.put_back(other);
                    break;
                }
            }
        }
        Ok(Some(filled))
    }

    fn send_file(&mut self, socket: BorrowedFd, range: FileRange, out: &mut Outbound, token: Token) -> Step {
        let len = match std::mem::take(&mut out.warmed) {
            0 => {
                let len = range.len.min(WINDOW);
                let cached = range.file.is_cached(range.position, len);
                if !cached || self.path == FetchPath::Splice {
                    return self.load_by_splicing(range, !cached, out, token);
                }
                len
            }
            warmed => warmed,
        };
        if self.path == FetchPath::Auto
            && len >= LARGE_RANGE
            && let Some(pipe) = self.pipes.take_spare()
        {
            let piped = fs::splice_in(range.file.file(), range.position, &pipe.writer, len)?;
            if piped == 0 {
                return Err(shortened());
            }
            out.put_back_after(range, piped);
            out.put_back(Chunk::Piped(pipe, piped));
            return Ok(None);
        }
        let sent = if self.path == FetchPath::Mmap {
            let Some(outcome) = range.file.send_mapped(socket, range.position, len) else {
                return self.load_by_reading(range, out, token);
            };
            self.count(outcome).inspect(|sent| self.metrics.fetched_mmap.add(*sent))?
        } else {
            let outcome = fs::sendfile(socket, range.file.file(), range.position, len);
            self.count(outcome).inspect(|sent| self.metrics.fetched_sendfile.add(*sent))?
        };
        out.put_back_after(range, sent);
        Ok((sent == 0).then_some(Flushed::SocketFull))
    }

    fn load_by_splicing(&mut self, range: FileRange, cold: bool, out: &mut Outbound, token: Token) -> Step {
        let pipe = self.pipes.take();
        let len = range.len.min(if pipe.is_some() { PIPE_CAPACITY } else { SCRATCH_BYTES });
        self.metrics.fetched_cold.add(if cold { len } else { 0 });
        let Some(pipe) = pipe else { return self.load_by_reading(range, out, token) };
        self.load(FileOp::Splice(FileRange { len, ..range.clone() }, pipe), range, out, token)
    }

    fn load_by_reading(&mut self, range: FileRange, out: &mut Outbound, token: Token) -> Step {
        let first = FileRange { len: range.len.min(SCRATCH_BYTES), ..range.clone() };
        self.load(FileOp::Read(first, Vec::new()), range, out, token)
    }

    fn load(&mut self, op: FileOp, range: FileRange, out: &mut Outbound, token: Token) -> Step {
        self.ring.start(op, token);
        out.put_back(Chunk::File(range));
        out.loading = true;
        Ok(Some(Flushed::Loading))
    }

    pub fn next_loaded(&mut self) -> Option<(Token, Loaded)> {
        self.ring.next_completion().map(|(token, op, outcome)| (token, Loaded(op, outcome)))
    }

    /// Puts what the ring has read at the front of the queue that waited for it.
    pub fn resume(&mut self, out: &mut Outbound, Loaded(op, outcome): Loaded) -> io::Result<()> {
        out.loading = false;
        let Some(Chunk::File(range)) = out.pop() else {
            unreachable!("a queue that loads starts with a range")
        };
        if range.file.is_withdrawn() {
            return Err(shortened());
        }
        let len = outcome.map_err(|error| {
            io::Error::other(format!(
                "cannot read {} at position {}: {error}",
                range.file.path().display(),
                range.position
            ))
        })?;
        match op {
            FileOp::Read(_, buffer) => {
                self.metrics.fetched_copy.add(len);
                out.put_back_after(range, len);
                out.put_back(Chunk::Memory(buffer.into()));
            }
            // For these the splice only brought the pages in, and the pipe is dropped.
            _ if matches!(self.path, FetchPath::Sendfile | FetchPath::Mmap) => {
                out.warmed = len;
                out.put_back(Chunk::File(range));
            }
            FileOp::Splice(_, pipe) => {
                out.put_back_after(range, len);
                out.put_back(Chunk::Piped(pipe, len));
            }
            _ => unreachable!("the sender only reads and splices"),
        }
        Ok(())
    }
}

fn copies(path: FetchPath, range: &FileRange) -> bool {
    path == FetchPath::Copy || (path == FetchPath::Auto && range.len <= SMALL_RANGE)
}

fn shortened() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "a segment has been shortened")
}

/// Holds a part-filled packet back when more of the reply follows.
fn flags_before(rest: &Outbound) -> SendFlags {
    if rest.is_empty() { SendFlags::NOSIGNAL } else { SendFlags::NOSIGNAL | SendFlags::MORE }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::io::DataFile;

    #[test]
    fn nothing_is_sent_from_a_file_that_has_been_truncated_even_if_it_has_grown_again() {
        use FetchPath::{Auto, Copy, Mmap, Sendfile, Splice};
        let file = DataFile::new(tempfile::tempfile().unwrap(), Default::default(), 100_000);
        file.file().write_all_at(&[7; 100_000], 0).unwrap();
        file.withdraw();
        for (path, len) in [(Auto, 10), (Auto, 50_000), (Copy, 10), (Mmap, 10), (Sendfile, 10), (Splice, 10)]
        {
            let (mut out, (socket, _peer)) = (Outbound::default(), UnixStream::pair().unwrap());
            let mut sender = Sender::new(&Backend::Threads, path, Arc::default()).unwrap();
            out.buffer().push(1);
            out.push_file(FileRange { file: file.clone(), position: 0, len });
            assert!(sender.flush(&socket, &mut out, ()).is_err() && sender.sent() == 1, "{path:?}");
        }
    }
}
