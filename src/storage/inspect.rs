//! Reads and checks the segments that spool or Kafka wrote, without a broker. It writes nothing and takes
//! no lock, and holds one batch in memory at a time.

use std::collections::BTreeSet;
use std::io::{BufReader, Read, Take};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use super::checkpoint::Checkpoint;
use super::error::{Context, LogError, optional};
use super::index_check::{Entries, Indexes, open};
use super::segment::Summary;
use super::stored::Format;
use super::{aborted, directories, directory, files, frames, gaps, swap};
use crate::io::fs::{self, File};
use crate::protocol::batch::{self, BatchHeader, HEADER_LEN};
use crate::protocol::compression::MAX_EXPANDED_BYTES;
use crate::protocol::contents::{self, StoredRecord};

/// In place of an offset, at the start and after damage.
const UNKNOWN: i64 = -1;
/// The small checksummed files of a data directory and of a partition, besides the checkpoint.
const OWN_FILES: [(&str, Format); 5] = [
    (super::shutdown_record::FILE, super::shutdown_record::FORMAT),
    (directory::IDENTITY_FILE, directory::IDENTITY),
    (directories::LIST_FILE, directories::LIST),
    (directory::OWNER_FILE, directory::OWNER),
    (gaps::FILE, gaps::FORMAT),
];

/// A partition's folder, one segment on its own, or a data directory less its partitions.
pub struct Folder {
    /// Each `.log` file in order, with the base offset in its name, if that is a segment's.
    segments: Vec<(PathBuf, Option<i64>)>,
    /// Where the checkpoint and spool's other files may be, if all segments are here.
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
    /// The metadata log's last frame is bad, as after a crash. A broker truncates it at its next start.
    TornTail {
        path: &'a Path,
        position: u64,
    },
}

