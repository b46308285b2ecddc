//! A partition's reads: fetches, the long polls that watch it, and offset lookups.
//!
//! A read that meets a closed segment or a cold page is parked, the obstacle is cleared off the
//! reactor, and the parked reads are tried again.

use std::io;

use bytes::Bytes;
use indexmap::IndexMap;

use super::replica::Replica;
use super::services::{Issuer, Services};
use super::upkeep::JobDone;
use super::{OffsetQuery, OffsetRequest, ReadRequest, Reader};
use crate::broker::reply::{Answer, EpochEnd, ReadOutcome, ReplyTo};
use crate::io::random::HashMap;
use crate::io::{FileOp, FileRange};
use crate::protocol::ErrorCode;
use crate::protocol::batch::{BatchHeader, NO_TIMESTAMP};
use crate::storage::{Located, LogError, Obstacle, Reach, TimedOffset, Warmed};

/// A write up to this size goes to waiting consumers straight from memory.
const RECENT_UP_TO: usize = 32 << 10;

#[derive(Default)]
pub(super) struct Reads {
    watchers: HashMap<ReplyTo, ReadRequest>,
    /// In order of arrival, so that the oldest has its obstacles cleared first.
    parked: IndexMap<ReplyTo, ReadRequest>,
    warmed: Warmed,
    parked_lookups: Vec<OffsetRequest>,
    /// An obstacle is being cleared.
    clearing: bool,
    /// The base offset of the segment that is being opened.
    pub opening: Option<i64>,
}

impl Reads {
    pub fn forget(&mut self, reply_to: ReplyTo) {
        self.watchers.remove(&reply_to);
    }

    /// Returns false if another obstacle is being cleared.
    pub fn begin_clearing(&mut self) -> bool {
        !std::mem::replace(&mut self.clearing, true)
    }

    pub fn is_idle(&self) -> bool {
        !self.clearing
    }
}

impl Replica {
    pub(super) fn outcome(&self, records: Option<Located>, recent: Option<Bytes>) -> ReadOutcome {
        ReadOutcome {
            high_watermark: self.high_watermark(),
            last_stable_offset: self.last_stable_offset(),
            aborted: Vec::new(),
            log_start_offset: self.log.start_offset(),
            records,
            recent,
            redirect: None,
        }
    }

    pub(super) fn read(&mut self, reply_to: ReplyTo, request: ReadRequest, services: &mut Services) {
        if request.watch {
            self.reads.watchers.insert(reply_to, request);
        }
        self.try_read(reply_to, request, services);
    }

    fn try_read(&mut self, reply_to: ReplyTo, request: ReadRequest, services: &mut Services) {
        let Some(answer) = self.answer_for(&request, services).transpose() else {
            if request.reader == Reader::Coordinator && self.high_watermark() < self.log.end_offset() {
                self.reads.watchers.insert(reply_to, request);
            } else {
                self.reads.parked.insert(reply_to, request);
            }
            return;
        };
        let can_grow = |outcome: &ReadOutcome| {
            request.watch
                && outcome.records.as_ref().is_none_or(|records| records.available < request.max_bytes as u64)
        };
        if (request.watch || request.reader == Reader::Coordinator) && !answer.as_ref().is_ok_and(can_grow) {
            self.reads.forget(reply_to);
        }
        services.replies.send(reply_to, Answer::Read(answer));
    }

    /// `None` if the read has to wait.
    fn answer_for(
        &mut self,
        request: &ReadRequest,
        services: &mut Services,
    ) -> Result<Option<ReadOutcome>, ErrorCode> {
        let reads_committed = matches!(request.reader, Reader::Consumer { reads_committed: true, .. });
        let (offset, stable) =
            (request.offset, if reads_committed { self.last_stable_offset() } else { self.high_watermark() });
        let accepts_follower = matches!(request.reader, Reader::Consumer { accepts_follower: true, .. });
        self.replication.check_consumer(request.leader_epoch, accepts_follower)?;
        match request.reader {
            _ if self.following.is_cutting() || self.needs_replay() => return Ok(None),
            // The leader may have the offset.
            _ if offset > self.log.end_offset() && !self.replication.is_leader() => {
                return Err(ErrorCode::NotLeaderOrFollower);
            }
            _ if !(self.log.start_offset()..=self.log.end_offset()).contains(&offset) => {
                return Err(ErrorCode::OffsetOutOfRange);
            }
            Reader::Consumer { near: Some(near), .. } if self.replication.can_redirect(near, offset) => {
                return Ok(Some(ReadOutcome { redirect: Some(near), ..self.outcome(None, None) }));
            }
            // Below an old watermark compaction may have left nothing, which would pass for the end of the log.
            Reader::Coordinator if stable < self.log.end_offset() => {
                return self.replication.check_append(true).map(|()| None);
            }
            _ if offset >= stable => return Ok(Some(self.outcome(None, None))),
            _ => {}
        }
        let reach = if reads_committed {
            self.aborted_from(offset, stable, services)
        } else {
            Some((stable, Vec::new()))
        };
        let Some((end, aborted)) = reach else { return Ok(None) };
        let mut located = self.locate(offset, Reach::Before(end), request.max_bytes, services)?;
        // There is more than it may have now, so it has no reason to wait.
        if let Some(Some(located)) = located.as_mut().filter(|_| end < stable) {
            located.available = located.available.max(request.max_bytes as u64);
        }
        Ok(located.map(|located| ReadOutcome { aborted, ..self.outcome(located, None) }))
    }

