//! A group of the classic protocol, in which one member computes everyone's assignment.
//!
//! A rebalance has two phases. While it is prepared, members' JoinGroup requests wait until all have
//! come. While it is completed, their SyncGroup requests wait for the leader's.

mod join;
mod sync;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::messages::{HeartbeatRequest, JoinGroupRequest, OffsetCommitRequest};

pub(super) use join::must_ask_for_id;

use super::embedded::{CONSUMER, Subscription};
use super::instances::{self, Instances};
use super::step::Step;
use super::{Effects, Reply, Waiter};
use crate::protocol::ErrorCode;

/// The most protocols that a member may offer.
const MAX_PROTOCOLS: usize = 32;
/// What a member, or an id that is promised to one, is taken to cost besides its strings.
const MEMBER_BYTES: usize = 400;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Empty,
    PreparingRebalance,
    CompletingRebalance,
    Stable,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Protocol {
    pub name: String,
    pub metadata: Bytes,
}

/// What a member says of itself when it joins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Offer {
    pub session_timeout_ms: i32,
    /// In order of preference.
    pub protocols: Vec<Protocol>,
}

#[derive(Default)]
pub(super) struct Member {
    pub instance_id: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub rebalance_timeout_ms: i32,
    pub offer: Offer,
    pub assignment: Bytes,
    pub presence: Presence,
}

/// What is known of a member and never stored.
#[derive(Default)]
pub(super) struct Presence {
    joining: Option<Waiter>,
    syncing: Option<Waiter>,
    /// It has joined this generation, and not asked for its assignment.
    owes_sync: bool,
    /// It has yet to be part of a generation.
    is_new: bool,
    deadline: i64,
}

/// The wait of a group's first rebalance for more members.
struct InitialDelay {
    /// By how much the wait may still be extended.
    spare_ms: i32,
    has_newcomer: bool,
}

#[derive(Default)]
pub(super) struct Classic {
    pub state: State,
    pub generation: i32,
    pub protocol_type: Option<String>,
    pub protocol: Option<String>,
    pub leader: Option<String>,
    pub members: BTreeMap<String, Member>,
    /// Ids that were handed out and have not joined yet, each with its deadline.
    pub pending: BTreeMap<String, i64>,
    /// When the state last changed, by the wall clock.
    pub changed_at: i64,
    instances: Instances,
    /// When the members that have not joined, or not synced, are given up.
    phase_deadline: Option<i64>,
    initial_delay: Option<InitialDelay>,
    /// A static member's id is not in the log yet. After a reload, the older id that is there would fence it.
    has_unstored_instance: bool,
}

impl Offer {
    pub fn of(request: &JoinGroupRequest) -> Result<Self, ErrorCode> {
        if !(1..=MAX_PROTOCOLS).contains(&request.protocols.len()) {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        let protocols = request.protocols.iter().map(|protocol| Protocol {
            name: protocol.name.to_string(),
            metadata: Bytes::copy_from_slice(&protocol.metadata),
        });
        Ok(Self { session_timeout_ms: request.session_timeout_ms, protocols: protocols.collect() })
    }

    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|offered| offered.name == protocol).map(|offered| &offered.metadata)
    }

    /// The metadata of its first protocol, in which a consumer has its subscription.
    pub fn subscription(&self) -> &[u8] {
        self.protocols.first().map_or(&[], |protocol| &protocol.metadata)
    }

    /// Its protocols that all of `others` offer too.
    pub fn shared_with<'a>(
        &self,
        others: impl Iterator<Item = &'a Offer> + Clone,
    ) -> impl Iterator<Item = &str> {
        let names = self.protocols.iter().map(|protocol| protocol.name.as_str());
        names.filter(move |name| others.clone().all(|other| other.metadata(name).is_some()))
    }

    pub fn bytes(&self) -> usize {
        self.protocols.iter().map(|protocol| 64 + protocol.name.len() + protocol.metadata.len()).sum()
    }
}

impl Member {
    fn renew_session(&mut self, step: &mut Step) {
        self.presence.deadline = step.deadline(self.offer.session_timeout_ms);
    }

    /// A member that waits for the group cannot send heartbeats meanwhile.
    fn deadline(&self) -> Option<i64> {
        let Presence { joining, syncing, is_new, deadline, .. } = self.presence;
        (is_new || (joining.is_none() && syncing.is_none())).then_some(deadline)
    }

    fn dismiss(&mut self, id: &str, code: ErrorCode, effects: &mut Effects) {
        effects
            .replies
            .extend(self.presence.joining.take().map(|waiter| (waiter, Reply::join_error(id, code))));
        effects.replies.extend(self.presence.syncing.take().map(|waiter| (waiter, Reply::sync_error(code))));
    }
}

