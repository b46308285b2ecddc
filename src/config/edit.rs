//! Edits to the settings of a topic, a broker or a group, as IncrementalAlterConfigs gives them.

use indexmap::IndexSet;

use super::dynamic::changeable;
use super::group_table;
use super::message::quoted_name;
use super::table::{self, Setting};
use super::value::{Kind, Overrides, list_items};

/// The longest text that the protocol can carry.
const MAX_VALUE_BYTES: usize = i16::MAX as usize;

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    Set(String),
    Delete,
    /// Adds to a list the items that it lacks.
    Append(String),
    Subtract(String),
}

impl Edit {
    /// The error is the message for `INVALID_CONFIG`. The result is still to be checked.
    pub fn apply_to_topic(self, name: String, overrides: &mut Overrides) -> Result<(), String> {
        self.apply(table::for_topic(&name).copied(), name, overrides)
    }

    /// Like [`Self::apply_to_topic`].
    pub fn apply_to_broker(self, name: String, overrides: &mut Overrides) -> Result<(), String> {
        self.apply(changeable(&name).or(table::for_broker(&name).copied()), name, overrides)
    }

    /// Like [`Self::apply_to_topic`].
    pub fn apply_to_group(self, name: String, overrides: &mut Overrides) -> Result<(), String> {
        self.apply(group_table::find(&name).map(|row| row.setting), name, overrides)
    }

    fn apply(self, setting: Option<Setting>, name: String, overrides: &mut Overrides) -> Result<(), String> {
        let (text, is_append) = match self {
            Self::Set(text) => {
                overrides.insert(name, text);
                return Ok(());
            }
            Self::Delete => {
                overrides.remove(&name);
                return Ok(());
            }
            Self::Append(text) => (text, true),
            Self::Subtract(text) => (text, false),
        };
        let Some(Setting { kind: Kind::List | Kind::AnyOf(_) | Kind::Replicas, default, .. }) = setting
        else {
            return Err(format!("{} is no list, so it has no items to add or take away", quoted_name(&name)));
        };
        // As in Kafka, an unset list starts from the built-in default, and not from an inherited value.
        let before = overrides.get(&name).map(String::as_str).or(default).unwrap_or_default();
        let (before, given): (IndexSet<_>, IndexSet<_>) =
            (list_items(before).collect(), list_items(&text).collect());
        let after = Vec::from_iter(if is_append { &before | &given } else { &before - &given }).join(",");
        if after.len() > MAX_VALUE_BYTES {
            return Err(format!("{name} may be {MAX_VALUE_BYTES} bytes long"));
        }
        overrides.insert(name, after);
        Ok(())
    }
}
