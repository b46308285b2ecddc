//! Ends a connection whose client may still be writing, as at the end of its session.
//!
//! To close a socket with requests unread resets it, and the client may lose replies that it has not read. It would
//! send those records again, although they are written.

use std::io::{ErrorKind, Read, Write};

use super::connection::Wants;
use crate::io::clock::{Duration, Instant};
use crate::io::net::{Shutdown, TcpStream};
use crate::security::Tls;

/// How long the client gets to read its last replies, and to close its own end.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct GracefulClose {
    /// Set once the client has been sent the end of the stream.
    until: Option<Instant>,
}

impl GracefulClose {
    pub fn is_over(&self, now: Instant) -> bool {
        self.until.is_some_and(|end| end <= now)
    }

    /// Call it once every reply has been sent. It discards what the client still sends, and returns what it needs
    /// until the socket may be closed.
    pub fn advance(
        &mut self,
        mut socket: &TcpStream,
        tls: Option<Box<Tls>>,
        scratch: &mut [u8],
        now: Instant,
    ) -> Option<Wants> {
        if self.until.is_none() {
            let _ = tls.map(|mut tls| socket.write(&tls.close_notify()));
            socket.shutdown(Shutdown::Write).ok()?;
            self.until = Some(now + LINGER_TIMEOUT);
        }
        match socket.read(scratch) {
            _ if self.is_over(now) => None,
            Ok(1..) => Some(Wants::AnotherTurn),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Some(Wants::Event),
            _ => None,
        }
    }
}
