//! Everything that passes between cores. Messages from one sender arrive in the order sent.
//!
//! Their number is bounded by admission: each belongs to a request that holds memory on the core of
//! its connection until the answer is back.

use std::any::Any;
use std::marker::PhantomData;
use std::sync::Arc;

use bytes::Bytes;

use super::coordinators::{Call, GroupCall, Loaded};
use super::journal::JournalJob;
use super::survey::{Survey, Surveyor};
use super::syncs::RoundEnded;
use super::transactions::{Marking, Vouching};
use super::upkeep::JobDone;
use super::wire::Dialled;
use super::{Catalog, PartitionKey, Postman, ShardId, StoredPartition};
use crate::broker::coordinator::transaction::{self, Voucher};
use crate::broker::replica::{EpochEnd, FollowerFetch, ProducerOutline};
use crate::cluster::metadata::LogReport;
use crate::cluster::metadata::{IsrProposal, PartitionId};
use crate::config::TopicSettings;
use crate::io::channel::Sender;
use crate::io::net::{SocketAddr, TcpStream};
use crate::protocol::marker::Aborted;
use crate::protocol::produce::Appended;
use crate::protocol::provenance::Provenance;
use crate::protocol::refusal::Refusal;
use crate::protocol::validate::ValidBatch;
use crate::protocol::{ApiError, ErrorCode};
use crate::security::{Identity, ReauthReply, Session, Tls};
use crate::storage::Checked;
use crate::storage::{Located, TimedOffset};
use std::ops::Range;

pub enum Message {
    /// For the core's partitions.
    Command(Command),
    /// For one of the core's connections.
    Answer(Asker, Answer),
    /// For the task that holds the ticket with this number.
    Redeem(u64, Box<dyn Any + Send>),
    Connection(Box<Accepted>),
    /// A connection with nothing in flight, from another core, and its fetch session.
    Moved(Box<Accepted>, Option<Box<dyn Any + Send>>),
    /// Take no more requests, and finish those in flight.
    Drain(Done),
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

/// Nothing is sent on it. Its receiver waits until every copy has been dropped.
pub type Done = Sender<()>;

pub struct Accepted {
    pub socket: TcpStream,
    pub peer: SocketAddr,
    /// Its index among the listeners.
    pub listener: usize,
    pub tls: Option<Box<Tls>>,
    pub pass: Pass,
}

/// A connection counts against the limits for its listener and its address while it holds these.
pub type Seat = Option<[Arc<()>; 2]>;

/// What a connection has been let in as.
pub struct Pass {
    pub identity: Arc<Identity>,
    /// `None` if its login holds for ever.
    pub session: Option<Session>,
    pub _seat: Seat,
}

pub enum Command {
    Partition(PartitionKey, PartitionRequest),
    JobDone(PartitionKey, Box<JobDone>),
    Journal(usize, Box<JournalJob>),
    SyncRound(RoundEnded),
    Scrubbed(PartitionKey, Box<Checked>),
    /// For the coordinator of a partition of `__consumer_offsets`.
    Group(PartitionKey, Box<GroupCall>),
    /// With the number of the seat that loads them.
    GroupsLoaded(PartitionKey, u32, Box<Loaded<crate::broker::coordinator::group::Coordinator>>),
    /// The same two for `__transaction_state`.
    Transaction(PartitionKey, Box<Call<transaction::Coordinator>>),
    TransactionsLoaded(PartitionKey, u32, Box<Loaded<transaction::Coordinator>>),
    /// For the partition's gate.
    Vouch(PartitionKey, Box<Vouching>),
    Mark(PartitionKey, Box<Marking>),
    /// The name of a line's broker has been looked up.
    LineResolved(u64, std::io::Result<Dialled>),
    /// A leader's name has been looked up.
    Resolved {
        leader: i32,
        dial: u64,
        found: std::io::Result<Dialled>,
    },
    Survey(Box<Survey>, Surveyor),
    /// The catalog that is about to be published.
    Follow(Arc<Catalog>, Done),
    /// A data directory has gone offline.
    DiskFailed(Done),
    Adopt(Vec<StoredPartition>, Done),
    Configure(Vec<(PartitionKey, TopicSettings)>, Done),
    /// Hand each partition back, once its I/O has finished.
    Release(Vec<PartitionKey>, Sender<StoredPartition>),
}

pub enum PartitionRequest {
    Append(Asker, ValidBatch, Acks),
    Read(Asker, ReadRequest),
    Feed(Asker, FeedRequest),
    /// Ends a read's `watch`.
    Unwatch(Asker),
    FindOffset(OffsetRequest),
    /// Asks for the bytes in its log.
    Size(Ticket<Option<u64>>),
    Producers(Ticket<Result<Vec<ProducerOutline>, ErrorCode>>),
    DeleteRecords(DeleteRequest),
}

/// When an append is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    Written,
    Committed { timeout_ms: i32 },
}

