//! Turns what the engine measured into a result, with a warning wherever a figure could mislead.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::broker::Target;
use super::engine::{DISK_REMEDY, Direction, Outcome, Tally};
use super::host::{self, Process};
use super::options::{Kind, Load, shown_value};
use super::result::{BrokerReport, FORMAT_VERSION, GeneratorReport, Latency, RunResult, Throughput};
use super::topic::Topic;
use super::units::{count, figure, size};
use super::{Context, Result, fail};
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
        let steps = self.tally.latencies.values().map(Vec::len).max().unwrap_or(0);
        for (index, start) in (0..steps).map(|index| (index, index as u64 * step)) {
            let duration = Duration::from_nanos(if start < length { step.min(length - start) } else { step });
            for (measure, histograms) in self.tally.latencies.iter().filter(|(_, all)| !all[index].is_empty())
            {
                let key = serde_json::json!(measure);
                let (start, tag) = (Duration::from_nanos(start), key.as_str().and_then(Tag::new));
                writer.write_histogram(&histograms[index], start, duration, tag).context(failed)?;
            }
        }
        Ok(log)
    }
}

pub fn describe_broker(target: &Target, topic: &Topic) -> BrokerReport {
    BrokerReport {
        bootstrap_servers: target.bootstrap.clone(),
        security_protocol: Some(target.profile.protocol.to_owned()),
        settings: target.settings.as_ref().map(|settings| {
            settings.iter().map(|(key, value)| (key.clone(), shown_value(key, value).to_owned())).collect()
        }),
        topic_config: topic.config.clone(),
        sync: topic.sync.clone(),
        cpus: target.cpus.clone(),
        peak_memory_bytes: target.process.and_then(Process::peak_memory_bytes),
        ..BrokerReport::default()
    }
}

pub fn summarize(load: &Load, outcome: Outcome, mut broker: BrokerReport) -> Result<Measured> {
    let tally = &outcome.tally;
    let seconds = (tally.window.end - tally.window.start) as f64 / 1e9;
    let produced = (load.kind != Kind::Consume).then(|| throughput(load, tally, Direction::Produced));
    let consumed = load.kind.reads().then(|| throughput(load, tally, Direction::Consumed));
    let bytes: u64 = produced.iter().chain(&consumed).map(|flow| flow.bytes).sum();
    if bytes == 0 && outcome.check.passed() {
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
    };
    let rate_held = load.rate.zip(produced.as_ref()).map(|(rate, produced)| {
        // One request may straddle an edge of the window.
        let sent = (produced.records + load.request_records()) as f64;
        tally.unsent == 0 && sent >= RATE_TOLERANCE * f64::from(rate) * seconds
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
    };
    result.warnings = warnings(&result, &outcome);
    Ok(Measured { result, tally: outcome.tally, measured_from: UNIX_EPOCH + started })
}

fn throughput(load: &Load, tally: &Tally, direction: Direction) -> Throughput {
    let (flow, length) = (tally.flow(direction), tally.window.end - tally.window.start);
    let per_second = |total: u64| total as f64 * 1e9 / length as f64;
    let bytes = flow.records * load.payload_bytes();
    Throughput {
        requests: flow.requests,
        records: flow.records,
        bytes,
        batch_bytes: flow.batch_bytes,
        requests_per_second: per_second(flow.requests),
        records_per_second: per_second(flow.records),
        megabytes_per_second: per_second(bytes) / 1e6,
        timeline_step_seconds: tally.timeline_step as f64 / 1e9,
        timeline_records: flow.timeline[..(length / tally.timeline_step) as usize].to_vec(),
    }
}

fn latencies(tally: &Tally) -> BTreeMap<super::result::Measure, Latency> {
    let merged =
        tally.latencies.iter().map(|(measure, steps)| (*measure, Latency::new(steps.iter().cloned().sum())));
    merged.filter(|(_, latency)| latency.count > 0).collect()
}

/// The broker's disk reads as a share of what one reader fetched.
pub fn share_from_disk(result: &RunResult) -> Option<f64> {
    let fetched = result.consumed.as_ref()?.batch_bytes as f64 / f64::from(result.load.readers);
    Some(result.broker.disk_read_bytes? as f64 / fetched.max(1.0))
}

fn warnings(result: &RunResult, outcome: &Outcome) -> Vec<String> {
    let (load, check) = (&result.load, &result.check);
    let mut warnings = Vec::new();
    if let (Some(false), Some(rate), Some(produced)) = (result.rate_held, load.rate, &result.produced) {
        let (reached, rate) = (figure(produced.records_per_second), count(rate.into()));
        let mut warning = format!("the rate was not held: {reached} of {rate} records/s");
        if outcome.tally.unsent > 0 {
            let unsent = count(outcome.tally.unsent);
            warning += &format!("; {unsent} records were never sent, so the true latency is higher");
        }
        warnings.push(warning);
    }
    if result.generator.limited_the_run {
        warnings.push(format!(
            "the load generator limited this run: a thread was {:.0}% busy; give it more --threads and CPUs",
            result.generator.busy * 100.0
        ));
    }
    if outcome.was_throttled {
        warnings.push("the broker held the load to a quota, so the figures are the quota's".to_owned());
    }
    if outcome.hit_disk_cap {
        let seconds = figure(result.measured_seconds);
        warnings
            .push(format!("the topic reached --max-disk, so the run ended after {seconds} s; {DISK_REMEDY}"));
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
        warnings.push("this is a debug build; measure with `cargo build --release`".to_owned());
    }
    warnings
}
