//! What errors and warnings are made of: where a setting came from, and the user's text made safe to print.

use std::fmt;
use std::sync::Arc;

/// The longest piece of a user's text that a message repeats, in characters.
const QUOTE_LIMIT: usize = 120;

/// A setting that stops the start.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{origin}: {problem}")]
pub struct ConfigError {
    origin: Origin,
    problem: String,
}

impl ConfigError {
    pub(super) fn rewritten(self, rewrite: impl FnOnce(&str) -> String) -> Self {
        Self { problem: rewrite(&self.problem), ..self }
    }
}

/// Where a setting was given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    File {
        name: Arc<str>,
        line: usize,
    },
    Variable(Arc<str>),
    /// What Bitnami's image does while this variable is unset.
    ImageDefault(&'static str),
    Override,
    /// Changed while the cluster ran.
    Metadata,
}

impl Origin {
    pub(super) fn error(&self, problem: impl Into<String>) -> ConfigError {
        ConfigError { origin: self.clone(), problem: problem.into() }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { name, line } => write!(f, "{}, line {line}", name.escape_debug()),
            Self::Variable(name) => name.escape_debug().fmt(f),
            Self::ImageDefault(name) => write!(f, "Bitnami's default for {name}"),
            Self::Override => f.write_str("--override"),
            Self::Metadata => f.write_str("the cluster's metadata"),
        }
    }
}

/// Whether a setting with this name, or a line with this text, may have one.
pub fn may_be_secret(text: &str) -> bool {
    let lowercase = text.to_lowercase();
    ["password", "secret", "jaas", "keystore.key", "private key"].iter().any(|word| lowercase.contains(word))
}

/// A user's text in quotes, shortened, with control and invisible characters escaped.
pub fn quoted(text: &str) -> String {
    // A stray backslash joins the next line to a harmless setting, and that line may hold a secret.
    if may_be_secret(text) {
        return "(text that may hold a secret)".to_owned();
    }
    quoted_name(text)
}

/// Like [`quoted`], for text that is known to be a name and not a value.
pub(super) fn quoted_name(text: &str) -> String {
    match text.char_indices().nth(QUOTE_LIMIT) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The refusal of a name that is no setting of a topic, a broker or a group.
pub(super) fn no_such_setting(owner: &str, name: &str, suggestion: Option<&str>) -> String {
    let hint = suggestion.map(|name| format!("; did you mean {name}?")).unwrap_or_default();
    format!("there is no {owner} setting {}{hint}", quoted_name(name))
}

/// The known name that `name` is most likely a misspelling of. Capitals, `_` or `-` for `.`, and the `KAFKA_`
/// of container images' variables cost nothing.
pub(super) fn closest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    if name.len() > QUOTE_LIMIT {
        return None;
    }
    let plain = name.to_lowercase().replace(['_', '-'], ".");
    let plain = plain.strip_prefix("kafka.").unwrap_or(&plain);
    let allowed = (plain.len() / 4).clamp(1, 4);
    known
        // A request may have many thousands of bad names, and this spares most of the comparisons.
        .filter(|candidate| candidate.len().abs_diff(plain.len()) <= allowed)
        .map(|candidate| (strsim::damerau_levenshtein(plain, candidate), candidate))
        .filter(|&(distance, _)| distance <= allowed)
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, candidate)| candidate)
}
