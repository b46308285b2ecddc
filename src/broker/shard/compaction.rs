//! Compaction as a shard sees it: which partition is next, and what becomes of a pass's reports.
//!
//! A shard has one pass at a time. Every `log.cleaner.backoff.ms` it lines up the partitions that are
//! due, the dirtiest first.

use std::collections::VecDeque;
use std::io::ErrorKind;

use super::Shard;
use super::cleaner::{Cleaner, CleanerReport, Leash};
use super::replica::Replica;
use super::services::{Services, Timer};
use crate::broker::ids::PartitionKey;
use crate::io::channel::Sender;
use crate::storage::{LogError, Swapped};

/// A shorter `log.cleaner.backoff.ms` counts as this, since each look walks all partitions.
const LEAST_BACKOFF_MS: i64 = 10;

/// A shard's part.
#[derive(Default)]
pub(super) struct Schedule {
    /// Holds a partition at most once.
    due: VecDeque<PartitionKey>,
    pass: Option<Leash>,
}

impl Schedule {
    pub fn is_running(&self) -> bool {
        self.pass.as_ref().is_some_and(Leash::is_running)
    }
}

/// A partition's part.
#[derive(Default)]
pub(super) struct Compaction {
    pass: Option<Leash>,
    /// The pass waits here for the outcome of a swap.
    waiting: Option<Sender<Swapped>>,
    /// A pass has met damage, and no other is tried until a repair or a restart.
    stopped: bool,
}

impl Compaction {
    pub fn is_idle(&self) -> bool {
        self.pass.is_none()
    }

    pub fn resume(&mut self) {
        self.stopped = false;
    }

    pub fn awaits_swap(&self) -> bool {
        self.waiting.is_some()
    }
}

impl Shard {
    pub(super) fn schedule_compaction(&mut self) {
        let cleaner = self.services.settings.cleaner;
        if cleaner.threads > 0 {
            self.services.after(cleaner.backoff_ms.max(LEAST_BACKOFF_MS), Timer::Compaction);
        }
    }

    /// Starts afresh with the cleaner's new settings, which a pass reads only when it begins.
    pub(super) fn restart_compaction(&mut self) {
        self.replicas.values_mut().for_each(|replica| replica.cancel_pass(&mut self.services));
        self.services.compactions.due.clear();
        self.services.cancel_timers(|timer| matches!(timer, Timer::Compaction));
        self.schedule_compaction();
    }

    pub(super) fn line_up_compactions(&mut self) {
        let (now, mut due, mut stopped) = (self.services.now.wall_ms, Vec::new(), 0);
        for replica in self.replicas.values_mut().filter(|replica| replica.settings.compact) {
            if replica.log.must_roll_for_compaction(&replica.settings, now) {
                replica.upkeep.wants_roll = true;
                Self::touch(&mut self.touched, replica);
            }
            stopped += usize::from(replica.compaction.stopped);
            if replica.may_compact() && replica.compaction.is_idle() {
                let (stable, keeps) =
                    (replica.last_stable_offset(), replica.keeps_tombstones(&self.services));
                let need = replica.log.compaction_need(&replica.settings, stable, keeps, now);
                due.extend(need.map(|(ratio, _)| (ratio, replica.key)));
            }
        }
        self.services.metrics.cleaner_stopped_partitions.set(stopped);
        // Those in line keep their turn, or dirtier ones could keep them waiting for ever.
        if self.services.compactions.due.is_empty() {
            due.sort_unstable_by_key(|(ratio, _)| std::cmp::Reverse(*ratio));
            self.services.compactions.due.extend(due.into_iter().map(|(_, key)| key));
        }
        self.schedule_compaction();
    }

    pub(super) fn start_compaction(&mut self) {
        while self.services.compactions.pass.is_none()
            && let Some(key) = self.services.compactions.due.pop_front()
        {
            if let Some(replica) = self.replicas.get_mut(&key).filter(|replica| replica.may_compact()) {
                replica.start_pass(&mut self.services);
            }
        }
    }
}

impl Replica {
    fn may_compact(&self) -> bool {
        // A pass needs room for its copy, and must not take the reserve.
        self.settings.compact
            && self.log.disk.condition() == crate::storage::Condition::Healthy
            && !(self.compaction.stopped
                || self.is_damaged()
                || self.damage.is_repairing()
                || self.failed
                || self.is_leaving()
                || self.is_cut_deeply())
    }

