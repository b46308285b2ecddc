//! Keeps a node from following a leader that lacks what the node knows to be committed.
//!
//! Raft rules that out only while the voters keep their disks. One that is wiped or restored from a backup uses
//! indexes and terms again, and Raft would join its entries to the node's. So a leader's entries are compared with
//! the committed ones, and a leader that no other voter has elected is followed only after its snapshot has
//! shown all that the node has. That takes no record or message of its own, and so holds at every feature level.

use raft::eraftpb::{Message, MessageType};

use super::Store;
use super::frame::records_of;
use crate::cluster::metadata::Image;

#[derive(Default)]
pub(super) struct DivergenceCheck {
    /// The leader, and its term, whose log is known to extend this one.
    proven: Option<(u64, u64)>,
    /// The leader that has failed the check, and what it lacked. It is kept, since later entries may hide that.
    diverged: Option<(u64, String)>,
}

pub(super) enum Verdict<'a> {
    Follow,
    AskForSnapshot,
    /// With what the leader lacks.
    Refuse(&'a str),
}

impl DivergenceCheck {
    pub fn forget(&mut self, member: u64) {
        self.proven.take_if(|(leader, _)| *leader == member);
        self.diverged.take_if(|(leader, _)| *leader == member);
    }

    pub fn trusts(&self, leader: u64, term: u64, image: &Image) -> bool {
        let is_elected_by_others = image.member(leader).is_some() && image.voters().nth(1).is_some();
        self.lack_of(leader).is_none()
            && (image.index == 0 || self.proven == Some((leader, term)) || is_elected_by_others)
    }

    fn lack_of(&self, member: u64) -> Option<&str> {
        self.diverged.as_ref().filter(|(leader, _)| *leader == member).map(|(_, missing)| missing.as_str())
    }

    /// Judges a message of the node's term or a later one. `snapshot` is the image in it, if it has one.
    pub fn check(&mut self, message: &Message, snapshot: Option<&Image>, store: &Store) -> Verdict<'_> {
        let (leader, term, own) = (message.from, message.term, &**store.image());
        let is_trusted = self.trusts(leader, term, own);
        let missing = match (message.msg_type, snapshot) {
            // A heartbeat commits only what this node has acknowledged to that leader, so it has passed before.
            (MessageType::MsgHeartbeat, _) if message.commit > 0 => {
                (self.proven, self.diverged) = (Some((leader, term)), None);
                None
            }
            (MessageType::MsgHeartbeat, _) => None,
            (MessageType::MsgAppend, _) => {
                // Trust lasts for the term, also if these entries leave the leader as the only voter.
                if is_trusted {
                    self.proven = Some((leader, term));
                }
                first_conflict(message, store).map(|index| format!("the committed entry {index}"))
            }
            (_, Some(theirs)) => {
                // One of several voters has applied all that is committed only once it has committed in its own term.
                let may_lag =
                    theirs.voters().nth(1).is_some() && message.get_snapshot().get_metadata().term < term;
                let is_only_late = theirs.index < own.index && (is_trusted || may_lag);
                self.proven = Some((leader, term));
                if is_only_late { None } else { first_missing(own, theirs) }
            }
            _ => return Verdict::Follow,
        };
        if let Some(missing) = missing {
            (self.proven, self.diverged) = (None, Some((leader, missing)));
        }
        match self.lack_of(leader) {
            Some(missing) => Verdict::Refuse(missing),
            None if message.msg_type == MessageType::MsgAppend && !is_trusted => Verdict::AskForSnapshot,
            None => Verdict::Follow,
        }
    }
}

fn first_conflict(append: &Message, store: &Store) -> Option<u64> {
    let has_other_term = |index: u64, term: u64| {
        index <= store.image().index
            && (term > store.applied_term() || raft::Storage::term(store, index).is_ok_and(|own| own != term))
    };
    if has_other_term(append.index, append.log_term) {
        return Some(append.index);
    }
    let mut committed = append.entries.iter().take_while(|entry| entry.index <= store.image().index);
    let conflict = committed.find(|entry| {
        has_other_term(entry.index, entry.term)
            || store.entry(entry.index).is_some_and(|own| records_of(own) != records_of(entry))
    });
    conflict.map(|entry| entry.index)
}

/// Something in `own` that no later entry could have taken out, and that `theirs` lacks.
fn first_missing(own: &Image, theirs: &Image) -> Option<String> {
    for topic in own.topics() {
        let Some(other) = theirs.topic_by_id(topic.id) else {
            if theirs.may_have_forgotten_deletions() || theirs.was_deleted(topic.id) {
                continue;
            }
            return Some(format!("topic {}", topic.name));
        };
        for ((_, index), state) in topic.each_partition() {
            let is_later = other.partition(index).is_some_and(|other| {
                other.partition_epoch > state.partition_epoch && other.leader_epoch >= state.leader_epoch
            });
            if !is_later && other.partition(index) != Some(state) {
                return Some(format!("a change to {}-{index}", topic.name));
            }
        }
    }
    for broker in own.brokers() {
        let is_another = theirs.broker(broker.id).is_some_and(|other| {
            other.epoch < broker.epoch
                || (other.epoch == broker.epoch && other.profile.incarnation != broker.profile.incarnation)
        });
        if is_another || theirs.next_broker_epoch() <= broker.epoch {
            return Some(format!("the registration of broker {}", broker.id));
        }
    }
    let is_behind = theirs.index < own.index || theirs.level() < own.level();
    (is_behind || (theirs.index == own.index && theirs != own))
        .then(|| format!("the committed entry {}", own.index))
}
