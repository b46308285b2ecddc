//! How much of one log is synced, how much has to be, and what is on its way. It does no I/O.
//!
//! The log is durable up to an offset, never in parts. A write can go through the journal only if all before it
//! is durable by the time that its frame is. Otherwise the log's own files are synced.

use std::ops::Range;

/// While the files are being synced, later writes of up to so many bytes wait to go through the journal.
const MAX_HELD_BYTES: usize = 1 << 20;

/// `W` is what the journal needs of a write.
pub struct SyncProgress<W> {
    synced: i64,
    wanted: i64,
    /// What is on its way makes the log durable up to here.
    covered: i64,
    /// The end of the log when the sync of its files began, while that runs.
    file_sync: Option<i64>,
    held: Vec<W>,
    held_bytes: usize,
    in_journal: usize,
    /// The active segment has been truncated since it was last synced, so a power cut may bring that part back.
    is_shortened: bool,
    /// Outdates the syncs in the background that began before the last truncation.
    truncations: u32,
}

/// What a sync in the background covers.
#[derive(Clone, Copy)]
pub struct Covered {
    end_offset: i64,
    truncations: u32,
}

impl<W> SyncProgress<W> {
    pub fn new(synced: i64) -> Self {
        Self {
            synced,
            wanted: synced,
            covered: synced,
            file_sync: None,
            held: Vec::new(),
            held_bytes: 0,
            in_journal: 0,
            is_shortened: false,
            truncations: 0,
        }
    }

    #[inline]
    pub fn synced(&self) -> i64 {
        self.synced
    }

    /// Whether some of what has to be synced is not yet.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.synced < self.wanted
    }

    pub fn is_idle(&self) -> bool {
        self.file_sync.is_none() && self.in_journal == 0
    }

    pub fn want(&mut self, end_offset: i64) {
        self.wanted = self.wanted.max(end_offset);
    }

    /// Takes in a write that has to be synced, and that the journal could take. Returns it if it is to go there now.
    pub fn offer(&mut self, offsets: Range<i64>, bytes: usize, write: W) -> Option<W> {
        if self.is_shortened || self.covered != offsets.start || self.held_bytes + bytes > MAX_HELD_BYTES {
            return None;
        }
        self.covered = offsets.end;
        if self.file_sync.is_some() {
            self.held.push(write);
            self.held_bytes += bytes;
            return None;
        }
        self.in_journal += 1;
        Some(write)
    }

    /// The journal has made the write durable, or will not.
    pub fn journalled(&mut self, offsets: Range<i64>, is_durable: bool) {
        self.in_journal = self.in_journal.checked_sub(1).expect("the journal answers each write once");
        if is_durable && offsets.start <= self.synced {
            self.reach(offsets.end);
        } else if offsets.end > self.synced {
            self.forget_in_flight();
        }
    }

    /// Whether the files have to be synced now. The log ends at `end_offset`.
    #[inline]
    pub fn begin_file_sync(&mut self, end_offset: i64) -> bool {
        let is_due = self.covered < self.wanted && self.file_sync.is_none();
        if is_due {
            (self.file_sync, self.covered, self.is_shortened) = (Some(end_offset), end_offset, false);
        }
        is_due
    }

    /// Returns the writes that may go through the journal now.
    pub fn file_sync_ended(&mut self, is_durable: bool) -> Vec<W> {
        let end_offset = self.file_sync.take().expect("a sync ends once");
        if is_durable {
            self.reach(end_offset);
        } else {
            self.shortened();
            self.forget_in_flight();
        }
        (self.held_bytes, self.in_journal) = (0, self.in_journal + self.held.len());
        std::mem::take(&mut self.held)
    }

    pub fn covering(&self, end_offset: i64) -> Covered {
        Covered { end_offset, truncations: self.truncations }
    }

    /// Returns false if the log has been truncated since that sync began.
    pub fn synced_in_background(&mut self, covered: Covered) -> bool {
        let is_current = covered.truncations == self.truncations;
        if is_current {
            self.reach(covered.end_offset);
        }
        is_current
    }

    /// The remains of a failed write have been removed from the file.
    pub fn shortened(&mut self) {
        self.is_shortened = true;
    }

    /// The log has been truncated while this was idle, and ends at `end_offset`. An empty log has nothing to sync.
    pub fn truncated(&mut self, end_offset: i64, is_empty: bool) {
        assert!(self.is_idle(), "no sync that a write waits for runs through a truncation");
        self.synced = if is_empty { end_offset } else { self.synced.min(end_offset) };
        (self.wanted, self.covered) = (self.wanted.min(end_offset), self.synced);
        (self.is_shortened, self.truncations) = (true, self.truncations.wrapping_add(1));
    }

    fn reach(&mut self, end_offset: i64) {
        (self.synced, self.covered) = (self.synced.max(end_offset), self.covered.max(end_offset));
    }

    fn forget_in_flight(&mut self) {
        self.covered = self.file_sync.unwrap_or(self.synced).max(self.synced);
        (self.held, self.held_bytes) = (Vec::new(), 0);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::protocol::seeded_cases(500))]
        #[test]
        fn nothing_counts_as_synced_after_a_gap_and_all_that_is_wanted_gets_synced(steps in prop::collection::vec(0..9u8, 0..80)) {
            let mut progress = SyncProgress::<i64>::new(0);
            let (mut durable, mut journal, mut file_sync) = (Vec::<bool>::new(), VecDeque::new(), None);
            for step in steps.into_iter().chain([4, 6].repeat(100)) {
                let end = durable.len() as i64;
                match step {
                    0..=3 => {
                        durable.push(false);
                        if step > 0 {
                            progress.want(end + 1);
                        }
                        if step > 1 {
                            journal.extend(progress.offer(end..end + 1, 300_000, end));
                        }
                    }
                    4 | 5 => {
                        if let Some(offset) = journal.pop_front() {
                            durable[offset as usize] |= step == 4;
                            progress.journalled(offset..offset + 1, step == 4);
                        }
                    }
                    _ => {
                        if let Some(covered) = file_sync.take() {
                            durable.iter_mut().take(covered).for_each(|record| *record |= step < 8);
                            journal.extend(progress.file_sync_ended(step < 8));
                        }
                    }
                }
                if progress.begin_file_sync(durable.len() as i64) {
                    file_sync = Some(durable.len());
                }
                prop_assert!(durable[..progress.synced() as usize].iter().all(|record| *record));
            }
            prop_assert!(!progress.is_behind() && progress.is_idle());
        }
    }
}
