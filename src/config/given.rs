//! What the operator set: entries checked against the table, with a warning for each that does nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;
use std::sync::Arc;

use super::describe::Source;
use super::ignored::{self, is_plain_name};
use super::logins::Logins;
use super::message::{ConfigError, Origin, closest, quoted_name};
use super::properties::Entry;
use super::providers::Resolved;
use super::table::{self, Scope, Setting, TABLE};
use super::value::Value;
use super::{refusals, security};

pub(super) type Layer = BTreeMap<String, (Value, Origin)>;

/// Checked values by their names in the table. Those of one listener have its prefix.
#[derive(Clone, Debug, Default)]
pub(super) struct Given {
    at_start: Layer,
    /// Changed since, for every broker and for this one. These may have names that the table lacks.
    cluster: Layer,
    own: Layer,
    logins: Arc<Logins>,
    resolved: Arc<Resolved>,
}

/// The table's row for a key, which may be one listener's.
pub(super) fn row(key: &str) -> Option<&'static Setting> {
    security::for_listener(&key.to_ascii_lowercase()).or(table::for_broker(key))
}

/// Whether a broker looks at the value of this key.
pub(super) fn has_effect(key: &str) -> bool {
    row(key).is_some()
}

impl Given {
    pub(super) fn check(
        entries: Vec<Entry>,
        logins: Logins,
        resolved: Resolved,
        warnings: &mut Vec<String>,
    ) -> Result<Self, ConfigError> {
        let mut values = BTreeMap::new();
        for (Entry { key, value, origin }, replaced) in last_of_each(entries) {
            let of_listener = security::for_listener(&key.to_ascii_lowercase());
            let key = if of_listener.is_some() { key.to_ascii_lowercase() } else { key };
            refusals::check_plug_in(&key, &value).map_err(|problem| origin.error(problem))?;
            let Some(setting) = of_listener.or(table::for_broker(&key)) else {
                refusals::check_misnamed(&key, &value).map_err(|problem| origin.error(problem))?;
                warnings.push(format!("{origin}: {}", why_ignored(&key)));
                continue;
            };
            let value =
                setting.kind.parse(&value).map_err(|problem| origin.error(format!("{key} {problem}")))?;
            if let Some(earlier) = replaced {
                warnings
                    .push(format!("{origin}: {key} is set again, which replaces the value from {earlier}"));
            }
            if !setting.honoured {
                warnings.push(format!("{origin}: {key} is ignored: {}", setting.meaning));
            }
            values.insert(key, (value, origin));
        }
        Ok(Self { at_start: values, logins: logins.into(), resolved: resolved.into(), ..Self::default() })
    }

    pub(super) fn with_changes(&self, cluster: Layer, own: Layer) -> Self {
        Self { cluster, own, ..self.clone() }
    }

    pub(super) fn logins(&self) -> &Logins {
        &self.logins
    }

    pub(super) fn resolved(&self) -> &Resolved {
        &self.resolved
    }

    /// The environment variables that settings were taken from.
    pub(super) fn variables(&self) -> BTreeSet<&str> {
        let origins = self.at_start.values().map(|(_, origin)| origin);
        origins
            .filter_map(|from| if let Origin::Variable(name) = from { Some(&**name) } else { None })
            .collect()
    }

    pub(super) fn changed_names(&self) -> impl Iterator<Item = &str> {
        self.own.keys().chain(self.cluster.keys()).map(String::as_str).collect::<BTreeSet<_>>().into_iter()
    }

    pub(super) fn names_at_start(&self) -> impl Iterator<Item = (&str, &Origin)> {
        self.at_start.iter().map(|(name, (_, origin))| (name.as_str(), origin))
    }

    /// The text that a name was given at start, even if it is a secret.
    pub(super) fn revealed(&self, name: &str) -> Option<(String, &Origin)> {
        self.at_start.get(name).map(|(value, origin)| match value {
            Value::Secret(secret) => (secret.reveal().to_owned(), origin),
            plain => (plain.to_string(), origin),
        })
    }

    /// Each value that this very name was given, the one in force first.
    pub(super) fn layers(&self, name: &str) -> impl Iterator<Item = (&Value, Source)> {
        [(&self.own, Source::Broker), (&self.cluster, Source::Cluster), (&self.at_start, Source::Start)]
            .into_iter()
            .filter_map(move |(layer, source)| Some((&layer.get(name)?.0, source)))
    }

    /// The value and its origin, if the operator set this very name.
    pub(super) fn get(&self, name: &str) -> Option<(&Value, &Origin)> {
        debug_assert!(TABLE.iter().any(|setting| setting.name == name), "{name} is not in the table");
        [&self.own, &self.cluster, &self.at_start]
            .iter()
            .find_map(|layer| layer.get(name))
            .map(|(value, origin)| (value, origin))
    }

