//! Who has a copy of the metadata log, and who votes. Each entry changes at most one vote.
//!
//! A newcomer is a learner. One with the node id of a member that has fallen silent takes that member's
//! place, and gets its vote once it has caught up.

use std::collections::BTreeMap;

use uuid::Uuid;

use super::View;
use super::sessions::Sessions;
use crate::cluster::membership::envelope::{Hello, MemberState, QuorumState};
use crate::cluster::membership::{Identity, MAX_MEMBERS, Millis};
use crate::cluster::metadata::{Member, Record, VoterState, id_text};
use crate::cluster::raft::Quorum;
use crate::protocol::{ApiError, ErrorCode};

pub(super) struct Members {
    /// A member's silence counts from this time at the earliest.
    listening_since: Millis,
    hellos: BTreeMap<u64, (Identity, Hello)>,
    /// When each member was last heard while it had the whole log.
    caught_up: BTreeMap<u64, Millis>,
}

impl Members {
    pub fn new(now: Millis) -> Self {
        Self { listening_since: now, hellos: BTreeMap::new(), caught_up: BTreeMap::new() }
    }

    pub fn extend_deadlines(&mut self, missed: Millis) {
        self.listening_since += missed;
    }

    pub fn handle_message(&mut self, sender: Identity, hello: Hello) {
        if self.hellos.len() < MAX_MEMBERS {
            self.hellos.insert(sender.raft_id, (sender, hello));
        }
    }

    pub fn observe(&mut self, quorum: &Quorum, view: &View) {
        self.caught_up.retain(|id, _| view.image.member(*id).is_some());
        for id in view.image.members().map(|member| member.raft_id) {
            if let Some(heard) =
                heard(id, view).filter(|_| quorum.progress(id).is_some_and(|progress| progress.is_caught_up))
            {
                self.caught_up.insert(id, heard);
            }
        }
    }

    fn is_caught_up(&self, member: &Member, view: &View) -> bool {
        view.is_alive(member.raft_id)
            && self.caught_up.get(&member.raft_id).is_some_and(|at| *at > view.cx.alive_since())
    }

    fn silent_since(&self, member: &Member, view: &View) -> Millis {
        heard(member.raft_id, view).map_or(self.listening_since, |heard| heard.max(self.listening_since))
    }

    /// The next change, if there is one, and the newcomers whose id is in use.
    pub fn decide(
        &mut self,
        view: &View,
        sessions: &Sessions,
        session_timeout: Millis,
    ) -> (Vec<Record>, Vec<Identity>) {
        let (image, mut refused) = (&view.image, Vec::new());
        while let Some((_, (sender, Hello { address, asks_to_vote, release }))) = self.hellos.pop_first() {
            let Identity { raft_id, node_id, directory_id, .. } = sender;
            if release.level < image.level() {
                tracing::warn!(target: "spool::repeated", "refused node {node_id}: it supports feature level {}, and the cluster is at {}; upgrade it", release.level, image.level());
                continue;
            }
            let votes = |wants: bool| {
                if wants && address.is_some() { VoterState::PendingVoter } else { VoterState::Learner }
            };
            let as_member = |state| Record::MemberChanged(sender.as_member(address.clone(), state));
            let records = match image.member_of_node(node_id) {
                // A voter that has lost its controller listener could not be dialled if it were elected.
                Some(same)
                    if same.raft_id == raft_id
                        && address.is_none()
                        && same.voter_state != VoterState::Learner
                        && image.voters().any(|voter| voter != same) =>
                {
                    if self.set_vote(node_id, directory_id, false, view).is_err() {
                        continue;
                    }
                    tracing::warn!("node {node_id} is no controller any more, and loses its vote");
                    vec![as_member(VoterState::Learner)]
                }
                Some(same) if same.raft_id == raft_id && same.address != address => {
                    vec![as_member(same.voter_state)]
                }
                _ if image.member(raft_id).is_some() => continue,
                None if image.members().count() < MAX_MEMBERS => vec![as_member(votes(asks_to_vote))],
                None => {
                    tracing::warn!(target: "spool::repeated", "refused node {node_id}: a cluster has at most {MAX_MEMBERS} nodes");
                    continue;
                }
                Some(old) if view.is_alive(old.raft_id) => {
                    tracing::warn!(target: "spool::repeated", "refused a second node with the id {node_id}");
                    refused.push(sender);
                    continue;
                }
                Some(old) => {
                    let is_gone = view.peers.has_ended(old.raft_id);
                    let is_serving =
                        image.broker(node_id).is_some_and(|broker| sessions.absence(broker, view).is_none());
                    if is_serving || !(is_gone || self.silent_since(old, view) <= view.cx.alive_since()) {
                        continue;
                    }
                    tracing::info!(
                        "node {node_id} is back with another metadata log, and takes the place of its earlier self"
                    );
                    vec![
                        Record::MemberRemoved { raft_id: old.raft_id },
                        as_member(votes(old.voter_state != VoterState::Learner)),
                    ]
                }
            };
            return (records, refused);
        }
        let change = image.members().find_map(|member| match member.voter_state {
            VoterState::PendingVoter if self.is_caught_up(member, view) => {
                Some(Record::MemberChanged(Member { voter_state: VoterState::Voter, ..member.clone() }))
            }
            // A silent learner that is no broker is forgotten. Its next hello makes it a member again.
            VoterState::Learner
                if image.broker(member.node_id).is_none()
                    && view.cx.now - self.silent_since(member, view) > session_timeout =>
            {
                Some(Record::MemberRemoved { raft_id: member.raft_id })
            }
            _ => None,
        });
        (change.into_iter().collect(), refused)
    }

