//! Writes a whole log from batches that have their offsets already, as an import does. Every call blocks.
//!
//! The result is what a clean stop leaves, so a start reads none of it. Kafka allows gaps between segments, and
//! spool has each begin where the last one ends, so such a gap is closed with a batch that has no records.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::checkpoint::{Checkpoint, StoredSegment};
use super::directory::OWNER_FILE;
use super::error::{Context, LogError};
use super::recovery::Replay;
use super::segment::Segment;
use super::{files, gaps};
use crate::config::Level;
use crate::io::fs::File;
use crate::protocol::batch::{BatchHeader, HEADER_LEN};
use crate::protocol::marker::Marker;

/// Positions and relative offsets in an index have 31 bits.
const REACH: i64 = i32::MAX as i64;
const PENDING_INDEX_BYTES: usize = 64 << 10;

struct Active {
    segment: Segment,
    path: PathBuf,
    file: BufWriter<File>,
}

pub struct LogBuilder<State> {
    /// It has been told of every batch.
    pub state: State,
    dir: PathBuf,
    start_offset: i64,
    index_interval: u64,
    sealed: Vec<StoredSegment>,
    active: Option<Active>,
    /// The time that the active segment's file is to have. Retention goes by it where records have none.
    modified: SystemTime,
    leader_epoch: i32,
    gaps_before: i64,
}

