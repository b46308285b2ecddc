//! Raft's messages between nodes, in a form of spool's own: no protobuf parser sees a network's bytes.
//!
//! The `raft` crate panics on what no correct peer sends, so decoding refuses that.

use raft::eraftpb::{Message, MessageType};

use super::frame::{read_bytes, read_entry, write_entry};
use crate::protocol::wire::{Malformed, Reader, Writer};

pub(super) const TYPES: [MessageType; 10] = [
    MessageType::MsgAppend,
    MessageType::MsgAppendResponse,
    MessageType::MsgRequestVote,
    MessageType::MsgRequestVoteResponse,
    MessageType::MsgRequestPreVote,
    MessageType::MsgRequestPreVoteResponse,
    MessageType::MsgHeartbeat,
    MessageType::MsgHeartbeatResponse,
    MessageType::MsgSnapshot,
    MessageType::MsgTimeoutNow,
];
/// No term or index gets near this, and below it no sum overflows.
pub(super) const LARGEST_NUMBER: u64 = 1 << 62;
/// A message carries at most this much of the log, or else one entry.
pub(super) const ENTRY_BYTES: u64 = 1 << 20;
/// More than fit in those bytes, and few enough to bound what a message takes once it is decoded.
const MAX_ENTRIES: usize = 1 << 18;

#[derive(Clone, Debug, PartialEq)]
pub struct RaftMessage(pub(super) Message);

impl RaftMessage {
    pub fn to(&self) -> u64 {
        self.0.to
    }

    pub fn encode(&self, writer: &mut Writer) {
        let m = &self.0;
        let kind =
            TYPES.iter().position(|kind| *kind == m.msg_type).expect("nothing is forwarded or read by index");
        writer.raw(&[kind as u8, m.reject.into()]);
        writer.u64(m.to);
        let snapshot = m.get_snapshot().get_metadata();
        let numbers = [m.term, m.log_term, m.index, m.commit, m.commit_term, m.reject_hint];
        numbers.into_iter().chain([snapshot.index, snapshot.term]).for_each(|number| writer.u64(number));
        writer.bytes(&m.context);
        writer.bytes(&m.get_snapshot().data);
        writer.array(m.entries.iter(), write_entry);
    }

    pub fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        let msg_type =
            *TYPES.get(usize::from(reader.u8()?)).ok_or(Malformed("a Raft message's type is unknown"))?;
        let mut m = Message { msg_type, reject: reader.bool()?, to: reader.u64()?, ..Default::default() };
        let mut numbers = [0; 8];
        for number in &mut numbers {
            *number = Some(reader.u64()?)
                .filter(|n| *n < LARGEST_NUMBER)
                .ok_or(Malformed("a number is too large"))?;
        }
        [m.term, m.log_term, m.index, m.commit, m.commit_term, m.reject_hint, _, _] = numbers;
        m.context = read_bytes(reader)?;
        let records = read_bytes(reader)?;
        if msg_type == MessageType::MsgSnapshot {
            m.mut_snapshot().data = records;
            let metadata = m.mut_snapshot().mut_metadata();
            [.., metadata.index, metadata.term] = numbers;
        }
        if reader.clone().array_len()? > MAX_ENTRIES {
            return Err(Malformed("a Raft message has too many entries"));
        }
        m.entries = reader.array(read_entry)?;
        let mut before = (m.index, m.log_term.max(1));
        for entry in &m.entries {
            if entry.index != before.0 + 1 || !(before.1..=m.term).contains(&entry.term) {
                return Err(Malformed("a Raft message's entries are out of order"));
            }
            before = (entry.index, entry.term);
        }
        // Term 0 marks a message as the node's own. Only a refused pre-vote can really have it.
        if m.term == 0 && !(msg_type == MessageType::MsgRequestPreVoteResponse && m.reject) {
            return Err(Malformed("a Raft message has no term"));
        }
        Ok(Self(m))
    }
}
