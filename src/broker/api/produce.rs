//! Produce. The connection's core checks each batch while it is in its cache, and sends it to the
//! partition's owner.
//!
//! Batches that would take too long for one turn are checked in slices, or on a worker if their check cannot pause.
//! A request has one checked at a time, and its connection starts nothing else meanwhile, which keeps its batches in
//! order.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;

use super::refusals::{Place, Refusals};
use super::{Call, HandlerContext, RequestId, TimeMeter};
use crate::broker::catalog::LocalTopic;
use crate::broker::coordinator::{Command, TransactionalWrite, Write};
use crate::broker::ids::Target;
use crate::broker::replica::{Acks, PartitionRequest};
use crate::broker::reply::{Answer, ReplyTo};
use crate::broker::shard::Outbox;
use crate::cluster::controller::is_internal_topic;
use crate::io::Outbound;
use crate::protocol::frame::{FrameError, RequestHeader};
use crate::protocol::hint::LeaderHints;
use crate::protocol::produce::{Appended, ProduceRequest, TopicField};
use crate::protocol::refusal::Refusal;
use crate::protocol::validate::{Expansion, Rejection, Rules, ValidBatch, validate, validate_in_steps};
use crate::protocol::{ApiError, ErrorCode};
use crate::security::{Operation, ResourceType};

/// A larger request is too much for one turn even if nothing in it is compressed.
const INLINE_REQUEST_BYTES: usize = 16 << 20;
/// A topic's `compression.type` can make batches far larger than their request. Once workers have added
/// this much, the next batch waits until those before it are written.
const GROWTH_BYTES: usize = 1 << 20;

pub struct Produce {
    header: RequestHeader,
    request: ProduceRequest,
    acks: Acks,
    listener: usize,
    unanswered: usize,
    /// The first of these is being checked, unless `grown` is over its limit.
    unchecked: VecDeque<Unchecked>,
    /// What workers have added to batches that may be unwritten.
    grown: usize,
    /// Batches that were refused after the request had started, until the connection's `Refusals` has them.
    refused_later: Vec<Place>,
    throttle_ms: i32,
    /// Is charged with the time that the checks of `unchecked` take.
    time_meter: Option<TimeMeter>,
}

struct Unchecked {
    part: u32,
    records: Bytes,
    topic: Arc<LocalTopic>,
    target: Target,
    place: Option<Place>,
    follows_refusal: bool,
}

/// A batch of a transaction goes by way of transaction verification.
#[inline]
fn send(
    (reply_to, batch, acks): (ReplyTo, ValidBatch, Acks),
    target: Target,
    transactional_id: &Option<Arc<str>>,
    version: i16,
    outbox: &mut Outbox,
) -> Result<(), ErrorCode> {
    if !batch.header.is_transactional() {
        outbox.ask(target, PartitionRequest::Append(reply_to, batch, acks));
        return Ok(());
    }
    let id = transactional_id.clone().ok_or(ErrorCode::TransactionalIdAuthorizationFailed)?;
    let (producer, write) = (batch.header.producer(), Write::Batch(reply_to, batch, acks));
    let (adds_partition, knows_abortable) = (version >= 12, version >= 11);
    let write = TransactionalWrite { id, producer, adds_partition, knows_abortable, write };
    outbox.send(target.owner, Command::Write(target.key, Box::new(write)).into());
    Ok(())
}

