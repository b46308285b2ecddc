//! How long a disk takes, and which of its calls hang or fail. A fault holds for all below its path.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::simulation::io::clock::nanos;
use crate::simulation::io::random::{below, chance};
use crate::simulation::io::scheduler::{self, ThreadId};

/// Of a sync, and of a read that misses the cache.
#[derive(Clone, Copy, Debug)]
pub struct Latency {
    pub typical: Duration,
    pub worst: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Calls {
    /// Of the bytes of a file.
    Reads,
    /// Of bytes, sizes and names.
    Writes,
    Syncs,
    /// These three, and also opening, listing and inspecting.
    All,
}

struct Failure {
    path: PathBuf,
    calls: Calls,
    times: u32,
}

pub struct Device {
    latency: Latency,
    cold_chance: f64,
    /// As XFS does, and ext4 does not.
    writes_without_waiting: bool,
    hung: Vec<PathBuf>,
    changes_until_hang: Option<u64>,
    failures: Vec<Failure>,
    waiters: Vec<ThreadId>,
}

impl Device {
    pub fn new() -> Self {
        Self {
            latency: Latency { typical: Duration::from_micros(200), worst: Duration::from_millis(2) },
            cold_chance: 0.0,
            writes_without_waiting: chance(0.5),
            hung: Vec::new(),
            changes_until_hang: None,
            failures: Vec::new(),
            waiters: Vec::new(),
        }
    }

    pub fn set_latency(&mut self, latency: Latency) {
        self.latency = latency;
    }

    pub fn next_latency(&self) -> Duration {
        let (typical, worst) = (nanos(self.latency.typical), nanos(self.latency.worst));
        Duration::from_nanos(if chance(0.05) { below(worst) } else { typical / 2 + below(typical) })
    }

    pub fn set_cold_chance(&mut self, chance: f64) {
        self.cold_chance = chance;
    }

    /// Whether a read has to go to the disk, although its pages were cached. Only such a read can fail.
    pub fn misses_cache(&self, path: &Path) -> bool {
        chance(self.cold_chance) || self.failure(path, Calls::Reads).is_some()
    }

    pub fn writes_without_waiting(&self) -> bool {
        self.writes_without_waiting
    }

    /// Whether a write could be made now, with no fault to meet.
    pub fn is_ready_for_write(&self, path: &Path) -> bool {
        !self.hangs(path) && self.changes_until_hang.is_none() && self.failure(path, Calls::Writes).is_none()
    }

    pub fn hang(&mut self, path: PathBuf) {
        self.hung.push(path);
        self.wake_waiters();
    }

    pub fn unhang(&mut self, path: &Path) {
        self.hung.retain(|hung| !hung.starts_with(path));
        self.wake_waiters();
    }

    pub fn hang_after(&mut self, changes: u64) {
        self.changes_until_hang = Some(changes);
    }

    pub fn count_change(&mut self) {
        if self.changes_until_hang == Some(0) {
            self.hang(PathBuf::new());
        }
        self.changes_until_hang = self.changes_until_hang.and_then(|left| left.checked_sub(1));
    }

    pub fn hangs(&self, path: &Path) -> bool {
        self.hung.iter().any(|hung| path.starts_with(hung))
    }

    /// When a hang next begins or ends.
    pub fn wake_caller_on_change(&mut self) {
        self.waiters.push(scheduler::current());
    }

    fn wake_waiters(&mut self) {
        self.waiters.drain(..).for_each(scheduler::wake);
    }

    pub fn fail(&mut self, path: PathBuf, calls: Calls, times: u32) {
        self.failures.push(Failure { path, calls, times });
    }

    fn failure(&self, path: &Path, call: Calls) -> Option<usize> {
        self.failures.iter().position(|failure| {
            failure.times > 0
                && [call, Calls::All].contains(&failure.calls)
                && path.starts_with(&failure.path)
        })
    }

    /// Whether this call fails, which counts as one of the fault's times.
    pub fn take_failure(&mut self, path: &Path, call: Calls) -> bool {
        self.failure(path, call).map(|index| self.failures[index].times -= 1).is_some()
    }

    pub fn heal(&mut self) {
        self.failures.clear();
        self.changes_until_hang = None;
        self.unhang("".as_ref());
    }
}
