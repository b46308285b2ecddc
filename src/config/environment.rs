//! Settings from environment variables, by the rules of Kafka's container image.

use std::ffi::{OsStr, OsString};

use super::message::{ConfigError, Origin};
use super::properties::{self, Entry};
use super::value::list_items;

const PREFIX: &str = "KAFKA_";
const CLUSTER_ID: &str = "CLUSTER_ID";

/// Whether a broker looks at the variable of this name.
pub fn is_broker_variable(name: &OsStr) -> bool {
    name == CLUSTER_ID || name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
}

/// The settings among `variables`, in order of name.
pub(super) fn parse(
    variables: &[(OsString, OsString)],
    warnings: &mut Vec<String>,
) -> Result<Vec<Entry>, ConfigError> {
    let mut variables: Vec<_> = variables.iter().filter(|(name, _)| is_broker_variable(name)).collect();
    variables.sort();
    let mut entries = Vec::new();
    for (name, value) in variables {
        let (name, text) = (name.to_string_lossy(), value.to_string_lossy());
        let origin = Origin::Variable(name.as_ref().into());
        let key = match name.strip_prefix(PREFIX).map(|rest| meaning(rest, &text)) {
            None if text.trim().is_empty() => continue,
            None => "spool.cluster.id".to_owned(),
            Some(Meaning::Setting(key)) => key,
            Some(Meaning::Foreign) => continue,
            Some(Meaning::Ignored(why)) => {
                warnings.push(format!("{origin} is ignored: {why}"));
                continue;
            }
        };
        let text = value.to_str().ok_or_else(|| origin.error("its value is not UTF-8"))?;
        entries.push(Entry { key, value: properties::parse_value(text, &origin)?, origin });
    }
    Ok(entries)
}

/// In Kafka's image, a broker that is only told what to advertise listens on those ports of every interface.
pub(super) fn implied_listeners(entries: &[Entry]) -> Option<Entry> {
    let last = |key| entries.iter().rfind(|entry| entry.key == key);
    let advertised =
        last("advertised.listeners").filter(|entry| matches!(entry.origin, Origin::Variable(_)))?;
    if ["listeners", "host.name", "port"].into_iter().any(|key| last(key).is_some()) {
        return None;
    }
    let listener = |item: &str| {
        let ((name, _), (_, port)) = (item.split_once("://")?, item.rsplit_once(':')?);
        Some(format!("{name}://:{}", port.parse::<u16>().ok()?))
    };
    let listeners: Vec<_> = list_items(&advertised.value).map(listener).collect::<Option<_>>()?;
    let (key, origin) = ("listeners".to_owned(), advertised.origin.clone());
    (!listeners.is_empty()).then(|| Entry { key, value: listeners.join(","), origin })
}

enum Meaning {
    Setting(String),
    /// It was set for some other program, and asks nothing of a broker.
    Foreign,
    /// It asks for something that spool does in another way.
    Ignored(String),
}

/// `name` is without its prefix.
fn meaning(name: &str, value: &str) -> Meaning {
    let words: Vec<_> = name.split('_').collect();
    let why = match words[..] {
        _ if is_service_link(&words, value) => return Meaning::Foreign,
        ["OPTS"] if value.contains("java.security.auth.login.config") => {
            "spool reads no JAAS file; put the entry in the listener's sasl.jaas.config".into()
        }
        ["HOME" | "VERSION" | "LIBS" | "DEBUG"] | [.., "OPTS"] | ["TOOLS", "LOG4J", ..] => {
            return Meaning::Foreign;
        }
        ["JMX", ..] => "spool has no JVM (metrics are at spool.metrics.listener)".into(),
        ["LOG4J", ..] => "spool has no Log4j (its own settings start with spool.log.)".into(),
        ["CLUSTER", "ID"] => format!("as in Kafka's image, the name is {CLUSTER_ID}"),
        ["CFG", _, ..] => {
            format!("as in Kafka's image, the name is {PREFIX}{}", words[1..].join("_").escape_debug())
        }
        ["SSL", store @ ("KEYSTORE" | "TRUSTSTORE"), "FILENAME"] => {
            format!("give the path of a PEM file as {PREFIX}SSL_{store}_LOCATION")
        }
        ["SSL", _, "CREDENTIALS"] => format!("give an encrypted key's password as {PREFIX}SSL_KEY_PASSWORD"),
        _ => {
            let key = name.to_lowercase().replace('_', ".").replace("...", "-").replace("..", "_");
            return Meaning::Setting(key);
        }
    };
    Meaning::Ignored(why)
}

