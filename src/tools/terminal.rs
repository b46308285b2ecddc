//! What the commands tell their user: errors, warnings and progress, with terminal control characters escaped.

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::client;
use crate::storage::LogError;

/// Why a command ended early.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The reader has closed the output, which is no failure.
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
    ($($message:tt)*) => { return Err($crate::tools::terminal::Error::Failed(format!($($message)*))) };
}
pub(super) use fail;

macro_rules! usage {
    ($($message:tt)*) => { return Err($crate::tools::terminal::Error::Usage(format!($($message)*))) };
}
pub(super) use usage;

/// Spells out control characters, and those that turn the direction of text.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// A bar that shows only on a terminal. It redraws seldom, because it may share a CPU with a benchmark.
pub fn progress_bar(length: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{bar:32} {percent:>3}%  {wide_msg}").expect("the template is valid");
    ProgressBar::with_draw_target(Some(length), ProgressDrawTarget::stderr_with_hz(4))
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}

pub fn warn(text: &str) {
    remark("warning", text);
}

/// Unlike `eprintln!`, it survives a closed pipe.
pub fn remark(kind: &str, text: &str) {
    let _ = writeln!(io::stderr(), "{kind}: {}", printable(text));
}
