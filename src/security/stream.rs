//! A socket, with TLS or without, that is read and written like any other.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::Tls;
use crate::io::Cipher;
use crate::io::clock::Instant;
use crate::io::net::{SendFlags, TcpStream, recv_spare, send};
use crate::io::thread::Mutex;

/// The most that one write encrypts.
const WRITE_BYTES: usize = 256 << 10;

/// Under TLS a write may keep bytes that the socket has no room for. Only `flush` says that they have left.
pub struct Stream {
    socket: TcpStream,
    tls: Option<Box<Tls>>,
    /// Encrypted, and from `sent` on not yet in the socket.
    outgoing: Vec<u8>,
    sent: usize,
    /// When a client should log in again, if the broker has given its session a lifetime.
    pub(super) renew_at: Option<Instant>,
}

impl Stream {
    pub fn new(socket: TcpStream, tls: Option<Box<Tls>>) -> Self {
        Self { socket, tls, outgoing: Vec::new(), sent: 0, renew_at: None }
    }

    pub fn is_expiring(&self) -> bool {
        self.renew_at.is_some_and(|at| at <= Instant::now())
    }

    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    pub(super) fn tls(&self) -> Option<&Tls> {
        self.tls.as_deref()
    }

    /// Flush it first.
    pub fn into_parts(self) -> (TcpStream, Option<Box<Tls>>) {
        (self.socket, self.tls)
    }

    /// Whether a read can make progress although the socket is not readable.
    pub fn has_buffered(&self) -> bool {
        self.tls().is_some_and(Tls::has_buffered)
    }

    /// Whether a flush is due once the socket has room.
    pub fn has_unsent(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Takes the handshake of TLS, if there is one, as far as the socket lets it.
    pub fn advance_handshake(&mut self) -> io::Result<()> {
        while self.tls().is_some_and(|tls| tls.session().is_handshaking()) {
            self.flush()?;
            let tls = self.tls.as_mut().expect("it was just seen");
            if let Err(error) = tls.advance_handshake(&self.socket) {
                // The alert tells the peer why.
                let _ = self.flush();
                return Err(error);
            }
        }
        self.flush()
    }

    /// Appends to `into`, within its capacity. Returns how much, which under TLS may be nothing, and whether
    /// more may be there for which no event will come. The end of the stream is an error.
    pub fn read_into(&mut self, into: &mut Vec<u8>) -> io::Result<(usize, bool)> {
        let room = into.capacity() - into.len();
        if let Some(tls) = &mut self.tls {
            let len = tls.receive(&self.socket, room, |plain| into.extend_from_slice(plain))?;
            return Ok((len, tls.has_more()));
        }
        match recv_spare(&self.socket, into)? {
            0 => Err(ErrorKind::UnexpectedEof.into()),
            len => Ok((len, len == room)),
        }
    }

    /// For a blocking socket that one thread reads while another writes.
    pub fn split(self) -> (Half, Half) {
        let half = Half { socket: Arc::new(self.socket), tls: self.tls.map(|tls| Arc::new(Mutex::new(tls))) };
        (half.clone(), half)
    }
}

/// One step, which may give nothing. `None` is the end of the stream.
fn decrypt(tls: &mut Tls, socket: &TcpStream, mut into: &mut [u8]) -> io::Result<Option<usize>> {
    match tls.receive(socket, into.len(), |plain| into.write_all(plain).expect("it asked for no more")) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = self.tls.as_mut().filter(|_| !into.is_empty()) else { return self.socket.read(into) };
        loop {
            match decrypt(tls, &self.socket, into)? {
                Some(0) => {}
                len => return Ok(len.unwrap_or(0)),
            }
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        let Some(tls) = &mut self.tls else { return self.socket.write(bytes) };
        let len = bytes.len().min(WRITE_BYTES);
        tls.encrypt(&bytes[..len], &mut self.outgoing)?;
        match self.flush() {
            Err(error) if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                Err(error)
            }
            _ => Ok(len),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        let Some(tls) = &mut self.tls else { return Ok(()) };
        tls.encrypt(&[], &mut self.outgoing)?;
        while self.sent < self.outgoing.len() {
            self.sent += send(&self.socket, &self.outgoing[self.sent..], SendFlags::NOSIGNAL)?;
        }
        (self.outgoing, self.sent) = (Vec::new(), 0);
        Ok(())
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The session is never locked while the socket blocks.
#[derive(Clone)]
pub struct Half {
    socket: Arc<TcpStream>,
    tls: Option<Arc<Mutex<Box<Tls>>>>,
}

impl Half {
    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }
}

impl Read for Half {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = self.tls.as_ref().filter(|_| !into.is_empty()) else {
            return (&*self.socket).read(into);
        };
        let lock = || tls.lock().expect("a panic ends the process");
        loop {
            if !lock().has_buffered() {
                self.socket.peek(&mut [0])?;
            }
            match decrypt(&mut lock(), &self.socket, into)? {
                Some(0) => {}
                len => return Ok(len.unwrap_or(0)),
            }
        }
    }
}

impl Write for Half {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &self.tls else { return (&*self.socket).write(bytes) };
        let (len, mut records) = (bytes.len().min(WRITE_BYTES), Vec::new());
        tls.lock().expect("a panic ends the process").encrypt(&bytes[..len], &mut records)?;
        (&*self.socket).write_all(&records).map(|()| len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
