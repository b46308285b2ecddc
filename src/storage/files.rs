//! The files of a segment: their names, which are Kafka's, and the blocking calls on them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::error::{Context, LogError, optional};
use crate::io::DataFile;
use crate::io::fs::{self, File, MetadataExt};

pub const LOG: &str = "log";
pub const OFFSET_INDEX: &str = "index";
pub const TIME_INDEX: &str = "timeindex";
/// The log comes last, so that it never exists without indexes and they never outlive it.
pub const ALL: [&str; 3] = [OFFSET_INDEX, TIME_INDEX, LOG];
/// Added to the names of a deleted segment until its delay is over.
pub const DELETED: &str = "deleted";

pub fn path(dir: &Path, base_offset: i64, extension: &str) -> PathBuf {
    dir.join(format!("{base_offset:020}.{extension}"))
}

/// The base offset, and all after the first dot, of a segment's file name.
pub fn parse_name(name: &str) -> Option<(i64, &str)> {
    let (digits, extension) = name.split_once('.')?;
    let is_offset = digits.len() == 20 && digits.bytes().all(|byte| byte.is_ascii_digit());
    Some((digits.parse().ok().filter(|_| is_offset)?, extension))
}

pub fn parse_path(path: &Path) -> Option<(i64, &str)> {
    parse_name(path.file_name()?.to_str()?)
}

/// The names in a directory, sorted. Those that are not UTF-8 are not spool's, and are left out.
pub fn list(dir: &Path) -> Result<Vec<String>, LogError> {
    let mut names = Vec::new();
    for entry in fs::read_dir(dir).doing("list", dir)? {
        names.extend(entry.doing("list", dir)?.file_name().into_string());
    }
    names.sort_unstable();
    Ok(names)
}

/// The files that reading and appending need open.
#[derive(Clone)]
pub struct OpenFiles {
    pub log: Arc<DataFile>,
    /// Appends do without it, and so do reads that the index entries in memory can serve.
    pub offsets: Option<Arc<DataFile>>,
}

impl OpenFiles {
    /// `capacity` is the size that the segment may reach.
    pub fn open(dir: &Path, base_offset: i64, capacity: u64, with_index: bool) -> Result<Self, LogError> {
        let open = |extension| {
            let path = path(dir, base_offset, extension);
            open_for_writing(&path).map(|file| DataFile::new(file, path, capacity))
        };
        Ok(Self { log: open(LOG)?, offsets: with_index.then(|| open(OFFSET_INDEX)).transpose()? })
    }
}

pub fn open_for_writing(path: &Path) -> Result<File, LogError> {
    File::options().read(true).write(true).open(path).doing("open", path)
}

/// For writing. What the file has stays.
pub fn open_or_create(path: &Path) -> Result<File, LogError> {
    File::options().write(true).create(true).truncate(false).open(path).doing("create", path)
}

/// Makes a segment's files, empty, and returns the log's modification time.
pub fn create(dir: &Path, base_offset: i64) -> Result<i64, LogError> {
    for path in ALL.map(|extension| path(dir, base_offset, extension)) {
        File::create(&path).doing("create", &path)?;
    }
    Ok(stat(&path(dir, base_offset, LOG))?.1)
}

pub fn remove(dir: &Path, base_offset: i64) -> Result<(), LogError> {
    ALL.into_iter().try_for_each(|extension| remove_file(&path(dir, base_offset, extension)))
}

/// A file that is already gone is no error.
pub fn remove_file(path: &Path) -> Result<(), LogError> {
    optional(fs::remove_file(path).doing("remove", path)).map(drop)
}

/// A file's size, and its modification time in nanoseconds.
pub fn stat(path: &Path) -> Result<(u64, i64), LogError> {
    let metadata = fs::metadata(path).doing("inspect", path)?;
    Ok((metadata.len(), metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec())))
}

/// The inode's number, and its birth time in nanoseconds. That is 0 where the file system keeps none.
pub fn identity(path: &Path) -> Result<(u64, i64), LogError> {
    let metadata = fs::metadata(path).doing("inspect", path)?;
    let born = metadata.created().ok().and_then(|at| at.duration_since(std::time::UNIX_EPOCH).ok());
    Ok((metadata.ino(), born.unwrap_or_default().as_nanos() as i64))
}

/// As the modification time of a file that is missing, so that retention leaves it to its repair.
pub fn now() -> i64 {
    crate::io::wall_clock_ms().saturating_mul(1_000_000)
}

/// Truncates a log file to `size`, which also frees blocks reserved beyond it. Returns its modification time.
pub fn trim(path: &Path, size: u64) -> Result<i64, LogError> {
    open_for_writing(path)?.set_len(size).doing("truncate", path)?;
    Ok(stat(path)?.1)
}

/// Has later reads show what the disk has or is yet to get. Pages whose write-out has failed stay in the cache as
/// clean, where every sync passes them over.
pub fn evict_clean_pages(path: &Path) {
    let _ = File::open(path).map(|file| fs::fadvise(file, 0, None, fs::Advice::DontNeed));
}

/// Syncs a file or a directory.
pub fn sync(path: &Path) -> Result<(), LogError> {
    open_to_sync(path)?()
}

/// For a caller that must not run out of descriptors between a change and its sync.
pub fn open_to_sync(path: &Path) -> Result<impl Fn() -> Result<(), LogError>, LogError> {
    let file = File::open(path).doing("open", path)?;
    Ok(move || file.sync_all().doing("sync", path))
}
