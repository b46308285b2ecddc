//! One coordinator and its partition.
//!
//! Records gather in batches, of which one is written at a time. A reply joins the last batch, so it
//! leaves only once all that it saw is committed. After a failed write every reply that waits is an
//! error, and the coordinator is loaded again. A load ends once the whole log is committed.

use std::collections::VecDeque;

use super::load::{self, Loaded};
use super::{Call, Machine, Recipient};
use crate::broker::coordinator::group::{Effects, Origin, Surroundings, Waiter};
use crate::broker::ids::Target;
use crate::broker::reply::{Answer, ReadOutcome, ReplyTo};
use crate::broker::shard::services::Services;
use crate::broker::shard::{Acks, Message, PartitionRequest, ReadRequest, Reader};
use crate::io::random::HashMap;
use crate::protocol::ErrorCode;
use crate::protocol::batch::HEADER_LEN;
use crate::protocol::compression::Codec;
use crate::protocol::records::BatchBuilder;
use crate::protocol::validate::ValidBatch;

/// A batch of this size takes the records of no further step.
const BATCH_BYTES: usize = 512 << 10;
/// The buffers of a batch up to this size are used again.
const SPARE_BYTES: usize = 4 << 10;
/// How much of the log a worker replays at a time.
const LOAD_BYTES: usize = 4 << 20;
/// Timeouts and sweeps take this many steps in a turn.
const STEPS_IN_A_TURN: usize = 16;
/// While this many batches wait, so does every request and timeout, since any may make a large record.
const BACKLOG: usize = 4;
/// The pause before loading again. After a failed write requests wait it out, which slows retries.
const REST_AFTER_WRITE_MS: i64 = 500;
const REST_AFTER_LOAD_MS: i64 = 5000;
/// The partition takes over only once its last write as a follower has ended.
const REST_BEFORE_LEADING_MS: i64 = 5;
/// How long a batch waits for the followers, as Kafka's `offsets.commit.timeout.ms`.
const COMMIT_TIMEOUT_MS: i32 = 5000;

enum Phase<M> {
    Resting {
        until: i64,
        refuses: bool,
    },
    /// It holds the coordinator so far, unless a worker has that.
    Loading(Option<M>),
    Serving(M),
}

struct Batch<R> {
    records: BatchBuilder,
    origin: Origin,
    replies: Vec<(Waiter, R)>,
    /// Its size, once it is on its way to the log.
    sent: Option<usize>,
}

impl<R> Default for Batch<R> {
    fn default() -> Self {
        Self {
            records: BatchBuilder::default(),
            origin: Origin::Coordinator,
            replies: Vec::new(),
            sent: None,
        }
    }
}

pub(super) struct Seat<M: Machine> {
    target: Target,
    /// Tells it from earlier seats of the partition.
    pub number: u32,
    /// The leader epoch of its partition, which may rise while this broker goes on leading.
    epoch: i32,
    phase: Phase<M>,
    /// Requests that wait for the load or the backlog. Each connection has few.
    queued: VecDeque<Call<M>>,
    waiters: HashMap<Waiter, Recipient<M::Reply>>,
    waiters_made: u64,
    batches: VecDeque<Batch<M::Reply>>,
    /// These two are empty between steps, and kept for their capacity.
    effects: Effects<M::Reply>,
    spare: Batch<M::Reply>,
}

impl<M: Machine> Seat<M> {
    pub fn new(target: Target, number: u32) -> Self {
        let (queued, waiters, batches, effects, spare) = Default::default();
        Self {
            target,
            number,
            epoch: -1,
            phase: Phase::Resting { until: 0, refuses: false },
            queued,
            waiters,
            waiters_made: 0,
            batches,
            effects,
            spare,
        }
    }

    pub fn serving(&self) -> Option<&M> {
        if let Phase::Serving(coordinator) = &self.phase { Some(coordinator) } else { None }
    }

    pub fn bytes(&self) -> usize {
        self.serving().map_or(0, M::bytes)
    }

    pub fn next_wake(&self) -> i64 {
        match &self.phase {
            Phase::Resting { until, .. } => *until,
            Phase::Serving(coordinator) if self.batches.len() < BACKLOG => {
                coordinator.next_wake().unwrap_or(i64::MAX)
            }
            _ => i64::MAX,
        }
    }

    /// The ISR may be large enough again.
    pub fn end_long_rest(&mut self) {
        if let Phase::Resting { until, refuses: true } = &mut self.phase {
            *until = 0;
        }
    }

