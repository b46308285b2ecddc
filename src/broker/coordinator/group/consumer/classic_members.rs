//! Members of the classic protocol in a group of the new one.
//!
//! None of them is told that it leads, so none assigns. A member's epoch is its generation, a
//! heartbeat sends it to join again whenever it can advance, and its join is a step of reconciliation.

use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, SyncGroupRequest, SyncGroupResponse,
};

use super::{Assignment, Consumers, Member, Profile, Stage};
use crate::broker::coordinator::group::classic::{self, Offer, must_ask_for_id};
use crate::broker::coordinator::group::embedded::{CONSUMER, Subscription, encode_assignment};
use crate::broker::coordinator::group::step::Step;
use crate::broker::coordinator::group::{Caller, Reply, instances, text};
use crate::cluster::metadata::Image;
use crate::protocol::ErrorCode;
use crate::protocol::wire::Malformed;

impl Profile {
    /// That of a classic member, and the partitions that it says that it owns.
    pub fn of_classic(member: &classic::Member, image: &Image) -> Result<(Self, Assignment), Malformed> {
        let subscription = Subscription::parse(member.offer.subscription())?;
        let (owned, rack_id) = subscription.owned_and_rack(image)?;
        let profile = Self {
            instance_id: member.instance_id.clone(),
            rack_id,
            client_id: member.client_id.clone(),
            client_host: member.client_host.clone(),
            topics: subscription.topics,
            rebalance_timeout_ms: member.rebalance_timeout_ms,
            classic: Some(member.offer.clone()),
            ..Self::default()
        };
        Ok((profile, owned))
    }
}

impl Consumers {
    pub fn classic_join(
        &mut self,
        request: &JoinGroupRequest,
        caller: &Caller,
        step: &mut Step,
    ) -> Result<Reply, ErrorCode> {
        let offer = Offer::of(request)?;
        let others = self.members.values().filter_map(|member| member.profile.classic.as_ref());
        if request.protocol_type.as_str() != CONSUMER || offer.shared_with(others).next().is_none() {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        let protocol = text(&offer.protocols[0].name);
        let joining = classic::Member { offer, ..classic::Member::of(request, caller) };
        let (profile, owned) = Profile::of_classic(&joining, step.env.image)
            .map_err(|_| ErrorCode::InconsistentGroupProtocol)?;
        let is_new = request.member_id.is_empty();
        let id = if is_new { step.fresh_id().to_string() } else { request.member_id.to_string() };
        let known = match profile.instance_id.as_deref() {
            Some(instance) if is_new => self.instances.get(instance).cloned(),
            None if !self.members.contains_key(&id) => None,
            instance_id if self.member(&id, instance_id)?.profile.instance_id.as_deref() == instance_id => {
                Some(id.clone())
            }
            _ => return Err(ErrorCode::FencedInstanceId),
        };
        self.check_room(known.as_deref(), &profile, step)?;
        if must_ask_for_id(request, caller) {
            return Ok(Reply::join_error(&id, ErrorCode::MemberIdRequired));
        }
        if let Some(predecessor) = known.filter(|known| *known != id) {
            self.rename(&predecessor, &id, step);
        }
        self.update(&id, Some(profile), step);
        self.reconcile(&id, Some(&owned), step);

        let member = self.members.get_mut(&id).expect("it has just been updated");
        member.renew_session(step);
        member.start_rebalance_timeout(step);
        let reply = JoinGroupResponse::default()
            .with_member_id(text(&id))
            .with_generation_id(member.progress.epoch)
            .with_protocol_type(Some(text(CONSUMER)))
            .with_protocol_name(Some(protocol));
        Ok(Reply::Join(reply))
    }

    fn classic_member(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
    ) -> Result<&mut Member, ErrorCode> {
        match self.member(id, instance_id)? {
            member if !member.is_classic() => Err(ErrorCode::UnknownMemberId),
            member if member.progress.epoch != generation => Err(ErrorCode::IllegalGeneration),
            member => Ok(member),
        }
    }

    pub fn classic_sync(
        &mut self,
        request: &SyncGroupRequest,
        step: &mut Step,
    ) -> Result<SyncGroupResponse, ErrorCode> {
        let (target_epoch, instance_id) = (self.target_epoch, request.group_instance_id.as_deref());
        let member = self.classic_member(&request.member_id, instance_id, request.generation_id)?;
        let offer = member.profile.classic.as_ref().and_then(|offer| offer.protocols.first());
        let protocol = offer.filter(|protocol| {
            request.protocol_type.as_deref().is_none_or(|asked| asked == CONSUMER)
                && request.protocol_name.as_deref().is_none_or(|asked| asked == protocol.name)
        });
        let protocol = protocol.ok_or(ErrorCode::InconsistentGroupProtocol)?;
        if member.progress.epoch != target_epoch && member.progress.stage != Stage::Revoking {
            return Err(ErrorCode::RebalanceInProgress);
        }
        let assignment = encode_assignment(&member.progress.assigned, &protocol.metadata, step.env.image);
        let reply = SyncGroupResponse::default()
            .with_protocol_type(request.protocol_type.clone())
            .with_protocol_name(request.protocol_name.clone())
            .with_assignment(assignment);
        member.rebalance_deadline = None;
        member.renew_session(step);
        Ok(reply)
    }

    pub fn classic_heartbeat(
        &mut self,
        request: &HeartbeatRequest,
        step: &mut Step,
    ) -> Result<(), ErrorCode> {
        let (id, instance_id) = (request.member_id.as_str(), request.group_instance_id.as_deref());
        self.classic_member(id, instance_id, request.generation_id)?.renew_session(step);
        if !self.can_advance(id) {
            return Ok(());
        }
        let member = self.member(id, None)?;
        if member.rebalance_deadline.is_none() {
            member.start_rebalance_timeout(step);
        }
        Err(ErrorCode::RebalanceInProgress)
    }

    /// An operator may name a member of either protocol.
    pub fn classic_leave(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        step: &mut Step,
    ) -> Result<(), ErrorCode> {
        let id = instances::leaver(&self.instances, id, instance_id);
        self.member(&id, instance_id)?;
        self.remove(&id, "left", step);
        Ok(())
    }
}
