//! The state that the metadata records build. Readers share it immutably, and a change makes a copy.
//!
//! A topic that a change leaves alone keeps its `Arc`, so readers can tell by pointer what to look at.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use uuid::Uuid;

use super::{Founding, Member, PartitionId, PartitionState, Record, Registration, Topic, VoterState};
use crate::config::{Level, Overrides};
use crate::security::{Acls, Quotas, Users};

/// How many deletions are remembered, so that a broker can finish one that it missed or was interrupted in.
const REMEMBERED_DELETIONS: usize = 10_000;

static NO_OVERRIDES: Overrides = Overrides::new();

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Image {
    /// The last Raft entry that is applied. 0 for the empty image of a node that has not joined a cluster yet.
    pub index: u64,
    cluster_id: Uuid,
    cluster_name: Option<Arc<str>>,
    level: Level,
    founding: Option<Founding>,
    members: BTreeMap<u64, Arc<Member>>,
    brokers: BTreeMap<i32, Arc<Registration>>,
    next_broker_epoch: i64,
    ids: Arc<BTreeMap<Arc<str>, Uuid>>,
    topics: BTreeMap<Uuid, Arc<Topic>>,
    deleted: Arc<VecDeque<Uuid>>,
    partition_count: usize,
    broker_overrides: BTreeMap<Option<i32>, Overrides>,
    groups: Arc<BTreeMap<Arc<str>, Arc<Overrides>>>,
    acls: Arc<Acls>,
    users: Arc<Users>,
    quotas: Arc<Quotas>,
}

impl Image {
    pub fn from_records(records: Vec<Record>) -> Self {
        let mut image = Self::default();
        records.into_iter().for_each(|record| image.apply(record));
        image
    }

    pub fn to_records(&self) -> Vec<Record> {
        let mut records =
            vec![Record::Cluster { id: self.cluster_id, next_broker_epoch: self.next_broker_epoch }];
        if self.level > Level::FIRST {
            records.push(Record::LevelRaised { level: self.level });
        }
        records.extend(self.cluster_name.as_deref().map(|name| Record::ClusterNamed { name: name.into() }));
        records.extend(self.founding.map(Record::Founded));
        records.extend(self.members().cloned().map(Record::MemberChanged));
        records.extend(self.brokers().cloned().map(Record::BrokerChanged));
        records.extend(self.deleted.iter().map(|&id| Record::TopicDeleted { id }));
        records.extend(self.topics().map(|topic| Record::TopicCreated(Topic::clone(topic))));
        for (&node, overrides) in &self.broker_overrides {
            records.push(Record::BrokerSettingsChanged { node, overrides: overrides.clone() });
        }
        for (group, overrides) in self.groups.iter() {
            let (group, overrides) = (group.to_string(), Overrides::clone(overrides));
            records.push(Record::GroupSettingsChanged { group, overrides });
        }
        records.extend(self.acls.iter().map(Record::AclAdded));
        for (user, credentials) in self.users.iter() {
            records
                .push(Record::UserChanged { user: user.to_string(), credentials: (**credentials).clone() });
        }
        for (entity, quota) in self.quotas.iter() {
            records.push(Record::QuotaChanged { entity: (**entity).clone(), quota: (**quota).clone() });
        }
        records
    }

