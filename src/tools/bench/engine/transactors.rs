//! One thread's transactional producers, in KIP-890's protocol. Each writes its batches, waits until they are
//! acknowledged, commits, and begins again. A request with a retriable error is sent again.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, StrBytes};
use rustix::event::epoll::EventFlags;

use super::Plan;
use super::requests::BatchId;
use super::shared::{Clock, Routing, Shared};
use super::socket::Socket;
use super::tally::{Direction, Tally};
use crate::client::{self, Need};
use crate::protocol::ErrorCode;
use crate::protocol::frame::{decode_reply, encode_request};
use crate::protocol::marker::Producer;
use crate::security::Operation;
use crate::tools::bench::result::Measure;
use crate::tools::bench::{Context, Result, fail};

pub const TRANSACTOR_TOKEN: u64 = 1 << 62;
pub const PRODUCE_VERSION: i16 = 12;
pub const END_VERSION: i16 = 5;
const INIT_VERSION: i16 = 4;
const MARKER_BYTES: u64 = 78;
const TRANSACTION_TIMEOUT_MS: i32 = 60_000;
/// The pause before a refused request is sent again. It is short, so that it is not what a run measures.
const RETRY_NANOS: u64 = 1_000_000;

pub fn transactional_id(plan: &Plan, number: u32) -> String {
    format!("{}-{number}", plan.topic)
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Init,
    Idle,
    Write,
    Commit,
}

#[derive(Default)]
struct Link {
    socket: Option<Socket>,
    unsent: Vec<u8>,
    is_waiting: bool,
}

#[derive(Default)]
struct Transactor {
    number: u32,
    id: TransactionalId,
    producer: Producer,
    stage: Stage,
    coordinator: usize,
    /// By broker.
    links: Vec<Link>,
    /// The batches of this transaction that are not acknowledged yet, with their partitions.
    batches: Vec<(u32, Bytes)>,
    batch_bytes: u64,
    began: u64,
    send_at: u64,
    /// By partition, the records and markers that it has written.
    written: Vec<u64>,
    turn: u32,
}

pub struct Transactors<'a> {
    shared: &'a Shared<'a>,
    all: Vec<Transactor>,
    leaders: Vec<Option<usize>>,
    finished: bool,
}

fn decode<R: Request>(frame: Bytes, version: i16) -> Result<R::Response> {
    decode_reply::<R>(frame, version, 0).or_else(|what| fail!("the broker sent {what}"))
}

impl<'a> Transactors<'a> {
    pub fn new(shared: &'a Shared<'a>, numbers: Vec<u32>) -> Self {
        let new = |number| Transactor {
            number,
            id: TransactionalId(StrBytes::from_string(transactional_id(shared.plan, number))),
            producer: Producer { id: -1, epoch: -1 },
            written: vec![0; shared.plan.load.partitions as usize],
            turn: number,
            ..Transactor::default()
        };
        let all: Vec<_> = numbers.into_iter().map(new).collect();
        Self { shared, finished: all.is_empty(), all, leaders: Vec::new() }
    }

    pub fn route(&mut self, routing: &Routing, epoll: &Arc<OwnedFd>) -> Result<(), client::Error> {
        self.leaders.clone_from(&routing.leaders);
        let mut outcome = Ok(());
        for (index, one) in self.all.iter_mut().enumerate() {
            one.coordinator = routing.coordinators[one.number as usize];
            one.links.resize_with(routing.brokers.len(), Link::default);
            for (broker, (link, address)) in one.links.iter_mut().zip(&routing.brokers).enumerate() {
                if !routing.live.contains(address) {
                    *link = Link::default();
                } else if link.socket.is_none() {
                    let token = TRANSACTOR_TOKEN | (broker << 32 | index) as u64;
                    match Socket::open(address, &self.shared.plan.target.profile, epoll, token) {
                        Ok(socket) => link.socket = Some(socket),
                        Err(error) => outcome = Err(error),
                    }
                }
            }
        }
        outcome
    }

    pub fn is_finished(&self) -> bool {
        self.finished
    }

