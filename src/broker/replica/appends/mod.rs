//! A partition's appends.
//!
//! Batches wait in a queue without offsets. When no write is in flight, all that wait get their offsets and go out in
//! one write. Once that has completed they are in the log, and the replica has them synced, replicated and answered.
//! So whenever the partition is idle, its producer state describes exactly what is in the log. A follower writes the
//! batches that it has fetched in the same way, but as they are.
//!
//! This file has the queue, and readies the active segment for the next write. `write.rs` has that write.

mod fetched;
mod first_batch;
mod write;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::aborts::Aborts;
use super::broker::Broker;
use super::jobs::{Issuer, Job, JobDone, JobKind, Jobs};
use super::request::Acks;
use super::rules::{Producers, Replication};
use super::state::Assignment;
use crate::broker::ids::PartitionKey;
use crate::broker::reply::{Answer, Replies, ReplyTo};
use crate::config::{AppendPath, TopicSettings};
use crate::io::{DataFile, FileOp, FileRange, FileRing};
use crate::protocol::batch::BatchHeader;
use crate::protocol::validate::ValidBatch;
use crate::protocol::{ApiError, ErrorCode};
use crate::storage::{Condition, Log, LogError};
pub use fetched::Fetched;
use write::Write;
pub use write::{Outcome, Written};

/// A write of this size marks a partition as busy enough to reserve blocks ahead of.
const PREALLOCATE_FROM: usize = 256 << 10;
const PREALLOCATE_BYTES: u64 = 16 << 20;

pub struct AppendContext<'a> {
    pub key: PartitionKey,
    pub assignment: &'a Assignment,
    pub settings: &'a TopicSettings,
    pub log: &'a mut Log,
    pub replication: &'a mut Replication,
    pub producers: &'a mut Producers,
    pub aborts: &'a mut Aborts,
    pub broker: &'a Broker,
    pub jobs: &'a Jobs,
    pub ring: &'a mut FileRing<Issuer>,
    pub replies: &'a mut Replies,
}

/// Each batch holds memory on the core of its connection, which bounds their number.
type Queue = VecDeque<(ReplyTo, ValidBatch, Acks)>;
/// A write that needed no operation of the ring, and its outcome.
type Ended = (FileOp, io::Result<usize>);

#[derive(Default)]
pub struct Appends {
    queue: Queue,
    fetched: Fetched,
    phase: Phase,
    /// Retention, `max.compaction.lag.ms` or a repair has reached the active segment.
    wants_roll: bool,
    /// The active segment has its blocks up to this position.
    preallocated: u64,
    /// When a batch was last refused with an error that clients retry.
    refused_ms: i64,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    /// The active segment is being opened, extended or truncated, or the log is being read again.
    Preparing,
    Rolling,
    Writing(Write),
}