    pub fn apply(&mut self, record: Record) {
        match record {
            Record::Cluster { id, next_broker_epoch } => {
                (self.cluster_id, self.next_broker_epoch) = (id, next_broker_epoch)
            }
            Record::ClusterNamed { name } => self.cluster_name = Some(name.into()),
            Record::LevelRaised { level } => self.level = self.level.max(level),
            Record::Founded(founding) => self.founding = Some(founding),
            Record::TopicStoppedGrowing { id } => {
                if let Some(topic) = self.topics.get_mut(&id) {
                    Arc::make_mut(topic).grows_to = None;
                }
            }
            Record::MemberChanged(member) => drop(self.members.insert(member.raft_id, member.into())),
            Record::MemberRemoved { raft_id } => drop(self.members.remove(&raft_id)),
            Record::BrokerChanged(broker) => {
                self.next_broker_epoch = self.next_broker_epoch.max(broker.epoch.saturating_add(1));
                self.brokers.insert(broker.id, broker.into());
            }
            Record::BrokerRemoved { id } => drop(self.brokers.remove(&id)),
            Record::TopicCreated(topic) => {
                self.partition_count += topic.partitions.len();
                Arc::make_mut(&mut self.ids).insert(topic.name.as_str().into(), topic.id);
                self.topics.insert(topic.id, topic.into());
            }
            Record::TopicDeleted { id } => self.delete_topic(id),
            Record::PartitionsAdded { id, partitions } => {
                let Some(topic) = self.topics.get_mut(&id) else { return };
                self.partition_count += partitions.len();
                Arc::make_mut(topic).partitions.extend(partitions);
            }
            Record::PartitionChanged { partition: (id, index), state } => {
                let topic = self.topics.get_mut(&id).map(Arc::make_mut);
                if let Some(stored) = topic.and_then(|topic| topic.partitions.get_mut(index as usize)) {
                    *stored = state;
                }
            }
            Record::TopicSettingsChanged { id, overrides } => {
                if let Some(topic) = self.topics.get_mut(&id) {
                    Arc::make_mut(topic).overrides = overrides;
                }
            }
            Record::BrokerSettingsChanged { node, overrides } => {
                self.broker_overrides.insert(node, overrides);
            }
            Record::GroupSettingsChanged { group, overrides } if overrides.is_empty() => {
                Arc::make_mut(&mut self.groups).remove(group.as_str());
            }
            Record::GroupSettingsChanged { group, overrides } => {
                Arc::make_mut(&mut self.groups).insert(group.into(), overrides.into());
            }
            Record::AclAdded(acl) => Arc::make_mut(&mut self.acls).insert(acl),
            Record::AclRemoved(acl) => Arc::make_mut(&mut self.acls).remove(&acl),
            Record::UserChanged { user, credentials } if credentials.is_empty() => {
                Arc::make_mut(&mut self.users).remove(user.as_str());
            }
            Record::UserChanged { user, credentials } => {
                Arc::make_mut(&mut self.users).insert(user.into(), credentials.into());
            }
            Record::QuotaChanged { entity, quota } if quota.is_empty() => {
                Arc::make_mut(&mut self.quotas).remove(&entity);
            }
            Record::QuotaChanged { entity, quota } => {
                Arc::make_mut(&mut self.quotas).insert(entity.into(), quota.into());
            }
        }
    }

    /// Panics unless the controller could have derived `record` from this image. Only for records that this node has
    /// just made: [`Self::apply`] takes any record, since a disk or a peer may have sent it.
    pub fn assert_applies(&self, record: &Record) {
        let applies = match record {
            Record::LevelRaised { level } => *level > self.level,
            Record::MemberRemoved { raft_id } => self.members.contains_key(raft_id),
            Record::BrokerRemoved { id } => self.brokers.contains_key(id),
            Record::BrokerChanged(new) => {
                new.epoch == self.next_broker_epoch
                    || self.broker(new.id).is_some_and(|old| old.epoch == new.epoch)
            }
            Record::TopicCreated(new) => {
                self.topic(&new.name).is_none() && !self.topics.contains_key(&new.id)
            }
            Record::TopicDeleted { id }
            | Record::TopicStoppedGrowing { id }
            | Record::PartitionsAdded { id, .. }
            | Record::TopicSettingsChanged { id, .. } => self.topics.contains_key(id),
            Record::PartitionChanged { partition, state } => {
                self.partition(*partition).is_some_and(|old| state.may_follow(old))
            }
            _ => true,
        };
        assert!(
            applies && record.is_valid(),
            "{record:?} does not apply to the metadata at entry {}",
            self.index
        );
    }

    fn delete_topic(&mut self, id: Uuid) {
        if let Some(topic) = self.topics.remove(&id) {
            Arc::make_mut(&mut self.ids).remove(topic.name.as_str());
            self.partition_count -= topic.partitions.len();
        }
        let deleted = Arc::make_mut(&mut self.deleted);
        if deleted.len() == REMEMBERED_DELETIONS {
            deleted.pop_front();
        }
        deleted.push_back(id);
    }

