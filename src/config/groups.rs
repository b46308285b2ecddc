//! The settings of consumer groups and their offsets.

use std::ops::RangeInclusive;

use super::given::Given;
use super::group_overrides::{Bounds, read_bounds};
use super::message::ConfigError;

/// `docs/settings.md` gives the meanings.
#[derive(Clone, Debug)]
pub struct GroupSettings {
    pub initial_rebalance_delay_ms: i32,
    /// What a classic member may ask for.
    pub session_timeouts_ms: RangeInclusive<i32>,
    pub max_size: usize,
    pub consumer_max_size: usize,
    /// For [`Self::timing`].
    pub(super) bounds: Bounds,
    /// At least one. The first is the default.
    pub assignors: Vec<String>,
    pub may_upgrade: bool,
    pub may_downgrade: bool,
    pub offsets_retention_ms: i64,
    pub offsets_check_interval_ms: i64,
    pub offset_metadata_max_bytes: usize,
    pub offsets_topic_partitions: i32,
    pub offsets_topic_segment_bytes: u64,
    pub memory_bytes: usize,
}

impl GroupSettings {
    pub(super) fn build(given: &Given) -> Result<Self, ConfigError> {
        let (least, most) =
            given.ordered("group.min.session.timeout.ms", "group.max.session.timeout.ms", 0)?;
        given.ordered("group.consumer.heartbeat.interval.ms", "group.consumer.session.timeout.ms", 1)?;
        let assignors = given.value("group.consumer.assignors");
        if assignors.list().is_empty() {
            let problem = "group.consumer.assignors is empty; name uniform, range or both";
            return Err(given.origin_of(&["group.consumer.assignors"]).error(problem));
        }
        let policy = given.value("group.consumer.migration.policy");
        Ok(Self {
            initial_rebalance_delay_ms: given.value("group.initial.rebalance.delay.ms").int(),
            session_timeouts_ms: least..=most,
            max_size: given.value("group.max.size").int(),
            consumer_max_size: given.value("group.consumer.max.size").int(),
            bounds: read_bounds(given)?,
            assignors: assignors.list().iter().map(|name| assignor_name(name).to_owned()).collect(),
            may_upgrade: matches!(policy.text(), "bidirectional" | "upgrade"),
            may_downgrade: matches!(policy.text(), "bidirectional" | "downgrade"),
            offsets_retention_ms: given.value("offsets.retention.minutes").int::<i64>() * 60_000,
            offsets_check_interval_ms: given.value("offsets.retention.check.interval.ms").int(),
            offset_metadata_max_bytes: given.value("offset.metadata.max.bytes").int(),
            offsets_topic_partitions: given.value("offsets.topic.num.partitions").int(),
            offsets_topic_segment_bytes: given.value("offsets.topic.segment.bytes").int(),
            memory_bytes: given.value("spool.group.memory.bytes").int(),
        })
    }
}

/// Kafka also takes the names of its classes.
fn assignor_name(name: &str) -> &str {
    if name == "range" || name.ends_with("RangeAssignor") { "range" } else { "uniform" }
}
