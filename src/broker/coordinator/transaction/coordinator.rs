//! The transactional ids of one partition: loading them, their timeouts and expiry, and the requests that wait.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use super::{Answer, Effects, Reply, Request, State, Transaction, record};
use crate::broker::coordinator::state_machine::{
    Environment, Limits, Markers, Partitions, StateMachine, StoredRecord, Waiter,
};
use crate::broker::reply::{self, Verified};
use crate::cluster::controller::TRANSACTIONS_TOPIC;
use crate::config::{Settings, TransactionSettings};
use crate::metrics::{Counter, ShardMetrics};
use crate::protocol::frame::RequestHeader;
use crate::protocol::marker::Marker;
use crate::protocol::wire::Malformed;
use crate::protocol::{ErrorCode, excerpt};

const NEVER: i64 = i64::MAX;
/// What an id is taken to cost, besides its name and its partitions.
const ID_BYTES: usize = 400;
/// Open transactions may go this far beyond the memory that new ids may take, so that they can still end.
const SLACK_BYTES: isize = 16 << 20;
/// A request that finds its id's markers on their way waits this long for them, if few others do. A client
/// that is told to try again would pause for longer than they take.
const HOLD_MS: i64 = 100;
const MAX_HELD: usize = 256;
/// How many ids one step of a sweep looks at.
const SWEPT_AT_ONCE: usize = 64;

struct Entry {
    transaction: Transaction,
    /// Its place in `Coordinator::timers`: when it times out, or when those that are held are answered.
    wake_at: i64,
    held: Vec<(Waiter, Request)>,
}

pub struct Coordinator {
    settings: TransactionSettings,
    /// The leader epoch of its partition.
    epoch: i32,
    entries: BTreeMap<Arc<str>, Entry>,
    timers: BTreeSet<(i64, Arc<str>)>,
    /// The last id that the pass over all has looked at, while one is under way.
    sweep: Option<Bound<Arc<str>>>,
    bytes: usize,
}

fn bytes_of(id: &str, transaction: &Transaction) -> usize {
    let partitions =
        transaction.partitions.iter().map(|(topic, indexes)| 160 + topic.len() + 12 * indexes.len());
    ID_BYTES + id.len() + partitions.sum::<usize>()
}

impl StateMachine for Coordinator {
    type Request = Request;
    type Reply = Reply;
    const TOPIC: &'static str = TRANSACTIONS_TOPIC;

    fn limits(Settings { transactions, .. }: &Settings) -> Limits {
        Limits { memory_bytes: transactions.memory_bytes, sweep_interval_ms: transactions.expiry_interval_ms }
    }

    fn memory_gauge(metrics: &ShardMetrics) -> &Counter {
        &metrics.transaction_memory
    }

    fn create(settings: &Settings, _: u128) -> Self {
        let (entries, timers) = Default::default();
        Self { settings: settings.transactions, epoch: -1, entries, timers, sweep: None, bytes: 0 }
    }

    /// The epoch can rise over the same log. Another broker may have led in between, unseen by this one, and
    /// written markers that fence the old epoch.
    fn set_leader_epoch(&mut self, epoch: i32) {
        self.epoch = epoch;
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn replay(&mut self, stored: StoredRecord) -> Result<(), Malformed> {
        match record::decode(stored.key, stored.value)? {
            Some((id, Some(transaction))) => {
                drop(self.entries.insert(id.into(), Entry { transaction, wake_at: NEVER, held: Vec::new() }))
            }
            Some((id, None)) => drop(self.entries.remove(id)),
            None => {}
        }
        Ok(())
    }

    fn resume(&mut self, env: Environment, effects: &mut Effects) {
        self.bytes = self.entries.iter().map(|(id, entry)| bytes_of(id, &entry.transaction)).sum();
        let open = self.entries.iter().filter(|(_, entry)| entry.transaction.state.is_open());
        for id in open.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.follow_up(&id, State::Empty, env, effects);
        }
    }

    fn resign(self, effects: &mut Effects) {
        let held = self.entries.into_values().flat_map(|entry| entry.held);
        effects.replies.extend(held.map(|(waiter, _)| (waiter, Err(ErrorCode::NotCoordinator))));
    }

