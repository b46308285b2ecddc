//! DeleteRecords, which moves the start of a log, and OffsetForLeaderEpoch, which finds an epoch's end.

use indexmap::IndexMap;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteRecordsResponse, OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse,
};

use super::{Task, in_windows};
use crate::broker::replica::{DeleteRequest, OffsetQuery, PartitionRequest};
use crate::cluster::controller::is_internal_topic;
use crate::protocol::ErrorCode;
use crate::security::Operation;

/// How many of a request's partitions are asked at once.
const WINDOW: usize = 256;
/// In DeleteRecords, this offset stands for the high watermark.
const HIGH_WATERMARK: i64 = -1;

pub async fn delete_records(task: &Task, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    // As in Kafka, the last mention of a partition counts.
    let mut wanted = IndexMap::new();
    for topic in &request.topics {
        wanted.extend(topic.partitions.iter().map(|p| ((&topic.name, p.partition_index), p.offset)));
    }
    let (catalog, rights, wanted) = (task.context.catalog(), task.rights(), Vec::from_iter(wanted));
    let (mut topics, timeout_ms) = (IndexMap::<_, Vec<_>>::new(), request.timeout_ms);
    let asked = wanted.iter().map(|&((name, index), offset)| {
        rights.check_topic(Operation::Delete, name)?;
        let target = catalog.target(name, index)?;
        if is_internal_topic(name) {
            return Err(ErrorCode::InvalidTopicException);
        }
        let before = Some(offset).filter(|offset| *offset != HIGH_WATERMARK);
        let request = move |oneshot| DeleteRequest { before, timeout_ms, oneshot };
        Ok(task.context.ask(target, move |oneshot| PartitionRequest::DeleteRecords(request(oneshot))))
    });
    for (&((name, index), _), outcome) in wanted.iter().zip(in_windows(WINDOW, asked).await) {
        let outcome = outcome.flatten();
        topics.entry(name).or_default().push(
            DeleteRecordsPartitionResult::default()
                .with_partition_index(index)
                .with_low_watermark(outcome.unwrap_or(-1))
                .with_error_code(outcome.err().map_or(0, |code| code.code())),
        );
    }
    let topics = topics.into_iter().map(|(name, partitions)| {
        DeleteRecordsTopicResult::default().with_name(name.clone()).with_partitions(partitions)
    });
    DeleteRecordsResponse::default().with_topics(topics.collect())
}

pub async fn offset_for_leader_epoch(
    task: &Task,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let (catalog, rights, mut topics) = (task.context.catalog(), task.rights(), Vec::new());
    let is_broker = rights.may_on_cluster(Operation::ClusterAction);
    for topic in &request.topics {
        let mut partitions = Vec::new();
        let admitted = if is_broker { Ok(()) } else { rights.check_topic(Operation::Describe, &topic.topic) };
        for partition in &topic.partitions {
            let target = admitted.and(catalog.target(&topic.topic, partition.partition));
            let reply = EpochEndOffset::default().with_partition(partition.partition);
            let query = OffsetQuery::EndOfEpoch(partition.leader_epoch);
            let ask = |target| task.context.find_offset(target, query, partition.current_leader_epoch, false);
            partitions.push(match async { ask(target?).await }.await {
                Ok(Some(end)) => reply.with_leader_epoch(end.leader_epoch).with_end_offset(end.offset),
                Ok(None) => reply,
                Err(code) => reply.with_error_code(code.code()),
            });
        }
        topics.push(
            OffsetForLeaderTopicResult::default().with_topic(topic.topic.clone()).with_partitions(partitions),
        );
    }
    OffsetForLeaderEpochResponse::default().with_topics(topics)
}
