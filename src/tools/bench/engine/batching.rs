//! One thread's producers like Java's: records arrive one by one, and leave in batches by size and linger.
//!
//! When any batch for a broker is ready, the request takes a batch of every partition that waits for that broker.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use kafka_protocol::messages::ApiKey;

use super::accumulator::{Accumulator, Limits, Outcome};
use super::acks;
use super::check::Stream;
use super::encoder::{Batch, Encoder, PRODUCE_VERSION, ProduceBody};
use super::keys::{self, Keys};
use super::links::{Links, Role};
use super::schedule::Schedule;
use super::shared::{Clock, Routing, Shared};
use super::stamp::Stamp;
use super::tally::{Direction, Tally};
use crate::protocol::ErrorCode;
use crate::protocol::batch::BatchHeader;
use crate::protocol::marker::Producer as Identity;
use crate::tools::bench::load::{Acks, Clients, Pace};
use crate::tools::bench::result::Measure;
use crate::tools::bench::{Context, Result, units};

/// Java's `buffer.memory` and `max.request.size`.
const BUFFER_BYTES: u64 = 32 << 20;
const REQUEST_BYTES: u64 = 1 << 20;
/// A thread's producers share this many batches and idle sequence numbers, and each has at least the second figure.
const MAX_BATCHES: (usize, usize) = (1 << 16, 16);
const MAX_SEQUENCES: (usize, usize) = (1 << 19, 64);
/// Records that only join a lingering batch are taken in groups, at this interval.
const ARRIVAL_NANOS: u64 = 100_000;
/// The most records that one turn takes, so that replies are not kept waiting.
const TURN_RECORDS: u32 = 4_096;
/// About the most that one turn sends, for the same reason.
const TURN_BYTES: u64 = 4 << 20;
/// How many records of a thread may wait for room in their producer's buffer. Beyond that all its producers wait.
const MAX_OVERDUE: usize = 1 << 18;
const NEVER: u64 = u64::MAX;

struct Producer {
    number: u32,
    id: i64,
    topic: u32,
    accumulator: Accumulator,
    /// For records without a key: their partition, and how many more go there.
    sticky: (u32, u32),
    /// A key that found the buffer full.
    blocked_key: Option<u32>,
    /// The due times of the records that wait for room in the buffer.
    overdue: VecDeque<u64>,
}

struct Link {
    /// The partitions that have a batch for this broker.
    waiting: VecDeque<u32>,
    ready_at: u64,
    /// The count of batches of each request in flight.
    requests: VecDeque<usize>,
    /// The partitions of those batches, sorted within each request.
    in_flight: VecDeque<u32>,
}

pub struct BatchingProducers<'a> {
    shared: &'a Shared<'a>,
    thread: usize,
    producers: Vec<Producer>,
    limits: Limits,
    linger: u64,
    encoder: Encoder<'a>,
    keys: Option<Keys>,
    random: fastrand::Rng,
    schedule: Option<Schedule>,
    /// The producer that takes the schedule's next record.
    turn: usize,
    /// Of all producers.
    overdue: usize,
    links: Vec<Link>,
    /// When each link's oldest batch has lingered enough.
    timers: BinaryHeap<Reverse<(u64, usize)>>,
    /// By partition. After an error a partition has none, until the routing is fresh.
    leaders: Vec<Option<usize>>,
    /// By topic, the brokers that lead any of its partitions.
    brokers: Vec<Vec<usize>>,
    streams: Vec<Stream>,
    /// Flat out, whether the producers wait for the consumers.
    is_held: bool,
    sent_bytes: u64,
    last_send: u64,
    is_finished: bool,
}

