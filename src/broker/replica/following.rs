//! A follower between two fetches: when it may fetch, and what it makes of its part of a reply.
//!
//! It is named in a fetch only while its log is idle and synced, since the fetch tells the leader that it has all
//! before the offset.

use std::fmt::Display;
use std::rc::Rc;

use bytes::Bytes;

use super::appends::Fetched;
use super::backoff::Backoff;
use super::broker::Broker;
use super::effect::{Effect, Effects};
use super::rules::{FetchPosition, LeaderReply, Replication, Span, Step};
use super::state::{Assignment, State};
use crate::broker::reply::EpochEnd;
use crate::protocol::ErrorCode;
use crate::protocol::batch::BatchHeader;
use crate::protocol::replica_fetch::{PartitionFetch, PartitionReply};
use crate::storage::{Compacted, Log};

/// Errors that last this long are logged.
const QUIET_MS: i64 = 5000;

/// A leader's reply for all the partitions that a shard fetches from it.
pub struct FetchReply<'a> {
    pub frame: &'a Bytes,
    /// The number of its request.
    pub request: u64,
    /// A partition holds a clone until it has written its records, so that the fetcher can wait for that.
    pub unwritten: Rc<()>,
}

pub struct FollowerContext<'a> {
    pub assignment: &'a Assignment,
    pub log: &'a Log,
    pub replication: &'a mut Replication,
    pub fetched: &'a mut Fetched,
    pub broker: &'a Broker,
}

#[derive(Default)]
enum Phase {
    /// To be named in a fetch, once its log is idle.
    #[default]
    Ready,
    /// On the fetcher's list for the next fetch.
    Listed,
    /// The leader has had its fetch since the request with this number.
    Asked {
        request: u64,
        position: FetchPosition,
    },
    /// It has batches to write.
    Writing {
        _unwritten: Rc<()>,
    },
    BackingOff {
        until: i64,
    },
}

#[derive(Default)]
pub struct Following {
    leader: Option<i32>,
    phase: Phase,
    backoff: Backoff,
    /// The leader has yet to hear that its last batches were damaged.
    found_damage: bool,
    /// The stored start of the log, as its last fetch had it. DeleteRecords waits for that.
    reported_start: i64,
}

fn throttled_rate(assignment: &Assignment, replication: &Replication, broker: &Broker) -> Option<i64> {
    Some(broker.settings.replication.follower_throttled_rate).filter(|rate| {
        assignment.is_throttled_as_follower && *rate < i64::MAX && !replication.follows_in_sync()
    })
}

impl Following {
    pub fn next_wake(&self) -> Option<i64> {
        if let Phase::BackingOff { until } = self.phase { Some(until) } else { None }
    }

    /// Forgets the last role, and follows the leader of the new one, if that has any.
    pub fn restart(&mut self, state: &State, effects: &mut Effects) {
        let (leader, id) =
            (state.replication.followed(), state.assignment.id.expect("a role comes with an id"));
        if let Some(former) = std::mem::replace(self, Self { leader, ..Self::default() }).leader {
            effects.push_back((state.key, Effect::StopFollowing(former, id)));
        }
        if let Some(leader) = leader {
            effects.push_back((state.key, Effect::StartFollowing(leader, id)));
        }
    }

    /// The replica has failed, and waits for no reply.
    pub fn halt(&mut self) {
        self.phase = Phase::Ready;
    }

    /// The leader no longer has its fetch.
    pub fn ask_again(&mut self) {
        if let Phase::Asked { .. } = self.phase {
            self.phase = Phase::Ready;
        }
    }

    /// Call it while the log is idle. Returns the leader if the next fetch from it is to name this partition.
    pub fn advance(&mut self, is_synced: bool, now: i64, state: &State, broker: &Broker) -> Option<i32> {
        let leader = self.leader?;
        match self.phase {
            Phase::Writing { .. } => self.phase = Phase::Ready,
            Phase::BackingOff { until } if until <= now => self.phase = Phase::Ready,
            _ => {}
        }
        if state.log.stored_start_offset() > self.reported_start {
            self.ask_again();
        }
        if !matches!(self.phase, Phase::Ready) || !is_synced || state.needs_replay() {
            return None;
        }
        let delay = throttled_rate(&state.assignment, &state.replication, broker)
            .and_then(|_| broker.throttles.follower.delay_ms(broker.clock.instant()));
        self.phase = delay.map_or(Phase::Listed, |delay| Phase::BackingOff { until: now + delay });
        delay.is_none().then_some(leader)
    }

