//! Encodes a load's batches, and the Produce requests that carry them.

use std::io;

use foldhash::HashMap;

use super::Plan;
use super::precompressed::{Compressor, Suffix};
use super::stamp::{INDEX_BYTES, STAMP_BYTES, Salt, Stamp};
use crate::protocol::batch::{BatchHeader, CRC_COVERS_FROM, HEADER_LEN};
use crate::protocol::compression::Codec;
use crate::protocol::records::write_signed;
use crate::protocol::wire::Writer;
use crate::tools::bench::load::{KEY_BYTES, Load, Values};

/// The first version that allows zstd. It is not flexible, so its lengths have a fixed width.
pub const PRODUCE_VERSION: i16 = 7;
/// Compressed records serve this many batches. Then they are made anew, with the keys and values of the moment.
const SUFFIX_USES: u32 = 256;
/// When a thread's compressed records would pass this, it drops them all.
const MAX_SUFFIX_BYTES: usize = 32 << 20;
/// About what an entry of the table of compressed records takes besides.
const SUFFIX_OVERHEAD: usize = 128;

pub type Key = [u8; KEY_BYTES];

/// What makes one batch differ from the others.
pub struct Batch<'a> {
    /// Among the partitions of all topics.
    pub partition: u32,
    pub stamp: Stamp,
    pub records: u32,
    /// The key of each record, by its index.
    pub keys: Option<&'a dyn Fn(u32) -> Key>,
    /// With the fields of an idempotent or transactional producer, if it has one.
    pub header: BatchHeader,
    pub unix_millis: i64,
}

/// A batch's records from after its stamp, compressed.
struct Cached {
    suffix: Suffix,
    first_value_len: usize,
    uses: u32,
}

pub struct Encoder<'a> {
    values: &'a Values,
    turn: usize,
    run: u32,
    codec: Codec,
    compressor: Compressor,
    /// By the count of records, and by the partition if they hold keys.
    suffixes: HashMap<(u32, Option<u32>), Cached>,
    suffix_bytes: usize,
    plain: Vec<u8>,
}

fn signed_len(value: usize) -> usize {
    (value << 1 | 1).ilog2() as usize / 7 + 1
}

/// Appends a record up to its value.
#[inline]
fn write_record_head(out: &mut Vec<u8>, batch: &Batch, index: u32, value_len: usize) {
    let key_len = if batch.keys.is_some() { KEY_BYTES } else { 0 };
    // The attributes, the timestamp's delta, the key's length and the count of headers take a byte each.
    write_signed(out, (4 + signed_len(index as usize) + key_len + signed_len(value_len) + value_len) as i64);
    out.extend_from_slice(&[0, 0]);
    write_signed(out, index.into());
    write_signed(out, if batch.keys.is_some() { KEY_BYTES as i64 } else { -1 });
    if let Some(key_of) = batch.keys {
        out.extend_from_slice(&key_of(index));
    }
    write_signed(out, value_len as i64);
}

/// Appends the records of `batch` from after the stamp in `first_value`.
fn write_suffix(out: &mut Vec<u8>, batch: &Batch, first_value: &[u8], values: &Values, turn: &mut usize) {
    out.extend_from_slice(&first_value[STAMP_BYTES..]);
    out.push(0);
    for index in 1..batch.records {
        let value = values.next(turn);
        write_record_head(out, batch, index, value.len());
        out.extend_from_slice(&index.to_be_bytes());
        out.extend_from_slice(&value[INDEX_BYTES..]);
        out.push(0);
    }
}

impl<'a> Encoder<'a> {
    /// `run` is what [`Salt`] takes.
    pub fn new(load: &Load, values: &'a Values, run: u32) -> io::Result<Self> {
        let (codec, compressor) = (load.compression, Compressor::new(load.compression)?);
        Ok(Self {
            values,
            turn: 0,
            run,
            codec,
            compressor,
            suffixes: HashMap::default(),
            suffix_bytes: 0,
            plain: Vec::new(),
        })
    }

