//! Group commit: one sync for the writes of many partitions that ask for durability.
//!
//! A shard has a journal in each data directory, from the first such write there. A write that has reached its
//! segment is offered to it, and counts as synced when a frame with a copy is durable. One frame is in flight at a
//! time, and takes all that came meanwhile. The journal takes turns with two files: while one is written, the
//! other is retired in the background.
//!
//! It is only ever a short cut. A write for which it has no room, or whose frame fails, syncs its own segment.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::services::{Issuer, Services, Timer};
use super::{Command, Shard};
use crate::broker::ids::PartitionKey;
use crate::io::random::HashMap;
use crate::io::{DataFile, FileOp, WorkerPool};
use crate::storage::journal::{self, Covered, Entry, MAX_FILE_BYTES};
use crate::storage::{Condition, Disk, LogError};
use std::ops::Range;

/// A larger write costs more to write twice than to sync by itself.
pub(super) const MAX_JOURNALLED_BYTES: usize = 256 << 10;
/// A frame takes no further entry once it has this many bytes.
const FRAME_BYTES: usize = 2 << 20;
/// With this many waiting, further writes sync their own segments.
const MAX_WAITING_BYTES: usize = 16 << 20;
/// How long a journal is left alone after a failure.
const REST_MS: i64 = 1000;
/// After this many failures to retire a lap, a stop or a deletion waits for it no longer.
const PATIENCE: u32 = 3;

pub enum JournalJob {
    Created(Result<[Arc<DataFile>; 2], LogError>),
    Retired(usize, Result<(), LogError>),
}

/// By the order of their first use.
#[derive(Default)]
pub(super) struct Journals {
    all: Vec<Journal>,
    /// One of them may have something to start.
    is_due: bool,
}

struct Journal {
    disk: Arc<Disk>,
    /// Empty until the files are made.
    laps: Vec<Lap>,
    is_being_made: bool,
    is_resting: bool,
    waiting: VecDeque<Offer>,
    waiting_bytes: usize,
    /// Writes that it has no room for.
    refused: Vec<Receipt>,
    /// The lap that has a frame in flight, and who waits for it.
    in_flight: Option<(usize, Vec<Receipt>)>,
}

/// A write that has reached its segment. All before it in its log is durable, or was offered earlier.
pub(super) struct Offer {
    pub key: PartitionKey,
    pub offsets: Range<i64>,
    pub file: Arc<DataFile>,
    pub entry: Entry,
}

type Receipt = (PartitionKey, Range<i64>);

