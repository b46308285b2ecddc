//! Settings as DescribeConfigs gives them: each with its value, its source, and the values that it hides.

use std::borrow::Cow;

use super::dynamic::changeable;
use super::effect::NoEffect;
use super::group_table::{GROUP_TABLE, GroupSetting};
use super::settings::Settings;
use super::table::{self, Scope, Setting, TABLE};
use super::value::{Kind, Overrides, Value};

/// Where a value comes from, by Kafka's numbers. A group's own wins, and otherwise the lower.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic = 1,
    Broker = 2,
    Cluster = 3,
    Start = 4,
    Default = 5,
    Group = 8,
}

/// A value that a setting has, or would have if those before it were removed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synonym {
    pub name: Cow<'static, str>,
    pub value: String,
    pub source: Source,
}

impl Synonym {
    fn new(name: impl Into<Cow<'static, str>>, value: impl ToString, source: Source) -> Self {
        Self { name: name.into(), value: value.to_string(), source }
    }
}

#[derive(Clone, Debug)]
pub struct Described {
    pub name: Cow<'static, str>,
    pub value: Option<String>,
    pub source: Source,
    pub is_read_only: bool,
    /// It then has no value and no synonyms.
    pub is_sensitive: bool,
    /// Kafka's number for the type.
    pub type_code: i8,
    pub documentation: Cow<'static, str>,
    pub synonyms: Vec<Synonym>,
    /// Why it does nothing, if so.
    no_effect: Option<&'static str>,
}

impl Described {
    /// For a setting whose default depends on the cluster. `value` is in force, whatever has been stored.
    pub fn with_default_in_force(mut self, value: usize) -> Self {
        (self.value, self.source) = (Some(value.to_string()), Source::Default);
        self.synonyms = vec![Synonym::new(self.name.clone(), value, self.source)];
        self
    }

    pub fn is_default(&self) -> bool {
        self.source == Source::Default
    }

    /// The last synonym of a setting that was given a value and does nothing. Java's client fails on a source that it
    /// does not know, so this has the lowest one.
    pub fn no_effect_mark(&self) -> Option<Synonym> {
        let reason = self.no_effect.filter(|_| !self.is_default())?;
        Some(Synonym::new(NoEffect::SYNONYM, reason, Source::Default))
    }

    fn new(name: Cow<'static, str>, setting: &Setting, synonyms: Vec<Synonym>) -> Self {
        let (first, is_sensitive) = (synonyms.first(), matches!(setting.kind, Kind::Password));
        Self {
            name,
            value: first.filter(|_| !is_sensitive).map(|synonym| synonym.value.clone()),
            is_sensitive,
            source: first.map_or(Source::Default, |synonym| synonym.source),
            is_read_only: false,
            type_code: type_code(setting.kind),
            documentation: match setting.honoured {
                true => setting.meaning.into(),
                false => format!("No effect: {}.", setting.meaning).into(),
            },
            synonyms: if is_sensitive { Vec::new() } else { synonyms },
            no_effect: (!setting.honoured).then_some(setting.meaning),
        }
    }
}

fn type_code(kind: Kind) -> i8 {
    match kind {
        Kind::Bool => 1,
        Kind::Text | Kind::OneOf(_) | Kind::AnyCase(_) | Kind::OffsetReset => 2,
        Kind::Int { max, .. } if max <= i32::MAX.into() => 3,
        Kind::Int { .. } => 5,
        Kind::Ratio | Kind::Number => 6,
        Kind::List | Kind::AnyOf(_) | Kind::Replicas => 7,
        Kind::Password => 9,
    }
}

/// The names for one quantity, the finest unit first, each with its factor.
fn family(setting: &Setting) -> Vec<(&'static Setting, i64)> {
    let head = if let Scope::Fallback { of, .. } = setting.scope { of } else { setting.name };
    let member = |row: &'static Setting| match row.scope {
        Scope::Fallback { of, factor } if of == head => Some((row, factor)),
        _ => (row.broker_name() == Some(head)).then_some((row, 1)),
    };
    TABLE.iter().filter_map(member).collect()
}

impl Settings {
    /// Every topic setting in order of name, for a topic without overrides. [`describe_topic`] makes
    /// any topic's from it.
    pub fn describe_topic_defaults(&self) -> Vec<Described> {
        let describe = |(name, setting, value): (&'static str, &Setting, &Value)| Described {
            value: Some(value.to_string()),
            ..Described::new(name.into(), setting, self.synonyms(setting))
        };
        self.topic_defaults.iter().map(describe).collect()
    }

