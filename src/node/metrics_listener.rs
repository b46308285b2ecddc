//! Serves `/metrics` over HTTP, one scrape at a time, on a thread of its own.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::NodeError;
use crate::metrics::Metrics;

const MAX_REQUEST_BYTES: usize = 8 << 10;
/// How long a client has for its request, and again for reading the reply.
const PATIENCE: Duration = Duration::from_secs(2);

pub fn start((host, port): &(String, u16), metrics: Arc<Metrics>) -> Result<SocketAddr, NodeError> {
    let host = if host.is_empty() { "0.0.0.0" } else { host };
    let listener = TcpListener::bind((host, *port))
        .map_err(|error| format!("cannot listen on {host}:{port}: {error}; change spool.metrics.listener"))?;
    let address = listener.local_addr()?;
    super::spawn("metrics", move || {
        for client in listener.incoming() {
            match client {
                Ok(client) => drop(answer(client, &metrics)),
                Err(_) => std::thread::sleep(Duration::from_millis(50)),
            }
        }
    })?;
    Ok(address)
}

fn answer(mut client: TcpStream, metrics: &Metrics) -> io::Result<()> {
    let (mut request, mut len, deadline) = ([0; MAX_REQUEST_BYTES], 0, Instant::now() + PATIENCE);
    while !request[..len].windows(4).any(|end| end == b"\r\n\r\n") {
        // A timeout of zero is an error, which ends the scrape as it should.
        client.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match client.read(&mut request[len..])? {
            0 => return Ok(()),
            read => len += read,
        }
    }
    let (status, body) = if request.starts_with(b"GET /metrics ") || request.starts_with(b"GET /metrics?") {
        ("200 OK", metrics.render())
    } else {
        ("404 Not Found", "Only GET /metrics is served here.\n".into())
    };
    client.set_write_timeout(Some(PATIENCE))?;
    let headers = format!(
        "Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    client.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes())
}
