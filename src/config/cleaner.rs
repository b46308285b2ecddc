//! The settings of the threads that compact logs.

use super::declare::settings;
use super::given::Given;

settings! {
    /// `docs/settings.md` gives the meanings.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct CleanerSettings {
        /// Zero if compaction is off.
        pub threads: usize = if is_on { given.value("log.cleaner.threads").int() } else { 0 },
        pub backoff_ms: i64 = given.value("log.cleaner.backoff.ms").int(),
        /// For all threads together, as is the rate limit.
        pub map_bytes: usize = given.value("log.cleaner.dedupe.buffer.size").int(),
        pub bytes_per_second: f64 = given.value("log.cleaner.io.max.bytes.per.second").number(),
    }

    fn build(given: &Given) -> Self {
        let is_on = given.value("log.cleaner.enable").bool();
    }
}
