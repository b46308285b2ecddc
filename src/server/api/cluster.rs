//! What a client asks before it starts: ApiVersions and FindCoordinator.

use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{
    ApiVersionsRequest, ApiVersionsResponse, FindCoordinatorRequest, FindCoordinatorResponse,
};

use super::{Task, code_and_message, text};
use crate::controller::COORDINATOR_TOPICS;
use crate::protocol::apis::{Api, SERVED};
use crate::protocol::frame::RequestHeader;
use crate::protocol::{ApiError, ErrorCode};

/// The features that work, each at its one level. 7 is the first `metadata.version` that Kafka 4
/// knows: a Raft controller, and topic ids.
const FEATURES: &[(&str, i16)] = &[("group.version", 1), ("metadata.version", 7), ("transaction.version", 2)];

fn advertise(api: &Api) -> ApiVersion {
    let (first, last) = api.advertised_versions().into_inner();
    ApiVersion::default().with_api_key(api.key as i16).with_min_version(first).with_max_version(last)
}

/// The reply to a version that is too new: in the oldest format, with the range to try instead.
pub fn refuse_api_versions(header: RequestHeader) -> Result<Vec<u8>, String> {
    let reply = ApiVersionsResponse::default().with_error_code(ErrorCode::UnsupportedVersion.code());
    RequestHeader { version: 0, ..header }.encode_reply(&reply.with_api_keys(vec![advertise(header.api)]))
}

pub async fn api_versions(task: &Task, request: ApiVersionsRequest) -> ApiVersionsResponse {
    let is_plain = |name: &str| {
        let at_ends = |c: char| c.is_ascii_alphanumeric();
        name.starts_with(at_ends)
            && name.ends_with(at_ends)
            && name.chars().all(|c| at_ends(c) || c == '.' || c == '-')
    };
    if task.version() >= 3
        && !(is_plain(&request.client_software_name) && is_plain(&request.client_software_version))
    {
        return ApiVersionsResponse::default().with_error_code(ErrorCode::InvalidRequest.code());
    }
    let supported = |&(name, level): &(&str, i16)| {
        SupportedFeatureKey::default().with_name(text(name)).with_min_version(level).with_max_version(level)
    };
    let finalized = |&(name, level): &(&str, i16)| {
        FinalizedFeatureKey::default()
            .with_name(text(name))
            .with_min_version_level(level)
            .with_max_version_level(level)
    };
    ApiVersionsResponse::default()
        .with_api_keys(SERVED.iter().map(advertise).collect())
        .with_supported_features(FEATURES.iter().map(supported).collect())
        .with_finalized_features_epoch(0)
        .with_finalized_features(FEATURES.iter().map(finalized).collect())
}

/// The coordinator of a group or a transactional id is the leader of its partition of their topic.
pub async fn find_coordinator(task: &Task, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let topic = match COORDINATOR_TOPICS.get(request.key_type as usize) {
        Some(topic) => super::groups::ensure_internal_topic(task, topic).await.map(|()| topic),
        None => Err(ApiError::new(
            ErrorCode::InvalidRequest,
            "only groups and transactional ids have a coordinator",
        )),
    };
    let image = &task.context.catalog().image;
    let locate = |topic: &str, key: &str| {
        let topic = image.topic(topic)?;
        let leader =
            image.broker(topic.partition(crate::group::partition_of(key, topic.partitions.len()))?.leader)?;
        task.address_of(leader).map(|(host, port)| (leader.id, host, port))
    };
    let find = |key: &str| {
        let found = topic
            .clone()
            .and_then(|topic| locate(topic, key).ok_or(ErrorCode::CoordinatorNotAvailable.into()));
        let (error_code, error_message) = code_and_message(&found);
        let (id, host, port) = found.unwrap_or((-1, text(""), -1));
        let coordinator =
            Coordinator::default().with_error_code(error_code).with_error_message(error_message);
        coordinator.with_node_id(id.into()).with_host(host).with_port(port)
    };
    if task.version() < 4 {
        let Coordinator { error_code, error_message, node_id, host, port, .. } = find(&request.key);
        let reply =
            FindCoordinatorResponse::default().with_error_code(error_code).with_error_message(error_message);
        return reply.with_node_id(node_id).with_host(host).with_port(port);
    }
    let coordinators = request.coordinator_keys.iter().map(|key| find(key).with_key(key.clone()));
    FindCoordinatorResponse::default().with_coordinators(coordinators.collect())
}
