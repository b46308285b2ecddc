//! A small file system of a test's own.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

/// What `xfs_io -x -c shutdown` asks of ext4 and XFS alike.
const SHUT_DOWN: libc::Ioctl = 0x8004_587d;
const WITHOUT_FLUSHING: u32 = 2;
/// `FIFREEZE` and `FITHAW`.
const FREEZE: libc::Ioctl = 0xc004_5877;
const THAW: libc::Ioctl = 0xc004_5878;

pub struct Volume {
    home: TempDir,
    kind: &'static str,
}

#[track_caller]
fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

impl Volume {
    /// `kind` is `tmpfs`, or `ext4` or `xfs` on a loop device. XFS needs 300 MiB.
    pub fn new(kind: &'static str, mebibytes: u64) -> Self {
        Self::in_folder(Path::new(env!("CARGO_TARGET_TMPDIR")), kind, mebibytes)
    }

    /// One whose device is a file on this one, and so stalls while this one is frozen.
    pub fn nested(&self, kind: &'static str, mebibytes: u64) -> Self {
        Self::in_folder(&self.path(), kind, mebibytes)
    }

    fn in_folder(folder: &Path, kind: &'static str, mebibytes: u64) -> Self {
        let volume = Self { home: TempDir::new_in(folder).unwrap(), kind };
        fs::create_dir(volume.path()).unwrap();
        if kind == "tmpfs" {
            let size = format!("size={mebibytes}m");
            run(Command::new("mount").args(["-t", kind, "-o", &size, kind]).arg(volume.path()));
            return volume;
        }
        File::create(volume.image()).unwrap().set_len(mebibytes << 20).unwrap();
        // No blocks are kept for root, so that the broker fares as an ordinary user's would.
        let options: &[&str] = if kind == "ext4" { &["-m", "0", "-b", "4096"] } else { &[] };
        run(Command::new(format!("mkfs.{kind}")).arg("-q").args(options).arg(volume.image()));
        volume.mount();
        volume
    }

    fn image(&self) -> PathBuf {
        self.home.path().join("image")
    }

    fn path(&self) -> PathBuf {
        self.home.path().join("mount")
    }

    /// A data directory on it.
    pub fn data(&self) -> PathBuf {
        self.path().join("data")
    }

    pub fn log_dirs(&self) -> String {
        format!("log.dirs={}", self.data().display())
    }

    fn mount(&self) {
        run(Command::new("mount").args(["-t", self.kind, "-o", "loop"]).arg(self.image()).arg(self.path()));
    }

    /// From now on nothing reaches the device, and every write fails.
    pub fn cut_off(&self) {
        self.cut_off_after(|| {});
    }

    /// The same, within microseconds of `last`.
    pub fn cut_off_after(&self, last: impl FnOnce()) {
        let root = self.root();
        last();
        // SAFETY: the call reads one u32.
        let outcome = unsafe { libc::ioctl(root.as_raw_fd(), SHUT_DOWN, &WITHOUT_FLUSHING) };
        assert_eq!(outcome, 0, "{}", std::io::Error::last_os_error());
    }

    /// Holds every write to it until the result is dropped.
    pub fn freeze(&self) -> Frozen {
        let root = self.root();
        // SAFETY: the call ignores its argument.
        let outcome = unsafe { libc::ioctl(root.as_raw_fd(), FREEZE, 0) };
        assert_eq!(outcome, 0, "{}", std::io::Error::last_os_error());
        Frozen(root)
    }

    /// Checked, since on any other path these calls would stop the machine's own file system.
    fn root(&self) -> File {
        let root = File::open(self.path()).unwrap();
        let device = root.metadata().unwrap().dev();
        let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
        let backing = fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/loop/backing_file"));
        let backing = backing.expect("the path is on a loop device");
        assert_eq!(Path::new(backing.trim_end()), self.image().canonicalize().unwrap());
        root
    }

    /// What was not on the device is gone afterwards.
    pub fn mount_again(&self) {
        // The kernel lets go of a killed process's ring, and so of its files, a little later.
        wait_until("the volume is unmounted", || {
            Command::new("umount").arg(self.path()).output().unwrap().status.success()
        });
        self.mount();
    }

    /// Has a file of another program take every block that is left.
    pub fn fill(&self) {
        let mut file = File::options().append(true).create(true).open(self.path().join("filler")).unwrap();
        for size in [1 << 20, 4096] {
            // A sync gives back what was set aside for the worst case.
            for _ in 0..2 {
                let error = std::iter::repeat_with(|| file.write_all(&vec![1; size])).find_map(Result::err);
                assert_eq!(error.unwrap().kind(), ErrorKind::StorageFull);
                file.sync_all().unwrap();
            }
        }
    }

    /// Takes all but about so much room, without writing it.
    pub fn leave(&self, mebibytes: u64) {
        let space = rustix::fs::statvfs(self.path()).unwrap();
        let (file, len) = (
            File::create(self.path().join("ballast")).unwrap(),
            space.f_bavail * space.f_frsize - (mebibytes << 20),
        );
        rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, len).unwrap();
    }

    pub fn remove_filler(&self) {
        fs::remove_file(self.path().join("filler")).unwrap();
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.path()).output();
    }
}

pub struct Frozen(File);

impl Drop for Frozen {
    fn drop(&mut self) {
        // SAFETY: the call ignores its argument.
        unsafe { libc::ioctl(self.0.as_raw_fd(), THAW, 0) };
    }
}
