//! The records of a stored batch as a reader sees them: with offsets, times and headers.
//!
//! A stored batch is looser than a produced one. Compaction leaves gaps between offsets, and may leave
//! no record at all.

use super::batch::{BatchHeader, HEADER_LEN};
use super::compression::{self, Codec, MAX_EXPANDED_BYTES};
use super::records::{Header, RecordError, Source};
use super::wire::{Malformed, TRUNCATED};

pub struct StoredRecord<'a> {
    pub offset: i64,
    pub timestamp: i64,
    pub has_log_append_time: bool,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// Keys and values in turn, already checked.
    headers: &'a [u8],
}

impl<'a> StoredRecord<'a> {
    pub fn headers(&self) -> impl Iterator<Item = Header<'a>> + use<'a> {
        let mut rest = self.headers;
        std::iter::from_fn(move || Some((rest.nullable_field().ok()??, rest.nullable_field().ok()?)))
    }
}

/// Passes each record of the whole `batch` to `visit`, and checks their count and their order.
/// The CRC is the caller's to check.
pub fn visit(
    header: &BatchHeader,
    batch: &[u8],
    scratch: &mut Vec<u8>,
    mut visit: impl FnMut(StoredRecord),
) -> Result<(), RecordError> {
    let mut plain = batch.get(HEADER_LEN..).ok_or(TRUNCATED)?;
    let codec = header.codec().ok_or(Malformed("its batch names an unknown codec"))?;
    if codec != Codec::None && !plain.is_empty() {
        compression::decompress(codec, plain, scratch, MAX_EXPANDED_BYTES)?;
        plain = scratch;
    }
    let (mut count, mut previous) = (0, -1);
    while !plain.is_empty() {
        let start = plain;
        let record = plain.record()?;
        if record.offset_delta <= previous || record.offset_delta > header.last_offset_delta {
            return Err(Malformed("its offset is out of order, or outside its batch").into());
        }
        (count, previous) = (count + 1, record.offset_delta);
        visit(StoredRecord {
            offset: header.base_offset.saturating_add(record.offset_delta.into()),
            timestamp: header.record_timestamp(record.timestamp_delta),
            has_log_append_time: header.has_log_append_time(),
            key: record.key,
            value: record.value,
            headers: headers_of(&start[..start.len() - plain.len()])?,
        });
    }
    if count != i64::from(header.record_count) {
        return Err(Malformed("its batch holds another number of records than it says").into());
    }
    Ok(())
}

/// What follows the count of headers in one record.
fn headers_of(mut record: &[u8]) -> Result<&[u8], Malformed> {
    record.varint()?;
    record.byte()?;
    record.varlong()?;
    record.varint()?;
    record.nullable_field()?;
    record.nullable_field()?;
    record.varint()?;
    Ok(record)
}
