//! Starts each request, and makes its reply.
//!
//! Produce and Fetch are state machines that the core's loop drives, and a request for one group goes
//! to its coordinator. Every other request is an `async fn` from its message to its reply, run as a task.

/// A `$reply` with the error code and the message of `$outcome`.
macro_rules! reply_for {
    ($reply:ty, $outcome:expr) => {{
        let outcome: &Result<_, $crate::protocol::ApiError> = $outcome;
        let error = outcome.as_ref().err();
        <$reply>::default()
            .with_error_code(error.map_or(0, |error| error.code.code()))
            .with_error_message(error.and_then(|error| error.message.clone()).map($crate::broker::api::text))
    }};
}

mod acls;
pub(super) mod affinity;
mod alter_configs;
mod audit;
mod broker;
pub(super) mod budget;
mod cluster;
mod context;
mod describe_broker;
mod describe_configs;
mod describe_producers;
mod describe_transactions;
mod encoder;
mod extension;
mod features;
mod fetch;
mod fetch_session;
mod follower;
mod groups;
mod hints;
mod list_offsets;
mod log_ends;
mod metadata;
mod mutations;
mod partitions;
mod produce;
mod quorum;
mod quotas;
mod reachable;
mod refusals;
mod replicas;
mod task_context;
mod throttle;
mod topics;
mod transactions;
mod users;

use std::borrow::Cow;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::BrokerId;
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};

pub use broker::{Answerer, BrokerHandle, ControllerRequest, Endpoint};
pub use context::HandlerContext;
pub use follower::FollowerSession;
pub use refusals::Refusals;
pub use throttle::{Allowances, SharedMeters, TimeMeter};

use crate::broker::coordinator::group::{Caller, Request};
use crate::broker::ids::{ConnectionId, ShardId};
use crate::broker::reply::{Answer, Encoded, ReplyTo};
use crate::broker::shard::Outbox;
use crate::cluster::membership;
use crate::cluster::metadata::Registration;
use crate::io::Outbound;
use crate::metrics::{RequestKind, Timing};
use crate::protocol::apis::ApiKey;
use crate::protocol::errors::ErrorCodes;
use crate::protocol::frame::{FrameError, RequestHeader};
use crate::protocol::{ApiError, ErrorCode, api_versions, guard};
use crate::security::{Identity, Operation, Rights};
use affinity::Affinity;
pub use budget::Budget;
use budget::Lease;
use task_context::{TaskContext, in_windows};

/// What an element of a request is taken to cost once it is decoded and has its part of the reply.
const ELEMENT_BYTES: usize = 256;

/// A request that has started.
#[expect(clippy::large_enum_variant, reason = "a box would cost each Produce request an allocation")]
pub enum Pending {
    Produce(produce::Produce),
    Fetch(Box<fetch::Fetch>),
    Follower(Box<FollowerSession>),
    Task(Option<Encoded>),
    /// A task that waits for the other members of a group, perhaps for minutes.
    Rebalance,
}

/// One request of one connection.
#[derive(Clone, Copy)]
pub struct RequestId {
    pub shard: ShardId,
    pub connection: ConnectionId,
    /// Counts the connection's requests.
    pub number: u64,
}

impl RequestId {
    /// `part` tells the answers of the request's partitions apart.
    #[inline]
    pub fn reply_to(self, part: u32) -> ReplyTo {
        ReplyTo::Connection { shard: self.shard, connection: self.connection, request: self.number, part }
    }
}

/// Where a request comes from.
pub struct Call<'a> {
    pub id: RequestId,
    pub listener: usize,
    pub host: IpAddr,
    pub identity: &'a Arc<Identity>,
    pub allowances: &'a mut Option<Box<Allowances>>,
    /// The request's memory, to which its handler adds what it keeps.
    pub lease: &'a mut Lease,
    /// The bytes that may still be decompressed on the reactor in this turn.
    pub expansion_quota: &'a mut usize,
    pub affinity: &'a mut Affinity,
    pub refusals: &'a mut Refusals,
    /// The id of the connection's last fetch session, which moves with it.
    pub fetch_session: &'a mut i32,
    /// The connection's session, if it is a follower's.
    pub follower: &'a mut Option<Box<FollowerSession>>,
}

impl Call<'_> {
    fn time_meter(&self) -> Option<TimeMeter> {
        self.allowances.as_ref()?.time_meter().cloned()
    }

    fn charge_elements(&mut self, elements: usize) {
        self.lease.set(self.lease.bytes() + elements * ELEMENT_BYTES);
    }
}

