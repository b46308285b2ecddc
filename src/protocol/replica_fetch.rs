//! A follower's side of Fetch: it writes the request, and reads the reply without allocating.

use uuid::Uuid;

use super::apis::ApiKey;
use super::frame::write_request;
use super::provenance::{self, Provenance};
use super::wire::{Malformed, Reader, Writer};

/// The first version that carries the follower's broker epoch, and the one that followers send.
pub const VERSION: i16 = 15;
/// As the leader epoch of a partition: the fetch is for a repair. Any replica answers, with committed batches.
pub const FOR_REPAIR: i32 = -2;
/// Far above any that Kafka uses.
pub const FOUND_DAMAGE_TAG: u32 = 10_001;

pub struct ReplicaFetch<'a> {
    pub correlation_id: i32,
    pub replica_id: i32,
    pub broker_epoch: i64,
    pub max_wait_ms: i32,
    pub min_bytes: i32,
    /// For the whole reply, and for each partition.
    pub max_bytes: i32,
    pub partition_max_bytes: i32,
    pub session_id: i32,
    pub session_epoch: i32,
    /// Neighbours with the same topic are listed under it once.
    pub partitions: &'a [PartitionFetch],
}

pub struct PartitionFetch {
    pub partition: (Uuid, i32),
    pub leader_epoch: i32,
    pub offset: i64,
    pub last_epoch: i32,
    pub log_start: i64,
    /// The last batches that it got for this offset were damaged.
    pub found_damage: bool,
}

impl ReplicaFetch<'_> {
    /// Appends the frame to `out`.
    pub fn write(&self, out: &mut Vec<u8>) {
        write_request(ApiKey::Fetch, VERSION, self.correlation_id, out, |writer| self.write_body(writer));
    }

    fn write_body(&self, writer: &mut Writer) {
        [self.max_wait_ms, self.min_bytes, self.max_bytes].into_iter().for_each(|value| writer.i32(value));
        writer.raw(&[0]); // isolation level
        writer.i32(self.session_id);
        writer.i32(self.session_epoch);
        let topics = || self.partitions.chunk_by(|a, b| a.partition.0 == b.partition.0);
        writer.array_len(topics().count());
        for partitions in topics() {
            writer.uuid(partitions[0].partition.0);
            writer.array_len(partitions.len());
            for asked in partitions {
                writer.i32(asked.partition.1);
                writer.i32(asked.leader_epoch);
                writer.i64(asked.offset);
                writer.i32(asked.last_epoch);
                writer.i64(asked.log_start);
                writer.i32(self.partition_max_bytes);
                writer.tags(asked.found_damage.then_some((FOUND_DAMAGE_TAG, &[][..])).into_iter());
            }
            writer.no_tags();
        }
        writer.array_len(0); // forgotten topics
        writer.string(b""); // rack
        let mut state = [0; 13];
        state[..4].copy_from_slice(&self.replica_id.to_be_bytes());
        state[4..12].copy_from_slice(&self.broker_epoch.to_be_bytes());
        writer.one_tag(1, &state);
    }
}

/// A reply, of which the partitions have yet to be read.
pub struct ReplicaReply<'a> {
    pub correlation_id: i32,
    pub error_code: i16,
    pub session_id: i32,
    reader: Reader<'a>,
}

pub struct PartitionReply<'a> {
    pub partition: (Uuid, i32),
    pub error_code: i16,
    pub high_watermark: i64,
    pub log_start: i64,
    /// An epoch and its end offset.
    pub diverging: Option<(i32, i64)>,
    pub provenance: Option<Provenance>,
    pub records: &'a [u8],
}

impl<'a> ReplicaReply<'a> {
    /// `frame` is without its size.
    pub fn parse(frame: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(frame, true);
        let correlation_id = reader.i32()?;
        reader.skip_tags()?;
        let _throttle_time = reader.i32()?;
        Ok(Self { correlation_id, error_code: reader.i16()?, session_id: reader.i32()?, reader })
    }

