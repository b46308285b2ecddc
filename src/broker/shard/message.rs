//! Everything that passes between cores. Messages from one sender arrive in the order sent.
//!
//! Their number is bounded by admission: each belongs to a request that holds memory on the core of
//! its connection until the answer is back.

use std::any::Any;
use std::sync::Arc;

use super::StoredPartition;
use super::journal::JournalJob;
use super::survey::{Survey, Surveyor};
use super::syncs::RoundEnded;
use super::upkeep::JobDone;
use crate::broker::catalog::Catalog;
use crate::broker::coordinator;
use crate::broker::ids::PartitionKey;
use crate::broker::peer::Dialled;
use crate::broker::replica::{FollowerFetch, ProducerOutline};
use crate::broker::reply::{Answer, Fed, Oneshot, Replies, Reply, ReplyTo};
use crate::cluster::metadata::{IsrProposal, LogReport, PartitionId};
use crate::config::TopicSettings;
use crate::io::channel::Sender;
use crate::io::net::{SocketAddr, TcpStream};
use crate::protocol::ErrorCode;
use crate::protocol::validate::ValidBatch;
use crate::security::{Identity, Session, Tls};
use crate::storage::{Checked, TimedOffset};
use std::ops::Range;

pub enum Message {
    /// For the core's partitions.
    Command(Command),
    Reply(Reply),
    Connection(Box<Accepted>),
    /// A connection with nothing in flight, from another core, and its fetch session.
    Moved(Box<Accepted>, Option<Box<dyn Any + Send>>),
    /// Take no more requests, and finish those in flight.
    Drain(WaitGuard),
}

impl From<Reply> for Message {
    fn from(reply: Reply) -> Self {
        Self::Reply(reply)
    }
}

impl From<Command> for Message {
    fn from(command: Command) -> Self {
        Self::Command(command)
    }
}

impl From<coordinator::Command> for Message {
    fn from(command: coordinator::Command) -> Self {
        Self::Command(Command::Coordinator(command))
    }
}

/// What a shard tells the node's control thread, which passes it on to the controller.
pub enum Report {
    /// A partition has at most one that is undecided. It is reported once, and repeated from there.
    Isr(IsrProposal),
    /// The replica takes no more writes until a restart, or has no folder until it is `Opened`.
    Failed(PartitionId),
    Opened(PartitionId),
    Log(LogReport),
    /// All the offsets that the replica cannot read, whenever they change.
    Damaged(PartitionId, Vec<Range<i64>>),
}

/// Held until a command has been carried out. Nothing is sent on it: its receiver waits until every copy is dropped.
pub type WaitGuard = Sender<()>;

pub struct Accepted {
    pub socket: TcpStream,
    pub peer: SocketAddr,
    /// Its index among the listeners.
    pub listener: usize,
    pub tls: Option<Box<Tls>>,
    pub admission: Admission,
}

/// A connection counts against the quotas of its listener and its address while it holds this.
pub type ConnectionPermit = Option<[Arc<()>; 2]>;

/// The outcome of a successful handshake.
pub struct Admission {
    pub identity: Arc<Identity>,
    /// `None` if its login holds for ever.
    pub session: Option<Session>,
    pub _permit: ConnectionPermit,
}

pub enum Command {
    Partition(PartitionKey, PartitionRequest),
    JobDone(PartitionKey, Box<JobDone>),
    Journal(usize, Box<JournalJob>),
    SyncRound(RoundEnded),
    Scrubbed(PartitionKey, Box<Checked>),
    Coordinator(coordinator::Command),
    /// A leader's name has been looked up.
    Resolved {
        leader: i32,
        dial: u64,
        found: std::io::Result<Dialled>,
    },
    Survey(Box<Survey>, Surveyor),
    /// The catalog that is about to be published.
    Follow(Arc<Catalog>, WaitGuard),
    /// A data directory has gone offline.
    DiskFailed(WaitGuard),
    Adopt(Vec<StoredPartition>, WaitGuard),
    Configure(Vec<(PartitionKey, TopicSettings)>, WaitGuard),
    /// Hand each partition back, once its I/O has finished.
    Release(Vec<PartitionKey>, Sender<StoredPartition>),
}

pub enum PartitionRequest {
    Append(ReplyTo, ValidBatch, Acks),
    Read(ReplyTo, ReadRequest),
    Feed(ReplyTo, FeedRequest),
    /// Ends a read's `watch`.
    Unwatch(ReplyTo),
    FindOffset(OffsetRequest),
    /// Asks for the bytes in its log.
    Size(Oneshot<Option<u64>>),
    Producers(Oneshot<Result<Vec<ProducerOutline>, ErrorCode>>),
    DeleteRecords(DeleteRequest),
}

/// When an append is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    Written,
    Committed { timeout_ms: i32 },
}

#[derive(Clone, Copy, Debug)]
pub struct ReadRequest {
    pub offset: i64,
    pub max_bytes: usize,
    pub leader_epoch: i32,
    /// Answer again whenever the watermark moves, until `max_bytes` are there.
    pub watch: bool,
    pub reader: Reader,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    /// `near` is the follower to send it to, if that has its offset.
    Consumer { reads_committed: bool, accepts_follower: bool, near: Option<i32> },
    /// It gets one answer. One without records says that it has read the whole log, and all is committed.
    Coordinator,
}

/// A follower's fetch of one partition.
#[derive(Clone, Copy, Debug)]
pub struct FeedRequest {
    pub fetch: FollowerFetch,
    pub min_bytes: u64,
    pub max_bytes: usize,
    /// The last batches that the follower got for this offset were damaged.
    pub found_damage: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetQuery {
    Earliest,
    Latest,
    MaxTimestamp,
    AtOrAfter(i64),
    /// Answered with the latest epoch up to this one, and its end.
    EndOfEpoch(i32),
}

pub struct OffsetRequest {
    pub query: OffsetQuery,
    pub reads_committed: bool,
    pub leader_epoch: i32,
    pub oneshot: Oneshot<Result<Option<TimedOffset>, ErrorCode>>,
}

pub struct DeleteRequest {
    /// `None` stands for the high watermark.
    pub before: Option<i64>,
    /// How long to wait for the followers.
    pub timeout_ms: i32,
    /// For the log start offset.
    pub oneshot: Oneshot<Result<i64, ErrorCode>>,
}

impl PartitionRequest {
    pub(super) fn refuse(self, key: PartitionKey, code: ErrorCode, replies: &mut Replies) {
        match self {
            Self::Feed(reply_to, _) => replies.send(reply_to, Answer::Fed(key, Fed::Refused(code))),
            Self::Append(reply_to, ..) => replies.send(reply_to, Answer::Appended(Err(code.into()))),
            Self::Read(reply_to, _) => replies.send(reply_to, Answer::Read(Err(code))),
            Self::Unwatch(_) => {}
            Self::FindOffset(request) => replies.complete(request.oneshot, Err(code)),
            Self::Producers(oneshot) => replies.complete(oneshot, Err(code)),
            Self::Size(oneshot) => replies.complete(oneshot, None),
            Self::DeleteRecords(request) => replies.complete(request.oneshot, Err(code)),
        }
    }
}
