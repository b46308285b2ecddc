//! The server's end of a login: Kafka's frames in, replies and a verdict out.
//!
//! A refusal reads the same, and comes at the same step, whether or not there is such a user.

use bytes::Bytes;
use kafka_protocol::messages::{SaslAuthenticateResponse, SaslHandshakeResponse};

pub use super::mechanisms::Mechanisms;
use super::mechanisms::Offered;
use super::oauth::{Message, Rejection, Validator};
use super::scram::{self, Challenge, Opening};
use super::{Session, Users};
use crate::config::{MAX_LOGIN_FRAME_BYTES, Mechanism};
use crate::io::clock::{Duration, Instant};
use crate::protocol::apis::ApiKey;
use crate::protocol::frame::{FrameError, RequestHeader};
use crate::protocol::wire::Reader;
use crate::protocol::{ErrorCode, api_versions, excerpt};

/// A login takes five at most.
const MAX_FRAMES: u32 = 8;
/// Clients count a session in nanoseconds, and would overflow.
const MAX_SESSION: Duration = Duration::from_secs(10 * 365 * 86_400);

pub enum Verdict {
    Continue,
    /// There is no reply yet. Hand the same frame in again once the keys for tokens have been fetched.
    AwaitKeys,
    /// With the user. Without a session the login holds for ever.
    Admit(String, Option<Session>),
    /// Why, for the log. The connection closes after the reply.
    Refuse(String),
}

#[derive(Default)]
pub struct Exchange {
    stage: Stage,
    frames: u32,
    /// After version 0 of SaslHandshake, tokens travel without Kafka's headers.
    is_bare: bool,
    /// Of a connection that logs in again, which may change neither.
    earlier: Option<(Mechanism, String)>,
    /// The number of the one fetch of keys that this login has asked for.
    fetch: Option<u64>,
}

#[derive(Default)]
enum Stage {
    #[default]
    Greeting,
    /// With the mechanism's place among those offered.
    Chosen(usize),
    Challenged(usize, String, Box<Challenge>),
    Over,
}

/// What a mechanism makes of a client's message.
enum Step {
    Challenge(String),
    AwaitKeys,
    Proved { user: String, last_message: String, lifetime: Option<Duration> },
    Refuse { logged: String, told: String },
}

impl Step {
    fn wrong_password(mechanism: Mechanism, logged: String) -> Self {
        Self::Refuse { logged, told: format!("wrong user or password for {mechanism}") }
    }

    fn by_password(mechanism: Mechanism, user: String, last_message: Option<String>) -> Self {
        let Some(last_message) = last_message else {
            let logged = format!("wrong user or password for {:?} with {mechanism}", excerpt(&user, 80));
            return Self::wrong_password(mechanism, logged);
        };
        Self::Proved { user, last_message, lifetime: None }
    }

    fn malformed(mechanism: Mechanism) -> Self {
        let why = format!("its message for {mechanism} is malformed, or asks to act as another user");
        Self::Refuse { logged: why.clone(), told: why }
    }
}

impl Exchange {
    /// For a connection that has logged in before.
    pub fn again(mechanism: Mechanism, user: &str) -> Self {
        Self { earlier: Some((mechanism, user.to_owned())), ..Self::default() }
    }

    /// The largest that the next frame may be.
    pub fn max_frame_bytes(&self, mechanisms: &Mechanisms) -> usize {
        match self.stage {
            Stage::Chosen(chosen) | Stage::Challenged(chosen, ..) => {
                mechanisms.offered[chosen].max_frame_bytes
            }
            Stage::Greeting | Stage::Over => MAX_LOGIN_FRAME_BYTES,
        }
    }

    /// Whether the fetch of keys that it has asked for has yet to end.
    pub fn awaits_keys(&self, mechanisms: &Mechanisms) -> bool {
        self.fetch
            .zip(mechanisms.validator())
            .is_some_and(|(fetch, validator)| !validator.jwks.has_ended(fetch))
    }

