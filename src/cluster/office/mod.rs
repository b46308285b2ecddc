//! The work of the active controller. It lasts for one term, and knows only what it has been told in it.
//!
//! One entry is in flight at a time, so each decision sees all before it. What comes meanwhile waits,
//! and fencing goes first, since partitions are without a leader until then.

mod members;
mod sessions;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::envelope::Talk;
use super::peers::Peers;
use super::{Identity, MAX_MEMBERS, Millis, Reply, Request};
use crate::config::Settings;
use crate::controller::{Candidate, Controller};
use crate::metadata::{Image, IsrProposal, PartitionId, Record};
use crate::protocol::{ApiError, ErrorCode};
use crate::quorum::Quorum;
use members::Members;
use sessions::Sessions;

/// The most admin requests of other nodes that wait.
const MAX_QUEUED: usize = 1024;
/// The pause between two rounds of giving leadership back, while there is more to give.
const REBALANCE_ROUND_MS: Millis = 1000;

/// What a decision goes by.
pub(super) struct View<'a> {
    pub image: Arc<Image>,
    pub peers: &'a Peers,
    pub me: Identity,
    /// A shard of this node is.
    pub is_stuck: bool,
    pub now: Millis,
    /// Whoever has been heard since then is taken to be running.
    pub lately: Millis,
}

pub(super) struct Office {
    settings: Arc<Settings>,
    controller: Controller,
    sessions: Sessions,
    members: Members,
    candidates: BTreeMap<i32, (Option<i64>, Candidate)>,
    /// Each with the broker that made it.
    proposals: BTreeMap<PartitionId, (i32, IsrProposal)>,
    queue: VecDeque<(Identity, u64, Request)>,
    /// The answer to the request whose entry is in flight.
    owed: Option<(Identity, u64, u64, Reply)>,
    rebalance_at: Option<Millis>,
    said: Vec<(Identity, Talk)>,
}

impl Office {
    pub fn new(settings: Arc<Settings>, predecessor: Option<u64>, now: Millis) -> Self {
        Self {
            controller: Controller::new(settings.clone()),
            sessions: Sessions::new(settings.cluster.session_timeout_ms, predecessor),
            members: Members::new(now),
            candidates: BTreeMap::new(),
            proposals: BTreeMap::new(),
            queue: VecDeque::new(),
            owed: None,
            rebalance_at: settings.cluster.rebalance_interval_ms.map(|interval| now.saturating_add(interval)),
            said: Vec::new(),
            settings,
        }
    }

    /// This node has not listened for so long, which is no fault of the brokers.
    pub fn excuse(&mut self, missed: Millis) {
        self.sessions.extend(missed);
        self.members.excuse(missed);
    }

    pub fn hear(&mut self, sender: Identity, talk: Talk, image: &Image) {
        let is_member = image.member(sender.raft_id).is_some_and(|member| member.node_id == sender.node_id);
        let is_registered = image
            .broker(sender.node_id)
            .is_some_and(|broker| broker.profile.incarnation == sender.incarnation);
        match talk {
            Talk::Hello(hello) => self.members.hear(sender, hello),
            Talk::Heartbeat(heartbeat) if is_member => self.sessions.hear(sender, heartbeat),
            Talk::Register { replaces, candidate } if is_member && self.candidates.len() < MAX_MEMBERS => {
                let is_sound = candidate.profile.incarnation == sender.incarnation
                    && !candidate.profile.addresses.is_empty();
                self.candidates.extend(is_sound.then_some((sender.node_id, (replaces, candidate))));
            }
            Talk::Propose(proposals) if is_registered => {
                for proposal in proposals {
                    let state = image.partition(proposal.partition);
                    if state.is_some_and(|state| state.partition_epoch <= proposal.partition_epoch) {
                        self.proposals.insert(proposal.partition, (sender.node_id, proposal));
                    }
                }
            }
            Talk::Ask { number, request } => self.enqueue(sender, number, request),
            _ => {}
        }
    }

    fn enqueue(&mut self, sender: Identity, number: u64, request: Request) {
        // This node's own are bounded by its connections, and never repeated.
        if sender.node_id == self.settings.node_id {
            return self.queue.push_back((sender, number, request));
        }
        let mut open = self
            .queue
            .iter()
            .map(|(to, number, _)| (*to, *number))
            .chain(self.owed.iter().map(|owed| (owed.0, owed.1)));
        if open.any(|asked| asked == (sender, number)) {
            return;
        }
        if self.queue.len() < MAX_QUEUED {
            return self.queue.push_back((sender, number, request));
        }
        let busy =
            ApiError::new(ErrorCode::RequestTimedOut, "the active controller has too many requests waiting");
        self.said.push((sender, Talk::Answer { number, index: 0, reply: Err(busy) }));
    }

