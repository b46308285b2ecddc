//! The consumer's standard output. It knows how far each partition has been written out, and never waits
//! long for a slow reader, so that the same thread can keep a group's heartbeat.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Stdout};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::FileType;
use rustix::io::Errno;

use super::{Error, Result, output};
use crate::client::{TICK, poll};

/// A pipe that is ready takes this much whole, without blocking.
const PIPE_BUF: usize = 4096;

/// Once `end` bytes are written, `partition` is written up to `next_offset`.
struct Mark {
    end: usize,
    partition: i32,
    next_offset: i64,
}

pub struct Sink {
    out: Stdout,
    /// The most to write in one call.
    step: usize,
    pending: Vec<u8>,
    written: usize,
    /// Where the last record that was written whole ends.
    whole: usize,
    marks: VecDeque<Mark>,
    /// For each partition, the offset before which everything is written out.
    pub positions: BTreeMap<i32, i64>,
}

impl Sink {
    pub fn new() -> Self {
        let out = io::stdout();
        let is_file =
            rustix::fs::fstat(&out).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file());
        Self {
            out,
            step: if is_file { usize::MAX } else { PIPE_BUF },
            pending: Vec::new(),
            written: 0,
            whole: 0,
            marks: VecDeque::new(),
            positions: BTreeMap::new(),
        }
    }

    pub fn pending_bytes(&self) -> usize {
        self.pending.len() - self.written
    }

    pub fn is_drained(&self) -> bool {
        self.marks.is_empty()
    }

    /// Queues what `write` appends, which takes `partition` up to `next_offset`.
    pub fn push(&mut self, partition: i32, next_offset: i64, write: impl FnOnce(&mut Vec<u8>)) {
        write(&mut self.pending);
        self.marks.push_back(Mark { end: self.pending.len(), partition, next_offset });
    }

    /// Forgets the records that have not been begun, and returns how many they were.
    pub fn discard(&mut self) -> u64 {
        let kept = usize::from(self.written > self.whole);
        let start = if kept == 0 { self.written } else { self.marks[0].end };
        let mut ends: Vec<usize> =
            self.marks.drain(kept..).map(|mark| mark.end).filter(|end| *end > start).collect();
        ends.dedup();
        self.pending.truncate(start);
        ends.len() as u64
    }

    /// Forgets the position of every partition. A record that is half written is still finished, and moves no position.
    pub fn forget_positions(&mut self) {
        self.positions.clear();
        self.marks.iter_mut().for_each(|mark| mark.partition = -1);
    }

    /// Writes for a [`TICK`] at most. With nothing to write, it only looks whether the reader has gone.
    pub fn write(&mut self) -> Result {
        let start = Instant::now();
        loop {
            while let Some(mark) = self.marks.pop_front_if(|mark| mark.end <= self.written) {
                self.whole = mark.end;
                if let Some(position) = self.positions.get_mut(&mark.partition) {
                    *position = mark.next_offset;
                }
            }
            let wait = if self.is_drained() { Duration::ZERO } else { TICK };
            let events = poll(&[self.out.as_fd()], PollFlags::OUT, wait)[0];
            if events.intersects(PollFlags::ERR | PollFlags::HUP) {
                return Err(Error::Closed);
            }
            if self.is_drained() {
                (self.written, self.whole) = (0, 0);
                self.pending.clear();
            }
            if self.is_drained() || events.is_empty() || start.elapsed() > TICK {
                return Ok(());
            }
            // A write ends with a record if it can, so that stopping leaves no half line.
            let limit = self.written.saturating_add(self.step);
            let fitting = self.marks.partition_point(|mark| mark.end <= limit);
            let end = fitting.checked_sub(1).map_or(limit, |last| self.marks[last].end);
            match rustix::io::write(&self.out, &self.pending[self.written..end]) {
                Ok(count) => self.written += count,
                Err(Errno::INTR | Errno::AGAIN) => {}
                Err(errno) => return Err(output::failed_write(errno.into())),
            }
        }
    }
}
