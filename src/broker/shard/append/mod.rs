//! A partition's appends.
//!
//! Batches wait in a queue without offsets. When no write is in flight, all that wait get their
//! offsets and go out in one write. Once that has completed they are in the log: followers get them, and
//! `syncs/` makes them durable and answers them. So whenever the partition is idle, its
//! producer state describes exactly what is in the log. A follower writes the batches that it has fetched
//! in the same way, but as they are.
//!
//! This file has the queue, and readies the active segment for the next write. `write.rs` has that write.

mod first_batch;
mod write;

use std::collections::VecDeque;
use std::sync::Arc;

use super::Acks;
use super::replica::{Replica, storage_error};
use super::services::{Issuer, Services};
use super::upkeep::JobDone;
use crate::broker::reply::{Answer, ReplyTo};
use crate::io::{DataFile, FileOp, FileRange};
use crate::protocol::batch::BatchHeader;
use crate::protocol::validate::ValidBatch;
use crate::protocol::{ApiError, ErrorCode};
use crate::storage::{Condition, LogError};
use write::Write;

/// A write of this size marks a partition as busy enough to reserve blocks ahead of.
const PREALLOCATE_FROM: usize = 256 << 10;
const PREALLOCATE_BYTES: u64 = 16 << 20;

pub(super) struct Appends {
    queue: VecDeque<(ReplyTo, ValidBatch, Acks)>,
    state: State,
    /// The active segment has its blocks up to this position.
    preallocated: u64,
    /// When a batch was last refused with an error that clients retry.
    refused_ms: i64,
}

enum State {
    Idle,
    /// The active segment is being opened, extended, trimmed or cut.
    Preparing,
    Rolling,
    /// A write is in flight.
    Writing(Arc<DataFile>, Write),
}

impl Appends {
    pub fn new() -> Self {
        Self { queue: VecDeque::new(), state: State::Idle, preallocated: 0, refused_ms: 0 }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    pub fn is_preparing(&self) -> bool {
        matches!(self.state, State::Preparing | State::Rolling)
    }

    /// Whether nothing is under way that could change the log's records.
    pub fn is_settled(&self) -> bool {
        matches!(self.state, State::Idle | State::Rolling)
    }
}

impl Replica {
    pub(super) fn queue_append(
        &mut self,
        reply_to: ReplyTo,
        batch: ValidBatch,
        acks: Acks,
        services: &mut Services,
    ) {
        match self.replication.check_append(acks != Acks::Written) {
            Ok(()) => self.appends.queue.push_back((reply_to, batch, acks)),
            Err(code) => self.refuse_append(reply_to, &batch.header, code.into(), services),
        }
    }

    pub(super) fn refuse_append(
        &mut self,
        reply_to: ReplyTo,
        batch: &BatchHeader,
        error: ApiError,
        services: &mut Services,
    ) {
        self.producers.await_retry(batch, services.now.wall_ms);
        if error.code.is_retriable() {
            self.appends.refused_ms = services.now.wall_ms;
        }
        services.replies.send(reply_to, Answer::Appended(Err(error)));
    }

    pub(super) fn refuse_queued_appends(&mut self, error: &ApiError, services: &mut Services) {
        for (reply_to, batch, _) in std::mem::take(&mut self.appends.queue) {
            self.refuse_append(reply_to, &batch.header, error.clone(), services);
        }
    }

    /// The same for a failure of the disk, which also stops a follower for a while.
    fn refuse_unwritten(&mut self, error: &ApiError, services: &mut Services) {
        self.refuse_queued_appends(error, services);
        self.abdicate_if_failing(services);
        self.stumble(error.message.as_deref().unwrap_or_default(), services);
    }

    #[cold]
    fn refuse_for_want_of_a_disk(&mut self, services: &mut Services) {
        if self.log.disk.condition() == Condition::Offline {
            self.failed = true;
            return;
        }
        let (kept, refused): (VecDeque<_>, _) = std::mem::take(&mut self.appends.queue)
            .into_iter()
            .partition(|(_, batch, _)| self.has_room_for(&batch.header));
        self.appends.queue = refused;
        if !(self.appends.queue.is_empty()
            && self.following.copies.iter().all(|copy| self.has_room_for(copy)))
        {
            let error = ApiError::new(ErrorCode::KafkaStorageError, "the broker's disk is full");
            self.refuse_unwritten(&error, services);
        }
        self.appends.queue = kept;
    }

