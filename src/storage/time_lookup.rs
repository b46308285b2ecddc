//! Finds a record by its time. The log picks the segments; the search reads and may decompress, so it
//! is a job for another thread.

use std::path::Path;
use std::sync::Arc;

use super::error::{Context, LogError, optional};
use super::files;
use super::index::{self, Index, OffsetEntry};
use super::partition_log::Log;
use super::read::Obstacle;
use super::scan::read_header;
use super::segment::{Segment, Summary};
use crate::io::DataFile;
use crate::io::fs::{self, FileExt, MetadataExt};
use crate::protocol::batch::{self, BatchHeader, HEADER_LEN};
use crate::protocol::compression::MAX_STORED_EXPANDED_BYTES;
use crate::protocol::records::{Expanding, RecordError, Source};
use crate::protocol::wire::Malformed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOffset {
    pub timestamp: i64,
    pub offset: i64,
    pub leader_epoch: i32,
}

pub struct TimeLookup {
    /// The segment that the log starts inside of. Its largest timestamp may be a deleted record's.
    partial: Option<Search>,
    /// The first whole segment that has a match.
    whole: Option<Search>,
    timestamp: i64,
    /// A larger timestamp in `partial` is to be looked for instead.
    wants_largest: bool,
}

struct Search {
    dir: Arc<Path>,
    log: Arc<DataFile>,
    summary: Summary,
    offsets: Index,
    times: Index,
    start_offset: i64,
}

impl Log {
    /// The search for the first record at or after `timestamp`. `None` if there is no such record.
    pub fn time_lookup(&self, timestamp: i64) -> Result<Option<TimeLookup>, Obstacle> {
        let start_offset = self.start_offset();
        let matching = || {
            let may_match = move |s: &&Segment| {
                s.summary.max_timestamp >= timestamp && s.summary.end_offset > start_offset
            };
            self.segments.iter().filter(may_match)
        };
        let search = |segment: &Segment| {
            Ok(Search {
                log: match segment.holes.first() {
                    // The record that is looked for may be in it.
                    Some(hole) => return Err(Obstacle::Failed(hole.error(&self.dir, segment.base_offset()))),
                    None => segment.readable()?.log.clone(),
                },
                dir: self.dir.clone(),
                summary: segment.summary,
                offsets: segment.offsets.clone(),
                times: segment.times.clone(),
                start_offset,
            })
        };
        let partial = matching().next().filter(|s| s.base_offset() < start_offset).map(search).transpose()?;
        let whole = matching().find(|s| s.base_offset() >= start_offset).map(search).transpose()?;
        let lookup = TimeLookup { partial, whole, timestamp, wants_largest: false };
        Ok((lookup.partial.is_some() || lookup.whole.is_some()).then_some(lookup))
    }

    /// The search for the first record with the largest timestamp.
    pub fn max_timestamp_lookup(&self) -> Result<Option<TimeLookup>, Obstacle> {
        let start_offset = self.start_offset();
        let whole = self.segments.iter().filter(|segment| segment.base_offset() >= start_offset);
        let largest = whole.map(|segment| segment.summary.max_timestamp).fold(0, i64::max);
        Ok(self.time_lookup(largest)?.map(|lookup| TimeLookup { wants_largest: true, ..lookup }))
    }
}

impl TimeLookup {
    pub fn run(mut self) -> Result<Option<TimedOffset>, LogError> {
        if let Some(partial) = self.partial.as_ref().filter(|_| self.wants_largest) {
            self.timestamp = partial.largest_timestamp(self.timestamp)?;
        }
        let searches = self.partial.iter().chain(&self.whole);
        searches.filter_map(|search| search.first_from(self.timestamp).transpose()).next().transpose()
    }
}

impl Search {
    fn first_from(&self, timestamp: i64) -> Result<Option<TimedOffset>, LogError> {
        let mut position = self.indexed_position(timestamp)?;
        while let Some(batch) = self.header_at(position)? {
            let mut found = None;
            if batch.max_timestamp >= timestamp {
                self.visit_records(&batch, position, |record| {
                    found = found.or((record.timestamp >= timestamp).then_some(record));
                    found.is_none()
                })?;
            }
            if found.is_some() {
                return Ok(found);
            }
            position += batch.size as u64;
        }
        Ok(None)
    }

