//! A producer: plain, idempotent, or the writing half of a transactional one. It has up to five batches in flight.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest, TransactionalId};

use super::client::{Client, TIMEOUT_MS, outcome, text, topic_name};
use crate::io::wall_clock_ms;
use crate::protocol::batch::HEADER_LEN;
use crate::protocol::compression::Codec;
use crate::protocol::records::{BatchBuilder, write_fields};
use crate::protocol::{ErrorCode, marker};
use crate::simulation::checks::{Rule, broken};
use crate::simulation::history::{
    Acknowledgement, Acks, Exchange, Partition, Record, RecordId, TransactionId,
};
use crate::simulation::io::{now, random, thread};
use crate::simulation::plan::{NodeId, one_in, up_to};

pub const MOST_IN_FLIGHT: u64 = 5;
/// A deposed leader may call a sequence out of order, so the producer believes it only after so many times.
const SEQUENCE_ERRORS: u32 = 8;

/// What a caller asks to have written.
#[derive(Clone, Copy)]
pub struct Message {
    pub key: u64,
    pub is_tombstone: bool,
}

impl Message {
    pub fn with_new_key() -> Self {
        Self { key: random::u64(), is_tombstone: false }
    }

    /// One to `most` batches of one to three records.
    pub fn batches(most: u64) -> Vec<Vec<Self>> {
        let batch = |_| (0..=random::below(3)).map(|_| Self::with_new_key()).collect();
        (0..=random::below(most)).map(batch).collect()
    }
}

pub struct Batch {
    records: Vec<RecordId>,
    request: ProduceRequest,
}

pub struct Producer {
    pub client: Client,
    acks: Acks,
    /// Of Produce. From 12 on a transaction follows KIP-890, and from 13 on topics go by their ids.
    version: i16,
    identity: Option<marker::Producer>,
    sequences: BTreeMap<Partition, i32>,
    /// The partitions that have acknowledged a batch of this identity.
    known_to: BTreeSet<Partition>,
    /// Whether it sends a second batch before the first is acknowledged. A partition that may have forgotten
    /// producers does not promise to keep those two in order.
    pipelines_first_batch: bool,
    /// With its transactional id.
    transaction: Option<(String, TransactionId)>,
    /// A request that got no reply may still reach the broker.
    has_unanswered: bool,
}

impl Producer {
    pub fn new(client: Client, acks: Acks, version: i16) -> Self {
        Self {
            client,
            acks,
            version,
            identity: None,
            sequences: BTreeMap::new(),
            known_to: BTreeSet::new(),
            pipelines_first_batch: false,
            transaction: None,
            has_unanswered: false,
        }
    }

    pub fn pipelining_first_batches(self) -> Self {
        Self { pipelines_first_batch: true, ..self }
    }

    pub fn identity(&self) -> Option<marker::Producer> {
        self.identity
    }

    /// Under another id or epoch, sequences start again.
    pub fn set_identity(&mut self, identity: Option<marker::Producer>) {
        if std::mem::replace(&mut self.identity, identity) != identity {
            self.sequences.clear();
            self.known_to.clear();
        }
    }

    pub fn begin(&mut self, transactional_id: &str, transaction: TransactionId) {
        self.transaction = Some((transactional_id.to_owned(), transaction));
    }

    /// Whether a request has gone unanswered since the last call.
    pub fn take_unanswered(&mut self) -> bool {
        std::mem::take(&mut self.has_unanswered)
    }

    /// Makes it idempotent, if it is not.
    pub fn init(&mut self) {
        if self.identity.is_some() {
            return;
        }
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        let identity = self.client.persist(|client| {
            let reply = client.call_any(&request, 4)?;
            outcome(reply.error_code)?;
            Ok(marker::Producer { id: reply.producer_id.0, epoch: reply.producer_epoch })
        });
        match identity {
            Ok(identity) => self.set_identity(Some(identity)),
            Err(code) => broken(Rule::NoUnexpectedError, format!("InitProducerId got {code:?}")),
        }
    }

