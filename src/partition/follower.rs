//! The follower: where it fetches from, and what it does with each reply.
//!
//! It cuts its log only where the leader's epochs say that the two differ (KIP-101, KIP-279). Its own high
//! watermark trails the leader's, so cutting there would lose committed records.

use super::epochs::{EpochEnd, NO_EPOCH};
use super::replication::{Replication, Role, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchPosition {
    /// The epoch that the follower takes the leader to be in.
    pub leader_epoch: i32,
    /// The follower's log end, and the epoch of its last batch.
    pub offset: i64,
    pub last_epoch: i32,
}

/// A reply to a fetch. After any other error the follower only tries again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaderReply {
    Served { high_watermark: i64, log_start: i64 },
    Diverging(EpochEnd),
    OutOfRange { log_start: i64 },
}

/// What to do to the log before the next fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Append the reply's batches, if it has any.
    Append,
    /// Remove every batch that ends after this offset.
    Truncate(i64),
    /// Remove everything, and let the log start and end at this offset.
    StartOver(i64),
    /// Nothing: the reply is to a fetch from another position.
    Stale,
    /// Nothing: the reply cannot be right, for this reason.
    Refuse(&'static str),
}

#[derive(Clone, Debug)]
pub(super) struct Follower {
    leader: i32,
    pub is_in_sync: bool,
    /// Both from replies that found this log to be a prefix of the leader's. -1 before the first.
    pub leader_watermark: i64,
    leader_start: i64,
}

impl Follower {
    pub fn new(leader: i32) -> Self {
        Self { leader, is_in_sync: false, leader_watermark: -1, leader_start: -1 }
    }
}

impl Replication {
    fn follower(&self) -> Option<&Follower> {
        if let Role::Follower(follower) = &self.role { Some(follower) } else { None }
    }

    /// The broker to fetch from, if it follows one.
    pub fn followed(&self) -> Option<i32> {
        self.follower().map(|follower| follower.leader)
    }

    /// Whether it follows, and is in the ISR.
    pub fn follows_in_sync(&self) -> bool {
        self.follower().is_some_and(|follower| follower.is_in_sync)
    }

    /// What to fetch. Ask only while no write and no cut is in flight.
    pub fn fetch_position(&self) -> FetchPosition {
        FetchPosition {
            leader_epoch: self.leader_epoch,
            offset: self.log_end,
            last_epoch: self.epochs.last(),
        }
    }

    /// The offset before which a follower deletes its records, as its leader has.
    pub fn wanted_log_start(&self) -> i64 {
        self.follower().map_or(-1, |follower| follower.leader_start.min(self.high_watermark))
    }

    /// Judges the reply to a fetch from `asked`, while no write and no cut is in flight. `log_start` is that
    /// of this log.
    pub fn handle_fetch_reply(
        &mut self,
        asked: FetchPosition,
        reply: LeaderReply,
        batches: impl IntoIterator<Item = Span>,
        log_start: i64,
    ) -> Step {
        if self.follower().is_none() || asked != self.fetch_position() {
            return Step::Stale;
        }
        let (step, learned) = match reply {
            LeaderReply::Served { high_watermark, log_start: leader_start } => {
                let step = self.check_batches(batches);
                (step, if step == Step::Append { (high_watermark, leader_start) } else { (-1, -1) })
            }
            LeaderReply::Diverging(shared) => (self.cut_for(shared, log_start), (-1, -1)),
            // A log with a batch that is ahead of the leader's is told where it diverges instead.
            LeaderReply::OutOfRange { log_start: start @ 0.. }
                if start > self.log_end || (start < self.log_end && asked.last_epoch == NO_EPOCH) =>
            {
                (Step::StartOver(start), (-1, -1))
            }
            LeaderReply::OutOfRange { .. } => {
                (Step::Refuse("it calls an offset in its log out of range"), (-1, -1))
            }
        };
        if let Role::Follower(follower) = &mut self.role {
            (follower.leader_watermark, follower.leader_start) = learned;
        }
        self.advance_high_watermark(0);
        step
    }

    fn cut_for(&self, shared: EpochEnd, log_start: i64) -> Step {
        let offset = shared.end_offset.min(self.epochs.end_of(shared.epoch, self.log_end).end_offset);
        if !(0..self.log_end).contains(&offset) || shared.epoch < 0 {
            Step::Refuse("it names a divergence outside the log")
        } else if offset <= log_start {
            Step::StartOver(offset)
        } else {
            Step::Truncate(offset)
        }
    }

    /// A leader's pages stay in its socket after it has sent them, so they may change on the way if it is
    /// deposed and cuts its log.
    fn check_batches(&self, batches: impl IntoIterator<Item = Span>) -> Step {
        let (mut end, mut epoch) = (self.log_end, self.epochs.last());
        for batch in batches {
            if batch.leader_epoch > self.leader_epoch {
                return Step::Refuse("a batch has a newer epoch than the fetch");
            }
            if batch.leader_epoch < epoch.max(0) {
                return Step::Refuse("a batch has an older epoch than the one before it");
            }
            // The leader's log starts inside this batch.
            if epoch == NO_EPOCH && (0..end).contains(&batch.base_offset) && end < batch.next_offset {
                return Step::StartOver(batch.base_offset);
            }
            // Compaction leaves gaps, but none wider than a segment.
            let is_in_reach =
                batch.next_offset.saturating_sub(end) <= 1 << 31 && batch.next_offset < i64::MAX;
            if batch.base_offset < end || batch.next_offset <= batch.base_offset || !is_in_reach {
                return Step::Refuse("a batch's offsets do not follow the one before it");
            }
            (end, epoch) = (batch.next_offset, batch.leader_epoch);
        }
        Step::Append
    }
}
