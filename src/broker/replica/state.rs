//! A replica's log and what follows from it, which all its parts may read.
//!
//! No part gets a `&mut State`. One that changes a piece of it is handed that piece by the replica.

use super::aborts::Aborts;
use super::rules::{Producers, Replication};
use super::stored::{self, Derived};
use super::truncation::Truncation;
use crate::broker::ids::PartitionKey;
use crate::cluster::metadata::PartitionId;
use crate::config::TopicSettings;
use crate::storage::{Log, LogError, SyncedRange};

/// What the catalog says of a replica.
#[derive(Default)]
pub struct Assignment {
    /// Known from the first catalog on.
    pub id: Option<PartitionId>,
    /// The partition has other replicas. Without any, a write commits itself.
    pub is_replicated: bool,
    /// It holds the records of a coordinator.
    pub is_internal: bool,
    pub is_throttled_as_leader: bool,
    pub is_throttled_as_follower: bool,
}

pub struct State {
    pub key: PartitionKey,
    pub assignment: Assignment,
    pub settings: TopicSettings,
    pub log: Log,
    pub replication: Replication,
    pub producers: Producers,
    pub aborts: Aborts,
    pub truncation: Truncation,
    /// A write or a sync has failed in a way that only a restart can sort out. Reads go on.
    pub has_failed: bool,
    /// It is handed back once its I/O has ended, and starts no more.
    pub is_leaving: bool,
}

impl State {
    #[inline]
    pub fn high_watermark(&self) -> i64 {
        self.replication.high_watermark()
    }

    #[inline]
    pub fn last_stable_offset(&self) -> i64 {
        let high_watermark = self.high_watermark();
        let stable = self.producers.stable_offset(high_watermark).min(self.aborts.known_before());
        stable.max(self.log.start_offset()).min(high_watermark)
    }

    /// Whether it has holes, or a state that has yet to be read again after their repair.
    #[inline]
    pub fn is_damaged(&self) -> bool {
        self.log.has_holes() || self.log.is_state_partial()
    }

    #[inline]
    pub fn needs_replay(&self) -> bool {
        self.log.is_state_partial() && !self.log.has_holes()
    }

    #[inline]
    pub fn is_truncating_deeply(&self) -> bool {
        self.truncation.is_deep(&self.log, &self.producers)
    }

    /// Whether work in the background has to end, and none may begin.
    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.has_failed || self.is_leaving || self.is_truncating_deeply()
    }

    /// An offset in the segment that `error` names. Any other file may be missing with the whole folder.
    pub fn offset_named_by(&self, error: &LogError) -> Option<i64> {
        let last = self.log.end_offset() - 1;
        let named = self.log.segment_named_by(error).filter(|offset| *offset <= last);
        named.or(error.is_not_found().then_some(last))
    }

    /// What the folder holds, given that it is synced up to `synced`.
    pub fn synced_range(&self, synced: i64) -> SyncedRange {
        let committed = self.replication.committed();
        let last = committed.and_then(|committed| self.replication.point_at(committed.offset.min(synced)));
        let start_offset = self.log.stored_start_offset();
        let (last_epoch, end_offset) = last.map_or((-1, start_offset), |last| (last.epoch, last.offset));
        SyncedRange { start_offset, end_offset, last_epoch }
    }

    pub fn derived(&self) -> Derived {
        let (producers, epochs) = (self.producers.clone(), self.replication.epochs().clone());
        Derived {
            producers,
            aborted: self.aborts.index().clone(),
            epochs,
            log_end: Some(self.log.end_offset()),
        }
    }

    /// What a checkpoint at the end of the log stores.
    pub fn snapshot(&self) -> Vec<u8> {
        let log_end = self.log.end_offset();
        assert_eq!(
            self.replication.log_end(),
            log_end,
            "replication has heard of every write and truncation"
        );
        stored::snapshot(&self.producers, self.aborts.index(), self.replication.epochs(), Some(log_end))
    }
}
