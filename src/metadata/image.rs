//! The state that the metadata records build. Readers share it immutably, and a change makes a copy.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use uuid::Uuid;

use super::{Record, Topic};

/// How many deletions are remembered, so that a start can finish one that a crash interrupted.
const REMEMBERED_DELETIONS: usize = 10_000;

#[derive(Clone, Debug, Default)]
pub struct Image {
    by_name: BTreeMap<Arc<str>, Arc<Topic>>,
    by_id: BTreeMap<Uuid, Arc<Topic>>,
    deleted: VecDeque<Uuid>,
    partition_count: usize,
    next_producer_id: i64,
}

impl Image {
    pub fn apply(&mut self, record: Record) {
        match record {
            Record::TopicCreated(topic) => {
                let topic = Arc::new(topic);
                self.partition_count += topic.partitions.len();
                self.by_name.insert(topic.name.as_str().into(), topic.clone());
                self.by_id.insert(topic.id, topic);
            }
            Record::TopicDeleted { id } => {
                let Some(topic) = self.by_id.remove(&id) else { return };
                self.by_name.remove(topic.name.as_str());
                self.partition_count -= topic.partitions.len();
                if self.deleted.len() == REMEMBERED_DELETIONS {
                    self.deleted.pop_front();
                }
                self.deleted.push_back(id);
            }
            Record::ProducerIdsReserved { next } => self.next_producer_id = next,
        }
    }

    /// In the order of their names.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.by_name.values()
    }

    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.by_name.get(name)
    }

    pub fn topic_by_id(&self, id: Uuid) -> Option<&Arc<Topic>> {
        self.by_id.get(&id)
    }

    pub fn was_deleted(&self, id: Uuid) -> bool {
        self.deleted.contains(&id)
    }

    pub fn partition_count(&self) -> usize {
        self.partition_count
    }

    pub fn next_producer_id(&self) -> i64 {
        self.next_producer_id
    }
}
