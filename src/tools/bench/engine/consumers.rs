//! One thread's consumers. Like Kafka's own, each has one Fetch request in flight to each of its leaders.
//!
//! A reader has every partition. A member of a group has a range of them, and fetch sessions.

use std::sync::atomic::Ordering::Relaxed;

use kafka_protocol::messages::ApiKey;

use super::links::{Links, Role};
use super::reading::{Cursor, Expected};
use super::shared::{Clock, Routing, Shared};
use super::stamp::{Due, STAMP_BYTES, Salt};
use super::tally::{Direction, Tally};
use super::{Assignment, Job};
use crate::client::Need;
use crate::protocol::ErrorCode;
use crate::protocol::batch::batches;
use crate::protocol::wire::{Reader, Writer};
use crate::security::Operation;
use crate::tools::bench::result::{Check, Measure};
use crate::tools::bench::{Result, fail};

/// The first version that allows zstd.
pub const FETCH_VERSION: i16 = 10;
/// The defaults of Kafka's consumer.
const MAX_WAIT_MS: i32 = 500;
const MAX_REPLY_BYTES: u64 = 50 << 20;
/// The epochs that ask for no fetch session, and for a new one.
const NO_SESSION: i32 = -1;
const NEW_SESSION: i32 = 0;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// From this broker.
    Fetching(usize),
    /// After an error, until the routing is fresh.
    Unrouted,
    /// After `OFFSET_OUT_OF_RANGE`, until the log's start is known.
    OutOfRange,
    Done,
}

struct Consumer {
    assignment: Assignment,
    /// For each partition of the assignment.
    cursors: Vec<(Cursor, State)>,
    pauses: bool,
}

#[derive(Default)]
struct Link {
    /// Indexes into the consumer's cursors.
    partitions: Vec<u32>,
    /// Those whose position the session has not been told.
    moved: Vec<u32>,
    session_id: i32,
    /// Of the next request. It is that of a new session whenever `partitions` has changed.
    epoch: i32,
    turn: usize,
    asked_at: u64,
}

pub struct Consumers<'a> {
    shared: &'a Shared<'a>,
    consumers: Vec<Consumer>,
    links: Vec<Link>,
    expected: Expected,
    /// The counts of the check, for the passes that have ended.
    settled: Check,
    scratch: Vec<u8>,
}

impl<'a> Consumers<'a> {
    pub fn new(shared: &'a Shared<'a>, numbers: &[u32]) -> Self {
        let (load, threads) = (shared.plan.load, shared.ledger().streams[0].len());
        let consumer = |&number| {
            let assignment = shared.plan.assignment_of(number);
            let cursors =
                assignment.partitions.clone().map(|_| (Cursor::new(threads), State::Unrouted)).collect();
            Consumer {
                pauses: assignment.group % load.subscriptions() < load.paused_groups(),
                assignment,
                cursors,
            }
        };
        let shortest = if load.payload_file.is_some() { STAMP_BYTES } else { shared.values.longest() };
        Self {
            shared,
            consumers: numbers.iter().map(consumer).collect(),
            links: Vec::new(),
            expected: Expected {
                producers: load.producers(),
                value_bytes: shortest..=shared.values.longest(),
            },
            settled: Check::default(),
            scratch: Vec::new(),
        }
    }

    fn ask(&mut self, links: &mut Links, index: usize, clock: &Clock, tally: &Tally) {
        let (plan, link) = (self.shared.plan, &mut self.links[index]);
        let consumer = &self.consumers[index % self.consumers.len()];
        let is_paused =
            consumer.pauses && tally.phases.is_some_and(|it| (it.paused..it.resumed).contains(&clock.now()));
        if link.partitions.is_empty() || is_paused {
            return;
        }
        let Some(socket) = links.with_room(index, 1) else { return };
        let epoch = if plan.load.clients.is_some() { link.epoch } else { NO_SESSION };
        if epoch <= NEW_SESSION {
            // A full reply starves the partitions at its end, so they take turns at the front.
            link.turn += 1;
            link.moved.clone_from(&link.partitions);
            link.moved.rotate_left(link.turn % link.partitions.len());
        }
        socket.add_with((ApiKey::Fetch, FETCH_VERSION), true, |out| {
            let (mut body, first) = (Writer::new(out, false), consumer.assignment.partitions.start);
            let (replica_id, min_bytes, max_bytes) =
                (-1, 1, MAX_REPLY_BYTES.max(plan.load.fetch_bytes) as i32);
            [replica_id, MAX_WAIT_MS, min_bytes, max_bytes].into_iter().for_each(|field| body.i32(field));
            let read_uncommitted = 0;
            body.raw(&[read_uncommitted]);
            body.i32(link.session_id);
            body.i32(epoch);
            body.array_len(link.moved.len().min(1));
            if !link.moved.is_empty() {
                body.string(plan.topic_of(first).as_bytes());
                body.array(link.moved.drain(..), |at, body| {
                    let (leader_epoch, log_start_offset) = (-1, -1);
                    body.u32((first + at) % plan.load.partitions);
                    body.i32(leader_epoch);
                    body.i64(consumer.cursors[at as usize].0.position);
                    body.i64(log_start_offset);
                    body.i32(plan.load.fetch_bytes as i32);
                });
            }
            let forgotten_topics = 0;
            body.array_len(forgotten_topics);
        });
        (link.epoch, link.asked_at) = (link.epoch.checked_add(1).unwrap_or(1), clock.now());
        links.flush(index);
    }