/// What a task knows of its request, besides the message.
struct Task {
    context: Rc<TaskContext>,
    header: RequestHeader,
    listener: usize,
    client_id: Bytes,
    host: IpAddr,
    identity: Arc<Identity>,
    time_meter: Option<TimeMeter>,
}

impl Task {
    fn rights(&self) -> Rights {
        Rights { identity: self.identity.clone(), acls: self.context.catalog().image.acls().clone() }
    }

    /// Checks a right on the cluster, and then waits until the catalog has every change made before the request.
    async fn admit_and_catch_up(&self, operation: Operation) -> Result<(), ApiError> {
        self.rights().check_cluster(operation)?;
        self.context.control(membership::Request::Barrier).await.map(drop)
    }

    fn caller(&self) -> Caller {
        Caller {
            version: self.version(),
            client_id: self.client_id.clone(),
            host: self.host,
            identity: Some(self.identity.clone()),
        }
    }

    fn version(&self) -> i16 {
        self.header.version
    }

    /// The host and port at which this request's client reaches a broker, if that has such a listener.
    fn address_of(&self, broker: &Registration) -> Option<(StrBytes, i32)> {
        let endpoint = &self.context.broker.endpoints[self.listener];
        if broker.id == self.context.broker.shared.settings.node_id {
            return Some((text(&endpoint.host), endpoint.port.into()));
        }
        broker.address(&endpoint.name).map(|address| (text(&address.host), address.port.into()))
    }
}

