//! How a client of Kafka's protocol secures its connections, from the properties that Java's client takes.

use super::jaas::Jaas;
use super::listeners::Protocol;
use super::message::quoted;
use super::sasl::{Login, Mechanism};
use super::tls::{Fault, Lookup, TlsSettings};

/// The default is plain text, and no login.
#[derive(Clone, Debug, Default)]
pub struct ClientSecurity {
    pub tls: Option<TlsSettings>,
    pub login: Option<Login>,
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

fn login(take: Lookup) -> Result<Login, Fault> {
    let missing = || "is unset; set it to PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512".to_owned();
    let mechanism = take("sasl.mechanism").ok_or_else(missing).and_then(|name| Mechanism::parse(&name));
    let mechanism = mechanism.map_err(|problem| ("sasl.mechanism", problem))?;
    let jaas = take("sasl.jaas.config").map(|text| Jaas::parse(&text)).transpose();
    let own = jaas
        .and_then(|jaas| jaas.and_then(|jaas| jaas.own()).ok_or("must give username and password".into()));
    let (user, password) = own.map_err(|problem| ("sasl.jaas.config", problem))?;
    Ok(Login { mechanism, user, password })
}