    /// Takes a frame less its size, and returns the reply frame, which may be empty.
    pub fn handle(&mut self, frame: &[u8], mechanisms: &Mechanisms, stored: &Users) -> (Vec<u8>, Verdict) {
        let refuse = |why: String| (Vec::new(), Verdict::Refuse(why));
        if self.awaits_keys(mechanisms) {
            return (Vec::new(), Verdict::AwaitKeys);
        }
        self.frames += u32::from(self.fetch.is_none());
        if self.frames > MAX_FRAMES {
            return refuse("it does not get on with its login".into());
        }
        if frame.len() > self.max_frame_bytes(mechanisms) {
            return refuse(too_large(frame.len() as i64, self.max_frame_bytes(mechanisms)));
        }
        if self.is_bare {
            return match self.take_message(frame, mechanisms, stored) {
                (_, verdict @ (Verdict::Refuse(_) | Verdict::AwaitKeys)) => (Vec::new(), verdict),
                (reply, verdict) => {
                    let size = (reply.auth_bytes.len() as u32).to_be_bytes();
                    ([&size, &reply.auth_bytes[..]].concat(), verdict)
                }
            };
        }
        match self.take_request(frame, mechanisms, stored) {
            Ok((reply, verdict)) => (reply.unwrap_or_default(), verdict),
            Err(error) => refuse(error.to_string()),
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
                let (reply, verdict) = self.choose(reader.text()?, header.version, mechanisms);
                (header.encode_reply(&reply), verdict)
            }
            (ApiKey::SaslAuthenticate, Stage::Chosen(_) | Stage::Challenged(..)) => {
                match self.take_message(reader.nullable_bytes()?.unwrap_or_default(), mechanisms, stored) {
                    (_, Verdict::AwaitKeys) => (Ok(Vec::new()), Verdict::AwaitKeys),
                    (reply, verdict) => (header.encode_reply(&reply), verdict),
                }
            }
            (key, _) => {
                let why =
                    format!("it sent {key:?} without having logged in; its security.protocol may lack SASL");
                (Ok(Vec::new()), Verdict::Refuse(why))
            }
        })
    }

    fn choose(
        &mut self,
        asked: &str,
        version: i16,
        mechanisms: &Mechanisms,
    ) -> (SaslHandshakeResponse, Verdict) {
        let names = mechanisms.offered.iter().map(|one| one.mechanism.name());
        let reply = SaslHandshakeResponse::default().with_mechanisms(names.clone().map(Into::into).collect());
        let shown = excerpt(asked, 40);
        let (code, why) = match (names.clone().position(|name| name == asked), &self.earlier) {
            (None, _) => (
                ErrorCode::UnsupportedSaslMechanism,
                format!("it asks for {shown:?}, which is not among sasl.enabled.mechanisms"),
            ),
            (_, Some((earlier, _))) if earlier.name() != asked => (
                ErrorCode::IllegalSaslState,
                format!("it has logged in by {earlier}, and now asks for {shown:?}"),
            ),
            (_, Some(_)) if version == 0 => {
                (ErrorCode::IllegalSaslState, "a second login needs version 1 of SaslHandshake".into())
            }
            (Some(chosen), _) => {
                (self.stage, self.is_bare) = (Stage::Chosen(chosen), version == 0);
                return (reply, Verdict::Continue);
            }
        };
        (reply.with_error_code(code.code()), Verdict::Refuse(why))
    }

    fn take_message(
        &mut self,
        message: &[u8],
        mechanisms: &Mechanisms,
        stored: &Users,
    ) -> (SaslAuthenticateResponse, Verdict) {
        let message = str::from_utf8(message).unwrap_or_default();
        let reply = SaslAuthenticateResponse::default().with_error_message(None);
        let (chosen, step) = match std::mem::replace(&mut self.stage, Stage::Over) {
            Stage::Chosen(chosen) => (chosen, self.begin(chosen, message, mechanisms, stored)),
            Stage::Challenged(chosen, user, challenge) => {
                // A connection that is in use can keep a challenge for a whole session, and the password may change.
                let offered = &mechanisms.offered[chosen];
                let is_current = challenge.is_for(|hash| offered.scram_credential(hash, &user, stored));
                let last_message = challenge.verify(message).filter(|_| is_current);
                (chosen, Step::by_password(offered.mechanism, user, last_message))
            }
            Stage::Greeting | Stage::Over => return (reply, Verdict::Refuse("its login is over".into())),
        };
        let offered = &mechanisms.offered[chosen];
        match self.keep_user(offered.mechanism, step) {
            Step::Challenge(challenge) => (reply.with_auth_bytes(Bytes::from(challenge)), Verdict::Continue),
            Step::AwaitKeys => {
                self.stage = Stage::Chosen(chosen);
                (reply, Verdict::AwaitKeys)
            }
            Step::Proved { user, last_message, lifetime } => {
                let lifetime = session_lifetime(offered, lifetime);
                let session =
                    lifetime.map(|time| Session { mechanism: offered.mechanism, end: Instant::now() + time });
                let reply =
                    reply.with_session_lifetime_ms(lifetime.map_or(0, |time| time.as_millis() as i64));
                (reply.with_auth_bytes(Bytes::from(last_message)), Verdict::Admit(user, session))
            }
            Step::Refuse { logged, told } => {
                let reply = reply.with_error_code(ErrorCode::SaslAuthenticationFailed.code());
                let told = format!("Authentication failed: {told}");
                (reply.with_error_message(Some(told.into())), Verdict::Refuse(logged))
            }
        }
    }

    /// Takes the client's first message.
    fn begin(&mut self, chosen: usize, message: &str, mechanisms: &Mechanisms, stored: &Users) -> Step {
        let offered = &mechanisms.offered[chosen];
        let mechanism = offered.mechanism;
        if let Some(validator) = &offered.validator {
            let Some(message) = Message::parse(message) else { return Step::malformed(mechanism) };
            return self.take_token(&message, validator);
        }
        let Some(hash) = scram::hash_of(mechanism) else {
            let Some((user, password)) = parse_plain(message) else { return Step::malformed(mechanism) };
            let is_right = offered.is_plain_password(user, password, stored);
            return Step::by_password(mechanism, user.into(), is_right.then(String::new));
        };
        let Some(opening) = Opening::parse(message) else { return Step::malformed(mechanism) };
        let credential = offered.scram_credential(hash, &opening.user, stored);
        let (message, challenge) = opening.challenge(hash, credential, &scram::new_nonce());
        self.stage = Stage::Challenged(chosen, opening.user, Box::new(challenge));
        Step::Challenge(message)
    }

    /// Kafka first sends a refusal as a challenge, which some clients take for success. This one is an error at once.
    fn take_token(&mut self, message: &Message, validator: &Validator) -> Step {
        let rejection = match validator.validate(message.token) {
            Ok((user, _)) if message.acts_as.as_ref().is_some_and(|asked| *asked != user) => {
                Rejection::OtherUser
            }
            Ok((user, lifetime)) => {
                return Step::Proved { user, last_message: String::new(), lifetime: Some(lifetime) };
            }
            Err(Rejection::UnknownKey) if self.fetch.is_none() => {
                self.fetch = Some(validator.jwks.ask_for_fetch());
                return Step::AwaitKeys;
            }
            Err(rejection) => rejection,
        };
        Step::Refuse { logged: rejection.to_string(), told: format!("invalid_token: {rejection}") }
    }

    /// The client must not learn that it has hit on another user's password.
    fn keep_user(&self, mechanism: Mechanism, step: Step) -> Step {
        let (Step::Proved { user, .. }, Some((_, earlier))) = (&step, &self.earlier) else { return step };
        if user == earlier {
            return step;
        }
        let (earlier, user) = (excerpt(earlier, 80), excerpt(user, 80));
        let logged = format!("it has logged in as {earlier:?}, and now does as {user:?}");
        match mechanism {
            Mechanism::OAuthBearer => Step::Refuse { told: logged.clone(), logged },
            _ => Step::wrong_password(mechanism, logged),
        }
    }
}

/// The shorter of the setting and the token. It is never 0 ms, which tells a client that there is no end.
fn session_lifetime(offered: &Offered, of_token: Option<Duration>) -> Option<Duration> {
    let set = (offered.session_ms > 0).then(|| Duration::from_millis(offered.session_ms as u64));
    set.into_iter().chain(of_token).min().map(|time| time.clamp(Duration::from_millis(1), MAX_SESSION))
}

/// Why a frame of this size is refused.
pub fn too_large(size: i64, limit: usize) -> String {
    match limit {
        MAX_LOGIN_FRAME_BYTES => format!("it announced {size} bytes, and may send 16 KiB before its login"),
        _ => format!("it announced {size} bytes, and sasl.server.max.receive.size is {limit}"),
    }
}

/// RFC 4616.
fn parse_plain(token: &str) -> Option<(&str, &str)> {
    let [acts_as, user, password] = token.splitn(4, '\0').collect::<Vec<_>>()[..] else { return None };
    ((acts_as.is_empty() || acts_as == user) && !user.is_empty() && !password.is_empty())
        .then_some((user, password))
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
