//! Idempotent producers: the last batches that each has written to one partition, and its open transaction.

use std::collections::{BTreeMap, BTreeSet};

use smallvec::SmallVec;

use super::forgotten::Forgotten;
use super::transactions::{Ended, Transactions};
use crate::protocol::batch::BatchHeader;
use crate::protocol::marker::{self, Aborted, Marker};
use crate::protocol::wire::{Malformed, Reader, Writer, layout};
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

layout!(Written { base_sequence: i32, last_offset_delta: i32, base_offset: i64, max_timestamp: i64 });

impl Written {
    /// Whether it is no batch of the log, and only holds the place of one that will be sent again.
    fn is_awaited(&self) -> bool {
        self.last_offset_delta < 0
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Producer {
    epoch: i16,
    /// By the broker's clock, since records may carry any time.
    last_write: i64,
    /// Of this epoch, oldest first.
    batches: SmallVec<[Written; REMEMBERED_BATCHES]>,
    /// The first offset of its open transaction.
    pub open_from: Option<i64>,
    /// The offset, the time and the coordinator epoch of its last marker.
    last_marker: Option<(i64, i64, i32)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Producers {
    by_id: BTreeMap<i64, Producer>,
    transactions: Transactions,
    forgotten: Forgotten,
}

/// What DescribeProducers tells. The numbers are -1 where there is none.
pub struct ProducerOutline {
    pub producer: marker::Producer,
    pub last_sequence: i32,
    pub last_timestamp: i64,
    pub coordinator_epoch: i32,
    pub open_from: Option<i64>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    New,
    /// Its sequence is above 0, and no earlier batch of its producer is known.
    Midway,
    /// The log has this batch already.
    Duplicate {
        base_offset: i64,
        max_timestamp: i64,
    },
}

/// What it takes to forget the batches of a write that failed.
#[derive(Default)]
pub struct Undo {
    producers: Vec<(i64, Option<Producer>)>,
    first_offset: Option<i64>,
    first_marker: Option<i64>,
}

/// Sequence numbers wrap to 0 after `i32::MAX`.
fn sequence_after(written: &Written) -> i32 {
    written.base_sequence.wrapping_add(written.last_offset_delta).wrapping_add(1) & i32::MAX
}

impl Producers {
    pub fn admit(&self, batch: &BatchHeader) -> Result<Admission, ApiError> {
        let (id, epoch, sequence) = (batch.producer_id, batch.producer_epoch, batch.base_sequence);
        let first = if sequence > 0 && batch.has_producer_id() { Admission::Midway } else { Admission::New };
        let Some(producer) = self.by_id.get(&id) else { return Ok(first) };
        let first = if producer.open_from.is_none() { first } else { Admission::New };
        if epoch < producer.epoch {
            let message =
                format!("producer {id} wrote with epoch {epoch}, and has reached epoch {}", producer.epoch);
            return Err(ApiError::new(ErrorCode::InvalidProducerEpoch, message));
        }
        // Markers, and the batches of a coordinator, have no sequence.
        if sequence < 0 {
            return Ok(Admission::New);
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
                return Ok(first);
            }
        }
        if producer.open_from.is_some() && !batch.is_transactional() {
            return Err(ApiError::new(
                ErrorCode::InvalidTxnState,
                format!("producer {id} has a transaction open"),
            ));
        }
        // The coordinator has verified the batch, so the last one's marker has gone to a later leader.
        if producer.open_from.is_some() && epoch != producer.epoch {
            let message =
                format!("this replica has not seen the end of the last transaction of producer {id}");
            return Err(ApiError::new(ErrorCode::NotLeaderOrFollower, message));
        }
        if sequence != expected {
            let message = format!("producer {id} sent sequence {sequence} where {expected} is next");
            return Err(ApiError::new(ErrorCode::OutOfOrderSequenceNumber, message));
        }
        Ok(if producer.batches.iter().all(Written::is_awaited) { first } else { Admission::New })
    }

    /// Whether the log has a batch of the same producer and epoch.
    pub fn has_batch_of(&self, batch: &BatchHeader) -> bool {
        self.by_id.get(&batch.producer_id).is_some_and(|producer| {
            producer.epoch == batch.producer_epoch && !producer.batches.iter().all(Written::is_awaited)
        })
    }

    /// Whether the log, which ends at `log_end`, may have had batches of a producer of which none is known.
    pub fn may_have_forgotten(&self, producer_id: i64, log_end: i64) -> bool {
        self.forgotten.may_include(producer_id, log_end)
    }

    /// Refuses the marker of a producer or of a coordinator that has been replaced.
    pub fn check_marker(&self, marker: &Marker) -> Result<(), ErrorCode> {
        match self.by_id.get(&marker.producer.id) {
            Some(producer) if marker.producer.epoch < producer.epoch => Err(ErrorCode::InvalidProducerEpoch),
            _ if self.coordinator_epoch(marker.producer.id) > Some(marker.coordinator_epoch) => {
                Err(ErrorCode::TransactionCoordinatorFenced)
            }
            _ => Ok(()),
        }
    }

    /// Whether a transaction is open at this epoch, so that a marker which has raised the epoch to it is a late one.
    /// Nothing is above the last epoch.
    pub fn has_begun_at(&self, marker::Producer { id, epoch }: marker::Producer) -> bool {
        epoch < i16::MAX
            && self.by_id.get(&id).is_some_and(|known| known.epoch == epoch && known.open_from.is_some())
    }

    /// That of the producer's last marker.
    pub fn coordinator_epoch(&self, producer_id: i64) -> Option<i32> {
        self.by_id.get(&producer_id)?.last_marker.map(|(_, _, epoch)| epoch)
    }

    /// As [`Self::record`], for a batch that has its offset and is about to be written.
    pub fn stage(
        &mut self,
        batch: &BatchHeader,
        marker: Option<Marker>,
        now: i64,
        undo: &mut Undo,
    ) -> Option<Aborted> {
        if batch.has_producer_id() && undo.producers.last().is_none_or(|(id, _)| *id != batch.producer_id) {
            undo.producers.push((batch.producer_id, self.by_id.get(&batch.producer_id).cloned()));
        }
        undo.first_offset.get_or_insert(batch.base_offset);
        undo.first_marker = undo.first_marker.or(batch.is_control().then_some(batch.base_offset));
        self.record(batch, marker, now)
    }

    pub fn roll_back(&mut self, undo: Undo) {
        undo.first_offset.into_iter().for_each(|offset| self.forgotten.truncate(offset));
        while undo.first_marker.and_then(|offset| self.transactions.take_back(offset)).is_some() {}
        undo.producers.into_iter().rev().for_each(|(id, before)| self.put_back(id, before));
        self.assert_invariants();
    }

    /// It visits every producer, and so is only for the steps that are rare or do that anyway.
    fn assert_invariants(&self) {
        let open = self.by_id.iter().filter_map(|(id, producer)| Some((producer.open_from?, *id)));
        assert!(
            open.collect::<BTreeSet<_>>() == self.transactions.open,
            "each open transaction is its producer's"
        );
    }

    fn put_back(&mut self, id: i64, before: Option<Producer>) {
        if let Some(first) = self.by_id.remove(&id).and_then(|producer| producer.open_from) {
            self.transactions.open.remove(&(first, id));
        }
        if let Some(producer) = before {
            self.transactions.open.extend(producer.open_from.map(|first| (first, id)));
            self.by_id.insert(id, producer);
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
                // No coordinator has verified its epoch, which would shut out the marker of the open transaction.
                && (producer.open_from.is_none() || batch.producer_epoch == producer.epoch)
        };
        if batch.base_sequence >= 0 && self.by_id.get(&batch.producer_id).is_none_or(is_first) {
            self.update(&BatchHeader { last_offset_delta: -1, record_count: 0, ..*batch }, None, now);
        }
    }

    /// Takes in a batch of the log, with its marker if it is one. Returns the transaction that it aborts.
    #[inline]
    pub fn record(&mut self, batch: &BatchHeader, marker: Option<Marker>, now: i64) -> Option<Aborted> {
        self.forgotten.see(batch);
        self.update(batch, marker, now)
    }

    #[inline]
    fn update(&mut self, batch: &BatchHeader, marker: Option<Marker>, now: i64) -> Option<Aborted> {
        if !batch.has_producer_id() {
            return None;
        }
        let &BatchHeader {
            producer_id,
            producer_epoch: epoch,
            base_sequence,
            last_offset_delta,
            base_offset,
            max_timestamp,
            ..
        } = batch;
        if batch.is_control() {
            let before = self.by_id.get(&producer_id).cloned();
            self.transactions.end(Ended { marker_offset: base_offset, producer_id, before });
        }
        let new = || Producer {
            epoch,
            last_write: now,
            batches: SmallVec::new(),
            open_from: None,
            last_marker: None,
        };
        let (producer, mut aborted) = (self.by_id.entry(producer_id).or_insert_with(new), None);
        if producer.epoch != epoch
            || (base_sequence >= 0 && producer.batches.first().is_some_and(Written::is_awaited))
        {
            producer.batches.clear();
        }
        (producer.epoch, producer.last_write) = (epoch, now);
        if batch.is_control() {
            producer.last_marker =
                Some((base_offset, max_timestamp, marker.map_or(-1, |marker| marker.coordinator_epoch)));
            if let Some(first_offset) = producer.open_from.take() {
                self.transactions.open.remove(&(first_offset, producer_id));
                aborted = marker.filter(|marker| !marker.commits).map(|_| Aborted {
                    producer_id,
                    first_offset,
                    marker_offset: base_offset,
                });
            }
        // The header that compaction has left of a batch may outlive its marker.
        } else if batch.is_transactional() && batch.record_count > 0 && producer.open_from.is_none() {
            producer.open_from = Some(base_offset);
            self.transactions.open.insert((base_offset, producer_id));
        }
        if base_sequence >= 0 {
            if producer.batches.len() == REMEMBERED_BATCHES {
                producer.batches.remove(0);
            }
            producer.batches.push(Written { base_sequence, last_offset_delta, base_offset, max_timestamp });
        }
        if self.by_id.len() > MAX_PRODUCERS + self.transactions.open.len() {
            self.forget_the_oldest();
        }
        aborted
    }

    #[inline]
    pub fn committed_to(&mut self, high_watermark: i64) {
        self.transactions.committed_to(high_watermark);
    }

    /// Before it, every transaction has a committed marker.
    #[inline]
    pub fn stable_offset(&self, high_watermark: i64) -> i64 {
        self.transactions.stable_offset(high_watermark)
    }

    /// Whether [`Self::truncate`] can undo all from this offset on. If not, the log has to be read again.
    pub fn can_truncate(&self, log_end: i64) -> bool {
        log_end >= self.transactions.forgotten_before
    }

    pub fn outlines(&self) -> Vec<ProducerOutline> {
        let outline = |(&id, producer): (&i64, &Producer)| {
            let last = producer.batches.last().filter(|last| !last.is_awaited());
            let times = last
                .map(|last| (last.base_offset, last.max_timestamp))
                .into_iter()
                .chain(producer.last_marker.map(|(offset, time, _)| (offset, time)));
            ProducerOutline {
                producer: marker::Producer { id, epoch: producer.epoch },
                last_sequence: last
                    .map_or(-1, |last| last.base_sequence.wrapping_add(last.last_offset_delta) & i32::MAX),
                last_timestamp: times.max().map_or(producer.last_write, |(_, time)| time),
                coordinator_epoch: self.coordinator_epoch(id).unwrap_or(-1),
                open_from: producer.open_from,
            }
        };
        self.by_id.iter().map(outline).collect()
    }

    /// The log has been truncated, and now ends at `log_end`.
    ///
    /// A producer that sent one of the removed batches can retry only the four before it, and those are
    /// still here. One that has no batch left is held to the first that it lost.
    pub fn truncate(&mut self, log_end: i64) {
        while let Some(Ended { producer_id, before, .. }) = self.transactions.take_back(log_end) {
            self.put_back(producer_id, before);
        }
        self.transactions.open.retain(|(first, _)| *first < log_end);
        self.forgotten.truncate(log_end);
        for (id, producer) in &mut self.by_id {
            producer.open_from.take_if(|first| *first >= log_end);
            let Some(&first) = producer.batches.first() else { continue };
            producer.batches.retain(|written| written.base_offset < log_end);
            if producer.batches.is_empty() {
                producer.batches.push(Written { last_offset_delta: -1, base_offset: 0, ..first });
                if first.base_sequence > 0 {
                    self.forgotten.add(*id);
                }
            }
        }
        self.assert_invariants();
    }

    /// The base offsets of the batches that may be retried, and of each producer's last marker, in order.
    pub fn remembered_offsets(&self) -> Vec<i64> {
        let batches = self.by_id.values().flat_map(|producer| &producer.batches);
        let mut offsets: Vec<_> = batches.filter(|w| !w.is_awaited()).map(|w| w.base_offset).collect();
        offsets.extend(
            self.by_id.values().filter_map(|producer| producer.last_marker).map(|(offset, ..)| offset),
        );
        offsets.sort_unstable();
        offsets
    }

    /// Forgets an eighth at once, so that the pass over them all is rare.
    fn forget_the_oldest(&mut self) {
        let age = |id: i64, producer: &Producer| {
            (producer.last_write, producer.batches.last().map_or(0, |written| written.base_offset), id)
        };
        let mut ages: Vec<_> = self
            .by_id
            .iter()
            .filter(|(_, producer)| producer.open_from.is_none())
            .map(|(id, producer)| age(*id, producer))
            .collect();
        let oldest_kept = *ages.select_nth_unstable(MAX_PRODUCERS / 8).1;
        self.forget(|id, producer| age(id, producer) < oldest_kept);
    }

    /// Forgets producers that have not written since `time`, and have no transaction open.
    pub fn expire_before(&mut self, time: i64) {
        self.forget(|_, producer| producer.last_write < time);
    }

    fn forget(&mut self, is_old: impl Fn(i64, &Producer) -> bool) {
        let old =
            self.by_id.extract_if(.., |id, producer| producer.open_from.is_none() && is_old(*id, producer));
        old.for_each(|(id, _)| self.forgotten.add(id));
    }

    pub fn snapshot(&self) -> Vec<u8> {
        self.assert_invariants();
        let mut bytes = vec![SNAPSHOT_VERSION];
        let mut writer = Writer::new(&mut bytes, false);
        writer.array(self.by_id.iter(), |(id, producer), writer| {
            writer.i64(*id);
            producer.write(writer);
        });
        self.transactions.write(&mut writer);
        self.forgotten.write(&mut writer);
        bytes
    }

    pub fn from_snapshot(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(bytes, false);
        if reader.u8()? != SNAPSHOT_VERSION {
            return Err(Malformed("its producer state has a format that a newer spool wrote"));
        }
        let by_id: BTreeMap<_, _> = reader.array(|reader| Ok((reader.i64()?, Producer::read(reader)?)))?;
        let mut transactions = Transactions::read(&mut reader)?;
        transactions.open.extend(by_id.iter().filter_map(|(id, producer)| Some((producer.open_from?, *id))));
        Ok(Self { by_id, transactions, forgotten: Forgotten::read(&mut reader)? })
    }
}

impl Producer {
    pub fn write(&self, writer: &mut Writer) {
        let (marker_offset, marker_time, coordinator_epoch) = self.last_marker.unwrap_or((-1, -1, -1));
        writer.i16(self.epoch);
        [self.last_write, self.open_from.unwrap_or(-1), marker_offset, marker_time]
            .into_iter()
            .for_each(|number| writer.i64(number));
        writer.i32(coordinator_epoch);
        writer.array(self.batches.iter(), Written::write);
    }

    pub fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        let (epoch, last_write, open_from) =
            (reader.i16()?, reader.i64()?, Some(reader.i64()?).filter(|offset| *offset >= 0));
        let last_marker =
            Some((reader.i64()?, reader.i64()?, reader.i32()?)).filter(|(offset, ..)| *offset >= 0);
        Ok(Self { epoch, last_write, open_from, last_marker, batches: reader.array(Written::read)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ErrorCode::{InvalidProducerEpoch, NotLeaderOrFollower, OutOfOrderSequenceNumber};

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

    fn verdict(producers: &Producers, batch: BatchHeader) -> Result<Admission, ErrorCode> {
        producers.admit(&batch).map_err(|error| error.code)
    }

    #[test]
    fn the_last_five_batches_are_duplicates_and_gaps_and_old_epochs_are_refused() {
        let mut live = Producers::default();
        (0..6).for_each(|n| _ = live.record(&batch(1, 3, 2 * n), None, 0));
        for producers in [&live, &Producers::from_snapshot(&live.snapshot()).unwrap()] {
            let duplicate = Admission::Duplicate { base_offset: 20, max_timestamp: 7 };
            assert_eq!(verdict(producers, batch(1, 3, 2)), Ok(duplicate));
            assert_eq!(verdict(producers, batch(1, 3, 0)), Err(OutOfOrderSequenceNumber));
            assert_eq!(verdict(producers, batch(1, 3, 12)), Ok(Admission::New));
            assert_eq!(verdict(producers, batch(1, 3, 13)), Err(OutOfOrderSequenceNumber));
            assert_eq!(verdict(producers, batch(1, 2, 12)), Err(InvalidProducerEpoch));
            assert_eq!(verdict(producers, batch(1, 4, 12)), Err(OutOfOrderSequenceNumber));
            assert_eq!(verdict(producers, batch(1, 4, 0)), Ok(Admission::New));
        }
    }

    #[test]
    fn a_leader_that_has_missed_a_marker_sends_the_next_transaction_elsewhere() {
        let in_transaction =
            |mut header: BatchHeader| (header.set_transaction(header.producer(), false), header).1;
        let mut producers = Producers::default();
        producers.record(&in_transaction(batch(1, 0, 0)), None, 0);
        assert_eq!(verdict(&producers, in_transaction(batch(1, 1, 0))), Err(NotLeaderOrFollower));
    }

    #[test]
    fn a_refused_batch_does_not_fence_the_marker_of_an_open_transaction() {
        let mut producers = Producers::default();
        for mut header in (0..6).map(|n| batch(1, 0, 2 * n)) {
            header.set_transaction(header.producer(), false);
            producers.record(&header, None, 0);
        }
        producers.truncate(20);
        producers.await_retry(&batch(1, 9, 0), 0);
        let marker = Marker { producer: batch(1, 1, 0).producer(), commits: false, coordinator_epoch: 0 };
        assert_eq!((producers.stable_offset(20), producers.check_marker(&marker)), (0, Ok(())));
    }

    #[test]
    fn sequences_wrap() {
        let mut producers = Producers::default();
        producers.record(&batch(1, 0, i32::MAX), None, 0);
        assert_eq!(verdict(&producers, batch(1, 0, 1)), Ok(Admission::New));
    }

    #[test]
    fn a_failed_write_leaves_no_trace() {
        let mut producers = Producers::default();
        producers.record(&batch(1, 0, 0), None, 0);
        let (before, mut undo) = (producers.clone(), Undo::default());
        for (n, staged) in (1..).zip([batch(1, 0, 2), batch(1, 0, 4), batch(2, 0, 0), batch(1, 1, 0)]) {
            producers.stage(&BatchHeader { base_offset: 2 * n, ..staged }, None, 9, &mut undo);
        }
        producers.roll_back(undo);
        assert_eq!(producers, before);
    }

    #[test]
    fn a_refused_first_batch_keeps_its_place() {
        let mut producers = Producers::default();
        [4, 6].into_iter().for_each(|sequence| producers.await_retry(&batch(1, 0, sequence), 0));
        assert_eq!(verdict(&producers, batch(1, 0, 6)), Err(OutOfOrderSequenceNumber));
        assert_eq!(verdict(&producers, batch(1, 0, 4)), Ok(Admission::Midway));
    }

    #[test]
    fn after_a_truncation_the_lost_batches_are_new_again_and_keep_their_order() {
        let mut producers = Producers::default();
        (0..6).for_each(|n| _ = producers.record(&batch(1, 0, 2 * n), None, 0));
        (4..6).for_each(|n| _ = producers.record(&batch(2, 0, 2 * n), None, 0));
        producers.truncate(80);
        assert_eq!(producers.remembered_offsets(), [20, 40, 60]);
        assert!(matches!(verdict(&producers, batch(1, 0, 6)), Ok(Admission::Duplicate { .. })));
        for (id, admission) in [(1, Admission::New), (2, Admission::Midway)] {
            assert_eq!(verdict(&producers, batch(id, 0, 10)), Err(OutOfOrderSequenceNumber));
            assert_eq!(verdict(&producers, batch(id, 0, 8)), Ok(admission));
        }
    }

    #[test]
    fn a_producer_that_began_after_those_that_expired_is_known_to_be_new() {
        let (mut live, id) =
            (Producers::default(), |broker_epoch: i64, count: i64| broker_epoch << 32 | count);
        live.record(&batch(id(3, 7), 0, 0), None, 0);
        live.expire_before(1);
        let snapshot = live.snapshot();
        let mut producers = Producers::from_snapshot(&snapshot).unwrap();
        let forgotten = |producers: &Producers, log_end| {
            [id(3, 7), id(3, 8), id(2, 0)].map(|id| producers.may_have_forgotten(id, log_end))
        };
        assert_eq!(forgotten(&producers, 2), [true, false, false]);

        let of_first_release = Producers::from_snapshot(&snapshot[..snapshot.len() - 28]).unwrap();
        assert_eq!(forgotten(&of_first_release, 2), [true; 3]);
        producers.record(&BatchHeader { base_offset: 10, ..batch(1, 0, 0) }, None, 0);
        assert_eq!(forgotten(&producers, 12), [true; 3], "offsets 2 to 9 were never seen");
    }

    #[test]
    fn producers_are_limited_in_number_and_age() {
        let mut producers = Producers::default();
        (0..30_000).for_each(|n| _ = producers.record(&batch(n.into(), 0, n), None, n.into()));
        assert!(producers.by_id.len() <= MAX_PRODUCERS && producers.by_id.contains_key(&22_000));
        producers.expire_before(29_998);
        assert_eq!(producers.by_id.len(), 2);
    }
}
