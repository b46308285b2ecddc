//! What a replica tells another of its log beside the batches, in a tagged field of its Fetch reply.

use smallvec::SmallVec;

use super::wire::{Malformed, Reader, Writer};

/// Far above any that Kafka uses.
pub(super) const TAG: u32 = 10_001;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Provenance {
    /// Compaction may have removed any record before this, and all of those were committed.
    pub compacted_before: i64,
    /// Before this it may also have removed tombstones and markers.
    pub purged_before: i64,
    /// The leader epoch of the fetched offset and all later ones, each with its first offset. No CRC covers a
    /// batch's own epoch, and compaction may have left an epoch no batch.
    pub epochs: SmallVec<[(i32, i64); 1]>,
}

impl Provenance {
    pub fn epoch_at(&self, offset: i64) -> Option<i32> {
        self.epochs[..self.epochs.partition_point(|(_, start)| *start <= offset)]
            .last()
            .map(|(epoch, _)| *epoch)
    }

    /// Each epoch that ends after `from` and no later than `to`, with its end.
    pub fn epochs_ending_in(&self, from: i64, to: i64) -> impl Iterator<Item = (i32, i64)> {
        let first = self.epochs.partition_point(|(_, start)| *start <= from).saturating_sub(1);
        let ends = self.epochs[first..].windows(2).map(|pair| (pair[0].0, pair[1].1));
        ends.take_while(move |(_, end)| *end <= to).filter(move |(_, end)| *end > from)
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(20 + 12 * self.epochs.len());
        let mut writer = Writer::new(&mut bytes, true);
        writer.i64(self.compacted_before);
        writer.i64(self.purged_before);
        writer.array(self.epochs.iter(), |&(epoch, start), writer| {
            writer.i32(epoch);
            writer.i64(start);
        });
        bytes
    }

    pub(super) fn decode(mut reader: Reader) -> Result<Self, Malformed> {
        let (compacted_before, purged_before) = (reader.i64()?, reader.i64()?);
        let epochs: SmallVec<[_; 1]> = reader.array(|reader| Ok((reader.i32()?, reader.i64()?)))?;
        if !epochs.is_sorted_by(|a, b| a.0 < b.0 && a.1 < b.1)
            || epochs.first().is_some_and(|first| first.0 < 0)
        {
            return Err(Malformed("a log's leader epochs do not ascend"));
        }
        Ok(Self { compacted_before, purged_before, epochs })
    }
}
