//! The subcommands. This module only wires arguments to the modules that do the work.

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
enum Command {}

/// Runs the command that the process's arguments name, and returns its exit code.
pub fn run() -> ExitCode {
    match Cli::parse().command {}
}
