//! The table of served APIs: their versions, and the shape of each request for the guard.

mod groups;
#[cfg(test)]
mod reference;
mod security;
mod transactions;

use std::ops::RangeInclusive;

pub use kafka_protocol::messages::ApiKey;

use super::guard::Kind::{Array, Fixed, Nullable, Struct, Text};
use super::guard::{Field, Kind};

pub struct Api {
    pub key: ApiKey,
    pub versions: RangeInclusive<i16>,
    /// The first version with compact lengths and tagged fields.
    pub flexible_from: i16,
    /// `None` where the request has a decoder of its own that needs no guard.
    pub shape: Option<&'static [Field]>,
}

impl Api {
    pub fn find(key: i16) -> Option<&'static Api> {
        SERVED.iter().find(|api| api.key as i16 == key)
    }

    /// Produce is advertised from version 0, as Kafka does, or older librdkafka stops compressing.
    pub fn advertised_versions(&self) -> RangeInclusive<i16> {
        if self.key == ApiKey::Produce { 0..=*self.versions.end() } else { self.versions.clone() }
    }
}

const fn api(key: ApiKey, versions: RangeInclusive<i16>, flexible_from: i16, shape: &'static [Field]) -> Api {
    Api { key, versions, flexible_from, shape: Some(shape) }
}

pub static SERVED: &[Api] = &[
    Api { key: ApiKey::Produce, versions: 3..=13, flexible_from: 9, shape: None },
    api(ApiKey::Fetch, 4..=18, 12, FETCH),
    api(ApiKey::ListOffsets, 1..=11, 6, LIST_OFFSETS),
    api(ApiKey::Metadata, 0..=13, 9, METADATA),
    api(ApiKey::FindCoordinator, 0..=6, 3, FIND_COORDINATOR),
    api(ApiKey::OffsetCommit, 2..=10, 8, groups::OFFSET_COMMIT),
    api(ApiKey::OffsetFetch, 1..=10, 6, groups::OFFSET_FETCH),
    api(ApiKey::JoinGroup, 0..=9, 6, groups::JOIN_GROUP),
    api(ApiKey::Heartbeat, 0..=4, 4, groups::HEARTBEAT),
    api(ApiKey::LeaveGroup, 0..=5, 4, groups::LEAVE_GROUP),
    api(ApiKey::SyncGroup, 0..=5, 4, groups::SYNC_GROUP),
    api(ApiKey::DescribeGroups, 0..=6, 5, groups::DESCRIBE_GROUPS),
    api(ApiKey::ListGroups, 0..=5, 3, groups::LIST_GROUPS),
    api(ApiKey::SaslHandshake, 0..=1, i16::MAX, security::SASL_HANDSHAKE),
    api(ApiKey::SaslAuthenticate, 0..=2, 2, security::SASL_AUTHENTICATE),
    api(ApiKey::DescribeAcls, 1..=3, 2, security::DESCRIBE_ACLS),
    api(ApiKey::CreateAcls, 1..=3, 2, security::CHANGE_ACLS),
    api(ApiKey::DeleteAcls, 1..=3, 2, security::CHANGE_ACLS),
    api(ApiKey::DescribeUserScramCredentials, 0..=0, 0, security::DESCRIBE_USERS),
    api(ApiKey::AlterUserScramCredentials, 0..=0, 0, security::ALTER_USERS),
    api(ApiKey::DescribeClientQuotas, 0..=1, 1, security::DESCRIBE_QUOTAS),
    api(ApiKey::AlterClientQuotas, 0..=1, 1, security::ALTER_QUOTAS),
    api(ApiKey::DescribeConfigs, 1..=4, 4, DESCRIBE_CONFIGS),
    api(ApiKey::AlterConfigs, 0..=2, 2, ALTER_CONFIGS),
    api(ApiKey::DescribeLogDirs, 1..=5, 2, DESCRIBE_LOG_DIRS),
    api(ApiKey::CreatePartitions, 0..=3, 2, CREATE_PARTITIONS),
    api(ApiKey::DeleteGroups, 0..=3, 2, groups::DELETE_GROUPS),
    api(ApiKey::IncrementalAlterConfigs, 0..=1, 1, INCREMENTAL_ALTER_CONFIGS),
    api(ApiKey::ElectLeaders, 0..=2, 2, ELECT_LEADERS),
    api(ApiKey::AlterPartitionReassignments, 0..=1, 0, ALTER_PARTITION_REASSIGNMENTS),
    api(ApiKey::ListPartitionReassignments, 0..=0, 0, LIST_PARTITION_REASSIGNMENTS),
    api(ApiKey::DescribeQuorum, 0..=2, 0, DESCRIBE_QUORUM),
    api(ApiKey::UpdateFeatures, 0..=2, 0, UPDATE_FEATURES),
    api(ApiKey::UnregisterBroker, 0..=0, 0, &[always(I32)]),
    api(ApiKey::AddRaftVoter, 0..=1, 0, ADD_RAFT_VOTER),
    api(ApiKey::RemoveRaftVoter, 0..=0, 0, &[always(Text), always(I32), always(UUID)]),
    api(ApiKey::OffsetDelete, 0..=0, i16::MAX, groups::OFFSET_DELETE),
    api(ApiKey::DescribeCluster, 0..=2, 0, DESCRIBE_CLUSTER),
    api(ApiKey::ConsumerGroupHeartbeat, 0..=1, 0, groups::CONSUMER_GROUP_HEARTBEAT),
    api(ApiKey::ConsumerGroupDescribe, 0..=1, 0, groups::CONSUMER_GROUP_DESCRIBE),
    api(ApiKey::ApiVersions, 0..=5, 3, API_VERSIONS),
    api(ApiKey::CreateTopics, 2..=7, 5, CREATE_TOPICS),
    api(ApiKey::DeleteTopics, 1..=6, 4, DELETE_TOPICS),
    api(ApiKey::InitProducerId, 0..=5, 2, INIT_PRODUCER_ID),
    api(ApiKey::AddPartitionsToTxn, 0..=5, 3, transactions::ADD_PARTITIONS),
    api(ApiKey::AddOffsetsToTxn, 0..=4, 3, transactions::ADD_OFFSETS),
    api(ApiKey::EndTxn, 0..=5, 3, transactions::END),
    api(ApiKey::WriteTxnMarkers, 1..=2, 1, transactions::WRITE_MARKERS),
    api(ApiKey::TxnOffsetCommit, 0..=6, 3, transactions::COMMIT_OFFSETS),
    api(ApiKey::DescribeProducers, 0..=0, 0, &[always(PARTITIONS)]),
    api(ApiKey::DescribeTransactions, 0..=0, 0, transactions::DESCRIBE),
    api(ApiKey::ListTransactions, 0..=2, 0, transactions::LIST),
    api(ApiKey::ListConfigResources, 0..=1, 0, LIST_CONFIG_RESOURCES),
    api(ApiKey::DescribeTopicPartitions, 0..=0, 0, DESCRIBE_TOPIC_PARTITIONS),
    api(ApiKey::DeleteRecords, 0..=2, 2, DELETE_RECORDS),
    api(ApiKey::OffsetForLeaderEpoch, 2..=4, 4, OFFSET_FOR_LEADER_EPOCH),
];