impl Produce {
    /// `body` is a part of `frame`.
    pub fn start(
        header: RequestHeader,
        frame: &Bytes,
        body: &[u8],
        mut call: Call,
        cx: &mut HandlerContext,
        outbox: &mut Outbox,
    ) -> Result<Self, FrameError> {
        let mut request = ProduceRequest::decode(&header, body)?;
        call.charge_elements(request.topics.len() + request.partitions.len());
        let acks = if request.acks == -1 {
            Acks::Committed { timeout_ms: request.timeout_ms }
        } else {
            Acks::Written
        };
        let (mut unanswered, mut unchecked) = (0, VecDeque::new());
        let allowance = call.allowances.as_ref().and_then(|known| known.produce);
        let throttle_ms = allowance.map_or(0, |allowance| cx.charge(allowance, frame.len()));
        let catalog = cx.catalog.load();
        let (identity, image) = (call.identity, &catalog.image);
        // Without the id, each batch of a transaction is refused.
        request.transactional_id.take_if(|id| {
            identity.check(image.acls(), Operation::Write, ResourceType::TransactionalId, id).is_err()
        });
        for topic in &request.topics {
            let local = match &topic.name {
                _ if !(-1..=1).contains(&request.acks) => Err(ErrorCode::InvalidRequiredAcks),
                TopicField::Name(name) => catalog.by_name(name),
                TopicField::Id(id) => catalog.by_id(*id),
            };
            let check =
                |name: &str| identity.check(image.acls(), Operation::Write, ResourceType::Topic, name);
            let local = match (local, &topic.name) {
                (Ok(local), _) => check(&local.topic.name).map(|()| local),
                // A client that may not write the topic must not learn whether it exists.
                (Err(code), TopicField::Name(name)) => check(&String::from_utf8_lossy(name)).and(Err(code)),
                (unknown, TopicField::Id(_)) => unknown,
            };
            // Only the broker writes its own topics.
            let local = local.and_then(|local| {
                if is_internal_topic(&local.topic.name) {
                    Err(ErrorCode::InvalidTopicException)
                } else {
                    Ok(local)
                }
            });
            for part in topic.partitions.clone() {
                let partition = &mut request.partitions[part];
                let place = || Place::of(&topic.name, partition.index, &body[partition.records.clone()]);
                let follows_refusal = !call.refusals.is_empty()
                    && place().is_some_and(|place| call.refusals.is_overtaken_by(place));
                let (topic, target) =
                    match local.and_then(|topic| Ok((topic, topic.target(partition.index)?))) {
                        Ok(found) => found,
                        Err(code) => {
                            partition.outcome = Err(code.into());
                            continue;
                        }
                    };
                call.affinity.note_request(target.owner);
                let (part, records) = (part as u32, || frame.slice_ref(&body[partition.records.clone()]));
                let verdict = if unchecked.is_empty() && body.len() <= INLINE_REQUEST_BYTES {
                    let rules = Rules {
                        topic: &topic.settings,
                        produce_version: header.version,
                        now: cx.now.wall_ms,
                    };
                    let expansion =
                        Expansion::Bounded { scratch: &mut cx.expanded, allowance: call.expansion_quota };
                    validate(records(), &rules, expansion)
                } else {
                    Err(Rejection::OverAllowance)
                };
                match verdict {
                    Ok(mut batch) => {
                        batch.follows_refusal = follows_refusal;
                        if batch.header.size > partition.records.len() {
                            call.lease.set(call.lease.bytes() + batch.header.size);
                        }
                        let append = (call.id.reply_to(part), batch, acks);
                        if let Err(code) =
                            send(append, target, &request.transactional_id, header.version, outbox)
                        {
                            partition.outcome = Err(code.into());
                            continue;
                        }
                    }
                    Err(Rejection::OverAllowance) => {
                        unchecked.push_back(Unchecked {
                            part,
                            records: records(),
                            topic: topic.clone(),
                            target,
                            place: place(),
                            follows_refusal,
                        });
                    }
                    Err(Rejection::Invalid(refusal)) => {
                        request.bad_records.add(part as usize, refusal.records);
                        partition.outcome = Err(refusal.error);
                        continue;
                    }
                }
                unanswered += 1;
            }
            for partition in
                request.partitions[topic.partitions.clone()].iter().filter(|one| one.outcome.is_err())
            {
                if let Some(place) = Place::of(&topic.name, partition.index, &body[partition.records.clone()])
                {
                    call.refusals.add(place, call.id.number);
                }
            }
        }
        let time_meter = if unchecked.is_empty() { None } else { call.time_meter() };
        call.charge_elements(request.bad_records.count());
        let produce = Self {
            header,
            request,
            acks,
            listener: call.listener,
            unanswered,
            unchecked,
            grown: 0,
            refused_later: Vec::new(),
            throttle_ms,
            time_meter,
        };
        produce.check_next(call.id, cx);
        Ok(produce)
    }

    fn check_next(&self, id: RequestId, cx: &HandlerContext) {
        let Some(Unchecked { part, records, topic, .. }) = self.unchecked.front() else { return };
        let (records, topic, context) = (records.clone(), topic.settings, cx.tasks.clone());
        let (produce_version, now) = (self.header.version, cx.now.wall_ms);
        cx.tasks.spawn(id.reply_to(*part), self.time_meter.clone(), async move {
            let batch = records.clone();
            let sliced =
                async move { validate_in_steps(batch, &Rules { topic: &topic, produce_version, now }).await };
            let whole = move || {
                validate(records, &Rules { topic: &topic, produce_version, now }, Expansion::Streaming)
            };
            let outcome = match context.in_slices(sliced).await {
                Err(Rejection::OverAllowance) => context.compute(whole).await,
                outcome => outcome,
            };
            Answer::Validated(outcome.map_err(|rejection| match rejection {
                Rejection::Invalid(refusal) => refusal,
                Rejection::OverAllowance => ApiError::from(ErrorCode::MessageTooLarge).into(),
            }))
        });
    }

