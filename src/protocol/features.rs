//! The features that ApiVersions names and UpdateFeatures asks to change.
//!
//! Each of Kafka's has one level here, the one whose behaviour spool has. The cluster's own level rises by itself.
//! So no update changes anything: one succeeds if the feature is at that level, and is refused with the reason if not.

use std::ops::RangeInclusive;

use super::{ApiError, ErrorCode, excerpt};
use crate::config::Level;

/// The cluster's [`Level`], under the name of the setting that holds it back.
const OWN: &str = "spool.feature.level";

/// Kafka's features, each with its level and the reason that it has no other. At 0 a feature is off.
const KAFKAS: &[(&str, i16, &str)] = &[
    ("eligible.leader.replicas.version", 1, "spool always keeps eligible leader replicas"),
    ("group.version", 1, "spool always serves both the classic and the consumer protocol"),
    ("kraft.version", 1, "the voters of spool's quorum can always be changed"),
    // The first that Kafka 4 knows: a Raft controller, and topic ids.
    (
        "metadata.version",
        7,
        "spool does not store Kafka's metadata, and what it serves does not depend on this",
    ),
    ("share.version", 0, "spool has no share groups"),
    ("streams.version", 0, "spool has no streams groups; Kafka Streams runs with group.protocol=classic"),
    ("transaction.version", 2, "spool always serves both generations of the transaction protocol"),
];

pub struct Feature {
    pub name: &'static str,
    pub supported: RangeInclusive<i16>,
    pub finalized: i16,
}

/// Those that are on.
pub fn all(level: Option<Level>) -> impl Iterator<Item = Feature> {
    let kafkas = KAFKAS.iter().filter(|(_, level, _)| *level > 0);
    let supported = Level::FIRST.0 as i16..=Level::LATEST.0 as i16;
    kafkas
        .map(|&(name, level, _)| Feature { name, supported: level..=level, finalized: level })
        .chain(level.map(|level| Feature { name: OWN, supported, finalized: level.0 as i16 }))
}

/// Succeeds if the feature is at `wanted` in a cluster at `level`.
pub fn check_update(name: &str, wanted: i16, level: Level) -> Result<(), ApiError> {
    let own = level.0 as i16;
    let (present, why) = match KAFKAS.iter().find(|feature| feature.0 == name) {
        Some(&(_, present, why)) => (present, why),
        None if name != OWN => return Err(refusal(format!("there is no feature {:?}", excerpt(name, 100)))),
        None if wanted < own => (own, "a cluster's level never falls"),
        None if wanted > Level::LATEST.0 as i16 => {
            (own, "this release has no such level; upgrade every node")
        }
        None => (
            own,
            "it rises by itself once every node is running and allows it; `spool cluster status` says which does not",
        ),
    };
    if wanted == present { Ok(()) } else { Err(refusal(format!("{name} stays at {present}: {why}"))) }
}

pub fn refusal(message: String) -> ApiError {
    ApiError::new(ErrorCode::InvalidUpdateVersion, message)
}
