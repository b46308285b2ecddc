//! The bytes that consumers put inside the classic protocol: subscriptions and assignments.
//!
//! The broker reads them only to protect offsets that are in use, and to let classic members share
//! a group with those of the new protocol.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::consumer::Assignment;
use crate::cluster::metadata::Image;
use crate::protocol::guard::{MAX_ELEMENTS, TOO_MANY_ELEMENTS};
use crate::protocol::wire::{Malformed, Reader, Writer};

/// The protocol type of groups whose bytes have this form.
pub const CONSUMER: &str = "consumer";
const NEWEST_VERSION: i16 = 3;

pub struct Subscription<'a> {
    version: i16,
    pub topics: BTreeSet<String>,
    /// What follows the topics.
    rest: Reader<'a>,
}

impl<'a> Subscription<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut rest = Reader::new(bytes, false);
        let (version, count) = (rest.i16()?, rest.array_len()?);
        if count > MAX_ELEMENTS {
            return Err(TOO_MANY_ELEMENTS);
        }
        let topics = (0..count).map(|_| rest.text().map(str::to_owned)).collect::<Result<_, _>>()?;
        Ok(Self { version, topics, rest })
    }

    /// The partitions that the member still has, and its rack.
    pub fn owned_and_rack(&self, image: &Image) -> Result<(Assignment, Option<String>), Malformed> {
        let mut reader = self.rest.clone();
        reader.nullable_bytes()?;
        let owned = if self.version >= 1 { read_partitions(&mut reader, image)? } else { Assignment::new() };
        if self.version < 3 {
            return Ok((owned, None));
        }
        let _generation = reader.i32()?;
        Ok((owned, reader.nullable_text()?.map(str::to_owned)))
    }
}

/// Leaves out those that do not exist.
fn read_partitions(reader: &mut Reader, image: &Image) -> Result<Assignment, Malformed> {
    let mut partitions = Assignment::new();
    for _ in 0..reader.array_len()? {
        let topic = image.topic(reader.text()?);
        for _ in 0..reader.array_len()? {
            let index = reader.i32()?;
            let topic = topic.filter(|topic| (0..topic.partitions.len() as i32).contains(&index));
            partitions.extend(topic.map(|topic| (topic.id, index)));
        }
    }
    Ok(partitions)
}

/// Refuses an assignment with an assignor's own data, which the broker's assignors cannot make.
pub fn parse_assignment(bytes: &[u8], image: &Image) -> Result<Assignment, Malformed> {
    if bytes.is_empty() {
        return Ok(Assignment::new());
    }
    let mut reader = Reader::new(bytes, false);
    let _version = reader.i16()?;
    let partitions = read_partitions(&mut reader, image)?;
    match reader.nullable_bytes()? {
        None | Some([]) => Ok(partitions),
        Some(_) => Err(Malformed("its assignor passes data of its own to the members")),
    }
}

/// In the version of the member's own `subscription`.
pub fn encode_assignment(partitions: &Assignment, subscription: &[u8], image: &Image) -> Bytes {
    let version = Reader::new(subscription, false).i16().unwrap_or(0).clamp(0, NEWEST_VERSION);
    let by_topic = super::consumer::by_topic(partitions);
    let topics: Vec<_> =
        by_topic.filter_map(|(id, indexes)| Some((image.topic_by_id(id)?, indexes))).collect();
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes, false);
    writer.i16(version);
    writer.array_len(topics.len());
    for (topic, indexes) in topics {
        writer.string(topic.name.as_bytes());
        writer.array(indexes.into_iter(), |index, writer| writer.i32(index));
    }
    writer.nullable_len(None);
    bytes.into()
}
