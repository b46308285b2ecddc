//! A shard's pool of enlarged pipes, for splicing.

use std::sync::Arc;

use super::fs::{self, File};

/// The most pipes that a shard has. A send that finds none free copies instead.
pub const MAX_PIPES: usize = 32;
/// The largest pipe that an ordinary user gets by default.
pub const PIPE_CAPACITY: usize = 1 << 20;

pub struct Pipe {
    pub(super) reader: File,
    pub(super) writer: File,
    _counted: Arc<()>,
}

pub struct PipePool {
    empty: Vec<Pipe>,
    /// Each pipe holds a clone, so dropping one that still has bytes in it frees its place.
    count: Arc<()>,
    most: usize,
    tries_to_skip: u32,
}

impl PipePool {
    pub fn new() -> Self {
        // Pipes must leave descriptors for the files of checkpoints and of the metadata.
        let most = (super::machine::descriptor_limit() / 256).clamp(2, MAX_PIPES);
        Self { empty: Vec::new(), count: Arc::default(), most, tries_to_skip: 0 }
    }

    /// A pipe that the user's limits leave smaller is closed at once, and the next few sends do without.
    pub fn take(&mut self) -> Option<Pipe> {
        self.empty.pop().or_else(|| {
            self.tries_to_skip = self.tries_to_skip.saturating_sub(1);
            if self.tries_to_skip > 0 || Arc::strong_count(&self.count) > self.most {
                return None;
            }
            let (reader, writer) = fs::pipe(PIPE_CAPACITY).inspect_err(|_| self.tries_to_skip = 16).ok()?;
            Some(Pipe { reader, writer, _counted: self.count.clone() })
        })
    }

    /// Only while half are left for cold reads.
    pub fn take_spare(&mut self) -> Option<Pipe> {
        let in_use = Arc::strong_count(&self.count) - self.empty.len();
        if in_use > self.most / 2 { None } else { self.take() }
    }

    pub fn put_back_empty(&mut self, pipe: Pipe) {
        self.empty.push(pipe);
    }
}
