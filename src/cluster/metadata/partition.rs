//! Where a partition's replicas are, and which of them have every committed record.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{LogPoint, Losses};
use crate::config::{Level, MinIsr};

pub const NO_LEADER: i32 = -1;

/// A topic's id and a partition's index.
pub type PartitionId = (Uuid, i32);

/// `isr`, `eligible` and `doubtful` are disjoint parts of `replicas`, and a leader is in `isr`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PartitionState {
    pub leader: i32,
    /// Rises when the leader changes or may have lost records, and when a replica is taken away.
    pub leader_epoch: i32,
    /// Rises with every record for the partition, even one that changes nothing else.
    pub partition_epoch: i32,
    /// The first is the preferred leader. Those in `removing` come last.
    pub replicas: Vec<i32>,
    pub isr: Vec<i32>,
    /// Left the ISR while it was under its minimum. The high watermark stands still while there are any,
    /// so they have every committed record (KIP-966).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub eligible: Vec<i32>,
    /// Were in sync or eligible, but may have lost the end of their logs since. Kafka calls them last known ELR.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub doubtful: Vec<i32>,
    /// Replicas that would be eligible or doubtful, had their brokers not started on other disks.
    /// Empty while there is a leader.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub on_former_disks: Vec<FormerDisk>,
    /// The last leader, while the partition has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_leader: Option<i32>,
    /// The replicas that a reassignment in progress adds and removes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adding: Vec<i32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removing: Vec<i32>,
    /// A doubtful replica lacks records for another reason than a power cut, so an election waits for all replicas.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_all: bool,
    /// A point that is known to have been committed, and that a doubtful replica lacks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub committed: Option<LogPoint>,
    #[serde(default, skip_serializing_if = "Losses::is_empty")]
    pub losses: Losses,
}

/// A replica that counts again if its broker returns with the disk that the process `incarnation` had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FormerDisk {
    pub broker: i32,
    pub incarnation: Uuid,
    pub was_eligible: bool,
}

impl PartitionState {
    /// A new partition, led by the first of `isr`.
    pub fn new(replicas: Vec<i32>, isr: Vec<i32>) -> Self {
        Self { leader: isr.first().copied().unwrap_or(NO_LEADER), replicas, isr, ..Self::default() }
    }

    /// `min.insync.replicas` as it counts here. A replica that is being added raises it only once it is in sync.
    pub fn min_isr(&self, setting: MinIsr) -> usize {
        setting.of(self.replicas.len().saturating_sub(self.adding.len()))
    }

    /// Whether the high watermark must stand still, and `acks=all` be refused. That is also so while any replica
    /// is eligible, since the controller may have a higher setting than the leader.
    pub fn is_under_min_isr(&self, setting: MinIsr) -> bool {
        self.isr.len() < self.min_isr(setting) || !self.eligible.is_empty()
    }

    /// Whether this can be the next state after `old`: epochs only rise, a new leader has a new epoch, the leader is
    /// in the ISR, and the ISR is within the replicas if it was before.
    pub(super) fn may_follow(&self, old: &Self) -> bool {
        let is_within = |state: &Self| state.isr.iter().all(|id| state.replicas.contains(id));
        let least_rise = i32::from(self.leader != old.leader);
        self.partition_epoch.wrapping_sub(old.partition_epoch) == 1
            && self.leader_epoch.wrapping_sub(old.leader_epoch) >= least_rise
            && (self.leader == NO_LEADER || self.isr.contains(&self.leader))
            && (is_within(self) || !is_within(old))
    }

    /// Whether it has a replica both before its reassignment and after it, and names none twice.
    pub(super) fn has_replicas(&self) -> bool {
        let is_proper_part = |part: &[i32]| {
            part.len() < self.replicas.len() && part.iter().all(|id| self.replicas.contains(id))
        };
        let is_distinct = self.replicas.iter().enumerate().all(|(at, id)| !self.replicas[..at].contains(id));
        is_distinct && is_proper_part(&self.adding) && is_proper_part(&self.removing)
    }

    pub(super) fn level(&self) -> Level {
        let is_plain = !self.awaits_all
            && self.committed.is_none()
            && self.losses.is_empty()
            && self.on_former_disks.is_empty();
        if is_plain { Level::FIRST } else { Level::VERIFIED_LOGS }
    }

    /// Whether the partition has a leader, and no election could rely on the replica of `broker`.
    pub fn does_without(&self, broker: i32) -> bool {
        let sets = [&self.isr, &self.eligible, &self.doubtful];
        self.leader != NO_LEADER && !sets.iter().any(|set| set.contains(&broker))
    }

    pub fn is_moving(&self) -> bool {
        !(self.adding.is_empty() && self.removing.is_empty())
    }
}

/// A leader's request for another ISR, or a follower's to leave it.
///
/// It has no reply, and is sent again until the partition's epoch has moved. The controller moves the epoch
/// even when it refuses. Until then the proposal may yet take effect, and afterwards it never can.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IsrProposal {
    pub partition: PartitionId,
    /// Of the state that it is to replace.
    pub partition_epoch: i32,
    /// A leader that leaves itself out hands over to one of the others.
    pub isr: Vec<i32>,
    /// The members that are new, each with the broker epoch under which it fetched up to the watermark.
    pub joining: Vec<(i32, i64)>,
}

/// What a replica has, as it tells the controller: while its partition has no leader, or when the leader lacks
/// what the replica knows to be committed. It is sent again until the leader epoch has moved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogReport {
    pub partition: PartitionId,
    pub leader_epoch: i32,
    pub end: LogPoint,
    pub committed: Option<LogPoint>,
    /// Each leader epoch with its first offset.
    pub epochs: Vec<(i32, i64)>,
    /// Retention or compaction may have removed any record before this, and all of those were committed.
    pub cleaned_before: i64,
    #[serde(default)]
    pub log_start: i64,
}

impl LogReport {
    /// Whether the log has, or once had, every record up to `point`.
    pub fn holds(&self, point: LogPoint) -> bool {
        let epoch = self.epochs.iter().rev().find(|(_, start)| *start < point.offset);
        point.offset <= self.end.offset
            && (point.offset <= self.cleaned_before || epoch.is_some_and(|(epoch, _)| *epoch == point.epoch))
    }
}
