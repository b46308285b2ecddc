//! The requests of transactional producers, on their way to the core that coordinates each id, and the two
//! that brokers send each other for them.

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::*;

use super::{Task, in_windows};
use crate::broker::catalog::partition_of;
use crate::broker::coordinator::transaction::{
    AddPartitions, Answer, Coordinator, LAST_EPOCH, Reply, Request,
};
use crate::broker::coordinator::{
    Call, Command, MarkerTag, Recipient, TRANSACTION_TAG, TransactionalWrite, Write, encode_verified, group,
};
use crate::cluster::controller::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use crate::protocol::ErrorCode;
use crate::protocol::marker::{Marker, Producer};
use crate::security::{Operation, ResourceType};

/// Sends the request at once, so that several can be on their way.
pub fn ask(task: &Task, request: Request) -> impl Future<Output = Reply> {
    let target = task.context.catalog().coordinator_of(TRANSACTIONS_TOPIC, request.id());
    let reply = target.map(|target| task.context.ask_coordinator::<Coordinator>(target, request));
    async move { reply?.await }
}

fn check_id(task: &Task, id: &str) -> Result<(), ErrorCode> {
    task.rights().check(Operation::Write, ResourceType::TransactionalId, id)
}

/// Whoever may write to some topic may do so idempotently.
async fn check_idempotence(task: &Task) -> Result<(), ErrorCode> {
    let (rights, operation) = (task.rights(), Operation::IdempotentWrite);
    let its_rights = rights.clone();
    if rights.may_on_cluster(operation)
        || task.context.compute(move || its_rights.may_write_some_topic()).await
    {
        return Ok(());
    }
    rights.check_cluster(operation)
}

/// Versions before `since` do not know `PRODUCER_FENCED`.
fn code_of<T>(outcome: &Result<T, ErrorCode>, task: &Task, since: i16) -> i16 {
    match outcome {
        Ok(_) => 0,
        Err(ErrorCode::ProducerFenced) if task.version() < since => ErrorCode::InvalidProducerEpoch.code(),
        Err(code) => code.code(),
    }
}

fn producer(id: ProducerId, epoch: i16) -> Producer {
    Producer { id: id.0, epoch }
}

fn producer_of(reply: &Reply) -> Producer {
    if let Ok(Answer::Producer(producer)) = reply { *producer } else { Producer { id: -1, epoch: -1 } }
}

/// A producer without a transactional id gets a new producer id each time, whatever it had before.
pub async fn init_producer_id(task: &Task, request: InitProducerIdRequest) -> InitProducerIdResponse {
    let expected = producer(request.producer_id, request.producer_epoch);
    let admitted = match &request.transactional_id {
        Some(id) => check_id(task, id),
        None => check_idempotence(task).await,
    };
    let reply = match (request.transactional_id, admitted.and_then(|()| task.context.new_producer_id())) {
        (_, Err(code)) if admitted.is_err() => Err(code),
        _ if (expected.id == -1) != (expected.epoch == -1) => Err(ErrorCode::InvalidRequest),
        (Some(id), _) if id.is_empty() => Err(ErrorCode::InvalidRequest),
        (_, Err(code)) => Err(code),
        (None, Ok(id)) => Ok(Answer::Producer(Producer { id, epoch: 0 })),
        (Some(id), Ok(spare_id)) => {
            let (id, timeout_ms) = (id.as_str().into(), request.transaction_timeout_ms);
            let expected = Some(expected).filter(|producer| producer.id != -1);
            ask(task, Request::Init { id, timeout_ms, expected, spare_id }).await
        }
    };
    let Producer { id, epoch } = producer_of(&reply);
    InitProducerIdResponse::default()
        .with_error_code(code_of(&reply, task, 4))
        .with_producer_id(id.into())
        .with_producer_epoch(epoch)
}

pub async fn end_txn(task: &Task, request: EndTxnRequest) -> EndTxnResponse {
    let id = request.transactional_id.as_str().into();
    let producer = producer(request.producer_id, request.producer_epoch);
    let (commits, bumps) = (request.committed, task.version() >= 5);
    let spare_id = |()| if producer.epoch == LAST_EPOCH { task.context.new_producer_id() } else { Ok(-1) };
    let reply = match check_id(task, &request.transactional_id).and_then(spare_id) {
        Ok(spare_id) => ask(task, Request::End { id, producer, commits, bumps, spare_id }).await,
        Err(code) => Err(code),
    };
    let Producer { id, epoch } = producer_of(&reply);
    EndTxnResponse::default()
        .with_error_code(code_of(&reply, task, 2))
        .with_producer_id(id.into())
        .with_producer_epoch(epoch)
}