    /// Sends what can be sent. Returns when to call again, unless only a socket's event can allow more.
    pub fn send(&mut self, clock: &Clock, tally: &Tally) -> Result<Option<u64>> {
        if self.finished {
            return Ok(None);
        }
        let (now, shared, mut next) = (clock.now(), self.shared, None::<u64>);
        for one in self.all.iter_mut().filter(|one| one.links.iter().all(|link| !link.is_waiting)) {
            if one.stage == Stage::Idle && now < tally.window.end && shared.disk_has_room() {
                one.begin(shared, clock)?;
            }
            if one.stage != Stage::Idle && one.send_at <= now {
                one.send(shared, &self.leaders)?;
                one.send_at =
                    if one.links.iter().any(|link| link.is_waiting) { 0 } else { now + RETRY_NANOS };
            }
            next = next.into_iter().chain(Some(one.send_at).filter(|at| *at > now)).min();
        }
        if now >= tally.window.end && self.all.iter().all(|one| one.stage == Stage::Idle) {
            let mut ledger = shared.ledger();
            for one in &self.all {
                for (streams, written) in ledger.streams.iter_mut().zip(&one.written) {
                    streams[one.number as usize].sent = *written;
                }
            }
            self.finished = true;
        }
        Ok(next)
    }

    pub fn handle(&mut self, token: u64, events: EventFlags, clock: &Clock, tally: &mut Tally) -> Result<()> {
        let (one, broker) = (&mut self.all[token as u32 as usize], (token >> 32) as usize);
        let link = &mut one.links[broker];
        link.flush(self.shared);
        let Some(socket) = link.socket.as_mut().filter(|_| events != EventFlags::OUT) else { return Ok(()) };
        if let Err(error) = socket.receive() {
            link.close(self.shared, &error);
        } else if let Some(frame) = socket.next_frame().map(Bytes::copy_from_slice) {
            if !std::mem::take(&mut link.is_waiting) {
                fail!("the broker answered a request out of turn");
            }
            one.take_reply(frame, self.shared, clock.now(), tally)?;
        }
        Ok(())
    }
}

/// Reports an error inside a transaction, after which the coordinator may write a marker twice.
fn report(shared: &Shared, cause: String) {
    shared.ledger().has_spare_markers = true;
    shared.report_trouble(cause);
}

impl Link {
    fn flush(&mut self, shared: &Shared) {
        let socket = self.socket.as_mut().filter(|socket| !self.unsent.is_empty() || socket.awaits_room());
        match socket.map(|socket| socket.send(&self.unsent)) {
            Some(Ok(written)) => drop(self.unsent.drain(..written)),
            Some(Err(error)) => self.close(shared, &error),
            None => {}
        }
    }

    fn close(&mut self, shared: &Shared, cause: &std::io::Error) {
        *self = Self::default();
        report(shared, format!("in a transaction: {cause}"));
    }

    fn call<R: Request>(&mut self, shared: &Shared, request: &R, version: i16) -> Result<()> {
        let Some(socket) = &mut self.socket else {
            report(shared, "a broker of the transaction cannot be reached".into());
            return Ok(());
        };
        if let Err(error) = socket.renew_session(&shared.plan.target.profile) {
            self.close(shared, &error);
            return Ok(());
        }
        encode_request(request, version, 0, &shared.plan.target.profile.client_id, &mut self.unsent)
            .context(|| "cannot encode a request".into())?;
        self.is_waiting = true;
        self.flush(shared);
        Ok(())
    }
}

impl Transactor {
    fn begin(&mut self, shared: &Shared, clock: &Clock) -> Result<()> {
        let load = shared.plan.load;
        (self.stage, self.began, self.batch_bytes) = (Stage::Write, clock.now(), 0);
        for _ in 0..load.request_batches {
            self.turn = (self.turn + 1) % load.partitions;
            let (partition, written) = (self.turn, &mut self.written[self.turn as usize]);
            let stream = self.number * load.partitions + partition;
            let id = BatchId { partition, stream, first_sequence: *written };
            let batch =
                shared.template.transactional(id, self.producer, self.began, clock.unix_millis(self.began));
            let batch = batch.context(|| "cannot compress a batch".into())?;
            *written += u64::from(load.batch_records) + 1;
            self.batch_bytes += batch.len() as u64;
            self.batches.push((partition, batch));
        }
        let markers = u64::from(load.request_batches);
        shared.sent_records.fetch_add(load.request_records() + markers, Relaxed);
        shared.sent_bytes.fetch_add(self.batch_bytes + markers * MARKER_BYTES, Relaxed);
        Ok(())
    }

