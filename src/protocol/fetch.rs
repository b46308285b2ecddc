//! The Fetch reply, encoded around gaps that the records fill as they are sent.

use std::sync::Arc;

use uuid::Uuid;

use super::ErrorCode;
use super::frame::RequestHeader;
use super::hint::{LeaderHint, LeaderHints};
use super::marker::Aborted;
use super::provenance::{self, Provenance};
use super::wire::Writer;

/// The first version that names topics by id.
pub const TOPIC_IDS_FROM: i16 = 13;
/// The first version whose clients can read from a follower.
pub const FOLLOWER_READS_FROM: i16 = 11;
const TAGS_FROM: i16 = 12;
/// The first version with room for a leader's address. Earlier ones could name the leader alone, but kafka-python
/// then stops fetching from a broker that its metadata lacks, such as one that has just come back.
const HINTS_FROM: i16 = 16;

/// A topic as a request names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicRef {
    Name(Arc<str>),
    Id(Uuid),
}

#[derive(Default)]
pub struct FetchReply<'a> {
    pub throttle_ms: i32,
    pub error: Option<ErrorCode>,
    pub session_id: i32,
    pub read_committed: bool,
    /// Neighbours with the same topic are listed under it once.
    pub partitions: &'a [FetchedPartition],
    pub hints: LeaderHints<'a>,
}

pub struct FetchedPartition {
    pub topic: TopicRef,
    pub index: i32,
    pub error: Option<ErrorCode>,
    pub high_watermark: i64,
    pub last_stable_offset: i64,
    pub log_start_offset: i64,
    /// Those that its records may belong to.
    pub aborted: Vec<Aborted>,
    pub records_len: usize,
    pub redirect: Option<Redirect>,
    /// Only for another replica.
    pub provenance: Option<Box<Provenance>>,
}

/// Why a partition has no records in the reply, and where the client should fetch instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Redirect {
    /// The follower's log diverges from the leader's no later than the end of this epoch.
    Diverging {
        epoch: i32,
        end_offset: i64,
    },
    Leader(LeaderHint),
    /// A follower in the consumer's rack.
    Replica(i32),
}

impl FetchedPartition {
    /// A partition with no offsets, records or error filled in yet.
    pub fn new(topic: TopicRef, index: i32) -> Self {
        Self {
            topic,
            index,
            error: None,
            high_watermark: -1,
            last_stable_offset: -1,
            aborted: Vec::new(),
            log_start_offset: -1,
            records_len: 0,
            redirect: None,
            provenance: None,
        }
    }

    fn write_tags(&self, version: i16, writer: &mut Writer) {
        let redirect = match self.redirect.filter(|_| version >= TAGS_FROM) {
            Some(Redirect::Diverging { epoch, end_offset }) => {
                Some((0, [&epoch.to_be_bytes()[..], &end_offset.to_be_bytes(), &[0]].concat()))
            }
            Some(Redirect::Leader(leader)) if version >= HINTS_FROM => Some((1, leader.encode().to_vec())),
            Some(Redirect::Leader(_) | Redirect::Replica(_)) | None => None,
        };
        let provenance = self.provenance.as_ref().map(|provenance| (provenance::TAG, provenance.encode()));
        writer.tags([redirect, provenance].iter().flatten().map(|(tag, contents)| (*tag, &contents[..])));
    }
}

