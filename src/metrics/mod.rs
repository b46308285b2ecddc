//! Counters and gauges for each core, read from any thread and printed in Prometheus's text format.

mod directories;
mod exposition;
mod histogram;
mod loop_stats;
mod requests;
mod security;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use directories::DirectoryMetrics;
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

/// One shard's numbers, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
pub struct ShardMetrics {
    pub loop_stats: loop_stats::LoopStats,
    pub by_api: requests::Requests,
    pub requests: Counter,
    pub fetched_sendfile: Counter,
    pub fetched_splice: Counter,
    pub fetched_mmap: Counter,
    pub fetched_copy: Counter,
    pub fetched_memory: Counter,
    pub fetched_cold: Counter,
    pub appended_uring: Counter,
    pub appended_pwrite: Counter,
    pub append_writes: Counter,
    pub appended_records: Counter,
    pub syncs: Counter,
    pub journalled_writes: Counter,
    pub partitions: Counter,
    pub leaders: Counter,
    pub under_replicated: Counter,
    pub under_min_isr: Counter,
    pub damaged_replicas: Counter,
    pub repaired_segments: Counter,
    pub scrubbed_bytes: Counter,
    pub isr_shrinks: Counter,
    pub isr_expands: Counter,
    pub replicated_in: Counter,
    pub replicated_out: Counter,
    pub truncations: Counter,
    pub memory_used: Counter,
    pub memory_budget: Counter,
    pub group_memory: Counter,
    pub transaction_memory: Counter,
    pub cleaner_passes: Counter,
    pub cleaner_failures: Counter,
    pub cleaner_stopped_partitions: Counter,
    /// These three are written by the thread that has the shard's pass of compaction.
    pub cleaner_read_bytes: Counter,
    pub cleaner_written_bytes: Counter,
    pub cleaner_removed_records: Counter,
    /// Written by the listeners' threads, under the lock of the connection quotas.
    pub connections_opened: Counter,
    /// Connections that came from another shard, where they count as closed.
    pub connections_moved_in: Counter,
    pub connections_closed: Counter,
}

impl ShardMetrics {
    pub fn connections(&self) -> u64 {
        let closed = self.connections_closed.get();
        (self.connections_opened.get() + self.connections_moved_in.get()).saturating_sub(closed)
    }
}

/// The numbers of the whole process.
pub struct Metrics {
    pub shards: Vec<Arc<ShardMetrics>>,
    pub recovery_scanned_bytes: Counter,
    pub recovery_threads: Counter,
    pub security: Arc<SecurityMetrics>,
    pub directories: std::sync::OnceLock<Vec<DirectoryMetrics>>,
}

