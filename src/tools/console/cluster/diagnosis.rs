//! A cluster report in words: which nodes keep the feature level down, why a partition is offline, and what is damaged.

use std::ops::Range;

use serde::Serialize;

use crate::client::{Partition, Quorum, TopicPartition};
use crate::cluster::metadata::damaged_in_each;
use crate::protocol::extension::{Cause, ClusterReport, DamageReport, NodeReport, OutageReport, ReplicaLog};
use crate::tools::console::output::joined;

#[derive(Serialize)]
pub struct LevelBlocker {
    pub node: i32,
    reason: &'static str,
    pub advice: String,
}

/// The nodes that keep the cluster below the highest level that any of them supports.
pub fn level_blockers(report: &ClusterReport, quorum: &Quorum) -> Vec<LevelBlocker> {
    let level = report.feature_level;
    if report.nodes.iter().all(|node| node.supported_level.is_none_or(|supported| supported <= level)) {
        return Vec::new();
    }
    let is_up = |id| quorum.voters.iter().chain(&quorum.observers).any(|one| one.id == id && one.is_up());
    let holder = |node: &NodeReport| {
        let (reason, advice) = match (node.supported_level, node.held_at) {
            (Some(supported), _) if supported <= level => {
                ("older_release", format!("runs a release that supports level {supported}; upgrade it"))
            }
            (Some(_), Some(held)) if held <= level => {
                ("setting", format!("has spool.feature.level={held}; remove the setting, and restart it"))
            }
            (Some(_), _) => return None,
            (None, _) if is_up(node.id) => {
                ("unknown_release", "has not told its release; upgrade it if it runs an older one".to_owned())
            }
            (None, _) => {
                ("not_running", "is not running; start it, or remove it from the cluster".to_owned())
            }
        };
        Some(LevelBlocker { node: node.id, reason, advice })
    };
    report.nodes.iter().filter_map(holder).collect()
}

/// Why a partition is offline, and what to do. Only spool reports an `outage`.
pub fn outage_advice(partition: &Partition, outage: Option<&OutageReport>) -> String {
    let Some(outage) = outage.filter(|outage| outage.cause != Cause::Unknown) else {
        return format!(
            "no replica that was in sync is running; start the brokers {}, or give records up with \
             `spool cluster elect --unclean`",
            joined(&partition.replicas)
        );
    };
    let awaited = joined(&outage.awaited);
    match outage.cause {
        Cause::Waiting | Cause::Lost if outage.logs.is_empty() => format!(
            "none of its replicas is running; start the brokers {}, or see their logs for a failed directory. If \
             their disks are lost for good, start one of them on a new disk, and run `spool cluster accept-loss`",
            joined(&partition.replicas)
        ),
        Cause::Waiting => format!(
            "the brokers {awaited} may have records that no other has; start them, or give those records up with \
             `spool cluster accept-loss --topic {}`",
            outage.topic
        ),
        Cause::Lost => {
            "no replica is left that is known to have all committed records; put the latest disk or \
             folder back and restart its broker. If there is none, or it stays offline, go on from the \
             best log with `spool cluster accept-loss`"
                .to_owned()
        }
        Cause::Diverged => {
            let logs = outage.logs.iter().map(|ReplicaLog { broker, end_offset, leader_epoch, .. }| {
                format!("broker {broker} ends at offset {end_offset} in epoch {leader_epoch}")
            });
            format!(
                "its replicas have different committed records at the same offsets ({}); choose one with \
                 `spool cluster accept-loss --topic {}:{} --keep BROKER`",
                logs.collect::<Vec<_>>().join(", "),
                outage.topic,
                outage.partition
            )
        }
        Cause::Failed => format!(
            "its replica on broker {} has failed, and takes no writes; remove the cause, which that broker's log \
             names, and restart it",
            joined(&partition.replicas)
        ),
        Cause::Electing | Cause::Unknown => "its election is under way".to_owned(),
    }
}

/// The reports of one partition's damaged replicas.
pub fn damage_of<'a>(report: &'a ClusterReport, at: &TopicPartition) -> &'a [DamageReport] {
    let (all, key) = (&report.damage, (&at.topic, at.partition));
    let rest = &all[all.partition_point(|one| (&one.topic, one.partition) < key)..];
    &rest[..rest.partition_point(|one| (&one.topic, one.partition) == key)]
}

/// The offsets that are damaged in each of `replicas`, so that none of them can repair the others.
pub fn damaged_in_all(damage: &[DamageReport], replicas: &[i32]) -> Vec<Range<i64>> {
    let of = |broker: &i32| {
        damage.iter().find(|one| one.broker == *broker).map_or(Vec::new(), |one| one.offsets.clone())
    };
    damaged_in_each(replicas.iter().map(of))
}

/// Ranges of offsets as text, each with its last offset and not the one after it.
pub fn offsets_text(ranges: &[Range<i64>]) -> String {
    joined(ranges.iter().map(|range| format!("{}-{}", range.start, range.end.saturating_sub(1))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_every_replica_lacks_is_beyond_repair() {
        let damage = [(1, vec![0..10, 20..30]), (2, vec![5..25, 40..50])].map(|(broker, offsets)| {
            DamageReport { topic: "t".into(), partition: 0, broker, offsets, given_up: false }
        });
        assert_eq!(offsets_text(&damaged_in_all(&damage, &[1, 2])), "5-9,20-24");
        assert_eq!(offsets_text(&damaged_in_all(&damage, &[1])), "0-9,20-29");
        assert!(damaged_in_all(&damage, &[1, 2, 3]).is_empty());
    }
}
