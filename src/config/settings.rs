//! The broker's settings as typed fields, and the checks that involve more than one entry.

use std::path::PathBuf;

use clap::ValueEnum;

use super::cleaner::CleanerSettings;
use super::cluster::ClusterSettings;
use super::connections::ConnectionLimits;
use super::declare::settings;
use super::given::Given;
use super::groups::GroupSettings;
use super::listeners::{self, Listener};
use super::logging::LogSettings;
use super::message::{ConfigError, quoted};
use super::quotas::QuotaWindows;
use super::replication::ReplicationSettings;
use super::security::SecuritySettings;
use super::topic::TopicDefaults;
use super::transactions::TransactionSettings;
use super::value::variant;

settings! {
    /// Everything that the broker was told at start, and with [`Settings::with_overrides`] since.
    /// `docs/settings.md` gives the meanings.
    #[derive(Clone, Debug)]
    pub struct Settings {
        pub node_id: i32,
        pub rack: Option<String> = given.text("broker.rack").map(|(rack, _)| rack.to_owned()),
        /// The listeners for clients; at least one on a broker.
        pub listeners: Vec<Listener> = listeners.clients,
        /// The index of the one that followers fetch from.
        pub inter_broker_listener: usize = listeners.for_followers,
        pub cluster: ClusterSettings,
        pub replication: ReplicationSettings = ReplicationSettings::build(&given)?,
        /// At least one.
        pub log_dirs: Vec<PathBuf> = log_dirs(&given, warnings)?,
        pub num_partitions: i32 = given.value("num.partitions").int(),
        /// `None`: three, as far as there are brokers.
        pub default_replication_factor: Option<i16> =
            optional("default.replication.factor").map(|factor| factor.int()),
        pub auto_create_topics: bool = given.value("auto.create.topics.enable").bool(),
        pub delete_topic_enable: bool = given.value("delete.topic.enable").bool(),
        /// `None` leaves the size to the kernel.
        pub socket_send_buffer_bytes: Option<usize> = buffer("socket.send.buffer.bytes"),
        /// `None` leaves the size to the kernel.
        pub socket_receive_buffer_bytes: Option<usize> = buffer("socket.receive.buffer.bytes"),
        pub socket_listen_backlog: i32 = given.value("socket.listen.backlog.size").int(),
        pub socket_request_max_bytes: usize = given.value("socket.request.max.bytes").int(),
        /// Negative: idle connections stay open.
        pub connections_max_idle_ms: i64 = given.value("connections.max.idle.ms").int(),
        pub connection_limits: ConnectionLimits,
        pub security: SecuritySettings,
        pub quota_windows: QuotaWindows = QuotaWindows::read(&given, "quota.window"),
        /// Those of `controller_mutation_rate`.
        pub controller_quota_windows: QuotaWindows = QuotaWindows::read(&given, "controller.quota.window"),
        pub fetch_max_bytes: usize = given.value("fetch.max.bytes").int(),
        pub fetch_session_slots: usize = given.value("max.incremental.fetch.session.cache.slots").int(),
        pub max_described_partitions: usize = given.value("max.request.partition.size.limit").int(),
        pub retention_check_interval_ms: i64 = given.value("log.retention.check.interval.ms").int(),
        pub cleaner: CleanerSettings = CleanerSettings::build(&given),
        pub recovery_threads: usize = given.value("num.recovery.threads.per.data.dir").int(),
        pub producer_id_expiration_ms: i64 = given.value("producer.id.expiration.ms").int(),
        pub groups: GroupSettings = GroupSettings::build(&given)?,
        pub transactions: TransactionSettings = TransactionSettings::build(&given),
        /// `None`: one shard for each CPU that the process may use.
        pub cores: Option<usize> = optional("spool.cores").map(|cores| cores.int()),
        pin: Option<bool> = given.value("spool.pin").text().parse().ok(),
        pub fetch_path: FetchPath = variant(given.value("spool.fetch.path").text()),
        pub io: IoChoice = variant(given.value("spool.io").text()),
        pub append_path: AppendPath = variant(given.value("spool.append.path").text()),
        pub spin_us: u64 = given.value("spool.spin.us").int(),
        pub is_spin_set: bool = optional("spool.spin.us").is_some(),
        /// For the whole process. `None`: 64 MiB for each shard, plus room for the largest request.
        pub memory_bytes: Option<usize> = optional("spool.memory.bytes").map(|bytes| bytes.int()),
        pub stall_timeout_ms: i64 = given.value("spool.stall.timeout.ms").int(),
        pub disk_reserve_bytes: u64 = given.value("spool.disk.reserve.bytes").int(),
        /// 0: there is no scrub.
        pub scrub_bytes_per_second: u64 = given.value("spool.scrub.bytes.per.second").int(),
        pub max_partitions: usize = given.value("spool.max.partitions").int(),
        /// Host (empty for every interface) and port.
        pub metrics_listener: Option<(String, u16)> = metrics_listener(&given)?,
        pub shard_timeout_ms: i64 = given.value("spool.shard.timeout.ms").int(),
        pub logging: LogSettings = LogSettings::build(&given),
        pub(super) topic_defaults: TopicDefaults = TopicDefaults::new(&given),
        pub(super) given: Given,
    }

    fn build(given: Given, warnings: &mut Vec<String>) -> Result<Self, ConfigError> {
        let node_id = node_id(&given)?;
        let listeners = listeners::build(&given, warnings)?;
        let cluster = ClusterSettings::build(&given, node_id, &listeners, warnings)?;
        let security = SecuritySettings::build(&given, &listeners, &cluster, warnings)?;
        let connection_limits = ConnectionLimits::build(&given, &listeners.clients)?;
        check_retention(&given)?;
        let buffer = |name| given.value(name).unless_negative();
        let optional = |name| given.get(name).map(|(value, _)| value);
    }
}

