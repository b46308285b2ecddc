//! The reads of consumers and coordinators: fetches, the long polls that watch the log, and offset lookups.
//!
//! Each holds memory on the core of its connection, which bounds their number.

use bytes::Bytes;
use indexmap::IndexMap;

use super::loader::log_failure;
use super::{ReadContext, locate_recent, outcome};
use crate::broker::replica::request::{OffsetQuery, OffsetRequest, ReadRequest, Reader};
use crate::broker::replica::state::State;
use crate::broker::reply::{Answer, EpochEnd, ReadOutcome, Replies, ReplyTo};
use crate::io::random::HashMap;
use crate::protocol::ErrorCode;
use crate::protocol::batch::NO_TIMESTAMP;
use crate::storage::{Reach, TimedOffset};

#[derive(Default)]
pub struct ConsumerReads {
    watchers: HashMap<ReplyTo, ReadRequest>,
    /// In order of arrival, so that the oldest has its obstacles cleared first.
    parked: IndexMap<ReplyTo, ReadRequest>,
    parked_lookups: Vec<OffsetRequest>,
}

impl ConsumerReads {
    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    pub fn unwatch(&mut self, reply_to: ReplyTo) {
        self.watchers.remove(&reply_to);
    }

    pub fn read(&mut self, reply_to: ReplyTo, request: ReadRequest, cx: &mut ReadContext) {
        if request.watch {
            self.watchers.insert(reply_to, request);
        }
        self.try_read(reply_to, request, cx);
    }

    fn try_read(&mut self, reply_to: ReplyTo, request: ReadRequest, cx: &mut ReadContext) {
        // A coordinator takes one answer, so its read waits in one place.
        if request.reader == Reader::Coordinator {
            self.unwatch(reply_to);
            self.parked.shift_remove(&reply_to);
        }
        let Some(answer) = answer_for(&request, cx).transpose() else {
            if request.reader == Reader::Coordinator && cx.state.high_watermark() < cx.state.log.end_offset()
            {
                self.watchers.insert(reply_to, request);
            } else {
                self.parked.insert(reply_to, request);
            }
            return;
        };
        let can_grow = |outcome: &ReadOutcome| {
            request.watch
                && outcome.records.as_ref().is_none_or(|records| records.available < request.max_bytes as u64)
        };
        if request.watch && !answer.as_ref().is_ok_and(can_grow) {
            self.unwatch(reply_to);
        }
        cx.replies.send(reply_to, Answer::Read(answer));
    }

    /// The watermark, the role or the ISR has changed. `written` is the write that the watermark has moved past, with
    /// its first offset, if its bytes are still in memory.
    pub fn notify_watchers(&mut self, written: Option<(i64, Bytes)>, cx: &mut ReadContext) {
        if self.watchers.is_empty() {
            return;
        }
        let state = cx.state;
        let recent = written.and_then(|(first_offset, bytes)| {
            let located = locate_recent(&state.log, &bytes)?;
            Some((first_offset, outcome(state, Some(located), Some(bytes))))
        });
        let may_have = |request: &ReadRequest, outcome: &ReadOutcome| {
            !matches!(request.reader, Reader::Consumer { reads_committed: true, .. })
                || (outcome.last_stable_offset == outcome.high_watermark
                    && state.aborts.index().has_none_from(request.offset))
        };
        let mut others = Vec::new();
        for (reply_to, request) in &self.watchers {
            match &recent {
                Some((first_offset, outcome))
                    if request.offset == *first_offset && request.watch && may_have(request, outcome) =>
                {
                    cx.replies.send(*reply_to, Answer::Read(Ok(outcome.clone())));
                }
                _ => others.push((*reply_to, *request)),
            }
        }
        others.into_iter().for_each(|(reply_to, request)| self.try_read(reply_to, request, cx));
    }

