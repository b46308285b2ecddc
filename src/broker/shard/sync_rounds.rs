//! Syncs the writes that nobody waits for, all of a shard's together, so that each is durable within a second.

use std::sync::Arc;

use indexmap::IndexMap;

use super::message::{Command, RoundEnded};
use super::outbox::Outbox;
use super::timer::{Timer, Timers};
use crate::broker::ids::PartitionKey;
use crate::broker::replica::{Context, Jobs, Replicas};
use crate::storage::SyncJob;

/// From a write to the round that syncs it. That leaves the disk 600 ms.
const DELAY_MS: i64 = 400;

#[derive(Default)]
pub struct SyncRounds {
    /// A partition is here at most once.
    next: Vec<PartitionKey>,
    /// The next round starts as soon as the running one ends.
    is_due: bool,
    /// How many data directories the running round has yet to hear from.
    running: usize,
}

impl SyncRounds {
    pub fn add(&mut self, key: PartitionKey, timers: &mut Timers) {
        if self.next.is_empty() {
            timers.after(DELAY_MS, Timer::SyncRound);
        }
        self.next.push(key);
    }

    pub fn start(&mut self, replicas: &mut Replicas, jobs: &Jobs, outbox: &Outbox) {
        self.is_due = self.running > 0;
        if self.is_due {
            return;
        }
        let mut by_disk = IndexMap::new();
        for key in std::mem::take(&mut self.next) {
            let Some(replica) = replicas.get_mut(key) else { continue };
            let (Some((covered, job)), disk) = (replica.join_sync_round(), &replica.log().disk) else {
                continue;
            };
            let (_, logs, syncs) =
                by_disk.entry(Arc::as_ptr(disk)).or_insert_with(|| (disk.clone(), Vec::new(), Vec::new()));
            logs.push((key, covered));
            syncs.push(job);
        }
        self.running = by_disk.len();
        for (disk, logs, syncs) in by_disk.into_values() {
            let post = outbox.return_address();
            let job = move || logs.into_iter().zip(SyncJob::run_all(syncs, &disk)).collect();
            jobs.workers().syncer.run(move || post(Command::SyncRound(job())));
        }
    }

    pub fn ended(
        &mut self,
        outcomes: RoundEnded,
        replicas: &mut Replicas,
        cx: &mut Context,
        outbox: &Outbox,
    ) {
        self.running = self.running.checked_sub(1).expect("a round ends once for each data directory");
        for ((key, covered), outcome) in outcomes {
            replicas.with(key, |replica| replica.synced_in_background(covered, outcome, cx));
        }
        if self.is_due {
            self.start(replicas, &cx.jobs, outbox);
        }
    }
}
