//! The report of one run.

use super::figures::{self, phase_title, seconds};
use super::plots::{self, Series};
use super::{Block, Report, Table, UNKNOWN, distrust, durabilities, faults, heat, host, too_few_samples};
use crate::tools::bench::counters::shares;
use crate::tools::bench::load::Kind;
use crate::tools::bench::result::{BacklogReport, Latency, Measure, Phase, RunResult};
use crate::tools::bench::trust;
use crate::tools::bench::units::{count, figure, latency, percent, plural, ratio, size};

pub fn report(run: &RunResult) -> Report {
    let mut report = Report::new(run.name.clone(), conclusion(run));
    report.add(Block::Notes(vec![
        run.load.describe(),
        format!("measured for {} s", figure(run.measured_seconds)),
    ]));
    let mut flows = Table::new(["throughput     ", "records/s", "MB/s", &requests(run)], &[0]);
    for (label, flow) in [("produced", &run.produced), ("consumed", &run.consumed)] {
        if let Some(flow) = flow {
            flows.row(
                label,
                [flow.records_per_second, flow.megabytes_per_second, flow.requests_per_second].map(figure),
            );
        }
    }
    report.add(Block::Table(flows));
    add_latencies(&mut report, run);
    report.add(Block::Facts(facts(run).into_iter().filter(|(_, fact)| !fact.is_empty()).collect()));
    report.add(Block::Warnings(run.warnings.clone()));
    for measure in Measure::ALL.into_iter().filter(|measure| run.latency.contains_key(measure)) {
        let series = [Series::new(&run.name, std::slice::from_ref(run), measure)];
        let (title, curve) =
            (format!("Latency over time: {}", measure.title()), plots::percentiles(measure.title(), &series));
        report.main_plot.get_or_insert_with(|| curve.clone());
        let mut all = heat::heat_maps(&[(&title, run)], measure);
        all.extend([curve, plots::histograms(measure.title(), &series)]);
        report.add(Block::Plots(String::new(), all));
    }
    let series = [Series::new(&run.name, std::slice::from_ref(run), Measure::Ack)];
    report.add(Block::Plots(String::new(), vec![plots::throughput(&series)]));
    report
}

fn requests(run: &RunResult) -> String {
    if figures::unit(run) == "commits" { "commits/s" } else { "requests/s" }.to_owned()
}

fn add_latencies(report: &mut Report, run: &RunResult) {
    let mut rows: Vec<(String, &Latency)> = Vec::new();
    for (measure, whole) in &run.latency {
        rows.push((measure.title().to_owned(), whole));
        let phases =
            run.backlog.iter().filter_map(|backlog| backlog.latency.get(measure)).filter(|all| all.len() > 1);
        rows.extend(phases.flatten().map(|(phase, part)| (format!("  {}", phase_title(*phase)), part)));
    }
    let mut table = Table::new(["latency        "].into_iter().chain(Latency::LABELS), &[0]);
    for (label, values) in &rows {
        table.row(label, values.percentiles().map(|value| value.map_or(UNKNOWN.to_owned(), latency)));
    }
    if !rows.is_empty() {
        report.add(Block::Table(table));
    }
    if rows.iter().any(|(_, values)| values.percentiles().contains(&None)) {
        report.add(Block::Notes(vec![too_few_samples()]));
    }
}

fn conclusion(run: &RunResult) -> Vec<String> {
    let failure = (!run.check.passed())
        .then(|| format!("The broker did not keep what it acknowledged: {}.", faults(run)));
    let backlog = run.backlog.as_ref().map(|backlog| drain(run, backlog));
    let mut lines: Vec<String> = failure.into_iter().chain(backlog).collect();
    let (rate, unit) = (figure(figures::rate(run).unwrap_or(0.0)), figures::unit(run));
    let flow = run.produced.as_ref().or(run.consumed.as_ref()).filter(|flow| flow.bytes > 0);
    let megabytes =
        flow.map(|flow| format!(" ({} MB/s)", figure(flow.megabytes_per_second))).unwrap_or_default();
    let verb = if run.produced.is_some() { "took" } else { "served" };
    lines.push(match (run.load.rate, run.rate_held) {
        (Some(asked), Some(true)) => format!(
            "The broker held {} records/s ({} MB/s).",
            count(asked.into()),
            figure(f64::from(asked) * run.load.payload_bytes() as f64 / 1e6)
        ),
        (Some(_), _) if trust::reached_disk_cap(run) => {
            format!("The run reached --max-disk after {}.", seconds(run.measured_seconds))
        }
        (Some(asked), _) => {
            format!("The broker took only {rate} of the {} records/s that were due.", count(asked.into()))
        }
        (None, _) => format!("Flat out, the broker {verb} {rate} {unit}/s{megabytes}."),
    });
    lines.extend(run.main_latency().map(|(measure, values)| {
        let what = match measure {
            _ if !figures::has_telling_latency(run) => {
                return "Latency flat out is mostly the load's own queue; `spool bench sweep` or --rate measures it.".into();
            }
            Measure::EndToEnd => "From producer to consumer, half of the records took",
            Measure::Ack => "Half of the acknowledgements took",
            Measure::Fetch => "Half of the fetches took",
            Measure::Commit => "Half of the commits took",
        };
        match (values.p50(), values.p99()) {
            (Some(p50), Some(p99)) => format!("{what} under {}, and 99% under {}.", latency(p50), latency(p99)),
            (Some(p50), None) => format!("{what} under {}, and the slowest {}.", latency(p50), latency(values.max_us)),
            (None, _) => format!("The slowest of its few replies took {}.", latency(values.max_us)),
        }
    }));
    if run.interruptions.is_some_and(|count| count > 0) {
        let wait = figures::longest_wait(run)
            .map(|longest| format!(", and the longest wait was {}", latency(longest)));
        lines.push(format!(
            "The load was interrupted by a lost connection or leader{}.",
            wait.unwrap_or_default()
        ));
    }
    lines.push(durabilities([(run.name.as_str(), run)].into_iter()).0);
    lines.extend(distrust(&[run], "runs", trust::doubts));
    lines
}

