//! A partition's jobs on other threads: starting those that no client waits for, and taking in the
//! results of all.

use super::cleaner::CleanerReport;
use super::repair::RepairReport;
use super::replica::Replica;
use super::services::{Services, Timer};
use super::stored::Derived;
use super::syncs::Covered;
use crate::storage::{Checked, Compacted};
use crate::storage::{
    Checkpointed, Condition, IndexesWritten, LogError, Opened, Page, Rolled, Swapped, Synced, Truncated,
    Window,
};

pub enum JobDone {
    OpenedForAppend(Opened),
    OpenedForRead(Opened),
    Rolled(Result<Rolled, LogError>),
    Trimmed(Result<(), LogError>),
    SyncedForAppend(Result<Synced, LogError>),
    IndexesWritten(Result<IndexesWritten, LogError>),
    SyncedOnTime(Covered, Result<Synced, LogError>),
    Checkpointed(Checkpointed),
    Cleaner(CleanerReport),
    Truncated(Box<Result<Truncated, LogError>>),
    GapsAllowed(Result<Compacted, LogError>),
    Checked(Checked),
    Repair(RepairReport),
    Replayed(Result<Box<Derived>, LogError>),
    WatermarkStored(Result<i64, LogError>),
    AbortsRead(Result<Window, LogError>),
    AbortsPaged(Result<Page, LogError>),
}

#[derive(Default)]
pub(super) struct Upkeep {
    /// Retention, or `max.compaction.lag.ms`, has reached the active segment.
    pub wants_roll: bool,
    /// `flush.ms` has passed.
    pub wants_sync: bool,
    /// For its recovery point to move.
    pub awaits_turn: bool,
    pub has_turn: bool,
    pub writing_indexes: bool,
    syncing: bool,
    pub checkpointing: bool,
    /// A job has failed, and none is started until the next retention check, roll or deletion.
    pub resting: bool,
}

impl Upkeep {
    pub fn is_idle(&self) -> bool {
        !(self.writing_indexes || self.syncing || self.checkpointing)
    }
}

impl Replica {
    pub(super) fn check_retention(&mut self, now: i64) {
        if self.is_cut_deeply() {
            return;
        }
        self.upkeep.resting = false;
        self.upkeep.wants_roll |= self.log.apply_retention(&self.settings, self.high_watermark(), now);
        self.replication.deleted_before(self.log.first_offset());
    }

    pub(super) fn advance_upkeep(&mut self, services: &mut Services) {
        let upkeep = &mut self.upkeep;
        if upkeep.wants_sync && !upkeep.syncing {
            (upkeep.wants_sync, upkeep.syncing) = (false, true);
            let (job, covered) = (self.log.sync_job(), self.syncs.covering(self.log.end_offset()));
            services.run_in_background(self.key, move || JobDone::SyncedOnTime(covered, job.run()));
        }
        // A pass and parked reads wait for a swap, so it is tried whatever has failed.
        if upkeep.resting && !(self.compaction.awaits_swap() || self.damage.awaits_swap()) {
            return;
        }
        if !upkeep.resting
            && self.log.has_index_entries_to_write()
            && !upkeep.writing_indexes
            && !self.appends.is_preparing()
        {
            upkeep.writing_indexes = true;
            let job = self.log.index_job();
            services.run_urgent(self.key, move || JobDone::IndexesWritten(job()));
        }
        if !upkeep.checkpointing
            && !self.reads.opening.is_some_and(|base_offset| self.log.is_swapping(base_offset))
            && let Some(job) = self.log.checkpoint_job()
        {
            upkeep.checkpointing = true;
            services.turns.checkpoints += 1;
            self.isolation.checkpoint_floor = self.abort_floor();
            services.run_in_background(self.key, move || JobDone::Checkpointed(job.run()));
        }
        if !(self.upkeep.resting || self.log.is_state_partial()) {
            self.page_aborts(services);
        }
    }

