//! Adding partitions to a topic.

use super::Controller;
use super::topics::{Allowance, Decided, is_internal_topic};
use crate::metadata::{Image, Record};
use crate::protocol::{ApiError, ErrorCode};

pub struct Growth {
    pub topic: String,
    /// How many partitions the topic is to have in all.
    pub count: i32,
    /// The replicas of each new partition.
    pub assignments: Option<Vec<Vec<i32>>>,
}

impl Controller {
    /// Answers for each topic, in order. The names must differ.
    pub fn create_partitions(&self, image: &Image, growths: &[Growth]) -> Decided<()> {
        let (mut records, mut allowance) = (Vec::new(), self.allowance(image));
        let grow = |growth| self.grow(image, growth, &mut allowance).map(|record| records.push(record));
        let answers = growths.iter().map(grow).collect();
        (records, answers)
    }

    fn grow(&self, image: &Image, growth: &Growth, allowance: &mut Allowance) -> Result<Record, ApiError> {
        let topic = image
            .topic(&growth.topic)
            .ok_or_else(|| ApiError::new(ErrorCode::UnknownTopicOrPartition, "there is no such topic"))?;
        if is_internal_topic(&topic.name) {
            let message = format!("{} cannot grow: a key's partition follows from their number", topic.name);
            return Err(ApiError::new(ErrorCode::InvalidRequest, message));
        }
        let (present, count) = (topic.partitions.len(), growth.count);
        let added = usize::try_from(count).unwrap_or(0).saturating_sub(present);
        if added == 0 {
            let message = format!("the topic has {present} partitions, so {count} is no increase");
            return Err(ApiError::new(ErrorCode::InvalidPartitions, message));
        }
        if let Some(assignments) = &growth.assignments {
            self.check_new_assignments(assignments, added)?;
        }
        let partitions = self.new_partitions(added, allowance)?;
        Ok(Record::PartitionsAdded { id: topic.id, partitions })
    }

    fn check_new_assignments(&self, assignments: &[Vec<i32>], added: usize) -> Result<(), ApiError> {
        let node = self.settings.node_id;
        let message = if assignments.len() != added {
            format!("{added} partitions are added, and {} are assigned", assignments.len())
        } else if assignments.iter().any(|replicas| replicas != &[node]) {
            format!("each partition must be assigned to the cluster's one broker, {node}, once")
        } else {
            return Ok(());
        };
        Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, message))
    }
}
