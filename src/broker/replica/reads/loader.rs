//! Finds records and aborted transactions for a read, and loads what is not in memory. It has one load at a time.

use std::collections::VecDeque;

use super::ReadContext;
use crate::broker::replica::aborts;
use crate::broker::replica::jobs::{Issuer, JobDone, JobKind};
use crate::broker::replica::state::State;
use crate::io::{FileOp, FileRange};
use crate::protocol::ErrorCode;
use crate::protocol::marker::Aborted;
use crate::storage::{Located, LogError, Obstacle, Reach, Warmed, Window};

/// About the most aborted transactions that a reply lists for one partition. Its records end where more would be.
const PER_FETCH: usize = 256;
/// Readers that are far behind share a few windows of this size, which are read from files.
const PER_WINDOW: usize = 4096;
const WINDOWS: usize = 4;

#[derive(Default)]
pub struct Loader {
    is_loading: bool,
    /// The base offset of the segment that is being opened.
    opening: Option<i64>,
    warmed: Warmed,
    windows: VecDeque<Window>,
    /// An offset in a segment that a read has failed on.
    suspect: Option<i64>,
}

pub enum Loaded {
    Segment,
    Bytes(FileRange, Vec<u8>),
    Aborts(Window),
}

pub fn log_failure(error: &LogError) -> ErrorCode {
    tracing::error!(target: "spool::repeated", "{error}");
    ErrorCode::KafkaStorageError
}

impl Loader {
    pub fn is_idle(&self) -> bool {
        !self.is_loading
    }

    pub fn opening(&self) -> Option<i64> {
        self.opening
    }

    #[inline]
    pub fn take_suspect(&mut self) -> Option<i64> {
        self.suspect.take()
    }

    /// Call it once no read is parked.
    pub fn forget_warmed(&mut self) {
        if !self.is_loading {
            self.warmed = Warmed::default();
        }
    }

    pub fn forget_aborts(&mut self) {
        self.windows.clear();
    }

    /// Returns the error for the reads that wait, if the load has failed.
    pub fn load_ended(&mut self, outcome: Result<Loaded, LogError>, state: &State) -> Result<(), ErrorCode> {
        assert!(std::mem::take(&mut self.is_loading), "a load ends once");
        self.opening = None;
        match outcome.map_err(|error| self.failed(&error, state))? {
            Loaded::Segment => {}
            Loaded::Bytes(range, bytes) => self.warmed.add(range, bytes),
            Loaded::Aborts(window) => {
                self.windows.truncate(WINDOWS - 1);
                self.windows.push_front(window);
            }
        }
        Ok(())
    }

    fn failed(&mut self, error: &LogError, state: &State) -> ErrorCode {
        // With holes that are known, the repair and the scrub find any others.
        if !state.log.has_holes() {
            self.suspect = self.suspect.or(state.offset_named_by(error));
        }
        log_failure(error)
    }
}

impl ReadContext<'_> {
    /// `None` while an obstacle is being cleared.
    #[inline]
    pub(super) fn locate(
        &mut self,
        offset: i64,
        reach: Reach,
        max_bytes: usize,
    ) -> Result<Option<Option<Located>>, ErrorCode> {
        match self.state.log.locate(offset, reach, max_bytes, &self.loader.warmed) {
            Ok(located) => Ok(Some(located)),
            Err(obstacle) => self.clear(obstacle).map(|()| None),
        }
    }

    /// How far a reader at `offset` may go now, and what it has to skip. `None` while that is being read.
    pub(super) fn aborted_from(&mut self, offset: i64, stable: i64) -> Option<(i64, Vec<Aborted>)> {
        let (log, index) = (&self.state.log, self.state.aborts.index());
        let from = offset.max(aborts::floor(log));
        if index.has_none_from(from) {
            return Some((stable, Vec::new()));
        }
        let covers = |window: &&Window| window.from <= from && (from < window.to || stable <= window.to);
        let cached =
            || self.loader.windows.iter().find(covers).map(|window| window.narrowed(from, PER_FETCH));
        if let Some(window) = index.window(from, stable, PER_FETCH).or_else(cached) {
            return Some((window.to.min(stable), window.aborted));
        }
        if !std::mem::replace(&mut self.loader.is_loading, true) {
            let job = index.window_job(log.dir(), from, stable, PER_WINDOW);
            self.jobs.run(JobKind::Urgent, self.state.key, move || JobDone::AbortsRead(job()));
        }
        None
    }

    /// Sees to it that parked reads will be tried again, unless the obstacle is final.
    pub(super) fn clear(&mut self, obstacle: Obstacle) -> Result<(), ErrorCode> {
        let State { key, log, settings, .. } = self.state;
        match obstacle {
            Obstacle::Failed(error) => return Err(self.loader.failed(&error, self.state)),
            _ if self.loader.is_loading => {}
            // The end of the swap tries them again.
            Obstacle::Closed(base_offset) if log.is_swapping(base_offset) => return Ok(()),
            Obstacle::Cold(range) => self.ring.start(FileOp::Read(range, Vec::new()), Issuer::Replica(*key)),
            Obstacle::Closed(base_offset) => {
                self.loader.opening = Some(base_offset);
                let job = log.open_job(base_offset, settings);
                self.jobs.run(JobKind::Urgent, *key, move || JobDone::OpenedForRead(job()));
            }
        }
        self.loader.is_loading = true;
        Ok(())
    }
}
