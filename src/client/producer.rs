//! An idempotent producer for one topic.
//!
//! A partition has one batch in flight, and sends the same bytes again until they are acknowledged or
//! refused for good. So a retry cannot reorder records, and the broker knows a duplicate by its sequence.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use kafka_protocol::ResponseError::{
    DuplicateSequenceNumber, MessageTooLarge, OutOfOrderSequenceNumber, RecordListTooLarge, UnknownProducerId,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};
use murmur2::{KAFKA_SEED, murmur2};

use super::{Client, Error, Need, Needing, Topic, check, check_reply, leaderless, topic_name, unanswered};
use crate::protocol::batch::HEADER_LEN;
use crate::protocol::compression::Codec;
use crate::protocol::marker::Producer as Identity;
use crate::protocol::records::{self, BatchBuilder, Header};
use crate::security::Operation;

/// Half of the default `max.message.bytes`. It shrinks if the topic refuses such batches.
const BATCH_BYTES: usize = 512 << 10;
/// About what a record's length, attributes, time and offset add to its fields.
const RECORD_OVERHEAD: usize = 8;
const METADATA_MAX_AGE: Duration = Duration::from_secs(30);
/// How long a topic may stay unknown before it is clear that the broker will not make it.
const CREATION_WAIT: Duration = Duration::from_secs(3);
const ACKS_ALL: i16 = -1;

pub struct NewRecord<'a> {
    /// The number by which the record is reported if it is not acknowledged.
    pub number: u64,
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: &'a [Header<'a>],
}

pub struct Producer {
    topic: Topic,
    described: Instant,
    codec: Codec,
    identity: Identity,
    queues: BTreeMap<i32, Queue>,
    batch_bytes: usize,
    queued_bytes: usize,
    /// The round-robin counter, for records without a key.
    turn: usize,
    scratch: Vec<u8>,
}

#[derive(Default)]
struct Queue {
    identity: Identity,
    sequence: i32,
    /// The encoded fields of the records that are not yet acknowledged.
    fields: BytesMut,
    /// The number and the time of each, and the length of its fields.
    records: VecDeque<(u64, i64, usize)>,
    sealed: Option<Sealed>,
}

/// The first records of a queue, encoded as the batch that every attempt sends.
struct Sealed {
    bytes: Bytes,
    count: usize,
    attempts: u32,
}

impl Producer {
    /// Makes the topic, if it is missing and the broker's settings allow that.
    pub fn new(client: &mut Client, topic: &str, codec: Codec) -> Result<Self, Error> {
        let start = Instant::now();
        let described = client.retry_in_time(|client| match client.ask_topic(topic, true) {
            Err(_) if start.elapsed() > CREATION_WAIT => client.topic(topic),
            outcome => outcome,
        });
        // If the user may see that the topic is missing, it is Create that was denied, and not Write.
        let is_denied = described.as_ref().is_err_and(Error::is_denial);
        let is_missing = is_denied && matches!(client.topic(topic), Err(Error::Absent(_)));
        let needs = [Need::Topic(if is_missing { Operation::Create } else { Operation::Write }, topic)];
        Ok(Self {
            topic: described.needing(&needs)?,
            described: Instant::now(),
            codec,
            identity: client.retry_in_time(Client::new_producer_id).needing(&needs)?,
            queues: BTreeMap::new(),
            batch_bytes: BATCH_BYTES,
            queued_bytes: 0,
            // A random start, so that many short runs spread evenly over the partitions.
            turn: uuid::Uuid::new_v4().as_fields().0 as usize,
            scratch: Vec::new(),
        })
    }

    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    /// The bytes pushed since the last flush.
    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    /// The numbers of the records that were pushed and are not acknowledged, in order.
    pub fn unacknowledged(&self) -> Vec<u64> {
        let records = self.queues.values().flat_map(|queue| &queue.records);
        let mut numbers: Vec<u64> = records.map(|(number, ..)| *number).collect();
        numbers.sort_unstable();
        numbers
    }

