//! One run from start to end: the broker, the topics, the load, and the result that they give.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use indicatif::ProgressBar;

use super::broker::{self, Target, Workspace};
use super::engine::{self, Job, Plan, Written};
use super::host::{self, Process, Segments};
use super::load::{Kind, Load, LoadFlags, Resolved};
use super::options::{Machine, Remote, shown_value};
use super::result::{Counters, RunResult};
use super::saved::Output;
use super::summary::{self, Measured};
use super::topics::Topics;
use super::{Result, fail, progress_bar, report, warn};
use crate::client::Client;
use crate::config::choice_name;

const DEFAULT_SPIN: Duration = Duration::from_millis(1);

#[derive(Args)]
pub struct Options {
    /// What to call the run in tables and plots [default: its overrides, or the load]
    #[arg(long)]
    name: Option<String>,
    /// Where to save the result; the page and the histogram log go beside it [default: in spool-results/]
    #[arg(long, short, value_name = "FILE.json")]
    output: Option<PathBuf>,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    remote: Remote,
}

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
        Self { target, machine, client, spin: machine.spin.unwrap_or(DEFAULT_SPIN), bar }
    }

    /// After an error it leaves none.
    pub fn create_topics(&mut self, load: &Load) -> Result<Topics> {
        self.bar.set_message("making the topics");
        let mut topics = Topics::new(load, self.machine);
        let no_effect = topics.create(&mut self.client, self.target, load, self.machine);
        if no_effect.is_err() && self.target.settings.is_none() {
            self.delete(&topics);
        }
        no_effect?.iter().for_each(|setting| self.bar.suspend(|| warn(&setting.to_string())));
        Ok(topics)
    }

    fn delete(&mut self, topics: &Topics) {
        self.bar.set_message("deleting the topics");
        topics.delete(&mut self.client).iter().for_each(|warning| self.bar.suspend(|| warn(warning)));
    }

    /// Runs `load` in topics of its own. Unless it is to `keep` them, it then deletes them whatever happened.
    pub fn run(&mut self, load: &Load, keep: bool) -> Result<Measured> {
        let topics = self.create_topics(load)?;
        let mut measured = match load.kind {
            Kind::Produce => self.measure(Job::Produce, load, &topics),
            Kind::Transactions => self.measure(Job::Transactions, load, &topics),
            Kind::Commits => self.measure(Job::Commits, load, &topics),
            Kind::EndToEnd | Kind::Backlog => self.measure(Job::EndToEnd, load, &topics),
            Kind::Consume => {
                self.fill(load, &topics).and_then(|written| self.replay(load, &topics, &written))
            }
        };
        if let Ok(measured) = &mut measured {
            measured.result.broker.kept_topics = keep.then(|| topics.names.clone());
        }
        // The run's own broker goes with its directory, and after an error it may not answer.
        let own_broker_failed = self.target.settings.is_some() && measured.is_err();
        if !own_broker_failed && !keep {
            self.delete(&topics);
        }
        measured
    }

    pub fn fill(&mut self, load: &Load, topics: &Topics) -> Result<Written> {
        Ok(self.drive(Job::Fill, load, topics)?.written)
    }

    pub fn replay(&mut self, load: &Load, topics: &Topics, written: &Written) -> Result<Measured> {
        if !self.target.log_dirs.is_empty() {
            self.bar.set_message("syncing the backlog");
            let segments = Segments::find(&self.target.log_dirs, &topics.names, load.partitions)?;
            if load.cold { segments.evict() } else { segments.cache() }?;
        }
        self.measure(Job::Replay(written), load, topics)
    }

    fn measure(&mut self, job: Job, load: &Load, topics: &Topics) -> Result<Measured> {
        let target = self.target;
        let counters = || target.metrics.as_deref().map(Counters::scrape).transpose();
        let disk_reads = || target.total(Process::disk_read_bytes);
        let (counters_before, reads_before) = (counters()?, disk_reads());
        let outcome = self.drive(job, load, topics)?;
        let mut broker = summary::describe_broker(target, topics);
        broker.counters = counters()?.zip(counters_before).map(|(after, before)| after.since(&before));
        broker.disk_read_bytes =
            disk_reads().zip(reads_before).map(|(after, before)| after.saturating_sub(before));
        summary::summarize(load, outcome, broker)
    }

    fn drive(&mut self, job: Job, load: &Load, topics: &Topics) -> Result<engine::Outcome> {
        // A backlog's size is known, and was checked against the cap beforehand.
        let capped = load.kind != Kind::Consume;
        let plan = Plan {
            job,
            load,
            target: self.target,
            topics,
            disk_bytes: if capped {
                self.machine.disk_cap(load) / u64::from(load.replicas)
            } else {
                u64::MAX / 2
            },
            spin: if load.rate.is_some() { self.spin.as_nanos() as u64 } else { 0 },
            timeout: self.machine.timeout,
        };
        engine::drive(&plan, &mut self.client, self.bar)
    }
}

