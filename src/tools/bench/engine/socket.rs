//! A non-blocking connection that is registered with a worker's epoll and cuts replies into frames.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};

use super::shared::{Clock, Routing};
use super::tally::Tally;
use crate::client::{self, Error, Profile};
use crate::security::Stream;
use crate::tools::bench::Result;

/// Connecting blocks the thread, so it must not take long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// For each step of TLS and SASL, which take a cold JVM a while.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_BUFFER_BYTES: usize = 16 << 10;
const MAX_FRAME_BYTES: usize = 512 << 20;

/// Producers or readers. Each has a link to every broker, and the links are ordered by broker, then by client.
pub trait Links {
    /// The socket and the partitions of a link, which is made if it is the next.
    fn link(&mut self, index: usize, client: usize) -> (&mut Option<Socket>, &mut Vec<u32>);
    fn socket(&mut self, index: usize) -> &mut Option<Socket>;
    fn flush(&mut self, index: usize);
    fn take_reply(&mut self, index: usize, reply: &[u8], now: u64, tally: &mut Tally) -> Result<()>;
    fn disconnect(&mut self, index: usize, cause: &io::Error);

    fn handle(&mut self, index: usize, events: EventFlags, clock: &Clock, tally: &mut Tally) -> Result<()> {
        if events.contains(EventFlags::OUT) {
            self.flush(index);
        }
        let Some(mut socket) = self.socket(index).take_if(|_| events != EventFlags::OUT) else {
            return Ok(());
        };
        if let Err(error) = socket.receive() {
            self.disconnect(index, &error);
            return Ok(());
        }
        let now = clock.now();
        while let Some(reply) = socket.next_frame() {
            self.take_reply(index, reply, now, tally)?;
        }
        *self.socket(index) = Some(socket);
        Ok(())
    }

    /// Gives each link the partitions that its broker leads, and connects those that need it.
    /// A broker that cannot be reached does not keep the others from being connected.
    fn connect(
        &mut self,
        clients: usize,
        routing: &Routing,
        open: impl Fn(&str, u64) -> Result<Socket, Error>,
    ) -> Result<(), Error> {
        let mut outcome = Ok(());
        for (broker, address) in routing.brokers.iter().enumerate() {
            let mut led = routing.led_by(broker);
            for (client, index) in (0..clients).zip(broker * clients..) {
                if self.link(index, client).0.is_some() && !routing.live.contains(address) {
                    self.disconnect(index, &io::Error::other("the cluster has fenced the broker"));
                }
                let (socket, partitions) = self.link(index, client);
                if socket.is_none() && !led.is_empty() {
                    match open(address, index as u64) {
                        Ok(opened) => *socket = Some(opened),
                        Err(error) => (outcome, led) = (Err(error), Vec::new()),
                    }
                }
                partitions.clone_from(&led);
            }
        }
        outcome
    }
}

pub struct Socket {
    stream: Stream,
    epoll: Arc<OwnedFd>,
    token: u64,
    awaits_room: bool,
    input: Vec<u8>,
    /// `input[start..end]` has been received and not yet handed out.
    start: usize,
    end: usize,
}

impl Socket {
    pub fn open(address: &str, profile: &Profile, epoll: &Arc<OwnedFd>, token: u64) -> Result<Self, Error> {
        let stream =
            client::secure(client::connect(address, CONNECT_TIMEOUT)?, address, profile, HANDSHAKE_TIMEOUT)?;
        stream
            .socket()
            .set_nonblocking(true)
            .and_then(|()| Ok(epoll::add(epoll, &stream, EventData::new_u64(token), EventFlags::IN)?))
            .map_err(|source| Error::Io { address: address.to_owned(), source })?;
        let input = vec![0; FIRST_BUFFER_BYTES];
        Ok(Self { stream, epoll: epoll.clone(), token, awaits_room: false, input, start: 0, end: 0 })
    }

    /// Whether [`Self::renew_session`] should come before any further request.
    pub fn is_expiring(&self) -> bool {
        self.stream.is_expiring()
    }

    /// Logs in again if that is due, which blocks. Every request must have been sent whole, and answered.
    pub fn renew_session(&mut self, profile: &Profile) -> io::Result<()> {
        if !self.is_expiring() {
            return Ok(());
        }
        self.stream.socket().set_nonblocking(false)?;
        profile.dialer.log_in_again(&mut self.stream, HANDSHAKE_TIMEOUT)?;
        self.stream.socket().set_nonblocking(true)
    }

    /// Whether the last write was short, so that another is useless until epoll reports room. Under TLS,
    /// bytes that count as written may wait too: then call [`Self::send`] again, if need be with nothing.
    pub fn awaits_room(&self) -> bool {
        self.awaits_room
    }

    /// Writes what fits, and returns how much that was.
    pub fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = match self.stream.write(bytes) {
            Err(error) if is_not_ready(&error) => 0,
            result => result?,
        };
        let is_short = written < bytes.len()
            || match self.stream.flush() {
                Err(error) if is_not_ready(&error) => true,
                result => result.map(|()| false)?,
            };
        if self.awaits_room != is_short {
            self.awaits_room = !self.awaits_room;
            let flags = if self.awaits_room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            epoll::modify(&self.epoll, &self.stream, EventData::new_u64(self.token), flags)?;
        }
        Ok(written)
    }

    /// Reads once. Take every [`Self::next_frame`] before calling it again.
    pub fn receive(&mut self) -> io::Result<()> {
        self.input.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        match self.frame_len() {
            Some(length) if length > MAX_FRAME_BYTES => return Err(io::Error::other("a reply is too long")),
            Some(length) if length > self.input.len() => self.input.resize(length + length / 8, 0),
            _ => {}
        }
        self.read()?;
        // Epoll knows nothing of what TLS has taken from the socket.
        while self.stream.has_buffered() {
            if self.end > MAX_FRAME_BYTES {
                return Err(io::Error::other("a reply is too long"));
            }
            self.input.resize(self.input.len().max(self.end + FIRST_BUFFER_BYTES), 0);
            if self.read().is_err() {
                // The replies that have come still count, and the next call meets the error again.
                break;
            }
        }
        Ok(())
    }

    fn read(&mut self) -> io::Result<()> {
        match self.stream.read(&mut self.input[self.end..]) {
            Ok(0) => return Err(io::Error::other("the broker closed the connection")),
            Ok(read) => self.end += read,
            Err(error) if is_not_ready(&error) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// The next whole reply, without its length.
    pub fn next_frame(&mut self) -> Option<&[u8]> {
        let length = self.frame_len().filter(|length| *length <= self.end - self.start)?;
        self.start += length;
        Some(&self.input[self.start - length + 4..self.start])
    }

    fn frame_len(&self) -> Option<usize> {
        self.input[self.start..self.end].first_chunk().map(|prefix| u32::from_be_bytes(*prefix) as usize + 4)
    }
}

fn is_not_ready(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
