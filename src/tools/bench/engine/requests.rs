//! Produce requests that are encoded once and then patched in place.
//!
//! Only stamps, keys, times, partition numbers and the CRC differ between two requests, and all
//! have a fixed width. So an uncompressed request costs a few stores for each record and one pass of
//! CRC32C, with no copy and no allocation. A compressed batch has to be compressed anew each time.

use std::io;

use bytes::Bytes;
use kafka_protocol::messages::produce_request::TopicProduceData;
use kafka_protocol::messages::{ProduceRequest, TopicName};

use super::stamp::{STAMP_BYTES, Stamp};
use crate::protocol::batch::{BatchHeader, CRC_COVERS_FROM, HEADER_LEN};
use crate::protocol::compression::{Codec, compress};
use crate::protocol::frame::{encode_request, set_size};
use crate::protocol::marker::Producer;
use crate::protocol::records::{BatchBuilder, records};
use crate::protocol::wire::Writer;
use crate::tools::bench::options::Load;

/// The first version that allows zstd. It is not flexible, so its lengths have a fixed width.
pub const PRODUCE_VERSION: i16 = 7;
/// Requests that are ready together leave in one write of up to this size.
const WRITE_BYTES: usize = 256 << 10;
/// A partition's number and the length of its batch.
const PARTITION_PREFIX: usize = 8;
const KEY_BYTES: usize = 8;

/// What makes one batch differ from the others.
#[derive(Clone, Copy)]
pub struct BatchId {
    pub partition: u32,
    pub stream: u32,
    pub first_sequence: u64,
}

/// The bytes that all requests of a load have in common.
pub struct Template {
    /// A request up to its count of partitions.
    head: Vec<u8>,
    /// An uncompressed batch.
    batch: Vec<u8>,
    header: BatchHeader,
    /// Where each record's key and value start in `batch`.
    fields: Vec<(usize, usize)>,
    codec: Codec,
    keys: Option<u32>,
    partitions: u32,
}

impl Template {
    pub fn new(load: &Load, topic: &str, client_id: &str, timeout_ms: i32) -> Self {
        let topic = TopicProduceData::default().with_name(TopicName(topic.to_owned().into()));
        let request = ProduceRequest::default().with_acks(load.acks as i16).with_timeout_ms(timeout_ms);
        let mut head = Vec::new();
        encode_request(&request.with_topic_data(vec![topic]), PRODUCE_VERSION, 0, client_id, &mut head)
            .expect("the version has every field that is set");
        head.truncate(head.len() - size_of::<i32>());

        let mut builder = BatchBuilder::default();
        let mut value = vec![0; load.record_bytes as usize];
        let mut seed = 9092;
        for _ in 0..load.batch_records {
            fill(&mut value[STAMP_BYTES..], load.compressible_percent, &mut seed);
            builder.push(0, load.keys.map(|_| &[0; KEY_BYTES][..]), Some(&value));
        }
        let mut batch = Vec::new();
        let header = builder.finish(Codec::None, &mut batch).expect("copying cannot fail");
        let position =
            |field: Option<&[u8]>| field.map_or(0, |field| field.as_ptr().addr() - batch.as_ptr().addr());
        let fields = records(&batch[HEADER_LEN..]).flatten();
        let fields = fields.map(|record| (position(record.key), position(record.value))).collect();
        let Load { compression: codec, keys, partitions, .. } = *load;
        Self { head, batch, header, fields, codec, keys, partitions }
    }

    fn stamp(&self, batch: &mut [u8], id: BatchId, due: u64) {
        for (sequence, &(key_at, value_at)) in (id.first_sequence..).zip(&self.fields) {
            Stamp { stream: id.stream, sequence, due }.write(&mut batch[value_at..]);
            if let Some(keys) = self.keys {
                // Partition p has the keys p, p + partitions, ..., so that a key never changes partition.
                let own = u64::from((keys - id.partition).div_ceil(self.partitions));
                let key = u64::from(id.partition) + sequence % own * u64::from(self.partitions);
                batch[key_at..key_at + KEY_BYTES].copy_from_slice(&key.to_be_bytes());
            }
        }
    }