/// `spool bench`. A run that fails its check is still printed and saved, and then returns an error.
pub fn run(options: &Options) -> Result<()> {
    let Resolved { load, name } = options.load.resolve(&options.machine)?;
    if options.machine.spin.is_some() && load.rate.is_none() {
        fail!("--spin has no effect without a --rate");
    }
    let overrides =
        options.machine.overrides.iter().map(|(key, value)| format!("{key}={}", shown_value(key, value)));
    let overrides = Some(overrides.collect::<Vec<_>>().join(" ")).filter(|text| !text.is_empty());
    let name = options.name.clone().or(overrides).or(name).unwrap_or_else(|| choice_name(load.kind));
    let output = Output::choose(options.output.as_ref(), &name)?;
    super::prepare_process()?;

    let bar = progress_bar(1_000);
    let mut measured = run_once(&load, &options.machine, &options.remote, &bar)?;
    bar.finish_and_clear();
    measured.result.name = name;
    let log = measured.histogram_log()?;
    output.publish(&measured.result, &report::run::report(&measured.result), Some(("hlog", &log)))?;
    require_passed(&measured.result)
}

pub fn require_passed(result: &RunResult) -> Result<()> {
    if !result.check.passed() {
        fail!("the broker did not keep what it acknowledged: {}", report::faults(result));
    }
    Ok(())
}

/// On the broker of `remote`, or on a new one of its own if that names none.
pub fn run_once(load: &Load, machine: &Machine, remote: &Remote, bar: &ProgressBar) -> Result<Measured> {
    if remote.bootstrap_server.is_empty() {
        return on_own_broker(load, machine, bar);
    }
    let target = Target::remote(remote, machine)?;
    if load.cold && target.log_dirs.is_empty() {
        fail!(
            "--cold drops the topic's files from the page cache; run beside the broker, and give --broker-log-dir"
        );
    }
    let allowed = broker::allowed_cpus(machine)?;
    host::pin(machine.load_cpus.as_ref().map_or(&allowed, |cpus| &cpus.0))?;
    let mut machine = machine.clone();
    if machine.max_disk.is_none() && load.origin.is_openmessaging {
        // A broker may not tell, or not to this user.
        let free = Driver::new(&target, &machine, bar).client.least_free_bytes().ok().flatten();
        machine.room = Some(free.map_or(machine.usual_disk(), |free| free / 2));
        load.validate(&machine)?;
    }
    Driver::new(&target, &machine, bar).run(load, remote.keep)
}

fn on_own_broker(load: &Load, machine: &Machine, bar: &ProgressBar) -> Result<Measured> {
    if load.replicas > 1 {
        fail!(
            "the run's own broker is one node; for --replicas {}, give a cluster as --bootstrap-server",
            load.replicas
        );
    }
    let workspace = Workspace::prepare(machine, load.threads)?;
    load.validate(workspace.machine())?;
    if load.cold && workspace.on_tmpfs() {
        fail!("data on a tmpfs cannot be cold; choose a directory on a disk with --dir");
    }
    bar.set_message("starting a broker");
    let broker = workspace.start(&[])?;
    let mut driver = Driver::new(&broker.target, workspace.machine(), bar);
    if workspace.shares_cpus {
        driver.spin = machine.spin.unwrap_or_default();
    }
    let mut measured = driver.run(load, false).map_err(|error| broker.explain(error))?;
    measured.result.warnings.extend_from_slice(&workspace.warnings);
    if measured.result.interruptions.is_some_and(|count| count > 0) {
        measured.result.warnings.extend(broker.last_warning());
    }
    measured.result.warnings.extend(broker.setting_warnings(workspace.machine()));
    Ok(measured)
}
