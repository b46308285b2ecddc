//! Offsets that transactions have written and not yet ended.
//!
//! Of two commits of a partition the later in the log wins, whichever ends first, since compaction keeps that one.

use std::collections::BTreeMap;

use super::offsets::{Committed, offset_bytes};

type Key = (String, i32);

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Pending {
    /// In the order of the log, each with its producer's id. `None` once a later record has taken effect.
    by_partition: BTreeMap<Key, Vec<(i64, Option<Committed>)>>,
    bytes: usize,
}

fn bytes_of(group: &str, topic: &str, committed: &Option<Committed>) -> usize {
    offset_bytes(group, topic, committed.as_ref().map_or("", |committed| &committed.metadata))
}

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.by_partition.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has(&self, topic: &str, partition: i32) -> bool {
        !self.is_empty() && self.by_partition.contains_key(&(topic.to_owned(), partition))
    }

    /// Those that may yet take effect.
    pub fn live(&self) -> impl Iterator<Item = (&str, i32, &Committed)> {
        self.by_partition.iter().flat_map(|((topic, partition), writes)| {
            writes.iter().filter_map(|(_, committed)| Some((topic.as_str(), *partition, committed.as_ref()?)))
        })
    }

    pub fn add(&mut self, group: &str, key: Key, producer_id: i64, committed: Option<Committed>) {
        self.bytes += bytes_of(group, &key.0, &committed);
        let writes = self.by_partition.entry(key.clone()).or_default();
        for (_, old) in writes.extract_if(.., |(id, _)| *id == producer_id) {
            self.bytes -= bytes_of(group, &key.0, &old);
        }
        writes.push((producer_id, committed));
    }

    /// A record outside any transaction has taken effect.
    pub fn overrule(&mut self, topic: &str, partition: i32) {
        if !self.is_empty()
            && let Some(writes) = self.by_partition.get_mut(&(topic.to_owned(), partition))
        {
            self.bytes -= overrule(writes);
        }
    }

    /// Forgets the producer's offsets, and returns those that take effect.
    pub fn end(&mut self, group: &str, producer_id: i64, commits: bool) -> Vec<(Key, Committed)> {
        let mut effective = Vec::new();
        self.by_partition.retain(|key, writes| {
            let Some(position) = writes.iter().position(|(id, _)| *id == producer_id) else { return true };
            let (_, committed) = writes.remove(position);
            self.bytes -= bytes_of(group, &key.0, &committed);
            if let Some(committed) = committed.filter(|_| commits) {
                self.bytes -= overrule(&mut writes[..position]);
                effective.push((key.clone(), committed));
            }
            !writes.is_empty()
        });
        effective
    }
}

/// Returns the bytes that this frees.
fn overrule(writes: &mut [(i64, Option<Committed>)]) -> usize {
    let overruled = writes.iter_mut().filter_map(|(_, committed)| committed.take());
    overruled.map(|committed| committed.metadata.len()).sum()
}
