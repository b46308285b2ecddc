//! What the start script of Bitnami's image makes of its own variables.
//!
//! Its defaults hold too, except for its passwords, which everybody knows. Beside a mounted `server.properties` it makes
//! no settings at all.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Script;
use crate::config::given::has_effect;
use crate::config::listeners::Protocol;
use crate::config::logins::JAAS_FILE;
use crate::config::message::{ConfigError, Origin, quoted};
use crate::config::secret::Secret;
use crate::config::security::prefixed;
use crate::config::value::list_items;

const MOUNTED_FOLDER: &str = "/bitnami/kafka/config";
const OWN_FOLDER: &str = "/opt/bitnami/kafka/config";

/// Less `KAFKA_`. With `_FILE` after it, each names a file that has the value.
const FOR_SASL: [&str; 8] = [
    "CLIENT_USERS",
    "CLIENT_PASSWORDS",
    "BROKER_USER",
    "BROKER_PASSWORD",
    "INTER_BROKER_USER",
    "INTER_BROKER_PASSWORD",
    "CONTROLLER_USER",
    "CONTROLLER_PASSWORD",
];
const FOR_TLS: [&str; 3] = ["CERTIFICATE_PASSWORD", "TLS_TRUSTSTORE_FILE", "TLS_TYPE"];
const OTHERS: [&str; 3] = ["MOUNTED_CONF_DIR", "CLUSTER_ID", "KRAFT_CLUSTER_ID"];

/// `name` is without `KAFKA_`.
pub(super) fn reads(name: &str) -> bool {
    is_among(name, &FOR_SASL)
        || is_among(name, &FOR_TLS)
        || is_among(name, &OTHERS)
        || client_auth_variable(name).is_some()
        || name == "CFG_SASL_ENABLED_MECHANISMS_FILE"
}

/// The rest have names that people also choose for variables of their own.
pub(super) fn is_only_its(name: &str) -> bool {
    is_among(name, &["CLIENT_USERS", "CLIENT_PASSWORDS", "TLS_TYPE", "MOUNTED_CONF_DIR", "KRAFT_CLUSTER_ID"])
        || client_auth_variable(name).is_some()
        || name.starts_with("CFG_")
}

fn is_among(name: &str, known: &[&str]) -> bool {
    known.contains(&name) || name.strip_suffix("_FILE").is_some_and(|name| known.contains(&name))
}

/// The listener that `TLS_<LISTENER>_CLIENT_AUTH` is for, which is empty for all.
fn client_auth_variable(name: &str) -> Option<&str> {
    let name = name.strip_suffix("_FILE").unwrap_or(name);
    Some(name.strip_prefix("TLS_")?.strip_suffix("CLIENT_AUTH")?.trim_end_matches('_'))
}

/// The users that the variables name.
#[derive(Clone, Debug, Default)]
pub struct ImageUsers {
    pub clients: BTreeMap<String, Secret>,
    pub inter_broker: Option<(String, Secret)>,
    pub controller: Option<(String, Secret)>,
    /// Whether the image writes a JAAS entry for each listener. It does not if a file is mounted that has them.
    pub has_entries: bool,
}

/// `name` is without `KAFKA_`.
fn get(script: &Script, name: &str) -> Result<Option<(String, Origin)>, ConfigError> {
    let Some((path, origin)) = script.variables.for_script(&format!("{name}_FILE")) else {
        return Ok(script.variables.for_script(name).map(|(value, origin)| (value.into(), origin)));
    };
    let value = script.host.read_value(path.as_ref()).map_err(|problem| origin.error(problem))?;
    Ok(Some((value, origin)))
}

fn mounted_folder(script: &Script) -> Result<PathBuf, ConfigError> {
    Ok(get(script, "MOUNTED_CONF_DIR")?.map_or(MOUNTED_FOLDER.into(), |(folder, _)| folder.into()))
}

/// The image copies what is mounted over its own folder.
pub(super) fn find_file(script: &Script, name: &str) -> Result<Option<PathBuf>, ConfigError> {
    let places = [mounted_folder(script)?, OWN_FOLDER.into()].map(|folder| folder.join(name));
    Ok(places.into_iter().find(|path| script.host.real_path(path).is_ok()))
}

