//! `spool configs` for users, clients and addresses: their quotas and, as in Kafka's tool, users' SCRAM credentials.

use serde_json::{Value, json};

use super::{Result, output, usage, users};
use crate::client::{Client, QuotaFilter, mechanism_name};
use crate::config::Secret;
use crate::security::scram::DEFAULT_ITERATIONS;
use crate::security::{Party, QuotaEntity};
use crate::tools::bench::units::parse_size;

/// The type and the name of each part, as the flags have them. The default has no name.
fn parts(entity: &QuotaEntity) -> impl Iterator<Item = (&'static str, Option<&str>)> {
    entity.parts().map(|(kind, name)| (kind.trim_end_matches("-id"), name))
}

fn label(entity: &QuotaEntity) -> String {
    output::joined(parts(entity).map(|(kind, name)| format!("{kind}={}", name.unwrap_or("<default>"))))
}

/// An entity in JSON, shaped as a topic's, with `client_name` too if it is a user's client.
fn entry(entity: &QuotaEntity, field: &str, value: Value) -> Value {
    let (kinds, names): (Vec<_>, Vec<_>) =
        parts(entity).map(|(kind, name)| (format!("{kind}s"), name)).unzip();
    let mut entry = json!({"entity_type": kinds.join(","), "entity_name": names[0], field: value});
    if let Some(client) = names.get(1) {
        entry["client_name"] = json!(client);
    }
    entry
}

pub fn describe(client: &mut Client, filter: &QuotaFilter, as_json: bool) -> Result {
    let quotas = client.retry(|client| client.quotas(filter))?.into_iter();
    let mut settings: std::collections::BTreeMap<QuotaEntity, Vec<(String, String)>> = quotas
        .map(|(entity, own)| (entity, own.into_iter().map(|(key, rate)| (key, rate.to_string())).collect()))
        .collect();
    if filter.client_id == Some(Party::Unnamed) && matches!(filter.user, None | Some(Party::Named(_))) {
        let only = if let Some(Party::Named(name)) = &filter.user { Some(name.as_str()) } else { None };
        for (name, own) in client.retry(|client| client.users(only))? {
            let shown = own
                .into_iter()
                .map(|(hash, count)| (mechanism_name(hash).into(), format!("iterations={count}")));
            let entity = QuotaEntity { user: Party::Named(name), ..QuotaEntity::default() };
            settings.entry(entity).or_default().extend(shown);
        }
    }
    if as_json {
        let config =
            |(name, value): &(String, String)| json!({"name": name, "value": value, "source": "cluster"});
        let entries =
            settings.iter().map(|(entity, own)| entry(entity, "configs", own.iter().map(config).collect()));
        return output::print_json(&entries.collect::<Vec<_>>());
    }
    let rows = settings.iter().flat_map(|(entity, own)| {
        own.iter().map(|(name, value)| [label(entity), name.clone(), "cluster".to_owned(), value.clone()])
    });
    output::print(output::table(["ENTITY", "NAME", "SOURCE", "VALUE"], rows))
}

pub fn alter(
    client: &mut Client,
    entity: &QuotaEntity,
    changes: Vec<(String, Option<String>)>,
    as_json: bool,
) -> Result {
    for (kind, name) in parts(entity).filter(|_| changes.iter().any(|(_, value)| value.is_some())) {
        match name {
            Some(name @ ("<default>" | "*")) => {
                usage!("{name} would be the name of one {kind}; for every {kind}, use --{kind}-defaults")
            }
            Some(name) if kind == "user" && name.starts_with("User:") => {
                usage!("name the user without User: in front")
            }
            _ => {}
        }
    }
    let (mut rates, mut credentials) = (Vec::new(), Vec::new());
    for (key, value) in changes {
        match users::mechanism(&key) {
            Ok(hash) => credentials.push((hash, value.as_deref().map(credential).transpose()?)),
            Err(_) => rates.push((key.clone(), value.map(|value| rate(&key, &value)).transpose()?)),
        }
    }
    match (&entity.user, &entity.client_id) {
        _ if credentials.is_empty() => client.retry(|client| client.alter_quotas(entity, &rates))?,
        _ if !rates.is_empty() => usage!("change quotas and SCRAM credentials in separate commands"),
        (Party::Named(name), Party::Unnamed) => users::alter_passwords(client, name, credentials)?,
        _ => usage!("a SCRAM credential is for one user, named with --user, and for no client"),
    }
    let sentence = format!("Completed updating config for {}.", label(entity));
    output::confirm(as_json, &sentence, &entry(entity, "changed", true.into()))
}

fn rate(key: &str, text: &str) -> Result<f64> {
    let size = parse_size(text).ok().filter(|_| key.ends_with("_byte_rate"));
    match text.parse().ok().or(size.map(|bytes| bytes as f64)) {
        Some(rate) => Ok(rate),
        None if key.ends_with("_byte_rate") => {
            usage!("{key} takes a number of bytes, such as 1048576 or 10MB")
        }
        None if key.ends_with("_rate") || key.ends_with("_percentage") => {
            usage!("{key} takes a plain number, such as 50")
        }
        // The message does not quote the value, which may be a password under a misspelt mechanism.
        None => usage!("{key} is no SCRAM mechanism, and a quota takes a number, such as 1048576 or 10MB"),
    }
}

/// Reads `iterations=8192,password=...`, of which the first may be left out.
fn credential(text: &str) -> Result<(Secret, u32)> {
    let (count, rest) = match text.strip_prefix("iterations=").and_then(|rest| rest.split_once(',')) {
        Some((count, rest)) => (users::iterations(count).or_else(|why| usage!("{why}"))?, rest),
        None => (DEFAULT_ITERATIONS, text),
    };
    // Kafka's tool would take trailing iterations for a part of the password.
    match rest.strip_prefix("password=").filter(|rest| !rest.is_empty() && !rest.contains(",iterations=")) {
        Some(password) => Ok((Secret::new(password), count)),
        None => usage!("a SCRAM credential is [iterations=8192,password=...] or [password=...]"),
    }
}
