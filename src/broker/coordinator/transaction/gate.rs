//! Keeps a transactional write out of a partition until the coordinator has vouched for it, so that every
//! transaction that a partition opens will get its marker.
//!
//! A gate belongs to a partition's leader, and is not stored: the next leader asks again. It sees writes and
//! markers in the order in which they enter the log.

use std::collections::{BTreeMap, VecDeque};

use crate::broker::replica::{Producers, Replication};
use crate::broker::reply::Verified;
use crate::protocol::ErrorCode;
use crate::protocol::marker::{Marker, Producer};

/// At this many, those without an open transaction are forgotten.
const MAX_PRODUCERS: usize = 10_000;

struct Entry<T> {
    /// The epoch and the number of the transaction that is vouched for.
    open: Option<(i16, i64)>,
    /// The number of the last that has had its marker.
    closed: i64,
    /// Each write with its epoch. The coordinator is being asked about the first. Each holds memory on the core of
    /// its connection, which bounds their number.
    held: VecDeque<(i16, T)>,
}

pub struct Gate<T> {
    producers: BTreeMap<i64, Entry<T>>,
    /// No room is looked for below this many.
    limit: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Passage<T> {
    Pass(T),
    Refuse(T, ErrorCode),
    /// Ask the coordinator about [`Gate::first_held`].
    Ask,
}

impl<T> Default for Gate<T> {
    fn default() -> Self {
        Self { producers: BTreeMap::new(), limit: 64 }
    }
}

impl<T> Gate<T> {
    fn entry(&mut self, producer_id: i64) -> Option<&mut Entry<T>> {
        if self.producers.len() >= self.limit && !self.producers.contains_key(&producer_id) {
            self.producers.retain(|_, entry| entry.open.is_some() || !entry.held.is_empty());
            self.limit = (2 * self.producers.len()).clamp(64, MAX_PRODUCERS);
            if self.producers.len() >= MAX_PRODUCERS {
                return None;
            }
        }
        Some(self.producers.entry(producer_id).or_insert(Entry {
            open: None,
            closed: -1,
            held: VecDeque::new(),
        }))
    }

    /// `None` if the write waits behind an earlier one of its producer.
    pub fn offer(&mut self, producer: Producer, write: T) -> Option<Passage<T>> {
        let Some(entry) = self.entry(producer.id) else {
            return Some(Passage::Refuse(write, ErrorCode::CoordinatorNotAvailable));
        };
        if entry.held.is_empty() && entry.open.is_some_and(|(epoch, _)| epoch == producer.epoch) {
            return Some(Passage::Pass(write));
        }
        entry.held.push_back((producer.epoch, write));
        (entry.held.len() == 1).then_some(Passage::Ask)
    }

    pub fn first_held(&self, producer_id: i64) -> Option<&T> {
        Some(&self.producers.get(&producer_id)?.held.front()?.1)
    }

    /// Takes in the coordinator's answer. `marked_by` is the coordinator epoch of the producer's last marker here.
    pub fn answered(
        &mut self,
        producer_id: i64,
        voucher: Result<Verified, ErrorCode>,
        marked_by: Option<i32>,
    ) -> Vec<Passage<T>> {
        let Some(entry) = self.producers.get_mut(&producer_id) else { return Vec::new() };
        let Some(&(asked, _)) = entry.held.front() else { return Vec::new() };
        let is_past = |number| number <= entry.closed || entry.open.is_some_and(|(_, open)| number < open);
        let number = voucher.and_then(|Verified { number, coordinator_epoch }| match () {
            // A deposed coordinator may vouch for what its successor has ended.
            _ if marked_by > Some(coordinator_epoch) => Err(ErrorCode::NotCoordinator),
            // Its marker has overtaken the answer. The producer's retry learns what has become of it.
            _ if is_past(number) => Err(ErrorCode::ConcurrentTransactions),
            _ => Ok(number),
        });
        entry.open = number.map(|number| (asked, number)).ok().or(entry.open);
        // These are about the transactional id of the first write, which anyone may send under this producer id.
        let is_personal =
            matches!(number, Err(ErrorCode::InvalidProducerIdMapping | ErrorCode::InvalidRequest));
        let mut passages = Vec::new();
        while let Some((epoch, write)) = entry.held.pop_front_if(|(epoch, _)| match *epoch == asked {
            true => !is_personal || passages.is_empty(),
            false => entry.open.is_some_and(|open| open.0 == *epoch),
        }) {
            passages.push(match number {
                Err(code) if epoch == asked => Passage::Refuse(write, code),
                _ => Passage::Pass(write),
            });
        }
        passages.extend((!entry.held.is_empty()).then_some(Passage::Ask));
        passages
    }

    /// Whether a marker is to be written, or only acknowledged. An operator's marker has no number, and the
    /// leader epoch -1.
    pub fn judge_marker(
        &mut self,
        marker: &Marker,
        (number, leader_epoch): (Option<i64>, i32),
        replication: &Replication,
        producers: &Producers,
    ) -> Result<bool, ErrorCode> {
        // Only the gate of the epoch that the marker was sent to can tell whether it is late.
        replication.check_leader(leader_epoch)?;
        producers.check_marker(marker)?;
        Ok(self.admits_marker(marker.producer.id, number))
    }

    /// A late marker would end a later transaction: one that is open, or one whose own marker was let in and
    /// could not be written.
    pub(super) fn admits_marker(&mut self, producer_id: i64, number: Option<i64>) -> bool {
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
