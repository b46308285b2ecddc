//! A machine: its disk, and the process that runs a node on it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use uuid::Uuid;

use super::replicas::{Log, Replica};
use super::transactions::{App, Errand};
use super::{Due, Outcome, World};
use crate::cluster::controller::Candidate;
use crate::cluster::membership::{Effect, Event, Millis, Node, Start};
use crate::cluster::metadata::LogPoint;
use crate::cluster::metadata::{Address, Image, PartitionId, Profile};
use crate::cluster::raft::{LogId, Store, Write};
use crate::config::Settings;

#[derive(Default)]
pub struct Disk {
    frames: Vec<Vec<u8>>,
    pub logs: BTreeMap<PartitionId, Log>,
    /// Replicas that it is to report as lost, until it has made their logs again.
    pub lost: BTreeSet<PartitionId>,
    /// `None` on a new disk.
    pub lineage: Option<Vec<Uuid>>,
    /// The processes of which it has all that was synced.
    synced_lineage: Vec<Uuid>,
    /// Replicas that it is to report as older copies, in the same way.
    pub short: BTreeMap<PartitionId, Option<LogPoint>>,
}

pub struct Machine {
    pub settings: Arc<Settings>,
    pub disk: Disk,
    pub process: Option<Process>,
    pub restart_at: Millis,
    /// Its metadata log cannot be written until then.
    pub full_until: Millis,
    /// No write of that log ends until then.
    pub hung_until: Millis,
}

pub struct Process {
    pub incarnation: Uuid,
    pub node: Node,
    pub frozen_until: Millis,
    pub replicas: BTreeMap<PartitionId, Replica>,
    /// The image and the broker epoch that its replicas go by.
    pub hosted: (Arc<Image>, Option<i64>),
    /// `None` is a reload.
    pub chores: VecDeque<Option<Write>>,
    pub app: App,
    pub errands: BTreeMap<u64, Errand>,
    has_write_failed: bool,
    has_recovered: bool,
    seen: (u64, Option<i64>),
    wake_at: Millis,
}

impl Machine {
    pub fn new(settings: &[String]) -> Self {
        let settings = Arc::new(crate::config::load(None, settings).expect("the settings are valid").0);
        Self { settings, disk: Disk::default(), process: None, restart_at: 0, full_until: 0, hung_until: 0 }
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("it is running")
    }

    fn load(&self) -> Result<Store, String> {
        let mut store = Store::default();
        self.disk.frames.iter().try_for_each(|frame| store.replay(frame)).map(|()| store)
    }
}

fn address(machine: usize, port: u16) -> Address {
    Address { listener: port.to_string(), host: machine.to_string(), port }
}

impl World {
    pub(super) fn start(&mut self, at: usize) -> Outcome {
        self.trace(|| format!("start {at}"));
        let [incarnation, cluster_id, directory_id] = [(); 3].map(|()| Uuid::from_u128(self.new_id().into()));
        let (raft_id, machine) = (1 + self.random.below(1 << 30) as u64, &mut self.machines[at]);
        let mut store = machine.load()?;
        if store.id().is_none() {
            machine.disk.frames.push(store.start(LogId { raft_id, directory_id }));
        }
        let settings = machine.settings.clone();
        let start = Start {
            address: settings.cluster.is_controller.then(|| address(at, 9093)),
            settings,
            incarnation,
            cluster_id,
        };
        machine.process = Some(Process {
            incarnation,
            node: Node::new(start, store, self.now),
            frozen_until: 0,
            replicas: BTreeMap::new(),
            hosted: Default::default(),
            chores: VecDeque::new(),
            app: App::default(),
            errands: BTreeMap::new(),
            has_write_failed: false,
            has_recovered: false,
            seen: (0, None),
            wake_at: 0,
        });
        self.schedule(at, 0, Due::Pulse);
        self.advance(at)
    }

    /// The write in flight may have reached the disk.
    pub(super) fn end(&mut self, at: usize, is_noticed: bool) {
        if self.random.one_in(2) {
            self.do_chore(at);
        }
        self.machines[at].process = None;
        self.machines[at].restart_at =
            self.now + [20, 500, 4000].map(|most| self.within(most))[self.random.below(3)];
        self.close_links_of(at, is_noticed);
    }

    pub(super) fn carry_out(&mut self, at: usize, due: Due) -> Outcome {
        match due {
            Due::Wake if self.machines[at].process().wake_at > self.now => Ok(()),
            Due::Wake => self.advance(at),
            Due::Event(event) => self.handle(at, event),
            Due::Disk if self.machines[at].hung_until > self.now => {
                self.schedule(at, self.machines[at].hung_until - self.now, Due::Disk);
                Ok(())
            }
            Due::Disk => {
                let event = self.do_chore(at).transpose()?;
                event.map_or(Ok(()), |event| self.handle(at, event))
            }
            Due::Host => self.host(at),
            Due::Pulse => self.pulse(at),
            Due::Traffic(traffic) => self.take_traffic(at, traffic),
        }
    }

