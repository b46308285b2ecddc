//! The batches that a follower has fetched and checked, until they are written.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::protocol::batch::{self, BatchHeader};
use crate::protocol::provenance::Provenance;
use crate::protocol::wire::Malformed;
use crate::storage::Compacted;

/// They are of one reply, and `bytes` holds exactly the batches that `headers` lists.
#[derive(Default)]
pub struct Fetched {
    headers: VecDeque<BatchHeader>,
    bytes: Bytes,
    /// How far the leader may have compacted.
    compacted: Compacted,
}

impl Fetched {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.headers.is_empty()
    }

    pub fn headers(&self) -> impl ExactSizeIterator<Item = &BatchHeader> {
        self.headers.iter()
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn compacted(&self) -> Compacted {
        self.compacted
    }

    pub fn clear(&mut self) {
        (self.headers, self.bytes) = Default::default();
    }

    /// The headers of the whole batches in `records`, for [`Self::accept`], and the size of those batches.
    pub fn check(&mut self, records: &[u8]) -> Result<(VecDeque<BatchHeader>, usize), Malformed> {
        assert!(self.is_empty(), "a follower fetches only once it has written the last reply");
        let (mut headers, mut len) = (std::mem::take(&mut self.headers), 0);
        for next in batch::batches(records) {
            let (header, bytes) = next?;
            if !batch::crc_matches(&header, bytes) {
                return Err(Malformed("a batch's CRC does not match"));
            }
            headers.push_back(header);
            len += header.size;
        }
        if len == 0 && !records.is_empty() {
            return Err(Malformed("a reply has only part of a batch"));
        }
        Ok((headers, len))
    }

    pub fn accept(&mut self, headers: VecDeque<BatchHeader>, bytes: Bytes, compacted: Compacted) {
        *self = Self { headers, bytes, compacted };
    }

    /// Puts an empty batch at the end of each leader epoch that compaction has left no batch at. The log ends at `end`.
    pub fn keep_epoch_ends(&mut self, leader: &Provenance, mut end: i64) {
        let last_base_offset = self.headers.back().map_or(end, |last| last.base_offset);
        if end >= leader.compacted_before || leader.epochs_ending_in(end, last_base_offset).next().is_none() {
            return;
        }
        let mut all = Vec::with_capacity(self.bytes.len());
        for header in std::mem::take(&mut self.headers) {
            for (epoch, epoch_end) in leader.epochs_ending_in(end, header.base_offset) {
                let filler = BatchHeader::filler(epoch_end, epoch);
                all.extend(filler.encode());
                self.headers.push_back(filler);
            }
            all.extend(self.bytes.split_to(header.size));
            self.headers.push_back(header);
            end = header.next_offset();
        }
        self.bytes = all.into();
    }

    /// Takes batches while `fits` says so of each, given the size of those before it and the last of them.
    pub fn take(
        &mut self,
        fits: impl Fn(&BatchHeader, usize, Option<&BatchHeader>) -> bool,
    ) -> (Vec<BatchHeader>, Bytes) {
        let (mut taken, mut len) = (Vec::with_capacity(self.headers.len()), 0);
        while let Some(header) = self.headers.pop_front_if(|header| fits(header, len, taken.last())) {
            len += header.size;
            taken.push(header);
        }
        let bytes = self.bytes.split_to(len);
        if self.is_empty() {
            self.bytes = Bytes::new();
            self.headers.shrink_to(16);
        }
        (taken, bytes)
    }
}
