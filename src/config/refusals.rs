//! Settings that stop the start because ignoring them would be unsafe: protection that spool cannot give.

use super::message::closest;
use super::tls::Fault;

const DEFAULT_PRINCIPAL_BUILDER: &str =
    "org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder";
const PLAIN_HANDLER: &str = "org.apache.kafka.common.security.plain.internals.PlainServerCallbackHandler";
const OAUTH_PACKAGE: &str = "org.apache.kafka.common.security.oauthbearer.";

pub(super) const SERVER_CLASS: &str = "sasl.server.callback.handler.class";
pub(super) const LOGIN_CLASS: &str = "sasl.login.callback.handler.class";
pub(super) const VALIDATOR_CLASS: &str = "sasl.oauthbearer.jwt.validator.class";
pub(super) const RETRIEVER_CLASS: &str = "sasl.oauthbearer.jwt.retriever.class";
/// With [`LOGIN_CLASS`], those that supply a client's or a node's credentials by any mechanism.
pub(super) const CREDENTIAL_CLASSES: [&str; 2] = ["sasl.login.class", "sasl.client.callback.handler.class"];

/// Refuses a class that an operator relies on to keep someone out.
pub(super) fn check_plug_in(name: &str, value: &str) -> Result<(), String> {
    super::tls::check_java_part(name, value)
        .map_err(|problem| format!("{} {problem}", name.escape_debug()))?;
    let is = |setting: &str| name.ends_with(setting);
    let consequence = match name {
        _ if value.trim().is_empty() || value == DEFAULT_PRINCIPAL_BUILDER => return Ok(()),
        _ if is_built_in(name, value) => return Ok(()),
        "create.topic.policy.class.name" => "every client could create any topic",
        "alter.config.policy.class.name" => "settings could be changed to any value",
        _ if is("principal.builder.class") => "ACLs would apply to other names",
        _ if is(SERVER_CLASS) || is(VALIDATOR_CLASS) => "it would not check logins as that class does",
        _ if is(LOGIN_CLASS) || is(RETRIEVER_CLASS) || CREDENTIAL_CLASSES.into_iter().any(is) => {
            "this node would not get its credentials from that class"
        }
        _ => return Ok(()),
    };
    let advice = match is_strimzis_oauth(value) {
        true => {
            "in place of Strimzi's classes and their options oauth.jwks.endpoint.uri, oauth.valid.issuer.uri and \
             oauth.username.claim, set sasl.oauthbearer.jwks.endpoint.url, .expected.issuer, .sub.claim.name and \
             .expected.audience"
        }
        false => "remove the setting to run without",
    };
    Err(format!(
        "{} cannot be honoured: spool runs no plug-ins, so {consequence}; {advice}",
        name.escape_debug()
    ))
}

/// For a name outside the table. Without any of these a broker starts, and admits more than was meant.
pub(super) fn check_misnamed(name: &str, value: &str) -> Result<(), String> {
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
        None if asks_for_certificates(name, value) => {
            format!("write {CLIENT_AUTH} or listener.name.NAME.{CLIENT_AUTH}, or remove it")
        }
        None if name.starts_with("authoriz") && value.ends_with("Authorizer") => {
            "write authorizer.class.name, or remove it".to_owned()
        }
        None => return Ok(()),
    };
    Err(format!("{} is no setting, and seems meant to keep someone out; {remedy}", name.escape_debug()))
}

/// Other programs' settings, such as those of ZooKeeper, start with the program's name.
fn asks_for_certificates(name: &str, value: &str) -> bool {
    ["ssl.", "listener", "security.", "client."].iter().any(|start| name.starts_with(start))
        && name.contains("client.auth")
        && ["required", "true"].iter().any(|yes| yes.eq_ignore_ascii_case(value))
}

/// Refuses a plug-in in a client's properties.
pub(super) fn check_client_class(name: &'static str, class: Option<String>) -> Result<(), Fault> {
    // A client only reads its own token with the validator.
    let is_usual = |class: &str| name == VALIDATOR_CLASS && oauth_class(class) == Some("ClientJwtValidator");
    let advice = match class.as_deref().map(str::trim) {
        None | Some("") => return Ok(()),
        Some(class) if is_built_in(name, class) || is_usual(class) => return Ok(()),
        Some(class) if is_strimzis_oauth(class) => {
            "in place of Strimzi's class and its oauth.* options, set sasl.oauthbearer.token.endpoint.url and \
             sasl.oauthbearer.client.credentials.client.id and .client.secret"
        }
        Some(_) => "remove it, and give a password, a client's secret or a file with a token",
    };
    Err((name, format!("cannot be honoured: spool runs no plug-ins; {advice}")))
}

/// Whether this is a class of Kafka's own whose work spool does.
fn is_built_in(name: &str, class: &str) -> bool {
    match oauth_class(class) {
        Some("OAuthBearerValidatorCallbackHandler") => name.ends_with(SERVER_CLASS),
        Some("OAuthBearerLoginCallbackHandler") => name.ends_with(LOGIN_CLASS),
        Some("DefaultJwtValidator" | "BrokerJwtValidator") => name.ends_with(VALIDATOR_CLASS),
        Some("DefaultJwtRetriever" | "ClientCredentialsJwtRetriever" | "FileJwtRetriever") => {
            name.ends_with(RETRIEVER_CLASS)
        }
        _ => name.ends_with(SERVER_CLASS) && class.trim() == PLAIN_HANDLER,
    }
}

/// Kafka 3 had some of them in the package `secured`.
fn oauth_class(class: &str) -> Option<&str> {
    let name = class.trim().strip_prefix(OAUTH_PACKAGE)?;
    Some(name.strip_prefix("secured.").unwrap_or(name))
}

fn is_strimzis_oauth(class: &str) -> bool {
    class.trim().starts_with("io.strimzi.kafka.oauth.")
}
