//! Keeps a transactional write out of a partition until the coordinator has verified it, so that every
//! transaction that a partition opens will get its marker.
//!
//! This state belongs to a partition's leader, and is not stored: the next leader asks again. It sees writes and
//! markers in the order in which they enter the log.

use std::collections::{BTreeMap, VecDeque};

use crate::broker::reply::Verified;
use crate::protocol::ErrorCode;
use crate::protocol::marker::Producer;

/// The most producers that a partition verifies for. Those without an open transaction are forgotten first.
const MAX_PRODUCERS: usize = 10_000;

struct Entry<T> {
    /// The epoch and the number of the transaction that is verified.
    open: Option<(i16, i64)>,
    /// The number of the last that has had its marker.
    closed: i64,
    /// Each write with its epoch. The coordinator is being asked about the first. Each holds memory on the core of
    /// its connection, which bounds their number.
    held: VecDeque<(i16, T)>,
}

pub struct PartitionVerifier<T> {
    producers: BTreeMap<i64, Entry<T>>,
    /// Producers without an open transaction are forgotten once there are this many.
    prune_at: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Decision<T> {
    Accept(T),
    Refuse(T, ErrorCode),
    /// Ask the coordinator about [`PartitionVerifier::first_held`].
    Verify,
}

impl<T> Default for PartitionVerifier<T> {
    fn default() -> Self {
        Self { producers: BTreeMap::new(), prune_at: 64 }
    }
}

impl<T> PartitionVerifier<T> {
    fn entry(&mut self, producer_id: i64) -> Option<&mut Entry<T>> {
        if self.producers.len() >= self.prune_at && !self.producers.contains_key(&producer_id) {
            self.producers.retain(|_, entry| entry.open.is_some() || !entry.held.is_empty());
            self.prune_at = (2 * self.producers.len()).clamp(64, MAX_PRODUCERS);
            if self.producers.len() >= MAX_PRODUCERS {
                return None;
            }
        }
        let blank = Entry { open: None, closed: -1, held: VecDeque::new() };
        Some(self.producers.entry(producer_id).or_insert(blank))
    }

    /// `None` if the write waits behind an earlier one of its producer.
    pub fn offer(&mut self, producer: Producer, write: T) -> Option<Decision<T>> {
        let Some(entry) = self.entry(producer.id) else {
            return Some(Decision::Refuse(write, ErrorCode::CoordinatorNotAvailable));
        };
        if entry.held.is_empty() && entry.open.is_some_and(|(epoch, _)| epoch == producer.epoch) {
            return Some(Decision::Accept(write));
        }
        entry.held.push_back((producer.epoch, write));
        (entry.held.len() == 1).then_some(Decision::Verify)
    }

    pub fn first_held(&self, producer_id: i64) -> Option<&T> {
        Some(&self.producers.get(&producer_id)?.held.front()?.1)
    }

    /// Takes in the coordinator's answer. `marked_by` is the coordinator epoch of the producer's last marker here.
    pub fn answered(
        &mut self,
        producer_id: i64,
        verified: Result<Verified, ErrorCode>,
        marked_by: Option<i32>,
    ) -> Vec<Decision<T>> {
        let Some(entry) = self.producers.get_mut(&producer_id) else { return Vec::new() };
        let Some(&(asked, _)) = entry.held.front() else { return Vec::new() };
        let is_past = |number| number <= entry.closed || entry.open.is_some_and(|(_, open)| number < open);
        let number = verified.and_then(|Verified { number, coordinator_epoch }| match () {
            // A deposed coordinator may verify what its successor has ended.
            _ if marked_by > Some(coordinator_epoch) => Err(ErrorCode::NotCoordinator),
            // Its marker has overtaken the answer. The producer's retry learns what has become of it.
            _ if is_past(number) => Err(ErrorCode::ConcurrentTransactions),
            _ => Ok(number),
        });
        entry.open = number.map(|number| (asked, number)).ok().or(entry.open);
        // These errors are about the first write's transactional id. Anyone may send a wrong one under this producer
        // id, so they must not fail the writes behind it.
        let is_about_first =
            matches!(number, Err(ErrorCode::InvalidProducerIdMapping | ErrorCode::InvalidRequest));
        let mut decisions = Vec::new();
        while let Some((epoch, write)) = entry.held.pop_front_if(|(epoch, _)| match *epoch == asked {
            true => !is_about_first || decisions.is_empty(),
            false => entry.open.is_some_and(|open| open.0 == *epoch),
        }) {
            decisions.push(match number {
                Err(code) if epoch == asked => Decision::Refuse(write, code),
                _ => Decision::Accept(write),
            });
        }
        if !entry.held.is_empty() {
            decisions.push(Decision::Verify);
        }
        decisions
    }

