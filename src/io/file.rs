//! An open file that reactors share: they can ask what is cached, and read that without waiting.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::{ffi, ptr};

use rustix::fs::{Advice, fadvise};
use rustix::io::{Errno, ReadWriteFlags, preadv2};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::WorkerPool;

/// The same number on every architecture. Linux has it from 6.5.
const SYS_CACHESTAT: libc::c_long = 451;

/// Closing the last descriptor of an unlinked file frees all its blocks and pages, which is far too
/// slow for a reactor. The queue is bounded by the descriptor limit.
static CLOSER: LazyLock<io::Result<WorkerPool>> = LazyLock::new(|| WorkerPool::patient("closer", 1));

/// A broker calls it at start, since a thread may be refused later on. A tool can close its own files.
pub(super) fn start_closer() -> Result<(), String> {
    CLOSER.as_ref().map(drop).map_err(|error| format!("cannot start the closer thread: {error}"))
}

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
        LazyLock::force(&CLOSER);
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
        let read = match self.read_without_waiting(buffer, position) {
            Err(Errno::AGAIN) => return Ok(None),
            Err(Errno::OPNOTSUPP) if self.is_resident(position, buffer.len()) => {
                self.file.read_at(buffer, position)?
            }
            Err(Errno::OPNOTSUPP) => return Ok(None),
            outcome => outcome?,
        };
        if read == 0 && !buffer.is_empty() {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(Some(read))
        }
    }

    fn read_without_waiting(&self, buffer: &mut [u8], position: u64) -> Result<usize, Errno> {
        preadv2(self.file(), &mut [IoSliceMut::new(buffer)], position, ReadWriteFlags::NOWAIT)
    }

    /// Whether `len` bytes, at least one, can be sent without waiting for the disk.
    pub fn is_cached(&self, position: u64, len: usize) -> bool {
        // `cachestat` is quick, but counts pages that readahead is still filling, hence the look at
        // the last byte. It also sees nothing through overlayfs, so its "no" gets a second opinion.
        if self.has_all_pages(position, len) {
            self.read_without_waiting(&mut [0], position + len as u64 - 1) != Err(Errno::AGAIN)
        } else {
            self.is_resident(position, len)
        }
    }

    fn has_all_pages(&self, position: u64, len: usize) -> bool {
        cachestat(&self.file, position, len)
            .is_some_and(|pages| pages.cached == whole_pages(position, len).1 as u64)
    }

    /// The answer of `mincore`, which every kernel has.
    fn is_resident(&self, position: u64, len: usize) -> bool {
        let (start, pages) = whole_pages(position, len);
        let Ok(mapping) = Mapping::new(&self.file, start, pages * rustix::param::page_size()) else {
            return false;
        };
        let mut resident = vec![0u8; pages];
        // SAFETY: the mapping is live, and `resident` has a byte for each of its pages.
        let status = unsafe { libc::mincore(mapping.address, mapping.len, resident.as_mut_ptr()) };
        status == 0 && resident.iter().all(|page| page & 1 == 1)
    }

    /// Sends from a mapping of the file. `None` if there is no address space for one.
    pub(super) fn send_mapped(
        &self,
        socket: BorrowedFd,
        position: u64,
        len: usize,
    ) -> Option<Result<usize, Errno>> {
        let mapping =
            self.mapping.get_or_init(|| Mapping::new(&self.file, 0, self.capacity).ok()).as_ref()?;
        let position = position as usize;
        if position + len > mapping.len {
            return None;
        }
        // SAFETY: the range lies inside the mapping. Only the kernel reads it, so a file that has
        // shrunk gives EFAULT and no signal.
        let sent = unsafe {
            libc::send(socket.as_raw_fd(), mapping.address.byte_add(position), len, libc::MSG_NOSIGNAL)
        };
        Some(
            usize::try_from(sent)
                .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        )
    }
}

