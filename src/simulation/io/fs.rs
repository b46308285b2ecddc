//! The items of `io::fs`, on the calling machine's simulated disk or on the real file system.

use std::borrow::Borrow;
use std::ffi::OsString;
use std::io::{self, ErrorKind, IoSlice, Read, Seek, SeekFrom, Write};
use std::num::NonZeroU64;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::io::{Errno, ReadWriteFlags};

use super::disk::kernel::{self, Descriptor, OpenFlags, Stat};
use super::is_simulated;
use super::net::{SendFlags, send};
use crate::io::real::fs::{self as real, MetadataExt as _};
pub use crate::io::real::fs::{Advice, FallocateFlags, FileExt, Mapping, OpenOptionsExt, TryLockError};

/// The most that one `sendfile` moves.
const SENDFILE_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub enum File {
    Real(real::File),
    Simulated(Descriptor),
}

use File::{Real, Simulated};

impl Drop for File {
    fn drop(&mut self) {
        if let Simulated(file) = self {
            file.close();
        }
    }
}

impl From<real::File> for File {
    fn from(file: real::File) -> Self {
        Real(file)
    }
}

impl AsRawFd for File {
    fn as_raw_fd(&self) -> RawFd {
        let Real(file) = self else { panic!("io_uring has no simulated files") };
        file.as_raw_fd()
    }
}

impl File {
    fn either<T, E: From<Errno>>(
        &self,
        real: impl FnOnce(&real::File) -> Result<T, E>,
        simulated: impl FnOnce(Descriptor) -> Result<T, Errno>,
    ) -> Result<T, E> {
        match self {
            Real(file) => real(file),
            Simulated(file) => Ok(simulated(*file)?),
        }
    }

    pub fn options() -> OpenOptions {
        OpenOptions { flags: OpenFlags::default(), real: real::File::options() }
    }

    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::options().read(true).open(path)
    }

    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::options().write(true).create(true).truncate(true).open(path)
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        self.either(|file| file.metadata().map(Metadata::Real), |file| file.stat().map(Metadata::Simulated))
    }

    pub fn set_len(&self, len: u64) -> io::Result<()> {
        self.either(|file| file.set_len(len), |file| file.set_len(len))
    }

    pub fn set_modified(&self, time: SystemTime) -> io::Result<()> {
        let time_ns = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        self.either(|file| file.set_modified(time), |file| file.set_modified(time_ns))
    }

    pub fn sync_all(&self) -> io::Result<()> {
        self.either(real::File::sync_all, Descriptor::sync)
    }

    pub fn sync_data(&self) -> io::Result<()> {
        self.either(real::File::sync_data, Descriptor::sync)
    }

    pub fn try_lock(&self) -> Result<(), TryLockError> {
        match self {
            Real(file) => file.try_lock(),
            Simulated(file) => match file.try_lock() {
                Ok(true) => Ok(()),
                Ok(false) => Err(TryLockError::WouldBlock),
                Err(error) => Err(TryLockError::Error(error.into())),
            },
        }
    }
}

impl FileExt for File {
    fn read_at(&self, into: &mut [u8], position: u64) -> io::Result<usize> {
        Ok(pread(self, into, position)?)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<usize> {
        self.either(|file| file.write_at(bytes, position), |file| file.write(bytes, position))
    }
}

/// Makes a call at the descriptor's position, and moves that on.
fn advancing(file: Descriptor, call: impl FnOnce(u64) -> Result<usize, Errno>) -> io::Result<usize> {
    let position = file.position()?;
    let moved = call(position)?;
    file.seek(position + moved as u64)?;
    Ok(moved)
}

impl Read for File {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self).read(into)
    }
}

impl Read for &File {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match self {
            Real(file) => (&*file).read(into),
            Simulated(file) => advancing(*file, |position| file.read(into, position)),
        }
    }
}

impl Write for File {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Real(file) => file.write(bytes),
            Simulated(file) => advancing(*file, |position| file.write(bytes, position)),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let simulated = |file: Descriptor| {
            let position = match to {
                SeekFrom::Start(position) => Some(position),
                SeekFrom::Current(step) => file.position()?.checked_add_signed(step),
                SeekFrom::End(step) => file.stat()?.len.checked_add_signed(step),
            };
            let position = position.ok_or(Errno::INVAL)?;
            file.seek(position).map(|()| position)
        };
        self.either(|mut file| file.seek(to), simulated)
    }
}

#[derive(Clone)]
pub struct OpenOptions {
    flags: OpenFlags,
    real: std::fs::OpenOptions,
}