/// The folders at `path`, which is a segment or its index, a partition's folder, or a data directory.
pub fn folders(path: &Path) -> Result<Vec<Folder>, LogError> {
    if !fs::metadata(path).doing("open", path)?.is_dir() {
        let is_index =
            path.extension().is_some_and(|kind| kind == files::OFFSET_INDEX || kind == files::TIME_INDEX);
        let log = if is_index { path.with_extension(files::LOG) } else { path.to_owned() };
        let name = files::parse_path(&log).filter(|(_, kind)| *kind == files::LOG);
        let base_offset = name.map(|(base_offset, _)| base_offset);
        return Ok(vec![Folder { segments: vec![(log, base_offset)], dir: None }]);
    }
    if let Some(folder) = Folder::at(path)? {
        return Ok(vec![folder]);
    }
    let mut folders = Vec::new();
    let has = |name| fs::exists(path.join(name));
    if has(directory::METADATA_DIR) || OWN_FILES.iter().any(|(name, _)| has(name)) {
        folders.push(Folder { segments: Vec::new(), dir: Some(path.to_owned()) });
    }
    for name in files::list(path)? {
        // A partition's name ends in its index. That leaves out `lost+found`, and what is being deleted.
        let is_partition = name.rsplit_once('-').is_some_and(|(_, index)| index.parse::<u32>().is_ok());
        if is_partition && fs::is_dir(path.join(&name)) {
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
        let is_partition = !segments.is_empty() || fs::exists(Checkpoint::path(dir));
        Ok(is_partition.then(|| Self { segments, dir: Some(dir.to_owned()) }))
    }

    /// Tells `visit` what the folder holds, in order, until it breaks.
    pub fn walk(&self, visit: &mut dyn FnMut(Event) -> ControlFlow<()>) -> ControlFlow<()> {
        let checkpoint = match self.dir.as_deref().map_or(Ok(None), Checkpoint::read_either_copy) {
            Ok(Some((checkpoint, Some(damage)))) => {
                visit(Event::Fault(damage)).map_continue(|()| Some(checkpoint))?
            }
            Ok(read) => read.map(|(checkpoint, _)| checkpoint),
            Err(error) => visit(Event::Fault(error)).map_continue(|()| None)?,
        };
        let mut walk = Walk {
            visit,
            is_stopped: false,
            next_offset: UNKNOWN,
            gaps_before: i64::MAX,
            batch: Vec::new(),
            scratch: Vec::new(),
        };
        self.dir.iter().for_each(|dir| walk.own_files(dir));
        match self.dir.as_deref().zip(checkpoint) {
            Some((dir, checkpoint)) => self.walk_checkpointed(&mut walk, dir, &checkpoint),
            None => {
                for (path, base_offset) in &self.segments {
                    let indexes =
                        [files::OFFSET_INDEX, files::TIME_INDEX].map(|kind| path.with_extension(kind));
                    walk.segment(path, base_offset.map(|base_offset| (base_offset, indexes)), None);
                }
            }
        }
        if walk.is_stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// Reads the log as the next start will find it: with a swap that compaction has decided on made.
    fn walk_checkpointed(&self, walk: &mut Walk, dir: &Path, checkpoint: &Checkpoint) {
        if let Some(compacted) = walk.check(gaps::Compacted::read(dir)) {
            walk.gaps_before = compacted.gaps_before;
        }
        let stored = || checkpoint.segments.iter().map(|stored| &stored.summary);
        let mut bases: BTreeSet<i64> =
            self.segments.iter().filter_map(|(_, base_offset)| *base_offset).collect();
        // The oldest segments may be removed by hand: the log then starts after them.
        let first = bases.first().copied().unwrap_or(0);
        bases.extend(stored().map(|summary| summary.base_offset).filter(|base_offset| *base_offset > first));
        if bases.is_empty() {
            bases.extend(stored().map(|summary| summary.base_offset));
        }
        let mut covered_before = 0;
        for base_offset in bases {
            let summary = checkpoint.segment(base_offset).map(|stored| stored.summary);
            if summary.is_none() && base_offset < covered_before {
                continue;
            }
            covered_before = summary.map_or(0, |summary| summary.end_offset);
            let [offsets, times, log] = files::ALL.map(|kind| {
                let draft = checkpoint.swap.map(|token| swap::draft_path(dir, base_offset, kind, token));
                draft.filter(|draft| fs::exists(draft)).unwrap_or_else(|| files::path(dir, base_offset, kind))
            });
            walk.segment(&log, Some((base_offset, [offsets, times])), summary);
        }
    }
}

struct Walk<'a> {
    visit: &'a mut dyn FnMut(Event) -> ControlFlow<()>,
    is_stopped: bool,
    /// The least offset that the next batch may have, or [`UNKNOWN`].
    next_offset: i64,
    /// From this offset on, no compaction explains a gap.
    gaps_before: i64,
    batch: Vec<u8>,
    scratch: Vec<u8>,
}

impl Walk<'_> {
    fn tell(&mut self, event: Event) {
        self.is_stopped = self.is_stopped || (self.visit)(event).is_break();
    }

    /// Tells of the error, if it is one.
    fn check<T>(&mut self, outcome: Result<T, LogError>) -> Option<T> {
        outcome.map_err(|error| self.tell(Event::Fault(error))).ok()
    }

    fn own_files(&mut self, dir: &Path) {
        for (name, format) in &OWN_FILES {
            self.check(format.read(&dir.join(name), |_| Ok(())));
        }
        for name in files::list(dir).unwrap_or_default() {
            if name.starts_with(aborted::PREFIX) && !name.ends_with("draft") {
                self.check(aborted::FORMAT.read(&dir.join(name), |_| Ok(())));
            }
        }
        let walked = self.frames(&dir.join(directory::METADATA_DIR).join(directory::METADATA_LOG));
        self.check(walked);
    }

    fn frames(&mut self, path: &Path) -> Result<(), LogError> {
        let bytes = optional(fs::read(path).doing("read", path))?.unwrap_or_default();
        let position = frames::walk(&bytes, path, |_| Ok(()))?;
        if position < bytes.len() {
            self.tell(Event::TornTail { path, position: position as u64 });
        }
        Ok(())
    }

    /// `named` is the base offset and the two indexes, unless the file has no segment's name. `promised`
    /// is what the checkpoint says of it.
    fn segment(&mut self, path: &Path, named: Option<(i64, [PathBuf; 2])>, promised: Option<Summary>) {
        self.tell(Event::Segment(path));
        let base_offset = named.as_ref().map(|(base_offset, _)| *base_offset);
        // Indexes follow their log, so measuring them first keeps a growing segment from looking damaged.
        let indexes = named.map(|(base_offset, [offsets, times])| {
            Indexes::new(base_offset, self.open_index(offsets), self.open_index(times))
        });
        let walked = self.batches(path, base_offset, indexes, promised);
        self.check(walked);
    }

    /// An error means that the rest of the file cannot be checked.
    fn batches(
        &mut self,
        path: &Path,
        base_offset: Option<i64>,
        mut indexes: Option<Indexes>,
        promised: Option<Summary>,
    ) -> Result<(), LogError> {
        let (mut reader, size) = open(path)?;
        self.next_offset = self.next_offset.max(base_offset.unwrap_or(UNKNOWN));
        let (mut position, mut offset_sum, mut is_sound) = (0, 0_i64, true);
        while position < size && !self.is_stopped {
            let header = self.read_batch(&mut reader, path, position)?;
            let end_offset =
                promised.filter(|promised| position < promised.size).map(|promised| promised.end_offset);
            let checked = self.check_contents(&header, position);
            if let Err(reason) = checked.and_then(|()| self.check_offsets(&header, base_offset, end_offset)) {
                self.tell(Event::Fault(LogError::damaged(path, position, reason)));
                // Its header cannot be trusted, so the indexes would be blamed for the log's damage.
                (indexes, is_sound, self.next_offset) = (None, false, UNKNOWN);
            }
            for fault in indexes.iter_mut().flat_map(|indexes| indexes.pass(&header, position)).flatten() {
                self.tell(Event::Fault(fault));
            }
            position += header.size as u64;
            offset_sum = offset_sum.wrapping_add(header.base_offset);
            let has_changed =
                |promised: Summary| promised.size == position && promised.offset_sum != offset_sum;
            if is_sound && promised.is_some_and(has_changed) {
                return Err(LogError::damaged(path, 0, "the offset of some batch has changed"));
            }
        }
        if let Some(promised) = promised.filter(|promised| size < promised.size) {
            let reason = format!("it ends here, and {} bytes were synced", promised.size);
            return Err(LogError::damaged(path, size, reason));
        }
        for fault in indexes.into_iter().flat_map(Indexes::finish).flatten() {
            self.tell(Event::Fault(fault));
        }
        Ok(())
    }

    fn open_index<const N: usize>(&mut self, path: PathBuf) -> Option<Entries<N>> {
        let entries = self.check(optional(Entries::open(&path)))?;
        if entries.is_none() {
            self.tell(Event::MissingIndex(&path));
        }
        entries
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

    fn check_contents(&mut self, header: &BatchHeader, position: u64) -> Result<(), String> {
        let crc_matches = batch::crc_matches(header, &self.batch);
        self.tell(Event::Batch { position, header, crc_matches });
        if !crc_matches {
            return Err("the batch's CRC does not match".into());
        }
        contents::visit(header, &self.batch, &mut self.scratch, |record| {
            self.is_stopped = self.is_stopped || (self.visit)(Event::Record(record)).is_break();
        })
        .map_err(|error| error.to_string())
    }

    /// The CRC does not cover the base offset, so its neighbours and the segment's bounds have to confirm it.
    fn check_offsets(
        &mut self,
        header: &BatchHeader,
        base: Option<i64>,
        end: Option<i64>,
    ) -> Result<(), String> {
        let (first, last) = (header.base_offset, header.last_offset());
        let is_outside = base.is_some_and(|base| last < base || last - base > i32::MAX.into());
        if first < 0 || last < first || is_outside || end.is_some_and(|end| last >= end) {
            return Err(format!("the batch's offsets, {first} to {last}, are outside the segment"));
        }
        match std::mem::replace(&mut self.next_offset, header.next_offset()) {
            UNKNOWN => Ok(()),
            least if first < least => {
                Err(format!("the batch has offset {first} where {least} or more belongs"))
            }
            least if first > least && first >= self.gaps_before => {
                Err(format!("the batch has offset {first} where {least} belongs, and was never compacted"))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::segment::Segment;
    use crate::storage::tests::batch_of;

    #[test]
    fn a_swap_that_a_crash_interrupted_is_read_as_made() {
        let dir = tempfile::tempdir().unwrap();
        let ((header, bytes), mut merged) = (batch_of(0, 0, &[1; 3], b"value"), Segment::empty(0, 0));
        merged.record(&header, 4096);
        fs::write(swap::draft_path(dir.path(), 0, files::LOG, 7), bytes).unwrap();
        for source in [0, 2] {
            fs::write(files::path(dir.path(), source, files::LOG), "replaced").unwrap();
        }
        let checkpoint =
            Checkpoint { segments: vec![(&merged).into()], swap: Some(7), ..Checkpoint::default() };
        checkpoint.write(dir.path(), crate::config::Level::FIRST).unwrap();

        let mut offsets = Vec::new();
        let _ = folders(dir.path()).unwrap()[0].walk(&mut |event| {
            match event {
                Event::Record(record) => offsets.push(record.offset),
                Event::Fault(fault) => panic!("{fault}"),
                _ => {}
            }
            ControlFlow::Continue(())
        });
        assert_eq!(offsets, [0, 1, 2]);
    }
}
