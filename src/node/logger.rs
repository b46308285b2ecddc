//! The broker's log, on standard error: one line for each event, whatever text a client put in it.
//!
//! A shard never waits for the terminal: its lines go through a bounded queue. Events with the target
//! `spool::repeated`, which clients or a failing disk can cause without end, are rate-limited.

use std::cell::Cell;
use std::fmt::{self, Write as _};
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, bounded};
use tracing::{Event, Level, Metadata, Subscriber, field, span};

use super::NodeError;
use crate::runtime::wall_clock_ms;

const QUEUED_LINES: usize = 1024;
const MAX_MESSAGE_BYTES: usize = 4096;
/// So many repeated events of each level are written in each window.
const REPEATS: u64 = 20;
const REPEAT_WINDOW_MS: i64 = 5000;

enum Queued {
    Line(String),
    /// Dropped when the lines before it are written.
    Marker(#[expect(dead_code, reason = "only its drop matters")] Sender<()>),
}

static QUEUE: LazyLock<(Sender<Queued>, Receiver<Queued>)> = LazyLock::new(|| bounded(QUEUED_LINES));

thread_local! {
    static MAY_BLOCK: Cell<bool> = const { Cell::new(true) };
}

/// Makes this the destination of `tracing`'s macros.
pub fn install() {
    let _ = tracing::subscriber::set_global_default(Logger::default());
}

pub(super) fn never_block_this_thread() {
    MAY_BLOCK.set(false);
}

pub(super) struct Relay;

/// Starts the thread that writes the shards' lines.
pub(super) fn start_relay() -> Result<Relay, NodeError> {
    super::spawn("logger", || {
        for queued in &QUEUE.1 {
            if let Queued::Line(line) = queued {
                write_line(&line);
            }
        }
    })?;
    Ok(Relay)
}

impl Relay {
    /// Waits a little for the queued lines to be written.
    pub fn flush(self) {
        let (marker, dropped) = bounded(0);
        if QUEUE.0.try_send(Queued::Marker(marker)).is_ok() {
            let _ = dropped.recv_timeout(Duration::from_secs(1));
        }
    }
}

fn write_line(line: &str) {
    let _ = std::io::stderr().write_all(line.as_bytes());
}

#[derive(Default)]
struct Logger {
    window: AtomicI64,
    /// Of information, warnings and errors, so that the lesser never crowd out the graver.
    repeats: [AtomicU64; 3],
    left_out: AtomicU64,
}

impl Logger {
    fn admits_repeat(&self, level: Level, now: i64) -> bool {
        if self.window.swap(now / REPEAT_WINDOW_MS, Relaxed) != now / REPEAT_WINDOW_MS {
            self.repeats.iter().for_each(|count| count.store(0, Relaxed));
        }
        let gravity = usize::from(level <= Level::WARN) + usize::from(level == Level::ERROR);
        self.repeats[gravity].fetch_add(1, Relaxed) < REPEATS
    }
}

impl Subscriber for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && metadata.target().starts_with("spool") && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event) {
        let now = wall_clock_ms();
        if event.metadata().target() == "spool::repeated"
            && !self.admits_repeat(*event.metadata().level(), now)
        {
            self.left_out.fetch_add(1, Relaxed);
            return;
        }
        let mut message = String::new();
        event.record(&mut |_: &field::Field, value: &dyn fmt::Debug| {
            let _ = write!(message, "{value:?}");
        });
        let mut line = format_line(now, *event.metadata().level(), &message);
        let left_out = self.left_out.swap(0, Relaxed);
        if left_out > 0 {
            line.insert_str(
                0,
                &format_line(now, Level::WARN, &format!("left out {left_out} lines that came too fast")),
            );
        }
        if MAY_BLOCK.get() {
            write_line(&line);
        } else if QUEUE.0.try_send(Queued::Line(line)).is_err() {
            self.left_out.fetch_add(left_out + 1, Relaxed);
        }
    }

    // Spans are never enabled.
    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

fn format_line(now: i64, level: Level, message: &str) -> String {
    let time = humantime::format_rfc3339_millis(std::time::UNIX_EPOCH + Duration::from_millis(now as u64));
    let mut line = format!("{time} {:<5} ", level.as_str());
    for character in crate::protocol::excerpt(message, MAX_MESSAGE_BYTES).chars() {
        if character.is_control() { line.extend(character.escape_default()) } else { line.push(character) }
    }
    line + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_stays_one_line_of_text() {
        let line = format_line(86_400_005, Level::WARN, "é\nERROR \x1b[2J");
        assert_eq!(line, "1970-01-02T00:00:00.005Z WARN  é\\nERROR \\u{1b}[2J\n");
    }

    #[test]
    fn repeats_are_limited_in_each_window() {
        let logger = Logger::default();
        for now in [REPEAT_WINDOW_MS, 2 * REPEAT_WINDOW_MS] {
            for level in [Level::INFO, Level::WARN, Level::ERROR] {
                assert_eq!((0..100).filter(|_| logger.admits_repeat(level, now)).count() as u64, REPEATS);
            }
        }
    }
}
