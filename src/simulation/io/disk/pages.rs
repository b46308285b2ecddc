//! One file's bytes: what the page cache shows, what the disk holds, and every state in between that a power cut
//! could leave.
//!
//! Each change gets the next number. A sync notes the number at which it begins, and makes only the changes up to
//! there durable. Pages that only ever held zeros take no memory, and copies of a file share their pages.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::Loss;
use crate::simulation::io::random::{below, chance};

pub const PAGE: u64 = 4096;
/// The disk writes this much entirely or not at all.
pub const SECTOR: usize = 512;
pub const WHOLE_FILE: Range<u64> = 0..u64::MAX;

static ZEROS: [u8; PAGE as usize] = [0; PAGE as usize];

/// Zeros follow its last byte.
type Page = Arc<[u8]>;

/// The bytes and the modification time of a file.
#[derive(Clone, Default)]
pub struct Sparse {
    len: u64,
    /// In nanoseconds since the Unix epoch.
    modified: u64,
    pages: BTreeMap<u64, Page>,
}

impl Sparse {
    fn read(&self, into: &mut [u8], position: u64) -> usize {
        let len = self.len.saturating_sub(position).min(into.len() as u64) as usize;
        into[..len].fill(0);
        for (index, page) in self.pages.range(pages_of(position..position + len as u64)) {
            let start = position.max(index * PAGE);
            let from = page.get((start - index * PAGE) as usize..).unwrap_or_default();
            let to = &mut into[(start - position) as usize..len];
            let common = from.len().min(to.len());
            to[..common].copy_from_slice(&from[..common]);
        }
        len
    }

    fn set_len(&mut self, len: u64) {
        self.len = len;
        self.pages.split_off(&len.div_ceil(PAGE));
        if let Some(page) = self.pages.get_mut(&(len / PAGE)) {
            clip(page, len % PAGE);
        }
    }
}

fn up_to(most: usize) -> usize {
    below(most as u64 + 1) as usize
}

fn clip(page: &mut Page, len: u64) {
    if page.len() > len as usize {
        *page = page[..len as usize].into();
    }
}

fn pages_of(bytes: Range<u64>) -> Range<u64> {
    let first = bytes.start / PAGE;
    if bytes.is_empty() { first..first } else { first..bytes.end.div_ceil(PAGE) }
}

/// The size and the time that a change has left.
#[derive(Clone)]
struct Resize {
    change: u64,
    len: u64,
    modified: u64,
    is_truncation: bool,
}

#[derive(Clone, Default)]
pub struct FileData {
    cached: Sparse,
    durable: Sparse,
    last_change: u64,
    /// For each dirty page, what it held after each change that is not durable, in order.
    dirty: BTreeMap<u64, Vec<(u64, Page)>>,
    /// Those that are not durable, in order.
    resizes: VecDeque<Resize>,
    /// Pages that count as clean although their write-out failed. Once evicted they show what the disk holds.
    unwritten: BTreeSet<u64>,
    /// Pages that a reader has to wait for.
    evicted: BTreeSet<u64>,
    /// How many pages from the start have blocks by preallocation.
    reserved: u64,
    failed_syncs: u64,
}

impl FileData {
    pub fn empty(now: u64) -> Self {
        Self::durable(Sparse { modified: now, ..Sparse::default() })
    }

    pub fn durable(bytes: Sparse) -> Self {
        Self { cached: bytes.clone(), durable: bytes, ..Self::default() }
    }

    pub fn visible(&self) -> &Sparse {
        &self.cached
    }

    pub fn len(&self) -> u64 {
        self.cached.len
    }

    pub fn modified(&self) -> u64 {
        self.cached.modified
    }

    pub fn last_change(&self) -> u64 {
        self.last_change
    }

    pub fn failed_syncs(&self) -> u64 {
        self.failed_syncs
    }

    pub fn blocks(&self) -> u64 {
        self.reserved.max(self.cached.pages.len() as u64)
    }

    /// How much of a write has room, if the file may take `free` more blocks.
    pub fn room_for(&self, position: u64, len: usize, mut free: u64) -> usize {
        for index in pages_of(position..position + len as u64) {
            if index >= self.reserved && !self.cached.pages.contains_key(&index) {
                let Some(left) = free.checked_sub(1) else {
                    return (index * PAGE).saturating_sub(position) as usize;
                };
                free = left;
            }
        }
        len
    }

    pub fn reserve(&mut self, blocks: u64) {
        self.reserved = self.reserved.max(blocks);
    }