    /// What to name in the request with this number, if it still waits for a fetch from that leader.
    pub fn next_fetch(&mut self, leader: i32, request: u64, state: &State) -> Option<PartitionFetch> {
        if self.leader != Some(leader) || !matches!(self.phase, Phase::Listed) {
            return None;
        }
        let position @ FetchPosition { leader_epoch, offset, last_epoch } =
            state.replication.fetch_position();
        let (partition, log_start) = (state.assignment.id?, state.log.stored_start_offset());
        (self.phase, self.reported_start) = (Phase::Asked { request, position }, log_start);
        let found_damage = std::mem::take(&mut self.found_damage);
        Some(PartitionFetch { partition, leader_epoch, offset, last_epoch, log_start, found_damage })
    }

    /// Takes in its part of a reply. Returns the step if the replica has to truncate its log or to report it.
    pub fn handle_reply(
        &mut self,
        part: PartitionReply,
        reply: &FetchReply,
        cx: &mut FollowerContext,
    ) -> Option<Step> {
        let position = match self.phase {
            Phase::Asked { request, position } if request <= reply.request => position,
            _ => return None,
        };
        let PartitionReply { high_watermark, log_start, .. } = part;
        let provenance = part.provenance.as_ref();
        let answer = match (ErrorCode::try_from_code(part.error_code), part.diverging) {
            (Some(ErrorCode::OffsetOutOfRange), _) => LeaderReply::OutOfRange { log_start },
            (Some(code), _) => {
                self.back_off(code, cx.log, cx.broker);
                return None;
            }
            (None, Some((epoch, end_offset))) => LeaderReply::Diverging(EpochEnd { epoch, end_offset }),
            (None, None) => LeaderReply::Served { high_watermark, log_start },
        };
        let checked = cx.fetched.check(part.records);
        let (headers, len) = checked.map_err(|why| self.refuse_reply(why, &part, cx)).ok()?;
        let (spans, own_start) = (headers.iter().map(Span::from), cx.log.start_offset());
        match cx.replication.handle_fetch_reply(position, answer, provenance, spans, own_start) {
            Step::Append if len == 0 => self.succeeded(),
            Step::Append => {
                cx.broker.metrics.replicated_in.add(len);
                if let Some(rate) = throttled_rate(cx.assignment, cx.replication, cx.broker) {
                    cx.broker.throttles.follower.spend(len, rate, cx.broker.clock.instant());
                }
                let (gaps_before, purged_before) = match provenance {
                    Some(leader) => (leader.compacted_before, leader.purged_before),
                    None => (headers.back().map_or(0, BatchHeader::next_offset).max(high_watermark), 0),
                };
                let bytes = reply.frame.slice_ref(&part.records[..len]);
                cx.fetched.accept(headers, bytes, Compacted { gaps_before, purged_before });
                if let Some(leader) = provenance {
                    cx.fetched.keep_epoch_ends(leader, position.offset);
                }
                self.phase = Phase::Writing { _unwritten: reply.unwritten.clone() };
            }
            Step::Stale => self.phase = Phase::Ready,
            Step::Refuse(why) => self.refuse_reply(why, &part, cx),
            step @ Step::Dispute(committed) => {
                let why = format!("it lacks records before offset {committed}, which are committed");
                self.back_off(why, cx.log, cx.broker);
                return Some(step);
            }
            step @ (Step::Truncate(_) | Step::StartOver(_)) => {
                self.phase = Phase::Ready;
                return Some(step);
            }
        }
        None
    }

    /// A leader that sends its provenance can also check its segments, and is asked to.
    fn refuse_reply(&mut self, why: impl Display, part: &PartitionReply, cx: &FollowerContext) {
        self.found_damage = part.provenance.is_some();
        self.back_off(why, cx.log, cx.broker);
    }

    /// All that the last reply had is in the log.
    pub fn succeeded(&mut self) {
        self.backoff = Backoff::default();
    }

    /// Fetches again after a pause.
    pub fn back_off(&mut self, why: impl Display, log: &Log, broker: &Broker) {
        let (Some(leader), now) = (self.leader, broker.clock.steady_ms()) else { return };
        let until = self.backoff.retry_at(now, broker.settings.replication.fetch_backoff_ms);
        self.phase = Phase::BackingOff { until };
        if self.backoff.should_log(now, QUIET_MS) {
            let dir = log.dir().display();
            tracing::warn!(target: "spool::repeated", "{dir} cannot follow broker {leader}: {why}; trying again");
        }
    }
}
