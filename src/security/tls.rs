//! One TLS session. It never owns its socket, which may or may not block.

use std::io::{self, BufRead, ErrorKind, Write};
use std::os::fd::AsFd;

use rustls::Connection;

use crate::io::Cipher;

/// The most that is read from the socket at once.
const READ_BYTES: usize = 64 << 10;
/// A handshake skips some records, such as early data, and a peer could send those for ever.
const MAX_HANDSHAKE_BYTES: usize = 256 << 10;

pub struct Tls {
    session: Connection,
    /// Read from the socket, and from `taken` on not yet decrypted. rustls alone would read 4 KiB at a time.
    incoming: Vec<u8>,
    taken: usize,
    socket_has_more: bool,
    /// The session may hold decrypted bytes, or the peer's close_notify.
    has_plain_text: bool,
    handshake_bytes: usize,
}

impl Tls {
    pub(super) fn new(session: impl Into<Connection>) -> Box<Self> {
        let mut session = session.into();
        // Callers take everything out again at once.
        session.set_buffer_limit(None);
        Box::new(Self {
            session,
            incoming: Vec::new(),
            taken: 0,
            socket_has_more: false,
            has_plain_text: false,
            handshake_bytes: 0,
        })
    }

    pub(super) fn session(&self) -> &Connection {
        &self.session
    }

    /// Whether [`Self::receive`] can make progress without reading the socket.
    pub fn has_buffered(&self) -> bool {
        !self.incoming.is_empty() || self.has_plain_text
    }

    /// Whether there may be more to receive, for which no event will come.
    pub fn has_more(&self) -> bool {
        self.socket_has_more || self.has_buffered()
    }

    /// Gives `sink` up to `room` bytes, and reads the socket at most once. 0 means that no record is whole
    /// yet. The end of the stream is `UnexpectedEof`, and a protocol error `InvalidData`.
    pub fn receive(
        &mut self,
        socket: impl AsFd,
        room: usize,
        mut sink: impl FnMut(&[u8]),
    ) -> io::Result<usize> {
        let (mut given, mut has_read) = (0, false);
        while given < room {
            let mut reader = self.session.reader();
            match reader.fill_buf() {
                Ok([]) if given == 0 => return Err(ErrorKind::UnexpectedEof.into()),
                Ok([]) => break,
                Ok(plain) => {
                    let len = plain.len().min(room - given);
                    sink(&plain[..len]);
                    reader.consume(len);
                    given += len;
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.has_plain_text = false,
                Err(error) => return Err(error),
            }
            if self.incoming.is_empty() {
                if given > 0 || std::mem::replace(&mut has_read, true) {
                    break;
                }
                self.read_socket(&socket)?;
            }
            self.decrypt_some()?;
        }
        // A read that ends with a record must not pass for one that has left some of it.
        self.has_plain_text &= self.session.reader().fill_buf().is_ok();
        Ok(given)
    }

    /// Reads the socket at most once, and leaves any plain text for [`Self::receive`].
    pub(super) fn advance_handshake(&mut self, socket: impl AsFd) -> io::Result<()> {
        if self.incoming.is_empty() {
            if self.handshake_bytes > MAX_HANDSHAKE_BYTES {
                return Err(io::Error::new(ErrorKind::InvalidData, "the handshake is longer than 256 KiB"));
            }
            self.read_socket(socket)?;
            self.handshake_bytes += self.incoming.len();
        }
        self.decrypt_some()
    }

    fn decrypt_some(&mut self) -> io::Result<()> {
        match self.session.read_tls(&mut &self.incoming[self.taken..])? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            len => self.taken += len,
        }
        if self.taken == self.incoming.len() {
            (self.incoming, self.taken) = (Vec::new(), 0);
        }
        let state = self
            .session
            .process_new_packets()
            .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
        self.has_plain_text = state.plaintext_bytes_to_read() > 0 || state.peer_has_closed();
        Ok(())
    }

    fn read_socket(&mut self, socket: impl AsFd) -> io::Result<()> {
        let mut bytes = Vec::with_capacity(READ_BYTES);
        self.socket_has_more = false;
        if crate::io::net::recv_spare(socket, &mut bytes)? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        (self.socket_has_more, self.incoming) = (bytes.len() == bytes.capacity(), bytes);
        Ok(())
    }

    /// The record that tells the peer that nothing more follows.
    pub fn close_notify(&mut self) -> Vec<u8> {
        let mut record = Vec::new();
        self.session.send_close_notify();
        let _ = self.encrypt(&[], &mut record);
        record
    }
}

impl Cipher for Tls {
    fn encrypt(&mut self, plain: &[u8], into: &mut Vec<u8>) -> io::Result<()> {
        self.session.writer().write_all(plain)?;
        // A record of 16 KiB grows by less than 32 bytes.
        into.reserve(plain.len() + plain.len() / 512 + 32);
        while self.session.wants_write() {
            self.session.write_tls(into)?;
        }
        Ok(())
    }
}