    /// Writes as an idempotent producer, and takes a new id if a loss has put its sequence out of order.
    pub fn write(&mut self, partition: Partition, batches: &[Vec<Message>]) {
        self.init();
        match self.deliver(partition, batches) {
            Ok(()) => {}
            Err(ErrorCode::OutOfOrderSequenceNumber) if partition.topic.may_forget_batches() => {
                self.set_identity(None)
            }
            Err(ErrorCode::OutOfOrderSequenceNumber) => broken(
                Rule::ProducerOrder,
                format!("{partition} refuses the next batch of {:?} for good", self.identity),
            ),
            Err(code) => broken(Rule::NoUnexpectedError, format!("a write to {partition} got {code:?}")),
        }
    }

    /// Sends each batch once, and leaves it at that.
    pub fn offer(&mut self, partition: Partition, batches: &[Vec<Message>]) {
        let mut batches = batches.iter().map(|messages| self.build(partition, messages)).collect();
        if self.send_once(partition, &mut batches).is_err() {
            self.client.forget();
        }
    }

    /// Retries until every batch is acknowledged, or an error is final.
    pub fn deliver(&mut self, partition: Partition, batches: &[Vec<Message>]) -> Result<(), ErrorCode> {
        let batches = batches.iter().map(|messages| self.build(partition, messages)).collect();
        self.deliver_batches(partition, batches)
    }

    /// The first two batches that this identity has for the partition.
    pub fn first_batches(&mut self, partition: Partition) -> Vec<Batch> {
        self.init();
        assert!(!self.sequences.contains_key(&partition), "the producer has yet to write there");
        (0..2).map(|_| self.build(partition, &[Message::with_new_key()])).collect()
    }

    /// Whether it has built no batch for the partition under this identity.
    pub fn is_new_to(&self, partition: Partition) -> bool {
        !self.sequences.contains_key(&partition)
    }

    /// Sends the second batch first, as if the first had gone to another broker and been refused there. Returns whether
    /// it was taken, and delivers both in order if it was not.
    pub fn overtake_first_batch(&mut self, partition: Partition) -> Result<bool, ErrorCode> {
        let batches = self.first_batches(partition);
        let (leader, _) = self.client.persist(|client| client.leader(partition))?;
        match self.send_to(leader, &batches[1]) {
            Ok(()) => return Ok(true),
            Err(ErrorCode::OutOfOrderSequenceNumber) => {
                self.client.world.cover("second batch refused before the first")
            }
            Err(_) => self.has_unanswered = true,
        }
        self.deliver_batches(partition, batches).map(|()| false)
    }

    /// One attempt, of which the history hears nothing.
    pub fn send_to(&mut self, node: NodeId, batch: &Batch) -> Result<(), ErrorCode> {
        outcome(
            self.client.call(node, &batch.request, self.version)?.responses[0].partition_responses[0]
                .error_code,
        )
    }

    fn deliver_batches(&mut self, partition: Partition, mut batches: Vec<Batch>) -> Result<(), ErrorCode> {
        let (mut failures, mut sequence_errors) = (0, 0);
        while !batches.is_empty() {
            let Err(code) = self.send_once(partition, &mut batches) else { continue };
            if code == ErrorCode::OutOfOrderSequenceNumber && sequence_errors < SEQUENCE_ERRORS {
                sequence_errors += 1;
            } else if !Client::is_retried(code) {
                return Err(code);
            }
            self.client.back_off(failures, code);
            failures += 1;
        }
        Ok(())
    }

