//! Describing, making, growing and deleting topics.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest};
use uuid::Uuid;

use super::{
    Client, Error, Move, Need, Needing, TopicPartition, check, check_reply, ids, text, topic_name, unanswered,
};
use crate::cluster::metadata::id_text;
use crate::config::{MinIsr, NoEffect};
use crate::security::Operation;

/// A count of -1 asks for the broker's default.
pub struct NewTopic {
    pub name: String,
    pub partitions: i32,
    pub replicas: i16,
    pub settings: Vec<(String, String)>,
}

pub struct Topic {
    pub name: String,
    /// As Kafka's tools print it.
    pub id: String,
    pub(super) uuid: Uuid,
    pub internal: bool,
    /// By partition index.
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Default, serde::Serialize)]
pub struct Partition {
    pub leader: Option<i32>,
    #[serde(skip)]
    pub leader_address: Option<String>,
    pub replicas: Vec<i32>,
    pub isr: Vec<i32>,
}

pub struct Health {
    pub replication_factor: usize,
    pub is_under_replicated: bool,
    pub is_under_min_isr: bool,
    pub is_at_min_isr: bool,
}

impl Partition {
    /// A replica that a move is adding does not count. `min_isr` is capped at the replication factor.
    pub fn health(&self, moving: Option<&Move>, min_isr: Option<MinIsr>) -> Health {
        let replication_factor = moving.map_or(self.replicas.len(), |moving| moving.origin().len());
        let least = min_isr.map_or(1, |setting| setting.of(replication_factor));
        Health {
            replication_factor,
            is_under_replicated: self.isr.len() < replication_factor,
            is_under_min_isr: self.leader.is_none() || self.isr.len() < least,
            is_at_min_isr: self.leader.is_some() && self.isr.len() == least,
        }
    }
}

impl Topic {
    pub fn each_partition(&self) -> impl Iterator<Item = (TopicPartition, &Partition)> {
        self.indexes().map(|index| TopicPartition::new(&self.name, index)).zip(&self.partitions)
    }

    pub fn leader_of(&self, partition: i32) -> Option<&str> {
        self.partitions.get(usize::try_from(partition).ok()?)?.leader_address.as_deref()
    }

    /// `partitions` by the address of their leader. Those without one come first.
    pub fn by_leader(&self, partitions: impl IntoIterator<Item = i32>) -> BTreeMap<Option<&str>, Vec<i32>> {
        let mut by_leader: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for index in partitions {
            by_leader.entry(self.leader_of(index)).or_default().push(index);
        }
        by_leader
    }

    pub fn indexes(&self) -> std::ops::Range<i32> {
        0..self.partitions.len() as i32
    }

    /// Fails unless the topic has `partition`. The error names the valid range.
    pub fn require(&self, partition: i32) -> Result<(), Error> {
        if self.indexes().contains(&partition) {
            return Ok(());
        }
        let (name, last) = (&self.name, self.indexes().end - 1);
        Err(Error::Absent(format!("partition {partition} of topic {name}, which has 0 to {last},")))
    }
}

impl Client {
    /// Every topic, by name.
    pub fn topics(&mut self) -> Result<Vec<Topic>, Error> {
        let reply = self.ask_metadata(None, false)?;
        let mut topics: Vec<Topic> = reply.topics.iter().map(|topic| self.described(topic)).collect();
        topics.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(topics)
    }

    /// A topic, which has at least one partition.
    pub fn topic(&mut self, name: &str) -> Result<Topic, Error> {
        self.ask_topic(name, false).map_err(|error| match error.code() {
            Some(ResponseError::UnknownTopicOrPartition) => Error::Absent(format!("topic {name}")),
            _ => error,
        })
    }

    /// A fresh description of `known`. It fails if the topic is gone, or its name has another topic id.
    pub fn same_topic(&mut self, known: &Topic) -> Result<Topic, Error> {
        match self.topic(&known.name) {
            Ok(topic) if topic.uuid == known.uuid => Ok(topic),
            Ok(_) | Err(Error::Absent(_)) => Err(Error::Deleted(known.name.clone())),
            Err(error) => Err(error),
        }
    }

    /// With `create`, a broker whose settings allow it makes a missing topic. That the topic is
    /// unknown is a transient error here.
    pub(super) fn ask_topic(&mut self, name: &str, create: bool) -> Result<Topic, Error> {
        let reply = self.ask_metadata(Some(&[name]), create)?;
        self.answer_on(name, reply.topics.first())
    }

