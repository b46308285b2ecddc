//! One thread's producers: when they send, to which partitions, and what was acknowledged.
//!
//! A failed request is never sent again, since without idempotence a retry could itself duplicate or
//! reorder records. It is entered in the ledger as unacknowledged, and the producer carries on with
//! the partition's new leader.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::Job;
use super::check::Stream;
use super::requests::{BatchId, Outbox};
use super::shared::{Clock, Routing, Shared};
use super::socket::{Links, Socket};
use super::tally::{Direction, Tally};
use crate::client::{self, Need};
use crate::protocol::ErrorCode;
use crate::protocol::wire::Reader;
use crate::security::Operation;
use crate::tools::bench::options::Acks;
use crate::tools::bench::result::Measure;
use crate::tools::bench::{Context, Result, fail};

/// How long after the end of a run the producers still send what was due before it.
const CATCH_UP_NANOS: u64 = 2_000_000_000;

struct Pending {
    correlation_id: i32,
    due: u64,
    batches: usize,
    batch_bytes: u64,
}

/// One producer's connection to one broker.
#[derive(Default)]
struct Link {
    /// An index into [`Producers::ids`].
    producer: usize,
    socket: Option<Socket>,
    partitions: Vec<u32>,
    /// Counts the batches sent, to take the partitions in turn.
    turn: usize,
    outbox: Outbox,
    correlation_id: i32,
    pending: VecDeque<Pending>,
    /// The batches of the pending requests, in order.
    batches: VecDeque<BatchId>,
}

impl Link {
    fn has_unsent(&self) -> bool {
        !self.outbox.unsent().is_empty() || self.socket.as_ref().is_some_and(Socket::awaits_room)
    }
}

pub struct Producers<'a> {
    shared: &'a Shared<'a>,
    /// The numbers that these producers have among those of all threads.
    ids: Vec<u32>,
    /// By broker, then by producer. A link's index is its epoll token.
    links: Vec<Link>,
    /// By producer, then by partition.
    streams: Vec<Vec<Stream>>,
    acknowledged_ends: Vec<i64>,
    schedule: Option<Schedule>,
    /// The link that the schedule used last.
    turn: usize,
    /// Records still to send, when filling a backlog.
    quota: u64,
    scratch: Vec<BatchId>,
    finished: bool,
    pub last_send: u64,
}

/// A fixed rate. It never slips: a request that cannot leave on time keeps its due time.
struct Schedule {
    next_due: f64,
    nanos_per_record: f64,
}

impl<'a> Producers<'a> {
    pub fn new(shared: &'a Shared<'a>, ids: Vec<u32>) -> Self {
        let load = shared.plan.load;
        let share = ids.len() as f64 / f64::from(load.connections);
        let schedule = load.rate.zip(ids.first()).map(|(rate, &first)| {
            let overall = 1e9 / f64::from(rate);
            // Threads start one request apart, so that they do not send in bursts.
            let next_due = f64::from(first) * load.request_records() as f64 * overall;
            Schedule { next_due, nanos_per_record: overall / share }
        });
        let quota = match shared.plan.job {
            Job::Fill => (load.backlog_records() as f64 * share).ceil() as u64,
            _ => u64::MAX,
        };
        Self {
            shared,
            links: Vec::new(),
            streams: vec![vec![Stream::default(); load.partitions as usize]; ids.len()],
            acknowledged_ends: vec![0; load.partitions as usize],
            ids,
            schedule,
            turn: 0,
            quota,
            scratch: Vec::new(),
            finished: false,
            last_send: 0,
        }
    }

    pub fn route(&mut self, routing: &Routing, epoll: &Arc<OwnedFd>) -> Result<(), client::Error> {
        let profile = &self.shared.plan.target.profile;
        self.connect(self.ids.len(), routing, |address, index| Socket::open(address, profile, epoll, index))
    }

    pub fn is_finished(&self) -> bool {
        self.finished
    }

    /// Sends what is due. Returns when to call again, unless only a socket's event can allow more.
    pub fn send(&mut self, clock: &Clock, tally: &mut Tally) -> Result<Option<u64>> {
        if self.finished {
            return Ok(None);
        }
        self.renew_sessions();
        let (now, end) = (clock.now(), tally.window.end);
        let over = match &self.schedule {
            Some(schedule) => schedule.next_due as u64 >= end || now >= end + CATCH_UP_NANOS,
            None => now >= end || self.quota == 0 || self.ids.is_empty(),
        };
        if over && self.schedule.is_some() && now < end {
            // The last request is out, and the broker's CPU is still being measured.
            Ok(None)
        } else if over {
            if self.links.iter().all(|link| link.pending.is_empty() && !link.has_unsent()) {
                self.finish(tally);
            }
            Ok(None)
        } else if self.schedule.is_some() {
            self.send_on_schedule(now, clock, tally)
        } else {
            self.send_flat_out(clock, tally)
        }
    }

