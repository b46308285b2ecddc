//! The broker's log, on standard error: one line for each event, whatever text a client put in it.
//!
//! A shard never waits for the terminal: its lines go through a bounded queue. An event's target says how
//! often its call site may write, so that a flood of one line never crowds out another:
//!
//! - `spool::repeated`: what clients or a failing disk can cause without end, and all debug lines.
//! - `spool::changes`: a change to a topic, a setting or a replica. These come in large batches.

use std::cell::Cell;
use std::fmt::{self, Write as _};
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, bounded};
use tracing::callsite::Identifier;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, field, span};

use super::NodeError;
use crate::config::LogSettings;
use crate::io::wall_clock_ms;
use crate::protocol::{excerpt, is_unprintable};

const QUEUED_LINES: usize = 1024;
const MAX_MESSAGE_BYTES: usize = 4096;
/// So many lines of one call site are written in each window.
const REPEATS: u64 = 20;
const CHANGES: u64 = 1000;
const WINDOW: Duration = Duration::from_secs(5);
/// More than the source has rate-limited call sites. Any beyond would share the last counter.
const SITES: usize = 256;

enum Queued {
    Line(String),
    /// A call site has begun to leave lines out.
    Excess(Excess),
    /// Dropped when the lines before it are written.
    Marker(#[expect(dead_code, reason = "only its drop matters")] Sender<()>),
}

struct Excess {
    site: &'static Site,
    level: Level,
    first: String,
    report_at: Instant,
}

static QUEUE: LazyLock<(Sender<Queued>, Receiver<Queued>)> = LazyLock::new(|| bounded(QUEUED_LINES));
static LIMITED: LazyLock<[Site; SITES]> = LazyLock::new(|| std::array::from_fn(|_| Site::default()));
/// Lines that found the queue full.
static DROPPED: AtomicU64 = AtomicU64::new(0);
static IS_JSON: AtomicBool = AtomicBool::new(false);
static IS_SERVING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static MAY_BLOCK: Cell<bool> = const { Cell::new(true) };
}

/// Makes this the destination of `tracing`'s macros.
pub fn install(settings: LogSettings) {
    IS_JSON.store(settings.is_json, Relaxed);
    let _ = tracing::subscriber::set_global_default(Logger { level: settings.level });
}

/// Logs why the process ends.
pub fn log_fatal(error: &dyn fmt::Display) {
    if is_json() { write_now(Level::ERROR, &error.to_string()) } else { eprintln!("error: {error}") }
}

pub(super) fn is_json() -> bool {
    IS_JSON.load(Relaxed)
}

pub(super) fn never_block_this_thread() {
    MAY_BLOCK.set(false);
}

/// From now on no thread waits for a line that clients can repeat.
pub(super) fn expect_clients() {
    IS_SERVING.store(true, Relaxed);
}

/// Starts the thread that writes the queued lines, and reports those that were left out.
pub(super) fn start_relay() -> Result<(), NodeError> {
    super::spawn("logger", || {
        // At most one for each call site, the earliest first.
        let mut unreported = Vec::<Excess>::new();
        loop {
            let next = match unreported.first() {
                Some(first) => QUEUE.1.recv_deadline(first.report_at).ok(),
                None => QUEUE.1.recv().ok(),
            };
            let (now, is_last) = (Instant::now(), matches!(next, Some(Queued::Marker(_))));
            unreported.extract_if(.., |excess| is_last || excess.report_at <= now).for_each(Excess::report);
            match next {
                Some(Queued::Line(line)) => write_line(&line),
                Some(Queued::Excess(excess)) => unreported.push(excess),
                Some(Queued::Marker(_)) | None => {}
            }
            if QUEUE.1.is_empty()
                && let dropped @ 1.. = DROPPED.swap(0, Relaxed)
            {
                write_now(Level::WARN, &format!("left out {dropped} lines while standard error was slow"));
            }
        }
    })?;
    Ok(())
}

/// Waits a little for the queued lines to be written.
pub(super) fn flush() {
    let (marker, dropped) = bounded(0);
    if QUEUE.0.try_send(Queued::Marker(marker)).is_ok() {
        let _ = dropped.recv_timeout(Duration::from_secs(1));
    }
}

impl Excess {
    fn report(self) {
        let (count, first) = (self.site.left_out.swap(0, Relaxed), self.first);
        write_now(self.level, &format!("left out {count} lines that came too fast, starting with: {first}"));
    }
}

fn write_now(level: Level, message: &str) {
    write_line(&format_line(wall_clock_ms(), level, message, is_json()));
}

