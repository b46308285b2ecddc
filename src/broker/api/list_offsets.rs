//! ListOffsets.

use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};

use super::{Task, in_windows};
use crate::broker::replica::OffsetQuery;
use crate::io::random::HashMap;
use crate::protocol::ErrorCode;
use crate::security::Operation;

/// How many of a request's lookups are on their way at once.
const WINDOW: usize = 64;

/// `None` for a question about tiered storage, which holds no records.
fn query(timestamp: i64, version: i16) -> Result<Option<OffsetQuery>, ErrorCode> {
    match (timestamp, version) {
        (0.., _) => Ok(Some(OffsetQuery::AtOrAfter(timestamp))),
        (-1, _) => Ok(Some(OffsetQuery::Latest)),
        (-2, _) | (-4, 8..) => Ok(Some(OffsetQuery::Earliest)),
        (-3, 7..) => Ok(Some(OffsetQuery::MaxTimestamp)),
        (-5, 9..) | (-6, 11..) => Ok(None),
        _ => Err(ErrorCode::UnsupportedVersion),
    }
}

pub async fn list_offsets(task: &Task, mut request: ListOffsetsRequest) -> ListOffsetsResponse {
    let mut mentions = HashMap::<_, u32>::default();
    for topic in &mut request.topics {
        // A partition that is named twice is refused once.
        topic.partitions.retain(|partition| {
            let count = mentions.entry((topic.name.clone(), partition.partition_index)).or_default();
            *count += 1;
            *count == 1
        });
    }
    let (catalog, rights, mut topics) = (task.context.catalog(), task.rights(), Vec::new());
    for topic in &request.topics {
        let (mut partitions, admitted) = (Vec::new(), rights.check_topic(Operation::Describe, &topic.name));
        let asked = topic.partitions.iter().map(|partition| {
            admitted?;
            if mentions[&(topic.name.clone(), partition.partition_index)] > 1 {
                return Err(ErrorCode::InvalidRequest);
            }
            let query = query(partition.timestamp, task.version())?;
            let target = catalog.target(&topic.name, partition.partition_index)?;
            let (leader_epoch, reads_committed) =
                (partition.current_leader_epoch, request.isolation_level == 1);
            let answer =
                query.map(|query| task.context.find_offset(target, query, leader_epoch, reads_committed));
            Ok(async { if let Some(answer) = answer { answer.await } else { Ok(None) } })
        });
        for (partition, found) in topic.partitions.iter().zip(in_windows(WINDOW, asked).await) {
            let reply =
                ListOffsetsPartitionResponse::default().with_partition_index(partition.partition_index);
            partitions.push(match found.flatten() {
                Err(code) => reply.with_error_code(code.code()),
                Ok(None) => reply,
                Ok(Some(found)) => reply
                    .with_timestamp(found.timestamp)
                    .with_offset(found.offset)
                    .with_leader_epoch(if task.version() >= 4 { found.leader_epoch } else { -1 }),
            });
        }
        topics.push(
            ListOffsetsTopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions),
        );
    }
    ListOffsetsResponse::default().with_topics(topics)
}
