//! A consumer's place in one partition, and the check of each batch that it reads there.

use super::check::Pass;
use super::splice;
use super::stamp::{Due, STAMP_BYTES, Salt, Stamp};
use crate::protocol::batch::{BatchHeader, HEADER_LEN, crc_matches};
use crate::protocol::compression::{Codec, MAX_EXPANDED_BYTES, decompress};
use crate::protocol::records::records;

pub struct Cursor {
    pub position: i64,
    pub pass: Pass,
    /// What the next record would carry, if it belongs to the same stamp. A broker may split a batch.
    continued: Option<Stamp>,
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
        let mut run = self.continued.take().filter(|_| is_adjacent);
        let (body, claimed) = (&batch[HEADER_LEN..], header.record_count.max(1) as u64);
        let stamp_of = |value: &[u8]| Stamp::decode(value, salt, now);
        let (mut good, mut count) = (0, 0);
        let mut end_run = |run: Option<Stamp>, count: u64| {
            let stamp = run.filter(|stamp| stamp.producer < expected.producers && count > 0)?;
            self.pass.observe(stamp.producer, stamp.sequence..stamp.sequence + count);
            take(stamp.due, count);
            good += count;
            Some(Stamp { sequence: stamp.sequence + count, due: Due::at(stamp.due.last), ..stamp })
        };
        let codec = header.codec().filter(|_| crc_matches(header, batch));
        let head = codec.and_then(|codec| splice::head(codec, body));
        if let Some(stamp) = head.and_then(|head| stamp_of(head.last_chunk::<STAMP_BYTES>()?)) {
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
                }
                count += 1;
            }
        }
        self.continued = end_run(run, count);
        self.pass.counts.corrupt += claimed.saturating_sub(good);
    }
}

#[cfg(test)]
mod tests {
    use super::super::check::Stream;
    use super::*;
    use crate::protocol::records::BatchBuilder;

    /// The read, lost and corrupt records, when five were sent as batches of three and two, and come in `shapes`.
    fn verdict(shapes: &[usize], read_as: Salt) -> [u64; 3] {
        let stamp = |sequence| Stamp { producer: 0, sequence, due: Due::at(0) }.encode(Salt::new(1, 0));
        let mut values = [stamp(0), [0; 16], [0; 16], stamp(3), [0; 16]].into_iter();
        let (mut cursor, expected) = (Cursor::new(1), Expected { producers: 1, value_bytes: 16..=16 });
        for &shape in shapes {
            let (mut builder, mut batch) = (BatchBuilder::default(), Vec::new());
            values.by_ref().take(shape).for_each(|value| builder.push(0, None, Some(&value)));
            let header = BatchHeader {
                base_offset: cursor.position,
                ..builder.finish(Codec::Gzip, &mut batch).unwrap()
            };
            cursor.read((&header, &batch), (&expected, read_as), 0, &mut Vec::new(), |_, _| ());
        }
        let check = cursor.pass.settle(&[Stream { sent: 5, ..Stream::default() }], true);
        [check.read, check.lost, check.corrupt]
    }

    #[test]
    fn a_broker_may_split_merge_and_recompress_batches() {
        for shapes in [&[3, 2][..], &[5], &[1, 1, 2, 1]] {
            assert_eq!(verdict(shapes, Salt::new(1, 0)), [5, 0, 0]);
        }
    }

    #[test]
    fn the_records_of_another_partition_are_corrupt() {
        assert_eq!(verdict(&[3, 2], Salt::new(1, 1)), [0, 0, 5]);
    }
}
