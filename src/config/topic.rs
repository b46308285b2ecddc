//! A topic's settings: its own overrides on top of the broker's defaults.

use std::collections::BTreeMap;

use super::declare::settings;
use super::describe::Source;
use super::effect::NoEffect;
use super::given::Given;
use super::message::{closest, no_such_setting};
use super::settings::Settings;
use super::table::{self, Setting, TABLE};
use super::value::{Overrides, Value};

/// The settings given for one topic, by name.
pub type TopicOverrides = Overrides;

settings! {
    /// The settings in force for one topic. `docs/settings.md` gives the meanings.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct TopicSettings {
        pub segment_bytes: u64 = value("segment.bytes").int(),
        pub segment_ms: i64 = value("segment.ms").int(),
        pub segment_jitter_ms: i64 = value("segment.jitter.ms").int(),
        pub segment_index_bytes: u64 = value("segment.index.bytes").int(),
        pub index_interval_bytes: u64 = value("index.interval.bytes").int(),
        /// `spool.sync` is `acks-all`.
        pub syncs: bool = value("spool.sync").text() == "acks-all",
        /// `i64::MAX`: never.
        pub flush_messages: i64 = value("flush.messages").int(),
        /// `i64::MAX`: never.
        pub flush_ms: i64 = value("flush.ms").int(),
        /// Negative: unlimited.
        pub retention_ms: i64 = value("retention.ms").int(),
        /// Negative: unlimited.
        pub retention_bytes: i64 = value("retention.bytes").int(),
        pub file_delete_delay_ms: i64 = value("file.delete.delay.ms").int(),
        pub max_message_bytes: usize = value("max.message.bytes").int(),
        pub min_insync_replicas: MinIsr = match defaults.resolve("min.insync.replicas", overrides) {
            (_, Source::Default) => MinIsr::Unset,
            (value, _) => MinIsr::Set(value.int()),
        },
        pub unclean_election: bool = value("unclean.leader.election.enable").bool(),
        pub log_append_time: bool = value("message.timestamp.type").text() == "LogAppendTime",
        pub timestamp_before_max_ms: i64 = value("message.timestamp.before.max.ms").int(),
        pub timestamp_after_max_ms: i64 = value("message.timestamp.after.max.ms").int(),
        /// `cleanup.policy` includes `delete`.
        pub delete: bool = has_policy("delete"),
        /// `cleanup.policy` includes `compact`.
        pub compact: bool = has_policy("compact"),
        pub delete_retention_ms: i64 = value("delete.retention.ms").int(),
        pub min_compaction_lag_ms: i64 = value("min.compaction.lag.ms").int(),
        pub max_compaction_lag_ms: i64 = value("max.compaction.lag.ms").int(),
        /// `min.cleanable.dirty.ratio`.
        pub min_dirty_millionths: u32 = (value("min.cleanable.dirty.ratio").number() * 1e6) as u32,
        pub compression: Compression = match value("compression.type").text() {
            "uncompressed" => Compression::Uncompressed,
            "gzip" => Compression::Gzip { level: value("compression.gzip.level").int() },
            "snappy" => Compression::Snappy,
            "lz4" => Compression::Lz4,
            "zstd" => Compression::Zstd { level: value("compression.zstd.level").int() },
            _ => Compression::Producer,
        },
    }

    fn build(defaults: &TopicDefaults, overrides: &TopicOverrides) -> Self {
        let value = |name| defaults.resolve(name, overrides).0;
        let has_policy = |wanted| value("cleanup.policy").list().iter().any(|policy| policy == wanted);
    }
}

impl TopicSettings {
    /// Whether `flush.messages` or `flush.ms` has each write synced before its reply.
    #[inline]
    pub fn flushes_every_write(&self) -> bool {
        self.flush_messages == 1 || self.flush_ms <= 0
    }
}

/// `min.insync.replicas`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MinIsr {
    /// Two, wherever a partition can then still lose a replica and take writes.
    Unset,
    Set(i32),
}

