//! Where the node listens and what it advertises, from `listeners` and the settings around it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{IpAddr, Ipv6Addr};

use clap::ValueEnum;

use super::given::Given;
use super::message::{ConfigError, Origin, quoted};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub(super) enum Protocol {
    Plaintext,
    Ssl,
    SaslPlaintext,
    SaslSsl,
}

impl Protocol {
    pub const CHOICES: &str = "PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL";

    pub fn parse(name: &str) -> Option<Self> {
        Self::from_str(name.trim(), true).ok()
    }

    pub fn has_tls(self) -> bool {
        matches!(self, Self::Ssl | Self::SaslSsl)
    }

    pub fn has_sasl(self) -> bool {
        matches!(self, Self::SaslPlaintext | Self::SaslSsl)
    }
}

/// An address to listen on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    /// In capitals.
    pub name: String,
    /// Empty for every interface. An IPv6 address has no brackets.
    pub host: String,
    /// 0 for any free port.
    pub port: u16,
    /// `None` for the machine's host name.
    pub advertised_host: Option<String>,
    /// `None` for the port that was bound.
    pub advertised_port: Option<u16>,
}

pub(super) struct Listeners {
    /// Empty unless the node is a broker.
    pub clients: Vec<Listener>,
    /// The index of the one that followers fetch from.
    pub for_followers: usize,
    pub controllers: Vec<Listener>,
    protocols: BTreeMap<String, Protocol>,
}

impl Listeners {
    /// Whether this node or another could have a listener of that name.
    pub fn is_known(&self, name: &str) -> bool {
        self.protocols.contains_key(name) || Protocol::parse(name).is_some()
    }

    /// Only a controller listener can have none, and is then in plain text.
    pub fn protocol(&self, name: &str) -> Protocol {
        self.protocols.get(name).copied().or(Protocol::parse(name)).unwrap_or(Protocol::Plaintext)
    }
}

pub(super) fn build(given: &Given, warnings: &mut Vec<String>) -> Result<Listeners, ConfigError> {
    let explicit = given.get("listeners");
    let (mut all, origin) = match explicit {
        Some((value, origin)) => {
            warn_superseded(given, ["host.name", "port"], "listeners", warnings);
            (parse_list("listeners", value.list(), origin)?, Some(origin))
        }
        None => (vec![legacy_listener(given)?], None),
    };
    let controller_names = given.list("controller.listener.names");
    let is_controller = |listener: &Listener| {
        controller_names
            .is_some_and(|(names, _)| names.iter().any(|name| name.eq_ignore_ascii_case(&listener.name)))
    };
    // The default listener can be at fault only through another setting, so the error names that one.
    let origin_with = |other| given.origin_of(&["listeners", other]);

    let protocols = protocol_map(given)?;
    // A controller listener in plain text beside secured ones would more likely be an oversight than a choice.
    let protocol_of = |name: &str| protocols.get(name).copied().or(Protocol::parse(name));
    // Kafka's sample file maps each protocol's name to itself, which says nothing.
    let chosen = protocols.keys().filter(|name| Protocol::parse(name).is_none());
    let mut in_use = all.iter().map(|listener| &listener.name).chain(chosen);
    let may_default = in_use.all(|name| protocol_of(name).is_none_or(|it| it == Protocol::Plaintext));
    let opened = all.iter().filter(|listener| !(may_default && is_controller(listener)));
    let dialled = controller_names.filter(|_| !may_default).and_then(|(names, _)| names.first());
    let mut names = (opened.map(|listener| ("listeners", listener.name.clone())))
        .chain(dialled.map(|name| ("controller.listener.names", name.to_ascii_uppercase())));
    if let Some((setting, name)) = names.find(|(_, name)| protocol_of(name).is_none()) {
        return Err(origin_with("listener.security.protocol.map").error(format!(
            "{setting} has {name}, which has no protocol; add {name}:PROTOCOL to listener.security.protocol.map, with {}",
            Protocol::CHOICES
        )));
    }
    if let Some(origin) = origin {
        check_distinct_addresses(&all, origin)?;
    }
    let advertised = given.list("advertised.listeners");
    if let Some((items, origin)) = advertised {
        warn_superseded(given, ["advertised.host.name", "advertised.port"], "advertised.listeners", warnings);
        advertise(&mut all, items, origin)?;
    }

    let (controllers, mut clients): (Vec<_>, Vec<_>) = all.into_iter().partition(is_controller);
    if let (Some(origin), [first, _, ..]) = (origin, &controllers[..]) {
        warnings.push(format!("{origin}: of the controller listeners only {} is opened", first.name));
    }
    if !super::cluster::is_broker(given) {
        if clients.is_empty() && !controllers.is_empty() {
            return Ok(Listeners { clients, for_followers: 0, controllers, protocols });
        }
        let problem =
            "process.roles lacks broker, so listeners must have only what controller.listener.names names";
        return Err(given.origin_of(&["process.roles"]).error(problem));
    }
    let Some(first) = clients.first_mut() else {
        let problem = "listeners has none for clients; add one, such as PLAINTEXT://127.0.0.1:9092";
        return Err(origin_with("controller.listener.names").error(problem));
    };
    if advertised.is_none() {
        advertise_legacy(given, first)?;
    }
    if explicit.is_none()
        && is_loopback(&first.host)
        && !first.advertised_host.as_deref().is_some_and(is_loopback)
    {
        warnings.push(format!(
            "listeners is unset, so spool listens on loopback only, though it advertises another host; \
             set listeners=PLAINTEXT://:{} to listen on every interface",
            first.port
        ));
    }
    let listeners =
        Listeners { for_followers: for_followers(given, &clients)?, clients, controllers, protocols };
    check_protocol_between_brokers(given, &listeners).map(|()| listeners)
}