struct Lap {
    file: Arc<DataFile>,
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

impl Lap {
    fn new(file: Arc<DataFile>) -> Self {
        Self {
            file,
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
            let (laps, waiting, refused, in_flight) = Default::default();
            let disk = disk.clone();
            self.all.push(Journal {
                disk,
                laps,
                is_being_made: false,
                is_resting: false,
                waiting,
                waiting_bytes: 0,
                refused,
                in_flight,
            });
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

    /// Has the partition's entries retired, after which it gets a turn. Returns whether it has none.
    pub fn release(&mut self, key: PartitionKey) -> bool {
        let laps = self.all.iter_mut().flat_map(|journal| &mut journal.laps);
        let holders = laps.filter(|lap| lap.covered.contains_key(&key)).map(Lap::close).count();
        self.is_due |= holders > 0;
        holders == 0
    }

    /// Whether its entries may never be retired.
    pub fn is_stuck_on(&self, key: PartitionKey) -> bool {
        let mut laps = self.all.iter().flat_map(|journal| &journal.laps);
        laps.any(|lap| lap.failed_retirements >= PATIENCE && lap.covered.contains_key(&key))
    }

    pub fn has_work(&self) -> bool {
        self.is_due
    }
}

impl Journal {
    fn run(
        index: usize,
        pool: &WorkerPool,
        services: &Services,
        job: impl FnOnce() -> JournalJob + Send + 'static,
    ) {
        services.run_for_shard(pool, move || Command::Journal(index, Box::new(job())));
    }

    /// Starts what can start. Returns the writes that have to be synced without it.
    fn advance(&mut self, index: usize, services: &mut Services) -> Vec<Receipt> {
        let is_usable = !self.is_resting && self.disk.condition() == Condition::Healthy;
        if self.laps.is_empty() && is_usable && !std::mem::replace(&mut self.is_being_made, true) {
            let (disk, shard) = (self.disk.clone(), services.id.index());
            services.urgent_jobs += 1;
            let job = move || JournalJob::Created(journal::create(disk.dir(), shard));
            Self::run(index, &services.workers.urgent, services, job);
        }
        let mut refused = std::mem::take(&mut self.refused);
        if !(self.waiting.is_empty() || self.is_being_made || self.in_flight.is_some()) {
            // The lap that has begun comes first.
            let open = (0..self.laps.len()).filter(|lap| self.laps[*lap].phase == Phase::Open);
            match open.max_by_key(|lap| self.laps[*lap].position).filter(|_| is_usable) {
                Some(lap) => self.start_frame(index, lap, services),
                None => {
                    refused.extend(self.waiting.drain(..).map(|offer| (offer.key, offer.offsets)));
                    self.waiting_bytes = 0;
                }
            }
        }
        for (number, lap) in self.laps.iter_mut().enumerate() {
            let is_written = self.in_flight.as_ref().is_some_and(|(lap, _)| *lap == number);
            let is_halted = self.is_resting || self.disk.condition() == Condition::Offline;
            if lap.phase == Phase::Closed && !is_written && !is_halted {
                lap.phase = Phase::Retiring;
                let (file, disk) = (lap.file.clone(), self.disk.clone());
                let segments: Vec<_> = lap.covered.values().flatten().cloned().collect();
                let job = move || JournalJob::Retired(number, journal::retire(&file, &segments, &disk));
                Self::run(index, &services.workers.background, services, job);
            }
        }
        refused
    }

    fn start_frame(&mut self, index: usize, number: usize, services: &mut Services) {
        let (lap, mut size) = (&mut self.laps[number], 0);
        let fits = |offer: &&Offer| {
            let has_room = size < FRAME_BYTES;
            size += offer.entry.size();
            has_room
        };
        let count = self.waiting.iter().take_while(fits).count();
        let frame = journal::encode_frame(lap.token, self.waiting.range(..count).map(|offer| &offer.entry));
        let mut keys = Vec::with_capacity(count);
        for Offer { key, offsets, file, entry } in self.waiting.drain(..count) {
            self.waiting_bytes -= entry.size();
            let segments = lap.covered.entry(key).or_default();
            if !segments.last().is_some_and(|last| last.is(&file)) {
                segments.push(Covered::new(&file));
            }
            keys.push((key, offsets));
        }
        let (file, position) = (lap.file.clone(), lap.position);
        lap.position += frame.len() as u64;
        if lap.position + 2 * FRAME_BYTES as u64 > MAX_FILE_BYTES {
            lap.close();
        }
        self.in_flight = Some((number, keys));
        let write = FileOp::Write { file, position, buffers: [frame.into()].into(), synced: true };
        services.ring.start(write, Issuer::Journal(index));
    }

    fn rest(&mut self, index: usize, error: &LogError, outlook: &str, services: &mut Services) {
        tracing::warn!(target: "spool::repeated", "{error}; {outlook}");
        if !std::mem::replace(&mut self.is_resting, true) {
            services.after(REST_MS, Timer::Journal(index));
        }
    }
}

const WITHOUT: &str = "partitions are synced one by one for now";

impl Shard {
    pub(super) fn advance_journals(&mut self) {
        let mut all = std::mem::take(&mut self.services.journals).all;
        let journals = all.iter_mut().enumerate();
        let refused: Vec<_> =
            journals.flat_map(|(index, journal)| journal.advance(index, &mut self.services)).collect();
        self.services.journals.all = all;
        self.tell_writers(refused, false);
    }

    fn tell_writers(&mut self, writes: Vec<Receipt>, is_durable: bool) {
        for (key, offsets) in writes {
            self.with_replica(key, |replica, services| replica.journalled(offsets, is_durable, services));
        }
    }

    /// Lends the journal out together with the services that hold it.
    fn with_journal<T>(&mut self, index: usize, act: impl FnOnce(&mut Journal, &mut Services) -> T) -> T {
        let mut all = std::mem::take(&mut self.services.journals.all);
        let outcome = act(&mut all[index], &mut self.services);
        self.services.journals = Journals { all, is_due: true };
        outcome
    }

    pub(super) fn frame_written(&mut self, index: usize, outcome: io::Result<usize>) {
        let is_durable = outcome.is_ok();
        let keys = self.with_journal(index, |journal, services| {
            let (number, keys) = journal.in_flight.take().expect("a frame completes once");
            if let Err(source) = outcome {
                let lap = &mut journal.laps[number];
                lap.close();
                let error = LogError::Io { action: "write", path: lap.file.path().into(), source };
                journal.rest(index, &error, WITHOUT, services);
            }
            keys
        });
        if is_durable {
            self.services.metrics.syncs.add(1);
            self.services.metrics.journalled_writes.add(keys.len());
        }
        self.tell_writers(keys, is_durable);
    }

    pub(super) fn journal_job_done(&mut self, index: usize, job: JournalJob) {
        let concerned = self.with_journal(index, |journal, services| {
            match job {
                JournalJob::Created(outcome) => {
                    services.urgent_jobs -= 1;
                    journal.is_being_made = false;
                    match outcome {
                        Ok(files) => journal.laps.extend(files.map(Lap::new)),
                        Err(error) => journal.rest(index, &error, WITHOUT, services),
                    }
                }
                JournalJob::Retired(number, Ok(())) => {
                    let next = Lap::new(journal.laps[number].file.clone());
                    return std::mem::replace(&mut journal.laps[number], next).covered.into_keys().collect();
                }
                JournalJob::Retired(number, Err(error)) => {
                    journal.disk.note(&error);
                    journal.rest(index, &error, "the journal keeps its entries", services);
                    let lap = &mut journal.laps[number];
                    (lap.phase, lap.failed_retirements) = (Phase::Closed, lap.failed_retirements + 1);
                    return lap.covered.keys().copied().collect();
                }
            }
            Vec::new()
        });
        concerned.into_iter().for_each(|key| self.with_replica(key, |_, _| {}));
    }

    pub(super) fn journal_has_rested(&mut self, index: usize) {
        self.with_journal(index, |journal, _| journal.is_resting = false);
    }
}
