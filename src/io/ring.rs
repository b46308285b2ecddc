//! File I/O through io_uring.
//!
//! An operation owns its buffers and its file, and the ring holds it until the kernel has finished,
//! so nothing can be freed under the kernel. Operations are queued during a turn of the loop and
//! submitted together at its end.
//!
//! What has to wait for the disk runs on a worker thread of the kernel's. If the kernel cannot start one, it
//! cancels the operation before running it. That says nothing about the disk, so it is submitted again after a pause.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use bytes::Bytes;
use io_uring::types::{Fd, FsyncFlags, Timespec};
use io_uring::{IoUring, opcode, squeue};
use smallvec::SmallVec;

use super::pipe::Pipe;
use super::{DataFile, FileRange};

const SUBMISSION_ENTRIES: u32 = 256;
/// The completion queue is twice the submission queue. Later operations wait, so it never overflows.
const MAX_IN_FLIGHT: usize = 2 * SUBMISSION_ENTRIES as usize;
/// Before a cancelled operation is submitted again. The ring times it, which needs no worker.
static PAUSE: Timespec = Timespec::new().nsec(50_000_000);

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

struct Slot<Token> {
    token: Token,
    op: FileOp,
    /// What a write has written so far.
    written: usize,
    vectors: Vec<libc::iovec>,
    /// Its entry in the ring is the pause, and not the operation.
    is_paused: bool,
}

/// `Token` tells the caller which operation has completed.
pub struct FileRing<Token> {
    ring: IoUring,
    slots: Vec<Option<Slot<Token>>>,
    free: Vec<usize>,
    queued: VecDeque<usize>,
    in_flight: usize,
}

impl<Token> FileRing<Token> {
    /// Makes a ring for the calling thread. Its kernel workers stay on the thread's own CPUs.
    pub fn new() -> io::Result<Self> {
        // Completions need not interrupt a shard, which is never long out of the kernel. Linux has
        // that option from 5.19.
        let ring = IoUring::builder().setup_coop_taskrun().build(SUBMISSION_ENTRIES);
        Self::with_ring(ring.or_else(|_| IoUring::new(SUBMISSION_ENTRIES))?)
    }

    fn with_ring(ring: IoUring) -> io::Result<Self> {
        // SAFETY: a CPU set is plain data, and the call is given its true size.
        let cpus = unsafe {
            let mut cpus: libc::cpu_set_t = std::mem::zeroed();
            libc::sched_getaffinity(0, size_of_val(&cpus), &mut cpus);
            cpus
        };
        ring.submitter().register_iowq_aff(&cpus)?;
        Ok(Self { ring, slots: Vec::new(), free: Vec::new(), queued: VecDeque::new(), in_flight: 0 })
    }

    pub fn start(&mut self, op: FileOp, token: Token) {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[index] = Some(Slot::new(token, op));
        self.queued.push_back(index);
    }

    /// Whether any operation has yet to complete.
    pub fn is_busy(&self) -> bool {
        self.in_flight > 0 || !self.queued.is_empty()
    }

    /// Whether a completion waits to be taken, or an operation to be submitted.
    pub fn needs_attention(&mut self) -> bool {
        self.is_busy()
            && (!self.ring.completion().is_empty()
                || !self.ring.submission().is_empty()
                || (!self.queued.is_empty() && self.in_flight < MAX_IN_FLIGHT))
    }

    /// Hands the queued operations to the kernel, in one call.
    pub fn submit(&mut self) {
        if !self.is_busy() {
            return;
        }
        let mut submissions = self.ring.submission();
        while self.in_flight < MAX_IN_FLIGHT
            && !submissions.is_full()
            && let Some(index) = self.queued.pop_front()
        {
            let entry =
                self.slots[index].as_mut().expect("a queued slot is filled").entry().user_data(index as u64);
            // SAFETY: the entry points only at a static, or at heap memory and descriptors that the slot
            // owns, and the slot stays filled until its completion is taken.
            unsafe { submissions.push(&entry) }.expect("the queue has room");
            self.in_flight += 1;
        }
        let waiting = !submissions.is_empty();
        drop(submissions);
        // Entries that the kernel could not take for now stay in the queue for the next turn.
        if waiting && let Err(error) = self.ring.submit() {
            let passing = [libc::EINTR, libc::EAGAIN, libc::EBUSY, libc::ENOMEM].map(Some);
            assert!(passing.contains(&error.raw_os_error()), "io_uring_enter failed: {error}");
        }
    }

