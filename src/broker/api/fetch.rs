//! Fetch. The connection's core holds the session, the byte limits and the timer. Each partition's
//! owner answers with a range of a file, and again whenever a waiting fetch has more to read.

use kafka_protocol::messages::FetchRequest;

use super::fetch_session::Session;
use super::{Call, HandlerContext, Pending, RequestId, follower};
use crate::broker::catalog::LocalTopic;
use crate::broker::ids::{ConnectionId, Target};
use crate::broker::replica::{PartitionRequest, ReadRequest, Reader, millis};
use crate::broker::reply::ReadOutcome;
use crate::broker::shard::Outbox;
use crate::cluster::metadata::Image;
use crate::io::clock::Instant;
use crate::io::{Outbound, Sender};
use crate::protocol::ErrorCode;
use crate::protocol::fetch::{FOLLOWER_READS_FROM, FetchReply, FetchedPartition, Redirect, TopicRef};
use crate::protocol::frame::RequestHeader;
use crate::protocol::hint::LeaderHints;
use crate::security::{Allowance, Operation, ResourceType};

/// Keeps a reply's size within its 32-bit field, whatever `fetch.max.bytes` is.
const MAX_REPLY_RECORDS: usize = 1 << 30;

pub struct Fetch {
    header: RequestHeader,
    id: RequestId,
    listener: usize,
    session: Result<Session, ErrorCode>,
    read_committed: bool,
    parts: Vec<Part>,
    min_bytes: u64,
    max_bytes: usize,
    /// When the wait ends, if the request may wait at all.
    deadline: Option<Instant>,
    unanswered: usize,
    /// The bytes of records that the answers so far make available.
    available: u64,
    /// How many more partitions may keep a file open.
    files_left: usize,
    waiting: bool,
    allowance: Option<Allowance>,
    /// The pause that its `request_percentage` calls for.
    throttle_ms: i32,
}

struct Part {
    topic: TopicRef,
    index: i32,
    max_bytes: usize,
    target: Option<Target>,
    outcome: Option<Result<ReadOutcome, ErrorCode>>,
}

impl Part {
    fn available(&self) -> u64 {
        let records = self.outcome.as_ref().and_then(|outcome| outcome.as_ref().ok()?.records.as_ref());
        records.map_or(0, |records| {
            records.available.min(self.max_bytes as u64).max(records.first_batch_len as u64)
        })
    }
}

pub fn start(
    header: RequestHeader,
    request: FetchRequest,
    call: Call,
    cx: &mut HandlerContext,
    outbox: &mut Outbox,
) -> Pending {
    if request.replica_state.replica_id.0 >= 0
        && call.listener == cx.settings.inter_broker_listener
        && call.identity.check_node(cx.catalog.load().image.acls()).is_ok()
    {
        if let Some(allowances) = call.allowances {
            allowances.exempt();
        }
        follower::start(header, &request, call, cx, outbox)
    } else {
        // A broker that may no longer fetch as a follower loses its session.
        *call.follower = None;
        Pending::Fetch(Box::new(Fetch::start(header, request, call, cx, outbox)))
    }
}

/// The most bytes of records in the reply, but for its first batch.
pub(super) fn reply_limit(request: &FetchRequest, cx: &HandlerContext) -> usize {
    (request.max_bytes.max(0) as usize).min(cx.settings.fetch_max_bytes).min(MAX_REPLY_RECORDS)
}

/// An in-sync follower in the consumer's rack, unless the leader is there itself.
fn near_follower(image: &Image, local: &LocalTopic, index: i32, rack: &str) -> Option<i32> {
    let state = local.topic.partition(index)?;
    let is_near =
        |id: &i32| image.broker(*id).is_some_and(|broker| broker.profile.rack.as_deref() == Some(rack));
    state.isr.iter().copied().find(is_near).filter(|_| !is_near(&state.leader))
}

