//! The segment that a pass or a repair is writing. Its files go with it, unless they have been swapped in.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use crate::config::TopicSettings;
use crate::io::fs::{File, write_behind};
use crate::io::random;
use crate::protocol::batch::BatchHeader;
use crate::storage::checkpoint::StoredSegment;
use crate::storage::error::{Context, LogError};
use crate::storage::files;
use crate::storage::segment::{Segment, Summary};
use crate::storage::swap::{self, Replacement};

/// The disk gets a draft in pieces of this size, so that no sync of the foreground waits behind much.
const WRITE_OUT_BYTES: u64 = 512 << 10;
/// A draft takes no further segment after this many bytes or segments, which bounds the work that a
/// stop throws away and the files that a swap removes.
const MAX_SOURCE_BYTES: u64 = 1 << 30;
const MAX_SOURCES: usize = 1024;

/// The files of a draft, in the order of [`files::ALL`].
pub struct DraftFiles {
    paths: [PathBuf; 3],
    pub keep: bool,
}

impl Drop for DraftFiles {
    fn drop(&mut self) {
        if !self.keep {
            // The next start removes what stays.
            self.paths.iter().for_each(|path| drop(files::remove_file(path)));
        }
    }
}

pub struct Draft {
    token: u64,
    log: BufWriter<File>,
    files: DraftFiles,
    segment: Segment,
    index_interval: u64,
    written_out: u64,
    /// The batch last seen, if it was removed.
    removed_last: Option<BatchHeader>,
    sources: Vec<StoredSegment>,
}

/// Whether `next` fits, even if all of it stays, behind `so_far`, which began with `first`.
pub fn fits(
    first: &StoredSegment,
    so_far: &StoredSegment,
    next: &StoredSegment,
    settings: &TopicSettings,
) -> bool {
    let span = next.summary.newest_time().saturating_sub(first.summary.newest_time());
    so_far.summary.size + next.summary.size <= settings.segment_bytes
        && next.summary.end_offset - first.summary.base_offset <= i32::MAX.into()
        && so_far.extents.iter().zip(next.extents).all(|(a, b)| a.len + b.len <= settings.segment_index_bytes)
        // Retention goes by a segment's newest record, so merging without end would keep old ones for ever.
        && !(settings.delete && settings.retention_ms >= 0 && span > settings.segment_ms.min(settings.retention_ms))
}

impl Draft {
    pub fn create(dir: &Path, first: StoredSegment, settings: &TopicSettings) -> Result<Self, LogError> {
        let (base_offset, token) = (first.summary.base_offset, random::uuid().as_u64_pair().1);
        let paths = files::ALL.map(|kind| swap::draft_path(dir, base_offset, kind, token));
        let log = File::create(&paths[2]).doing("create", &paths[2])?;
        Ok(Self {
            token,
            log: BufWriter::with_capacity(128 << 10, log),
            files: DraftFiles { paths, keep: false },
            segment: Segment::empty(base_offset, 0),
            index_interval: settings.index_interval_bytes,
            written_out: 0,
            removed_last: None,
            sources: vec![first],
        })
    }

    /// Takes `next` as a further source, if it fits.
    pub fn take_source(&mut self, next: &StoredSegment, settings: &TopicSettings) -> bool {
        let read: u64 = self.sources.iter().map(|source| source.summary.size).sum();
        let takes = self.sources.len() < MAX_SOURCES
            && read < MAX_SOURCE_BYTES
            && fits(&self.sources[0], &(&self.segment).into(), next, settings);
        self.sources.extend(takes.then_some(*next));
        takes
    }

    pub fn summary(&self) -> &Summary {
        &self.segment.summary
    }

    pub fn skip(&mut self, header: BatchHeader) {
        self.removed_last = Some(header);
    }

    pub fn append(&mut self, header: &BatchHeader, body: &[u8]) -> Result<(), LogError> {
        self.removed_last = None;
        self.write(header, body).doing("write", &self.files.paths[2])?;
        self.segment.record(header, self.index_interval);
        Ok(())
    }

    fn write(&mut self, header: &BatchHeader, body: &[u8]) -> io::Result<()> {
        if self.segment.summary.size + header.size as u64 > i32::MAX as u64 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mut position = self.segment.summary.size;
        for part in [&header.encode()[..]].into_iter().chain(body.chunks(WRITE_OUT_BYTES as usize)) {
            self.log.write_all(part)?;
            position += part.len() as u64;
            if position - self.written_out >= WRITE_OUT_BYTES {
                self.log.flush()?;
                write_behind(self.log.get_ref())?;
                self.written_out = position;
            }
        }
        Ok(())
    }

    /// Completes and syncs the files.
    pub fn finish(mut self) -> Result<(Replacement, DraftFiles), LogError> {
        if let Some(header) = self.removed_last {
            self.append(&header.emptied(), &[])?;
        }
        let [offsets, times, path] = &self.files.paths;
        self.log.flush().doing("write", path)?;
        // Retention goes by this time where records have none.
        let modified = self.sources.iter().map(|source| source.summary.modified).fold(0, i64::max);
        let log = self.log.get_ref();
        log.set_modified(UNIX_EPOCH + Duration::from_nanos(modified as u64)).doing("write", path)?;
        log.sync_all().doing("sync", path)?;
        self.segment.summary.modified = files::stat(path)?.1;
        self.segment.index_max_timestamp();
        for (index, path) in [(&mut self.segment.offsets, offsets), (&mut self.segment.times, times)] {
            index.written(index.write_pending(path)?);
            files::sync(path)?;
        }
        let sources = self.sources.iter().map(|source| source.summary.base_offset).collect();
        Ok((Replacement { token: self.token, segment: self.segment, sources }, self.files))
    }
}
