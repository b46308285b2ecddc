//! Chooses a leader for a partition whose ISR is empty, by comparing what its replicas report of their logs.
//!
//! | Who has reported | The best log |
//! |---|---|
//! | An eligible replica | has every committed record, and is elected |
//! | Every doubtful one, after a power cut | is elected, and what was not synced is given up |
//! | Every replica, after any other doubt | is elected, and nothing is given up |
//! | Fewer, or no replica is eligible or doubtful | waits for more, or for a command |
//!
//! The best log ends in the latest epoch, and then at the highest offset, among those that have all that any
//! replica knows to be committed, and if possible all that an eligible or a doubtful one has. If there is none,
//! the logs have diverged, and only a command chooses.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::partition_change::PartitionChange;
use super::{Change, Controller};
use crate::cluster::metadata::{Image, LogPoint, LogReport, NO_LEADER, PartitionId, PartitionState, Record};

/// How long an election waits for replicas that it can do without, since all may be starting together.
const GRACE_MS: i64 = 2000;
/// The same for one whose process is running, and may still be opening its logs.
const STARTING_GRACE_MS: i64 = 15_000;
/// How often the partitions without a leader are checked while no new report comes.
const CHECK_MS: i64 = 250;

/// A partition that has no leader, or one that takes no writes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outage {
    pub topic: String,
    pub index: i32,
    pub cause: OutageCause,
    /// Where each running replica's log ends, and how far it has records that were never given up. The best first.
    pub logs: Vec<(i32, LogPoint, i64)>,
    /// The furthest that any replica knows to be committed.
    pub committed: Option<LogPoint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutageCause {
    /// These brokers may have records that the others lack.
    Awaits(Vec<i32>),
    /// Every replica that had all committed records has lost some, or its folder.
    Lost,
    /// Replicas have different committed records at the same offsets.
    Diverged,
    /// Its only replica takes no writes. It keeps the lead, and serves what it can.
    Failed,
}

#[derive(Default)]
pub(super) struct ReportedLogs {
    partitions: BTreeMap<PartitionId, Reports>,
    /// The image's index and the time of the last check. `None` if a report has come since.
    checked: Option<(u64, i64)>,
}

/// A partition's reports of one leader epoch.
struct Reports {
    leader_epoch: i32,
    since: i64,
    /// Each with its sender's incarnation.
    by_broker: BTreeMap<i32, (Uuid, LogReport)>,
    logged: Option<OutageCause>,
}

/// The reports of a partition's running replicas, the best first.
struct Comparison<'a> {
    image: &'a Image,
    state: &'a PartitionState,
    logs: Vec<(i32, &'a LogReport)>,
}

