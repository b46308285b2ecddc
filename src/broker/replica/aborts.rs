//! A partition's aborted transactions: the latest are in memory, and the earlier ones are moved to files.
//!
//! A file is removed only once a stored checkpoint no longer names it.

use super::clock::Timers;
use super::jobs::{JobDone, JobKind, Jobs, Timer};
use crate::broker::ids::PartitionKey;
use crate::config::TopicSettings;
use crate::protocol::marker::Aborted;
use crate::storage::{AbortIndex, Log, LogError, Page};

pub struct Aborts {
    index: AbortIndex,
    is_paging: bool,
    /// The first offset of a transaction whose marker may be in a hole that the producer state lacks.
    in_doubt_from: Option<i64>,
    /// What the running checkpoint makes obsolete.
    checkpoint_floor: i64,
    /// The same for the last that was stored.
    stored_floor: i64,
}

/// No record is left of a transaction whose marker lies before this, and its marker may be gone too.
pub fn floor(log: &Log) -> i64 {
    log.start_offset().max(log.clean_offset())
}

impl Aborts {
    pub fn new(index: AbortIndex, in_doubt_from: Option<i64>) -> Self {
        Self { index, is_paging: false, in_doubt_from, checkpoint_floor: 0, stored_floor: 0 }
    }

    #[inline]
    pub fn index(&self) -> &AbortIndex {
        &self.index
    }

    /// From this offset on, a transaction may have been aborted without the index having it.
    #[inline]
    pub fn known_before(&self) -> i64 {
        self.in_doubt_from.unwrap_or(i64::MAX)
    }

    pub fn is_idle(&self) -> bool {
        !self.is_paging
    }

    pub fn extend(&mut self, aborted: impl IntoIterator<Item = Aborted>) {
        aborted.into_iter().for_each(|one| self.index.push(one));
    }

    /// The log has been truncated or read again. Without a `new` index, it keeps what is still in the log.
    pub fn log_changed(&mut self, new: Option<AbortIndex>, log: &Log) {
        match new {
            Some(index) => self.index = index,
            None => self.index.truncate(log.end_offset()),
        }
        self.in_doubt_from.take_if(|_| !log.is_state_partial());
    }

    /// Starts to move the earliest to a file, if there are enough before `high_watermark`.
    pub fn page(&mut self, key: PartitionKey, log: &Log, high_watermark: i64, jobs: &Jobs) {
        if !self.is_paging
            && let Some(job) = self.index.page_job(log.dir(), high_watermark)
        {
            self.is_paging = true;
            jobs.run(JobKind::Background, key, move || JobDone::AbortsPaged(job()));
        }
    }

    pub fn paged(&mut self, page: Result<Page, LogError>) -> Result<(), LogError> {
        assert!(std::mem::take(&mut self.is_paging), "a page is written once");
        page.map(|page| self.index.paged(page))
    }

    pub fn checkpoint_began(&mut self, log: &Log) {
        self.checkpoint_floor = floor(log);
    }

    pub fn checkpoint_stored(&mut self, log: &Log, settings: &TopicSettings, timers: &mut Timers<Timer>) {
        self.stored_floor = self.checkpoint_floor;
        self.remove_obsolete(log, settings, timers);
    }

    pub fn remove_obsolete(&mut self, log: &Log, settings: &TopicSettings, timers: &mut Timers<Timer>) {
        let obsolete = self.index.forget_before(self.stored_floor.min(floor(log)), log.dir());
        // A reader's or a pass's copy of the index may still name them.
        if !obsolete.is_empty() {
            timers.after(settings.file_delete_delay_ms.max(1000), Timer::Remove(obsolete));
        }
    }
}
