//! The subscriptions and assignments of a classic consumer group, and the range and roundrobin assignors.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::{ConsumerProtocolAssignment, ConsumerProtocolSubscription};
use kafka_protocol::protocol::Encodable;

use super::{text, topic_name};
use crate::protocol::wire::{Malformed, Reader};

pub const PROTOCOL_TYPE: &str = "consumer";
/// The assignors, in order of preference. Java's and librdkafka's defaults both include the first.
pub const NAMES: [&str; 2] = ["range", "roundrobin"];

pub type Assignment = BTreeMap<String, BTreeSet<i32>>;

fn with_version(version: i16, message: impl Encodable) -> Vec<u8> {
    let mut bytes = version.to_be_bytes().to_vec();
    message.encode(&mut bytes, version).expect("no topic's name is too long for a string");
    bytes
}

/// From a member that gives up its partitions before it joins.
pub fn write_subscription(topic: &str, user_data: Option<Bytes>) -> Vec<u8> {
    let subscription = ConsumerProtocolSubscription::default().with_topics(vec![text(topic)]);
    with_version(3, subscription.with_user_data(user_data))
}

/// What a subscription has for its assignor.
pub fn read_user_data(bytes: &[u8]) -> Result<&[u8], Malformed> {
    let mut reader = Reader::new(bytes, false);
    reader.i16()?;
    (0..reader.array_len()?).try_for_each(|_| reader.string().map(drop))?;
    Ok(reader.nullable_bytes()?.unwrap_or_default())
}

/// The topics of a subscription. Every version of the format starts with them.
pub fn read_subscription(bytes: &[u8]) -> Result<BTreeSet<String>, Malformed> {
    let mut reader = Reader::new(bytes, false);
    reader.i16()?;
    (0..reader.array_len()?).map(|_| reader.text().map(str::to_owned)).collect()
}

pub fn write_assignment(assignment: &Assignment) -> Vec<u8> {
    let topics = assignment.iter().map(|(topic, partitions)| {
        TopicPartition::default()
            .with_topic(topic_name(topic))
            .with_partitions(partitions.iter().copied().collect())
    });
    with_version(0, ConsumerProtocolAssignment::default().with_assigned_partitions(topics.collect()))
}

/// Empty `bytes` are an empty assignment: the coordinator sends them to a member that the leader left out.
pub fn read_assignment(bytes: &[u8]) -> Result<Assignment, Malformed> {
    let (mut reader, mut assignment) = (Reader::new(bytes, false), Assignment::new());
    if !bytes.is_empty() {
        reader.i16()?;
        for _ in 0..reader.array_len()? {
            let partitions = assignment.entry(reader.text()?.to_owned()).or_default();
            for _ in 0..reader.array_len()? {
                partitions.insert(reader.i32()?);
            }
        }
    }
    Ok(assignment)
}

/// Runs the assignor `name`, and returns an assignment for each subscription. `counts` has each topic's partitions.
pub fn assign(
    name: &str,
    subscriptions: &[BTreeSet<String>],
    counts: &BTreeMap<String, usize>,
) -> Vec<Assignment> {
    let mut shares = vec![Assignment::new(); subscriptions.len()];
    let mut turn = 0;
    for (topic, &count) in counts {
        let readers: Vec<usize> = (0..shares.len()).filter(|&at| subscriptions[at].contains(topic)).collect();
        let Some(each) = count.checked_div(readers.len()) else { continue };
        let mut ranges = (readers.iter().enumerate()).flat_map(|(rank, &at)| {
            std::iter::repeat_n(at, each + usize::from(rank < count % readers.len()))
        });
        for partition in 0..count as i32 {
            let member = match name {
                "range" => ranges.next().expect("the ranges cover the topic"),
                _ => *readers.iter().find(|&&at| at >= turn).unwrap_or(&readers[0]),
            };
            turn = member + 1;
            shares[member].entry(topic.clone()).or_default().insert(partition);
        }
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_partition_goes_to_one_of_its_subscribers() {
        let subscriptions =
            [&["a", "b"][..], &["a"], &[]].map(|topics| topics.iter().map(|t| t.to_string()).collect());
        let counts = BTreeMap::from([("a".to_owned(), 5), ("b".to_owned(), 1), ("c".to_owned(), 2)]);
        let dealt = |name| {
            let shares = assign(name, &subscriptions, &counts);
            let sent = shares.iter().map(|share| read_assignment(&write_assignment(share)).unwrap());
            format!("{:?}", sent.collect::<Vec<_>>())
        };
        assert_eq!(dealt("range"), r#"[{"a": {0, 1, 2}, "b": {0}}, {"a": {3, 4}}, {}]"#);
        assert_eq!(dealt("roundrobin"), r#"[{"a": {0, 2, 4}, "b": {0}}, {"a": {1, 3}}, {}]"#);
    }
}