impl Drop for DataFile {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let (file, mapping) = (unsafe { ManuallyDrop::take(&mut self.file) }, self.mapping.take());
        let is_obsolete = *self.obsolete.get_mut();
        let Ok(closer) = &*CLOSER else { return };
        closer.run(move || {
            drop(mapping);
            // The advice would have dirty pages written out, which nobody will read.
            if is_obsolete && cachestat(&file, 0, 0).is_some_and(|pages| pages.dirty == 0) {
                let _ = fadvise(&file, 0, None, Advice::DontNeed);
            }
        });
    }
}

#[repr(C)]
#[derive(Default)]
struct PageCounts {
    cached: u64,
    dirty: u64,
    _others: [u64; 3],
}

/// A `len` of zero reaches to the end of the file.
fn cachestat(file: &File, position: u64, len: usize) -> Option<PageCounts> {
    let (range, mut counts) = ([position, len as u64], PageCounts::default());
    // SAFETY: the two have the layout of `cachestat_range` and `cachestat`, and outlive the call.
    let status = unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), &range, &mut counts, 0) };
    (status == 0).then_some(counts)
}

/// The start of the first page that a range touches, and how many pages it touches.
fn whole_pages(position: u64, len: usize) -> (u64, usize) {
    let page = rustix::param::page_size() as u64;
    let first = position / page;
    (first * page, ((position + len as u64).div_ceil(page) - first) as usize)
}

struct Mapping {
    address: *mut ffi::c_void,
    len: usize,
}

// SAFETY: the mapping is read-only, and Rust code never reads through the pointer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: &File, offset: u64, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let address = unsafe { mmap(ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, offset) }?;
        Ok(Self { address, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and nothing else refers to it.
        let _ = unsafe { munmap(self.address, self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_probe_and_its_fallback_tell_cached_from_cold() {
        // Beside the test binary, since a temporary directory on tmpfs is never cold.
        let file = tempfile::tempfile_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        file.write_all_at(&[7; 100_000], 0).unwrap();
        let data = DataFile::new(file, PathBuf::new(), 100_000);
        assert!(data.is_cached(5, 99_995) && data.is_resident(5, 99_995));
        let mut buffer = [0; 10];
        assert_eq!(data.read_cached(&mut buffer, 99_996).unwrap(), Some(4));
        assert!(!data.is_resident(99_000, 50_000));

        data.file().sync_all().unwrap();
        if rustix::fs::fstatfs(data.file()).unwrap().f_type != libc::TMPFS_MAGIC {
            let went_cold = (0..1000).any(|_| {
                fadvise(data.file(), 0, None, Advice::DontNeed).unwrap();
                !data.is_resident(5, 99_995)
            });
            assert!(went_cold && !data.is_cached(5, 99_995));
        }
    }

    #[test]
    fn an_obsolete_file_leaves_the_cache_with_its_last_user() {
        let folder = std::env::current_exe().unwrap().parent().unwrap().to_owned();
        let [obsolete, other] = [true, false].map(|is_obsolete| {
            let file = tempfile::tempfile_in(&folder).unwrap();
            (0..256).for_each(|page| file.write_all_at(&[7; 4096], page * 4096).unwrap());
            file.sync_all().unwrap();
            let data = DataFile::new(file.try_clone().unwrap(), PathBuf::new(), 0);
            if is_obsolete {
                data.mark_obsolete();
            }
            assert!(data.is_cached(0, 1 << 20));
            DataFile::new(file, PathBuf::new(), 0)
        });
        let (closed, all_closed) = std::sync::mpsc::channel();
        CLOSER.as_ref().unwrap().run(move || closed.send(()).unwrap());
        all_closed.recv().unwrap();
        let can_free = cachestat(other.file(), 0, 0).is_some()
            && rustix::fs::fstatfs(other.file()).unwrap().f_type != libc::TMPFS_MAGIC;
        assert_eq!([obsolete, other].map(|file| file.is_cached(0, 1 << 20)), [!can_free, true]);
    }
}
