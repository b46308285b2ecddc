//! Binds the listeners, and hands each new connection to the core that has the fewest.

use std::io;
use std::sync::Arc;

use super::connection_quotas::ConnectionQuotas;
use super::connection_rates::{ConnectionRates, Pace};
use super::{AcceptHandler, Acceptor};
use crate::broker::api::{BrokerHandle, Endpoint};
use crate::broker::ids::ShardId;
use crate::broker::shard::{Accepted, Admission, ConnectionPermit, Message};
use crate::cluster::metadata::Image;
use crate::config::{Listener, Settings};
use crate::io::machine;
use crate::io::net::{self, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use crate::io::thread::{Mutex, MutexGuard};
use crate::security::Stream;

/// Takes the port, which refuses connections until [`listen`]. The error says what to do.
pub fn bind(listener: &Listener, settings: &Settings) -> Result<(TcpListener, Endpoint), String> {
    let (send, receive) = (settings.socket_send_buffer_bytes, settings.socket_receive_buffer_bytes);
    let bound = open_socket(&listener.host, listener.port, send, receive)
        .and_then(|socket| Ok((socket.local_addr()?, socket)));
    let (bound, socket) = bound
        .map_err(|error| advise(&format!("{}:{}", listener.host.escape_debug(), listener.port), &error))?;
    let host = listener.advertised_host.clone().unwrap_or_else(machine::host_name);
    let port = listener.advertised_port.filter(|port| *port != 0).unwrap_or(bound.port());
    Ok((socket, Endpoint { name: listener.name.clone(), bound, host, port }))
}

pub fn listen(socket: &TcpListener, endpoint: &Endpoint, settings: &Settings) -> Result<(), String> {
    net::listen(socket, settings.socket_listen_backlog)
        .map_err(|error| advise(&endpoint.bound.to_string(), &error))
}

fn advise(address: &str, error: &io::Error) -> String {
    let advice = match error.kind() {
        io::ErrorKind::AddrInUse => "address in use; stop the other broker or set listeners".into(),
        io::ErrorKind::PermissionDenied => format!("{error}; set listeners to a port from 1024 up"),
        _ if error.raw_os_error() == Some(libc::EMFILE) => format!("{error}; raise ulimit -n"),
        _ => format!("{error}; set listeners to an address of this machine"),
    };
    format!("cannot listen on {address}: {advice}")
}

/// An empty `host` means every address of both families.
pub fn open_socket(
    host: &str,
    port: u16,
    send_buffer: Option<usize>,
    receive_buffer: Option<usize>,
) -> io::Result<TcpListener> {
    let mut addresses: Vec<SocketAddr> = if host.is_empty() {
        vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
    } else {
        // As in Java, a name with both kinds of address means its IPv4 one.
        let mut resolved: Vec<_> = (host, port).to_socket_addrs()?.collect();
        resolved.sort_by_key(SocketAddr::is_ipv6);
        resolved
    };
    let bind = |address| net::bind(address, send_buffer, receive_buffer);
    let last = addresses.pop().ok_or(io::ErrorKind::AddrNotAvailable)?;
    for address in addresses {
        match bind(address) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {}
            outcome => return outcome,
        }
    }
    bind(last)
}

pub struct Listeners(Vec<Acceptor>);

impl Listeners {
    pub fn start(sockets: Vec<TcpListener>, broker: &BrokerHandle) -> io::Result<Self> {
        let (shared, quotas) = (&broker.shared, Arc::new(Mutex::new(ConnectionQuotas::new(sockets.len()))));
        let rates = Arc::<Mutex<ConnectionRates>>::default();
        let open = |(listener, socket): (usize, TcpListener)| {
            let (broker, quotas, shards) =
                (broker.clone(), quotas.clone(), shared.mailboxes.shards().collect());
            let guard = shared.security.listeners[listener].clone();
            Acceptor::open(
                socket,
                guard,
                &shared.settings.security,
                ShardAssigner { broker, quotas, rates: rates.clone(), listener, shards },
            )
        };
        sockets.into_iter().enumerate().map(open).collect::<io::Result<_>>().map(Self)
    }

    /// Closes the listeners.
    pub fn stop(self) {
        self.0.into_iter().for_each(Acceptor::close);
    }
}

struct ShardAssigner {
    broker: BrokerHandle,
    quotas: Arc<Mutex<ConnectionQuotas>>,
    rates: Arc<Mutex<ConnectionRates>>,
    listener: usize,
    shards: Vec<ShardId>,
}

impl ShardAssigner {
    fn quotas(&self) -> MutexGuard<'_, ConnectionQuotas> {
        self.quotas.lock().expect("a panic ends the process")
    }
}

impl AcceptHandler for ShardAssigner {
    fn pace(&mut self, peer: SocketAddr) -> Pace {
        self.rates.lock().expect("a panic ends the process").charge(self.listener, peer.ip(), &self.broker)
    }

    fn permit(&mut self, peer: SocketAddr) -> Result<ConnectionPermit, String> {
        self.quotas().permit(self.listener, peer.ip(), &self.broker.catalog.load().settings)
    }

    fn image(&self) -> Arc<Image> {
        self.broker.catalog.load().image.clone()
    }

    fn admit(&mut self, stream: Stream, peer: SocketAddr, admission: Admission) {
        // Ties go round, so that short connections do not all land on the first core.
        self.shards.rotate_left(1);
        let (shared, turn) = (&self.broker.shared, self.quotas());
        let load = |shard: &&ShardId| shared.metrics.shards[shard.index()].connections();
        let shard = *self.shards.iter().rev().min_by_key(load).expect("there is a shard");
        shared.metrics.shards[shard.index()].connections_opened.add(1);
        drop(turn);
        let (socket, tls) = stream.into_parts();
        let accepted = Accepted { socket, peer, listener: self.listener, tls, admission };
        shared.mailboxes.post((shard, Message::Connection(Box::new(accepted))));
    }
}
