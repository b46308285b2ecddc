//! A core's connection to each broker that leads some of its partitions: the socket, its frames, and when
//! it may send.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};

use bytes::{Buf, Bytes};
use foldhash::HashMap;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::metadata::PartitionId;
use crate::protocol::frame::PREFIX_LEN;
use crate::runtime::{Poller, Readiness};
use crate::shard::PartitionKey;

/// The poller reports a link under this plus its leader's id.
pub const LINK_TOKENS: u64 = 1 << 62;
/// A frame up to this size is read through a shared buffer, and a larger one into its own.
const SCRATCH_BYTES: usize = 16 << 10;
/// What a link may read before the core's other work has its turn.
const READ_QUOTA: usize = 1 << 20;
/// The next fetch waits this long for the writes of the last, so that it can name them all.
const GATHER_MS: i64 = 2;
/// Nothing is fetched while this many replies have records that are not written yet.
const MAX_UNWRITTEN: usize = 4;

#[derive(Default)]
pub struct Links {
    pub(super) by_leader: BTreeMap<i32, Link>,
    pub(super) scratch: Vec<u8>,
    pub(super) dials_made: u64,
}

#[derive(Default)]
pub(super) struct Link {
    pub members: HashMap<PartitionId, PartitionKey>,
    /// Members to name in the next fetches. One that has had another role meanwhile is passed over.
    pub listed: VecDeque<PartitionKey>,
    pub state: State,
    pub failing_since: Option<i64>,
    pub has_complained: bool,
    /// Replies whose records some partition has yet to write, each with the time when it came.
    unwritten: VecDeque<(Weak<()>, i64)>,
}

pub(super) enum State {
    Resting {
        until: i64,
    },
    /// A worker looks the leader's name up, for the dial with this number.
    Resolving(u64),
    Open(Box<Wire>),
}

impl Default for State {
    fn default() -> Self {
        Self::Resting { until: 0 }
    }
}

pub(super) struct Wire {
    socket: OwnedFd,
    readable: bool,
    hung_up: bool,
    writable: bool,
    pub unsent: Vec<u8>,
    buffered: Bytes,
    /// A large frame, whose size is its capacity.
    large: Vec<u8>,
    /// How many requests have been made, and how many answered. A request's number is its correlation id.
    pub asked: u64,
    pub answered: u64,
    /// 0 until the leader has named it.
    pub session_id: i32,
    pub session_epoch: i32,
    /// Replies to requests before this one are of a session that is gone.
    pub session_from: u64,
    /// When the leader counts as silent, while a request is unanswered.
    pub deadline: i64,
}

impl Links {
    pub fn is_empty(&self) -> bool {
        self.by_leader.is_empty()
    }

    pub(super) fn join(&mut self, leader: i32, id: PartitionId, key: PartitionKey) {
        let link = self.by_leader.entry(leader).or_default();
        link.members.insert(id, key);
        // A broker that has just been made a leader is up.
        if let State::Resting { until } = &mut link.state {
            (*until, link.failing_since) = (0, None);
        }
    }

    pub(super) fn leave(&mut self, leader: i32, id: PartitionId, key: PartitionKey) {
        if let Some(link) = self.by_leader.get_mut(&leader).filter(|link| link.members.get(&id) == Some(&key))
        {
            link.members.remove(&id);
        }
    }

    pub(super) fn list(&mut self, leader: i32, key: PartitionKey) {
        let Some(link) = self.by_leader.get_mut(&leader) else { return };
        if link.listed.len() > 2 * link.members.len() {
            let mut members: foldhash::HashSet<_> = link.members.values().collect();
            link.listed.retain(|key| members.remove(key));
        }
        link.listed.push_back(key);
    }

    pub fn note_readiness(&mut self, ready: Readiness) {
        let link =
            i32::try_from(ready.token - LINK_TOKENS).ok().and_then(|leader| self.by_leader.get_mut(&leader));
        if let Some(Link { state: State::Open(wire), .. }) = link {
            wire.readable |= ready.readable;
            wire.hung_up |= ready.hung_up;
            wire.writable |= ready.writable;
        }
    }

    pub fn has_work(&self) -> bool {
        self.by_leader.values().any(|link| matches!(&link.state, State::Open(wire) if wire.readable))
    }

