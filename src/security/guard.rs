//! Each listener's authentication: its TLS keys, its SASL mechanisms, and which users count as nodes there.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwapOption;
use rustls::pki_types::CertificateDer;
use rustls::{ServerConfig, ServerConnection};

use super::keys::{Stores, check_replacement, date, expiry};
use super::principal::MappingRules;
use super::sasl::Mechanisms;
use super::subject::subject;
use super::{ANONYMOUS, Credentials, Dialer, Identity, ReauthQueue, Stream, Tls, Users, succeeds_against};
use crate::config::{ClientAuth, Login, Protection, Settings};
use crate::io::net::{IpAddr, SocketAddr, TcpStream};
use crate::io::thread::{self, Mutex};
use crate::metrics::SecurityMetrics;

/// The guards of a process.
pub struct Security {
    /// For each of the listeners for clients.
    pub listeners: Vec<Arc<Guard>>,
    pub controller: Arc<Guard>,
}

pub struct Guard {
    protection: Protection,
    /// `None` without TLS, and for a listener that this node only dials.
    server: ArcSwapOption<ServerConfig>,
    is_opened: bool,
    mapping: Option<MappingRules>,
    pub mechanisms: Option<Mechanisms>,
    pub reauths: ReauthQueue,
    /// For the same listener of other nodes.
    pub dialer: Dialer,
    /// The user that other nodes take this one for.
    own_user: ArcSwapOption<String>,
    /// What was last read, whether or not it could be used. Only the thread that reloads touches it.
    last_read: Mutex<Option<Result<Stores, String>>>,
    certificate: ArcSwapOption<CertificateDer<'static>>,
    /// When the certificate in use expires, in seconds since 1970. `u64::MAX` without one.
    expiry: AtomicU64,
    super_users: BTreeSet<String>,
    has_authorizer: bool,
    allows_all_without_acls: bool,
    pub metrics: Arc<SecurityMetrics>,
}

impl Security {
    /// Reads the keys and certificates. The error says what to do.
    pub fn new(settings: &Settings, metrics: &Arc<SecurityMetrics>) -> Result<Self, String> {
        let guard = |protection: &Protection, is_opened| {
            let guard = Guard::new(protection, is_opened, settings, metrics.clone());
            guard.map(Arc::new).map_err(|problem| format!("the listener {}: {problem}", protection.name))
        };
        let security = &settings.security;
        let listeners =
            security.listeners.iter().map(|one| guard(one, true)).collect::<Result<Vec<_>, _>>()?;
        let controller = guard(&security.controller, settings.cluster.listener.is_some())?;
        let made = Self { listeners, controller };
        made.listeners.iter().for_each(|guard| guard.warn_unless_super());
        made.publish_expiry();
        made.listeners.iter().try_for_each(Guard::start_refreshing_token_keys)?;
        Ok(made)
    }

    fn publish_expiry(&self) {
        let first = self.guards().map(|guard| guard.expiry.load(Relaxed)).min().filter(|at| *at < u64::MAX);
        self.controller.metrics.certificate_expiry.store(first.unwrap_or(0), Relaxed);
    }

    fn guards(&self) -> impl Iterator<Item = &Arc<Guard>> {
        self.listeners.iter().chain([&self.controller])
    }

    /// The users whose login makes them count as a node.
    pub fn users_of_nodes(&self) -> Vec<String> {
        let with_login = self.listeners.iter().filter(|guard| guard.protection.login.is_some());
        let own = with_login.filter_map(|guard| Some(guard.own_user.load_full()?.to_string()));
        let named =
            self.controller.super_users.iter().filter_map(|principal| principal.strip_prefix("User:"));
        own.chain(named.map(Into::into)).collect()
    }

    pub fn has_tls(&self) -> bool {
        self.guards().any(|guard| guard.protection.tls.is_some())
    }

    /// Puts the files that have changed to use for new connections. It reads them all, and so blocks.
    pub fn reload(&self) {
        for guard in self.guards() {
            let name = &guard.protection.name;
            match guard.load_keys() {
                Ok(false) => {}
                Ok(true) => {
                    tracing::info!("the listener {name} has taken up its changed keys and certificates");
                    guard.warn_unless_super();
                    self.publish_expiry();
                }
                Err(problem) => {
                    tracing::error!("the listener {name} keeps its old keys and certificates: {problem}")
                }
            }
        }
    }
}

