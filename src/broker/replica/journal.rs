//! Group commit: one sync for the writes of many partitions that ask for durability.
//!
//! A shard has a journal in each data directory, from the first such write there. A write that has reached its
//! segment is offered to it, and counts as synced when a frame with a copy is durable. One frame is in flight at a
//! time, and takes all that came meanwhile. A journal has two files. While one is written, the other is retired in
//! the background: the segments that it has entries for are synced, and it is emptied.
//!
//! A partition can always do without it: a write for which it has no room, or whose frame fails, syncs its own segment.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::clock::Timers;
use super::jobs::{Completion, Issuer, JobKind, Jobs, JournalJob, Timer};
use crate::broker::ids::PartitionKey;
use crate::io::random::HashMap;
use crate::io::{DataFile, FileOp, FileRing};
use crate::metrics::ShardMetrics;
use crate::storage::journal::{self, Covered, Entry, MAX_FILE_BYTES};
use crate::storage::{Condition, Disk, LogError, SyncOrder};

/// A larger write costs more to write twice than to sync by itself.
pub const MAX_JOURNALLED_BYTES: usize = 256 << 10;
/// A frame takes no further entry once it has this many bytes.
const FRAME_BYTES: usize = 2 << 20;
/// With this many waiting, further writes sync their own segments.
const MAX_WAITING_BYTES: usize = 16 << 20;
/// How long a journal is left alone after a failure.
const RETRY_MS: i64 = 1000;
/// After this many failures to retire a file, a stop or a deletion waits for it no longer.
const RETIREMENT_TRIES: u32 = 3;
const WITHOUT: &str = "partitions are synced one by one for now";

/// By the order of their first use.
#[derive(Default)]
pub struct Journals {
    all: Vec<Journal>,
    /// One of them may have something to start.
    is_due: bool,
}

#[derive(Default)]
struct Journal {
    disk: Arc<Disk>,
    /// Empty until the files are made.
    files: Vec<JournalFile>,
    is_being_made: bool,
    is_backing_off: bool,
    waiting: VecDeque<Offer>,
    waiting_bytes: usize,
    /// Writes that it has no room for.
    refused: Vec<Receipt>,
    /// The file that has a frame in flight, and who waits for it.
    in_flight: Option<(usize, Vec<Receipt>)>,
}

/// A write that has reached its segment. All before it in its log is durable, or was offered earlier.
pub struct Offer {
    pub key: PartitionKey,
    pub offsets: Range<i64>,
    pub file: Arc<DataFile>,
    pub sync_order: Arc<SyncOrder>,
    pub entry: Entry,
}

/// A partition, and the offsets of one of its writes.
pub type Receipt = (PartitionKey, Range<i64>);

struct JournalFile {
    data: Arc<DataFile>,
    token: u64,
    position: u64,
    phase: Phase,
    failed_retirements: u32,
    /// The segments that it has entries for, in order.
    covered: HashMap<PartitionKey, Vec<Covered>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// It takes no more frames, and is to be retired.
    Closed,
    Retiring,
}

impl JournalFile {
    fn new(data: Arc<DataFile>) -> Self {
        Self {
            data,
            token: journal::new_token(),
            position: 0,
            phase: Phase::Open,
            failed_retirements: 0,
            covered: HashMap::default(),
        }
    }

    fn close(&mut self) {
        if self.phase == Phase::Open {
            self.phase = Phase::Closed;
        }
    }
}

impl Journals {
    pub fn offer(&mut self, disk: &Arc<Disk>, offer: Offer) {
        let known = self.all.iter().position(|journal| Arc::ptr_eq(&journal.disk, disk));
        let index = known.unwrap_or_else(|| {
            self.all.push(Journal { disk: disk.clone(), ..Journal::default() });
            self.all.len() - 1
        });
        let journal = &mut self.all[index];
        // No later write may pass one that is refused.
        if journal.waiting_bytes >= MAX_WAITING_BYTES || !journal.refused.is_empty() {
            journal.refused.push((offer.key, offer.offsets));
        } else {
            journal.waiting_bytes += offer.entry.size();
            journal.waiting.push_back(offer);
        }
        self.is_due = true;
    }

    /// Has the partition's entries retired, after which it is advanced. Returns whether it has none.
    pub fn release(&mut self, key: PartitionKey) -> bool {
        let files = self.all.iter_mut().flat_map(|journal| &mut journal.files);
        let holders = files.filter(|file| file.covered.contains_key(&key)).map(JournalFile::close).count();
        self.is_due |= holders > 0;
        holders == 0
    }

    /// Whether its entries may never be retired.
    pub fn is_stuck_on(&self, key: PartitionKey) -> bool {
        let mut files = self.all.iter().flat_map(|journal| &journal.files);
        files.any(|file| file.failed_retirements >= RETIREMENT_TRIES && file.covered.contains_key(&key))
    }

    pub fn has_work(&self) -> bool {
        self.is_due
    }

    /// Starts what can start. Returns the writes that have to be synced without a journal.
    pub fn advance(&mut self, jobs: &Jobs, ring: &mut FileRing<Issuer>) -> Vec<Receipt> {
        self.is_due = false;
        self.all
            .iter_mut()
            .enumerate()
            .flat_map(|(index, journal)| journal.advance(index, jobs, ring))
            .collect()
    }

    fn touch(&mut self, index: usize) -> &mut Journal {
        self.is_due = true;
        &mut self.all[index]
    }

