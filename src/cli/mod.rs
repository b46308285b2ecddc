//! The subcommands. This module only wires arguments to the modules that do the work.

mod bench;
mod serve;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A thread-per-core, io_uring message broker that speaks the Apache Kafka protocol.
#[derive(Parser)]
#[command(name = "spool", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a broker until SIGTERM or Ctrl-C
    Serve(serve::ServeArgs),
    /// Put a load on a broker of its own, or on any Kafka broker, and measure it
    Bench(Box<bench::BenchArgs>),
    /// Show saved results side by side, and plot them
    Compare(crate::bench::CompareOptions),
}

/// Runs the command that the process's arguments name, and returns its exit code.
pub fn run() -> ExitCode {
    match Cli::parse().command {
        Command::Serve(args) => match serve::run(&args) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                eprintln!("error: {error}");
                ExitCode::FAILURE
            }
        },
        Command::Bench(args) => bench::run(&args),
        Command::Compare(options) => bench::exit_code(crate::bench::compare(&options)),
    }
}
