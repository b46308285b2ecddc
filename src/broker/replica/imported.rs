//! A partition that an import is writing, with the state that follows from its batches. Every call blocks.

use std::path::Path;
use std::time::SystemTime;

use super::stored::Recovering;
use crate::config::TopicSettings;
use crate::protocol::batch::BatchHeader;
use crate::protocol::marker::{Marker, Producer};
use crate::storage::{LogBuilder, LogError};

pub struct ImportedPartition(LogBuilder<Recovering>);

impl ImportedPartition {
    pub fn create(dir: &Path, start_offset: i64, settings: &TopicSettings) -> Result<Self, LogError> {
        LogBuilder::create(dir, start_offset, settings.index_interval_bytes, Recovering::new()).map(Self)
    }

    pub fn leader_epoch(&self) -> i32 {
        self.0.leader_epoch()
    }

    pub fn begin_segment(&mut self, base_offset: i64, modified: SystemTime) -> Result<(), LogError> {
        self.0.begin_segment(base_offset, modified)
    }

    pub fn append(&mut self, header: &BatchHeader, body: &[u8]) -> Result<(), LogError> {
        self.0.append(header, body)?;
        if header.is_control() {
            // No marker is ever taken back, so nothing needs to stay in memory for that.
            self.0.state.derived.producers.committed_to(header.next_offset());
            if let Some(job) = self.0.state.derived.aborted.page_job(self.0.dir(), header.next_offset()) {
                self.0.state.derived.aborted.paged(job()?);
            }
        }
        Ok(())
    }

    /// The producer and the first offset of each transaction that has no marker.
    pub fn open_transactions(&self) -> Vec<(Producer, i64)> {
        let outlines = self.0.state.derived.producers.outlines().into_iter();
        outlines.filter_map(|outline| Some((outline.producer, outline.open_from?))).collect()
    }

    pub fn end_transaction(&mut self, producer: Producer, commits: bool, now: i64) -> Result<(), LogError> {
        let coordinator_epoch = self.0.state.derived.producers.coordinator_epoch(producer.id).unwrap_or(0);
        let batch = Marker { producer, commits, coordinator_epoch }.batch(now);
        let header = BatchHeader { base_offset: self.0.end_offset(), ..batch.header };
        self.append(&header, batch.body())
    }

    /// As [`LogBuilder::finish`].
    pub fn finish(self) -> Result<(), LogError> {
        self.0.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::ids::PartitionKey;
    use crate::broker::replica::stored::StoredPartition;
    use crate::protocol::compression::Codec;
    use crate::protocol::records::BatchBuilder;

    #[test]
    fn aborted_transactions_go_to_files_as_they_come_and_are_all_found_after_a_start() {
        let (dir, producer) = (tempfile::tempdir().unwrap(), Producer { id: 7, epoch: 0 });
        let settings = crate::config::load(None, &[]).unwrap().0.topic(&Default::default());
        let mut partition = ImportedPartition::create(dir.path(), 0, &settings).unwrap();
        let (mut builder, mut bytes) = (BatchBuilder::default(), Vec::new());
        builder.push(1, None, None);
        let mut header = builder.finish(Codec::None, &mut bytes).unwrap();
        header.set_transaction(producer, false);
        for base_offset in (0..10_000).step_by(2) {
            partition
                .append(&BatchHeader { base_offset, ..header }, &bytes[header.encode().len()..])
                .unwrap();
            assert_eq!(partition.open_transactions(), [(producer, base_offset)]);
            partition.end_transaction(producer, false, 1).unwrap();
        }
        assert!(partition.0.state.derived.snapshot().len() < 2048 * 24 + 1024);
        partition.finish().unwrap();

        let (stored, scanned) =
            StoredPartition::open(dir.path(), PartitionKey(1), settings, Default::default()).unwrap();
        let window = stored.derived.aborted.window_job(dir.path(), 0, 10_000, 10_000)().unwrap();
        assert_eq!((window.aborted.len(), scanned), (5000, 0));
    }
}
