//! Settings that stop the start because ignoring them would be unsafe: protection that spool cannot give.
//! `listeners` refuses secure listeners.

/// Refuses a setting outside the table that an operator relies on to keep someone out.
pub(super) fn check_guard(name: &str, value: &str) -> Result<(), String> {
    let lacking = match name {
        _ if value.is_empty() => return Ok(()),
        "authorizer.class.name" => "ACLs, so every client could do everything",
        "create.topic.policy.class.name" => "policy plug-ins, so every client could create any topic",
        "security.inter.broker.protocol" if !value.eq_ignore_ascii_case("PLAINTEXT") => "TLS and SASL",
        _ => return Ok(()),
    };
    Err(format!("{name} cannot be honoured: spool lacks {lacking}; remove the setting to run without"))
}
