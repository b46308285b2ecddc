//! One thread's readers. Each reads every partition, checks every record, and like Kafka's own
//! consumer has one Fetch request in flight to each leader.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};

use super::Job;
use super::check::Pass;
use super::shared::{Clock, Routing, Shared};
use super::socket::{Links, Socket};
use super::stamp::Stamp;
use super::tally::{Direction, Tally};
use crate::client::{self, Need};
use crate::protocol::ErrorCode;
use crate::protocol::batch::{BatchHeader, HEADER_LEN, batches, crc_matches};
use crate::protocol::compression::{Codec, MAX_EXPANDED_BYTES, decompress};
use crate::protocol::frame::encode_request;
use crate::protocol::records::records;
use crate::protocol::wire::Reader;
use crate::security::Operation;
use crate::tools::bench::result::{Check, Measure};
use crate::tools::bench::{Result, fail};

/// The first version that allows zstd.
pub const FETCH_VERSION: i16 = 10;
/// Marks the epoll tokens of readers.
pub const READER_TOKEN: u64 = 1 << 63;
/// The defaults of Kafka's consumer.
const MAX_WAIT_MS: i32 = 500;
const MAX_REPLY_BYTES: u64 = 50 << 20;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Ready,
    Asked,
    /// After an error, until the routing is fresh.
    Paused,
    /// After `OFFSET_OUT_OF_RANGE`, until the routing is fresh.
    OutOfRange,
    Done,
}

/// One reader's place in one partition.
struct Cursor {
    position: i64,
    state: State,
    pass: Pass,
}

/// One reader's connection to one broker.
#[derive(Default)]
struct Link {
    reader: usize,
    socket: Option<Socket>,
    partitions: Vec<u32>,
    /// The partitions of the request in flight.
    asked: Vec<u32>,
    asked_at: u64,
    correlation_id: i32,
    request: Vec<u8>,
    written: usize,
}

pub struct Readers<'a> {
    shared: &'a Shared<'a>,
    /// By broker, then by reader.
    links: Vec<Link>,
    /// By reader, then by partition.
    cursors: Vec<Vec<Cursor>>,
    /// The counts of the check, for the passes that have ended.
    settled: Check,
    expanded: Vec<u8>,
}

impl<'a> Readers<'a> {
    pub fn new(shared: &'a Shared<'a>, count: usize) -> Self {
        let load = shared.plan.load;
        let cursor = |_| Cursor { position: 0, state: State::Ready, pass: Pass::new(load.connections) };
        let cursors = (0..count).map(|_| (0..load.partitions).map(cursor).collect()).collect();
        Self { shared, links: Vec::new(), cursors, settled: Check::default(), expanded: Vec::new() }
    }

    pub fn route(&mut self, routing: &Routing, epoll: &Arc<OwnedFd>) -> Result<(), client::Error> {
        for (cursor, &earliest) in
            self.cursors.iter_mut().flat_map(|all| all.iter_mut().zip(&routing.earliest))
        {
            if cursor.state == State::OutOfRange && earliest > cursor.position {
                cursor.pass.counts.expired += (earliest - cursor.position) as u64;
                cursor.position = earliest;
            }
            if matches!(cursor.state, State::Paused | State::OutOfRange) {
                cursor.state = State::Ready;
            }
        }
        let profile = &self.shared.plan.target.profile;
        self.connect(self.cursors.len(), routing, |address, index| {
            Socket::open(address, profile, epoll, READER_TOKEN | index)
        })
    }

    pub fn is_finished(&self, now: u64, tally: &Tally) -> bool {
        let Some(ends) = self.shared.ends.get() else { return self.cursors.is_empty() };
        let at_end = |all: &Vec<Cursor>| all.iter().zip(ends).all(|(cursor, end)| cursor.position >= *end);
        match self.shared.plan.job {
            Job::Replay(_) if now >= tally.window.end => true,
            Job::Replay(_) => self.cursors.iter().flatten().all(|cursor| cursor.state == State::Done),
            _ => self.cursors.iter().all(at_end),
        }
    }

    /// The counts of the check, for all that was read. The ledger must be complete.
    pub fn settle(&mut self) -> Check {
        let (ledger, ends) = (self.shared.ledger(), self.shared.ends.get());
        for (partition, cursor) in self.cursors.iter_mut().flat_map(|all| all.iter_mut().enumerate()) {
            let complete = ends.is_some_and(|ends| cursor.position >= ends[partition]);
            self.settled.add(cursor.pass.settle(&ledger.streams[partition], complete));
        }
        self.settled
    }

