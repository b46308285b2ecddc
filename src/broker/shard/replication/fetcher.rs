//! A core's fetches from its leaders, inside its own loop: dialling, the session, and dealing each reply
//! to its partitions.

use std::io;

use bytes::Bytes;

use super::backoff_ms;
use super::link::{Link, Session, State, Successor};
use crate::broker::catalog::Catalog;
use crate::broker::ids::Token;
use crate::broker::peer::{Dialled, PeerConnection};
use crate::broker::shard::{Command, Shard};
use crate::io::Poller;
use crate::protocol::ErrorCode;
use crate::protocol::replica_fetch::{ReplicaFetch, ReplicaReply};

/// A request with this many partitions stays under 64 KiB, and so never waits for the leader's memory.
const MAX_NAMED: usize = 1000;
/// What a reply may have beyond `replica.fetch.response.max.bytes` and the largest request: a first batch
/// that a coordinator or `compression.type` has made, and the partitions' headers.
const REPLY_SLACK: usize = 128 << 20;
/// The kernel tries a lost connection request again ever more rarely, so a new one is quicker.
const CONNECT_TIMEOUT_MS: i64 = 3000;
/// Errors that last this long are logged.
const QUIET_MS: i64 = 1000;

impl Shard {
    /// Deals the replies that have come to their partitions. Returns how many bytes were read.
    pub(in crate::broker::shard) fn receive_replies(&mut self) -> usize {
        let mut total = 0;
        self.each_link(|shard, leader| {
            let (settings, now, mut received) = (&shard.services.settings, shard.services.steady_ms(), 0);
            let max_bytes = settings.replication.fetch_response_max_bytes as usize
                + settings.socket_request_max_bytes
                + REPLY_SLACK;
            let patience =
                settings.replication.socket_timeout_ms + i64::from(settings.replication.fetch_wait_max_ms);
            loop {
                let links = &mut shard.services.links;
                let Some(Link { state: State::Open(session), .. }) = links.by_leader.get_mut(&leader) else {
                    return Ok(());
                };
                let frame = session.wire.next_frame(&mut links.scratch, max_bytes, &mut received)?;
                if received > 0 {
                    session.deadline = now + patience;
                }
                match frame {
                    Some(frame) => shard.take_reply(leader, &frame)?,
                    None if session.asked > session.answered && now >= session.deadline => {
                        return Err(io::ErrorKind::TimedOut.into());
                    }
                    None => {
                        total += received;
                        return Ok(());
                    }
                }
            }
        });
        total
    }

    /// Dials where that is due, and sends the fetches that may go.
    pub(in crate::broker::shard) fn send_fetches(&mut self, poller: &Poller) {
        self.services.links.by_leader.retain(|_, link| !link.members.is_empty());
        self.each_link(|shard, leader| {
            let now = shard.services.steady_ms();
            if matches!(shard.link(leader).state, State::Resting { until } if until <= now) {
                shard.dial(leader, poller)?;
            }
            shard.replace_if_expiring(leader, poller)?;
            while shard.link(leader).may_send(now) {
                shard.queue_fetch(leader, now);
            }
            if let State::Open(session) = &mut shard.link(leader).state {
                session.wire.flush()
            } else {
                Ok(())
            }
        });
    }

    /// A link for which `act` fails is closed, and dialled again after a pause.
    fn each_link(&mut self, mut act: impl FnMut(&mut Self, i32) -> io::Result<()>) {
        let mut from = 0;
        while let Some((&leader, _)) = self.services.links.by_leader.range(from..).next() {
            if let Err(error) = act(self, leader) {
                self.link_failed(leader, &error);
            }
            let Some(next) = leader.checked_add(1) else { return };
            from = next;
        }
    }

    fn link(&mut self, leader: i32) -> &mut Link {
        self.services.links.by_leader.get_mut(&leader).expect("a link goes only between turns")
    }

    fn link_failed(&mut self, leader: i32, error: &io::Error) {
        let (now, most) = (self.services.steady_ms(), self.services.settings.replication.fetch_backoff_ms);
        let link = self.link(leader);
        let failing_for = now - *link.failing_since.get_or_insert(now);
        if failing_for >= QUIET_MS && !std::mem::replace(&mut link.has_complained, true) {
            tracing::warn!(target: "spool::repeated", "cannot fetch from broker {leader}: {error}; trying again");
        }
        self.close_link(leader, now + backoff_ms(failing_for, most));
    }

    fn close_link(&mut self, leader: i32, until: i64) {
        if matches!(std::mem::replace(&mut self.link(leader).state, State::Resting { until }), State::Open(session) if session.asked > 0)
        {
            self.ask_all_again(leader);
        }
    }

    fn ask_all_again(&mut self, leader: i32) {
        for key in self.link(leader).members.values().copied().collect::<Vec<_>>() {
            self.with_replica(key, |replica, _| replica.following.ask_again());
        }
    }

    /// A fetch carries this broker's epoch, and a leader that has registered again may be elsewhere.
    pub(super) fn redial_changed_leaders(&mut self, before: &Catalog) {
        let catalog = self.services.catalog.clone();
        self.each_link(|shard, leader| {
            let epochs = |catalog: &Catalog| {
                (catalog.broker_epoch, catalog.image.broker(leader).map(|broker| broker.epoch))
            };
            if epochs(before) != epochs(&catalog) {
                shard.link(leader).failing_since = None;
                shard.close_link(leader, 0);
            }
            Ok(())
        });
    }

