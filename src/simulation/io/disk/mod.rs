//! A machine's disk: one file system with a page cache, and what a test can do to it.
//!
//! | File | Job |
//! |---|---|
//! | `pages` | the bytes of one file, cached and durable |
//! | `volume` | inodes, names and free space |
//! | `device` | how long a call takes, and whether it hangs or fails |
//! | `kernel` | the descriptors of a process, and its calls |
//!
//! No method of [`Drive`] takes time or meets a fault, and what it changes is durable at once.

mod device;
pub(super) mod kernel;
mod pages;
#[cfg(test)]
mod tests;
mod volume;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use device::Device;
pub use device::{Calls, Latency};
use pages::{FileData, PAGE, WHOLE_FILE};
pub use volume::Backup;
use volume::{InodeId, Volume};

use super::{Machine, random, scheduler};

/// What a power cut takes of the changes that were not synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Random,
    Everything,
    Nothing,
}

impl Loss {
    /// Files are written out one by one, so that some are whole and some untouched.
    fn for_one_file(self) -> Self {
        if self != Self::Random {
            return self;
        }
        random::one_of(&[Self::Everything, Self::Nothing, Self::Random, Self::Random])
    }
}

/// The blocks of a whole disk and its page cache, at one moment.
#[derive(Clone)]
pub struct Snapshot(Volume);

#[derive(Clone, Copy)]
pub struct Drive(Machine);

struct State {
    volume: Volume,
    device: Device,
    loss: Loss,
    mount_id: u64,
    locked: BTreeSet<InodeId>,
    open_files: usize,
}

impl Default for State {
    fn default() -> Self {
        Self {
            volume: Volume::new(),
            device: Device::new(),
            loss: Loss::Random,
            mount_id: 1,
            locked: BTreeSet::new(),
            open_files: 0,
        }
    }
}

impl Machine {
    pub fn drive(self) -> Drive {
        Drive(self)
    }
}

/// Every process works in the root directory, and there are no links.
fn from_root(path: impl AsRef<Path>) -> PathBuf {
    let mut relative = PathBuf::new();
    for component in path.as_ref().components() {
        match component {
            Component::Normal(name) => relative.push(name),
            Component::ParentDir => _ = relative.pop(),
            _ => {}
        }
    }
    relative
}

impl Drive {
    fn with<T>(self, act: impl FnOnce(&mut State) -> T) -> T {
        act(&mut self.0.local::<RefCell<State>>().borrow_mut())
    }

    fn with_file<T>(self, path: impl AsRef<Path>, act: impl FnOnce(&mut FileData) -> T) -> Option<T> {
        let path = from_root(path);
        self.with(|State { volume, .. }| volume.find(&path).and_then(|id| volume.file_mut(id)).map(act).ok())
    }

    pub fn set_latency(self, latency: Latency) {
        self.with(|state| state.device.set_latency(latency));
    }

    /// How often a page that was cached turns out not to be.
    pub fn set_cold_reads(self, percent: u32) {
        self.with(|state| state.device.set_cold_chance(f64::from(percent) / 100.0));
    }

    pub fn set_loss(self, loss: Loss) {
        self.with(|state| state.loss = loss);
    }

    pub fn drop_caches(self) {
        self.with(|state| state.volume.evict());
    }

    /// As `sync`.
    pub fn flush(self) {
        self.with(|state| state.volume.flush());
    }

    /// Unmounts and mounts it. What a failed sync left only in the cache is lost.
    pub fn remount(self) {
        self.flush();
        self.drop_caches();
        self.with(|state| state.mount_id += 1);
    }

    pub(super) fn lose_power(self) {
        self.with(|state| {
            assert_eq!(state.open_files, 0, "a process still uses the disk");
            state.volume.lose_power(state.loss);
            state.mount_id += 1;
        });
    }

    /// Every blocking call under `path` waits until [`Self::unhang`].
    pub fn hang(self, path: impl AsRef<Path>) {
        self.with(|state| state.device.hang(from_root(path)));
    }

    pub fn unhang(self, path: impl AsRef<Path>) {
        self.with(|state| state.device.unhang(&from_root(path)));
    }

    /// Lets so many more writes, syncs and changes of names begin. At the next one the whole disk hangs.
    pub fn hang_after(self, changes: u64) {
        self.with(|state| state.device.hang_after(changes));
    }

    /// Returns whether the whole disk hangs.
    pub fn wait_until_hung(self, limit: Duration) -> bool {
        let deadline_ns = scheduler::deadline_in(limit);
        while !self.with(|state| state.device.hangs("".as_ref())) {
            self.with(|state| state.device.wake_caller_on_change());
            if !scheduler::wait(Some(deadline_ns)) {
                return false;
            }
        }
        true
    }