impl Appends {
    #[inline]
    pub fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Idle)
    }

    pub fn is_preparing(&self) -> bool {
        matches!(self.phase, Phase::Preparing | Phase::Rolling)
    }

    /// Whether nothing is under way that could change the log's records.
    pub fn is_settled(&self) -> bool {
        matches!(self.phase, Phase::Idle | Phase::Rolling)
    }

    /// A follower's batches that wait for a write.
    pub fn fetched(&mut self) -> &mut Fetched {
        &mut self.fetched
    }

    pub fn roll_soon(&mut self) {
        self.wants_roll = true;
    }

    /// Forgets [`Self::roll_soon`], and returns whether it was called.
    pub fn take_roll_request(&mut self) -> bool {
        std::mem::take(&mut self.wants_roll)
    }

    #[inline]
    pub fn push(&mut self, reply_to: ReplyTo, batch: ValidBatch, acks: Acks) {
        self.queue.push_back((reply_to, batch, acks));
    }

    pub fn refuse(
        &mut self,
        reply_to: ReplyTo,
        batch: &BatchHeader,
        error: ApiError,
        cx: &mut AppendContext,
    ) {
        let now = cx.broker.clock.wall_ms();
        cx.producers.await_retry(batch, now);
        if error.code.is_retriable() {
            self.refused_ms = now;
        }
        cx.replies.send(reply_to, Answer::Appended(Err(error)));
    }

    pub fn refuse_queued(&mut self, error: &ApiError, cx: &mut AppendContext) {
        for (reply_to, batch, _) in std::mem::take(&mut self.queue) {
            self.refuse(reply_to, &batch.header, error.clone(), cx);
        }
    }

    /// Refuses the batches that a full disk has no room for. Returns the error if there are any, queued or fetched.
    #[cold]
    pub fn refuse_for_lack_of_room(&mut self, cx: &mut AppendContext) -> Option<ApiError> {
        // Consumers go on committing on a full disk, and transactions end, while its reserve lasts.
        let has_room = |batch: &BatchHeader| match cx.log.disk.condition() {
            Condition::Healthy => true,
            Condition::Full => cx.assignment.is_internal || batch.is_control(),
            Condition::Exhausted | Condition::Offline => false,
        };
        let refused: Queue;
        (self.queue, refused) = self.queue.drain(..).partition(|(_, batch, _)| has_room(&batch.header));
        if refused.is_empty() && self.fetched.headers().all(has_room) {
            return None;
        }
        let error = ApiError::new(ErrorCode::KafkaStorageError, "the broker's disk is full");
        for (reply_to, batch, _) in refused {
            self.refuse(reply_to, &batch.header, error.clone(), cx);
        }
        Some(error)
    }

    /// Starts the next write, or what has to come before it. Returns a write that has already ended.
    #[inline]
    pub fn start_next(&mut self, may_roll: bool, cx: &mut AppendContext) -> Option<Ended> {
        assert!(self.is_idle(), "a partition has one write at a time");
        let (end, now) = (cx.log.end_offset(), cx.broker.clock.wall_ms());
        let next = self.queue.front().map(|(_, batch, _)| BatchHeader { base_offset: end, ..batch.header });
        let next = next.or_else(|| self.fetched.headers().next().copied());
        if self.wants_roll || next.is_some_and(|next| cx.log.must_roll_before(&next, 0, cx.settings, now)) {
            if may_roll {
                let job = cx.log.roll_job(cx.settings);
                self.phase = Phase::Rolling;
                cx.jobs.run(JobKind::Urgent, cx.key, move || JobDone::Rolled(job()));
            }
            return None;
        }
        let (next, compacted) = (next?, self.fetched.compacted());
        if cx.log.must_allow_gap(&next, end) || cx.log.must_note_purge(compacted) {
            let job = cx.log.gaps_job(compacted);
            self.prepare(cx.key, cx.jobs, move || JobDone::GapsAllowed(job()));
        } else if let Some((file, position)) = cx.log.append_target() {
            let file = file.clone();
            if !self.preallocate(&file, position, next.size.max(self.fetched.size()), cx) {
                return self.start_write(file, position, cx);
            }
        } else {
            let job = cx.log.open_job(cx.log.active_base_offset(), cx.settings);
            self.prepare(cx.key, cx.jobs, move || JobDone::OpenedForAppend(job()));
        }
        None
    }

    /// Runs a job that needs the log to stay as it is. Writes wait until [`Self::prepared`].
    pub fn prepare(&mut self, key: PartitionKey, jobs: &Jobs, job: impl Job<JobDone>) {
        assert!(self.is_idle(), "no write is in flight while the log is prepared");
        self.phase = Phase::Preparing;
        jobs.run(JobKind::Urgent, key, job);
    }

    pub fn prepared(&mut self) {
        self.preallocation_ended();
        self.preallocated = 0;
    }

    /// Reserves blocks ahead of large batches, which then cost the file system less to write.
    fn preallocate(
        &mut self,
        file: &Arc<DataFile>,
        position: u64,
        size: usize,
        cx: &mut AppendContext,
    ) -> bool {
        if size < PREALLOCATE_FROM || position + size as u64 <= self.preallocated {
            return false;
        }
        // Never more than the segment holds already, so that a quiet partition wastes little. And nothing that
        // a full segment may leave unused: writes wait for the roll, and freeing blocks can wait for the disk.
        let end = cx.settings.segment_bytes.saturating_sub(cx.settings.max_message_bytes as u64);
        let len = position.min(PREALLOCATE_BYTES).min(end.saturating_sub(position));
        if len < 2 * size as u64 {
            return false;
        }
        (self.preallocated, self.phase) = (position + len, Phase::Preparing);
        let range = FileRange { file: file.clone(), position, len: len as usize };
        cx.ring.start(FileOp::Preallocate(range), Issuer::Replica(cx.key));
        true
    }

    /// One that has failed only makes the writes slower.
    pub fn preallocation_ended(&mut self) {
        assert!(self.is_preparing(), "a preparation ends once");
        self.phase = Phase::Idle;
    }

    fn start_write(&mut self, file: Arc<DataFile>, position: u64, cx: &mut AppendContext) -> Option<Ended> {
        let (write, buffers) = if self.fetched.is_empty() {
            Write::of_queued(&mut self.queue, self.refused_ms, cx)
        } else {
            Write::of_fetched(&mut self.fetched, cx)
        };
        let (len, metrics) = (buffers.iter().map(|buffer| buffer.len()).sum(), &cx.broker.metrics);
        self.phase = Phase::Writing(write);
        let mut op = FileOp::Write { file, position, buffers, synced: false };
        if len == 0 {
            return Some((op, Ok(0)));
        }
        metrics.append_writes.add(1);
        match cx.broker.settings.append_path {
            AppendPath::Uring => {
                metrics.appended_uring.add(len);
                cx.ring.start(op, Issuer::Replica(cx.key));
                None
            }
            AppendPath::Pwrite => {
                metrics.appended_pwrite.add(len);
                // It blocks the reactor: it is the baseline that the ring is measured against.
                let outcome = op.perform();
                Some((op, outcome))
            }
        }
    }

    /// Hands over the write that has ended.
    #[inline]
    pub fn take_write(&mut self) -> Write {
        match std::mem::take(&mut self.phase) {
            Phase::Writing(write) => write,
            _ => unreachable!("a write completes once"),
        }
    }

    /// Fails the write that has ended and all behind it, and removes its remains from `file`.
    pub fn refuse_write(&mut self, file: Arc<DataFile>, error: &ApiError, cx: &mut AppendContext) {
        self.take_write().refuse(error, cx);
        self.refused_ms = cx.broker.clock.wall_ms();
        self.refuse_queued(error, cx);
        let size = cx.log.active_size();
        self.prepare(cx.key, cx.jobs, move || {
            let failure = |source| LogError::Io { action: "truncate", path: file.path().into(), source };
            JobDone::Trimmed(file.file().set_len(size).map_err(failure))
        });
    }
}