const I8: Kind = Fixed(1);
const I16: Kind = Fixed(2);
const I32: Kind = Fixed(4);
const I64: Kind = Fixed(8);
const UUID: Kind = Fixed(16);
/// Topics by name, each with the indexes of partitions.
const PARTITIONS: Kind = Array(&Struct(&[always(Text), always(Array(&I32))]));

const fn between(first: i16, last: i16, kind: Kind) -> Field {
    Field { first, last, tag: None, kind }
}

const fn since(first: i16, kind: Kind) -> Field {
    between(first, i16::MAX, kind)
}

const fn always(kind: Kind) -> Field {
    since(0, kind)
}

const fn tagged(tag: u32, first: i16, kind: Kind) -> Field {
    Field { tag: Some(tag), ..since(first, kind) }
}

const FETCH: &[Field] = &[
    between(0, 14, I32), // replica id
    always(I32),         // max wait
    always(I32),         // min bytes
    always(I32),         // max bytes
    always(I8),          // isolation level
    since(7, I32),       // session id
    since(7, I32),       // session epoch
    always(Array(&Struct(&[between(0, 12, Text), since(13, UUID), always(Array(&Struct(FETCH_PARTITION)))]))),
    since(7, Array(&Struct(&[between(0, 12, Text), since(13, UUID), always(Array(&I32))]))), // forgotten
    since(11, Text),                                                                         // rack
    tagged(0, 12, Text),                                                                     // cluster id
    tagged(1, 15, Struct(&[always(I32), always(I64)])),                                      // replica state
];

const FETCH_PARTITION: &[Field] = &[
    always(I32),         // index
    since(9, I32),       // current leader epoch
    always(I64),         // fetch offset
    since(12, I32),      // last fetched epoch
    since(5, I64),       // log start offset
    always(I32),         // max bytes
    tagged(0, 17, UUID), // replica directory
    tagged(1, 18, I64),  // high watermark
];

const LIST_OFFSETS: &[Field] = &[
    always(I32),  // replica id
    since(2, I8), // isolation level
    always(Array(&Struct(&[
        always(Text),
        always(Array(&Struct(&[always(I32), since(4, I32), always(I64)]))),
    ]))),
    since(10, I32), // timeout
];

