//! The requests that change who is in a group, and so may move it from one protocol to the other.
//!
//! An empty group takes the protocol of whoever joins it. A classic group of consumers is upgraded
//! when a member of the new protocol joins, and downgraded when the last such member has gone.

use std::collections::BTreeMap;

use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, JoinGroupRequest, LeaveGroupRequest,
    LeaveGroupResponse,
};

use super::classic::{self, Classic};
use super::consumer::{self, Assignment, Consumers, Profile, Progress, Stage};
use super::coordinator::{Group, Membership};
use super::embedded::{CONSUMER, encode_assignment, parse_assignment};
use super::step::Step;
use super::{Caller, Waiter, code_of};
use crate::cluster::metadata::Image;
use crate::protocol::wire::Malformed;
use crate::protocol::{ApiError, ErrorCode};

impl Group {
    pub(super) fn join(
        &mut self,
        request: &JoinGroupRequest,
        caller: &Caller,
        waiter: Waiter,
        step: &mut Step,
    ) -> Result<(), ErrorCode> {
        if !step.env.settings.session_timeouts_ms.contains(&request.session_timeout_ms) {
            return Err(ErrorCode::InvalidSessionTimeout);
        }
        let (is_blank, has_members) = (self.is_blank(), self.has_members());
        match &mut self.membership {
            Membership::Consumers(consumers) if has_members => {
                let reply = consumers.classic_join(request, caller, step)?;
                step.reply(waiter, reply);
                self.downgrade_if_all_are_classic(step);
            }
            Membership::Classic(_) if is_blank && !request.member_id.is_empty() => {
                return Err(ErrorCode::UnknownMemberId);
            }
            Membership::Classic(classic) => classic.join(request, caller, waiter, step)?,
            Membership::Consumers(_) => {
                // The old group goes only if the join succeeds, and its tombstones must come first.
                let (mut classic, records) = (Classic::default(), step.effects.records.len());
                classic.changed_at = step.env.now.wall_ms;
                classic.join(request, caller, waiter, step)?;
                let later = step.effects.records.split_off(records);
                self.erase_membership(step);
                step.effects.records.extend(later);
                self.membership = Membership::Classic(classic);
            }
        }
        Ok(())
    }

    pub(super) fn leave(
        &mut self,
        request: &LeaveGroupRequest,
        version: i16,
        step: &mut Step,
    ) -> LeaveGroupResponse {
        let mut leave = |id: &str, instance_id: Option<&str>| match &mut self.membership {
            Membership::Classic(classic) => classic.leave(id, instance_id, step),
            Membership::Consumers(consumers) => consumers.classic_leave(id, instance_id, step),
        };
        let error_code = if version < 3 { code_of(&leave(&request.member_id, None)) } else { 0 };
        let members = request.members.iter().map(|member| {
            MemberResponse::default()
                .with_member_id(member.member_id.clone())
                .with_group_instance_id(member.group_instance_id.clone())
                .with_error_code(code_of(&leave(&member.member_id, member.group_instance_id.as_deref())))
        });
        let reply = LeaveGroupResponse::default().with_error_code(error_code).with_members(members.collect());
        match &mut self.membership {
            Membership::Classic(classic) => classic.complete_join_if_all_are_in(step),
            Membership::Consumers(_) => self.downgrade_if_all_are_classic(step),
        }
        reply
    }

