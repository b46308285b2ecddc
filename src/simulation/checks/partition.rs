//! Judges the history of one partition.
//!
//! Every acknowledgement and every read that a promise covers tells what some offsets hold. These must all agree, and
//! each audit must have all of them that compaction, retention and DeleteRecords have not removed.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::{Occupied, Vacant};

use super::{Outcomes, Rule, broken};
use crate::simulation::history::{
    Acknowledgement, Acks, Content, Exchange, History, LossScope, Partition, PartitionHistory, Read, Record,
    RecordId, Topic,
};
use crate::simulation::plan::{Plan, RETENTION, Shape};

pub struct PartitionCheck<'a> {
    history: &'a History,
    plan: &'a Plan,
    partition: Partition,
    own: &'a PartitionHistory,
    /// What each offset holds, and who first said so.
    known: BTreeMap<i64, (Content, Exchange)>,
}

impl<'a> PartitionCheck<'a> {
    pub fn new(history: &'a History, plan: &'a Plan, partition: Partition) -> Self {
        Self { history, plan, partition, own: &history.partitions[&partition], known: BTreeMap::new() }
    }

    pub fn run(mut self, outcomes: &mut Outcomes) {
        let reads: Vec<_> = self.own.all_reads().filter(|read| self.is_read_promised(read)).collect();
        for acknowledgement in &self.own.acknowledgements {
            if self.is_write_promised(acknowledgement) {
                let Acknowledgement { offset, record, exchange, .. } = *acknowledgement;
                self.learn(offset, Content::Record(record), exchange);
            }
        }
        for read in &reads {
            read.entries.iter().for_each(|entry| self.learn(entry.offset, entry.content, read.exchange));
        }
        self.check_order();
        for read in reads {
            self.check_log_start(read);
            self.check_contents(read, outcomes);
        }
        for audit in self.own.audits.iter().filter(|audit| self.is_read_promised(&audit.read)) {
            self.check_audit(&audit.read);
        }
        self.check_epoch_ends();
        self.check_reading_group();
    }

    #[track_caller]
    fn broken(&self, rule: Rule, why: String) -> ! {
        broken(rule, format!("{}: {why}", self.partition))
    }

    /// A sole replica shows what it has not synced.
    fn is_read_promised(&self, read: &Read) -> bool {
        self.history.losses_during(self.partition.topic, read.exchange).all(|loss| match loss {
            LossScope::Unsynced { had_only_sole_replicas, .. } => {
                !had_only_sole_replicas && self.partition.topic != Topic::Sole
            }
            LossScope::Topic(_) => false,
        })
    }

    /// The table of promises.
    fn is_write_promised(&self, write: &Acknowledgement) -> bool {
        let mut losses = self.history.losses_during(self.partition.topic, write.exchange);
        match write.acks {
            Acks::All => !losses.any(|loss| matches!(loss, LossScope::Topic(_))),
            Acks::One => losses.next().is_none() && !self.may_another_have_taken_over(write),
        }
    }

    /// An epoch that no client has seen may have had any leader.
    fn may_another_have_taken_over(&self, write: &Acknowledgement) -> bool {
        let Partition { topic, topic_id, index } = self.partition;
        let is_own = |epoch| {
            let leaders = self.history.leaders.get(&(topic_id, index, epoch));
            leaders.is_some_and(|leaders| leaders.iter().all(|leader| *leader == write.exchange.node))
        };
        let has_others = topic != Topic::Sole && self.plan.shape != Shape::Single;
        has_others && !(write.leader_epoch..=self.own.epoch_before_audits).all(is_own)
    }

    fn learn(&mut self, offset: i64, content: Content, exchange: Exchange) {
        let (known, first) = match self.known.entry(offset) {
            Vacant(entry) => entry.insert((content, exchange)),
            Occupied(entry) => entry.into_mut(),
        };
        if *known != content {
            let why = format!("offset {offset} has {known:?} by {first}, and {content:?} by {exchange}");
            self.broken(Rule::RecordsSurvive, why);
        }
        if exchange.received < first.received {
            *first = exchange;
        }
    }

    fn known_records(&self) -> impl Iterator<Item = (i64, RecordId, &Record, Exchange)> {
        self.known.iter().filter_map(|(offset, (content, exchange))| match content {
            Content::Record(id) => Some((*offset, *id, self.history.record(*id), *exchange)),
            Content::Marker { .. } => None,
        })
    }

    fn check_order(&self) {
        // A replica that is copied after retention has not seen the batch that a producer retries, as in Kafka.
        if self.partition.topic == Topic::Expiring {
            return;
        }
        let (mut offsets, mut last_of) = (BTreeMap::new(), BTreeMap::new());
        for (offset, id, record, _) in self.known_records() {
            if let Some(first) = offsets.insert(id, offset) {
                self.broken(Rule::NoDuplicates, format!("{id:?} is at the offsets {first} and {offset}"));
            }
            if let Some(last) = record.producer.and_then(|producer| last_of.insert(producer, id))
                && last > id
            {
                self.broken(Rule::ProducerOrder, format!("{id:?} is at offset {offset}, after {last:?}"));
            }
        }
    }

