//! Partition logs on disk: segments, indexes, recovery, retention, compaction, and the data directories.
//!
//! A [`Log`] lives on one shard and never blocks. Whatever has to wait for the disk is handed out as
//! a job, to be run on another thread, and its result is handed back. A log only ever describes
//! completed writes. What a caller keeps beside the records is opaque here: it is stored at the
//! recovery point, and the batches after that point are replayed to a [`Replay`].

mod aborted;
mod builder;
mod checkpoint;
mod compaction;
mod damage;
mod directories;
mod directory;
mod disk;
mod error;
mod files;
mod frames;
mod gaps;
mod index;
mod index_check;
pub mod inspect;
mod jobs;
pub mod journal;
mod lock;
mod mounts;
mod partition_log;
mod read;
mod recovery;
mod scan;
mod segment;
mod segment_check;
mod shutdown_record;
pub mod stored;
mod swap;
mod sync_order;
#[cfg(test)]
mod tests;
mod time_lookup;
mod truncation;
mod unfinished;
mod watermark;

pub use aborted::{AbortIndex, Page, Window};
pub use builder::LogBuilder;
pub use compaction::{Pass, Plan, Step, Work};
pub use damage::{Checked, RepairDraft, RepairPlan, SegmentToRepair};
pub use directories::DataDirs;
pub use directory::{DataDir, PartitionFolder};
pub use disk::{Condition, Disk, disk_space};
pub use error::LogError;
pub use files::{list as list_names, parse_name as parse_segment_name};
pub use frames::FrameFile;
pub use gaps::Compacted;
pub use jobs::{Checkpointed, IndexesWritten, Opened, Rolled, SyncJob, Synced, remove_deleted};
pub use partition_log::{Log, WORTH_A_CHECKPOINT};
pub use read::{Located, Obstacle, Reach, Warmed};
pub use recovery::{LogHistory, Recovered, Replay, recover};
pub use shutdown_record::{ShutdownRecord, Stop, SyncedRange, Trust};
pub use swap::{Replacement, Swapped};
pub use sync_order::SyncOrder;
pub use time_lookup::TimedOffset;
pub use truncation::Truncated;
pub use unfinished::UnfinishedDirs;
pub use watermark::Watermark;
