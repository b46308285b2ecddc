//! AddPartitionsToTxn and WriteTxnMarkers as one broker sends them to another: an entry for each letter, whose
//! replies come in the same order. A tagged field of spool's own carries what Kafka's fields lack.

use std::sync::Arc;

use crate::broker::coordinator::transaction::Enlistment;
use crate::broker::reply::Verified;
use crate::protocol::ErrorCode;
use crate::protocol::apis::ApiKey;
use crate::protocol::frame::write_request;
use crate::protocol::marker::Marker;
use crate::protocol::wire::{Malformed, Reader, Writer};

/// Of a marker's proof and of a voucher.
pub const PROOF_TAG: u8 = 100;

/// Says which transaction a marker ends, and which leader it is for.
#[derive(Clone, Copy, Debug)]
pub struct MarkerProof {
    pub number: i64,
    pub leader_epoch: i32,
}

impl MarkerProof {
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(bytes, true);
        Ok(Self { number: reader.i64()?, leader_epoch: reader.i32()? })
    }
}

pub fn encode_voucher(voucher: Verified) -> Vec<u8> {
    [&voucher.number.to_be_bytes()[..], &voucher.coordinator_epoch.to_be_bytes()].concat()
}

pub(super) enum Letter {
    /// For one partition.
    Question(Enlistment),
    Marker {
        id: Arc<str>,
        marker: Marker,
        proof: MarkerProof,
        topic: Arc<str>,
        index: i32,
    },
}

/// A question may wait for markers, so the two never share a line.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Questions,
    Markers,
}

/// A question gets a voucher.
pub(super) type Receipt = Result<Option<Verified>, ErrorCode>;

impl Letter {
    pub fn kind(&self) -> Kind {
        if let Self::Question(_) = self { Kind::Questions } else { Kind::Markers }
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
            Self::Question(Enlistment { id, producer, partitions, verify_only }) => {
                writer.string(id.as_bytes());
                writer.i64(producer.id);
                writer.i16(producer.epoch);
                writer.raw(&[(*verify_only).into()]);
                one_partition(&mut writer, &partitions[0].0, partitions[0].1);
                writer.no_tags();
            }
            Self::Marker { marker, proof, topic, index, .. } => {
                writer.i64(marker.producer.id);
                writer.i16(marker.producer.epoch);
                writer.raw(&[marker.commits.into()]);
                one_partition(&mut writer, topic, *index);
                writer.i32(marker.coordinator_epoch);
                writer.one_tag(
                    PROOF_TAG,
                    &[&proof.number.to_be_bytes()[..], &proof.leader_epoch.to_be_bytes()].concat(),
                );
            }
        }
    }
}

impl Kind {
    /// Appends the frame of a request with `count` entries.
    pub fn write_request(self, entries: &[u8], count: usize, out: &mut Vec<u8>) {
        let (key, version) = if self == Self::Questions {
            (ApiKey::AddPartitionsToTxn, 5)
        } else {
            (ApiKey::WriteTxnMarkers, 1)
        };
        write_request(key, version, 0, out, |writer| {
            writer.array_len(count);
            writer.raw(entries);
            writer.no_tags();
        });
    }

    pub fn read_reply(self, frame: &[u8], count: usize) -> Result<Vec<Receipt>, Malformed> {
        let mut reader = Reader::new(frame, true);
        reader.i32().and_then(|_| reader.skip_tags())?;
        if self == Self::Questions
            && let Some(code) = reader.i32().and_then(|_| reader.i16()).map(ErrorCode::try_from_code)?
        {
            return Ok(vec![Err(code); count]);
        }
        if reader.array_len()? != count {
            return Err(Malformed("it answers another number of entries"));
        }
        (0..count).map(|_| self.read_receipt(&mut reader)).collect()
    }

    fn read_receipt(self, reader: &mut Reader) -> Result<Receipt, Malformed> {
        if self == Self::Questions { reader.string().map(drop) } else { reader.i64().map(drop) }?;
        if (reader.array_len()?, reader.string().and_then(|_| reader.array_len())?) != (1, 1) {
            return Err(Malformed("it answers for other partitions"));
        }
        let error = reader.i32().and_then(|_| reader.i16()).map(ErrorCode::try_from_code)?;
        reader.skip_tags().and_then(|()| reader.skip_tags())?;
        let voucher = reader
            .tag(PROOF_TAG.into())?
            .map(|mut tag| Ok(Verified { number: tag.i64()?, coordinator_epoch: tag.i32()? }));
        let voucher = voucher.transpose()?;
        Ok(error.map_or(Ok(voucher), Err))
    }
}