    /// Takes a partition off its link.
    fn stop_fetching(&mut self, index: usize, at: u32, state: State) {
        let (client, link) = (index % self.consumers.len(), &mut self.links[index]);
        self.consumers[client].cursors[at as usize].1 = state;
        link.partitions.retain(|other| *other != at);
        link.epoch = NEW_SESSION;
    }

    fn take_error(&mut self, index: usize, at: u32, error: ErrorCode) -> Result<()> {
        let (plan, consumer) = (self.shared.plan, &self.consumers[index % self.consumers.len()]);
        let (partition, offset) =
            (consumer.assignment.partitions.start + at, consumer.cursors[at as usize].0.position);
        let trouble =
            format!("fetching partition {} at offset {offset}: {error}", partition % plan.load.partitions);
        if error == ErrorCode::OffsetOutOfRange {
            self.stop_fetching(index, at, State::OutOfRange);
            self.shared.needs_log_starts.store(true, Relaxed);
        } else if error.is_retriable() {
            self.stop_fetching(index, at, State::Unrouted);
        } else {
            let advice = Need::explain(error, &[Need::Topic(Operation::Read, plan.topic_of(partition))]);
            fail!("{trouble}{}", advice.map(|advice| format!("; {advice}")).unwrap_or_default());
        }
        self.shared.report_trouble(trouble);
        Ok(())
    }

    /// Returns the count of good records, and the bytes of their batches.
    fn take_batches(
        &mut self,
        index: usize,
        at: u32,
        data: &[u8],
        now: u64,
        tally: &mut Tally,
    ) -> Result<(u64, u64)> {
        let (shared, client) = (self.shared, index % self.consumers.len());
        let Consumer { assignment, cursors, pauses } = &mut self.consumers[client];
        let (cursor, partition) = (&mut cursors[at as usize].0, assignment.partitions.start + at);
        let (checks, before) = ((&self.expected, Salt::new(shared.run, partition)), cursor.position);
        // How long a record lay in a backlog says nothing of the broker.
        let backlog = tally.phases.filter(|phases| *pauses && now >= phases.paused);
        let is_drained_whole = shared.plan.load.clients.as_ref().is_some_and(|it| it.drain_percent == 100);
        let (mut records, mut bytes) = (0, 0);
        for batch in batches(data) {
            let (header, batch) = batch?;
            let earlier = records;
            cursor.read((&header, batch), checks, now, &mut self.scratch, |due, count| {
                records += count;
                if backlog.is_none_or(|phases| due.first >= phases.drained && is_drained_whole) {
                    tally.time(Measure::EndToEnd, due, now, count);
                }
            });
            bytes += if records > earlier { batch.len() as u64 } else { 0 };
        }
        if cursor.position != before {
            self.links[index].moved.push(at);
            shared.note_position(assignment.group, partition, cursor.position);
        }
        // A cached backlog is read over and over, and a cold one once.
        if let Job::Replay(backlog) = shared.plan.job
            && let end = backlog.ends[partition as usize]
            && cursor.position >= end
        {
            self.settled.add(cursor.pass.settle(&backlog.ledger.streams[partition as usize], true));
            cursor.position = 0;
            // An empty partition would otherwise hold every request for the whole of its wait.
            if shared.plan.load.cold || end == 0 {
                self.stop_fetching(index, at, State::Done);
            }
        }
        Ok((records, bytes))
    }

    fn each_cursor(&self) -> impl Iterator<Item = (u32, &(Cursor, State))> {
        self.consumers
            .iter()
            .flat_map(|consumer| consumer.assignment.partitions.clone().zip(&consumer.cursors))
    }
}