fn write_line(line: &str) {
    let _ = std::io::stderr().write_all(line.as_bytes());
}

#[derive(Default)]
struct Site {
    id: OnceLock<Identifier>,
    window: AtomicI64,
    lines: AtomicU64,
    left_out: AtomicU64,
}

impl Site {
    fn of(metadata: &Metadata) -> &'static Self {
        let id = metadata.callsite();
        LIMITED.iter().find(|site| *site.id.get_or_init(|| id.clone()) == id).unwrap_or(&LIMITED[SITES - 1])
    }

    fn admits(&self, most: u64, now: i64) -> bool {
        let window = now / WINDOW.as_millis() as i64;
        if self.window.swap(window, Relaxed) != window {
            self.lines.store(0, Relaxed);
        }
        self.lines.fetch_add(1, Relaxed) < most
    }

    fn leave_out(&'static self, event: &Event) {
        if self.left_out.fetch_add(1, Relaxed) == 0 {
            let (level, first) = (*event.metadata().level(), message_of(event));
            let excess = Excess { site: self, level, first, report_at: Instant::now() + WINDOW };
            if QUEUE.0.try_send(Queued::Excess(excess)).is_err() {
                DROPPED.fetch_add(self.left_out.swap(0, Relaxed), Relaxed);
            }
        }
    }
}

struct Logger {
    level: Level,
}

impl Subscriber for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && metadata.target().starts_with("spool") && *metadata.level() <= self.level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level.into())
    }

    fn event(&self, event: &Event) {
        let (now, metadata) = (wall_clock_ms(), event.metadata());
        let is_repeated = metadata.target() == "spool::repeated" || *metadata.level() > Level::INFO;
        if is_repeated || metadata.target() == "spool::changes" {
            let site = Site::of(metadata);
            if !site.admits(if is_repeated { REPEATS } else { CHANGES }, now) {
                return site.leave_out(event);
            }
        }
        let line = format_line(now, *metadata.level(), &message_of(event), is_json());
        if MAY_BLOCK.get() && !(is_repeated && IS_SERVING.load(Relaxed)) {
            write_line(&line);
        } else if QUEUE.0.try_send(Queued::Line(line)).is_err() {
            DROPPED.fetch_add(1, Relaxed);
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

fn message_of(event: &Event) -> String {
    let mut message = String::new();
    event.record(&mut |field: &field::Field, value: &dyn fmt::Debug| {
        let _ = match field.name() {
            "message" => write!(message, "{value:?}"),
            name => write!(message, " {name}={value:?}"),
        };
    });
    excerpt(&message, MAX_MESSAGE_BYTES).to_owned()
}

fn format_line(now: i64, level: Level, message: &str, as_json: bool) -> String {
    let time = jiff::Timestamp::from_millisecond(now).unwrap_or_default();
    let mut line = match as_json {
        true => format!(r#"{{"time":"{time:.3}","level":"{level}","message":""#),
        false => format!("{time:.3} {:<5} ", level.as_str()),
    };
    for character in message.chars() {
        match character {
            '"' | '\\' if as_json => line.extend(['\\', character]),
            _ if !is_unprintable(character) => line.push(character),
            _ if as_json => _ = write!(line, "\\u{:04x}", u32::from(character)),
            _ => line.extend(character.escape_default()),
        }
    }
    line + if as_json { "\"}\n" } else { "\n" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_stays_one_line_of_text() {
        let line = format_line(86_400_005, Level::WARN, "é\nERROR \x1b[2J\r\u{85}\u{2028}\u{202e}", false);
        let escaped = r"é\nERROR \u{1b}[2J\r\u{85}\u{2028}\u{202e}";
        assert_eq!(line, format!("1970-01-02T00:00:00.005Z WARN  {escaped}\n"));
    }

    #[test]
    fn json_gives_back_every_character_and_has_none_that_breaks_a_line() {
        let message: String = ('\0'..=char::MAX).collect();
        let line = format_line(5, Level::INFO, &message, true);
        assert!(!line.strip_suffix('\n').unwrap().contains(is_unprintable));
        let expected =
            serde_json::json!({"time": "1970-01-01T00:00:00.005Z", "level": "INFO", "message": message});
        assert!(serde_json::from_str::<serde_json::Value>(&line).unwrap() == expected);
    }

    #[test]
    fn repeats_are_limited_in_each_window() {
        let site = Site::default();
        for now in [5000, 10_000] {
            assert_eq!((0..100).filter(|_| site.admits(REPEATS, now)).count() as u64, REPEATS);
        }
    }
}
