//! The rules of a partition that need no I/O: leader epochs and producer state.

mod producers;

use std::cmp::Ordering;

pub use producers::{Admission, Producers, Undo};

use crate::protocol::ErrorCode;

/// Fences a request that was made under another leader epoch. A negative one asks for no check.
pub fn check_leader_epoch(requested: i32, current: i32) -> Result<(), ErrorCode> {
    match requested.cmp(&current) {
        Ordering::Less if requested >= 0 => Err(ErrorCode::FencedLeaderEpoch),
        Ordering::Greater => Err(ErrorCode::UnknownLeaderEpoch),
        _ => Ok(()),
    }
}