    /// Queues a record for `partition`, or else for its key's, or else for each that has a leader in turn.
    pub fn push(
        &mut self,
        client: &mut Client,
        partition: Option<i32>,
        record: &NewRecord,
    ) -> Result<(), Error> {
        // A new partition count moves keys, so the metadata is refreshed only while no record is queued.
        if self.queued_bytes == 0 && self.described.elapsed() > METADATA_MAX_AGE {
            client.wait_for_throttles();
            self.topic = client.retry_in_time(|client| client.topic(&self.topic.name))?;
            self.described = Instant::now();
        }
        let count = self.topic.partitions.len();
        let partition = partition.unwrap_or_else(|| match record.key {
            Some(key) => ((murmur2(key, KAFKA_SEED) & 0x7fff_ffff) as usize % count) as i32,
            None => {
                let has_leader = |turn: &usize| self.topic.leader_of((turn % count) as i32).is_some();
                self.turn = (self.turn + 1..=self.turn + count).find(has_leader).unwrap_or(self.turn + 1);
                (self.turn % count) as i32
            }
        });
        let new = || Queue { identity: self.identity, ..Queue::default() };
        let queue = self.queues.entry(partition).or_insert_with(new);
        self.scratch.clear();
        records::write_fields(&mut self.scratch, record.key, record.value, record.headers);
        queue.fields.extend_from_slice(&self.scratch);
        queue.records.push_back((record.number, record.timestamp, self.scratch.len()));
        self.queued_bytes += self.scratch.len() + RECORD_OVERHEAD;
        Ok(())
    }

    /// Returns once every record is acknowledged by all in-sync replicas.
    pub fn flush(&mut self, client: &mut Client) -> Result<(), Error> {
        while self.queues.values().any(|queue| !queue.records.is_empty()) {
            client.wait_for_throttles();
            let mut is_retry = false;
            client.retry_in_time(|client| {
                if std::mem::replace(&mut is_retry, true) {
                    self.topic = client.topic(&self.topic.name)?;
                }
                self.send_round(client).needing(&[Need::Topic(Operation::Write, &self.topic.name)])
            })?;
        }
        self.queued_bytes = 0;
        Ok(())
    }

    /// Sends a batch for each partition that has records, to all leaders at once. Every answer is taken
    /// in before an error is returned, a permanent one if there is any.
    fn send_round(&mut self, client: &mut Client) -> Result<(), Error> {
        let name = self.topic.name.clone();
        let action = |partition| format!("write to {name}-{partition}");
        let mut errors = Vec::new();
        let mut by_leader: HashMap<String, Vec<PartitionProduceData>> = HashMap::new();
        for (&partition, queue) in self.queues.iter_mut().filter(|(_, queue)| !queue.records.is_empty()) {
            let Some(leader) = self.topic.leader_of(partition) else {
                errors.push(leaderless(action(partition)));
                continue;
            };
            let batch = queue.next_attempt(self.codec, self.batch_bytes)?;
            let data = PartitionProduceData::default().with_index(partition).with_records(Some(batch));
            by_leader.entry(leader.to_owned()).or_default().push(data);
        }
        let mut sent = Vec::new();
        for (leader, batches) in by_leader {
            let partitions: Vec<i32> = batches.iter().map(|batch| batch.index).collect();
            let topic = TopicProduceData::default().with_name(topic_name(&name)).with_partition_data(batches);
            let request = ProduceRequest::default()
                .with_transactional_id(None)
                .with_acks(ACKS_ALL)
                .with_timeout_ms(client.timeout_ms() / 2)
                .with_topic_data(vec![topic]);
            match client.with_broker(&leader, |broker| broker.send(&request)) {
                Ok(()) => sent.push((leader, partitions)),
                Err(error) => errors.push(error),
            }
        }
        let mut forgotten = Vec::new();
        for (leader, partitions) in sent {
            let received = client.with_broker(&leader, |broker| {
                broker.receive::<ProduceRequest>().inspect(|reply| broker.throttle(reply.throttle_time_ms))
            });
            let topics = match received {
                Ok(reply) => reply.responses,
                Err(error) => {
                    errors.push(error);
                    continue;
                }
            };
            let answers = topics.iter().flat_map(|topic| &topic.partition_responses);
            let answers: HashMap<i32, _> = answers.map(|answer| (answer.index, answer)).collect();
            for partition in partitions {
                let answer = answers.get(&partition).ok_or_else(|| unanswered(action(partition)));
                errors.extend(answer.and_then(|answer| self.settle(answer, &mut forgotten)).err());
            }
        }
        if let Some(error) = errors.into_iter().min_by_key(Error::is_transient) {
            return Err(error);
        }
        if !forgotten.is_empty() {
            let identity = client.retry(Client::new_producer_id)?;
            for (_, queue) in self.queues.iter_mut().filter(|(partition, _)| forgotten.contains(partition)) {
                (queue.identity, queue.sequence, queue.sealed) = (identity, 0, None);
            }
        }
        Ok(())
    }