impl Classic {
    /// A group between rebalances, as its record describes it.
    pub fn settled(generation: i32, members: BTreeMap<String, Member>, changed_at: i64) -> Self {
        let instances =
            members.iter().filter_map(|(id, member)| Some((member.instance_id.clone()?, id.clone())));
        let state = if members.is_empty() { State::Empty } else { State::Stable };
        Self { state, generation, instances: instances.collect(), members, changed_at, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.state == State::Empty
    }

    /// Whether it has never had a member, and expects none.
    pub fn is_blank(&self) -> bool {
        self.is_empty() && self.generation == 0 && self.pending.is_empty()
    }

    pub fn is_of_consumers(&self) -> bool {
        self.protocol_type.as_deref() == Some(CONSUMER)
    }

    pub fn bytes(&self) -> usize {
        let member = |(id, member): (&String, &Member)| {
            let names = 3 * id.len() + member.client_id.len();
            MEMBER_BYTES + names + member.offer.bytes() + member.assignment.len()
        };
        let strings = self.protocol_type.iter().chain(&self.protocol).chain(self.pending.keys());
        self.members.iter().map(member).sum::<usize>()
            + strings.map(|text| MEMBER_BYTES + text.len()).sum::<usize>()
    }

    /// `None` if the members are no consumers, or their subscriptions cannot be read.
    pub fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        let mut topics = BTreeSet::new();
        for member in self.members.values() {
            let metadata = &member.offer.protocols.first().filter(|_| self.is_of_consumers())?.metadata;
            topics.append(&mut Subscription::parse(metadata).ok()?.topics);
        }
        Some(topics)
    }

    /// Starts the sessions. A group that is stored without a leader has yet to assign.
    pub fn resume(&mut self, step: &mut Step) {
        self.members.values_mut().for_each(|member| member.renew_session(step));
        if self.leader.is_none() && !self.members.is_empty() {
            self.start_rebalance(format_args!("it has no leader"), step);
        }
    }

    pub fn dismiss_waiters(&mut self, code: ErrorCode, effects: &mut Effects) {
        self.members.iter_mut().for_each(|(id, member)| member.dismiss(id, code, effects));
    }

    fn enter(&mut self, state: State, step: &Step) {
        (self.state, self.changed_at) = (state, step.env.now.wall_ms);
    }

    /// The member, unless a newer one has its instance id.
    fn member(&mut self, id: &str, instance_id: Option<&str>) -> Result<&mut Member, ErrorCode> {
        instances::check(&self.instances, id, instance_id)?;
        self.members.get_mut(id).ok_or(ErrorCode::UnknownMemberId)
    }

    fn current_member(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
    ) -> Result<&mut Member, ErrorCode> {
        let is_current = generation == self.generation;
        self.member(id, instance_id)
            .and_then(|member| if is_current { Ok(member) } else { Err(ErrorCode::IllegalGeneration) })
    }

    pub fn heartbeat(&mut self, request: &HeartbeatRequest, step: &mut Step) -> Result<(), ErrorCode> {
        self.current_member(&request.member_id, request.group_instance_id.as_deref(), request.generation_id)?
            .renew_session(step);
        if self.state == State::PreparingRebalance { Err(ErrorCode::RebalanceInProgress) } else { Ok(()) }
    }

    /// A commit counts as a heartbeat. That of a transaction does not, and may come in the middle of a rebalance.
    pub fn admit_commit(
        &mut self,
        request: &OffsetCommitRequest,
        is_transactional: bool,
        step: &mut Step,
    ) -> Result<(), ErrorCode> {
        let (state, instance_id) = (self.state, request.group_instance_id.as_deref());
        let member =
            self.current_member(&request.member_id, instance_id, request.generation_id_or_member_epoch)?;
        match state {
            _ if is_transactional => {}
            State::CompletingRebalance => return Err(ErrorCode::RebalanceInProgress),
            _ => member.renew_session(step),
        }
        Ok(())
    }

    pub fn leave(&mut self, id: &str, instance_id: Option<&str>, step: &mut Step) -> Result<(), ErrorCode> {
        if self.pending.remove(id).is_some() {
            return Ok(());
        }
        let id = instances::leaver(&self.instances, id, instance_id);
        self.member(&id, instance_id)?;
        self.remove(&id, step);
        self.start_rebalance(format_args!("{id:?} left"), step);
        Ok(())
    }

    /// The caller starts a rebalance, or carries one on.
    fn remove(&mut self, id: &str, step: &mut Step) {
        let Some(mut member) = self.members.remove(id) else { return };
        member.dismiss(id, ErrorCode::UnknownMemberId, step.effects);
        member.instance_id.and_then(|instance| self.instances.remove(&instance));
        if self.leader.as_deref() == Some(id) {
            self.leader = self.members.keys().next().cloned();
        }
    }

    /// Returns the id of the first member that it removed.
    fn remove_where(&mut self, step: &mut Step, is_removed: impl Fn(&Member) -> bool) -> Option<String> {
        let ids: Vec<_> =
            self.members.iter().filter(|(_, member)| is_removed(member)).map(|(id, _)| id.clone()).collect();
        ids.iter().for_each(|id| self.remove(id, step));
        ids.into_iter().next()
    }

    pub fn handle_timeouts(&mut self, step: &mut Step) {
        let now = step.env.now.steady_ms;
        self.pending.retain(|_, deadline| *deadline > now);
        if let Some(id) = self.remove_where(step, |member| member.deadline().is_some_and(|at| at <= now)) {
            self.start_rebalance(format_args!("the session of {id:?} timed out"), step);
        }
        if self.phase_deadline.take_if(|at| *at <= now).is_some() {
            if self.state == State::PreparingRebalance {
                self.handle_join_timeout(step);
            } else if let Some(id) = self.remove_where(step, |member| member.presence.owes_sync) {
                self.start_rebalance(format_args!("{id:?} did not sync in time"), step);
            }
        }
        self.complete_join_if_all_are_in(step);
    }

    pub fn next_deadline(&self) -> Option<i64> {
        let members = self.members.values().filter_map(Member::deadline);
        members.chain(self.pending.values().copied()).chain(self.phase_deadline).min()
    }
}
