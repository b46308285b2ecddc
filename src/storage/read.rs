//! Finds the bytes for a fetch, on a reactor: it reads only what the page cache holds.

use std::collections::VecDeque;
use std::io::Read;
use std::sync::Arc;

use super::error::{Context, LogError};
use super::files::OpenFiles;
use super::index::{self, OffsetEntry, PAGE_LEN};
use super::partition_log::Log;
use super::scan::check_header;
use super::segment::{MAX_INDEX_INTERVAL, Segment};
use crate::io::{DataFile, FileRange};
use crate::protocol::batch::HEADER_LEN;

/// With the default index interval, one such read reaches the batch that is wanted.
const SCAN_BLOCK: usize = PAGE_LEN + 512;
/// From this size on, a range ends where an indexed batch starts. A client throws part of a batch
/// away, and with large batches that would be much of the reply.
const TRIM_FROM: u64 = 64 << 10;

/// A consumer's range starts with a batch that has records, unless this many bytes of others come first.
const SKIP_EMPTY_BYTES: u64 = 32 << 10;

/// How much of a log a read may see.
#[derive(Clone, Copy)]
pub enum Reach {
    /// The records before this offset.
    Before(i64),
    /// Every batch, with or without records, as a follower needs them.
    Everything,
}

#[derive(Clone)]
pub struct Located {
    /// At least one whole batch, even if that is more than was asked for.
    pub range: FileRange,
    pub first_batch_len: usize,
    /// The bytes from the range's start to the end of the reach, or at least those asked for.
    pub available: u64,
}

/// Why a lookup has no answer yet.
pub enum Obstacle {
    /// The segment with this base offset has to be opened.
    Closed(i64),
    /// This range has to be read into the page cache.
    Cold(FileRange),
    Failed(LogError),
}

/// The last few ranges that were read for [`Obstacle::Cold`]. Some file systems, such as ZFS, keep
/// their cache where a reactor cannot see it, so a lookup needs these to get any further.
#[derive(Default)]
pub struct Warmed(VecDeque<(FileRange, Vec<u8>)>);

impl Warmed {
    /// More than one lookup needs: two pages of the index, and two ranges of the log.
    const KEPT: usize = 6;

    pub fn add(&mut self, range: FileRange, bytes: Vec<u8>) {
        self.0.truncate(Self::KEPT - 1);
        self.0.push_front((range, bytes));
    }

    fn bytes_at(&self, file: &Arc<DataFile>, position: u64) -> Option<&[u8]> {
        let of_file = self.0.iter().filter(|(range, _)| Arc::ptr_eq(&range.file, file));
        of_file
            .filter_map(|(range, bytes)| bytes.get(position.checked_sub(range.position)? as usize..))
            .find(|bytes| !bytes.is_empty())
    }

    /// Fills `buffer` from memory, or names the range to bring in: enough for a whole scan.
    fn read(
        &self,
        file: &Arc<DataFile>,
        mut buffer: &mut [u8],
        mut position: u64,
        file_size: u64,
    ) -> Result<(), Obstacle> {
        while !buffer.is_empty() {
            let read = match self.bytes_at(file, position) {
                Some(mut bytes) => bytes.read(buffer).map(Some),
                None => file.read_cached(buffer, position),
            };
            let Some(read) = read.doing("read", file.path()).map_err(Obstacle::Failed)? else {
                let len = (file_size - position).min(MAX_INDEX_INTERVAL) as usize;
                return Err(Obstacle::Cold(FileRange { file: file.clone(), position, len }));
            };
            (buffer, position) = (&mut buffer[read..], position + read as u64);
        }
        Ok(())
    }
}