    pub fn next_wake(&self, now: i64) -> Option<i64> {
        let wakes = self.by_leader.values().flat_map(|link| match &link.state {
            State::Resting { until } => [Some(*until), None],
            State::Resolving(_) => [None, None],
            State::Open(wire) => {
                let gathered = link.unwritten.back().map(|(_, came)| came + GATHER_MS).filter(|at| *at > now);
                [(wire.asked > wire.answered).then_some(wire.deadline), gathered]
            }
        });
        wakes.flatten().min()
    }
}

impl Link {
    /// What the partitions that have records of a reply hold until they have written them.
    pub fn note_reply(&mut self, now: i64) -> Rc<()> {
        let holder = Rc::new(());
        self.unwritten.push_back((Rc::downgrade(&holder), now));
        holder
    }

    /// A second request ends the wait of the first, so a partition never waits for others' long poll.
    pub fn may_send(&mut self, now: i64) -> bool {
        self.unwritten.retain(|(holders, _)| holders.strong_count() > 0);
        let State::Open(wire) = &self.state else { return false };
        let has_room = match (wire.asked - wire.answered, wire.session_id != 0) {
            (0, true) => true,
            (0, false) | (1, true) => !self.listed.is_empty(),
            _ => false,
        };
        has_room
            && self.unwritten.len() < MAX_UNWRITTEN
            && self.unwritten.back().is_none_or(|(_, came)| now >= came + GATHER_MS)
    }
}

impl Wire {
    /// Begins to connect. A request can be queued at once, and leaves when that is done.
    pub fn dial(
        address: SocketAddr,
        receive_buffer: Option<usize>,
        leader: i32,
        poller: &Poller,
    ) -> io::Result<Self> {
        let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
        let socket =
            net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
        sockopt::set_tcp_nodelay(&socket, true)?;
        if let Some(bytes) = receive_buffer {
            sockopt::set_socket_recv_buffer_size(&socket, bytes)?;
        }
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(error.into()),
        }
        poller.watch_socket(&socket, LINK_TOKENS + leader as u64)?;
        let (unsent, buffered, large) = Default::default();
        Ok(Self {
            socket,
            readable: false,
            hung_up: false,
            writable: true,
            unsent,
            buffered,
            large,
            asked: 0,
            answered: 0,
            session_id: 0,
            session_epoch: 0,
            session_from: 0,
            deadline: i64::MAX,
        })
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if self.writable && !self.unsent.is_empty() {
            match net::send(&self.socket, &self.unsent, SendFlags::NOSIGNAL) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(Errno::AGAIN) => {}
                Err(error) => return Err(error.into()),
            }
            self.writable = self.unsent.is_empty();
        }
        Ok(())
    }

    /// The next whole frame, less its size. `received` counts the bytes of this turn.
    pub fn next_frame(
        &mut self,
        scratch: &mut Vec<u8>,
        max_bytes: usize,
        received: &mut usize,
    ) -> io::Result<Option<Bytes>> {
        loop {
            if let Some(size) = self.buffered.first_chunk().map(|size| u32::from_be_bytes(*size) as usize) {
                if size > max_bytes {
                    return Err(io::Error::other(format!("it announced a reply of {size} bytes")));
                }
                if self.buffered.len() >= PREFIX_LEN + size {
                    self.buffered.advance(PREFIX_LEN);
                    return Ok(Some(self.buffered.split_to(size)));
                }
                if size > SCRATCH_BYTES {
                    self.large.try_reserve_exact(size)?;
                    self.large.extend_from_slice(&std::mem::take(&mut self.buffered)[PREFIX_LEN..]);
                }
            }
            if !self.readable || *received >= READ_QUOTA {
                return Ok(None);
            }
            let is_large = self.large.capacity() > 0;
            scratch.clear();
            scratch.reserve_exact(SCRATCH_BYTES);
            let into = if is_large { &mut self.large } else { &mut *scratch };
            match net::recv(&self.socket, spare_capacity(into), RecvFlags::empty()) {
                Err(Errno::AGAIN) => self.readable = false,
                Err(error) => return Err(error.into()),
                Ok((0, _)) => return Err(io::Error::other("it closed the connection")),
                // A short read has emptied the socket, which saves the call that would say so.
                Ok((len, _)) => {
                    (self.readable, *received) =
                        (into.len() == into.capacity() || self.hung_up, *received + len)
                }
            }
            if !is_large {
                self.buffered = [&self.buffered[..], scratch].concat().into();
            } else if self.large.len() == self.large.capacity() {
                return Ok(Some(std::mem::take(&mut self.large).into()));
            }
        }
    }
}
