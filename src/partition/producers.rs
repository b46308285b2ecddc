//! Idempotent producers: the last batches that each has written to one partition.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use crate::protocol::batch::BatchHeader;
use crate::protocol::wire::{Malformed, Reader, Writer};
use crate::protocol::{ApiError, ErrorCode};

/// A producer has at most this many requests in flight, so only these batches can be retried.
const REMEMBERED_BATCHES: usize = 5;
/// Beyond this many in one partition, those that wrote longest ago are forgotten.
const MAX_PRODUCERS: usize = 10_000;
const SNAPSHOT_VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Written {
    base_sequence: i32,
    last_offset_delta: i32,
    base_offset: i64,
    max_timestamp: i64,
}

impl Written {
    /// Whether it is no batch of the log, and only holds the place of one that will be sent again.
    fn is_awaited(&self) -> bool {
        self.last_offset_delta < 0
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Producer {
    epoch: i16,
    /// By the broker's clock, since records may carry any time.
    last_write: i64,
    /// Oldest first, and never empty.
    batches: SmallVec<[Written; REMEMBERED_BATCHES]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Producers {
    by_id: BTreeMap<i64, Producer>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    New,
    /// The log has this batch already.
    Duplicate {
        base_offset: i64,
        max_timestamp: i64,
    },
}

/// What it takes to forget the batches of a write that failed.
#[derive(Default)]
pub struct Undo(Vec<(i64, Option<Producer>)>);

/// Sequence numbers wrap to 0 after `i32::MAX`.
fn sequence_after(written: &Written) -> i32 {
    written.base_sequence.wrapping_add(written.last_offset_delta).wrapping_add(1) & i32::MAX
}

impl Producers {
    /// Judges a batch. A producer without state may start at any sequence, since its earlier
    /// batches may have been forgotten.
    pub fn admit(&self, batch: &BatchHeader) -> Result<Admission, ApiError> {
        let (id, epoch, sequence) = (batch.producer_id, batch.producer_epoch, batch.base_sequence);
        let Some(producer) = self.by_id.get(&id) else { return Ok(Admission::New) };
        if epoch < producer.epoch {
            let message =
                format!("producer {id} wrote with epoch {epoch}, and has reached epoch {}", producer.epoch);
            return Err(ApiError::new(ErrorCode::InvalidProducerEpoch, message));
        }
        let mut expected = 0;
        if epoch == producer.epoch {
            let same =
                |w: &&Written| (w.base_sequence, w.last_offset_delta) == (sequence, batch.last_offset_delta);
            if let Some(&Written { base_offset, max_timestamp, .. }) = producer.batches.iter().find(same) {
                return Ok(Admission::Duplicate { base_offset, max_timestamp });
            }
            expected = producer.batches.last().map_or(0, sequence_after);
            // Batches before the awaited one may have gone to another leader, and been lost with it.
            if sequence < expected && producer.batches.iter().all(Written::is_awaited) {
                return Ok(Admission::New);
            }
        }
        if sequence != expected {
            let message = format!("producer {id} sent sequence {sequence} where {expected} is next");
            return Err(ApiError::new(ErrorCode::OutOfOrderSequenceNumber, message));
        }
        Ok(Admission::New)
    }

    /// Takes in a batch that has its offset and is about to be written.
    pub fn stage(&mut self, batch: &BatchHeader, now: i64, undo: &mut Undo) {
        if batch.has_producer_id() && undo.0.last().is_none_or(|(id, _)| *id != batch.producer_id) {
            undo.0.push((batch.producer_id, self.by_id.get(&batch.producer_id).cloned()));
        }
        self.record(batch, now);
    }

    pub fn roll_back(&mut self, undo: Undo) {
        for (id, before) in undo.0.into_iter().rev() {
            match before {
                Some(producer) => self.by_id.insert(id, producer),
                None => self.by_id.remove(&id),
            };
        }
    }

    /// Notes a batch that could not be written. A producer without state could otherwise get its
    /// next batch in ahead of the retry.
    pub fn await_retry(&mut self, batch: &BatchHeader, now: i64) {
        let is_first = |producer: &Producer| {
            (batch.producer_epoch, -i64::from(batch.base_sequence))
                > (
                    producer.epoch,
                    producer.batches.first().map_or(0, |first| -i64::from(first.base_sequence)),
                )
                && producer.batches.iter().all(Written::is_awaited)
        };
        if self.by_id.get(&batch.producer_id).is_none_or(is_first) {
            self.record(&BatchHeader { last_offset_delta: -1, ..*batch }, now);
        }
    }

    /// Takes in a batch of the log.
    pub fn record(&mut self, batch: &BatchHeader, now: i64) {
        if !batch.has_producer_id() {
            return;
        }
        let epoch = batch.producer_epoch;
        let producer = self.by_id.entry(batch.producer_id).or_insert(Producer {
            epoch,
            last_write: now,
            batches: SmallVec::new(),
        });
        if producer.epoch != epoch || producer.batches.first().is_some_and(Written::is_awaited) {
            producer.batches.clear();
        } else if producer.batches.len() == REMEMBERED_BATCHES {
            producer.batches.remove(0);
        }
        let &BatchHeader { base_sequence, last_offset_delta, base_offset, max_timestamp, .. } = batch;
        producer.batches.push(Written { base_sequence, last_offset_delta, base_offset, max_timestamp });
        (producer.epoch, producer.last_write) = (epoch, now);
        if self.by_id.len() > MAX_PRODUCERS {
            self.forget_the_oldest();
        }
    }

    /// The log has been cut, and now ends at `log_end`.
    ///
    /// A producer that sent one of the removed batches can retry only the four before it, and those are
    /// still here. One that has no batch left is held to the first that it lost.
    pub fn truncate(&mut self, log_end: i64) {
        for producer in self.by_id.values_mut() {
            let Some(&first) = producer.batches.first() else { continue };
            producer.batches.retain(|written| written.base_offset < log_end);
            if producer.batches.is_empty() {
                producer.batches.push(Written { last_offset_delta: -1, base_offset: 0, ..first });
            }
        }
    }

    /// The base offsets of the batches that may be retried, in order.
    pub fn remembered_offsets(&self) -> Vec<i64> {
        let batches = self.by_id.values().flat_map(|producer| &producer.batches);
        let mut offsets: Vec<_> = batches.filter(|w| !w.is_awaited()).map(|w| w.base_offset).collect();
        offsets.sort_unstable();
        offsets
    }

    /// Forgets an eighth at once, so that the pass over them all is rare.
    fn forget_the_oldest(&mut self) {
        let age = |id: i64, producer: &Producer| {
            (producer.last_write, producer.batches.last().map_or(0, |written| written.base_offset), id)
        };
        let mut ages: Vec<_> = self.by_id.iter().map(|(id, producer)| age(*id, producer)).collect();
        let oldest_kept = *ages.select_nth_unstable(MAX_PRODUCERS / 8).1;
        self.by_id.retain(|id, producer| age(*id, producer) >= oldest_kept);
    }

    /// Forgets producers that have not written since `time`.
    pub fn expire_before(&mut self, time: i64) {
        self.by_id.retain(|_, producer| producer.last_write >= time);
    }

    pub fn snapshot(&self) -> Vec<u8> {
        let mut bytes = vec![SNAPSHOT_VERSION];
        let mut writer = Writer::new(&mut bytes, false);
        writer.array_len(self.by_id.len());
        for (id, producer) in &self.by_id {
            writer.i64(*id);
            writer.i16(producer.epoch);
            writer.i64(producer.last_write);
            writer.array_len(producer.batches.len());
            for written in &producer.batches {
                writer.i32(written.base_sequence);
                writer.i32(written.last_offset_delta);
                writer.i64(written.base_offset);
                writer.i64(written.max_timestamp);
            }
        }
        bytes
    }

    pub fn from_snapshot(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(bytes, false);
        if reader.u8()? != SNAPSHOT_VERSION {
            return Err(Malformed("its producer state has a format that a newer spool wrote"));
        }
        let mut by_id = BTreeMap::new();
        for _ in 0..reader.array_len()? {
            let (id, epoch, last_write) = (reader.i64()?, reader.i16()?, reader.i64()?);
            let mut batches = SmallVec::new();
            for _ in 0..reader.array_len()? {
                let (base_sequence, last_offset_delta) = (reader.i32()?, reader.i32()?);
                let (base_offset, max_timestamp) = (reader.i64()?, reader.i64()?);
                batches.push(Written { base_sequence, last_offset_delta, base_offset, max_timestamp });
            }
            by_id.insert(id, Producer { epoch, last_write, batches });
        }
        Ok(Self { by_id })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two records, at ten times the sequence as their offset.
    fn batch(producer_id: i64, producer_epoch: i16, base_sequence: i32) -> BatchHeader {
        BatchHeader {
            base_offset: i64::from(base_sequence) * 10,
            size: 100,
            leader_epoch: 0,
            crc: 0,
            attributes: 0,
            last_offset_delta: 1,
            base_timestamp: 7,
            max_timestamp: 7,
            producer_id,
            producer_epoch,
            base_sequence,
            record_count: 2,
        }
    }

    fn verdict(producers: &Producers, batch: BatchHeader) -> Result<Admission, i16> {
        producers.admit(&batch).map_err(|error| error.code.code())
    }

    #[test]
    fn the_last_five_batches_are_duplicates_and_gaps_and_old_epochs_are_refused() {
        let mut live = Producers::default();
        (0..6).for_each(|n| live.record(&batch(1, 3, 2 * n), 0));
        for producers in [&live, &Producers::from_snapshot(&live.snapshot()).unwrap()] {
            let duplicate = Admission::Duplicate { base_offset: 20, max_timestamp: 7 };
            assert_eq!(verdict(producers, batch(1, 3, 2)), Ok(duplicate));
            assert_eq!(verdict(producers, batch(1, 3, 0)), Err(45));
            assert_eq!(verdict(producers, batch(1, 3, 12)), Ok(Admission::New));
            assert_eq!(verdict(producers, batch(1, 3, 13)), Err(45));
            assert_eq!(verdict(producers, batch(1, 2, 12)), Err(47));
            assert_eq!(verdict(producers, batch(1, 4, 12)), Err(45));
            assert_eq!(verdict(producers, batch(1, 4, 0)), Ok(Admission::New));
        }
    }

    #[test]
    fn sequences_wrap() {
        let mut producers = Producers::default();
        producers.record(&batch(1, 0, i32::MAX), 0);
        assert_eq!(verdict(&producers, batch(1, 0, 1)), Ok(Admission::New));
    }

    #[test]
    fn a_failed_write_leaves_no_trace() {
        let mut producers = Producers::default();
        producers.record(&batch(1, 0, 0), 0);
        let (before, mut undo) = (producers.clone(), Undo::default());
        for staged in [batch(1, 0, 2), batch(1, 0, 4), batch(2, 0, 0), batch(1, 1, 0)] {
            producers.stage(&staged, 9, &mut undo);
        }
        producers.roll_back(undo);
        assert_eq!(producers, before);
    }

    #[test]
    fn a_refused_first_batch_keeps_its_place() {
        let mut producers = Producers::default();
        [4, 6].into_iter().for_each(|sequence| producers.await_retry(&batch(1, 0, sequence), 0));
        assert_eq!(verdict(&producers, batch(1, 0, 6)), Err(45));
        assert_eq!(verdict(&producers, batch(1, 0, 4)), Ok(Admission::New));
    }

    #[test]
    fn after_a_cut_the_lost_batches_are_new_again_and_keep_their_order() {
        let mut producers = Producers::default();
        (0..6).for_each(|n| producers.record(&batch(1, 0, 2 * n), 0));
        (4..6).for_each(|n| producers.record(&batch(2, 0, 2 * n), 0));
        producers.truncate(80);
        assert_eq!(producers.remembered_offsets(), [20, 40, 60]);
        assert!(matches!(verdict(&producers, batch(1, 0, 6)), Ok(Admission::Duplicate { .. })));
        for id in [1, 2] {
            assert_eq!(verdict(&producers, batch(id, 0, 10)), Err(45));
            assert_eq!(verdict(&producers, batch(id, 0, 8)), Ok(Admission::New));
        }
    }

    #[test]
    fn producers_are_limited_in_number_and_age() {
        let mut producers = Producers::default();
        (0..30_000).for_each(|n| producers.record(&batch(n.into(), 0, n), n.into()));
        assert!(producers.by_id.len() <= MAX_PRODUCERS && producers.by_id.contains_key(&22_000));
        producers.expire_before(29_998);
        assert_eq!(producers.by_id.len(), 2);
    }
}
