//! The checks that a produced batch must pass before it may enter a log.

use std::ops::Range;

use bytes::Bytes;

use super::batch::{self, BatchHeader, HEADER_LEN, NO_TIMESTAMP};
use super::compression::{Codec, ExpandError, MAX_EXPANDED_BYTES};
use super::records::{Expanding, RecordError, Source};
use super::refusal::{BadRecord, BadRecords, Fault, Refusal};
use super::steps::pause;
use super::{ApiError, ErrorCode, produced, recompress};
use crate::config::TopicSettings;

/// The most that one step checks: the CRC of a whole batch, or a few records.
const STEP_BYTES: usize = 1 << 20;
/// How far a batch that is checked in steps may expand, which also bounds its decoder's memory.
const STEPPED_BYTES: usize = 32 << 20;

/// A checked batch. `header` is the one to store: it may correct the one inside `bytes`.
#[derive(Clone, Debug)]
pub struct ValidBatch {
    pub header: BatchHeader,
    /// 0 for a batch of the broker's own.
    pub produce_version: i16,
    /// Its connection has refused an earlier batch of its producer for the same partition.
    pub follows_refusal: bool,
    bytes: Bytes,
}

impl ValidBatch {
    /// A batch that the broker has built itself.
    pub fn own(header: BatchHeader, bytes: Bytes) -> Self {
        Self { header, produce_version: 0, follows_refusal: false, bytes }
    }

    /// The batch less its header.
    pub fn body(&self) -> &[u8] {
        &self.bytes[HEADER_LEN..]
    }

    pub fn into_body(self) -> Bytes {
        self.bytes.slice(HEADER_LEN..)
    }
}

/// How compressed records are expanded.
pub enum Expansion<'a> {
    /// Into `scratch`, taking what it produces from `allowance`: quick enough for a reactor.
    Bounded { scratch: &'a mut Vec<u8>, allowance: &'a mut usize },
    /// In constant memory, up to [`MAX_EXPANDED_BYTES`].
    Streaming,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Rejection {
    Invalid(Refusal),
    /// [`Expansion::Bounded`] ran out, or the check cannot be done in steps. Check the batch again with [`Expansion::Streaming`].
    OverAllowance,
}

/// What a batch is checked against.
pub struct Rules<'a> {
    pub topic: &'a TopicSettings,
    pub produce_version: i16,
    pub now: i64,
}

fn refuse(code: ErrorCode, message: impl Into<std::borrow::Cow<'static, str>>) -> Rejection {
    Rejection::Invalid(ApiError::new(code, message).into())
}

fn invalid(message: impl Into<std::borrow::Cow<'static, str>>) -> Rejection {
    refuse(ErrorCode::InvalidRecord, message)
}

fn unreadable(error: impl Into<RecordError>) -> Rejection {
    match error.into() {
        RecordError::Expand(ExpandError::TooLarge) => refuse(
            ErrorCode::MessageTooLarge,
            format!("the batch expands to more than {MAX_EXPANDED_BYTES} bytes; send smaller batches"),
        ),
        error => invalid(error.to_string()),
    }
}

/// Checks the records of one partition of a Produce request. If the topic asks for it, stamps the
/// broker's time on them and compresses them anew.
pub fn validate(bytes: Bytes, rules: &Rules, mut expansion: Expansion) -> Result<ValidBatch, Rejection> {
    let (header, codec) = check_header(&bytes, rules)?;
    let body = &bytes[HEADER_LEN..];
    let max_timestamp = match (codec, &mut expansion) {
        (Codec::None, _) => check_records(body, &header, rules),
        (_, Expansion::Bounded { scratch, allowance }) => {
            let left = allowance.checked_sub(produced::setup_cost(codec, body));
            **allowance = left.filter(|left| *left >= body.len()).ok_or(Rejection::OverAllowance)?;
            match produced::decompress(codec, body, scratch, **allowance) {
                Err(ExpandError::TooLarge) => return Err(Rejection::OverAllowance),
                outcome => {
                    // A corrupt batch has cost what it produced, and a padded one what was read.
                    **allowance = allowance.saturating_sub(scratch.len().max(body.len()));
                    outcome.map_err(unreadable)?;
                }
            }
            check_records(&scratch[..], &header, rules)
        }
        (_, Expansion::Streaming) => {
            let stream = produced::stream(codec, body, MAX_EXPANDED_BYTES).map_err(ExpandError::from);
            check_records(Expanding::of(stream.map_err(unreadable)?, MAX_EXPANDED_BYTES), &header, rules)
        }
    }?;
    let batch = stamp(header, bytes, max_timestamp, rules);
    match recompress::target(rules.topic.compression) {
        Some(target) if target.0 != codec => convert(&batch, codec, target, rules.topic, expansion),
        _ => Ok(batch),
    }
}