    /// Whether a marker is to be written. A late one would end a later transaction: one that is open, or one whose
    /// own marker was let in and could not be written. An operator's marker has no number.
    pub fn admits_marker(&mut self, producer_id: i64, number: Option<i64>) -> bool {
        let Some(entry) = self.entry(producer_id) else { return true };
        let open = entry.open.map(|(_, open)| open);
        if number.is_some_and(|number| number < open.unwrap_or(entry.closed)) {
            return false;
        }
        (entry.open, entry.closed) = (None, entry.closed.max(number.or(open).unwrap_or(-1)));
        true
    }

    /// For a leader that steps down.
    pub fn into_held(self) -> impl Iterator<Item = T> {
        self.producers.into_values().flat_map(|entry| entry.held).map(|(_, write)| write)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::ErrorCode::*;

    const FRESH: Producer = Producer { id: 8, epoch: 0 };

    #[test]
    fn a_late_verification_or_a_late_marker_does_not_count_for_the_next_transaction() {
        let (mut verifier, verified) =
            (PartitionVerifier::default(), |number| Ok(Verified { number, coordinator_epoch: 1 }));
        assert_eq!((verifier.offer(FRESH, 'a'), verifier.offer(FRESH, 'b')), (Some(Decision::Verify), None));
        assert!(verifier.admits_marker(FRESH.id, Some(1)));
        let overtaken = ['a', 'b'].map(|write| Decision::Refuse(write, ConcurrentTransactions));
        assert_eq!(verifier.answered(FRESH.id, verified(1), Some(1)), overtaken);

        verifier.offer(FRESH, 'c');
        assert_eq!(
            verifier.answered(FRESH.id, verified(2), Some(2)),
            [Decision::Refuse('c', NotCoordinator)]
        );
        verifier.offer(FRESH, 'c');
        assert_eq!(verifier.answered(FRESH.id, verified(2), Some(1)), [Decision::Accept('c')]);
        assert!(!verifier.admits_marker(FRESH.id, Some(1)));
        assert_eq!(verifier.offer(FRESH, 'd'), Some(Decision::Accept('d')));
        assert!(verifier.admits_marker(FRESH.id, Some(2)));
        assert_eq!(verifier.offer(FRESH, 'e'), Some(Decision::Verify));
    }

    #[test]
    fn a_late_marker_does_not_take_the_place_of_one_that_has_to_be_sent_again() {
        let mut verifier = PartitionVerifier::default();
        verifier.offer(FRESH, 'a');
        verifier.answered(FRESH.id, Ok(Verified { number: 2, coordinator_epoch: 1 }), None);
        assert_eq!(
            [2, 1, 2].map(|number| verifier.admits_marker(FRESH.id, Some(number))),
            [true, false, true]
        );
    }

    #[test]
    fn a_write_under_a_foreign_transactional_id_takes_no_other_with_it() {
        let mut verifier = PartitionVerifier::default();
        assert_eq!((verifier.offer(FRESH, 'a'), verifier.offer(FRESH, 'b')), (Some(Decision::Verify), None));
        let refused = [Decision::Refuse('a', InvalidProducerIdMapping), Decision::Verify];
        assert_eq!(verifier.answered(FRESH.id, Err(InvalidProducerIdMapping), None), refused);
        let verified = Verified { number: 1, coordinator_epoch: 1 };
        assert_eq!(verifier.answered(FRESH.id, Ok(verified), None), [Decision::Accept('b')]);
    }
}