/// `mounted` is the `server.properties` that the image would take as it is.
pub(super) fn apply(
    script: &mut Script,
    mounted: Option<&Path>,
    warnings: &mut Vec<String>,
) -> Result<(), ConfigError> {
    if let Some((id, origin)) = get(script, "CLUSTER_ID")?.or(get(script, "KRAFT_CLUSTER_ID")?) {
        script.set("spool.cluster.id", id, &origin);
    }
    for (variable, name) in script.variables.names_for_scripts() {
        let is_for_tls = is_among(name, &FOR_TLS) || client_auth_variable(name).is_some();
        if (is_for_tls && !script.has_tls()) || (is_among(name, &FOR_SASL) && !script.has_sasl()) {
            let lacking = if is_for_tls { "TLS" } else { "SASL" };
            check_not_open(script, name, lacking)?;
            warnings.push(format!("{} is ignored: no listener has {lacking}", variable.escape_debug()));
        }
    }
    check_plain_text(script)?;
    if script.has_tls() {
        client_auth(script)?;
    }
    if let Some(path) = mounted {
        check_agreement(script, path)?;
    } else {
        if script.has_tls() {
            require_certificates(script);
            stores(script)?;
        }
        if script.has_sasl() {
            mechanisms(script)?;
        }
    }
    if script.has_sasl() {
        logins(script, mounted, warnings)?;
    }
    Ok(())
}

/// The image would start without authentication. Whoever set such a variable may think that it does not.
fn check_not_open(script: &Script, name: &str, lacking: &str) -> Result<(), ConfigError> {
    let controllers = script.find("controller.listener.names").map_or("", |entry| &entry.value);
    let is_open = |(listener, protocol): &(String, Protocol)| {
        *protocol == Protocol::Plaintext
            && !list_items(controllers).any(|it| it.eq_ignore_ascii_case(listener))
    };
    let Some((value, origin)) = script.variables.for_script(name) else { return Ok(()) };
    let keeps_out = is_among(name, &["CLIENT_USERS", "CLIENT_PASSWORDS", "BROKER_USER", "BROKER_PASSWORD"])
        || (client_auth_variable(name).is_some() && value.eq_ignore_ascii_case("required"));
    if keeps_out && (!script.has_any(&["listeners"]) || script.listeners.iter().any(is_open)) {
        return Err(origin.error(format!(
            "this is meant to keep clients out, but no listener has {lacking}, so all would get in; give one {lacking} \
             in KAFKA_CFG_LISTENERS and KAFKA_CFG_LISTENER_SECURITY_PROTOCOL_MAP, or remove the variable"
        )));
    }
    Ok(())
}

/// The image ignores the variable here. It may admit more than the file does, or be what the operator now wants.
fn check_agreement(script: &Script, mounted: &Path) -> Result<(), ConfigError> {
    let in_force =
        script.given.iter().chain(&script.added.entries).filter_map(|entry| script.find(&entry.key));
    let of_variables = in_force.filter(|entry| matches!(entry.origin, Origin::Variable(_)));
    for entry in of_variables.filter(|entry| has_effect(&entry.key) && !entry.key.starts_with("spool.")) {
        let in_file = script
            .given
            .iter()
            .rfind(|one| one.key == entry.key && matches!(one.origin, Origin::File { .. }));
        if in_file.is_none_or(|one| one.value != entry.value) {
            return Err(entry.origin.error(format!(
                "Bitnami's image passes over this variable since {mounted:?} is there, and that file does not give {} \
                 the same value; remove the variable, or put its value in the file",
                entry.key.escape_debug()
            )));
        }
    }
    Ok(())
}

