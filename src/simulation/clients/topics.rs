//! Creates and deletes topics, and deletes records.

use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::{BrokerId, CreateTopicsRequest, DeleteRecordsRequest, DeleteTopicsRequest};
use uuid::Uuid;

use super::client::{Client, TIMEOUT_MS, outcome, text, topic_name};
use super::connection::Connection;
use crate::protocol::ErrorCode;
use crate::simulation::checks::{Rule, broken};
use crate::simulation::history::{Partition, Topic, TopicState};
use crate::simulation::host::Host;
use crate::simulation::plan::{NodeId, RETENTION};

fn settings_of(topic: Topic) -> Vec<(&'static str, String)> {
    match topic {
        Topic::Compacted => {
            vec![("cleanup.policy", "compact".into()), ("max.compaction.lag.ms", "400".into())]
        }
        Topic::Expiring => vec![("retention.ms", RETENTION.as_millis().to_string())],
        Topic::Background => vec![("spool.sync", "background".into())],
        Topic::Scratch => vec![("min.insync.replicas", "1".into())],
        Topic::Plain | Topic::Trimmed | Topic::Sole | Topic::Fresh => Vec::new(),
    }
}

fn creatable(name: &str, partitions: i32, replicas: i16) -> CreatableTopic {
    CreatableTopic::default()
        .with_name(topic_name(name))
        .with_num_partitions(partitions)
        .with_replication_factor(replicas)
}

impl Client {
    /// All but [`Topic::Sole`] get the default number of replicas.
    pub fn create_topic(&mut self, topic: Topic, partitions: i32) -> Vec<Partition> {
        let replicas = if topic == Topic::Sole { 1 } else { -1 };
        let topic_id = self.create(topic, creatable(topic.name(), partitions, replicas));
        (0..partitions).map(|index| Partition { topic, topic_id, index }).collect()
    }

    pub fn create_topic_on(&mut self, topic: Topic, replicas: &[NodeId]) -> Partition {
        let brokers = replicas.iter().copied().map(BrokerId).collect();
        let assignment = CreatableReplicaAssignment::default().with_broker_ids(brokers);
        let topic_id = self.create(topic, creatable(topic.name(), -1, -1).with_assignments(vec![assignment]));
        Partition { topic, topic_id, index: 0 }
    }

    /// One attempt, of which the history hears nothing.
    pub fn create_once(host: &Host, name: &str) -> std::io::Result<()> {
        let request = CreateTopicsRequest::default()
            .with_topics(vec![creatable(name, 1, -1)])
            .with_timeout_ms(TIMEOUT_MS);
        let mut connection = Connection::open(host)?;
        connection.send(&request, 7)?;
        match outcome(connection.receive::<CreateTopicsRequest>(7)?.topics[0].error_code) {
            Ok(()) | Err(ErrorCode::TopicAlreadyExists) => Ok(()),
            Err(code) => Err(std::io::Error::other(code)),
        }
    }

    fn create(&mut self, topic: Topic, wanted: CreatableTopic) -> Uuid {
        let setting = |(name, value): (&str, String)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(&value)))
        };
        let wanted = wanted.with_configs(settings_of(topic).into_iter().map(setting).collect());
        let request = CreateTopicsRequest::default().with_topics(vec![wanted]).with_timeout_ms(TIMEOUT_MS);
        let created = self.persist(|client| {
            let node = client.any_broker();
            let reply = &client.call(node, &request, 7)?.topics[0];
            match outcome(reply.error_code) {
                Ok(()) => Ok((node, reply.topic_id)),
                Err(ErrorCode::TopicAlreadyExists) => Ok((node, client.id_of_undeleted(topic)?)),
                // Every broker is fenced.
                Err(ErrorCode::InvalidReplicationFactor | ErrorCode::InvalidReplicaAssignment) => {
                    Err(ErrorCode::LeaderNotAvailable)
                }
                Err(code) => Err(code),
            }
        });
        let (node, topic_id) = created.unwrap_or_else(|code| {
            broken(Rule::NoUnexpectedError, format!("creating {topic:?} got {code:?}"))
        });
        self.world.history().topics.insert(topic_id, TopicState::Created);
        self.world.note_acknowledgement(node);
        topic_id
    }

    /// That of a topic which an unanswered request has made.
    fn id_of_undeleted(&mut self, topic: Topic) -> Result<Uuid, ErrorCode> {
        let placements = self.metadata(self.any_broker())?;
        let found = placements.iter().find(|placement| placement.topic == topic.name());
        let id = found.ok_or(ErrorCode::UnknownTopicOrPartition)?.topic_id;
        let state = self.world.history().topics.get(&id).copied();
        if state == Some(TopicState::DeletionSent) {
            self.delete_topic(id);
        }
        if state.is_none() { Ok(id) } else { Err(ErrorCode::UnknownTopicOrPartition) }
    }

    pub fn delete_topic(&mut self, id: Uuid) {
        let world = self.world.clone();
        world.history().topics.insert(id, TopicState::DeletionSent);
        let doomed = DeleteTopicState::default().with_name(None).with_topic_id(id);
        let request = DeleteTopicsRequest::default().with_topics(vec![doomed]).with_timeout_ms(TIMEOUT_MS);

        let deleted = self.persist(|client| {
            let node = client.any_broker();
            match outcome(client.call(node, &request, 6)?.responses[0].error_code) {
                Ok(()) => Ok(Some(node)),
                // Either an earlier attempt has deleted it, or this broker has yet to hear of it.
                Err(ErrorCode::UnknownTopicId) => Ok(None),
                Err(code) => Err(code),
            }
        });
        match deleted {
            Ok(Some(node)) => {
                world.history().topics.insert(id, TopicState::Deleted);
                world.note_acknowledgement(node);
            }
            Ok(None) => {}
            Err(code) => broken(Rule::NoUnexpectedError, format!("DeleteTopics got {code:?}")),
        }
    }

    /// Waits until no running broker would take a write to the topic's name for one to this deleted topic.
    pub fn await_absence(&mut self, partition: Partition) {
        let world = self.world.clone();
        for broker in world.brokers() {
            let _ = self.persist(|client| {
                let has_it = world.host(broker).is_running()
                    && client.metadata(broker)?.iter().any(|it| it.is_of(partition));
                if has_it && world.history().topics[&partition.topic_id] == TopicState::DeletionSent {
                    client.delete_topic(partition.topic_id);
                }
                if has_it { Err(ErrorCode::RequestTimedOut) } else { Ok(()) }
            });
        }
    }

    pub fn delete_records(&mut self, partition: Partition, before: i64) -> Result<(), ErrorCode> {
        let (node, _) = self.leader(partition)?;
        let world = self.world.clone();
        let may_start_at = world.history().of(partition).may_start_at;
        world.history().of(partition).may_start_at = may_start_at.max(before);
        let asked =
            DeleteRecordsPartition::default().with_partition_index(partition.index).with_offset(before);
        let topic = DeleteRecordsTopic::default()
            .with_name(topic_name(partition.topic.name()))
            .with_partitions(vec![asked]);
        let request = DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(TIMEOUT_MS);
        let (reply, exchange) = self.exchange(node, &request, 2)?;
        outcome(reply.topics[0].partitions[0].error_code)?;
        world.history().of(partition).deletions.push((exchange, before));
        world.note_acknowledgement(node);
        world.cover("records deleted");
        Ok(())
    }
}
