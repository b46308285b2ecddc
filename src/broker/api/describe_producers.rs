//! DescribeProducers.

use std::collections::BTreeSet;

use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::{DescribeProducersRequest, DescribeProducersResponse};

use super::{Encoded, Task};
use crate::broker::replica::{PartitionRequest, ProducerOutline};
use crate::cluster::controller::check_topic_name;
use crate::protocol::{ErrorCode, extension};
use crate::security::Operation;

/// A partition may have 10,000 producers, so those past this many in a reply are refused.
const MAX_PRODUCERS: usize = 500_000;

pub async fn describe_producers(task: &Task, request: DescribeProducersRequest) -> Encoded {
    let catalog = task.context.catalog();
    let mut reply = DescribeProducersResponse::default();
    if extension::is_asked(&request.unknown_tagged_fields) {
        reply.unknown_tagged_fields = super::extension::open_transactions(task).await;
    }
    let describe = async {
        let (mut topics, mut count, rights) = (Vec::new(), 0, task.rights());
        for topic in request.topics {
            let mut partitions = Vec::new();
            for index in topic.partition_indexes.into_iter().collect::<BTreeSet<_>>() {
                let reply = PartitionResponse::default().with_partition_index(index).with_error_message(None);
                let asked = async {
                    check_topic_name(&topic.name).map_err(|error| error.code)?;
                    rights.check_topic(Operation::Read, &topic.name)?;
                    let local = catalog.by_name(topic.name.as_bytes())?;
                    if count >= MAX_PRODUCERS {
                        return Err(ErrorCode::PolicyViolation);
                    }
                    task.context.ask(local.target(index)?, PartitionRequest::Producers).await
                };
                partitions.push(match asked.await {
                    Ok(producers) => {
                        count += producers.len();
                        reply.with_active_producers(producers.into_iter().map(describe).collect())
                    }
                    Err(code) => reply.with_error_code(code.code()),
                });
            }
            topics.push(TopicResponse::default().with_name(topic.name).with_partitions(partitions));
        }
        task.encode_on_worker(move || reply.with_topics(topics)).await
    };
    task.context.alone(describe).await
}

fn describe(outline: ProducerOutline) -> ProducerState {
    ProducerState::default()
        .with_producer_id(outline.producer.id.into())
        .with_producer_epoch(outline.producer.epoch.into())
        .with_last_sequence(outline.last_sequence)
        .with_last_timestamp(outline.last_timestamp)
        .with_coordinator_epoch(outline.coordinator_epoch)
        .with_current_txn_start_offset(outline.open_from.unwrap_or(-1))
}
