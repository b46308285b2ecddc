//! File I/O through io_uring.
//!
//! The ring holds an operation until the kernel has finished with it, so nothing can be freed under the kernel.
//!
//! What has to wait for the disk runs on a worker thread of the kernel's. If the kernel cannot start one, it
//! cancels the operation before running it. That says nothing about the disk, so it is submitted again after a pause.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use bytes::Bytes;
use crossbeam::queue::SegQueue;
use io_uring::types::{Fd, FsyncFlags, Timespec};
use io_uring::{IoUring, opcode, squeue};

use crate::io::{DataFile, FileOp};

const SUBMISSION_ENTRIES: u32 = 256;
/// The completion queue is twice the submission queue. Later operations wait, so it never overflows.
const MAX_IN_FLIGHT: usize = 2 * SUBMISSION_ENTRIES as usize;
/// Before a cancelled operation is submitted again. The ring times it, which needs no worker.
static PAUSE: Timespec = Timespec::new().nsec(50_000_000);
const RINGS_PER_SHARD: usize = 2;
/// What Linux 6.14 to 7.2 charge a shard against the limit on locked memory, with pages of 4 KiB: 28 KiB for each
/// of its rings, and 8 KiB for each of glommio's three. Other kernels charge nothing.
pub const LOCKED_PER_SHARD: u64 = RINGS_PER_SHARD as u64 * (28 << 10) + 3 * (8 << 10);

/// The rings of all shards. They are made before any shard starts, so that a refusal leaves none of them in use.
#[derive(Clone)]
pub struct Rings(Arc<SegQueue<IoUring>>);

impl Rings {
    /// It makes each of io_uring's three calls, since a filter may refuse any one of them.
    pub fn reserve(shards: usize) -> io::Result<Self> {
        let rings = SegQueue::new();
        for _ in 0..shards * RINGS_PER_SHARD {
            // Completions need not interrupt a shard, which is never long out of the kernel. Linux has
            // that option from 5.19.
            let ring = IoUring::builder().setup_coop_taskrun().build(SUBMISSION_ENTRIES);
            let mut ring = ring.or_else(|_| IoUring::new(SUBMISSION_ENTRIES))?;
            attach_to_thread(&mut ring)?;
            rings.push(ring);
        }
        Ok(Self(Arc::new(rings)))
    }

    pub fn take(&self) -> IoUring {
        self.0.pop().expect("a shard takes no more than RINGS_PER_SHARD")
    }
}

/// Keeps the calling thread's kernel workers on its own CPUs. It has workers only once it has submitted something.
fn attach_to_thread(ring: &mut IoUring) -> io::Result<()> {
    // SAFETY: the entry points at nothing.
    unsafe { ring.submission().push(&opcode::Nop::new().build()) }.expect("the queue is empty");
    ring.submit_and_wait(1)?;
    ring.completion().for_each(drop);
    // SAFETY: a CPU set is plain data, and the call is given its true size.
    let cpus = unsafe {
        let mut cpus: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&cpus), &mut cpus);
        cpus
    };
    ring.submitter().register_iowq_aff(&cpus)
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

pub struct KernelRing<Token> {
    ring: IoUring,
    slots: Vec<Option<Slot<Token>>>,
    free: Vec<usize>,
    queued: VecDeque<usize>,
    in_flight: usize,
}

impl<Token> KernelRing<Token> {
    pub fn new(mut ring: IoUring) -> io::Result<Self> {
        attach_to_thread(&mut ring)?;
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

    pub fn is_busy(&self) -> bool {
        self.in_flight > 0 || !self.queued.is_empty()
    }

    pub fn needs_attention(&mut self) -> bool {
        self.is_busy()
            && (!self.ring.completion().is_empty()
                || !self.ring.submission().is_empty()
                || (!self.queued.is_empty() && self.in_flight < MAX_IN_FLIGHT))
    }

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

impl<Token> AsFd for KernelRing<Token> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring keeps its descriptor open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl<Token> Drop for KernelRing<Token> {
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

    use super::*;
    use crate::io::FileRange;
    use crate::io::pipe::PipePool;
    use crate::io::ring::tests::{scratch_file, write};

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
        let mut ring = KernelRing::new(IoUring::new(SUBMISSION_ENTRIES).unwrap()).unwrap();
        for (op, moved) in [
            (write(&file, 0, &[b"ab", b"c"]), 3),
            (FileOp::Write { file: file.clone(), position: 0, buffers, synced: true }, 3),
            (FileOp::SyncData(file.clone()), 0),
            (FileOp::Preallocate(range()), 0),
            (FileOp::Read(range(), Vec::new()), 3),
            (FileOp::Splice(range(), PipePool::new().take().unwrap()), 3),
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
