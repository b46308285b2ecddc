//! Whether the node is alive, and whether it is ready. Neither answer waits for another thread.

use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::ArcSwap;
use crossbeam::atomic::AtomicCell;
use jiff::Timestamp;

use crate::broker::api::BrokerHandle;
use crate::broker::catalog::Catalog;
use crate::broker::ids::ShardId;
use crate::broker::replica::millis;
use crate::broker::shard::Mailboxes;
use crate::cluster::membership::{Event, Node};
use crate::cluster::metadata::{Image, NO_LEADER};
use crate::config::Settings;
use crate::io::clock::{Duration, Instant, wall_now};
use crate::metrics::Metrics;
use crate::storage::{Condition, DataDirs, Disk};

/// A process that was paused seems stuck until its shards have run again, so this many checks in a row must fail.
const FAILED_CHECKS: u32 = 3;
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Starting,
    Serving,
    Stopping,
}

/// What it takes to ask a broker's shards about their partitions.
pub(super) struct Shards {
    pub mailboxes: Mailboxes,
    pub catalog: Arc<ArcSwap<Catalog>>,
}

/// The node's place in its cluster, as the control thread last knew it.
#[derive(Default)]
pub(super) struct ClusterView {
    pub image: Arc<Image>,
    /// The active controller's node id.
    pub controller: Option<i32>,
    /// Since when there has been no active controller. `None` on a single node.
    leaderless_since: Option<Instant>,
    broker_epoch: Option<i64>,
}

pub struct Health {
    pub(super) settings: Arc<Settings>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) disks: Vec<Arc<Disk>>,
    /// The data directories that were not found at the start.
    pub(super) missing_dirs: Vec<PathBuf>,
    /// `None` on a node that is no broker.
    pub(super) shards: Option<Shards>,
    pub(super) view: ArcSwap<ClusterView>,
    pub(super) started: Timestamp,
    phase: AtomicCell<Phase>,
}

impl Health {
    pub fn new(
        settings: Arc<Settings>,
        metrics: Arc<Metrics>,
        dirs: &DataDirs,
        broker: Option<&BrokerHandle>,
    ) -> Arc<Self> {
        let (view, phase) = (ArcSwap::default(), Phase::Starting.into());
        let shards =
            broker.map(|it| Shards { mailboxes: it.shared.mailboxes.clone(), catalog: it.catalog.clone() });
        let started = wall_now().try_into().unwrap_or_default();
        let (disks, missing_dirs) = (dirs.all().iter().map(|dir| dir.disk.clone()).collect(), dirs.missing());
        Arc::new(Self { settings, metrics, disks, missing_dirs, shards, view, started, phase })
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.store(phase);
    }

    /// For how long the shard has had work and made no turn, if that is over `spool.shard.timeout.ms`.
    pub(super) fn stuck_for(&self, shard: usize) -> Option<Duration> {
        let mailbox = self.shards.as_ref()?.mailboxes.of(ShardId(shard as u16));
        let overdue = self.metrics.shards[shard].loop_stats.overdue(Instant::now(), || mailbox.has_mail());
        (overdue >= millis(self.settings.shard_timeout_ms)).then_some(overdue)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        match (0..self.metrics.shards.len()).find_map(|shard| Some((shard, self.stuck_for(shard)?))) {
            None => Ok(()),
            Some((shard, overdue)) => Err(format!(
                "shard {shard} has work, and has made no turn for {:.1} s (spool.shard.timeout.ms)",
                overdue.as_secs_f64()
            )),
        }
    }

    pub(super) fn check_readiness(&self) -> Result<(), String> {
        let view = self.view.load();
        match self.phase.load() {
            Phase::Starting if view.image.index == 0 => Err("the node waits for its cluster".into()),
            Phase::Starting => Err("the node is starting".into()),
            Phase::Stopping => Err("the node is stopping".into()),
            Phase::Serving => self.check().and(self.check_disks()).and(view.check(&self.settings)),
        }
    }

    /// The metadata cannot record that its own disk has failed, so the disks are checked directly.
    fn check_disks(&self) -> Result<(), String> {
        let failed =
            self.disks.iter().find(|disk| self.shards.is_some() && disk.condition() == Condition::Offline);
        failed.map_or(Ok(()), |disk| Err(format!("the data directory {} is offline", disk.dir().display())))
    }
}

