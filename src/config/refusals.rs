//! Settings that stop the start because ignoring them would be unsafe: protection that spool cannot give.

const DEFAULT_PRINCIPAL_BUILDER: &str =
    "org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder";

/// Refuses a setting outside the table that an operator relies on to keep someone out.
pub(super) fn check_guard(name: &str, value: &str) -> Result<(), String> {
    super::tls::check_java_part(name, value)
        .map_err(|problem| format!("{} {problem}", name.escape_debug()))?;
    let consequence = match name {
        _ if value.is_empty() || value == DEFAULT_PRINCIPAL_BUILDER => return Ok(()),
        "create.topic.policy.class.name" => "every client could create any topic",
        "alter.config.policy.class.name" => "settings could be changed to any value",
        _ if name.ends_with("principal.builder.class") => "ACLs would apply to other names",
        _ if name.ends_with("sasl.server.callback.handler.class") => "it would not check passwords",
        _ => return Ok(()),
    };
    let name = name.escape_debug();
    Err(format!(
        "{name} cannot be honoured: spool runs no plug-ins, so {consequence}; remove the setting to run without"
    ))
}
