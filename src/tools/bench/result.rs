//! The result of a run, as it is saved in JSON.
//!
//! Scripts and later releases read these files. A field may be added under the same
//! [`FORMAT_VERSION`]; renaming or removing one, or changing its meaning, needs a new version.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hdrhistogram::serialization::{Deserializer, Serializer, V2DeflateSerializer};
use serde::{Deserialize, Serialize};

use super::options::Load;
use super::{Context, Result, fail};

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
    /// In the `transactions` load, the number of transactions.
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
    pub const ALL: [Self; 4] = [Self::Ack, Self::EndToEnd, Self::Fetch, Self::Commit];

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
}

impl Latency {
    pub const LABELS: [&str; 6] = ["p50", "p90", "p99", "p99.9", "p99.99", "max"];

    pub fn new(histogram: Histogram) -> Self {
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
        }
    }

    /// In the order of [`Self::LABELS`].
    pub fn percentiles(&self) -> [f64; 6] {
        [self.p50_us, self.p90_us, self.p99_us, self.p99_9_us, self.p99_99_us, self.max_us]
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
    pub cpus: Option<Vec<usize>>,
    pub cpu_seconds: Option<f64>,
    /// For each 10^9 bytes produced or consumed.
    pub cpu_seconds_per_gb: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
    /// This and `counters` cover the warm-up too.
    pub disk_read_bytes: Option<u64>,
    pub counters: Option<Counters>,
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
}

impl Check {
    pub fn passed(&self) -> bool {
        self.lost + self.duplicated + self.out_of_order + self.corrupt == 0
    }

    pub fn add(&mut self, other: Self) {
        self.read += other.read;
        self.lost += other.lost;
        self.duplicated += other.duplicated;
        self.out_of_order += other.out_of_order;
        self.corrupt += other.corrupt;
        self.expired += other.expired;
        self.unacknowledged += other.unacknowledged;
    }
}

impl RunResult {
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display();
        let bytes = fs::read(path).context(|| format!("cannot read {name}"))?;
        let not_a_result = || format!("{name} is not a result that `spool bench` saved");
        let json: serde_json::Value = serde_json::from_slice(&bytes).context(not_a_result)?;
        match json["format_version"].as_u64() {
            Some(FORMAT_VERSION) => serde_json::from_value(json).context(not_a_result),
            Some(other) => {
                fail!("{name} has format version {other}, and this spool reads {FORMAT_VERSION}; upgrade it")
            }
            None => fail!("{}: it has no format_version", not_a_result()),
        }
    }

    /// What the readers got if there were any, otherwise what was acknowledged.
    pub fn delivered(&self) -> Option<&Throughput> {
        self.consumed.as_ref().or(self.produced.as_ref())
    }
}

/// Writes a file, and the folders above it.
pub fn save(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    make_parent(path)?;
    fs::write(path, contents).context(|| format!("cannot write {}", path.display()))
}

pub fn save_json(path: &Path, value: &impl Serialize) -> Result<()> {
    save(path, serde_json::to_string_pretty(value).context(|| "cannot encode the result".into())? + "\n")
}

pub fn make_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(Path::new(""));
    fs::create_dir_all(parent).context(|| format!("cannot make the folder for {}", path.display()))
}
