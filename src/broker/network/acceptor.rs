//! A listener's thread: it accepts connections, and does their TLS and SASL handshakes.
//!
//! Signatures and password hashes take milliseconds, so they are done here and not on a reactor. A flood at
//! one listener delays only the handshakes and re-authentications of that listener.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::connection_rates::{Delays, Pace};
use super::handshake::{Handshake, Outcome};
use super::reauth::Reauthenticator;
use crate::broker::replica::millis;
use crate::broker::shard::{Admission, ConnectionPermit};
use crate::cluster::metadata::Image;
use crate::config::SecuritySettings;
use crate::io::clock::{Duration, Instant};
use crate::io::net::{self, SocketAddr, TcpListener, TcpStream};
use crate::io::thread::{self, JoinHandle};
use crate::io::{Poller, machine};
use crate::security::{Guard, Session, Stream};

/// The most unfinished handshakes of one listener. Beyond it the oldest is closed.
const MAX_HANDSHAKES: usize = 1024;
/// The most memory for their frames, which a token can make large. Beyond it the largest is closed.
const MAX_HELD_BYTES: usize = 32 << 20;
/// How soon a stored password that locks this node out is noticed.
const OWN_LOGIN_INTERVAL: Duration = Duration::from_secs(1);
/// After this many accepts, the handshakes have their turn.
const ACCEPTS_AT_ONCE: usize = 32;

/// Decides which connections a listener takes, and receives them after their handshake.
pub trait AcceptHandler: Send + 'static {
    /// Counts a new connection against the rates at which they may come.
    fn pace(&mut self, _: SocketAddr) -> Pace {
        Pace::Accept(Duration::ZERO)
    }
    /// Counts a new connection against the connection quotas, or says which one it exceeds.
    fn permit(&mut self, peer: SocketAddr) -> Result<ConnectionPermit, String>;
    /// The metadata, for its stored users.
    fn image(&self) -> Arc<Image>;
    /// The stream does not block.
    fn admit(&mut self, stream: Stream, peer: SocketAddr, admission: Admission);
}

pub struct Acceptor {
    socket: Arc<TcpListener>,
    stopping: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Acceptor {
    /// `socket` listens, and does not block.
    pub fn open(
        socket: TcpListener,
        guard: Arc<Guard>,
        settings: &SecuritySettings,
        handler: impl AcceptHandler,
    ) -> io::Result<Self> {
        let (socket, stopping, poller) = (Arc::new(socket), Arc::<AtomicBool>::default(), Poller::new()?);
        poller.wake_on(&socket)?;
        poller.wake_on(&guard.reauths)?;
        let (login_timeout, failure_delay) =
            (millis(settings.login_timeout_ms), millis(settings.failure_delay_ms));
        let (handshakes, deadlines, handshakes_made) = Default::default();
        let accept_loop = AcceptLoop {
            socket: socket.clone(),
            guard,
            handler,
            poller,
            handshakes,
            deadlines,
            handshakes_made,
            delays: Delays::default(),
            held_bytes: 0,
            awaiting_keys: BTreeSet::new(),
            login_timeout,
            failure_delay,
        };
        let its_stopping = stopping.clone();
        let thread =
            thread::Builder::new().name("acceptor".into()).spawn(move || accept_loop.run(&its_stopping))?;
        Ok(Self { socket, stopping, thread })
    }

    /// Closes the listener, and the connections that are not admitted yet.
    pub fn close(self) {
        self.stopping.store(true, Ordering::SeqCst);
        // This also ends the thread's sleep.
        net::stop_listening(&self.socket);
        let _ = self.thread.join();
    }
}

struct AcceptLoop<H> {
    socket: Arc<TcpListener>,
    guard: Arc<Guard>,
    handler: H,
    poller: Poller,
    /// By the order of their arrival, each with the time at which it is closed.
    handshakes: BTreeMap<u64, (Handshake, ConnectionPermit, Instant)>,
    deadlines: BTreeSet<(Instant, u64)>,
    handshakes_made: u64,
    delays: Delays,
    /// The sum over the handshakes.
    held_bytes: usize,
    awaiting_keys: BTreeSet<u64>,
    login_timeout: Duration,
    failure_delay: Duration,
}

impl<H: AcceptHandler> AcceptLoop<H> {
    fn run(mut self, stopping: &AtomicBool) {
        let (mut may_accept, mut has_reauths) = (true, false);
        let (mut reauthenticator, mut own_credentials) = (Reauthenticator::default(), None);
        let longest_sleep =
            if self.guard.own_password().is_some() { OWN_LOGIN_INTERVAL } else { Duration::MAX };
        loop {
            let first = self.deadlines.first().map(|(at, _)| *at);
            let next = first.into_iter().chain(self.delays.next_deadline()).min();
            let next = next.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            let has_work = has_reauths || (may_accept && !self.delays.is_paused());
            self.poller.sleep(if has_work { Duration::ZERO } else { next.min(longest_sleep) });
            if stopping.load(Ordering::SeqCst) {
                return;
            }
            for ready in self.poller.ready().collect::<Vec<_>>() {
                if ready.token == u64::MAX {
                    // A connection has come, or a frame of a new login, or a fetch of keys has ended.
                    may_accept = true;
                    std::mem::take(&mut self.awaiting_keys)
                        .into_iter()
                        .for_each(|number| self.advance_handshake(number));
                }
                self.advance_handshake(ready.token);
            }
            if let Some(mechanisms) = &self.guard.mechanisms {
                let image = self.handler.image();
                has_reauths = reauthenticator.work(&self.guard, mechanisms, image.users());
                self.guard.check_own_login(image.users(), &mut own_credentials);
            }
            self.delays.expire(Instant::now());
            may_accept = may_accept && (0..ACCEPTS_AT_ONCE).all(|_| self.delays.is_paused() || self.accept());
            while let Some(&(_, number)) = self.deadlines.first().filter(|(at, _)| *at <= Instant::now()) {
                self.close_handshake(number, "it has taken longer than spool.authentication.timeout.ms");
            }
        }
    }

