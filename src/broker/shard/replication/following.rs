//! A follower between two fetches: it checks what came, and has its log written or cut.

use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;

use super::backoff_ms;
use crate::broker::replica::{FetchPosition, LeaderReply, Span, Step};
use crate::broker::reply::EpochEnd;
use crate::broker::shard::replica::Replica;
use crate::broker::shard::services::Services;
use crate::broker::shard::stored::{Derived, Recovering};
use crate::broker::shard::upkeep::JobDone;
use crate::protocol::ErrorCode;
use crate::protocol::batch::{self, BatchHeader};
use crate::protocol::provenance::Provenance;
use crate::protocol::replica_fetch::{Asked, Told};
use crate::protocol::wire::Malformed;
use crate::storage::{Compacted, LogError, Truncated};

/// Errors that last this long are logged.
const QUIET_MS: i64 = 5000;

#[derive(Default)]
enum Phase {
    /// To be named in a fetch, once its log is at rest.
    #[default]
    Ready,
    /// On its link's list for the next fetch.
    Listed,
    /// The leader has had its fetch since the request with this number.
    Asked {
        request: u64,
        position: FetchPosition,
    },
    /// It has batches to write. The link counts the holders of each reply.
    Writing {
        _reply: Rc<()>,
    },
    Resting {
        until: i64,
    },
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Cutting {
    #[default]
    No,
    Wanted(Step),
    Running {
        is_shallow: bool,
    },
    Failed,
}

#[derive(Default)]
pub struct Following {
    /// The leader whose link has it as a member.
    link: Option<i32>,
    phase: Phase,
    failing_since: Option<i64>,
    has_complained: bool,
    /// Checked batches that wait for a write, and their bytes.
    pub copies: VecDeque<BatchHeader>,
    pub bytes: Bytes,
    /// How far the leader may have compacted.
    pub compacted: Compacted,
    /// The leader has yet to hear that its last batches were damaged.
    found_damage: bool,
    /// The stored start of the log, as its last fetch had it. DeleteRecords waits for that.
    told_start: i64,
    cutting: Cutting,
}

impl Following {
    pub fn next_wake(&self) -> Option<i64> {
        if let Phase::Resting { until } = self.phase { Some(until) } else { None }
    }

    pub fn is_cutting(&self) -> bool {
        matches!(self.cutting, Cutting::Running { .. })
    }

    #[inline]
    pub fn is_to_be_cut(&self) -> bool {
        self.cutting != Cutting::No
    }

    pub fn has_lost_its_log(&self) -> bool {
        self.cutting == Cutting::Failed
    }

    /// The leader no longer has its fetch.
    pub(super) fn ask_again(&mut self) {
        if let Phase::Asked { .. } = self.phase {
            self.phase = Phase::Ready;
        }
    }
}

impl Replica {
    /// Drops all that came of the last role, and joins the link to the leader, if there is one to follow.
    pub(super) fn follow_anew(&mut self, services: &mut Services) {
        let (link, id) = (self.replication.followed(), self.duties.id.expect("a role comes with an id"));
        let cutting = Some(self.following.cutting).filter(|cutting| !matches!(cutting, Cutting::Wanted(_)));
        let anew = Following { link, cutting: cutting.unwrap_or_default(), ..Following::default() };
        if let Some(leader) = std::mem::replace(&mut self.following, anew).link {
            services.links.leave(leader, id, self.key);
        }
        if let Some(leader) = link {
            services.links.join(leader, id, self.key);
        }
    }