    /// What a Metadata reply says of a topic that it was asked about.
    fn answer_on(&self, name: &str, topic: Option<&MetadataResponseTopic>) -> Result<Topic, Error> {
        let action = || format!("describe topic {name}");
        let topic = topic.ok_or_else(|| unanswered(action()))?;
        check(topic.error_code, None, action).needing(&[Need::Topic(Operation::Describe, name)])?;
        if topic.partitions.is_empty() { Err(unanswered(action())) } else { Ok(self.described(topic)) }
    }

    fn described(&self, topic: &MetadataResponseTopic) -> Topic {
        let mut partitions = vec![Partition::default(); topic.partitions.len()];
        for partition in &topic.partitions {
            if let Some(slot) = partitions.get_mut(partition.partition_index as usize) {
                *slot = Partition {
                    leader: Some(partition.leader_id.0).filter(|id| *id >= 0),
                    leader_address: self.address_of(partition.leader_id),
                    replicas: ids(&partition.replica_nodes),
                    isr: ids(&partition.isr_nodes),
                };
            }
        }
        Topic {
            name: topic.name.as_ref().map(|name| name.to_string()).unwrap_or_default(),
            id: id_text(topic.topic_id),
            uuid: topic.topic_id,
            internal: topic.is_internal,
            partitions,
        }
    }

    /// These topics, in this order. That one is unknown is a transient error here.
    pub fn named_topics(&mut self, names: &[String]) -> Result<Vec<Topic>, Error> {
        let reply = self.ask_metadata(Some(&Vec::from_iter(names.iter().map(String::as_str))), false)?;
        let by_name: BTreeMap<_, _> =
            reply.topics.iter().map(|it| (it.name.as_deref().map(|name| &**name), it)).collect();
        names.iter().map(|name| self.answer_on(name, by_name.get(&Some(name.as_str())).copied())).collect()
    }

    /// `validate_only` only checks the request. Returns the settings that the broker says have no effect.
    pub fn create_topic(&mut self, topic: &NewTopic, validate_only: bool) -> Result<Vec<NoEffect>, Error> {
        let action = || format!("create topic {}", topic.name);
        let settings = topic.settings.iter().map(|(name, value)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
        });
        let creatable = CreatableTopic::default()
            .with_name(topic_name(&topic.name))
            .with_num_partitions(topic.partitions)
            .with_replication_factor(topic.replicas)
            .with_configs(settings.collect());
        let request = CreateTopicsRequest::default()
            .with_topics(vec![creatable])
            .with_validate_only(validate_only)
            .with_timeout_ms(self.timeout_ms());
        let reply = self.call_controller(&request)?;
        let result = reply.topics.first().ok_or_else(|| unanswered(action()))?;
        check_reply!(result, action).needing(&[Need::Topic(Operation::Create, &topic.name)])?;
        Ok(NoEffect::from_message(result.error_message.as_deref()))
    }

    pub fn delete_topic(&mut self, topic: &str) -> Result<(), Error> {
        let action = || format!("delete topic {topic}");
        let request = DeleteTopicsRequest::default().with_timeout_ms(self.timeout_ms());
        let controller = self.controller()?;
        let reply = self.with_broker(&controller, |broker| {
            // Version 6 moved the names into a list that can also hold ids.
            let request = if broker.version::<DeleteTopicsRequest>()? >= 6 {
                request.with_topics(vec![DeleteTopicState::default().with_name(Some(topic_name(topic)))])
            } else {
                request.with_topic_names(vec![topic_name(topic)])
            };
            broker.call(&request)
        })?;
        let result = reply.responses.first().ok_or_else(|| unanswered(action()))?;
        check_reply!(result, action).needing(&[Need::Topic(Operation::Delete, topic)])
    }

    /// Raises the number of a topic's partitions to `count`. `validate_only` only checks the request.
    pub fn grow_topic(&mut self, topic: &str, count: i32, validate_only: bool) -> Result<(), Error> {
        let action = || format!("add partitions to topic {topic}");
        let grown = CreatePartitionsTopic::default()
            .with_name(topic_name(topic))
            .with_count(count)
            .with_assignments(None);
        let request = CreatePartitionsRequest::default()
            .with_topics(vec![grown])
            .with_validate_only(validate_only)
            .with_timeout_ms(self.timeout_ms());
        let reply = self.call_controller(&request)?;
        let result = reply.results.first().ok_or_else(|| unanswered(action()))?;
        check_reply!(result, action).needing(&[Need::Topic(Operation::Alter, topic)])
    }
}
