//! The nodes of a cluster: as brokers, and as members of the metadata quorum.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::PartitionId;

/// A listener as it is advertised.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub listener: String,
    pub host: String,
    pub port: u16,
}

/// What a broker says of itself when it registers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    /// New at each start of the process.
    pub incarnation: Uuid,
    pub rack: Option<String>,
    /// The first is the one that followers fetch from.
    pub addresses: Vec<Address>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    pub id: i32,
    /// No two registrations in a cluster have the same.
    pub epoch: i64,
    pub profile: Profile,
    /// A fenced broker leads nothing, is in no ISR, and is not named to clients.
    pub fenced: bool,
    /// Replicas that it cannot write.
    pub offline: BTreeSet<PartitionId>,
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
pub enum Suffrage {
    Voter,
    /// A learner that becomes a voter once it has caught up.
    Apprentice,
    Learner,
}

/// A copy of the metadata log. Every node has one, whatever its roles.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Belongs to the log file, so that a wiped disk cannot vote as its old self.
    pub raft_id: u64,
    pub node_id: i32,
    pub directory_id: Uuid,
    /// Its controller listener, if it has one.
    pub address: Option<Address>,
    pub suffrage: Suffrage,
}

impl Address {
    /// In the form that a resolver takes.
    pub fn host_and_port(&self) -> String {
        crate::config::join_host_port(&self.host, self.port)
    }
}
