//! The client's end of TLS and SASL, on a socket that blocks.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;

use arc_swap::ArcSwap;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use kafka_protocol::protocol::Request;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection};

use super::keys::{Stores, explain};
use super::oauth::Retriever;
use super::sasl::Mechanisms;
use super::scram::{self, Claim};
use super::{Stream, Tls};
use crate::config::{ClientLogin, ClientSecurity, Login, MAX_LOGIN_FRAME_BYTES, Mechanism};
use crate::io::clock::{Duration, Instant};
use crate::io::net::TcpStream;
use crate::protocol::excerpt;
use crate::protocol::frame::{decode_reply, encode_request};

/// The default does neither.
#[derive(Default)]
pub struct Dialer {
    pub(super) tls: Option<ArcSwap<ClientConfig>>,
    login: Option<Proof>,
}

enum Proof {
    Password(Login),
    Token(Box<Retriever>),
}

impl Dialer {
    /// Reads the keys and certificates. The error says what to do.
    pub fn new(settings: &ClientSecurity) -> Result<Self, String> {
        let tls = settings.tls.as_ref().map(|tls| Stores::read(tls, true)?.client(tls)).transpose()?;
        Ok(Self::with(tls, settings.login.clone()))
    }

    pub(super) fn with(tls: Option<Arc<ClientConfig>>, login: Option<ClientLogin>) -> Self {
        let login = login.map(|login| match login {
            ClientLogin::Password(login) => Proof::Password(login),
            ClientLogin::Token(login) => Proof::Token(Box::new(Retriever::new(*login))),
        });
        Self { tls: tls.map(ArcSwap::new), login }
    }

    /// Who it logs in as, at a listener with these mechanisms. It may fetch a token, and so blocks.
    pub(super) fn user(&self, mechanisms: Option<&Mechanisms>) -> Result<Option<String>, String> {
        match (&self.login, mechanisms.and_then(Mechanisms::validator)) {
            (Some(Proof::Password(login)), _) => Ok(Some(login.user.clone())),
            (Some(Proof::Token(retriever)), Some(validator)) => {
                let token = retriever.token().map_err(|error| error.to_string())?;
                let verdict = validator.validate(token.reveal());
                let (user, _) =
                    verdict.map_err(|why| format!("other brokers would refuse this node: {why}"))?;
                Ok(Some(user))
            }
            _ => Ok(None),
        }
    }

    pub fn is_plain(&self) -> bool {
        self.tls.is_none() && self.login.is_none()
    }

    /// Secures a new connection to `address`, which is `host:port`. Each step may take `timeout`. A permanent error
    /// is `PermissionDenied`.
    pub fn secure(&self, socket: TcpStream, address: &str, timeout: Duration) -> io::Result<Stream> {
        if self.is_plain() {
            return Ok(Stream::new(socket, None));
        }
        limit(&socket, Some(timeout))?;
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let tls = self.tls.as_ref().map(|config| {
            let name = ServerName::try_from(host.to_owned())
                .map_err(|_| refused(format!("no certificate can name {host:?}")))?;
            ClientConnection::new(config.load_full(), name).map(Tls::new).map_err(io::Error::other)
        });
        let mut stream = Stream::new(socket, tls.transpose()?);
        stream.advance_handshake().map_err(|error| interpret(error, "TLS"))?;
        self.log_in(&mut stream)?;
        limit(stream.socket(), None).map(|()| stream)
    }

    /// Renews the session of a stream that blocks, and has no request unanswered. After an error it is of no use.
    pub fn log_in_again(&self, stream: &mut Stream, timeout: Duration) -> io::Result<()> {
        let usual = stream.socket().read_timeout()?;
        limit(stream.socket(), Some(timeout))?;
        self.log_in(stream)?;
        limit(stream.socket(), usual)
    }

    fn log_in(&self, stream: &mut Stream) -> io::Result<()> {
        let outcome = match &self.login {
            None => Ok(()),
            Some(Proof::Password(login)) => show_password(stream, login),
            Some(Proof::Token(retriever)) => show_token(stream, &retriever.message()?).inspect_err(|error| {
                if error.kind() == ErrorKind::PermissionDenied {
                    retriever.note_refusal();
                }
            }),
        };
        outcome.map_err(|error| interpret(error, "SASL"))
    }
}

fn limit(socket: &TcpStream, time: Option<Duration>) -> io::Result<()> {
    socket.set_read_timeout(time).and(socket.set_write_timeout(time))
}

