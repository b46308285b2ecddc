//! The replicas of one shard. A [`Replica`] is made of parts, and it alone connects them.
//!
//! A part keeps its fields private, and takes an event with only what it needs of the replica and the shard. It
//! never calls another part: it returns what has happened, and the replica passes that on. What a replica needs
//! from its shard goes out as an [`Effect`].
//!
//! | Files | Job |
//! |---|---|
//! | `partition.rs`, `replicas.rs` | The replica, and the table that hands events to a shard's replicas |
//! | `appends/`, `syncs.rs`, `journal.rs`, `delayed_produce.rs` | The write path: write, make durable, acknowledge |
//! | `reads/` | Fetches of consumers and followers, and offset lookups |
//! | `role.rs`, `following.rs`, `truncation.rs`, `watermark.rs` | Replication |
//! | `aborts.rs` | Aborted transactions, for `read_committed` |
//! | `checkpoints.rs`, `deletions.rs` | Index files, the recovery point, retention and DeleteRecords |
//! | `compaction.rs`, `damage.rs` | When to compact and to repair. `cleaner.rs` and `repair/` do it, on worker threads |
//! | `state.rs`, `rules/` | The log with what follows from it, and the rules that need no I/O |
//! | `context.rs`, `broker.rs`, `clock.rs`, `jobs.rs`, `effect.rs` | What the shard lends its replicas |
//! | `stored.rs`, `imported.rs` | A partition that is on no shard |

mod aborts;
mod appends;
mod backoff;
mod broker;
mod checkpoints;
mod cleaner;
mod clock;
mod compaction;
mod context;
mod damage;
mod delayed_produce;
mod deletions;
mod effect;
mod following;
mod imported;
mod jobs;
mod journal;
mod partition;
mod reads;
mod repair;
mod replicas;
mod request;
mod role;
mod rules;
mod state;
mod stored;
mod syncs;
mod throttle;
mod truncation;
mod watermark;

pub use backoff::Backoff;
pub use broker::Broker;
pub use cleaner::PassHandle;
pub use clock::{Clock, Now, Timers, millis};
pub use context::Context;
pub use effect::Effect;
pub use following::FetchReply;
pub use imported::ImportedPartition;
pub use jobs::{Completion, Jobs, Workers};
pub use partition::Replica;
pub use replicas::Replicas;
pub use request::*;
pub use rules::{Covered, FetchPosition, FollowerFetch, ProducerOutline};
pub use stored::StoredPartition;
pub use throttle::Throttles;
