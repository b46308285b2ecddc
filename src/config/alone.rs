//! Settings that were meant for a cluster, on a node that knows of no other.
//!
//! Each broker with such settings would found a cluster of its own, and clients would spread one topic's records
//! over them. It is checked only at start, so a change to a running broker's settings never stops one.

use super::message::{ConfigError, closest};
use super::properties::{Entry, last};
use super::settings::Settings;
use super::value::list_items;

const QUORUM: [&str; 2] = ["controller.quorum.voters", "controller.quorum.bootstrap.servers"];
const OF_ALL_TOPICS: [&str; 2] = ["default.replication.factor", "min.insync.replicas"];
/// Kafka's defaults for these are above 1, so without ZooKeeper they show nothing.
const OF_INTERNAL_TOPICS: [&str; 3] = [
    "offsets.topic.replication.factor",
    "transaction.state.log.replication.factor",
    "transaction.state.log.min.isr",
];
const HOW_TO_JOIN: &str = "give every node controller.quorum.voters=ID@HOST:PORT,..., and each voter a listener \
    CONTROLLER://HOST:PORT and controller.listener.names=CONTROLLER";

/// `entries` are all that were given, with those that spool ignores.
pub(super) fn check(
    entries: &[Entry],
    settings: &Settings,
    warnings: &mut Vec<String>,
) -> Result<(), ConfigError> {
    let (given, cluster) = (&settings.given, &settings.cluster);
    // Several controllers under a wrong name, with the right one.
    let misnamed = entries.iter().filter(|entry| list_items(&entry.value).count() > 1).find_map(|entry| {
        Some((&entry.origin, closest(&entry.key, QUORUM.into_iter()).filter(|right| *right != entry.key)?))
    });
    let zookeeper = last(entries, "zookeeper.connect").filter(|entry| !entry.value.is_empty());
    let names_no_quorum = QUORUM.iter().all(|name| given.list(name).is_none());
    if let Some((origin, name)) = misnamed.filter(|_| names_no_quorum) {
        return Err(origin.error(format!(
            "this names several controllers, but is not {name}, so this node would be a cluster of its own; \
                 correct the name, or remove it to run alone"
        )));
    }
    let is_above_one =
        |name: &&'static str| Some((*name, given.get(name).filter(|(value, _)| value.int::<i64>() > 1)?));
    let Some(Entry { origin: zookeeper, .. }) = zookeeper.filter(|_| names_no_quorum) else {
        // Others may be about to join a node that has a controller listener.
        for (name, (value, origin)) in
            OF_ALL_TOPICS.iter().filter(|_| !cluster.is_open_to_peers()).filter_map(is_above_one)
        {
            warnings.push(format!(
                    "{origin}: {name} is {value}, but this broker stands alone, so no partition has that many replicas; \
                     remove it, or for a cluster {HOW_TO_JOIN}"
                ));
        }
        return Ok(());
    };
    let signs: Vec<_> = OF_ALL_TOPICS.iter().chain(&OF_INTERNAL_TOPICS).filter_map(is_above_one).collect();
    if let Some((name, (value, origin))) = signs.first() {
        let names: Vec<_> = signs.iter().map(|(name, _)| *name).collect();
        return Err(origin.error(format!(
                "{name} is {value}, which needs several brokers, but spool does not find other brokers through \
                 zookeeper.connect, so this one would be a cluster of its own. For a cluster, {HOW_TO_JOIN}; only one of \
                 the nodes may have run alone before. To run alone, with the data that it has, remove {}",
                names.join(" and ")
            )));
    }
    warnings.push(format!(
            "{zookeeper}: this broker stands alone, as a cluster of one, even if others name the same ZooKeeper; for a \
             cluster, {HOW_TO_JOIN}"
        ));
    Ok(())
}
