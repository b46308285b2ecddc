//! What has happened anywhere in the cluster, and the rules that it must keep.

use std::collections::BTreeMap;
use std::sync::Arc;

use uuid::Uuid;

use super::Outcome;
use super::replicas::Batch;
use crate::cluster::metadata::{Image, PartitionId};

#[derive(Default)]
pub struct History {
    /// By the index of their last entry.
    images: BTreeMap<u64, Arc<Image>>,
    partitions: BTreeMap<PartitionId, Facts>,
}

#[derive(Default)]
struct Facts {
    /// All that has been below any replica's watermark.
    committed: Vec<Batch>,
    /// Each with its offset, and the epoch of the leader that acknowledged it.
    acknowledged: Vec<(usize, i32, Batch)>,
    /// The process that led in each epoch.
    leaders: BTreeMap<i32, Uuid>,
}

impl History {
    pub fn latest_image(&self) -> Arc<Image> {
        self.images.last_key_value().map(|(_, image)| image.clone()).unwrap_or_default()
    }

    pub fn acknowledged(&self) -> usize {
        self.partitions.values().map(|facts| facts.acknowledged.len()).sum()
    }

    pub fn acknowledged_in(&self, partition: PartitionId) -> usize {
        self.partitions.get(&partition).map_or(0, |facts| facts.acknowledged.len())
    }

    /// Returns whether no node has had it before.
    pub fn see_image(&mut self, image: &Arc<Image>) -> Result<bool, String> {
        match self.images.insert(image.index, image.clone()) {
            Some(other) if other != *image => {
                Err(format!("two nodes differ at metadata entry {}", image.index))
            }
            other => Ok(other.is_none()),
        }
    }

    pub fn acknowledge(&mut self, partition: PartitionId, offset: usize, epoch: i32, batch: Batch) {
        self.partitions.entry(partition).or_default().acknowledged.push((offset, epoch, batch));
    }

    /// `log` is all that is below a replica's watermark, and was last seen to have `seen` batches.
    pub fn see_committed(&mut self, partition: PartitionId, log: &[Batch], seen: usize) -> Outcome {
        let committed = &mut self.partitions.entry(partition).or_default().committed;
        committed.extend(log.iter().skip(committed.len()));
        match (seen..log.len()).find(|offset| log[*offset] != committed[*offset]) {
            Some(offset) => Err(format!(
                "replicas of partition {} differ at offset {offset}, below their watermarks",
                partition.1
            )),
            None => Ok(()),
        }
    }

    /// An epoch has one leader, which has every record that was acknowledged before it.
    pub fn see_leader(
        &mut self,
        partition: PartitionId,
        epoch: i32,
        process: Uuid,
        log: &[Batch],
    ) -> Outcome {
        let (facts, index) = (self.partitions.entry(partition).or_default(), partition.1);
        if *facts.leaders.entry(epoch).or_insert(process) != process {
            return Err(format!("partition {index} has two leaders in epoch {epoch}"));
        }
        self.see_log(partition, epoch, log)
    }

    /// A leader's log must have every record that was acknowledged up to `epoch`.
    pub fn see_log(&self, partition: PartitionId, epoch: i32, log: &[Batch]) -> Outcome {
        let mut acknowledged =
            self.partitions.get(&partition).into_iter().flat_map(|facts| &facts.acknowledged);
        match acknowledged.find(|(offset, under, batch)| *under <= epoch && log.get(*offset) != Some(batch)) {
            Some((offset, ..)) => Err(format!(
                "the leader of partition {} lacks the acknowledged record at {offset}",
                partition.1
            )),
            None => Ok(()),
        }
    }
}
