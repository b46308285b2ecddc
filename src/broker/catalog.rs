//! The metadata as this process sees it: each topic with its settings, and the core that owns each
//! partition. Owners are chosen afresh at every start and never stored.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;

use uuid::Uuid;

use super::ids::Target;
use crate::cluster::metadata::{Image, Topic};
use crate::config::{Settings, TopicSettings};
use crate::io::random::HashMap;
use crate::protocol::ErrorCode;
use crate::storage::Disk;
use crate::storage::ShutdownRecord;

#[derive(Clone)]
pub struct LocalTopic {
    pub topic: Arc<Topic>,
    pub settings: TopicSettings,
    /// One for each partition, except new ones that have no folders yet. `None` if this broker has no
    /// replica of it, or that replica is offline.
    pub targets: Vec<Option<Target>>,
    /// For each of the targets, the index of the data directory that has its folder.
    pub directories: Vec<Option<usize>>,
    /// This broker's id.
    pub node_id: i32,
}

impl LocalTopic {
    /// This broker's replica, whether or not it leads.
    pub fn target(&self, index: i32) -> Result<Target, ErrorCode> {
        let position = usize::try_from(index).map_err(|_| ErrorCode::UnknownTopicOrPartition)?;
        match self.targets.get(position).ok_or(ErrorCode::UnknownTopicOrPartition)? {
            Some(target) => Ok(*target),
            None if self.topic.partitions[position].replicas.contains(&self.node_id) => {
                Err(ErrorCode::KafkaStorageError)
            }
            None => Err(ErrorCode::NotLeaderOrFollower),
        }
    }
}

/// How many names of deleted topics are remembered.
const DELETED_NAMES: usize = 1000;

/// Immutable once it is shared, and replaced whole.
#[derive(Clone)]
pub struct Catalog {
    /// The metadata that it was last brought in step with.
    pub image: Arc<Image>,
    /// The epoch of this process's registration. Without one, its replicas neither lead nor follow.
    pub broker_epoch: Option<i64>,
    /// The broker's settings in force: those of its start, overridden by those in the metadata.
    pub settings: Arc<Settings>,
    pub directories: Vec<Arc<Disk>>,
    /// `None` until the logs are open.
    pub shutdown_record: Option<Arc<ShutdownRecord>>,
    /// Data directories that have partitions, and were not found at start.
    pub missing_directories: Vec<PathBuf>,
    by_name: HashMap<Arc<[u8]>, Arc<LocalTopic>>,
    by_id: HashMap<Uuid, Arc<LocalTopic>>,
    deleted_names: Arc<VecDeque<Arc<str>>>,
}

impl Catalog {
    pub fn new(settings: Arc<Settings>) -> Self {
        let (image, directories, missing_directories, by_name, by_id) = Default::default();
        Self {
            image,
            broker_epoch: None,
            shutdown_record: None,
            settings,
            directories,
            missing_directories,
            by_name,
            by_id,
            deleted_names: Arc::default(),
        }
    }

    pub fn by_name(&self, name: &[u8]) -> Result<&Arc<LocalTopic>, ErrorCode> {
        self.by_name.get(name).ok_or(ErrorCode::UnknownTopicOrPartition)
    }

    pub fn by_id(&self, id: Uuid) -> Result<&Arc<LocalTopic>, ErrorCode> {
        self.by_id.get(&id).ok_or(ErrorCode::UnknownTopicId)
    }

    /// This broker's replica of a partition, whether or not it leads.
    pub fn target(&self, topic: &str, index: i32) -> Result<Target, ErrorCode> {
        self.by_name(topic.as_bytes())?.target(index)
    }

    /// The partition of `topic` whose core coordinates the group or the transactional id `name`.
    pub fn coordinator_of(&self, topic: &str, name: &str) -> Result<Target, ErrorCode> {
        let topic = self.by_name(topic.as_bytes()).map_err(|_| ErrorCode::NotCoordinator)?;
        let index = partition_of(name, topic.topic.partitions.len());
        let is_elsewhere = topic
            .topic
            .partition(index)
            .is_some_and(|state| state.leader >= 0 && state.leader != topic.node_id);
        if is_elsewhere {
            return Err(ErrorCode::NotCoordinator);
        }
        topic.target(index).map_err(|_| ErrorCode::CoordinatorNotAvailable)
    }

    /// The partitions of a coordinators' topic that this broker leads.
    pub fn coordinators(&self, topic: &str) -> impl Iterator<Item = Target> + use<'_> {
        let local = self.by_name(topic.as_bytes()).ok().filter(|_| self.broker_epoch.is_some());
        local.into_iter().flat_map(|local| {
            let leads = |index| {
                self.image
                    .partition((local.topic.id, index))
                    .is_some_and(|state| state.leader == local.node_id)
            };
            (0..)
                .zip(&local.targets)
                .filter(move |(index, _)| leads(*index))
                .filter_map(|(_, target)| *target)
        })
    }

    /// In no order.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<LocalTopic>> {
        self.by_id.values()
    }

    pub fn insert(&mut self, topic: LocalTopic) {
        let topic = Arc::new(topic);
        self.by_name.insert(topic.topic.name.as_bytes().into(), topic.clone());
        self.by_id.insert(topic.topic.id, topic);
    }

    pub fn remove(&mut self, topic: &Topic) {
        self.by_name.remove(topic.name.as_bytes());
        self.by_id.remove(&topic.id);
        let names = Arc::make_mut(&mut self.deleted_names);
        names.truncate(DELETED_NAMES - 1);
        names.push_front(topic.name.as_str().into());
    }

    /// Whether this process has lately seen a topic of this name go.
    pub fn has_deleted(&self, name: &str) -> bool {
        self.deleted_names.iter().any(|deleted| **deleted == *name)
    }
}

/// The partition that holds a group or a transactional id: Java's hash of its name, as in Kafka.
pub fn partition_of(group: &str, partitions: usize) -> i32 {
    let hash = group.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    hash.checked_abs().unwrap_or(0) % partitions as i32
}

#[cfg(test)]
mod tests {
    #[test]
    fn groups_fall_into_the_partitions_that_kafka_gives_them() {
        // Java's hashes are 99162322, -1268878963 and i32::MIN.
        assert_eq!(
            ["hello", "foobar", "polygenelubricants"].map(|name| super::partition_of(name, 50)),
            [22, 13, 0]
        );
    }
}