    pub fn find_offset(&mut self, request: OffsetRequest, cx: &mut ReadContext) {
        let untimed =
            |offset, leader_epoch| Some(TimedOffset { timestamp: NO_TIMESTAMP, offset, leader_epoch });
        let state @ State { log, replication, .. } = cx.state;
        let stable =
            if request.reads_committed { state.last_stable_offset() } else { state.high_watermark() };
        let (epoch, latest) = (replication.leader_epoch(), replication.latest_offset().map(|_| stable));
        let start = log.start_offset();
        let mut answer = |oneshot, found| cx.replies.complete(oneshot, found);
        let lookup = match (replication.check_leader(request.leader_epoch), request.query) {
            (Err(code), _) => return answer(request.oneshot, Err(code)),
            (_, OffsetQuery::Earliest) => {
                let first_epoch = replication.epochs().at(start).filter(|_| start < log.end_offset());
                return answer(request.oneshot, Ok(untimed(start, first_epoch.unwrap_or(epoch))));
            }
            (_, OffsetQuery::Latest) => {
                return answer(request.oneshot, latest.map(|offset| untimed(offset, epoch)));
            }
            (_, OffsetQuery::EndOfEpoch(asked)) => {
                let end = |EpochEnd { epoch, end_offset }| untimed(end_offset.max(start), epoch);
                return answer(request.oneshot, Ok(replication.end_of_epoch(asked).and_then(end)));
            }
            (_, OffsetQuery::MaxTimestamp) => log.max_timestamp_lookup(),
            (_, OffsetQuery::AtOrAfter(timestamp)) => log.time_lookup(timestamp),
        };
        // A record that is not committed is no match, unless an earlier leader may have shown it.
        let no_match = latest.map(|_| None);
        match lookup {
            Ok(None) => answer(request.oneshot, no_match),
            Ok(Some(lookup)) => cx.jobs.compute(request.oneshot, move || {
                let found = lookup.run().map_err(|error| log_failure(&error))?;
                found.filter(|found| found.offset < stable).map_or(no_match, |found| Ok(Some(found)))
            }),
            Err(obstacle) => match cx.clear(obstacle) {
                Ok(()) => self.parked_lookups.push(request),
                Err(code) => cx.replies.complete(request.oneshot, Err(code)),
            },
        }
    }

    pub fn retry_parked(&mut self, cx: &mut ReadContext) {
        for (reply_to, request) in std::mem::take(&mut self.parked) {
            self.try_read(reply_to, request, cx);
        }
        for request in std::mem::take(&mut self.parked_lookups) {
            self.find_offset(request, cx);
        }
    }

    pub fn refuse_all(&mut self, code: ErrorCode, replies: &mut Replies) {
        self.parked.extend(std::mem::take(&mut self.watchers));
        self.refuse_parked(code, replies);
    }

    pub fn refuse_parked(&mut self, code: ErrorCode, replies: &mut Replies) {
        for reply_to in std::mem::take(&mut self.parked).into_keys() {
            self.unwatch(reply_to);
            replies.send(reply_to, Answer::Read(Err(code)));
        }
        for request in std::mem::take(&mut self.parked_lookups) {
            replies.complete(request.oneshot, Err(code));
        }
    }
}

/// `None` if the read has to wait.
fn answer_for(request: &ReadRequest, cx: &mut ReadContext) -> Result<Option<ReadOutcome>, ErrorCode> {
    let state @ State { log, replication, .. } = cx.state;
    let reads_committed = matches!(request.reader, Reader::Consumer { reads_committed: true, .. });
    let stable = if reads_committed { state.last_stable_offset() } else { state.high_watermark() };
    let accepts_follower = matches!(request.reader, Reader::Consumer { accepts_follower: true, .. });
    replication.check_consumer(request.leader_epoch, accepts_follower)?;
    let offset = request.offset;
    match request.reader {
        _ if state.truncation.is_running() || state.needs_replay() => return Ok(None),
        // The leader may have the offset.
        _ if offset > log.end_offset() && !replication.is_leader() => {
            return Err(ErrorCode::NotLeaderOrFollower);
        }
        _ if !(log.start_offset()..=log.end_offset()).contains(&offset) => {
            return Err(ErrorCode::OffsetOutOfRange);
        }
        Reader::Consumer { near: Some(near), .. } if replication.can_redirect(near, offset) => {
            return Ok(Some(ReadOutcome { redirect: Some(near), ..outcome(state, None, None) }));
        }
        // Below an old watermark compaction may have left nothing, which would pass for the end of the log.
        Reader::Coordinator if stable < log.end_offset() => {
            return replication.check_append(true).map(|()| None);
        }
        _ if offset >= stable => return Ok(Some(outcome(state, None, None))),
        _ => {}
    }
    let reach = if reads_committed { cx.aborted_from(offset, stable) } else { Some((stable, Vec::new())) };
    let Some((end, aborted)) = reach else { return Ok(None) };
    let mut located = cx.locate(offset, Reach::Before(end), request.max_bytes)?;
    // There is more than it may have now, so it has no reason to wait.
    if let Some(Some(located)) = located.as_mut().filter(|_| end < stable) {
        located.available = located.available.max(request.max_bytes as u64);
    }
    Ok(located.map(|located| ReadOutcome { aborted, ..outcome(state, located, None) }))
}
