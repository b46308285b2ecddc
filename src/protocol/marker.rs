//! The control batch that ends a transaction in a partition.

use super::batch::{BatchHeader, HEADER_LEN};
use super::compression::Codec;
use super::records::{BatchBuilder, records};
use super::validate::ValidBatch;
use super::wire::Reader;

/// The kinds of control record that are markers.
const ABORT: i16 = 0;
const COMMIT: i16 = 1;

/// A producer id, and one of its epochs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub producer: Producer,
    pub commits: bool,
    pub coordinator_epoch: i32,
}

/// A transaction's part in one partition, which ended in an abort.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aborted {
    pub producer_id: i64,
    pub first_offset: i64,
    pub marker_offset: i64,
}

impl Marker {
    pub fn batch(&self, now: i64) -> ValidBatch {
        let (mut builder, mut bytes) = (BatchBuilder::default(), Vec::new());
        let value = [&[0, 0][..], &self.coordinator_epoch.to_be_bytes()].concat();
        builder.push(now, Some(&[0, 0, 0, self.commits.into()]), Some(&value));
        let mut header = builder.finish(Codec::None, &mut bytes).expect("nothing is compressed");
        header.set_transaction(self.producer, true);
        header.crc = header.checksum(&bytes[HEADER_LEN..]);
        ValidBatch::own(header, bytes.into())
    }

    /// `body` is a batch less its header. `None` for any other batch, and for a marker that compaction has emptied.
    #[inline]
    pub fn parse(header: &BatchHeader, body: &[u8]) -> Option<Self> {
        let record =
            (header.is_control() && header.has_producer_id()).then(|| records(body).next())??.ok()?;
        let (mut key, mut value) = (Reader::new(record.key?, false), Reader::new(record.value?, false));
        let (_version, kind) = (key.i16().ok()?, key.i16().ok()?);
        let (_version, coordinator_epoch) = (value.i16().ok()?, value.i32().ok()?);
        let marker = Self { producer: header.producer(), commits: kind == COMMIT, coordinator_epoch };
        matches!(kind, ABORT | COMMIT).then_some(marker)
    }
}
