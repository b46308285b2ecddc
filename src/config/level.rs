//! Feature levels: which records, messages and files a cluster may use.
//!
//! A cluster's level rises once all of its nodes support the next, and never falls.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Level(pub u16);

impl Level {
    /// That of release 0.1.0, and so of any node, file or cluster that names none.
    pub const FIRST: Self = Self(1);
    /// Replicas prove their logs and repair each other, losses are recorded, and a founding has an id.
    pub const VERIFIED_LOGS: Self = Self(2);
    /// Single groups have settings.
    pub const GROUP_SETTINGS: Self = Self(2);
    /// An ACL's host may be a subnet. A node of 0.1.0 would store its denial, and not enforce it.
    pub const SUBNET_ACLS: Self = Self(2);
    /// There are quotas on request time, on changes to partitions and on new connections.
    pub const ALL_QUOTAS: Self = Self(2);
    /// A cluster's id may be any text.
    pub const NAMED_CLUSTERS: Self = Self(2);
    /// The highest that this release supports.
    pub const LATEST: Self = Self::VERIFIED_LOGS;
}

impl Default for Level {
    fn default() -> Self {
        Self::FIRST
    }
}

impl fmt::Display for Level {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}
