//! The fetch session on one connection to a leader. It has at most two requests in flight.

use std::io;

use bytes::Bytes;

use crate::broker::peer::PeerConnection;
use crate::broker::replica::Broker;
use crate::config::Settings;
use crate::protocol::ErrorCode;
use crate::protocol::replica_fetch::{PartitionFetch, ReplicaFetch, ReplicaReply};

/// What a reply may have beyond `replica.fetch.response.max.bytes` and the largest request: a first batch
/// that a coordinator or `compression.type` has made, and the partitions' headers.
const REPLY_SLACK: usize = 128 << 20;
/// The kernel tries a lost connection request again ever more rarely, so a new one is quicker.
const CONNECT_TIMEOUT_MS: i64 = 3000;

pub struct Session {
    pub connection: PeerConnection,
    /// How many requests have been made, and how many answered. A request's number is its correlation id.
    sent: u64,
    answered: u64,
    /// 0 until the leader has named it.
    id: i32,
    epoch: i32,
    /// Replies to requests before this one are of a session that is gone.
    first_request: u64,
    /// When the leader counts as silent, while a request is unanswered.
    deadline: i64,
}

pub enum Accepted {
    /// With the number of its request.
    ReplyTo(u64),
    /// The leader has moved the connection to another core, and has none of its fetches.
    SessionLost,
    Stale,
}

fn reply_timeout_ms(settings: &Settings) -> i64 {
    settings.replication.socket_timeout_ms + i64::from(settings.replication.fetch_wait_max_ms)
}

impl Session {
    pub fn new(connection: PeerConnection) -> Self {
        Self { connection, sent: 0, answered: 0, id: 0, epoch: 0, first_request: 0, deadline: i64::MAX }
    }

    pub fn has_fetched(&self) -> bool {
        self.sent > 0
    }

    pub fn deadline(&self) -> Option<i64> {
        (self.sent > self.answered).then_some(self.deadline)
    }

    /// The number of the next request, if one is to be sent. A second request ends the wait of the first, so a
    /// partition never waits for others' long poll.
    pub fn next_request(&self, has_partitions: bool) -> Option<u64> {
        let is_due = match (self.sent - self.answered, self.id != 0) {
            (0, true) => true,
            (0, false) | (1, true) => has_partitions,
            _ => false,
        };
        is_due.then_some(self.sent)
    }

    /// Without `is_last`, more partitions wait to be named.
    pub fn queue_fetch(&mut self, partitions: &[PartitionFetch], is_last: bool, broker: &Broker) {
        assert!(self.sent - self.answered < 2, "a session has at most two requests in flight");
        let (settings, now) = (&broker.settings.replication, broker.clock.steady_ms());
        ReplicaFetch {
            correlation_id: self.sent as i32,
            replica_id: broker.settings.node_id,
            broker_epoch: broker.catalog.broker_epoch.unwrap_or(-1),
            // The first reply has the session's id, which a second request needs.
            max_wait_ms: if is_last && self.id != 0 { settings.fetch_wait_max_ms } else { 0 },
            min_bytes: settings.fetch_min_bytes,
            max_bytes: settings.fetch_response_max_bytes,
            partition_max_bytes: settings.fetch_max_bytes,
            session_id: self.id,
            session_epoch: self.epoch,
            partitions,
        }
        .write(&mut self.connection.unsent);
        if self.sent == 0 {
            self.deadline = now + CONNECT_TIMEOUT_MS.min(settings.socket_timeout_ms);
        } else if self.sent == self.answered {
            self.deadline = now + reply_timeout_ms(&broker.settings);
        }
        (self.sent, self.epoch) = (self.sent + 1, self.epoch.checked_add(1).unwrap_or(1));
    }

    /// The next whole reply. `received` counts the bytes of this turn.
    pub fn next_frame(
        &mut self,
        scratch: &mut Vec<u8>,
        received: &mut usize,
        now: i64,
        settings: &Settings,
    ) -> io::Result<Option<Bytes>> {
        let asked_for = settings.replication.fetch_response_max_bytes as usize;
        let max_bytes = asked_for + settings.socket_request_max_bytes + REPLY_SLACK;
        let frame = self.connection.next_frame(scratch, max_bytes, received)?;
        if *received > 0 {
            self.deadline = now + reply_timeout_ms(settings);
        }
        if frame.is_none() && self.deadline().is_some_and(|deadline| now >= deadline) {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(frame)
    }

    pub fn accept(&mut self, reply: &ReplicaReply) -> io::Result<Accepted> {
        let request = self.answered;
        if request == self.sent || reply.correlation_id != request as i32 {
            return Err(io::Error::other("it sent a reply to no request"));
        }
        self.answered += 1;
        match ErrorCode::try_from_code(reply.error_code) {
            _ if request < self.first_request => Ok(Accepted::Stale),
            Some(ErrorCode::FetchSessionIdNotFound) if self.id != 0 => {
                (self.id, self.epoch, self.first_request) = (0, 0, self.sent);
                Ok(Accepted::SessionLost)
            }
            Some(code) => Err(io::Error::other(format!("it answers {code}"))),
            None if reply.session_id == 0 => Err(io::Error::other("it declines a fetch session")),
            None => {
                self.id = reply.session_id;
                Ok(Accepted::ReplyTo(request))
            }
        }
    }
}
