//! The server's end of a login: Kafka's frames in, replies and a verdict out.
//!
//! A refusal reads the same, and comes at the same step, whether or not there is such a user.

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::messages::{SaslAuthenticateResponse, SaslHandshakeResponse};

use super::scram::{self, Challenge, DEFAULT_ITERATIONS, Opening};
use crate::config::{Mechanism, Offer};
use crate::metadata::{Credential, ScramHash, Users};
use crate::protocol::apis::ApiKey;
use crate::protocol::frame::{FrameError, RequestHeader};
use crate::protocol::wire::Reader;
use crate::protocol::{ErrorCode, api_versions, excerpt};

/// The largest frame of a client that has not logged in.
pub const MAX_FRAME_BYTES: usize = 16 << 10;
/// A login takes five at most.
const MAX_FRAMES: u32 = 8;

/// A listener's mechanisms, with the users that its settings name.
pub struct Mechanisms {
    offered: Vec<Offered>,
    /// The salt of a user who does not exist comes from this, and so is the same each time.
    decoy_key: Vec<u8>,
}

struct Offered {
    mechanism: Mechanism,
    users: BTreeMap<String, Credential>,
    session_ms: i64,
}

impl Mechanisms {
    pub fn new(offers: &[Offer]) -> Self {
        let offered = offers.iter().map(|Offer { mechanism, users, session_ms }| {
            // PLAIN's never leave the process, whose settings have the passwords anyway.
            let (hash, iterations) =
                scram::hash_of(*mechanism).map_or((ScramHash::Sha256, 1), |hash| (hash, DEFAULT_ITERATIONS));
            let users = users.iter().map(|(name, password)| {
                let salt = scram::random_bytes();
                let salted = scram::salted_password(hash, password.reveal(), &salt, iterations);
                (name.clone(), scram::credential(hash, &salted, salt, iterations))
            });
            Offered { mechanism: *mechanism, users: users.collect(), session_ms: *session_ms }
        });
        Self { offered: offered.collect(), decoy_key: scram::random_bytes() }
    }

    fn decoy(&self, hash: ScramHash, user: &str) -> Credential {
        let salt = scram::sign(hash, &self.decoy_key, user.as_bytes())[..self.decoy_key.len()].to_vec();
        scram::credential(hash, &scram::random_bytes(), salt, DEFAULT_ITERATIONS)
    }
}

pub enum Verdict {
    Continue,
    /// With the user, and how long the login holds. 0 is for ever.
    Admit(String, i64),
    /// Why, for the log. The connection closes after the reply.
    Refuse(String),
}

#[derive(Default)]
pub struct Exchange {
    stage: Stage,
    frames: u32,
    /// After version 0 of SaslHandshake, tokens travel without Kafka's headers.
    is_bare: bool,
}

#[derive(Default)]
enum Stage {
    #[default]
    Greeting,
    /// With the mechanism's place among those offered.
    Chosen(usize),
    Challenged(usize, String, Box<Challenge>),
}

impl Exchange {
    /// Takes a frame less its size, and returns the reply frame, which may be empty.
    pub fn handle(&mut self, frame: &[u8], mechanisms: &Mechanisms, stored: &Users) -> (Vec<u8>, Verdict) {
        self.frames += 1;
        if self.frames > MAX_FRAMES {
            return (Vec::new(), Verdict::Refuse("it does not get on with its login".into()));
        }
        if self.is_bare {
            return match self.take_token(frame, mechanisms, stored) {
                (_, refusal @ Verdict::Refuse(_)) => (Vec::new(), refusal),
                (token, verdict) => {
                    ([&(token.len() as u32).to_be_bytes(), token.as_bytes()].concat(), verdict)
                }
            };
        }
        match self.take_request(frame, mechanisms, stored) {
            Ok((reply, verdict)) => (reply.unwrap_or_default(), verdict),
            Err(error) => (Vec::new(), Verdict::Refuse(error.to_string())),
        }
    }

