//! How a client of Kafka's protocol secures its connections, from the properties that Java's client takes.

use super::jaas::Jaas;
use super::listeners::Protocol;
use super::message::quoted;
use super::oauth::TokenLogin;
use super::refusals::{CREDENTIAL_CLASSES, LOGIN_CLASS, check_client_class};
use super::sasl::{ClientLogin, Login, Mechanism};
use super::tls::{Fault, Lookup, TlsSettings};

/// The default is plain text, and no login.
#[derive(Clone, Debug, Default)]
pub struct ClientSecurity {
    pub tls: Option<TlsSettings>,
    pub login: Option<ClientLogin>,
}

impl ClientSecurity {
    /// `take` is asked only for properties that have an effect under the `security.protocol` given.
    pub fn read(mut take: impl FnMut(&'static str) -> Option<String>) -> Result<Self, String> {
        Self::try_read(&mut take).map_err(|(name, problem)| format!("{name} {problem}"))
    }

    fn try_read(take: Lookup) -> Result<Self, Fault> {
        let Some(name) = take("security.protocol") else { return Ok(Self::default()) };
        let unknown =
            || ("security.protocol", format!("is {}, but must be {}", quoted(&name), Protocol::CHOICES));
        let protocol = Protocol::parse(&name).ok_or_else(unknown)?;
        Ok(Self {
            tls: protocol.has_tls().then(|| TlsSettings::read(take)).transpose()?,
            login: protocol.has_sasl().then(|| login(take)).transpose()?,
        })
    }
}

fn login(take: Lookup) -> Result<ClientLogin, Fault> {
    let missing = || format!("is unset; set it to {}", Mechanism::CHOICES);
    let mechanism = take("sasl.mechanism").ok_or_else(missing).and_then(|name| Mechanism::parse(&name));
    let mechanism = mechanism.map_err(|problem| ("sasl.mechanism", problem))?;
    for name in CREDENTIAL_CLASSES.into_iter().chain([LOGIN_CLASS]) {
        check_client_class(name, take(name))?;
    }
    let jaas = take("sasl.jaas.config").map(|text| Jaas::parse(&text)).transpose();
    let jaas = jaas.map_err(|problem| ("sasl.jaas.config", problem))?;
    if mechanism == Mechanism::OAuthBearer {
        return Ok(ClientLogin::Token(Box::new(TokenLogin::read(take, jaas.as_ref())?)));
    }
    let own = jaas.and_then(|jaas| jaas.own());
    let (user, password) = own.ok_or(("sasl.jaas.config", "must give username and password".into()))?;
    Ok(ClientLogin::Password(Login { mechanism, user, password }))
}
