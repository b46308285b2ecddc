//! Kafka's config providers: `${NAME:key}` and `${NAME:path:key}` in the settings that are given at start.
//!
//! Kafka leaves a placeholder that it cannot resolve as it is, so that its text becomes the password. Here that is an
//! error. Nothing that a request brings passes through this module.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use fancy_regex::Regex;

use super::given;
use super::host::Host;
use super::java_pattern::JavaPattern;
use super::message::{ConfigError, may_be_secret, quoted_name};
use super::properties::{self, Entry, last};
use super::secret::Secret;
use super::value::{Kind, list_items};

const SETTING: &str = "config.providers";
const PACKAGE: &str = "org.apache.kafka.common.config.provider.";

/// With the provider, the path and the key.
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$\{([^}:]*):(?:([^}:]*):)?([^}]*)\}"));
/// What a shell, a template or Kubernetes should have replaced.
static SHELL_VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\$\{[A-Za-z_][A-Za-z0-9_.]*\}|\$\([A-Z_][A-Z0-9_]*\)"));
static QUOTED: LazyLock<Regex> = LazyLock::new(|| pattern(r#""((?:[^"\\]|\\.)+)""#));

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

enum Provider {
    /// With `allowlist.pattern`.
    Variables(Option<Regex>),
    /// Both with `allowed.paths`.
    File(Option<Vec<PathBuf>>),
    Directory(Option<Vec<PathBuf>>),
}

pub(super) struct Providers<'a> {
    host: &'a dyn Host,
    by_name: BTreeMap<String, Provider>,
}

/// What came from providers, and so is secret.
#[derive(Clone, Debug, Default)]
pub(super) struct Resolved {
    /// The settings' names, in small letters.
    names: BTreeSet<String>,
    /// The whole values of those that a message may repeat.
    values: Vec<Secret>,
    /// By placeholder.
    pieces: BTreeMap<String, Secret>,
}

struct Substituted {
    value: String,
    /// By placeholder.
    pieces: BTreeMap<String, Secret>,
}

impl<'a> Providers<'a> {
    /// Takes the providers' own settings out of `entries`.
    pub fn take(
        entries: &mut Vec<Entry>,
        host: &'a dyn Host,
        warnings: &mut Vec<String>,
    ) -> Result<Self, ConfigError> {
        let mut own: Vec<_> =
            entries.extract_if(.., |entry| entry.key.starts_with("config.providers.")).collect();
        let mut by_name = BTreeMap::new();
        if let Some(list) = last(entries, SETTING) {
            for name in list_items(&list.value).collect::<BTreeSet<_>>() {
                let prefix = format!("{SETTING}.{name}.");
                // A variable's name cannot have both capitals and small letters.
                let is_its = |key: &str| key.starts_with(&prefix) || key.starts_with(&prefix.to_lowercase());
                let settings = own.extract_if(.., |entry| is_its(&entry.key));
                let words = prefix.split('.').count();
                let suffix = |key: &str| key.splitn(words, '.').last().unwrap_or_default().to_owned();
                let settings = settings.map(|entry| (suffix(&entry.key), entry));
                by_name.insert(name.to_owned(), Provider::new(name, list, settings.collect(), host)?);
            }
        }
        for Entry { key, origin, .. } in own {
            warnings.push(format!(
                "{origin}: {} is ignored: {SETTING} does not list that one",
                quoted_name(&key)
            ));
        }
        Ok(Self { host, by_name })
    }

    /// Resolves the last entry of each key. A fault counts only in an entry whose key `has_effect`.
    pub fn resolve(
        &self,
        entries: &mut [Entry],
        has_effect: fn(&str) -> bool,
    ) -> Result<Resolved, ConfigError> {
        let (mut resolved, mut seen) = (Resolved::default(), BTreeSet::new());
        for entry in entries.iter_mut().rev().filter(|entry| seen.insert(entry.key.clone())) {
            match self.substitute(&entry.key, &entry.value) {
                Ok(Some(Substituted { value, pieces })) => {
                    entry.value = value.trim().to_owned();
                    resolved.names.insert(entry.key.to_ascii_lowercase());
                    // No message has a password. To hide a word that happens to equal one would give it away.
                    if given::row(&entry.key).is_some_and(|row| !matches!(row.kind, Kind::Password)) {
                        resolved.values.push(Secret::new(value));
                        resolved.pieces.extend(pieces);
                    }
                }
                Err(problem) if has_effect(&entry.key) => {
                    return Err(entry.origin.error(format!("{} {problem}", entry.key.escape_debug())));
                }
                _ => {}
            }
        }
        Ok(resolved)
    }

    /// `None` if the value has no placeholder. The error completes a sentence that starts with the key.
    fn substitute(&self, key: &str, value: &str) -> Result<Option<Substituted>, String> {
        if may_be_secret(key) && SHELL_VARIABLE.is_match(value).is_ok_and(|found| found) {
            return Err(format!(
                "has ${{NAME}} or $(NAME), which nothing has replaced, so that text would be the secret; for a variable set \
                 {SETTING}=env and write ${{env:NAME}}"
            ));
        }
        let (mut text, mut from, mut pieces) = (String::new(), 0, BTreeMap::new());
        for found in PLACEHOLDER.captures_iter(value).flatten() {
            let part = |index| found.get(index).map_or("", |part| part.as_str());
            // Without such a provider this may be a piece of a password, so none of it is repeated.
            let provider = self.by_name.get(part(1)).ok_or_else(|| {
                format!(
                    "has a placeholder, ${{NAME:...}}, but {SETTING} does not list its NAME; spool has Kafka's \
                     providers for variables, files and directories"
                )
            })?;
            let piece = (provider.get(self.host, part(2), part(3)))
                .map_err(|why| format!("has {}, but {why}", part(0).escape_debug()))?;
            let whole = found.get(0).expect("a match has a whole");
            text.extend([&value[from..whole.start()], &piece]);
            from = whole.end();
            pieces.insert(part(0).escape_debug().to_string(), Secret::new(piece));
        }
        Ok((from > 0).then(|| Substituted { value: text + &value[from..], pieces }))
    }
}

impl Provider {
    /// `settings` are by what follows `config.providers.NAME.`.
    fn new(
        name: &str,
        list: &Entry,
        mut settings: BTreeMap<String, Entry>,
        host: &dyn Host,
    ) -> Result<Self, ConfigError> {
        let (named, shown) = (settings.remove("class"), name.escape_debug());
        let class = match (&named, name) {
            (Some(entry), _) => entry.value.strip_prefix(PACKAGE).unwrap_or_default(),
            (None, "env") => "EnvVarConfigProvider",
            (None, "file") => "FileConfigProvider",
            (None, "dir" | "directory") => "DirectoryConfigProvider",
            (None, _) => "",
        };
        let mut paths = || settings.remove("param.allowed.paths").filter(|entry| !entry.value.is_empty());
        let provider = match class {
            "FileConfigProvider" => Self::File(paths().map(|entry| allowed_paths(&entry, host)).transpose()?),
            "DirectoryConfigProvider" => {
                Self::Directory(paths().map(|entry| allowed_paths(&entry, host)).transpose()?)
            }
            "EnvVarConfigProvider" => {
                let compile = |Entry { key, value, origin }: Entry| {
                    let whole = |pattern: JavaPattern| Regex::new(&format!(r"\A(?:{})\z", pattern.text));
                    let regex = JavaPattern::from_java(&value)
                        .and_then(|pattern| whole(pattern).map_err(|error| format!("a fault ({error})")));
                    regex.map_err(|fault| origin.error(format!("{} has {fault}", key.escape_debug())))
                };
                Self::Variables(settings.remove("param.allowlist.pattern").map(compile).transpose()?)
            }
            _ => {
                let fault = named.as_ref().map_or("is unset".to_owned(), |entry| {
                    format!("is {}, but spool runs no plug-ins", quoted_name(&entry.value))
                });
                return Err(named.as_ref().unwrap_or(list).origin.error(format!(
                    "{SETTING}.{shown}.class {fault}; it has {PACKAGE}EnvVarConfigProvider, FileConfigProvider and \
                     DirectoryConfigProvider"
                )));
            }
        };
        // It may be a misspelt limit on what the provider reads.
        match settings.into_values().next() {
            Some(Entry { key, origin, .. }) => Err(origin.error(format!(
                "{} is no setting of that provider; the one for variables has param.allowlist.pattern, and the \
                 others param.allowed.paths",
                quoted_name(&key)
            ))),
            None => Ok(provider),
        }
    }

    fn get(&self, host: &dyn Host, path: &str, key: &str) -> Result<String, String> {
        let check = |allowed: &Option<Vec<PathBuf>>| {
            let real =
                host.real_path(path.as_ref()).map_err(|error| format!("cannot read {path:?}: {error}"))?;
            match allowed.as_ref().is_none_or(|roots| roots.iter().any(|root| real.starts_with(root))) {
                true => Ok(Path::new(path)),
                false => Err("that path is outside the provider's allowed.paths".to_owned()),
            }
        };
        match self {
            Self::Variables(_) if !path.is_empty() => Err("a variable has no path, and no default".into()),
            Self::Variables(Some(allowed)) if !allowed.is_match(key).unwrap_or(false) => {
                Err("the provider's allowlist.pattern does not match that variable".into())
            }
            Self::Variables(_) => (host.variable(key).ok_or("that variable is unset")?.into_string())
                .map_err(|_| "that variable is not UTF-8".into()),
            _ if path.is_empty() => Err("this provider needs ${NAME:PATH:KEY}".into()),
            Self::File(allowed) => {
                let entries = properties::parse(path, &host.read_bytes(check(allowed)?)?);
                let entries = entries.map_err(|error| error.to_string())?;
                last(&entries, key).map(|entry| entry.value.clone()).ok_or("that file has no such key".into())
            }
            Self::Directory(_) if key.contains('/') => {
                Err("the key must name a file in that directory".into())
            }
            Self::Directory(allowed) => host.read_value(&check(allowed)?.join(key)),
        }
    }
}

fn allowed_paths(entry: &Entry, host: &dyn Host) -> Result<Vec<PathBuf>, ConfigError> {
    let real = |path: &str| {
        let fault =
            |error| format!("{} has {path:?}, which cannot be read: {error}", entry.key.escape_debug());
        host.real_path(path.as_ref()).map_err(|error| entry.origin.error(fault(error)))
    };
    list_items(&entry.value).map(real).collect()
}

impl Resolved {
    pub fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// The message with each resolved piece turned back into its placeholder, and without any quoted part of a
    /// resolved value.
    pub fn hide(&self, message: &str) -> String {
        let mut message = message.to_owned();
        for (placeholder, piece) in &self.pieces {
            let piece = piece.reveal().trim();
            // A number of a few digits could as well be the number of a line.
            if piece.len() >= 4 {
                message = message.replace(piece, placeholder);
            }
        }
        let values: Vec<_> = self.values.iter().map(|value| format!("{:?}", value.reveal())).collect();
        let hide = |found: &fancy_regex::Captures<'_, str>| match values
            .iter()
            .any(|value| value.contains(&found[1]))
        {
            true => "(a value from a config provider)".to_owned(),
            false => found[0].to_owned(),
        };
        QUOTED.replace_all(&message, hide).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::super::host::FakeHost;
    use super::super::{Overrides, Settings, load_all, read_properties};

    const DECLARED: &str = "config.providers=env,f,d\n\
        config.providers.f.class=org.apache.kafka.common.config.provider.FileConfigProvider\n\
        config.providers.d.class=org.apache.kafka.common.config.provider.DirectoryConfigProvider\n";
    const HOST: FakeHost = FakeHost {
        variables: &["PASS=hunter2", "SHORT=zq", "N=7", "NESTED=${env:PASS}", "LIST=PLAINTEXT://h:1,hunter2"],
        files: &[
            ("/s/p", "# c\r\nrack = hunter2 \r\n"),
            ("/s/d/rack", "\u{feff}hunter2\r\n"),
            ("/t/p", "k=v"),
        ],
    };

    fn load(lines: &str) -> Result<(Settings, Vec<String>), String> {
        load_all(Some(("f", format!("{DECLARED}{lines}").as_bytes())), &HOST, &[])
            .map_err(|error| error.to_string())
    }

    #[test]
    fn each_provider_gives_its_value_once() {
        for (value, rack) in [
            ("${env:PASS}", "hunter2"),
            ("a${env:N}b${env:N}", "a7b7"),
            ("${f:/s/p:rack}", "hunter2"),
            ("<${d:/s/d:rack}>", "<hunter2>"),
            ("${env:NESTED}", "${env:PASS}"),
            ("${plain} $x {a:b}", "${plain} $x {a:b}"),
        ] {
            let (settings, warnings) = load(&format!("broker.rack={value}")).unwrap();
            assert_eq!((settings.rack.as_deref(), warnings), (Some(rack), vec![]));
        }
        let text = format!("{DECLARED}client.id=${{env:PASS}}");
        let client = read_properties("f", text.as_bytes(), &HOST).unwrap();
        assert_eq!(client, [("client.id".into(), "hunter2".into())].into());
    }

    #[test]
    fn what_cannot_be_resolved_stops_the_start() {
        for (lines, cause) in [
            ("ssl.key.password=${env:ABSENT}", "${env:ABSENT}, but that variable is unset"),
            ("ssl.key.password=${vault:a:hunter2}", "does not list"),
            ("ssl.key.password=${PASS:-hunter2}", "does not list"),
            ("listener.name.a.plain.sasl.jaas.config=M required user_a=\"${PASS}\";", "nothing has replaced"),
            ("sasl.jaas.config=M required user_a=\"$(PASS)\";", "nothing has replaced"),
            ("broker.rack=${env:a:PASS}", "no path"),
            ("broker.rack=${f:rack}", "PATH"),
            ("broker.rack=${f:/s/p:absent}", "no such key"),
            ("broker.rack=${f:/absent:k}", "cannot read"),
            ("broker.rack=${d:/s:d/rack}", "in that directory"),
            ("broker.rack=${f:/t/p:k}\nconfig.providers.f.param.allowed.paths=/s", "outside"),
            (
                "broker.rack=${env:PASS}\nconfig.providers.env.param.allowlist.pattern=PAS|[\\\\w-.]",
                "does not match",
            ),
            ("config.providers.f.param.allowed.path=/s", "no setting of that provider"),
            ("config.providers.f.class=io.strimzi.kafka.KubernetesSecretConfigProvider", "no plug-ins"),
            ("config.providers=vault", "config.providers.vault.class is unset"),
        ] {
            let error = load(lines).unwrap_err();
            assert!(error.starts_with("f, line 4: ") && error.contains(cause), "{error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
        assert!(load("broker.rack=${env:ABSENT}\nbroker.rack=a\nzookeeper.x=${env:ABSENT}").is_ok());
    }

    #[test]
    fn no_message_repeats_a_resolved_value() {
        for line in ["num.partitions=${env:PASS}", "num.partitions=${env:SHORT}", "listeners=${env:LIST}"] {
            let error = load(line).unwrap_err();
            assert!(
                !error.contains("hunter2") && !error.contains("zq") && error.contains("must be"),
                "{error}"
            );
        }
        let warnings = load("log.dirs=~${env:PASS}").unwrap().1;
        assert!(warnings.len() == 1 && !warnings[0].contains("hunter2"), "{warnings:?}");
    }

    #[test]
    fn no_message_betrays_a_password_by_hiding_the_same_word() {
        for key in
            ["ssl.key.password", "listener.name.a.plain.sasl.jaas.config", "zookeeper.ssl.keystore.password"]
        {
            let warnings = load(&format!("{key}=${{env:PASS}}\nhunter2.enable=true")).unwrap().1;
            assert!(warnings.iter().any(|one| one.contains("hunter2.enable is ignored")), "{warnings:?}");
        }
    }

    #[test]
    fn a_resolved_value_is_not_described_and_a_changed_one_not_resolved() {
        let at_start = load("broker.rack=${env:PASS}\nmax.connections=${env:N}\nnode.id=${env:N}").unwrap().0;
        let own = [("max.connections", "9"), ("max.connections.per.ip.overrides", "${env:N}x:1")];
        let own = own.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let described = at_start.with_overrides(&Overrides::new(), &own).describe_broker();
        let find = |name| described.iter().find(|one| one.name == name).unwrap();
        for one in ["broker.rack", "node.id", "broker.id"].map(find) {
            assert!(one.is_sensitive && one.value.is_none() && one.synonyms.is_empty(), "{one:?}");
        }
        let values = Vec::from_iter(find("max.connections").synonyms.iter().map(|one| one.value.as_str()));
        assert_eq!(values, ["9", "2147483647"]);
        assert_eq!(find("max.connections.per.ip.overrides").value.as_deref(), Some("${env:N}x:1"));
    }
}
