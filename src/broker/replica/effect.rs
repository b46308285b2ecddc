//! What a replica asks of the parts of its shard that serve many replicas at once.

use std::collections::VecDeque;

use crate::broker::ids::PartitionKey;
use crate::cluster::metadata::PartitionId;

/// An event makes a few at most, and the shard takes them all within the turn.
pub type Effects = VecDeque<(PartitionKey, Effect)>;

pub enum Effect {
    /// It has written what nobody waits for.
    SyncInNextRound,
    /// A start after a crash would have to scan much of its log.
    QueueForRecoveryPoint,
    /// What it has synced and committed is no longer what the clean-shutdown record says.
    NoteSyncedRange,
    /// The segment with this base offset has been given files.
    SegmentOpened(i64),
    /// With `has_more`, the pass has left some of the log for another.
    CompactionEnded {
        has_more: bool,
    },
    /// Each with the leader's broker id.
    StartFollowing(i32, PartitionId),
    StopFollowing(i32, PartitionId),
    /// It is ready to be named in a fetch from this leader.
    FetchFrom(i32),
}
