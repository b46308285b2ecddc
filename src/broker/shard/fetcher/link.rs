//! A shard's connection to one leader: which partitions it fetches, when it dials, and when it may send.

use std::collections::VecDeque;
use std::io;
use std::rc::{Rc, Weak};

use super::session::{Accepted, Session};
use crate::broker::ids::{PartitionKey, Token};
use crate::broker::peer::{self, Dialled, PeerConnection};
use crate::broker::replica::{Backoff, Broker, Context, FetchReply, Replica, Replicas};
use crate::broker::shard::message::Command;
use crate::broker::shard::outbox::Outbox;
use crate::cluster::metadata::PartitionId;
use crate::io::random::{HashMap, HashSet};
use crate::io::{Poller, Readiness};
use crate::protocol::replica_fetch::ReplicaReply;

/// The next fetch waits this long for the writes of the last, so that it can name them all.
const GATHER_MS: i64 = 2;
/// Nothing is fetched while this many replies have records that are not written yet.
const MAX_UNWRITTEN: usize = 4;
/// A request with this many partitions stays under 64 KiB, and so never waits for the leader's memory.
const MAX_NAMED: usize = 1000;
/// Errors that last this long are logged.
const QUIET_MS: i64 = 1000;

pub struct Link {
    leader: i32,
    members: HashMap<PartitionId, PartitionKey>,
    /// Members to name in the next fetches. One that has had another role meanwhile is skipped.
    listed: VecDeque<PartitionKey>,
    state: State,
    backoff: Backoff,
    /// Replies whose records some partition has yet to write, each with the time when it came.
    unwritten: VecDeque<(Weak<()>, i64)>,
}

enum State {
    Closed {
        until: i64,
    },
    /// A worker looks the leader's name up, for the dial with this number.
    Resolving(u64),
    Open(Box<Session>, Successor),
}

/// The connection that takes over before the login of the one in use runs out.
enum Successor {
    None,
    /// With the number of its dial. If that fails, the link lasts until the leader closes it.
    Dialling(u64),
    /// It waits for the rest of a reply, which might otherwise never arrive whole.
    Ready(Dialled),
}

impl Link {
    pub fn new(leader: i32) -> Self {
        let (members, listed, backoff, unwritten) = Default::default();
        Self { leader, members, listed, state: State::Closed { until: 0 }, backoff, unwritten }
    }

    pub fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    pub fn add(&mut self, id: PartitionId, key: PartitionKey) {
        self.members.insert(id, key);
        // A broker that has just been made a leader is up.
        if let State::Closed { until } = &mut self.state {
            *until = 0;
            self.backoff.restart();
        }
    }

    pub fn remove(&mut self, id: PartitionId, key: PartitionKey) {
        if self.members.get(&id) == Some(&key) {
            self.members.remove(&id);
        }
    }

    /// Has the partition named in one of the next fetches.
    pub fn list(&mut self, key: PartitionKey) {
        if self.listed.len() > 2 * self.members.len() {
            let mut members: HashSet<_> = self.members.values().collect();
            self.listed.retain(|key| members.remove(key));
        }
        self.listed.push_back(key);
    }

    pub fn note_readiness(&mut self, ready: Readiness) {
        if let State::Open(session, _) = &mut self.state {
            session.connection.note_readiness(ready);
        }
    }

    pub fn is_readable(&self) -> bool {
        matches!(&self.state, State::Open(session, _) if session.connection.is_readable())
    }

    pub fn next_wake(&self, now: i64) -> Option<i64> {
        match &self.state {
            State::Closed { until } => Some(*until),
            State::Resolving(_) => None,
            State::Open(session, _) => {
                let gathered = self.unwritten.back().map(|(_, came)| came + GATHER_MS).filter(|at| *at > now);
                session.deadline().into_iter().chain(gathered).min()
            }
        }
    }

    /// Hands the replies that have come to their partitions. Returns how many bytes were read.
    pub fn receive(
        &mut self,
        scratch: &mut Vec<u8>,
        replicas: &mut Replicas,
        broker: &Broker,
    ) -> io::Result<usize> {
        let (now, mut received) = (broker.clock.steady_ms(), 0);
        while let State::Open(session, _) = &mut self.state
            && let Some(frame) = session.next_frame(scratch, &mut received, now, &broker.settings)?
        {
            let parsed = ReplicaReply::parse(&frame).map_err(io::Error::other)?;
            match session.accept(&parsed)? {
                Accepted::Stale => {}
                Accepted::SessionLost => self.fetch_all_again(replicas),
                Accepted::ReplyTo(request) => {
                    self.backoff = Backoff::default();
                    let reply = FetchReply { frame: &frame, request, unwritten: Rc::new(()) };
                    self.unwritten.push_back((Rc::downgrade(&reply.unwritten), now));
                    let outcome = parsed.each_partition(|part| {
                        if let Some(&key) = self.members.get(&part.partition) {
                            replicas.with(key, |replica| replica.handle_fetch_reply(part, &reply, broker));
                        }
                    });
                    outcome.map_err(io::Error::other)?;
                }
            }
        }
        Ok(received)
    }

