//! Binds the listeners, and hands each new connection to the core that has the fewest.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::Broker;
use crate::config::{Listener, Settings};
use crate::metadata::Address;
use crate::runtime::host;
use crate::shard::{Accepted, Message};

/// A bound listener, and the address that its clients are told.
#[derive(Clone)]
pub struct Endpoint {
    pub name: String,
    pub bound: SocketAddr,
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    pub fn address(&self) -> Address {
        Address { listener: self.name.clone(), host: self.host.clone(), port: self.port }
    }
}

/// Takes the port, which refuses connections until [`listen`]. The error says what to do.
pub fn bind(listener: &Listener, settings: &Settings) -> Result<(TcpListener, Endpoint), String> {
    let bound = open_socket(listener, settings).and_then(|socket| Ok((socket.local_addr()?, socket)));
    let (bound, socket) = bound
        .map_err(|error| advise(&format!("{}:{}", listener.host.escape_debug(), listener.port), &error))?;
    let host = listener.advertised_host.clone().unwrap_or_else(host::host_name);
    let port = listener.advertised_port.filter(|port| *port != 0).unwrap_or(bound.port());
    Ok((socket, Endpoint { name: listener.name.clone(), bound, host, port }))
}

pub fn listen(socket: &TcpListener, endpoint: &Endpoint, settings: &Settings) -> Result<(), String> {
    net::listen(socket, settings.socket_listen_backlog)
        .map_err(|error| advise(&endpoint.bound.to_string(), &error.into()))
}

fn advise(address: &str, error: &io::Error) -> String {
    let advice = match error.kind() {
        io::ErrorKind::AddrInUse => "address in use; stop the other broker or set listeners".into(),
        io::ErrorKind::PermissionDenied => format!("{error}; set listeners to a port from 1024 up"),
        _ => format!("{error}; set listeners to an address of this machine"),
    };
    format!("cannot listen on {address}: {advice}")
}

fn open_socket(listener: &Listener, settings: &Settings) -> io::Result<TcpListener> {
    let mut addresses: Vec<SocketAddr> = if listener.host.is_empty() {
        vec![(Ipv6Addr::UNSPECIFIED, listener.port).into(), (Ipv4Addr::UNSPECIFIED, listener.port).into()]
    } else {
        // As in Java, a name with both kinds of address means its IPv4 one.
        let mut resolved: Vec<_> = (listener.host.as_str(), listener.port).to_socket_addrs()?.collect();
        resolved.sort_by_key(SocketAddr::is_ipv6);
        resolved
    };
    let last = addresses.pop().ok_or(io::ErrorKind::AddrNotAvailable)?;
    for address in addresses {
        match bind_to(address, settings) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {}
            outcome => return outcome,
        }
    }
    bind_to(last, settings)
}

/// Accepted sockets inherit the options, and the window scale needs them before the handshake.
fn bind_to(address: SocketAddr, settings: &Settings) -> io::Result<TcpListener> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket =
        net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    if let Some(bytes) = settings.socket_send_buffer_bytes {
        sockopt::set_socket_send_buffer_size(&socket, bytes)?;
    }
    if let Some(bytes) = settings.socket_receive_buffer_bytes {
        sockopt::set_socket_recv_buffer_size(&socket, bytes)?;
    }
    net::bind(&socket, &address)?;
    Ok(socket.into())
}

pub struct Acceptor {
    sockets: Arc<[TcpListener]>,
    stopping: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Acceptor {
    pub fn start(sockets: Vec<TcpListener>, broker: Broker) -> io::Result<Self> {
        let (sockets, stopping): (Arc<[_]>, Arc<AtomicBool>) = (sockets.into(), Arc::default());
        let (its_sockets, its_stopping) = (sockets.clone(), stopping.clone());
        let thread = std::thread::Builder::new().name("acceptor".into());
        let thread = thread.spawn(move || accept_until(&its_sockets, &broker, &its_stopping))?;
        Ok(Self { sockets, stopping, thread })
    }

    /// Closes the listeners.
    pub fn stop(self) {
        self.stopping.store(true, Ordering::SeqCst);
        for socket in self.sockets.iter() {
            // This also ends the thread's `poll`.
            let _ = net::shutdown(socket, net::Shutdown::Both);
        }
        let _ = self.thread.join();
    }
}

fn accept_until(sockets: &[TcpListener], broker: &Broker, stopping: &AtomicBool) {
    // Segments have half of the descriptors, and some are kept for rings, pipes and checkpoints, so
    // that a flood of connections harms nothing but later connections.
    let (descriptors, shared) = (host::descriptor_limit(), &broker.shared);
    let mut waits: Vec<_> = sockets.iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    let mut shards: Vec<_> = shared.mailboxes.shards().collect();
    while !stopping.load(Ordering::SeqCst) {
        let _ = poll(&mut waits, None);
        for (listener, socket) in sockets.iter().enumerate() {
            let (socket, peer) =
                match socket.accept().and_then(|pair| pair.0.set_nonblocking(true).map(|()| pair)) {
                    Ok(accepted) => accepted,
                    Err(error) => {
                        use io::ErrorKind::{ConnectionAborted, WouldBlock};
                        if !matches!(error.kind(), WouldBlock | ConnectionAborted)
                            && !stopping.load(Ordering::SeqCst)
                        {
                            tracing::warn!(target: "spool::repeated", "cannot accept a connection: {error}");
                            std::thread::sleep(Duration::from_millis(50));
                        }
                        continue;
                    }
                };
            let limit = broker.catalog.load().settings.max_connections.min(descriptors / 2 - descriptors / 8);
            let metrics = &shared.metrics.shards;
            if metrics.iter().map(|shard| shard.connections()).sum::<u64>() >= limit as u64 {
                tracing::warn!(
                    target: "spool::repeated",
                    "refused a connection from {peer}: {limit} are open; raise max.connections or `ulimit -n`"
                );
                continue;
            }
            // Ties go round, so that short connections do not all land on the first core.
            let shard = *shards
                .iter()
                .min_by_key(|shard| metrics[shard.index()].connections())
                .expect("there is a shard");
            shards.rotate_left(1);
            metrics[shard.index()].connections_opened.add(1);
            shared
                .mailboxes
                .post((shard, Message::Connection(Box::new(Accepted { socket, peer, listener }))));
        }
    }
}
