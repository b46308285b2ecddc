//! The time over which quotas are measured.

use std::time::Duration;

use super::given::Given;

/// Kafka averages a rate over several windows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuotaWindows {
    pub count: u32,
    pub length: Duration,
}

impl QuotaWindows {
    /// From the settings `PREFIX.num` and `PREFIX.size.seconds`.
    pub(super) fn read(given: &Given, prefix: &str) -> Self {
        let [count, seconds] = ["num", "size.seconds"].map(|name| given.value(&format!("{prefix}.{name}")));
        Self { count: count.int(), length: Duration::from_secs(seconds.int()) }
    }

    pub fn all(self) -> Duration {
        self.length * self.count
    }

    /// The burst that a client is allowed, as a time at its full rate.
    pub fn burst(self) -> Duration {
        self.all() - self.length
    }
}
