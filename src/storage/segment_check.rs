//! Reads a segment past its damage: the good batches make up its indexes, and the rest its holes. It blocks.
//!
//! After a bad batch it goes on at the next good one: where the bad one's length points, or else at the first
//! position with a batch whose offsets, epoch and CRC fit, and which the next one follows.

use std::io::{self, BufReader, Seek, SeekFrom};
use std::path::Path;

use super::error::{Context, LogError, optional};
use super::files;
use super::scan::{Due, Scan, check_header, next_batch};
use super::segment::{Segment, Summary};
use super::watermark::Watermark;
use crate::io::fs::{File, FileExt};
use crate::protocol::batch::{BatchHeader, HEADER_LEN};
use crate::protocol::marker::Marker;

const BUFFER_BYTES: usize = 256 << 10;

/// What a segment is checked against.
#[derive(Clone, Copy)]
pub(super) struct Expected<'a> {
    /// The segment as far as it is known to have been good.
    pub stored: Option<Summary>,
    /// Whether the file is read beyond that.
    pub reads_on: bool,
    /// Beyond that, a fault before this offset is damage too. Any other is a torn tail, and ends the check.
    pub durable_before: i64,
    /// Each leader epoch with its first offset, for what `stored` covers. No CRC covers a batch's own.
    pub epochs: &'a [(i32, i64)],
    /// No leader has had a later one.
    pub last_epoch: i32,
    /// It tells the epoch of one batch beyond that.
    pub watermark: Option<Watermark>,
    /// A bad last batch that has its full length is a hole, and no torn tail.
    pub keeps_last_batch: bool,
    pub gaps_before: i64,
    pub index_interval: u64,
}

struct SegmentCheck<'a, V> {
    expected: Expected<'a>,
    reader: BufReader<File>,
    file_size: u64,
    segment: Segment,
    /// That of the last batch that was taken in.
    epoch: i32,
    visit: V,
}

/// Takes in what follows `segment` in its file. The scan's fault is that of a torn tail.
pub(super) fn check_segment(
    dir: &Path,
    mut segment: Segment,
    expected: Expected,
    visit: impl FnMut(&BatchHeader, Option<Marker>),
) -> Result<Scan, LogError> {
    let path = files::path(dir, segment.base_offset(), files::LOG);
    let stored = expected.stored.filter(|stored| stored.size > 0 || stored.end_offset > stored.base_offset);
    let Some(file) = optional(File::open(&path).doing("open", &path))? else {
        let mut segment = stored.map_or(segment, |stored| unreadable(stored, "the file is missing"));
        segment.summary.modified = files::now();
        return Ok(Scan { segment, fault: None });
    };
    let (size, modified) = files::stat(&path)?;
    let file_size = stored.filter(|_| !expected.reads_on).map_or(size, |stored| stored.size.min(size));
    segment.summary.modified = modified;
    let reader = BufReader::with_capacity(file_size.clamp(1, BUFFER_BYTES as u64) as usize, file);
    let expected = Expected { stored, ..expected };
    let mut check = SegmentCheck { expected, reader, file_size, segment, epoch: i32::MIN, visit };
    let fault = check.run().doing("read", &path)?;
    let mut segment = check.segment;
    if let Some(stored) = stored.filter(|stored| stored.size == segment.summary.size) {
        // A last batch whose offset has fallen leaves a hole without bytes.
        if segment.holes.iter().all(|hole| hole.bytes.is_empty())
            && stored.has_other_offsets_than(&segment.summary)
        {
            segment = unreadable(stored, "the offset of a batch has changed");
        }
        if !segment.holes.is_empty() {
            segment.summary = Summary { modified, records_end: stored.end_offset, ..stored };
        }
    }
    Ok(Scan { segment, fault })
}

/// The same from the start of a segment that is known to its end.
pub(super) fn check_whole(
    dir: &Path,
    summary: Summary,
    epochs: &[(i32, i64)],
    index_interval: u64,
    visit: impl FnMut(&BatchHeader, Option<Marker>),
) -> Result<Segment, LogError> {
    let expected = Expected {
        stored: Some(summary),
        reads_on: false,
        durable_before: summary.end_offset,
        epochs,
        last_epoch: i32::MAX,
        watermark: None,
        keeps_last_batch: false,
        gaps_before: summary.end_offset,
        index_interval,
    };
    Ok(check_segment(dir, Segment::empty(summary.base_offset, 0), expected, visit)?.segment)
}

