//! Consumer groups of both protocols, and their committed offsets.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest, FindCoordinatorRequest,
    GroupId, LeaveGroupRequest, ListGroupsRequest, OffsetCommitRequest, OffsetDeleteRequest,
    OffsetFetchRequest,
};
use kafka_protocol::protocol::StrBytes;
use serde::Serialize;

use super::{
    Client, Connection, Error, Isolation, Need, Needing, assignor, check, check_reply, host_port, text,
    topic_name, unanswered,
};
use crate::security::Operation;

/// Offsets by topic and partition.
pub type Offsets = BTreeMap<String, BTreeMap<i32, i64>>;

pub struct ListedGroup {
    pub id: String,
    /// `classic` or `consumer`, or one of Kafka's other kinds.
    pub protocol: String,
    pub state: String,
    pub is_of_consumers: bool,
}

#[derive(Serialize)]
pub struct Group {
    pub protocol: &'static str,
    pub state: String,
    pub assignor: String,
    pub coordinator: String,
    pub members: Vec<GroupMember>,
}

#[derive(Serialize)]
pub struct GroupMember {
    #[serde(rename = "member_id")]
    pub id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub host: String,
    pub assignment: BTreeMap<String, BTreeSet<i32>>,
}

pub(super) fn group_id(group: &str) -> GroupId {
    GroupId(text(group))
}

