//! The Produce request and its reply, coded without an allocation for the usual small request.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use uuid::Uuid;

use super::ApiError;
use super::frame::RequestHeader;
use super::guard::{MAX_ELEMENTS, TOO_MANY_ELEMENTS};
use super::hint::{LeaderHint, LeaderHints};
use super::refusal::{BadRecord, ListedRecords};
use super::wire::{Malformed, Reader, Writer};

const TOPIC_IDS_FROM: i16 = 13;
const HINTS_FROM: i16 = 10;

/// A decoded request. Its ranges point into the body that it was decoded from.
pub struct ProduceRequest {
    pub transactional_id: Option<Arc<str>>,
    pub acks: i16,
    pub timeout_ms: i32,
    pub topics: SmallVec<[ProduceTopic; 1]>,
    /// The partitions of all the topics, in order.
    pub partitions: SmallVec<[ProducePartition; 1]>,
    pub bad_records: ListedRecords,
}

pub struct ProduceTopic {
    pub name: TopicField,
    /// Its part of [`ProduceRequest::partitions`].
    pub partitions: Range<usize>,
}

pub enum TopicField {
    Name(SmallVec<[u8; 32]>),
    Id(Uuid),
}

pub struct ProducePartition {
    pub index: i32,
    pub records: Range<usize>,
    /// What the reply says. The handler fills it in.
    pub outcome: Result<Appended, ApiError>,
    pub leader: Option<LeaderHint>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Appended {
    pub base_offset: i64,
    /// -1 unless the topic has `LogAppendTime`.
    pub log_append_time: i64,
    pub log_start_offset: i64,
}

impl ProduceRequest {
    pub fn decode(header: &RequestHeader, body: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(body, header.is_flexible());
        let transactional_id = reader.nullable_text()?.map(Arc::from);
        let (acks, timeout_ms) = (reader.i16()?, reader.i32()?);
        let mut request = Self {
            transactional_id,
            acks,
            timeout_ms,
            topics: SmallVec::new(),
            partitions: SmallVec::new(),
            bad_records: ListedRecords::default(),
        };
        let topics = reader.array_len()?;
        for _ in 0..topics {
            let name = if header.version >= TOPIC_IDS_FROM {
                TopicField::Id(reader.uuid()?)
            } else {
                TopicField::Name(SmallVec::from_slice(reader.string()?))
            };
            let first = request.partitions.len();
            let partitions = first..first + reader.array_len()?;
            if topics + partitions.end > MAX_ELEMENTS {
                return Err(TOO_MANY_ELEMENTS);
            }
            for _ in partitions.clone() {
                let index = reader.i32()?;
                let len = reader.nullable_bytes()?.map_or(0, <[u8]>::len);
                let end = body.len() - reader.rest().len();
                let outcome = Ok(Appended::default());
                request.partitions.push(ProducePartition {
                    index,
                    records: end - len..end,
                    outcome,
                    leader: None,
                });
                reader.skip_tags()?;
            }
            request.topics.push(ProduceTopic { name, partitions });
            reader.skip_tags()?;
        }
        reader.skip_tags()?;
        Ok(request)
    }