    pub(super) fn job_done(&mut self, job: JobDone, services: &mut Services) {
        if !matches!(
            job,
            JobDone::SyncedOnTime(..)
                | JobDone::Checked(_)
                | JobDone::Repair(_)
                | JobDone::Checkpointed(_)
                | JobDone::Cleaner(_)
                | JobDone::WatermarkStored(_)
                | JobDone::AbortsPaged(_)
        ) {
            services.urgent_jobs -= 1;
        }
        match job {
            JobDone::OpenedForAppend(opened) => {
                let outcome = self.take_opened(opened, services);
                self.prepared(outcome, services);
            }
            JobDone::OpenedForRead(opened) => {
                let outcome = self.take_opened(opened, services);
                self.cleared(outcome, services);
            }
            JobDone::Rolled(outcome) => {
                let outcome = outcome.map(|rolled| self.take_rolled(rolled, services));
                self.upkeep.wants_roll = false;
                if outcome.is_err() && self.log.active_has_holes() {
                    self.rest_from_repair(services);
                }
                self.prepared(outcome, services);
            }
            JobDone::Trimmed(outcome) => {
                outcome.unwrap_or_else(|error| self.fail(&error));
                self.syncs.shortened();
                self.prepared(Ok(()), services);
            }
            JobDone::SyncedForAppend(outcome) => {
                let outcome = outcome.map(|synced| self.log.synced(synced));
                self.file_sync_ended(outcome, services);
            }
            JobDone::IndexesWritten(outcome) => {
                self.upkeep.writing_indexes = false;
                let outcome = outcome.map(|written| self.log.indexes_written(written));
                self.note_upkeep(outcome);
            }
            JobDone::SyncedOnTime(covered, outcome) => {
                self.upkeep.syncing = false;
                self.synced_in_background(covered, outcome, services);
            }
            JobDone::Checked(checked) => self.suspect_checked(checked, services),
            JobDone::Repair(report) => self.repair_reported(report, services),
            JobDone::Replayed(outcome) => self.replayed(outcome, services),
            JobDone::Checkpointed(mut done) => {
                self.upkeep.checkpointing = false;
                services.turns.checkpoints -= 1;
                if !done.deleted.is_empty() {
                    // Readers keep their files open, so the delay is only a courtesy.
                    let has_room = self.log.disk.condition() == Condition::Healthy;
                    let delay_ms = if has_room { self.settings.file_delete_delay_ms } else { 0 };
                    services.after(delay_ms, Timer::Remove(std::mem::take(&mut done.deleted)));
                }
                let swapped = done.swapped();
                match self.log.checkpointed(done) {
                    Err(error) if swapped == Some(Swapped::InDoubt) => self.fail(&error),
                    Ok(()) => {
                        self.recovery_point_moved(services);
                        self.isolation.checkpoint_stored();
                        self.forget_aborts(services);
                    }
                    outcome => self.note_upkeep(outcome),
                }
                if let Some(swapped) = swapped {
                    self.swap_ended(swapped, services);
                }
            }
            JobDone::Cleaner(report) => self.cleaner_reported(report, services),
            JobDone::Truncated(outcome) => self.cut_ended(*outcome, services),
            JobDone::GapsAllowed(outcome) => {
                let outcome = outcome.map(|compacted| self.log.gaps_allowed(compacted));
                self.prepared(outcome, services);
            }
            JobDone::AbortsRead(window) => self.aborts_read(window, services),
            JobDone::AbortsPaged(page) => {
                let outcome = self.aborts_paged(page, services);
                self.note_upkeep(outcome);
            }
            JobDone::WatermarkStored(outcome) => self.watermark_stored(outcome),
        }
    }

    fn take_opened(&mut self, opened: Opened, services: &mut Services) -> Result<(), LogError> {
        if let Some(base_offset) = self.log.opened(opened)? {
            self.note_open(base_offset, services);
        }
        Ok(())
    }

    fn take_rolled(&mut self, rolled: Rolled, services: &mut Services) {
        // More may have been written to a damaged segment since it was checked.
        if self.log.active_has_holes() {
            self.damage.suspect(self.log.active_base_offset());
        }
        self.log.rolled(rolled, self.snapshot());
        self.note_open(self.log.active_base_offset(), services);
        self.upkeep.resting = false;
        if self.upkeep.wants_roll {
            self.log.apply_retention(&self.settings, self.high_watermark(), services.now.wall_ms);
        }
    }

    fn note_upkeep(&mut self, outcome: Result<(), LogError>) {
        if let Err(error) = outcome {
            self.upkeep.resting = true;
            self.note_failure(&error, "trying again later");
        }
    }
}
