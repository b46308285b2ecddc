//! What can go wrong with stored data. Every error names its file.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("cannot {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("{} is damaged at position {position}: {reason}", path.display())]
    Damaged { path: PathBuf, position: u64, reason: String },
    #[error("{} has format version {version}, which a newer spool wrote; start that version", path.display())]
    Newer { path: PathBuf, version: u16 },
    /// The message says what to do.
    #[error("{0}")]
    Refused(String),
}

impl LogError {
    pub fn damaged(path: &Path, position: u64, reason: impl ToString) -> Self {
        Self::Damaged { path: path.into(), position, reason: reason.to_string() }
    }

    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Io { source, .. } => Some(source.kind()),
            _ => None,
        }
    }

    fn errno(&self) -> Option<i32> {
        if let Self::Io { source, .. } = self { source.raw_os_error() } else { None }
    }

    /// Whether the disk, or a quota, has no room.
    pub fn is_out_of_space(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self.io_kind(), Some(StorageFull | QuotaExceeded)) && !self.is_failed_sync()
    }

    /// The same, or a limit on the size of one file.
    pub fn is_full_disk(&self) -> bool {
        self.is_out_of_space()
            || (self.io_kind() == Some(io::ErrorKind::FileTooLarge) && !self.is_failed_sync())
    }

    /// Whether room, descriptors or memory have run out.
    pub fn is_shortage(&self) -> bool {
        let is_of_process = matches!(self.errno(), Some(libc::EMFILE | libc::ENFILE))
            || self.io_kind() == Some(io::ErrorKind::OutOfMemory);
        self.is_full_disk() || (is_of_process && !self.is_failed_sync())
    }

    /// Whether nothing is in doubt, so that the same step may be tried again later.
    pub fn is_transient(&self) -> bool {
        self.is_shortage() || (matches!(self, Self::Io { action: "open", .. }) && !self.is_disk_failure())
    }

    pub fn is_not_found(&self) -> bool {
        self.errno() == Some(libc::ENOENT)
    }

    /// Whether, as the outcome of a write, it shows that the disk cannot be relied on. A file that cannot be
    /// read or found concerns only its partition.
    pub fn is_disk_failure(&self) -> bool {
        match self {
            Self::Io { action: "open" | "inspect" | "list", .. } => {
                matches!(self.errno(), Some(libc::EIO | libc::EROFS))
            }
            Self::Io { action: "read", .. } => false,
            Self::Io { source, .. } => !self.is_shortage() && source.kind() != io::ErrorKind::NotFound,
            _ => false,
        }
    }

    /// For a step that cannot be tried again, whatever stopped it.
    pub(super) fn for_good(self) -> Self {
        if self.is_transient() { Self::Refused(self.to_string()) } else { self }
    }

    /// Whether written data may be lost. The kernel reports that only once, so a retry proves nothing.
    pub fn is_failed_sync(&self) -> bool {
        matches!(self, Self::Io { action: "sync", .. })
    }
}

pub trait Context<T> {
    /// Names the verb and the file of a failed call.
    fn doing(self, action: &'static str, path: &Path) -> Result<T, LogError>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T, LogError> {
        self.map_err(|source| LogError::Io { action, path: path.into(), source: source.into() })
    }
}

/// Turns a missing file into `None`.
pub fn optional<T>(outcome: Result<T, LogError>) -> Result<Option<T>, LogError> {
    match outcome {
        Err(error) if error.io_kind() == Some(io::ErrorKind::NotFound) => Ok(None),
        outcome => outcome.map(Some),
    }
}
