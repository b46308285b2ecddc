//! The messages between nodes. Raft's are binary, and the control messages are JSON.
//!
//! Any message may be lost, late or repeated. A node ignores a field that it does not know, so it must be safe to
//! ignore a new one. A new kind of message may be sent only from its feature level on.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Release;
use crate::cluster::controller::{Admission, Change, MutatingClient, Outage, RegistrationRequest, Verdict};
use crate::cluster::metadata::{
    Address, Damage, Founding, IsrProposal, LogReport, Member, PartitionId, VoterState,
};
use crate::cluster::raft::RaftMessage;
use crate::config::Level;
use crate::protocol::ApiError;
use crate::protocol::wire::{Malformed, Reader, Writer, layout};

/// Starts every message.
pub const MAGIC: [u8; 4] = *b"SPQM";
/// A cluster that has a [`Founding`] names it in each message, in a version that release 0.1 refuses.
const VERSION_WITHOUT_FOUNDING: i16 = 1;
const VERSION: i16 = 2;
const RAFT: u8 = 0;
const CONTROL: u8 = 1;

/// One process, and its copy of the metadata log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    pub raft_id: u64,
    pub node_id: i32,
    pub directory_id: Uuid,
    pub incarnation: Uuid,
}

layout!(Identity { raft_id: u64, node_id: i32, directory_id: uuid, incarnation: uuid });
layout!(Founding { id: uuid, is_from_upgrade: bool });

impl Identity {
    pub fn as_member(self, address: Option<Address>, voter_state: VoterState) -> Member {
        let Self { raft_id, node_id, directory_id, .. } = self;
        Member { raft_id, node_id, directory_id, address, voter_state }
    }
}

#[derive(Clone, Debug)]
pub struct Envelope {
    /// Nil from a node that is in no cluster yet.
    pub(super) cluster_id: Uuid,
    pub(super) founding: Option<Founding>,
    pub(super) sender: Identity,
    /// The incarnation that this is a reply to, and that alone takes it. Nil if it is for any.
    pub(super) answers: Uuid,
    pub(super) body: Body,
}

#[derive(Clone, Debug)]
pub(super) enum Body {
    Raft(RaftMessage),
    Control(ControlMessage),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ControlMessage {
    Hello(Hello),
    #[serde(rename = "greeting")]
    HelloReply(HelloReply),
    /// Another running process has the receiver's node id.
    InUse,
    /// Takes effect only while the broker's registration has the epoch that it `replaces`.
    Register {
        replaces: Option<i64>,
        #[serde(rename = "candidate")]
        request: Box<RegistrationRequest>,
    },
    Heartbeat(Heartbeat),
    Propose(Vec<IsrProposal>),
    Logs(Vec<LogReport>),
    Ask {
        number: u64,
        request: Request,
    },
    /// The reply to an `Ask`. The client gets it once the asking node has applied the entry `index`.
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
    #[serde(default)]
    pub release: Release,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct HelloReply {
    /// From an empty seed: itself, and the empty seeds that it has heard from.
    pub founders: Vec<Member>,
    /// The addresses of the voters, as far as the sender knows them.
    pub voters: Vec<String>,
    /// From the active controller: its last committed entry.
    pub commit: Option<u64>,
    #[serde(default)]
    pub release: Release,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Heartbeat {
    pub epoch: i64,
    /// The last entry that the broker has applied.
    pub applied: u64,
    pub offline: BTreeSet<PartitionId>,
    #[serde(default, skip_serializing_if = "Damage::is_empty")]
    pub damage: Damage,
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
    /// Comes before the change itself, if the client has a `controller_mutation_rate`.
    ChargeMutations {
        change: Change,
        client: MutatingClient,
    },
    /// Changes nothing. Its reply comes once the asking broker has all the metadata that was committed before.
    Barrier,
    DescribeQuorum,
    DescribeOutages,
    SetVote {
        node_id: i32,
        directory_id: Uuid,
        votes: bool,
    },
}

impl Request {
    /// The lowest feature level at which every controller understands the request.
    pub(super) fn level(&self) -> Level {
        match self {
            Self::Change { change, .. } => change.level(),
            Self::ChargeMutations { .. } => Level::ALL_QUOTAS,
            Self::DescribeOutages => Level::VERIFIED_LOGS,
            Self::Barrier | Self::DescribeQuorum | Self::SetVote { .. } => Level::FIRST,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Verdicts(Vec<Verdict>),
    Admission(Admission),
    Quorum(QuorumState),
    Outages(Vec<Outage>),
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
    /// `None` if it is not running, or if neither the active controller nor the asking node knows.
    #[serde(default)]
    pub release: Option<Release>,
}

impl Envelope {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut writer = Writer::new(out, false);
        writer.raw(&MAGIC);
        writer.i16(if self.founding.is_some() { VERSION } else { VERSION_WITHOUT_FOUNDING });
        self.sender.write(&mut writer);
        writer.uuid(self.cluster_id);
        writer.uuid(self.answers);
        self.founding.iter().for_each(|founding| founding.write(&mut writer));
        match &self.body {
            Body::Raft(message) => {
                writer.raw(&[RAFT]);
                message.encode(&mut writer);
            }
            Body::Control(message) => {
                writer.raw(&[CONTROL]);
                serde_json::to_writer(out, message).expect("messages have only strings as keys");
            }
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let reader = &mut Reader::new(bytes, false);
        if reader.take(MAGIC.len())? != MAGIC {
            return Err(Malformed("it is no message of a spool node"));
        }
        let version = reader.i16()?;
        if !(VERSION_WITHOUT_FOUNDING..=VERSION).contains(&version) {
            return Err(Malformed("its version is of another release of spool; upgrade the older node"));
        }
        let sender = Identity::read(reader)?;
        if sender.raft_id == 0 || sender.node_id < 0 || sender.incarnation.is_nil() {
            return Err(Malformed("its sender has no valid id"));
        }
        let (cluster_id, answers) = (reader.uuid()?, reader.uuid()?);
        let founding = if version == VERSION { Some(Founding::read(reader)?) } else { None };
        let unknown = Malformed("this release of spool does not know what it says");
        let body = match reader.u8()? {
            RAFT => Body::Raft(RaftMessage::decode(reader)?),
            CONTROL => Body::Control(serde_json::from_slice(reader.rest()).map_err(|_| unknown)?),
            _ => return Err(unknown),
        };
        Ok(Self { cluster_id, founding, sender, answers, body })
    }
}
