//! The table and the page of `spool bench paths`, and the proof that each run measured what it claims.

use std::collections::BTreeMap;

use super::{PathRuns, PathsResult, Scenario};
use crate::tools::bench::counters::shares;
use crate::tools::bench::options::Kind;
use crate::tools::bench::report::{self, Page, Series, Table};
use crate::tools::bench::result::{Histogram, RunResult};
use crate::tools::bench::summary::{COLD_SHARE, share_from_disk};
use crate::tools::bench::units;

const LEGEND: &str = "Rates and CPU are medians over the repeats, with half their range. Latencies are of whole \
    requests, over all repeats. \"CPU ratio\" is to the first path of each load. \"From disk\" is the broker's disk \
    reads as a share of what one reader fetched; read-ahead takes it over 100%. * marks a rate that the load \
    generator limited: compare CPU there.";

/// A figure from each repeat, in ascending order.
struct Repeats(Vec<f64>);

impl Repeats {
    fn of(path: &PathRuns, figure: impl Fn(&RunResult) -> Option<f64>) -> Self {
        let mut values: Vec<f64> = path.runs.iter().filter_map(figure).collect();
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    fn median(&self) -> Option<f64> {
        let upper = self.0.get(self.0.len() / 2)?;
        Some((self.0[(self.0.len() - 1) / 2] + upper) / 2.0)
    }

    /// The median and the spread.
    fn cells(&self) -> [String; 2] {
        match (self.median(), self.0.as_slice()) {
            (Some(median), [least, .., most]) => {
                [units::figure(median), format!("±{:.0}%", (most - least) / median * 50.0)]
            }
            (median, _) => [median.map_or("-".to_owned(), units::figure), String::new()],
        }
    }
}

impl PathRuns {
    fn cpu(&self) -> Repeats {
        Repeats::of(self, |run| run.broker.cpu_seconds_per_gb)
    }

    fn histogram(&self) -> Histogram {
        self.runs.iter().flat_map(|run| run.latency.values()).map(|one| one.histogram.clone()).sum()
    }

    /// The bytes that the broker counted for each path, over all repeats.
    fn carried(&self) -> BTreeMap<String, u64> {
        let mut carried = BTreeMap::new();
        for run in &self.runs {
            let Some(counters) = &run.broker.counters else { continue };
            let counted =
                if run.load.kind == Kind::Produce { &counters.append_bytes } else { &counters.fetch_bytes };
            counted.iter().for_each(|(path, bytes)| *carried.entry(path.clone()).or_default() += bytes);
        }
        carried
    }
}

fn table(scenarios: &[Scenario]) -> Table {
    let header =
        ["path", "MB/s", "", "CPU s/GB", "", "CPU ratio", "p50", "p99", "p99.9", "from disk", "carried by"];
    let mut table = Table::new(header, &[0, 2, 4, 10]);
    for scenario in scenarios {
        table.row(&scenario.title, []);
        let baseline = scenario.paths[0].cpu().median();
        for path in &scenario.paths {
            let mut cells =
                Repeats::of(path, |run| Some(run.delivered()?.megabytes_per_second)).cells().to_vec();
            if path.runs.iter().any(|run| run.generator.limited_the_run) {
                cells[1].push('*');
            }
            cells.extend(path.cpu().cells());
            let ratio = path.cpu().median().zip(baseline).map(|(cpu, baseline)| cpu / baseline);
            cells.push(ratio.map_or("-".into(), |ratio| format!("{ratio:.2}x")));
            let histogram = path.histogram();
            cells.extend(
                [0.5, 0.99, 0.999].map(|at| units::latency(histogram.value_at_quantile(at) as f64 / 1e3)),
            );
            let from_disk = Repeats::of(path, share_from_disk).median();
            cells.push(from_disk.map_or("-".to_owned(), |share| format!("{:.0}%", share * 100.0)));
            cells.push(shares(&path.carried()));
            table.row(path.path, cells);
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
            let own = carried.get(path.path).copied().unwrap_or(0);
            if path.path != "auto" && own * 100 <= carried.values().sum::<u64>() * 99 {
                warn("the broker's counters do not show that path carrying the bytes");
            }
            let cold = path.runs.iter().any(|run| run.load.cold);
            let from_disk = Repeats::of(path, share_from_disk).0;
            if cold && from_disk.first().is_none_or(|least| *least < COLD_SHARE) {
                warn("the broker's disk reads do not show that the data was cold");
            }
            if !cold && from_disk.last().is_some_and(|most| *most > 1.0 - COLD_SHARE) {
                warn("the data was not all cached");
            }
            let is_short = |run: &RunResult| run.measured_seconds < run.load.duration_seconds * 0.999;
            if !cold && path.runs.iter().any(is_short) {
                warn("the topic reached --max-disk, so a run ended early");
            }
        }
    }
    if cfg!(debug_assertions) {
        warnings.push("this is a debug build; measure with `cargo build --release`".to_owned());
    }
    warnings
}

pub fn text(result: &PathsResult) -> String {
    let warnings: String = result.warnings.iter().map(|warning| format!("warning: {warning}\n")).collect();
    format!("{}\n{LEGEND}\n{warnings}", table(&result.scenarios).text(report::INDENT))
}

pub fn page(result: &PathsResult) -> String {
    let mut page = Page::new("spool's fetch and append paths");
    let first = &result.scenarios[0].paths[0].runs;
    page.paragraph(&report::host(&first[0].host));
    let (repeats, seconds) = (units::plural(first.len(), "repeat"), first[0].load.duration_seconds);
    page.paragraph(&format!("{repeats} of {seconds} s. {LEGEND}"));
    result.warnings.iter().for_each(|warning| page.warning(warning));
    page.table(&table(&result.scenarios));
    for scenario in &result.scenarios {
        let histograms: Vec<Histogram> = scenario.paths.iter().map(PathRuns::histogram).collect();
        let series = scenario.paths.iter().zip(&histograms).map(|(path, histogram)| Series {
            name: path.path,
            histogram: Some(histogram),
            throughput: path.runs.last().and_then(RunResult::delivered),
        });
        let series: Vec<Series> = series.collect();
        let measure = scenario.paths[0].runs[0].latency.keys().next().map(|measure| measure.title());
        let has_timeline =
            series.iter().filter_map(|one| one.throughput).any(|flow| !flow.timeline_records.is_empty());
        page.heading(&scenario.title);
        page.plots(measure, &series, has_timeline);
    }
    page.finish()
}