    pub(super) fn advance_appends(&mut self, services: &mut Services) {
        while self.appends.is_idle() && !self.is_leaving() {
            if self.log.disk.condition() != Condition::Healthy {
                self.refuse_for_want_of_a_disk(services);
            }
            if self.failed {
                self.following.copies.clear();
                return self.refuse_queued_appends(&failed_earlier(), services);
            }
            if self.advance_cut(services) || self.advance_replay(services) {
                return;
            }
            let next = self.appends.queue.front().map(|(_, batch, _)| batch.header);
            let next = next.map(|header| BatchHeader { base_offset: self.log.end_offset(), ..header });
            let next = next.or_else(|| self.following.copies.front().copied());
            let is_full = |next| self.log.must_roll_before(&next, 0, &self.settings, services.now.wall_ms);
            if self.upkeep.wants_roll || next.is_some_and(is_full) {
                if !self.upkeep.writing_indexes {
                    let job = self.log.roll_job(&self.settings);
                    self.prepare(services, move || JobDone::Rolled(job()));
                    self.appends.state = State::Rolling;
                }
                return;
            }
            let Some(next) = next else { return };
            let compacted = self.following.compacted;
            if self.log.must_allow_gap(&next, self.log.end_offset()) || self.log.must_note_purge(compacted) {
                let job = self.log.gaps_job(compacted);
                return self.prepare(services, move || JobDone::GapsAllowed(job()));
            }
            let Some((file, position)) =
                self.log.append_target().map(|(file, position)| (file.clone(), position))
            else {
                let job = self.log.open_job(self.log.active_base_offset(), &self.settings);
                return self.prepare(services, move || JobDone::OpenedForAppend(job()));
            };
            let size = next.size.max(self.following.bytes.len());
            if !self.preallocate(&file, position, size, services) {
                self.start_write(file, position, services);
            }
        }
    }

    pub(super) fn prepare(
        &mut self,
        services: &mut Services,
        job: impl FnOnce() -> JobDone + Send + 'static,
    ) {
        self.appends.state = State::Preparing;
        services.run_urgent(self.key, job);
    }

    /// The active segment is ready for writes again, or else the waiting ones fail.
    pub(super) fn prepared(&mut self, outcome: Result<(), LogError>, services: &mut Services) {
        self.appends.state = State::Idle;
        self.appends.preallocated = 0;
        if let Err(error) = outcome {
            self.note_failure(&error, "writes are refused while that lasts");
            self.refuse_unwritten(&storage_error(&error), services);
        }
    }

    /// Reserves blocks ahead of large batches, which then cost the file system less to write.
    fn preallocate(
        &mut self,
        file: &Arc<DataFile>,
        position: u64,
        size: usize,
        services: &mut Services,
    ) -> bool {
        if size < PREALLOCATE_FROM || position + size as u64 <= self.appends.preallocated {
            return false;
        }
        // Never more than the segment holds already, so that a quiet partition wastes little. And nothing that
        // a full segment may leave unused: writes wait for the roll, and freeing blocks can wait for the disk.
        let end = self.settings.segment_bytes.saturating_sub(self.settings.max_message_bytes as u64);
        let len = position.min(PREALLOCATE_BYTES).min(end.saturating_sub(position));
        if len < 2 * size as u64 {
            return false;
        }
        self.appends.preallocated = position + len;
        self.appends.state = State::Preparing;
        services.ring.start(
            FileOp::Preallocate(FileRange { file: file.clone(), position, len: len as usize }),
            Issuer::Replica(self.key),
        );
        true
    }
}

pub(super) fn failed_earlier() -> ApiError {
    ApiError::new(
        ErrorCode::KafkaStorageError,
        "a write to this partition's disk has failed; see the broker's log",
    )
}