    /// Returns the writes that were in the frame.
    pub fn frame_written(
        &mut self,
        index: usize,
        outcome: io::Result<usize>,
        metrics: &ShardMetrics,
        timers: &mut Timers<Timer>,
    ) -> Vec<Receipt> {
        let journal = self.touch(index);
        let (number, writes) = journal.in_flight.take().expect("a frame completes once");
        if let Err(source) = outcome {
            let file = &mut journal.files[number];
            file.close();
            let error = LogError::Io { action: "write", path: file.data.path().into(), source };
            journal.back_off(index, &error, WITHOUT, timers);
        } else {
            metrics.syncs.add(1);
            metrics.journalled_writes.add(writes.len());
        }
        writes
    }

    /// Returns the partitions that may have waited for it.
    pub fn job_done(
        &mut self,
        index: usize,
        job: JournalJob,
        timers: &mut Timers<Timer>,
    ) -> Vec<PartitionKey> {
        let journal = self.touch(index);
        match job {
            JournalJob::Created(outcome) => {
                journal.is_being_made = false;
                match outcome {
                    Ok(created) => journal.files.extend(created.map(JournalFile::new)),
                    Err(error) => journal.back_off(index, &error, WITHOUT, timers),
                }
                Vec::new()
            }
            JournalJob::Retired(number, Ok(())) => {
                let file = &mut journal.files[number];
                assert!(file.phase == Phase::Retiring, "a file takes no frame while it is retired");
                std::mem::replace(file, JournalFile::new(file.data.clone())).covered.into_keys().collect()
            }
            JournalJob::Retired(number, Err(error)) => {
                journal.disk.note(&error);
                journal.back_off(index, &error, "the journal keeps its entries", timers);
                let file = &mut journal.files[number];
                (file.phase, file.failed_retirements) = (Phase::Closed, file.failed_retirements + 1);
                file.covered.keys().copied().collect()
            }
        }
    }

    /// The pause after a failure is over.
    pub fn retry(&mut self, index: usize) {
        self.touch(index).is_backing_off = false;
    }
}

impl Journal {
    fn advance(&mut self, index: usize, jobs: &Jobs, ring: &mut FileRing<Issuer>) -> Vec<Receipt> {
        let is_usable = !self.is_backing_off && self.disk.condition() == Condition::Healthy;
        if self.files.is_empty() && is_usable && !std::mem::replace(&mut self.is_being_made, true) {
            let (disk, shard) = (self.disk.clone(), jobs.shard().index());
            let job = move || JournalJob::Created(journal::create(disk.dir(), shard));
            jobs.start(JobKind::Urgent, move || Completion::Journal(index, Box::new(job())));
        }
        let mut refused = std::mem::take(&mut self.refused);
        if !(self.waiting.is_empty() || self.is_being_made || self.in_flight.is_some()) {
            // The file that has frames comes first.
            let open = (0..self.files.len()).filter(|number| self.files[*number].phase == Phase::Open);
            match open.max_by_key(|number| self.files[*number].position).filter(|_| is_usable) {
                Some(number) => self.start_frame(index, number, ring),
                None => {
                    refused.extend(self.waiting.drain(..).map(|offer| (offer.key, offer.offsets)));
                    self.waiting_bytes = 0;
                }
            }
        }
        for (number, file) in self.files.iter_mut().enumerate() {
            let is_written = self.in_flight.as_ref().is_some_and(|(written, _)| *written == number);
            let is_halted = self.is_backing_off || self.disk.condition() == Condition::Offline;
            if file.phase == Phase::Closed && !is_written && !is_halted {
                file.phase = Phase::Retiring;
                let (data, disk) = (file.data.clone(), self.disk.clone());
                let segments: Vec<_> = file.covered.values().flatten().cloned().collect();
                let job = move || JournalJob::Retired(number, journal::retire(&data, &segments, &disk));
                jobs.start(JobKind::Background, move || Completion::Journal(index, Box::new(job())));
            }
        }
        refused
    }

    fn start_frame(&mut self, index: usize, number: usize, ring: &mut FileRing<Issuer>) {
        let (file, mut size) = (&mut self.files[number], 0);
        let fits = |offer: &&Offer| {
            let has_room = size < FRAME_BYTES;
            size += offer.entry.size();
            has_room
        };
        let count = self.waiting.iter().take_while(fits).count();
        let frame = journal::encode_frame(file.token, self.waiting.range(..count).map(|offer| &offer.entry));
        let mut keys = Vec::with_capacity(count);
        for Offer { key, offsets, file: segment, sync_order, entry } in self.waiting.drain(..count) {
            self.waiting_bytes -= entry.size();
            let segments = file.covered.entry(key).or_default();
            if !segments.last().is_some_and(|last| last.is(&segment)) {
                segments.push(Covered::new(&segment, sync_order));
            }
            keys.push((key, offsets));
        }
        let (data, position) = (file.data.clone(), file.position);
        file.position += frame.len() as u64;
        if file.position + 2 * FRAME_BYTES as u64 > MAX_FILE_BYTES {
            file.close();
        }
        self.in_flight = Some((number, keys));
        let write = FileOp::Write { file: data, position, buffers: [frame.into()].into(), synced: true };
        ring.start(write, Issuer::Journal(index));
    }

    fn back_off(&mut self, index: usize, error: &LogError, outlook: &str, timers: &mut Timers<Timer>) {
        tracing::warn!(target: "spool::repeated", "{error}; {outlook}");
        if !std::mem::replace(&mut self.is_backing_off, true) {
            timers.after(RETRY_MS, Timer::Journal(index));
        }
    }
}