impl FetchReply<'_> {
    /// Appends the frame, less its records, to `out`. For each partition with records, `gap` is told the
    /// position in `out` where its records belong.
    pub fn write(&self, header: &RequestHeader, out: &mut Vec<u8>, mut gap: impl FnMut(usize)) {
        header.write_reply(out, |out| {
            let mut writer = Writer::new(out, header.is_flexible());
            writer.i32(self.throttle_ms);
            if header.version >= 7 {
                writer.i16(self.error.map_or(0, |error| error.code()));
                writer.i32(self.session_id);
            }
            let topics = || self.partitions.chunk_by(|a, b| a.topic == b.topic);
            writer.array_len(topics().count());
            for partitions in topics() {
                match &partitions[0].topic {
                    TopicRef::Name(name) => writer.string(name.as_bytes()),
                    TopicRef::Id(id) => writer.uuid(*id),
                }
                writer.array_len(partitions.len());
                for partition in partitions {
                    self.write_partition(partition, header.version, &mut writer);
                    if partition.records_len > 0 {
                        gap(writer.position());
                    }
                    partition.write_tags(header.version, &mut writer);
                }
                writer.no_tags();
            }
            self.hints.write_endpoints(header.version >= HINTS_FROM, &mut writer);
            self.partitions.iter().map(|partition| partition.records_len).sum()
        });
    }

    fn write_partition(&self, partition: &FetchedPartition, version: i16, writer: &mut Writer) {
        writer.i32(partition.index);
        writer.i16(partition.error.map_or(0, |error| error.code()));
        writer.i64(partition.high_watermark);
        writer.i64(partition.last_stable_offset);
        if version >= 5 {
            writer.i64(partition.log_start_offset);
        }
        // Kafka has an empty list for a partition that it has not tried to read.
        let is_unread = matches!(
            partition.error,
            Some(
                ErrorCode::UnknownTopicOrPartition
                    | ErrorCode::UnknownTopicId
                    | ErrorCode::TopicAuthorizationFailed
            )
        );
        let aborted = if self.read_committed { &partition.aborted[..] } else { &[] };
        writer.nullable_len((self.read_committed || is_unread).then_some(aborted.len()));
        for aborted in aborted {
            writer.i64(aborted.producer_id);
            writer.i64(aborted.first_offset);
            writer.no_tags();
        }
        if version >= FOLLOWER_READS_FROM {
            writer.i32(if let Some(Redirect::Replica(id)) = partition.redirect { id } else { -1 });
        }
        writer.nullable_len(Some(partition.records_len));
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::fetch_response::{
        AbortedTransaction, EpochEndOffset, FetchableTopicResponse, LeaderIdAndEpoch, NodeEndpoint,
        PartitionData,
    };
    use kafka_protocol::messages::{FetchResponse, TopicName};

    use super::*;
    use crate::protocol::apis::Api;

    #[test]
    fn the_reply_matches_the_codec_byte_for_byte() {
        let api = Api::find(1).unwrap();
        let parts: [(&str, i32, Vec<u8>); 3] =
            [("a", 0, vec![7; 300]), ("a", 1, vec![]), ("bb", 0, vec![8; 5])];
        for (version, read_committed) in api.versions.clone().flat_map(|v| [(v, false), (v, true)]) {
            let header = RequestHeader { api, version, correlation_id: 3 };
            let id = |name: &str| Uuid::from_u128(name.len() as u128);
            let session_id = if version >= 7 { 11 } else { 0 };
            let ours = parts.each_ref().map(|(name, index, records)| FetchedPartition {
                provenance: None,
                topic: if version >= 13 { TopicRef::Id(id(name)) } else { TopicRef::Name((*name).into()) },
                index: *index,
                error: records.is_empty().then_some(ErrorCode::OffsetOutOfRange),
                high_watermark: 40,
                last_stable_offset: 35,
                aborted: vec![Aborted { producer_id: 6, first_offset: 9, marker_offset: 12 }],
                log_start_offset: 2,
                records_len: records.len(),
                redirect: Some(match records.len() {
                    0 => Redirect::Leader(LeaderHint { id: 2, epoch: 7 }),
                    5 => Redirect::Replica(3),
                    _ => Redirect::Diverging { epoch: 4, end_offset: 30 },
                }),
            });
            let (mut frame, mut gaps) = (Vec::new(), Vec::new());
            let (partitions, hints) = (&ours, LeaderHints::sample());
            let reply = FetchReply { session_id, read_committed, partitions, hints, ..Default::default() };
            reply.write(&header, &mut frame, |gap| gaps.push(gap));
            for (gap, part) in gaps.into_iter().zip([&parts[0], &parts[2]]).rev() {
                frame.splice(gap..gap, part.2.iter().copied());
            }

            let partition = |(_, index, records): &(&str, i32, Vec<u8>)| {
                let (data, leader, diverging) =
                    (PartitionData::default(), LeaderIdAndEpoch::default(), EpochEndOffset::default());
                let data = match (records.len(), version) {
                    (0, HINTS_FROM..) => {
                        data.with_current_leader(leader.with_leader_id(2.into()).with_leader_epoch(7))
                    }
                    (5, FOLLOWER_READS_FROM..) => data.with_preferred_read_replica(3.into()),
                    (300, TAGS_FROM..) => {
                        data.with_diverging_epoch(diverging.with_epoch(4).with_end_offset(30))
                    }
                    _ => data,
                };
                data.with_partition_index(*index)
                    .with_error_code(records.is_empty().into())
                    .with_high_watermark(40)
                    .with_last_stable_offset(35)
                    .with_log_start_offset(2)
                    .with_aborted_transactions(read_committed.then(|| {
                        vec![AbortedTransaction::default().with_producer_id(6.into()).with_first_offset(9)]
                    }))
                    .with_records(Some(records.clone().into()))
            };
            let topics = parts.chunk_by(|a, b| a.0 == b.0).map(|parts| {
                FetchableTopicResponse::default()
                    .with_topic(TopicName(parts[0].0.into()))
                    .with_topic_id(id(parts[0].0))
                    .with_partitions(parts.iter().map(partition).collect())
            });
            let endpoint = NodeEndpoint::default().with_node_id(2.into()).with_host("h".into()).with_port(9);
            let expected = FetchResponse::default()
                .with_session_id(session_id)
                .with_responses(topics.collect())
                .with_node_endpoints(Vec::from_iter((version >= HINTS_FROM).then_some(endpoint)));
            assert_eq!(frame, header.encode_reply(&expected).unwrap(), "v{version}");
        }
    }
}
