//! What protects each listener, and whether requests are authorized.
//!
//! `listener.name.NAME.` before a setting makes it one listener's. For those that go by mechanism, the
//! mechanism's name follows that.

use std::collections::{BTreeMap, BTreeSet};

use super::cluster::ClusterSettings;
use super::connections::OF_A_LISTENER;
use super::given::Given;
use super::jaas::Jaas;
use super::listeners::{Listener, Listeners, Protocol, is_loopback, join_host_port};
use super::logins::{JAAS_FILE, Role};
use super::message::{ConfigError, Origin, quoted};
use super::oauth::{Location, TokenLogin, TokenValidation};
use super::refusals::SERVER_CLASS;
use super::sasl::{ClientLogin, Login, MAX_LOGIN_FRAME_BYTES, Mechanism};
use super::secret::Secret;
use super::table::{self, Setting};
use super::tls::{Fault, TlsSettings};
use super::value::{list_items, variant};

const PREFIX: &str = "listener.name.";
const JAAS: &str = "sasl.jaas.config";
const REAUTH: &str = "connections.max.reauth.ms";
const MECHANISMS: &str = "sasl.enabled.mechanisms";
const MAX_RECEIVE: &str = "sasl.server.max.receive.size";
const CLIENT_AUTH: &str = "ssl.client.auth";
const CONTROLLER_MECHANISM: &str = "sasl.mechanism.controller.protocol";
const AUTHORIZERS: [&str; 3] = [
    "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "kafka.security.authorizer.AclAuthorizer",
    "kafka.security.auth.SimpleAclAuthorizer",
];

#[derive(Clone, Debug)]
pub struct SecuritySettings {
    /// For each of the listeners for clients.
    pub listeners: Vec<Protection>,
    /// That of the controllers' listener, which a node that is only a broker dials and does not open.
    pub controller: Protection,
    pub has_authorizer: bool,
    pub super_users: BTreeSet<String>,
    pub allows_all_without_acls: bool,
    pub login_timeout_ms: i64,
    pub failure_delay_ms: i64,
}

#[derive(Clone, Debug, Default)]
pub struct Protection {
    /// The listener's.
    pub name: String,
    pub tls: Option<TlsSettings>,
    pub client_auth: ClientAuth,
    pub principal_rules: String,
    /// Empty without SASL.
    pub offers: Vec<Offer>,
    /// Whether other nodes dial it, and so this node dials theirs.
    pub is_for_nodes: bool,
    /// The SASL login with which this node then dials them.
    pub login: Option<ClientLogin>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ClientAuth {
    #[default]
    None,
    Requested,
    Required,
}

/// A mechanism of a listener.
#[derive(Clone, Debug)]
pub struct Offer {
    pub mechanism: Mechanism,
    /// Those that the settings name, with their passwords.
    pub users: BTreeMap<String, Secret>,
    /// Whether a stored user that is not among them may log in.
    pub admits_stored_users: bool,
    /// For OAUTHBEARER, and no other.
    pub tokens: Option<TokenValidation>,
    /// 0 if a login lasts as long as its connection, or its token.
    pub session_ms: i64,
    /// The largest login frame of a client that has chosen this mechanism.
    pub max_frame_bytes: usize,
}

/// The table's row for a name that starts with a listener's prefix.
pub(super) fn for_listener(key: &str) -> Option<&'static Setting> {
    let (_, name) = key.strip_prefix(PREFIX)?.split_once('.')?;
    let of_mechanism = name.split_once('.').filter(|(mechanism, _)| Mechanism::parse(mechanism).is_ok());
    let starts = ["sasl.oauthbearer.", "sasl.server.", "sasl.login."];
    let goes_by_mechanism =
        |name: &&str| [JAAS, REAUTH].contains(name) || starts.iter().any(|start| name.starts_with(start));
    let name = of_mechanism.map(|(_, name)| name).filter(goes_by_mechanism).unwrap_or(name);
    table::for_broker(name).filter(|_| {
        name.starts_with("ssl.")
            || goes_by_mechanism(&name)
            || name == MECHANISMS
            || OF_A_LISTENER.contains(&name)
    })
}

