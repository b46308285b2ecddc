//! AddPartitionsToTxn and WriteTxnMarkers as one broker sends them to another: an entry for each [`Request`], whose
//! replies come in the same order. A tagged field of spool's own carries what Kafka's fields lack.

use std::sync::Arc;

use crate::broker::coordinator::transaction::AddPartitions;
use crate::broker::reply::Verified;
use crate::protocol::ErrorCode;
use crate::protocol::apis::ApiKey;
use crate::protocol::frame::write_request;
use crate::protocol::marker::Marker;
use crate::protocol::wire::{Malformed, Reader, Writer};

/// The number of the tagged field that holds a [`MarkerTag`] or a [`Verified`].
pub const TRANSACTION_TAG: u8 = 100;
/// How long a verification is retried before the producer is told to retry.
const VERIFY_TIMEOUT_MS: i64 = 1000;
const MAX_BACKOFF_MS: i64 = 250;

/// Says which transaction a marker ends, and which leader it is for.
#[derive(Clone, Copy, Debug)]
pub struct MarkerTag {
    pub number: i64,
    pub leader_epoch: i32,
}

impl MarkerTag {
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(bytes, true);
        Ok(Self { number: reader.i64()?, leader_epoch: reader.i32()? })
    }
}

pub fn encode_verified(verified: Verified) -> Vec<u8> {
    [&verified.number.to_be_bytes()[..], &verified.coordinator_epoch.to_be_bytes()].concat()
}

pub enum Request {
    /// For one partition.
    Verify(AddPartitions),
    Marker {
        id: Arc<str>,
        marker: Marker,
        tag: MarkerTag,
        topic: Arc<str>,
        index: i32,
    },
}

/// A verification may wait for markers, so the two never share a connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Api {
    AddPartitionsToTxn,
    WriteTxnMarkers,
}

/// A marker that is written has `None`.
pub type Outcome = Result<Option<Verified>, ErrorCode>;

impl Request {
    pub fn api(&self) -> Api {
        if let Self::Verify(_) = self { Api::AddPartitionsToTxn } else { Api::WriteTxnMarkers }
    }

    /// Appends its entry.
    pub fn write(&self, out: &mut Vec<u8>) {
        let mut writer = Writer::new(out, true);
        let one_partition = |writer: &mut Writer, topic: &str, index| {
            writer.array_len(1);
            writer.string(topic.as_bytes());
            writer.array_len(1);
            writer.i32(index);
            writer.no_tags();
        };
        match self {
            Self::Verify(AddPartitions { id, producer, partitions, verify_only }) => {
                writer.string(id.as_bytes());
                writer.i64(producer.id);
                writer.i16(producer.epoch);
                writer.bool(*verify_only);
                one_partition(&mut writer, &partitions[0].0, partitions[0].1);
                writer.no_tags();
            }
            Self::Marker { marker, tag, topic, index, .. } => {
                writer.i64(marker.producer.id);
                writer.i16(marker.producer.epoch);
                writer.bool(marker.commits);
                one_partition(&mut writer, topic, *index);
                writer.i32(marker.coordinator_epoch);
                let tag = [&tag.number.to_be_bytes()[..], &tag.leader_epoch.to_be_bytes()].concat();
                writer.one_tag(TRANSACTION_TAG, &tag);
            }
        }
    }
}

impl Api {
    /// The backoff before the next try, or `None` if the error is final.
    pub fn backoff_ms(self, code: ErrorCode, failing_for_ms: i64) -> Option<i64> {
        use ErrorCode::*;
        let is_final = match (self, code) {
            // A later epoch has written there, so no transaction of this one is open.
            (Self::WriteTxnMarkers, _) => code == InvalidProducerEpoch,
            (_, ProducerFenced | TransactionAbortable | InvalidProducerIdMapping | InvalidRequest) => true,
            (Self::AddPartitionsToTxn, _) => failing_for_ms >= VERIFY_TIMEOUT_MS,
        };
        (!is_final).then(|| (failing_for_ms / 4).clamp(1, MAX_BACKOFF_MS))
    }

    /// Appends the frame of a request with `count` entries.
    pub fn write_request(self, entries: &[u8], count: usize, out: &mut Vec<u8>) {
        let (key, version) = match self {
            Self::AddPartitionsToTxn => (ApiKey::AddPartitionsToTxn, 5),
            Self::WriteTxnMarkers => (ApiKey::WriteTxnMarkers, 1),
        };
        write_request(key, version, 0, out, |writer| {
            writer.array_len(count);
            writer.raw(entries);
            writer.no_tags();
        });
    }

    pub fn read_reply(self, frame: &[u8], count: usize) -> Result<Vec<Outcome>, Malformed> {
        let mut reader = Reader::new(frame, true);
        reader.i32().and_then(|_| reader.skip_tags())?;
        if self == Self::AddPartitionsToTxn
            && let Some(code) = reader.i32().and_then(|_| reader.i16()).map(ErrorCode::try_from_code)?
        {
            return Ok(vec![Err(code); count]);
        }
        if reader.array_len()? != count {
            return Err(Malformed("it answers another number of entries"));
        }
        (0..count).map(|_| self.read_outcome(&mut reader)).collect()
    }

    fn read_outcome(self, reader: &mut Reader) -> Result<Outcome, Malformed> {
        if self == Self::AddPartitionsToTxn { reader.string().map(drop) } else { reader.i64().map(drop) }?;
        if (reader.array_len()?, reader.string().and_then(|_| reader.array_len())?) != (1, 1) {
            return Err(Malformed("it answers for other partitions"));
        }
        let error = reader.i32().and_then(|_| reader.i16()).map(ErrorCode::try_from_code)?;
        reader.skip_tags().and_then(|()| reader.skip_tags())?;
        let verified = reader
            .tag(TRANSACTION_TAG.into())?
            .map(|mut tag| Ok(Verified { number: tag.i64()?, coordinator_epoch: tag.i32()? }));
        let verified = verified.transpose()?;
        Ok(error.map_or(Ok(verified), Err))
    }
}
