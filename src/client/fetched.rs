//! The records in what a fetch brought: those that a reader should see, a batch at a time.

use std::collections::HashSet;

use bytes::Bytes;

use super::Error;
use crate::protocol::batch::{self, BatchHeader};
use crate::protocol::contents::{self, StoredRecord};

/// The type in the key of a control record that ends an aborted transaction.
const ABORT_MARKER: [u8; 2] = [0, 0];

/// What one fetch brought for one partition.
pub struct Fetched {
    pub partition: i32,
    /// Everything before this offset has been read.
    pub offset: i64,
    /// The log does not hold `offset`, and there are no batches.
    pub is_out_of_range: bool,
    pub(super) batches: Bytes,
    /// The first offset and the producer of each aborted transaction still ahead, the nearest last.
    pub(super) aborted: Vec<(i64, i64)>,
    /// The producers that are inside an aborted transaction.
    pub(super) aborting: HashSet<i64>,
}

impl Fetched {
    /// Passes the next batch's records to `visit`, less those before `offset`, control records and
    /// aborted ones. It returns `false` if no whole batch is left.
    pub fn read_batch(
        &mut self,
        scratch: &mut Vec<u8>,
        mut visit: impl FnMut(StoredRecord),
    ) -> Result<bool, Error> {
        let (partition, from) = (self.partition, self.offset);
        let damaged =
            |why: String| Error::Data(format!("partition {partition} is damaged at offset {from}: {why}"));
        let Some(next) = batch::batches(&self.batches).next() else { return Ok(false) };
        let (header, _) = next.map_err(|error| damaged(error.to_string()))?;
        let bytes = self.batches.split_to(header.size);
        if !batch::crc_matches(&header, &bytes) {
            return Err(damaged("the batch's CRC does not match".into()));
        }
        let is_aborted = self.is_aborted(&header);
        contents::visit(&header, &bytes, scratch, |record| {
            if header.is_control() {
                if record.key.and_then(|key| key.get(2..4)) == Some(&ABORT_MARKER) {
                    self.aborting.remove(&header.producer_id);
                }
            } else if !is_aborted && record.offset >= from {
                visit(record);
            }
        })
        .map_err(|error| damaged(error.to_string()))?;
        // Compaction keeps a batch's last offset, even when that record is gone.
        self.offset = from.max(header.next_offset());
        Ok(true)
    }

    fn is_aborted(&mut self, header: &BatchHeader) -> bool {
        while let Some((_, producer)) = self.aborted.pop_if(|(first, _)| *first <= header.last_offset()) {
            self.aborting.insert(producer);
        }
        header.is_transactional() && self.aborting.contains(&header.producer_id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::batch::HEADER_LEN;
    use crate::protocol::compression::Codec;
    use crate::protocol::records::BatchBuilder;

    const TRANSACTIONAL: i16 = 0x10;
    const CONTROL: i16 = 0x30;
    const DELETE_HORIZON: i16 = 0x40;

    fn batch(offsets: std::ops::Range<i64>, attributes: i16, keys: &[&[u8]]) -> Vec<u8> {
        let (mut builder, mut bytes) = (BatchBuilder::default(), Vec::new());
        keys.iter().for_each(|key| builder.push(5, Some(key), None));
        let mut header = builder.finish(Codec::None, &mut bytes).unwrap();
        (header.base_offset, header.last_offset_delta) =
            (offsets.start, (offsets.end - offsets.start - 1) as i32);
        (header.attributes, header.producer_id) = (attributes, 7);
        header.crc = header.checksum(&bytes[HEADER_LEN..]);
        [&header.encode(), &bytes[HEADER_LEN..]].concat()
    }

    #[test]
    fn gaps_markers_and_aborted_records_are_passed_over() {
        let log = [
            batch(0..4, DELETE_HORIZON, &[b"early", b"kept"]),
            batch(10..12, Codec::Gzip as i16, &[]),
            batch(12..13, TRANSACTIONAL, &[b"aborted"]),
            batch(13..14, CONTROL, &[&[0, 0, 0, 0]]),
            batch(14..15, TRANSACTIONAL, &[b"committed"]),
            batch(15..16, CONTROL, &[&[0, 0, 0, 1]]),
            batch(16..17, 0, &[b"cut short"])[..HEADER_LEN + 2].to_vec(),
        ];
        let (batches, aborted, aborting) = (log.concat().into(), vec![(12, 7)], HashSet::new());
        let mut fetched =
            Fetched { partition: 0, offset: 1, is_out_of_range: false, batches, aborted, aborting };
        let mut seen = Vec::new();
        let mut note = |record: StoredRecord| seen.push((record.offset, record.key.unwrap().to_vec()));
        while fetched.read_batch(&mut Vec::new(), &mut note).unwrap() {}
        assert_eq!(seen, [(1, b"kept".to_vec()), (14, b"committed".to_vec())]);
        assert_eq!(fetched.offset, 16);
    }
}
