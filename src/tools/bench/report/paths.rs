//! The report of `spool bench paths`, and the proof that each run measured what it claims.

use std::collections::BTreeMap;

use super::columns::{WITHIN_SPREAD, ratio_cell, spread};
use super::plots::{self, Series};
use super::{Block, Report, Table, UNKNOWN, distrust, durabilities, heat, host, too_few_samples};
use crate::tools::bench::counters::shares;
use crate::tools::bench::load::Kind;
use crate::tools::bench::result::{Latency, RunResult};
use crate::tools::bench::saved::{PathRuns, Paths, Scenario};
use crate::tools::bench::spread::{Difference, LEAST_RUNS, Repeats};
use crate::tools::bench::summary::{COLD_SHARE, share_from_disk};
use crate::tools::bench::trust;
use crate::tools::bench::units::{figure, latency, list, percent, plural};

const PATHS: [(&str, &str); 7] = [
    (
        "copy",
        "reads the records from the page cache into the broker, and writes them to the socket: two copies",
    ),
    ("sendfile", "has the kernel pass the page cache's pages to the socket: zero copy"),
    ("splice", "does the same through a pipe: zero copy, with more calls"),
    ("mmap", "maps the segment, and writes to the socket from there: one copy"),
    ("auto", "is the default for fetches: it copies small replies, and sends large ones with zero copy"),
    ("pwrite", "appends with a call on the shard's own thread, which then waits for the file system"),
    ("uring", "is the default for appends: io_uring writes, and the shard never waits"),
];

impl PathRuns {
    fn cpu(&self) -> Option<Repeats> {
        Repeats::of(&self.runs, |run| run.broker.cpu_seconds_per_gb)
    }

    /// The bytes that the broker counted for each path, over all repeats.
    fn carried(&self) -> BTreeMap<String, u64> {
        let mut carried = BTreeMap::<String, u64>::new();
        for run in &self.runs {
            let Some(counters) = &run.broker.counters else { continue };
            let counted =
                if run.load.kind == Kind::Produce { &counters.append_bytes } else { &counters.fetch_bytes };
            counted.iter().for_each(|(path, bytes)| *carried.entry(path.clone()).or_default() += bytes);
        }
        carried
    }
}

pub fn report(paths: &Paths) -> Report {
    let runs: Vec<&RunResult> =
        paths.scenarios.iter().flat_map(|it| &it.paths).flat_map(|it| &it.runs).collect();
    let repeats = &paths.scenarios[0].paths[0].runs;
    let mut conclusion = saving(&paths.scenarios, "Zero copy (sendfile)", "sendfile", "copy");
    conclusion.extend(saving(&paths.scenarios, "For appends, uring", "uring", "pwrite"));
    if repeats.len() < LEAST_RUNS {
        conclusion.push(format!("With fewer than {LEAST_RUNS} repeats, any difference may be noise."));
    }
    conclusion.push(durabilities(runs.iter().map(|run| (run.name.as_str(), *run))).0);
    conclusion.extend(distrust(&runs, "runs", trust::disturbances));

    let mut report = Report::new("spool's fetch and append paths".to_owned(), conclusion);
    report.add(Block::Facts(PATHS.map(|(path, what)| (path, what.to_owned())).into()));
    report.add(Block::Warnings(paths.warnings.clone()));
    let bars = paths.scenarios.iter().filter_map(|scenario| {
        let columns = Vec::from_iter(scenario.paths.iter().map(|it| (it.path.as_str(), &it.runs[..])));
        plots::cpu_bars(&format!("CPU s/GB: {}", scenario.title), &columns)
    });
    let bars: Vec<String> = bars.collect();
    // Zero copy matters most to the largest fetches.
    let is_fetch = |plot: &&String| plot.contains("fetch") && plot.contains("cached");
    report.main_plot = bars.iter().rfind(is_fetch).or(bars.first()).cloned();
    report.add(Block::Plots(
        "The broker's CPU seconds for each GB, with the range of the runs".to_owned(),
        bars,
    ));
    report.add(Block::Table(table(&paths.scenarios)));
    report.add(Block::Notes(vec![
        format!("{} of {} s on {}.", plural(repeats.len(), "repeat"), repeats[0].load.duration_seconds, host(&repeats[0].host)),
        format!(
            "Rates and CPU are medians, with half their range. \"CPU ratio\" is to the first path of each load, and \
             {WITHIN_SPREAD} marks one within the spread."
        ),
        "* marks a rate that the load generator limited: compare CPU there. Latencies are of whole requests.".to_owned(),
        "\"From disk\" is the broker's disk reads as a share of what one reader fetched; read-ahead takes it over 100%."
            .to_owned(),
        too_few_samples(),
    ]));
    for scenario in &paths.scenarios {
        let Some((measure, _)) = scenario.paths[0].runs[0].main_latency() else { continue };
        let series = Vec::from_iter(scenario.paths.iter().map(|it| Series::new(&it.path, &it.runs, measure)));
        let names = Vec::from_iter(scenario.paths.iter().map(|it| format!("Latency over time: {}", it.path)));
        let typical = Vec::from_iter(
            names.iter().zip(&scenario.paths).map(|(name, it)| (name.as_str(), plots::typical(&it.runs))),
        );
        let mut all =
            vec![plots::percentiles(measure.title(), &series), plots::histograms(measure.title(), &series)];
        // A short run has too few steps to show anything over time.
        if typical.iter().all(|(_, run)| run.measured_seconds >= 2.0) {
            all.extend([plots::throughput(&series)].into_iter().chain(heat::heat_maps(&typical, measure)));
        }
        report.add(Block::Plots(scenario.title.clone(), all));
    }
    report
}