/// A permanent error, which a retry would not cure.
pub(super) fn refused(why: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, why.into())
}

/// Puts an error of a [`Stream`] into words. `during` is what it interrupted.
pub fn interpret(error: io::Error, during: &str) -> io::Error {
    if let Some(tls_error) = error.get_ref().and_then(|inner| inner.downcast_ref()) {
        return refused(format!("TLS has failed: {}", explain(tls_error)));
    }
    match error.kind() {
        ErrorKind::WouldBlock => {
            io::Error::new(ErrorKind::TimedOut, format!("the other end fell silent during {during}"))
        }
        kind @ (ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
            io::Error::new(
                kind,
                format!(
                    "the other end closed the connection during {during}; its listener may have another protocol"
                ),
            )
        }
        _ => error,
    }
}

fn choose(stream: &mut Stream, mechanism: Mechanism) -> io::Result<()> {
    let reply = call(stream, &SaslHandshakeRequest::default().with_mechanism(mechanism.name().into()))?;
    if reply.error_code != 0 {
        let offered =
            reply.mechanisms.iter().take(10).map(|name| excerpt(name, 40).escape_debug().to_string());
        return Err(refused(match offered.collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => "that listener has no SASL; check security.protocol".into(),
            offered => format!("that listener does not offer {mechanism}, but {offered}"),
        }));
    }
    Ok(())
}

fn show_token(stream: &mut Stream, message: &str) -> io::Result<()> {
    choose(stream, Mechanism::OAuthBearer)?;
    match authenticate(stream, message)? {
        none if none.is_empty() => Ok(()),
        // Kafka's refusal, in the form of a challenge.
        why => Err(refused(format!("Authentication failed: {}", excerpt(&why, 300).escape_debug()))),
    }
}

fn show_password(stream: &mut Stream, Login { mechanism, user, password }: &Login) -> io::Result<()> {
    choose(stream, *mechanism)?;
    let Some(hash) = scram::hash_of(*mechanism) else {
        return authenticate(stream, &format!("\0{user}\0{}", password.reveal())).map(drop);
    };
    let (first, claim) = Claim::open(hash, user, scram::new_nonce());
    let proof = claim.prove(&authenticate(stream, &first)?, password.reveal());
    let (proof, expected) = proof.ok_or_else(|| refused("the other end's SCRAM challenge is unsound"))?;
    if !scram::are_equal(authenticate(stream, &proof)?.as_bytes(), expected.as_bytes()) {
        return Err(refused("the other end has not shown that it knows this user"));
    }
    Ok(())
}

fn authenticate(stream: &mut Stream, token: &str) -> io::Result<String> {
    // The session cannot begin before this.
    let asked = Instant::now();
    let reply = call(stream, &SaslAuthenticateRequest::default().with_auth_bytes(token.to_owned().into()))?;
    if reply.error_code != 0 {
        let message = reply.error_message.as_deref().unwrap_or("the login is refused");
        return Err(refused(excerpt(message, 300).escape_debug().to_string()));
    }
    let lifetime_ms = u64::try_from(reply.session_lifetime_ms).ok().filter(|ms| *ms > 0);
    stream.renew_at = lifetime_ms.and_then(|ms| asked.checked_add(Duration::from_millis(ms / 3 * 2)));
    Ok(String::from_utf8_lossy(&reply.auth_bytes).into_owned())
}

fn malformed_reply(why: &str) -> io::Error {
    refused(format!("the other end's answer to SASL is malformed: {why}; its listener may want TLS"))
}

/// At version 1, which every Kafka since 2.2 has. It blocks.
fn call<R: Request>(stream: &mut Stream, request: &R) -> io::Result<R::Response> {
    let mut frame = Vec::new();
    encode_request(request, 1, 0, "spool", &mut frame).map_err(io::Error::other)?;
    stream.write_all(&frame)?;
    let mut size = [0; 4];
    stream.flush().and_then(|()| stream.read_exact(&mut size))?;
    let size =
        Some(u32::from_be_bytes(size) as usize).filter(|size| (4..=MAX_LOGIN_FRAME_BYTES).contains(size));
    let mut reply = vec![0; size.ok_or_else(|| malformed_reply("it has no possible size"))?];
    stream.read_exact(&mut reply)?;
    decode_reply::<R>(reply.into(), 1, 0).map_err(|what| malformed_reply(&format!("it is {what}")))
}
