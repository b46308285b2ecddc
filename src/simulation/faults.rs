//! The course of a run: a cluster is founded, suffers faults, and must recover.
//!
//! Any number of nodes may crash, freeze or be cut off. A fault that destroys records strikes one node, and
//! only a cluster that has healed from the last: `min.insync.replicas=2` promises no more than that.

use super::machine::{Disk, Machine};
use super::replicas::Log;
use super::{Outcome, PARTITIONS, TOPIC, World};
use crate::cluster::controller::{Change, Move, NewTopic};
use crate::cluster::membership::{Event, Millis, Request};
use crate::cluster::metadata::Suffrage;
use crate::protocol::Random;
use Fault::*;

/// The roles of each node. The first is the most common.
const LAYOUTS: [&[&str]; 6] = [
    &[BOTH; 3],
    &[BOTH; 3],
    &[BOTH; 3],
    &[BOTH, BOTH, BOTH, "broker"],
    &[BOTH, "broker", "broker"],
    &["controller", BOTH, BOTH, "broker", "broker"],
];
const BOTH: &str = "broker,controller";

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    KillAll,
    PowerCut,
    PowerCutAfterSync,
    PowerCutAll,
    OlderCopy,
    Wipe,
    Freeze,
    Stop,
    Isolate,
    CutOneWay,
    BadNetwork,
    ResetLinks,
    FullDisk,
    HungDisk,
    Administer,
    Heal,
}

/// One that is not allowed at the time heals the network instead.
#[rustfmt::skip]
const FAULTS: &[Fault] = &[
    Kill, Kill, Kill, KillAll, PowerCut, PowerCut, PowerCut, PowerCutAfterSync, Wipe, Wipe, Freeze, Stop, Isolate,
    CutOneWay, BadNetwork, BadNetwork, ResetLinks, FullDisk, HungDisk, Administer, Administer, Heal,
    PowerCutAll, OlderCopy,
];

pub struct Plan {
    pub min_insync_replicas: i32,
    /// `spool.sync` is `acks-all`.
    pub syncs: bool,
    pub is_producing: bool,
    controllers: usize,
    /// An operator gives and takes votes. No disk is wiped then, since two voters survive no failure.
    changes_votes: bool,
    /// The node that has lost records since the cluster was last whole.
    wounded: Option<usize>,
    /// Since then a node has come under doubt, though it has lost nothing.
    is_doubted: bool,
}

impl Plan {
    pub fn draw(random: &mut Random) -> (Self, Vec<Machine>) {
        let layout = LAYOUTS[random.below(LAYOUTS.len())];
        let controllers = layout.iter().filter(|roles| roles.contains("controller")).count();
        let voters: Vec<_> = (0..controllers).map(|id| format!("{id}@{id}:9093")).collect();
        let shared = [
            format!("controller.quorum.voters={}", voters.join(",")),
            format!(
                "metadata.log.max.record.bytes.between.snapshots={}",
                [500, 5000, 1 << 20][random.below(3)]
            ),
            format!("broker.session.timeout.ms={}", [1200, 3000][random.below(2)]),
            format!("replica.lag.time.max.ms={}", [600, 2000][random.below(2)]),
            "controller.listener.names=CONTROLLER".into(),
            "broker.heartbeat.interval.ms=300".into(),
            "leader.imbalance.check.interval.seconds=3".into(),
        ];
        let machines = layout.iter().enumerate().map(|(id, roles)| {
            let listeners =
                roles.replace("broker", "PLAINTEXT://:9092").replace("controller", "CONTROLLER://:9093");
            let own =
                [format!("node.id={id}"), format!("process.roles={roles}"), format!("listeners={listeners}")];
            Machine::new(&[&shared[..], &own].concat())
        });
        let (min_insync_replicas, changes_votes) = (if random.one_in(4) { 1 } else { 2 }, random.one_in(5));
        let plan = Self {
            syncs: !random.one_in(3),
            min_insync_replicas,
            is_producing: true,
            controllers,
            changes_votes,
            wounded: None,
            is_doubted: false,
        };
        (plan, machines.collect())
    }
}

impl World {
    pub(super) fn restart_those_due(&mut self) -> Outcome {
        for at in 0..self.machines.len() {
            if self.machines[at].process.is_none() && self.machines[at].restart_at <= self.now {
                self.start(at)?;
            }
        }
        Ok(())
    }

    fn brokers(&self) -> Vec<i32> {
        (0..)
            .zip(&self.machines)
            .filter(|(_, machine)| machine.settings.cluster.is_broker)
            .map(|(id, _)| id)
            .collect()
    }