    /// Nil until the node has joined a cluster.
    pub fn cluster_id(&self) -> Uuid {
        self.cluster_id
    }

    /// The cluster's id as clients and people see it.
    pub fn cluster_id_text(&self) -> String {
        self.cluster_name.as_deref().map_or_else(|| super::id_text(self.cluster_id), Into::into)
    }

    pub fn level(&self) -> Level {
        self.level
    }

    /// Whether elections compare the replicas' logs, as they do from [`Level::VERIFIED_LOGS`] on.
    pub fn verifies_logs(&self) -> bool {
        self.level >= Level::VERIFIED_LOGS
    }

    /// `None` at the first feature level.
    pub fn founding(&self) -> Option<Founding> {
        self.founding
    }

    /// A sole replica that cannot be written still serves what it can, since nobody could take over.
    pub fn can_serve(&self, broker: i32, id: PartitionId, state: &PartitionState) -> bool {
        let is_sole = state.replicas.len() == 1;
        self.broker(broker).is_some_and(|broker| broker.can_serve(id) || (is_sole && !broker.fenced))
    }

    pub fn is_assigned(&self, partition: PartitionId, broker: i32) -> bool {
        self.partition(partition).is_some_and(|state| state.replicas.contains(&broker))
    }

    /// Whether the broker has reported damage in its replica.
    pub fn is_damaged(&self, partition: PartitionId, broker: i32) -> bool {
        self.broker(broker).is_some_and(|broker| broker.damage.of(partition).next().is_some())
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.members.values().map(|member| &**member)
    }

    pub fn member(&self, raft_id: u64) -> Option<&Member> {
        self.members.get(&raft_id).map(|member| &**member)
    }

    /// A node id belongs to at most one member.
    pub fn member_of_node(&self, node_id: i32) -> Option<&Member> {
        self.members().find(|member| member.node_id == node_id)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Member> {
        self.members().filter(|member| member.voter_state == VoterState::Voter)
    }

    /// In the order of their ids, fenced or not.
    pub fn brokers(&self) -> impl Iterator<Item = &Registration> {
        self.brokers.values().map(|broker| &**broker)
    }

    pub fn broker(&self, id: i32) -> Option<&Registration> {
        self.brokers.get(&id).map(|broker| &**broker)
    }

    pub fn next_broker_epoch(&self) -> i64 {
        self.next_broker_epoch
    }

    /// The changed settings of a broker or, without one, the changed defaults of every broker.
    pub fn broker_overrides(&self, node: Option<i32>) -> &Overrides {
        self.broker_overrides.get(&node).unwrap_or(&NO_OVERRIDES)
    }

    pub fn topic_overrides(&self, name: &str) -> &Overrides {
        self.topic(name).map_or(&NO_OVERRIDES, |topic| &topic.overrides)
    }

    pub fn group_overrides(&self, group: &str) -> &Overrides {
        self.groups.get(group).map_or(&NO_OVERRIDES, |overrides| overrides)
    }

    /// The groups that have settings of their own, by name.
    pub fn groups_with_overrides(&self) -> &Arc<BTreeMap<Arc<str>, Arc<Overrides>>> {
        &self.groups
    }

    /// In the order of their names.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.ids.values().filter_map(|id| self.topics.get(id))
    }

    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics.get(self.ids.get(name)?)
    }

    pub fn topic_by_id(&self, id: Uuid) -> Option<&Arc<Topic>> {
        self.topics.get(&id)
    }

    pub fn partition(&self, (id, index): PartitionId) -> Option<&PartitionState> {
        self.topics.get(&id)?.partition(index)
    }

    pub fn was_deleted(&self, id: Uuid) -> bool {
        self.deleted.contains(&id)
    }

    pub fn may_have_forgotten_deletions(&self) -> bool {
        self.deleted.len() == REMEMBERED_DELETIONS
    }

    pub fn acls(&self) -> &Arc<Acls> {
        &self.acls
    }

    pub fn users(&self) -> &Users {
        &self.users
    }

    pub fn quotas(&self) -> &Arc<Quotas> {
        &self.quotas
    }

    pub fn partition_count(&self) -> usize {
        self.partition_count
    }
}