    /// The value that the operator set, under this name or one that stands in for it, and that name.
    pub(super) fn resolve<'a>(&self, name: &'a str) -> Option<(Value, &'a str, &Origin)> {
        if let Some((value, origin)) = self.get(name) {
            return Some((value.clone(), name, origin));
        }
        TABLE.iter().find_map(|setting| match setting.scope {
            Scope::Fallback { of, factor } if of == name => {
                let (value, origin) = self.get(setting.name)?;
                // -1 means "unlimited" in every unit.
                Some((Value::Int((value.int::<i64>() * factor).max(-1)), setting.name, origin))
            }
            _ => None,
        })
    }

    /// The value in force for a setting that has a default.
    pub(super) fn value(&self, name: &str) -> Value {
        let default =
            || table::for_broker(name).and_then(Setting::default_value).expect("the table has a default");
        self.resolve(name).map_or_else(default, |(value, ..)| value)
    }

    /// The value of a text without a default; `None` if it is empty.
    pub(super) fn text(&self, name: &str) -> Option<(&str, &Origin)> {
        self.get(name).map(|(value, origin)| (value.text(), origin)).filter(|(text, _)| !text.is_empty())
    }

    /// Where the first of `names` that is set comes from, for an error that involves them all.
    pub(super) fn origin_of(&self, names: &[&str]) -> &Origin {
        names.iter().find_map(|name| self.get(name)).map_or(&Origin::Override, |(_, origin)| origin)
    }

    /// The items of a list without a default; `None` if there are none.
    pub(super) fn list(&self, name: &str) -> Option<(&[String], &Origin)> {
        self.get(name).map(|(value, origin)| (value.list(), origin)).filter(|(items, _)| !items.is_empty())
    }

    /// Two values, of which the first must be at least `gap` below the second.
    pub(super) fn ordered(&self, low: &str, high: &str, gap: i32) -> Result<(i32, i32), ConfigError> {
        let (first, second): (i32, i32) = (self.value(low).int(), self.value(high).int());
        if first > second - gap {
            let problem = format!("{low} is {first}, which is too high for {high} of {second}");
            return Err(self.origin_of(&[low, high]).error(problem));
        }
        Ok((first, second))
    }
}

/// The last entry for each key, in order, with the origin of an entry that it replaced by what looks like
/// an oversight. Replacing a line of the file is what variables and `--override` are for, so that does not count.
fn last_of_each(entries: Vec<Entry>) -> impl Iterator<Item = (Entry, Option<Origin>)> {
    let mut positions = BTreeMap::new();
    let mut kept: Vec<Option<(Entry, Option<Origin>)>> = Vec::new();
    for entry in entries {
        let replaced = positions
            .insert(entry.key.clone(), kept.len())
            .and_then(|position| kept[position].take())
            .map(|(earlier, _)| earlier.origin)
            .filter(|earlier| discriminant(earlier) == discriminant(&entry.origin));
        kept.push(Some((entry, replaced)));
    }
    kept.into_iter().flatten()
}

fn why_ignored(key: &str) -> String {
    let shown = if is_plain_name(key) { key.to_owned() } else { quoted_name(key) };
    if let Some(setting) = table::for_topic(key) {
        return match setting.broker_name() {
            Some(name) => format!("{key} is ignored: it is a topic's setting; did you mean {name}?"),
            None => format!("{key} is ignored: it can be set only on a topic"),
        };
    }
    if key.starts_with("listener.name.") && key.contains(".scram.sha.") {
        return format!(
            "{shown} is ignored: the mechanism has dashes, each of which is ___ in a variable's name"
        );
    }
    // What follows the second word would be a setting, if the first two were one listener's name.
    let joined = key.strip_prefix("listener.name.").map(|rest| rest.replacen('.', "_", 1));
    if joined.is_some_and(|rest| has_effect(&format!("listener.name.{rest}"))) {
        return format!(
            "{shown} is ignored: in a variable's name, write __ for an underscore in the listener's name, and ___ for \
             a dash"
        );
    }
    if let Some(reason) = ignored::reason(key) {
        return format!("{shown} is ignored: {reason}");
    }
    match closest(key, TABLE.iter().filter_map(Setting::broker_name).chain(ignored::names())) {
        Some(name) => format!("{shown} is ignored: there is no such setting; did you mean {name}?"),
        None if is_plain_name(key) => format!("{key} is ignored: there is no such setting"),
        // The rest of a JAAS entry or a PEM key, after a missing backslash, arrives here as a key.
        None => "this is ignored: it names no setting (and is not repeated here, in case it is a secret)"
            .to_owned(),
    }
}