pub fn start(
    frame: Bytes,
    mut call: Call,
    cx: &mut HandlerContext,
    outbox: &mut Outbox,
) -> Result<Pending, FrameError> {
    cx.metrics.requests.add(1);
    let (header, body) = RequestHeader::parse(&frame)?;
    cx.find_allowances(&mut call, header, &frame);
    if !header.is_served() {
        cx.metrics.by_api.note_error(header.api.key, ErrorCode::UnsupportedVersion.code());
        return Ok(Pending::Task(Some(api_versions::refusal(header))));
    }
    let check = |shape| guard::check(shape, header.version, header.is_flexible(), body);
    let elements = header.api.shape.map_or(Ok(0), check)?;
    if header.api.key == ApiKey::Produce {
        return produce::Produce::start(header, &frame, body, call, cx, outbox).map(Pending::Produce);
    }
    let body = frame.slice_ref(body);
    if header.api.key == ApiKey::Fetch {
        return Ok(fetch::start(header, decode(header, body)?, call, cx, outbox));
    }
    call.charge_elements(elements);
    let time_meter = call.time_meter();
    let (Call { id, listener, host, identity, .. }, client_id) =
        (call, frame.slice_ref(RequestHeader::client_id(&frame)));
    if let Some(request) = for_one_group(header, &body)? {
        let caller = Caller { version: header.version, client_id, host, identity: Some(identity.clone()) };
        return Ok(groups::forward(request, caller, header, id, cx, outbox));
    }
    let task = Task {
        context: cx.tasks.clone(),
        header,
        listener,
        client_id,
        host,
        identity: identity.clone(),
        time_meter,
    };
    match header.api.key {
        ApiKey::ApiVersions => spawn(task, id, body, cluster::api_versions),
        ApiKey::FindCoordinator => spawn(task, id, body, cluster::find_coordinator),
        ApiKey::InitProducerId => spawn(task, id, body, transactions::init_producer_id),
        ApiKey::AddPartitionsToTxn => spawn(task, id, body, transactions::add_partitions),
        ApiKey::AddOffsetsToTxn => spawn(task, id, body, transactions::add_offsets),
        ApiKey::TxnOffsetCommit => spawn(task, id, body, transactions::commit_offsets),
        ApiKey::EndTxn => spawn(task, id, body, transactions::end_txn),
        ApiKey::WriteTxnMarkers => spawn(task, id, body, transactions::write_markers),
        ApiKey::DescribeProducers => spawn_encoding(task, id, body, describe_producers::describe_producers),
        ApiKey::DescribeTransactions => spawn(task, id, body, describe_transactions::describe_transactions),
        ApiKey::ListTransactions => spawn_encoding(task, id, body, describe_transactions::list_transactions),
        ApiKey::OffsetFetch => spawn(task, id, body, groups::fetch_offsets),
        ApiKey::ListGroups => spawn(task, id, body, groups::list_groups),
        ApiKey::DescribeGroups => spawn(task, id, body, groups::describe_groups),
        ApiKey::ConsumerGroupDescribe => spawn(task, id, body, groups::describe_consumer_groups),
        ApiKey::DeleteGroups => spawn(task, id, body, groups::delete_groups),
        ApiKey::Metadata => spawn_encoding(task, id, body, metadata::metadata),
        ApiKey::CreateTopics => spawn(task, id, body, topics::create_topics),
        ApiKey::DeleteTopics => spawn(task, id, body, topics::delete_topics),
        ApiKey::SaslHandshake => spawn(task, id, body, users::sasl_handshake),
        ApiKey::SaslAuthenticate => spawn(task, id, body, users::sasl_authenticate),
        ApiKey::DescribeUserScramCredentials => spawn_encoding(task, id, body, users::describe_users),
        ApiKey::AlterUserScramCredentials => spawn(task, id, body, users::alter_users),
        ApiKey::DescribeClientQuotas => spawn_encoding(task, id, body, quotas::describe_quotas),
        ApiKey::AlterClientQuotas => spawn(task, id, body, quotas::alter_quotas),
        ApiKey::DescribeAcls => spawn_encoding(task, id, body, acls::describe_acls),
        ApiKey::CreateAcls => spawn(task, id, body, acls::create_acls),
        ApiKey::DeleteAcls => spawn(task, id, body, acls::delete_acls),
        ApiKey::DescribeConfigs => spawn_encoding(task, id, body, describe_configs::describe_configs),
        ApiKey::ListConfigResources => {
            spawn_encoding(task, id, body, describe_configs::list_config_resources)
        }
        ApiKey::AlterConfigs => spawn(task, id, body, alter_configs::alter_configs),
        ApiKey::IncrementalAlterConfigs => spawn(task, id, body, alter_configs::incremental_alter_configs),
        ApiKey::DescribeLogDirs => spawn_encoding(task, id, body, describe_broker::describe_log_dirs),
        ApiKey::DescribeCluster => spawn(task, id, body, describe_broker::describe_cluster),
        ApiKey::CreatePartitions => spawn(task, id, body, partitions::create_partitions),
        ApiKey::DescribeTopicPartitions => {
            spawn_encoding(task, id, body, partitions::describe_topic_partitions)
        }
        ApiKey::ElectLeaders => spawn(task, id, body, replicas::elect_leaders),
        ApiKey::AlterPartitionReassignments => spawn(task, id, body, replicas::alter_partition_reassignments),
        ApiKey::ListPartitionReassignments => spawn(task, id, body, replicas::list_partition_reassignments),
        ApiKey::DescribeQuorum => spawn(task, id, body, quorum::describe_quorum),
        ApiKey::AddRaftVoter => spawn(task, id, body, quorum::add_voter),
        ApiKey::RemoveRaftVoter => spawn(task, id, body, quorum::remove_voter),
        ApiKey::UpdateFeatures => spawn(task, id, body, features::update_features),
        ApiKey::UnregisterBroker => spawn(task, id, body, quorum::unregister_broker),
        ApiKey::ListOffsets => spawn(task, id, body, list_offsets::list_offsets),
        ApiKey::DeleteRecords => spawn(task, id, body, log_ends::delete_records),
        ApiKey::OffsetForLeaderEpoch => spawn(task, id, body, log_ends::offset_for_leader_epoch),
        key => Err(FrameError::UnknownApi(key as i16)),
    }
}

fn for_one_group(header: RequestHeader, body: &Bytes) -> Result<Option<Request>, FrameError> {
    Ok(Some(match header.api.key {
        ApiKey::OffsetCommit => Request::CommitOffsets(decode(header, body.clone())?),
        ApiKey::Heartbeat => Request::Heartbeat(decode(header, body.clone())?),
        ApiKey::ConsumerGroupHeartbeat => Request::ConsumerHeartbeat(decode(header, body.clone())?),
        ApiKey::JoinGroup => Request::Join(decode(header, body.clone())?),
        ApiKey::SyncGroup => Request::Sync(decode(header, body.clone())?),
        ApiKey::LeaveGroup => Request::Leave(decode(header, body.clone())?),
        ApiKey::OffsetDelete => Request::DeleteOffsets(decode(header, body.clone())?),
        _ => return Ok(None),
    }))
}

fn decode<R: Decodable>(header: RequestHeader, mut body: Bytes) -> Result<R, FrameError> {
    R::decode(&mut body, header.version).map_err(|error| FrameError::Undecodable(error.to_string()))
}

