//! Answers within the process: who waits for one, what it holds, and how it is sent.
//!
//! Replicas and coordinators answer into [`Replies`], and so need not know how a message reaches another shard.

use std::any::Any;
use std::marker::PhantomData;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::protocol::Encodable;

use super::ids::{ConnectionId, PartitionKey, ShardId};
use crate::metrics::ShardMetrics;
use crate::protocol::errors::ErrorCodes;
use crate::protocol::frame::RequestHeader;
use crate::protocol::marker::Aborted;
use crate::protocol::produce::Appended;
use crate::protocol::provenance::Provenance;
use crate::protocol::refusal::Refusal;
use crate::protocol::validate::ValidBatch;
use crate::protocol::{ApiError, ErrorCode};
use crate::security::ReauthReply;
use crate::storage::Located;

/// Who waits for an [`Answer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReplyTo {
    /// One partition of one request of a client or a follower.
    Connection { shard: ShardId, connection: ConnectionId, request: u64, part: u32 },
    /// The coordinator that keeps its records in the partition `key`. `instance` tells it from earlier ones.
    Coordinator { shard: ShardId, key: PartitionKey, instance: u32 },
    /// A request of a shard's marker channel.
    MarkerChannel { shard: ShardId, request: u64 },
    /// The task that awaits the [`Oneshot`] with this number.
    Task { shard: ShardId, oneshot: u64 },
}

// Every queued append and read holds one.
const _: () = assert!(size_of::<ReplyTo>() <= 24);

impl ReplyTo {
    #[inline]
    pub fn shard(self) -> ShardId {
        let (Self::Connection { shard, .. }
        | Self::Coordinator { shard, .. }
        | Self::MarkerChannel { shard, .. }
        | Self::Task { shard, .. }) = self;
        shard
    }

    pub fn connection(self) -> Option<(ShardId, ConnectionId)> {
        if let Self::Connection { shard, connection, .. } = self { Some((shard, connection)) } else { None }
    }
}

/// The sending half of a channel for one value, which a task on some shard awaits. It must be completed.
pub struct Oneshot<T> {
    shard: ShardId,
    number: u64,
    value: PhantomData<fn(T)>,
}

impl<T: Send + 'static> Oneshot<T> {
    pub fn new(shard: ShardId, number: u64) -> Self {
        Self { shard, number, value: PhantomData }
    }

    /// The reply that carries `value`, and where it goes.
    pub fn complete(self, value: T) -> (ShardId, Reply) {
        (self.shard, Reply::Oneshot(self.number, Box::new(value)))
    }
}

impl From<Oneshot<Answer>> for ReplyTo {
    fn from(oneshot: Oneshot<Answer>) -> Self {
        Self::Task { shard: oneshot.shard, oneshot: oneshot.number }
    }
}

pub enum Reply {
    Answer(ReplyTo, Answer),
    /// The value of the [`Oneshot`] with this number.
    Oneshot(u64, Box<dyn Any + Send>),
}

/// Replies that their shard has not sent yet, in order. It takes them within the turn.
#[derive(Default)]
pub struct Replies(Vec<(ShardId, Reply)>);

impl Replies {
    #[inline]
    pub fn send(&mut self, to: ReplyTo, answer: Answer) {
        self.0.push((to.shard(), Reply::Answer(to, answer)));
    }

    pub fn complete<T: Send + 'static>(&mut self, oneshot: Oneshot<T>, value: T) {
        self.0.push(oneshot.complete(value));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn drain(&mut self, mut send: impl FnMut(ShardId, Reply)) {
        self.0.drain(..).for_each(|(shard, reply)| send(shard, reply));
        self.0.shrink_to(4096);
    }
}

/// Posts a `T` to a shard's mailbox. It waits for room, so it is for worker threads and never for a reactor.
pub struct MailSender<T>(Arc<dyn Fn(ShardId, T) + Send + Sync>);

impl<T> MailSender<T> {
    pub fn new(post: impl Fn(ShardId, T) + Send + Sync + 'static) -> Self {
        Self(Arc::new(post))
    }

    pub fn post(&self, (shard, mail): (ShardId, T)) {
        self.0(shard, mail);
    }
}

impl<T> Clone for MailSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

pub enum Answer {
    Appended(Result<Appended, ApiError>),
    /// A batch that was too much work for the reactor has been checked.
    Validated(Result<ValidBatch, Refusal>),
    Read(Result<ReadOutcome, ErrorCode>),
    /// For the connection's follower session, whether or not that has a request.
    Follower(PartitionKey, FollowerAnswer),
    Verified(Result<Verified, ErrorCode>),
    /// From the listener's thread, for a frame of a re-authentication.
    Reauth(Box<ReauthReply>),
    Reply(Encoded),
}

/// A whole reply frame, or why the connection has to close.
pub type Encoded = Result<Vec<u8>, String>;

/// Encodes the reply to a client's request, and counts the errors in it.
pub fn encode_reply(
    reply: &(impl Encodable + ErrorCodes),
    header: RequestHeader,
    metrics: &ShardMetrics,
) -> Encoded {
    reply.error_codes(&mut |code| metrics.by_api.note_error(header.api.key, code));
    header.encode_reply(reply)
}

/// What a leader has for a follower's fetch of one partition.
pub enum FollowerAnswer {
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

impl FollowerAnswer {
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

/// An epoch, and the offset after its last record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EpochEnd {
    pub epoch: i32,
    pub end_offset: i64,
}

/// A transaction coordinator's confirmation that a partition is part of an open transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verified {
    /// Rises with each transaction of the transactional id.
    pub number: i64,
    pub coordinator_epoch: i32,
}
