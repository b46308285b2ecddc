//! `spool compare`: the report of anything that `spool bench` saved, with runs side by side.

use std::path::{Path, PathBuf};

use clap::Args;

use super::report::{self, Report};
use super::saved::{self, Column, RESULTS_DIR, Saved, Sweep};
use super::{Result, fail, print};

#[derive(Debug, Args)]
pub struct CompareOptions {
    /// Results of `spool bench`, or of its compare, sweep or paths; ratios are to the first
    #[arg(value_name = "RESULT.json", required = true)]
    results: Vec<PathBuf>,
    /// Take runs of the same name as repeats, in one column
    #[arg(long)]
    repeats: bool,
    /// Where to write the page [default: spool-results/compare.html]
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write the main plot by itself: of runs, the percentiles of their main latency
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub fn compare(options: &CompareOptions) -> Result<()> {
    let html = options.html.clone().unwrap_or_else(|| Path::new(RESULTS_DIR).join("compare.html"));
    let is_json = |path: &&PathBuf| path.extension().is_some_and(|extension| extension == "json");
    if let Some(path) = [&html].into_iter().chain(&options.svg).find(is_json) {
        fail!(
            "{} looks like a result, and would be overwritten; give --html and --svg a file each",
            path.display()
        );
    }
    let report = report_on(options)?;
    print(&report.text());
    saved::save(&html, report.html())?;
    print(&format!("\nwrote {}\n", html.display()));
    if let Some(svg) = &options.svg {
        let Some(plot) = report.main_plot() else {
            fail!("these runs have no latencies to plot; drop --svg")
        };
        saved::save(svg, plot)?;
        print(&format!("wrote {}\n", svg.display()));
    }
    Ok(())
}

/// All runs share one report, and so do all sweeps. Each result of `paths` has its own.
fn report_on(options: &CompareOptions) -> Result<Report> {
    let (mut columns, mut sweeps, mut paths) = (Vec::<Column>::new(), Vec::new(), Vec::new());
    for path in &options.results {
        match Saved::read(path)? {
            Saved::Sweeps(more) => {
                for mut sweep in more {
                    if sweeps.iter().any(|earlier: &Sweep| earlier.name == sweep.name) {
                        sweep.name += &format!(" in {}", path.display());
                    }
                    sweeps.push(sweep);
                }
            }
            Saved::Paths(one) => paths.push(report::paths::report(&one).titled(&path.display().to_string())),
            Saved::Columns(more) => {
                for column in more {
                    match columns.iter_mut().find(|earlier| options.repeats && earlier.name == column.name) {
                        Some(earlier) => earlier.runs.extend(column.runs),
                        None => columns.push(column),
                    }
                }
            }
        }
    }
    report::tell_apart(&mut columns);
    let runs = match &columns[..] {
        [] => None,
        [Column { runs, .. }] if runs.len() == 1 => Some(report::run::report(&runs[0])),
        _ => Some(report::columns::report(&columns)),
    };
    let sweeps = (!sweeps.is_empty()).then(|| report::sweep::report(&sweeps));
    Ok(runs.into_iter().chain(sweeps).chain(paths).reduce(Report::followed_by).expect("there is a result"))
}
