//! A replica's role, and all that waits for its high watermark.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;

use crate::broker::catalog::{Catalog, LocalTopic};
use crate::broker::replica::Standing;
use crate::broker::reply::{Answer, ReplyTo};
use crate::broker::shard::replica::Replica;
use crate::broker::shard::services::{Services, Timer, TimerId};
use crate::broker::shard::upkeep::JobDone;
use crate::broker::shard::{Report, Shard};
use crate::cluster::controller::is_internal_topic;
use crate::cluster::metadata::{IsrProposal, NO_LEADER, PartitionId};
use crate::config::throttled_sides;
use crate::protocol::ErrorCode;
use crate::protocol::produce::Appended;
use crate::storage::{LogError, Watermark};

/// How soon a watermark that has moved is stored.
const STORE_WATERMARK_MS: i64 = 2000;

/// A replica leaves the ISR, and with it the lead, once its writes have failed for this long, as on a full disk.
const ABDICATE_MS: i64 = 1000;
/// If the lead has come back and the log has not grown, the others could not write either.
const ABDICATE_AGAIN_MS: i64 = 30_000;

/// An `acks=all` batch that is in the log.
struct Uncommitted {
    reply_to: ReplyTo,
    appended: Appended,
    next_offset: i64,
    deadline: i64,
}

#[derive(Default)]
pub struct Duties {
    /// Known from the first catalog on.
    pub id: Option<PartitionId>,
    /// The partition has other replicas. Without any, a write commits itself and nothing here runs.
    pub is_replicated: bool,
    /// It holds the records of a coordinator.
    pub is_internal: bool,
    /// As a leader, and as a follower.
    pub is_throttled: [bool; 2],
    /// It is to lead once its write or its cut has ended.
    awaits_lead: bool,
    /// The leader epoch without a leader in which it has told of its log, or is to.
    reported_in: Option<i32>,
    owes_report: bool,
    /// When a write first failed with the log at this end.
    failing: Option<(i64, i64)>,
    /// The log's end when it last left the ISR for that.
    abdicated_at: Option<i64>,
    /// Each holds memory on the core of its connection, which bounds their number.
    uncommitted: VecDeque<Uncommitted>,
    /// None of them expires before this.
    first_deadline: Option<i64>,
    /// The watermark that readers and producers have been told of.
    announced: i64,
    pub stored_watermark: i64,
    store_at: Option<i64>,
    pub is_storing: bool,
    timer: Option<(i64, TimerId)>,
    /// As the metrics have them: the size of the ISR that it leads, and what that falls short of.
    isr_len: Option<usize>,
    shortfalls: [bool; 2],
}

impl Duties {
    pub fn new(high_watermark: i64, stored_watermark: i64) -> Self {
        Self { announced: high_watermark, stored_watermark, ..Self::default() }
    }
}

impl Shard {
    /// Gives new roles to the replicas of the topics that have changed, or to all if a broker has.
    pub(in crate::broker::shard) fn take_roles(&mut self, catalog: Arc<Catalog>) {
        let before = std::mem::replace(&mut self.services.catalog, catalog.clone());
        let (old, new) = (&before.settings.replication, &catalog.settings.replication);
        let throttles = &self.services.workers.throttles;
        if old.leader_throttled_rate != new.leader_throttled_rate {
            throttles.leader.reset();
        }
        if old.follower_throttled_rate != new.follower_throttled_rate {
            throttles.follower.reset();
        }
        let concerns_all = before.broker_epoch != catalog.broker_epoch
            || old != new
            || before.image.level() != catalog.image.level()
            || before
                .image
                .brokers()
                .map(std::ptr::from_ref)
                .ne(catalog.image.brokers().map(std::ptr::from_ref));
        let has_changed = |local: &&Arc<LocalTopic>| {
            let topic = |catalog: &Catalog| catalog.image.topic_by_id(local.topic.id).map(Arc::as_ptr);
            concerns_all
                || topic(&before) != topic(&catalog)
                || !before.by_id(local.topic.id).is_ok_and(|old| Arc::ptr_eq(old, local))
        };
        for local in catalog.topics().filter(has_changed) {
            for (index, target) in (0..).zip(&local.targets) {
                let Some(target) = target.filter(|target| target.owner == self.services.id) else { continue };
                self.with_replica(target.key, |replica, services| {
                    replica.duties.id = Some((local.topic.id, index));
                    replica.duties.is_internal = is_internal_topic(&local.topic.name);
                    replica.duties.is_throttled =
                        throttled_sides(&local.topic.overrides, index, services.settings.node_id);
                    replica.take_role(services);
                });
            }
        }
        if concerns_all {
            self.redial_changed_leaders(&before);
        }
    }
}

