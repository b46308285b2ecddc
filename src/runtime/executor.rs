//! A glommio executor on a pinned thread.

use std::io;

use glommio::{LocalExecutorBuilder, Placement};
use rustix::thread::{CpuSet, sched_setaffinity};

/// Pins the calling thread to `cpu`, and runs `main` on an executor there.
pub fn run_pinned<T>(cpu: usize, main: impl Future<Output = T>) -> io::Result<T> {
    // glommio's own placement needs the CPU topology in /sys, which containers may hide.
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only)?;
    // glommio's rings carry nothing, and its buffers are locked memory.
    let executor = LocalExecutorBuilder::new(Placement::Unbound).io_memory(0).ring_depth(16).make()?;
    Ok(executor.run(main))
}

/// Runs `task` on this core, whenever the shard's loop yields.
pub fn spawn_task(task: impl Future<Output = ()> + 'static) {
    glommio::spawn_local(task).detach();
}

/// Lets this core's other tasks run.
pub async fn yield_to_tasks() {
    futures_lite::future::yield_now().await;
}
