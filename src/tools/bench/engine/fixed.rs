//! One thread's producers of requests of a fixed shape, which take the partitions in turn.
//!
//! A failed request is never sent again, since without idempotence a retry could itself duplicate or
//! reorder records. It is entered in the ledger as unacknowledged, and the producer carries on with
//! the partition's new leader.

use std::collections::VecDeque;

use kafka_protocol::messages::ApiKey;

use super::check::Stream;
use super::encoder::{Batch, Encoder, Key, PRODUCE_VERSION, ProduceBody};
use super::links::{Links, Role};
use super::schedule::Schedule;
use super::shared::{Clock, Routing, Shared};
use super::stamp::{Due, Stamp};
use super::tally::{Direction, Tally};
use super::{Job, acks};
use crate::protocol::batch::BatchHeader;
use crate::tools::bench::load::{Acks, Load};
use crate::tools::bench::result::Measure;
use crate::tools::bench::{Context, Result};

struct Pending {
    due: u64,
    batches: usize,
    batch_bytes: u64,
}

#[derive(Default)]
struct Link {
    /// Counts the batches sent, to take the partitions in turn.
    turn: usize,
    pending: VecDeque<Pending>,
    /// The partition and the first sequence number of each batch of the pending requests, in order.
    batches: VecDeque<(u32, u64)>,
}

pub struct FixedProducers<'a> {
    shared: &'a Shared<'a>,
    thread: usize,
    /// The numbers that these producers have among those of all threads.
    numbers: Vec<u32>,
    encoder: Encoder<'a>,
    links: Vec<Link>,
    /// By broker, the partitions that it leads.
    led: Vec<Vec<u32>>,
    /// By partition.
    streams: Vec<Stream>,
    schedule: Option<Schedule>,
    /// The link that the schedule used last.
    turn: usize,
    last_send: u64,
    /// Records still to send, when filling a backlog.
    quota: u64,
    is_finished: bool,
}

/// Partition p has the keys p, p + partitions, ..., so that a key never changes partition.
pub fn key_of(load: &Load, partition: u32, sequence: u64) -> Key {
    let own = u64::from((load.keys.unwrap_or(load.partitions) - partition).div_ceil(load.partitions));
    (u64::from(partition) + sequence % own * u64::from(load.partitions)).to_be_bytes()
}

impl<'a> FixedProducers<'a> {
    pub fn new(shared: &'a Shared<'a>, thread: usize, numbers: Vec<u32>) -> Result<Self> {
        let load = shared.plan.load;
        let share = numbers.len() as f64 / f64::from(load.producers());
        Ok(Self {
            shared,
            thread,
            encoder: shared.encoder()?,
            links: Vec::new(),
            led: Vec::new(),
            streams: vec![Stream::default(); load.partitions as usize],
            schedule: Schedule::new(load, &numbers, load.request_records()),
            numbers,
            turn: 0,
            last_send: 0,
            quota: match shared.plan.job {
                Job::Fill => (load.backlog_records() as f64 * share).ceil() as u64,
                _ => u64::MAX,
            },
            is_finished: false,
        })
    }

    fn send_flat_out(&mut self, links: &mut Links, clock: &Clock, tally: &mut Tally) -> Result<Option<u64>> {
        for _ in 0..links.ready_count() {
            let link = links.next_ready().expect("they were counted");
            let (now, mut has_sent) = (clock.now(), false);
            while self.add_request(links, link, now, clock, tally)? {
                has_sent = true;
            }
            links.flush(link);
            if has_sent && links.with_room(link, self.shared.plan.load.in_flight).is_some() {
                links.wake(link);
            }
        }
        Ok((links.ready_count() > 0 || self.quota == 0).then_some(0))
    }

    fn send_on_schedule(
        &mut self,
        links: &mut Links,
        clock: &Clock,
        tally: &mut Tally,
    ) -> Result<Option<u64>> {
        let (now, first, count) = (clock.now(), self.turn, self.links.len());
        let (mut visited, mut without_room) = (0, 0);
        while let Some(schedule) = self.schedule.as_ref().filter(|schedule| schedule.is_due(now, tally))
            && without_room < count
        {
            self.turn = (self.turn + 1) % count;
            (visited, without_room) = (visited + 1, without_room + 1);
            if self.add_request(links, self.turn, schedule.next_due(), clock, tally)? {
                (without_room, self.last_send) = (0, now);
            }
        }
        (1..=visited.min(count)).for_each(|step| links.flush((first + step) % count));
        // If no link had room, only an event of a socket can change that.
        let is_blocked = without_room == count && visited == count;
        Ok(self
            .schedule
            .as_ref()
            .map(Schedule::next_due)
            .filter(|due| !is_blocked && *due < tally.window.end))
    }

