//! Settings: one table, and everything that is read from it.
//!
//! `table` lists each setting that spool knows. A `server.properties` file, `KAFKA_*` variables, `--override`
//! flags and the changes made while a broker runs are checked against it to give [`Settings`]; a topic's
//! overrides are checked against it to give [`TopicSettings`]; DescribeConfigs and `docs/settings.md` are made
//! from it. Nothing here reads a clock, and all I/O goes through a [`Host`].

mod alone;
mod cleaner;
mod client;
mod cluster;
mod cluster_id;
mod connections;
mod declare;
mod describe;
mod dynamic;
mod edit;
mod effect;
mod given;
mod group_overrides;
mod group_table;
mod groups;
mod host;
mod ignored;
mod images;
mod jaas;
mod java_pattern;
mod level;
mod listeners;
mod logging;
mod logins;
mod message;
mod oauth;
mod properties;
mod providers;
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

use std::collections::BTreeMap;

pub use cleaner::CleanerSettings;
pub use client::ClientSecurity;
pub use cluster::ClusterSettings;
pub use cluster_id::{ClusterId, parse_id};
pub use describe::{Described, describe_internal_of_topic, describe_topic};
pub use dynamic::{check_broker_overrides, level_of_broker_setting};
pub use edit::Edit;
pub use effect::NoEffect;
pub use group_overrides::{ConsumerTiming, check_group_overrides};
pub use groups::GroupSettings;
pub use host::Host;
pub use images::{is_broker_variable, java_truststore};
pub use java_pattern::JavaPattern;
pub use level::Level;
pub use listeners::{Listener, is_loopback_address, join_host_port};
pub use logging::LogSettings;
pub use logins::client_entry;
pub use message::{ConfigError, may_be_secret, quoted};
pub use oauth::{
    ClientCredentials, HttpEndpoint, JWKS_URL, Location, TOKEN_URL, TokenLogin, TokenSource, TokenValidation,
    is_extension,
};
pub use quotas::QuotaWindows;
pub use replication::throttled_sides;
pub use sasl::{ClientLogin, Login, MAX_LOGIN_FRAME_BYTES, Mechanism};
pub use secret::Secret;
pub use security::{ClientAuth, Offer, Protection, SecuritySettings};
pub use settings::{AppendPath, FetchPath, IoChoice, Settings};
pub use tls::{StoreSource, TlsSettings};
pub use topic::{Compression, MinIsr, TopicOverrides, TopicSettings, check_topic_overrides};
pub use transactions::TransactionSettings;
pub use value::{Overrides, choice_name};

/// As [`load_all`], without an environment.
#[cfg(any(test, fuzzing))]
pub fn load(
    file: Option<(&str, &[u8])>,
    overrides: &[String],
) -> Result<(Settings, Vec<String>), ConfigError> {
    load_all(file, &host::FakeHost::default(), overrides)
}

/// Reads the settings from a properties file (its name, for messages, and its bytes), from environment
/// variables, and from `key=value` overrides. The later win. Also returns the warnings that the operator
/// should see.
pub fn load_all(
    file: Option<(&str, &[u8])>,
    host: &dyn Host,
    overrides: &[String],
) -> Result<(Settings, Vec<String>), ConfigError> {
    let mut warnings = Vec::new();
    let mut entries = match file {
        Some((name, bytes)) => properties::parse(name, bytes)?,
        None => Vec::new(),
    };
    let variables = images::Variables::parse(host.variables(), &mut warnings)?;
    entries.extend_from_slice(variables.settings());
    for text in overrides {
        entries.push(properties::parse_override(text)?);
    }
    let providers = providers::Providers::take(&mut entries, host, &mut warnings)?;
    let resolved = providers.resolve(&mut entries, given::has_effect)?;
    let mut build = || {
        let added =
            images::start_script(&variables, file.map(|(_, bytes)| bytes), &entries, host, &mut warnings)?;
        entries.extend(added.entries);
        let jaas_file = properties::last(&entries, logins::JAAS_FILE).filter(|entry| !entry.value.is_empty());
        let logins = logins::Logins {
            file: jaas_file.map(|entry| logins::JaasFile::read(&entry.value, host)),
            image: added.users,
        };
        let given = given::Given::check(entries.clone(), logins, resolved.clone(), &mut warnings)?;
        let settings = Settings::build(given, &mut warnings)?;
        alone::check(&entries, &settings, &mut warnings).map(|()| settings)
    };
    let settings = build().map_err(|error| error.rewritten(|problem| resolved.hide(problem)))?;
    Ok((settings, warnings.iter().map(|warning| resolved.hide(warning)).collect()))
}

/// A client's file, with its placeholders resolved. Of two entries with one key, the later wins.
pub fn read_properties(
    name: &str,
    bytes: &[u8],
    host: &dyn Host,
) -> Result<BTreeMap<String, String>, ConfigError> {
    const PREFIXES: [&str; 6] = ["security.", "ssl.", "sasl.", "bootstrap.", "client.", "group."];
    let mut entries = properties::parse(name, bytes)?;
    let has_effect = |key: &str| PREFIXES.iter().any(|start| key.starts_with(start));
    providers::Providers::take(&mut entries, host, &mut Vec::new())?.resolve(&mut entries, has_effect)?;
    entries.retain(|entry| entry.key != "config.providers");
    Ok(entries.into_iter().map(|entry| (entry.key, entry.value)).collect())
}