    /// A transactional batch. Its sequence is 0, since each transaction has a new producer epoch.
    pub fn transactional(
        &self,
        id: BatchId,
        producer: Producer,
        due: u64,
        unix_millis: i64,
    ) -> io::Result<Bytes> {
        let (mut plain, mut entry) = (self.batch.clone(), vec![0; PARTITION_PREFIX + HEADER_LEN]);
        self.stamp(&mut plain, id, due);
        compress(self.codec, &plain[HEADER_LEN..], &mut entry)?;
        let mut header = BatchHeader { base_sequence: 0, ..self.header };
        header.set_transaction(producer, false);
        self.seal(&mut entry, &header, id.partition, unix_millis);
        Ok(Bytes::from(entry).slice(PARTITION_PREFIX..))
    }

    /// Writes the partition's prefix and the batch's header, in front of finished records.
    fn seal(&self, entry: &mut [u8], header: &BatchHeader, partition: u32, unix_millis: i64) {
        let (prefix, batch) = entry.split_at_mut(PARTITION_PREFIX);
        prefix[..4].copy_from_slice(&partition.to_be_bytes());
        prefix[4..].copy_from_slice(&(batch.len() as u32).to_be_bytes());
        let header = BatchHeader {
            size: batch.len(),
            attributes: header.attributes | self.codec as i16,
            base_timestamp: unix_millis,
            max_timestamp: unix_millis,
            ..*header
        };
        batch[..HEADER_LEN].copy_from_slice(&header.encode());
        let crc = crc32c::crc32c(&batch[CRC_COVERS_FROM..]);
        batch[CRC_COVERS_FROM - 4..CRC_COVERS_FROM].copy_from_slice(&crc.to_be_bytes());
    }
}

/// Random bytes, then repetitive text for the last `compressible_percent` of `body`.
fn fill(body: &mut [u8], compressible_percent: u8, seed: &mut u64) {
    let (noise, text) = body.split_at_mut(body.len() * usize::from(100 - compressible_percent) / 100);
    for byte in noise {
        *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        *byte = (*seed >> 56) as u8;
    }
    text.iter_mut().zip(b"spool bench ".iter().cycle()).for_each(|(byte, letter)| *byte = *letter);
}

/// One connection's requests on their way out.
#[derive(Default)]
pub struct Outbox {
    /// Without compression, the requests stay here after they are sent, to be patched again.
    bytes: Vec<u8>,
    staged: usize,
    written: usize,
    /// The batches in each of the requests that `bytes` holds.
    shape: usize,
    /// The batch to compress.
    plain: Vec<u8>,
}

impl Outbox {
    pub fn has_room(&self) -> bool {
        self.written == 0 && self.staged < WRITE_BYTES
    }

    pub fn unsent(&self) -> &[u8] {
        &self.bytes[self.written..self.staged]
    }

    pub fn advance(&mut self, written: usize) {
        self.written += written;
        if self.written == self.staged {
            self.clear();
        }
    }

    pub fn clear(&mut self) {
        (self.written, self.staged) = (0, 0);
    }

    /// Adds a request with these batches, and returns their size.
    pub fn stage(
        &mut self,
        template: &Template,
        correlation_id: i32,
        batches: &[BatchId],
        due: u64,
        unix_millis: i64,
    ) -> io::Result<usize> {
        let start = self.staged;
        let patchable = template.codec == Codec::None;
        if !patchable || self.shape != batches.len() {
            // Requests with another number of batches may come first, so reuse none until the buffer is empty.
            self.bytes.truncate(start);
            self.shape = if start == 0 { batches.len() } else { 0 };
        }
        let fresh = self.bytes.len() == start;
        if fresh {
            self.bytes.extend_from_slice(&template.head);
            Writer::new(&mut self.bytes, false).array_len(batches.len());
        }
        let first_entry = start + template.head.len() + 4;
        let mut end = first_entry;
        for &id in batches {
            let entry = end;
            if patchable {
                if fresh {
                    self.bytes.extend_from_slice(&[0; PARTITION_PREFIX]);
                    self.bytes.extend_from_slice(&template.batch);
                }
                end += PARTITION_PREFIX + template.batch.len();
                template.stamp(&mut self.bytes[entry + PARTITION_PREFIX..end], id, due);
            } else {
                if self.plain.is_empty() {
                    self.plain.clone_from(&template.batch);
                }
                template.stamp(&mut self.plain, id, due);
                self.bytes.resize(entry + PARTITION_PREFIX + HEADER_LEN, 0);
                compress(template.codec, &self.plain[HEADER_LEN..], &mut self.bytes)?;
                end = self.bytes.len();
            }
            template.seal(&mut self.bytes[entry..end], &template.header, id.partition, unix_millis);
        }
        self.bytes[start + 8..start + 12].copy_from_slice(&correlation_id.to_be_bytes());
        set_size(&mut self.bytes[start..end]);
        self.staged = end;
        Ok(end - first_entry - PARTITION_PREFIX * batches.len())
    }
}

