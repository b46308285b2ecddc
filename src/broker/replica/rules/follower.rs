//! The follower: where it fetches from, and what it does with each reply.
//!
//! It truncates its log only where the leader's epochs say that the two differ (KIP-101, KIP-279). Its own high
//! watermark trails the leader's, so truncating there would lose committed records. Nor does it remove what it knows to be
//! committed: a leader that lacks that has lost records, and the controller has to hear of it.

use super::epochs::NO_EPOCH;
use super::replication::{Replication, Role, Span};
use crate::broker::reply::EpochEnd;
use crate::cluster::metadata::LogPoint;
use crate::protocol::provenance::Provenance;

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
    /// Nothing: the leader lacks the committed records up to this offset. Report the log to the controller.
    Dispute(i64),
    /// Nothing: the reply is to a fetch from another position.
    Stale,
    /// Nothing: the reply cannot be right, for this reason.
    Refuse(&'static str),
}

#[derive(Clone, Debug)]
pub(super) struct Follower {
    leader: i32,
    pub is_in_sync: bool,
    /// It is in the ISR or eligible, and so has every committed record.
    pub is_complete: bool,
    /// The leader's `purged_before` when this log was last found to have missed no tombstone.
    purged_before: Option<i64>,
    /// Both from replies that found this log to be a prefix of the leader's. -1 before the first.
    pub leader_watermark: i64,
    leader_start: i64,
}

impl Follower {
    pub fn new(leader: i32) -> Self {
        Self {
            leader,
            is_in_sync: false,
            is_complete: false,
            purged_before: None,
            leader_watermark: -1,
            leader_start: -1,
        }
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

    /// Whether it follows, and with its log ending there lacks committed records. Nothing depends on that log then.
    #[inline]
    pub fn lacks_committed_at(&self, log_end: i64) -> bool {
        self.follower().is_some_and(|follower| !follower.is_complete && log_end < follower.leader_watermark)
    }

    /// What to fetch. Ask only while no write and no truncation is in flight.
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

    /// Judges the reply to a fetch from `asked`, while no write and no truncation is in flight. `log_start` is that
    /// of this log.
    pub fn handle_fetch_reply(
        &mut self,
        asked: FetchPosition,
        reply: LeaderReply,
        provenance: Option<&Provenance>,
        batches: impl IntoIterator<Item = Span>,
        log_start: i64,
    ) -> Step {
        if self.follower().is_none() || asked != self.fetch_position() {
            return Step::Stale;
        }
        let (step, learned) = match reply {
            LeaderReply::Served { log_start: leader_start @ 0.., high_watermark }
                if provenance
                    .is_some_and(|leader| self.has_missed_tombstones(leader, high_watermark, log_start)) =>
            {
                (Step::StartOver(leader_start), (-1, -1))
            }
            LeaderReply::Served { high_watermark, log_start: leader_start } => {
                if let Role::Follower(follower) = &mut self.role {
                    follower.purged_before = provenance.map(|leader| leader.purged_before);
                }
                let step = self.check_batches(batches, provenance);
                (step, if step == Step::Append { (high_watermark, leader_start) } else { (-1, -1) })
            }
            LeaderReply::Diverging(shared) => (self.truncation_for(shared, provenance, log_start), (-1, -1)),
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
        if let Step::Truncate(offset) = step {
            assert!(
                log_start < offset && offset < self.log_end,
                "a truncation removes some of the log, and not all"
            );
        }
        step
    }

    /// Whether this log may have records whose tombstone or marker the leader no longer has. One that is being
    /// copied from this leader has not, as long as the leader removes no more.
    fn has_missed_tombstones(&self, leader: &Provenance, high_watermark: i64, log_start: i64) -> bool {
        // The metadata may call a replica complete whose disk has been rolled back, or that has just left the ISR.
        let has_missed_none = |follower: &Follower| {
            (follower.is_complete && self.log_end >= high_watermark)
                || follower.purged_before == Some(leader.purged_before)
        };
        log_start < self.log_end
            && self.log_end < leader.purged_before
            && !self.follower().is_some_and(has_missed_none)
    }

    fn truncation_for(&self, shared: EpochEnd, provenance: Option<&Provenance>, log_start: i64) -> Step {
        let offset = shared.end_offset.min(self.epochs.end_of(shared.epoch, self.log_end).end_offset);
        // Where the leader has compacted, its epochs may seem to end too early.
        let lacks = |leader: &Provenance, committed: &LogPoint| {
            offset.max(leader.compacted_before).max(log_start) < committed.offset
        };
        // All that this log has deleted was committed, so its offsets must not be used again.
        let ends_before_start = |leader: &Provenance| {
            shared.end_offset < log_start && leader.epochs.iter().all(|(epoch, _)| *epoch <= shared.epoch)
        };
        let is_disputed = |committed: &LogPoint| {
            provenance.is_some_and(|leader| lacks(leader, committed) || ends_before_start(leader))
        };
        if !(0..self.log_end).contains(&offset) || shared.epoch < 0 {
            Step::Refuse("it names a divergence outside the log")
        } else if let Some(committed) = self.committed().filter(is_disputed) {
            Step::Dispute(committed.offset)
        } else if offset <= log_start {
            Step::StartOver(offset)
        } else {
            Step::Truncate(offset)
        }
    }

    /// A leader's pages stay in its socket after it has sent them, so they may change on the way if it is
    /// deposed and truncates its log.
    fn check_batches(
        &self,
        batches: impl IntoIterator<Item = Span>,
        provenance: Option<&Provenance>,
    ) -> Step {
        let (mut end, mut epoch) = (self.log_end, self.epochs.last());
        for batch in batches {
            if batch.leader_epoch > self.leader_epoch {
                return Step::Refuse("a batch has a newer epoch than the fetch");
            }
            if batch.leader_epoch < epoch.max(0) {
                return Step::Refuse("a batch has an older epoch than the one before it");
            }
            if provenance
                .and_then(|leader| leader.epoch_at(batch.base_offset))
                .is_some_and(|due| due != batch.leader_epoch)
            {
                return Step::Refuse("a batch has another epoch than the leader has for its offset");
            }
            if batch.base_offset > end
                && provenance.is_some_and(|leader| batch.base_offset >= leader.compacted_before)
            {
                return Step::Refuse("a batch follows a gap where the leader has not compacted");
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