pub async fn add_offsets(task: &Task, request: AddOffsetsToTxnRequest) -> AddOffsetsToTxnResponse {
    let id = request.transactional_id.as_str().into();
    let producer = producer(request.producer_id, request.producer_epoch);
    let add = async {
        check_id(task, &request.transactional_id)?;
        task.rights().check(Operation::Read, ResourceType::Group, &request.group_id)?;
        super::groups::ensure_internal_topic(task, OFFSETS_TOPIC).await.map_err(|error| error.code)?;
        let count = task.context.catalog().image.topic(OFFSETS_TOPIC).map(|topic| topic.partitions.len());
        let index = partition_of(&request.group_id, count.ok_or(ErrorCode::CoordinatorNotAvailable)?);
        let partitions = vec![(OFFSETS_TOPIC.to_owned(), index)];
        ask(task, Request::AddPartitions(AddPartitions { id, producer, partitions, verify_only: false }))
            .await
    };
    AddOffsetsToTxnResponse::default().with_error_code(code_of(&add.await, task, 2))
}

pub async fn add_partitions(task: &Task, request: AddPartitionsToTxnRequest) -> AddPartitionsToTxnResponse {
    if task.version() < 4 {
        let producer = producer(request.v3_and_below_producer_id, request.v3_and_below_producer_epoch);
        let (id, topics) = (request.v3_and_below_transactional_id, request.v3_and_below_topics);
        let result = add_to_one(task, id, producer, topics, false).await;
        return AddPartitionsToTxnResponse::default()
            .with_results_by_topic_v3_and_below(result.topic_results);
    }
    if let Err(code) = task.identity.check_node(task.context.catalog().image.acls()) {
        return AddPartitionsToTxnResponse::default().with_error_code(code.code());
    }
    let asked = request.transactions.into_iter().map(|one| {
        let producer = producer(one.producer_id, one.producer_epoch);
        add_to_one(task, one.transactional_id, producer, one.topics, one.verify_only)
    });
    let mut results = Vec::new();
    for result in asked.collect::<Vec<_>>() {
        results.push(result.await);
    }
    AddPartitionsToTxnResponse::default().with_results_by_transaction(results)
}

/// All of the partitions are added, or none.
fn add_to_one(
    task: &Task,
    id: TransactionalId,
    producer: Producer,
    topics: Vec<AddPartitionsToTxnTopic>,
    verify_only: bool,
) -> impl Future<Output = AddPartitionsToTxnResult> {
    // The later versions are for brokers, which have checked their client.
    let (catalog, rights, is_from_client) = (task.context.catalog(), task.rights(), task.version() < 4);
    let admitted = if is_from_client { check_id(task, &id) } else { Ok(()) };
    let check = move |topic: &str, index: i32| {
        admitted?;
        if is_from_client {
            rights.check_topic(Operation::Write, topic)?;
        }
        let partition = catalog.image.topic(topic).and_then(|topic| topic.partition(index));
        partition.filter(|_| topic != TRANSACTIONS_TOPIC).map(drop).ok_or(ErrorCode::UnknownTopicOrPartition)
    };
    let each =
        || topics.iter().flat_map(|topic| topic.partitions.iter().map(|index| (topic.name.as_str(), *index)));
    let reply = (admitted.is_ok() && each().all(|(topic, index)| check(topic, index).is_ok())).then(|| {
        let partitions = each().map(|(topic, index)| (topic.to_owned(), index)).collect();
        let request = AddPartitions { id: id.as_str().into(), producer, partitions, verify_only };
        ask(task, Request::AddPartitions(request))
    });
    async move {
        let reply = match reply {
            Some(reply) => reply.await,
            None => Err(ErrorCode::OperationNotAttempted),
        };
        let results = topics.into_iter().map(|topic| {
            let results = topic.partitions.iter().map(|index| {
                let code =
                    code_of(&check(&topic.name, *index).and(reply.as_ref().map_err(|code| *code)), task, 2);
                AddPartitionsToTxnPartitionResult::default()
                    .with_partition_index(*index)
                    .with_partition_error_code(code)
            });
            AddPartitionsToTxnTopicResult::default()
                .with_results_by_partition(results.collect())
                .with_name(topic.name)
        });
        let mut result = AddPartitionsToTxnResult::default()
            .with_transactional_id(id)
            .with_topic_results(results.collect());
        if let Ok(Answer::Verified(verified)) = reply {
            result.unknown_tagged_fields.insert(TRANSACTION_TAG.into(), encode_verified(verified).into());
        }
        result
    }
}

