//! For tests and fuzzers: a request of each shape, and what the real decoder makes of a body.

use bytes::Bytes;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Request};

use super::*;
use crate::protocol::apis::{Api, SERVED};
use crate::protocol::wire::Writer;

/// The bytes that the real decoder leaves over, if it accepts the body.
pub fn decoder_leaves(key: ApiKey, version: i16, body: &[u8]) -> Option<usize> {
    let mut body = Bytes::copy_from_slice(body);
    macro_rules! decode_as_one_of {
        ($($request:ident)*) => {
            match key as i16 {
                $($request::KEY => $request::decode(&mut body, version).is_ok(),)*
                _ => panic!("{key:?} has a shape and no decoder here"),
            }
        };
    }
    let is_decoded = decode_as_one_of! {
        AddOffsetsToTxnRequest AddPartitionsToTxnRequest AddRaftVoterRequest AlterClientQuotasRequest
        AlterConfigsRequest AlterPartitionReassignmentsRequest AlterUserScramCredentialsRequest
        ApiVersionsRequest ConsumerGroupDescribeRequest ConsumerGroupHeartbeatRequest CreateAclsRequest
        CreatePartitionsRequest CreateTopicsRequest DeleteAclsRequest DeleteGroupsRequest
        DeleteRecordsRequest DeleteTopicsRequest DescribeAclsRequest DescribeClientQuotasRequest
        DescribeClusterRequest DescribeConfigsRequest DescribeGroupsRequest DescribeLogDirsRequest
        DescribeProducersRequest DescribeQuorumRequest DescribeTopicPartitionsRequest
        DescribeTransactionsRequest DescribeUserScramCredentialsRequest ElectLeadersRequest EndTxnRequest
        FetchRequest FindCoordinatorRequest HeartbeatRequest IncrementalAlterConfigsRequest
        InitProducerIdRequest JoinGroupRequest LeaveGroupRequest ListConfigResourcesRequest
        ListGroupsRequest ListOffsetsRequest ListPartitionReassignmentsRequest ListTransactionsRequest
        MetadataRequest OffsetCommitRequest OffsetDeleteRequest OffsetFetchRequest
        OffsetForLeaderEpochRequest RemoveRaftVoterRequest SaslAuthenticateRequest SaslHandshakeRequest
        SyncGroupRequest TxnOffsetCommitRequest UnregisterBrokerRequest UpdateFeaturesRequest
        WriteTxnMarkersRequest
    };
    is_decoded.then_some(body.len())
}

/// Writes a value with every field present. Its filler is no valid length, so a shape that is
/// out of step with the decoder cannot pass by luck.
fn write_sample(kind: Kind, version: i16, flexible: bool, out: &mut Vec<u8>) {
    match kind {
        Kind::Fixed(len) => out.extend(std::iter::repeat_n(0xf5, len)),
        Kind::Bytes => Writer::new(out, flexible).bytes(b"abcd"),
        Kind::Text => Writer::new(out, flexible).string(b"abc"),
        Kind::Nullable(value) => {
            out.push(1);
            write_sample(*value, version, flexible, out);
        }
        Kind::Array(element) => {
            Writer::new(out, flexible).array_len(2);
            (0..2).for_each(|_| write_sample(*element, version, flexible, out));
        }
        Kind::Struct(fields) => {
            let (tagged, plain): (Vec<_>, Vec<_>) = fields
                .iter()
                .filter(|f| (f.first..=f.last).contains(&version))
                .partition(|f| f.tag.is_some());
            plain.iter().for_each(|field| write_sample(field.kind, version, flexible, out));
            if flexible {
                out.push(tagged.len() as u8 + 1);
                for field in tagged {
                    let mut contents = Vec::new();
                    write_sample(field.kind, version, true, &mut contents);
                    out.extend([field.tag.unwrap() as u8, contents.len() as u8]);
                    out.extend(contents);
                }
                out.extend([99, 1, 0xf5]);
            }
        }
    }
}

pub fn samples() -> Vec<(&'static Api, i16, Vec<u8>)> {
    let guarded = SERVED.iter().filter(|api| api.shape.is_some());
    let versions = guarded.flat_map(|api| api.versions.clone().map(move |version| (api, version)));
    let sample = |(api, version): (&'static Api, i16)| {
        let mut body = Vec::new();
        write_sample(Kind::Struct(api.shape.unwrap()), version, version >= api.flexible_from, &mut body);
        (api, version, body)
    };
    versions.map(sample).collect()
}

pub fn guard(api: &Api, version: i16, body: &[u8]) -> Result<usize, Malformed> {
    check(api.shape.unwrap(), version, version >= api.flexible_from, body)
}
