//! Replays a part of a coordinator's partition into it. It blocks, and so runs on a worker.

use crate::broker::coordinator::state_machine::{StateMachine, StoredRecord};
use crate::io::FileRange;
use crate::io::fs::FileExt;
use crate::protocol::batch::{self, BatchHeader, HEADER_LEN};
use crate::protocol::compression::{MAX_EXPANDED_BYTES, decompress};
use crate::protocol::marker::Marker;
use crate::protocol::records::{RecordError, records};
use crate::protocol::wire::Malformed;

/// The coordinator and the offset to go on from, or why it cannot be loaded.
pub type Loaded<M> = Result<(M, i64), String>;

/// `range` starts with a whole batch.
pub(super) fn replay<M: StateMachine>(mut coordinator: M, range: &FileRange) -> Loaded<M> {
    let path = range.file.path().display();
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(range.len).map_err(|error| format!("cannot read {path}: {error}"))?;
    bytes.resize(range.len, 0);
    let read = range.file.file().read_exact_at(&mut bytes, range.position);
    read.map_err(|error| format!("cannot read {path}: {error}"))?;
    let (mut position, mut next_offset) = (range.position, None);
    for batch in batch::batches(&bytes) {
        let replayed = batch
            .map_err(RecordError::from)
            .and_then(|(header, batch)| replay_batch(&mut coordinator, header, batch));
        let header = replayed.map_err(|why| format!("{path} is damaged at position {position}: {why}"))?;
        (position, next_offset) = (position + header.size as u64, Some(header.next_offset()));
    }
    Ok((coordinator, next_offset.ok_or_else(|| format!("{path} has no whole batch at position {position}"))?))
}

fn replay_batch(
    coordinator: &mut impl StateMachine,
    header: BatchHeader,
    batch: &[u8],
) -> Result<BatchHeader, RecordError> {
    let codec = header.codec().filter(|_| batch::crc_matches(&header, batch));
    let (codec, mut plain) = (codec.ok_or(Malformed("the batch's CRC does not match"))?, Vec::new());
    decompress(codec, &batch[HEADER_LEN..], &mut plain, MAX_EXPANDED_BYTES.max(batch.len()))?;
    if header.is_control() {
        Marker::parse(&header, &plain).into_iter().for_each(|marker| coordinator.replay_marker(marker));
        return Ok(header);
    }
    let transaction = header.is_transactional().then_some(header.producer_id);
    for record in records(&plain) {
        let record = record?;
        let key = record.key.ok_or(Malformed("it has no key"))?;
        let timestamp = header.record_timestamp(record.timestamp_delta);
        coordinator.replay(StoredRecord { key, value: record.value, timestamp, transaction })?;
    }
    Ok(header)
}
