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
use super::{Context, Identity, MAX_MEMBERS, Millis, Release, Reply, Request};
use crate::cluster::controller::{Controller, RegistrationRequest};
use crate::cluster::metadata::{Founding, Image, IsrProposal, PartitionId, Record};
use crate::cluster::raft::Quorum;
use crate::protocol::{ApiError, ErrorCode};
use members::Members;
use sessions::Sessions;

/// The most admin requests of other nodes that wait.
const MAX_QUEUED: usize = 1024;
/// The pause between two rounds of preferred leader election, while there are more leaders to move.
const REBALANCE_ROUND_MS: Millis = 1000;
/// How long a request that chooses among logs waits for the reports of running brokers.
const REPORTS_MS: Millis = 3000;

/// What a decision is based on.
pub(super) struct View<'a> {
    /// The quorum's image, which has every entry once the quorum is settled.
    pub image: Arc<Image>,
    pub peers: &'a Peers,
    pub cx: &'a Context,
    /// A shard of this node is stuck.
    pub is_stuck: bool,
}

impl View<'_> {
    fn is_alive(&self, raft_id: u64) -> bool {
        self.peers.is_alive(raft_id, self.cx)
    }

    /// The release of a member, while it is running.
    fn release_of(&self, raft_id: u64) -> Option<&Release> {
        self.peers.release(raft_id, self.cx).filter(|_| self.is_alive(raft_id))
    }
}

/// The node that sent an admin request, and its number for it.
type RequestId = (Identity, u64);

pub(super) struct ActiveController {
    controller: Controller,
    sessions: Sessions,
    members: Members,
    /// By broker, each with the broker epoch that it replaces.
    registrations: BTreeMap<i32, (Option<i64>, RegistrationRequest)>,
    /// Each with the broker that made it.
    proposals: BTreeMap<PartitionId, (i32, IsrProposal)>,
    queue: VecDeque<(RequestId, Request)>,
    /// The request whose entry is in flight, the index of that entry, and the reply.
    in_flight: Option<(RequestId, u64, Reply)>,
    rebalance_at: Option<Millis>,
    /// Since when the first request has waited for reports of logs.
    waiting_since: Option<Millis>,
    outbox: Vec<(Identity, ControlMessage)>,
}

impl ActiveController {
    pub fn new(cx: &Context, predecessor: Option<u64>) -> Self {
        let (settings, now) = (&cx.settings, cx.now);
        Self {
            controller: Controller::new(settings.clone()),
            sessions: Sessions::new(settings.cluster.session_timeout_ms, predecessor),
            members: Members::new(now),
            registrations: BTreeMap::new(),
            proposals: BTreeMap::new(),
            queue: VecDeque::new(),
            in_flight: None,
            waiting_since: None,
            rebalance_at: settings.cluster.rebalance_interval_ms.map(|interval| now.saturating_add(interval)),
            outbox: Vec::new(),
        }
    }

    /// This node was paused for `missed`, so that much of the others' silence does not count.
    pub fn extend_deadlines(&mut self, missed: Millis) {
        self.sessions.extend(missed);
        self.members.extend_deadlines(missed);
    }

