//! The rules of a partition that need no I/O: replication, leader epochs, producer state and what is synced.
//!
//! [`Replication`] is one replica's part in the protocol. Its owner tells it of each image, each completed
//! write or truncation of the log, and each fetch or reply. Times are milliseconds of any steady clock.

mod epochs;
mod follower;
mod forgotten;
mod leader;
mod producers;
mod replication;
mod sync_progress;
#[cfg(test)]
mod tests;
mod transactions;

use std::cmp::Ordering;

pub use epochs::LeaderEpochs;
pub use follower::{FetchPosition, LeaderReply, Step};
pub use leader::{FetchVerdict, FollowerFetch};
pub use producers::{Admission, ProducerOutline, Producers, Undo};
pub use replication::{Replication, Span, Standing};
pub use sync_progress::{Covered, SyncProgress};

use crate::protocol::ErrorCode;

/// Fences a request that was made under another leader epoch. A negative one asks for no check.
pub fn check_leader_epoch(requested: i32, current: i32) -> Result<(), ErrorCode> {
    match requested.cmp(&current) {
        Ordering::Less if requested >= 0 => Err(ErrorCode::FencedLeaderEpoch),
        Ordering::Greater => Err(ErrorCode::UnknownLeaderEpoch),
        _ => Ok(()),
    }
}
