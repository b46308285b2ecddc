//! What a node does once a leader has shown that its log lacks entries which it had acknowledged, as after a restore.
//!
//! Those entries may have been committed on the strength of its acknowledgement, so its vote could elect a node
//! that lacks them. Until it has them again it does not campaign, and votes only for that leader, which has them all.

use raft::eraftpb::{Message, MessageType};

use super::Store;

pub(super) struct Rollback {
    leader: u64,
    /// The highest entry that a leader has called committed.
    committed: u64,
}

impl Rollback {
    pub fn shown_by(heartbeat: &Message) -> Self {
        Self { leader: heartbeat.from, committed: heartbeat.commit }
    }

    /// Returns whether Raft may see the message.
    pub fn admit(&mut self, message: &Message) -> bool {
        match message.msg_type {
            MessageType::MsgRequestVote | MessageType::MsgRequestPreVote => message.from == self.leader,
            MessageType::MsgRequestVoteResponse
            | MessageType::MsgRequestPreVoteResponse
            | MessageType::MsgTimeoutNow => false,
            // A heartbeat tells only of what this node had acknowledged, and an append of all that is committed.
            MessageType::MsgAppend => {
                self.committed = self.committed.max(message.commit);
                true
            }
            _ => true,
        }
    }

    /// A leader knows all that is committed only once it has committed in its own term.
    pub fn is_recovered(&self, store: &Store, term: u64) -> bool {
        store.image().index >= self.committed && store.applied_term() == term
    }
}
