//! A transactional producer of either protocol. Its transactions commit, abort, time out, and are fenced by another
//! producer with the same transactional id.

use std::rc::Rc;

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, EndTxnRequest, GroupId, InitProducerIdRequest,
    TransactionalId, TxnOffsetCommitRequest,
};
use kafka_protocol::protocol::Request;

use super::client::{Client, Coordinator, outcome, text, topic_name};
use super::producer::{Message, Producer};
use crate::io::clock::Duration;
use crate::protocol::{ErrorCode, marker};
use crate::simulation::checks::{Rule, broken};
use crate::simulation::history::{Acks, Ending, Partition, Topic, Transaction, TransactionId};
use crate::simulation::io::{random, thread};
use crate::simulation::plan::{one_in, pick, up_to};
use crate::simulation::world::World;

const TIMEOUT: Duration = Duration::from_millis(1500);

pub struct TransactionalProducer {
    producer: Producer,
    name: String,
    /// It follows KIP-890.
    bumps_epoch: bool,
    /// A request to a coordinator has had an error, and so may take effect later.
    has_retried: bool,
}

impl TransactionalProducer {
    pub fn new(client: Client, bumps_epoch: bool) -> Self {
        let producer = match bumps_epoch {
            true => Producer::new(client, Acks::All, 12).pipelining_first_batches(),
            false => Producer::new(client, Acks::All, 10),
        };
        Self { producer, name: format!("transactions-{}", random::below(3)), bumps_epoch, has_retried: false }
    }

    /// One transaction of a new producer, which is aborted.
    pub fn begin_with_second_batch(world: &Rc<World>, partition: Partition) {
        let mut this = Self {
            name: format!("transactions-for-{}", partition.topic_id),
            ..Self::new(Client::new(world), true)
        };
        // After an error the coordinator aborts it.
        let _ = this.begin().and_then(|(identity, _)| {
            this.overtake_first_batch(identity, partition)?;
            this.end(identity, false)
        });
    }

    pub fn run(mut self) {
        let world = self.producer.client.world.clone();
        while world.goes_on() {
            match self.transact() {
                Ok(()) => {}
                Err(
                    ErrorCode::ProducerFenced
                    | ErrorCode::InvalidProducerEpoch
                    | ErrorCode::InvalidTxnState
                    | ErrorCode::TransactionAbortable
                    | ErrorCode::OutOfOrderSequenceNumber,
                ) => {
                    world.cover("transaction fenced");
                    self.producer.set_identity(None);
                    // Two that fenced each other at once would never commit.
                    thread::sleep(up_to(600));
                }
                Err(code) => broken(Rule::NoUnexpectedError, format!("{} got {code:?}", self.name)),
            }
            // In the older protocol a late request would count for the next transaction of the same epoch.
            let has_late_requests = self.producer.take_unanswered() | std::mem::take(&mut self.has_retried);
            if has_late_requests && !self.bumps_epoch {
                self.producer.set_identity(None);
            }
        }
    }

    fn begin(&mut self) -> Result<(marker::Producer, TransactionId), ErrorCode> {
        let world = self.producer.client.world.clone();
        let identity = self.producer.identity().map_or_else(|| self.init(), Ok)?;
        let id = TransactionId(world.history().transactions.len());
        world.history().transactions.push(Transaction { ending: Ending::NeverCommitted, group: None });
        self.producer.begin(&self.name, id);
        Ok((identity, id))
    }

    fn transact(&mut self) -> Result<(), ErrorCode> {
        let (world, (identity, id)) = (self.producer.client.world.clone(), self.begin()?);
        let partitions = world.partitions_of(&[Topic::Plain, Topic::Compacted]);
        for _ in 0..=random::below(2) {
            self.write(identity, pick(&partitions))?;
        }
        if one_in(2) {
            let group = format!("of-transaction-{}", id.0);
            world.history().transactions[id.0].group = Some(group.clone());
            self.commit_offset(identity, &group, partitions[0])?;
        }
        if one_in(3) {
            thread::sleep(up_to(500));
        }
        if one_in(8) {
            world.cover("transaction abandoned");
            // The coordinator aborts it after its timeout. The next has a producer id that no partition has seen.
            self.name = format!("transactions-of-{}", id.0);
            self.producer.set_identity(None);
        } else if one_in(3) {
            self.end(identity, false)?;
            world.cover("transaction aborted");
        } else {
            self.commit(identity, id)?;
        }
        Ok(())
    }

