//! Which leader wrote which part of a log. It follows from the batches alone.

use crate::broker::reply::EpochEnd;
use crate::protocol::wire::{Malformed, Reader, Writer};

pub const NO_EPOCH: i32 = -1;
/// Beyond this many the oldest is forgotten, and a follower that is still in it copies the log anew.
const MAX_EPOCHS: usize = 10_000;

/// Each epoch that has a batch, with the offset at which the one before it ends. Both ascend.
///
/// A gap that compaction has left counts towards the epoch after it. Read from the batches alone, an epoch may
/// therefore seem to end too early, but never too late, which would hide a divergence. A follower keeps the
/// ends exact by putting an empty batch at each that lies in a gap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LeaderEpochs {
    starts: Vec<(i32, i64)>,
    /// Where the first epoch that was forgotten for want of room began.
    forgotten_from: Option<i64>,
}

impl LeaderEpochs {
    /// Takes in a batch of `epoch` that was appended to a log that ended at `log_end`.
    #[inline]
    pub fn record(&mut self, epoch: i32, log_end: i64) {
        if epoch > self.last() {
            if self.starts.len() == MAX_EPOCHS {
                self.forgotten_from.get_or_insert(self.starts.remove(0).1);
            }
            self.starts.push((epoch, log_end));
            assert!(self.starts.len() <= MAX_EPOCHS);
        }
    }

    /// The epoch of the last batch, or [`NO_EPOCH`].
    pub fn last(&self) -> i32 {
        self.starts.last().map_or(NO_EPOCH, |(epoch, _)| *epoch)
    }

    /// The epoch that `offset` belongs to, if the log has a batch there or before.
    pub fn at(&self, offset: i64) -> Option<i32> {
        self.starts[..self.starts.partition_point(|(_, start)| *start <= offset)].last().map(|entry| entry.0)
    }

    /// The epoch that `offset` belongs to and all later ones, each with its start.
    pub fn starts_from(&self, offset: i64) -> &[(i32, i64)] {
        &self.starts[self.starts.partition_point(|(_, start)| *start <= offset).saturating_sub(1)..]
    }

    /// The latest epoch up to `epoch`, and its end. One before all that are known ends where they begin.
    pub fn end_of(&self, epoch: i32, log_end: i64) -> EpochEnd {
        let next = self.starts.partition_point(|(other, _)| *other <= epoch);
        let end_offset = self.starts.get(next).map_or(log_end, |(_, start)| *start);
        match self.starts[..next].last() {
            Some(&(epoch, _)) => EpochEnd { epoch, end_offset },
            None => EpochEnd { epoch, end_offset: self.forgotten_from.unwrap_or(end_offset).min(end_offset) },
        }
    }

    /// The log has been truncated, and now ends at `log_end`.
    pub fn truncate(&mut self, log_end: i64) {
        self.starts.truncate(self.starts.partition_point(|(_, start)| *start < log_end));
    }

    /// Forgets the epochs that end before `log_start`.
    pub fn forget_before(&mut self, log_start: i64) {
        let begun = self.starts.partition_point(|(_, start)| *start < log_start);
        if begun > 0 {
            self.starts.drain(..begun - 1);
            self.forgotten_from = None;
        }
    }

    pub fn write(&self, writer: &mut Writer) {
        assert!(self.starts.is_sorted_by(|a, b| a.0 < b.0), "leader epochs ascend");
        writer.i64(self.forgotten_from.unwrap_or(-1));
        writer.array_len(self.starts.len());
        for &(epoch, start) in &self.starts {
            writer.i32(epoch);
            writer.i64(start);
        }
    }

    pub fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        let mut epochs =
            Self { starts: Vec::new(), forgotten_from: Some(reader.i64()?).filter(|at| *at >= 0) };
        for _ in 0..reader.array_len()? {
            epochs.record(reader.i32()?, reader.i64()?);
        }
        Ok(epochs)
    }
}