impl Guard {
    fn new(
        protection: &Protection,
        is_opened: bool,
        settings: &Settings,
        metrics: Arc<SecurityMetrics>,
    ) -> Result<Self, String> {
        let dialled = protection.tls.as_ref().filter(|_| protection.is_for_nodes);
        let client = dialled.map(|tls| Stores::read(tls, true)?.client(tls)).transpose()?;
        let mechanisms =
            (!protection.offers.is_empty()).then(|| Mechanisms::new(&protection.offers)).transpose()?;
        let dialer = Dialer::with(client, protection.login.clone());
        let own_user = ArcSwapOption::from_pointee(dialer.user(mechanisms.as_ref())?);
        let guard = Self {
            server: ArcSwapOption::empty(),
            is_opened,
            mapping: protection
                .tls
                .as_ref()
                .map(|_| MappingRules::parse(&protection.principal_rules))
                .transpose()?,
            mechanisms,
            reauths: ReauthQueue::new().map_err(|error| error.to_string())?,
            dialer,
            own_user,
            last_read: Mutex::default(),
            certificate: ArcSwapOption::empty(),
            expiry: u64::MAX.into(),
            super_users: settings.security.super_users.clone(),
            has_authorizer: settings.security.has_authorizer,
            allows_all_without_acls: settings.security.allows_all_without_acls,
            metrics,
            protection: protection.clone(),
        };
        guard.load_keys().map(|_| guard)
    }

    /// Returns whether they had changed. A fault is reported once.
    fn load_keys(&self) -> Result<bool, String> {
        let Protection { tls: Some(tls), client_auth, is_for_nodes, login, .. } = &self.protection else {
            return Ok(false);
        };
        let read = Stores::read(tls, *is_for_nodes);
        if self.last_read.lock().expect("a panic ends the process").replace(read.clone()).as_ref()
            == Some(&read)
        {
            return Ok(false);
        }
        let stores = read?;
        let keys = stores.open(tls)?;
        let certificate = if self.is_opened { keys.server_certificate() } else { keys.client_certificate() };
        if let (Some(old), Some(new)) = (self.certificate.load_full(), &certificate) {
            check_replacement(&old, new, tls)?;
        }
        let expiry = certificate.as_deref().and_then(expiry);
        if let Some(end) = expiry.filter(|end| end.saturating_mul(1000) < crate::io::wall_clock_ms() as u64) {
            let problem = format!("its certificate expired at {}", date(end));
            // At the start there is no earlier certificate to keep, and the node's other listeners may work.
            if self.expiry.load(Relaxed) < u64::MAX {
                return Err(problem);
            }
            tracing::error!("the listener {}: {problem}; replace the file", self.name());
        }
        let server = self.is_opened.then(|| keys.server(*client_auth)).transpose()?;
        if let Some(client) = &self.dialer.tls {
            client.store(keys.client()?);
        }
        self.server.store(server);
        self.certificate.store(certificate.map(Arc::new));
        self.expiry.store(expiry.unwrap_or(u64::MAX), Relaxed);
        if login.is_none() && *client_auth != ClientAuth::None {
            self.own_user
                .store(keys.client_certificate().and_then(|own| self.user_of(&own).ok()).map(Arc::new));
        }
        Ok(true)
    }

    fn start_refreshing_token_keys(self: &Arc<Self>) -> Result<(), String> {
        if self.mechanisms.as_ref().and_then(Mechanisms::validator).is_none() {
            return Ok(());
        }
        let guard = self.clone();
        let refresh = move || {
            let validator =
                guard.mechanisms.as_ref().and_then(Mechanisms::validator).expect("it was just seen");
            validator.jwks.refresh_for_ever(guard.name(), &guard.metrics, || guard.reauths.wake())
        };
        let thread = thread::Builder::new().name("jwks".into()).spawn(refresh);
        thread.map(drop).map_err(|error| format!("cannot start a thread: {error}"))
    }

