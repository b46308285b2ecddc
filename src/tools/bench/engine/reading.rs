//! A consumer's place in one partition, and the check of each batch that it reads there.

use super::check::Pass;
use super::precompressed;
use super::stamp::{Due, STAMP_BYTES, Salt, Stamp, unwrap_sequence};
use crate::protocol::batch::{BatchHeader, HEADER_LEN, crc_matches};
use crate::protocol::compression::{Codec, MAX_EXPANDED_BYTES, decompress};
use crate::protocol::records::{Source, records};

pub struct Cursor {
    pub position: i64,
    pub pass: Pass,
    /// The stamp and the index that the next record has, if a broker has split its batch.
    continued: Option<(Stamp, u32)>,
}

/// What all the records of a load have in common.
pub struct Expected {
    pub producers: u32,
    pub value_bytes: std::ops::RangeInclusive<usize>,
}

impl Cursor {
    pub fn new(threads: usize) -> Self {
        Self { position: 0, pass: Pass::new(threads), continued: None }
    }

    /// Checks a batch, and passes each run of good records to `take`, as its due times and its count.
    /// `scratch` is for a batch that has to be decompressed.
    pub fn read(
        &mut self,
        (header, batch): (&BatchHeader, &[u8]),
        (expected, salt): (&Expected, Salt),
        now: u64,
        scratch: &mut Vec<u8>,
        mut take: impl FnMut(Due, u64),
    ) {
        if header.next_offset() <= self.position {
            return;
        }
        let is_adjacent = std::mem::replace(&mut self.position, header.next_offset()) == header.base_offset;
        let continued = self.continued.take().filter(|_| is_adjacent);
        let (mut run, mut index) =
            (continued.map(|(stamp, _)| stamp), continued.map_or(0, |(_, index)| index));
        let (body, claimed) = (&batch[HEADER_LEN..], header.record_count.max(1) as u64);
        let stamp_of = |value: &[u8]| Stamp::decode(value, salt, now);
        let (mut good, mut count, mut misplaced) = (0, 0, 0);
        let mut end_run = |run: Option<Stamp>, count: u64| {
            let stamp = run.filter(|stamp| stamp.producer < expected.producers && count > 0)?;
            let first = unwrap_sequence(stamp.sequence, self.pass.expected(stamp.producer));
            self.pass.observe(stamp.producer, first..first + count);
            take(stamp.due, count);
            good += count;
            Some(Stamp { sequence: first + count, due: Due::at(stamp.due.last), ..stamp })
        };
        let codec = header.codec().filter(|_| crc_matches(header, batch));
        let prefix = codec.and_then(|codec| precompressed::prefix(codec, body));
        if let Some(stamp) = prefix.and_then(value_in).and_then(stamp_of) {
            // It is compressed as it was sent, and the CRC covers its other records.
            (run, count) = (Some(stamp), claimed);
        } else {
            let plain = match codec {
                Some(Codec::None) => body,
                Some(codec) if decompress(codec, body, scratch, MAX_EXPANDED_BYTES).is_ok() => scratch,
                _ => &[],
            };
            let values = records(plain).flatten().filter_map(|record| record.value);
            for value in values.filter(|value| expected.value_bytes.contains(&value.len())) {
                if let Some(stamp) = stamp_of(value) {
                    end_run(run.replace(stamp), std::mem::take(&mut count));
                    index = 0;
                } else if run.is_some() && !value.starts_with(&index.to_be_bytes()) {
                    misplaced += 1;
                }
                (count, index) = (count + 1, index.wrapping_add(1));
            }
        }
        self.continued = end_run(run, count).map(|stamp| (stamp, index));
        self.pass.counts.corrupt += claimed.saturating_sub(good).max(misplaced);
    }
}

/// The start of a record's value, if `prefix` is that record up to the end of a stamp. A block that a broker has
/// stored uncompressed holds whole records, and so is longer.
fn value_in(mut prefix: &[u8]) -> Option<&[u8]> {
    let (_length, _attributes) = (prefix.varint().ok()?, prefix.byte().ok()?);
    let (_timestamp, _offset) = (prefix.varlong().ok()?, prefix.varint().ok()?);
    let (_key, _value_length) = (prefix.nullable_field().ok()?, prefix.varint().ok()?);
    Some(prefix).filter(|value| value.len() == STAMP_BYTES)
}

#[cfg(test)]
mod tests {
    use super::super::check::Stream;
    use super::*;
    use crate::protocol::records::BatchBuilder;

    /// The read, lost and corrupt records, when five were sent as batches of three and two, and come in this `order`
    /// and in batches of `shapes`.
    fn verdict(order: [usize; 5], shapes: &[usize], read_as: Salt) -> [u64; 3] {
        let stamp = |sequence| Stamp { producer: 0, sequence, due: Due::at(0) }.encode(Salt::new(1, 0));
        let index = |index: u128| (index << 96 | u128::from(u64::MAX)).to_be_bytes();
        let sent = [stamp(0), index(1), index(2), stamp(3), index(1)];
        // Its end looks like a stamp, and no codec can shorten it.
        let mut values = order.into_iter().map(|at| [&sent[at][..], b"\xffABCDEFGHIJKLMN"].concat());
        let (mut cursor, expected) = (Cursor::new(1), Expected { producers: 1, value_bytes: 31..=31 });
        for &shape in shapes {
            let (mut builder, mut batch) = (BatchBuilder::default(), Vec::new());
            values.by_ref().take(shape).for_each(|value| builder.push(0, None, Some(&value)));
            let header = BatchHeader {
                base_offset: cursor.position,
                ..builder.finish(Codec::Lz4, &mut batch).unwrap()
            };
            cursor.read((&header, &batch), (&expected, read_as), 0, &mut Vec::new(), |_, _| ());
        }
        let check = cursor.pass.settle(&[Stream { sent: 5, ..Stream::default() }], true);
        [check.read, check.lost, check.corrupt]
    }

    #[test]
    fn a_broker_may_split_merge_and_recompress_batches() {
        for shapes in [&[3, 2][..], &[5], &[1, 1, 2, 1], &[1; 5]] {
            assert_eq!(verdict([0, 1, 2, 3, 4], shapes, Salt::new(1, 0)), [5, 0, 0]);
        }
    }

    #[test]
    fn records_that_are_swapped_or_repeated_in_a_batch_or_of_another_partition_are_corrupt() {
        assert_eq!(verdict([0, 2, 1, 3, 4], &[3, 2], Salt::new(1, 0)), [5, 0, 2]);
        assert_eq!(verdict([0, 1, 1, 3, 4], &[3, 2], Salt::new(1, 0)), [5, 0, 1]);
        assert_eq!(verdict([0, 1, 2, 3, 4], &[3, 2], Salt::new(1, 1)), [0, 0, 5]);
    }

    #[test]
    fn a_whole_record_is_no_stored_prefix() {
        let mut record = vec![0x2c, 0, 0, 0, 1, 0x20];
        record.extend([0xff; 16]);
        assert_eq!(value_in(&record), Some(&[0xff; 16][..]));
        record.push(0);
        assert_eq!(value_in(&record), None);
    }
}
