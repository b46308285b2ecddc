//! Every way to the file system. The names and signatures are std's and rustix's. Every call may block.

pub use std::fs::{
    File, TryLockError, canonicalize, create_dir, create_dir_all, metadata, read, read_dir, read_link,
    remove_dir, remove_dir_all, remove_file, rename, symlink_metadata, write,
};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
pub use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::LazyLock;

pub use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate, fdatasync, ftruncate, statvfs, syncfs};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::io::Errno;
pub use rustix::io::{pread, pwritev, pwritev2};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

pub use super::page_cache::{Mapping, evict_if_clean, is_cached, map, read_cached};
use crate::io::WorkerPool;

/// Closing the last descriptor of an unlinked file frees all its blocks and pages, which is far too
/// slow for a reactor. The queue is bounded by the descriptor limit.
static CLOSER: LazyLock<io::Result<WorkerPool>> = LazyLock::new(|| WorkerPool::patient("closer", 1));

/// A broker calls it at start, since a thread may be refused later on. A tool can close its own files.
pub fn start_closer() -> Result<(), String> {
    CLOSER.as_ref().map(drop).map_err(|error| format!("cannot start the closer thread: {error}"))
}

pub fn close_later(close: impl FnOnce() + Send + 'static) {
    if let Ok(closer) = &*CLOSER {
        closer.run(close);
    }
}

pub fn exists(path: impl AsRef<Path>) -> bool {
    path.as_ref().exists()
}

pub fn is_dir(path: impl AsRef<Path>) -> bool {
    path.as_ref().is_dir()
}

pub fn is_file(path: impl AsRef<Path>) -> bool {
    path.as_ref().is_file()
}

/// Names the mount that holds `dir`. From Linux 6.8 on, no later mount has the same id.
pub fn mount_id(dir: &Path) -> u64 {
    const MNT_ID_UNIQUE: StatxFlags = StatxFlags::from_bits_retain(0x4000);
    statx(CWD, dir, AtFlags::empty(), StatxFlags::MNT_ID | MNT_ID_UNIQUE).map_or(0, |found| found.stx_mnt_id)
}

/// Waits for the write-out that the last call started, and starts it for what was written since.
pub fn write_behind(file: &File) -> io::Result<()> {
    sync_file_range(file, libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE)
}

/// Starts the write-out of all that is dirty. A later sync is still told of a failure.
pub fn start_write_out(file: &File) -> io::Result<()> {
    sync_file_range(file, libc::SYNC_FILE_RANGE_WRITE)
}

/// Waits for the write-out that has been started, and is told of a failure as a sync would be.
pub fn wait_for_write_out(file: &File) -> io::Result<()> {
    sync_file_range(file, libc::SYNC_FILE_RANGE_WAIT_BEFORE)
}

fn sync_file_range(file: &File, flags: libc::c_uint) -> io::Result<()> {
    // SAFETY: the call takes plain values, and the descriptor is open.
    if unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) } == 0 {
        return Ok(());
    }
    // The kernel reports a failed write only once, so the final sync would not.
    let error = io::Error::last_os_error();
    if error.kind() == io::ErrorKind::Unsupported { Ok(()) } else { Err(error) }
}

/// The ends to read and to write.
pub fn pipe(capacity: usize) -> io::Result<(File, File)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    fcntl_setpipe_size(&writer, capacity)?;
    Ok((reader.into(), writer.into()))
}

/// It waits for the disk, but never for the pipe's reader.
pub fn splice_in(file: &File, mut position: u64, pipe: &File, len: usize) -> Result<usize, Errno> {
    splice(file, Some(&mut position), pipe, None, len, SpliceFlags::NONBLOCK)
}

pub fn splice_out(pipe: &File, socket: BorrowedFd, len: usize) -> Result<usize, Errno> {
    splice(pipe, None, socket, None, len, SpliceFlags::NONBLOCK)
}

pub fn sendfile(socket: BorrowedFd, file: &File, mut position: u64, len: usize) -> Result<usize, Errno> {
    rustix::fs::sendfile(socket, file, Some(&mut position), len)
}
