//! ConsumerGroupHeartbeat, by which a member joins, stays, reports what it owns, and leaves.

use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse,
    consumer_group_heartbeat_response as response,
};

use super::{AWAY, Assignment, Consumers, LEFT, Member, Profile, Stage, by_topic, topics};
use crate::broker::coordinator::group::step::Step;
use crate::broker::coordinator::group::{Caller, owned, text};
use crate::cluster::metadata::id_text;
use crate::config::GroupSettings;
use crate::protocol::{ApiError, ErrorCode, excerpt};

/// The checks that need no group.
pub fn check_request(
    request: &ConsumerGroupHeartbeatRequest,
    version: i16,
    settings: &GroupSettings,
) -> Result<(), ApiError> {
    let is_blank = |text: &str| text.trim().is_empty();
    let joins = request.member_epoch == 0;
    let rules = [
        (is_blank(&request.member_id) && (version >= 1 || !joins), "the member id is empty"),
        (is_blank(&request.group_id), "the group id is empty"),
        (request.instance_id.as_deref().is_some_and(is_blank), "the instance id is empty"),
        (request.rack_id.as_deref().is_some_and(is_blank), "the rack id is empty"),
        (joins && request.rebalance_timeout_ms == -1, "a member that joins must give its rebalance timeout"),
        (
            joins && request.topic_partitions.as_ref().is_none_or(|owned| !owned.is_empty()),
            "a member that joins must give an empty list of partitions",
        ),
        (
            joins && request.subscribed_topic_names.is_none() && request.subscribed_topic_regex.is_none(),
            "a member that joins must give topics or a pattern",
        ),
        (
            request.member_epoch == AWAY && request.instance_id.is_none(),
            "only a static member can leave with epoch -2",
        ),
        (request.member_epoch < AWAY, "the member epoch is below -2"),
    ];
    if let Some((_, broken)) = rules.into_iter().find(|(is_broken, _)| *is_broken) {
        return Err(ApiError::new(ErrorCode::InvalidRequest, broken));
    }
    let is_unknown = |name: &&str| !settings.assignors.iter().any(|known| known == name);
    if let Some(name) = request.server_assignor.as_deref().filter(is_unknown) {
        let message =
            format!("there is no assignor {:?}; use {}", excerpt(name, 100), settings.assignors.join(" or "));
        return Err(ApiError::new(ErrorCode::UnsupportedAssignor, message));
    }
    let pattern = request.subscribed_topic_regex.as_deref().filter(|pattern| !pattern.is_empty());
    if let Some(Err(why)) = pattern.map(topics::compile) {
        let message = format!("the pattern is no valid RE2 expression: {why}");
        return Err(ApiError::new(ErrorCode::InvalidRegularExpression, message));
    }
    Ok(())
}

/// A field that a request leaves out has not changed.
fn updated(old: &Profile, request: &ConsumerGroupHeartbeatRequest, caller: &Caller) -> Profile {
    let names = request.subscribed_topic_names.as_ref();
    let topics = names.map(|names| names.iter().map(|name| name.to_string()).collect());
    Profile {
        instance_id: old.instance_id.clone().or_else(|| owned(&request.instance_id)),
        rack_id: owned(&request.rack_id).or_else(|| old.rack_id.clone()),
        client_id: caller.client_id(),
        client_host: caller.host(),
        topics: topics.unwrap_or_else(|| old.topics.clone()),
        pattern: owned(&request.subscribed_topic_regex).unwrap_or_else(|| old.pattern.clone()),
        rebalance_timeout_ms: match request.rebalance_timeout_ms {
            -1 => old.rebalance_timeout_ms,
            given => given,
        },
        assignor: owned(&request.server_assignor).or_else(|| old.assignor.clone()),
        classic: None,
    }
}

fn says_nothing_new(request: &ConsumerGroupHeartbeatRequest) -> bool {
    request.rack_id.is_none()
        && request.rebalance_timeout_ms == -1
        && request.subscribed_topic_names.is_none()
        && request.subscribed_topic_regex.is_none()
        && request.server_assignor.is_none()
}

fn explain(code: ErrorCode) -> ApiError {
    let why = match code {
        ErrorCode::UnknownMemberId => "the member is not in the group; join again",
        ErrorCode::FencedInstanceId => "another member has this instance id",
        ErrorCode::UnreleasedInstanceId => "a member with this instance id is still in the group",
        ErrorCode::FencedMemberEpoch => {
            "the member's epoch is not the group's for it; give up all partitions and join again"
        }
        ErrorCode::GroupMaxSizeReached => {
            "the group is at group.consumer.max.size, or at its limit on memory or on patterns"
        }
        _ => return code.into(),
    };
    ApiError::new(code, why)
}

