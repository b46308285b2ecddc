//! The lines that simulated processes log, with their virtual time and their machine.

use std::cell::{Cell, RefCell};
use std::fmt::{self, Write};
use std::sync::Once;
use std::time::Duration;

use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, field, span};

use super::{now, this_machine};

thread_local! {
    static LEVEL: Cell<Option<Level>> = const { Cell::new(None) };
    static LINES: RefCell<Vec<LogLine>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogLine {
    pub at: Duration,
    pub machine: String,
    pub level: Level,
    pub text: String,
}

impl fmt::Display for LogLine {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { at, machine, level, text } = self;
        write!(out, "{:>11.6} {machine:<9} {:<5} {text}", at.as_secs_f64(), level.as_str())
    }
}

/// Adds a line, whatever the level is.
pub fn note(text: impl Into<String>) {
    push(Level::INFO, text.into());
}

/// `read` must neither log nor block.
pub fn with_log<T>(read: impl FnOnce(&[LogLine]) -> T) -> T {
    LINES.with_borrow(|lines| read(lines))
}

fn push(level: Level, text: String) {
    let machine = this_machine().expect("a simulation runs").name();
    LINES.with_borrow_mut(|lines| lines.push(LogLine { at: now(), machine, level, text }));
}

/// One subscriber serves all OS threads, since `tracing` caches for all of them whether a call site is wanted.
pub(super) fn start(level: Option<Level>) {
    static INSTALL: Once = Once::new();
    INSTALL
        .call_once(|| tracing::subscriber::set_global_default(Collector).expect("no test installs another"));
    LEVEL.set(level);
}

pub(super) fn finish() -> Vec<LogLine> {
    LEVEL.set(None);
    LINES.take()
}

struct Collector;

impl Subscriber for Collector {
    fn register_callsite(&self, metadata: &'static Metadata) -> Interest {
        let is_ours = metadata.is_event() && metadata.target().starts_with("spool");
        if is_ours { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata) -> bool {
        LEVEL.get().is_some_and(|level| *metadata.level() <= level) && !super::is_dead()
    }

    fn event(&self, event: &Event) {
        let mut text = String::new();
        event.record(&mut |_: &field::Field, value: &dyn fmt::Debug| _ = write!(text, "{value:?}"));
        push(*event.metadata().level(), text);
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
