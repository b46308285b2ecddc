//! The leader: how far each follower has got, what that commits, and who belongs in the ISR.
//!
//! A follower at the end of the log is caught up for as long as the log does not grow, so an idle
//! partition needs neither fetches nor a timer.

use super::follower::FetchPosition;
use super::replication::{Replication, Role, Standing};
use crate::broker::reply::EpochEnd;
use crate::cluster::metadata::{IsrProposal, PartitionId, PartitionState};
use crate::protocol::ErrorCode;
use crate::protocol::replica_fetch::FOR_REPAIR;

/// The watermark waits this long for a follower outside the ISR that has nearly caught up. Under a steady
/// load it would otherwise always be one fetch short of joining.
const APPROACH_MS: i64 = 500;
/// The pause after a proposal that did not take effect.
const PAUSE_AFTER_REFUSAL_MS: i64 = 100;
/// An in-sync follower that lags this long may have a new leader. It is less than an election and a producer's retry take.
const DOUBT_MS: i64 = 100;
const NEVER: i64 = i64::MIN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FollowerFetch {
    pub follower: i32,
    pub broker_epoch: i64,
    pub position: FetchPosition,
    pub log_start: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchVerdict {
    /// The follower's log is a prefix of this one. It gets the batches from its offset to the log end.
    Serve,
    Diverging(EpochEnd),
    OutOfRange,
}

#[derive(Clone, Debug)]
struct Progress {
    id: i32,
    is_in_sync: bool,
    /// Its broker epoch in the image, if it is fit to serve the partition.
    registered: Option<i64>,
    /// The broker epoch of its last fetch.
    fetched_under: i64,
    /// It holds everything before this. -1 until it has fetched from this leader.
    offset: i64,
    log_start: i64,
    /// It holds all that the leader had at this time.
    caught_up_at: i64,
    /// The time of its last fetch, and the leader's log end then.
    last_fetch: (i64, i64),
}

impl Progress {
    fn new(id: i32) -> Self {
        Self {
            id,
            is_in_sync: false,
            registered: None,
            fetched_under: -1,
            offset: -1,
            log_start: -1,
            caught_up_at: NEVER,
            last_fetch: (NEVER, i64::MAX),
        }
    }

    fn may_join(&self) -> bool {
        !self.is_in_sync && self.registered == Some(self.fetched_under)
    }

    /// The first time at which it has not caught up for more than `limit`.
    fn lags_from(&self, limit: i64) -> i64 {
        self.caught_up_at.saturating_add(limit).saturating_add(1)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Leader {
    node_id: i32,
    partition: PartitionId,
    partition_epoch: i32,
    /// The log end when it took over. An earlier leader may have committed all of that.
    led_from: i64,
    is_under_min_isr: bool,
    lag_time_max_ms: i64,
    /// In the order of the replicas.
    followers: Vec<Progress>,
    next_proposal_at: i64,
}

impl Leader {
    pub fn new(standing: Standing, log_end: i64) -> Self {
        Self {
            node_id: standing.node_id,
            partition: standing.partition,
            partition_epoch: -1,
            led_from: log_end,
            is_under_min_isr: true,
            lag_time_max_ms: 0,
            followers: Vec::new(),
            next_proposal_at: NEVER,
        }
    }

    pub fn follow(
        &mut self,
        standing: Standing,
        state: &PartitionState,
        decided: Option<IsrProposal>,
        now: i64,
    ) {
        self.partition_epoch = state.partition_epoch;
        self.is_under_min_isr = state.is_under_min_isr(standing.min_insync_replicas);
        self.lag_time_max_ms = standing.lag_time_max_ms;
        let took_effect =
            |isr: &[i32]| isr.len() == state.isr.len() && isr.iter().all(|id| state.isr.contains(id));
        if decided.is_some_and(|proposal| !took_effect(&proposal.isr)) {
            self.next_proposal_at = now.saturating_add(PAUSE_AFTER_REFUSAL_MS);
        }
        let before = std::mem::take(&mut self.followers);
        for &id in state.replicas.iter().filter(|id| **id != self.node_id) {
            let broker = standing.image.broker(id);
            // A broker that has started again may have lost what it had fetched.
            let is_same_process = |old: &&Progress| {
                old.offset < 0 || broker.is_some_and(|broker| broker.epoch <= old.fetched_under)
            };
            let known = before.iter().find(|old| old.id == id).filter(is_same_process);
            let mut follower = known.cloned().unwrap_or_else(|| Progress::new(id));
            match (follower.is_in_sync, state.isr.contains(&id)) {
                (false, true) => follower.caught_up_at = now,
                (true, false) => (follower.caught_up_at, follower.last_fetch) = (NEVER, (NEVER, i64::MAX)),
                _ => {}
            }
            follower.is_in_sync = state.isr.contains(&id);
            follower.registered =
                broker.filter(|broker| broker.can_serve(self.partition)).map(|broker| broker.epoch);
            self.followers.push(follower);
        }
    }

    pub fn assert_invariants(&self, log_end: i64) {
        assert!(self.led_from <= log_end, "a leader's log only grows");
        assert!(
            self.followers.iter().all(|follower| follower.offset <= log_end),
            "no follower is ahead of its leader"
        );
    }

    #[inline]
    pub fn log_grows_from(&mut self, log_end: i64, now: i64) {
        for follower in self.followers.iter_mut().filter(|follower| follower.offset == log_end) {
            follower.caught_up_at = now;
        }
    }

    fn approach_ms(&self) -> i64 {
        APPROACH_MS.min(self.lag_time_max_ms)
    }

    /// How far the followers let the watermark go.
    #[inline]
    pub fn replicated_to(&self, proposal: Option<&IsrProposal>, now: i64) -> i64 {
        if self.is_under_min_isr {
            return -1;
        }
        let is_awaited = |follower: &&Progress| {
            follower.is_in_sync
                || proposal.is_some_and(|proposal| proposal.isr.contains(&follower.id))
                || (follower.may_join() && now < follower.lags_from(self.approach_ms()))
        };
        self.followers.iter().filter(is_awaited).map(|follower| follower.offset).min().unwrap_or(i64::MAX)
    }

    fn belongs_in_isr(&self, follower: &Progress, log_end: i64, high_watermark: i64, now: i64) -> bool {
        let keeps_up = follower.offset == log_end || now < follower.lags_from(self.lag_time_max_ms);
        let has_all_committed = follower.offset >= high_watermark.max(self.led_from);
        keeps_up && (follower.is_in_sync || (follower.may_join() && has_all_committed))
    }
}

impl Replication {
    fn leader(&self) -> Option<&Leader> {
        if let Role::Leader(leader) = &self.role { Some(leader) } else { None }
    }

    fn followers(&self) -> impl Iterator<Item = &Progress> {
        self.leader().into_iter().flat_map(|leader| &leader.followers)
    }

    /// Whether a producer's batch may be appended.
    #[inline]
    pub fn check_append(&self, acks_all: bool) -> Result<(), ErrorCode> {
        match self.leader() {
            None => Err(ErrorCode::NotLeaderOrFollower),
            Some(leader) if acks_all && leader.is_under_min_isr => Err(ErrorCode::NotEnoughReplicas),
            Some(_) => Ok(()),
        }
    }

    /// The answer to an `acks=all` batch that ends at `next_offset` in the log, or `None` while it has to
    /// wait. Ask after every call to [`Self::follow`]: once the leadership is lost the offset means nothing.
    #[inline]
    pub fn acknowledgement(&self, next_offset: i64) -> Option<Result<(), ErrorCode>> {
        match self.leader() {
            None => Some(Err(ErrorCode::NotLeaderOrFollower)),
            Some(_) if next_offset <= self.high_watermark => Some(Ok(())),
            Some(leader) if leader.is_under_min_isr => Some(Err(ErrorCode::NotEnoughReplicasAfterAppend)),
            Some(_) => None,
        }
    }

    /// Whether an in-sync follower has lagged for long enough that another replica may be leading by now.
    pub fn may_be_deposed(&self, now: i64) -> bool {
        let lags =
            |follower: &Progress| follower.offset != self.log_end && now >= follower.lags_from(DOUBT_MS);
        self.leader().is_none() || self.followers().any(|follower| follower.is_in_sync && lags(follower))
    }

    /// The "latest" of ListOffsets. It is refused while an earlier leader may have named a higher one.
    pub fn latest_offset(&self) -> Result<i64, ErrorCode> {
        match self.leader() {
            None => Err(ErrorCode::NotLeaderOrFollower),
            Some(leader) if self.high_watermark < leader.led_from => Err(ErrorCode::OffsetNotAvailable),
            Some(_) => Ok(self.high_watermark),
        }
    }

    /// A fetch that is served proves that the follower holds everything before its offset. `first_offset`
    /// is the lowest that this log can serve.
    pub fn handle_follower_fetch(
        &mut self,
        fetch: &FollowerFetch,
        first_offset: i64,
        now: i64,
    ) -> Result<FetchVerdict, ErrorCode> {
        let FetchPosition { leader_epoch, offset, last_epoch } = fetch.position;
        // A repair may have what is committed from a replica in any role, and proves nothing.
        if leader_epoch == FOR_REPAIR {
            let is_committed = offset < self.high_watermark;
            return is_committed.then_some(FetchVerdict::Serve).ok_or(ErrorCode::OffsetNotAvailable);
        }
        self.check_leader(leader_epoch)?;
        let Role::Leader(leader) = &mut self.role else { return Err(ErrorCode::NotLeaderOrFollower) };
        let follower = leader.followers.iter_mut().find(|follower| follower.id == fetch.follower);
        let follower = follower.ok_or(ErrorCode::NotLeaderOrFollower)?;
        if leader_epoch < 0 {
            return Err(ErrorCode::FencedLeaderEpoch);
        }
        if fetch.broker_epoch < follower.fetched_under.max(follower.registered.unwrap_or(0)) {
            return Err(ErrorCode::StaleBrokerEpoch);
        }
        if offset < first_offset {
            return Ok(FetchVerdict::OutOfRange);
        }
        let shared = self.epochs.end_of(last_epoch, self.log_end);
        if last_epoch >= 0 && (shared.epoch < last_epoch || shared.end_offset < offset) {
            return Ok(FetchVerdict::Diverging(shared));
        }
        if offset > self.log_end {
            return Ok(FetchVerdict::OutOfRange);
        }
        if offset == self.log_end {
            follower.caught_up_at = now;
        } else if offset >= follower.last_fetch.1 {
            follower.caught_up_at = follower.caught_up_at.max(follower.last_fetch.0);
        }
        (follower.offset, follower.log_start) = (offset, fetch.log_start);
        (follower.fetched_under, follower.last_fetch) = (fetch.broker_epoch, (now, self.log_end));
        self.advance_high_watermark(now);
        Ok(FetchVerdict::Serve)
    }

    /// Gives the ISR to ask the controller for, once. Call it after any other call that changes something,
    /// and at [`Self::next_poll`]. It may move the watermark.
    pub fn poll(&mut self, now: i64) -> Option<IsrProposal> {
        self.advance_high_watermark(now);
        let leader =
            self.leader().filter(|leader| self.proposal.is_none() && now >= leader.next_proposal_at)?;
        let belongs =
            |follower: &&Progress| leader.belongs_in_isr(follower, self.log_end, self.high_watermark, now);
        if leader.followers.iter().all(|follower| belongs(&follower) == follower.is_in_sync) {
            return None;
        }
        leader.assert_invariants(self.log_end);
        let members = || leader.followers.iter().filter(belongs);
        self.proposal = Some(IsrProposal {
            partition: leader.partition,
            partition_epoch: leader.partition_epoch,
            isr: [leader.node_id].into_iter().chain(members().map(|follower| follower.id)).collect(),
            joining: members().filter(|f| !f.is_in_sync).map(|f| (f.id, f.fetched_under)).collect(),
        });
        self.proposal.clone()
    }

    /// Gives the ISR to ask for so that an in-sync follower takes over, if there is one.
    pub fn step_down(&mut self) -> Option<IsrProposal> {
        let leader = self.leader().filter(|_| self.proposal.is_none())?;
        let isr: Vec<_> = leader
            .followers
            .iter()
            .filter(|follower| follower.is_in_sync)
            .map(|follower| follower.id)
            .collect();
        let (partition, partition_epoch) = (leader.partition, leader.partition_epoch);
        self.proposal =
            (!isr.is_empty()).then_some(IsrProposal { partition, partition_epoch, isr, joining: Vec::new() });
        self.proposal.clone()
    }

    /// When time alone will next change something, given that [`Self::poll`] was called at `now`.
    pub fn next_poll(&self, now: i64) -> Option<i64> {
        let leader = self.leader()?;
        let behind = leader.followers.iter().filter(|follower| follower.offset != self.log_end);
        let limit = |f: &Progress| if f.is_in_sync { leader.lag_time_max_ms } else { leader.approach_ms() };
        behind.map(|f| f.lags_from(limit(f))).chain([leader.next_proposal_at]).filter(|at| *at > now).min()
    }

    /// The lowest log start among the followers that are up, which DeleteRecords waits for.
    pub fn lowest_follower_start(&self) -> i64 {
        let live = self.followers().filter(|follower| follower.registered.is_some());
        live.map(|follower| follower.log_start).min().unwrap_or(i64::MAX)
    }

    /// Whether `follower` is in the ISR.
    pub fn has_in_sync(&self, follower: i32) -> bool {
        self.followers().any(|other| other.id == follower && other.is_in_sync)
    }

    /// Whether a consumer at `offset` could read from `follower`.
    pub fn can_redirect(&self, follower: i32, offset: i64) -> bool {
        self.followers()
            .any(|f| f.id == follower && f.is_in_sync && (f.log_start..=f.offset).contains(&offset))
    }

    /// Whether it leads, and some replica is outside the ISR.
    pub fn is_under_replicated(&self) -> bool {
        self.followers().any(|follower| !follower.is_in_sync)
    }

    /// Whether it leads, and the watermark stands still for want of replicas.
    pub fn is_under_min_isr(&self) -> bool {
        self.leader().is_some_and(|leader| leader.is_under_min_isr)
    }
}