    /// Refuses what would leave the quorum without a running majority.
    pub fn set_vote(
        &self,
        node_id: i32,
        directory_id: Uuid,
        votes: bool,
        view: &View,
    ) -> Result<Record, ApiError> {
        let refuse = |code, why: &str| Err(ApiError::new(code, format!("node {node_id} {why}")));
        let (member, directory) = (view.image.member_of_node(node_id), id_text(directory_id));
        let member = match member.filter(|member| member.directory_id == directory_id) {
            _ if votes && member.is_some_and(|member| member.voter_state == VoterState::Voter) => {
                return refuse(ErrorCode::DuplicateVoter, "is a voter already");
            }
            Some(member) if votes || member.voter_state != VoterState::Learner => member,
            _ if votes => {
                let why = format!("with directory {directory} is no observer of the quorum; start it first");
                return refuse(ErrorCode::InvalidRequest, &why);
            }
            _ => {
                return refuse(ErrorCode::VoterNotFound, &format!("with directory {directory} is no voter"));
            }
        };
        if votes && member.address.is_none() {
            return refuse(
                ErrorCode::InvalidRequest,
                "is no controller; give it that role and a controller listener",
            );
        }
        if votes && !self.is_caught_up(member, view) {
            return refuse(ErrorCode::RequestTimedOut, "is not running, or has not caught up yet");
        }
        let others: Vec<_> = view.image.voters().filter(|voter| voter.node_id != node_id).collect();
        if !votes && 2 * others.iter().filter(|voter| view.is_alive(voter.raft_id)).count() <= others.len() {
            return refuse(
                ErrorCode::InvalidRequest,
                "is needed: without its vote, no majority of the voters would be running",
            );
        }
        let voter_state = if votes { VoterState::Voter } else { VoterState::Learner };
        Ok(Record::MemberChanged(Member { voter_state, ..member.clone() }))
    }

    pub fn describe(&self, quorum: &Quorum, view: &View) -> QuorumState {
        let members = view.image.members().map(|member| MemberState {
            member: member.clone(),
            last_entry: quorum.progress(member.raft_id).map_or(0, |progress| progress.matched),
            heard_ms_ago: heard(member.raft_id, view).map(|at| view.cx.now - at),
            caught_up_ms_ago: self.caught_up.get(&member.raft_id).map(|at| view.cx.now - at),
            release: view.release_of(member.raft_id).cloned(),
        });
        QuorumState {
            leader: view.cx.me.node_id,
            term: quorum.term(),
            commit: view.image.index,
            members: members.collect(),
        }
    }
}

fn heard(raft_id: u64, view: &View) -> Option<Millis> {
    if raft_id == view.cx.me.raft_id {
        Some(view.cx.now)
    } else {
        view.peers.get(raft_id).map(|peer| peer.heard)
    }
}
