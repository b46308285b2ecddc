//! Kafka's client properties, and what they say of every connection: TLS, a login and the client's id.

use std::collections::BTreeMap;

use crate::config::{self, ClientSecurity, Host};
use crate::io::ThisHost;
use crate::security::Dialer;

pub type PropertyMap = BTreeMap<String, String>;

/// Reads a Java properties file. An error quotes no line, which may hold a password.
pub fn read_properties(path: &str) -> Result<PropertyMap, String> {
    let bytes = ThisHost.read(path.as_ref()).map_err(|error| format!("cannot read {path}: {error}"))?;
    config::read_properties(path, &bytes, &ThisHost).map_err(|error| error.to_string())
}

/// The warning for a property that nothing has taken.
fn unused(key: &str, value: &str) -> String {
    // A line of a password or a key that has lost its backslash parses as a property.
    if value.is_empty() || !key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.')) {
        "a property has no effect here (and is not named, in case it is part of a secret)".to_owned()
    } else if key.starts_with("ssl.") || key.starts_with("sasl.") {
        format!("the property {key} has no effect here, or none under this security.protocol")
    } else {
        format!("the property {key} has no effect here")
    }
}

pub struct Profile {
    pub dialer: Dialer,
    /// The value of `security.protocol`.
    pub protocol: &'static str,
    pub client_id: String,
}

impl Profile {
    /// Reads the files that `properties` name. It warns of those that it does not use, which mostly tune Java's client.
    pub fn new(mut properties: PropertyMap, default_id: &str, warn: fn(&str)) -> Result<Self, String> {
        let has_sasl =
            properties.get("security.protocol").is_some_and(|name| name.to_uppercase().contains("SASL"));
        if let Some(mechanism) = properties.get("sasl.mechanism").filter(|_| has_sasl)
            && !properties.contains_key("sasl.jaas.config")
            && let Some(entry) = config::client_entry(mechanism, &ThisHost)?
        {
            properties.insert("sasl.jaas.config".into(), entry);
        }
        let security = ClientSecurity::read(|key| properties.remove(key))?;
        let client_id = properties.remove("client.id").unwrap_or_else(|| default_id.to_owned());
        if i16::try_from(client_id.len()).is_err() {
            return Err("client.id has at most 32767 bytes".into());
        }
        let protocol = match (&security.login, &security.tls) {
            (None, None) => "PLAINTEXT",
            (None, Some(_)) => "SSL",
            (Some(_), None) => "SASL_PLAINTEXT",
            (Some(_), Some(_)) => "SASL_SSL",
        };
        let dialer = Dialer::new(&security)?;
        properties.iter().for_each(|(key, value)| warn(&unused(key, value)));
        Ok(Self { dialer, protocol, client_id })
    }
}