impl Consumers {
    pub fn heartbeat(
        &mut self,
        request: &ConsumerGroupHeartbeatRequest,
        caller: &Caller,
        step: &mut Step,
    ) -> Result<ConsumerGroupHeartbeatResponse, ApiError> {
        let id = if request.member_id.is_empty() {
            id_text(step.fresh_id())
        } else {
            request.member_id.to_string()
        };
        let reply = ConsumerGroupHeartbeatResponse::default().with_member_id(Some(text(&id)));
        if let epoch @ (LEFT | AWAY) = request.member_epoch {
            self.leave(&id, request.instance_id.as_deref(), epoch, step).map_err(explain)?;
            return Ok(reply.with_member_epoch(epoch));
        }
        let owned: Option<Assignment> = request.topic_partitions.as_ref().map(|topics| {
            topics
                .iter()
                .flat_map(|topic| topic.partitions.iter().map(|index| (topic.topic_id, *index)))
                .collect()
        });
        let known = self.identify(&id, request, owned.as_ref()).map_err(explain)?;
        let old = known.as_ref().map(|known| &self.members[known].profile);
        let profile = (!says_nothing_new(request))
            .then(|| updated(old.unwrap_or(&Profile::default()), request, caller));
        if let Some(profile) = &profile {
            self.check_room(known.as_deref(), profile, step).map_err(explain)?;
        }
        if let Some(predecessor) = known.filter(|known| *known != id) {
            self.rename(&predecessor, &id, step);
        }
        self.update(&id, profile, step);
        let has_changed = self.reconcile(&id, owned.as_ref(), step);

        let member = self.members.get_mut(&id).expect("it has just been updated");
        member.renew_session(step);
        // A client sends everything again after an error, when it may also have missed a reply.
        let is_full = request.rebalance_timeout_ms != -1 && owned.is_some();
        member.is_unconfirmed =
            (has_changed || member.is_unconfirmed) && owned.as_ref() != Some(&member.progress.assigned);
        let assignment = (has_changed || is_full || member.is_unconfirmed).then(|| {
            let topics = by_topic(&member.progress.assigned).map(|(topic, indexes)| {
                response::TopicPartitions::default().with_topic_id(topic).with_partitions(indexes)
            });
            response::Assignment::default().with_topic_partitions(topics.collect())
        });
        Ok(reply
            .with_member_epoch(member.progress.epoch)
            .with_heartbeat_interval_ms(step.timing().heartbeat_interval_ms)
            .with_assignment(assignment))
    }

    /// The member that the request comes from, or whose place it takes. `None` for a new one.
    fn identify(
        &mut self,
        id: &str,
        request: &ConsumerGroupHeartbeatRequest,
        owned: Option<&Assignment>,
    ) -> Result<Option<String>, ErrorCode> {
        let (epoch, instance_id) = (request.member_epoch, request.instance_id.as_deref());
        if epoch == 0 {
            let own = self.members.get(id);
            let own_instance = own.map(|own| own.profile.instance_id.as_deref());
            if instance_id.is_some() && own_instance.is_some_and(|own| own != instance_id) {
                return Err(ErrorCode::FencedInstanceId);
            }
            let gives_way = |holder: &Member| holder.progress.epoch == AWAY || holder.is_classic();
            let holder = instance_id.and_then(|instance| self.instances.get(instance));
            return match holder.filter(|holder| *holder != id) {
                None => Ok(own.map(|_| id.to_owned())),
                Some(holder) if gives_way(&self.members[holder]) => Ok(Some(holder.clone())),
                Some(_) => Err(ErrorCode::UnreleasedInstanceId),
            };
        }
        let member = self.member(id, instance_id)?;
        let progress = &member.progress;
        // The reply with the newer epoch may have been lost, which is harmless if the member holds nothing foreign.
        let missed_a_reply = epoch == progress.previous_epoch
            && owned.is_some_and(|owned| owned.is_subset(&progress.assigned));
        if member.is_classic() || progress.epoch == AWAY || (epoch != progress.epoch && !missed_a_reply) {
            return Err(ErrorCode::FencedMemberEpoch);
        }
        Ok(Some(id.to_owned()))
    }

    fn leave(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        epoch: i32,
        step: &mut Step,
    ) -> Result<(), ErrorCode> {
        let member = self.member(id, instance_id)?;
        if epoch == LEFT {
            self.remove(id, "left", step);
            return Ok(());
        }
        // Its partitions wait for its successor until its session ends, but for those that it was to give up.
        let revoked = std::mem::take(&mut member.progress.revoking);
        (member.progress.epoch, member.progress.stage, member.rebalance_deadline) =
            (AWAY, Stage::Stable, None);
        step.store_progress(id, Some(&member.progress));
        revoked.iter().for_each(|partition| _ = self.taken.remove(partition));
        Ok(())
    }
}
