//! DeleteRecords. A request is answered once a checkpoint has the new start of the log, and the followers that are up
//! have moved theirs.

use super::state::State;
use crate::broker::reply::{Oneshot, Replies};
use crate::protocol::ErrorCode;

/// Each holds memory on the core of its connection, which bounds their number.
#[derive(Default)]
pub struct Deletions(Vec<Deletion>);

struct Deletion {
    /// The start offset that it will be told.
    start_offset: i64,
    /// When it stops waiting for followers.
    deadline: i64,
    oneshot: Oneshot<Result<i64, ErrorCode>>,
}

/// Whether the records before `offset` may be deleted.
pub fn check(offset: i64, state: &State) -> Result<(), ErrorCode> {
    if !state.replication.is_leader() {
        Err(ErrorCode::NotLeaderOrFollower)
    } else if state.settings.compact && !state.settings.delete {
        Err(ErrorCode::PolicyViolation)
    } else if !(0..=state.high_watermark()).contains(&offset) {
        Err(ErrorCode::OffsetOutOfRange)
    } else if state.replication.is_under_min_isr() {
        Err(ErrorCode::NotEnoughReplicas)
    } else if state.has_failed {
        Err(ErrorCode::KafkaStorageError)
    } else {
        Ok(())
    }
}

impl Deletions {
    pub fn next_wake(&self) -> Option<i64> {
        self.0.iter().map(|deletion| deletion.deadline).min()
    }

    pub fn add(&mut self, start_offset: i64, deadline: i64, oneshot: Oneshot<Result<i64, ErrorCode>>) {
        self.0.push(Deletion { start_offset, deadline, oneshot });
    }

    /// Answers those that are decided. With `is_paused`, the last checkpoint has failed.
    #[inline]
    pub fn answer(&mut self, is_paused: bool, now: i64, state: &State, replies: &mut Replies) {
        if self.0.is_empty() {
            return;
        }
        let (stored, followed) = (state.log.stored_start_offset(), state.replication.lowest_follower_start());
        for deletion in std::mem::take(&mut self.0) {
            let answer = match deletion.start_offset {
                _ if !state.replication.is_leader() => Err(ErrorCode::NotLeaderOrFollower),
                // An eligible replica that has not heard of it would bring the records back.
                _ if state.replication.is_under_min_isr() => Err(ErrorCode::NotEnoughReplicasAfterAppend),
                offset if offset <= stored.min(followed) => Ok(offset),
                offset if offset > stored && (state.has_failed || is_paused) => {
                    Err(ErrorCode::KafkaStorageError)
                }
                offset if offset > followed && deletion.deadline <= now => Err(ErrorCode::RequestTimedOut),
                _ => {
                    self.0.push(deletion);
                    continue;
                }
            };
            replies.complete(deletion.oneshot, answer);
        }
    }
}
