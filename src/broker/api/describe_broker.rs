//! DescribeCluster and DescribeLogDirs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{
    DescribeClusterRequest, DescribeClusterResponse, DescribeLogDirsRequest, DescribeLogDirsResponse,
    TopicName,
};

use super::reachable::ReachableBrokers;
use super::{Encoded, Task, in_windows, text};
use crate::broker::catalog::{Catalog, LocalTopic};
use crate::broker::replica::PartitionRequest;
use crate::protocol::{ErrorCode, extension};
use crate::security::{CLUSTER, Operation, ResourceType};
use crate::storage::{Condition, Disk, disk_space};

/// Kafka's numbers for the kinds of endpoint.
const BROKERS: i8 = 1;
const CONTROLLERS: i8 = 2;

/// How many partitions are asked for their size at once.
const WINDOW: usize = 256;

pub async fn describe_cluster(task: &Task, request: DescribeClusterRequest) -> DescribeClusterResponse {
    let mut reply = DescribeClusterResponse::default();
    if request.endpoint_type != BROKERS {
        let code = match request.endpoint_type {
            CONTROLLERS => ErrorCode::MismatchedEndpointType,
            _ => ErrorCode::UnsupportedEndpointType,
        };
        let message = "this is a broker's listener, and it describes only brokers";
        return reply.with_error_code(code.code()).with_error_message(Some(message.into()));
    }
    if extension::is_asked(&request.unknown_tagged_fields) {
        reply.unknown_tagged_fields = super::extension::cluster_report(task).await;
    }
    let catalog = task.context.catalog();
    let brokers = catalog.image.brokers().filter(|broker| !broker.fenced || request.include_fenced_brokers);
    let brokers = brokers.filter_map(|broker| {
        let (host, port) = task.address_of(broker)?;
        let described =
            DescribeClusterBroker::default().with_broker_id(broker.id.into()).with_is_fenced(broker.fenced);
        Some(described.with_host(host).with_port(port).with_rack(broker.profile.rack.as_ref().map(text)))
    });
    if request.include_cluster_authorized_operations {
        reply.cluster_authorized_operations = task.rights().operations(ResourceType::Cluster, CLUSTER);
    }
    reply
        .with_cluster_id(text(catalog.image.cluster_id_text()))
        .with_controller_id(ReachableBrokers::new(task, &catalog).for_admin_requests())
        .with_brokers(brokers.collect())
}

pub async fn describe_log_dirs(task: &Task, request: DescribeLogDirsRequest) -> Encoded {
    let catalog = task.context.catalog();
    if let Err(code) = task.rights().check_cluster(Operation::Describe) {
        let code = if task.version() >= 3 { code.code() } else { 0 };
        return task.encoder().encode_reply(&DescribeLogDirsResponse::default().with_error_code(code));
    }
    let its_catalog = catalog.clone();
    let wanted = task.context.compute(move || select(&its_catalog, request.topics)).await;
    let ask = |target| task.context.ask(target, PartitionRequest::Size);
    let sizes = in_windows(WINDOW, wanted.iter().map(|(local, index)| local.target(*index).map(ask))).await;
    let describe = move || {
        let mut contents = vec![BTreeMap::<&str, Vec<_>>::new(); catalog.directories.len()];
        for ((local, index), size) in wanted.iter().zip(sizes) {
            let (Ok(Some(size)), Some(directory)) = (size, local.directories[*index as usize]) else {
                continue;
            };
            let partition = DescribeLogDirsPartition::default().with_partition_index(*index);
            contents[directory]
                .entry(&local.topic.name)
                .or_default()
                .push(partition.with_partition_size(size as i64));
        }
        let present = catalog.directories.iter().zip(contents).map(|(disk, topics)| directory(disk, topics));
        let results = present.chain(catalog.missing_directories.iter().map(|path| failed(path)));
        DescribeLogDirsResponse::default().with_results(results.collect())
    };
    task.encode_on_worker(describe).await
}

/// The partitions that exist among those asked for, each once.
fn select(catalog: &Catalog, asked: Option<Vec<DescribableLogDirTopic>>) -> Vec<(Arc<LocalTopic>, i32)> {
    let Some(asked) = asked else {
        let all =
            |local: &Arc<LocalTopic>| std::iter::repeat(local.clone()).zip(0..local.targets.len() as i32);
        return catalog.topics().flat_map(all).collect();
    };
    let named = asked.iter().flat_map(|topic| topic.partitions.iter().map(|index| (&topic.topic, *index)));
    let find = |(name, index): (&TopicName, i32)| {
        let local = catalog.by_name(name.as_bytes()).ok()?;
        local.target(index).is_ok().then(|| (local.clone(), index))
    };
    named.collect::<BTreeSet<_>>().into_iter().filter_map(find).collect()
}

fn directory(disk: &Disk, topics: BTreeMap<&str, Vec<DescribeLogDirsPartition>>) -> DescribeLogDirsResult {
    let path = disk.dir();
    let space = (disk.condition() != Condition::Offline).then(|| disk_space(path));
    let Some(Ok((total, usable))) = space else { return failed(path) };
    let topics = topics.into_iter().map(|(name, partitions)| {
        DescribeLogDirsTopic::default().with_name(TopicName(text(name))).with_partitions(partitions)
    });
    DescribeLogDirsResult::default()
        .with_log_dir(text(path.to_string_lossy()))
        .with_topics(topics.collect())
        .with_total_bytes(total.try_into().unwrap_or(i64::MAX))
        .with_usable_bytes(usable.try_into().unwrap_or(i64::MAX))
}

fn failed(path: &Path) -> DescribeLogDirsResult {
    DescribeLogDirsResult::default()
        .with_error_code(ErrorCode::KafkaStorageError.code())
        .with_log_dir(text(path.to_string_lossy()))
}