/// The same, with a [`pause`] after every few records. It does not take what would need one long call of a codec: a
/// batch to compress anew, or snappy, whose blocks have no limit.
pub async fn validate_in_steps(bytes: Bytes, rules: &Rules<'_>) -> Result<ValidBatch, Rejection> {
    let codec = BatchHeader::parse(&bytes).ok().and_then(|header| header.codec());
    let is_converted = recompress::target(rules.topic.compression).is_some_and(|(to, _)| Some(to) != codec);
    if bytes.len() > STEP_BYTES || is_converted || codec == Some(Codec::Snappy) {
        return Err(Rejection::OverAllowance);
    }
    let (header, codec) = check_header(&bytes, rules)?;
    let stream = produced::stream(codec, &bytes[HEADER_LEN..], MAX_EXPANDED_BYTES).map_err(ExpandError::from);
    let mut source = Expanding::of(stream.map_err(unreadable)?, STEP_BYTES);
    let (mut check, mut expanded) = (RecordCheck::new(), 0);
    for first in (0..header.record_count).step_by(8) {
        let indexes = first..first.saturating_add(8).min(header.record_count);
        let outcome = check.read(&mut source, indexes, &header, rules);
        expanded += source.renew_allowance(STEP_BYTES);
        if expanded > STEPPED_BYTES || matches!(outcome, Err(RecordError::Expand(ExpandError::TooLarge))) {
            return Err(Rejection::OverAllowance);
        }
        outcome.map_err(unreadable)?;
        pause().await;
    }
    Ok(stamp(header, bytes.clone(), check.finish(source)?, rules))
}

/// Gives the header the broker's time, or the records' largest timestamp.
#[inline]
fn stamp(mut header: BatchHeader, bytes: Bytes, max_timestamp: i64, rules: &Rules) -> ValidBatch {
    let body = &bytes[HEADER_LEN..];
    if rules.topic.log_append_time {
        header.set_log_append_time(rules.now);
        header.crc = header.checksum(body);
    } else if header.max_timestamp != max_timestamp {
        // Some clients leave the field unset, and retention and the time index rely on it.
        header.max_timestamp = max_timestamp;
        header.crc = header.checksum(body);
    }
    ValidBatch { header, produce_version: rules.produce_version, follows_refusal: false, bytes }
}

/// Compresses a batch that has just been checked with `expansion` in the topic's codec.
fn convert(
    batch: &ValidBatch,
    from: Codec,
    (codec, level): (Codec, Option<i32>),
    topic: &TopicSettings,
    expansion: Expansion,
) -> Result<ValidBatch, Rejection> {
    let (mut header, mut bytes, limit) = (batch.header, vec![0; HEADER_LEN], topic.max_message_bytes);
    let packed = match expansion {
        Expansion::Bounded { scratch, allowance } => {
            let plain = if from == Codec::None { batch.body() } else { scratch };
            let cost = recompress::cost(codec, level, plain.len());
            *allowance = allowance.checked_sub(cost).ok_or(Rejection::OverAllowance)?;
            recompress::pack(codec, level, plain, &mut bytes, limit)
        }
        Expansion::Streaming => produced::stream(from, batch.body(), MAX_EXPANDED_BYTES)
            .and_then(|plain| recompress::pack(codec, level, plain, &mut bytes, limit)),
    };
    packed.map_err(|error| match error.kind() {
        std::io::ErrorKind::FileTooLarge => refuse(
            ErrorCode::MessageTooLarge,
            format!("in the topic's compression.type the batch has more than max.message.bytes, {limit}"),
        ),
        _ => refuse(ErrorCode::UnknownServerError, format!("the batch cannot be compressed: {error}")),
    })?;
    check_fits_segment(bytes.len(), topic)?;
    header.set_codec(codec);
    header.size = bytes.len();
    header.crc = header.checksum(&bytes[HEADER_LEN..]);
    Ok(ValidBatch { header, bytes: bytes.into(), ..*batch })
}

