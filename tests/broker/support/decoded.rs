//! Every field of the records in a log, in any codec and with gaps between offsets.

use std::io::Read;

use bytes::Buf;

use super::*;

#[derive(Clone, Debug, PartialEq)]
pub struct Decoded {
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    /// As they are encoded.
    pub headers: Vec<u8>,
    /// Id, epoch and sequence number.
    pub producer: (i64, i16, i32),
    pub codec: i16,
}

/// Records stamped now, each with a key, and a value unless it is a tombstone.
pub fn keyed(records: &[(&str, Option<&[u8]>)]) -> Batch {
    let record = |(key, value): &(&str, Option<&[u8]>)| Record {
        timestamp: now_ms(),
        key: Some(key.as_bytes().to_vec()),
        value: value.map(Vec::from),
        headers: Vec::new(),
    };
    Batch { records: records.iter().map(record).collect(), ..Batch::of([""]) }
}

fn expand(codec: i16, body: &[u8]) -> Vec<u8> {
    let (mut plain, mut snappy) = (Vec::new(), snap::raw::Decoder::new());
    match (codec, body.strip_prefix(b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01")) {
        (0, _) => plain.extend(body),
        (1, _) => drop(flate2::read::GzDecoder::new(body).read_to_end(&mut plain).unwrap()),
        (2, None) => plain = snappy.decompress_vec(body).unwrap(),
        (2, Some(mut blocks)) => {
            while !blocks.is_empty() {
                let length = blocks.get_u32() as usize;
                plain.extend(snappy.decompress_vec(blocks.split_off(..length).unwrap()).unwrap());
            }
        }
        (3, _) => drop(lz4_flex::frame::FrameDecoder::new(body).read_to_end(&mut plain).unwrap()),
        _ => plain = zstd::decode_all(body).unwrap(),
    }
    plain
}

fn take_nullable(bytes: &mut &[u8]) -> Option<Vec<u8>> {
    let length = usize::try_from(take_varint(bytes)).ok()?;
    Some(bytes.split_off(..length).unwrap().to_vec())
}

#[track_caller]
pub fn decode_records(bytes: &[u8]) -> Vec<Decoded> {
    let mut all = Vec::new();
    for batch in split_batches(bytes) {
        let mut header = &batch.bytes[LAST_DELTA_AT + 4..];
        let (base_timestamp, max_timestamp) = (header.get_i64(), header.get_i64());
        let (id, epoch, sequence, count) =
            (header.get_i64(), header.get_i16(), header.get_i32(), header.get_i32());
        let codec = batch.attributes() & 7;
        let mut rest = &expand(codec, header)[..];
        for _ in 0..count {
            let mut record = &take_nullable(&mut rest).unwrap()[1..];
            let (created, delta) = (base_timestamp + take_varint(&mut record), take_varint(&mut record));
            all.push(Decoded {
                offset: batch.base_offset() + delta,
                timestamp: if batch.attributes() & LOG_APPEND_TIME == 0 { created } else { max_timestamp },
                key: take_nullable(&mut record),
                value: take_nullable(&mut record),
                headers: record.to_vec(),
                producer: (id, epoch, if id < 0 { -1 } else { sequence + delta as i32 }),
                codec,
            });
        }
        assert!(rest.is_empty(), "the batch at offset {} has more than its count", batch.base_offset());
    }
    all
}

impl Client {
    /// What a consumer gets of partition 0, from the log's start to its end.
    #[track_caller]
    pub fn consume(&mut self, topic: &Topic) -> Vec<Decoded> {
        let (mut offset, mut all) = (self.offset(topic, 0, EARLIEST), Vec::new());
        loop {
            let data = self.fetch(topic, 0, offset);
            assert_eq!(data.error_code, 0, "fetching offset {offset}");
            if offset == data.high_watermark {
                return all;
            }
            let next =
                split_batches(records(&data)).last().expect("a batch below the watermark").last_offset() + 1;
            let new: Vec<_> =
                decode_records(records(&data)).into_iter().filter(|r| r.offset >= offset).collect();
            assert!(next > offset, "the fetch at offset {offset} gets no further");
            all.extend(new);
            offset = next;
        }
    }
}