impl Replica {
    pub(in crate::broker::shard) fn take_role(&mut self, services: &mut Services) {
        let (catalog, node_id) = (services.catalog.clone(), services.settings.node_id);
        let Some(partition) = self.duties.id else { return };
        let state = catalog.image.partition(partition);
        let takes_over = state.is_some_and(|state| state.leader == node_id) && !self.replication.is_leader();
        self.duties.awaits_lead = takes_over && !self.appends.is_settled();
        self.duties.is_replicated = state.is_some_and(|state| state.replicas.len() > 1);
        self.sync_what_is_owed(services);
        let is_fit = !(self.duties.awaits_lead || self.is_leaving() || self.following.has_lost_its_log());
        let standing = Standing {
            node_id,
            partition,
            image: &catalog.image,
            is_registered: catalog.broker_epoch.is_some() && is_fit,
            min_insync_replicas: self.settings.min_insync_replicas,
            lag_time_max_ms: services.settings.replication.lag_time_max_ms,
        };
        let (led, stood_still) = (self.replication.is_leader(), self.replication.is_under_min_isr());
        let code =
            if state.is_some() { ErrorCode::NotLeaderOrFollower } else { ErrorCode::UnknownTopicOrPartition };
        if self.replication.follow(standing, services.steady_ms()) {
            let leads = self.replication.is_leader();
            self.refuse_feeds(if leads { ErrorCode::FencedLeaderEpoch } else { code }, services);
            self.follow_anew(services);
            if leads && !led {
                self.log.end_compacted_here();
            }
            if led && !leads {
                self.refuse_unsynced(&code.into(), services);
                self.refuse_queued_appends(&code.into(), services);
                self.refuse_waiting_reads(code, services);
            }
        }
        let awaits_reports = catalog.image.verifies_logs() && catalog.broker_epoch.is_some();
        let epoch =
            state.filter(|state| awaits_reports && state.leader == NO_LEADER).map(|state| state.leader_epoch);
        let is_new = std::mem::replace(&mut self.duties.reported_in, epoch) != epoch;
        self.duties.owes_report = epoch.is_some() && (is_new || self.duties.owes_report);
        self.answer_uncommitted(services);
        self.retry_watchers(services);
        self.announce(None, services);
        // It may stay where it is for long, and through a restart.
        if self.replication.is_under_min_isr() && !stood_still {
            self.duties.store_at = Some(0);
        }
        self.count_role(state.map(|state| state.isr.len()), services);
    }

    fn count_role(&mut self, isr_len: Option<usize>, services: &Services) {
        let (metrics, isr_len) = (&services.metrics, isr_len.filter(|_| self.replication.is_leader()));
        let before = std::mem::replace(&mut self.duties.isr_len, isr_len);
        if let Some((before, after)) = before.zip(isr_len) {
            metrics.isr_shrinks.add(before.saturating_sub(after));
            metrics.isr_expands.add(after.saturating_sub(before));
        }
        let shortfalls = [self.replication.is_under_replicated(), self.replication.is_under_min_isr()];
        let old = std::mem::replace(&mut self.duties.shortfalls, shortfalls);
        for (gauge, old, new) in [
            (&metrics.leaders, before.is_some(), isr_len.is_some()),
            (&metrics.under_replicated, old[0], shortfalls[0]),
            (&metrics.under_min_isr, old[1], shortfalls[1]),
        ] {
            gauge.set(gauge.get() as usize + usize::from(new) - usize::from(old));
        }
    }

