//! The operator of a run's cluster, who takes the steps that faults are made of and waits for the cluster to heal.

use std::path::PathBuf;
use std::rc::Rc;

use super::checks::{Rule, broken, eventually};
use super::clients::{Client, Placement};
use super::faults;
use super::history::{Partition, Topic};
use super::host::Host;
use super::io::{note, now, thread};
use super::plan::{NodeId, pick, up_to};
use super::world::World;
use crate::protocol::ErrorCode;
use crate::protocol::extension::{Cause, OutageReport};

/// A segment that a fault has damaged.
pub struct DamagedFile {
    pub node: NodeId,
    pub path: PathBuf,
    /// Its bytes up to the end of the batch with the flipped bit, or `None` if it was deleted.
    pub bad_start: Option<Vec<u8>>,
}

pub struct Operator {
    pub world: Rc<World>,
    pub client: Client,
    damage: Vec<DamagedFile>,
    /// A reassignment has asked for fewer replicas, so the operator has to ask for them again.
    owes_replicas: bool,
}

/// The failure of one attempt, for [`eventually`].
pub fn failed(what: &str) -> impl Fn(ErrorCode) -> String {
    move |code| format!("{what} gets {code:?}")
}

impl Operator {
    pub fn new(world: &Rc<World>) -> Self {
        Self { world: world.clone(), client: Client::new(world), damage: Vec::new(), owes_replicas: false }
    }

    /// Reads from that node count for nothing until the repair, since a fetch sends records unchecked.
    pub fn note_damage(&mut self, file: DamagedFile) {
        self.world.history().damaged_nodes.insert(file.node);
        self.damage.push(file);
    }

    /// Ends every timed fault, and waits until all nodes serve and all replicas are intact and in sync. Only then may
    /// a fault destroy a copy. Returns every partition but those of topics that come and go.
    pub fn await_whole(&mut self) -> Vec<Placement> {
        self.world.heal();
        let damage = std::mem::take(&mut self.damage);
        let check_repaired = || damage.iter().try_for_each(|file| self.check_repaired(file));
        // It may take a pass of the scrub, and the loads would only make that slow to simulate.
        self.world.with_loads_paused(|| eventually(Rule::DamageIsRepaired, check_repaired));
        let placements = eventually(Rule::ServesAgain, || self.check_whole());
        self.world.history().damaged_nodes.clear();
        self.world.note_whole();
        note("finds the cluster whole");
        placements
    }

    fn check_repaired(&self, DamagedFile { node, path, bad_start }: &DamagedFile) -> Result<(), String> {
        let is_repaired = match (self.world.host(*node).drive.read(path), bad_start) {
            (Some(bytes), Some(bad_start)) => !bytes.starts_with(bad_start),
            (Some(bytes), None) => !bytes.is_empty(),
            (None, Some(_)) => true,
            // A reassignment has removed the whole folder. A replica that the node should have is left to `check_whole`.
            (None, None) => path.parent().is_some_and(|folder| !self.world.host(*node).drive.exists(folder)),
        };
        is_repaired.then_some(()).ok_or_else(|| format!("{} on node {node} stays damaged", path.display()))
    }

    fn check_whole(&mut self) -> Result<Vec<Placement>, String> {
        if let Some(host) = self.world.hosts().iter().find(|host| !host.is_healthy()) {
            return Err(format!("{} is not ready", host.name));
        }
        let mut placements = Vec::new();
        for broker in self.world.brokers() {
            placements = self.client.metadata(broker).map_err(failed("Metadata"))?;
            let is_unknown =
                |partition: &Partition| !placements.iter().any(|placement| placement.is_of(*partition));
            if let Some(partition) = self.world.partitions_of(&[Topic::Plain]).into_iter().find(is_unknown) {
                return Err(format!("node {broker} does not know {partition}"));
            }
            placements.iter().try_for_each(|placement| self.check_replicas(placement))?;
        }
        let report = self.client.cluster_report().map_err(failed("DescribeCluster"))?;
        if let Some(damage) = report.damage.first() {
            return Err(format!(
                "{}-{} is damaged on node {}",
                damage.topic, damage.partition, damage.broker
            ));
        }
        let quorum = self.client.quorum().map_err(failed("DescribeQuorum"))?;
        let votes = |id| {
            quorum.current_voters.iter().any(|voter| voter.replica_id.0 == id && voter.log_end_offset > 0)
        };
        if let Some(host) = self.world.hosts().iter().find(|host| host.is_controller() && !votes(host.id)) {
            return Err(format!("{} does not vote", host.name));
        }
        placements.retain(|placement| placement.topic != Topic::Fresh.name());
        Ok(placements)
    }

    fn check_replicas(&mut self, placement: &Placement) -> Result<(), String> {
        let (brokers, count) = (self.world.brokers(), placement.replicas.len());
        let wanted = if placement.has_default_replicas() { brokers.len().min(3) } else { count };
        if count < wanted && self.owes_replicas {
            let mut target = placement.clone();
            target
                .replicas
                .extend(brokers.iter().filter(|id| !placement.replicas.contains(id)).take(wanted - count));
            self.client.reassign(&[target]).map_err(failed("a reassignment"))?;
        }
        let is_whole = placement.leader.is_some() && placement.isr.len() == count && count == wanted;
        is_whole.then_some(()).ok_or_else(|| format!("{placement:?} is not whole"))
    }

    /// The nodes whose whole disk a fault may destroy: not the only voter, and not a partition's only replica.
    pub fn expendable(&self, placements: &[Placement]) -> Vec<NodeId> {
        let is_sole_voter = |host: &Host| host.is_controller() && self.world.plan.controller_count() == 1;
        let is_sole_replica =
            |host: &Host| placements.iter().any(|placement| placement.replicas == [host.id]);
        let hosts = self.world.hosts().iter();
        hosts.filter(|host| !is_sole_voter(host) && !is_sole_replica(host)).map(|host| host.id).collect()
    }

