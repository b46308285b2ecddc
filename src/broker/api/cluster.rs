//! What a client asks before it starts: ApiVersions and FindCoordinator.

use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{
    ApiVersionsRequest, ApiVersionsResponse, FindCoordinatorRequest, FindCoordinatorResponse,
};

use super::{Task, invalid_request, text};
use crate::broker::catalog::partition_of;
use crate::cluster::controller::COORDINATOR_TOPICS;
use crate::protocol::{ErrorCode, api_versions};
use crate::security::{Operation, ResourceType};

pub async fn api_versions(task: &Task, request: ApiVersionsRequest) -> ApiVersionsResponse {
    let is_plain = |name: &str| {
        let at_ends = |c: char| c.is_ascii_alphanumeric();
        name.starts_with(at_ends)
            && name.ends_with(at_ends)
            && name.chars().all(|c| at_ends(c) || c == '.' || c == '-')
    };
    let names_its_software =
        is_plain(&request.client_software_name) && is_plain(&request.client_software_version);
    // From version 5 a client may say whom it expects at this address, and starts over if another is there.
    let image = task.context.catalog().image.clone();
    let refusal = match (request.cluster_id, request.node_id) {
        _ if task.version() >= 3 && !names_its_software => Some(ErrorCode::InvalidRequest),
        (None, -1) => None,
        (None, _) | (_, -1) => Some(ErrorCode::InvalidRequest),
        (Some(cluster), node) => {
            let is_this = cluster.as_str() == image.cluster_id_text()
                && node == task.context.broker.shared.settings.node_id;
            (!is_this).then_some(ErrorCode::RebootstrapRequired)
        }
    };
    match refusal {
        Some(code) => ApiVersionsResponse::default().with_error_code(code.code()),
        None => api_versions::reply(Some(image.level())),
    }
}

/// The coordinator of a group or a transactional id is the leader of its partition of their topic.
pub async fn find_coordinator(task: &Task, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let rights = task.rights();
    let resource = if request.key_type == 0 { ResourceType::Group } else { ResourceType::TransactionalId };
    let keys =
        if task.version() < 4 { std::slice::from_ref(&request.key) } else { &request.coordinator_keys };
    let topic = match COORDINATOR_TOPICS.get(request.key_type as usize) {
        // The topic is not created for a client that may describe none of the keys.
        Some(topic) if !keys.iter().any(|key| rights.may(Operation::Describe, resource, key)) => Ok(topic),
        Some(topic) => super::groups::ensure_internal_topic(task, topic).await.map(|()| topic),
        None => Err(invalid_request("only groups and transactional ids have a coordinator")),
    };
    let image = &task.context.catalog().image;
    let locate = |topic: &str, key: &str| {
        let topic = image.topic(topic)?;
        let leader = image.broker(topic.partition(partition_of(key, topic.partitions.len()))?.leader)?;
        task.address_of(leader).map(|(host, port)| (leader.id, host, port))
    };
    let find = |key: &str| {
        let found = topic.clone().and_then(|topic| {
            rights.check(Operation::Describe, resource, key)?;
            locate(topic, key).ok_or(ErrorCode::CoordinatorNotAvailable.into())
        });
        let coordinator = reply_for!(Coordinator, &found);
        let (id, host, port) = found.unwrap_or((-1, text(""), -1));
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
