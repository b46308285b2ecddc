//! The requests before and after a load, whose speed does not matter.

use bytes::{Buf, BufMut, Bytes};
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::metadata_response::*;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable};

use crate::log::Topic;
use crate::{Result, Topics, set_size, split_header};

/// One version of each.
const VERSIONS: [(ApiKey, i16); 7] = [
    (ApiKey::Produce, 7),
    (ApiKey::Fetch, 10),
    (ApiKey::ListOffsets, 6),
    (ApiKey::Metadata, 9),
    (ApiKey::ApiVersions, 0),
    (ApiKey::CreateTopics, 5),
    (ApiKey::DeleteTopics, 4),
];
const NODE: BrokerId = BrokerId(1);

pub fn answer(frame: &[u8], topics: &mut Topics, port: u16, replies: &mut Vec<u8>) -> Result<()> {
    let ((correlation_id, body), start) = (split_header(frame), replies.len());
    let (key, version, body) =
        ((&frame[..]).get_i16(), (&frame[2..]).get_i16(), &mut Bytes::copy_from_slice(body));
    [0, correlation_id].into_iter().for_each(|field| replies.put_i32(field));
    // Neither header has tagged fields.
    if key != ApiKey::ApiVersions as i16 {
        replies.put_u8(body.get_u8());
    }
    match ApiKey::try_from(key) {
        Ok(ApiKey::ApiVersions) => api_versions().encode(replies, version),
        Ok(ApiKey::Metadata) => {
            metadata(Decodable::decode(body, version)?, topics, port).encode(replies, version)
        }
        Ok(ApiKey::ListOffsets) => {
            list_offsets(Decodable::decode(body, version)?, topics).encode(replies, version)
        }
        Ok(ApiKey::CreateTopics) => {
            create(Decodable::decode(body, version)?, topics).encode(replies, version)
        }
        Ok(ApiKey::DeleteTopics) => {
            delete(Decodable::decode(body, version)?, topics).encode(replies, version)
        }
        _ => return Err(format!("the floor has no request {key}").into()),
    }?;
    set_size(replies, start, 0);
    Ok(())
}

fn api_versions() -> ApiVersionsResponse {
    let served = VERSIONS.map(|(key, version)| {
        ApiVersion::default().with_api_key(key as i16).with_min_version(version).with_max_version(version)
    });
    ApiVersionsResponse::default().with_api_keys(served.into())
}

fn metadata(request: MetadataRequest, topics: &Topics, port: u16) -> MetadataResponse {
    let partition = |index: usize| {
        let partition = MetadataResponsePartition::default().with_partition_index(index as i32);
        partition.with_leader_id(NODE).with_replica_nodes(vec![NODE]).with_isr_nodes(vec![NODE])
    };
    let described = request.topics.into_iter().flatten().filter_map(|asked| {
        let count = topics.get(asked.name.as_ref()?.as_bytes())?.partitions.len();
        Some(
            MetadataResponseTopic::default()
                .with_name(asked.name)
                .with_partitions((0..count).map(partition).collect()),
        )
    });
    let broker = MetadataResponseBroker::default()
        .with_node_id(NODE)
        .with_host("127.0.0.1".into())
        .with_port(port.into());
    MetadataResponse::default()
        .with_brokers(vec![broker])
        .with_controller_id(NODE)
        .with_topics(described.collect())
}

fn list_offsets(request: ListOffsetsRequest, topics: &Topics) -> ListOffsetsResponse {
    let listed = request.topics.into_iter().filter_map(|asked| {
        let topic = topics.get(asked.name.as_bytes())?;
        let partitions = asked.partitions.iter().map(|one| {
            let partition = &topic.partitions[one.partition_index as usize];
            let offset = if one.timestamp == -2 { partition.start() } else { partition.end };
            ListOffsetsPartitionResponse::default()
                .with_partition_index(one.partition_index)
                .with_offset(offset)
        });
        Some(ListOffsetsTopicResponse::default().with_partitions(partitions.collect()).with_name(asked.name))
    });
    ListOffsetsResponse::default().with_topics(listed.collect())
}

fn create(request: CreateTopicsRequest, topics: &mut Topics) -> CreateTopicsResponse {
    let results = request.topics.into_iter().map(|new| {
        let setting = |name: &str| {
            let found = new.configs.iter().find(|config| config.name.as_str() == name);
            found.and_then(|config| config.value.as_ref()?.parse().ok()).unwrap_or(u64::MAX)
        };
        let (partitions, is_durable) = (new.num_partitions as usize, setting("flush.messages") == 1);
        let topic = Topic::new(partitions, is_durable, setting("segment.bytes"), setting("retention.bytes"));
        topics.insert(new.name.as_bytes().into(), topic);
        CreatableTopicResult::default().with_name(new.name)
    });
    CreateTopicsResponse::default().with_topics(results.collect())
}

fn delete(request: DeleteTopicsRequest, topics: &mut Topics) -> DeleteTopicsResponse {
    let results = request.topic_names.into_iter().map(|name| {
        topics.remove(name.as_bytes());
        DeletableTopicResult::default().with_name(Some(name))
    });
    DeleteTopicsResponse::default().with_responses(results.collect())
}
