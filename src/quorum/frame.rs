//! The stored form of the Raft log. It is spool's own, so that no protobuf parser sees a disk's bytes.

use raft::eraftpb::{Entry, EntryType, HardState};
use uuid::Uuid;

use crate::protocol::wire::{Malformed, Reader, Writer};

const FOUNDED: u8 = 1;
const ADVANCED: u8 = 2;
const ENTRY_TYPES: [EntryType; 3] =
    [EntryType::EntryNormal, EntryType::EntryConfChange, EntryType::EntryConfChangeV2];

/// A Raft id belongs to one data directory of one node, so a wiped disk cannot vote as its old self.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Voter {
    pub raft_id: u64,
    pub node_id: i32,
    pub directory_id: Uuid,
}

pub enum Frame {
    /// The first frame: the first voters.
    Founded(Vec<Voter>),
    /// The entries replace any from the same index on.
    Advanced { hard_state: HardState, entries: Vec<Entry> },
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut writer = Writer::new(&mut bytes, false);
        match self {
            Self::Founded(voters) => {
                writer.raw(&[FOUNDED]);
                writer.array_len(voters.len());
                for voter in voters {
                    writer.u64(voter.raft_id);
                    writer.i32(voter.node_id);
                    writer.uuid(voter.directory_id);
                }
            }
            Self::Advanced { hard_state, entries } => {
                writer.raw(&[ADVANCED]);
                [hard_state.term, hard_state.vote, hard_state.commit].into_iter().for_each(|n| writer.u64(n));
                writer.array_len(entries.len());
                for entry in entries {
                    writer.u64(entry.term);
                    writer.u64(entry.index);
                    writer.raw(&[entry.entry_type as u8]);
                    writer.array_len(entry.data.len());
                    writer.raw(&entry.data);
                }
            }
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let reader = &mut Reader::new(bytes, false);
        match reader.u8()? {
            FOUNDED => (0..reader.array_len()?)
                .map(|_| read_voter(reader))
                .collect::<Result<_, _>>()
                .map(Self::Founded),
            ADVANCED => {
                let (term, vote, commit) = (reader.u64()?, reader.u64()?, reader.u64()?);
                let entries =
                    (0..reader.array_len()?).map(|_| read_entry(reader)).collect::<Result<_, _>>()?;
                Ok(Self::Advanced {
                    hard_state: HardState { term, vote, commit, ..Default::default() },
                    entries,
                })
            }
            _ => Err(Malformed("a frame is of a kind that a newer spool wrote")),
        }
    }
}

fn read_voter(reader: &mut Reader) -> Result<Voter, Malformed> {
    Ok(Voter { raft_id: reader.u64()?, node_id: reader.i32()?, directory_id: reader.uuid()? })
}

fn read_entry(reader: &mut Reader) -> Result<Entry, Malformed> {
    Ok(Entry {
        term: reader.u64()?,
        index: reader.u64()?,
        entry_type: *ENTRY_TYPES
            .get(usize::from(reader.u8()?))
            .ok_or(Malformed("an entry's type is unknown"))?,
        data: reader.nullable_bytes()?.unwrap_or_default().to_vec().into(),
        ..Default::default()
    })
}
