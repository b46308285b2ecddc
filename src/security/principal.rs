//! The user that a certificate's subject stands for under `ssl.principal.mapping.rules`, as in Kafka's
//! SslPrincipalMapper.

use fancy_regex::{Regex, RegexBuilder};

use crate::config::JavaPattern;
use crate::protocol::excerpt;

const SETTING: &str = "ssl.principal.mapping.rules";
/// These bound the time for which one certificate can hold its listener up.
const MAX_BACKTRACKS: usize = 1_000_000;
const MAX_SUBJECT_BYTES: usize = 4096;

/// The first that matches the whole subject decides. `None` is `DEFAULT`.
pub(super) struct MappingRules(Vec<Option<MappingRule>>);

struct MappingRule {
    whole: Regex,
    anywhere: Regex,
    replacement: Vec<Piece>,
    case: fn(&str) -> String,
}

enum Piece {
    Text(char),
    Group(usize),
}

impl MappingRules {
    /// A list of `DEFAULT` and `RULE:pattern/replacement/`, which `L` or `U` may follow.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut rules, mut rest) = (Vec::new(), text);
        let malformed = || format!("{SETTING} is malformed; it has the form RULE:^CN=(.*?),.*$/$1/L,DEFAULT");
        loop {
            rest = rest.trim_start_matches(|c: char| c == ',' || c.is_whitespace());
            if rest.is_empty() {
                return if rules.is_empty() { Err(malformed()) } else { Ok(Self(rules)) };
            }
            if let Some(after) = rest.strip_prefix("DEFAULT") {
                rules.push(None);
                rest = after;
                continue;
            }
            let (pattern, after) = rest.strip_prefix("RULE:").and_then(up_to_slash).ok_or_else(malformed)?;
            let (replacement, after) = up_to_slash(after).ok_or_else(malformed)?;
            let case: fn(&str) -> String;
            (case, rest) = match after.split_at_checked(1) {
                Some(("L", after)) => (str::to_lowercase as _, after),
                Some(("U", after)) => (str::to_uppercase as _, after),
                _ => (str::to_owned as _, after),
            };
            let rule = MappingRule::new(pattern, replacement, case);
            rules.push(Some(rule.map_err(|why| format!("rule {} of {SETTING} has {why}", rules.len() + 1))?));
        }
    }

    /// A rule that gives up refuses the subject, since a later one might name a user with more rights.
    pub fn apply(&self, subject: &str) -> Result<String, String> {
        let shown = excerpt(subject, 200);
        for rule in &self.0 {
            let Some(rule) = rule else { return Ok(subject.to_owned()) };
            if subject.len() > MAX_SUBJECT_BYTES {
                return Err(format!(
                    "{shown:?} is too long for {SETTING}, which takes {MAX_SUBJECT_BYTES} bytes"
                ));
            }
            let too_slow = |_| format!("a rule of {SETTING} takes too many steps for {shown:?}; simplify it");
            if rule.whole.is_match(subject).map_err(too_slow)? {
                return rule.replace_all(subject).map(|name| (rule.case)(&name)).map_err(too_slow);
            }
        }
        Err(format!("no rule of {SETTING} matches {shown:?}"))
    }
}

impl MappingRule {
    fn new(java: &str, replacement: &str, case: fn(&str) -> String) -> Result<Self, String> {
        let pattern = JavaPattern::from_java(java)?;
        let compile = |text: &str| {
            let regex = RegexBuilder::new(text).backtrack_limit(MAX_BACKTRACKS).build();
            regex.map_err(|error| format!("something that spool cannot match as Java does ({error})"))
        };
        Ok(Self {
            whole: compile(&format!(r"\A(?:{})\z", pattern.text))?,
            anywhere: compile(&pattern.text)?,
            replacement: pieces(replacement, &pattern)?,
            case,
        })
    }

    /// Kafka searches the subject anew, so a pattern without anchors may match several times. Unlike `fancy-regex`'s
    /// own iterator, Java's takes an empty match right after another.
    fn replace_all(&self, subject: &str) -> fancy_regex::Result<String> {
        let (mut name, mut copied, mut from) = (String::new(), 0, Some(0));
        while let Some(at) = from
            && let Some(groups) = self.anywhere.captures_from_pos(subject, at)?
            && let Some(found) = groups.get(0)
        {
            name += &subject[copied..found.start()];
            for piece in &self.replacement {
                match piece {
                    Piece::Text(c) => name.push(*c),
                    Piece::Group(number) => name += groups.get(*number).map_or("", |group| group.as_str()),
                }
            }
            copied = found.end();
            from = match found.as_str() {
                "" => subject[copied..].chars().next().map(|next| copied + next.len_utf8()),
                _ => Some(copied),
            };
        }
        Ok(name + &subject[copied..])
    }
}

