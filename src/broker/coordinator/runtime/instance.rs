//! One coordinator and its partition.
//!
//! Records gather in batches, of which one is written at a time. A reply joins the last batch, so it
//! leaves only once all that it saw is committed. After a failed write every reply that waits is an
//! error, and the coordinator is loaded again. A load ends once the whole log is committed.

use std::collections::VecDeque;

use super::load::{self, Loaded};
use super::{Call, Input, Kind, Recipient, deliver};
use crate::broker::coordinator::context::{Context, Event};
use crate::broker::coordinator::state_machine::{BatchKind, Effects, Environment, Markers, Waiter};
use crate::broker::ids::PartitionKey;
use crate::broker::replica::{Acks, PartitionRequest, ReadRequest, Reader};
use crate::broker::reply::{Answer, ReadOutcome, ReplyTo};
use crate::io::random::{self, HashMap};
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
/// The backoff before loading again. After a failed write requests wait it out, which slows retries.
const WRITE_BACKOFF_MS: i64 = 500;
const LOAD_BACKOFF_MS: i64 = 5000;
/// The replica begins to lead only once its last write as a follower has ended.
const LEADER_BACKOFF_MS: i64 = 5;
/// How long a batch waits for the followers, as Kafka's `offsets.commit.timeout.ms`.
const COMMIT_TIMEOUT_MS: i32 = 5000;
/// The waiter of a call that has no recipient.
const NOBODY: Waiter = Waiter(0);

enum Phase<M> {
    /// It is loaded at the time `until`. Requests wait for that, unless the last load has failed.
    Unloaded {
        until: i64,
        has_failed: bool,
    },
    /// The partition is being read, and this is the coordinator so far.
    Reading(M),
    /// A worker has the coordinator.
    Replaying,
    Active(M),
}

struct Batch<R> {
    records: BatchBuilder,
    kind: BatchKind,
    /// These two leave once it is committed.
    replies: Vec<(Waiter, R)>,
    markers: Vec<Markers>,
    /// Its size, once it is on its way to the log.
    sent: Option<usize>,
}

impl<R> Default for Batch<R> {
    fn default() -> Self {
        let (records, kind, replies, markers) = Default::default();
        Self { records, kind, replies, markers, sent: None }
    }
}

