//! Re-authentication (KIP-368) on the acceptor's thread: it handles the SASL frames that shards pass to it.

use std::collections::VecDeque;

use crate::security::sasl::{Mechanisms, Verdict};
use crate::security::{Guard, ReauthReply, ReauthRequest, Users};

/// After this many frames, new connections have their turn.
const FRAMES_AT_ONCE: usize = 32;

#[derive(Default)]
pub struct Reauthenticator {
    /// In the order of their arrival, and so of the JWKS fetches that they wait for.
    awaiting_keys: VecDeque<ReauthRequest>,
}

impl Reauthenticator {
    /// Returns whether it has more to do at once.
    pub fn work(&mut self, guard: &Guard, mechanisms: &Mechanisms, users: &Users) -> bool {
        for _ in 0..FRAMES_AT_ONCE {
            let resumed =
                self.awaiting_keys.pop_front_if(|request| !request.exchange.awaits_keys(mechanisms));
            let Some(mut request) = resumed.or_else(|| guard.reauths.pop()) else { return false };
            let (frame, verdict) = request.exchange.handle(&request.frame, mechanisms, users);
            match &verdict {
                Verdict::AwaitKeys => {
                    self.awaiting_keys.push_back(request);
                    continue;
                }
                Verdict::Continue => {}
                Verdict::Admit(..) => guard.metrics.reauthentications.add(1),
                Verdict::Refuse(why) => guard.note_failure(request.peer, why),
            }
            (request.answer)(ReauthReply { exchange: request.exchange, frame, verdict });
        }
        true
    }
}