/// Lines on where `path` takes less of the broker's CPU than `baseline`, where it takes more, and where neither.
fn saving(scenarios: &[Scenario], subject: &str, path: &str, baseline: &str) -> Vec<String> {
    let (mut less, mut more, mut neither) = (Vec::new(), Vec::new(), Vec::new());
    for scenario in scenarios {
        let cpu = |name: &str| scenario.paths.iter().find(|it| it.path == name)?.cpu();
        let Some((own, other)) = cpu(path).zip(cpu(baseline)) else { continue };
        let Some((ratio, difference)) = own.against(&other) else { continue };
        let load = scenario.title.split_once(' ').map_or("", |(_, load)| load);
        let both = format!("{load} ({} against {} CPU s/GB)", figure(own.median()), figure(other.median()));
        match difference {
            Difference::WithinSpread => neither.push(load),
            _ if ratio < 1.0 => less.push((1.0 - ratio, both)),
            _ => more.push((ratio - 1.0, both)),
        }
    }
    let all = plural(less.len() + more.len() + neither.len(), "load");
    let mut parts = Vec::new();
    for (mut found, verb) in [(less, "saved"), (more, "cost")] {
        found.sort_by(|a, b| a.0.total_cmp(&b.0));
        match &found[..] {
            [] => {}
            [(share, load)] => parts.push(format!("{verb} {} with {load}", percent(*share))),
            [(least, _), .., (most, load)] => {
                let (least, most) = (percent(*least), percent(*most));
                parts.push(format!("{verb} {least} to {most} in {} of {all}, most with {load}", found.len()));
            }
        }
    }
    let mut lines = Vec::new();
    if !parts.is_empty() {
        lines.push(format!("{subject}, against the broker's CPU with {baseline}, {}.", list(&parts)));
    }
    if !neither.is_empty() {
        let count = neither.len();
        lines.push(format!(
            "In {count} of {all}, {path} and {baseline} differ by no more than the spread: {}.",
            neither.join("; ")
        ));
    }
    lines
}

fn table(scenarios: &[Scenario]) -> Table {
    let header = ["path", "MB/s", "CPU s/GB", "CPU ratio", "p50", "p99", "p99.9", "from disk", "carried by"];
    let mut table = Table::new(header, &[0, 8]);
    let cell = |repeats: Option<Repeats>| {
        repeats.map_or(UNKNOWN.to_owned(), |it| figure(it.median()) + &spread(&it))
    };
    for scenario in scenarios {
        table.row(&scenario.title, []);
        for (index, path) in scenario.paths.iter().enumerate() {
            let limited = if path.runs.iter().any(|run| run.generator.limited_the_run) { "*" } else { "" };
            let rate = cell(Repeats::of(&path.runs, |run| Some(run.delivered()?.megabytes_per_second)));
            let ratio =
                ratio_cell(path.cpu().as_ref().filter(|_| index > 0), scenario.paths[0].cpu().as_ref());
            let mut cells = vec![format!("{limited}{rate}"), cell(path.cpu()), ratio];
            let merged = Latency::merge(path.runs.iter().flat_map(|run| run.latency.values()));
            let [p50, _, p99, p99_9, ..] = merged.map(|it| it.percentiles()).unwrap_or_default();
            cells.extend([p50, p99, p99_9].map(|value| value.map_or(UNKNOWN.to_owned(), latency)));
            let from_disk = Repeats::of(&path.runs, share_from_disk);
            cells.extend([
                from_disk.map_or(UNKNOWN.to_owned(), |share| percent(share.median())),
                shares(&path.carried()),
            ]);
            table.row(&path.path, cells);
        }
    }
    table
}

/// A warning for each row whose counters show that it measured something else than its title says.
pub fn warnings(scenarios: &[Scenario]) -> Vec<String> {
    let mut warnings = Vec::new();
    for scenario in scenarios {
        for path in &scenario.paths {
            let mut warn =
                |what: &str| warnings.push(format!("{}, by {}: {what}", scenario.title, path.path));
            let carried = path.carried();
            let own = carried.get(&path.path).copied().unwrap_or(0);
            if path.path != "auto" && own * 100 <= carried.values().sum::<u64>() * 99 {
                warn("the broker's counters do not show that path carrying the bytes");
            }
            let cold = path.runs.iter().any(|run| run.load.cold);
            let from_disk = Repeats::of(&path.runs, share_from_disk).map(|shares| shares.range());
            if cold && from_disk.is_none_or(|(least, _)| least < COLD_SHARE) {
                warn("the broker's disk reads do not show that the data was cold");
            }
            if !cold && from_disk.is_some_and(|(_, most)| most > 1.0 - COLD_SHARE) {
                warn("the data was not all cached");
            }
            let is_short = |run: &RunResult| run.measured_seconds < run.load.duration_seconds * 0.999;
            if !cold && path.runs.iter().any(is_short) {
                warn("the topic reached --max-disk, so a run ended early");
            }
        }
    }
    if cfg!(debug_assertions) {
        warnings.push(trust::DEBUG_BUILD.to_owned());
    }
    warnings
}
