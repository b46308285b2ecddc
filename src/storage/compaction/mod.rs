//! Compaction: of the records with one key, only the last stays.
//!
//! A [`Pass`] maps the keys of the dirty part of a log, and then rewrites the log from its start, a run
//! of segments at a time. It works on drafts and changes no segment. Each draft goes to the log's
//! owner as a [`Replacement`], and `swap.rs` puts it in.
//!
//! A segment keeps its range of offsets: if its last batch goes, that batch's header stays, without
//! records. So segments still follow each other without a gap, a lost one still shows, and a consumer
//! always finds a batch that takes it to the end of the log.

pub(super) mod draft;
mod filter;
mod key_map;
mod outcomes;
mod pass;
mod plan;
pub(super) mod reader;
#[cfg(test)]
mod tests;

pub use pass::{Pass, Step, Work};
pub use plan::Plan;
