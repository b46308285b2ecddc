//! The files that `spool bench` saves: where they go, their four kinds, and reading them back.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::report::Report;
use super::result::{FORMAT_VERSION, Measure, RunResult};
use super::units::list;
use super::{Context, Result, fail, print};

/// Where results go unless a flag says otherwise.
pub const RESULTS_DIR: &str = "spool-results";

/// The runs of one broker, setting or load. There is at least one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub runs: Vec<RunResult>,
}

/// Of `spool bench compare`.
#[derive(Serialize, Deserialize)]
pub struct Comparison {
    pub format_version: u64,
    pub columns: Vec<Column>,
}

/// Of `spool bench sweep`.
#[derive(Serialize, Deserialize)]
pub struct Sweeps {
    pub format_version: u64,
    pub sweeps: Vec<Sweep>,
}

#[derive(Serialize, Deserialize)]
pub struct Sweep {
    pub name: String,
    pub p99_bound_us: f64,
    /// The highest that held the bound.
    pub highest_rate: Option<u32>,
    /// Whether the search ended by itself, before the time limit.
    pub is_complete: bool,
    /// In order. The first ran flat out.
    pub runs: Vec<RunResult>,
}

/// Of `spool bench paths`.
#[derive(Serialize, Deserialize)]
pub struct Paths {
    pub format_version: u64,
    pub scenarios: Vec<Scenario>,
    pub warnings: Vec<String>,
}

/// One load, on each of the paths that can carry it.
#[derive(Serialize, Deserialize)]
pub struct Scenario {
    pub title: String,
    pub paths: Vec<PathRuns>,
}

#[derive(Serialize, Deserialize)]
pub struct PathRuns {
    pub path: String,
    pub runs: Vec<RunResult>,
}

pub enum Saved {
    /// Of a comparison, or of one run.
    Columns(Vec<Column>),
    Sweeps(Vec<Sweep>),
    Paths(Paths),
}

impl Saved {
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display();
        let bytes = fs::read(path).context(|| format!("cannot read {name}"))?;
        let not_a_result = || format!("{name} is not a result that `spool bench` saved");
        let json: serde_json::Value = serde_json::from_slice(&bytes).context(not_a_result)?;
        match json["format_version"].as_u64() {
            Some(FORMAT_VERSION) => {}
            Some(other) => {
                fail!("{name} has format version {other}, and this spool reads {FORMAT_VERSION}; upgrade it")
            }
            None => fail!("{}: it has no format_version", not_a_result()),
        }
        let saved = if json.get("columns").is_some() {
            serde_json::from_value(json).map(|Comparison { columns, .. }| Self::Columns(columns))
        } else if json.get("sweeps").is_some() {
            serde_json::from_value(json).map(|Sweeps { sweeps, .. }| Self::Sweeps(sweeps))
        } else if json.get("scenarios").is_some() {
            serde_json::from_value(json).map(Self::Paths)
        } else {
            serde_json::from_value(json)
                .map(|run: RunResult| Self::Columns(vec![Column { name: run.name.clone(), runs: vec![run] }]))
        };
        let mut saved = saved.context(not_a_result)?;
        let has_empty_scenario =
            matches!(&saved, Self::Paths(all) if all.scenarios.iter().any(|it| it.paths.is_empty()));
        let mut all_runs = saved.all_runs();
        if has_empty_scenario || all_runs.is_empty() || all_runs.iter().any(|runs| runs.is_empty()) {
            fail!("{}: a part of it has no runs", not_a_result());
        }
        all_runs.iter_mut().flat_map(|runs| runs.iter_mut()).for_each(count_replies);
        Ok(saved)
    }

    fn all_runs(&mut self) -> Vec<&mut Vec<RunResult>> {
        match self {
            Self::Columns(columns) => columns.iter_mut().map(|column| &mut column.runs).collect(),
            Self::Sweeps(sweeps) => sweeps.iter_mut().map(|sweep| &mut sweep.runs).collect(),
            Self::Paths(all) => {
                all.scenarios.iter_mut().flat_map(|it| &mut it.paths).map(|it| &mut it.runs).collect()
            }
        }
    }
}

/// A result without `replies` has requests of a fixed shape, from which they follow.
fn count_replies(run: &mut RunResult) {
    for (measure, latency) in &mut run.latency {
        let together = if *measure == Measure::Fetch { 1 } else { run.load.request_records().max(1) };
        latency.replies.get_or_insert(latency.count / together);
    }
}

/// Where a command's JSON goes. Its other files go beside that.
pub struct Output(PathBuf);

impl Output {
    /// The path of `--output`, or else one in the results folder that no earlier run has taken.
    pub fn choose(given: Option<&PathBuf>, name: &str) -> Result<Self> {
        if given.is_some_and(|path| path.extension().is_none_or(|extension| extension != "json")) {
            fail!("--output must end in .json, since the page goes beside it as .html");
        }
        let safe: String =
            name.chars().take(60).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
        let now = jiff::Timestamp::now().as_second();
        let mut paths = (now..).map(|second| Path::new(RESULTS_DIR).join(format!("{safe}-{second}.json")));
        let path =
            given.cloned().or_else(|| paths.find(|path| !path.exists())).expect("the range has no end");
        make_parent(&path)?;
        Ok(Self(path))
    }

    /// Prints the report, and saves the result, the page, and one more file with its extension.
    pub fn publish(
        &self,
        result: &impl Serialize,
        report: &Report,
        more: Option<(&str, &[u8])>,
    ) -> Result<()> {
        print(&report.text());
        let json = serde_json::to_string_pretty(result).context(|| "cannot encode the result".into())? + "\n";
        let (page, mut saved) = (report.html(), Vec::new());
        for (extension, contents) in
            [("json", json.as_bytes()), ("html", page.as_bytes())].into_iter().chain(more)
        {
            let path = self.0.with_extension(extension);
            save(&path, contents)?;
            saved.push(path.display().to_string());
        }
        print(&format!("\nsaved {}\n", list(&saved)));
        Ok(())
    }
}

/// Writes a file, and the folders above it.
pub fn save(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    make_parent(path)?;
    fs::write(path, contents).context(|| format!("cannot write {}", path.display()))
}

fn make_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(Path::new(""));
    fs::create_dir_all(parent).context(|| format!("cannot make the folder for {}", path.display()))
}
