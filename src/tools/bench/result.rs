//! The result of a run, as it is saved in JSON.
//!
//! Scripts and later releases read these files. A field may be added under the same
//! [`FORMAT_VERSION`]; renaming or removing one, or changing its meaning, needs a new version.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hdrhistogram::serialization::{Deserializer, Serializer, V2DeflateSerializer};
use serde::{Deserialize, Serialize};

use super::load::Load;

pub const FORMAT_VERSION: u64 = 1;

/// Latencies in nanoseconds, to three significant digits.
pub type Histogram = hdrhistogram::Histogram<u64>;

pub fn new_histogram() -> Histogram {
    const HOUR: u64 = 3_600_000_000_000;
    Histogram::new_with_bounds(1, HOUR, 3).expect("the bounds are valid")
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RunResult {
    pub format_version: u64,
    pub name: String,
    pub spool_version: String,
    pub started_unix_seconds: f64,
    pub load: Load,
    pub host: Host,
    pub measured_seconds: f64,
    pub produced: Option<Throughput>,
    pub consumed: Option<Throughput>,
    pub latency: BTreeMap<Measure, Latency>,
    /// Absent when the load ran flat out.
    pub rate_held: Option<bool>,
    pub broker: BrokerReport,
    pub generator: GeneratorReport,
    pub check: Check,
    pub warnings: Vec<String>,
    #[serde(default)]
    pub backlog: Option<BacklogReport>,
    /// By the groups, over the whole run.
    #[serde(default)]
    pub offset_commits: Option<u64>,
    /// Connections that closed, and batches that were refused for the moment.
    #[serde(default)]
    pub interruptions: Option<u64>,
    #[serde(default)]
    pub noise: Option<Noise>,
    /// Whether the host was quiet, and the load generator was not the limit.
    #[serde(default)]
    pub trusted: Option<bool>,
}

/// What else took the CPUs of the broker and the load, over the whole run. Each is a share of their time.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Noise {
    /// By the hypervisor.
    pub steal: f64,
    /// By other processes. Unknown if the broker may be among them.
    pub other_load: Option<f64>,
    /// The name of the one that took most.
    pub busiest_process: Option<String>,
    /// For how much of the run a thread of the load was ready, and had no CPU.
    pub load_kept_from_cpu: Option<f64>,
}

/// The parts of a backlog load, in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Steady,
    Paused,
    Draining,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct BacklogReport {
    /// What each paused group had to read when it resumed.
    pub records: u64,
    pub bytes: u64,
    /// The length of each phase. That of the drain is absent if the consumers did not catch up.
    pub steady_seconds: f64,
    pub paused_seconds: f64,
    pub drain_seconds: Option<f64>,
    /// Of the records that were due in each phase.
    pub latency: BTreeMap<Measure, BTreeMap<Phase, Latency>>,
}

/// Latency over time: how many samples fell in each bin, in each step.
#[derive(Clone, Serialize, Deserialize)]
pub struct HeatMap {
    pub step_seconds: f64,
    pub steps: Vec<HeatStep>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct HeatStep {
    pub first_bin: usize,
    pub counts: Vec<u64>,
}

impl HeatMap {
    /// Four to each doubling, from 2^10 ns. The first and the last also hold all that lies beyond them.
    pub const BINS: usize = 112;

    #[inline]
    pub fn bin_of(nanos: u64) -> usize {
        let nanos = nanos.max(1 << 10);
        let doublings = nanos.ilog2();
        (4 * (doublings as usize - 10) + (nanos >> (doublings - 2) & 3) as usize).min(Self::BINS - 1)
    }

