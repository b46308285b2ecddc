//! The first phase of a rebalance: members join, and a generation begins.

use std::fmt::Arguments;

use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};

use super::{Classic, InitialDelay, MEMBER_BYTES, Member, Offer, Protocol, State};
use crate::broker::coordinator::group::step::Step;
use crate::broker::coordinator::group::{Caller, MAX_MEMBERS, Reply, Waiter, owned, text};
use crate::protocol::{ErrorCode, excerpt};

/// How long a new member may wait for its first generation. One that gave up and came back under
/// another id would otherwise stay for the whole rebalance timeout.
const NEW_MEMBER_WAIT_MS: i32 = 300_000;

/// Version 0 has one timeout for both purposes.
fn rebalance_timeout(request: &JoinGroupRequest) -> i32 {
    if request.rebalance_timeout_ms < 0 { request.session_timeout_ms } else { request.rebalance_timeout_ms }
}

fn new_member_id(request: &JoinGroupRequest, caller: &Caller, step: &mut Step) -> String {
    let prefix = owned(&request.group_instance_id).unwrap_or_else(|| caller.client_id());
    format!("{}-{}", excerpt(&prefix, 1024), step.fresh_id())
}

/// From version 4 on a dynamic member first gets its id, so that retries do not pile up as members.
pub fn must_ask_for_id(request: &JoinGroupRequest, caller: &Caller) -> bool {
    request.member_id.is_empty() && request.group_instance_id.is_none() && caller.version >= 4
}

impl Member {
    /// The member that a request describes, but for its offer.
    pub fn of(request: &JoinGroupRequest, caller: &Caller) -> Self {
        Self {
            instance_id: owned(&request.group_instance_id),
            client_id: caller.client_id(),
            client_host: caller.host(),
            rebalance_timeout_ms: rebalance_timeout(request),
            ..Self::default()
        }
    }
}

impl Classic {
    pub fn join(
        &mut self,
        request: &JoinGroupRequest,
        caller: &Caller,
        waiter: Waiter,
        step: &mut Step,
    ) -> Result<(), ErrorCode> {
        let (id, instance_id) = (request.member_id.as_str(), request.group_instance_id.as_deref());
        let replaced =
            instance_id.filter(|_| id.is_empty()).and_then(|instance| self.instances.get(instance)).cloned();
        let offer = self.check_offer(request, replaced.as_deref().unwrap_or(id), step)?;
        self.has_unstored_instance |= instance_id.is_some() && id.is_empty();
        if must_ask_for_id(request, caller) {
            let id = new_member_id(request, caller, step);
            step.reply(waiter, Reply::join_error(&id, ErrorCode::MemberIdRequired));
            self.pending.insert(id, step.deadline(request.session_timeout_ms));
            return Ok(());
        }
        if let Some(old_id) = replaced {
            let id = new_member_id(request, caller, step);
            self.replace_instance(&old_id, &id, caller, step);
            self.take_offer(&id, request, offer, waiter, step);
            self.rejoin_as_instance(&old_id, &id, caller.version, step);
        } else if id.is_empty() || (instance_id.is_none() && self.pending.remove(id).is_some()) {
            let id = if id.is_empty() { new_member_id(request, caller, step) } else { id.to_owned() };
            self.add(&id, request, caller, step);
            self.take_offer(&id, request, offer, waiter, step);
            self.start_rebalance(format_args!("{id:?} joined"), step);
        } else {
            let has_changed = self.member(id, instance_id)?.offer.protocols != offer.protocols;
            self.take_offer(id, request, offer, waiter, step);
            // A leader joins again when the topics have changed. Any other member has missed a reply.
            if has_changed || (self.state == State::Stable && self.is_leader(id)) {
                self.start_rebalance(format_args!("{id:?} joined again"), step);
            } else if self.state != State::PreparingRebalance {
                self.answer_join(id, self.generation_for(id), step);
            }
        }
        self.complete_join_if_all_are_in(step);
        Ok(())
    }

