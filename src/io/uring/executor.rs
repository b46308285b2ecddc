//! A glommio executor on a shard's thread. It polls tasks, and its own rings carry nothing.

use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};
use rustix::event::{EventfdFlags, eventfd};

/// glommio parks for good, with a task still to run, if its preemption timer expires just before it looks for
/// tasks. With the default of 100 ms, a thread that is off its CPU for that long is enough.
const NEVER_PREEMPT: Duration = Duration::from_secs(50 * 365 * 86_400);
const IORING_UNREGISTER_BUFFERS: libc::c_uint = 1;

pub struct Executor(LocalExecutor);

impl Executor {
    /// Registers for membarrier, which takes tens of milliseconds once the process has several threads.
    pub fn prepare_process() {
        glommio::early_init();
    }

    /// `None` if glommio is refused its rings, or finds a limit on locked memory under 512 KiB.
    pub fn new() -> Option<Self> {
        let first = lowest_free_descriptor()?;
        // glommio's own placement needs the CPU topology in /sys, which containers may hide.
        let builder = LocalExecutorBuilder::new(Placement::Unbound).io_memory(0).ring_depth(16);
        let executor = builder.preempt_timer(NEVER_PREEMPT).make().ok()?;
        // It locks a buffer for files in each of its three rings, whatever `io_memory` says: 192 KiB, or 6 MiB if
        // the buffer lies in a huge page. Nothing uses it. glommio does not tell its descriptors, so each that has
        // been opened meanwhile is tried.
        for descriptor in first..lowest_free_descriptor().unwrap_or(first) {
            // SAFETY: the call takes plain values, and changes nothing but a ring with buffers. Only glommio's have any.
            unsafe {
                libc::syscall(libc::SYS_io_uring_register, descriptor, IORING_UNREGISTER_BUFFERS, 0usize, 0)
            };
        }
        Some(Self(executor))
    }

    pub fn run<T>(&self, main: impl Future<Output = T>) -> T {
        self.0.run(main)
    }

    /// Call it from within [`Self::run`].
    pub fn spawn(task: impl Future<Output = ()> + 'static) {
        glommio::spawn_local(task).detach();
    }
}

fn lowest_free_descriptor() -> Option<RawFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok().map(|descriptor| descriptor.as_raw_fd())
}
