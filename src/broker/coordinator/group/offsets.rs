//! Committed offsets: committing, fetching, deleting and expiry.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Included, Unbounded};

use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartitions, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse, TopicName,
};
use uuid::Uuid;

use super::classic::State;
use super::coordinator::{Group, Membership};
use super::pending::Pending;
use super::request::commit_reply;
use super::rewind::losses_of;
use super::step::Step;
use super::{MAX_CHANGE_BYTES, code_of, text};
use crate::cluster::metadata::{Image, Losses};
use crate::protocol::ErrorCode;
use crate::protocol::marker::{Marker, Producer};
use crate::security::Operation;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Committed {
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: Box<str>,
    pub committed_at: i64,
    /// Only old clients choose this themselves.
    pub expires_at: Option<i64>,
    /// Nil where the record's version has no room for it.
    pub topic_id: Uuid,
    /// The leader epoch that followed the partition's last loss of records before this commit.
    pub after_loss: Option<i32>,
    /// This coordinator has answered a fetch with an earlier offset. It is not stored.
    pub was_rewound: Cell<bool>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Offsets {
    by_topic: BTreeMap<String, BTreeMap<i32, Committed>>,
    pub pending: Pending,
    bytes: usize,
}

/// What one offset costs, in memory or as a record, whichever is more.
pub(super) fn offset_bytes(group: &str, topic: &str, metadata: &str) -> usize {
    160 + group.len() + topic.len() + metadata.len()
}

fn topic_id(image: &Image, topic: &str, partition: i32) -> Result<Uuid, ErrorCode> {
    let topic = image.topic(topic).filter(|topic| (0..topic.partitions.len() as i32).contains(&partition));
    topic.map(|topic| topic.id).ok_or(ErrorCode::UnknownTopicOrPartition)
}

/// The name of a topic that a request names, or from some version on gives `by_id`.
fn name_of<'a>(image: &'a Image, name: &'a str, id: Uuid, by_id: bool) -> Result<&'a str, ErrorCode> {
    if by_id { Ok(&image.topic_by_id(id).ok_or(ErrorCode::UnknownTopicId)?.name) } else { Ok(name) }
}

impl Offsets {
    pub fn is_empty(&self) -> bool {
        self.by_topic.is_empty() && self.pending.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes + self.pending.bytes()
    }

    fn get(&self, topic: &str, partition: i32) -> Option<&Committed> {
        self.by_topic.get(topic)?.get(&partition)
    }

    /// In order, from this topic and partition on.
    pub fn starting_at<'a>(
        &'a self,
        (first, index): (&'a str, i32),
    ) -> impl Iterator<Item = (&'a str, i32, &'a Committed)> {
        self.by_topic.range::<str, _>((Included(first), Unbounded)).flat_map(move |(topic, partitions)| {
            let rest = partitions.range(if topic == first { index } else { 0 }..);
            rest.map(move |(index, committed)| (topic.as_str(), *index, committed))
        })
    }

    /// Takes in a record from outside any transaction.
    pub fn set(&mut self, group: &str, topic: &str, partition: i32, committed: Option<Committed>) {
        self.pending.overrule(topic, partition);
        self.put(group, topic, partition, committed);
    }

    pub fn end_transaction(&mut self, group: &str, marker: Marker) {
        for ((topic, partition), committed) in self.pending.end(group, marker.producer.id, marker.commits) {
            self.put(group, &topic, partition, Some(committed));
        }
    }

    fn put(&mut self, group: &str, topic: &str, partition: i32, committed: Option<Committed>) {
        let bytes = |committed: &Option<Committed>| {
            committed.as_ref().map_or(0, |c| offset_bytes(group, topic, &c.metadata))
        };
        self.bytes += bytes(&committed);
        let partitions = match self.by_topic.get_mut(topic) {
            Some(partitions) => partitions,
            None => self.by_topic.entry(topic.to_owned()).or_default(),
        };
        self.bytes -= bytes(&match committed {
            Some(committed) => partitions.insert(partition, committed),
            None => partitions.remove(&partition),
        });
        if partitions.is_empty() {
            self.by_topic.remove(topic);
        }
    }

    fn store(&mut self, topic: &str, partition: i32, committed: Option<Committed>, step: &mut Step) {
        step.store_offset(topic, partition, committed.as_ref());
        self.set(step.group, topic, partition, committed);
    }

    /// A tombstone also deletes its partition's pending offsets, so a partition is kept while one of those must stay.
    pub fn remove_where(&mut self, step: &mut Step, is_removed: impl Fn(&str, &Committed) -> bool) {
        let settled = self.by_topic.iter().flat_map(|(topic, partitions)| {
            partitions.iter().map(move |(index, c)| (topic.as_str(), *index, c))
        });
        let all =
            settled.chain(self.pending.live()).filter(|(topic, _, committed)| is_removed(topic, committed));
        let mut keys: BTreeSet<_> = all.map(|(topic, index, _)| (topic.to_owned(), index)).collect();
        for (topic, index, _) in
            self.pending.live().filter(|(topic, _, committed)| !is_removed(topic, committed))
        {
            keys.remove(&(topic.to_owned(), index));
        }
        keys.into_iter().for_each(|(topic, partition)| self.store(&topic, partition, None, step));
    }

    /// A topic that is made again must not inherit the offsets of the deleted one.
    pub fn forget_deleted_topics(&mut self, step: &mut Step) {
        let image = step.env.image;
        self.remove_where(step, |topic, committed| !committed.is_of(topic, image));
    }

    fn commit(
        &mut self,
        topic: &str,
        partition: &OffsetCommitRequestPartition,
        request: &OffsetCommitRequest,
        producer: Option<Producer>,
        step: &mut Step,
    ) -> Result<(), ErrorCode> {
        let (index, env) = (partition.partition_index, step.env);
        let topic_id = topic_id(env.image, topic, index)?;
        let metadata = partition.committed_metadata.as_deref().unwrap_or_default();
        // Kafka counts the characters of a Java string.
        if metadata.encode_utf16().count() > env.settings.offset_metadata_max_bytes {
            return Err(ErrorCode::OffsetMetadataTooLarge);
        }
        let old = self.get(topic, index);
        if (producer.is_some() || old.is_none_or(|old| old.metadata.len() < metadata.len()))
            && !step.has_room(old.is_some())
        {
            return Err(ErrorCode::InvalidCommitOffsetSize);
        }
        let (losses, retention_ms) = (losses_of(env.image, topic, index), request.retention_time_ms);
        let is_from_member = request.generation_id_or_member_epoch >= 0;
        let repeated = old.filter(|old| {
            is_from_member
                && partition.committed_leader_epoch < 0
                && old.is_repeated_by(partition.committed_offset, losses)
        });
        let committed = Committed {
            offset: partition.committed_offset,
            leader_epoch: repeated.map_or(partition.committed_leader_epoch, |old| old.leader_epoch),
            metadata: metadata.into(),
            committed_at: env.now.wall_ms,
            expires_at: (retention_ms != -1).then(|| env.now.wall_ms.saturating_add(retention_ms)),
            topic_id,
            after_loss: repeated.map_or(losses.and_then(Losses::last_epoch), |old| old.after_loss),
            was_rewound: Cell::new(false),
        };
        match producer {
            None => self.store(topic, index, Some(committed), step),
            Some(producer) => {
                step.store_offset(topic, index, Some(&committed));
                self.pending.add(step.group, (topic.to_owned(), index), producer.id, Some(committed));
            }
        }
        Ok(())
    }
}

impl Committed {
    /// Whether it was committed for the topic that now has this name.
    pub fn is_of(&self, topic: &str, image: &Image) -> bool {
        image.topic(topic).is_some_and(|topic| topic.id == self.topic_id || self.topic_id.is_nil())
    }

    /// The offset and the leader epoch that a fetch gets. One that was rewound has no epoch, since a consumer would
    /// check the old one against the log and report a truncation.
    fn position(&self, topic: &str, index: i32, step: &mut Step) -> (i64, i32) {
        let Some(offset) = self.rewound(losses_of(step.env.image, topic, index)) else {
            return (self.offset, self.leader_epoch);
        };
        if !self.was_rewound.replace(true) {
            step.note(format_args!(
                "goes back from offset {} to {offset} in {topic}-{index}, which has lost records that it had read",
                self.offset
            ));
        }
        (offset, -1)
    }
}

impl Group {
    pub(super) fn commit_offsets(
        &mut self,
        request: &OffsetCommitRequest,
        version: i16,
        producer: Option<Producer>,
        step: &mut Step,
    ) -> Result<OffsetCommitResponse, ErrorCode> {
        // TxnOffsetCommit has ids from version 6, and with them the errors that OffsetCommit has from version 9.
        let (image, by_id) = (step.env.image, version >= if producer.is_some() { 6 } else { 10 });
        let has_precise_errors = by_id || producer.is_none() && version >= 9;
        let offsets = || {
            request.topics.iter().flat_map(move |topic| {
                let name = name_of(image, &topic.name, topic.topic_id, by_id).unwrap_or_default();
                topic.partitions.iter().map(move |partition| (name, partition))
            })
        };
        // A producer that names no member relies on its transactional id alone to fence zombies.
        let is_anonymous =
            producer.is_some() && request.member_id.is_empty() && request.group_instance_id.is_none();
        let is_from_outside =
            request.generation_id_or_member_epoch < 0 && (is_anonymous || !self.has_members());
        let mut admitted = match (self.is_blank(), &mut self.membership) {
            _ if is_from_outside => Ok(()),
            (true, _) if has_precise_errors => Err(ErrorCode::GroupIdNotFound),
            (true, _) => Err(ErrorCode::IllegalGeneration),
            (_, Membership::Classic(classic)) => classic.admit_commit(request, producer.is_some(), step),
            (_, Membership::Consumers(consumers)) => {
                let (id, epoch) = (&request.member_id, request.generation_id_or_member_epoch);
                let known = offsets().filter_map(|(t, p)| {
                    Some((topic_id(image, t, p.partition_index).ok()?, p.partition_index))
                });
                match consumers.check_offset_epoch(id, epoch, if producer.is_some() { 9 } else { version }) {
                    Err(ErrorCode::StaleMemberEpoch | ErrorCode::IllegalGeneration)
                        if consumers.has_held_since(id, epoch, known.clone()) =>
                    {
                        Ok(())
                    }
                    Err(ErrorCode::StaleMemberEpoch) if !has_precise_errors => {
                        Err(ErrorCode::IllegalGeneration)
                    }
                    outcome => outcome,
                }
            }
        };

        let bytes = offsets()
            .map(|(t, p)| offset_bytes(step.group, t, p.committed_metadata.as_deref().unwrap_or_default()));
        if bytes.sum::<usize>() > MAX_CHANGE_BYTES {
            admitted = admitted.and(Err(ErrorCode::InvalidCommitOffsetSize));
        }
        let mut commit = |topic: &OffsetCommitRequestTopic, partition: &OffsetCommitRequestPartition| {
            let topic = name_of(image, &topic.name, topic.topic_id, by_id)?;
            step.env.check_topic(Operation::Read, topic)?;
            match admitted {
                Ok(()) => self.offsets.commit(topic, partition, request, producer, step),
                Err(code) => topic_id(image, topic, partition.partition_index).and(Err(code)),
            }
        };
        Ok(commit_reply(request, |topic, partition| code_of(&commit(topic, partition))))
    }

    /// A partition that is asked for twice is answered once, so that the reply is no larger than the group.
    pub(super) fn fetch_offsets(
        &self,
        request: &OffsetFetchRequestGroup,
        requires_stable: bool,
        version: i16,
        step: &mut Step,
    ) -> Result<OffsetFetchResponseGroup, ErrorCode> {
        let (env, image) = (step.env, step.env.image);
        if let Membership::Consumers(consumers) = &self.membership
            && (request.member_id.is_some() || request.member_epoch >= 0)
        {
            let id = request.member_id.as_deref().unwrap_or_default();
            consumers.check_offset_epoch(id, request.member_epoch, 9)?;
        }
        let mut position = |topic: Result<&str, ErrorCode>, index: i32| {
            let topic = topic?;
            env.check_topic(Operation::Describe, topic)?;
            if requires_stable && self.offsets.pending.has(topic, index) {
                return Err(ErrorCode::UnstableOffsetCommit);
            }
            let committed = self.offsets.get(topic, index).filter(|committed| committed.is_of(topic, image));
            Ok(committed.map(|committed| (committed.position(topic, index, step), &*committed.metadata)))
        };
        let mut topic = |name: Result<&str, ErrorCode>, id, indexes: &mut dyn Iterator<Item = &i32>| {
            let partitions = indexes.map(|index| {
                let found = position(name, *index);
                let ((offset, leader_epoch), metadata) = found.ok().flatten().unwrap_or(((-1, -1), ""));
                OffsetFetchResponsePartitions::default()
                    .with_partition_index(*index)
                    .with_committed_offset(offset)
                    .with_committed_leader_epoch(leader_epoch)
                    .with_metadata(Some(text(metadata)))
                    .with_error_code(code_of(&found))
            });
            OffsetFetchResponseTopics::default()
                .with_name(TopicName(text(name.unwrap_or_default())))
                .with_topic_id(id)
                .with_partitions(partitions.collect())
        };
        let mut seen = BTreeSet::new();
        let topics = match &request.topics {
            Some(topics) => topics
                .iter()
                .map(|asked| {
                    let is_new = |index: &&i32| seen.insert((&asked.name, asked.topic_id, **index));
                    let name = name_of(image, &asked.name, asked.topic_id, version >= 10);
                    topic(name, asked.topic_id, &mut asked.partition_indexes.iter().filter(is_new))
                })
                .collect(),
            None => {
                let live =
                    self.offsets.by_topic.iter().filter(|(name, all)| {
                        env.sees_topic(name) && all.values().any(|c| c.is_of(name, image))
                    });
                live.filter_map(|(name, all)| Some(topic(Ok(name), image.topic(name)?.id, &mut all.keys())))
                    .collect()
            }
        };
        Ok(OffsetFetchResponseGroup::default().with_group_id(request.group_id.clone()).with_topics(topics))
    }

    pub(super) fn delete_offsets(
        &mut self,
        request: &OffsetDeleteRequest,
        step: &mut Step,
    ) -> Result<OffsetDeleteResponse, ErrorCode> {
        if self.is_blank() {
            return Err(ErrorCode::GroupIdNotFound);
        }
        if matches!(&self.membership, Membership::Classic(classic) if !classic.is_empty() && !classic.is_of_consumers())
        {
            return Err(ErrorCode::NonEmptyGroup);
        }
        let subscribed = self.subscribed_topics(step);
        let topics = request.topics.iter().map(|topic| {
            let mut delete = |index| {
                step.env.check_topic(Operation::Read, &topic.name)?;
                topic_id(step.env.image, &topic.name, index)?;
                if subscribed.as_ref().is_none_or(|topics| topics.contains(topic.name.as_str())) {
                    return Err(ErrorCode::GroupSubscribedToTopic);
                }
                if self.offsets.get(&topic.name, index).is_some()
                    || self.offsets.pending.has(&topic.name, index)
                {
                    self.offsets.store(&topic.name, index, None, step);
                }
                Ok(())
            };
            let partitions = topic.partitions.iter().map(|partition| {
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(partition.partition_index)
                    .with_error_code(code_of(&delete(partition.partition_index)))
            });
            OffsetDeleteResponseTopic::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions.collect())
        });
        Ok(OffsetDeleteResponse::default().with_topics(topics.collect()))
    }

    /// `None` if the members' subscriptions cannot be read, so that any topic may be among them.
    fn subscribed_topics(&mut self, step: &mut Step) -> Option<BTreeSet<String>> {
        match &mut self.membership {
            Membership::Classic(classic) => classic.subscribed_topics(),
            Membership::Consumers(consumers) => Some(consumers.subscribed_topics(step)),
        }
    }

    /// An offset of a topic that the group does not read expires after its commit, and never sooner
    /// than that long after the group emptied.
    pub(super) fn expire_offsets(&mut self, step: &mut Step) {
        let (now, retention) = (step.env.now.wall_ms, step.env.settings.offsets_retention_ms);
        let (changed_at, is_rebalancing) = match &self.membership {
            Membership::Classic(classic) => {
                (classic.changed_at, !matches!(classic.state, State::Empty | State::Stable))
            }
            Membership::Consumers(consumers) => (consumers.changed_at, false),
        };
        // While members come and go, the present ones may not cover all the topics that the group reads.
        if is_rebalancing
            || (self.has_members() && now - changed_at < step.env.settings.offsets_check_interval_ms)
        {
            return;
        }
        let emptied_at = if self.has_members() { i64::MIN } else { changed_at };
        let is_old = |c: &Committed| {
            c.expires_at.unwrap_or(c.committed_at.max(emptied_at).saturating_add(retention)) <= now
        };
        if self.offsets.by_topic.values().flat_map(BTreeMap::values).any(is_old)
            && let Some(subscribed) = self.subscribed_topics(step)
        {
            self.offsets
                .remove_where(step, |topic, committed| is_old(committed) && !subscribed.contains(topic));
        }
    }
}
