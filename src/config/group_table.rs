//! The settings that a single group may have, with Kafka's names, types and defaults.

use super::table::{NO_OFFLOAD, Scope, Setting, Str, broker, int, long};
use super::value::Kind::{self, Bool, List, OffsetReset, OneOf, Text};

pub(super) const SESSION_TIMEOUT: &str = "consumer.session.timeout.ms";
pub(super) const HEARTBEAT_INTERVAL: &str = "consumer.heartbeat.interval.ms";
pub(super) const ASSIGNMENT_INTERVAL: &str = "consumer.assignment.interval.ms";

pub(super) struct GroupSetting {
    pub setting: Setting,
    /// The broker's setting that holds for a group without a value of its own.
    pub inherits: Option<Str>,
    /// The broker's settings for the least and the most that a group may have.
    pub bounds: Option<[Str; 2]>,
    /// Kafka describes it only where it is set.
    pub is_internal: bool,
}

pub(super) fn find(name: &str) -> Option<&'static GroupSetting> {
    GROUP_TABLE.iter().find(|row| row.setting.name == name)
}

const SHARE: &str = "spool lacks share groups";
const STREAMS: &str = "spool lacks streams groups";

const fn honoured(name: Str, kind: Kind, default: Str, meaning: Str) -> GroupSetting {
    let setting = Setting { scope: Scope::Group, ..broker(name, kind, default, meaning) };
    GroupSetting { setting, inherits: None, bounds: None, is_internal: false }
}

const fn unused(name: Str, kind: Kind, default: Str, why: Str) -> GroupSetting {
    let row = honoured(name, kind, default, why);
    GroupSetting { setting: Setting { honoured: false, ..row.setting }, ..row }
}

impl GroupSetting {
    const fn inherits(self, name: Str) -> Self {
        Self { inherits: Some(name), ..self }
    }

    const fn between(self, least: Str, most: Str) -> Self {
        Self { bounds: Some([least, most]), ..self }
    }

    const fn internal(self) -> Self {
        Self { is_internal: true, ..self }
    }
}

/// To give a row effect, make it `honoured`, put the broker's settings that it names into the main table, and read it
/// with `GroupSettings::number`.
#[rustfmt::skip]
pub(super) static GROUP_TABLE: &[GroupSetting] = &[
    honoured(SESSION_TIMEOUT, int(1), "45000", "How long a member of the consumer protocol may be silent.")
        .inherits("group.consumer.session.timeout.ms")
        .between("group.consumer.min.session.timeout.ms", "group.consumer.max.session.timeout.ms"),
    honoured(HEARTBEAT_INTERVAL, int(1), "5000", "How often such a member is told to send a heartbeat.")
        .inherits("group.consumer.heartbeat.interval.ms")
        .between("group.consumer.min.heartbeat.interval.ms", "group.consumer.max.heartbeat.interval.ms"),
    honoured(ASSIGNMENT_INTERVAL, int(0), "1000", "The least time between two runs of the group's assignor.")
        .inherits("group.consumer.assignment.interval.ms")
        .between("group.consumer.min.assignment.interval.ms", "group.consumer.max.assignment.interval.ms"),
    unused("consumer.assignor.offload.enable", Bool, "true", NO_OFFLOAD)
        .inherits("group.consumer.assignor.offload.enable").internal(),

    unused("share.session.timeout.ms", int(1), "45000", SHARE).inherits("group.share.session.timeout.ms"),
    unused("share.heartbeat.interval.ms", int(1), "5000", SHARE).inherits("group.share.heartbeat.interval.ms"),
    unused("share.assignment.interval.ms", int(0), "1000", SHARE).inherits("group.share.assignment.interval.ms"),
    unused("share.assignor.offload.enable", Bool, "true", SHARE).inherits("group.share.assignor.offload.enable").internal(),
    unused("share.record.lock.duration.ms", int(1000), "30000", SHARE).inherits("group.share.record.lock.duration.ms"),
    unused("share.delivery.count.limit", int(2), "5", SHARE).inherits("group.share.delivery.count.limit"),
    unused("share.partition.max.record.locks", int(100), "2000", SHARE).inherits("group.share.partition.max.record.locks"),
    unused("share.auto.offset.reset", OffsetReset, "latest", SHARE),
    unused("share.isolation.level", OneOf(&["read_committed", "read_uncommitted"]), "read_uncommitted", SHARE),
    unused("share.renew.acknowledge.enable", Bool, "true", SHARE),
    unused("errors.deadletterqueue.topic.name", Text, "", SHARE),
    unused("errors.deadletterqueue.copy.record.enable", Bool, "false", SHARE),

    unused("streams.session.timeout.ms", int(1), "45000", STREAMS).inherits("group.streams.session.timeout.ms"),
    unused("streams.heartbeat.interval.ms", int(1), "5000", STREAMS).inherits("group.streams.heartbeat.interval.ms"),
    unused("streams.assignment.interval.ms", int(0), "1000", STREAMS).inherits("group.streams.assignment.interval.ms"),
    unused("streams.assignor.name", Text, "sticky", STREAMS).inherits("group.streams.assignors"),
    unused("streams.assignor.offload.enable", Bool, "true", STREAMS).inherits("group.streams.assignor.offload.enable").internal(),
    unused("streams.initial.rebalance.delay.ms", int(0), "3000", STREAMS).inherits("group.streams.initial.rebalance.delay.ms"),
    unused("streams.num.standby.replicas", int(0), "0", STREAMS).inherits("group.streams.num.standby.replicas"),
    unused("streams.num.warmup.replicas", int(0), "2", STREAMS).inherits("group.streams.num.warmup.replicas").internal(),
    unused("streams.rack.aware.assignment.tags", List, "", STREAMS).inherits("group.streams.rack.aware.assignment.tags"),
    unused("streams.task.offset.interval.ms", int(1), "60000", STREAMS).inherits("group.streams.task.offset.interval.ms").internal(),
    unused("streams.acceptable.recovery.lag", long(0), "10000", STREAMS).inherits("group.streams.acceptable.recovery.lag").internal(),
];
