//! Kafka's metadata records, and as much of the state that they build as an import needs. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use crate::config::Overrides;
use crate::protocol::wire::{Malformed, Reader};
use crate::security::Credential;

const FRAME_VERSION: u32 = 1;
const TOPIC: u32 = 2;
const PARTITION: u32 = 3;
const CONFIG: u32 = 4;
const PARTITION_CHANGE: u32 = 5;
const REMOVE_TOPIC: u32 = 9;
const TOKEN: u32 = 10;
const CREDENTIAL: u32 = 11;
const QUOTA: u32 = 14;
const PRODUCER_IDS: u32 = 15;
const ACL: u32 = 18;
const REMOVE_ACL: u32 = 19;
const REMOVE_CREDENTIAL: u32 = 22;
const BEGIN: u32 = 23;
const END: u32 = 24;
const ABORT: u32 = 25;
const REMOVE_TOKEN: u32 = 26;
const CLEAR_ELIGIBLE: u32 = 28;
/// The record types that are skipped: those about nodes, features and the move from ZooKeeper, and NoOpRecord.
const SKIPPED: [u32; 10] = [0, 1, 7, 8, 12, 17, 20, 21, 27, 29];

/// The resource types of a ConfigRecord.
pub const OF_TOPIC: u8 = 2;
pub const OF_BROKER: u8 = 4;
pub const OF_GROUP: u8 = 32;

#[derive(Clone, Default)]
pub struct Partition {
    pub replicas: Vec<i32>,
    pub isr: Vec<i32>,
    pub eligible: Vec<i32>,
    pub last_known_eligible: Vec<i32>,
    /// The directory id of each replica, in the order of `replicas`.
    pub directories: Vec<Uuid>,
    pub leader: i32,
    pub leader_epoch: i32,
}

#[derive(Clone)]
pub struct Topic {
    pub name: String,
    pub partitions: BTreeMap<i32, Partition>,
}

#[derive(Clone)]
pub struct Acl {
    /// Kafka's numbers for the resource type, the pattern type, the operation and the permission. spool may not know them.
    pub codes: [i8; 4],
    pub resource_name: String,
    pub principal: String,
    pub host: String,
}

/// Each kind of entity, with its name unless it is the default.
pub type QuotaEntity = BTreeMap<String, Option<String>>;

#[derive(Clone, Default)]
pub struct Metadata {
    pub topics: BTreeMap<Uuid, Topic>,
    /// By the kind and the name of their owner.
    pub settings: BTreeMap<(u8, String), Overrides>,
    pub next_producer_id: i64,
    pub acls: BTreeMap<Uuid, Acl>,
    /// By user and mechanism.
    pub credentials: BTreeMap<(String, u8), Credential>,
    pub quotas: BTreeMap<(QuotaEntity, String), f64>,
    pub tokens: BTreeSet<String>,
    /// Kinds of record that were passed over because they are newer than this code.
    pub unknown: BTreeSet<u32>,
    /// The time of the newest record. A running Kafka writes one twice a second.
    pub last_write_ms: i64,
    /// The epoch of the last record, and the log's end. Raft would elect the copy in which these are highest.
    pub progress: (i32, i64),
    /// Another copy could not be read, and may have had later records.
    pub may_be_outdated: bool,
}

/// Replays metadata records. Those of a metadata transaction take effect all together or not at all.
#[derive(Default)]
pub struct Replay {
    now: Metadata,
    before_transaction: Option<Metadata>,
}

impl Replay {
    pub fn apply(&mut self, value: &[u8]) -> Result<(), Malformed> {
        let reader = &mut Reader::new(value, true);
        let (frame, kind, version) =
            (reader.unsigned_varint()?, reader.unsigned_varint()?, reader.unsigned_varint()?);
        let newest = if matches!(kind, PARTITION | PARTITION_CHANGE) { 2 } else { 0 };
        match kind {
            _ if frame != FRAME_VERSION => return Err(Malformed("a metadata record has an unknown frame")),
            _ if SKIPPED.contains(&kind) => {}
            BEGIN => self.before_transaction = Some(self.now.clone()),
            END => self.before_transaction = None,
            ABORT => self.now = std::mem::take(self).finish(),
            6 | 13 | 16 | 30.. => _ = self.now.unknown.insert(kind),
            _ if version > newest => {
                return Err(Malformed("a metadata record has a version that is newer than Kafka 4.4's"));
            }
            _ => self.now.apply(kind, version, reader)?,
        }
        Ok(())
    }

