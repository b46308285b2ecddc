//! Finds a record by its time. The log picks the segment; the search reads and may decompress, so it
//! is a job for another thread.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use super::error::{Context, LogError};
use super::files;
use super::index::{self, Index, OffsetEntry};
use super::partition_log::Log;
use super::read::Obstacle;
use super::scan::check_header;
use super::segment::Summary;
use crate::protocol::batch::{self, BatchHeader, HEADER_LEN};
use crate::protocol::compression::MAX_EXPANDED_BYTES;
use crate::protocol::records::{Expanding, RecordError, Source};
use crate::protocol::wire::Malformed;
use crate::runtime::DataFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOffset {
    pub timestamp: i64,
    pub offset: i64,
    pub leader_epoch: i32,
}

pub struct TimeLookup {
    dir: Arc<Path>,
    log: Arc<DataFile>,
    summary: Summary,
    offsets: Index,
    times: Index,
    timestamp: i64,
}

impl Log {
    /// The largest timestamp of any record, if one has a timestamp.
    pub fn max_timestamp(&self) -> Option<i64> {
        self.segments.iter().map(|segment| segment.summary.max_timestamp).max().filter(|max| *max >= 0)
    }

    /// The search for the first record at or after `timestamp`. `None` if there is no such record.
    pub fn time_lookup(&self, timestamp: i64) -> Result<Option<TimeLookup>, Obstacle> {
        let Some(segment) = self.segments.iter().find(|segment| segment.summary.max_timestamp >= timestamp)
        else {
            return Ok(None);
        };
        Ok(Some(TimeLookup {
            log: segment.readable()?.log.clone(),
            dir: self.dir.clone(),
            summary: segment.summary,
            offsets: segment.offsets.clone(),
            times: segment.times.clone(),
            timestamp,
        }))
    }
}

impl TimeLookup {
    pub fn run(self) -> Result<Option<TimedOffset>, LogError> {
        let (path, size) = (self.log.path(), self.summary.size);
        let mut position = self.indexed_position()?;
        while position < size {
            let mut bytes = vec![0; HEADER_LEN];
            self.log.file().read_exact_at(&mut bytes, position).doing("read", path)?;
            let batch =
                check_header(&bytes, position, size).map_err(|why| LogError::damaged(path, position, why))?;
            if batch.max_timestamp >= self.timestamp {
                bytes.try_reserve_exact(batch.size).map_err(std::io::Error::from).doing("read", path)?;
                bytes.resize(batch.size, 0);
                self.log.file().read_exact_at(&mut bytes, position).doing("read", path)?;
                let found = self
                    .search_batch(&batch, &bytes)
                    .map_err(|why| LogError::damaged(path, position, why))?;
                if found.is_some() {
                    return Ok(found);
                }
            }
            position += batch.size as u64;
        }
        Ok(None)
    }

    /// A position before which every record is too early.
    fn indexed_position(&self) -> Result<u64, LogError> {
        let path = |kind| files::path(&self.dir, self.summary.base_offset, kind);
        let by_time = |entry: &_| index::decode_time_entry(entry).0 <= self.timestamp;
        let Some(entry) = self.times.search(&path(files::TIME_INDEX), by_time)? else { return Ok(0) };
        let relative_offset = index::decode_time_entry(&entry).1;
        let by_offset = |entry: &_| OffsetEntry::decode(entry).relative_offset <= relative_offset;
        let entry = self.offsets.search(&path(files::OFFSET_INDEX), by_offset)?;
        Ok(entry.map_or(0, |entry| OffsetEntry::decode(&entry).position.into()))
    }

    fn search_batch(&self, header: &BatchHeader, bytes: &[u8]) -> Result<Option<TimedOffset>, RecordError> {
        let codec = header.codec().filter(|_| batch::crc_matches(header, bytes));
        let codec = codec.ok_or(Malformed("the batch's CRC does not match"))?;
        let mut records = Expanding::new(codec, &bytes[HEADER_LEN..], MAX_EXPANDED_BYTES.max(bytes.len()))?;
        for _ in 0..header.record_count {
            let record = records.record()?;
            let timestamp = header.record_timestamp(record.timestamp_delta);
            if timestamp >= self.timestamp {
                let offset = header.base_offset.saturating_add(record.offset_delta.into());
                return Ok(Some(TimedOffset { timestamp, offset, leader_epoch: header.leader_epoch }));
            }
        }
        Ok(None)
    }
}
