//! Reads the reply to a Produce request.

use std::sync::atomic::Ordering::Relaxed;

use super::shared::Shared;
use crate::client::Need;
use crate::protocol::ErrorCode;
use crate::protocol::wire::Reader;
use crate::security::Operation;
use crate::tools::bench::{Error, Result, fail};

/// What the broker says of one batch.
pub struct Ack {
    /// Within its topic.
    pub partition: u32,
    /// The batch's first offset.
    pub outcome: Result<i64, ErrorCode>,
}

/// Passes each of the request's `batches` to `take`, in whatever order the broker chose.
pub fn read(
    reply: &[u8],
    batches: usize,
    shared: &Shared,
    now: u64,
    mut take: impl FnMut(Ack) -> Result<()>,
) -> Result<()> {
    let mut reply = Reader::new(reply, false);
    let (_correlation_id, topics, _name, count) =
        (reply.i32()?, reply.array_len()?, reply.string()?, reply.array_len()?);
    if topics != 1 || count != batches {
        fail!("the broker answered for {count} partitions of a Produce request that had {batches}");
    }
    for _ in 0..batches {
        let (partition, code, base_offset) = (reply.u32()?, reply.i16()?, reply.i64()?);
        let _append_time_and_log_start = reply.take(16)?;
        if code != 0 {
            shared.interruptions.fetch_add(1, Relaxed);
        }
        take(Ack { partition, outcome: ErrorCode::try_from_code(code).map_or(Ok(base_offset), Err) })?;
    }
    shared.note_throttle(reply.i32()?, now);
    Ok(())
}

pub fn unasked(partition: u32) -> Error {
    Error::Failed(format!(
        "the broker answered for partition {partition}, which the Produce request did not have"
    ))
}

/// For an error that no retry can cure.
pub fn refusal(error: ErrorCode, topic: &str) -> Error {
    let advice = Need::explain(error, &[Need::Topic(Operation::Write, topic)]);
    let advice = advice.unwrap_or("check --topic-config and the batch size".into());
    Error::Failed(format!("the broker refused a batch with {error}; {advice}"))
}
