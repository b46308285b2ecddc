//! Fetches, at both isolation levels, from leaders and from followers.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{FetchRequest, ListOffsetsRequest, OffsetForLeaderEpochRequest};

use super::client::{Client, outcome, topic_name};
use crate::protocol::batch::{self, BatchHeader, HEADER_LEN};
use crate::protocol::marker::Marker;
use crate::protocol::{ErrorCode, contents};
use crate::simulation::checks::{Rule, broken};
use crate::simulation::history::{Content, Entry, Partition, Read, RecordId};
use crate::simulation::plan::{NodeId, one_in, pick, try_pick};

const EARLIEST: i64 = -2;
const LATEST: i64 = -1;

/// A replica to read from.
#[derive(Clone, Copy)]
pub struct Source {
    pub node: NodeId,
    pub leader_epoch: i32,
    pub is_leader: bool,
}

impl Client {
    pub fn leader_as_source(&mut self, partition: Partition) -> Result<Source, ErrorCode> {
        let (node, leader_epoch) = self.leader(partition)?;
        Ok(Source { node, leader_epoch, is_leader: true })
    }

    fn list_offset(&mut self, partition: Partition, timestamp: i64) -> Result<i64, ErrorCode> {
        let (node, leader_epoch) = self.leader(partition)?;
        let asked = ListOffsetsPartition::default()
            .with_partition_index(partition.index)
            .with_current_leader_epoch(leader_epoch)
            .with_timestamp(timestamp);
        let topic = ListOffsetsTopic::default()
            .with_name(topic_name(partition.topic.name()))
            .with_partitions(vec![asked]);
        let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        let reply = &self.call(node, &request, 7)?.topics[0].partitions[0];
        outcome(reply.error_code).map(|()| reply.offset)
    }

    /// The whole log, as `read_committed`. It fails while a transaction is open.
    pub fn read_log(&mut self, partition: Partition) -> Result<Read, ErrorCode> {
        let (start, end) = (self.list_offset(partition, EARLIEST)?, self.list_offset(partition, LATEST)?);
        let source = self.leader_as_source(partition)?;
        let mut all = self.fetch(partition, source, start, true, 0)?;
        while all.offsets.end < end {
            let more = self.fetch(partition, source, all.offsets.end, true, 0)?;
            if more.offsets.is_empty() {
                return Err(ErrorCode::UnstableOffsetCommit);
            }
            (all.offsets.end, all.exchange.received) = (more.offsets.end, more.exchange.received);
            all.entries.extend(more.entries);
        }
        Ok(all)
    }

    /// Where each of the first `count` leader epochs ends.
    pub fn epoch_ends(&mut self, partition: Partition, count: i32) -> Result<Vec<i64>, ErrorCode> {
        let (node, current) = self.leader(partition)?;
        let end_of = |epoch| {
            let asked = OffsetForLeaderPartition::default()
                .with_partition(partition.index)
                .with_current_leader_epoch(current)
                .with_leader_epoch(epoch);
            let topic = OffsetForLeaderTopic::default()
                .with_topic(topic_name(partition.topic.name()))
                .with_partitions(vec![asked]);
            let request =
                OffsetForLeaderEpochRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
            let reply = &self.call(node, &request, 4)?.topics[0].partitions[0];
            outcome(reply.error_code).map(|()| reply.end_offset)
        };
        (0..count).map(end_of).collect()
    }

    /// Fails for a node that is known to have damage: a fetch sends records unchecked, and no CRC covers their offsets.
    pub fn fetch(
        &mut self,
        partition: Partition,
        source: Source,
        offset: i64,
        reads_committed: bool,
        max_wait_ms: i32,
    ) -> Result<Read, ErrorCode> {
        let is_damaged = |client: &Self| client.world.history().damaged_nodes.contains(&source.node);
        let was_damaged = is_damaged(self);
        match self.fetch_unchecked(partition, source, offset, reads_committed, max_wait_ms)? {
            _ if was_damaged || is_damaged(self) => Err(ErrorCode::CorruptMessage),
            (read, true) => Ok(read),
            (read, false) => broken(
                Rule::RepliesAreWellFormed,
                format!("{partition} has a bad batch, by {}", read.exchange),
            ),
        }
    }

