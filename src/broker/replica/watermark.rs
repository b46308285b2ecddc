//! Who knows of a replica's high watermark: its readers, its file, and the broker's clean-shutdown record.

use super::broker::Broker;
use super::effect::{Effect, Effects};
use super::jobs::{JobDone, JobKind, Jobs};
use super::state::State;
use crate::storage::{LogError, SyncedRange, Watermark};

/// How soon a watermark that has moved is stored.
const STORE_MS: i64 = 2000;

pub struct Watermarks {
    /// What readers and producers have been told of.
    announced: i64,
    /// What the file has, or -1 if that is not known.
    stored: i64,
    store_at: Option<i64>,
    is_storing: bool,
    /// The log's start and the end of what is committed and synced, as the clean-shutdown record has them.
    noted: (i64, i64),
    is_note_due: bool,
}

fn offsets_to_note(state: &State, synced: i64) -> (i64, i64) {
    (state.log.stored_start_offset(), state.high_watermark().min(synced))
}

impl Watermarks {
    pub fn new(announced: i64, stored: i64, noted: Option<SyncedRange>) -> Self {
        let noted = noted.map_or((0, 0), |range| (range.start_offset, range.end_offset));
        Self { announced, stored, store_at: None, is_storing: false, noted, is_note_due: false }
    }

    pub fn stored(&self) -> i64 {
        self.stored
    }

    pub fn is_idle(&self) -> bool {
        !self.is_storing
    }

    pub fn next_wake(&self) -> Option<i64> {
        self.store_at
    }

    /// Returns whether it differs from the last that was announced.
    #[inline]
    pub fn announce(&mut self, high_watermark: i64) -> bool {
        std::mem::replace(&mut self.announced, high_watermark) != high_watermark
    }

    pub fn store_at_once(&mut self) {
        self.store_at = Some(0);
    }

    /// One that has fallen is stored without delay.
    pub fn store_if_due(&mut self, now: i64, state: &State, jobs: &Jobs) {
        let offset = state.high_watermark();
        if offset == self.stored || state.is_leaving || state.has_failed {
            self.store_at = None;
        } else if !self.is_storing
            && (*self.store_at.get_or_insert(now + STORE_MS) <= now || offset < self.stored)
        {
            (self.store_at, self.is_storing) = (None, true);
            let job = state
                .log
                .watermark_job(Watermark { offset, epoch: state.replication.epochs().at(offset - 1) });
            jobs.run(JobKind::Background, state.key, move || JobDone::WatermarkStored(job()));
        }
    }

    pub fn store_ended(&mut self, outcome: Result<i64, LogError>) -> Result<(), LogError> {
        assert!(std::mem::take(&mut self.is_storing), "a watermark is stored once");
        self.stored = *outcome.as_ref().unwrap_or(&-1);
        outcome.map(drop)
    }

    /// The log is durable up to `synced`.
    #[inline]
    pub fn ask_for_note(&mut self, synced: i64, state: &State, broker: &Broker, effects: &mut Effects) {
        let has_role = || state.replication.is_leader() || state.replication.followed().is_some();
        let has_moved = !self.is_note_due && self.noted != offsets_to_note(state, synced);
        if has_moved && has_role() && broker.catalog.image.verifies_logs() {
            self.is_note_due = true;
            effects.push_back((state.key, Effect::NoteSyncedRange));
        }
    }

    pub fn take_note(&mut self, synced: i64, state: &State) -> SyncedRange {
        (self.noted, self.is_note_due) = (offsets_to_note(state, synced), false);
        state.synced_range(synced)
    }
}
