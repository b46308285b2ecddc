//! What a load does, as its flags give it.
//!
//! [`Load`] is saved in every result, so its field names are part of the result format. A field that older
//! results lack has a default.

mod describe;
mod file;
mod flags;
mod named;
mod openmessaging;
mod validate;
mod values;

use std::path::PathBuf;
use std::sync::Arc;

use clap::builder::RangedI64ValueParser;
use clap::{Args, Parser, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

pub use self::flags::{LoadFlags, Origin, Resolved, flag_of, is_flag};
pub use self::values::Values;
use super::units::{parse_seconds, parse_setting, parse_size, parse_with_unit};
pub use crate::protocol::compression::Codec;

pub const KEY_BYTES: usize = 8;
const DEFAULT_IN_FLIGHT: u32 = 5;

pub fn from_one_to(most: i64) -> RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=most)
}

/// `max` is 0 here, and no rate once the load is resolved.
fn parse_rate(text: &str) -> Result<u32, String> {
    match text.parse() {
        Ok(rate @ 1..=1_000_000_000) => Ok(rate),
        _ if text == "max" => Ok(0),
        _ => Err("write a whole number from 1 to 1000000000, or max".into()),
    }
}

fn parse_skew(text: &str) -> Result<f64, String> {
    let skew = text.parse().ok().filter(|skew| (0.0..=4.0).contains(skew));
    skew.ok_or_else(|| "write a number from 0 to 4, such as 0.9".into())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Produce,
    Consume,
    #[default]
    EndToEnd,
    Backlog,
    Transactions,
    Commits,
}

impl Kind {
    pub fn reads(self) -> bool {
        matches!(self, Self::Consume | Self::EndToEnd | Self::Backlog)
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

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pace {
    /// At equal intervals
    #[default]
    Even,
    /// As a Poisson process, like independent users
    Random,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeyOrder {
    Random,
    RoundRobin,
}

#[derive(Clone, Debug, Parser, Serialize, Deserialize)]
#[command(next_help_heading = "Load", args_override_self = true, no_binary_name = true)]
pub struct Load {
    #[arg(skip)]
    pub kind: Kind,
    /// Bytes in each record's value, at least 16
    #[arg(long = "record-size", value_name = "SIZE", default_value = "1KiB", value_parser = parse_size)]
    pub record_bytes: u64,
    /// Partitions of each topic
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(100_000))]
    pub partitions: u32,
    /// Replicas of each partition
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(1_000))]
    pub replicas: u32,
    /// A setting of the topics, such as flush.messages=1; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_setting)]
    #[serde(with = "settings_as_map")]
    pub topic_config: Vec<(String, String)>,
    /// Threads that share the producers and consumers
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(1_024))]
    pub threads: u32,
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
    /// How many different values to make up [default: 1000, or a batch's worth]
    #[arg(long, value_name = "N", value_parser = from_one_to(10_000_000))]
    #[serde(default)]
    pub payload_count: Option<u32>,
    /// Take the values from the lines of a text file, in turn
    #[arg(long, value_name = "FILE")]
    #[serde(default)]
    pub payload_file: Option<PathBuf>,
    /// Take the values from any file, cut into pieces of --record-size
    #[arg(long, value_name = "FILE")]
    #[serde(default)]
    pub payload_data: Option<PathBuf>,
    /// Records a second over all producers, timed from when each was due; max is flat out [default: max]
    #[arg(long, value_name = "N", value_parser = parse_rate)]
    pub rate: Option<u32>,
    /// With --rate: when the records are due
    #[arg(long, value_enum, default_value = "even")]
    #[serde(default)]
    pub pace: Pace,
    /// Bytes that a Fetch request asks of each partition
    #[arg(long = "fetch-size", value_name = "SIZE", default_value = "1MiB", value_parser = parse_size)]
    pub fetch_bytes: u64,
    /// For consume and backlog: how much is written before it is read
    #[arg(long = "backlog", value_name = "SIZE", default_value = "256MiB", value_parser = parse_size)]
    pub backlog_bytes: u64,
    /// Drop the backlog from the page cache first; consume then reads it once, with no warm-up
    #[arg(long)]
    pub cold: bool,
    /// Further connections to each broker, which send nothing
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u32).range(..=100_000))]
    #[serde(default)]
    pub idle_connections: u32,
    /// How long to run before measuring
    #[arg(long = "warmup", value_name = "TIME", default_value = "2s", value_parser = parse_seconds)]
    pub warmup_seconds: f64,
    /// How long to measure; for backlog, before the consumers pause
    #[arg(long = "duration", value_name = "TIME", default_value = "10s", value_parser = parse_seconds)]
    pub duration_seconds: f64,
    #[command(flatten)]
    #[serde(flatten)]
    pub fixed: Fixed,
    /// Present if the load has clients like Java's, and then `fixed` does not apply.
    #[command(flatten)]
    #[serde(default)]
    pub clients: Option<Clients>,
    /// The contents of a payload file. With lines, `record_bytes` is their mean length.
    #[arg(skip)]
    #[serde(skip)]
    pub values: Option<Arc<Values>>,
    #[arg(skip)]
    #[serde(skip)]
    pub origin: Origin,
}

