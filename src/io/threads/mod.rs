//! The back end for hosts that refuse io_uring: files by blocking calls on worker threads, and a plain executor.

mod blocking;
mod executor;
mod lane;
mod ring;
#[cfg(test)]
mod tests;

pub(super) use executor::PlainExecutor;
pub use ring::ThreadRing;
