//! One thread's transactional producers, in KIP-890's protocol. Each writes its batches, waits until they are
//! acknowledged, commits, and begins again. A request with a retriable error is sent again.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, StrBytes};

use super::Plan;
use super::check::Stream;
use super::encoder::{Batch, Encoder};
use super::fixed::key_of;
use super::links::{Links, Role, decode};
use super::shared::{Clock, Routing, Shared};
use super::stamp::{Due, Stamp};
use super::tally::{Direction, Tally};
use crate::client::Need;
use crate::protocol::ErrorCode;
use crate::protocol::batch::BatchHeader;
use crate::protocol::marker::Producer;
use crate::security::Operation;
use crate::tools::bench::result::Measure;
use crate::tools::bench::{Context, Result, fail};

pub const PRODUCE_VERSION: i16 = 12;
pub const END_VERSION: i16 = 5;
const INIT_VERSION: i16 = 4;
const MARKER_BYTES: u64 = 78;
const TRANSACTION_TIMEOUT_MS: i32 = 60_000;
/// The pause before a refused request is sent again. It is short, so that it is not what a run measures.
const RETRY_NANOS: u64 = 1_000_000;

pub fn transactional_id(plan: &Plan, number: u32) -> String {
    format!("{}-{number}", plan.topic_of(0))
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
struct Transactor {
    number: u32,
    id: TransactionalId,
    producer: Producer,
    stage: Stage,
    coordinator: usize,
    /// The links on which it waits for a reply.
    asked: Vec<usize>,
    /// The batches of this transaction that are not acknowledged yet, with their partitions.
    batches: Vec<(u32, Bytes)>,
    batch_bytes: u64,
    began: u64,
    send_at: u64,
    turn: u32,
}

pub struct Transactors<'a> {
    shared: &'a Shared<'a>,
    thread: usize,
    all: Vec<Transactor>,
    encoder: Encoder<'a>,
    routing: Routing,
    /// By partition. They count markers as well as records.
    streams: Vec<Stream>,
    is_finished: bool,
}

/// Reports an error inside a transaction, after which the coordinator may write a marker twice.
fn report(shared: &Shared, cause: &str) {
    shared.ledger().has_spare_markers = true;
    shared.needs_coordinators.store(true, Relaxed);
    shared.report_trouble(format!("in a transaction: {cause}"));
}

impl<'a> Transactors<'a> {
    pub fn new(shared: &'a Shared<'a>, thread: usize, numbers: Vec<u32>) -> Result<Self> {
        let new = |number| Transactor {
            number,
            id: TransactionalId(StrBytes::from_string(transactional_id(shared.plan, number))),
            producer: Producer { id: -1, epoch: -1 },
            turn: number,
            ..Transactor::default()
        };
        Ok(Self {
            shared,
            thread,
            all: numbers.into_iter().map(new).collect(),
            encoder: shared.encoder()?,
            routing: Routing::default(),
            streams: vec![Stream::default(); shared.plan.load.partitions as usize],
            is_finished: false,
        })
    }

    fn begin(&mut self, client: usize, clock: &Clock) -> Result<()> {
        let (load, one) = (self.shared.plan.load, &mut self.all[client]);
        (one.stage, one.began, one.batch_bytes) = (Stage::Write, clock.now(), 0);
        // Its sequence is 0, since each transaction has a new producer epoch.
        let mut header = BatchHeader { base_sequence: 0, ..BatchHeader::blank() };
        header.set_transaction(one.producer, false);
        for _ in 0..load.fixed.request_batches {
            one.turn = (one.turn + 1) % load.partitions;
            let (partition, records) = (one.turn, load.fixed.batch_records);
            let sequence = self.streams[partition as usize].take(records + 1);
            let key_of = |index| key_of(load, partition, sequence + u64::from(index));
            let stamp = Stamp { producer: one.number, sequence, due: Due::at(one.began) };
            let (keys, unix_millis) = (load.keys.map(|_| &key_of as _), clock.unix_millis(one.began));
            let (batch, mut bytes) =
                (Batch { partition, stamp, records, keys, header, unix_millis }, Vec::new());
            self.encoder.append(&mut bytes, &batch).context(|| "cannot compress a batch".into())?;
            one.batch_bytes += bytes.len() as u64;
            one.batches.push((partition, bytes.into()));
        }
        let markers = u64::from(load.fixed.request_batches);
        self.shared.note_sent(load.request_records() + markers, one.batch_bytes + markers * MARKER_BYTES);
        Ok(())
    }

    fn call<R: Request>(
        &mut self,
        links: &mut Links,
        (broker, client): (usize, usize),
        request: &R,
        version: i16,
    ) -> Result<()> {
        let link = broker * self.all.len() + client;
        let Some(socket) = links.with_room(link, 1) else {
            report(self.shared, "a broker cannot be reached");
            return Ok(());
        };
        socket.add(request, version)?;
        self.all[client].asked.push(link);
        links.flush(link);
        Ok(())
    }