pub(super) fn prefixed(listener: &str, name: &str) -> String {
    format!("{PREFIX}{}.{name}", listener.to_ascii_lowercase())
}

/// Looks settings up for one listener after another, and remembers which have had an effect.
struct Reader<'a> {
    given: &'a Given,
    /// The origin that an error about a missing setting names.
    listeners: &'a Origin,
    used: BTreeSet<String>,
    /// The listener at hand, and the prefixes that apply to it, the one that wins first.
    listener: String,
    prefixes: Vec<String>,
}

impl<'a> Reader<'a> {
    fn find(&self, name: &str) -> Option<(String, String, &'a Origin)> {
        self.prefixes.iter().map(|prefix| format!("{prefix}{name}")).find_map(|key| {
            let (text, origin) = self.given.revealed(&key)?;
            Some((key, text, origin))
        })
    }

    fn text(&mut self, name: &str) -> Option<String> {
        let (key, text, _) = self.find(name)?;
        self.used.insert(key);
        Some(text)
    }

    fn error(&self, (name, problem): Fault) -> ConfigError {
        match self.find(name) {
            Some((key, _, origin)) => origin.error(format!("{key} {problem}")),
            None => {
                self.listeners.error(format!("listeners has {}, for which {name} {problem}", self.listener))
            }
        }
    }

    /// `dials_with` names the setting for the mechanism with which nodes log in, if they dial this listener.
    fn protection(
        &mut self,
        (name, protocol): (&str, Protocol),
        is_opened: bool,
        dials_with: Option<&'static str>,
    ) -> Result<Protection, ConfigError> {
        (self.listener, self.prefixes) = (name.to_owned(), vec![prefixed(name, ""), String::new()]);
        let mut protection =
            Protection { name: name.to_owned(), is_for_nodes: dials_with.is_some(), ..Protection::default() };
        if protocol.has_tls() {
            self.read_tls(&mut protection, protocol, is_opened).map_err(|fault| self.error(fault))?;
        }
        if protocol.has_sasl() {
            self.read_sasl(&mut protection, is_opened, dials_with).map_err(|fault| self.error(fault))?;
        }
        Ok(protection)
    }

    fn read_tls(
        &mut self,
        protection: &mut Protection,
        protocol: Protocol,
        is_opened: bool,
    ) -> Result<(), Fault> {
        let tls = TlsSettings::read(&mut |name| self.text(name))?;
        // As in Kafka, a listener with SASL asks for certificates only if it is told to by its own name.
        let applies =
            !protocol.has_sasl() || self.find(CLIENT_AUTH).is_some_and(|(key, ..)| key != CLIENT_AUTH);
        let client_auth = applies.then(|| self.text(CLIENT_AUTH)).flatten();
        protection.client_auth = client_auth.map_or(ClientAuth::None, |text| variant(&text));
        protection.principal_rules = self.text("ssl.principal.mapping.rules").unwrap_or("DEFAULT".into());
        if is_opened && tls.keystore.is_none() {
            let problem = "must name a JKS, PKCS12 or PEM file with a private key and its certificate";
            return Err(("ssl.keystore.location", problem.into()));
        }
        if is_opened && protection.client_auth != ClientAuth::None && tls.truststore.is_none() {
            let problem =
                "must name a JKS, PKCS12 or PEM file with the authorities that sign clients' certificates";
            return Err(("ssl.truststore.location", problem.into()));
        }
        protection.tls = Some(tls);
        Ok(())
    }

    /// As in Kafka, an entry for this listener and mechanism wins over a JAAS file.
    /// Kafka ignores an entry that lacks the listener's or the mechanism's name. Here it is the last resort.
    fn jaas(&mut self, mechanism: Mechanism, role: Role) -> Result<Option<Jaas>, Fault> {
        // SCRAM would take an empty password, which is what a variable that nobody has set leaves behind.
        let check = |setting, entry: Jaas| match entry.option_with_empty_password() {
            Some(name) => {
                Err((setting, format!("has an empty password in {name}; give it one, or remove the option")))
            }
            None => Ok(entry),
        };
        if self.find(JAAS).is_none_or(|(key, ..)| !key.starts_with(&self.prefixes[0])) {
            let entry = self.given.logins().entry(&self.listener, mechanism, role);
            if let Some(entry) = entry.map_err(|problem| (JAAS_FILE, problem))? {
                self.used.insert(JAAS_FILE.into());
                return check(JAAS_FILE, entry).map(Some);
            }
        }
        let Some(text) = self.text(JAAS) else { return Ok(None) };
        check(JAAS, Jaas::parse(&text).map_err(|problem| (JAAS, problem))?).map(Some)
    }