    /// Appends a batch, and returns its size.
    pub fn append(&mut self, out: &mut Vec<u8>, batch: &Batch) -> io::Result<usize> {
        let (start, stamp) = (out.len(), batch.stamp.encode(Salt::new(self.run, batch.partition)));
        out.extend_from_slice(&[0; HEADER_LEN]);
        if self.codec == Codec::None {
            let value = self.values.next(&mut self.turn);
            write_record_head(out, batch, 0, value.len());
            out.extend_from_slice(&stamp);
            write_suffix(out, batch, value, self.values, &mut self.turn);
        } else {
            self.append_compressed(out, batch, &stamp)?;
        }
        let header = BatchHeader {
            size: out.len() - start,
            attributes: batch.header.attributes | self.codec as i16,
            last_offset_delta: batch.records as i32 - 1,
            base_timestamp: batch.unix_millis,
            max_timestamp: batch.unix_millis,
            record_count: batch.records as i32,
            ..batch.header
        };
        let bytes = &mut out[start..];
        bytes[..HEADER_LEN].copy_from_slice(&header.encode());
        let crc = crc32c::crc32c(&bytes[CRC_COVERS_FROM..]);
        bytes[CRC_COVERS_FROM - 4..CRC_COVERS_FROM].copy_from_slice(&crc.to_be_bytes());
        Ok(header.size)
    }

    fn append_compressed(&mut self, out: &mut Vec<u8>, batch: &Batch, stamp: &[u8]) -> io::Result<()> {
        let id = (batch.records, (batch.keys.is_some() && batch.records > 1).then_some(batch.partition));
        if self.suffixes.get(&id).is_none_or(|cached| cached.uses >= SUFFIX_USES) {
            let value = self.values.next(&mut self.turn);
            self.plain.clear();
            write_suffix(&mut self.plain, batch, value, self.values, &mut self.turn);
            let cached = Cached {
                suffix: self.compressor.compress(&self.plain)?,
                first_value_len: value.len(),
                uses: 0,
            };
            if self.suffix_bytes + cached.suffix.len() > MAX_SUFFIX_BYTES {
                self.suffixes.clear();
                self.suffix_bytes = 0;
            }
            self.suffix_bytes += cached.suffix.len() + SUFFIX_OVERHEAD;
            if let Some(replaced) = self.suffixes.insert(id, cached) {
                self.suffix_bytes -= replaced.suffix.len() + SUFFIX_OVERHEAD;
            }
        }
        let cached = self.suffixes.get_mut(&id).expect("it was there, or has just been made");
        cached.uses += 1;
        self.plain.clear();
        write_record_head(&mut self.plain, batch, 0, cached.first_value_len);
        self.plain.extend_from_slice(stamp);
        cached.suffix.after_prefix(self.codec, &self.plain, out);
        Ok(())
    }

    /// How many records fill a batch of `bytes`. Like Java's producer, it goes by their size after compression.
    pub fn records_in(&mut self, load: &Load, bytes: u64) -> io::Result<u32> {
        const SAMPLE_BYTES: u64 = 1 << 20;
        /// Java's producer leaves this margin around its estimate.
        const MARGIN: f64 = 1.05;
        /// A consumer has to hold the batch decompressed.
        const MAX_PLAIN_BYTES: u64 = 16 << 20;
        let records = (bytes.min(SAMPLE_BYTES) / load.payload_bytes()).max(1) as u32;
        let key_of =
            |index: u32| super::keys::text_of(index.wrapping_mul(0x9e37_79b9) % load.keys.unwrap_or(1));
        let sample = Batch {
            partition: u32::MAX,
            stamp: Stamp { producer: 0, sequence: 0, due: Default::default() },
            records,
            keys: load.keys.map(|_| &key_of as _),
            header: BatchHeader::blank(),
            unix_millis: 0,
        };
        let margin = if self.codec == Codec::None { 1.0 } else { MARGIN };
        let each = (self.append(&mut Vec::new(), &sample)? - HEADER_LEN) as f64 / f64::from(records) * margin;
        let fit = (bytes.saturating_sub(HEADER_LEN as u64) as f64 / each) as u64;
        Ok(fit.min(MAX_PLAIN_BYTES.max(bytes) / load.payload_bytes()).max(1) as u32)
    }
}

/// The body of a Produce request for one topic, while it is written.
pub struct ProduceBody<'a> {
    out: &'a mut Vec<u8>,
    count_at: usize,
    partitions: u32,
    pub batches: u32,
    pub records: u64,
    pub batch_bytes: u64,
}

