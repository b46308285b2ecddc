//! What a node tells the controller as a broker: its registration, its heartbeats, the ISRs that its
//! partitions ask for, what their logs have, and that it is leaving.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::envelope::{ControlMessage, Heartbeat};
use super::{Millis, Node};
use crate::cluster::controller::RegistrationRequest;
use crate::cluster::metadata::{Damage, Image, IsrProposal, LogReport, PartitionId, Registration};

/// How soon what has had no effect is said again.
const REPEAT_MS: Millis = 500;
/// The same for the reports of logs, which are larger, and may have to wait for an operator.
const REPEAT_LOGS_MS: Millis = 2000;
const LOGS_IN_A_MESSAGE: usize = 500;
/// The longest that a node waits to be relieved of its partitions and of the quorum.
const LEAVE_MS: Millis = 5000;

#[derive(Default)]
pub(super) struct BrokerLifecycle {
    /// From when the broker has opened its logs. Its offline replicas are kept current.
    candidate: Option<RegistrationRequest>,
    may_do_without: bool,
    pub is_stuck: bool,
    /// `None`: at once.
    report_at: Option<Millis>,
    /// At most one for each partition.
    proposals: BTreeMap<PartitionId, IsrProposal>,
    unsent: BTreeSet<PartitionId>,
    repeat_at: Millis,
    /// At most one for each partition too.
    logs: BTreeMap<PartitionId, LogReport>,
    unsent_logs: BTreeSet<PartitionId>,
    repeat_logs_at: Millis,
    leaving_since: Option<Millis>,
    handing_over_since: Option<Millis>,
}

impl BrokerLifecycle {
    pub fn register(&mut self, candidate: RegistrationRequest) {
        (self.candidate, self.report_at) = (Some(candidate), None);
    }

    pub fn propose(&mut self, proposal: IsrProposal) {
        self.unsent.insert(proposal.partition);
        self.proposals.insert(proposal.partition, proposal);
    }

    pub fn report_log(&mut self, report: LogReport) {
        self.unsent_logs.insert(report.partition);
        self.logs.insert(report.partition, report);
    }

    pub fn set_damage(&mut self, partition: PartitionId, ranges: &[Range<i64>]) {
        if let Some(candidate) = &mut self.candidate {
            candidate.damage.set(partition, ranges);
            self.report_at = None;
        }
    }

    pub fn set_offline(&mut self, partition: PartitionId, is_offline: bool) {
        let Some(RegistrationRequest { offline, .. }) = &mut self.candidate else { return };
        if if is_offline { offline.insert(partition) } else { offline.remove(&partition) } {
            self.report_at = None;
        }
    }

    pub fn set_stuck(&mut self, is_stuck: bool) {
        (self.is_stuck, self.report_at) = (is_stuck, None);
    }

    pub fn leave(&mut self, now: Millis) {
        (self.leaving_since, self.report_at) = (Some(now), None);
    }

    /// A node that stands alone serves under its earlier registration while it has no room for a new one.
    pub fn do_without_registration(&mut self) {
        self.may_do_without = true;
    }

    pub fn repeat_all(&mut self) {
        self.report_at = None;
        self.unsent.extend(self.proposals.keys());
        self.unsent_logs.extend(self.logs.keys());
    }

    pub fn take_image(&mut self, image: &Image, node_id: i32) {
        let Some(candidate) = &mut self.candidate else { return };
        match image
            .broker(node_id)
            .filter(|broker| broker.profile.incarnation == candidate.profile.incarnation)
        {
            Some(broker) => {
                (candidate.lost, candidate.short, candidate.ends) = Default::default();
                let is_assigned =
                    |id| image.partition(id).is_some_and(|state| state.replicas.contains(&node_id));
                candidate.offline.retain(|id| is_assigned(*id));
                candidate.damage.retain(is_assigned);
                self.report_at = self.report_at.filter(|_| !broker.fenced);
            }
            None => self.report_at = None,
        }
    }
}

impl Node {
    /// The epoch under which the broker may lead and follow.
    pub fn broker_epoch(&self) -> Option<i64> {
        let earlier =
            self.image.broker(self.me.node_id).filter(|_| self.lifecycle.may_do_without && self.is_alone());
        self.lifecycle.candidate.as_ref().and(self.registration().or(earlier)).map(|broker| broker.epoch)
    }

    /// Whether a node that is leaving has handed over all that it can.
    pub fn has_left(&self) -> bool {
        let Some(since) = self.lifecycle.leaving_since else { return false };
        let is_handing_over = self.active.is_some()
            && self.lifecycle.handing_over_since.is_some_and(|since| since > self.alive_since());
        self.now - since >= LEAVE_MS || (self.is_relieved(since) && !is_handing_over)
    }