    fn handle(&mut self, request: Request, waiter: Waiter, env: Environment, effects: &mut Effects) {
        let may_wait =
            matches!(request, Request::Init { .. } | Request::AddPartitions(_) | Request::End { .. });
        let has_to_wait = |entry: &&mut Entry| {
            may_wait && entry.transaction.state.is_prepared() && entry.held.len() < MAX_HELD
        };
        let Some(entry) = self.entries.get_mut(request.id()).filter(has_to_wait) else {
            let reply = self.serve(request, env, effects);
            return effects.replies.push((waiter, reply));
        };
        let id = (entry.held.is_empty()).then(|| request.id().into());
        entry.held.push((waiter, request));
        if let Some(id) = id {
            self.set_timer(&id, env.now.steady_ms + HOLD_MS);
        }
    }

    fn next_wake(&self) -> Option<i64> {
        if self.sweep.is_some() { Some(i64::MIN) } else { self.timers.first().map(|(at, _)| *at) }
    }

    fn start_sweep(&mut self) {
        self.sweep = Some(Bound::Unbounded);
    }

    fn advance(&mut self, env: Environment, effects: &mut Effects) -> bool {
        let Some((_, id)) = self.timers.first().filter(|(at, _)| *at <= env.now.steady_ms).cloned() else {
            return self.sweep.take().map(|after| self.sweep_from(after, env, effects)).is_some();
        };
        self.set_timer(&id, NEVER);
        let transaction = &self.entries[&id].transaction;
        if transaction.state == State::Ongoing {
            effects.notes.push(format!(
                "aborting the transaction of {:?} after its timeout of {} ms",
                excerpt(&id, 300),
                transaction.timeout_ms
            ));
            let _ = self.change(&id, env, effects, |transaction| Ok((transaction.fence(), true)));
        }
        self.release_held(&id, env, effects);
        true
    }

    fn refuse(_: &Request, code: ErrorCode) -> Reply {
        Err(code)
    }

    fn replace(_: Reply, code: ErrorCode) -> Reply {
        Err(code)
    }

    fn answer(reply: Reply, _: Option<RequestHeader>, _: &ShardMetrics) -> reply::Answer {
        reply::Answer::Verified(reply.map(|answer| match answer {
            Answer::Verified(verified) => verified,
            _ => unreachable!("every request but a verification comes from a task"),
        }))
    }
}

impl Coordinator {
    fn serve(&mut self, request: Request, env: Environment, effects: &mut Effects) -> Reply {
        let (now, unknown) = (env.now.wall_ms, ErrorCode::InvalidProducerIdMapping);
        match request {
            Request::List => {
                let outline = |(id, entry): (&Arc<str>, &Entry)| {
                    (id.clone(), Transaction { partitions: Partitions::new(), ..entry.transaction })
                };
                Ok(Answer::Transactions(self.entries.iter().map(outline).collect()))
            }
            _ if request.id().is_empty() => Err(ErrorCode::InvalidRequest),
            Request::Describe(id) => {
                let entry = self.entries.get(&id).ok_or(ErrorCode::TransactionalIdNotFound)?;
                Ok(Answer::Transactions(vec![(id, entry.transaction.clone())]))
            }
            Request::Init { timeout_ms, .. } if !(1..=self.settings.max_timeout_ms).contains(&timeout_ms) => {
                Err(ErrorCode::InvalidTransactionTimeout)
            }
            Request::Init { id, timeout_ms, expected, spare_id } => {
                if !self.entries.contains_key(&id) {
                    self.admit(&id, spare_id, env, effects)?;
                }
                let init = |transaction: &mut Transaction| {
                    Ok((transaction.init(timeout_ms, expected, spare_id)?, true))
                };
                self.change(&id, env, effects, init)?
                    .map(Answer::Producer)
                    .ok_or(ErrorCode::ConcurrentTransactions)
            }
            Request::AddPartitions(request) => {
                let exists = |(topic, index): &(String, i32)| {
                    env.image.topic(topic).is_some_and(|topic| topic.partition(*index).is_some())
                };
                // A marker is not sent to a partition that the coordinator has not heard of.
                if !request.partitions.iter().all(exists) {
                    return Err(ErrorCode::UnknownTopicOrPartition);
                }
                let number = self.change(&request.id, env, effects, |transaction| {
                    transaction
                        .add_partitions(&request, env.room > -SLACK_BYTES, now)
                        .map(|has_changed| (transaction.number, has_changed))
                })?;
                Ok(Answer::Verified(Verified { number, coordinator_epoch: self.epoch }))
            }
            Request::End { id, producer, commits, bumps, spare_id } => {
                let end =
                    |transaction: &mut Transaction| transaction.end(producer, commits, bumps, spare_id, now);
                self.change(&id, env, effects, end).map(Answer::Producer)
            }
            Request::MarkersWritten { id, number } => {
                let transaction = &self.entries.get(&id).ok_or(unknown)?.transaction;
                if transaction.state.is_prepared() && transaction.number == number {
                    self.change(&id, env, effects, |transaction| Ok((transaction.complete(), true)))?;
                    self.release_held(&id, env, effects);
                }
                Ok(Answer::Done)
            }
        }
    }

