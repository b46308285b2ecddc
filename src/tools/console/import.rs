//! `spool log import`.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::ProgressBar;
use serde::Serialize;

use super::{Result, fail, output, remark, warn};
use crate::config::Settings;
use crate::tools::bench::units;
use crate::tools::import::{self, Observer, Report};
use crate::tools::serve::ServeArgs;
use crate::tools::terminal::progress_bar;

/// How often a line of progress is written where there is no terminal.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
/// The most warnings that the JSON has. Further ones are only printed.
const KEPT_WARNINGS: usize = 1000;

#[derive(Args)]
pub struct Options {
    /// The new directories, which must be empty or absent [default: log.dirs of the settings]
    #[arg(long, value_name = "DIR,...")]
    to: Option<String>,
    /// The settings that spool will be started with, best Kafka's own: for node.id, the authorizer and retention
    #[arg(long, value_name = "server.properties")]
    config: Option<PathBuf>,
    /// A setting that takes the place of the file's. May be repeated
    #[arg(long = "override", value_name = "key=value")]
    overrides: Vec<String>,
    #[command(flatten)]
    import: import::Options,
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default)]
struct Seen {
    /// How many are copied, and the total.
    bytes: (u64, u64),
    partitions: (usize, usize),
    last_line: Option<Instant>,
    warnings: Vec<String>,
    warning_count: usize,
}

struct Progress {
    bar: ProgressBar,
    seen: Mutex<Seen>,
    is_stopping: Arc<AtomicBool>,
}

impl Progress {
    fn seen(&self) -> std::sync::MutexGuard<'_, Seen> {
        self.seen.lock().expect("nothing panics while it holds the lock")
    }
}

impl Observer for Progress {
    fn warn(&self, text: &str) {
        let mut seen = self.seen();
        self.bar.suspend(|| warn(text));
        seen.warning_count += 1;
        if seen.warnings.len() < KEPT_WARNINGS {
            seen.warnings.push(text.to_owned());
        }
    }

    fn begin(&self, bytes: u64, partitions: usize) {
        let mut seen = self.seen();
        (seen.bytes.1, seen.partitions.1) = (bytes, partitions);
        drop(seen);
        self.bar.set_length(bytes.max(1));
        self.advance(0, 0);
    }

    fn advance(&self, bytes: u64, partitions: usize) {
        let mut seen = self.seen();
        seen.bytes.0 += bytes;
        seen.partitions.0 += partitions;
        let ((copied, total), (done, count)) = (seen.bytes, seen.partitions);
        let text = format!("{} of {}, {done} of {count} partitions", units::size(copied), units::size(total));
        if self.bar.is_hidden() && seen.last_line.is_none_or(|at| at.elapsed() >= LINE_INTERVAL) {
            remark("copied", &text);
            seen.last_line = Some(Instant::now());
        }
        self.bar.set_position(copied);
        self.bar.set_message(text);
    }

    fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }
}

pub fn run(options: &Options) -> Result {
    let targets = options.to.iter().map(|dirs| format!("log.dirs={dirs}"));
    let overrides = options.overrides.iter().cloned().chain(targets).collect();
    let settings = &ServeArgs { file: options.config.clone(), overrides }.load_and_warn()?;
    // A file that is valid only with its overrides has no known log.dirs, so it does not count as Kafka's.
    let dirs_in_file = options.config.clone().map(|file| {
        let alone = ServeArgs { file: Some(file), overrides: Vec::new() }.load();
        alone.map_or(Vec::new(), |(settings, _)| settings.log_dirs)
    });
    let progress = Progress { bar: progress_bar(1), seen: Mutex::default(), is_stopping: Arc::default() };
    super::stop_on_signals(&progress.is_stopping)?;
    let outcome = import::run(&options.import, settings, dirs_in_file.as_deref(), &progress);
    progress.bar.finish_and_clear();
    let report = outcome.or_else(|error| fail!("nothing was imported: {error}"))?;
    let seen = progress.seen();
    if options.json {
        #[derive(Serialize)]
        struct Outcome<'a> {
            #[serde(flatten)]
            report: &'a Report,
            warnings: &'a [String],
        }
        return output::print_json(&Outcome { report: &report, warnings: &seen.warnings });
    }
    let lines = summary(&report, settings, seen.warning_count);
    output::print(output::list(lines.iter().map(String::as_str)))
}

fn summary(report: &Report, settings: &Settings, warnings: usize) -> Vec<String> {
    let Report { cluster_id, topics, partitions, records, bytes, broker_settings, access } = report;
    let dirs = output::joined(settings.log_dirs.iter().map(|dir| dir.display()));
    let mut lines = vec![
        format!(
            "Imported cluster {cluster_id}. Start spool with node.id={} and log.dirs={dirs}",
            settings.node_id
        ),
        format!(
            "topics: {topics}  partitions: {partitions}  records: {records}  size: {}",
            units::size(*bytes)
        ),
        format!(
            "users: {}  ACLs: {}  quotas: {}  warnings: {warnings}",
            access.users, access.acls, access.quotas
        ),
    ];
    let changed = broker_settings.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>();
    if !changed.is_empty() {
        lines.push(format!("Kafka's changed settings come before those of the file: {}", changed.join(" ")));
    }
    lines
}
