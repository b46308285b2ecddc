//! A partition's compaction: whether it may have a pass, and what the end of one means.

use std::io::ErrorKind;

use super::broker::Broker;
use super::cleaner::{Cleaner, PassHandle};
use super::jobs::{JobDone, Jobs};
use super::state::State;
use crate::metrics::ShardMetrics;
use crate::storage::{AbortIndex, Condition, Log, LogError, Plan};

#[derive(Default)]
pub struct Compaction {
    pass: Option<PassHandle>,
    /// A pass has met damage, and no other is tried until a repair or a restart.
    is_stopped: bool,
}

/// A replica outside the ISR may have records without their marker or their tombstone. If it never got that,
/// it would take an aborted transaction for part of the next, or keep it open for ever. The same goes for a
/// damaged one, whose repair may copy the whole log.
pub fn keeps_tombstones(state: &State, broker: &Broker) -> bool {
    let (image, Some(id)) = (&broker.catalog.image, state.assignment.id) else { return true };
    image.partition(id).is_none_or(|state| {
        state.replicas.len() > state.isr.len().max(1)
            || state.replicas.iter().any(|other| image.is_damaged(id, *other))
    })
}

/// How much of the log is dirty, if a pass is due.
pub fn dirty_ratio(state: &State, broker: &Broker) -> Option<u32> {
    let (stable, keeps) = (state.last_stable_offset(), keeps_tombstones(state, broker));
    let need = state.log.compaction_need(&state.settings, stable, keeps, broker.clock.wall_ms());
    need.map(|(ratio, _)| ratio)
}

impl Compaction {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.pass.is_none()
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub fn resume(&mut self) {
        self.is_stopped = false;
    }

    pub fn may_run(&self, state: &State) -> bool {
        // A pass needs room for its copy, and must not take the reserve.
        state.settings.compact
            && state.log.disk.condition() == Condition::Healthy
            && !(self.is_stopped || state.is_damaged() || state.is_stopping())
    }

    pub fn start(&mut self, plan: Plan, state: &State, broker: &Broker, jobs: &Jobs) -> PassHandle {
        assert!(self.is_idle(), "a shard has one pass at a time");
        let plan =
            plan.with_producer_state(state.producers.remembered_offsets(), state.aborts.index().clone());
        let handle = self.pass.insert(PassHandle::default()).clone();
        let cleaner = Cleaner {
            handle: handle.clone(),
            queue: jobs.workers().cleaner_queue.clone(),
            settings: broker.settings.cleaner,
            metrics: broker.metrics.clone(),
            report: jobs.reporter(state.key, JobDone::Cleaner),
        };
        jobs.workers().cleaner.run(move || cleaner.run(plan));
        handle
    }

    /// Returns whether that has ended the pass. One that is running reports its end.
    pub fn cancel(&mut self) -> bool {
        self.pass.take_if(|pass| pass.cancel()).is_some()
    }

    /// Returns whether the log has more to compact, or the error if the pass has failed.
    pub fn pass_ended(
        &mut self,
        outcome: Result<Option<i64>, LogError>,
        log: &mut Log,
        aborted: &AbortIndex,
        metrics: &ShardMetrics,
    ) -> Result<bool, LogError> {
        assert!(self.pass.take().is_some(), "a pass ends once");
        let error = match outcome {
            Ok(None) => return Ok(false),
            Ok(Some(offset)) => {
                metrics.cleaner_passes.add(1);
                return Ok(log.compacted_to(offset));
            }
            // Retention has taken a source away.
            Err(LogError::Io { path, source, .. })
                if source.kind() == ErrorKind::NotFound && log.has_dropped(&path) =>
            {
                return Ok(false);
            }
            // Or a file of aborted transactions, while the pass waited its turn.
            Err(LogError::Damaged { path, .. }) if aborted.has_forgotten(&path, log.dir()) => {
                return Ok(false);
            }
            Err(error) => error,
        };
        metrics.cleaner_failures.add(1);
        self.is_stopped = matches!(error, LogError::Damaged { .. });
        if self.is_stopped {
            tracing::error!("{error}; {} is not compacted until a repair or a restart", log.dir().display());
        } else if !error.is_disk_failure() {
            tracing::error!(target: "spool::repeated", "{error}; compaction tries again later");
        }
        Err(error)
    }
}