fn drain(run: &RunResult, backlog: &BacklogReport) -> String {
    let share = run.load.clients.as_ref().map_or(100, |clients| clients.drain_percent);
    let part = if share < 100 { format!("{share}% of ") } else { String::new() };
    let what = format!("{part}a backlog of {}", size(backlog.bytes));
    let mut text = match backlog.drain_seconds {
        Some(time) => format!("The consumers drained {what} in {}.", seconds(time)),
        None => format!("The consumers did not drain {what} while the producers went on."),
    };
    for (measure, whose) in
        [(Measure::Ack, "acknowledgements"), (Measure::EndToEnd, "the other groups' records")]
    {
        let Some(phases) = backlog.latency.get(&measure) else { continue };
        let Some((before, during)) = phases.get(&Phase::Steady).zip(phases.get(&Phase::Draining)) else {
            continue;
        };
        text += &match (before.p99(), during.p99()) {
            (Some(before), Some(during)) => {
                let (change, before, during) = (ratio(during / before), latency(before), latency(during));
                format!(" That took the p99 of {whose} from {before} to {during} ({change}).")
            }
            (before, _) => {
                let before = before.map(|p99| format!(", against a p99 of {} before", latency(p99)));
                let slowest = latency(during.max_us);
                format!(" The slowest of {whose} in that time took {slowest}{}.", before.unwrap_or_default())
            }
        };
    }
    text
}

fn facts(run: &RunResult) -> Vec<(&'static str, String)> {
    let (broker, generator) = (&run.broker, &run.generator);
    let of_a_cpu = |seconds: f64| format!("{} of a CPU", percent(seconds / run.measured_seconds));
    let memory = |bytes: u64| format!("peak memory {}", size(bytes));
    let joined = |parts: &[Option<String>]| parts.iter().flatten().cloned().collect::<Vec<_>>().join(", ");
    let usage = joined(&[
        broker.cpu_seconds_per_gb.map(|cost| format!("{} CPU s/GB", figure(cost))),
        run.broker_cpu_micros_per_record().map(|cost| format!("{} a record", latency(cost))),
        broker.cpu_seconds.map(of_a_cpu),
        broker.peak_memory_bytes.map(memory),
        broker
            .disk_read_bytes
            .filter(|_| run.load.cold)
            .map(|bytes| format!("read {} from disk", size(bytes))),
    ]);
    let busiest = format!("busiest thread {} busy", percent(generator.busy));
    let noise = run.noise.as_ref().map(|noise| {
        let other = noise.other_load.map_or("unknown without --broker-pid".to_owned(), percent);
        format!("steal {}, other load {other}", percent(noise.steal))
    });
    let counters = broker.counters.clone().unwrap_or_default();
    vec![
        ("broker", usage),
        ("spool.sync", broker.sync.clone().unwrap_or_default()),
        (
            "spool.io",
            broker.settings.as_ref().and_then(|all| all.get("spool.io").cloned()).unwrap_or_default(),
        ),
        ("append path", shares(&counters.append_bytes)),
        ("fetch path", shares(&counters.fetch_bytes)),
        (
            "generator",
            joined(&[
                Some(of_a_cpu(generator.cpu_seconds)),
                Some(busiest),
                generator.peak_memory_bytes.map(memory),
            ]),
        ),
        ("host", host(&run.host)),
        ("noise", noise.unwrap_or_default()),
        ("check", verdict(run)),
        ("topics kept", broker.kept_topics.clone().unwrap_or_default().join(", ")),
    ]
}

fn verdict(run: &RunResult) -> String {
    let commits =
        run.offset_commits.map(|commits| format!("{}, and none lost", plural(commits, "offset commit")));
    let records = match run.load.kind {
        _ if !run.check.passed() => return format!("FAILED: {}", faults(run)),
        Kind::Commits => None,
        Kind::Transactions => Some("the end offsets match the records sent and their markers".to_owned()),
        Kind::Produce => Some("the end offsets match the records sent".to_owned()),
        _ => Some(format!("{} records read: none lost, duplicated or out of order", count(run.check.read))),
    };
    records.into_iter().chain(commits).collect::<Vec<_>>().join("; ")
}