    /// That of this node, if nodes log in here with a password.
    pub fn own_password(&self) -> Option<&Login> {
        self.protection.login.as_ref()?.by_password()
    }

    /// Reports a stored password that keeps this node from logging in to the others. Open connections outlast
    /// such a change, so nothing else would until the next restart. `seen` is what the last call found stored.
    pub fn check_own_login(&self, stored: &Users, seen: &mut Option<Arc<Credentials>>) {
        let Some(login) = self.own_password() else { return };
        let credentials = stored.get(login.user.as_str());
        if credentials == seen.as_ref() {
            return;
        }
        *seen = credentials.cloned();
        let is_refused = credentials.is_some_and(|credentials| !succeeds_against(login, credentials));
        let was_refused = self.metrics.own_login_is_refused.swap(is_refused, Relaxed);
        let (user, listener) = (&login.user, self.name());
        if is_refused {
            tracing::error!(
                "this node can no longer log in to other brokers, so replication stops at its next connection: the \
                 stored user {user:?} does not have its {} password of the listener {listener}; store that password, \
                 delete the stored user, or change the JAAS entry and restart",
                login.mechanism
            );
        } else if was_refused {
            tracing::info!(
                "this node can log in to other brokers again, as {user:?} at the listener {listener}"
            );
        }
    }

    pub fn note_failure(&self, peer: SocketAddr, why: &str) {
        self.metrics.failed_logins.add(1);
        tracing::warn!(target: "spool::repeated", "{peer} is refused at the listener {}: {why}", self.name());
    }

    fn warn_unless_super(&self) {
        let own = self.own_principal();
        if self.protection.is_for_nodes && self.has_authorizer && !self.super_users.contains(&own) {
            tracing::warn!(
                "at the listener {} this node is {own:?} to the others, which is not among super.users; they may refuse it",
                self.name()
            );
        }
    }

    pub fn name(&self) -> &str {
        &self.protection.name
    }

    /// Whether a connection needs neither TLS nor SASL.
    pub fn is_open(&self) -> bool {
        self.protection.tls.is_none() && self.mechanisms.is_none()
    }

    /// A connection that has come, before its handshake.
    pub fn wrap(&self, socket: TcpStream) -> io::Result<Stream> {
        let session =
            self.server.load_full().map(ServerConnection::new).transpose().map_err(io::Error::other)?;
        Ok(Stream::new(socket, session.map(Tls::new)))
    }

    fn user_of(&self, certificate: &[u8]) -> Result<String, String> {
        let subject = subject(certificate)?;
        self.mapping.as_ref().map_or(Ok(subject.clone()), |mapping| mapping.apply(&subject))
    }

    /// The user of a connection without SASL, after its handshake.
    pub fn certified_user(&self, stream: &Stream) -> Result<String, String> {
        let certificate = stream.tls().and_then(|tls| tls.session().peer_certificates()?.first());
        certificate.map_or(Ok(ANONYMOUS.into()), |certificate| self.user_of(certificate))
    }

    fn own_principal(&self) -> String {
        format!("User:{}", self.own_user.load().as_deref().map_or(ANONYMOUS, String::as_str))
    }

    pub fn identify(&self, user: &str, host: IpAddr) -> Identity {
        let principal = format!("User:{user}");
        let is_super = self.super_users.contains(&principal);
        // Each node may have a certificate of its own. If nothing says which those are, the truststore decides.
        let trusts_any_certificate = !self.has_authorizer
            && self.super_users.is_empty()
            && self.mechanisms.is_none()
            && user != ANONYMOUS;
        // A node that does not log in here has no user here, though a client may log in under the name ANONYMOUS.
        let is_own = principal == self.own_principal()
            && (self.mechanisms.is_none() || self.protection.login.is_some());
        Identity {
            is_node: is_super || trusts_any_certificate || is_own,
            has_authorizer: self.has_authorizer,
            is_checked: self.has_authorizer && !is_super,
            allows_all_without_acls: self.allows_all_without_acls,
            principal,
            host: host.to_canonical(),
            metrics: self.metrics.clone(),
        }
    }
}