    fn check_log_start(&self, read: &Read) {
        let (start, by) = (read.log_start, read.exchange);
        let is_justified = match self.partition.topic {
            Topic::Expiring => {
                self.known_records().take_while(|(offset, ..)| *offset < start).all(|(_, _, record, _)| {
                    record.created + RETENTION <= by.received + self.history.most_clock_lead
                })
            }
            _ => start <= self.own.may_start_at,
        };
        if !is_justified {
            self.broken(Rule::LogStartIsJustified, format!("its log starts at {start}, by {by}"));
        }
        // Another node may be a leader that has yet to hear of its successor.
        if read.leader_epoch.is_some() {
            self.check_deletions(read, |deletion| deletion.node == by.node);
        }
    }

    fn check_deletions(&self, read: &Read, counts: impl Fn(&Exchange) -> bool) {
        let (start, by) = (read.log_start, read.exchange);
        for (deletion, before) in &self.own.deletions {
            if deletion.received < by.sent && start < *before && counts(deletion) {
                let why = format!("its log starts at {before} by {deletion}, and at {start} by {by}");
                self.broken(Rule::DeletedStaysDeleted, why);
            }
        }
    }

    fn check_contents(&self, read: &Read, outcomes: &mut Outcomes) {
        for (&offset, &(content, first)) in self.known.range(read.offsets.clone()) {
            let found =
                read.entries.binary_search_by_key(&offset, |entry| entry.offset).map(|at| read.entries[at]);
            let record = match content {
                Content::Record(id) => Some((id, self.history.record(id))),
                Content::Marker { .. } => None,
            };
            let place = || format!("offset {offset} of {}, by {}", self.partition, read.exchange);
            let is_compacted = self.partition.topic == Topic::Compacted;
            match (found, record.and_then(|(_, record)| record.transaction)) {
                (Ok(entry), Some(transaction)) if read.reads_committed => {
                    outcomes.observe(self.history, transaction, !entry.is_aborted, place)
                }
                (Ok(_), _) => {}
                (Err(_), Some(transaction)) if is_compacted => {
                    outcomes.observe(self.history, transaction, false, place)
                }
                (Err(_), None)
                    if is_compacted && record.is_none_or(|(id, _)| self.history.is_obsolete(id)) => {}
                (Err(_), _) => {
                    let why = format!(
                        "offset {offset} has {content:?} by {first}, and nothing by {}",
                        read.exchange
                    );
                    self.broken(Rule::RecordsSurvive, why)
                }
            }
        }
    }

    /// An audit is from the current leader, so it lacks nothing that was known before it.
    fn check_audit(&self, audit: &Read) {
        let by = audit.exchange;
        self.check_deletions(audit, |_| true);
        let mut last_offsets = BTreeMap::new();
        for entry in &audit.entries {
            if let Content::Record(id) = entry.content {
                last_offsets.insert(self.history.record(id).key, entry.offset);
            }
        }
        for (offset, id, record, first) in self.known_records().filter(|(.., first)| first.received < by.sent)
        {
            if offset >= audit.offsets.end {
                let why =
                    format!("offset {offset} has {id:?} by {first}, and the log ends before it by {by}");
                self.broken(Rule::RecordsSurvive, why);
            }
            if let Some(last) = last_offsets.get(&record.key).filter(|last| **last < offset) {
                let why =
                    format!("offset {offset} deletes or replaces offset {last} by {first}, and not by {by}");
                self.broken(Rule::DeletedStaysDeleted, why);
            }
        }
    }

    fn check_epoch_ends(&self) {
        let mut audits = self.own.audits.iter().filter(|audit| !audit.epoch_ends.is_empty());
        // Retention goes on during an audit.
        let Some(first) = audits.next().filter(|_| self.partition.topic != Topic::Expiring) else { return };
        for audit in audits {
            // An epoch that ends before the start of a log is forgotten there.
            let start = first.read.log_start.max(audit.read.log_start);
            for (epoch, (one, other)) in first.epoch_ends.iter().zip(&audit.epoch_ends).enumerate() {
                if one != other && *one.max(other) > start {
                    let (by_one, by_other) = (first.read.exchange, audit.read.exchange);
                    let why =
                        format!("epoch {epoch} ends at {one} by {by_one}, and at {other} by {by_other}");
                    self.broken(Rule::ReplicasAgreeOnEpochs, why);
                }
            }
        }
    }

    fn check_reading_group(&self) {
        let Some(audit) = self.own.audits.last() else { return };
        let Some(position) = self.own.group_offsets.iter().max() else { return };
        if *position > audit.read.offsets.end {
            self.broken(Rule::GroupsSkipNothing, format!("a group is at offset {position}, beyond the log"));
        }
        for entry in audit.read.entries.iter().take_while(|entry| entry.offset < *position) {
            if matches!(entry.content, Content::Record(id) if !self.own.read_by_group.contains(&id)) {
                let why =
                    format!("a group is at offset {position}, and has not read offset {}", entry.offset);
                self.broken(Rule::GroupsSkipNothing, why);
            }
        }
    }
}
