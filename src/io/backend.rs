//! The choice between io_uring and threads, which a broker makes once, before its shards start.

use std::{fmt, io};

use super::uring::Rings;
use crate::config::IoChoice;

pub const RAISE_MEMLOCK: &str =
    "raise `ulimit -l`, LimitMEMLOCK= in a systemd unit, or --ulimit memlock= in Docker";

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

    /// Why this process cannot have io_uring, and the remedy.
    pub fn refusal(shards: usize) -> Option<(io::Error, &'static str)> {
        let error = Rings::reserve(shards).err()?;
        let remedy = remedy(&error);
        Some((error, remedy))
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if matches!(self, Self::Threads) { "threads" } else { "io_uring" })
    }
}

fn remedy(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::ENOMEM) => RAISE_MEMLOCK,
        Some(libc::EMFILE) => "raise `ulimit -n` or lower spool.cores",
        _ => {
            "use a kernel that has it, with kernel.io_uring_disabled=0, and in a container the profile tuning/seccomp.json"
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
