//! What a shard knows of one segment, and how a batch changes that.

use std::ops::Range;
use std::path::Path;

use super::error::LogError;
use super::files::{self, OpenFiles};
use super::index::{self, Extent, Index, OFFSET_ENTRY_LEN, OffsetEntry, PAGE_LEN, TIME_ENTRY_LEN};
use crate::config::TopicSettings;
use crate::protocol::batch::{BatchHeader, NO_TIMESTAMP};

/// A larger `index.interval.bytes` counts as this, which bounds the scan after an index lookup.
pub const MAX_INDEX_INTERVAL: u64 = 64 << 10;

/// The facts that a checkpoint stores, so that a start need not read the segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub base_offset: i64,
    pub end_offset: i64,
    pub size: u64,
    /// The largest timestamp of the first batch, from which the segment's age counts.
    pub first_timestamp: i64,
    pub max_timestamp: i64,
    /// The log file's modification time in nanoseconds, when it was last looked at.
    pub modified: i64,
    /// The end of the last batch that has records. Compaction may leave one without after it.
    pub records_end: i64,
    /// Compaction has removed batches, so a batch's offset no longer follows from the one before.
    pub has_gaps: bool,
    /// The wrapping sum of the batches' base offsets, which their CRCs do not cover.
    pub offset_sum: i64,
    /// When the first of its tombstones may go. `i64::MAX` if no time is set for any.
    pub delete_horizon: i64,
}

impl Summary {
    /// The time that retention goes by.
    pub fn newest_time(&self) -> i64 {
        if self.max_timestamp >= 0 { self.max_timestamp } else { self.modified / 1_000_000 }
    }

    /// The time that `max.compaction.lag.ms` goes by.
    pub fn oldest_time(&self) -> i64 {
        if self.first_timestamp >= 0 { self.first_timestamp } else { self.modified / 1_000_000 }
    }

    /// Whether `scanned`, of the same size, has a batch at another offset.
    pub fn has_other_offsets_than(&self, scanned: &Self) -> bool {
        self.size == scanned.size && self.offset_sum != scanned.offset_sum
    }
}

/// Records that a segment should have, and that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hole {
    pub offsets: Range<i64>,
    /// Where the file has, or would have, them.
    pub bytes: Range<u64>,
    pub reason: String,
}

pub struct Segment {
    pub summary: Summary,
    pub offsets: Index,
    pub times: Index,
    /// The first entry of each page of the offset index. `None` until the indexes are verified.
    pub pages: Option<Vec<OffsetEntry>>,
    pub files: Option<OpenFiles>,
    /// Why the segment cannot be read, once that has been reported.
    pub damage: Option<String>,
    /// In order. The summary describes the segment as it should be, and the indexes may lack these parts.
    pub holes: Vec<Hole>,
    last_indexed_position: u64,
    /// The relative offset that brought the largest timestamp, if the time index lacks it.
    unindexed_max: Option<u32>,
}

impl Segment {
    pub fn empty(base_offset: i64, modified: i64) -> Self {
        let summary = Summary {
            base_offset,
            end_offset: base_offset,
            size: 0,
            first_timestamp: NO_TIMESTAMP,
            max_timestamp: NO_TIMESTAMP,
            modified,
            records_end: base_offset,
            has_gaps: false,
            offset_sum: 0,
            delete_horizon: i64::MAX,
        };
        Self { pages: Some(Vec::new()), ..Self::unverified(summary, Default::default()) }
    }

    /// A segment as a checkpoint describes it.
    pub fn unverified(summary: Summary, extents: [Extent; 2]) -> Self {
        let [offsets, times] = extents.map(|stored| Index { stored, pending: Vec::new() });
        Self {
            summary,
            offsets,
            times,
            pages: None,
            files: None,
            damage: None,
            holes: Vec::new(),
            last_indexed_position: 0,
            unindexed_max: None,
        }
    }

    pub fn base_offset(&self) -> i64 {
        self.summary.base_offset
    }

    /// What the index files hold once they are complete.
    pub fn extents(&self) -> [Extent; 2] {
        [self.offsets.whole(), self.times.whole()]
    }

    /// Reads both indexes, and returns whether they match their checksums. It blocks.
    pub fn verify_indexes(&mut self, dir: &Path) -> Result<bool, LogError> {
        let read = |index: &Index, kind| {
            index.stored.read_verified(&files::path(dir, self.summary.base_offset, kind))
        };
        let (Some(offsets), Some(_)) =
            (read(&self.offsets, files::OFFSET_INDEX)?, read(&self.times, files::TIME_INDEX)?)
        else {
            return Ok(false);
        };
        self.take_offset_entries(&offsets);
        Ok(true)
    }