/// Splits at the first slash that no backslash protects.
fn up_to_slash(text: &str) -> Option<(&str, &str)> {
    let mut is_escaped = false;
    text.split_once(|c| {
        let ends = c == '/' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        ends
    })
}

/// Where Java would throw at each login, this fails at the start.
fn pieces(replacement: &str, pattern: &JavaPattern) -> Result<Vec<Piece>, String> {
    let (mut pieces, mut rest) = (Vec::new(), replacement.chars().peekable());
    // Kafka leaves one reference to a missing group as it is written, if there are groups at all.
    let mut may_keep_one = pattern.groups > 0;
    while let Some(c) = rest.next() {
        pieces.push(match (c, rest.peek().and_then(|next| next.to_digit(10))) {
            ('\\', _) => Piece::Text(rest.next().unwrap_or(c)),
            ('$', Some(first)) if first as usize > pattern.groups => {
                if !std::mem::take(&mut may_keep_one) {
                    return Err(format!("${first} in its replacement, but no such group"));
                }
                Piece::Text(c)
            }
            ('$', Some(_)) => {
                // As many digits as still name a group.
                let mut number = 0;
                while let Some(digit) = rest.peek().and_then(|next| next.to_digit(10))
                    && number * 10 + digit as usize <= pattern.groups
                {
                    number = number * 10 + digit as usize;
                    rest.next();
                }
                Piece::Group(number)
            }
            ('$', None) => {
                let is_closed = rest.clone().any(|c| c == '}');
                let name: String = rest.by_ref().take_while(|c| *c != '}').collect();
                let number =
                    name.strip_prefix('{').filter(|_| is_closed).and_then(|name| pattern.names.get(name));
                Piece::Group(
                    *number.ok_or("a $ in its replacement that names no group; a dollar sign is \\$")?,
                )
            }
            _ => Piece::Text(c),
        });
    }
    Ok(pieces)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `scripts/security/principals.sh` checks Kafka against the same table.
    #[test]
    fn rules_name_the_users_that_kafka_names() {
        let table = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/principal_rules.tsv");
        let (table, mut wrong) = (std::fs::read_to_string(table).unwrap(), Vec::new());
        for line in table.lines().filter(|line| !line.starts_with('#')) {
            let [rules, subject, expected] = line.split('\t').collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            let outcome = match MappingRules::parse(rules) {
                Ok(rules) => rules.apply(&subject.replace('␊', "\n").replace('␍', "\r")),
                Err(_) => Ok("!invalid".into()),
            };
            let outcome = outcome.unwrap_or("!unmatched".into()).replace('\n', "␊").replace('\r', "␍");
            if outcome != expected {
                let cause = MappingRules::parse(rules).err().unwrap_or_default();
                wrong.push(format!("{line}\t{outcome}\t{cause}"));
            }
        }
        assert!(wrong.is_empty() && table.lines().count() > 50, "{}", wrong.join("\n"));
    }

    #[test]
    fn what_would_not_mean_the_same_is_refused_with_its_cause() {
        for (pattern, cause) in [
            (r"(?U)\w+", "the flag U"),
            ("(?iu)é", "the flags i and u"),
            (r"\p{InGreek}", "InGreek"),
            (r"\X+", r"\X"),
            ("(a*)*", "may be empty"),
            (r"(?i)(a)\1", "back reference"),
            ("(?>(a))?b", "optional group"),
            ("(?<=(a?))b", "look-behind"),
            (r"\1(a)", "back reference"),
            (&"(".repeat(100), "nested"),
            (&"[".repeat(100), "nested"),
        ] {
            let problem = MappingRules::parse(&format!("RULE:{pattern}/x/")).err().unwrap();
            assert!(problem.contains(cause) && problem.contains(SETTING), "{problem}");
        }
    }

    #[test]
    fn a_rule_that_gives_up_refuses_and_does_not_fall_through() {
        let rules = MappingRules::parse(r"RULE:^(a|aa)+\1b$/x/,DEFAULT").unwrap();
        assert!(rules.apply(&"a".repeat(200)).unwrap_err().contains("too many steps"));
        assert!(rules.apply(&"c".repeat(5000)).unwrap_err().contains("too long"));
        assert_eq!(rules.apply("aaa").unwrap(), "aaa");
    }
}
