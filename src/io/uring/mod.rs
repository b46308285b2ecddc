//! The io_uring back end: the kernel's rings for files, and glommio for tasks. No other module names either crate.

mod executor;
mod ring;

pub(super) use executor::Executor;
pub use ring::{KernelRing, LOCKED_PER_SHARD, Rings};