    fn ask(&mut self, links: &mut Links, client: usize) -> Result<()> {
        let (plan, one) = (self.shared.plan, &self.all[client]);
        let (id, coordinator) = (one.id.clone(), (one.coordinator, client));
        if one.stage == Stage::Init {
            let request = InitProducerIdRequest::default().with_transactional_id(Some(id));
            let request = request.with_transaction_timeout_ms(TRANSACTION_TIMEOUT_MS);
            return self.call(links, coordinator, &request, INIT_VERSION);
        }
        if one.stage == Stage::Commit {
            let request = EndTxnRequest::default().with_transactional_id(id).with_committed(true);
            let request =
                request.with_producer_id(one.producer.id.into()).with_producer_epoch(one.producer.epoch);
            return self.call(links, coordinator, &request, END_VERSION);
        }
        if one.batches.iter().any(|(partition, _)| self.routing.leaders[*partition as usize].is_none()) {
            report(self.shared, "a partition has no leader");
        }
        for broker in 0..self.routing.brokers.len() {
            let batches = self.all[client].batches.iter();
            let led =
                batches.filter(|(partition, _)| self.routing.leaders[*partition as usize] == Some(broker));
            let data = led.map(|(index, batch)| {
                PartitionProduceData::default().with_index(*index as i32).with_records(Some(batch.clone()))
            });
            let topic = TopicProduceData::default().with_partition_data(data.collect());
            if !topic.partition_data.is_empty() {
                let request = ProduceRequest::default()
                    .with_transactional_id(Some(id.clone()))
                    .with_acks(-1)
                    .with_timeout_ms(plan.timeout_ms())
                    .with_topic_data(vec![topic.with_name(TopicName(plan.topic_of(0).to_owned().into()))]);
                self.call(links, (broker, client), &request, PRODUCE_VERSION)?;
            }
        }
        Ok(())
    }
}

impl Transactor {
    /// Returns whether the request has succeeded.
    fn handle_error(&mut self, code: i16, shared: &Shared, now: u64) -> Result<bool> {
        match ErrorCode::try_from_code(code) {
            None => return Ok(true),
            Some(ErrorCode::ConcurrentTransactions) => {}
            Some(error) if error.is_retriable() && self.stage == Stage::Init => {
                shared.needs_coordinators.store(true, Relaxed);
                shared.report_trouble(error);
            }
            Some(error) if error.is_retriable() => report(shared, &error.to_string()),
            Some(error) => {
                let write = Operation::Write;
                let needs =
                    [Need::TransactionalId(write, &self.id), Need::Topic(write, shared.plan.topic_of(0))];
                let advice = Need::explain(error, &needs).map(|advice| format!("; {advice}"));
                fail!("the broker refused a transaction with {error}{}", advice.unwrap_or_default())
            }
        }
        self.send_at = now + RETRY_NANOS;
        Ok(false)
    }
}

impl Role for Transactors<'_> {
    fn activity(&self) -> &'static str {
        "in a transaction"
    }

    fn clients(&self) -> usize {
        self.all.len()
    }

    fn route(&mut self, routing: &Routing) {
        self.routing.clone_from(routing);
        self.all.iter_mut().for_each(|one| one.coordinator = routing.coordinators[one.number as usize]);
    }

    fn needed(&self, _: usize, _: usize) -> bool {
        true
    }

    fn send(&mut self, links: &mut Links, clock: &Clock, tally: &mut Tally) -> Result<Option<u64>> {
        let (now, mut next) = (clock.now(), None::<u64>);
        for client in 0..self.all.len() {
            if self.all[client].stage == Stage::Idle && now < tally.window.end && self.shared.disk_has_room()
            {
                self.begin(client, clock)?;
            }
            let one = &self.all[client];
            if one.asked.is_empty() && one.stage != Stage::Idle && one.send_at <= now {
                self.ask(links, client)?;
                let one = &mut self.all[client];
                one.send_at = if one.asked.is_empty() { now + RETRY_NANOS } else { 0 };
            }
            next = next.into_iter().chain(Some(self.all[client].send_at).filter(|at| *at > now)).min();
        }
        if !self.is_finished && now >= tally.window.end && self.all.iter().all(|one| one.stage == Stage::Idle)
        {
            self.shared.finish_producing(self.thread, std::mem::take(&mut self.streams));
            self.is_finished = true;
        }
        Ok(next)
    }

    fn take_reply(&mut self, link: usize, reply: &[u8], now: u64, tally: &mut Tally) -> Result<()> {
        let (shared, client) = (self.shared, link % self.all.len());
        let (one, records) = (&mut self.all[client], shared.plan.load.request_records());
        one.asked.retain(|asked| *asked != link);
        let (code, id, epoch) = match one.stage {
            Stage::Init => {
                let reply = decode::<InitProducerIdRequest>(reply, INIT_VERSION)?;
                (reply.error_code, reply.producer_id, reply.producer_epoch)
            }
            Stage::Commit => {
                let reply = decode::<EndTxnRequest>(reply, END_VERSION)?;
                (reply.error_code, reply.producer_id, reply.producer_epoch)
            }
            Stage::Write | Stage::Idle => {
                let reply = decode::<ProduceRequest>(reply, PRODUCE_VERSION)?;
                shared.note_throttle(reply.throttle_time_ms, now);
                for result in reply.responses.iter().flat_map(|topic| &topic.partition_responses) {
                    if one.handle_error(result.error_code, shared, now)? {
                        one.batches.retain(|(partition, _)| *partition as i32 != result.index);
                    }
                }
                if one.batches.is_empty() && one.asked.is_empty() {
                    tally.time(Measure::Ack, Due::at(one.began), now, records);
                    one.stage = Stage::Commit;
                }
                return Ok(());
            }
        };
        if one.handle_error(code, shared, now)? {
            one.producer = Producer { id: id.0, epoch };
            if std::mem::replace(&mut one.stage, Stage::Idle) == Stage::Commit {
                tally.complete(Direction::Produced, now, records, one.batch_bytes);
                tally.time(Measure::Commit, Due::at(one.began), now, records);
                shared.note_acknowledged(records);
            }
        }
        Ok(())
    }

    fn lose(&mut self, link: usize) {
        let client = link % self.all.len();
        self.all[client].asked.retain(|asked| *asked != link);
        self.shared.ledger().has_spare_markers = true;
        self.shared.needs_coordinators.store(true, Relaxed);
    }

    fn is_finished(&self, _: u64, _: &Tally) -> bool {
        self.is_finished
    }
}
