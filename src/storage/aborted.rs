//! The index of a log's aborted transactions, in the order of their markers.
//!
//! The latest are in memory, and in the caller's snapshot. Earlier ones are in files that never change, of
//! which memory has only the bounds. A reader is told of those in a [`Window`], and reads no further than that.

use std::path::{Path, PathBuf};

use super::error::LogError;
use super::files;
use super::stored::{self, Format};
use crate::protocol::marker::Aborted;
use crate::protocol::wire::{Malformed, Reader, Writer, layout};

pub(super) const FORMAT: Format = Format { kind: *b"SPAB", version: 1 };
pub(super) const PREFIX: &str = "spool.aborted.";
/// How many go into one file, once twice as many are in memory.
const PER_FILE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page {
    /// The earliest offset of any of its transactions.
    first_offset: i64,
    first_marker: i64,
    last_marker: i64,
}

layout!(Page { first_offset: i64, first_marker: i64, last_marker: i64 });
layout!(Aborted { producer_id: i64, first_offset: i64, marker_offset: i64 });

impl Page {
    fn path(&self, dir: &Path) -> PathBuf {
        dir.join(format!("{PREFIX}{}-{}", self.first_marker, self.last_marker))
    }

    fn load(&self, dir: &Path) -> Result<Vec<Aborted>, LogError> {
        let (path, why) =
            (self.path(dir), "the file is missing; delete spool.checkpoint beside it and restart");
        FORMAT
            .read(&path, |reader| reader.array(Aborted::read))?
            .ok_or_else(|| LogError::damaged(&path, 0, why))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AbortIndex {
    pages: Vec<Page>,
    latest: Vec<Aborted>,
}

/// Every aborted transaction that has a part in `from..to`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Window {
    pub from: i64,
    pub to: i64,
    pub aborted: Vec<Aborted>,
}

impl Window {
    /// Ends earlier where that keeps the transactions that begin in it to about `most`.
    fn take(&mut self, candidates: &[Aborted], most: usize) {
        let mut most = most.max(self.aborted.len());
        for one in &candidates[candidates.partition_point(|one| one.marker_offset < self.from)..] {
            if one.first_offset < self.to {
                self.aborted.push(*one);
            }
            if self.aborted.len() > most {
                let starts = self.aborted.iter().map(|one| one.first_offset);
                let mut starts: Vec<_> = starts.filter(|start| *start > self.from).collect();
                if let middle @ 1.. = starts.len() / 2 {
                    self.to = *starts.select_nth_unstable(middle).1;
                    self.aborted.retain(|one| one.first_offset < self.to);
                }
                most = most.max(self.aborted.len() + most / 4);
            }
        }
    }

    /// A part of it, which starts at `from`.
    pub fn narrowed(&self, from: i64, most: usize) -> Self {
        let mut window = Self { from, to: self.to, aborted: Vec::new() };
        window.take(&self.aborted, most);
        window
    }
}

impl AbortIndex {
    pub fn push(&mut self, aborted: Aborted) {
        self.latest.push(aborted);
    }

    /// Whether no transaction was aborted at `offset` or later.
    #[inline]
    pub fn has_none_from(&self, offset: i64) -> bool {
        let last = self.latest.last().map(|last| last.marker_offset);
        last.or(self.pages.last().map(|page| page.last_marker)).is_none_or(|last| last < offset)
    }

    /// `None` if a file has to be read for it.
    pub fn window(&self, from: i64, to: i64, most: usize) -> Option<Window> {
        self.pages.last().is_none_or(|page| page.last_marker < from).then(|| {
            let mut window = Window { from, to, aborted: Vec::new() };
            window.take(&self.latest, most);
            window
        })
    }

    /// The same for another thread.
    pub fn window_job(
        &self,
        dir: &Path,
        from: i64,
        to: i64,
        most: usize,
    ) -> impl FnOnce() -> Result<Window, LogError> + Send + use<> {
        let pages = self.pages[self.pages.partition_point(|page| page.last_marker < from)..].to_vec();
        let (dir, latest) = (dir.to_owned(), self.latest.clone());
        move || {
            let mut window = Window { from, to, aborted: Vec::new() };
            for page in pages {
                if page.first_offset < window.to {
                    window.take(&page.load(&dir)?, most);
                }
            }
            window.take(&latest, most);
            Ok(window)
        }
    }

