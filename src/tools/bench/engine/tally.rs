//! What one thread measured. Each thread has its own tally, and they are merged after the run.

use std::collections::BTreeMap;

use super::stamp::Due;
use crate::tools::bench::result::{HeatMap, Histogram, Measure, Phase, new_histogram};

const SECOND: u64 = 1_000_000_000;
/// The records of a batch are timed at no more than this many points between the first and the last.
const POINTS_IN_A_BATCH: u64 = 8;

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

/// When a backlog's consumers paused, resumed and caught up. What has not happened is at `u64::MAX`.
#[derive(Clone, Copy)]
pub struct Phases {
    pub paused: u64,
    pub resumed: u64,
    pub drained: u64,
}

impl Phases {
    fn at(self, time: u64) -> Option<Phase> {
        let ends =
            [(self.paused, Phase::Steady), (self.resumed, Phase::Paused), (self.drained, Phase::Draining)];
        ends.into_iter().find(|(end, _)| time < *end).map(|(_, phase)| phase)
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

#[derive(Clone)]
pub struct Samples {
    pub histogram: Histogram,
    /// The replies in which the samples came.
    pub replies: u64,
    last_reply: u64,
}

impl Default for Samples {
    fn default() -> Self {
        Self { histogram: new_histogram(), replies: 0, last_reply: u64::MAX }
    }
}

impl Samples {
    fn record(&mut self, nanos: u64, count: u64, now: u64) {
        self.histogram.saturating_record_n(nanos, count);
        self.replies += u64::from(std::mem::replace(&mut self.last_reply, now) != now);
    }

    pub fn merge(&mut self, other: &Self) {
        self.histogram += &other.histogram;
        self.replies += other.replies;
    }
}

/// The samples of one measure.
#[derive(Default)]
pub struct Timings {
    /// For each of the histograms' steps of time.
    pub steps: Vec<Samples>,
    /// For each of the timeline's steps, the samples in each bin of a heat map.
    pub heat: Vec<[u64; HeatMap::BINS]>,
    pub phases: BTreeMap<Phase, Samples>,
}

#[derive(Default)]
pub struct Tally {
    pub window: Window,
    /// Only in a backlog load.
    pub phases: Option<Phases>,
    pub timeline_step: u64,
    pub histogram_step: u64,
    flows: [Flow; 2],
    pub latencies: BTreeMap<Measure, Timings>,
    /// Time in which the thread had nothing to do.
    pub waited: u64,
    /// At a fixed rate: the records that were due in the window and were taken, and those that were never sent.
    pub scheduled: u64,
    pub unsent: u64,
}

fn merge_each<T>(all: &mut Vec<T>, more: &[T], new: impl Fn() -> T, merge: impl Fn(&mut T, &T)) {
    all.resize_with(all.len().max(more.len()), new);
    all.iter_mut().zip(more).for_each(|(one, other)| merge(one, other));
}

impl Tally {
    /// For a run that is measured for about `length`. The steps keep it bounded however long that is.
    pub fn new(window: Window, length: u64, measures: &[Measure]) -> Self {
        let histogram_step = length.div_ceil(60 * SECOND).max(1) * SECOND;
        // Allocating during the run would add to the latencies.
        let timings = || Timings {
            steps: vec![Samples::default(); length.div_ceil(histogram_step) as usize],
            heat: Vec::with_capacity(length.div_ceil(histogram_step / 10) as usize),
            phases: BTreeMap::new(),
        };
        let latencies = measures.iter().map(|&measure| (measure, timings())).collect();
        Self { window, timeline_step: histogram_step / 10, histogram_step, latencies, ..Self::default() }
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
            let step = ((now - self.window.start) / self.timeline_step) as usize;
            flow.timeline.resize(flow.timeline.len().max(step + 1), 0);
            flow.timeline[step] += records;
        }
    }

    /// Times `count` records that came at `now`, as if their due times were evenly spaced.
    ///
    /// What completes after the window still counts, in its last step: dropping it would hide a stall at the end.
    pub fn time(&mut self, measure: Measure, due: Due, now: u64, count: u64) {
        let Some(elapsed) = now.min(self.window.end.saturating_sub(1)).checked_sub(self.window.start) else {
            return;
        };
        let Some(Timings { steps, heat, phases }) = self.latencies.get_mut(&measure) else { return };
        let (step, column) =
            ((elapsed / self.histogram_step) as usize, (elapsed / self.timeline_step) as usize);
        steps.resize_with(steps.len().max(step + 1), Samples::default);
        heat.resize_with(heat.len().max(column + 1), || [0; HeatMap::BINS]);
        let phase = self.phases.and_then(|phases| phases.at(due.first));
        let mut record = |since: u64, count| {
            let nanos = now.saturating_sub(since);
            steps[step].record(nanos, count, now);
            heat[column][HeatMap::bin_of(nanos)] += count;
            if let Some(phase) = phase {
                phases.entry(phase).or_default().record(nanos, count, now);
            }
        };
        if due.first == due.last || count == 1 {
            return record(due.first, count);
        }
        // The first record waited longest, so it is always a point of its own.
        record(due.first, 1);
        let (others, span) = (count - 1, (due.last - due.first) as f64);
        let points = others.min(POINTS_IN_A_BATCH);
        for point in 0..points {
            let (after, last) = (others * point / points, others * (point + 1) / points);
            record(due.first + (span * (after + 1 + last) as f64 / (2 * others) as f64) as u64, last - after);
        }
    }

    /// Afterwards `waited` is that of the busier thread.
    pub fn merge(&mut self, other: &Self) {
        for (flow, more) in self.flows.iter_mut().zip(&other.flows) {
            flow.requests += more.requests;
            flow.records += more.records;
            flow.batch_bytes += more.batch_bytes;
            merge_each(&mut flow.timeline, &more.timeline, || 0, |records, more| *records += more);
        }
        for (timings, more) in self.latencies.values_mut().zip(other.latencies.values()) {
            merge_each(&mut timings.steps, &more.steps, Samples::default, Samples::merge);
            let add =
                |bins: &mut [u64; _], more: &[u64; _]| bins.iter_mut().zip(more).for_each(|(a, b)| *a += b);
            merge_each(&mut timings.heat, &more.heat, || [0; HeatMap::BINS], add);
            more.phases
                .iter()
                .for_each(|(phase, more)| timings.phases.entry(*phase).or_default().merge(more));
        }
        self.waited = self.waited.min(other.waited);
        self.scheduled += other.scheduled;
        self.unsent += other.unsent;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_records_of_a_batch_are_timed_from_the_first_due_time_to_the_last() {
        for count in [2, 5, 101] {
            let mut tally = Tally::new(Window { start: 0, end: SECOND }, SECOND, &[Measure::Ack]);
            tally.time(Measure::Ack, Due { first: 0, last: 1_000 }, 1_500, count);
            let Samples { histogram, replies, .. } = &tally.latencies[&Measure::Ack].steps[0];
            assert_eq!((histogram.len(), histogram.max(), *replies), (count, 1_500, 1));
            assert!((histogram.mean() - 1_000.0).abs() < 2.0 && histogram.min() < 570, "{count}");
        }
    }
}
