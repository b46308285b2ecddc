//! A connection from a core's own loop to another broker: finding it, dialling, and frames both ways.

use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};

use super::ids::Token;
use crate::cluster::metadata::Address;
use crate::io::net::{self, IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use crate::io::{Poller, Readiness, WorkerPool, random, thread};
use crate::protocol::frame::PREFIX_LEN;
use crate::security::{Guard, Stream, interpret};

/// A frame up to this size is read through a shared buffer, and a larger one into its own.
const SCRATCH_BYTES: usize = 16 << 10;
/// What a connection may read before the core's other work has its turn.
const READ_QUOTA: usize = 1 << 20;

/// For each step of making a connection with TLS or SASL.
const STEP_TIMEOUT: Duration = Duration::from_secs(3);

/// The result of the steps of connecting that would block a reactor.
pub enum Dialled {
    Address(SocketAddr),
    Secured(Box<Stream>),
}

impl Dialled {
    /// `None` if the host has to be looked up, or the listener needs TLS or SASL.
    pub fn at_once(address: &Address, guard: &Guard) -> Option<Self> {
        let ip = address.host.parse::<IpAddr>().ok().filter(|_| guard.dialer.is_plain())?;
        Some(Self::Address((ip, address.port).into()))
    }
}

pub struct PeerConnection {
    stream: Stream,
    readable: bool,
    hung_up: bool,
    writable: bool,
    pub unsent: Vec<u8>,
    buffered: Bytes,
    /// A large frame, whose size is its capacity.
    large: Vec<u8>,
}

/// Has a worker look up a `host:port`, and do the TLS and SASL handshakes if the listener needs them. A retry picks
/// one of the name's addresses at random.
pub fn resolve(
    resolver: &WorkerPool,
    guard: Arc<Guard>,
    name: String,
    is_retry: bool,
    answer: impl FnOnce(io::Result<Dialled>) + Send + 'static,
) {
    resolver.run(move || {
        let found = name.to_socket_addrs().and_then(|found| {
            // As for a listener, a name means its IPv4 address first.
            let mut found: Vec<_> = found.collect();
            found.sort_by_key(SocketAddr::is_ipv6);
            let choice = if is_retry { random::uuid().as_bytes()[0].into() } else { 0usize };
            found.get(choice % found.len().max(1)).copied().ok_or(io::ErrorKind::AddrNotAvailable.into())
        });
        let address = match found {
            Ok(address) if !guard.dialer.is_plain() => address,
            found => return answer(found.map(Dialled::Address)),
        };
        // A thread of its own, so that a broker that is gone holds up no other. It ends within seconds.
        let (give, take) = crate::io::channel::bounded(1);
        let thread = thread::Builder::new().name("dialer".into()).spawn(move || {
            let secured = secure(address, &name, &guard);
            take.recv().map(|answer: Box<dyn FnOnce(_) + Send>| answer(secured))
        });
        match thread {
            Ok(_) => drop(give.send(Box::new(answer))),
            Err(error) => answer(Err(error)),
        }
    });
}

fn secure(address: SocketAddr, name: &str, guard: &Guard) -> io::Result<Dialled> {
    let socket = TcpStream::connect_timeout(&address, STEP_TIMEOUT)?;
    socket.set_nodelay(true)?;
    let stream = guard.dialer.secure(socket, name, STEP_TIMEOUT).inspect_err(|error| {
        if error.kind() == ErrorKind::PermissionDenied {
            tracing::warn!(target: "spool::repeated", "cannot connect to the broker at {name}: {error}");
        }
    })?;
    stream.socket().set_nonblocking(true).map(|()| Dialled::Secured(Box::new(stream)))
}

impl PeerConnection {
    /// A request can be queued at once, and leaves when the connection is made.
    pub fn dial(
        dialled: Dialled,
        receive_buffer: Option<usize>,
        token: Token,
        poller: &Poller,
    ) -> io::Result<Self> {
        let stream = match dialled {
            Dialled::Address(address) => Stream::new(net::begin_to_connect(address, receive_buffer)?, None),
            Dialled::Secured(stream) => {
                net::set_receive_buffer(&stream, receive_buffer)?;
                *stream
            }
        };
        poller.watch_socket(&stream, token.encode())?;
        let (unsent, buffered, large) = Default::default();
        Ok(Self { stream, readable: false, hung_up: false, writable: true, unsent, buffered, large })
    }

    pub fn note_readiness(&mut self, ready: Readiness) {
        self.readable |= ready.readable;
        self.hung_up |= ready.hung_up;
        self.writable |= ready.writable;
    }

    pub fn is_readable(&self) -> bool {
        self.readable
    }

    /// Whether its session is about to end. Logging in again would block the reactor, so a new connection replaces it.
    pub fn is_expiring(&self) -> bool {
        self.stream.is_expiring()
    }

    pub fn is_mid_frame(&self) -> bool {
        !self.buffered.is_empty() || self.large.capacity() > 0
    }

    pub fn flush(&mut self) -> io::Result<()> {
        while self.writable && (!self.unsent.is_empty() || self.stream.has_unsent()) {
            match self.stream.write(&self.unsent) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.writable = false,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The next whole frame, less its size. `received` counts the bytes of this turn.
    pub fn next_frame(
        &mut self,
        scratch: &mut Vec<u8>,
        max_bytes: usize,
        received: &mut usize,
    ) -> io::Result<Option<Bytes>> {
        loop {
            if let Some(size) = self.buffered.first_chunk().map(|size| u32::from_be_bytes(*size) as usize) {
                if size > max_bytes {
                    return Err(io::Error::other(format!("it announced a reply of {size} bytes")));
                }
                if self.buffered.len() >= PREFIX_LEN + size {
                    self.buffered.advance(PREFIX_LEN);
                    return Ok(Some(self.buffered.split_to(size)));
                }
                if size > SCRATCH_BYTES {
                    self.large.try_reserve_exact(size)?;
                    self.large.extend_from_slice(&std::mem::take(&mut self.buffered)[PREFIX_LEN..]);
                }
            }
            if !self.readable || *received >= READ_QUOTA {
                return Ok(None);
            }
            let is_large = self.large.capacity() > 0;
            scratch.clear();
            scratch.reserve_exact(SCRATCH_BYTES);
            let into = if is_large { &mut self.large } else { &mut *scratch };
            match self.stream.read_into(into) {
                Ok((len, has_more)) => {
                    (self.readable, *received) = (has_more || self.hung_up, *received + len)
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    return Err(io::Error::other("it closed the connection"));
                }
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    return Err(interpret(error, "a reply"));
                }
                Err(error) => return Err(error),
            }
            if !is_large {
                self.buffered = [&self.buffered[..], scratch].concat().into();
            } else if self.large.len() == self.large.capacity() {
                return Ok(Some(std::mem::take(&mut self.large).into()));
            }
        }
    }
}