pub struct Instance<M: Kind> {
    key: PartitionKey,
    /// Tells it from earlier instances of the partition.
    number: u32,
    /// That of its partition, which may rise while this broker goes on leading.
    leader_epoch: i32,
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

impl<M: Kind> Instance<M> {
    pub fn new(key: PartitionKey, number: u32) -> Self {
        let (queued, waiters, waiters_made, batches, effects, spare) = Default::default();
        let phase = Phase::Unloaded { until: 0, has_failed: false };
        Self { key, number, leader_epoch: -1, phase, queued, waiters, waiters_made, batches, effects, spare }
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn active(&self) -> Option<&M> {
        if let Phase::Active(coordinator) = &self.phase { Some(coordinator) } else { None }
    }

    pub fn bytes(&self) -> usize {
        self.active().map_or(0, M::bytes)
    }

    pub fn next_wake(&self) -> i64 {
        match &self.phase {
            Phase::Unloaded { until, .. } => *until,
            Phase::Active(coordinator) if self.batches.len() < BACKLOG => {
                coordinator.next_wake().unwrap_or(i64::MAX)
            }
            _ => i64::MAX,
        }
    }

    /// The metadata has changed, so the ISR may be large enough again.
    pub fn retry_failed_load(&mut self) {
        if let Phase::Unloaded { until, has_failed: true } = &mut self.phase {
            *until = 0;
        }
    }

    pub fn start_sweep(&mut self) {
        if let Phase::Active(coordinator) = &mut self.phase {
            coordinator.start_sweep();
        }
    }

    pub fn handle(&mut self, call: Call<M>, env: Environment, cx: &mut Context) {
        match &mut self.phase {
            Phase::Active(coordinator) if self.batches.len() < BACKLOG => {
                let waiter = call.recipient.map_or(NOBODY, |recipient| {
                    self.waiters_made += 1;
                    self.waiters.insert(Waiter(self.waiters_made), recipient);
                    Waiter(self.waiters_made)
                });
                coordinator.handle(call.request, waiter, env, &mut self.effects);
                self.take_effects(env, cx);
            }
            Phase::Unloaded { has_failed: true, .. } => call.refuse(ErrorCode::CoordinatorNotAvailable, cx),
            _ => self.queued.push_back(call),
        }
    }

    /// Starts the load if it is due, or does some of the coordinator's timeouts and sweep.
    pub fn advance(&mut self, env: Environment, cx: &mut Context) {
        let replica = cx.replica(self.key);
        self.leader_epoch = replica.map_or(-1, |replica| replica.replication().leader_epoch());
        match &mut self.phase {
            Phase::Active(coordinator) => coordinator.set_leader_epoch(self.leader_epoch),
            Phase::Unloaded { until, .. } if *until <= env.now.steady_ms => {
                let log_start = replica.map_or(0, |replica| replica.log().start_offset());
                self.read(M::create(cx.settings(), random::uuid().as_u128()), log_start, cx);
            }
            _ => {}
        }
        for _ in 0..STEPS_IN_A_TURN {
            let Phase::Active(coordinator) = &mut self.phase else { return };
            if self.batches.len() >= BACKLOG || !coordinator.advance(env, &mut self.effects) {
                return;
            }
            self.take_effects(env, cx);
        }
    }

    fn take_effects(&mut self, env: Environment, cx: &mut Context) {
        let effects = &mut self.effects;
        effects.notes.drain(..).for_each(|note| tracing::info!(target: "spool::repeated", "{note}"));
        effects.jobs.drain(..).for_each(|job| cx.spawn_sliced(job));
        let kind = std::mem::take(&mut effects.kind);
        let is_marker = matches!(kind, BatchKind::Marker(_));
        assert!(!is_marker || effects.records.is_empty(), "a marker's batch cannot hold records");
        let is_closed =
            |last: &Batch<_>| last.sent.is_some() || last.records.bytes() >= BATCH_BYTES || last.kind != kind;
        if is_marker || (!effects.records.is_empty() && self.batches.back().is_none_or(is_closed)) {
            self.batches.push_back(Batch { kind, ..std::mem::take(&mut self.spare) });
        }
        let Some(last) = self.batches.back_mut() else {
            send::<M>(&mut self.waiters, effects.replies.drain(..), cx);
            effects.markers.drain(..).for_each(|markers| cx.emit(Event::WriteMarkers(self.key, markers)));
            return;
        };
        for (key, value) in effects.records.drain(..) {
            last.records.push(env.now.wall_ms, Some(&key), value.as_deref());
        }
        last.replies.append(&mut effects.replies);
        last.markers.append(&mut effects.markers);
        effects.records.shrink_to(64);
    }

    fn reply_to(&self, cx: &Context) -> ReplyTo {
        ReplyTo::Coordinator { shard: cx.shard_id(), key: self.key, instance: self.number }
    }

    pub fn has_batch_to_write(&self) -> bool {
        self.batches.front().is_some_and(|first| first.sent.is_none())
    }

    pub fn write(&mut self, cx: &mut Context) {
        let Some(first) = self.batches.front_mut().filter(|first| first.sent.is_none()) else { return };
        assert!(matches!(self.phase, Phase::Active(_)), "a coordinator writes before it has read its log");
        let batch = if let BatchKind::Marker(marker) = first.kind {
            marker.batch(cx.now().wall_ms)
        } else {
            let mut bytes = Vec::with_capacity(HEADER_LEN + first.records.bytes());
            let mut header = first.records.finish(Codec::None, &mut bytes).expect("nothing is compressed");
            if let BatchKind::Transactional(producer) = first.kind {
                header.set_transaction(producer, false);
                header.crc = header.checksum(&bytes[HEADER_LEN..]);
            }
            ValidBatch::own(header, bytes.into())
        };
        first.sent = Some(batch.header.size);
        let acks = Acks::Committed { timeout_ms: COMMIT_TIMEOUT_MS };
        cx.ask(self.key, PartitionRequest::Append(self.reply_to(cx), batch, acks));
    }

    fn read(&mut self, coordinator: M, offset: i64, cx: &mut Context) {
        self.phase = Phase::Reading(coordinator);
        let reader = Reader::Coordinator;
        let read = ReadRequest { offset, max_bytes: LOAD_BYTES, leader_epoch: -1, watch: false, reader };
        cx.ask(self.key, PartitionRequest::Read(self.reply_to(cx), read));
    }

    pub fn handle_answer(&mut self, answer: Answer, env: Environment, cx: &mut Context) {
        match answer {
            Answer::Appended(Ok(_)) => {
                let mut written = self.batches.pop_front().expect("a batch was being written");
                let size = written.sent.take().expect("only a batch that was sent can be committed");
                send::<M>(&mut self.waiters, written.replies.drain(..), cx);
                written.markers.drain(..).for_each(|markers| cx.emit(Event::WriteMarkers(self.key, markers)));
                if size <= SPARE_BYTES && written.replies.capacity() <= 16 {
                    self.spare = written;
                }
                self.serve_queued(env, cx);
            }
            // The disk has failed, which the partition has logged, or too few replicas have the batch.
            Answer::Appended(Err(_)) => self.back_off(WRITE_BACKOFF_MS, false, cx),
            Answer::Read(Ok(outcome)) => self.replay(outcome, env, cx),
            Answer::Read(Err(ErrorCode::NotLeaderOrFollower)) => self.back_off(LEADER_BACKOFF_MS, false, cx),
            Answer::Read(Err(code)) => self.fail_load(&format!("its partition answers {code}"), cx),
            _ => unreachable!("a coordinator only reads and appends"),
        }
    }

    fn replay(&mut self, outcome: ReadOutcome, env: Environment, cx: &mut Context) {
        let Phase::Reading(mut coordinator) = std::mem::replace(&mut self.phase, Phase::Replaying) else {
            unreachable!("only a load reads")
        };
        if let Some(located) = outcome.records {
            let (key, number) = (self.key, self.number);
            return cx.compute(move || {
                M::command(key, Input::Loaded(number, load::replay(coordinator, &located.range)))
            });
        }
        coordinator.set_leader_epoch(self.leader_epoch);
        coordinator.resume(env, &mut self.effects);
        self.phase = Phase::Active(coordinator);
        self.take_effects(env, cx);
        self.serve_queued(env, cx);
    }

    fn serve_queued(&mut self, env: Environment, cx: &mut Context) {
        let share = env.room + self.bytes() as isize;
        while self.batches.len() < BACKLOG
            && let Some(call) = self.queued.pop_front()
        {
            self.handle(call, Environment { room: share - self.bytes() as isize, ..env }, cx);
        }
    }

    pub fn handle_loaded(&mut self, loaded: Loaded<M>, _: Environment, cx: &mut Context) {
        assert!(matches!(self.phase, Phase::Replaying), "a partition has two coordinators");
        match loaded {
            Ok((coordinator, next_offset)) => self.read(coordinator, next_offset, cx),
            Err(why) => self.fail_load(&why, cx),
        }
    }

    fn fail_load(&mut self, why: &str, cx: &mut Context) {
        tracing::error!(target: "spool::repeated", "cannot load a coordinator from {}: {why}; trying again", M::TOPIC);
        self.back_off(LOAD_BACKOFF_MS, true, cx);
    }

    fn back_off(&mut self, ms: i64, has_failed: bool, cx: &mut Context) {
        self.close(cx);
        self.phase = Phase::Unloaded { until: cx.now().steady_ms + ms, has_failed };
    }

    /// Forgets the coordinator, and tells everyone who waits to look for the coordinator again.
    pub fn close(&mut self, cx: &mut Context) {
        let unloaded = Phase::Unloaded { until: i64::MAX, has_failed: false };
        if let Phase::Active(coordinator) = std::mem::replace(&mut self.phase, unloaded) {
            coordinator.resign(&mut self.effects);
        }
        let replies =
            self.batches.drain(..).flat_map(|batch| batch.replies).chain(self.effects.replies.drain(..));
        let refusals = replies.map(|(waiter, reply)| (waiter, M::replace(reply, ErrorCode::NotCoordinator)));
        send::<M>(&mut self.waiters, refusals, cx);
        assert!(self.waiters.is_empty(), "a coordinator of {} has left a request without a reply", M::TOPIC);
        self.queued.drain(..).for_each(|call| call.refuse(ErrorCode::NotCoordinator, cx));
        cx.emit(Event::CancelMarkers(self.key));
    }
}

fn send<M: Kind>(
    waiters: &mut HashMap<Waiter, Recipient<M::Reply>>,
    replies: impl Iterator<Item = (Waiter, M::Reply)>,
    cx: &mut Context,
) {
    for (waiter, reply) in replies.filter(|(waiter, _)| *waiter != NOBODY) {
        deliver::<M>(reply, waiters.remove(&waiter).expect("a request gets one reply"), cx);
    }
}