/// Unique on its core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

impl ConnectionId {
    /// Stands for a core's coordinators, which read and append as connections do.
    pub const COORDINATORS: Self = Self(0);
    /// Stands for a core's courier of transactions.
    pub const COURIER: Self = Self(u64::MAX);
    /// Stands for a core's tasks. The request is a ticket's number.
    pub const TASKS: Self = Self(u64::MAX - 1);
}

/// One partition of one request of one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Asker {
    pub shard: ShardId,
    pub connection: ConnectionId,
    pub request: u64,
    pub part: u32,
}

pub enum Answer {
    Appended(Result<Appended, ApiError>),
    /// A batch that was too much work for the reactor has been checked.
    Validated(Result<ValidBatch, Refusal>),
    Read(Result<ReadOutcome, ErrorCode>),
    /// For the connection's follower session, whether or not that has a request.
    Fed(PartitionKey, Fed),
    Vouched(Result<Voucher, ErrorCode>),
    /// From the listener's thread, for a frame of a new login.
    Reauth(Box<ReauthReply>),
    /// A whole reply frame, or why the connection has to close.
    Reply(Result<Vec<u8>, String>),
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

pub enum Fed {
    /// With `is_urgent`, the follower should hear of it even if there are no records.
    Served {
        outcome: ReadOutcome,
        is_urgent: bool,
        provenance: Option<Box<Provenance>>,
    },
    Diverging(EpochEnd, Option<Box<Provenance>>),
    OutOfRange {
        log_start: i64,
    },
    Refused(ErrorCode),
}

impl Fed {
    pub fn is_urgent(&self) -> bool {
        !matches!(self, Self::Served { is_urgent: false, .. })
    }
}

#[derive(Clone)]
pub struct ReadOutcome {
    pub high_watermark: i64,
    pub last_stable_offset: i64,
    /// For a reader of what is committed: the transactions to pass over.
    pub aborted: Vec<Aborted>,
    pub log_start_offset: i64,
    pub records: Option<Located>,
    /// The same records, if they were just written and are still in memory.
    pub recent: Option<Bytes>,
    /// The follower that the consumer should read from.
    pub redirect: Option<i32>,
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
    pub ticket: Ticket<Result<Option<TimedOffset>, ErrorCode>>,
}

pub struct DeleteRequest {
    /// `None` stands for the high watermark.
    pub before: Option<i64>,
    /// How long to wait for the followers.
    pub timeout_ms: i32,
    /// For the log start offset.
    pub ticket: Ticket<Result<i64, ErrorCode>>,
}

/// The claim of a task on some core to one answer.
pub struct Ticket<T> {
    shard: ShardId,
    number: u64,
    answer: PhantomData<fn(T)>,
}

impl<T: Send + 'static> Ticket<T> {
    pub fn new(shard: ShardId, number: u64) -> Self {
        Self { shard, number, answer: PhantomData }
    }

    /// The message that delivers `answer`, and where it goes.
    pub fn redeem(self, answer: T) -> (ShardId, Message) {
        (self.shard, Message::Redeem(self.number, Box::new(answer)))
    }
}

impl Ticket<Answer> {
    pub fn into_asker(self) -> Asker {
        Asker { shard: self.shard, connection: ConnectionId::TASKS, request: self.number, part: 0 }
    }
}

impl PartitionRequest {
    pub(super) fn refuse(self, key: PartitionKey, code: ErrorCode, postman: &mut Postman) {
        match self {
            Self::Feed(asker, _) => postman.answer(asker, Answer::Fed(key, Fed::Refused(code))),
            Self::Append(asker, ..) => postman.answer(asker, Answer::Appended(Err(code.into()))),
            Self::Read(asker, _) => postman.answer(asker, Answer::Read(Err(code))),
            Self::Unwatch(_) => {}
            Self::FindOffset(request) => postman.redeem(request.ticket, Err(code)),
            Self::Producers(ticket) => postman.redeem(ticket, Err(code)),
            Self::Size(ticket) => postman.redeem(ticket, None),
            Self::DeleteRecords(request) => postman.redeem(request.ticket, Err(code)),
        }
    }
}
