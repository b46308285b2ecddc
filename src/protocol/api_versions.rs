//! The reply to ApiVersions, which a client may ask for before it has logged in.

use kafka_protocol::messages::ApiVersionsResponse;
use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey, SupportedFeatureKey};

use super::ErrorCode;
use super::apis::{Api, SERVED};
use super::frame::RequestHeader;

/// The features that work, each at its one level. 7 is the first `metadata.version` that Kafka 4
/// knows: a Raft controller, and topic ids.
const FEATURES: &[(&str, i16)] = &[("group.version", 1), ("metadata.version", 7), ("transaction.version", 2)];

fn advertise(api: &Api) -> ApiVersion {
    let (first, last) = api.advertised_versions().into_inner();
    ApiVersion::default().with_api_key(api.key as i16).with_min_version(first).with_max_version(last)
}

/// The reply to a version that is too new: in the oldest format, with the range to try instead.
pub fn refusal(header: RequestHeader) -> Result<Vec<u8>, String> {
    let reply = ApiVersionsResponse::default().with_error_code(ErrorCode::UnsupportedVersion.code());
    RequestHeader { version: 0, ..header }.encode_reply(&reply.with_api_keys(vec![advertise(header.api)]))
}

pub fn reply() -> ApiVersionsResponse {
    let supported = |&(name, level): &(&'static str, i16)| {
        SupportedFeatureKey::default().with_name(name.into()).with_min_version(level).with_max_version(level)
    };
    let finalized = |&(name, level): &(&'static str, i16)| {
        FinalizedFeatureKey::default()
            .with_name(name.into())
            .with_min_version_level(level)
            .with_max_version_level(level)
    };
    ApiVersionsResponse::default()
        .with_api_keys(SERVED.iter().map(advertise).collect())
        .with_supported_features(FEATURES.iter().map(supported).collect())
        .with_finalized_features_epoch(0)
        .with_finalized_features(FEATURES.iter().map(finalized).collect())
}
