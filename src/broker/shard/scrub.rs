//! Reads all of a shard's segments again and again, so that damage is found before a second copy has some too.
//!
//! One thread reads for all shards, a segment at a time, at `spool.scrub.bytes.per.second`.

use super::message::Command;
use super::outbox::Outbox;
use super::timer::{Timer, Timers};
use crate::broker::ids::PartitionKey;
use crate::broker::replica::{Broker, Context, Replica, Replicas};
use crate::io::clock::{Duration, Instant};
use crate::io::thread;
use crate::storage::Checked;

/// After a pass the scrub pauses so many times as long as that took, within these bounds.
const PAUSE_FACTOR: i64 = 9;
const LEAST_PAUSE_MS: i64 = 10_000;
const MOST_PAUSE_MS: i64 = 86_400_000;
/// What opening a segment is taken to cost.
const BYTES_PER_SEGMENT: usize = 64 << 10;

#[derive(Default)]
pub struct Scrub {
    /// The partitions that this pass has yet to finish. The last is being read.
    left: Vec<PartitionKey>,
    next_offset: i64,
    began_at: i64,
}

/// Sleeps so that the bytes that it is told of come no faster than `rate` a second.
fn pace(rate: u64) -> impl FnMut(usize) + Send {
    let (mut since, mut bytes) = (None, BYTES_PER_SEGMENT);
    move |more| {
        bytes += more;
        let due =
            *since.get_or_insert_with(Instant::now) + Duration::from_secs_f64(bytes as f64 / rate as f64);
        if bytes >= BYTES_PER_SEGMENT {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            (since, bytes) = (None, 0);
        }
    }
}

impl Scrub {
    pub fn schedule(last_pass_ms: i64, broker: &Broker, timers: &mut Timers) {
        if broker.settings.scrub_bytes_per_second > 0 {
            timers.after((last_pass_ms * PAUSE_FACTOR).clamp(LEAST_PAUSE_MS, MOST_PAUSE_MS), Timer::Scrub);
        }
    }

    pub fn begin_pass(replicas: &Replicas, now: i64) -> Self {
        Self { left: replicas.iter().map(Replica::key).collect(), next_offset: 0, began_at: now }
    }

    pub fn segment_read(&mut self, checked: &Checked) {
        self.next_offset = checked.end_offset();
    }

    /// Starts to read the next segment, or schedules the next pass.
    pub fn advance(&mut self, replicas: &Replicas, cx: &Context, outbox: &Outbox, timers: &mut Timers) {
        let rate = cx.broker.settings.scrub_bytes_per_second;
        while let Some(&key) = self.left.last() {
            if let Some(job) =
                replicas.get(key).and_then(|replica| replica.check_job(self.next_offset, pace(rate)))
            {
                let post = outbox.return_address();
                return cx.jobs.workers().scrub.run(move || post(Command::Scrubbed(key, Box::new(job()))));
            }
            self.left.pop();
            self.next_offset = 0;
        }
        Self::schedule(cx.broker.clock.steady_ms() - self.began_at, &cx.broker, timers);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_come_no_faster_than_the_rate_in_pieces_of_any_size() {
        const RATE: usize = 32 << 20;
        for piece in [1 << 10, 64 << 10, 1 << 20] {
            let (mut pace, began) = (pace(RATE as u64), Instant::now());
            (0..(1 << 20) / piece).for_each(|_| pace(piece));
            assert!(began.elapsed() >= Duration::from_secs(1) / 32, "{piece}");
        }
    }
}