macro_rules! flags {
    ($($name:ident),*) => {$(
        pub fn $name(&mut self, is_on: bool) -> &mut Self {
            self.flags.$name = is_on;
            self.real.$name(is_on);
            self
        }
    )*};
}

impl OpenOptions {
    flags!(read, write, append, create, truncate);

    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<File> {
        if !is_simulated() {
            return self.real.open(path).map(Real);
        }
        Ok(Simulated(kernel::open(path.as_ref(), self.flags)?))
    }
}

/// The simulated disk has no permissions.
impl OpenOptionsExt for OpenOptions {
    fn mode(&mut self, mode: u32) -> &mut Self {
        self.real.mode(mode);
        self
    }

    fn custom_flags(&mut self, flags: i32) -> &mut Self {
        assert!(!is_simulated(), "the simulated disk knows no such flags");
        self.real.custom_flags(flags);
        self
    }
}

pub enum Metadata {
    Real(std::fs::Metadata),
    Simulated(Stat),
}

impl Metadata {
    fn either<T>(&self, real: impl FnOnce(&std::fs::Metadata) -> T, simulated: impl FnOnce(&Stat) -> T) -> T {
        match self {
            Self::Real(metadata) => real(metadata),
            Self::Simulated(stat) => simulated(stat),
        }
    }

    pub fn len(&self) -> u64 {
        self.either(std::fs::Metadata::len, |stat| stat.len)
    }

    pub fn is_dir(&self) -> bool {
        self.either(std::fs::Metadata::is_dir, |stat| stat.is_dir)
    }

    pub fn is_file(&self) -> bool {
        self.either(std::fs::Metadata::is_file, |stat| !stat.is_dir)
    }

    pub fn created(&self) -> io::Result<SystemTime> {
        self.either(std::fs::Metadata::created, |stat| Ok(UNIX_EPOCH + Duration::from_nanos(stat.created)))
    }
}

pub trait MetadataExt {
    fn dev(&self) -> u64;
    fn ino(&self) -> u64;
    fn mtime(&self) -> i64;
    fn mtime_nsec(&self) -> i64;
}

impl MetadataExt for Metadata {
    fn dev(&self) -> u64 {
        self.either(|real| real.dev(), |_| 0)
    }

    fn ino(&self) -> u64 {
        self.either(|real| real.ino(), |stat| stat.inode)
    }

    fn mtime(&self) -> i64 {
        self.either(|real| real.mtime(), |stat| (stat.modified / 1_000_000_000) as i64)
    }

    fn mtime_nsec(&self) -> i64 {
        self.either(|real| real.mtime_nsec(), |stat| (stat.modified % 1_000_000_000) as i64)
    }
}

fn on_path<T>(
    path: impl AsRef<Path>,
    real: impl FnOnce(&Path) -> io::Result<T>,
    simulated: impl FnOnce(&Path) -> Result<T, Errno>,
) -> io::Result<T> {
    if is_simulated() { Ok(simulated(path.as_ref())?) } else { real(path.as_ref()) }
}

pub fn metadata(path: impl AsRef<Path>) -> io::Result<Metadata> {
    on_path(path, |it| real::metadata(it).map(Metadata::Real), |it| kernel::stat(it).map(Metadata::Simulated))
}

pub fn symlink_metadata(path: impl AsRef<Path>) -> io::Result<Metadata> {
    if is_simulated() { metadata(path) } else { real::symlink_metadata(path).map(Metadata::Real) }
}

pub fn exists(path: impl AsRef<Path>) -> bool {
    if is_simulated() { metadata(path).is_ok() } else { real::exists(path) }
}

pub fn is_dir(path: impl AsRef<Path>) -> bool {
    if is_simulated() { metadata(path).is_ok_and(|found| found.is_dir()) } else { real::is_dir(path) }
}

pub fn is_file(path: impl AsRef<Path>) -> bool {
    if is_simulated() { metadata(path).is_ok_and(|found| found.is_file()) } else { real::is_file(path) }
}

pub fn canonicalize(path: impl AsRef<Path>) -> io::Result<PathBuf> {
    on_path(path, |path| real::canonicalize(path), kernel::canonicalize)
}

pub fn read_link(path: impl AsRef<Path>) -> io::Result<PathBuf> {
    on_path(path, |path| real::read_link(path), |path| kernel::stat(path).and(Err(Errno::INVAL)))
}

pub fn create_dir(path: impl AsRef<Path>) -> io::Result<()> {
    on_path(path, |path| real::create_dir(path), kernel::create_dir)
}