    pub fn start_sweep(&mut self) {
        if let Phase::Serving(coordinator) = &mut self.phase {
            coordinator.start_sweep();
        }
    }

    pub fn handle(&mut self, call: Call<M>, around: Surroundings, services: &mut Services) {
        match &mut self.phase {
            Phase::Serving(coordinator) if self.batches.len() < BACKLOG => {
                self.waiters_made += 1;
                let waiter = Waiter(self.waiters_made);
                self.waiters.extend(call.reply_to.map(|to| (waiter, to)));
                coordinator.handle(call.request, waiter, around, &mut self.effects);
                self.take_effects(services);
            }
            Phase::Resting { refuses: true, .. } => {
                call.refuse(ErrorCode::CoordinatorNotAvailable, self.target.key, services)
            }
            _ => self.queued.push_back(call),
        }
    }

    pub fn advance(
        &mut self,
        (log_start_offset, epoch): (i64, i32),
        around: Surroundings,
        services: &mut Services,
    ) {
        self.epoch = epoch;
        if let Phase::Serving(coordinator) = &mut self.phase {
            coordinator.take_epoch(epoch);
        }
        if matches!(self.phase, Phase::Resting { until, .. } if until <= around.now.steady_ms) {
            self.phase = Phase::Loading(Some(M::new(&services.settings, epoch)));
            self.read_from(log_start_offset, services);
        }
        for _ in 0..STEPS_IN_A_TURN {
            let Phase::Serving(coordinator) = &mut self.phase else { return };
            if self.batches.len() >= BACKLOG || !coordinator.advance(around, &mut self.effects) {
                return;
            }
            self.take_effects(services);
        }
    }

    fn take_effects(&mut self, services: &mut Services) {
        let effects = &mut self.effects;
        effects.notes.drain(..).for_each(|note| tracing::info!(target: "spool::repeated", "{note}"));
        let origin = std::mem::take(&mut effects.origin);
        let is_marker = matches!(origin, Origin::Marker(_));
        let is_closed = |last: &Batch<_>| {
            last.sent.is_some() || last.records.bytes() >= BATCH_BYTES || last.origin != origin
        };
        if is_marker || (!effects.records.is_empty() && self.batches.back().is_none_or(is_closed)) {
            self.batches.push_back(Batch { origin, ..std::mem::take(&mut self.spare) });
        }
        match self.batches.back_mut() {
            Some(last) => {
                for (key, value) in effects.records.drain(..) {
                    last.records.push(services.now.wall_ms, Some(&key), value.as_deref());
                }
                last.replies.append(&mut effects.replies);
                effects.records.shrink_to(64);
            }
            None => send::<M>(&mut self.waiters, effects.replies.drain(..), self.target, services),
        }
    }

    fn ask(&self, request: impl FnOnce(ReplyTo) -> PartitionRequest, services: &mut Services) {
        let reply_to =
            ReplyTo::Coordinator { shard: services.id, key: self.target.key, instance: self.number };
        services.outbox().ask(self.target, request(reply_to));
    }

    pub fn has_batch_to_write(&self) -> bool {
        self.batches.front().is_some_and(|first| first.sent.is_none())
    }

    pub fn write(&mut self, services: &mut Services) {
        let Some(first) = self.batches.front_mut().filter(|first| first.sent.is_none()) else { return };
        let batch = if let Origin::Marker(marker) = first.origin {
            marker.batch(services.now.wall_ms)
        } else {
            let mut bytes = Vec::with_capacity(HEADER_LEN + first.records.bytes());
            let mut header = first.records.finish(Codec::None, &mut bytes).expect("nothing is compressed");
            if let Origin::Transaction(producer) = first.origin {
                header.set_transaction(producer, false);
                header.crc = header.checksum(&bytes[HEADER_LEN..]);
            }
            ValidBatch::own(header, bytes.into())
        };
        first.sent = Some(batch.header.size);
        let acks = Acks::Committed { timeout_ms: COMMIT_TIMEOUT_MS };
        self.ask(|reply_to| PartitionRequest::Append(reply_to, batch, acks), services);
    }

    fn read_from(&self, offset: i64, services: &mut Services) {
        let read = ReadRequest {
            offset,
            max_bytes: LOAD_BYTES,
            leader_epoch: -1,
            watch: false,
            reader: Reader::Coordinator,
        };
        self.ask(|reply_to| PartitionRequest::Read(reply_to, read), services);
    }

