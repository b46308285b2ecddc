//! A non-blocking connection that is registered with a worker's epoll, numbers its requests and cuts replies into frames.

use std::cell::RefCell;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::Request;
use rustix::event::epoll::{self, EventData, EventFlags};

use crate::client::{self, Error, Profile};
use crate::protocol::frame::{encode_request, set_size};
use crate::protocol::wire::Writer;
use crate::security::Stream;
use crate::tools::bench::{Context, Result, fail};

/// Connecting blocks the thread, so it must not take long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// For each step of TLS and SASL, which take a cold JVM a while.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const LEAST_INPUT_BYTES: usize = 64 << 10;
const MAX_FRAME_BYTES: usize = 512 << 20;
/// Requests that are ready together leave in one write of about this size.
const WRITE_BYTES: usize = 256 << 10;
/// The most that a thread keeps in spare buffers, for each direction.
const MAX_SPARE_BYTES: usize = 256 << 20;

thread_local! {
    // A socket holds a buffer only while it has bytes in it, so thousands of them share a few.
    static SPARE_INPUT: RefCell<Spares> = RefCell::default();
    static SPARE_OUTPUT: RefCell<Spares> = RefCell::default();
}

#[derive(Default)]
struct Spares {
    buffers: Vec<Vec<u8>>,
    bytes: usize,
}

impl Spares {
    fn take(&mut self) -> Vec<u8> {
        self.buffers.pop().inspect(|buffer| self.bytes -= buffer.capacity()).unwrap_or_default()
    }

    fn give(&mut self, buffer: Vec<u8>) {
        if (1..=MAX_SPARE_BYTES - self.bytes).contains(&buffer.capacity()) {
            self.bytes += buffer.capacity();
            self.buffers.push(buffer);
        }
    }
}

pub struct Socket {
    stream: Stream,
    profile: Arc<Profile>,
    epoll: Arc<OwnedFd>,
    token: u64,
    awaits_room: bool,
    correlation_id: i32,
    /// The requests that await a reply.
    in_flight: u32,
    output: Vec<u8>,
    written: usize,
    input: Vec<u8>,
    /// `input[start..end]` has been received and not yet handed out.
    start: usize,
    end: usize,
}

impl Socket {
    pub fn open(
        address: &str,
        profile: &Arc<Profile>,
        epoll: &Arc<OwnedFd>,
        token: u64,
    ) -> Result<Self, Error> {
        let stream =
            client::secure(client::connect(address, CONNECT_TIMEOUT)?, address, profile, HANDSHAKE_TIMEOUT)?;
        stream
            .socket()
            .set_nonblocking(true)
            .and_then(|()| Ok(epoll::add(epoll, &stream, EventData::new_u64(token), EventFlags::IN)?))
            .map_err(|source| Error::Io { address: address.to_owned(), source })?;
        Ok(Self {
            stream,
            profile: Arc::clone(profile),
            epoll: Arc::clone(epoll),
            token,
            awaits_room: false,
            correlation_id: 0,
            in_flight: 0,
            output: Vec::new(),
            written: 0,
            input: Vec::new(),
            start: 0,
            end: 0,
        })
    }

    /// Whether every request has been sent whole, and answered.
    pub fn is_idle(&self) -> bool {
        self.in_flight == 0 && self.output.is_empty() && !self.awaits_room
    }

    /// Whether it takes another request. While its SASL session is about to expire it takes none, and so gets idle.
    /// Then this logs in again, which blocks.
    pub fn has_room(&mut self, max_in_flight: u32) -> io::Result<bool> {
        if self.stream.is_expiring() {
            if !self.is_idle() {
                return Ok(false);
            }
            self.stream.socket().set_nonblocking(false)?;
            self.profile.dialer.log_in_again(&mut self.stream, HANDSHAKE_TIMEOUT)?;
            self.stream.socket().set_nonblocking(true)?;
        }
        Ok(self.in_flight < max_in_flight && !self.awaits_room && self.output.len() < WRITE_BYTES)
    }

