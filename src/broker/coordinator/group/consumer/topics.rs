//! The topics that a group's members subscribe to, by name or by pattern.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hasher;
use std::sync::Arc;

use regex::bytes::{Regex, RegexBuilder};

use super::{Consumers, Member, Profile};
use crate::broker::coordinator::group::Environment;
use crate::broker::coordinator::group::step::Step;
use crate::cluster::metadata::{Image, Topic};
use crate::security::Identity;

/// The most different patterns in a group. One step may match them all against every topic.
const MAX_PATTERNS: usize = 16;
const MAX_PATTERN_BYTES: usize = 8 << 10;
/// The most memory of a compiled pattern, which also bounds the time to compile and to match.
const MAX_PROGRAM_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Topics {
    /// Stands for the ids and partition counts of all the subscribed topics. It is stored, so that a
    /// restart can tell whether they have changed.
    pub hash: i64,
    /// The topics that each pattern in use matches.
    matches: BTreeMap<String, Vec<Arc<Topic>>>,
    /// The version of the image that `matches` is for.
    image_version: Option<u64>,
    is_hashed: bool,
    /// The member whose request last matched the patterns. As in Kafka, they match only topics that it may describe.
    viewer: Option<Arc<Identity>>,
}

/// Patterns are RE2's, and match a whole name.
pub fn compile(pattern: &str) -> Result<Regex, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("it is longer than {MAX_PATTERN_BYTES} bytes"));
    }
    let pattern = expand_quotes(pattern);
    let build =
        |pattern: &str| RegexBuilder::new(pattern).unicode(false).size_limit(MAX_PROGRAM_BYTES).build();
    // By itself first, or a stray parenthesis could pair with the added ones.
    let built = build(&pattern).and_then(|_| build(&format!(r"\A(?:{pattern})\z")));
    built.map_err(|error| error.to_string().lines().last().unwrap_or_default().to_owned())
}

/// Java's `Pattern.quote` makes `\Q...\E`, which RE2 knows and the `regex` crate does not.
fn expand_quotes(mut rest: &str) -> String {
    let mut expanded = String::new();
    while let Some(at) = rest.find('\\') {
        if let Some(quoted) = rest[at..].strip_prefix(r"\Q") {
            let (literal, after) = quoted.split_once(r"\E").unwrap_or((quoted, ""));
            expanded.extend([&rest[..at], &regex::escape(literal)]);
            rest = after;
        } else {
            let (escape, after) = rest.split_at(rest.ceil_char_boundary(at + 2));
            expanded.push_str(escape);
            rest = after;
        }
    }
    expanded + rest
}

impl Topics {
    pub fn mark_stale(&mut self) {
        self.is_hashed = false;
    }

    pub fn bytes(&self) -> usize {
        self.matches.iter().map(|(pattern, topics)| pattern.len() + size_of_val(&topics[..])).sum()
    }

    /// Whether one of `members` may change to `pattern`.
    pub fn admits(pattern: &str, members: &BTreeMap<String, Member>) -> bool {
        let in_use = || {
            members.values().map(|member| member.profile.pattern.as_str()).filter(|other| !other.is_empty())
        };
        pattern.is_empty() || in_use().chain([pattern]).collect::<BTreeSet<_>>().len() <= MAX_PATTERNS
    }

    fn match_patterns(&mut self, members: &BTreeMap<String, Member>, env: Environment) {
        let is_first_view =
            env.identity.is_some_and(|identity| self.viewer.replace(identity.clone()).is_none());
        if self.image_version.replace(env.image_version) != Some(env.image_version) || is_first_view {
            (self.matches, self.is_hashed) = Default::default();
        }
        if self.is_hashed {
            return;
        }
        let mut known = std::mem::take(&mut self.matches);
        for pattern in
            members.values().map(|member| &member.profile.pattern).filter(|pattern| !pattern.is_empty())
        {
            if !self.matches.contains_key(pattern) {
                let env = Environment { identity: self.viewer.as_ref(), ..env };
                let names = known.remove(pattern).unwrap_or_else(|| matching(pattern, env));
                self.matches.insert(pattern.clone(), names);
            }
        }
    }