    fn dial(&mut self, leader: i32, poller: &Poller) -> io::Result<()> {
        let address =
            self.services.catalog.image.broker(leader).and_then(|broker| broker.profile.addresses.first());
        let address = address.ok_or_else(|| io::Error::other("it has no address"))?;
        if let Some(dialled) = Dialled::at_once(address, &self.services.guard) {
            return self.connect(leader, dialled, poller);
        }
        self.services.links.dials_made += 1;
        let (name, dial) = (address.host_and_port(), self.services.links.dials_made);

        let is_retry = self.link(leader).failing_since.is_some();
        match &mut self.link(leader).state {
            State::Open(session) => session.successor = Successor::Dialling(dial),
            state => *state = State::Resolving(dial),
        }
        self.services.resolve(name, is_retry, move |found| Command::Resolved { leader, dial, found });
        Ok(())
    }

    /// The old connection goes on fetching until the new one has logged in.
    fn replace_if_expiring(&mut self, leader: i32, poller: &Poller) -> io::Result<()> {
        let State::Open(session) = &mut self.link(leader).state else { return Ok(()) };
        if !session.wire.is_expiring() {
            return Ok(());
        }
        match std::mem::replace(&mut session.successor, Successor::None) {
            Successor::None => self.dial(leader, poller),
            Successor::Ready(dialled) if !session.wire.is_mid_frame() => {
                self.close_link(leader, 0);
                self.connect(leader, dialled, poller)
            }
            awaited => {
                session.successor = awaited;
                Ok(())
            }
        }
    }

    pub(in crate::broker::shard) fn resolved(
        &mut self,
        leader: i32,
        dial: u64,
        found: io::Result<Dialled>,
        poller: &Poller,
    ) {
        match (self.services.links.by_leader.get_mut(&leader).map(|link| &mut link.state), found) {
            (Some(State::Resolving(awaited)), found) if *awaited == dial => {
                if let Err(error) = found.and_then(|address| self.connect(leader, address, poller)) {
                    self.link_failed(leader, &error);
                }
            }
            (Some(State::Open(session)), Ok(dialled)) if matches!(session.successor, Successor::Dialling(awaited) if awaited == dial) => {
                session.successor = Successor::Ready(dialled)
            }
            _ => {}
        }
    }

    fn connect(&mut self, leader: i32, address: Dialled, poller: &Poller) -> io::Result<()> {
        let wire = PeerConnection::dial(
            address,
            self.services.settings.replication.socket_receive_buffer_bytes,
            Token::Leader(leader),
            poller,
        )?;
        self.link(leader).state = State::Open(Box::new(Session::new(wire)));
        Ok(())
    }

    fn queue_fetch(&mut self, leader: i32, now: i64) {
        let services = &mut self.services;
        let Some(Link { state: State::Open(session), listed, .. }) =
            services.links.by_leader.get_mut(&leader)
        else {
            unreachable!("only an open link may send")
        };
        let named = listed.drain(..listed.len().min(MAX_NAMED));
        let mut partitions: Vec<_> =
            named.filter_map(|key| self.replicas.get_mut(&key)?.ask(leader, session.asked)).collect();
        partitions.sort_unstable_by_key(|asked| asked.partition);
        let settings = &services.settings.replication;
        // The first reply has the session's id, which a second request needs.
        let may_wait = listed.is_empty() && session.session_id != 0;
        ReplicaFetch {
            correlation_id: session.asked as i32,
            replica_id: services.settings.node_id,
            broker_epoch: services.catalog.broker_epoch.unwrap_or(-1),
            max_wait_ms: if may_wait { settings.fetch_wait_max_ms } else { 0 },
            min_bytes: settings.fetch_min_bytes,
            max_bytes: settings.fetch_response_max_bytes,
            partition_max_bytes: settings.fetch_max_bytes,
            session_id: session.session_id,
            session_epoch: session.session_epoch,
            partitions: &partitions,
        }
        .write(&mut session.wire.unsent);
        if session.asked == 0 {
            session.deadline = now + CONNECT_TIMEOUT_MS.min(settings.socket_timeout_ms);
        } else if session.asked == session.answered {
            session.deadline = now + settings.socket_timeout_ms + i64::from(settings.fetch_wait_max_ms);
        }
        (session.asked, session.session_epoch) =
            (session.asked + 1, session.session_epoch.checked_add(1).unwrap_or(1));
    }

    fn take_reply(&mut self, leader: i32, frame: &Bytes) -> io::Result<()> {
        let (reply, now) = (ReplicaReply::parse(frame).map_err(io::Error::other)?, self.services.steady_ms());
        let link = self.link(leader);
        let State::Open(session) = &mut link.state else { unreachable!("only an open link has replies") };
        let request = session.answered;
        if request == session.asked || reply.correlation_id != request as i32 {
            return Err(io::Error::other("it sent a reply to no request"));
        }
        session.answered += 1;
        match ErrorCode::try_from_code(reply.error_code) {
            _ if request < session.session_from => return Ok(()),
            // The leader has moved the connection to another core.
            Some(ErrorCode::FetchSessionIdNotFound) if session.session_id != 0 => {
                (session.session_id, session.session_epoch, session.session_from) = (0, 0, session.asked);
                self.ask_all_again(leader);
                return Ok(());
            }
            Some(code) => return Err(io::Error::other(format!("it answers {code}"))),
            None if reply.session_id == 0 => return Err(io::Error::other("it declines a fetch session")),
            None => session.session_id = reply.session_id,
        }
        (link.failing_since, link.has_complained) = (None, false);
        let holder = (request, link.note_reply(now));
        let outcome = reply.each_partition(|told| {
            if let Some(&key) = self.link(leader).members.get(&told.partition) {
                self.with_replica(key, |replica, services| replica.told(told, frame, &holder, services));
            }
        });
        outcome.map_err(io::Error::other)
    }
}
