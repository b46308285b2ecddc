//! What a seed picks: a few faults, a cluster that suits them, its settings and its loads.
//!
//! Each run is aimed at one kind of fault, and has a few ordinary ones around it. That keeps it short, and reaches
//! states that a mix of all kinds would leave again at once.

use super::clients::Load;
use super::faults::{self, Fault};
use super::io::random;
use crate::io::clock::Duration;

pub type NodeId = i32;

/// `retention.ms` of the topic that expires.
pub const RETENTION: Duration = Duration::from_millis(800);
/// By then compaction has removed a tombstone or a marker, in a partition that is written to.
pub const TOMBSTONE_LIFE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Roles {
    Both,
    Broker,
    Controller,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// One node without a controller listener.
    Single,
    /// The same at first, and three voters later.
    Growing,
    /// The controllers come first.
    Fixed(&'static [Roles]),
}

const SHAPES: [Shape; 10] = {
    use Roles::*;
    [
        Shape::Single,
        Shape::Single,
        Shape::Fixed(&[Both; 3]),
        Shape::Fixed(&[Both; 3]),
        Shape::Fixed(&[Both; 3]),
        Shape::Fixed(&[Both; 3]),
        Shape::Fixed(&[Both, Both, Both, Broker]),
        Shape::Fixed(&[Both, Broker, Broker]),
        Shape::Fixed(&[Controller, Broker, Broker, Broker]),
        Shape::Growing,
    ]
};

pub struct Plan {
    pub shape: Shape,
    /// Whether `spool.sync` is `acks-all`, and not `background`.
    pub syncs: bool,
    /// Whether a thread may now and then wait most of a second for its turn.
    pub has_stalls: bool,
    pub loads: Vec<Load>,
    /// In order.
    pub faults: Vec<&'static Fault>,
    /// The longest pause between two faults, in ms.
    pub fault_pause_ms: u64,
    /// The settings that all nodes share.
    pub settings: Vec<String>,
}

pub fn one_in(odds: u64) -> bool {
    random::below(odds) == 0
}

pub fn pick<T: Clone>(choices: &[T]) -> T {
    try_pick(choices).expect("there is a choice")
}

pub fn try_pick<T: Clone>(choices: &[T]) -> Option<T> {
    (!choices.is_empty()).then(|| choices[random::below(choices.len() as u64) as usize].clone())
}

/// A random time of up to `most_ms`.
pub fn up_to(most_ms: u64) -> Duration {
    Duration::from_micros(random::below(most_ms * 1000 + 1))
}

impl Plan {
    /// Consecutive seeds aim at each kind of fault in turn.
    pub fn draw(seed: u64) -> Self {
        let kinds = Vec::from_iter(faults::all());
        let aim = kinds[(seed % kinds.len() as u64) as usize];
        let mut plan =
            std::iter::repeat_with(Self::draw_cluster).find(aim.suits).expect("some cluster suits it");
        let ordinary = Vec::from_iter(faults::ordinary().filter(|fault| (fault.suits)(&plan)));
        plan.faults = (0..random::below(4)).map(|_| pick(&ordinary)).collect();
        plan.insert(aim);
        if one_in(4) {
            plan.insert(Some(pick(&kinds)).filter(|second| (second.suits)(&plan)).unwrap_or(aim));
        }
        if plan.shape == Shape::Growing && !plan.faults.iter().any(|fault| fault.name == faults::GROWTH.name)
        {
            plan.faults.insert(0, faults::GROWTH);
        }
        plan.loads.extend(plan.faults.iter().flat_map(|fault| fault.needs));
        plan.loads.sort();
        plan.loads.dedup();
        plan.settings = plan.draw_settings();
        plan
    }

    fn draw_cluster() -> Self {
        let shape = pick(&SHAPES);
        let syncs = !(matches!(shape, Shape::Fixed(_)) && one_in(8));
        let is_drawn = |load: &Load| one_in(load.odds()) && (syncs || *load != Load::SoleReplica);
        Self {
            shape,
            syncs,
            has_stalls: one_in(3),
            loads: Load::ALL.into_iter().filter(is_drawn).collect(),
            faults: Vec::new(),
            fault_pause_ms: pick(&[100, 400, 1000]),
            settings: Vec::new(),
        }
    }

    fn insert(&mut self, fault: &'static Fault) {
        self.faults.insert(random::below(self.faults.len() as u64 + 1) as usize, fault);
    }

    /// Small segments and short intervals, so that all background work happens within seconds.
    fn draw_settings(&self) -> Vec<String> {
        let mut settings = vec![
            "spool.cluster.id=MkU3OEVBNTcwNTJENDM2Qk".to_owned(),
            "auto.create.topics.enable=false".to_owned(),
            "spool.disk.reserve.bytes=65536".to_owned(),
            "broker.heartbeat.interval.ms=400".to_owned(),
            format!("broker.session.timeout.ms={}", pick(&[1200, 2000])),
            format!("replica.lag.time.max.ms={}", pick(&[700, 1500])),
            "replica.socket.timeout.ms=2000".to_owned(),
            format!("replica.fetch.max.bytes={}", pick(&[300, 1 << 20, 1 << 20])),
            format!("leader.imbalance.check.interval.seconds={}", pick(&[2, 300])),
            format!("metadata.log.max.record.bytes.between.snapshots={}", pick(&[3000, 20_000, 1 << 20])),
            format!("log.segment.bytes={}", pick(&[1024, 1024, 2048])),
            format!("log.index.interval.bytes={}", pick(&[200, 4096])),
            "log.segment.delete.delay.ms=100".to_owned(),
            "log.retention.check.interval.ms=600".to_owned(),
            "log.cleaner.backoff.ms=300".to_owned(),
            "log.cleaner.dedupe.buffer.size=16384".to_owned(),
            "log.cleaner.min.cleanable.ratio=0.1".to_owned(),
            "log.cleaner.delete.retention.ms=200".to_owned(),
            format!("offsets.topic.num.partitions={}", pick(&[1, 1, 2])),
            "offsets.topic.segment.bytes=1024".to_owned(),
            format!("transaction.state.log.num.partitions={}", pick(&[1, 1, 2])),
            "transaction.state.log.segment.bytes=1024".to_owned(),
        ];
        if !self.syncs {
            settings.push("spool.sync=background".to_owned());
        }
        if one_in(4) {
            let selector = "org.apache.kafka.common.replica.RackAwareReplicaSelector";
            settings.push(format!("replica.selector.class={selector}"));
        }
        settings
    }

    /// Of each node that the cluster has in the end. Their ids start at 1.
    pub fn roles(&self) -> &'static [Roles] {
        match self.shape {
            Shape::Single => &[Roles::Both],
            Shape::Growing => &[Roles::Both; 3],
            Shape::Fixed(roles) => roles,
        }
    }

    pub fn count(&self, roles: Roles) -> usize {
        self.roles().iter().filter(|own| **own == roles).count()
    }

    pub fn controller_count(&self) -> usize {
        self.roles().len() - self.count(Roles::Broker)
    }

    /// Whether it has several nodes from the start.
    pub fn is_cluster(&self) -> bool {
        matches!(self.shape, Shape::Fixed(_))
    }
}

impl std::fmt::Display for Plan {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { shape, syncs, has_stalls, loads, .. } = self;
        let faults = Vec::from_iter(self.faults.iter().map(|fault| fault.name));
        write!(out, "{shape:?}, syncs: {syncs}, stalls: {has_stalls}, loads: {loads:?}, faults: {faults:?}")
    }
}
