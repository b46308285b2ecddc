//! Creating and deleting topics.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use super::Controller;
use crate::config::{TopicOverrides, check_topic_overrides};
use crate::metadata::{Image, PartitionState, Record, Topic};
use crate::protocol::{ApiError, ErrorCode, excerpt};

/// The most partitions that one request may create, as in Kafka.
const MAX_PARTITIONS_IN_REQUEST: usize = 10_000;
const MAX_NAME_LEN: usize = 249;

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

pub struct NewTopic {
    pub name: String,
    /// The id that the topic gets if it is created.
    pub id: Uuid,
    /// -1 takes the broker's default, here and for the replication factor.
    pub partitions: i32,
    pub replication_factor: i16,
    /// Each partition's index and replicas, in place of the two counts.
    pub assignments: Vec<(i32, Vec<i32>)>,
    pub overrides: Vec<(String, Option<String>)>,
}

impl NewTopic {
    pub fn with_defaults(name: String, id: Uuid) -> Self {
        Self {
            name,
            id,
            partitions: -1,
            replication_factor: -1,
            assignments: Vec::new(),
            overrides: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TopicSelector {
    Name(String),
    Id(Uuid),
}

/// Whether the name is one that Kafka keeps for itself.
pub fn is_internal_topic(name: &str) -> bool {
    matches!(name, OFFSETS_TOPIC | "__transaction_state" | "__share_group_state" | "__cluster_metadata")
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

/// The records to commit, and an answer for each topic of the request.
pub(super) type Decided<T> = (Vec<Record>, Vec<Result<T, ApiError>>);

/// What one request has left to spend.
pub(super) struct Allowance {
    in_request: usize,
    in_broker: usize,
}

impl Controller {
    /// Answers for each topic, in order. The names must differ.
    pub fn create_topics(&self, image: &Image, topics: Vec<NewTopic>) -> Decided<Topic> {
        let collides = |name: &str| name.contains(['.', '_']);
        let mut taken: BTreeMap<String, String> = BTreeMap::new();
        if topics.iter().any(|topic| collides(&topic.name)) {
            let names = image.topics().map(|topic| &topic.name).filter(|name| collides(name));
            taken.extend(names.map(|name| (collision_key(name), name.clone())));
        }
        let mut allowance = self.allowance(image);
        let create = |new: NewTopic| {
            let new = if new.name == OFFSETS_TOPIC { self.as_offsets_topic(new) } else { new };
            check_new_name(&new.name, image, &taken)?;
            let overrides = check_overrides(&new.overrides)?;
            let partitions = self.place(&new, &mut allowance)?;
            taken.insert(collision_key(&new.name), new.name.clone());
            Ok(Topic { id: new.id, name: new.name, overrides, partitions })
        };
        let answers: Vec<Result<Topic, ApiError>> = topics.into_iter().map(create).collect();
        (answers.iter().flatten().cloned().map(Record::TopicCreated).collect(), answers)
    }

    /// Fills in what the creator left open, so that retention never takes a group's offsets unasked.
    fn as_offsets_topic(&self, mut new: NewTopic) -> NewTopic {
        let groups = &self.settings.groups;
        if new.assignments.is_empty() {
            new.partitions =
                if new.partitions == -1 { groups.offsets_topic_partitions } else { new.partitions };
            new.replication_factor = if new.replication_factor == -1 { 1 } else { new.replication_factor };
        }
        let segment_bytes = groups.offsets_topic_segment_bytes.to_string();
        let defaults = [
            ("cleanup.policy", "compact"),
            ("compression.type", "producer"),
            ("segment.bytes", &segment_bytes),
        ];
        new.overrides.splice(..0, defaults.map(|(name, value)| (name.into(), Some(value.into()))));
        new
    }

    fn place(&self, new: &NewTopic, allowance: &mut Allowance) -> Result<Vec<PartitionState>, ApiError> {
        let count =
            if new.assignments.is_empty() { self.check_counts(new)? } else { self.check_assignments(new)? };
        self.new_partitions(count, allowance)
    }

    pub(super) fn allowance(&self, image: &Image) -> Allowance {
        let in_broker = self.settings.max_partitions.saturating_sub(image.partition_count());
        Allowance { in_request: MAX_PARTITIONS_IN_REQUEST, in_broker }
    }

    pub(super) fn new_partitions(
        &self,
        count: usize,
        allowance: &mut Allowance,
    ) -> Result<Vec<PartitionState>, ApiError> {
        if count > allowance.in_request {
            let message = format!("one request may create at most {MAX_PARTITIONS_IN_REQUEST} partitions");
            return Err(ApiError::new(ErrorCode::PolicyViolation, message));
        }
        if count > allowance.in_broker {
            let message = format!(
                "the broker may have {} partitions; raise spool.max.partitions",
                self.settings.max_partitions
            );
            return Err(ApiError::new(ErrorCode::PolicyViolation, message));
        }
        allowance.in_request -= count;
        allowance.in_broker -= count;
        let node = self.settings.node_id;
        Ok(vec![PartitionState::new(vec![node], vec![node]); count])
    }

    fn check_counts(&self, new: &NewTopic) -> Result<usize, ApiError> {
        let defaults = &self.settings;
        let factor = if new.replication_factor == -1 {
            defaults.default_replication_factor
        } else {
            new.replication_factor
        };
        let partitions = if new.partitions == -1 { defaults.num_partitions } else { new.partitions };
        if factor < 1 {
            let message = "the replication factor must be at least 1, or -1 for the default";
            return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, message));
        }
        if partitions < 1 {
            let message = "the number of partitions must be at least 1, or -1 for the default";
            return Err(ApiError::new(ErrorCode::InvalidPartitions, message));
        }
        if factor > 1 {
            let message = format!("the replication factor is {factor}, and the cluster has 1 broker");
            return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, message));
        }
        Ok(partitions as usize)
    }

