//! DeleteRecords: moves the start of a log, and answers once a checkpoint has it and the followers that are
//! up have moved theirs.

use super::DeleteRequest;
use super::replica::Replica;
use super::services::Services;
use crate::broker::reply::Oneshot;
use crate::protocol::ErrorCode;

/// A request that waits.
pub(super) struct Deletion {
    /// The start offset that it will be told.
    start_offset: i64,
    /// When it stops waiting for followers.
    pub deadline: i64,
    oneshot: Oneshot<Result<i64, ErrorCode>>,
}

impl Replica {
    pub(super) fn delete_records(&mut self, request: DeleteRequest, services: &mut Services) {
        let offset = request.before.unwrap_or(self.high_watermark());
        let refusal = if !self.replication.is_leader() {
            ErrorCode::NotLeaderOrFollower
        } else if self.settings.compact && !self.settings.delete {
            ErrorCode::PolicyViolation
        } else if !(0..=self.high_watermark()).contains(&offset) {
            ErrorCode::OffsetOutOfRange
        } else if self.replication.is_under_min_isr() {
            ErrorCode::NotEnoughReplicas
        } else if self.failed {
            ErrorCode::KafkaStorageError
        } else {
            self.log.delete_before(offset);
            self.upkeep.resting = false;
            let deadline = services.steady_ms() + i64::from(request.timeout_ms);
            return self.deletions.push(Deletion {
                start_offset: self.log.start_offset(),
                deadline,
                oneshot: request.oneshot,
            });
        };
        services.replies.complete(request.oneshot, Err(refusal));
    }

    pub(super) fn answer_deletions(&mut self, services: &mut Services) {
        let (stored, followed) = (self.log.stored_start_offset(), self.replication.lowest_follower_start());
        for deletion in std::mem::take(&mut self.deletions) {
            let answer = match deletion.start_offset {
                _ if !self.replication.is_leader() => Err(ErrorCode::NotLeaderOrFollower),
                // An eligible replica that has not heard of it would bring the records back.
                _ if self.replication.is_under_min_isr() => Err(ErrorCode::NotEnoughReplicasAfterAppend),
                offset if offset <= stored.min(followed) => Ok(offset),
                offset if offset > stored && (self.failed || self.upkeep.resting) => {
                    Err(ErrorCode::KafkaStorageError)
                }
                offset if offset > followed && deletion.deadline <= services.steady_ms() => {
                    Err(ErrorCode::RequestTimedOut)
                }
                _ => {
                    self.deletions.push(deletion);
                    continue;
                }
            };
            services.replies.complete(deletion.oneshot, answer);
        }
    }
}
