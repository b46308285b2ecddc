//! `spool tune`: what the host needs for a broker, and the changes that give it that.
//!
//! The checks only read, and see the machine only through a [`Host`], so a made-up tree can stand in for it.
//! Nothing is written to the kernel before its old value is on disk.

mod broker;
mod changes;
mod checks;
mod finding;
mod host;
mod record;

use std::path::PathBuf;

use crate::tools::console::{Result, fail, print, print_json};
use crate::tools::serve::ServeArgs;
use broker::Broker;
use finding::{Finding, Status};
use host::Host;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Report what would slow or stop a broker with these settings, with the reason and the remedy
    Check(CheckOptions),
    /// Show the changes to /proc and /sys that fix the warnings, ask, record the old values, and make them
    Apply(ApplyOptions),
    /// Restore the values from before the first apply
    Revert {
        #[command(flatten)]
        place: Place,
        /// Do not ask about values that something else has changed since
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(clap::Args)]
pub struct Place {
    /// The folder that has the host's proc, sys and var
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
}

#[derive(clap::Args)]
struct Subject {
    #[command(flatten)]
    settings: ServeArgs,
    /// A running broker, whose limits and CPUs count in place of this command's own
    #[arg(long)]
    pid: Option<u32>,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
pub struct CheckOptions {
    #[command(flatten)]
    subject: Subject,
    /// Exit with 1 on a warning too
    #[arg(long)]
    strict: bool,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ApplyOptions {
    #[command(flatten)]
    subject: Subject,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Only show the changes
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Leave these checks' settings alone
    #[arg(long, value_name = "CHECK", value_delimiter = ',', value_parser = checks::ALL.map(|(name, _)| name))]
    skip: Vec<String>,
}

pub fn run(command: &Command) -> Result {
    match command {
        Command::Check(options) => check(options),
        Command::Apply(options) => apply(options),
        Command::Revert { place, yes } => changes::revert(&Host::at(&place.root)?, *yes),
    }
}

fn run_checks(subject: &Subject) -> Result<(Host, Vec<(&'static str, Finding)>)> {
    let settings = subject.settings.load_and_warn()?;
    let host = Host::at(&subject.place.root)?;
    let broker = Broker::find(&host, subject.pid, &settings)?;
    let run =
        |(name, check): (_, checks::Check)| check(&host, &broker).into_iter().map(move |found| (name, found));
    let findings = checks::ALL.into_iter().flat_map(run).collect();
    Ok((host, findings))
}

fn check(options: &CheckOptions) -> Result {
    let (_, findings) = run_checks(&options.subject)?;
    let shown = match options.json {
        true => print_json(&finding::json(&findings)),
        false => print(finding::text(&findings)),
    };
    let has = |status| findings.iter().any(|(_, finding)| finding.status == status);
    if has(Status::Fail) {
        fail!("a broker cannot run here until the failures are mended");
    }
    if options.strict && has(Status::Warn) {
        fail!("there are warnings, and --strict allows none");
    }
    shown
}

fn apply(options: &ApplyOptions) -> Result {
    let (host, mut findings) = run_checks(&options.subject)?;
    findings.retain(|(name, _)| !options.skip.iter().any(|skipped| skipped == name));
    changes::apply(&host, &findings, options)
}