impl<'a> BatchingProducers<'a> {
    pub fn new(shared: &'a Shared<'a>, clients: &Clients, thread: usize, numbers: Vec<u32>) -> Result<Self> {
        let (load, mut encoder) = (shared.plan.load, shared.encoder()?);
        let share = |(all, least): (usize, usize)| (all / numbers.len()).max(least);
        let buffered =
            (BUFFER_BYTES / clients.batch_bytes.max(load.payload_bytes())).max(load.in_flight.into());
        let limits = Limits {
            batch_records: encoder
                .records_in(load, clients.batch_bytes)
                .context(|| "cannot compress".into())?,
            batches: share(MAX_BATCHES).min(buffered as usize),
            sequences: share(MAX_SEQUENCES),
            is_idempotent: load.is_idempotent(),
        };
        let producers = numbers.iter().map(|&number| {
            let Identity { id, epoch } =
                *shared.identities.get(number as usize).unwrap_or(&Identity { id: -1, epoch: -1 });
            let (topic, accumulator) = (number / clients.producers, Accumulator::new(epoch));
            Producer {
                number,
                id,
                topic,
                accumulator,
                sticky: (0, 0),
                blocked_key: None,
                overdue: VecDeque::new(),
            }
        });
        Ok(Self {
            shared,
            thread,
            producers: producers.collect(),
            limits,
            linger: units::nanos(clients.linger_seconds),
            encoder,
            keys: load.keys.map(|count| Keys::new(count, clients)),
            random: fastrand::Rng::with_seed(!thread as u64),
            schedule: Schedule::new(load, &numbers, 1),
            turn: 0,
            overdue: 0,
            links: Vec::new(),
            timers: BinaryHeap::new(),
            leaders: Vec::new(),
            brokers: Vec::new(),
            streams: vec![Stream::default(); load.all_partitions() as usize],
            is_held: false,
            sent_bytes: 0,
            last_send: 0,
            is_finished: false,
        })
    }

    /// Gives a producer one record with a key, or up to `records` without. Returns how many its buffer took.
    #[inline]
    fn append(&mut self, index: usize, due: u64, records: u32) -> u32 {
        let (producer, partitions) = (&mut self.producers[index], self.shared.plan.load.partitions);
        let keys = self.keys.as_mut();
        let key = keys.map(|keys| producer.blocked_key.take().unwrap_or_else(|| keys.next(&mut self.random)));
        let (within, records) = match key {
            Some(key) => (keys::partition_of(key, partitions), 1),
            None => {
                if producer.sticky.1 == 0 {
                    producer.sticky = (self.random.u32(..partitions), self.limits.batch_records);
                }
                (producer.sticky.0, records.min(producer.sticky.1))
            }
        };
        let partition = producer.topic * partitions + within;
        let (taken, has_changed) = producer.accumulator.append(&self.limits, partition, key, due, records);
        match key {
            Some(_) if taken == 0 => producer.blocked_key = key,
            Some(_) => {}
            None => producer.sticky.1 -= taken,
        }
        if has_changed {
            self.enqueue(index, partition);
        }
        taken
    }

    /// Has the partition's next batch, if any, wait on the link to its leader.
    fn enqueue(&mut self, producer: usize, partition: u32) {
        let Some(broker) = self.leaders[partition as usize] else { return };
        let (index, accumulator) =
            (broker * self.producers.len() + producer, &mut self.producers[producer].accumulator);
        let Some((ready_at, is_new)) = accumulator.enqueue(&self.limits, partition, self.linger) else {
            return;
        };
        let link = &mut self.links[index];
        if is_new {
            link.waiting.push_back(partition);
        }
        let ready_at = if self.schedule.is_some() { ready_at } else { 0 };
        if ready_at < link.ready_at {
            link.ready_at = ready_at;
            self.timers.push(Reverse((ready_at, index)));
        }
    }

