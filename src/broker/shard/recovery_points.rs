//! Keeps the recovery points of busy partitions near their ends, without waiting for a roll.
//!
//! That bounds what a start has to scan after a crash, and has dirty pages written out early and evenly. The
//! partitions take turns, one checkpoint at a time, so a slow disk makes the steps longer and never the queue.

use std::collections::VecDeque;

use super::timer::{Timer, Timers};
use crate::broker::ids::PartitionKey;

/// How long a partition waits for more bytes to take along.
const DELAY_MS: i64 = 5000;
/// Between two partitions' turns, which bounds the CPU time that they take.
const PAUSE_MS: i64 = 5;

/// Each partition with its time. It is here at most once, and a timer is set while any is.
#[derive(Default)]
pub struct RecoveryPoints(VecDeque<(i64, PartitionKey)>);

impl RecoveryPoints {
    pub fn add(&mut self, key: PartitionKey, now: i64, timers: &mut Timers) {
        if self.0.is_empty() {
            timers.after(DELAY_MS, Timer::RecoveryPoints);
        }
        self.0.push_back((now + DELAY_MS, key));
    }

    /// Returns the partition whose turn it is. None has while a checkpoint is in flight, for whatever reason.
    pub fn timer_fired(
        &mut self,
        has_checkpoint: bool,
        now: i64,
        timers: &mut Timers,
    ) -> Option<PartitionKey> {
        let next = self.0.pop_front_if(|(due, _)| !has_checkpoint && *due <= now);
        if let Some(&(due, _)) = self.0.front() {
            timers.after(PAUSE_MS.max(due - now), Timer::RecoveryPoints);
        }
        next.map(|(_, key)| key)
    }
}
