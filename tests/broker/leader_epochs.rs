//! OffsetForLeaderEpoch finds the end of an epoch.

use kafka_protocol::messages::OffsetForLeaderEpochRequest;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};

use crate::delete_records::delete_at;
use crate::support::*;

#[test]
fn the_one_epoch_ends_with_the_log_at_every_version() {
    let broker = Broker::start(&[]);
    let mut client = broker.client();
    let topic = client.create("t", 1, &[]);
    client.fill(&topic, 0, 4, 10);
    delete_at(&mut client, 2, &topic, 0, 2);
    // The partition, the current epoch and the one asked for; then the error, the epoch and its end.
    let cases = [
        ((0, -1, 0), (0, 0, 4)),
        ((0, 0, 1), (0, -1, -1)),
        ((0, 0, -1), (0, -1, -1)),
        ((0, 0, -2), (0, -2, 2)),
        ((0, 1, 0), (code::UNKNOWN_LEADER_EPOCH, -1, -1)),
        ((3, 0, 0), (code::UNKNOWN_TOPIC_OR_PARTITION, -1, -1)),
    ];
    let partitions = cases.map(|((partition, current, epoch), _)| {
        OffsetForLeaderPartition::default()
            .with_partition(partition)
            .with_current_leader_epoch(current)
            .with_leader_epoch(epoch)
    });
    let wanted =
        OffsetForLeaderTopic::default().with_topic(topic.wire_name()).with_partitions(partitions.into());
    for version in 2..=4 {
        let reply =
            client.call(&OffsetForLeaderEpochRequest::default().with_topics(vec![wanted.clone()]), version);
        let found: Vec<_> =
            reply.topics[0].partitions.iter().map(|p| (p.error_code, p.leader_epoch, p.end_offset)).collect();
        assert_eq!(found, cases.map(|(_, expected)| expected), "v{version}");
    }
}
