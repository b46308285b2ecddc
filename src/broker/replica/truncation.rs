//! Removes the end of a follower's log where its leader's differs, or all of it.
//!
//! A shallow truncation stays within the active segment, and the producer state can undo it. Any other is deep, and
//! waits until every job on the log has ended.

use super::jobs::JobDone;
use super::rules::{Producers, Step};
use super::stored::{Derived, Recovering};
use crate::config::TopicSettings;
use crate::storage::{Log, LogError};

#[derive(Default)]
pub struct Truncation(Phase);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    None,
    Wanted(Step),
    Running {
        is_shallow: bool,
    },
    /// Some of the log may be gone.
    Failed,
}

impl Truncation {
    #[inline]
    pub fn is_wanted(&self) -> bool {
        matches!(self.0, Phase::Wanted(_))
    }

    #[inline]
    pub fn is_running(&self) -> bool {
        matches!(self.0, Phase::Running { .. })
    }

    /// Whether the log may have records that its leader lacks.
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.0 != Phase::None
    }

    pub fn has_failed(&self) -> bool {
        self.0 == Phase::Failed
    }

    #[inline]
    pub fn is_deep(&self, log: &Log, producers: &Producers) -> bool {
        match self.0 {
            Phase::None => false,
            Phase::Wanted(Step::Truncate(offset)) => {
                !(log.is_shallow_truncation(offset) && producers.can_truncate(offset))
            }
            Phase::Running { is_shallow } => !is_shallow,
            Phase::Wanted(_) | Phase::Failed => true,
        }
    }

    pub fn want(&mut self, step: Step) {
        assert!(!self.is_pending(), "a follower does not fetch until its log is truncated");
        self.0 = Phase::Wanted(step);
    }

    /// Drops one that has not begun.
    pub fn cancel(&mut self) {
        if self.is_wanted() {
            self.0 = Phase::None;
        }
    }

    /// Returns the job to run. A deep truncation needs `derived`, the state at the end of the log.
    pub fn begin(
        &mut self,
        derived: Option<Derived>,
        log: &mut Log,
        settings: &TopicSettings,
    ) -> Box<dyn FnOnce() -> JobDone + Send> {
        let (is_shallow, dir, end) = (derived.is_none(), log.dir().display(), log.end_offset());
        match std::mem::replace(&mut self.0, Phase::Running { is_shallow }) {
            Phase::Wanted(Step::Truncate(offset)) => {
                tracing::info!(
                    target: "spool::changes",
                    "truncating {dir} from offset {end} to {offset}, where its leader's log differs"
                );
                let deep = derived.map(|derived| (derived, log.replay_job()));
                let state_at = |end| match deep {
                    Some((kept, _)) if kept.producers.can_truncate(end) => Ok(kept.truncated(end).snapshot()),
                    Some((_, replay)) => {
                        let mut anew = Recovering::new();
                        replay(end, &mut anew).map(|()| anew.derived.snapshot())
                    }
                    None => Ok(Vec::new()),
                };
                let job = log.truncate_job(offset, is_shallow, settings, state_at);
                Box::new(move || JobDone::Truncated(Box::new(job())))
            }
            Phase::Wanted(Step::StartOver(offset)) => {
                tracing::info!(
                    target: "spool::changes",
                    "{dir}, which ends at offset {end}, starts over at its leader's offset {offset}"
                );
                let job = log.start_over_job(offset, settings, Derived::default().snapshot());
                Box::new(move || JobDone::Truncated(Box::new(job())))
            }
            _ => unreachable!("a truncation is wanted before it begins"),
        }
    }

    pub fn end(&mut self, error: Option<&LogError>) {
        assert!(self.is_running(), "a truncation ends once");
        // Damage is met before anything is removed.
        let is_lost =
            error.is_some_and(|error| !(error.is_transient() || matches!(error, LogError::Damaged { .. })));
        self.0 = if is_lost { Phase::Failed } else { Phase::None };
    }
}
