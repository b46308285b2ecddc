//! What one thread measured. Each thread has its own tally, and they are merged after the run.

use std::collections::BTreeMap;

use crate::tools::bench::result::{Histogram, Measure, new_histogram};

const SECOND: u64 = 1_000_000_000;

/// The measured part of a run, in nanoseconds since the load began.
#[derive(Clone, Copy, Default)]
pub struct Window {
    pub start: u64,
    pub end: u64,
}

impl Window {
    /// The part of `from..to` that lies inside.
    pub fn overlap(self, from: u64, to: u64) -> u64 {
        to.min(self.end).saturating_sub(from.max(self.start))
    }
}

#[derive(Clone, Default)]
pub struct Flow {
    pub requests: u64,
    pub records: u64,
    pub batch_bytes: u64,
    /// Records in each step of time.
    pub timeline: Vec<u64>,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Produced,
    Consumed,
}

#[derive(Default)]
pub struct Tally {
    pub window: Window,
    pub timeline_step: u64,
    pub histogram_step: u64,
    flows: [Flow; 2],
    /// A histogram for each step of time.
    pub latencies: BTreeMap<Measure, Vec<Histogram>>,
    /// Time in which the thread had nothing to do.
    pub waited: u64,
    /// Records that were due and never sent.
    pub unsent: u64,
}

impl Tally {
    /// Allocates all that it will need, which the steps keep bounded however long the run.
    pub fn new(window: Window, measures: &[Measure]) -> Self {
        let length = window.end - window.start;
        let timeline_step = length.div_ceil(60 * SECOND).max(1) * SECOND / 10;
        let histogram_step = length.div_ceil(60 * SECOND).max(1) * SECOND;
        let flow = Flow { timeline: vec![0; length.div_ceil(timeline_step) as usize], ..Flow::default() };
        let histograms = || (0..length.div_ceil(histogram_step)).map(|_| new_histogram()).collect();
        let latencies = measures.iter().map(|&measure| (measure, histograms())).collect();
        let flows = [flow.clone(), flow];
        Self { window, timeline_step, histogram_step, flows, latencies, ..Self::default() }
    }

    pub fn flow(&self, direction: Direction) -> &Flow {
        &self.flows[direction as usize]
    }

    /// Counts a request that completed at `now`.
    pub fn complete(&mut self, direction: Direction, now: u64, records: u64, batch_bytes: u64) {
        if (self.window.start..self.window.end).contains(&now) {
            let flow = &mut self.flows[direction as usize];
            flow.requests += 1;
            flow.records += records;
            flow.batch_bytes += batch_bytes;
            flow.timeline[((now - self.window.start) / self.timeline_step) as usize] += records;
        }
    }

    /// What completes after the window still counts: dropping it would hide a stall at the end.
    pub fn time(&mut self, measure: Measure, since: u64, now: u64, count: u64) {
        if let Some(elapsed) = now.checked_sub(self.window.start)
            && let Some(histograms) = self.latencies.get_mut(&measure)
        {
            let step = ((elapsed / self.histogram_step) as usize).min(histograms.len() - 1);
            histograms[step].saturating_record_n(now.saturating_sub(since), count);
        }
    }

    /// Afterwards `waited` is that of the busier thread.
    pub fn merge(&mut self, other: &Self) {
        for (flow, more) in self.flows.iter_mut().zip(&other.flows) {
            flow.requests += more.requests;
            flow.records += more.records;
            flow.batch_bytes += more.batch_bytes;
            flow.timeline.iter_mut().zip(&more.timeline).for_each(|(records, more)| *records += more);
        }
        for (histogram, more) in self.latencies.values_mut().flatten().zip(other.latencies.values().flatten())
        {
            *histogram += more;
        }
        self.waited = self.waited.min(other.waited);
        self.unsent += other.unsent;
    }
}
