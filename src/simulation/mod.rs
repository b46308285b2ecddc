//! A whole cluster on virtual time: the production quorum, controller, replicas and transaction coordinator,
//! over a network and disks that fail.
//!
//! Only the logs of partitions, which are lists here, and the I/O are stand-ins.
//!
//! `SPOOL_SEEDS=5..6 cargo test --lib simulation::holds` replays a seed, and `SPOOL_TRACE=1` tells its story.

mod faults;
mod history;
mod machine;
mod network;
mod replicas;
mod transactions;

use std::collections::BTreeMap;
use std::sync::Arc;

use uuid::Uuid;

use crate::cluster::membership::{Event, Millis};
use crate::cluster::metadata::{Image, PartitionId};
use crate::protocol::Random;
use history::History;
use machine::Machine;
use network::Network;
use replicas::Traffic;
use transactions::{Payload, Verdicts};

const FAULTS_MS: Millis = 12_000;
/// How long the cluster has to start, and to recover.
const PATIENCE_MS: Millis = 60_000;
const TOPIC: Uuid = Uuid::from_u128(1);
const PARTITIONS: [PartitionId; 2] = [(TOPIC, 0), (TOPIC, 1)];

/// Mistakes that are made on purpose, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mistake {
    TruncateByWatermark,
    AcknowledgeEarly,
    WriteUnvouched,
    MarkBeforeTheDecisionIsCommitted,
}

/// What a process can be due to do.
enum Due {
    Wake,
    Event(Event),
    /// The oldest of its chores for the metadata log is done.
    Disk,
    /// Its replicas take the roles of its latest image.
    Host,
    Pulse,
    Traffic(Traffic),
}

struct World {
    random: Random,
    mistake: Option<Mistake>,
    is_traced: bool,
    now: Millis,
    /// Each for a machine's process, by its incarnation.
    agenda: BTreeMap<(Millis, u64), (usize, Uuid, Due)>,
    ids_made: u64,
    /// A node's id is its place here.
    machines: Vec<Machine>,
    network: Network,
    history: History,
    /// By the value of their batch.
    payloads: BTreeMap<u64, Payload>,
    verdicts: Verdicts,
    plan: faults::Plan,
}

type Outcome = Result<(), String>;

impl World {
    fn new(seed: u64, mistake: Option<Mistake>) -> Self {
        let mut random = Random(seed);
        let (plan, machines) = faults::Plan::draw(&mut random);
        let (agenda, network, history, payloads, verdicts) = Default::default();
        let is_traced = std::env::var_os("SPOOL_TRACE").is_some();
        Self {
            random,
            mistake,
            is_traced,
            now: 0,
            agenda,
            ids_made: 1,
            machines,
            network,
            history,
            payloads,
            verdicts,
            plan,
        }
    }

    fn new_id(&mut self) -> u64 {
        self.ids_made += 1;
        self.ids_made
    }

    fn within(&mut self, most: Millis) -> Millis {
        self.random.below(most as usize + 1) as Millis
    }

    fn trace(&self, line: impl FnOnce() -> String) {
        if self.is_traced {
            eprintln!("{:>6} {}", self.now, line());
        }
    }

    /// For the process that the machine has now, if it has one.
    fn schedule(&mut self, machine: usize, delay: Millis, due: Due) {
        let order = self.new_id();
        if let Some(process) = &self.machines[machine].process {
            self.agenda.insert((self.now + delay, order), (machine, process.incarnation, due));
        }
    }

    /// The latest that any node has committed.
    fn image(&self) -> Arc<Image> {
        self.history.latest_image()
    }

    fn run_for(&mut self, duration: Millis) -> Outcome {
        let end = self.now + duration;
        while let Some(first) = self.agenda.first_entry().filter(|first| first.key().0 <= end) {
            let ((at, _), (machine, incarnation, due)) = first.remove_entry();
            self.now = at;
            match self.machines[machine].process.as_ref().filter(|process| process.incarnation == incarnation)
            {
                Some(process) if process.frozen_until > at => {
                    self.schedule(machine, process.frozen_until - at, due)
                }
                Some(_) => self.carry_out(machine, due)?,
                None => {}
            }
        }
        self.now = end;
        Ok(())
    }