    /// Reauthenticates idle links. One whose SASL session is about to expire takes no requests, so it gets idle.
    fn renew_sessions(&mut self) {
        for index in 0..self.links.len() {
            let link = &mut self.links[index];
            if link.pending.is_empty()
                && !link.has_unsent()
                && let Some(socket) = &mut link.socket
                && let Err(error) = socket.renew_session(&self.shared.plan.target.profile)
            {
                self.disconnect(index, &error);
            }
        }
    }

    fn send_flat_out(&mut self, clock: &Clock, tally: &mut Tally) -> Result<Option<u64>> {
        let mut more = false;
        for index in 0..self.links.len() {
            if self.has_room(index) {
                let now = clock.now();
                while self.has_room(index) {
                    self.stage(index, now, clock, tally)?;
                }
                self.flush(index);
                more |= self.has_room(index) || self.quota == 0;
            }
        }
        Ok(more.then_some(0))
    }

    fn send_on_schedule(&mut self, now: u64, clock: &Clock, tally: &mut Tally) -> Result<Option<u64>> {
        let (first, count) = (self.turn, self.links.len());
        let mut visited = 0;
        let mut without_room = 0;
        while self.next_due() <= now && self.next_due() < tally.window.end && without_room < count {
            self.turn = (self.turn + 1) % count;
            visited += 1;
            without_room += 1;
            if self.has_room(self.turn) {
                self.stage(self.turn, self.next_due(), clock, tally)?;
                (without_room, self.last_send) = (0, now);
            }
        }
        (1..=visited.min(count)).for_each(|step| self.flush((first + step) % count));
        let blocked = self.next_due() <= now && !(0..count).any(|index| self.has_room(index));
        Ok((!blocked).then(|| self.next_due()))
    }

    fn next_due(&self) -> u64 {
        self.schedule.as_ref().map_or(0, |schedule| schedule.next_due as u64)
    }

    fn has_room(&self, index: usize) -> bool {
        let link = &self.links[index];
        link.pending.len() < self.shared.plan.load.in_flight as usize
            && link.outbox.has_room()
            && link.socket.as_ref().is_some_and(|socket| !socket.awaits_room() && !socket.is_expiring())
            && !link.partitions.is_empty()
            && self.quota > 0
            && self.shared.disk_has_room()
    }

    fn stage(&mut self, index: usize, due: u64, clock: &Clock, tally: &mut Tally) -> Result<()> {
        let (shared, link) = (self.shared, &mut self.links[index]);
        let load = shared.plan.load;
        self.scratch.clear();
        for _ in 0..link.partitions.len().min(load.request_batches as usize) {
            let partition = link.partitions[link.turn % link.partitions.len()];
            link.turn += 1;
            let sent = &mut self.streams[link.producer][partition as usize].sent;
            let stream = self.ids[link.producer] * load.partitions + partition;
            self.scratch.push(BatchId { partition, stream, first_sequence: *sent });
            *sent += u64::from(load.batch_records);
        }
        link.correlation_id = link.correlation_id.wrapping_add(1);
        let time = clock.unix_millis(due);
        let staged = link.outbox.stage(&shared.template, link.correlation_id, &self.scratch, due, time);
        let batch_bytes = staged.context(|| "cannot compress a batch".into())? as u64;
        let (batches, correlation_id) = (self.scratch.len(), link.correlation_id);
        let records = batches as u64 * u64::from(load.batch_records);
        if load.acks == Acks::None {
            tally.complete(Direction::Produced, clock.now(), records, batch_bytes);
            shared.progress.fetch_add(records, Relaxed);
        } else {
            link.pending.push_back(Pending { correlation_id, due, batches, batch_bytes });
            link.batches.extend(&self.scratch);
        }
        shared.sent_records.fetch_add(records, Relaxed);
        shared.sent_bytes.fetch_add(batch_bytes, Relaxed);
        self.quota = self.quota.saturating_sub(records);
        if let Some(schedule) = &mut self.schedule {
            schedule.next_due += records as f64 * schedule.nanos_per_record;
        }
        Ok(())
    }

