//! The repair of a log's damaged segments, on a worker thread.
//!
//! | File | Job |
//! |---|---|
//! | `job.rs` | Builds the segments that replace damaged ones |
//! | `markers.rs` | Ends the transactions that records which are given up leave open |
//! | `peers.rs` | Fetches their batches from the other replicas |

mod job;
mod markers;
mod peers;

pub use job::{Failure, Repair, RepairReport};
pub use markers::markers_job;
pub use peers::Peers;