    /// The largest of the records' timestamps and `largest`.
    fn largest_timestamp(&self, mut largest: i64) -> Result<i64, LogError> {
        // The time index ends with the segment's largest timestamp, which mostly saves the walk.
        if self.first_from(self.summary.max_timestamp)?.is_some() {
            return Ok(self.summary.max_timestamp);
        }
        let mut position = self.indexed_position(largest)?;
        while let Some(batch) = self.header_at(position)? {
            if batch.base_offset >= self.start_offset {
                largest = largest.max(batch.max_timestamp);
            } else {
                self.visit_records(&batch, position, |record| {
                    largest = largest.max(record.timestamp);
                    true
                })?;
            }
            position += batch.size as u64;
        }
        Ok(largest)
    }

    fn header_at(&self, position: u64) -> Result<Option<BatchHeader>, LogError> {
        let size = self.summary.size;
        (position < size).then(|| read_header(self.log.file(), self.log.path(), position, size)).transpose()
    }

    /// A position before which every record is too early or deleted.
    fn indexed_position(&self, timestamp: i64) -> Result<u64, LogError> {
        let found = optional(self.search_indexes(timestamp));
        // The indexes are opened by name, and compaction or retention may have taken the segment away.
        let (open, named) = (self.log.file().metadata(), fs::metadata(self.log.path()));
        let is_in_place = open.is_ok_and(|open| named.is_ok_and(|named| open.ino() == named.ino()));
        Ok(if is_in_place { found?.unwrap_or(0) } else { 0 })
    }

    fn search_indexes(&self, timestamp: i64) -> Result<u64, LogError> {
        let path = |kind| files::path(&self.dir, self.summary.base_offset, kind);
        let by_time = |entry: &_| index::decode_time_entry(entry).0 <= timestamp;
        let entry = self.times.search(&path(files::TIME_INDEX), by_time)?;
        let relative_offset = entry.map_or(0, |entry| index::decode_time_entry(&entry).1);
        let relative_offset = i64::from(relative_offset).max(self.start_offset - self.summary.base_offset);
        let by_offset = |entry: &_| i64::from(OffsetEntry::decode(entry).relative_offset) <= relative_offset;
        let entry = self.offsets.search(&path(files::OFFSET_INDEX), by_offset)?;
        Ok(entry.map_or(0, |entry| OffsetEntry::decode(&entry).position.into()))
    }

    /// Shows the batch's records that are in the log to `visit`, until that returns false.
    fn visit_records(
        &self,
        header: &BatchHeader,
        position: u64,
        mut visit: impl FnMut(TimedOffset) -> bool,
    ) -> Result<(), LogError> {
        if header.next_offset() <= self.start_offset {
            return Ok(());
        }
        let (path, mut bytes) = (self.log.path(), Vec::new());
        bytes.try_reserve_exact(header.size).doing("read", path)?;
        bytes.resize(header.size, 0);
        self.log.file().read_exact_at(&mut bytes, position).doing("read", path)?;
        let mut walk = || -> Result<(), RecordError> {
            let codec = header.codec().filter(|_| batch::crc_matches(header, &bytes));
            let codec = codec.ok_or(Malformed("the batch's CRC does not match"))?;
            let mut records =
                Expanding::new(codec, &bytes[HEADER_LEN..], MAX_STORED_EXPANDED_BYTES.max(bytes.len()))?;
            for _ in 0..header.record_count {
                let record = records.record()?;
                let timestamp = header.record_timestamp(record.timestamp_delta);
                let offset = header.base_offset.saturating_add(record.offset_delta.into());
                if offset >= self.start_offset
                    && !visit(TimedOffset { timestamp, offset, leader_epoch: header.leader_epoch })
                {
                    break;
                }
            }
            Ok(())
        };
        walk().map_err(|why| LogError::damaged(path, position, why))
    }
}
