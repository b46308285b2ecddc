//! The pause before another try. It grows with the time for which tries have failed, so that a peer that is a moment
//! behind costs only a moment.

#[derive(Default)]
pub struct Backoff {
    failing_since: Option<i64>,
    has_logged: bool,
}

impl Backoff {
    /// Takes in a failure, and returns when to try again.
    pub fn retry_at(&mut self, now: i64, longest_ms: i64) -> i64 {
        let failing_for = now - *self.failing_since.get_or_insert(now);
        now + (failing_for / 4).min(longest_ms).max(1)
    }

    /// True once between two successes, when the failures have lasted `quiet_ms`.
    pub fn should_log(&mut self, now: i64, quiet_ms: i64) -> bool {
        self.failing_since.is_some_and(|since| now - since >= quiet_ms)
            && !std::mem::replace(&mut self.has_logged, true)
    }

    pub fn is_failing(&self) -> bool {
        self.failing_since.is_some()
    }

    /// The next pause is the shortest again.
    pub fn restart(&mut self) {
        self.failing_since = None;
    }
}
