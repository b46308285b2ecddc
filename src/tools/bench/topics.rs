//! The topics and groups of a run. They have fresh random names, so deleting them can harm nothing else.

use std::collections::BTreeMap;

use super::broker::Target;
use super::load::{Kind, Load};
use super::options::Machine;
use super::{Result, retry, trust};
use crate::client::{self, Client, NewTopic, Resource};
use crate::config::NoEffect;
use crate::protocol::ErrorCode;

/// Kafka's default `max.message.bytes`.
const DEFAULT_MAX_BATCH_BYTES: u64 = 1_048_588;
/// Kafka refuses 10,000 new partitions in one request, so a larger topic grows in steps.
const PARTITIONS_AT_ONCE: u32 = 5_000;

pub struct Topics {
    /// Those that have been made, or asked for.
    pub names: Vec<String>,
    /// Those of the first topic come first.
    pub groups: Vec<String>,
    pub config: BTreeMap<String, String>,
    /// Their `spool.sync`, on a broker that has that setting.
    pub sync: Option<String>,
    pub syncs_before_ack: Option<bool>,
}

impl Topics {
    pub fn new(load: &Load, machine: &Machine) -> Self {
        let config = config(load, machine.usual_disk().min(machine.disk_cap(load)));
        Self { names: Vec::new(), groups: Vec::new(), config, sync: None, syncs_before_ack: None }
    }

    /// Returns the settings that the broker says have no effect. After an error, some topics may be left to delete.
    pub fn create(
        &mut self,
        client: &mut Client,
        target: &Target,
        load: &Load,
        machine: &Machine,
    ) -> Result<Vec<NoEffect>> {
        let prefix = format!("spool-bench-{}", &uuid::Uuid::new_v4().simple().to_string()[..12]);
        // A wrong address should fail at once, and only then is it worth waiting for a controller.
        client.metadata(&[])?;
        let mut no_effect = Vec::new();
        for number in 0..load.topics() {
            let name = if load.topics() == 1 { prefix.clone() } else { format!("{prefix}-{number}") };
            self.names.push(name.clone());
            let first = load.partitions.min(PARTITIONS_AT_ONCE);
            let settings = self.config.clone().into_iter().collect();
            let request =
                NewTopic { name, partitions: first as i32, replicas: load.replicas as i16, settings };
            no_effect = retry(target, machine.timeout, || {
                unless_done(ErrorCode::TopicAlreadyExists, client.create_topic(&request, false))
            })?;
            for count in (first..load.partitions).step_by(PARTITIONS_AT_ONCE as usize) {
                let count = load.partitions.min(count + PARTITIONS_AT_ONCE) as i32;
                retry(target, machine.timeout, || {
                    unless_done(ErrorCode::InvalidPartitions, client.grow_topic(&request.name, count, false))
                })?;
            }
        }
        self.groups = (0..load.groups()).map(|number| format!("{prefix}-group-{number}")).collect();
        // A user without the right to describe it gets no answer.
        let described = client.retry(|client| client.settings(&Resource::Topic(self.names[0].clone())));
        let described = described.unwrap_or_default().into_iter().filter_map(|it| Some((it.name, it.value?)));
        let settings: BTreeMap<String, String> = self.config.clone().into_iter().chain(described).collect();
        self.sync = settings.get("spool.sync").cloned();
        self.syncs_before_ack = trust::syncs_before_ack(&settings, load);
        Ok(no_effect)
    }

    /// Returns a warning for what is still there. It gives up at the first failure of each kind.
    pub fn delete(&self, client: &mut Client) -> Vec<String> {
        // The first attempt may only discover that its connection has gone stale.
        let mut each_twice =
            |kind: &str, names: &[String], delete: fn(&mut Client, &str) -> Result<(), client::Error>| {
                let mut failures = names.iter().enumerate().filter_map(|(index, name)| {
                    let error = client
                        .briefly(|client| delete(client, name))
                        .or_else(|_| delete(client, name))
                        .err()?;
                    let more = if index + 1 < names.len() { ", like those numbered after it," } else { "" };
                    Some(format!("{kind} {name}{more} is left on the broker, so delete it yourself: {error}"))
                });
                failures.next()
            };
        let groups = each_twice("group", &self.groups, |client, group| {
            client.remove_members(group)?;
            unless_done(ErrorCode::GroupIdNotFound, client.delete_group(group))
        });
        let topics = each_twice("topic", &self.names, |client, topic| {
            unless_done(ErrorCode::UnknownTopicOrPartition, client.delete_topic(topic))
        });
        groups.into_iter().chain(topics).collect()
    }
}

/// The names are random, so `sign` means that there was nothing to do, or that an earlier attempt's reply was lost.
fn unless_done<T: Default>(sign: ErrorCode, outcome: Result<T, client::Error>) -> Result<T, client::Error> {
    outcome.or_else(|error| if error.code() == Some(sign) { Ok(T::default()) } else { Err(error) })
}

/// Retention and the active segments take at most 3/8 of the cap, unless a backlog needs more. The rest is for what
/// arrives between two of the broker's retention checks.
fn config(load: &Load, max_disk: u64) -> BTreeMap<String, String> {
    let partitions = u64::from(load.all_partitions());
    // Clients like Java's fill a batch by an estimate of its size.
    let batch_bytes = load.batch_bound() * if load.clients.is_some() { 2 } else { 1 };
    let share = max_disk / partitions / u64::from(load.replicas);
    let segment_bytes = (share / 4).clamp(1 << 20, 64 << 20).max(batch_bytes);
    let retention_bytes = match load.kind {
        Kind::Consume => -1,
        // Keys may send most of it to one partition.
        Kind::Backlog if load.keys.is_some() => (share / 8).max(load.backlog_bytes * 3 / 2) as i64,
        Kind::Backlog => (share / 8).max(2 * load.backlog_bytes / partitions).max(1) as i64,
        _ => (share / 8).max(1) as i64,
    };
    let mut config = BTreeMap::from([
        ("segment.bytes".to_owned(), segment_bytes.to_string()),
        ("retention.bytes".to_owned(), retention_bytes.to_string()),
    ]);
    if batch_bytes > DEFAULT_MAX_BATCH_BYTES {
        config.insert("max.message.bytes".to_owned(), batch_bytes.to_string());
    }
    config.extend(load.topic_config.iter().cloned());
    config
}
