//! What `spool bench compare` and `spool bench sweep` set side by side: brokers, settings and variants of a load.

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use clap::{ArgMatches, Args, Command, FromArgMatches};
use indicatif::ProgressBar;

use super::load::{self, Load, LoadFlags, from_one_to};
use super::options::{MAX_PID, Machine, Remote, shown_value};
use super::result::RunResult;
use super::run::run_once;
use super::units::parse_setting;
use super::{Error, Result, broker, fail};

const MAX_CONTENDERS: usize = 16;
/// In place of an address, for a broker that each run starts.
const OWN: &str = "own";
/// A running broker deletes the last run's topics in the background.
const SETTLE_TIME: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(next_help_heading = "What to set side by side")]
struct Flags {
    /// Try each of these values of a broker setting or of a flag of the load, such as spool.fetch.path=copy,sendfile
    /// or acks=1,all; may be repeated, for every combination
    #[arg(long, value_name = "KEY=VALUE,VALUE", value_parser = parse_setting)]
    vary: Vec<(String, String)>,
    /// A broker or cluster that is already running, or `own` for one that each run starts; may be repeated, once for
    /// each. The --broker-* flags apply to the one before them [default: own]
    #[arg(long, short, value_name = "[NAME=]HOST:PORT")]
    bootstrap_server: Vec<String>,
    /// Its process on this machine, or one for each node, to measure their CPU, memory and disk reads
    #[arg(long, value_name = "PID", value_delimiter = ',', requires = "bootstrap_server")]
    #[arg(value_parser = from_one_to(MAX_PID))]
    broker_pid: Vec<u32>,
    /// Its data directory on this machine, which --cold needs; may be repeated
    #[arg(long, value_name = "DIR", requires = "bootstrap_server")]
    broker_log_dir: Vec<PathBuf>,
    /// Its spool.metrics.listener, to record which paths carried the bytes
    #[arg(long, value_name = "HOST:PORT", requires = "bootstrap_server")]
    broker_metrics: Vec<String>,
}

/// [`Flags`], with each `--broker-*` flag given to its broker.
pub struct ContenderFlags {
    vary: Vec<(String, String)>,
    /// With their names. There is at least one.
    brokers: Vec<(String, Remote)>,
}

impl Args for ContenderFlags {
    fn augment_args(command: Command) -> Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Flags::augment_args_for_update(command)
    }
}

impl FromArgMatches for ContenderFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Flags::from_arg_matches(matches)?;
        if flags.bootstrap_server.is_empty() {
            flags.bootstrap_server.push(OWN.to_owned());
        }
        let brokers = flags.bootstrap_server.iter().map(|given| {
            let (name, addresses) =
                given.rsplit_once('=').unwrap_or((if given == OWN { "spool" } else { given }, given));
            let addresses = addresses.split(',').filter(|_| addresses != OWN);
            (
                name.to_owned(),
                Remote { bootstrap_server: addresses.map(str::to_owned).collect(), ..Remote::default() },
            )
        });
        let mut brokers: Vec<(String, Remote)> = brokers.collect();
        let starts: Vec<usize> = matches.indices_of("bootstrap_server").into_iter().flatten().collect();
        let owners = |id| {
            let indices = matches.indices_of(id).into_iter().flatten();
            indices.map(|index| starts.partition_point(|start| *start < index).saturating_sub(1))
        };
        owners("broker_pid").zip(flags.broker_pid).for_each(|(at, pid)| brokers[at].1.broker_pid.push(pid));
        owners("broker_log_dir")
            .zip(flags.broker_log_dir)
            .for_each(|(at, dir)| brokers[at].1.broker_log_dir.push(dir));
        owners("broker_metrics")
            .zip(flags.broker_metrics)
            .for_each(|(at, it)| brokers[at].1.broker_metrics = Some(it));
        Ok(Self { vary: flags.vary, brokers })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

pub struct Contender {
    /// What sets it apart from the others.
    pub name: String,
    pub load: Load,
    machine: Machine,
    remote: Remote,
    /// The keys of `--vary`.
    varied: Vec<String>,
}

