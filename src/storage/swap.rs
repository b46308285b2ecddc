//! Puts a compacted segment in the place of its sources.
//!
//! | Step | After a crash there, the next start |
//! |---|---|
//! | 1. The draft is written and synced, under names with a random token | removes it |
//! | 2. A checkpoint is stored with the new segment and the token | does steps 3 and 4 |
//! | 3. The draft's files are renamed over those of the first source | does the rest |
//! | 4. The other sources are removed | does the rest |
//!
//! Steps 2 to 4 are one checkpoint job. Meanwhile the log still describes the sources: files that are
//! open serve on, no others may be opened, and no source may be dropped.

use std::path::{Path, PathBuf};

use super::checkpoint::Checkpoint;
use super::error::{Context, LogError, optional};
use super::files;
use super::partition_log::Log;
use super::segment::Segment;
use crate::io::fs;

const DRAFT: &str = "cleaned";

/// A finished draft.
pub struct Replacement {
    pub(super) token: u64,
    pub(super) segment: Segment,
    /// Base offsets. The first is the new segment's too.
    pub(super) sources: Vec<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swapped {
    Yes,
    /// Nothing has changed, and the draft is of no use.
    No,
    /// The stored checkpoint may name the draft. Both have to stay as they are until the next start.
    InDoubt,
}

pub fn draft_path(dir: &Path, base_offset: i64, kind: &str, token: u64) -> PathBuf {
    files::path(dir, base_offset, &format!("{kind}.{token:016x}.{DRAFT}"))
}

/// Steps 3 and 4.
pub fn finish(dir: &Path, token: u64, sources: &[i64]) -> Result<(), LogError> {
    // The log goes first: a lookup by time trusts the indexes while the log has not changed.
    for kind in files::ALL.into_iter().rev() {
        let draft = draft_path(dir, sources[0], kind, token);
        fs::rename(&draft, files::path(dir, sources[0], kind)).doing("rename", &draft)?;
    }
    for error in sources[1..].iter().filter_map(|base_offset| files::remove(dir, *base_offset).err()) {
        tracing::warn!(target: "spool::repeated", "{error}; the next start tries again");
    }
    Ok(())
}

/// Finishes the swap that `checkpoint` has decided on, and removes every other draft.
pub fn recover(dir: &Path, checkpoint: &Checkpoint) -> Result<(), LogError> {
    let names = files::list(dir)?;
    let parsed = || names.iter().filter_map(|name| Some((dir.join(name), files::parse_name(name)?)));
    for (path, (base_offset, extension)) in parsed().filter(|(_, (_, extension))| extension.ends_with(DRAFT))
    {
        let kind = extension.split('.').next().unwrap_or_default();
        if checkpoint.swap.is_some_and(|token| path == draft_path(dir, base_offset, kind, token)) {
            fs::rename(&path, files::path(dir, base_offset, kind)).doing("rename", &path)?;
        } else {
            files::remove_file(&path)?;
        }
    }
    for (path, (base_offset, _)) in parsed().filter(|(_, (_, extension))| files::ALL.contains(extension)) {
        let next = checkpoint.segments.partition_point(|stored| stored.summary.end_offset <= base_offset);
        let Some(merged) = checkpoint.segments.get(next).filter(|s| s.summary.base_offset < base_offset)
        else {
            continue;
        };
        // A source goes only if its replacement is really there.
        let found = optional(files::stat(&files::path(dir, merged.summary.base_offset, files::LOG)))?;
        if found.is_some_and(|(size, _)| size == merged.summary.size) {
            files::remove_file(&path)?;
        }
    }
    Ok(())
}

impl Log {
    /// Has the next checkpoint job make the swap. Returns false if retention has dropped a source.
    pub fn begin_swap(&mut self, replacement: Box<Replacement>) -> bool {
        assert!(self.swap.is_none(), "a pass waits for each swap");
        let is_current = self.segment_mut(replacement.segment.base_offset()).is_some();
        if is_current {
            (self.swap, self.checkpoint_due) = (Some(replacement), true);
        }
        is_current
    }

    /// Gives up a swap that no checkpoint job has.
    pub fn abandon_swap(&mut self) -> bool {
        self.swap.take().is_some()
    }

    /// Whether the segment with this base offset is being replaced.
    pub fn is_swapping(&self, base_offset: i64) -> bool {
        self.swap.as_ref().is_some_and(|swap| swap.sources.binary_search(&base_offset).is_ok())
    }

    /// `failure` is why the files could not be renamed, after which they match neither description.
    pub(super) fn install_swap(&mut self, failure: Option<&LogError>) {
        let Replacement { mut segment, sources, .. } =
            *self.swap.take().expect("a swap stays until its job ends");
        segment.damage = failure.map(LogError::to_string);
        self.edits += 1;
        let first = self.segments.partition_point(|other| other.base_offset() < sources[0]);
        let replaced = self.segments.range(first..self.segments.len() - 1).take(sources.len());
        assert!(replaced.map(Segment::base_offset).eq(sources.clone()), "a swap replaces sealed segments");
        self.segments.drain(first + 1..first + sources.len());
        self.segments[first] = segment;
        self.recount_holes();
    }
}
