//! Tells a client that asked the wrong broker where the leader is, which spares it a Metadata request.

use super::HandlerContext;
use crate::cluster::metadata::Topic;
use crate::protocol::ErrorCode;
use crate::protocol::hint::{LeaderHint, LeaderHints, NodeEndpoint};

impl HandlerContext {
    /// The hint for a partition that was refused with `code`. The leader's address on the listener with this
    /// index goes into `hints`.
    pub(super) fn leader_hint<'a>(
        &'a self,
        code: ErrorCode,
        (topic, index): (Option<&Topic>, i32),
        listener: usize,
        hints: &mut LeaderHints<'a>,
    ) -> Option<LeaderHint> {
        let state = topic?.partition(index)?;
        let is_elsewhere = state.leader != self.settings.node_id;
        if !(code == ErrorCode::FencedLeaderEpoch || (code == ErrorCode::NotLeaderOrFollower && is_elsewhere))
        {
            return None;
        }
        let leader = self.newest.image.broker(state.leader)?;
        let address = leader.address(&self.settings.listeners[listener].name)?;
        hints.add(NodeEndpoint {
            id: leader.id,
            host: &address.host,
            port: address.port,
            rack: leader.profile.rack.as_deref(),
        });
        Some(LeaderHint { id: leader.id, epoch: state.leader_epoch })
    }
}