impl Comparison<'_> {
    /// The points that some replica knows to be committed.
    fn claims(&self) -> impl Iterator<Item = LogPoint> {
        self.logs.iter().filter_map(|(_, log)| log.committed).chain(self.state.committed)
    }

    /// How far `log` is known to have committed records. Beyond, another leader may have served other ones.
    fn committed_in(&self, log: &LogReport) -> i64 {
        let held = self.claims().filter(|claim| log.holds(*claim));
        held.map(|claim| claim.offset).fold(log.cleaned_before, i64::max).min(log.end.offset)
    }

    /// Those of `brokers` that are in the cluster, and have not reported.
    fn missing(&self, brokers: &[i32]) -> Vec<i32> {
        let is_missing = |id: &i32| self.logs.iter().all(|(other, _)| other != id);
        brokers.iter().copied().filter(is_missing).filter(|id| self.image.broker(*id).is_some()).collect()
    }

    fn has_any_of(&self, brokers: &[i32]) -> bool {
        self.logs.iter().any(|(id, _)| brokers.contains(id))
    }

    /// Whether `log` has all that one of `brokers` has.
    fn extends_any_of(&self, log: &LogReport, brokers: &[i32]) -> bool {
        self.logs
            .iter()
            .any(|(id, other)| brokers.contains(id) && (log.end == other.end || log.holds(other.end)))
    }

    /// The log that is known to be good enough to lead.
    fn verified(&self) -> Result<(i32, &LogReport), OutageCause> {
        let state = self.state;
        if !self.has_any_of(&state.eligible) {
            let doubted = if state.awaits_all { &state.replicas } else { &state.doubtful };
            let awaited = self.missing(if state.eligible.is_empty() { doubted } else { &state.eligible });
            if !awaited.is_empty() {
                return Err(OutageCause::Awaits(awaited));
            }
            if !self.has_any_of(&state.doubtful) {
                return Err(OutageCause::Lost);
            }
        }
        // A replica that has missed a reset may still have what was given up.
        let is_current = |id: &i32, log: &LogReport| {
            state.eligible.contains(id)
                || state.doubtful.contains(id)
                || state
                    .losses
                    .reset()
                    .is_none_or(|reset| log.end.epoch >= reset.leader_epoch || log.end == reset.end)
        };
        let current = || self.logs.iter().filter(|(id, log)| is_current(id, log));
        // A log that retention has emptied ends in no epoch, and may still be the furthest.
        let cleaned_before = current().map(|(_, log)| log.cleaned_before).max().unwrap_or(0);
        let fit = || {
            current().filter(|(_, log)| {
                log.end.offset >= cleaned_before && self.claims().all(|claim| log.holds(claim))
            })
        };
        // Records of an earlier epoch may have been committed later than those of a log that has been away since.
        let trusted = if self.has_any_of(&state.eligible) { &state.eligible } else { &state.doubtful };
        // A log in doubt may be a copy from before a DeleteRecords.
        let eligible = fit().filter(|(id, _)| state.eligible.contains(id));
        let start = eligible.map(|(_, log)| log.log_start).min().unwrap_or(0);
        let best = fit().find(|(_, log)| log.log_start >= start && self.extends_any_of(log, trusted));
        let best = best.or_else(|| fit().next());
        best.copied().ok_or_else(|| match self.missing(&state.replicas) {
            _ if self.claims().all(|claim| self.logs.iter().any(|(_, log)| log.holds(claim))) => {
                OutageCause::Diverged
            }
            missing if missing.is_empty() => OutageCause::Lost,
            missing => OutageCause::Awaits(missing),
        })
    }
}

