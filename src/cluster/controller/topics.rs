//! Creating and deleting topics.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::placement::ReplicaPlacer;
use super::{Controller, Decided, invalid_request};
use crate::cluster::metadata::{Image, OFFSETS_TOPIC, PartitionState, Record, TRANSACTIONS_TOPIC, Topic};
use crate::config::{Settings, TopicOverrides, check_topic_overrides};
use crate::protocol::{ApiError, ErrorCode, excerpt};

const MAX_NAME_LEN: usize = 249;
/// Where neither the creator nor `default.replication.factor` names a number.
pub const DEFAULT_REPLICAS: i16 = 3;

/// The topics in which coordinators keep their state.
pub const COORDINATOR_TOPICS: [&str; 2] = [OFFSETS_TOPIC, TRANSACTIONS_TOPIC];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NewTopic {
    pub name: String,
    /// The id that the topic gets if it is created.
    pub id: Uuid,
    /// -1 with `assignments`, here and for the replication factor.
    pub partitions: i32,
    pub replication_factor: i16,
    /// With fewer brokers than the replication factor, it gets a replica on each, and the others as brokers join.
    pub takes_fewer_replicas: bool,
    /// Each partition's index and replicas, in place of the two counts.
    pub assignments: Vec<(i32, Vec<i32>)>,
    pub overrides: Vec<(String, Option<String>)>,
}

impl NewTopic {
    /// With the defaults for everything else.
    pub fn named(name: String, id: Uuid) -> Self {
        Self { name, id, partitions: -1, replication_factor: -1, ..Self::default() }
    }

    /// Fills in what the creator left open, from the settings of the broker that it asked.
    pub fn with_defaults(mut self, settings: &Settings) -> Self {
        let mut defaults =
            (settings.num_partitions, settings.default_replication_factor.unwrap_or(DEFAULT_REPLICAS));
        self.takes_fewer_replicas =
            self.replication_factor == -1 && settings.default_replication_factor.is_none();
        let (groups, transactions) = (&settings.groups, &settings.transactions);
        let own = match self.name.as_str() {
            OFFSETS_TOPIC => {
                defaults = (groups.offsets_topic_partitions, settings.cluster.offsets_topic_replicas as i16);
                vec![
                    ("compression.type", "producer".into()),
                    ("segment.bytes", groups.offsets_topic_segment_bytes.to_string()),
                ]
            }
            TRANSACTIONS_TOPIC => {
                defaults = (transactions.topic_partitions, transactions.topic_replicas as i16);
                vec![
                    ("compression.type", "uncompressed".into()),
                    ("segment.bytes", transactions.topic_segment_bytes.to_string()),
                    ("min.insync.replicas", transactions.topic_min_isr.to_string()),
                    ("unclean.leader.election.enable", "false".into()),
                ]
            }
            _ => Vec::new(),
        };
        if !own.is_empty() {
            self.takes_fewer_replicas = self.replication_factor == -1;
            // Retention must not delete a coordinator's state, unless the creator asks for that.
            let own = own.into_iter().chain([("cleanup.policy", "compact".into())]);
            self.overrides.splice(..0, own.map(|(name, value)| (name.into(), Some(value))));
        }
        if self.assignments.is_empty() {
            self.partitions = if self.partitions == -1 { defaults.0 } else { self.partitions };
            self.replication_factor =
                if self.replication_factor == -1 { defaults.1 } else { self.replication_factor };
        }
        self
    }
}

/// What a client is told of a topic that it has created or deleted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TopicSummary {
    pub name: String,
    pub id: Uuid,
    pub overrides: TopicOverrides,
    pub partitions: usize,
    pub replication_factor: usize,
}

