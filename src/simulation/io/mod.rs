//! The simulated back end of [`crate::io`]: machines, their threads and their network, all on one OS thread.
//!
//! In tests `crate::io` takes its items from here. Each acts on the simulated machine inside [`run`], and on the
//! real one elsewhere. Every choice comes from the seed, so a seed replays bit for bit.

#![allow(unsafe_code)]

pub mod allocator;
pub mod channel;
pub mod clock;
pub mod disk;
pub mod fs;
mod log;
pub mod machine;
pub mod net;
pub mod network;
mod node;
mod poller;
mod process;
pub mod random;
mod scheduler;
mod sync;
mod tcp;
#[cfg(test)]
mod tests;
pub mod thread;

pub use clock::now;
pub use log::{LogLine, note, with_log};
pub use machine::{Machine, this_machine};
pub use node::{Exit, Node};
pub use poller::Poller;
pub use process::{Process, after, is_dead, process_local};
pub use scheduler::{Options, Outcome, is_simulated, run, set_stalls};
