//! What a replica can be asked. Each request says where its answer goes.

use super::rules::{FollowerFetch, ProducerOutline};
use crate::broker::ids::PartitionKey;
use crate::broker::reply::{Answer, FollowerAnswer, Oneshot, Replies, ReplyTo};
use crate::protocol::ErrorCode;
use crate::protocol::validate::ValidBatch;
use crate::storage::TimedOffset;

pub enum PartitionRequest {
    Append(ReplyTo, ValidBatch, Acks),
    Read(ReplyTo, ReadRequest),
    FollowerFetch(ReplyTo, FollowerRequest),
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
pub struct FollowerRequest {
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
            Self::FollowerFetch(reply_to, _) => {
                replies.send(reply_to, Answer::Follower(key, FollowerAnswer::Refused(code)))
            }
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
