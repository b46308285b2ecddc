//! Which producers may have written to a log without being in its producer state. It errs towards naming too many.
//!
//! A producer id is a broker's epoch and a count, so the highest that was forgotten of each epoch stands for all
//! before it, and producers that began later are known to be new.

use std::collections::BTreeMap;

use crate::protocol::batch::BatchHeader;
use crate::protocol::wire::{Malformed, Reader, Writer};

/// Beyond this many broker epochs, all the ids of the oldest count as forgotten.
const MAX_EPOCHS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Forgotten {
    /// The offset after the last batch that was seen.
    seen_to: i64,
    /// Every id up to this one.
    all_to: i64,
    /// The highest id of each broker epoch.
    highest: BTreeMap<i64, i64>,
}

impl Default for Forgotten {
    fn default() -> Self {
        Self { seen_to: 0, all_to: -1, highest: BTreeMap::new() }
    }
}

impl Forgotten {
    /// Whether the producer may have written to the log, which ends at `log_end`.
    pub fn may_include(&self, id: i64, log_end: i64) -> bool {
        let is_named = id <= self.all_to || self.highest.get(&(id >> 32)).is_some_and(|last| id <= *last);
        log_end > 0 && (is_named || log_end > self.seen_to)
    }

    pub fn add(&mut self, id: i64) {
        let highest = self.highest.entry(id >> 32).or_insert(id);
        *highest = id.max(*highest);
        if self.highest.len() > MAX_EPOCHS
            && let Some((_, oldest)) = self.highest.pop_first()
        {
            self.all_to = self.all_to.max(oldest);
        }
    }

    /// Takes in each batch of the log. Anyone may have written what retention or compaction took before it was seen.
    #[inline]
    pub fn see(&mut self, batch: &BatchHeader) {
        if batch.base_offset > self.seen_to || (batch.record_count == 0 && !batch.has_producer_id()) {
            self.all_to = i64::MAX;
        }
        self.seen_to = batch.next_offset();
    }

    pub fn truncate(&mut self, log_end: i64) {
        self.seen_to = self.seen_to.min(log_end);
    }

    pub fn write(&self, writer: &mut Writer) {
        writer.i64(self.seen_to);
        writer.i64(self.all_to);
        writer.array_len(self.highest.len());
        self.highest.values().for_each(|id| writer.i64(*id));
    }

    /// Release 0.1.0 neither writes nor reads this end of a snapshot. Without it, no batch counts as seen.
    pub fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        if reader.clone().rest().is_empty() {
            return Ok(Self::default());
        }
        let mut forgotten = Self { seen_to: reader.i64()?, all_to: reader.i64()?, highest: BTreeMap::new() };
        for _ in 0..reader.array_len()? {
            forgotten.add(reader.i64()?);
        }
        Ok(forgotten)
    }
}
