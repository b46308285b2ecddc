//! A shard's pool of enlarged pipes, for splicing.

use std::os::fd::OwnedFd;
use std::sync::{Arc, LazyLock};

use rustix::pipe::{PipeFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with};

/// The most pipes that a shard has. A send that finds none free copies instead.
pub const MAX_PIPES: usize = 32;
/// The largest pipe that an ordinary user gets by default.
pub const PIPE_CAPACITY: usize = 1 << 20;

/// Pipes must leave descriptors for the files of checkpoints and of the metadata.
fn most_pipes() -> usize {
    static MOST: LazyLock<usize> =
        LazyLock::new(|| (super::machine::descriptor_limit() / 256).clamp(2, MAX_PIPES));
    *MOST
}

pub struct Pipe {
    pub(super) reader: OwnedFd,
    pub(super) writer: OwnedFd,
    pub(super) capacity: usize,
    _counted: Arc<()>,
}

#[derive(Default)]
pub struct PipePool {
    empty: Vec<Pipe>,
    /// Each pipe holds a clone, so dropping one that still has bytes in it frees its place.
    count: Arc<()>,
}

impl PipePool {
    pub fn take(&mut self) -> Option<Pipe> {
        self.empty.pop().or_else(|| {
            if Arc::strong_count(&self.count) > most_pipes() {
                return None;
            }
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).ok()?;
            let capacity =
                fcntl_setpipe_size(&writer, PIPE_CAPACITY).or_else(|_| fcntl_getpipe_size(&writer)).ok()?;
            Some(Pipe { reader, writer, capacity, _counted: self.count.clone() })
        })
    }

    /// Only a pipe of the full size, and only while half are left for cold reads.
    pub fn take_large(&mut self) -> Option<Pipe> {
        if Arc::strong_count(&self.count) - self.empty.len() > most_pipes() / 2 {
            return None;
        }
        let pipe = self.take()?;
        if pipe.capacity >= PIPE_CAPACITY {
            return Some(pipe);
        }
        self.put_back_empty(pipe);
        None
    }

    pub fn put_back_empty(&mut self, pipe: Pipe) {
        self.empty.push(pipe);
    }
}