    /// `None` while an obstacle is being cleared.
    pub(super) fn locate(
        &mut self,
        offset: i64,
        reach: Reach,
        max_bytes: usize,
        services: &mut Services,
    ) -> Result<Option<Option<Located>>, ErrorCode> {
        match self.log.locate(offset, reach, max_bytes, &self.reads.warmed) {
            Ok(located) => Ok(Some(located)),
            Err(obstacle) => self.clear(obstacle, services).map(|()| None),
        }
    }

    /// The write that has just completed as a reader gets it, if it is small enough to be sent from memory.
    pub(super) fn at_hand(&self, bytes: &Bytes) -> Option<(Located, Bytes)> {
        let (file, end) = self.log.append_target().filter(|_| bytes.len() <= RECENT_UP_TO)?;
        let range = FileRange { file: file.clone(), position: end - bytes.len() as u64, len: bytes.len() };
        let first_batch_len = BatchHeader::parse(bytes).ok()?.size;
        Some((Located { range, first_batch_len, available: bytes.len() as u64 }, bytes.clone()))
    }

    /// The watermark has moved. `written` is the write that it has moved past, if its bytes are at hand.
    pub(super) fn notify_watchers(&mut self, written: Option<(i64, Bytes)>, services: &mut Services) {
        if self.reads.watchers.is_empty() {
            return;
        }
        let recent = written.and_then(|(first_offset, bytes)| {
            self.at_hand(&bytes)
                .map(|(located, bytes)| (first_offset, self.outcome(Some(located), Some(bytes))))
        });
        let may_have = |request: &ReadRequest, outcome: &ReadOutcome| {
            !matches!(request.reader, Reader::Consumer { reads_committed: true, .. })
                || (outcome.last_stable_offset == outcome.high_watermark
                    && self.aborted.has_none_from(request.offset))
        };
        let mut others = Vec::new();
        for (reply_to, request) in &self.reads.watchers {
            match &recent {
                Some((first_offset, outcome))
                    if request.offset == *first_offset && request.watch && may_have(request, outcome) =>
                {
                    services.replies.send(*reply_to, Answer::Read(Ok(outcome.clone())));
                }
                _ => others.push((*reply_to, *request)),
            }
        }
        others.into_iter().for_each(|(reply_to, request)| self.try_read(reply_to, request, services));
    }

    /// The role or the ISR may have changed, and with it what those who wait are told.
    pub(super) fn retry_watchers(&mut self, services: &mut Services) {
        self.notify_watchers(None, services);
    }