pub fn create_dir_all(path: impl AsRef<Path>) -> io::Result<()> {
    if !is_simulated() {
        return real::create_dir_all(path);
    }
    let missing: Vec<_> = path.as_ref().ancestors().take_while(|dir| !is_dir(dir)).collect();
    missing
        .into_iter()
        .rev()
        .try_for_each(|dir| create_dir(dir).or_else(|e| is_dir(dir).then_some(()).ok_or(e)))
}

pub fn remove_dir(path: impl AsRef<Path>) -> io::Result<()> {
    on_path(path, |path| real::remove_dir(path), |path| kernel::remove(path, true))
}

pub fn remove_file(path: impl AsRef<Path>) -> io::Result<()> {
    on_path(path, |path| real::remove_file(path), |path| kernel::remove(path, false))
}

pub fn remove_dir_all(path: impl AsRef<Path>) -> io::Result<()> {
    if !is_simulated() {
        return real::remove_dir_all(path);
    }
    for child in kernel::list(path.as_ref())?.into_iter().map(|name| path.as_ref().join(name)) {
        match if is_dir(&child) { remove_dir_all(child) } else { remove_file(child) } {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    remove_dir(path)
}

pub fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
    on_path(from, |from| real::rename(from, &to), |from| kernel::rename(from, to.as_ref()))
}

pub fn read(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    if !is_simulated() {
        return real::read(path);
    }
    let mut bytes = Vec::new();
    File::open(path)?.read_to_end(&mut bytes).map(|_| bytes)
}

pub fn write(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> io::Result<()> {
    if is_simulated() { File::create(path)?.write_all(bytes.as_ref()) } else { real::write(path, bytes) }
}

pub struct DirEntry(OsString);

impl DirEntry {
    pub fn file_name(&self) -> OsString {
        self.0.clone()
    }
}

pub fn read_dir(path: impl AsRef<Path>) -> io::Result<std::vec::IntoIter<io::Result<DirEntry>>> {
    let entries: Vec<_> = if is_simulated() {
        kernel::list(path.as_ref())?.into_iter().map(|name| Ok(DirEntry(name))).collect()
    } else {
        real::read_dir(path)?.map(|entry| Ok(DirEntry(entry?.file_name()))).collect()
    };
    Ok(entries.into_iter())
}

pub struct StatVfs {
    pub f_frsize: u64,
    pub f_blocks: u64,
    pub f_bavail: u64,
    /// 0 if inodes are not limited.
    pub f_files: u64,
    pub f_favail: u64,
}

pub fn statvfs(path: impl AsRef<Path>) -> Result<StatVfs, Errno> {
    if !is_simulated() {
        let rustix::fs::StatVfs { f_frsize, f_blocks, f_bavail, f_files, f_favail, .. } =
            real::statvfs(path.as_ref())?;
        return Ok(StatVfs { f_frsize, f_blocks, f_bavail, f_files, f_favail });
    }
    let (f_frsize, f_blocks, f_bavail) = kernel::space(path.as_ref())?;
    Ok(StatVfs { f_frsize, f_blocks, f_bavail, f_files: 0, f_favail: 0 })
}

pub fn mount_id(dir: &Path) -> u64 {
    if is_simulated() { kernel::mount_id() } else { real::mount_id(dir) }
}

pub fn start_closer() -> Result<(), String> {
    if is_simulated() { Ok(()) } else { real::start_closer() }
}

/// A simulated file closes in no time.
pub fn close_later(close: impl FnOnce() + Send + 'static) {
    if is_simulated() { close() } else { real::close_later(close) }
}

pub fn pread(file: &File, into: &mut [u8], position: u64) -> Result<usize, Errno> {
    match file {
        Real(file) => real::pread(file, into, position),
        Simulated(file) => file.read(into, position),
    }
}

fn joined(slices: &[IoSlice]) -> Vec<u8> {
    slices.iter().map(|slice| &**slice).collect::<Vec<_>>().concat()
}

pub fn pwritev(file: &File, slices: &[IoSlice], position: u64) -> Result<usize, Errno> {
    file.either(|file| real::pwritev(file, slices, position), |file| file.write(&joined(slices), position))
}

pub fn pwritev2(
    file: &File,
    slices: &[IoSlice],
    position: u64,
    flags: ReadWriteFlags,
) -> Result<usize, Errno> {
    let simulated = |file: Descriptor| match flags {
        ReadWriteFlags::DSYNC => file.write_synced(&joined(slices), position),
        ReadWriteFlags::NOWAIT => file.write_without_waiting(&joined(slices), position),
        _ => Err(Errno::OPNOTSUPP),
    };
    file.either(|file| real::pwritev2(file, slices, position, flags), simulated)
}

pub fn fallocate(file: &File, flags: FallocateFlags, position: u64, len: u64) -> Result<(), Errno> {
    let simulated = |file: Descriptor| match flags {
        FallocateFlags::KEEP_SIZE => file.preallocate(position + len),
        _ => Err(Errno::OPNOTSUPP),
    };
    file.either(|file| real::fallocate(file, flags, position, len), simulated)
}

pub fn ftruncate(file: &File, len: u64) -> Result<(), Errno> {
    file.either(|file| real::ftruncate(file, len), |file| file.set_len(len))
}

pub fn fdatasync(file: &File) -> Result<(), Errno> {
    file.either(|file| real::fdatasync(file), Descriptor::sync)
}

pub fn syncfs(file: impl Borrow<File>) -> Result<(), Errno> {
    file.borrow().either(|file| real::syncfs(file), Descriptor::sync_file_system)
}

pub fn fadvise(
    file: impl Borrow<File>,
    from: u64,
    len: Option<NonZeroU64>,
    advice: Advice,
) -> Result<(), Errno> {
    let simulated = |file: Descriptor| if advice == Advice::DontNeed { file.evict() } else { Ok(()) };
    file.borrow().either(|file| real::fadvise(file, from, len, advice), simulated)
}

pub fn write_behind(file: &File) -> io::Result<()> {
    file.either(real::write_behind, Descriptor::write_out)
}

pub fn wait_for_write_out(file: &File) -> io::Result<()> {
    file.either(real::wait_for_write_out, Descriptor::wait_for_write_out)
}

pub fn start_write_out(file: &File) -> io::Result<()> {
    file.either(real::start_write_out, Descriptor::write_out)
}

pub fn read_cached(file: &File, into: &mut [u8], position: u64) -> io::Result<Option<usize>> {
    match file {
        Real(file) => real::read_cached(file, into, position),
        Simulated(file) => match file.cached_len(position, into.len())? {
            0 if !into.is_empty() => Ok(None),
            len => Ok(Some(file.read_at_once(&mut into[..len], position)?)),
        },
    }
}

pub fn is_cached(file: &File, position: u64, len: usize) -> bool {
    match file {
        Real(file) => real::is_cached(file, position, len),
        Simulated(file) => file.cached_len(position, len) == Ok(len),
    }
}

pub fn evict_if_clean(file: &File) {
    match file {
        Real(file) => real::evict_if_clean(file),
        Simulated(file) => _ = file.evict(),
    }
}

/// The simulated file system maps no files.
pub fn map(file: &File, offset: u64, len: usize) -> io::Result<Mapping> {
    file.either(|file| real::map(file, offset, len), |_| Err(Errno::NODEV))
}

pub fn pipe(capacity: usize) -> io::Result<(File, File)> {
    if !is_simulated() {
        return real::pipe(capacity).map(|(reader, writer)| (Real(reader), Real(writer)));
    }
    Ok(kernel::pipe().map(|(reader, writer)| (Simulated(reader), Simulated(writer)))?)
}

pub fn splice_in(file: &File, position: u64, pipe: &File, len: usize) -> Result<usize, Errno> {
    match (file, pipe) {
        (Real(file), Real(pipe)) => real::splice_in(file, position, pipe, len),
        (Simulated(file), Simulated(pipe)) => {
            let mut bytes = vec![0; len];
            let read = if file.cached_len(position, len)? == len {
                file.read_at_once(&mut bytes, position)?
            } else {
                file.read(&mut bytes, position)?
            };
            (*pipe.pipe()?).borrow_mut().extend(&bytes[..read]);
            Ok(read)
        }
        _ => Err(Errno::BADF),
    }
}

pub fn splice_out(pipe: &File, socket: BorrowedFd, len: usize) -> Result<usize, Errno> {
    let simulated = |pipe: Descriptor| {
        let pipe = pipe.pipe()?;
        let mut bytes = pipe.take();
        let sent = send(socket, &bytes[..len.min(bytes.len())], SendFlags::NOSIGNAL);
        bytes.drain(..sent.unwrap_or(0));
        pipe.replace(bytes);
        sent
    };
    pipe.either(|pipe| real::splice_out(pipe, socket, len), simulated)
}

pub fn sendfile(socket: BorrowedFd, file: &File, position: u64, len: usize) -> Result<usize, Errno> {
    let simulated = |file: Descriptor| {
        let mut bytes = vec![0; len.min(SENDFILE_BYTES)];
        let read = file.read_at_once(&mut bytes, position)?;
        send(socket, &bytes[..read], SendFlags::NOSIGNAL)
    };
    file.either(|file| real::sendfile(socket, file, position, len), simulated)
}
