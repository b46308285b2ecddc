//! A partition's reads.
//!
//! A read that meets a closed segment or a cold page is parked. The loader clears that obstacle off the reactor, and
//! the parked reads are tried again. No read changes the log.

mod consumers;
mod followers;
mod loader;

use bytes::Bytes;

use super::broker::Broker;
use super::jobs::{Issuer, Jobs};
use super::state::State;
use crate::broker::reply::{ReadOutcome, Replies};
use crate::io::{FileRange, FileRing};
use crate::protocol::batch::BatchHeader;
use crate::storage::{Located, Log};
pub use consumers::ConsumerReads;
pub use followers::FollowerFetches;
pub use loader::{Loaded, Loader};

/// A write up to this size goes to those who wait straight from memory.
const RECENT_UP_TO: usize = 32 << 10;

pub struct ReadContext<'a> {
    pub state: &'a State,
    pub loader: &'a mut Loader,
    pub broker: &'a Broker,
    pub jobs: &'a Jobs,
    pub ring: &'a mut FileRing<Issuer>,
    pub replies: &'a mut Replies,
}

fn outcome(state: &State, records: Option<Located>, recent: Option<Bytes>) -> ReadOutcome {
    ReadOutcome {
        high_watermark: state.high_watermark(),
        last_stable_offset: state.last_stable_offset(),
        aborted: Vec::new(),
        log_start_offset: state.log.start_offset(),
        records,
        recent,
        redirect: None,
    }
}

/// Where the write that has just completed is, if it is small enough to be sent from memory.
fn locate_recent(log: &Log, bytes: &Bytes) -> Option<Located> {
    let (file, end) = log.append_target().filter(|_| bytes.len() <= RECENT_UP_TO)?;
    let range = FileRange { file: file.clone(), position: end - bytes.len() as u64, len: bytes.len() };
    let first_batch_len = BatchHeader::parse(bytes).ok()?.size;
    Some(Located { range, first_batch_len, available: bytes.len() as u64 })
}
