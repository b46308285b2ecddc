//! Whether an idle core polls or sleeps.
//!
//! Polling pays only on a CPU that nobody else wants. Where brokers, or a broker and its clients, share one,
//! it holds up the very process whose answer it waits for. So a core that polls keeps offering its CPU, and
//! stops polling for a while if the offer is often taken.

use crate::io::clock::{Duration, Instant};
use crate::io::thread;

/// An offer that takes this long has been taken by more than a kernel worker that was about to sleep.
const TAKEN_AFTER: Duration = Duration::from_micros(25);
/// Each offer that is taken adds this to the score, and each period of polling takes one off.
const PENALTY: u32 = 8;
const CONTENDED: u32 = 4 * PENALTY;
/// The pause doubles while the CPU stays contended.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Requests wait while an offer is taken, so the pause is also this many times as long as the last one took.
const PAUSE_PER_LOSS: u32 = 50;

pub struct Spin {
    /// How long to poll after the last work.
    limit: Duration,
    last_work: Instant,
    /// It has polled since then.
    is_polling: bool,
    score: u32,
    pause: Duration,
    paused_until: Instant,
}

impl Spin {
    pub fn new(limit: Duration, now: Instant) -> Self {
        Self { limit, last_work: now, is_polling: false, score: 0, pause: FIRST_PAUSE, paused_until: now }
    }

    pub fn note_work(&mut self, now: Instant) {
        self.last_work = now;
        if std::mem::take(&mut self.is_polling) {
            self.score = self.score.saturating_sub(1);
            if self.score == 0 {
                self.pause = FIRST_PAUSE;
            }
        }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        now - self.last_work < self.limit && now >= self.paused_until
    }

    /// Call it before each poll that [`Self::is_due`] allows.
    pub fn offer_cpu(&mut self) {
        let before = Instant::now();
        thread::yield_now();
        self.offered(before, Instant::now());
    }

    fn offered(&mut self, from: Instant, until: Instant) {
        self.is_polling = true;
        if until - from < TAKEN_AFTER {
            return;
        }
        self.score = CONTENDED.min(self.score + PENALTY);
        if self.score == CONTENDED {
            self.paused_until = until + self.pause.max((until - from) * PAUSE_PER_LOSS).min(LONGEST_PAUSE);
            self.pause = LONGEST_PAUSE.min(2 * self.pause);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In how many of 10,000 milliseconds a core polls, if one offer in `taken_every` is taken.
    fn polling_ms(taken_every: u64) -> usize {
        let (start, mut offers) = (Instant::now(), 0u64);
        let mut spin = Spin::new(Duration::from_micros(300), start);
        let polls = |now: &Instant| {
            spin.note_work(*now);
            let is_due = spin.is_due(*now);
            if is_due {
                offers += 1;
                spin.offered(*now, *now + TAKEN_AFTER * u32::from(offers.is_multiple_of(taken_every)));
            }
            is_due
        };
        (0..10_000).map(|ms| start + Duration::from_millis(ms)).filter(polls).count()
    }

    #[test]
    fn a_core_polls_unless_others_often_want_its_cpu() {
        assert_eq!(polling_ms(20), 10_000);
        assert!((10..200).contains(&polling_ms(1)) && (10..200).contains(&polling_ms(3)));
    }
}