    fn ask(&mut self, at: usize, request: Request) -> Outcome {
        self.trace(|| format!("ask {at} {request:?}"));
        let number = self.new_id();
        if self.machines[at].process.is_some() {
            self.handle(at, Event::Ask(number, request))
        } else {
            Ok(())
        }
    }

    fn change(&mut self, at: usize, change: Change) -> Outcome {
        self.ask(at, Request::Change { change, validate_only: false })
    }

    /// The founding is not spared crashes or a bad network either.
    pub(super) fn found(&mut self) -> Outcome {
        self.network.odds = [0, 10][self.random.below(2)];
        for _ in 0..self.random.below(4) {
            let (at, pause) = (self.random.below(self.machines.len()), self.within(400));
            self.restart_those_due().and_then(|()| self.run_for(pause))?;
            self.end(at, true);
        }
        self.network.odds = 0;
        self.run_until("every broker is registered", |world| world.is_whole())?;
        let overrides = vec![("min.insync.replicas".into(), Some(self.plan.min_insync_replicas.to_string()))];
        let topic = NewTopic {
            partitions: PARTITIONS.len() as i32,
            replication_factor: 3,
            overrides,
            ..NewTopic::named("t".into(), TOPIC)
        };
        for _ in 0..20 {
            self.change(0, Change::CreateTopics(vec![topic.clone()])).and_then(|()| self.run_for(200))?;
            if self.image().topic_by_id(TOPIC).is_some() {
                return Ok(());
            }
        }
        Err("the topic is never created".into())
    }

    /// Whether every node runs, has stored the latest image, and has its place in the quorum and in each ISR.
    fn is_whole(&self) -> bool {
        let image = self.image();
        let is_level = |(id, machine): (i32, &Machine)| {
            machine.process.as_ref().is_some_and(|process| {
                let is_registered =
                    process.hosted.1.is_some() && image.broker(id).is_some_and(|broker| !broker.fenced);
                let is_stored =
                    process.chores.is_empty() && machine.full_until.max(machine.hung_until) <= self.now;
                process.node.image().index == image.index
                    && is_stored
                    && (is_registered || !machine.settings.cluster.is_broker)
            })
        };
        let mut partitions = image.topics().flat_map(|topic| &topic.partitions);
        (0..).zip(&self.machines).all(is_level)
            && image.members().count() == self.machines.len()
            && (self.plan.changes_votes || image.voters().count() == self.plan.controllers)
            && partitions.all(|state| state.isr.len() == state.replicas.len() && !state.is_moving())
    }

    pub(super) fn inflict_faults(&mut self, duration: Millis) -> Outcome {
        let (end, longest_pause) = (self.now + duration, [300, 1000, 2500][self.random.below(3)]);
        while self.now < end {
            if self.is_whole() {
                (self.plan.wounded, self.plan.is_doubted) = (None, false);
            }
            self.inflict_one()?;
            // Faults that follow each other closely catch a failover halfway.
            let pause = if self.random.one_in(3) { self.within(40) } else { self.within(longest_pause) };
            for slice in [pause / 2, pause - pause / 2] {
                self.run_for(slice).and_then(|()| self.restart_those_due())?;
            }
        }
        Ok(())
    }

