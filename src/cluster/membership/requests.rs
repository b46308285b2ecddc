//! Admin requests on their way to the active controller and back.
//!
//! A request is sent again when the controller changes or its link fails. Its answer is held until this
//! node's image has the change. Each client connection has at most one.

use std::collections::BTreeMap;

use super::envelope::ControlMessage;
use super::{Effect, Millis, Node, Reply, Request};
use crate::protocol::{ApiError, ErrorCode};

/// How long a request waits for there to be a controller, and how long in all.
const ELECTION_MS: Millis = 5000;
const TOTAL_MS: Millis = 30_000;
/// The pause after a link has failed.
const REDIAL_MS: Millis = 100;

struct Asked {
    request: Request,
    since: Millis,
    has_left: bool,
    /// With the entry that it waits for.
    reply: Option<(u64, Result<Reply, ApiError>)>,
}

#[derive(Default)]
pub(super) struct Requests {
    asked: BTreeMap<u64, Asked>,
    /// Those from this number on have yet to be sent, at `send_at` or later.
    unsent_from: u64,
    send_at: Millis,
}

impl Requests {
    pub fn is_empty(&self) -> bool {
        self.asked.is_empty()
    }

    /// Numbers must rise.
    pub fn add(&mut self, number: u64, request: Request, now: Millis) {
        self.asked.insert(number, Asked { request, since: now, has_left: false, reply: None });
    }

    pub fn answered(&mut self, number: u64, index: u64, reply: Result<Reply, ApiError>) {
        if let Some(asked) = self.asked.get_mut(&number) {
            asked.reply.get_or_insert((index, reply));
        }
    }

    pub fn repeat_all(&mut self) {
        (self.unsent_from, self.send_at) = (0, 0);
    }

    pub fn repeat_later(&mut self, now: Millis) {
        (self.unsent_from, self.send_at) = (0, now + REDIAL_MS);
    }
}

impl Node {
    pub(super) fn pass_requests_on(&mut self) {
        if self.controller.is_none() || self.now < self.requests.send_at {
            return;
        }
        let mut messages = Vec::new();
        for (&number, asked) in self.requests.asked.range_mut(self.requests.unsent_from..) {
            (self.requests.unsent_from, asked.has_left) = (number + 1, true);
            messages.extend(
                asked.reply.is_none().then(|| ControlMessage::Ask { number, request: asked.request.clone() }),
            );
        }
        messages.into_iter().for_each(|message| self.tell_controller(message));
    }

    pub(super) fn answer_requests(&mut self) {
        let patience = if self.controller.is_some() { TOTAL_MS } else { ELECTION_MS };
        let is_here =
            |asked: &Asked| asked.reply.as_ref().is_some_and(|(index, _)| *index <= self.image.index);
        for (number, asked) in self
            .requests
            .asked
            .extract_if(.., |_, asked| is_here(asked) || self.now - asked.since >= patience)
        {
            let cause = match self.controller {
                Some(_) => "the active controller has not answered",
                None => {
                    "the metadata quorum has no leader: most of its voters are stopped, or out of this broker's reach"
                }
            };
            let may_change =
                asked.has_left && matches!(asked.request, Request::Change { .. } | Request::SetVote { .. });
            let outlook = if may_change { "; the change may yet take effect" } else { "" };
            let late = || Err(ApiError::new(ErrorCode::RequestTimedOut, format!("{cause}{outlook}")));
            self.effects.push(Effect::Answer(number, asked.reply.map_or_else(late, |(_, reply)| reply)));
        }
    }

    /// Only for a node that stands alone, where what was not stored has not happened.
    pub(super) fn refuse_requests_for_want_of_a_disk(&mut self) {
        for asked in self.requests.asked.values_mut() {
            let refusal = ApiError::new(
                ErrorCode::KafkaStorageError,
                "the broker cannot write its metadata; see its log",
            );
            asked.reply.get_or_insert((
                0,
                if matches!(asked.request, Request::Barrier) { Ok(Reply::Done) } else { Err(refusal) },
            ));
        }
    }
}