    /// Takes the records that are due. Returns when to take more, unless there is no room for them.
    fn take_due(&mut self, now: u64, tally: &mut Tally) -> Option<u64> {
        for _ in 0..TURN_RECORDS {
            let schedule = self.schedule.as_ref()?;
            if !schedule.is_due(now, tally) {
                let due = Some(schedule.next_due()).filter(|due| *due < tally.window.end)?;
                return Some(due.max(now + ARRIVAL_NANOS.min(self.linger / 8)));
            }
            let due = schedule.next_due();
            if !self.shared.disk_has_room() || self.overdue == MAX_OVERDUE {
                return None;
            }
            if !self.producers[self.turn].overdue.is_empty() || self.append(self.turn, due, 1) == 0 {
                self.producers[self.turn].overdue.push_back(due);
                self.overdue += 1;
            }
            self.schedule.as_mut()?.advance(1, tally);
            self.turn = match self.shared.plan.load.pace {
                Pace::Random => self.random.usize(..self.producers.len()),
                Pace::Even if self.turn + 1 == self.producers.len() => 0,
                Pace::Even => self.turn + 1,
            };
        }
        Some(0)
    }

    fn take_overdue(&mut self, producer: usize) {
        while let Some(&due) = self.producers[producer].overdue.front()
            && self.append(producer, due, 1) > 0
        {
            self.producers[producer].overdue.pop_front();
            self.overdue -= 1;
        }
    }

    /// Flat out, a producer has a full batch for each partition ready whenever it can send.
    fn fill(&mut self, producer: usize, now: u64) {
        let partitions = (self.shared.plan.load.partitions as usize).min(self.limits.batches);
        let enough = partitions as u64 * u64::from(self.limits.batch_records);
        while self.producers[producer].accumulator.waiting < enough
            && self.append(producer, now, u32::MAX) > 0
        {}
    }

    /// Sends one request, if the link has room and any of its partitions may send.
    fn drain(&mut self, links: &mut Links, index: usize, clock: &Clock, tally: &mut Tally) -> Result<()> {
        let (shared, client) = (self.shared, index % self.producers.len());
        let (load, link, producer) = (shared.plan.load, &mut self.links[index], &mut self.producers[client]);
        let Some(socket) = links.with_room(index, load.in_flight) else { return Ok(()) };
        link.waiting.retain(|partition| producer.accumulator.may_send(*partition, index));
        link.ready_at = NEVER;
        if link.waiting.is_empty() {
            return Ok(());
        }
        let (is_acked, earlier) = (load.acks != Acks::None, link.in_flight.len());
        let request = socket.add_with((ApiKey::Produce, PRODUCE_VERSION), is_acked, |out| {
            let (mut body, mut new_records) = (ProduceBody::begin(out, shared.plan, producer.topic), 0);
            let mut last_bytes = 0;
            while body.batch_bytes + u64::from(last_bytes) <= REQUEST_BYTES
                && let Some(partition) = link.waiting.pop_front()
            {
                let (batch, next) = producer.accumulator.send(partition, index);
                let sequence = *batch.number.get_or_insert_with(|| {
                    new_records += u64::from(batch.records);
                    self.streams[partition as usize].take(batch.records)
                });
                let mut header = BatchHeader::blank();
                if self.limits.is_idempotent {
                    (header.producer_id, header.producer_epoch) = (producer.id, next.epoch);
                    header.base_sequence = next.sequence;
                }
                let key_of = |index: u32| keys::text_of(batch.keys[index as usize]);
                let encoded = Batch {
                    partition,
                    stamp: Stamp { producer: producer.number, sequence, due: batch.due },
                    records: batch.records,
                    keys: load.keys.map(|_| &key_of as _),
                    header,
                    unix_millis: clock.unix_millis(batch.due.first),
                };
                last_bytes = body.add(&mut self.encoder, &encoded)?;
                batch.bytes = last_bytes;
                link.in_flight.push_back(partition);
            }
            self.sent_bytes += body.batch_bytes;
            shared.note_sent(new_records, body.batch_bytes * new_records / body.records);
            std::io::Result::Ok(())
        });
        request.context(|| "cannot compress a batch".into())?;
        links.flush(index);
        link.in_flight.make_contiguous()[earlier..].sort_unstable();
        link.requests.push_back(link.in_flight.len() - earlier);
        if !link.waiting.is_empty() {
            // What did not fit goes next.
            link.ready_at = 0;
            self.timers.push(Reverse((0, index)));
        }
        for at in earlier..link.in_flight.len() {
            self.enqueue(client, self.links[index].in_flight[at]);
        }
        if !is_acked {
            self.complete_without_acks(index, clock.now(), tally);
        }
        Ok(())
    }

