//! A connection from a core's own loop to another broker: finding it, dialling, and frames both ways.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;

use bytes::{Buf, Bytes};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use super::services::Services;
use super::{Command, Message};
use crate::protocol::frame::PREFIX_LEN;
use crate::runtime::{Poller, Readiness};

/// A frame up to this size is read through a shared buffer, and a larger one into its own.
const SCRATCH_BYTES: usize = 16 << 10;
/// What a connection may read before the core's other work has its turn.
const READ_QUOTA: usize = 1 << 20;

pub(super) struct Wire {
    socket: OwnedFd,
    readable: bool,
    hung_up: bool,
    writable: bool,
    pub unsent: Vec<u8>,
    buffered: Bytes,
    /// A large frame, whose size is its capacity.
    large: Vec<u8>,
}

impl Services {
    /// Has a worker look a `host:port` up. A retry takes any of its addresses.
    pub fn resolve(
        &self,
        name: String,
        is_retry: bool,
        then: impl FnOnce(io::Result<SocketAddr>) -> Command + Send + 'static,
    ) {
        let (shard, mailboxes) = (self.id, self.mailboxes.clone());
        self.workers.resolver.run(move || {
            let found = name.to_socket_addrs().and_then(|found| {
                // As for a listener, a name means its IPv4 address first.
                let mut found: Vec<_> = found.collect();
                found.sort_by_key(SocketAddr::is_ipv6);
                let choice = if is_retry { uuid::Uuid::new_v4().as_bytes()[0].into() } else { 0usize };
                found.get(choice % found.len().max(1)).copied().ok_or(io::ErrorKind::AddrNotAvailable.into())
            });
            mailboxes.post((shard, Message::Command(then(found))));
        });
    }
}

impl Wire {
    /// Begins to connect. A request can be queued at once, and leaves when that is done.
    pub fn dial(
        address: SocketAddr,
        receive_buffer: Option<usize>,
        token: u64,
        poller: &Poller,
    ) -> io::Result<Self> {
        let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
        let socket =
            net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
        sockopt::set_tcp_nodelay(&socket, true)?;
        if let Some(bytes) = receive_buffer {
            sockopt::set_socket_recv_buffer_size(&socket, bytes)?;
        }
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(error.into()),
        }
        poller.watch_socket(&socket, token)?;
        let (unsent, buffered, large) = Default::default();
        Ok(Self { socket, readable: false, hung_up: false, writable: true, unsent, buffered, large })
    }

    pub fn note_readiness(&mut self, ready: Readiness) {
        self.readable |= ready.readable;
        self.hung_up |= ready.hung_up;
        self.writable |= ready.writable;
    }

    pub fn is_readable(&self) -> bool {
        self.readable
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if self.writable && !self.unsent.is_empty() {
            match net::send(&self.socket, &self.unsent, SendFlags::NOSIGNAL) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(Errno::AGAIN) => {}
                Err(error) => return Err(error.into()),
            }
            self.writable = self.unsent.is_empty();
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
            match net::recv(&self.socket, spare_capacity(into), RecvFlags::empty()) {
                Err(Errno::AGAIN) => self.readable = false,
                Err(error) => return Err(error.into()),
                Ok((0, _)) => return Err(io::Error::other("it closed the connection")),
                // A short read has emptied the socket, which saves the call that would say so.
                Ok((len, _)) => {
                    (self.readable, *received) =
                        (into.len() == into.capacity() || self.hung_up, *received + len)
                }
            }
            if !is_large {
                self.buffered = [&self.buffered[..], scratch].concat().into();
            } else if self.large.len() == self.large.capacity() {
                return Ok(Some(std::mem::take(&mut self.large).into()));
            }
        }
    }
}