    /// Catches up with the image, and with the members if they `have_changed`. Returns whether the
    /// subscribed topics differ now.
    pub fn refresh(&mut self, members: &BTreeMap<String, Member>, have_changed: bool, step: &Step) -> bool {
        self.is_hashed &= !have_changed;
        self.match_patterns(members, step.env);
        if std::mem::replace(&mut self.is_hashed, true) {
            return false;
        }
        let mut hasher = crc32c::Crc32cHasher::default();
        let mut partitions = 0;
        for topic in self.names(members).into_iter().filter_map(|name| step.env.image.topic(name)) {
            hasher.write(topic.id.as_bytes());
            hasher.write(&(topic.partitions.len() as u32).to_be_bytes());
            partitions += topic.partitions.len() as i64;
        }
        let hash = partitions << 32 | hasher.finish() as i64;
        std::mem::replace(&mut self.hash, hash) != hash
    }

    fn matched(&self, pattern: &str) -> impl Iterator<Item = &str> {
        self.matches.get(pattern).into_iter().flatten().map(|topic| topic.name.as_str())
    }

    fn names<'a>(&'a self, members: &'a BTreeMap<String, Member>) -> BTreeSet<&'a str> {
        let named: BTreeSet<_> = members.values().map(|member| &member.profile.topics).collect();
        named
            .into_iter()
            .flatten()
            .map(String::as_str)
            .chain(self.matches.keys().flat_map(|pattern| self.matched(pattern)))
            .collect()
    }

    /// Each different subscription among `profiles`: the positions of those that have it, and its topics that exist.
    pub fn subscriptions<'a, 'b>(
        &self,
        profiles: impl Iterator<Item = &'b Profile>,
        image: &'a Image,
    ) -> impl Iterator<Item = (Vec<usize>, Vec<&'a Topic>)> {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        profiles.enumerate().for_each(|(position, profile)| {
            alike.entry((&profile.pattern, &profile.topics)).or_default().push(position)
        });
        alike.into_iter().map(|((pattern, named), members)| {
            let names: BTreeSet<_> = named.iter().map(String::as_str).chain(self.matched(pattern)).collect();
            (members, names.into_iter().filter_map(|name| image.topic(name).map(|topic| &**topic)).collect())
        })
    }
}

fn matching(pattern: &str, env: Environment) -> Vec<Arc<Topic>> {
    let Ok(pattern) = compile(pattern) else { return Vec::new() };
    env.image
        .topics()
        .filter(|topic| pattern.is_match(topic.name.as_bytes()) && env.sees_topic(&topic.name))
        .cloned()
        .collect()
}

impl Consumers {
    pub fn subscribed_topics(&mut self, step: &Step) -> BTreeSet<String> {
        // Whoever asks is no member, and must have no say in what the members' patterns match.
        self.topics.match_patterns(&self.members, Environment { identity: None, ..step.env });
        self.topics.names(&self.members).into_iter().map(str::to_owned).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::compile;

    #[test]
    fn a_pattern_matches_whole_names_and_knows_quotes() {
        let matches = |pattern: &str, name: &str| compile(pattern).unwrap().is_match(name.as_bytes());
        assert!(matches("a|b.*", "bcd") && !matches("a|b.*", "ab") && !matches("a|b.*", "cb"));
        assert!(matches(r"\Qa.b\E-\d+", "a.b-12") && !matches(r"\Qa.b\E-\d+", "axb-12"));
        assert!(matches(r"(?i)AB\\Q", r"ab\Q"));
        for bad in ["a)(b", "[", r"\", "(?=a)", "(a{1000}){1000}", &"a".repeat(9000)] {
            assert!(compile(bad).is_err(), "{bad}");
        }
    }
}
