//! What a partition's log has been given and has promised, and the check of what a start finds against that.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::Promises;
use super::partition::Partition;
use crate::storage::{LogError, LogHistory, Stop, SyncedRange};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// This and the epoch are those of its batch.
    pub base_offset: i64,
    pub epoch: i32,
    pub key: u8,
    /// No two records have the same.
    pub value: u64,
}

/// By offset.
pub type Records = BTreeMap<i64, Record>;

#[derive(Clone, Default)]
pub struct History {
    /// With those that are being written, and those that compaction has removed.
    records: Records,
    /// What the log had before each truncation since its last sync.
    superseded: Vec<Records>,
    /// The log ends no earlier after a kill, and after a power cut.
    written_end: i64,
    durable_end: i64,
    /// Nothing before it is truncated, and nothing after it compacted or deleted.
    committed_end: i64,
    /// The log starts between these two.
    durable_start: i64,
    deleted_before: i64,
    epoch: i32,
    has_folder: bool,
    /// Until a checkpoint has the new start.
    is_starting_over: bool,
    /// Starting over removes the newest segments first, with the records that have replaced earlier ones.
    given_up_before: i64,
    stop: Stop,
}

impl Promises for History {
    fn start(history: &RefCell<Self>, steps: usize) -> Result<(), LogError> {
        Partition::open(history)?.work(steps)
    }

    fn lose_power(&mut self) {
        self.written_end = self.durable_end;
        if self.stop != Stop::Closed {
            self.stop = Stop::Unknown;
        }
    }
}

impl History {
    pub fn epoch(&self) -> i32 {
        self.epoch
    }

    pub fn committed_end(&self) -> i64 {
        self.committed_end
    }

    pub fn has_folder(&self) -> bool {
        self.has_folder
    }

    pub fn is_durable_up_to(&self, end: i64) -> bool {
        self.durable_end == end && self.superseded.is_empty()
    }

    /// What the broker's shutdown record would say.
    pub fn past(&self) -> LogHistory {
        let end_offset = self.committed_end.min(self.durable_end);
        let held = SyncedRange { start_offset: self.durable_start, end_offset, last_epoch: -1 };
        let held = Some(held).filter(|held| held.start_offset < held.end_offset && !self.is_starting_over);
        LogHistory { stop: self.stop, held, is_replicated: true, leader_epoch: Some(self.epoch) }
    }

    pub fn batch_start(&self, offset: i64) -> Option<i64> {
        self.records.get(&offset).map(|record| record.base_offset)
    }

    /// The epoch of the record before `end`.
    pub fn epoch_before(&self, end: i64) -> Option<i32> {
        self.records.get(&(end - 1)).map(|record| record.epoch)
    }

    /// Checks that a start has found the beginning of a log that once existed, and all that was promised of it.
    pub fn reopened(&mut self, start: i64, end: i64, found: &Records) {
        assert!(end >= self.written_end, "the log ends at {end}, before {}", self.written_end);
        let allowed = self.durable_start..=self.deleted_before;
        assert!(allowed.contains(&start), "the log starts at {start}, outside {allowed:?}");
        let explains = |records: &&Records| {
            let is_replaced = |offset, key| {
                found.range(offset..self.committed_end.max(offset)).any(|(_, later)| later.key == key)
            };
            (start..end).all(|offset| match (records.get(&offset), found.get(&offset)) {
                (Some(record), None) => offset < self.given_up_before || is_replaced(offset, record.key),
                (record, found) => record.is_some() && record == found,
            })
        };
        let source = [&self.records].into_iter().chain(&self.superseded).find(explains);
        let source = source.unwrap_or_else(|| panic!("{start}..{end} has {found:?}, not {:?}", self.records));
        let records = source.range(..end).map(|(offset, record)| (*offset, *record)).collect();
        self.supersede(records);
        (self.written_end, self.committed_end) = (end, self.committed_end.min(end));
        (self.has_folder, self.stop) = (true, Stop::Killed);
    }

    /// A new leader writes what follows.
    fn supersede(&mut self, records: Records) {
        if records != self.records {
            self.superseded.push(std::mem::replace(&mut self.records, records));
            self.epoch += 1;
        }
    }

    pub fn begin_append(&mut self, records: Records) {
        self.records.extend(records);
    }

    pub fn appended(&mut self, end: i64) {
        self.written_end = end;
    }

    pub fn synced(&mut self) {
        self.durable_end = self.written_end;
        self.superseded.clear();
    }

    pub fn commit(&mut self, end: i64) {
        self.committed_end = self.committed_end.max(end);
    }

    pub fn begin_deletion(&mut self, before: i64) {
        self.deleted_before = self.deleted_before.max(before);
    }

    pub fn stored_start(&mut self, start: i64) {
        (self.durable_start, self.is_starting_over) = (start, false);
    }

    pub fn begin_truncation(&mut self, end: i64) {
        self.supersede(self.records.range(..end).map(|(offset, record)| (*offset, *record)).collect());
        (self.written_end, self.durable_end) = (self.written_end.min(end), self.durable_end.min(end));
    }

    /// The leader has deleted all that the log has, so nothing is promised of that any more.
    pub fn begin_starting_over(&mut self, offset: i64) {
        self.begin_truncation(0);
        (self.durable_start, self.is_starting_over) = (0, true);
        self.given_up_before = self.given_up_before.max(offset);
        self.begin_deletion(offset);
    }

    pub fn closed(&mut self) {
        self.durable_end = self.written_end;
        self.stop = Stop::Closed;
    }
}