    /// Moves every replica but a sole one off the broker, which may be down.
    pub fn drain(&mut self, broker: NodeId) {
        note(format!("drains node {broker}"));
        self.owes_replicas = true;
        eventually(Rule::ServesAgain, || {
            let mut targets = self.client.metadata(self.client.any_broker()).map_err(failed("Metadata"))?;
            targets
                .retain(|placement| placement.has_default_replicas() && placement.replicas.contains(&broker));
            targets.iter_mut().for_each(|placement| placement.replicas.retain(|id| *id != broker));
            let Some(first) = targets.first() else { return Ok(()) };
            self.client.reassign(&targets).map_err(failed("a reassignment"))?;
            Err(format!("{first:?} keeps node {broker}"))
        });
    }

    /// Gives each partition these replicas, and waits until every broker knows that the first of them leads.
    pub fn lead_with_first(&mut self, targets: &[Placement]) {
        let mut has_asked = false;
        eventually(Rule::ServesAgain, || {
            if has_asked && self.check_leaders(targets).is_ok() {
                return Ok(());
            }
            has_asked = true;
            self.client.reassign(targets).map_err(failed("a reassignment"))?;
            self.client.elect_preferred_leaders().map_err(failed("an election"))?;
            self.check_leaders(targets)
        });
        self.client.forget();
    }

    fn check_leaders(&mut self, targets: &[Placement]) -> Result<(), String> {
        for broker in self.world.brokers() {
            let placements = self.client.metadata(broker).map_err(failed("Metadata"))?;
            for target in targets {
                let found =
                    placements.iter().find(|it| (it.topic_id, it.index) == (target.topic_id, target.index));
                if found.is_none_or(|found| found.leader != Some(target.replicas[0])) {
                    return Err(format!("node {} does not lead {found:?}", target.replicas[0]));
                }
            }
        }
        Ok(())
    }

    pub fn await_leader(&mut self, partition: Partition, node: NodeId) {
        eventually(Rule::ServesAgain, || {
            self.client.forget();
            let (leader, _) = self.client.leader(partition).map_err(failed("Metadata"))?;
            (leader == node).then_some(()).ok_or_else(|| format!("node {node} does not lead {partition}"))
        });
    }

    /// Makes [`Topic::Scratch`], and waits until every broker knows that the first of its replicas leads it.
    pub fn create_scratch(&mut self, replicas: &[NodeId]) -> Partition {
        let partition = self.client.create_topic_on(Topic::Scratch, replicas);
        let placement = eventually(Rule::ServesAgain, || self.client.placement(partition));
        self.lead_with_first(&[Placement { replicas: replicas.to_vec(), ..placement }]);
        eventually(Rule::ServesAgain, || self.check_whole());
        partition
    }

    pub fn delete_scratch(&mut self, partition: Partition) {
        self.client.delete_topic(partition.topic_id);
        self.client.await_absence(partition);
    }

    /// Waits until `spool cluster status` would name the partition as offline for this cause.
    pub fn await_outage(&mut self, partition: Partition, cause: Cause) {
        let is_it = |outage: &OutageReport| outage.topic == partition.topic.name() && outage.cause == cause;
        eventually(Rule::LossNeedsACommand, || {
            let report = self.client.cluster_report().map_err(failed("DescribeCluster"))?;
            let is_named = report.outages.iter().flatten().any(is_it);
            is_named
                .then_some(())
                .ok_or_else(|| format!("{partition} is not named as offline for the right cause"))
        });
    }

    /// As `spool cluster accept-loss`. From now until the cluster is whole, the topic has no promise.
    pub fn accept_loss(&mut self, partition: Partition, keep: Option<NodeId>) {
        note(format!("accepts the loss in {partition}"));
        self.world.permit_loss_of(partition.topic);
        eventually(Rule::ServesAgain, || match self.client.accept_loss(partition, keep) {
            Ok(()) | Err(ErrorCode::ElectionNotNeeded) => Ok(()),
            Err(code) => Err(failed("accept-loss")(code)),
        });
    }

    /// Inflicts the plan's faults in order.
    pub fn inflict_faults(&mut self) {
        let world = self.world.clone();
        for fault in &world.plan.faults {
            thread::sleep(up_to(world.plan.fault_pause_ms));
            note(format!("FAULT: {}", fault.name));
            if (fault.inflict)(self).is_some() {
                world.cover(fault.name);
            }
        }
    }

    /// Starts the nodes, all at once or one by one, and waits for their cluster.
    pub fn found_cluster(&mut self) {
        let (world, began, most_ms) = (self.world.clone(), now(), pick(&[0, 0, 300]));
        let is_upgraded = world.plan.faults.iter().any(|fault| fault.name == faults::UPGRADE.name);
        let first = world.host(1);
        first.set("spool.feature.level", is_upgraded.then_some("1"));
        world.hosts().iter().for_each(|host| host.start_in(up_to(most_ms)));
        world.hosts().iter().for_each(|host| host.await_ready(Rule::ServesAgain));
        if !first.has_logged("founding a new", began) {
            broken(Rule::ClustersStayApart, "the founding of the cluster is not logged".to_owned());
        }
        if is_upgraded {
            first.set("spool.feature.level", None);
            first.stop_somehow();
            first.start();
            eventually(Rule::ServesAgain, || {
                let level = self.client.cluster_report().map_err(failed("DescribeCluster"))?.feature_level;
                (level > 1).then_some(()).ok_or_else(|| "the feature level does not rise".to_owned())
            });
        }
    }
}