    pub fn read(&self, into: &mut [u8], position: u64) -> usize {
        self.cached.read(into, position)
    }

    pub fn write(&mut self, bytes: &[u8], position: u64, now: u64) {
        if bytes.is_empty() {
            return;
        }
        let end = position + bytes.len() as u64;
        self.note_change(self.cached.len.max(end), now, false);
        for index in pages_of(position..end) {
            let (start, stop) = (position.max(index * PAGE), end.min((index + 1) * PAGE));
            let part = &bytes[(start - position) as usize..(stop - position) as usize];
            if index <= self.blocks()
                && !self.cached.pages.contains_key(&index)
                && *part == ZEROS[..part.len()]
            {
                self.reserve(index + 1);
                continue;
            }
            let (at, mut page) = ((start % PAGE) as usize, self.page(index).to_vec());
            if page.len() < at + part.len() {
                page.resize(at, 0);
                page.extend_from_slice(part);
            } else {
                page[at..at + part.len()].copy_from_slice(part);
            }
            let page = Page::from(page);
            self.dirty.entry(index).or_default().push((self.last_change, page.clone()));
            self.cached.pages.insert(index, page);
            self.unwritten.remove(&index);
            self.evicted.remove(&index);
        }
    }

    fn page(&self, index: u64) -> &[u8] {
        self.cached.pages.get(&index).map_or(&[], |page| page)
    }

    /// Unless it makes the file longer, it also frees the blocks that were reserved beyond `len`.
    pub fn set_len(&mut self, len: u64, now: u64) {
        if len <= self.cached.len {
            self.reserved = self.reserved.min(len.div_ceil(PAGE));
        }
        let is_truncation = len < self.cached.len;
        self.note_change(len, now, is_truncation);
        self.cached.set_len(len);
        // The rest of the last page is zeroed in place, which may reach the disk before the new size does.
        if let Some(page) = self.cached.pages.get(&(len / PAGE)).filter(|_| is_truncation) {
            self.dirty.entry(len / PAGE).or_default().push((self.last_change, page.clone()));
        }
        self.unwritten.split_off(&len.div_ceil(PAGE));
        self.evicted.split_off(&len.div_ceil(PAGE));
    }

    pub fn set_modified(&mut self, time: u64) {
        self.note_change(self.cached.len, time, false);
    }

    fn note_change(&mut self, len: u64, modified: u64, is_truncation: bool) {
        self.last_change += 1;
        (self.cached.len, self.cached.modified) = (len, modified);
        self.resizes.push_back(Resize { change: self.last_change, len, modified, is_truncation });
    }

    /// Makes the changes up to `change` durable: their sizes, and their pages within `bytes`.
    pub fn sync(&mut self, change: u64, bytes: Range<u64>) {
        self.commit_resizes(self.resizes.partition_point(|resize| resize.change <= change));
        for (index, page) in self.take_dirty(change, bytes) {
            self.durable.pages.insert(index, page);
            self.unwritten.remove(&index);
        }
    }

    /// The same for a sync that fails. Each page may have reached the disk, and none is tried again.
    pub fn fail_sync(&mut self, change: u64, bytes: Range<u64>) {
        self.failed_syncs += 1;
        self.commit_resizes(self.resizes.partition_point(|resize| resize.change <= change));
        for (index, page) in self.take_dirty(change, bytes) {
            if chance(0.25) {
                self.durable.pages.insert(index, page);
            } else {
                self.unwritten.insert(index);
            }
        }
    }

    /// The number of the last truncation, unless that is durable.
    pub fn pending_truncation(&self) -> Option<u64> {
        self.resizes.iter().rfind(|resize| resize.is_truncation).map(|resize| resize.change)
    }

    /// Marks pages clean as of `change`, and returns what they held then.
    fn take_dirty(&mut self, change: u64, bytes: Range<u64>) -> Vec<(u64, Page)> {
        let mut taken = Vec::new();
        for (index, versions) in self.dirty.range_mut(pages_of(bytes)) {
            let count = versions.partition_point(|(made_by, _)| *made_by <= change);
            if let Some((_, page)) = versions.drain(..count).next_back() {
                taken.push((*index, page));
            }
        }
        self.dirty.retain(|_, versions| !versions.is_empty());
        taken
    }

