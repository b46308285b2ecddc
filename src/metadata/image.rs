//! The state that the metadata records build. Readers share it immutably, and a change makes a copy.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use uuid::Uuid;

use super::{Record, Topic};
use crate::config::Overrides;

/// How many deletions are remembered, so that a start can finish one that a crash interrupted.
const REMEMBERED_DELETIONS: usize = 10_000;

#[derive(Clone, Debug, Default)]
pub struct Image {
    by_name: BTreeMap<Arc<str>, Arc<Topic>>,
    by_id: BTreeMap<Uuid, Arc<Topic>>,
    deleted: VecDeque<Uuid>,
    partition_count: usize,
    next_producer_id: i64,
    broker_overrides: BTreeMap<Option<i32>, Overrides>,
}

impl Image {
    pub fn apply(&mut self, record: Record) {
        match record {
            Record::TopicCreated(topic) => {
                self.partition_count += topic.partitions.len();
                self.insert(topic);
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
            Record::PartitionsAdded { id, partitions } => {
                let Some(mut topic) = self.by_id.get(&id).map(|topic| Topic::clone(topic)) else { return };
                self.partition_count += partitions.len();
                topic.partitions.extend(partitions);
                self.insert(topic);
            }
            Record::TopicSettingsChanged { id, overrides } => {
                let Some(topic) = self.by_id.get(&id) else { return };
                self.insert(Topic { overrides, ..Topic::clone(topic) });
            }
            Record::BrokerSettingsChanged { node, overrides } => {
                self.broker_overrides.insert(node, overrides);
            }
            Record::ProducerIdsReserved { next } => self.next_producer_id = next,
        }
    }

    fn insert(&mut self, topic: Topic) {
        let topic = Arc::new(topic);
        self.by_name.insert(topic.name.as_str().into(), topic.clone());
        self.by_id.insert(topic.id, topic);
    }

    /// The changed settings of a broker or, without one, the changed defaults of every broker.
    pub fn broker_overrides(&self, node: Option<i32>) -> &Overrides {
        static NONE: Overrides = Overrides::new();
        self.broker_overrides.get(&node).unwrap_or(&NONE)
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
