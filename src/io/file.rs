//! An open file that reactors share: they can ask what is cached, and read that without waiting.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use rustix::io::Errno;

use super::fs::{self, File, Mapping};

pub struct DataFile {
    file: ManuallyDrop<File>,
    path: PathBuf,
    /// How large the file may grow, which is how much the `mmap` path maps.
    capacity: usize,
    mapping: OnceLock<Option<Mapping>>,
    withdrawn: AtomicBool,
    obsolete: AtomicBool,
}

/// Part of a file. It keeps the file open, so the file can be unlinked meanwhile.
#[derive(Clone)]
pub struct FileRange {
    pub file: Arc<DataFile>,
    pub position: u64,
    pub len: usize,
}

impl DataFile {
    pub fn new(file: impl Into<File>, path: PathBuf, capacity: u64) -> Arc<Self> {
        let _ = fs::start_closer();
        Arc::new(Self {
            file: ManuallyDrop::new(file.into()),
            path,
            capacity: capacity as usize,
            mapping: OnceLock::new(),
            withdrawn: AtomicBool::new(false),
            obsolete: AtomicBool::new(false),
        })
    }

    /// For calls that may block.
    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Ends every send from this descriptor, because the file is about to be shortened.
    pub fn withdraw(&self) {
        self.withdrawn.store(true, Ordering::SeqCst);
    }

    /// Has its pages freed once the last send from it has ended, though its name may stay for a while.
    pub fn mark_obsolete(&self) {
        self.obsolete.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_withdrawn(&self) -> bool {
        self.withdrawn.load(Ordering::SeqCst)
    }

    /// Reads as much as the page cache holds from `position` on. `None` means that it holds none.
    pub fn read_cached(&self, buffer: &mut [u8], position: u64) -> io::Result<Option<usize>> {
        match fs::read_cached(&self.file, buffer, position)? {
            Some(0) if !buffer.is_empty() => Err(io::ErrorKind::UnexpectedEof.into()),
            read => Ok(read),
        }
    }

    /// Whether `len` bytes, at least one, can be sent without waiting for the disk.
    pub fn is_cached(&self, position: u64, len: usize) -> bool {
        fs::is_cached(&self.file, position, len)
    }

    /// Sends from a mapping of the file. `None` if there is no address space for one.
    pub(super) fn send_mapped(
        &self,
        socket: BorrowedFd,
        position: u64,
        len: usize,
    ) -> Option<Result<usize, Errno>> {
        let mapping = self.mapping.get_or_init(|| fs::map(&self.file, 0, self.capacity).ok());
        mapping.as_ref()?.send(socket, position as usize, len)
    }
}

impl Drop for DataFile {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let (file, mapping) = (unsafe { ManuallyDrop::take(&mut self.file) }, self.mapping.take());
        let is_obsolete = *self.obsolete.get_mut();
        fs::close_later(move || {
            drop(mapping);
            if is_obsolete {
                fs::evict_if_clean(&file);
            }
        });
    }
}