    pub(super) fn find_offset(&mut self, request: OffsetRequest, services: &mut Services) {
        let untimed =
            |offset, leader_epoch| Some(TimedOffset { timestamp: NO_TIMESTAMP, offset, leader_epoch });
        let (replication, start) = (&self.replication, self.log.start_offset());
        let stable = if request.reads_committed { self.last_stable_offset() } else { self.high_watermark() };
        let (epoch, latest) = (replication.leader_epoch(), replication.latest_offset().map(|_| stable));
        let lookup = match (replication.check_leader(request.leader_epoch), request.query) {
            (Err(code), _) => Err(Err(code)),
            (_, OffsetQuery::Earliest) => {
                let first_epoch = replication.epochs().at(start).filter(|_| start < self.log.end_offset());
                Err(Ok(untimed(start, first_epoch.unwrap_or(epoch))))
            }
            (_, OffsetQuery::Latest) => Err(latest.map(|offset| untimed(offset, epoch))),
            (_, OffsetQuery::EndOfEpoch(asked)) => {
                let found = replication.end_of_epoch(asked);
                Err(
                    Ok(found
                        .and_then(|EpochEnd { epoch, end_offset }| untimed(end_offset.max(start), epoch))),
                )
            }
            (_, OffsetQuery::MaxTimestamp) => Ok(self.log.max_timestamp_lookup()),
            (_, OffsetQuery::AtOrAfter(timestamp)) => Ok(self.log.time_lookup(timestamp)),
        };
        // A record that is not committed is no match, unless an earlier leader may have shown it.
        let no_match = latest.map(|_| None);
        match lookup {
            Err(answer) => services.replies.complete(request.oneshot, answer),
            Ok(Ok(None)) => services.replies.complete(request.oneshot, no_match),
            Ok(Ok(Some(lookup))) => {
                let replies = services.worker_replies.clone();
                services.workers.compute.run(move || {
                    let found = lookup.run().map_err(|error| report(&error));
                    let answer = found.and_then(|found| {
                        found.filter(|found| found.offset < stable).map_or(no_match, |found| Ok(Some(found)))
                    });
                    replies.post(request.oneshot.complete(answer))
                });
            }
            Ok(Err(obstacle)) => match self.clear(obstacle, services) {
                Ok(()) => self.reads.parked_lookups.push(request),
                Err(code) => services.replies.complete(request.oneshot, Err(code)),
            },
        }
    }

    /// Sees to it that parked reads will be tried again, unless the obstacle is final.
    fn clear(&mut self, obstacle: Obstacle, services: &mut Services) -> Result<(), ErrorCode> {
        match obstacle {
            Obstacle::Failed(error) => return Err(self.read_failed(&error)),
            _ if self.reads.clearing => {}
            // The end of the swap tries them again.
            Obstacle::Closed(base_offset) if self.log.is_swapping(base_offset) => return Ok(()),
            Obstacle::Cold(range) => {
                services.ring.start(FileOp::Read(range, Vec::new()), Issuer::Replica(self.key))
            }
            Obstacle::Closed(base_offset) => {
                self.reads.opening = Some(base_offset);
                let job = self.log.open_job(base_offset, &self.settings);
                services.run_urgent(self.key, move || JobDone::OpenedForRead(job()));
            }
        }
        self.reads.clearing = true;
        Ok(())
    }

    fn read_failed(&mut self, error: &LogError) -> ErrorCode {
        // With holes that are known, the repair and the scrub find any others.
        if !self.log.has_holes() {
            self.suspect(error);
        }
        report(error)
    }

    pub(super) fn warmed(&mut self, range: FileRange, bytes: io::Result<Vec<u8>>, services: &mut Services) {
        let failure = |source| LogError::Io { action: "read", path: range.file.path().into(), source };
        let outcome = bytes.map_err(failure).map(|bytes| self.reads.warmed.add(range, bytes));
        self.cleared(outcome, services);
    }

    pub(super) fn cleared(&mut self, outcome: Result<(), LogError>, services: &mut Services) {
        (self.reads.clearing, self.reads.opening) = (false, None);
        if let Err(error) = outcome {
            let code = self.read_failed(&error);
            self.refuse_parked(code, services);
            self.refuse_feeds(code, services);
        }
        self.retry_parked(services);
    }

    pub(super) fn retry_parked(&mut self, services: &mut Services) {
        for (reply_to, request) in std::mem::take(&mut self.reads.parked) {
            self.try_read(reply_to, request, services);
        }
        for request in std::mem::take(&mut self.reads.parked_lookups) {
            self.find_offset(request, services);
        }
        self.serve_feeds(None, services);
        if self.reads.parked.is_empty() && !self.reads.clearing {
            self.reads.warmed = Warmed::default();
        }
    }

    pub(super) fn refuse_waiting_reads(&mut self, code: ErrorCode, services: &mut Services) {
        self.reads.parked.extend(std::mem::take(&mut self.reads.watchers));
        self.refuse_parked(code, services);
    }

    fn refuse_parked(&mut self, code: ErrorCode, services: &mut Services) {
        for reply_to in std::mem::take(&mut self.reads.parked).into_keys() {
            self.reads.forget(reply_to);
            services.replies.send(reply_to, Answer::Read(Err(code)));
        }
        for request in std::mem::take(&mut self.reads.parked_lookups) {
            services.replies.complete(request.oneshot, Err(code));
        }
    }
}

fn report(error: &LogError) -> ErrorCode {
    tracing::error!(target: "spool::repeated", "{error}");
    ErrorCode::KafkaStorageError
}
