//! Judges a batch whose producer's earlier ones are missing.
//!
//! If it is the first that the partition sees, either the batches before it were refused and will be sent again, or
//! they were written and have been forgotten. Taking it in the first case loses them: librdkafka reports them
//! delivered. Refusing it in the second ends a librdkafka producer for good.

use super::AppendContext;
use crate::protocol::validate::ValidBatch;
use crate::protocol::{ApiError, ErrorCode};

/// From this version of Produce on, each transaction has an epoch of its own, and so starts at sequence 0 (KIP-890).
const EPOCH_FOR_EACH_TRANSACTION_FROM: i16 = 12;
/// librdkafka stays below this version. The clients that reach it start a new epoch when their sequence is refused.
const STARTS_OVER_FROM: i16 = 11;

/// A producer has heard of a refusal by then.
const IN_FLIGHT_MS: u64 = 2000;

/// A gap that a refusal has made closes by itself. Told of it, librdkafka would start a new epoch, and send in
/// that the batches of which it does not know that they are written, for every partition. In a transaction it aborts.
#[cold]
pub(super) fn retriable_after_refusal(
    error: ApiError,
    batch: &ValidBatch,
    refused_ms: i64,
    cx: &AppendContext,
) -> ApiError {
    let follows_refusal =
        batch.follows_refusal || cx.broker.clock.wall_ms().abs_diff(refused_ms) < IN_FLIGHT_MS;
    let is_gap =
        error.code == ErrorCode::OutOfOrderSequenceNumber && cx.producers.has_batch_of(&batch.header);
    if is_gap && follows_refusal && !batch.header.is_transactional() {
        ApiError { code: ErrorCode::NotLeaderOrFollower, ..error }
    } else {
        error
    }
}

/// `log_end` includes the batches before it in the same write.
#[cold]
pub(super) fn check(batch: &ValidBatch, log_end: i64, cx: &AppendContext) -> Result<(), ApiError> {
    let (id, sequence) = (batch.header.producer_id, batch.header.base_sequence);
    let starts_transaction =
        batch.header.is_transactional() && batch.produce_version >= EPOCH_FOR_EACH_TRANSACTION_FROM;
    let may_have_written = cx.producers.may_have_forgotten(id, log_end) || may_have_lost_batches(batch, cx);
    if starts_transaction || !may_have_written {
        let message = format!("producer {id} sent sequence {sequence} where 0 is next");
        return Err(ApiError::new(ErrorCode::OutOfOrderSequenceNumber, message));
    }
    // The earlier batch may have reached another leader by now, so the error must be one that clients retry.
    if batch.follows_refusal {
        let message = format!("a batch of producer {id} before sequence {sequence} was refused");
        return Err(ApiError::new(ErrorCode::NotLeaderOrFollower, message));
    }
    Ok(())
}

/// Whether batches that were acknowledged under this partition's name may never have been in this log.
fn may_have_lost_batches(batch: &ValidBatch, cx: &AppendContext) -> bool {
    let (Some((topic_id, index)), catalog) = (cx.assignment.id, &cx.broker.catalog) else { return true };
    let Some(topic) = catalog.image.topic_by_id(topic_id) else { return true };
    // The first feature level records no loss, but each brings a new leader epoch.
    let has_loss = topic.partition(index).is_none_or(|state| {
        !state.losses.is_empty() || (!catalog.image.verifies_logs() && state.leader_epoch > 0)
    });
    has_loss || (batch.produce_version < STARTS_OVER_FROM && catalog.has_deleted(&topic.name))
}