    fn begin_request(&mut self, expects_reply: bool) {
        if self.output.is_empty() {
            self.output = SPARE_OUTPUT.with_borrow_mut(Spares::take);
        }
        self.correlation_id = self.correlation_id.wrapping_add(1);
        self.in_flight += u32::from(expects_reply);
    }

    /// Adds a request of a version that is not flexible, whose body `write` appends. It leaves with [`Self::flush`].
    pub fn add_with<T>(
        &mut self,
        (key, version): (ApiKey, i16),
        expects_reply: bool,
        write: impl FnOnce(&mut Vec<u8>) -> T,
    ) -> T {
        self.begin_request(expects_reply);
        let start = self.output.len();
        let mut header = Writer::new(&mut self.output, false);
        header.i32(0);
        header.i16(key as i16);
        header.i16(version);
        header.i32(self.correlation_id);
        header.string(self.profile.client_id.as_bytes());
        let outcome = write(&mut self.output);
        set_size(&mut self.output[start..]);
        outcome
    }

    pub fn add<R: Request>(&mut self, request: &R, version: i16) -> Result<()> {
        self.begin_request(true);
        encode_request(request, version, self.correlation_id, &self.profile.client_id, &mut self.output)
            .context(|| "cannot encode a request".into())
    }

    /// Writes what fits. After a short write, call it again when epoll reports room.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.output.is_empty() && !self.awaits_room {
            return Ok(());
        }
        self.written += match self.stream.write(&self.output[self.written..]) {
            Err(error) if is_not_ready(&error) => 0,
            result => result?,
        };
        if self.written == self.output.len() {
            self.output.clear();
            self.written = 0;
            SPARE_OUTPUT.with_borrow_mut(|spares| spares.give(std::mem::take(&mut self.output)));
        }
        // Under TLS, bytes that count as written may wait too.
        let is_short = !self.output.is_empty()
            || match self.stream.flush() {
                Err(error) if is_not_ready(&error) => true,
                result => result.map(|()| false)?,
            };
        if self.awaits_room != is_short {
            self.awaits_room = is_short;
            let flags = if is_short { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            epoll::modify(&self.epoll, &self.stream, EventData::new_u64(self.token), flags)?;
        }
        Ok(())
    }

    /// Reads once. Take every [`Self::next_reply`] before calling it again.
    pub fn receive(&mut self) -> io::Result<()> {
        if self.input.is_empty() {
            self.input = SPARE_INPUT.with_borrow_mut(Spares::take);
        }
        self.input.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        match self.frame_len().unwrap_or(0).max(LEAST_INPUT_BYTES) {
            length if length > MAX_FRAME_BYTES => return Err(io::Error::other("a reply is too long")),
            length if length > self.input.len() => self.input.resize(length + length / 8, 0),
            _ => {}
        }
        self.read()?;
        // Epoll knows nothing of what TLS has taken from the socket.
        while self.stream.has_buffered() {
            if self.end > MAX_FRAME_BYTES {
                return Err(io::Error::other("a reply is too long"));
            }
            self.input.resize(self.input.len().max(self.end + LEAST_INPUT_BYTES), 0);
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

    /// The next whole reply, from its correlation id on.
    pub fn next_reply(&mut self) -> Result<Option<&[u8]>> {
        let Some(length) = self.frame_len().filter(|length| *length <= self.end - self.start) else {
            if self.start == self.end {
                (self.start, self.end) = (0, 0);
                SPARE_INPUT.with_borrow_mut(|spares| spares.give(std::mem::take(&mut self.input)));
            }
            return Ok(None);
        };
        let reply = &self.input[self.start + 4..self.start + length];
        let oldest = self.correlation_id.wrapping_sub_unsigned(self.in_flight).wrapping_add(1);
        if self.in_flight == 0 || !reply.starts_with(&oldest.to_be_bytes()) {
            fail!("the broker answered a request out of turn");
        }
        self.start += length;
        self.in_flight -= 1;
        Ok(Some(reply))
    }

    fn frame_len(&self) -> Option<usize> {
        self.input[self.start..self.end].first_chunk().map(|prefix| u32::from_be_bytes(*prefix) as usize + 4)
    }
}

fn is_not_ready(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
