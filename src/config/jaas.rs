//! The syntax of JAAS, in which Kafka's settings have names and passwords: one entry as `sasl.jaas.config` has it,
//! and a file of named sections.
//!
//! No error repeats any of the text.

use std::collections::BTreeMap;

use super::sasl::Mechanism;
use super::secret::Secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Module {
    Plain,
    Scram,
    OAuthBearer,
    Kerberos,
    /// A plug-in.
    Other,
}

impl Module {
    pub fn of(mechanism: Mechanism) -> Self {
        match mechanism {
            Mechanism::Plain => Self::Plain,
            Mechanism::ScramSha256 | Mechanism::ScramSha512 => Self::Scram,
            Mechanism::OAuthBearer => Self::OAuthBearer,
        }
    }
}

/// A login module and its options.
#[derive(Clone, Debug)]
pub(super) struct Jaas {
    pub module: Module,
    pub options: BTreeMap<String, Secret>,
}

pub(super) const LACKING_MODULE: &str =
    "names a module that spool lacks; it has PlainLoginModule, ScramLoginModule and OAuthBearerLoginModule";

impl Jaas {
    /// The error completes a sentence that starts with the setting's name.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut tokens = Tokens { rest: text };
        match tokens.entry().filter(|_| tokens.is_at_end()) {
            Some(Self { module: Module::Kerberos | Module::Other, .. }) => Err(LACKING_MODULE.into()),
            Some(entry) => Ok(entry),
            None => {
                let module = if text.contains("Scram") { "scram.Scram" } else { "plain.Plain" };
                let fault = match text.trim_end().ends_with(';') {
                    true => "",
                    false => ", and lacks its final semicolon, or a backslash before a line break",
                };
                Err(format!(
                    "is malformed{fault}; it has the form org.apache.kafka.common.security.{module}LoginModule \
                     required username=\"NAME\" password=\"...\";"
                ))
            }
        }
    }

    /// As `sasl.jaas.config` would have it.
    pub fn to_text(&self) -> String {
        let quote = |text: &str| {
            text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n").replace('\r', "\\r")
        };
        let options = self
            .options
            .iter()
            .map(|(key, value)| format!(" \"{}\"=\"{}\"", quote(key), quote(value.reveal())));
        format!("{:?}LoginModule required{};", self.module, String::from_iter(options))
    }

    pub fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(Secret::reveal)
    }

    /// `username` and `password`.
    pub fn own(&self) -> Option<(String, Secret)> {
        Some((self.option("username")?.to_owned(), self.options.get("password")?.clone()))
    }

    /// Its name, safe to print.
    pub fn option_with_empty_password(&self) -> Option<String> {
        let is_password = |key: &str| key == "password" || key.starts_with("user_");
        let empty = self.options.iter().find(|(key, value)| is_password(key) && value.reveal().is_empty());
        empty.map(|(key, _)| key.escape_debug().to_string())
    }

    /// Each `user_NAME`, with its password.
    pub fn users(&self) -> BTreeMap<String, Secret> {
        let user =
            |(key, value): (&String, &Secret)| Some((key.strip_prefix("user_")?.into(), value.clone()));
        self.options.iter().filter_map(user).collect()
    }
}

/// The sections of a JAAS file by name. The error has the number of the line, and what is wrong there.
pub(super) fn parse_file(text: &str) -> Result<BTreeMap<String, Vec<Jaas>>, (usize, &'static str)> {
    let text = &format!("\n{text}");
    let mut tokens = Tokens { rest: text };
    let line = |tokens: &Tokens| text[..text.len() - tokens.rest.len()].matches('\n').count();
    let mut sections = BTreeMap::new();
    while !tokens.is_at_end() {
        let Some(name) = tokens.word().filter(|_| tokens.takes('{')) else {
            return Err((line(&tokens), "a section starts with its name and a brace, as in KafkaServer {"));
        };
        if sections.contains_key(&name) {
            return Err((line(&tokens), "an earlier section has the same name; join the two"));
        }
        let mut entries = Vec::new();
        while !tokens.takes('}') {
            if tokens.is_at_end() {
                return Err((line(&tokens), "the last section lacks its closing };"));
            }
            let form = "an entry has the form MODULE required name=\"value\" ...; with straight quotes, and one \
                        semicolon after its last option";
            entries.push(tokens.entry().ok_or_else(|| (line(&tokens), form))?);
        }
        tokens.takes(';');
        sections.insert(name, entries);
    }
    Ok(sections)
}

struct Tokens<'a> {
    rest: &'a str,
}