    pub(super) fn advance_following(&mut self, now: i64, services: &mut Services) {
        let Some(leader) = self.following.link else { return };
        if self.failed {
            self.following.phase = Phase::Ready;
            return;
        }
        if !self.appends.is_idle()
            || !self.following.copies.is_empty()
            || self.following.cutting != Cutting::No
        {
            return;
        }
        match self.following.phase {
            Phase::Writing { .. } => self.following.phase = Phase::Ready,
            Phase::Resting { until } if until <= now => self.following.phase = Phase::Ready,
            _ => {}
        }
        if self.replication.wanted_log_start() > self.log.start_offset() {
            self.log.delete_before(self.replication.wanted_log_start());
        }
        if self.log.stored_start_offset() > self.following.told_start {
            self.following.ask_again();
        }
        // Its fetch tells the leader that it has synced all before the offset.
        if !matches!(self.following.phase, Phase::Ready) || self.syncs.is_behind() || self.needs_replay() {
            return;
        }
        let delay = self
            .throttled_rate(services)
            .and_then(|_| services.workers.throttles.follower.delay_ms(services.now.instant));
        self.following.phase = delay.map_or(Phase::Listed, |delay| Phase::Resting { until: now + delay });
        if delay.is_none() {
            services.links.list(leader, self.key);
        }
    }

    fn throttled_rate(&self, services: &Services) -> Option<i64> {
        Some(services.settings.replication.follower_throttled_rate).filter(|rate| {
            self.duties.is_throttled[1] && *rate < i64::MAX && !self.replication.follows_in_sync()
        })
    }

    /// What to name in the request with this number, if it is still on the list of that leader.
    pub(super) fn ask(&mut self, leader: i32, request: u64) -> Option<Asked> {
        if self.following.link != Some(leader) || !matches!(self.following.phase, Phase::Listed) {
            return None;
        }
        let position @ FetchPosition { leader_epoch, offset, last_epoch } = self.replication.fetch_position();
        (self.following.phase, self.following.told_start) =
            (Phase::Asked { request, position }, self.log.stored_start_offset());
        Some(Asked {
            partition: self.duties.id?,
            leader_epoch,
            offset,
            last_epoch,
            log_start: self.following.told_start,
            found_damage: std::mem::take(&mut self.following.found_damage),
        })
    }

    /// Takes in its part of `frame`, the reply to the request with this number.
    pub(super) fn told(&mut self, told: Told, frame: &Bytes, reply: &(u64, Rc<()>), services: &mut Services) {
        let position = match self.following.phase {
            Phase::Asked { request, position } if request <= reply.0 && !self.failed => position,
            _ => return,
        };
        let Told { high_watermark, log_start, .. } = told;
        let answer = match (ErrorCode::try_from_code(told.error_code), told.diverging) {
            (Some(ErrorCode::OffsetOutOfRange), _) => LeaderReply::OutOfRange { log_start },
            (Some(code), _) => return self.stumble(code, services),
            (None, Some((epoch, end_offset))) => LeaderReply::Diverging(EpochEnd { epoch, end_offset }),
            (None, None) => LeaderReply::Served { high_watermark, log_start },
        };
        let mut copies = std::mem::take(&mut self.following.copies);
        let provenance = told.provenance.as_ref();
        let len = match check_batches(told.records, &mut copies) {
            Ok(len) => len,
            Err(why) => return self.refuse_reply(why, provenance.is_some(), services),
        };
        let spans = copies.iter().map(Span::from);
        match self.replication.handle_fetch_reply(
            position,
            answer,
            provenance,
            spans,
            self.log.start_offset(),
        ) {
            Step::Append if len == 0 => {
                (self.following.failing_since, self.following.has_complained) = (None, false)
            }
            Step::Append => {
                services.metrics.replicated_in.add(len);
                if let Some(rate) = self.throttled_rate(services) {
                    services.workers.throttles.follower.spend(len, rate, services.now.instant);
                }
                let following = &mut self.following;
                let mut bytes = frame.slice_ref(&told.records[..len]);
                following.compacted = match provenance {
                    Some(leader) => {
                        keep_epoch_ends(leader, position.offset, &mut copies, &mut bytes);
                        Compacted {
                            gaps_before: leader.compacted_before,
                            purged_before: leader.purged_before,
                        }
                    }
                    None => Compacted {
                        gaps_before: copies.back().map_or(0, BatchHeader::next_offset).max(high_watermark),
                        purged_before: 0,
                    },
                };
                (following.copies, following.bytes) = (copies, bytes);
                following.phase = Phase::Writing { _reply: reply.1.clone() };
            }
            Step::Stale => self.following.phase = Phase::Ready,
            Step::Refuse(why) => self.refuse_reply(why, provenance.is_some(), services),
            Step::Dispute(committed) => {
                self.report_log(services);
                self.stumble(
                    format!("it lacks records before offset {committed}, which are committed"),
                    services,
                );
            }
            cut => (self.following.cutting, self.following.phase) = (Cutting::Wanted(cut), Phase::Ready),
        }
    }

