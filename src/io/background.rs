//! Long work that the foreground should not notice: on idle CPU time, and in memory that goes back to the system.

use std::cell::Cell;
use std::ops::{ControlFlow, Deref, DerefMut};
use std::time::{Duration, Instant};
use std::{io, mem, ptr, slice, thread};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// How often idle work looks at whether it is starving.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// However busy the CPUs are, idle work gets one part in this many of one of them.
const LEAST_SHARE: u32 = 10;
/// The lowest level of the best-effort class. The idle class would starve, and hold up others' syncs.
const IO_PRIORITY: libc::c_int = 2 << 13 | 7;
const IOPRIO_WHO_PROCESS: libc::c_int = 1;

thread_local! {
    /// It outlasts a call, or work that comes in many short calls would wait anew for each.
    static OWED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Calls `step` until it breaks, on a thread that any other preempts at once.
///
/// Such a thread gets next to nothing of a busy machine, and cannot raise itself again. So what it is
/// owed of its least share is run on the calling thread.
pub fn run_when_idle<T: Send>(name: &str, mut step: impl FnMut() -> ControlFlow<T> + Send) -> T {
    // SAFETY: the call takes plain values. Threads started from here on inherit the priority.
    unsafe { libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, IO_PRIORITY) };
    loop {
        let started = Instant::now();
        if let ControlFlow::Break(outcome) = run_for(OWED.get(), &mut step) {
            OWED.set(OWED.get().saturating_sub(started.elapsed()));
            return outcome;
        }
        let idle = thread::scope(|scope| {
            let builder = thread::Builder::new().name(name.into());
            builder.spawn_scoped(scope, || until_starved(&mut step)).ok()?.join().ok()
        });
        // If no thread could start, the caller does the work.
        let (flow, owed) = idle.unwrap_or((ControlFlow::Continue(()), LOOK_EVERY));
        OWED.set(owed);
        if let ControlFlow::Break(outcome) = flow {
            return outcome;
        }
    }
}

fn run_for<T>(time: Duration, step: &mut impl FnMut() -> ControlFlow<T>) -> ControlFlow<T> {
    let until = Instant::now() + time;
    while Instant::now() < until {
        step()?;
    }
    ControlFlow::Continue(())
}

/// Or until the work breaks. Also returns the time that the work is owed.
fn until_starved<T>(step: &mut impl FnMut() -> ControlFlow<T>) -> (ControlFlow<T>, Duration) {
    // SAFETY: the parameter is plain data, for which zero is valid, and lives across the call.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &mem::zeroed()) };
    let mut before = (Duration::ZERO, Duration::ZERO);
    loop {
        let flow = run_for(LOOK_EVERY, step);
        // A kernel that keeps no such figures is taken to be busy.
        let Some(now) = ran_and_waited() else { return (flow, LOOK_EVERY / LEAST_SHARE) };
        let (ran, waited) = (now.0.saturating_sub(before.0), now.1.saturating_sub(before.1));
        let owed = ((ran + waited) / LEAST_SHARE).saturating_sub(ran);
        if flow.is_break() || !owed.is_zero() {
            return (flow, owed);
        }
        before = now;
    }
}

/// How long this thread has had a CPU, and how long it has waited for one.
fn ran_and_waited() -> Option<(Duration, Duration)> {
    let text = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    let mut times = text.split(' ').map(|nanos| nanos.parse().ok().map(Duration::from_nanos));
    Some((times.next()??, times.next()??))
}

/// Zeroed memory of its own mapping: a page costs nothing until it is written, and no allocator keeps it.
pub struct ZeroedWords {
    address: *mut u64,
    len: usize,
}

// SAFETY: it owns its mapping, as a `Vec` owns its buffer.
unsafe impl Send for ZeroedWords {}

impl ZeroedWords {
    pub fn new(len: usize) -> io::Result<Self> {
        let (bytes, access) = (len.saturating_mul(8), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let address = unsafe { mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) }?;
        Ok(Self { address: address.cast(), len })
    }
}

impl Deref for ZeroedWords {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        // SAFETY: the mapping is aligned to a page, holds `len` initialised words, and lasts until the drop.
        unsafe { slice::from_raw_parts(self.address, self.len) }
    }
}

impl DerefMut for ZeroedWords {
    fn deref_mut(&mut self) -> &mut [u64] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.address, self.len) }
    }
}

impl Drop for ZeroedWords {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no borrow of it is left.
        let _ = unsafe { munmap(self.address.cast(), self.len * 8) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_owed_runs_on_the_caller_over_several_calls() {
        let (me, here) = (thread::current().id(), || ControlFlow::Break(thread::current().id()));
        assert_ne!(run_when_idle("idle", here), me);
        OWED.set(Duration::from_secs(3600));
        assert_eq!([run_when_idle("idle", here), run_when_idle("idle", here)], [me; 2]);
    }
}
