//! A replica's damage: having it looked for, telling the controller of it, and having it repaired.
//!
//! A damaged replica goes on following, and serves all but its holes. The controller moves the lead to a sound
//! one. A repair copies what is missing from whichever replicas have it, so damaged ones repair each other.
//!
//! | File | Job |
//! |---|---|
//! | `scrub.rs` | Looks for damage in the background |
//! | `job.rs` | Builds the segments that replace damaged ones |
//! | `markers.rs` | Ends the transactions that records which are given up leave open |
//! | `peers.rs` | Fetches their batches from the other replicas |

mod job;
mod markers;
mod peers;
mod scrub;

use std::ops::Range;

use super::Report;
use super::replica::Replica;
use super::services::{Services, Timer};
use super::stored::{Derived, Recovering};
use super::upkeep::JobDone;
use crate::io::channel::Sender;
use crate::storage::{Checked, Condition, LogError, Swapped};
pub use job::RepairReport;
use job::{Failure, Repair};
use peers::Peers;
pub(super) use scrub::Scrub;

/// The pause after a repair that has failed, and between two checks that a suspicion asks for.
const RETRY_MS: i64 = 1000;

#[derive(Default)]
pub(super) struct Damage {
    /// As the controller has been told.
    reported: Vec<Range<i64>>,
    /// An offset whose segment is to be checked.
    suspect: Option<i64>,
    is_checking: bool,
    is_repairing: bool,
    /// The log has been cut since the running repair looked at it.
    is_outdated: bool,
    /// The repair waits here for the outcome of a swap.
    waiting: Option<Sender<Swapped>>,
    is_resting: bool,
    last_complaint: String,
    is_counted: bool,
}

impl Damage {
    pub fn new(reported: Vec<Range<i64>>) -> Self {
        Self { reported, ..Self::default() }
    }

    pub fn is_repairing(&self) -> bool {
        self.is_repairing
    }

    pub fn awaits_swap(&self) -> bool {
        self.waiting.is_some()
    }

    pub fn log_was_cut(&mut self) {
        self.is_outdated = true;
    }

    pub fn suspect(&mut self, offset: i64) {
        self.suspect.get_or_insert(offset);
    }

    pub fn swap_ended(&mut self, swapped: Swapped) {
        if let Some(repair) = self.waiting.take() {
            // The channel has room for this one answer.
            let _ = repair.try_send(swapped);
        }
    }
}

impl Replica {
    /// Whether it has holes, or a state that has yet to be read again after their repair.
    #[inline]
    pub(super) fn is_damaged(&self) -> bool {
        self.log.has_holes() || self.log.is_state_partial()
    }

    #[inline]
    pub(super) fn needs_replay(&self) -> bool {
        self.log.is_state_partial() && !self.log.has_holes()
    }

    /// Has the segment checked that `error` names. Any other file may be missing with the whole folder.
    pub(super) fn suspect(&mut self, error: &LogError) {
        let last = self.log.end_offset() - 1;
        let named = self.log.segment_named_by(error).filter(|offset| *offset <= last);
        named
            .or(error.is_not_found().then_some(last))
            .into_iter()
            .for_each(|offset| self.damage.suspect(offset));
    }

    fn check_job<P: FnMut(usize) + Send>(
        &self,
        offset: i64,
        pace: P,
    ) -> Option<impl FnOnce() -> Checked + Send + use<P>> {
        let is_at_rest = !(self.following.is_cutting() || self.failed || self.is_leaving());
        self.log.check_job(offset, self.replication.epochs().starts_from(offset), pace).filter(|_| is_at_rest)
    }

