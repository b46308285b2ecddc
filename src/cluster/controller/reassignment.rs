//! Moving a partition's replicas. It has both the old and the new ones until the new are in sync.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::partition_change::{PartitionChange, without};
use super::{Controller, Decided};
use crate::cluster::metadata::{Image, Record};
use crate::protocol::{ApiError, ErrorCode};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Move {
    pub topic: String,
    pub index: i32,
    /// `None` cancels the move in progress.
    pub replicas: Option<Vec<i32>>,
}

impl Controller {
    pub(super) fn reassign(&self, image: &Image, moves: &[Move], may_change_factor: bool) -> Decided<()> {
        let (partitions, mut resized) = (moves.iter().map(|it| (&it.topic, it.index)), BTreeSet::new());
        let (mut records, answers) =
            self.partition_changes(image).change_each(partitions, |position, change| {
                let state = change.state();
                let Some(target) = &moves[position].replicas else {
                    if !state.is_moving() {
                        let why = "the partition is not moving";
                        return Err(ApiError::new(ErrorCode::NoReassignmentInProgress, why));
                    }
                    return redirect(change, without(&change.state().replicas, &change.state().adding));
                };
                check_replicas(image, target)?;
                let factor = state.replicas.len() - state.removing.len();
                if !may_change_factor && target.len() != factor {
                    let message =
                        format!("the replication factor would change from {factor} to {}", target.len());
                    return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, message));
                }
                redirect(change, target.clone())?;
                if target.len() != factor && change.topic.grows_to.is_some() {
                    resized.insert(change.id.0);
                }
                Ok(())
            });
        records.extend(resized.into_iter().map(|id| Record::TopicStoppedGrowing { id }));
        (records, answers)
    }
}

/// Replicas that an earlier move was adding, and that `target` lacks, go at once.
fn redirect(change: &mut PartitionChange, target: Vec<i32>) -> Result<(), ApiError> {
    let dropped = without(&change.state().adding, &target);
    let complete = [&change.state().isr[..], &change.state().eligible].concat();
    if !complete.is_empty() && without(&complete, &dropped).is_empty() {
        let message =
            "only replicas that this would drop have every record; wait until an earlier one is in sync";
        return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, message));
    }
    change.start_move(target);
    Ok(())
}

/// Checks the replicas that a client names for one partition.
pub(super) fn check_replicas(image: &Image, replicas: &[i32]) -> Result<(), ApiError> {
    let mut seen = BTreeSet::new();
    let message = match replicas.iter().find(|id| image.broker(**id).is_none() || !seen.insert(**id)) {
        Some(id) if image.broker(*id).is_none() => format!("broker {id} is not registered"),
        Some(id) => format!("broker {id} is named twice for one partition"),
        None if replicas.is_empty() => "a partition needs at least one replica".to_owned(),
        None => return Ok(()),
    };
    Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, message))
}
