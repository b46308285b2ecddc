//! The header of a magic-2 record batch, which is the same on the wire and on disk.

use super::compression::Codec;
use super::marker::Producer;
use super::wire::{Malformed, Reader};

/// The bytes of a batch before its records.
pub const HEADER_LEN: usize = 61;
/// The base offset and the length field, which the length does not count.
pub const LENGTH_END: usize = 12;
/// The CRC covers everything from here to the end of the batch.
pub const CRC_COVERS_FROM: usize = 21;
/// A record or batch without a time.
pub const NO_TIMESTAMP: i64 = -1;

const CODEC_MASK: i16 = 0x07;
const LOG_APPEND_TIME: i16 = 0x08;
const TRANSACTIONAL: i16 = 0x10;
const CONTROL: i16 = 0x20;
const DELETE_HORIZON: i16 = 0x40;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BatchHeader {
    pub base_offset: i64,
    /// The size of the whole batch, header included.
    pub size: usize,
    pub leader_epoch: i32,
    pub crc: u32,
    pub attributes: i16,
    pub last_offset_delta: i32,
    pub base_timestamp: i64,
    pub max_timestamp: i64,
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub base_sequence: i32,
    pub record_count: i32,
}

impl BatchHeader {
    /// Reads the header at the start of `bytes`. The rest of the batch need not be there.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let bytes = bytes.first_chunk::<HEADER_LEN>().ok_or(Malformed("the batch ends inside its header"))?;
        let mut reader = Reader::new(bytes, false);
        let base_offset = reader.i64()?;
        let length = reader.i32()?;
        let leader_epoch = reader.i32()?;
        if reader.u8()? != 2 {
            return Err(Malformed("the batch's magic byte is not 2"));
        }
        if length < (HEADER_LEN - LENGTH_END) as i32 {
            return Err(Malformed("the batch's length is less than a header"));
        }
        Ok(Self {
            base_offset,
            size: length as usize + LENGTH_END,
            leader_epoch,
            crc: reader.u32()?,
            attributes: reader.i16()?,
            last_offset_delta: reader.i32()?,
            base_timestamp: reader.i64()?,
            max_timestamp: reader.i64()?,
            producer_id: reader.i64()?,
            producer_epoch: reader.i16()?,
            base_sequence: reader.i32()?,
            record_count: reader.i32()?,
        })
    }

    pub fn encode(&self) -> [u8; HEADER_LEN] {
        let mut out = [0; HEADER_LEN];
        out[..8].copy_from_slice(&self.base_offset.to_be_bytes());
        out[8..12].copy_from_slice(&((self.size - LENGTH_END) as i32).to_be_bytes());
        out[12..16].copy_from_slice(&self.leader_epoch.to_be_bytes());
        out[16] = 2;
        out[17..21].copy_from_slice(&self.crc.to_be_bytes());
        out[21..23].copy_from_slice(&self.attributes.to_be_bytes());
        out[23..27].copy_from_slice(&self.last_offset_delta.to_be_bytes());
        out[27..35].copy_from_slice(&self.base_timestamp.to_be_bytes());
        out[35..43].copy_from_slice(&self.max_timestamp.to_be_bytes());
        out[43..51].copy_from_slice(&self.producer_id.to_be_bytes());
        out[51..53].copy_from_slice(&self.producer_epoch.to_be_bytes());
        out[53..57].copy_from_slice(&self.base_sequence.to_be_bytes());
        out[57..].copy_from_slice(&self.record_count.to_be_bytes());
        out
    }

    /// The CRC that a batch with this header and `body`, the bytes after it, should carry.
    pub fn checksum(&self, body: &[u8]) -> u32 {
        crc32c::crc32c_append(crc32c::crc32c(&self.encode()[CRC_COVERS_FROM..]), body)
    }

    pub fn last_offset(&self) -> i64 {
        self.base_offset.saturating_add(self.last_offset_delta.into())
    }

    pub fn next_offset(&self) -> i64 {
        self.last_offset().saturating_add(1)
    }

    /// `None` for a codec number that Kafka does not define.
    pub fn codec(&self) -> Option<Codec> {
        Codec::from_id(self.attributes & CODEC_MASK)
    }

    /// The CRC is stale afterwards.
    pub fn set_codec(&mut self, codec: Codec) {
        self.attributes = self.attributes & !CODEC_MASK | codec as i16;
    }

    /// When compaction may remove the batch's tombstones, if that has been decided.
    pub fn delete_horizon(&self) -> Option<i64> {
        (self.attributes & DELETE_HORIZON != 0).then_some(self.base_timestamp)
    }

    /// The CRC and the records' timestamp deltas are stale afterwards.
    pub fn set_delete_horizon(&mut self, horizon: i64) {
        self.attributes |= DELETE_HORIZON;
        self.base_timestamp = horizon;
    }

    /// The CRC is stale afterwards.
    pub fn clear_delete_horizon(&mut self) {
        self.attributes &= !DELETE_HORIZON;
    }

    /// With neither a leader epoch nor a producer.
    pub fn blank() -> Self {
        Self { leader_epoch: -1, producer_id: -1, producer_epoch: -1, base_sequence: -1, ..Self::default() }
    }

    /// A whole batch without records, which only takes a log to `next_offset` in that epoch.
    pub fn filler(next_offset: i64, leader_epoch: i32) -> Self {
        Self { base_offset: next_offset - 1, leader_epoch, ..Self::blank() }.emptied()
    }

    /// A whole batch with this one's offsets and producer, and neither records nor times.
    pub fn emptied(&self) -> Self {
        let empty = Self {
            size: HEADER_LEN,
            attributes: self.attributes & (TRANSACTIONAL | CONTROL),
            base_timestamp: NO_TIMESTAMP,
            max_timestamp: NO_TIMESTAMP,
            record_count: 0,
            ..*self
        };
        Self { crc: empty.checksum(&[]), ..empty }
    }

    pub fn has_log_append_time(&self) -> bool {
        self.attributes & LOG_APPEND_TIME != 0
    }

    /// Gives every record the broker's time. The CRC is stale afterwards.
    pub fn set_log_append_time(&mut self, now: i64) {
        self.attributes |= LOG_APPEND_TIME;
        self.max_timestamp = now;
    }

    pub fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL != 0
    }

    pub fn is_control(&self) -> bool {
        self.attributes & CONTROL != 0
    }

    /// Makes it a batch of the producer's transaction, or the marker that ends that. The CRC is stale afterwards.
    pub fn set_transaction(&mut self, producer: Producer, is_marker: bool) {
        (self.producer_id, self.producer_epoch) = (producer.id, producer.epoch);
        self.attributes |= if is_marker { TRANSACTIONAL | CONTROL } else { TRANSACTIONAL };
    }

    pub fn producer(&self) -> Producer {
        Producer { id: self.producer_id, epoch: self.producer_epoch }
    }

    pub fn has_producer_id(&self) -> bool {
        self.producer_id >= 0
    }

    /// The time that a consumer sees on the record with this delta.
    pub fn record_timestamp(&self, delta: i64) -> i64 {
        if self.has_log_append_time() { self.max_timestamp } else { self.base_timestamp.wrapping_add(delta) }
    }
}

/// Whether `batch`, whole and described by `header`, has the CRC that it claims.
pub fn crc_matches(header: &BatchHeader, batch: &[u8]) -> bool {
    batch.get(CRC_COVERS_FROM..header.size).is_some_and(|covered| crc32c::crc32c(covered) == header.crc)
}

/// The whole batches at the start of `bytes`, each with its header. A fetch may end in part of a
/// batch, which is left out. The iteration ends after an error.
pub fn batches(mut bytes: &[u8]) -> impl Iterator<Item = Result<(BatchHeader, &[u8]), Malformed>> {
    std::iter::from_fn(move || {
        if bytes.len() < HEADER_LEN {
            return None;
        }
        match BatchHeader::parse(bytes) {
            Ok(header) => Some(Ok((header, bytes.split_off(..header.size)?))),
            Err(error) => {
                bytes = &[];
                Some(Err(error))
            }
        }
    })
}