    fn take_checked(&mut self, checked: Checked, services: &mut Services) {
        services.metrics.scrubbed_bytes.add(checked.bytes() as usize);
        if let Some(error) = checked.missing_folder().filter(|_| !self.is_leaving()) {
            if !std::mem::replace(&mut self.failed, true) {
                tracing::error!(
                    target: "spool::changes",
                    "{error}; it is copied anew once the other replicas can do without this one, or after a restart"
                );
            }
        } else if !(self.following.is_cutting() || self.is_leaving()) {
            self.log
                .checked(checked)
                .iter()
                .for_each(|error| tracing::error!(target: "spool::changes", "{error}"));
        }
    }

    pub(super) fn suspect_checked(&mut self, checked: Checked, services: &mut Services) {
        self.take_checked(checked, services);
        services.after(RETRY_MS, Timer::Check(self.key));
    }

    pub(super) fn check_timer_fired(&mut self, _: &mut Services) {
        self.damage.is_checking = false;
    }

    pub(super) fn repair_timer_fired(&mut self, _: &mut Services) {
        self.damage.is_resting = false;
    }

    #[inline]
    pub(super) fn advance_damage(&mut self, services: &mut Services) {
        let damage = &self.damage;
        if damage.suspect.is_some() || !damage.reported.is_empty() || damage.is_repairing || self.is_damaged()
        {
            self.tend_damage(services);
        }
    }

    #[cold]
    fn tend_damage(&mut self, services: &mut Services) {
        let is_stopping = self.failed || self.is_leaving() || self.is_cut_deeply();
        if is_stopping && self.damage.awaits_swap() && !self.upkeep.checkpointing && self.log.abandon_swap() {
            self.swap_ended(Swapped::No, services);
        }
        if !self.damage.is_checking
            && let Some(job) = self.damage.suspect.take().and_then(|offset| self.check_job(offset, |_| {}))
        {
            self.damage.is_checking = true;
            services.run_on(&services.workers.repair, self.key, move || JobDone::Checked(job()));
        }
        self.report_damage(services);
        if is_stopping || self.damage.is_repairing || self.damage.is_resting || !self.log.has_holes() {
            return;
        }
        if self.log.active_has_holes() {
            self.upkeep.wants_roll = true;
        } else if self.compaction.is_idle() && self.log.disk.condition() == Condition::Healthy {
            self.start_repair(services);
        }
    }

    fn report_damage(&mut self, services: &mut Services) {
        let Some(id) = self.duties.id else { return };
        let is_counted = self.is_damaged() && !self.is_leaving();
        let (gauge, was_counted) =
            (&services.metrics.damaged_replicas, std::mem::replace(&mut self.damage.is_counted, is_counted));
        gauge.set(gauge.get() as usize + usize::from(is_counted) - usize::from(was_counted));
        let offsets = self.log.damaged_offsets();
        if offsets != self.damage.reported && !self.needs_replay() && !self.is_leaving() {
            if offsets.is_empty() {
                tracing::info!(target: "spool::changes", "{} has no damage any more", self.log.dir().display());
                self.compaction.resume();
            }
            self.damage.reported.clone_from(&offsets);
            services.report(Report::Damaged(id, offsets));
        }
    }

    fn start_repair(&mut self, services: &mut Services) {
        let (image, node_id) = (&services.catalog.image, services.settings.node_id);
        let Some((id, state)) = self.duties.id.and_then(|id| Some((id, image.partition(id)?))) else {
            return;
        };
        if !image.verifies_logs() {
            return;
        }
        let mut others: Vec<_> = state.replicas.iter().copied().filter(|other| *other != node_id).collect();
        others.sort_by_key(|other| (image.is_damaged(id, *other), !state.isr.contains(other)));
        let running =
            others.into_iter().filter_map(|other| image.broker(other).filter(|broker| broker.can_serve(id)));
        let addresses =
            running.filter_map(|broker| Some((broker.id, broker.profile.addresses.first()?.host_and_port())));
        let (shard, mailboxes, key) = (services.id, services.mailboxes.clone(), self.key);
        let repair = Repair {
            plan: self.log.repair_plan(&self.settings),
            epochs: self.replication.epochs().clone(),
            is_state_whole: !self.log.is_state_partial(),
            markers_for: self.markers_job(),
            losses: state.losses.clone(),
            report: Box::new(move |report| {
                let done = super::Command::JobDone(key, Box::new(JobDone::Repair(report)));
                mailboxes.post((shard, super::Message::Command(done)));
            }),
        };
        let peers = Peers::new(id, node_id, addresses, services.guard.clone());
        (self.damage.is_repairing, self.damage.is_outdated) = (true, false);
        services.workers.repair.run(move || repair.run(peers));
    }

