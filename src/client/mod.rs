//! A small, blocking Kafka client: version negotiation, metadata, topics and offsets.
//!
//! It keeps one connection to each broker that it has needed, and drops a connection that fails,
//! so the next call starts afresh. It does not retry: the caller knows how long it can wait, and
//! [`Error::is_transient`] tells it whether waiting can help.

mod connection;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    BrokerId, CreateTopicsRequest, DeleteTopicsRequest, ListOffsetsRequest, MetadataRequest,
    MetadataResponse, TopicName,
};
use kafka_protocol::protocol::StrBytes;

pub use connection::{Connection, connect};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot connect to {address}: {source}; check the address, and that the broker is running")]
    Connect { address: String, source: io::Error },
    #[error("the connection to {address} failed: {source}")]
    Io { address: String, source: io::Error },
    #[error("{address} sent {what}; check that it is a Kafka listener without TLS or SASL")]
    Malformed { address: String, what: String },
    #[error("{address} serves no version of {api} that this client speaks")]
    Unsupported { address: String, api: String },
    #[error("cannot {action}: {code}{}", detail.as_ref().map(|text| format!(": {text}")).unwrap_or_default())]
    Refused { action: String, code: ResponseError, detail: Option<String> },
}

impl Error {
    /// Whether the same call may succeed later, as after a restart or an election.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Connect { .. } | Self::Io { .. } => true,
            Self::Malformed { .. } | Self::Unsupported { .. } => false,
            Self::Refused { code, .. } => code.is_retriable(),
        }
    }
}

pub struct NewTopic {
    pub name: String,
    pub partitions: i32,
    pub replicas: i16,
    pub settings: Vec<(String, String)>,
}

/// One end of a partition's log. The values are the timestamps that ask ListOffsets for it.
#[derive(Clone, Copy)]
pub enum LogEnd {
    Earliest = -2,
    Latest = -1,
}

pub struct Client {
    bootstrap: Vec<String>,
    /// The brokers in the latest metadata, which outlive the bootstrap servers.
    brokers: Vec<(BrokerId, String)>,
    connections: HashMap<String, Connection>,
    timeout: Duration,
}

impl Client {
    /// Takes `host:port` addresses, and connects when first used.
    pub fn new(bootstrap: Vec<String>, timeout: Duration) -> Self {
        assert!(!bootstrap.is_empty(), "a client needs a bootstrap server");
        Self { bootstrap, brokers: Vec::new(), connections: HashMap::new(), timeout }
    }

    /// Runs `call` on the connection to `address`, and forgets that connection if the call fails.
    pub fn with_broker<T>(
        &mut self,
        address: &str,
        call: impl FnOnce(&mut Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let connection = match self.connections.entry(address.to_owned()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Connection::open(address, self.timeout)?),
        };
        call(connection).inspect_err(|_| drop(self.connections.remove(address)))
    }

