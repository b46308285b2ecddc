//! The condition of a data directory's disk, which all threads share, and the room that is held in reserve.
//!
//! | Condition | The reserve | What is written |
//! |---|---|---|
//! | `Healthy` | is held | everything |
//! | `Full` | is half given up | all but producers' records |
//! | `Exhausted` | is given up | only metadata, checkpoints and indexes, which making room needs |
//! | `Offline` | | nothing of any partition, until a restart |
//!
//! A write that finds no room moves it down a row, and [`Disk::adjust_reserve`] moves it up again. The reserve is the
//! blocks of an empty file, so it costs no write, and a copy of the directory does not have it.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, Ordering::Relaxed};

use rustix::io::Errno;

use super::error::{Context, LogError};
use crate::config::Level;
use crate::io::fs::{self, FallocateFlags, File, fallocate, statvfs};
use crate::io::thread::{Mutex, Thread};

const RESERVE_FILE: &str = "spool.reserve";
/// The reserve is at most one part in this many of its file system.
const LARGEST_SHARE: u64 = 16;
/// With less than this beyond the reserve a disk stays full, however small the reserve is.
const LEAST_MARGIN: u64 = 64 << 10;
const LEAST_INODES: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Healthy,
    Full,
    Exhausted,
    Offline,
}

use Condition::*;

/// The default is for a log outside a broker: it has no reserve, and nobody watches it.
#[derive(Default)]
pub struct Disk {
    dir: PathBuf,
    condition: AtomicU8,
    /// The feature level whose formats its files may have.
    level: AtomicU16,
    /// A reactor has found no room since the last `adjust_reserve`.
    is_short: AtomicBool,
    /// No reactor takes this lock.
    reserve: Mutex<Option<Reserve>>,
    /// A follower may allow gaps while compaction does. No reactor takes this lock.
    pub(super) writing_gaps: Mutex<()>,
    watcher: OnceLock<Thread>,
}

struct Reserve {
    file: File,
    size: u64,
    held: u64,
}

impl Reserve {
    fn share(&self, condition: Condition) -> u64 {
        match condition {
            Healthy => self.size,
            Full => self.size / 2,
            Exhausted | Offline => 0,
        }
    }

    fn hold(&mut self, bytes: u64) -> rustix::io::Result<()> {
        // Only a truncation frees blocks beyond the end on every file system.
        if bytes < self.held {
            fs::ftruncate(&self.file, 0)?;
            self.held = 0;
        }
        // XFS wants room even for blocks that the file has.
        if bytes > self.held {
            let outcome = fallocate(&self.file, FallocateFlags::KEEP_SIZE, 0, bytes);
            if outcome.is_err() {
                // It may have taken all that there was.
                self.held = 0;
                return fs::ftruncate(&self.file, 0).and(outcome);
            }
        }
        self.held = bytes;
        Ok(())
    }
}

impl Disk {
    pub(super) fn new(dir: &Path, level: Level) -> Self {
        Self { dir: dir.into(), level: level.0.into(), ..Self::default() }
    }

    pub fn level(&self) -> Level {
        Level(self.level.load(Relaxed)).max(Level::FIRST)
    }

