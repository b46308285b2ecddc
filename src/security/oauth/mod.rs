//! OAUTHBEARER (RFC 7628), from both ends.

mod http;
mod jwks;
mod retriever;
mod validator;

pub(super) use retriever::Retriever;
pub(super) use validator::{Rejection, Validator};

use super::scram;
use crate::config::{Secret, is_extension};

/// A client's one message.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Message<'a> {
    /// The user that the client expects to be, if it says.
    pub acts_as: Option<String>,
    pub token: &'a str,
}

impl<'a> Message<'a> {
    /// Extensions are passed over, since in Kafka too only plug-ins read them.
    pub fn parse(message: &'a str) -> Option<Self> {
        let (header, pairs) = message.strip_suffix("\x01\x01")?.split_once(",\x01")?;
        let acts_as = match header.strip_prefix("n,").or(header.strip_prefix("y,"))? {
            "" => None,
            named => Some(scram::unescape(named.strip_prefix("a=")?)?),
        };
        let mut auth = None;
        for pair in pairs.split('\x01') {
            let (name, value) = pair.split_once('=').filter(|(name, value)| is_extension(name, value))?;
            if name == "auth" && auth.replace(value).is_some() {
                return None;
            }
        }
        let (scheme, token) = auth?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then(|| Self { acts_as, token: token.trim() })
    }

    pub fn write(token: &str, extensions: &[(String, Secret)]) -> String {
        let pairs = extensions.iter().map(|(name, value)| format!("{name}={}\x01", value.reveal()));
        format!("n,,\x01auth=Bearer {token}\x01{}\x01", pairs.collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_has_one_bearer_token_among_its_extensions() {
        let written = Message::write("a.b.c", &[("pool".into(), Secret::new("x=y, z"))]);
        assert_eq!(Message::parse(&written), Some(Message { acts_as: None, token: "a.b.c" }));
        let named = Message::parse("n,a=me=2C,\x01host=h\x01auth=bearer  t\x01\x01").unwrap();
        assert_eq!((named.acts_as.as_deref(), named.token), (Some("me,"), "t"));
        for bad in [
            "\x01",
            "n,,\x01\x01",
            "n,,\x01auth=Basic t\x01\x01",
            "n,,\x01auth=Bearer t\x01",
            "n,,\x01auth=Bearer t\x01auth=Bearer u\x01\x01",
            "n,,\x01auth=Bearer t\x01a1=b\x01\x01",
            "p=tls-unique,,\x01auth=Bearer t\x01\x01",
            "n,me,\x01auth=Bearer t\x01\x01",
        ] {
            assert_eq!(Message::parse(bad), None, "{bad:?}");
        }
    }
}
