//! The load generator and its reports: `spool bench`, `spool bench paths` and `spool compare`.
//!
//! `docs/load-generator.md` describes the loads, the method and the result format.

mod broker;
mod compare;
mod counters;
mod engine;
mod host;
mod options;
mod paths;
mod report;
mod result;
mod run;
mod summary;
mod topic;
pub mod units;

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub use self::compare::{CompareOptions, compare};
pub use self::options::Options;
pub use self::paths::{PathsOptions, compare_paths};
pub use self::run::run;
use crate::client;
use crate::protocol::wire::Malformed;

/// Where results go unless a flag says otherwise.
const RESULTS_DIR: &str = "spool-results";

/// Why a command ended, in words for its user. Nothing here recovers from one.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

type Result<T, E = Error> = std::result::Result<T, E>;

impl From<client::Error> for Error {
    fn from(error: client::Error) -> Self {
        Self(error.to_string())
    }
}

impl From<Malformed> for Error {
    fn from(error: Malformed) -> Self {
        Self(format!("the broker sent a malformed reply: {error}"))
    }
}

macro_rules! fail {
    ($($message:tt)*) => { return Err($crate::tools::bench::Error(format!($($message)*))) };
}
use fail;

trait Context<T> {
    /// Puts what was being done in front of an error.
    fn context(self, doing: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, doing: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|error| Error(format!("{}: {error}", doing())))
    }
}

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Whether a signal asked the run to stop. Any error after that is only its consequence.
pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

fn check_interrupt() -> Result<()> {
    if interrupted() { fail!("interrupted") } else { Ok(()) }
}

/// From here on a signal becomes an error, so that it takes the same way out, past every clean-up.
fn prepare_process() -> Result<()> {
    host::raise_descriptor_limit();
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

/// It shows only on a terminal, and redraws seldom because it may share a CPU with the load.
pub fn progress_bar(length: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{bar:32} {percent:>3}%  {wide_msg}").expect("the template is valid");
    ProgressBar::with_draw_target(Some(length), ProgressDrawTarget::stderr_with_hz(4))
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}

/// Unlike `print!`, it survives a closed pipe, so that the results are still saved.
fn print(text: &str) {
    let _ = io::stdout().write_all(text.as_bytes());
}

fn warn(text: &str) {
    let _ = writeln!(io::stderr(), "warning: {text}");
}
