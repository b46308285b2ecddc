//! Transactions: their coordinator, and the gate at which a partition checks that it is part of one.
//!
//! A [`Coordinator`] holds the transactional ids of one partition of `__transaction_state`. As with groups, its
//! state changes as its records are made, so a reply or an [`Order`] may leave only once every record before it
//! is committed. A new coordinator builds itself from the log, and orders the markers of what was decided.
//!
//! Each transaction of an id has a number. It goes to a partition with the [`Verified`] and with the marker, so
//! that neither a late batch nor a late marker passes for part of the next transaction, even where the
//! producer's epoch stays the same.

mod coordinator;
mod delivery;
mod gate;
mod record;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use coordinator::{Around, Coordinator};
pub use delivery::Delivery;
pub use gate::{Gate, Passage};
pub use record::decode as decode_record;

use crate::broker::coordinator::group::Waiter;
use crate::broker::reply::Verified;
use crate::protocol::ErrorCode;
use crate::protocol::marker::{Marker, Producer};

/// By topic name, as Kafka stores them.
pub type Partitions = BTreeMap<String, BTreeSet<i32>>;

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
pub struct Enlistment {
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
    Enlist(Enlistment),
    End {
        id: Arc<str>,
        producer: Producer,
        commits: bool,
        bumps: bool,
        spare_id: i64,
    },
    /// Every marker of the order with this number is committed.
    Marked {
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
            Self::Init { id, .. } | Self::End { id, .. } | Self::Marked { id, .. } | Self::Describe(id) => id,
            Self::Enlist(enlistment) => &enlistment.id,
            Self::List => "",
        }
    }
}

/// The markers that are to end a transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Order {
    pub id: Arc<str>,
    pub number: i64,
    pub marker: Marker,
    pub partitions: Partitions,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Done,
    /// What the producer goes on with.
    Producer(Producer),
    Verified(Verified),
    Transactions(Vec<(Arc<str>, Transaction)>),
    /// For [`NOBODY`].
    Order(Box<Order>),
}

pub type Reply = Result<Answer, ErrorCode>;
pub type Effects = crate::broker::coordinator::group::Effects<Reply>;

/// Stands in for the waiter of a reply that answers no request.
pub const NOBODY: Waiter = Waiter(0);
/// A producer with this epoch gets a new id in place of the next. The last epoch is kept for markers.
pub const LAST_EPOCH: i16 = i16::MAX - 1;