    /// Tells those who wait that the log or the watermark has moved. `written` is the write that has just
    /// completed, with its first offset, if its bytes are at hand.
    #[inline]
    pub(in crate::broker::shard) fn announce(
        &mut self,
        written: Option<(i64, Bytes)>,
        services: &mut Services,
    ) {
        if !self.feeds.is_empty() {
            self.serve_feeds(written.as_ref(), services);
        }
        let high_watermark = self.high_watermark();
        if std::mem::replace(&mut self.duties.announced, high_watermark) != high_watermark {
            self.producers.committed_to(high_watermark);
            self.notify_watchers(written.filter(|_| high_watermark == self.log.end_offset()), services);
            self.answer_uncommitted(services);
        }
    }

    /// Answers an `acks=all` batch that ends at `next_offset`, now or once it is committed.
    #[inline]
    pub(in crate::broker::shard) fn await_commit(
        &mut self,
        reply_to: ReplyTo,
        appended: Appended,
        next_offset: i64,
        timeout_ms: i32,
        services: &mut Services,
    ) {
        if let Some(verdict) = self.replication.acknowledgement(next_offset) {
            return services
                .replies
                .send(reply_to, Answer::Appended(verdict.map(|()| appended).map_err(Into::into)));
        }
        let deadline = services.steady_ms() + i64::from(timeout_ms);
        self.duties.first_deadline =
            Some(self.duties.first_deadline.map_or(deadline, |first| first.min(deadline)));
        // Only a duplicate ends before the others.
        let place = match self.duties.uncommitted.back() {
            Some(last) if last.next_offset > next_offset => {
                self.duties.uncommitted.partition_point(|other| other.next_offset <= next_offset)
            }
            _ => self.duties.uncommitted.len(),
        };
        self.duties.uncommitted.insert(place, Uncommitted { reply_to, appended, next_offset, deadline });
    }

    #[inline]
    fn answer_uncommitted(&mut self, services: &mut Services) {
        while let Some(first) = self.duties.uncommitted.front()
            && let Some(verdict) = self.replication.acknowledgement(first.next_offset)
        {
            let outcome = verdict.map(|()| first.appended).map_err(Into::into);
            services.replies.send(first.reply_to, Answer::Appended(outcome));
            self.duties.uncommitted.pop_front();
        }
    }

    fn expire_uncommitted(&mut self, now: i64, services: &mut Services) {
        self.duties.uncommitted.retain(|waiting| {
            if waiting.deadline <= now {
                services
                    .replies
                    .send(waiting.reply_to, Answer::Appended(Err(ErrorCode::RequestTimedOut.into())));
            }
            waiting.deadline > now
        });
        self.duties.uncommitted.shrink_to(64);
        self.duties.first_deadline = self.duties.uncommitted.iter().map(|waiting| waiting.deadline).min();
    }

    pub(in crate::broker::shard) fn abdicate_if_failing(&mut self, services: &mut Services) {
        let (end, now) = (self.log.end_offset(), services.steady_ms());
        let since = self.duties.failing.filter(|(_, at)| *at == end).map_or(now, |(since, _)| since);
        self.duties.failing = Some((since, end));
        let is_again = self.replication.is_leader() && self.duties.abdicated_at == Some(end);
        if now - since >= if is_again { ABDICATE_AGAIN_MS } else { ABDICATE_MS }
            && let Some(proposal) = self.replication.abdicate().or_else(|| self.withdrawal(services))
        {
            (self.duties.failing, self.duties.abdicated_at) = (None, Some(end));
            services.report(Report::Isr(proposal));
        }
    }