/// Older releases of the image have this switch.
fn check_plain_text(script: &Script) -> Result<(), ConfigError> {
    const NAME: &str = "ALLOW_PLAINTEXT_LISTENER";
    let is_no = |value: &str| ["no", "false", "0"].iter().any(|no| no.eq_ignore_ascii_case(value.trim()));
    let is_open =
        script.listeners.is_empty() || script.listeners.iter().any(|(_, it)| *it == Protocol::Plaintext);
    if is_open && script.host.variable(NAME).is_some_and(|value| is_no(&value.to_string_lossy())) {
        return Err(Origin::Variable(NAME.into()).error(
            "this forbids PLAINTEXT, but a listener has it; secure that listener, or set this to yes",
        ));
    }
    Ok(())
}

fn client_auth(script: &mut Script) -> Result<(), ConfigError> {
    for (_, name) in script.variables.names_for_scripts() {
        let Some(listener) = client_auth_variable(name) else { continue };
        let Some((value, origin)) = get(script, name.strip_suffix("_FILE").unwrap_or(name))? else {
            continue;
        };
        let key = if listener.is_empty() {
            "ssl.client.auth".into()
        } else {
            prefixed(listener, "ssl.client.auth")
        };
        script.set(&key, value, &origin);
    }
    Ok(())
}

fn require_certificates(script: &mut Script) {
    if script.listeners.iter().any(|(_, protocol)| *protocol == Protocol::Ssl) {
        script.set_default("ssl.client.auth", "required", &Origin::ImageDefault("KAFKA_TLS_CLIENT_AUTH"));
    }
}

fn stores(script: &mut Script) -> Result<(), ConfigError> {
    let (kind, origin) =
        get(script, "TLS_TYPE")?.unwrap_or(("JKS".into(), Origin::ImageDefault("KAFKA_TLS_TYPE")));
    let (kind, password) = (kind.to_ascii_lowercase(), get(script, "CERTIFICATE_PASSWORD")?);
    if kind != "jks" && kind != "pem" {
        return Err(origin.error(format!("this is {}, but must be JKS or PEM", quoted(&kind))));
    }
    if !script.has_any(&["ssl.keystore.location", "ssl.keystore.key"])
        && let Some(store) = find_file(script, &format!("certs/kafka.keystore.{kind}"))?
    {
        if kind == "jks" {
            script.set("ssl.keystore.location", store.to_string_lossy(), &origin);
        } else {
            for (key, path) in [("key", store.with_extension("key")), ("certificate.chain", store)] {
                let text = script.host.read_value(&path).map_err(|problem| origin.error(problem))?;
                script.set(&format!("ssl.keystore.{key}"), text, &origin);
            }
        }
        script.set_default("ssl.keystore.type", kind.to_ascii_uppercase(), &origin);
    }
    let named = get(script, "TLS_TRUSTSTORE_FILE")?.map(|(path, _)| path.into());
    if !script.has_any(&["ssl.truststore.location", "ssl.truststore.certificates"])
        && let Some(store) = named.or(find_file(script, &format!("certs/kafka.truststore.{kind}"))?)
    {
        script.set("ssl.truststore.location", store.to_string_lossy(), &origin);
        script.set_default("ssl.truststore.type", kind.to_ascii_uppercase(), &origin);
    }
    if let Some((password, origin)) = password {
        let opened: &[_] = if kind == "jks" { &["key", "keystore", "truststore"] } else { &["key"] };
        opened.iter().for_each(|what| script.set(&format!("ssl.{what}.password"), &password, &origin));
    }
    Ok(())
}

fn mechanisms(script: &mut Script) -> Result<(), ConfigError> {
    const MECHANISMS: &str = "sasl.enabled.mechanisms";
    let default = Origin::ImageDefault("KAFKA_CFG_SASL_ENABLED_MECHANISMS");
    if let Some((names, origin)) = get(script, "CFG_SASL_ENABLED_MECHANISMS")? {
        script.set(MECHANISMS, names, &origin);
    }
    script.set_default(MECHANISMS, "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512", &default);
    let controller =
        script.find("controller.listener.names").and_then(|names| list_items(&names.value).next());
    let is_secured = |name: &&str| {
        script.listeners.iter().any(|(it, protocol)| it.eq_ignore_ascii_case(name) && protocol.has_sasl())
    };
    let key = controller.filter(is_secured).map(|name| prefixed(name, MECHANISMS));
    if let Some((key, own)) = key.zip(script.find("sasl.mechanism.controller.protocol").cloned()) {
        script.set_default(&key, own.value, &own.origin);
    }
    Ok(())
}