/// Requests of one shape, from producers without idempotence, and readers without a group.
#[derive(Clone, Debug, Args, Serialize, Deserialize)]
#[command(next_help_heading = "Requests of a fixed shape (the default)")]
pub struct Fixed {
    /// Producers, each with one connection to every leader; for commits, groups
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = from_one_to(100_000))]
    pub connections: u32,
    /// Records in each batch
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(1_000_000))]
    pub batch_records: u32,
    /// Batches in each Produce request or transaction, each for another partition
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(100_000))]
    pub request_batches: u32,
    /// How many of a leader's partitions each producer writes to [default: all]
    #[arg(long, value_name = "N", value_parser = from_one_to(100_000))]
    #[serde(default)]
    pub producer_partitions: Option<u32>,
    /// Readers, each of which reads the whole topic
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(10_000))]
    pub readers: u32,
}

/// Producers and consumers that behave as Java's do. The defaults are those of Kafka 4.
#[derive(Clone, Debug, Args, Serialize, Deserialize)]
#[command(next_help_heading = "Clients like Java's (any of these flags chooses them)")]
pub struct Clients {
    /// Topics
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(100_000))]
    pub topics: u32,
    /// Producers of each topic
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = from_one_to(100_000))]
    pub producers: u32,
    /// batch.size: a batch of this size is sent without waiting
    #[arg(long = "batch-size", value_name = "SIZE", default_value = "16KiB", value_parser = parse_size)]
    pub batch_bytes: u64,
    /// linger.ms: how long a batch waits for more records
    #[arg(long = "linger", value_name = "TIME", default_value = "5ms", value_parser = parse_with_unit)]
    pub linger_seconds: f64,
    /// enable.idempotence [default: true with --acks all]
    #[arg(long, value_name = "BOOL")]
    pub idempotence: Option<bool>,
    /// With --keys: how each record's key is chosen; murmur2 of the key gives the partition
    #[arg(long, value_enum, value_name = "ORDER", default_value = "random")]
    pub key_order: KeyOrder,
    /// With --keys: the exponent of Zipf's law; 0 is even, and with 1 the nth key has 1/n of the first's records
    #[arg(long, value_name = "EXPONENT", default_value = "0", value_parser = parse_skew)]
    pub key_skew: f64,
    /// Consumer groups on each topic
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(10_000))]
    pub groups: u32,
    /// Consumers in each group
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(10_000))]
    pub consumers: u32,
    /// auto.commit.interval.ms: how often a consumer commits its offsets
    #[arg(long = "commit-interval", value_name = "TIME", default_value = "5s", value_parser = parse_with_unit)]
    pub commit_interval_seconds: f64,
    /// For backlog: how many of each topic's groups pause; the others read on [default: all]
    #[arg(long, value_name = "N", value_parser = from_one_to(10_000))]
    pub paused_groups: Option<u32>,
    /// For backlog: the share of it that has to be read
    #[arg(long = "drain", value_name = "PERCENT", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u8).range(1..=100))]
    pub drain_percent: u8,
}

