//! Settings that stop the start because ignoring them would be unsafe: protection that spool cannot give.

use super::message::closest;

const DEFAULT_PRINCIPAL_BUILDER: &str =
    "org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder";

/// Refuses a setting outside the table that an operator relies on to keep someone out.
pub(super) fn check_guard(name: &str, value: &str) -> Result<(), String> {
    super::tls::check_java_part(name, value)
        .map_err(|problem| format!("{} {problem}", name.escape_debug()))?;
    check_misnamed(name, value)?;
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

/// Without any of these a broker starts, and admits more than was meant.
fn check_misnamed(name: &str, value: &str) -> Result<(), String> {
    const CLIENT_AUTH: &str = "ssl.client.auth";
    let of_listener = name.strip_prefix("listener.name.").and_then(|rest| rest.split_once('.'));
    let plain = of_listener.map_or(name, |(_, plain)| plain);
    let is_secured = ["SSL", "SASL"].iter().any(|word| value.contains(word));
    let of_protocols = ["listeners", "listener.security.protocol.map"].into_iter().filter(|_| is_secured);
    let remedy = match closest(plain, ["authorizer.class.name", CLIENT_AUTH].into_iter().chain(of_protocols))
    {
        _ if value.is_empty() || value.eq_ignore_ascii_case("none") => return Ok(()),
        _ if of_listener.is_some() && plain.ends_with(CLIENT_AUTH) => {
            "in a variable's name, write __ for an underscore in the listener's name, and ___ for a dash"
                .to_owned()
        }
        Some(meant) => format!("write {meant}, or remove it"),
        None => return Ok(()),
    };
    Err(format!("{} is no setting, and seems meant to keep someone out; {remedy}", name.escape_debug()))
}