    fn read_sasl(
        &mut self,
        protection: &mut Protection,
        is_opened: bool,
        dials_with: Option<&'static str>,
    ) -> Result<(), Fault> {
        let listed = self.text(MECHANISMS).unwrap_or_default();
        let enabled = list_items(&listed).map(Mechanism::parse).collect::<Result<Vec<_>, _>>();
        let mut enabled = enabled.map_err(|problem| (MECHANISMS, problem))?;
        if is_opened && enabled.is_empty() {
            return Err((MECHANISMS, format!("must name {}", Mechanism::CHOICES)));
        }
        let mut own = None;
        if let Some(setting) = dials_with {
            let named = self.text(setting).map(|name| Mechanism::parse(&name)).transpose();
            let first = enabled.iter().find(|one| **one != Mechanism::OAuthBearer).or(enabled.first());
            own = named.map_err(|problem| (setting, problem))?.or(first.copied());
            // Only nodes come to the controller listener.
            enabled.retain(|one| *one != Mechanism::OAuthBearer || setting != CONTROLLER_MECHANISM);
            match own {
                Some(Mechanism::OAuthBearer) if setting == CONTROLLER_MECHANISM => {
                    let problem = "must be PLAIN or SCRAM: the controller listener takes no OAUTHBEARER, so that the \
                                   quorum never waits for an identity provider; give it such a mechanism, or mutual TLS";
                    return Err((setting, problem.into()));
                }
                Some(own) if !is_opened => enabled = vec![own],
                Some(own) if enabled.contains(&own) => {}
                _ => return Err((setting, format!("must be one of that listener's {MECHANISMS}"))),
            }
        }
        let role = match dials_with {
            None => Role::Clients,
            Some(CONTROLLER_MECHANISM) => Role::Controller,
            Some(_) => Role::Brokers,
        };
        let has_scram = enabled.iter().any(|one| one.is_scram());
        for mechanism in enabled {
            let prefix = prefixed(&self.listener, &format!("{}.", mechanism.name().to_ascii_lowercase()));
            self.prefixes.insert(0, prefix);
            // It can only name Kafka's own classes, which do what spool does.
            self.text(SERVER_CLASS);
            let jaas = self.jaas(mechanism, role)?;
            let has_tokens = mechanism == Mechanism::OAuthBearer;
            let tokens =
                has_tokens.then(|| TokenValidation::read(&mut |name| self.text(name), jaas.as_ref()));
            let tokens = tokens.transpose()?;
            let (login, mut users) = jaas.as_ref().map(|jaas| (jaas.own(), jaas.users())).unwrap_or_default();
            for (user, password) in self.given.logins().stored_by_image(mechanism, role) {
                users.entry(user).or_insert(password);
            }
            // As in Kafka, where PLAIN knows no stored users, a list of names keeps all others out.
            let admits_stored_users = !has_tokens && (has_scram || users.is_empty());
            if own == Some(mechanism) && has_tokens {
                let why = "nodes log in to each other there; see inter.broker.listener.name";
                let login = TokenLogin::read(&mut |name| self.text(name), jaas.as_ref());
                let login = login.map_err(|(name, problem)| (name, format!("{problem} ({why})")))?;
                protection.login = Some(ClientLogin::Token(Box::new(login)));
            } else if own == Some(mechanism) {
                let problem = format!(
                    "must give the username and password with which nodes log in, as {}{JAAS}, since they dial \
                     the listener {} (see inter.broker.listener.name){}",
                    self.prefixes[0],
                    self.listener,
                    self.given.logins().advice_of_image(role)
                );
                let (user, password) = login.ok_or((JAAS, problem))?;
                // So that nodes can form a cluster before it has a user.
                users.entry(user.clone()).or_insert(password.clone());
                protection.login = Some(ClientLogin::Password(Login { mechanism, user, password }));
            }
            let session_ms =
                self.text(REAUTH).map_or(0, |text| text.parse().expect("the table has checked it"));
            let given = self.text(MAX_RECEIVE).map(|text| text.parse().expect("the table has checked it"));
            let most: usize = given.unwrap_or_else(|| self.given.value(MAX_RECEIVE).int());
            let max_frame_bytes = if has_tokens { most } else { most.min(MAX_LOGIN_FRAME_BYTES) };
            protection.offers.push(Offer {
                mechanism,
                users,
                admits_stored_users,
                tokens,
                session_ms,
                max_frame_bytes,
            });
            self.prefixes.remove(0);
        }
        Ok(())
    }
}

