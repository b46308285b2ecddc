//! Durations, counted in four buckets for each doubling from 4 µs to 67 s.

use super::Counter;

/// The last one has no upper bound.
pub const BUCKETS: usize = 101;

/// Only one thread may record into it.
pub struct Histogram {
    buckets: [Counter; BUCKETS],
    sum_ns: Counter,
}

/// The sum of some histograms at one time.
#[derive(Clone)]
pub struct Durations {
    pub buckets: [u64; BUCKETS],
    pub sum_ns: u64,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { buckets: std::array::from_fn(|_| Counter::default()), sum_ns: Counter::default() }
    }
}

impl Default for Durations {
    fn default() -> Self {
        Self { buckets: [0; BUCKETS], sum_ns: 0 }
    }
}

impl Histogram {
    #[inline]
    pub fn record(&self, ns: u64) {
        self.buckets[bucket_of(ns)].add(1);
        self.sum_ns.add(ns as usize);
    }
}

impl Durations {
    pub fn add(&mut self, histogram: &Histogram) {
        self.buckets.iter_mut().zip(&histogram.buckets).for_each(|(sum, count)| *sum += count.get());
        self.sum_ns = self.sum_ns.wrapping_add(histogram.sum_ns.get());
    }

    /// The longest duration in each bucket but the last.
    pub fn bounds_us() -> impl Iterator<Item = u64> {
        (1..BUCKETS as u64).map(|next| if next < 4 { next } else { (4 + next % 4) << (next / 4 - 1) })
    }
}

#[inline]
fn bucket_of(ns: u64) -> usize {
    let us = ns.saturating_sub(1) / 1000;
    let doublings = (us | 4).ilog2() - 2;
    (4 * doublings as usize + (us >> doublings) as usize).min(BUCKETS - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_is_the_last_duration_of_its_bucket() {
        for (bucket, bound) in Durations::bounds_us().enumerate() {
            assert_eq!((bucket_of(bound * 1000), bucket_of(bound * 1000 + 1)), (bucket, bucket + 1));
        }
        assert_eq!(Durations::bounds_us().last(), Some(1 << 26));
        assert_eq!((bucket_of(0), bucket_of(u64::MAX)), (0, BUCKETS - 1));
    }
}