fn spawn<R: Decodable + 'static, Reply: Encodable + ErrorCodes>(
    task: Task,
    id: RequestId,
    body: Bytes,
    handler: impl AsyncFnOnce(&Task, R) -> Reply + 'static,
) -> Result<Pending, FrameError> {
    spawn_encoding(task, id, body, async |task, request| {
        task.encoder().encode_reply(&handler(task, request).await)
    })
}

/// For a handler that encodes its own reply.
fn spawn_encoding<R: Decodable + 'static>(
    task: Task,
    id: RequestId,
    body: Bytes,
    handler: impl AsyncFnOnce(&Task, R) -> Encoded + 'static,
) -> Result<Pending, FrameError> {
    let request = decode(task.header, body)?;
    let (context, time_meter) = (task.context.clone(), task.time_meter.clone());
    context.spawn(id.reply_to(0), time_meter, async move { Answer::Reply(handler(&task, request).await) });
    Ok(Pending::Task(None))
}

impl Pending {
    /// Takes in an answer, and returns whether the connection should be served. With `abandoned`, the
    /// connection is closed.
    pub fn absorb(
        &mut self,
        (id, part): (RequestId, u32),
        answer: Answer,
        abandoned: bool,
        cx: &mut HandlerContext,
        outbox: &mut Outbox,
    ) -> bool {
        match (&mut *self, answer) {
            (Self::Produce(produce), Answer::Appended(outcome)) => {
                produce.appended(part, outcome);
                produce.resume(id, cx);
            }
            (Self::Produce(produce), Answer::Validated(outcome)) => {
                produce.validated(id, outcome, abandoned, cx, outbox);
                return true;
            }
            (Self::Fetch(fetch), Answer::Read(outcome)) => fetch.absorb(part, outcome),
            (Self::Task(_) | Self::Rebalance, Answer::Reply(reply)) => *self = Self::Task(Some(reply)),
            _ => unreachable!("an answer is of its request's kind"),
        }
        self.is_ready()
    }

    /// Whether a Produce request may start behind this one.
    pub fn allows_overlap(&self) -> bool {
        matches!(self, Self::Produce(produce) if produce.is_dispatched())
    }

    pub fn is_ready(&self) -> bool {
        match self {
            Self::Produce(produce) => produce.is_ready(),
            Self::Fetch(fetch) => fetch.is_ready(),
            Self::Follower(session) => session.is_ready(),
            Self::Task(reply) => reply.is_some(),
            Self::Rebalance => false,
        }
    }

    /// Asks for the reply as soon as there can be one.
    pub fn stop_waiting(&mut self) {
        match self {
            Self::Fetch(fetch) => fetch.stop_waiting(),
            Self::Follower(session) => session.stop_waiting(),
            _ => {}
        }
    }

    /// The client has gone, so the connection need not wait for the end of a rebalance.
    pub fn abandon(&mut self) {
        if let Self::Rebalance = self {
            *self = Self::Task(Some(Ok(Vec::new())));
        }
    }

    #[inline]
    pub fn note_answered(&self, mut timing: Timing, cx: &HandlerContext) {
        if let Self::Follower(_) = self {
            timing.kind = RequestKind::FOLLOWER_FETCH;
        }
        cx.stopwatch.end_request(timing);
    }

    /// Queues the reply of a request that is ready, and returns for how many milliseconds a quota has the
    /// connection pause. An error closes the connection.
    pub fn reply(
        self,
        out: &mut Outbound,
        follower: &mut Option<Box<FollowerSession>>,
        cx: &mut HandlerContext,
        outbox: &mut Outbox,
    ) -> Result<i32, String> {
        match self {
            Self::Produce(produce) => produce.reply(out, cx),
            Self::Follower(session) => {
                follower.insert(session).reply(out, cx);
                Ok(0)
            }
            Self::Fetch(fetch) => Ok(fetch.reply(out, cx, outbox)),
            Self::Task(reply) => {
                reply.expect("the task is ready").map(|frame| out.push_bytes(frame)).map(|()| 0)
            }
            Self::Rebalance => unreachable!("it is not ready"),
        }
    }
}

fn text(text: impl Into<String>) -> StrBytes {
    StrBytes::from_string(text.into())
}

fn invalid_request(message: impl Into<Cow<'static, str>>) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, message)
}

fn broker_ids(ids: &[i32]) -> Vec<BrokerId> {
    ids.iter().copied().map(BrokerId).collect()
}