    /// A replica outside the ISR may have records without their marker or their tombstone. If it never got that,
    /// it would take an aborted transaction for part of the next, or keep it open for ever. The same goes for a
    /// damaged one, whose repair may copy the whole log.
    fn keeps_tombstones(&self, services: &Services) -> bool {
        let (image, Some(id)) = (&services.catalog.image, self.duties.id) else { return true };
        image.partition(id).is_none_or(|state| {
            state.replicas.len() > state.isr.len().max(1)
                || state.replicas.iter().any(|other| image.is_damaged(id, *other))
        })
    }

    fn start_pass(&mut self, services: &mut Services) {
        let (stable, keeps) = (self.last_stable_offset(), self.keeps_tombstones(services));
        let Some(plan) = self.log.compaction_plan(&self.settings, stable, keeps, services.now.wall_ms) else {
            return;
        };
        let (plan, leash) = (
            plan.keeping_headers_at(self.producers.remembered_offsets()).dropping(self.aborted.clone()),
            Leash::default(),
        );
        (self.compaction.pass, services.compactions.pass) = (Some(leash.clone()), Some(leash.clone()));
        let cleaner = Cleaner {
            shard: services.id,
            key: self.key,
            leash,
            line: services.workers.cleaner_line.clone(),
            settings: services.settings.cleaner,
            mailboxes: services.mailboxes.clone(),
            metrics: services.metrics.clone(),
        };
        services.workers.cleaner.run(move || cleaner.run(plan));
    }

    pub(super) fn cancel_pass(&mut self, services: &mut Services) {
        if self.compaction.pass.as_ref().is_some_and(Leash::cancel) {
            (self.compaction.pass, services.compactions.pass) = (None, None);
        }
    }

    /// Cancels the pass if the partition is no longer to be compacted.
    pub(super) fn advance_compaction(&mut self, services: &mut Services) {
        if self.compaction.is_idle() || self.may_compact() {
            return;
        }
        self.cancel_pass(services);
        if !self.upkeep.checkpointing && self.log.abandon_swap() {
            self.swap_ended(Swapped::No, services);
        }
    }

    pub(super) fn cleaner_reported(&mut self, report: CleanerReport, services: &mut Services) {
        match report {
            CleanerReport::Replace(replacement, answer) => {
                if self.may_compact() && self.log.begin_swap(replacement) {
                    self.compaction.waiting = Some(answer);
                }
            }
            CleanerReport::Ended(outcome) => {
                (self.compaction.pass, services.compactions.pass) = (None, None);
                self.pass_ended(outcome, services);
            }
        }
    }

    fn pass_ended(&mut self, outcome: Result<Option<i64>, LogError>, services: &mut Services) {
        let error = match outcome {
            Ok(None) => return,
            Ok(Some(offset)) => {
                services.metrics.cleaner_passes.add(1);
                if self.log.compacted_to(offset) && services.settings.cleaner.threads > 0 {
                    services.compactions.due.push_back(self.key);
                }
                return;
            }
            // Retention has taken a source away.
            Err(LogError::Io { path, source, .. })
                if source.kind() == ErrorKind::NotFound && self.log.has_dropped(&path) =>
            {
                return;
            }
            // Or a file of aborted transactions, while the pass waited its turn.
            Err(LogError::Damaged { path, .. }) if self.aborted.has_forgotten(&path, self.log.dir()) => {
                return;
            }
            Err(error) => error,
        };
        services.metrics.cleaner_failures.add(1);
        self.suspect(&error);
        self.compaction.stopped = matches!(error, LogError::Damaged { .. });
        if error.is_disk_failure() {
            self.fail(&error);
        } else if self.compaction.stopped {
            tracing::error!(
                "{error}; {} is not compacted until a repair or a restart",
                self.log.dir().display()
            );
        } else {
            tracing::error!(target: "spool::repeated", "{error}; compaction tries again later");
        }
    }

    pub(super) fn swap_ended(&mut self, swapped: Swapped, services: &mut Services) {
        if let Some(pass) = self.compaction.waiting.take() {
            // The channel has room for this one answer.
            let _ = pass.try_send(swapped);
        }
        self.damage.swap_ended(swapped);
        self.retry_parked(services);
    }
}