    /// A leader that `checks` its segments on request is asked to.
    fn refuse_reply(&mut self, why: impl std::fmt::Display, checks: bool, services: &mut Services) {
        self.following.found_damage = checks;
        self.stumble(why, services);
    }

    /// Fetched batches are in the log.
    pub(in crate::broker::shard) fn copied(&mut self) {
        (self.following.failing_since, self.following.has_complained) = (None, false);
        if self.following.copies.is_empty() {
            self.following.bytes = Bytes::new();
            self.following.copies.shrink_to(16);
        }
    }

    /// Drops what was fetched, and fetches again after a pause.
    pub(in crate::broker::shard) fn stumble(&mut self, why: impl std::fmt::Display, services: &mut Services) {
        let (now, following) = (services.steady_ms(), &mut self.following);
        let Some(leader) = following.link else { return };
        let failing_for = now - *following.failing_since.get_or_insert(now);
        if failing_for >= QUIET_MS && !std::mem::replace(&mut following.has_complained, true) {
            let dir = self.log.dir().display();
            tracing::warn!(target: "spool::repeated", "{dir} cannot follow broker {leader}: {why}; trying again");
        }
        (following.copies, following.bytes) = Default::default();
        let until = now + backoff_ms(failing_for, services.settings.replication.fetch_backoff_ms);
        following.phase = Phase::Resting { until };
    }

    /// Whether a cut needs every other job on the log to stop.
    pub(in crate::broker::shard) fn is_cut_deeply(&self) -> bool {
        match self.following.cutting {
            Cutting::No => false,
            Cutting::Wanted(Step::Truncate(offset)) => {
                !(self.log.is_shallow_truncation(offset) && self.producers.can_truncate(offset))
            }
            Cutting::Running { is_shallow } => !is_shallow,
            Cutting::Wanted(_) | Cutting::Failed => true,
        }
    }

    /// Starts the cut that is wanted, if it can. Returns whether one is wanted.
    #[inline]
    pub(in crate::broker::shard) fn advance_cut(&mut self, services: &mut Services) -> bool {
        let Cutting::Wanted(step) = self.following.cutting else { return false };
        self.start_cut(step, services);
        true
    }

    fn start_cut(&mut self, step: Step, services: &mut Services) {
        let is_shallow = !self.is_cut_deeply();
        let others_rest = is_shallow
            || (self.upkeep.is_idle()
                && self.compaction.is_idle()
                && !self.isolation.is_paging
                && !self.damage.awaits_swap());
        // A replay must not bring back what is cut.
        let is_released = services.journals.release(self.key);
        if !(others_rest && is_released && self.syncs.is_idle())
            || self.upkeep.writing_indexes
            || !self.reads.is_idle()
        {
            return;
        }
        self.following.cutting = Cutting::Running { is_shallow };
        if !is_shallow {
            self.damage.log_was_cut();
        }
        let (dir, end) = (self.log.dir().display(), self.log.end_offset());
        match step {
            Step::Truncate(offset) => {
                tracing::info!(
                    target: "spool::changes",
                    "cutting {dir} from offset {end} back to {offset}, where its leader's log differs"
                );
                let (kept, replay) =
                    ((!is_shallow).then(|| self.derived()), (!is_shallow).then(|| self.log.replay_job()));
                let state_at = |end| match kept.zip(replay) {
                    Some((kept, _)) if kept.producers.can_truncate(end) => Ok(kept.truncated(end).snapshot()),
                    Some((_, replay)) => {
                        let mut anew = Recovering::new();
                        replay(end, &mut anew).map(|()| anew.derived.snapshot())
                    }
                    None => Ok(Vec::new()),
                };
                let job = self.log.truncate_job(offset, is_shallow, &self.settings, state_at);
                self.prepare(services, move || JobDone::Truncated(Box::new(job())));
            }
            Step::StartOver(offset) => {
                tracing::info!(
                    target: "spool::changes",
                    "{dir}, which ends at offset {end}, starts over at its leader's offset {offset}"
                );
                let job = self.log.start_over_job(offset, &self.settings, Derived::default().snapshot());
                self.prepare(services, move || JobDone::Truncated(Box::new(job())));
            }
            _ => unreachable!("no other step cuts"),
        }
    }