    fn send(&mut self, shared: &Shared, leaders: &[Option<usize>]) -> Result<()> {
        let Producer { id, epoch } = self.producer;
        if self.stage == Stage::Init {
            let request = InitProducerIdRequest::default().with_transactional_id(Some(self.id.clone()));
            let request = request.with_transaction_timeout_ms(TRANSACTION_TIMEOUT_MS);
            return self.links[self.coordinator].call(shared, &request, INIT_VERSION);
        }
        if self.stage == Stage::Commit {
            let request =
                EndTxnRequest::default().with_transactional_id(self.id.clone()).with_committed(true);
            let request = request.with_producer_id(id.into()).with_producer_epoch(epoch);
            return self.links[self.coordinator].call(shared, &request, END_VERSION);
        }
        if self.batches.iter().any(|(partition, _)| leaders[*partition as usize].is_none()) {
            report(shared, "a partition has no leader".into());
        }
        for (broker, link) in self.links.iter_mut().enumerate() {
            let led =
                self.batches.iter().filter(|(partition, _)| leaders[*partition as usize] == Some(broker));
            let data = led.map(|(index, batch)| {
                PartitionProduceData::default().with_index(*index as i32).with_records(Some(batch.clone()))
            });
            let topic = TopicProduceData::default().with_partition_data(data.collect());
            if !topic.partition_data.is_empty() {
                let request = ProduceRequest::default()
                    .with_transactional_id(Some(self.id.clone()))
                    .with_acks(-1)
                    .with_timeout_ms(shared.plan.timeout_ms())
                    .with_topic_data(vec![topic.with_name(shared.topic.clone())]);
                link.call(shared, &request, PRODUCE_VERSION)?;
            }
        }
        Ok(())
    }

    /// Returns whether the request has succeeded.
    fn judge(&mut self, code: i16, shared: &Shared, now: u64) -> Result<bool> {
        match ErrorCode::try_from_code(code) {
            None => return Ok(true),
            Some(ErrorCode::ConcurrentTransactions) => {}
            Some(error) if error.is_retriable() && self.stage == Stage::Init => shared.report_trouble(error),
            Some(error) if error.is_retriable() => report(shared, format!("in a transaction: {error}")),
            Some(error) => {
                let write = Operation::Write;
                let needs = [Need::TransactionalId(write, &self.id), Need::Topic(write, shared.plan.topic)];
                let advice = Need::explain(error, &needs).map(|advice| format!("; {advice}"));
                fail!("the broker refused a transaction with {error}{}", advice.unwrap_or_default())
            }
        }
        self.send_at = now + RETRY_NANOS;
        Ok(false)
    }

    fn take_reply(&mut self, frame: Bytes, shared: &Shared, now: u64, tally: &mut Tally) -> Result<()> {
        let (code, id, epoch) = match self.stage {
            Stage::Init => {
                let reply = decode::<InitProducerIdRequest>(frame, INIT_VERSION)?;
                (reply.error_code, reply.producer_id, reply.producer_epoch)
            }
            Stage::Commit => {
                let reply = decode::<EndTxnRequest>(frame, END_VERSION)?;
                (reply.error_code, reply.producer_id, reply.producer_epoch)
            }
            Stage::Write | Stage::Idle => {
                let reply = decode::<ProduceRequest>(frame, PRODUCE_VERSION)?;
                shared.note_throttle(reply.throttle_time_ms, now);
                for result in reply.responses.iter().flat_map(|topic| &topic.partition_responses) {
                    if self.judge(result.error_code, shared, now)? {
                        self.batches.retain(|(partition, _)| *partition as i32 != result.index);
                    }
                }
                if self.batches.is_empty() && self.links.iter().all(|link| !link.is_waiting) {
                    tally.time(Measure::Ack, self.began, now, shared.plan.load.request_records());
                    self.stage = Stage::Commit;
                }
                return Ok(());
            }
        };
        if !self.judge(code, shared, now)? {
            return Ok(());
        }
        self.producer = Producer { id: id.0, epoch };
        if std::mem::replace(&mut self.stage, Stage::Idle) == Stage::Commit {
            let records = shared.plan.load.request_records();
            tally.complete(Direction::Produced, now, records, self.batch_bytes);
            tally.time(Measure::Commit, self.began, now, records);
            shared.progress.fetch_add(records, Relaxed);
        }
        Ok(())
    }
}
