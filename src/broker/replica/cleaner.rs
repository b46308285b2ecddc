//! A pass of compaction on a cleaner thread: its pace, and its reports to the replica.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::config::CleanerSettings;
use crate::io::channel::{Sender, bounded};
use crate::io::clock::{Duration, Instant};
use crate::io::thread::{self, Condvar, Mutex, run_when_idle};
use crate::metrics::ShardMetrics;
use crate::storage::{LogError, Pass, Plan, Replacement, Step, Swapped, Work};

/// Work is counted and paced in lots of this size, since the counters share cache lines with the shard's.
const LOT_BYTES: usize = 64 << 10;
/// The longest sleep between two looks at whether the pass is cancelled.
const LONGEST_SLEEP: Duration = Duration::from_millis(20);

const QUEUED: u8 = 0;
const RUNNING: u8 = 1;
const CANCELLED: u8 = 2;

/// Shared by a pass, its replica and the shard, to cancel the pass and to see whether it runs.
#[derive(Clone, Default)]
pub struct PassHandle(Arc<AtomicU8>);

impl PassHandle {
    /// Returns whether the pass had not begun, in which case it never touches the folder or reports.
    pub fn cancel(&self) -> bool {
        self.0.swap(CANCELLED, Ordering::SeqCst) == QUEUED
    }

    pub fn is_running(&self) -> bool {
        self.0.load(Ordering::Relaxed) == RUNNING
    }

    fn is_queued(&self) -> bool {
        self.0.load(Ordering::SeqCst) == QUEUED
    }

    fn begin(&self) -> bool {
        self.0.compare_exchange(QUEUED, RUNNING, Ordering::SeqCst, Ordering::SeqCst).is_ok()
    }
}

/// The passes of all shards, in order of arrival. The first `log.cleaner.threads` of them run. No
/// reactor touches it.
pub struct CleanerQueue {
    shards: usize,
    passes: Mutex<Vec<PassHandle>>,
    moved: Condvar,
}

impl CleanerQueue {
    pub fn new(shards: usize) -> Self {
        Self { shards, passes: Mutex::default(), moved: Condvar::default() }
    }

    /// Waits until the pass is among the first `threads`, or is cancelled.
    fn join(&self, handle: &PassHandle, threads: usize) {
        let mut passes = self.passes.lock().expect("a panic ends the process");
        passes.push(handle.clone());
        while handle.is_queued() && !passes.iter().take(threads).any(|pass| Arc::ptr_eq(&pass.0, &handle.0)) {
            passes = self.moved.wait_timeout(passes, 10 * LONGEST_SLEEP).expect("a panic ends the process").0;
        }
    }

    fn leave(&self, handle: &PassHandle) {
        self.passes.lock().expect("a panic ends the process").retain(|pass| !Arc::ptr_eq(&pass.0, &handle.0));
        self.moved.notify_all();
    }
}

pub enum CleanerReport {
    /// The pass waits for the answer.
    Replace(Box<Replacement>, Sender<Swapped>),
    /// With the offset up to which the log is now clean, unless the pass was given up.
    Ended(Result<Option<i64>, LogError>),
}

pub struct Cleaner {
    pub handle: PassHandle,
    pub queue: Arc<CleanerQueue>,
    pub settings: CleanerSettings,
    pub report: Box<dyn Fn(CleanerReport) + Send + Sync>,
    pub metrics: Arc<ShardMetrics>,
}

impl Cleaner {
    pub fn run(self, plan: Plan) {
        self.queue.join(&self.handle, self.threads());
        if self.handle.begin() {
            self.run_pass(plan);
        }
        self.queue.leave(&self.handle);
    }

    fn run_pass(&self, plan: Plan) {
        // The pass and its drafts are gone before the report, after which the folder may be another topic's.
        let outcome = Pass::new(plan, self.settings.map_bytes / self.threads()).and_then(|mut pass| {
            let outcome = self.drive(&mut pass);
            self.count(pass.work);
            outcome
        });
        (self.report)(CleanerReport::Ended(outcome));
    }

    /// Reports are posted from this thread: a shard would wait for an idle one that is preempted in the act.
    fn drive(&self, pass: &mut Pass) -> Result<Option<i64>, LogError> {
        let mut not_before = Instant::now();
        loop {
            let replacement = match run_when_idle("cleaner-idle", || self.step(pass, &mut not_before))? {
                Step::Replace(replacement) => replacement,
                Step::Finished(offset) => return Ok(Some(offset)),
                Step::Continue => return Ok(None),
            };
            let (answer, answered) = bounded(1);
            (self.report)(CleanerReport::Replace(replacement, answer));
            match answered.recv().unwrap_or(Swapped::No) {
                Swapped::Yes => continue,
                Swapped::No => {}
                Swapped::InDoubt => pass.leave_draft(),
            }
            return Ok(None);
        }
    }

    /// Breaks with [`Step::Continue`] if the pass is cancelled.
    fn step(&self, pass: &mut Pass, not_before: &mut Instant) -> ControlFlow<Result<Step, LogError>> {
        if !self.handle.is_running() {
            return ControlFlow::Break(Ok(Step::Continue));
        }
        let (now, bytes) = (Instant::now(), pass.work.read_bytes + pass.work.written_bytes);
        if bytes >= LOT_BYTES.min(self.bytes_per_second() as usize / 10).max(1) {
            self.count(std::mem::take(&mut pass.work));
            let seconds = (bytes as f64 / self.bytes_per_second()).min(86_400.0);
            // The time that the lot itself took counts, but a pause earns no burst.
            *not_before = (*not_before).max(now - LONGEST_SLEEP) + Duration::from_secs_f64(seconds);
        }
        if *not_before > now {
            thread::sleep(LONGEST_SLEEP.min(*not_before - now));
            return ControlFlow::Continue(());
        }
        match pass.step() {
            Ok(Step::Continue) => ControlFlow::Continue(()),
            outcome => ControlFlow::Break(outcome),
        }
    }

    /// How many passes may run at once, and so share the memory and the pace.
    fn threads(&self) -> usize {
        self.settings.threads.min(self.queue.shards)
    }

    fn bytes_per_second(&self) -> f64 {
        self.settings.bytes_per_second / self.threads() as f64
    }

    /// A shard has one pass at a time, so these counters have one writer.
    fn count(&self, work: Work) {
        self.metrics.cleaner_read_bytes.add(work.read_bytes);
        self.metrics.cleaner_written_bytes.add(work.written_bytes);
        self.metrics.cleaner_removed_records.add(work.removed_records);
    }
}
