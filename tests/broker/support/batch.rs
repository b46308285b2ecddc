//! Record batches of magic 2, written and read from the format's description.

use std::io::Write;

use bytes::{Buf, BufMut};

use super::now_ms;

/// Positions in a batch's header.
pub const LENGTH_AT: usize = 8;
pub const MAGIC_AT: usize = 16;
pub const CRC_AT: usize = 17;
pub const ATTRIBUTES_AT: usize = 21;
pub const LAST_DELTA_AT: usize = 23;
pub const MAX_TIMESTAMP_AT: usize = 35;
pub const COUNT_AT: usize = 57;
pub const HEADER_BYTES: usize = 61;

/// Attribute bits.
pub const LOG_APPEND_TIME: i16 = 0x08;
pub const TRANSACTIONAL: i16 = 0x10;
pub const CONTROL: i16 = 0x20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codec {
    None,
    Gzip,
    Snappy,
    /// Snappy in the framing of Java's library.
    Xerial,
    Lz4,
    Zstd,
}

impl Codec {
    pub const COMPRESSING: [Self; 5] = [Self::Gzip, Self::Snappy, Self::Xerial, Self::Lz4, Self::Zstd];

    pub fn id(self) -> i16 {
        match self {
            Self::None => 0,
            Self::Gzip => 1,
            Self::Snappy | Self::Xerial => 2,
            Self::Lz4 => 3,
            Self::Zstd => 4,
        }
    }

