//! When a wait for a broker ends: at its timeout, at the caller's deadline, or soon after a stop.
//!
//! A client and all its connections share one [`Waits`], so no blocked call outlasts these limits.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

/// How long waiting goes on once the client has been told to stop.
const STOP_GRACE: Duration = Duration::from_secs(4);
/// A delay shorter than this is not worth a notice, and a reply gets this long even past a deadline.
pub const SHORT_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Waits {
    pub stop: Arc<AtomicBool>,
    /// Tells the user why nothing is happening.
    pub notice: OnceLock<fn(&str)>,
    stop_seen: OnceLock<Instant>,
    stop_explained: OnceLock<()>,
    quota_explained: OnceLock<()>,
    deadline: Mutex<Option<Instant>>,
}

impl Waits {
    /// How long ago the stop was first seen.
    pub fn stopping_for(&self) -> Option<Duration> {
        self.stop.load(Ordering::Relaxed).then(|| self.stop_seen.get_or_init(Instant::now).elapsed())
    }

    pub fn tell(&self, text: &str) {
        self.notice.get().inspect(|notice| notice(text));
    }

    /// Tells the user of a quota, but only at the first long throttle time.
    pub fn tell_of_throttle(&self, address: &str, pause: Duration) {
        if pause >= SHORT_WAIT && self.quota_explained.set(()).is_ok() {
            self.tell(&format!(
                "{address} holds this client to a quota; pausing for {pause:.1?}, and whenever it asks"
            ));
        }
    }

    /// Returns the deadline that it replaces.
    pub fn set_deadline(&self, deadline: Option<Instant>) -> Option<Instant> {
        std::mem::replace(&mut self.deadline.lock().expect("no holder panics"), deadline)
    }

    /// Whether to give up on a broker that has failed or is silent.
    pub fn are_over(&self) -> bool {
        let stopping = self.stopping_for();
        if stopping >= Some(SHORT_WAIT) && self.stop_explained.set(()).is_ok() {
            self.tell(
                "stopping, after a few more seconds' wait for the broker; a second Ctrl-C ends it at once",
            );
        }
        let deadline = *self.deadline.lock().expect("no holder panics");
        stopping >= Some(STOP_GRACE) || deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Whether to end one wait, which began at `start`.
    pub fn must_end(&self, start: Instant, timeout: Duration) -> bool {
        start.elapsed() >= if self.are_over() { timeout.min(SHORT_WAIT) } else { timeout }
    }
}
