//! A shard's pool of enlarged pipes, for splicing.

use std::os::fd::OwnedFd;
use std::sync::{Arc, LazyLock};

use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};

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
    _counted: Arc<()>,
}

#[derive(Default)]
pub struct PipePool {
    empty: Vec<Pipe>,
    /// Each pipe holds a clone, so dropping one that still has bytes in it frees its place.
    count: Arc<()>,
    tries_to_skip: u32,
}

impl PipePool {
    /// A pipe that the user's limits leave smaller is closed at once, and the next few sends do without.
    pub fn take(&mut self) -> Option<Pipe> {
        self.empty.pop().or_else(|| {
            self.tries_to_skip = self.tries_to_skip.saturating_sub(1);
            if self.tries_to_skip > 0 || Arc::strong_count(&self.count) > most_pipes() {
                return None;
            }
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).ok()?;
            fcntl_setpipe_size(&writer, PIPE_CAPACITY).inspect_err(|_| self.tries_to_skip = 16).ok()?;
            Some(Pipe { reader, writer, _counted: self.count.clone() })
        })
    }

    /// Only while half are left for cold reads.
    pub fn take_spare(&mut self) -> Option<Pipe> {
        let in_use = Arc::strong_count(&self.count) - self.empty.len();
        if in_use > most_pipes() / 2 { None } else { self.take() }
    }

    pub fn put_back_empty(&mut self, pipe: Pipe) {
        self.empty.push(pipe);
    }
}
