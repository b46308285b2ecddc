//! The user that a certificate stands for: its subject as Java writes it, under `ssl.principal.mapping.rules`.

use regex::bytes::{Regex, RegexBuilder};

/// The first that matches the whole subject decides.
pub(super) struct MappingRules(Vec<Option<MappingRule>>);

struct MappingRule {
    whole: Regex,
    replacement: String,
    case: fn(&str) -> String,
}

impl MappingRules {
    /// A list of `DEFAULT` and `RULE:pattern/replacement/`, which `L` or `U` may follow.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut rules, mut rest) = (Vec::new(), text);
        let malformed = || {
            "ssl.principal.mapping.rules is malformed; it has the form RULE:^CN=(.*?),.*$/$1/L,DEFAULT"
                .to_owned()
        };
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
            let whole = RegexBuilder::new(&format!(r"\A(?:{pattern})\z")).unicode(false).build();
            let whole = whole.map_err(|error| {
                let why = error.to_string().lines().last().unwrap_or_default().to_owned();
                format!("ssl.principal.mapping.rules has a pattern that spool cannot read ({why})")
            })?;
            rules.push(Some(MappingRule { whole, replacement: with_braces(replacement), case }));
        }
    }

    pub fn apply(&self, subject: &str) -> Result<String, String> {
        let apply = |rule: &Option<MappingRule>| {
            let Some(rule) = rule else { return Some(subject.to_owned()) };
            let mut name = Vec::new();
            rule.whole.captures(subject.as_bytes())?.expand(rule.replacement.as_bytes(), &mut name);
            Some((rule.case)(&String::from_utf8_lossy(&name)))
        };
        self.0
            .iter()
            .find_map(apply)
            .ok_or_else(|| format!("no rule of ssl.principal.mapping.rules matches {subject:?}"))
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

/// In Java `$1_a` is the first group and `_a`. The `regex` crate would look for a group of that name.
fn with_braces(replacement: &str) -> String {
    let (mut written, mut rest) = (String::new(), replacement.chars().peekable());
    while let Some(c) = rest.next() {
        match (c, rest.peek()) {
            ('\\', Some('$')) => written.push('$'),
            ('\\', _) => written.extend(rest.next()),
            ('$', Some(&digit @ '0'..='9')) if !written.ends_with('$') => {
                written += &format!("${{{digit}}}");
                rest.next();
            }
            _ => written.push(c),
        }
    }
    written
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_matches_names_the_user() {
        let rules = r"RULE:^CN=(.*?),OU=Apps$/$1_app/L, RULE:^CN=(\w+),OU=(a\/b),O=.{1,3}$/$2\/$1/U,DEFAULT";
        let rules = MappingRules::parse(rules).unwrap();
        for (subject, user) in [("CN=Pay,OU=Apps", "pay_app"), ("CN=x,OU=a/b,O=z", "A/B/X"), ("CN=y", "CN=y")]
        {
            assert_eq!(rules.apply(subject).unwrap(), user);
        }
        assert!(MappingRules::parse("RULE:CN=a/b/").unwrap().apply("CN=ab").is_err());
        for bad in ["", "RULE:a/b", "RULE:(/b/", "RULE:a/b/X", "default"] {
            assert!(MappingRules::parse(bad).is_err(), "{bad}");
        }
    }
}