    /// `forgotten` gathers the partitions that have to start again under a new producer id.
    fn settle(&mut self, answer: &PartitionProduceResponse, forgotten: &mut Vec<i32>) -> Result<(), Error> {
        let queue = self.queues.get_mut(&answer.index).expect("only answers to sent batches are settled");
        let sealed = queue.sealed.as_mut().expect("a sent batch stays sealed until it is settled");
        let (count, is_first_attempt) = (sealed.count, sealed.attempts == 1);
        let action = || format!("write to {}-{}", self.topic.name, answer.index);
        let Err(error) = check_reply!(answer, action) else {
            queue.acknowledge(count);
            return Ok(());
        };
        match error.code() {
            Some(DuplicateSequenceNumber) => queue.acknowledge(count),
            Some(MessageTooLarge | RecordListTooLarge) if count > 1 => {
                let plain: usize =
                    queue.records.iter().take(count).map(|(.., len)| len + RECORD_OVERHEAD).sum();
                (self.batch_bytes, queue.sealed) = (self.batch_bytes.min(plain / 2), None);
            }
            // The broker has forgotten a long-idle producer. After an attempt without an answer, a new
            // id could write the batch twice.
            Some(UnknownProducerId | OutOfOrderSequenceNumber) if is_first_attempt && queue.sequence > 0 => {
                sealed.attempts = 0;
                forgotten.push(answer.index);
            }
            _ => return Err(error),
        }
        Ok(())
    }
}

impl Queue {
    /// The batch to send: that of the last attempt, or else a new one.
    fn next_attempt(&mut self, codec: Codec, batch_bytes: usize) -> Result<Bytes, Error> {
        if let Some(sealed) = &mut self.sealed {
            sealed.attempts += 1;
            return Ok(sealed.bytes.clone());
        }
        let (mut builder, mut used, mut count) = (BatchBuilder::default(), 0, 0);
        for &(_, timestamp, len) in &self.records {
            if count > 0 && used + len + (count + 1) * RECORD_OVERHEAD > batch_bytes {
                break;
            }
            builder.push_with(timestamp, |record| record.extend_from_slice(&self.fields[used..used + len]));
            (used, count) = (used + len, count + 1);
        }
        let mut bytes = Vec::new();
        let mut header = (builder.finish(codec, &mut bytes))
            .map_err(|error| Error::Data(format!("cannot compress a batch: {error}")))?;
        (header.producer_id, header.producer_epoch) = (self.identity.id, self.identity.epoch);
        header.base_sequence = self.sequence;
        header.crc = header.checksum(&bytes[HEADER_LEN..]);
        bytes[..HEADER_LEN].copy_from_slice(&header.encode());
        Ok(self.sealed.insert(Sealed { bytes: bytes.into(), count, attempts: 1 }).bytes.clone())
    }

    fn acknowledge(&mut self, count: usize) {
        self.fields.advance(self.records.drain(..count).map(|(.., len)| len).sum());
        if self.records.is_empty() {
            // Free the buffers, or each of many partitions would keep the memory of its largest burst.
            (self.fields, self.records) = Default::default();
        }
        self.sequence = self.sequence.wrapping_add(count as i32) & i32::MAX;
        self.sealed = None;
    }
}

impl Client {
    /// For an idempotent producer without transactions.
    pub fn new_producer_id(&mut self) -> Result<Identity, Error> {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(None)
            .with_transaction_timeout_ms(i32::MAX);
        let reply = self.call_controller(&request)?;
        check(reply.error_code, None, || "get a producer id".to_owned())?;
        Ok(Identity { id: reply.producer_id.0, epoch: reply.producer_epoch })
    }
}
