//! The reply to ApiVersions, which a client may ask for before it has logged in.

use kafka_protocol::messages::ApiVersionsResponse;
use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey, SupportedFeatureKey};

use super::ErrorCode;
use super::apis::{Api, SERVED};
use super::features;
use super::frame::RequestHeader;
use crate::config::Level;

fn advertise(api: &Api) -> ApiVersion {
    let (first, last) = api.advertised_versions().into_inner();
    ApiVersion::default().with_api_key(api.key as i16).with_min_version(first).with_max_version(last)
}

/// The reply to a version that is too new: in the oldest format, with the range to try instead.
pub fn refusal(header: RequestHeader) -> Result<Vec<u8>, String> {
    let reply = ApiVersionsResponse::default().with_error_code(ErrorCode::UnsupportedVersion.code());
    RequestHeader { version: 0, ..header }.encode_reply(&reply.with_api_keys(vec![advertise(header.api)]))
}

/// A client that has not logged in is not told the cluster's `level`.
pub fn reply(level: Option<Level>) -> ApiVersionsResponse {
    let supported = features::all(level).map(|feature| {
        SupportedFeatureKey::default()
            .with_name(feature.name.into())
            .with_min_version(*feature.supported.start())
            .with_max_version(*feature.supported.end())
    });
    let finalized = features::all(level).map(|feature| {
        FinalizedFeatureKey::default()
            .with_name(feature.name.into())
            .with_min_version_level(feature.finalized)
            .with_max_version_level(feature.finalized)
    });
    ApiVersionsResponse::default()
        .with_api_keys(SERVED.iter().map(advertise).collect())
        .with_supported_features(supported.collect())
        // The level is all that changes, and it only rises.
        .with_finalized_features_epoch(level.map_or(0, |level| level.0.into()))
        .with_finalized_features(finalized.collect())
}
