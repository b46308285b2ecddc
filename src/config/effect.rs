//! Changes to settings that have no effect in spool.
//!
//! There is one rule. Such a setting is checked, stored and described like any other, so that a tool can copy a
//! topic's settings, and the reply to the change names it. Kafka's tools show nothing of a reply that succeeds, so a
//! change is refused if someone would then count on protection that spool does not give.

use std::fmt;

use super::settings::Settings;
use super::value::{Overrides, list_items};
use super::{group_table, table};

const SEPARATOR: &str = " has no effect: ";

/// A setting that was given a value and does nothing, and why.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct NoEffect {
    pub name: String,
    pub reason: String,
}

impl NoEffect {
    /// DescribeConfigs gives the reason as a last synonym of this name, since Kafka's tools print synonyms.
    pub const SYNONYM: &str = "spool.no.effect";

    pub fn on_topic(name: &str) -> Option<Self> {
        table::for_topic(name)?.no_effect(name)
    }

    pub fn on_group(name: &str) -> Option<Self> {
        group_table::find(name)?.setting.no_effect(name)
    }

    pub fn on_broker(name: &str, settings: &Settings) -> Option<Self> {
        settings.changeable_here(name)?.no_effect(name)
    }

    /// The `error_message` of a reply that succeeds, with a line for each.
    pub fn to_message(all: &[Self]) -> Option<String> {
        (!all.is_empty()).then(|| Vec::from_iter(all.iter().map(Self::to_string)).join("\n"))
    }

    pub fn from_message(message: Option<&str>) -> Vec<Self> {
        let parts = message.into_iter().flat_map(str::lines).filter_map(|line| line.split_once(SEPARATOR));
        parts.map(|(name, reason)| Self { name: name.to_owned(), reason: reason.to_owned() }).collect()
    }
}

impl fmt::Display for NoEffect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{SEPARATOR}{}", self.name, self.reason)
    }
}

impl Settings {
    /// Refuses to give a topic remote storage with a local retention. What was stored so before may stay, and does not
    /// stand in the way of other changes.
    pub fn check_topic_protection(&self, before: &Overrides, after: &Overrides) -> Result<(), String> {
        /// The local retention that means "the same as the whole retention".
        const WHOLE: i64 = -2;
        let local_limits = |overrides: &Overrides| {
            let value = |name| self.topic_defaults.resolve(name, overrides).0;
            let limits =
                ["local.retention.ms", "local.retention.bytes"].map(|name| (name, value(name).int()));
            let is_tiered = value("remote.storage.enable").bool();
            Vec::from_iter(limits.into_iter().filter(|&(_, limit): &(_, i64)| is_tiered && limit != WHOLE))
        };
        let earlier = local_limits(before);
        match local_limits(after).into_iter().find(|limit| !earlier.contains(limit)) {
            None => Ok(()),
            Some((name, _)) => Err(format!(
                "remote.storage.enable=true with {name} cannot be honoured: spool lacks tiered storage, so no record \
                 would be copied elsewhere, and all would stay on the brokers' disks; leave remote.storage.enable out \
                 (in MirrorMaker, by config.properties.exclude)"
            )),
        }
    }
}

/// The same for a broker. Changes to TLS and SASL never come this far, since they are not among those that may change.
pub fn check_broker_protection(before: &Overrides, after: &Overrides) -> Result<(), String> {
    const CORDONED: &str = "cordoned.log.dirs";
    let is_set = after.get(CORDONED).is_some_and(|dirs| list_items(dirs).next().is_some());
    if is_set && after.get(CORDONED) != before.get(CORDONED) {
        return Err(format!(
            "{CORDONED} cannot be honoured: new partitions would still go to those directories; move the broker's \
             replicas away with spool cluster drain, and take the directories out of log.dirs"
        ));
    }
    Ok(())
}