    pub(super) fn consumer_heartbeat(
        &mut self,
        request: &ConsumerGroupHeartbeatRequest,
        caller: &Caller,
        step: &mut Step,
    ) -> Result<ConsumerGroupHeartbeatResponse, ApiError> {
        consumer::check_request(request, caller.version, step.env.settings)?;
        if let Membership::Classic(classic) = &self.membership {
            let not_found = |why: &str| ApiError::new(ErrorCode::GroupIdNotFound, why.to_owned());
            if request.member_epoch != 0 {
                return Err(not_found("there is no such group of the consumer protocol"));
            }
            if !classic.is_empty() && !step.env.settings.may_upgrade {
                return Err(not_found(
                    "the group is classic, and group.consumer.migration.policy forbids its upgrade",
                ));
            }
            if !step.has_room(false) {
                return Err(ErrorCode::GroupMaxSizeReached.into());
            }
            let members = upgraded_members(classic, step.env.image)
                .map_err(|why| not_found(&format!("the group is classic, and cannot be upgraded: {why}")))?;
            self.upgrade(members, step);
        }
        let Membership::Consumers(consumers) = &mut self.membership else {
            unreachable!("it has been upgraded")
        };
        let reply = consumers.heartbeat(request, caller, step);
        if request.member_epoch <= 0 {
            self.downgrade_if_all_are_classic(step);
        }
        reply
    }

    fn upgrade(&mut self, members: BTreeMap<String, consumer::Member>, step: &mut Step) {
        let Membership::Classic(mut classic) = self.erase_membership(step) else {
            unreachable!("it is classic")
        };
        classic.dismiss_waiters(ErrorCode::RebalanceInProgress, step.effects);
        let epoch = if members.is_empty() { 1 } else { classic.generation };
        if !members.is_empty() {
            step.note(format_args!("upgraded to the consumer protocol"));
        }
        self.membership = Membership::Consumers(Consumers::converted(epoch, members, step));
    }

    pub(super) fn downgrade_if_all_are_classic(&mut self, step: &mut Step) {
        let is_due = matches!(&self.membership, Membership::Consumers(consumers)
            if !consumers.members.is_empty() && consumers.members.values().all(consumer::Member::is_classic));
        if !is_due || !step.env.settings.may_downgrade {
            return;
        }
        let Membership::Consumers(consumers) = self.erase_membership(step) else {
            unreachable!("it was just seen")
        };
        // Members whose generation stays valid keep their partitions through the rebalance.
        let generation = consumers.members.values().map(|member| member.progress.epoch).max().unwrap_or(0);
        let image = step.env.image;
        let members =
            consumers.members.into_iter().map(|(id, member)| (id, downgraded_member(member, image)));
        let mut classic = Classic::settled(generation, members.collect(), step.env.now.wall_ms);
        (classic.protocol_type, classic.protocol) = (Some(CONSUMER.into()), classic.elect_protocol());
        step.store_classic(Some(&classic));
        classic.resume(step);
        self.membership = Membership::Classic(classic);
    }
}

fn upgraded_members(
    classic: &Classic,
    image: &Image,
) -> Result<BTreeMap<String, consumer::Member>, Malformed> {
    if !classic.members.is_empty() && !classic.is_of_consumers() {
        return Err(Malformed("its members are not consumers"));
    }
    let (mut taken, mut members) = (Assignment::new(), BTreeMap::new());
    for (id, member) in &classic.members {
        let (profile, revoking) = Profile::of_classic(member, image)?;
        let mut assigned = parse_assignment(&member.assignment, image)?;
        assigned.retain(|partition| taken.insert(*partition));
        let progress = Progress { epoch: classic.generation, assigned, revoking, ..Progress::default() };
        members.insert(id.clone(), consumer::Member::new(profile, progress));
    }
    // A cooperative member may still have what it owned when it last joined, though it is no longer assigned that.
    for progress in members.values_mut().map(|member| &mut member.progress) {
        progress.revoking.retain(|partition| taken.insert(*partition));
        progress.stage = if progress.revoking.is_empty() { Stage::Stable } else { Stage::Revoking };
    }
    Ok(members)
}

fn downgraded_member(member: consumer::Member, image: &Image) -> classic::Member {
    let Profile { instance_id, client_id, client_host, rebalance_timeout_ms, classic, .. } = member.profile;
    let offer = classic.unwrap_or_default();
    let held = &member.progress.assigned | &member.progress.revoking;
    let assignment = encode_assignment(&held, offer.subscription(), image);
    classic::Member {
        instance_id,
        client_id,
        client_host,
        rebalance_timeout_ms,
        offer,
        assignment,
        presence: Default::default(),
    }
}