    pub fn finish(self) -> Metadata {
        self.before_transaction.unwrap_or(self.now)
    }
}

impl Metadata {
    pub fn settings_of(&self, kind: u8, name: &str) -> Overrides {
        self.settings.get(&(kind, name.to_owned())).cloned().unwrap_or_default()
    }

    fn apply(&mut self, kind: u32, version: u32, reader: &mut Reader) -> Result<(), Malformed> {
        const NO_TOPIC: Malformed = Malformed("a metadata record is about a partition that does not exist");
        match kind {
            TOPIC => {
                let (name, id) = (text(reader)?, reader.uuid()?);
                self.topics.insert(id, Topic { name, partitions: BTreeMap::new() });
            }
            REMOVE_TOPIC => {
                if let Some(topic) = self.topics.remove(&reader.uuid()?) {
                    self.settings.remove(&(OF_TOPIC, topic.name));
                }
            }
            PARTITION => {
                let (index, id) = (reader.i32()?, reader.uuid()?);
                let topic = self.topics.get_mut(&id).ok_or(NO_TOPIC)?;
                topic.partitions.insert(index, Partition::read(reader, version)?);
            }
            PARTITION_CHANGE => {
                let (index, id) = (reader.i32()?, reader.uuid()?);
                let partition = self.topics.get_mut(&id).and_then(|topic| topic.partitions.get_mut(&index));
                partition.ok_or(NO_TOPIC)?.change(reader)?;
            }
            CLEAR_ELIGIBLE => {
                let name = reader.text()?;
                let topics = self.topics.values_mut().filter(|topic| name.is_empty() || topic.name == name);
                for partition in topics.flat_map(|topic| topic.partitions.values_mut()) {
                    (partition.eligible, partition.last_known_eligible) = Default::default();
                }
            }
            CONFIG => {
                let settings = self.settings.entry((reader.u8()?, text(reader)?)).or_default();
                match (text(reader)?, reader.nullable_text()?) {
                    (name, Some(value)) => settings.insert(name, value.to_owned()),
                    (name, None) => settings.remove(&name),
                };
            }
            PRODUCER_IDS => {
                let (_broker, _epoch, next) = (reader.i32()?, reader.i64()?, reader.i64()?);
                self.next_producer_id = self.next_producer_id.max(next);
            }
            _ => return self.apply_access(kind, reader),
        }
        Ok(())
    }

    fn apply_access(&mut self, kind: u32, reader: &mut Reader) -> Result<(), Malformed> {
        let bytes = |reader: &mut Reader| Ok(reader.nullable_bytes()?.unwrap_or_default().to_vec());
        match kind {
            ACL => {
                let (id, resource_type, resource_name) = (reader.uuid()?, reader.u8()?, text(reader)?);
                let (pattern_type, principal, host) = (reader.u8()?, text(reader)?, text(reader)?);
                let codes = [resource_type, pattern_type, reader.u8()?, reader.u8()?].map(u8::cast_signed);
                self.acls.insert(id, Acl { codes, resource_name, principal, host });
            }
            REMOVE_ACL => drop(self.acls.remove(&reader.uuid()?)),
            CREDENTIAL => {
                let key = (text(reader)?, reader.u8()?);
                let (salt, stored_key, server_key) = (bytes(reader)?, bytes(reader)?, bytes(reader)?);
                let iterations = reader.i32()?.max(0) as u32;
                self.credentials.insert(key, Credential { salt, stored_key, server_key, iterations });
            }
            REMOVE_CREDENTIAL => drop(self.credentials.remove(&(text(reader)?, reader.u8()?))),
            QUOTA => {
                let entity = array(reader, |reader| {
                    let part = (text(reader)?, reader.nullable_text()?.map(str::to_owned));
                    reader.skip_tags().map(|()| part)
                });
                let (key, value) =
                    ((entity?.into_iter().collect(), text(reader)?), f64::from_bits(reader.u64()?));
                if reader.u8()? == 0 {
                    self.quotas.insert(key, value);
                } else {
                    self.quotas.remove(&key);
                }
            }
            TOKEN => {
                let (_owner, _requester, _renewers) = (reader.text()?, reader.text()?, array(reader, text)?);
                let _times = reader.take(3 * 8)?;
                self.tokens.insert(text(reader)?);
            }
            REMOVE_TOKEN => _ = self.tokens.remove(reader.text()?),
            _ => _ = self.unknown.insert(kind),
        }
        Ok(())
    }
}