impl Log {
    /// The batches from the first that ends after `offset`, up to `max_bytes`. `offset` must be in a segment
    /// and within `reach`. `None` if the reach ends before that batch does.
    pub fn locate(
        &self,
        offset: i64,
        reach: Reach,
        max_bytes: usize,
        warmed: &Warmed,
    ) -> Result<Option<Located>, Obstacle> {
        let first = self.segments.partition_point(|segment| segment.summary.end_offset <= offset);
        let (index, stable) = match reach {
            Reach::Before(stable) => (self.segment_to_read(first, offset, stable), stable),
            Reach::Everything => (first, self.end_offset()),
        };
        let segment = &self.segments[index];
        let hole = segment.holes.iter().find(|hole| hole.offsets.end > offset);
        if let Some(hole) = hole.filter(|hole| hole.offsets.start <= offset.max(segment.base_offset())) {
            return Err(Obstacle::Failed(hole.error(&self.dir, segment.base_offset())));
        }
        let (files, summary) = (segment.readable()?, &segment.summary);
        let mut size = match hole {
            Some(hole) if hole.offsets.start <= stable => hole.bytes.start,
            _ if stable < summary.end_offset => self.find_batch(segment, warmed, stable, 0)?.0,
            _ => summary.size,
        };

        let (offset, is_consumer) = (offset.max(summary.base_offset), matches!(reach, Reach::Before(_)));
        let skip_before = if is_consumer && offset < summary.records_end { size } else { 0 };
        let (start, first_batch_len) = self.find_batch(segment, warmed, offset, skip_before)?;
        let (first_end, limit) = (start + first_batch_len as u64, start + max_bytes as u64);
        if first_end > size {
            return Ok(None);
        }
        let mut available = size - start;
        if is_consumer && size == summary.size && summary.records_end < summary.end_offset {
            size -= HEADER_LEN as u64;
        }
        let mut end = limit.min(size).max(first_end);
        if end > first_end && end < size && max_bytes as u64 >= TRIM_FROM {
            end =
                u64::from(segment.floor(files, warmed, |entry| u64::from(entry.position) <= limit)?.position)
                    .max(first_end);
        }
        for later in self.segments.range(index + 1..) {
            if available >= max_bytes as u64 || later.base_offset() >= stable {
                break;
            }
            available += later.summary.size;
        }
        let range = FileRange { file: files.log.clone(), position: start, len: (end - start) as usize };
        Ok(Some(Located { range, first_batch_len, available }))
    }

    fn find_batch(
        &self,
        segment: &Segment,
        warmed: &Warmed,
        offset: i64,
        skip_before: u64,
    ) -> Result<(u64, usize), Obstacle> {
        match self.recent.binary_search_by_key(&offset, |write| write.base_offset) {
            Ok(index) => Ok((self.recent[index].position.into(), self.recent[index].size as usize)),
            Err(_) => segment.find_batch(segment.readable()?, warmed, offset, skip_before),
        }
    }

    /// The first segment from `index` on with a record from `offset` on, or else the last before `stable`.
    ///
    /// Clients take a reply with nothing but an empty batch for a sign that their fetches are too
    /// small, so they get one only where they need it to reach the end of the log.
    fn segment_to_read(&self, mut index: usize, offset: i64, stable: i64) -> usize {
        loop {
            let summary = &self.segments[index].summary;
            if summary.records_end > offset.max(summary.base_offset) || summary.end_offset >= stable {
                return index;
            }
            index += 1;
        }
    }
}

impl Segment {
    pub(super) fn readable(&self) -> Result<&OpenFiles, Obstacle> {
        match (&self.damage, &self.files) {
            (Some(damage), _) => Err(Obstacle::Failed(LogError::Refused(damage.clone()))),
            (None, files) => files.as_ref().ok_or(Obstacle::Closed(self.base_offset())),
        }
    }