    pub fn each_partition(self, mut visit: impl FnMut(PartitionReply<'a>)) -> Result<(), Malformed> {
        let mut reader = self.reader;
        for _ in 0..reader.array_len()? {
            let topic = reader.uuid()?;
            for _ in 0..reader.array_len()? {
                let (index, error_code, high_watermark) = (reader.i32()?, reader.i16()?, reader.i64()?);
                let (_last_stable, log_start) = (reader.i64()?, reader.i64()?);
                for _aborted in 0..reader.nullable_array_len()?.unwrap_or(0) {
                    reader.take(16)?;
                    reader.skip_tags()?;
                }
                let (_preferred, records) = (reader.i32()?, reader.nullable_bytes()?.unwrap_or_default());
                let provenance = reader.clone().tag(provenance::TAG)?.map(Provenance::decode).transpose()?;
                let diverging =
                    reader.tag(0)?.map(|mut field| Ok((field.i32()?, field.i64()?))).transpose()?;
                visit(PartitionReply {
                    partition: (topic, index),
                    error_code,
                    high_watermark,
                    log_start,
                    diverging,
                    provenance,
                    records,
                });
            }
            reader.skip_tags()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::fetch_response::{EpochEndOffset, FetchableTopicResponse, PartitionData};
    use kafka_protocol::messages::{FetchRequest, FetchResponse};
    use kafka_protocol::protocol::Decodable;
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::apis::Api;
    use crate::protocol::frame::{PREFIX_LEN, RequestHeader};

    const ID: Uuid = Uuid::from_u128(7);

    #[test]
    fn the_codec_reads_the_request() {
        let asked = |index| PartitionFetch {
            found_damage: false,
            partition: (ID, index),
            leader_epoch: 3,
            offset: 40,
            last_epoch: 2,
            log_start: 5,
        };
        let (mut frame, partitions) = (Vec::new(), &[asked(0), asked(1)]);
        ReplicaFetch {
            correlation_id: 1,
            replica_id: 2,
            broker_epoch: 3,
            session_id: 4,
            session_epoch: 5,
            max_wait_ms: 6,
            min_bytes: 7,
            max_bytes: 8,
            partition_max_bytes: 9,
            partitions,
        }
        .write(&mut frame);
        let (header, mut body) = RequestHeader::parse(&frame[PREFIX_LEN..]).unwrap();
        let read = FetchRequest::decode(&mut body, header.version).unwrap();
        assert_eq!(
            (read.replica_state.replica_id.0, read.replica_state.replica_epoch, body.len()),
            (2, 3, 0)
        );
        assert_eq!(
            [read.session_id, read.session_epoch, read.max_wait_ms, read.min_bytes, read.max_bytes],
            [4, 5, 6, 7, 8]
        );
        let last = &read.topics[0].partitions[1];
        assert_eq!(
            [last.partition, last.current_leader_epoch, last.last_fetched_epoch, last.partition_max_bytes],
            [1, 3, 2, 9]
        );
        assert_eq!((read.topics[0].topic_id, last.fetch_offset, last.log_start_offset), (ID, 40, 5));
    }

    fn reply() -> Vec<u8> {
        let partition = PartitionData::default()
            .with_high_watermark(9)
            .with_log_start_offset(2)
            .with_records(Some("batch".into()))
            .with_diverging_epoch(EpochEndOffset::default().with_epoch(3).with_end_offset(8));
        let topic = FetchableTopicResponse::default().with_topic_id(ID).with_partitions(vec![partition]);
        let header = RequestHeader { api: Api::find(1).unwrap(), version: VERSION, correlation_id: 6 };
        let reply = FetchResponse::default().with_session_id(4).with_responses(vec![topic]);
        header.encode_reply(&reply).unwrap().split_off(PREFIX_LEN)
    }

    #[test]
    fn it_reads_the_reply_of_the_codec() {
        let (frame, mut seen) = (reply(), Vec::new());
        let reply = ReplicaReply::parse(&frame).unwrap();
        assert_eq!((reply.correlation_id, reply.error_code, reply.session_id), (6, 0, 4));
        let note = |t: PartitionReply| {
            seen.push((t.partition, t.high_watermark, t.log_start, t.diverging, t.records.to_vec()))
        };
        reply.each_partition(note).unwrap();
        assert_eq!(seen, [((ID, 0), 9, 2, Some((3, 8)), b"batch".to_vec())]);
    }

    proptest! {
        #![proptest_config(crate::protocol::seeded_cases(2000))]

        #[test]
        fn a_damaged_reply_is_refused_or_stays_inside_its_frame(at: usize, byte: u8) {
            let (mut frame, mut records) = (reply(), 0);
            let at = at % frame.len();
            frame[at] = byte;
            let _ = ReplicaReply::parse(&frame).and_then(|reply| reply.each_partition(|told| records += told.records.len()));
            prop_assert!(records < frame.len());
        }
    }
}
