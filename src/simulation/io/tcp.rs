//! The simulated kernels' descriptors: TCP sockets, event descriptors, and the edges that pollers get from them.
//!
//! Nothing here blocks. Each direction of a connection is a queue of packets that arrive in order, and whose first
//! is sent again, ever more rarely, while its path is cut. Descriptors have numbers that no real one has, and are
//! never used twice.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use rustix::io::Errno;

use super::clock::now_ns;
use super::process::ProcessId;
use super::scheduler::{self, ThreadId};
use super::{Machine, is_dead, network, random};
use crate::io::Readiness;

const FIRST_NUMBER: RawFd = 1 << 30;
const FIRST_EPHEMERAL_PORT: u16 = 32_768;
const FIRST_RETRY_NS: u64 = 200_000_000;
/// Linux goes up to two minutes, which would only make a simulation longer.
const LONGEST_RETRY_NS: u64 = 1_600_000_000;
const PROBE_INTERVAL_NS: u64 = 1_000_000_000;
/// How many bytes may be sent that the peer has not read.
const WINDOWS: [usize; 6] = [700, 16 << 10, 256 << 10, 256 << 10, 4 << 20, 4 << 20];
/// That one write arrives in two parts.
const SPLIT_CHANCE: f64 = 0.03;

thread_local! {
    static TABLE: RefCell<Table> = RefCell::default();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fd(usize);

#[derive(Default)]
struct Table {
    entries: Vec<Entry>,
    listeners: Vec<Fd>,
}

struct Entry {
    process: ProcessId,
    machine: Machine,
    is_closed: bool,
    /// Pollers, with their tokens.
    watchers: Vec<(Fd, u64)>,
    waiters: Vec<ThreadId>,
    mode: Mode,
    kind: Kind,
}

/// How calls on a socket wait.
#[derive(Clone, Copy, Default)]
pub struct Mode {
    pub is_nonblocking: bool,
    pub read_timeout: Option<Duration>,
    pub write_timeout: Option<Duration>,
}

enum Kind {
    Event { is_set: bool },
    Poller { edges: Vec<(Fd, u64)> },
    Listener(Listener),
    Stream(Box<Stream>),
}

struct Listener {
    address: SocketAddr,
    is_listening: bool,
    backlog: VecDeque<Fd>,
}

enum Packet {
    Syn,
    SynAck,
    Data(Vec<u8>),
    Fin,
    Reset,
}

struct Stream {
    local: SocketAddr,
    remote: SocketAddr,
    remote_machine: Machine,
    /// `None` until the SYN has arrived.
    peer: Option<Fd>,
    is_connected: bool,
    /// With the earliest time of arrival.
    in_flight: VecDeque<(u64, Packet)>,
    /// An event will look at `in_flight`.
    is_delivering: bool,
    retry_ns: u64,
    received: VecDeque<u8>,
    /// What is left of the window.
    room: usize,
    awaits_room: bool,
    has_sent_fin: bool,
    has_got_fin: bool,
    error: Option<Errno>,
}

impl Stream {
    fn new(local: SocketAddr, remote: SocketAddr, remote_machine: Machine) -> Box<Self> {
        Box::new(Self {
            local,
            remote,
            remote_machine,
            peer: None,
            is_connected: false,
            in_flight: VecDeque::new(),
            is_delivering: false,
            retry_ns: FIRST_RETRY_NS,
            received: VecDeque::new(),
            room: random::one_of(&WINDOWS),
            awaits_room: false,
            has_sent_fin: false,
            has_got_fin: false,
            error: None,
        })
    }
}

impl Table {
    fn add(&mut self, process: ProcessId, kind: Kind) -> Fd {
        let (machine, watchers, waiters) = (process.machine(), Vec::new(), Vec::new());
        self.entries.push(Entry {
            process,
            machine,
            is_closed: false,
            watchers,
            waiters,
            mode: Mode::default(),
            kind,
        });
        Fd(self.entries.len() - 1)
    }

    fn stream(&mut self, fd: Fd) -> &mut Stream {
        let Kind::Stream(stream) = &mut self.entries[fd.0].kind else { panic!("{fd:?} is no connection") };
        stream
    }

    fn listener(&mut self, fd: Fd) -> &mut Listener {
        let Kind::Listener(listener) = &mut self.entries[fd.0].kind else { panic!("{fd:?} is no listener") };
        listener
    }

    fn edges(&mut self, fd: Fd) -> &mut Vec<(Fd, u64)> {
        let Kind::Poller { edges } = &mut self.entries[fd.0].kind else { panic!("{fd:?} is no poller") };
        edges
    }

    fn find_listener(&mut self, machine: Machine, port: u16) -> Option<Fd> {
        self.listeners.iter().copied().find(|fd| {
            let entry = &self.entries[fd.0];
            entry.machine == machine && matches!(&entry.kind, Kind::Listener(it) if it.address.port() == port)
        })
    }

    fn ephemeral_port(&self) -> u16 {
        FIRST_EPHEMERAL_PORT + (self.entries.len() % usize::from(FIRST_EPHEMERAL_PORT)) as u16
    }

    /// Tells all who wait for `fd` that it has changed.
    fn signal(&mut self, fd: Fd) {
        self.entries[fd.0].waiters.drain(..).for_each(scheduler::wake);
        for index in 0..self.entries[fd.0].watchers.len() {
            let (poller, token) = self.entries[fd.0].watchers[index];
            if !self.edges(poller).contains(&(fd, token)) {
                self.edges(poller).push((fd, token));
                self.signal(poller);
            }
        }
    }

    /// As in epoll, an edge reports the state at the time of the poll, and is dropped if nothing is ready.
    fn readiness(&self, fd: Fd, token: u64) -> Option<Readiness> {
        let entry = &self.entries[fd.0];
        let (readable, writable, hung_up) = match &entry.kind {
            _ if entry.is_closed => return None,
            Kind::Event { is_set } => (*is_set, false, false),
            Kind::Poller { edges } => (!edges.is_empty(), false, false),
            Kind::Listener(listener) => (!listener.backlog.is_empty(), false, !listener.is_listening),
            Kind::Stream(stream) => {
                let hung_up = stream.has_got_fin || stream.error.is_some();
                (!stream.received.is_empty(), stream.is_connected && stream.room > 0, hung_up)
            }
        };
        let (readable, writable) = (readable || hung_up, writable || hung_up);
        (readable || writable).then_some(Readiness { token, readable, writable, hung_up })
    }

    fn transmit(&mut self, fd: Fd, packet: Packet) {
        let machine = self.entries[fd.0].machine;
        let stream = self.stream(fd);
        let at_ns = now_ns() + network::draw_latency_ns(machine, stream.remote_machine);
        stream.in_flight.push_back((at_ns, packet));
        if !std::mem::replace(&mut stream.is_delivering, true) {
            deliver_at(at_ns, fd);
        }
    }

    fn deliver(&mut self, fd: Fd) {
        let machine = self.entries[fd.0].machine;
        loop {
            let stream = self.stream(fd);
            let Some(&(at_ns, _)) = stream.in_flight.front() else { return stream.is_delivering = false };
            if at_ns > now_ns() {
                return deliver_at(at_ns, fd);
            }
            if !network::carries(machine, stream.remote_machine) {
                deliver_at(now_ns() + stream.retry_ns, fd);
                return stream.retry_ns = LONGEST_RETRY_NS.min(2 * stream.retry_ns);
            }
            stream.retry_ns = FIRST_RETRY_NS;
            let (_, packet) = stream.in_flight.pop_front().expect("it was just seen");
            match stream.peer {
                Some(peer) => self.receive(peer, packet),
                None => self.answer_syn(fd),
            }
        }
    }

    fn answer_syn(&mut self, dialler: Fd) {
        let Entry { process, machine, .. } = self.entries[dialler.0];
        let &mut Stream { local, remote, remote_machine, .. } = self.stream(dialler);
        let listener = self.find_listener(remote_machine, remote.port());
        let listener = listener.filter(|fd| self.listener(*fd).is_listening);
        let mut stream = Stream::new(remote, local, machine);
        (stream.peer, stream.is_connected) = (Some(dialler), true);
        let fd = self.add(listener.map_or(process, |fd| self.entries[fd.0].process), Kind::Stream(stream));
        self.stream(dialler).peer = Some(fd);
        let Some(listener) = listener else {
            // It stands in for the kernel that refuses.
            (self.entries[fd.0].machine, self.entries[fd.0].is_closed) = (remote_machine, true);
            return self.abort(fd);
        };
        self.transmit(fd, Packet::SynAck);
        self.listener(listener).backlog.push_back(fd);
        self.signal(listener);
    }

    fn receive(&mut self, fd: Fd, packet: Packet) {
        let is_closed = self.entries[fd.0].is_closed;
        let stream = self.stream(fd);
        match packet {
            Packet::Reset if stream.is_connected => return self.fail(fd, Errno::CONNRESET),
            Packet::Reset => return self.fail(fd, Errno::CONNREFUSED),
            Packet::Fin if stream.error.is_none() => stream.has_got_fin = true,
            _ if is_closed || stream.error.is_some() => return self.abort(fd),
            Packet::Data(bytes) if stream.received.is_empty() => stream.received = bytes.into(),
            Packet::Data(bytes) => stream.received.extend(bytes),
            Packet::SynAck => stream.is_connected = true,
            Packet::Syn | Packet::Fin => unreachable!("they are handled above"),
        }
        self.signal(fd);
    }

    /// Ends the connection at this end only.
    fn fail(&mut self, fd: Fd, error: Errno) {
        let stream = self.stream(fd);
        stream.error.get_or_insert(error);
        stream.in_flight.clear();
        self.signal(fd);
    }

    fn abort(&mut self, fd: Fd) {
        let stream = self.stream(fd);
        if !matches!(stream.in_flight.back(), Some((_, Packet::Reset))) {
            // What has left before the reset may arrive before it, or be lost.
            stream.in_flight.truncate(random::below(stream.in_flight.len() as u64 + 1) as usize);
            stream.error.get_or_insert(Errno::CONNRESET);
            self.transmit(fd, Packet::Reset);
        }
    }

    fn end_writing(&mut self, fd: Fd) {
        let stream = self.stream(fd);
        if stream.error.is_none() && !std::mem::replace(&mut stream.has_sent_fin, true) {
            self.transmit(fd, Packet::Fin);
        }
    }

    fn stop_listening(&mut self, fd: Fd) {
        self.listener(fd).is_listening = false;
        for waiting in std::mem::take(&mut self.listener(fd).backlog) {
            self.abort(waiting);
            self.close(waiting);
        }
        self.signal(fd);
    }

    fn close(&mut self, fd: Fd) {
        let Some(entry) = self.entries.get_mut(fd.0).filter(|entry| !entry.is_closed) else { return };
        entry.is_closed = true;
        entry.watchers.clear();
        match &mut entry.kind {
            Kind::Event { .. } | Kind::Poller { .. } => {}
            Kind::Listener(_) => {
                self.listeners.retain(|other| *other != fd);
                self.stop_listening(fd);
            }
            Kind::Stream(stream) => {
                let has_unread = !std::mem::take(&mut stream.received).is_empty();
                if stream.peer.is_none() {
                    stream.in_flight.clear();
                } else if stream.error.is_none() && (has_unread || !stream.is_connected) {
                    self.abort(fd);
                } else {
                    self.end_writing(fd);
                }
            }
        }
    }

    /// TCP's keepalive and user timeout.
    fn probe(&mut self, fd: Fd, limit_ns: u64, mut heard_ns: u64) {
        let Entry { machine, is_closed, .. } = self.entries[fd.0];
        let &mut Stream { peer, remote_machine, error, .. } = self.stream(fd);
        if is_closed || error.is_some() {
            return;
        }
        if network::carries(machine, remote_machine) && network::carries(remote_machine, machine) {
            heard_ns = now_ns();
            if let Some(peer) = peer.filter(|peer| self.stream(*peer).error.is_some()) {
                self.abort(peer);
            }
        } else if now_ns() - heard_ns > limit_ns {
            return self.fail(fd, Errno::TIMEDOUT);
        }
        scheduler::call_at(now_ns() + PROBE_INTERVAL_NS, move || {
            with(|table| table.probe(fd, limit_ns, heard_ns));
        });
    }

    fn select(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<Fd> {
        (0..self.entries.len()).filter(|index| is_wanted(&self.entries[*index])).map(Fd).collect()
    }
}

fn with<T>(act: impl FnOnce(&mut Table) -> T) -> T {
    TABLE.with_borrow_mut(act)
}

fn deliver_at(at_ns: u64, fd: Fd) {
    scheduler::call_at(at_ns, move || with(|table| table.deliver(fd)));
}

pub(super) fn finish() {
    TABLE.take();
}

pub(super) fn close_all_of(process: ProcessId) {
    with(|table| {
        let open = table.select(|entry| entry.process == process && !entry.is_closed);
        open.into_iter().for_each(|fd| table.close(fd));
    });
}

/// For a machine that loses its power.
pub(super) fn forget_all_on(machine: Machine) {
    with(|table| {
        for fd in table.select(|entry| entry.machine == machine) {
            table.listeners.retain(|other| *other != fd);
            table.entries[fd.0].is_closed = true;
            if let Kind::Stream(_) = table.entries[fd.0].kind {
                table.fail(fd, Errno::CONNRESET);
            }
        }
    });
}

pub(super) fn reset_all(on: Machine, to: Machine) {
    with(|table| {
        let leads_there = |kind: &Kind| matches!(kind, Kind::Stream(it) if it.remote_machine == to);
        let streams = table.select(|entry| entry.machine == on && leads_there(&entry.kind));
        streams.into_iter().for_each(|fd| table.fail(fd, Errno::CONNRESET));
    });
}

impl Fd {
    /// `None` for a real descriptor.
    pub fn of(descriptor: impl AsFd) -> Option<Self> {
        usize::try_from(descriptor.as_fd().as_raw_fd() - FIRST_NUMBER).ok().map(Self)
    }

    pub fn borrowed(self) -> BorrowedFd<'static> {
        // SAFETY: no real descriptor has so high a number, so a system call on it can only fail.
        unsafe { BorrowedFd::borrow_raw(FIRST_NUMBER + self.0 as RawFd) }
    }

    fn open(kind: Kind) -> Self {
        with(|table| table.add(ProcessId::calling(), kind))
    }

    pub fn close(self) {
        with(|table| table.close(self));
    }

    pub fn with_mode<T>(self, act: impl FnOnce(&mut Mode) -> T) -> T {
        with(|table| act(&mut table.entries[self.0].mode))
    }

    /// Waits until it may have changed. Returns false if the deadline has passed, or the caller cannot wait.
    pub fn wait(self, deadline_ns: Option<u64>) -> bool {
        if is_dead() {
            return scheduler::wait(None);
        }
        with(|table| {
            let waiters = &mut table.entries[self.0].waiters;
            if !waiters.contains(&scheduler::current()) {
                waiters.push(scheduler::current());
            }
        });
        scheduler::wait(deadline_ns)
    }

    pub fn event() -> Self {
        Self::open(Kind::Event { is_set: false })
    }

    pub fn set(self) {
        with(|table| {
            table.entries[self.0].kind = Kind::Event { is_set: true };
            table.signal(self);
        });
    }

    pub fn poller() -> Self {
        Self::open(Kind::Poller { edges: Vec::new() })
    }

    pub fn watch(self, source: Self, token: u64) {
        with(|table| {
            table.entries[source.0].watchers.push((self, token));
            table.edges(self).push((source, token));
        });
    }

    pub fn unwatch(self, source: Self) {
        with(|table| {
            table.entries[source.0].watchers.retain(|(poller, _)| *poller != self);
            table.edges(self).retain(|(fd, _)| *fd != source);
        });
    }

    pub fn has_edges(self) -> bool {
        with(|table| !table.edges(self).is_empty())
    }

    pub fn take_edges(self, into: &mut Vec<Readiness>) {
        with(|table| {
            let mut edges = std::mem::take(table.edges(self));
            into.extend(edges.drain(..).filter_map(|(fd, token)| table.readiness(fd, token)));
            *table.edges(self) = edges;
        });
    }

    pub fn bind(mut address: SocketAddr) -> Result<Self, Errno> {
        let (process, ip) = (ProcessId::calling(), address.ip());
        if !ip.is_unspecified() && !ip.is_loopback() && ip != process.machine().ip() {
            return Err(Errno::ADDRNOTAVAIL);
        }
        with(|table| {
            if address.port() == 0 {
                address.set_port(table.ephemeral_port());
            }
            if table.find_listener(process.machine(), address.port()).is_some() {
                return Err(Errno::ADDRINUSE);
            }
            let listener = Listener { address, is_listening: false, backlog: VecDeque::new() };
            let fd = table.add(process, Kind::Listener(listener));
            table.listeners.push(fd);
            Ok(fd)
        })
    }

    pub fn listen(self) {
        with(|table| table.listener(self).is_listening = true);
    }

    pub fn stop_listening(self) {
        with(|table| table.stop_listening(self));
    }

    pub fn accept(self) -> Result<Self, Errno> {
        with(|table| match table.listener(self) {
            Listener { is_listening: false, .. } => Err(Errno::INVAL),
            listener => listener.backlog.pop_front().ok_or(Errno::AGAIN),
        })
    }

    pub fn dial(remote: SocketAddr) -> Result<Self, Errno> {
        let (process, ip) = (ProcessId::calling(), remote.ip());
        let machine = process.machine();
        let target = if ip.is_loopback() { Some(machine) } else { Machine::all().find(|it| it.ip() == ip) };
        let target = target.filter(|_| !is_dead()).ok_or(Errno::HOSTUNREACH)?;
        network::count_dial(machine, target);
        with(|table| {
            let local = SocketAddr::new(machine.ip(), table.ephemeral_port());
            let fd = table.add(process, Kind::Stream(Stream::new(local, remote, target)));
            table.transmit(fd, Packet::Syn);
            Ok(fd)
        })
    }

    pub fn check_connected(self) -> Result<(), Errno> {
        with(|table| match table.stream(self) {
            Stream { is_connected: true, .. } => Ok(()),
            stream => Err(stream.error.unwrap_or(Errno::AGAIN)),
        })
    }

    pub fn local_address(self) -> SocketAddr {
        with(|table| match &table.entries[self.0].kind {
            Kind::Listener(listener) => listener.address,
            _ => table.stream(self).local,
        })
    }

    pub fn remote_address(self) -> SocketAddr {
        with(|table| table.stream(self).remote)
    }

    pub fn set_silence_limit(self, limit_ns: u64) {
        with(|table| table.probe(self, limit_ns, now_ns()));
    }

    pub fn shut_down(self, also_reading: bool) {
        with(|table| {
            if !table.entries[self.0].is_closed {
                table.end_writing(self);
                table.stream(self).has_got_fin |= also_reading;
                table.signal(self);
            }
        });
    }

    /// It takes less than all only if the window is full.
    pub fn send(self, bytes: &[u8]) -> Result<usize, Errno> {
        if is_dead() {
            return Err(Errno::PIPE);
        }
        with(|table| {
            let stream = table.stream(self);
            match stream.error {
                Some(error) => return Err(error),
                None if stream.has_sent_fin => return Err(Errno::PIPE),
                None if !stream.is_connected => return Err(Errno::AGAIN),
                None if bytes.is_empty() => return Ok(0),
                None => {}
            }
            let len = bytes.len().min(stream.room);
            stream.room -= len;
            stream.awaits_room = stream.room == 0;
            if len == 0 {
                return Err(Errno::AGAIN);
            }
            scheduler::add_to_hash(foldhash::fast::FixedState::default().hash_one(&bytes[..len]));
            let split = if random::chance(SPLIT_CHANCE) { random::below(len as u64) as usize } else { 0 };
            for part in [&bytes[..split], &bytes[split..len]].into_iter().filter(|part| !part.is_empty()) {
                table.transmit(self, Packet::Data(part.to_vec()));
            }
            Ok(len)
        })
    }

    /// Gives `sink` up to `most` bytes, and fewer only if no more have arrived. 0 is the end of the stream.
    pub fn recv(self, most: usize, is_peek: bool, sink: impl FnOnce(&[u8])) -> Result<usize, Errno> {
        with(|table| {
            let stream = table.stream(self);
            if stream.received.is_empty() {
                return if stream.has_got_fin { Ok(0) } else { Err(stream.error.unwrap_or(Errno::AGAIN)) };
            }
            let len = most.min(stream.received.len());
            sink(&stream.received.make_contiguous()[..len]);
            if let Some(peer) = stream.peer.filter(|_| !is_peek) {
                stream.received.drain(..len);
                let sender = table.stream(peer);
                sender.room += len;
                if std::mem::take(&mut sender.awaits_room) {
                    table.signal(peer);
                }
            }
            Ok(len)
        })
    }
}
