//! Adding partitions to a topic.

use serde::{Deserialize, Serialize};

use super::placement::ReplicaPlacer;
use super::topics::is_internal_topic;
use super::{Controller, Decided, decide_each, invalid_request, unknown_topic};
use crate::cluster::metadata::{Image, Record};
use crate::protocol::{ApiError, ErrorCode};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewPartitions {
    pub topic: String,
    /// How many partitions the topic is to have in all.
    pub count: i32,
    /// The replicas of each new partition.
    pub assignments: Option<Vec<Vec<i32>>>,
}

impl Controller {
    pub(super) fn create_partitions(&self, image: &Image, requests: &[NewPartitions]) -> Decided<()> {
        let mut placer = ReplicaPlacer::new(image, self.settings.max_partitions);
        decide_each(requests, |request| grow(image, request, &mut placer).map(Some))
    }
}

fn grow(image: &Image, request: &NewPartitions, placer: &mut ReplicaPlacer) -> Result<Record, ApiError> {
    let topic = image.topic(&request.topic).ok_or_else(unknown_topic)?;
    if is_internal_topic(&topic.name) {
        let message = format!("{} cannot grow: a key's partition follows from their number", topic.name);
        return Err(invalid_request(message));
    }
    let (present, count) = (topic.partitions.len(), request.count);
    let added = usize::try_from(count).unwrap_or(0).saturating_sub(present);
    if added == 0 {
        let message = format!("the topic has {present} partitions, so {count} is no increase");
        return Err(ApiError::new(ErrorCode::InvalidPartitions, message));
    }
    let factor = topic.partitions.first().map_or(1, |first| first.replicas.len() - first.removing.len());
    let partitions = match &request.assignments {
        Some(assignments) if assignments.len() != added => {
            let message = format!("{added} partitions are added, and {} are assigned", assignments.len());
            return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, message));
        }
        Some(assignments) => placer.take(assignments, factor)?,
        None => placer.place(&topic.partitions, added, factor)?,
    };
    Ok(Record::PartitionsAdded { id: topic.id, partitions })
}
