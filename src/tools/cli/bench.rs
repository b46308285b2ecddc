//! `spool bench` and `spool compare`.

use std::process::ExitCode;

use clap::{Args, Subcommand};

use crate::tools::{bench, terminal};

/// What shells report for a process that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct BenchArgs {
    #[command(subcommand)]
    suite: Option<Suite>,
    #[command(flatten)]
    options: bench::Options,
}

#[derive(Subcommand)]
enum Suite {
    /// Compare every fetch path on the same data, and both append paths
    Paths(bench::PathsOptions),
}

pub fn run(args: &BenchArgs) -> ExitCode {
    exit_code(match &args.suite {
        Some(Suite::Paths(options)) => bench::compare_paths(options),
        None => bench::run(&args.options),
    })
}

pub fn exit_code(outcome: terminal::Result) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) if bench::interrupted() => ExitCode::from(INTERRUPTED),
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
