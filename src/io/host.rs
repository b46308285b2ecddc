//! The process and the machine: CPUs, limits, signals, and whether io_uring may be used.

use std::{io, mem, ptr};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// glommio refuses to start with less locked memory than this.
const LEAST_MEMLOCK: u64 = 512 << 10;
/// A shard's rings and glommio's buffers, with room to spare.
const MEMLOCK_PER_SHARD: u64 = 128 << 10;

/// The bytes of locked memory that a broker needs.
pub fn memlock_needed(shards: u64) -> u64 {
    LEAST_MEMLOCK.max(shards * MEMLOCK_PER_SHARD)
}

/// Whether this process may make each of io_uring's three calls.
pub fn try_ring() -> io::Result<()> {
    let mut ring = io_uring::IoUring::new(2)?;
    ring.submitter().register_probe(&mut io_uring::Probe::new())?;
    // SAFETY: the entry points at nothing.
    unsafe { ring.submission().push(&io_uring::opcode::Nop::new().build()) }.expect("the queue is empty");
    ring.submit().map(drop)
}

/// Readies the process to be a broker. Call it before any thread starts. The error has the remedy.
pub fn prepare() -> Result<(), String> {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        // Where this is refused the soft limit stands, and is judged as it is.
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    if getrlimit(Resource::Memlock).current.is_some_and(|limit| limit < LEAST_MEMLOCK) {
        return Err(memlock_advice());
    }
    try_ring().map_err(|error| explain_ring_failure(&error))?;

    // SAFETY: these calls take plain values and a set that lives across the call.
    unsafe {
        // Only C libraries use this allocator, and each of its arenas takes 64 MiB of address space.
        #[cfg(target_env = "gnu")]
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // A file size limit should fail the write, as a full disk does, and not end the process.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        libc::pthread_sigmask(libc::SIG_BLOCK, &stop_signals(), ptr::null_mut());
    }
    // The first executor would otherwise register for membarrier, which takes tens of milliseconds once
    // there are several threads.
    glommio::early_init();
    super::file::start_closer()
}

/// Says why a ring could not be made, and what to do about it.
pub fn explain_ring_failure(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => format!(
            "io_uring is forbidden or missing here ({error}); spool needs Linux 5.15 or later, \
             `sysctl kernel.io_uring_disabled=0`, and in a container a seccomp profile that allows \
             io_uring_setup, io_uring_enter and io_uring_register, such as tuning/seccomp.json"
        ),
        Some(libc::ENOMEM) => format!("io_uring cannot get memory ({error}): {}", memlock_advice()),
        Some(libc::EMFILE) => {
            format!("cannot start io_uring: {error}; raise `ulimit -n` or lower spool.cores")
        }
        _ => format!("cannot start io_uring: {error}"),
    }
}

fn memlock_advice() -> String {
    let limit =
        getrlimit(Resource::Memlock).current.map_or("unlimited".into(), |b| format!("{} KiB", b >> 10));
    format!(
        "the memlock limit is {limit}, and spool needs {} KiB for each core and {} KiB at least; raise it with \
         `ulimit -l`, LimitMEMLOCK= in a systemd unit, or --ulimit memlock=-1 in Docker",
        MEMLOCK_PER_SHARD >> 10,
        LEAST_MEMLOCK >> 10
    )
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

/// Keeps the calling thread from preempting a shard when it wakes. Its share of CPU is unchanged.
pub fn make_thread_patient() {
    // SAFETY: the parameter is plain data, for which zero is valid, and lives across the call.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &mem::zeroed()) };
}
