//! One run from start to end: the broker, the topic, the load, and the result that they give.

use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::ProgressBar;

use super::broker::{self, Target, Workspace};
use super::engine::{self, Backlog, Job, Plan};
use super::host::{self, Process, Segments};
use super::options::{Kind, Load, Machine, Options, shown_value};
use super::result::{self, Counters, RunResult};
use super::summary::{self, Measured};
use super::topic::Topic;
use super::{RESULTS_DIR, Result, fail, print, progress_bar, report, warn};
use crate::client::Client;
use crate::config::choice_name;

const DEFAULT_SPIN: Duration = Duration::from_millis(1);

/// A broker, and the means to put loads on it.
pub struct Driver<'a> {
    pub target: &'a Target,
    pub machine: &'a Machine,
    pub client: Client,
    spin: Duration,
    bar: &'a ProgressBar,
}

impl<'a> Driver<'a> {
    pub fn new(target: &'a Target, machine: &'a Machine, bar: &'a ProgressBar) -> Self {
        let client = Client::new(target.bootstrap.clone(), target.profile.clone(), machine.timeout);
        Self { target, machine, client, spin: Duration::ZERO, bar }
    }

    pub fn create_topic(&mut self, load: &Load) -> Result<Topic> {
        let topic = Topic::create(&mut self.client, self.target, load, self.machine)?;
        topic.no_effect.iter().for_each(|setting| self.bar.suspend(|| warn(&setting.to_string())));
        Ok(topic)
    }

    /// Runs `load` in a topic of its own, which it then deletes whatever happened.
    pub fn run(&mut self, load: &Load) -> Result<Measured> {
        let topic = self.create_topic(load)?;
        let measured = match load.kind {
            Kind::Produce => self.measure(Job::Produce, load, &topic),
            Kind::Transactions => self.measure(Job::Transactions, load, &topic),
            Kind::EndToEnd => self.measure(Job::EndToEnd, load, &topic),
            Kind::Consume => self.fill(load, &topic).and_then(|backlog| self.replay(load, &topic, &backlog)),
        };
        // The run's own broker goes with its directory, and after an error it may not answer.
        let own_broker_failed = self.target.settings.is_some() && measured.is_err();
        if !own_broker_failed && let Some(warning) = topic.delete(&mut self.client) {
            self.bar.suspend(|| warn(&warning));
        }
        measured
    }

    pub fn fill(&mut self, load: &Load, topic: &Topic) -> Result<Backlog> {
        Ok(self.drive(Job::Fill, load, topic)?.backlog)
    }

    pub fn replay(&mut self, load: &Load, topic: &Topic, backlog: &Backlog) -> Result<Measured> {
        if !self.target.log_dirs.is_empty() {
            self.bar.set_message("syncing the backlog");
            let segments = Segments::find(&self.target.log_dirs, &topic.name, load.partitions)?;
            if load.cold { segments.evict() } else { segments.cache() }?;
        }
        self.measure(Job::Replay(backlog), load, topic)
    }

    fn measure(&mut self, job: Job, load: &Load, topic: &Topic) -> Result<Measured> {
        let target = self.target;
        let counters = || target.metrics.as_deref().map(Counters::scrape).transpose();
        let disk_reads = || target.process.and_then(Process::disk_read_bytes);
        let (counters_before, reads_before) = (counters()?, disk_reads());
        let outcome = self.drive(job, load, topic)?;
        let mut broker = summary::describe_broker(target, topic);
        broker.counters = counters()?.zip(counters_before).map(|(after, before)| after.since(&before));
        broker.disk_read_bytes =
            disk_reads().zip(reads_before).map(|(after, before)| after.saturating_sub(before));
        summary::summarize(load, outcome, broker)
    }

    fn drive(&mut self, job: Job, load: &Load, topic: &Topic) -> Result<engine::Outcome> {
        // A backlog's size is known, and was checked against the cap beforehand.
        let capped = load.kind != Kind::Consume;
        let plan = Plan {
            job,
            load,
            target: self.target,
            topic: &topic.name,
            disk_bytes: if capped { self.machine.max_disk / u64::from(load.replicas) } else { u64::MAX / 2 },
            spin: self.spin.as_nanos() as u64,
            timeout: self.machine.timeout,
        };
        engine::drive(&plan, &mut self.client, self.bar)
    }
}

