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
mod import;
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

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use output::{print, print_json, table};
use signal_hook::consts::{SIGINT, SIGTERM};

pub(super) use super::terminal::{Error, Result, fail, printable, remark, usage, warn};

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

/// The first signal sets `flag`, so that the command can finish cleanly. A second one ends the process at once.
/// SIGHUP is left alone, or `nohup` would not protect it.
fn stop_on_signals(flag: &Arc<AtomicBool>) -> Result {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, flag.clone())
            .and_then(|_| signal_hook::flag::register(signal, flag.clone()))
            .or_else(|error| fail!("cannot catch signals: {error}"))?;
    }
    Ok(())
}
