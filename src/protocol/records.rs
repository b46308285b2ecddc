//! The records inside a batch: reading them from memory or from a stream, and building batches.

use std::io::{self, BufRead, BufReader, Read};

use super::batch::{BatchHeader, HEADER_LEN, NO_TIMESTAMP};
use super::compression::{self, Codec, ExpandError};
use super::wire::{Malformed, TRUNCATED, read_varint, write_varint};

/// One record. `Field` is `&[u8]` when read from memory, and `()` when passed over in a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<Field> {
    pub offset_delta: i32,
    pub timestamp_delta: i64,
    pub key: Option<Field>,
    pub value: Option<Field>,
}

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("a record is malformed: {0}")]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Expand(#[from] ExpandError),
}

/// Where the uncompressed bytes of records come from.
pub trait Source {
    type Field;
    type Error: From<Malformed> + Into<RecordError>;

    fn byte(&mut self) -> Result<u8, Self::Error>;
    fn field(&mut self, len: usize) -> Result<Self::Field, Self::Error>;
    /// A number that falls by one for each byte read.
    fn countdown(&self) -> usize;
    fn is_finished(&mut self) -> Result<bool, Self::Error>;

    #[inline]
    fn varlong(&mut self) -> Result<i64, Self::Error> {
        let zigzag = read_varint(10, || self.byte())?;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    #[inline(always)]
    fn varint(&mut self) -> Result<i32, Self::Error> {
        let zigzag = read_varint(5, || self.byte())? as u32;
        Ok((zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
    }

    #[inline(always)]
    fn nullable_field(&mut self) -> Result<Option<Self::Field>, Self::Error> {
        match self.varint()? {
            -1 => Ok(None),
            len @ 0.. => self.field(len as usize).map(Some),
            _ => Err(Malformed("a field's length is negative").into()),
        }
    }

    /// Reads the next record, and checks its headers and its length.
    #[inline(always)]
    fn record(&mut self) -> Result<Record<Self::Field>, Self::Error> {
        let length = self.varint()?;
        let start = self.countdown();
        self.byte()?;
        let timestamp_delta = self.varlong()?;
        let offset_delta = self.varint()?;
        let key = self.nullable_field()?;
        let value = self.nullable_field()?;
        let headers = self.varint()?;
        if headers < 0 {
            return Err(Malformed("its count of headers is negative").into());
        }
        for _ in 0..headers {
            self.nullable_field()?.ok_or(Malformed("a header's key is null"))?;
            self.nullable_field()?;
        }
        if usize::try_from(length) != Ok(start - self.countdown()) {
            return Err(Malformed("its length disagrees with its fields").into());
        }
        Ok(Record { offset_delta, timestamp_delta, key, value })
    }
}

impl<'a> Source for &'a [u8] {
    type Field = &'a [u8];
    type Error = Malformed;

    #[inline]
    fn byte(&mut self) -> Result<u8, Malformed> {
        self.split_off_first().copied().ok_or(TRUNCATED)
    }

    #[inline]
    fn field(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.split_off(..len).ok_or(TRUNCATED)
    }

    fn countdown(&self) -> usize {
        self.len()
    }

    fn is_finished(&mut self) -> Result<bool, Malformed> {
        Ok(self.is_empty())
    }
}

/// Compressed records, read in constant memory however far they expand.
pub struct Expanding<'a> {
    reader: BufReader<Box<dyn Read + 'a>>,
    allowance: usize,
}

impl<'a> Expanding<'a> {
    /// `body` is a batch less its header. Reading fails once it has expanded to `limit` bytes.
    pub fn new(codec: Codec, body: &'a [u8], limit: usize) -> Result<Self, RecordError> {
        Ok(Self::of(compression::stream(codec, body, limit).map_err(ExpandError::from)?, limit))
    }

    pub fn of(stream: Box<dyn Read + 'a>, limit: usize) -> Self {
        Self { reader: BufReader::with_capacity(64 << 10, stream), allowance: limit }
    }

    /// Allows `limit` bytes from here on. Returns how many of the last such allowance were used.
    pub fn renew_allowance(&mut self, limit: usize) -> usize {
        limit - std::mem::replace(&mut self.allowance, limit)
    }

    fn buffered(&mut self) -> Result<&[u8], RecordError> {
        Ok(self.reader.fill_buf().map_err(ExpandError::from)?)
    }
}

impl Source for Expanding<'_> {
    type Field = ();
    type Error = RecordError;

    fn byte(&mut self) -> Result<u8, RecordError> {
        let byte = *self.buffered()?.first().ok_or(TRUNCATED)?;
        self.allowance = self.allowance.checked_sub(1).ok_or(ExpandError::TooLarge)?;
        self.reader.consume(1);
        Ok(byte)
    }

    fn field(&mut self, mut len: usize) -> Result<(), RecordError> {
        self.allowance = self.allowance.checked_sub(len).ok_or(ExpandError::TooLarge)?;
        while len > 0 {
            let step = self.buffered()?.len().min(len);
            if step == 0 {
                return Err(TRUNCATED.into());
            }
            self.reader.consume(step);
            len -= step;
        }
        Ok(())
    }

    fn countdown(&self) -> usize {
        self.allowance
    }

    fn is_finished(&mut self) -> Result<bool, RecordError> {
        Ok(self.buffered()?.is_empty())
    }
}

/// The records in `plain`: a batch less its header, decompressed. The iteration ends after an error.
pub fn records(mut plain: &[u8]) -> impl Iterator<Item = Result<Record<&[u8]>, Malformed>> {
    std::iter::from_fn(move || {
        if plain.is_empty() {
            return None;
        }
        let record = plain.record();
        if record.is_err() {
            plain = &[];
        }
        Some(record)
    })
}

/// Builds batches as a producer sends them. It can be used again after each `finish`.
#[derive(Default)]
pub struct BatchBuilder {
    plain: Vec<u8>,
    record: Vec<u8>,
    count: i32,
    base_timestamp: i64,
    max_timestamp: i64,
}

impl BatchBuilder {
    pub fn push(&mut self, timestamp: i64, key: Option<&[u8]>, value: Option<&[u8]>) {
        self.push_with(timestamp, |record| write_fields(record, key, value, &[]));
    }