/// A segment that is one hole.
fn unreadable(stored: Summary, reason: &str) -> Segment {
    let mut segment = Segment::empty(stored.base_offset, 0);
    segment.record_hole(stored.end_offset, stored.size, reason.to_owned());
    segment.summary = Summary { records_end: stored.end_offset, ..stored };
    segment
}

impl<V: FnMut(&BatchHeader, Option<Marker>)> SegmentCheck<'_, V> {
    fn run(&mut self) -> io::Result<Option<String>> {
        loop {
            let fault = self.take_good_batches()?;
            let Summary { size, end_offset, .. } = self.segment.summary;
            let stored = self.expected.stored.filter(|stored| end_offset < stored.end_offset);
            let Some((last_bad, reason)) =
                fault.or_else(|| stored.map(|_| (size, "the file ends too soon".into())))
            else {
                return Ok(None);
            };
            if stored.is_none() && end_offset >= self.expected.durable_before {
                return Ok(Some(reason));
            }
            match (self.next_good_batch(last_bad)?, stored) {
                (Some((position, offset)), _) => self.segment.record_hole(offset, position, reason),
                (None, Some(stored)) => {
                    self.segment.record_hole(stored.end_offset, stored.size.max(size), reason)
                }
                (None, None) => match self.whole_last_batch()? {
                    Some(batch) => self.segment.record_hole(batch.next_offset(), self.file_size, reason),
                    None => return Ok(Some(reason)),
                },
            }
        }
    }

    fn whole_last_batch(&self) -> io::Result<Option<BatchHeader>> {
        let Summary { base_offset, size, end_offset, .. } = self.segment.summary;
        let fits = |batch: &BatchHeader| {
            size + batch.size as u64 == self.file_size
                && batch.last_offset_delta >= 0
                && end_offset - base_offset + i64::from(batch.last_offset_delta) <= i32::MAX.into()
        };
        let batch = self.header_at(size)?.filter(|batch| self.expected.keeps_last_batch && fits(batch));
        Ok(batch.map(|batch| BatchHeader { base_offset: end_offset, ..batch }))
    }

    fn due(&self, position: u64, offset: i64) -> Due {
        let is_dense =
            self.expected.stored.is_some_and(|stored| offset < stored.end_offset && !stored.has_gaps);
        let gaps_before = if is_dense { 0 } else { self.expected.gaps_before };
        Due { position, offset, segment: self.segment.base_offset(), gaps_before, file_size: self.file_size }
    }

    fn known_epoch(&self, batch: &BatchHeader) -> Option<i32> {
        let Expected { stored, epochs, watermark, .. } = self.expected;
        let begun = epochs.partition_point(|(_, start)| *start <= batch.base_offset);
        let is_stored = stored.is_some_and(|stored| batch.base_offset < stored.end_offset);
        let from_table = epochs[..begun].last().filter(|_| is_stored).map(|(epoch, _)| *epoch);
        let end = batch.base_offset.checked_add(i64::from(batch.last_offset_delta) + 1);
        from_table.or_else(|| watermark.filter(|mark| Some(mark.offset) == end)?.epoch)
    }

    /// Returns the position of the last bad batch of the fault that stops it, and what is wrong.
    ///
    /// Where no epoch is known, a batch that raises it counts only once the next has not gone back. Nor does one
    /// after a gap in the offsets. Either of the two may be the wrong one then.
    fn take_good_batches(&mut self) -> io::Result<Option<(u64, String)>> {
        let (mut position, mut offset) = (self.segment.summary.size, self.segment.summary.end_offset);
        let mut unconfirmed = None::<(BatchHeader, Option<Marker>)>;
        self.reader.seek(SeekFrom::Start(position))?;
        while position < self.file_size {
            let due = self.due(position, offset);
            let next = next_batch(&mut self.reader, due)?.and_then(|(batch, marker)| {
                let before = unconfirmed.map_or(self.epoch, |(batch, _)| batch.leader_epoch);
                match self.known_epoch(&batch) {
                    Some(known) if known != batch.leader_epoch => {
                        Err("the batch's leader epoch has changed".to_owned())
                    }
                    // A power cut can also bring back what a follower had truncated, behind what it wrote in its place.
                    None if batch.leader_epoch < before => {
                        unconfirmed.take_if(|_| {
                            batch.leader_epoch >= self.epoch && offset < self.expected.durable_before
                        });
                        Err("the batch's leader epoch goes back".to_owned())
                    }
                    _ => Ok((batch, marker)),
                }
            });
            if next.is_err() && self.contradicts_gap(position, offset)? {
                unconfirmed = None;
            }
            unconfirmed.take().into_iter().for_each(|(batch, marker)| self.take(&batch, marker));
            let (batch, marker) = match next {
                Ok(next) => next,
                Err(reason) => return Ok(Some((position, reason))),
            };
            if self.raises_epoch(&batch) || batch.base_offset > offset {
                unconfirmed = Some((batch, marker));
            } else {
                self.take(&batch, marker);
            }
            (position, offset) = (position + batch.size as u64, batch.next_offset());
        }
        if let Some((last, marker)) = unconfirmed {
            if self.raises_epoch(&last) && last.leader_epoch > self.expected.last_epoch {
                return Ok(Some((
                    self.segment.summary.size,
                    "the batch's leader epoch is yet to come".into(),
                )));
            }
            self.take(&last, marker);
        }
        Ok(None)
    }

    fn raises_epoch(&self, batch: &BatchHeader) -> bool {
        batch.leader_epoch > self.epoch && self.known_epoch(batch).is_none()
    }

    /// Whether the durable batch at `position` would fit but for the one before it, which follows a gap and ends at
    /// `offset`.
    fn contradicts_gap(&self, position: u64, offset: i64) -> io::Result<bool> {
        let Summary { size, end_offset, .. } = self.segment.summary;
        let is_stored = self.expected.stored.is_some_and(|stored| position < stored.size);
        let (Some(before), Some(batch)) = (self.header_at(size)?, self.header_at(position)?) else {
            return Ok(false);
        };
        let earliest = end_offset + i64::from(before.last_offset_delta) + 1;
        Ok((is_stored || offset < self.expected.durable_before)
            && (earliest..offset).contains(&batch.base_offset))
    }

    fn take(&mut self, batch: &BatchHeader, marker: Option<Marker>) {
        self.epoch = batch.leader_epoch;
        (self.visit)(batch, marker);
        self.segment.record(batch, self.expected.index_interval);
    }

    fn header_at(&self, position: u64) -> io::Result<Option<BatchHeader>> {
        let mut bytes = [0; HEADER_LEN];
        if position + HEADER_LEN as u64 > self.file_size {
            return Ok(None);
        }
        self.reader.get_ref().read_exact_at(&mut bytes, position)?;
        Ok(check_header(&bytes, position, self.file_size).ok())
    }

    /// Whether a good batch that comes after a hole is at `position`.
    fn is_good_batch(&mut self, position: u64, batch: &BatchHeader) -> io::Result<bool> {
        let (epoch, offset) = (batch.leader_epoch, batch.base_offset);
        let is_misplaced = |stored: Summary| (position < stored.size) != (offset < stored.end_offset);
        if offset <= self.segment.summary.end_offset
            || !self.known_epoch(batch).map_or(epoch >= self.epoch, |known| known == epoch)
            || self.expected.stored.is_some_and(is_misplaced)
        {
            return Ok(false);
        }
        self.reader.seek(SeekFrom::Start(position))?;
        let due = self.due(position, batch.base_offset);
        Ok(next_batch(&mut self.reader, due)?.is_ok())
    }

    /// Its position and its offset. A record may have a batch as its value, so one that is found by searching
    /// counts only if the file ends with it, or the next follows on.
    fn next_good_batch(&mut self, bad: u64) -> io::Result<Option<(u64, i64)>> {
        if let Some(position) = self.header_at(bad)?.map(|batch| bad + batch.size as u64)
            && let Some(batch) = self.header_at(position)?
            && self.is_good_batch(position, &batch)?
        {
            return Ok(Some((position, batch.base_offset)));
        }
        let offsets = self.segment.summary.end_offset..self.segment.base_offset().saturating_add(1 << 31);
        let mut block = vec![0; BUFFER_BYTES + HEADER_LEN - 1];
        for start in (bad + 1..self.file_size).step_by(BUFFER_BYTES) {
            block.truncate((self.file_size - start).min(block.len() as u64) as usize);
            self.reader.get_ref().read_exact_at(&mut block, start)?;
            for (position, bytes) in (start..).zip(block.windows(HEADER_LEN)) {
                let batch = check_header(bytes, position, self.file_size).ok();
                let Some(batch) = batch.filter(|batch| offsets.contains(&batch.base_offset)) else {
                    continue;
                };
                let end = position + batch.size as u64;
                let follows = |next: BatchHeader| {
                    let due = self.due(end, batch.next_offset());
                    next.base_offset == due.offset
                        || (due.offset..due.gaps_before).contains(&next.base_offset)
                };
                if (end == self.file_size || self.header_at(end)?.is_some_and(follows))
                    && self.is_good_batch(position, &batch)?
                {
                    return Ok(Some((position, batch.base_offset)));
                }
            }
        }
        Ok(None)
    }
}
