//! What a run is asked to do: the flags of `spool bench`, and the checks between them.
//!
//! [`Load`] is also saved in every result, so its field names are part of the result format.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::RangedI64ValueParser;
use clap::{Args, Parser, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

use super::engine::{MAX_STREAMS, STAMP_BYTES};
use super::units::{self, CpuList, parse_cpus, parse_duration, parse_seconds, parse_setting, parse_size};
use super::{Error, Result, fail, warn};
use crate::client::{self, Profile};
use crate::config::{self, choice_name};
pub use crate::protocol::compression::Codec;

/// Kafka's default `socket.request.max.bytes`.
const MAX_REQUEST_BYTES: u64 = 100 << 20;
const DEFAULT_IN_FLIGHT: u32 = 5;

fn from_one_to(most: i64) -> RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=most)
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Write, and time the acknowledgements
    Produce,
    /// Write a backlog, then time reading it
    Consume,
    /// Write and read at once, and time each record from producer to reader
    EndToEnd,
    /// Write in transactions, and time their commits
    Transactions,
}

impl Kind {
    pub fn reads(self) -> bool {
        matches!(self, Self::Consume | Self::EndToEnd)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Acks {
    #[value(name = "0")]
    #[serde(rename = "0")]
    None = 0,
    #[value(name = "1")]
    #[serde(rename = "1")]
    Leader = 1,
    #[value(name = "all", alias = "-1")]
    #[serde(rename = "all")]
    All = -1,
}

/// A setting's value as it may be printed and saved.
pub fn shown_value<'a>(key: &str, value: &'a str) -> &'a str {
    if config::may_be_secret(key) { "[hidden]" } else { value }
}

#[derive(Clone, Debug, Parser, Serialize, Deserialize)]
#[command(next_help_heading = "Load")]
pub struct Load {
    /// The kind of load
    #[arg(value_name = "LOAD", value_enum, default_value = "end-to-end", help_heading = None::<&str>)]
    pub kind: Kind,
    /// Bytes in each record's value, at least 16
    #[arg(long = "record-size", value_name = "SIZE", default_value = "1KiB", value_parser = parse_size)]
    pub record_bytes: u64,
    /// Records in each batch
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(1_000_000))]
    pub batch_records: u32,
    /// Batches in each Produce request or transaction, each for another partition
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(100_000))]
    pub request_batches: u32,
    /// Partitions of the topic
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(100_000))]
    pub partitions: u32,
    /// Replicas of each partition
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(1_000))]
    pub replicas: u32,
    /// A setting of the topic, such as flush.messages=1; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_setting)]
    #[serde(with = "settings_as_map")]
    pub topic_config: Vec<(String, String)>,
    /// Threads that share the producers and readers
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(1_024))]
    pub threads: u32,
    /// Producers, each with one connection to every leader
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = from_one_to(100_000))]
    pub connections: u32,
    /// Produce requests in flight on each connection
    #[arg(long, value_name = "N", default_value_t = DEFAULT_IN_FLIGHT, value_parser = from_one_to(100_000))]
    pub in_flight: u32,
    /// Which replicas must have a record before it is acknowledged
    #[arg(long, value_enum, default_value = "all", allow_negative_numbers = true)]
    pub acks: Acks,
    /// Give the records 8-byte keys, this many different ones [default: no keys]
    #[arg(long, value_name = "N", value_parser = from_one_to(u32::MAX.into()))]
    pub keys: Option<u32>,
    /// The codec of the batches
    #[arg(long, value_enum, default_value = "none")]
    pub compression: Codec,
    /// The share of each value that is repetitive text; the rest is random
    #[arg(long = "compressible", value_name = "PERCENT", default_value_t = 50)]
    #[arg(value_parser = value_parser!(u8).range(0..=100))]
    pub compressible_percent: u8,
    /// Records a second over all producers, timed from when each was due [default: flat out]
    #[arg(long, value_name = "N", value_parser = from_one_to(1_000_000_000))]
    pub rate: Option<u32>,
    /// Readers, each of which reads the whole topic
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(10_000))]
    pub readers: u32,
    /// Bytes that a Fetch request asks of each partition
    #[arg(long = "fetch-size", value_name = "SIZE", default_value = "1MiB", value_parser = parse_size)]
    pub fetch_bytes: u64,
    /// For consume: how much to write first
    #[arg(long = "backlog", value_name = "SIZE", default_value = "256MiB", value_parser = parse_size)]
    pub backlog_bytes: u64,
    /// For consume: drop the backlog from the page cache, and read it once with no warm-up
    #[arg(long)]
    pub cold: bool,
    /// How long to run before measuring
    #[arg(long = "warmup", value_name = "TIME", default_value = "2s", value_parser = parse_seconds)]
    pub warmup_seconds: f64,
    /// How long to measure
    #[arg(long = "duration", value_name = "TIME", default_value = "10s", value_parser = parse_seconds)]
    pub duration_seconds: f64,
}

