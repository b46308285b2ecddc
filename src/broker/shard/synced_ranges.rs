//! Notes in the broker's clean-shutdown record what each folder holds, so that a start can tell an older copy of one.

use super::timer::{Timer, Timers};
use crate::broker::catalog::Catalog;
use crate::broker::ids::PartitionKey;
use crate::broker::replica::{Jobs, Replicas};

/// How far the record may trail. Each update rewrites the whole file.
const DELAY_MS: i64 = 5000;

/// The partitions whose range has changed, each at most once.
#[derive(Default)]
pub struct SyncedRanges(Vec<PartitionKey>);

impl SyncedRanges {
    pub fn add(&mut self, key: PartitionKey, timers: &mut Timers) {
        if self.0.is_empty() {
            timers.after(DELAY_MS, Timer::SyncedRanges);
        }
        self.0.push(key);
    }

    pub fn store(&mut self, replicas: &mut Replicas, catalog: &Catalog, jobs: &Jobs) {
        let ranges = std::mem::take(&mut self.0)
            .into_iter()
            .filter_map(|key| replicas.get_mut(key)?.take_synced_range());
        let ranges: Vec<_> = ranges.map(|(id, range)| (id, Some(range))).collect();
        let Some(record) = catalog.shutdown_record.clone() else { return };
        jobs.workers().background.run(move || {
            record.note(ranges).unwrap_or_else(|error| tracing::warn!(target: "spool::repeated", "{error}"))
        });
    }
}
