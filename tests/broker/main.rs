//! Black-box tests: each starts the real binary in a folder of its own and talks to it over loopback.
//!
//! They share no code with `src/`, so a mistake in the broker's codec cannot hide behind the same mistake
//! here. They are one test binary because linking takes longer than most of them run.

mod admin;
mod backpressure;
mod bad_input;
mod compaction;
mod compaction_faults;
mod configs;
mod defaults;
mod delete_records;
mod descriptors;
mod directories;
mod disk_faults;
mod environment;
mod failover;
mod fetch;
mod fetch_paths;
mod fetch_sessions;
mod groups;
mod idempotence;
mod journal;
mod leader_epochs;
mod librdkafka;
mod list_offsets;
mod metadata;
mod mounts;
mod offline_directories;
mod offsets;
mod produce;
mod quorum;
mod real_disks;
mod recompression;
mod recovery;
mod repair;
mod replication;
mod replication_logs;
mod retention;
mod rewinds;
mod security;
mod segments;
mod settings;
mod shards;
mod stale_replicas;
mod startup;
mod support;
mod thread_limit;
mod topics;
mod transaction_failover;
mod transaction_logs;
mod transactions;
mod tune;
mod tuning_files;
mod upgrade;
mod versions;
mod watching;