    pub(super) fn repair_reported(&mut self, report: RepairReport, services: &mut Services) {
        match report {
            RepairReport::Replace { replacement, compacted, keeps_state, answer } => {
                let is_stopping = self.failed || self.is_leaving() || self.is_cut_deeply();
                if is_stopping || self.damage.is_outdated || !self.log.begin_swap(replacement) {
                    let _ = answer.try_send(Swapped::No);
                    return;
                }
                self.log.gaps_allowed(compacted);
                if !keeps_state {
                    self.log.forget_state();
                }
                self.damage.waiting = Some(answer);
            }
            RepairReport::Ended { replaced, outcome } => {
                self.damage.is_repairing = false;
                services.metrics.repaired_segments.add(replaced);
                if let Err(failure) = outcome {
                    self.repair_failed(failure, services);
                }
            }
        }
    }

    fn repair_failed(&mut self, failure: Failure, services: &mut Services) {
        let complaint = match failure {
            Failure::Outdated => String::new(),
            Failure::NeedsRoll => {
                self.upkeep.wants_roll |= self.log.active_size() > 0;
                String::new()
            }
            Failure::Deleted { log_start } => {
                self.log.delete_before(log_start.min(self.high_watermark()));
                String::new()
            }
            Failure::Unavailable(why) => format!(
                "{why}. It is repaired once a replica with those records runs; or restore the file and restart, or give \
                 them up with spool cluster accept-loss"
            ),
            Failure::Log(error) => {
                self.suspect(&error);
                self.log.disk.note(&error);
                error.to_string()
            }
        };
        if !complaint.is_empty() && complaint != self.damage.last_complaint {
            tracing::warn!(target: "spool::changes", "{} cannot be repaired yet: {complaint}", self.log.dir().display());
            self.damage.last_complaint = complaint;
        }
        self.rest_from_repair(services);
    }

    pub(super) fn rest_from_repair(&mut self, services: &mut Services) {
        self.damage.is_resting = true;
        services.after(RETRY_MS, Timer::Repair(self.key));
    }

    /// Reads the whole log again, once nothing else needs the state. Returns whether writes have to wait.
    #[inline]
    pub(super) fn advance_replay(&mut self, services: &mut Services) -> bool {
        if !self.needs_replay() {
            return false;
        }
        if !(self.damage.is_resting || self.isolation.is_paging) && self.reads.is_idle() {
            let (replay, end) = (self.log.replay_job(), self.log.end_offset());
            let mut anew = Recovering::preferring(self.replication.epochs().clone());
            self.prepare(services, move || {
                JobDone::Replayed(replay(end, &mut anew).map(|()| Box::new(anew.finish())))
            });
        }
        true
    }

    pub(super) fn replayed(&mut self, outcome: Result<Box<Derived>, LogError>, services: &mut Services) {
        self.prepared(Ok(()), services);
        match outcome {
            Ok(derived) => {
                (self.producers, self.aborted) = (derived.producers, derived.aborted);
                self.producers.committed_to(self.high_watermark());
                self.replication.replace_epochs(derived.epochs);
                self.isolation.forget_windows();
                self.isolation.in_doubt_from = None;
                self.log.state_is_whole(self.snapshot());
                self.retry_parked(services);
            }
            Err(error) => self.repair_failed(Failure::Log(error), services),
        }
    }
}
