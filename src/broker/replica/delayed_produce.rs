//! The acknowledgements of batches that are in the log. One waits first for its sync, and then for the ISR.
//!
//! Each holds memory on the core of its connection, which bounds their number.

use std::collections::VecDeque;

use super::appends::Outcome;
use super::request::Acks;
use super::rules::Replication;
use super::state::State;
use crate::broker::reply::{Answer, Replies, ReplyTo};
use crate::protocol::batch::NO_TIMESTAMP;
use crate::protocol::produce::Appended;
use crate::protocol::{ApiError, ErrorCode};

struct Ack {
    reply_to: ReplyTo,
    appended: Appended,
    next_offset: i64,
    acks: Acks,
}

impl Ack {
    #[inline]
    fn send(&self, outcome: Result<(), ErrorCode>, replies: &mut Replies) {
        replies.send(self.reply_to, Answer::Appended(outcome.map(|()| self.appended).map_err(Into::into)));
    }
}

#[derive(Default)]
pub struct DelayedProduce {
    awaiting_sync: VecDeque<Ack>,
    /// In the order of their offsets, each with its deadline.
    awaiting_commit: VecDeque<(Ack, i64)>,
    /// None of those expires before this.
    first_deadline: Option<i64>,
}

impl DelayedProduce {
    /// Takes in the outcomes of a write. The log is durable up to `synced`, and with `is_flushed` every batch waits
    /// for that, whatever its `acks`.
    #[inline]
    pub fn add(
        &mut self,
        outcomes: impl Iterator<Item = Outcome>,
        synced: i64,
        is_flushed: bool,
        State { settings, log, replication, .. }: &State,
        now: i64,
        replies: &mut Replies,
    ) {
        let log_start_offset = log.start_offset();
        for (reply_to, result, acks) in outcomes {
            let header = match result {
                Ok(header) => header,
                Err(mut error) => {
                    // What is missing may have gone to a later leader. librdkafka would give up for good.
                    let is_gap = error.code == ErrorCode::OutOfOrderSequenceNumber;
                    if is_gap && replication.may_be_deposed(now) {
                        error = ErrorCode::NotLeaderOrFollower.into();
                    }
                    replies.send(reply_to, Answer::Appended(Err(error)));
                    continue;
                }
            };
            let log_append_time = if settings.log_append_time { header.max_timestamp } else { NO_TIMESTAMP };
            let appended = Appended { base_offset: header.base_offset, log_append_time, log_start_offset };
            let ack = Ack { reply_to, appended, next_offset: header.next_offset(), acks };
            let needs_sync = is_flushed || (acks != Acks::Written && settings.syncs);
            if needs_sync && ack.next_offset > synced && replication.is_leader() {
                self.awaiting_sync.push_back(ack);
            } else {
                self.await_commit(ack, replication, now, replies);
            }
        }
    }

    /// The log is durable up to `synced`.
    pub fn synced(&mut self, synced: i64, replication: &Replication, now: i64, replies: &mut Replies) {
        while let Some(ack) = self.awaiting_sync.pop_front_if(|ack| ack.next_offset <= synced) {
            self.await_commit(ack, replication, now, replies);
        }
        if self.awaiting_sync.is_empty() {
            self.awaiting_sync.shrink_to(64);
        }
    }

    pub fn refuse_unsynced(&mut self, error: &ApiError, replies: &mut Replies) {
        for ack in std::mem::take(&mut self.awaiting_sync) {
            replies.send(ack.reply_to, Answer::Appended(Err(error.clone())));
        }
    }

    #[inline]
    fn await_commit(&mut self, ack: Ack, replication: &Replication, now: i64, replies: &mut Replies) {
        // A leader that was deposed during the write will have to truncate it.
        let Acks::Committed { timeout_ms } = ack.acks else {
            return ack.send(replication.check_append(false), replies);
        };
        if let Some(outcome) = replication.acknowledgement(ack.next_offset) {
            return ack.send(outcome, replies);
        }
        let (waiting, deadline) = (&mut self.awaiting_commit, now + i64::from(timeout_ms));
        self.first_deadline = Some(self.first_deadline.map_or(deadline, |first| first.min(deadline)));
        // Only a duplicate ends before the others.
        let place = match waiting.back() {
            Some((last, _)) if last.next_offset > ack.next_offset => {
                waiting.partition_point(|(other, _)| other.next_offset <= ack.next_offset)
            }
            _ => waiting.len(),
        };
        waiting.insert(place, (ack, deadline));
    }

    /// Call it whenever the high watermark, the role or the ISR has changed.
    #[inline]
    pub fn answer_decided(&mut self, replication: &Replication, replies: &mut Replies) {
        while let Some((first, _)) = self.awaiting_commit.front()
            && let Some(outcome) = replication.acknowledgement(first.next_offset)
        {
            first.send(outcome, replies);
            self.awaiting_commit.pop_front();
        }
        assert!(replication.is_leader() || self.awaiting_commit.is_empty(), "only a leader commits");
    }

    #[inline]
    pub fn expire(&mut self, now: i64, replies: &mut Replies) {
        if self.first_deadline.is_none_or(|deadline| deadline > now) {
            return;
        }
        self.awaiting_commit.retain(|(ack, deadline)| {
            if *deadline <= now {
                ack.send(Err(ErrorCode::RequestTimedOut), replies);
            }
            *deadline > now
        });
        self.awaiting_commit.shrink_to(64);
        self.first_deadline = self.awaiting_commit.iter().map(|(_, deadline)| *deadline).min();
    }

    pub fn next_wake(&self) -> Option<i64> {
        self.first_deadline
    }
}