fn logins(
    script: &mut Script,
    mounted: Option<&Path>,
    warnings: &mut Vec<String>,
) -> Result<(), ConfigError> {
    let jaas_file = find_file(script, "kafka_jaas.conf")?;
    if let Some(file) = &jaas_file {
        script.set_default(JAAS_FILE, file.to_string_lossy(), &Origin::ImageDefault("KAFKA_OPTS"));
    }
    let has = |start| script.variables.names_for_scripts().filter(move |(_, name)| name.starts_with(start));
    let (mut names, mut passwords) = ("CLIENT_USERS", "CLIENT_PASSWORDS");
    if has("BROKER_").next().is_some() {
        (names, passwords) = ("BROKER_USER", "BROKER_PASSWORD");
        let why = "KAFKA_BROKER_USER and KAFKA_BROKER_PASSWORD take its place";
        warnings.extend(has("CLIENT_").map(|(variable, _)| format!("{variable} is ignored: {why}")));
    }
    let clients = users(script, [names, passwords], "user", true)?.into_iter().collect();
    if let Some(file) = jaas_file.as_deref().or(mounted) {
        for (variable, name) in script.variables.names_for_scripts() {
            if is_among(name, &[names, passwords]) {
                warnings.push(format!(
                    "{variable} counts only for SCRAM: as in Bitnami's image, PLAIN goes by {file:?}"
                ));
            } else if is_among(name, &FOR_SASL) {
                warnings.push(format!(
                    "{variable} is ignored: as in Bitnami's image, {file:?} has the nodes' logins"
                ));
            }
        }
        script.added.users = Some(ImageUsers { clients, ..ImageUsers::default() });
        return Ok(());
    }
    script.added.users = Some(ImageUsers {
        clients,
        inter_broker: users(script, ["INTER_BROKER_USER", "INTER_BROKER_PASSWORD"], "user", false)?.pop(),
        controller: users(script, ["CONTROLLER_USER", "CONTROLLER_PASSWORD"], "controller_user", false)?
            .pop(),
        has_entries: true,
    });
    Ok(())
}

fn users(
    script: &Script,
    [names, passwords]: [&str; 2],
    default_name: &str,
    is_list: bool,
) -> Result<Vec<(String, Secret)>, ConfigError> {
    let (given_names, (given_passwords, origin)) = match (get(script, names)?, get(script, passwords)?) {
        (None, None) => return Ok(Vec::new()),
        (Some((_, origin)), None) => {
            return Err(origin.error(format!(
                "this needs KAFKA_{passwords}; spool does not take the password that Bitnami's image has for everybody"
            )));
        }
        (names, Some(passwords)) => (names.map_or(default_name.to_owned(), |(names, _)| names), passwords),
    };
    let split = |text: &str| -> Vec<String> {
        let parts = text.split(|c: char| is_list && (c == ',' || c == ';' || c.is_whitespace()));
        parts.filter(|part| !part.is_empty()).map(Into::into).collect()
    };
    let (all_names, all_passwords) = (split(&given_names), split(&given_passwords));
    if all_names.len() != all_passwords.len() {
        return Err(origin.error(format!(
            "this has {} passwords for the {} names of KAFKA_{names}; commas, semicolons and spaces part a list",
            all_passwords.len(),
            all_names.len()
        )));
    }
    if all_passwords
        .iter()
        .any(|password| password.split_once("${").is_some_and(|(_, rest)| rest.contains('}')))
    {
        return Err(origin.error(format!(
            "this has ${{...}}, which nothing has replaced, so that text would be the password; give the password \
             itself, or a file with it as KAFKA_{passwords}_FILE"
        )));
    }
    Ok(all_names.into_iter().zip(all_passwords.into_iter().map(Secret::new)).collect())
}