    /// Takes in what the whole offset index holds.
    pub fn take_offset_entries(&mut self, offsets: &[u8]) {
        let entries = offsets.as_chunks().0;
        self.pages =
            Some(entries.iter().step_by(PAGE_LEN / OFFSET_ENTRY_LEN).map(OffsetEntry::decode).collect());
        self.last_indexed_position =
            entries.last().map_or(0, |entry| OffsetEntry::decode(entry).position.into());
    }

    /// Takes in a batch that has been written at the end of the file.
    pub fn record(&mut self, batch: &BatchHeader, index_interval: u64) {
        let position = self.summary.size;
        let relative_offset = (batch.last_offset() - self.base_offset()) as u32;
        if position == 0 {
            self.summary.first_timestamp = batch.max_timestamp;
        }
        if batch.max_timestamp > self.summary.max_timestamp {
            self.summary.max_timestamp = batch.max_timestamp;
            self.unindexed_max = Some(relative_offset);
        }
        if position - self.last_indexed_position > index_interval.min(MAX_INDEX_INTERVAL) {
            let entry = OffsetEntry { relative_offset, position: position as u32 };
            if self.offsets.len().is_multiple_of(PAGE_LEN as u64) {
                self.pages.as_mut().expect("only a verified segment grows").push(entry);
            }
            self.offsets.pending.extend(entry.encode());
            self.last_indexed_position = position;
            self.index_max_timestamp();
        }
        let summary = &mut self.summary;
        summary.size += batch.size as u64;
        summary.has_gaps |= batch.base_offset != summary.end_offset;
        summary.offset_sum = summary.offset_sum.wrapping_add(batch.base_offset);
        summary.end_offset = batch.next_offset();
        if batch.record_count > 0 {
            summary.records_end = summary.end_offset;
        }
        if let Some(horizon) = batch.delete_horizon() {
            summary.delete_horizon = summary.delete_horizon.min(horizon);
        }
    }

    /// Passes over what cannot be read, up to this offset and position.
    pub fn record_hole(&mut self, end_offset: i64, size: u64, reason: String) {
        let summary = &mut self.summary;
        self.holes.push(Hole { offsets: summary.end_offset..end_offset, bytes: summary.size..size, reason });
        (summary.end_offset, summary.records_end, summary.size) = (end_offset, end_offset, size);
    }

    /// Brings the time index up to the largest timestamp, as a finished index must be.
    pub fn index_max_timestamp(&mut self) {
        if let Some(relative_offset) = self.unindexed_max.take() {
            self.times.pending.extend(index::encode_time_entry(self.summary.max_timestamp, relative_offset));
        }
    }

    /// Completes both index files. It blocks.
    pub fn write_indexes(&mut self, dir: &Path) -> Result<(), LogError> {
        self.index_max_timestamp();
        for (index, kind) in [(&mut self.offsets, files::OFFSET_INDEX), (&mut self.times, files::TIME_INDEX)]
        {
            index.written(index.write_pending(&files::path(dir, self.summary.base_offset, kind))?);
        }
        Ok(())
    }

    /// On a full disk the entries stay in memory instead, and serve from there. It blocks.
    pub fn write_rebuilt_indexes(&mut self, dir: &Path) -> Result<(), LogError> {
        match self.write_indexes(dir) {
            Err(error) if error.is_full_disk() => tracing::warn!("{error}; the index is kept in memory"),
            outcome => outcome?,
        }
        Ok(())
    }

    /// Whether `batch` belongs in a new segment, given `staged` bytes that are on their way to this one.
    pub fn is_full_for(&self, batch: &BatchHeader, staged: u64, settings: &TopicSettings, now: i64) -> bool {
        let summary = &self.summary;
        if summary.size + staged == 0 {
            return false;
        }
        // Age is in the records' own time, as in Kafka, so that a replay rolls where the original did.
        let age = match summary.first_timestamp {
            _ if summary.size == 0 => 0,
            first @ 0.. => batch.max_timestamp.saturating_sub(first),
            _ => now - summary.modified / 1_000_000,
        };
        // The time of creation is as good as random, and the same for every batch.
        let jitter =
            (summary.modified / 1_000_000).checked_rem(settings.segment_jitter_ms.min(settings.segment_ms));
        summary.size + staged + batch.size as u64 > settings.segment_bytes
            || age > settings.segment_ms - jitter.unwrap_or(0)
            || batch.last_offset() - summary.base_offset > i32::MAX.into()
            || self.offsets.len() + OFFSET_ENTRY_LEN as u64 > settings.segment_index_bytes
            || self.times.len() + 2 * TIME_ENTRY_LEN as u64 > settings.segment_index_bytes
    }
}
