//! Reads and checks the segments that spool or Kafka wrote, without a broker. It writes nothing and takes
//! no lock, and holds one batch in memory at a time.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Take};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use super::checkpoint::Checkpoint;
use super::error::{Context, LogError, optional};
use super::files;
use super::index::{self, OFFSET_ENTRY_LEN, OffsetEntry, TIME_ENTRY_LEN};
use crate::protocol::batch::{self, BatchHeader, HEADER_LEN, NO_TIMESTAMP};
use crate::protocol::compression::MAX_EXPANDED_BYTES;
use crate::protocol::contents::{self, StoredRecord};

/// A partition's folder, or one segment on its own.
pub struct Folder {
    /// Each `.log` file in order, with the base offset in its name, if that is a segment's.
    segments: Vec<(PathBuf, Option<i64>)>,
    /// Where the checkpoint may be, if all segments are here.
    dir: Option<PathBuf>,
}

pub enum Event<'a> {
    Segment(&'a Path),
    /// A batch whose header could be read. Its records follow, if its CRC matches.
    Batch {
        position: u64,
        header: &'a BatchHeader,
        crc_matches: bool,
    },
    Record(StoredRecord<'a>),
    /// Damage, or a file that cannot be read.
    Fault(LogError),
    /// No damage: a broker builds it at its next start.
    MissingIndex(&'a Path),
}

/// The folders at `path`, which is a segment or its index, a partition's folder, or a data directory.
pub fn folders(path: &Path) -> Result<Vec<Folder>, LogError> {
    if !fs::metadata(path).doing("open", path)?.is_dir() {
        let is_index =
            path.extension().is_some_and(|kind| kind == files::OFFSET_INDEX || kind == files::TIME_INDEX);
        let log = if is_index { path.with_extension(files::LOG) } else { path.to_owned() };
        let name = log.file_name().and_then(|name| files::parse_name(name.to_str()?));
        let base_offset = name.filter(|(_, kind)| *kind == files::LOG).map(|(base_offset, _)| base_offset);
        return Ok(vec![Folder { segments: vec![(log, base_offset)], dir: None }]);
    }
    if let Some(folder) = Folder::at(path)? {
        return Ok(vec![folder]);
    }
    let mut folders = Vec::new();
    for name in files::list(path)? {
        // A partition's name ends in its index. That leaves out `lost+found`, and what is being deleted.
        let is_partition = name.rsplit_once('-').is_some_and(|(_, index)| index.parse::<u32>().is_ok());
        if is_partition && path.join(&name).is_dir() {
            folders.extend(Folder::at(&path.join(name))?);
        }
    }
    if folders.is_empty() {
        return Err(LogError::Refused(format!(
            "{} holds no segments; name a .log file, a partition's folder or a data directory",
            path.display()
        )));
    }
    Ok(folders)
}

impl Folder {
    fn at(dir: &Path) -> Result<Option<Self>, LogError> {
        let segment = |name: String| match files::parse_name(&name)? {
            (base_offset, files::LOG) => Some((dir.join(&name), Some(base_offset))),
            _ => None,
        };
        let segments: Vec<_> = files::list(dir)?.into_iter().filter_map(segment).collect();
        let is_partition = !segments.is_empty() || Checkpoint::path(dir).exists();
        Ok(is_partition.then(|| Self { segments, dir: Some(dir.to_owned()) }))
    }

    /// Tells `visit` what the folder holds, in order, until it breaks.
    pub fn walk(&self, visit: &mut dyn FnMut(Event) -> ControlFlow<()>) -> ControlFlow<()> {
        let checkpoint = match self.dir.as_deref().map(Checkpoint::read).transpose() {
            Ok(checkpoint) => checkpoint.flatten(),
            Err(error) => visit(Event::Fault(error)).map_continue(|()| None)?,
        };
        let mut walk =
            Walk { visit, is_stopped: false, next_offset: 0, batch: Vec::new(), scratch: Vec::new() };
        for (path, base_offset) in &self.segments {
            walk.tell(Event::Segment(path));
            let stored = base_offset.and_then(|base_offset| checkpoint.as_ref()?.segment(base_offset));
            let promised = stored.map(|stored| (stored.summary.size, stored.summary.end_offset));
            if let Err(error) = walk.segment(path, *base_offset, promised) {
                walk.tell(Event::Fault(error));
            }
        }
        if let (Some(dir), Some(checkpoint)) = (&self.dir, checkpoint) {
            // The oldest segments may be removed by hand: the log then starts after them.
            let first = self.segments.first().and_then(|(_, base_offset)| *base_offset).unwrap_or(0);
            for stored in checkpoint.segments.iter().filter(|stored| stored.summary.base_offset >= first) {
                let path = files::path(dir, stored.summary.base_offset, files::LOG);
                if !path.exists() {
                    walk.tell(Event::Fault(LogError::damaged(
                        &path,
                        0,
                        "it is in the checkpoint, and missing",
                    )));
                }
            }
        }
        if walk.is_stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

struct Walk<'a> {
    visit: &'a mut dyn FnMut(Event) -> ControlFlow<()>,
    is_stopped: bool,
    /// The least offset that the next batch may have.
    next_offset: i64,
    batch: Vec<u8>,
    scratch: Vec<u8>,
}

impl Walk<'_> {
    fn tell(&mut self, event: Event) {
        self.is_stopped = self.is_stopped || (self.visit)(event).is_break();
    }

    /// `promised` is the size and the end offset that the checkpoint has for the segment. An error means
    /// that the rest of the file cannot be read.
    fn segment(
        &mut self,
        path: &Path,
        base_offset: Option<i64>,
        promised: Option<(u64, i64)>,
    ) -> Result<(), LogError> {
        // Indexes follow their log, so measuring them first keeps a growing segment from looking damaged.
        let mut indexes = base_offset.map(|base_offset| Indexes {
            base_offset,
            offsets: self.open_index(path.with_extension(files::OFFSET_INDEX)),
            times: self.open_index(path.with_extension(files::TIME_INDEX)),
            max_timestamp: NO_TIMESTAMP,
            before: -1,
            furthest: None,
        });
        let (mut reader, size) = open(path)?;
        self.next_offset = self.next_offset.max(base_offset.unwrap_or(0));
        let mut position = 0;
        while position < size && !self.is_stopped {
            let header = self.read_batch(&mut reader, path, position)?;
            if let Err(reason) = self.check_batch(&header, position, base_offset, promised) {
                self.tell(Event::Fault(LogError::damaged(path, position, reason)));
                // Its header cannot be trusted, so the indexes would be blamed for the log's damage.
                indexes = None;
            }
            for fault in indexes.iter_mut().flat_map(|indexes| indexes.pass(&header, position)).flatten() {
                self.tell(Event::Fault(fault));
            }
            position += header.size as u64;
        }
        if let Some((promised, _)) = promised.filter(|(promised, _)| size < *promised) {
            return Err(LogError::damaged(
                path,
                size,
                format!("it ends here, and {promised} bytes were synced"),
            ));
        }
        indexes
            .into_iter()
            .flat_map(Indexes::finish)
            .flatten()
            .for_each(|fault| self.tell(Event::Fault(fault)));
        Ok(())
    }

    fn open_index<const N: usize>(&mut self, path: PathBuf) -> Option<Entries<N>> {
        match optional(Entries::open(&path)) {
            Ok(None) => self.tell(Event::MissingIndex(&path)),
            Ok(entries) => return entries,
            Err(error) => self.tell(Event::Fault(error)),
        }
        None
    }

    fn read_batch(
        &mut self,
        reader: &mut Take<BufReader<File>>,
        path: &Path,
        position: u64,
    ) -> Result<BatchHeader, LogError> {
        let damaged = |reason: &str| LogError::damaged(path, position, reason);
        self.batch.clear();
        reader.take(HEADER_LEN as u64).read_to_end(&mut self.batch).doing("read", path)?;
        let header = BatchHeader::parse(&self.batch).map_err(|error| damaged(error.0))?;
        if (header.size - HEADER_LEN) as u64 > reader.limit() {
            return Err(damaged("the batch runs past the end of the file"));
        }
        if header.size > MAX_EXPANDED_BYTES {
            return Err(damaged("the batch's length is more than 128 MiB"));
        }
        self.batch.reserve_exact(header.size - HEADER_LEN);
        reader.take((header.size - HEADER_LEN) as u64).read_to_end(&mut self.batch).doing("read", path)?;
        Ok(header)
    }

    fn check_batch(
        &mut self,
        header: &BatchHeader,
        position: u64,
        base_offset: Option<i64>,
        promised: Option<(u64, i64)>,
    ) -> Result<(), String> {
        let crc_matches = batch::crc_matches(header, &self.batch);
        self.tell(Event::Batch { position, header, crc_matches });
        if !crc_matches {
            return Err("the batch's CRC does not match".into());
        }
        contents::visit(header, &self.batch, &mut self.scratch, |record| {
            self.is_stopped = self.is_stopped || (self.visit)(Event::Record(record)).is_break();
        })
        .map_err(|error| error.to_string())?;
        // The CRC does not cover the base offset, so its neighbours and the checkpoint have to vouch for it.
        let is_beyond_name =
            base_offset.is_some_and(|base| header.last_offset().saturating_sub(base) > i32::MAX.into());
        let is_beyond_checkpoint =
            promised.is_some_and(|(size, end)| position < size && header.next_offset() > end);
        if header.last_offset_delta < 0 || is_beyond_name || is_beyond_checkpoint {
            return Err(format!("the batch's last offset, {}, is outside the segment", header.last_offset()));
        }
        match std::mem::replace(&mut self.next_offset, header.next_offset()) {
            least if header.base_offset < least => {
                Err(format!("the batch has offset {} where {least} or more belongs", header.base_offset))
            }
            _ => Ok(()),
        }
    }
}

/// A reader of what the file holds now, and its size.
fn open(path: &Path) -> Result<(Take<BufReader<File>>, u64), LogError> {
    // Opening a named pipe would wait for ever.
    let metadata = fs::metadata(path).doing("open", path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file")).doing("read", path);
    }
    let file = File::open(path).doing("open", path)?;
    Ok((BufReader::with_capacity(64 << 10, file).take(metadata.len()), metadata.len()))
}

/// A segment's indexes, checked as its batches go by. One is dropped at its first fault.
struct Indexes {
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
    fn pass(&mut self, header: &BatchHeader, position: u64) -> [Option<LogError>; 2] {
        let last = header.last_offset() - self.base_offset;
        self.max_timestamp = self.max_timestamp.max(header.max_timestamp);
        let offsets = Entries::check(&mut self.offsets, |entry, at| {
            let entry = OffsetEntry::decode(entry);
            let offset = i64::from(entry.relative_offset);
            if u64::from(entry.position) >= position + header.size as u64 {
                return Ok(false);
            }
            if u64::from(entry.position) != position {
                return Err("the entry's position is not the start of the next batches");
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

    fn finish(mut self) -> [Option<LogError>; 2] {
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
struct Entries<const N: usize> {
    path: PathBuf,
    reader: Take<BufReader<File>>,
    size: u64,
    /// The entry that has been read and not yet accepted, and its position.
    ahead: Option<([u8; N], u64)>,
}

impl<const N: usize> Entries<N> {
    fn open(path: &Path) -> Result<Self, LogError> {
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