/// How records travel from a segment to a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum FetchPath {
    Auto,
    Sendfile,
    Splice,
    Mmap,
    Copy,
}

/// What runs a shard's file operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum IoChoice {
    Auto,
    Uring,
    Threads,
}

/// How records are written to a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum AppendPath {
    Uring,
    Pwrite,
}

impl Settings {
    /// Whether shards are pinned. `is_rationed`: a quota allows fewer CPUs than the affinity mask.
    pub fn pins(&self, is_rationed: bool) -> bool {
        self.pin.unwrap_or(!is_rationed)
    }

    /// The names of the environment variables that settings were taken from.
    pub fn variables(&self) -> Vec<&str> {
        self.given.variables().into_iter().collect()
    }

    /// The message without what config providers gave.
    pub fn hide_resolved(&self, message: &str) -> String {
        self.given.resolved().hide(message)
    }
}

fn node_id(given: &Given) -> Result<i32, ConfigError> {
    let node_id = given.value("node.id").int();
    let broker_id = given.get("broker.id").map(|(id, origin)| (id.int(), origin)).filter(|&(id, _)| id != -1);
    match (broker_id, given.get("node.id")) {
        (Some((id, origin)), Some((_, other))) if id != node_id => Err(origin.error(format!(
            "broker.id is {id}, but node.id is {node_id} ({other}); they are one setting, so remove either"
        ))),
        (Some((id, _)), _) => Ok(id),
        (None, _) => Ok(node_id),
    }
}

fn log_dirs(given: &Given, warnings: &mut Vec<String>) -> Result<Vec<PathBuf>, ConfigError> {
    let chosen = ["log.dirs", "log.dir"].into_iter().find_map(|name| Some((name, given.get(name)?)));
    let Some((name, (value, origin))) = chosen else {
        return Ok(vec![given.value("log.dir").to_string().into()]);
    };
    if value.list().is_empty() {
        return Err(origin.error(format!("{name} is empty; name a directory, or remove the setting")));
    }
    for dir in value.list() {
        if dir.starts_with(['"', '\'', '~']) || dir.contains(" #") || dir.contains("${") {
            warnings.push(format!(
                "{origin}: {name} is taken letter for letter as {}: a value has no quotes, comments or variables",
                quoted(dir)
            ));
        }
    }
    Ok(value.list().iter().map(PathBuf::from).collect())
}

fn metrics_listener(given: &Given) -> Result<Option<(String, u16)>, ConfigError> {
    match given.text("spool.metrics.listener") {
        None | Some(("off", _)) => Ok(None),
        Some((text, origin)) => listeners::split_host_port(text).map(Some).ok_or_else(|| {
            origin.error(format!("spool.metrics.listener is {}, but must be host:port", quoted(text)))
        }),
    }
}

/// Whoever writes 0 here probably means "no limit", and would lose every record. Kafka refuses it too.
fn check_retention(given: &Given) -> Result<(), ConfigError> {
    match given.resolve("log.retention.ms") {
        Some((value, name, origin)) if value.int::<i64>() == 0 => Err(origin
            .error(format!("{name} is 0, which would delete every record at once; -1 keeps them for ever"))),
        _ => Ok(()),
    }
}
