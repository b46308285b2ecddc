//! Finds the topics whose records spool would delete, and Kafka might have kept.
//!
//! Kafka's `server.properties` is not among its data. So what neither a topic, Kafka's changed broker settings nor the
//! operator says of retention is a guess, and a guess must not delete anything.

use std::collections::{BTreeMap, BTreeSet};

use super::kraft::{Metadata, OF_BROKER};
use super::plan::{Job, Replica};
use super::segments::{self, Step};
use super::{Error, Observer, some_of};
use crate::cluster::metadata::Topic;
use crate::config::{Overrides, Settings, TopicSettings, check_broker_overrides};
use crate::io::wall_clock_ms;

const TIME: &str = "retention.ms";
const POLICY: &str = "cleanup.policy";
/// Kafka checks retention every five minutes. If a segment is this long overdue, Kafka's retention was longer.
const OVERDUE_MS: i64 = 3_600_000;
/// How long after the import the broker is assumed to start.
pub const UNTIL_START_MS: i64 = 24 * 3_600_000;

/// How far the defaults of the settings that the import was given are Kafka's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Defaults {
    /// There is no file.
    Unknown,
    /// The file may be a copy of Kafka's, or written for spool.
    Uncertain,
    /// The file's `log.dirs` are those that are imported.
    Kafkas,
}

pub struct Retention<'a> {
    pub kafka: &'a Metadata,
    /// The settings that spool will run with.
    pub settings: &'a Settings,
    pub defaults: Defaults,
}

impl Retention<'_> {
    /// A message for each reason why retention would delete records, with the topics and the remedy.
    pub fn problems(&self, topics: &[Topic], jobs: &[Job], observer: &dyn Observer) -> Vec<String> {
        let overrides: BTreeMap<_, _> = topics.iter().map(|topic| (topic.id, &topic.overrides)).collect();
        let (mut problems, of_brokers) = self.of_single_brokers();
        let (mut at_risk, mut expiring_later) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeSet::new());
        for job in jobs.iter().filter(|job| deletes(&job.settings) && job.bytes() > 0) {
            let (topic, overrides) = (job.partition.topic, overrides[&job.partition.topic_id]);
            let is_guessed = |name| self.settings.is_topic_default(name, overrides);
            for replica in &job.replicas {
                let id = replica.source.node_id;
                let of_broker = of_brokers.get(&id).map(|settings| settings.topic(overrides));
                let reason = if of_broker.is_some_and(|theirs| keeps_more(&theirs, &job.settings)) {
                    Some(format!(
                        "Kafka's broker {id} kept them longer, by changed settings of its own; give spool the same, \
                         or set them on the topics in Kafka"
                    ))
                } else {
                    self.risk(job, replica, is_guessed)
                };
                if let Some(reason) = reason {
                    at_risk.entry(reason).or_default().insert(topic);
                } else if self.defaults == Defaults::Unknown && (is_guessed(TIME) || is_guessed(POLICY)) {
                    expiring_later.insert(topic);
                }
            }
        }
        if !expiring_later.is_empty() {
            observer.warn(&format!(
                "without --config, the default log.retention.ms and log.cleanup.policy are taken for Kafka's; if it \
                 had others, start spool with those, or in time it deletes records of {}",
                some_of(expiring_later)
            ));
        }
        let describe =
            |(reason, topics)| format!("retention would delete records of {}: {reason}", some_of(topics));
        problems.extend(at_risk.into_iter().map(describe));
        problems
    }

    /// The changed retention that spool cannot take, and the settings of each broker that had changes of its own.
    fn of_single_brokers(&self) -> (Vec<String>, BTreeMap<i32, Settings>) {
        let (mut problems, mut settings) = (Vec::new(), BTreeMap::new());
        let for_all = self.kafka.settings_of(OF_BROKER, "");
        for ((_, owner), changed) in self.kafka.settings.iter().filter(|((kind, _), _)| *kind == OF_BROKER) {
            let is_vital = |key: &str| key.starts_with("log.retention.") || key == "log.cleanup.policy";
            for (key, value) in changed.iter().filter(|(key, _)| is_vital(key)) {
                if let Err(why) = check_broker_overrides(&Overrides::from([(key.clone(), value.clone())])) {
                    problems.push(format!(
                        "Kafka's changed {key} cannot be carried over ({why}); change it in Kafka"
                    ));
                }
            }
            settings.extend(owner.parse().map(|id| (id, self.settings.with_overrides(&for_all, changed))));
        }
        (problems, settings)
    }

    /// Why a guessed retention time or cleanup policy may delete records of this replica.
    fn risk(
        &self,
        job: &Job,
        replica: &Replica,
        is_guessed: impl Fn(&'static str) -> bool,
    ) -> Option<String> {
        let (is_time_guessed, is_policy_guessed) = (is_guessed(TIME), is_guessed(POLICY));
        let TopicSettings { retention_ms, retention_bytes, .. } = job.settings;
        let is_compacted = replica.source.cleaned.of(job.partition.topic, job.partition.index) > 0;
        // A settings file that gives Kafka's retention time is trusted for the cleanup policy too.
        let is_policy_in_doubt = is_policy_guessed && self.defaults == Defaults::Unknown;
        let is_expired_at = |time: i64, extent| {
            retention_ms >= 0
                && starts_before(replica, job.log_start, time.saturating_sub(retention_ms), extent)
        };
        let segments = segments::from_offset(&replica.segments, job.log_start);
        let later_bytes: u64 = segments.iter().skip(1).map(|segment| segment.size).sum();
        let is_oversized = u64::try_from(retention_bytes).is_ok_and(|limit| later_bytes >= limit);
        let (evidence, wanted) = if self.defaults == Defaults::Kafkas {
            return None;
        } else if is_policy_guessed && is_compacted {
            ("Kafka has compacted them, and the default policy is to delete", "log.cleanup.policy")
        } else if is_time_guessed && is_expired_at(wall_clock_ms() + UNTIL_START_MS, Extent::Batch) {
            let wanted = if is_policy_in_doubt {
                "log.retention.ms and log.cleanup.policy"
            } else {
                "log.retention.ms"
            };
            ("the default is 7 days, and Kafka's retention is not among its data", wanted)
        } else if is_policy_in_doubt
            && (is_oversized
                || is_expired_at(self.kafka.last_write_ms.saturating_sub(OVERDUE_MS), Extent::Segment))
        {
            (
                "Kafka has kept more than their retention allows, perhaps by another policy",
                "log.cleanup.policy",
            )
        } else {
            return None;
        };
        Some(format!(
            "{evidence}; give Kafka's own server.properties with --config, or its {wanted} with --override, here and to spool serve"
        ))
    }
}