/// Kubernetes gives each pod such variables for every service whose name starts with `kafka`.
fn is_service_link(words: &[&str], value: &str) -> bool {
    let is_protocol =
        |word: &str| ["tcp", "udp", "sctp"].iter().any(|known| known.eq_ignore_ascii_case(word));
    let is_port = |w: &[&str]| w[0] == "PORT" && w[1].parse::<u16>().is_ok() && is_protocol(w[2]);
    words.windows(2).any(|pair| matches!(pair, ["SERVICE", "HOST" | "PORT"]))
        || words.windows(3).any(is_port)
        || (words.ends_with(&["PORT"])
            && value.split_once("://").is_some_and(|(scheme, _)| is_protocol(scheme)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::super::{Settings, load_all};
    use super::*;

    fn variables(lines: &[&str]) -> Vec<(OsString, OsString)> {
        lines.iter().map(|line| line.split_once('=').unwrap()).map(|(k, v)| (k.into(), v.into())).collect()
    }

    fn read(lines: &[&str]) -> (Vec<String>, Vec<String>) {
        let mut warnings = Vec::new();
        let entries = parse(&variables(lines), &mut warnings).unwrap();
        (entries.iter().map(|entry| format!("{}={}", entry.key, entry.value)).collect(), warnings)
    }

    fn settings(file: &str, lines: &[&str]) -> Result<Settings, String> {
        let loaded = load_all(Some(("f", file.as_bytes())), &variables(lines), &[]);
        loaded.map(|(settings, _)| settings).map_err(|error| error.to_string())
    }

    #[test]
    fn names_and_values_read_as_in_kafkas_image() {
        for (variable, entry) in [
            ("KAFKA_ABC_DEF=1", "abc.def=1"),
            ("KAFKA_ABC__DEF= a=b ", "abc_def=a=b"),
            ("KAFKA_ABC___DEF=", "abc-def="),
            ("KAFKA_KAFKA_METRICS_X=a\\nb", "kafka.metrics.x=a\nb"),
            (
                "KAFKA_LISTENER_NAME_SASL__SSL_SCRAM___SHA___256_SASL_JAAS_CONFIG=a \\\n   b\nc\n",
                "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config=a b\nc",
            ),
            ("KAFKA_PORT=9092", "port=9092"),
            ("KAFKA_SASL_KERBEROS_SERVICE_NAME=k", "sasl.kerberos.service.name=k"),
            ("CLUSTER_ID=x", "spool.cluster.id=x"),
        ] {
            assert_eq!(read(&[variable]), (vec![entry.to_owned()], vec![]));
        }
    }

    #[test]
    fn the_variables_of_other_programs_pass_in_silence() {
        let foreign = "PATH=/bin KAFKA=1 MY_KAFKA_PORT=1 CLUSTER_ID= KAFKA_OPTS=-Xa KAFKA_HEAP_OPTS=-Xmx1g \
            KAFKA_JMX_OPTS=x KAFKA_LOG4J_OPTS=x KAFKA_LIBS=/l KAFKA_VERSION=4 KAFKA_HOME=/k KAFKA_SERVICE_HOST=10.0.0.1 \
            KAFKA_SERVICE_PORT=9092 KAFKA_SERVICE_PORT_CLIENT=9092 KAFKA_PORT=tcp://10.0.0.1:9092 \
            KAFKA_PORT_9092_TCP=tcp://10.0.0.1:9092 KAFKA_PORT_9092_TCP_PORT=9092 KAFKA_0_PORT_53_UDP_ADDR=10.0.0.1 \
            KAFKA_ADVERTISED_PORT=tcp://10.0.0.2:9092 KAFKA_UI_SERVICE_HOST=10.0.0.3";
        assert_eq!(read(&foreign.split_whitespace().collect::<Vec<_>>()), (vec![], vec![]));
    }

    #[test]
    fn a_wish_that_goes_unmet_gets_the_remedy() {
        for (variable, remedy) in [
            ("KAFKA_CFG_NODE_ID=1", "KAFKA_NODE_ID"),
            ("KAFKA_CLUSTER_ID=x", "is CLUSTER_ID"),
            ("KAFKA_JMX_PORT=9101", "spool.metrics.listener"),
            ("KAFKA_LOG4J_LOGGERS=kafka=INFO", "spool.log."),
            ("KAFKA_OPTS=-Djava.security.auth.login.config=/j", "sasl.jaas.config"),
            ("KAFKA_SSL_KEYSTORE_FILENAME=k.jks", "KAFKA_SSL_KEYSTORE_LOCATION"),
            ("KAFKA_SSL_KEY_CREDENTIALS=c", "KAFKA_SSL_KEY_PASSWORD"),
        ] {
            let (entries, warnings) = read(&[variable]);
            assert!(
                entries.is_empty() && warnings.len() == 1 && warnings[0].contains(remedy),
                "{warnings:?}"
            );
        }
    }

    #[test]
    fn listeners_follow_what_is_advertised_unless_they_are_set() {
        let advertised = "KAFKA_ADVERTISED_LISTENERS=PLAINTEXT://[::1]:29092";
        let bound = |file, lines: &[&str]| {
            let listener = settings(file, lines).unwrap().listeners.remove(0);
            format!("{}:{}", listener.host, listener.port)
        };
        assert_eq!(bound("", &[advertised]), ":29092");
        assert_eq!(bound("listeners=PLAINTEXT://127.0.0.2:1", &[advertised]), "127.0.0.2:1");
        assert_eq!(bound("", &[advertised, "KAFKA_PORT=7"]), "127.0.0.1:7");
        assert_eq!(bound("advertised.listeners=PLAINTEXT://a:1", &[]), "127.0.0.1:9092");
        let error = settings("", &["KAFKA_ADVERTISED_LISTENERS=a:1"]).unwrap_err();
        assert!(error.starts_with("KAFKA_ADVERTISED_LISTENERS: advertised.listeners has"), "{error}");
    }

    #[test]
    fn a_bad_value_is_blamed_on_its_variable() {
        for variable in ["KAFKA_NODE_ID=one", "KAFKA_NODE_ID=", "KAFKA_LOG_DIRS=C:\\users", "CLUSTER_ID=prod"]
        {
            let (error, name) = (settings("", &[variable]).unwrap_err(), variable.split('=').next().unwrap());
            assert!(error.starts_with(&format!("{name}: ")), "{error}");
        }
        let latin = |name: &str| parse(&[(name.into(), OsString::from_vec(vec![0xe9]))], &mut Vec::new());
        assert!(latin("KAFKA_LOG_DIRS").is_err() && latin("KAFKA_HOME").is_ok());
    }

    #[test]
    fn a_cluster_id_may_end_in_spare_bits_as_in_java() {
        let id = |text: &str| settings("", &[&format!("CLUSTER_ID={text}")]).map(|all| all.cluster.id);
        assert_eq!(id("MkU3OEVBNTcwNTJENDM2Qk"), Ok(Some(uuid::Uuid::from_bytes(*b"2E78EA57052D436B"))));
        assert_eq!(id("MkU3OEVBNTcwNTJENDM2Qg=="), id("MkU3OEVBNTcwNTJENDM2Qk"));
        assert!(id("AAAAAAAAAAAAAAAAAAAAAA").is_err());
    }
}