    /// Returns whether the link could take one.
    fn add_request(
        &mut self,
        links: &mut Links,
        index: usize,
        due: u64,
        clock: &Clock,
        tally: &mut Tally,
    ) -> Result<bool> {
        let (shared, link) = (self.shared, &mut self.links[index]);
        let (load, led) = (shared.plan.load, &self.led[index / self.numbers.len()]);
        if led.is_empty() || self.quota == 0 || !shared.disk_has_room() {
            return Ok(false);
        }
        let Some(socket) = links.with_room(index, load.in_flight) else { return Ok(false) };
        let (producer, is_acked) = (self.numbers[index % self.numbers.len()], load.acks != Acks::None);
        let own = load.fixed.producer_partitions.map_or(led.len(), |own| led.len().min(own as usize));
        let first = producer as usize * load.fixed.producer_partitions.unwrap_or(1) as usize;
        let request = socket.add_with((ApiKey::Produce, PRODUCE_VERSION), is_acked, |out| {
            let mut body = ProduceBody::begin(out, shared.plan, 0);
            for _ in 0..own.min(load.fixed.request_batches as usize) {
                let partition = led[(first + link.turn % own) % led.len()];
                link.turn += 1;
                let sequence = self.streams[partition as usize].take(load.fixed.batch_records);
                let key_of = |index| key_of(load, partition, sequence + u64::from(index));
                let batch = Batch {
                    partition,
                    stamp: Stamp { producer, sequence, due: Due::at(due) },
                    records: load.fixed.batch_records,
                    keys: load.keys.map(|_| &key_of as _),
                    header: BatchHeader::blank(),
                    unix_millis: clock.unix_millis(due),
                };
                body.add(&mut self.encoder, &batch)?;
                if is_acked {
                    link.batches.push_back((partition, sequence));
                }
            }
            std::io::Result::Ok((body.batches as usize, body.records, body.batch_bytes))
        });
        let (batches, records, batch_bytes) = request.context(|| "cannot compress a batch".into())?;
        if is_acked {
            link.pending.push_back(Pending { due, batches, batch_bytes });
        } else {
            tally.complete(Direction::Produced, clock.now(), records, batch_bytes);
            shared.note_acknowledged(records);
        }
        shared.note_sent(records, batch_bytes);
        self.quota = self.quota.saturating_sub(records);
        if let Some(schedule) = &mut self.schedule {
            schedule.advance(records, tally);
        }
        Ok(true)
    }
}

impl Role for FixedProducers<'_> {
    fn activity(&self) -> &'static str {
        "producing"
    }

    fn clients(&self) -> usize {
        self.numbers.len()
    }

    fn route(&mut self, routing: &Routing) {
        self.led = (0..routing.brokers.len()).map(|broker| routing.led_by(broker)).collect();
        self.links.resize_with(routing.brokers.len() * self.numbers.len(), Link::default);
    }

    fn needed(&self, broker: usize, _: usize) -> bool {
        !self.led[broker].is_empty() && !self.is_finished
    }

    fn send(&mut self, links: &mut Links, clock: &Clock, tally: &mut Tally) -> Result<Option<u64>> {
        if self.is_finished {
            return Ok(None);
        }
        match &self.schedule {
            Some(schedule) if !schedule.is_over(clock.now(), tally) => {
                self.send_on_schedule(links, clock, tally)
            }
            None if clock.now() < tally.window.end && self.quota > 0 => {
                self.send_flat_out(links, clock, tally)
            }
            _ if links.are_idle() => {
                tally.unsent = self.schedule.as_ref().map_or(0, |schedule| schedule.missed(tally.window.end));
                self.shared.finish_producing(self.thread, std::mem::take(&mut self.streams));
                self.is_finished = true;
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    fn take_reply(&mut self, index: usize, reply: &[u8], now: u64, tally: &mut Tally) -> Result<()> {
        let (shared, link) = (self.shared, &mut self.links[index]);
        let batch_records = u64::from(shared.plan.load.fixed.batch_records);
        let request = link.pending.pop_front().expect("the socket has matched the reply to a request");
        let (mut left, mut acknowledged) = (request.batches, 0);
        acks::read(reply, request.batches, shared, now, |acks::Ack { partition, outcome }| {
            let position = link.batches.iter().take(left).position(|(sent_to, _)| *sent_to == partition);
            let batch = position.and_then(|position| link.batches.swap_remove_front(position));
            let (_, sequence) = batch.ok_or_else(|| acks::unasked(partition))?;
            let stream = &mut self.streams[partition as usize];
            left -= 1;
            match outcome {
                Ok(base_offset) => {
                    let end = base_offset.saturating_add(batch_records as i64);
                    stream.acknowledged_end = stream.acknowledged_end.max(end);
                    acknowledged += 1;
                }
                Err(error) if error.is_retriable() => {
                    stream.failed.push(sequence..sequence + batch_records);
                    self.led[index / self.numbers.len()].retain(|led| *led != partition);
                    shared.report_trouble(format!("producing to partition {partition}: {error}"));
                }
                Err(error) => return Err(acks::refusal(error, shared.plan.topic_of(partition))),
            }
            Ok(())
        })?;
        if acknowledged > 0 {
            let records = acknowledged * batch_records;
            let batch_bytes = request.batch_bytes * acknowledged / request.batches as u64;
            tally.complete(Direction::Produced, now, records, batch_bytes);
            tally.time(Measure::Ack, Due::at(request.due), now, records);
            shared.note_acknowledged(records);
        }
        Ok(())
    }

    fn lose(&mut self, index: usize) {
        let (load, link) = (self.shared.plan.load, &mut self.links[index]);
        link.pending.clear();
        for (partition, sequence) in link.batches.drain(..) {
            self.streams[partition as usize]
                .failed
                .push(sequence..sequence + u64::from(load.fixed.batch_records));
        }
        if load.acks == Acks::None {
            self.streams.iter_mut().for_each(Stream::mark_all_unacknowledged);
        }
    }

    fn is_finished(&self, _: u64, _: &Tally) -> bool {
        self.is_finished
    }

    fn last_paced_send(&self) -> u64 {
        self.last_send
    }
}