    /// Returns whether more may be waiting.
    fn accept(&mut self) -> bool {
        match self.socket.accept().and_then(|(socket, peer)| self.begin_handshake(socket, peer)) {
            // A listener that is being closed is invalid.
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::InvalidInput) => {
                return false;
            }
            Err(error) if error.kind() != ErrorKind::ConnectionAborted => {
                tracing::warn!(target: "spool::repeated", "cannot accept a connection: {error}");
                thread::sleep(Duration::from_millis(50));
            }
            _ => {}
        }
        true
    }

    fn begin_handshake(&mut self, socket: TcpStream, peer: SocketAddr) -> io::Result<()> {
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        match self.handler.pace(peer) {
            Pace::Accept(Duration::ZERO) => {}
            Pace::Accept(pause) => {
                self.guard.metrics.throttled_connections.add(1);
                self.delays.pause(pause);
            }
            Pace::Refuse(delay) => {
                self.guard.metrics.refused_connections.add(1);
                tracing::warn!(target: "spool::repeated", "refused a connection from {peer}: that address is over its connection_creation_rate");
                self.delays.close_later(socket, delay);
                return Ok(());
            }
        }
        let permit = match self.handler.permit(peer) {
            Ok(permit) => permit,
            Err(why) => {
                self.guard.metrics.refused_connections.add(1);
                tracing::warn!(target: "spool::repeated", "refused a connection from {peer}: {why}");
                return Ok(());
            }
        };
        socket.set_nonblocking(true)?;
        let stream = self.guard.wrap(socket)?;
        if self.guard.is_open() {
            let user = self.guard.certified_user(&stream).map_err(io::Error::other)?;
            self.admit((stream, peer), permit, &user, None);
            return Ok(());
        }
        // Without a permit, only this limit keeps connections from taking the descriptors that files need.
        let most = if permit.is_some() {
            MAX_HANDSHAKES
        } else {
            MAX_HANDSHAKES.min(machine::descriptor_limit() / 16)
        };
        if let Some((&oldest, _)) =
            self.handshakes.first_key_value().filter(|_| self.handshakes.len() >= most)
        {
            self.close_handshake(oldest, "it is the oldest of too many that have not logged in");
        }
        self.handshakes_made += 1;
        self.poller.watch_socket(&stream, self.handshakes_made)?;
        self.keep(self.handshakes_made, Handshake::new(stream, peer), permit, self.login_timeout);
        Ok(())
    }

    fn keep(&mut self, number: u64, handshake: Handshake, permit: ConnectionPermit, time: Duration) {
        let deadline = Instant::now() + time;
        self.deadlines.insert((deadline, number));
        self.held_bytes += handshake.held_bytes();
        self.handshakes.insert(number, (handshake, permit, deadline));
    }

    fn take(&mut self, number: u64) -> (Handshake, ConnectionPermit) {
        let (handshake, permit, deadline) = self.handshakes.remove(&number).expect("the caller has seen it");
        self.deadlines.remove(&(deadline, number));
        self.awaiting_keys.remove(&number);
        self.held_bytes -= handshake.held_bytes();
        (handshake, permit)
    }

    fn advance_handshake(&mut self, number: u64) {
        let Some((handshake, ..)) = self.handshakes.get_mut(&number) else { return };
        self.held_bytes -= handshake.held_bytes();
        let outcome = handshake.advance(&self.guard, self.handler.image().users());
        self.held_bytes += handshake.held_bytes();
        if handshake.awaits_keys() {
            self.awaiting_keys.insert(number);
        }
        let Some(outcome) = outcome else { return self.bound_memory() };
        let (handshake, permit) = self.take(number);
        match outcome {
            Outcome::Disconnected => {}
            Outcome::Refused(why) => {
                self.guard.note_failure(handshake.peer, &why);
                self.keep(number, handshake, permit, self.failure_delay);
            }
            Outcome::Admitted(user, session) => {
                if self.poller.unwatch_socket(&handshake.stream).is_ok() {
                    self.admit((handshake.stream, handshake.peer), permit, &user, session);
                }
            }
        }
    }

    fn bound_memory(&mut self) {
        while self.held_bytes > MAX_HELD_BYTES {
            let largest =
                self.handshakes.iter().rev().max_by_key(|(_, (handshake, ..))| handshake.held_bytes());
            let (&largest, _) = largest.expect("the bytes are some handshake's");
            self.close_handshake(largest, "its request is the largest of too many that have not logged in");
        }
    }

    fn admit(
        &mut self,
        (stream, peer): (Stream, SocketAddr),
        permit: ConnectionPermit,
        user: &str,
        session: Option<Session>,
    ) {
        let identity = Arc::new(self.guard.identify(user, peer.ip()));
        self.handler.admit(stream, peer, Admission { identity, session, _permit: permit });
    }

    fn close_handshake(&mut self, number: u64, why: &str) {
        let (handshake, _) = self.take(number);
        if !handshake.is_refused() {
            self.guard.note_failure(handshake.peer, why);
        }
        handshake.close();
    }
}
