//! What the page cache holds of a file, and the ways to read that without waiting for the disk.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::{ffi, ptr};

use rustix::fs::{Advice, fadvise};
use rustix::io::{Errno, ReadWriteFlags, preadv2};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// The same number on every architecture. Linux has it from 6.5.
const SYS_CACHESTAT: libc::c_long = 451;

/// `None` if the first page is not cached.
pub fn read_cached(file: &File, buffer: &mut [u8], position: u64) -> io::Result<Option<usize>> {
    match read_without_waiting(file, buffer, position) {
        Err(Errno::OPNOTSUPP) if is_resident(file, position, buffer.len()) => {
            file.read_at(buffer, position).map(Some)
        }
        Err(Errno::AGAIN | Errno::OPNOTSUPP) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

fn read_without_waiting(file: &File, buffer: &mut [u8], position: u64) -> Result<usize, Errno> {
    preadv2(file, &mut [IoSliceMut::new(buffer)], position, ReadWriteFlags::NOWAIT)
}

pub fn is_cached(file: &File, position: u64, len: usize) -> bool {
    // `cachestat` is quick, but counts pages that readahead is still filling, hence the look at
    // the last byte. It also sees nothing through overlayfs, so `mincore` checks each of its noes.
    if cachestat(file, position, len).is_some_and(|pages| pages.cached == whole_pages(position, len).1 as u64)
    {
        read_without_waiting(file, &mut [0], position + len as u64 - 1) != Err(Errno::AGAIN)
    } else {
        is_resident(file, position, len)
    }
}

/// The answer of `mincore`, which every kernel has.
fn is_resident(file: &File, position: u64, len: usize) -> bool {
    let (start, pages) = whole_pages(position, len);
    let Ok(mapping) = map(file, start, pages * rustix::param::page_size()) else { return false };
    let mut resident = vec![0u8; pages];
    // SAFETY: the mapping is live, and `resident` has a byte for each of its pages.
    let status = unsafe { libc::mincore(mapping.address, mapping.len, resident.as_mut_ptr()) };
    status == 0 && resident.iter().all(|page| page & 1 == 1)
}

/// The advice would have dirty pages written out, which nobody will read.
pub fn evict_if_clean(file: &File) {
    if cachestat(file, 0, 0).is_some_and(|pages| pages.dirty == 0) {
        let _ = fadvise(file, 0, None, Advice::DontNeed);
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

pub struct Mapping {
    address: *mut ffi::c_void,
    len: usize,
}

// SAFETY: the mapping is read-only, and Rust code never reads through the pointer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

pub fn map(file: &File, offset: u64, len: usize) -> io::Result<Mapping> {
    // SAFETY: the kernel picks the address, so nothing is replaced.
    let address = unsafe { mmap(ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, offset) }?;
    Ok(Mapping { address, len })
}

impl Mapping {
    /// `None` if the range ends beyond the mapping.
    pub fn send(&self, socket: BorrowedFd, position: usize, len: usize) -> Option<Result<usize, Errno>> {
        if position + len > self.len {
            return None;
        }
        // SAFETY: the range lies inside the mapping. Only the kernel reads it, so a file that has
        // shrunk gives EFAULT and no signal.
        let sent = unsafe {
            libc::send(socket.as_raw_fd(), self.address.byte_add(position), len, libc::MSG_NOSIGNAL)
        };
        let last_error = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
        Some(usize::try_from(sent).map_err(last_error))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` mapped, and nothing else refers to it.
        let _ = unsafe { munmap(self.address, self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::DataFile;

    #[test]
    fn the_probe_and_its_fallback_tell_cached_from_cold() {
        // Beside the test binary, since a temporary directory on tmpfs is never cold.
        let file = tempfile::tempfile_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        file.write_all_at(&[7; 100_000], 0).unwrap();
        assert!(is_cached(&file, 5, 99_995) && is_resident(&file, 5, 99_995));
        assert_eq!(read_cached(&file, &mut [0; 10], 99_996).unwrap(), Some(4));
        assert!(!is_resident(&file, 99_000, 50_000));

        file.sync_all().unwrap();
        if rustix::fs::fstatfs(&file).unwrap().f_type != libc::TMPFS_MAGIC {
            let went_cold = (0..1000).any(|_| {
                fadvise(&file, 0, None, Advice::DontNeed).unwrap();
                !is_resident(&file, 5, 99_995)
            });
            assert!(went_cold && !is_cached(&file, 5, 99_995));
        }
    }

    #[test]
    fn an_obsolete_file_leaves_the_cache_with_its_last_user() {
        let folder = std::env::current_exe().unwrap().parent().unwrap().to_owned();
        let [obsolete, other] = [true, false].map(|is_obsolete| {
            let file = tempfile::tempfile_in(&folder).unwrap();
            (0..256).for_each(|page| file.write_all_at(&[7; 4096], page * 4096).unwrap());
            file.sync_all().unwrap();
            let data = DataFile::new(file.try_clone().unwrap(), Default::default(), 0);
            if is_obsolete {
                data.mark_obsolete();
            }
            assert!(data.is_cached(0, 1 << 20));
            file
        });
        let (closed, all_closed) = std::sync::mpsc::channel();
        crate::io::fs::close_later(move || closed.send(()).unwrap());
        all_closed.recv().unwrap();
        let can_free = cachestat(&other, 0, 0).is_some()
            && rustix::fs::fstatfs(&other).unwrap().f_type != libc::TMPFS_MAGIC;
        assert_eq!([obsolete, other].map(|file| is_cached(&file, 0, 1 << 20)), [!can_free, true]);
    }
}
