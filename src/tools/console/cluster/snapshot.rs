//! The brokers, the partitions and the moves of a cluster, at one time.

use std::collections::BTreeMap;

use crate::client::{Client, Cluster, Moves, Partition, Topic, TopicPartition};
use crate::tools::console::Result;

pub struct Snapshot {
    pub cluster: Cluster,
    pub topics: Vec<Topic>,
    pub moves: Moves,
}

impl Snapshot {
    pub fn take(client: &mut Client) -> Result<Self> {
        // Metadata lists both old and new replicas of a moving partition, so list the moves before and after it.
        let earlier = client.retry(Client::moves)?;
        let mut snapshot = Self::with_moves(client, earlier)?;
        snapshot.moves.extend(client.retry(Client::moves)?);
        Ok(snapshot)
    }

    pub fn with_moves(client: &mut Client, moves: Moves) -> Result<Self> {
        Ok(Self { cluster: client.retry(Client::cluster)?, topics: client.retry(Client::topics)?, moves })
    }

    pub fn partitions(&self) -> impl Iterator<Item = (TopicPartition, &Partition)> {
        self.topics.iter().flat_map(Topic::each_partition)
    }

    /// The replicas that it has once its move, if any, is over.
    pub fn target(&self, at: &TopicPartition, partition: &Partition) -> Vec<i32> {
        self.moves.get(at).map_or_else(|| partition.replicas.clone(), |moving| moving.target())
    }

    pub fn is_live(&self, broker: i32) -> bool {
        self.cluster.brokers.get(&broker).is_some_and(|broker| !broker.is_fenced)
    }

    pub fn replicas_on(&self, broker: i32) -> usize {
        let partitions = self.topics.iter().flat_map(|topic| &topic.partitions);
        partitions.filter(|partition| partition.replicas.contains(&broker)).count()
    }

    pub fn racks(&self) -> BTreeMap<i32, String> {
        self.cluster.brokers.iter().filter_map(|(id, broker)| Some((*id, broker.rack.clone()?))).collect()
    }
}
