//! Reads keys and tokens from an identity provider, or from a file. Every call blocks.
//!
//! No error has the address in it, which may hold a password.

use std::fmt;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, Either, LazyBuffers, NextTimeout, TcpConnector, Transport,
    TransportAdapter,
};
use ureq::{Agent, Error, http};

use crate::config::HttpEndpoint;
use crate::security::dialer::refused;
use crate::security::keys::{Stores, explain};

/// Of a set of keys, or of a reply with a token.
const MAX_BYTES: u64 = 1 << 20;

pub struct Reply {
    pub status: http::StatusCode,
    pub body: Vec<u8>,
}

pub fn read_file(path: &Path) -> Result<Vec<u8>, String> {
    std::fs::File::open(path).and_then(read_all).map_err(|error| error.to_string())
}

fn read_all(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match source.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 {
        0..=MAX_BYTES => Ok(bytes),
        _ => Err(io::Error::other("it is longer than 1 MiB")),
    }
}

/// A redirection is not followed, since it could lead away from TLS. As in Java, no variable sets a proxy.
/// A permanent error is `PermissionDenied`.
pub fn call(
    endpoint: &HttpEndpoint,
    request: http::request::Builder,
    body: impl ureq::AsSendBody,
    timeout: Duration,
) -> io::Result<Reply> {
    let tls = endpoint.tls.as_ref().map(|tls| Stores::read(tls, true)?.client(tls));
    let connector = ().chain(TcpConnector::default()).chain(TlsConnector(tls.transpose().map_err(refused)?));
    let config = Agent::config_builder()
        .timeout_global(Some(timeout))
        .max_redirects(0)
        .proxy(None)
        .http_status_as_error(false);
    let agent = Agent::with_parts(config.build(), connector, DefaultResolver::default());
    let request = request.uri(endpoint.url.reveal()).header("Accept", "application/json").body(body);
    let outcome = request.map_err(Error::Http).and_then(|request| agent.run(request));
    let reply = outcome.map_err(|error| match error {
        Error::Http(_) | Error::BadUri(_) => refused("it is no URL"),
        Error::Io(error) => match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(tls_error) => refused(format!(
                "TLS has failed: {} (the truststore for it is the option ssl.truststore.location in \
                 sasl.jaas.config, or else -Djavax.net.ssl.trustStore in KAFKA_OPTS, or else the system's)",
                explain(tls_error)
            )),
            None => io::Error::other(error.to_string()),
        },
        other => io::Error::other(other.to_string()),
    })?;
    Ok(Reply { status: reply.status(), body: read_all(reply.into_body().into_reader())? })
}

/// Gives ureq the same TLS as spool's other connections have, and so the same stores and certificates.
#[derive(Debug)]
struct TlsConnector(Option<Arc<ClientConfig>>);

struct TlsTransport {
    buffers: LazyBuffers,
    stream: StreamOwned<ClientConnection, TransportAdapter>,
}

impl<In: Transport> Connector<In> for TlsConnector {
    type Out = Either<In, TlsTransport>;

    fn connect(&self, details: &ConnectionDetails, socket: Option<In>) -> Result<Option<Self::Out>, Error> {
        let (Some(config), Some(host)) = (&self.0, details.uri.host()) else {
            return Ok(socket.map(Either::A));
        };
        let Some(socket) = socket else { return Ok(None) };
        let name =
            ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(io::Error::other)?;
        let session = ClientConnection::new(config.clone(), name).map_err(io::Error::other)?;
        let socket: Box<dyn Transport> = Box::new(socket);
        let buffers =
            LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        let stream = StreamOwned::new(session, TransportAdapter::new(socket, details.current_time.clone()));
        Ok(Some(Either::B(TlsTransport { buffers, stream })))
    }
}

impl Transport for TlsTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.stream.sock.set_timeout(timeout);
        self.stream.write_all(&self.buffers.output()[..amount])?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.stream.sock.set_timeout(timeout);
        let amount = match self.stream.read(self.buffers.input_append_buf()) {
            // Many servers close without TLS's own notice. JSON that is cut short does not parse.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => 0,
            outcome => outcome?,
        };
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    /// No connection is used twice.
    fn is_open(&mut self) -> bool {
        false
    }

    fn is_tls(&self) -> bool {
        true
    }
}

impl fmt::Debug for TlsTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TlsTransport")
    }
}