impl Fetch {
    fn start(
        header: RequestHeader,
        request: FetchRequest,
        mut call: Call,
        cx: &mut HandlerContext,
        outbox: &mut Outbox,
    ) -> Self {
        let (session, wanted) = match cx.sessions.plan(&request, header.version, cx.now.instant) {
            Ok((session, wanted)) => (Ok(session), wanted),
            Err(code) => (Err(code), Vec::new()),
        };
        call.charge_elements(wanted.len());
        *call.fetch_session = session.map_or(0, |session| session.id);
        let max_bytes = reply_limit(&request, cx);
        let min_bytes = (request.min_bytes.max(0) as usize).min(cx.settings.fetch_max_bytes) as u64;
        let may_wait =
            request.max_wait_ms > 0 && min_bytes > 0 && !wanted.is_empty() && !call.lease.has_overdraft();
        let deadline = may_wait.then(|| cx.now.instant + millis(request.max_wait_ms.into()));
        cx.deadlines.extend(deadline.map(|at| (at, call.id.connection)));

        let is_follower = request.replica_id.0 >= 0 || request.replica_state.replica_id.0 >= 0;
        let catalog = cx.catalog.load();
        let may_follow = is_follower.then(|| call.identity.check_node(catalog.image.acls()).is_ok());
        let rack = Some(&*request.rack_id)
            .filter(|rack| !rack.is_empty() && catalog.settings.replication.selects_by_rack);
        let mut parts = Vec::with_capacity(wanted.len());
        for ((topic, index), want) in wanted {
            let local = match &topic {
                TopicRef::Name(name) => catalog.by_name(name.as_bytes()),
                TopicRef::Id(id) => catalog.by_id(*id),
            };
            let name = match (&topic, local) {
                (TopicRef::Name(name), _) => Some(&**name),
                (_, local) => local.ok().map(|local| local.topic.name.as_str()),
            };
            let check =
                |name| call.identity.check(catalog.image.acls(), Operation::Read, ResourceType::Topic, name);
            let target = local.and_then(|local| local.target(index));
            let target = match may_follow {
                None => name.map_or(Ok(()), check).and(target),
                // A real follower says which broker epoch it has, and comes through the listener for brokers.
                Some(true) => target.and(Err(ErrorCode::NotLeaderOrFollower)),
                Some(false) => Err(ErrorCode::TopicAuthorizationFailed),
            };
            let max_bytes = want.max_bytes.min(max_bytes);
            if let Ok(target) = target {
                call.affinity.note_request(target.owner);
                let read = ReadRequest {
                    offset: want.offset,
                    max_bytes,
                    leader_epoch: want.leader_epoch,
                    watch: may_wait,
                    reader: Reader::Consumer {
                        reads_committed: request.isolation_level == 1,
                        accepts_follower: header.version >= FOLLOWER_READS_FROM,
                        near: rack.and_then(|rack| near_follower(&catalog.image, local.ok()?, index, rack)),
                    },
                };
                outbox.ask(target, PartitionRequest::Read(call.id.reply_to(parts.len() as u32), read));
            }
            parts.push(Part { topic, index, max_bytes, target: target.ok(), outcome: target.err().map(Err) });
        }
        let unanswered = parts.iter().filter(|part| part.outcome.is_none()).count();
        Self {
            header,
            id: call.id,
            listener: call.listener,
            session,
            read_committed: request.isolation_level == 1,
            waiting: may_wait && unanswered == parts.len(),
            parts,
            min_bytes,
            max_bytes,
            deadline,
            unanswered,
            available: 0,
            allowance: call.allowances.as_ref().and_then(|known| known.fetch),
            throttle_ms: 0,
            files_left: cx.files_per_fetch,
        }
    }

    pub fn absorb(&mut self, part: u32, mut outcome: Result<ReadOutcome, ErrorCode>) {
        let part = &mut self.parts[part as usize];
        if let Ok(ReadOutcome { records: records @ Some(_), .. }) = &mut outcome
            && part.available() == 0
        {
            match self.files_left.checked_sub(1) {
                Some(left) => self.files_left = left,
                None => (*records, self.waiting) = (None, false),
            }
        }
        self.waiting &= outcome.as_ref().is_ok_and(|outcome| outcome.redirect.is_none());
        self.available -= part.available();
        self.unanswered -= usize::from(part.outcome.replace(outcome).is_none());
        self.available += part.available();
        self.waiting &= self.available < self.min_bytes;
        // A long wait must not hold on to the buffers of writes.
        if let Some(Ok(outcome)) = part.outcome.as_mut().filter(|_| self.waiting) {
            outcome.recent = None;
        }
    }

    pub fn stop_waiting(&mut self) {
        self.waiting = false;
    }

    /// Adds a pause for request time, and returns it.
    pub fn throttle(&mut self, pause_ms: i32) -> i32 {
        self.throttle_ms = pause_ms;
        pause_ms
    }

    pub fn is_ready(&self) -> bool {
        self.unanswered == 0 && !self.waiting
    }