    fn finish(&mut self, tally: &mut Tally) {
        if let Some(schedule) = &self.schedule {
            tally.unsent = ((tally.window.end as f64 - schedule.next_due) / schedule.nanos_per_record) as u64;
        }
        let mut ledger = self.shared.ledger();
        for (&id, streams) in self.ids.iter().zip(self.streams.drain(..)) {
            for (partition, stream) in ledger.streams.iter_mut().zip(streams) {
                partition[id as usize] = stream;
            }
        }
        for (end, own) in ledger.acknowledged_ends.iter_mut().zip(&self.acknowledged_ends) {
            *end = (*end).max(*own);
        }
        self.streams.resize(self.ids.len(), Vec::new());
        self.finished = true;
        self.shared.producing.fetch_sub(1, Release);
    }
}

impl Links for Producers<'_> {
    fn link(&mut self, index: usize, producer: usize) -> (&mut Option<Socket>, &mut Vec<u32>) {
        if index == self.links.len() {
            self.links.push(Link { producer, turn: self.ids[producer] as usize, ..Link::default() });
        }
        let link = &mut self.links[index];
        (&mut link.socket, &mut link.partitions)
    }

    fn socket(&mut self, index: usize) -> &mut Option<Socket> {
        &mut self.links[index].socket
    }

    fn flush(&mut self, index: usize) {
        let link = &mut self.links[index];
        if link.has_unsent()
            && let Some(socket) = &mut link.socket
        {
            match socket.send(link.outbox.unsent()) {
                Ok(written) => link.outbox.advance(written),
                Err(error) => self.disconnect(index, &error),
            }
        }
    }

    fn take_reply(&mut self, index: usize, reply: &[u8], now: u64, tally: &mut Tally) -> Result<()> {
        let link = &mut self.links[index];
        let batch_records = u64::from(self.shared.plan.load.batch_records);
        let mut reply = Reader::new(reply, false);
        let correlation_id = reply.i32()?;
        let Some(request) =
            link.pending.pop_front().filter(|request| request.correlation_id == correlation_id)
        else {
            fail!("the broker answered a Produce request out of turn");
        };
        let (topics, _name, batches) = (reply.array_len()?, reply.string()?, reply.array_len()?);
        if topics != 1 || batches != request.batches {
            fail!(
                "the broker answered for {batches} partitions of a Produce request that had {}",
                request.batches
            );
        }
        let mut acknowledged = 0;
        for left in (1..=batches).rev() {
            let (partition, code, base_offset) = (reply.u32()?, reply.i16()?, reply.i64()?);
            let _append_time_and_log_start = reply.take(16)?;
            // A broker may answer for the partitions in any order.
            let position = link.batches.iter().take(left).position(|batch| batch.partition == partition);
            let Some(batch) = position.and_then(|position| link.batches.swap_remove_front(position)) else {
                fail!(
                    "the broker answered for partition {partition}, which the Produce request did not have"
                );
            };
            match ErrorCode::try_from_code(code) {
                None => {
                    let end = &mut self.acknowledged_ends[partition as usize];
                    *end = base_offset.saturating_add(batch_records as i64).max(*end);
                    acknowledged += 1;
                }
                Some(error) if error.is_retriable() => {
                    let failed = batch.first_sequence..batch.first_sequence + batch_records;
                    self.streams[link.producer][partition as usize].failed.push(failed);
                    link.partitions.retain(|led| *led != partition);
                    self.shared.report_trouble(format!("producing to partition {partition}: {error}"));
                }
                Some(error) => {
                    let advice =
                        Need::explain(error, &[Need::Topic(Operation::Write, self.shared.plan.topic)]);
                    let advice = advice.unwrap_or("check --topic-config and the batch size".into());
                    fail!("the broker refused a batch with {error}; {advice}")
                }
            }
        }
        self.shared.note_throttle(reply.i32()?, now);
        if acknowledged > 0 {
            let records = acknowledged * batch_records;
            let batch_bytes = request.batch_bytes * acknowledged / batches as u64;
            tally.complete(Direction::Produced, now, records, batch_bytes);
            tally.time(Measure::Ack, request.due, now, records);
            self.shared.progress.fetch_add(records, Relaxed);
        }
        Ok(())
    }

    fn disconnect(&mut self, index: usize, cause: &std::io::Error) {
        let (load, link) = (self.shared.plan.load, &mut self.links[index]);
        let streams = &mut self.streams[link.producer];
        for batch in link.batches.drain(..) {
            let failed = batch.first_sequence..batch.first_sequence + u64::from(load.batch_records);
            streams[batch.partition as usize].failed.push(failed);
        }
        if load.acks == Acks::None {
            // With acks=0 a broker refuses a request by closing the connection, so any may have failed.
            streams.iter_mut().for_each(|stream| stream.failed = std::iter::once(0..stream.sent).collect());
        }
        link.socket = None;
        link.pending.clear();
        link.outbox.clear();
        self.shared.report_trouble(format!("producing: {cause}"));
    }
}
