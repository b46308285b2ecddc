//! Which partition is compacted next.
//!
//! A shard has one pass at a time. Every `log.cleaner.backoff.ms` it queues the partitions that are due, the
//! dirtiest first.

use std::collections::VecDeque;

use super::timer::{Timer, Timers};
use crate::broker::ids::PartitionKey;
use crate::broker::replica::{Broker, Context, PassHandle, Replicas};

/// A shorter `log.cleaner.backoff.ms` counts as this, since each look walks all partitions.
const LEAST_BACKOFF_MS: i64 = 10;

#[derive(Default)]
pub struct Compactions {
    /// Holds a partition at most once.
    due: VecDeque<PartitionKey>,
    pass: Option<PassHandle>,
}

impl Compactions {
    pub fn is_running(&self) -> bool {
        self.pass.as_ref().is_some_and(PassHandle::is_running)
    }

    pub fn schedule(broker: &Broker, timers: &mut Timers) {
        let cleaner = broker.settings.cleaner;
        if cleaner.threads > 0 {
            timers.after(cleaner.backoff_ms.max(LEAST_BACKOFF_MS), Timer::Compaction);
        }
    }

    /// Starts afresh with the cleaner's new settings, which a pass reads only when it begins.
    pub fn restart(&mut self, replicas: &mut Replicas, cx: &mut Context, timers: &mut Timers) {
        replicas.for_each(|replica| {
            replica.cancel_compaction(cx);
            false
        });
        self.due.clear();
        timers.cancel_all(|timer| *timer == Timer::Compaction);
        Self::schedule(&cx.broker, timers);
    }

    pub fn timer_fired(&mut self, replicas: &mut Replicas, broker: &Broker, timers: &mut Timers) {
        let (mut due, mut stopped) = (Vec::new(), 0);
        replicas.for_each(|replica| {
            stopped += usize::from(replica.is_compaction_stopped());
            due.extend(replica.dirty_ratio(broker).map(|ratio| (ratio, replica.key())));
            replica.roll_for_compaction(broker.clock.wall_ms())
        });
        broker.metrics.cleaner_stopped_partitions.set(stopped);
        // Those in the queue keep their place, or dirtier ones could keep them waiting for ever.
        if self.due.is_empty() {
            due.sort_unstable_by_key(|(ratio, _)| std::cmp::Reverse(*ratio));
            self.due.extend(due.into_iter().map(|(_, key)| key));
        }
        Self::schedule(broker, timers);
    }

    #[inline]
    pub fn start_next(&mut self, replicas: &mut Replicas, cx: &Context) {
        while self.pass.is_none()
            && let Some(key) = self.due.pop_front()
        {
            self.pass = replicas.get_mut(key).and_then(|replica| replica.start_compaction(cx));
        }
    }

    pub fn pass_ended(&mut self, key: PartitionKey, has_more: bool, broker: &Broker) {
        assert!(self.pass.take().is_some(), "a pass ends once");
        if has_more && broker.settings.cleaner.threads > 0 {
            self.due.push_back(key);
        }
    }
}
