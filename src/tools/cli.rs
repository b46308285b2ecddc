//! The subcommands. This module only wires arguments to the modules that do the work.

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use super::{bench, console, serve, tune};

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
    /// Create, list, describe, alter and delete topics
    Topics(console::topics::Options),
    /// Write each line of standard input to a topic, as a record
    Produce(console::produce::Options),
    /// Print the records of a topic, alone or in a consumer group
    Consume(console::consume::Options),
    /// List, describe and delete consumer groups, and reset their offsets
    Groups(console::groups::Options),
    /// Show and change the settings of topics and brokers, and quotas
    Configs(console::configs::Options),
    /// Show the state of a cluster, change its voters, and move replicas
    Cluster(console::cluster::Options),
    /// List, create and delete SCRAM users, and set their passwords
    Users(console::users::Options),
    /// List, add and remove ACLs
    Acls(console::acls::Options),
    /// Read and check log files, or import Kafka's, without a broker
    #[command(subcommand)]
    Log(console::log::Command),
    /// Check the host for a broker, tune its kernel, and undo that
    #[command(subcommand)]
    Tune(tune::Command),
    /// Put a load on a broker of its own, or on any Kafka broker, and measure it
    Bench(Box<bench::BenchArgs>),
    /// Show saved results side by side, and plot them
    Compare(bench::CompareOptions),
    /// Print the script that completes spool's commands and flags in a shell
    Completions { shell: Shell },
}

/// Runs the command that the process's arguments name, and returns its exit code.
pub fn run() -> ExitCode {
    match Cli::parse().command {
        Command::Serve(args) => match serve::run(&args) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                crate::node::logger::log_fatal(&error);
                ExitCode::FAILURE
            }
        },
        Command::Topics(options) => console::exit_code(console::topics::run(&options)),
        Command::Produce(options) => console::exit_code(console::produce::run(&options)),
        Command::Consume(options) => console::exit_code(console::consume::run(&options)),
        Command::Groups(options) => console::exit_code(console::groups::run(&options)),
        Command::Configs(options) => console::exit_code(console::configs::run(&options)),
        Command::Cluster(options) => console::exit_code(console::cluster::run(&options)),
        Command::Users(options) => console::exit_code(console::users::run(&options)),
        Command::Acls(options) => console::exit_code(console::acls::run(&options)),
        Command::Log(command) => console::exit_code(console::log::run(&command)),
        Command::Completions { shell } => {
            // The generator panics if its writer fails, as a closed pipe does.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "spool", &mut script);
            console::exit_code(console::print(script))
        }
        Command::Tune(command) => console::exit_code(tune::run(&command)),
        Command::Bench(args) => bench::exit_code(args.run()),
        Command::Compare(options) => bench::exit_code(bench::compare(&options)),
    }
}