    /// With `acks=0` a batch is done with once it is sent.
    fn complete_without_acks(&mut self, index: usize, now: u64, tally: &mut Tally) {
        let (client, mut records, mut bytes) = (index % self.producers.len(), 0, 0);
        self.links[index].requests.clear();
        for partition in self.links[index].in_flight.drain(..) {
            let accumulator = &mut self.producers[client].accumulator;
            if let Some(batch) = accumulator.settle(&self.limits, partition, &Outcome::Acknowledged) {
                (records, bytes) = (records + u64::from(batch.records), bytes + u64::from(batch.bytes));
            }
        }
        tally.complete(Direction::Produced, now, records, bytes);
        self.shared.note_acknowledged(records);
        self.timers.push(Reverse((0, index)));
    }

    fn fail(&mut self, client: usize, partition: u32, outcome: &Outcome) {
        if let Some(batch) = self.producers[client].accumulator.settle(&self.limits, partition, outcome) {
            let first = batch.number.expect("it was sent");
            self.streams[partition as usize].failed.push(first..first + u64::from(batch.records));
        }
    }

    fn finish_if_done(&mut self, links: &Links, tally: &mut Tally) {
        if !self.shared.disk_has_room() {
            for producer in &mut self.producers {
                producer.accumulator.discard_waiting();
                producer.overdue.clear();
            }
            self.overdue = 0;
        }
        if self.overdue == 0
            && self.producers.iter().all(|producer| producer.accumulator.is_empty())
            && links.are_idle()
        {
            tally.unsent = self.schedule.as_ref().map_or(0, |schedule| schedule.missed(tally.window.end));
            self.shared.finish_producing(self.thread, std::mem::take(&mut self.streams));
            self.is_finished = true;
        }
    }
}

