//! What every kind of coordinator is: a request and the time go in, and records and replies come out.
//!
//! Its state changes as its records are made. So a reply may leave only once every record before it is committed,
//! and if a record cannot be written, a new coordinator has to be built from the log. The runtime sees to both.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::broker::reply::Answer;
use crate::cluster::metadata::{Image, PartitionId};
use crate::config::{GroupSettings, Settings};
use crate::metrics::{Counter, ShardMetrics};
use crate::protocol::ErrorCode;
use crate::protocol::frame::RequestHeader;
use crate::protocol::marker::{Marker, Producer};
use crate::protocol::steps::Job;
use crate::protocol::wire::Malformed;
use crate::security::Identity;

/// The coordinator of one partition of [`Self::TOPIC`].
pub trait StateMachine: Sized + Send + 'static {
    type Request: Send + 'static;
    type Reply: Send + 'static;
    const TOPIC: &'static str;

    fn limits(settings: &Settings) -> Limits;
    fn memory_gauge(metrics: &ShardMetrics) -> &Counter;

    /// An empty one. `seed` is random.
    fn create(settings: &Settings, seed: u128) -> Self;
    /// The leader epoch of its partition. It is given before [`Self::resume`], and may rise afterwards.
    fn set_leader_epoch(&mut self, _: i32) {}
    /// Takes in the next record of the log.
    fn replay(&mut self, record: StoredRecord) -> Result<(), Malformed>;
    fn replay_marker(&mut self, _: Marker) {}
    /// Ends the replay, and takes up what an earlier coordinator left unfinished.
    fn resume(&mut self, env: Environment, effects: &mut Effects<Self::Reply>);
    /// Answers every request that still waits, since this coordinator is about to go.
    fn resign(self, effects: &mut Effects<Self::Reply>);

    /// The waiter gets exactly one reply, in this step or a later one.
    fn handle(
        &mut self,
        request: Self::Request,
        waiter: Waiter,
        env: Environment,
        effects: &mut Effects<Self::Reply>,
    );
    /// When [`Self::advance`] next has something to do, by the steady clock.
    fn next_wake(&self) -> Option<i64>;
    /// Starts a pass that drops what has expired.
    fn start_sweep(&mut self);
    /// Does a little of the work that is due. Returns false if there is none.
    fn advance(&mut self, env: Environment, effects: &mut Effects<Self::Reply>) -> bool;

    /// Roughly the memory that it takes.
    fn bytes(&self) -> usize;
    /// Outlines its groups for the metrics, until `steps` are used up. Returns whether it has more.
    fn outline(&self, _: &Image, _: &mut Outlines, _steps: &mut usize) -> bool {
        false
    }

    /// The reply to a request that no coordinator has seen.
    fn refuse(request: &Self::Request, code: ErrorCode) -> Self::Reply;
    /// The error that replaces a reply whose records were not committed.
    fn replace(reply: Self::Reply, code: ErrorCode) -> Self::Reply;
    /// A reply for anyone but a task. With `header`, it is the whole reply to a client's request.
    fn answer(reply: Self::Reply, header: Option<RequestHeader>, metrics: &ShardMetrics) -> Answer;
}

pub struct Limits {
    /// For all the partitions of the topic together.
    pub memory_bytes: usize,
    pub sweep_interval_ms: i64,
}

#[derive(Clone, Copy)]
pub struct StoredRecord<'a> {
    pub key: &'a [u8],
    /// `None` for a tombstone.
    pub value: Option<&'a [u8]>,
    pub timestamp: i64,
    /// The producer id, if the record is part of a transaction.
    pub transaction: Option<i64>,
}

#[derive(Clone, Copy)]
pub struct Time {
    /// For timeouts. It never goes back.
    pub steady_ms: i64,
    /// For what is stored.
    pub wall_ms: i64,
}

/// What one step can see.
#[derive(Clone, Copy)]
pub struct Environment<'a> {
    pub settings: &'a GroupSettings,
    pub image: &'a Image,
    /// Differs whenever the image has other topics, partitions or ACLs.
    pub image_version: u64,
    pub now: Time,
    /// How much more memory the coordinator may take. It is negative once it has taken too much.
    pub room: isize,
    /// The client whose request this step is for, if its access to topics is yet to be checked.
    pub identity: Option<&'a Arc<Identity>>,
}

/// Names a request until it has its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Waiter(pub u64);

/// What kind of batch a step's records go into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BatchKind {
    #[default]
    Plain,
    Transactional(Producer),
    /// It has no records.
    Marker(Marker),
}

/// By topic name, as Kafka stores them.
pub type Partitions = BTreeMap<String, BTreeSet<i32>>;

/// The markers that end the transaction `number` of the transactional id `id`.
pub struct Markers {
    pub id: Arc<str>,
    pub number: i64,
    pub marker: Marker,
    pub partitions: Partitions,
}

/// What one step does. Replies and markers leave once the records are committed.
pub struct Effects<R> {
    /// Keys and values, to be written in one batch.
    pub records: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    pub kind: BatchKind,
    pub replies: Vec<(Waiter, R)>,
    pub markers: Vec<Markers>,
    /// Long work, which the shard runs in slices. A later step picks up its result.
    pub jobs: Vec<Job>,
    /// For the broker's log.
    pub notes: Vec<String>,
}

impl<R> Default for Effects<R> {
    fn default() -> Self {
        let (records, kind, replies, markers, jobs, notes) = Default::default();
        Self { records, kind, replies, markers, jobs, notes }
    }
}

#[derive(Default)]
pub struct Outlines {
    pub groups: Vec<GroupOutline>,
    /// The group, topic and partition to go on with.
    pub(super) bookmark: (Arc<str>, String, i32),
}

pub struct GroupOutline {
    pub id: Arc<str>,
    pub state: String,
    pub members: usize,
    pub clients: Vec<String>,
    /// Those that were not in an earlier outline.
    pub offsets: Vec<(PartitionId, i64)>,
}
