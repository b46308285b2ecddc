//! Keeps the recovery points of busy partitions near their ends, without waiting for a roll.
//!
//! That bounds what a start has to scan after a crash, and has dirty pages written out early and evenly. The
//! partitions take turns, one checkpoint at a time, so a slow disk makes the steps longer and never the queue.

use std::collections::VecDeque;

use super::Shard;
use super::replica::Replica;
use super::services::{Services, Timer};
use crate::broker::ids::PartitionKey;
use crate::storage::WORTH_A_CHECKPOINT;

/// How long a partition waits for more bytes to take along.
const DELAY_MS: i64 = 5000;
/// With this many it does not wait, for its time or for its turn.
const URGENT_BYTES: u64 = 64 << 20;
/// Between two partitions' turns, which bounds the CPU time that they take.
const PAUSE_MS: i64 = 5;

#[derive(Default)]
pub(super) struct Turns {
    /// Each with its time. A partition is here at most once, and a timer is set while any is.
    queue: VecDeque<(i64, PartitionKey)>,
    /// The shard's checkpoints in flight, for whatever reason.
    pub checkpoints: usize,
}

impl Replica {
    /// Call it after each write.
    #[inline]
    pub(super) fn ask_for_recovery_point(&mut self, services: &mut Services) {
        let bytes = self.log.bytes_to_scan();
        if bytes < WORTH_A_CHECKPOINT {
            return;
        }
        if bytes >= URGENT_BYTES {
            self.move_recovery_point();
        } else if !std::mem::replace(&mut self.upkeep.awaits_turn, true) {
            if services.turns.queue.is_empty() {
                services.after(DELAY_MS, Timer::RecoveryPoints);
            }
            let due = services.steady_ms() + DELAY_MS;
            services.turns.queue.push_back((due, self.key));
        }
    }

    /// The producer state describes the log only between two writes, so otherwise it waits for the next to end.
    pub(super) fn move_recovery_point_if_due(&mut self) {
        if self.upkeep.has_turn && self.appends.is_idle() {
            self.upkeep.has_turn = false;
            if self.log.bytes_to_scan() >= WORTH_A_CHECKPOINT {
                self.move_recovery_point();
            }
        }
    }

    fn move_recovery_point(&mut self) {
        if !(self.failed || self.is_leaving() || self.is_cut_deeply()) {
            self.log.mark_end(self.snapshot());
        }
    }
}

impl Shard {
    pub(super) fn give_recovery_point_a_turn(&mut self) {
        let (now, turns) = (self.services.steady_ms(), &mut self.services.turns);
        let is_free = turns.checkpoints == 0;
        let next = turns.queue.pop_front_if(|(due, _)| is_free && *due <= now);
        if let Some(&(due, _)) = turns.queue.front() {
            self.services.after(PAUSE_MS.max(due - now), Timer::RecoveryPoints);
        }
        if let Some((_, key)) = next {
            self.with_replica(key, |replica, _| {
                (replica.upkeep.awaits_turn, replica.upkeep.has_turn) = (false, true)
            });
        }
    }
}