    /// The next `times` such calls under `path` fail with `EIO`.
    pub fn fail(self, path: impl AsRef<Path>, calls: Calls, times: u32) {
        self.with(|state| state.device.fail(from_root(path), calls, times));
    }

    /// Takes up all the free space but `bytes_left`.
    pub fn fill(self, bytes_left: u64) {
        self.with(|state| state.volume.fill(bytes_left / PAGE));
    }

    pub fn unfill(self) {
        self.fill(u64::MAX);
    }

    /// Ends every hang and failure, and gives the space back.
    pub fn heal(self) {
        self.unfill();
        self.with(|state| state.device.heal());
    }

    /// The file keeps its modification time.
    pub fn flip_bit(self, path: impl AsRef<Path>, position: u64, bit: u8) {
        self.with_file(path, |file| file.flip_bit(position, bit)).expect("the file exists");
    }

    pub fn truncate(self, path: impl AsRef<Path>, len: u64) {
        let truncate = |file: &mut FileData| {
            file.set_len(len, volume::wall_now_ns());
            file.sync(file.last_change(), WHOLE_FILE);
        };
        self.with_file(path, truncate).expect("the file exists");
    }

    /// As `rm -rf`.
    pub fn remove(self, path: impl AsRef<Path>) {
        let _ = self.with(|state| state.volume.replace(&from_root(path), None));
    }

    pub fn wipe(self) {
        self.remove("/");
    }

    /// Puts a new file in the place of whatever is at `path`, and makes the directories above it.
    pub fn write(self, path: impl AsRef<Path>, bytes: &[u8]) {
        self.put(&from_root(path), &Backup::file(bytes));
    }

    /// Of a file or a directory, as its readers see it.
    pub fn copy(self, path: impl AsRef<Path>) -> Option<Backup> {
        self.with(|State { volume, .. }| volume.find(&from_root(path)).map(|id| volume.copy(id)).ok())
    }

    /// As `rm -rf` and `cp -a`: the files have new inodes and their old modification times.
    pub fn restore(self, path: impl AsRef<Path>, backup: &Backup) {
        self.put(&from_root(path), &backup.with_new_inodes());
    }

    /// As if the disk that `backup` was taken from were mounted at `path`: the files have their old inodes.
    pub fn put_back(self, path: impl AsRef<Path>, backup: &Backup) {
        self.put(&from_root(path), backup);
        self.with(|state| state.mount_id += 1);
    }

    fn put(self, path: &Path, backup: &Backup) {
        if let Some(parent) = path.parent().filter(|parent| !self.exists(parent)) {
            self.put(parent, &Backup::empty_directory());
        }
        self.with(|state| state.volume.replace(path, Some(backup))).expect("its parent is a directory");
    }

    pub fn snapshot(self) -> Snapshot {
        self.with(|state| Snapshot(state.volume.clone()))
    }

    /// Makes the disk what a power cut at the moment of the snapshot would have left. No file may be open.
    pub fn roll_back(self, snapshot: &Snapshot) {
        self.with(|state| state.volume = snapshot.0.clone());
        self.unfill();
        self.lose_power();
    }

    pub fn exists(self, path: impl AsRef<Path>) -> bool {
        self.with(|state| state.volume.find(&from_root(path)).is_ok())
    }

    /// The names in a directory, sorted. Anything else has none.
    pub fn list(self, dir: impl AsRef<Path>) -> Vec<String> {
        self.with(|State { volume, .. }| {
            let entries = volume.find(&from_root(dir)).and_then(|id| volume.entries(id));
            entries.into_iter().flatten().map(|(name, _)| name.to_string_lossy().into()).collect()
        })
    }

    pub fn files_under(self, path: impl AsRef<Path>) -> Vec<PathBuf> {
        let path = path.as_ref();
        if self.len(path).is_some() {
            return vec![path.into()];
        }
        self.list(path).iter().flat_map(|name| self.files_under(path.join(name))).collect()
    }

    /// `None` unless it is a file.
    pub fn len(self, path: impl AsRef<Path>) -> Option<u64> {
        self.with_file(path, |file| file.len())
    }

    /// In nanoseconds since 1970.
    pub fn modified(self, path: impl AsRef<Path>) -> Option<u64> {
        self.with_file(path, |file| file.modified())
    }

    pub fn read(self, path: impl AsRef<Path>) -> Option<Vec<u8>> {
        self.with_file(path, |file| {
            let mut bytes = vec![0; file.len() as usize];
            file.read(&mut bytes, 0);
            bytes
        })
    }
}
