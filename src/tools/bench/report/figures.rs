//! The figures that a comparison shows of each run.

use crate::tools::bench::load::Kind;
use crate::tools::bench::result::{Latency, Measure, Phase, RunResult, Throughput};
use crate::tools::bench::units::{figure, latency, percent, size};

type Value = Box<dyn Fn(&RunResult) -> Option<f64>>;

pub struct Figure {
    pub label: String,
    pub show: fn(f64) -> String,
    pub of: Value,
}

fn new(label: &str, show: fn(f64) -> String, of: impl Fn(&RunResult) -> Option<f64> + 'static) -> Figure {
    Figure { label: label.to_owned(), show, of: Box::new(of) }
}

pub fn seconds(seconds: f64) -> String {
    latency(seconds * 1e6)
}

pub fn phase_title(phase: Phase) -> &'static str {
    match phase {
        Phase::Steady => "before the pause",
        Phase::Paused => "in the pause",
        Phase::Draining => "in the drain",
    }
}

fn drain_seconds(run: &RunResult) -> Option<f64> {
    run.backlog.as_ref()?.drain_seconds
}

fn p99_in(run: &RunResult, measure: Measure, phase: Phase) -> Option<f64> {
    run.backlog.as_ref()?.latency.get(&measure)?.get(&phase)?.p99()
}

/// Of a run that was interrupted. Only a client that sends again what has failed can tell how long it waited.
pub fn longest_wait(run: &RunResult) -> Option<f64> {
    let retried = run
        .latency
        .get(&Measure::Commit)
        .or(run.latency.get(&Measure::Ack).filter(|_| run.load.is_idempotent()));
    Some(retried.filter(|_| run.interruptions.is_some_and(|count| count > 0))?.max_us)
}

/// What a load counts, in the plural.
pub fn unit(run: &RunResult) -> &'static str {
    if matches!(run.load.kind, Kind::Transactions | Kind::Commits) { "commits" } else { "records" }
}

/// In [`unit`]s a second.
pub fn rate(run: &RunResult) -> Option<f64> {
    let flow = run.produced.as_ref().or(run.consumed.as_ref())?;
    Some(if unit(run) == "commits" { flow.requests_per_second } else { flow.records_per_second })
}

/// Flat out, a producer's latency is that of its own queue.
pub fn has_telling_latency(run: &RunResult) -> bool {
    run.load.rate.is_some() || !matches!(run.load.kind, Kind::Produce | Kind::EndToEnd)
}

/// Those that a conclusion speaks of. Each label follows "the".
pub fn chief() -> Vec<Figure> {
    let telling = |of: fn(&Latency) -> Option<f64>| {
        move |run: &RunResult| of(run.main_latency().filter(|_| has_telling_latency(run))?.1)
    };
    vec![
        new("longest wait for an acknowledgement", latency, longest_wait),
        new("throughput", figure, rate),
        new("time to drain", seconds, drain_seconds),
        new("p99 of acknowledgements in the drain", latency, |run| {
            p99_in(run, Measure::Ack, Phase::Draining)
        }),
        new("p50", latency, telling(Latency::p50)),
        new("p99", latency, telling(Latency::p99)),
        new("broker CPU for each record", latency, RunResult::broker_cpu_micros_per_record),
    ]
}

/// All of them, under their headings.
pub fn sections() -> Vec<(String, Vec<Figure>)> {
    let flow = |heading: &str, of: fn(&RunResult) -> Option<&Throughput>| {
        let figures = vec![
            new("records/s", figure, move |run| Some(of(run)?.records_per_second)),
            new("MB/s", figure, move |run| {
                Some(of(run)?.megabytes_per_second).filter(|_| run.load.kind != Kind::Commits)
            }),
            new("requests/s", figure, move |run| Some(of(run)?.requests_per_second)),
        ];
        (heading.to_owned(), figures)
    };
    let mut sections =
        vec![flow("produced", |run| run.produced.as_ref()), flow("consumed", |run| run.consumed.as_ref())];
    let mut backlog = vec![new("time to drain", seconds, drain_seconds)];
    for measure in Measure::ALL {
        let percentiles = Latency::LABELS.into_iter().enumerate();
        let percentiles = percentiles
            .map(|(at, label)| new(label, latency, move |run| run.latency.get(&measure)?.percentiles()[at]));
        sections.push((format!("latency: {}", measure.title()), percentiles.collect()));
        backlog.extend([Phase::Steady, Phase::Paused, Phase::Draining].map(|phase| {
            let label = format!("{} p99 {}", measure.title(), phase_title(phase));
            new(&label, latency, move |run| p99_in(run, measure, phase))
        }));
    }
    backlog.push(new("acknowledgement max in the drain", latency, |run| {
        Some(run.backlog.as_ref()?.latency.get(&Measure::Ack)?.get(&Phase::Draining)?.max_us)
    }));
    let broker = vec![
        new("CPU s/GB", figure, |run| run.broker.cpu_seconds_per_gb),
        new("CPU a record", latency, RunResult::broker_cpu_micros_per_record),
        new("CPU", percent, |run| Some(run.broker.cpu_seconds? / run.measured_seconds)),
        new("peak memory", |bytes| size(bytes as u64), |run| Some(run.broker.peak_memory_bytes? as f64)),
    ];
    sections.extend([("backlog".to_owned(), backlog), ("broker".to_owned(), broker)]);
    sections
}

/// Those that say how far to trust the others. The worst run counts, and a ratio would mean nothing.
pub fn conditions() -> Vec<Figure> {
    vec![
        new("generator busy", percent, |run| Some(run.generator.busy)),
        new("steal", percent, |run| Some(run.noise.as_ref()?.steal)),
        new("other load", percent, |run| run.noise.as_ref()?.other_load),
    ]
}