    /// Appends the reply frame to `out`.
    pub fn write_reply(
        &self,
        header: &RequestHeader,
        hints: &LeaderHints,
        throttle_ms: i32,
        out: &mut Vec<u8>,
    ) {
        header.write_reply(out, |out| {
            let mut writer = Writer::new(out, header.is_flexible());
            writer.array_len(self.topics.len());
            for topic in &self.topics {
                match &topic.name {
                    TopicField::Name(name) => writer.string(name),
                    TopicField::Id(id) => writer.uuid(*id),
                }
                writer.array_len(topic.partitions.len());
                for part in topic.partitions.clone() {
                    self.partitions[part].write(self.bad_records.of(part), header.version, &mut writer);
                }
                writer.no_tags();
            }
            writer.i32(throttle_ms);
            hints.write_endpoints(header.version >= HINTS_FROM, &mut writer);
            0
        });
    }
}

impl ProducePartition {
    fn write(&self, bad_records: &[BadRecord], version: i16, writer: &mut Writer) {
        const FAILED: Appended = Appended { base_offset: -1, log_append_time: -1, log_start_offset: -1 };
        let (appended, error) = (self.outcome.as_ref().unwrap_or(&FAILED), self.outcome.as_ref().err());
        writer.i32(self.index);
        writer.i16(error.map_or(0, |error| error.code.code()));
        writer.i64(appended.base_offset);
        writer.i64(appended.log_append_time);
        if version >= 5 {
            writer.i64(appended.log_start_offset);
        }
        if version >= 8 {
            writer.array_len(bad_records.len());
            for record in bad_records {
                writer.i32(record.index);
                writer.string(record.to_string().as_bytes());
                writer.no_tags();
            }
            writer.nullable_string(error.and_then(|error| error.message.as_deref()).map(str::as_bytes));
        }
        match self.leader.filter(|_| version >= HINTS_FROM) {
            Some(leader) => writer.one_tag(0, &leader.encode()),
            None => writer.no_tags(),
        }
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
    use kafka_protocol::messages::produce_response::{
        BatchIndexAndErrorMessage, LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse,
        TopicProduceResponse,
    };
    use kafka_protocol::messages::{self, TopicName};
    use kafka_protocol::protocol::{Encodable, StrBytes};
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::ErrorCode;
    use crate::protocol::apis::Api;
    use crate::protocol::refusal::Fault;

    const ID: Uuid = Uuid::from_u128(77);

    fn name() -> TopicName {
        TopicName(StrBytes::from_static_str("orders"))
    }

    fn sample(version: i16) -> (RequestHeader, Vec<u8>) {
        let partitions = vec![
            PartitionProduceData::default().with_index(3).with_records(Some("batch".into())),
            PartitionProduceData::default().with_index(4).with_records(None),
        ];
        let topic =
            TopicProduceData::default().with_name(name()).with_topic_id(ID).with_partition_data(partitions);
        let mut body = Vec::new();
        let request = messages::ProduceRequest::default().with_acks(-1).with_topic_data(vec![topic]);
        request.encode(&mut body, version).unwrap();
        (RequestHeader { api: Api::find(0).unwrap(), version, correlation_id: 9 }, body)
    }

    #[test]
    fn request_and_reply_match_the_codec_at_every_version() {
        for version in Api::find(0).unwrap().versions.clone() {
            let (header, body) = sample(version);
            let mut request = ProduceRequest::decode(&header, &body).unwrap();
            assert_eq!(request.acks, -1);
            assert_eq!(&body[request.partitions[0].records.clone()], b"batch");
            assert!(request.partitions[1].records.is_empty());

            request.partitions[0].outcome =
                Ok(Appended { base_offset: 5, log_append_time: 6, log_start_offset: 2 });
            let bad = BadRecord { index: 6, fault: Fault::NoKey };
            request.bad_records.add(1, vec![bad]);
            request.partitions[1].outcome = Err(ApiError::new(ErrorCode::InvalidRecord, "why"));
            let listed = BatchIndexAndErrorMessage::default()
                .with_batch_index(6)
                .with_batch_index_error_message(Some(bad.to_string().into()));
            let mut reply = Vec::new();
            request.partitions[1].leader = Some(LeaderHint { id: 2, epoch: 7 });
            request.write_reply(&header, &LeaderHints::sample(), 8, &mut reply);
            let hinted = version >= HINTS_FROM;
            let leader = LeaderIdAndEpoch::default().with_leader_id(2.into()).with_leader_epoch(7);
            let endpoint = NodeEndpoint::default().with_node_id(2.into()).with_host("h".into()).with_port(9);

            let partition = |index, offset| {
                PartitionProduceResponse::default().with_index(index).with_base_offset(offset)
            };
            let partitions = vec![
                partition(3, 5).with_log_append_time_ms(6).with_log_start_offset(2),
                partition(4, -1)
                    .with_error_code(87)
                    .with_record_errors(vec![listed])
                    .with_error_message(Some("why".into()))
                    .with_current_leader(if hinted { leader } else { Default::default() }),
            ];
            let topic = TopicProduceResponse::default().with_name(name()).with_topic_id(ID);
            let topics = vec![topic.with_partition_responses(partitions)];
            let expected = messages::ProduceResponse::default()
                .with_responses(topics)
                .with_throttle_time_ms(8)
                .with_node_endpoints(Vec::from_iter(hinted.then_some(endpoint)));
            assert_eq!(reply, header.encode_reply(&expected).unwrap(), "v{version}");
        }
    }

    proptest! {
        #![proptest_config(crate::protocol::seeded_cases(2000))]

        #[test]
        fn a_damaged_request_is_refused_or_stays_inside_its_body(version in 3..=13i16, at: usize, byte: u8) {
            let (header, mut body) = sample(version);
            let at = at % body.len();
            prop_assert!(ProduceRequest::decode(&header, &body[..at]).is_err());
            body[at] = byte;
            if let Ok(request) = ProduceRequest::decode(&header, &body) {
                prop_assert!(request.partitions.iter().all(|p| body.get(p.records.clone()).is_some()));
            }
        }
    }
}
