//! What each request does to one transactional id. One that is refused changes nothing.

use super::{AddPartitions, LAST_EPOCH, Partitions, State, Transaction};
use crate::protocol::ErrorCode;
use crate::protocol::marker::Producer;

impl Transaction {
    pub(super) fn new(producer_id: i64) -> Self {
        Self {
            producer: Producer { id: producer_id, epoch: -1 },
            timeout_ms: 0,
            state: State::Empty,
            partitions: Partitions::new(),
            started_at: -1,
            updated_at: -1,
            number: 0,
            last_epoch: -1,
            previous_id: -1,
            next_id: -1,
            bumps: false,
        }
    }

    /// Whether `producer` has only missed the last bump, which may have given it a new id.
    fn succeeds(&self, producer: Producer) -> bool {
        let is_replaced = self.last_epoch == LAST_EPOCH && self.producer.epoch == 0;
        let id = if is_replaced { self.previous_id } else { self.producer.id };
        producer.epoch >= 0 && producer == Producer { id, epoch: self.last_epoch }
    }

    fn replace_id(&mut self, id: i64) {
        self.previous_id = std::mem::replace(&mut self.producer, Producer { id, epoch: 0 }).id;
    }

    /// `None` if an open transaction has to be aborted first. `expected` is the producer that raises its own epoch.
    pub(super) fn init(
        &mut self,
        timeout_ms: i32,
        expected: Option<Producer>,
        spare_id: i64,
    ) -> Result<Option<Producer>, ErrorCode> {
        let is_retry = expected.is_some_and(|expected| self.succeeds(expected));
        if self.producer.epoch >= 0
            && expected.is_some_and(|expected| expected != self.producer)
            && (!is_retry || self.state == State::Ongoing)
        {
            return Err(ErrorCode::ProducerFenced);
        }
        match self.state {
            State::PrepareCommit | State::PrepareAbort => return Err(ErrorCode::ConcurrentTransactions),
            State::Ongoing => {
                self.fence();
                self.last_epoch = expected.map_or(-1, |expected| expected.epoch);
                return Ok(None);
            }
            State::Empty | State::CompleteCommit | State::CompleteAbort => {}
        }
        if !is_retry {
            self.last_epoch = if expected.is_some() { self.producer.epoch } else { -1 };
            self.producer.epoch = self.producer.epoch.saturating_add(1);
        }
        if self.producer.epoch > LAST_EPOCH {
            self.replace_id(spare_id);
        }
        (self.state, self.timeout_ms, self.started_at) = (State::Empty, timeout_ms, -1);
        Ok(Some(self.producer))
    }

    fn check_producer(&self, producer: Producer) -> Result<(), ErrorCode> {
        match producer {
            Producer { id, .. } if id != self.producer.id => Err(ErrorCode::InvalidProducerIdMapping),
            Producer { epoch, .. } if epoch != self.producer.epoch || epoch > LAST_EPOCH => {
                Err(ErrorCode::ProducerFenced)
            }
            _ => Ok(()),
        }
    }

    /// Returns whether it has changed.
    pub(super) fn add_partitions(
        &mut self,
        request: &AddPartitions,
        has_room: bool,
        now: i64,
    ) -> Result<bool, ErrorCode> {
        if self.state.is_prepared() && request.producer == (Producer { id: self.next_id, epoch: 0 }) {
            return Err(ErrorCode::ConcurrentTransactions);
        }
        self.check_producer(request.producer)?;
        let has = |(topic, index): &(String, i32)| {
            self.partitions.get(topic).is_some_and(|indexes| indexes.contains(index))
        };
        match self.state {
            State::PrepareCommit | State::PrepareAbort => return Err(ErrorCode::ConcurrentTransactions),
            State::Ongoing if request.partitions.iter().all(has) => return Ok(false),
            _ if request.verify_only => return Err(ErrorCode::TransactionAbortable),
            _ if !has_room => return Err(ErrorCode::CoordinatorNotAvailable),
            State::Ongoing => {}
            State::Empty | State::CompleteCommit | State::CompleteAbort => self.begin(now),
        }
        for (topic, index) in &request.partitions {
            self.partitions.entry(topic.clone()).or_default().insert(*index);
        }
        Ok(true)
    }

    /// The producer has the present epoch, so nobody may ask for the last bump again.
    fn begin(&mut self, now: i64) {
        self.last_epoch = -1;
        (self.state, self.started_at, self.number) = (State::Ongoing, now, self.number.saturating_add(1));
    }

    /// Returns what the producer goes on with, and whether anything has changed.
    pub(super) fn end(
        &mut self,
        producer: Producer,
        commits: bool,
        bumps: bool,
        spare_id: i64,
        now: i64,
    ) -> Result<(Producer, bool), ErrorCode> {
        let has_ended = !matches!(self.state, State::Empty | State::Ongoing);
        let is_retry = has_ended && if bumps { self.succeeds(producer) } else { producer == self.producer };
        if !is_retry {
            self.check_producer(producer)?;
        }
        match self.state {
            // Its commit has lost the race against its timeout. Clients recover from this error, not from INVALID_TXN_STATE.
            _ if is_retry && bumps && commits && !self.state.commits() => Err(ErrorCode::ProducerFenced),
            _ if is_retry && commits != self.state.commits() => Err(ErrorCode::InvalidTxnState),
            State::PrepareCommit | State::PrepareAbort => Err(ErrorCode::ConcurrentTransactions),
            // A timeout has used up the last epoch.
            _ if is_retry && bumps && self.producer.epoch > LAST_EPOCH => {
                self.replace_id(spare_id);
                Ok((self.producer, true))
            }
            _ if is_retry => Ok((self.producer, false)),
            State::Ongoing => Ok((self.prepare(commits, bumps, spare_id), true)),
            // The producer cannot know whether any of its writes has reached the coordinator.
            _ if bumps && !commits => {
                self.begin(now);
                Ok((self.prepare(false, true, spare_id), true))
            }
            _ => Err(ErrorCode::InvalidTxnState),
        }
    }

    fn prepare(&mut self, commits: bool, bumps: bool, spare_id: i64) -> Producer {
        (self.state, self.bumps) = (if commits { State::PrepareCommit } else { State::PrepareAbort }, bumps);
        if bumps {
            (self.last_epoch, self.producer.epoch) =
                (self.producer.epoch, self.producer.epoch.saturating_add(1));
        }
        if self.producer.epoch <= LAST_EPOCH {
            return self.producer;
        }
        self.next_id = spare_id;
        Producer { id: spare_id, epoch: 0 }
    }

    /// Aborts an open transaction under a new epoch, at which the partitions refuse its producer.
    pub(super) fn fence(&mut self) {
        self.prepare(false, true, -1);
    }

    pub(super) fn complete(&mut self) {
        self.state = if self.state.commits() { State::CompleteCommit } else { State::CompleteAbort };
        self.partitions.clear();
        if let next_id @ 0.. = std::mem::replace(&mut self.next_id, -1) {
            self.replace_id(next_id);
        }
    }
}