const DELETE_RECORDS: &[Field] = &[
    always(Array(&Struct(&[always(Text), always(Array(&Struct(&[always(I32), always(I64)])))]))),
    always(I32), // timeout
];

const OFFSET_FOR_LEADER_EPOCH: &[Field] = &[
    since(3, I32), // replica id
    always(Array(&Struct(&[always(Text), always(Array(&Struct(&[always(I32), always(I32), always(I32)])))]))),
];

const METADATA: &[Field] = &[
    always(Array(&Struct(&[since(10, UUID), always(Text)]))),
    since(4, I8),       // allow auto-creation
    between(8, 10, I8), // include cluster operations
    since(8, I8),       // include topic operations
];

const FIND_COORDINATOR: &[Field] = &[between(0, 3, Text), since(1, I8), since(4, Array(&Text))];

const API_VERSIONS: &[Field] = &[
    since(3, Text), // software
    since(3, Text), // its version
    since(5, Text), // cluster id
    since(5, I32),  // node id
];

const UPDATE_FEATURES: &[Field] = &[
    always(I32), // timeout
    always(Array(&Struct(&[always(Text), always(I16), always(I8)]))),
    since(1, I8), // validate only
];

const CREATE_TOPICS: &[Field] = &[
    always(Array(&Struct(&[
        always(Text),
        always(I32),                                                 // partitions
        always(I16),                                                 // replication factor
        always(Array(&Struct(&[always(I32), always(Array(&I32))]))), // assignments
        always(Array(&Struct(&[always(Text), always(Text)]))),       // settings
    ]))),
    always(I32), // timeout
    always(I8),  // validate only
];

const DELETE_TOPICS: &[Field] =
    &[since(6, Array(&Struct(&[always(Text), always(UUID)]))), between(0, 5, Array(&Text)), always(I32)];

const DESCRIBE_CONFIGS: &[Field] = &[
    always(Array(&Struct(&[always(I8), always(Text), always(Array(&Text))]))),
    always(I8),   // include synonyms
    since(3, I8), // include documentation
];

const ALTER_CONFIGS: &[Field] = &[
    always(Array(&Struct(&[
        always(I8),
        always(Text),
        always(Array(&Struct(&[always(Text), always(Text)]))),
    ]))),
    always(I8), // validate only
];

const INCREMENTAL_ALTER_CONFIGS: &[Field] = &[
    always(Array(&Struct(&[
        always(I8),
        always(Text),
        always(Array(&Struct(&[always(Text), always(I8), always(Text)]))),
    ]))),
    always(I8), // validate only
];

const LIST_CONFIG_RESOURCES: &[Field] = &[since(1, Array(&I8))];

const DESCRIBE_LOG_DIRS: &[Field] = &[always(PARTITIONS)];

const CREATE_PARTITIONS: &[Field] = &[
    always(Array(&Struct(&[always(Text), always(I32), always(Array(&Struct(&[always(Array(&I32))])))]))),
    always(I32), // timeout
    always(I8),  // validate only
];

const ELECT_LEADERS: &[Field] = &[
    since(1, I8), // election type
    always(PARTITIONS),
    always(I32), // timeout
];

const ALTER_PARTITION_REASSIGNMENTS: &[Field] = &[
    always(I32),  // timeout
    since(1, I8), // allow another replication factor
    always(Array(&Struct(&[always(Text), always(Array(&Struct(&[always(I32), always(Array(&I32))])))]))),
];

const DESCRIBE_QUORUM: &[Field] =
    &[always(Array(&Struct(&[always(Text), always(Array(&Struct(&[always(I32)])))])))];

const ADD_RAFT_VOTER: &[Field] = &[
    always(Text), // cluster id
    always(I32),  // timeout
    always(I32),  // node id
    always(UUID), // directory id
    always(Array(&Struct(&[always(Text), always(Text), always(I16)]))),
    since(1, I8), // answer when committed
];

const LIST_PARTITION_REASSIGNMENTS: &[Field] = &[always(I32), always(PARTITIONS)];

const DESCRIBE_CLUSTER: &[Field] = &[
    always(I8),   // include cluster operations
    since(1, I8), // endpoint type
    since(2, I8), // include fenced brokers
];

const DESCRIBE_TOPIC_PARTITIONS: &[Field] = &[
    always(Array(&Struct(&[always(Text)]))),
    always(I32),                                             // partition limit
    always(Nullable(&Struct(&[always(Text), always(I32)]))), // cursor
];

const INIT_PRODUCER_ID: &[Field] = &[always(Text), always(I32), since(3, I64), since(3, I16)];
