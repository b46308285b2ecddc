//! SASL sessions that expire, and reauthentication on the same connection (KIP-368).
//!
//! The shard hands each frame of the new login to its listener's thread, and gets the reply and the verdict back.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use bytes::Bytes;
use crossbeam::queue::SegQueue;

use super::sasl::{Exchange, Verdict};
use crate::config::Mechanism;
use crate::io::clock::Instant;
use crate::io::net::EventFd;

#[derive(Clone, Copy, Debug)]
pub struct Session {
    pub mechanism: Mechanism,
    /// From then on, any request but those of a new login closes the connection.
    pub end: Instant,
}

/// One frame of a new login.
pub struct ReauthRequest {
    pub exchange: Exchange,
    pub frame: Bytes,
    pub peer: SocketAddr,
    pub answer: Box<dyn FnOnce(ReauthReply) + Send>,
}

pub struct ReauthReply {
    pub exchange: Exchange,
    pub frame: Vec<u8>,
    pub verdict: Verdict,
}

/// A connection has one request here at most, which bounds it.
pub struct ReauthQueue {
    requests: SegQueue<ReauthRequest>,
    event: EventFd,
}

impl ReauthQueue {
    pub fn new() -> io::Result<Self> {
        Ok(Self { requests: SegQueue::new(), event: EventFd::new()? })
    }

    /// Never waits.
    pub fn push(&self, request: ReauthRequest) {
        self.requests.push(request);
        self.wake();
    }

    pub fn pop(&self) -> Option<ReauthRequest> {
        self.requests.pop()
    }

    /// Wakes the listener's thread.
    pub(super) fn wake(&self) {
        self.event.notify();
    }
}

impl AsFd for ReauthQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
