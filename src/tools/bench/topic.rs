//! The topic of a run. It has a fresh random name, so deleting it can harm nothing else.

use std::collections::BTreeMap;

use super::broker::Target;
use super::options::{Kind, Load, Machine};
use super::{Result, retry};
use crate::client::{self, Client, NewTopic, Resource};
use crate::config::NoEffect;
use crate::protocol::ErrorCode;

/// Kafka's default `max.message.bytes`.
const DEFAULT_MAX_BATCH_BYTES: u64 = 1_048_588;

pub struct Topic {
    pub name: String,
    pub config: BTreeMap<String, String>,
    /// Its `spool.sync`, on a broker that has that setting.
    pub sync: Option<String>,
    pub no_effect: Vec<NoEffect>,
}

impl Topic {
    pub fn create(client: &mut Client, target: &Target, load: &Load, machine: &Machine) -> Result<Self> {
        let name = format!("spool-bench-{}", &uuid::Uuid::new_v4().simple().to_string()[..12]);
        let config = config(load, machine.max_disk);
        let request = NewTopic {
            name: name.clone(),
            partitions: load.partitions as i32,
            replicas: load.replicas as i16,
            settings: config.clone().into_iter().collect(),
        };
        // A wrong address should fail at once, and only then is it worth waiting for a controller.
        client.metadata(&[])?;
        let no_effect = retry(target, machine.timeout, || {
            match client.create_topic(&request, false) {
                // The name is random, so an earlier attempt made the topic, and its reply was lost.
                Err(client::Error::Refused { code: ErrorCode::TopicAlreadyExists, .. }) => Ok(Vec::new()),
                outcome => outcome,
            }
        })?;
        // A user without the right to describe it gets no answer.
        let described = client.retry(|client| client.settings(&Resource::Topic(name.clone())));
        let sync = described.unwrap_or_default().into_iter().find(|setting| setting.name == "spool.sync");
        Ok(Self { name, config, no_effect, sync: sync.and_then(|setting| setting.value) })
    }

    /// Returns a warning if the topic is still there.
    pub fn delete(&self, client: &mut Client) -> Option<String> {
        // The first attempt may only discover that its connection has gone stale.
        let error = client.delete_topic(&self.name).or_else(|_| client.delete_topic(&self.name)).err()?;
        Some(format!("topic {} is left on the broker, so delete it yourself: {error}", self.name))
    }
}

/// Retention and the active segments take at most 3/8 of the cap. The rest is for what arrives
/// between two of the broker's retention checks.
fn config(load: &Load, max_disk: u64) -> BTreeMap<String, String> {
    let share = max_disk / u64::from(load.partitions) / u64::from(load.replicas);
    let segment_bytes = (share / 4).clamp(1 << 20, 64 << 20).max(load.batch_bound());
    let retention_bytes = if load.kind == Kind::Consume { -1 } else { (share / 8).max(1) as i64 };
    let mut config = BTreeMap::from([
        ("segment.bytes".to_owned(), segment_bytes.to_string()),
        ("retention.bytes".to_owned(), retention_bytes.to_string()),
    ]);
    if load.batch_bound() > DEFAULT_MAX_BATCH_BYTES {
        config.insert("max.message.bytes".to_owned(), load.batch_bound().to_string());
    }
    config.extend(load.topic_config.iter().cloned());
    config
}
