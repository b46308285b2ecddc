//! What spool's console asks of a spool broker beyond Kafka's protocol.
//!
//! It travels in one tagged field of Kafka's own messages, which any other broker passes over. An empty field in a
//! request asks for the field in the reply, which is JSON. A reader ignores the names that it does not know.
//!
//! | Request | Needs on the cluster | Reply |
//! |---|---|---|
//! | DescribeCluster | Describe | [`ClusterReport`] |
//! | DescribeProducers | Alter | [`OpenTransaction`]s of the partitions that the broker leads |
//! | ListTransactions | Alter | [`Coordinated`] |
//! | ElectLeaders of the type [`ACCEPT_LOSS`], with the broker to keep or -1, and a flag | Alter | as for any election |

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ApiError;

pub const TAG: i32 = 10_000;
/// A type of election. A broker that does not know it refuses the request, and elects nobody.
pub const ACCEPT_LOSS: i8 = 100;

type Tags = BTreeMap<i32, Bytes>;

/// The tagged fields of a request that asks for the extension.
pub fn question() -> Tags {
    [(TAG, Bytes::new())].into()
}

pub fn is_asked(tags: &Tags) -> bool {
    tags.contains_key(&TAG)
}

pub fn answer<T: Serialize>(outcome: &Result<T, ApiError>) -> Tags {
    [(TAG, serde_json::to_vec(outcome).expect("answers are plain data").into())].into()
}

/// `None` from a broker without the extension.
pub fn read_answer<T: DeserializeOwned>(tags: &Tags) -> Option<serde_json::Result<Result<T, ApiError>>> {
    tags.get(&TAG).map(|bytes| serde_json::from_slice(bytes))
}

#[derive(Serialize, Deserialize)]
pub struct ClusterReport {
    pub feature_level: u16,
    pub nodes: Vec<NodeReport>,
    /// `None` at a feature level that does not compare logs.
    pub outages: Option<Vec<OutageReport>>,
    pub damage: Vec<DamageReport>,
}

/// The last three are `None` for a node that is not running, or whose release the answering nodes do not know.
#[derive(Serialize, Deserialize)]
pub struct NodeReport {
    pub id: i32,
    pub version: Option<String>,
    pub supported_level: Option<u16>,
    /// Its `spool.feature.level`.
    pub held_at: Option<u16>,
}

/// A partition without a leader.
#[derive(Serialize, Deserialize)]
pub struct OutageReport {
    pub topic: String,
    pub partition: i32,
    pub cause: Cause,
    /// The brokers that may have records that no other has.
    pub awaited: Vec<i32>,
    /// Those of its running replicas, the best first.
    pub logs: Vec<ReplicaLog>,
    /// Every record before this offset is known to have been committed.
    pub committed_offset: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Electing,
    Waiting,
    Lost,
    Diverged,
    Failed,
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
pub struct ReplicaLog {
    pub broker: i32,
    pub end_offset: i64,
    /// From here to its end, it has records that were given up earlier, and lacks those that took their place.
    pub kept_offset: i64,
    pub leader_epoch: i32,
}

/// The offsets that one replica cannot read.
#[derive(Serialize, Deserialize)]
pub struct DamageReport {
    pub topic: String,
    pub partition: i32,
    pub broker: i32,
    pub offsets: Vec<Range<i64>>,
    /// Their loss has been accepted, and the replica has yet to drop them.
    pub given_up: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct OpenTransaction {
    pub topic: String,
    pub partition: i32,
    pub leader: i32,
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub coordinator_epoch: i32,
    pub first_offset: i64,
}

/// What a broker's transaction coordinators have yet to end, whatever the ACLs of the transactional ids.
#[derive(Default, Serialize, Deserialize)]
pub struct Coordinated {
    /// How many partitions `__transaction_state` has, and those that this answer is for.
    pub partition_count: usize,
    pub partitions: Vec<i32>,
    /// Each a producer id, a topic and its partitions.
    pub unfinished: Vec<(i64, String, Vec<i32>)>,
}
