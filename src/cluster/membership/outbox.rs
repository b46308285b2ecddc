//! Collects a node's effects, and puts its messages into envelopes. A message to the node itself stays here.

use std::collections::VecDeque;

use uuid::Uuid;

use super::context::Context;
use super::envelope::{Body, ControlMessage, Envelope};
use super::{Effect, Route};

/// Every call of `Node::advance` empties it.
#[derive(Default)]
pub(super) struct Outbox {
    effects: Vec<Effect>,
    to_self: VecDeque<ControlMessage>,
}

impl Outbox {
    pub fn push(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    /// Only the incarnation `answers` takes the message, or any if that is nil.
    pub fn send(&mut self, route: Route, answers: Uuid, body: Body, cx: &Context) {
        let (cluster_id, founding) = (cx.claimed_cluster_id(), cx.founding());
        let envelope = Envelope { cluster_id, founding, sender: cx.me, answers, body };
        self.push(Effect::Send(route, envelope.into()));
    }

    pub fn send_to_self(&mut self, message: ControlMessage) {
        self.to_self.push_back(message);
    }

    pub fn next_to_self(&mut self) -> Option<ControlMessage> {
        self.to_self.pop_front()
    }

    pub fn cancel_writes(&mut self) {
        self.effects.retain(|effect| !matches!(effect, Effect::Write(_)));
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }
}