    /// The next finished operation, with the number of bytes that it moved.
    pub fn next_completion(&mut self) -> Option<(Token, FileOp, io::Result<usize>)> {
        while self.in_flight > 0 {
            let completion = self.ring.completion().next()?;
            self.in_flight -= 1;
            let index = completion.user_data() as usize;
            let slot = self.slots[index].as_mut().expect("a completion has its slot");
            match slot.absorb(completion.result()) {
                None => self.queued.push_front(index),
                Some(outcome) => {
                    let slot = self.slots[index].take()?;
                    self.free.push(index);
                    return Some((slot.token, slot.op, outcome));
                }
            }
        }
        None
    }
}

impl<Token> Slot<Token> {
    fn new(token: Token, op: FileOp) -> Self {
        Self { token, op, written: 0, vectors: Vec::new(), is_paused: false }
    }

    fn entry(&mut self) -> squeue::Entry {
        match self.op {
            _ if self.is_paused => opcode::Timeout::new(&PAUSE).build(),
            // XFS and Btrfs would run it in the submitting call, and wait there for the disk.
            FileOp::Write { synced: true, .. } => self.op_entry().flags(squeue::Flags::ASYNC),
            _ => self.op_entry(),
        }
    }

    fn op_entry(&mut self) -> squeue::Entry {
        let fd = |file: &DataFile| Fd(file.file().as_raw_fd());
        match &mut self.op {
            FileOp::Write { file, position, buffers, synced } => {
                let flags = if *synced { libc::RWF_DSYNC } else { 0 };
                let position = *position + self.written as u64;
                if let [only] = &buffers[..] {
                    let rest = &only[self.written..];
                    return opcode::Write::new(fd(file), rest.as_ptr(), rest.len() as u32)
                        .offset(position)
                        .rw_flags(flags)
                        .build();
                }
                let mut skip = self.written;
                self.vectors.clear();
                self.vectors.extend(buffers.iter().map(|buffer| {
                    let rest = &buffer[skip.min(buffer.len())..];
                    skip -= buffer.len() - rest.len();
                    libc::iovec { iov_base: rest.as_ptr().cast_mut().cast(), iov_len: rest.len() }
                }));
                opcode::Writev::new(fd(file), self.vectors.as_ptr(), self.vectors.len() as u32)
                    .offset(position)
                    .rw_flags(flags)
                    .build()
            }
            FileOp::SyncData(file) => opcode::Fsync::new(fd(file)).flags(FsyncFlags::DATASYNC).build(),
            FileOp::Preallocate(range) => opcode::Fallocate::new(fd(&range.file), range.len as u64)
                .offset(range.position)
                .mode(libc::FALLOC_FL_KEEP_SIZE)
                .build(),
            FileOp::Read(range, buffer) => {
                buffer.resize(range.len, 0);
                opcode::Read::new(fd(&range.file), buffer.as_mut_ptr(), range.len as u32)
                    .offset(range.position)
                    .build()
            }
            FileOp::Splice(range, pipe) => {
                let into = Fd(pipe.writer.as_raw_fd());
                opcode::Splice::new(fd(&range.file), range.position as i64, into, -1, range.len as u32)
                    .build()
            }
        }
    }

