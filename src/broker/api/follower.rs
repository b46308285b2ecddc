//! A follower's fetch session, which belongs to its connection.
//!
//! A partition that a request names keeps that fetch open, across requests, until it has records or an error.
//! Then it is left out of replies until it is named again. So a request costs work only for the partitions that
//! have changed, where a consumer's session asks every partition each time.

use std::collections::VecDeque;

use kafka_protocol::messages::FetchRequest;

use super::affinity::Affinity;
use super::budget::Lease;
use super::fetch::{Limits, queue_reply, reply_limit};
use super::{Call, ELEMENT_BYTES, HandlerContext, Pending, RequestId};
use crate::broker::ids::{PartitionKey, Target};
use crate::broker::replica::{FetchPosition, FollowerFetch, FollowerRequest, PartitionRequest, millis};
use crate::broker::reply::{EpochEnd, FollowerAnswer};
use crate::broker::shard::Outbox;
use crate::cluster::metadata::PartitionId;
use crate::io::Outbound;
use crate::io::clock::Instant;
use crate::io::random::HashMap;
use crate::metrics::RequestKind;
use crate::protocol::ErrorCode;
use crate::protocol::fetch::{FetchReply, FetchedPartition, Redirect, TopicRef};
use crate::protocol::frame::RequestHeader;
use crate::protocol::replica_fetch::FOUND_DAMAGE_TAG;

/// A connection has one session, so the id only has to say that there is one.
const SESSION_ID: i32 = 1;
/// How many partitions whose records found no room are asked again for one reply.
const MAX_REVISITED: usize = 256;

pub struct FollowerSession {
    /// What the next request must carry.
    epoch: i32,
    entries: HashMap<PartitionKey, Entry>,
    /// The entries with an answer that the follower has not been sent.
    ready: Vec<PartitionKey>,
    /// Entries whose records were not sent. None are kept, since that would keep their files open.
    passed_over: VecDeque<PartitionKey>,
    request: Option<Request>,
    lease: Lease,
    /// Counts only answers with records. After a move the follower has to name all its partitions again.
    pub affinity: Affinity,
}

struct Entry {
    partition: PartitionId,
    target: Target,
    wanted: FollowerRequest,
    /// The request and the part under which it was last asked. Answers to others are out of date.
    asked: (u64, u32),
    is_unanswered: bool,
    is_passed_over: bool,
    news: Option<FollowerAnswer>,
}

struct Request {
    header: RequestHeader,
    id: RequestId,
    min_bytes: u64,
    max_bytes: usize,
    deadline: Option<Instant>,
    waiting: bool,
    unanswered: usize,
    /// The bytes of records that the answers so far make available.
    available: u64,
    /// How many more partitions may keep a file open.
    files_left: usize,
    /// Partitions that this broker does not have.
    refused: Vec<FetchedPartition>,
}

fn offered(news: Option<&FollowerAnswer>) -> u64 {
    let Some(FollowerAnswer::Served { outcome, .. }) = news else { return 0 };
    outcome.records.as_ref().map_or(0, |records| records.available)
}

/// The session is in the [`Pending`] until its reply.
pub fn start(
    header: RequestHeader,
    request: &FetchRequest,
    mut call: Call,
    cx: &mut HandlerContext,
    outbox: &mut Outbox,
) -> Pending {
    let found = match (request.session_epoch, call.follower.take()) {
        (0 | -1, _) => Ok(Box::new(FollowerSession::new(cx))),
        (epoch, Some(session)) if session.epoch == epoch => Ok(session),
        (_, Some(_)) => Err(ErrorCode::InvalidFetchSessionEpoch),
        (_, None) => Err(ErrorCode::FetchSessionIdNotFound),
    };
    match found {
        Ok(mut session) => {
            call.charge_elements(request.topics.iter().map(|topic| topic.partitions.len()).sum());
            session.begin(header, request, call.id, cx, outbox);
            Pending::Follower(session)
        }
        Err(code) => {
            cx.metrics.by_api.note_error(RequestKind::FOLLOWER_FETCH, code.code());
            let mut frame = Vec::new();
            FetchReply { error: Some(code), ..FetchReply::default() }.write(&header, &mut frame, |_| {});
            Pending::Task(Some(Ok(frame)))
        }
    }
}