impl SecuritySettings {
    /// The password with which this node logs in to other brokers, if it uses one.
    pub fn password_between_brokers(&self) -> Option<&Login> {
        self.listeners.iter().find_map(|listener| listener.login.as_ref()?.by_password())
    }

    /// Whether a JAAS entry of a listener for clients has a password for this user.
    pub fn names_user(&self, user: &str) -> bool {
        let mut offers = self.listeners.iter().flat_map(|listener| &listener.offers);
        offers.any(|offer| offer.users.contains_key(user))
    }

    pub(super) fn build(
        given: &Given,
        listeners: &Listeners,
        cluster: &ClusterSettings,
        warnings: &mut Vec<String>,
    ) -> Result<Self, ConfigError> {
        let origin = given.origin_of(&["listeners", "listener.security.protocol.map"]);
        let (used, listener, prefixes) = Default::default();
        let mut reader = Reader { given, listeners: origin, used, listener, prefixes };
        let is_alone = !cluster.is_open_to_peers();
        let mut protections = Vec::new();
        for (index, listener) in listeners.clients.iter().enumerate() {
            let is_dialled = index == listeners.for_followers && !is_alone;
            let dials_with = is_dialled.then_some("sasl.mechanism.inter.broker.protocol");
            let protection =
                reader.protection((&listener.name, listeners.protocol(&listener.name)), true, dials_with)?;
            warnings.extend(exposure(listener, &protection).map(|risk| format!("{origin}: {risk}")));
            if protection.offers.iter().filter_map(|offer| offer.tokens.as_ref()).any(has_keys_in_the_clear) {
                warnings.push(format!(
                    "{origin}: {} gets the keys for tokens without TLS, so whoever can alter that traffic can log in \
                     as anyone; use https in sasl.oauthbearer.jwks.endpoint.url",
                    listener.name
                ));
            }
            protections.push(protection);
        }
        let name = cluster.listener.as_ref().map(|listener| &listener.name);
        let name = name.or(given.list("controller.listener.names").map(|(names, _)| &names[0]));
        let name = name.filter(|_| !is_alone).map(|name| name.to_ascii_uppercase()).unwrap_or_default();
        let dials_with = Some(CONTROLLER_MECHANISM);
        let controller =
            reader.protection((&name, listeners.protocol(&name)), cluster.listener.is_some(), dials_with)?;
        let risk = cluster.listener.as_ref().and_then(|listener| exposure(listener, &controller));
        warnings.extend(risk.map(|risk| format!("{origin}: {risk}")));

        let limits =
            listeners.clients.iter().flat_map(|one| OF_A_LISTENER.map(|name| prefixed(&one.name, name)));
        reader.used.extend(limits);
        let has_authorizer = has_authorizer(given)?;
        for (key, origin) in given.names_at_start().filter(|(key, _)| !reader.used.contains(*key)) {
            check_listener_exists(key, given, listeners).map_err(|problem| origin.error(problem))?;
            let why = match key {
                JAAS_FILE => "no listener takes its users from there",
                CLIENT_AUTH if protections.iter().any(|one| one.tls.is_some()) => {
                    "a SASL_SSL listener takes it only after listener.name.NAME."
                }
                _ if key == REAUTH
                    || ["ssl.", "sasl.", PREFIX].iter().any(|start| key.starts_with(start)) =>
                {
                    "no listener has a use for it"
                }
                "allow.everyone.if.no.acl.found" if !has_authorizer => "authorizer.class.name is unset",
                "super.users" if !has_authorizer => {
                    warnings.push(format!(
                        "{origin}: super.users only says who may act as a node, since authorizer.class.name is \
                         unset; every client may do everything else"
                    ));
                    continue;
                }
                _ => continue,
            };
            warnings.push(format!("{origin}: {key} is ignored: {why}"));
        }
        Ok(Self {
            listeners: protections,
            controller,
            has_authorizer,
            super_users: super_users(given)?,
            allows_all_without_acls: given.value("allow.everyone.if.no.acl.found").bool(),
            login_timeout_ms: given.value("spool.authentication.timeout.ms").int(),
            failure_delay_ms: given.value("connection.failed.authentication.delay.ms").int(),
        })
    }
}

