//! A partition's side of `read_committed`: the last stable offset, and the aborted transactions before it.

use std::collections::VecDeque;

use super::replica::Replica;
use super::services::{Services, Timer};
use super::upkeep::JobDone;
use crate::protocol::marker::Aborted;
use crate::storage::{LogError, Page, Window};

/// About the most aborted transactions that a reply lists for one partition. Its records end where more would be.
const PER_FETCH: usize = 256;
/// Readers that are far behind share a few windows of this size, which are read from files.
const PER_WINDOW: usize = 4096;
const WINDOWS: usize = 4;

#[derive(Default)]
pub(super) struct Isolation {
    windows: VecDeque<Window>,
    pub is_paging: bool,
    /// The first offset of a transaction whose marker may be in a hole that the producer state lacks.
    pub in_doubt_from: Option<i64>,
    /// What the running checkpoint makes obsolete.
    pub checkpoint_floor: i64,
    /// The same for the last that was stored.
    stored_floor: i64,
}

impl Isolation {
    pub fn new(in_doubt_from: Option<i64>) -> Self {
        Self { in_doubt_from, ..Self::default() }
    }

    pub fn checkpoint_stored(&mut self) {
        self.stored_floor = self.checkpoint_floor;
    }

    pub fn forget_windows(&mut self) {
        self.windows.clear();
    }
}

impl Replica {
    #[inline]
    pub(super) fn last_stable_offset(&self) -> i64 {
        let high_watermark = self.high_watermark();
        let stable = self
            .producers
            .stable_offset(high_watermark)
            .min(self.isolation.in_doubt_from.unwrap_or(i64::MAX));
        stable.max(self.log.start_offset()).min(high_watermark)
    }

    /// No record is left of a transaction whose marker lies before this, and its marker may be gone too.
    pub(super) fn abort_floor(&self) -> i64 {
        self.log.start_offset().max(self.log.clean_offset())
    }

    /// How far a reader at `offset` may go now, and what it has to pass over. `None` while that is being read.
    pub(super) fn aborted_from(
        &mut self,
        offset: i64,
        stable: i64,
        services: &mut Services,
    ) -> Option<(i64, Vec<Aborted>)> {
        let from = offset.max(self.abort_floor());
        if self.aborted.has_none_from(from) {
            return Some((stable, Vec::new()));
        }
        let cached = || {
            self.isolation
                .windows
                .iter()
                .find(|window| window.from <= from && (from < window.to || stable <= window.to))
        };
        if let Some(window) = self
            .aborted
            .window(from, stable, PER_FETCH)
            .or_else(|| cached().map(|window| window.narrowed(from, PER_FETCH)))
        {
            return Some((window.to.min(stable), window.aborted));
        }
        if self.reads.begin_clearing() {
            let job = self.aborted.window_job(self.log.dir(), from, stable, PER_WINDOW);
            services.run_urgent(self.key, move || JobDone::AbortsRead(job()));
        }
        None
    }

    pub(super) fn aborts_read(&mut self, window: Result<Window, LogError>, services: &mut Services) {
        let outcome = window.map(|window| {
            self.isolation.windows.truncate(WINDOWS - 1);
            self.isolation.windows.push_front(window);
        });
        self.cleared(outcome, services);
    }

    pub(super) fn page_aborts(&mut self, services: &mut Services) {
        if !self.isolation.is_paging
            && let Some(job) = self.aborted.page_job(self.log.dir(), self.high_watermark())
        {
            self.isolation.is_paging = true;
            services.run_in_background(self.key, move || JobDone::AbortsPaged(job()));
        }
    }

    pub(super) fn aborts_paged(
        &mut self,
        page: Result<Page, LogError>,
        services: &mut Services,
    ) -> Result<(), LogError> {
        self.isolation.is_paging = false;
        self.aborted.paged(page?);
        // A checkpoint may have made it obsolete while it was written.
        self.forget_aborts(services);
        Ok(())
    }

    pub(super) fn forget_aborts(&mut self, services: &mut Services) {
        let floor = self.isolation.stored_floor.min(self.abort_floor());
        let obsolete = self.aborted.forget_before(floor, self.log.dir());
        // A reader's or a pass's copy of the index may still name them.
        if !obsolete.is_empty() {
            services.after(self.settings.file_delete_delay_ms.max(1000), Timer::Remove(obsolete));
        }
    }
}
