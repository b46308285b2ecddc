//! The transaction coordinator: the transactional ids of one partition of `__transaction_state`. One that is
//! loaded from the log has the markers of every decided transaction written again.
//!
//! Each transaction of an id has a number. It goes to a partition with the [`Verified`] and with the marker, so
//! that neither a late batch nor a late marker passes for part of the next transaction, even where the
//! producer's epoch stays the same.

mod coordinator;
mod record;
mod rules;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use coordinator::Coordinator;
pub use record::decode as decode_record;

use super::state_machine::{self, Partitions};
use crate::broker::reply::Verified;
use crate::protocol::ErrorCode;
use crate::protocol::marker::Producer;

/// In the order of Kafka's numbers for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Empty,
    Ongoing,
    PrepareCommit,
    PrepareAbort,
    CompleteCommit,
    CompleteAbort,
}

impl State {
    pub const ALL: [Self; 6] = [
        Self::Empty,
        Self::Ongoing,
        Self::PrepareCommit,
        Self::PrepareAbort,
        Self::CompleteCommit,
        Self::CompleteAbort,
    ];

    fn is_prepared(self) -> bool {
        matches!(self, Self::PrepareCommit | Self::PrepareAbort)
    }

    /// Whether some partition may still lack its marker.
    pub fn is_open(self) -> bool {
        self == Self::Ongoing || self.is_prepared()
    }

    /// An open transaction ends only through a decision, and a decision is never changed.
    fn may_become(self, next: Self) -> bool {
        match self {
            Self::PrepareCommit => next == Self::CompleteCommit,
            Self::PrepareAbort => next == Self::CompleteAbort,
            Self::Ongoing => next.is_open(),
            _ => next != Self::PrepareCommit,
        }
    }

    fn commits(self) -> bool {
        matches!(self, Self::PrepareCommit | Self::CompleteCommit)
    }
}

/// All that is stored of a transactional id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transaction {
    pub producer: Producer,
    pub timeout_ms: i32,
    pub state: State,
    pub partitions: Partitions,
    /// By the wall clock. -1 in the state `Empty`.
    pub started_at: i64,
    updated_at: i64,
    number: i64,
    /// The epoch before the last bump, if its producer may ask for that bump again. Else -1.
    last_epoch: i16,
    /// The producer ids before and after one whose epochs have run out. Else -1.
    previous_id: i64,
    next_id: i64,
    /// Its end raises the epoch (KIP-890).
    pub bumps: bool,
}

/// Asks that partitions be part of a transaction, or only whether they are.
#[derive(Clone, Debug)]
pub struct AddPartitions {
    pub id: Arc<str>,
    pub producer: Producer,
    pub partitions: Vec<(String, i32)>,
    pub verify_only: bool,
}

/// A `spare_id` is a producer id that nobody has had.
#[derive(Clone, Debug)]
pub enum Request {
    Init {
        id: Arc<str>,
        timeout_ms: i32,
        expected: Option<Producer>,
        spare_id: i64,
    },
    AddPartitions(AddPartitions),
    End {
        id: Arc<str>,
        producer: Producer,
        commits: bool,
        bumps: bool,
        spare_id: i64,
    },
    /// Every marker of the transaction with this number is committed.
    MarkersWritten {
        id: Arc<str>,
        number: i64,
    },
    Describe(Arc<str>),
    /// Every id of the coordinator, without its partitions.
    List,
}

impl Request {
    pub fn id(&self) -> &str {
        match self {
            Self::Init { id, .. }
            | Self::End { id, .. }
            | Self::MarkersWritten { id, .. }
            | Self::Describe(id) => id,
            Self::AddPartitions(request) => &request.id,
            Self::List => "",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Done,
    /// What the producer goes on with.
    Producer(Producer),
    Verified(Verified),
    Transactions(Vec<(Arc<str>, Transaction)>),
}

pub type Reply = Result<Answer, ErrorCode>;
type Effects = state_machine::Effects<Reply>;

/// A producer with this epoch gets a new id in place of the next. The last epoch is kept for markers.
pub const LAST_EPOCH: i16 = i16::MAX - 1;
