//! Reads a log that Kafka wrote: finds the segments that count, and hands out no batch that fails a check.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use super::{Error, Result, names_in, unreadable};
use crate::protocol::batch::{self, BatchHeader, HEADER_LEN, LENGTH_END};
use crate::protocol::compression::MAX_EXPANDED_BYTES;
use crate::storage::{LogError, parse_segment_name};

/// Each 2^31 offsets of a gap take a segment, so a damaged offset must not pass for a gap.
const MAX_GAP: i64 = 1 << 43;
pub const MAX_OFFSET: i64 = 1 << 62;
/// The highest leader epoch that is imported. It leaves room for later elections.
pub const MAX_EPOCH: i32 = 1 << 30;
const MAGIC_AT: usize = 16;
/// The least that the length field of a message in format v0 says.
const LEAST_OLD_MESSAGE: u64 = 14;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentFile {
    pub path: PathBuf,
    pub base_offset: i64,
    pub size: u64,
    /// Less than `size` where Kafka has preallocated, or the file system compresses.
    pub disk_bytes: u64,
    pub modified: SystemTime,
}

impl SegmentFile {
    pub fn at(path: PathBuf, base_offset: i64) -> Result<Self> {
        let metadata = fs::metadata(&path).map_err(unreadable("inspect", &path))?;
        let (size, modified) = (metadata.len(), metadata.modified().unwrap_or(UNIX_EPOCH));
        Ok(Self { path, base_offset, size, disk_bytes: size.min(metadata.blocks() * 512), modified })
    }

    /// Whether the file is unchanged. `disk_bytes` is not compared, since write-back changes it.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.path, self.size, self.modified) == (&other.path, other.size, other.modified)
    }
}

/// The segments in `folder`, as Kafka's next start would have them.
///
/// Its cleaner writes `.cleaned` files, renames them to `.swap` from the last to the first, renames what they
/// replace to `.deleted`, and then drops `.swap`. So a swap counts unless a `.cleaned` file is at or before it.
pub fn list(folder: &Path) -> Result<Vec<SegmentFile>> {
    let (mut segments, mut swaps, mut unfinished_from) = (BTreeMap::new(), Vec::new(), i64::MAX);
    for name in names_in(folder)? {
        let Some((base_offset, kind)) = parse_segment_name(&name) else { continue };
        match kind {
            "log" => drop(segments.insert(base_offset, SegmentFile::at(folder.join(&name), base_offset)?)),
            "log.swap" => swaps.push(SegmentFile::at(folder.join(&name), base_offset)?),
            _ if kind.ends_with(".cleaned") => unfinished_from = unfinished_from.min(base_offset),
            _ => {}
        }
    }
    swaps.retain(|swap| swap.base_offset < unfinished_from);
    if let Some(first) = swaps.first() {
        let replaced = first.base_offset..walk(&swaps, 0, |_| Ok(()))?.whole()?.end_offset;
        segments.retain(|base_offset, _| !replaced.contains(base_offset));
        segments.extend(swaps.into_iter().map(|swap| (swap.base_offset, swap)));
    }
    Ok(segments.into_values().collect())
}

/// Those of `segments` that may hold `offset` or a later one.
pub fn from_offset(segments: &[SegmentFile], offset: i64) -> &[SegmentFile] {
    &segments[segments.partition_point(|segment| segment.base_offset <= offset).saturating_sub(1)..]
}

pub struct Batch<'a> {
    pub header: BatchHeader,
    /// With the header.
    pub bytes: &'a [u8],
    path: &'a Path,
    position: u64,
}

impl Batch<'_> {
    pub fn damaged(&self, reason: impl ToString) -> Error {
        super::damaged(self.path, self.position, reason)
    }
}

