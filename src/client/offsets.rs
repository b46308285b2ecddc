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

/// A place in a partition's log.
#[derive(Clone, Copy, PartialEq)]
pub enum Position {
    End(LogEnd),
    Offset(i64),
    /// The first record from this time on, or else the log's end.
    Time(i64),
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
        let offsets = self.list_offsets(&topic, &partitions, end as i64, Isolation::Uncommitted)?;
        Ok(offsets.into_values().collect())
    }

    /// The offset in each of `partitions` that `position` stands for.
    pub fn offsets_at(
        &mut self,
        topic: &str,
        partitions: &[i32],
        position: Position,
        isolation: Isolation,
    ) -> Result<BTreeMap<i32, i64>, Error> {
        let (end, time) = match position {
            _ if partitions.is_empty() => return Ok(BTreeMap::new()),
            Position::Offset(offset) => return Ok(partitions.iter().map(|&index| (index, offset)).collect()),
            Position::End(end) => (end, None),
            Position::Time(time) => (LogEnd::Latest, Some(time.max(0))),
        };
        let topic = self.topic(topic)?;
        // The ends come first, so that a record that arrives between the two calls is not passed over.
        let mut offsets = self.list_offsets(&topic, partitions, end as i64, isolation)?;
        if let Some(time) = time {
            let found = self.list_offsets(&topic, partitions, time, isolation)?;
            offsets.extend(found.into_iter().filter(|(_, offset)| *offset >= 0));
        }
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
        let partition =
            |index| ListOffsetsPartition::default().with_partition_index(index).with_timestamp(timestamp);
        let mut offsets = HashMap::new();
        for (leader, led) in topic.by_leader(partitions.iter().copied()) {
            let leader = leader.ok_or_else(|| leaderless(action(led[0])))?;
            let led = led.into_iter().map(partition).collect();
            let asked = ListOffsetsTopic::default().with_name(topic_name(&topic.name)).with_partitions(led);
            let request = ListOffsetsRequest::default()
                .with_replica_id(BrokerId(-1))
                .with_isolation_level(isolation as i8)
                .with_topics(vec![asked]);
            let reply = self.call(leader, &request)?;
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
