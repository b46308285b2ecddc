//! One kind of file operation of one shard: its queue, and the threads that work it off.
//!
//! The shard wakes or starts the threads, so they stay on its CPUs, and an idle shard has none. No lock is held
//! across a system call. A lane with operations in its queue has a thread awake, or has reported that none can start.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use smallvec::SmallVec;

use crate::io::FileOp;
use crate::io::clock::{Duration, Instant};
use crate::io::net::EventFd;
use crate::io::thread::{self, Thread};

/// The most threads of a lane. Further operations wait for one of them.
pub(super) const MAX_THREADS: usize = 16;
/// An append that takes longer is taken to wait for the disk, and those behind it get another thread.
pub(super) const STALL: Duration = Duration::from_millis(2);
/// A thread that has had no work for so long ends, unless it is its lane's last.
const IDLE_LIMIT: Duration = Duration::from_secs(10);
const STACK_BYTES: usize = 128 << 10;

/// Each has threads of its own, so that slow operations of one kind never hold up another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Writes into the page cache, and the preallocations that they wait for. They rarely wait for the disk, so one
    /// thread runs all of a turn in a row, for one wake-up of the thread and one of the shard. The other kinds are
    /// expected to wait, and each operation gets a thread.
    Append,
    SyncedWrite,
    Sync,
    Read,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Append, Self::SyncedWrite, Self::Sync, Self::Read];

    pub fn of(op: &FileOp) -> Self {
        match op {
            FileOp::Write { synced: false, .. } | FileOp::Preallocate(_) => Self::Append,
            FileOp::Write { synced: true, .. } => Self::SyncedWrite,
            FileOp::SyncData(_) => Self::Sync,
            FileOp::Read(..) | FileOp::Splice(..) => Self::Read,
        }
    }

    fn thread_name(self) -> &'static str {
        match self {
            Self::Append => "io-append",
            Self::SyncedWrite => "io-journal",
            Self::Sync => "io-sync",
            Self::Read => "io-read",
        }
    }
}

pub(super) struct Job {
    /// Where the ring keeps its token.
    pub slot: usize,
    pub op: FileOp,
}

pub(super) type Completion = (Job, io::Result<usize>);

/// What the threads of all of a ring's lanes have finished. Its descriptor wakes the shard.
pub(super) struct Completions {
    list: Mutex<VecDeque<Completion>>,
    /// Lets a shard that polls do so without the lock.
    has_any: AtomicBool,
    event: EventFd,
}

impl Completions {
    pub fn new() -> io::Result<Self> {
        Ok(Self { list: Mutex::default(), has_any: AtomicBool::new(false), event: EventFd::new()? })
    }

    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Acquire)
    }

    /// Takes all, in exchange for an empty list.
    pub fn swap(&self, empty: &mut VecDeque<Completion>) {
        let mut list = lock(&self.list);
        self.has_any.store(false, Ordering::Release);
        std::mem::swap(&mut *list, empty);
    }

    fn push(&self, completion: Completion) {
        let mut list = lock(&self.list);
        list.push_back(completion);
        self.has_any.store(true, Ordering::Release);
    }

    fn wake_shard(&self) {
        if self.has_any() {
            self.event.notify();
        }
    }
}

impl AsFd for Completions {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

pub(super) struct Lane {
    kind: Kind,
    completions: Arc<Completions>,
    perform: fn(&mut FileOp) -> io::Result<usize>,
    state: Mutex<State>,
}

struct State {
    queue: VecDeque<Job>,
    threads: usize,
    /// The threads that are in an operation.
    working: usize,
    /// The last is woken first, so that the surplus ones reach their idle limit.
    asleep: Vec<Thread>,
    last_taken: Instant,
    is_closed: bool,
}

impl Lane {
    pub fn new(
        kind: Kind,
        completions: Arc<Completions>,
        perform: fn(&mut FileOp) -> io::Result<usize>,
    ) -> Arc<Self> {
        let (queue, asleep, last_taken) = (VecDeque::new(), Vec::new(), Instant::now());
        let state = Mutex::new(State { queue, threads: 0, working: 0, asleep, last_taken, is_closed: false });
        Arc::new(Self { kind, completions, perform, state })
    }

    /// Queues `jobs`, and wakes or starts the threads that the queue needs. If one cannot start, the jobs stay queued.
    pub fn hand_over(self: &Arc<Self>, jobs: &mut Vec<Job>) -> io::Result<()> {
        let mut state = lock(&self.state);
        state.queue.extend(jobs.drain(..));
        let needed = match self.kind {
            Kind::Append if state.working > 0 && state.last_taken.elapsed() < STALL => 0,
            Kind::Append => state.queue.len().min(1),
            _ => state.queue.len(),
        };
        let on_their_way = state.threads - state.working - state.asleep.len();
        let wanted = needed.saturating_sub(on_their_way);
        let to_wake: SmallVec<[Thread; 4]> = (0..wanted).map_while(|_| state.asleep.pop()).collect();
        let to_start = (wanted - to_wake.len()).min(MAX_THREADS - state.threads);
        state.threads += to_start;
        drop(state);
        to_wake.iter().for_each(Thread::unpark);
        for started in 0..to_start {
            let lane = self.clone();
            let builder = thread::Builder::new().name(self.kind.thread_name().into()).stack_size(STACK_BYTES);
            if let Err(error) = builder.spawn(move || lane.work()) {
                lock(&self.state).threads -= to_start - started;
                return Err(error);
            }
        }
        Ok(())
    }

    /// Its threads end once the queue is empty.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        let asleep = std::mem::take(&mut state.asleep);
        drop(state);
        asleep.iter().for_each(Thread::unpark);
    }

    fn work(&self) {
        let mut next = lock(&self.state).take_job();
        while let Some(mut job) = next.or_else(|| self.wait_for_job()) {
            let outcome = (self.perform)(&mut job.op);
            self.completions.push((job, outcome));
            let mut state = lock(&self.state);
            state.working -= 1;
            next = state.take_job();
            drop(state);
            // Should the next append stall, the shard finds this one by itself: see `ThreadRing::longest_sleep`.
            if next.is_none() || self.kind != Kind::Append {
                self.completions.wake_shard();
            }
        }
    }

    /// `None` if the thread is to end.
    fn wait_for_job(&self) -> Option<Job> {
        let (me, since) = (thread::current(), Instant::now());
        let mut state = lock(&self.state);
        loop {
            if let Some(job) = state.take_job() {
                return Some(job);
            }
            if state.is_closed || (state.threads > 1 && since.elapsed() >= IDLE_LIMIT) {
                state.threads -= 1;
                return None;
            }
            let is_last = state.threads == 1;
            state.asleep.push(me.clone());
            drop(state);
            if is_last {
                thread::park()
            } else {
                thread::park_timeout(IDLE_LIMIT)
            }
            state = lock(&self.state);
            state.asleep.retain(|thread| thread.id() != me.id());
        }
    }
}

impl State {
    fn take_job(&mut self) -> Option<Job> {
        let job = self.queue.pop_front()?;
        self.working += 1;
        self.last_taken = Instant::now();
        Some(job)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
