//! The load generator and its reports: `spool bench` with `compare`, `sweep` and `paths`, and `spool compare`.
//!
//! `docs/load-generator.md` describes the loads, the method and the result format.

mod broker;
mod command;
mod compare;
mod contenders;
mod counters;
mod engine;
mod host;
mod load;
mod noise;
mod options;
mod paths;
mod report;
mod result;
mod run;
mod saved;
mod spread;
mod summary;
mod sweep;
mod topics;
mod trust;
pub mod units;
mod versus;

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub use self::command::{BenchArgs, exit_code};
pub use self::compare::{CompareOptions, compare};
use super::terminal::{Error, Result, fail, progress_bar, warn};
use crate::client;
use crate::protocol::wire::Malformed;

impl From<Malformed> for Error {
    fn from(error: Malformed) -> Self {
        Self::Failed(format!("the broker sent a malformed reply: {error}"))
    }
}

trait Context<T> {
    /// Puts what was being done in front of an error.
    fn context(self, doing: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, doing: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|error| Error::Failed(format!("{}: {error}", doing())))
    }
}

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Whether a signal asked the run to stop. Any error after that is only its consequence.
fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

fn check_interrupt() -> Result<()> {
    if interrupted() { fail!("interrupted") } else { Ok(()) }
}

/// Raises the descriptor limit, and turns signals into errors, so that a run cleans up after them too.
fn prepare_process() -> Result<()> {
    // Many connections need more than the usual 1,024 descriptors. If this fails and it matters, connecting says so.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let failed = || "cannot catch signals".to_owned();
    // A second Ctrl-C is for a clean-up that hangs on a broker.
    signal_hook::flag::register_conditional_default(SIGINT, Arc::clone(&INTERRUPTED)).context(failed)?;
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED)).context(failed)?;
    }
    Ok(())
}

/// Repeats `call` while its errors are of a kind that an election or a restart explains.
fn retry<T>(
    target: &broker::Target,
    timeout: Duration,
    mut call: impl FnMut() -> Result<T, client::Error>,
) -> Result<T> {
    let deadline = Instant::now() + timeout;
    loop {
        check_interrupt()?;
        target.check_alive()?;
        match call() {
            Err(error) if error.is_transient() && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(20));
            }
            outcome => return Ok(outcome?),
        }
    }
}

/// Unlike `print!`, it survives a closed pipe, so that the results are still saved.
fn print(text: &str) {
    let _ = io::stdout().write_all(text.as_bytes());
}