/// Kafka stops if both settings are there. Here the listener's name wins, unless that would be less secure.
fn check_protocol_between_brokers(given: &Given, listeners: &Listeners) -> Result<(), ConfigError> {
    let is_named = given.text("inter.broker.listener.name").is_some();
    let Some((asked, origin)) = given.get("security.inter.broker.protocol").filter(|_| is_named) else {
        return Ok(());
    };
    let name = &listeners.clients[listeners.for_followers].name;
    let (asked, own) =
        (Protocol::parse(asked.text()).unwrap_or(Protocol::Plaintext), listeners.protocol(name));
    if (asked.has_tls() && !own.has_tls()) || (asked.has_sasl() && !own.has_sasl()) {
        return Err(origin.error(format!(
            "security.inter.broker.protocol asks for more than the listener {name} has, which \
             inter.broker.listener.name names; set only one of the two"
        )));
    }
    Ok(())
}

fn for_followers(given: &Given, clients: &[Listener]) -> Result<usize, ConfigError> {
    let find = |name: &str| clients.iter().position(|listener| listener.name.eq_ignore_ascii_case(name));
    let named = |setting| Some((setting, given.text(setting)?));
    match named("inter.broker.listener.name").or(named("security.inter.broker.protocol")) {
        Some((setting, (name, origin))) => find(name).ok_or_else(|| {
            origin.error(format!("{setting} is {}, but listeners has no such one for clients", quoted(name)))
        }),
        None => Ok(find("PLAINTEXT").unwrap_or(0)),
    }
}

pub fn join_host_port(host: &str, port: impl Display) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Splits `host:port`, `[v6]:port` or `:port`.
pub(super) fn split_host_port(text: &str) -> Option<(String, u16)> {
    let (host, port) = text.rsplit_once(':')?;
    Some((parse_host(host)?, port.parse().ok()?))
}

/// Whether a `host:port` plainly means this machine.
pub fn is_loopback_address(address: &str) -> bool {
    split_host_port(address).is_some_and(|(host, _)| is_loopback(&host))
}

pub(super) fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn is_wildcard(host: &str) -> bool {
    host.parse().is_ok_and(|address: IpAddr| address.is_unspecified())
}

fn parse_host(text: &str) -> Option<String> {
    let is_name =
        |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    let host = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let (address, zone) = host.split_once('%').unwrap_or((host, ""));
    let valid = is_name(text) || (address.parse::<Ipv6Addr>().is_ok() && is_name(zone));
    (valid && host.len() <= 255).then(|| host.to_owned())
}

impl Listener {
    fn new(name: &str, host: String, port: u16) -> Self {
        let advertised_host = (!host.is_empty() && !is_wildcard(&host)).then(|| host.clone());
        Self { name: name.to_ascii_uppercase(), host, port, advertised_host, advertised_port: None }
    }

    fn parse(text: &str) -> Option<Self> {
        let (name, address) = text.split_once("://")?;
        let (host, port) = split_host_port(address)?;
        let named = !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        named.then(|| Self::new(name, host, port))
    }
}