    fn take_request(
        &mut self,
        frame: &[u8],
        mechanisms: &Mechanisms,
        stored: &Users,
    ) -> Result<(Result<Vec<u8>, String>, Verdict), FrameError> {
        let (header, body) = RequestHeader::parse(frame)?;
        let mut reader = Reader::new(body, header.is_flexible());
        Ok(match (header.api.key, &self.stage) {
            (ApiKey::ApiVersions, Stage::Greeting) if !header.is_served() => {
                (api_versions::refusal(header), Verdict::Continue)
            }
            (ApiKey::ApiVersions, Stage::Greeting) => {
                (header.encode_reply(&api_versions::reply(None)), Verdict::Continue)
            }
            (ApiKey::SaslHandshake, Stage::Greeting) => {
                let (asked, names) =
                    (reader.text()?, mechanisms.offered.iter().map(|one| one.mechanism.name()));
                let reply =
                    SaslHandshakeResponse::default().with_mechanisms(names.clone().map(Into::into).collect());
                let Some(chosen) = names.clone().position(|name| name == asked) else {
                    let why = format!(
                        "it asks for {:?}, which is not among sasl.enabled.mechanisms",
                        excerpt(asked, 40)
                    );
                    let reply = reply.with_error_code(ErrorCode::UnsupportedSaslMechanism.code());
                    return Ok((header.encode_reply(&reply), Verdict::Refuse(why)));
                };
                (self.stage, self.is_bare) = (Stage::Chosen(chosen), header.version == 0);
                (header.encode_reply(&reply), Verdict::Continue)
            }
            (ApiKey::SaslAuthenticate, Stage::Chosen(chosen) | Stage::Challenged(chosen, ..)) => {
                let (mechanism, reply) =
                    (mechanisms.offered[*chosen].mechanism, SaslAuthenticateResponse::default());
                let (token, verdict) =
                    self.take_token(reader.nullable_bytes()?.unwrap_or_default(), mechanisms, stored);
                let reply = match verdict {
                    Verdict::Refuse(_) => {
                        let message =
                            format!("Authentication failed: wrong user or password for {mechanism}");
                        reply
                            .with_error_code(ErrorCode::SaslAuthenticationFailed.code())
                            .with_error_message(Some(message.into()))
                    }
                    _ => reply.with_error_message(None).with_auth_bytes(Bytes::from(token)),
                };
                (header.encode_reply(&reply), verdict)
            }
            (key, _) => {
                let why =
                    format!("it sent {key:?} without having logged in; its security.protocol may lack SASL");
                (Ok(Vec::new()), Verdict::Refuse(why))
            }
        })
    }

    fn take_token(&mut self, token: &[u8], mechanisms: &Mechanisms, stored: &Users) -> (String, Verdict) {
        let token = str::from_utf8(token).unwrap_or_default();
        let judge = |offered: &Offered, user: String, answer: Option<String>| match answer {
            Some(answer) => (answer, Verdict::Admit(user, offered.session_ms)),
            None => {
                let why =
                    format!("wrong user or password for {:?} with {}", excerpt(&user, 80), offered.mechanism);
                (String::new(), Verdict::Refuse(why))
            }
        };
        let chosen = match std::mem::take(&mut self.stage) {
            Stage::Challenged(chosen, user, challenge) => {
                return judge(&mechanisms.offered[chosen], user, challenge.verify(token));
            }
            Stage::Chosen(chosen) => chosen,
            Stage::Greeting => return (String::new(), Verdict::Refuse("its login is over".into())),
        };
        let offered = &mechanisms.offered[chosen];
        let malformed = || {
            let why =
                format!("its message for {} is malformed, or asks to act as another user", offered.mechanism);
            (String::new(), Verdict::Refuse(why))
        };
        let Some(hash) = scram::hash_of(offered.mechanism) else {
            let Some((user, password)) = parse_plain(token) else { return malformed() };
            let is_right = is_plain_password(user, password, offered, mechanisms, stored);
            return judge(offered, user.into(), is_right.then(String::new));
        };
        let Some(opening) = Opening::parse(token) else { return malformed() };
        let own = stored.get(opening.user.as_str()).and_then(|credentials| credentials.get(&hash));
        let credential = own.or(offered.users.get(&opening.user)).cloned();
        let credential = credential.unwrap_or_else(|| mechanisms.decoy(hash, &opening.user));
        let (message, challenge) = opening.challenge(hash, credential, &scram::new_nonce());
        self.stage = Stage::Challenged(chosen, opening.user, Box::new(challenge));
        (message, Verdict::Continue)
    }
}

/// RFC 4616.
fn parse_plain(token: &str) -> Option<(&str, &str)> {
    let [acts_as, user, password] = token.splitn(4, '\0').collect::<Vec<_>>()[..] else { return None };
    ((acts_as.is_empty() || acts_as == user) && !user.is_empty() && !password.is_empty())
        .then_some((user, password))
}

/// That of the settings, or that of any of the user's stored credentials.
fn is_plain_password(
    user: &str,
    password: &str,
    offered: &Offered,
    mechanisms: &Mechanisms,
    stored: &Users,
) -> bool {
    let hash = ScramHash::Sha256;
    offered.users.get(user).is_some_and(|named| scram::is_password(hash, password, named))
        || match stored.get(user) {
            Some(credentials) => {
                credentials.iter().any(|(hash, one)| scram::is_password(*hash, password, one))
            }
            None => !stored.is_empty() && scram::is_password(hash, password, &mechanisms.decoy(hash, user)),
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_takes_one_user_and_one_password() {
        assert_eq!(parse_plain("me\0me\0p"), Some(("me", "p")));
        for bad in ["", "\0me", "\0me\0", "\0\0p", "admin\0me\0p", "\0me\0p\0"] {
            assert_eq!(parse_plain(bad), None, "{bad:?}");
        }
    }
}
