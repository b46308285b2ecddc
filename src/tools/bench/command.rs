//! The arguments and the exit code of `spool bench`.

use std::process::ExitCode;

use clap::{Args, Subcommand};

use super::Result;
use super::paths::{PathsOptions, compare_paths};
use super::run::{Options, run};
use super::sweep::{SweepOptions, sweep};
use super::versus::{VersusOptions, versus};
use crate::tools::terminal::printable;

/// What shells report for a process that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct BenchArgs {
    #[command(subcommand)]
    suite: Option<Suite>,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Suite {
    /// Compare several brokers, settings or loads, in alternating runs
    Compare(VersusOptions),
    /// Find the highest rate that holds a bound on p99, and plot latency against throughput
    Sweep(SweepOptions),
    /// Compare every fetch path on the same data, and both append paths
    Paths(PathsOptions),
}

impl BenchArgs {
    pub fn run(&self) -> Result {
        match &self.suite {
            Some(Suite::Paths(options)) => compare_paths(options),
            Some(Suite::Compare(options)) => versus(options),
            Some(Suite::Sweep(options)) => sweep(options),
            None => run(&self.options),
        }
    }
}

pub fn exit_code(outcome: Result) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) if super::interrupted() => {
            eprintln!("interrupted");
            ExitCode::from(INTERRUPTED)
        }
        Err(error) => {
            eprintln!("error: {}", Vec::from_iter(error.to_string().lines().map(printable)).join("\n"));
            ExitCode::FAILURE
        }
    }
}