impl Client {
    /// Runs `call` on the connection to the group's coordinator. After a transient failure the next call
    /// looks for the coordinator again.
    pub(super) fn with_coordinator<T>(
        &mut self,
        group: &str,
        call: impl FnOnce(&mut Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let address = self.coordinator(group)?;
        self.with_broker(&address, call).inspect_err(|error| {
            if error.is_transient() {
                self.coordinators.remove(group);
            }
        })
    }

    fn coordinator(&mut self, group: &str) -> Result<String, Error> {
        if let Some(address) = self.coordinators.get(group) {
            return Ok(address.clone());
        }
        self.group_coordinator(group)
    }

    /// Asks anew.
    pub fn group_coordinator(&mut self, group: &str) -> Result<String, Error> {
        let address =
            self.find_coordinator(0, "group", group).needing(&[Need::Group(Operation::Describe, group)])?;
        self.coordinators.insert(group.to_owned(), address.clone());
        Ok(address)
    }

    pub fn transaction_coordinator(&mut self, id: &str) -> Result<String, Error> {
        self.find_coordinator(1, "transactional id", id)
            .needing(&[Need::TransactionalId(Operation::Write, id)])
    }

    fn find_coordinator(&mut self, key_type: i8, kind: &str, key: &str) -> Result<String, Error> {
        let request = FindCoordinatorRequest::default().with_key(text(key)).with_key_type(key_type);
        let reply = self.call_controller(&request)?;
        check_reply!(reply, || { format!("find the coordinator of {kind} {key}") })?;
        Ok(host_port(&reply.host, reply.port))
    }

    /// The groups of every broker, by id.
    pub fn groups(&mut self) -> Result<Vec<ListedGroup>, Error> {
        self.metadata(&[])?;
        let mut groups = BTreeMap::new();
        for (id, address) in self.brokers.clone() {
            let reply = self.call(&address, &ListGroupsRequest::default())?;
            check(reply.error_code, None, || format!("list the groups of broker {}", id.0))?;
            groups.extend(reply.groups.into_iter().map(|group| (group.group_id.to_string(), group)));
        }
        let protocol = |kind: &str| if kind.is_empty() { "classic".into() } else { kind.to_lowercase() };
        let listed = groups.into_iter().map(|(id, group)| ListedGroup {
            id,
            protocol: protocol(&group.group_type),
            state: group.group_state.to_string(),
            is_of_consumers: matches!(group.protocol_type.as_str(), "" | assignor::PROTOCOL_TYPE),
        });
        Ok(listed.collect())
    }

    /// `None` if there is no such group.
    pub fn group(&mut self, group: &str) -> Result<Option<Group>, Error> {
        let coordinator = self.coordinator(group)?;
        let described = self
            .with_coordinator(group, |broker| match describe_consumer_group(broker, group)? {
                None => describe_classic_group(broker, group),
                found => Ok(found),
            })
            .needing(&[Need::Group(Operation::Describe, group), Need::Topic(Operation::Describe, "*")])?;
        Ok(described.map(|mut group| {
            group.members.sort_by(|a, b| a.id.cmp(&b.id));
            Group { coordinator, ..group }
        }))
    }

    /// Has every member of a classic group leave it.
    pub fn remove_members(&mut self, group: &str) -> Result<(), Error> {
        self.with_coordinator(group, |broker| {
            let members = describe_classic_group(broker, group)?.into_iter().flat_map(|group| group.members);
            let members: Vec<_> =
                members.map(|member| MemberIdentity::default().with_member_id(member.id.into())).collect();
            if members.is_empty() {
                return Ok(());
            }
            let request = LeaveGroupRequest::default().with_group_id(group_id(group)).with_members(members);
            check(broker.call(&request)?.error_code, None, || format!("empty group {group}"))
        })
    }

    pub fn delete_group(&mut self, group: &str) -> Result<(), Error> {
        let action = || format!("delete group {group}");
        let request = DeleteGroupsRequest::default().with_groups_names(vec![group_id(group)]);
        self.with_coordinator(group, |broker| {
            let reply = broker.call(&request)?;
            check(reply.results.first().ok_or_else(|| unanswered(action()))?.error_code, None, action)
        })
        .needing(&[Need::Group(Operation::Delete, group)])
    }

    /// With `Isolation::Committed`, it fails while an open transaction may yet change them.
    pub fn committed(&mut self, group: &str, isolation: Isolation) -> Result<Offsets, Error> {
        let action = || format!("read the offsets of group {group}");
        let request = OffsetFetchRequest::default()
            .with_group_id(group_id(group))
            .with_topics(None)
            .with_require_stable(isolation == Isolation::Committed);
        self.with_coordinator(group, |broker| {
            let (reply, mut offsets) = (broker.call(&request)?, Offsets::new());
            check(reply.error_code, None, action)?;
            for topic in &reply.topics {
                for partition in &topic.partitions {
                    check(partition.error_code, None, action)?;
                    if partition.committed_offset >= 0 {
                        let of_topic = offsets.entry(topic.name.to_string()).or_default();
                        of_topic.insert(partition.partition_index, partition.committed_offset);
                    }
                }
            }
            Ok(offsets)
        })
        .needing(&[Need::Group(Operation::Describe, group)])
    }

    /// Commits without being a member, which the coordinator allows only while it has no members.
    pub fn commit(&mut self, group: &str, offsets: &Offsets) -> Result<(), Error> {
        self.commit_as(group, StrBytes::new(), -1, offsets)
    }

    pub(super) fn commit_as(
        &mut self,
        group: &str,
        member: StrBytes,
        generation: i32,
        offsets: &Offsets,
    ) -> Result<(), Error> {
        let action = || format!("commit the offsets of group {group}");
        let partition = |(&index, &offset)| {
            OffsetCommitRequestPartition::default().with_partition_index(index).with_committed_offset(offset)
        };
        let topics = offsets.iter().map(|(topic, partitions)| {
            OffsetCommitRequestTopic::default()
                .with_name(topic_name(topic))
                .with_partitions(partitions.iter().map(partition).collect())
        });
        let request = OffsetCommitRequest::default()
            .with_group_id(group_id(group))
            .with_member_id(member)
            .with_generation_id_or_member_epoch(generation)
            .with_topics(topics.collect());
        self.with_coordinator(group, |broker| {
            let reply = broker.call(&request)?;
            for topic in &reply.topics {
                let needs = [Need::Group(Operation::Read, group), Need::Topic(Operation::Read, &topic.name)];
                for partition in &topic.partitions {
                    check(partition.error_code, None, action).needing(&needs)?;
                }
            }
            let asked: usize = offsets.values().map(BTreeMap::len).sum();
            let answered: usize = reply.topics.iter().map(|topic| topic.partitions.len()).sum();
            if answered < asked { Err(unanswered(action())) } else { Ok(()) }
        })
    }

    pub fn delete_offsets(&mut self, group: &str, topic: &str, partitions: &[i32]) -> Result<(), Error> {
        let action = || format!("delete the offsets of group {group} in topic {topic}");
        let partition = |&index| OffsetDeleteRequestPartition::default().with_partition_index(index);
        let partitions = partitions.iter().map(partition).collect();
        let asked =
            OffsetDeleteRequestTopic::default().with_name(topic_name(topic)).with_partitions(partitions);
        let request = OffsetDeleteRequest::default().with_group_id(group_id(group)).with_topics(vec![asked]);
        self.with_coordinator(group, |broker| {
            let reply = broker.call(&request)?;
            check(reply.error_code, None, action)?;
            let mut answers = reply.topics.iter().flat_map(|topic| &topic.partitions);
            answers.try_for_each(|partition| check(partition.error_code, None, action))
        })
        .needing(&[Need::Group(Operation::Delete, group), Need::Topic(Operation::Read, topic)])
    }
}

fn describe_consumer_group(broker: &mut Connection, group: &str) -> Result<Option<Group>, Error> {
    let action = || format!("describe group {group}");
    if broker.version::<ConsumerGroupDescribeRequest>().is_err() {
        return Ok(None);
    }
    let reply =
        broker.call(&ConsumerGroupDescribeRequest::default().with_group_ids(vec![group_id(group)]))?;
    let described = reply.groups.first().ok_or_else(|| unanswered(action()))?;
    let elsewhere = [ResponseError::GroupIdNotFound, ResponseError::UnsupportedVersion];
    if elsewhere.iter().any(|error| error.code() == described.error_code) {
        return Ok(None);
    }
    check_reply!(described, action)?;
    let members = described.members.iter().map(|member| GroupMember {
        id: member.member_id.to_string(),
        instance_id: member.instance_id.as_ref().map(StrBytes::to_string),
        client_id: member.client_id.to_string(),
        host: member.client_host.to_string(),
        assignment: (member.assignment.topic_partitions.iter())
            .map(|topic| (topic.topic_name.to_string(), topic.partitions.iter().copied().collect()))
            .collect(),
    });
    Ok(Some(Group {
        protocol: "consumer",
        state: described.group_state.to_string(),
        assignor: described.assignor_name.to_string(),
        coordinator: String::new(),
        members: members.collect(),
    }))
}

fn describe_classic_group(broker: &mut Connection, group: &str) -> Result<Option<Group>, Error> {
    let action = || format!("describe group {group}");
    let reply = broker.call(&DescribeGroupsRequest::default().with_groups(vec![group_id(group)]))?;
    let described = reply.groups.first().ok_or_else(|| unanswered(action()))?;
    if described.error_code == ResponseError::GroupIdNotFound.code() {
        return Ok(None);
    }
    check_reply!(described, action)?;
    if described.group_state.as_str() == "Dead" {
        return Ok(None);
    }
    // Other protocol types, such as Connect's, assign something else than partitions.
    let is_of_consumers = described.protocol_type.as_str() == assignor::PROTOCOL_TYPE;
    let members = described.members.iter().map(|member| GroupMember {
        id: member.member_id.to_string(),
        instance_id: member.group_instance_id.as_ref().map(StrBytes::to_string),
        client_id: member.client_id.to_string(),
        host: member.client_host.to_string(),
        assignment: (assignor::read_assignment(&member.member_assignment).ok())
            .filter(|_| is_of_consumers)
            .unwrap_or_default(),
    });
    Ok(Some(Group {
        protocol: "classic",
        state: described.group_state.to_string(),
        assignor: described.protocol_data.to_string(),
        coordinator: String::new(),
        members: members.collect(),
    }))
}
