//! The records of `__consumer_offsets`, in Kafka's format.
//!
//! A key is a 16-bit kind and the names of what it is about. A value is a 16-bit version and the
//! whole state of that thing, so only the last record of each key matters.

use std::collections::BTreeMap;

use bytes::Bytes;
use uuid::Uuid;

use super::classic::{self, Classic, Offer, Protocol, State};
use super::consumer::{Assignment, Profile, Progress, Stage, by_topic};
use super::offsets::Committed;
use super::step::Step;
use crate::protocol::wire::{Malformed, Reader, Writer};

const OLD_OFFSET: i16 = 0;
const OFFSET: i16 = 1;
const CLASSIC: i16 = 2;
const EPOCH: i16 = 3;
const PROFILE: i16 = 5;
const TARGET_EPOCH: i16 = 6;
const TARGET: i16 = 7;
const PROGRESS: i16 = 8;

/// spool's own tagged field of an offset: the loss that it came after, and its time of expiry or -1.
const AFTER_LOSS_TAG: u32 = 10_000;

/// `None` is a tombstone, here and in [`Change`].
pub(super) enum Record<'a> {
    Offset(&'a str, i32, Option<Committed>),
    Classic(Option<Classic>),
    Consumers(Change),
}

/// A part of a group of the consumer protocol. The strings are member ids.
pub(super) enum Change {
    /// The group epoch, and the hash of the subscribed topics.
    Epoch(Option<(i32, i64)>),
    TargetEpoch(Option<i32>),
    Profile(String, Option<Profile>),
    Target(String, Option<Assignment>),
    Progress(String, Option<Progress>),
}

impl Change {
    pub fn is_tombstone(&self) -> bool {
        matches!(
            self,
            Self::Epoch(None)
                | Self::TargetEpoch(None)
                | Self::Profile(_, None)
                | Self::Target(_, None)
                | Self::Progress(_, None)
        )
    }
}

/// The first version of a kind's value that has compact lengths and tagged fields.
fn flexible_from(kind: i16) -> i16 {
    if kind <= CLASSIC { 4 } else { 0 }
}

/// `name` is that of the member or the topic, for the kinds that are about one.
fn encode_key(kind: i16, group: &str, name: Option<&str>) -> Vec<u8> {
    let mut key = Vec::with_capacity(64);
    let mut writer = Writer::new(&mut key, false);
    writer.i16(kind);
    writer.string(group.as_bytes());
    if let Some(name) = name {
        writer.string(name.as_bytes());
    }
    key
}

fn encode_value(kind: i16, version: i16, write: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(64);
    let mut writer = Writer::new(&mut bytes, version >= flexible_from(kind));
    writer.i16(version);
    write(&mut writer);
    bytes
}

impl Step<'_> {
    fn store<T>(&mut self, kind: i16, member: Option<&str>, value: Option<T>, write: fn(&mut Writer, T)) {
        let version = if kind == CLASSIC { 3 } else { 0 };
        let value = value.map(|value| encode_value(kind, version, |writer| write(writer, value)));
        self.effects.records.push((encode_key(kind, self.group, member), value));
    }

    pub fn store_offset(&mut self, topic: &str, partition: i32, committed: Option<&Committed>) {
        let mut key = encode_key(OFFSET, self.group, Some(topic));
        key.extend(partition.to_be_bytes());
        self.effects.records.push((key, committed.map(encode_offset)));
    }

    pub fn store_classic(&mut self, group: Option<&Classic>) {
        self.store(CLASSIC, None, group, write_classic);
    }

    pub fn store_epoch(&mut self, epoch_and_hash: Option<(i32, i64)>) {
        self.store(EPOCH, None, epoch_and_hash, |writer, (epoch, hash)| {
            writer.i32(epoch);
            writer.one_tag(0, &hash.to_be_bytes());
        });
    }

    pub fn store_target_epoch(&mut self, epoch: Option<i32>) {
        self.store(TARGET_EPOCH, None, epoch, |writer, epoch| {
            writer.i32(epoch);
            writer.no_tags();
        });
    }

    pub fn store_profile(&mut self, id: &str, profile: Option<&Profile>) {
        self.store(PROFILE, Some(id), profile, write_profile);
    }

    pub fn store_target(&mut self, id: &str, target: Option<&Assignment>) {
        self.store(TARGET, Some(id), target, |writer, target| {
            write_assignment(writer, target);
            writer.no_tags();
        });
    }

    pub fn store_progress(&mut self, id: &str, progress: Option<&Progress>) {
        self.store(PROGRESS, Some(id), progress, |writer, progress| {
            writer.i32(progress.epoch);
            writer.i32(progress.previous_epoch);
            writer.raw(&[progress.stage as u8]);
            write_assignment(writer, &progress.assigned);
            write_assignment(writer, &progress.revoking);
            writer.no_tags();
        });
    }
}