    /// A truncation that is durable never lets earlier bytes beyond it come back.
    fn commit_resizes(&mut self, count: usize) {
        for Resize { change, len, modified, is_truncation } in self.resizes.drain(..count) {
            (self.durable.len, self.durable.modified) = (len, modified);
            if !is_truncation {
                continue;
            }
            self.durable.set_len(len);
            for (index, versions) in self.dirty.range_mut(len / PAGE..) {
                let kept = len.saturating_sub(index * PAGE);
                versions.retain(|(made_by, _)| *made_by > change || kept > 0);
                for (_, page) in versions.iter_mut().filter(|(made_by, _)| *made_by < change) {
                    clip(page, kept);
                }
            }
        }
    }

    pub fn lose_power(&mut self, loss: Loss) {
        match loss.for_one_file() {
            Loss::Everything => {}
            Loss::Nothing => self.sync(self.last_change, WHOLE_FILE),
            Loss::Random => {
                let all = self.resizes.len();
                self.commit_resizes(if chance(0.5) { all } else { up_to(all) });
                for (index, versions) in std::mem::take(&mut self.dirty) {
                    self.write_out_partly(index, versions);
                }
            }
        }
        self.durable.set_len(self.durable.len);
        *self = Self { reserved: self.reserved, ..Self::durable(std::mem::take(&mut self.durable)) };
        self.evict();
    }

    /// What was written beyond a truncation that is lost went to new blocks, and is lost with it.
    fn write_out_partly(&mut self, index: u64, mut versions: Vec<(u64, Page)>) {
        let mut may_tear = true;
        for lost in self.resizes.iter().filter(|resize| resize.is_truncation) {
            versions.retain(|(made_by, _)| *made_by < lost.change || index * PAGE < lost.len);
            may_tear &= index != lost.len / PAGE;
        }
        let stored = self.durable.pages.remove(&index).unwrap_or_default();
        let states: Vec<_> = [stored].into_iter().chain(versions.into_iter().map(|(_, page)| page)).collect();
        self.durable.pages.insert(index, surviving_page(&states, may_tear));
    }

    /// Drops the clean pages from the cache.
    pub fn evict(&mut self) {
        for index in std::mem::take(&mut self.unwritten) {
            if !self.dirty.contains_key(&index) {
                self.cached.pages.insert(index, self.durable.pages.get(&index).cloned().unwrap_or_default());
            }
        }
        self.cached.set_len(self.cached.len);
        self.evicted =
            self.cached.pages.keys().filter(|index| !self.dirty.contains_key(index)).copied().collect();
    }

    /// How many of `len` bytes from `position` on can be read without waiting.
    pub fn cached_len(&self, position: u64, len: usize) -> usize {
        let first_evicted = self.evicted.range(pages_of(position..position + len as u64)).next();
        first_evicted.map_or(len, |index| (index * PAGE).saturating_sub(position) as usize)
    }

    pub fn load(&mut self, position: u64, len: usize) {
        let pages = pages_of(position..position + len as u64);
        self.evicted.retain(|index| !pages.contains(index));
    }

    /// Changes the cache and the disk alike.
    pub fn flip_bit(&mut self, position: u64, bit: u8) {
        let (index, at) = (position / PAGE, (position % PAGE) as usize);
        self.cached.pages.entry(index).or_default();
        let dirty = self.dirty.get_mut(&index).into_iter().flatten().map(|(_, page)| page);
        let stored = self.durable.pages.get_mut(&index);
        let flip = |page: &mut Page| {
            let mut bytes = page.to_vec();
            bytes.resize(bytes.len().max(at + 1), 0);
            bytes[at] ^= 1 << bit;
            *page = bytes.into();
        };
        dirty.chain(stored).filter(|page| at < page.len()).for_each(flip);
        self.cached.pages.get_mut(&index).into_iter().for_each(flip);
    }
}

/// One of a page's `states`, the oldest of which is on the disk, or sectors of several.
fn surviving_page(states: &[Page], may_tear: bool) -> Page {
    let newest = states.len() - 1;
    match below(8) {
        0 => states[0].clone(),
        1 => states[up_to(newest)].clone(),
        2 | 3 if may_tear => {
            let mut torn = vec![0; PAGE as usize];
            for (number, sector) in torn.chunks_mut(SECTOR).enumerate() {
                let state = &states[if chance(0.5) { newest } else { up_to(newest) }];
                let from = state.chunks(SECTOR).nth(number).unwrap_or_default();
                sector[..from.len()].copy_from_slice(from);
            }
            torn.into()
        }
        _ => states[newest].clone(),
    }
}
