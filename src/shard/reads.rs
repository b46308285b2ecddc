//! A partition's reads: fetches, the long polls that watch it, and offset lookups.
//!
//! A read that meets a closed segment or a cold page is parked, the obstacle is cleared off the
//! reactor, and the parked reads are tried again.

use std::io;

use bytes::Bytes;
use foldhash::HashMap;
use indexmap::IndexMap;

use super::replica::Replica;
use super::services::Services;
use super::upkeep::JobDone;
use super::{Answer, Asker, OffsetQuery, OffsetRequest, ReadOutcome, ReadRequest};
use crate::log::{Located, LogError, Obstacle, TimedOffset, Warmed};
use crate::partition::check_leader_epoch;
use crate::protocol::ErrorCode;
use crate::protocol::batch::{BatchHeader, NO_TIMESTAMP};
use crate::runtime::{FileOp, FileRange};

/// A write up to this size goes to waiting consumers straight from memory.
const RECENT_UP_TO: usize = 32 << 10;

#[derive(Default)]
pub(super) struct Reads {
    watchers: HashMap<Asker, ReadRequest>,
    /// In order of arrival, so that the oldest has its obstacles cleared first.
    parked: IndexMap<Asker, ReadRequest>,
    warmed: Warmed,
    parked_lookups: Vec<OffsetRequest>,
    /// An obstacle is being cleared.
    clearing: bool,
    /// The base offset of the segment that is being opened.
    pub opening: Option<i64>,
}

impl Reads {
    pub fn forget(&mut self, asker: Asker) {
        self.watchers.remove(&asker);
    }

    pub fn is_idle(&self) -> bool {
        !self.clearing
    }
}

impl Replica {
    /// With one replica, all that is in the log is committed.
    pub(super) fn high_watermark(&self) -> i64 {
        self.log.end_offset()
    }

    fn outcome(&self, records: Option<Located>, recent: Option<Bytes>) -> ReadOutcome {
        ReadOutcome {
            high_watermark: self.high_watermark(),
            log_start_offset: self.log.start_offset(),
            records,
            recent,
        }
    }

    pub(super) fn read(&mut self, asker: Asker, request: ReadRequest, services: &mut Services) {
        if request.watch {
            self.reads.watchers.insert(asker, request);
        }
        self.try_read(asker, request, services);
    }

    fn try_read(&mut self, asker: Asker, request: ReadRequest, services: &mut Services) {
        let answer = match check_leader_epoch(request.leader_epoch, self.leader_epoch) {
            Err(code) => Err(code),
            Ok(()) if request.offset == self.high_watermark() => Ok(self.outcome(None, None)),
            Ok(()) if !(self.log.start_offset()..self.high_watermark()).contains(&request.offset) => {
                Err(ErrorCode::OffsetOutOfRange)
            }
            Ok(()) => match self.log.locate(request.offset, request.max_bytes, &self.reads.warmed) {
                Ok(located) => Ok(self.outcome(Some(located), None)),
                Err(obstacle) => match self.clear(obstacle, services) {
                    Ok(()) => {
                        self.reads.parked.insert(asker, request);
                        return;
                    }
                    Err(code) => Err(code),
                },
            },
        };
        let can_grow = |outcome: &ReadOutcome| {
            outcome.records.as_ref().is_none_or(|records| records.available < request.max_bytes as u64)
        };
        if request.watch && !answer.as_ref().is_ok_and(can_grow) {
            self.reads.forget(asker);
        }
        services.postman.answer(asker, Answer::Read(answer));
    }

    /// A write that began at `first_offset` has completed. `whole` is its bytes, if they are at hand.
    pub(super) fn notify_watchers(
        &mut self,
        first_offset: i64,
        whole: Option<Bytes>,
        services: &mut Services,
    ) {
        if self.reads.watchers.is_empty() {
            return;
        }
        let recent = whole.filter(|bytes| bytes.len() <= RECENT_UP_TO).and_then(|bytes| {
            let (file, end) = self.log.append_target()?;
            let range =
                FileRange { file: file.clone(), position: end - bytes.len() as u64, len: bytes.len() };
            let first_batch_len = BatchHeader::parse(&bytes).ok()?.size;
            Some(self.outcome(
                Some(Located { range, first_batch_len, available: bytes.len() as u64 }),
                Some(bytes),
            ))
        });
        let mut others = Vec::new();
        for (asker, request) in &self.reads.watchers {
            match &recent {
                Some(outcome) if request.offset == first_offset => {
                    services.postman.answer(*asker, Answer::Read(Ok(outcome.clone())));
                }
                _ => others.push((*asker, *request)),
            }
        }
        others.into_iter().for_each(|(asker, request)| self.try_read(asker, request, services));
    }