    /// Removes the batches that are acknowledged. Returns the error of the first that is not.
    fn send_once(&mut self, partition: Partition, batches: &mut Vec<Batch>) -> Result<(), ErrorCode> {
        let (node, leader_epoch) = self.client.leader(partition)?;
        let waits_for_first =
            self.identity.is_some() && !self.pipelines_first_batch && !self.known_to.contains(&partition);
        let in_flight = &batches[..if waits_for_first { 1 } else { batches.len() }];
        let (world, version, acks, sent) = (self.client.world.clone(), self.version, self.acks, now());
        let mut outcomes = Vec::new();
        let connected = self.client.with_connection(node, |connection| {
            for (position, batch) in in_flight.iter().enumerate() {
                if position > 0 && one_in(2) {
                    thread::sleep(up_to(8));
                }
                connection.send(&batch.request, version)?;
            }
            for batch in in_flight {
                let reply = connection.receive::<ProduceRequest>(version)?;
                let reply = &reply.responses[0].partition_responses[0];
                outcomes.push(outcome(reply.error_code));
                if reply.error_code == 0 {
                    let exchange = Exchange { node, sent, received: now() };
                    let acknowledge =
                        |(offset, &record)| Acknowledgement { exchange, leader_epoch, acks, offset, record };
                    let acknowledgements = (reply.base_offset..).zip(&batch.records).map(acknowledge);
                    world.history().of(partition).acknowledgements.extend(acknowledgements);
                    world.note_acknowledgement(node);
                }
            }
            Ok(())
        });
        self.has_unanswered |= connected.is_err() || outcomes.contains(&Err(ErrorCode::RequestTimedOut));
        if outcomes.contains(&Ok(())) {
            self.known_to.insert(partition);
        }
        let mut each = outcomes.iter();
        batches.retain(|_| each.next() != Some(&Ok(())));
        outcomes.into_iter().collect::<Result<(), _>>().and(connected)
    }

    fn build(&mut self, partition: Partition, messages: &[Message]) -> Batch {
        let producer = self.identity.map(|identity| (identity.id, identity.epoch));
        let transaction = self.transaction.as_ref().map(|(_, transaction)| *transaction);
        let (mut builder, mut records) = (BatchBuilder::default(), Vec::new());
        for &Message { key, is_tombstone } in messages {
            let record = Record { key, is_tombstone, producer, transaction, created: now() };
            let id = self.client.world.history().add_record(record);
            let padding = vec![b'.'; random::below(80) as usize];
            let value = Some(&padding[..]).filter(|_| !is_tombstone);
            builder.push_with(wall_clock_ms(), |fields| {
                write_fields(fields, Some(&key.to_be_bytes()), value, &[(b"id", Some(&id.0.to_be_bytes()))])
            });
            records.push(id);
        }
        let data = PartitionProduceData::default()
            .with_index(partition.index)
            .with_records(Some(self.seal(partition, builder)));
        let topic = TopicProduceData::default().with_partition_data(vec![data]);
        let topic = match self.version {
            13.. => topic.with_topic_id(partition.topic_id),
            _ => topic.with_name(topic_name(partition.topic.name())),
        };
        let request = ProduceRequest::default()
            .with_transactional_id(self.transaction.as_ref().map(|(name, _)| TransactionalId(text(name))))
            .with_acks(if self.acks == Acks::All { -1 } else { 1 })
            .with_timeout_ms(TIMEOUT_MS)
            .with_topic_data(vec![topic]);
        Batch { records, request }
    }

    /// Gives the batch the producer's identity and its next sequence number.
    fn seal(&mut self, partition: Partition, mut builder: BatchBuilder) -> Bytes {
        let mut bytes = Vec::new();
        let mut header = builder.finish(Codec::None, &mut bytes).expect("nothing is compressed");
        if let Some(identity) = self.identity {
            let sequence = self.sequences.entry(partition).or_default();
            (header.producer_id, header.producer_epoch) = (identity.id, identity.epoch);
            header.base_sequence = *sequence;
            *sequence += header.record_count;
            if self.transaction.is_some() {
                header.set_transaction(identity, false);
            }
        }
        header.crc = header.checksum(&bytes[HEADER_LEN..]);
        bytes[..HEADER_LEN].copy_from_slice(&header.encode());
        bytes.into()
    }
}
