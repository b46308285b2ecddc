//! One blocking connection to one broker, with a request in flight at a time.
//!
//! Between requests it connects anew if the broker has closed it, and logs in again before its session ends.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use kafka_protocol::protocol::Request;
use rustix::event::PollFlags;

use super::{Error, LEAST_TIMEOUT, Profile, TICK, Waits, poll};
use crate::io::net::{TcpStream, ToSocketAddrs};
use crate::protocol::frame::{decode_reply, encode_request};
use crate::security::{Stream, interpret};

/// A longer reply means that the peer speaks another protocol: `HTTP` read as a length is 1.2 GB.
const MAX_REPLY_BYTES: usize = 128 << 20;

/// Opens a socket to `host:port` with Nagle's algorithm off, trying each address of the host.
pub fn connect(address: &str, timeout: Duration) -> Result<TcpStream, Error> {
    let open = || {
        let mut failure = io::Error::other("the name has no address");
        for resolved in address.to_socket_addrs()? {
            match TcpStream::connect_timeout(&resolved, timeout) {
                Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    };
    open().map_err(|source| Error::Connect { address: address.to_owned(), source })
}

/// Adds TLS and a login to a new socket, as `profile` asks. Each step may take `timeout`.
pub fn secure(
    socket: TcpStream,
    address: &str,
    profile: &Profile,
    timeout: Duration,
) -> Result<Stream, Error> {
    profile.dialer.secure(socket, address, timeout).map_err(|source| failure(address, source))
}

fn failure(address: &str, source: io::Error) -> Error {
    let address = address.to_owned();
    match source.kind() {
        io::ErrorKind::PermissionDenied => Error::Rejected { address, source },
        _ => Error::Io { address, source },
    }
}

/// Whether this client can build and read `version` of `R`.
fn speaks<R: Request>(version: i16) -> bool {
    // Later versions name topics by id, ask about several groups at once, or serve only replicas better.
    let newest = match ApiKey::try_from(R::KEY) {
        Ok(ApiKey::Produce) => 12,
        Ok(ApiKey::Fetch) => 13,
        Ok(ApiKey::FindCoordinator) => 3,
        Ok(ApiKey::OffsetCommit) => 9,
        Ok(ApiKey::OffsetFetch) => 7,
        Ok(ApiKey::TxnOffsetCommit) => 5,
        _ => i16::MAX,
    };
    // Versions before the flexible ones lack fields that this client needs. OffsetDelete has no flexible one.
    version <= newest && (R::header_version(version) >= 2 || R::KEY == ApiKey::OffsetDelete as i16)
}

pub struct Connection {
    address: String,
    profile: Arc<Profile>,
    stream: Stream,
    served: Vec<ApiVersion>,
    correlation_id: i32,
    timeout: Duration,
    waits: Arc<Waits>,
    /// The end of the throttle time, before which the broker reads no request from this connection.
    throttled_until: Instant,
}

impl Connection {
    /// Connects, and asks which versions the broker serves.
    pub(super) fn open(
        address: &str,
        profile: &Arc<Profile>,
        timeout: Duration,
        waits: &Arc<Waits>,
    ) -> Result<Self, Error> {
        let start = Instant::now();
        // Attempts and socket timeouts are short, so that a deadline or a stop in `waits` is noticed.
        let stream = loop {
            // Each handshake gets longer than the last, since the broker may only be slow.
            let step_timeout = start.elapsed().min(timeout / 2).max(timeout.min(LEAST_TIMEOUT));
            let socket = connect(address, timeout.min(LEAST_TIMEOUT));
            match socket.and_then(|socket| secure(socket, address, profile, step_timeout)) {
                Err(error) if error.is_timeout() && !waits.must_end(start, timeout) => {}
                outcome => break outcome?,
            }
        };
        let socket = stream.socket();
        let timeouts = socket.set_read_timeout(Some(TICK)).and(socket.set_write_timeout(Some(TICK)));
        let mut connection = Self {
            address: address.to_owned(),
            profile: Arc::clone(profile),
            stream,
            served: Vec::new(),
            correlation_id: 0,
            timeout,
            waits: Arc::clone(waits),
            throttled_until: start,
        };
        timeouts.map_err(|error| connection.failed(error))?;
        // Every broker answers version 0, so no second attempt is needed.
        let sent = connection.send_at(&ApiVersionsRequest::default(), 0);
        // Read even after a failed write: under TLS 1.3, the alert that refuses our certificate comes only now.
        connection.served = connection.receive_at::<ApiVersionsRequest>(0)?.api_keys;
        sent.map(|()| connection)
    }

    /// The newest version of `R` that both sides know.
    pub fn version<R: Request>(&self) -> Result<i16, Error> {
        let mut spoken = (R::VERSIONS.min..=R::VERSIONS.max).filter(|&version| speaks::<R>(version));
        let newest = spoken.rfind(|&version| self.serves(R::KEY, version));
        newest.ok_or_else(|| self.unsupported(R::KEY))
    }

    /// For a caller that encodes one version of `R` by itself.
    pub fn require<R: Request>(&self, version: i16) -> Result<(), Error> {
        if self.serves(R::KEY, version) { Ok(()) } else { Err(self.unsupported(R::KEY)) }
    }

    pub fn call<R: Request>(&mut self, request: &R) -> Result<R::Response, Error> {
        self.send(request)?;
        self.receive::<R>()
    }

    /// The first half of a call, for a caller that has other things to do until [`Self::has_input`].
    pub fn send<R: Request>(&mut self, request: &R) -> Result<(), Error> {
        if self.has_input(Duration::ZERO) || (self.stream.is_expiring() && self.log_in_again().is_err()) {
            *self = Self::open(&self.address, &self.profile, self.timeout, &self.waits)?;
        }
        self.send_at(request, self.version::<R>()?)
    }

    /// Reauthenticates on the same connection, so that requests which get no reply stay in order.
    fn log_in_again(&mut self) -> io::Result<()> {
        let paused = self.throttled_until.saturating_duration_since(Instant::now());
        self.profile.dialer.log_in_again(&mut self.stream, paused + LEAST_TIMEOUT)
    }

    /// Waits for the start of a reply, or for the end of the connection.
    pub fn has_input(&self, wait: Duration) -> bool {
        self.stream.has_buffered() || !poll(&[self.as_fd()], PollFlags::IN, wait)[0].is_empty()
    }

    /// Takes note of a reply's throttle time.
    pub(super) fn throttle(&mut self, millis: i32) {
        let pause = Duration::from_millis(millis.max(0) as u64);
        self.throttled_until = Instant::now() + pause;
        self.waits.tell_of_throttle(&self.address, pause);
    }

    pub(super) fn is_throttled(&self) -> bool {
        Instant::now() < self.throttled_until
    }

    /// Whether the broker has answered more than ApiVersions, which it answers even without a login.
    pub(super) fn has_served(&self) -> bool {
        self.correlation_id > 2
    }

    pub fn receive<R: Request>(&mut self) -> Result<R::Response, Error> {
        self.receive_at::<R>(self.version::<R>()?)
    }

    /// The error for a reply that the caller has waited for long enough.
    pub fn timed_out(&self) -> Error {
        self.failed(io::ErrorKind::WouldBlock.into())
    }

    fn send_at<R: Request>(&mut self, request: &R, version: i16) -> Result<(), Error> {
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let mut frame = Vec::new();
        encode_request(request, version, self.correlation_id, &self.profile.client_id, &mut frame)
            .map_err(|_| self.unsupported(R::KEY))?;
        self.transfer(frame.len(), |stream, done| stream.write(&frame[done..]))?;
        self.transfer(1, |stream, _| stream.flush().map(|()| 1))
    }

    fn receive_at<R: Request>(&mut self, version: i16) -> Result<R::Response, Error> {
        decode_reply::<R>(self.read_frame()?, version, self.correlation_id)
            .map_err(|what| self.malformed(what))
    }

    fn read_frame(&mut self) -> Result<Bytes, Error> {
        let mut prefix = [0; 4];
        self.transfer(prefix.len(), |stream, done| stream.read(&mut prefix[done..]))?;
        let length = u32::from_be_bytes(prefix) as usize;
        if prefix[..2] == [0x15, 0x03] {
            return Err(self.malformed("an alert of TLS, which --command-config sets up".into()));
        }
        if length > MAX_REPLY_BYTES {
            return Err(self.malformed(format!("a reply of {length} bytes")));
        }
        let mut frame = vec![0; length];
        self.transfer(length, |stream, done| stream.read(&mut frame[done..]))?;
        Ok(frame.into())
    }

    /// Repeats `step`, which is told how many bytes are done, until `length` are.
    fn transfer(
        &mut self,
        length: usize,
        mut step: impl FnMut(&mut Stream, usize) -> io::Result<usize>,
    ) -> Result<(), Error> {
        let (mut done, mut progressed) = (0, Instant::now());
        while done < length {
            match step(&mut self.stream, done) {
                Ok(0) => return Err(self.failed(io::ErrorKind::UnexpectedEof.into())),
                Ok(count) => (done, progressed) = (done + count, Instant::now()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error)
                    if error.kind() == io::ErrorKind::WouldBlock
                        && !self.waits.must_end(progressed, self.timeout) => {}
                Err(error) => return Err(self.failed(error)),
            }
        }
        Ok(())
    }

    fn serves(&self, key: i16, version: i16) -> bool {
        self.served
            .iter()
            .any(|api| api.api_key == key && (api.min_version..=api.max_version).contains(&version))
    }

    fn failed(&self, error: io::Error) -> Error {
        let source = match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset if !self.has_served() => {
                io::Error::new(
                    error.kind(),
                    format!(
                        "the broker closed it at once; if it is running, check that security.protocol, which is {}, suits that listener",
                        self.profile.protocol
                    ),
                )
            }
            io::ErrorKind::UnexpectedEof => io::Error::new(error.kind(), "the broker closed it"),
            io::ErrorKind::WouldBlock => io::Error::new(io::ErrorKind::TimedOut, "no reply came in time"),
            io::ErrorKind::InvalidData => interpret(error, "a request"),
            _ => error,
        };
        failure(&self.address, source)
    }

    fn malformed(&self, what: String) -> Error {
        Error::Malformed { address: self.address.clone(), what }
    }

    fn unsupported(&self, key: i16) -> Error {
        let api = ApiKey::try_from(key).map_or_else(|_| format!("API {key}"), |api| format!("{api:?}"));
        Error::Unsupported { address: self.address.clone(), api }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
