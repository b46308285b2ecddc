//! The marker channel's connections to other brokers.
//!
//! A connection has one frame in flight, with all the requests that waited. There are a few to each broker, so that a
//! partition whose followers are slow does not hold up the others.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use super::request::{Api, Outcome, Request};
use crate::broker::coordinator::context::Context;
use crate::broker::ids::Token;
use crate::broker::peer::{Dialled, PeerConnection};
use crate::cluster::metadata::{Address, Image};
use crate::io::{Poller, Readiness};
use crate::protocol::ErrorCode;

const MAX_PER_BROKER: usize = 4;
/// A frame takes no further request at this size, and so never waits for the other broker's memory.
const REQUEST_BYTES: usize = 24 << 10;
const MAX_REPLY_BYTES: usize = 1 << 20;
/// Longer than a marker waits for its followers.
const TIMEOUT_MS: i64 = 8000;

struct Connection {
    broker: i32,
    /// That of the registration whose address was dialled.
    broker_epoch: i64,
    api: Api,
    /// `None` while the broker's name is looked up.
    peer: Option<io::Result<PeerConnection>>,
    unsent: Vec<u8>,
    /// The numbers of the requests in flight, and when they count as lost.
    in_flight: Vec<u64>,
    deadline: i64,
}

#[derive(Default)]
pub struct Connections {
    open: BTreeMap<u64, Connection>,
    connections_made: u64,
    waiting: BTreeMap<(i32, Api), VecDeque<u64>>,
    scratch: Vec<u8>,
    /// The last frame got no reply.
    has_failed: bool,
}

impl Connections {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.waiting.is_empty()
    }

    pub fn has_work(&self) -> bool {
        self.open.values().any(|conn| {
            conn.peer.as_ref().is_some_and(|peer| peer.as_ref().map_or(true, PeerConnection::is_readable))
        })
    }

    pub fn next_wake(&self) -> Option<i64> {
        self.open.values().filter(|conn| !conn.in_flight.is_empty()).map(|conn| conn.deadline).min()
    }

    pub fn queue(&mut self, broker: i32, api: Api, number: u64) {
        self.waiting.entry((broker, api)).or_default().push_back(number);
    }

    pub fn note_readiness(&mut self, number: u64, ready: Readiness) {
        if let Some(Connection { peer: Some(Ok(peer)), .. }) = self.open.get_mut(&number) {
            peer.note_readiness(ready);
        }
    }

    pub fn resolved(&mut self, number: u64, found: io::Result<Dialled>, poller: &Poller) {
        if let Some(conn) = self.open.get_mut(&number) {
            conn.peer = Some(found.and_then(|address| {
                PeerConnection::dial(address, None, Token::MarkerChannel(number), poller)
            }));
        }
    }

    /// The replies that have come, and errors for the requests of connections that have failed.
    pub fn receive(&mut self, image: &Image, now: i64) -> Vec<(u64, Outcome)> {
        let mut outcomes = Vec::new();
        self.open.retain(|_, conn| {
            let is_wanted = image
                .broker(conn.broker)
                .is_some_and(|broker| broker.epoch == conn.broker_epoch && !broker.fenced);
            let reply = match &mut conn.peer {
                _ if !is_wanted || (!conn.in_flight.is_empty() && now >= conn.deadline) => None,
                None => return true,
                Some(Err(_)) => None,
                Some(Ok(peer)) => match peer.next_frame(&mut self.scratch, MAX_REPLY_BYTES, &mut 0) {
                    Ok(None) => return true,
                    frame => frame
                        .ok()
                        .flatten()
                        .and_then(|frame| conn.api.read_reply(&frame, conn.in_flight.len()).ok()),
                },
            };
            self.has_failed = reply.is_none() && !conn.in_flight.is_empty();
            let is_open = reply.is_some() && !conn.in_flight.is_empty();
            let replies =
                reply.into_iter().flatten().chain(std::iter::repeat(Err(ErrorCode::NetworkException)));
            outcomes.extend(conn.in_flight.drain(..).zip(replies));
            is_open
        });
        outcomes
    }

    /// Puts waiting requests on the connections that are free, and opens more. Returns those that cannot be sent.
    pub fn send<'a>(
        &mut self,
        request: impl Fn(u64) -> Option<&'a Request>,
        poller: &Poller,
        cx: &Context,
    ) -> Vec<u64> {
        let is_expiring = |conn: &Connection| matches!(&conn.peer, Some(Ok(peer)) if peer.is_expiring());
        self.open.retain(|_, conn| !conn.in_flight.is_empty() || !is_expiring(conn));
        let (mut failed, mut waiting) = (Vec::new(), std::mem::take(&mut self.waiting));
        waiting.retain(|&(broker, api), queue| {
            let running = cx.catalog().image.broker(broker).filter(|broker| !broker.fenced);
            let Some((address, epoch)) =
                running.and_then(|broker| Some((broker.profile.addresses.first()?, broker.epoch)))
            else {
                failed.extend(queue.drain(..));
                return false;
            };
            while !queue.is_empty()
                && let Some(conn) = self.find_idle((broker, epoch), api, address, poller, cx)
            {
                let mut entries = Vec::new();
                while entries.len() < REQUEST_BYTES
                    && let Some(number) = queue.pop_front()
                {
                    if let Some(request) = request(number) {
                        request.write(&mut entries);
                        conn.in_flight.push(number);
                    }
                }
                if !conn.in_flight.is_empty() {
                    api.write_request(&entries, conn.in_flight.len(), &mut conn.unsent);
                    conn.deadline = cx.now().steady_ms + TIMEOUT_MS;
                }
            }
            !queue.is_empty()
        });
        self.waiting = waiting;
        for conn in self.open.values_mut() {
            let Some(Ok(peer)) = &mut conn.peer else { continue };
            peer.unsent.append(&mut conn.unsent);
            if let Err(error) = peer.flush() {
                conn.peer = Some(Err(error));
            }
        }
        failed
    }

    fn find_idle(
        &mut self,
        (broker, broker_epoch): (i32, i64),
        api: Api,
        address: &Address,
        poller: &Poller,
        cx: &Context,
    ) -> Option<&mut Connection> {
        let ours = || self.open.iter().filter(|(_, conn)| (conn.broker, conn.api) == (broker, api));
        if let Some((&number, _)) = ours().find(|(_, conn)| conn.in_flight.is_empty()) {
            return self.open.get_mut(&number);
        }
        if ours().count() >= MAX_PER_BROKER {
            return None;
        }
        self.connections_made += 1;
        let (number, (unsent, in_flight)) = (self.connections_made, Default::default());
        self.open.insert(
            number,
            Connection { broker, broker_epoch, api, peer: None, unsent, in_flight, deadline: 0 },
        );
        if let Some(dialled) = cx.dial(number, address, self.has_failed) {
            self.resolved(number, Ok(dialled), poller);
        }
        self.open.get_mut(&number)
    }
}
