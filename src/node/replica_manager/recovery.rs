//! What a start finds out about the broker's logs, for its registration.

use std::collections::{BTreeMap, BTreeSet};

use super::opening::Assigned;
use crate::broker::catalog::Catalog;
use crate::broker::replica::StoredPartition;
use crate::cluster::controller::RegistrationRequest;
use crate::cluster::metadata::{Damage, LogPoint, PartitionId, Reset};
use crate::storage::{LogHistory, ShutdownRecord, Stop, SyncedRange, Trust};

#[derive(Default)]
pub struct RecoveryReport {
    /// The logs that end too soon, each with what it is known to have had of the committed records.
    short: BTreeMap<PartitionId, Option<LogPoint>>,
    ends: Vec<(PartitionId, i64)>,
    damage: Damage,
}

/// What a log is checked against when it is opened. `held` is its range in the clean-shutdown record.
pub fn history_of(replica: Assigned, stop: Stop, held: Option<SyncedRange>) -> LogHistory {
    let state = replica.state();
    let is_given_up = |held: &SyncedRange, Reset { leader_epoch, end }| {
        held.last_epoch < leader_epoch && (held.end_offset > end.offset || held.last_epoch > end.epoch)
    };
    LogHistory {
        stop,
        held: held.filter(|held| !state.losses.reset().is_some_and(|reset| is_given_up(held, reset))),
        is_replicated: state.replicas.len() > 1,
        leader_epoch: Some(state.leader_epoch),
    }
}

impl RecoveryReport {
    /// The journals have shown these replicas to be `short`.
    pub fn new(short: BTreeSet<PartitionId>) -> Self {
        Self { short: short.into_iter().map(|id| (id, None)).collect(), ..Self::default() }
    }

    /// The replica's folder is gone. Only after a clean stop is it known exactly how far it went.
    pub fn note_lost(&mut self, replica: Assigned, history: LogHistory) {
        let held = history.held.filter(|_| history.stop == Stop::Closed);
        if let Some(held) = held.filter(|held| held.last_epoch >= 0 && held.end_offset > 0) {
            self.short
                .insert(replica.id(), Some(LogPoint { epoch: held.last_epoch, offset: held.end_offset }));
        }
    }

    pub fn note(&mut self, replica: Assigned, partition: &StoredPartition) {
        let (id, end) = (replica.id(), partition.end_offset());
        if let Some(shortfall) = partition.shortfall {
            let had = shortfall
                .committed
                .map_or("more".to_owned(), |committed| format!("records up to offset {}", committed.offset));
            tracing::error!(
                target: "spool::changes",
                "the log of {replica} ends at offset {end}, and has had {had}; it does not lead until the other replicas \
                 are compared with it, or the loss is accepted"
            );
            self.short.insert(id, shortfall.committed);
        }
        if replica.state().replicas.len() == 1 {
            self.ends.push((id, end));
        }
        self.damage.set(id, &partition.damaged_offsets());
    }

    pub fn short_partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.short.keys().copied()
    }

    /// The caller adds the profile, and the replicas that are lost or offline.
    pub fn into_request(self, record: &ShutdownRecord, catalog: &Catalog) -> RegistrationRequest {
        let settings = &catalog.settings;
        let unsynced =
            catalog.topics().filter(|it| !(it.settings.syncs || it.settings.flushes_every_write()));
        RegistrationRequest {
            intact_incarnations: record.incarnations(Trust::All),
            synced_incarnations: record.incarnations(Trust::Synced),
            // A single node's metadata is as old as the record, so there it only means that a start could not write it.
            is_rolled_back: record.is_rolled_back && catalog.image.members().count() > 1,
            unsynced_topics: unsynced.map(|local| local.topic.id).collect(),
            short: self.short.into_iter().collect(),
            ends: self.ends,
            damage: self.damage,
            internal_replicas: [
                settings.cluster.offsets_topic_replicas,
                settings.transactions.topic_replicas,
            ],
            ..RegistrationRequest::default()
        }
    }
}