impl<'a> ProduceBody<'a> {
    pub fn begin(out: &'a mut Vec<u8>, plan: &Plan, topic: u32) -> Self {
        let mut writer = Writer::new(out, false);
        writer.nullable_string(None);
        writer.i16(plan.load.acks as i16);
        writer.i32(plan.timeout_ms());
        writer.array_len(1);
        writer.string(plan.topics.names[topic as usize].as_bytes());
        let count_at = writer.position();
        writer.array_len(0);
        Self { out, count_at, partitions: plan.load.partitions, batches: 0, records: 0, batch_bytes: 0 }
    }

    /// Returns the size of the batch.
    pub fn add(&mut self, encoder: &mut Encoder, batch: &Batch) -> io::Result<u32> {
        self.out.extend_from_slice(&(batch.partition % self.partitions).to_be_bytes());
        let size_at = self.out.len();
        self.out.extend_from_slice(&[0; 4]);
        let size = encoder.append(self.out, batch)? as u32;
        self.batches += 1;
        self.records += u64::from(batch.records);
        self.batch_bytes += u64::from(size);
        self.out[size_at..size_at + 4].copy_from_slice(&size.to_be_bytes());
        self.out[self.count_at..self.count_at + 4].copy_from_slice(&self.batches.to_be_bytes());
        Ok(size)
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::super::precompressed;
    use super::super::stamp::Due;
    use super::*;
    use crate::protocol::batch::crc_matches;
    use crate::protocol::compression::decompress;
    use crate::protocol::records::records;

    fn encode(encoder: &mut Encoder, partition: u32, records: u32, sequence: u64) -> Vec<u8> {
        let key_of = |index: u32| u64::from(index * 4 + partition).to_be_bytes();
        let stamp = Stamp { producer: 2, sequence, due: Due::at(4) };
        let (header, mut out) = (BatchHeader::blank(), Vec::new());
        let batch = Batch { partition, stamp, records, keys: Some(&key_of), header, unix_millis: 1 };
        encoder.append(&mut out, &batch).unwrap();
        out
    }

    #[test]
    fn a_batch_that_reuses_compressed_records_has_its_own_stamp_and_its_partitions_keys() {
        for (&compression, length) in
            Codec::value_variants().iter().flat_map(|c| [(c, 16), (c, 100), (c, 3000)])
        {
            let (load, values) = (Load { compression, ..Load::plain() }, Values::made_up(50, length, 50));
            let (mut encoder, mut plain) = (Encoder::new(&load, &values, 9).unwrap(), Vec::new());
            for (sequence, (partition, count)) in (0..).zip([(0, 1), (1, 1), (0, 70), (1, 70), (0, 70)]) {
                let bytes = encode(&mut encoder, partition, count, sequence);
                let header = BatchHeader::parse(&bytes).unwrap();
                assert!(crc_matches(&header, &bytes) && header.size == bytes.len());
                decompress(compression, &bytes[HEADER_LEN..], &mut plain, 1 << 20).unwrap();
                let found: Vec<_> = records(&plain).map(Result::unwrap).collect();
                assert_eq!(found.len(), count as usize);
                for (index, record) in (0..).zip(found) {
                    assert_eq!((record.offset_delta, record.value.unwrap().len()), (index, length));
                    assert_eq!(u32::from(record.key.unwrap()[7]) % 4, partition);
                    let stamp = Stamp::decode(record.value.unwrap(), Salt::new(9, partition), 8);
                    assert_eq!(
                        stamp,
                        (index == 0).then_some(Stamp { producer: 2, sequence, due: Due::at(4) })
                    );
                }
                let prefix = precompressed::prefix(compression, &bytes[HEADER_LEN..]);
                assert_eq!(
                    prefix.is_some_and(|prefix| plain.starts_with(prefix)),
                    compression != Codec::None
                );
            }
        }
    }

    #[test]
    fn values_compress_by_the_share_asked_for_and_more_of_them_then_fill_a_batch() {
        for (percent, expected) in [(0, 0.97..1.03), (50, 0.47..0.55), (100, 0.0..0.05)] {
            let load = Load { compression: Codec::Zstd, ..Load::plain() };
            let values = Values::made_up(1000, 1024, percent);
            let mut encoder = Encoder::new(&load, &values, 0).unwrap();
            let size = encode(&mut encoder, 0, 100, 0).len();
            assert!(expected.contains(&(size as f64 / 102_400.0)), "{percent}%: {size}");
            if percent < 100 {
                let full = encoder.records_in(&load, 16_384).unwrap();
                assert!((14_000..=16_384).contains(&encode(&mut encoder, 0, full, 0).len()), "{percent}%");
            }
        }
    }
}
