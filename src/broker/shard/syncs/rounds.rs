//! Syncs the writes that nobody waits for, all of a shard's together, so that each is durable within a second.

use std::sync::Arc;

use super::Covered;
use crate::broker::ids::PartitionKey;
use crate::broker::shard::services::{Services, Timer};
use crate::broker::shard::{Command, Shard};
use crate::storage::{Disk, LogError, SyncJob, Synced};

/// From a write to the round that syncs it. The rest of the second is the disk's.
const DELAY_MS: i64 = 400;

#[derive(Default)]
pub struct Rounds {
    /// A partition is here at most once.
    next: Vec<PartitionKey>,
    is_due: bool,
    /// How many data directories the running round has yet to hear from.
    running: usize,
}

/// Of one data directory.
pub struct RoundEnded(Vec<((PartitionKey, Covered), Result<Synced, LogError>)>);

impl Services {
    pub(super) fn sync_in_next_round(&mut self, key: PartitionKey) {
        if self.rounds.next.is_empty() {
            self.after(DELAY_MS, Timer::SyncRound);
        }
        self.rounds.next.push(key);
    }
}

impl Shard {
    pub(in crate::broker::shard) fn start_sync_round(&mut self) {
        let rounds = &mut self.services.rounds;
        rounds.is_due = rounds.running > 0;
        if rounds.is_due {
            return;
        }
        let mut by_disk: Vec<(Arc<Disk>, Vec<_>, Vec<SyncJob>)> = Vec::new();
        for key in std::mem::take(&mut rounds.next) {
            let Some(replica) = self.replicas.get_mut(&key) else { continue };
            replica.syncs.is_in_round = false;
            let (log, syncs) = (&replica.log, &replica.syncs);
            if replica.failed || syncs.synced() >= log.end_offset() {
                continue;
            }
            let index =
                by_disk.iter().position(|(disk, ..)| Arc::ptr_eq(disk, &log.disk)).unwrap_or_else(|| {
                    by_disk.push((log.disk.clone(), Vec::new(), Vec::new()));
                    by_disk.len() - 1
                });
            by_disk[index].1.push((key, syncs.covering(log.end_offset())));
            by_disk[index].2.push(log.sync_job());
        }
        rounds.running = by_disk.len();
        for (disk, logs, jobs) in by_disk {
            self.services.run_for_shard(&self.services.workers.syncer, move || {
                Command::SyncRound(RoundEnded(logs.into_iter().zip(SyncJob::run_all(jobs, &disk)).collect()))
            });
        }
    }

    pub(in crate::broker::shard) fn sync_round_ended(&mut self, RoundEnded(outcomes): RoundEnded) {
        self.services.rounds.running -= 1;
        for ((key, covered), outcome) in outcomes {
            self.with_replica(key, |replica, services| {
                replica.synced_in_background(covered, outcome, services)
            });
        }
        if self.services.rounds.is_due {
            self.start_sync_round();
        }
    }
}
