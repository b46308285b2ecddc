//! The console commands: `topics`, `produce`, `consume`, `groups`, `configs`, `cluster`, `users`, `acls`
//! and `log`.
//!
//! This module has their flags, their input and their output. `log` works on files. The others leave the protocol
//! to `client`, so they work against any Kafka broker. Flags and JSON shapes only ever grow: scripts depend on them.

pub mod acls;
pub mod cluster;
pub mod configs;
pub mod consume;
mod flags;
mod format;
pub mod groups;
pub mod import;
mod lines;
pub mod log;
mod output;
pub mod produce;
mod properties;
mod quotas;
mod ranges;
mod reading;
mod reset;
mod sink;
mod time;
pub mod topics;
pub mod users;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use output::{print, print_json, printable, table};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::client;
use crate::storage::LogError;

/// Why a command ended early.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Whoever read the output has had enough, which is no failure.
    #[error("the output is closed")]
    Closed,
    /// The flags make no sense together. Nothing was done.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Client(#[from] client::Error),
    #[error(transparent)]
    Log(#[from] LogError),
}

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

macro_rules! fail {
    ($($message:tt)*) => { return Err($crate::tools::console::Error::Failed(format!($($message)*))) };
}
use fail;

macro_rules! usage {
    ($($message:tt)*) => { return Err($crate::tools::console::Error::Usage(format!($($message)*))) };
}
use usage;

/// Reports the outcome of a command. A mistake in the flags exits with status 2, as clap does.
pub fn exit_code(outcome: Result) -> ExitCode {
    match outcome {
        Ok(()) | Err(Error::Closed) => ExitCode::SUCCESS,
        Err(error) => {
            remark("error", &error.to_string());
            ExitCode::from(if matches!(error, Error::Usage(_)) { 2 } else { 1 })
        }
    }
}

/// The first signal lets the command wind up. A second one ends the process at once.
/// SIGHUP is left alone, or `nohup` would not protect it.
fn stop_on_signals(client: &client::Client) -> Result {
    set_on_signals(&client.stop_flag())
}

fn set_on_signals(flag: &Arc<AtomicBool>) -> Result {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, flag.clone())
            .and_then(|_| signal_hook::flag::register(signal, flag.clone()))
            .or_else(|error| fail!("cannot catch signals: {error}"))?;
    }
    Ok(())
}

pub fn warn(text: &str) {
    remark("warning", text);
}

/// Unlike `eprintln!`, it survives a closed pipe.
fn remark(kind: &str, text: &str) {
    let _ = writeln!(io::stderr(), "{kind}: {}", output::printable(text));
}
