//! Drives each replica's [`Replication`](crate::broker::replica::Replication), which has the rules.
//!
//! | File | Job |
//! |---|---|
//! | `role.rs` | Takes the role from each catalog, and acts on the high watermark and the ISR |
//! | `feeds.rs` | A leader's answers to its followers |
//! | `following.rs` | What a follower does with those answers |
//! | `fetcher.rs`, `link.rs` | The core's connection to each leader |
//! | `throttle.rs` | The pace of replicas that catch up |
//!
//! A follower names a partition in a fetch, and the leader keeps that fetch open until it has records or an
//! error for it. The follower names it again once it has written them. So a request and a reply hold only
//! the partitions with news, and the others cost neither side anything.

mod feeds;
mod fetcher;
mod following;
mod link;
mod role;
mod throttle;

pub(super) use feeds::Feeds;
pub(super) use following::Following;
pub(super) use link::Links;
pub(super) use role::Duties;
pub(super) use throttle::Throttles;

/// The pause before another try, by how long tries have failed: a peer that is a moment behind costs only
/// a moment.
fn backoff_ms(failing_for_ms: i64, most_ms: i64) -> i64 {
    (failing_for_ms / 4).min(most_ms).max(1)
}
