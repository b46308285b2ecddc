//! For tests and fuzzers: a request of each shape, and what the real decoder makes of a body.

use bytes::Bytes;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Decodable;

use super::*;
use crate::protocol::apis::{Api, SERVED};
use crate::protocol::wire::Writer;

/// The bytes that the real decoder leaves over, if it accepts the body.
pub fn decoder_leaves(key: ApiKey, version: i16, body: &[u8]) -> Option<usize> {
    fn run<T: Decodable>(version: i16, body: &[u8]) -> Option<usize> {
        let mut body = Bytes::copy_from_slice(body);
        T::decode(&mut body, version).ok().map(|_| body.len())
    }
    match key {
        ApiKey::Fetch => run::<FetchRequest>(version, body),
        ApiKey::ListOffsets => run::<ListOffsetsRequest>(version, body),
        ApiKey::DeleteRecords => run::<DeleteRecordsRequest>(version, body),
        ApiKey::OffsetForLeaderEpoch => run::<OffsetForLeaderEpochRequest>(version, body),
        ApiKey::Metadata => run::<MetadataRequest>(version, body),
        ApiKey::FindCoordinator => run::<FindCoordinatorRequest>(version, body),
        ApiKey::OffsetCommit => run::<OffsetCommitRequest>(version, body),
        ApiKey::OffsetFetch => run::<OffsetFetchRequest>(version, body),
        ApiKey::JoinGroup => run::<JoinGroupRequest>(version, body),
        ApiKey::Heartbeat => run::<HeartbeatRequest>(version, body),
        ApiKey::LeaveGroup => run::<LeaveGroupRequest>(version, body),
        ApiKey::SyncGroup => run::<SyncGroupRequest>(version, body),
        ApiKey::DescribeGroups => run::<DescribeGroupsRequest>(version, body),
        ApiKey::ListGroups => run::<ListGroupsRequest>(version, body),
        ApiKey::DeleteGroups => run::<DeleteGroupsRequest>(version, body),
        ApiKey::OffsetDelete => run::<OffsetDeleteRequest>(version, body),
        ApiKey::ConsumerGroupHeartbeat => run::<ConsumerGroupHeartbeatRequest>(version, body),
        ApiKey::ConsumerGroupDescribe => run::<ConsumerGroupDescribeRequest>(version, body),
        ApiKey::ApiVersions => run::<ApiVersionsRequest>(version, body),
        ApiKey::CreateTopics => run::<CreateTopicsRequest>(version, body),
        ApiKey::DeleteTopics => run::<DeleteTopicsRequest>(version, body),
        ApiKey::InitProducerId => run::<InitProducerIdRequest>(version, body),
        ApiKey::DescribeAcls => run::<DescribeAclsRequest>(version, body),
        ApiKey::CreateAcls => run::<CreateAclsRequest>(version, body),
        ApiKey::DeleteAcls => run::<DeleteAclsRequest>(version, body),
        ApiKey::SaslHandshake => run::<SaslHandshakeRequest>(version, body),
        ApiKey::SaslAuthenticate => run::<SaslAuthenticateRequest>(version, body),
        ApiKey::DescribeUserScramCredentials => run::<DescribeUserScramCredentialsRequest>(version, body),
        ApiKey::AlterUserScramCredentials => run::<AlterUserScramCredentialsRequest>(version, body),
        ApiKey::DescribeClientQuotas => run::<DescribeClientQuotasRequest>(version, body),
        ApiKey::AlterClientQuotas => run::<AlterClientQuotasRequest>(version, body),
        ApiKey::DescribeConfigs => run::<DescribeConfigsRequest>(version, body),
        ApiKey::AlterConfigs => run::<AlterConfigsRequest>(version, body),
        ApiKey::DescribeLogDirs => run::<DescribeLogDirsRequest>(version, body),
        ApiKey::CreatePartitions => run::<CreatePartitionsRequest>(version, body),
        ApiKey::IncrementalAlterConfigs => run::<IncrementalAlterConfigsRequest>(version, body),
        ApiKey::ListPartitionReassignments => run::<ListPartitionReassignmentsRequest>(version, body),
        ApiKey::ElectLeaders => run::<ElectLeadersRequest>(version, body),
        ApiKey::AlterPartitionReassignments => run::<AlterPartitionReassignmentsRequest>(version, body),
        ApiKey::DescribeQuorum => run::<DescribeQuorumRequest>(version, body),
        ApiKey::UpdateFeatures => run::<UpdateFeaturesRequest>(version, body),
        ApiKey::UnregisterBroker => run::<UnregisterBrokerRequest>(version, body),
        ApiKey::AddRaftVoter => run::<AddRaftVoterRequest>(version, body),
        ApiKey::RemoveRaftVoter => run::<RemoveRaftVoterRequest>(version, body),
        ApiKey::AddPartitionsToTxn => run::<AddPartitionsToTxnRequest>(version, body),
        ApiKey::AddOffsetsToTxn => run::<AddOffsetsToTxnRequest>(version, body),
        ApiKey::EndTxn => run::<EndTxnRequest>(version, body),
        ApiKey::WriteTxnMarkers => run::<WriteTxnMarkersRequest>(version, body),
        ApiKey::TxnOffsetCommit => run::<TxnOffsetCommitRequest>(version, body),
        ApiKey::DescribeTransactions => run::<DescribeTransactionsRequest>(version, body),
        ApiKey::ListTransactions => run::<ListTransactionsRequest>(version, body),
        ApiKey::DescribeProducers => run::<DescribeProducersRequest>(version, body),
        ApiKey::DescribeCluster => run::<DescribeClusterRequest>(version, body),
        ApiKey::ListConfigResources => run::<ListConfigResourcesRequest>(version, body),
        ApiKey::DescribeTopicPartitions => run::<DescribeTopicPartitionsRequest>(version, body),
        other => panic!("{other:?} has a shape and no decoder here"),
    }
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
