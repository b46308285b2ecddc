//! CreatePartitions and DescribeTopicPartitions.

use std::collections::BTreeSet;

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreatePartitionsResponse, DescribeTopicPartitionsRequest,
    DescribeTopicPartitionsResponse, TopicName,
};

use super::reachable::ReachableBrokers;
use super::topics::{named_twice, split_repeated};
use super::{Encoded, Task, broker_ids, text};
use crate::broker::catalog::{Catalog, LocalTopic};
use crate::cluster::controller::{Change, NewPartitions, check_topic_name, is_internal_topic};
use crate::cluster::metadata::NO_LEADER;
use crate::protocol::{ApiError, ErrorCode};
use crate::security::{Operation, ResourceType, Rights};

pub async fn create_partitions(task: &Task, request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    let (topics, repeated) = split_repeated(request.topics, |topic| topic.name.clone());
    let asked: Vec<_> = topics.iter().map(|topic| (topic.name.clone(), topic.count)).collect();
    let rights = task.rights();
    let growths = topics
        .into_iter()
        .map(|topic| Ok(rights.check_topic(Operation::Alter, &topic.name).map(|()| growth(topic))?));
    let (answers, throttle_ms) =
        task.mutate(growths.collect(), Change::CreatePartitions, request.validate_only).await;
    let catalog = task.context.catalog();
    let answers = asked.into_iter().zip(answers).map(|((name, count), answer)| {
        let is_served = catalog.by_name(name.as_bytes()).is_ok_and(|local| local.targets.len() as i32 >= count);
        let message =
            "the partitions are recorded, and are served once their folders can be made; see the broker's log";
        let pending = ApiError::new(ErrorCode::KafkaStorageError, message);
        (name, answer.and(if is_served || request.validate_only { Ok(()) } else { Err(pending) }))
    });
    let refused = repeated.into_iter().map(|topic| (topic.name, named_twice()));
    let results = answers
        .chain(refused)
        .map(|(name, answer)| reply_for!(CreatePartitionsTopicResult, &answer).with_name(name));
    CreatePartitionsResponse::default().with_throttle_time_ms(throttle_ms).with_results(results.collect())
}

fn growth(topic: CreatePartitionsTopic) -> NewPartitions {
    let assignments = topic
        .assignments
        .map(|all| all.iter().map(|one| one.broker_ids.iter().map(|id| id.0).collect()).collect());
    NewPartitions { topic: topic.name.to_string(), count: topic.count, assignments }
}

pub async fn describe_topic_partitions(task: &Task, request: DescribeTopicPartitionsRequest) -> Encoded {
    let catalog = task.context.catalog();
    let (reachable, rights) = (ReachableBrokers::new(task, &catalog), task.rights());
    task.encode_on_worker(move || page(&request, &catalog, &reachable, &rights)).await
}

/// The topics in order of name from the cursor on, until the page has as many partitions as it may.
fn page(
    request: &DescribeTopicPartitionsRequest,
    catalog: &Catalog,
    reachable: &ReachableBrokers,
    rights: &Rights,
) -> DescribeTopicPartitionsResponse {
    let mut names: BTreeSet<&str> = request.topics.iter().map(|topic| topic.name.as_str()).collect();
    let (first_name, first_index) = request
        .cursor
        .as_ref()
        .map_or(("", 0), |cursor| (cursor.topic_name.as_str(), cursor.partition_index));
    let mut reply = DescribeTopicPartitionsResponse::default();
    if first_index < 0 || (request.cursor.is_some() && !names.is_empty() && !names.contains(first_name)) {
        let refuse = |name| named(name).with_error_code(ErrorCode::InvalidRequest.code());
        return reply.with_topics(request.topics.iter().map(|topic| refuse(&topic.name)).collect());
    }
    if names.is_empty() {
        names.extend(
            catalog.topics().map(|local| local.topic.name.as_str()).filter(|name| rights.sees_topic(name)),
        );
    }
    let asked = usize::try_from(request.response_partition_limit).unwrap_or(0);
    let mut room = asked.clamp(1, catalog.settings.max_described_partitions);
    for &name in names.range(first_name..) {
        let cursor = |index: usize| {
            Some(Cursor::default().with_topic_name(TopicName(text(name))).with_partition_index(index as i32))
        };
        if room == 0 {
            return reply.with_next_cursor(cursor(0));
        }
        if let Err(code) = rights.check_topic(Operation::Describe, name) {
            reply.topics.push(named(name).with_error_code(code.code()));
            continue;
        }
        let topic =
            named(name).with_topic_authorized_operations(rights.operations(ResourceType::Topic, name));
        let found = check_topic_name(name).map_err(|error| error.code).and(catalog.by_name(name.as_bytes()));
        let local = match found {
            Ok(local) => local,
            Err(code) => {
                reply.topics.push(topic.with_error_code(code.code()));
                continue;
            }
        };
        let start = if name == first_name { first_index as usize } else { 0 };
        let indexes = start..local.targets.len().min(start + room);
        room -= indexes.len();
        let partitions = indexes.clone().map(|index| partition(local, index, reachable)).collect();
        let topic = topic.with_topic_id(local.topic.id).with_is_internal(is_internal_topic(name));
        reply.topics.push(topic.with_partitions(partitions));
        if indexes.end < local.targets.len() {
            return reply.with_next_cursor(cursor(indexes.end));
        }
    }
    reply
}

fn named(name: &str) -> DescribeTopicPartitionsResponseTopic {
    DescribeTopicPartitionsResponseTopic::default().with_name(Some(TopicName(text(name))))
}

fn partition(
    local: &LocalTopic,
    index: usize,
    reachable: &ReachableBrokers,
) -> DescribeTopicPartitionsResponsePartition {
    let state = &local.topic.partitions[index];
    DescribeTopicPartitionsResponsePartition::default()
        .with_partition_index(index as i32)
        .with_leader_id(BrokerId(reachable.leader(local, index).unwrap_or(NO_LEADER)))
        .with_leader_epoch(state.leader_epoch)
        .with_replica_nodes(broker_ids(&state.replicas))
        .with_isr_nodes(broker_ids(&state.isr))
        .with_eligible_leader_replicas(Some(broker_ids(&state.eligible)))
        .with_last_known_elr(Some(broker_ids(&state.doubtful)))
        .with_offline_replicas(reachable.offline_replicas(local, index))
}