#[cfg(test)]
mod tests {
    use bytes::{Buf, Bytes};
    use clap::Parser;
    use kafka_protocol::messages::RequestHeader;
    use kafka_protocol::protocol::Decodable;

    use super::*;
    use crate::protocol::batch::crc_matches;
    use crate::protocol::compression::decompress;

    fn load(flags: &str) -> Load {
        Load::parse_from(["bench"].into_iter().chain(flags.split(' ')))
    }

    /// Decodes one request with the independent codec, and returns each record's partition, key and stamp.
    fn decode(frames: &mut Bytes, correlation_id: i32) -> Vec<(u32, u64, Stamp)> {
        let length = frames.get_u32() as usize;
        let mut frame = frames.split_to(length);
        assert_eq!(RequestHeader::decode(&mut frame, 1).unwrap().correlation_id, correlation_id);
        let request = ProduceRequest::decode(&mut frame, PRODUCE_VERSION).unwrap();
        assert!(frame.is_empty());
        let (mut found, mut plain) = (Vec::new(), Vec::new());
        for partition in &request.topic_data[0].partition_data {
            let batch = partition.records.as_ref().unwrap();
            let header = BatchHeader::parse(batch).unwrap();
            assert!(crc_matches(&header, batch) && header.size == batch.len());
            decompress(header.codec().unwrap(), &batch[HEADER_LEN..], &mut plain, 1 << 20).unwrap();
            found.extend(records(&plain).map(Result::unwrap).map(|record| {
                let key = record.key.unwrap().get_u64();
                (partition.index as u32, key, Stamp::read(record.value.unwrap()).unwrap())
            }));
        }
        found
    }

    #[test]
    fn patched_requests_decode_whatever_their_shapes_and_codec() {
        for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
            let load = load(&format!("--batch-records 3 --partitions 4 --keys 10 --compression {codec}"));
            let (template, mut outbox) = (Template::new(&load, "topic", "client", 1), Outbox::default());
            let mut sequence = 0;
            for shapes in [[2, 2, 2], [2, 2, 2], [2, 4, 2], [2, 2, 1], [1, 1, 1], [1, 1, 1]] {
                let mut staged = Vec::new();
                for (correlation_id, shape) in (0..).zip(shapes) {
                    sequence += 3;
                    let id =
                        |partition| BatchId { partition, stream: partition + 8, first_sequence: sequence };
                    let batches: Vec<_> = (0..shape).map(id).collect();
                    outbox.stage(&template, correlation_id, &batches, sequence * 7, 1).unwrap();
                    staged.push((correlation_id, shape, sequence));
                }
                let mut frames = Bytes::copy_from_slice(outbox.unsent());
                outbox.advance(frames.len());
                for (correlation_id, shape, first) in staged {
                    let found = decode(&mut frames, correlation_id);
                    assert_eq!(found.len(), shape as usize * 3);
                    for (index, (partition, key, stamp)) in (0..).zip(found) {
                        let sequence = first + index % 3;
                        assert_eq!(stamp, Stamp { stream: partition + 8, sequence, due: first * 7 });
                        assert!(key < 10 && key % 4 == u64::from(partition));
                    }
                }
                assert!(frames.is_empty());
            }
        }
    }

    #[test]
    fn the_payload_compresses_by_the_share_asked_for() {
        for (percent, expected) in [(0, 0.97..1.01), (50, 0.47..0.55), (100, 0.0..0.05)] {
            let load = load(&format!("--batch-records 100 --compression zstd --compressible {percent}"));
            let template = Template::new(&load, "topic", "client", 1);
            let id = BatchId { partition: 0, stream: 0, first_sequence: 0 };
            let size = Outbox::default().stage(&template, 0, &[id], 0, 1).unwrap();
            assert!(expected.contains(&(size as f64 / template.batch.len() as f64)), "{percent}%: {size}");
        }
    }
}
