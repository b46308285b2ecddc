//! File operations as ordinary system calls, with the outcomes that io_uring gives them.

use std::io::{self, IoSlice};

use bytes::Bytes;
use rustix::io::{Errno, ReadWriteFlags, retry_on_intr};
use smallvec::SmallVec;

use crate::io::fs::{self, FallocateFlags, fallocate, fdatasync, pread, pwritev2};
use crate::io::{DataFile, FileOp};

impl FileOp {
    /// Runs it in the calling thread, however long that takes, and returns the number of bytes that it moved.
    pub fn perform(&mut self) -> io::Result<usize> {
        match self {
            Self::Write { file, position, buffers, synced } => {
                let flags = if *synced { ReadWriteFlags::DSYNC } else { ReadWriteFlags::empty() };
                write_all(buffers, *position, |slices, position| write(file, slices, position, flags))
            }
            Self::SyncData(file) => Ok(retry_on_intr(|| fdatasync(file.file())).map(|()| 0)?),
            Self::Preallocate(range) => {
                let (file, len) = (range.file.file(), range.len as u64);
                retry_on_intr(|| fallocate(file, FallocateFlags::KEEP_SIZE, range.position, len))?;
                Ok(0)
            }
            Self::Read(range, buffer) => {
                buffer.resize(range.len, 0);
                let read = retry_on_intr(|| pread(range.file.file(), &mut buffer[..], range.position))?;
                buffer.truncate(read);
                at_least_one(read)
            }
            Self::Splice(range, pipe) => at_least_one(retry_on_intr(|| {
                fs::splice_in(range.file.file(), range.position, &pipe.writer, range.len)
            })?),
        }
    }
}

/// Writes into the page cache if that needs no wait, which XFS can tell from Linux 6.0. After an error some of the
/// bytes may have been written. Writing them again does no harm.
pub(super) fn write_without_waiting(file: &DataFile, position: u64, buffers: &[Bytes]) -> io::Result<usize> {
    write_all(buffers, position, |slices, position| write(file, slices, position, ReadWriteFlags::NOWAIT))
}

fn write(file: &DataFile, slices: &[IoSlice], position: u64, flags: ReadWriteFlags) -> Result<usize, Errno> {
    if flags.is_empty() {
        fs::pwritev(file.file(), slices, position)
    } else {
        pwritev2(file.file(), slices, position, flags)
    }
}

/// Goes on after a short write.
pub(super) fn write_all(
    buffers: &[Bytes],
    position: u64,
    mut write: impl FnMut(&[IoSlice], u64) -> Result<usize, Errno>,
) -> io::Result<usize> {
    let mut slices: SmallVec<[IoSlice; 4]> = buffers.iter().map(|buffer| IoSlice::new(buffer)).collect();
    let (mut rest, mut written) = (&mut slices[..], 0);
    while !rest.is_empty() {
        let moved = retry_on_intr(|| write(rest, position + written as u64))?;
        if moved == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        written += moved;
        IoSlice::advance_slices(&mut rest, moved);
    }
    Ok(written)
}

fn at_least_one(read: usize) -> io::Result<usize> {
    if read == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(read) }
}
