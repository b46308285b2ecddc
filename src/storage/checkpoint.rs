//! A partition's checkpoint: its segments up to the recovery point, and the caller's state there.
//!
//! Everything that a checkpoint describes was synced before the checkpoint was written. The end of
//! its last segment is the recovery point. It also decides a swap of compacted segments.
//!
//! From version 2 on the file has all of it twice, since what DeleteRecords has removed must not come back
//! for one flipped bit.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::error::LogError;
use super::index::Extent;
use super::segment::{Segment, Summary};
use super::stored::{self, Format};
use crate::config::Level;
use crate::protocol::wire::{Malformed, Reader, layout};

const FORMAT: Format = Format { kind: *b"SPCK", version: 2 };

/// As the modification time of the last segment: whatever becomes of its file, a start scans only what follows.
pub const STILL_GROWING: i64 = i64::MIN;
/// As that of any segment: no file has it, so a start finds the damage again.
const DAMAGED: i64 = i64::MIN + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredSegment {
    pub summary: Summary,
    pub extents: [Extent; 2],
}

layout!(Extent { len: u64, crc: u32 });
layout!(Summary {
    base_offset: i64,
    end_offset: i64,
    size: u64,
    first_timestamp: i64,
    max_timestamp: i64,
    modified: i64,
    records_end: i64,
    has_gaps: bool,
    offset_sum: i64,
    delete_horizon: i64,
});

impl From<&Segment> for StoredSegment {
    fn from(segment: &Segment) -> Self {
        let modified = if segment.holes.is_empty() { segment.summary.modified } else { DAMAGED };
        Self { summary: Summary { modified, ..segment.summary }, extents: segment.extents() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    pub segments: Vec<StoredSegment>,
    /// The start of the log, unless the first segment starts later.
    pub start_offset: i64,
    /// Before this offset, compaction has left no key twice.
    pub clean_offset: i64,
    /// The token of a draft that `segments` describes, and that may not have its final names yet.
    pub swap: Option<u64>,
    /// Empty if it has to be built from the whole log.
    pub state: Arc<[u8]>,
}

impl Checkpoint {
    pub fn path(dir: &Path) -> PathBuf {
        dir.join("spool.checkpoint")
    }

    pub fn read(dir: &Path) -> Result<Option<Self>, LogError> {
        Ok(Self::read_either_copy(dir)?.map(|(checkpoint, _)| checkpoint))
    }

    /// Also returns the damage of the other copy, if that has any.
    pub fn read_either_copy(dir: &Path) -> Result<Option<(Self, Option<LogError>)>, LogError> {
        let path = Self::path(dir);
        let Some(bytes) = stored::read(&path)? else { return Ok(None) };
        let (first, second) = bytes.split_at(bytes.len() / 2);
        let (mut reader, damage) = match (FORMAT.decode(first, &path), FORMAT.decode(second, &path)) {
            (Ok(reader), other) | (other, Ok(reader)) => (reader, other.err()),
            (Err(newer @ LogError::Newer { .. }), _) => return Err(newer),
            _ => (FORMAT.decode(&bytes, &path)?, None),
        };
        let checkpoint = Self::parse(&mut reader).map_err(|error| LogError::damaged(&path, 0, error))?;
        Ok(Some((checkpoint, damage)))
    }

    fn parse(reader: &mut Reader) -> Result<Self, Malformed> {
        let segments = reader.array(|r| {
            Ok(StoredSegment { summary: Summary::read(r)?, extents: [Extent::read(r)?, Extent::read(r)?] })
        })?;
        let (start_offset, clean_offset) = (reader.i64()?, reader.i64()?);
        let swap = reader.array::<_, Vec<_>>(Reader::u64)?.pop();
        Ok(Self { segments, start_offset, clean_offset, swap, state: reader.rest().into() })
    }

    /// It is durable once `dir` has been synced.
    pub fn write(&self, dir: &Path, level: Level) -> Result<(), LogError> {
        let (version, copies) = if level >= Level::VERIFIED_LOGS { (2, 2) } else { (1, 1) };
        let bytes = FORMAT.at_version(version).encode(|writer| {
            writer.array(self.segments.iter(), |StoredSegment { summary, extents }, writer| {
                summary.write(writer);
                extents.iter().for_each(|extent| extent.write(writer));
            });
            writer.i64(self.start_offset);
            writer.i64(self.clean_offset);
            writer.array(self.swap.iter(), |token, writer| writer.u64(*token));
            writer.raw(&self.state);
        });
        stored::put(&Self::path(dir), &bytes.repeat(copies))
    }

    pub fn segment(&self, base_offset: i64) -> Option<&StoredSegment> {
        let found = self.segments.binary_search_by_key(&base_offset, |stored| stored.summary.base_offset);
        found.ok().map(|index| &self.segments[index])
    }
}