impl Partition {
    fn read(reader: &mut Reader, version: u32) -> Result<Self, Malformed> {
        let (replicas, isr, _removing, _adding) = (ids(reader)?, ids(reader)?, ids(reader)?, ids(reader)?);
        let (leader, leader_epoch, _partition_epoch) = (reader.i32()?, reader.i32()?, reader.i32()?);
        let directories = if version >= 1 { array(reader, Reader::uuid)? } else { Vec::new() };
        let mut partition = Self { replicas, isr, directories, leader, leader_epoch, ..Self::default() };
        update(reader, 1, Reader::i32, &mut partition.eligible)?;
        update(reader, 2, Reader::i32, &mut partition.last_known_eligible)?;
        Ok(partition)
    }

    /// Applies a PartitionChangeRecord, which has only the changed fields, as tagged fields.
    fn change(&mut self, reader: &Reader) -> Result<(), Malformed> {
        update(reader, 0, Reader::i32, &mut self.isr)?;
        update(reader, 2, Reader::i32, &mut self.replicas)?;
        update(reader, 6, Reader::i32, &mut self.eligible)?;
        update(reader, 7, Reader::i32, &mut self.last_known_eligible)?;
        update(reader, 8, Reader::uuid, &mut self.directories)?;
        if let Some(mut leader) = reader.clone().tag(1)? {
            (self.leader, self.leader_epoch) = (leader.i32()?, self.leader_epoch.saturating_add(1));
        }
        Ok(())
    }
}

fn text(reader: &mut Reader) -> Result<String, Malformed> {
    reader.text().map(str::to_owned)
}

fn array<'a, T>(
    reader: &mut Reader<'a>,
    mut element: impl FnMut(&mut Reader<'a>) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    (0..reader.nullable_array_len()?.unwrap_or(0)).map(|_| element(reader)).collect()
}

fn ids(reader: &mut Reader) -> Result<Vec<i32>, Malformed> {
    array(reader, Reader::i32)
}

/// Replaces `list` if the tagged fields at `reader` have `tag`.
fn update<'a, T>(
    reader: &Reader<'a>,
    tag: u32,
    element: fn(&mut Reader<'a>) -> Result<T, Malformed>,
    list: &mut Vec<T>,
) -> Result<(), Malformed> {
    if let Some(mut field) = reader.clone().tag(tag)? {
        *list = array(&mut field, element)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Random;

    fn topic(name: u8) -> Vec<u8> {
        [&[1, TOPIC as u8, 0, 2, name][..], &[name; 16], &[0]].concat()
    }

    #[test]
    fn only_a_transaction_that_has_ended_counts() {
        let [begin, end, abort] = [BEGIN, END, ABORT].map(|kind| vec![1, kind as u8, 0, 0]);
        let mut replay = Replay::default();
        let (a, b, c, d, e) = (topic(b'a'), topic(b'b'), topic(b'c'), topic(b'd'), topic(b'e'));
        for record in [&begin, &a, &end, &begin, &b, &abort, &c, &abort, &d, &begin, &e] {
            replay.apply(record).unwrap();
        }
        let names: String = replay.finish().topics.into_values().map(|topic| topic.name).collect();
        assert_eq!(names, "acd");
    }

    #[test]
    fn any_bytes_are_a_record_or_an_error() {
        let (mut random, mut replay, mut accepted) = (Random(1), Replay::default(), 0);
        for _ in 0..20_000 {
            let mut record = vec![1, random.below(32) as u8, random.below(3) as u8];
            record.extend((0..random.below(60)).map(|_| [0, 1, 2, 255][random.below(4)]));
            accepted += usize::from(replay.apply(&record).is_ok());
        }
        assert!((1..20_000).contains(&accepted));
        assert!(replay.finish().unknown.contains(&31));
    }
}