impl Tokens<'_> {
    fn entry(&mut self) -> Option<Jaas> {
        let (class, flag) = (self.word()?, self.word()?.to_lowercase());
        if !["required", "requisite", "sufficient", "optional"].contains(&flag.as_str()) {
            return None;
        }
        // A plug-in may have the same short name as Kafka's module, and check passwords elsewhere.
        let (package, name) = class.rsplit_once('.').unwrap_or(("", &class));
        let is_kafkas = package.is_empty() || package.starts_with("org.apache.kafka.");
        let module = match name {
            "PlainLoginModule" if is_kafkas => Module::Plain,
            "ScramLoginModule" if is_kafkas => Module::Scram,
            "OAuthBearerLoginModule" if is_kafkas => Module::OAuthBearer,
            "Krb5LoginModule" => Module::Kerberos,
            _ => Module::Other,
        };
        let mut options = BTreeMap::new();
        while !self.takes(';') {
            let key = self.word().filter(|_| self.takes('='))?;
            options.insert(key, Secret::new(self.word()?));
        }
        Some(Jaas { module, options })
    }

    /// Java has no `#` comments, but at the start of a line one can mean nothing else.
    fn skip_spaces_and_comments(&mut self) {
        loop {
            let spaces;
            (spaces, self.rest) = self.rest.split_at(self.rest.len() - self.rest.trim_start().len());
            let hash = self.rest.strip_prefix('#').filter(|_| spaces.contains('\n'));
            self.rest = match (self.rest.strip_prefix("//").or(hash), self.rest.strip_prefix("/*")) {
                (Some(comment), _) => comment.trim_start_matches(|c| c != '\n' && c != '\r'),
                (_, Some(comment)) => comment.split_once("*/").map_or("", |(_, rest)| rest),
                _ => return,
            };
        }
    }

    fn is_at_end(&mut self) -> bool {
        self.skip_spaces_and_comments();
        self.rest.is_empty()
    }

    fn takes(&mut self, mark: char) -> bool {
        self.skip_spaces_and_comments();
        self.rest.strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }

    /// A bare word, or one in either kind of quotes.
    fn word(&mut self) -> Option<String> {
        self.skip_spaces_and_comments();
        match self.rest.chars().next()? {
            quote @ ('"' | '\'') => self.quoted(quote),
            // An editor's curly quotes would become part of the password.
            '“' | '”' | '„' | '‘' | '’' => None,
            _ => self.bare(),
        }
    }

    fn bare(&mut self) -> Option<String> {
        let ends = |&(at, c): &(usize, char)| {
            c.is_whitespace()
                || matches!(c, '=' | ';' | '{' | '}')
                || ["//", "/*"].iter().any(|comment| self.rest[at..].starts_with(comment))
        };
        let end = self.rest.char_indices().find(ends).map_or(self.rest.len(), |(at, _)| at);
        let word;
        (word, self.rest) = self.rest.split_at(end);
        (!word.is_empty()).then(|| word.to_owned())
    }

    /// The escapes are those of Java's `StreamTokenizer`.
    fn quoted(&mut self, quote: char) -> Option<String> {
        let (mut chars, mut word) = (self.rest[1..].chars(), String::new());
        loop {
            word.push(match chars.next()? {
                '\\' => match chars.next()? {
                    'a' => '\x07',
                    'b' => '\x08',
                    'f' => '\x0c',
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    'v' => '\x0b',
                    first @ '0'..='7' => {
                        let mut code = first as u8 - b'0';
                        for _ in 0..if first <= '3' { 2 } else { 1 } {
                            let Some(digit) = chars.clone().next().and_then(|c| c.to_digit(8)) else { break };
                            chars.next();
                            code = code * 8 + digit as u8;
                        }
                        code.into()
                    }
                    other => other,
                },
                '\n' | '\r' => return None,
                end if end == quote => break,
                other => other,
            });
        }
        self.rest = chars.as_str();
        Some(word)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_gives_a_login_and_users() {
        let text = r#"PlainLoginModule  Required username=me/* c */password = "a \"b\";" // user_x="y"
            user_a-b='x=y' user_c="//\t\101\477\q" other="z" ; // end"#;
        let jaas = Jaas::parse(text).unwrap();
        assert_eq!(jaas.own(), Some(("me".into(), Secret::new("a \"b\";"))));
        let users = [("a-b".into(), Secret::new("x=y")), ("c".into(), Secret::new("//\tA'7q"))];
        assert_eq!(jaas.users(), users.into());
        assert_eq!(Jaas::parse(&jaas.to_text()).unwrap().options, jaas.options);
    }

    #[test]
    fn a_bad_entry_is_refused_and_not_repeated() {
        for rest in [
            "",
            "password=hunter2;",
            "required password=\"hunter2;",
            "required password=hunter2",
            "required password=“hunter2”;",
            "required hunter2;",
            "required; hunter2",
        ] {
            let error = Jaas::parse(&format!("PlainLoginModule {rest}")).err().unwrap();
            assert!(error.contains("malformed") && !error.contains("hunter2"), "{rest}");
        }
        for module in ["Krb5LoginModule", "com.example.ldap.PlainLoginModule"] {
            assert!(Jaas::parse(&format!("{module} required;")).err().unwrap().contains("lacks"));
        }
    }

    #[test]
    fn a_file_has_sections_of_entries_and_comments() {
        let text = "# users\n/* the broker\r\n KafkaServer { */ KafkaServer{\r\n ScramLoginModule required;\r\n\
                    PlainLoginModule required // user_old=\"x\"\r\n user_a=\"}\";\r\n};\r\n\"Client\" { a.Digest optional; };";
        let sections = parse_file(text).unwrap();
        let modules = |name: &str| Vec::from_iter(sections[name].iter().map(|entry| entry.module));
        assert_eq!(modules("KafkaServer"), [Module::Scram, Module::Plain]);
        assert_eq!(modules("Client"), [Module::Other]);
        assert_eq!(sections["KafkaServer"][1].users(), [("a".into(), Secret::new("}"))].into());
    }

    #[test]
    fn a_fault_in_a_file_has_its_line() {
        for (text, line, cause) in [
            ("A {\n M required a=\"1\";\n b=\"2\";\n};", 3, "one semicolon"),
            ("A {\n M required a=\"1\"\n};", 3, "one semicolon"),
            ("A {\n M required a=\"1\n b=\"2\";\n};", 2, "straight quotes"),
            ("A {\n M required;\n", 3, "closing"),
            ("A {};\nA {};", 2, "same name"),
            ("\nM required;", 2, "brace"),
        ] {
            let fault = parse_file(text).unwrap_err();
            assert!(fault.0 == line && fault.1.contains(cause), "{text}: {fault:?}");
        }
    }
}
