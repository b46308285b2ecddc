//! Logs the creation and deletion of topics, and changes of settings.

use std::sync::Arc;

use crate::cluster::metadata::Image;
use crate::config::{GroupSettings, NoEffect, Overrides, check_group_overrides, check_topic_overrides};
use crate::protocol::excerpt;

pub fn log_topics(before: &Image, after: &Image) {
    for topic in before.topics().filter(|topic| after.topic_by_id(topic.id).is_none()) {
        tracing::info!(target: "spool::changes", "deleted the topic {}", topic.name);
    }
    for topic in after.topics() {
        let (name, count) = (&topic.name, topic.partitions.len());
        match before.topic_by_id(topic.id) {
            Some(earlier) if earlier.partitions.len() == count => {}
            Some(_) => {
                tracing::info!(target: "spool::changes", "the topic {name} has grown to {count} partitions")
            }
            None => {
                tracing::info!(target: "spool::changes", "created the topic {name} with {count} partitions");
                for note in check_topic_overrides(&topic.overrides).unwrap_or_default() {
                    tracing::warn!(target: "spool::changes", "topic {name}: {note}");
                }
            }
        }
    }
}

/// At a start, only the values that this broker's bounds override.
pub fn log_groups(before: &Image, after: &Image, settings: &GroupSettings) {
    let (earlier, later) = (before.groups_with_overrides(), after.groups_with_overrides());
    if Arc::ptr_eq(earlier, later) {
        return;
    }
    let gone = earlier.keys().filter(|group| !later.contains_key(*group));
    let changed = later.iter().filter(|(group, overrides)| earlier.get(*group) != Some(overrides));
    for group in gone.chain(changed.map(|(group, _)| group)) {
        let (owner, overrides) = (format!("group {group:?}"), after.group_overrides(group));
        if before.index > 0 {
            log_changes(&owner, before.group_overrides(group), overrides, check_group_overrides);
        }
        for problem in overrides.keys().filter_map(|name| settings.out_of_bounds(name, overrides)) {
            tracing::warn!(target: "spool::changes", "{owner}: {problem}; the nearer bound is in force here");
        }
    }
}

/// Names each setting that differs, and says which of them do less than in Kafka.
pub fn log_changes(
    owner: &str,
    before: &Overrides,
    after: &Overrides,
    check: fn(&Overrides) -> Result<Vec<NoEffect>, String>,
) {
    for name in before.keys().filter(|name| !after.contains_key(*name)) {
        tracing::info!(target: "spool::changes", "{owner}: {name} is back at its default");
    }
    for (name, value) in after.iter().filter(|(name, value)| before.get(*name) != Some(value)) {
        match check(&[(name.clone(), value.clone())].into()) {
            Ok(notes) if notes.is_empty() => {
                tracing::info!(target: "spool::changes", "{owner}: {name} is set to {:?}", excerpt(value, 120))
            }
            Ok(notes) => {
                notes.iter().for_each(|note| tracing::warn!(target: "spool::changes", "{owner}: {note}"))
            }
            Err(problem) => {
                tracing::warn!(target: "spool::changes", "{owner}: a stored setting is left out: {problem}")
            }
        }
    }
}