    /// `fields` appends the key, the value and the headers, as [`write_fields`] does.
    pub fn push_with(&mut self, timestamp: i64, fields: impl FnOnce(&mut Vec<u8>)) {
        if self.count == 0 {
            (self.base_timestamp, self.max_timestamp) = (timestamp, NO_TIMESTAMP);
        }
        self.max_timestamp = self.max_timestamp.max(timestamp);
        self.record.clear();
        self.record.push(0);
        write_signed(&mut self.record, timestamp.wrapping_sub(self.base_timestamp));
        write_signed(&mut self.record, self.count.into());
        fields(&mut self.record);
        write_signed(&mut self.plain, self.record.len() as i64);
        self.plain.extend_from_slice(&self.record);
        self.count += 1;
    }

    /// The size of the records so far, uncompressed.
    pub fn bytes(&self) -> usize {
        self.plain.len()
    }

    /// Appends the batch, which has no producer id, to `out`, and returns its header.
    pub fn finish(&mut self, codec: Codec, out: &mut Vec<u8>) -> io::Result<BatchHeader> {
        let start = out.len();
        out.resize(start + HEADER_LEN, 0);
        compression::compress(codec, &self.plain, out)?;
        let mut header = BatchHeader {
            size: out.len() - start,
            attributes: codec as i16,
            last_offset_delta: self.count - 1,
            base_timestamp: self.base_timestamp,
            max_timestamp: self.max_timestamp,
            record_count: self.count,
            ..BatchHeader::blank()
        };
        header.crc = header.checksum(&out[start + HEADER_LEN..]);
        out[start..start + HEADER_LEN].copy_from_slice(&header.encode());
        self.plain.clear();
        self.count = 0;
        Ok(header)
    }
}

/// A record header's key and value.
pub type Header<'a> = (&'a [u8], Option<&'a [u8]>);

/// Appends the part of a record that does not depend on its batch.
pub fn write_fields(out: &mut Vec<u8>, key: Option<&[u8]>, value: Option<&[u8]>, headers: &[Header]) {
    fn write_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
        write_signed(out, field.map_or(-1, |field| field.len() as i64));
        out.extend_from_slice(field.unwrap_or_default());
    }
    write_field(out, key);
    write_field(out, value);
    write_signed(out, headers.len() as i64);
    for &(key, value) in headers {
        write_field(out, Some(key));
        write_field(out, value);
    }
}

pub fn write_signed(out: &mut Vec<u8>, value: i64) {
    write_varint(out, ((value << 1) ^ (value >> 63)) as u64);
}
