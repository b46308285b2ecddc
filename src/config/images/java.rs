//! Java's system properties, from the variables that Kafka's scripts and Java itself take options from.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::Script;
use crate::config::host::Host;
use crate::config::logins::JAAS_FILE;
use crate::config::message::{ConfigError, Origin};
use crate::config::secret::Secret;

/// In the order of Java's command line, where the later win.
const VARIABLES: [&str; 9] = [
    "JAVA_TOOL_OPTIONS",
    "JDK_JAVA_OPTIONS",
    "KAFKA_HEAP_OPTS",
    "KAFKA_JVM_PERFORMANCE_OPTS",
    "KAFKA_JMX_OPTS",
    "KAFKA_LOG4J_OPTS",
    "EXTRA_ARGS",
    "KAFKA_OPTS",
    "_JAVA_OPTIONS",
];

pub struct JavaProperties(BTreeMap<String, (String, Origin)>);

impl JavaProperties {
    pub fn read(host: &dyn Host) -> Self {
        let mut properties = BTreeMap::new();
        for variable in VARIABLES {
            let options =
                host.variable(variable).unwrap_or_default().to_string_lossy().replace(['"', '\''], "");
            for (name, value) in
                options.split_whitespace().filter_map(|word| word.strip_prefix("-D")?.split_once('='))
            {
                properties.insert(name.to_owned(), (value.to_owned(), Origin::Variable(variable.into())));
            }
        }
        Self(properties)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|(value, _)| value.as_str())
    }

    /// Java takes a path or a URL, and a second `=` before either.
    pub(in crate::config) fn jaas_file(&self) -> Option<(&str, &Origin)> {
        let (value, origin) = self.0.get("java.security.auth.login.config")?;
        let value = value.trim_start_matches('=');
        Some((value.strip_prefix("file://").or(value.strip_prefix("file:")).unwrap_or(value), origin))
    }
}

/// The store that Java trusts in place of the system's authorities, with its password.
pub fn java_truststore(host: &dyn Host) -> Option<(PathBuf, Option<Secret>)> {
    let properties = JavaProperties::read(host);
    let get = |name| properties.get(name).filter(|value| !value.is_empty());
    Some((get("javax.net.ssl.trustStore")?.into(), get("javax.net.ssl.trustStorePassword").map(Secret::new)))
}

pub(super) fn apply(script: &mut Script, warnings: &mut Vec<String>) -> Result<(), ConfigError> {
    let properties = JavaProperties::read(script.host);
    if let Some((path, origin)) = properties.jaas_file().filter(|_| script.has_sasl()) {
        script.set(JAAS_FILE, path, origin);
    }
    if !script.has_tls() {
        return Ok(());
    }
    let revocation = properties.0.get("com.sun.net.ssl.checkRevocation");
    if let Some((_, origin)) = revocation.filter(|(value, _)| value.eq_ignore_ascii_case("true")) {
        return Err(origin.error(
            "com.sun.net.ssl.checkRevocation cannot be honoured: spool reads no lists of revoked certificates, so \
             it would admit their holders; remove the option to run without",
        ));
    }
    for (name, (_, origin)) in &properties.0 {
        if name.starts_with("jdk.tls.") || name == "java.security.properties" {
            warnings.push(format!(
                "{origin}: {} is ignored: spool has no JVM; ssl.enabled.protocols and ssl.cipher.suites limit its TLS",
                name.escape_debug()
            ));
        }
    }
    // Java also checks clients' certificates by this store, where Kafka's settings name none.
    let has_truststore =
        |key: &str| key.ends_with("ssl.truststore.location") || key.ends_with("ssl.truststore.certificates");
    if !script.given.iter().chain(&script.added.entries).any(|entry| has_truststore(&entry.key)) {
        for (property, key) in [("", "location"), ("Password", "password"), ("Type", "type")] {
            if let Some((value, origin)) = properties.0.get(&format!("javax.net.ssl.trustStore{property}")) {
                script.set_default(&format!("ssl.truststore.{key}"), value, origin);
            }
        }
    }
    Ok(())
}
