//! The settings of consumer groups and their offsets.

use std::ops::RangeInclusive;

use super::declare::settings;
use super::given::Given;
use super::group_overrides::{Bounds, read_bounds};
use super::message::ConfigError;

settings! {
    /// `docs/settings.md` gives the meanings.
    #[derive(Clone, Debug)]
    pub struct GroupSettings {
        pub initial_rebalance_delay_ms: i32 = given.value("group.initial.rebalance.delay.ms").int(),
        /// What a classic member may ask for.
        pub session_timeouts_ms: RangeInclusive<i32> = least..=most,
        pub max_size: usize = given.value("group.max.size").int(),
        pub consumer_max_size: usize = given.value("group.consumer.max.size").int(),
        /// For [`Self::timing`].
        pub(super) bounds: Bounds = read_bounds(given)?,
        /// At least one. The first is the default.
        pub assignors: Vec<String> =
            assignors.list().iter().map(|name| assignor_name(name).to_owned()).collect(),
        pub may_upgrade: bool = matches!(policy.text(), "bidirectional" | "upgrade"),
        pub may_downgrade: bool = matches!(policy.text(), "bidirectional" | "downgrade"),
        pub offsets_retention_ms: i64 = given.value("offsets.retention.minutes").int::<i64>() * 60_000,
        pub offsets_check_interval_ms: i64 = given.value("offsets.retention.check.interval.ms").int(),
        pub offset_metadata_max_bytes: usize = given.value("offset.metadata.max.bytes").int(),
        pub offsets_topic_partitions: i32 = given.value("offsets.topic.num.partitions").int(),
        pub offsets_topic_segment_bytes: u64 = given.value("offsets.topic.segment.bytes").int(),
        pub memory_bytes: usize = given.value("spool.group.memory.bytes").int(),
    }

    fn build(given: &Given) -> Result<Self, ConfigError> {
        let (least, most) =
            given.ordered("group.min.session.timeout.ms", "group.max.session.timeout.ms", 0)?;
        given.ordered("group.consumer.heartbeat.interval.ms", "group.consumer.session.timeout.ms", 1)?;
        let assignors = given.value("group.consumer.assignors");
        if assignors.list().is_empty() {
            let problem = "group.consumer.assignors is empty; name uniform, range or both";
            return Err(given.origin_of(&["group.consumer.assignors"]).error(problem));
        }
        let policy = given.value("group.consumer.migration.policy");
    }
}

/// Kafka also takes the names of its classes.
fn assignor_name(name: &str) -> &str {
    if name == "range" || name.ends_with("RangeAssignor") { "range" } else { "uniform" }
}