/// `spool bench`. A run that fails its check is still printed and saved, and then returns an error.
pub fn run(options: &Options) -> Result<()> {
    options.load.validate(&options.machine)?;
    let name = options.name.clone().unwrap_or_else(|| default_name(options));
    let output = output_path(options.output.as_ref(), &name, "the histogram log goes beside it as .hlog")?;
    result::make_parent(&output)?;
    super::prepare_process()?;

    let bar = progress_bar(1_000);
    let remote = !options.remote.bootstrap_server.is_empty();
    let mut measured = if remote { on_running_broker(options, &bar) } else { on_own_broker(options, &bar) }?;
    bar.finish_and_clear();
    measured.result.name = name;

    print(&report::run(&measured.result));
    let log = output.with_extension("hlog");
    result::save_json(&output, &measured.result)?;
    result::save(&log, measured.histogram_log()?)?;
    print(&format!("\nsaved {} and {}\n", output.display(), log.display()));
    require_passed(&measured.result)
}

pub fn require_passed(result: &RunResult) -> Result<()> {
    if !result.check.passed() {
        fail!("the broker did not keep what it acknowledged: {}", report::faults(&result.check));
    }
    Ok(())
}

fn on_running_broker(options: &Options, bar: &ProgressBar) -> Result<Measured> {
    let target = Target::remote(&options.remote, &options.machine)?;
    if options.load.cold && target.log_dirs.is_empty() {
        fail!(
            "--cold drops the topic's files from the page cache; run beside the broker, and give --broker-log-dir"
        );
    }
    broker::allowed_cpus(&options.machine)?;
    if let Some(cpus) = &options.machine.load_cpus {
        host::pin(&cpus.0)?;
    }
    let mut driver = Driver::new(&target, &options.machine, bar);
    driver.spin = options.spin.unwrap_or(DEFAULT_SPIN);
    driver.run(&options.load)
}

fn on_own_broker(options: &Options, bar: &ProgressBar) -> Result<Measured> {
    let load = &options.load;
    if load.replicas > 1 {
        fail!(
            "the run's own broker is one node; for --replicas {}, give a cluster as --bootstrap-server",
            load.replicas
        );
    }
    let workspace = Workspace::prepare(&options.machine, load.threads)?;
    load.validate(workspace.machine())?;
    if load.cold && workspace.on_tmpfs() {
        fail!("data on a tmpfs cannot be cold; choose a directory on a disk with --dir");
    }
    bar.set_message("starting a broker");
    let broker = workspace.start(&[])?;
    let mut driver = Driver::new(&broker.target, workspace.machine(), bar);
    driver.spin = options.spin.unwrap_or(if workspace.shares_cpus { Duration::ZERO } else { DEFAULT_SPIN });
    let mut measured = driver.run(load).map_err(|error| broker.explain(error))?;
    measured.result.warnings.extend_from_slice(&workspace.warnings);
    measured.result.warnings.extend(broker.setting_warnings(workspace.machine()));
    Ok(measured)
}

fn default_name(options: &Options) -> String {
    let overrides =
        options.machine.overrides.iter().map(|(key, value)| format!("{key}={}", shown_value(key, value)));
    let name = overrides.collect::<Vec<_>>().join(" ");
    if name.is_empty() { choice_name(options.load.kind) } else { name }
}

/// The path of `--output`, or else one in the results folder that no earlier run has taken.
pub fn output_path(given: Option<&PathBuf>, name: &str, beside: &str) -> Result<PathBuf> {
    if let Some(path) = given {
        if path.extension().is_none_or(|extension| extension != "json") {
            fail!("--output must end in .json, since {beside}");
        }
        return Ok(path.clone());
    }
    let safe: String =
        name.chars().take(60).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    let now = jiff::Timestamp::now().as_second();
    let mut paths = (now..).map(|second| Path::new(RESULTS_DIR).join(format!("{safe}-{second}.json")));
    Ok(paths.find(|path| !path.exists()).expect("the range has no end"))
}
