//! A partition that no core has: before it is adopted, and after it is released.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::rules::{LeaderEpochs, Producers};
use crate::broker::ids::PartitionKey;
use crate::cluster::metadata::{LogPoint, PartitionId};
use crate::config::TopicSettings;
use crate::io::wall_clock_ms;
use crate::protocol::batch::BatchHeader;
use crate::protocol::marker::Marker;
use crate::protocol::wire::{Malformed, Reader, Writer};
use crate::storage::{
    self, AbortIndex, Condition, Disk, Log, LogError, LogHistory, Recovered, Replay, Stop, SyncedRange,
    Watermark,
};

pub struct StoredPartition {
    pub key: PartitionKey,
    pub(super) settings: TopicSettings,
    pub(super) log: Log,
    pub(super) derived: Derived,
    /// The high watermark as its file has it, or -1.
    pub(super) stored_watermark: i64,
    /// What that file should say at the close, if the partition needs it.
    pub(super) high_watermark: Option<i64>,
    pub(super) failed: bool,
    /// What its folder holds, for the clean-shutdown record: as it was noted before the start, or will be after the close.
    pub held: Option<SyncedRange>,
    /// Once it has been on a shard.
    pub id: Option<PartitionId>,
    pub shortfall: Option<Shortfall>,
    pub(super) in_doubt_from: Option<i64>,
}

/// A log that is found at start to end too soon.
#[derive(Clone, Copy)]
pub struct Shortfall {
    /// What it had of the committed records, if that is known and is more.
    pub committed: Option<LogPoint>,
}

/// The state that follows from a log's batches.
#[derive(Default)]
pub struct Derived {
    pub producers: Producers,
    pub aborted: AbortIndex,
    pub epochs: LeaderEpochs,
    /// The end of the last batch, if there has been one.
    pub log_end: Option<i64>,
}

impl Derived {
    pub fn from_snapshot(snapshot: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(snapshot, false);
        let (log_end, epochs) =
            (Some(reader.i64()?).filter(|end| *end >= 0), LeaderEpochs::read(&mut reader)?);
        let aborted = AbortIndex::read(&mut reader)?;
        Ok(Self { producers: Producers::from_snapshot(reader.rest())?, aborted, epochs, log_end })
    }

    pub fn truncated(mut self, log_end: i64) -> Self {
        self.producers.truncate(log_end);
        self.aborted.truncate(log_end);
        self.epochs.truncate(log_end);
        Self { log_end: Some(log_end), ..self }
    }

    pub fn snapshot(&self) -> Vec<u8> {
        snapshot(&self.producers, &self.aborted, &self.epochs, self.log_end)
    }
}

pub(super) fn snapshot(
    producers: &Producers,
    aborted: &AbortIndex,
    epochs: &LeaderEpochs,
    log_end: Option<i64>,
) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes, false);
    writer.i64(log_end.unwrap_or(-1));
    epochs.write(&mut writer);
    aborted.write(&mut writer);
    writer.raw(&producers.snapshot());
    bytes
}

pub(super) struct Recovering {
    pub derived: Derived,
    now: i64,
    /// While every batch agrees with them. They also have the ends that lie in gaps.
    preferred_epochs: Option<LeaderEpochs>,
    /// The first offset of the transactions that were open at a gap in the offsets.
    open_at_gap: Option<i64>,
}

impl Recovering {
    pub fn new() -> Self {
        Self { derived: Derived::default(), now: wall_clock_ms(), preferred_epochs: None, open_at_gap: None }
    }

    /// For a log whose leader epochs were known before.
    pub fn preferring(epochs: LeaderEpochs) -> Self {
        Self { preferred_epochs: Some(epochs), ..Self::new() }
    }

    pub fn finish(self) -> Derived {
        Derived { epochs: self.preferred_epochs.unwrap_or(self.derived.epochs), ..self.derived }
    }
}

impl Replay for Recovering {
    fn restore(&mut self, snapshot: &[u8]) -> Result<(), Malformed> {
        Derived::from_snapshot(snapshot).map(|derived| self.derived = derived)
    }

    fn begin(&mut self, first_offset: i64) {
        self.derived.log_end.get_or_insert(first_offset);
    }

