//! Stores a log's indexes and its checkpoint, one job of each kind at a time.
//!
//! A checkpoint moves the recovery point, deletes the segments that retention has dropped, and swaps in a segment
//! that compaction or a repair has made.

use std::path::PathBuf;

use super::clock::Timers;
use super::effect::{Effect, Effects};
use super::jobs::{JobDone, JobKind, Jobs, Timer};
use super::state::State;
use crate::broker::ids::PartitionKey;
use crate::io::channel::Sender;
use crate::storage::{Condition, Log, Replacement, Swapped, WORTH_A_CHECKPOINT};

/// With this many bytes to scan after a crash, a recovery point waits neither for its time nor for its turn.
const URGENT_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub struct Checkpoints {
    is_writing_indexes: bool,
    is_checkpointing: bool,
    /// A job has failed, and none is started until the next retention check, roll or deletion.
    is_paused: bool,
    /// It is in the shard's queue for its recovery point to move.
    awaits_turn: bool,
    has_turn: bool,
    /// Where the cleaner or the repair waits for the outcome of its swap.
    swap: Option<Sender<Swapped>>,
}

impl Checkpoints {
    pub fn is_idle(&self) -> bool {
        !(self.is_writing_indexes || self.is_checkpointing)
    }

    #[inline]
    pub fn is_writing_indexes(&self) -> bool {
        self.is_writing_indexes
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn pause(&mut self) {
        self.is_paused = true;
    }

    pub fn resume(&mut self) {
        self.is_paused = false;
    }

    #[inline]
    pub fn write_indexes_if_due(&mut self, State { key, log, .. }: &State, jobs: &Jobs) {
        if !self.is_paused && !self.is_writing_indexes && log.has_index_entries_to_write() {
            self.is_writing_indexes = true;
            let job = log.index_job();
            jobs.run(JobKind::Urgent, *key, move || JobDone::IndexesWritten(job()));
        }
    }

    pub fn indexes_written(&mut self) {
        assert!(std::mem::take(&mut self.is_writing_indexes), "indexes are written once");
    }

    /// Returns whether one has begun. `opening` is the base offset of a segment that a read is opening.
    #[inline]
    pub fn begin_if_due(
        &mut self,
        key: PartitionKey,
        log: &mut Log,
        opening: Option<i64>,
        jobs: &Jobs,
    ) -> bool {
        // The maker of a swap and parked reads wait for it, so it is tried whatever has failed.
        let must_wait = (self.is_paused && self.swap.is_none())
            || self.is_checkpointing
            || opening.is_some_and(|base_offset| log.is_swapping(base_offset));
        if !must_wait && let Some(job) = log.checkpoint_job() {
            self.is_checkpointing = true;
            jobs.run(JobKind::Checkpoint, key, move || JobDone::Checkpointed(job.run()));
            return true;
        }
        false
    }

    /// The files of the segments that it has deleted go after a delay.
    pub fn ended(&mut self, deleted: Vec<PathBuf>, state: &State, timers: &mut Timers<Timer>) {
        assert!(std::mem::take(&mut self.is_checkpointing), "a checkpoint ends once");
        if !deleted.is_empty() {
            // Readers keep their files open, so the delay is only a courtesy.
            let has_room = state.log.disk.condition() == Condition::Healthy;
            let delay_ms = if has_room { state.settings.file_delete_delay_ms } else { 0 };
            timers.after(delay_ms, Timer::Remove(deleted));
        }
    }

    pub fn has_swap(&self) -> bool {
        self.swap.is_some()
    }

    /// Has the next checkpoint swap it in, if that `is_allowed` and its sources are still there. Returns whether so.
    pub fn begin_swap(
        &mut self,
        is_allowed: bool,
        new: Box<Replacement>,
        answer: Sender<Swapped>,
        log: &mut Log,
    ) -> bool {
        let has_begun = is_allowed && log.begin_swap(new);
        if has_begun {
            assert!(self.swap.replace(answer).is_none(), "a log has one swap at a time");
        } else {
            let _ = answer.try_send(Swapped::No);
        }
        has_begun
    }

    /// Returns whether there was a swap that no checkpoint had begun.
    pub fn abandon_swap(&mut self, log: &mut Log) -> bool {
        let is_abandoned = !self.is_checkpointing && log.abandon_swap();
        if is_abandoned {
            self.swap_ended(Swapped::No);
        }
        is_abandoned
    }

    pub fn swap_ended(&mut self, swapped: Swapped) {
        if let Some(answer) = self.swap.take() {
            // The channel has room for this one answer.
            let _ = answer.try_send(swapped);
        }
    }

    /// Call it after each write. Returns whether the recovery point has to move at once.
    #[inline]
    pub fn log_grew(&mut self, State { key, log, .. }: &State, effects: &mut Effects) -> bool {
        let bytes = log.bytes_to_scan();
        if (WORTH_A_CHECKPOINT..URGENT_BYTES).contains(&bytes)
            && !std::mem::replace(&mut self.awaits_turn, true)
        {
            effects.push_back((*key, Effect::QueueForRecoveryPoint));
        }
        bytes >= URGENT_BYTES
    }

    pub fn give_turn(&mut self) {
        assert!(self.awaits_turn, "only a replica in the queue gets a turn");
        (self.awaits_turn, self.has_turn) = (false, true);
    }

    /// Returns whether the recovery point is to move now.
    #[inline]
    pub fn take_turn(&mut self, log: &Log) -> bool {
        std::mem::take(&mut self.has_turn) && log.bytes_to_scan() >= WORTH_A_CHECKPOINT
    }
}
