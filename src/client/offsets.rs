//! The offsets at the ends of a log, and at a time.

use std::collections::{BTreeMap, HashMap};

use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{BrokerId, ListOffsetsRequest};

use super::{Client, Error, Need, Needing, Topic, check, leaderless, topic_name, unanswered};
use crate::security::Operation;

/// One end of a partition's log. The values are the timestamps that ask ListOffsets for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LogEnd {
    Earliest = -2,
    Latest = -1,
}

/// Whether a reader sees the records of open and aborted transactions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    Uncommitted = 0,
    Committed = 1,
}

impl Client {
    /// The offset at one end of every partition of `topic`, by partition index.
    pub fn offsets(&mut self, topic: &str, end: LogEnd) -> Result<Vec<i64>, Error> {
        let topic = self.ask_topic(topic, false)?;
        let partitions: Vec<i32> = topic.indexes().collect();
        Ok(self
            .list_offsets(&topic, &partitions, end as i64, Isolation::Uncommitted)?
            .into_values()
            .collect())
    }

    /// The offset at one end of each of `partitions`.
    pub fn offsets_at_end(
        &mut self,
        topic: &str,
        partitions: &[i32],
        end: LogEnd,
        isolation: Isolation,
    ) -> Result<BTreeMap<i32, i64>, Error> {
        let topic = self.topic(topic)?;
        self.list_offsets(&topic, partitions, end as i64, isolation)
    }

    /// In each of `partitions`, the offset of the first record from `time` on, or else the log's end.
    pub fn offsets_at_time(
        &mut self,
        topic: &str,
        partitions: &[i32],
        time: i64,
        isolation: Isolation,
    ) -> Result<BTreeMap<i32, i64>, Error> {
        let topic = self.topic(topic)?;
        // The ends come first, so that a record that arrives between the two calls is not passed over.
        let mut offsets = self.list_offsets(&topic, partitions, LogEnd::Latest as i64, isolation)?;
        let found = self.list_offsets(&topic, partitions, time.max(0), isolation)?;
        offsets.extend(found.into_iter().filter(|(_, offset)| *offset >= 0));
        Ok(offsets)
    }

    /// The result has exactly the keys in `partitions`.
    fn list_offsets(
        &mut self,
        topic: &Topic,
        partitions: &[i32],
        timestamp: i64,
        isolation: Isolation,
    ) -> Result<BTreeMap<i32, i64>, Error> {
        let action = |partition| format!("list the offsets of {}-{partition}", topic.name);
        let mut by_leader: HashMap<&str, Vec<ListOffsetsPartition>> = HashMap::new();
        for &index in partitions {
            let leader = topic.leader_of(index).ok_or_else(|| leaderless(action(index)))?;
            let partition =
                ListOffsetsPartition::default().with_partition_index(index).with_timestamp(timestamp);
            by_leader.entry(leader).or_default().push(partition);
        }
        let mut offsets = HashMap::new();
        for (leader, partitions) in by_leader {
            let asked =
                ListOffsetsTopic::default().with_name(topic_name(&topic.name)).with_partitions(partitions);
            let request = ListOffsetsRequest::default()
                .with_replica_id(BrokerId(-1))
                .with_isolation_level(isolation as i8)
                .with_topics(vec![asked]);
            let reply = self.with_broker(leader, |broker| broker.call(&request))?;
            for partition in reply.topics.iter().flat_map(|topic| &topic.partitions) {
                check(partition.error_code, None, || action(partition.partition_index))
                    .needing(&[Need::Topic(Operation::Describe, &topic.name)])?;
                offsets.insert(partition.partition_index, partition.offset);
            }
        }
        let answer = |&index| Ok((index, *offsets.get(&index).ok_or_else(|| unanswered(action(index)))?));
        partitions.iter().map(answer).collect()
    }
}