impl ClusterView {
    fn check(&self, settings: &Settings) -> Result<(), String> {
        // A broker that is cut off is never told that it is fenced.
        let silence = self.leaderless_since.map(|since| since.elapsed());
        if silence.is_some_and(|silence| silence >= millis(settings.cluster.session_timeout_ms)) {
            return Err("the node has heard no active controller for broker.session.timeout.ms".into());
        }
        if !settings.cluster.is_broker {
            return Ok(());
        }
        let broker = self.image.broker(settings.node_id).filter(|_| self.broker_epoch.is_some());
        let broker = broker.ok_or("the broker is not registered")?;
        if broker.fenced {
            return Err("the broker is fenced".into());
        }
        // A replica without a leader has nobody to catch up with, and one that is being added is not relied on.
        let mut behind = self.image.topics().flat_map(|topic| {
            let partitions = (0..).zip(&topic.partitions).filter(|(index, state)| {
                let is_due = state.leader != NO_LEADER && !state.adding.contains(&broker.id);
                let is_out = is_due && state.replicas.contains(&broker.id) && !state.isr.contains(&broker.id);
                is_out || broker.offline.contains(&(topic.id, *index))
            });
            partitions.map(move |(index, _)| (topic, index))
        });
        let Some((topic, index)) = behind.next() else { return Ok(()) };
        let what =
            if broker.offline.contains(&(topic.id, index)) { "is offline" } else { "has not caught up" };
        let others = match behind.count() {
            0 => String::new(),
            others => format!(", and {others} more are out of sync"),
        };
        Err(format!("the replica {}-{index} {what}{others}", topic.name))
    }
}

/// The control thread's end of [`Health`].
pub struct Watchdog {
    health: Arc<Health>,
    next_check: Instant,
    failed_checks: u32,
}

impl Watchdog {
    pub fn new(health: Arc<Health>) -> Self {
        Self { health, next_check: Instant::now(), failed_checks: 0 }
    }

    /// Returns an event when a shard gets stuck, and when all run again.
    pub fn poll(&mut self) -> Option<Event> {
        let now = Instant::now();
        if now < self.next_check {
            return None;
        }
        self.next_check = now + CHECK_INTERVAL;
        let Err(why) = self.health.check() else {
            if std::mem::take(&mut self.failed_checks) < FAILED_CHECKS {
                return None;
            }
            tracing::info!("all shards run again, and heartbeats resume");
            return Some(Event::Stuck(false));
        };
        self.failed_checks = self.failed_checks.saturating_add(1);
        (self.failed_checks == FAILED_CHECKS).then(|| {
            tracing::error!(
                "{why}; heartbeats stop, so that other brokers take over. If it lasts, restart the node"
            );
            Event::Stuck(true)
        })
    }

    pub fn publish(&self, node: &Node) {
        let (image, controller, broker_epoch) = (node.image(), node.active_controller(), node.broker_epoch());
        let known = self.health.view.load();
        if (known.image.index, known.controller, known.broker_epoch)
            != (image.index, controller, broker_epoch)
        {
            let leaderless_since = (controller.is_none() && !node.is_alone())
                .then(|| known.leaderless_since.unwrap_or_else(Instant::now));
            let view = ClusterView { image: image.clone(), controller, leaderless_since, broker_epoch };
            self.health.view.store(view.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;
    use crate::cluster::metadata::{PartitionState, Record, Registration, Topic};

    /// Broker 1, with these replicas of the topic `t`.
    fn view(partitions: Vec<PartitionState>, change: impl FnOnce(&mut Registration)) -> ClusterView {
        let mut broker = Registration { id: 1, epoch: 1, ..Registration::default() };
        change(&mut broker);
        let topic = Topic { id: Uuid::max(), name: "t".into(), partitions, ..Topic::default() };
        let image =
            Image::from_records(vec![Record::BrokerChanged(broker), Record::TopicCreated(topic)]).into();
        ClusterView { image, controller: Some(1), leaderless_since: None, broker_epoch: Some(1) }
    }

    #[test]
    fn a_broker_is_ready_when_it_is_unfenced_and_in_every_isr_that_it_can_be_in() {
        let (settings, _) = crate::config::load(None, &[]).unwrap();
        let why = |view: ClusterView| view.check(&settings).err().unwrap_or_default();
        let state = |isr: &[i32]| PartitionState::new(vec![1, 2], isr.to_vec());
        let excused = vec![
            state(&[2, 1]),
            state(&[]),
            PartitionState { adding: vec![1], ..state(&[2]) },
            PartitionState::new(vec![2, 3], vec![2]),
        ];
        let ready = || view(excused.clone(), |_| {});
        assert_eq!(why(ready()), "");
        assert_eq!(why(ClusterView { leaderless_since: Some(Instant::now()), ..ready() }), "");
        let long_ago = Instant::now().checked_sub(Duration::from_secs(10));
        assert!(why(ClusterView { leaderless_since: long_ago, ..ready() }).contains("no active controller"));
        assert_eq!(why(ClusterView { broker_epoch: None, ..ready() }), "the broker is not registered");
        assert_eq!(why(view(Vec::new(), |broker| broker.fenced = true)), "the broker is fenced");
        let offline = view(excused.clone(), |broker| broker.offline = [(Uuid::max(), 1)].into());
        assert_eq!(why(offline), "the replica t-1 is offline");
        let behind = view(vec![state(&[1]), state(&[2]), state(&[2])], |_| {});
        assert_eq!(why(behind), "the replica t-1 has not caught up, and 1 more are out of sync");
    }
}