impl ReportedLogs {
    fn compare<'a>(&'a self, image: &'a Image, id: PartitionId, state: &'a PartitionState) -> Comparison<'a> {
        let reports = self.partitions.get(&id).filter(|reports| reports.leader_epoch == state.leader_epoch);
        let current = |broker: &i32| {
            let (incarnation, log) = reports?.by_broker.get(broker)?;
            let is_current = image.broker(*broker)?.profile.incarnation == *incarnation;
            (is_current && image.can_serve(*broker, id, state)).then_some((*broker, log))
        };
        let mut logs: Vec<_> = state.replicas.iter().filter_map(current).collect();
        logs.sort_by_key(|(broker, log)| {
            // Of two logs that end alike, the one that starts earlier would bring deleted records back.
            (
                Reverse(log.end),
                image.is_damaged(id, *broker),
                Reverse(log.log_start),
                !state.eligible.contains(broker),
            )
        });
        Comparison { image, state, logs }
    }

    /// Elects `keep` or else the best that has reported, and gives up what it lacks.
    pub fn elect_despite_loss(&self, change: &mut PartitionChange, keep: Option<i32>) {
        let comparison = self.compare(change.image, change.id, change.state());
        let Some(&(broker, log)) = comparison.logs.iter().find(|(id, _)| keep.is_none_or(|keep| keep == *id))
        else {
            return;
        };
        let (end, is_sole) = (log.end, change.state().replicas.len() == 1);
        let served = if is_sole { end.offset } else { comparison.committed_in(log) };
        let rewind_to = served.min(change.state().losses.kept_of(end));
        tracing::warn!(
            target: "spool::changes",
            "{change} goes on from the log of broker {broker}, which ends at offset {}; any records beyond are given up",
            end.offset
        );
        change.lead_after_loss(broker, rewind_to, Some(end));
    }

    /// Takes the lead from a leader that lacks what a follower knows to be committed.
    fn demote_leader(&self, change: &mut PartitionChange) {
        let comparison = self.compare(change.image, change.id, change.state());
        let claims = comparison.logs.iter().filter_map(|(broker, log)| Some((log.committed?, *broker)));
        let Some((committed, follower)) = claims.max() else { return };
        tracing::error!(
            target: "spool::changes",
            "{change}: its leader, broker {}, lacks records that broker {follower} knows to be committed, up to offset {}; \
             comparing the logs of all replicas",
            change.state().leader,
            committed.offset
        );
        let isr = change.state().isr.clone();
        change.set_isr(Vec::new());
        isr.into_iter().for_each(|broker| change.mark_unverified(broker, Some(committed)));
    }

    /// The first report came `waited_ms` ago.
    fn elect(
        &self,
        change: &mut PartitionChange,
        waited_ms: i64,
        is_running: impl Fn(i32) -> bool,
    ) -> Result<(), OutageCause> {
        let comparison = self.compare(change.image, change.id, change.state());
        let is_awaited = |id: i32| {
            let is_offline =
                change.image.broker(id).is_some_and(|broker| broker.offline.contains(&change.id));
            waited_ms < if is_running(id) && !is_offline { STARTING_GRACE_MS } else { GRACE_MS }
        };
        if comparison.missing(&change.state().replicas).into_iter().any(is_awaited) {
            return Ok(());
        }
        let (broker, log) = match comparison.verified() {
            Ok(best) => best,
            Err(_) if change.allows_unclean => {
                self.elect_despite_loss(change, None);
                return Ok(());
            }
            Err(cause) => return Err(cause),
        };
        let (is_complete, end, found) =
            (comparison.extends_any_of(log, &change.state().eligible), log.end, change.state().committed);
        let is_of_power_cut = !change.state().awaits_all && change.state().eligible.is_empty();
        let was_in_sync =
            change.state().eligible.contains(&broker) || change.state().doubtful.contains(&broker);
        let rewind_to = if was_in_sync { end.offset } else { comparison.committed_in(log) };
        if let Some(committed) = found {
            change.losses_mut().record_found(committed);
        }
        if is_complete {
            change.lead_without_loss(broker);
        } else {
            tracing::warn!(
                target: "spool::changes",
                "{change} goes on from the best log, that of broker {broker}, which ends at offset {}. It has all that is \
                 known to be committed, but no replica can prove that nothing came after",
                end.offset
            );
            change.lead_after_loss(broker, rewind_to, is_of_power_cut.then_some(end));
        }
        Ok(())
    }
}

impl Controller {
    /// Takes in a report of the registered process of `broker`.
    pub fn handle_log_report(
        &mut self,
        image: &Image,
        (broker, incarnation): (i32, Uuid),
        log: LogReport,
        now: i64,
    ) {
        let is_current = |state: &PartitionState| {
            state.leader_epoch == log.leader_epoch && state.replicas.contains(&broker)
        };
        if !(image.verifies_logs() && image.partition(log.partition).is_some_and(is_current)) {
            return;
        }
        let new = || Reports {
            leader_epoch: log.leader_epoch,
            since: now,
            by_broker: BTreeMap::new(),
            logged: None,
        };
        let reports = self.logs.partitions.entry(log.partition).or_insert_with(new);
        if reports.leader_epoch != log.leader_epoch {
            *reports = new();
        }
        let report = (incarnation, log);
        if reports.by_broker.get(&broker) != Some(&report) {
            reports.by_broker.insert(broker, report);
            self.logs.checked = None;
        }
    }

