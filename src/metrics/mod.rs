//! Counters and gauges for each core, read from any thread and printed in Prometheus's text format.

mod exposition;
mod histogram;
mod loop_stats;
mod requests;
mod security;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use exposition::{Exposition, seconds};
pub use histogram::Durations;
pub use loop_stats::{Stopwatch, Timing};
pub use requests::RequestKind;
pub use security::SecurityMetrics;

/// A number with one writer, so that changing it needs no locked instruction.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: usize) {
        self.0.store(self.get() + amount as u64, Relaxed);
    }

    pub fn set(&self, value: usize) {
        self.0.store(value as u64, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A series of each shard: its `path` label or "", and how to read it.
type Series = (&'static str, fn(&ShardMetrics) -> u64);

/// Declares each counter once: its field, its `path` label if it has one, and its family's name and help.
macro_rules! shard_metrics {
    ($($($field:ident $($path:literal)?),+ => $name:literal, $help:literal;)*) => {
        /// One shard's numbers, on cache lines of their own.
        #[derive(Default)]
        #[repr(align(128))]
        pub struct ShardMetrics {
            pub loop_stats: loop_stats::LoopStats,
            pub by_api: requests::Requests,
            $($(#[doc = $help] pub $field: Counter,)+)*
            /// Written by the listeners' threads, under the lock of the connection quotas.
            pub connections_opened: Counter,
            /// Includes those that moved to another shard.
            pub connections_closed: Counter,
        }

        const FAMILIES: &[(&str, &str, &[Series])] = &[
            $(($name, $help, &[$((concat!($($path)?), |shard| shard.$field.get())),+]),)*
            ("spool_connections", "Open connections.", &[("", ShardMetrics::connections)]),
        ];
    };
}

// The shard's thread writes these, except that its pass of compaction counts the cleaner's bytes and records.
shard_metrics! {
    requests => "spool_requests_total", "Requests received.";
    fetched_sendfile "sendfile", fetched_splice "splice", fetched_mmap "mmap", fetched_copy "copy",
    fetched_memory "memory"
        => "spool_fetch_bytes_total", "Record bytes sent, by the path that carried them.";
    fetched_cold => "spool_fetch_cold_bytes_total", "Record bytes that had to wait for the disk.";
    appended_uring "uring", appended_pwrite "pwrite"
        => "spool_append_bytes_total", "Bytes appended, by the path that wrote them.";
    appended_records => "spool_append_records_total", "Records appended as a leader.";
    append_writes => "spool_append_writes_total", "Gathered writes to segments.";
    syncs => "spool_syncs_total", "Syncs of written records.";
    journalled_writes => "spool_journal_writes_total", "Writes to segments that a journal made durable.";
    cleaner_passes => "spool_cleaner_passes_total", "Finished passes of compaction.";
    cleaner_read_bytes => "spool_cleaner_read_bytes_total", "Bytes that compaction read.";
    cleaner_written_bytes => "spool_cleaner_written_bytes_total", "Bytes that compaction wrote.";
    cleaner_removed_records => "spool_cleaner_removed_records_total", "Records left out of rewritten segments.";
    cleaner_failures => "spool_cleaner_failures_total", "Passes that ended with an error.";
    cleaner_stopped_partitions => "spool_cleaner_stopped_partitions", "Partitions too damaged to compact.";
    group_memory => "spool_group_memory_bytes", "Bytes held by groups and offsets.";
    transaction_memory => "spool_transaction_memory_bytes", "Bytes held by transactional ids.";
    partitions => "spool_partitions", "Partitions owned.";
    leaders => "spool_leader_partitions", "Partitions led.";
    under_replicated => "spool_under_replicated_partitions", "Partitions led with a replica outside the ISR.";
    under_min_isr => "spool_under_min_isr_partitions", "Partitions led with too few replicas for acks=all.";
    damaged_replicas => "spool_damaged_replicas", "Replicas with records that cannot be read.";
    repaired_segments => "spool_repaired_segments_total", "Segments that a repair has replaced.";
    scrubbed_bytes => "spool_scrubbed_bytes_total", "Bytes of segments that were checked for damage.";
    isr_shrinks => "spool_isr_shrinks_total", "Replicas that left the ISR of a partition led.";
    isr_expands => "spool_isr_expands_total", "Replicas that joined the ISR of a partition led.";
    replicated_in => "spool_replication_received_bytes_total", "Record bytes fetched from leaders.";
    replicated_out => "spool_replication_sent_bytes_total", "Record bytes sent to followers.";
    truncations => "spool_truncations_total", "Times that a follower truncated its log or started it over.";
    connections_moved_in => "spool_connections_moved_total", "Connections taken over from another shard.";
    memory_budget => "spool_memory_budget_bytes", "The share of spool.memory.bytes.";
    memory_used => "spool_memory_used_bytes", "Bytes held by requests and replies.";
}

impl ShardMetrics {
    pub fn connections(&self) -> u64 {
        let closed = self.connections_closed.get();
        (self.connections_opened.get() + self.connections_moved_in.get()).saturating_sub(closed)
    }
}

/// The numbers of the whole process.
#[derive(Default)]
pub struct Metrics {
    pub shards: Vec<Arc<ShardMetrics>>,
    pub recovery_scanned_bytes: Counter,
    pub recovery_threads: Counter,
    pub security: Arc<SecurityMetrics>,
}

impl Metrics {
    pub fn new(shards: usize) -> Self {
        Self { shards: (0..shards).map(|_| Arc::default()).collect(), ..Self::default() }
    }

    pub fn render(&self, out: &mut Exposition) {
        self.render_requests(out);
        self.render_load(out);
        for &(name, help, series) in FAMILIES {
            out.family(name, help);
            for (index, shard) in self.shards.iter().enumerate() {
                for &(path, read) in series {
                    match path {
                        "" => out.sample(&[("shard", &index)], read(shard)),
                        _ => out.sample(&[("shard", &index), ("path", &path)], read(shard)),
                    }
                }
            }
        }
        self.security.render(out);
        let (scanned, threads) = (self.recovery_scanned_bytes.get(), self.recovery_threads.get());
        out.single("spool_recovery_scanned_bytes", "Segment bytes read at start.", scanned);
        out.single("spool_recovery_threads", "Threads that opened the logs at start.", threads);
    }
}
