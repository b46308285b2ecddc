//! The arguments and the exit code of `spool bench`.

use std::process::ExitCode;

use clap::{Args, Subcommand};

use super::Result;
use super::options::Options;
use super::paths::{PathsOptions, compare_paths};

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
    /// Compare every fetch path on the same data, and both append paths
    Paths(PathsOptions),
}

impl BenchArgs {
    pub fn run(&self) -> Result {
        match &self.suite {
            Some(Suite::Paths(options)) => compare_paths(options),
            None => super::run::run(&self.options),
        }
    }
}

pub fn exit_code(outcome: Result) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) if super::interrupted() => ExitCode::from(INTERRUPTED),
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
