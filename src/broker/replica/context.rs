//! What a shard lends its replicas. Only the replica sees all of it, and hands each part the pieces that it needs.

use super::appends::AppendContext;
use super::broker::Broker;
use super::clock::{Now, Timers};
use super::effect::{Effect, Effects};
use super::jobs::{Issuer, Jobs, Timer};
use super::journal::Journals;
use super::reads::{Loader, ReadContext};
use super::state::State;
use super::syncs::SyncContext;
use crate::broker::ids::PartitionKey;
use crate::broker::reply::Replies;
use crate::io::FileRing;
use crate::io::clock::Instant;

pub struct Context {
    pub broker: Broker,
    pub jobs: Jobs,
    pub ring: FileRing<Issuer>,
    pub replies: Replies,
    pub(super) timers: Timers<Timer>,
    pub(super) journals: Journals,
    pub(super) effects: Effects,
}

impl Context {
    pub fn new(broker: Broker, jobs: Jobs, ring: FileRing<Issuer>) -> Self {
        let (replies, journals, effects) = Default::default();
        Self { timers: Timers::new(broker.clock.instant()), broker, jobs, ring, replies, journals, effects }
    }

    pub fn set_time(&mut self, now: Now) {
        self.broker.clock.set(now);
        self.timers.set_time(now.instant);
    }

    #[inline]
    pub fn next_effect(&mut self) -> Option<(PartitionKey, Effect)> {
        self.effects.pop_front()
    }

    pub fn has_work(&mut self) -> bool {
        self.ring.needs_attention() || self.journals.has_work() || !self.effects.is_empty()
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.timers.next_wake()
    }

    #[inline]
    pub(super) fn for_appends<'a>(&'a mut self, state: &'a mut State) -> AppendContext<'a> {
        let Self { broker, jobs, ring, replies, .. } = self;
        let State { key, assignment, settings, log, replication, producers, aborts, .. } = state;
        AppendContext {
            key: *key,
            assignment,
            settings,
            log,
            replication,
            producers,
            aborts,
            broker,
            jobs,
            ring,
            replies,
        }
    }

    #[inline]
    pub(super) fn for_syncs<'a>(&'a mut self, state: &'a State) -> SyncContext<'a> {
        let Self { jobs, ring, timers, journals, effects, .. } = self;
        SyncContext { state, jobs, ring, timers, journals, effects }
    }

    #[inline]
    pub(super) fn for_reads<'a>(&'a mut self, state: &'a State, loader: &'a mut Loader) -> ReadContext<'a> {
        let Self { broker, jobs, ring, replies, .. } = self;
        ReadContext { state, loader, broker, jobs, ring, replies }
    }
}
