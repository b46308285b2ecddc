//! Admin requests on their way to the active controller and back.
//!
//! A request is sent again when the controller changes or its link fails. Its answer is held until this
//! node's image has the change. Each client connection has at most one.

use std::collections::BTreeMap;

use super::envelope::ControlMessage;
use super::{Context, Effect, Millis, Outbox, Reply, Request};
use crate::protocol::{ApiError, ErrorCode};

/// How long a request waits for there to be a controller, and how long in all.
const ELECTION_MS: Millis = 5000;
const TOTAL_MS: Millis = 30_000;
const NO_QUORUM: &str =
    "the metadata quorum has no leader: most of its voters are stopped, or out of this broker's reach";

struct Pending {
    request: Request,
    since: Millis,
    was_sent: bool,
    /// With the index that this node's image must reach before the client gets it.
    reply: Option<(u64, Result<Reply, ApiError>)>,
}

#[derive(Default)]
pub(super) struct Requests {
    pending: BTreeMap<u64, Pending>,
    /// Those from this number on have yet to be sent, at `send_at` or later.
    unsent_from: u64,
    send_at: Millis,
}

impl Requests {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn add(&mut self, number: u64, request: Request, now: Millis) {
        assert!(
            number >= self.unsent_from && !self.pending.contains_key(&number),
            "request numbers must rise"
        );
        self.pending.insert(number, Pending { request, since: now, was_sent: false, reply: None });
    }

    pub fn handle_answer(&mut self, number: u64, index: u64, reply: Result<Reply, ApiError>) {
        if let Some(pending) = self.pending.get_mut(&number) {
            pending.reply.get_or_insert((index, reply));
        }
    }

    pub fn repeat_at(&mut self, time: Millis) {
        (self.unsent_from, self.send_at) = (0, time);
    }

    /// The requests that are due to the active controller.
    pub fn poll(&mut self, now: Millis) -> Vec<ControlMessage> {
        let mut messages = Vec::new();
        if now >= self.send_at {
            for (&number, pending) in self.pending.range_mut(self.unsent_from..) {
                (self.unsent_from, pending.was_sent) = (number + 1, true);
                if pending.reply.is_none() {
                    messages.push(ControlMessage::Ask { number, request: pending.request.clone() });
                }
            }
        }
        messages
    }

    /// Answers the requests whose change is in the image, and those that have timed out.
    pub fn answer(&mut self, cx: &Context, outbox: &mut Outbox) {
        let (timeout, cause) = match cx.controller {
            Some(_) => (TOTAL_MS, "the active controller has not answered"),
            None => (ELECTION_MS, NO_QUORUM),
        };
        let is_done = |_: &u64, it: &mut Pending| {
            it.reply.as_ref().is_some_and(|(index, _)| *index <= cx.image.index)
                || cx.now - it.since >= timeout
        };
        for (number, Pending { request, was_sent, reply, .. }) in self.pending.extract_if(.., is_done) {
            let may_change = was_sent && matches!(request, Request::Change { .. } | Request::SetVote { .. });
            let outlook = if may_change { "; the change may yet take effect" } else { "" };
            let late = || Err(ApiError::new(ErrorCode::RequestTimedOut, format!("{cause}{outlook}")));
            outbox.push(Effect::Answer(number, reply.map_or_else(late, |(_, reply)| reply)));
        }
    }

    /// Only for a single node, where a change that was not stored cannot take effect later.
    pub fn refuse_with_storage_error(&mut self) {
        let why = "the broker cannot write its metadata; see its log";
        for pending in self.pending.values_mut() {
            let reply = match pending.request {
                Request::Barrier => Ok(Reply::Done),
                _ => Err(ApiError::new(ErrorCode::KafkaStorageError, why)),
            };
            pending.reply.get_or_insert((0, reply));
        }
    }
}
