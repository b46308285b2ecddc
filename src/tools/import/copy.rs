//! Copies one partition from its best replica that can be read, and leaves no transaction in it hanging.

use std::path::Path;

use super::plan::{Job, Replica};
use super::segments::{self, Batch, Step, Walked};
use super::transactions::{Resolution, Transactions};
use super::{Error, Observer, Result, refuse, visit_records};
use crate::broker::coordinator::group;
use crate::broker::replica::ImportedPartition;
use crate::cluster::controller::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use crate::io::wall_clock_ms;
use crate::protocol::batch::HEADER_LEN;
use crate::protocol::marker::Marker;
use crate::protocol::wire::Malformed;

/// How much is copied between two reports of progress.
const REPORT_BYTES: u64 = 1 << 20;
/// The first bytes of the key of a streams group's record (KIP-1071).
const STREAMS_GROUP_KEY: [u8; 2] = 17_i16.to_be_bytes();

#[derive(Default)]
pub struct Copied {
    /// Transaction markers are not counted.
    pub records: u64,
    pub bytes: u64,
    pub leader_epoch: i32,
    /// The highest coordinator epoch in any transaction marker.
    pub coordinator_epoch: i32,
    /// The transactions in it, if it is a partition of `__transaction_state`.
    pub transactions: Transactions,
    has_streams_groups: bool,
}

pub struct Copier<'a> {
    pub job: &'a Job<'a>,
    pub folder: &'a Path,
    pub transactions: &'a Transactions,
    pub observer: &'a dyn Observer,
    /// Whether the user has interrupted the import, or another partition's copy has failed.
    pub is_stopping: &'a dyn Fn() -> bool,
}

impl Copier<'_> {
    pub fn run(&self) -> Result<Copied> {
        let (mut replicas, mut reported) = (self.job.ranked().into_iter().peekable(), 0);
        loop {
            let replica = replicas.next().expect("the last one ends the loop");
            match (self.copy(replica, &mut reported), replicas.peek()) {
                (Err(Error::Unreadable(error)), Some(next)) => {
                    self.observer.warn(&format!("{error}; {} is copied instead", next.folder.path.display()));
                }
                (Err(Error::Unreadable(error)), None) => refuse!(
                    "{error}; restore the file, add the directory of a broker with another replica, or leave the \
                     topic out with --exclude {}{}",
                    self.job.partition.topic,
                    if replica.source.is_clean {
                        ""
                    } else {
                        "; if a crash did this, start Kafka and stop it cleanly"
                    }
                ),
                (outcome, _) => {
                    self.observer.advance(self.job.bytes().saturating_sub(reported), 1);
                    return outcome;
                }
            }
        }
    }

    fn copy(&self, replica: &Replica, reported: &mut u64) -> Result<Copied> {
        let start = replica.segments.first().map_or(0, |first| first.base_offset).max(self.job.log_start);
        let mut partition = ImportedPartition::create(self.folder, start, &self.job.settings)?;
        let (mut copied, mut first_raised) = (Copied::default(), None);
        let walked = segments::walk(&replica.segments, start, |step| {
            if (self.is_stopping)() {
                return Err(Error::Interrupted);
            }
            let batch = match step {
                Step::Segment(file) => return Ok(partition.begin_segment(file.base_offset, file.modified)?),
                Step::Batch(batch) => batch,
            };
            self.examine(&batch, &mut copied)?;
            if (0..partition.leader_epoch()).contains(&batch.header.leader_epoch) {
                first_raised.get_or_insert(batch.header.base_offset);
            }
            partition.append(&batch.header, &batch.bytes[HEADER_LEN..])?;
            if copied.bytes >= *reported + REPORT_BYTES {
                self.observer.advance(copied.bytes - std::mem::replace(reported, copied.bytes), 0);
            }
            Ok(())
        })?;
        self.check_end(replica, walked)?;
        if let Some(offset) = first_raised {
            self.warn(&format!("the leader epoch goes back at offset {offset}, and is raised from there on"));
        }
        if copied.has_streams_groups {
            self.warn("of streams groups only the offsets are carried over; set group.protocol=classic in their applications");
        }
        self.end_hanging_transactions(&mut partition)?;
        copied.leader_epoch = partition.leader_epoch();
        partition.finish()?;
        Ok(copied)
    }

    fn warn(&self, text: &str) {
        self.observer.warn(&format!("{}: {text}", self.job.name()));
    }

    /// A record that a coordinator cannot read would keep all its groups or transactions from being served.
    fn examine(&self, batch: &Batch, copied: &mut Copied) -> Result {
        let header = &batch.header;
        copied.bytes += header.size as u64;
        if header.is_control() {
            let marker = Marker::parse(header, &batch.bytes[HEADER_LEN..]);
            copied.coordinator_epoch =
                copied.coordinator_epoch.max(marker.map_or(0, |m| m.coordinator_epoch));
            return Ok(());
        }
        copied.records += header.record_count as u64;
        let no_key = Malformed("a coordinator's record has no key");
        match self.job.partition.topic {
            OFFSETS_TOPIC => visit_records(batch, |record| {
                let key = record.key.ok_or(no_key)?;
                copied.has_streams_groups |= key.starts_with(&STREAMS_GROUP_KEY);
                group::check_record(key, record.value)
            }),
            TRANSACTIONS_TOPIC => visit_records(batch, |record| {
                copied.transactions.replay(record.key.ok_or(no_key)?, record.value)
            }),
            _ => Ok(()),
        }
    }

    /// Compares the log end offset with Kafka's checkpoints of the recovery point and the high watermark.
    fn check_end(&self, replica: &Replica, walked: Walked) -> Result {
        let (source, partition, end) = (replica.source, self.job.partition, walked.end_offset);
        let synced = source.recovery_points.of(partition.topic, partition.index);
        let committed = source.high_watermarks.of(partition.topic, partition.index);
        match walked.torn {
            Some(damage) if source.is_clean || end < synced.max(committed) => {
                return Err(Error::Unreadable(damage));
            }
            Some(damage) => self
                .warn(&format!("{damage}; Kafka was killed in that write, so the log ends at offset {end}")),
            None if end < synced => {
                let reason = format!("the log ends at offset {end}, and Kafka had synced it to {synced}");
                let last = replica.segments.last();
                let (path, size) = last.map_or((&replica.folder.path, 0), |last| (&last.path, last.size));
                return Err(super::damaged(path, size, reason));
            }
            None if end < committed => {
                self.warn(&format!(
                    "the log ends at offset {end}, though consumers could read to {committed}"
                ));
            }
            None => {}
        }
        if let Some((first, last)) = walked.first_gap.filter(|_| !self.job.settings.compact) {
            self.warn(&format!(
                "offsets {first} to {last} are not in {}, though the topic is not compacted; if Kafka's \
                 log.cleanup.policy was compact, set that for spool too, or retention will delete the rest",
                replica.folder.path.display()
            ));
        }
        Ok(())
    }

    fn end_hanging_transactions(&self, partition: &mut ImportedPartition) -> Result {
        for (producer, first_offset) in partition.open_transactions() {
            let resolution =
                self.transactions.resolution(producer, self.job.partition.topic, self.job.partition.index);
            let why = match resolution {
                Resolution::LeftToCoordinator => continue,
                Resolution::Committed => "lacks the marker of its commit, and gets one",
                Resolution::Hanging => "is known to no coordinator, and is aborted",
            };
            partition.end_transaction(producer, resolution == Resolution::Committed, wall_clock_ms())?;
            self.warn(&format!(
                "the transaction of producer {} from offset {first_offset} {why}",
                producer.id
            ));
        }
        Ok(())
    }
}