/// Nodes share their settings, so one may rightly be for a listener that only others open.
fn check_listener_exists(key: &str, given: &Given, listeners: &Listeners) -> Result<(), String> {
    let listener = key.strip_prefix(PREFIX).and_then(|rest| rest.strip_suffix(".ssl.client.auth"));
    let is_required = || given.revealed(key).is_some_and(|(value, _)| value == "required");
    match listener.filter(|name| !listeners.is_known(&name.to_ascii_uppercase()) && is_required()) {
        Some(_) => Err(format!(
            "{} asks for certificates, but listener.security.protocol.map has no such listener; correct its name, \
             or remove the setting",
            key.escape_debug()
        )),
        None => Ok(()),
    }
}

fn has_authorizer(given: &Given) -> Result<bool, ConfigError> {
    match given.text("authorizer.class.name") {
        None => Ok(false),
        Some((name, _)) if AUTHORIZERS.contains(&name) => Ok(true),
        Some((name, origin)) => Err(origin.error(format!(
            "authorizer.class.name is {}, but spool runs no plug-ins; for Kafka's ACLs set it to {}",
            quoted(name),
            AUTHORIZERS[0]
        ))),
    }
}

/// The principals are separated by semicolons, since a certificate's subject has commas.
fn super_users(given: &Given) -> Result<BTreeSet<String>, ConfigError> {
    let Some((text, origin)) = given.get("super.users") else { return Ok(BTreeSet::new()) };
    let principals = text.text().split(';').map(str::trim).filter(|one| !one.is_empty());
    let is_user = |one: &&str| one.strip_prefix("User:").is_some_and(|name| !name.contains("User:"));
    match principals.clone().find(|one| !is_user(one)).map(quoted) {
        Some(one) => {
            Err(origin.error(format!("super.users has {one}, but has the form User:alice;User:bob")))
        }
        None => Ok(principals.map(Into::into).collect()),
    }
}

fn has_keys_in_the_clear(tokens: &TokenValidation) -> bool {
    let Location::Http(endpoint) = &tokens.jwks else { return false };
    let uri = endpoint.url.reveal().parse::<ureq::http::Uri>().unwrap_or_default();
    endpoint.tls.is_none() && !uri.host().is_some_and(|host| is_loopback(host.trim_matches(['[', ']'])))
}

/// What is wrong with leaving this listener open to a network.
fn exposure(listener: &Listener, protection: &Protection) -> Option<String> {
    let in_clear = |mechanism| {
        protection.tls.is_none() && protection.offers.iter().any(|one| one.mechanism == mechanism)
    };
    let risk = if protection.offers.is_empty() && protection.client_auth != ClientAuth::Required {
        "without authentication; use SASL_SSL, or SSL with ssl.client.auth=required, unless that network is trusted"
    } else if in_clear(Mechanism::Plain) {
        "and PLAIN sends passwords there in the clear; use SASL_SSL"
    } else if in_clear(Mechanism::OAuthBearer) {
        "and OAUTHBEARER sends tokens there in the clear; use SASL_SSL"
    } else {
        return None;
    };
    let address = join_host_port(&listener.host, listener.port);
    (!is_loopback(&listener.host))
        .then(|| format!("{} listens beyond loopback, on {address}, {risk}", listener.name))
}
