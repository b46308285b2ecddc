//! Drives the [`Gate`] of each partition that this core leads and that transactions write to.

use std::sync::Arc;

use super::letters::MarkerProof;
use crate::broker::coordinator::group::{self, Caller};
use crate::broker::coordinator::transaction::{Enlistment, Gate, Passage};
use crate::broker::ids::PartitionKey;
use crate::broker::reply::{Answer, ReplyTo, Verified};
use crate::broker::shard::{Acks, Call, GroupCall, PartitionRequest, Recipient, Shard};
use crate::cluster::controller::OFFSETS_TOPIC;
use crate::io::random::HashMap;
use crate::protocol::marker::{Marker, Producer};
use crate::protocol::validate::ValidBatch;
use crate::protocol::{ApiError, ErrorCode};

/// How long a marker waits for the followers before its coordinator sends it again.
const MARKER_TIMEOUT_MS: i32 = 5000;

pub type Gates = HashMap<PartitionKey, Gate<Box<Vouching>>>;

/// A write of a transaction.
pub struct Vouching {
    pub id: Arc<str>,
    pub producer: Producer,
    /// It adds its partition to the transaction, where an older producer has done that beforehand (KIP-890).
    pub adds_partition: bool,
    /// Its producer knows `TRANSACTION_ABORTABLE`.
    pub knows_abortable: bool,
    pub write: Write,
}

pub enum Write {
    Batch(ReplyTo, ValidBatch, Acks),
    Offsets(Box<GroupCall>),
}

/// It is answered as an append.
pub struct Marking {
    pub reply_to: ReplyTo,
    pub marker: Marker,
    /// An operator's marker has none.
    pub proof: Option<MarkerProof>,
    /// Its sender says that its epoch is above that of the transaction which it ends (KIP-1228).
    pub bumps_epoch: bool,
}

impl Shard {
    pub(in crate::broker::shard) fn offer_write(&mut self, key: PartitionKey, write: Box<Vouching>) {
        let producer = write.producer;
        // Whoever does not lead refuses it.
        let passage = match self.replicas.get(&key).filter(|replica| replica.replication.is_leader()) {
            Some(_) => self.gates.entry(key).or_default().offer(producer, write),
            None => Some(Passage::Refuse(write, ErrorCode::NotLeaderOrFollower)),
        };
        passage.into_iter().for_each(|passage| self.take_passage(key, producer.id, passage));
    }

    pub(super) fn vouched(
        &mut self,
        key: PartitionKey,
        producer_id: i64,
        voucher: Result<Verified, ErrorCode>,
    ) {
        let marked_by =
            self.replicas.get(&key).and_then(|replica| replica.producers.coordinator_epoch(producer_id));
        for passage in self
            .gates
            .get_mut(&key)
            .map(|gate| gate.answered(producer_id, voucher, marked_by))
            .unwrap_or_default()
        {
            self.take_passage(key, producer_id, passage);
        }
    }

    fn take_passage(&mut self, key: PartitionKey, producer_id: i64, passage: Passage<Box<Vouching>>) {
        match passage {
            Passage::Pass(vouching) => match vouching.write {
                Write::Batch(reply_to, batch, acks) => {
                    self.ask_replica(key, PartitionRequest::Append(reply_to, batch, acks))
                }
                Write::Offsets(call) => self.groups.handle(key, *call, &mut self.services),
            },
            Passage::Refuse(vouching, code) => self.refuse_write(key, *vouching, code),
            Passage::Ask => {
                let first = self.gates[&key].first_held(producer_id).expect("it is held");
                let (topic_id, index) = self.replicas[&key].duties.id.expect("a leader has an id");
                let topic = self
                    .services
                    .catalog
                    .image
                    .topic_by_id(topic_id)
                    .map_or_else(String::new, |topic| topic.name.clone());
                let enlistment = Enlistment {
                    id: first.id.clone(),
                    producer: first.producer,
                    partitions: vec![(topic, index)],
                    verify_only: !first.adds_partition,
                };
                self.services.courier.take_question(key, enlistment);
            }
        }
    }

