//! What a `read_committed` consumer would see on any replica, held against what the applications did.

use std::collections::BTreeMap;

use super::{Payload, Write};
use crate::cluster::metadata::PartitionId;
use crate::simulation::{Outcome, World};

#[derive(Default)]
pub struct Verdicts {
    attempts: BTreeMap<u64, Attempt>,
}

#[derive(Default)]
struct Attempt {
    /// Each with the offset at which it has been read.
    values: BTreeMap<u64, Option<i64>>,
    /// Its application has asked to commit it.
    is_allowed: bool,
    /// As its application was told, or as a consumer has found.
    is_committed: Option<bool>,
}

impl Attempt {
    fn settle(&mut self, number: u64, is_committed: bool) -> Outcome {
        match *self.is_committed.get_or_insert(is_committed) == is_committed {
            true => Ok(()),
            false => Err(format!("transaction {number} is committed and aborted")),
        }
    }
}

impl Verdicts {
    pub(super) fn expect(&mut self, attempt: u64, value: u64) {
        self.attempts.entry(attempt).or_default().values.insert(value, None);
    }

    pub(super) fn allow(&mut self, attempt: u64) {
        self.attempts.entry(attempt).or_default().is_allowed = true;
    }

    pub(super) fn confirm(&mut self, attempt: u64) -> Outcome {
        self.attempts.entry(attempt).or_default().settle(attempt, true)
    }

    fn see(&mut self, write: &Write, offset: i64, is_read: bool) -> Outcome {
        let (number, attempt) = (write.attempt, self.attempts.entry(write.attempt).or_default());
        if is_read && !attempt.is_allowed {
            return Err(format!("transaction {number} is read, though nobody has committed it"));
        }
        if is_read && *attempt.values.entry(write.value).or_default().get_or_insert(offset) != offset {
            return Err(format!("transaction {number} has a record twice"));
        }
        attempt.settle(number, is_read)
    }

    /// For when every log is stable to its end. Returns how many transactions were committed.
    pub fn conclude(&self) -> Result<usize, String> {
        let committed = || self.attempts.iter().filter(|(_, attempt)| attempt.is_committed == Some(true));
        match committed().find(|(_, attempt)| attempt.values.values().any(Option::is_none)) {
            Some((number, _)) => Err(format!("transaction {number} is committed, and lacks a record")),
            None => Ok(committed().count()),
        }
    }
}

impl World {
    pub(super) fn judge(&mut self, at: usize, id: PartitionId) -> Outcome {
        let machine = &mut self.machines[at];
        let replica = machine.process.as_mut().and_then(|process| process.replicas.get_mut(&id));
        let Some((replica, log)) = replica.zip(machine.disk.logs.get(&id)) else { return Ok(()) };
        let (ledger, watermark) = (&mut replica.ledger, replica.state.high_watermark());
        ledger.producers.committed_to(watermark);
        let stable = ledger.stable_offset(watermark);
        for offset in std::mem::replace(&mut ledger.judged, stable)..stable {
            if let Some(Payload::Write(write)) = self.payloads.get(&log.batches[offset as usize].value) {
                let mut aborted = ledger.aborted.iter().filter(|one| one.producer_id == write.producer.id);
                self.verdicts.see(
                    write,
                    offset,
                    !aborted.any(|one| (one.first_offset..one.marker_offset).contains(&offset)),
                )?;
            }
        }
        Ok(())
    }
}