    /// Sends a request on every link that has none in flight.
    pub fn send(&mut self, clock: &Clock) {
        for index in 0..self.links.len() {
            let link = &mut self.links[index];
            let Some(socket) = link.socket.as_mut().filter(|_| link.asked.is_empty()) else { continue };
            match socket.renew_session(&self.shared.plan.target.profile) {
                Ok(()) => self.ask(index, clock),
                Err(error) => self.disconnect(index, &error),
            }
        }
    }

    fn ask(&mut self, index: usize, clock: &Clock) {
        let (plan, link) = (self.shared.plan, &mut self.links[index]);
        let cursors = &mut self.cursors[link.reader];
        link.asked.extend(
            link.partitions.iter().filter(|&&partition| cursors[partition as usize].state == State::Ready),
        );
        if link.asked.is_empty() {
            return;
        }
        link.correlation_id = link.correlation_id.wrapping_add(1);
        // A full reply starves the partitions at its end, so they take turns at the front.
        let turn = link.correlation_id as usize % link.asked.len();
        link.asked.rotate_left(turn);

        let partitions = link.asked.iter().map(|&partition| {
            let cursor = &mut cursors[partition as usize];
            cursor.state = State::Asked;
            let asked = FetchPartition::default().with_partition(partition as i32);
            asked.with_fetch_offset(cursor.position).with_partition_max_bytes(plan.load.fetch_bytes as i32)
        });
        let topic = FetchTopic::default().with_topic(self.shared.topic.clone());
        let request = FetchRequest::default()
            .with_max_wait_ms(MAX_WAIT_MS)
            .with_min_bytes(1)
            .with_max_bytes(MAX_REPLY_BYTES.max(plan.load.fetch_bytes) as i32)
            .with_topics(vec![topic.with_partitions(partitions.collect())]);
        link.request.clear();
        let client_id = &plan.target.profile.client_id;
        encode_request(&request, FETCH_VERSION, link.correlation_id, client_id, &mut link.request)
            .expect("the version has every field that is set");
        (link.written, link.asked_at) = (0, clock.now());
        self.flush(index);
    }

    /// Acts on a partition's error code, and returns whether its records can be read.
    fn accept(&mut self, reader: usize, partition: u32, code: i16) -> Result<bool> {
        let cursor = self.cursors[reader].get_mut(partition as usize);
        let Some(cursor) = cursor.filter(|cursor| cursor.state == State::Asked) else {
            fail!("the broker answered for partition {partition}, which the Fetch request did not have");
        };
        let Some(error) = ErrorCode::try_from_code(code) else { return Ok(true) };
        let trouble = format!("fetching partition {partition} at offset {}: {error}", cursor.position);
        cursor.state = match error {
            ErrorCode::OffsetOutOfRange => State::OutOfRange,
            _ if error.is_retriable() => State::Paused,
            _ => match Need::explain(error, &[Need::Topic(Operation::Read, self.shared.plan.topic)]) {
                Some(advice) => fail!("{trouble}; {advice}"),
                None => fail!("{trouble}"),
            },
        };
        self.shared.report_trouble(trouble);
        Ok(false)
    }

    /// Checks a batch, and returns the number of good records in it.
    fn take_batch(
        &mut self,
        reader: usize,
        partition: u32,
        header: &BatchHeader,
        batch: &[u8],
        now: u64,
        tally: &mut Tally,
    ) -> u64 {
        let (load, cursor) = (self.shared.plan.load, &mut self.cursors[reader][partition as usize]);
        if header.next_offset() <= cursor.position {
            return 0;
        }
        cursor.position = header.next_offset();
        let body = &batch[HEADER_LEN..];
        let plain = match header.codec().filter(|_| crc_matches(header, batch)) {
            Some(Codec::None) => body,
            Some(codec) if decompress(codec, body, &mut self.expanded, MAX_EXPANDED_BYTES).is_ok() => {
                &self.expanded
            }
            _ => &[],
        };
        let (mut good, mut due) = (0, 0);
        for value in records(plain).flatten().filter_map(|record| record.value) {
            if let Some(stamp) = Stamp::read(value)
                && value.len() as u64 == load.record_bytes
                && stamp.stream % load.partitions == partition
            {
                cursor.pass.observe((stamp.stream / load.partitions) as usize, stamp.sequence);
                (good, due) = (good + 1, stamp.due);
            }
        }
        cursor.pass.counts.corrupt += (header.record_count.max(1) as u64).saturating_sub(good);
        if good > 0 {
            // The records of a batch are all due at once.
            tally.time(Measure::EndToEnd, due, now, good);
        }
        good
    }

