//! `spool bench paths`: every fetch path on the same data, and both append paths.
//!
//! A path is a setting of the broker, so the broker restarts on the same directory for each one. The
//! order of the paths rotates from one repeat to the next, so that none always has the disadvantage of going first.

use std::path::PathBuf;

use clap::{Args, value_parser};
use indicatif::ProgressBar;

use super::broker::Workspace;
use super::load::{Fixed, Kind, Load};
use super::options::Machine;
use super::result::{FORMAT_VERSION, RunResult};
use super::run::{Driver, require_passed};
use super::saved::{Output, PathRuns, Paths, Scenario};
use super::summary::Measured;
use super::units::{self, parse_seconds, parse_size};
use super::versus::turns;
use super::{Result, fail, progress_bar, report};

/// The values of `spool.fetch.path` and `spool.append.path`. The first of each is the baseline.
const FETCH_PATHS: [&str; 5] = ["copy", "sendfile", "splice", "mmap", "auto"];
const APPEND_PATHS: [&str; 2] = ["pwrite", "uring"];
const FETCH_SETTING: &str = "spool.fetch.path";
const APPEND_SETTING: &str = "spool.append.path";

#[derive(Debug, Args)]
pub struct PathsOptions {
    /// Sizes of a batch; a request carries one
    #[arg(long, value_name = "SIZES", default_value = "1KiB,16KiB,1MiB", value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<u64>,
    /// Numbers of readers
    #[arg(long, value_name = "COUNTS", default_value = "1,8", value_delimiter = ',')]
    #[arg(value_parser = value_parser!(u32).range(1..=10_000))]
    readers: Vec<u32>,
    /// How often to measure each path under each load
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=1_000))]
    repeats: u32,
    /// How much to write for the readers, in each size
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = parse_size)]
    backlog: u64,
    /// How long to run before each measurement, except a cold one
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = parse_seconds)]
    warmup: f64,
    /// How long each measurement takes
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = parse_seconds)]
    duration: f64,
    /// Where to save the results; the page goes beside them as .html [default: in spool-results/]
    #[arg(long, short, value_name = "FILE.json")]
    output: Option<PathBuf>,
    #[command(flatten)]
    machine: Machine,
}

impl Scenario {
    fn new(title: String, paths: &[&'static str]) -> Self {
        Self {
            title,
            paths: paths.iter().map(|&path| PathRuns { path: path.to_owned(), runs: Vec::new() }).collect(),
        }
    }

    fn record(&mut self, index: usize, measured: Measured) -> Result<()> {
        let PathRuns { path, runs } = &mut self.paths[index];
        if let Err(error) = require_passed(&measured.result) {
            fail!("{}, by {path}: {error}", self.title);
        }
        runs.push(RunResult { name: path.to_string(), ..measured.result });
        Ok(())
    }
}

impl PathsOptions {
    fn load(&self, kind: Kind, size: u64) -> Load {
        let record_bytes = size.min(1 << 10);
        let batch_records = u32::try_from(size / record_bytes).unwrap_or(u32::MAX);
        Load {
            kind,
            record_bytes,
            fixed: Fixed { batch_records, connections: 8, ..Load::plain().fixed },
            // Less than a batch with its framing, so that a reply is exactly one batch.
            fetch_bytes: size,
            backlog_bytes: self.backlog,
            warmup_seconds: self.warmup,
            duration_seconds: self.duration,
            ..Load::plain()
        }
    }

    fn validate(&self, machine: &Machine) -> Result<()> {
        if let Some((key, _)) =
            machine.overrides.iter().find(|(key, _)| key == FETCH_SETTING || key == APPEND_SETTING)
        {
            fail!("this command tries every value of {key}; drop that --override");
        }
        if machine.spin.is_some() {
            fail!("--spin has no effect without a rate, and these loads run flat out");
        }
        if self.sizes.iter().any(|size| !(16..=32 << 20).contains(size)) {
            fail!("--sizes must lie between 16 and 32MiB");
        }
        self.sizes.iter().try_for_each(|&size| self.load(Kind::Consume, size).validate(machine))
    }
}

struct Session<'a> {
    options: &'a PathsOptions,
    workspace: Workspace,
    bar: ProgressBar,
}