    pub(super) fn raise_level(&self, level: Level) {
        self.level.fetch_max(level.0, Relaxed);
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    #[inline]
    pub fn condition(&self) -> Condition {
        match self.condition.load(Relaxed) {
            0 => Healthy,
            1 => Full,
            2 => Exhausted,
            _ => Offline,
        }
    }

    pub(super) fn check_online(&self) -> Result<(), LogError> {
        let offline = || LogError::Refused(format!("{} is offline", self.dir.display()));
        if self.condition() == Offline { Err(offline()) } else { Ok(()) }
    }

    /// `watcher` is unparked whenever the condition gets worse.
    pub fn set_watcher(&self, watcher: Thread) {
        let _ = self.watcher.set(watcher);
    }

    /// Returns whether the condition has changed.
    fn worsen(&self, condition: Condition) -> bool {
        let has_changed = self.condition.fetch_max(condition as u8, Relaxed) < condition as u8;
        self.watcher.get().into_iter().for_each(Thread::unpark);
        has_changed
    }

    /// Takes in the failure of a write. It does not block.
    pub fn note(&self, error: &LogError) {
        if error.is_out_of_space() {
            self.is_short.store(true, Relaxed);
            self.worsen(Full);
        } else if error.is_disk_failure() && self.worsen(Offline) {
            tracing::error!(
                "{error}; the data directory {} is offline. Repair or replace its disk, and restart",
                self.dir.display()
            );
        }
    }

    /// Runs `write` again while it finds no room and the reserve has some to give. It blocks.
    pub fn with_room<T>(&self, mut write: impl FnMut() -> Result<T, LogError>) -> Result<T, LogError> {
        let mut outcome = write();
        for condition in [Full, Exhausted] {
            if outcome.as_ref().is_err_and(LogError::is_out_of_space) {
                self.give_up_to(condition);
                outcome = write();
            }
        }
        outcome
    }

    fn give_up_to(&self, condition: Condition) {
        let mut reserve = self.reserve.lock().expect("a panic ends the process");
        self.worsen(condition);
        if let Some(reserve) = reserve.as_mut().filter(|reserve| reserve.held > reserve.share(condition)) {
            // If another takes the blocks meanwhile, less is held.
            let _ = reserve.hold(reserve.share(condition));
        }
    }

    /// Sets `bytes` aside, or finds the disk full. It blocks.
    pub fn open_reserve(&self, bytes: u64) -> Result<(), LogError> {
        let path = self.dir.join(RESERVE_FILE);
        let size = bytes.min(disk_space(&self.dir).doing("inspect", &self.dir)?.0 / LARGEST_SHARE);
        let file = File::options().write(true).create(true).truncate(true).open(&path).doing("create", &path);
        let mut reserve = Reserve { file: file.inspect_err(|error| self.note(error))?, size, held: 0 };
        let outcome = match reserve.hold(size) {
            Err(Errno::NOSPC | Errno::DQUOT) => {
                self.worsen(Exhausted);
                Ok(())
            }
            Err(error) => {
                reserve.size = 0;
                Err(error).doing("reserve room with", &path)
            }
            Ok(()) => Ok(()),
        };
        // It has to show that it has room beyond the reserve.
        self.worsen(Full);
        *self.reserve.lock().expect("a panic ends the process") = Some(reserve);
        self.adjust_reserve();
        outcome
    }

    /// Gives room up if a write has found none, and takes it back once there is enough. It blocks.
    pub fn adjust_reserve(&self) {
        let (before, is_short) = (self.condition(), self.is_short.swap(false, Relaxed));
        if matches!(before, Healthy | Offline) {
            return;
        }
        let mut guard = self.reserve.lock().expect("a panic ends the process");
        let Ok(space) = statvfs(&self.dir) else { return };
        let has_inodes = space.f_files == 0 || space.f_favail >= LEAST_INODES;
        let free = space.f_bavail.saturating_mul(space.f_frsize);
        let (size, held) = guard.as_ref().map_or((0, 0), |reserve| (reserve.size, reserve.held));
        let mut take = |condition| guard.as_mut().is_none_or(|r| r.hold(r.share(condition)).is_ok());
        let after =
            if !is_short && has_inodes && free + held >= size + (size / 2).max(LEAST_MARGIN) && take(Healthy)
            {
                Healthy
            } else {
                // Writes that were in flight together fail together, and only the first of them counts.
                let is_enough = match before {
                    Full => held > size / 2 || !is_short || free >= size / 8,
                    _ => free >= size / 2 + (size / 4).max(LEAST_MARGIN),
                };
                if is_enough && take(Full) {
                    Full
                } else {
                    take(Exhausted);
                    Exhausted
                }
            };
        // It may have got worse meanwhile.
        let _ = self.condition.compare_exchange(before as u8, after as u8, Relaxed, Relaxed);
    }
}

/// The size of the file system that holds `dir`, and how much of it the broker may still fill.
pub fn disk_space(dir: &Path) -> std::io::Result<(u64, u64)> {
    let disk = statvfs(dir)?;
    Ok((disk.f_blocks.saturating_mul(disk.f_frsize), disk.f_bavail.saturating_mul(disk.f_frsize)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn failure(action: &'static str, errno: Errno) -> LogError {
        LogError::Io { action, path: "file".into(), source: errno.into() }
    }

    #[test]
    fn the_reserve_goes_in_two_halves_and_comes_back() {
        let dir = tempfile::tempdir().unwrap();
        let disk = Disk::new(dir.path(), Level::LATEST);
        disk.open_reserve(1 << 20).unwrap();
        let state = || (disk.condition(), dir.path().join(RESERVE_FILE).metadata().unwrap().blocks() / 1024);
        let mut seen = Vec::new();
        let outcome: Result<(), _> = disk.with_room(|| {
            seen.push(state());
            Err(failure("write", Errno::NOSPC))
        });
        assert!(outcome.is_err());
        assert_eq!(seen, [(Healthy, 2), (Full, 1), (Exhausted, 0)]);
        disk.adjust_reserve();
        assert_eq!(state(), (Healthy, 2));
    }

    #[test]
    fn only_a_failure_of_the_disk_itself_takes_it_offline() {
        for (action, errno, condition) in [
            ("write", Errno::NOSPC, Full),
            ("create", Errno::DQUOT, Full),
            ("write", Errno::FBIG, Healthy),
            ("create", Errno::MFILE, Healthy),
            ("write", Errno::NFILE, Healthy),
            ("write", Errno::NOMEM, Healthy),
            ("create", Errno::NOENT, Healthy),
            ("read", Errno::IO, Healthy),
            ("open", Errno::ACCESS, Healthy),
            ("open", Errno::ROFS, Offline),
            ("write", Errno::IO, Offline),
            ("rename", Errno::ACCESS, Offline),
            ("sync", Errno::NOSPC, Offline),
        ] {
            let disk = Disk::default();
            disk.note(&failure(action, errno));
            assert_eq!(disk.condition(), condition, "{action}: {errno}");
        }
    }
}
