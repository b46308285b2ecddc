//! The work of the active controller. It lasts for one term, and knows only what it has been told in it.
//!
//! One entry is in flight at a time, so each decision sees all before it. What comes meanwhile waits,
//! and fencing goes first, since partitions are without a leader until then.

mod members;
mod sessions;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::envelope::ControlMessage;
use super::peers::Peers;
use super::release::common_level;
use super::{Identity, MAX_MEMBERS, Millis, Release, Reply, Request};
use crate::cluster::controller::{Controller, RegistrationRequest};
use crate::cluster::metadata::{Founding, Image, IsrProposal, PartitionId, Record};
use crate::cluster::raft::Quorum;
use crate::config::Settings;
use crate::protocol::{ApiError, ErrorCode};
use members::Members;
use sessions::Sessions;

/// The most admin requests of other nodes that wait.
const MAX_QUEUED: usize = 1024;
/// The pause between two rounds of giving leadership back, while there is more to give.
const REBALANCE_ROUND_MS: Millis = 1000;
/// How long a request that chooses among logs waits for the reports of running brokers.
const REPORTS_MS: Millis = 3000;

/// What a decision goes by.
pub(super) struct View<'a> {
    pub image: Arc<Image>,
    pub peers: &'a Peers,
    pub me: Identity,
    pub release: &'a Release,
    /// A shard of this node is.
    pub is_stuck: bool,
    pub now: Millis,
    /// Whoever has been heard since then is taken to be running.
    pub alive_since: Millis,
}

impl View<'_> {
    /// What a member runs, while it is running.
    fn release_of(&self, raft_id: u64) -> Option<&Release> {
        if raft_id == self.me.raft_id {
            return Some(self.release);
        }
        self.peers.release(raft_id).filter(|_| self.peers.is_alive(raft_id, self.alive_since))
    }
}

pub(super) struct ActiveController {
    settings: Arc<Settings>,
    controller: Controller,
    sessions: Sessions,
    members: Members,
    registrations: BTreeMap<i32, (Option<i64>, RegistrationRequest)>,
    /// Each with the broker that made it.
    proposals: BTreeMap<PartitionId, (i32, IsrProposal)>,
    queue: VecDeque<(Identity, u64, Request)>,
    /// The answer to the request whose entry is in flight.
    owed: Option<(Identity, u64, u64, Reply)>,
    rebalance_at: Option<Millis>,
    /// Since when the first request has waited for reports of logs.
    waiting_since: Option<Millis>,
    outbox: Vec<(Identity, ControlMessage)>,
}

impl ActiveController {
    pub fn new(settings: Arc<Settings>, predecessor: Option<u64>, now: Millis) -> Self {
        Self {
            controller: Controller::new(settings.clone()),
            sessions: Sessions::new(settings.cluster.session_timeout_ms, predecessor),
            members: Members::new(now),
            registrations: BTreeMap::new(),
            proposals: BTreeMap::new(),
            queue: VecDeque::new(),
            owed: None,
            waiting_since: None,
            rebalance_at: settings.cluster.rebalance_interval_ms.map(|interval| now.saturating_add(interval)),
            outbox: Vec::new(),
            settings,
        }
    }

    /// This node has not listened for so long, which is no fault of the brokers.
    pub fn extend_deadlines(&mut self, missed: Millis) {
        self.sessions.extend(missed);
        self.members.extend_deadlines(missed);
    }

