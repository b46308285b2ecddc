//! `spool compare`: saved runs side by side, with ratios to the first.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clap::Args;

use super::report::{self, Page, Series, Table};
use super::result::{self, Latency, Measure, RunResult, Throughput};
use super::{RESULTS_DIR, Result, fail, print, units};

#[derive(Debug, Args)]
pub struct CompareOptions {
    /// Results that `spool bench` saved; ratios are to the first
    #[arg(value_name = "RESULT.json", required = true)]
    results: Vec<PathBuf>,
    /// Where to write the page [default: spool-results/compare.html]
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write the percentile plot by itself: end to end if the runs have it, otherwise their one latency
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub fn compare(options: &CompareOptions) -> Result<()> {
    let mut runs = options.results.iter().map(|path| RunResult::read(path)).collect::<Result<Vec<_>>>()?;
    let html = options.html.clone().unwrap_or_else(|| Path::new(RESULTS_DIR).join("compare.html"));
    let is_json = |path: &&PathBuf| path.extension().is_some_and(|extension| extension == "json");
    if let Some(path) = [&html].into_iter().chain(&options.svg).find(is_json) {
        fail!(
            "{} looks like a result, and would be overwritten; give --html and --svg a file each",
            path.display()
        );
    }
    number_equal_names(&mut runs);
    let (table, warnings) = (table(&runs), warnings(&runs));
    let loads = distinct(&runs, |run| run.load.describe());
    print(&format!("{}\n\n{}\n", loads.join("\n"), table.text(report::INDENT)));
    warnings.iter().for_each(|warning| print(&format!("warning: {warning}\n")));

    let names: Vec<&str> = runs.iter().map(|run| run.name.as_str()).collect();
    let mut page = Page::new(&names.join(" vs "));
    loads.iter().chain(&distinct(&runs, |run| report::host(&run.host))).for_each(|line| page.paragraph(line));
    warnings.iter().for_each(|warning| page.warning(warning));
    let measures = [Measure::EndToEnd, Measure::Commit, Measure::Ack, Measure::Fetch].into_iter();
    let measures: Vec<_> =
        measures.filter(|measure| runs.iter().any(|run| run.latency.contains_key(measure))).collect();
    for &measure in &measures {
        page.plots(Some(measure.title()), &series(&runs, measure), false);
    }
    page.plots(None, &series(&runs, Measure::Ack), true);
    page.table(&table);
    result::save(&html, page.finish())?;
    print(&format!("wrote {}\n", html.display()));

    if let Some(svg) = &options.svg {
        let Some(&measure) = measures.first() else {
            fail!("these runs have no latencies to plot; drop --svg")
        };
        result::save(svg, report::percentiles(measure.title(), &series(&runs, measure)))?;
        print(&format!("wrote {}\n", svg.display()));
    }
    Ok(())
}

fn series(runs: &[RunResult], measure: Measure) -> Vec<Series<'_>> {
    let series = runs.iter().map(|run| Series {
        name: &run.name,
        histogram: run.latency.get(&measure).map(|latency| &latency.histogram),
        throughput: run.delivered(),
    });
    series.collect()
}

fn number_equal_names(runs: &mut [RunResult]) {
    let names: Vec<String> = runs.iter().map(|run| run.name.clone()).collect();
    for (position, run) in (1..).zip(runs) {
        if names.iter().filter(|name| **name == run.name).count() > 1 {
            run.name += &format!(" #{position}");
        }
    }
}

fn distinct(runs: &[RunResult], describe: impl Fn(&RunResult) -> String) -> Vec<String> {
    let mut seen = BTreeSet::new();
    runs.iter().map(describe).filter(|text| seen.insert(text.clone())).collect()
}

/// Builds the table, leaving out rows and sections that no run has.
struct Rows<'a> {
    runs: &'a [RunResult],
    table: Table,
    heading: Option<String>,
}

impl Rows<'_> {
    fn add(&mut self, label: &str, show: fn(f64) -> String, value: impl Fn(&RunResult) -> Option<f64>) {
        let values: Vec<Option<f64>> = self.runs.iter().map(value).collect();
        if values.iter().all(Option::is_none) {
            return;
        }
        if let Some(heading) = self.heading.take() {
            self.table.row(&heading, []);
        }
        let mut cells = Vec::new();
        for (index, value) in values.iter().enumerate() {
            cells.push(value.map_or("-".to_owned(), show));
            if index > 0 {
                let ratio = value.zip(values[0]).map(|(value, first)| value / first);
                let ratio = ratio.filter(|ratio| ratio.is_finite());
                cells.push(ratio.map_or(String::new(), |ratio| format!("{ratio:.2}x")));
            }
        }
        self.table.row(label, cells);
    }

    fn add_flow(&mut self, heading: &str, flow: fn(&RunResult) -> Option<&Throughput>) {
        self.heading = Some(heading.to_owned());
        self.add("records/s", units::figure, |run| Some(flow(run)?.records_per_second));
        self.add("MB/s", units::figure, |run| Some(flow(run)?.megabytes_per_second));
        self.add("requests/s", units::figure, |run| Some(flow(run)?.requests_per_second));
    }
}

fn table(runs: &[RunResult]) -> Table {
    let columns = runs[1..].iter().flat_map(|run| [run.name.as_str(), "ratio"]);
    let table = Table::new(["", &runs[0].name].into_iter().chain(columns), &[0]);
    let mut rows = Rows { runs, table, heading: None };
    rows.add_flow("produced", |run| run.produced.as_ref());
    rows.add_flow("consumed", |run| run.consumed.as_ref());
    for measure in Measure::ALL {
        rows.heading = Some(format!("latency: {}", measure.title()));
        for (index, label) in Latency::LABELS.into_iter().enumerate() {
            rows.add(label, units::latency, |run| Some(run.latency.get(&measure)?.percentiles()[index]));
        }
    }
    let percent = |share: f64| format!("{:.0}%", share * 100.0);
    rows.heading = Some("broker".to_owned());
    rows.add("CPU s/GB", units::figure, |run| run.broker.cpu_seconds_per_gb);
    rows.add("CPU", percent, |run| Some(run.broker.cpu_seconds? / run.measured_seconds));
    let size = |bytes: f64| units::size(bytes as u64);
    rows.add("peak memory", size, |run| Some(run.broker.peak_memory_bytes? as f64));
    rows.heading = Some("generator".to_owned());
    rows.add("busiest thread", percent, |run| Some(run.generator.busy));
    rows.table
}

fn warnings(runs: &[RunResult]) -> Vec<String> {
    let as_json = |run: &RunResult| serde_json::to_value(&run.load).expect("a load has only plain fields");
    let (first, first_load) = (&runs[0], as_json(&runs[0]));
    let mut warnings = Vec::new();
    for run in &runs[1..] {
        let load = as_json(run);
        let differences: Vec<String> = (load.as_object().into_iter().flatten())
            .filter(|(key, value)| first_load[key] != **value)
            .map(|(key, value)| format!("{key} is {value} against {}", first_load[key]))
            .collect();
        if !differences.is_empty() {
            let differences = differences.join(", ");
            warnings.push(format!("the loads of {} and {} differ: {differences}", run.name, first.name));
        }
        if report::host(&run.host) != report::host(&first.host) {
            warnings.push(format!("{} and {} ran on different hosts", run.name, first.name));
        }
    }
    for run in runs {
        if !run.check.passed() {
            warnings.push(format!("{} failed its check: {}", run.name, report::faults(&run.check)));
        }
        warnings.extend(run.warnings.iter().map(|warning| format!("{}: {warning}", run.name)));
    }
    warnings
}