    fn replay(&mut self, batch: &BatchHeader, marker: Option<Marker>) {
        self.preferred_epochs.take_if(|epochs| epochs.at(batch.base_offset) != Some(batch.leader_epoch));
        let Derived { producers, aborted, epochs, log_end } = &mut self.derived;
        if let Some(end) = log_end.filter(|end| *end < batch.base_offset && self.open_at_gap.is_none()) {
            self.open_at_gap = Some(producers.stable_offset(i64::MAX)).filter(|from| *from < end);
        }
        producers.record(batch, marker, self.now).into_iter().for_each(|one| aborted.push(one));
        epochs.record(batch.leader_epoch, log_end.replace(batch.next_offset()).unwrap_or(batch.base_offset));
    }

    fn snapshot(&self) -> Vec<u8> {
        self.derived.snapshot()
    }

    fn epochs(&self) -> &[(i32, i64)] {
        self.derived.epochs.starts_from(0)
    }
}

impl StoredPartition {
    /// Recovers the partition in `dir`, and says how many bytes that read. It blocks.
    pub fn open(
        dir: &Path,
        key: PartitionKey,
        settings: TopicSettings,
        past: LogHistory,
    ) -> Result<(Self, u64), LogError> {
        let mut replay = Recovering::new();
        let Recovered { mut log, watermark, scanned, has_lost_its_end, had_torn_tail } =
            storage::recover(dir, &settings, past, &mut replay)?;
        let (mut derived, end) = (replay.derived, log.end_offset());
        derived.aborted.forget_before(log.start_offset().max(log.clean_offset()), dir);
        derived.aborted.remove_strays(dir)?;
        let mut stored_watermark = watermark.map_or(-1, |watermark| watermark.offset);
        // Where the epochs are in doubt, the length has to do.
        let has_epoch = |point: &LogPoint| {
            let is_exact =
                !log.is_state_partial() && point.offset > log.start_offset().max(log.compacted().gaps_before);
            !is_exact || derived.epochs.at(point.offset - 1) == Some(point.epoch)
        };
        let held = past
            .held
            .filter(|held| held.last_epoch >= 0)
            .map(|held| LogPoint { epoch: held.last_epoch, offset: held.end_offset });
        let committed = held.filter(|point| point.offset > end || !has_epoch(point));
        // A tail that looks torn may be damaged instead, which only other replicas can tell.
        let is_suspect =
            (had_torn_tail && past.stop != Stop::Unknown) || (settings.syncs && stored_watermark > end);
        let is_short = committed.is_some() || has_lost_its_end || (is_suspect && past.is_replicated);
        // A replica may call committed only what it has in the right epoch.
        let marked =
            watermark.and_then(|Watermark { offset, epoch }| Some(LogPoint { epoch: epoch?, offset }));
        if [marked, held].iter().flatten().any(|point| point.offset <= end && !has_epoch(point)) {
            stored_watermark = -1;
        }
        if let Some(first) = log.damaged_offsets().first().filter(|_| log.is_state_partial()) {
            stored_watermark = stored_watermark.min(first.start);
        }
        // The folder may be a copy from before a DeleteRecords. An operator who restores a sole one wants it as it is.
        if let Some(held) = past.held.filter(|_| past.is_replicated || !is_short) {
            log.delete_before(held.start_offset.min(end));
        }
        let in_doubt_from = replay.open_at_gap.filter(|_| log.is_state_partial());
        let (held, shortfall) = (past.held, is_short.then_some(Shortfall { committed }));
        Ok((
            Self {
                key,
                settings,
                log,
                derived,
                stored_watermark,
                high_watermark: None,
                failed: false,
                held,
                id: None,
                shortfall,
                in_doubt_from,
            },
            scanned,
        ))
    }

    pub fn end_offset(&self) -> i64 {
        self.log.end_offset()
    }

    pub fn damaged_offsets(&self) -> Vec<Range<i64>> {
        self.log.damaged_offsets()
    }

    #[cfg(any(test, fuzzing))]
    pub fn log_mut(&mut self) -> &mut Log {
        &mut self.log
    }

    pub fn on_disk(mut self, disk: Arc<Disk>) -> Self {
        self.log.disk = disk;
        self
    }

    pub fn has_failed(&self) -> bool {
        self.failed || self.log.disk.condition() == Condition::Offline
    }

    /// Syncs the partition and stores its recovery point. It blocks. A partition that has failed is
    /// left for the next start to scan.
    pub fn close(self) -> Result<(), LogError> {
        if self.has_failed() {
            return Ok(());
        }
        if let Some(offset) = self.high_watermark.filter(|offset| *offset != self.stored_watermark)
            && let Err(error) =
                self.log.watermark_job(Watermark { offset, epoch: self.derived.epochs.at(offset - 1) })()
        {
            tracing::warn!("{error}");
        }
        self.log.close(self.derived.snapshot())
    }
}