    /// Puts the earliest in memory into a file, if that is due. No marker before `stable` can be taken back.
    pub fn page_job(
        &self,
        dir: &Path,
        stable: i64,
    ) -> Option<impl FnOnce() -> Result<Page, LogError> + Send + use<>> {
        self.latest.get(2 * PER_FILE - 1).filter(|_| self.latest[PER_FILE - 1].marker_offset < stable)?;
        let (dir, all) = (dir.to_owned(), self.latest[..PER_FILE].to_vec());
        let first_offset = all.iter().map(|one| one.first_offset).min()?;
        let page = Page {
            first_offset,
            first_marker: all[0].marker_offset,
            last_marker: all[PER_FILE - 1].marker_offset,
        };
        Some(move || {
            let bytes = FORMAT.encode(|writer| writer.array(all.iter(), Aborted::write));
            stored::replace(&page.path(&dir), &bytes).map(|()| page)
        })
    }

    pub fn paged(&mut self, page: Page) {
        self.latest.drain(..self.latest.partition_point(|one| one.marker_offset <= page.last_marker));
        self.latest.shrink_to(4 * PER_FILE);
        self.pages.push(page);
    }

    /// The log has been truncated, after every marker that is in a file.
    pub fn truncate(&mut self, log_end: i64) {
        self.latest.truncate(self.latest.partition_point(|one| one.marker_offset < log_end));
    }

    /// Forgets those whose marker is before `offset`, and returns the files that hold only such.
    pub fn forget_before(&mut self, offset: i64, dir: &Path) -> Vec<PathBuf> {
        self.latest.drain(..self.latest.partition_point(|one| one.marker_offset < offset));
        self.pages
            .drain(..self.pages.partition_point(|page| page.last_marker < offset))
            .map(|page| page.path(dir))
            .collect()
    }

    /// Whether `path` is a file that only an earlier copy of the index can name.
    pub fn has_forgotten(&self, path: &Path, dir: &Path) -> bool {
        path.file_name().and_then(|name| name.to_str()).is_some_and(|name| name.starts_with(PREFIX))
            && self.pages.iter().all(|page| page.path(dir) != path)
    }

    /// Removes the files that a crash or a truncation has left behind. It blocks.
    pub fn remove_strays(&self, dir: &Path) -> Result<(), LogError> {
        let own: std::collections::BTreeSet<_> = self.pages.iter().map(|page| page.path(dir)).collect();
        let all =
            files::list(dir)?.into_iter().filter(|name| name.starts_with(PREFIX)).map(|name| dir.join(name));
        all.filter(|path| !own.contains(path)).try_for_each(|path| files::remove_file(&path))
    }

    pub fn write(&self, writer: &mut Writer) {
        writer.array(self.pages.iter(), Page::write);
        writer.array(self.latest.iter(), Aborted::write);
    }

    pub fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        Ok(Self { pages: reader.array(Page::read)?, latest: reader.array(Aborted::read)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Random;

    #[test]
    fn a_window_has_exactly_those_that_overlap_it_in_memory_or_in_files() {
        let (dir, mut random) = (tempfile::tempdir().unwrap(), Random(1));
        let (mut index, mut all) = (AbortIndex::default(), Vec::new());
        for marker_offset in (1..=5000).map(|n| 3 * n) {
            let length = 1 + random.below(if marker_offset % 1500 == 0 { 9000 } else { 20 }) as i64;
            all.push(Aborted {
                producer_id: marker_offset,
                first_offset: (marker_offset - length).max(0),
                marker_offset,
            });
            index.push(all[all.len() - 1]);
            if let Some(job) = index.page_job(dir.path(), marker_offset) {
                index.paged(job().unwrap());
            }
        }
        let mut bytes = Vec::new();
        index.write(&mut Writer::new(&mut bytes, false));
        assert_eq!(
            (AbortIndex::read(&mut Reader::new(&bytes, false)).unwrap(), index.pages.len()),
            (index.clone(), 3)
        );
        for from in (0..15_000).step_by(211) {
            let wide = index.window_job(dir.path(), from, 15_001, 400)().unwrap();
            assert!(index.window(from, 15_001, 400).is_none_or(|hot| hot == wide));
            for (window, most) in [(wide.narrowed(from, 40), 60), (wide, 500)] {
                let overlapping =
                    all.iter().filter(|one| one.marker_offset >= from && one.first_offset < window.to);
                assert!(overlapping.eq(&window.aborted) && window.aborted.len() <= most && window.to > from);
            }
        }
        let outdated = index.window_job(dir.path(), 0, 15_001, 400);
        let gone = index.forget_before(7000, dir.path());
        index.remove_strays(dir.path()).unwrap();
        let Err(LogError::Damaged { path, .. }) = outdated() else { panic!("it has missed no file") };
        let paths = [path, index.pages[0].path(dir.path()), files::path(dir.path(), 0, files::LOG)];
        assert_eq!(paths.map(|path| index.has_forgotten(&path, dir.path())), [true, false, false]);
        assert_eq!(
            (gone.len(), gone.iter().any(|path| path.exists()), files::list(dir.path()).unwrap().len()),
            (2, false, 1)
        );
    }
}