    fn inflict_one(&mut self) -> Outcome {
        let (count, image) = (self.machines.len(), self.image());
        let (partition, other, anyone) =
            (self.random.below(PARTITIONS.len()), self.random.below(count), self.random.below(count));
        let leader =
            image.partition(PARTITIONS[partition]).and_then(|state| usize::try_from(state.leader).ok());
        let at = leader.filter(|_| self.random.one_in(2)).unwrap_or(anyone);
        let may_wound = self.plan.min_insync_replicas > 1
            && !self.plan.is_doubted
            && (self.plan.wounded == Some(at) || self.is_whole());
        let is_running = self.machines[at].process.is_some();
        let may_wipe = may_wound
            && self.plan.wounded.is_none()
            && !self.plan.changes_votes
            && (self.plan.controllers > 1 || at > 0);
        let fault = FAULTS[self.random.below(FAULTS.len())];
        match fault {
            Kill if is_running => self.end(at, true),
            KillAll if self.random.one_in(2) => (0..count).for_each(|at| self.end(at, true)),
            PowerCut if may_wound => self.cut_power(at),
            PowerCutAll if self.plan.syncs && self.random.one_in(2) => {
                let wounded = self.plan.wounded;
                (0..count).for_each(|at| self.cut_power(at));
                self.plan.wounded = wounded;
            }
            OlderCopy if may_wound => {
                self.end(at, true);
                let disk = &mut self.machines[at].disk;
                for (id, log) in &mut disk.logs {
                    let had = log.roll_back(self.random.below(log.batches.len() + 1));
                    let known = disk.short.entry(*id).or_default();
                    *known = had.max(*known);
                }
                self.plan.wounded = Some(at);
            }
            Wipe if may_wipe => {
                self.cut_power(at);
                self.machines[at].disk = Disk::default();
            }
            PowerCutAfterSync if self.plan.wounded.is_none() => {
                self.machines[at].disk.logs.values_mut().for_each(Log::sync);
                self.cut_power(at);
                (self.plan.wounded, self.plan.is_doubted) = (None, true);
            }
            Freeze if is_running => self.machines[at].process().frozen_until = self.now + self.within(4000),
            Stop if is_running => self.handle(at, Event::Leave)?,
            Isolate => self.network.cuts.extend((0..count).flat_map(|other| [(at, other), (other, at)])),
            CutOneWay => _ = self.network.cuts.insert((at, other)),
            BadNetwork => self.network.odds = [5, 15, 50][self.random.below(3)],
            ResetLinks => self.close_links_of(at, true),
            FullDisk if self.random.one_in(2) => self.machines[at].full_until = self.now + self.within(3000),
            HungDisk if self.random.one_in(2) => self.machines[at].hung_until = self.now + self.within(8000),
            Administer => return self.administer(anyone, partition as i32, other),
            _ => {
                self.heal();
                return Ok(());
            }
        }
        self.trace(|| format!("{fault:?} {at} {other}"));
        Ok(())
    }

    fn heal(&mut self) {
        self.trace(|| "the network heals".into());
        self.network.cuts.clear();
        self.network.odds = 0;
    }

    fn cut_power(&mut self, at: usize) {
        self.end(at, false);
        let disk = &mut self.machines[at].disk;
        disk.lineage.iter_mut().for_each(Vec::clear);
        for log in disk.logs.values_mut() {
            log.batches.truncate(log.synced + self.random.below(log.batches.len() - log.synced + 1));
            log.sync();
        }
        self.plan.wounded = Some(at);
    }

    fn administer(&mut self, at: usize, index: i32, other: usize) -> Outcome {
        let (image, mut replicas) = (self.image(), self.brokers());
        if let Some(member) = image.member_of_node(other as i32).filter(|_| self.plan.changes_votes) {
            let votes = member.suffrage != Suffrage::Voter;
            return self.ask(
                at,
                Request::SetVote { node_id: member.node_id, directory_id: member.directory_id, votes },
            );
        }
        if self.random.one_in(4) || image.partition((TOPIC, index)).is_some_and(|state| state.is_moving()) {
            return self
                .change(at, Change::ElectLeaders { unclean: false, partitions: vec![("t".into(), index)] });
        }
        let turn = other % replicas.len();
        replicas.rotate_left(turn);
        replicas.truncate(3);
        let moves = vec![Move { topic: "t".into(), index, replicas: Some(replicas) }];
        self.change(at, Change::Reassign { moves, may_change_factor: false })
    }

    pub(super) fn recover(&mut self) -> Outcome {
        self.trace(|| "the faults stop".into());
        self.heal();
        let before = PARTITIONS.map(|id| self.history.acknowledged_in(id));
        let takes_writes = |world: &mut Self| {
            PARTITIONS.iter().zip(before).all(|(id, before)| world.history.acknowledged_in(*id) > before)
        };
        self.run_until("every partition takes writes", takes_writes)?;
        self.plan.is_producing = false;
        self.run_until("the cluster is whole, its replicas alike, and no transaction open", |world| {
            world.is_whole() && world.are_replicas_alike()
        })?;
        let image = self.image();
        for id in PARTITIONS {
            let state = image.partition(id).expect("it was created");
            self.history.see_log(
                id,
                i32::MAX,
                &self.machines[state.leader as usize].disk.logs[&id].batches,
            )?;
        }
        Ok(())
    }

    fn are_replicas_alike(&self) -> bool {
        PARTITIONS.iter().all(|id| {
            let holders = self.machines.iter().filter_map(|machine| {
                machine.process.as_ref()?.replicas.get(id).zip(machine.disk.logs.get(id))
            });
            let logs: Vec<_> = holders
                .map(|(replica, log)| {
                    (replica.ledger.stable_offset(replica.state.high_watermark()) as usize, &log.batches)
                })
                .collect();
            logs.len() == 3
                && logs.iter().all(|(stable, batches)| *stable == batches.len() && *batches == logs[0].1)
        })
    }
}
