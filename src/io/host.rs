//! The process: limits, signals, priorities and what it uses.

use std::time::Duration;
use std::{mem, ptr};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

use super::uring;

/// Readies the process to be a broker. Call it before any thread starts. The error has the remedy.
pub fn prepare() -> Result<(), String> {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        // Where this is refused the soft limit stands.
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    // SAFETY: these calls take plain values and a set that lives across the call.
    unsafe {
        // Only C libraries use this allocator, and each of its arenas takes 64 MiB of address space.
        #[cfg(target_env = "gnu")]
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // The allocator asks for huge pages, and spreads each thread's memory thinly over them: an idle shard would
        // take 3 MB more.
        libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize);
        // A file size limit should fail the write, as a full disk does, and not end the process.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        libc::pthread_sigmask(libc::SIG_BLOCK, &stop_signals(), ptr::null_mut());
    }
    uring::Executor::prepare_process();
    super::fs::start_closer()
}

fn stop_signals() -> libc::sigset_t {
    // SAFETY: the set is plain data, which `sigemptyset` initialises.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGTERM);
        libc::sigaddset(&mut set, libc::SIGINT);
        set
    }
}

/// Waits for SIGTERM or SIGINT, which [`prepare`] has blocked in every thread, and names it.
pub fn wait_for_stop_signal() -> &'static str {
    let mut signal = 0;
    // SAFETY: both pointers are to values that live across the call.
    while unsafe { libc::sigwait(&stop_signals(), &mut signal) } != 0 {}
    if signal == libc::SIGINT { "SIGINT" } else { "SIGTERM" }
}

pub fn process_cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

pub fn resident_bytes() -> Option<usize> {
    let pages: usize = std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size())
}

/// From Linux 6.2 on the folder's size is the count, which spares a walk.
pub fn open_descriptors() -> Option<u64> {
    match std::fs::metadata("/proc/self/fd").ok()?.len() {
        0 => Some(std::fs::read_dir("/proc/self/fd").ok()?.count() as u64 - 1),
        count => Some(count),
    }
}

/// Keeps the calling thread from preempting a shard when it wakes. Its share of CPU is unchanged.
pub fn make_thread_patient() {
    // SAFETY: the parameter is plain data, for which zero is valid, and lives across the call.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &mem::zeroed()) };
}