    pub(super) fn handle(&mut self, at: usize, event: Event) -> Outcome {
        self.machines[at].process().node.handle(event, self.now);
        self.advance(at)
    }

    fn do_chore(&mut self, at: usize) -> Option<Result<Event, String>> {
        let machine = &mut self.machines[at];
        let (process, is_full) = (machine.process.as_mut()?, machine.full_until > self.now);
        Some(match process.chores.pop_front()? {
            None => {
                process.has_write_failed = false;
                machine.load().map(|store| Event::Loaded(store.into()))
            }
            Some(_) if process.has_write_failed => return None,
            Some(_) if is_full => {
                process.has_write_failed = true;
                Ok(Event::WriteFailed)
            }
            Some(Write { number, frames, replaces_all }) => {
                machine.disk.frames.retain(|_| !replaces_all);
                machine.disk.frames.extend(frames);
                Ok(Event::Written(number))
            }
        })
    }

    fn add_chore(&mut self, at: usize, chore: Option<Write>) {
        self.machines[at].process().chores.push_back(chore);
        let delay =
            if self.network.odds > 0 && self.random.one_in(30) { self.within(1500) } else { self.within(8) };
        self.schedule(at, delay, Due::Disk);
    }

    fn advance(&mut self, at: usize) -> Outcome {
        for effect in self.machines[at].process().node.advance(self.now) {
            match effect {
                Effect::Send(route, envelope) => self.send(at, route, *envelope),
                Effect::Probe(incarnation, address) => self.probe(at, incarnation, &address),
                Effect::Write(write) => self.add_chore(at, Some(write)),
                Effect::Reload => self.add_chore(at, None),
                Effect::Answer(..) | Effect::Close(_) => {}
                Effect::Exit(why) => return Err(why),
            }
        }
        let (now, is_broker) = (self.now, self.machines[at].settings.cluster.is_broker);
        let process = self.machines[at].process();
        let state = (process.node.image().index, process.node.broker_epoch());
        let news =
            (std::mem::replace(&mut process.seen, state) != state).then(|| process.node.image().clone());
        let wake_at =
            process.node.next_wake().filter(|at| std::mem::replace(&mut process.wake_at, *at) != *at);
        let must_recover =
            is_broker && process.node.is_caught_up() && !std::mem::replace(&mut process.has_recovered, true);
        let has_left = process.node.has_left();
        if let Some(wake_at) = wake_at {
            self.schedule(at, (wake_at - now).max(0), Due::Wake);
        }
        if let Some(image) = news {
            if self.history.see_image(&image)? {
                self.trace(|| format!("node {at} commits {}", describe(&image)));
            }
            let delay = if self.network.odds > 0 && self.random.one_in(8) {
                self.within(700)
            } else {
                self.within(5)
            };
            self.schedule(at, delay, Due::Host);
        }
        if must_recover {
            self.register(at);
        }
        if has_left {
            self.trace(|| format!("node {at} has left"));
            self.machines[at].disk.logs.values_mut().for_each(Log::sync);
            self.end(at, true);
        }
        Ok(())
    }

    fn register(&mut self, at: usize) {
        let Machine { disk, process: Some(process), .. } = &mut self.machines[at] else { return };
        let mut lost = BTreeSet::new();
        if disk.lineage.is_none() {
            let all = process.node.image().topics().flat_map(|topic| topic.each_partition());
            lost.extend(all.filter(|(_, state)| state.replicas.contains(&(at as i32))).map(|(id, _)| id));
        }
        disk.lost.extend(lost);
        let lineage = disk.lineage.get_or_insert_default();
        lineage.push(process.incarnation);
        disk.synced_lineage.push(process.incarnation);
        let profile =
            Profile { incarnation: process.incarnation, rack: None, addresses: vec![address(at, 9092)] };
        let candidate = Candidate {
            profile,
            lineage: lineage.clone(),
            synced_lineage: disk.synced_lineage.clone(),
            unsynced_topics: process
                .node
                .image()
                .topics()
                .map(|topic| topic.id)
                .filter(|_| !self.plan.syncs)
                .collect(),
            lost: disk.lost.clone(),
            short: disk.short.clone().into_iter().collect(),
            ..Candidate::default()
        };
        let delay = self.within(100);
        self.schedule(at, delay, Due::Event(Event::Register(candidate.into())));
    }
}

fn describe(image: &Image) -> String {
    let members: Vec<_> = image.members().map(|member| (member.node_id, member.suffrage)).collect();
    let brokers: Vec<_> = image.brokers().map(|broker| (broker.id, broker.epoch, broker.fenced)).collect();
    let partitions: Vec<_> = image
        .topics()
        .flat_map(|topic| &topic.partitions)
        .map(|state| format!("\n         {state:?}"))
        .collect();
    format!("{}: {members:?} {brokers:?}{}", image.index, partitions.concat())
}
