//! SASL's mechanisms, and the JAAS entries in which Kafka's settings have names and passwords.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::Peekable;
use std::str::Chars;

use super::message::quoted;
use super::secret::Secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Plain,
    ScramSha256,
    ScramSha512,
}

impl Mechanism {
    pub const ALL: [Self; 3] = [Self::Plain, Self::ScramSha256, Self::ScramSha512];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::ScramSha256 => "SCRAM-SHA-256",
            Self::ScramSha512 => "SCRAM-SHA-512",
        }
    }

    /// The error completes a sentence that starts with the setting's name.
    pub(super) fn parse(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            format!("has {}, but spool has only PLAIN, SCRAM-SHA-256 and SCRAM-SHA-512", quoted(name))
        })
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How a client, or a node that dials another, proves who it is.
#[derive(Clone, Debug)]
pub struct Login {
    pub mechanism: Mechanism,
    pub user: String,
    pub password: Secret,
}

#[derive(Default)]
pub(super) struct Jaas {
    /// `username` and `password`.
    pub own: Option<(String, Secret)>,
    /// Each `user_NAME`.
    pub users: BTreeMap<String, Secret>,
}

impl Jaas {
    /// The error completes a sentence that starts with the setting's name, and repeats nothing of `text`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let module = if text.contains("Scram") { "scram.Scram" } else { "plain.Plain" };
        let fault = match text.trim_end().ends_with(';') {
            true => "",
            false => ", and lacks its final semicolon, or a backslash before a line break",
        };
        let malformed = || {
            format!(
                "is malformed{fault}; it has the form org.apache.kafka.common.security.{module}LoginModule \
                 required username=\"NAME\" password=\"...\";"
            )
        };
        let text = &mut text.chars().peekable();
        let (module, flag) = word(text).zip(word(text)).ok_or_else(malformed)?;
        if !["required", "requisite", "sufficient", "optional"].contains(&flag.to_lowercase().as_str()) {
            return Err(malformed());
        }
        if !module.ends_with("PlainLoginModule") && !module.ends_with("ScramLoginModule") {
            return Err(
                "names a module that spool lacks; it has PlainLoginModule and ScramLoginModule".into()
            );
        }
        let mut options = BTreeMap::new();
        while let Some(key) = word(text) {
            let value = takes(text, '=').then(|| word(text)).flatten().ok_or_else(malformed)?;
            options.insert(key, value);
        }
        if !takes(text, ';') || text.any(|rest| !rest.is_whitespace()) {
            return Err(malformed());
        }
        let own = options.remove("username").zip(options.remove("password").map(Secret::new));
        let user =
            |(key, value): (String, String)| Some((key.strip_prefix("user_")?.into(), Secret::new(value)));
        Ok(Self { own, users: options.into_iter().filter_map(user).collect() })
    }
}

fn skip_spaces(text: &mut Peekable<Chars>) {
    while text.next_if(|c| c.is_whitespace()).is_some() {}
}

fn takes(text: &mut Peekable<Chars>, mark: char) -> bool {
    skip_spaces(text);
    text.next_if_eq(&mark).is_some()
}

/// A bare word, or one in either kind of quotes, where a backslash protects what follows it.
fn word(text: &mut Peekable<Chars>) -> Option<String> {
    skip_spaces(text);
    let Some(quote) = text.next_if(|c| matches!(c, '"' | '\'')) else {
        let bare = std::iter::from_fn(|| text.next_if(|c| !c.is_whitespace() && !matches!(c, '=' | ';')));
        return Some(bare.collect::<String>()).filter(|bare| !bare.is_empty());
    };
    let mut word = String::new();
    loop {
        match text.next()? {
            '\\' => word.push(text.next()?),
            end if end == quote => return Some(word),
            other => word.push(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_gives_a_login_and_users() {
        let text =
            r#"a.PlainLoginModule  Required username=me password = "a \"b\";" user_a-b='x=y' other="z" ; "#;
        let jaas = Jaas::parse(text).unwrap();
        assert_eq!(jaas.own, Some(("me".into(), Secret::new("a \"b\";"))));
        assert_eq!(jaas.users, [("a-b".into(), Secret::new("x=y"))].into());
    }

    #[test]
    fn a_bad_entry_is_refused_and_not_repeated() {
        for rest in [
            "",
            "password=hunter2;",
            "required password=\"hunter2;",
            "required password=hunter2",
            "required hunter2;",
            "required; hunter2",
        ] {
            let error = Jaas::parse(&format!("PlainLoginModule {rest}")).err().unwrap();
            assert!(error.contains("malformed") && !error.contains("hunter2"), "{rest}");
        }
        assert!(Jaas::parse("Krb5LoginModule required;").err().unwrap().contains("lacks"));
    }
}