pub async fn commit_offsets(task: &Task, request: TxnOffsetCommitRequest) -> TxnOffsetCommitResponse {
    let id = request.transactional_id.as_str().into();
    let producer = producer(request.producer_id, request.producer_epoch);
    let admitted = check_id(task, &request.transactional_id);
    let commit = group::Request::CommitInTransaction(as_plain_commit(request), producer);
    let target = admitted.and_then(|()| {
        match super::groups::route(&commit, &task.identity, &task.context.catalog()) {
            denied @ Err(ErrorCode::GroupAuthorizationFailed) => denied,
            _ if commit.group_id().is_empty() => Err(ErrorCode::InvalidGroupId),
            target => target,
        }
    });
    let reply = match target {
        Ok(target) => {
            let write = |oneshot| {
                let call =
                    Call { request: (commit, task.caller()), recipient: Some(Recipient::Task(oneshot)) };
                let (adds_partition, knows_abortable) = (task.version() >= 5, task.version() >= 4);
                let write = Write::Offsets(Box::new(call));
                let write = TransactionalWrite { id, producer, adds_partition, knows_abortable, write };
                Command::Write(target.key, Box::new(write))
            };
            task.context.command(target.owner, write).await
        }
        Err(code) => commit.refuse(code),
    };
    let group::Reply::CommitOffsets(reply) = reply else { unreachable!("a reply is of its request's kind") };
    let topics = reply.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|one| {
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(one.partition_index)
                .with_error_code(one.error_code)
        });
        TxnOffsetCommitResponseTopic::default()
            .with_partitions(partitions.collect())
            .with_name(topic.name)
            .with_topic_id(topic.topic_id)
    });
    TxnOffsetCommitResponse::default().with_topics(topics.collect())
}

fn as_plain_commit(request: TxnOffsetCommitRequest) -> OffsetCommitRequest {
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|one| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(one.partition_index)
                .with_committed_offset(one.committed_offset)
                .with_committed_leader_epoch(one.committed_leader_epoch)
                .with_committed_metadata(one.committed_metadata)
        });
        OffsetCommitRequestTopic::default()
            .with_name(topic.name)
            .with_topic_id(topic.topic_id)
            .with_partitions(partitions.collect())
    });
    OffsetCommitRequest::default()
        .with_group_id(request.group_id)
        .with_generation_id_or_member_epoch(request.generation_id_or_member_epoch)
        .with_member_id(request.member_id)
        .with_group_instance_id(request.group_instance_id)
        .with_topics(topics.collect())
}

/// From a coordinator, or from an operator who aborts a transaction by hand.
pub async fn write_markers(task: &Task, request: WriteTxnMarkersRequest) -> WriteTxnMarkersResponse {
    let (catalog, mut asked) = (task.context.catalog(), Vec::new());
    let rights = task.rights();
    let admitted = if rights.may_on_cluster(Operation::Alter) {
        Ok(())
    } else {
        rights.check_cluster(Operation::ClusterAction)
    };
    for one in &request.markers {
        let producer = producer(one.producer_id, one.producer_epoch);
        let marker =
            Marker { producer, commits: one.transaction_result, coordinator_epoch: one.coordinator_epoch };
        let tag = one.unknown_tagged_fields.get(&TRANSACTION_TAG.into());
        let tag = tag.map(|bytes| MarkerTag::decode(bytes)).transpose();
        // An operator can only abort.
        let is_from_coordinator = marker.commits || !matches!(tag, Ok(None));
        let admitted = admitted.and_then(|()| {
            if is_from_coordinator { task.identity.check_node(catalog.image.acls()) } else { Ok(()) }
        });
        let is_valid = producer.id >= 0 && producer.epoch >= 0 && tag.is_ok();
        let write = |target| {
            task.context.write_marker(target, marker, tag.unwrap_or_default(), one.transaction_version >= 2)
        };
        for topic in &one.topics {
            let is_valid = is_valid && topic.name.as_str() != TRANSACTIONS_TOPIC;
            asked.extend(topic.partition_indexes.iter().map(|index| {
                let target = admitted.and(catalog.target(&topic.name, *index))?;
                if is_valid { Ok(write(target)) } else { Err(ErrorCode::InvalidRequest) }
            }));
        }
    }
    let outcomes = in_windows(usize::MAX, asked.into_iter()).await;
    let mut codes = outcomes.into_iter().map(|outcome| code_of(&outcome.flatten(), task, 0));
    let markers = request.markers.into_iter().map(|one| {
        let topics = one.topics.into_iter().map(|topic| {
            let partitions = topic.partition_indexes.into_iter().zip(codes.by_ref());
            let partitions = partitions.map(|(index, code)| {
                WritableTxnMarkerPartitionResult::default().with_partition_index(index).with_error_code(code)
            });
            WritableTxnMarkerTopicResult::default()
                .with_name(topic.name)
                .with_partitions(partitions.collect())
        });
        WritableTxnMarkerResult::default().with_producer_id(one.producer_id).with_topics(topics.collect())
    });
    WriteTxnMarkersResponse::default().with_markers(markers.collect())
}
