//! A replica's dealings with the controller: it takes the role that the catalog gives it, tells of its log while the
//! partition has no leader, and leaves the ISR if it cannot write.

use super::broker::Broker;
use super::rules::{Replication, Standing};
use super::state::State;
use crate::cluster::membership::Report;
use crate::cluster::metadata::{IsrProposal, NO_LEADER, PartitionId, PartitionState};
use crate::config::TopicSettings;
use crate::metrics::ShardMetrics;

/// A replica leaves the ISR, and with it the lead, once its writes have failed for this long, as on a full disk.
const LEAVE_ISR_MS: i64 = 1000;
/// If the lead has come back and the log has not grown, the others could not write either.
const LEAVE_ISR_AGAIN_MS: i64 = 30_000;

#[derive(Default)]
pub struct Role {
    /// It is to lead once its write or its truncation has ended.
    awaits_lead: bool,
    /// While the partition has no leader, the leader epoch for which its log is reported.
    reported_in: Option<i32>,
    owes_report: bool,
    has_reported_failure: bool,
    /// When a write first failed, and the log's end then.
    failing: Option<(i64, i64)>,
    /// The log's end when it last left the ISR for that.
    left_isr_at: Option<i64>,
    counted: Counted,
}

/// What the metrics have of it.
#[derive(Clone, Copy, Default)]
struct Counted {
    /// The size of the ISR, if it leads.
    isr_len: Option<usize>,
    is_under_replicated: bool,
    is_under_min_isr: bool,
}

/// The state of the replica's own log, as far as its role depends on it.
pub struct Fitness {
    /// No write or truncation is in flight.
    pub is_settled: bool,
    /// It is not leaving, and has its log.
    pub is_usable: bool,
}

impl Role {
    #[inline]
    pub fn awaits_lead(&self) -> bool {
        self.awaits_lead
    }

    /// Returns whether the role or the leader epoch has changed.
    pub fn take(
        &mut self,
        partition: PartitionId,
        fitness: Fitness,
        settings: &TopicSettings,
        replication: &mut Replication,
        broker: &Broker,
    ) -> bool {
        let (image, node_id) = (&broker.catalog.image, broker.settings.node_id);
        let (state, is_registered) = (image.partition(partition), broker.catalog.broker_epoch.is_some());
        let takes_over = state.is_some_and(|state| state.leader == node_id) && !replication.is_leader();
        self.awaits_lead = takes_over && !fitness.is_settled;
        let standing = Standing {
            node_id,
            partition,
            image,
            is_registered: is_registered && fitness.is_usable && !self.awaits_lead,
            min_insync_replicas: settings.min_insync_replicas,
            lag_time_max_ms: broker.settings.replication.lag_time_max_ms,
        };
        let has_changed = replication.follow(standing, broker.clock.steady_ms());
        let leaderless =
            state.filter(|state| image.verifies_logs() && is_registered && state.leader == NO_LEADER);
        let epoch = leaderless.map(|state| state.leader_epoch);
        let is_new = std::mem::replace(&mut self.reported_in, epoch) != epoch;
        self.owes_report = epoch.is_some() && (is_new || self.owes_report);
        self.count(state, replication, &broker.metrics);
        has_changed
    }

    fn count(&mut self, state: Option<&PartitionState>, replication: &Replication, metrics: &ShardMetrics) {
        let new = Counted {
            isr_len: state.filter(|_| replication.is_leader()).map(|state| state.isr.len()),
            is_under_replicated: replication.is_under_replicated(),
            is_under_min_isr: replication.is_under_min_isr(),
        };
        let old = std::mem::replace(&mut self.counted, new);
        if let Some((before, after)) = old.isr_len.zip(new.isr_len) {
            metrics.isr_shrinks.add(before.saturating_sub(after));
            metrics.isr_expands.add(after.saturating_sub(before));
        }
        for (gauge, old, new) in [
            (&metrics.leaders, old.isr_len.is_some(), new.isr_len.is_some()),
            (&metrics.under_replicated, old.is_under_replicated, new.is_under_replicated),
            (&metrics.under_min_isr, old.is_under_min_isr, new.is_under_min_isr),
        ] {
            gauge.set(gauge.get() as usize + usize::from(new) - usize::from(old));
        }
    }

    /// Tells the controller of the log if the partition has no leader. Call it while no write is in flight.
    #[inline]
    pub fn report_log_if_due(&mut self, state: &State, broker: &Broker) {
        if self.owes_report && !state.truncation.is_pending() {
            self.owes_report = false;
            report_log(state, broker);
        }
    }

    pub fn report_failure(&mut self, state: &State, broker: &Broker) {
        if let Some(id) = state.assignment.id.filter(|_| !self.has_reported_failure) {
            self.has_reported_failure = true;
            broker.report(Report::Failed(id));
        }
    }

    /// A write has failed. `as_follower` is the way out of the ISR for a follower.
    pub fn write_failed(
        &mut self,
        as_follower: Option<IsrProposal>,
        replication: &mut Replication,
        broker: &Broker,
    ) {
        let (end, now) = (replication.log_end(), broker.clock.steady_ms());
        let since = self.failing.filter(|(_, at)| *at == end).map_or(now, |(since, _)| since);
        self.failing = Some((since, end));
        let is_again = replication.is_leader() && self.left_isr_at == Some(end);
        if now - since >= if is_again { LEAVE_ISR_AGAIN_MS } else { LEAVE_ISR_MS }
            && let Some(proposal) = replication.step_down().or(as_follower)
        {
            (self.failing, self.left_isr_at) = (None, Some(end));
            broker.report(Report::Isr(proposal));
        }
    }
}

pub fn report_log(State { assignment, log, replication, .. }: &State, broker: &Broker) {
    if let Some(id) = assignment.id {
        broker.report(Report::Log(replication.report(id, log.start_offset(), log.compacted().gaps_before)));
    }
}

/// The ISR without this follower, which would hold up `acks=all` for `replica.lag.time.max.ms` if it cannot write.
pub fn isr_without_follower(
    State { assignment, settings, .. }: &State,
    broker: &Broker,
) -> Option<IsrProposal> {
    let (partition, node_id) = (assignment.id?, broker.settings.node_id);
    let state = broker.catalog.image.partition(partition).filter(|state| state.leader != node_id)?;
    let isr: Vec<_> = state.isr.iter().copied().filter(|id| *id != node_id).collect();
    // Under the minimum the watermark would stand still, so that it would be back at once.
    let helps = (state.min_isr(settings.min_insync_replicas)..state.isr.len()).contains(&isr.len());
    helps.then_some(IsrProposal {
        partition,
        partition_epoch: state.partition_epoch,
        isr,
        joining: Vec::new(),
    })
}