/// A series of each shard: its `path` label, if any, and how to read it.
type Series = (Option<&'static str>, fn(&ShardMetrics) -> u64);

const FAMILIES: &[(&str, &str, &[Series])] = &[
    ("spool_requests_total", "Requests received.", &[(None, |m| m.requests.get())]),
    (
        "spool_fetch_bytes_total",
        "Record bytes sent, by the path that carried them.",
        &[
            (Some("sendfile"), |m| m.fetched_sendfile.get()),
            (Some("splice"), |m| m.fetched_splice.get()),
            (Some("mmap"), |m| m.fetched_mmap.get()),
            (Some("copy"), |m| m.fetched_copy.get()),
            (Some("memory"), |m| m.fetched_memory.get()),
        ],
    ),
    (
        "spool_fetch_cold_bytes_total",
        "Record bytes that had to wait for the disk.",
        &[(None, |m| m.fetched_cold.get())],
    ),
    (
        "spool_append_bytes_total",
        "Bytes appended, by the path that wrote them.",
        &[(Some("uring"), |m| m.appended_uring.get()), (Some("pwrite"), |m| m.appended_pwrite.get())],
    ),
    ("spool_append_records_total", "Records appended as a leader.", &[(None, |m| m.appended_records.get())]),
    ("spool_append_writes_total", "Gathered writes to segments.", &[(None, |m| m.append_writes.get())]),
    ("spool_syncs_total", "Syncs of written records.", &[(None, |m| m.syncs.get())]),
    (
        "spool_journal_writes_total",
        "Writes to segments that a journal made durable.",
        &[(None, |m| m.journalled_writes.get())],
    ),
    ("spool_cleaner_passes_total", "Finished passes of compaction.", &[(None, |m| m.cleaner_passes.get())]),
    (
        "spool_cleaner_read_bytes_total",
        "Bytes that compaction read.",
        &[(None, |m| m.cleaner_read_bytes.get())],
    ),
    (
        "spool_cleaner_written_bytes_total",
        "Bytes that compaction wrote.",
        &[(None, |m| m.cleaner_written_bytes.get())],
    ),
    (
        "spool_cleaner_removed_records_total",
        "Records left out of rewritten segments.",
        &[(None, |m| m.cleaner_removed_records.get())],
    ),
    (
        "spool_cleaner_failures_total",
        "Passes that ended with an error.",
        &[(None, |m| m.cleaner_failures.get())],
    ),
    (
        "spool_cleaner_stopped_partitions",
        "Partitions too damaged to compact.",
        &[(None, |m| m.cleaner_stopped_partitions.get())],
    ),
    ("spool_connections", "Open connections.", &[(None, ShardMetrics::connections)]),
    ("spool_group_memory_bytes", "Bytes held by groups and offsets.", &[(None, |m| m.group_memory.get())]),
    (
        "spool_transaction_memory_bytes",
        "Bytes held by transactional ids.",
        &[(None, |m| m.transaction_memory.get())],
    ),
    ("spool_partitions", "Partitions owned.", &[(None, |m| m.partitions.get())]),
    ("spool_leader_partitions", "Partitions led.", &[(None, |m| m.leaders.get())]),
    (
        "spool_under_replicated_partitions",
        "Partitions led with a replica outside the ISR.",
        &[(None, |m| m.under_replicated.get())],
    ),
    (
        "spool_under_min_isr_partitions",
        "Partitions led with too few replicas for acks=all.",
        &[(None, |m| m.under_min_isr.get())],
    ),
    (
        "spool_damaged_replicas",
        "Replicas with records that cannot be read.",
        &[(None, |m| m.damaged_replicas.get())],
    ),
    (
        "spool_repaired_segments_total",
        "Segments that a repair has replaced.",
        &[(None, |m| m.repaired_segments.get())],
    ),
    (
        "spool_scrubbed_bytes_total",
        "Bytes of segments that were checked for damage.",
        &[(None, |m| m.scrubbed_bytes.get())],
    ),
    (
        "spool_isr_shrinks_total",
        "Replicas that left the ISR of a partition led.",
        &[(None, |m| m.isr_shrinks.get())],
    ),
    (
        "spool_isr_expands_total",
        "Replicas that joined the ISR of a partition led.",
        &[(None, |m| m.isr_expands.get())],
    ),
    (
        "spool_replication_received_bytes_total",
        "Record bytes fetched from leaders.",
        &[(None, |m| m.replicated_in.get())],
    ),
    (
        "spool_replication_sent_bytes_total",
        "Record bytes sent to followers.",
        &[(None, |m| m.replicated_out.get())],
    ),
    (
        "spool_truncations_total",
        "Times that a follower truncated its log or started it over.",
        &[(None, |m| m.truncations.get())],
    ),
    (
        "spool_connections_moved_total",
        "Connections taken over from another shard.",
        &[(None, |m| m.connections_moved_in.get())],
    ),
    ("spool_memory_budget_bytes", "The share of spool.memory.bytes.", &[(None, |m| m.memory_budget.get())]),
    ("spool_memory_used_bytes", "Bytes held by requests and replies.", &[(None, |m| m.memory_used.get())]),
];

impl Metrics {
    pub fn new(shards: usize) -> Self {
        Self {
            shards: (0..shards).map(|_| Arc::default()).collect(),
            recovery_scanned_bytes: Counter::default(),
            recovery_threads: Counter::default(),
            security: Arc::default(),
            directories: Default::default(),
        }
    }

    pub fn render(&self, out: &mut Exposition) {
        self.render_requests(out);
        self.render_load(out);
        for &(name, help, series) in FAMILIES {
            out.family(name, help);
            for (index, shard) in self.shards.iter().enumerate() {
                for &(path, read) in series {
                    match path {
                        Some(path) => out.sample(&[("shard", &index), ("path", &path)], read(shard)),
                        None => out.sample(&[("shard", &index)], read(shard)),
                    }
                }
            }
        }
        self.security.render(out);
        let (scanned, threads) = (self.recovery_scanned_bytes.get(), self.recovery_threads.get());
        out.single("spool_recovery_scanned_bytes", "Segment bytes read at start.", scanned);
        out.single("spool_recovery_threads", "Threads that opened the logs at start.", threads);
        directories::render(self.directories.get().map_or(&[], Vec::as_slice), out);
    }
}