    fn admit(
        &mut self,
        id: &Arc<str>,
        producer_id: i64,
        env: Environment,
        effects: &mut Effects,
    ) -> Result<(), ErrorCode> {
        if env.room <= 0 {
            effects.notes.push(format!(
                "refused the transactional id {:?}: spool.transaction.memory.bytes is used up",
                excerpt(id, 300)
            ));
            return Err(ErrorCode::CoordinatorNotAvailable);
        }
        let transaction = Transaction::new(producer_id);
        self.bytes += bytes_of(id, &transaction);
        self.entries.insert(id.clone(), Entry { transaction, wake_at: NEVER, held: Vec::new() });
        Ok(())
    }

    /// Lets `act` work on an id, and stores the outcome if `act` says that it has changed.
    fn change<T>(
        &mut self,
        id: &Arc<str>,
        env: Environment,
        effects: &mut Effects,
        act: impl FnOnce(&mut Transaction) -> Result<(T, bool), ErrorCode>,
    ) -> Result<T, ErrorCode> {
        let transaction =
            &mut self.entries.get_mut(id).ok_or(ErrorCode::InvalidProducerIdMapping)?.transaction;
        let (before, bytes) = (transaction.state, bytes_of(id, transaction));
        let (outcome, has_changed) = act(transaction)?;
        if has_changed {
            let after = transaction.state;
            assert!(before.may_become(after), "a transaction goes from {before:?} to {after:?}");
            transaction.updated_at = env.now.wall_ms;
            self.bytes = self.bytes - bytes + bytes_of(id, transaction);
            effects.records.push(record::encode(id, Some(transaction)));
            self.follow_up(id, before, env, effects);
        }
        Ok(outcome)
    }

    /// Has the markers of a decided transaction written, and starts or ends the timeout.
    fn follow_up(&mut self, id: &Arc<str>, before: State, env: Environment, effects: &mut Effects) {
        let transaction = &self.entries[id].transaction;
        if transaction.state == before {
            return;
        }
        if transaction.state.is_prepared() {
            let marker = Marker {
                producer: transaction.producer,
                commits: transaction.state.commits(),
                coordinator_epoch: self.epoch,
            };
            let (number, partitions) = (transaction.number, transaction.partitions.clone());
            effects.markers.push(Markers { id: id.clone(), number, marker, partitions });
        }
        // Another coordinator's clock may have been ahead of this one's.
        let age = env.now.wall_ms.saturating_sub(transaction.started_at).max(0);
        let deadline = env.now.steady_ms + (i64::from(transaction.timeout_ms) - age).max(0);
        self.set_timer(id, if transaction.state == State::Ongoing { deadline } else { NEVER });
    }

    fn set_timer(&mut self, id: &Arc<str>, at: i64) {
        let Some(entry) = self.entries.get_mut(id).filter(|entry| entry.wake_at != at) else { return };
        self.timers.remove(&(std::mem::replace(&mut entry.wake_at, at), id.clone()));
        if at != NEVER {
            self.timers.insert((at, id.clone()));
        }
    }

    fn release_held(&mut self, id: &Arc<str>, env: Environment, effects: &mut Effects) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        for (waiter, request) in std::mem::take(&mut entry.held) {
            let reply = self.serve(request, env, effects);
            effects.replies.push((waiter, reply));
        }
    }

    fn sweep_from(&mut self, after: Bound<Arc<str>>, env: Environment, effects: &mut Effects) {
        let mut expired = Vec::new();
        for (id, Entry { transaction, .. }) in
            self.entries.range((after, Bound::Unbounded)).take(SWEPT_AT_ONCE)
        {
            if !transaction.state.is_open()
                && env.now.wall_ms.saturating_sub(transaction.updated_at) >= self.settings.id_expiration_ms
            {
                self.bytes -= bytes_of(id, transaction);
                expired.push(id.clone());
            }
            self.sweep = Some(Bound::Excluded(id.clone()));
        }
        for id in expired {
            self.entries.remove(&id);
            effects.records.push(record::encode(&id, None));
        }
    }
}