impl Role for Consumers<'_> {
    fn activity(&self) -> &'static str {
        "fetching"
    }

    fn clients(&self) -> usize {
        self.consumers.len()
    }

    fn route(&mut self, routing: &Routing) {
        let clients = self.consumers.len();
        self.links.resize_with(routing.brokers.len() * clients, Link::default);
        for (client, consumer) in self.consumers.iter_mut().enumerate() {
            let mut led = vec![Vec::new(); routing.brokers.len()];
            for (at, (cursor, state)) in
                (0..).zip(&mut consumer.cursors).filter(|(_, it)| it.1 != State::Done)
            {
                let partition = consumer.assignment.partitions.start + at;
                let start = routing.log_starts.get(partition as usize).copied().unwrap_or(0);
                if *state == State::OutOfRange && start > cursor.position {
                    let expired = (start - std::mem::replace(&mut cursor.position, start)) as u64;
                    cursor.pass.counts.expired += expired;
                    self.shared.note_read(expired, consumer.pauses);
                    self.shared.note_position(consumer.assignment.group, partition, start);
                }
                let leader = routing.leaders[partition as usize];
                *state = leader.map_or(State::Unrouted, State::Fetching);
                if let Some(broker) = leader {
                    led[broker].push(at);
                }
            }
            for (link, led) in self.links[client..].iter_mut().step_by(clients).zip(led) {
                if link.partitions != led {
                    (link.partitions, link.epoch) = (led, NEW_SESSION);
                }
            }
        }
    }

    fn needed(&self, broker: usize, client: usize) -> bool {
        !self.links[broker * self.consumers.len() + client].partitions.is_empty()
    }

    fn send(&mut self, links: &mut Links, clock: &Clock, tally: &mut Tally) -> Result<Option<u64>> {
        while let Some(link) = links.next_ready() {
            self.ask(links, link, clock, tally);
        }
        Ok(None)
    }

    fn take_reply(&mut self, index: usize, reply: &[u8], now: u64, tally: &mut Tally) -> Result<()> {
        let (broker, client) = (index / self.consumers.len(), index % self.consumers.len());
        let (shared, link, mut reply) = (self.shared, &mut self.links[index], Reader::new(reply, false));
        let (_correlation_id, throttle_ms, code, session_id) =
            (reply.i32()?, reply.i32()?, reply.i16()?, reply.i32()?);
        shared.note_throttle(throttle_ms, now);
        match ErrorCode::try_from_code(code) {
            None | Some(ErrorCode::FetchSessionIdNotFound | ErrorCode::InvalidFetchSessionEpoch) => {}
            Some(error) => fail!("the broker refused a Fetch request with {error}"),
        }
        // A broker may evict a session, or decline to make one.
        link.session_id = if code == 0 { session_id } else { 0 };
        if link.session_id == 0 {
            link.epoch = NEW_SESSION;
        }
        let (asked_at, first) = (link.asked_at, self.consumers[client].assignment.partitions.start);
        let (mut records, mut batch_bytes) = (0, 0);
        for _ in 0..reply.array_len()? {
            reply.string()?;
            for _ in 0..reply.array_len()? {
                let (partition, code, _watermarks) = (reply.u32()?, reply.i16()?, reply.take(24)?);
                let aborted_transactions = reply.nullable_array_len()?.unwrap_or(0);
                reply.take(aborted_transactions * 16)?;
                let data = reply.nullable_bytes()?.unwrap_or_default();
                let at = partition.wrapping_sub(first % shared.plan.load.partitions);
                match (self.consumers[client].cursors.get(at as usize), ErrorCode::try_from_code(code)) {
                    (None, _) => {
                        fail!("the broker answered for partition {partition}, which was not fetched")
                    }
                    // Its leader has changed since the request.
                    (Some((_, state)), _) if *state != State::Fetching(broker) => {}
                    (_, Some(error)) => self.take_error(index, at, error)?,
                    (_, None) => {
                        let (count, bytes) = self.take_batches(index, at, data, now, tally)?;
                        (records, batch_bytes) = (records + count, batch_bytes + bytes);
                    }
                }
            }
        }
        if records > 0 {
            tally.complete(Direction::Consumed, now, records, batch_bytes);
            tally.time(Measure::Fetch, Due::at(asked_at), now, 1);
            shared.note_read(records, self.consumers[client].pauses);
        }
        if let Some(backlog) = shared.backlog.as_ref().filter(|_| self.consumers[client].pauses) {
            backlog.note_lag(shared.backlog_lag(), now);
        }
        Ok(())
    }

    fn lose(&mut self, index: usize) {
        self.links[index].epoch = NEW_SESSION;
    }

    fn is_finished(&self, now: u64, tally: &Tally) -> bool {
        let Some(ends) = self.shared.ends.get() else { return false };
        match self.shared.plan.job {
            Job::Replay(_) => {
                now >= tally.window.end || self.each_cursor().all(|(_, it)| it.1 == State::Done)
            }
            _ => {
                self.each_cursor().all(|(partition, (cursor, _))| cursor.position >= ends[partition as usize])
            }
        }
    }

    fn settle(&mut self) -> Check {
        let (ledger, ends) = (self.shared.ledger(), self.shared.ends.get());
        for Consumer { assignment, cursors, .. } in &mut self.consumers {
            for (partition, (cursor, _)) in assignment.partitions.clone().map(|at| at as usize).zip(cursors) {
                let complete = ends.is_some_and(|ends| cursor.position >= ends[partition]);
                let is_replay = matches!(self.shared.plan.job, Job::Replay(_));
                self.settled.add(cursor.pass.settle(&ledger.streams[partition], complete && !is_replay));
            }
        }
        self.settled
    }
}
