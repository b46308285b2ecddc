//! Transaction verification (KIP-890): a [`PartitionVerifier`] for each partition that this shard leads and that
//! transactions write to. Every transactional write and every marker passes through here on its way to the log.

mod partition;

use std::sync::Arc;

use super::context::{Context, Event};
use super::group::{self, Caller};
use super::transaction::AddPartitions;
use super::{Call, MarkerTag, Recipient};
use crate::broker::ids::PartitionKey;
use crate::broker::replica::{Acks, PartitionRequest};
use crate::broker::reply::{Answer, ReplyTo, Verified};
use crate::cluster::controller::OFFSETS_TOPIC;
use crate::io::random::HashMap;
use crate::protocol::marker::{Marker, Producer};
use crate::protocol::validate::ValidBatch;
use crate::protocol::{ApiError, ErrorCode};
use partition::{Decision, PartitionVerifier};

/// How long a marker waits for the followers before its coordinator sends it again.
const MARKER_TIMEOUT_MS: i32 = 5000;

pub struct TransactionalWrite {
    pub id: Arc<str>,
    pub producer: Producer,
    /// It adds its partition to the transaction, where an older producer has done that beforehand.
    pub adds_partition: bool,
    /// Its producer knows `TRANSACTION_ABORTABLE`.
    pub knows_abortable: bool,
    pub write: Write,
}

pub enum Write {
    Batch(ReplyTo, ValidBatch, Acks),
    Offsets(Box<Call<group::Coordinator>>),
}

/// It is answered as an append.
pub struct MarkerWrite {
    pub reply_to: ReplyTo,
    pub marker: Marker,
    /// An operator's marker has none.
    pub tag: Option<MarkerTag>,
    /// Its sender says that its epoch is above that of the transaction which it ends (KIP-1228).
    pub bumps_epoch: bool,
}

#[derive(Default)]
pub struct Verification {
    partitions: HashMap<PartitionKey, PartitionVerifier<Box<TransactionalWrite>>>,
}

impl Verification {
    pub fn handle_write(&mut self, key: PartitionKey, write: Box<TransactionalWrite>, cx: &mut Context) {
        let producer = write.producer;
        if cx.leader(key).is_none() {
            refuse(key, *write, ErrorCode::NotLeaderOrFollower, cx);
        } else if let Some(decision) = self.partitions.entry(key).or_default().offer(producer, write) {
            self.carry_out(key, producer.id, decision, cx);
        }
    }

    /// Takes in the coordinator's answer.
    pub fn handle_verified(
        &mut self,
        key: PartitionKey,
        producer_id: i64,
        outcome: Result<Verified, ErrorCode>,
        cx: &mut Context,
    ) {
        let Some(verifier) = self.partitions.get_mut(&key) else { return };
        let marked_by =
            cx.replica(key).and_then(|replica| replica.producers().coordinator_epoch(producer_id));
        for decision in verifier.answered(producer_id, outcome, marked_by) {
            self.carry_out(key, producer_id, decision, cx);
        }
    }

    fn carry_out(
        &self,
        key: PartitionKey,
        producer_id: i64,
        decision: Decision<Box<TransactionalWrite>>,
        cx: &mut Context,
    ) {
        match decision {
            Decision::Accept(accepted) => match accepted.write {
                Write::Batch(to, batch, acks) => cx.ask(key, PartitionRequest::Append(to, batch, acks)),
                Write::Offsets(call) => cx.emit(Event::Offsets(key, call)),
            },
            Decision::Refuse(write, code) => refuse(key, *write, code, cx),
            Decision::Verify => {
                let first = self.partitions[&key].first_held(producer_id).expect("it is held");
                let (topic_id, index) =
                    cx.replica(key).and_then(|replica| replica.id()).expect("a leader has an id");
                let topic = cx.catalog().image.topic_by_id(topic_id);
                let request = AddPartitions {
                    id: first.id.clone(),
                    producer: first.producer,
                    partitions: vec![(topic.map_or_else(String::new, |topic| topic.name.clone()), index)],
                    verify_only: !first.adds_partition,
                };
                cx.emit(Event::Verify(key, request));
            }
        }
    }