    pub fn handle_message(&mut self, sender: Identity, message: ControlMessage, image: &Image, now: Millis) {
        let is_member = image.member(sender.raft_id).is_some_and(|member| member.node_id == sender.node_id);
        let is_registered = image
            .broker(sender.node_id)
            .is_some_and(|broker| broker.profile.incarnation == sender.incarnation);
        match message {
            ControlMessage::Hello(hello) => self.members.handle_message(sender, hello),
            ControlMessage::Heartbeat(heartbeat) if is_member => {
                self.sessions.handle_message(sender, heartbeat)
            }
            ControlMessage::Register { replaces, candidate }
                if is_member && self.registrations.len() < MAX_MEMBERS =>
            {
                let is_sound = candidate.profile.incarnation == sender.incarnation
                    && !candidate.profile.addresses.is_empty();
                self.registrations.extend(is_sound.then_some((sender.node_id, (replaces, *candidate))));
            }
            ControlMessage::Propose(proposals) if is_registered => {
                for proposal in proposals {
                    let state = image.partition(proposal.partition);
                    if state.is_some_and(|state| state.partition_epoch <= proposal.partition_epoch) {
                        self.proposals.insert(proposal.partition, (sender.node_id, proposal));
                    }
                }
            }
            ControlMessage::Logs(logs) if is_registered => {
                for log in logs {
                    self.controller.handle_log_report(image, (sender.node_id, sender.incarnation), log, now);
                }
            }
            ControlMessage::Ask { number, request } => self.enqueue(sender, number, request),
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
        self.outbox.push((sender, ControlMessage::Answer { number, index: 0, reply: Err(busy) }));
    }

    /// Proposes at most one entry. Returns what it has to say, and to whom.
    pub fn work(&mut self, quorum: &mut Quorum, view: &View) -> Vec<(Identity, ControlMessage)> {
        if quorum.is_active() {
            if let Some((to, number, index, reply)) =
                self.owed.take_if(|(_, _, index, _)| *index <= view.image.index)
            {
                self.outbox.push((to, ControlMessage::Answer { number, index, reply: Ok(reply) }));
            }
            self.sessions.renew(view);
            self.members.observe(quorum, view);
            if quorum.is_settled() {
                self.decide(quorum, view);
            }
        }
        std::mem::take(&mut self.outbox)
    }

    fn decide(&mut self, quorum: &mut Quorum, view: &View) {
        let steps = [
            Self::fence,
            Self::change_members,
            Self::raise_level,
            Self::register,
            Self::verify_logs,
            Self::alter_isrs,
            Self::rebalance,
        ];
        if let Some(records) =
            steps.into_iter().map(|step| step(self, view)).find(|records| !records.is_empty())
        {
            propose(&records, quorum);
            return;
        }
        while !self.awaits_logs(view)
            && let Some((to, number, request)) = self.queue.pop_front()
        {
            self.waiting_since = None;
            let reply = match self.serve(request, quorum, view) {
                Ok(Some((records, reply))) if !records.is_empty() => {
                    self.owed = propose(&records, quorum).map(|index| (to, number, index, reply));
                    return;
                }
                Ok(Some((_, reply))) => Ok(reply),
                Ok(None) => return,
                Err(error) => Err(error),
            };
            self.outbox.push((to, ControlMessage::Answer { number, index: view.image.index, reply }));
        }
    }

    fn awaits_logs(&mut self, view: &View) -> bool {
        let Some((_, _, Request::Change { change, .. })) = self.queue.front() else { return false };
        self.controller.awaits_logs(&view.image, change)
            && view.now - *self.waiting_since.get_or_insert(view.now) < REPORTS_MS
    }

    /// `None` if the next controller is to do it.
    fn serve(
        &mut self,
        request: Request,
        quorum: &mut Quorum,
        view: &View,
    ) -> Result<Option<(Vec<Record>, Reply)>, ApiError> {
        if request.level() > view.image.level() {
            return Err(ErrorCode::UnsupportedVersion.into());
        }
        Ok(Some(match request {
            Request::DescribeOutages => (Vec::new(), Reply::Outages(self.controller.outages(&view.image))),
            Request::Change { change, validate_only } => {
                let (records, verdicts) = self.controller.decide(&view.image, change);
                (if validate_only { Vec::new() } else { records }, Reply::Verdicts(verdicts))
            }
            Request::ChargeMutations { change, client } => {
                let admission = self.controller.charge_mutations(&view.image, change, &client, view.now);
                (Vec::new(), Reply::Admission(admission))
            }
            Request::Barrier => (Vec::new(), Reply::Done),
            Request::DescribeQuorum => (Vec::new(), Reply::Quorum(self.members.describe(quorum, view))),
            Request::SetVote { node_id, directory_id, votes } => {
                let record = self.members.set_vote(node_id, directory_id, votes, view)?;
                if node_id == view.me.node_id
                    && quorum.transfer_leadership(|voter| view.peers.is_alive(voter, view.alive_since))
                {
                    return Ok(None);
                }
                (vec![record], Reply::Done)
            }
        }))
    }

    fn fence(&mut self, view: &View) -> Vec<Record> {
        if self.sessions.is_starting() {
            return Vec::new();
        }
        let changed = self.sessions.changes(view);
        if changed.is_empty() { Vec::new() } else { self.controller.update_brokers(&view.image, changed) }
    }

    fn change_members(&mut self, view: &View) -> Vec<Record> {
        let (records, refused) =
            self.members.decide(view, &self.sessions, self.settings.cluster.session_timeout_ms);
        self.outbox.extend(refused.into_iter().map(|sender| (sender, ControlMessage::InUse)));
        records
    }

    /// Every broker is a member too.
    fn raise_level(&mut self, view: &View) -> Vec<Record> {
        if view.image.level() >= view.release.allows() {
            return Vec::new();
        }
        let level = common_level(view.image.members().map(|member| view.release_of(member.raft_id)));
        if level <= view.image.level() {
            return Vec::new();
        }
        let founding =
            view.image.founding().unwrap_or(Founding { id: view.me.incarnation, is_from_upgrade: true });
        vec![Record::LevelRaised { level }, Record::Founded(founding)]
    }

    fn verify_logs(&mut self, view: &View) -> Vec<Record> {
        let is_running = |id| {
            view.image.member_of_node(id).is_some_and(|member| view.release_of(member.raft_id).is_some())
        };
        self.controller.verify_logs(&view.image, view.now, is_running)
    }

    fn register(&mut self, view: &View) -> Vec<Record> {
        while !self.sessions.is_starting()
            && let Some((id, (replaces, candidate))) = self.registrations.pop_first()
        {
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

/// Returns the entry's index.
fn propose(records: &[Record], quorum: &mut Quorum) -> Option<u64> {
    let level = match records.first() {
        Some(Record::LevelRaised { level }) => *level,
        _ => quorum.image().level(),
    };
    assert!(records.iter().all(|record| record.level() <= level), "a record would stop the older nodes");
    quorum.propose(records)
}
