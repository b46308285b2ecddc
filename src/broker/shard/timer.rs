//! The timers of the shard's own parts. Those of replicas and journals are in their context.

#[derive(PartialEq, Eq)]
pub enum Timer {
    Retention,
    ProducerExpiry,
    Compaction,
    SyncRound,
    SyncedRanges,
    RecoveryPoints,
    Scrub,
}

pub type Timers = crate::broker::replica::Timers<Timer>;
