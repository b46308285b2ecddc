//! UpdateFeatures. No update changes anything, so one that only validates is answered as any other.

use std::collections::BTreeMap;

use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{UpdateFeaturesRequest, UpdateFeaturesResponse};

use super::Task;
use crate::protocol::features;
use crate::security::Operation;

/// Kafka's numbers for an upgrade, a safe downgrade and an unsafe one.
const UPDATE_TYPES: [i8; 3] = [1, 2, 3];

/// As in Kafka, the updates succeed or fail together, and the last one for a feature counts.
pub async fn update_features(task: &Task, request: UpdateFeaturesRequest) -> UpdateFeaturesResponse {
    let updates: BTreeMap<_, _> =
        request.feature_updates.iter().map(|update| (&update.feature, update)).collect();
    // The level may just have risen.
    let outcome = task.admit_and_catch_up(Operation::Alter).await.and_then(|()| {
        let level = task.context.catalog().image.level();
        updates.values().try_for_each(|update| {
            if !UPDATE_TYPES.contains(&update.upgrade_type) {
                return Err(features::refusal(format!("{} is no type of update", update.upgrade_type)));
            }
            features::check_update(&update.feature, update.max_version_level, level)
        })
    });
    let updated = updates.into_keys().filter(|_| outcome.is_ok());
    let results = updated
        .map(|name| UpdatableFeatureResult::default().with_feature(name.clone()).with_error_message(None));
    reply_for!(UpdateFeaturesResponse, &outcome).with_results(results.collect())
}
