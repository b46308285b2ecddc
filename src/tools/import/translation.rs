//! Turns Kafka's metadata into spool's, and warns of all that has no place there.

use std::collections::{BTreeMap, BTreeSet};

use super::kraft::{Metadata, OF_BROKER, OF_GROUP, OF_TOPIC};
use super::segments::MAX_EPOCH;
use super::{Observer, Options, Result, refuse, some_of};
use crate::cluster::controller::{COORDINATOR_TOPICS, check_topic_name, is_internal_topic};
use crate::cluster::metadata::{PartitionState, Record, Topic};
use crate::config::{ClusterId, Overrides, Settings, check_broker_overrides, check_topic_overrides};

/// Settings that must be carried over, or retention might delete what Kafka would have kept.
const VITAL: [&str; 3] = ["cleanup.policy", "retention.ms", "retention.bytes"];

/// The topics, by name. Each partition has its one replica on this node, and no leader until that starts.
pub fn topics(
    kafka: &Metadata,
    options: &Options,
    settings: &Settings,
    observer: &dyn Observer,
) -> Result<Vec<Topic>> {
    let by_name: BTreeMap<_, _> =
        kafka.topics.iter().map(|(id, topic)| (&topic.name, (*id, topic))).collect();
    if let Some(name) = options.exclude.iter().find(|name| !by_name.contains_key(name)) {
        refuse!("Kafka has no topic {name:?} to exclude");
    }
    let (mut topics, mut remarks, mut most_replicas) = (Vec::new(), BTreeMap::<_, Vec<_>>::new(), 0);
    for (name, (id, topic)) in by_name.into_iter().filter(|(name, _)| !options.exclude.contains(name)) {
        if is_internal_topic(name) && !COORDINATOR_TOPICS.contains(&name.as_str()) {
            observer.warn(&format!("NOT carried over: {name}, since spool has no share groups"));
            continue;
        }
        let is_valid = check_topic_name(name).is_ok()
            && topic.partitions.keys().copied().eq(0..topic.partitions.len().max(1) as i32)
            && topic.partitions.values().all(|partition| partition.leader_epoch <= MAX_EPOCH);
        if !is_valid {
            refuse!("Kafka's metadata of the topic {name:?} is impossible; leave it out with --exclude");
        }
        let mut overrides = Overrides::new();
        for (key, value) in kafka.settings_of(OF_TOPIC, name) {
            let remark = match check_topic_overrides(&[(key.clone(), value.clone())].into()) {
                Err(why) if VITAL.contains(&key.as_str()) => {
                    refuse!("topic {name}: {why}; change it in Kafka first")
                }
                Err(why) => vec![format!("NOT carried over: the setting {key} ({why})")],
                // Lists of throttled replicas name Kafka's brokers.
                Ok(_) if key.ends_with(".throttled.replicas") => {
                    vec![format!("NOT carried over: the setting {key}")]
                }
                Ok(notes) => {
                    overrides.insert(key, value);
                    notes.iter().map(ToString::to_string).collect()
                }
            };
            remark.into_iter().for_each(|remark| remarks.entry(remark).or_default().push(name));
        }
        let partitions = topic.partitions.values().map(|partition| {
            most_replicas = most_replicas.max(partition.replicas.len());
            let own = vec![settings.node_id];
            let leader_epoch = partition.leader_epoch.max(0);
            PartitionState { leader_epoch, eligible: own.clone(), ..PartitionState::new(own, Vec::new()) }
        });
        let partitions = partitions.collect();
        topics.push(Topic { grows_to: None, id, name: name.clone(), overrides, partitions });
    }
    for (remark, names) in remarks {
        observer.warn(&format!("{remark}; it is set on {}", some_of(names)));
    }
    let count: usize = topics.iter().map(|topic| topic.partitions.len()).sum();
    let most = settings.max_partitions;
    if count > most {
        refuse!("Kafka has {count} partitions; raise spool.max.partitions, which is {most}");
    }
    if most_replicas > 1 {
        observer.warn(&format!(
            "each partition has one replica now, where Kafka had up to {most_replicas}; start more nodes, and run \
             spool cluster rebalance --replication-factor {most_replicas}"
        ));
    }
    Ok(topics)
}

/// The settings that were changed while Kafka ran: for every broker and, if there was only one, for that.
pub fn broker_settings(kafka: &Metadata, observer: &dyn Observer) -> [Overrides; 2] {
    let partitions = kafka.topics.values().flat_map(|topic| topic.partitions.values());
    let brokers: BTreeSet<_> =
        partitions.flat_map(|partition| partition.replicas.iter().map(i32::to_string)).collect();
    let (mut carried, mut dropped) = (<[Overrides; 2]>::default(), BTreeSet::new());
    for ((kind, owner), settings) in
        kafka.settings.iter().filter(|((kind, _), _)| ![OF_TOPIC, OF_GROUP].contains(kind))
    {
        for (key, value) in settings {
            let has_effect = check_broker_overrides(&[(key.clone(), value.clone())].into())
                .is_ok_and(|notes| notes.is_empty());
            match *kind {
                OF_BROKER if has_effect && (owner.is_empty() || brokers.iter().eq([owner])) => {
                    carried[usize::from(!owner.is_empty())].insert(key.clone(), value.clone());
                }
                // Only the key is named, since the value may be a secret.
                OF_BROKER if owner.is_empty() => _ = dropped.insert(format!("{key} of all brokers")),
                OF_BROKER => _ = dropped.insert(format!("{key} of broker {owner}")),
                _ => _ = dropped.insert(format!("{key} of the subscription to client metrics {owner:?}")),
            }
        }
    }
    if !dropped.is_empty() {
        observer.warn(&format!("NOT carried over: the settings {}", some_of(dropped)));
    }
    carried
}

/// spool's producer ids are a broker epoch and then 32 bits, so the epochs start above every id that Kafka gave out.
pub fn cluster_records(id: &ClusterId, kafka: &Metadata) -> Result<Vec<Record>> {
    let next_broker_epoch = (kafka.next_producer_id >> 32) + 1;
    if next_broker_epoch > 1 << 30 {
        refuse!("Kafka's next producer id, {}, leaves too few for spool", kafka.next_producer_id);
    }
    let named = id.name().map(|name| Record::ClusterNamed { name: name.into() });
    Ok([Record::Cluster { id: id.uuid, next_broker_epoch }].into_iter().chain(named).collect())
}
