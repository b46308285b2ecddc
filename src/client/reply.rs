//! Decodes replies without trusting their counts.
//!
//! The `kafka-protocol` crate reserves whatever an array count says, so a few bytes could abort the
//! process. In a flexible version every count is a varint, and one check on varints covers all
//! messages. The two replies that this client needs in the classic encoding are walked first.

use std::ops::Range;

use bytes::{Buf, Bytes, TryGetError};
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::buf::ByteBuf;
use kafka_protocol::protocol::{Decodable, Request};

use crate::protocol::wire::{Malformed, Reader};

/// The number of a tagged field is the one varint that counts no bytes.
const LARGEST_TAG: u64 = 1 << 14;

fn is_flexible<R: Request>(version: i16) -> bool {
    R::header_version(version) >= 2
}

/// Whether [`decode`] takes the reply to this version of `R`.
pub fn is_checked<R: Request>(version: i16) -> bool {
    is_flexible::<R>(version) || R::KEY == ApiKey::OffsetDelete as i16
}

pub fn decode<R: Request>(body: Bytes, version: i16) -> Result<R::Response, String> {
    if !is_flexible::<R>(version) {
        walk_classic(R::KEY, &body).map_err(|error| error.to_string())?;
    }
    R::Response::decode(&mut Wary { body, varint: 0, shift: 0 }, version).map_err(|error| error.to_string())
}

fn walk_classic(key: i16, body: &[u8]) -> Result<(), Malformed> {
    let mut reader = Reader::new(body, false);
    let entries = |reader: &mut Reader| reader.array_len().and_then(|count| reader.take(6 * count).map(drop));
    reader.i16()?;
    if key == ApiKey::ApiVersions as i16 {
        return entries(&mut reader);
    }
    reader.i32()?;
    (0..reader.array_len()?).try_for_each(|_| reader.string().and_then(|_| entries(&mut reader)))
}

/// A buffer that refuses a varint larger than the bytes left. The decoder reads single unsigned bytes
/// only for varints and booleans.
struct Wary {
    body: Bytes,
    varint: u64,
    shift: u32,
}

impl Buf for Wary {
    fn remaining(&self) -> usize {
        self.body.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.body.chunk()
    }

    fn advance(&mut self, count: usize) {
        self.body.advance(count);
    }

    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        let byte = self.body.try_get_u8()?;
        self.varint |= u64::from(byte & 0x7f) << self.shift;
        if self.shift > 28 || self.varint > self.body.len() as u64 + LARGEST_TAG {
            return Err(TryGetError { requested: self.varint as usize, available: self.body.len() });
        }
        (self.varint, self.shift) = if byte < 0x80 { (0, 0) } else { (self.varint, self.shift + 7) };
        Ok(byte)
    }
}

impl ByteBuf for Wary {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.body.slice(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.body.split_to(size)
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::{ApiVersionsRequest, MetadataRequest, OffsetDeleteRequest};

    use super::*;

    #[test]
    fn a_count_beyond_the_reply_is_refused_before_it_is_reserved() {
        let brokers = Bytes::from_static(b"\0\0\0\0\xff\xff\xff\xff\x0f\0\0");
        let refusal = decode::<MetadataRequest>(brokers, 12).unwrap_err();
        assert!(refusal.contains("requested 2097151"), "{refusal}");
        let apis = Bytes::from_static(b"\0\0\x7f\xff\xff\xff");
        assert!(decode::<ApiVersionsRequest>(apis, 0).unwrap_err().contains("count is larger"));
        let partitions = Bytes::from_static(b"\0\0\0\0\0\0\0\0\0\x01\0\x01t\x7f\xff\xff\xff");
        assert!(decode::<OffsetDeleteRequest>(partitions, 0).unwrap_err().contains("count is larger"));
    }
}
