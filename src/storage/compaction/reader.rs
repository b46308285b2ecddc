//! Reads a sealed segment batch by batch, and hands out none that fails a check.

use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::io::fs::{File, FileExt};
use crate::protocol::batch::{self, BatchHeader, CRC_COVERS_FROM, HEADER_LEN};
use crate::storage::error::{Context, LogError};
use crate::storage::files;
use crate::storage::scan::check_header;
use crate::storage::segment::Summary;

const BUFFER_BYTES: usize = 128 << 10;
/// A larger batch has its CRC checked before it gets memory, since its length may be what is damaged.
const TRUSTED_BYTES: usize = 4 << 20;

pub struct SegmentReader {
    path: PathBuf,
    file: BufReader<File>,
    summary: Summary,
    /// Of the batch last read, and of the one after it.
    positions: (u64, u64),
    next_offset: i64,
    offset_sum: i64,
}

impl SegmentReader {
    pub fn open(dir: &Path, summary: Summary, position: u64) -> Result<Self, LogError> {
        let path = files::path(dir, summary.base_offset, files::LOG);
        let mut file = BufReader::with_capacity(BUFFER_BYTES, File::open(&path).doing("open", &path)?);
        file.seek(SeekFrom::Start(position)).doing("read", &path)?;
        let positions = (position, position);
        Ok(Self { path, file, summary, positions, next_offset: summary.base_offset, offset_sum: 0 })
    }

    /// Blames the batch last read.
    pub fn damaged(&self, reason: impl ToString) -> LogError {
        LogError::damaged(&self.path, self.positions.0, reason)
    }

    /// Puts the next batch, whole, in `bytes`. In a segment with gaps, only the end proves the offsets.
    pub fn next(&mut self, bytes: &mut Vec<u8>) -> Result<Option<BatchHeader>, LogError> {
        let summary = self.summary;
        let Some(batch) = self.next_at_any_offset(bytes)? else {
            let intact = (self.next_offset, self.offset_sum) == (summary.end_offset, summary.offset_sum);
            return if intact { Ok(None) } else { Err(self.damaged("the offset of a batch has changed")) };
        };
        let in_sequence = batch.base_offset == self.next_offset
            || (summary.has_gaps && batch.base_offset > self.next_offset);
        if !in_sequence || batch.last_offset_delta < 0 || batch.last_offset() >= summary.end_offset {
            return Err(self.damaged("the batch's offset is out of sequence"));
        }
        self.next_offset = batch.next_offset();
        self.offset_sum = self.offset_sum.wrapping_add(batch.base_offset);
        Ok(Some(batch))
    }

    /// The same for a caller that reads only a part of the segment, and checks the offsets itself.
    pub fn next_at_any_offset(&mut self, bytes: &mut Vec<u8>) -> Result<Option<BatchHeader>, LogError> {
        let (position, size) = (self.positions.1, self.summary.size);
        self.positions.0 = position;
        if position == size {
            return Ok(None);
        }
        bytes.resize(HEADER_LEN, 0);
        self.read(bytes)?;
        let batch = check_header(bytes, position, size).map_err(|reason| self.damaged(reason))?;
        if batch.size <= TRUSTED_BYTES || self.crc_in_file(&batch)? == batch.crc {
            bytes.try_reserve_exact(batch.size - HEADER_LEN).doing("read", &self.path)?;
            bytes.resize(batch.size, 0);
            self.read(&mut bytes[HEADER_LEN..])?;
            if batch::crc_matches(&batch, bytes) {
                self.positions.1 += batch.size as u64;
                return Ok(Some(batch));
            }
        }
        Err(self.damaged("the batch's CRC does not match"))
    }

    fn read(&mut self, bytes: &mut [u8]) -> Result<(), LogError> {
        let outcome = self.file.read_exact(bytes);
        self.judge(outcome)
    }

    fn judge(&self, read: io::Result<()>) -> Result<(), LogError> {
        match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(self.damaged("the file ends too soon"))
            }
            read => read.doing("read", &self.path),
        }
    }

    fn crc_in_file(&self, batch: &BatchHeader) -> Result<u32, LogError> {
        let (mut buffer, mut crc) = (vec![0; BUFFER_BYTES], 0);
        for from in (CRC_COVERS_FROM..batch.size).step_by(BUFFER_BYTES) {
            let part = &mut buffer[..BUFFER_BYTES.min(batch.size - from)];
            self.judge(self.file.get_ref().read_exact_at(part, self.positions.0 + from as u64))?;
            crc = crc32c::crc32c_append(crc, part);
        }
        Ok(crc)
    }
}
