//! SASL's mechanisms, and what a client logs in with.

use std::fmt;

use super::message::quoted;
use super::oauth::TokenLogin;
use super::secret::Secret;

/// The largest frame of a client that has not logged in, unless it has a token in it.
pub const MAX_LOGIN_FRAME_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Plain,
    ScramSha256,
    ScramSha512,
    OAuthBearer,
}

impl Mechanism {
    pub const ALL: [Self; 4] = [Self::Plain, Self::ScramSha256, Self::ScramSha512, Self::OAuthBearer];
    pub(super) const CHOICES: &str = "PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER";

    pub fn is_scram(self) -> bool {
        matches!(self, Self::ScramSha256 | Self::ScramSha512)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::ScramSha256 => "SCRAM-SHA-256",
            Self::ScramSha512 => "SCRAM-SHA-512",
            Self::OAuthBearer => "OAUTHBEARER",
        }
    }

    /// The error completes a sentence that starts with the setting's name.
    pub(super) fn parse(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            format!(
                "has {}, but spool has only PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 and OAUTHBEARER",
                quoted(name)
            )
        })
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How a client, or a node that dials another, proves who it is.
#[derive(Clone, Debug)]
pub enum ClientLogin {
    Password(Login),
    Token(Box<TokenLogin>),
}

impl ClientLogin {
    pub fn by_password(&self) -> Option<&Login> {
        if let Self::Password(login) = self { Some(login) } else { None }
    }
}

/// A login by PLAIN or SCRAM.
#[derive(Clone, Debug)]
pub struct Login {
    pub mechanism: Mechanism,
    pub user: String,
    pub password: Secret,
}