impl Role for BatchingProducers<'_> {
    fn activity(&self) -> &'static str {
        "producing"
    }

    fn clients(&self) -> usize {
        self.producers.len()
    }

    fn route(&mut self, routing: &Routing) {
        self.leaders.clone_from(&routing.leaders);
        let of_topics = routing.leaders.chunks(self.shared.plan.load.partitions as usize);
        let leading = |leaders: &[Option<usize>]| {
            Vec::from_iter((0..routing.brokers.len()).filter(|at| leaders.contains(&Some(*at))))
        };
        self.brokers = of_topics.map(leading).collect();
        self.links.resize_with(routing.brokers.len() * self.producers.len(), || Link {
            waiting: VecDeque::new(),
            ready_at: NEVER,
            requests: VecDeque::new(),
            in_flight: VecDeque::new(),
        });
        for link in &mut self.links {
            link.waiting.clear();
            link.ready_at = NEVER;
        }
        self.timers.clear();
        for producer in 0..self.producers.len() {
            for partition in self.producers[producer].accumulator.dequeue_all() {
                self.enqueue(producer, partition);
            }
        }
    }

    fn needed(&self, broker: usize, client: usize) -> bool {
        self.brokers[self.producers[client].topic as usize].contains(&broker) && !self.is_finished
    }

    fn send(&mut self, links: &mut Links, clock: &Clock, tally: &mut Tally) -> Result<Option<u64>> {
        if self.is_finished {
            return Ok(None);
        }
        let now = clock.now();
        let is_over = self.schedule.as_ref().map_or(now >= tally.window.end, |it| it.is_over(now, tally));
        let is_flat_out = self.schedule.is_none() && !is_over;
        let next_arrival = if is_over { None } else { self.take_due(now, tally) };
        if is_flat_out {
            let was_held = std::mem::replace(&mut self.is_held, self.shared.consumers_are_behind());
            if was_held && !self.is_held {
                links.wake_all();
            }
        }
        while let Some(&Reverse((_, link))) = self.timers.peek().filter(|timer| timer.0.0 <= now) {
            self.timers.pop();
            links.wake(link);
        }
        let (most_bytes, was_blocked) = (self.sent_bytes + TURN_BYTES, self.overdue == MAX_OVERDUE);
        while self.sent_bytes < most_bytes
            && let Some(link) = links.next_ready()
        {
            self.take_overdue(link % self.producers.len());
            if is_flat_out && !self.is_held {
                self.fill(link % self.producers.len(), clock.now());
            }
            if self.links[link].ready_at <= now && (is_over || self.shared.disk_has_room()) {
                self.drain(links, link, clock, tally)?;
                self.last_send = now;
                if is_flat_out
                    && !self.is_held
                    && links.with_room(link, self.shared.plan.load.in_flight).is_some()
                {
                    self.fill(link % self.producers.len(), clock.now());
                }
            }
        }
        if is_over {
            self.finish_if_done(links, tally);
        }
        if links.ready_count() > 0 || was_blocked && self.overdue < MAX_OVERDUE {
            return Ok(Some(0));
        }
        let held = (is_flat_out && self.is_held).then_some(now + ARRIVAL_NANOS);
        Ok(self.timers.peek().map(|timer| timer.0.0).into_iter().chain(next_arrival).chain(held).min())
    }

    fn take_reply(&mut self, index: usize, reply: &[u8], now: u64, tally: &mut Tally) -> Result<()> {
        let (shared, client) = (self.shared, index % self.producers.len());
        let first = self.producers[client].topic * shared.plan.load.partitions;
        let count =
            self.links[index].requests.pop_front().expect("the socket has matched the reply to a request");
        let mut asked: Vec<(u32, bool)> =
            self.links[index].in_flight.drain(..count).map(|at| (at, false)).collect();
        let (mut records, mut bytes) = (0, 0);
        acks::read(reply, count, shared, now, |ack| {
            let partition = first.saturating_add(ack.partition);
            let found = asked.binary_search(&(partition, false)).map_err(|_| acks::unasked(ack.partition))?;
            asked[found].1 = true;
            match ack.outcome {
                Ok(_) | Err(ErrorCode::DuplicateSequenceNumber) => {
                    let accumulator = &mut self.producers[client].accumulator;
                    if let Some(batch) = accumulator.settle(&self.limits, partition, &Outcome::Acknowledged) {
                        let end = &mut self.streams[partition as usize].acknowledged_end;
                        *end =
                            ack.outcome.map_or(0, |base| base.saturating_add(batch.records.into())).max(*end);
                        tally.time(Measure::Ack, batch.due, now, batch.records.into());
                        (records, bytes) =
                            (records + u64::from(batch.records), bytes + u64::from(batch.bytes));
                    }
                }
                Err(error) => {
                    let outcome = match error {
                        ErrorCode::OutOfOrderSequenceNumber | ErrorCode::UnknownProducerId => {
                            Outcome::OutOfSequence
                        }
                        _ if error.is_retriable() => Outcome::Failed,
                        _ => return Err(acks::refusal(error, shared.plan.topic_of(partition))),
                    };
                    self.leaders[partition as usize] = None;
                    shared.report_trouble(format!("producing to partition {}: {error}", ack.partition));
                    self.fail(client, partition, &outcome);
                }
            }
            self.enqueue(client, partition);
            Ok(())
        })?;
        if records > 0 {
            tally.complete(Direction::Produced, now, records, bytes);
            shared.note_acknowledged(records);
        }
        Ok(())
    }

    fn lose(&mut self, index: usize) {
        self.links[index].requests.clear();
        for partition in std::mem::take(&mut self.links[index].in_flight) {
            self.fail(index % self.producers.len(), partition, &Outcome::Failed);
        }
        if self.shared.plan.load.acks == Acks::None {
            self.streams.iter_mut().for_each(Stream::mark_all_unacknowledged);
        }
    }

    fn is_finished(&self, _: u64, _: &Tally) -> bool {
        self.is_finished
    }

    fn last_paced_send(&self) -> u64 {
        if self.schedule.is_some() { self.last_send } else { 0 }
    }
}
