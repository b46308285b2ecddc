//! A connection on its way through TLS and SASL. Nothing is read beyond the current frame, so whatever the
//! client sends after its login is there for the shard.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;

use crate::config::MAX_LOGIN_FRAME_BYTES;
use crate::protocol::frame::{self, FrameError, PREFIX_LEN};
use crate::security::sasl::{Exchange, Verdict, too_large};
use crate::security::{Guard, Session, Stream, Users, interpret};

pub struct Handshake {
    pub stream: Stream,
    pub peer: SocketAddr,
    exchange: Exchange,
    frame: Vec<u8>,
    unsent: Vec<u8>,
    verdict: Verdict,
}

pub enum Outcome {
    /// With the user.
    Admitted(String, Option<Session>),
    /// With the reason. The reply that tells the client is sent by [`Handshake::close`].
    Refused(String),
    Disconnected,
}

impl Handshake {
    pub fn new(stream: Stream, peer: SocketAddr) -> Self {
        let (exchange, frame, unsent) = Default::default();
        Self { stream, peer, exchange, frame, unsent, verdict: Verdict::Continue }
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.verdict, Verdict::Refuse(_))
    }

    pub fn awaits_keys(&self) -> bool {
        matches!(self.verdict, Verdict::AwaitKeys)
    }

    /// The memory of the frame that is being read.
    pub fn held_bytes(&self) -> usize {
        self.frame.capacity()
    }

    /// `None` while it waits for its socket or for keys, and once it has been refused.
    pub fn advance(&mut self, guard: &Guard, users: &Users) -> Option<Outcome> {
        if self.is_refused() {
            return None;
        }
        match self.authenticate(guard, users) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(error) if error.kind() != ErrorKind::InvalidData => return Some(Outcome::Disconnected),
            Err(error) => self.verdict = Verdict::Refuse(interpret(error, "the login").to_string()),
        }
        match &self.verdict {
            Verdict::Admit(user, session) => Some(Outcome::Admitted(user.clone(), *session)),
            Verdict::Refuse(why) => Some(Outcome::Refused(why.clone())),
            Verdict::Continue | Verdict::AwaitKeys => None,
        }
    }

    fn authenticate(&mut self, guard: &Guard, users: &Users) -> io::Result<()> {
        self.stream.advance_handshake()?;
        let Some(mechanisms) = &guard.mechanisms else {
            self.verdict = guard
                .certified_user(&self.stream)
                .map_or_else(Verdict::Refuse, |user| Verdict::Admit(user, None));
            return Ok(());
        };
        while !self.is_refused() {
            self.send()?;
            if let Verdict::Admit(..) = self.verdict {
                break;
            }
            self.fill_frame(self.exchange.max_frame_bytes(mechanisms))?;
            (self.unsent, self.verdict) = self.exchange.handle(&self.frame[PREFIX_LEN..], mechanisms, users);
            if self.awaits_keys() {
                break;
            }
            self.frame = Vec::new();
        }
        Ok(())
    }

    fn send(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            let sent = self.stream.write(&self.unsent)?;
            self.unsent.drain(..sent);
        }
        self.stream.flush()
    }

    fn fill_frame(&mut self, max_bytes: usize) -> io::Result<()> {
        loop {
            let size = frame::announced_size(&self.frame, max_bytes).map_err(|error| {
                let why = match error {
                    FrameError::Size { size, limit } => too_large(size.into(), limit),
                    other => other.to_string(),
                };
                io::Error::new(ErrorKind::InvalidData, why)
            })?;
            let missing = PREFIX_LEN + size.unwrap_or(0) - self.frame.len();
            if missing == 0 {
                return Ok(());
            }
            if (&mut self.stream).take(missing as u64).read_to_end(&mut self.frame)? < missing {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
    }

    pub fn close(mut self) {
        let _ = self.send();
        // Bytes left unread would reset the connection, and the client might not see why it was refused.
        let _ = self.stream.socket().read(&mut [0; MAX_LOGIN_FRAME_BYTES]);
    }
}