impl MinIsr {
    /// What it comes to for a partition with so many replicas.
    pub fn of(self, replicas: usize) -> usize {
        match self {
            Self::Unset if replicas >= 3 => 2,
            Self::Unset => 1,
            Self::Set(setting) => (setting as usize).min(replicas).max(1),
        }
    }
}

/// `compression.type`, with the level that goes with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Producer,
    Uncompressed,
    Gzip { level: i32 },
    Snappy,
    Lz4,
    Zstd { level: i32 },
}

/// What a topic without overrides gets, by the topic's name for each setting.
#[derive(Clone, Debug)]
pub(super) struct TopicDefaults(BTreeMap<&'static str, (&'static Setting, Value, Source)>);

impl TopicDefaults {
    pub(super) fn new(given: &Given) -> Self {
        let defaults = TABLE.iter().filter_map(|setting| {
            let name = setting.topic_name()?;
            let (value, source) = match given.resolve(setting.name) {
                Some((value, found, _)) => (value, given.layers(found).next()?.1),
                None => (setting.default_value()?, Source::Default),
            };
            Some((name, (setting, value, source)))
        });
        Self(defaults.collect())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&'static str, &Setting, &Value)> {
        self.0.iter().map(|(name, (setting, value, _))| (*name, *setting, value))
    }

    /// Overrides were checked when they were stored. One that another release stored and this one cannot
    /// read leaves the default in force, so that the broker can still start.
    pub(super) fn resolve(&self, name: &str, overrides: &TopicOverrides) -> (Value, Source) {
        let (setting, default, source) = &self.0[name];
        match overrides.get(name).and_then(|text| setting.kind.parse(text).ok()) {
            Some(value) => (value, Source::Topic),
            None => (default.clone(), *source),
        }
    }
}

impl Settings {
    /// The broker's defaults with `overrides`, which [`check_topic_overrides`] has passed, on top.
    pub fn topic(&self, overrides: &TopicOverrides) -> TopicSettings {
        TopicSettings::build(&self.topic_defaults, overrides)
    }

    /// Whether neither the topic nor any setting of the broker says what the topic's `name` is.
    pub fn is_topic_default(&self, name: &str, overrides: &TopicOverrides) -> bool {
        self.topic_defaults.resolve(name, overrides).1 == Source::Default
    }

    /// Every topic setting in order of name, with its value and Kafka's number for its source.
    pub fn describe_topic(&self, overrides: &TopicOverrides) -> Vec<(&'static str, Option<String>, i8)> {
        let describe = |&name| {
            let (value, source) = self.topic_defaults.resolve(name, overrides);
            (name, Some(value.to_string()), source as i8)
        };
        self.topic_defaults.0.keys().map(describe).collect()
    }
}

/// Checks a topic's settings. Gives those that have no effect here, or the message for `INVALID_CONFIG`.
pub fn check_topic_overrides(overrides: &TopicOverrides) -> Result<Vec<NoEffect>, String> {
    let mut notes = Vec::new();
    for (name, text) in overrides {
        let setting = table::for_topic(name).ok_or_else(|| unknown(name))?;
        setting.kind.parse(text).map_err(|problem| format!("{name} {problem}"))?;
        notes.extend(setting.no_effect(name));
    }
    let lag = |name| overrides.get(name).and_then(|text| text.trim().parse::<i64>().ok());
    if lag("min.compaction.lag.ms").zip(lag("max.compaction.lag.ms")).is_some_and(|(min, max)| min > max) {
        return Err("min.compaction.lag.ms must not be above max.compaction.lag.ms".to_owned());
    }
    Ok(notes)
}

fn unknown(name: &str) -> String {
    let suggestion = table::for_broker(name)
        .and_then(Setting::topic_name)
        .or_else(|| closest(name, TABLE.iter().filter_map(Setting::topic_name)));
    no_such_setting("topic", name, suggestion)
}
