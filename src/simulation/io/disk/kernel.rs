//! The descriptors of a simulated process, and its calls on files.
//!
//! A call first waits for as long as the device says, and then takes effect at once. The calls of a process that is
//! dead fail and change nothing.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::io::{Errno, Result};

use super::pages::{FileData, PAGE, WHOLE_FILE};
use super::volume::{BLOCKS, InodeId, Volume, wall_now_ns};
use super::{Calls, Drive, State, from_root};
use crate::simulation::io::process::ProcessId;
use crate::simulation::io::{is_dead, process_local, random, scheduler, thread};

/// That a call which the cache usually serves has to wait for the disk.
const STALL_CHANCE: f64 = 0.01;

/// A number in the table of the process that opened it.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor(u64);

#[derive(Clone, Copy, Default)]
pub struct OpenFlags {
    pub read: bool,
    pub write: bool,
    pub append: bool,
    pub create: bool,
    pub truncate: bool,
}

pub struct Stat {
    pub is_dir: bool,
    pub len: u64,
    pub inode: u64,
    /// Both are in nanoseconds since the Unix epoch.
    pub created: u64,
    pub modified: u64,
}

struct OpenFile {
    drive: Drive,
    inode: InodeId,
    /// The one that it was opened by, which decides the faults that it meets.
    path: PathBuf,
    flags: OpenFlags,
    position: Cell<u64>,
    holds_lock: Cell<bool>,
    /// As in Linux, each descriptor that was open when a write-out failed is told so once.
    failed_syncs_seen: Cell<u64>,
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.drive.with(|state| {
            if self.holds_lock.get() {
                state.locked.remove(&self.inode);
            }
            state.volume.closed(self.inode);
            state.open_files -= 1;
        });
    }
}

#[derive(Clone)]
enum Description {
    File(Rc<OpenFile>),
    Pipe(Rc<RefCell<Vec<u8>>>),
}

/// It is dropped with its process, which closes all that is open.
#[derive(Default)]
struct Table {
    open: BTreeMap<u64, Description>,
    opened: u64,
}

fn with_table<T>(act: impl FnOnce(&mut Table) -> T) -> Result<T> {
    if is_dead() { Err(Errno::IO) } else { Ok(act(&mut process_local(RefCell::default).borrow_mut())) }
}

fn add(description: Description) -> Result<Descriptor> {
    with_table(|table| {
        table.opened += 1;
        table.open.insert(table.opened, description);
        Descriptor(table.opened)
    })
}

fn drive() -> Drive {
    ProcessId::calling().machine().drive()
}

fn wait_for_disk() {
    thread::sleep(drive().with(|state| state.device.next_latency()));
}

/// Waits until the call may take effect, and returns whether it fails. `Calls::All` stands for a look-up.
fn admit(path: &Path, call: Calls) -> Result<bool> {
    if is_dead() {
        return Err(Errno::IO);
    }
    if matches!(call, Calls::Writes | Calls::Syncs) {
        drive().with(|state| state.device.count_change());
    }
    if call == Calls::Syncs || random::chance(STALL_CHANCE) {
        wait_for_disk();
    } else {
        scheduler::maybe_preempt();
    }
    while drive().with(|state| state.device.hangs(path)) {
        drive().with(|state| state.device.wake_caller_on_change());
        scheduler::wait(None);
    }
    Ok(drive().with(|state| state.device.take_failure(path, call)))
}

fn call<T>(path: &Path, call: Calls, act: impl FnOnce(&mut Volume) -> Result<T>) -> Result<T> {
    if admit(path, call)? { Err(Errno::IO) } else { drive().with(|state| act(&mut state.volume)) }
}

fn stat_of(volume: &Volume, id: InodeId) -> Stat {
    let (identity, file) = (volume.identity(id), volume.file(id));
    Stat {
        is_dir: file.is_err(),
        len: file.map_or(PAGE, FileData::len),
        inode: identity.number,
        created: identity.created,
        modified: file.map_or(identity.created, FileData::modified),
    }
}

pub fn stat(path: &Path) -> Result<Stat> {
    let path = from_root(path);
    call(&path, Calls::All, |volume| Ok(stat_of(volume, volume.find(&path)?)))
}

pub fn canonicalize(path: &Path) -> Result<PathBuf> {
    stat(path).map(|_| Path::new("/").join(from_root(path)))
}

/// The names, in an order that means nothing.
pub fn list(dir: &Path) -> Result<Vec<OsString>> {
    let dir = from_root(dir);
    let mut names: Vec<_> =
        call(&dir, Calls::All, |volume| Ok(volume.entries(volume.find(&dir)?)?.keys().cloned().collect()))?;
    names.sort_by_cached_key(|_| random::u64());
    Ok(names)
}