    fn is_relieved(&self, leaving_since: Millis) -> bool {
        // An election that is under way is worth waiting for.
        let is_hopeless = self.controller.is_none()
            && self.alive_since() > leaving_since + self.settings.cluster.election_timeout_ms;
        let is_sole = self.image.brokers().count() == 1;
        is_hopeless || is_sole || self.registration().is_none_or(|broker| broker.fenced)
    }

    fn registration(&self) -> Option<&Registration> {
        self.image.broker(self.me.node_id).filter(|broker| broker.profile.incarnation == self.me.incarnation)
    }

    pub(super) fn report(&mut self) {
        if self.controller.is_none() {
            return;
        }
        if self.lifecycle.report_at.is_none_or(|at| at <= self.now)
            && let Some((message, pause)) = self.next_report()
        {
            self.lifecycle.report_at = Some(self.now + pause);
            self.tell_controller(message);
        }
        self.send_proposals();
        self.send_logs();
        if self.lifecycle.handing_over_since.is_none()
            && self.lifecycle.leaving_since.is_some_and(|since| self.is_relieved(since))
        {
            let alive_since = self.alive_since();
            let Some(quorum) = self.quorum.as_mut().filter(|_| self.active.is_some()) else { return };
            if quorum.transfer_leadership(|voter| self.peers.is_alive(voter, alive_since)) {
                self.lifecycle.handing_over_since = Some(self.now);
            }
        }
    }

    fn next_report(&self) -> Option<(ControlMessage, Millis)> {
        let (candidate, is_leaving) =
            (self.lifecycle.candidate.as_ref()?, self.lifecycle.leaving_since.is_some());
        if self.lifecycle.is_stuck && !is_leaving {
            return None;
        }
        let Some(broker) = self.registration() else {
            let replaces = self.image.broker(self.me.node_id).map(|earlier| earlier.epoch);
            return (!is_leaving).then(|| {
                (ControlMessage::Register { replaces, candidate: candidate.clone().into() }, REPEAT_MS)
            });
        };
        let interval = self.settings.cluster.heartbeat_interval_ms;
        let damage = if self.image.verifies_logs() { candidate.damage.clone() } else { Damage::default() };
        let is_waiting =
            is_leaving || broker.fenced || broker.offline != candidate.offline || broker.damage != damage;
        let heartbeat = Heartbeat {
            epoch: broker.epoch,
            applied: self.image.index,
            offline: candidate.offline.clone(),
            damage,
            is_leaving,
        };
        Some((
            ControlMessage::Heartbeat(heartbeat),
            if is_waiting { interval.min(REPEAT_MS) } else { interval },
        ))
    }

    fn send_logs(&mut self) {
        let (lifecycle, image) = (&mut self.lifecycle, &self.image);
        if self.now >= lifecycle.repeat_logs_at {
            lifecycle.repeat_logs_at = self.now + REPEAT_LOGS_MS;
            lifecycle.logs.retain(|id, log| {
                image.partition(*id).is_some_and(|state| state.leader_epoch == log.leader_epoch)
            });
            lifecycle.unsent_logs.extend(lifecycle.logs.keys());
        }
        let unsent = std::mem::take(&mut lifecycle.unsent_logs).into_iter();
        let logs: Vec<_> = unsent.filter_map(|id| lifecycle.logs.get(&id).cloned()).collect();
        for some in logs.chunks(LOGS_IN_A_MESSAGE) {
            self.tell_controller(ControlMessage::Logs(some.to_vec()));
        }
    }

    fn send_proposals(&mut self) {
        let (lifecycle, image) = (&mut self.lifecycle, &self.image);
        let is_open = |proposal: &IsrProposal| {
            image
                .partition(proposal.partition)
                .is_some_and(|state| state.partition_epoch == proposal.partition_epoch)
        };
        if self.now >= lifecycle.repeat_at {
            lifecycle.repeat_at = self.now + REPEAT_MS;
            lifecycle.proposals.retain(|_, proposal| is_open(proposal));
            lifecycle.unsent.extend(lifecycle.proposals.keys());
        }
        let unsent =
            std::mem::take(&mut lifecycle.unsent).into_iter().filter_map(|id| lifecycle.proposals.get(&id));
        let proposals: Vec<_> = unsent.filter(|proposal| is_open(proposal)).cloned().collect();
        if !proposals.is_empty() {
            self.tell_controller(ControlMessage::Propose(proposals));
        }
    }
}
