//! The connections between the nodes of the metadata quorum, each with a thread that reads and one that writes.
//!
//! A message is its size and an [`Envelope`]. A link whose peer falls behind or stops acknowledging is
//! closed, and the next message dials again, resolving the name anew.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use uuid::Uuid;

use super::NodeError;
use crate::broker::network::{AcceptHandler, Acceptor};
use crate::broker::shard::{Admission, ConnectionPermit};
use crate::cluster::membership::{Envelope, Event, MAGIC, MAX_MEMBERS, Route};
use crate::cluster::metadata::Image;
use crate::config::SecuritySettings;
use crate::io::channel::{Receiver, Sender, bounded};
use crate::io::net::{self, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use crate::io::thread::{Mutex, MutexGuard};
use crate::io::{random, thread};
use crate::security::{Guard, Half, Stream, interpret};

/// A snapshot of the metadata must fit.
const MAX_MESSAGE_BYTES: u32 = 256 << 20;
const QUEUED_MESSAGES: usize = 4096;
const MAX_LINKS: usize = 2 * MAX_MEMBERS;
const MAX_PROBES: usize = 64;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// For a new link's first message, and for the peer's kernel to acknowledge what was sent.
const LINK_TIMEOUT: Duration = Duration::from_secs(3);
const PROBE_PAUSES_MS: [u64; 10] = [0, 2, 5, 15, 40, 100, 300, 1000, 2000, 4000];

#[derive(Clone)]
pub struct Links {
    /// Locked only to look up, add or remove.
    open: Arc<Mutex<BTreeMap<Route, Outbox>>>,
    events: Sender<Event>,
    probes: Arc<AtomicUsize>,
    guard: Arc<Guard>,
}

/// `None` once it has overflowed or is closed, which ends the link.
type Outbox = Option<Sender<Envelope>>;

/// Makes a link of each connection to the controller listener, and counts them.
struct AcceptedLinks(Links, u64);

impl AcceptHandler for AcceptedLinks {
    fn permit(&mut self, _: SocketAddr) -> Result<ConnectionPermit, String> {
        // Many connections must still leave descriptors for files.
        let most = MAX_LINKS.min(crate::io::machine::descriptor_limit() / 16);
        if self.0.table().len() >= most {
            return Err(format!("the controller listener has {most} connections"));
        }
        Ok(None)
    }

    /// Only users of the settings count here, so that no change to the metadata can lock the quorum out.
    fn image(&self) -> Arc<Image> {
        Arc::default()
    }

    fn admit(&mut self, stream: Stream, peer: SocketAddr, admission: Admission) {
        if !admission.identity.is_node() {
            self.0.guard.metrics.denials.add(1);
            let principal = admission.identity.principal();
            tracing::warn!(target: "spool::repeated", "refused {principal:?} from {peer} at the controller listener; a node must be among super.users");
            return;
        }
        self.1 += 1;
        self.0.open_link(Route::Accepted(self.1), move || {
            let socket = stream.socket();
            socket.set_nonblocking(false).and(socket.set_read_timeout(Some(LINK_TIMEOUT))).map(|()| stream)
        });
    }
}

impl Links {
    pub fn start(
        listener: Option<TcpListener>,
        guard: Arc<Guard>,
        settings: &SecuritySettings,
        events: Sender<Event>,
    ) -> Result<Self, NodeError> {
        let links = Self { open: Arc::default(), events, probes: Arc::default(), guard: guard.clone() };
        if let Some(listener) = listener {
            // It stays open as long as the process runs.
            Acceptor::open(listener, guard, settings, AcceptedLinks(links.clone(), 0))?;
        }
        Ok(links)
    }

    fn table(&self) -> MutexGuard<'_, BTreeMap<Route, Outbox>> {
        self.open.lock().expect("a panic ends the process")
    }

    /// Never waits.
    pub fn send(&self, route: Route, envelope: Envelope) {
        if let Route::Dialled(address) = &route
            && !self.table().contains_key(&route)
        {
            let (address, guard) = (address.clone(), self.guard.clone());
            self.open_link(route.clone(), move || {
                guard.dialer.secure(connect(&address)?, &address, LINK_TIMEOUT)
            });
        }
        if let Some(outbox) = self.table().get_mut(&route) {
            outbox.take_if(|queue| queue.try_send(envelope).is_err());
        }
    }

    pub fn close(&self, route: &Route) {
        self.table().get_mut(route).map(Option::take);
    }

    pub fn probe(&self, incarnation: Uuid, address: String) {
        let (events, probes) = (self.events.clone(), self.probes.clone());
        let probe = move || {
            if comes_to_refuse(|| connect(&address).map(drop)) {
                let _ = events.send(Event::Refused(incarnation));
            }
            probes.fetch_sub(1, Relaxed);
        };
        // Without the probe, the broker's session runs out instead.
        if self.probes.fetch_add(1, Relaxed) >= MAX_PROBES || super::spawn("peer-probe", probe).is_err() {
            self.probes.fetch_sub(1, Relaxed);
        }
    }

    fn open_link(&self, route: Route, socket: impl FnOnce() -> io::Result<Stream> + Send + 'static) {
        let ((outbox, queue), links, its_route) = (bounded(QUEUED_MESSAGES), self.clone(), route.clone());
        self.table().insert(route.clone(), Some(outbox));
        let reader = super::spawn("peer-reader", move || {
            if let Err(error) = socket().and_then(|socket| links.serve(&its_route, socket, queue)) {
                match (interpret(error, "a message"), &its_route) {
                    (error, Route::Dialled(address)) if error.kind() == io::ErrorKind::PermissionDenied => {
                        tracing::warn!(target: "spool::repeated", "cannot connect to the controller at {address}: {error}");
                    }
                    (error, _) => tracing::debug!("the link {its_route:?} has ended: {error}"),
                }
            }
            // In this order, so that the event cannot be mistaken for the end of the route's next link.
            let _ = links.events.send(Event::Closed(its_route.clone()));
            links.table().remove(&its_route);
        });
        if let Err(error) = reader {
            tracing::warn!(target: "spool::repeated", "{error}");
            // What was to go over it is lost, as when a connection is refused. The caller may be the control thread,
            // which must not wait for room in its own queue.
            let _ = self.events.try_send(Event::Closed(route.clone()));
            self.table().remove(&route);
        }
    }

    fn serve(&self, route: &Route, stream: Stream, queue: Receiver<Envelope>) -> io::Result<()> {
        let socket = stream.socket();
        socket.set_nodelay(true)?;
        net::set_silence_limit(socket, LINK_TIMEOUT)?;
        let (peer, (mut reading, mut writing)) = (socket.peer_addr()?, stream.split());
        super::spawn("peer-writer", move || {
            let _ = write_all(&mut writing, &queue);
            let _ = writing.socket().shutdown(Shutdown::Both);
        })
        .map_err(io::Error::other)?;
        let outcome = self.read_all(route, &mut reading, peer);
        let _ = reading.socket().shutdown(Shutdown::Both);
        outcome
    }

    fn read_all(&self, route: &Route, socket: &mut Half, peer: SocketAddr) -> io::Result<()> {
        let (mut reader, mut is_first) = (BufReader::new(socket), true);
        let refuse = |why: &str| {
            tracing::warn!(target: "spool::repeated", "closed the link with {peer} over a message: {why}");
            io::Error::from(io::ErrorKind::InvalidData)
        };
        loop {
            let (mut size, mut bytes) = ([0; 4], vec![0; MAGIC.len()]);
            reader.read_exact(&mut size).and_then(|()| reader.read_exact(&mut bytes))?;
            if bytes != MAGIC {
                return Err(refuse(
                    "a controller listener is for spool's nodes; Kafka clients need a broker's listener, and all nodes need the same protocol for it",
                ));
            }
            let size = Some(u32::from_be_bytes(size)).filter(|size| *size <= MAX_MESSAGE_BYTES);
            let rest = u64::from(size.ok_or_else(|| refuse("it is over 256 MiB"))?)
                .saturating_sub(MAGIC.len() as u64);
            // Memory is taken only as the bytes arrive.
            if (reader.by_ref().take(rest).read_to_end(&mut bytes)? as u64) < rest {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let envelope = Envelope::decode(&bytes).map_err(|why| refuse(why.0))?;
            if std::mem::take(&mut is_first) {
                reader.get_ref().socket().set_read_timeout(None)?;
            }
            let _ = self.events.send(Event::Received(route.clone(), envelope.into()));
        }
    }
}

fn write_all(socket: &mut Half, queue: &Receiver<Envelope>) -> io::Result<()> {
    for envelope in queue {
        let mut bytes = vec![0; 4];
        envelope.encode(&mut bytes);
        let size = u32::try_from(bytes.len() - 4).unwrap_or(u32::MAX);
        bytes[..4].copy_from_slice(&size.to_be_bytes());
        socket.write_all(&bytes)?;
    }
    Ok(())
}

/// Whether a port refuses connections within a few seconds, which alone proves that its process has ended.
/// A process that is ending closes its sockets one by one, so its listener
/// may outlast its links, and an attempt that meets the listener as it closes is reset or gets no answer.
fn comes_to_refuse(mut attempt: impl FnMut() -> io::Result<()>) -> bool {
    PROBE_PAUSES_MS.into_iter().any(|pause| {
        thread::sleep(Duration::from_millis(pause));
        attempt().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    })
}

/// It is refused only if each of the name's addresses refuses.
fn connect(address: &str) -> io::Result<TcpStream> {
    let mut failure: Option<io::Error> = None;
    let resolved = address
        .to_socket_addrs()
        .inspect_err(|error| tracing::warn!(target: "spool::repeated", "cannot resolve {address}: {error}"));
    // One name may stand for several controllers.
    let mut addresses: Vec<_> = resolved?.collect();
    addresses.sort_by_cached_key(|address| (address.is_ipv6(), random::uuid()));
    for address in addresses {
        match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
            // With nobody listening, a port in the ephemeral range can come to be connected to itself.
            Ok(socket) if socket.local_addr().is_ok_and(|local| local == address) => {}
            Ok(socket) => return Ok(socket),
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {}
            Err(error) => {
                failure =
                    failure.filter(|first| first.kind() != io::ErrorKind::ConnectionRefused).or(Some(error))
            }
        }
    }
    Err(failure.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into()))
}

#[cfg(test)]
mod tests {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset, TimedOut};

    use super::*;

    #[test]
    fn a_probe_goes_on_until_the_port_refuses() {
        let mut outcomes = [None, Some(ConnectionReset), Some(TimedOut), Some(ConnectionRefused)].into_iter();
        assert!(comes_to_refuse(|| outcomes.next().unwrap().map_or(Ok(()), |kind| Err(kind.into()))));
        assert!(outcomes.next().is_none());
    }
}