pub enum Step<'a> {
    Segment(&'a SegmentFile),
    Batch(Batch<'a>),
}

pub struct Walked {
    pub end_offset: i64,
    /// The leader epoch of the last batch, or -1.
    pub leader_epoch: i32,
    /// The first run of offsets that no batch has.
    pub first_gap: Option<(i64, i64)>,
    /// The log ends in what a crash may leave of a write. Only the caller knows whether Kafka crashed.
    pub torn: Option<LogError>,
}

impl Walked {
    pub fn whole(self) -> Result<Self> {
        match self.torn {
            Some(damage) => Err(Error::Unreadable(damage)),
            None => Ok(self),
        }
    }

    fn advance_to(&mut self, offset: i64, from: i64) -> Result<(), String> {
        let expected = self.end_offset;
        if offset < expected || offset > MAX_OFFSET || offset - expected > MAX_GAP {
            return Err(format!("it has offset {offset} where {expected} belongs"));
        }
        if offset > expected.max(from) {
            self.first_gap.get_or_insert((expected.max(from), offset - 1));
        }
        self.end_offset = offset;
        Ok(())
    }
}

/// Shows `visit` each segment from the one that holds `from` on, and each batch that ends after `from`.
pub fn walk(segments: &[SegmentFile], from: i64, mut visit: impl FnMut(Step) -> Result) -> Result<Walked> {
    let segments = from_offset(segments, from);
    let end_offset = segments.first().map_or(0, |first| first.base_offset);
    let mut walked = Walked { end_offset, leader_epoch: -1, first_gap: None, torn: None };
    let mut bytes = Vec::new();
    for (index, segment) in segments.iter().enumerate() {
        let path = &segment.path;
        let damaged = |position, reason: &str| LogError::damaged(path, position, reason);
        walked.advance_to(segment.base_offset, from).map_err(|why| Error::Unreadable(damaged(0, &why)))?;
        visit(Step::Segment(segment))?;
        let file = File::open(path).map_err(unreadable("open", path))?;
        let mut reader = BufReader::with_capacity(segment.size.clamp(1, 256 << 10) as usize, file);
        let mut position = 0;
        while position < segment.size {
            let entry = read_entry(&mut reader, segment.size - position, &mut bytes);
            let header = match entry.map_err(unreadable("read", path))? {
                Entry::Batch(header) => header,
                Entry::Old { last_offset, size, .. } if last_offset < from => {
                    position += size;
                    walked.end_offset = walked.end_offset.max(last_offset + 1);
                    continue;
                }
                Entry::Old { magic, last_offset, .. } => return Err(old_format(path, magic, last_offset)),
                Entry::Bad { reason, is_tail } => {
                    walked.torn = Some(damaged(position, reason));
                    let is_last = is_tail && segments[index + 1..].iter().all(|later| later.size == 0);
                    return if is_last { Ok(walked) } else { walked.whole() };
                }
            };
            let batch = Batch { header, bytes: &bytes, path, position };
            // The CRC covers neither the offset nor the epoch.
            walked.advance_to(header.base_offset, from).map_err(|why| batch.damaged(why))?;
            if header.last_offset_delta < 0 || header.record_count < 0 || header.leader_epoch > MAX_EPOCH {
                return Err(batch.damaged("the batch's last offset, count or leader epoch is impossible"));
            }
            (walked.end_offset, walked.leader_epoch) = (header.next_offset(), header.leader_epoch);
            position += header.size as u64;
            if header.next_offset() > from {
                visit(Step::Batch(batch))?;
            }
        }
    }
    Ok(walked)
}

fn old_format(path: &Path, magic: u8, offset: i64) -> Error {
    Error::Refused(format!(
        "{} has offset {offset} in message format v{magic}, from before Kafka 0.11, and spool reads only v2; \
         delete such records in Kafka first, or leave the topic out with --exclude and copy it with MirrorMaker",
        path.display()
    ))
}

enum Entry {
    Batch(BatchHeader),
    Old {
        magic: u8,
        last_offset: i64,
        size: u64,
    },
    /// `is_tail` if the file ends inside it, or has only zeros after it.
    Bad {
        reason: &'static str,
        is_tail: bool,
    },
}

/// Reads what comes next in a file of which `left` bytes remain. A batch is left in `bytes`.
fn read_entry(reader: &mut BufReader<File>, left: u64, bytes: &mut Vec<u8>) -> io::Result<Entry> {
    let incomplete = Entry::Bad { reason: "the file ends inside a batch", is_tail: true };
    let mut start = [0; MAGIC_AT + 1];
    if left < start.len() as u64 {
        return Ok(incomplete);
    }
    reader.read_exact(&mut start)?;
    let [offset @ .., a, b, c, d, _, _, _, _, magic] = start;
    let length = u64::from(u32::from_be_bytes([a, b, c, d]));
    let size = length + LENGTH_END as u64;
    if magic < 2 && length >= LEAST_OLD_MESSAGE && size <= left {
        reader.seek_relative(size as i64 - start.len() as i64)?;
        return Ok(Entry::Old { magic, last_offset: i64::from_be_bytes(offset), size });
    }
    let reason = match size as usize {
        _ if magic != 2 => "no batch begins there",
        ..HEADER_LEN => "the batch's length is less than a header",
        size if size > MAX_EXPANDED_BYTES => "the batch's length is more than 128 MiB",
        _ if size > left => return Ok(incomplete),
        size => {
            bytes.resize(size, 0);
            bytes[..start.len()].copy_from_slice(&start);
            reader.read_exact(&mut bytes[start.len()..])?;
            match BatchHeader::parse(bytes) {
                Ok(header) if batch::crc_matches(&header, bytes) => return Ok(Entry::Batch(header)),
                _ => "the batch's CRC does not match",
            }
        }
    };
    let mut block = [0; 8192];
    loop {
        let read = reader.read(&mut block)?;
        if read == 0 || block[..read].iter().any(|byte| *byte != 0) {
            return Ok(Entry::Bad { reason, is_tail: read == 0 });
        }
    }
}