    pub(in crate::broker::shard) fn cut_ended(
        &mut self,
        outcome: Result<Truncated, LogError>,
        services: &mut Services,
    ) {
        // Damage is met before anything is removed.
        let is_lost = outcome
            .as_ref()
            .is_err_and(|error| !(error.is_transient() || matches!(error, LogError::Damaged { .. })));
        self.following.cutting = if is_lost { Cutting::Failed } else { Cutting::No };
        self.upkeep.wants_roll = false;

        match outcome {
            Ok(cut) => {
                let (starts_over, state) = (cut.starts_over(), cut.state().map(Derived::from_snapshot));
                self.log.truncated(cut);
                self.syncs.cut(&self.log);
                let end = self.log.end_offset();
                if let Some(derived) = state.map(|state| state.expect("the cut has just made it")) {
                    (self.producers, self.aborted) = (derived.producers, derived.aborted);
                } else {
                    self.producers.truncate(end);
                    self.aborted.truncate(end);
                }
                if starts_over {
                    self.replication.started_over(end)
                } else {
                    self.replication.truncated(end)
                }
                self.isolation.forget_windows();
                self.isolation.in_doubt_from.take_if(|_| !self.log.is_state_partial());
                self.note_open(self.log.active_base_offset(), services);
                services.metrics.truncations.add(1);
            }
            Err(error) if is_lost => self.fail(&error),
            // The leader says again where to cut.
            Err(error) => {
                self.note_failure(&error, "trying again");
                self.stumble(error, services);
            }
        }
        self.prepared(Ok(()), services);
        self.take_role(services);
        self.retry_parked(services);
    }
}

/// Notes the headers of the whole batches in `records`, and returns their length.
fn check_batches(records: &[u8], headers: &mut VecDeque<BatchHeader>) -> Result<usize, Malformed> {
    let mut len = 0;
    for next in batch::batches(records) {
        let (header, bytes) = next?;
        if !batch::crc_matches(&header, bytes) {
            return Err(Malformed("a batch's CRC does not match"));
        }
        headers.push_back(header);
        len += header.size;
    }
    if len == 0 && !records.is_empty() { Err(Malformed("a reply has only part of a batch")) } else { Ok(len) }
}

/// Puts an empty batch at the end of each leader epoch that compaction has left no batch at. The log ends at `end`.
fn keep_epoch_ends(leader: &Provenance, mut end: i64, copies: &mut VecDeque<BatchHeader>, bytes: &mut Bytes) {
    let last_base_offset = copies.back().map_or(end, |last| last.base_offset);
    if end >= leader.compacted_before || leader.epochs_ending_in(end, last_base_offset).next().is_none() {
        return;
    }
    let mut all = Vec::with_capacity(bytes.len());
    for header in std::mem::take(copies) {
        for (epoch, epoch_end) in leader.epochs_ending_in(end, header.base_offset) {
            let filler = BatchHeader::filler(epoch_end, epoch);
            all.extend(filler.encode());
            copies.push_back(filler);
        }
        all.extend(bytes.split_to(header.size));
        copies.push_back(header);
        end = header.next_offset();
    }
    *bytes = all.into();
}
