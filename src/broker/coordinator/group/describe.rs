//! What ListGroups, DescribeGroups and ConsumerGroupDescribe say of a group.

use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{GroupId, TopicName, consumer_group_describe_response as consumers};

use super::classic::{self, State};
use super::consumer::{Assignment, Member, by_topic};
use super::coordinator::{Group, Membership};
use super::embedded::CONSUMER;
use super::{Environment, text};
use crate::cluster::metadata::Image;
use crate::protocol::{ApiError, ErrorCode};

impl Group {
    pub(super) fn listing(&self, id: &str) -> ListedGroup {
        let (kind, protocol_type, state) = match &self.membership {
            Membership::Classic(group) => {
                ("classic", group.protocol_type.as_deref().unwrap_or_default(), format!("{:?}", group.state))
            }
            Membership::Consumers(group) => ("consumer", CONSUMER, group.state().to_owned()),
        };
        ListedGroup::default()
            .with_group_id(GroupId(text(id)))
            .with_group_type(text(kind))
            .with_protocol_type(text(protocol_type))
            .with_group_state(state.into())
    }

    pub(super) fn describe(&self, id: &GroupId, version: i16) -> DescribedGroup {
        let reply = DescribedGroup::default().with_group_id(id.clone());
        let group = match &self.membership {
            Membership::Classic(group) if !self.is_blank() => group,
            _ if version < 6 => return reply.with_group_state(text("Dead")),
            _ => {
                return reply
                    .with_group_state(text("Dead"))
                    .with_error_code(ErrorCode::GroupIdNotFound.code())
                    .with_error_message(Some(self.not_found(id, "classic").into()));
            }
        };
        // The protocol, and so the subscriptions, are settled only between rebalances.
        let protocol = group.protocol.as_deref().filter(|_| group.state == State::Stable);
        let member = |(id, member): (&String, &classic::Member)| {
            DescribedGroupMember::default()
                .with_member_id(text(id))
                .with_group_instance_id(member.instance_id.as_deref().map(text))
                .with_client_id(text(&member.client_id))
                .with_client_host(text(&member.client_host))
                .with_member_metadata(
                    protocol.and_then(|name| member.offer.metadata(name)).cloned().unwrap_or_default(),
                )
                .with_member_assignment(member.assignment.clone())
        };
        reply
            .with_group_state(format!("{:?}", group.state).into())
            .with_protocol_type(text(group.protocol_type.as_deref().unwrap_or_default()))
            .with_protocol_data(text(protocol.unwrap_or_default()))
            .with_members(group.members.iter().map(member).collect())
    }

    pub(super) fn describe_consumers(
        &self,
        id: &GroupId,
        env: Environment,
    ) -> Result<consumers::DescribedGroup, ApiError> {
        let group = match &self.membership {
            _ if id.is_empty() => return Err(ErrorCode::InvalidGroupId.into()),
            Membership::Consumers(group) => group,
            Membership::Classic(_) => {
                return Err(ApiError::new(ErrorCode::GroupIdNotFound, self.not_found(id, "consumer")));
            }
        };
        let members = group.members.values();
        let assigned = members.flat_map(|one| [&one.progress.assigned, &one.progress.revoking, &one.target]);
        let mut topics = assigned.flat_map(by_topic).filter_map(|(id, _)| env.image.topic_by_id(id));
        if !topics.all(|topic| env.sees_topic(&topic.name)) {
            let why = "the group has topics that this client may not describe";
            return Err(ApiError::new(ErrorCode::TopicAuthorizationFailed, why));
        }
        let member = |(id, member): (&String, &Member)| {
            let Member { profile, progress, .. } = member;
            let topics = profile.topics.iter().map(|name| TopicName(text(name)));
            consumers::Member::default()
                .with_member_id(text(id))
                .with_instance_id(profile.instance_id.as_deref().map(text))
                .with_rack_id(profile.rack_id.as_deref().map(text))
                .with_member_epoch(progress.epoch)
                .with_client_id(text(&profile.client_id))
                .with_client_host(text(&profile.client_host))
                .with_subscribed_topic_names(topics.collect())
                .with_subscribed_topic_regex(Some(text(&profile.pattern)))
                .with_assignment(describe_assignment(&(&progress.assigned | &progress.revoking), env.image))
                .with_target_assignment(describe_assignment(&member.target, env.image))
                .with_member_type((!member.is_classic()).into())
        };
        Ok(consumers::DescribedGroup::default()
            .with_group_id(id.clone())
            .with_group_state(text(group.state()))
            .with_group_epoch(group.epoch)
            .with_assignment_epoch(group.target_epoch)
            .with_assignor_name(text(group.assignor(&env.settings.assignors)))
            .with_members(group.members.iter().map(member).collect()))
    }

    /// Kafka's tools print this, and scripts look for its words.
    fn not_found(&self, id: &str, kind: &str) -> String {
        let id = crate::protocol::excerpt(id, 300);
        if self.is_blank() {
            format!("Group {id} not found.")
        } else {
            format!("Group {id} is not a {kind} group.")
        }
    }
}

fn describe_assignment(partitions: &Assignment, image: &Image) -> consumers::Assignment {
    let topics = by_topic(partitions).filter_map(|(id, indexes)| {
        let name = TopicName(text(&image.topic_by_id(id)?.name));
        let topic = consumers::TopicPartitions::default().with_topic_id(id).with_topic_name(name);
        Some(topic.with_partitions(indexes))
    });
    consumers::Assignment::default().with_topic_partitions(topics.collect())
}
