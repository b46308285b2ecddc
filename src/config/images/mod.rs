//! Settings from environment variables, by the rules of Kafka's container images.
//!
//! Most variables are one setting each (`variables`). The others are read by an image's start script, which makes
//! settings of them: Apache's and Confluent's (`secrets`), Bitnami's (`bitnami`), and the options for Java (`java`).
//! Like the scripts, those look at TLS and SASL only if a listener has it.

mod bitnami;
mod java;
mod secrets;
#[cfg(test)]
mod tests;
mod variables;

use std::path::Path;

pub(super) use bitnami::ImageUsers;
pub(super) use java::JavaProperties;
pub use java::java_truststore;
pub(super) use variables::Variables;
pub use variables::is_broker_variable;

use super::host::Host;
use super::listeners::Protocol;
use super::message::{ConfigError, Origin};
use super::properties::{Entry, last};
use super::value::list_items;

/// Where Apache's image looks for a mounted file.
const APACHE_SETTINGS: &str = "/mnt/shared/config/server.properties";

/// What an image's start script adds to the settings.
#[derive(Default)]
pub(super) struct Added {
    /// None is for a setting that an override has.
    pub entries: Vec<Entry>,
    pub users: Option<ImageUsers>,
}

/// `file` is what spool was started with, and `entries` are all that were given.
pub(super) fn start_script(
    variables: &Variables,
    file: Option<&[u8]>,
    entries: &[Entry],
    host: &dyn Host,
    warnings: &mut Vec<String>,
) -> Result<Added, ConfigError> {
    let mut script =
        Script { variables, host, given: entries, listeners: listeners(entries), added: Added::default() };
    let of_bitnami = match variables.is_bitnami() {
        true => bitnami::find_file(&script, "server.properties")?,
        false => None,
    };
    if let Some(origin) = variables.first_origin() {
        check_mounted_file(of_bitnami.as_deref().unwrap_or(APACHE_SETTINGS.as_ref()), file, &origin, host)?;
    }
    if of_bitnami.is_none() {
        script.added.entries.extend(implied_listeners(entries));
    }
    secrets::apply(&mut script, warnings)?;
    java::apply(&mut script, warnings)?;
    if variables.is_bitnami() {
        bitnami::apply(&mut script, of_bitnami.as_deref(), warnings)?;
    }
    Ok(script.added)
}

struct Script<'a> {
    variables: &'a Variables,
    host: &'a dyn Host,
    given: &'a [Entry],
    /// Those that the node opens or dials, by name in capitals.
    listeners: Vec<(String, Protocol)>,
    added: Added,
}

impl Script<'_> {
    fn has_tls(&self) -> bool {
        self.listeners.iter().any(|(_, protocol)| protocol.has_tls())
    }

    fn has_sasl(&self) -> bool {
        self.listeners.iter().any(|(_, protocol)| protocol.has_sasl())
    }

    fn find(&self, key: &str) -> Option<&Entry> {
        last(&self.added.entries, key).or(last(self.given, key))
    }

    fn has_any(&self, keys: &[&str]) -> bool {
        keys.iter().any(|key| self.find(key).is_some())
    }

    /// Whether [`Self::set`] would have an effect.
    fn may_set(&self, key: &str) -> bool {
        self.find(key).is_none_or(|entry| matches!(entry.origin, Origin::File { .. }))
    }

    /// Wins over the file, as any variable does, and loses to the setting's own variable.
    fn set(&mut self, key: &str, value: impl Into<String>, origin: &Origin) {
        if self.may_set(key) {
            self.replace(key, value, origin);
        }
    }

    /// Wins over the setting's own variable too.
    fn replace(&mut self, key: &str, value: impl Into<String>, origin: &Origin) {
        self.added.entries.push(Entry { key: key.into(), value: value.into(), origin: origin.clone() });
    }

    fn set_default(&mut self, key: &str, value: impl Into<String>, origin: &Origin) {
        if self.find(key).is_none() {
            self.set(key, value, origin);
        }
    }
}

/// This reads the listeners leniently. `listeners::build` reports the errors.
fn listeners(entries: &[Entry]) -> Vec<(String, Protocol)> {
    let items = |key| last(entries, key).into_iter().flat_map(|entry| list_items(&entry.value));
    let addressed = items("listeners").chain(items("advertised.listeners"));
    let names = addressed
        .filter_map(|item| Some(item.split_once("://")?.0))
        .chain(items("controller.listener.names"));
    let with_protocol = |name: &str| {
        let mut map = items("listener.security.protocol.map").filter_map(|item| item.split_once(':'));
        let mapped = map.find(|(mapped, _)| mapped.trim().eq_ignore_ascii_case(name));
        Some((name.to_ascii_uppercase(), Protocol::parse(mapped.map_or(name, |(_, protocol)| protocol))?))
    };
    names.filter_map(with_protocol).collect()
}

/// The image would have read this file, which may be all that secures the broker.
fn check_mounted_file(
    path: &Path,
    file: Option<&[u8]>,
    origin: &Origin,
    host: &dyn Host,
) -> Result<(), ConfigError> {
    if host.real_path(path).is_err() || host.read(path).is_ok_and(|mounted| Some(&mounted[..]) == file) {
        return Ok(());
    }
    Err(origin.error(format!(
        "this is a variable of Kafka's image, which also reads {path:?}, but spool was not given that file; run \
         `spool serve {}`, or remove it",
        path.display().to_string().escape_debug()
    )))
}

/// In Kafka's image, a broker that is only told what to advertise listens on those ports of every interface.
fn implied_listeners(entries: &[Entry]) -> Option<Entry> {
    let advertised =
        last(entries, "advertised.listeners").filter(|entry| matches!(entry.origin, Origin::Variable(_)))?;
    if ["listeners", "host.name", "port"].into_iter().any(|key| last(entries, key).is_some()) {
        return None;
    }
    let listener = |item: &str| {
        let ((name, _), (_, port)) = (item.split_once("://")?, item.rsplit_once(':')?);
        Some(format!("{name}://:{}", port.parse::<u16>().ok()?))
    };
    let listeners: Vec<_> = list_items(&advertised.value).map(listener).collect::<Option<_>>()?;
    let (key, origin) = ("listeners".to_owned(), advertised.origin.clone());
    (!listeners.is_empty()).then(|| Entry { key, value: listeners.join(","), origin })
}