    /// Returns the throttle time.
    pub fn reply(self, out: &mut Outbound, cx: &mut HandlerContext, outbox: &mut Outbox) -> i32 {
        if let Some(at) = self.deadline {
            cx.deadlines.remove(&(at, self.id.connection));
            for (number, part) in (0..).zip(&self.parts) {
                let Some(target) = part.target else { continue };
                outbox.ask(target, PartitionRequest::Unwatch(self.id.reply_to(number)));
            }
        }
        let room = self.allowance.map_or(Some(usize::MAX), |allowance| cx.fetch_room(allowance));
        let mut limits =
            room.map_or(Limits { left: 0, is_first: false }, |room| Limits::new(self.max_bytes.min(room)));
        let mut records = Vec::new();
        let mut partitions = Vec::with_capacity(self.parts.len());
        for Part { topic, index, max_bytes, outcome, .. } in self.parts {
            let mut fetched = FetchedPartition::new(topic, index);
            match outcome.expect("every partition has answered") {
                Ok(outcome) => records.extend(limits.apply(&mut fetched, outcome, max_bytes)),
                Err(code) => fetched.error = Some(code),
            }
            partitions.push(fetched);
        }
        if let Ok(session) = self.session {
            cx.sessions.record_reply(session, &mut partitions);
        }
        let (mut hints, image) = (LeaderHints::default(), &cx.newest.image);
        for fetched in &mut partitions {
            let Some(code) = fetched.error else { continue };
            cx.metrics.by_api.note_error(self.header.api.key, code.code());
            let topic = match &fetched.topic {
                TopicRef::Name(name) => image.topic(name),
                TopicRef::Id(id) => image.topic_by_id(*id),
            };
            let partition = (topic.map(|topic| &**topic), fetched.index);
            fetched.redirect =
                cx.leader_hint(code, partition, self.listener, &mut hints).map(Redirect::Leader);
        }
        let (error, session_id) = (self.session.err(), self.session.map_or(0, |session| session.id));
        cx.metrics.by_api.note_error(self.header.api.key, error.map_or(0, |code| code.code()));
        let bytes = || partitions.iter().map(|fetched| fetched.records_len).sum();
        let throttle_ms =
            self.allowance.map_or(0, |allowance| cx.charge(allowance, bytes())).max(self.throttle_ms);
        let reply = FetchReply {
            throttle_ms,
            error,
            session_id,
            read_committed: self.read_committed,
            partitions: &partitions,
            hints,
        };
        queue_reply(&reply, &self.header, records, out, &cx.sender);
        throttle_ms
    }
}

/// `records` has those of each partition that has any.
pub(super) fn queue_reply(
    reply: &FetchReply,
    header: &RequestHeader,
    records: Vec<Records>,
    out: &mut Outbound,
    sender: &Sender<ConnectionId>,
) {
    let (mut frame, mut gaps) = (Vec::with_capacity(128), Vec::with_capacity(records.len()));
    reply.write(header, &mut frame, |gap| gaps.push(gap));
    let mut copied = 0;
    for (gap, (range, recent)) in gaps.into_iter().zip(records) {
        out.buffer().extend_from_slice(&frame[copied..gap]);
        sender.queue_records(out, range, recent);
        copied = gap;
    }
    out.buffer().extend_from_slice(&frame[copied..]);
}

/// Spends the request's byte limit on its partitions, in order.
pub(super) struct Limits {
    left: usize,
    /// The first batch of a reply is sent whatever its size, so that a consumer can always make progress.
    is_first: bool,
}

type Records = (crate::io::FileRange, Option<bytes::Bytes>);

impl Limits {
    pub fn new(max_bytes: usize) -> Self {
        Self { left: max_bytes, is_first: true }
    }

    /// Fills in a partition's part of the reply, and returns the records that go with it.
    pub fn apply(
        &mut self,
        fetched: &mut FetchedPartition,
        outcome: ReadOutcome,
        max_bytes: usize,
    ) -> Option<Records> {
        (fetched.high_watermark, fetched.log_start_offset) =
            (outcome.high_watermark, outcome.log_start_offset);
        fetched.last_stable_offset = outcome.last_stable_offset;
        fetched.redirect = outcome.redirect.map(Redirect::Replica);
        let limit = max_bytes.min(self.left);
        let mut located =
            outcome.records.filter(|located| self.is_first || located.first_batch_len <= limit)?;
        located.range.len = located.range.len.min(limit).max(located.first_batch_len);
        (fetched.records_len, fetched.aborted) = (located.range.len, outcome.aborted);
        (self.left, self.is_first) = (self.left.saturating_sub(located.range.len), false);
        Some((located.range, outcome.recent))
    }
}
