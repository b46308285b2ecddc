//! The settings of the threads that compact logs.

use super::given::Given;

/// `docs/settings.md` gives the meanings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CleanerSettings {
    /// Zero if compaction is off.
    pub threads: usize,
    pub backoff_ms: i64,
    /// For all threads together, as is the rate limit.
    pub map_bytes: usize,
    pub bytes_per_second: f64,
}

impl CleanerSettings {
    pub(super) fn build(given: &Given) -> Self {
        let is_on = given.value("log.cleaner.enable").bool();
        Self {
            threads: if is_on { given.value("log.cleaner.threads").int() } else { 0 },
            backoff_ms: given.value("log.cleaner.backoff.ms").int(),
            map_bytes: given.value("log.cleaner.dedupe.buffer.size").int(),
            bytes_per_second: given.value("log.cleaner.io.max.bytes.per.second").number(),
        }
    }
}