    /// Describes the cluster and `topics`, from the first broker that answers. It creates no topic.
    pub fn metadata(&mut self, topics: &[&str]) -> Result<MetadataResponse, Error> {
        let topics =
            topics.iter().map(|name| MetadataRequestTopic::default().with_name(Some(topic_name(name))));
        let request = MetadataRequest::default()
            .with_topics(Some(topics.collect()))
            .with_allow_auto_topic_creation(false);
        let known = self.brokers.iter().map(|(_, address)| address);
        let candidates: Vec<String> =
            self.connections.keys().chain(&self.bootstrap).chain(known).cloned().collect();
        let mut failure = None;
        for address in candidates {
            match self.with_broker(&address, |broker| broker.call(&request)) {
                Ok(reply) => {
                    let brokers = reply.brokers.iter();
                    self.brokers =
                        brokers.map(|node| (node.node_id, host_port(&node.host, node.port))).collect();
                    return Ok(reply);
                }
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.expect("there is a bootstrap server"))
    }

    /// The address of each partition's leader, by partition index; `None` during an election.
    pub fn leaders(&mut self, topic: &str) -> Result<Vec<Option<String>>, Error> {
        let action = || format!("describe topic {topic}");
        let reply = self.metadata(&[topic])?;
        let described = reply.topics.first().ok_or_else(|| unanswered(action()))?;
        check(described.error_code, None, action)?;
        let mut leaders = vec![None; described.partitions.len()];
        for partition in &described.partitions {
            if let Some(leader) = leaders.get_mut(partition.partition_index as usize) {
                *leader = self.address_of(partition.leader_id);
            }
        }
        Ok(leaders)
    }

    pub fn create_topic(&mut self, topic: &NewTopic) -> Result<(), Error> {
        let action = || format!("create topic {}", topic.name);
        let settings = topic.settings.iter().map(|(name, value)| {
            CreatableTopicConfig::default()
                .with_name(name.clone().into())
                .with_value(Some(value.clone().into()))
        });
        let creatable = CreatableTopic::default()
            .with_name(topic_name(&topic.name))
            .with_num_partitions(topic.partitions)
            .with_replication_factor(topic.replicas)
            .with_configs(settings.collect());
        let request =
            CreateTopicsRequest::default().with_topics(vec![creatable]).with_timeout_ms(self.timeout_ms());
        let controller = self.controller()?;
        let reply = self.with_broker(&controller, |broker| broker.call(&request))?;
        let result = reply.topics.first().ok_or_else(|| unanswered(action()))?;
        check(result.error_code, result.error_message.as_ref(), action)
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
        check(result.error_code, result.error_message.as_ref(), action)
    }

    /// The offset at one end of every partition of `topic`, by partition index.
    pub fn offsets(&mut self, topic: &str, end: LogEnd) -> Result<Vec<i64>, Error> {
        let action = || format!("list the offsets of topic {topic}");
        let leaders = self.leaders(topic)?;
        let mut offsets = vec![None; leaders.len()];
        let mut by_leader: HashMap<String, Vec<ListOffsetsPartition>> = HashMap::new();
        for (index, leader) in (0..).zip(leaders) {
            let Some(leader) = leader else {
                return Err(Error::Refused {
                    action: action(),
                    code: ResponseError::LeaderNotAvailable,
                    detail: None,
                });
            };
            let partition =
                ListOffsetsPartition::default().with_partition_index(index).with_timestamp(end as i64);
            by_leader.entry(leader).or_default().push(partition);
        }
        for (leader, partitions) in by_leader {
            let asked = ListOffsetsTopic::default().with_name(topic_name(topic)).with_partitions(partitions);
            let request =
                ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![asked]);
            let reply = self.with_broker(&leader, |broker| broker.call(&request))?;
            for partition in reply.topics.iter().flat_map(|topic| &topic.partitions) {
                check(partition.error_code, None, action)?;
                if let Some(offset) = offsets.get_mut(partition.partition_index as usize) {
                    *offset = Some(partition.offset);
                }
            }
        }
        offsets.into_iter().collect::<Option<_>>().ok_or_else(|| unanswered(action()))
    }

    fn controller(&mut self) -> Result<String, Error> {
        let id = self.metadata(&[])?.controller_id;
        self.address_of(id).ok_or_else(|| Error::Refused {
            action: "find the controller".to_owned(),
            code: ResponseError::NotController,
            detail: None,
        })
    }

    fn address_of(&self, id: BrokerId) -> Option<String> {
        self.brokers.iter().find(|(known, _)| *known == id).map(|(_, address)| address.clone())
    }

    fn timeout_ms(&self) -> i32 {
        i32::try_from(self.timeout.as_millis()).unwrap_or(i32::MAX)
    }
}

fn topic_name(name: &str) -> TopicName {
    TopicName(name.to_owned().into())
}

fn host_port(host: &str, port: i32) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn check(code: i16, message: Option<&StrBytes>, action: impl Fn() -> String) -> Result<(), Error> {
    match ResponseError::try_from_code(code) {
        None => Ok(()),
        Some(code) => {
            Err(Error::Refused { action: action(), code, detail: message.map(|text| text.to_string()) })
        }
    }
}

fn unanswered(action: String) -> Error {
    let detail = Some("the reply leaves out what was asked".to_owned());
    Error::Refused { action, code: ResponseError::UnknownServerError, detail }
}
