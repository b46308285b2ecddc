//! Which release each node runs, and so how far the cluster's feature level may rise.
//!
//! A node tells of its release when it opens a link. That is never stored, since a stopped node may come back
//! with an older one: the level rises only while every node is running.

use serde::{Deserialize, Serialize};

use crate::config::{ClusterSettings, Level};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub version: String,
    /// The highest feature level that the node supports.
    pub level: Level,
    /// Its `spool.feature.level`.
    pub held_at: Option<Level>,
}

impl Release {
    pub(super) fn own(settings: &ClusterSettings) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            level: Level::LATEST,
            held_at: settings.held_level,
        }
    }

    /// The highest level to which the node lets its cluster rise.
    pub fn allows(&self) -> Level {
        self.held_at.map_or(self.level, |held| held.min(self.level))
    }
}

/// Release 0.1 does not send its release.
impl Default for Release {
    fn default() -> Self {
        Self { version: "0.1.0".to_owned(), level: Level::FIRST, held_at: None }
    }
}

/// The level that nodes with these releases allow. A node that is not running, `None`, allows only the first.
pub(super) fn common_level<'a>(releases: impl Iterator<Item = Option<&'a Release>>) -> Level {
    releases.map(|release| release.map_or(Level::FIRST, Release::allows)).min().unwrap_or_default()
}
