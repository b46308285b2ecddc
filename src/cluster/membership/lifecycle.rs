//! What a broker tells the active controller: its registration, its heartbeats, its controlled shutdown, the ISRs
//! that its partitions ask for, and the reports of their logs. Each is repeated until the image shows its effect.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::envelope::{ControlMessage, Heartbeat};
use super::{Context, Millis};
use crate::cluster::controller::RegistrationRequest;
use crate::cluster::metadata::{Damage, IsrProposal, LogReport, PartitionId};

/// How soon a message that has had no effect is sent again.
const REPEAT_MS: Millis = 500;
/// The same for the reports of logs, which are larger, and may have to wait for an operator.
const REPEAT_LOGS_MS: Millis = 2000;
const LOGS_IN_A_MESSAGE: usize = 500;
/// The longest that a controlled shutdown waits for others to take over the partitions and the quorum.
const LEAVE_MS: Millis = 5000;

/// What a replica tells the node's control thread, which passes it on to the controller.
pub enum Report {
    /// A partition has at most one that is undecided. It is reported once, and repeated from there.
    Isr(IsrProposal),
    /// The replica takes no more writes until a restart, or has no folder until it is `Opened`.
    Failed(PartitionId),
    Opened(PartitionId),
    Log(LogReport),
    /// All the offsets that the replica cannot read, whenever they change.
    Damaged(PartitionId, Vec<Range<i64>>),
}

/// At most one item for each partition, which is sent at once and then at intervals.
struct Repeated<T> {
    items: BTreeMap<PartitionId, T>,
    unsent: BTreeSet<PartitionId>,
    repeat_at: Millis,
}

impl<T> Default for Repeated<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), unsent: BTreeSet::new(), repeat_at: 0 }
    }
}

impl<T: Clone> Repeated<T> {
    fn insert(&mut self, partition: PartitionId, item: T) {
        self.unsent.insert(partition);
        self.items.insert(partition, item);
    }

    fn repeat_all(&mut self) {
        self.unsent.extend(self.items.keys());
    }

    /// The items to send now. Each repeat drops those that are not `is_open` any more.
    fn poll(&mut self, now: Millis, interval: Millis, is_open: impl Fn(&T) -> bool) -> Vec<T> {
        if now >= self.repeat_at {
            self.repeat_at = now + interval;
            self.items.retain(|_, item| is_open(item));
            self.repeat_all();
        }
        std::mem::take(&mut self.unsent).iter().filter_map(|id| self.items.get(id).cloned()).collect()
    }
}

#[derive(Default)]
pub(super) struct BrokerLifecycle {
    /// Set once the broker has opened its logs. Its offline and damaged replicas are kept current.
    request: Option<RegistrationRequest>,
    keeps_earlier_registration: bool,
    is_stuck: bool,
    /// When the next heartbeat or registration is due. `None`: at once.
    heartbeat_at: Option<Millis>,
    proposals: Repeated<IsrProposal>,
    logs: Repeated<LogReport>,
    leaving_since: Option<Millis>,
    /// When this node, as the active controller, asked another voter to take over.
    resigned_at: Option<Millis>,
}

impl BrokerLifecycle {
    pub fn register(&mut self, request: RegistrationRequest) {
        assert!(self.request.is_none(), "a process registers once");
        (self.request, self.heartbeat_at) = (Some(request), None);
    }

    pub fn handle_report(&mut self, report: Report) {
        let has_changed_heartbeat = match (report, &mut self.request) {
            (Report::Isr(proposal), _) => return self.proposals.insert(proposal.partition, proposal),
            (Report::Log(log), _) => return self.logs.insert(log.partition, log),
            (Report::Failed(partition), Some(request)) => request.offline.insert(partition),
            (Report::Opened(partition), Some(request)) => request.offline.remove(&partition),
            (Report::Damaged(partition, ranges), Some(request)) => {
                request.damage.set(partition, &ranges);
                true
            }
            (_, None) => false,
        };
        self.heartbeat_at.take_if(|_| has_changed_heartbeat);
    }

    pub fn set_stuck(&mut self, is_stuck: bool) {
        (self.is_stuck, self.heartbeat_at) = (is_stuck, None);
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck
    }

    pub fn leave(&mut self, now: Millis) {
        (self.leaving_since, self.heartbeat_at) = (Some(now), None);
    }

    /// A single node whose disk has no room for a new registration serves under that of its previous process.
    pub fn keep_earlier_registration(&mut self) {
        self.keeps_earlier_registration = true;
    }

    pub fn repeat_all(&mut self) {
        self.heartbeat_at = None;
        self.proposals.repeat_all();
        self.logs.repeat_all();
    }

