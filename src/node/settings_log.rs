//! The lines of a broker's log that tell of topics and of changed settings.

use crate::config::{Overrides, check_topic_overrides};
use crate::metadata::Image;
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

/// Names each setting that differs, and says which of them do less than in Kafka.
pub fn log_changes(
    owner: &str,
    before: &Overrides,
    after: &Overrides,
    check: fn(&Overrides) -> Result<Vec<String>, String>,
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