    fn run_until(&mut self, what: &str, holds: impl Fn(&mut Self) -> bool) -> Outcome {
        let deadline = self.now + PATIENCE_MS;
        while !holds(self) {
            if self.now > deadline {
                return Err(format!("it is never so that {what}: {:?}", self.image().to_records()));
            }
            self.restart_those_due()?;
            self.run_for(100)?;
        }
        Ok(())
    }
}

/// Returns how many records were acknowledged, and how many transactions committed.
fn simulate(seed: u64, mistake: Option<Mistake>) -> Result<(usize, usize), String> {
    let mut world = World::new(seed, mistake);
    let outcome = world.found().and_then(|()| world.inflict_faults(FAULTS_MS)).and_then(|()| world.recover());
    outcome
        .and_then(|()| Ok((world.history.acknowledged(), world.verdicts.conclude()?)))
        .map_err(|why| format!("seed {seed}, at {} ms: {why}", world.now))
}

#[test]
fn holds_through_faults() {
    let range = std::env::var("SPOOL_SEEDS").unwrap_or("0..200".into());
    let (first, end) = range.split_once("..").map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap())).unwrap();
    let run = |seed| {
        std::panic::catch_unwind(|| simulate(seed, None))
            .unwrap_or_else(|_| Err(format!("seed {seed} panics")))
    };
    let (mut acknowledged, mut committed, mut failures) = (0, 0, Vec::new());
    for outcome in (first..end).map(run) {
        let (records, transactions) = outcome.map_err(|why| failures.push(why)).unwrap_or_default();
        (acknowledged, committed) = (acknowledged + records as u64, committed + transactions as u64);
        assert!(failures.len() < 5, "{}", failures.join("\n"));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    eprintln!(
        "{} seeds, {acknowledged} acknowledged records, {committed} committed transactions",
        end - first
    );
    assert!(acknowledged >= 2 * (end - first) && committed >= (end - first) / 2);
}

#[test]
fn late_messages_of_its_last_process_do_not_make_a_node_give_up() {
    for seed in [63_358, 68_830, 86_279, 96_348] {
        simulate(seed, None).unwrap();
    }
}

#[test]
fn a_seed_replays() {
    assert!((0..3).all(|seed| simulate(seed, None) == simulate(seed, None)));
}

#[test]
fn each_deliberate_mistake_is_caught() {
    for (mistake, sign) in [
        (Mistake::TruncateByWatermark, "lacks the acknowledged record"),
        (Mistake::AcknowledgeEarly, "lacks the acknowledged record"),
        (Mistake::WriteUnvouched, "transaction"),
        (Mistake::MarkBeforeTheDecisionIsCommitted, "is committed and aborted"),
    ] {
        let caught =
            (0..300).filter_map(|seed| simulate(seed, Some(mistake)).err()).find(|why| why.contains(sign));
        eprintln!("{mistake:?}: {}", caught.unwrap_or_else(|| panic!("{mistake:?} goes unnoticed")));
    }
}

#[test]
fn a_voter_whose_disk_hangs_is_fenced_even_if_it_is_the_active_controller() {
    let three = |seed| {
        Some(World::new(seed, None))
            .filter(|world| world.machines.len() == 3 && world.machines[2].settings.cluster.is_controller)
    };
    let seed = (0..).find(|seed| three(*seed).is_some()).unwrap();
    for at in 0..3 {
        let mut world = three(seed).unwrap();
        world.found().unwrap();
        world.machines[at].hung_until = Millis::MAX / 2;
        world.end((at + 1) % 3, true);
        world.run_until("it is fenced", |world| world.image().broker(at as i32).unwrap().fenced).unwrap();
    }
}
