//! A produced batch: its validation in both ways, in every codec, and all that reads it once it is stored.
//!
//! An input is one part. Its tag picks the topic's settings, and whether the records are still to be
//! compressed, so that mutations reach both the codecs and what lies behind them.

use bytes::Bytes;

use super::{NOW_MS, RAW, SETTINGS, part, parts, request};
use crate::broker::coordinator::state_machine::{StateMachine, StoredRecord};
use crate::broker::coordinator::{group, transaction};
use crate::config::{Compression, TopicSettings};
use crate::protocol::batch::{self, BatchHeader, CRC_COVERS_FROM, HEADER_LEN, LENGTH_END};
use crate::protocol::compression::{self, Codec};
use crate::protocol::contents;
use crate::protocol::marker::Marker;
use crate::protocol::records::{BatchBuilder, write_fields};
use crate::protocol::validate::{Expansion, Rejection, Rules, ValidBatch, validate};

const TO_COMPRESS: u8 = 0x40;
const COMPACTED: u8 = 0x20;
const APPEND_TIME: u8 = 0x10;
const STORED_AS: [Compression; 6] = [
    Compression::Producer,
    Compression::Uncompressed,
    Compression::Gzip { level: 1 },
    Compression::Snappy,
    Compression::Lz4,
    Compression::Zstd { level: 1 },
];

/// Gives a batch its right length and CRC.
pub fn sealed(bytes: &[u8]) -> Vec<u8> {
    let mut batch = bytes.to_vec();
    if batch.len() >= HEADER_LEN {
        let (length, crc) = ((batch.len() - LENGTH_END) as u32, crc32c::crc32c(&batch[CRC_COVERS_FROM..]));
        batch[8..LENGTH_END].copy_from_slice(&length.to_be_bytes());
        batch[17..CRC_COVERS_FROM].copy_from_slice(&crc.to_be_bytes());
    }
    batch
}

pub fn accepts(input: &[u8]) -> bool {
    let Some((tag, bytes)) = parts(input).next() else { return false };
    let mut bytes = bytes.to_vec();
    let codec = BatchHeader::parse(&bytes).ok().and_then(|header| header.codec());
    if let Some(codec) = codec.filter(|_| tag & TO_COMPRESS != 0) {
        let plain = bytes.split_off(HEADER_LEN);
        compression::compress(codec, &plain, &mut bytes).expect("memory takes every write");
    }
    let bytes = Bytes::from(if tag & RAW == 0 { sealed(&bytes) } else { bytes });
    // A follower and a coordinator take batches that nobody here has validated.
    for (header, batch) in batch::batches(&bytes).flatten() {
        Marker::parse(&header, &batch[HEADER_LEN..]);
    }

    static DEFAULTS: std::sync::LazyLock<TopicSettings> =
        std::sync::LazyLock::new(|| SETTINGS.topic(&Default::default()));
    let topic = TopicSettings {
        compact: tag & COMPACTED != 0,
        log_append_time: tag & APPEND_TIME != 0,
        compression: STORED_AS.get(usize::from(tag & 0x0f)).copied().unwrap_or(Compression::Producer),
        ..*DEFAULTS
    };
    let rules = Rules { topic: &topic, produce_version: 9, now: NOW_MS };
    let (scratch, allowance) = (&mut Vec::with_capacity(64 << 10), &mut (1 << 20));
    let bounded = validate(bytes.clone(), &rules, Expansion::Bounded { scratch, allowance });
    let streamed = validate(bytes, &rules, Expansion::Streaming);
    if !matches!(bounded, Err(Rejection::OverAllowance)) {
        let verdicts = [&bounded, &streamed].map(|outcome| outcome.as_ref().err());
        assert_eq!(bounded.is_ok(), streamed.is_ok(), "the two ways disagree: {verdicts:?}");
        if let [Some(Rejection::Invalid(one)), Some(Rejection::Invalid(other))] = verdicts {
            assert_eq!(one.records, other.records);
            assert!(one.records.is_sorted_by(|a, b| a.index < b.index));
        }
    }
    [bounded, streamed].iter().flatten().map(read_back).count() > 0
}

fn read_back(batch: &ValidBatch) {
    let (header, stored) = (&batch.header, [&batch.header.encode(), batch.body()].concat());
    assert!(header.size == stored.len() && batch::crc_matches(header, &stored));
    let mut groups = group::Coordinator::new(0);
    let mut transactions = transaction::Coordinator::create(&SETTINGS, 0);
    let read = contents::visit(header, &stored, &mut Vec::new(), |record| {
        assert!(record.timestamp <= header.max_timestamp);
        record.headers().for_each(drop);
        let (key, value, timestamp) = (record.key.unwrap_or_default(), record.value, record.timestamp);
        let stored = StoredRecord { key, value, timestamp, transaction: None };
        let _ = (groups.replay(stored), transactions.replay(stored));
    });
    read.expect("what was accepted can be read");
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut records = request::serve(&request::life_of_a_group());
    let transaction = [&[0, 1][..], &[0; 14], b"\x01\x02\x02t\x02\0\0\0\0\0", &[0; 17]].concat();
    records.push((b"\0\0\0\x02id".into(), Some(transaction)));
    let build = |records: &[(Vec<u8>, Option<Vec<u8>>)]| {
        let (mut builder, mut bytes) = (BatchBuilder::default(), Vec::new());
        for (time, (key, value)) in (NOW_MS..).zip(records) {
            builder.push_with(time, |out| write_fields(out, Some(key), value.as_deref(), &[(b"h", None)]));
        }
        (builder.finish(Codec::None, &mut bytes).unwrap(), bytes.split_off(HEADER_LEN))
    };
    let mut seeds = Vec::new();
    for (number, records) in records.chunks(2).enumerate() {
        let (mut header, plain) = build(records);
        for codec in (0..5).filter_map(Codec::from_id) {
            header.set_codec(codec);
            let (mut whole, mut streamed) = (header.encode().to_vec(), header.encode().to_vec());
            compression::compress(codec, &plain, &mut whole).unwrap();
            crate::protocol::recompress::pack(codec, None, &plain[..], &mut streamed, usize::MAX).unwrap();
            let stored_as = (number % STORED_AS.len()) as u8;
            seeds.extend([
                part(0, &whole),
                part(APPEND_TIME | stored_as, &streamed),
                part(TO_COMPRESS | COMPACTED, &[&header.encode()[..], &plain].concat()),
            ]);
        }
    }
    assert!(seeds.iter().all(|seed| accepts(seed)));
    seeds
}