    /// The last index entry that is `early_enough`, or the start of the segment.
    fn floor(
        &self,
        files: &OpenFiles,
        warmed: &Warmed,
        early_enough: impl Fn(OffsetEntry) -> bool,
    ) -> Result<OffsetEntry, Obstacle> {
        let search = |bytes: &[u8]| {
            index::last_where(bytes, |entry| early_enough(OffsetEntry::decode(entry)))
                .map(|e| OffsetEntry::decode(&e))
        };
        if let Some(entry) = search(&self.offsets.pending) {
            return Ok(entry);
        }
        let pages = self.pages.as_deref().unwrap_or_default();
        let Some(page) = pages.partition_point(|entry| early_enough(*entry)).checked_sub(1) else {
            return Ok(OffsetEntry::default());
        };
        let file = files.offsets.as_ref().ok_or(Obstacle::Closed(self.base_offset()))?;
        let position = (page * PAGE_LEN) as u64;
        let mut buffer = [0; PAGE_LEN];
        let buffer = &mut buffer[..(self.offsets.stored.len - position).min(PAGE_LEN as u64) as usize];
        warmed.read(file, buffer, position, self.offsets.stored.len)?;
        Ok(search(buffer).unwrap_or(pages[page]))
    }

    /// The position and size of the first batch that ends after `offset`. One without records is passed over
    /// if it ends before the position `skip_before`.
    fn find_batch(
        &self,
        files: &OpenFiles,
        warmed: &Warmed,
        offset: i64,
        skip_before: u64,
    ) -> Result<(u64, usize), Obstacle> {
        // The file may end where the next hole begins.
        let next_hole = self.holes.iter().find(|hole| hole.offsets.end > offset);
        let (base_offset, size) =
            (self.base_offset(), next_hole.map_or(self.summary.size, |hole| hole.bytes.start));
        let floor =
            self.floor(files, warmed, |entry| i64::from(entry.relative_offset) <= offset - base_offset)?;
        let earlier_hole = self.holes.iter().rfind(|hole| hole.offsets.end <= offset);
        let mut position = u64::from(floor.position).max(earlier_hole.map_or(0, |hole| hole.bytes.end));
        let damaged =
            |position, reason| Obstacle::Failed(LogError::damaged(files.log.path(), position, reason));
        let (mut block, mut skipped) = ([0; SCAN_BLOCK], 0);
        let mut block_range = 0..0;
        while position < size {
            if position + HEADER_LEN as u64 > block_range.end {
                block_range = position..size.min(position + SCAN_BLOCK as u64);
                let into = &mut block[..(block_range.end - position) as usize];
                warmed.read(&files.log, into, position, size)?;
            }
            let bytes = &block
                [(position - block_range.start) as usize..(block_range.end - block_range.start) as usize];
            let batch = check_header(bytes, position, size).map_err(|reason| damaged(position, reason))?;
            let latest =
                if self.summary.has_gaps || skipped > 0 { self.summary.end_offset - 1 } else { offset };
            if !(base_offset..=latest).contains(&batch.base_offset) {
                return Err(damaged(position, "the batch's offset is out of sequence"));
            }
            let next = position + batch.size as u64;
            if batch.last_offset() >= offset {
                if batch.record_count > 0 || next >= skip_before || skipped >= SKIP_EMPTY_BYTES {
                    return Ok((position, batch.size));
                }
                skipped += batch.size as u64;
            }
            position = next;
        }
        Err(damaged(size, "the segment ends before its last offset"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warmed_bytes_serve_a_read_that_the_page_cache_cannot() {
        let (file, mut warmed) =
            (DataFile::new(tempfile::tempfile().unwrap(), Default::default(), 0), Warmed::default());
        let mut buffer = [0; 4];
        assert!(warmed.read(&file, &mut buffer, 101, 200).is_err());
        for (position, bytes) in [(100, b"abc"), (103, b"def")] {
            warmed.add(FileRange { file: file.clone(), position, len: 3 }, bytes.into());
        }
        assert!(warmed.read(&file, &mut buffer, 101, 200).is_ok());
        assert_eq!(&buffer, b"bcde");
    }
}