    pub(super) fn find_offset(&mut self, request: OffsetRequest, services: &mut Services) {
        let untimed = |offset| {
            Ok(Some(TimedOffset { timestamp: NO_TIMESTAMP, offset, leader_epoch: self.leader_epoch }))
        };
        let lookup = match (check_leader_epoch(request.leader_epoch, self.leader_epoch), request.query) {
            (Err(code), _) => return services.postman.redeem(request.ticket, Err(code)),
            (_, OffsetQuery::Earliest) => {
                return services.postman.redeem(request.ticket, untimed(self.log.start_offset()));
            }
            (_, OffsetQuery::Latest) => {
                return services.postman.redeem(request.ticket, untimed(self.high_watermark()));
            }
            (_, OffsetQuery::MaxTimestamp) => self.log.max_timestamp_lookup(),
            (_, OffsetQuery::AtOrAfter(timestamp)) => self.log.time_lookup(timestamp),
        };
        match lookup {
            Ok(None) => services.postman.redeem(request.ticket, Ok(None)),
            Ok(Some(lookup)) => {
                let mailboxes = services.mailboxes.clone();
                let search = move || {
                    mailboxes.post(request.ticket.redeem(lookup.run().map_err(|error| report(&error))))
                };
                services.workers.compute.run(search);
            }
            Err(obstacle) => match self.clear(obstacle, services) {
                Ok(()) => self.reads.parked_lookups.push(request),
                Err(code) => services.postman.redeem(request.ticket, Err(code)),
            },
        }
    }

    /// Sees to it that parked reads will be tried again, unless the obstacle is final.
    fn clear(&mut self, obstacle: Obstacle, services: &mut Services) -> Result<(), ErrorCode> {
        match obstacle {
            Obstacle::Failed(error) => return Err(report(&error)),
            _ if self.reads.clearing => {}
            // The end of the swap tries them again.
            Obstacle::Closed(base_offset) if self.log.is_swapping(base_offset) => return Ok(()),
            Obstacle::Cold(range) => services.ring.start(FileOp::Read(range, Vec::new()), self.key),
            Obstacle::Closed(base_offset) => {
                self.reads.opening = Some(base_offset);
                let job = self.log.open_job(base_offset, &self.settings);
                services.run_urgent(self.key, move || JobDone::OpenedForRead(job()));
            }
        }
        self.reads.clearing = true;
        Ok(())
    }

    pub(super) fn warmed(&mut self, range: FileRange, bytes: io::Result<Vec<u8>>, services: &mut Services) {
        let failure = |source| LogError::Io { action: "read", path: range.file.path().into(), source };
        let outcome = bytes.map_err(failure).map(|bytes| self.reads.warmed.add(range, bytes));
        self.cleared(outcome, services);
    }

    pub(super) fn cleared(&mut self, outcome: Result<(), LogError>, services: &mut Services) {
        (self.reads.clearing, self.reads.opening) = (false, None);
        if let Err(error) = outcome {
            self.refuse_parked(report(&error), services);
        }
        self.retry_parked(services);
    }

    pub(super) fn retry_parked(&mut self, services: &mut Services) {
        for (asker, request) in std::mem::take(&mut self.reads.parked) {
            self.try_read(asker, request, services);
        }
        for request in std::mem::take(&mut self.reads.parked_lookups) {
            self.find_offset(request, services);
        }
        if self.reads.parked.is_empty() {
            self.reads.warmed = Warmed::default();
        }
    }

    pub(super) fn refuse_waiting_reads(&mut self, code: ErrorCode, services: &mut Services) {
        self.reads.parked.extend(std::mem::take(&mut self.reads.watchers));
        self.refuse_parked(code, services);
    }

    fn refuse_parked(&mut self, code: ErrorCode, services: &mut Services) {
        for asker in std::mem::take(&mut self.reads.parked).into_keys() {
            services.postman.answer(asker, Answer::Read(Err(code)));
        }
        for request in std::mem::take(&mut self.reads.parked_lookups) {
            services.postman.redeem(request.ticket, Err(code));
        }
    }
}

fn report(error: &LogError) -> ErrorCode {
    tracing::error!(target: "spool::repeated", "{error}");
    ErrorCode::KafkaStorageError
}