    pub fn send(&mut self, replicas: &mut Replicas, broker: &Broker) -> io::Result<()> {
        self.unwritten.retain(|(holders, _)| holders.strong_count() > 0);
        let (State::Open(session, successor), now) = (&mut self.state, broker.clock.steady_ms()) else {
            return Ok(());
        };
        let may_send = !matches!(successor, Successor::Ready(_))
            && self.unwritten.len() < MAX_UNWRITTEN
            && self.unwritten.back().is_none_or(|(_, came)| now >= came + GATHER_MS);
        while may_send && let Some(request) = session.next_request(!self.listed.is_empty()) {
            let named = self.listed.drain(..self.listed.len().min(MAX_NAMED));
            let mut partitions: Vec<_> =
                named.filter_map(|key| replicas.get_mut(key)?.next_fetch(self.leader, request)).collect();
            partitions.sort_unstable_by_key(|asked| asked.partition);
            session.queue_fetch(&partitions, self.listed.is_empty(), broker);
        }
        session.connection.flush()
    }

    /// Closes the connection, and dials again after a pause.
    pub fn fail(&mut self, error: &io::Error, replicas: &mut Replicas, broker: &Broker) {
        let until = self.back_off(error, broker);
        self.close(until, replicas);
    }

    fn back_off(&mut self, error: &io::Error, broker: &Broker) -> i64 {
        let now = broker.clock.steady_ms();
        let until = self.backoff.retry_at(now, broker.settings.replication.fetch_backoff_ms);
        if self.backoff.should_log(now, QUIET_MS) {
            tracing::warn!(target: "spool::repeated", "cannot fetch from broker {}: {error}; trying again", self.leader);
        }
        until
    }

    pub fn redial(&mut self, replicas: &mut Replicas) {
        self.backoff.restart();
        self.close(0, replicas);
    }

    fn close(&mut self, until: i64, replicas: &mut Replicas) {
        let before = std::mem::replace(&mut self.state, State::Closed { until });
        if matches!(before, State::Open(session, _) if session.has_fetched()) {
            self.fetch_all_again(replicas);
        }
    }

    fn fetch_all_again(&self, replicas: &mut Replicas) {
        self.members.values().for_each(|key| replicas.with(*key, Replica::fetch_again));
    }

    /// A connection whose login runs out goes on fetching until its successor has logged in.
    pub fn dial_if_due(
        &mut self,
        dials_made: &mut u64,
        replicas: &mut Replicas,
        cx: &Context,
        outbox: &Outbox,
        poller: &Poller,
    ) -> io::Result<()> {
        let (leader, broker) = (self.leader, &cx.broker);
        match &mut self.state {
            State::Closed { until } if *until <= broker.clock.steady_ms() => {}
            State::Open(session, successor) if session.connection.is_expiring() => {
                match std::mem::replace(successor, Successor::None) {
                    Successor::None => {}
                    Successor::Ready(dialled) if !session.connection.is_mid_frame() => {
                        self.close(0, replicas);
                        return self.connect(dialled, broker, poller);
                    }
                    awaited => {
                        *successor = awaited;
                        return Ok(());
                    }
                }
            }
            _ => return Ok(()),
        }
        let address = broker.catalog.image.broker(leader).and_then(|broker| broker.profile.addresses.first());
        let address = address.ok_or_else(|| io::Error::other("it has no address"))?;
        if let Some(dialled) = Dialled::at_once(address, &broker.guard) {
            return self.connect(dialled, broker, poller);
        }
        *dials_made += 1;
        let (dial, post) = (*dials_made, outbox.return_address());
        match &mut self.state {
            State::Open(_, successor) => *successor = Successor::Dialling(dial),
            state => *state = State::Resolving(dial),
        }
        let answer = move |found| post(Command::Resolved { leader, dial, found });
        let (resolver, is_retry) = (&cx.jobs.workers().resolver, self.backoff.is_failing());
        peer::resolve(resolver, broker.guard.clone(), address.host_and_port(), is_retry, answer);
        Ok(())
    }

    pub fn resolved(&mut self, dial: u64, found: io::Result<Dialled>, broker: &Broker, poller: &Poller) {
        match (&mut self.state, found) {
            (State::Resolving(awaited), found) if *awaited == dial => {
                if let Err(error) = found.and_then(|dialled| self.connect(dialled, broker, poller)) {
                    self.state = State::Closed { until: self.back_off(&error, broker) };
                }
            }
            (State::Open(_, successor), Ok(dialled)) if matches!(*successor, Successor::Dialling(awaited) if awaited == dial) => {
                *successor = Successor::Ready(dialled)
            }
            _ => {}
        }
    }

    fn connect(&mut self, dialled: Dialled, broker: &Broker, poller: &Poller) -> io::Result<()> {
        let receive_buffer = broker.settings.replication.socket_receive_buffer_bytes;
        let connection = PeerConnection::dial(dialled, receive_buffer, Token::Leader(self.leader), poller)?;
        self.state = State::Open(Box::new(Session::new(connection)), Successor::None);
        Ok(())
    }
}
