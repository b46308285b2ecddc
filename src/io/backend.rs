//! The choice between io_uring and threads, which a broker makes once, before its shards start.

use std::{fmt, io};

use super::uring::Rings;
use crate::config::IoChoice;

#[derive(Clone)]
pub enum Backend {
    Uring(Rings),
    Threads,
}

impl Backend {
    /// The error has the remedy. `threads` makes none of io_uring's calls, for which a filter may end the process.
    pub fn choose(setting: IoChoice, shards: usize) -> Result<Self, String> {
        if setting == IoChoice::Threads {
            return Ok(Self::Threads);
        }
        let refusal = match Rings::reserve(shards) {
            Ok(rings) => return Ok(Self::Uring(rings)),
            Err(error) => format!("io_uring is refused here ({error}); to get it, {}", remedy(&error)),
        };
        if setting == IoChoice::Uring {
            return Err(format!("spool.io is uring, but {refusal}; or set spool.io=auto"));
        }
        tracing::info!("file I/O runs on threads, because {refusal}");
        Ok(Self::Threads)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if matches!(self, Self::Threads) { "threads" } else { "io_uring" })
    }
}

/// What to do about io_uring's refusal.
pub fn remedy(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::ENOMEM) => {
            "raise the limit on locked memory with `ulimit -l`, LimitMEMLOCK= in a systemd unit, or \
             --ulimit memlock=-1 in Docker"
        }
        Some(libc::EMFILE) => "raise `ulimit -n` or lower spool.cores",
        _ => {
            "use Linux 5.15 or later with kernel.io_uring_disabled=0, and in a container a seccomp profile that \
             allows it, such as tuning/seccomp.json"
        }
    }
}

#[cfg(test)]
impl Backend {
    /// Threads twice where io_uring is refused.
    pub fn all() -> [Self; 2] {
        [Self::choose(IoChoice::Auto, 1).unwrap(), Self::Threads]
    }
}