impl FollowerSession {
    fn new(cx: &HandlerContext) -> Self {
        let (entries, ready, passed_over) = Default::default();
        let (lease, affinity) = (cx.budget.for_replies(), Affinity::new(cx.now.instant));
        Self { epoch: 0, entries, ready, passed_over, request: None, lease, affinity }
    }

    fn begin(
        &mut self,
        header: RequestHeader,
        fetch: &FetchRequest,
        id: RequestId,
        cx: &mut HandlerContext,
        outbox: &mut Outbox,
    ) {
        self.epoch = self.epoch.checked_add(1).unwrap_or(1);
        let (max_bytes, min_bytes) = (reply_limit(fetch, cx), fetch.min_bytes.max(0) as u64);
        let (mut asking, mut refused) = (Vec::new(), Vec::new());
        // A partition that is passed over again is queued a second time, so the duplicates are dropped now and then.
        if self.passed_over.len() > 2 * self.entries.len() {
            let mut seen = crate::io::random::HashSet::default();
            self.passed_over.retain(|key| self.entries.contains_key(key) && seen.insert(*key));
        }
        asking.extend(self.passed_over.drain(..self.passed_over.len().min(MAX_REVISITED)));
        asking.retain(|key| self.entries.get(key).is_some_and(|entry| entry.is_passed_over));
        let catalog = cx.catalog.load();
        let target = |(topic, index): PartitionId| catalog.by_id(topic)?.target(index);
        for topic in &fetch.topics {
            for named in &topic.partitions {
                let partition = (topic.topic_id, named.partition);
                let position = FetchPosition {
                    leader_epoch: named.current_leader_epoch,
                    offset: named.fetch_offset,
                    last_epoch: named.last_fetched_epoch,
                };
                let (follower, broker_epoch) =
                    (fetch.replica_state.replica_id.0, fetch.replica_state.replica_epoch);
                let fetch =
                    FollowerFetch { follower, broker_epoch, position, log_start: named.log_start_offset };
                let wanted = FollowerRequest {
                    fetch,
                    found_damage: named.unknown_tagged_fields.contains_key(&(FOUND_DAMAGE_TAG as i32)),
                    min_bytes,
                    max_bytes: max_bytes.min(named.partition_max_bytes.max(0) as usize),
                };
                match target(partition) {
                    Ok(target) => {
                        let entry = Entry {
                            partition,
                            target,
                            wanted,
                            asked: (0, 0),
                            is_unanswered: false,
                            is_passed_over: false,
                            news: None,
                        };
                        self.entries.insert(target.key, entry);
                        asking.push(target.key);
                    }
                    Err(code) => refused.push(FetchedPartition { error: Some(code), ..blank(partition) }),
                }
            }
        }
        for topic in &fetch.forgotten_topics_data {
            for target in topic.partitions.iter().filter_map(|index| target((topic.topic_id, *index)).ok()) {
                self.entries.remove(&target.key);
            }
        }
        let mut unanswered = 0;
        for (part, key) in (0..).zip(asking) {
            let Some(entry) = self.entries.get_mut(&key).filter(|entry| !entry.is_unanswered) else {
                continue;
            };
            (entry.asked, entry.is_unanswered, entry.is_passed_over) = ((id.number, part), true, false);
            outbox.ask(entry.target, PartitionRequest::FollowerFetch(id.reply_to(part), entry.wanted));
            unanswered += 1;
        }
        self.lease.set(self.entries.capacity() * ELEMENT_BYTES);
        self.ready.retain(|key| self.entries.get(key).is_some_and(|entry| entry.news.is_some()));
        let has_news = self
            .ready
            .iter()
            .any(|key| self.entries[key].news.as_ref().is_some_and(FollowerAnswer::is_urgent));
        let waiting = fetch.max_wait_ms > 0
            && min_bytes > 0
            && refused.is_empty()
            && self.passed_over.is_empty()
            && !has_news;
        let deadline = waiting.then(|| cx.now.instant + millis(fetch.max_wait_ms.into()));
        cx.deadlines.extend(deadline.map(|at| (at, id.connection)));
        let files_left = cx.files_per_fetch;
        self.request = Some(Request {
            header,
            id,
            min_bytes,
            max_bytes,
            deadline,
            waiting,
            unanswered,
            available: 0,
            files_left,
            refused,
        });
    }

