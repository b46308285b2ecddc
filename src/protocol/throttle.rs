//! Where an encoded reply has its `throttle_time_ms`, which is known only once the reply has been made.

use super::apis::ApiKey;
use super::frame::{PREFIX_LEN, RequestHeader};
use super::wire::Reader;

/// Sets the throttle time in the whole reply frame for a request, unless it has a longer one or no such field.
/// Returns the longer of the two.
pub fn raise_throttle_time(header: RequestHeader, frame: &mut [u8], throttle_ms: i32) -> i32 {
    let field = position(header, frame).and_then(|at| frame.get_mut(at..)?.first_chunk_mut());
    let Some(field) = field else { return throttle_ms };
    let longer = throttle_ms.max(i32::from_be_bytes(*field));
    *field = longer.to_be_bytes();
    longer
}

fn position(header: RequestHeader, frame: &[u8]) -> Option<usize> {
    use ApiKey::*;
    let first_version = match header.api.key {
        // Produce has an encoder of its own.
        Produce | SaslHandshake | SaslAuthenticate | WriteTxnMarkers | DescribeQuorum => return None,
        Metadata | OffsetCommit | OffsetFetch => 3,
        ListOffsets | JoinGroup => 2,
        ApiVersions | FindCoordinator | Heartbeat | LeaveGroup | SyncGroup | DescribeGroups | ListGroups => 1,
        _ => 0,
    };
    if header.version < first_version || !header.is_served() {
        return None;
    }
    let (after_correlation_id, tags) = (PREFIX_LEN + 4, usize::from(header.is_flexible()));
    match header.api.key {
        // It follows the error code.
        OffsetDelete => Some(after_correlation_id + 2),
        // It follows the error code and the APIs, and this reply's header never has tags.
        ApiVersions => {
            let mut reader = Reader::new(frame.get(after_correlation_id + 2..)?, header.is_flexible());
            let count = reader.nullable_array_len().ok()??;
            Some(frame.len() - reader.rest().len() + count * (3 * 2 + tags))
        }
        _ => Some(after_correlation_id + tags),
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::*;
    use kafka_protocol::protocol::Request;

    use super::*;
    use crate::protocol::apis::{Api, SERVED};
    use crate::protocol::frame::RequestHeader;

    macro_rules! check {
        ($($request:ident)*) => {
            [$({
                let api = Api::find($request::KEY).unwrap();
                let reply = <$request as Request>::Response::default;
                for version in api.versions.clone() {
                    let header = RequestHeader { api, version, correlation_id: 7 };
                    let encode = |ms| header.encode_reply(&reply().with_throttle_time_ms(ms)).unwrap();
                    let mut frame = encode(5);
                    assert_eq!(raise_throttle_time(header, &mut frame, 900), 900);
                    raise_throttle_time(header, &mut frame, 6);
                    assert_eq!(frame, encode(900), "{:?} v{version}", api.key);
                }
                api.key
            }),*]
        };
    }

    #[test]
    fn the_field_is_where_the_codec_has_it_in_every_reply() {
        let checked = check! {
            AddOffsetsToTxnRequest AddPartitionsToTxnRequest AddRaftVoterRequest AlterClientQuotasRequest
            AlterConfigsRequest AlterPartitionReassignmentsRequest AlterUserScramCredentialsRequest
            ApiVersionsRequest ConsumerGroupDescribeRequest ConsumerGroupHeartbeatRequest CreateAclsRequest
            CreatePartitionsRequest CreateTopicsRequest DeleteAclsRequest DeleteGroupsRequest
            DeleteRecordsRequest DeleteTopicsRequest DescribeAclsRequest DescribeClientQuotasRequest
            DescribeClusterRequest DescribeConfigsRequest DescribeGroupsRequest DescribeLogDirsRequest
            DescribeProducersRequest DescribeTopicPartitionsRequest DescribeTransactionsRequest
            DescribeUserScramCredentialsRequest ElectLeadersRequest EndTxnRequest FetchRequest
            FindCoordinatorRequest HeartbeatRequest IncrementalAlterConfigsRequest InitProducerIdRequest
            JoinGroupRequest LeaveGroupRequest ListConfigResourcesRequest ListGroupsRequest
            ListOffsetsRequest ListPartitionReassignmentsRequest ListTransactionsRequest MetadataRequest
            OffsetCommitRequest OffsetDeleteRequest OffsetFetchRequest OffsetForLeaderEpochRequest
            RemoveRaftVoterRequest SyncGroupRequest TxnOffsetCommitRequest UnregisterBrokerRequest
            UpdateFeaturesRequest
        };
        for api in SERVED.iter().filter(|api| !checked.contains(&api.key)) {
            let header = RequestHeader { api, version: *api.versions.end(), correlation_id: 7 };
            assert_eq!(position(header, &[0; 64]), None, "add {:?} to the list above", api.key);
        }
    }

    #[test]
    fn in_api_versions_it_follows_the_list() {
        let api = Api::find(ApiKey::ApiVersions as i16).unwrap();
        for version in api.versions.clone() {
            let header = RequestHeader { api, version, correlation_id: 7 };
            let reply = ApiVersionsResponse::default().with_api_keys(vec![Default::default(); 200]);
            let mut frame = header.encode_reply(&reply).unwrap();
            raise_throttle_time(header, &mut frame, 900);
            assert_eq!(frame, header.encode_reply(&reply.with_throttle_time_ms(900)).unwrap());
        }
    }
}
