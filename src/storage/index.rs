//! A segment's two sparse indexes, in Kafka's format.
//!
//! New entries gather in memory and are written a few pages at a time. Kafka's format has no
//! checksum, so the length and CRC of each file are kept in the partition's checkpoint.

use std::path::Path;

use super::error::{Context, LogError, optional};
use crate::io::fs::{self, File, FileExt};

/// A batch's last offset, less the segment's base offset, and the batch's position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OffsetEntry {
    pub relative_offset: u32,
    pub position: u32,
}

pub const OFFSET_ENTRY_LEN: usize = 8;
/// The largest timestamp so far, and the relative last offset of the batch that brought it.
pub const TIME_ENTRY_LEN: usize = 12;
/// An open segment keeps the first entry of each such page of its offset index in memory, so that a
/// lookup reads one page.
pub const PAGE_LEN: usize = 4096;

impl OffsetEntry {
    pub fn decode(bytes: &[u8; OFFSET_ENTRY_LEN]) -> Self {
        let both = u64::from_be_bytes(*bytes);
        Self { relative_offset: (both >> 32) as u32, position: both as u32 }
    }

    pub fn encode(self) -> [u8; OFFSET_ENTRY_LEN] {
        (u64::from(self.relative_offset) << 32 | u64::from(self.position)).to_be_bytes()
    }
}

pub fn encode_time_entry(timestamp: i64, relative_offset: u32) -> [u8; TIME_ENTRY_LEN] {
    let mut entry = [0; TIME_ENTRY_LEN];
    entry[..8].copy_from_slice(&timestamp.to_be_bytes());
    entry[8..].copy_from_slice(&relative_offset.to_be_bytes());
    entry
}

pub fn decode_time_entry(entry: &[u8; TIME_ENTRY_LEN]) -> (i64, u32) {
    let [timestamp @ .., a, b, c, d] = *entry;
    (i64::from_be_bytes(timestamp), u32::from_be_bytes([a, b, c, d]))
}

/// What an index file should hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub len: u64,
    pub crc: u32,
}

impl Extent {
    /// The file's contents, if they are what they should be.
    pub fn read_verified(&self, path: &Path) -> Result<Option<Vec<u8>>, LogError> {
        if !self.has_len_of(path)? {
            return Ok(None);
        }
        let bytes = fs::read(path).doing("read", path)?;
        Ok((crc32c::crc32c(&bytes) == self.crc).then_some(bytes))
    }

    pub fn has_len_of(&self, path: &Path) -> Result<bool, LogError> {
        Ok(optional(super::files::stat(path))?.is_some_and(|(len, _)| len == self.len))
    }
}

#[derive(Clone, Default)]
pub struct Index {
    pub stored: Extent,
    /// The entries after those in the file.
    pub pending: Vec<u8>,
}

impl Index {
    pub fn len(&self) -> u64 {
        self.stored.len + self.pending.len() as u64
    }

    /// Writes the pending entries, and returns what the file then holds. It blocks.
    pub fn write_pending(&self, path: &Path) -> Result<Extent, LogError> {
        if self.stored.len == 0 || !self.pending.is_empty() {
            let file = File::options().write(true).create(true).truncate(self.stored.len == 0).open(path);
            file.and_then(|file| file.write_all_at(&self.pending, self.stored.len)).doing("write", path)?;
        }
        Ok(self.whole())
    }

    /// What the file holds once the pending entries are in it.
    pub fn whole(&self) -> Extent {
        Extent { len: self.len(), crc: crc32c::crc32c_append(self.stored.crc, &self.pending) }
    }

    /// Takes note that the file now holds `stored`.
    pub fn written(&mut self, stored: Extent) {
        assert!((self.stored.len..=self.len()).contains(&stored.len), "only pending entries are written");
        self.pending = self.pending.split_off((stored.len - self.stored.len) as usize);
        self.stored = stored;
    }

    /// The last entry that is `early_enough`, by bisection of the file. It blocks.
    pub fn search<const N: usize>(
        &self,
        path: &Path,
        early_enough: impl Fn(&[u8; N]) -> bool,
    ) -> Result<Option<[u8; N]>, LogError> {
        if let Some(entry) = last_where(&self.pending, &early_enough) {
            return Ok(Some(entry));
        }
        let file = File::open(path).doing("open", path)?;
        let (mut low, mut high, mut found) = (0, self.stored.len / N as u64, None);
        while low < high {
            let (middle, mut entry) = (low.midpoint(high), [0; N]);
            file.read_exact_at(&mut entry, middle * N as u64).doing("read", path)?;
            if early_enough(&entry) {
                (low, found) = (middle + 1, Some(entry));
            } else {
                high = middle;
            }
        }
        Ok(found)
    }
}

/// The last of the entries in `bytes` that is `early_enough`, by bisection.
pub fn last_where<const N: usize>(bytes: &[u8], early_enough: impl Fn(&[u8; N]) -> bool) -> Option<[u8; N]> {
    let entries = bytes.as_chunks().0;
    entries[..entries.partition_point(early_enough)].last().copied()
}