    /// A cached backlog is read over and over, and a cold one once.
    fn end_pass_if_complete(&mut self, reader: usize, partition: usize) {
        let cursor = &mut self.cursors[reader][partition];
        if let Job::Replay(backlog) = self.shared.plan.job
            && cursor.position >= backlog.ends[partition]
        {
            self.settled.add(cursor.pass.settle(&backlog.ledger.streams[partition], true));
            // An empty partition would otherwise hold every request for the whole of its wait.
            let again = !self.shared.plan.load.cold && backlog.ends[partition] > 0;
            (cursor.position, cursor.state) = (0, if again { State::Ready } else { State::Done });
        }
    }

    /// Ends the request in flight.
    fn release(&mut self, index: usize, state: State) {
        let link = &mut self.links[index];
        for partition in link.asked.drain(..) {
            let cursor = &mut self.cursors[link.reader][partition as usize];
            if cursor.state == State::Asked {
                cursor.state = state;
            }
        }
    }
}

impl Links for Readers<'_> {
    fn link(&mut self, index: usize, reader: usize) -> (&mut Option<Socket>, &mut Vec<u32>) {
        if index == self.links.len() {
            self.links.push(Link { reader, ..Link::default() });
        }
        let link = &mut self.links[index];
        (&mut link.socket, &mut link.partitions)
    }

    fn socket(&mut self, index: usize) -> &mut Option<Socket> {
        &mut self.links[index].socket
    }

    fn flush(&mut self, index: usize) {
        let link = &mut self.links[index];
        match link.socket.as_mut().map(|socket| socket.send(&link.request[link.written..])) {
            Some(Ok(written)) => link.written += written,
            Some(Err(error)) => self.disconnect(index, &error),
            None => {}
        }
    }

    fn take_reply(&mut self, index: usize, reply: &[u8], now: u64, tally: &mut Tally) -> Result<()> {
        let Link { reader, asked_at, correlation_id, .. } = self.links[index];
        let mut reply = Reader::new(reply, false);
        if reply.i32()? != correlation_id || self.links[index].asked.is_empty() {
            fail!("the broker answered a Fetch request out of turn");
        }
        let (throttle_ms, code, _session) = (reply.i32()?, reply.i16()?, reply.i32()?);
        self.shared.note_throttle(throttle_ms, now);
        if let Some(error) = ErrorCode::try_from_code(code) {
            fail!("the broker refused a Fetch request with {error}");
        }
        let (mut records, mut batch_bytes) = (0, 0);
        for _ in 0..reply.array_len()? {
            reply.string()?;
            for _ in 0..reply.array_len()? {
                let (partition, code, _watermarks) = (reply.u32()?, reply.i16()?, reply.take(24)?);
                let aborted_transactions = reply.nullable_array_len()?.unwrap_or(0);
                reply.take(aborted_transactions * 16)?;
                let data = reply.nullable_bytes()?.unwrap_or_default();
                if !self.accept(reader, partition, code)? {
                    continue;
                }
                for batch in batches(data) {
                    let (header, batch) = batch?;
                    let read = self.take_batch(reader, partition, &header, batch, now, tally);
                    records += read;
                    batch_bytes += if read > 0 { batch.len() as u64 } else { 0 };
                }
                self.end_pass_if_complete(reader, partition as usize);
            }
        }
        self.release(index, State::Ready);
        if records > 0 {
            tally.complete(Direction::Consumed, now, records, batch_bytes);
            tally.time(Measure::Fetch, asked_at, now, 1);
            self.shared.progress.fetch_add(records, Relaxed);
        }
        Ok(())
    }

    fn disconnect(&mut self, index: usize, cause: &std::io::Error) {
        self.links[index].socket = None;
        self.release(index, State::Paused);
        self.shared.report_trouble(format!("fetching: {cause}"));
    }
}
