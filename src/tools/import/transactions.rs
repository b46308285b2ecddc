//! What Kafka's coordinators knew of transactions, and so what becomes of one that a partition has open.
//!
//! spool's coordinators load the same records, so they finish whatever those describe: they send the markers
//! of what was decided, and abort at its timeout what its producer does not end. Only the rest needs a marker
//! from the import.

use std::collections::BTreeMap;

use crate::broker::coordinator::transaction::{self, State, Transaction};
use crate::protocol::marker::Producer;
use crate::protocol::wire::Malformed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    LeftToCoordinator,
    /// The coordinator has completed its commit, so the marker was lost with the tail of the log.
    Committed,
    Hanging,
}

#[derive(Default)]
pub struct Transactions {
    by_id: BTreeMap<String, Transaction>,
    /// Filled by [`Self::merge`].
    by_producer: BTreeMap<i64, String>,
}

impl Transactions {
    pub fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed> {
        match transaction::decode_record(key, value)? {
            Some((id, Some(transaction))) => drop(self.by_id.insert(id.to_owned(), transaction)),
            Some((id, None)) => drop(self.by_id.remove(id)),
            None => {}
        }
        Ok(())
    }

    /// Adds the transactional ids of one whole partition of `__transaction_state`.
    pub fn merge(&mut self, other: Self) {
        self.by_producer.extend(other.by_id.iter().map(|(id, one)| (one.producer.id, id.clone())));
        self.by_id.extend(other.by_id);
    }

    /// The ids whose transaction nobody had ended.
    pub fn open(&self) -> Vec<&str> {
        self.by_id.iter().filter(|(_, one)| one.state == State::Ongoing).map(|(id, _)| id.as_str()).collect()
    }

    /// What becomes of the transaction that `producer` has open in a partition.
    pub fn resolution(&self, producer: Producer, topic: &str, index: i32) -> Resolution {
        let Some(known) = self.by_producer.get(&producer.id).map(|id| &self.by_id[id]) else {
            return Resolution::Hanging;
        };
        let has_partition = known.partitions.get(topic).is_some_and(|indexes| indexes.contains(&index));
        match (known.state, i32::from(known.producer.epoch) - i32::from(producer.epoch)) {
            (State::Ongoing, 0) | (State::PrepareAbort, 0..) if has_partition => {
                Resolution::LeftToCoordinator
            }
            (State::PrepareCommit, bumps) if has_partition && bumps == i32::from(known.bumps) => {
                Resolution::LeftToCoordinator
            }
            // Only where each transaction has an epoch of its own is it certain which one was committed.
            (State::CompleteCommit, 1) if known.bumps => Resolution::Committed,
            _ => Resolution::Hanging,
        }
    }
}