/// Where the broker and the load run, and what they may use.
#[derive(Clone, Debug, Parser)]
#[command(next_help_heading = "Machine")]
pub struct Machine {
    /// Where to make the broker's temporary data directory [default: $TMPDIR or /tmp]
    #[arg(long, value_name = "DIR")]
    pub dir: Option<PathBuf>,
    /// A setting of the broker that the run starts, such as spool.fetch.path=copy; may be repeated
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = parse_setting)]
    pub overrides: Vec<(String, String)>,
    /// CPUs for the broker that the run starts, such as 0-3 [default: those the load leaves]
    #[arg(long, value_name = "LIST", value_parser = parse_cpus)]
    pub broker_cpus: Option<CpuList>,
    /// CPUs for the load [default: one for each thread beside its own broker, otherwise any]
    #[arg(long, value_name = "LIST", value_parser = parse_cpus)]
    pub load_cpus: Option<CpuList>,
    /// The most that the topic may hold, replicas included
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = parse_size)]
    pub max_disk: u64,
    /// Give up after this long without progress
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    pub timeout: Duration,
    /// A file of Kafka's client properties, for security.protocol, ssl.*, sasl.* and client.id
    #[arg(long, aliases = ["producer.config", "consumer.config"], value_name = "FILE")]
    pub command_config: Option<String>,
    /// One such property, which wins over the file's; may be repeated
    #[arg(long, aliases = ["producer-property", "consumer-property"], value_name = "KEY=VALUE")]
    #[arg(value_parser = parse_setting)]
    pub command_property: Vec<(String, String)>,
}

impl Machine {
    /// How the load connects. It warns of the properties that have no effect.
    pub fn profile(&self, is_remote: bool) -> Result<Arc<Profile>> {
        let file = self.command_config.as_deref().map(client::read_properties).transpose();
        let mut properties = file.map_err(Error::Failed)?.unwrap_or_default();
        properties.extend(self.command_property.iter().cloned());
        if properties.remove("bootstrap.servers").is_some() && !is_remote {
            fail!(
                "the properties have bootstrap.servers; to load that cluster, give it as --bootstrap-server"
            );
        }
        Profile::new(properties, "spool-bench", warn).map(Arc::new).map_err(Error::Failed)
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "A broker that is already running")]
pub struct Remote {
    /// Load this broker or cluster, and start none
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', conflicts_with_all = ["dir", "overrides", "broker_cpus"])]
    pub bootstrap_server: Vec<String>,
    /// Its process on this machine, to measure its CPU, memory and disk reads
    #[arg(long, value_name = "PID", requires = "bootstrap_server", value_parser = from_one_to(1 << 22))]
    pub broker_pid: Option<u32>,
    /// Its data directory on this machine, which --cold needs; may be repeated
    #[arg(long, value_name = "DIR", requires = "bootstrap_server")]
    pub broker_log_dir: Vec<PathBuf>,
    /// Its spool.metrics.listener, to record which paths carried the bytes
    #[arg(long, value_name = "HOST:PORT", requires = "bootstrap_server")]
    pub broker_metrics: Option<String>,
}

#[derive(Clone, Debug, Args)]
pub struct Options {
    /// What to call the run in tables and plots [default: its overrides, or the kind of load]
    #[arg(long)]
    pub name: Option<String>,
    /// Where to save the result; the histogram log goes beside it [default: in spool-results/]
    #[arg(long, short, value_name = "FILE.json")]
    pub output: Option<PathBuf>,
    /// With --rate: poll, and do not sleep, this long before a send is due
    /// [default: 1ms, or 0 when the load shares a CPU with its own broker]
    #[arg(long, value_name = "TIME", requires = "rate", value_parser = parse_duration)]
    pub spin: Option<Duration>,
    #[command(flatten)]
    pub load: Load,
    #[command(flatten)]
    pub machine: Machine,
    #[command(flatten)]
    pub remote: Remote,
}

impl Load {
    /// A record's key and value together.
    pub fn payload_bytes(&self) -> u64 {
        self.record_bytes + if self.keys.is_some() { 8 } else { 0 }
    }

    /// An upper bound on a batch as stored, which allows for a codec that expands random bytes.
    pub fn batch_bound(&self) -> u64 {
        let plain = (self.payload_bytes() + 16).saturating_mul(self.batch_records.into()).saturating_add(61);
        if self.compression == Codec::None { plain } else { plain.saturating_add(plain / 64 + 128) }
    }

    pub fn request_records(&self) -> u64 {
        u64::from(self.batch_records) * u64::from(self.request_batches)
    }

