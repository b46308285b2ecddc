//! All that the clients asked and were told, and the losses that the promises allow. `checks` judges it after the run.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;

use uuid::Uuid;

use super::plan::NodeId;
use crate::io::clock::Duration;

/// A topic, by what it is there to test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Plain,
    Compacted,
    /// Retention removes its records.
    Expiring,
    /// DeleteRecords does.
    Trimmed,
    /// It has one replica.
    Sole,
    /// It has `spool.sync=background`.
    Background,
    /// It is deleted and made again all the time.
    Fresh,
    /// A fault makes it on two brokers, with a minimum ISR of one, and deletes it again.
    Scratch,
}

impl Topic {
    /// Whether a partition may come to lack the last batches that a producer has had acknowledged.
    pub fn may_forget_batches(self) -> bool {
        matches!(self, Self::Sole | Self::Background | Self::Scratch | Self::Expiring)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Compacted => "compacted",
            Self::Expiring => "expiring",
            Self::Trimmed => "trimmed",
            Self::Sole => "sole",
            Self::Background => "background",
            Self::Fresh => "fresh",
            Self::Scratch => "scratch",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub topic: Topic,
    pub topic_id: Uuid,
    pub index: i32,
}

impl fmt::Display for Partition {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}-{}", self.topic.name(), self.index)
    }
}

/// An index into [`History::records`]. Each record carries it in a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordId(pub usize);

/// An index into [`History::transactions`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TransactionId(pub usize);

/// A producer sends the records of a partition in the order of their ids.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub key: u64,
    pub is_tombstone: bool,
    /// The id and epoch of an idempotent producer.
    pub producer: Option<(i64, i16)>,
    pub transaction: Option<TransactionId>,
    pub created: Duration,
}

/// A request that was answered.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    pub node: NodeId,
    pub sent: Duration,
    pub received: Duration,
}

impl fmt::Display for Exchange {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "node {} at {:.4} s", self.node, self.received.as_secs_f64())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    One,
    All,
}

pub struct Acknowledgement {
    pub exchange: Exchange,
    /// An epoch in which the node was known to lead. The write was in this one or a later one.
    pub leader_epoch: i32,
    pub acks: Acks,
    pub offset: i64,
    pub record: RecordId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Record(RecordId),
    Marker { commits: bool },
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub offset: i64,
    pub content: Content,
    pub leader_epoch: i32,
    /// The reply listed its transaction as aborted.
    pub is_aborted: bool,
}

/// One fetch, or several in a row from one node.
#[derive(Debug)]
pub struct Read {
    pub exchange: Exchange,
    /// The epoch in which the node led, unless it was a follower.
    pub leader_epoch: Option<i32>,
    pub reads_committed: bool,
    pub log_start: i64,
    /// The offsets that the reader has got past. It takes those without an entry to be compacted away.
    pub offsets: Range<i64>,
    pub entries: Vec<Entry>,
}

/// A whole log, from its current leader.
pub struct Audit {
    pub read: Read,
    /// The end offsets that OffsetForLeaderEpoch gives, from epoch 0 on.
    pub epoch_ends: Vec<i64>,
}

/// Records that no promise covers.
pub struct PermittedLoss {
    pub scope: LossScope,
    /// What was learnt by a request that overlaps this time may be lost.
    pub during: Range<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LossScope {
    /// What a node had not synced: what it acknowledged with `acks=1`, and what it showed as a sole replica.
    Unsynced {
        node: NodeId,
        had_only_sole_replicas: bool,
    },
    Topic(Topic),
}

#[derive(Default)]
pub struct PartitionHistory {
    pub acknowledgements: Vec<Acknowledgement>,
    pub reads: Vec<Read>,
    pub audits: Vec<Audit>,
    /// The leader epoch when the faults had ended.
    pub epoch_before_audits: i32,
    /// The highest offset that DeleteRecords has asked for.
    pub may_start_at: i64,
    /// Each start of the log that DeleteRecords has acknowledged.
    pub deletions: Vec<(Exchange, i64)>,
    /// The records that the reading group was given.
    pub read_by_group: BTreeSet<RecordId>,
    /// That group's offset, as each audit found it.
    pub group_offsets: Vec<i64>,
}

impl PartitionHistory {
    pub fn all_reads(&self) -> impl Iterator<Item = &Read> {
        self.reads.iter().chain(self.audits.iter().map(|audit| &audit.read))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It is open, was abandoned or fenced, or its producer asked for an abort.
    NeverCommitted,
    CommitSent,
    CommitAcknowledged,
}

pub struct Transaction {
    pub ending: Ending,
    /// The group for which it commits an offset. No other transaction uses that group.
    pub group: Option<String>,
}

/// A group's state is the metadata of its one offset, or `None` without an offset.
#[derive(Default)]
pub struct Group {
    pub acknowledged: Option<String>,
    /// The states that unanswered requests asked for. Such a request may take effect at any later time.
    pub unanswered: BTreeSet<Option<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopicState {
    Created,
    DeletionSent,
    Deleted,
}

#[derive(Default)]
pub struct History {
    pub records: Vec<Record>,
    pub partitions: BTreeMap<Partition, PartitionHistory>,
    pub transactions: Vec<Transaction>,
    pub groups: BTreeMap<String, Group>,
    /// The state of each group, also of the transactions' ones, as each audit found it.
    pub audited_groups: Vec<(NodeId, String, Option<String>)>,
    pub topics: BTreeMap<Uuid, TopicState>,
    /// By topic id, partition and leader epoch. The metadata quorum has the nil id.
    pub leaders: BTreeMap<(Uuid, i32, i32), BTreeSet<NodeId>>,
    pub permitted_losses: Vec<PermittedLoss>,
    /// The nodes with a segment that a fault has damaged.
    pub damaged_nodes: BTreeSet<NodeId>,
    /// The most that any node's clock has been ahead.
    pub most_clock_lead: Duration,
}

impl History {
    pub fn of(&mut self, partition: Partition) -> &mut PartitionHistory {
        self.partitions.entry(partition).or_default()
    }

    pub fn add_record(&mut self, record: Record) -> RecordId {
        self.records.push(record);
        RecordId(self.records.len() - 1)
    }

    pub fn record(&self, id: RecordId) -> &Record {
        &self.records[id.0]
    }

    /// Whether compaction may remove the record.
    pub fn is_obsolete(&self, id: RecordId) -> bool {
        let record = self.record(id);
        record.is_tombstone || self.records[id.0 + 1..].iter().any(|later| later.key == record.key)
    }

    /// The losses in `topic` that may have taken what `exchange` told.
    pub fn losses_during(&self, topic: Topic, exchange: Exchange) -> impl Iterator<Item = LossScope> {
        let overlapping = self
            .permitted_losses
            .iter()
            .filter(move |loss| exchange.received >= loss.during.start && exchange.sent <= loss.during.end);
        overlapping.map(|loss| loss.scope).filter(move |scope| match *scope {
            LossScope::Unsynced { node, .. } => node == exchange.node,
            LossScope::Topic(lost) => lost == topic,
        })
    }
}