    /// Also returns whether every batch has the right CRC. The read ends before one that has not.
    pub fn fetch_unchecked(
        &mut self,
        partition: Partition,
        source: Source,
        offset: i64,
        reads_committed: bool,
        max_wait_ms: i32,
    ) -> Result<(Read, bool), ErrorCode> {
        let asked = FetchPartition::default()
            .with_partition(partition.index)
            .with_current_leader_epoch(source.leader_epoch)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(1 << 20);
        let topic = FetchTopic::default().with_topic_id(partition.topic_id).with_partitions(vec![asked]);
        let request = FetchRequest::default()
            .with_max_wait_ms(max_wait_ms)
            .with_min_bytes(1)
            .with_isolation_level(reads_committed.into())
            .with_topics(vec![topic]);
        let (reply, exchange) = self.exchange(source.node, &request, 13)?;
        outcome(reply.error_code)?;
        let data = &reply.responses[0].partitions[0];
        outcome(data.error_code)?;
        let mut read = Read {
            exchange,
            leader_epoch: Some(source.leader_epoch).filter(|_| source.is_leader),
            reads_committed,
            log_start: data.log_start_offset,
            offsets: offset..offset,
            entries: Vec::new(),
        };
        let is_intact = decode(data, &mut read);
        Ok((read, is_intact))
    }
}

/// Adds the whole batches of a reply to `read`. Returns whether all were sound.
fn decode(data: &PartitionData, read: &mut Read) -> bool {
    let listed = data.aborted_transactions.iter().flatten();
    let mut ahead: BTreeSet<_> =
        listed.map(|aborted| (aborted.first_offset, aborted.producer_id.0)).collect();
    let mut aborting = BTreeSet::new();
    let is_sound = |(header, bytes): &(BatchHeader, &[u8])| {
        (0..1 << 40).contains(&header.base_offset) && batch::crc_matches(header, bytes)
    };
    for next in batch::batches(data.records.as_deref().unwrap_or_default()) {
        let Some((header, bytes)) = next.ok().filter(is_sound) else {
            return false;
        };
        while ahead.first().is_some_and(|(first_offset, _)| *first_offset <= header.last_offset()) {
            aborting.extend(ahead.pop_first().map(|(_, producer_id)| producer_id));
        }
        let is_aborted = header.is_transactional() && aborting.contains(&header.producer_id);
        for (offset, content) in contents_of(&header, bytes) {
            if content == (Content::Marker { commits: false }) {
                aborting.remove(&header.producer_id);
            }
            if offset >= read.offsets.end {
                read.entries.push(Entry { offset, content, leader_epoch: header.leader_epoch, is_aborted });
            }
        }
        read.offsets.end = read.offsets.end.max(header.next_offset());
    }
    true
}

fn contents_of(header: &BatchHeader, bytes: &[u8]) -> Vec<(i64, Content)> {
    if header.is_control() {
        let marker = Marker::parse(header, &bytes[HEADER_LEN..]);
        return Vec::from_iter(
            marker.map(|Marker { commits, .. }| (header.base_offset, Content::Marker { commits })),
        );
    }
    let mut found = Vec::new();
    let visited = contents::visit(header, bytes, &mut Vec::new(), |record| {
        let id =
            record.headers().next().and_then(|(_, id)| id?.try_into().ok()).expect("each record has its id");
        found.push((record.offset, Content::Record(RecordId(usize::from_be_bytes(id)))));
    });
    visited.unwrap_or_else(|error| broken(Rule::RepliesAreWellFormed, format!("{header:?}: {error}")));
    found
}

/// Follows every partition, and now and then reads one again from its start.
pub fn consume(mut client: Client) {
    let (world, reads_committed) = (client.world.clone(), one_in(2));
    let mut positions = BTreeMap::new();
    while world.goes_on() {
        let partition = pick(&world.partitions());
        let position = positions.remove(&partition).filter(|_| !one_in(8));
        let mut attempt = || {
            let offset = position.map_or_else(|| client.list_offset(partition, EARLIEST), Ok)?;
            let placement = client.placement(partition)?;
            let node = if one_in(3) { try_pick(&placement.isr) } else { placement.leader };
            let source = Source {
                node: node.ok_or(ErrorCode::LeaderNotAvailable)?,
                leader_epoch: placement.leader_epoch,
                is_leader: node == placement.leader,
            };
            client.fetch(partition, source, offset, reads_committed, pick(&[0, 200]))
        };
        match attempt() {
            Ok(read) => {
                if read.leader_epoch.is_none() && !read.entries.is_empty() {
                    world.cover("read from a follower");
                }
                positions.insert(partition, read.offsets.end);
                world.history().of(partition).reads.push(read);
            }
            Err(ErrorCode::OffsetOutOfRange) => {}
            Err(_) => {
                positions.extend(position.map(|position| (partition, position)));
                client.forget();
            }
        }
    }
}