#[derive(Clone)]
struct Variant {
    name: Vec<String>,
    load: LoadFlags,
    machine: Machine,
    remote: Remote,
}

impl ContenderFlags {
    /// Every combination of a broker and the values of `--vary`. A broker's setting varies only the run's own.
    pub fn resolve(&self, load: &LoadFlags, machine: &Machine) -> Result<Vec<Contender>> {
        let is_own = |remote: &Remote| remote.bootstrap_server.is_empty();
        let has_own = self.brokers.iter().any(|(_, remote)| is_own(remote));
        if !has_own
            && (machine.dir.is_some() || !machine.overrides.is_empty() || machine.broker_cpus.is_some())
        {
            fail!(
                "--dir, --override and --broker-cpus are for a broker of the run's own; drop them, or add -b own"
            );
        }
        let mut variants = Vec::new();
        for (name, remote) in &self.brokers {
            if !is_own(remote) {
                broker::Target::remote(remote, machine)?;
            } else if !remote.broker_pid.is_empty()
                || !remote.broker_log_dir.is_empty()
                || remote.broker_metrics.is_some()
            {
                fail!("-b own needs no --broker-* flag; put each after the -b that it belongs to");
            }
            let name =
                if self.brokers.len() > 1 || self.vary.is_empty() { vec![name.clone()] } else { Vec::new() };
            variants.push(Variant {
                name,
                load: load.clone(),
                machine: machine.clone(),
                remote: remote.clone(),
            });
        }
        for (key, values) in &self.vary {
            let is_flag = load::is_flag(key);
            if !is_flag && !key.contains('.') {
                fail!("--vary takes a broker setting or a flag of the load, and {key} is neither");
            } else if !is_flag && !has_own {
                fail!(
                    "a running broker keeps its {key}; for a topic's, write --vary topic-config={key}=A,{key}=B"
                );
            } else if !values.contains(',') {
                fail!("--vary {key} needs two values or more, with commas between them");
            }
            for variant in std::mem::take(&mut variants) {
                if !is_flag && !is_own(&variant.remote) {
                    variants.push(variant);
                    continue;
                }
                for value in values.split(',').map(str::trim) {
                    let mut variant = variant.clone();
                    if is_flag {
                        variant.load = variant.load.with(key, value)?;
                    } else {
                        variant.machine.overrides.push((key.clone(), value.to_owned()));
                    }
                    let shown = if is_flag { value } else { shown_value(key, value) };
                    variant.name.push(if key == "topic-config" {
                        value.to_owned()
                    } else {
                        format!("{key}={shown}")
                    });
                    variants.push(variant);
                }
            }
            if variants.len() > MAX_CONTENDERS {
                fail!("these flags make over {MAX_CONTENDERS} combinations; vary less at a time");
            }
        }
        let contenders = variants.into_iter().map(|Variant { name, load, machine, remote }| {
            Ok(Contender {
                name: name.join(" "),
                load: load.resolve(&machine)?.load,
                machine,
                remote,
                varied: self.vary.iter().map(|(key, _)| key.clone()).collect(),
            })
        });
        contenders.collect()
    }
}

impl Contender {
    /// `load` is its own, or that at another rate.
    pub fn run(&self, load: &Load, bar: &ProgressBar) -> Result<RunResult> {
        let measured = run_once(load, &self.machine, &self.remote, bar);
        let result = measured.map_err(|error| Error::Failed(format!("{}: {error}", self.name)))?.result;
        let said = result.warnings.iter().filter(|warning| warning.starts_with(broker::BROKER_SAYS));
        for (warning, key) in said.flat_map(|warning| self.varied.iter().map(move |key| (warning, key))) {
            if key.contains('.') && warning.contains(key) && warning.contains("ignored") {
                fail!(
                    "--vary {key} would change nothing, and a client's setting is a flag such as linger; {warning}"
                );
            }
        }
        if !self.remote.bootstrap_server.is_empty() {
            thread::sleep(SETTLE_TIME.min(Duration::from_secs_f64(load.duration_seconds)));
        }
        Ok(RunResult { name: self.name.clone(), ..result })
    }
}
