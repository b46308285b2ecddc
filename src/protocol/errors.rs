//! Where each kind of reply has its error codes, so that they can be counted.

use kafka_protocol::messages::*;

pub trait ErrorCodes {
    /// Passes on each code in the reply, 0 included.
    fn error_codes(&self, note: &mut impl FnMut(i16));
}

macro_rules! walk {
    ($note:ident, $parent:ident, $code:ident) => {
        $note($parent.$code)
    };
    ($note:ident, $parent:ident, $list:ident $(. $rest:ident)+) => {
        for item in &$parent.$list {
            walk!($note, item, $($rest).+)
        }
    };
}

/// All but the last field of a path are lists.
macro_rules! error_codes {
    ($($reply:ty: $($($field:ident).+),+;)+) => {$(
        impl ErrorCodes for $reply {
            fn error_codes(&self, note: &mut impl FnMut(i16)) {
                let reply = self;
                $(walk!(note, reply, $($field).+);)+
            }
        }
    )+};
}

error_codes! {
    AddOffsetsToTxnResponse: error_code;
    AddPartitionsToTxnResponse: error_code,
        results_by_transaction.topic_results.results_by_partition.partition_error_code,
        results_by_topic_v3_and_below.results_by_partition.partition_error_code;
    AddRaftVoterResponse: error_code;
    AlterClientQuotasResponse: entries.error_code;
    AlterConfigsResponse: responses.error_code;
    AlterPartitionReassignmentsResponse: error_code, responses.partitions.error_code;
    AlterUserScramCredentialsResponse: results.error_code;
    ApiVersionsResponse: error_code;
    ConsumerGroupDescribeResponse: groups.error_code;
    ConsumerGroupHeartbeatResponse: error_code;
    CreateAclsResponse: results.error_code;
    CreatePartitionsResponse: results.error_code;
    CreateTopicsResponse: topics.error_code;
    DeleteAclsResponse: filter_results.error_code, filter_results.matching_acls.error_code;
    DeleteGroupsResponse: results.error_code;
    DeleteRecordsResponse: topics.partitions.error_code;
    DeleteTopicsResponse: responses.error_code;
    DescribeAclsResponse: error_code;
    DescribeClientQuotasResponse: error_code;
    DescribeClusterResponse: error_code;
    DescribeGroupsResponse: groups.error_code;
    DescribeLogDirsResponse: error_code, results.error_code;
    DescribeProducersResponse: topics.partitions.error_code;
    DescribeQuorumResponse: error_code, topics.partitions.error_code;
    DescribeTopicPartitionsResponse: topics.error_code, topics.partitions.error_code;
    DescribeTransactionsResponse: transaction_states.error_code;
    DescribeUserScramCredentialsResponse: error_code, results.error_code;
    ElectLeadersResponse: error_code, replica_election_results.partition_result.error_code;
    EndTxnResponse: error_code;
    FindCoordinatorResponse: error_code, coordinators.error_code;
    HeartbeatResponse: error_code;
    IncrementalAlterConfigsResponse: responses.error_code;
    InitProducerIdResponse: error_code;
    JoinGroupResponse: error_code;
    LeaveGroupResponse: error_code, members.error_code;
    ListConfigResourcesResponse: error_code;
    ListGroupsResponse: error_code;
    ListOffsetsResponse: topics.partitions.error_code;
    ListPartitionReassignmentsResponse: error_code;
    ListTransactionsResponse: error_code;
    MetadataResponse: error_code, topics.error_code, topics.partitions.error_code;
    OffsetCommitResponse: topics.partitions.error_code;
    OffsetDeleteResponse: error_code, topics.partitions.error_code;
    OffsetFetchResponse: error_code, topics.partitions.error_code, groups.error_code,
        groups.topics.partitions.error_code;
    OffsetForLeaderEpochResponse: topics.partitions.error_code;
    RemoveRaftVoterResponse: error_code;
    SaslAuthenticateResponse: error_code;
    SaslHandshakeResponse: error_code;
    SyncGroupResponse: error_code;
    TxnOffsetCommitResponse: topics.partitions.error_code;
    UnregisterBrokerResponse: error_code;
    UpdateFeaturesResponse: error_code;
    WriteTxnMarkersResponse: markers.topics.partitions.error_code;
}
