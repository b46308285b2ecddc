//! Groups that commit offsets and are deleted, and a group that reads from where it has committed.

use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{OffsetFetchRequestGroup, OffsetFetchRequestTopics};
use kafka_protocol::messages::{DeleteGroupsRequest, GroupId, OffsetCommitRequest, OffsetFetchRequest};

use super::client::{Client, Coordinator, outcome, text, topic_name};
use crate::protocol::ErrorCode;
use crate::simulation::checks::{Rule, broken};
use crate::simulation::history::{Content, Partition, Topic};
use crate::simulation::io::{now, random};
use crate::simulation::plan::{NodeId, one_in};

/// The group of [`read_and_commit`].
pub const READING_GROUP: &str = "reading";

pub struct Committed {
    pub offset: i64,
    pub metadata: String,
}

impl Client {
    fn commit(
        &mut self,
        group: &str,
        partition: Partition,
        offset: OffsetCommitRequestPartition,
    ) -> Result<(), ErrorCode> {
        let topic = OffsetCommitRequestTopic::default()
            .with_name(topic_name(partition.topic.name()))
            .with_partitions(vec![offset.with_partition_index(partition.index)]);
        let request =
            OffsetCommitRequest::default().with_group_id(GroupId(text(group))).with_topics(vec![topic]);
        let reply = self.call_coordinator((Coordinator::Group, group), &request, 8)?;
        outcome(reply.topics[0].partitions[0].error_code)
    }

    fn delete_group(&mut self, group: &str) -> Result<(), ErrorCode> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![GroupId(text(group))]);
        outcome(self.call_coordinator((Coordinator::Group, group), &request, 2)?.results[0].error_code)
    }

    /// The stable offset of each group in `partition`, or the error for that group.
    pub fn committed(
        &mut self,
        node: NodeId,
        groups: &[String],
        partition: Partition,
    ) -> Result<Vec<Result<Option<Committed>, ErrorCode>>, ErrorCode> {
        let topic = OffsetFetchRequestTopics::default()
            .with_name(topic_name(partition.topic.name()))
            .with_partition_indexes(vec![partition.index]);
        let ask = |group: &String| {
            OffsetFetchRequestGroup::default()
                .with_group_id(GroupId(text(group)))
                .with_topics(Some(vec![topic.clone()]))
        };
        let request = OffsetFetchRequest::default()
            .with_groups(groups.iter().map(ask).collect())
            .with_require_stable(true);
        let reply = self.call(node, &request, 8)?;
        let answer = |group: &String| {
            let answer = reply.groups.iter().find(|answer| answer.group_id.as_str() == group);
            let answer =
                answer.unwrap_or_else(|| broken(Rule::RepliesAreWellFormed, format!("{group} is left out")));
            outcome(answer.error_code)?;
            let found = &answer.topics[0].partitions[0];
            outcome(found.error_code)?;
            let metadata = found.metadata.as_deref().unwrap_or_default().to_owned();
            Ok(Some(Committed { offset: found.committed_offset, metadata }).filter(|it| it.offset >= 0))
        };
        Ok(groups.iter().map(answer).collect())
    }

    /// Repeats `request`, which gives `group` that state, until it is acknowledged.
    fn change_group(
        &mut self,
        group: &str,
        state: Option<String>,
        request: impl Fn(&mut Self) -> Result<(), ErrorCode>,
    ) {
        let world = self.world.clone();
        let changed = self.persist(|client| {
            let node = client.coordinator(Coordinator::Group, group)?;
            request(client).map(|()| node).inspect_err(|_| {
                world.history().groups.entry(group.to_owned()).or_default().unanswered.insert(state.clone());
            })
        });
        match changed {
            Ok(node) => {
                world.history().groups.entry(group.to_owned()).or_default().acknowledged = state;
                world.note_acknowledgement(node);
            }
            // An earlier attempt has deleted it, or this coordinator has been replaced.
            Err(ErrorCode::GroupIdNotFound) if state.is_none() => {}
            Err(code) => broken(Rule::NoUnexpectedError, format!("group {group} got {code:?}")),
        }
    }
}

/// Each commit has offset 0, which no loss of records moves, and is told from the others by its metadata.
pub fn commit_and_delete(mut client: Client) {
    let world = client.world.clone();
    let partition = world.partitions_of(&[Topic::Plain])[0];
    let (mut live, mut count) = (Vec::new(), 0);
    while world.goes_on() {
        count += 1;
        if live.is_empty() || one_in(3) {
            live.push(format!("group-{count}"));
        }
        let position = random::below(live.len() as u64) as usize;
        if position + 1 < live.len() && one_in(2) {
            let group = live.remove(position);
            client.change_group(&group, None, |client| client.delete_group(&group));
            world.cover("group deleted");
        } else {
            let (group, metadata) = (&live[position], count.to_string());
            let offset =
                OffsetCommitRequestPartition::default().with_committed_metadata(Some(text(&metadata)));
            client.change_group(group, Some(metadata), |client| {
                client.commit(group, partition, offset.clone())
            });
        }
    }
}

/// Each step is a consumer's short life: it fetches the group's offset, reads from there, and commits.
pub fn read_and_commit(mut client: Client, partition: Partition) {
    let world = client.world.clone();
    let step = |client: &mut Client| {
        let (began, coordinator) = (now(), client.coordinator(Coordinator::Group, READING_GROUP)?);
        let committed = client.committed(coordinator, &[READING_GROUP.to_owned()], partition)?.remove(0)?;
        let source = client.leader_as_source(partition)?;
        let read = client.fetch(partition, source, committed.map_or(0, |it| it.offset), false, 100)?;
        let Some(last) = read.entries.last().copied() else { return Ok(()) };
        // A consumer that runs through a loss has to find it by leader epoch. This one gives up instead.
        if !world.is_settled_since(began) {
            return Ok(());
        }
        let mut history = world.history();
        for entry in &read.entries {
            if let Content::Record(id) = entry.content {
                history.of(partition).read_by_group.insert(id);
            }
        }
        history.of(partition).reads.push(read);
        drop(history);
        let offset = OffsetCommitRequestPartition::default()
            .with_committed_offset(last.offset + 1)
            .with_committed_leader_epoch(last.leader_epoch);
        client.commit(READING_GROUP, partition, offset)
    };
    while world.goes_on() {
        if step(&mut client).is_err() {
            client.forget();
        }
    }
}
