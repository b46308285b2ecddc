//! Metadata, which also creates missing topics, if `auto.create.topics.enable` and the client allow it.

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{BrokerId, MetadataRequest, MetadataResponse, TopicName};
use kafka_protocol::protocol::Encodable;

use super::encoder::Encoder;
use super::reachable::ReachableBrokers;
use super::{Task, broker_ids, text};
use crate::broker::catalog::LocalTopic;
use crate::cluster::controller::{COORDINATOR_TOPICS, Change, NewTopic, check_topic_name, is_internal_topic};
use crate::cluster::metadata::NO_LEADER;
use crate::io::random::{self, HashMap, HashSet};
use crate::protocol::ErrorCode;
use crate::protocol::frame::PREFIX_LEN;
use crate::protocol::steps::{pause, run_to_end};
use crate::protocol::wire::Writer;
use crate::security::{CLUSTER, Operation, ResourceType, Rights};

/// A reply with more partitions than this is made in slices.
const INLINE_PARTITIONS: usize = 500;
/// A topic is encoded in one call, so a reply with a topic of more partitions than this is made on a worker.
const STEP_PARTITIONS: usize = 4000;

type Found = Result<Arc<LocalTopic>, (ErrorCode, MetadataRequestTopic)>;

pub async fn metadata(task: &Task, mut request: MetadataRequest) -> Result<Vec<u8>, String> {
    let rights = task.rights();
    let found: Vec<Found> =
        match request.topics.take().filter(|topics| !topics.is_empty() || task.version() > 0) {
            Some(topics) => find_or_create(task, topics, request.allow_auto_topic_creation).await,
            None => task
                .context
                .catalog()
                .topics()
                .filter(|local| rights.sees_topic(&local.topic.name))
                .cloned()
                .map(Ok)
                .collect(),
        };
    let (catalog, encoder) = (task.context.catalog(), task.encoder());
    let brokers = catalog.image.brokers().filter(|broker| !broker.fenced).filter_map(|broker| {
        let (host, port) = task.address_of(broker)?;
        let described = MetadataResponseBroker::default().with_node_id(broker.id.into());
        Some(described.with_host(host).with_port(port).with_rack(broker.profile.rack.as_ref().map(text)))
    });
    let brokers: Vec<_> = brokers.collect();
    let reachable = ReachableBrokers::new(task, &catalog);
    let mut reply = MetadataResponse::default()
        .with_brokers(brokers)
        .with_cluster_id(Some(text(catalog.image.cluster_id_text())))
        .with_controller_id(reachable.for_admin_requests());
    if request.include_cluster_authorized_operations {
        reply.cluster_authorized_operations = rights.operations(ResourceType::Cluster, CLUSTER);
    }
    let sizes = || found.iter().map(|found| found.as_ref().map_or(1, |topic| topic.targets.len()));
    let (partitions, largest): (usize, _) = (sizes().sum(), sizes().max().unwrap_or(0));
    let rights = request.include_topic_authorized_operations.then_some(rights);
    let encode = encode(reply, found, reachable, rights, encoder);
    match (partitions, largest) {
        (..=INLINE_PARTITIONS, _) => run_to_end(encode),
        (_, ..=STEP_PARTITIONS) => task.context.in_slices(encode).await,
        _ => task.context.compute(move || run_to_end(encode)).await,
    }
}

/// Encodes `reply`, which has no topics, and puts them in one at a time. With `rights` each lists what they allow.
async fn encode(
    reply: MetadataResponse,
    found: Vec<Found>,
    reachable: ReachableBrokers,
    rights: Option<Rights>,
    encoder: Encoder,
) -> Result<Vec<u8>, String> {
    let (version, is_flexible, mut by_name) = (encoder.version, encoder.is_flexible(), BTreeMap::new());
    for (position, found) in found.into_iter().enumerate() {
        let mut topic = describe(found, &reachable, version);
        if let Some(rights) =
            rights.as_ref().filter(|_| topic.error_code != ErrorCode::TopicAuthorizationFailed.code())
        {
            let name = topic.name.as_deref().map_or("", |name| name);
            topic.topic_authorized_operations = rights.operations(ResourceType::Topic, name);
        }
        encoder.note_error(topic.error_code);
        topic.partitions.iter().for_each(|partition| encoder.note_error(partition.error_code));
        let mut bytes = Vec::with_capacity(64 + 48 * topic.partitions.len());
        topic
            .encode(&mut bytes, version)
            .map_err(|error| format!("its Metadata reply cannot be encoded: {error}"))?;
        by_name.insert((topic.name, position), bytes);
        pause().await;
    }
    let mut out = encoder.encode_reply(&reply)?;
    // After the topics come the cluster's operations or an error code, and then the count of tagged fields.
    let last_field = match version {
        8..=10 => 4,
        13.. => 2,
        _ => 0,
    };
    let tail = out.split_off(out.len() - last_field - usize::from(is_flexible));
    out.truncate(out.len() - if is_flexible { 1 } else { 4 });
    Writer::new(&mut out, is_flexible).array_len(by_name.len());
    out.reserve(by_name.values().map(Vec::len).sum::<usize>() + tail.len());
    for bytes in by_name.into_values().chain([tail]) {
        out.extend_from_slice(&bytes);
        pause().await;
    }
    let size = (out.len() - PREFIX_LEN) as i32;
    out[..PREFIX_LEN].copy_from_slice(&size.to_be_bytes());
    Ok(out)
}