    /// `id` is the member whose place the request takes, if there is one.
    fn check_offer(&self, request: &JoinGroupRequest, id: &str, step: &mut Step) -> Result<Offer, ErrorCode> {
        let (offer, known) = (Offer::of(request)?, self.members.get(id));
        let is_full = self.members.len() >= step.env.settings.max_size
            || self.members.len() + self.pending.len() >= 2 * MAX_MEMBERS;
        if known.is_none() && (is_full || self.members.len() >= MAX_MEMBERS) {
            return Err(ErrorCode::GroupMaxSizeReached);
        }
        let others = self.members.iter().filter(|(other, _)| *other != id).map(|(_, member)| &member.offer);
        let has_its_type = match &self.protocol_type {
            Some(protocol_type) if !self.is_empty() => protocol_type == request.protocol_type.as_str(),
            _ => !request.protocol_type.is_empty(),
        };
        if !has_its_type || offer.shared_with(others).next().is_none() {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        step.check_room(
            MEMBER_BYTES + offer.bytes(),
            known.map_or(0, |member| MEMBER_BYTES + member.offer.bytes()),
        )?;
        Ok(offer)
    }

    fn add(&mut self, id: &str, request: &JoinGroupRequest, caller: &Caller, step: &mut Step) {
        let mut member = Member::of(request, caller);
        self.instances.extend(member.instance_id.clone().map(|instance| (instance, id.to_owned())));
        (member.presence.is_new, member.presence.deadline) = (true, step.deadline(NEW_MEMBER_WAIT_MS));
        self.members.insert(id.to_owned(), member);
        self.protocol_type = Some(request.protocol_type.to_string());
        self.leader.get_or_insert_with(|| id.to_owned());
        if let Some(delay) = &mut self.initial_delay {
            delay.has_newcomer = true;
        }
    }

    /// Updates a member, which now waits for its reply.
    fn take_offer(
        &mut self,
        id: &str,
        request: &JoinGroupRequest,
        offer: Offer,
        waiter: Waiter,
        step: &mut Step,
    ) {
        let member = self.members.get_mut(id).expect("the member has been checked");
        (member.offer, member.rebalance_timeout_ms) = (offer, rebalance_timeout(request));
        if let Some(earlier) = member.presence.joining.replace(waiter) {
            step.reply(earlier, Reply::join_error(id, ErrorCode::RebalanceInProgress));
        }
    }

    fn replace_instance(&mut self, old_id: &str, id: &str, caller: &Caller, step: &mut Step) {
        let mut member = self.members.remove(old_id).expect("an instance is a member");
        member.dismiss(old_id, ErrorCode::FencedInstanceId, step.effects);
        (member.client_id, member.client_host) = (caller.client_id(), caller.host());
        self.instances.extend(member.instance_id.clone().map(|instance| (instance, id.to_owned())));
        self.members.insert(id.to_owned(), member);
        if self.is_leader(old_id) {
            self.leader = Some(id.to_owned());
        }
    }

    /// A static member that restarts gets its assignment back, and nobody else notices.
    fn rejoin_as_instance(&mut self, old_id: &str, id: &str, version: i16, step: &mut Step) {
        if self.state != State::Stable || self.elect_protocol() != self.protocol {
            return self.start_rebalance(format_args!("{id:?} took the place of {old_id:?}"), step);
        }
        self.has_unstored_instance = false;
        step.store_classic(Some(self));
        let mut reply = self.generation_for(id);
        if self.is_leader(id) {
            // A leader must not assign now. One too old to be told so is not told that it leads.
            reply = match version {
                9.. => reply.with_skip_assignment(true),
                _ => reply.with_leader(text(old_id)).with_members(Vec::new()),
            };
        }
        self.answer_join(id, reply, step);
    }

    fn is_leader(&self, id: &str) -> bool {
        self.leader.as_deref() == Some(id)
    }

    fn rebalance_timeout_ms(&self) -> i32 {
        self.members.values().map(|member| member.rebalance_timeout_ms).max().unwrap_or(0)
    }

    /// Does nothing if one is being prepared already.
    pub fn start_rebalance(&mut self, reason: Arguments, step: &mut Step) {
        if self.state == State::PreparingRebalance {
            return;
        }
        step.note(format_args!("rebalancing after generation {}: {reason}", self.generation));
        for member in self.members.values_mut() {
            member.presence.owes_sync = false;
            if let Some(waiter) = member.presence.syncing.take() {
                step.reply(waiter, Reply::sync_error(ErrorCode::RebalanceInProgress));
                member.renew_session(step);
            }
        }
        let mut wait_ms = self.rebalance_timeout_ms();
        let delay_ms = step.env.settings.initial_rebalance_delay_ms;
        if self.is_empty() && delay_ms > 0 {
            self.initial_delay =
                Some(InitialDelay { spare_ms: (wait_ms - delay_ms).max(0), has_newcomer: false });
            wait_ms = delay_ms;
        }
        self.phase_deadline = Some(step.deadline(wait_ms));
        self.enter(State::PreparingRebalance, step);
    }

    pub fn complete_join_if_all_are_in(&mut self, step: &mut Step) {
        if self.state == State::PreparingRebalance
            && self.initial_delay.is_none()
            && self.pending.is_empty()
            && self.members.values().all(|member| member.presence.joining.is_some())
        {
            self.complete_join(step);
        }
    }

    pub(super) fn handle_join_timeout(&mut self, step: &mut Step) {
        match self.initial_delay.take() {
            Some(InitialDelay { spare_ms: spare_ms @ 1.., has_newcomer: true }) => {
                let delay_ms = step.env.settings.initial_rebalance_delay_ms.min(spare_ms);
                self.initial_delay =
                    Some(InitialDelay { spare_ms: spare_ms - delay_ms, has_newcomer: false });
                self.phase_deadline = Some(step.deadline(delay_ms));
            }
            _ => self.complete_join(step),
        }
    }

    /// Static members that have not joined keep their place until their session ends.
    fn complete_join(&mut self, step: &mut Step) {
        let is_absent = |member: &Member| member.presence.joining.is_none();
        if let Some(id) = self.remove_where(step, |member| is_absent(member) && member.instance_id.is_none())
        {
            step.note(format_args!(
                "removed {id:?}, and any others that did not join within the rebalance timeout"
            ));
        }
        let joined = self.members.iter().filter(|(_, member)| !is_absent(member));
        let joined: Vec<_> = joined.map(|(id, _)| id.clone()).collect();
        // A timeout of zero must not make the group spin while only absent static members are left.
        let least_ms = if joined.is_empty() { 1000 } else { 0 };
        self.phase_deadline =
            (!self.members.is_empty()).then(|| step.deadline(self.rebalance_timeout_ms().max(least_ms)));
        if joined.is_empty() && !self.members.is_empty() {
            return;
        }
        self.leader =
            self.leader.take().filter(|leader| joined.contains(leader)).or_else(|| joined.first().cloned());
        (self.generation, self.protocol) =
            (self.generation.checked_add(1).unwrap_or(1), self.elect_protocol());
        if self.members.is_empty() {
            self.enter(State::Empty, step);
            return step.store_classic(Some(self));
        }
        self.enter(State::CompletingRebalance, step);
        if std::mem::take(&mut self.has_unstored_instance) {
            step.store_classic(Some(self));
        }
        for id in joined {
            self.answer_join(&id, self.generation_for(&id), step).presence.owes_sync = true;
        }
    }

    /// Each member votes for its favourite among the protocols that all offer.
    pub fn elect_protocol(&self) -> Option<String> {
        let offers = || self.members.values().map(|member| &member.offer);
        let mut votes: Vec<_> = offers().next()?.shared_with(offers()).map(|name| (name, 0)).collect();
        for offer in offers() {
            let position = |offered: &Protocol| votes.iter().position(|(name, _)| *name == offered.name);
            let favourite = offer.protocols.iter().find_map(position)?;
            votes[favourite].1 += 1;
        }
        votes.into_iter().rev().max_by_key(|(_, votes)| *votes).map(|(name, _)| name.to_owned())
    }

    fn generation_for(&self, id: &str) -> JoinGroupResponse {
        let protocol = self.protocol.as_deref().unwrap_or_default();
        let describe = |(id, member): (&String, &Member)| {
            JoinGroupResponseMember::default()
                .with_member_id(text(id))
                .with_group_instance_id(member.instance_id.as_deref().map(text))
                .with_metadata(member.offer.metadata(protocol).cloned().unwrap_or_default())
        };
        let members =
            if self.is_leader(id) { self.members.iter().map(describe).collect() } else { Vec::new() };
        JoinGroupResponse::default()
            .with_generation_id(self.generation)
            .with_protocol_type(self.protocol_type.as_deref().map(text))
            .with_protocol_name(Some(text(protocol)))
            .with_leader(text(self.leader.as_deref().unwrap_or_default()))
            .with_member_id(text(id))
            .with_members(members)
    }

    fn answer_join(&mut self, id: &str, reply: JoinGroupResponse, step: &mut Step) -> &mut Member {
        let member = self.members.get_mut(id).expect("the member has been checked");
        step.reply(member.presence.joining.take().expect("the member waits"), Reply::Join(reply));
        member.presence.is_new = false;
        member.renew_session(step);
        member
    }
}