fn encode_offset(committed: &Committed) -> Vec<u8> {
    // Only version 1 has a time of expiry, and it has no tagged fields.
    let version = if committed.expires_at.is_some() && committed.after_loss.is_none() { 1 } else { 4 };
    encode_value(OFFSET, version, |writer| {
        writer.i64(committed.offset);
        if version == 4 {
            writer.i32(committed.leader_epoch);
        }
        writer.string(committed.metadata.as_bytes());
        writer.i64(committed.committed_at);
        let topic_id = &committed.topic_id.as_bytes()[..];
        match (committed.after_loss, committed.expires_at) {
            (None, Some(at)) => writer.i64(at),
            (None, None) => writer.one_tag(0, topic_id),
            (Some(epoch), at) => {
                let own = [&epoch.to_be_bytes()[..], &at.unwrap_or(-1).to_be_bytes()].concat();
                writer.tags([(0, topic_id), (AFTER_LOSS_TAG, &own[..])].into_iter());
            }
        }
    })
}

fn write_classic(writer: &mut Writer, group: &Classic) {
    writer.string(group.protocol_type.as_deref().unwrap_or_default().as_bytes());
    writer.i32(group.generation);
    write_optional(writer, &group.protocol);
    // Without a leader, the group rebalances when it is loaded.
    write_optional(writer, if group.state == State::Stable { &group.leader } else { &None });
    writer.i64(group.changed_at);
    writer.array_len(group.members.len());
    for (id, member) in &group.members {
        writer.string(id.as_bytes());
        write_optional(writer, &member.instance_id);
        writer.string(member.client_id.as_bytes());
        writer.string(member.client_host.as_bytes());
        writer.i32(member.rebalance_timeout_ms);
        writer.i32(member.offer.session_timeout_ms);
        let metadata = group.protocol.as_ref().and_then(|name| member.offer.metadata(name));
        writer.bytes(metadata.map_or(&[], |bytes| bytes));
        writer.bytes(&member.assignment);
    }
}

fn write_profile(writer: &mut Writer, profile: &Profile) {
    write_optional(writer, &profile.instance_id);
    write_optional(writer, &profile.rack_id);
    writer.string(profile.client_id.as_bytes());
    writer.string(profile.client_host.as_bytes());
    writer.array(profile.topics.iter(), |topic, writer| writer.string(topic.as_bytes()));
    writer.string(profile.pattern.as_bytes());
    writer.i32(profile.rebalance_timeout_ms);
    write_optional(writer, &profile.assignor);
    let mut classic = vec![profile.classic.is_some().into()];
    if let Some(offer) = &profile.classic {
        write_offer(&mut Writer::new(&mut classic, true), offer);
    }
    writer.one_tag(0, &classic);
}

fn write_optional(writer: &mut Writer, text: &Option<String>) {
    writer.nullable_string(text.as_deref().map(str::as_bytes));
}

fn write_offer(writer: &mut Writer, offer: &Offer) {
    writer.i32(offer.session_timeout_ms);
    writer.array_len(offer.protocols.len());
    for protocol in &offer.protocols {
        writer.string(protocol.name.as_bytes());
        writer.bytes(&protocol.metadata);
        writer.no_tags();
    }
    writer.no_tags();
}

fn write_assignment(writer: &mut Writer, partitions: &Assignment) {
    let topics: Vec<_> = by_topic(partitions).collect();
    writer.array_len(topics.len());
    for (topic, indexes) in topics {
        writer.uuid(topic);
        writer.array(indexes.into_iter(), |index, writer| writer.i32(index));
        writer.no_tags();
    }
}

/// The group's id and the record. `None` for a kind that spool does not use.
pub(super) fn decode<'a>(
    key: &'a [u8],
    value: Option<&[u8]>,
) -> Result<Option<(&'a str, Record<'a>)>, Malformed> {
    let key = &mut Reader::new(key, false);
    let kind = key.i16()?;
    if !matches!(kind, OLD_OFFSET..=EPOCH | PROFILE..=PROGRESS) {
        return Ok(None);
    }
    let (group, mut version) = (key.text()?, 0);
    let mut value = value.map(|bytes| Reader::new(bytes, false));
    if let Some(reader) = &mut value {
        version = reader.i16()?;
        if !(0..=flexible_from(kind)).contains(&version) {
            return Err(Malformed("its value has a version that a newer broker wrote"));
        }
        *reader = Reader::new(reader.rest(), version >= flexible_from(kind));
    }
    let value = value.as_mut();
    let record = match kind {
        OLD_OFFSET | OFFSET => Record::Offset(
            key.text()?,
            key.i32()?,
            value.map(|value| read_offset(value, version)).transpose()?,
        ),
        CLASSIC => Record::Classic(value.map(|value| read_classic(value, version)).transpose()?),
        _ => Record::Consumers(match kind {
            EPOCH => Change::Epoch(value.map(read_epoch).transpose()?),
            TARGET_EPOCH => Change::TargetEpoch(value.map(Reader::i32).transpose()?),
            PROFILE => Change::Profile(key.text()?.into(), value.map(read_profile).transpose()?),
            TARGET => Change::Target(key.text()?.into(), value.map(read_assignment).transpose()?),
            _ => Change::Progress(key.text()?.into(), value.map(read_progress).transpose()?),
        }),
    };
    Ok(Some((group, record)))
}