async fn find_or_create(task: &Task, mut topics: Vec<MetadataRequestTopic>, may_create: bool) -> Vec<Found> {
    // A large topic that is named many times must not multiply the reply.
    let mut seen = HashSet::default();
    topics.retain(|topic| seen.insert(name_of(topic).cloned().ok_or(topic.topic_id)));

    let (catalog, rights) = (task.context.catalog(), task.rights());
    let is_missing = |name: &&TopicName| {
        catalog.by_name(name.as_bytes()).is_err()
            && check_topic_name(name).is_ok()
            && rights.sees_topic(name)
            && (!is_internal_topic(name) || COORDINATOR_TOPICS.contains(&name.as_str()))
    };
    let mut missing: Vec<_> = topics.iter().filter_map(name_of).filter(is_missing).collect();
    let mut refusals = HashMap::default();
    let may_create = may_create && task.context.broker.shared.settings.auto_create_topics;
    if may_create && !rights.may_on_cluster(Operation::Create) {
        missing.retain(|name| {
            rights
                .check_topic(Operation::Create, name)
                .map_err(|code| refusals.insert((*name).clone(), code))
                .is_ok()
        });
    }
    if may_create && !missing.is_empty() {
        let new = missing.iter().map(|name| {
            Ok(NewTopic::named(name.to_string(), random::uuid()).with_defaults(&catalog.settings))
        });
        let (answers, _) = task.mutate(new.collect(), Change::CreateTopics, false).await;
        for (name, answer) in missing.into_iter().zip(answers) {
            if let Some(error) = answer.err().filter(|error| error.code != ErrorCode::TopicAlreadyExists) {
                let reason = error.message.unwrap_or_default();
                tracing::warn!(target: "spool::repeated", "cannot create the topic {} on demand: {reason}", name.as_str());
                // These errors are temporary, and the client is to ask again.
                if !matches!(
                    error.code,
                    ErrorCode::RequestTimedOut
                        | ErrorCode::KafkaStorageError
                        | ErrorCode::ThrottlingQuotaExceeded
                ) {
                    refusals.insert(name.clone(), error.code);
                }
            }
        }
    }

    let catalog = task.context.catalog();
    let find = |topic: MetadataRequestTopic| {
        let found = match name_of(&topic) {
            Some(name) if check_topic_name(name).is_err() => Err(ErrorCode::InvalidTopicException),
            Some(name) => {
                catalog.by_name(name.as_bytes()).map_err(|code| refusals.get(name).copied().unwrap_or(code))
            }
            // Versions 10 and 11 have a field for the id, and Kafka refuses its use.
            None if task.version() < 12 => Err(ErrorCode::InvalidRequest),
            None => catalog.by_id(topic.topic_id),
        };
        let name =
            name_of(&topic).map(|name| name.as_str()).or(found.ok().map(|local| local.topic.name.as_str()));
        let admitted = name.map_or(Ok(()), |name| rights.check_topic(Operation::Describe, name));
        admitted.and(found).cloned().map_err(|code| (code, topic))
    };
    topics.into_iter().map(find).collect()
}

/// An id takes precedence over a name.
fn name_of(topic: &MetadataRequestTopic) -> Option<&TopicName> {
    topic.name.as_ref().filter(|_| topic.topic_id.is_nil())
}

fn describe(found: Found, reachable: &ReachableBrokers, version: i16) -> MetadataResponseTopic {
    let local = match found {
        Ok(local) => local,
        Err((code, asked)) => {
            let name = name_of(&asked).cloned().or_else(|| (version < 12).then(TopicName::default));
            return MetadataResponseTopic::default()
                .with_error_code(code.code())
                .with_name(name)
                .with_topic_id(asked.topic_id);
        }
    };
    let partitions = (0..local.targets.len()).map(|index| {
        let (state, leader) = (&local.topic.partitions[index], reachable.leader(&local, index));
        let code = leader.err().map(|code| if version < 6 { ErrorCode::LeaderNotAvailable } else { code });
        MetadataResponsePartition::default()
            .with_error_code(code.map_or(0, |code| code.code()))
            .with_partition_index(index as i32)
            .with_leader_id(BrokerId(leader.unwrap_or(NO_LEADER)))
            .with_leader_epoch(state.leader_epoch)
            .with_replica_nodes(broker_ids(&state.replicas))
            .with_isr_nodes(broker_ids(&state.isr))
            .with_offline_replicas(reachable.offline_replicas(&local, index))
    });
    MetadataResponseTopic::default()
        .with_name(Some(TopicName(text(&local.topic.name))))
        .with_topic_id(local.topic.id)
        .with_is_internal(version >= 1 && is_internal_topic(&local.topic.name))
        .with_partitions(partitions.collect())
}
