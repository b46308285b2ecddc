//! The types of settings, and how text becomes a value of one.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

use indexmap::IndexSet;
use regex::bytes::Regex;

use super::message::quoted;
use super::secret::Secret;

/// The settings given for one topic, broker or group while the cluster runs, by name.
pub type Overrides = BTreeMap<String, String>;

/// A setting's type and range.
#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Bool,
    Int {
        min: i64,
        max: i64,
    },
    /// A number from 0 to 1.
    Ratio,
    /// Any number above 0.
    Number,
    Text,
    /// Text that is never shown.
    Password,
    /// Items with commas between them.
    List,
    OneOf(&'static [&'static str]),
    /// The same, in capitals or not.
    AnyCase(&'static [&'static str]),
    AnyOf(&'static [&'static str]),
    /// `*`, or a list of `partition:broker`.
    Replicas,
    /// `earliest`, `latest`, or `by_duration:` and a duration of ISO 8601 in days or less.
    OffsetReset,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Bool(bool),
    Int(i64),
    Text(String),
    Secret(Secret),
    List(Vec<String>),
}

impl Kind {
    /// The error completes a sentence that starts with the setting's name.
    pub(super) fn parse(self, text: &str) -> Result<Value, String> {
        let text = text.trim();
        self.try_parse(text).ok_or_else(|| {
            let hint = if text.contains('#') { "; a comment needs a line of its own" } else { "" };
            format!("is {}, but must be {self}{hint}", quoted(text))
        })
    }

    fn try_parse(self, text: &str) -> Option<Value> {
        let items = || list_items(text);
        let list = || Value::List(items().map(str::to_owned).collect());
        let text_if = |is_valid: bool| is_valid.then(|| Value::Text(text.to_owned()));
        match self {
            Self::Bool => text.to_ascii_lowercase().parse().ok().map(Value::Bool),
            Self::Int { min, max } => text.parse().ok().filter(|n| (min..=max).contains(n)).map(Value::Int),
            Self::Ratio => text_if(text.parse().is_ok_and(|n: f64| (0.0..=1.0).contains(&n))),
            Self::Number => text_if(text.parse().is_ok_and(|n: f64| n > 0.0)),
            Self::Text => text_if(true),
            Self::Password => Some(Value::Secret(Secret::new(text))),
            Self::List => Some(list()),
            Self::OneOf(choices) => text_if(choices.contains(&text)),
            Self::AnyCase(choices) => choices
                .iter()
                .find(|one| one.eq_ignore_ascii_case(text))
                .map(|one| Value::Text((*one).into())),
            Self::AnyOf(choices) => items().all(|item| choices.contains(&item)).then(|| {
                Value::List(items().collect::<IndexSet<_>>().into_iter().map(str::to_owned).collect())
            }),
            Self::Replicas => {
                let number = |text: &str| text.parse::<u32>().is_ok();
                let pair = |item: &str| item.split_once(':').is_some_and(|(a, b)| number(a) && number(b));
                (text == "*" || items().all(pair)).then(list)
            }
            Self::OffsetReset if matches!(text, "earliest" | "latest") => text_if(true),
            Self::OffsetReset => text_if(text.strip_prefix("by_duration:").is_some_and(is_duration)),
        }
    }
}

fn is_duration(text: &str) -> bool {
    static DURATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i-u)^P(\d+D)?(T(\d+H)?(\d+M)?(\d+([.,]\d{0,9})?S)?)?$").expect("the pattern is valid")
    });
    DURATION.is_match(text.as_bytes()) && !text.ends_with(['P', 'p', 'T', 't'])
}

pub(super) fn list_items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// The variant for a choice that the table has passed.
pub(super) fn variant<T: clap::ValueEnum>(choice: &str) -> T {
    T::from_str(choice, false).expect("each choice has a variant")
}

/// The word that chooses `variant` in a setting or a flag.
pub fn choice_name(variant: impl clap::ValueEnum) -> String {
    variant.to_possible_value().expect("no variant is hidden").get_name().to_owned()
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bool => f.write_str("true or false"),
            Self::Int { min: i64::MIN, max: i64::MAX } => f.write_str("an integer"),
            Self::Int { min, max: i64::MAX } => write!(f, "an integer, {min} or more"),
            Self::Int { min, max } => write!(f, "an integer from {min} to {max}"),
            Self::Ratio => f.write_str("a number from 0 to 1"),
            Self::Number => f.write_str("a number above 0"),
            Self::Text => f.write_str("text"),
            Self::Password => f.write_str("a secret"),
            Self::List => f.write_str("a list"),
            Self::OneOf(choices) | Self::AnyCase(choices) => write!(f, "one of {}", choices.join(", ")),
            Self::AnyOf(choices) => write!(f, "a list of {}", choices.join(", ")),
            Self::Replicas => f.write_str("* or a list of partition:broker"),
            Self::OffsetReset => f.write_str("earliest, latest, or a duration as in by_duration:PT1H"),
        }
    }
}

/// The table fixes each setting's type, so asking for another is a bug in the caller.
impl Value {
    pub(super) fn bool(&self) -> bool {
        let Self::Bool(value) = self else { panic!("{self:?} is not a boolean") };
        *value
    }

    pub(super) fn int<T: TryFrom<i64>>(&self) -> T {
        let Self::Int(value) = self else { panic!("{self:?} is not an integer") };
        T::try_from(*value)
            .unwrap_or_else(|_| panic!("the table allows {value}, which does not fit its field"))
    }

    pub(super) fn unless_negative(&self) -> Option<usize> {
        self.int::<i64>().try_into().ok()
    }

    pub(super) fn number(&self) -> f64 {
        self.text().parse().unwrap_or_else(|_| panic!("{self:?} is not a number"))
    }

    pub(super) fn text(&self) -> &str {
        let Self::Text(value) = self else { panic!("{self:?} is not text") };
        value
    }

    pub(super) fn list(&self) -> &[String] {
        let Self::List(value) = self else { panic!("{self:?} is not a list") };
        value
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Text(value) => f.write_str(value),
            Self::Secret(value) => write!(f, "{value:?}"),
            Self::List(items) => f.write_str(&items.join(",")),
        }
    }
}
