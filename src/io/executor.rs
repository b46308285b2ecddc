//! A glommio executor on a shard's thread.

use std::io;
use std::time::Duration;

use glommio::{LocalExecutorBuilder, Placement};
use rustix::thread::{CpuSet, sched_setaffinity};

/// glommio parks for good, with a task still to run, if its preemption timer expires just before it looks for
/// tasks. With the default of 100 ms, a thread that is off its CPU for that long is enough.
const NEVER_PREEMPT: Duration = Duration::from_secs(50 * 365 * 86_400);

/// Runs `main` on an executor in the calling thread, which is first pinned to `cpu` if there is one.
pub fn run_on<T>(cpu: Option<usize>, main: impl Future<Output = T>) -> io::Result<T> {
    // glommio's own placement needs the CPU topology in /sys, which containers may hide.
    if let Some(cpu) = cpu {
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only)?;
    }
    // glommio's rings carry nothing, and its buffers are locked memory.
    let executor = LocalExecutorBuilder::new(Placement::Unbound)
        .io_memory(0)
        .ring_depth(16)
        .preempt_timer(NEVER_PREEMPT)
        .make()?;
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
