//! The flags of `spool bench` that say where a load runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, Parser};

use super::load::{Load, from_one_to};
use super::units::{CpuList, parse_cpus, parse_duration, parse_setting, parse_size};
use super::{Error, Result, fail, warn};
use crate::client::{self, Profile};
use crate::config;

const DEFAULT_MAX_DISK: u64 = 4 << 30;
/// The highest that Linux gives.
pub const MAX_PID: i64 = 1 << 22;

/// A setting's value as it may be printed and saved.
pub fn shown_value<'a>(key: &str, value: &'a str) -> &'a str {
    if config::may_be_secret(key) { "[hidden]" } else { value }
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
    /// The most that the topics may hold, replicas included
    /// [default: 4GiB, or for a workload of OpenMessaging half of the broker's free space]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_disk: Option<u64>,
    /// Half of the broker's free space, once that has been looked at.
    #[arg(skip)]
    pub room: Option<u64>,
    /// With a rate: poll, and do not sleep, this long before a send is due
    /// [default: 1ms, or 0 when the load shares a CPU with its own broker]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub spin: Option<Duration>,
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
    /// What retention is set by.
    pub fn usual_disk(&self) -> u64 {
        self.max_disk.unwrap_or(DEFAULT_MAX_DISK)
    }

    /// OpenMessaging's workloads say how much to write, and most of them write far more than the default.
    pub fn disk_cap(&self, load: &Load) -> u64 {
        match self.max_disk {
            None if load.origin.is_openmessaging => self.room.unwrap_or(u64::MAX / 2),
            _ => self.usual_disk(),
        }
    }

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

#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "A broker that is already running")]
pub struct Remote {
    /// Load this broker or cluster, and start none
    #[arg(long, short, value_name = "HOST:PORT", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["dir", "overrides", "broker_cpus"])]
    pub bootstrap_server: Vec<String>,
    /// Its process on this machine, or one for each node, to measure their CPU, memory and disk reads
    #[arg(long, value_name = "PID", value_delimiter = ',', requires = "bootstrap_server")]
    #[arg(value_parser = from_one_to(MAX_PID))]
    pub broker_pid: Vec<u32>,
    /// Its data directory on this machine, which --cold needs; may be repeated
    #[arg(long, value_name = "DIR", requires = "bootstrap_server")]
    pub broker_log_dir: Vec<PathBuf>,
    /// Its spool.metrics.listener, to record which paths carried the bytes
    #[arg(long, value_name = "HOST:PORT", requires = "bootstrap_server")]
    pub broker_metrics: Option<String>,
    /// Leave the load's topics and groups on it
    #[arg(long, requires = "bootstrap_server")]
    pub keep: bool,
}