impl Session<'_> {
    fn with_broker<T>(
        &self,
        settings: &[(&str, &str)],
        work: impl FnOnce(&mut Driver) -> Result<T>,
    ) -> Result<T> {
        let broker = self.workspace.start(settings)?;
        let hidden = ProgressBar::hidden();
        work(&mut Driver::new(&broker.target, self.workspace.machine(), &hidden))
            .map_err(|error| broker.explain(error))
    }

    fn fetch_scenarios(&self, size: u64) -> Result<Vec<Scenario>> {
        let (load, shown_size) = (self.options.load(Kind::Consume, size), units::size(size));
        self.bar.set_message(format!("writing a backlog in batches of {shown_size}"));
        let (topic, backlog) = self.with_broker(&[], |driver| {
            let topic = driver.create_topics(&load)?;
            driver.fill(&load, &topic).map(|backlog| (topic, backlog))
        })?;
        let mut scenarios = Vec::new();
        for &readers in &self.options.readers {
            let title = format!("fetch {shown_size}, {}", units::plural(readers, "reader"));
            let mut cached = Scenario::new(format!("{title}, cached"), &FETCH_PATHS);
            let mut cold =
                (!self.workspace.on_tmpfs()).then(|| Scenario::new(format!("{title}, cold"), &FETCH_PATHS));
            let load = Load { fixed: Fixed { readers, ..load.fixed }, ..load.clone() };
            for index in turns(FETCH_PATHS.len(), self.options.repeats) {
                self.bar.set_message(format!("{title}: {}", FETCH_PATHS[index]));
                self.with_broker(&[(FETCH_SETTING, FETCH_PATHS[index])], |driver| {
                    // Cold comes first, because pages that the broker has mapped cannot be evicted.
                    if let Some(cold) = &mut cold {
                        let load = Load { cold: true, ..load.clone() };
                        cold.record(index, driver.replay(&load, &topic, &backlog)?)?;
                    }
                    cached.record(index, driver.replay(&load, &topic, &backlog)?)
                })?;
                self.bar.inc(1);
            }
            scenarios.extend([cached].into_iter().chain(cold));
        }
        self.with_broker(&[], |driver| Ok(driver.client.delete_topic(&topic.names[0])?))?;
        Ok(scenarios)
    }

    fn append_scenario(&self, size: u64) -> Result<Scenario> {
        let load = self.options.load(Kind::Produce, size);
        let connections = units::plural(load.fixed.connections, "connection");
        let mut scenario =
            Scenario::new(format!("append {}, {connections}", units::size(size)), &APPEND_PATHS);
        for index in turns(APPEND_PATHS.len(), self.options.repeats) {
            self.bar.set_message(format!("{}: {}", scenario.title, APPEND_PATHS[index]));
            let measured = self
                .with_broker(&[(APPEND_SETTING, APPEND_PATHS[index])], |driver| driver.run(&load, false))?;
            scenario.record(index, measured)?;
            self.bar.inc(1);
        }
        Ok(scenario)
    }
}

pub fn compare_paths(options: &PathsOptions) -> Result<()> {
    let output = Output::choose(options.output.as_ref(), "paths")?;
    super::prepare_process()?;
    let workspace = Workspace::prepare(&options.machine, 1)?;
    options.validate(workspace.machine())?;
    let mut warnings = workspace.warnings.clone();
    if workspace.on_tmpfs() {
        warnings.push("data on a tmpfs cannot be cold, so the cold loads are left out".to_owned());
    }
    let starts = options.sizes.len() * (options.readers.len() * FETCH_PATHS.len() + APPEND_PATHS.len());
    let session =
        Session { options, workspace, bar: progress_bar(starts as u64 * u64::from(options.repeats)) };
    let mut scenarios = Vec::new();
    for &size in &options.sizes {
        scenarios.extend(session.fetch_scenarios(size)?);
    }
    for &size in &options.sizes {
        scenarios.push(session.append_scenario(size)?);
    }
    drop(session);

    warnings.extend(report::paths::warnings(&scenarios));
    let paths = Paths { format_version: FORMAT_VERSION, scenarios, warnings };
    output.publish(&paths, &report::paths::report(&paths), None)
}