pub fn create_dir(path: &Path) -> Result<()> {
    let path = from_root(path);
    call(&path, Calls::Writes, |volume| volume.create_dir(&path).map(drop))
}

pub fn remove(path: &Path, is_dir: bool) -> Result<()> {
    let path = from_root(path);
    call(&path, Calls::Writes, |volume| volume.remove(&path, is_dir))
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    let (from, to) = (from_root(from), from_root(to));
    call(&from, Calls::Writes, |volume| volume.rename(&from, &to))
}

/// The size of a block, how many there are, and how many are free.
pub fn space(path: &Path) -> Result<(u64, u64, u64)> {
    let path = from_root(path);
    call(&path, Calls::All, |volume| volume.find(&path).map(|_| (PAGE, BLOCKS, volume.free_blocks())))
}

pub fn mount_id() -> u64 {
    drive().with(|state| state.mount_id)
}

pub fn open(path: &Path, flags: OpenFlags) -> Result<Descriptor> {
    let path = from_root(path);
    let is_change = flags.truncate || (flags.create && !drive().exists(&path));
    let (inode, failed_syncs) = call(&path, if is_change { Calls::Writes } else { Calls::All }, |volume| {
        let id = match volume.find(&path) {
            Err(Errno::NOENT) if flags.create => volume.create_file(&path)?,
            Ok(id) if flags.truncate => {
                volume.file_mut(id).map(|file| file.set_len(0, wall_now_ns())).and(Ok(id))?
            }
            Ok(id) if flags.write || flags.append => volume.file(id).and(Ok(id))?,
            found => found?,
        };
        volume.opened(id);
        Ok((id, volume.file(id).map_or(0, FileData::failed_syncs)))
    })?;
    drive().with(|state| state.open_files += 1);
    add(Description::File(Rc::new(OpenFile {
        drive: drive(),
        inode,
        path,
        flags,
        position: Cell::new(0),
        holds_lock: Cell::new(false),
        failed_syncs_seen: failed_syncs.into(),
    })))
}

/// The ends to read and to write.
pub fn pipe() -> Result<(Descriptor, Descriptor)> {
    let pipe = Description::Pipe(Rc::default());
    Ok((add(pipe.clone())?, add(pipe)?))
}

impl OpenFile {
    fn with_data<T>(&self, act: impl FnOnce(&mut FileData) -> T) -> Result<T> {
        self.drive.with(|state| state.volume.file_mut(self.inode).map(act))
    }

    fn check_writable(&self) -> Result<()> {
        if self.flags.write || self.flags.append { Ok(()) } else { Err(Errno::BADF) }
    }

    fn change<T>(&self, act: impl FnOnce(&mut FileData, u64) -> Result<T>) -> Result<T> {
        self.check_writable()?;
        call(&self.path, Calls::Writes, |volume| {
            let free_blocks = volume.room();
            act(volume.file_mut(self.inode)?, free_blocks)
        })
    }

    fn cached_len(&self, position: u64, len: usize) -> Result<usize> {
        let misses = self.drive.with(|state| state.device.misses_cache(&self.path));
        self.with_data(|data| if misses { 0 } else { data.cached_len(position, len) })
    }

    /// As in Linux, a file that was opened for appending ignores `position`.
    fn write(&self, data: &mut FileData, free_blocks: u64, bytes: &[u8], position: u64) -> Result<usize> {
        let position = if self.flags.append { data.len() } else { position };
        let len = data.room_for(position, bytes.len(), free_blocks);
        if len == 0 && !bytes.is_empty() {
            return Err(Errno::NOSPC);
        }
        data.write(&bytes[..len], position, wall_now_ns());
        Ok(len)
    }

    /// It covers only the changes that were made before it began.
    fn sync(&self, bytes: Range<u64>) -> Result<()> {
        let last_change = self.drive.with(|state| state.volume.last_change_of(self.inode));
        let fails = admit(&self.path, Calls::Syncs)?;
        let failed_syncs = self.drive.with(|state| state.volume.sync(self.inode, last_change, bytes, fails));
        self.report(failed_syncs, fails)
    }

    /// A descriptor is told once of the failures since it was opened.
    fn report(&self, failed_syncs: u64, fails: bool) -> Result<()> {
        let has_missed_failure = self.failed_syncs_seen.replace(failed_syncs) != failed_syncs;
        scheduler::maybe_preempt();
        if fails || has_missed_failure { Err(Errno::IO) } else { Ok(()) }
    }
}

impl Descriptor {
    fn description(self) -> Result<Description> {
        with_table(|table| table.open.get(&self.0).cloned())?.ok_or(Errno::BADF)
    }

    fn file(self) -> Result<Rc<OpenFile>> {
        if let Description::File(file) = self.description()? { Ok(file) } else { Err(Errno::SPIPE) }
    }