impl From<&Topic> for TopicSummary {
    fn from(topic: &Topic) -> Self {
        Self {
            name: topic.name.clone(),
            id: topic.id,
            overrides: topic.overrides.clone(),
            partitions: topic.partitions.len(),
            replication_factor: topic.partitions.first().map_or(0, |first| first.replicas.len()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TopicSelector {
    Name(String),
    Id(Uuid),
}

/// Whether the name is one that Kafka keeps for itself.
pub fn is_internal_topic(name: &str) -> bool {
    matches!(name, OFFSETS_TOPIC | TRANSACTIONS_TOPIC | "__share_group_state" | "__cluster_metadata")
}

/// A topic's name becomes a folder's, so the rule is strict.
pub fn check_topic_name(name: &str) -> Result<(), ApiError> {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=MAX_NAME_LEN).contains(&name.len()) && name.bytes().all(legal) && name != "." && name != ".." {
        return Ok(());
    }
    let message = format!(
        "{:?} is no valid topic name; use 1 to {MAX_NAME_LEN} of a-z, A-Z, 0-9, '.', '_' and '-', and not '.' or '..'",
        excerpt(name, 300)
    );
    Err(ApiError::new(ErrorCode::InvalidTopicException, message))
}

/// Names that differ only in dots and underscores collide in Kafka's metrics, so it refuses them.
fn collision_key(name: &str) -> String {
    name.replace('.', "_")
}

impl Controller {
    pub(super) fn create_topics(&self, image: &Image, topics: Vec<NewTopic>) -> Decided<TopicSummary> {
        let collides = |name: &str| name.contains(['.', '_']);
        let mut taken: BTreeMap<String, String> = BTreeMap::new();
        if topics.iter().any(|topic| collides(&topic.name)) {
            let names = image.topics().map(|topic| &topic.name).filter(|name| collides(name));
            taken.extend(names.map(|name| (collision_key(name), name.clone())));
        }
        let (mut placer, mut records) = (ReplicaPlacer::new(image, self.settings.max_partitions), Vec::new());
        let create = |new: NewTopic| {
            // The request was sent again, because the controller that decided it could not answer.
            if let Some(topic) = image.topic_by_id(new.id) {
                return Ok(TopicSummary::from(&**topic));
            }
            check_new_name(&new.name, image, &taken)?;
            let overrides = check_overrides(&new.overrides)?;
            let partitions = place(&new, &mut placer)?;
            taken.insert(collision_key(&new.name), new.name.clone());
            let wanted = usize::try_from(new.replication_factor).unwrap_or(0);
            let may_grow = image.verifies_logs() && !is_internal_topic(&new.name);
            let grows_to = (may_grow && partitions[0].replicas.len() < wanted).then_some(wanted);
            let topic = Topic { id: new.id, name: new.name, overrides, partitions, grows_to };
            let summary = TopicSummary::from(&topic);
            records.push(Record::TopicCreated(topic));
            Ok(summary)
        };
        let answers = topics.into_iter().map(create).collect();
        (records, answers)
    }

    pub(super) fn delete_topics(&self, image: &Image, topics: &[TopicSelector]) -> Decided<TopicSummary> {
        let mut deleted = BTreeSet::new();
        let delete = |selector: &TopicSelector| {
            if !self.settings.delete_topic_enable {
                return Err(ApiError::new(ErrorCode::TopicDeletionDisabled, "delete.topic.enable is false"));
            }
            let topic = match selector {
                TopicSelector::Name(name) => image.topic(name).ok_or(ErrorCode::UnknownTopicOrPartition),
                TopicSelector::Id(id) => image.topic_by_id(*id).ok_or(ErrorCode::UnknownTopicId),
            };
            let topic = topic.map_err(|code| ApiError::new(code, "there is no such topic"))?;
            if !deleted.insert(topic.id) {
                return Err(invalid_request("the request names the topic twice"));
            }
            Ok(TopicSummary::from(&**topic))
        };
        let answers = topics.iter().map(delete).collect();
        (deleted.into_iter().map(|id| Record::TopicDeleted { id }).collect(), answers)
    }
}

fn place(new: &NewTopic, placer: &mut ReplicaPlacer) -> Result<Vec<PartitionState>, ApiError> {
    if !new.assignments.is_empty() {
        return assign(new, placer);
    }
    if new.replication_factor < 1 {
        let message = "the replication factor must be at least 1, or -1 for the default";
        return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, message));
    }
    if new.partitions < 1 {
        let message = "the number of partitions must be at least 1, or -1 for the default";
        return Err(ApiError::new(ErrorCode::InvalidPartitions, message));
    }
    let most = if new.takes_fewer_replicas { placer.brokers() } else { usize::MAX };
    placer.place(&[], new.partitions as usize, most.min(new.replication_factor as usize))
}

fn assign(new: &NewTopic, placer: &mut ReplicaPlacer) -> Result<Vec<PartitionState>, ApiError> {
    if new.partitions != -1 || new.replication_factor != -1 {
        let message = "with a replica assignment, the partitions and the replication factor must be -1";
        return Err(invalid_request(message));
    }
    let by_index: BTreeMap<i32, Vec<i32>> = new.assignments.iter().cloned().collect();
    if !by_index.keys().copied().eq(0..new.assignments.len() as i32) {
        let message = "the assigned partitions must be numbered from 0, each once and without gaps";
        return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, message));
    }
    let assignments: Vec<_> = by_index.into_values().collect();
    placer.take(&assignments, assignments[0].len())
}

fn check_new_name(name: &str, image: &Image, taken: &BTreeMap<String, String>) -> Result<(), ApiError> {
    check_topic_name(name)?;
    if image.topic(name).is_some() {
        return Err(ApiError::new(ErrorCode::TopicAlreadyExists, format!("Topic '{name}' already exists.")));
    }
    if is_internal_topic(name) && !COORDINATOR_TOPICS.contains(&name) {
        return Err(invalid_request(format!("the name {name} is kept for the broker's own use")));
    }
    let Some(other) = taken.get(&collision_key(name)) else { return Ok(()) };
    let message = format!("'{name}' collides with the topic '{other}': '.' and '_' count as the same");
    Err(ApiError::new(ErrorCode::InvalidTopicException, message))
}

fn check_overrides(given: &[(String, Option<String>)]) -> Result<TopicOverrides, ApiError> {
    let invalid =
        |message: String| ApiError::new(ErrorCode::InvalidConfig, excerpt(&message, 2000).to_owned());
    let mut overrides = TopicOverrides::new();
    for (name, value) in given {
        let value = value.clone().ok_or_else(|| invalid(format!("the setting {name:?} has a null value")))?;
        overrides.insert(name.clone(), value);
    }
    check_topic_overrides(&overrides).map_err(invalid)?;
    Ok(overrides)
}
