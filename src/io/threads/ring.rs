//! The shard's end of file I/O on threads. It hands each [`Lane`] the operations of a turn at once, and takes all
//! completions at once. Tokens stay here, so they need not be `Send`.
//!
//! If a thread cannot start, its operations wait and the start is tried again. That says nothing about the disk.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::blocking::write_without_waiting;
use super::lane::{Completion, Completions, Job, Kind, Lane, STALL};
use crate::io::FileOp;
use crate::io::clock::{Duration, Instant};

/// Before a thread that could not start is tried again.
const PAUSE: Duration = Duration::from_millis(50);

pub struct ThreadRing<Token> {
    /// One for each [`Kind`], in its order.
    lanes: [Submissions; 4],
    tokens: Vec<Option<Token>>,
    free: Vec<usize>,
    completions: Arc<Completions>,
    finished: VecDeque<Completion>,
    /// Until a file system says that it cannot tell whether a write would wait.
    tries_writes_itself: bool,
}

struct Submissions {
    lane: Arc<Lane>,
    queued: Vec<Job>,
    /// From `start` until the completion is taken.
    unfinished: usize,
    /// When to try again for a thread that could not start.
    retry_at: Option<Instant>,
}

impl<Token> ThreadRing<Token> {
    pub fn new() -> io::Result<Self> {
        Self::performing(FileOp::perform)
    }

    pub(super) fn performing(perform: fn(&mut FileOp) -> io::Result<usize>) -> io::Result<Self> {
        let completions = Arc::new(Completions::new()?);
        let lanes = Kind::ALL.map(|kind| Submissions {
            lane: Lane::new(kind, completions.clone(), perform),
            queued: Vec::new(),
            unfinished: 0,
            retry_at: None,
        });
        let (tokens, free, finished) = Default::default();
        Ok(Self { lanes, tokens, free, completions, finished, tries_writes_itself: true })
    }

    #[cfg(test)]
    pub(super) fn leave_writes_to_threads(&mut self) {
        self.tries_writes_itself = false;
    }

    pub fn start(&mut self, op: FileOp, token: Token) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.tokens.push(None);
            self.tokens.len() - 1
        });
        self.tokens[slot] = Some(token);
        let lane = &mut self.lanes[Kind::of(&op) as usize];
        lane.unfinished += 1;
        lane.queued.push(Job { slot, op });
    }

    pub fn is_busy(&self) -> bool {
        self.free.len() < self.tokens.len()
    }

    pub fn needs_attention(&self) -> bool {
        self.is_busy()
            && (!self.finished.is_empty()
                || self.completions.has_any()
                || self.lanes.iter().any(|lane| !lane.queued.is_empty()))
    }

    pub fn submit(&mut self) {
        if !self.is_busy() {
            return;
        }
        if self.tries_writes_itself {
            self.write_what_needs_no_wait();
        }
        let may_stall = self.may_stall();
        for (kind, lane) in Kind::ALL.into_iter().zip(&mut self.lanes) {
            if lane.unfinished == 0 {
                lane.retry_at = None;
            }
            let is_due = match lane.retry_at {
                Some(at) => Instant::now() >= at,
                None => kind == Kind::Append && may_stall,
            };
            if is_due || !lane.queued.is_empty() {
                lane.hand_over();
            }
        }
    }

    /// Nothing wakes the shard for an append that has finished ahead of one that stalls, or that waits behind it. Nor
    /// does anything when a thread can start again.
    pub fn longest_sleep(&self) -> Duration {
        if self.may_stall() {
            STALL
        } else if self.lanes.iter().any(|lane| lane.retry_at.is_some()) {
            PAUSE
        } else {
            Duration::MAX
        }
    }

    pub fn next_completion(&mut self) -> Option<(Token, FileOp, io::Result<usize>)> {
        if self.finished.is_empty() && self.completions.has_any() {
            self.completions.swap(&mut self.finished);
        }
        let (Job { slot, op }, outcome) = self.finished.pop_front()?;
        self.lanes[Kind::of(&op) as usize].unfinished -= 1;
        self.free.push(slot);
        Some((self.tokens[slot].take().expect("a completion has its token"), op, outcome))
    }

    /// Whether one append could hold up another.
    fn may_stall(&self) -> bool {
        self.lanes[Kind::Append as usize].unfinished > 1
    }

    /// As io_uring does in its submitting call. A write that fails here is left to a thread, whose outcome counts.
    fn write_what_needs_no_wait(&mut self) {
        let written = Cell::new(0);
        let queued = &mut self.lanes[Kind::Append as usize].queued;
        let tries = &mut self.tries_writes_itself;
        let done = queued.extract_if(.., |job| {
            let FileOp::Write { file, position, buffers, .. } = &job.op else { return false };
            match write_without_waiting(file, *position, buffers) {
                Ok(len) => written.set(len),
                Err(error) => {
                    *tries &= !matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EINVAL));
                    return false;
                }
            }
            true
        });
        self.finished.extend(done.map(|job| (job, Ok(written.get()))));
    }
}

impl Submissions {
    fn hand_over(&mut self) {
        self.retry_at = self.lane.hand_over(&mut self.queued).err().map(|error| {
            tracing::warn!(
                target: "spool::repeated",
                "file I/O cannot start a worker thread ({error}), so reads and writes wait until it can; raise \
                 `ulimit -u`, TasksMax= in a systemd unit, or the container's limit on processes"
            );
            Instant::now() + PAUSE
        });
    }
}

impl<Token> AsFd for ThreadRing<Token> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.completions.as_fd()
    }
}

impl<Token> Drop for ThreadRing<Token> {
    fn drop(&mut self) {
        self.lanes.iter().for_each(|submissions| submissions.lane.close());
    }
}