    pub fn validate(&self, machine: &Machine) -> Result<()> {
        let request_bytes = self.batch_bound().saturating_mul(self.request_batches.into());
        let compacts = |(key, value): &(String, String)| key == "cleanup.policy" && value.contains("compact");
        if self.record_bytes < STAMP_BYTES as u64 {
            fail!(
                "--record-size must be at least {STAMP_BYTES}: a record carries its sequence number and send time"
            );
        }
        if request_bytes > MAX_REQUEST_BYTES {
            fail!(
                "a request would be {}, and brokers take {}; lower --record-size, --batch-records or --request-batches",
                units::size(request_bytes),
                units::size(MAX_REQUEST_BYTES)
            );
        }
        if self.fetch_bytes > MAX_REQUEST_BYTES {
            fail!("--fetch-size can be at most {}", units::size(MAX_REQUEST_BYTES));
        }
        if self.request_batches > self.partitions {
            fail!(
                "a request holds one batch for a partition; raise --partitions to {}",
                self.request_batches
            );
        }
        if self.keys.is_some_and(|keys| keys < self.partitions) {
            fail!("every partition needs a key of its own; raise --keys to {}", self.partitions);
        }
        if u64::from(self.connections) * u64::from(self.partitions) > MAX_STREAMS {
            fail!("--connections times --partitions can be at most {}; lower one", units::count(MAX_STREAMS));
        }
        if self.threads > self.users_of_threads() {
            fail!(
                "some of {} threads would be idle; lower --threads, or add --connections or --readers",
                self.threads
            );
        }
        if self.duration_seconds < 0.001 || machine.timeout < Duration::from_millis(1) {
            fail!("--duration and --timeout must be at least 1ms");
        }
        if self.cold && self.kind != Kind::Consume {
            fail!("--cold applies to a backlog; run `spool bench consume --cold`");
        }
        if self.rate.is_some() && self.kind == Kind::Consume {
            fail!(
                "--rate paces producers, and a backlog is read flat out; drop it, or run `spool bench end-to-end`"
            );
        }
        if self.kind == Kind::Transactions
            && (self.rate.is_some() || self.acks != Acks::All || self.in_flight != DEFAULT_IN_FLIGHT)
        {
            fail!(
                "a producer makes one transaction after another, with acks=all; drop --rate, --acks and --in-flight"
            );
        }
        if self.kind.reads() && self.topic_config.iter().any(compacts) {
            fail!(
                "compaction removes records, which the readers would report as lost; run `spool bench produce`"
            );
        }
        let stored = if self.kind == Kind::Consume { self.backlog_on_disk() } else { request_bytes };
        let stored = stored.saturating_mul(self.replicas.into());
        if stored > machine.max_disk {
            fail!(
                "the load needs {} of disk, and --max-disk is {}; raise it, or lower --backlog or the batch size",
                units::size(stored),
                units::size(machine.max_disk)
            );
        }
        Ok(())
    }

    pub fn backlog_records(&self) -> u64 {
        self.backlog_bytes.div_ceil(self.payload_bytes())
    }

    fn backlog_on_disk(&self) -> u64 {
        let batches =
            self.backlog_records().div_ceil(self.request_records()) * u64::from(self.request_batches);
        batches.saturating_mul(self.batch_bound())
    }

    fn users_of_threads(&self) -> u32 {
        match self.kind {
            Kind::Produce | Kind::Transactions => self.connections,
            Kind::Consume => self.readers,
            Kind::EndToEnd => self.connections + self.readers,
        }
    }

    /// The load in one line, for reports.
    pub fn describe(&self) -> String {
        let mut parts = vec![
            format!("{} records, {} in a batch", units::size(self.record_bytes), self.batch_records),
            units::plural(self.partitions as usize, "partition"),
        ];
        if self.compression != Codec::None {
            parts.push(choice_name(self.compression));
        }
        if self.kind == Kind::Consume {
            let cache = if self.cold { "cold" } else { "cached" };
            parts.push(format!("{cache} backlog of {}", units::size(self.backlog_bytes)));
        } else if self.kind == Kind::Transactions {
            parts.push(format!("{} in each", units::plural(self.request_records() as usize, "record")));
            parts.push(units::plural(self.connections as usize, "producer"));
        } else {
            let connections = units::plural(self.connections as usize, "connection");
            parts.push(format!("{connections} with {} in flight", self.in_flight));
            parts.push(format!("acks={}", choice_name(self.acks)));
            let rate = self.rate.map(|rate| format!("{} records/s", units::count(rate.into())));
            parts.push(rate.unwrap_or("flat out".into()));
        }
        if self.kind.reads() {
            parts.push(units::plural(self.readers as usize, "reader"));
        }
        format!("{}: {}", choice_name(self.kind), parts.join(", "))
    }
}

/// A JSON object reads better than a list of pairs, and makes their order irrelevant.
mod settings_as_map {
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(pairs: &[(String, String)], out: S) -> Result<S::Ok, S::Error> {
        pairs.iter().cloned().collect::<BTreeMap<_, _>>().serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<(String, String)>, D::Error> {
        Ok(BTreeMap::deserialize(input)?.into_iter().collect())
    }
}
