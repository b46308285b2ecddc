//! Valid requests, which a test then changes. Each names its topic by name and by id, so it suits every version.

use std::ops::RangeInclusive;

use bytes::Bytes;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Message, StrBytes};
use uuid::Uuid;

const TIMEOUT_MS: i32 = 60_000;

#[derive(Clone, Debug)]
pub struct Topic {
    pub name: String,
    pub id: Uuid,
}

impl Topic {
    /// A topic that no broker has.
    pub fn missing() -> Self {
        Self { name: "missing".to_owned(), id: Uuid::from_u128(0x5eed_5eed_5eed) }
    }

    pub fn wire_name(&self) -> TopicName {
        TopicName(text(&self.name))
    }
}

pub fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

pub fn versions<R: Message>() -> RangeInclusive<i16> {
    R::VERSIONS.min..=R::VERSIONS.max
}

pub fn metadata_request(names: &[&str], create: bool) -> MetadataRequest {
    let topics =
        names.iter().map(|name| MetadataRequestTopic::default().with_name(Some(TopicName(text(name)))));
    MetadataRequest::default().with_topics(Some(topics.collect())).with_allow_auto_topic_creation(create)
}

/// Each of `settings` is `key=value`.
pub fn new_topic(name: &str, partitions: i32, settings: &[&str]) -> CreatableTopic {
    let configs = settings.iter().map(|setting| {
        let (key, value) = setting.split_once('=').unwrap();
        CreatableTopicConfig::default().with_name(text(key)).with_value(Some(text(value)))
    });
    CreatableTopic::default()
        .with_name(TopicName(text(name)))
        .with_num_partitions(partitions)
        .with_replication_factor(-1)
        .with_configs(configs.collect())
}

pub fn create_request(topics: impl Into<Vec<CreatableTopic>>) -> CreateTopicsRequest {
    CreateTopicsRequest::default().with_topics(topics.into()).with_timeout_ms(TIMEOUT_MS)
}

/// By id where the version allows, else by name.
pub fn delete_request(topic: &Topic, version: i16) -> DeleteTopicsRequest {
    let request = DeleteTopicsRequest::default().with_timeout_ms(TIMEOUT_MS);
    if version >= 6 {
        request.with_topics(vec![DeleteTopicState::default().with_name(None).with_topic_id(topic.id)])
    } else {
        request.with_topic_names(vec![topic.wire_name()])
    }
}

/// With `acks=all`.
pub fn produce_request(topic: &Topic, batches: &[(i32, impl AsRef<[u8]>)]) -> ProduceRequest {
    let partitions = batches.iter().map(|(index, batch)| {
        PartitionProduceData::default()
            .with_index(*index)
            .with_records(Some(Bytes::copy_from_slice(batch.as_ref())))
    });
    let data = TopicProduceData::default()
        .with_name(topic.wire_name())
        .with_topic_id(topic.id)
        .with_partition_data(partitions.collect());
    ProduceRequest::default().with_acks(-1).with_timeout_ms(TIMEOUT_MS).with_topic_data(vec![data])
}

/// For each partition and offset, up to 1 MiB, with no session and no wait.
pub fn fetch_request(topic: &Topic, offsets: &[(i32, i64)]) -> FetchRequest {
    let partitions = offsets.iter().map(|&(index, offset)| {
        FetchPartition::default()
            .with_partition(index)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(1 << 20)
    });
    let wanted = FetchTopic::default()
        .with_topic(topic.wire_name())
        .with_topic_id(topic.id)
        .with_partitions(partitions.collect());
    FetchRequest::default().with_min_bytes(1).with_max_bytes(50 << 20).with_topics(if offsets.is_empty() {
        vec![]
    } else {
        vec![wanted]
    })
}

pub fn list_offsets_request(topic: &Topic, partition: i32, time: i64) -> ListOffsetsRequest {
    let partition = ListOffsetsPartition::default().with_partition_index(partition).with_timestamp(time);
    ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![
        ListOffsetsTopic::default().with_name(topic.wire_name()).with_partitions(vec![partition]),
    ])
}

pub fn delete_records_request(topic: &Topic, partition: i32, offset: i64) -> DeleteRecordsRequest {
    let partition = DeleteRecordsPartition::default().with_partition_index(partition).with_offset(offset);
    let wanted = DeleteRecordsTopic::default().with_name(topic.wire_name()).with_partitions(vec![partition]);
    DeleteRecordsRequest::default().with_topics(vec![wanted]).with_timeout_ms(30_000)
}

/// For a kind of resource and its name. Each edit is `key=value`, `key+=items`, `key-=items`, or a bare `key` to delete.
pub fn edits((kind, name): (i8, &str), edits: &[&str]) -> AlterConfigsResource {
    let configs = edits.iter().map(|edit| {
        let with =
            |(operation, mark)| edit.split_once(mark).map(|(key, value)| (operation, key, Some(value)));
        let (operation, key, value) =
            [(2, "+="), (3, "-="), (0, "=")].into_iter().find_map(with).unwrap_or((1, edit, None));
        AlterableConfig::default()
            .with_name(text(key))
            .with_config_operation(operation)
            .with_value(value.map(text))
    });
    let resource = AlterConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    resource.with_configs(configs.collect())
}

pub fn alter_request(resources: impl Into<Vec<AlterConfigsResource>>) -> IncrementalAlterConfigsRequest {
    IncrementalAlterConfigsRequest::default().with_resources(resources.into())
}

/// The types of an update of features. The downgrade is the safe one.
pub const UPGRADE: i8 = 1;
pub const DOWNGRADE: i8 = 2;

pub fn update_features_request(levels: &[(&str, i16)], kind: i8) -> UpdateFeaturesRequest {
    let updates = levels.iter().map(|(name, level)| {
        let update = update_features_request::FeatureUpdateKey::default().with_feature(text(name));
        update.with_max_version_level(*level).with_upgrade_type(kind)
    });
    UpdateFeaturesRequest::default().with_feature_updates(updates.collect())
}

/// The partitions of a Fetch reply that has no error of its own, in order of index.
#[track_caller]
pub fn partitions(response: FetchResponse) -> Vec<PartitionData> {
    assert_eq!(response.error_code, 0);
    let mut all: Vec<_> = response.responses.into_iter().flat_map(|topic| topic.partitions).collect();
    all.sort_by_key(|data| data.partition_index);
    all
}

/// A partition's record bytes, which may be empty but never null.
#[track_caller]
pub fn records(data: &PartitionData) -> &[u8] {
    data.records.as_ref().expect("records are null")
}
