//! The batches of idempotent producers that a connection has refused before any partition saw them.
//!
//! A partition that knows nothing of their producer would take the next batch, which the client may have sent
//! before it heard of the refusal. So that batch goes to the partition with `follows_refusal` set.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use crate::protocol::batch::BatchHeader;
use crate::protocol::produce::TopicField;

/// Beyond this many the connection closes, which drops the requests that are on their way.
const MAX_REFUSALS: usize = 4096;
/// No producer has this many requests in flight, so by then it has heard of the refusal.
const REMEMBERED_REQUESTS: u64 = 128;

#[derive(Default)]
pub struct Refusals {
    /// The highest sequence since the refusal, by a hash of the partition, the producer and its epoch.
    sequences: BTreeMap<u64, i32>,
    last_request: u64,
}

/// One batch's place among those of its producer for its partition.
#[derive(Clone, Copy)]
pub struct Place {
    key: u64,
    sequence: i32,
}

impl Place {
    /// `None` unless `records` start with the header of an idempotent batch.
    pub fn of(topic: &TopicField, index: i32, records: &[u8]) -> Option<Self> {
        let batch = BatchHeader::parse(records).ok().filter(BatchHeader::has_producer_id)?;
        let topic = match topic {
            TopicField::Name(name) => &name[..],
            TopicField::Id(id) => id.as_bytes(),
        };
        let key = FixedState::default().hash_one((topic, index, batch.producer_id, batch.producer_epoch));
        Some(Self { key, sequence: batch.base_sequence })
    }
}

impl Refusals {
    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.sequences.len() >= MAX_REFUSALS
    }

    pub fn add(&mut self, Place { key, sequence }: Place, request: u64) {
        if !self.is_full() {
            self.sequences.insert(key, sequence);
            self.last_request = request;
        }
    }

    /// Whether the batch comes after a refused one. A client that sends any of them again has heard of the refusal.
    pub fn is_overtaken_by(&mut self, Place { key, sequence }: Place) -> bool {
        let is_later = self.sequences.remove(&key).is_some_and(|last| sequence > last);
        if is_later {
            self.sequences.insert(key, sequence);
        }
        is_later
    }

    #[inline]
    pub fn expire(&mut self, request: u64) {
        if !self.is_empty() && request > self.last_request + REMEMBERED_REQUESTS {
            self.sequences.clear();
        }
    }
}
