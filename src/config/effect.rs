//! Changes to settings that have no effect in spool.
//!
//! There is one rule. Such a setting is checked, stored and described like any other, so that a tool can copy a
//! topic's settings, and the reply to the change names it.

use std::fmt;

use super::settings::Settings;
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