    /// The nanoseconds at which a bin begins.
    pub fn edge(bin: usize) -> u64 {
        (4 + bin as u64 % 4) << (8 + bin.min(Self::BINS) / 4)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub kernel: String,
    pub cpu_model: String,
    pub cpus: usize,
    pub memory_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Throughput {
    /// In the `transactions` and `commits` loads, the number of commits.
    pub requests: u64,
    pub records: u64,
    /// Keys and values, before compression.
    pub bytes: u64,
    /// Record batches, as sent and stored.
    pub batch_bytes: u64,
    pub requests_per_second: f64,
    pub records_per_second: f64,
    pub megabytes_per_second: f64,
    pub timeline_step_seconds: f64,
    /// The records completed in each whole step.
    pub timeline_records: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Ack,
    EndToEnd,
    Fetch,
    Commit,
}

impl Measure {
    /// The most telling first.
    pub const ALL: [Self; 4] = [Self::EndToEnd, Self::Commit, Self::Ack, Self::Fetch];

    pub fn title(self) -> &'static str {
        match self {
            Self::Ack => "acknowledgement",
            Self::EndToEnd => "end to end",
            Self::Fetch => "fetch",
            Self::Commit => "commit",
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Latency {
    pub count: u64,
    pub mean_us: f64,
    pub p50_us: f64,
    pub p90_us: f64,
    pub p99_us: f64,
    pub p99_9_us: f64,
    pub p99_99_us: f64,
    pub max_us: f64,
    #[serde(serialize_with = "encode_histogram", deserialize_with = "decode_histogram")]
    pub histogram: Histogram,
    /// The replies in which the samples came. Records of one reply share their fate, so these are what counts.
    #[serde(default)]
    pub replies: Option<u64>,
    #[serde(default)]
    pub heat_map: Option<HeatMap>,
}

impl Latency {
    pub const LABELS: [&str; 6] = ["p50", "p90", "p99", "p99.9", "p99.99", "max"];
    /// A percentile is shown only if this many replies lie beyond it.
    pub const LEAST_BEYOND: u64 = 10;

    pub fn new(histogram: Histogram, replies: u64) -> Self {
        let at = |quantile| histogram.value_at_quantile(quantile) as f64 / 1e3;
        Self {
            count: histogram.len(),
            mean_us: histogram.mean() / 1e3,
            p50_us: at(0.5),
            p90_us: at(0.9),
            p99_us: at(0.99),
            p99_9_us: at(0.999),
            p99_99_us: at(0.9999),
            max_us: at(1.0),
            histogram,
            replies: Some(replies),
            heat_map: None,
        }
    }

    /// Of all these together.
    pub fn merge<'a>(all: impl Iterator<Item = &'a Self>) -> Option<Self> {
        let (mut histogram, mut replies) = (new_histogram(), 0_u64);
        for latency in all {
            let values = latency.histogram.iter_recorded();
            values.for_each(|at| histogram.saturating_record_n(at.value_iterated_to(), at.count_at_value()));
            replies = replies.saturating_add(latency.samples());
        }
        (!histogram.is_empty()).then(|| Self::new(histogram, replies))
    }

    pub fn samples(&self) -> u64 {
        self.replies.unwrap_or(self.count)
    }

    /// In the order of [`Self::LABELS`], less those that the samples cannot support.
    pub fn percentiles(&self) -> [Option<f64>; 6] {
        let one_in = |value, replies: u64| (self.samples() >= replies * Self::LEAST_BEYOND).then_some(value);
        [
            one_in(self.p50_us, 2),
            one_in(self.p90_us, 10),
            one_in(self.p99_us, 100),
            one_in(self.p99_9_us, 1_000),
            one_in(self.p99_99_us, 10_000),
            Some(self.max_us),
        ]
    }

    pub fn p50(&self) -> Option<f64> {
        self.percentiles()[0]
    }

    pub fn p99(&self) -> Option<f64> {
        self.percentiles()[2]
    }
}

fn encode_histogram<S: serde::Serializer>(histogram: &Histogram, out: S) -> Result<S::Ok, S::Error> {
    let mut bytes = Vec::new();
    V2DeflateSerializer::new().serialize(histogram, &mut bytes).map_err(serde::ser::Error::custom)?;
    out.serialize_str(&BASE64.encode(bytes))
}

fn decode_histogram<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Histogram, D::Error> {
    let bytes = BASE64.decode(String::deserialize(input)?).map_err(serde::de::Error::custom)?;
    Deserializer::new().deserialize(&mut bytes.as_slice()).map_err(serde::de::Error::custom)
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct BrokerReport {
    pub bootstrap_servers: Vec<String>,
    pub security_protocol: Option<String>,
    /// What the run passed to its own broker, less secrets; absent for a broker that was already running.
    pub settings: Option<BTreeMap<String, String>>,
    pub topic_config: BTreeMap<String, String>,
    /// The topic's `spool.sync`, on a broker that has that setting.
    #[serde(default)]
    pub sync: Option<String>,
    /// Whether it syncs a record of this load before it acknowledges it, if its settings tell.
    #[serde(default)]
    pub syncs_before_ack: Option<bool>,
    pub cpus: Option<Vec<usize>>,
    pub cpu_seconds: Option<f64>,
    /// For each 10^9 bytes produced or consumed.
    pub cpu_seconds_per_gb: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
    /// This and `counters` cover the warm-up too.
    pub disk_read_bytes: Option<u64>,
    pub counters: Option<Counters>,
    /// With `--keep`.
    #[serde(default)]
    pub kept_topics: Option<Vec<String>>,
}

/// What a spool broker counted, summed over its shards.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub fetch_bytes: BTreeMap<String, u64>,
    pub fetch_cold_bytes: u64,
    pub append_bytes: BTreeMap<String, u64>,
    pub append_writes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GeneratorReport {
    pub cpus: Vec<usize>,
    /// Includes the time spent polling for the next send.
    pub cpu_seconds: f64,
    /// The share of the time in which the busiest thread was neither waiting nor polling.
    pub busy: f64,
    pub limited_the_run: bool,
    #[serde(default)]
    pub peak_memory_bytes: Option<u64>,
}

/// Counts of records over the whole run, with the warm-up, summed over the readers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub read: u64,
    pub lost: u64,
    pub duplicated: u64,
    pub out_of_order: u64,
    /// Failed a checksum, or were not written by this run.
    pub corrupt: u64,
    /// Deleted by retention before a reader came to them.
    pub expired: u64,
    /// Sent in a request that failed, so they may or may not be in the log.
    pub unacknowledged: u64,
    /// Partitions in which a group's offset is below a commit that was acknowledged.
    #[serde(default)]
    pub lost_commits: u64,
}

impl Check {
    pub fn passed(&self) -> bool {
        [self.lost, self.duplicated, self.out_of_order, self.corrupt, self.lost_commits] == [0; 5]
    }

    pub fn add(&mut self, other: Self) {
        self.read += other.read;
        self.lost += other.lost;
        self.duplicated += other.duplicated;
        self.out_of_order += other.out_of_order;
        self.corrupt += other.corrupt;
        self.expired += other.expired;
        self.unacknowledged += other.unacknowledged;
        self.lost_commits += other.lost_commits;
    }
}

impl RunResult {
    /// The latency that says most about the load.
    pub fn main_latency(&self) -> Option<(Measure, &Latency)> {
        Measure::ALL.into_iter().find_map(|measure| Some((measure, self.latency.get(&measure)?)))
    }

    /// For each record written, or for each one read if none was.
    pub fn broker_cpu_micros_per_record(&self) -> Option<f64> {
        let records = self.produced.as_ref().or(self.consumed.as_ref())?.records;
        self.broker.cpu_seconds.filter(|_| records > 0).map(|seconds| seconds * 1e6 / records as f64)
    }

    /// What the readers got if there were any, otherwise what was acknowledged.
    pub fn delivered(&self) -> Option<&Throughput> {
        self.consumed.as_ref().or(self.produced.as_ref())
    }
}
