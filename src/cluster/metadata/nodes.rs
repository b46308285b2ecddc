//! The nodes of a cluster: as brokers, and as members of the metadata quorum.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::PartitionId;

/// A listener as it is advertised.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Address {
    pub listener: String,
    pub host: String,
    pub port: u16,
}

/// What a broker says of itself when it registers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    /// New at each start of the process.
    pub incarnation: Uuid,
    pub rack: Option<String>,
    /// The first is the one that followers fetch from.
    pub addresses: Vec<Address>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Registration {
    pub id: i32,
    /// No two registrations in a cluster have the same.
    pub epoch: i64,
    pub profile: Profile,
    /// A fenced broker leads nothing, is in no ISR, and is not named to clients.
    pub fenced: bool,
    /// Replicas that it cannot write.
    pub offline: BTreeSet<PartitionId>,
    #[serde(default, skip_serializing_if = "Damage::is_empty")]
    pub damage: Damage,
}

/// The offsets that a broker's replicas should have, and cannot read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Damage(BTreeSet<(PartitionId, i64, i64)>);

impl Damage {
    /// For each partition. If it has more, the last range covers all the rest.
    const MAX_RANGES: usize = 8;

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, partition: PartitionId) -> impl Iterator<Item = Range<i64>> + Clone {
        let all = (partition, i64::MIN, i64::MIN)..=(partition, i64::MAX, i64::MAX);
        self.0.range(all).map(|&(_, start, end)| start..end)
    }

    pub fn partitions(&self) -> BTreeSet<PartitionId> {
        self.0.iter().map(|(partition, ..)| *partition).collect()
    }

    /// `ranges` ascend, and replace those that the partition had.
    pub fn set(&mut self, partition: PartitionId, ranges: &[Range<i64>]) {
        for range in self.of(partition).collect::<Vec<_>>() {
            self.0.remove(&(partition, range.start, range.end));
        }
        let (first, rest) = ranges.split_at(ranges.len().min(Self::MAX_RANGES - 1));
        self.0.extend(first.iter().map(|range| (partition, range.start, range.end)));
        self.0.extend(rest.first().zip(rest.last()).map(|(first, last)| (partition, first.start, last.end)));
    }

    pub fn retain(&mut self, keeps: impl Fn(PartitionId) -> bool) {
        self.0.retain(|(partition, ..)| keeps(*partition));
    }
}

/// Tells apart clusters that were founded with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Founding {
    pub id: Uuid,
    /// It was added when an existing cluster was upgraded, so some of its nodes may not have it yet.
    pub is_from_upgrade: bool,
}

impl Registration {
    pub fn address(&self, listener: &str) -> Option<&Address> {
        self.profile.addresses.iter().find(|address| address.listener == listener)
    }

    pub fn can_serve(&self, partition: PartitionId) -> bool {
        !self.fenced && !self.offline.contains(&partition)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VoterState {
    Voter,
    /// A learner that becomes a voter once it has caught up.
    #[serde(rename = "apprentice")]
    PendingVoter,
    Learner,
}

/// A copy of the metadata log. Every node has one, whatever its roles.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Member {
    /// Belongs to the log file, so that a wiped disk cannot vote as its old self.
    pub raft_id: u64,
    pub node_id: i32,
    pub directory_id: Uuid,
    /// Its controller listener, if it has one.
    pub address: Option<Address>,
    #[serde(rename = "suffrage")]
    pub voter_state: VoterState,
}

impl Address {
    /// In the form that a resolver takes.
    pub fn host_and_port(&self) -> String {
        crate::config::join_host_port(&self.host, self.port)
    }
}
