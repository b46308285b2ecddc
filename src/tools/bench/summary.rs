//! Turns what the engine measured into a result, with a warning wherever a figure could mislead.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::broker::Target;
use super::engine::{DISK_REMEDY, Direction, Outcome, Samples, Tally, Timings};
use super::host::{self, Process};
use super::load::{Kind, Load};
use super::options::shown_value;
use super::result::{
    BacklogReport, BrokerReport, FORMAT_VERSION, GeneratorReport, HeatMap, HeatStep, Latency, Measure,
    RunResult, Throughput,
};
use super::topics::Topics;
use super::units::{count, figure, plural, size};
use super::{Context, Result, fail, trust};
use crate::config::choice_name;

/// A thread or a process that is busy for this share of its time is saturated.
const SATURATED: f64 = 0.9;
/// Beside a saturated broker, the generator counts as the limit only when it is this busy. It is not ruled out
/// altogether, because a broker that polls for work also looks saturated.
const NEVER_WAITING: f64 = 0.97;
/// A fixed rate counts as held from this share of it.
const RATE_TOLERANCE: f64 = 0.98;
/// A backlog counts as cold when this share of it came from the disk.
pub const COLD_SHARE: f64 = 0.9;
pub const NOT_HELD: &str = "the rate was not held";
pub const GENERATOR_LIMITED: &str = "the load generator limited this run";
const MAX_HEAT_STEPS: usize = 120;

pub struct Measured {
    pub result: RunResult,
    tally: Tally,
    measured_from: SystemTime,
}