impl<State: Replay> LogBuilder<State> {
    /// Empties the partition's folder `dir`, for a log that starts at `start_offset`.
    pub fn create(
        dir: &Path,
        start_offset: i64,
        index_interval: u64,
        state: State,
    ) -> Result<Self, LogError> {
        for name in files::list(dir)?.iter().filter(|name| *name != OWNER_FILE) {
            files::remove_file(&dir.join(name))?;
        }
        Ok(Self {
            state,
            dir: dir.into(),
            start_offset,
            index_interval,
            sealed: Vec::new(),
            active: None,
            modified: crate::io::clock::wall_now(),
            leader_epoch: 0,
            gaps_before: 0,
        })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn end_offset(&self) -> i64 {
        let active = self.active.as_ref().map(|active| &active.segment.summary);
        active.or(self.sealed.last().map(|last| &last.summary)).map_or(self.start_offset, |s| s.end_offset)
    }

    /// That of the last batch. An earlier epoch in a later batch is raised to it.
    pub fn leader_epoch(&self) -> i32 {
        self.leader_epoch
    }

    /// The batches that follow go into a segment that begins at `base_offset`, or at the start of the log.
    pub fn begin_segment(&mut self, base_offset: i64, modified: SystemTime) -> Result<(), LogError> {
        if base_offset > self.end_offset() {
            self.append(&self.filler(base_offset - 1), &[])?;
        }
        self.seal()?;
        self.modified = modified;
        Ok(())
    }

    /// `header` must not begin before the end of the log, unless the log starts inside its batch.
    pub fn append(&mut self, header: &BatchHeader, body: &[u8]) -> Result<(), LogError> {
        loop {
            let (end, summary) =
                (self.end_offset(), self.active.as_ref().map(|active| active.segment.summary));
            let base_offset = summary.map_or(end.min(header.base_offset), |summary| summary.base_offset);
            let size = summary.map_or(0, |summary| summary.size) + header.size as u64;
            if header.last_offset() - base_offset <= REACH && (summary.is_none() || size <= REACH as u64) {
                return self.write(base_offset, header, body);
            }
            if summary.is_none() {
                self.write(end, &self.filler((end + REACH).min(header.base_offset - 1)), &[])?;
            }
            self.seal()?;
        }
    }

    fn filler(&self, base_offset: i64) -> BatchHeader {
        let (producer_id, producer_epoch, base_sequence) = (-1, -1, -1);
        BatchHeader { base_offset, producer_id, producer_epoch, base_sequence, ..Default::default() }
            .emptied()
    }

    fn open(&mut self, base_offset: i64) -> Result<&mut Active, LogError> {
        if self.active.is_none() {
            let path = files::path(&self.dir, base_offset, files::LOG);
            let file = BufWriter::with_capacity(256 << 10, File::create(&path).doing("create", &path)?);
            self.active = Some(Active { segment: Segment::empty(base_offset, 0), path, file });
        }
        Ok(self.active.as_mut().expect("it has just been made"))
    }

    fn write(&mut self, base_offset: i64, header: &BatchHeader, body: &[u8]) -> Result<(), LogError> {
        assert_eq!(header.size, HEADER_LEN + body.len());
        // Recovery takes an epoch that goes back for damage.
        self.leader_epoch = self.leader_epoch.max(header.leader_epoch);
        let header = BatchHeader { leader_epoch: self.leader_epoch, ..*header };
        self.state.replay(&header, Marker::parse(&header, body));
        if header.base_offset > self.end_offset() {
            self.gaps_before = header.next_offset();
        }
        let interval = self.index_interval;
        let Active { segment, path, file } = self.open(base_offset)?;
        assert!(header.base_offset >= segment.summary.end_offset, "{} is out of order", path.display());
        file.write_all(&header.encode()).and_then(|()| file.write_all(body)).doing("write", path)?;
        segment.record(&header, interval);
        if segment.offsets.pending.len() >= PENDING_INDEX_BYTES {
            segment.write_indexes(path.parent().expect("a segment is in a folder"))?;
        }
        Ok(())
    }

    fn seal(&mut self) -> Result<(), LogError> {
        let Some(Active { mut segment, path, mut file }) = self.active.take() else { return Ok(()) };
        file.flush().and_then(|()| file.get_ref().set_modified(self.modified)).doing("write", &path)?;
        segment.write_indexes(&self.dir)?;
        file.get_ref().sync_all().doing("sync", &path)?;
        segment.summary.modified = files::stat(&path)?.1;
        self.sealed.push((&segment).into());
        Ok(())
    }

    /// Syncs the log, and stores its checkpoint.
    pub fn finish(mut self) -> Result<(), LogError> {
        self.open(self.end_offset())?;
        self.seal()?;
        gaps::Compacted { gaps_before: self.gaps_before, purged_before: self.gaps_before }
            .store(&self.dir, &Default::default())?;
        let checkpoint = Checkpoint {
            segments: self.sealed,
            start_offset: self.start_offset,
            state: self.state.snapshot().into(),
            ..Checkpoint::default()
        };
        checkpoint.write(&self.dir, Level::FIRST)?;
        files::sync(&self.dir)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::tests::{Seen, batch_of, default_settings};
    use crate::storage::{LogHistory, Recovered, recover};

    #[test]
    fn gaps_of_any_size_give_a_log_that_opens_with_and_without_its_checkpoint() {
        let (dir, far) = (tempfile::tempdir().unwrap(), 5 * REACH);
        let mut log = LogBuilder::create(dir.path(), 11, 4096, Seen::default()).unwrap();
        let segments: [(i64, &[(i64, i32)]); 5] = [
            (0, &[(10, 3), (20, 2)]),
            (30, &[]),
            (40, &[(45, 4), (2 * REACH, 4)]),
            (far, &[(far, 5)]),
            (far + 9, &[]),
        ];
        for (base_offset, batches) in segments {
            log.begin_segment(base_offset, crate::io::clock::wall_now()).unwrap();
            for &(base_offset, leader_epoch) in batches {
                let (header, bytes) = batch_of(base_offset, leader_epoch, &[7, 7], b"value");
                log.append(&header, &bytes[HEADER_LEN..]).unwrap();
            }
        }
        log.finish().unwrap();

        let open = |seen: &mut Seen| recover(dir.path(), &default_settings(), LogHistory::default(), seen);
        let Recovered { log, scanned, .. } = open(&mut Seen::default()).unwrap();
        assert_eq!((log.start_offset(), log.end_offset(), scanned), (11, far + 9, 0));
        std::fs::remove_file(Checkpoint::path(dir.path())).unwrap();
        let mut seen = Seen::default();
        assert_eq!(open(&mut seen).unwrap().log.end_offset(), far + 9);
        assert_eq!(seen.batches, [(10, 3), (20, 3), (45, 4), (2 * REACH, 4), (far, 5)]);
    }
}