    /// The elections that the reports allow by now. `is_running` is true of a broker that has yet to register, too.
    pub fn verify_logs(&mut self, image: &Image, now: i64, is_running: impl Fn(i32) -> bool) -> Vec<Record> {
        let is_stale = |(index, at): (u64, i64)| index != image.index || now - at >= CHECK_MS;
        if self.logs.partitions.is_empty() || !self.logs.checked.is_none_or(is_stale) {
            return Vec::new();
        }
        self.logs.checked = Some((image.index, now));
        self.logs.partitions.retain(|id, reports| {
            image.partition(*id).is_some_and(|state| state.leader_epoch == reports.leader_epoch)
        });
        let (mut changes, mut causes) = (self.partition_changes(image), Vec::new());
        for (&id, reports) in &self.logs.partitions {
            changes.edit(id, |change| {
                if change.state().leader != NO_LEADER {
                    self.logs.demote_leader(change);
                } else if let Err(cause) = self.logs.elect(change, now - reports.since, &is_running) {
                    causes.push((id, &change.topic.name, cause));
                }
            });
        }
        for (id, topic, cause) in causes {
            let logged = &mut self.logs.partitions.get_mut(&id).expect("the cause came from it").logged;
            if logged.as_ref() != Some(&cause) {
                tracing::error!(target: "spool::changes", "partition {topic}-{} is offline: {cause}", id.1);
                *logged = Some(cause);
            }
        }
        changes.into_records()
    }

    /// Whether the change would choose among logs of which a running broker has yet to report.
    pub fn awaits_logs(&self, image: &Image, change: &Change) -> bool {
        let (Change::ElectLeaders { unclean: true, partitions } | Change::AcceptLoss { partitions, .. }) =
            change
        else {
            return false;
        };
        let awaits = |(topic, index): &(String, i32)| {
            let topic = image.topic(topic)?;
            let (id, state) =
                ((topic.id, *index), topic.partition(*index).filter(|it| it.leader == NO_LEADER)?);
            let missing = self.logs.compare(image, id, state).missing(&state.replicas);
            Some(missing.iter().filter_map(|broker| image.broker(*broker)).any(|broker| broker.can_serve(id)))
        };
        image.verifies_logs() && partitions.iter().filter_map(awaits).any(|awaits| awaits)
    }

    /// Every partition that is offline.
    pub fn outages(&self, image: &Image) -> Vec<Outage> {
        let mut outages = Vec::new();
        for topic in image.topics() {
            for (id, state) in topic.each_partition() {
                let has_failed =
                    image.broker(state.leader).is_some_and(|leader| leader.offline.contains(&id));
                if state.leader != NO_LEADER && !has_failed {
                    continue;
                }
                let comparison = self.logs.compare(image, id, state);
                let cause = match comparison.verified() {
                    _ if has_failed => OutageCause::Failed,
                    Err(cause) => cause,
                    // The election still waits for replicas that it could do without.
                    Ok(_) => OutageCause::Awaits(comparison.missing(&state.replicas)),
                };
                let logs =
                    comparison.logs.iter().map(|(id, log)| (*id, log.end, state.losses.kept_of(log.end)));
                outages.push(Outage {
                    topic: topic.name.clone(),
                    index: id.1,
                    cause,
                    logs: logs.collect(),
                    committed: comparison.claims().max(),
                });
            }
        }
        outages
    }
}

impl std::fmt::Display for OutageCause {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Awaits(brokers) if brokers.is_empty() => out.write_str("its election is under way"),
            Self::Awaits(brokers) => write!(
                out,
                "it waits for the brokers {brokers:?}, which may have records that no other has; start them, or give \
                 those records up with spool cluster accept-loss --topic"
            ),
            Self::Lost => out.write_str(
                "no replica is left that is known to have all of its committed records; put the latest disk or \
                 folder back and restart its broker, or go on from the best log with spool cluster accept-loss",
            ),
            Self::Failed => out.write_str("its only replica has failed"),
            Self::Diverged => out.write_str(
                "its replicas have different committed records at the same offsets; choose the one to keep with \
                 spool cluster accept-loss --keep",
            ),
        }
    }
}