fn check_header(bytes: &[u8], rules: &Rules) -> Result<(BatchHeader, Codec), Rejection> {
    let header = BatchHeader::parse(bytes).map_err(|error| invalid(error.0))?;
    if header.size != bytes.len() {
        return Err(invalid("a partition's records must be exactly one whole batch"));
    }
    if header.codec() == Some(Codec::Zstd) && rules.produce_version < 7 {
        return Err(refuse(ErrorCode::UnsupportedCompressionType, "zstd needs Produce version 7 or later"));
    }
    if header.base_offset != 0 {
        return Err(invalid("a produced batch must have base offset 0"));
    }
    let (size, topic) = (header.size, rules.topic);
    if size > topic.max_message_bytes {
        let message =
            format!("the batch has {size} bytes, and max.message.bytes is {}", topic.max_message_bytes);
        return Err(refuse(ErrorCode::MessageTooLarge, message));
    }
    if !batch::crc_matches(&header, bytes) {
        return Err(refuse(ErrorCode::CorruptMessage, "the batch's CRC does not match its contents"));
    }
    let codec = header.codec().ok_or_else(|| invalid("the batch names an unknown compression codec"))?;
    if header.record_count <= 0 || header.last_offset_delta != header.record_count - 1 {
        return Err(invalid("the batch's record count disagrees with its offsets"));
    }
    if header.is_control() {
        return Err(invalid("clients may not write control batches"));
    }
    if header.has_producer_id() && header.base_sequence < 0 {
        return Err(invalid("a batch with a producer id needs a sequence number"));
    }
    if header.is_transactional() && !(header.has_producer_id() && header.producer_epoch >= 0) {
        return Err(invalid("a transactional batch needs a producer id and an epoch"));
    }
    // What is compressed anew is judged by the size that it gets.
    if recompress::target(topic.compression).is_none_or(|(stored, _)| stored == codec) {
        check_fits_segment(size, topic)?;
    }
    Ok((header, codec))
}

fn check_fits_segment(size: usize, topic: &TopicSettings) -> Result<(), Rejection> {
    if size as u64 > topic.segment_bytes {
        let message = format!("the batch has {size} bytes, and segment.bytes is {}", topic.segment_bytes);
        return Err(refuse(ErrorCode::RecordListTooLarge, message));
    }
    Ok(())
}

/// Returns the records' largest timestamp.
fn check_records(mut source: impl Source, header: &BatchHeader, rules: &Rules) -> Result<i64, Rejection> {
    let mut check = RecordCheck::new();
    check.read(&mut source, 0..header.record_count, header, rules).map_err(unreadable)?;
    check.finish(source)
}

/// What a batch's records have shown so far.
struct RecordCheck {
    max_timestamp: i64,
    bad: BadRecords,
}

impl RecordCheck {
    fn new() -> Self {
        Self { max_timestamp: NO_TIMESTAMP, bad: BadRecords::default() }
    }

    #[inline(always)]
    fn read(
        &mut self,
        source: &mut impl Source,
        indexes: Range<i32>,
        header: &BatchHeader,
        rules: &Rules,
    ) -> Result<(), RecordError> {
        let topic = rules.topic;
        let earliest = rules.now.saturating_sub(topic.timestamp_before_max_ms);
        let latest = rules.now.saturating_add(topic.timestamp_after_max_ms);
        for index in indexes {
            let record = source.record().map_err(Into::into)?;
            let timestamp = header.record_timestamp(record.timestamp_delta);
            self.max_timestamp = self.max_timestamp.max(timestamp);
            let fault = if record.offset_delta != index {
                Fault::OffsetDelta(record.offset_delta)
            } else if topic.compact && record.key.is_none() {
                Fault::NoKey
            } else if topic.log_append_time {
                continue;
            } else if header.has_log_append_time() {
                Fault::LogAppendTime
            } else if timestamp > latest {
                Fault::TooLate { timestamp, latest }
            } else if timestamp < earliest && timestamp != NO_TIMESTAMP {
                Fault::TooEarly { timestamp, earliest }
            } else {
                continue;
            };
            self.bad.add(BadRecord { index, fault });
        }
        Ok(())
    }

