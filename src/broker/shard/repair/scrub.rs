//! Reads all of a shard's segments again and again, so that damage is found before a second copy has some too.
//!
//! One thread reads for all shards, a segment at a time, at `spool.scrub.bytes.per.second`.

use crate::broker::ids::PartitionKey;
use crate::broker::shard::services::Timer;
use crate::broker::shard::{Command, Shard};
use crate::io::clock::{Duration, Instant};
use crate::io::thread;
use crate::storage::Checked;

/// After a pass the scrub rests so many times as long as that took, within these bounds.
const REST_FACTOR: i64 = 9;
const LEAST_REST_MS: i64 = 10_000;
const MOST_REST_MS: i64 = 86_400_000;
/// What opening a segment is taken to cost.
const BYTES_PER_SEGMENT: usize = 64 << 10;

#[derive(Default)]
pub struct Scrub {
    /// The partitions that this pass has yet to finish. The last is at hand.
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

impl Shard {
    pub(in crate::broker::shard) fn schedule_scrub(&mut self, last_pass_ms: i64) {
        if self.services.settings.scrub_bytes_per_second > 0 {
            self.services
                .after((last_pass_ms * REST_FACTOR).clamp(LEAST_REST_MS, MOST_REST_MS), Timer::Scrub);
        }
    }

    pub(in crate::broker::shard) fn begin_scrub(&mut self) {
        let (left, began_at) = (self.replicas.keys().copied().collect(), self.services.steady_ms());
        self.services.scrub = Scrub { left, next_offset: 0, began_at };
        self.scrub_next_segment();
    }

    fn scrub_next_segment(&mut self) {
        let rate = self.services.settings.scrub_bytes_per_second;
        while let Some(&key) = self.services.scrub.left.last() {
            let replica = self.replicas.get(&key);
            if let Some(job) =
                replica.and_then(|replica| replica.check_job(self.services.scrub.next_offset, pace(rate)))
            {
                let job = move || Command::Scrubbed(key, Box::new(job()));
                return self.services.run_for_shard(&self.services.workers.scrub, job);
            }
            self.services.scrub.left.pop();
            self.services.scrub.next_offset = 0;
        }
        self.schedule_scrub(self.services.steady_ms() - self.services.scrub.began_at);
    }

    pub(in crate::broker::shard) fn scrubbed(&mut self, key: PartitionKey, checked: Checked) {
        self.services.scrub.next_offset = checked.end_offset();
        self.with_replica(key, |replica, services| replica.take_checked(checked, services));
        self.scrub_next_segment();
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
