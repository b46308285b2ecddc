//! The variables of Apache's and Confluent's images that name files in the folder of secrets.

use std::path::Path;

use super::Script;
use crate::config::message::{ConfigError, Origin};

const FOLDER: &str = "/etc/kafka/secrets";

/// Each variable, less `KAFKA_`, with its setting. A password is in the file, and a store is the file.
const VARIABLES: [(&str, &str); 5] = [
    ("SSL_KEYSTORE_FILENAME", "ssl.keystore.location"),
    ("SSL_KEYSTORE_CREDENTIALS", "ssl.keystore.password"),
    ("SSL_KEY_CREDENTIALS", "ssl.key.password"),
    ("SSL_TRUSTSTORE_FILENAME", "ssl.truststore.location"),
    ("SSL_TRUSTSTORE_CREDENTIALS", "ssl.truststore.password"),
];

pub(super) fn reads(name: &str) -> bool {
    VARIABLES.iter().any(|(known, _)| *known == name)
}

/// Whether the image's script sets the key's own variable, whatever that was.
fn is_exported(script: &Script, key: &str) -> bool {
    let has = |key, part| script.find(key).is_some_and(|entry| entry.value.contains(part));
    let asks_clients = has("ssl.client.auth", "required") || has("ssl.client.auth", "requested");
    has("advertised.listeners", "SSL://") && (asks_clients || !key.starts_with("ssl.truststore."))
}

pub(super) fn apply(script: &mut Script, warnings: &mut Vec<String>) -> Result<(), ConfigError> {
    for (name, key) in VARIABLES {
        let Some((file, origin)) = script.variables.for_script(name) else { continue };
        let path = Path::new(FOLDER).join(file);
        let replaces = is_exported(script, key)
            && script.find(key).is_some_and(|entry| matches!(entry.origin, Origin::Variable(_)))
            && script.host.real_path(&path).is_ok();
        if !script.has_tls() {
            warnings.push(format!("{origin} is ignored: no listener has a use for it"));
        } else if !script.may_set(key) && !replaces {
            warnings.push(format!("{origin} is ignored: {key} is set"));
        } else if key.ends_with(".location") {
            script.replace(key, path.to_string_lossy(), &origin);
        } else {
            // The path is not repeated, since people put the password itself here.
            let fault = |_| {
                origin.error(format!(
                    "this must name a file in {FOLDER} that has the password as text, and can be read"
                ))
            };
            script.replace(key, script.host.read_value(&path).map_err(fault)?, &origin);
        }
    }
    Ok(())
}