    /// Takes in the kernel's result. `None` means that the operation has to be submitted again.
    fn absorb(&mut self, result: i32) -> Option<io::Result<usize>> {
        if std::mem::take(&mut self.is_paused) {
            return None;
        }
        let moved = match usize::try_from(result) {
            Ok(moved) => moved,
            Err(_) if result == -libc::EINTR => return None,
            // Nothing here cancels, and a write that was cancelled halfway reports its bytes instead.
            Err(_) if result == -libc::ECANCELED => {
                tracing::warn!(
                    target: "spool::repeated",
                    "io_uring cannot start a worker thread, so reads and writes wait until it can; raise \
                     `ulimit -u`, TasksMax= in a systemd unit, or the container's limit on processes"
                );
                self.is_paused = true;
                return None;
            }
            Err(_) => return Some(Err(io::Error::from_raw_os_error(-result))),
        };
        match &mut self.op {
            FileOp::Write { .. } if moved == 0 => Some(Err(io::ErrorKind::WriteZero.into())),
            FileOp::Write { buffers, .. } => {
                self.written += moved;
                (self.written == buffers.iter().map(Bytes::len).sum::<usize>()).then_some(Ok(self.written))
            }
            FileOp::Read(..) | FileOp::Splice(..) if moved == 0 => {
                Some(Err(io::ErrorKind::UnexpectedEof.into()))
            }
            FileOp::Read(_, buffer) => {
                buffer.truncate(moved);
                Some(Ok(moved))
            }
            _ => Some(Ok(moved)),
        }
    }
}

impl<Token> AsFd for FileRing<Token> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring keeps its descriptor open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl<Token> Drop for FileRing<Token> {
    fn drop(&mut self) {
        // Closing a ring does not wait for the kernel to let go of the buffers.
        if self.in_flight > 0 {
            std::mem::forget(std::mem::take(&mut self.slots));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::time::{Duration, Instant};

    use super::super::pipe::PipePool;
    use super::*;

    fn write(file: &Arc<DataFile>, position: u64, parts: &[&'static [u8]]) -> FileOp {
        FileOp::Write {
            file: file.clone(),
            position,
            buffers: parts.iter().copied().map(Bytes::from).collect(),
            synced: false,
        }
    }

    fn scratch_file() -> Arc<DataFile> {
        DataFile::new(tempfile::tempfile().unwrap(), Default::default(), 0)
    }

    #[test]
    fn more_writes_than_the_ring_holds_all_land_with_or_without_the_newer_option() {
        let plain = FileRing::with_ring(IoUring::new(SUBMISSION_ENTRIES).unwrap());
        for mut ring in [FileRing::new().unwrap(), plain.unwrap()] {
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

    #[test]
    fn a_short_write_resumes_where_it_stopped() {
        let op = write(&scratch_file(), 0, &[b"abc", b"defg"]);
        let mut slot = Slot::new((), op);
        assert!(slot.absorb(4).is_none());
        let _ = slot.entry();
        assert_eq!(slot.vectors.iter().map(|vector| vector.iov_len).collect::<Vec<_>>(), [0, 3]);
        assert_eq!(slot.absorb(3).unwrap().unwrap(), 7);
    }

    #[test]
    fn each_kind_of_operation_that_was_cancelled_runs_after_a_pause() {
        let file = scratch_file();
        file.file().write_all_at(b"abc", 0).unwrap();
        let range = || FileRange { file: file.clone(), position: 0, len: 3 };
        let buffers = [Bytes::from_static(b"abc")].into();
        let mut ring = FileRing::new().unwrap();
        for (op, moved) in [
            (write(&file, 0, &[b"ab", b"c"]), 3),
            (FileOp::Write { file: file.clone(), position: 0, buffers, synced: true }, 3),
            (FileOp::SyncData(file.clone()), 0),
            (FileOp::Preallocate(range()), 0),
            (FileOp::Read(range(), Vec::new()), 3),
            (FileOp::Splice(range(), PipePool::default().take().unwrap()), 3),
        ] {
            let started = Instant::now();
            ring.start(op, ());
            assert!(ring.slots[0].as_mut().unwrap().absorb(-libc::ECANCELED).is_none());
            let outcome = loop {
                ring.submit();
                std::thread::sleep(Duration::from_millis(1));
                if let Some(((), _, outcome)) = ring.next_completion() {
                    break outcome;
                }
            };
            assert_eq!(outcome.unwrap(), moved);
            assert!(started.elapsed() >= Duration::from_millis(50));
        }
    }
}
