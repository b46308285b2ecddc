//! A replica's damage: having it looked for, telling the controller of it, and having it repaired.
//!
//! A damaged replica goes on following, and serves all but its holes. The controller moves the lead to a sound
//! one. A repair copies what is missing from whichever replicas have it, so damaged ones repair each other.

use std::ops::Range;

use super::broker::Broker;
use super::clock::Timers;
use super::jobs::{JobDone, JobKind, Jobs, ReplicaTimer, Timer};
use super::repair::{Failure, Peers, Repair, markers_job};
use super::state::State;
use crate::broker::ids::PartitionKey;
use crate::cluster::membership::Report;

/// The pause after a repair that has failed, and between two checks that a suspicion asks for.
const RETRY_MS: i64 = 1000;

#[derive(Default)]
pub struct Damage {
    /// As the controller has been told.
    reported: Vec<Range<i64>>,
    /// An offset whose segment is to be checked.
    suspect: Option<i64>,
    /// A check is running, or the pause after it.
    is_checking: bool,
    is_repairing: bool,
    /// The log has been truncated since the running repair looked at it.
    is_outdated: bool,
    is_backing_off: bool,
    last_warning: String,
    is_counted: bool,
}

impl Damage {
    pub fn new(reported: Vec<Range<i64>>) -> Self {
        Self { reported, ..Self::default() }
    }

    #[inline]
    pub fn needs_attention(&self, state: &State) -> bool {
        self.suspect.is_some() || !self.reported.is_empty() || self.is_repairing || state.is_damaged()
    }

    pub fn is_repairing(&self) -> bool {
        self.is_repairing
    }

    pub fn is_outdated(&self) -> bool {
        self.is_outdated
    }

    pub fn is_backing_off(&self) -> bool {
        self.is_backing_off
    }

    pub fn log_truncated(&mut self) {
        self.is_outdated = true;
    }

    /// Has the segment with this offset checked, unless another waits for that.
    #[inline]
    pub fn suspect(&mut self, offset: Option<i64>) {
        self.suspect = self.suspect.or(offset);
    }

    pub fn check_suspect(&mut self, state: &State, jobs: &Jobs) {
        if !self.is_checking
            && let Some(job) = self.suspect.take().and_then(|offset| state.check_job(offset, |_| {}))
        {
            self.is_checking = true;
            jobs.run(JobKind::Check, state.key, move || JobDone::Checked(job()));
        }
    }

    pub fn check_ended(&self, key: PartitionKey, timers: &mut Timers<Timer>) {
        assert!(self.is_checking, "a check ends once");
        timers.after(RETRY_MS, Timer::Replica(key, ReplicaTimer::Check));
    }

    pub fn check_timer_fired(&mut self) {
        self.is_checking = false;
    }

    pub fn back_off(&mut self, key: PartitionKey, timers: &mut Timers<Timer>) {
        self.is_backing_off = true;
        timers.after(RETRY_MS, Timer::Replica(key, ReplicaTimer::Repair));
    }

    pub fn repair_timer_fired(&mut self) {
        self.is_backing_off = false;
    }

    /// Tells the controller and the metrics of any change. Returns whether the damage has just ended.
    pub fn report(&mut self, state: &State, broker: &Broker) -> bool {
        let Some(id) = state.assignment.id else { return false };
        let (gauge, is_counted) = (&broker.metrics.damaged_replicas, state.is_damaged() && !state.is_leaving);
        let was_counted = std::mem::replace(&mut self.is_counted, is_counted);
        gauge.set(gauge.get() as usize + usize::from(is_counted) - usize::from(was_counted));
        let offsets = state.log.damaged_offsets();
        if offsets == self.reported || state.needs_replay() || state.is_leaving {
            return false;
        }
        if offsets.is_empty() {
            tracing::info!(target: "spool::changes", "{} has no damage any more", state.log.dir().display());
        }
        self.reported.clone_from(&offsets);
        broker.report(Report::Damaged(id, offsets));
        self.reported.is_empty()
    }

    pub fn wants_repair(&self, state: &State) -> bool {
        state.log.has_holes() && !(state.is_stopping() || self.is_repairing || self.is_backing_off)
    }

    pub fn start_repair(&mut self, state: &State, broker: &Broker, jobs: &Jobs) {
        assert!(!self.is_repairing, "a log has one repair at a time");
        let (image, node_id) = (&broker.catalog.image, broker.settings.node_id);
        let Some(id) = state.assignment.id.filter(|_| image.verifies_logs()) else { return };
        let Some(partition) = image.partition(id) else { return };
        let mut others: Vec<_> =
            partition.replicas.iter().copied().filter(|other| *other != node_id).collect();
        others.sort_by_key(|other| (image.is_damaged(id, *other), !partition.isr.contains(other)));
        let running =
            others.into_iter().filter_map(|other| image.broker(other).filter(|broker| broker.can_serve(id)));
        let addresses =
            running.filter_map(|broker| Some((broker.id, broker.profile.addresses.first()?.host_and_port())));
        let repair = Repair {
            plan: state.log.repair_plan(&state.settings),
            epochs: state.replication.epochs().clone(),
            is_state_whole: !state.log.is_state_partial(),
            markers_for: markers_job(&state.log, &state.producers, state.aborts.index()),
            losses: partition.losses.clone(),
            report: jobs.reporter(state.key, JobDone::Repair),
        };
        let peers = Peers::new(id, node_id, addresses, broker.guard.clone());
        (self.is_repairing, self.is_outdated) = (true, false);
        jobs.workers().repair.run(move || repair.run(peers));
    }

    pub fn repair_ended(&mut self) {
        assert!(std::mem::take(&mut self.is_repairing), "a repair ends once");
    }

    /// Logs the failure unless it is the same as the last, or needs no operator.
    pub fn repair_failed(&mut self, failure: &Failure, state: &State, timers: &mut Timers<Timer>) {
        self.back_off(state.key, timers);
        let warning = match failure {
            Failure::Outdated | Failure::NeedsRoll | Failure::Deleted { .. } => return,
            Failure::Unavailable(why) => format!(
                "{why}. It is repaired once a replica with those records runs; or restore the file and restart, or give \
                 them up with spool cluster accept-loss"
            ),
            Failure::Log(error) => {
                self.suspect(state.offset_named_by(error));
                state.log.disk.note(error);
                error.to_string()
            }
        };
        if warning != self.last_warning {
            tracing::warn!(target: "spool::changes", "{} cannot be repaired yet: {warning}", state.log.dir().display());
            self.last_warning = warning;
        }
    }
}