    fn finish(self, mut source: impl Source) -> Result<i64, Rejection> {
        if !source.is_finished().map_err(unreadable)? {
            return Err(invalid("the batch holds more than its count of records"));
        }
        self.bad.into_refusal().map_or(Ok(self.max_timestamp), |refusal| Err(Rejection::Invalid(refusal)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::records::{BatchBuilder, records};
    use crate::protocol::steps::run_to_end;

    type Sample = (i64, Option<Vec<u8>>, Option<Vec<u8>>);

    fn samples() -> impl Strategy<Value = Vec<Sample>> {
        let field = || proptest::option::of(vec(any::<u8>(), 0..200));
        vec((0..1_000_000i64, field(), field()), 1..8)
    }

    fn build(samples: &[Sample], codec: i16) -> Vec<u8> {
        let (mut builder, mut out) = (BatchBuilder::default(), Vec::new());
        for (timestamp, key, value) in samples {
            builder.push(*timestamp, key.as_deref(), value.as_deref());
        }
        builder.finish(Codec::from_id(codec).unwrap(), &mut out).unwrap();
        out
    }

    fn check(bytes: &[u8], allowance: Option<usize>) -> Result<BatchHeader, Rejection> {
        let topic = crate::config::load(None, &[]).unwrap().0.topic(&Default::default());
        let rules = Rules { topic: &topic, produce_version: 9, now: 1_000_000 };
        let (mut scratch, mut left) = (Vec::new(), allowance.unwrap_or(0));
        let expansion = match allowance {
            Some(_) => Expansion::Bounded { scratch: &mut scratch, allowance: &mut left },
            None => Expansion::Streaming,
        };
        let outcome = validate(Bytes::copy_from_slice(bytes), &rules, expansion).map(|batch| batch.header);
        let stepped =
            run_to_end(validate_in_steps(Bytes::copy_from_slice(bytes), &rules)).map(|batch| batch.header);
        assert!(allowance.is_some() || stepped == outcome || stepped == Err(Rejection::OverAllowance));
        outcome
    }

    proptest! {
        #![proptest_config(crate::protocol::seeded_cases(300))]

        #[test]
        fn a_built_batch_is_valid_and_reads_back(samples in samples(), codec in 0..5i16) {
            let bytes = build(&samples, codec);
            let header = check(&bytes, Some(1 << 20)).unwrap();
            prop_assert_eq!(check(&bytes, None), Ok(header));
            prop_assert_eq!(&header.encode()[..], &bytes[..HEADER_LEN]);
            let mut plain = Vec::new();
            produced::decompress(header.codec().unwrap(), &bytes[HEADER_LEN..], &mut plain, 1 << 20).unwrap();
            let read: Vec<Sample> = records(&plain)
                .map(Result::unwrap)
                .map(|r| (header.record_timestamp(r.timestamp_delta), r.key.map(Vec::from), r.value.map(Vec::from)))
                .collect();
            prop_assert_eq!(read, samples);
        }

        #[test]
        fn a_flipped_bit_under_the_crc_is_refused(samples in samples(), codec in 0..5i16, at: usize, bit in 0..8u8) {
            let mut bytes = build(&samples, codec);
            let at = 17 + at % (bytes.len() - 17);
            bytes[at] ^= 1 << bit;
            prop_assert!(check(&bytes, None).is_err());
        }

        #[test]
        fn both_expansions_judge_garbage_with_a_good_crc_alike(
            samples in samples(), codec in 0..5i16, edits in vec((any::<usize>(), any::<u8>()), 1..4),
        ) {
            let mut bytes = build(&samples, codec);
            for (at, byte) in edits {
                let at = 21 + at % (bytes.len() - 21);
                bytes[at] = byte;
            }
            let crc = crc32c::crc32c(&bytes[21..]);
            bytes[17..21].copy_from_slice(&crc.to_be_bytes());
            prop_assert_eq!(check(&bytes, Some(1 << 20)).ok(), check(&bytes, None).ok());
        }
    }

    #[test]
    fn a_batch_beyond_the_allowance_is_handed_back() {
        let bytes = build(&[(5, None, Some(vec![0; 100_000]))], Codec::Gzip as i16);
        assert_eq!(check(&bytes, Some(50_000)), Err(Rejection::OverAllowance));
        assert!(check(&bytes, None).is_ok());
    }

    #[test]
    fn only_a_batch_of_small_records_is_checked_in_steps() {
        let topic = crate::config::load(None, &[]).unwrap().0.topic(&Default::default());
        let rules = Rules { topic: &topic, produce_version: 9, now: 5 };
        for (records, size, is_taken) in [(500, 10_000, true), (1, STEP_BYTES, false), (400, 100_000, false)]
        {
            let bytes = build(&vec![(5, None, Some(vec![0; size])); records], Codec::Zstd as i16);
            let rejection = run_to_end(validate_in_steps(bytes.into(), &rules)).err();
            assert_eq!(rejection, (!is_taken).then_some(Rejection::OverAllowance));
        }
    }

    #[test]
    fn an_lz4_frame_costs_the_block_size_that_it_declares() {
        let small_blocks = build(&[(5, None, None)], Codec::Lz4 as i16);
        assert!(check(&small_blocks, Some(10_000)).is_ok());
        let mut large_blocks = small_blocks;
        large_blocks[HEADER_LEN + 5] = 0x70;
        let crc = crc32c::crc32c(&large_blocks[21..]);
        large_blocks[17..21].copy_from_slice(&crc.to_be_bytes());
        assert_eq!(check(&large_blocks, Some(200_000)), Err(Rejection::OverAllowance));
    }

    #[test]
    fn an_unset_max_timestamp_is_corrected() {
        let mut bytes = build(&[(7, None, None), (5, None, None)], 0);
        let right = BatchHeader::parse(&bytes).unwrap();
        let mut unset = BatchHeader { max_timestamp: -1, ..right };
        unset.crc = unset.checksum(&bytes[HEADER_LEN..]);
        bytes[..HEADER_LEN].copy_from_slice(&unset.encode());
        assert_eq!(check(&bytes, None), Ok(right));
    }
}
