//! A replica's role, and what it knows of its own log.
//!
//! Every record below the high watermark is on every replica that may be elected. The watermark falls
//! only when the log is truncated below it, which takes a recorded loss.

use super::check_leader_epoch;
use super::epochs::{LeaderEpochs, NO_EPOCH};
use super::follower::Follower;
use super::leader::Leader;
use crate::broker::reply::EpochEnd;
use crate::cluster::metadata::{Image, IsrProposal, LogPoint, LogReport, NO_LEADER, PartitionId, Reset};
use crate::config::MinIsr;
use crate::protocol::ErrorCode;
use crate::protocol::batch::BatchHeader;

/// What a replica's role follows from.
#[derive(Clone, Copy)]
pub struct Standing<'a> {
    pub node_id: i32,
    pub partition: PartitionId,
    pub image: &'a Image,
    /// Without this the replica neither leads nor follows.
    pub is_registered: bool,
    pub min_insync_replicas: MinIsr,
    pub lag_time_max_ms: i64,
}

/// A batch, as far as replication is concerned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub leader_epoch: i32,
    pub base_offset: i64,
    pub next_offset: i64,
}

impl From<&BatchHeader> for Span {
    fn from(batch: &BatchHeader) -> Self {
        Self {
            leader_epoch: batch.leader_epoch,
            base_offset: batch.base_offset,
            next_offset: batch.next_offset(),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) enum Role {
    Neither,
    Leader(Leader),
    Follower(Follower),
}

/// One replica. The methods of a leader are in `leader.rs`, and those of a follower in `follower.rs`.
#[derive(Clone, Debug)]
pub struct Replication {
    pub(super) epochs: LeaderEpochs,
    /// Of completed writes only.
    pub(super) log_end: i64,
    pub(super) high_watermark: i64,
    pub(super) leader_epoch: i32,
    pub(super) role: Role,
    /// It may take effect until the partition's epoch moves, whatever becomes of the role meanwhile.
    pub(super) proposal: Option<IsrProposal>,
    /// The last time that the partition gave records up.
    reset: Option<Reset>,
    /// A leader commits nothing beyond this, since it has yet to sync it.
    synced_to: i64,
}

impl Replication {
    /// A replica without a role. `high_watermark` is the stored one, or the start of the log.
    pub fn new(epochs: LeaderEpochs, log_end: i64, high_watermark: i64) -> Self {
        let high_watermark = high_watermark.min(log_end);
        Self {
            epochs,
            log_end,
            high_watermark,
            leader_epoch: -1,
            role: Role::Neither,
            proposal: None,
            reset: None,
            synced_to: i64::MAX,
        }
    }

    /// Takes the role that an image gives. Returns whether the role or the leader epoch has changed, which
    /// voids every fetch in flight and every fetched batch whose write has not begun.
    ///
    /// A replica must not become the leader while its log is being truncated.
    pub fn follow(&mut self, standing: Standing, now: i64) -> bool {
        let Some(state) = standing.image.partition(standing.partition) else { return self.resign() };
        self.reset = state.losses.reset();
        let decided = self.proposal.take_if(|proposal| proposal.partition_epoch != state.partition_epoch);
        let is_new_epoch =
            std::mem::replace(&mut self.leader_epoch, state.leader_epoch) != state.leader_epoch;
        if !standing.is_registered || state.leader == NO_LEADER || !state.replicas.contains(&standing.node_id)
        {
            return self.resign() || is_new_epoch;
        }
        let leads = state.leader == standing.node_id;
        let stays = !is_new_epoch && self.is_leader() == leads && !matches!(self.role, Role::Neither);
        if !stays {
            self.role = match leads {
                true => Role::Leader(Leader::new(standing, self.log_end)),
                false => Role::Follower(Follower::new(state.leader)),
            };
        }
        match &mut self.role {
            Role::Leader(leader) => leader.follow(standing, state, decided.filter(|_| stays), now),
            Role::Follower(follower) => {
                follower.is_in_sync = state.isr.contains(&standing.node_id);
                follower.is_complete = follower.is_in_sync || state.eligible.contains(&standing.node_id);
            }
            Role::Neither => {}
        }
        self.advance_high_watermark(now);
        self.assert_invariants();
        !stays
    }

    fn assert_invariants(&self) {
        assert!(self.high_watermark <= self.log_end, "only what is in the log is committed");
        if let Role::Leader(leader) = &self.role {
            leader.assert_invariants(self.log_end);
        }
    }

    /// Gives up the role until the next image. Returns whether there was one.
    pub fn resign(&mut self) -> bool {
        !matches!(std::mem::replace(&mut self.role, Role::Neither), Role::Neither)
    }

    /// Keeps a leader from committing beyond `offset`, or with `None` lets it commit all that it has written.
    #[inline]
    pub fn limit_to_synced(&mut self, offset: Option<i64>, now: i64) {
        if std::mem::replace(&mut self.synced_to, offset.unwrap_or(i64::MAX)) < self.synced_to {
            self.advance_high_watermark(now);
        }
    }

    /// Takes in a batch whose write has completed. Neighbours of one epoch may come as one span.
    #[inline]
    pub fn appended(&mut self, batch: Span, now: i64) {
        self.epochs.record(batch.leader_epoch, self.log_end);
        if let Role::Leader(leader) = &mut self.role {
            assert_eq!(batch.base_offset, self.log_end, "a leader appends at the end of its log");
            leader.log_grows_from(self.log_end, now);
        }
        self.log_end = batch.next_offset;
        self.advance_high_watermark(now);
    }

    /// The log has been truncated for a [`Step::Truncate`](super::Step), at the end of a batch.
    pub fn truncated(&mut self, log_end: i64) {
        assert!(!self.is_leader(), "a leader never truncates");
        self.epochs.truncate(log_end);
        (self.log_end, self.high_watermark) = (log_end, self.high_watermark.min(log_end));
    }

    /// The log has been emptied for a [`Step::StartOver`](super::Step).
    pub fn started_over(&mut self, offset: i64) {
        assert!(!self.is_leader(), "a leader never truncates");
        (self.epochs, self.log_end, self.high_watermark) = (LeaderEpochs::default(), offset, offset);
    }

    /// The records before `log_start`, which is not above the high watermark, have been deleted.
    pub fn deleted_before(&mut self, log_start: i64) {
        self.epochs.forget_before(log_start);
    }

    #[inline]
    pub(super) fn advance_high_watermark(&mut self, now: i64) {
        let committed = match &self.role {
            Role::Leader(leader) => leader.replicated_to(self.proposal.as_ref(), now).min(self.synced_to),
            Role::Follower(follower) => follower.leader_watermark,
            Role::Neither => return,
        };
        self.high_watermark = self.high_watermark.max(committed.min(self.log_end));
    }

    pub fn high_watermark(&self) -> i64 {
        self.high_watermark
    }

    /// The place after the record before `offset`, if the log has one.
    pub fn point_at(&self, offset: i64) -> Option<LogPoint> {
        self.epochs.at(offset - 1).filter(|_| offset <= self.log_end).map(|epoch| LogPoint { epoch, offset })
    }

    /// The end of what it knows to be committed, less what has been given up since.
    pub fn committed(&self) -> Option<LogPoint> {
        let committed = self.point_at(self.high_watermark)?;
        match self.reset.filter(|reset| committed.epoch < reset.leader_epoch) {
            None => Some(committed),
            Some(Reset { end, .. }) if self.point_at(end.offset) == Some(end) => {
                self.point_at(committed.offset.min(end.offset))
            }
            Some(_) => None,
        }
    }

    /// Ask only while no write and no truncation is in flight. Compaction may have left gaps before `gaps_before`.
    pub fn report(&self, partition: PartitionId, log_start: i64, gaps_before: i64) -> LogReport {
        LogReport {
            partition,
            leader_epoch: self.leader_epoch,
            end: LogPoint { epoch: self.epochs.last(), offset: self.log_end },
            committed: self.committed(),
            epochs: self.epochs.starts_from(0).to_vec(),
            cleaned_before: log_start.max(gaps_before),
            log_start,
        }
    }

    /// The log has been read again, and is as long as it was.
    pub fn replace_epochs(&mut self, epochs: LeaderEpochs) {
        self.epochs = epochs;
    }

    pub fn log_end(&self) -> i64 {
        self.log_end
    }

    pub fn epochs(&self) -> &LeaderEpochs {
        &self.epochs
    }

    /// That of the latest image. A leader stamps it on its batches.
    pub fn leader_epoch(&self) -> i32 {
        self.leader_epoch
    }

    pub fn is_leader(&self) -> bool {
        matches!(self.role, Role::Leader(_))
    }

    /// Whether a request that only the leader serves may go on.
    pub fn check_leader(&self, leader_epoch: i32) -> Result<(), ErrorCode> {
        check_leader_epoch(leader_epoch, self.leader_epoch)?;
        if self.is_leader() { Ok(()) } else { Err(ErrorCode::NotLeaderOrFollower) }
    }

    /// Whether a consumer may read. A follower outside the ISR may be cut off, and so never get further.
    pub fn check_consumer(&self, leader_epoch: i32, accepts_follower: bool) -> Result<(), ErrorCode> {
        match &self.role {
            Role::Follower(follower) if accepts_follower && follower.is_in_sync => {
                check_leader_epoch(leader_epoch, self.leader_epoch)
            }
            _ => self.check_leader(leader_epoch),
        }
    }

    /// The answer to OffsetForLeaderEpoch.
    pub fn end_of_epoch(&self, epoch: i32) -> Option<EpochEnd> {
        match epoch {
            _ if epoch == self.leader_epoch => Some(EpochEnd { epoch, end_offset: self.log_end }),
            _ if epoch < self.leader_epoch && epoch != NO_EPOCH => {
                Some(self.epochs.end_of(epoch, self.log_end))
            }
            _ => None,
        }
    }
}