    pub fn compress(self, plain: &[u8]) -> Vec<u8> {
        match self {
            Self::None => plain.to_vec(),
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(plain).unwrap();
                encoder.finish().unwrap()
            }
            Self::Snappy => snap::raw::Encoder::new().compress_vec(plain).unwrap(),
            Self::Xerial => {
                let mut framed = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
                for block in plain.chunks(32 << 10).map(|chunk| Self::Snappy.compress(chunk)) {
                    framed.put_u32(block.len() as u32);
                    framed.put_slice(&block);
                }
                framed
            }
            Self::Lz4 => {
                let info = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
                let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(info, Vec::new());
                encoder.write_all(plain).unwrap();
                encoder.finish().unwrap()
            }
            Self::Zstd => zstd::encode_all(plain, 1).unwrap(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Record {
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(&'static str, Option<&'static str>)>,
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub records: Vec<Record>,
    pub codec: Codec,
    /// Attribute bits other than the codec's.
    pub flags: i16,
    /// Id, epoch and first sequence number.
    pub producer: (i64, i16, i32),
}

impl Batch {
    /// Records with these values and no keys, stamped now.
    pub fn of(values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let timestamp = now_ms();
        let record = |value: &[u8]| Record { timestamp, value: Some(value.to_vec()), ..Record::default() };
        let records = values.into_iter().map(|value| record(value.as_ref())).collect();
        Self { records, codec: Codec::None, flags: 0, producer: (-1, -1, -1) }
    }

    pub fn compressed(self, codec: Codec) -> Self {
        Self { codec, ..self }
    }

    pub fn by(self, id: i64, epoch: i16, sequence: i32) -> Self {
        Self { producer: (id, epoch, sequence), ..self }
    }

    /// Gives the records these timestamps, in turn.
    pub fn at(mut self, timestamps: &[i64]) -> Self {
        for (record, &timestamp) in self.records.iter_mut().zip(timestamps.iter().cycle()) {
            record.timestamp = timestamp;
        }
        self
    }

    pub fn encode(&self) -> Vec<u8> {
        self.wrap(&self.codec.compress(&self.plain_records()))
    }

    pub fn plain_records(&self) -> Vec<u8> {
        let mut all = Vec::new();
        for (index, record) in self.records.iter().enumerate() {
            let mut body = vec![0];
            put_varint(&mut body, record.timestamp - self.records[0].timestamp);
            put_varint(&mut body, index as i64);
            put_field(&mut body, record.key.as_deref());
            put_field(&mut body, record.value.as_deref());
            put_varint(&mut body, record.headers.len() as i64);
            for (key, value) in &record.headers {
                put_field(&mut body, Some(key.as_bytes()));
                put_field(&mut body, value.map(str::as_bytes));
            }
            put_field(&mut all, Some(&body));
        }
        all
    }

    /// This batch's header, with a valid length and checksum, before any `payload`.
    pub fn wrap(&self, payload: &[u8]) -> Vec<u8> {
        let timestamps = || self.records.iter().map(|record| record.timestamp);
        let mut bytes = Vec::with_capacity(HEADER_BYTES + payload.len());
        bytes.put_i64(0);
        bytes.put_i32((HEADER_BYTES - 12 + payload.len()) as i32);
        bytes.put_i32(-1);
        bytes.put_i8(2);
        bytes.put_u32(0);
        bytes.put_i16(self.flags | self.codec.id());
        bytes.put_i32(self.records.len() as i32 - 1);
        bytes.put_i64(timestamps().next().unwrap_or(-1));
        bytes.put_i64(timestamps().max().unwrap_or(-1));
        bytes.put_i64(self.producer.0);
        bytes.put_i16(self.producer.1);
        bytes.put_i32(self.producer.2);
        bytes.put_i32(self.records.len() as i32);
        bytes.put_slice(payload);
        patched(bytes, 0, &[])
    }
}

/// The batch with `field` written at `position`, and a checksum to match.
pub fn patched(mut batch: Vec<u8>, position: usize, field: &[u8]) -> Vec<u8> {
    batch[position..][..field.len()].copy_from_slice(field);
    let crc = crc32c::crc32c(&batch[ATTRIBUTES_AT..]);
    batch[CRC_AT..ATTRIBUTES_AT].copy_from_slice(&crc.to_be_bytes());
    batch
}

pub fn put_varint(bytes: &mut Vec<u8>, value: i64) {
    let mut rest = ((value << 1) ^ (value >> 63)) as u64;
    while rest >= 0x80 {
        bytes.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    bytes.push(rest as u8);
}

fn put_field(bytes: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(bytes, field.map_or(-1, |field| field.len() as i64));
    bytes.put_slice(field.unwrap_or_default());
}

pub fn take_varint(bytes: &mut &[u8]) -> i64 {
    let mut value = 0;
    for shift in (0..).step_by(7) {
        let byte = bytes.get_u8();
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    (value >> 1) as i64 ^ -((value & 1) as i64)
}

/// A null field reads as empty.
fn take_field<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let length = take_varint(bytes).max(0) as usize;
    bytes.split_off(..length).unwrap()
}

/// A whole batch in a segment or a reply.
pub struct Stored<'a> {
    pub position: usize,
    pub bytes: &'a [u8],
}

impl Stored<'_> {
    pub fn base_offset(&self) -> i64 {
        (&self.bytes[..]).get_i64()
    }

    pub fn last_offset(&self) -> i64 {
        self.base_offset() + i64::from((&self.bytes[LAST_DELTA_AT..]).get_i32())
    }

    pub fn attributes(&self) -> i16 {
        (&self.bytes[ATTRIBUTES_AT..]).get_i16()
    }

    pub fn max_timestamp(&self) -> i64 {
        (&self.bytes[MAX_TIMESTAMP_AT..]).get_i64()
    }
}

/// The whole batches in `bytes`, each with its checksum verified. A reply may end in part of one.
#[track_caller]
pub fn split_batches(bytes: &[u8]) -> Vec<Stored<'_>> {
    let mut batches = Vec::new();
    let mut position = 0;
    while let Some(mut length) = bytes.get(position + LENGTH_AT..position + 12)
        && let Some(batch) = bytes.get(position..position + 12 + length.get_u32() as usize)
    {
        let crc = (&batch[CRC_AT..]).get_u32();
        assert_eq!(crc, crc32c::crc32c(&batch[ATTRIBUTES_AT..]), "bad checksum at position {position}");
        batches.push(Stored { position, bytes: batch });
        position += batch.len();
    }
    batches
}

/// The values of the records in uncompressed batches.
#[track_caller]
pub fn values(bytes: &[u8]) -> Vec<Vec<u8>> {
    let mut values = Vec::new();
    for batch in split_batches(bytes) {
        assert_eq!(batch.attributes() & 7, 0, "the batch is compressed");
        let mut rest = &batch.bytes[HEADER_BYTES..];
        while !rest.is_empty() {
            let mut record = &take_field(&mut rest)[1..];
            let (_timestamp, _offset, _key) =
                (take_varint(&mut record), take_varint(&mut record), take_field(&mut record));
            values.push(take_field(&mut record).to_vec());
        }
    }
    values
}
