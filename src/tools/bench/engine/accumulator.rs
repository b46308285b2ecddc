//! One producer's batches, from their first record until they are acknowledged, as Java's `RecordAccumulator` has them.
//!
//! It holds counts, keys and times, and no bytes: a batch is encoded each time that it is sent. A partition's batches
//! are sent in order and on one link at a time. After a failure none leaves until all in flight are back.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::stamp::Due;

pub struct Limits {
    /// The records of a full batch.
    pub batch_records: u32,
    pub batches: usize,
    /// How many partitions without a batch keep their sequence number. Beyond that all are forgotten, and start
    /// again from 0 in the next producer epoch.
    pub sequences: usize,
    pub is_idempotent: bool,
}

/// An idempotent producer's place in one partition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NextSequence {
    pub epoch: i16,
    pub sequence: i32,
}

impl NextSequence {
    fn after(self, records: u32) -> Self {
        Self { sequence: self.sequence.wrapping_add_unsigned(records) & i32::MAX, ..self }
    }
}

pub struct Batch {
    pub due: Due,
    pub records: u32,
    pub keys: SmallVec<[u32; 4]>,
    /// Its first record's number in the check. It gets one when it is first sent, and takes no more records.
    pub number: Option<u64>,
    /// As last sent.
    pub bytes: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Health {
    /// The broker knows nothing of the producer here, and would take any batch for its first. So one goes at a time.
    Unknown,
    Known,
    /// A batch in flight has failed, and those behind it will be sent again whatever their replies say.
    Failing {
        was_known: bool,
        is_forgotten: bool,
    },
}

struct Queue {
    batches: VecDeque<Batch>,
    /// Of the first batch.
    next: NextSequence,
    /// How many of the first batches are in flight, or have come back since a failure.
    sent: usize,
    in_flight: usize,
    link: usize,
    health: Health,
    is_queued: bool,
}

pub enum Outcome {
    Acknowledged,
    /// It may be in the log or not.
    Failed,
    /// The broker expects another sequence number, so the batch is not in the log.
    OutOfSequence,
}

#[derive(Default)]
pub struct Accumulator {
    /// Only for partitions that have a batch.
    queues: HashMap<u32, Queue>,
    sequences: HashMap<u32, NextSequence>,
    /// For each partition that starts from 0. It is higher than any that such a partition has had.
    epoch: i16,
    batches: usize,
    /// The records that have not been sent once.
    pub waiting: u64,
}

impl Accumulator {
    pub fn new(epoch: i16) -> Self {
        Self { epoch, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.batches == 0
    }

    /// Adds up to `records` to the partition's last batch, or to a new one. Returns how many it took, which is none
    /// if the buffer is full, and whether that batch is new or full now.
    #[inline]
    pub fn append(
        &mut self,
        limits: &Limits,
        partition: u32,
        key: Option<u32>,
        due: u64,
        records: u32,
    ) -> (u32, bool) {
        let is_open = |batch: &&mut Batch| batch.number.is_none() && batch.records < limits.batch_records;
        let (batch, is_new) = match self
            .queues
            .get_mut(&partition)
            .and_then(|queue| queue.batches.back_mut().filter(is_open))
        {
            Some(batch) => (batch, false),
            None if self.batches >= limits.batches => return (0, false),
            None => {
                self.batches += 1;
                let queue = self.queues.entry(partition).or_insert_with(|| {
                    let known = self.sequences.remove(&partition);
                    let is_known = known.is_some() || !limits.is_idempotent;
                    Queue {
                        batches: VecDeque::with_capacity(2),
                        next: known.unwrap_or(NextSequence { epoch: self.epoch, sequence: 0 }),
                        sent: 0,
                        in_flight: 0,
                        link: 0,
                        health: if is_known { Health::Known } else { Health::Unknown },
                        is_queued: false,
                    }
                });
                let batch =
                    Batch { due: Due::at(due), records: 0, keys: SmallVec::new(), number: None, bytes: 0 };
                queue.batches.push_back(batch);
                (queue.batches.back_mut().expect("it has just been added"), true)
            }
        };
        let taken = records.min(limits.batch_records - batch.records);
        (batch.records, batch.due.last) = (batch.records + taken, due);
        if let Some(key) = key {
            batch.keys.push(key);
        }
        self.waiting += u64::from(taken);
        (taken, is_new || batch.records == limits.batch_records)
    }

    /// If the partition has a batch to send: when that is ready, and whether the partition was not yet queued. It is
    /// queued afterwards.
    pub fn enqueue(&mut self, limits: &Limits, partition: u32, linger: u64) -> Option<(u64, bool)> {
        let queue = self.queues.get_mut(&partition)?;
        let batch = queue.batches.get(queue.sent)?;
        let is_closed = batch.number.is_some() || batch.records == limits.batch_records;
        let ready_at = if is_closed { 0 } else { batch.due.first + linger };
        Some((ready_at, !std::mem::replace(&mut queue.is_queued, true)))
    }

    /// Takes every partition off its link's queue, and returns those that have batches.
    pub fn dequeue_all(&mut self) -> Vec<u32> {
        self.queues.values_mut().for_each(|queue| queue.is_queued = false);
        self.queues.keys().copied().collect()
    }

    /// Whether a queued partition's next batch may be sent on `link`. If not, it is off its link's queue.
    pub fn may_send(&mut self, partition: u32, link: usize) -> bool {
        let Some(queue) = self.queues.get_mut(&partition) else { return false };
        queue.is_queued = queue.sent < queue.batches.len()
            && (queue.in_flight == 0 || queue.health == Health::Known && queue.link == link);
        queue.is_queued
    }

    /// Takes a partition that [`Self::may_send`] off its link's queue, and returns its next batch, which is now in flight.
    pub fn send(&mut self, partition: u32, link: usize) -> (&mut Batch, NextSequence) {
        let queue = self.queues.get_mut(&partition).expect("it has a batch to send");
        let next = queue.batches.range(..queue.sent).fold(queue.next, |at, batch| at.after(batch.records));
        let batch = &mut queue.batches[queue.sent];
        (queue.sent, queue.in_flight) = (queue.sent + 1, queue.in_flight + 1);
        (queue.link, queue.is_queued) = (link, false);
        if batch.number.is_none() {
            self.waiting -= u64::from(batch.records);
        }
        (batch, next)
    }

    /// Takes the outcome of the partition's oldest batch in flight, and returns the batch if it is done with: if it
    /// is acknowledged, or has failed without idempotence.
    pub fn settle(&mut self, limits: &Limits, partition: u32, outcome: &Outcome) -> Option<Batch> {
        let Entry::Occupied(mut entry) = self.queues.entry(partition) else { return None };
        let queue = entry.get_mut();
        queue.in_flight -= 1;
        let is_failing = matches!(queue.health, Health::Failing { .. });
        if !limits.is_idempotent || matches!(outcome, Outcome::Acknowledged) && !is_failing {
            let batch = queue.batches.pop_front()?;
            (queue.sent, queue.health) = (queue.sent - 1, Health::Known);
            queue.next = queue.next.after(batch.records);
            self.batches -= 1;
            if queue.batches.is_empty() {
                let next = entry.remove().next;
                self.remember(limits, partition, next);
            }
            return Some(batch);
        }
        if !is_failing {
            let is_forgotten = matches!(outcome, Outcome::OutOfSequence);
            queue.health = Health::Failing { was_known: queue.health == Health::Known, is_forgotten };
        }
        if let Health::Failing { was_known, is_forgotten } = queue.health
            && queue.in_flight == 0
        {
            (queue.sent, queue.health) =
                (0, if was_known && !is_forgotten { Health::Known } else { Health::Unknown });
            if is_forgotten {
                self.epoch = self.epoch.saturating_add(1);
                queue.next = NextSequence { epoch: self.epoch, sequence: 0 };
            }
        }
        None
    }

    fn remember(&mut self, limits: &Limits, partition: u32, next: NextSequence) {
        if limits.is_idempotent {
            // Half of the epochs are kept for partitions that the broker forgets.
            if self.sequences.len() >= limits.sequences && self.epoch < i16::MAX / 2 {
                self.sequences.clear();
                self.epoch += 1;
            }
            self.sequences.insert(partition, next);
        }
    }

    /// Drops the batches that have never been sent, at the end of a run.
    pub fn discard_waiting(&mut self) {
        self.queues.retain(|_, queue| {
            queue.batches.retain(|batch| batch.number.is_some());
            !queue.batches.is_empty()
        });
        self.batches = self.queues.values().map(|queue| queue.batches.len()).sum();
        self.waiting = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { batch_records: 3, batches: 4, sequences: 2, is_idempotent: true };

    /// The epoch, the sequence number and the records of the next batch.
    fn send(accumulator: &mut Accumulator, partition: u32, link: usize) -> Option<(i16, i32, u32)> {
        accumulator.may_send(partition, link).then_some(())?;
        let (batch, next) = accumulator.send(partition, link);
        batch.number = Some(0);
        Some((next.epoch, next.sequence, batch.records))
    }

    /// With one record acknowledged in partition 0, and three full batches waiting.
    fn known() -> Accumulator {
        let mut accumulator = Accumulator::new(0);
        accumulator.append(&LIMITS, 0, None, 0, 1);
        send(&mut accumulator, 0, 0);
        accumulator.settle(&LIMITS, 0, &Outcome::Acknowledged).unwrap();
        (0..3).for_each(|_| assert_eq!(accumulator.append(&LIMITS, 0, None, 0, 9), (3, true)));
        accumulator
    }

    #[test]
    fn a_batch_is_ready_when_it_is_full_or_has_lingered() {
        let mut accumulator = Accumulator::new(0);
        assert_eq!(accumulator.append(&LIMITS, 7, None, 100, 1), (1, true));
        assert_eq!(accumulator.enqueue(&LIMITS, 7, 50), Some((150, true)));
        assert_eq!(accumulator.append(&LIMITS, 7, None, 110, 1), (1, false));
        assert_eq!(accumulator.append(&LIMITS, 7, None, 120, 1), (1, true));
        assert_eq!(accumulator.enqueue(&LIMITS, 7, 50), Some((0, false)));
    }

    #[test]
    fn a_full_buffer_takes_only_records_for_open_batches() {
        let mut accumulator = Accumulator::new(0);
        let taken = [0, 1, 2, 3, 4, 0].map(|partition| accumulator.append(&LIMITS, partition, None, 0, 1).0);
        assert_eq!(taken, [1, 1, 1, 1, 0, 1]);
    }

    #[test]
    fn a_partitions_first_batch_is_alone_in_flight() {
        let mut accumulator = Accumulator::new(0);
        (0..2).for_each(|_| assert_eq!(accumulator.append(&LIMITS, 0, None, 0, 3).0, 3));
        assert_eq!([(); 2].map(|()| send(&mut accumulator, 0, 0)), [Some((0, 0, 3)), None]);
    }

    #[test]
    fn after_a_failure_all_are_sent_again_with_their_numbers_once_none_is_in_flight() {
        let mut accumulator = known();
        assert_eq!(
            [0, 0, 1].map(|link| send(&mut accumulator, 0, link)),
            [Some((0, 1, 3)), Some((0, 4, 3)), None]
        );
        assert!(accumulator.settle(&LIMITS, 0, &Outcome::Failed).is_none());
        assert_eq!(send(&mut accumulator, 0, 0), None);
        assert!(accumulator.settle(&LIMITS, 0, &Outcome::OutOfSequence).is_none());
        assert_eq!(
            [(); 3].map(|()| send(&mut accumulator, 0, 1).unwrap()),
            [(0, 1, 3), (0, 4, 3), (0, 7, 3)]
        );
    }

    #[test]
    fn a_producer_that_the_broker_forgot_starts_a_new_epoch() {
        let mut accumulator = known();
        send(&mut accumulator, 0, 0);
        accumulator.settle(&LIMITS, 0, &Outcome::OutOfSequence);
        assert_eq!(send(&mut accumulator, 0, 0), Some((1, 0, 3)));
    }

    #[test]
    fn few_sequences_are_kept_and_no_partition_sees_a_number_twice_in_an_epoch() {
        let (mut accumulator, mut random) = (Accumulator::new(0), fastrand::Rng::with_seed(3));
        let mut expected = [None::<(i16, i32)>; 6];
        for _ in 0..500 {
            let partition = random.u32(..6);
            accumulator.append(&LIMITS, partition, None, 0, 1);
            let (epoch, sequence, _) = send(&mut accumulator, partition, 0).unwrap();
            let before = expected[partition as usize].replace((epoch, sequence + 1));
            assert!(
                before == Some((epoch, sequence))
                    || sequence == 0 && before.is_none_or(|(old, _)| old < epoch)
            );
            accumulator.settle(&LIMITS, partition, &Outcome::Acknowledged).unwrap();
            assert!(accumulator.sequences.len() <= LIMITS.sequences && accumulator.queues.is_empty());
        }
    }
}