    pub fn handle_message(&mut self, sender: Identity, message: ControlMessage, cx: &Context) {
        let image = &cx.image;
        let is_member = image.member(sender.raft_id).is_some_and(|member| member.node_id == sender.node_id);
        let is_registered = cx.registration_of(sender).is_some();
        match message {
            ControlMessage::Hello(hello) => self.members.handle_message(sender, hello),
            ControlMessage::Heartbeat(heartbeat) if is_member => {
                self.sessions.handle_message(sender, heartbeat)
            }
            ControlMessage::Register { replaces, request }
                if is_member
                    && self.registrations.len() < MAX_MEMBERS
                    && request.profile.incarnation == sender.incarnation
                    && !request.profile.addresses.is_empty() =>
            {
                self.registrations.insert(sender.node_id, (replaces, *request));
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
                    let broker = (sender.node_id, sender.incarnation);
                    self.controller.handle_log_report(image, broker, log, cx.now);
                }
            }
            // This node's own requests are bounded by its connections, and never repeated.
            ControlMessage::Ask { number, request } if sender == cx.me => {
                self.queue.push_back(((sender, number), request))
            }
            ControlMessage::Ask { number, request } => self.enqueue((sender, number), request),
            _ => {}
        }
    }

    fn enqueue(&mut self, id: RequestId, request: Request) {
        let mut open = self.queue.iter().map(|(id, _)| id).chain(self.in_flight.iter().map(|(id, ..)| id));
        if open.any(|open| *open == id) {
            return;
        }
        if self.queue.len() < MAX_QUEUED {
            return self.queue.push_back((id, request));
        }
        let why = "the active controller has too many requests waiting";
        self.answer(id, 0, Err(ApiError::new(ErrorCode::RequestTimedOut, why)));
    }

    fn answer(&mut self, (to, number): RequestId, index: u64, reply: Result<Reply, ApiError>) {
        self.outbox.push((to, ControlMessage::Answer { number, index, reply }));
    }

    /// Proposes at most one entry. Returns the messages to send, each with its receiver.
    pub fn advance(&mut self, quorum: &mut Quorum, view: &View) -> Vec<(Identity, ControlMessage)> {
        if quorum.is_active() {
            if let Some((id, index, reply)) =
                self.in_flight.take_if(|(_, index, _)| *index <= view.image.index)
            {
                self.answer(id, index, Ok(reply));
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
        assert!(self.in_flight.is_none(), "a settled quorum has no entry in flight");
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
            && let Some((id, request)) = self.queue.pop_front()
        {
            self.waiting_since = None;
            let reply = match self.serve(request, quorum, view) {
                Ok(Some((records, reply))) if !records.is_empty() => {
                    self.in_flight = propose(&records, quorum).map(|index| (id, index, reply));
                    return;
                }
                Ok(Some((_, reply))) => Ok(reply),
                Ok(None) => return,
                Err(error) => Err(error),
            };
            self.answer(id, view.image.index, reply);
        }
    }

    fn awaits_logs(&mut self, view: &View) -> bool {
        let Some((_, Request::Change { change, .. })) = self.queue.front() else { return false };
        self.controller.awaits_logs(&view.image, change)
            && view.cx.now - *self.waiting_since.get_or_insert(view.cx.now) < REPORTS_MS
    }

    /// `None` if this node hands its role over, and the next active controller is to serve the request.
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
                let admission = self.controller.charge_mutations(&view.image, change, &client, view.cx.now);
                (Vec::new(), Reply::Admission(admission))
            }
            Request::Barrier => (Vec::new(), Reply::Done),
            Request::DescribeQuorum => (Vec::new(), Reply::Quorum(self.members.describe(quorum, view))),
            Request::SetVote { node_id, directory_id, votes } => {
                let record = self.members.set_vote(node_id, directory_id, votes, view)?;
                if node_id == view.cx.me.node_id && quorum.transfer_leadership(|id| view.is_alive(id)) {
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
            self.members.decide(view, &self.sessions, view.cx.settings.cluster.session_timeout_ms);
        self.outbox.extend(refused.into_iter().map(|sender| (sender, ControlMessage::InUse)));
        records
    }

    /// Raises the feature level to what every member allows. Every broker is a member too.
    fn raise_level(&mut self, view: &View) -> Vec<Record> {
        if view.image.level() >= view.cx.release.allows() {
            return Vec::new();
        }
        let level = common_level(view.image.members().map(|member| view.release_of(member.raft_id)));
        if level <= view.image.level() {
            return Vec::new();
        }
        let founding =
            view.image.founding().unwrap_or(Founding { id: view.cx.me.incarnation, is_from_upgrade: true });
        vec![Record::LevelRaised { level }, Record::Founded(founding)]
    }

    fn verify_logs(&mut self, view: &View) -> Vec<Record> {
        let is_running = |id| {
            view.image.member_of_node(id).is_some_and(|member| view.release_of(member.raft_id).is_some())
        };
        self.controller.verify_logs(&view.image, view.cx.now, is_running)
    }

    fn register(&mut self, view: &View) -> Vec<Record> {
        while !self.sessions.is_starting()
            && let Some((id, (replaces, request))) = self.registrations.pop_first()
        {
            if view.image.broker(id).map(|broker| broker.epoch) == replaces
                && !view.peers.is_gone(request.profile.incarnation)
            {
                return self.controller.register(&view.image, id, request);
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
        if self.rebalance_at.is_none_or(|at| view.cx.now < at) {
            return Vec::new();
        }
        let (records, has_more) = self.controller.rebalance(&view.image);
        let pause =
            if has_more { Some(REBALANCE_ROUND_MS) } else { view.cx.settings.cluster.rebalance_interval_ms };
        self.rebalance_at = pause.map(|pause| view.cx.now.saturating_add(pause));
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
    records.iter().for_each(|record| quorum.image().assert_applies(record));
    quorum.propose(records)
}
