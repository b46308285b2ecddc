//! When a thread's records are due, at a fixed rate. The schedule never slips: what cannot leave on time keeps its
//! due time, so a stall is charged to every record that it delays.

use super::tally::Tally;
use crate::tools::bench::load::{Load, Pace};

/// How long after the end of a run the producers still take what was due before it.
const CATCH_UP_NANOS: u64 = 2_000_000_000;

pub struct Schedule {
    next_due: f64,
    nanos_per_record: f64,
    /// At a random pace.
    random: Option<fastrand::Rng>,
}

impl Schedule {
    /// For the thread that has `producers`, which send `step` records at a time. `None` if the load runs flat out.
    pub fn new(load: &Load, producers: &[u32], step: u64) -> Option<Self> {
        let (overall, first) = (1e9 / f64::from(load.rate?), *producers.first()?);
        Some(Self {
            // Threads start one step apart, so that they do not send in bursts.
            next_due: f64::from(first) * step as f64 * overall,
            nanos_per_record: overall * f64::from(load.producers()) / producers.len() as f64,
            random: (load.pace == Pace::Random).then(|| fastrand::Rng::with_seed(first.into())),
        })
    }

    pub fn next_due(&self) -> u64 {
        self.next_due as u64
    }

    pub fn is_due(&self, now: u64, tally: &Tally) -> bool {
        self.next_due() <= now && self.next_due() < tally.window.end
    }

    /// Whether nothing more will be taken. Until the window ends, the broker's CPU time is still being measured.
    pub fn is_over(&self, now: u64, tally: &Tally) -> bool {
        let end = tally.window.end;
        now >= end && (self.next_due() >= end || now >= end + CATCH_UP_NANOS)
    }

    /// Takes `records` at the next due time.
    #[inline]
    pub fn advance(&mut self, records: u64, tally: &mut Tally) {
        if self.next_due() >= tally.window.start {
            tally.scheduled += records;
        }
        let stretch = self.random.as_mut().map_or(1.0, |random| -(1.0 - random.f64()).ln());
        self.next_due += records as f64 * self.nanos_per_record * stretch;
    }

    /// The records that were due before `end`, and were not taken.
    pub fn missed(&self, end: u64) -> u64 {
        ((end as f64 - self.next_due) / self.nanos_per_record) as u64
    }
}