    pub fn absorb(&mut self, answer: Answer, around: Surroundings, services: &mut Services) {
        match answer {
            Answer::Appended(Ok(_)) => {
                let mut written = self.batches.pop_front().expect("a batch was being written");
                send::<M>(&mut self.waiters, written.replies.drain(..), self.target, services);
                if written.sent.take().is_some_and(|size| size <= SPARE_BYTES)
                    && written.replies.capacity() <= 16
                {
                    self.spare = written;
                }
                self.serve_queued(around, services);
            }
            // The disk has failed, which the partition has logged, or too few replicas have the batch.
            Answer::Appended(Err(_)) => {
                self.close(services);
                self.phase =
                    Phase::Resting { until: around.now.steady_ms + REST_AFTER_WRITE_MS, refuses: false };
            }
            Answer::Read(Ok(outcome)) => self.replay(outcome, around, services),
            Answer::Read(Err(ErrorCode::NotLeaderOrFollower)) => {
                self.close(services);
                self.phase =
                    Phase::Resting { until: around.now.steady_ms + REST_BEFORE_LEADING_MS, refuses: false };
            }
            Answer::Read(Err(code)) => {
                self.loaded(Err(format!("its partition answers {code}")), around, services)
            }
            _ => unreachable!("a coordinator only reads and appends"),
        }
    }

    fn replay(&mut self, outcome: ReadOutcome, around: Surroundings, services: &mut Services) {
        let Phase::Loading(Some(mut coordinator)) = std::mem::replace(&mut self.phase, Phase::Loading(None))
        else {
            unreachable!("only a load reads")
        };
        if let Some(located) = outcome.records {
            let (Target { owner, key }, seat, mailboxes) =
                (self.target, self.number, services.mailboxes.clone());
            return services.workers.compute.run(move || {
                let loaded = Box::new(load::replay(coordinator, &located.range));
                mailboxes.post((owner, Message::Command(M::loaded(key, seat, loaded))));
            });
        }
        coordinator.take_epoch(self.epoch);
        coordinator.resume(around, &mut self.effects);
        self.phase = Phase::Serving(coordinator);
        self.take_effects(services);
        self.serve_queued(around, services);
    }

    fn serve_queued(&mut self, around: Surroundings, services: &mut Services) {
        let share = around.room + self.bytes() as isize;
        while self.batches.len() < BACKLOG
            && let Some(call) = self.queued.pop_front()
        {
            self.handle(call, Surroundings { room: share - self.bytes() as isize, ..around }, services);
        }
    }

    pub fn loaded(&mut self, loaded: Loaded<M>, around: Surroundings, services: &mut Services) {
        match loaded {
            Ok((coordinator, next_offset)) => {
                self.phase = Phase::Loading(Some(coordinator));
                self.read_from(next_offset, services);
            }
            Err(why) => {
                tracing::error!(target: "spool::repeated", "cannot load a coordinator from {}: {why}; trying again", M::TOPIC);
                self.close(services);
                self.phase =
                    Phase::Resting { until: around.now.steady_ms + REST_AFTER_LOAD_MS, refuses: true };
            }
        }
    }

    /// Forgets the coordinator, and tells everyone who waits to look for the coordinator again.
    pub fn close(&mut self, services: &mut Services) {
        if let Phase::Serving(coordinator) = std::mem::replace(&mut self.phase, Phase::Loading(None)) {
            coordinator.resign(&mut self.effects);
        }
        let replies =
            self.batches.drain(..).flat_map(|batch| batch.replies).chain(self.effects.replies.drain(..));
        let refusals = replies.map(|(waiter, reply)| (waiter, M::refused(reply, ErrorCode::NotCoordinator)));
        send::<M>(&mut self.waiters, refusals, self.target, services);
        self.queued
            .drain(..)
            .for_each(|call| call.refuse(ErrorCode::NotCoordinator, self.target.key, services));
        M::closed(self.target.key, services);
    }
}

fn send<M: Machine>(
    waiters: &mut HashMap<Waiter, Recipient<M::Reply>>,
    replies: impl Iterator<Item = (Waiter, M::Reply)>,
    target: Target,
    services: &mut Services,
) {
    replies.for_each(|(waiter, reply)| M::deliver(reply, waiters.remove(&waiter), target.key, services));
}
