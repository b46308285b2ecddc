//! Every way to the file system. The names and signatures are std's and rustix's. Every call may block.

pub use std::fs::{
    File, TryLockError, canonicalize, create_dir, create_dir_all, metadata, read, read_dir, read_link,
    remove_dir, remove_dir_all, remove_file, rename, symlink_metadata, write,
};
pub use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

pub use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate, ftruncate, statvfs, syncfs};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
pub use rustix::io::pwritev;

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