fn read_optional(reader: &mut Reader) -> Result<Option<String>, Malformed> {
    Ok(reader.nullable_text()?.map(str::to_owned))
}

fn read_bytes(reader: &mut Reader) -> Result<Bytes, Malformed> {
    Ok(Bytes::copy_from_slice(reader.nullable_bytes()?.unwrap_or_default()))
}

fn read_offset(reader: &mut Reader, version: i16) -> Result<Committed, Malformed> {
    let mut committed = Committed {
        offset: reader.i64()?,
        leader_epoch: if version >= 3 { reader.i32()? } else { -1 },
        metadata: reader.text()?.into(),
        committed_at: reader.i64()?,
        expires_at: if version == 1 { Some(reader.i64()?).filter(|at| *at != -1) } else { None },
        ..Committed::default()
    };
    if let Some(mut own) = Reader::new(reader.rest(), reader.is_flexible()).tag(AFTER_LOSS_TAG)? {
        committed.after_loss = Some(own.i32()?);
        committed.expires_at = Some(own.i64()?).filter(|at| *at != -1);
    }
    committed.topic_id = reader.tag(0)?.map_or(Ok(Uuid::nil()), |mut tag| tag.uuid())?;
    Ok(committed)
}

fn read_classic(reader: &mut Reader, version: i16) -> Result<Classic, Malformed> {
    let protocol_type = Some(reader.text()?.to_owned()).filter(|name| !name.is_empty());
    let (generation, protocol, leader) = (reader.i32()?, read_optional(reader)?, read_optional(reader)?);
    let changed_at = if version >= 2 { reader.i64()? } else { -1 };
    let mut members = BTreeMap::new();
    for _ in 0..reader.array_len()? {
        let (id, instance_id) =
            (reader.text()?.to_owned(), if version >= 3 { read_optional(reader)? } else { None });
        let (client_id, client_host) = (reader.text()?.to_owned(), reader.text()?.to_owned());
        let rebalance_timeout_ms = if version >= 1 { Some(reader.i32()?) } else { None };
        let session_timeout_ms = reader.i32()?;
        let protocols =
            vec![Protocol { name: protocol.clone().unwrap_or_default(), metadata: read_bytes(reader)? }];
        let member = classic::Member {
            instance_id,
            client_id,
            client_host,
            rebalance_timeout_ms: rebalance_timeout_ms.unwrap_or(session_timeout_ms),
            offer: Offer { session_timeout_ms, protocols },
            assignment: read_bytes(reader)?,
            presence: Default::default(),
        };
        reader.skip_tags()?;
        members.insert(id, member);
    }
    let mut group = Classic::settled(generation, members, changed_at);
    (group.protocol_type, group.protocol, group.leader) = (protocol_type, protocol, leader);
    Ok(group)
}

fn read_epoch(reader: &mut Reader) -> Result<(i32, i64), Malformed> {
    Ok((reader.i32()?, reader.tag(0)?.map_or(Ok(0), |mut tag| tag.i64())?))
}

fn read_profile(reader: &mut Reader) -> Result<Profile, Malformed> {
    Ok(Profile {
        instance_id: read_optional(reader)?,
        rack_id: read_optional(reader)?,
        client_id: reader.text()?.to_owned(),
        client_host: reader.text()?.to_owned(),
        topics: reader.array(|reader| reader.text().map(str::to_owned))?,
        pattern: read_optional(reader)?.unwrap_or_default(),
        rebalance_timeout_ms: reader.i32()?,
        assignor: read_optional(reader)?,
        classic: reader.tag(0)?.map_or(Ok(None), |mut tag| read_offer(&mut tag))?,
    })
}

fn read_offer(reader: &mut Reader) -> Result<Option<Offer>, Malformed> {
    if reader.u8()? != 1 {
        return Ok(None);
    }
    let mut offer = Offer { session_timeout_ms: reader.i32()?, protocols: Vec::new() };
    for _ in 0..reader.array_len()? {
        offer.protocols.push(Protocol { name: reader.text()?.to_owned(), metadata: read_bytes(reader)? });
        reader.skip_tags()?;
    }
    Ok(Some(offer))
}

fn read_assignment(reader: &mut Reader) -> Result<Assignment, Malformed> {
    let mut partitions = Assignment::new();
    for _ in 0..reader.array_len()? {
        let topic = reader.uuid()?;
        for _ in 0..reader.array_len()? {
            partitions.insert((topic, reader.i32()?));
        }
        reader.skip_tags()?;
    }
    Ok(partitions)
}

fn read_progress(reader: &mut Reader) -> Result<Progress, Malformed> {
    let stages = [Stage::Stable, Stage::Revoking, Stage::Waiting];
    Ok(Progress {
        epoch: reader.i32()?,
        previous_epoch: reader.i32()?,
        stage: *stages.get(usize::from(reader.u8()?)).ok_or(Malformed("a member's state is unknown"))?,
        assigned: read_assignment(reader)?,
        revoking: read_assignment(reader)?,
    })
}
