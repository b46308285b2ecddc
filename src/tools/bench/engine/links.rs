//! The connections of one thread's clients of one kind, and what such clients have to do for their worker.
//!
//! A link is one client's connection to one broker. Its number is `broker * clients + client`.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use kafka_protocol::protocol::Request;
use rustix::event::epoll::EventFlags;

use super::shared::{Clock, Routing, Shared};
use super::socket::Socket;
use super::tally::Tally;
use crate::client;
use crate::protocol::frame::decode_reply;
use crate::tools::bench::result::Check;
use crate::tools::bench::{Result, fail};

/// One thread's clients of one kind.
pub trait Role: Send {
    /// What they do, for messages.
    fn activity(&self) -> &'static str;
    fn clients(&self) -> usize;
    /// Takes fresh routing. Afterwards each link to a live broker that is [`Self::needed`] is connected, and ready.
    fn route(&mut self, routing: &Routing);
    fn needed(&self, broker: usize, client: usize) -> bool;
    /// Sends what it can. Returns when to call again, if that matters to within a few milliseconds.
    fn send(&mut self, links: &mut Links, clock: &Clock, tally: &mut Tally) -> Result<Option<u64>>;
    /// `reply` begins with its correlation id. The link is ready afterwards.
    fn take_reply(&mut self, link: usize, reply: &[u8], now: u64, tally: &mut Tally) -> Result<()>;
    /// The link has closed, and its requests will get no reply.
    fn lose(&mut self, link: usize);
    fn is_finished(&self, now: u64, tally: &Tally) -> bool;

    /// `None` for clients that have nothing to do before the load begins, and otherwise whether they have done it.
    fn is_prepared(&self) -> Option<bool> {
        None
    }

    /// When it last sent a request that was due at a set time.
    fn last_paced_send(&self) -> u64 {
        0
    }

    /// The counts of the check, for all that it read. The ledger must be complete.
    fn settle(&mut self) -> Check {
        Check::default()
    }
}

pub fn decode<R: Request>(reply: &[u8], version: i16) -> Result<R::Response> {
    let correlation_id = reply.first_chunk().map_or(0, |id| i32::from_be_bytes(*id));
    decode_reply::<R>(Bytes::copy_from_slice(reply), version, correlation_id)
        .or_else(|what| fail!("the broker sent {what}"))
}

#[derive(Default)]
struct Link {
    socket: Option<Socket>,
    is_ready: bool,
}

pub struct Links<'a> {
    shared: &'a Shared<'a>,
    epoll: Arc<OwnedFd>,
    /// What each link's epoll token has above its number.
    token: u64,
    activity: &'static str,
    all: Vec<Link>,
    /// The links on which something has changed, so that a turn need not look at the others.
    ready: VecDeque<usize>,
    /// The links that have closed, and whose role has not been told.
    lost: Vec<usize>,
}

impl<'a> Links<'a> {
    pub fn new(shared: &'a Shared<'a>, epoll: &Arc<OwnedFd>, token: u64, activity: &'static str) -> Self {
        let (all, ready, lost) = Default::default();
        Self { shared, epoll: Arc::clone(epoll), token, activity, all, ready, lost }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// A broker that cannot be reached does not keep the others from being connected.
    pub fn connect(&mut self, role: &mut dyn Role, routing: &Routing) -> Result<(), client::Error> {
        let (clients, mut outcome) = (role.clients(), Ok(()));
        self.all.resize_with(routing.brokers.len() * clients, Link::default);
        for broker in (0..routing.brokers.len()).filter(|broker| routing.is_fenced(*broker)) {
            for link in broker * clients..(broker + 1) * clients {
                self.close(link, &io::Error::other("the cluster has fenced the broker"));
            }
        }
        self.tell_of_losses(role);
        role.route(routing);
        for (broker, address) in routing.brokers.iter().enumerate().filter(|(at, _)| !routing.is_fenced(*at))
        {
            for link in
                (0..clients).filter(|client| role.needed(broker, *client)).map(|at| broker * clients + at)
            {
                if self.all[link].socket.is_none() {
                    let profile = &self.shared.plan.target.profile;
                    match Socket::open(address, profile, &self.epoll, self.token | link as u64) {
                        Ok(socket) => self.all[link].socket = Some(socket),
                        Err(error) => {
                            outcome = Err(error);
                            break;
                        }
                    }
                }
                self.wake(link);
            }
        }
        outcome
    }

    pub fn handle(
        &mut self,
        role: &mut dyn Role,
        link: usize,
        events: EventFlags,
        clock: &Clock,
        tally: &mut Tally,
    ) -> Result<()> {
        if events.contains(EventFlags::OUT) {
            self.flush(link);
        }
        self.wake(link);
        let Some(socket) = self.all[link].socket.as_mut().filter(|_| events != EventFlags::OUT) else {
            return Ok(());
        };
        if let Err(error) = socket.receive() {
            self.close(link, &error);
            return Ok(());
        }
        let now = clock.now();
        while let Some(reply) = socket.next_reply()? {
            role.take_reply(link, reply, now, tally)?;
        }
        Ok(())
    }

    pub fn tell_of_losses(&mut self, role: &mut dyn Role) {
        self.lost.drain(..).for_each(|link| role.lose(link));
    }

    pub fn wake(&mut self, link: usize) {
        if !std::mem::replace(&mut self.all[link].is_ready, true) {
            self.ready.push_back(link);
        }
    }

    pub fn wake_all(&mut self) {
        (0..self.len()).for_each(|link| self.wake(link));
    }

    pub fn ready_count(&self) -> usize {
        self.ready.len()
    }

    pub fn next_ready(&mut self) -> Option<usize> {
        self.ready.pop_front().inspect(|link| self.all[*link].is_ready = false)
    }

    /// The link's socket, if it takes another request.
    pub fn with_room(&mut self, link: usize, max_in_flight: u32) -> Option<&mut Socket> {
        let has_room = self.all[link].socket.as_mut()?.has_room(max_in_flight);
        let has_room = has_room.inspect_err(|error| self.close(link, error)).unwrap_or(false);
        self.all[link].socket.as_mut().filter(|_| has_room)
    }

    pub fn flush(&mut self, link: usize) {
        if let Some(Err(error)) = self.all[link].socket.as_mut().map(Socket::flush) {
            self.close(link, &error);
        }
    }

    pub fn are_idle(&self) -> bool {
        self.lost.is_empty() && self.all.iter().filter_map(|link| link.socket.as_ref()).all(Socket::is_idle)
    }

    fn close(&mut self, link: usize, cause: &io::Error) {
        if self.all[link].socket.take().is_some() {
            self.lost.push(link);
            self.shared.interruptions.fetch_add(1, Relaxed);
            self.shared.report_trouble(format!("{}: {cause}", self.activity));
        }
    }
}

/// Connections that only stay open.
pub struct Idle {
    pub count: usize,
}

impl Role for Idle {
    fn activity(&self) -> &'static str {
        "idling"
    }

    fn clients(&self) -> usize {
        self.count
    }

    fn route(&mut self, _: &Routing) {}

    fn needed(&self, _: usize, _: usize) -> bool {
        true
    }

    fn send(&mut self, _: &mut Links, _: &Clock, _: &mut Tally) -> Result<Option<u64>> {
        Ok(None)
    }

    fn take_reply(&mut self, _: usize, _: &[u8], _: u64, _: &mut Tally) -> Result<()> {
        unreachable!("a socket refuses a reply to no request")
    }

    fn lose(&mut self, _: usize) {}

    fn is_finished(&self, _: u64, _: &Tally) -> bool {
        true
    }
}