    /// Takes in a partition's answer, which may come between two requests.
    pub fn absorb(&mut self, asked: (u64, u32), key: PartitionKey, news: FollowerAnswer) {
        let entry = self.entries.get_mut(&key).filter(|entry| entry.asked == asked);
        let Some(entry) = entry.filter(|entry| !entry.is_passed_over) else { return };
        let (before, after) = (offered(entry.news.as_ref()), offered(Some(&news)));
        let mut has_room = after == 0;
        if let Some(request) = &mut self.request {
            request.unanswered -= usize::from(std::mem::take(&mut entry.is_unanswered));
            // An answer without records keeps the records of the answer before it.
            if before > 0
                && after == 0
                && let Some(FollowerAnswer::Served { outcome: old, .. }) = &mut entry.news
                && let FollowerAnswer::Served { outcome, is_urgent, .. } = &news
            {
                (old.high_watermark, old.log_start_offset) =
                    (outcome.high_watermark, outcome.log_start_offset);
                request.waiting &= !is_urgent;
                return;
            }
            has_room |= before > 0 || request.files_left > 0;
            request.files_left -= usize::from(has_room && before == 0 && after > 0);
            request.available = request.available - before + if has_room { after } else { 0 };
            request.waiting &= has_room && !news.is_urgent() && request.available < request.min_bytes;
        }
        if !has_room {
            (entry.is_passed_over, entry.news) = (true, None);
            self.passed_over.push_back(key);
        } else if entry.news.replace(news).is_none() {
            self.ready.push(key);
        }
    }

    pub fn stop_waiting(&mut self) {
        self.request.iter_mut().for_each(|request| request.waiting = false);
    }

    pub fn is_ready(&self) -> bool {
        self.request.as_ref().is_some_and(|request| request.unanswered == 0 && !request.waiting)
    }

    pub fn memory(&self) -> usize {
        self.lease.bytes()
    }

    pub fn reply(&mut self, out: &mut Outbound, cx: &mut HandlerContext) {
        let request = self.request.take().expect("a ready session has a request");
        if let Some(at) = request.deadline {
            cx.deadlines.remove(&(at, request.id.connection));
        }
        // Those that were asked first go first, so that the byte limit starves none.
        self.ready.sort_by_cached_key(|key| self.entries.get(key).map(|entry| entry.asked));
        let (mut limits, mut partitions, mut records) =
            (Limits::new(request.max_bytes), request.refused, Vec::new());
        for key in self.ready.drain(..) {
            let Some(entry) = self.entries.get_mut(&key) else { continue };
            let Some(news) = entry.news.take() else { continue };
            let (mut fetched, mut is_last) = (blank(entry.partition), true);
            match news {
                FollowerAnswer::Served { outcome, provenance, .. } => {
                    fetched.provenance = provenance;
                    is_last = outcome.records.is_some();
                    records.extend(limits.apply(&mut fetched, outcome, entry.wanted.max_bytes));
                    if is_last && fetched.records_len == 0 {
                        entry.is_passed_over = true;
                        self.passed_over.push_back(key);
                        continue;
                    }
                    if is_last {
                        self.affinity.note_request(entry.target.owner);
                    }
                    cx.metrics.replicated_out.add(fetched.records_len);
                }
                FollowerAnswer::Diverging(EpochEnd { epoch, end_offset }, provenance) => {
                    (fetched.redirect, fetched.provenance) =
                        (Some(Redirect::Diverging { epoch, end_offset }), provenance)
                }
                FollowerAnswer::OutOfRange { log_start } => {
                    (fetched.error, fetched.log_start_offset) = (Some(ErrorCode::OffsetOutOfRange), log_start)
                }
                FollowerAnswer::Refused(code) => fetched.error = Some(code),
            }
            if is_last {
                self.entries.remove(&key);
            }
            partitions.push(fetched);
        }
        for code in partitions.iter().filter_map(|fetched| fetched.error) {
            cx.metrics.by_api.note_error(RequestKind::FOLLOWER_FETCH, code.code());
        }
        let reply = FetchReply { session_id: SESSION_ID, partitions: &partitions, ..FetchReply::default() };
        queue_reply(&reply, &request.header, records, out, &cx.sender);
    }
}

fn blank((topic, index): PartitionId) -> FetchedPartition {
    FetchedPartition::new(TopicRef::Id(topic), index)
}