    pub fn handle_image(&mut self, cx: &Context) {
        let (Some(request), registration) = (&mut self.request, cx.registration_of(cx.me)) else { return };
        if registration.is_some() {
            // The controller has acted on these, and must not do so again at a later registration.
            (request.lost, request.short, request.ends) = Default::default();
            request.offline.retain(|id| cx.image.is_assigned(*id, cx.me.node_id));
            request.damage.retain(|id| cx.image.is_assigned(id, cx.me.node_id));
        }
        self.heartbeat_at.take_if(|_| registration.is_none_or(|broker| broker.fenced));
    }

    pub fn broker_epoch(&self, cx: &Context) -> Option<i64> {
        let earlier =
            cx.image.broker(cx.me.node_id).filter(|_| self.keeps_earlier_registration && cx.is_alone());
        self.request.as_ref().and(cx.registration_of(cx.me).or(earlier)).map(|broker| broker.epoch)
    }

    pub fn has_left(&self, is_active_controller: bool, cx: &Context) -> bool {
        // The successor may need this node's vote.
        let has_no_successor = is_active_controller || cx.controller.is_none();
        let is_resigning = has_no_successor && self.resigned_at.is_some_and(|at| at > cx.alive_since());
        self.leaving_since.is_some_and(|since| cx.now - since >= LEAVE_MS)
            || (self.has_handed_over_partitions(cx) && !is_resigning)
    }

    /// An active controller that is leaving gives up that role last.
    pub fn should_resign(&self, cx: &Context) -> bool {
        self.resigned_at.is_none() && self.has_handed_over_partitions(cx)
    }

    pub fn note_resignation(&mut self, now: Millis) {
        self.resigned_at = Some(now);
    }

    /// Also true if the broker is leaving and nobody could take them.
    fn has_handed_over_partitions(&self, cx: &Context) -> bool {
        let Some(since) = self.leaving_since else { return false };
        // An election that is under way is worth waiting for.
        let has_no_quorum =
            cx.controller.is_none() && cx.now > since + 2 * cx.settings.cluster.election_timeout_ms;
        let is_sole = cx.image.brokers().count() == 1;
        has_no_quorum || is_sole || cx.registration_of(cx.me).is_none_or(|broker| broker.fenced)
    }

    /// The messages that are due to the active controller.
    pub fn poll(&mut self, cx: &Context) -> Vec<ControlMessage> {
        let mut messages = Vec::new();
        if self.heartbeat_at.is_none_or(|at| at <= cx.now)
            && let Some((message, pause)) = self.next_heartbeat(cx)
        {
            self.heartbeat_at = Some(cx.now + pause);
            messages.push(message);
        }
        let state = |partition| cx.image.partition(partition);
        let is_open = |it: &IsrProposal| {
            state(it.partition).is_some_and(|now| now.partition_epoch == it.partition_epoch)
        };
        let mut proposals = self.proposals.poll(cx.now, REPEAT_MS, is_open);
        proposals.retain(is_open);
        if !proposals.is_empty() {
            messages.push(ControlMessage::Propose(proposals));
        }
        let is_open =
            |it: &LogReport| state(it.partition).is_some_and(|now| now.leader_epoch == it.leader_epoch);
        let logs = self.logs.poll(cx.now, REPEAT_LOGS_MS, is_open);
        messages.extend(logs.chunks(LOGS_IN_A_MESSAGE).map(|some| ControlMessage::Logs(some.to_vec())));
        messages
    }

    /// A heartbeat, or the registration that must come first, with the pause until the next.
    fn next_heartbeat(&self, cx: &Context) -> Option<(ControlMessage, Millis)> {
        let (request, is_leaving) = (self.request.as_ref()?, self.leaving_since.is_some());
        if self.is_stuck && !is_leaving {
            return None;
        }
        let Some(broker) = cx.registration_of(cx.me) else {
            let replaces = cx.image.broker(cx.me.node_id).map(|earlier| earlier.epoch);
            let register = ControlMessage::Register { replaces, request: request.clone().into() };
            return (!is_leaving).then_some((register, REPEAT_MS));
        };
        let (offline, interval) = (request.offline.clone(), cx.settings.cluster.heartbeat_interval_ms);
        let damage = if cx.image.verifies_logs() { request.damage.clone() } else { Damage::default() };
        let is_waiting = is_leaving || broker.fenced || broker.offline != offline || broker.damage != damage;
        let heartbeat =
            Heartbeat { epoch: broker.epoch, applied: cx.image.index, offline, damage, is_leaving };
        let pause = if is_waiting { interval.min(REPEAT_MS) } else { interval };
        Some((ControlMessage::Heartbeat(heartbeat), pause))
    }
}