    pub fn validated(
        &mut self,
        id: RequestId,
        outcome: Result<ValidBatch, Refusal>,
        abandoned: bool,
        cx: &HandlerContext,
        outbox: &mut Outbox,
    ) {
        let checked = self.unchecked.pop_front().expect("the first batch was being checked");
        // After a batch that expands too far the others are not checked, which bounds what one request can cost.
        let expands_too_far =
            outcome.as_ref().is_err_and(|refusal| refusal.error.code == ErrorCode::MessageTooLarge)
                && checked.records.len() <= checked.topic.settings.max_message_bytes;
        match outcome {
            Ok(mut batch) => {
                batch.follows_refusal = checked.follows_refusal;
                self.grown += batch.header.size.saturating_sub(checked.records.len());
                let append = (id.reply_to(checked.part), batch, self.acks);
                if let Err(code) =
                    send(append, checked.target, &self.request.transactional_id, self.header.version, outbox)
                {
                    self.refuse(&checked, ApiError::from(code));
                }
            }
            Err(refusal) => self.refuse(&checked, refusal),
        }
        if abandoned || expands_too_far {
            let error =
                ApiError::new(ErrorCode::RequestTimedOut, "an earlier batch of the request expands too far");
            for skipped in std::mem::take(&mut self.unchecked) {
                self.refuse(&skipped, error.clone());
            }
        }
        if self.grown <= GROWTH_BYTES {
            self.check_next(id, cx);
        }
    }

    fn refuse(&mut self, batch: &Unchecked, refusal: impl Into<Refusal>) {
        self.refused_later.extend(batch.place);
        let Refusal { error, records } = refusal.into();
        self.request.bad_records.add(batch.part as usize, records);
        self.appended(batch.part, Err(error));
    }

    pub fn hand_over_refusals(&mut self, refusals: &mut Refusals, request: u64) {
        self.refused_later.drain(..).for_each(|place| refusals.add(place, request));
    }

    /// Goes on with the batches that waited for grown ones to be written.
    pub fn resume(&mut self, id: RequestId, cx: &HandlerContext) {
        if self.grown > GROWTH_BYTES && self.unanswered == self.unchecked.len() {
            self.grown = 0;
            self.check_next(id, cx);
        }
    }

    pub fn appended(&mut self, part: u32, outcome: Result<Appended, ApiError>) {
        self.request.partitions[part as usize].outcome = outcome;
        self.unanswered -= 1;
    }

    /// Whether every batch is on its way to its partition, and its memory is counted in the request's lease.
    pub fn is_dispatched(&self) -> bool {
        // A refusal under `acks=0` closes the connection, and nothing behind it should be written.
        self.unchecked.is_empty()
            && self.grown == 0
            && self.request.bad_records.count() == 0
            && self.throttle_ms == 0
            && (self.request.acks != 0 || self.first_error().is_none())
    }

    /// Adds a pause for request time, and returns it. As in Kafka, there is none without a reply to tell of it.
    pub fn throttle(&mut self, pause_ms: i32) -> i32 {
        let pause_ms = if self.request.acks == 0 { 0 } else { pause_ms };
        self.throttle_ms = self.throttle_ms.max(pause_ms);
        pause_ms
    }

    pub fn is_ready(&self) -> bool {
        self.unanswered == 0
    }

    fn first_error(&self) -> Option<&ApiError> {
        self.request.partitions.iter().find_map(|partition| partition.outcome.as_ref().err())
    }

    fn add_hints<'a>(&mut self, cx: &'a HandlerContext, hints: &mut LeaderHints<'a>) {
        let image = &cx.newest.image;
        for topic in &self.request.topics {
            let found = match &topic.name {
                TopicField::Name(name) => str::from_utf8(name).ok().and_then(|name| image.topic(name)),
                TopicField::Id(id) => image.topic_by_id(*id),
            };
            for partition in &mut self.request.partitions[topic.partitions.clone()] {
                let Err(error) = &partition.outcome else { continue };
                partition.leader = cx.leader_hint(
                    error.code,
                    (found.map(|topic| &**topic), partition.index),
                    self.listener,
                    hints,
                );
            }
        }
    }

    pub fn reply(mut self, out: &mut Outbound, cx: &HandlerContext) -> Result<i32, String> {
        for error in self.request.partitions.iter().filter_map(|partition| partition.outcome.as_ref().err()) {
            cx.metrics.by_api.note_error(self.header.api.key, error.code.code());
        }
        if self.request.acks != 0 {
            let mut hints = LeaderHints::default();
            if self.first_error().is_some() {
                self.add_hints(cx, &mut hints);
            }
            self.request.write_reply(&self.header, &hints, self.throttle_ms, out.buffer());
            return Ok(self.throttle_ms);
        }
        // Closing is the only way to tell a producer that asked for no reply.
        self.first_error().map_or(Ok(self.throttle_ms), |error| {
            Err(format!(
                "its acks=0 request failed: {} {}",
                error.code,
                error.message.as_deref().unwrap_or_default()
            ))
        })
    }
}
