//! What nodes say to each other. Raft's messages are binary, and all the rest is JSON.
//!
//! Any message may be lost, late or repeated. A later release adds fields that have defaults, and takes a
//! new version only for what an earlier one must not misread.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::controller::{Candidate, Change, Verdict};
use crate::metadata::{Address, IsrProposal, Member, PartitionId};
use crate::protocol::ApiError;
use crate::protocol::wire::{Malformed, Reader, Writer};
use crate::quorum::RaftMessage;

/// Starts every message.
pub const MAGIC: [u8; 4] = *b"SPQM";
const VERSION: i16 = 1;
const RAFT: u8 = 0;
const TALK: u8 = 1;

/// One process, and its copy of the metadata log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub raft_id: u64,
    pub node_id: i32,
    pub directory_id: Uuid,
    pub incarnation: Uuid,
}

#[derive(Clone, Debug)]
pub struct Envelope {
    /// Nil from a node that is in no cluster yet.
    pub(super) cluster_id: Uuid,
    pub(super) sender: Identity,
    /// The incarnation that it answers. Nil if it is for whoever listens.
    pub(super) answers: Uuid,
    pub(super) body: Body,
}

#[derive(Clone, Debug)]
pub(super) enum Body {
    Raft(RaftMessage),
    Talk(Talk),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Talk {
    Hello(Hello),
    Greeting(Greeting),
    /// Another running process has the receiver's node id.
    InUse,
    /// Takes effect only while the broker's registration has the epoch that it `replaces`.
    Register {
        replaces: Option<i64>,
        candidate: Candidate,
    },
    Heartbeat(Heartbeat),
    Propose(Vec<IsrProposal>),
    Ask {
        number: u64,
        request: Request,
    },
    /// It holds for an image that has the entry `index`.
    Answer {
        number: u64,
        index: u64,
        reply: Result<Reply, ApiError>,
    },
}

/// Opens a link, and asks the active controller to make its sender a member as described.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub address: Option<Address>,
    pub asks_to_vote: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Greeting {
    /// From an empty seed: itself, and the empty seeds that it has heard from.
    pub founders: Vec<Member>,
    /// Where the voters are, as far as it knows.
    pub voters: Vec<String>,
    /// From the active controller: its last committed entry.
    pub commit: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Heartbeat {
    pub epoch: i64,
    /// The last entry in its image.
    pub applied: u64,
    pub offline: BTreeSet<PartitionId>,
    pub is_leaving: bool,
}

/// For the active controller, from an admin client of any broker.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Change {
        change: Change,
        validate_only: bool,
    },
    /// Changes nothing, and so brings the asking broker up to date.
    Barrier,
    DescribeQuorum,
    SetVote {
        node_id: i32,
        directory_id: Uuid,
        votes: bool,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Verdicts(Vec<Verdict>),
    Quorum(QuorumState),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuorumState {
    pub leader: i32,
    pub term: u64,
    pub commit: u64,
    pub members: Vec<MemberState>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberState {
    pub member: Member,
    /// 0 until the active controller knows.
    pub last_entry: u64,
    pub heard_ms_ago: Option<i64>,
    pub caught_up_ms_ago: Option<i64>,
}

impl Envelope {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let (mut writer, sender) = (Writer::new(out, false), self.sender);
        writer.raw(&MAGIC);
        writer.i16(VERSION);
        writer.u64(sender.raft_id);
        writer.i32(sender.node_id);
        [sender.directory_id, sender.incarnation, self.cluster_id, self.answers]
            .into_iter()
            .for_each(|id| writer.uuid(id));
        match &self.body {
            Body::Raft(message) => {
                writer.raw(&[RAFT]);
                message.encode(&mut writer);
            }
            Body::Talk(talk) => {
                writer.raw(&[TALK]);
                serde_json::to_writer(out, talk).expect("messages have only strings as keys");
            }
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let reader = &mut Reader::new(bytes, false);
        if reader.take(MAGIC.len())? != MAGIC {
            return Err(Malformed("it is no message of a spool node"));
        }
        if reader.i16()? != VERSION {
            return Err(Malformed("its version is of another release of spool; upgrade the older node"));
        }
        let (raft_id, node_id) = (reader.u64()?, reader.i32()?);
        let sender = Identity { raft_id, node_id, directory_id: reader.uuid()?, incarnation: reader.uuid()? };
        if raft_id == 0 || node_id < 0 || sender.incarnation.is_nil() {
            return Err(Malformed("its sender has no valid id"));
        }
        let (cluster_id, answers) = (reader.uuid()?, reader.uuid()?);
        let unknown = Malformed("this release of spool does not know what it says");
        let body = match reader.u8()? {
            RAFT => Body::Raft(RaftMessage::decode(reader)?),
            TALK => Body::Talk(serde_json::from_slice(reader.rest()).map_err(|_| unknown)?),
            _ => return Err(unknown),
        };
        Ok(Self { cluster_id, sender, answers, body })
    }
}