    /// Some commits are tried only once. If the abort that follows is acknowledged, the commit has had no effect.
    fn commit(&mut self, identity: marker::Producer, id: TransactionId) -> Result<(), ErrorCode> {
        let (world, name) = (self.producer.client.world.clone(), &self.name);
        let node =
            self.producer.client.persist(|client| client.coordinator(Coordinator::Transaction, name))?;
        world.history().transactions[id.0].ending = Ending::CommitSent;
        if world.note_commit(node) || one_in(3) {
            let (request, version) = self.end_request(identity, true);
            if self
                .producer
                .client
                .call(node, &request, version)
                .and_then(|reply| outcome(reply.error_code))
                .is_err()
            {
                self.has_retried = true;
                self.end(identity, false)?;
                world.history().transactions[id.0].ending = Ending::NeverCommitted;
                world.cover("transaction aborted after an unanswered commit");
                return Ok(());
            }
        }
        // After the one attempt this is a repetition, as if its reply had been lost.
        self.end(identity, true)?;
        world.history().transactions[id.0].ending = Ending::CommitAcknowledged;
        world.note_acknowledgement(node);
        world.cover(if self.bumps_epoch {
            "transaction of KIP-890"
        } else {
            "transaction of the older protocol"
        });
        Ok(())
    }

    fn transactional_id(&self) -> TransactionalId {
        TransactionalId(text(&self.name))
    }

    /// Repeats the request until `error_code` of its reply is final.
    fn call<R: Request>(
        &mut self,
        group: Option<&str>,
        (request, version): (R, i16),
        error_code: impl Fn(&R::Response) -> i16,
    ) -> Result<R::Response, ErrorCode> {
        let coordinator =
            group.map_or((Coordinator::Transaction, &*self.name), |group| (Coordinator::Group, group));
        self.producer.client.persist(|client| {
            let reply = client.call_coordinator(coordinator, &request, version);
            let reply = reply.and_then(|reply| outcome(error_code(&reply)).map(|()| reply));
            self.has_retried |= reply.as_ref().is_err_and(|code| *code != ErrorCode::ConcurrentTransactions);
            reply
        })
    }

    fn init(&mut self) -> Result<marker::Producer, ErrorCode> {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(self.transactional_id()))
            .with_transaction_timeout_ms(TIMEOUT.as_millis() as i32);
        let reply = self.call(None, (request, 4), |reply| reply.error_code)?;
        let identity = marker::Producer { id: reply.producer_id.0, epoch: reply.producer_epoch };
        self.producer.set_identity(Some(identity));
        Ok(identity)
    }

    fn write(&mut self, identity: marker::Producer, partition: Partition) -> Result<(), ErrorCode> {
        if !self.bumps_epoch {
            let topic = AddPartitionsToTxnTopic::default()
                .with_name(topic_name(partition.topic.name()))
                .with_partitions(vec![partition.index]);
            let request = AddPartitionsToTxnRequest::default()
                .with_v3_and_below_transactional_id(self.transactional_id())
                .with_v3_and_below_producer_id(identity.id.into())
                .with_v3_and_below_producer_epoch(identity.epoch)
                .with_v3_and_below_topics(vec![topic]);
            self.call(None, (request, 3), |reply| {
                reply.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
            })?;
        }
        if self.bumps_epoch && self.producer.is_new_to(partition) && one_in(3) {
            self.overtake_first_batch(identity, partition)
        } else {
            self.producer.deliver(partition, &Message::batches(2))
        }
    }

    fn overtake_first_batch(
        &mut self,
        identity: marker::Producer,
        partition: Partition,
    ) -> Result<(), ErrorCode> {
        if self.producer.overtake_first_batch(partition)? {
            broken(
                Rule::ProducerOrder,
                format!("{partition} lets a transaction of {identity:?} begin above sequence 0"),
            );
        }
        Ok(())
    }

    fn commit_offset(
        &mut self,
        identity: marker::Producer,
        group: &str,
        partition: Partition,
    ) -> Result<(), ErrorCode> {
        if !self.bumps_epoch {
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(self.transactional_id())
                .with_producer_id(identity.id.into())
                .with_producer_epoch(identity.epoch)
                .with_group_id(GroupId(text(group)));
            self.call(None, (request, 3), |reply| reply.error_code)?;
        }
        let offset = TxnOffsetCommitRequestPartition::default().with_partition_index(partition.index);
        let topic = TxnOffsetCommitRequestTopic::default()
            .with_name(topic_name(partition.topic.name()))
            .with_partitions(vec![offset]);
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(self.transactional_id())
            .with_producer_id(identity.id.into())
            .with_producer_epoch(identity.epoch)
            .with_group_id(GroupId(text(group)))
            .with_topics(vec![topic]);
        let version = if self.bumps_epoch { 5 } else { 3 };
        self.call(Some(group), (request, version), |reply| reply.topics[0].partitions[0].error_code).map(drop)
    }

    fn end_request(&self, identity: marker::Producer, commits: bool) -> (EndTxnRequest, i16) {
        let request = EndTxnRequest::default()
            .with_transactional_id(self.transactional_id())
            .with_producer_id(identity.id.into())
            .with_producer_epoch(identity.epoch)
            .with_committed(commits);
        (request, if self.bumps_epoch { 5 } else { 3 })
    }

    fn end(&mut self, identity: marker::Producer, commits: bool) -> Result<(), ErrorCode> {
        let reply = self.call(None, self.end_request(identity, commits), |reply| reply.error_code)?;
        if self.bumps_epoch {
            self.producer.set_identity(Some(marker::Producer {
                id: reply.producer_id.0,
                epoch: reply.producer_epoch,
            }));
        }
        Ok(())
    }
}
