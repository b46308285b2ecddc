//! A listener's thread: it accepts connections, and sees them through TLS and SASL.
//!
//! Signatures and password hashes take milliseconds, so they are done here and not on a reactor. A flood at
//! one listener holds up only that listener's newcomers, and those who log in again there.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::connection_rates::{Delays, Pace};
use super::handshake::{Handshake, Outcome};
use super::reauth::Reauthenticator;
use crate::broker::shard::{Admission, ConnectionPermit, millis};
use crate::cluster::metadata::Image;
use crate::config::SecuritySettings;
use crate::io::clock::{Duration, Instant};
use crate::io::net::{self, SocketAddr, TcpListener, TcpStream};
use crate::io::thread::{self, JoinHandle};
use crate::io::{Poller, machine};
use crate::security::{Guard, Session, Stream};

/// The most connections of one listener that have yet to prove who they are. The oldest gives way.
const MAX_VISITORS: usize = 1024;
/// For the frames of all of them, which a token can make large. The largest gives way.
const MAX_HELD_BYTES: usize = 32 << 20;
/// How soon a stored password that locks this node out is noticed.
const OWN_LOGIN_INTERVAL: Duration = Duration::from_secs(1);
/// Then the visitors have their turn.
const ACCEPTS_AT_ONCE: usize = 32;

/// What is behind a door.
pub trait AcceptHandler: Send + 'static {
    /// Counts a new connection against the rates at which they may come.
    fn pace(&mut self, _: SocketAddr) -> Pace {
        Pace::Accept(Duration::ZERO)
    }
    /// A place for a new connection, or why there is none.
    fn permit(&mut self, peer: SocketAddr) -> Result<ConnectionPermit, String>;
    /// It has the stored users.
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
        host: impl AcceptHandler,
    ) -> io::Result<Self> {
        let (socket, stopping, poller) = (Arc::new(socket), Arc::<AtomicBool>::default(), Poller::new()?);
        poller.wake_on(&socket)?;
        poller.wake_on(&guard.reauths)?;
        let (patience, delay) = (millis(settings.login_timeout_ms), millis(settings.failure_delay_ms));
        let (visitors, deadlines, visits) = Default::default();
        let keeper = AcceptLoop {
            socket: socket.clone(),
            guard,
            host,
            poller,
            visitors,
            deadlines,
            visits,
            delays: Delays::default(),
            held_bytes: 0,
            awaiting_keys: BTreeSet::new(),
            patience,
            delay,
        };
        let its_stopping = stopping.clone();
        let thread =
            thread::Builder::new().name("acceptor".into()).spawn(move || keeper.run(&its_stopping))?;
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
    host: H,
    poller: Poller,
    /// By the order of their arrival, each with the time at which it is closed.
    visitors: BTreeMap<u64, (Handshake, ConnectionPermit, Instant)>,
    deadlines: BTreeSet<(Instant, u64)>,
    visits: u64,
    delays: Delays,
    /// The sum over the visitors.
    held_bytes: usize,
    awaiting_keys: BTreeSet<u64>,
    patience: Duration,
    delay: Duration,
}

impl<H: AcceptHandler> AcceptLoop<H> {
    fn run(mut self, stopping: &AtomicBool) {
        let (mut may_accept, mut has_reauths) = (true, false);
        let (mut reauthenticator, mut own_credentials) = (Reauthenticator::default(), None);
        let longest_sleep =
            if self.guard.own_password().is_some() { OWN_LOGIN_INTERVAL } else { Duration::MAX };
        loop {
            let next = self
                .deadlines
                .first()
                .map(|(at, _)| *at)
                .into_iter()
                .chain(self.delays.next_deadline())
                .min();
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
                        .for_each(|number| self.attend(number));
                }
                self.attend(ready.token);
            }
            if let Some(mechanisms) = &self.guard.mechanisms {
                let image = self.host.image();
                has_reauths = reauthenticator.work(&self.guard, mechanisms, image.users());
                self.guard.check_own_login(image.users(), &mut own_credentials);
            }
            self.delays.expire(Instant::now());
            may_accept = may_accept && (0..ACCEPTS_AT_ONCE).all(|_| self.delays.is_paused() || self.accept());
            while let Some(&(_, number)) = self.deadlines.first().filter(|(at, _)| *at <= Instant::now()) {
                self.dismiss(number, "it has taken longer than spool.authentication.timeout.ms");
            }
        }
    }

    /// Returns whether more may be waiting.
    fn accept(&mut self) -> bool {
        match self.socket.accept().and_then(|(socket, peer)| self.greet(socket, peer)) {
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

    fn greet(&mut self, socket: TcpStream, peer: SocketAddr) -> io::Result<()> {
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        match self.host.pace(peer) {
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
        let permit = match self.host.permit(peer) {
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
        // Without a permit nothing else keeps a crowd from the descriptors that files need.
        let most =
            if permit.is_some() { MAX_VISITORS } else { MAX_VISITORS.min(machine::descriptor_limit() / 16) };
        if let Some((&oldest, _)) = self.visitors.first_key_value().filter(|_| self.visitors.len() >= most) {
            self.dismiss(oldest, "it is the oldest of too many that have not logged in");
        }
        self.visits += 1;
        self.poller.watch_socket(&stream, self.visits)?;
        self.keep(self.visits, Handshake::new(stream, peer), permit, self.patience);
        Ok(())
    }

    fn keep(&mut self, number: u64, visitor: Handshake, permit: ConnectionPermit, time: Duration) {
        let deadline = Instant::now() + time;
        self.deadlines.insert((deadline, number));
        self.held_bytes += visitor.held_bytes();
        self.visitors.insert(number, (visitor, permit, deadline));
    }

    fn take(&mut self, number: u64) -> (Handshake, ConnectionPermit) {
        let (visitor, permit, deadline) = self.visitors.remove(&number).expect("the caller has seen it");
        self.deadlines.remove(&(deadline, number));
        self.awaiting_keys.remove(&number);
        self.held_bytes -= visitor.held_bytes();
        (visitor, permit)
    }

    fn attend(&mut self, number: u64) {
        let Some((visitor, ..)) = self.visitors.get_mut(&number) else { return };
        self.held_bytes -= visitor.held_bytes();
        let outcome = visitor.advance(&self.guard, self.host.image().users());
        self.held_bytes += visitor.held_bytes();
        if visitor.awaits_keys() {
            self.awaiting_keys.insert(number);
        }
        let Some(outcome) = outcome else { return self.bound_memory() };
        let (visitor, permit) = self.take(number);
        match outcome {
            Outcome::Left => {}
            Outcome::Refused(why) => {
                self.guard.note_failure(visitor.peer, &why);
                self.keep(number, visitor, permit, self.delay);
            }
            Outcome::Admitted(user, session) => {
                if self.poller.unwatch_socket(&visitor.stream).is_ok() {
                    self.admit((visitor.stream, visitor.peer), permit, &user, session);
                }
            }
        }
    }

    fn bound_memory(&mut self) {
        while self.held_bytes > MAX_HELD_BYTES {
            let largest = self.visitors.iter().rev().max_by_key(|(_, (visitor, ..))| visitor.held_bytes());
            let (&largest, _) = largest.expect("the bytes are some visitor's");
            self.dismiss(largest, "its request is the largest of too many that have not logged in");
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
        self.host.admit(stream, peer, Admission { identity, session, _permit: permit });
    }

    fn dismiss(&mut self, number: u64, why: &str) {
        let (visitor, _) = self.take(number);
        if !visitor.is_refused() {
            self.guard.note_failure(visitor.peer, why);
        }
        visitor.close();
    }
}
