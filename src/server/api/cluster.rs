//! What a client asks before it starts: ApiVersions, FindCoordinator and InitProducerId.

use std::sync::atomic::Ordering;

use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{
    ApiVersionsRequest, ApiVersionsResponse, FindCoordinatorRequest, FindCoordinatorResponse,
    InitProducerIdRequest, InitProducerIdResponse,
};

use super::{Task, code_and_message, text};
use crate::controller::OFFSETS_TOPIC;
use crate::protocol::apis::{Api, SERVED};
use crate::protocol::frame::RequestHeader;
use crate::protocol::{ApiError, ErrorCode};

/// The features that work, each at its one level. 7 is the first `metadata.version` that Kafka 4
/// knows: a Raft controller, and topic ids.
const FEATURES: &[(&str, i16)] = &[("group.version", 1), ("metadata.version", 7)];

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

/// A group's coordinator is the leader of its partition of `__consumer_offsets`. Any broker refuses a
/// transactional id alike, so this one names itself.
pub async fn find_coordinator(task: &Task, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let is_served = match request.key_type {
        0 => super::groups::ensure_offsets_topic(task).await,
        1 => Ok(()),
        _ => Err(ApiError::new(
            ErrorCode::InvalidRequest,
            "only groups and transactional ids have a coordinator",
        )),
    };
    let catalog = task.context.catalog();
    let find = |key: &str| {
        let id = match request.key_type {
            0 => catalog.image.topic(OFFSETS_TOPIC).and_then(|topic| {
                topic
                    .partition(crate::group::partition_of(key, topic.partitions.len()))
                    .map(|state| state.leader)
            }),
            _ => Some(catalog.settings.node_id),
        };
        let listener = &catalog.settings.listeners[task.listener].name;
        let address = id.and_then(|id| match id == catalog.settings.node_id {
            true => Some((id, task.endpoint().host.as_str(), task.endpoint().port)),
            false => catalog.image.broker(id)?.address(listener).map(|at| (id, at.host.as_str(), at.port)),
        });
        let found = is_served.clone().and(address.ok_or(ErrorCode::CoordinatorNotAvailable.into()));
        let (error_code, error_message) = code_and_message(&found);
        let (id, host, port) = found.map_or((-1, "", -1), |(id, host, port)| (id, host, port.into()));
        let coordinator =
            Coordinator::default().with_error_code(error_code).with_error_message(error_message);
        coordinator.with_node_id(id.into()).with_host(text(host)).with_port(port)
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

/// An idempotent producer gets a new id each time, whatever it had before.
pub async fn init_producer_id(task: &Task, request: InitProducerIdRequest) -> InitProducerIdResponse {
    let outcome = match request.transactional_id {
        Some(id) if id.is_empty() => Err(ErrorCode::InvalidRequest),
        // Clients take this as final, and name the broker as the cause.
        Some(_) => Err(ErrorCode::UnsupportedVersion),
        None if (request.producer_id.0 == -1) != (request.producer_epoch == -1) => {
            Err(ErrorCode::InvalidRequest)
        }
        None => next_producer_id(task),
    };
    match outcome {
        Ok(id) => InitProducerIdResponse::default().with_producer_id(id.into()).with_producer_epoch(0),
        Err(code) => InitProducerIdResponse::default().with_error_code(code.code()).with_producer_epoch(-1),
    }
}

/// The broker's epoch, which no other registration in the cluster has, and then a count. So an id costs no
/// write, and needs no quorum.
fn next_producer_id(task: &Task) -> Result<i64, ErrorCode> {
    let broker = &task.context.broker;
    let catalog = task.context.catalog();
    let own = catalog
        .image
        .broker(broker.shared.settings.node_id)
        .filter(|own| own.profile.incarnation == broker.incarnation);
    let epoch = own.ok_or(ErrorCode::CoordinatorLoadInProgress)?.epoch;
    let count = u32::try_from(broker.producer_ids_made.fetch_add(1, Ordering::Relaxed)).map_err(|_| {
        tracing::error!(target: "spool::repeated", "this process has given out all of its 2^32 producer ids; restart it");
        ErrorCode::CoordinatorNotAvailable
    })?;
    Ok(epoch << 32 | i64::from(count))
}