fn parse_list(setting: &str, items: &[String], origin: &Origin) -> Result<Vec<Listener>, ConfigError> {
    let mut listeners: Vec<Listener> = Vec::new();
    for item in items {
        let Some(listener) = Listener::parse(item) else {
            return Err(origin.error(format!(
                "{setting} has {}, but each item must be NAME://host:port, as in PLAINTEXT://127.0.0.1:9092",
                quoted(item)
            )));
        };
        if listeners.iter().any(|other| other.name == listener.name) {
            return Err(
                origin.error(format!("{setting} names {} twice; give each its own name", listener.name))
            );
        }
        listeners.push(listener);
    }
    Ok(listeners)
}

/// The default listener, moved by `host.name` and `port`.
fn legacy_listener(given: &Given) -> Result<Listener, ConfigError> {
    let default =
        Listener::parse(&given.value("listeners").list()[0]).expect("the default listener is valid");
    let host = legacy_host(given, "host.name")?.unwrap_or(default.host);
    let port = given.get("port").map_or(default.port, |(port, _)| port.int());
    Ok(Listener::new(&default.name, host, port))
}

fn legacy_host(given: &Given, name: &str) -> Result<Option<String>, ConfigError> {
    let Some((value, origin)) = given.get(name) else { return Ok(None) };
    let problem = || format!("{name} is {}, but must be a host name or an address", quoted(value.text()));
    parse_host(value.text()).map(Some).ok_or_else(|| origin.error(problem()))
}

fn warn_superseded(given: &Given, old_names: [&str; 2], new_name: &str, warnings: &mut Vec<String>) {
    for name in old_names {
        if let Some((_, origin)) = given.get(name) {
            warnings.push(format!("{origin}: {name} is ignored: it does not apply, since {new_name} is set"));
        }
    }
}

fn protocol_map(given: &Given) -> Result<BTreeMap<String, Protocol>, ConfigError> {
    let mut map = BTreeMap::new();
    let Some((items, origin)) = given.list("listener.security.protocol.map") else { return Ok(map) };
    for item in items {
        let fault = |problem: &str| {
            origin.error(format!("listener.security.protocol.map has {}, but {problem}", quoted(item)))
        };
        let pair = item.split_once(':').and_then(|(name, protocol)| Some((name, Protocol::parse(protocol)?)));
        let Some((name, protocol)) = pair else {
            return Err(fault(&format!("each item must be NAME:PROTOCOL, with {}", Protocol::CHOICES)));
        };
        if *map.entry(name.trim().to_ascii_uppercase()).or_insert(protocol) != protocol {
            return Err(fault("that listener already has another protocol"));
        }
    }
    Ok(map)
}

fn check_distinct_addresses(listeners: &[Listener], origin: &Origin) -> Result<(), ConfigError> {
    for (index, a) in listeners.iter().enumerate() {
        let clashes =
            |b: &&Listener| a.port == b.port && (a.host == b.host || a.host.is_empty() || b.host.is_empty());
        if let Some(b) = listeners[..index].iter().find(clashes).filter(|_| a.port != 0) {
            let (first, second, port) = (&b.name, &a.name, a.port);
            return Err(
                origin.error(format!("listeners puts {first} and {second} on port {port}; move one of them"))
            );
        }
    }
    Ok(())
}

fn advertise(listeners: &mut [Listener], items: &[String], origin: &Origin) -> Result<(), ConfigError> {
    for Listener { name, host, port, advertised_host, .. } in
        parse_list("advertised.listeners", items, origin)?
    {
        let Some(listener) = listeners.iter_mut().find(|listener| listener.name == name) else {
            let problem = format!(
                "advertised.listeners has {name}, but listeners does not; add it there, or remove it"
            );
            return Err(origin.error(problem));
        };
        check_reachable("advertised.listeners", &host, origin)?;
        listener.advertised_host = advertised_host;
        listener.advertised_port = (port != 0).then_some(port);
    }
    Ok(())
}

fn advertise_legacy(given: &Given, listener: &mut Listener) -> Result<(), ConfigError> {
    let name = "advertised.host.name";
    if let (Some(host), Some((_, origin))) = (legacy_host(given, name)?, given.get(name))
        && !host.is_empty()
    {
        check_reachable(name, &host, origin)?;
        listener.advertised_host = Some(host);
    }
    listener.advertised_port =
        given.get("advertised.port").map(|(port, _)| port.int()).filter(|&port| port != 0);
    Ok(())
}

fn check_reachable(setting: &str, host: &str, origin: &Origin) -> Result<(), ConfigError> {
    if is_wildcard(host) {
        return Err(
            origin.error(format!("{setting} has {host}, which no client can connect to; give a real host"))
        );
    }
    Ok(())
}