impl Measured {
    /// HdrHistogram's interval log, in nanoseconds. Each measure's tag is its key in the JSON result.
    pub fn histogram_log(&self) -> Result<Vec<u8>> {
        let failed = || "cannot encode the histogram log".to_owned();
        let (mut log, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
        let mut writer = IntervalLogWriterBuilder::new()
            .add_comment("[Logged with spool bench; values are nanoseconds]")
            .with_start_time(self.measured_from)
            .with_base_time(self.measured_from)
            .with_max_value_divisor(1e6)
            .begin_log_with(&mut log, &mut serializer)
            .context(failed)?;
        let (step, length) = (self.tally.histogram_step, self.tally.window.end - self.tally.window.start);
        let steps = self.tally.latencies.values().map(|timings| timings.steps.len()).max().unwrap_or(0);
        for (index, start) in (0..steps).map(|index| (index, index as u64 * step)) {
            let duration = Duration::from_nanos(if start < length { step.min(length - start) } else { step });
            for (measure, timings) in &self.tally.latencies {
                let Some(samples) = timings.steps.get(index).filter(|samples| samples.replies > 0) else {
                    continue;
                };
                let key = serde_json::json!(measure);
                let (start, tag) = (Duration::from_nanos(start), key.as_str().and_then(Tag::new));
                writer.write_histogram(&samples.histogram, start, duration, tag).context(failed)?;
            }
        }
        Ok(log)
    }
}

pub fn describe_broker(target: &Target, topics: &Topics) -> BrokerReport {
    BrokerReport {
        bootstrap_servers: target.bootstrap.clone(),
        security_protocol: Some(target.profile.protocol.to_owned()),
        settings: target.settings.as_ref().map(|settings| {
            settings.iter().map(|(key, value)| (key.clone(), shown_value(key, value).to_owned())).collect()
        }),
        topic_config: topics.config.clone(),
        sync: topics.sync.clone(),
        syncs_before_ack: topics.syncs_before_ack,
        cpus: target.cpus.clone(),
        peak_memory_bytes: target.total(Process::peak_memory_bytes),
        ..BrokerReport::default()
    }
}

pub fn summarize(load: &Load, outcome: Outcome, mut broker: BrokerReport) -> Result<Measured> {
    let tally = &outcome.tally;
    let seconds = (tally.window.end - tally.window.start) as f64 / 1e9;
    let produced = (load.kind != Kind::Consume).then(|| throughput(load, tally, Direction::Produced));
    let consumed = load.kind.reads().then(|| throughput(load, tally, Direction::Consumed));
    let bytes: u64 = produced.iter().chain(&consumed).map(|flow| flow.bytes).sum();
    // At a fixed rate, records that complete late are a result: the rate was not held.
    let is_late = tally.scheduled > 0 && !outcome.hit_disk_cap && !outcome.was_throttled;
    if produced.iter().chain(&consumed).all(|flow| flow.records == 0) && outcome.check.passed() && !is_late {
        if outcome.hit_disk_cap {
            fail!("the topic reached --max-disk before anything was measured; {DISK_REMEDY}");
        }
        let cause = if outcome.was_throttled { ", since a quota held the load back" } else { "" };
        fail!("no record completed in the {} s that were measured{cause}; raise --duration", figure(seconds));
    }
    broker.cpu_seconds = outcome.broker_cpu_seconds;
    broker.cpu_seconds_per_gb =
        broker.cpu_seconds.filter(|_| bytes > 0).map(|cpu| cpu / (bytes as f64 / 1e9));

    let busy = (1.0 - tally.waited as f64 / 1e9 / seconds).clamp(0.0, 1.0);
    let broker_capacity = broker.cpus.as_ref().map(|cpus| cpus.len() as f64 * seconds);
    let broker_saturated =
        broker.cpu_seconds.zip(broker_capacity).is_some_and(|(cpu, most)| cpu >= SATURATED * most);
    let generator = GeneratorReport {
        cpus: Process::current().cpus().unwrap_or_default(),
        cpu_seconds: outcome.generator_cpu_seconds.unwrap_or(0.0),
        busy,
        limited_the_run: busy >= if broker_saturated { NEVER_WAITING } else { SATURATED },
        peak_memory_bytes: Process::current().peak_memory_bytes(),
    };
    let rate_held = load.rate.zip(produced.as_ref()).map(|(rate, produced)| {
        // One request, or what lingers, may straddle an edge of the window.
        let lingering = load.clients.as_ref().map_or(0.0, |clients| clients.linger_seconds * f64::from(rate));
        let sent = (produced.records + load.request_records()) as f64 + lingering;
        tally.unsent == 0 && sent >= RATE_TOLERANCE * tally.scheduled as f64
    });
    let started = outcome.measured_from.as_duration().unsigned_abs();
    let mut result = RunResult {
        format_version: FORMAT_VERSION,
        name: choice_name(load.kind),
        spool_version: env!("CARGO_PKG_VERSION").to_owned(),
        started_unix_seconds: started.as_secs_f64(),
        load: load.clone(),
        host: host::describe(),
        measured_seconds: seconds,
        produced,
        consumed,
        latency: latencies(tally),
        rate_held,
        broker,
        generator,
        check: outcome.check,
        warnings: Vec::new(),
        backlog: backlog(load, &outcome),
        offset_commits: (load.groups() > 0).then_some(outcome.offset_commits),
        interruptions: Some(outcome.interruptions),
        noise: outcome.noise.clone(),
        trusted: None,
    };
    result.warnings = warnings(&result, &outcome);
    result.trusted = Some(trust::doubts(&result).is_empty());
    Ok(Measured { result, tally: outcome.tally, measured_from: UNIX_EPOCH + started })
}

fn throughput(load: &Load, tally: &Tally, direction: Direction) -> Throughput {
    let (flow, length) = (tally.flow(direction), tally.window.end - tally.window.start);
    let per_second = |total: u64| total as f64 * 1e9 / length as f64;
    let bytes = if load.kind == Kind::Commits { 0 } else { flow.records * load.payload_bytes() };
    let mut timeline_records = flow.timeline.clone();
    timeline_records.resize((length / tally.timeline_step) as usize, 0);
    Throughput {
        requests: flow.requests,
        records: flow.records,
        bytes,
        batch_bytes: flow.batch_bytes,
        requests_per_second: per_second(flow.requests),
        records_per_second: per_second(flow.records),
        megabytes_per_second: per_second(bytes) / 1e6,
        timeline_step_seconds: tally.timeline_step as f64 / 1e9,
        timeline_records,
    }
}

fn latencies(tally: &Tally) -> BTreeMap<Measure, Latency> {
    let merged = tally.latencies.iter().map(|(measure, timings)| {
        let mut all = Samples::default();
        timings.steps.iter().for_each(|step| all.merge(step));
        let heat_map = Some(heat_map(timings, tally.timeline_step));
        (*measure, Latency { heat_map, ..Latency::new(all.histogram, all.replies) })
    });
    merged.filter(|(_, latency)| latency.count > 0).collect()
}

fn heat_map(timings: &Timings, step_nanos: u64) -> HeatMap {
    let together = timings.heat.len().div_ceil(MAX_HEAT_STEPS).max(1);
    let steps = timings.heat.chunks(together).map(|steps| {
        let bins: Vec<u64> = (0..HeatMap::BINS).map(|bin| steps.iter().map(|step| step[bin]).sum()).collect();
        let first_bin = bins.iter().position(|count| *count > 0).unwrap_or(0);
        let end = bins.iter().rposition(|count| *count > 0).map_or(0, |last| last + 1);
        HeatStep { first_bin, counts: bins[first_bin..end].to_vec() }
    });
    HeatMap { step_seconds: (step_nanos * together as u64) as f64 / 1e9, steps: steps.collect() }
}

fn backlog(load: &Load, outcome: &Outcome) -> Option<BacklogReport> {
    let (tally, phases) = (&outcome.tally, outcome.tally.phases?);
    let seconds = |from: u64, to: u64| (to - from) as f64 / 1e9;
    let by_phase = |timings: &Timings| {
        let phases = timings.phases.iter();
        phases
            .map(|(phase, samples)| (*phase, Latency::new(samples.histogram.clone(), samples.replies)))
            .collect()
    };
    Some(BacklogReport {
        records: outcome.backlog_records,
        bytes: outcome.backlog_records * load.payload_bytes(),
        steady_seconds: seconds(tally.window.start, phases.paused),
        paused_seconds: seconds(phases.paused, phases.resumed),
        // It counts only if the producers were still writing.
        drain_seconds: (phases.drained <= tally.window.end).then(|| seconds(phases.resumed, phases.drained)),
        latency: tally.latencies.iter().map(|(measure, timings)| (*measure, by_phase(timings))).collect(),
    })
}

/// The broker's disk reads as a share of what one reader fetched, or of the backlog that one group drained.
pub fn share_from_disk(result: &RunResult) -> Option<f64> {
    let consumed = result.consumed.as_ref()?;
    let fetched = match &result.backlog {
        Some(backlog) => backlog.records as f64 * consumed.batch_bytes as f64 / consumed.records as f64,
        None => consumed.batch_bytes as f64 / f64::from(result.load.fixed.readers),
    };
    Some(result.broker.disk_read_bytes? as f64 / fetched.max(1.0))
}

fn warnings(result: &RunResult, outcome: &Outcome) -> Vec<String> {
    let (load, check) = (&result.load, &result.check);
    let mut warnings = Vec::new();
    if let (Some(false), Some(rate), Some(produced)) = (result.rate_held, load.rate, &result.produced) {
        let (reached, rate) = (figure(produced.records_per_second), count(rate.into()));
        let mut warning = format!("{NOT_HELD}: {reached} of {rate} records/s");
        if outcome.tally.unsent > 0 {
            let unsent = count(outcome.tally.unsent);
            warning += &format!("; {unsent} records were never sent, so the true latency is higher");
        }
        warnings.push(warning);
    }
    if result.generator.limited_the_run {
        warnings.push(format!(
            "{GENERATOR_LIMITED}: a thread was {:.0}% busy; give it more --threads and CPUs",
            result.generator.busy * 100.0
        ));
    }
    if outcome.was_throttled {
        warnings.push("the broker held the load to a quota, so the figures are the quota's".to_owned());
    }
    if outcome.hit_disk_cap {
        let seconds = figure(result.measured_seconds);
        warnings
            .push(format!("{}, so the run ended after {seconds} s; {DISK_REMEDY}", trust::REACHED_DISK_CAP));
    }
    if outcome.interruptions > 0 {
        warnings.push(format!(
            "a connection closed, or a batch was refused, {}",
            plural(outcome.interruptions, "time")
        ));
    }
    match result.broker.cpu_seconds {
        Some(0.0) => {
            warnings.push("the process of --broker-pid used no CPU time, so it is not the broker".to_owned())
        }
        None if result.broker.cpus.is_some() => {
            warnings.push("a process of --broker-pid ended during the run".to_owned())
        }
        _ => {}
    }
    if check.expired > 0 {
        let expired = count(check.expired);
        warnings.push(format!(
            "retention deleted {expired} records before they were read; set a --rate, or raise --max-disk"
        ));
    }
    if check.unacknowledged > 0 {
        warnings.push(format!("{} records were in requests that failed", count(check.unacknowledged)));
    }
    match share_from_disk(result).zip(result.broker.disk_read_bytes.map(size)) {
        Some((share, read)) if load.cold && share < COLD_SHARE => {
            warnings.push(format!("the backlog was not all cold: the broker read only {read} from the disk"));
        }
        Some((share, read)) if load.kind == Kind::Consume && !load.cold && share > 1.0 - COLD_SHARE => {
            warnings.push(format!("the backlog was not all cached: the broker read {read} from the disk"));
        }
        None if load.cold => {
            warnings.push("nothing proves that the backlog was cold; give --broker-pid".to_owned())
        }
        _ => {}
    }
    if cfg!(debug_assertions) {
        warnings.push(trust::DEBUG_BUILD.to_owned());
    }
    warnings
}
