//! Settings: one table, and everything that is read from it.
//!
//! `table` lists each setting that spool knows. A `server.properties` file, `KAFKA_*` variables, `--override`
//! flags and the changes made while a broker runs are checked against it to give [`Settings`]; a topic's
//! overrides are checked against it to give [`TopicSettings`]; DescribeConfigs and `docs/settings.md` are made
//! from it. Nothing here does I/O or reads a clock.

mod alone;
mod cleaner;
mod client;
mod cluster;
mod connections;
mod describe;
mod dynamic;
mod edit;
mod effect;
mod environment;
mod given;
mod group_overrides;
mod group_table;
mod groups;
mod ignored;
mod jaas;
mod level;
mod listeners;
mod logging;
mod message;
mod properties;
mod quotas;
#[cfg(test)]
mod reference;
mod refusals;
mod replication;
mod sasl;
mod secret;
mod security;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod tls;
mod topic;
mod transactions;
mod value;

pub use cleaner::CleanerSettings;
pub use client::ClientSecurity;
pub use cluster::{ClusterSettings, parse_id};
pub use describe::{Described, describe_internal_of_topic, describe_topic};
pub use dynamic::{check_broker_overrides, level_of_broker_setting};
pub use edit::Edit;
pub use effect::{NoEffect, check_broker_protection};
pub use environment::is_broker_variable;
pub use group_overrides::{ConsumerTiming, check_group_overrides};
pub use groups::GroupSettings;
pub use level::Level;
pub use listeners::{Listener, is_loopback_address, join_host_port};
pub use logging::LogSettings;
pub use message::{ConfigError, may_be_secret, quoted};
pub use properties::read_properties;
pub use quotas::QuotaWindows;
pub use replication::throttled_sides;
pub use sasl::{Login, Mechanism};
pub use secret::Secret;
pub use security::{ClientAuth, Offer, Protection, SecuritySettings};
pub use settings::{AppendPath, FetchPath, Settings};
pub use tls::{StoreSource, TlsSettings};
pub use topic::{Compression, MinIsr, TopicOverrides, TopicSettings, check_topic_overrides};
pub use transactions::TransactionSettings;
pub use value::Overrides;

/// As [`load_all`], without an environment.
#[cfg(any(test, fuzzing))]
pub fn load(
    file: Option<(&str, &[u8])>,
    overrides: &[String],
) -> Result<(Settings, Vec<String>), ConfigError> {
    load_all(file, &[], overrides)
}

/// Reads the settings from a properties file (its name, for messages, and its bytes), from environment
/// variables, and from `key=value` overrides. The later win. Also returns the warnings that the operator
/// should see.
pub fn load_all(
    file: Option<(&str, &[u8])>,
    variables: &[(std::ffi::OsString, std::ffi::OsString)],
    overrides: &[String],
) -> Result<(Settings, Vec<String>), ConfigError> {
    let mut warnings = Vec::new();
    let mut entries = match file {
        Some((name, bytes)) => properties::parse(name, bytes)?,
        None => Vec::new(),
    };
    entries.extend(environment::parse(variables, &mut warnings)?);
    for text in overrides {
        entries.push(properties::parse_override(text)?);
    }
    entries.extend(environment::implied_listeners(&entries));
    let ignored_peers = alone::IgnoredPeers::find(&entries, variables);
    let given = given::Given::check(entries, &mut warnings)?;
    let settings = Settings::build(given, &mut warnings)?;
    ignored_peers.check(&settings, &mut warnings)?;
    Ok((settings, warnings))
}
