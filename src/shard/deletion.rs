//! DeleteRecords: moves the start of a log, and answers once a checkpoint has it.

use super::replica::Replica;
use super::services::Services;
use super::{DeleteRequest, Ticket};
use crate::protocol::ErrorCode;

/// The requests that wait, each with the start offset that it will be told. Each holds memory on the
/// core of its connection, which bounds their number.
pub(super) type Deletions = Vec<(i64, Ticket<Result<i64, ErrorCode>>)>;

impl Replica {
    pub(super) fn delete_records(&mut self, request: DeleteRequest, services: &mut Services) {
        let offset = request.before.unwrap_or(self.high_watermark());
        let refusal = if self.settings.compact && !self.settings.delete {
            ErrorCode::PolicyViolation
        } else if !(0..=self.high_watermark()).contains(&offset) {
            ErrorCode::OffsetOutOfRange
        } else if self.failed {
            ErrorCode::KafkaStorageError
        } else {
            self.log.delete_before(offset);
            self.upkeep.resting = false;
            return self.deletions.push((self.log.start_offset(), request.ticket));
        };
        services.postman.redeem(request.ticket, Err(refusal));
    }

    pub(super) fn answer_deletions(&mut self, services: &mut Services) {
        let stored = self.log.stored_start_offset();
        for (offset, ticket) in self.deletions.extract_if(.., |(offset, _)| *offset <= stored) {
            services.postman.redeem(ticket, Ok(offset));
        }
        let refusal = match () {
            () if self.failed || self.upkeep.resting => ErrorCode::KafkaStorageError,
            () if self.is_leaving() => ErrorCode::UnknownTopicOrPartition,
            () => return,
        };
        self.deletions.drain(..).for_each(|(_, ticket)| services.postman.redeem(ticket, Err(refusal)));
    }
}
