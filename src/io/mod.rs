//! What a core runs on: glommio, the file ring, the ways to send a file, and mailboxes.
//!
//! This is the only module that names glommio or io_uring, and the only one with unsafe code.

#![allow(unsafe_code)]

mod backend;
pub mod background;
mod executor;
mod file;
pub mod host;
mod mailbox;
mod outbound;
mod pipe;
mod pool;
pub mod real;
mod ring;
mod sender;
mod settings_host;
mod threads;
mod uring;

pub use backend::{Backend, RAISE_MEMLOCK};
pub use executor::{Tasks, run_on};
pub use file::{DataFile, FileRange};
pub use mailbox::Mailbox;
pub use outbound::Outbound;
pub use pipe::{MAX_PIPES, PIPE_CAPACITY};
pub use pool::WorkerPool;
pub use real::Readiness;
#[cfg(not(test))]
pub use real::{Poller, channel, clock, fs, machine, net, random, thread};
pub use ring::{FileOp, FileRing};
pub use sender::{Cipher, Flushed, Sender};
pub use settings_host::ThisHost;
pub use uring::LOCKED_PER_SHARD;

#[cfg(test)]
pub use crate::simulation::io::{Poller, channel, clock, fs, machine, net, random, thread};

/// Milliseconds since the Unix epoch.
pub fn wall_clock_ms() -> i64 {
    clock::wall_now().duration_since(std::time::UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}
