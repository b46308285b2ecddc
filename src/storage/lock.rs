//! Keeps a data directory to one process. Every call blocks.
//!
//! There are two locks. The one on the directory needs no write, outlasts the deletion of any file, and is the only one
//! that 0.1.0 takes. Over NFS it holds only on this host, whereas the one on a regular file holds on the server.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::error::{Context, LogError};
use crate::io::fs::{File, TryLockError};

/// It is empty, and stays when the process ends.
pub(super) const LOCK_FILE: &str = "spool.lock";

pub(super) struct DirLock {
    path: PathBuf,
    directory: File,
    file: Option<File>,
}

impl DirLock {
    /// It holds nothing yet.
    pub fn open(path: &Path) -> Result<Self, LogError> {
        Ok(Self { path: path.into(), directory: File::open(path).doing("open", path)?, file: None })
    }

    /// Locks the directory, and the file if it can be opened. It changes nothing.
    pub fn take(&mut self) -> Result<(), LogError> {
        self.lock(&self.directory, "")?;
        // `create_file` reports whatever keeps the file from being opened.
        self.open_file(false).map_or(Ok(()), |file| self.hold(file))
    }

    /// Makes the file and locks it, unless `take` has found it.
    pub fn create_file(&mut self) -> Result<(), LogError> {
        if self.file.is_some() { Ok(()) } else { self.hold(self.open_file(true)?) }
    }

    /// NFS grants an exclusive lock only on a file that is open for writing.
    fn open_file(&self, may_create: bool) -> Result<File, LogError> {
        let path = self.path.join(LOCK_FILE);
        File::options().write(true).create(may_create).truncate(false).open(&path).doing("open", &path)
    }

    fn hold(&mut self, file: File) -> Result<(), LogError> {
        self.lock(&file, ", perhaps on another host")?;
        self.file = Some(file);
        Ok(())
    }

    fn lock(&self, file: &File, whereabouts: &str) -> Result<(), LogError> {
        let why = match file.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::WouldBlock) => format!(
                "it is in use by another spool process{whereabouts}, which has it locked; stop that one or set log.dirs"
            ),
            Err(TryLockError::Error(error))
                if error.kind() == ErrorKind::Unsupported || error.raw_os_error() == Some(libc::ENOLCK) =>
            {
                format!("its file system grants no lock ({error}); start NFS's lock service, or set log.dirs")
            }
            Err(TryLockError::Error(error)) => format!("it cannot be locked: {error}"),
        };
        Err(LogError::Refused(format!("cannot use {}: {why}", self.path.display())))
    }
}
