//! Settings that stop the start because ignoring them would be unsafe: protection that spool cannot give,
//! and a cluster that it cannot join. `listeners` refuses secure listeners.

use super::given::Given;
use super::listeners::{Listener, is_loopback, split_host_port};
use super::message::{ConfigError, quoted};

const ALONE: &str = "spool runs only as a single node so far";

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

/// Refuses a file that was written for one node of several.
pub(super) fn check_single_node(
    given: &Given,
    node_id: i32,
    controllers: &[Listener],
) -> Result<(), ConfigError> {
    if let Some((roles, origin)) = given.list("process.roles")
        && roles.iter().all(|role| *role == roles[0])
    {
        let role = &roles[0];
        return Err(
            origin.error(format!("process.roles is only {role}, but {ALONE}; set it to broker,controller"))
        );
    }
    check_only_member(given, "controller.quorum.voters", "id@host:port", |voter| {
        let (id, address) = voter.split_once('@')?;
        split_host_port(address)?;
        Some(id.parse::<i32>().ok()? == node_id)
    })?;
    check_only_member(given, "controller.quorum.bootstrap.servers", "host:port", |server| {
        let (host, port) = split_host_port(server)?;
        Some(controllers.iter().any(|listener| may_be_reached_at(listener, &host, port)))
    })
}

/// `is_this_node` answers `None` for an item that is malformed.
fn check_only_member(
    given: &Given,
    name: &str,
    form: &str,
    is_this_node: impl Fn(&str) -> Option<bool>,
) -> Result<(), ConfigError> {
    let Some((members, origin)) = given.list(name) else { return Ok(()) };
    let remedy = format!("but {ALONE}; name only this node, or remove the setting");
    let problem = match members {
        [member] => match is_this_node(member) {
            Some(true) => return Ok(()),
            Some(false) => format!("names another node, {}, {remedy}", quoted(member)),
            None => format!("has {}, but each item must be {form}", quoted(member)),
        },
        _ => format!("names {} nodes, {remedy}", members.len()),
    };
    Err(origin.error(format!("{name} {problem}")))
}

/// Names cannot be resolved here, so a listener that advertises no host may go by any name.
fn may_be_reached_at(listener: &Listener, host: &str, port: u16) -> bool {
    let same_host = |other: &String| other.eq_ignore_ascii_case(host);
    (port == listener.port || Some(port) == listener.advertised_port)
        && (is_loopback(host)
            || same_host(&listener.host)
            || listener.advertised_host.as_ref().is_none_or(same_host))
}