    fn check_assignments(&self, new: &NewTopic) -> Result<usize, ApiError> {
        if new.partitions != -1 || new.replication_factor != -1 {
            let message = "with a replica assignment, the partitions and the replication factor must be -1";
            return Err(ApiError::new(ErrorCode::InvalidRequest, message));
        }
        let node = self.settings.node_id;
        if let Some((index, _)) = new.assignments.iter().find(|(_, replicas)| replicas != &[node]) {
            let message =
                format!("partition {index} must be assigned to the cluster's one broker, {node}, once");
            return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, message));
        }
        let indexes: BTreeSet<i32> = new.assignments.iter().map(|(index, _)| *index).collect();
        if !indexes.into_iter().eq(0..new.assignments.len() as i32) {
            let message = "the assigned partitions must be numbered from 0, each once and without gaps";
            return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, message));
        }
        Ok(new.assignments.len())
    }

    /// Answers for each selector, in order, with the topic's name and id. The selectors must differ.
    pub fn delete_topics(&self, image: &Image, topics: &[TopicSelector]) -> Decided<(String, Uuid)> {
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
                return Err(ApiError::new(ErrorCode::InvalidRequest, "the request names the topic twice"));
            }
            Ok((topic.name.clone(), topic.id))
        };
        let answers = topics.iter().map(delete).collect();
        (deleted.into_iter().map(|id| Record::TopicDeleted { id }).collect(), answers)
    }
}

fn check_new_name(name: &str, image: &Image, taken: &BTreeMap<String, String>) -> Result<(), ApiError> {
    check_topic_name(name)?;
    if image.topic(name).is_some() {
        return Err(ApiError::new(ErrorCode::TopicAlreadyExists, format!("Topic '{name}' already exists.")));
    }
    if is_internal_topic(name) && name != OFFSETS_TOPIC {
        return Err(ApiError::new(
            ErrorCode::InvalidRequest,
            format!("the name {name} is kept for the broker's own use"),
        ));
    }
    match taken.get(&collision_key(name)) {
        Some(other) => {
            let message =
                format!("'{name}' collides with the topic '{other}': '.' and '_' count as the same");
            Err(ApiError::new(ErrorCode::InvalidTopicException, message))
        }
        None => Ok(()),
    }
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