    /// Every setting that spool knows, and those without effect that have been changed.
    pub fn describe_broker(&self) -> Vec<Described> {
        let known = TABLE.iter().filter(|setting| setting.broker_name().is_some()).map(|setting| {
            let is_changed = self.given.changed_names().any(|name| name == setting.name);
            let row = changeable(setting.name).filter(|_| is_changed).unwrap_or(*setting);
            let mut described = Described::new(setting.name.into(), &row, self.synonyms(setting));
            if matches!(setting.name, "node.id" | "broker.id") {
                described.value = Some(self.node_id.to_string());
            }
            self.hide_if_resolved(&mut described);
            Described { is_read_only: changeable(setting.name).is_none(), ..described }
        });
        let others = self.given.changed_names().filter(|name| table::for_broker(name).is_none());
        known.chain(others.filter_map(|name| self.describe_changed(name, |_| true))).collect()
    }

    /// What a config provider gave is secret, whatever the setting's type.
    fn hide_if_resolved(&self, described: &mut Described) {
        let resolved = self.given.resolved();
        let is_resolved = |one: &Synonym| one.source == Source::Start && resolved.has(&one.name);
        let ids = ["node.id", "broker.id"];
        if described.synonyms.first().is_some_and(is_resolved)
            || (ids.contains(&&*described.name) && ids.iter().any(|name| resolved.has(name)))
        {
            (described.value, described.is_sensitive) = (None, true);
            described.synonyms.clear();
        }
        described.synonyms.retain(|one| !is_resolved(one));
    }

    /// The defaults that have been set for every broker.
    pub fn describe_cluster(&self) -> Vec<Described> {
        let describe = |name| self.describe_changed(name, |source| source == Source::Cluster);
        self.given.changed_names().filter_map(describe).collect()
    }

    /// Every setting of a group that has these overrides. The group need not exist.
    pub fn describe_group(&self, overrides: &Overrides) -> Vec<Described> {
        let describe = |GroupSetting { setting, inherits, is_internal, .. }: &GroupSetting| {
            let own = overrides.get(setting.name).and_then(|text| setting.kind.parse(text).ok());
            let mut synonyms =
                Vec::from_iter(own.map(|value| Synonym::new(setting.name, value, Source::Group)));
            if let Some(name) = *inherits {
                synonyms
                    .extend(self.given.layers(name).map(|(value, source)| Synonym::new(name, value, source)));
            }
            if *is_internal && synonyms.is_empty() {
                return None;
            }
            let default = setting.default_value()?;
            synonyms.push(Synonym::new(inherits.unwrap_or(setting.name), default, Source::Default));
            Some(Described::new(setting.name.into(), setting, synonyms))
        };
        GROUP_TABLE.iter().filter_map(describe).collect()
    }

    fn describe_changed(&self, name: &str, is_wanted: impl Fn(Source) -> bool) -> Option<Described> {
        let layers = self.given.layers(name).filter(|(_, source)| is_wanted(*source));
        let synonyms: Vec<_> =
            layers.map(|(value, source)| Synonym::new(name.to_owned(), value, source)).collect();
        let setting = self.changeable_here(name).filter(|_| !synonyms.is_empty())?;
        Some(Described::new(name.to_owned().into(), &setting, synonyms))
    }

    /// As in Kafka, the default belongs to the coarsest unit, and the list starts at the setting's own name
    /// or is empty.
    fn synonyms(&self, setting: &Setting) -> Vec<Synonym> {
        let (family, mut synonyms) = (family(setting), Vec::new());
        let mut add = |row: &Setting, value: &Value, source| {
            if row.name == setting.name || !synonyms.is_empty() {
                synonyms.push(Synonym::new(row.name, value, source));
            }
        };
        for (row, _) in &family {
            self.given.layers(row.name).for_each(|(value, source)| add(row, value, source));
        }
        if let (Some((finest, _)), Some((coarsest, factor))) = (family.first(), family.last()) {
            match finest.default_value() {
                Some(Value::Int(value)) => add(coarsest, &Value::Int(value / factor), Source::Default),
                Some(value) => add(coarsest, &value, Source::Default),
                None => {}
            }
        }
        synonyms
    }
}

/// The settings that have no default, and that a topic has only if they were set on it.
pub fn describe_internal_of_topic(overrides: &Overrides) -> Vec<Described> {
    let settings = overrides.keys().filter_map(|name| table::for_topic(name));
    let describe = |setting: &Setting| {
        describe_topic(&Described::new(setting.name.into(), setting, Vec::new()), overrides)
    };
    settings.filter(|setting| setting.default.is_none()).map(describe).collect()
}

/// One setting of a topic, from that setting in [`Settings::describe_topic_defaults`].
pub fn describe_topic(default: &Described, overrides: &Overrides) -> Described {
    let mut described = default.clone();
    let own = overrides.get(&*default.name);
    if let Some(value) = own.and_then(|text| table::for_topic(&default.name)?.kind.parse(text).ok()) {
        let own = Synonym::new(default.name.clone(), value, Source::Topic);
        (described.value, described.source) = (Some(own.value.clone()), own.source);
        described.synonyms.insert(0, own);
    }
    described
}