    /// Proposes at most one entry. Returns what it has to say, and to whom.
    pub fn work(&mut self, quorum: &mut Quorum, view: &View) -> Vec<(Identity, Talk)> {
        if quorum.is_active() {
            if let Some((to, number, index, reply)) =
                self.owed.take_if(|(_, _, index, _)| *index <= view.image.index)
            {
                self.said.push((to, Talk::Answer { number, index, reply: Ok(reply) }));
            }
            self.sessions.renew(view);
            self.members.observe(quorum, view);
            if quorum.is_settled() {
                self.decide(quorum, view);
            }
        }
        std::mem::take(&mut self.said)
    }

    fn decide(&mut self, quorum: &mut Quorum, view: &View) {
        let duties = [Self::fence, Self::change_members, Self::register, Self::alter_isrs, Self::rebalance];
        if let Some(records) =
            duties.into_iter().map(|duty| duty(self, view)).find(|records| !records.is_empty())
        {
            quorum.propose(&records);
            return;
        }
        while let Some((to, number, request)) = self.queue.pop_front() {
            let reply = match self.serve(request, quorum, view) {
                Ok(Some((records, reply))) if !records.is_empty() => {
                    self.owed = quorum.propose(&records).map(|index| (to, number, index, reply));
                    return;
                }
                Ok(Some((_, reply))) => Ok(reply),
                Ok(None) => return,
                Err(error) => Err(error),
            };
            self.said.push((to, Talk::Answer { number, index: view.image.index, reply }));
        }
    }

    /// `None` if the next controller is to do it.
    fn serve(
        &mut self,
        request: Request,
        quorum: &mut Quorum,
        view: &View,
    ) -> Result<Option<(Vec<Record>, Reply)>, ApiError> {
        Ok(Some(match request {
            Request::Change { change, validate_only } => {
                let (records, verdicts) = self.controller.decide(&view.image, change);
                (if validate_only { Vec::new() } else { records }, Reply::Verdicts(verdicts))
            }
            Request::Barrier => (Vec::new(), Reply::Done),
            Request::DescribeQuorum => (Vec::new(), Reply::Quorum(self.members.describe(quorum, view))),
            Request::SetVote { node_id, directory_id, votes } => {
                let record = self.members.set_vote(node_id, directory_id, votes, view)?;
                if node_id == view.me.node_id
                    && quorum.hand_over(|voter| view.peers.is_lively(voter, view.lately))
                {
                    return Ok(None);
                }
                (vec![record], Reply::Done)
            }
        }))
    }

    fn fence(&mut self, view: &View) -> Vec<Record> {
        let changed = self.sessions.changes(view);
        if changed.is_empty() { Vec::new() } else { self.controller.update_brokers(&view.image, changed) }
    }

    fn change_members(&mut self, view: &View) -> Vec<Record> {
        let (records, refused) =
            self.members.decide(view, &self.sessions, self.settings.cluster.session_timeout_ms);
        self.said.extend(refused.into_iter().map(|sender| (sender, Talk::InUse)));
        records
    }

    fn register(&mut self, view: &View) -> Vec<Record> {
        while let Some((id, (replaces, candidate))) = self.candidates.pop_first() {
            if view.image.broker(id).map(|broker| broker.epoch) == replaces
                && !view.peers.is_gone(candidate.profile.incarnation)
            {
                return self.controller.register(&view.image, id, candidate);
            }
        }
        Vec::new()
    }

    fn alter_isrs(&mut self, view: &View) -> Vec<Record> {
        if self.proposals.is_empty() {
            return Vec::new();
        }
        self.controller.alter_isrs(&view.image, std::mem::take(&mut self.proposals).into_values())
    }

    fn rebalance(&mut self, view: &View) -> Vec<Record> {
        if self.rebalance_at.is_none_or(|at| view.now < at) {
            return Vec::new();
        }
        let (records, has_more) = self.controller.rebalance(&view.image);
        let pause =
            if has_more { Some(REBALANCE_ROUND_MS) } else { self.settings.cluster.rebalance_interval_ms };
        self.rebalance_at = pause.map(|pause| view.now.saturating_add(pause));
        records
    }
}
