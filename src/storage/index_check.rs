//! Checks a segment's indexes against its batches, entry by entry and in constant memory.
//!
//! It holds them only to what a lookup relies on, so Kafka's pass too, whatever their interval.

use std::io::{self, BufReader, Read, Take};
use std::path::{Path, PathBuf};

use super::error::{Context, LogError};
use super::index::{self, OFFSET_ENTRY_LEN, OffsetEntry, TIME_ENTRY_LEN};
use crate::io::fs::{self, File};
use crate::protocol::batch::{BatchHeader, NO_TIMESTAMP};

/// A reader of what the file holds now, and its size.
pub fn open(path: &Path) -> Result<(Take<BufReader<File>>, u64), LogError> {
    // Opening a named pipe would wait for ever.
    let metadata = fs::metadata(path).doing("open", path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file")).doing("read", path);
    }
    let file = File::open(path).doing("open", path)?;
    Ok((BufReader::with_capacity(64 << 10, file).take(metadata.len()), metadata.len()))
}

/// A segment's indexes, checked as its batches go by. One is dropped at its first fault.
pub struct Indexes {
    base_offset: i64,
    offsets: Option<Entries<OFFSET_ENTRY_LEN>>,
    times: Option<Entries<TIME_ENTRY_LEN>>,
    max_timestamp: i64,
    /// The relative last offset of the batches that have gone by.
    before: i64,
    /// The last entry of the offset index so far: its relative offset, and its position in the index.
    furthest: Option<(i64, u64)>,
}

impl Indexes {
    pub fn new(
        base_offset: i64,
        offsets: Option<Entries<OFFSET_ENTRY_LEN>>,
        times: Option<Entries<TIME_ENTRY_LEN>>,
    ) -> Self {
        Self { base_offset, offsets, times, max_timestamp: NO_TIMESTAMP, before: -1, furthest: None }
    }

    pub fn pass(&mut self, header: &BatchHeader, position: u64) -> [Option<LogError>; 2] {
        let last = header.last_offset() - self.base_offset;
        self.max_timestamp = self.max_timestamp.max(header.max_timestamp);
        let offsets = Entries::check(&mut self.offsets, |entry, at| {
            let entry = OffsetEntry::decode(entry);
            let offset = i64::from(entry.relative_offset);
            if u64::from(entry.position) >= position + header.size as u64 {
                return Ok(false);
            }
            if u64::from(entry.position) != position {
                return Err("the entry's position is not the start of a batch, or is out of order");
            }
            // Kafka may give the last offset of several batches that it wrote together.
            if offset <= self.before.max(self.furthest.map_or(-1, |(furthest, _)| furthest)) {
                return Err("the entry's offset comes before its position in the log");
            }
            self.furthest = Some((offset, at));
            Ok(true)
        });
        let times = Entries::check(&mut self.times, |entry, _| match index::decode_time_entry(entry) {
            (_, offset) if i64::from(offset) > last => Ok(false),
            (time, offset) if time == self.max_timestamp && i64::from(offset) > self.before => Ok(true),
            _ => Err("the entry's time is not the largest up to its offset"),
        });
        self.before = last;
        [offsets, times]
    }

    pub fn finish(mut self) -> [Option<LogError>; 2] {
        const BEYOND: &str = "the entry lies beyond the end of the log";
        let overshoot = self.furthest.filter(|(offset, _)| *offset > self.before).zip(self.offsets.as_ref());
        let overshoot = overshoot.map(|((_, at), entries)| LogError::damaged(&entries.path, at, BEYOND));
        [
            overshoot.or_else(|| Entries::check(&mut self.offsets, |_, _| Err(BEYOND))),
            Entries::check(&mut self.times, |_, _| Err(BEYOND)),
        ]
    }
}

/// The entries of an index file, less the zeros with which Kafka pads that of an active segment.
pub struct Entries<const N: usize> {
    path: PathBuf,
    reader: Take<BufReader<File>>,
    size: u64,
    /// The entry that has been read and not yet accepted, and its position.
    ahead: Option<([u8; N], u64)>,
}

impl<const N: usize> Entries<N> {
    pub fn open(path: &Path) -> Result<Self, LogError> {
        let (reader, size) = open(path)?;
        Ok(Self { path: path.to_owned(), reader, size, ahead: None })
    }

    /// Shows entries to `accept` until it leaves one for later. After a fault, `entries` is `None`.
    fn check(
        entries: &mut Option<Self>,
        mut accept: impl FnMut(&[u8; N], u64) -> Result<bool, &'static str>,
    ) -> Option<LogError> {
        let this = entries.as_mut()?;
        let fault = loop {
            match this.peek() {
                Ok(None) => return None,
                Ok(Some((entry, at))) => match accept(&entry, at) {
                    Ok(true) => this.ahead = None,
                    Ok(false) => return None,
                    Err(reason) => break LogError::damaged(&this.path, at, reason),
                },
                Err(error) => break error,
            }
        };
        *entries = None;
        Some(fault)
    }

    fn peek(&mut self) -> Result<Option<([u8; N], u64)>, LogError> {
        while self.ahead.is_none() && self.reader.limit() > 0 {
            let (at, mut entry) = (self.size - self.reader.limit(), [0; N]);
            if self.reader.limit() < N as u64 {
                return Err(LogError::damaged(&self.path, at, "the file ends inside an entry"));
            }
            self.reader.read_exact(&mut entry).doing("read", &self.path)?;
            // Only the first entry can be all zeros in its own right.
            if entry != [0; N] {
                self.ahead = Some((entry, at));
            } else if at > 0 && !self.is_padding().doing("read", &self.path)? {
                return Err(LogError::damaged(&self.path, at, "the entry is blank, and others follow it"));
            }
        }
        Ok(self.ahead)
    }

    fn is_padding(&mut self) -> io::Result<bool> {
        const ZEROS: [u8; 4096] = [0; 4096];
        let mut page = ZEROS;
        while self.reader.read(&mut page)? > 0 {
            if page != ZEROS {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