    pub fn pipe(self) -> Result<Rc<RefCell<Vec<u8>>>> {
        if let Description::Pipe(bytes) = self.description()? { Ok(bytes) } else { Err(Errno::INVAL) }
    }

    pub fn close(self) {
        drop(with_table(|table| table.open.remove(&self.0)));
    }

    pub fn stat(self) -> Result<Stat> {
        let file = self.file()?;
        Ok(file.drive.with(|state| stat_of(&state.volume, file.inode)))
    }

    pub fn position(self) -> Result<u64> {
        Ok(self.file()?.position.get())
    }

    pub fn seek(self, position: u64) -> Result<()> {
        self.file().map(|file| file.position.set(position))
    }

    /// Returns whether it has the lock.
    pub fn try_lock(self) -> Result<bool> {
        let file = self.file()?;
        file.holds_lock
            .set(file.holds_lock.get() || file.drive.with(|state| state.locked.insert(file.inode)));
        Ok(file.holds_lock.get())
    }

    pub fn read(self, into: &mut [u8], position: u64) -> Result<usize> {
        let file = self.file()?;
        if !file.flags.read {
            return Err(Errno::BADF);
        }
        if file.cached_len(position, into.len())? < into.len() {
            wait_for_disk();
        }
        call(&file.path, Calls::Reads, |volume| {
            let data = volume.file_mut(file.inode)?;
            data.load(position, into.len());
            Ok(data.read(into, position))
        })
    }

    pub fn cached_len(self, position: u64, len: usize) -> Result<usize> {
        self.file()?.cached_len(position, len)
    }

    /// For pages that the caller has found cached.
    pub fn read_at_once(self, into: &mut [u8], position: u64) -> Result<usize> {
        self.file()?.with_data(|data| data.read(into, position))
    }

    pub fn evict(self) -> Result<()> {
        self.file()?.with_data(FileData::evict)
    }

    /// It is short if the disk has room for only a part.
    pub fn write(self, bytes: &[u8], position: u64) -> Result<usize> {
        let file = self.file()?;
        file.change(|data, free_blocks| file.write(data, free_blocks, bytes, position))
    }

    pub fn write_without_waiting(self, bytes: &[u8], position: u64) -> Result<usize> {
        let file = self.file()?;
        file.check_writable()?;
        file.drive.with(|State { volume, device, .. }| {
            if !device.writes_without_waiting() {
                return Err(Errno::OPNOTSUPP);
            }
            if !device.is_ready_for_write(&file.path) || random::chance(0.2) {
                return Err(Errno::AGAIN);
            }
            let free_blocks = volume.room();
            file.write(volume.file_mut(file.inode)?, free_blocks, bytes, position)
        })
    }

    /// It syncs no other page of the file.
    pub fn write_synced(self, bytes: &[u8], position: u64) -> Result<usize> {
        let len = self.write(bytes, position)?;
        self.file()?.sync(position..position + len as u64).map(|()| len)
    }

    pub fn set_len(self, len: u64) -> Result<()> {
        self.file()?.change(|data, _| {
            data.set_len(len, wall_now_ns());
            Ok(())
        })
    }

    pub fn set_modified(self, time_ns: u64) -> Result<()> {
        self.file()?.with_data(|data| data.set_modified(time_ns))
    }

    /// Gives the file blocks up to `end`, and leaves its size as it is.
    pub fn preallocate(self, end: u64) -> Result<()> {
        self.file()?.change(|data, free_blocks| {
            if end.div_ceil(PAGE) > data.blocks() + free_blocks {
                return Err(Errno::NOSPC);
            }
            data.reserve(end.div_ceil(PAGE));
            Ok(())
        })
    }

    /// That of a file does not make its name durable.
    pub fn sync(self) -> Result<()> {
        self.file()?.sync(WHOLE_FILE)
    }

    pub fn sync_file_system(self) -> Result<()> {
        let file = self.file()?;
        let last_changes = file.drive.with(|state| state.volume.last_changes());
        let fails = admit(&file.path, Calls::Syncs)?;
        file.drive.with(|State { volume, .. }| {
            for (id, last_change) in last_changes {
                if volume.has(id) {
                    volume.sync(id, last_change, WHOLE_FILE, fails);
                }
            }
        });
        if fails { Err(Errno::IO) } else { Ok(()) }
    }

    pub fn wait_for_write_out(self) -> Result<()> {
        let file = self.file()?;
        // A directory has no pages that could have failed.
        file.report(file.with_data(|data| data.failed_syncs()).unwrap_or(0), false)
    }

    /// It makes nothing durable, since a disk has a cache of its own.
    pub fn write_out(self) -> Result<()> {
        call(&self.file()?.path, Calls::All, |_| Ok(()))
    }
}
