//! Reads a segment, checking every batch and building its indexes. It blocks, and
//! its memory does not depend on what a length field says.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use super::error::{Context, LogError};
use super::files;
use super::gaps;
use super::segment::Segment;
use crate::io::fs::{File, FileExt};
use crate::protocol::batch::{BatchHeader, CRC_COVERS_FROM, HEADER_LEN};
use crate::protocol::marker::Marker;

/// A larger control batch is no marker.
const MAX_MARKER_BYTES: usize = 1024;

pub struct Scan {
    /// The good batches at the start of the file. Its indexes are not written yet.
    pub segment: Segment,
    /// What is wrong with the bytes after them, if there are any.
    pub fault: Option<String>,
}

/// Takes in what follows `segment` in its file. It stops at the first batch that ends after `end_offset`.
pub fn scan_on(
    dir: &Path,
    mut segment: Segment,
    end_offset: i64,
    interval: u64,
    mut visit: impl FnMut(&BatchHeader, Option<Marker>),
) -> Result<Scan, LogError> {
    let path = files::path(dir, segment.base_offset(), files::LOG);
    let (file_size, modified) = files::stat(&path)?;
    let buffer = file_size.clamp(1, 256 << 10) as usize;
    let mut reader = BufReader::with_capacity(buffer, File::open(&path).doing("open", &path)?);
    reader.seek(SeekFrom::Start(segment.summary.size)).doing("read", &path)?;
    segment.summary.modified = modified;
    let gaps_before = gaps::Compacted::read(dir)?.gaps_before;
    let mut epoch = i32::MIN;
    while segment.summary.size < file_size && segment.summary.end_offset < end_offset {
        let (position, offset) = (segment.summary.size, segment.summary.end_offset);
        let due = Due { position, offset, segment: segment.base_offset(), gaps_before, file_size };
        match next_batch(&mut reader, due).doing("read", &path)? {
            Ok((batch, _)) if batch.next_offset() > end_offset => break,
            // A power cut can bring back what a follower had truncated, behind what it wrote in its place.
            Ok((batch, _)) if batch.leader_epoch < epoch => {
                return Ok(Scan { segment, fault: Some("the batch's leader epoch goes back".into()) });
            }
            Ok((batch, marker)) => {
                epoch = batch.leader_epoch;
                visit(&batch, marker);
                segment.record(&batch, interval);
            }
            Err(fault) => return Ok(Scan { segment, fault: Some(fault) }),
        }
    }
    Ok(Scan { segment, fault: None })
}

/// What the next batch has to fit.
#[derive(Clone, Copy)]
pub(super) struct Due {
    pub position: u64,
    pub offset: i64,
    /// The segment's base offset.
    pub segment: i64,
    pub gaps_before: i64,
    pub file_size: u64,
}

/// The inner error says what is wrong with the bytes.
pub(super) fn next_batch(
    reader: &mut BufReader<File>,
    due: Due,
) -> io::Result<Result<(BatchHeader, Option<Marker>), String>> {
    let Due { position, offset: expected, segment, gaps_before, file_size } = due;
    let mut bytes = [0; HEADER_LEN];
    let bytes = &mut bytes[..(file_size - position).min(HEADER_LEN as u64) as usize];
    reader.read_exact(bytes)?;
    let batch = match check_header(bytes, position, file_size) {
        Ok(batch) => batch,
        Err(fault) => return Ok(Err(fault.into())),
    };
    // The CRC does not cover the base offset, so that has to follow from the batch before.
    // Where compaction has been, the offsets only ascend, and the checkpoint has their sum.
    if batch.base_offset != expected && !(expected..gaps_before).contains(&batch.base_offset) {
        return Ok(Err(format!("the batch has offset {} where {expected} belongs", batch.base_offset)));
    }
    if batch.last_offset_delta < 0 || batch.last_offset() - segment > i32::MAX.into() {
        return Ok(Err("the batch's last offset is outside the segment".into()));
    }
    let (mut crc, mut left) = (crc32c::crc32c(&bytes[CRC_COVERS_FROM..]), batch.size - HEADER_LEN);
    let mut control = Vec::new();
    while left > 0 {
        let buffered = reader.fill_buf()?;
        let step = buffered.len().min(left);
        if step == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        crc = crc32c::crc32c_append(crc, &buffered[..step]);
        if batch.is_control() && batch.size <= MAX_MARKER_BYTES {
            control.extend_from_slice(&buffered[..step]);
        }
        reader.consume(step);
        left -= step;
    }
    Ok(if crc == batch.crc {
        Ok((batch, Marker::parse(&batch, &control)))
    } else {
        Err("the batch's CRC does not match".into())
    })
}

pub fn read_header(file: &File, path: &Path, position: u64, size: u64) -> Result<BatchHeader, LogError> {
    let mut bytes = [0; HEADER_LEN];
    file.read_exact_at(&mut bytes, position).doing("read", path)?;
    check_header(&bytes, position, size).map_err(|why| LogError::damaged(path, position, why))
}

/// The header in `bytes`, read at `position`, if its batch ends within `segment_size`.
pub fn check_header(bytes: &[u8], position: u64, segment_size: u64) -> Result<BatchHeader, &'static str> {
    let batch = BatchHeader::parse(bytes).map_err(|error| error.0)?;
    if position + batch.size as u64 > segment_size.min(i32::MAX as u64) {
        return Err("the batch runs past the end of the file");
    }
    Ok(batch)
}