impl Load {
    pub fn topics(&self) -> u32 {
        self.clients.as_ref().map_or(1, |clients| clients.topics)
    }

    /// Of all topics.
    pub fn all_partitions(&self) -> u32 {
        self.topics().saturating_mul(self.partitions)
    }

    /// Of all topics.
    pub fn producers(&self) -> u32 {
        let of_clients = |clients: &Clients| clients.topics.saturating_mul(clients.producers);
        self.clients.as_ref().map_or(self.fixed.connections, of_clients)
    }

    /// How often each record is read: once by each group of its topic, or by each reader.
    pub fn subscriptions(&self) -> u32 {
        let count = self.clients.as_ref().map_or(self.fixed.readers, |clients| clients.groups);
        if self.kind.reads() { count } else { 0 }
    }

    pub fn consumers_per_subscription(&self) -> u32 {
        self.clients.as_ref().map_or(1, |clients| clients.consumers)
    }

    /// Of all topics and subscriptions.
    pub fn consumers(&self) -> u32 {
        self.topics().saturating_mul(self.subscriptions()).saturating_mul(self.consumers_per_subscription())
    }

    /// The groups of all topics.
    pub fn groups(&self) -> u32 {
        match &self.clients {
            Some(_) => self.topics() * self.subscriptions(),
            None if self.kind == Kind::Commits => self.fixed.connections,
            None => 0,
        }
    }

    /// How many of each topic's groups build a backlog. They are the first ones.
    pub fn paused_groups(&self) -> u32 {
        let clients = self.clients.as_ref().filter(|_| self.kind == Kind::Backlog);
        clients.map_or(0, |clients| clients.paused_groups.unwrap_or(clients.groups))
    }

    pub fn is_idempotent(&self) -> bool {
        self.clients.as_ref().is_some_and(|clients| clients.idempotence.unwrap_or(self.acks == Acks::All))
    }

    /// A record's key and value together.
    pub fn payload_bytes(&self) -> u64 {
        self.record_bytes + if self.keys.is_some() { KEY_BYTES as u64 } else { 0 }
    }

    /// An upper bound on a batch as stored, which allows for a codec that expands random bytes.
    pub fn batch_bound(&self) -> u64 {
        let records = match &self.clients {
            Some(clients) => (clients.batch_bytes / self.payload_bytes()).max(1),
            None => self.fixed.batch_records.into(),
        };
        let values = match &self.values {
            Some(values) if self.payload_file.is_some() => values.most_bytes_in(records),
            _ => self.record_bytes.saturating_mul(records),
        };
        let around_each = self.payload_bytes() - self.record_bytes + 16;
        let plain = around_each.saturating_mul(records).saturating_add(values).saturating_add(61);
        if self.compression == Codec::None { plain } else { plain.saturating_add(plain / 64 + 128) }
    }

    /// The records of a request of a fixed shape.
    pub fn request_records(&self) -> u64 {
        u64::from(self.fixed.batch_records) * u64::from(self.fixed.request_batches)
    }

    pub fn backlog_records(&self) -> u64 {
        self.backlog_bytes.div_ceil(self.payload_bytes())
    }

    /// The load with no flag given.
    pub fn plain() -> Self {
        Self::parse_from([""; 0])
    }
}

/// A JSON object reads better than a list of pairs, and makes their order irrelevant.
mod settings_as_map {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(pairs: &[(String, String)], out: S) -> Result<S::Ok, S::Error> {
        pairs.iter().cloned().collect::<BTreeMap<_, _>>().serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<(String, String)>, D::Error> {
        Ok(BTreeMap::deserialize(input)?.into_iter().collect())
    }
}
