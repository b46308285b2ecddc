//! The stored form of the Raft log. It is spool's own, so that no protobuf parser sees a disk's bytes.

use bytes::Bytes;
use raft::eraftpb::{Entry, EntryType, HardState};
use uuid::Uuid;

use crate::protocol::wire::{Malformed, Reader, Writer, layout};

const STARTED: u8 = 1;
const ADVANCED: u8 = 2;
const SNAPSHOT: u8 = 3;

/// Names one copy of the log. An emptied file gets a new `raft_id`, and so cannot vote as its old self.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogId {
    pub raft_id: u64,
    pub directory_id: Uuid,
}

layout!(LogId { raft_id: u64, directory_id: uuid });

pub enum Frame {
    /// The first frame.
    Started(LogId),
    /// The second, once the node is in a cluster: the records that build the image at `index`.
    Snapshot { index: u64, term: u64, records: Bytes },
    /// The entries replace any from the same index on.
    Advanced { hard_state: HardState, entries: Vec<Entry> },
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut writer = Writer::new(&mut bytes, false);
        match self {
            Self::Started(id) => {
                writer.raw(&[STARTED]);
                id.write(&mut writer);
            }
            Self::Snapshot { index, term, records } => {
                writer.raw(&[SNAPSHOT]);
                writer.u64(*index);
                writer.u64(*term);
                writer.bytes(records);
            }
            Self::Advanced { hard_state, entries } => {
                writer.raw(&[ADVANCED]);
                [hard_state.term, hard_state.vote, hard_state.commit].into_iter().for_each(|n| writer.u64(n));
                writer.array(entries.iter(), write_entry);
            }
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let reader = &mut Reader::new(bytes, false);
        Ok(match reader.u8()? {
            STARTED => Self::Started(LogId::read(reader)?),
            SNAPSHOT => {
                Self::Snapshot { index: reader.u64()?, term: reader.u64()?, records: read_bytes(reader)? }
            }
            ADVANCED => {
                let (term, vote, commit) = (reader.u64()?, reader.u64()?, reader.u64()?);
                let hard_state = HardState { term, vote, commit, ..Default::default() };
                Self::Advanced { hard_state, entries: reader.array(read_entry)? }
            }
            _ => return Err(Malformed("a frame is of a kind that a newer spool wrote")),
        })
    }
}

/// An entry's metadata records. One that changes the members has them as its context, since the `raft`
/// crate keeps the data of such an entry for itself.
pub fn records_of(entry: &Entry) -> &Bytes {
    if entry.entry_type == EntryType::EntryNormal { &entry.data } else { &entry.context }
}

pub fn write_entry(entry: &Entry, writer: &mut Writer) {
    writer.u64(entry.term);
    writer.u64(entry.index);
    writer.bool(entry.entry_type != EntryType::EntryNormal);
    writer.bytes(records_of(entry));
}

pub fn read_entry(reader: &mut Reader) -> Result<Entry, Malformed> {
    let entry = Entry { term: reader.u64()?, index: reader.u64()?, ..Default::default() };
    match (reader.u8()?, read_bytes(reader)?) {
        (0, data) => Ok(Entry { data, ..entry }),
        (1, context) => Ok(Entry { entry_type: EntryType::EntryConfChange, context, ..entry }),
        _ => Err(Malformed("an entry's type is unknown")),
    }
}

pub fn read_bytes(reader: &mut Reader) -> Result<Bytes, Malformed> {
    Ok(Bytes::copy_from_slice(reader.nullable_bytes()?.unwrap_or_default()))
}
