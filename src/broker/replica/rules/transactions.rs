//! The transactions of one partition that are open, or whose marker may still be taken back.

use std::collections::{BTreeSet, VecDeque};

use super::producers::Producer;
use crate::protocol::wire::{Malformed, Reader, Writer};

/// Beyond this many uncommitted markers, the earliest can be taken back only by reading the log.
const MAX_ENDED: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Ended {
    pub marker_offset: i64,
    pub producer_id: i64,
    /// The producer before the marker.
    pub before: Option<Producer>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Transactions {
    /// The first offset of each that is open, and its producer's id.
    pub open: BTreeSet<(i64, i64)>,
    ended: VecDeque<Ended>,
    /// The offset after the last marker that is no longer in `ended`.
    pub forgotten_before: i64,
    /// The first offset of the transactions that were forgotten before their markers were committed.
    forgotten_from: Option<i64>,
}

impl Ended {
    fn first_offset(&self) -> Option<i64> {
        self.before.as_ref()?.open_from
    }
}

impl Transactions {
    pub fn end(&mut self, ended: Ended) {
        assert!(ended.producer_id >= 0, "a marker is of a producer");
        self.ended.push_back(ended);
        if self.ended.len() > MAX_ENDED
            && let Some(oldest) = self.ended.pop_front()
        {
            self.forgotten_before = oldest.marker_offset + 1;
            self.forgotten_from = self.forgotten_from.into_iter().chain(oldest.first_offset()).min();
        }
    }

    /// The last marker, if it is at `offset` or later.
    pub fn take_back(&mut self, offset: i64) -> Option<Ended> {
        self.ended.pop_back_if(|last| last.marker_offset >= offset)
    }

    #[inline]
    pub fn committed_to(&mut self, high_watermark: i64) {
        while let Some(first) = self.ended.pop_front_if(|first| first.marker_offset < high_watermark) {
            self.forgotten_before = first.marker_offset + 1;
        }
        self.forgotten_from.take_if(|_| self.forgotten_before <= high_watermark);
    }

    /// Before it, every transaction has a committed marker.
    #[inline]
    pub fn stable_offset(&self, high_watermark: i64) -> i64 {
        let unsettled = self
            .ended
            .iter()
            .rev()
            .take_while(|ended| ended.marker_offset >= high_watermark)
            .filter_map(Ended::first_offset);
        let forgotten = self.forgotten_from.filter(|_| self.forgotten_before > high_watermark);
        unsettled
            .chain(forgotten)
            .chain(self.open.first().map(|(first, _)| *first))
            .fold(high_watermark, i64::min)
    }

    /// Without `open`, which follows from the producers.
    pub fn write(&self, writer: &mut Writer) {
        writer.i64(self.forgotten_before);
        writer.i64(self.forgotten_from.unwrap_or(-1));
        writer.array(self.ended.iter(), |Ended { marker_offset, producer_id, before }, writer| {
            writer.i64(*marker_offset);
            writer.i64(*producer_id);
            writer.array(before.iter(), Producer::write);
        });
    }

    pub fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        let (forgotten_before, forgotten_from) =
            (reader.i64()?, Some(reader.i64()?).filter(|offset| *offset >= 0));
        let ended = reader.array(|reader| {
            let (marker_offset, producer_id) = (reader.i64()?, reader.i64()?);
            Ok(Ended { marker_offset, producer_id, before: reader.array::<_, Vec<_>>(Producer::read)?.pop() })
        })?;
        Ok(Self { ended, open: BTreeSet::new(), forgotten_before, forgotten_from })
    }
}
