//! Runs the syncs of a log's segments one at a time, and fails all that follow a failure.
//!
//! Linux drops pages that it could not write, and reports that once: not to a second sync on the same descriptor, nor
//! to a descriptor that is opened afterwards. So a success counts only if every earlier sync's outcome is known.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rustix::io::Errno;

use super::disk::Disk;
use super::error::{Context, LogError, optional};
use crate::io::fs::{self, File, MetadataExt};
use crate::io::{DataFile, thread};

/// A waiting worker polls, so that a reactor has nobody to wake.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// With more files than this to sync on a disk, syncing its whole file system costs less than syncing each.
const ONE_BY_ONE: usize = 64;

#[derive(Default)]
pub struct SyncOrder {
    /// Counts those that wait too. Each thread adds at most one.
    begun: AtomicU64,
    ended: AtomicU64,
    /// How many had ended with a reactor's last successful sync.
    ended_whole: AtomicU64,
    has_failed: AtomicBool,
}

impl SyncOrder {
    /// For a reactor's sync of all that the log has: false if another sync runs or waits. After true, it has to call
    /// [`Self::end`].
    pub fn try_begin(&self) -> bool {
        let ended = self.ended.load(SeqCst);
        self.begun.compare_exchange(ended, ended + 1, SeqCst, SeqCst).is_ok()
    }

    /// Takes the kernel's outcome, and returns the one that counts.
    pub fn end(&self, outcome: io::Result<()>) -> io::Result<()> {
        let ended = self.ended.load(SeqCst) + 1;
        self.end_turn(outcome).inspect(|()| self.ended_whole.store(ended, SeqCst))
    }

    pub(super) fn begun(&self) -> u64 {
        self.begun.load(SeqCst)
    }

    /// Whether all is durable that the log had when so many syncs had `begun`.
    pub(super) fn is_synced_since(&self, begun: u64) -> bool {
        self.ended_whole.load(SeqCst) > begun
    }

    fn end_turn(&self, outcome: io::Result<()>) -> io::Result<()> {
        let has_failed = self.has_failed.fetch_or(outcome.is_err(), SeqCst);
        assert_ne!(self.begun.load(SeqCst), self.ended.fetch_add(1, SeqCst), "a sync ends once");
        if has_failed { outcome.and(Err(Errno::IO.into())) } else { outcome }
    }

    /// Waits for the earlier syncs, and calls `sync` on the segment's descriptor, or on a new one if it is closed.
    /// A segment that retention has deleted needs no sync.
    pub(super) fn run(&self, path: &Path, open: Option<&DataFile>, sync: SyncCall) -> Result<(), LogError> {
        let reopened = if open.is_none() { optional(File::open(path).doing("open", path))? } else { None };
        let Some(file) = open.map(DataFile::file).or(reopened.as_ref()) else { return Ok(()) };
        let turn = self.begun.fetch_add(1, SeqCst);
        while self.ended.load(SeqCst) != turn {
            thread::sleep(POLL_INTERVAL);
        }
        self.end_turn(sync(file)).doing("sync", path)
    }
}

pub(super) type SyncCall<'a> = &'a dyn Fn(&File) -> io::Result<()>;

/// Syncs the whole file system if that pays for so many `files`, and returns what each of them still needs. After
/// `None` each needs a sync, since a failure may concern any.
pub(super) fn sync_file_system_for(files: usize, disk: &Disk) -> Option<impl Fn(&File) -> io::Result<()>> {
    let dir = (files > ONE_BY_ONE).then(|| File::open(disk.dir()))?.ok()?;
    let device = dir.metadata().ok()?.dev();
    fs::syncfs(dir).ok()?;
    // An earlier `syncfs` may have been told of a file's failure, and a folder may be a link to another file system.
    Some(move |file: &File| match file.metadata()?.dev() == device {
        true => fs::wait_for_write_out(file),
        false => file.sync_all(),
    })
}

#[test]
fn only_a_reactors_sync_that_began_later_and_succeeded_stands_in_for_another() {
    let order = SyncOrder::default();
    assert!(order.try_begin());
    let begun = order.begun();
    order.end(Ok(())).unwrap();
    order.run(Path::new("/"), None, &|_| Ok(())).unwrap();
    assert!(!order.is_synced_since(begun));
    assert!(order.try_begin() && order.end(Ok(())).is_ok() && order.is_synced_since(begun));
    let begun = order.begun();
    assert!(order.try_begin() && order.end(Err(Errno::IO.into())).is_err() && !order.is_synced_since(begun));
}

#[test]
fn a_file_on_another_file_system_gets_a_sync_of_its_own() {
    let disk = Disk::new(Path::new("/proc"), crate::config::Level::LATEST);
    let check = sync_file_system_for(ONE_BY_ONE + 1, &disk).unwrap();
    let error_of = |path| check(&File::open(path).unwrap()).err().and_then(|error| error.raw_os_error());
    // None of them can be synced, so only an attempt fails.
    assert_eq!([error_of("/proc"), error_of("/sys")], [None, Some(libc::EINVAL)]);
    assert_eq!([error_of("/proc/version"), error_of("/dev/null")], [None, Some(libc::EINVAL)]);
}