fn deletes(settings: &TopicSettings) -> bool {
    settings.delete && (settings.retention_ms >= 0 || settings.retention_bytes >= 0)
}

fn keeps_more(theirs: &TopicSettings, ours: &TopicSettings) -> bool {
    let is_higher = |theirs: i64, ours: i64| ours >= 0 && !(0..=ours).contains(&theirs);
    !theirs.delete
        || is_higher(theirs.retention_ms, ours.retention_ms)
        || is_higher(theirs.retention_bytes, ours.retention_bytes)
}

#[derive(Clone, Copy, PartialEq)]
enum Extent {
    Batch,
    Segment,
}

/// Whether all of the log's first batch, or of its first segment with records, is older than `time`. It reads only
/// as far as it must, and leaves damage for the copy to report.
fn starts_before(replica: &Replica, log_start: i64, time: i64, extent: Extent) -> bool {
    let mut is_older = None;
    for segment in
        segments::from_offset(&replica.segments, log_start).iter().filter(|segment| segment.size > 0)
    {
        let modified = jiff::Timestamp::try_from(segment.modified).map_or(0, |time| time.as_millisecond());
        let _ = segments::walk(std::slice::from_ref(segment), log_start, |step| {
            let Step::Batch(batch) = step else { return Ok(()) };
            let newest = if batch.header.max_timestamp < 0 { modified } else { batch.header.max_timestamp };
            is_older = Some(newest < time);
            if newest < time && extent == Extent::Segment { Ok(()) } else { Err(Error::Interrupted) }
        });
        if let Some(is_older) = is_older {
            return is_older;
        }
    }
    false
}
