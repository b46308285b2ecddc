//! One blocking connection to one broker, with a request in flight at a time.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};

use super::{Error, LEAST_TIMEOUT, TICK, Waits, reply};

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

/// Whether this client fills in `version` of `R`, and can check its reply.
fn speaks<R: Request>(version: i16) -> bool {
    // Later versions name topics by id, ask about several groups at once, or serve only replicas better.
    let newest = match ApiKey::try_from(R::KEY) {
        Ok(ApiKey::Produce) => 12,
        Ok(ApiKey::Fetch) => 13,
        Ok(ApiKey::FindCoordinator) => 3,
        Ok(ApiKey::OffsetCommit) => 9,
        Ok(ApiKey::OffsetFetch) => 7,
        _ => i16::MAX,
    };
    version <= newest && reply::is_checked::<R>(version)
}

pub struct Connection {
    address: String,
    stream: TcpStream,
    served: Vec<ApiVersion>,
    correlation_id: i32,
    timeout: Duration,
    waits: Arc<Waits>,
}

impl Connection {
    /// Connects, and asks which versions the broker serves.
    pub(super) fn open(address: &str, timeout: Duration, waits: &Arc<Waits>) -> Result<Self, Error> {
        let start = Instant::now();
        // Short attempts and short socket timeouts, with a look at `waits` between them.
        let stream = loop {
            match connect(address, timeout.min(LEAST_TIMEOUT)) {
                Err(Error::Connect { source, .. })
                    if source.kind() == io::ErrorKind::TimedOut && !waits.must_end(start, timeout) => {}
                outcome => break outcome?,
            }
        };
        let timeouts = stream.set_read_timeout(Some(TICK)).and(stream.set_write_timeout(Some(TICK)));
        let (address, waits) = (address.to_owned(), Arc::clone(waits));
        let mut connection = Self { address, stream, served: Vec::new(), correlation_id: 0, timeout, waits };
        timeouts.map_err(|error| connection.failed(error))?;
        // Every broker answers version 0, so no second attempt is needed.
        connection.send_at(&ApiVersionsRequest::default(), 0)?;
        connection.served = connection.receive_at::<ApiVersionsRequest>(0)?.api_keys;
        Ok(connection)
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

    /// The first half of a call, for a caller that has other things to do until the socket is readable.
    pub fn send<R: Request>(&mut self, request: &R) -> Result<(), Error> {
        self.send_at(request, self.version::<R>()?)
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
        let mut frame = vec![0; 4];
        RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(StrBytes::from_static_str("spool")))
            .encode(&mut frame, R::header_version(version))
            .and_then(|()| request.encode(&mut frame, version))
            .map_err(|_| self.unsupported(R::KEY))?;
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        self.transfer(frame.len(), |mut stream, done| stream.write(&frame[done..]))
    }

    fn receive_at<R: Request>(&mut self, version: i16) -> Result<R::Response, Error> {
        let mut frame = self.read_frame()?;
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
        if !header.is_ok_and(|header| header.correlation_id == self.correlation_id) {
            return Err(self.malformed("a reply to no request".to_owned()));
        }
        reply::decode::<R>(frame, version)
            .map_err(|error| self.malformed(format!("a reply that does not decode ({error})")))
    }

    fn read_frame(&mut self) -> Result<Bytes, Error> {
        let mut prefix = [0; 4];
        self.transfer(prefix.len(), |mut stream, done| stream.read(&mut prefix[done..]))?;
        let length = u32::from_be_bytes(prefix) as usize;
        if length > MAX_REPLY_BYTES {
            return Err(self.malformed(format!("a reply of {length} bytes")));
        }
        let mut frame = vec![0; length];
        self.transfer(length, |mut stream, done| stream.read(&mut frame[done..]))?;
        Ok(frame.into())
    }

    /// Repeats `step`, which is told how many bytes are done, until `length` are.
    fn transfer(
        &self,
        length: usize,
        mut step: impl FnMut(&TcpStream, usize) -> io::Result<usize>,
    ) -> Result<(), Error> {
        let (mut done, mut progressed) = (0, Instant::now());
        while done < length {
            match step(&self.stream, done) {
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
            io::ErrorKind::UnexpectedEof => io::Error::new(error.kind(), "the broker closed it"),
            io::ErrorKind::WouldBlock => io::Error::new(io::ErrorKind::TimedOut, "no reply came in time"),
            _ => error,
        };
        Error::Io { address: self.address.clone(), source }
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