    /// Turns the coordinator's error into one that the writer's request may have.
    fn refuse_write(&mut self, key: PartitionKey, vouching: Vouching, code: ErrorCode) {
        use ErrorCode::*;
        let is_batch = matches!(vouching.write, Write::Batch(..));
        let error = match code {
            ProducerFenced => {
                ApiError::new(InvalidProducerEpoch, "the transactional id has gone on to another epoch")
            }
            TransactionAbortable => ApiError::new(
                if vouching.knows_abortable { code } else { InvalidTxnState },
                "the partition was not added to the transaction",
            ),
            InvalidProducerIdMapping | InvalidRequest => code.into(),
            ConcurrentTransactions if vouching.adds_partition => code.into(),
            NotLeaderOrFollower => if is_batch { code } else { NotCoordinator }.into(),
            _ if is_batch => ApiError::new(
                NotEnoughReplicas,
                format!("the transaction's coordinator cannot vouch for the write now: {code}"),
            ),
            _ => CoordinatorLoadInProgress.into(),
        };
        match (vouching.write, self.replicas.get_mut(&key)) {
            // It will be sent again, and keeps its place.
            (Write::Batch(reply_to, batch, _), Some(replica))
                if matches!(error.code, NotEnoughReplicas | ConcurrentTransactions | NotLeaderOrFollower) =>
            {
                replica.refuse_append(reply_to, &batch.header, error, &mut self.services)
            }
            (Write::Batch(reply_to, ..), _) => {
                self.services.replies.send(reply_to, Answer::Appended(Err(error)))
            }
            (Write::Offsets(call), _) => call.refuse(error.code, key, &mut self.services),
        }
    }

    pub(in crate::broker::shard) fn offer_marker(
        &mut self,
        key: PartitionKey,
        Marking { reply_to, marker, proof, bumps_epoch }: Marking,
    ) {
        let Some(replica) = self.replicas.get(&key).filter(|replica| replica.replication.is_leader()) else {
            return self
                .services
                .replies
                .send(reply_to, Answer::Appended(Err(ErrorCode::NotLeaderOrFollower.into())));
        };
        let proof = proof.map_or((None, -1), |proof| (Some(proof.number), proof.leader_epoch));
        let gate = self.gates.entry(key).or_default();
        let is_due = if bumps_epoch && replica.producers.has_begun_at(marker.producer) {
            Err(ErrorCode::InvalidProducerEpoch)
        } else {
            gate.judge_marker(&marker, proof, &replica.replication, &replica.producers)
        };
        let offsets_topic = self.services.catalog.image.topic(OFFSETS_TOPIC).map(|topic| topic.id);
        if is_due != Ok(true) {
            let outcome = is_due.map(|_| Default::default()).map_err(Into::into);
            self.services.replies.send(reply_to, Answer::Appended(outcome));
        } else if replica.duties.id.map(|(topic, _)| topic) == offsets_topic {
            let call = Call {
                request: (group::Request::Marker(marker), Caller::nobody()),
                reply_to: Some(Recipient::Partition(reply_to)),
            };
            self.groups.handle(key, call, &mut self.services);
        } else {
            let (batch, acks) =
                (marker.batch(self.services.now.wall_ms), Acks::Committed { timeout_ms: MARKER_TIMEOUT_MS });
            self.ask_replica(key, PartitionRequest::Append(reply_to, batch, acks));
        }
    }

    pub(in crate::broker::shard) fn close_gates_of_others(&mut self) {
        let leads = |key: &PartitionKey| {
            self.replicas.get(key).is_some_and(|replica| replica.replication.is_leader())
        };
        for (key, gate) in self.gates.extract_if(|key, _| !leads(key)).collect::<Vec<_>>() {
            self.services.courier.drop_all_of(key);
            gate.into_held().for_each(|write| self.refuse_write(key, *write, ErrorCode::NotLeaderOrFollower));
        }
    }
}