    /// A follower that cannot write would hold up `acks=all` for `replica.lag.time.max.ms`.
    fn withdrawal(&self, services: &Services) -> Option<IsrProposal> {
        let (partition, node_id) = (self.duties.id?, services.settings.node_id);
        let state = services.catalog.image.partition(partition).filter(|state| state.leader != node_id)?;
        let isr: Vec<_> = state.isr.iter().copied().filter(|id| *id != node_id).collect();
        // Under the minimum the watermark would stand still, so that it would be back at once.
        let helps = (state.min_isr(self.settings.min_insync_replicas)..state.isr.len()).contains(&isr.len());
        helps.then_some(IsrProposal {
            partition,
            partition_epoch: state.partition_epoch,
            isr,
            joining: Vec::new(),
        })
    }

    pub(in crate::broker::shard) fn lead_if_due(&mut self, services: &mut Services) {
        if self.duties.awaits_lead && self.appends.is_idle() {
            self.take_role(services);
        }
    }

    /// Tells the controller of the log, once that is at rest, if the partition has no leader.
    #[inline]
    pub(in crate::broker::shard) fn report_log_if_due(&mut self, services: &mut Services) {
        if self.duties.owes_report && self.appends.is_idle() && !self.following.is_to_be_cut() {
            self.duties.owes_report = false;
            self.report_log(services);
        }
    }

    pub(super) fn report_log(&self, services: &Services) {
        let cleaned_before = self.log.start_offset().max(self.log.compacted().gaps_before);
        if let Some(id) = self.duties.id {
            services.report(Report::Log(self.replication.report(id, cleaned_before)));
        }
    }

    /// Whether it leads or follows.
    #[inline]
    pub(in crate::broker::shard) fn has_role(&self) -> bool {
        self.replication.is_leader() || self.replication.followed().is_some()
    }

    /// Does what is due for a partition with several replicas, and sets its one timer.
    pub(in crate::broker::shard) fn advance_replication(&mut self, services: &mut Services) {
        let now = services.steady_ms();
        if let Some(proposal) = self.replication.poll(now) {
            services.report(Report::Isr(proposal));
        }
        self.announce(None, services);
        if self.duties.first_deadline.is_some_and(|deadline| deadline <= now) {
            self.expire_uncommitted(now, services);
        }
        self.advance_following(now, services);
        self.store_watermark(now, services);
        let wakes = [
            self.replication.next_poll(now),
            self.duties.first_deadline,
            self.duties.store_at,
            self.feeds.next_wake(),
            self.following.next_wake(),
            self.deletions.iter().map(|deletion| deletion.deadline).min(),
        ];
        // A timer that is too early stays, so that a busy partition rarely sets one.
        if let Some(at) = wakes.into_iter().flatten().filter(|at| *at > now).min()
            && self.duties.timer.is_none_or(|(set_for, _)| at < set_for)
            && let Some((_, stale)) =
                self.duties.timer.replace((at, services.at(at, Timer::Replication(self.key))))
        {
            services.cancel(stale);
        }
    }

    pub(in crate::broker::shard) fn replication_timer_fired(&mut self, _: &mut Services) {
        self.duties.timer = None;
    }

    fn store_watermark(&mut self, now: i64, services: &mut Services) {
        let (high_watermark, duties) = (self.replication.high_watermark(), &mut self.duties);
        if high_watermark == duties.stored_watermark || self.leaving.is_some() || self.failed {
            duties.store_at = None;
        } else if !duties.is_storing
            && (*duties.store_at.get_or_insert(now + STORE_WATERMARK_MS) <= now
                || high_watermark < duties.stored_watermark)
        {
            (duties.store_at, duties.is_storing) = (None, true);
            let job = self.log.watermark_job(Watermark {
                offset: high_watermark,
                epoch: self.replication.epochs().at(high_watermark - 1),
            });
            services.run_in_background(self.key, move || JobDone::WatermarkStored(job()));
        }
    }

    pub(in crate::broker::shard) fn watermark_stored(&mut self, outcome: Result<i64, LogError>) {
        self.duties.is_storing = false;
        self.duties.stored_watermark = outcome.unwrap_or_else(|error| {
            self.note_failure(&error, "trying again later");
            -1
        });
    }
}
