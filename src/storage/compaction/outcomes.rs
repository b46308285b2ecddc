//! What a pass knows of transactions: which were aborted, and which still have records in the log.

use std::collections::BTreeSet;

use crate::protocol::batch::BatchHeader;
use crate::protocol::marker::Aborted;
use crate::storage::aborted::Window;

#[derive(Default)]
pub struct Outcomes {
    /// By producer and offset.
    aborted: Vec<Aborted>,
    /// Nothing is known of the transactions from this offset on.
    pub known_to: i64,
    /// The producers of which a batch has stayed since their last marker.
    with_records: BTreeSet<i64>,
    at_segment_start: BTreeSet<i64>,
}

impl Outcomes {
    pub fn new(Window { to, mut aborted, .. }: Window) -> Self {
        aborted.sort_unstable_by_key(|one| (one.producer_id, one.first_offset));
        Self { aborted, known_to: to, ..Self::default() }
    }

    pub fn is_aborted(&self, batch: &BatchHeader) -> bool {
        let begun = self.aborted.partition_point(|one| {
            (one.producer_id, one.first_offset) <= (batch.producer_id, batch.base_offset)
        });
        let is_its_own =
            |one: &Aborted| one.producer_id == batch.producer_id && batch.base_offset < one.marker_offset;
        batch.is_transactional() && self.aborted[..begun].last().is_some_and(is_its_own)
    }

    pub fn keep(&mut self, batch: &BatchHeader) {
        self.with_records.extend(batch.is_transactional().then_some(batch.producer_id));
    }

    /// Takes in a marker, and returns whether any record of its transaction is left.
    pub fn end(&mut self, marker: &BatchHeader) -> bool {
        self.with_records.remove(&marker.producer_id)
    }

    pub fn begin_segment(&mut self) {
        self.at_segment_start.clone_from(&self.with_records);
    }

    /// The segment is read again from its start.
    pub fn rewind(&mut self) {
        self.with_records.clone_from(&self.at_segment_start);
    }
}