    pub fn handle_marker(&mut self, key: PartitionKey, write: MarkerWrite, cx: &mut Context) {
        let MarkerWrite { reply_to, marker, tag, bumps_epoch } = write;
        let Some(replica) = cx.leader(key) else {
            return cx.replies().send(reply_to, Answer::Appended(Err(ErrorCode::NotLeaderOrFollower.into())));
        };
        let verifier = self.partitions.entry(key).or_default();
        let is_due = if bumps_epoch && replica.producers().has_begun_at(marker.producer) {
            Err(ErrorCode::InvalidProducerEpoch)
        } else {
            // Only the leader of the epoch that the marker was sent to can tell whether it is late.
            let checked = replica.replication().check_leader(tag.map_or(-1, |tag| tag.leader_epoch));
            checked
                .and_then(|()| replica.producers().check_marker(&marker))
                .map(|()| verifier.admits_marker(marker.producer.id, tag.map(|tag| tag.number)))
        };
        let offsets_topic = cx.catalog().image.topic(OFFSETS_TOPIC).map(|topic| topic.id);
        if is_due != Ok(true) {
            // A late marker is acknowledged, and not written.
            let outcome = is_due.map(|_| Default::default()).map_err(Into::into);
            cx.replies().send(reply_to, Answer::Appended(outcome));
        } else if replica.id().map(|(topic, _)| topic) == offsets_topic {
            let request = (group::Request::Marker(marker), Caller::internal());
            let call = Call { request, recipient: Some(Recipient::Answer(reply_to, None)) };
            cx.emit(Event::Offsets(key, Box::new(call)));
        } else {
            let acks = Acks::Committed { timeout_ms: MARKER_TIMEOUT_MS };
            cx.ask(key, PartitionRequest::Append(reply_to, marker.batch(cx.now().wall_ms), acks));
        }
    }

    /// Refuses what is held for partitions that this shard has stopped leading. Their next leader verifies anew.
    pub fn drop_former_leaders(&mut self, cx: &mut Context) {
        for (key, verifier) in
            self.partitions.extract_if(|key, _| cx.leader(*key).is_none()).collect::<Vec<_>>()
        {
            cx.emit(Event::CancelVerifications(key));
            verifier.into_held().for_each(|write| refuse(key, *write, ErrorCode::NotLeaderOrFollower, cx));
        }
    }
}

/// Turns the coordinator's error into one that the writer's request may have.
fn refuse(key: PartitionKey, refused: TransactionalWrite, code: ErrorCode, cx: &mut Context) {
    use ErrorCode::*;
    let is_batch = matches!(refused.write, Write::Batch(..));
    let error = match code {
        ProducerFenced => {
            ApiError::new(InvalidProducerEpoch, "the transactional id has gone on to another epoch")
        }
        TransactionAbortable => ApiError::new(
            if refused.knows_abortable { code } else { InvalidTxnState },
            "the partition was not added to the transaction",
        ),
        InvalidProducerIdMapping | InvalidRequest => code.into(),
        ConcurrentTransactions if refused.adds_partition => code.into(),
        NotLeaderOrFollower => if is_batch { code } else { NotCoordinator }.into(),
        _ if is_batch => ApiError::new(
            NotEnoughReplicas,
            format!("the transaction's coordinator cannot verify the write now: {code}"),
        ),
        _ => CoordinatorLoadInProgress.into(),
    };
    let is_retriable = matches!(error.code, NotEnoughReplicas | ConcurrentTransactions | NotLeaderOrFollower);
    match refused.write {
        Write::Batch(to, batch, _) if is_retriable => cx.refuse_append(key, to, &batch.header, error),
        Write::Batch(to, ..) => cx.replies().send(to, Answer::Appended(Err(error))),
        Write::Offsets(call) => call.refuse(error.code, cx),
    }
}
