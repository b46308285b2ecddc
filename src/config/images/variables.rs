//! What each variable's name means.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use super::{bitnami, secrets};
use crate::config::message::{ConfigError, Origin};
use crate::config::properties::{self, Entry};

const PREFIX: &str = "KAFKA_";
const CLUSTER_ID: &str = "CLUSTER_ID";

/// Whether a broker takes settings from the variable of this name.
pub fn is_broker_variable(name: &OsStr) -> bool {
    name == CLUSTER_ID || name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
}

/// A broker's variables, sorted by what they mean.
#[derive(Default)]
pub struct Variables {
    /// Those that are one setting each. The later win.
    settings: Vec<Entry>,
    /// Those that a start script reads, by their whole names. None is empty.
    for_scripts: BTreeMap<String, String>,
    is_bitnami: bool,
}

impl Variables {
    pub fn parse(
        mut all: Vec<(OsString, OsString)>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, ConfigError> {
        all.retain(|(name, _)| is_broker_variable(name));
        // In Bitnami's image too, KAFKA_NAME wins over KAFKA_CFG_NAME.
        all.sort_by_key(|(name, _)| (!name.as_encoded_bytes().starts_with(b"KAFKA_CFG_"), name.clone()));
        let mut variables = Self::default();
        for (name, value) in &all {
            let (name, lossy) = (name.to_string_lossy(), value.to_string_lossy());
            let origin = Origin::Variable(name.as_ref().into());
            let text = value.to_str().ok_or_else(|| origin.error("its value is not UTF-8"));
            let meaning = match name.strip_prefix(PREFIX) {
                None => Meaning::Setting("spool.cluster.id".to_owned()),
                Some(rest) => meaning(rest, &lossy),
            };
            match meaning {
                Meaning::Setting(key) if name != CLUSTER_ID || !lossy.trim().is_empty() => {
                    variables.is_bitnami |= name.starts_with("KAFKA_CFG_");
                    let value = properties::parse_value(text?, &origin)?;
                    variables.settings.push(Entry { key, value, origin });
                }
                _ if lossy.trim().is_empty() => {}
                Meaning::ForScript { is_bitnami } => {
                    variables.is_bitnami |= is_bitnami;
                    variables.for_scripts.insert(name.to_string(), text?.trim().to_owned());
                }
                Meaning::Ignored(why) => warnings.push(format!("{origin} is ignored: {why}")),
                Meaning::Refused(why) => return Err(origin.error(why)),
                Meaning::Setting(_) | Meaning::Foreign => {}
            }
        }
        let is_stray =
            |name: &String, _: &mut String| !variables.is_bitnami && bitnami::reads(&name[PREFIX.len()..]);
        for (name, _) in variables.for_scripts.extract_if(.., is_stray) {
            warnings.push(format!(
                "{name} is ignored: it counts only in Bitnami's manner, beside KAFKA_CFG_ variables"
            ));
        }
        Ok(variables)
    }

    pub fn settings(&self) -> &[Entry] {
        &self.settings
    }

    /// Whether any of them belongs to Bitnami's image, whose defaults then hold.
    pub(super) fn is_bitnami(&self) -> bool {
        self.is_bitnami
    }

    pub(super) fn first_origin(&self) -> Option<Origin> {
        let for_script = self.for_scripts.keys().next().map(|name| Origin::Variable(name.as_str().into()));
        self.settings.first().map(|entry| entry.origin.clone()).or(for_script)
    }

    /// `name` is without `KAFKA_`.
    pub(super) fn for_script(&self, name: &str) -> Option<(&str, Origin)> {
        let name = format!("{PREFIX}{name}");
        self.for_scripts.get(&name).map(|value| (value.as_str(), Origin::Variable(name.into())))
    }

    /// Each with `KAFKA_`, and without.
    pub(super) fn names_for_scripts(&self) -> impl Iterator<Item = (&str, &str)> {
        self.for_scripts.keys().map(|name| (name.as_str(), &name[PREFIX.len()..]))
    }
}

enum Meaning {
    Setting(String),
    ForScript {
        is_bitnami: bool,
    },
    /// It was set for some other program, and asks nothing of a broker.
    Foreign,
    /// It asks for something that spool does in another way.
    Ignored(&'static str),
    /// It asks for something that spool cannot do, and must not start without.
    Refused(&'static str),
}

/// `name` is without its prefix.
fn meaning(name: &str, value: &str) -> Meaning {
    let words: Vec<_> = name.split('_').collect();
    let key = |name: &str| name.to_lowercase().replace('_', ".").replace("...", "-").replace("..", "_");
    match words[..] {
        _ if is_service_link(&words, value) => Meaning::Foreign,
        _ if secrets::reads(name) => Meaning::ForScript { is_bitnami: false },
        _ if bitnami::reads(name) => Meaning::ForScript { is_bitnami: bitnami::is_only_its(name) },
        ["HOME" | "VERSION" | "LIBS" | "DEBUG"] | [.., "OPTS"] | ["TOOLS", "LOG4J", ..] => Meaning::Foreign,
        // Bitnami's, for its choice of mode and for the files that it writes for Kafka's tools.
        ["ENABLE", "KRAFT"]
        | ["KRAFT" | "ZOOKEEPER", "BOOTSTRAP", "SCRAM", "USERS"]
        | ["SKIP", "KRAFT", "STORAGE", "INIT"]
        | ["CLIENT", "LISTENER"]
        | ["CLIENT", "LISTENER", "NAME"]
        | ["CLIENT", "SASL", "MECHANISM"] => Meaning::Foreign,
        ["JMX", ..] => Meaning::Ignored("spool has no JVM (metrics are at spool.metrics.listener)"),
        ["LOG4J", ..] => Meaning::Ignored("spool has no Log4j (its own settings start with spool.log.)"),
        ["INITIAL", "CONTROLLERS"] => {
            Meaning::Ignored("the controllers that the quorum's settings name found the cluster")
        }
        [.., "ID" | "VOTERS", "COMMAND"] => Meaning::Refused(
            "spool runs no commands; set the variable without _COMMAND to what this one prints",
        ),
        ["TLS", ..] if name.contains("AUTH") => Meaning::Refused(
            "spool does not know this variable, which may ask for protection; it has KAFKA_TLS_TYPE, \
             KAFKA_TLS_TRUSTSTORE_FILE, KAFKA_TLS_CLIENT_AUTH and KAFKA_TLS_<LISTENER>_CLIENT_AUTH",
        ),
        ["CFG", _, ..] => {
            let key = key(&words[1..].join("_"));
            Meaning::Setting(key.replace("sasl.ssl", "sasl_ssl").replace("sasl.plaintext", "sasl_plaintext"))
        }
        _ => Meaning::Setting(key(name)),
    }
}

/// Kubernetes gives each pod such variables for every service whose name starts with `kafka`.
fn is_service_link(words: &[&str], value: &str) -> bool {
    let is_protocol =
        |word: &str| ["tcp", "udp", "sctp"].iter().any(|known| known.eq_ignore_ascii_case(word));
    let is_port = |w: &[&str]| w[0] == "PORT" && w[1].parse::<u16>().is_ok() && is_protocol(w[2]);
    words.windows(2).any(|pair| matches!(pair, ["SERVICE", "HOST" | "PORT"]))
        || words.windows(3).any(is_port)
        || (words.ends_with(&["PORT"])
            && value.split_once("://").is_some_and(|(scheme, _)| is_protocol(scheme)))
}
