//! Notes in the broker's lineage what each folder holds, so that a start can tell an older copy of one.

use super::Shard;
use super::replica::Replica;
use super::services::{Services, Timer};
use crate::broker::ids::PartitionKey;
use crate::storage::SyncedRange;

/// How far the lineage may trail. Each note rewrites the whole file.
const NOTE_MS: i64 = 5000;

/// A shard's partitions that have a note due, each at most once.
#[derive(Default)]
pub(super) struct Notes(Vec<PartitionKey>);

/// A partition's part.
#[derive(Default)]
pub(super) struct Noted {
    /// Its start and the end of what is committed and synced, when they were last noted.
    offsets: (i64, i64),
    is_due: bool,
}

impl Noted {
    pub fn new(held: Option<SyncedRange>) -> Self {
        Self { offsets: held.map_or((0, 0), |held| (held.start_offset, held.end_offset)), is_due: false }
    }
}

impl Replica {
    fn held_offsets(&self) -> (i64, i64) {
        (self.log.stored_start_offset(), self.high_watermark().min(self.syncs.synced()))
    }

    /// What the folder holds, given that it is synced up to `synced`.
    pub(super) fn held(&self, synced: i64) -> SyncedRange {
        let committed = self.replication.committed();
        let last = committed.and_then(|committed| self.replication.point_at(committed.offset.min(synced)));
        let start_offset = self.log.stored_start_offset();
        let (last_epoch, end_offset) = last.map_or((-1, start_offset), |last| (last.epoch, last.offset));
        SyncedRange { start_offset, end_offset, last_epoch }
    }

    #[inline]
    pub(super) fn note_what_it_holds(&mut self, services: &mut Services) {
        let is_due = !self.noted.is_due && self.noted.offsets != self.held_offsets() && self.has_role();
        if is_due && services.catalog.image.verifies_logs() {
            self.noted.is_due = true;
            if services.notes.0.is_empty() {
                services.after(NOTE_MS, Timer::Notes);
            }
            services.notes.0.push(self.key);
        }
    }
}

impl Shard {
    pub(super) fn store_notes(&mut self) {
        let mut notes = Vec::new();
        for key in std::mem::take(&mut self.services.notes.0) {
            let Some(replica) = self.replicas.get_mut(&key) else { continue };
            replica.noted = Noted { offsets: replica.held_offsets(), is_due: false };
            notes.extend(replica.duties.id.map(|id| (id, Some(replica.held(replica.syncs.synced())))));
        }
        let Some(lineage) = self.services.catalog.lineage.clone() else { return };
        self.services.workers.background.run(move || {
            lineage.note(notes).unwrap_or_else(|error| tracing::warn!(target: "spool::repeated", "{error}"))
        });
    }
}
